"""Encoding and decoding of reports: versioned MessagePack of at most 64 KB, as in docs/formats.md.

Totals are lossless. Rows and modes are quantized. The `Packed*` structs are the wire form, and their
field names are the wire keys. The outbox stores that form, so a report is quantized only once.

>>> decode_report(encode_packed_report("pump-7", "5f3a", streams=[])).gateway
'pump-7'
>>> decode_report(b"\\x81\\xa7version\\x09")
Traceback (most recent call last):
transport.protocol.schema.InvalidMessageError: future version: it is version 9; upgrade edgesketch to read it
"""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from summaries.core.microclusters import MAX_ABS_VALUE, MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.modes.mode import Mode
from summaries.usage.statistics import Usage
from transport.limits import (
    MAX_MERGED_RANGES,
    MAX_REPORT_CHANNELS,
    MAX_REPORT_COUNTERS,
    MAX_REPORT_EVENTS,
    MAX_REPORT_MODE_COUNTS,
    MAX_REPORT_MODES,
    MAX_REPORT_READINGS,
    MAX_TIMESTAMP_S,
    MIN_TIMESTAMP_S,
)
from transport.protocol.event_codec import PackedEvent, pack_event, unpack_event
from transport.protocol.report import Report, RunRange, StreamReport, StreamState
from transport.protocol.row_codec import (
    PackedRows,
    pack_floats,
    pack_rows,
    unpack_array,
    unpack_rows,
    validate_rows,
)
from transport.protocol.schema import (
    PROTOCOL_VERSION,
    Count,
    FiniteFloat,
    InvalidMessageError,
    ModeId,
    Name,
    RunId,
    Text,
    Timestamp,
    VersionedMessage,
    decode_versioned,
    sanitize_name,
    sanitize_text,
)
from transport.protocol.usage_codec import PackedUsage, pack_usage, unpack_usage

# A send time further than this outside its possible range means that the gateway's clock is wrong.
_MAX_CLOCK_SKEW_S = 900.0
_FLOAT32_MAX = 3.4e38
# The relative rounding error by which a mean can lie outside its channel's minimum and maximum.
_MEAN_TOLERANCE = 1e-6


class PackedMode(msgspec.Struct, array_like=True, gc=False):
    id: ModeId
    statistics: bytes
    """float32: the share, then a centre and a spread for each channel; NaN for an absent channel."""
    description: Text
    name: Name | None


class PackedState(msgspec.Struct, array_like=True, gc=False):
    mode: ModeId | None
    since: Timestamp | None
    novelty: FiniteFloat
    learning_left: FiniteFloat
    label: Name | None
    open_events: Count | None = None


class PackedStreamReport(msgspec.Struct, omit_defaults=True, gc=False):
    device: Name | None
    first: Count
    readings: Count
    start: Timestamp
    end: Timestamp
    channels: Annotated[tuple[Name, ...], msgspec.Meta(max_length=MAX_REPORT_CHANNELS)]
    """The feature channels come first, and `rows` covers only those."""
    counts: list[Count]
    totals: bytes
    state: PackedState
    rows: PackedRows | None = None
    modes: Annotated[list[PackedMode], msgspec.Meta(max_length=MAX_REPORT_MODES)] = []
    mode_readings: Annotated[list[tuple[ModeId, Count]], msgspec.Meta(max_length=MAX_REPORT_MODE_COUNTS)] = []
    events: Annotated[list[PackedEvent], msgspec.Meta(max_length=MAX_REPORT_EVENTS)] = []
    units: dict[Name, Name] = {}
    group: Name | None = None
    notice: Count = 0
    usage: PackedUsage | None = None
    merged: Annotated[list[tuple[RunId, Count, Count]], msgspec.Meta(max_length=MAX_MERGED_RANGES)] | None = (
        None
    )


class _PackedReport(VersionedMessage):
    gateway: Name
    run: RunId
    sent: Timestamp
    streams: Sequence[PackedStreamReport]
    preview: bool = False
    clock_uncertain: bool = False
    counters: Annotated[dict[Name, Count], msgspec.Meta(max_length=MAX_REPORT_COUNTERS)] = msgspec.field(
        default_factory=dict
    )
    skew: Annotated[float, msgspec.Meta(ge=-2 * MAX_TIMESTAMP_S, le=2 * MAX_TIMESTAMP_S)] | None = None


class SendTimeBound(NamedTuple):
    """Says that `run` is the gateway's current run, and that no message in transit predates `earliest_s`."""

    run: str
    earliest_s: float


