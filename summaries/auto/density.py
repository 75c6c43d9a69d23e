"""k-NN density estimation, with the basins of attraction and the saddles between them.

Each row follows the k-NN graph uphill to a density peak (graph-based mode seeking).
"""

from dataclasses import dataclass

import numpy as np
lazy from numpy.typing import NDArray

from summaries.auto.parameters import AutoParameters
from summaries.auto.preprocessing import StandardizedClusters
from summaries.core.microclusters import Bools, Floats, Ints
from summaries.core.neighbors import MAX_KNN_POINTS, find_k_nearest

type _Float32s = NDArray[np.float32]
type _Indexes = NDArray[np.int16]

# In deviations. It gives the points of a zero-variance row a nonzero spacing.
_MIN_ROW_WIDTH = 1e-3
_EDGE_SAMPLING_STEP = 5
# The sampling error of the estimated dimension.
_DIMENSION_TOLERANCE = 1.1
# Multiples of the square root of one prime for each channel, modulo 1, are a deterministic low-discrepancy
# sequence (a Kronecker sequence).
_SEQUENCE_STEPS = np.sqrt([p for p in range(2, 200) if all(p % q for q in range(2, min(p, 15)))])


@dataclass(frozen=True, slots=True, eq=False)
class DensityGraph:
    """The density at each of n rows, and the adjacency of the basins."""

    log_density: Floats
    """(n,) Up to an additive constant."""
    basin: Ints
    """(n,) Numbered from 0. The rows of one basin ascend to the same peak."""
    saddles: list[tuple[float, int, int]]
    """For each pair of adjacent basins, the saddle's log density and its two rows, in descending order."""
    edges: NDArray[np.int16]
    """(2, m) Pairs of neighboring rows: the saddles, and a sample of the k-NN graph's other edges."""
    dispersion: float
    """The variance of a count over its mean: 1 for random readings, and less for evenly spaced ones."""


def estimate_density(clusters: StandardizedClusters, parameters: AutoParameters) -> DensityGraph:
    """Estimate the density of `clusters`, which must have at least two rows and no missing values."""
    point_rows = _allocate_points(clusters, parameters)
    log_density, neighbor_rows, penalty, dimension = _build_neighbor_graph(clusters, point_rows, parameters)
    basin = _find_basins(log_density, point_rows, neighbor_rows, penalty == 0)
    is_crossing = basin[neighbor_rows] != basin[point_rows, None]
    first, second = np.repeat(point_rows, is_crossing.sum(axis=1)), neighbor_rows[is_crossing]
    edge_density = np.minimum(log_density[first], log_density[second]) - penalty[is_crossing]
    edges = _select_saddle_edges(edge_density, basin[first], basin[second])
    saddles = zip(edge_density[edges].tolist(), first[edges].tolist(), second[edges].tolist(), strict=True)
    sampled_rows = neighbor_rows[:, ::-_EDGE_SAMPLING_STEP]
    sampled_edges = np.array([np.repeat(point_rows, sampled_rows.shape[1]), sampled_rows.ravel()])
    sampled_edges = np.hstack([sampled_edges, [first[edges], second[edges]]])
    # The neighbors of evenly spaced readings are equidistant, so the estimated dimension exceeds the channel
    # count. Heavier rows are evenly spaced by the grid, which implies nothing about their weights.
    dimension_ratio = min(1.0, _DIMENSION_TOLERANCE * clusters.mean.shape[1] / dimension)
    regularity = (1 - dimension_ratio**2) / max(1.0, clusters.weight.mean()) ** 2
    dispersion = max(1 - regularity, parameters.min_dispersion)
    return DensityGraph(
        log_density.astype(np.float64), basin.astype(np.int64), list(saddles), sampled_edges, dispersion
    )


def _allocate_points(clusters: StandardizedClusters, parameters: AutoParameters) -> _Indexes:
    """Return the row index of each sample point. A row gets points in proportion to its weight."""
    points_per_weight = min(1.0, parameters.max_point_count / clusters.weight.sum())
    point_counts = (clusters.weight * points_per_weight).round().clip(1).astype(np.int64)
    return np.repeat(np.arange(len(clusters), dtype=np.int16), point_counts)


