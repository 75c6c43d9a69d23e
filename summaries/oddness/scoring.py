"""Robust z-scores of each stream's mean offset from its peers, and of its largest single change point."""

from typing import NamedTuple

import numpy as np

from summaries.core.microclusters import Floats, Ints
from summaries.oddness.features import MIN_STREAM_COUNT, FeatureKind, PeerFeatures
from summaries.oddness.parameters import OddnessParameters
from summaries.oddness.quantiles import compute_peer_quantile, compute_quantile, divide_or_nan


class ScoredOffsets(NamedTuple):
    """Arrays whose last axis is the feature. Both are 0 where a feature is not compared."""

    offset: Floats
    score: Floats


class StreamScores(NamedTuple):
    means: ScoredOffsets
    """(streams, features) The mean over all periods."""
    changes: ScoredOffsets
    """(streams, features) The mean from the stream's change period onward, minus the mean before it."""
    change_periods: Ints
    """(streams,) The period whose start is the highest-scoring change point."""


def score_features(
    features: PeerFeatures, duration_s: float | None, parameters: OddnessParameters
) -> StreamScores:
    """Score all features. `duration_s` is the time that the periods cover, if it is known."""
    offsets, is_known = features.offsets, features.weights > 0
    weights = np.nan_to_num(divide_or_nan(features.weights, features.weights.sum(axis=1, keepdims=True)))
    period_count = np.where(is_known.any(axis=1, keepdims=True), is_known.sum(axis=1, keepdims=True), np.nan)
    mean = (weights * offsets).sum(axis=1, keepdims=True) + 0 * period_count
    residuals = weights * (offsets - mean)
    cumulative = residuals.cumsum(axis=1)

    def compute_min_error(weight: Floats | float, count: Floats) -> Floats:
        """Return the minimum error of a mean over `count` periods that have `weight` of the evidence."""
        cycle_count = count
        if duration_s is not None:
            cycle_count = np.minimum(count, weight * duration_s / parameters.usage_cycle_s)
        # With more periods, their variation measures the sampling error, so this bound fades.
        sampling_variance = np.square(features.period_errors) / (weight * period_count**2)
        usage_error = divide_or_nan(features.usage_errors, cycle_count)
        error: Floats = np.sqrt(np.square(features.min_deviations) + sampling_variance + usage_error**2)
        return error

    # Self-normalization: the partial sums estimate the error of the mean under any autocorrelation. So
    # weather, which persists, lowers the score, and a reading counted one period late does not.
    mean_error = np.sqrt(6 * (np.square(cumulative) * is_known).sum(axis=1, keepdims=True) / period_count)
    mean_error = np.hypot(_limit_to_peers(mean_error, parameters), compute_min_error(1.0, period_count))
    # A mean that mostly comes from one period, as from a local shower, is no lasting difference.
    largest_residual = (residuals * np.sign(mean)).max(axis=1, keepdims=True)
    mean_error = np.maximum(mean_error, largest_residual * (largest_residual > np.abs(mean) / 2))
    means = _score_offsets(mean, mean_error, features, parameters)

    # A change point is a period with a known offset, after at least one other such period.
    count_before = is_known.cumsum(axis=1) - 1.0
    count_before[~is_known | (count_before < 1)] = np.nan
    weight_before = (weights.cumsum(axis=1) - weights + 0 * count_before).clip(1e-9, 1 - 1e-9)
    weight_after, excess_before = 1 - weight_before, cumulative - residuals
    count_after, shorter_weight = period_count - count_before, np.minimum(weight_before, weight_after)
    unit_variance = divide_or_nan((residuals * (offsets - mean)).sum(axis=1, keepdims=True), period_count - 1)
    # The variance that remains about the two means.
    own_variance = unit_variance - excess_before**2 / (weight_before * weight_after * (period_count - 1))
    peer_deviation = compute_quantile(np.sqrt(np.abs(unit_variance)))
    deviation = np.sqrt(np.abs(own_variance)).clip(
        peer_deviation, parameters.max_own_error_ratio * peer_deviation
    )
    change_error = np.hypot(
        deviation / np.sqrt(weight_before * weight_after),
        compute_min_error(shorter_weight, np.minimum(count_before, count_after)),
    )
    before, after = mean + excess_before / weight_before, mean - excess_before / weight_after
    changes = _score_offsets(after, change_error, features, parameters, before)

    if duration_s is not None:
        means.score[:] *= _compute_confidence(np.array(duration_s), parameters)
        changes.score[:] *= _compute_confidence(2 * np.nan_to_num(shorter_weight) * duration_s, parameters)
    _discount_repairs(means, changes, before, after, parameters)
    streams, periods = np.arange(len(offsets)), changes.score.max(axis=2).argmax(axis=1)
    return StreamScores(
        ScoredOffsets(means.offset[:, 0], means.score[:, 0] / parameters.offset_deviations),
        ScoredOffsets(
            changes.offset[streams, periods],
            changes.score[streams, periods] / parameters.change_deviations,
        ),
        periods,
    )


