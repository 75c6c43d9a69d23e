"""Maps devices to machines: joins several devices into one stream, and renames and scales channels.

>>> pump = MachineSettings(devices=("ttyUSB0",), rename={"c1": "bar"}, scale={"bar": 0.01})
>>> batch = MachineMapper({"pump": pump}).map_batch(Batch("ttyUSB0", ("c1",), np.array([[250.0]])), now_s=0)
>>> batch.device, batch.channels, batch.values.tolist()
('pump', ('bar',), [[2.5]])
"""

from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np

from agent.settings.machine import DEFAULT_MACHINE, MachineSettings, assign_devices
from summaries.core.microclusters import Floats
from summaries.units import parse_seconds
from transport.limits import MAX_READING_CHANNELS
from transport.readings import Batch


class _HeldSeries(msgspec.Struct, frozen=True):
    """One channel's values in its latest batch, preceded by the last value before that batch."""

    device: str | None
    times_s: Floats
    values: Floats

    def sample_values(self, times_s: Floats, hold_s: float) -> Floats:
        """Return the latest value at each of `times_s` (zero-order hold), or NaN if older than `hold_s`."""
        latest = np.searchsorted(self.times_s, times_s, side="right") - 1
        is_valid = (latest >= 0) & (times_s - self.times_s[latest] <= hold_s)
        return np.where(is_valid, self.values[latest], np.nan)


class _Machine:
    def __init__(self, name: str | None, settings: MachineSettings) -> None:
        self._name = name
        self._settings = settings
        self._is_multi_device = len(settings.devices) > 1
        self._hold_s = parse_seconds(settings.hold)
        self._held_series: dict[str, _HeldSeries] = {}

    def map_batch(self, batch: Batch, now_s: float) -> Batch:
        batch = self._scale_values(self._rename_channels(batch))
        if batch.counters:
            totals = Batch(batch.device, tuple(batch.counters), np.column_stack([*batch.counters.values()]))
            totals = self._scale_values(self._rename_channels(totals))
            batch = replace(batch, counters=dict(zip(totals.channels, totals.values.T, strict=True)))
        if self._is_multi_device:
            batch = self._join_held_values(
                batch, np.full(len(batch), now_s) if batch.times is None else batch.times
            )
        return replace(batch, device=self._name or batch.device)

    def _rename_channels(self, batch: Batch) -> Batch:
        rename = self._settings.rename
        full_names = [f"{batch.device}.{name}" if self._is_multi_device else name for name in batch.channels]
        names = [
            rename.get(full, rename.get(name, full))
            for full, name in zip(full_names, batch.channels, strict=True)
        ]
        channels = tuple(dict.fromkeys(names))
        if len(channels) == len(names):
            return replace(batch, channels=channels)
        # Several columns map to one channel, as with two firmware versions. The first non-NaN value wins.
        values = np.full((len(batch), len(channels)), np.nan)
        for name, column in zip(names, batch.values.T, strict=True):
            merged = values[:, channels.index(name)]
            np.copyto(merged, column, where=np.isnan(merged))
        return replace(batch, channels=channels, values=values)

    def _scale_values(self, batch: Batch) -> Batch:
        scale, offset = self._settings.scale, self._settings.offset
        if not scale and not offset:
            return batch
        with np.errstate(over="ignore", invalid="ignore"):
            values = batch.values * [scale.get(name, 1.0) for name in batch.channels]
            values += [offset.get(name, 0.0) for name in batch.channels]
        return replace(batch, values=values)

    def _join_held_values(self, batch: Batch, times_s: Floats) -> Batch:
        """Return `batch` with the values that the machine's other devices had at `times_s`."""
        held = {
            name: series.sample_values(times_s, self._hold_s)
            for name, series in self._held_series.items()
            if series.device != batch.device and name not in batch.channels
        }
        for name, column in zip(batch.channels, batch.values.T, strict=True):
            self._hold_values(name, batch.device, times_s[~np.isnan(column)], column[~np.isnan(column)])
        values = np.column_stack([batch.values, *held.values()])
        return replace(batch, channels=(*batch.channels, *held), values=values)

    def _hold_values(self, name: str, device: str | None, times_s: Floats, values: Floats) -> None:
        previous = self._held_series.get(name)
        if not len(values) or (previous is None and len(self._held_series) >= MAX_READING_CHANNELS):
            return
        if previous is not None:
            times_s, values = np.append(previous.times_s[-1], times_s), np.append(previous.values[-1], values)
        order = np.argsort(times_s, kind="stable")
        self._held_series[name] = _HeldSeries(device, times_s[order], values[order])


class MachineMapper:
    """Applies `settings`, keyed by machine name, to batches. Conflicting settings raise UserError."""

    def __init__(self, settings: Mapping[str, MachineSettings]) -> None:
        machines = {
            name: _Machine(None if name == DEFAULT_MACHINE else name, each) for name, each in settings.items()
        }
        self._by_device = {device: machines[name] for device, name in assign_devices(settings).items()}

    def map_batch(self, batch: Batch, now_s: float) -> Batch:
        """Return `batch` as its machine's batch. `now_s` is the time of readings that have no timestamp."""
        machine = self._by_device.get(batch.device or "", self._by_device.get(DEFAULT_MACHINE))
        return machine.map_batch(batch, now_s) if machine else batch
