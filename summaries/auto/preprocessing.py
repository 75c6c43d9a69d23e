"""Standardization of micro-clusters, and the handling of missing values."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from summaries.auto.parameters import AutoParameters
from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters
from summaries.core.neighbors import find_nearest
from summaries.core.statistics import (
    OUTLIER_DEVIATIONS,
    compute_robust_scale,
    compute_weighted_quantile,
    estimate_quantization_step,
    standardize_values,
)

# Added to a scale or a variance before a division.
_EPSILON = 1e-6
# Z-scores closer than this are one quantization level. It allows for the rounding in a report.
_LEVEL_TOLERANCE = 5e-4
# This many equal gaps between levels do not occur by chance.
_MIN_EQUAL_GAPS = 4


@dataclass(frozen=True, slots=True, eq=False)
class StandardizedClusters:
    """n micro-clusters over d channels, as z-scores. No channel is constant."""

    weight: Floats
    mean: Floats
    """(n, d) NaN where a row has no value, until `impute_missing`."""
    variance: Floats
    """(n, d) Includes the quantization noise, which is the squared step over 12."""
    quantization_step: Floats
    """(d,) 0 for a continuous channel."""

    @classmethod
    def from_table(cls, table: MicroClusters, parameters: AutoParameters) -> Self:
        """Standardize `table` by its robust mean and deviation. Every channel must vary."""
        centre, scale = compute_robust_scale(table)
        mean = standardize_values(table.mean, centre, scale)
        mean[table.count == 0] = np.nan
        variance = np.minimum(table.variance, parameters.max_row_variance * scale**2) / scale**2
        columns = zip(mean.T, variance.T, table.count.T, strict=True)
        step = np.array([_detect_quantization_step(*column) for column in columns])
        return cls(table.weight, mean, variance + step**2 / 12, step)

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def mean_variance(self) -> Floats:
        """(d,) The weighted mean of the row variances, which is the table's resolution in each channel."""
        mean_variance: Floats = self.weight @ self.variance / self.weight.sum()
        return mean_variance

    def select_channels(self, channels: Ints | Bools) -> Self:
        return type(self)(
            self.weight, self.mean[:, channels], self.variance[:, channels], self.quantization_step[channels]
        )

    def standardize_subset(self, rows: Ints) -> tuple[Self, Floats]:
        """Return `rows` standardized by their own deviations, and those deviations in the current units."""
        weight, mean, variance = self.weight[rows], self.mean[rows], self.variance[rows]
        centre, scale = compute_robust_scale(_build_table(weight, mean, variance))
        scale += _EPSILON
        mean = standardize_values(mean, centre, scale)
        return type(self)(weight, mean, variance / scale**2, self.quantization_step / scale), scale

    def sum_by(self, labels: Ints) -> MicroClusters:
        """Return one row for each label, with outliers clipped. Channels are named by their index."""
        mean = self.mean.clip(-OUTLIER_DEVIATIONS, OUTLIER_DEVIATIONS)
        return _build_table(self.weight, mean, self.variance).sum_by(labels)

    def limit_row_width(self, max_deviation: float) -> Self:
        """Scale down each channel whose mean row deviation exceeds `max_deviation`.

        In such a channel, adjacent rows of one mode can be farther apart than two modes.
        """
        factor = np.minimum(1.0, max_deviation / np.sqrt(self.mean_variance + _EPSILON))
        if factor.min() == 1:
            return self
        return type(self)(
            self.weight, self.mean * factor, self.variance * factor**2, self.quantization_step * factor
        )

    def impute_missing(self) -> Self:
        """Copy each missing value from the nearest row that has it (nearest-neighbor imputation)."""
        is_missing = np.isnan(self.mean)
        if not is_missing.any():
            return self
        mean, variance = self.mean.copy(), self.variance.copy()
        for channel in np.flatnonzero(is_missing.any(axis=0) & ~is_missing.all(axis=0)):
            recipients = np.flatnonzero(is_missing[:, channel])
            candidates = np.flatnonzero(~is_missing[:, channel])
            donors = candidates[find_nearest(mean[recipients], mean[candidates])[0]]
            mean[recipients, channel] = mean[donors, channel]
            variance[recipients, channel] = variance[donors, channel]
        return type(self)(self.weight, np.nan_to_num(mean, copy=False), variance, self.quantization_step)


