"""Density peaks on an extended grid: clusters form around peaks within cells, then merge across faces.

From the patent "A data stream clustering method based on density and extended grid".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters
from summaries.core.neighbors import PairwiseDistances, find_nearest_pairs, iterate_blocks
from summaries.methods.graph import (
    find_components,
    find_face_neighbors,
    find_roots,
    hash_cells,
    merge_across_saddles,
    renumber_clusters,
)
from summaries.methods.parameter_checks import check_flag, check_per_channel, check_positive
from summaries.methods.postprocessing import drop_small_clusters, postprocess_labels
from summaries.methods.preclustering import fit_within_mode_scaler
from summaries.methods.pyramid import TreeWithHistory
from summaries.methods.scaling import PerChannel, estimate_bandwidth

SPARSE, TRANSITIONAL, DENSE = range(3)
CELL_KINDS = ("sparse", "transitional", "dense")

# The patent's boundary bands are a quarter of a side wide.
_CUTOFFS_PER_SIDE = 4
# An estimated cutoff is this fraction of the k-NN radius.
_RADIUS_FRACTION = 0.6
# It is at least this many row widths or quantization steps, so that it includes diagonal neighbors.
_MIN_CELL_WIDTHS_PER_CUTOFF = 1.5
# Random gaps in a thin shape are as long as an estimated cutoff, so edges may be this many cutoffs long.
_ESTIMATED_EDGE_CUTOFFS = 1.8
# δ is high above this many cutoffs, where the neighborhoods of a point and its parent do not overlap.
_HIGH_DELTA_CUTOFFS = 2.0
# ρ is low under this fraction of the mean ρ.
_LOW_RHO_FRACTION = 0.05
# Two clusters merge unless the density between them is under this fraction of the lower peak.
_VALLEY_RATIO = 0.5
# In Poisson standard errors. The deepest of the many random dips along a thin shape is about this deep.
_VALLEY_CRITICAL_Z = 3.0
# A cluster of only sparse cells must have this fraction of the weight.
_MIN_SPARSE_CLUSTER_FRACTION = 0.01
# Bounds the size of the edge list.
_EDGES_PER_POINT = 12


@dataclass(frozen=True, slots=True, eq=False)
class DecisionGraph:
    """δ against ρ, with one entry for each row. Lengths are in the channels' scales."""

    rows: MicroClusters
    rho: Floats
    """The weight within the cutoff."""
    delta: Floats
    """The distance to the nearest denser row."""
    roles: list[str]
    """Each is "centre" (of a cluster within a cell), "outlier" or "member"."""
    cell_kinds: list[str]
    """Each is "dense", "transitional" or "sparse"."""
    labels: Ints
    """The cluster, from 0; -1 for noise."""
    cutoff: float


@dataclass(frozen=True, slots=True)
class GridPeaks:
    """The result of `find_peaks`, with one entry for each point."""

    rho: Floats
    delta: Floats
    is_centre: Bools
    """Whether the point is the centre of a cluster within its cell."""
    is_outlier: Bools
    cell_kind: Ints
    label: Ints


