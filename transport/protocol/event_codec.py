"""The wire form of an event. Its optional times are offsets from `raised`, and follow its corrections."""

import math
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from transport.limits import (
    MAX_CAPTURE_CHANNELS,
    MAX_CAPTURE_READINGS,
    MAX_EVENT_SAMPLES,
    MAX_TIMESTAMP_S,
    MIN_TIMESTAMP_S,
)
from transport.protocol.report import Capture, CapturedChannel, Event, EventKind, Severity
from transport.protocol.row_codec import unpack_array
from transport.protocol.schema import (
    Count,
    FiniteFloat,
    InvalidMessageError,
    ModeId,
    Name,
    Text,
    Timestamp,
    sanitize_text,
)


class PackedCapture(msgspec.Struct, array_like=True, gc=False):
    reading_count: Annotated[int, msgspec.Meta(ge=1, le=MAX_CAPTURE_READINGS)]
    tolerances: Annotated[dict[Name, FiniteFloat], msgspec.Meta(max_length=MAX_CAPTURE_CHANNELS)]
    series: bytes
    """The time offsets, then each channel's values and expected values; NaN for a missing one.

    They are float32, or float64 if a channel's level is too large for that beside its tolerance.
    """


class PackedEvent(msgspec.Struct, omit_defaults=True, gc=False):
    id: Name
    kind: EventKind
    raised: Timestamp
    cleared: Timestamp | None = None
    message: Text = ""
    channels: dict[Name, FiniteFloat] = {}
    mode: ModeId | None = None
    samples: Annotated[list[dict[Name, FiniteFloat]], msgspec.Meta(max_length=MAX_EVENT_SAMPLES)] = []
    severity: Severity = "alarm"
    started: FiniteFloat | None = None
    updated: FiniteFloat | None = None
    escalated: FiniteFloat | None = None
    previous: Count = 0
    accepted: bool = False
    capture: PackedCapture | None = None


def pack_event(event: Event) -> PackedEvent:
    started, updated, escalated = (
        None if time_s is None else float(time_s - event.raised_s)
        for time_s in (event.started_s, event.updated_s, event.escalated_s)
    )
    return PackedEvent(
        event.id,
        event.kind,
        float(event.raised_s),
        None if event.cleared_s is None else float(event.cleared_s),
        sanitize_text(event.message),
        _drop_non_finite(event.channels),
        event.mode,
        [_drop_non_finite(sample) for sample in event.samples[:MAX_EVENT_SAMPLES]],
        event.severity,
        started,
        updated,
        escalated,
        event.previous_count,
        event.is_accepted,
        _pack_capture(event.capture, event.raised_s) if event.capture else None,
    )


def unpack_event(packed: PackedEvent) -> Event:
    """Raises InvalidMessageError if a time is out of range, or the capture has the wrong size."""
    started_s, updated_s, escalated_s = (
        None if offset_s is None else _add_offset(packed.raised, offset_s)
        for offset_s in (packed.started, packed.updated, packed.escalated)
    )
    return Event(
        packed.id,
        packed.kind,
        packed.raised,
        packed.cleared,
        packed.message,
        packed.channels,
        packed.mode,
        tuple(packed.samples),
        packed.severity,
        started_s,
        updated_s,
        escalated_s,
        packed.previous,
        packed.accepted,
        _unpack_capture(packed.capture, packed.raised) if packed.capture else None,
    )


def _pack_capture(capture: Capture, raised_s: float) -> PackedCapture:
    rows = [*(channel.values, channel.expected) for channel in capture.channels.values()]
    series = np.array([np.subtract(capture.times_s, raised_s), *rows], float)
    with np.errstate(over="ignore"):
        errors = np.abs(series.astype("<f4") - series)[1:]
    max_errors = np.repeat([channel.tolerance / 100 for channel in capture.channels.values()], 2)[:, None]
    series = series.astype("<f8" if (errors > max_errors).any() else "<f4")
    tolerances = {name: channel.tolerance for name, channel in capture.channels.items()}
    return PackedCapture(len(capture.times_s), tolerances, series.tobytes())


def _unpack_capture(packed: PackedCapture, raised_s: float) -> Capture:
    shape = 1 + 2 * len(packed.tolerances), packed.reading_count
    dtype = "<f8" if len(packed.series) == 8 * math.prod(shape) else "<f4"
    offsets_s, *rows = unpack_array(packed.series, dtype, shape)
    channels = {
        name: CapturedChannel(_to_decimals(values), _to_decimals(expected), tolerance)
        for (name, tolerance), values, expected in zip(
            packed.tolerances.items(), rows[::2], rows[1::2], strict=True
        )
    }
    return Capture(tuple(_add_offset(raised_s, offset_s) for offset_s in offsets_s.tolist()), channels)


def _to_decimals(values: Sequence[np.float32]) -> tuple[float | None, ...]:
    """Return the shortest decimals that give `values`, so that a reading of 4.1 stays 4.1."""
    return tuple(float(str(value)) if math.isfinite(value) else None for value in values)


def _add_offset(raised_s: float, offset_s: float) -> float:
    if not MIN_TIMESTAMP_S <= raised_s + offset_s <= MAX_TIMESTAMP_S:
        raise InvalidMessageError(
            f"an event has a time {offset_s:g} s after its raise, which is out of range"
        )
    return raised_s + offset_s


def _drop_non_finite(values: dict[str, float]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}
