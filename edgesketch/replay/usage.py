"""Measures the usage of a replayed stream, in total and for each calendar day."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta, tzinfo

import numpy as np

from agent.usage.meter import UsageMeter
from summaries.core.microclusters import Floats, Ints
from summaries.modes.mode import Mode
from summaries.usage.statistics import Usage
from transport.protocol.usage_summary import DailyUsage


class DailyUsageMeter:
    """Sums usage by day in `zone`, or in local time if it is None, over `reading_count` readings."""

    def __init__(self, reading_count: int, zone: tzinfo | None) -> None:
        self._meter = UsageMeter()
        self._remaining_count = reading_count
        self._zone = zone
        self._parts: defaultdict[date, list[Usage]] = defaultdict(list)

    def add_block(self, times_s: Floats, modes: Ints, counters: Mapping[str, Floats]) -> None:
        self._remaining_count -= len(modes)
        records = self._meter.measure_batch(times_s, modes, counters, is_last=self._remaining_count <= 0)
        # A step counts for the day of its midpoint, so the step that ends at midnight is the earlier day's.
        midpoints_s = np.maximum.accumulate(records.times_s - records.durations_s / 2)
        days, ends = [], [0]
        while ends[-1] < len(records):
            days.append(datetime.fromtimestamp(midpoints_s[ends[-1]], self._zone).date())
            midnight = datetime.combine(days[-1] + timedelta(days=1), time(), self._zone)
            ends.append(max(ends[-1] + 1, int(midpoints_s.searchsorted(midnight.timestamp()))))
        for day, usage in zip(days, records.summarize_intervals(ends[1:]), strict=True):
            self._parts[day].append(usage)

    def sum_usage(self) -> Usage:
        return Usage.from_parts(*parts for parts in self._parts.values())

    def summarize_days(self) -> list[DailyUsage]:
        return [DailyUsage.from_usage(day, Usage.from_parts(parts)) for day, parts in self._parts.items()]


def apply_time_shares(modes: Sequence[Mode], usage: Usage) -> tuple[Mode, ...]:
    """Return `modes` with their shares of the time in any mode, largest first."""
    durations_s = {mode.id: usage.durations_s.get(mode.id, 0.0) for mode in modes}
    if not (total_s := sum(durations_s.values())):
        return tuple(modes)
    weighted = (replace(mode, share=durations_s[mode.id] / total_s) for mode in modes)
    return tuple(sorted(weighted, key=lambda mode: -mode.share))
