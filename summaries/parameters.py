"""The tuned constants of the online summary and of mode tracking. They are not user settings.

A change to any of them changes results, so run `make quality` before and after.
"""

import math
from dataclasses import dataclass

from summaries.units import DAY_S


@dataclass(frozen=True, slots=True, eq=False)
class CompressionParameters:
    """How `summaries.core.compression` and `summaries.core.intervals` choose seeds."""

    seed_schedule: tuple[float, ...] = (0.25, 0.7, 1.0)
    """The cumulative fraction of the seeds that has been drawn after each iteration."""
    min_relative_weight: float = 0.05
    """The fraction of the mean weight that is added to each row's weight for sampling."""
    max_probability_ratio: float = 8.0
    """For k seeds, sampling probabilities are capped at this multiple of the k-th largest."""
    farthest_seed_fractions: tuple[float, float] = (0.15, 0.5)
    """In a batch of intervals, bounds on the fraction of farthest-point seeds. Others are evenly timed."""
    max_multimodality_weight: float = 3.0
    """The largest factor by which a multimodal channel is stretched."""


@dataclass(frozen=True, slots=True, eq=False)
class TreeParameters:
    """When the dimension tree prunes, and how it chooses its grid levels."""

    default_half_life_s: float = DAY_S
    default_half_life_readings: int = 2000
    """The default half-life is the longer of `default_half_life_s` and this many readings."""
    max_nested_rows: int = 2304
    """More rows do not improve the modes, and take longer to cluster."""
    max_pruned_fraction: float = 0.01
    """The grid is coarsened if pruning would take the pruned weight past this fraction."""
    headroom_fraction: float = 1 / 8
    """The fraction of the cells that a rebuild frees, which amortizes its cost."""
    pruned_row_fraction: float = 1 / 16
    """The fraction of the capacity that holds the sums of pruned cells."""
    min_weight: float = 2.0**-30
    """Rows at or below this weight are dropped: one reading after 30 half-lives."""
    maintenance_half_lives: float = 0.5
    """The interval between maintenance passes, which drop decayed rows and refine the grid."""
    deviation_change_ratio: float = 1.3
    """A channel's level is rebalanced once its standard deviation has changed by this factor."""
    max_log_width_imbalance: float = 1.5
    """The allowed difference between channels' log widths. Rounding to powers of two alone gives up to 1."""
    gap_margin_bits: float = 0.15
    """A coarsening step bridges a gap if it loses this much more precision than it saves in entropy."""
    gap_penalty: float = 8
    """The log width added for each bit past `gap_margin_bits`. It protects informative channels."""
    min_within_variance: float = 0.02
    """The floor on the within-interval variance fraction when the lost precision is computed."""


@dataclass(frozen=True, slots=True, eq=False)
class ModeParameters:
    """When a sketch reclusters, how modes keep their ids, and how readings are assigned to them."""

    stale_fraction: float = 0.1
    """The modes are stale once this fraction of the weight is newer than they are, or has decayed."""
    unassigned_fraction_increase: float = 0.005
    """Recluster once this much more of the weight is in no mode. A 2% state is then never missed."""
    min_overlap_fraction: float = 0.3
    """A cluster can inherit a mode's id if it covers this fraction of the mode's weight."""
    oldest_id_bonus: float = 4.0
    """The factor on the match score of the oldest mode that a cluster contains."""
    named_id_bonus: float = 8.0
    min_part_fraction: float = 0.7
    """A mode is contained in a cluster, or a cluster in a mode, if this fraction of its weight is."""
    split_confirmation_count: int = 3
    """The number of clusterings in a row that must split a mode into adjacent parts."""
    max_deferred_separation: float = 3.0
    """Parts whose means differ by more than this many summed deviations are split at once."""
    max_incremental_fraction: float = 0.5
    """With a larger fraction of new weight, the previous modes are too old to defer a split."""
    retention_s: float = 30 * DAY_S
    """How long an unnamed mode keeps its id after its last reading."""
    max_rows_per_past_mode: int = 4
    decayed_fraction: float = 0.01
    """Below this fraction of the weight, a mode that is no longer found has decayed, not merged."""
    min_scale_fraction: float = 0.02
    """The floor on a channel's within-mode deviation, as a fraction of its overall deviation."""
    mode_radius_deviations: float = 2.0
    """The part of a prototype's reject radius that is in standard deviations of its mode."""
    row_radius_deviations: float = 3.5
    """The part that is in the prototype's own standard deviations, and in the prototypes' spacing."""
    initial_prototype_count: int = 48
    initial_prototypes_per_label: int = 6
    """Prototype selection starts with the larger of these two counts."""
    max_mislabelled_fraction: float = 0.0005
    """Prototypes are added until they mislabel at most this fraction of the weight."""
    max_refinement_iterations: int = 8


@dataclass(frozen=True, slots=True, eq=False)
class AngleParameters:
    """When a channel is treated as an angle. Fractions are of its period."""

    ranges: tuple[tuple[float, float], ...] = ((0, 360), (-180, 360), (0, math.tau), (-math.pi, math.tau))
    """The start and the period of each convention."""
    tolerance: float = 0.001
    """The rounding error by which a value can exceed the range."""
    max_outside_fraction: float = 0.0005
    """The fraction of the weight that can be outliers beyond the range."""
    edge_fraction: float = 0.03
    """The readings must come this close to both ends of the range."""
    neighborhood_fraction: float = 0.1
    min_tail_variation: float = 0.35
    """The coefficient of variation of the distances to an end, within its neighborhood. Uniform is 0.58."""
    cut_count: int = 36
    """The number of candidate positions for the discontinuity."""


ANGLE_PARAMETERS = AngleParameters()
COMPRESSION_PARAMETERS = CompressionParameters()
TREE_PARAMETERS = TreeParameters()
MODE_PARAMETERS = ModeParameters()