@dataclass(frozen=True, slots=True, kw_only=True)
class Peaks:
    """The parameters of density peaks on an extended grid. Lengths are in `scales`.

    Raises:
        ValueError: If a parameter is out of range, or `side` is under four times `cutoff`.
    """

    name: ClassVar[str] = "peaks"

    cutoff: float | None = None
    """d_c: ρ is the weight within this distance. By default it is estimated from the k-NN distances."""
    side: float | None = None
    """The side length of a grid cell. The default and the minimum is four cutoffs."""
    scales: PerChannel = None
    """The unit of length of each channel, in its own units. By default, its within-mode deviation."""
    lifetime_s: float | None = None
    """τ: the age at which a reading's weight is `residual_weight`. By default, the half-life applies."""
    residual_weight: float = 0.01
    """ω: a reading's weight at the age `lifetime_s`."""
    merge_dense_cells: bool = False
    """Whether adjacent dense cells merge with no valley test, as in the patent. This can merge two modes."""

    def __post_init__(self) -> None:
        for name in ("cutoff", "side", "lifetime_s"):
            check_positive(name, getattr(self, name))
        check_positive("residual_weight", self.residual_weight or 0, maximum=0.99)
        check_per_channel("scales", self.scales)
        check_flag("merge_dense_cells", self.merge_dense_cells)
        if self.cutoff and self.side and self.side < _CUTOFFS_PER_SIDE * self.cutoff:
            raise ValueError(
                f"side must be at least {_CUTOFFS_PER_SIDE} times cutoff, which is {self.cutoff:g}, "
                f"not {self.side:g}"
            )

    @property
    def decay(self) -> float | None:
        """The largest decay factor λ per second for which λ^τ ≤ ω.

        >>> round(Peaks(lifetime_s=2, residual_weight=0.25).decay, 9)
        0.5
        """
        return None if self.lifetime_s is None else math.pow(self.residual_weight, 1 / self.lifetime_s)

    def create_summary(
        self, channels: Sequence[str], memory_bytes: int, half_life_s: float | None
    ) -> TreeWithHistory:
        if self.lifetime_s is not None:
            half_life_s = self.lifetime_s / -math.log2(self.residual_weight)
        return TreeWithHistory(channels, memory_bytes, half_life_s)

    def cluster_summary(self, summary: TreeWithHistory) -> Ints:
        """Return the labels, and store a snapshot of the clusters in `summary.history`."""
        table = summary.table()
        if not len(table):
            return np.zeros(0, np.int64)
        labels = self._find_table_peaks(table)[0].label
        summary.history.store_snapshot(
            summary.tree.now_s, table.take(labels >= 0).sum_by(labels[labels >= 0])
        )
        return labels

    def decision_graph(self, table: MicroClusters) -> DecisionGraph:
        """Compute the decision graph of a table.

        Args:
            table: The rows to cluster, such as those of `Sketch.table()`.

        Returns:
            ρ, δ, the role, the cell kind and the label of each row.

        Raises:
            ValueError: If `table` has no rows.
        """
        if not len(table):
            raise ValueError("a decision graph needs readings, and there are none yet")
        peaks, cutoff = self._find_table_peaks(table)
        roles = np.select([peaks.is_outlier, peaks.is_centre], ["outlier", "centre"], "member").tolist()
        kinds = [CELL_KINDS[kind] for kind in peaks.cell_kind]
        return DecisionGraph(table, peaks.rho, peaks.delta, roles, kinds, peaks.label, cutoff)

    def _find_table_peaks(self, table: MicroClusters) -> tuple[GridPeaks, float]:
        """Return the peaks with post-processed labels, and the cutoff that was used."""
        scaler = fit_within_mode_scaler(table, self.scales)
        cutoff = self.cutoff or (self.side or 0) / _CUTOFFS_PER_SIDE
        edge_cutoffs = 1.0
        if not cutoff:
            cutoff, edge_cutoffs = (
                estimate_bandwidth(table, scaler, _RADIUS_FRACTION),
                _ESTIMATED_EDGE_CUTOFFS,
            )
            scaler = scaler.limit_cell_width(table, cutoff / _MIN_CELL_WIDTHS_PER_CUTOFF, self.scales)
        side = self.side or _CUTOFFS_PER_SIDE * cutoff
        points = scaler.compute_points(table)
        peaks = find_peaks(points, table.weight, cutoff, side, self.merge_dense_cells, edge_cutoffs)
        labels = drop_small_clusters(peaks.label, table.weight)
        if not (self.cutoff or self.side):
            labels = postprocess_labels(table, labels)
        return replace(peaks, label=labels), cutoff


