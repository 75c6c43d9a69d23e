"""A stream's usage in a time range: hours, starts and running totals, by mode and by UTC day."""

from collections import defaultdict
from collections.abc import Iterator

from sqlalchemy import Connection

from collector.store import queries, rollup
from collector.store.queries import StoredInterval
from collector.time_range import TimeRange
from summaries.units import DAY_S
from summaries.usage.statistics import Usage
from transport.limits import MIN_TIMESTAMP_S
from transport.protocol.messages import to_datetime
from transport.protocol.usage_summary import DailyUsage, UsageSummary

# An interval is not split for a shorter part: half of the default report interval.
_MIN_PART_S = 150.0
# A longer interval, which a full outbox has merged, has no daily detail.
_MAX_SPLIT_DAYS = 6

type _Days = tuple[int, int]
"""The first day, counted from 1970, and the number of days."""


def read_stream_usage(
    connection: Connection, stream_id: int, time_range: TimeRange
) -> tuple[UsageSummary, list[DailyUsage]]:
    """Return the usage in `time_range`, and that of each day."""
    level = rollup.select_level(DAY_S, min_bucket_count=1)
    intervals = [*batch for _, batch in queries.read_intervals(connection, [stream_id], time_range, level)]
    parts: defaultdict[_Days, list[Usage]] = defaultdict(list)
    for days, usage in (*_split_by_day(interval) for interval in intervals):
        parts[days].append(usage)
    return UsageSummary.from_usage(Usage.from_parts(interval.usage for interval in intervals)), [
        DailyUsage.from_usage(to_datetime(day * DAY_S).date(), Usage.from_parts(parts[day, count]), count)
        for day, count in sorted(parts)
    ]


def _split_by_day(interval: StoredInterval) -> Iterator[tuple[_Days, Usage]]:
    """Divide the usage of `interval` in proportion to time, unless it is a roll-up of several days."""
    usage, end_s, width_s = interval.usage, interval.end_s, rollup.LEVELS[interval.level].width_s
    # The usage includes the step before the first reading.
    start_s = max(min(interval.start_s, end_s - usage.duration_s + usage.estimated_s), MIN_TIMESTAMP_S)
    first_day, last_day = int((start_s + _MIN_PART_S) // DAY_S), int((end_s - _MIN_PART_S) // DAY_S)
    if width_s > DAY_S:
        yield (int((interval.midpoint_s - width_s / 2) // DAY_S), int(width_s // DAY_S)), usage
    elif last_day <= first_day:
        yield (int((start_s + end_s) / 2 // DAY_S), 1), usage
    elif last_day - first_day >= _MAX_SPLIT_DAYS:
        yield (first_day, last_day - first_day + 1), usage
    else:
        days = range(first_day, last_day + 1)
        fractions = [(day * DAY_S - start_s) / (end_s - start_s) for day in days[1:]]
        yield from zip(((day, 1) for day in days), usage.split_at(fractions), strict=True)
