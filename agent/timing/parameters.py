"""The tuned constants of the timing models. docs/usage.md describes their effect."""

import msgspec

from summaries.units import DAY_S, HOUR_S


class DurationParameters(msgspec.Struct, frozen=True):
    """The limits on a visit to a mode, and on the time between visits."""

    warm_up_s: float = 6.5 * DAY_S
    """How long a mode is observed before it is tested. Any such period includes part of a weekend."""
    half_life_s: float = 60 * DAY_S
    min_effective_count: float = 5.0
    max_deviation: float = 0.8
    """Durations with a larger deviation in log space are irregular, and have no limit."""
    limit_deviations: float = 4.0
    limit_factor: float = 2.0
    """The limit is this multiple of a duration that is `limit_deviations` above the mean, in log space."""
    min_limit_s: float = 2 * HOUR_S
    min_limit_readings: int = 24
    min_gap_s: float = 1.0
    """A smaller discontinuity is jitter in the offset to Unix time."""
    min_scheduled_absence_s: float = HOUR_S
    """A mode that recurs more often is part of a control cycle, and its absence is less urgent."""
    hidden_fraction: float = 0.5
    """An unobserved period can hide a visit or an absence if it has this fraction of the typical length."""
    min_merged_ratio: float = 0.02
    """A mode with less time than this, relative to its absences, does not change the mode that absorbs it."""
    eviction_s: float = 8 * DAY_S
    """A mode that has been absent for this long gives up its model to a mode that has none."""


class ScheduleParameters(msgspec.Struct, frozen=True):
    """The comparison of the last hours with the same hours of earlier days."""

    slots_per_day: int = 12
    history_days: int = 14
    window_slots: tuple[int, ...] = (1, 2, 4, 12)
    min_coverage: float = 0.75
    """The fraction of a slot that must be observed."""
    min_readings: int = 12
    """The number of readings in a window, and between comparisons. Fewer cannot resolve a duty cycle."""
    min_reference_days: int = 5
    min_active_day_fraction: float = 0.55
    """A mode has a schedule if it starts on this fraction of the days."""
    range_margin: float = 1.0
    """The margin beyond the reference days' range, as a multiple of that range when the history is full."""
    day_class_separation: float = 2.0
    """Weekdays form two classes if the distance between them is this multiple of the range within each."""
    irregularity_quantile: float = 0.98
    irregularity_margin: float = 3.0
    """The minimum margin of a slot's share, as a multiple of that quantile of its day-to-day differences.

    Hours that people set vary much more than those of a timer or a thermostat.
    """
    min_share_margin: float = 0.1
    min_deviation_s: float = HOUR_S
    """A window's time in a mode must also differ by this much, so that a short stop is not an anomaly."""
    min_start_ratio: float = 1.7
    min_extra_starts_per_slot: float = 3.0
    recovery_margin_fraction: float = 0.5
    recovery_count: int = 2
    """The number of consecutive comparisons within that fraction of the margin that end an anomaly."""
    backoff_factor: float = 2.0
    """Multiplies the margins after each anomaly, so that an irregular schedule does not raise many events."""
    backoff_half_life_s: float = 30 * DAY_S
    revision_ratio: float = 1.25
    """A start rate that has risen by this factor replaces the one that was reported."""
    same_cause_s: float = 6 * HOUR_S
    """An open alarm about the readings explains an anomaly that began up to this long after it."""
    overdue_share: float = 0.5
    """A mode that is absent when it usually has this share is overdue."""


DURATION = DurationParameters()
SCHEDULE = ScheduleParameters()
