"""Read queries for streams, intervals and events, and the records that they return."""

import hashlib
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple, Self

import msgspec
from sqlalchemy import ColumnElement, Connection, Select, func, or_, select, true

from collector.store import rollup
from collector.store.schema import events, gateways, intervals, streams
from collector.time_range import TimeRange
from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.modes.mode import Mode
from summaries.usage.statistics import Usage
from transport.protocol.report import Event, StreamReport, StreamState

IS_OPEN_EVENT = events.c.cleared_s.is_(None)

_STREAMS_PER_QUERY = 100
_ROWS_PER_FETCH = 200
_MAX_SAMPLED_STREAMS = 256
_MAX_EARLIER_MODES = 32
_INTERVALS_WITH_STREAMS = intervals.join(streams, intervals.c.stream_id == streams.c.id)

type EncodedInterval = tuple[float, int, float, float, bytes, bytes]
"""The midpoint, level, start, end, mode readings and summary."""


class StreamMetadata(msgspec.Struct, gc=False):
    """A stream's latest metadata. The field names are the MessagePack keys in `streams.profile`."""

    as_of_s: float = -math.inf
    channels: tuple[str, ...] = ()
    """Every feature channel reported so far, so that a sensor outage does not change `signature`."""
    group: str | None = None
    units: dict[str, str] = {}
    modes: tuple[Mode, ...] = ()
    state: StreamState = StreamState()
    earlier_modes: tuple[Mode, ...] = ()
    """Modes that the gateway no longer reports, as after `relearn`. The history still has their ids."""

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return msgspec.msgpack.decode(data, type=cls)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @property
    def signature(self) -> str:
        """A URL-safe hash of `group`, or of the sorted `channels` if no group is configured."""
        key = sorted(self.channels) if self.group is None else self.group
        return hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:12]

    @property
    def all_modes(self) -> tuple[Mode, ...]:
        return self.modes + self.earlier_modes

    def apply_report(self, report: StreamReport, as_of_s: float) -> None:
        """Update from `report`. If `as_of_s` is older than the stored time, only add new channels."""
        if report.readings and report.rows.channels != self.channels:
            self.channels = tuple(dict.fromkeys(self.channels + report.rows.channels))
        if as_of_s >= self.as_of_s:
            self.as_of_s, self.group, self.state = as_of_s, report.group, report.state
            self.units = self.units | report.units
            if report.modes:
                self._replace_modes(report.modes)

    def _replace_modes(self, modes: tuple[Mode, ...]) -> None:
        current_ids = {mode.id for mode in modes}
        earlier = [mode for mode in self.all_modes if mode.id not in current_ids]
        # At the limit, named modes are kept first, and then the most recent.
        earlier.sort(key=lambda mode: mode.name is None)
        self.modes, self.earlier_modes = modes, tuple(earlier[:_MAX_EARLIER_MODES])


@dataclass(frozen=True, slots=True)
class StoredStream:
    id: int
    gateway: str
    device: str | None
    group_id: str
    is_retired: bool
    """Whether it or its gateway is retired."""
    metadata: StreamMetadata
    retired_s: float | None = None


class StoredInterval(NamedTuple):
    midpoint_s: float
    level: int
    start_s: float
    end_s: float
    totals: ChannelTotals
    rows: MicroClusters
    mode_readings: dict[int, int]
    usage: Usage


class RangeTotals(NamedTuple):
    """The time bounds and counts of one stream's intervals in a time range."""

    start_s: float
    end_s: float
    reading_count: int
    report_count: int
    report_bytes: int


class Acknowledgement(msgspec.Struct, frozen=True, gc=False):
    time_s: float
    note: str | None = None
    author: str | None = None
    """As its author typed it. The collector has no user accounts."""


class StoredEvent(msgspec.Struct, gc=False):
    """An event and the stream that raised it."""

    stream_id: int
    gateway: str
    device: str | None
    is_muted: bool
    accepted_s: float | None
    event: Event
    is_stream_retired: bool = False
    acknowledgements: tuple[Acknowledgement, ...] = ()


