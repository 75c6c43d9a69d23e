"""Clusters windows of readings by their moments, to find states that overlap in density.

A window is described by each channel's mean, log deviation and log RMS step, so states can differ by level,
variance or frequency. Clusters count only if they are separated by a gap and persist from one window to the
next. Drift has no gaps, and shuffled readings have no persistence.
"""

from dataclasses import dataclass

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints
from summaries.core.neighbors import PairwiseDistances, find_nearest
from summaries.core.statistics import compute_nan_median
from summaries.temporal.parameters import REGIMES
from summaries.temporal.transitions import compute_kappa


@dataclass(frozen=True, slots=True, eq=False)
class WindowClusters:
    """The regimes of n pairs of adjacent windows over d channels."""

    labels: Ints
    """(n, 2) Each window's regime, from 0."""
    is_fast: Bools
    """(d,) The channels that were used: those that vary mostly within windows."""
    persistence: float
    """Cohen's kappa between the two windows of a pair."""
    information: float
    """The mutual information between the regimes of the two windows, in nats."""

    @property
    def is_persistent(self) -> bool:
        # For n pairs in k equal regimes, the variance of kappa under independence is 1 / (n (k - 1)).
        z = self.persistence * np.sqrt(len(self.labels) * self.labels.max())
        return self.persistence >= REGIMES.min_persistence and bool(z >= REGIMES.min_persistence_z)


