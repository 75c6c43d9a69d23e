"""Decides when a stream's interval closes. Times are on the stream's clock.

>>> schedule = ReportSchedule(ReportPolicy(), start_s=1000.0)
>>> schedule.due_s  # The first reports come early.
1015.0
"""

import functools
import math
from typing import NamedTuple

import msgspec

from agent.streams.parameters import SCHEDULE
from agent.streams.reports import DEFAULT_ROWS_BYTES, compute_max_rows, estimate_report_bytes
from transport.protocol.row_codec import estimate_row_bytes

DEFAULT_INTERVAL_S = 300.0


class CloseCondition(NamedTuple):
    """Met by an interval that has `min_readings`, and whose age is in (`min_age_s`, `max_age_s`]."""

    min_readings: int
    min_age_s: float
    max_age_s: float = math.inf

    def is_met(self, reading_count: int, age_s: float) -> bool:
        return reading_count >= self.min_readings and self.min_age_s < age_s <= self.max_age_s


def compute_next_tick(time_s: float, interval_s: float, phase_s: float) -> float:
    """Return the first time after `time_s` that is `phase_s` past a multiple of `interval_s`."""
    tick_s = ((time_s - phase_s) // interval_s + 1) * interval_s + phase_s
    return tick_s if tick_s > time_s else tick_s + interval_s  # Rounding can give tick_s <= time_s.


class ReportPolicy(msgspec.Struct):
    """Shared by all streams, so that their intervals close together and are sent in one message."""

    requested_interval_s: float | None = None
    """The user's `report_every`. If set, every non-empty interval closes at each tick."""
    budget_interval_s: float = 0.0
    """The shortest interval that the uplink budget allows."""
    rows_bytes: int = DEFAULT_ROWS_BYTES

    @property
    def interval_s(self) -> float:
        return max(self.requested_interval_s or DEFAULT_INTERVAL_S, self.budget_interval_s)

    def get_close_conditions(self, channel_count: int, mode_count: int) -> tuple[CloseCondition, ...]:
        """Return the conditions for closing an interval, of which any one suffices."""
        if self.requested_interval_s:
            return (CloseCondition(1, 0.0),)
        return _compute_size_based_conditions(channel_count, mode_count, self.rows_bytes)


@functools.lru_cache(maxsize=64)
def _compute_size_based_conditions(
    channel_count: int, mode_count: int, rows_bytes: int
) -> tuple[CloseCondition, ...]:
    def compute_min_readings(compression_ratio: float) -> int:
        reading_bytes = (
            SCHEDULE.csv_time_bytes + SCHEDULE.csv_value_bytes * channel_count
        ) / compression_ratio
        full_bytes = estimate_report_bytes(
            channel_count, compute_max_rows(channel_count, rows_bytes), mode_count
        )
        empty_bytes = estimate_report_bytes(channel_count, 0, mode_count)
        surplus_bytes = reading_bytes - estimate_row_bytes(channel_count)
        with_row_per_reading = empty_bytes / surplus_bytes if surplus_bytes > 0 else math.inf
        return math.ceil(min(with_row_per_reading, full_bytes / reading_bytes))

    return (
        CloseCondition(compute_min_readings(SCHEDULE.compression_ratio), 0.0),
        CloseCondition(
            compute_min_readings(SCHEDULE.relaxed_compression_ratio), *SCHEDULE.relaxed_age_range_s
        ),
        CloseCondition(1, SCHEDULE.max_age_s),
    )


class ReportSchedule:
    """One stream's periodic ticks, at which its interval may close, and deadlines, at which it must."""

    __slots__ = ("_deadlines_s", "_event_deadline_s", "_phase_s", "due_s", "policy")

    def __init__(self, policy: ReportPolicy, *, start_s: float, phase_s: float = 0.0) -> None:
        self.policy = policy
        self._phase_s = phase_s
        delays_s = () if policy.requested_interval_s else SCHEDULE.initial_delays_s
        self._deadlines_s = [start_s + phase_s + delay_s for delay_s in delays_s]
        self._event_deadline_s = -math.inf
        self.due_s = start_s
        """The time of the next call to `evaluate_tick`."""
        self.skip_ticks(start_s + phase_s)

    def expedite_report(self, now_s: float) -> None:
        """Add a deadline shortly after `now_s`, for an event or a command, unless one is pending."""
        if self._event_deadline_s <= now_s:
            self._event_deadline_s = max(
                now_s + SCHEDULE.event_delay_s, self._event_deadline_s + SCHEDULE.min_event_report_gap_s
            )
            self._deadlines_s.append(self._event_deadline_s)
            self.due_s = min(self.due_s, self._event_deadline_s)

    def skip_ticks(self, until_s: float) -> None:
        """Set `due_s` to the first tick after `until_s`, or to an earlier deadline."""
        next_tick_s = compute_next_tick(until_s, self.policy.interval_s, self._phase_s)
        self.due_s = min([next_tick_s, *self._deadlines_s])

    def evaluate_tick(
        self, now_s: float, conditions: tuple[CloseCondition, ...], reading_count: int, start_s: float | None
    ) -> bool:
        """Advance `due_s`, and return whether to close an interval of `reading_count` since `start_s`."""
        is_deadline = any(time_s <= now_s for time_s in self._deadlines_s)
        self._deadlines_s = [time_s for time_s in self._deadlines_s if time_s > now_s]
        self.skip_ticks(now_s)
        age_s = 0.0 if start_s is None else self.due_s - start_s
        return is_deadline or any(condition.is_met(reading_count, age_s) for condition in conditions)
