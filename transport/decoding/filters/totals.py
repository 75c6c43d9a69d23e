"""Recognizes running totals by their values, for channels whose names say nothing."""

import re

import msgspec
import numpy as np

from summaries.core.microclusters import Floats
from transport.decoding.fields.roles import RoleResolver, may_be_unnamed_total
from transport.decoding.parameters import COUNTER_PARAMETERS
from transport.limits import MAX_HELD_DEVICES, MAX_TRACKED_CHANNELS
from transport.readings import Batch


class _Trend(msgspec.Struct):
    last_value: float = np.nan
    increase_count: int = 0
    reset_count: int = 0
    has_fractions: bool = False

    def add_values(self, values: Floats) -> bool:
        """Count the steps of `values`, and return whether each decrease is a reset to nearly zero."""
        values = np.append(self.last_value, values[~np.isnan(values)])
        previous, current = values[:-1], values[1:]
        is_decrease = current < previous
        self.last_value = values.item(-1)
        self.increase_count += int((current > previous).sum())
        self.has_fractions |= bool((current % 1).any())
        self.reset_count += int(is_decrease.sum())
        is_reset = current[is_decrease] <= COUNTER_PARAMETERS.reset_fraction * previous[is_decrease]
        return bool(is_reset.all() and not (current < 0).any())

    def is_total(self, name: str) -> bool:
        # An unnamed column with fractions may be a probe that is heating up.
        if re.fullmatch(r"c\d+", name) and self.has_fractions and not self.reset_count:
            return False
        return self.increase_count >= max(
            COUNTER_PARAMETERS.min_increase_count,
            COUNTER_PARAMETERS.min_increases_per_reset * self.reset_count,
        )


class _DeviceTrends(msgspec.Struct):
    trends: dict[str, _Trend]
    row_count: int = 0


class TotalDetector:
    """Examines each device's first rows, without buffering them. A file's first batch is examined whole."""

    def __init__(self, roles: RoleResolver, *, is_file: bool) -> None:
        self._roles = roles
        self._is_file = is_file
        self._devices: dict[str | None, _DeviceTrends | None] = {}
        """None for a device whose examination has ended."""
        self._trend_count = 0

    def has_examined(self, device: str | None) -> bool:
        return device in self._devices and self._devices[device] is None

    def find_totals(self, batch: Batch) -> tuple[int, list[str]]:
        """Return the channels that `batch` shows to be totals, and the row from which they are so treated."""
        if batch.device not in self._devices and len(self._devices) < MAX_HELD_DEVICES:
            self._devices[batch.device] = self._start_device(batch.channels)
        if (device := self._devices.get(batch.device)) is None:
            return 0, []
        row_count = len(batch) if self._is_file else COUNTER_PARAMETERS.trend_row_count - device.row_count
        self._trend_count -= len(device.trends)
        device.trends = {
            name: trend
            for name, trend in device.trends.items()
            if name not in batch.channels
            or trend.add_values(batch.values[:row_count, batch.channels.index(name)])
        }
        device.row_count += len(batch)
        if device.trends and device.row_count < COUNTER_PARAMETERS.trend_row_count:
            self._trend_count += len(device.trends)
            return 0, []
        self._devices[batch.device] = None
        names = [name for name, trend in device.trends.items() if trend.is_total(name)]
        # A device that sends nothing else would be left with no stream.
        return 0 if self._is_file else row_count, names if set(batch.channels) - set(names) else []

    def _start_device(self, channels: tuple[str, ...]) -> _DeviceTrends | None:
        names = [name for name in channels if may_be_unnamed_total(name) and not self._roles.is_kept(name)]
        if not names or self._trend_count + len(names) > MAX_TRACKED_CHANNELS:
            return None
        self._trend_count += len(names)
        return _DeviceTrends({name: _Trend() for name in names})
