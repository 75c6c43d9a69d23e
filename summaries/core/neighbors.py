"""Brute-force neighbor search: the nearest prototype, the k nearest neighbors, and pairs within a radius.

Every search expands |p - q|² = p² - 2 p·q + q² into a matrix product over blocks of bounded size.

>>> find_nearest(np.array([[0.0, 4.0], [np.nan, 1.0]]), np.array([[9.0, 0.0], [0.0, 5.0]]))
(array([1, 0]), array([1., 1.]))
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
lazy from numpy.typing import NDArray

from summaries.core.microclusters import Bools, Floats, Ints
from summaries.units import KIB

MAX_KNN_POINTS = 2**13
"""`find_k_nearest` packs a point's index into the 13 low bits of a float32 distance."""

# Block sizes that keep the distances in a core's cache between the product and the search.
_NEAREST_BLOCK_BYTES = 256 * KIB
_KNN_BLOCK_DISTANCES = 24_000
_PAIRWISE_BLOCK_DISTANCES = 16_384
# The largest scaled coordinates for which float32 and float64 rank distances accurately enough.
_MAX_FLOAT32_COORDINATE = 300.0
_MAX_COORDINATE = 1e6


class PairwiseDistances:
    """Squared Euclidean distances to a fixed set of (n, d) `points`, whose terms are computed once."""

    def __init__(self, points: Floats) -> None:
        self._cross_terms = -2 * points.T
        self._squared_norms = np.square(points).sum(axis=1)

    def compute_squared_distances(self, queries: Floats) -> Floats:
        """Return the (m, n) squared distances from the (m, d) `queries`."""
        squared: Floats = queries @ self._cross_terms
        squared += self._squared_norms
        squared += np.einsum("ij,ij->i", queries, queries)[:, None]
        return np.maximum(squared, 0, out=squared)


