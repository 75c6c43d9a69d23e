"""Roll-ups in a pyramidal time frame: storage grows with the logarithm of age, and totals stay exact.

Level 0 holds one interval per stream report. When a bucket of the next level has ended, its intervals
are summed into it and marked `rolled`, and likewise at each higher level. The intervals that are not
`rolled` therefore contain each reading exactly once. Rolled intervals are retained for their level's
`retention_s`, so that recent time ranges have fine boundaries.

Age is measured from a stream's newest report, so an old log keeps the same resolution as live data.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import batched, pairwise
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, and_, bindparam, false, or_, select, true

from collector.store.database import fetch_dicts
from collector.store.schema import intervals, streams
from collector.time_range import TimeRange
from summaries.core.compression import compress_rows
from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.units import DAY_S, HOUR_S
from summaries.usage.statistics import Usage
from transport.protocol.report_codec import decode_summary, encode_summary
from transport.protocol.row_codec import estimate_row_bytes
from transport.protocol.summary_batch import decode_summaries
from transport.protocol.usage_codec import unpack_usage


class Level(NamedTuple):
    width_s: float
    """Bucket width: an integer multiple of the previous level's, so that buckets nest."""
    retention_s: float


LEVELS = (
    Level(0, DAY_S),
    Level(HOUR_S, 8 * DAY_S),
    Level(6 * HOUR_S, 32 * DAY_S),
    Level(DAY_S, 400 * DAY_S),
    Level(4 * DAY_S, 1600 * DAY_S),
    Level(16 * DAY_S, 6400 * DAY_S),
    Level(64 * DAY_S, math.inf),
)
MAX_LEVEL = len(LEVELS) - 1
# One hour at the default report interval. A trigger by count, not by time, spreads the load over the hour.
REPORTS_PER_ROLLUP = 12
# Slightly more than the rows of a full report. Three buckets with their totals then fit one SQLite page.
_BUCKET_ROWS_BYTES = 2000
_MIN_BUCKET_ROWS = 16
_STREAMS_PER_QUERY = 200
_INTERVALS_PER_QUERY = 5000

type _IntervalRow = dict[str, Any]
type _BucketKey = tuple[int, float]
"""A stream id and a bucket's midpoint."""

_SUMMED_COLUMNS = ("readings", "reports", "report_bytes")
_MODE_READINGS_DECODER = msgspec.msgpack.Decoder(dict[int, int])


def decode_mode_readings(encoded: bytes) -> dict[int, int]:
    return _MODE_READINGS_DECODER.decode(encoded)


def decode_interval_summary(
    summary: bytes, mode_readings: bytes, span_s: float
) -> tuple[ChannelTotals, MicroClusters, Usage]:
    """Decode an interval's `summary`. If it has no usage, the other arguments give an estimate."""
    totals, rows, usage = decode_summary(summary)
    return totals, rows, usage or _estimate_usage(mode_readings, span_s)


def _estimate_usage(mode_readings: bytes, span_s: float) -> Usage:
    """Return the usage of an interval whose summary has none, as from a gateway of release 0.1."""
    return Usage.from_reading_counts(decode_mode_readings(mode_readings), span_s)


def build_interval_filter(time_range: TimeRange, max_level: int = MAX_LEVEL) -> ColumnElement[bool]:
    """Return a condition on `intervals` joined to `streams` that selects each reading in `time_range` once.

    It selects the coarsest intervals that fit, up to `max_level`. An interval whose children were pruned
    is selected if its midpoint is in the range, so adjacent ranges partition the readings.

    Each alternative is one range of the index, so the database visits few intervals that it does not select.
    """

    def shrink_range(level: int) -> TimeRange | None:
        """Return the part of `time_range` that whole buckets of `level` cover, or None above `max_level`."""
        return time_range.shrink_to_buckets(LEVELS[level].width_s) if level <= max_level else None

    def list_alternatives(level: int) -> Iterator[ColumnElement[bool]]:
        is_usable: ColumnElement[bool] = true()
        if level:
            child_lifetime_s = LEVELS[level].width_s / 2 + LEVELS[level - 1].retention_s
            is_usable = intervals.c.at_s + child_lifetime_s <= streams.c.pruned_s
            if enclosed := shrink_range(level):
                is_usable |= _is_midpoint_in(enclosed)
        parts = [(False, time_range)]
        # A rolled interval is selected only outside the buckets that replace it.
        if (replaced := shrink_range(level + 1)) is None:
            parts.append((True, time_range))
        else:
            parts += [(True, part) for part in time_range.subtract_range(replaced)]
        for is_rolled, part in parts:
            yield and_(
                intervals.c.stream_id == streams.c.id,
                intervals.c.level == level,
                intervals.c.rolled == is_rolled,
                _is_midpoint_in(part),
                is_usable,
            )

    return or_(*[*list_alternatives(level) for level in range(len(LEVELS))])


