"""The tuned constants of the novelty model and the fault detector."""

from dataclasses import dataclass

from summaries.units import DAY_S, HOUR_S, WEEK_S


@dataclass(frozen=True, slots=True)
class NoveltyParameters:
    """A deviation is a standard deviation of a residual. A window is a number of readings."""

    # The Gaussian mixture.
    min_split_gain: float = 0.5
    """Log-likelihood per reading, in nats, that two components must gain over their merge to stay apart."""
    min_relative_deviation: float = 0.005
    """Floor of a component's deviation, as a fraction of the channel's spread over all components."""
    outlier_deviations: float = 5.0
    """During warm-up, a reading beyond this seeds a new component. Afterwards it is not learned."""
    half_life_s: float = 30 * DAY_S
    min_half_life_readings: int = 5000
    rare_fraction: float = 0.01
    """A component with less of the weight is a transition, in which readings may pass but not dwell."""
    passing_fraction: float = 0.75
    passing_lag: int = 4
    passing_weight_ratio: float = 4.0
    """So is one in which `passing_fraction` of the readings come `passing_lag` readings after one in a
    component with `passing_weight_ratio` times its weight."""
    major_fraction: float = 0.03
    """A component with less may be visited too seldom to wait there for evidence of a recovery."""

    # The statistics.
    window: int = 16
    overall_window: int = 8
    mean_window: int = 32
    """Of the moving average that the innovation is measured from."""
    max_innovation: float = 6.0
    jump_innovation: float = 50.0
    """An innovation counts as `max_innovation` at most, unless it reaches this."""
    predicted_deviation_ratio: float = 0.5
    max_overall_residual: float = 8.0

    # The thresholds.
    block_quantiles: tuple[float, float] = (0.9, 0.98)
    """Of a statistic's maxima over blocks of 32 readings."""
    daily_quantiles: tuple[float, float, float] = (0.75, 0.5, 0.5)
    """Of the level, innovation and overall statistic's daily maxima over the last week."""
    margins: tuple[tuple[float, float, float, float], ...] = (
        (3.0, 0.0, 1.75, 4.0),
        (1.6, 1.8, 1.3, 1.8),
        (2.0, 0.0, 1.5, 2.0),
    )
    """For the level, innovation and overall statistic. The threshold is the largest of these multiples of
    the two block quantiles, of the daily quantile, and of 1."""
    threshold_factors: frozendict[str, float] = frozendict(low=1.5, normal=1.0, high=0.75)
    """Multiplies every threshold, by a stream's sensitivity."""
    seeded_level_threshold: float = 6.0
    """For a baseline that was summarized elsewhere, whose past statistics are unknown."""

    # The life cycle of an anomaly.
    transition_s: float = 60.0
    """Values that are all within their channels' ranges may be between two states for this long."""
    settling_readings: int = 12
    max_settling_score: float = 1.5
    """Below this score a level gets that many readings too, since a temperature settles slowly."""
    recovery_fraction: float = 0.6
    """Hysteresis: the level statistic must fall below this fraction of its threshold."""
    noise_recovery_fraction: float = 0.75
    """The same for the innovation, whose threshold is nearer to its healthy values."""
    alarm_score: float = 2.0
    """An anomaly with no sudden onset is a warning until its level reaches this many thresholds."""
    min_alarm_s: float = HOUR_S
    """After this time, an alarm whose level has stayed below `alarm_score` becomes a warning."""
    first_hold_s: float = 2 * HOUR_S
    """The recovery that clears a warning. A small deviation may show in only part of a machine's cycle."""
    hold_s: float = 6 * HOUR_S
    max_hold_s: float = DAY_S
    """One that returns within `hold_s` needs twice its previous duration, within these limits."""
    context_cost: float = 20.0
    """A component explains a reading if twice its negative log-likelihood is within this of the best."""
    grouping_s: float = 600.0
    """A channel that deviates within this time, or 32 readings, of an anomaly's last change joins it."""
    state_grouping_s: float = 6 * HOUR_S
    """The same for an anomaly in most channels: another operating state, which takes long to settle."""
    schedules: tuple[tuple[float, float], ...] = ((DAY_S, 0.02), (WEEK_S, 0.01))
    """The periods at which a programmed state recurs, each with its relative tolerance."""

    # The trend test.
    min_trend_deviations: float = 2.5
    min_weekly_trend_deviations: float = 10.0
    """Over months, a change must exceed what the seasons do to a channel that has a daily cycle."""
    min_trend_t: float = 4.0


PARAMETERS = NoveltyParameters()
