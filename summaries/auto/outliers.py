"""Corrects the labels of rows that are far from their mode: boundary rows and isolated outliers."""

import numpy as np

from summaries.auto.parameters import AutoParameters
from summaries.auto.preprocessing import StandardizedClusters
from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters
from summaries.core.neighbors import PairwiseDistances, find_nearest, iterate_blocks
from summaries.core.statistics import (
    OUTLIER_DEVIATIONS,
    compute_robust_scale,
    compute_weighted_quantile,
    standardize_values,
)

# 90% of a normal distribution is within 1.645 deviations of its median.
_INLIER_FRACTION, _INLIER_DEVIATIONS = 0.9, 1.645


def reassign_boundary_rows(clusters: StandardizedClusters, labels: Ints, parameters: AutoParameters) -> Ints:
    """Give each boundary row the label of the nearest interior row, in within-mode deviations.

    In the whole table's deviations, a large value in a noise channel can put a row nearer to another mode.
    """
    modes = clusters.sum_by(labels)
    is_boundary = np.zeros(len(clusters), bool)
    for values, mean, variance in zip(clusters.mean.T, modes.mean.T, modes.variance.T, strict=True):
        is_boundary |= (
            np.abs(values.clip(-OUTLIER_DEVIATIONS, OUTLIER_DEVIATIONS) - mean[labels])
            > parameters.boundary_deviations * np.sqrt(variance[labels]) + parameters.boundary_min_deviation
        )
    # Every mode keeps its heaviest row, so that no mode becomes empty.
    weight_order = np.lexsort((-clusters.weight, labels))
    is_boundary[weight_order[np.diff(labels[weight_order], prepend=-1) > 0]] = False
    if is_boundary.any():
        points = clusters.mean / (modes.compute_pooled_deviation() + parameters.boundary_min_deviation)
        labels = labels.copy()
        labels[is_boundary] = labels[~is_boundary][find_nearest(points[is_boundary], points[~is_boundary])[0]]
    return labels


def find_outlier_rows(table: MicroClusters, labels: Ints, parameters: AutoParameters) -> Bools:
    """Flag isolated rows: those far from their mode, and the modes that consist of such rows.

    A row is isolated if little weight is near it, which is not so for the rows of a frequent ramp.
    """
    is_outlier, total_weight = np.zeros(len(table), bool), table.weight.sum()
    min_scale = parameters.outlier_min_scale * compute_robust_scale(table)[1]
    max_weight = max(parameters.min_mode_weight, parameters.outlier_max_fraction * total_weight)
    mode_weights, major_scale = np.bincount(labels, table.weight), min_scale
    for rank, mode in enumerate(np.argsort(-mode_weights, kind="stable")):
        rows = np.flatnonzero(labels == mode)
        median, scale, is_candidate = _find_distant_rows(table, rows, min_scale, parameters)
        if rank and mode_weights[mode] < parameters.background_max_fraction * total_weight:
            # Scattered outliers have density peaks too, which are much wider than any real mode.
            if (scale > 2 * major_scale).any():
                is_isolated = _sum_nearby_weight(table, rows, median, major_scale, parameters) < max_weight
                if table.weight[rows] @ is_isolated > mode_weights[mode] / 2:
                    is_outlier[rows] = True
                    continue
        else:
            major_scale = np.maximum(major_scale, scale)
        if is_candidate.any() and not is_candidate.all():
            rows = rows[is_candidate]
            is_outlier[rows] = _sum_nearby_weight(table, rows, median, scale, parameters) < max_weight
    return is_outlier


def _find_distant_rows(
    table: MicroClusters, rows: Ints, min_scale: Floats, parameters: AutoParameters
) -> tuple[Floats, Floats, Bools]:
    """Return the median and the deviation of `rows`, and whether each is over `outlier_deviations` away.

    Both come from quantiles, because outliers would inflate a standard deviation and mask each other.
    """
    median, scale = np.zeros((2, len(min_scale)))
    is_distant = np.zeros(len(rows), bool)
    for block in iterate_blocks(len(min_scale), len(rows)):
        mean, count, scatter = (array[rows, block] for array in (table.mean, table.count, table.scatter))
        median[block] = compute_weighted_quantile(mean, count, 0.5)
        offsets = np.sqrt((mean - median[block]) ** 2 + scatter / np.where(count > 0, count, 1)) * (count > 0)
        deviation = compute_weighted_quantile(offsets, count, _INLIER_FRACTION) / _INLIER_DEVIATIONS
        scale[block] = np.maximum(deviation, min_scale[block]) * (min_scale[block] > 0)
        is_distant |= ((offsets > parameters.outlier_deviations * scale[block]) & (scale[block] > 0)).any(
            axis=1
        )
    return median, scale, is_distant


def _sum_nearby_weight(
    table: MicroClusters, rows: Ints, centre: Floats, scale: Floats, parameters: AutoParameters
) -> Floats:
    """Return the weight of `rows` that is within a mode's width of each, for a mode of deviation `scale`."""
    points = standardize_values(table.mean[rows], centre, scale) * (table.count[rows] > 0)
    # Two readings of one mode are typically sqrt(2 d) deviations apart.
    radius = parameters.outlier_deviations / 2 + np.sqrt(2 * np.count_nonzero(scale))
    distances, weight = PairwiseDistances(points), table.weight[rows]
    blocks = iterate_blocks(len(rows), len(rows))
    return np.concatenate(
        [(distances.compute_squared_distances(points[block]) < radius**2) @ weight for block in blocks]
    )
