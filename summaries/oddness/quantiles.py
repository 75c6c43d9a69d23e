"""Quantiles across streams, which are the first axis of every array. NaN is a missing value."""

import numpy as np

from summaries.core.microclusters import Floats


def compute_quantile(values: Floats, fraction: float = 0.5, min_count: int = 1) -> Floats:
    """Return the quantile along axis 0, or NaN where fewer than `min_count` values are present.

    `np.nanquantile` loops over the other axes in Python, and warns about a column with no values.

    >>> compute_quantile(np.array([[1.0, 1.0], [2.0, np.nan], [30.0, np.nan]]), min_count=2).tolist()
    [2.0, nan]
    """
    count = (~np.isnan(values)).sum(axis=0, keepdims=True)
    rank = fraction * np.maximum(count - 1, 0)
    sorted_values = np.sort(values, axis=0)
    lower, upper = (
        np.take_along_axis(sorted_values, index.astype(np.int64), axis=0) for index in (rank, np.ceil(rank))
    )
    quantile: Floats = np.where(count >= min_count, lower + rank % 1 * (upper - lower), np.nan)[0]
    return quantile


def compute_peer_quantile(values: Floats, fraction: float) -> Floats:
    """Return the leave-one-out quantile along axis 0; NaN where a value is NaN or has no peers.

    >>> compute_peer_quantile(np.array([1.0, 2.0, np.nan, 30.0]), 0.5).tolist()
    [16.0, 15.5, nan, 1.5]
    """
    sorted_values = np.sort(values, axis=0)
    is_present = ~np.isnan(values)
    peer_count = is_present.sum(axis=0, keepdims=True) - 1
    rank = fraction * np.maximum(peer_count - 1, 0)
    lower_rank = rank.astype(np.int64)
    first, second, third = (
        np.take_along_axis(sorted_values, np.minimum(lower_rank + step, np.maximum(peer_count, 0)), axis=0)
        for step in range(3)
    )
    # Removing a value lowers the rank of every larger value by 1.
    lower = np.where(values <= first, second, first)
    upper = np.where(values <= second, third, second)
    return np.where(is_present & (peer_count > 0), lower + (rank - lower_rank) * (upper - lower), np.nan)


def divide_or_nan(numerator: Floats, denominator: Floats) -> Floats:
    """Return the quotient, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)
