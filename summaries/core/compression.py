"""Reduces a table's row count by adding nearby rows. The total weight, means and scatter are conserved.

Rows are assigned to their nearest seed. Seeds are drawn by D² sampling as in k-means++, several in each
iteration, with systematic sampling in place of random draws so that results are reproducible.

>>> values = np.array([[0.0], [0.2], [10.0], [10.2], [10.4]])
>>> rows = compress_rows(MicroClusters.from_readings(["a"], values), 2)
>>> sorted(zip(rows.weight.tolist(), rows.mean[:, 0].round(1).tolist()))
[(2.0, 0.1), (3.0, 10.2)]
"""

import numpy as np

from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.core.neighbors import find_nearest
from summaries.core.statistics import compute_multimodality_weight, compute_robust_scale, standardize_values
from summaries.parameters import COMPRESSION_PARAMETERS

# Above this many distances, a two-level partition is faster.
_MAX_DISTANCES = 8_000_000
_COARSE_PART_COUNT = 64
# The rounding error of `find_nearest` on standardized points.
_SQUARED_DISTANCE_TOLERANCE = 1e-13


def compress_rows(table: MicroClusters, max_rows: int, *, weight_multimodal: bool = True) -> MicroClusters:
    """Sum `table` over the parts from `partition_rows`. A light, isolated row usually stays separate."""
    if len(table) <= max_rows:
        return table
    return table.sum_by(partition_rows(table, max_rows, weight_multimodal=weight_multimodal))


def partition_rows(table: MicroClusters, max_rows: int, *, weight_multimodal: bool = True) -> Ints:
    """Partition the rows of `table` by proximity. The result does not depend on the channels' units.

    Args:
        table: The rows to partition.
        max_rows: The maximum number of parts.
        weight_multimodal: Give multimodal channels more weight in the distance.

    Returns:
        Each row's part, below `max_rows`.

    Raises:
        ValueError: `max_rows` is less than 1.
    """
    if max_rows < 1:
        raise ValueError(f"max_rows must be at least 1, not {max_rows}")
    if len(table) <= max_rows:
        return np.arange(len(table))
    centres = table.mean if table.is_complete else table.centres
    points = standardize_values(centres, *compute_robust_scale(table))
    del centres
    if weight_multimodal:
        points *= compute_multimodality_weight(points.T)
    return partition_points(points, compute_sampling_weights(table), max_rows)


def compute_sampling_weights(table: MicroClusters) -> Floats:
    """Return each row's weight for seed sampling. The square root gives rare or decayed modes seeds too."""
    base_weight = table.weight.sum() * (COMPRESSION_PARAMETERS.min_relative_weight / len(table))
    sampling_weights: Floats = np.sqrt(table.weight + base_weight)
    return sampling_weights


def partition_points(points: Floats, sampling_weights: Floats, part_count: int) -> Ints:
    """Label each of `points` with the nearest of up to `part_count` seeds, drawn by `sampling_weights`."""
    if len(points) <= part_count:
        return np.arange(len(points))
    if len(points) * part_count > _MAX_DISTANCES and part_count >= 4 * _COARSE_PART_COUNT:
        return _partition_in_two_levels(points, sampling_weights, part_count)
    labels, min_squared = np.zeros(len(points), np.int64), np.full(len(points), np.inf)
    probabilities, seed_count = sampling_weights, 0
    for fraction in COMPRESSION_PARAMETERS.seed_schedule:
        new_seed_count = max(1, int(fraction * part_count)) - seed_count
        if new_seed_count < 1:
            continue
        seeds = _sample_seeds(probabilities, new_seed_count)
        indexes, squared = find_nearest(points, points[seeds])
        np.copyto(labels, indexes + seed_count, where=squared < min_squared)
        np.minimum(min_squared, squared, out=min_squared)
        seed_count += len(seeds)
        if min_squared.max() <= _SQUARED_DISTANCE_TOLERANCE:
            break
        probabilities = sampling_weights * min_squared
    return labels


def _sample_seeds(probabilities: Floats, count: int) -> Ints:
    """Draw up to `count` distinct indexes by systematic sampling of the unnormalized `probabilities`."""
    # Without a cap, one outlier would receive every draw.
    rank = -min(count, len(probabilities))
    cap = COMPRESSION_PARAMETERS.max_probability_ratio * np.partition(probabilities, rank)[rank]
    cumulative = (np.minimum(probabilities, cap) if cap > 0 else probabilities).cumsum()
    indexes = cumulative.searchsorted(np.arange(0.5, count) * (cumulative[-1] / count))
    most_probable = probabilities.argmax()
    indexes[min(indexes.searchsorted(most_probable), count - 1)] = most_probable
    distinct: Ints = indexes[np.concatenate([[True], indexes[1:] != indexes[:-1]])]
    return distinct


def _partition_in_two_levels(points: Floats, sampling_weights: Floats, part_count: int) -> Ints:
    coarse_labels = partition_points(points, sampling_weights, _COARSE_PART_COUNT)
    labels, first_label = np.empty(len(points), np.int64), 0
    for coarse_label in range(_COARSE_PART_COUNT):
        if (rows := np.flatnonzero(coarse_labels == coarse_label)).size:
            quota = 1 + (part_count - _COARSE_PART_COUNT) * len(rows) // len(points)
            labels[rows] = first_label + partition_points(points[rows], sampling_weights[rows], quota)
            first_label += quota
    return labels
