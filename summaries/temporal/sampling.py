"""A fixed-size weighted sample of a stream's records, which merges with another stream's.

It is bottom-k sampling with forward decay: a record's priority is a Gumbel variate plus the logarithm of its
weight, and the k highest priorities are kept. The variate is a hash, so results are reproducible.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
lazy from numpy.typing import NDArray

from summaries.core.microclusters import Floats, Ints

type Singles = NDArray[np.float32]

# Multiples of the golden ratio modulo 1 cover a stream more evenly than random numbers do.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True, slots=True, eq=False)
class RecordSample:
    """n records, each of r rows over d channels."""

    priorities: Floats
    """(n,) In descending order."""
    intervals_s: Singles
    """(n, i) The time intervals that belong to each record."""
    values: Singles
    """(n, r, d) NaN is a missing value."""

    @classmethod
    def create_empty(cls, interval_count: int, row_count: int, channel_count: int) -> Self:
        values = np.empty((0, row_count, channel_count), np.float32)
        return cls(np.empty(0), np.empty((0, interval_count), np.float32), values)

    def __len__(self) -> int:
        return len(self.priorities)

    @property
    def nbytes(self) -> int:
        return self.priorities.nbytes + self.intervals_s.nbytes + self.values.nbytes

    def select_candidates(self, priorities: Floats, capacity: int) -> Ints:
        """Return the indexes of the `priorities` that would enter a sample of `capacity` records."""
        threshold = self.priorities[-1] if 0 < capacity <= len(self) else -np.inf
        indexes = (priorities > threshold).nonzero()[0]
        return indexes[np.argsort(-priorities[indexes])[:capacity]] if len(indexes) > capacity else indexes

    def merge(self, other: RecordSample, capacity: int, priority_offset: float = 0.0) -> Self:
        """Return the top `capacity` records of both, with `priority_offset` added to those of `other`."""
        priorities = np.concatenate([self.priorities, other.priorities + priority_offset])
        order = np.argsort(-priorities, kind="stable")[:capacity]
        intervals_s = np.concatenate([self.intervals_s, other.intervals_s])[order]
        return type(self)(priorities[order], intervals_s, np.concatenate([self.values, other.values])[order])

    def limit_records(self, capacity: int) -> Self:
        rows = np.arange(min(capacity, len(self)))
        return type(self)(self.priorities[rows], self.intervals_s[rows], self.values[rows])


def compute_priorities(sequence_numbers: Ints, log_weights: Floats) -> Floats:
    """Return the priority of each record, from its position in the stream and its log weight."""
    uniform = (sequence_numbers * _GOLDEN_RATIO % 1.0).clip(1e-12, 1 - 1e-12)
    priorities: Floats = log_weights - np.log(-np.log(uniform))
    return priorities
