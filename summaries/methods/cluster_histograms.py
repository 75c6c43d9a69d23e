"""One exponential histogram of cluster features (EHOCF) for each cluster of a window, in fixed memory.

The window is count-based, so inside the histograms a row's `newest` is a sequence number, not a time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from summaries.core.microclusters import Floats, Ints, MicroClusters, compute_row_bytes
from summaries.online.ehocf import Ehocf
from summaries.serialization import State

type MergeTargetSelector = Callable[[MicroClusters, MicroClusters], Ints]
"""Maps the evicted and the kept clusters to the kept row that each evicted one merges into; -1 for none."""

NOISE_INDEX = 0
"""The index of the histogram that accumulates the evicted clusters that have no merge target."""

# The cost of inserting a tuple is linear in the cluster count.
_MAX_CLUSTER_COUNT = 512
# The size of a histogram's Python objects, without its array data.
_HISTOGRAM_OVERHEAD_BYTES = 1100
# ε is raised until the budget fits this many histograms that each span the window.
_MIN_FULL_HISTOGRAM_COUNT = 8
_MIN_BUCKET_COUNT = 2
# Eviction is expensive, so it frees this fraction of the budget at once.
_EVICTION_FRACTION = 1 / 8


class ClusterHistograms:
    """The noise histogram, followed by one histogram for each cluster."""

    def __init__(self, channels: Sequence[str], memory_bytes: int, window_size: int, epsilon: float) -> None:
        self.channels = tuple(channels)
        self._memory_bytes, self._window_size, self._requested_epsilon = memory_bytes, window_size, epsilon
        self.histograms = [Ehocf(channels, self.epsilon)]
        self._newest_s = np.full(1, -np.inf)

    @property
    def epsilon(self) -> float:
        """The requested ε, or the minimum that the memory budget allows if that is larger."""
        return max(self._requested_epsilon, 1 / max(1, self._rows_per_histogram // self._level_count - 1))

    @property
    def nbytes(self) -> int:
        return int(self._compute_sizes().sum())

    @property
    def max_cluster_count(self) -> int:
        """The number of one-row clusters that fit in the budget; at least 1."""
        size_bytes = compute_row_bytes(len(self.channels)) + _HISTOGRAM_OVERHEAD_BYTES
        return max(1, min(self._memory_bytes // size_bytes, _MAX_CLUSTER_COUNT) - 1)

    def compute_totals(self) -> MicroClusters:
        """Return the sum of each histogram as one row, with `newest` in seconds."""
        totals = MicroClusters.allocate_rows(self.channels, len(self.histograms))
        indexes = np.repeat(np.arange(len(totals)), [len(histogram.rows) for histogram in self.histograms])
        totals.add_at(indexes, MicroClusters.from_tables([histogram.rows for histogram in self.histograms]))
        return replace(totals, newest=self._newest_s.copy())

    def add_tuples(self, tuples: MicroClusters, sequence_numbers: Floats, indexes: Ints) -> None:
        """Add each tuple to the histogram at its entry of `indexes`. Indexes past the end are created."""
        new_count = max(0, int(indexes.max()) + 1 - len(self.histograms))
        self.histograms += [Ehocf(self.channels, self.epsilon) for _ in range(new_count)]
        self._newest_s = np.append(self._newest_s, [-np.inf] * new_count)
        np.maximum.at(self._newest_s, indexes, tuples.newest)
        order = indexes.argsort(kind="stable")
        rows = replace(tuples, newest=sequence_numbers).take(order)
        distinct, starts, counts = np.unique(indexes[order], return_index=True, return_counts=True)
        for index, start, end in zip(distinct, starts, starts + counts, strict=True):
            histogram, new_rows = self.histograms[index], rows.take(slice(start, end))
            if self._bucket_count:
                self.histograms[index] = self._build_histogram(histogram.rows, new_rows)
            else:
                histogram.add_readings(new_rows)

    def expire_rows(self, min_sequence_number: float) -> None:
        """Drop the rows whose newest tuple precedes `min_sequence_number`, and then the empty clusters."""
        for histogram in self.histograms:
            histogram.expire_rows(min_sequence_number)
        self._keep_histograms(
            [
                index
                for index, histogram in enumerate(self.histograms)
                if len(histogram.rows) or index == NOISE_INDEX
            ]
        )

    def evict_clusters(self, select_targets: MergeTargetSelector) -> bool:
        """Merge the lightest clusters into others until the rest fit. Return whether that was needed."""
        if self._is_within_budget():
            return False
        while not self._is_within_budget() and len(self.histograms) > 1:
            sizes, totals = self._compute_sizes(), self.compute_totals()
            order = 1 + np.lexsort((-totals.newest[1:], -totals.weight[1:]))
            capacity_bytes = (1 - _EVICTION_FRACTION) * self._memory_bytes - sizes[NOISE_INDEX]
            kept_count = min(
                int(sizes[order].cumsum().searchsorted(capacity_bytes)),
                int((1 - _EVICTION_FRACTION) * _MAX_CLUSTER_COUNT),
            )
            kept, evicted = np.sort(order[:kept_count]), order[kept_count:]
            targets = select_targets(totals.take(evicted), totals.take(kept))
            self._merge_histograms(evicted, np.append(kept, NOISE_INDEX)[targets])
            self._keep_histograms([NOISE_INDEX, *kept])
        excess_bytes = self.nbytes - self._memory_bytes
        self.histograms[NOISE_INDEX].drop_oldest(
            math.ceil(excess_bytes / compute_row_bytes(len(self.channels)))
        )
        return True

    def add_histograms(self, other: ClusterHistograms, sequence_offset: float) -> None:
        """Add copies of the histograms of `other`, with `sequence_offset` added to their sequence numbers."""
        copies = [self._shift_histogram(histogram, sequence_offset) for histogram in other.histograms]
        noise_rows = self.histograms[NOISE_INDEX].rows
        self.histograms[NOISE_INDEX] = self._build_histogram(noise_rows, copies[NOISE_INDEX].rows)
        self.histograms += copies[1:]
        self._newest_s[NOISE_INDEX] = max(self._newest_s[NOISE_INDEX], other._newest_s[NOISE_INDEX])
        self._newest_s = np.append(self._newest_s, other._newest_s[1:])

    def rebuild_histograms(self, channels: Sequence[str], memory_bytes: int) -> None:
        """Apply new `channels` or `memory_bytes`, which can change ε. Call `evict_clusters` afterwards."""
        old_resolution = self.epsilon, self._bucket_count
        self.channels, self._memory_bytes = tuple(channels), memory_bytes
        tables = [histogram.rows.align_channels(channels) for histogram in self.histograms]
        self.histograms = [
            self._load_histogram(histogram.to_state() | {"rows": rows})
            if (self.epsilon, self._bucket_count) == old_resolution
            else self._build_histogram(rows)
            for histogram, rows in zip(self.histograms, tables, strict=True)
        ]

    def to_state(self) -> State:
        states = [histogram.to_state() for histogram in self.histograms]
        # One concatenated table, so that the channel names are stored once.
        rows = MicroClusters.from_tables([state["rows"] for state in states])
        return {
            "rows": rows,
            "levels": [state["level_sizes"] for state in states],
            "newest_s": self._newest_s,
        }

    def load_state(self, state: State) -> None:
        self.histograms, self._newest_s, start = [], state["newest_s"].copy(), 0
        for level_sizes in state["levels"]:
            rows = state["rows"].take(slice(start, start + sum(level_sizes)))
            self.histograms.append(self._load_histogram({"rows": rows.copy(), "level_sizes": level_sizes}))
            start += len(rows)

    @property
    def _rows_per_histogram(self) -> int:
        data_bytes = self._memory_bytes // _MIN_FULL_HISTOGRAM_COUNT - _HISTOGRAM_OVERHEAD_BYTES
        return data_bytes // compute_row_bytes(len(self.channels))

    @property
    def _level_count(self) -> float:
        return max(1, math.log2(self._window_size * self._requested_epsilon + 1))

    @property
    def _bucket_count(self) -> int:
        """The number of fixed-width buckets that replace the levels if two rows a level do not fit, or 0."""
        if self._rows_per_histogram < 2 * self._level_count:
            return max(_MIN_BUCKET_COUNT, self._rows_per_histogram - 1)
        return 0

    def _compute_sizes(self) -> Ints:
        row_counts = np.array([len(histogram.rows) for histogram in self.histograms])
        return row_counts * compute_row_bytes(len(self.channels)) + _HISTOGRAM_OVERHEAD_BYTES

    def _is_within_budget(self) -> bool:
        return self.nbytes <= self._memory_bytes and len(self.histograms) <= _MAX_CLUSTER_COUNT

    def _keep_histograms(self, indexes: list[int]) -> None:
        self.histograms = [self.histograms[index] for index in indexes]
        self._newest_s = self._newest_s[indexes]

    def _merge_histograms(self, sources: Ints, targets: Ints) -> None:
        np.maximum.at(self._newest_s, targets, self._newest_s[sources])
        for target in set(targets.tolist()):
            tables = [self.histograms[index].rows for index in (target, *sources[targets == target])]
            self.histograms[target] = self._build_histogram(*tables)

    def _build_histogram(self, *tables: MicroClusters) -> Ehocf:
        """Build a histogram from rows of any weights, in any order."""
        rows = MicroClusters.from_tables(tables)
        if self._bucket_count:
            rows = rows.sum_by((rows.newest * self._bucket_count // self._window_size).astype(np.int64))
        single_level = self._load_histogram({"rows": rows, "level_sizes": [len(rows)]})
        if self._bucket_count:
            return single_level
        histogram = Ehocf(self.channels, self.epsilon)
        histogram.merge(single_level)
        return histogram

    def _shift_histogram(self, histogram: Ehocf, sequence_offset: float) -> Ehocf:
        rows = replace(histogram.rows.copy(), newest=histogram.rows.newest + sequence_offset)
        return self._load_histogram(histogram.to_state() | {"rows": rows})

    def _load_histogram(self, state: State) -> Ehocf:
        histogram = Ehocf(self.channels, self.epsilon)
        histogram.load_state(state)
        return histogram
