"""USDENCLUE: UDENCLUE over a sliding window of uncertain readings.

Han, Song, Zhang, Wang, Wang and Wang, "Algorithm for clustering uncertain data streams based on density".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from summaries.core.compression import compress_rows
from summaries.core.microclusters import Floats, Ints, MicroClusters, compute_row_bytes
from summaries.core.neighbors import find_nearest
from summaries.methods.cluster_histograms import NOISE_INDEX, ClusterHistograms
from summaries.methods.parameter_checks import check_count, check_per_channel, check_positive
from summaries.methods.postprocessing import drop_small_clusters, postprocess_labels
from summaries.methods.preclustering import fit_within_mode_scaler
from summaries.methods.scaling import PerChannel, Scaler, estimate_bandwidth, resolve_per_channel
from summaries.methods.udenclue import DensityField, compute_certainty, run_udenclue
from summaries.online.dimension_tree import DimensionTree
from summaries.serialization import State

# The paper's window size.
_DEFAULT_WINDOW_SIZE = 10_000
_MAX_WINDOW_SIZE = 10**10
# The paper uses δ = 0.1 and σ = 0.3.
_STEPS_PER_SIGMA = 3
# At this ratio of σ to the readings' uncertainty, they have the paper's uncertainty degree of 0.2.
_SIGMA_PER_UNCERTAINTY = 1.5
# An estimated σ is this fraction of the k-NN radius, so that the influence radius of 2σ about equals it.
_RADIUS_FRACTION = 0.45
# Insertion uses a larger σ, so that fewer tail tuples create clusters, which is the slowest operation.
_INSERTION_RADIUS_FRACTION = 0.6
# Rows or quantization levels up to this many σ apart produce no spurious density peaks.
_MAX_CELL_WIDTH_SIGMAS = 2.0
# A neighborhood with a larger fraction of the readings would extend from a small mode into the next.
_MAX_NEIGHBORHOOD_FRACTION = 0.08
# A cluster's sum has no shape, so a small tree of the same readings gives the scales, σ and the paths.
_TREE_MEMORY_FRACTION = 1 / 4
_MAX_TREE_ROW_COUNT = 1024
# The kernel is fitted again after this fraction of the window has been replaced.
_REFIT_FRACTION = 0.25
# A batch ascends the density from before the batch, so it is limited to this fraction of the window.
_MAX_BATCH_FRACTION = 0.25
_INITIAL_SEED_COUNT = 8
# A batch may create at least this many clusters, which are then merged to fit the memory budget.
_MIN_SEED_LIMIT = 64
# Without ξ, a path between attractors must exceed this fraction of the lower attractor's density.
_VALLEY_RATIO = 0.5
# The centres of adjacent cluster sums can be outside each other's radius, so it is scaled by this factor.
_CLUSTER_RADIUS_FACTOR = 1.5


@dataclass(frozen=True, slots=True, kw_only=True)
class Denclue:
    """The parameters of UDENCLUE (for a table) and USDENCLUE (for a stream). Lengths are in `scales`.

    Raises:
        ValueError: If a parameter is out of range.
    """

    name: ClassVar[str] = "denclue"

    sigma: float | None = None
    """σ: the kernel bandwidth. By default it is estimated from the k-NN distances."""
    threshold: float | None = None
    """ξ: the density that an attractor, and a path between two attractors, must exceed.

    By default a path must only avoid deep valleys, and clusters under 0.5% of the window are noise.
    """
    reach: float = 2.0
    """k: the influence radius of a reading with no uncertainty, in σ."""
    step: float | None = None
    """δ: the step length of the gradient ascent; σ/3 by default."""
    window: int | None = None
    """The window size in readings or bursts: by default 10,000, or unbounded if the half-life is infinite."""
    epsilon: float = 0.1
    """ε: the relative error of a cluster's count in the window. A small memory budget raises it."""
    scales: PerChannel = None
    """The unit of length of each channel, in its own units. By default, its within-mode deviation."""
    accuracy: PerChannel = None
    """Each sensor's specified accuracy, as one standard deviation in its own units."""
    burst: int = 1
    """The number of consecutive samples that are the instances of one uncertain reading."""

    def __post_init__(self) -> None:
        for name in ("sigma", "threshold", "step"):
            check_positive(name, getattr(self, name))
        check_positive("reach", self.reach or 0, maximum=10)
        check_positive("epsilon", self.epsilon or 0, maximum=1)
        if self.window is not None:
            check_count("window", self.window, maximum=_MAX_WINDOW_SIZE)
        check_count("burst", self.burst, maximum=10**6)
        check_per_channel("scales", self.scales)
        check_per_channel("accuracy", self.accuracy)

    def create_summary(
        self, channels: Sequence[str], memory_bytes: int, half_life_s: float | None
    ) -> UsdenclueSummary:
        """Create an empty summary. It uses a sliding window instead of exponential decay."""
        window_size = self.window or (_MAX_WINDOW_SIZE if half_life_s == math.inf else _DEFAULT_WINDOW_SIZE)
        return UsdenclueSummary(self, channels, memory_bytes, window_size)

    def cluster_summary(self, summary: UsdenclueSummary) -> Ints:
        totals = summary.clusters.compute_totals()
        labels, clusters = np.full(len(totals), -1), totals.take(slice(NOISE_INDEX + 1, None))
        if self.threshold:
            # A cluster is wide but its centre is exact, so it ascends with a certainty of 1.
            field = summary.kernel.build_field(clusters)
            labels[NOISE_INDEX + 1 :] = run_udenclue(field, np.ones(len(clusters)), self.threshold)
        else:
            labels[NOISE_INDEX + 1 :] = self._label_by_nearest_cell(clusters, summary.get_window_cells())
            labels = drop_small_clusters(labels, totals.weight)
        return labels[totals.weight > 0]

    def cluster_table(self, table: MicroClusters) -> Ints:
        """Cluster a fixed table with UDENCLUE.

        Args:
            table: The uncertain tuples, one in each row.

        Returns:
            A label from 0 for each row; -1 for noise.
        """
        kernel = Kernel.from_table(self, table)
        if self.threshold:
            return run_udenclue(kernel.build_field(table), kernel.compute_certainties(table), self.threshold)
        return kernel.cluster_without_threshold(table)

    def _label_by_nearest_cell(self, clusters: MicroClusters, cells: MicroClusters) -> Ints:
        """Cluster `cells`, and give each of `clusters` the label of the nearest cell within its radius.

        Clustering the sums directly would find a spurious valley between a mode's core and its tail.
        """
        if not (len(clusters) and len(cells)):
            return np.full(len(clusters), -1)
        kernel = Kernel.from_table(self, cells)
        points = kernel.scaler.compute_points(cells)
        neighbors, squared_distances = find_nearest(
            kernel.scaler.compute_points(clusters, donors=points), points
        )
        widths = np.sqrt(kernel.compute_uncertainty(clusters))
        widths += 2 * np.sqrt(kernel.compute_uncertainty(cells))[neighbors]
        is_near = np.sqrt(squared_distances) <= _CLUSTER_RADIUS_FACTOR * self.reach * kernel.sigma + widths
        return np.where(is_near, kernel.cluster_without_threshold(cells)[neighbors], -1)


