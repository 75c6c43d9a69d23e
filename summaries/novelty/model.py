"""The novelty model: each value's residual given the other channels, in its likeliest Gaussian component.

A residual is one row of the component's precision matrix applied to the reading. It is large when a value
is out of its range, and also when it is in range but breaks its relation to the other channels.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import sub, truediv
from typing import Any

import numpy as np
lazy from numpy.typing import NDArray

from summaries.core.compression import partition_rows
from summaries.core.microclusters import MAX_ABS_VALUE, Bools, Floats, Ints, MicroClusters
from summaries.core.statistics import compute_weighted_quantile
from summaries.novelty.mixture import Mixture, split_blocks
from summaries.novelty.parameters import PARAMETERS

type Floats32 = NDArray[np.float32]

MAX_SCORE = 1e6
MAX_BLOCK_SIZE = 64
"""A stream with more channels has relations only within blocks of neighbouring ones."""
SMOOTHING_WINDOW = 8
"""How many readings, the scored one included, have a part in `NoveltyModel.score`."""

_SINGLE_DEVIATIONS = 6.0
# Noise alone exceeds this once in 2,000 tries. It is raised where many channels give many tries.
_SMOOTHED_DEVIATIONS = 3.5
_BASE_CHANNEL_COUNT = 8
# Of one reading's share in the moving average, so that an outlier does not flag the next seven readings.
_MAX_SMOOTHED_TERM = 3.0
# The spread of a channel covers this fraction of the weight, so that outliers do not widen it.
_SPREAD_QUANTILE = 0.95
_MIN_STATE_WEIGHT = 4.0
_RELATIVE_ROUNDING = 1e-10
# Standardized values are clipped here, so that their squares stay finite in single precision.
_MAX_STANDARDIZED = 1e4
_MAX_EXCLUDED_COST = 9.0
_RANGE_DEVIATIONS = 4.0
_MIN_PREDICTOR_CORRELATION = 0.7
_SCRATCH_VALUE_COUNT = 2**15
_SCRATCH_MATRIX_VALUE_COUNT = 2**14
_BLAME_READING_COUNT = 64


@dataclass(frozen=True, slots=True, eq=False)
class Residuals:
    """Of n readings over d channels. A missing value's residual is 0."""

    points: Floats32
    """(d, n) Each value less `NoveltyModel.centre`, as a multiple of `NoveltyModel.unit`; 0 if missing."""
    standardized: Floats32
    """(d, n) Each value less its expected value, in deviations."""
    deviation: Floats32
    """(d, n) Of each residual, as a multiple of `NoveltyModel.unit`."""
    labels: Ints
    """(n,) The component of each reading."""
    context_costs: Floats32
    """(k, n) Twice the negative log-likelihood in each component, by the channels that are not excluded."""


@dataclass(frozen=True, slots=True, eq=False)
class _Projection:
    """The linear maps from offsets to residuals, when some channels are left out of the prediction."""

    excluded: bytes
    is_complete: bool
    """Whether all channels are in one block, and none is left out."""
    matrix: Floats32
    """(k, block_count, block_size, block_size)"""
    deviation: Floats32
    """(k, d)"""
    precision: Floats32
    """(k, d) One over `deviation`; 0 for an excluded channel."""
    base_cost: Floats32
    """(k,) Twice the negative log of a component's peak density."""


