"""Exact statistics for each channel. They do not decay, and they add without loss.

>>> first = ChannelTotals.from_readings(["temp_c"], np.array([[20.0], [22.0]]))
>>> second = ChannelTotals.from_readings(["temp_c"], np.array([[24.0], [np.nan]]))
>>> ChannelTotals.from_parts([first, second]).to_statistics()
{'temp_c': {'count': 3, 'mean': 22.0, 'sd': 2.0, 'min': 20.0, 'max': 24.0}}
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from summaries.core.microclusters import MAX_ABS_VALUE, Floats, add_moments, align_columns

# The count, mean, scatter, minimum and maximum of a channel with no values.
_FILL_VALUES = (0.0, 0.0, 0.0, np.inf, -np.inf)


@dataclass(frozen=True, slots=True, eq=False)
class ChannelTotals:
    """Each array has one entry for each channel. Counts are integers, exact up to 2^53."""

    channels: tuple[str, ...]
    count: Floats
    mean: Floats
    scatter: Floats
    minimum: Floats
    """+inf where `count` is 0."""
    maximum: Floats
    """-inf where `count` is 0."""

    @classmethod
    def from_readings(cls, channels: Sequence[str], values: Floats) -> Self:
        """Compute the totals of the (n, d) `values`. NaN is a missing value."""
        columns = np.array(values.T, np.float64, order="C")
        is_missing = ~(np.abs(columns) <= MAX_ABS_VALUE)
        columns[is_missing] = np.nan
        minimum = np.fmin.reduce(columns, axis=1, initial=np.inf)
        maximum = np.fmax.reduce(columns, axis=1, initial=-np.inf)
        count = len(values) - is_missing.sum(axis=1, dtype=np.float64)
        columns[is_missing] = 0.0
        # The clip makes the mean of equal values exact, so that their scatter is 0.
        mean = np.where(count > 0, (columns.sum(axis=1) / np.maximum(count, 1)).clip(minimum, maximum), 0.0)
        columns -= mean[:, None]
        columns[is_missing] = 0.0
        return cls(tuple(channels), count, mean, np.vecdot(columns, columns), minimum, maximum)

    @classmethod
    def create_empty(cls, channels: Sequence[str] = ()) -> Self:
        return cls.from_readings(channels, np.empty((0, len(channels))))

    @classmethod
    def from_parts(cls, parts: Sequence[ChannelTotals]) -> Self:
        """Add `parts`, with their channels matched by name."""
        if not parts:
            return cls.create_empty()
        channels = tuple(dict.fromkeys(name for part in parts for name in part.channels))
        stacked = np.array([part._align_arrays(channels) for part in parts]).swapaxes(0, 1)
        count, mean, scatter = np.zeros((3, 1, len(channels)))
        mean[0] = stacked[1, 0]
        add_moments(
            (count, mean, scatter), np.zeros(len(parts), np.int64), (stacked[0], stacked[1], stacked[2])
        )
        return cls(channels, count[0], mean[0], scatter[0], stacked[3].min(axis=0), stacked[4].max(axis=0))

    def to_statistics(self) -> dict[str, dict[str, float]]:
        """Return the count, mean, sample standard deviation, min and max of each channel that has values."""
        columns = (array.tolist() for array in self._align_arrays(self.channels))
        return {
            name: {
                "count": int(count),
                "mean": mean,
                "sd": math.sqrt(scatter / max(count - 1, 1)),
                "min": minimum,
                "max": maximum,
            }
            for name, count, mean, scatter, minimum, maximum in zip(self.channels, *columns, strict=True)
            if count
        }

    def _align_arrays(self, channels: tuple[str, ...]) -> list[Floats]:
        arrays = [self.count, self.mean, self.scatter, self.minimum, self.maximum]
        if channels == self.channels:
            return arrays
        return [
            align_columns(array, self.channels, channels, fill_value)
            for array, fill_value in zip(arrays, _FILL_VALUES, strict=True)
        ]
