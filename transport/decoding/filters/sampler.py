"""Joins values that arrive on separate MQTT topics into one reading per device (zero-order hold)."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import compress, repeat
from operator import itemgetter

import msgspec
import numpy as np

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.options import DecodeOptions
from transport.decoding.parameters import HOLD_PARAMETERS
from transport.decoding.rows import ParsedRows
from transport.limits import MAX_HELD_DEVICES, MAX_READING_CHANNELS, MAX_TRACKED_CHANNELS

type _Reading = tuple[str | None, dict[str, float]]


class _PeakDetector(msgspec.Struct):
    """Selects, from the values that a channel had between two samples, those that the samples hide."""

    low: float = math.inf
    high: float = -math.inf
    """With `low`, the range of the values replaced since the last sample."""
    last_sample: float = math.nan
    mean_step: float = 0.0
    emitted_low: float = math.inf
    emitted_high: float = -math.inf

    def select_peaks(self, sample: float) -> tuple[float | None, float | None]:
        """Return the low and the high peak before `sample`: a new extreme, or a spike above the noise."""
        previous = sample if math.isnan(self.last_sample) else self.last_sample
        margin = HOLD_PARAMETERS.peak_step_factor * self.mean_step
        is_low = self.low < max(min(self.emitted_low, sample), min(previous, sample) - margin)
        is_high = self.high > min(max(self.emitted_high, sample), max(previous, sample) + margin)
        peaks = self.low if is_low else None, self.high if is_high else None
        self.emitted_low = min(self.emitted_low, self.low, sample)
        self.emitted_high = max(self.emitted_high, self.high, sample)
        self.mean_step += (abs(sample - previous) - self.mean_step) * HOLD_PARAMETERS.step_smoothing
        self.low, self.high, self.last_sample = math.inf, -math.inf, sample
        return peaks


class _HeldDevice(msgspec.Struct):
    values: dict[str, float] = {}
    last_seen_s: dict[str, float] = {}
    unsampled: set[str] = set()
    peak_detectors: dict[str, _PeakDetector] = {}
    is_offline: bool = False
    is_change_only: bool = False


class SampleAndHold:
    """Holds each value of a partial update for up to `options.hold`, and samples it every `options.tick`.

    A value's weight is therefore proportional to its duration, so the states of a device that publishes only
    on change are not under-counted. A device that also sends complete messages is sampled with each of them.
    """

    def __init__(self, options: DecodeOptions, diagnostics: DecodeDiagnostics) -> None:
        self._hold_s = options.hold_s
        self._tick_s = options.tick_s
        self._holds_all = options.on_change
        self._diagnostics = diagnostics
        self._devices: dict[str | None, _HeldDevice] = {}
        self._last_complete_s: dict[str | None, float] = {}
        """The time of each device's last complete message."""
        self._value_count = 0
        self.next_sample_s = math.inf

    def schedule_sample(self, now_s: float) -> None:
        """Schedule a sample one tick after `now_s` at the latest, so that it includes the other topics."""
        self.next_sample_s = min(self.next_sample_s, now_s + self._tick_s)

    def add_tables(self, tables: list[ParsedRows], now_s: float) -> list[ParsedRows]:
        """Hold the partial rows of `tables`, and return the complete ones with their devices' held values."""
        is_partial = [rows.update_kind != "complete" or self._holds_all for rows in tables]
        held_devices = set(self._devices).union(*(rows.devices for rows in compress(tables, is_partial)))
        output = []
        updates: list[tuple[float, ParsedRows, int, bool]] = []
        for rows, is_partial_table in zip(tables, is_partial, strict=True):
            devices = rows.find_unique_devices()
            if not is_partial_table and rows.channels:
                if len(self._last_complete_s) > MAX_HELD_DEVICES:
                    self._last_complete_s = {
                        name: now_s for name in self._last_complete_s if name in self._devices
                    }
                self._last_complete_s.update(zip(devices, repeat(now_s)))
            if held_devices.isdisjoint(devices):
                output.append(rows)
            else:
                updates += zip(
                    rows.positions.tolist(), repeat(rows), range(len(rows.values)), repeat(is_partial_table)
                )
        for _, rows, row, is_partial_table in sorted(updates, key=itemgetter(0)):
            name = rows.devices[row]
            if not is_partial_table:
                output += self._add_held_values(rows.select_rows(np.array([row])))
                continue
            for channel, value in zip(rows.channels, rows.values[row].tolist(), strict=True):
                self._hold_value(name, channel, value, now_s)
            if name in self._devices:
                self._devices[name].is_change_only = rows.update_kind == "change"
        return output

    def mark_offline(self, name: str) -> None:
        """Expire the values of the device `name` after their next sample: it may publish and then sleep.

        A `name` that ends in "/" applies to all devices with that prefix.
        """
        is_prefix = name.endswith("/")
        for each in (
            [each for each in self._devices if each and each.startswith(name)] if is_prefix else [name]
        ):
            if each in self._devices:
                self._devices[each].is_offline = True

    def sample_values(self, now_s: float) -> list[ParsedRows]:
        """Return one reading per device for each tick that has elapsed by `now_s`."""
        if now_s < self.next_sample_s:
            return []
        tick_count = int((now_s - self.next_sample_s) / self._tick_s) + 1
        self._expire_values(self.next_sample_s)
        self.next_sample_s = self.next_sample_s + tick_count * self._tick_s if self._devices else math.inf
        oldest_s = now_s - self._hold_s
        names = [name for name in self._devices if self._last_complete_s.get(name, -math.inf) < oldest_s]
        return self._sample_devices(names, min(tick_count, HOLD_PARAMETERS.max_catch_up_tick_count))

    def flush(self) -> list[ParsedRows]:
        """Return a final reading for each device that has unsampled values."""
        return self._sample_devices([name for name, device in self._devices.items() if device.unsampled], 1)

    def _hold_value(self, name: str | None, channel: str, value: float, now_s: float) -> None:
        """Store `value` for `channel` of the device `name`. NaN removes the held value."""
        device = self._devices.get(name) or _HeldDevice()
        if math.isnan(value):
            self._drop_value(device, channel)
            return
        if channel in device.unsampled and (replaced := device.values[channel]) != value:
            detector = device.peak_detectors.setdefault(channel, _PeakDetector())
            detector.low, detector.high = min(detector.low, replaced), max(detector.high, replaced)
            reason = "it changes more than once a tick; its peaks are kept"
            self._diagnostics.record_inference(channel, "sampled", reason, "tick")
        if channel not in device.values:
            is_device_limit_reached = name not in self._devices and len(self._devices) >= MAX_HELD_DEVICES
            if (
                is_device_limit_reached
                or self._value_count >= MAX_TRACKED_CHANNELS
                or len(device.values) >= MAX_READING_CHANNELS
            ):
                self._diagnostics.record_skip("too many held values")
                return
            self._value_count += 1
            self._devices[name] = device
        device.values[channel], device.last_seen_s[channel] = value, now_s
        device.unsampled.add(channel)
        device.is_offline = False
        self.schedule_sample(now_s)

    def _add_held_values(self, rows: ParsedRows) -> list[ParsedRows]:
        """Return the single complete row of `rows` with its device's held values, after any peaks."""
        name = rows.devices[0]
        if name not in self._devices:
            return [rows]
        device = self._devices[name]
        held = {channel: value for channel, value in device.values.items() if channel not in rows.channels}
        peaks = _build_rows([(name, peak) for peak in _pop_peaks(device)], rows.positions.item(0) - 0.5)
        values = np.append(rows.values, [list(held.values())], axis=1)
        return [*peaks, replace(rows, channels=(*rows.channels, *held), values=values)]

    def _sample_devices(self, names: list[str | None], tick_count: int) -> list[ParsedRows]:
        devices = {name: self._devices[name] for name in names}
        peaks = [
            (name, device.values | peak) for name, device in devices.items() for peak in _pop_peaks(device)
        ]
        return _build_rows(
            peaks + [(name, device.values) for name, device in devices.items()] * tick_count, 0
        )

    def _expire_values(self, now_s: float) -> None:
        oldest_s = now_s - self._hold_s
        for name, device in list(self._devices.items()):
            last_seen_s = max(device.last_seen_s.values(), default=-math.inf)
            if device.values:
                last_seen_s = max(last_seen_s, self._last_complete_s.get(name, -math.inf))
            if (device.is_offline and not device.unsampled) or last_seen_s < oldest_s:
                self._value_count -= len(self._devices.pop(name).values)
            elif not device.is_change_only and min(device.last_seen_s.values()) < oldest_s:
                for channel, seen_s in list(device.last_seen_s.items()):
                    # A binary value may not change for weeks. It is valid while the device publishes.
                    if seen_s < oldest_s and device.values[channel] not in (0, 1):
                        self._drop_value(device, channel)

    def _drop_value(self, device: _HeldDevice, channel: str) -> None:
        if channel in device.values:
            del device.values[channel], device.last_seen_s[channel]
            device.unsampled.discard(channel)
            device.peak_detectors.pop(channel, None)
            self._value_count -= 1


def _pop_peaks(device: _HeldDevice) -> list[dict[str, float]]:
    """Mark `device` as sampled, and return its channels' low peaks and high peaks, if there are any."""
    device.unsampled.clear()
    if not device.peak_detectors:
        return []
    peaks = {name: each.select_peaks(device.values[name]) for name, each in device.peak_detectors.items()}
    sides = (
        {name: value for name, pair in peaks.items() if (value := pair[side]) is not None} for side in (0, 1)
    )
    return list(filter(None, sides))


def _build_rows(readings: list[_Reading], position: float) -> list[ParsedRows]:
    readings_by_channels: defaultdict[tuple[str, ...], list[_Reading]] = defaultdict(list)
    for reading in readings:
        readings_by_channels[tuple(reading[1])].append(reading)
    return [
        ParsedRows(
            channels,
            np.array([list(values.values()) for _, values in group]),
            [name for name, _ in group],
            np.full(len(group), position, float),
        )
        for channels, group in readings_by_channels.items()
    ]
