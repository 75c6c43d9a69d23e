"""Chooses the levels of a `NestedGrid`, so that the occupied cells fit with the least quantization error.

A channel's *log width* is log2 of its interval width in standard deviations.
"""

import bisect

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters, Moments
from summaries.core.statistics import (
    OUTLIER_DEVIATIONS,
    clamp_scale,
    compute_robust_scale,
    standardize_values,
)
from summaries.online.grid import FINEST_LEVEL, NestedGrid, hash_paths
from summaries.parameters import TREE_PARAMETERS

# At the upper end, all inliers share one cell.
_LOG_WIDTHS = range(-20, 8)
# From this log width up a channel has few intervals, so the cost of a step depends on their boundaries.
_MIN_MEASURED_LOG_WIDTH = -1
# Covers all inliers if intervals are at least a quarter of a standard deviation wide.
_HISTOGRAM_BIN_COUNT = 84
_BLOCK_VALUES = 16_384


def coarsen_grid(grid: NestedGrid, cells: MicroClusters, points: Floats, max_cells: int) -> NestedGrid:
    """Coarsen `grid` until `points`, the positions of `cells`, occupy at most `max_cells` cells.

    Each step doubles the interval width of the channel in which that costs least.
    """
    centre, deviation = compute_robust_scale(cells)
    # No useful grid merges outliers, so they are ignored here and pruned by the caller.
    is_outlier = np.abs(cells.mean - centre) > OUTLIER_DEVIATIONS * clamp_scale(deviation, centre)
    points = points[~(is_outlier & (cells.count > 0)).any(axis=1)]
    if _count_cells(grid, points) <= max_cells:
        return grid
    channels, levels = _rank_coarsening_steps(grid, cells, centre, deviation)

    def apply_steps(step_count: int) -> NestedGrid:
        new_levels = grid.levels.copy()
        np.maximum.at(new_levels, channels[:step_count], levels[:step_count])
        return NestedGrid(new_levels)

    def is_sufficient(step_count: int) -> bool:
        return _count_cells(apply_steps(step_count), points) <= max_cells

    # Exponential search, because a full tree usually needs only one or two steps.
    low = high = 1
    while high < len(channels) and not is_sufficient(high):
        low, high = high + 1, 4 * high
    return apply_steps(bisect.bisect_left(range(min(high, len(channels))), True, low, key=is_sufficient))


def refine_grid(grid: NestedGrid, deviation: Floats, has_changed: Bools, step_count: int) -> NestedGrid:
    """Halve the interval width of the channel with the largest log width, `step_count` times.

    First, each channel whose `deviation` `has_changed` is rebalanced against the finest channel.
    """
    variable_channels = np.flatnonzero(deviation > 0)
    levels = np.full(len(deviation), FINEST_LEVEL)
    if variable_channels.size:
        log_width = grid.levels[variable_channels] - np.log2(deviation[variable_channels])
        is_coarsened = log_width >= _LOG_WIDTHS.start - 1
        max_log_width = (
            log_width[is_coarsened].min() + TREE_PARAMETERS.max_log_width_imbalance
            if is_coarsened.any()
            else _LOG_WIDTHS.start
        )
        decrements = np.ceil(log_width - max_log_width).clip(0) * has_changed[variable_channels]
        for _ in range(step_count):
            decrements[(log_width - decrements).argmax()] += 1
        levels[variable_channels] = grid.levels[variable_channels] - decrements
    return NestedGrid(np.maximum(levels, FINEST_LEVEL))


def _count_cells(grid: NestedGrid, points: Floats) -> int:
    keys = np.sort(hash_paths(grid.compute_paths(points)))
    return 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))


