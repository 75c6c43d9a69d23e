"""Seeded data generators with known clusters, and batched insertion into a summary."""

import numpy as np

from summaries.core.microclusters import MicroClusters
from tests.summaries.readings import make_channel_names

LARGE_MEMORY_BYTES = 2**22


def make_blobs(seed, reading_count, channel_count=2, cluster_count=3, spread=0.03, noise=0.05):
    """Return points in the unit cube, and their labels (-1 for noise). Centres differ in every channel."""
    rng = np.random.default_rng(seed)
    positions = (np.arange(cluster_count) + 0.5) / cluster_count
    centres = np.array([rng.permutation(positions) for _ in range(channel_count)]).T
    labels = np.where(rng.random(reading_count) < noise, -1, rng.integers(cluster_count, size=reading_count))
    points = rng.normal(centres[labels], spread)
    points[labels < 0] = rng.random((np.count_nonzero(labels < 0), channel_count))
    return points.clip(0, 1), labels


def make_subspace_clusters(seed, reading_count, channel_count=12, cluster_count=3, subspace_size=4):
    """Return points, labels and each cluster's low-variance channels. The other channels are uniform."""
    rng = np.random.default_rng(seed)
    labels, points = (
        rng.integers(cluster_count, size=reading_count),
        rng.random((reading_count, channel_count)),
    )
    axes = [np.sort(rng.choice(channel_count, subspace_size, replace=False)) for _ in range(cluster_count)]
    for label, subspace in enumerate(axes):
        rows = np.flatnonzero(labels == label)
        points[np.ix_(rows, subspace)] = rng.normal(
            rng.random(subspace_size), 0.02, (len(rows), subspace_size)
        )
    return points, labels, axes


def insert_readings(summary, values, times=None, batch_size=500, uncertainty=None):
    times = np.arange(len(values), dtype=float) if times is None else times
    readings = MicroClusters.from_readings(make_channel_names(values.shape[1]), values, times, uncertainty)
    for start in range(0, len(values), batch_size):
        summary.insert_readings(readings.take(slice(start, start + batch_size)))
    return summary


def is_same_partition(first, second):
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
