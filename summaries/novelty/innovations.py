"""Each channel's innovation: the error of a first-order autoregression about its moving average.

The prediction follows the level, so a drift gives no innovation, while a jump or a change in noise does.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from summaries.core.microclusters import Bools, Floats
from summaries.novelty.model import Floats32, compute_moving_average
from summaries.novelty.parameters import PARAMETERS

# An isolated value is clipped to this many deviations from its neighbours, before it enters any prediction.
_MAX_SPIKE_DEVIATIONS = 8.0
# A reading beyond this many deviations is learned with less weight, as in Huber's estimator.
_HUBER_DEVIATIONS = 3.0
_MIN_WEIGHT = 16.0
# In units. It stands for the infinite deviation of a channel that is not yet fitted.
_MAX_DEVIATION = 1e15


@dataclass(frozen=True, slots=True, eq=False)
class Innovations:
    """Arrays are (d, n). Offsets are multiples of a unit for each channel."""

    magnitude: Floats32
    """The absolute innovation, in deviations; 0 where a value is missing or the channel is not yet fitted."""
    previous: Floats32
    """The previous value's offset from the moving average."""
    current: Floats32
    """The value's offset from the same average."""
    deviation: Floats32
    """(d, 1) Of the innovation."""
    unit: Floats
    """(d,)"""


@dataclass(slots=True, eq=False)
class InnovationModel:
    moments: Floats
    """(4, d) The weight, and the weighted sums of previous², previous times current, and current²."""
    fitted: Floats
    """(2, d) The autoregressive coefficient, and the innovation's deviation, as of the last refit."""
    steps: Floats
    """(2, d) The quantization step, and the smallest change since the last refit; infinite if none."""

    @classmethod
    def create_empty(cls, channel_count: int) -> Self:
        fitted = np.repeat([[0.0], [np.inf]], channel_count, axis=1)
        return cls(np.zeros((4, channel_count)), fitted, np.full((2, channel_count), np.inf))

    @property
    def quantization_variance(self) -> Floats:
        variance: Floats = np.where(np.isfinite(self.steps[0]), np.square(self.steps[0]) / 12, 0.0)
        return variance

    def compute_innovations(self, points: Floats32, is_present: Bools, unit: Floats) -> Innovations:
        """Return the innovations of the (d, n) `points`, of which the first `mean_window` only lead in."""
        coefficient = self.fitted[0, :, None].astype(np.float32)
        deviation = (self.fitted[1] / unit).clip(max=_MAX_DEVIATION).astype(np.float32)[:, None]
        is_complete = is_present.all()
        series = points if is_complete else _hold_last_value(points, is_present)
        series = series - series[:, :1]
        newest, middle, oldest = series[:, 2:], series[:, 1:-1], series[:, :-2]
        median: Floats32 = np.maximum(middle, oldest)
        np.minimum(median, newest, out=median)
        np.maximum(median, np.minimum(middle, oldest), out=median)
        limit = _MAX_SPIKE_DEVIATIONS * deviation
        np.maximum(newest, median - limit, out=newest)
        np.minimum(newest, median + limit, out=newest)
        average = compute_moving_average(series, PARAMETERS.mean_window)[:, :-1]
        previous, current = np.zeros((2, *series.shape), np.float32)
        np.subtract(series[:, :-1], average, out=previous[:, 1:])
        np.subtract(series[:, 1:], average, out=current[:, 1:])
        magnitude = np.abs(current - coefficient * previous)
        magnitude /= deviation
        if not is_complete:
            magnitude *= is_present
        return Innovations(magnitude, previous, current, deviation, unit)

    def learn_innovations(self, innovations: Innovations, columns: slice, is_learned: Bools) -> None:
        """Add the `columns` of `innovations` where the (d, n) `is_learned` is true."""
        previous, current = innovations.previous[:, columns], innovations.current[:, columns]
        excess: Floats32 = np.maximum(innovations.magnitude[:, columns] / _HUBER_DEVIATIONS, 1)
        weight: Floats32 = is_learned / (excess * excess)
        weighted = weight * previous
        products = (
            np.vecdot(weighted, previous),
            np.vecdot(weighted, current),
            np.vecdot(weight * current, current),
        )
        self.moments[0] += weight.sum(axis=1)
        self.moments[1:] += np.square(innovations.unit) * products

    def learn_steps(self, values: Floats, is_learned: Bools) -> None:
        """Track the smallest change between consecutive (n, d) `values`, where (d,) `is_learned`."""
        changes: Floats = np.abs(values[1:] - values[:-1])
        smallest = np.where(changes > 1e-9 * np.abs(values[1:]), changes, np.inf).min(axis=0, initial=np.inf)
        np.minimum(self.steps[1], smallest, out=self.steps[1], where=is_learned)

    def discard_steps(self, indexes: list[int]) -> None:
        """Forget these channels' changes since the last refit: a fault's jump is no quantization step."""
        self.steps[1, indexes] = np.inf

    def reset_channels(self, indexes: list[int]) -> None:
        """Learn these channels' innovations anew."""
        self.moments[:, indexes], self.fitted[1, indexes] = 0, np.inf

    def add_channels(self, count: int) -> None:
        added = self.create_empty(count)
        for name in self.__slots__:
            setattr(self, name, np.hstack([getattr(self, name), getattr(added, name)]))

    def refit_coefficients(self, decay: float, min_deviation: Floats) -> None:
        self.moments *= decay
        weight, previous_squares, products, current_squares = self.moments
        weight = np.maximum(weight, 1e-9)
        coefficient = products / (previous_squares + weight * np.square(min_deviation))
        squares = current_squares - coefficient * (2 * products - coefficient * previous_squares)
        deviation = np.sqrt(squares.clip(0) / weight + np.square(min_deviation))
        self.fitted = np.array([coefficient, np.where(weight >= _MIN_WEIGHT, deviation, np.inf)])

    def commit_steps(self) -> None:
        self.steps[0] = self.steps.min(axis=0)


def _hold_last_value(series: Floats32, is_present: Bools) -> Floats32:
    """Fill each missing entry of the (d, n) `series` with the value before it, or else the first value."""
    indexes = np.where(is_present, np.arange(series.shape[1]), is_present.argmax(axis=1)[:, None])
    return series[np.arange(len(series))[:, None], np.maximum.accumulate(indexes, axis=1)]
