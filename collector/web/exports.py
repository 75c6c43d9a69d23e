"""CSV exports and Prometheus metrics."""

import codecs
import contextlib
import csv
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector
from sqlalchemy import Connection
from starlette.responses import Response, StreamingResponse

from collector.analysis.cache import ALL_TIME
from collector.analysis.fleet_analysis import FleetAnalysis
from collector.store.queries import StoredStream, iterate_events, iterate_finest_intervals, read_streams
from collector.subscriber import Subscriber
from collector.time_range import TimeRange
from collector.views.fleet import Fleet, build_fleet_overview
from collector.views.status import read_gateway_summaries
from collector.views.usage import read_stream_usage
from collector.web.context import RequestContext
from collector.web.formatting import format_mode_title
from collector.web.inventory_metrics import collect_inventory_metrics
from summaries.units import HOUR_S
from transport.protocol.messages import to_datetime
from transport.protocol.report import EventKind
from transport.spreadsheet import escape_formula

_CHANNEL_COLUMNS = ("channel", "count", "mean", "sd", "min", "max")
_CSV_CHUNK_BYTES = 256 * 1024
_METRICS_ANALYSIS_TIMEOUT_S = 2.0


def export_streams(context: RequestContext) -> Response:
    """Return a CSV row for each channel of each stream, with exact statistics and the outlier score."""
    rows = (
        (
            group.summary.name,
            stream.gateway,
            stream.device,
            stream.oddness,
            stream.verdict,
            name,
            *values.values(),
        )
        for group in context.wait_for_analysis().groups.values()
        for stream in group.summary.streams
        for name, values in stream.channels.items()
    )
    header = ("group", "gateway", "device", "oddness", "verdict", *_CHANNEL_COLUMNS)
    return _build_csv_response("streams", header, rows)


def export_history(context: RequestContext) -> Response:
    """Return a CSV row for each channel of each of a stream's intervals, at the finest stored resolution."""
    stream, time_range = context.read_stream(), context.range_query.parse()
    header = ("gateway", "device", "start", "end", *_CHANNEL_COLUMNS)
    with context.store.begin_read() as connection:
        rows = (
            (
                stream.gateway,
                stream.device,
                _format_timestamp(interval.start_s),
                _format_timestamp(interval.end_s),
                name,
                *statistics.values(),
            )
            for interval in iterate_finest_intervals(connection, stream.id, time_range)
            for name, statistics in interval.totals.to_statistics().items()
        )
        return _build_csv_response(f"stream-{stream.id}", header, rows)


def export_stream_usage(context: RequestContext) -> Response:
    """Return a CSV row for each mode and UTC day of a stream, with its hours, starts and running totals."""
    stream = context.read_stream()
    with context.store.begin_read() as connection:
        return _export_usage(connection, f"stream-{stream.id}-usage", [stream], context.range_query.parse())


def export_fleet_usage(context: RequestContext) -> Response:
    """Return a CSV row for each mode and UTC day of each stream, with hours, starts and running totals."""
    with context.store.begin_read() as connection:
        return _export_usage(connection, "usage", read_streams(connection), context.range_query.parse())


def export_events(context: RequestContext) -> Response:
    """Return a CSV row for every event in the time range."""
    header = (
        "gateway",
        "device",
        "kind",
        "raised",
        "cleared",
        "muted",
        "message",
        "severity",
        "seen_before",
        "accepted",
        "started",
        "acknowledged",
        "notes",
    )
    with context.store.begin_read() as connection:
        rows = (
            (
                stored.gateway,
                stored.device,
                stored.event.kind,
                _format_timestamp(stored.event.raised_s),
                _format_timestamp(stored.event.cleared_s),
                stored.is_muted,
                stored.event.message,
                stored.event.severity,
                stored.event.previous_count,
                stored.event.is_accepted or stored.accepted_s is not None,
                _format_timestamp(stored.event.started_s),
                _format_timestamp(min((each.time_s for each in stored.acknowledgements), default=None)),
                "\n".join(
                    ": ".join(filter(None, (each.author, each.note))) for each in stored.acknowledgements
                ),
            )
            for stored in iterate_events(connection, context.range_query.parse())
        )
        return _build_csv_response("events", header, rows)


