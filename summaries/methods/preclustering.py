"""Approximate modes: weighted k-means, followed by agglomerative merging of overlapping clusters."""

import numpy as np

from summaries.core.compression import partition_points
from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters
from summaries.core.neighbors import find_nearest
from summaries.core.statistics import compute_weighted_quantile
from summaries.methods.scaling import PerChannel, Scaler, resolve_per_channel

MIN_READINGS_PER_CLUSTER = 10
"""With fewer, sampling error dominates a cluster's variance."""

# Clusters overlap if their distance over their summed deviations is under this. The value is 1.3 for two
# halves of a normal distribution, and 1.7 for two halves of a uniform one.
_MIN_SEPARATION = 2.0
# A wide cluster overlaps every narrow one and would connect them all. So clusters whose deviations differ
# by this ratio, in this many channels, are not merged.
_MAX_DEVIATION_RATIO, _MISMATCHED_CHANNEL_COUNT = 4.0, 2
# A mixed cluster overlaps a mode that is over this many times as heavy.
_MIXED_WEIGHT_RATIO = 1.5
# Each cluster's variance is shrunk towards the median variance, which has this weight in readings.
_PRIOR_WEIGHT = 3.0
_MIN_VARIANCE = 1e-18
# Sufficient to estimate the within-mode deviation.
_CLUSTER_COUNT, _ITERATION_COUNT = 16, 2
# The minimum within-mode scale over the overall scale: a channel can be constant in only some modes.
_MIN_SCALE_FRACTION = 1 / 8


def run_kmeans(
    rows: MicroClusters, scaler: Scaler, cluster_count: int, iteration_count: int
) -> MicroClusters:
    """Return `rows` summed into at most `cluster_count` clusters."""
    points = scaler.compute_points(rows)
    labels = partition_points(points, np.sqrt(rows.weight), cluster_count)
    for _ in range(iteration_count):
        labels = find_nearest(points, scaler.compute_points(rows.sum_by(labels), donors=points))[0]
    return rows.sum_by(labels)


def fit_within_mode_scaler(table: MicroClusters, fixed_scales: PerChannel = None) -> Scaler:
    """Scale each channel by its deviation within approximate modes, except where `fixed_scales` is given.

    With the overall deviation, noise channels would dominate the channels that separate modes.
    """
    overall = Scaler.from_table(table)
    cluster_count = min(_CLUSTER_COUNT, int(table.weight.sum()) // MIN_READINGS_PER_CLUSTER)
    scales = overall.scales
    # In the second pass, k-means gives more weight to the channels that separated modes in the first.
    for _ in range(2 if cluster_count > 1 and not isinstance(fixed_scales, int | float) else 0):
        clusters = run_kmeans(table, Scaler(overall.origin, scales), cluster_count, _ITERATION_COUNT)
        modes = clusters.sum_by(group_overlapping_clusters(clusters, overall))
        variance = np.average(
            overall.scale_variances(modes.variance).clip(max=1), axis=0, weights=modes.weight
        )
        scales = overall.scales * np.sqrt(variance).clip(_MIN_SCALE_FRACTION)
    return Scaler(overall.origin, resolve_per_channel(fixed_scales, table.channels, scales))


def group_overlapping_clusters(clusters: MicroClusters, scaler: Scaler) -> Ints:
    """Return a group for each cluster, merging the least separated pair until no pair overlaps."""
    centres, weights = scaler.compute_points(clusters), clusters.weight[:, None].copy()
    variances, groups = _regularize_variances(clusters, scaler), np.arange(len(clusters))

    def compute_separation_row(index: int) -> Floats:
        separations = _compute_separations(centres - centres[index], variances, variances[index])
        ratios = np.maximum(variances / variances[index], variances[index] / variances)
        is_similar = (ratios > _MAX_DEVIATION_RATIO**2).sum(axis=1) < _MISMATCHED_CHANNEL_COUNT
        is_other_root = (groups == np.arange(len(groups))) & (groups != index)
        return np.where(is_other_root & is_similar, separations, np.inf)

    separations = np.array([compute_separation_row(index) for index in range(len(groups))])
    while separations.min() < _MIN_SEPARATION:
        a, b = divmod(int(separations.argmin()), len(groups))
        fraction, offset = weights[b] / (weights[a] + weights[b]), centres[b] - centres[a]
        variances[a] += fraction * (variances[b] - variances[a] + (1 - fraction) * offset**2)
        centres[a] += fraction * offset
        weights[a] += weights[b]
        groups[groups == b] = a
        separations[b] = separations[:, b] = np.inf
        separations[a] = separations[:, a] = compute_separation_row(a)
    return groups


def find_mixed_clusters(modes: MicroClusters, scaler: Scaler) -> Bools:
    """Flag clusters that overlap a much heavier one. They contain the early readings of several modes."""
    centres, variances = scaler.compute_points(modes), _regularize_variances(modes, scaler)
    separations = [
        _compute_separations(centres - centre, variances, variance)
        for centre, variance in zip(centres, variances, strict=True)
    ]
    is_much_lighter = _MIXED_WEIGHT_RATIO * modes.weight[:, None] < modes.weight
    return np.any((np.array(separations) < _MIN_SEPARATION) & is_much_lighter, axis=1)


def _regularize_variances(clusters: MicroClusters, scaler: Scaler) -> Floats:
    variances, weights = scaler.scale_variances(clusters.variance), clusters.weight[:, None]
    median = compute_weighted_quantile(variances, clusters.weight, 0.5)
    variances = (weights * variances + _PRIOR_WEIGHT * median) / (weights + _PRIOR_WEIGHT)
    variances += np.square(scaler.estimate_quantization_steps(clusters) / 2) + _MIN_VARIANCE
    return variances


def _compute_separations(offsets: Floats, variances: Floats, own_variance: Floats) -> Floats:
    """Return each pair's distance over its summed deviations, along its Fisher discriminant."""
    direction = offsets / (variances + own_variance)
    squared = direction * direction
    deviations = np.sqrt(np.vecdot(squared, variances)) + np.sqrt(squared @ own_variance)
    separations: Floats = np.vecdot(direction, offsets) / np.maximum(deviations, np.finfo(float).tiny)
    return separations
