"""Divides late readings into intervals by their own timestamps.

The report schedule follows a stream's clock, which never goes back, so it would put a whole backlog in one
interval. A late reading is *delayed* if it is still the stream's newest, and otherwise *out of order*. The
two kinds are summarized apart, so that a backlog can arrive interleaved with live readings.
"""

import math

import msgspec
import numpy as np

from agent.streams.parameters import SCHEDULE
from agent.streams.report_schedule import CloseCondition
from summaries.core.microclusters import Bools, Floats


class _TimeRange(msgspec.Struct, gc=False):
    start_s: float = math.inf
    end_s: float = -math.inf
    reading_count: int = 0


def find_out_of_order(times_s: Floats, newest_times_s: Floats) -> Bools:
    """Return a mask of `times_s` that are well before their running maximum, `newest_times_s`."""
    return times_s < newest_times_s - SCHEDULE.max_lateness_s


class BacklogSplitter:
    """Tracks the time range of each kind of late reading in a stream's open interval."""

    __slots__ = ("_ranges",)

    def __init__(self) -> None:
        self._ranges: dict[bool, _TimeRange] = {}

    def reset_ranges(self) -> None:
        """Call it when the interval closes."""
        self._ranges = {}

    def count_fitting_readings(
        self,
        times_s: Floats,
        newest_times_s: Floats,
        now_s: float,
        interval_s: float,
        conditions: tuple[CloseCondition, ...],
    ) -> int:
        """Add the leading readings that fit in the open interval, and return their number.

        Args:
            times_s: The readings' timestamps, in arrival order.
            newest_times_s: The stream's newest timestamp up to each reading.
            now_s: The stream's clock.
            interval_s: The interval is never closed while it is shorter.
            conditions: It is closed once one of these is met.
        """
        if (
            not self._ranges
            and times_s.min() >= max(now_s, newest_times_s.item(-1)) - SCHEDULE.max_lateness_s
        ):
            return len(times_s)
        is_out_of_order = find_out_of_order(times_s, newest_times_s)
        is_delayed = ~is_out_of_order & (times_s < now_s - SCHEDULE.max_lateness_s)
        # Live readings share an interval with the delayed ones before them, so they count toward its range.
        is_tracked = is_out_of_order | np.logical_or.accumulate(is_delayed) | (False in self._ranges)
        for row in np.flatnonzero(is_tracked):
            kind, time_s = is_out_of_order.item(row), times_s.item(row)
            known = self._ranges.get(kind) or self._ranges.setdefault(kind, _TimeRange())
            start_s, end_s = min(known.start_s, time_s), max(known.end_s, time_s)
            if end_s - start_s >= interval_s and any(
                each.is_met(known.reading_count, end_s - start_s) for each in conditions
            ):
                return int(row)
            known.start_s, known.end_s, known.reading_count = start_s, end_s, known.reading_count + 1
        return len(times_s)
