"""The tuned constants of the default clusterer."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True, eq=False, repr=False)
class AutoParameters:
    """The constants that `cluster_table` uses, by stage. They are not user settings and are not saved.

    Lengths are in standard deviations of the channel, log densities are in nats, and a z-score is in
    standard errors. Use `dataclasses.replace` to vary one field.
    """

    # pipeline.py
    max_row_count: int = 4096
    """A larger table is compressed first, because the k-NN search is quadratic. At most 4096."""
    min_mode_fraction: float = 0.002
    """The minimum weight of a mode, as a fraction of the total. One hour a week is 0.6% before decay."""
    min_mode_weight: float = 4.0
    """The minimum weight of a mode, in readings."""
    refinement_scale_ratio: float = 2.0
    """A mode is clustered again if its scale in some channel is this many times its scale in another."""

    # outliers.py
    boundary_deviations: float = 4.0
    """A row that is this many of its mode's deviations from the mode's mean is a boundary row."""
    boundary_min_deviation: float = 0.01
    """Added to a mode's deviation, so that a channel that is constant in the mode has a scale."""
    outlier_deviations: float = 7.0
    """An isolated row is an outlier if it is this many of its mode's deviations from the mode's median."""
    outlier_max_fraction: float = 0.0003
    """A row is isolated if under this fraction of the weight, or under `min_mode_weight`, is near it."""
    outlier_min_scale: float = 0.1
    """The minimum of that deviation, as a fraction of the channel's."""
    background_max_fraction: float = 0.05
    """A lighter mode is background noise if most of it is isolated on the scale of a typical mode."""

    # Missing values, in preprocessing.py
    min_complete_fraction: float = 0.2
    """If complete readings have under this fraction of the weight, missing values are imputed instead."""
    incomplete_mode_fraction: float = 0.01
    """Incomplete rows form their own modes if this fraction of the weight is far from all complete rows."""
    incomplete_mode_deviations: float = 4.0
    """That distance, in within-mode deviations."""
    min_within_mode_scale: float = 0.05
    """The minimum within-mode deviation for that distance, as a fraction of the channel's deviation."""

    # Standardization, in preprocessing.py
    max_row_variance: float = 4.0
    """Caps the variance of a row that contains an outlier, which would dominate the mean row variance."""
    max_row_deviation: float = 0.15
    """A channel with wider rows is scaled down. Rows of this width are half a deviation apart."""

    # Log scales, in preprocessing.py
    log_min_entropy_gain: float = 0.2
    """Log scales are used if they add this much to the entropy of the modes' weights, in nats."""
    log_range: float = 200.0
    """A log scale is linear below a channel's highest values divided by this."""
    log_min_gain: float = 0.5
    """A channel gets a log scale if that adds this much to a reading's Gaussian log-likelihood (Box-Cox)."""

    # feature_selection.py
    max_channel_count: int = 36
    """The maximum number of channels that are clustered. At most 46."""
    min_presence_fraction: float = 0.5
    """A channel is clustered only if its value count exceeds this fraction of the largest value count."""
    min_mutual_information: float = 0.01
    """The mutual information between independent channels that the width of the rows can produce."""
    dip_window_bins: tuple[int, int] = (4, 16)
    """Histogram window widths: narrow to resolve a narrow gap, wide to pool the readings of a rare mode."""
    dip_max_ratio: float = 0.5
    """The count in a dip must be under this fraction of the peak count on each side."""
    dip_min_significance: float = 2.0
    """The minimum drop in the square root of the count, whose standard error is 0.5."""

    # density.py
    max_point_count: int = 1024
    """Heavy rows are expanded to about this many points in all, so that a one-row mode has neighbors."""
    neighbor_count: int = 14
    """k of the k-NN graph, including the point itself."""
    spacing_neighbor_count: int = 4
    """A point's spacing is its mean squared distance to this many nearest neighbors."""
    light_row_weight: float = 8
    """A row up to this weight keeps its own variance. A heavier row is widened towards the mean variance."""
    point_range_deviations: float = 3.8
    """The width of a row's points. A uniform distribution spans 3.46; more makes adjacent rows overlap."""
    kernel_width: float = 0.4
    """The bandwidth of the Gaussian kernel, as a fraction of the point's spacing."""
    max_intrinsic_dimension: float = 3.0
    """Caps the estimated dimension, because the noise of the log density is proportional to it."""
    short_edge_length: float = 2.0
    """An edge up to this length, relative to the spacing of its ends, has no penalty."""
    edge_penalty: float = 0.5
    """Subtracted from the log density of an edge for each further unit of relative length."""
    min_dispersion: float = 0.25
    """The minimum variance of a count, as a fraction of a Poisson count's, for evenly spaced readings."""

    # basin_merging.py. Prominence is a component's mean log density above the saddle.
    merge_prominence: float = 0.25
    """A component with prominence up to this is merged with no test."""
    noise_prominence: float = 1.1
    """The prominence that random gaps in a thin shape reach. It is lower for evenly spaced readings."""
    prominence_weight: float = 1.5
    """The z-score that each further nat of prominence adds to the valley test."""

    # valley_test.py. The axis is the segment between the two groups' means, and has length 1.
    initial_neighborhood_size: int = 12
    """The number of rows on each side of the saddle in the first test."""
    growth_z: float = 1.15
    """The neighborhood grows for the nth time only if the z-score exceeds n - 1 times this.

    A real valley becomes more significant with each step. Curvature gives a large neighborhood a false one.
    """
    max_curvature_offset: float = 0.35
    """The test stops if the previous axis's midpoint is this far from the axis, as for halves of a ring."""
    valley_density_ratio: float = 0.53
    """A valley must be significantly below this fraction of the density on both sides.

    The fixed ratio keeps more readings from making a shallow dip significant. It is raised by the relative
    error of a count of the neighborhood's rows, because curvature biases only large neighborhoods.
    """
    valley_z: float = 2.7
    """The z-score below that ratio that shows a valley, before the multiple-comparison correction."""
    valley_correction: float = 3.5
    """This times the log of the number of groups of the tested size in the table is added to its square."""
    denser_side_weight: float = 0.45
    """The weight of the denser side's excess z-score: a gap beside a density step is more often real."""
    projection_radius: float = 2.5
    """Rows are projected if their squared distance from the axis is within this factor of the mean."""
    projected_row_width: float = 4.0
    """The width of a row along the axis. At 3.46, a uniform distribution's, steep slopes would show gaps."""

    # mixture.py. A pair's evidence is the square root of its valley's depth, plus a term for its kurtosis.
    max_mixture_dimension: int = 4
    """With more channels, the mixture is fitted to this many principal components."""
    mixture_iteration_count: int = 12
    """The maximum number of times that rows are reassigned."""
    component_merge_margin: float = 0.11
    """Components merge during the fit if they are this much less separated than a uniform's halves."""
    max_tail_ratio: float = 0.05
    """A tail merges too. Its weight times its peak density is under this fraction of its neighbor's."""
    max_tail_separation: float = 1.3
    """It is a cluster, and no tail, if its separation in summed deviations is significantly above this."""
    kurtosis_weight: float = 0.65
    """The evidence for each unit of kurtosis."""
    kurtosis_margin: float = 0.38
    """The kurtosis above a uniform distribution's that is no evidence: a shape's pieces have soft ends."""
    kurtosis_trim_deviations: float = 1.8
    """The kurtosis excludes rows whose Mahalanobis distance exceeds the typical one by this."""
    evidence_pooling: float = 0.4
    """The weight of the mode's mean evidence in each pair's."""
    mixture_noise_factor: float = 4.7
    """The critical value exceeds a uniform distribution's evidence by this over sqrt(component weight)."""

    # drift.py
    drift_max_ratio: float = 0.4
    """A channel drifts if its von Neumann ratio, scaled to 1 for independent readings, is under this."""
    drift_min_pair_count: int = 30
    """The minimum number of pairs of successive rows for that ratio."""
    stationary_variance_fraction: float = 0.8
    """A channel drifts between periods if under this fraction of its variance is within periods."""
    min_separation: float = 1.45
    """Clusters stay apart if, in some channel, their means differ by this times their summed deviations."""
    separation_correction: float = 0.35
    """The multiple-comparison correction: this times the log of the channel count is added to its square."""
    prior_variance: float = 1.7
    """The multiple of the pooled variance added to each cluster, since a short trajectory has too little."""
    minor_mode_fraction: float = 0.05
    """For a cluster with less of the weight, separation is scaled by the fourth root of the ratio."""
    drift_min_deviation: float = 0.005
    """Added to the pooled deviation, so that a channel that is constant within clusters has a scale."""


DEFAULT_PARAMETERS = AutoParameters()