def build_reported_filter(time_range: TimeRange) -> ColumnElement[bool]:
    """Return a condition on `streams` that excludes those with no interval as late as `time_range`."""
    if time_range.since_s is None:
        return true()
    # Only a bucket that has ended is rolled up, so no midpoint is later than the newest report.
    return streams.c.newest_s >= time_range.since_s


def read_streams(connection: Connection, *conditions: ColumnElement[bool]) -> list[StoredStream]:
    """Return the streams that match `conditions`, sorted by gateway and device."""
    query = (
        select(streams, gateways.c.retired_s.label("gateway_retired_s"))
        .join(gateways, gateways.c.name == streams.c.gateway)
        .where(*conditions)
    )
    matches = [
        StoredStream(
            row.id,
            row.gateway,
            row.device,
            row.group_id,
            row.retired_s is not None or row.gateway_retired_s is not None,
            StreamMetadata.from_bytes(row.profile),
            row.retired_s,
        )
        for row in connection.execute(query).all()
    ]
    return sorted(matches, key=lambda stream: (stream.gateway, stream.device or ""))


def read_range_totals(
    connection: Connection, stream_ids: Collection[int], time_range: TimeRange
) -> dict[int, RangeTotals]:
    """Return totals by stream id, omitting streams with no interval in `time_range`."""
    columns = intervals.c
    sums = [func.sum(column) for column in (columns.readings, columns.reports, columns.report_bytes)]
    query = (
        select(columns.stream_id, func.min(columns.start_s), func.max(columns.end_s), *sums)
        .select_from(_INTERVALS_WITH_STREAMS)
        .where(rollup.build_interval_filter(time_range))
        .group_by(columns.stream_id)
    )
    return {
        stream_id: RangeTotals(start_s, end_s, *map(int, counts))
        for ids in batched(stream_ids, _STREAMS_PER_QUERY, strict=False)
        for stream_id, start_s, end_s, *counts in connection.execute(query.where(streams.c.id.in_(ids))).all()
    }


def find_enclosing_range(
    connection: Connection, time_range: TimeRange, *conditions: ColumnElement[bool]
) -> tuple[float, float] | None:
    """Return the bounds of the finest intervals that overlap `time_range`, if it selects none of them.

    A range that is shorter than the stored resolution can lie between two intervals' midpoints.
    """
    columns = intervals.c
    # A sample bounds the cost in a large fleet. Streams that ended before the range cannot overlap it.
    sample = select(streams.c.id).where(build_reported_filter(time_range), *conditions).order_by(streams.c.id)
    is_sampled = streams.c.id.in_(connection.scalars(sample.limit(_MAX_SAMPLED_STREAMS)).all())
    candidates = (
        select(columns.id).select_from(_INTERVALS_WITH_STREAMS).where(columns.readings > 0, is_sampled)
    )
    if connection.execute(candidates.where(rollup.build_interval_filter(time_range)).limit(1)).first():
        return None
    overlapping = candidates.where(
        rollup.build_interval_filter(TimeRange(), max_level=0),
        true() if time_range.since_s is None else columns.end_s > time_range.since_s,
        true() if time_range.until_s is None else columns.start_s < time_range.until_s,
    )
    # The midpoint of a partly filled roll-up bucket can lie outside its readings.
    bounds = (
        func.min(columns.start_s),
        func.min(columns.at_s),
        func.max(columns.end_s),
        func.max(columns.at_s),
    )
    start_s, first_midpoint_s, end_s, last_midpoint_s = connection.execute(
        overlapping.with_only_columns(*bounds)
    ).one()
    return None if start_s is None else (min(start_s, first_midpoint_s), max(end_s, last_midpoint_s + 1))


def count_intervals(connection: Connection, stream_id: int, time_range: TimeRange, max_level: int) -> int:
    query = select(func.count()).select_from(_INTERVALS_WITH_STREAMS)
    return connection.execute(
        query.where(streams.c.id == stream_id, rollup.build_interval_filter(time_range, max_level))
    ).scalar_one()