class NoveltyModel:
    """What was normal at one moment. It never changes, so it can serve as a baseline."""

    __slots__ = (
        "_correlation", "_deviation", "_mean", "_noise_variance", "_prior_cost", "_projection",
        "centre", "channels", "is_major", "is_rare", "unit",
    )  # fmt: skip

    def __init__(
        self,
        channels: Sequence[str],
        mixture: Mixture,
        added_variance: Floats | float = 0.0,
        noise_variance: Floats | float = 0.0,
    ) -> None:
        """Fit the model to `mixture`.

        Args:
            channels: The names of the mixture's channels.
            mixture: The moments of the normal readings.
            added_variance: Per channel, independent variance that the readings need not have shown.
            noise_variance: Per channel, the variance that averages out over consecutive readings.
        """
        self.channels = tuple(channels)
        self.centre, min_deviation = compute_min_deviation(mixture, added_variance)
        self.unit: Floats = min_deviation / PARAMETERS.min_relative_deviation
        deviation, correlation = mixture.estimate_shape(min_deviation, mixture.compute_pooled_variance())
        # A component of outliers beyond the clipping limit must not match every reading that is clipped.
        self._mean = self._standardize(mixture.mean, 2 * _MAX_STANDARDIZED).T.copy()
        deviation = np.minimum(deviation, _MAX_STANDARDIZED * self.unit) / self.unit
        self._deviation = np.where(mixture.count > 0, deviation, np.inf).astype(np.float32)
        self._correlation = correlation.astype(np.float32)
        self._noise_variance = np.square(
            np.minimum(np.sqrt(noise_variance), _MAX_STANDARDIZED * self.unit) / self.unit
        )
        fraction = mixture.weight / max(mixture.weight.sum(), 1e-300)
        self._prior_cost = -2 * np.log(np.maximum(fraction, 1e-12))
        is_passed = mixture.passing_weight > PARAMETERS.passing_fraction * mixture.weight
        self.is_rare: Bools = ((fraction < PARAMETERS.rare_fraction) | is_passed) & ~mixture.is_accepted
        self.is_major: Bools = fraction >= PARAMETERS.major_fraction
        self._projection: _Projection | None = None

    @property
    def has_readings(self) -> bool:
        return bool(np.isfinite(self._deviation).any())

    @property
    def nbytes(self) -> int:
        """With the projection that is cached on first use."""
        return 2 * self._correlation.nbytes + 4 * self._mean.nbytes + 3 * self.unit.nbytes

    def score(self, values: Floats) -> Floats:
        """Return a score for each of the (n, d) `values`, given in time order. Above 1 is new.

        A reading scores by its largest residual, alone or averaged with those of the seven before it.
        """
        values = np.atleast_2d(np.asarray(values, float))
        if not self.has_readings:
            return np.full(len(values), MAX_SCORE)
        gain = self._compute_smoothing_gain().T
        scores, step = np.empty(len(values)), max(64, _SCRATCH_VALUE_COUNT // len(self.channels))
        for start in range(0, len(values), step):
            first = max(0, start - SMOOTHING_WINDOW + 1)
            residuals = self.compute_residuals(values[first : start + step])
            terms = residuals.standardized * gain.take(residuals.labels, axis=1)
            terms.clip(-_MAX_SMOOTHED_TERM, _MAX_SMOOTHED_TERM, out=terms)
            smoothed = np.abs(compute_moving_average(terms, SMOOTHING_WINDOW)).max(axis=0)
            single = np.abs(residuals.standardized).max(axis=0) / _SINGLE_DEVIATIONS
            scores[start : start + step] = np.maximum(single, smoothed)[start - first :]
        return scores.clip(max=MAX_SCORE, out=scores)

    def try_score_reading(self, values: Iterable[Any]) -> float | None:
        """Return what `score` gives the one reading `values`, with a tenth of the numpy calls.

        Returns None unless `values` is an ordinary number for each channel, and they form one block.
        """
        projection = self._projection
        if projection is None or not projection.is_complete:
            return None
        try:
            centred = map(sub, values, self.centre.tolist(), strict=True)
            point = [*map(truediv, centred, self.unit.tolist(), strict=True)]
            if not math.hypot(*point) < _MAX_STANDARDIZED:
                return None
        except TypeError, ValueError, OverflowError:
            return None
        offsets = np.array(point, np.float32) - self._mean
        residuals = np.matvec(projection.matrix[:, 0], offsets)
        offsets *= projection.precision
        label = (np.vecdot(offsets, residuals) + projection.base_cost).argmin()
        # One reading's term in the moving average is always below its own score.
        return min(max(map(abs, residuals[label].tolist())) / _SINGLE_DEVIATIONS, MAX_SCORE)

    def blame(self, values: Floats) -> dict[str, float]:
        """Return the channels that make the (n, d) `values` new, the largest contributor first.

        Each maps to its mean offset from the expected value, in its own units.
        """
        values = np.atleast_2d(np.asarray(values, float)).clip(-MAX_ABS_VALUE, MAX_ABS_VALUE)
        if not self.has_readings or not len(values):
            return {}
        sample = values[:: -(-len(values) // _BLAME_READING_COUNT)]
        is_excluded, indexes = np.zeros(len(self.channels), bool), []
        while True:
            indexes.append(self.find_deviating_channel(sample, is_excluded))
            is_excluded[indexes[-1]] = True
            magnitude = np.abs(self.compute_residuals(sample, is_excluded).standardized).mean(axis=1)
            if magnitude.max(initial=0, where=~is_excluded) <= _SINGLE_DEVIATIONS:
                break
        offsets = values - self.compute_expected(values, self.compute_residuals(values, is_excluded))
        mean_offset = np.nansum(offsets, axis=0) / np.maximum((~np.isnan(offsets)).sum(axis=0), 1)
        ranking = sorted(indexes, key=lambda index: -magnitude[index])
        return {self.channels[index]: float(mean_offset[index]) for index in ranking}

    def compute_residuals(
        self,
        values: Floats,
        is_excluded: Bools | None = None,
        *,
        labels: Ints | None = None,
        is_dwelling: bool = False,
    ) -> Residuals:
        """Return the residuals of the (n, d) `values`.

        Args:
            values: NaN is a missing value.
            is_excluded: (d,) Channels that get residuals, but take no part in the prediction of others.
            labels: The component of each reading, in place of its likeliest.
            is_dwelling: Whether the readings have lasted too long to be in a rare component.
        """
        standardized, deviation = np.empty((2, len(self.channels), len(values)), np.float32)
        chosen, costs = np.empty(len(values), np.int64), np.empty((len(self._mean), len(values)), np.float32)
        points, has_excluded = self._standardize(values), is_excluded is not None and is_excluded.any()
        for rows, projection, residuals, cost in self._project_points(points, is_excluded):
            if is_dwelling:
                cost[self.is_rare] = np.inf
            costs[:, rows] = cost
            if has_excluded and labels is None:
                # An excluded channel votes for the components that it fits, and costs the rest alike.
                cost += np.minimum(np.square(residuals[:, is_excluded]), _MAX_EXCLUDED_COST).sum(axis=1)
            chosen[rows] = best = cost.argmin(axis=0) if labels is None else labels[rows]
            selected = _select_components(residuals, best)
            standardized[:, rows], deviation[:, rows] = selected, projection.deviation.T.take(best, axis=1)
        if (is_missing := np.isnan(values)).any():
            standardized[is_missing.T] = 0
        return Residuals(points, standardized, deviation, chosen, costs)

    def compute_expected(self, values: Floats, residuals: Residuals) -> Floats:
        """Return the (n, d) expected values, in the channels' units. NaN where a value is missing."""
        offsets = self._standardize(values).astype(float) - residuals.standardized * residuals.deviation
        expected: Floats = self.centre + offsets.T * self.unit
        return expected

    def find_transitions(self, values: Floats) -> Bools:
        """Return which of the (n, d) `values` could lie between two components: none is out of range."""
        extent = _RANGE_DEVIATIONS * self._deviation
        low, high = (self._mean - extent).min(axis=0)[:, None], (self._mean + extent).max(axis=0)[:, None]
        points = self._standardize(values)
        is_between: Bools = ~((points < low) | (points > high)).any(axis=0) & (len(self._mean) > 1)
        return is_between

    def find_passing_readings(self, labels: Ints) -> Bools:
        """Return which readings, by their consecutive `labels`, follow one in a far heavier component."""
        cost, lag = self._prior_cost[labels], PARAMETERS.passing_lag
        is_passing = np.zeros(len(labels), bool)
        is_passing[lag:] = cost[lag:] - cost[:-lag] > 2 * math.log(PARAMETERS.passing_weight_ratio)
        return is_passing

    def find_predictor(self, index: int, label: int, is_excluded: Bools) -> int | None:
        """Return the channel that best predicts channel `index` in component `label`, if any does well."""
        size = self._correlation.shape[-1]
        first = index // size * size
        strength = np.abs(self._correlation[label, index // size, index % size])[: len(is_excluded) - first]
        strength[is_excluded[first : first + size]] = strength[index % size] = 0
        return first + int(strength.argmax()) if strength.max() >= _MIN_PREDICTOR_CORRELATION else None

    def find_deviating_channel(self, values: Floats, is_excluded: Bools, *, is_dwelling: bool = False) -> int:
        """Return the channel, not `is_excluded`, without which the (n, d) `values` are likeliest."""
        total_cost = np.zeros(len(self.channels))
        for _, projection, residuals, cost in self._project_points(self._standardize(values), is_excluded):
            if is_dwelling:
                cost[self.is_rare] = np.inf
            explained = np.square(residuals, dtype=float) * (projection.precision > 0)[..., None]
            remaining = (cost[:, None] - projection.base_cost[:, None, None] - explained).clip(0)
            # The logarithm keeps one extreme reading from outvoting the others.
            lowest = (remaining + (projection.base_cost - projection.base_cost.min())[:, None, None]).min(
                axis=0
            )
            total_cost += np.log(len(self.channels) + lowest).sum(axis=1)
        return int(np.where(is_excluded, np.inf, total_cost).argmin())

    def _compute_smoothing_gain(self) -> Floats32:
        """Return the (k, d) factors that scale a residual to its smoothed limit."""
        channel_ratio = max(1, len(self.channels) / _BASE_CHANNEL_COUNT)
        limit = math.sqrt(_SMOOTHED_DEVIATIONS**2 + 2 * math.log(channel_ratio))
        # Averaging shrinks the part of a component's variance that is noise, and leaves the rest.
        noise_fraction = np.minimum(self._noise_variance / np.square(self._deviation), 1)
        gain: Floats = (1 / limit) / np.sqrt(1 - noise_fraction * (1 - 1 / SMOOTHING_WINDOW))
        return gain.astype(np.float32)

    def _standardize(self, values: Floats, limit: float = _MAX_STANDARDIZED) -> Floats32:
        """Return (d, n) offsets from the centre, in units."""
        with np.errstate(over="ignore"):
            offsets = np.subtract(values.T, self.centre[:, None], order="C")
            offsets /= self.unit[:, None]
        return offsets.clip(-limit, limit, out=offsets).astype(np.float32)

    def _project_points(
        self, points: Floats32, is_excluded: Bools | None
    ) -> Iterator[tuple[slice | Ints, _Projection, Floats32, Floats32]]:
        """Yield groups of the (d, n) `points`: indexes, projection, (k, d, n) residuals and (k, n) costs.

        NaN in `points` becomes 0.
        """
        component_count, block_count, block_size, _ = self._correlation.shape
        channel_count, padded_count = len(points), block_count * block_size
        step = max(8, _SCRATCH_VALUE_COUNT // (component_count * padded_count))
        groups, patterns = _group_by_missing_channels(points, is_excluded)
        for indexes, projection in zip(groups, self._iterate_projections(patterns), strict=True):
            for start in range(0, points.shape[1] if indexes is None else len(indexes), step):
                rows = slice(start, start + step) if indexes is None else indexes[start : start + step]
                part = points[:, rows]
                offsets = np.empty((component_count, padded_count, part.shape[1]), np.float32)
                offsets[:, channel_count:] = 0
                np.subtract(part, self._mean[..., None], out=offsets[:, :channel_count])
                residuals = projection.matrix @ offsets.reshape(component_count, block_count, block_size, -1)
                residuals = residuals.reshape(offsets.shape)[:, :channel_count]
                offsets[:, :channel_count] *= residuals
                cost = (projection.precision[:, None] @ offsets[:, :channel_count])[:, 0]
                yield rows, projection, residuals, cost + projection.base_cost[:, None]

    def _iterate_projections(self, patterns: Bools) -> Iterator[_Projection]:
        """Yield the projection for each row of the (p, d) `patterns`, and cache that of the first."""
        first = 0
        if self._projection is not None and self._projection.excluded == patterns[0].tobytes():
            yield self._projection
            first = 1
        step = max(1, _SCRATCH_MATRIX_VALUE_COUNT // self._correlation.size)
        for start in range(first, len(patterns), step):
            arrays = self._compute_projections(patterns[start : start + step])
            for index, pattern in enumerate(patterns[start : start + step]):
                excluded = pattern.tobytes()
                is_complete = self._correlation.shape[1:3] == (1, len(pattern)) and 1 not in excluded
                parts = (array[index].astype(np.float32) for array in arrays)
                projection = _Projection(excluded, is_complete, *parts)
                if start + index == 0:
                    self._projection = projection
                yield projection

    def _compute_projections(self, is_excluded: Bools) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the arrays of a `_Projection` for each row of the (p, d) `is_excluded`, stacked."""
        component_count, _, size, _ = self._correlation.shape
        correlation = self._correlation.astype(float)
        inverse, log_determinant = np.linalg.inv(correlation), np.linalg.slogdet(correlation)[1].sum(axis=1)
        matrix = np.repeat(inverse[None], len(is_excluded), axis=0)
        log_determinant = np.repeat(log_determinant[None], len(is_excluded), axis=0)
        # The sweep operator (Goodnight, 1979) removes one channel from an inverse by a rank-one update. It
        # leaves that channel's regression on the used channels in its row, and its variance on the diagonal.
        for channel in np.flatnonzero(is_excluded.any(axis=0)).tolist():
            rows, (block, index) = np.flatnonzero(is_excluded[:, channel]), divmod(channel, size)
            swept = matrix[rows, :, block]
            pivot = swept[..., index, index, None].copy()
            scaled = swept[..., index] / pivot
            swept -= swept[..., index, None] * scaled[..., None, :]
            swept[..., index] = swept[..., index, :] = scaled
            swept[..., index, index] = -1 / pivot[..., 0]
            matrix[rows, :, block] = swept
            log_determinant[rows] += np.log(pivot[..., 0])
        is_used = split_blocks(is_excluded.astype(float), size)[:, None] == 0
        diagonal = np.einsum("pkbii->pkbi", matrix)
        variance = np.where(is_used, 1 / diagonal, -diagonal)
        matrix *= is_used[..., None, :] * np.where(is_used, variance, 1.0)[..., None]
        diagonal[:] = 1
        relative_deviation = np.sqrt(np.maximum(variance, 1e-9))
        matrix *= split_blocks(1 / self._deviation, size)[..., None, :] / relative_deviation[..., None]
        is_known = np.isfinite(self._deviation)
        deviation = relative_deviation.reshape(len(is_excluded), component_count, -1)[
            ..., : is_known.shape[1]
        ]
        deviation = deviation * np.where(is_known, self._deviation, _MAX_STANDARDIZED)
        # A channel that a component lacks costs as much as one that spans its whole range.
        log_variance = ~is_excluded @ (2 * np.log(np.where(is_known, self._deviation, 1.0))).T
        precision = (is_known & ~is_excluded[:, None]) / deviation
        return matrix, deviation, precision, self._prior_cost + log_variance + log_determinant


def compute_min_deviation(mixture: Mixture, added_variance: Floats | float = 0.0) -> tuple[Floats, Floats]:
    """Return each channel's median over `mixture`, and the smallest deviation that a component may have."""
    centre = compute_weighted_quantile(mixture.mean, mixture.count, 0.5)
    extent = np.abs(mixture.mean - centre) + np.sqrt(mixture.variance)
    spread = compute_weighted_quantile(extent, mixture.count, _SPREAD_QUANTILE)
    # A rare state must stay within the clipping limit. An error code repeats one value, and a state varies.
    is_state = (mixture.count >= _MIN_STATE_WEIGHT) & ((mixture.variance > 0) | (spread == 0))
    spread = np.maximum(spread, extent.max(axis=0, where=is_state, initial=0) * (10 / _MAX_STANDARDIZED))
    deviation: Floats = np.sqrt(np.square(PARAMETERS.min_relative_deviation * spread) + added_variance)
    rounding_error: Floats = np.maximum(_RELATIVE_ROUNDING * np.abs(centre), 1 / MAX_ABS_VALUE)
    return centre, np.maximum(deviation, rounding_error)


def summarize_table(
    table: MicroClusters, max_components: int, block_size: int, added_variance: Floats | float = 0.0
) -> Mixture:
    """Return a mixture of at most `max_components` that holds the rows of `table`.

    Components are merged as if each channel had `added_variance` more noise.
    """
    if not len(table):
        return Mixture.create_empty(1, len(table.channels), block_size)
    mixture = Mixture.from_table(table, partition_rows(table, max(8, 3 * max_components // 2)), block_size)
    return mixture.reduce_components(max_components, compute_min_deviation(mixture, added_variance)[1])


def plan_shape(
    channel_count: int, budget_bytes: int, component_bytes: tuple[int, int], counts: tuple[int, int]
) -> tuple[int, int]:
    """Return the component count and the block size of a mixture that fits `budget_bytes`.

    A component takes `component_bytes[0]` a channel and `component_bytes[1]` a covariance entry. Blocks
    shrink until `counts[0]` components fit, and there are at most `counts[1]`.
    """
    channel_bytes, entry_bytes = component_bytes
    for block_count in range(-(-channel_count // MAX_BLOCK_SIZE), channel_count + 1):
        block_size = -(-channel_count // block_count)
        padded_count = -(-channel_count // block_size) * block_size
        count = budget_bytes // (channel_count * channel_bytes + padded_count * block_size * entry_bytes)
        if count >= counts[0]:
            break
    return min(max(count, 1), counts[1]), block_size


def compute_moving_average[T: np.floating](series: NDArray[T], window: int) -> NDArray[T]:
    """Average each column of the (m, n) `series` with the columns before it; zeros precede the first.

    `window` is a power of two. Sums are doubled, not accumulated, so an outlier leaves no rounding behind.
    """
    # One flat row, with zeros between the series, is added much faster than many short rows.
    padded = np.zeros((len(series) + 1, series.shape[1] + window - 1), series.dtype)
    np.divide(series, window, out=padded[:-1, window - 1 :])
    sums, span = padded.ravel()[: padded[:-1].size + window - 1], 1
    while span < window:
        sums, span = sums[span:] + sums[:-span], 2 * span
    return sums.reshape(len(series), -1)[:, : series.shape[1]]


def _select_components(residuals: Floats32, labels: Ints) -> Floats32:
    """Return the (d, n) part of the (k, d, n) `residuals` that is in each reading's component."""
    if len(residuals) == 1 or labels.min() == labels.max():
        selected: Floats32 = residuals[labels[0]]
        return selected
    return residuals[labels, :, np.arange(len(labels))].T


def _group_by_missing_channels(
    points: Floats32, is_excluded: Bools | None
) -> tuple[Sequence[Ints | None], Bools]:
    """Group the readings that lack the same channels, largest group first. NaN in `points` becomes 0.

    Returns:
        Each group's indexes (None for all readings), and the (p, d) channels that are missing or excluded.
    """
    if is_excluded is None:
        is_excluded = np.zeros(len(points), bool)
    is_missing = np.isnan(points)
    if not is_missing.any():
        return [None], is_excluded[None]
    points[is_missing] = 0
    is_left_out = is_missing.T | is_excluded
    patterns = np.packbits(is_left_out, axis=1).copy()
    keys = patterns.view(f"V{patterns.shape[1]}")[:, 0]
    order = keys.argsort(kind="stable")
    bounds = [0, *(np.flatnonzero(keys[order[1:]] != keys[order[:-1]]) + 1).tolist(), len(order)]
    groups = sorted((order[start:end] for start, end in pairwise(bounds)), key=len, reverse=True)
    return groups, is_left_out[[indexes[0] for indexes in groups]]