def find_peaks(
    points: Floats, weights: Floats, cutoff: float, side: float, merge_dense: bool, edge_cutoffs: float = 1.0
) -> GridPeaks:
    """Cluster weighted points.

    Args:
        points: (n, d) scaled coordinates.
        weights: (n,) positive weights.
        cutoff: d_c, at most a quarter of `side`.
        side: The side length of a grid cell.
        merge_dense: Whether adjacent dense cells merge with no valley test.
        edge_cutoffs: The maximum distance between two clusters that can merge, in cutoffs.
    """
    grid = _ExtendedGrid(points, weights, cutoff, side)
    rho, global_rho, cell_density = grid.compute_densities()
    delta, parent = grid.find_nearest_denser(rho)
    has_high_delta = delta > _HIGH_DELTA_CUTOFFS * cutoff
    is_root = (grid.cell[parent] != grid.cell) | has_high_delta
    local_centre = find_roots(np.where(is_root, np.arange(len(points)), parent))
    is_outlier = has_high_delta & (rho < _LOW_RHO_FRACTION * np.average(rho, weights=weights))
    kind = classify_cells(cell_density)

    dense_edges = grid.find_dense_cell_edges(local_centre, rho, (kind == DENSE) & merge_dense)
    groups = find_components(len(points), *dense_edges)[local_centre]
    edges = grid.find_boundary_edges(groups, global_rho, edge_cutoffs)
    saddles = grid.compute_saddle_density(*edges, global_rho)
    groups = merge_across_saddles(groups, global_rho, edges, saddles, _VALLEY_RATIO, _VALLEY_CRITICAL_Z)
    is_large = np.bincount(groups, weights) >= _MIN_SPARSE_CLUSTER_FRACTION * weights.sum()
    has_nonsparse_cell = np.bincount(groups, kind[grid.cell] != SPARSE) > 0
    is_kept = is_large[groups] | (has_nonsparse_cell[groups] & ~is_outlier[local_centre])
    is_centre = (local_centre == np.arange(len(points))) & ~is_outlier
    return GridPeaks(
        rho, delta, is_centre, is_outlier, kind[grid.cell], renumber_clusters(groups, rho, is_kept)
    )


def classify_cells(density: Floats) -> Ints:
    """Return SPARSE, TRANSITIONAL or DENSE for each cell, from the minimum, mean and maximum `density`.

    >>> [CELL_KINDS[kind] for kind in classify_cells(np.array([1.0, 4.0, 10.0]))]
    ['sparse', 'transitional', 'dense']
    """
    mean = density.mean()
    lower_kind = np.where(density < (density.min() + mean) / 2, SPARSE, TRANSITIONAL)
    return np.where(density >= (density.max() + mean) / 2, DENSE, lower_kind)


