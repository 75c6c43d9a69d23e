"""Prometheus metrics of each stream: channel values, and lifetime time, starts and totals by mode."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from sqlalchemy import Connection, func, select

from collector.parameters import GATEWAY_HEALTH, STREAM_METRICS
from collector.store import queries, rollup
from collector.store.queries import StoredStream
from collector.store.schema import gateways, intervals, streams
from collector.time_range import TimeRange
from collector.web.formatting import format_mode_title
from summaries.usage.statistics import Usage

_PREFIX = "edgesketch_"
_STREAM_LABELS = ("gateway", "device")
_CHANNEL_LABELS = ("channel", "unit")
_CHANNEL_STATISTICS = ("mean", "min", "max")
_GAUGES = frozendict(
    {
        f"channel_{name}": (f"The {name} of the stream's latest report.", _CHANNEL_LABELS)
        for name in _CHANNEL_STATISTICS
    },
    stream_last_reading_timestamp_seconds=("The time of the newest stored reading.", ()),
    mode_info=("Always 1. It gives a mode id its name, or else its description.", ("mode", "name")),
    mode_active=("1 for the current mode, and 0 for the others.", ("mode",)),
)
_COUNTERS = frozendict(
    stream_observed_seconds=("The time that the readings cover, in any mode or none.", ()),
    mode_seconds=("The time in the mode.", ("mode",)),
    mode_starts=("The transitions into the mode.", ("mode",)),
    counter_increase=("The increase of a running total, such as kWh.", ("counter", "unit")),
)


@dataclass(frozen=True, slots=True)
class _StreamTotals:
    reading_count: int
    usage: Usage
    channels: dict[str, dict[str, float]]
    """The statistics of the latest interval."""
    end_s: float
    expiry_s: float
    """When the next report is overdue, so that `channels` is no longer current."""


class StreamMetrics:
    """Builds the metrics of the first `max_streams` streams in service. Decodes only those that changed."""

    def __init__(self, max_streams: int = STREAM_METRICS.default_max_streams) -> None:
        self._max_streams = max_streams
        self._totals: dict[int, _StreamTotals] = {}
        self._lock = threading.Lock()

    def collect_metrics(self, connection: Connection, now_s: float) -> list[Metric]:
        in_service = (
            select(streams.c.id)
            .join(gateways, gateways.c.name == streams.c.gateway)
            .where(gateways.c.retired_s.is_(None), streams.c.retired_s.is_(None))
        )
        # By id, so that a new stream never displaces one that a dashboard already shows.
        is_exported = streams.c.id.in_(in_service.order_by(streams.c.id).limit(self._max_streams))
        exported = queries.read_streams(connection, is_exported)
        with self._lock:
            totals = self._totals = self._read_totals(connection, [stream.id for stream in exported])
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
            name: family_type(_PREFIX + name, help_text, labels=(*_STREAM_LABELS, *labels))
            for family_type, definitions in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS))
            for name, (help_text, labels) in definitions.items()
        }
        for stream in exported:
            if stream.id in totals and not stream.is_retired:
                for name, labels, value in _iterate_samples(stream, totals[stream.id], now_s):
                    families[name].add_metric([stream.gateway, stream.device or "", *labels], value)
        stream_count = connection.execute(
            select(func.count()).select_from(in_service.subquery())
        ).scalar_one()
        help_text = "Streams without channel and mode metrics, because of --metrics-streams."
        omitted = GaugeMetricFamily(f"{_PREFIX}streams_omitted", help_text, stream_count - len(exported))
        return [*families.values(), omitted]

    def _read_totals(self, connection: Connection, stream_ids: Sequence[int]) -> dict[int, _StreamTotals]:
        stored = queries.read_range_totals(connection, stream_ids, TimeRange())
        totals = {key: self._totals[key] for key in stored if key in self._totals}
        changed_ids = [
            key
            for key in stored
            if key not in totals or totals[key].reading_count != stored[key].reading_count
        ]
        for key, history in queries.read_intervals(connection, changed_ids, TimeRange(), rollup.MAX_LEVEL):
            usage = Usage.from_parts(interval.usage for interval in history)
            if key in totals:
                usage = _prevent_decrease(usage, totals[key].usage)
            totals[key] = _read_latest_interval(connection, key, stored[key].reading_count, usage)
        return totals


def _read_latest_interval(
    connection: Connection, stream_id: int, reading_count: int, usage: Usage
) -> _StreamTotals:
    columns = intervals.c
    query = (
        select(*columns["start_s", "end_s", "summary", "mode_readings"])
        .where(columns.stream_id == stream_id, columns.readings > 0)
        .order_by(columns.level, columns.at_s.desc())
    )
    start_s, end_s, summary, mode_readings = connection.execute(query.limit(1)).one()
    totals, _, latest_usage = rollup.decode_interval_summary(summary, mode_readings, end_s - start_s)
    interval_s = max(end_s - start_s, latest_usage.duration_s)
    timeout_s = GATEWAY_HEALTH.missed_report_count * interval_s + GATEWAY_HEALTH.overdue_margin_s
    channels = dict(islice(totals.to_statistics().items(), STREAM_METRICS.max_channels))
    return _StreamTotals(reading_count, usage, channels, end_s, end_s + timeout_s)


def _prevent_decrease(usage: Usage, previous: Usage) -> Usage:
    """Return the maxima of both. A roll-up rounds its sums, and Prometheus reads any decrease as a reset."""

    def merge_maxima[K, V: (int, float)](values: dict[K, V], earlier: dict[K, V]) -> dict[K, V]:
        return earlier | {key: max(value, earlier.get(key, value)) for key, value in values.items()}

    return Usage(
        merge_maxima(usage.durations_s, previous.durations_s),
        merge_maxima(usage.transitions, previous.transitions),
        counters=merge_maxima(usage.counters, previous.counters),
    )


def _iterate_samples(
    stream: StoredStream, totals: _StreamTotals, now_s: float
) -> Iterator[tuple[str, Sequence[str], float]]:
    """Yield the metric name, the labels after the stream's own, and the value of each series."""
    metadata, usage, is_current = stream.metadata, totals.usage, now_s <= totals.expiry_s
    yield "stream_last_reading_timestamp_seconds", (), totals.end_s
    yield "stream_observed_seconds", (), round(usage.duration_s, 3)
    for channel, statistics in totals.channels.items() if is_current else ():
        for name in _CHANNEL_STATISTICS:
            yield f"channel_{name}", (channel, metadata.units.get(channel, "")), statistics[name]
    starts = usage.count_starts()
    for mode in sorted(metadata.modes, key=lambda mode: mode.id)[: STREAM_METRICS.max_modes]:
        label = str(mode.id)
        yield "mode_info", (label, format_mode_title(mode)), 1
        yield "mode_seconds", (label,), round(usage.durations_s.get(mode.id, 0.0), 3)
        yield "mode_starts", (label,), starts.get(mode.id, 0)
        if is_current:
            yield "mode_active", (label,), int(mode.id == metadata.state.mode)
    for name, increase in sorted(usage.sum_counters().items())[: STREAM_METRICS.max_counters]:
        yield "counter_increase", (name, metadata.units.get(name, "")), round(increase, 6)
