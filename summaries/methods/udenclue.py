"""UDENCLUE: clusters a fixed set of uncertain tuples by the attractors of their kernel density.

Han, Song, Zhang, Wang, Wang and Wang, "Algorithm for clustering uncertain data streams based on density".
"""

import numpy as np
from numpy.typing import ArrayLike

from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.core.neighbors import PairwiseDistances, find_nearest_pairs, iterate_blocks
from summaries.methods.graph import find_components, merge_across_saddles, renumber_clusters

# At the paper's δ = σ/3 this is over 20σ, which is far more than one tuple's influence radius.
_MAX_STEP_COUNT = 64
# At a certainty of 0, the influence radius would be infinite.
_MIN_CERTAINTY = 1e-6
# Paths are tested from each tuple to this many of the nearest tuples that have another attractor.
_EDGES_PER_TUPLE = 8
# In Poisson standard errors. It is low because a kernel density has less variance than a count.
_VALLEY_CRITICAL_Z = 2.0


def from_instances(instances: ArrayLike, weights: ArrayLike | None = None) -> tuple[Floats, Floats]:
    """Convert weighted instances of uncertain readings to arguments of `Sketch.update`.

    >>> from_instances([[[0.0], [4.0]]], weights=[0.75, 0.25])
    (array([[1.]]), array([[3.]]))

    Args:
        instances: (n, s, d) values: n readings of s instances each, over d channels.
        weights: (n, s) or (s,) instance weights. They are equal by default.

    Returns:
        The (n, d) weighted means and the (n, d) weighted variances. The sum of a reading's variances is the
        paper's uncertainty index.

    Raises:
        ValueError: If a shape is wrong, a weight is negative or not finite, or a reading's weights are all 0.
    """
    values = np.asarray(instances, np.float64)
    if values.ndim != 3 or not values.shape[1]:
        raise ValueError(f"instances must have the shape (readings, instances, channels), not {values.shape}")
    reading_count, instance_count, channel_count = values.shape
    shape = (reading_count, instance_count)
    factors = np.ones(instance_count) if weights is None else np.asarray(weights, np.float64)
    if factors.shape not in (shape[1:], shape):
        raise ValueError(f"weights must have the shape {shape[1:]} or {shape}, not {factors.shape}")
    if not (np.isfinite(factors).all() and (factors >= 0).all() and factors.any(axis=-1).all()):
        raise ValueError("weights must be finite and not negative, and each reading needs one above 0")
    values = values.reshape(reading_count * instance_count, channel_count)
    rows = MicroClusters.from_readings([""] * channel_count, values)
    weighted = rows.scale_weights(np.broadcast_to(factors, shape).ravel())
    tuples = weighted.sum_by(np.repeat(np.arange(reading_count), instance_count))
    return tuples.centres, tuples.variance


def compute_certainty(uncertainty_index: Floats, sigma: float) -> Floats:
    """Return 1 − UD, where UD is the paper's uncertainty degree."""
    return np.maximum(np.exp(uncertainty_index / (-2 * sigma**2)), _MIN_CERTAINTY)


