"""The novelty model of a sketch, fitted to its table, and the cache that keeps it between updates."""

import math
from dataclasses import dataclass

import numpy as np

from summaries.core.microclusters import Floats, MicroClusters
from summaries.core.statistics import RELATIVE_ROUNDING_ERROR, compute_robust_scale, compute_weighted_quantile
from summaries.novelty.channel_dynamics import ChannelDynamics
from summaries.novelty.model import NoveltyModel, plan_shape, summarize_table

# Readings that add this fraction to the weight, or as much decay, hardly change a familiar reading's score.
_MAX_CACHE_CHANGE_FRACTION = 0.1
# The model's memory for each channel and each covariance entry of a component, and the counts to plan for.
_COMPONENT_BYTES, _COMPONENT_COUNTS = (16, 8), (8, 32)
# A drift goes on to about this many of the deviations that it has shown at this age. Then the margin shrinks.
_DRIFT_DEVIATIONS, _DRIFT_AGE_READINGS = 6.0, 400
# A component's variance can be this multiple of the measured noise by chance.
_NOISE_TOLERANCE = 1.25
# A drifting channel spreads over at most this many deviations of one component.
_MAX_DRIFT_SPREAD = 3.0
# A channel is coarsely quantized if this fraction of its values equals its median.
_MIN_REPEATED_FRACTION = 0.1


def fit_reference(table: MicroClusters, dynamics: ChannelDynamics, budget_bytes: int) -> NoveltyModel:
    """Fit a model of at most `budget_bytes` to the rows of `table`.

    A young stream has not shown the whole range of a channel that drifts, so `dynamics` widens it.
    """
    shape = plan_shape(len(table.channels), budget_bytes, _COMPONENT_BYTES, _COMPONENT_COUNTS)
    if not len(table):
        return NoveltyModel(table.channels, summarize_table(table, *shape))
    noise_variance = dynamics.estimate_noise_variance()
    # A component for each level of a quantized channel would make its rare levels as normal as the rest.
    mixture = summarize_table(table, *shape, _measure_quantization_noise(table, noise_variance))
    # A drift widens each component, unless it is small beside the noise. A step between modes does not.
    pooled_variance = mixture.compute_pooled_variance()
    widening = (pooled_variance - _NOISE_TOLERANCE * noise_variance).clip(0)
    spread = compute_robust_scale(table)[1] / _MAX_DRIFT_SPREAD
    has_steps = np.square(spread) > np.minimum(noise_variance, pooled_variance)
    max_drift_variance = np.where(has_steps, _MAX_DRIFT_SPREAD**2 * widening, np.inf)
    drift_variance = np.minimum(dynamics.estimate_drift_variance(), max_drift_variance)
    age_factor = _DRIFT_AGE_READINGS / max(float(table.weight.sum()), 1.0)
    return NoveltyModel(
        table.channels, mixture, _DRIFT_DEVIATIONS**2 * age_factor * drift_variance, noise_variance
    )


def _measure_quantization_noise(table: MicroClusters, noise_variance: Floats) -> Floats:
    """Return the variance below which no component may be told apart, in each coarsely quantized channel."""
    median = compute_weighted_quantile(table.mean, table.count, 0.5)
    is_repeated = np.abs(table.mean - median) <= RELATIVE_ROUNDING_ERROR * np.abs(median)
    is_quantized = (table.count * is_repeated).sum(axis=0) > _MIN_REPEATED_FRACTION * table.count.sum(axis=0)
    return np.where(is_quantized, noise_variance / 4, 0.0)


@dataclass(frozen=True, slots=True, eq=False)
class CachedReference:
    """A `NoveltyModel`, which is costly to fit, with the sketch's state at that time."""

    reference: NoveltyModel
    reading_count: int
    weight: float
    time_s: float

    def get_max_valid_score(self, reading_count: int, time_s: float, half_life_s: float | None) -> float:
        """Return the highest score of `reference` that holds for the sketch at `reading_count` and `time_s`.

        What was familiar stays so while the sketch changes little. What was novel may have been learned.
        """
        added_count = reading_count - self.reading_count
        is_stale = added_count > _MAX_CACHE_CHANGE_FRACTION * self.weight or (
            time_s - self.time_s > _MAX_CACHE_CHANGE_FRACTION * (half_life_s or math.inf)
        )
        return -math.inf if is_stale else 1.0 if added_count else math.inf
