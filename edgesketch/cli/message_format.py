"""Formats a gateway's MQTT messages for `watch`, as text or as JSON Lines."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import msgspec

from summaries.units import HOUR_S
from transport.errors import escape_unprintable
from transport.links.base import Message
from transport.protocol import messages, topics
from transport.protocol.messages import EventMessage, IntervalMessage, StateMessage, Status
from transport.protocol.report import Report, StreamReport
from transport.protocol.report_codec import decode_report
from transport.protocol.schema import InvalidMessageError
from transport.protocol.topics import TopicKind

type _Content = Report | Status | StateMessage | EventMessage | IntervalMessage

_MESSAGE_TYPES: frozendict[TopicKind, type[Status | StateMessage | EventMessage | IntervalMessage]] = (
    frozendict(
        {
            TopicKind.STATUS: Status,
            TopicKind.STATE: StateMessage,
            TopicKind.EVENT: EventMessage,
            TopicKind.INTERVAL: IntervalMessage,
        }
    )
)
_MAX_DISPLAYED_CHANNELS = 8


def format_text_lines(message: Message) -> Iterator[str]:
    """Yield the lines that describe `message`. Delivery protocol and command messages yield none."""
    if (address := _parse_displayed_topic(message)) is None:
        return
    lines: list[tuple[str | None, str]]
    try:
        lines = list(_describe_content(_decode_payload(address, message.payload), len(message.payload)))
    except InvalidMessageError as error:
        lines = [(None, f"cannot be read ({error})")]
    for device, text in lines:
        source = address.gateway if device is None else f"{address.gateway}/{device}"
        yield escape_unprintable(f"{time.strftime('%H:%M:%S')}  {address.kind:<8}  {source}  {text}")


def format_json_lines(message: Message) -> Iterator[str]:
    """Yield `message` as one JSON object. Delivery protocol and command messages yield none."""
    if (address := _parse_displayed_topic(message)) is None:
        return
    try:
        content = _decode_payload(address, message.payload)
        fields = (
            _build_report_fields(content) if isinstance(content, Report) else msgspec.structs.asdict(content)
        )
    except InvalidMessageError as error:
        fields = {"error": str(error)}
    yield msgspec.json.encode({"gateway": address.gateway, "type": address.kind, **fields}).decode()


def _parse_displayed_topic(message: Message) -> topics.ParsedTopic | None:
    address = topics.parse_topic(message.topic)
    is_displayed = (
        address and message.payload and (address.kind is TopicKind.REPORT or address.kind in _MESSAGE_TYPES)
    )
    return address if is_displayed else None


def _decode_payload(address: topics.ParsedTopic, payload: bytes) -> _Content:
    if address.kind is TopicKind.REPORT:
        return decode_report(payload, gateway=address.gateway)
    return messages.decode_message(payload, _MESSAGE_TYPES[address.kind])


def _describe_content(content: _Content, size_bytes: int) -> Iterator[tuple[str | None, str]]:
    """Yield a device name (None for the gateway itself) and a description for each line."""
    match content:
        case Report():
            notes = " (preview)" * content.preview + " (clock not set)" * content.clock_uncertain
            size = f", {size_bytes:,} bytes" if len(content.streams) == 1 else ""
            for stream_report in content.streams:
                modes = f"{len(stream_report.modes)} mode{'s' * (len(stream_report.modes) != 1)}"
                means = _format_means(stream_report.totals.to_statistics())
                yield (
                    stream_report.device,
                    f"{stream_report.readings:,} readings, {modes}{size}{notes}{means}",
                )
        case Status():
            yield None, "online" if content.online else "stopped" if content.stopped else "offline"
            yield from ((None, problem) for problem in content.problems.values())
        case StateMessage():
            yield content.device, _format_state(content)
        case EventMessage():
            yield content.device, f"{content.kind} {content.state}: {content.message}"
        case IntervalMessage():
            yield content.device, f"{content.readings:,} readings{_format_means(content.channels)}"


def _format_state(state: StateMessage) -> str:
    name = state.label or state.mode_name
    mode = "no mode" if state.mode is None else f"mode {state.mode}" + (f" ({name})" if name else "")
    if state.learning_left_s:
        return f"{mode}, learning for about {state.learning_left_s / HOUR_S:.1f} h more"
    return f"{mode}, novelty {state.novelty:.2f}"


def _format_means(channel_statistics: dict[str, dict[str, float]]) -> str:
    means = [
        f"{name} {statistics['mean']:.6g}"
        for name, statistics in channel_statistics.items()
        if "mean" in statistics
    ]
    suffix = (
        [f"and {len(means) - _MAX_DISPLAYED_CHANNELS} more"] if len(means) > _MAX_DISPLAYED_CHANNELS else []
    )
    return f": {', '.join(means[:_MAX_DISPLAYED_CHANNELS] + suffix)}" if means else ""


def _build_report_fields(report: Report) -> dict[str, Any]:
    return {
        "run": report.run,
        "preview": report.preview,
        "clock_uncertain": report.clock_uncertain,
        "counters": report.counters,
        "streams": [_build_stream_fields(stream_report) for stream_report in report.streams],
    }


def _build_stream_fields(stream_report: StreamReport) -> dict[str, Any]:
    return {
        "device": stream_report.device,
        "first_reading": stream_report.first_reading,
        "readings": stream_report.readings,
        "start": messages.to_datetime(stream_report.start_s),
        "end": messages.to_datetime(stream_report.end_s),
        "channels": stream_report.totals.to_statistics(),
        "mode": stream_report.state.mode,
        "modes": [asdict(mode) for mode in stream_report.modes],
        "events": [EventMessage.from_event(stream_report.device, event) for event in stream_report.events],
    }
