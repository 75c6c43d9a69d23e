"""HPStream: projected clustering, in which each cluster has its own subspace of low-variance channels.

From Aggarwal and Yu's patent "Methods and apparatus for processing data streams".
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters, compute_row_bytes
from summaries.core.neighbors import iterate_blocks
from summaries.methods.graph import renumber_clusters
from summaries.methods.parameter_checks import check_count, check_flag, check_per_channel, check_positive
from summaries.methods.postprocessing import drop_small_clusters
from summaries.methods.preclustering import (
    MIN_READINGS_PER_CLUSTER,
    find_mixed_clusters,
    group_overlapping_clusters,
    run_kmeans,
)
from summaries.methods.scaling import PerChannel, Scaler
from summaries.online.dimension_tree import count_half_lives
from summaries.serialization import State

_MAX_CLUSTER_COUNT = 256
_KMEANS_ITERATION_COUNT = 10
# A mode's tail extends past the limiting radius, so prediction accepts this many limiting radii.
_PREDICTION_RADIUS_FACTOR = 2
# A lighter cluster has a low variance in every channel at random, and would attract a mode's readings.
_MIN_PREDICTION_WEIGHT = 5
# A batch is assigned to the clusters from before the batch, so it adds at most this fraction of the weight.
_MAX_BATCH_FRACTION = 0.25
# A row that has decayed to this weight is dropped.
_MIN_WEIGHT = 1e-12
# Scaled values closer than this are equal, so that rounding error does not create a cluster.
_TOLERANCE = 1e-9

# The following apply only without `dimensions`.
# A cluster's subspace has the channels in which its scaled deviation is under this.
_MAX_SUBSPACE_DEVIATION = 0.5
# Each other channel counts as this distance, which is about that of two independent readings. Otherwise a
# cluster with one channel would attract readings from a cluster that matches them in many.
_EXCLUDED_CHANNEL_DISTANCE = 1.0
# Independent readings are rarely farther apart than this, so any excess is added to the distance.
_EXCESS_DISTANCE_THRESHOLD = 3.0
# This many deviations in any single channel count as one radius, because the mean over the subspace
# would mask a new mode that differs in only one channel.
_DEVIATIONS_PER_RADIUS = 2.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Projected:
    """HPStream's parameters. With `dimensions` and `join_overlapping=False`, it is the published algorithm.

    Raises:
        ValueError: If a parameter is out of range.
    """

    name: ClassVar[str] = "projected"

    clusters: int = 24
    """k: the maximum number of clusters. A small memory budget lowers it."""
    dimensions: float | None = None
    """l: the mean number of channels in a cluster's subspace. By default, all with a low variance."""
    spread_factor: float = 3.0
    """τ: a reading creates a cluster if it is over this many radii from the nearest cluster."""
    scales: PerChannel = None
    """The unit of length of each channel, in its own units. By default, its standard deviation."""
    join_overlapping: bool = True
    """Whether overlapping clusters are one mode and eviction is by weight, not by last update time."""

    def __post_init__(self) -> None:
        check_count("clusters", self.clusters, maximum=_MAX_CLUSTER_COUNT)
        check_positive("dimensions", self.dimensions)
        check_positive("spread_factor", self.spread_factor or 0)
        check_per_channel("scales", self.scales)
        check_flag("join_overlapping", self.join_overlapping)

    def create_summary(
        self, channels: Sequence[str], memory_bytes: int, half_life_s: float | None
    ) -> HpStreamSummary:
        return HpStreamSummary(self, channels, memory_bytes, half_life_s)

    def cluster_summary(self, summary: HpStreamSummary) -> Ints:
        table = summary.table()
        if not (self.join_overlapping and len(table)):
            return renumber_clusters(np.arange(len(table)), table.weight, table.weight > 0)
        scaler = Scaler.from_table(table)
        groups = np.unique(group_overlapping_clusters(table, scaler), return_inverse=True)[1]
        is_mixed = find_mixed_clusters(table.sum_by(groups), scaler)
        return drop_small_clusters(np.where(is_mixed[groups], -1, groups), table.weight)

    def assign_readings(self, summary: HpStreamSummary, values: Floats) -> Ints:
        """Return the row of each reading's nearest cluster by projected distance; -1 if it is too far."""
        table = summary.table()
        if not len(table):
            return np.full(len(values), -1)
        min_weight = min(_MIN_PREDICTION_WEIGHT, table.weight.max()) if self.join_overlapping else 0
        rows = np.flatnonzero(table.weight >= min_weight)
        projection = self.build_projection(table.take(rows), Scaler.from_table(table, self.scales))
        indexes, radii = projection.find_nearest_clusters(MicroClusters.from_readings(table.channels, values))
        return np.where(radii <= _PREDICTION_RADIUS_FACTOR * self.spread_factor, rows[indexes], -1)

    def find_defining_channels(self, summary: HpStreamSummary, labels: Ints) -> list[tuple[str, ...]]:
        """Return the channel names of each label's subspace."""
        table, is_clustered = summary.table(), labels >= 0
        if not is_clustered.any():
            return []
        modes = table.take(is_clustered).sum_by(labels[is_clustered])
        masks = self.build_projection(modes, Scaler.from_table(table, self.scales)).compute_subspaces()
        return [tuple(itertools.compress(table.channels, mask)) for mask in masks]

    def build_projection(self, clusters: MicroClusters, scaler: Scaler | None = None) -> Projection:
        return Projection(clusters, scaler or Scaler.from_table(clusters, self.scales), self.dimensions)


