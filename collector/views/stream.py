"""The stream view: one stream's downsampled history, its events, and the quantiles of its peers."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby

import msgspec
import numpy as np
from sqlalchemy import Connection, select

from collector.analysis.fleet_analysis import ChannelStatistics, FleetAnalysis, StreamSummary
from collector.analysis.time_buckets import BucketMeans
from collector.store import queries, rollup
from collector.store.queries import StoredInterval, StoredStream
from collector.store.schema import events
from collector.time_range import TimeRange
from collector.views.status import EventSummary, read_open_events, read_range_events
from collector.views.usage import read_stream_usage
from summaries.core.microclusters import Floats, Ints
from summaries.core.totals import ChannelTotals
from summaries.modes.mode import Mode
from summaries.usage.statistics import sum_by_key
from transport.protocol.report import Capture, Event, StreamState
from transport.protocol.usage_summary import DailyUsage, StreamMode, Transition, UsageSummary

_TARGET_PERIOD_COUNT = 200
_MAX_REPORT_INTERVALS = 2000
_MAX_STREAM_EVENTS = 100
_MAX_CAPTURES = 8
_PEER_QUANTILES = (0.1, 0.5, 0.9)


class Period(msgspec.Struct):
    start_s: float
    end_s: float
    channels: ChannelStatistics
    mode_readings: dict[int, int]
    """Reading counts by the gateway's mode id. The key -1 is for unassigned readings."""
    mode_durations_s: dict[int, float]
    """Seconds by the same ids."""


class PeerPeriod(msgspec.Struct):
    """A channel's mean in one time bucket, and the 10th, 50th and 90th percentiles of its peers' means."""

    start_s: float
    mean: float
    peers_low: float
    peers_median: float
    peers_high: float


class StreamDetail(msgspec.Struct):
    id: int
    gateway: str
    device: str | None
    group_id: str
    as_of_s: float
    state: StreamState
    modes: tuple[StreamMode, ...]
    """The gateway's modes, under the gateway's ids."""
    earlier_modes: tuple[Mode, ...]
    """Modes that the gateway no longer reports, but that `history` can refer to."""
    units: dict[str, str]
    in_group: StreamSummary | None
    """None if the stream has no readings in the time range."""
    peers: dict[str, list[PeerPeriod]]
    history: list[Period]
    events: list[EventSummary]
    usage: UsageSummary
    transitions: list[Transition]
    days: list[DailyUsage]
    retired_s: float | None
    captures: dict[str, Capture]
    """The raw readings around the start of the first few of `events`, by event id."""


def build_stream_view(connection: Connection, analysis: FleetAnalysis, stream: StoredStream) -> StreamDetail:
    """Return the history, events and peer quantiles of `stream` in the time range of `analysis`."""
    summary, peers = None, {}
    if member := analysis.members.get(stream.id):
        summary = member.stream
        peers = compute_peer_quantiles(member.bucket_means, stream.id, member.bucket_means.channels)
    is_own_event = events.c.stream_id == stream.id
    open_events = read_open_events(connection, analysis, is_own_event)
    range_events = read_range_events(
        connection, analysis, open_events, is_own_event, limit=_MAX_STREAM_EVENTS
    )
    usage, days = read_stream_usage(connection, stream.id, analysis.time_range)
    return StreamDetail(
        stream.id,
        stream.gateway,
        stream.device,
        stream.group_id,
        stream.metadata.as_of_s,
        stream.metadata.state,
        usage.annotate_modes(stream.metadata.modes),
        stream.metadata.earlier_modes,
        stream.metadata.units,
        summary,
        peers,
        _read_history(connection, stream.id, analysis.time_range),
        range_events,
        usage,
        usage.transitions,
        days,
        stream.retired_s,
        _read_captures(
            connection, stream.id, [event.id for event in range_events if event.kind == "novelty"]
        ),
    )


def _read_captures(connection: Connection, stream_id: int, event_ids: Sequence[str]) -> dict[str, Capture]:
    query = select(events.c.event).where(
        events.c.stream_id == stream_id, events.c.id.in_(event_ids[:_MAX_CAPTURES])
    )
    stored = (msgspec.msgpack.decode(data, type=Event) for data in connection.scalars(query))
    return {event.id: event.capture for event in stored if event.capture}


def compute_peer_quantiles(
    buckets: BucketMeans, stream_id: int, channels: Collection[str]
) -> dict[str, list[PeerPeriod]]:
    """Return a series for each of `channels`, over the buckets where the stream and a peer have values."""
    is_stream = buckets.stream_ids == stream_id
    columns = [column for column, name in enumerate(buckets.channels) if name in channels]
    means = buckets.means[:, :, columns]
    # Replace the stream's own means with NaN, which sorts last.
    peer_means = np.sort(np.where(is_stream[:, None, None], np.nan, means), axis=0)
    peer_counts = (~np.isnan(peer_means)).sum(axis=0)
    last_ranks: Ints = np.maximum(peer_counts - 1, 0)
    exact_ranks: Floats = np.multiply.outer(_PEER_QUANTILES, last_ranks)
    ranks: Ints = exact_ranks.round().astype(np.int64)
    stream_means, quantiles = means[is_stream][0], np.take_along_axis(peer_means, ranks, axis=0)
    series: dict[str, list[PeerPeriod]] = {}
    for column, bucket in np.argwhere((~np.isnan(stream_means) & (peer_counts > 0)).T).tolist():
        start_s, mean = float(buckets.starts_s[bucket]), float(stream_means[bucket, column])
        period = PeerPeriod(start_s, mean, *quantiles[:, bucket, column].tolist())
        series.setdefault(buckets.channels[columns[column]], []).append(period)
    return series


def _read_history(connection: Connection, stream_id: int, time_range: TimeRange) -> list[Period]:
    totals = queries.read_range_totals(connection, [stream_id], time_range).get(stream_id)
    if totals is None:
        return []
    duration_s = max(totals.end_s - totals.start_s, 1.0)
    level = rollup.select_level(duration_s, _TARGET_PERIOD_COUNT)
    if (
        not level
        and queries.count_intervals(connection, stream_id, time_range, level) > _MAX_REPORT_INTERVALS
    ):
        level = 1
    intervals = [*batch for _, batch in queries.read_intervals(connection, [stream_id], time_range, level)]
    # All periods have one width, because a change of resolution would resemble a change in the data.
    bucket_s = max((rollup.LEVELS[interval.level].width_s for interval in intervals), default=0) or 1
    width_s = math.ceil(duration_s / _TARGET_PERIOD_COUNT / bucket_s) * bucket_s
    periods = groupby(intervals, lambda interval: interval.midpoint_s // width_s)
    return [_merge_intervals(list(period)) for _, period in periods]


def _merge_intervals(intervals: Sequence[StoredInterval]) -> Period:
    return Period(
        min(interval.start_s for interval in intervals),
        max(interval.end_s for interval in intervals),
        ChannelTotals.from_parts([interval.totals for interval in intervals]).to_statistics(),
        dict(sum((Counter(interval.mode_readings) for interval in intervals), Counter())),
        sum_by_key(*interval.usage.durations_s.items() for interval in intervals),
    )
