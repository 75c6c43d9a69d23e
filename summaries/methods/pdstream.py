"""PDStream: a cluster is a connected component of dense grid cells that share faces.

Zhang and Zeng, 2009, "Real-time data stream clustering based on damped window and pruning dimension tree".
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters, factorize_labels
from summaries.core.neighbors import find_nearest, find_nearest_pairs
from summaries.core.statistics import compute_weighted_quantile
from summaries.methods.graph import find_components, find_face_neighbors, hash_cells, renumber_clusters
from summaries.methods.parameter_checks import check_count, check_flag, check_positive, is_number
from summaries.methods.postprocessing import drop_small_clusters, postprocess_labels
from summaries.methods.preclustering import fit_within_mode_scaler
from summaries.methods.scaling import estimate_bandwidth
from summaries.online.dimension_tree import DimensionTree, count_half_lives
from summaries.online.grid import DeclaredGrid
from summaries.serialization import State

# The defaults of ξ and β when `ranges` is given.
_DEFAULT_INTERVAL_COUNT = 20
_DEFAULT_BETA = 2.0
_MAX_INTERVAL_COUNT = 1_000_000
_PLACEHOLDER_RANGE = (0.0, 1.0)
# Without `ranges`, ξ intervals span this many within-mode deviations.
_RANGE_DEVIATIONS = 4.0
# An estimated interval is this fraction of the k-NN radius, and at least this many row widths or
# quantization steps.
_RADIUS_FRACTION = 0.9
_MIN_CELL_WIDTHS_PER_INTERVAL = 1.2
# An estimated β is this value, or lower if sparse cells would have over this fraction of the weight.
_MAX_ESTIMATED_BETA = 0.5
_MAX_SPARSE_FRACTION = 0.1
# With an estimated β, a sparse cell within this many intervals of a cluster joins it.
_BORDER_INTERVALS = 2.0
# A cluster within that distance of one that is over this many times as heavy also joins it.
_BORDER_WEIGHT_RATIO = 4
# Adaptive pruning runs when the cell count has grown by this factor, so its amortized cost is constant.
_PRUNING_GROWTH_FACTOR = 2
_MIN_PRUNING_CELL_COUNT = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class Connected:
    """PDStream's parameters. With `ranges` it is the published algorithm; otherwise it estimates a grid.

    Raises:
        ValueError: If a parameter is out of range, or `period_s` is given without `ranges`.
    """

    name: ClassVar[str] = "connected"

    ranges: Mapping[str, Sequence[float]] | None = None
    """The minimum and maximum of each channel. A channel without a range has a single interval."""
    intervals: int | None = None
    """ξ: the number of intervals in each range."""
    beta: float | None = None
    """β: the density threshold over the mean cell density; without `ranges`, that of the occupied cells."""
    decay: float | None = None
    """λ: the fraction of a reading's weight that remains after a second. By default, from the half-life."""
    period_s: float | None = None
    """The time between prunings. By default it adapts to the rate of new sparse cells."""
    spare_growing: bool = True
    """Whether pruning keeps the sparse cells whose recent arrival rate would make them dense."""

    def __post_init__(self) -> None:
        if self.intervals is not None:
            check_count("intervals", self.intervals, maximum=_MAX_INTERVAL_COUNT)
        check_positive("beta", self.beta)
        check_positive("decay", self.decay, maximum=1)
        check_positive("period_s", self.period_s)
        check_flag("spare_growing", self.spare_growing)
        if self.ranges is not None:
            object.__setattr__(self, "ranges", _validate_ranges(self.ranges))
        elif self.period_s is not None:
            raise ValueError("period_s prunes a declared grid, so give ranges too")

    def create_summary(
        self, channels: Sequence[str], memory_bytes: int, half_life_s: float | None
    ) -> PdStreamSummary | DimensionTree:
        if self.decay is not None:
            half_life_s = math.inf if self.decay == 1 else -1 / math.log2(self.decay)
        if self.ranges is None:
            return DimensionTree(channels, memory_bytes, half_life_s)
        return PdStreamSummary(
            channels,
            memory_bytes,
            half_life_s,
            ranges=self.ranges,
            interval_count=self.intervals or _DEFAULT_INTERVAL_COUNT,
            beta=self.beta or _DEFAULT_BETA,
            period_s=self.period_s,
            keep_growing_cells=self.spare_growing,
        )

    def cluster_summary(self, summary: PdStreamSummary | DimensionTree) -> Ints:
        table = summary.table()
        if not len(table):
            return np.zeros(0, np.int64)
        paths = (
            summary.tree.compute_paths()
            if isinstance(summary, PdStreamSummary)
            else self._estimate_paths(table)
        )
        row_cells, cell_rows = factorize_labels(hash_cells(paths))
        paths, density = paths[cell_rows], np.bincount(row_cells, table.weight)
        if self.beta is None:
            return postprocess_labels(table, _cluster_with_estimated_threshold(paths, density)[row_cells])
        threshold = summary.threshold if isinstance(summary, PdStreamSummary) else self.beta * density.mean()
        return cluster_dense_cells(paths, density, threshold)[row_cells]

    def _estimate_paths(self, table: MicroClusters) -> Ints:
        """Return each row's coordinates on a grid that is coarse enough to leave no empty cell in a mode."""
        scaler = fit_within_mode_scaler(table)
        if self.intervals:
            length = _RANGE_DEVIATIONS / self.intervals
        else:
            length = estimate_bandwidth(table, scaler, _RADIUS_FRACTION)
        points = scaler.limit_cell_width(table, length / _MIN_CELL_WIDTHS_PER_INTERVAL).compute_points(table)
        return np.floor(points / length + 0.5).astype(np.int64)