@dataclass(frozen=True, slots=True, eq=False)
class Kernel:
    """The parameters of a `Denclue`, with the scales and σ fitted to data."""

    method: Denclue
    scaler: Scaler
    sigma: float

    @classmethod
    def from_table(
        cls,
        method: Denclue,
        table: MicroClusters,
        radius_fraction: float = _RADIUS_FRACTION,
        max_cluster_count: float = math.inf,
    ) -> Self:
        """Fit to `table`. An estimated σ is large enough for `max_cluster_count` clusters to cover it."""
        kernel = cls(method, fit_within_mode_scaler(table, method.scales), method.sigma or 1.0)
        if method.sigma or not len(table):
            return kernel
        scaler, variances = kernel.scaler, kernel.scaler.scale_variances(table.variance)
        neighbor_weight = table.weight.sum() * min(1 / max_cluster_count, _MAX_NEIGHBORHOOD_FRACTION)
        bandwidth = estimate_bandwidth(table, scaler, radius_fraction, neighbor_weight)
        uncertainty = np.average(
            kernel.compute_uncertainty(table) - variances.sum(axis=1), weights=table.weight
        )
        sigma = max(bandwidth, _SIGMA_PER_UNCERTAINTY * max(0.0, uncertainty) ** 0.5)
        return cls(
            method, scaler.limit_cell_width(table, _MAX_CELL_WIDTH_SIGMAS * sigma, method.scales), sigma
        )

    def cluster_without_threshold(self, rows: MicroClusters) -> Ints:
        """Run UDENCLUE without ξ. Uncertainty is averaged over channels, since its sum would oversmooth."""
        channel_count = max(1, int(np.count_nonzero(self.scaler.scales)))
        certainties = compute_certainty(self.compute_uncertainty(rows) / channel_count, self.sigma)
        field = self.build_field(rows, _CLUSTER_RADIUS_FACTOR, certainties)
        labels = run_udenclue(field, certainties, 0.0, _VALLEY_RATIO)
        return postprocess_labels(rows, drop_small_clusters(labels, rows.weight))

    def select_merge_targets(self, evicted: MicroClusters, kept: MicroClusters) -> Ints:
        """Return the row of `kept` that dominates each `evicted` row's attractor; -1 if none is in range."""
        field = self.build_field(kept, _CLUSTER_RADIUS_FACTOR)
        points = self.scaler.compute_points(evicted, field.points)
        _, density, dominant = field.find_attractors(points, np.ones(len(evicted)))
        return np.where(density > 0, dominant, -1)

    def compute_uncertainty(self, rows: MicroClusters) -> Floats:
        """Return each row's scaled uncertainty index: its variance, `accuracy` and any explicit index."""
        accuracy = resolve_per_channel(self.method.accuracy, rows.channels, np.zeros(len(rows.channels)))
        variance: Floats = self.scaler.scale_variances(rows.variance + np.square(accuracy)).sum(axis=1)
        # An explicit index belongs to no one channel, so it is divided by the mean squared scale.
        scales = self.scaler.scales[self.scaler.scales > 0]
        return variance + (rows.uncertainty / rows.weight / np.square(scales).mean() if len(scales) else 0.0)

    def compute_certainties(self, rows: MicroClusters) -> Floats:
        return compute_certainty(self.compute_uncertainty(rows), self.sigma)

    def build_field(
        self, rows: MicroClusters, radius_factor: float = 1.0, certainties: Floats | None = None
    ) -> DensityField:
        return DensityField(
            self.scaler.compute_points(rows),
            rows.weight,
            self.compute_certainties(rows) if certainties is None else certainties,
            sigma=self.sigma,
            radius_sigmas=radius_factor * self.method.reach,
            step=self.method.step or self.sigma / _STEPS_PER_SIGMA,
        )


