"""Turns the fault detector's anomalies into `novelty` events, with a message and a capture."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from agent.events.batch import TimedBatch
from agent.events.tracker import EventKey, EventTracker
from summaries.core.microclusters import Floats
from summaries.novelty.anomaly import Anomaly
from summaries.novelty.detector import AnomalyChange, Evidence
from summaries.units import format_value
from transport.protocol.report import Capture, CapturedChannel

_MAX_EVENT_CHANNELS, _MAX_CAPTURED_CHANNELS = 3, 2
# The message quotes one of the latest readings: the most typical of the three that deviate most.
_QUOTED_WINDOW, _SAMPLE_COUNT = 8, 3
# Below this fraction of the tolerance, a channel is in the event for its innovations, not for its level.
_MIN_OFFSET_FRACTION = 0.5


def get_event_key(anomaly: Anomaly) -> EventKey:
    return "novelty", anomaly.key


def apply_change(
    tracker: EventTracker, change: AnomalyChange, channels: tuple[str, ...], units: Mapping[str, str]
) -> None:
    """Raise, update or clear the event of `change`, whose evidence is over `channels`."""
    anomaly, evidence, key = change.anomaly, change.evidence, get_event_key(change.anomaly)
    if change.kind == "cleared":
        clear_events(tracker, anomaly, change.time_s)
        return
    fields: dict[str, Any] = {"severity": "alarm" if anomaly.is_alarm else "warning"}
    if evidence and change.kind in ("raised", "captured"):
        fields["capture"] = _build_capture(anomaly, evidence, channels)
    if evidence and change.kind in ("raised", "extended"):
        fields |= _describe_anomaly(anomaly, evidence, channels, units)
    if change.kind == "raised":
        tracker.raise_event(key, change.time_s, **fields)
    else:
        tracker.update_event(key, change.time_s, **fields)


def clear_events(
    tracker: EventTracker, anomaly: Anomaly, time_s: float, *, is_accepted: bool = False
) -> None:
    """Clear the event of `anomaly`, and the `new_mode` event that a version 1 checkpoint may have with it."""
    tracker.clear_event(("new_mode", anomaly.key), time_s, is_accepted=is_accepted)
    tracker.clear_event(get_event_key(anomaly), time_s, is_accepted=is_accepted)


def _describe_anomaly(
    anomaly: Anomaly, evidence: Evidence, channels: tuple[str, ...], units: Mapping[str, str]
) -> dict[str, Any]:
    """Return the event's message, channels, samples, start and recurrence count."""
    indexes = [channels.index(name) for name in anomaly.signs][:_MAX_EVENT_CHANNELS]
    offsets = np.nan_to_num(evidence.values - evidence.expected)
    magnitude = (np.abs(offsets[:, indexes]) / evidence.tolerance[:, indexes]).max(axis=1)
    first_row = max(0, len(magnitude) - _QUOTED_WINDOW)
    rows = first_row + np.argsort(magnitude[first_row:])[-_SAMPLE_COUNT:]
    row = rows.item(len(rows) // 2)
    rows = rows[magnitude[rows] >= min(1.0, magnitude[row])]
    phrases = [_describe_channel(index, row, evidence, channels, units) for index in indexes]
    if other_count := len(anomaly.signs) - len(indexes):
        phrases.append(f"{other_count} more {'is' if other_count == 1 else 'are'} off")
    message = "; ".join(phrases)
    if anomaly.rate_per_day is not None:
        name = channels[indexes[0]]
        rate = format_value(abs(anomaly.rate_per_day), units.get(name, ""), digits=2)
        message = f"{name} is {'rising' if anomaly.rate_per_day > 0 else 'falling'} by {rate} a day"
        if magnitude[row] >= _MIN_OFFSET_FRACTION:
            message += f": it{'; '.join(phrases).removeprefix(name)}"
    rows.sort()
    return {
        "message": message,
        "channels": {channels[index]: offsets.item(row, index) for index in indexes},
        "samples": TimedBatch(channels, evidence.values[rows], evidence.times_s[rows]).select_event_samples(),
        "started_s": anomaly.started_s,
        "previous_count": anomaly.previous_count,
    }


def _describe_channel(
    index: int, row: int, evidence: Evidence, channels: tuple[str, ...], units: Mapping[str, str]
) -> str:
    name, unit = channels[index], units.get(channels[index], "")
    value, expected = evidence.values.item(row, index), evidence.expected.item(row, index)
    tolerance = evidence.tolerance.item(row, index)
    if not abs(value - expected) >= _MIN_OFFSET_FRACTION * tolerance:
        return f"{name} is changing faster than usual"
    value_text, expected_text = (
        format_value(_round_to(each, tolerance), unit, digits=9) for each in (value, expected)
    )
    phrase = f"{name} is {value_text}, expected {expected_text}"
    if (predictor := evidence.predictors.get(name)) is not None:
        predictor_value = evidence.values.item(row, channels.index(predictor))
        if not math.isnan(predictor_value):
            phrase += f" at {predictor} {format_value(predictor_value, units.get(predictor, ''))}"
    return phrase


def _round_to(value: float, tolerance: float) -> float:
    """Round `value` to the leading digit of `tolerance`, since further digits are noise."""
    return round(value, -math.floor(math.log10(tolerance))) + 0.0


def _build_capture(anomaly: Anomaly, evidence: Evidence, channels: tuple[str, ...]) -> Capture:
    captured = {}
    for name in [*anomaly.signs][:_MAX_CAPTURED_CHANNELS]:
        index = channels.index(name)
        values, expected = (_to_series(array[:, index]) for array in (evidence.values, evidence.expected))
        captured[name] = CapturedChannel(values, expected, evidence.tolerance.item(-1, index))
    return Capture(tuple(evidence.times_s.tolist()), captured)


def _to_series(values: Floats) -> tuple[float | None, ...]:
    return tuple(None if math.isnan(value) else value for value in values.tolist())