class PdStreamSummary:
    """PDStream's online summary: a dimension tree on a declared grid, with periodic pruning.

    A cell is dense at β times the total weight over the grid's cell count. The paper computes that weight as
    speed · (1 − λ^(t+1)) / (1 − λ). Here it is accumulated, which is also correct if the speed varies.
    """

    def __init__(
        self,
        channels: Sequence[str],
        memory_bytes: int,
        half_life_s: float | None,
        *,
        ranges: Mapping[str, Sequence[float]],
        interval_count: int,
        beta: float,
        period_s: float | None,
        keep_growing_cells: bool,
    ) -> None:
        self._memory_bytes, self._half_life_s = memory_bytes, half_life_s
        self._ranges, self._interval_count = ranges, interval_count
        self._beta, self._period_s, self._keep_growing_cells = beta, period_s, keep_growing_cells
        self.tree = self._create_tree(channels)
        self.total_weight = 0.0
        """The decayed weight of all readings, including those of pruned cells."""
        self._weight_since_pruning = 0.0
        self._pruned_at_s = -math.inf
        self._cell_count_after_pruning = 0

    @property
    def nbytes(self) -> int:
        return self.tree.nbytes

    @property
    def threshold(self) -> float:
        """The minimum weight of a dense cell."""
        return self._dense_fraction * self.total_weight

    def table(self) -> MicroClusters:
        return self.tree.table()

    def insert_readings(self, readings: MicroClusters) -> None:
        if self._period_s is None:
            self._insert_with_adaptive_pruning(readings)
            return
        periods = np.ceil(np.concatenate([[self.tree.now_s], readings.newest]) / self._period_s)
        period_starts = np.flatnonzero(periods[1:] != periods[:-1]).tolist()
        self._insert_batch(readings.take(slice(period_starts[0] if period_starts else None)))
        for start, end in itertools.pairwise([*period_starts, len(readings)]):
            self.prune_sparse_cells()
            self._insert_batch(readings.take(slice(start, end)))

    def prune_sparse_cells(self) -> None:
        """Remove every sparse cell, which equals the paper's branch pruning applied down to the leaves."""
        cells = self.tree.table()
        is_dense = cells.weight >= self.threshold
        self.tree.filter_rows(
            is_dense | self._find_growing_cells(cells) if self._keep_growing_cells else is_dense
        )
        self._weight_since_pruning, self._pruned_at_s = 0.0, self.tree.now_s
        self._cell_count_after_pruning = len(self.tree)

    def insert_rows(self, rows: MicroClusters) -> None:
        self.tree.insert_rows(rows)
        self.total_weight += float(rows.weight.sum())

    def merge(self, other: PdStreamSummary) -> None:
        now_s = max(self.tree.now_s, other.tree.now_s)
        own_decay, other_decay = self._compute_decay_factor(now_s), other._compute_decay_factor(now_s)
        self.tree.merge(other.tree)
        self.total_weight = own_decay * self.total_weight + other_decay * other.total_weight
        self._weight_since_pruning *= own_decay
        self._weight_since_pruning += other_decay * other._weight_since_pruning
        self._pruned_at_s = min(self._pruned_at_s, other._pruned_at_s)
        self._cell_count_after_pruning = max(self._cell_count_after_pruning, other._cell_count_after_pruning)

    def add_channels(self, names: Sequence[str]) -> None:
        old_tree, self.tree = self.tree, self._create_tree([*self.tree.channels, *names])
        self.tree.insert_rows(old_tree.table())
        self.tree.now_s = old_tree.now_s

    def resize(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self.tree.resize(memory_bytes)

    def to_state(self) -> State:
        return {
            "tree": self.tree.to_state(),
            "received": [self.total_weight, self._weight_since_pruning],
            "pruned": [self._pruned_at_s, self._cell_count_after_pruning],
        }

    def load_state(self, state: State) -> None:
        self.tree.load_state(state["tree"])
        self.total_weight, self._weight_since_pruning = state["received"]
        self._pruned_at_s, self._cell_count_after_pruning = state["pruned"]

    @property
    def _dense_fraction(self) -> float:
        dimension = sum(name in self._ranges for name in self.tree.channels)
        return min(1.0, self._beta * math.pow(self._interval_count, -dimension))

    def _create_tree(self, channels: Sequence[str]) -> DimensionTree:
        """Create an empty tree. A channel without a range gets a single interval."""
        limits = np.reshape([self._ranges.get(name, _PLACEHOLDER_RANGE) for name in channels], (-1, 2))
        interval_counts = np.array([self._interval_count if name in self._ranges else 1 for name in channels])
        grid = DeclaredGrid(limits[:, 0], limits[:, 1], interval_counts)
        return DimensionTree(channels, self._memory_bytes, self._half_life_s, grid)

    def _insert_with_adaptive_pruning(self, readings: MicroClusters) -> None:
        """Insert `readings` in batches, and prune whenever the cell count has doubled."""
        start = 0
        while start < len(readings):
            cell_limit = max(_MIN_PRUNING_CELL_COUNT, _PRUNING_GROWTH_FACTOR * self._cell_count_after_pruning)
            batch_size = 8 * cell_limit
            self._insert_batch(readings.take(slice(start, start + batch_size)))
            start += batch_size
            if len(self.tree) >= cell_limit:
                self.prune_sparse_cells()

    def _insert_batch(self, readings: MicroClusters) -> None:
        if not len(readings):
            return
        since_s = self.tree.now_s if self.total_weight else readings.newest[0]
        decay = np.exp2(-count_half_lives(readings.newest, since_s, self._half_life_s))
        batch_weight = float(decay[1:] @ readings.weight)
        self.total_weight = float(decay[0] * self.total_weight + batch_weight)
        self._weight_since_pruning = float(decay[0] * self._weight_since_pruning + batch_weight)
        self.tree.insert_readings(readings)

    def _find_growing_cells(self, cells: MicroClusters) -> Bools:
        """Flag cells with over one reading that would be dense had the stream begun at the last pruning."""
        min_weight = max(1.0, self._dense_fraction * self._weight_since_pruning)
        return (cells.newest > self._pruned_at_s) & (cells.weight > min_weight)

    def _compute_decay_factor(self, now_s: float) -> float:
        if self._half_life_s is None or not self.total_weight:
            return 1.0
        return math.exp2((self.tree.now_s - now_s) / self._half_life_s)


def cluster_dense_cells(paths: Ints, density: Floats, threshold: float) -> Ints:
    """Label the components of cells with `density >= threshold`, densest first; -1 for the other cells."""
    is_dense = density >= threshold
    rows = np.flatnonzero(is_dense)
    first, second = find_face_neighbors(paths[rows])
    return renumber_clusters(find_components(len(paths), rows[first], rows[second]), density, is_dense)


def _cluster_with_estimated_threshold(paths: Ints, density: Floats) -> Ints:
    quantile = float(compute_weighted_quantile(density, density, _MAX_SPARSE_FRACTION))
    threshold = min(quantile, _MAX_ESTIMATED_BETA * density.mean())
    labels = drop_small_clusters(cluster_dense_cells(paths, density, threshold), density)
    cells, labels, weights = paths[labels >= 0] * 1.0, labels[labels >= 0], density[labels >= 0]
    # In many dimensions, a mode's outer cells often share only an edge or a corner with it.
    cluster_weight = np.bincount(labels, weights)[labels]
    first, second = find_nearest_pairs(
        cells,
        lambda block: _BORDER_WEIGHT_RATIO * cluster_weight[block, None] < cluster_weight,
        _BORDER_INTERVALS,
        1,
    )
    labels = find_components(len(labels), labels[first], labels[second])[labels]
    neighbors, squared_distances = find_nearest(paths * 1.0, cells)
    is_near_cluster = squared_distances <= _BORDER_INTERVALS**2
    # A rare mode's cells are sparse too. Unlike a dense mode's tail, they form a separate component.
    components = cluster_dense_cells(paths, density, 0.0)
    is_isolated = np.bincount(components, is_near_cluster)[components] == 0
    labels = np.select([is_near_cluster, is_isolated], [labels[neighbors], labels.max() + 1 + components], -1)
    return drop_small_clusters(labels, density)


def _validate_ranges(ranges: object) -> dict[str, tuple[float, float]]:
    if not isinstance(ranges, Mapping) or not ranges:
        raise ValueError(
            f"ranges must give each channel's minimum and maximum, as in {{temp_c = [0, 40]}}, not {ranges!r}"
        )
    for name, pair in ranges.items():
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and all(map(is_number, pair))
        if not (is_pair and pair[0] < pair[1]):
            raise ValueError(f"ranges.{name} must be two numbers, the minimum first, not {pair!r}")
    return {name: (float(low), float(high)) for name, (low, high) in ranges.items()}