def encode_packed_report(
    gateway: str,
    run: str,
    streams: Sequence[PackedStreamReport],
    *,
    sent_s: float = 0.0,
    preview: bool = False,
    clock_uncertain: bool = False,
    clock_skew_s: float | None = None,
    counters: Mapping[str, int] = frozendict(),
) -> bytes:
    """Encode the payload of a report.

    Args:
        gateway: The gateway name.
        run: The id of the agent run that took the readings.
        streams: Results of `pack_stream_reports`, at most one per device, with times in Unix seconds.
        sent_s: The gateway's current Unix time, or 0 if the times came from the readings.
        preview: Whether the readings will be sent again, so that collectors must not count them.
        clock_uncertain: Whether the gateway's clock was never set.
        clock_skew_s: The measured error of that clock, which the times exclude.
        counters: The gateway's diagnostic counters, by reason.

    Returns:
        The MessagePack payload. The caller must keep `streams` within MAX_PAYLOAD_STREAMS_BYTES.
    """
    report = _PackedReport(
        PROTOCOL_VERSION,
        gateway,
        run,
        float(sent_s),
        streams,
        preview,
        clock_uncertain,
        dict(counters),
        clock_skew_s,
    )
    return msgspec.msgpack.encode(report)


def decode_report(payload: bytes, *, gateway: str | None = None, received_s: float | None = None) -> Report:
    """Decode and validate the payload of a report.

    Args:
        payload: A message from the topic `edgesketch/GATEWAY/report`.
        gateway: The gateway name in the topic. If given, a report with another name is rejected.
        received_s: The Unix time of arrival. If given, and the gateway's clock is unset or more than
            15 minutes ahead, all times are shifted so that the send time equals `received_s`.

    Returns:
        The report, with exact totals and quantized rows and modes.

    Raises:
        InvalidMessageError: A ValueError whose `reason` is "oversized", "future version" or "malformed".
    """
    return _unpack_report(decode_versioned(payload, _PackedReport), gateway, received_s, None, with_rows=True)


def decode_report_with_summaries(
    payload: bytes,
    *,
    gateway: str | None = None,
    received_s: float | None = None,
    bound: SendTimeBound | None = None,
) -> tuple[Report, list[bytes]]:
    """Decode `payload` once, for a store. The arguments and errors are those of `decode_report`.

    A send time that is over 15 minutes before `bound` shows that the clock is behind, and is corrected too.

    Returns:
        The report, and for each of its streams the totals and rows as input for `decode_summary`. They are
        copied from the payload, not quantized again. The list is empty for a preview, which is not stored.
        The report's own rows are validated but not decoded: each table is empty, over the feature channels.
    """
    packed = decode_versioned(payload, _PackedReport)
    summaries = [] if packed.preview else list(map(_extract_summary, packed.streams))
    return _unpack_report(packed, gateway, received_s, bound, with_rows=False), summaries


def encode_summary(totals: ChannelTotals, rows: MicroClusters, usage: Usage | None = None) -> bytes:
    """Encode `totals`, `rows` and `usage` for a store, as a stream report with no other content."""
    reading_count = int(np.rint(rows.weight).sum())
    stream_report = StreamReport(None, 0, reading_count, 0.0, 0.0, totals, rows, usage=usage)
    return msgspec.msgpack.encode(pack_stream_report(stream_report))


def decode_summary(data: bytes) -> tuple[ChannelTotals, MicroClusters, Usage | None]:
    """Return the totals, rows and usage from `encode_summary` or `decode_report_with_summaries`."""
    packed = msgspec.msgpack.decode(data, type=PackedStreamReport)
    usage = unpack_usage(packed.usage) if packed.usage else None
    return _unpack_totals(packed), _unpack_stream_rows(packed), usage


def pack_stream_report(stream_report: StreamReport) -> PackedStreamReport:
    """Return the wire form of one `stream_report`. See `pack_stream_reports`."""
    return pack_stream_reports([stream_report])[0]


def pack_stream_reports(stream_reports: Sequence[StreamReport]) -> list[PackedStreamReport]:
    """Return the wire form of each of `stream_reports`.

    Text from settings, and the lists of modes and events, are truncated to the limits in
    `transport.limits`, so that they cannot make a receiver reject the report.
    """
    packed_rows = pack_rows([stream_report.rows for stream_report in stream_reports])
    return list(map(_pack_stream_fields, stream_reports, packed_rows, strict=True))


