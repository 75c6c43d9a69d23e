"""The tuned constants of the time-order analysis. Run `make quality` before and after a change."""

from dataclasses import dataclass

from summaries.units import HOUR_S


@dataclass(frozen=True, slots=True, eq=False)
class SamplingParameters:
    """The sizes of the samples in `SequenceSummary`."""

    memory_fraction: float = 1 / 7
    """The fraction of a sketch's budget that the samples can take."""
    excerpt_length: int = 16
    max_excerpt_count: int = 256
    excerpt_memory_fraction: float = 0.35
    window_lengths: tuple[int, ...] = (16, 64, 128, 256)
    """The candidate time scales, in readings. A small budget drops the longest."""
    min_window_count: int = 32
    max_window_count: int = 160
    regime_count: int = 24
    """The number of current and retired regimes for which memory is reserved."""


@dataclass(frozen=True, slots=True, eq=False)
class TransitionParameters:
    """When density clusters are merged because of the transitions between them."""

    min_persistence: float = 0.2
    """Below this Cohen's kappa between successive labels, the order of the readings is ignored."""
    jump_ratio: float = 3.5
    """A transition is a jump if a channel changes by this multiple of its usual step."""
    max_transient_readings: float = 1.6
    """The longest mean dwell of a cluster that is merged across a jump, such as an inrush."""
    max_transient_ratio: float = 0.7
    """Its mean dwell in seconds must be below this fraction of an adjacent cluster's."""
    max_return_fraction: float = 0.5
    """A cluster that returns to its predecessor more often than this is a pulse, which is a mode."""
    max_ramp_readings: float = 8.0
    """The longest mean dwell of a cluster that is merged across a continuous transition."""
    max_band_readings: float = 4.0
    """The longest mean dwell of a cluster that joins one that it touches and alternates with."""
    max_touching_gap: float = 0.05
    """The gap between touching ranges, in the channel's deviations, beyond half of the narrower range."""
    max_rounding_step: float = 1.0
    """A channel's smallest step is attributed to rounding if it is below this many of its deviations."""
    min_exit_fraction: float = 0.2
    """Two clusters are adjacent if this fraction of the transitions of one involves the other."""
    max_spike_fraction: float = 0.01
    max_spike_s: float = 900.0
    """A cluster of single readings is outliers if it is within both limits. An hour a week is a mode."""
    spike_deviations: float = 5.0
    """It must also be this far from a channel's mean. A pulse within the usual range is a mode."""
    unordered_spike_deviations: float = 100.0
    """That distance if the order is ignored, since every rare state of shuffled data is single readings."""
    min_spike_crossings: int = 4
    """The number of its entries and exits that the excerpts must hold."""


@dataclass(frozen=True, slots=True, eq=False)
class RegimeParameters:
    """When a density cluster is split by the statistics of its windows."""

    max_window_s: float = HOUR_S
    """A longer window would measure a machine's schedule, and not its state."""
    max_prototype_count: int = 384
    """The number of rows that assign sampled readings to density clusters."""
    max_oscillation_windows: float = 6.0
    """A cluster with a shorter mean dwell is analyzed together with those that it reaches without a jump."""
    min_dwell_windows: float = 3.0
    """A cluster is analyzed at a time scale only if its mean dwell is this many windows."""
    min_pair_count: int = 20
    max_deviation_ratio: float = 3.0
    """A window spans two clusters if it is this much wider than its own in a channel that separates them."""
    min_pure_fraction: float = 0.7
    """A cluster is analyzed at a time scale only if this fraction of its window pairs lies wholly in it."""
    min_fast_fraction: float = 0.18
    """A channel with less of its variance within windows is drifting, and is ignored."""
    min_deviation_fraction: float = 0.05
    """The floor on a window's deviation and step, as a fraction of their RMS values."""
    min_correlation: float = 0.35
    """Windows are clustered only if some feature is this correlated between adjacent windows."""
    initial_cluster_count: int = 16
    min_separation: float = 2.3
    """The distance between two regimes in their summed deviations. Halves of a uniform range have 1.73."""
    min_distance: float = 0.3
    """The smallest difference between two regimes: a log ratio, or an offset in standard deviations."""
    max_early_merge_distance: float = 2.0
    """Clusters that are farther apart merge only after those that do not persist have been dissolved."""
    max_affinity: float = 0.75
    """Two clusters are phases of one regime if adjacent windows alternate this often, relative to staying."""
    max_similar_log_ratio: float = 0.25
    """Clusters whose deviations and steps differ by under this plus their noise need observed changes."""
    max_drift_deviations: float = 5.0
    """Levels that are farther apart, in their within-window deviations, are not attributed to drift."""
    min_change_fraction: float = 0.4
    """A window pair is a change if it covers this fraction of the distance between two clusters."""
    min_change_count: int = 4
    min_regime_pairs: int = 2
    min_regime_fraction: float = 0.02
    min_regime_persistence: float = 0.25
    min_persistence: float = 0.4
    """The Cohen's kappa between the regimes of adjacent windows that a time scale needs."""
    min_persistence_z: float = 3.5
    """It must also be this many standard errors above 0, since a few windows of drift persist by chance."""
    degrees_of_freedom: float = 8.0
    """Of the Student's t distribution that models a regime's values and steps."""
    max_log_likelihood_ratio: float = 6.0
    """The most evidence that one reading can give against a regime."""
    max_match_distance: float = 0.7
    """A regime within this RMS distance of an earlier one inherits its id."""
    max_retired_count: int = 8


@dataclass(frozen=True, slots=True, eq=False)
class SegmentationParameters:
    """How readings between two modes are labelled."""

    max_transition_readings: int = 64
    max_transition_s: float = 120.0
    """A run of readings in no mode is a transition if it is within both limits."""
    max_passing_fraction: float = 0.1
    """So is a visit between two other modes that lasts under this fraction of its mode's typical visit."""
    max_held_readings: int = 3
    """In a live stream, this many readings in no mode keep the previous mode."""
    gap_ratio: float = 30.0
    """An interval of this many median intervals is a gap, which no window spans."""


SAMPLING = SamplingParameters()
TRANSITIONS = TransitionParameters()
REGIMES = RegimeParameters()
SEGMENTATION = SegmentationParameters()