def apply_log_scales(table: MicroClusters, parameters: AutoParameters) -> MicroClusters | None:
    """Return `table` with a log scale in each channel that spans decades, or None if no channel does.

    On a linear scale, the noise of such a channel's highest levels exceeds the gaps between its lowest ones.
    """
    (centre, deviation), log_table = compute_robust_scale(table), None
    # A channel that spans decades has a deviation comparable to its mean.
    for channel in np.flatnonzero(deviation > np.abs(centre) / 2):
        rows = np.flatnonzero(table.count[:, channel])
        count, unit = table.count[rows, channel], np.copysign(deviation[channel], centre[channel])
        mean, variance = table.mean[rows, channel] / unit, table.scatter[rows, channel] / count / unit**2
        if moments := _compute_log_moments(mean, variance, count, parameters):
            log_table = log_table or replace(table, mean=table.mean.copy(), scatter=table.scatter.copy())
            log_table.mean[rows, channel], log_table.scatter[rows, channel] = moments[0], count * moments[1]
    return log_table


def _compute_log_moments(
    mean: Floats, variance: Floats, count: Floats, parameters: AutoParameters
) -> tuple[Floats, Floats] | None:
    """Return the rows' means and variances under asinh, or None if the channel does not span decades.

    `mean` and `variance` are in units of the channel's deviation. asinh is a logarithm that is linear near 0.
    """
    lowest, highest = (float(compute_weighted_quantile(mean, count, fraction)) for fraction in (0.01, 0.995))
    # The linear range must cover the noise around 0, which would otherwise get a peak on each side.
    step = _detect_quantization_step(mean, variance, count)
    linear_range = max(highest / parameters.log_range, -2 * lowest, 2 * step, _EPSILON)
    log_mean, inverse_slope = np.arcsinh(mean / linear_range), np.hypot(mean, linear_range)
    log_variance, fraction = np.log1p(variance / inverse_slope**2), count / count.sum()
    total_variance = fraction @ ((log_mean - fraction @ log_mean) ** 2 + log_variance)
    gain = -np.log(total_variance) / 2 - fraction @ np.log(inverse_slope)
    return (log_mean, log_variance) if gain > parameters.log_min_gain else None


def assign_incomplete_rows(
    table: MicroClusters, complete_labels: Ints, parameters: AutoParameters
) -> tuple[Ints, Ints]:
    """Give each incomplete row the label of the nearest complete row, in within-mode deviations.

    Args:
        table: Rows weighted by their complete readings, so that an incomplete row has weight 0.
        complete_labels: The labels of the rows that have weight.
        parameters: The tuned constants.

    Returns:
        A label for every row, and the indexes of the incomplete rows that are over
        `incomplete_mode_deviations` from every complete row.
    """
    complete, incomplete = np.flatnonzero(table.weight > 0), np.flatnonzero(table.weight == 0)
    centre, scale = compute_robust_scale(table)
    within_scale = table.take(complete).sum_by(complete_labels).compute_pooled_deviation()
    within_scale = within_scale.clip(parameters.min_within_mode_scale * scale, scale)
    points = standardize_values(table.centres, centre, within_scale)
    neighbors, squared_distances = find_nearest(points[incomplete], points[complete])
    labels = np.empty(len(table), np.int64)
    labels[complete], labels[incomplete] = complete_labels, complete_labels[neighbors]
    return labels, incomplete[squared_distances > parameters.incomplete_mode_deviations**2]


def _detect_quantization_step(mean: Floats, variance: Floats, count: Floats) -> float:
    """Return one channel's quantization step from its single-value rows, or 0 if it is continuous.

    It is also 0 if most of the weight is in rows that span several steps, where quantization has no effect.
    """
    is_single_value = (variance < _LEVEL_TOLERANCE**2) & ~np.isnan(mean)
    total_count, mixed_count = count.sum(), count.sum(where=~is_single_value)
    if mixed_count > total_count / 2:
        return 0.0
    step, gaps = estimate_quantization_step(mean[is_single_value], _LEVEL_TOLERANCE, "lower_quartile")
    if not len(gaps) or 2 * len(gaps) > total_count or _has_set_point_spacing(gaps):
        return 0.0
    is_lattice = np.count_nonzero(np.abs(gaps - step) < _LEVEL_TOLERANCE) >= _MIN_EQUAL_GAPS
    if mixed_count > total_count / 20 and not is_lattice:
        # A row that mixes two adjacent levels has a deviation of about half a step. Narrower rows indicate a
        # continuous channel with a point mass, such as a flow that is often exactly 0.
        step = min(step, 5 * float(np.sqrt(count @ variance / mixed_count)))
    return step


def _has_set_point_spacing(gaps: Floats) -> bool:
    """Return whether the sorted `gaps` are few and uneven, as between set points and not rounded values."""
    return len(gaps) > 1 and gaps[0] > gaps.sum() / 6 and gaps[1] > 1.3 * gaps[0]


def _build_table(weight: Floats, mean: Floats, variance: Floats) -> MicroClusters:
    count = np.broadcast_to(weight[:, None], mean.shape)
    names, zeros = tuple(map(str, range(mean.shape[1]))), np.zeros(len(weight))
    return MicroClusters(names, weight, zeros, zeros, count, mean, count * variance)