def select_level(duration_s: float, min_bucket_count: int) -> int:
    """Return the coarsest level that divides `duration_s` into at least `min_bucket_count` buckets."""
    return max(level for level, (width_s, _) in enumerate(LEVELS) if width_s * min_bucket_count <= duration_s)


def roll_up_streams(connection: Connection, newest_s: Mapping[int, float]) -> None:
    """Sum the buckets that ended by `newest_s[stream_id]`, and delete expired intervals.

    The caller must hold the locks of these streams' gateways, and save `newest_s` as `streams.pruned_s`.
    """
    for batch in batched(newest_s.items(), _STREAMS_PER_QUERY, strict=False):
        for level in range(MAX_LEVEL):
            _roll_up_level(connection, level, dict(batch))
        _delete_expired_intervals(connection, dict(batch))


def merge_streams(connection: Connection, stream_id: int, other_id: int, pruned_s: float) -> None:
    """Move the intervals of `other_id` to `stream_id`. `pruned_s` is the later of their own."""
    # Rolled up to the same time, two buckets of one period are both in their parents, or neither is.
    roll_up_streams(connection, dict.fromkeys((stream_id, other_id), pruned_s))
    for level in range(1, MAX_LEVEL + 1):
        others = dict(
            connection.execute(
                select(intervals.c.at_s, intervals.c.id).filter_by(stream_id=other_id, level=level)
            ).all()
        )
        for bucket in (
            _load_buckets(connection, level, {(stream_id, at_s) for at_s in others}) if others else ()
        ):
            [other] = _load_intervals(connection, [others[bucket["at_s"]]])
            connection.execute(intervals.update().filter_by(id=bucket["id"]), _sum_intervals([bucket, other]))
            connection.execute(intervals.delete().filter_by(id=other["id"]))
    connection.execute(intervals.update().filter_by(stream_id=other_id).values(stream_id=stream_id))


def _roll_up_level(connection: Connection, level: int, newest_s: Mapping[int, float]) -> None:
    width_s = LEVELS[level + 1].width_s
    unrolled = select(intervals.c.id, intervals.c.stream_id, intervals.c.at_s).where(
        intervals.c.stream_id.in_(newest_s), intervals.c.level == level, intervals.c.rolled == false()
    )
    due_ids = [
        row_id
        for row_id, stream_id, at_s in connection.execute(unrolled).all()
        if _compute_midpoint(at_s, width_s) + width_s / 2 <= newest_s[stream_id]
    ]
    for ids in batched(due_ids, _INTERVALS_PER_QUERY, strict=False):
        children: defaultdict[_BucketKey, list[_IntervalRow]] = defaultdict(list)
        for child in _load_intervals(connection, ids):
            children[child["stream_id"], _compute_midpoint(child["at_s"], width_s)].append(child)
        _add_to_buckets(connection, level + 1, children)
        connection.execute(intervals.update().where(intervals.c.id.in_(ids)).values(rolled=True))