def export_metrics(context: RequestContext) -> Response:
    """Return the Prometheus metrics of the fleet and of this collector process."""
    analysis = context.cache.get_analysis(ALL_TIME, timeout_s=_METRICS_ANALYSIS_TIMEOUT_S)
    analysis = analysis or FleetAnalysis(TimeRange())
    with context.store.begin_read() as connection:
        fleet = build_fleet_overview(connection, analysis, context.now_s, max_cleared_events=0)
        fleet.gateways = read_gateway_summaries(connection, analysis, context.now_s)
        stream_metrics = context.stream_metrics.collect_metrics(connection, context.now_s)
    registry = CollectorRegistry()
    registry.register(_PrecomputedMetrics(stream_metrics))
    registry.register(_FleetMetrics(context.subscriber, fleet))
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _PrecomputedMetrics(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


class _FleetMetrics(Collector):
    def __init__(self, subscriber: Subscriber, fleet: Fleet) -> None:
        self._subscriber, self._fleet = subscriber, fleet
        self._gateways = [gateway for gateway in fleet.gateways if gateway.status != "retired"]

    def collect(self) -> Iterator[Metric]:
        subscriber = self._subscriber
        messages = CounterMetricFamily("edgesketch_messages", "Received by this process.", labels=["outcome"])
        for outcome, count in subscriber.outcomes.items():
            messages.add_metric([outcome], count)
        yield messages
        yield _build_gauge("broker_connected", "1 while connected.", [], [(subscriber.broker_error is None,)])
        yield _build_gauge("store_writable", "0 while writes fail.", [], [(subscriber.store_error is None,)])
        sites = Counter({"visit": 0, "check": 0, "note": 0})
        sites.update(site.urgency for site in self._fleet.attention)
        yield _build_gauge("sites_needing_attention", "Sites with issues.", ["urgency"], sites.items())
        yield from self._collect_gateway_metrics()
        yield from collect_inventory_metrics(self._gateways)
        yield from self._collect_stream_metrics()

    def _collect_gateway_metrics(self) -> Iterator[Metric]:
        monitored = [gateway for gateway in self._gateways if gateway.status not in ("no_status", "unknown")]
        online = ((gateway.name, gateway.status == "online") for gateway in monitored)
        yield _build_gauge("gateway_online", "0 if offline, stopped or overdue.", ["gateway"], online)
        for name, field, help_text in (
            ("last_report_timestamp_seconds", "heard_s", "When its last report was received."),
            ("readings", "readings", "Stored readings."),
            ("month_bytes", "month_bytes", "Report bytes received in this calendar month."),
            ("uncounted_readings", "uncounted_readings", "Readings in missing or overlapping reports."),
        ):
            samples = ((gateway.name, getattr(gateway, field) or 0) for gateway in self._gateways)
            yield _build_gauge(f"gateway_{name}", help_text, ["gateway"], samples)

    def _collect_stream_metrics(self) -> Iterator[Metric]:
        streams = [stream for group in self._fleet.groups for stream in group.streams if not stream.retired]
        scores = ((stream.gateway, stream.device or "", stream.oddness) for stream in streams)
        help_text = "Peer outlier score. Above 1 is an outlier."
        yield _build_gauge("stream_oddness", help_text, ["gateway", "device"], scores)
        in_service = {gateway.name for gateway in self._gateways}
        event_counts = Counter(
            (event.gateway, event.device or "", event.kind)
            for event in self._fleet.events
            if event.is_active and event.gateway in in_service
        )
        help_text = f"Raised and not muted. The kinds are {', '.join(get_args(EventKind.__value__))}."
        samples = ((*labels, count) for labels, count in event_counts.items())
        yield _build_gauge("open_events", help_text, ["gateway", "device", "kind"], samples)


def _build_gauge(name: str, help_text: str, labels: list[str], samples: Iterable[Sequence[Any]]) -> Metric:
    """Return a gauge. Each of `samples` has a value for each of `labels`, followed by the number."""
    gauge = GaugeMetricFamily(f"edgesketch_{name}", help_text, labels=labels)
    for *label_values, number in samples:
        gauge.add_metric(label_values, float(number))
    return gauge


def _export_usage(
    connection: Connection, name: str, streams: Sequence[StoredStream], time_range: TimeRange
) -> Response:
    """Read the usage twice, for the header and for the rows, so that one stream at a time is in memory."""
    counter_names = sorted(
        {*read_stream_usage(connection, stream.id, time_range)[0].counters for stream in streams}
    )

    def iterate_rows(stream: StoredStream) -> Iterator[Sequence[object]]:
        titles = {mode.id: format_mode_title(mode) for mode in stream.metadata.all_modes}
        for day in read_stream_usage(connection, stream.id, time_range)[1]:
            for mode in day.modes:
                keys = stream.gateway, stream.device, day.date.isoformat(), day.day_count, mode.id
                figures = round(mode.duration_s / HOUR_S, 6), mode.starts
                yield *keys, titles.get(mode.id), *figures, *map(mode.counters.get, counter_names)

    header = ["gateway", "device", "date", "days", "mode", "mode_name", "hours", "starts"]
    # The prefix keeps a sensor's name from being a formula, or the name of another column.
    header += [f"increase_{counter}" for counter in counter_names]
    return _build_csv_response(name, header, (*iterate_rows(stream) for stream in streams))


def _build_csv_response(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Response:
    """Write `rows` to a temporary file, and stream that. A slow client then holds no transaction open."""
    with contextlib.ExitStack() as cleanup:
        file = cleanup.enter_context(tempfile.SpooledTemporaryFile(_CSV_CHUNK_BYTES))
        # Excel needs the byte order mark to detect UTF-8.
        writer = csv.writer(codecs.getwriter("utf-8-sig")(file), quoting=csv.QUOTE_STRINGS)
        writer.writerow(header)
        writer.writerows(
            [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
        )
        cleanup.pop_all()
    headers = {
        "Content-Disposition": f'attachment; filename="{name}.csv"',
        "Content-Length": str(file.tell()),
    }
    return StreamingResponse(_read_chunks(file), headers=headers, media_type="text/csv")


def _read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(_CSV_CHUNK_BYTES):
            yield chunk


def _format_timestamp(time_s: float | None) -> str | None:
    return None if time_s is None else to_datetime(time_s).isoformat()
