"""The tuned constants of the peer comparison."""

from dataclasses import dataclass

from summaries.units import DAY_S, HOUR_S


@dataclass(frozen=True, slots=True, kw_only=True, eq=False, repr=False)
class OddnessParameters:
    """The constants that `compare_streams` uses. They are not user settings and are not saved."""

    # model.py
    max_model_stream_count: int = 24
    """The model of a larger group is fitted to a sample of this many streams."""
    all_modes_duration_s: float = DAY_S
    """After this time, every healthy mode is assumed to have occurred in several streams."""
    max_pooled_row_count: int = 1024
    """The rows of all streams are compressed to this many before they are clustered."""
    max_mode_count: int = 8
    """Only this many of the heaviest modes are used."""
    min_mode_separation: float = 2.5
    """Two modes are merged unless they differ by this times their summed deviations in some channel."""
    common_mode_stream_fraction: float = 0.25
    """Streams are compared only in modes that this fraction of the streams occupy."""
    min_occupancy: float = 0.002
    """A stream occupies a mode if over this fraction of its weight is there."""
    min_relative_occupancy: float = 0.05
    """Its occupancy must also exceed this fraction of the highest occupancy of that mode."""
    outlier_deviations: float = 10.0
    """A value this many robust deviations from the group's mean is an outlier."""
    transient_outlier_fraction: float = 0.005
    """A stream's outliers are dropped if they are at most this fraction of its readings."""
    transient_outlier_ratio: float = 4.0
    """They are also dropped if they are at most this many times as frequent as in the median stream."""
    transient_outlier_count: int = 5
    """This many outlier values are dropped in any case."""
    transition_deviations: float = 3.5
    """A row this far from the mean of its stream, period and mode is a transition between modes."""
    trimming_iteration_count: int = 2
    """How many times transition rows are dropped and the means computed again."""
    min_noise_fraction: float = 0.01
    """The minimum within-mode deviation, as a fraction of the channel's overall deviation."""
    switch_noise_fraction: float = 0.001
    """A channel whose within-mode deviation is under this fraction of its overall one is a switch."""
    zero_tolerance: float = 0.1
    """A value within this many overall deviations of 0 is not negative, and is no divisor for a ratio."""
    min_ratio_variation: float = 0.35
    """Ratios are compared in channels with at least this coefficient of variation."""
    constant_tolerance: float = 1e-9
    """Values that differ by under this fraction are equal."""
    min_explained_fraction: float = 0.7
    """Two channels are related if one explains this fraction of the other's within-mode variance."""
    max_predictor_count: int = 3
    """The maximum number of relations that explain one channel."""
    min_residual_fraction: float = 0.25
    """The minimum deviation of a relation's residual, relative to the channel's. Few relations are linear."""

    # features.py
    min_coverage: float = 0.75
    """A stream is not compared in a period that has under this fraction of its expected values."""
    max_period_weight_ratio: float = 1.5
    """No period weighs more than this many times the upper quartile of its stream's periods."""
    erratic_spread_ratio: float = 4.0
    """Readings with this many times the peers' deviation can be noise."""
    stuck_spread_fraction: float = 0.2
    """This fraction of the noise is added to each deviation, so that a stuck channel's log is finite."""
    min_spread_count: int = 5
    """The minimum number of values for a deviation."""
    min_level_deviation: float = 0.06
    """The minimum deviation of the level among peers, as a fraction of the within-mode deviation."""
    min_switch_level_deviation: float = 0.015
    """The same for a switch, as a fraction of its overall deviation."""
    min_mean_deviation: float = 0.1
    """The minimum deviation of the mean over all modes, as a fraction of the overall deviation."""
    min_ratio_deviation: float = 0.01
    """The minimum deviation of the level as a ratio: about the gain tolerance of an industrial sensor."""
    min_mean_ratio_deviation: float = 0.03
    """The same for the mean over all modes, which also varies with usage."""
    min_log_spread_deviation: float = 0.16
    """The minimum deviation of the log spread among peers."""
    min_usage_deviation: float = 0.012
    """The minimum deviation of a mode's transformed fraction. At a half, the fraction has the same one."""
    small_sample_peer_count: int = 5
    """Few peers can agree by chance. The minimums below are divided by 1 + (peer count / this)²."""
    small_sample_level_deviation: float = 0.7
    """For the level, as a fraction of the within-mode deviation."""
    small_sample_mean_deviation: float = 0.3
    """For the mean over all modes, as a fraction of the overall deviation."""
    small_sample_log_spread_deviation: float = 0.3
    """For the log spread."""
    small_sample_ratio: float = 4.0
    """For ratios and usage, as a multiple of their minimums above."""
    period_usage_error: float = 0.2
    """The error of a mode's transformed fraction in one period: a healthy machine can be idle throughout."""

    # scoring.py
    offset_deviations: float = 4.0
    """The mean offset that scores 1. It is high because every stream is tested in every feature."""
    change_deviations: float = 5.0
    """The change that scores 1. It is higher because every period is tested too."""
    peer_quantile: float = 0.65
    """The peers' deviation is this quantile of their distances from the median, so a third can be faulty."""
    peer_quantile_deviations: float = 0.935
    """That quantile of the absolute value of a standard normal variable."""
    pooled_deviation_ratio: float = 1.35
    """A level's deviation among peers is at least this times the median of all channels' levels."""
    small_sample_inflation: float = 8.0
    """The deviation of n peers is multiplied by 1 plus this over n², for its own sampling error."""
    max_own_error_ratio: float = 2.5
    """Caps a stream's variation between periods, relative to its peers'."""
    max_mean_error_ratio: float = 1.75
    """The same cap for the error of its mean. It is lower, since a weak machine also has worse days."""
    min_ratio: float = 0.05
    """Lower ratios to the peers are raised to this, so that their logarithm is finite."""
    usage_cycle_s: float = 6 * HOUR_S
    """For `period_usage_error`, a range has at most one period in each such time."""
    long_range_s: float = 4 * DAY_S
    """In a shorter range, scores are multiplied by a power of the range's fraction of this."""
    short_range_exponent: float = 0.25
    """That power."""

    # causes.py
    usage_priority: float = 3.0
    """Unusual usage is the first cause, unless another feature scores this many times as high."""
    relation_priority: float = 0.67
    """A channel's closest relation is ranked by its score times this, its next one times the square, ..."""
    max_contribution_count: int = 3
    """The maximum number of channels in a result."""


DEFAULT_PARAMETERS = OddnessParameters()