def iterate_blocks(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield the row slices that split a `row_count` by `column_count` matrix into 128 KiB blocks.

    An empty matrix has no blocks.
    """
    if column_count:
        size = max(1, _PAIRWISE_BLOCK_DISTANCES // column_count)
        yield from (slice(start, min(start + size, row_count)) for start in range(0, row_count, size))


def find_nearest(points: Floats, prototypes: Floats, variance: Floats | None = None) -> tuple[Ints, Floats]:
    """Find each point's nearest prototype.

    Args:
        points: (n, d). A NaN coordinate adds nothing to the distance.
        prototypes: (k, d), with k >= 1. A NaN coordinate adds 1, so that a prototype with few values is not
            near to every point.
        variance: (k, d). If given, distances are in each prototype's own standard deviations.

    Returns:
        The (n,) prototype indexes and the (n,) squared distances.
    """
    # The distance is the dot product of a point's features and a prototype's terms. Both have a row for
    # each channel, because numpy is slow along a short last axis.
    columns, prototypes = points.T, prototypes.T
    is_complete = not np.isnan(columns.min(initial=0.0))
    present = np.ones((1, len(points)), points.dtype)
    if is_complete and variance is None and not np.isnan(constant := np.square(prototypes).sum(axis=0)).any():
        features = [np.einsum("ij,ij->j", columns, columns)[None], columns, present]
        return _find_min_products(features, [np.ones((1, len(constant))), -2 * prototypes, constant[None]])
    is_known = ~np.isnan(prototypes)
    precision = is_known / (1.0 if variance is None else variance.T)
    prototypes = np.where(is_known, prototypes, 0.0)
    constant = precision * prototypes * prototypes + ~is_known
    if is_complete:
        constant = constant.sum(axis=0, keepdims=True)
    else:
        is_missing = np.isnan(columns)
        columns, present = np.where(is_missing, 0.0, columns), (~is_missing).astype(points.dtype)
    terms = [precision, -2 * precision * prototypes, constant]
    return _find_min_products([columns * columns, columns, present], terms)


def find_nearest_offsets(
    values: Floats, prototypes: Floats, centre: Floats, scale: Floats, variance: Floats | None = None
) -> tuple[Ints, Floats]:
    """Find each reading's nearest prototype and its offset from it, all in the channels' own units.

    Args:
        values: (n, d) readings.
        prototypes: (k, d), with k >= 1.
        centre: (d,) A point among the prototypes, subtracted to preserve precision.
        scale: (d,) The length that counts as 1 in each channel.
        variance: (k, d), as for `find_nearest`.

    Returns:
        The (n,) prototype indexes and the (d, n) offsets.
    """
    columns = np.array(values.T, order="C")
    with np.errstate(over="ignore"):
        targets = ((prototypes - centre) / scale).clip(-_MAX_COORDINATE, _MAX_COORDINATE)
        points = columns - centre[:, None]
        points *= 1 / scale[:, None]
        points.clip(-_MAX_COORDINATE, _MAX_COORDINATE, out=points)
        scaled_variance = None if variance is None else (variance / scale**2).clip(max=_MAX_COORDINATE**2)
    if not (np.abs(targets) > _MAX_FLOAT32_COORDINATE).any():
        points = points.astype(np.float32)
    indexes = find_nearest(points.T, targets, scaled_variance)[0]
    columns -= prototypes.T.take(indexes, axis=1)
    return indexes, columns


def find_k_nearest(columns: Floats, neighbor_count: int) -> tuple[NDArray[np.int16], NDArray[np.float32]]:
    """Find each point's k nearest neighbors (k-NN), in ascending distance, starting with the point itself.

    Args:
        columns: (d, n) points, with n <= `MAX_KNN_POINTS`.
        neighbor_count: k. It is reduced to n if there are fewer points.

    Returns:
        The (n, k) neighbor indexes, and the (n, k) squared distances, to about three significant digits.
    """
    point_count, index_mask = columns.shape[1], MAX_KNN_POINTS - 1
    neighbor_count = min(neighbor_count, point_count)
    block_size = max(1, _KNN_BLOCK_DISTANCES // point_count)
    # |a - b|² is the dot product of (-2a, 1, |a|²) and (b, |b|², 1). The 1e-7 keeps it positive.
    terms = np.vstack([columns, np.einsum("ij,ij->j", columns, columns) + 1e-7, np.ones(point_count)])
    feature_order, factors = [*range(len(columns)), -1, -2], np.array([-2.0] * len(columns) + [1.0, 1.0])
    del columns
    indexes = np.arange(point_count, dtype=np.int32)
    nearest_keys = np.empty((point_count, neighbor_count), np.int32)
    for start in range(0, point_count, block_size):
        features = terms[:, start : start + block_size].take(feature_order, axis=0).T * factors
        # Positive floats sort as their bit patterns do. With the index in the low bits, `partition` finds
        # the neighbors several times as fast as `argpartition`.
        keys = (features @ terms).astype(np.float32).view(np.int32)
        keys &= ~index_mask
        keys |= indexes
        keys.partition(neighbor_count - 1, axis=1)
        nearest_keys[start : start + block_size] = keys[:, :neighbor_count]
    nearest_keys.sort(axis=1)
    neighbors = (nearest_keys & index_mask).astype(np.int16)
    nearest_keys &= ~index_mask
    return neighbors, np.maximum(nearest_keys.view(np.float32), 1e-12)


def find_nearest_pairs(
    points: Floats, is_allowed: Callable[[slice], Bools], radius: float, max_neighbors: int
) -> tuple[Ints, Ints]:
    """Pair each of the (n, d) `points` with up to `max_neighbors` of its nearest points within `radius`.

    `is_allowed(block)` returns the mask of candidate pairs for the points in the slice `block`, with a column
    for every point. The result is the first and the second index of each pair.
    """
    distances, max_neighbors = PairwiseDistances(points), min(max_neighbors, len(points))
    first, second = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for block in iterate_blocks(len(points), len(points)):
        squared = np.where(is_allowed(block), distances.compute_squared_distances(points[block]), np.inf)
        neighbors = np.argpartition(squared, max_neighbors - 1, axis=1)[:, :max_neighbors]
        row, column = np.nonzero(np.take_along_axis(squared, neighbors, axis=1) < radius**2)
        first.append(row + block.start)
        second.append(neighbors[row, column])
    return np.concatenate(first), np.concatenate(second)


def find_nearest_seed_keys(
    features: NDArray[np.float32], seeds: NDArray[np.float32], index_bits: int, first_index: int
) -> NDArray[np.int32]:
    """Find the nearest seed in each of m independent point sets.

    Args:
        features: (m, d + 2, n). Each point's d coordinates, its squared norm, and 1.
        seeds: (m, k, d + 2), with the same entries along the last axis.
        index_bits: The number of low bits of a key that hold the seed's index.
        first_index: The index of the first of `seeds`.

    Returns:
        (m, n) integer keys that sort by squared distance and hold the seed's index in their low bits.
    """
    terms = np.concatenate([-2 * seeds[..., :-2], seeds[..., :-3:-1]], axis=2)
    return _find_min_keys(terms @ features, index_bits, first_index)


def _find_min_keys(distances: NDArray[Any], index_bits: int, first_index: int = 0) -> NDArray[Any]:
    """Return each column's minimum as an integer with the row index in its low `index_bits` bits.

    The integers sort as the floats do, and `min` across long rows is several times as fast as `argmin`
    along short ones. `distances` is overwritten.
    """
    keys = distances.view(f"i{distances.itemsize}")
    keys &= -1 << index_bits
    keys |= np.arange(first_index, first_index + keys.shape[-2], dtype=keys.dtype)[:, None]
    min_keys: NDArray[Any] = keys.min(axis=-2)
    return min_keys


def _find_min_products(feature_rows: list[Floats], term_rows: list[Floats]) -> tuple[Ints, Floats]:
    """For each feature column, return the term column with the minimum dot product, and that product."""
    features = np.concatenate(feature_rows)
    terms = np.concatenate(term_rows, dtype=features.dtype)
    point_count, prototype_count = features.shape[1], terms.shape[1]
    block_size = max(1, _NEAREST_BLOCK_BYTES // (prototype_count * features.itemsize))
    index_bits = prototype_count.bit_length()
    keys = np.empty(point_count, f"i{features.itemsize}")
    for start in range(0, point_count, block_size):
        block = features[:, start : start + block_size]
        # The longer axis is made the contiguous one.
        products = terms.T @ block if block.shape[1] > prototype_count else (block.T @ terms).T
        keys[start : start + block_size] = _find_min_keys(products, index_bits)
    indexes = keys & (1 << index_bits) - 1
    keys -= indexes
    return indexes.astype(np.int64, copy=False), np.maximum(keys.view(features.dtype), 0.0)