def _build_neighbor_graph(
    clusters: StandardizedClusters, point_rows: _Indexes, parameters: AutoParameters
) -> tuple[_Float32s, _Indexes, _Float32s, float]:
    """Return the rows' log densities, the points' neighbor rows, the edges' penalties, and the dimension."""
    point_counts = np.bincount(point_rows)
    neighbors, squared_distances = find_k_nearest(
        _sample_points(clusters, point_rows, point_counts == 1, parameters), parameters.neighbor_count
    )
    closest = squared_distances[:, 1 : parameters.spacing_neighbor_count + 1]
    spacing = closest.mean(axis=1)
    # The intrinsic dimension follows from the growth rate of the neighbor distances.
    dimension = 2 / max(float(np.log(closest[:, -1:] / closest[:, :-1]).mean()), 1e-3)
    point_weight = (clusters.weight / point_counts)[point_rows]
    point_density = _compute_log_weight(point_weight, neighbors, squared_distances, spacing, parameters)
    point_density -= min(max(dimension, 1.0), parameters.max_intrinsic_dimension) / 2 * np.log(spacing)
    log_density = np.bincount(point_rows, point_density) / point_counts
    squared_distances /= np.sqrt(spacing[:, None] * spacing[neighbors])
    excess_length = np.maximum(np.sqrt(squared_distances) - parameters.short_edge_length, 0)
    penalty = parameters.edge_penalty * excess_length
    return log_density.astype(np.float32), point_rows[neighbors], penalty, dimension


def _sample_points(
    clusters: StandardizedClusters, point_rows: _Indexes, has_one_point: Bools, parameters: AutoParameters
) -> Floats:
    """Return (d, points) coordinates, uniform within each row. Row means alone would show the grid."""
    light_weight = parameters.light_row_weight
    widening = np.where(has_one_point, 1 - light_weight / np.maximum(clusters.weight, light_weight), 1.0) ** 2
    mean_variance, sequence_index = clusters.mean_variance, np.arange(1.0, len(point_rows) + 1)
    points = np.empty((len(mean_variance), len(point_rows)))
    for channel, step in enumerate(_SEQUENCE_STEPS[: len(mean_variance)]):
        variance = np.maximum(clusters.variance[:, channel], widening * mean_variance[channel])
        width = parameters.point_range_deviations * np.sqrt(variance) + _MIN_ROW_WIDTH
        phase = sequence_index * step
        points[channel] = clusters.mean[:, channel][point_rows] + (phase - phase.round()) * width[point_rows]
    return points


def _compute_log_weight(
    weight: Floats,
    neighbors: _Indexes,
    squared_distances: _Float32s,
    spacing: _Float32s,
    parameters: AutoParameters,
) -> Floats:
    """Return the log of each point's kernel-averaged neighbor weight."""
    kernel = np.exp(np.maximum(squared_distances / (-parameters.kernel_width * spacing[:, None]), -30))
    weight_sum = np.einsum("ij,ij->i", kernel, (weight / weight.mean()).astype(np.float32)[neighbors]) + 1e-30
    return np.asarray(np.log(weight_sum / kernel.sum(axis=1)), np.float64)


def _find_basins(
    log_density: _Float32s, point_rows: _Indexes, neighbor_rows: _Indexes, is_short_edge: Bools
) -> _Indexes:
    """Link each row to its densest neighbor over a short edge, and number the resulting trees."""
    density_order = np.argsort(log_density, kind="stable")
    rank = np.argsort(density_order).astype(np.int16)
    parent_rank = rank.copy()
    np.maximum.at(parent_rank, point_rows, (rank[neighbor_rows] * is_short_edge).max(axis=1))
    parent = density_order[parent_rank]
    while not np.array_equal(grandparent := parent[parent], parent):
        parent = grandparent
    return np.unique(parent, return_inverse=True)[1].astype(np.int16)


def _select_saddle_edges(edge_density: _Float32s, first_basin: _Indexes, second_basin: _Indexes) -> Ints:
    """Return the index of the densest edge between each pair of basins, by descending density."""
    pair = np.minimum(first_basin, second_basin).astype(np.int32) * MAX_KNN_POINTS
    pair += np.maximum(first_basin, second_basin)
    order = np.lexsort((-edge_density, pair))
    densest: Ints = order[np.diff(pair[order], prepend=np.int32(-1)) != 0]
    return densest[np.argsort(-edge_density[densest], kind="stable")]