def _add_to_buckets(
    connection: Connection, level: int, children: Mapping[_BucketKey, list[_IntervalRow]]
) -> None:
    """Add `children` to their buckets at `level`, and to the ancestors of buckets that are already rolled."""
    additions = {key: _sum_intervals(rows) for key, rows in children.items()}
    late: defaultdict[_BucketKey, list[_IntervalRow]] = defaultdict(list)
    for bucket in _load_buckets(connection, level, additions):
        addition = additions.pop((bucket["stream_id"], bucket["at_s"]))
        update = intervals.update().where(intervals.c.id == bucket["id"])
        connection.execute(update, _sum_intervals([bucket, addition]))
        if bucket["rolled"]:
            parent_s = _compute_midpoint(bucket["at_s"], LEVELS[level + 1].width_s)
            late[bucket["stream_id"], parent_s].append(addition)
    new_buckets = [
        addition | {"stream_id": stream_id, "level": level, "at_s": at_s, "rolled": False}
        for (stream_id, at_s), addition in additions.items()
    ]
    if new_buckets:
        connection.execute(intervals.insert(), new_buckets)
    if late:
        _add_to_buckets(connection, level + 1, late)


def _load_buckets(connection: Connection, level: int, keys: Collection[_BucketKey]) -> list[_IntervalRow]:
    times_s = [at_s for _, at_s in keys]
    candidates = select(intervals.c.id, intervals.c.stream_id, intervals.c.at_s).where(
        intervals.c.stream_id.in_({stream_id for stream_id, _ in keys}),
        intervals.c.level == level,
        intervals.c.rolled.in_([False, True]),  # Lets the query use the index's next column, `at_s`.
        intervals.c.at_s.between(min(times_s), max(times_s)),
    )
    ids = [row_id for row_id, stream_id, at_s in connection.execute(candidates) if (stream_id, at_s) in keys]
    return _load_intervals(connection, ids) if ids else []


def _load_intervals(connection: Connection, ids: Sequence[int]) -> list[_IntervalRow]:
    return fetch_dicts(connection, select(intervals).where(intervals.c.id.in_(ids)))


def _sum_intervals(rows: Sequence[_IntervalRow]) -> _IntervalRow:
    mode_readings: defaultdict[int, int] = defaultdict(int)
    for row in rows:
        for mode_id, reading_count in decode_mode_readings(row["mode_readings"]).items():
            mode_readings[mode_id] += reading_count
    return {
        **{column: sum(row[column] for row in rows) for column in _SUMMED_COLUMNS},
        "start_s": min(row["start_s"] for row in rows),
        "end_s": max(row["end_s"] for row in rows),
        "mode_readings": msgspec.msgpack.encode(mode_readings),
        "summary": _sum_summaries(rows),
    }


def _sum_summaries(children: Sequence[_IntervalRow]) -> bytes:
    if len(children) == 1:
        return bytes(children[0]["summary"])
    batch = decode_summaries([row["summary"] for row in children])
    usages = [
        unpack_usage(usage) if usage else _estimate_usage(row["mode_readings"], row["end_s"] - row["start_s"])
        for usage, row in zip(batch.usages, children, strict=True)
    ]
    rows, (totals,) = batch.rows, batch.sum_totals([len(children)])
    max_rows = max(_MIN_BUCKET_ROWS, _BUCKET_ROWS_BYTES // estimate_row_bytes(len(rows.channels)))
    return encode_summary(totals, compress_rows(rows, max_rows), Usage.from_parts(usages))


def _delete_expired_intervals(connection: Connection, newest_s: Mapping[int, float]) -> None:
    delete = intervals.delete().where(
        intervals.c.stream_id == bindparam("stream"),
        intervals.c.level == bindparam("of_level"),
        intervals.c.rolled == true(),
        intervals.c.at_s < bindparam("before_s"),
    )
    cutoffs = [
        {"stream": stream_id, "of_level": level, "before_s": (time_s - retention_s) // width_s * width_s}
        for stream_id, time_s in newest_s.items()
        for level, ((_, retention_s), (width_s, _)) in enumerate(pairwise(LEVELS))
    ]
    connection.execute(delete, cutoffs)


def _compute_midpoint(time_s: float, width_s: float) -> float:
    """Return the midpoint of the bucket of `width_s` that contains `time_s`."""
    return (time_s // width_s + 0.5) * width_s


def _is_midpoint_in(time_range: TimeRange) -> ColumnElement[bool]:
    return and_(
        true() if time_range.since_s is None else intervals.c.at_s >= time_range.since_s,
        true() if time_range.until_s is None else intervals.c.at_s < time_range.until_s,
    )