class DensityField:
    """The kernel density of weighted uncertain tuples. `radius_sigmas` is the paper's k; `step` is δ."""

    def __init__(
        self,
        points: Floats,
        weights: Floats,
        certainties: Floats,
        *,
        sigma: float,
        radius_sigmas: float,
        step: float,
    ) -> None:
        self.points = points
        self.step, self.radius = step, radius_sigmas * sigma
        self._distances = PairwiseDistances(points)
        self._amplitudes = weights * np.sqrt(certainties)
        self._exponent_factors = certainties / (-2 * sigma**2)

    def compute_density(self, points: Floats, certainties: Floats) -> Floats:
        """Return the density of a tuple at each of `points`, with the corresponding certainty."""
        density = np.zeros(len(points))
        for block in iterate_blocks(len(points), len(self.points)):
            density[block] = self._compute_kernel(points[block], certainties[block]) @ self._amplitudes
        return density * np.sqrt(certainties)

    def find_attractors(self, points: Floats, certainties: Floats) -> tuple[Floats, Floats, Ints]:
        """Run fixed-step gradient ascent from each of `points`.

        Returns:
            Each point's attractor, the density there, and the index of the most influential tuple there.
        """
        attractors, density = points.copy(), np.zeros(len(points))
        dominant = np.zeros(len(points), np.int64)
        active, candidates = np.arange(len(points)), points
        for _ in range(_MAX_STEP_COUNT):
            new_density, gradient, new_dominant = self._compute_gradient(candidates, certainties[active])
            has_increased = new_density > density[active]
            active, candidates, gradient = (
                active[has_increased],
                candidates[has_increased],
                gradient[has_increased],
            )
            if not len(active):
                break
            attractors[active] = candidates
            density[active], dominant[active] = new_density[has_increased], new_dominant[has_increased]
            norm = np.sqrt(np.einsum("ij,ij->i", gradient, gradient))
            candidates = candidates + gradient * (self.step / np.where(norm > 0, norm, np.inf))[:, None]
        return attractors, density * np.sqrt(certainties), dominant

    def _compute_gradient(self, points: Floats, certainties: Floats) -> tuple[Floats, Floats, Ints]:
        """Return the summed influence at `points`, its ascent direction, and the most influential tuple."""
        total, weighted_sum = np.zeros(len(points)), np.zeros(points.shape)
        dominant = np.zeros(len(points), np.int64)
        for block in iterate_blocks(len(points), len(self.points)):
            influence = self._compute_kernel(points[block], certainties[block])
            influence *= self._amplitudes
            total[block], dominant[block] = influence.sum(axis=1), influence.argmax(axis=1)
            weighted_sum[block] = influence @ self.points
        return total, weighted_sum - total[:, None] * points, dominant

    def _compute_kernel(self, points: Floats, certainties: Floats) -> Floats:
        """Return the truncated Gaussian kernel between each of `points` and each tuple."""
        kernel = self._distances.compute_squared_distances(points)
        is_in_radius = kernel <= np.square(self.radius / certainties)[:, None]
        kernel *= is_in_radius
        kernel *= self._exponent_factors
        kernel *= certainties[:, None]
        np.exp(kernel, out=kernel)
        kernel *= is_in_radius
        return kernel


def run_udenclue(
    field: DensityField, certainties: Floats, threshold: float, valley_ratio: float = 0.0
) -> Ints:
    """Cluster the tuples of `field`.

    Args:
        field: The tuples and their density.
        certainties: The certainty with which each tuple ascends to its attractor.
        threshold: ξ, the density that attractors and the paths between them must exceed.
        valley_ratio: An extension of the paper: a path must also exceed this fraction of the lower peak.

    Returns:
        A label from 0 for each tuple; -1 if its attractor's density is not above `threshold`.
    """
    attractors, attractor_density, _ = field.find_attractors(field.points, certainties)
    kept = np.flatnonzero(attractor_density > threshold)
    groups = np.arange(len(attractors))
    # Ascents to the same attractor end within one step of it, on either side.
    while len((edges := _find_edges(attractors, kept, groups, 2 * field.step))[0]):
        groups = find_components(len(groups), groups[edges[0]], groups[edges[1]])[groups]

    density = field.compute_density(field.points, np.ones(len(attractors)))
    first, second = _find_edges(field.points, kept[density[kept] > threshold], groups, 2 * field.radius)
    saddles = _compute_min_path_density(field, first, second, np.minimum(density[first], density[second]))
    is_dense = saddles > threshold
    groups = merge_across_saddles(
        groups,
        density,
        (first[is_dense], second[is_dense]),
        saddles[is_dense],
        valley_ratio,
        _VALLEY_CRITICAL_Z,
    )
    return renumber_clusters(groups, attractor_density, attractor_density > threshold)


def _find_edges(points: Floats, rows: Ints, groups: Ints, radius: float) -> tuple[Ints, Ints]:
    """Return pairs of `rows` that are within `radius` of each other and in different groups."""
    row_groups = groups[rows]
    first, second = find_nearest_pairs(
        points[rows], lambda block: row_groups[block, None] != row_groups, radius, _EDGES_PER_TUPLE
    )
    return rows[first], rows[second]


def _compute_min_path_density(field: DensityField, first: Ints, second: Ints, end_density: Floats) -> Floats:
    """Return the minimum density on the segment between each pair of tuples, sampled at each step δ."""
    minimum = end_density.copy()
    for block in iterate_blocks(len(first), field.points.shape[1]):
        start = field.points[first[block]]
        offset = field.points[second[block]] - start
        step_counts = np.minimum(np.ceil(np.linalg.norm(offset, axis=1) / field.step), _MAX_STEP_COUNT)
        for step in range(1, int(step_counts.max())):
            active = np.flatnonzero(step_counts > step)
            points = start[active] + offset[active] * (step / step_counts[active, None])
            np.minimum.at(minimum[block], active, field.compute_density(points, np.ones(len(active))))
    return minimum
