"""Statistics for each channel: robust scale, z-scores, weighted quantiles and the quantization step.

>>> values = np.array([[1.0, 7.0], [3.0, 7.0]] * 100 + [[1e30, 7.0]])
>>> compute_robust_scale(MicroClusters.from_readings(["a", "b"], values))
(array([2., 7.]), array([1., 0.]))
"""

from typing import Literal

import numpy as np

from summaries.core.microclusters import MAX_ABS_VALUE, Floats, Ints, MicroClusters
from summaries.parameters import COMPRESSION_PARAMETERS

OUTLIER_DEVIATIONS = 10.0
"""By Chebyshev's inequality at most 1% of the weight lies this far out, so a 2% state is never an outlier."""
RELATIVE_ROUNDING_ERROR = 1e-13
"""A standard deviation below this fraction of the mean is floating-point error."""

# An extreme outlier masks smaller ones, so clipping is repeated.
_MAX_CLIPPING_ITERATIONS = 6
# Large enough to be far from any mode, and small enough that squared distances keep their precision.
_MAX_Z_SCORE = 1e4
_SAMPLE_INDEXES = np.arange(65)
# The median gap between every fourth of 65 sorted standard normal values.
_UNIMODAL_MEDIAN_GAP = 0.19
_TINY = np.finfo(float).tiny


def compute_robust_scale(table: MicroClusters) -> tuple[Floats, Floats]:
    """Return each channel's mean and standard deviation, after sigma clipping at `OUTLIER_DEVIATIONS`.

    A constant channel has a deviation of 0.
    """
    count, mean, scatter = table.count, table.mean, table.scatter
    ones = np.ones(len(table))
    centre, deviation = np.zeros((2, len(table.channels)))
    channels = np.arange(len(table.channels))
    for _ in range(_MAX_CLIPPING_ITERATIONS):
        total = np.maximum(ones @ count, _TINY)
        centre[channels] = grand_mean = np.einsum("ij,ij->j", count, mean) / total
        squares = mean - grand_mean
        squares *= squares
        squares *= count
        squares += scatter
        variance = ones @ squares / total
        # A channel that is constant except for its outliers keeps the previous iteration's deviation.
        is_variable = variance > np.square(RELATIVE_ROUNDING_ERROR * grand_mean)
        deviation[channels[is_variable]] = np.sqrt(variance[is_variable])
        is_inlier = squares <= count * (OUTLIER_DEVIATIONS**2 * variance)
        if is_inlier.all():
            break
        del squares
        has_outliers = ~is_inlier.all(axis=0)
        channels, mean, is_inlier = channels[has_outliers], mean[:, has_outliers], is_inlier[:, has_outliers]
        count, scatter = count[:, has_outliers] * is_inlier, scatter[:, has_outliers] * is_inlier
    return centre, deviation


def clamp_scale(scale: Floats, centre: Floats) -> Floats:
    """Raise `scale` to at least the rounding error of `centre`, so that it is a safe divisor."""
    return np.maximum(scale, np.maximum(RELATIVE_ROUNDING_ERROR * np.abs(centre), 1 / MAX_ABS_VALUE))


def standardize_values(values: Floats, centre: Floats, deviation: Floats) -> Floats:
    """Return the z-scores of `values`, clipped to ±1e4. NaN stays NaN; a `deviation` of 0 gives 0."""
    limit = _MAX_Z_SCORE * deviation
    scores = np.minimum(np.maximum(values, centre - limit), centre + limit)
    scores -= centre
    scores /= np.where(deviation > 0, deviation, 1.0)
    return scores