class UsdenclueSummary:
    """USDENCLUE's online summary. Each tuple joins the cluster with the most influence at its attractor."""

    def __init__(self, method: Denclue, channels: Sequence[str], memory_bytes: int, window_size: int) -> None:
        self._method, self._memory_bytes, self._window_size = method, memory_bytes, window_size
        tree_bytes = _compute_tree_bytes(memory_bytes, len(channels))
        # The tree's times are sequence numbers. At this half-life its weight about equals the window size.
        self._tree = DimensionTree(channels, tree_bytes, half_life_s=0.7 * window_size)
        self.clusters = ClusterHistograms(channels, memory_bytes - tree_bytes, window_size, method.epsilon)
        self._partial_burst = MicroClusters.create_empty(channels)
        self._tuple_count = 0
        self._fit_kernel()

    @property
    def nbytes(self) -> int:
        return self._tree.nbytes + self.clusters.nbytes

    def table(self) -> MicroClusters:
        """Return one row for the noise histogram, unless it is empty, and then one for each cluster."""
        totals = self.clusters.compute_totals()
        return totals.take(totals.weight > 0)

    def get_window_cells(self) -> MicroClusters:
        """Return the tree's cells whose newest tuple is in the window."""
        cells = self._tree.table()
        return cells.take(cells.newest > self._tuple_count - self._window_size)

    def insert_readings(self, readings: MicroClusters) -> None:
        if self._method.burst > 1:
            samples = MicroClusters.from_tables([self._partial_burst, readings])
            readings, self._partial_burst = split_bursts(samples, self._method.burst)
        batch_size = max(1, int(_MAX_BATCH_FRACTION * self._window_size))
        for start in range(0, len(readings), batch_size):
            self._insert_batch(readings.take(slice(start, start + batch_size)))

    def insert_rows(self, rows: MicroClusters) -> None:
        """Add each row as a new cluster, with the current sequence number."""
        if len(rows):
            self._add_to_tree(rows)
            rows = compress_rows(rows.align_channels(self.clusters.channels), self.clusters.max_cluster_count)
            new_indexes = len(self.clusters.histograms) + np.arange(len(rows))
            self.clusters.add_tuples(rows, np.full(len(rows), float(self._tuple_count)), new_indexes)
            self._fit_kernel()
            self.clusters.evict_clusters(self.kernel.select_merge_targets)

    def merge(self, other: UsdenclueSummary) -> None:
        """Add the clusters of `other`, with the two windows aligned at their newest tuples."""
        self._add_to_tree(other._tree.table())
        self.clusters.add_histograms(other.clusters, sequence_offset=self._tuple_count - other._tuple_count)
        self._fit_kernel()
        self.clusters.evict_clusters(self.kernel.select_merge_targets)

    def add_channels(self, names: Sequence[str]) -> None:
        self._tree.add_channels(names)
        self._partial_burst = self._partial_burst.align_channels(self._tree.channels)
        self._fit_kernel()
        self.resize(self._memory_bytes)

    def resize(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        tree_bytes = _compute_tree_bytes(memory_bytes, len(self._tree.channels))
        self._tree.resize(tree_bytes)
        self.clusters.rebuild_histograms(self._tree.channels, memory_bytes - tree_bytes)
        self.clusters.evict_clusters(self.kernel.select_merge_targets)

    def to_state(self) -> State:
        return {
            "tree": self._tree.to_state(),
            "clusters": self.clusters.to_state(),
            "open_burst": self._partial_burst,
            "counts": [self._tuple_count, self._refit_tuple_count],
            "kernel": [self.kernel.scaler.origin, self.kernel.scaler.scales, self.kernel.sigma],
        }

    def load_state(self, state: State) -> None:
        self._tree.load_state(state["tree"])
        self.clusters.load_state(state["clusters"])
        self._partial_burst = state["open_burst"]
        self._tuple_count, self._refit_tuple_count = state["counts"]
        origin, scales, sigma = state["kernel"]
        self.kernel = Kernel(self._method, Scaler(origin, scales), sigma)

    def _add_to_tree(self, rows: MicroClusters) -> None:
        self._tree.insert_rows(replace(rows, newest=np.full(len(rows), float(self._tuple_count))))

    def _fit_kernel(self) -> None:
        self.kernel = Kernel.from_table(
            self._method, self._tree.table(), _INSERTION_RADIUS_FRACTION, self.clusters.max_cluster_count
        )
        self._refit_tuple_count = self._tuple_count + _REFIT_FRACTION * min(
            self._tuple_count, self._window_size
        )

    def _insert_batch(self, tuples: MicroClusters) -> None:
        sequence_numbers = self._tuple_count + np.arange(1.0, len(tuples) + 1)
        self._tuple_count += len(tuples)
        self._tree.insert_readings(replace(tuples, newest=sequence_numbers))
        if self._tuple_count >= self._refit_tuple_count or self.kernel.scaler.has_constant_channel_changed(
            tuples
        ):
            self._fit_kernel()
        self.clusters.add_tuples(tuples, sequence_numbers, self._assign_clusters(tuples))
        self.clusters.expire_rows(self._tuple_count - self._window_size + 1)
        if self.clusters.evict_clusters(self.kernel.select_merge_targets):
            # Many new clusters indicate a new mode, which the current scales do not fit.
            self._refit_tuple_count = self._tuple_count

    def _assign_clusters(self, tuples: MicroClusters) -> Ints:
        """Return each tuple's histogram index. A tuple whose attractor is not above ξ seeds a new cluster.

        Seeds are added in doubling groups. After each group the remaining tuples ascend again, so that the
        tuples of a new mode join its first seeds.
        """
        threshold = self._method.threshold or 0.0
        clusters = self.clusters.compute_totals().take(slice(NOISE_INDEX + 1, None))
        certainties = self.kernel.compute_certainties(tuples)
        indexes, pending = np.full(len(tuples), NOISE_INDEX), np.arange(len(tuples))
        seed_count, capacity = _INITIAL_SEED_COUNT, max(self.clusters.max_cluster_count, _MIN_SEED_LIMIT)
        while len(pending):
            field, pending_tuples = self.kernel.build_field(clusters), tuples.take(pending)
            points = self.kernel.scaler.compute_points(pending_tuples, donors=field.points)
            _, density, dominant = field.find_attractors(points, certainties[pending])
            is_assigned = density > threshold
            indexes[pending[is_assigned]] = NOISE_INDEX + 1 + dominant[is_assigned]
            clusters.add_at(dominant[is_assigned], pending_tuples.take(is_assigned))
            if not capacity:
                break
            seeds, pending = np.split(pending[~is_assigned], [min(seed_count, capacity)])
            indexes[seeds] = NOISE_INDEX + 1 + len(clusters) + np.arange(len(seeds))
            clusters = MicroClusters.from_tables([clusters, tuples.take(seeds)])
            seed_count, capacity = 2 * seed_count, capacity - len(seeds)
        return indexes


def split_bursts(samples: MicroClusters, burst_size: int) -> tuple[MicroClusters, MicroClusters]:
    """Return each complete burst as one uncertain tuple of weight 1, and the sum of the remaining samples.

    The first row of `samples` may be the remainder from the previous call.
    """
    offsets = np.cumsum(samples.weight) - samples.weight
    bursts = samples.sum_by((offsets // burst_size).astype(np.int64))
    is_complete = bursts.weight >= burst_size
    return bursts.take(is_complete).scale_weights(1 / burst_size), bursts.take(~is_complete)


def _compute_tree_bytes(memory_bytes: int, channel_count: int) -> int:
    return min(
        int(_TREE_MEMORY_FRACTION * memory_bytes), _MAX_TREE_ROW_COUNT * compute_row_bytes(channel_count)
    )