def cluster_windows(moments: Floats, quantization_steps: Floats) -> WindowClusters | None:
    """Return the regimes of the (n, 2, 3, d) `moments`, or None if there are fewer than two.

    A channel that varies by less than its entry in `quantization_steps` is no evidence: whether a rounded
    value flickers depends only on how near the level is to a rounding threshold.
    """
    is_fast = _select_fast_channels(moments, quantization_steps)
    if not is_fast.any():
        return None
    features = _compute_features(moments[..., is_fast])
    centred = features - features.mean(axis=0)
    covariance, variance = (centred[::2] * centred[1::2]).mean(axis=0), np.square(centred).mean(axis=0)
    if not (covariance > REGIMES.min_correlation * variance).any():
        return None
    labels = _merge_by_ward(features, min(REGIMES.initial_cluster_count, len(moments) // 3))
    labels = _merge_overlapping(features, labels)
    if not labels.any():
        return None
    counts = _count_pairs(labels)
    joint = (counts + counts.T) / (2 * counts.sum())
    ratio = np.where(joint > 0, joint / np.outer(joint.sum(axis=0), joint.sum(axis=0)), 1.0)
    return WindowClusters(
        labels.reshape(-1, 2), is_fast, compute_kappa(counts), float((joint * np.log(ratio)).sum())
    )


def _select_fast_channels(moments: Floats, quantization_steps: Floats) -> Bools:
    mean, deviation = moments[:, :, 0], moments[:, :, 1]
    is_present = np.isnan(moments).any(axis=2).mean(axis=(0, 1)) < 0.5
    # The smaller deviation of a pair excludes the variance that a single step adds to one window.
    within = np.nan_to_num(np.square(deviation).min(axis=1)).mean(axis=0)
    mean = mean.reshape(-1, mean.shape[-1])
    between = np.nan_to_num(np.square(mean - compute_nan_median(mean))).mean(axis=0)
    is_fast: Bools = is_present & (within > REGIMES.min_fast_fraction * (within + between))
    is_fast &= np.sqrt(within) > quantization_steps
    return is_fast


def _compute_features(moments: Floats) -> Floats:
    """Return the (2n, 3d) features, in which a difference of 1 is about equally visible in every column."""
    flat = moments.reshape(2 * len(moments), -1)
    flat = np.where(np.isnan(flat), compute_nan_median(flat), flat)
    mean, deviation, step = np.split(flat, 3, axis=1)
    scale, step_scale = (np.sqrt(np.square(array).mean(axis=0)) + 1e-300 for array in (deviation, step))
    floor = REGIMES.min_deviation_fraction
    logs = np.log(np.hypot(deviation / scale, floor)), np.log(np.hypot(step / step_scale, floor))
    return np.hstack([(mean - mean.mean(axis=0)) / scale, *logs])


def _merge_by_ward(features: Floats, cluster_count: int) -> Ints:
    """Label the rows of `features` by Ward's agglomerative clustering, with the Lance-Williams update."""
    costs = PairwiseDistances(features).compute_squared_distances(features)
    np.fill_diagonal(costs, np.inf)
    labels, sizes = np.arange(len(features)), np.ones(len(features))
    for _ in range(len(features) - cluster_count):
        target, source = divmod(int(costs.argmin()), len(costs))
        merged = (sizes[target] + sizes) * costs[target] + (sizes[source] + sizes) * costs[source]
        merged = (merged - sizes * costs[target, source]) / (sizes[target] + sizes[source] + sizes)
        costs[target] = costs[:, target] = merged
        costs[source] = costs[:, source] = np.inf
        sizes[target] += sizes[source]
        labels[labels == source] = target
    return np.unique(labels, return_inverse=True)[1]


def _count_pairs(labels: Ints) -> Floats:
    size = labels.max() + 1
    return np.bincount(labels[::2] * size + labels[1::2], minlength=size**2).reshape(size, size).astype(float)


def _merge_overlapping(features: Floats, labels: Ints) -> Ints:
    """Merge the clusters that overlap or alternate, and dissolve those that do not persist."""
    is_core = np.ones(len(labels), np.bool_)
    # Clustering selects for noise, so clusters differ by about as much as adjacent windows do.
    changes: Floats = np.abs(features[1::2] - features[::2])[:, features.shape[1] // 3 :]
    max_log_ratios: Floats = REGIMES.max_similar_log_ratio + compute_nan_median(changes)
    while True:
        labels = np.unique(labels, return_inverse=True)[1]
        if not labels.any():
            return labels
        counts = _count_pairs(labels)
        counts += counts.T
        is_member = np.equal.outer(np.arange(len(counts)), labels) & is_core
        members = is_member / np.maximum(is_member.sum(axis=1, keepdims=True), 1)
        centres = members @ features
        stays = counts.diagonal()
        persistence = stays / counts.sum(axis=1)
        affinity = counts / np.sqrt(np.outer(stays + 1, stays + 1))
        separation, distance = _compute_separation(features, labels, members, centres)
        is_mergeable = (separation < REGIMES.min_separation) | (distance < REGIMES.min_distance)
        is_mergeable |= affinity > REGIMES.max_affinity
        is_mergeable |= _find_drifted_pairs(features, labels, centres, max_log_ratios)
        np.fill_diagonal(is_mergeable, False)
        is_minor = stays < max(2 * REGIMES.min_regime_pairs, REGIMES.min_regime_fraction * len(labels))
        is_minor |= persistence < REGIMES.min_regime_persistence
        if is_minor.any():
            # Windows that span a change lie between two regimes. Merged into one, they would widen it until
            # it overlaps the other.
            is_mergeable &= distance < REGIMES.max_early_merge_distance
        if is_mergeable.any():
            target, source = divmod(int(np.where(is_mergeable, distance, np.inf).argmin()), len(counts))
            labels[labels == source] = target
        elif is_minor.any():
            source = int(np.where(is_minor, persistence, np.inf).argmin())
            others, rows = np.delete(np.arange(len(counts)), source), labels == source
            labels[rows] = others[find_nearest(features[rows], centres[others])[0]]
            is_core &= ~rows
        else:
            return labels


def _find_drifted_pairs(features: Floats, labels: Ints, centres: Floats, max_log_ratios: Floats) -> Bools:
    """Return the (k, k) mask of clusters that have similar dynamics and no abrupt changes between them.

    A machine that visits one state at different times leaves gaps in the levels of a drifting channel.
    """
    dynamics = centres[:, centres.shape[1] // 3 :]
    is_similar = (np.abs(dynamics - dynamics[:, None]) < max_log_ratios).all(axis=2)
    means, log_deviations, _ = np.split(centres, 3, axis=1)
    limits = REGIMES.max_drift_deviations * np.exp(np.maximum(log_deviations, log_deviations[:, None]))
    is_similar &= (np.abs(means - means[:, None]) < limits).all(axis=2)
    first, second = labels[::2], labels[1::2]
    axes = centres[second] - centres[first]
    fractions = np.vecdot(features[1::2] - features[::2], axes) / (np.vecdot(axes, axes) + 1e-12)
    change_counts = np.zeros(is_similar.shape)
    np.add.at(change_counts, (first, second), fractions > REGIMES.min_change_fraction)
    is_drifted: Bools = is_similar & (change_counts + change_counts.T < REGIMES.min_change_count)
    return is_drifted


def _compute_separation(
    features: Floats, labels: Ints, members: Floats, centres: Floats
) -> tuple[Floats, Floats]:
    """Return the (k, k) distances between `centres`, in summed deviations and unscaled."""
    distance = np.sqrt(PairwiseDistances(centres).compute_squared_distances(centres))
    projections = (features - centres[labels]) @ centres.T
    projections -= projections[np.arange(len(labels)), labels, None]
    deviation = np.sqrt(members @ np.square(projections)) / (distance + 1e-12)
    return distance / (deviation + deviation.T + 1e-12), distance