def _rank_coarsening_steps(
    grid: NestedGrid, cells: MicroClusters, centre: Floats, deviation: Floats
) -> tuple[Ints, Ints]:
    """Return the channel and the new level of every step that coarsens `grid`, in ascending cost."""
    log_deviation = np.log2(np.where(deviation > 0, deviation, 1.0))
    levels = np.floor(log_deviation).astype(np.int64) + np.array(_LOG_WIDTHS)[:, None]
    costs = levels - log_deviation
    first_measured = _MIN_MEASURED_LOG_WIDTH - _LOG_WIDTHS.start
    block_size = max(1, _BLOCK_VALUES // max(len(cells), 1000))
    for start in range(0, len(centre), block_size):
        block = slice(start, start + block_size)
        moments = cells.count[:, block], cells.mean[:, block], cells.scatter[:, block]
        within_variance, entropy = _compute_marginal_statistics(
            moments, centre[block], deviation[block], levels[first_measured:, block]
        )
        # At zero entropy a step can only merge outliers into the inliers, so it keeps its nominal cost.
        measured_costs = _compute_step_costs(within_variance, entropy)
        np.copyto(costs[first_measured + 1 :, block], measured_costs, where=entropy[:-1] > 1e-9)
    is_candidate = (levels > grid.levels) & (deviation > 0)
    costs = np.maximum.accumulate(np.where(is_candidate, costs, -np.inf))[is_candidate]
    order = costs.argsort(kind="stable")
    return is_candidate.nonzero()[1][order], levels[is_candidate][order]


def _compute_step_costs(within_variance: Floats, entropy: Floats) -> Floats:
    """Return the cost of each step to the next level: its effective log width plus a gap penalty."""
    # For uniform values, doubling the interval width to w adds a variance of w² / 16.
    log_width = np.log2(16 * np.maximum(np.diff(within_variance, axis=0), 1e-9)) / 2
    # A step loses more bits of precision than it saves in entropy only if it bridges a gap between modes.
    total_bits = np.log2(np.maximum(within_variance, TREE_PARAMETERS.min_within_variance)) / 2 + entropy
    gap_bits = np.diff(total_bits, axis=0) - TREE_PARAMETERS.gap_margin_bits
    costs: Floats = log_width + TREE_PARAMETERS.gap_penalty * gap_bits.clip(0, 1)
    return costs


def _compute_marginal_statistics(
    cells: Moments, centre: Floats, deviation: Floats, levels: Ints
) -> tuple[Floats, Floats]:
    """Return the within-interval variance fraction and the entropy in bits of each marginal histogram.

    Both have the shape of `levels`: a row for each grid, the finest first, and a column for each channel.
    """
    count, mean, scatter = cells
    scores = standardize_values(mean, centre, deviation)
    is_inlier = np.abs(scores) < OUTLIER_DEVIATIONS
    count = count * is_inlier
    moment = count * scores
    divisor = np.where(deviation > 0, deviation, 1.0) ** 2
    squares = (moment * scores + is_inlier * scatter / divisor).sum(axis=0)
    weights, sums = _compute_histograms(levels[:1], np.where(is_inlier, mean, centre), centre, count, moment)
    # The grids nest, so the coarser histograms are computed from the finest one and not from `cells`.
    bin_means = centre + deviation * sums[0] / weights[0]
    weights, sums = _compute_histograms(levels, bin_means, centre, weights[0], sums[0])
    fractions = weights / weights.sum(axis=1, keepdims=True)
    between_variance = (sums * sums / weights).sum(axis=1) / np.where(squares > 0, squares, 1.0)
    return 1 - between_variance, -(fractions * np.log2(fractions)).sum(axis=1)


def _compute_histograms(
    levels: Ints, values: Floats, centre: Floats, count: Floats, moment: Floats
) -> tuple[Floats, Floats]:
    """Return the (grid, bin, channel) sums of `count` and `moment`. The counts are at least 1e-30."""
    grids = NestedGrid(levels[:, None])
    shape = len(levels), _HISTOGRAM_BIN_COUNT, len(centre)
    first_intervals = grids.compute_paths(centre) - _HISTOGRAM_BIN_COUNT // 2
    bins = (grids.compute_paths(values) - first_intervals).clip(0, _HISTOGRAM_BIN_COUNT - 1)
    offsets = np.arange(len(levels))[:, None, None] * _HISTOGRAM_BIN_COUNT * len(centre)
    flat_indexes = (bins.astype(np.int64) * len(centre) + (offsets + np.arange(len(centre)))).ravel()
    weights, sums = (
        np.bincount(flat_indexes, np.tile(terms.ravel(), len(levels)), np.prod(shape)).reshape(shape)
        for terms in (count, moment)
    )
    return np.maximum(weights, 1e-30), sums.astype(np.float64)