def compute_multimodality_weight(scores: Floats) -> Floats:
    """Return how many times denser the z-scores along the last axis of `scores` are than a normal sample.

    A bimodal channel's overall deviation far exceeds its deviation within a mode. Multiplying the channel
    by this weight keeps the gap between its modes visible among noise channels.

    >>> noise = np.random.default_rng(0).normal(size=1000)
    >>> compute_multimodality_weight(np.array([noise, noise / 20 + np.repeat([-1, 1], 500)])).round().tolist()
    [1.0, 3.0]
    """
    sample = np.sort(scores.take(_SAMPLE_INDEXES * scores.shape[-1] // len(_SAMPLE_INDEXES), axis=-1))
    gaps = np.sort(sample[..., 4::4] - sample[..., :-4:4])
    min_gap = _UNIMODAL_MEDIAN_GAP / COMPRESSION_PARAMETERS.max_multimodality_weight
    weight: Floats = np.fmax(_UNIMODAL_MEDIAN_GAP / np.maximum(gaps[..., gaps.shape[-1] // 2], min_gap), 1.0)
    return weight


def compute_weighted_quantile(
    values: Floats, weights: Floats, fraction: float, *, approximate_order: bool = False
) -> Floats:
    """Return the smallest value of each column at which the cumulative weight reaches `fraction`.

    Args:
        values: (n, d), or (n,) for one column, with n >= 1.
        weights: The shape of `values`, or (n,) for the same weights in every column.
        fraction: From 0 to 1.
        approximate_order: Sort three times as fast, by ignoring the low log2(n) bits of each value.

    Returns:
        (d,) quantiles, or a 0-dimensional array for one column. A column with no weight gives 0.

    >>> compute_weighted_quantile(np.array([[3.0, 1.0], [1.0, 2.0], [2.0, 3.0]]), np.array([5.0, 1, 1]), 0.5)
    array([3., 1.])
    """
    table = values.reshape(len(values), -1)
    order = _argsort_packed(table.T) if approximate_order else table.T.argsort()
    columns = np.arange(table.shape[1])
    cumulative = weights.take(order if weights.ndim == 1 else order * len(columns) + columns[:, None])
    cumulative = cumulative.cumsum(axis=1)
    rows = order[columns, (cumulative >= fraction * cumulative[:, -1:]).argmax(axis=1)]
    return np.where(cumulative[:, -1] > 0, table[rows, columns], 0.0).reshape(values.shape[1:])


def compute_nan_median(values: Floats) -> Floats:
    """Return the median of each column of `values`, ignoring NaN. A column with no values gives 0."""
    ordered = np.sort(np.concatenate([values, np.full((1, values.shape[1]), np.nan)]), axis=0)
    counts, columns = np.count_nonzero(~np.isnan(values), axis=0), np.arange(values.shape[1])
    median: Floats = (ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2
    return np.nan_to_num(median)


def estimate_quantization_step(
    values: Floats, tolerance: float, statistic: Literal["lower_quartile", "median"]
) -> tuple[float, Floats]:
    """Estimate a channel's quantization step from the gaps between its distinct values.

    Args:
        values: (n,) values of one channel, without NaN.
        tolerance: Two values that differ by at most this are equal.
        statistic: The order statistic of the gaps to use. The lower quartile tolerates more unseen levels.

    Returns:
        The step, which is 0 if all values are equal, and the sorted gaps. The caller tests the gaps to decide
        whether the channel is quantized at all.

    >>> estimate_quantization_step(np.array([0.5, 0.0, 0.5, 1.0, 2.0]), 1e-6, "median")
    (0.5, array([0.5, 0.5, 1. ]))
    """
    gaps = np.diff(np.sort(values))
    gaps = np.sort(gaps[gaps > tolerance])
    if not len(gaps):
        return 0.0, gaps
    return float(gaps[(len(gaps) - 1) // 2 if statistic == "median" else len(gaps) // 4]), gaps


def _argsort_packed(rows: Floats) -> Ints:
    """Argsort each of `rows` with a plain sort, by packing the index into the low bits of each value."""
    index_mask = 2 ** rows.shape[1].bit_length() - 1
    keys: Ints = np.array(rows, order="C").view(np.int64)
    keys &= ~index_mask
    keys |= np.arange(rows.shape[1])
    keys.view(np.float64).sort()
    keys &= index_mask
    return keys
