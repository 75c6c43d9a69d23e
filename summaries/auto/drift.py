"""Detects drifting channels, and merges clusters that are only trajectories of the drift.

Autocorrelated readings have a small effective sample size. For example, a cold night and a mild night in an
empty room leave two dense trajectories with a gap between them. So in a drifting stream, clusters stay apart
only if some channel separates them by several of their deviations.
"""

import itertools

import numpy as np

from summaries.auto.parameters import DEFAULT_PARAMETERS, AutoParameters
from summaries.auto.preprocessing import StandardizedClusters
from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters
from summaries.core.statistics import OUTLIER_DEVIATIONS, compute_weighted_quantile


def detect_drift(
    clusters: StandardizedClusters, row_times: Floats, labels: Ints, parameters: AutoParameters
) -> Bools:
    """Flag the channels in which successive rows of a mode are autocorrelated, by the von Neumann ratio."""
    order = np.argsort(row_times, kind="stable")
    previous, current = order[:-1], order[1:]
    if np.count_nonzero(labels[previous] == labels[current]) < len(previous) / 2:
        # The label changes between most successive rows, so the clusters may be segments of one trajectory.
        labels = np.zeros_like(labels)
    is_successive = (labels[previous] == labels[current]) & (row_times[previous] < row_times[current])
    previous, current = previous[is_successive], current[is_successive]
    if len(previous) < parameters.drift_min_pair_count:
        return np.zeros(clusters.mean.shape[1], bool)
    row_counts = np.maximum(np.bincount(labels[current], minlength=labels.max() + 1), 1)
    ratios = []
    for values in clusters.mean.T:
        values = values.clip(-OUTLIER_DEVIATIONS, OUTLIER_DEVIATIONS)
        mode_means = np.bincount(labels[current], values[current], len(row_counts)) / row_counts
        residuals = values - mode_means[labels]
        first, second = residuals[previous], residuals[current]
        ratios.append(((second - first) @ (second - first) + 1e-9) / (first @ first + second @ second + 1e-9))
    return np.array(ratios) < parameters.drift_max_ratio


def detect_drift_between_periods(
    rows: MicroClusters, trajectories: Ints, periods: Ints, parameters: AutoParameters = DEFAULT_PARAMETERS
) -> tuple[str, ...]:
    """Find the channels whose mean changes between periods, by a one-way analysis of variance.

    Args:
        rows: Micro-clusters from reports. There must be at least one.
        trajectories: For each row, an index from 0 for its combination of stream and mode.
        periods: For each row, its period's index from 0.
        parameters: The tuned constants.

    Returns:
        The names of the drifting channels, for the `drifting_channels` of `cluster_table`.
    """
    segment_keys = trajectories * (periods.max() + 1) + periods
    segments = rows.sum_by(segment_keys)
    segment_trajectories = np.unique(segment_keys) // (periods.max() + 1)
    has_several_periods = np.bincount(segment_trajectories)[segment_trajectories] > 1
    segments = segments.take(has_several_periods)
    totals = segments.sum_by(segment_trajectories[has_several_periods])
    # Each estimated mean uses one degree of freedom.
    within, overall = (
        table.scatter / np.maximum((table.count - 1).clip(0).sum(axis=0), 1) for table in (segments, totals)
    )
    is_drifting = within.sum(axis=0) < parameters.stationary_variance_fraction * overall.sum(axis=0)
    return tuple(itertools.compress(rows.channels, is_drifting))


def merge_trajectories(clusters: StandardizedClusters, labels: Ints, parameters: AutoParameters) -> Ints:
    """Merge clusters agglomeratively until every pair exceeds `min_separation`, and return the labels."""
    modes = clusters.sum_by(labels)
    while (pair := _find_closest_overlapping_pair(modes, parameters)) is not None:
        target, source = pair
        new_labels = np.insert(np.arange(len(modes) - 1), source, target)
        modes, labels = modes.sum_by(new_labels), new_labels[labels]
    return labels


def _find_closest_overlapping_pair(
    modes: MicroClusters, parameters: AutoParameters
) -> tuple[int, int] | None:
    """Return the pair within `min_separation` that has the smallest Chebyshev distance, or None.

    Ordering by separation instead would let one wide mode absorb all the others.
    """
    scale = modes.compute_pooled_deviation()
    if len(modes.channels) == 1:
        # In one dimension a trajectory has no thin direction, so a narrow cluster is a steady level. The
        # median keeps one wide cluster from making all such levels overlap.
        scale = np.minimum(scale, np.sqrt(compute_weighted_quantile(modes.variance, modes.weight, 0.5)))
    scale += parameters.drift_min_deviation
    means = modes.mean / scale
    deviations = np.sqrt(modes.variance / scale**2 + parameters.prior_variance)
    distance, separation = np.zeros((2, len(modes), len(modes)))
    for mean, deviation in zip(means.T, deviations.T, strict=True):
        offset = np.abs(mean - mean[:, None])
        np.maximum(distance, offset, out=distance)
        np.maximum(separation, offset / (deviation + deviation[:, None]), out=separation)
    size_factor = np.minimum(modes.weight / (parameters.minor_mode_fraction * modes.weight.sum()), 1) ** 0.25
    separation *= np.minimum(size_factor, size_factor[:, None])
    # The separation is a maximum over the channels, and drift opens a gap in one of many more often.
    correction = parameters.separation_correction * np.log(len(modes.channels))
    is_overlapping = np.triu(separation <= np.sqrt(parameters.min_separation**2 + correction), 1)
    if not is_overlapping.any():
        return None
    return divmod(int(np.where(is_overlapping, distance, np.inf).argmin()), len(modes))