def read_intervals(
    connection: Connection, stream_ids: Collection[int], time_range: TimeRange, max_level: int
) -> Iterator[tuple[int, list[StoredInterval]]]:
    """Yield each stream's id and non-empty intervals in time order, decoding one stream at a time."""
    for stream_id, rows in read_encoded_intervals(connection, stream_ids, time_range, max_level):
        yield stream_id, [_decode_interval(*row) for row in rows]


def read_encoded_intervals(
    connection: Connection, stream_ids: Collection[int], time_range: TimeRange, max_level: int
) -> Iterator[tuple[int, list[EncodedInterval]]]:
    query = _select_intervals(time_range, max_level)
    for ids in batched(stream_ids, _STREAMS_PER_QUERY, strict=False):
        encoded: dict[int, list[EncodedInterval]] = {key: [] for key in ids}
        for row in connection.execute(query.where(streams.c.id.in_(ids))).all():
            encoded[row[0]].append(row[1:])
        for stream_id, rows in encoded.items():
            if rows:
                yield stream_id, sorted(rows)


def iterate_finest_intervals(
    connection: Connection, stream_id: int, time_range: TimeRange
) -> Iterator[StoredInterval]:
    """Yield a stream's non-empty intervals in time order, at the finest resolution, in bounded memory."""
    query = _select_intervals(time_range, max_level=0).where(streams.c.id == stream_id)
    query = query.order_by(*intervals.c["at_s", "level", "start_s"]).execution_options(
        yield_per=_ROWS_PER_FETCH
    )
    for row in connection.execute(query):
        yield _decode_interval(*row[1:])


def read_events(
    connection: Connection, time_range: TimeRange, *conditions: ColumnElement[bool], limit: int | None
) -> list[StoredEvent]:
    """Return the events that were open at any time in `time_range`: open ones first, then the newest."""
    return list(iterate_events(connection, time_range, *conditions, limit=limit))


def iterate_events(
    connection: Connection, time_range: TimeRange, *conditions: ColumnElement[bool], limit: int | None = None
) -> Iterator[StoredEvent]:
    """Yield the events of `read_events`, in bounded memory."""
    overlaps: ColumnElement[bool] = true()
    if time_range.since_s is not None:
        overlaps = or_(IS_OPEN_EVENT, events.c.cleared_s >= time_range.since_s)
    if time_range.until_s is not None:
        overlaps &= events.c.raised_s < time_range.until_s
    query = (
        select(events.c.stream_id, *streams.c["gateway", "device"], *events.c["muted", "accepted_s", "event"])
        .add_columns(streams.c.retired_s, events.c.acknowledgements)
        .join(streams, streams.c.id == events.c.stream_id)
        .where(overlaps, *conditions)
        .order_by(events.c.cleared_s.is_not(None), events.c.raised_s.desc(), events.c.stream_id, events.c.id)
        .limit(limit)
        .execution_options(yield_per=_ROWS_PER_FETCH)
    )
    yield from (
        StoredEvent(
            stream_id,
            gateway,
            device,
            is_muted,
            accepted_s,
            msgspec.msgpack.decode(event, type=Event),
            retired_s is not None,
            msgspec.convert(notes, tuple[Acknowledgement, ...]) if notes else (),
        )
        for stream_id, gateway, device, is_muted, accepted_s, event, retired_s, notes in connection.execute(
            query
        )
    )


def _select_intervals(time_range: TimeRange, max_level: int) -> Select[*tuple[Any, ...]]:
    columns = intervals.c
    return (
        select(*columns["stream_id", "at_s", "level", "start_s", "end_s", "mode_readings", "summary"])
        .select_from(_INTERVALS_WITH_STREAMS)
        .where(rollup.build_interval_filter(time_range, max_level), columns.readings > 0)
    )


def _decode_interval(
    midpoint_s: float, level: int, start_s: float, end_s: float, mode_readings: bytes, summary: bytes
) -> StoredInterval:
    totals, rows, usage = rollup.decode_interval_summary(summary, mode_readings, end_s - start_s)
    rows.newest[:] = end_s
    return StoredInterval(
        midpoint_s, level, start_s, end_s, totals, rows, rollup.decode_mode_readings(mode_readings), usage
    )