def unpack_stream_report(packed: PackedStreamReport, *, with_rows: bool = True) -> StreamReport:
    """Return the stream report that `packed` encodes. Without `with_rows`, its rows are only validated.

    Raises:
        InvalidMessageError: The fields are inconsistent, or a value is out of range.
    """
    channels, state = packed.channels, packed.state
    if len(set(channels)) != len(channels):
        raise InvalidMessageError(f"duplicate channel name in {channels}")
    if packed.readings > MAX_REPORT_READINGS:
        raise InvalidMessageError(f"readings is {packed.readings:,}; the limit is {MAX_REPORT_READINGS:,}")
    if packed.start > packed.end:
        raise InvalidMessageError(f"end {packed.end} is before start {packed.start}")
    if (assigned_count := sum(count for _, count in packed.mode_readings)) > packed.readings:
        raise InvalidMessageError(f"mode_readings sum to {assigned_count}, but readings is {packed.readings}")
    merged_ranges = None if packed.merged is None else tuple(map(RunRange._make, packed.merged))
    if (
        merged_ranges is not None
        and (total := sum(each.readings for each in merged_ranges)) != packed.readings
    ):
        raise InvalidMessageError(f"merged ranges sum to {total}, but readings is {packed.readings}")
    return StreamReport(
        packed.device,
        packed.first,
        packed.readings,
        packed.start,
        packed.end,
        _unpack_totals(packed),
        _unpack_stream_rows(packed, with_rows=with_rows),
        tuple([_unpack_mode(mode, channels) for mode in packed.modes]),
        dict(packed.mode_readings),
        StreamState(
            state.mode, state.since, state.novelty, state.learning_left, state.label, state.open_events
        ),
        tuple(map(unpack_event, packed.events)),
        packed.units,
        packed.group,
        packed.notice,
        usage=unpack_usage(packed.usage) if packed.usage else None,
        merged_ranges=merged_ranges,
    )


def convert_times(packed: PackedStreamReport, convert_time: Callable[[float], float]) -> None:
    """Apply `convert_time` to every timestamp of `packed`, in place. No end time precedes its start."""
    packed.start = convert_time(packed.start)
    packed.end = max(convert_time(packed.end), packed.start)
    if packed.state.since is not None:
        packed.state.since = convert_time(packed.state.since)
    for event in packed.events:
        event.raised = convert_time(event.raised)
        if event.cleared is not None:
            event.cleared = max(convert_time(event.cleared), event.raised)


def _is_clock_wrong(packed: _PackedReport, received_s: float, bound: SendTimeBound | None) -> bool:
    if packed.clock_uncertain or packed.skew is not None:
        return packed.clock_uncertain
    # The clock may have been right in an earlier run, before the downtime that left it behind.
    is_behind = (
        bound is not None
        and bound.run == packed.run
        and 0 < packed.sent < bound.earliest_s - _MAX_CLOCK_SKEW_S
    )
    return is_behind or packed.sent > received_s + _MAX_CLOCK_SKEW_S


def _unpack_report(
    packed: _PackedReport,
    gateway: str | None,
    received_s: float | None,
    bound: SendTimeBound | None,
    *,
    with_rows: bool,
) -> Report:
    if gateway not in (None, packed.gateway):
        raise InvalidMessageError(f"it names {packed.gateway}, on the topic of {gateway}")
    if len({stream.device for stream in packed.streams}) != len(packed.streams):
        raise InvalidMessageError(f"duplicate device in {[stream.device for stream in packed.streams]}")
    if received_s is not None and _is_clock_wrong(packed, received_s, bound):
        offset_s, packed.sent = received_s - packed.sent, received_s
        packed.skew = None if packed.clock_uncertain else -offset_s
        for stream in packed.streams:
            convert_times(
                stream, lambda time_s: min(max(time_s + offset_s, MIN_TIMESTAMP_S), MAX_TIMESTAMP_S)
            )
    return Report(
        packed.gateway,
        packed.run,
        tuple([unpack_stream_report(stream, with_rows=with_rows) for stream in packed.streams]),
        packed.preview,
        packed.clock_uncertain or bool(packed.skew),
        packed.counters,
        packed.sent,
        packed.skew,
    )


def _extract_summary(packed: PackedStreamReport) -> bytes:
    summary = msgspec.structs.replace(
        packed, device=None, modes=[], mode_readings=[], events=[], units={}, group=None
    )
    return msgspec.msgpack.encode(summary)


def _pack_stream_fields(stream_report: StreamReport, rows: PackedRows | None) -> PackedStreamReport:
    totals = stream_report.totals
    channels = tuple(dict.fromkeys(stream_report.rows.channels + totals.channels))
    if channels != totals.channels:
        totals = ChannelTotals.from_parts([ChannelTotals.create_empty(channels), totals])
    return PackedStreamReport(
        stream_report.device,
        int(stream_report.first_reading),
        int(stream_report.readings),
        float(stream_report.start_s),
        float(stream_report.end_s),
        channels,
        totals.count.astype(np.int64).tolist(),
        pack_floats(np.concatenate((totals.mean, totals.scatter, totals.minimum, totals.maximum))),
        _pack_state(stream_report.state),
        rows,
        [_pack_mode(mode, channels) for mode in stream_report.modes[:MAX_REPORT_MODES]],
        list(stream_report.mode_readings.items())[:MAX_REPORT_MODE_COUNTS],
        [pack_event(event) for event in stream_report.events[-MAX_REPORT_EVENTS:]],
        {sanitize_name(channel): sanitize_name(unit) for channel, unit in stream_report.units.items()},
        stream_report.group and sanitize_name(stream_report.group),
        stream_report.notice,
        usage=pack_usage(stream_report.usage) if stream_report.usage else None,
        merged=None if stream_report.merged_ranges is None else list(stream_report.merged_ranges),
    )


