"""Each stream's offset from the median stream, for each period and feature.

Streams are compared within the same period, so effects that all streams share cancel.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters, factorize_labels
from summaries.oddness.model import PeerModel, assign_modes, drop_transient_outliers, trim_transitions
from summaries.oddness.parameters import OddnessParameters
from summaries.oddness.quantiles import compute_quantile, divide_or_nan

MIN_STREAM_COUNT = 3
"""With one peer, the data cannot show which of the two streams is the outlier."""


class FeatureKind(Enum):
    LEVEL = auto()
    """A channel's mean within each mode."""
    RELATION = auto()
    """The part of that level that another channel's level does not explain."""
    MEAN = auto()
    """A channel's mean over all modes."""
    SPREAD = auto()
    """The logarithm of a channel's standard deviation within each mode."""
    USAGE = auto()
    """The fraction of the readings in one mode, under the variance-stabilizing arcsine transformation."""


class Feature(NamedTuple):
    kind: FeatureKind
    subject: int
    """The index of the mode for `USAGE`, of the relation for `RELATION`, and otherwise of the channel."""
    is_ratio: bool = False
    """Whether the offset is a fraction of the peers' value, which is constant for an error of gain."""


@dataclass(frozen=True, slots=True, eq=False)
class PeerFeatures:
    features: list[Feature]
    offsets: Floats
    """(streams, periods, features) 0 where `weights` is 0."""
    weights: Floats
    """(streams, periods, features) The evidence in each period, in any unit; 0 if it is not compared."""
    min_deviations: Floats
    """(features,) The deviation among healthy streams that is assumed even if the peers agree exactly."""
    period_errors: Floats
    """(features,) The minimum standard error of one period."""
    usage_errors: Floats
    """(features,) The error of a period that is too short to contain the usual mix of modes."""
    mode_fractions: Floats
    """(streams, periods, modes) The fraction of the readings in each mode; NaN if it is not compared."""
    is_erratic: Bools
    """(streams, periods) Whether the readings are noise, as from an unconnected input."""


class _Block(NamedTuple):
    """Features of one kind. The arrays are as in `PeerFeatures`, or broadcast to those shapes."""

    kind: FeatureKind
    offsets: Floats
    weights: Floats
    min_deviations: Floats | float
    small_sample_deviations: Floats | float
    period_errors: Floats | float
    usage_errors: Floats | float = 0.0
    is_ratio: bool = False


def compute_features(
    rows: MicroClusters, streams: Ints, periods: Ints, model: PeerModel, parameters: OddnessParameters
) -> PeerFeatures:
    """Compute the offsets. `streams` and `periods` give each row's stream and period index, from 0."""
    count, mean, log_spread = _summarize_cells(rows, streams, periods, model, parameters)
    period_count = count.sum(axis=2)
    weights = _compute_period_weights(period_count, parameters)
    count = count * (weights > 0)[:, :, None]
    mean, log_spread = (np.where(count > 0, values, np.nan) for values in (mean, log_spread))
    peer_levels = compute_quantile(mean, min_count=MIN_STREAM_COUNT)
    levels = _average_over_modes(mean - peer_levels, count)
    expected_levels = _average_over_modes(peer_levels + 0 * mean, count)
    means, peer_means = _subtract_median(_average_over_modes(mean, count))
    spreads = _average_over_modes(_subtract_median(log_spread)[0], count)
    mode_counts = count.max(axis=3)
    mode_fractions = divide_or_nan(mode_counts, mode_counts.sum(axis=2, keepdims=True))
    usage = _subtract_median(np.arcsin(np.sqrt(mode_fractions)))[0]

    value_count = np.maximum(period_count.sum((0, 1)) / np.count_nonzero(period_count, (0, 1)).clip(1), 1.0)
    # Allow for one reading in the wrong mode.
    level_error = np.hypot(model.noise / np.sqrt(value_count), model.scale / value_count)
    # A switch's level within a mode varies only with the few readings of transitions between modes.
    min_level = np.where(
        model.is_switch,
        parameters.min_switch_level_deviation * model.scale,
        parameters.min_level_deviation * model.noise,
    )
    targets, predictors, slopes, _, residual_fractions = model.relations
    small_sample_level = parameters.small_sample_level_deviation * model.noise
    level_block = _Block(FeatureKind.LEVEL, levels, weights, min_level, small_sample_level, level_error)
    relation_block = _Block(
        FeatureKind.RELATION,
        levels[..., targets] - slopes * levels[..., predictors],
        weights[..., targets],
        min_level[targets] * residual_fractions,
        small_sample_level[targets] * residual_fractions,
        level_error[targets] * residual_fractions,
    )
    mean_deviation = parameters.min_mean_deviation * model.scale
    mean_block = _Block(
        FeatureKind.MEAN,
        means,
        weights,
        mean_deviation,
        parameters.small_sample_mean_deviation * model.scale,
        level_error,
        model.scale,
    )
    min_divisor = np.where(model.has_ratio_scale, parameters.zero_tolerance * model.scale, np.inf)
    expected_levels, peer_means = (
        np.where((values > min_divisor) & ~model.is_switch, values, np.nan)
        for values in (expected_levels, peer_means + 0 * means)
    )
    blocks = [
        level_block,
        relation_block,
        mean_block,
        _convert_to_ratio(level_block, expected_levels, parameters.min_ratio_deviation, parameters),
        _convert_to_ratio(
            relation_block, expected_levels[..., targets], parameters.min_ratio_deviation, parameters
        ),
        _convert_to_ratio(mean_block, peer_means, parameters.min_mean_ratio_deviation, parameters),
        _Block(
            FeatureKind.SPREAD,
            spreads,
            weights,
            parameters.min_log_spread_deviation,
            parameters.small_sample_log_spread_deviation,
            1 / np.sqrt(value_count),
        ),
        _Block(
            FeatureKind.USAGE,
            usage,
            weights.max(axis=2, keepdims=True),
            parameters.min_usage_deviation,
            parameters.min_usage_deviation * parameters.small_sample_ratio,
            0.5 / math.sqrt(value_count.max()),
            parameters.period_usage_error,
        ),
    ]
    return _join_blocks(blocks, mode_fractions, _find_erratic_periods(spreads, parameters), parameters)


