"""Joins the partial updates in a byte stream into readings: NMEA sentences, tag updates and logged topics."""

import math
from collections import defaultdict
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np

from transport.decoding.options import DecodeOptions
from transport.decoding.parameters import HOLD_PARAMETERS
from transport.decoding.rows import ParsedRows
from transport.limits import MAX_HELD_DEVICES, MAX_READING_CHANNELS, MAX_TRACKED_CHANNELS


class _Update(NamedTuple):
    position: float
    device: str | None
    time_s: float
    values: dict[str, float]


class _DeviceUpdates(msgspec.Struct):
    pending: list[_Update] = []
    pending_channels: set[str] = set()
    held: dict[str, tuple[float, float]] = {}
    """The last value and time of each channel in a completed reading."""
    pending_since_s: float | None = None


class UpdateJoiner:
    """Joins a device's updates until a channel repeats, so that each value is in exactly one reading.

    With the `on_change` option, a reading also has the last value of each channel that it did not update.
    """

    def __init__(self, options: DecodeOptions) -> None:
        self._hold_s = options.hold_s
        self._is_filling = options.on_change
        self._devices: dict[str | None, _DeviceUpdates] = {}
        self._held_count = self._pending_count = 0
        self._readings: list[_Update] = []

    def join_updates(self, tables: list[ParsedRows]) -> list[ParsedRows]:
        """Return `tables` with the partial ones replaced by the readings that they complete."""
        complete_tables = []
        updates: list[_Update] = []
        partial_tables = [rows for rows in tables if rows.update_kind != "complete"]
        partial_devices = set(self._devices).union(*(rows.devices for rows in partial_tables))
        for rows in tables:
            # A device's complete messages are joined with its partial ones, like Tasmota's SENSOR and STATE.
            if rows.labels or (not self._is_filling and partial_devices.isdisjoint(rows.devices)):
                complete_tables.append(rows)
                continue
            times = [math.nan] * len(rows.values) if rows.times is None else rows.times.tolist()
            values = (dict(zip(rows.channels, row, strict=True)) for row in rows.values.tolist())
            updates += map(_Update, rows.positions.tolist(), rows.devices, times, values, strict=True)
        for update in sorted(updates, key=attrgetter("position")):
            if update.values:
                self._add_update(update)
        return complete_tables + self._drain_readings()

    def release_overdue_rows(self, now_s: float) -> list[ParsedRows]:
        """Complete each live reading that has all of its device's channels, or whose timeout has expired."""
        for device in self._devices.values():
            if device.pending:
                since_s = device.pending_since_s = min(now_s, device.pending_since_s or now_s)
                has_all_channels = device.held and device.pending_channels >= device.held.keys()
                if has_all_channels or now_s - since_s >= HOLD_PARAMETERS.join_timeout_s:
                    self._complete_reading(device, len(device.pending))
        return self._drain_readings()

    def flush(self) -> list[ParsedRows]:
        for device in self._devices.values():
            self._complete_reading(device, len(device.pending))
        return self._drain_readings()

    def _add_update(self, update: _Update) -> None:
        if update.device not in self._devices and len(self._devices) >= MAX_HELD_DEVICES:
            self._readings.append(update)
            return
        device = self._devices.setdefault(update.device, _DeviceUpdates())
        pending = device.pending
        if pending and (
            abs(update.time_s - pending[0].time_s) > self._hold_s
            or len(device.pending_channels) + len(update.values) > MAX_READING_CHANNELS
            or self._pending_count > MAX_TRACKED_CHANNELS
        ):
            self._complete_reading(device, len(pending))
        elif not device.pending_channels.isdisjoint(update.values):
            self._complete_reading(device, _find_reading_length(pending, update))
        device.pending.append(update)
        device.pending_channels.update(update.values)
        self._pending_count += len(update.values)

    def _complete_reading(self, device: _DeviceUpdates, update_count: int) -> None:
        if not update_count:
            return
        updates, device.pending = device.pending[:update_count], device.pending[update_count:]
        values = {**update.values for update in updates}
        time_s = next((update.time_s for update in updates if not math.isnan(update.time_s)), math.nan)
        device.pending_channels -= values.keys()
        device.pending_since_s = None
        self._pending_count -= len(values)
        for name, value in values.items():
            is_new = name not in device.held
            if not is_new or (
                self._held_count < MAX_TRACKED_CHANNELS and len(device.held) < MAX_READING_CHANNELS
            ):
                self._held_count += is_new
                device.held[name] = value, time_s
        if self._is_filling:
            held = device.held.items()
            values = {
                name: value for name, (value, at_s) in held if not time_s - at_s > self._hold_s
            } | values
        self._readings.append(updates[0]._replace(time_s=time_s, values=values))

    def _drain_readings(self) -> list[ParsedRows]:
        readings_by_channels = defaultdict(list)
        for reading in self._readings:
            readings_by_channels[tuple(reading.values)].append(reading)
        self._readings = []
        tables = []
        for channels, readings in readings_by_channels.items():
            positions, devices, times, values = zip(*readings, strict=True)
            matrix, times_s = np.array([list(each.values()) for each in values]), np.array(times)
            has_times = not np.isnan(times_s).all()
            tables.append(
                ParsedRows(channels, matrix, devices, np.array(positions), times_s if has_times else None)
            )
        return tables


def _find_reading_length(pending: list[_Update], update: _Update) -> int:
    """Return how many of `pending` form one reading, now that `update` repeats a channel.

    The reading ends at the longest pause after the repeated channel, so a log that starts in the middle of a
    burst of messages does not join the end of each burst to the start of the next.
    """
    first = max(
        index for index, each in enumerate(pending) if not each.values.keys().isdisjoint(update.values)
    )
    times_s = [each.time_s for each in (*pending[first:], update)]
    pauses_s = [later - earlier for earlier, later in pairwise(times_s)]
    longest_s = max(pauses_s)
    return first + 1 + pauses_s.index(longest_s) if longest_s > 2 * pauses_s[-1] >= 0 else len(pending)