class _ExtendedGrid:
    """Points assigned to grid cells. Each method processes all pairs of points, in blocks of rows."""

    def __init__(self, points: Floats, weights: Floats, cutoff: float, side: float) -> None:
        self._points, self._weights, self._side = points, weights, side
        self._squared_cutoff = cutoff**2
        self._distances = PairwiseDistances(points)
        self._blocks = list(iterate_blocks(len(points), len(points)))
        # The offset of half a side centres a cell on the origin, where the density is typically highest.
        coordinates = np.floor(points / side + 0.5).clip(-(2.0**62), 2.0**62).astype(np.int64)
        _, first_rows, self.cell = np.unique(hash_cells(coordinates), return_index=True, return_inverse=True)
        self._cell_coordinates = coordinates[first_rows]

    def compute_densities(self) -> tuple[Floats, Floats, Floats]:
        """Return each point's ρ in its extended cell, its ρ over all points, and each cell's density."""
        weights, cell = self._weights, self.cell
        inner_rho = np.empty(len(weights))
        for block in self._blocks:
            inner_rho[block] = (self._compute_neighbor_mask(block) & (cell[block, None] == cell)) @ weights
        centre = self._points[self._find_cell_peaks(inner_rho)]
        cell_weight = np.bincount(cell, weights)
        centroid = np.stack([np.bincount(cell, weights * x) / cell_weight for x in self._points.T], axis=1)
        squared_radius = np.zeros(len(centre))
        np.maximum.at(squared_radius, cell, np.square(self._points - centre[cell]).sum(axis=1))

        rho, global_rho, cell_density = np.empty(len(weights)), np.empty(len(weights)), np.empty(len(centre))
        for block in self._blocks:
            cells, point_cells = np.unique(cell[block], return_inverse=True)
            influence = np.exp(
                np.sqrt(self._distances.compute_squared_distances(centroid[cells])) / -self._side
            )
            influence *= (
                self._distances.compute_squared_distances(centre[cells]) < squared_radius[cells, None]
            )
            influence[cells[:, None] == cell] = 1
            is_neighbor = self._compute_neighbor_mask(block)
            rho[block], global_rho[block] = (
                (is_neighbor * influence[point_cells]) @ weights,
                is_neighbor @ weights,
            )
            cell_density[cells] = influence @ weights
        return rho, global_rho, cell_density

    def find_nearest_denser(self, rho: Floats) -> tuple[Floats, Ints]:
        """Return δ and the nearest denser point, which is in the same cell except for a cell's peak."""
        rank = _rank_by_density(rho)
        squared_delta, parent = np.empty(len(rho)), np.empty(len(rho), np.int64)
        is_cell_peak = np.zeros(len(rho), np.bool_)
        is_cell_peak[self._find_cell_peaks(rho)] = True
        for block in self._blocks:
            is_in_scope = (self.cell[block, None] == self.cell) | is_cell_peak[block, None]
            is_candidate = (rank < rank[block, None]) & is_in_scope
            squared = np.where(
                is_candidate, self._distances.compute_squared_distances(self._points[block]), np.inf
            )
            squared_delta[block], parent[block] = squared.min(axis=1), squared.argmin(axis=1)
        densest = rank.argmin()
        squared_delta[densest] = np.square(self._points - self._points[densest]).sum(axis=1).max()
        parent[densest] = densest
        return np.sqrt(squared_delta), parent

    def find_dense_cell_edges(self, local_centre: Ints, rho: Floats, is_dense: Bools) -> tuple[Ints, Ints]:
        """Return edges between the densest clusters of dense cells that share a face."""
        centres = local_centre[self._find_cell_peaks(rho)[is_dense]]
        first, second = find_face_neighbors(self._cell_coordinates[is_dense])
        return centres[first], centres[second]

    def find_boundary_edges(self, groups: Ints, rho: Floats, edge_cutoffs: float) -> tuple[Ints, Ints]:
        """Return edges from each point to denser points of other groups within `edge_cutoffs` cutoffs.

        Edges within a cell are included, so that a thin shape with two peaks in one cell stays connected.
        """
        rank = _rank_by_density(rho)

        def compute_candidate_mask(block: slice) -> Bools:
            is_other_group: Bools = groups[block, None] != groups
            return is_other_group & (rank < rank[block, None])

        radius = edge_cutoffs * self._squared_cutoff**0.5
        return find_nearest_pairs(self._points, compute_candidate_mask, radius, _EDGES_PER_POINT)

    def compute_saddle_density(self, sparser: Ints, denser: Ints, rho: Floats) -> Floats:
        """Return ρ at each edge's sparser end, or at its midpoint if that is lower and the edge is long."""
        saddles = rho[sparser]
        for block in iterate_blocks(len(sparser), len(rho)):
            start, end = self._points[sparser[block]], self._points[denser[block]]
            long_edges = np.flatnonzero(np.square(end - start).sum(axis=1) >= self._squared_cutoff)
            is_neighbor = (
                self._distances.compute_squared_distances((start + end)[long_edges] / 2)
                < self._squared_cutoff
            )
            np.minimum.at(saddles[block], long_edges, is_neighbor @ self._weights)
        return saddles

    def _compute_neighbor_mask(self, block: slice) -> Bools:
        is_neighbor = self._distances.compute_squared_distances(self._points[block]) < self._squared_cutoff
        # Rounding error must not exclude a point from its own neighborhood.
        np.fill_diagonal(is_neighbor[:, block], True)
        return is_neighbor

    def _find_cell_peaks(self, rho: Floats) -> Ints:
        """Return the index of the densest point of each cell."""
        order = np.argsort(_rank_by_density(rho))
        return order[np.unique(self.cell[order], return_index=True)[1]]


def _rank_by_density(rho: Floats) -> Ints:
    """Return ranks from 0 for the highest `rho`. Values equal to nine digits are ranked by index."""
    return np.argsort(np.argsort(-np.round(rho / rho.max(), 9), kind="stable"))
