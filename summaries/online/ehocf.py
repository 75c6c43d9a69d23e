"""A sliding window over recent readings, as an exponential histogram of cluster features (EHOCF).

Rows are runs of consecutive readings, of sizes 1, 2, 4 and so on, with the smallest for the newest readings.
Only the oldest row can straddle the window's boundary, so the count has a relative error of at most ε, in
O(log(n) / ε) rows.

>>> histogram = Ehocf(["a"], epsilon=0.5)
>>> histogram.add_readings(MicroClusters.from_readings(["a"], np.ones((12, 1)), np.arange(12.0)))
>>> histogram.rows.weight.tolist()
[4.0, 2.0, 2.0, 2.0, 1.0, 1.0]

After Han, Song, Zhang, Wang, Wang and Wang, "Algorithm for clustering uncertain data streams based on
density".
"""

import math
from collections.abc import Sequence

import numpy as np

from summaries.core.microclusters import MicroClusters, compute_batch_rows
from summaries.serialization import State

WINDOW_S = 900.0
MIN_WINDOW_READINGS = 30


class Ehocf:
    """An exponential histogram over `channels`, whose count has a relative error of at most `epsilon`."""

    def __init__(self, channels: Sequence[str], epsilon: float) -> None:
        self.rows = MicroClusters.create_empty(channels)
        """In time order, oldest first."""
        self._max_level_size = math.ceil(1 / epsilon) + 1
        self._level_sizes: list[int] = []
        """The row count of each level, starting with the level of the newest and smallest rows."""

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def add_readings(self, readings: MicroClusters) -> None:
        """Append `readings`, one row each. One summation gives the same rows as adding them one by one."""
        if not len(readings):
            return
        rows = MicroClusters.from_tables([self.rows, readings])
        # A level is a list of start indexes into `rows`. Merging two adjacent runs drops the second start.
        level_end, level_sizes, levels = len(self.rows), [], []
        # Most starts that are carried into a level are evenly spaced, and are kept as a `range`.
        carried: list[int] = []
        carried_range = range(level_end, len(rows))
        for old_size in self._level_sizes + [0] * len(readings).bit_length():
            starts = [*range(level_end - old_size, level_end), *carried]
            level_end -= old_size
            overflow = max(0, len(starts) + len(carried_range) - self._max_level_size + 1) // 2 * 2
            range_overflow = max(0, overflow - len(starts))
            levels.append([*starts[overflow:], *carried_range[range_overflow:]])
            level_sizes.append(len(levels[-1]))
            carried, carried_range = starts[:overflow:2], carried_range[len(starts) % 2 : range_overflow : 2]
            if not overflow and not level_end:
                break
        self.rows = rows.sum_runs(np.array([*level for level in reversed(levels)]))
        self._level_sizes = level_sizes

    def expire_rows(self, before_s: float) -> None:
        """Drop the rows whose newest reading is older than `before_s`."""
        self.drop_oldest(int(self.rows.newest.searchsorted(before_s)))

    def drop_oldest(self, row_count: int) -> None:
        if row_count > 0:
            self.rows = self.rows.take(slice(row_count, None)).copy()
            while self._level_sizes and row_count >= self._level_sizes[-1]:
                row_count -= self._level_sizes.pop()
            if self._level_sizes:
                self._level_sizes[-1] -= row_count

    def merge(self, other: Ehocf) -> None:
        """Interleave the rows of `other` by time. The count's error bound becomes the sum of both bounds."""
        rows = MicroClusters.from_tables([self.rows, other.rows])
        rows = rows.take(rows.newest.argsort(kind="stable"))
        # From the newest row back, fill each output row to its level's size, and each level to its maximum.
        level_sizes, labels, free_weight = [0], [], 0.0
        for weight in rows.weight[::-1].tolist():
            if weight > free_weight:
                if level_sizes[-1] == self._max_level_size:
                    level_sizes.append(0)
                level_sizes[-1] += 1
                free_weight = 2.0 ** (len(level_sizes) - 1)
            free_weight -= weight
            labels.append(-sum(level_sizes))
        self.rows, self._level_sizes = rows.sum_by(np.array(labels[::-1], np.int64)), level_sizes

    def add_channels(self, names: Sequence[str]) -> None:
        self.rows = self.rows.align_channels([*self.rows.channels, *names])

    def to_state(self) -> State:
        return {"rows": self.rows, "level_sizes": self._level_sizes}

    def load_state(self, state: State) -> None:
        self.rows, self._level_sizes = state["rows"], list(state["level_sizes"])


class SlidingWindow(Ehocf):
    """The last `WINDOW_S` seconds or `MIN_WINDOW_READINGS` readings, whichever is longer, in `max_rows`."""

    def __init__(self, channels: Sequence[str], max_rows: int) -> None:
        super().__init__(channels, epsilon=1.0)
        self.resize(max_rows)

    @property
    def epsilon(self) -> float:
        return 1 / (self._max_level_size - 1)

    def resize(self, max_rows: int) -> None:
        # The level size allows for 12 levels. A fast stream that needs more rows gets a shorter window.
        self.max_rows, self._max_level_size = max_rows, min(11, max(2, max_rows // 12))
        if len(self.rows) > max_rows:
            self.merge(Ehocf(self.rows.channels, self.epsilon))
            self.trim_rows()

    def insert_readings(self, readings: MicroClusters) -> None:
        """Append `readings`, one row each, and drop the rows that have left the window."""
        expired_count = self._count_expired(readings)
        if expired_count:
            self.drop_oldest(len(self.rows))
        batch_size = compute_batch_rows(len(readings.channels))
        for batch in readings.take(slice(expired_count, None)).iterate_batches(batch_size):
            self.add_readings(batch)
        self.trim_rows()

    def trim_rows(self) -> None:
        """Drop the expired rows, and the oldest rows beyond `max_rows`."""
        self.drop_oldest(max(self._count_expired(self.rows), len(self.rows) - self.max_rows))

    @staticmethod
    def _count_expired(rows: MicroClusters) -> int:
        if not len(rows):
            return 0
        expired_count = rows.newest.searchsorted(rows.newest[-1] - WINDOW_S, side="right")
        newest_weights = rows.weight[: -MIN_WINDOW_READINGS - 1 : -1]
        required_count = newest_weights.cumsum().searchsorted(MIN_WINDOW_READINGS) + 1
        return int(max(0, min(expired_count, len(rows) - required_count)))
