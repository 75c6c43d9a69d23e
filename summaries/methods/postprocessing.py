"""Label post-processing for a method on its default parameters. The publications rely on tuning instead."""

import numpy as np

from summaries.auto.drift import detect_drift, merge_trajectories
from summaries.auto.parameters import DEFAULT_PARAMETERS
from summaries.auto.preprocessing import StandardizedClusters
from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.core.statistics import compute_robust_scale
from summaries.methods.graph import renumber_clusters

# A quarter of the smallest mode that must be found, which has 2% of the readings.
_MIN_CLUSTER_FRACTION = 0.005
# Fewer readings can separate from a mode's tail at random. In a short log, the fraction applies instead.
_MIN_CLUSTER_WEIGHT, _SHORT_LOG_FRACTION = 10, 0.1


def postprocess_labels(table: MicroClusters, labels: Ints) -> Ints:
    """Merge the clusters that differ only by drift, then apply `drop_small_clusters`."""
    is_clustered = labels >= 0
    if labels.max(initial=0) > 0:
        rows, labels = table.take(is_clustered), labels.copy()
        varying = [
            name for name, scale in zip(rows.channels, compute_robust_scale(rows)[1], strict=True) if scale
        ]
        clusters = StandardizedClusters.from_table(
            rows.align_channels(varying), DEFAULT_PARAMETERS
        ).impute_missing()
        if detect_drift(clusters, rows.newest, labels[is_clustered], DEFAULT_PARAMETERS).any():
            labels[is_clustered] = merge_trajectories(clusters, labels[is_clustered], DEFAULT_PARAMETERS)
    return drop_small_clusters(labels, table.weight)


def drop_small_clusters(labels: Ints, weights: Floats) -> Ints:
    """Renumber clusters by descending weight, and label those under the minimum weight as noise (-1)."""
    cluster_weights = np.bincount(labels + 1, weights)
    total = cluster_weights.sum()
    min_weight = max(_MIN_CLUSTER_FRACTION * total, min(_MIN_CLUSTER_WEIGHT, _SHORT_LOG_FRACTION * total))
    min_weight = min(min_weight, cluster_weights[1:].max(initial=0))
    row_cluster_weight = cluster_weights[labels + 1]
    return renumber_clusters(labels, row_cluster_weight, (labels >= 0) & (row_cluster_weight >= min_weight))
