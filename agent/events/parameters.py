"""The tuned constants of the event detectors. docs/results.md describes their effect."""

import msgspec

from summaries.units import DAY_S


class LimitParameters(msgspec.Struct, frozen=True):
    distinct_mode_deviations: float = 2.0
    """For `while`: modes whose centres are closer than this in every other channel count as one."""
    min_spread_fraction: float = 0.02
    """Floor of a mode's spread in a channel, as a fraction of the range of all modes' centres."""
    mode_degrees_of_freedom: float = 4.0
    clear_readings: int = 5
    """The number of consecutive in-range readings that clear an event."""
    min_hold_s: float = 60.0
    """An event that is raised again within `max_hold_s` also needs this long in range to clear."""
    max_hold_s: float = 900.0
    hold_backoff_factor: int = 4
    """Multiplies the hold time at each further recurrence."""


class SilenceParameters(msgspec.Struct, frozen=True):
    min_timeout_s: float = 60.0
    """Long enough to reconnect a cable or restart a broker."""
    pause_gap_factor: int = 6
    """A gap above this multiple of the mean gap, and above `min_timeout_s`, is a pause."""
    mean_window_gaps: int = 400
    """The effective length of the moving average of gaps."""
    recurring_pause_count: int = 3
    """A pause, such as a night or a weekend, is expected once it has occurred this many times."""
    recurring_pause_margin: float = 2.0
    """The timeout is this multiple of the longest expected pause."""
    pause_retention_s: float = 22 * DAY_S
    warm_up_pause_retention_s: float = 4 * DAY_S
    """A pause during warm-up is expected at once, but expires sooner: installation may have caused it."""
    max_pause_count: int = 16


class StuckValueParameters(msgspec.Struct, frozen=True):
    min_run_readings: int = 30
    min_run_s: float = 120.0
    warm_up_values: int = 200
    """The number of values that a channel needs before it can raise an event."""
    longest_run_margin: int = 4
    """An event needs this multiple of the longest healthy run, which grows only logarithmically with time."""
    min_change_fraction: float = 0.02
    """A channel that changes less often, such as a switch or a set point, is never stuck."""
    min_held_count: int = 20
    """After this many repeated values, the lowest of them but zero is a floor, such as a minimum speed."""
    min_rest_votes: int = 2
    """A value that has had this many more long healthy runs than all others together is a resting point."""
    max_rest_votes: int = 16


LIMIT = LimitParameters()
SILENCE = SilenceParameters()
STUCK = StuckValueParameters()