def _unpack_totals(packed: PackedStreamReport) -> ChannelTotals:
    channels = packed.channels
    if len(packed.counts) != len(channels):
        raise InvalidMessageError(f"counts has {len(packed.counts)} entries for {len(channels)} channels")
    statistics = unpack_array(packed.totals, "<f8", (4, len(channels)))
    # For a few channels, a Python loop is several times as fast as numpy.
    for channel, count, mean, scatter, minimum, maximum in zip(
        channels, packed.counts, *statistics.tolist(), strict=True
    ):
        if count > packed.readings:
            raise InvalidMessageError(f"count {count} exceeds readings {packed.readings} in {channel!r}")
        if count:
            tolerance = _MEAN_TOLERANCE * max(-minimum, maximum)
            is_valid = (
                -MAX_ABS_VALUE <= minimum <= maximum <= MAX_ABS_VALUE
                and minimum - tolerance <= mean <= maximum + tolerance
                and 0 <= scatter <= 4 * count * MAX_ABS_VALUE**2
            )
        else:
            is_valid = (mean, scatter, minimum, maximum) == (0, 0, math.inf, -math.inf)
        if not is_valid:
            raise InvalidMessageError(
                f"invalid totals in {channel!r}: {count=}, {mean=}, {scatter=}, {minimum=}, {maximum=}"
            )
    counts = np.array(packed.counts, np.float64)
    return ChannelTotals(channels, counts, statistics[0], statistics[1], statistics[2], statistics[3])


def _unpack_stream_rows(packed: PackedStreamReport, *, with_rows: bool = True) -> MicroClusters:
    rows = packed.rows
    if (total_weight := sum(rows.weights) if rows else 0) != packed.readings:
        raise InvalidMessageError(f"row weights sum to {total_weight}, but readings is {packed.readings}")
    if rows is None:
        return MicroClusters.create_empty(packed.channels)
    channels = packed.channels[: len(rows.exponents)]
    if with_rows:
        return unpack_rows(rows, channels, newest_s=packed.end)
    validate_rows(rows, channels)
    return _get_empty_table(channels)


@lru_cache(maxsize=64)
def _get_empty_table(channels: tuple[str, ...]) -> MicroClusters:
    return MicroClusters.create_empty(channels)


def _pack_state(state: StreamState) -> PackedState:
    novelty, learning_left_s = _clamp_to_float32(state.novelty), _clamp_to_float32(state.learning_left_s)
    label = state.label and sanitize_name(state.label)
    return PackedState(state.mode, state.since_s, novelty, learning_left_s, label, state.open_events)


def _pack_mode(mode: Mode, channels: Sequence[str]) -> PackedMode:
    statistics = [min(mode.share, 1.0)]
    for name in channels:
        statistics += mode.centre.get(name, math.nan), mode.spread.get(name, math.nan)
    try:
        data = struct.pack(f"<{len(statistics)}f", *statistics)
    except OverflowError:
        data = np.clip(statistics, -_FLOAT32_MAX, _FLOAT32_MAX).astype("<f4").tobytes()
    return PackedMode(mode.id, data, sanitize_text(mode.description), mode.name and sanitize_name(mode.name))


def _unpack_mode(packed: PackedMode, channels: Sequence[str]) -> Mode:
    if len(packed.statistics) != 4 + 8 * len(channels):
        raise InvalidMessageError(
            f"mode {packed.id} has {len(packed.statistics)} bytes of statistics for {len(channels)} channels"
        )
    share, *pairs = struct.unpack(f"<{1 + 2 * len(channels)}f", packed.statistics)
    if not 0 <= share <= 1:
        raise InvalidMessageError(f"mode {packed.id} has share {share}; expected 0 to 1")
    centres, spreads = {}, {}
    for name, centre, spread in zip(channels, pairs[::2], pairs[1::2], strict=True):
        if math.isfinite(centre + spread):
            centres[name], spreads[name] = centre, spread
    return Mode(packed.id, share, centres, spreads, packed.description, packed.name)


def _clamp_to_float32(value: float) -> float:
    """Return `value`, or the largest float32 if `value` is larger or NaN."""
    return float(value) if value < _FLOAT32_MAX else _FLOAT32_MAX
