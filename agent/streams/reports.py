"""Sizes, merges and trims `StreamReport` values. A report message carries one for each of several streams."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from summaries.core.compression import compress_rows
from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.usage.statistics import Usage
from transport.limits import MAX_PAYLOAD_STREAMS_BYTES
from transport.protocol.report import StreamReport, merge_events
from transport.protocol.report_codec import PackedStreamReport, pack_stream_report, pack_stream_reports
from transport.protocol.row_codec import estimate_row_bytes

DEFAULT_ROWS_BYTES = 950
"""The budget for micro-clusters. A stream report of up to 12 channels then takes about 2.4 KB in all."""
# With few channels the totals are small, and more rows can resolve thin cluster shapes.
_LOW_DIMENSION_CHANNELS, _LOW_DIMENSION_FACTOR = 3, 1.5
_MIN_ROWS = 8
_MAX_MERGED_EVENTS = 32
_FIXED_BYTES = 220
_CHANNEL_BYTES = 56
_MODE_BYTES = 70


def compute_max_rows(channel_count: int, rows_bytes: int = DEFAULT_ROWS_BYTES) -> int:
    """Return how many micro-clusters of `channel_count` channels a report carries within `rows_bytes`."""
    factor = _LOW_DIMENSION_FACTOR if channel_count <= _LOW_DIMENSION_CHANNELS else 1
    return max(_MIN_ROWS, int(factor * rows_bytes / estimate_row_bytes(max(channel_count, 2))))


def estimate_report_bytes(channel_count: int, row_count: int, mode_count: int = 3) -> int:
    """Return the approximate encoded size of a stream report with no events."""
    return (
        _FIXED_BYTES
        + _CHANNEL_BYTES * channel_count
        + mode_count * (_MODE_BYTES + 8 * channel_count)
        + row_count * estimate_row_bytes(channel_count)
    )


def merge_reports(earlier: StreamReport, later: StreamReport) -> StreamReport:
    """Merge two consecutive reports of one stream. The totals stay exact, and the rows are compressed."""
    rows = MicroClusters.from_tables([earlier.rows, later.rows])
    return replace(
        later,
        first_reading=earlier.first_reading if earlier.readings else later.first_reading,
        readings=earlier.readings + later.readings,
        start_s=min(earlier.start_s, later.start_s),
        end_s=max(earlier.end_s, later.end_s),
        totals=ChannelTotals.from_parts([earlier.totals, later.totals]),
        rows=compress_rows(rows, compute_max_rows(len(rows.channels))),
        usage=Usage.from_parts([earlier.resolve_usage(), later.resolve_usage()]),
        mode_readings=dict(Counter(earlier.mode_readings) + Counter(later.mode_readings)),
        events=tuple(merge_events(earlier.events + later.events))[-_MAX_MERGED_EVENTS:],
    )


def pack_reports_to_fit(reports: Sequence[StreamReport]) -> list[tuple[PackedStreamReport, int]]:
    """Return each report in wire form with its size, trimmed to `MAX_PAYLOAD_STREAMS_BYTES`.

    Only a stream with very many channels is trimmed, and its totals never are.
    """
    return list(map(_trim_to_fit, reports, pack_stream_reports(reports), strict=True))


def _trim_to_fit(report: StreamReport, packed: PackedStreamReport) -> tuple[PackedStreamReport, int]:
    while (size_bytes := len(msgspec.msgpack.encode(packed))) > MAX_PAYLOAD_STREAMS_BYTES:
        if (smaller := _trim_report(report)) is None:
            break
        report, packed = smaller, pack_stream_report(smaller)
    return packed, size_bytes


def _trim_report(report: StreamReport) -> StreamReport | None:
    """Return `report` without its least important remaining content, or None if nothing can be removed."""
    if any(event.samples or event.capture for event in report.events):
        return replace(
            report, events=tuple(replace(event, samples=(), capture=None) for event in report.events)
        )
    if report.modes:
        return replace(report, modes=report.modes[: len(report.modes) // 2])
    if report.usage and (report.usage.dwell_counts or report.usage.transitions):
        transitions = report.usage.transitions if report.usage.dwell_counts else {}
        return replace(report, usage=replace(report.usage, dwell_counts={}, transitions=transitions))
    if len(report.rows) > 1:
        return replace(report, rows=compress_rows(report.rows, len(report.rows) // 2))
    if report.events or report.units:
        return replace(report, events=report.events[(len(report.events) + 1) // 2 :], units={})
    return replace(report, usage=None) if report.usage else None
