"""Synthetic labelled streams in the unit cube. Noise has the label -1."""

import numpy as np

from summaries.core.microclusters import Floats, Ints

type LabelledData = tuple[Floats, Ints]


def make_four_shapes(point_count: int, noise: int, size: float = 1.0) -> LabelledData:
    """Generate a uniform ring, inner disc, horseshoe and sine band, shuffled with `noise` uniform points.

    At `size` 1 the shapes fill 28% of the square.
    """
    rng = np.random.default_rng(0)
    points = rng.random((6 * point_count, 2))
    x, y = points.T
    ring_distance, horseshoe_distance = np.hypot(x - 0.27, y - 0.68), np.hypot(x - 0.76, y - 0.68)
    shape_masks = [
        (ring_distance > 0.15) & (ring_distance < 0.22),
        ring_distance < 0.09,
        (horseshoe_distance > 0.1) & (horseshoe_distance < 0.19) & ((y < 0.68) | (abs(x - 0.76) > 0.08)),
        (abs(y - 0.22 - 0.09 * np.sin(14 * x)) < 0.06) & (abs(x - 0.5) < 0.43),
    ]
    labels = np.select(shape_masks, range(4), -1)
    kept = np.flatnonzero(labels >= 0)[: point_count - noise]
    order = rng.permutation(point_count)
    return np.r_[0.5 + size * (points[kept] - 0.5), rng.random((noise, 2))][order], np.r_[
        labels[kept], [-1] * noise
    ][order]


def make_arcs(point_count: int) -> LabelledData:
    rng = np.random.default_rng(0)
    angle, labels = rng.uniform(0, np.pi, point_count), rng.integers(2, size=point_count)
    points = np.c_[np.cos(angle) + labels, np.sin(angle) * (1 - 2 * labels) + 0.4 * labels]
    return (rng.normal(points, 0.06) + 1.25) / 3.5, labels


def make_spirals(point_count: int) -> LabelledData:
    rng = np.random.default_rng(0)
    revolutions, labels = np.sqrt(rng.uniform(0.05, 1, point_count)), rng.integers(3, size=point_count)
    angle = 2 * np.pi * (revolutions + labels / 3)
    return rng.normal(0.5 + 0.45 * revolutions[:, None] * np.c_[np.cos(angle), np.sin(angle)], 0.01), labels


def make_evolving_stream(point_count: int, window: int, evolution: float, noise: float) -> LabelledData:
    """Generate 20 Gaussian clusters in 34 channels. At `evolution` 1, each `window` replaces half."""
    rng = np.random.default_rng(0)
    cluster_count, channel_count = 20, 34
    replaced_count = round(evolution * cluster_count / 2)
    labels = np.arange(point_count) // window * replaced_count + rng.integers(cluster_count, size=point_count)
    centres, deviations = (
        rng.uniform(0.1, 0.9, (labels.max() + 1, channel_count)),
        rng.uniform(0.02, 0.06, labels.max() + 1),
    )
    points = rng.normal(centres[labels], deviations[labels, None])
    labels[rng.random(point_count) < noise] = -1
    points[labels < 0] = rng.random((np.count_nonzero(labels < 0), channel_count))
    return points.clip(0, 1), labels


def make_subspace_clusters(
    seed: int, point_count: int, channel_count: int, cluster_count: int, subspace_size: int
) -> tuple[Floats, Ints, list[set[int]]]:
    """Return points, labels and each cluster's low-variance channels. The other channels are uniform."""
    rng = np.random.default_rng(seed)
    labels, points = rng.integers(cluster_count, size=point_count), rng.random((point_count, channel_count))
    subspaces = [rng.choice(channel_count, subspace_size, replace=False) for _ in range(cluster_count)]
    for label, subspace in enumerate(subspaces):
        rows = np.flatnonzero(labels == label)
        points[np.ix_(rows, subspace)] = rng.normal(
            rng.random(subspace_size), 0.02, (len(rows), subspace_size)
        )
    return points, labels, [set(subspace.tolist()) for subspace in subspaces]
