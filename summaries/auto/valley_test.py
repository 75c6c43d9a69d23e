"""A likelihood-ratio test for a density valley between two groups of rows.

Density estimates in many dimensions are too noisy for this. So the rows near the saddle are projected onto
Fisher's linear discriminant, and the counts in intervals of that axis are compared. The neighborhood starts
small, which follows curved shapes, and grows while the evidence for a valley does.
"""

import math
from typing import NamedTuple

import numpy as np

from summaries.auto.parameters import AutoParameters
from summaries.auto.preprocessing import StandardizedClusters
from summaries.core.microclusters import Floats, Ints

# The axis runs from 0 at one group's mean to 1 at the other's. Each interval is a candidate valley.
_AXIS_STEP_COUNT = 24
_AXIS_POSITIONS = np.linspace(0, 1, _AXIS_STEP_COUNT + 1)
_INTERVAL_STARTS, _INTERVAL_ENDS = np.array(
    [
        (start, start + width)
        for width in (2, 3, 5, 8, 12, 18)
        for start in range(_AXIS_STEP_COUNT + 1 - width)
    ]
).T
_INTERVAL_WIDTHS = (_INTERVAL_ENDS - _INTERVAL_STARTS) / _AXIS_STEP_COUNT
_NEIGHBORHOOD_GROWTH = 3
_BLOCK_ROW_COUNT = 512


class _GroupStatistics(NamedTuple):
    rows: Ints
    mean: Floats
    covariance: Floats


class ValleyTest:
    """Tests pairs of row groups of one table."""

    def __init__(self, clusters: StandardizedClusters, dispersion: float, parameters: AutoParameters) -> None:
        self._parameters, self._dispersion = parameters, dispersion
        self._weight, self._mean, self._variance = clusters.weight, clusters.mean, clusters.variance
        self._squared_norms = np.einsum("ij,ij->i", clusters.mean, clusters.mean)

    def has_valley(
        self, smaller: Ints, larger: Ints, saddle_rows: tuple[int, int], critical_z: float
    ) -> bool:
        """Test for a valley between two groups.

        Args:
            smaller: The row indexes of the group with fewer rows.
            larger: The row indexes of the other group.
            saddle_rows: The two rows of the saddle edge.
            critical_z: The z-score above which there is a valley.
        """
        parameters = self._parameters
        distance = self._squared_norms - self._mean @ (
            self._mean[saddle_rows[0]] + self._mean[saddle_rows[1]]
        )
        smaller, larger = (rows[distance[rows].argsort()] for rows in (smaller, larger))
        size, min_growth_z, previous_midpoint = parameters.initial_neighborhood_size, 0.0, None
        while True:
            first, second = self._summarize_group(smaller[:size]), self._summarize_group(larger[:size])
            if previous_midpoint is not None and _is_curved(
                first.mean, second.mean, previous_midpoint, parameters.max_curvature_offset
            ):
                return False
            # The first neighborhood's midpoint is too noisy to show curvature.
            if size > parameters.initial_neighborhood_size:
                previous_midpoint = (first.mean + second.mean) / 2
            density_ratio = min(1.0, parameters.valley_density_ratio + 1 / math.sqrt(len(first.rows)))
            min_z, max_z = self._score_intervals(first, second, density_ratio)
            z = (min_z + parameters.denser_side_weight * np.minimum(max_z - min_z, parameters.valley_z)).max()
            if z > critical_z:
                return True
            if size >= len(larger) or z < min_growth_z:
                return False
            size, min_growth_z = size * _NEIGHBORHOOD_GROWTH, min_growth_z + parameters.growth_z

    def _score_intervals(
        self, first: _GroupStatistics, second: _GroupStatistics, density_ratio: float
    ) -> tuple[Floats, Floats]:
        """Return each interval's z-score below `density_ratio` of the sparser and of the denser side."""
        parameters, groups = self._parameters, (first, second)
        origin, axis = first.mean, second.mean - first.mean
        discriminant = _compute_discriminant(
            first.covariance + second.covariance, axis, len(first.rows) + len(second.rows)
        )
        position, origin_product, axis_product = np.array([discriminant, origin, axis]) @ self._mean.T
        position -= origin @ discriminant
        # |row - origin - position × axis|², expanded to avoid an (n, d) array of offsets.
        residual = self._squared_norms - 2 * origin_product + origin @ origin
        residual += position * (position * (axis @ axis) - 2 * (axis_product - origin @ axis))
        mean_residual = max(residual[group.rows].sum() / len(group.rows) for group in groups)
        max_residual = parameters.projection_radius * mean_residual + 1e-9
        # Each side's density is counted within one deviation of its mean, and short of the midpoint.
        deviations = (math.sqrt(discriminant @ group.covariance @ discriminant) for group in groups)
        left, right = (min(deviation + 0.01, 0.5) for deviation in deviations)
        rows = np.flatnonzero(
            (residual <= max_residual) & (position > -2 * left - 0.2) & (position < 1.2 + 2 * right)
        )
        edges = np.concatenate([_AXIS_POSITIONS, [-left, 1 - right, left, 1 + right]])
        cumulative = self._compute_cumulative_weight(edges, rows, position, discriminant)
        z = _compute_signed_root(
            cumulative[_INTERVAL_ENDS] - cumulative[_INTERVAL_STARTS],
            (cumulative[-2:] - cumulative[-4:-2])[:, None],
            np.array([[2 * left / density_ratio], [2 * right / density_ratio]]) / _INTERVAL_WIDTHS,
        )
        z /= math.sqrt(self._dispersion)
        return np.minimum(*z), np.maximum(*z)

    def _summarize_group(self, rows: Ints) -> _GroupStatistics:
        fraction, offsets = self._weight[rows], self._mean.take(rows, axis=0)
        fraction /= fraction.sum()
        mean = fraction @ offsets
        offsets -= mean
        covariance = (offsets.T * fraction) @ offsets
        covariance.flat[:: len(mean) + 1] += fraction @ self._variance.take(rows, axis=0)
        return _GroupStatistics(rows, mean, covariance)

    def _compute_cumulative_weight(
        self, edges: Floats, rows: Ints, position: Floats, discriminant: Floats
    ) -> Floats:
        """Return the weight of `rows` below each of `edges`, up to a constant. Each row is uniform."""
        cumulative = np.zeros(len(edges))
        coefficients = np.square(self._parameters.projected_row_width * discriminant)
        for start in range(0, len(rows), _BLOCK_ROW_COUNT):
            block = rows[start : start + _BLOCK_ROW_COUNT]
            fractions = edges[:, None] - position[block]
            fractions /= np.sqrt(self._variance.take(block, axis=0) @ coefficients + 4e-6)
            np.minimum(np.maximum(fractions, -0.5, out=fractions), 0.5, out=fractions)
            cumulative += fractions @ self._weight[block]
        return cumulative


