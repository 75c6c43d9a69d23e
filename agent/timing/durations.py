"""A log-normal model of durations, weighted by their length so that a brief flicker has no influence.

>>> model = DurationModel()
>>> for duration_s in [21_600.0] * 8:
...     model.add_duration(duration_s, decay=1.0)
>>> round(model.typical_s), round(model.compute_limit_s())
(21600, 43200)
"""

import math

import msgspec

from agent.timing.parameters import DURATION


class DurationModel(msgspec.Struct, array_like=True, gc=False):
    weight: float = 0.0
    square_weight: float = 0.0
    log_mean: float = 0.0
    log_variance: float = 0.0

    @property
    def typical_s(self) -> float:
        return math.exp(self.log_mean)

    def add_duration(self, duration_s: float, decay: float) -> None:
        """Multiply the weight of earlier durations by `decay`, and add `duration_s`."""
        if duration_s <= 0:
            return
        self.weight = decay * self.weight + duration_s
        self.square_weight = decay**2 * self.square_weight + duration_s**2
        fraction, difference = duration_s / self.weight, math.log(duration_s) - self.log_mean
        self.log_mean += fraction * difference
        self.log_variance = (1 - fraction) * (self.log_variance + fraction * difference**2)

    def compute_limit_s(self) -> float:
        """Return the longest normal duration; infinity if the durations are too few or too irregular."""
        deviation = math.sqrt(self.log_variance)
        is_sparse = self.weight**2 <= DURATION.min_effective_count * self.square_weight
        if is_sparse or deviation > DURATION.max_deviation:
            return math.inf
        limit_s = DURATION.limit_factor * math.exp(self.log_mean + DURATION.limit_deviations * deviation)
        return max(limit_s, DURATION.min_limit_s)