class Projection:
    """The subspaces of a set of clusters, and the projected distances. `dimensions` is the patent's l."""

    def __init__(self, clusters: MicroClusters, scaler: Scaler, dimensions: float | None) -> None:
        self._scaler, self._dimensions = scaler, dimensions
        # A constant channel has zero variance in every cluster and separates none, so it is excluded.
        self._centres = np.where(scaler.scales > 0, scaler.scale_centres(clusters), np.nan)
        self._variances = scaler.scale_variances(clusters.variance)
        self._existing_fraction = clusters.count / (clusters.count + 1)

    def compute_subspaces(self) -> Bools:
        """Return the (clusters, d) mask of the channels in each cluster's subspace."""
        variances = np.where(np.isnan(self._centres), np.nan, self._variances)
        return self._select_subspaces(variances[None]).reshape(variances.shape)

    def find_nearest_clusters(self, readings: MicroClusters) -> tuple[Ints, Floats]:
        """Return each reading's nearest cluster, and its distance in that cluster's radii."""
        points = self._scaler.scale_centres(readings)
        indexes, relative_distances = np.empty(len(points), np.int64), np.empty(len(points))
        base_variance = self._existing_fraction * self._variances
        offset_factor = self._existing_fraction * (1 - self._existing_fraction)
        for block in iterate_blocks(len(points), self._centres.size):
            offsets = np.abs(points[block, None] - self._centres)
            # The variances that each cluster would have if the reading were added to it.
            variances = offsets * offsets
            variances *= offset_factor
            variances += base_variance
            subspaces = self._select_subspaces(variances)
            sizes = np.count_nonzero(subspaces, axis=2)
            sums = np.einsum("ijk->ij", np.where(subspaces, offsets, 0.0))
            distances = np.where(sizes > 0, sums / np.maximum(sizes, 1), np.inf)
            costs = distances
            if self._dimensions is None:
                # A cluster with no low-variance channel counts as having one, so that it is not preferred.
                channel_counts = np.count_nonzero(variances < _MAX_SUBSPACE_DEVIATION**2, axis=2).clip(1)
                costs = (distances - _EXCLUDED_CHANNEL_DISTANCE) * channel_counts
                costs += np.fmax(offsets - _EXCESS_DISTANCE_THRESHOLD, 0).sum(axis=2)
            best = np.arange(len(sizes)), costs.argmin(axis=1)
            radii = np.sqrt(variances[best].sum(axis=1, where=subspaces[best]) / np.maximum(sizes[best], 1))
            indexes[block] = best[1]
            relative_distances[block] = np.where(sizes.any(axis=1), distances[best], 0) / (radii + _TOLERANCE)
            if self._dimensions is None:
                z_scores = offsets[best] / (np.sqrt(variances[best]) + _TOLERANCE)
                max_radii = np.fmax.reduce(z_scores, axis=1, initial=0) / _DEVIATIONS_PER_RADIUS
                relative_distances[block] = np.maximum(relative_distances[block], max_radii)
        return indexes, relative_distances

    def _select_subspaces(self, variances: Floats) -> Bools:
        """Flag the lowest entries of each (clusters, d) matrix in `variances`. NaN is never selected."""
        if self._dimensions is None:
            is_low = variances < _MAX_SUBSPACE_DEVIATION**2
            return is_low | (~is_low.any(axis=2, keepdims=True) & (variances >= 0))
        if self._dimensions >= variances.shape[2]:
            return variances >= 0
        flat = variances.reshape(len(variances), -1)
        rank = int(np.clip(round(variances.shape[1] * self._dimensions), 1, flat.shape[1])) - 1
        threshold = np.nan_to_num(np.partition(flat, rank, axis=1)[:, rank], nan=np.inf)
        is_selected: Bools = variances <= threshold[:, None, None] + _TOLERANCE**2
        return is_selected


