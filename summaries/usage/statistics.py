"""The additive usage statistics of a stream over any period.

>>> monday = Usage(durations_s={1: 600.0, 2: 200.0}, transitions={(1, 2): 3, (2, 1): 2})
>>> week = Usage.from_parts([monday, monday])
>>> week.compute_shares(), week.count_starts()
({1: 0.75, 2: 0.25}, {2: 6, 1: 4})
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np

from summaries.core.microclusters import Floats, Ints

NO_MODE = -1
MAX_DWELL_BIN = 63
_DWELL_BINS_PER_OCTAVE = 2
# With fewer, the incomplete visits at a period's ends bias the mean dwell time.
_MIN_MEAN_VISITS = 10
_MIN_COMPLETED_FRACTION = 0.25


@dataclass(frozen=True, slots=True)
class Usage:
    """Each field adds across time and gateways. The mode id -1 stands for no mode."""

    durations_s: dict[int, float] = field(default_factory=dict)
    """The time in each mode. A gap in the data counts for none, not even for -1."""
    transitions: dict[tuple[int, int], int] = field(default_factory=dict)
    """The number of changes between consecutive modes, by (from, to)."""
    dwell_counts: dict[tuple[int, int], int] = field(default_factory=dict)
    """The number of completed visits, by (mode, bin). Bin k starts at 2^(k/2) seconds, and bin 0 at 0."""
    counters: dict[tuple[int, str], float] = field(default_factory=dict)
    """The increase of each running total, by (mode, name). The increase during a gap is under -1."""
    estimated_s: float = 0.0
    """The part of `durations_s` that was estimated from reading counts, and has no other statistics."""

    @classmethod
    def from_parts(cls, parts: Iterable[Usage]) -> Self:
        """Return the sum of `parts`."""
        parts = list(parts)
        return cls(
            sum_by_key(*part.durations_s.items() for part in parts),
            sum_by_key(*part.transitions.items() for part in parts),
            sum_by_key(*part.dwell_counts.items() for part in parts),
            sum_by_key(*part.counters.items() for part in parts),
            sum((part.estimated_s for part in parts), 0.0),
        )

    @classmethod
    def from_reading_counts(cls, mode_readings: Mapping[int, int], span_s: float) -> Self:
        """Estimate the durations of evenly spaced readings, whose first and last are `span_s` apart."""
        period_s = span_s / max(1, sum(mode_readings.values()) - 1)
        durations_s = {mode: count * period_s for mode, count in mode_readings.items() if period_s}
        return cls(durations_s, estimated_s=sum(durations_s.values(), 0.0))

    @property
    def duration_s(self) -> float:
        """The time that the readings cover."""
        return sum(self.durations_s.values(), 0.0)

    def split_at(self, fractions: Sequence[float]) -> list[Usage]:
        """Divide every statistic at the ascending `fractions`. Counts stay integers, and keep their sums."""

        def divide_counts[K](counts: dict[K, int], lower: float, upper: float) -> dict[K, int]:
            return {key: round(count * upper) - round(count * lower) for key, count in counts.items()}

        return [
            Usage(
                {mode: duration_s * (upper - lower) for mode, duration_s in self.durations_s.items()},
                divide_counts(self.transitions, lower, upper),
                divide_counts(self.dwell_counts, lower, upper),
                {key: increase * (upper - lower) for key, increase in self.counters.items()},
                self.estimated_s * (upper - lower),
            )
            for lower, upper in pairwise([0.0, *fractions, 1.0])
        ]

    def compute_shares(self) -> dict[int, float]:
        """Return each mode's fraction of `duration_s`."""
        total_s = self.duration_s
        return {mode: duration_s / total_s for mode, duration_s in self.durations_s.items() if total_s}

    def count_starts(self) -> dict[int, int]:
        """Return the number of transitions into each mode."""
        return sum_by_key((mode, count) for (_, mode), count in self.transitions.items())

    def sum_counters(self) -> dict[str, float]:
        """Return the increase of each running total over all modes and gaps."""
        return sum_by_key((name, increase) for (_, name), increase in self.counters.items())

    def get_mode_counters(self, mode: int) -> dict[str, float]:
        """Return the increase of each running total while in `mode`."""
        return {name: self.counters.get((mode, name), 0.0) for _, name in self.counters}

    def get_dwell_histogram(self, mode: int) -> list[tuple[float, float, int]]:
        """Return the lower bound, upper bound and visit count of each occupied bin of `mode`, in order."""
        return [
            (_compute_bin_start_s(index) if index else 0.0, _compute_bin_start_s(index + 1), count)
            for (visited_mode, index), count in sorted(self.dwell_counts.items())
            if visited_mode == mode
        ]

    def estimate_median_dwell_s(self, mode: int) -> float | None:
        """Return the median duration of a visit to `mode`, within its bin.

        Returns None if a few completed visits cover little of the mode's time, and so are not typical.
        """
        histogram = self.get_dwell_histogram(mode)
        visit_count = sum(count for *_, count in histogram)
        completed_s = sum(upper_s * count for _, upper_s, count in histogram)
        if visit_count < _MIN_MEAN_VISITS and completed_s < _MIN_COMPLETED_FRACTION * self.durations_s.get(
            mode, 0
        ):
            return None
        if visit_count >= _MIN_MEAN_VISITS and not self.estimated_s:
            # A bin is 41% wide, so the mean is the better estimate for visits within two adjacent bins.
            mean_s = self.durations_s.get(mode, 0.0) / visit_count
            is_regular = histogram[-1][0] <= histogram[0][1]
            if is_regular and histogram[0][0] <= mean_s < histogram[-1][1]:
                return mean_s
        rank = visit_count / 2
        for lower_s, upper_s, count in histogram:
            if rank <= count:
                return lower_s + (upper_s - lower_s) * rank / count
            rank -= count
        return None


def sum_by_key[K, V: (int, float)](items: Iterable[tuple[K, V]]) -> dict[K, V]:
    """Return the sum of the values of each key in `items`."""
    sums: dict[K, V] = {}
    for key, value in items:
        sums[key] = sums[key] + value if key in sums else value
    return sums


def compute_dwell_bins(dwells_s: Floats) -> Ints:
    """Return the bin of `Usage.dwell_counts` for each of `dwells_s`."""
    bins = _DWELL_BINS_PER_OCTAVE * np.log2(np.maximum(dwells_s, 1.0))
    return np.minimum(bins, MAX_DWELL_BIN).astype(np.int64)


def _compute_bin_start_s(index: int) -> float:
    return float(2 ** (index / _DWELL_BINS_PER_OCTAVE))