def _summarize_cells(
    rows: MicroClusters, streams: Ints, periods: Ints, model: PeerModel, parameters: OddnessParameters
) -> tuple[Floats, Floats, Floats]:
    """Return the (streams, periods, modes, channels) counts, means and log deviations."""
    rows = drop_transient_outliers(rows, streams, model.centre, model.scale, parameters)
    shape = (int(streams.max()) + 1, int(periods.max()) + 1, len(model.mode_centres))
    labels = assign_modes(rows, model.mode_centres, model.noise)
    keys = np.ravel_multi_index((streams, periods, labels), shape)
    row_cells, representatives = factorize_labels(keys)
    cells = rows.sum_groups(row_cells, representatives)
    trimmed = trim_transitions(rows, cells, row_cells, parameters)[1]
    log_spread = np.log(np.hypot(np.sqrt(trimmed.variance), parameters.stuck_spread_fraction * model.noise))
    log_spread = np.where(trimmed.count >= parameters.min_spread_count, log_spread, np.nan)
    grids = np.zeros((3, math.prod(shape), len(rows.channels)))
    grids[:, keys[representatives]] = cells.count, cells.mean, log_spread
    count, mean, log_spread = grids.reshape(3, *shape, -1)
    return count, mean, log_spread


def _compute_period_weights(count: Floats, parameters: OddnessParameters) -> Floats:
    """Return weights for the (streams, periods, channels) value counts, with 0 for an incomplete period.

    A stream that missed the night has a higher mean than its peers, and no fault. Streams can have
    different sampling rates, so a count is judged by the stream's usual ratio to its peers' counts.
    """
    count = np.where(count > 0, count, np.nan)
    ratios = (count / compute_quantile(count)).swapaxes(0, 1)
    is_complete = (ratios >= parameters.min_coverage * compute_quantile(ratios)).swapaxes(0, 1)
    # The cap keeps a burst of fast sampling from outweighing the other periods.
    cap = parameters.max_period_weight_ratio * compute_quantile(count.swapaxes(0, 1), 0.75)[:, None]
    return np.where(is_complete, np.minimum(count / cap, 1.0), 0.0)


def _convert_to_ratio(
    block: _Block, expected: Floats, min_deviation: float, parameters: OddnessParameters
) -> _Block:
    """Divide by the peers' values. Weighting by them makes the mean over periods a ratio of totals."""
    weights = np.nan_to_num(block.weights * expected)
    typical = divide_or_nan(weights.sum(axis=(0, 1)), (block.weights * (weights > 0)).sum(axis=(0, 1)))
    return _Block(
        block.kind,
        block.offsets / expected,
        weights,
        min_deviation,
        min_deviation * parameters.small_sample_ratio,
        block.period_errors / typical,
        block.usage_errors / typical,
        is_ratio=True,
    )


def _join_blocks(
    blocks: list[_Block], mode_fractions: Floats, is_erratic: Bools, parameters: OddnessParameters
) -> PeerFeatures:
    features = [
        Feature(block.kind, index, block.is_ratio)
        for block in blocks
        for index in range(block.offsets.shape[2])
    ]
    offsets = np.concatenate([block.offsets for block in blocks], axis=2)
    weights = np.concatenate([block.weights * ~np.isnan(block.offsets) for block in blocks], axis=2)
    min_deviations, small_sample_deviations, period_errors, usage_errors = np.concatenate(
        [np.broadcast_arrays(*block[3:7], np.empty(block.offsets.shape[2]))[:4] for block in blocks], axis=1
    )
    peer_counts = np.maximum(weights.any(axis=1).sum(axis=0) - 1, 1)
    small_sample_deviations /= 1 + np.square(peer_counts / parameters.small_sample_peer_count)
    min_deviations = np.maximum(min_deviations, small_sample_deviations)
    offsets = np.where(weights > 0, offsets, 0.0)
    return PeerFeatures(
        features, offsets, weights, min_deviations, period_errors, usage_errors, mode_fractions, is_erratic
    )


def _find_erratic_periods(spreads: Floats, parameters: OddnessParameters) -> Bools:
    """A step widens a few channels for one period. Noise widens most channels, or lasts longer."""
    is_wide = spreads > math.log(parameters.erratic_spread_ratio)
    is_any_wide = is_wide.any(axis=2)
    padded = np.pad(is_any_wide, ((0, 0), (1, 1)))
    is_erratic: Bools = (is_wide.mean(axis=2) > 0.5) | (is_any_wide & (padded[:, 2:] | padded[:, :-2]))
    return is_erratic


def _subtract_median(values: Floats) -> tuple[Floats, Floats]:
    median = compute_quantile(values, min_count=MIN_STREAM_COUNT)
    return values - median, median


def _average_over_modes(values: Floats, count: Floats) -> Floats:
    weights = np.where(np.isnan(values), 0.0, count)
    return divide_or_nan(np.where(weights > 0, values * weights, 0.0).sum(axis=2), weights.sum(axis=2))