def _is_curved(start: Floats, end: Floats, midpoint: Floats, max_offset: float) -> bool:
    """Return whether `midpoint` is over `max_offset` segment lengths from the line through the ends."""
    axis, offset = end - start, midpoint - start
    squared_length = axis @ axis
    return bool((offset @ offset - max_offset**2 * squared_length) * squared_length > (offset @ axis) ** 2)


def _compute_discriminant(covariance: Floats, axis: Floats, row_count: int) -> Floats:
    """Return Fisher's discriminant, scaled so that `axis` projects to 1.

    `covariance` is regularized in place, more strongly for a small `row_count`.
    """
    covariance.flat[:: len(axis) + 1] += covariance.trace() / row_count + 1e-9
    direction = np.linalg.solve(covariance, axis)
    discriminant: Floats = direction / (direction @ axis + 1e-30)
    return discriminant


def _compute_signed_root(valley_count: Floats, side_count: Floats, odds: Floats) -> Floats:
    """Return the signed root of the likelihood-ratio statistic for `side_count / valley_count == odds`."""
    valley_count, side_count = np.maximum(valley_count, 1e-9), np.maximum(side_count, 1e-9)
    expected = (valley_count + side_count) / (1 + odds)
    log_ratio = valley_count * np.log(valley_count / expected)
    log_ratio = log_ratio + side_count * np.log(side_count / (expected * odds))
    z: Floats = np.copysign(np.sqrt(2 * np.abs(log_ratio)), expected - valley_count)
    return z