def _discount_repairs(
    means: ScoredOffsets, changes: ScoredOffsets, before: Floats, after: Floats, parameters: OddnessParameters
) -> None:
    """Where a feature's top change is toward the peers, drop it and score only the offset that remains."""
    periods = changes.score.argmax(axis=1, keepdims=True)
    before, after = (
        np.take_along_axis(values - compute_quantile(values), periods, axis=1) for values in (before, after)
    )
    remaining = divide_or_nan(after * np.sign(before), np.abs(before))
    is_repair = (remaining > -0.5) & (remaining < 1)
    is_certain = changes.score.max(axis=1, keepdims=True) > parameters.change_deviations
    means.score[:] *= np.where(
        is_repair & is_certain, np.fmin(divide_or_nan(np.abs(after), np.abs(means.offset)), 1), 1
    )
    changes.score[:] *= ~is_repair


def _compute_confidence(duration_s: Floats, parameters: OddnessParameters) -> Floats:
    """Return a factor of at most 1. In a short time, differences of weather and work look constant."""
    return (duration_s / parameters.long_range_s).clip(0.0, 1.0) ** parameters.short_range_exponent


def _limit_to_peers(errors: Floats, parameters: OddnessParameters) -> Floats:
    """Clip to the peers' median and a multiple of it, so that an unstable stream cannot excuse itself."""
    median = compute_quantile(errors)
    return errors.clip(median, parameters.max_mean_error_ratio * median)


def _score_offsets(
    offsets: Floats,
    errors: Floats,
    features: PeerFeatures,
    parameters: OddnessParameters,
    baseline: Floats | float = 0.0,
) -> ScoredOffsets:
    """Return the z-scores of `offsets - baseline` among the streams, given each value's own `errors`."""
    is_ratio = np.array([feature.is_ratio for feature in features.features])
    # On a logarithmic scale, half of the peers' value is as far from it as double.
    lowest = parameters.min_ratio - 1
    log_ratios = np.log1p(np.maximum(offsets, lowest)) - np.log1p(np.maximum(baseline, lowest))
    values = np.where(is_ratio, log_ratios, offsets - baseline)
    values -= compute_quantile(values, min_count=MIN_STREAM_COUNT)
    distances = np.abs(values)
    peer_count = np.maximum((~np.isnan(values)).sum(axis=0) - 1, 1)
    deviation = (
        compute_peer_quantile(distances, parameters.peer_quantile) / parameters.peer_quantile_deviations
    )
    # Sites whose sensors disagree in most channels agree in one only by chance.
    is_level = np.array([feature.kind is FeatureKind.LEVEL for feature in features.features]) & ~is_ratio
    units = features.min_deviations[is_level]
    pooled = compute_quantile((deviation[..., is_level] / units).T, min_count=3).T[..., None] * units
    deviation[..., is_level] = np.fmax(deviation[..., is_level], parameters.pooled_deviation_ratio * pooled)
    deviation *= 1 + parameters.small_sample_inflation / peer_count**2
    # The deviation of many peers already includes their errors. That of few can be low by chance.
    overlap = np.minimum(parameters.small_sample_peer_count / peer_count, 1.0)
    total_errors = np.hypot(np.maximum(deviation, errors), np.sqrt(overlap) * np.minimum(deviation, errors))
    scores = np.nan_to_num(distances / total_errors)
    # The median of all streams is robust for scoring, but an outlier's size is measured from the others'.
    values -= compute_peer_quantile(values, 0.5)
    return ScoredOffsets(np.nan_to_num(np.expm1(values, out=values, where=is_ratio)), scores)
