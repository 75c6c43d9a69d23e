"""Channel scaling and bandwidth selection for the published methods.

The publications normalize each channel to [0, 1]. A sensor's range is not known in advance, so here the unit
of length is a standard deviation of the channel, unless the `scales` parameter gives one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from summaries.core.microclusters import Floats, MicroClusters
from summaries.core.neighbors import PairwiseDistances, find_nearest, iterate_blocks
from summaries.core.statistics import (
    RELATIVE_ROUNDING_ERROR,
    compute_robust_scale,
    compute_weighted_quantile,
    estimate_quantization_step,
    standardize_values,
)

type PerChannel = float | Mapping[str, float] | None
"""One number for all channels, or numbers by channel name."""

# Caps the scaled variance of a row that contains an outlier, so that sums stay finite.
_MAX_SCALED_VARIANCE = 1e8
# Scaled values closer than this are equal.
_TOLERANCE = 1e-6
# A channel with fewer equal steps is a switch, whose levels are modes. One step fewer is enough if most of
# the weight is at the interior levels, as with quantization noise.
_MIN_STEP_COUNT = 3
_SAMPLE_COUNT = 128
# A neighborhood has this many times √N readings: a growing count, and a shrinking fraction of N.
_NEIGHBORS_PER_ROOT = 0.2
_MIN_NEIGHBOR_COUNT = 4.0
# This quantile of the neighborhood radii covers sparse modes and excludes outliers.
_RADIUS_QUANTILE = 0.9


@dataclass(frozen=True, slots=True, eq=False)
class Scaler:
    """The affine map from the channels' own units to scaled coordinates."""

    origin: Floats
    scales: Floats
    """0 for a constant channel, which does not contribute to distances."""

    @classmethod
    def from_table(cls, table: MicroClusters, fixed_scales: PerChannel = None) -> Self:
        """Use the robust mean and deviation of `table`, except where `fixed_scales` gives a scale."""
        origin, deviation = compute_robust_scale(table)
        return cls(origin, resolve_per_channel(fixed_scales, table.channels, deviation))

    def scale_centres(self, table: MicroClusters) -> Floats:
        """Return each row's scaled centre, with NaN for a missing value."""
        return standardize_values(table.centres, self.origin, self.scales)

    def compute_points(self, table: MicroClusters, donors: Floats | None = None) -> Floats:
        """Return the scaled centres, imputed from the nearest of `donors` (by default, the complete rows)."""
        points = self.scale_centres(table)
        points[:, self.scales == 0] = 0
        is_incomplete = np.isnan(points).any(axis=1)
        if is_incomplete.any():
            donors = points[~is_incomplete] if donors is None else donors
            rows = points[is_incomplete]
            fill_values = donors[find_nearest(rows, donors)[0]] if len(donors) else 0.0
            points[is_incomplete] = np.where(np.isnan(rows), fill_values, rows)
        return points

    def has_constant_channel_changed(self, table: MicroClusters) -> bool:
        """Return whether `table` has a new value in a channel whose scale is 0."""
        is_constant = self.scales == 0
        origin = self.origin[is_constant]
        return bool(
            (np.abs(table.centres[:, is_constant] - origin) > RELATIVE_ROUNDING_ERROR * np.abs(origin)).any()
        )

    def scale_variances(self, variances: Floats) -> Floats:
        squared_scales = np.where(self.scales > 0, np.square(self.scales), np.inf)
        return np.minimum(variances / squared_scales, _MAX_SCALED_VARIANCE)

    def limit_cell_width(
        self, table: MicroClusters, max_width: float, fixed_scales: PerChannel = None
    ) -> Self:
        """Return a scaler in which no channel's cell width or quantization step exceeds `max_width`.

        Wider gaps between cells or quantization levels would be detected as density valleys.
        """
        # The unbiased variance, because a cell's few readings are closer to their mean than to its centre.
        variances = self.scale_variances(table.scatter / np.maximum(table.count - 1, 1))
        widths = np.sqrt(12 * compute_weighted_quantile(variances, table.weight, 0.5))
        factor = np.maximum(np.maximum(widths, self.estimate_quantization_steps(table)) / max_width, 1)
        return type(self)(
            self.origin, resolve_per_channel(fixed_scales, table.channels, factor * self.scales)
        )

    def estimate_quantization_steps(self, table: MicroClusters) -> Floats:
        """Return each channel's scaled quantization step; 0 for a continuous channel or a switch."""
        steps = np.zeros(len(table.channels))
        is_single_value = self.scale_variances(table.variance) < _TOLERANCE**2
        for channel, column in enumerate(self.scale_centres(table).T):
            rows = is_single_value[:, channel] & ~np.isnan(column)
            values, weights = column[rows], table.weight[rows]
            step, gaps = estimate_quantization_step(values, _TOLERANCE, "median")
            if len(gaps) > 1:
                is_extreme = (values < values.min() + step / 2) | (values > values.max() - step / 2)
                is_mostly_interior = weights @ is_extreme < weights.sum() / 2
                step_count = np.isclose(gaps, step, rtol=0.01).sum() + is_mostly_interior
                steps[channel] = step * (step_count >= _MIN_STEP_COUNT)
        return steps


def resolve_per_channel(values: PerChannel, channels: Sequence[str], defaults: Floats) -> Floats:
    """Return one number for each of `channels`: from `values` if it has one, and else from `defaults`."""
    if isinstance(values, Mapping):
        return np.array([values.get(name, default) for name, default in zip(channels, defaults, strict=True)])
    return defaults if values is None else np.full(len(channels), float(values))


def estimate_bandwidth(
    table: MicroClusters, scaler: Scaler, radius_fraction: float, min_neighbor_weight: float = 0.0
) -> float:
    """Return `radius_fraction` of the k-NN radius that covers 90% of the readings, where k grows as √N."""
    points, weights = scaler.compute_points(table), table.weight
    variances, total = scaler.scale_variances(table.variance), weights.sum()
    neighbor_weight = max(min_neighbor_weight, _MIN_NEIGHBOR_COUNT, _NEIGHBORS_PER_ROOT * total**0.5)
    neighbor_weight = min(neighbor_weight, 0.5 * total)
    samples = np.searchsorted(np.cumsum(weights), (np.arange(_SAMPLE_COUNT) + 0.5) * (total / _SAMPLE_COUNT))
    distances, total_variance = PairwiseDistances(points), variances.sum(axis=1)
    kth = np.empty(_SAMPLE_COUNT, np.int64)
    for block in iterate_blocks(_SAMPLE_COUNT, len(points)):
        order = (distances.compute_squared_distances(points[samples[block]]) + total_variance).argsort(axis=1)
        rank = (weights[order].cumsum(axis=1) < neighbor_weight).sum(axis=1)
        kth[block] = order[np.arange(len(order)), rank]
    squares = np.square(points[samples] - points[kth]) + variances[samples] + variances[kth]
    radius = np.sort(squares.sum(axis=1))[int(_RADIUS_QUANTILE * _SAMPLE_COUNT)] ** 0.5
    # Random gaps split a mode that varies in only one or two channels, so Scott's rule is a lower bound.
    dimension = max(1, int(((squares > _TOLERANCE**2).mean(axis=0) > 0.5).sum()))
    return float(max(radius_fraction * radius, max(total, 1.0) ** (-1 / (dimension + 4)) / dimension**2))
