"""A batch of one stream's readings in time order: the input of every detector."""

import math
from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np

from summaries.core.microclusters import Floats, Ints, align_columns

_MAX_EVENT_SAMPLES = 3


class TimedBatch(msgspec.Struct, frozen=True, eq=False):
    channels: tuple[str, ...]
    values: Floats
    """Shape (n, d). NaN is a missing value."""
    times_s: Floats
    """Shape (n,), non-decreasing."""

    @classmethod
    def from_batches(cls, batches: Sequence[TimedBatch], channels: tuple[str, ...]) -> Self:
        values = np.concatenate([batch.align_channels(channels).values for batch in batches])
        return cls(channels, values, np.concatenate([batch.times_s for batch in batches]))

    def __len__(self) -> int:
        return len(self.times_s)

    def __getitem__(self, rows: slice | Ints) -> Self:
        return type(self)(self.channels, self.values[rows], self.times_s[rows])

    def align_channels(self, channels: tuple[str, ...]) -> Self:
        """Return the batch with its columns in the order of `channels`, and NaN for absent ones."""
        if channels == self.channels:
            return self
        return type(self)(channels, align_columns(self.values, self.channels, channels, np.nan), self.times_s)

    def count_before(self, time_s: float) -> int:
        return int(self.times_s.searchsorted(time_s))

    def select_event_samples(self) -> tuple[dict[str, float], ...]:
        """Return up to three evenly spaced readings, ending with the newest, for `Event.samples`."""
        rows = np.linspace(len(self) - 1, 0, min(len(self), _MAX_EVENT_SAMPLES))[::-1].astype(np.int64)
        return tuple(
            {name: value for name, value in zip(self.channels, row, strict=True) if not math.isnan(value)}
            for row in self.values[rows].tolist()
        )