class HpStreamSummary:
    """HPStream's online summary: at most k exponentially decaying clusters, one in each row."""

    def __init__(
        self, method: Projected, channels: Sequence[str], memory_bytes: int, half_life_s: float | None
    ) -> None:
        self._method, self._memory_bytes, self._half_life_s = method, memory_bytes, half_life_s
        self._rows = MicroClusters.create_empty(channels)
        """Individual readings until the initial k-means, and the clusters after it."""
        self._is_initialized = False
        self._now_s = -math.inf

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes

    def table(self) -> MicroClusters:
        return self._rows.copy() if self._is_initialized else self._cluster_by_kmeans(self._rows)

    def insert_readings(self, readings: MicroClusters) -> None:
        start = 0
        while start < len(readings):
            if self._is_initialized:
                batch_size = max(1, int(_MAX_BATCH_FRACTION * self._rows.weight.sum()))
            else:
                batch_size = max(1, self._initial_reading_count - len(self._rows))
            self._insert_batch(readings.take(slice(start, start + batch_size)))
            start += batch_size

    def insert_rows(self, rows: MicroClusters) -> None:
        if len(rows):
            self._now_s = max(self._now_s, float(rows.newest.max()))
            self._append_rows(rows.align_channels(self._rows.channels))

    def merge(self, other: HpStreamSummary) -> None:
        now_s = max(self._now_s, other._now_s)
        other_rows = other.table().scale_weights(other._compute_decay_factor(now_s))
        self._rows, self._now_s = self.table().scale_weights(self._compute_decay_factor(now_s)), now_s
        self._is_initialized |= other._is_initialized
        self._append_rows(other_rows)

    def add_channels(self, names: Sequence[str]) -> None:
        self._rows = self._rows.align_channels([*self._rows.channels, *names])
        self.resize(self._memory_bytes)

    def resize(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._append_rows(MicroClusters.create_empty(self._rows.channels))

    def to_state(self) -> State:
        return {"rows": self._rows, "started": self._is_initialized, "now_s": self._now_s}

    def load_state(self, state: State) -> None:
        self._rows, self._is_initialized, self._now_s = state["rows"].copy(), state["started"], state["now_s"]

    @property
    def _max_row_count(self) -> int:
        return max(1, self._memory_bytes // compute_row_bytes(len(self._rows.channels)))

    @property
    def _capacity(self) -> int:
        return min(self._method.clusters, self._max_row_count)

    @property
    def _initial_reading_count(self) -> int:
        return min(MIN_READINGS_PER_CLUSTER * self._capacity, self._max_row_count)

    def _compute_decay_factor(self, now_s: float) -> float:
        if self._half_life_s is None or not len(self._rows):
            return 1.0
        return math.exp2((self._now_s - now_s) / self._half_life_s)

    def _append_rows(self, rows: MicroClusters) -> None:
        """Append `rows`. If the row limit is then exceeded, run k-means, which conserves the weight."""
        self._rows = MicroClusters.from_tables([self._rows, rows])
        if len(self._rows) > (self._capacity if self._is_initialized else self._initial_reading_count - 1):
            self._rows, self._is_initialized = self._cluster_by_kmeans(self._rows), True

    def _cluster_by_kmeans(self, rows: MicroClusters) -> MicroClusters:
        if len(rows) <= 1:
            return rows.copy()
        # A canonical row order makes `merge` commutative.
        rows = rows.take(np.lexsort((rows.weight, *rows.mean.T)))
        cluster_count = min(self._capacity, max(1, round(rows.weight.sum()) // MIN_READINGS_PER_CLUSTER))
        scaler = Scaler.from_table(rows, self._method.scales)
        return run_kmeans(rows, scaler, cluster_count, _KMEANS_ITERATION_COUNT)

    def _insert_batch(self, readings: MicroClusters) -> None:
        since_s = self._now_s if len(self._rows) else readings.newest[0]
        decay = np.exp2(-count_half_lives(readings.newest, since_s, self._half_life_s))
        self._rows, self._now_s = self._rows.scale_weights(decay[0]), float(readings.newest[-1])
        self._rows = self._rows.take(self._rows.weight > _MIN_WEIGHT)
        readings = readings.scale_weights(decay[1:])
        readings = readings.take(readings.weight > _MIN_WEIGHT)
        if not self._is_initialized:
            self._append_rows(readings)
            return
        scaler = Scaler.from_table(MicroClusters.from_tables([self._rows, readings]), self._method.scales)
        seed_count = 1
        while len(readings):
            if len(self._rows):
                indexes, radii = self._method.build_projection(self._rows, scaler).find_nearest_clusters(
                    readings
                )
                is_in_radius = radii <= self._method.spread_factor
                # A light cluster's radius is imprecise, so its weight at most doubles in one iteration.
                arrival_rank = _rank_within_label(np.where(is_in_radius, indexes, -1))
                is_assigned = is_in_radius & (arrival_rank < self._rows.weight[indexes])
                self._rows.add_at(indexes[is_assigned], readings.take(is_assigned))
            else:
                is_in_radius = is_assigned = np.zeros(len(readings), np.bool_)
            seeds = np.flatnonzero(~is_in_radius)[:seed_count]
            if len(seeds):
                self._create_clusters(readings.take(seeds), scaler)
                seed_count = min(2 * seed_count, max(1, self._capacity // 4))
            is_assigned[seeds] = True
            readings = readings.take(~is_assigned)

    def _create_clusters(self, seeds: MicroClusters, scaler: Scaler) -> None:
        """Create one cluster for each row of `seeds`, evicting existing clusters to stay within k."""
        rows, max_kept_count = self._rows, self._capacity - len(seeds)
        if len(rows) > max_kept_count and self._method.join_overlapping:
            rows = rows.sum_by(group_overlapping_clusters(rows, scaler))
        priority = rows.weight if self._method.join_overlapping else rows.newest
        kept = np.sort(priority.argsort(kind="stable")[max(0, len(rows) - max_kept_count) :])
        self._rows = MicroClusters.from_tables([rows.take(kept), seeds])


def _rank_within_label(labels: Ints) -> Ints:
    """Return, for each entry, the number of earlier entries with the same label."""
    order = labels.argsort(kind="stable")
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return ranks
