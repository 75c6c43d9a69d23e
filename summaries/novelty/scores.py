"""The three statistics that the detector tests, as moving averages over consecutive readings.

- A channel's level: its residual given the other channels. It shows a shift or a broken relation.
- A channel's innovation: the error of its own autoregression. It shows a jump or a change in noise.
- The overall level: the mean residual of all channels. It shows many small shifts together.
"""

import math
from dataclasses import dataclass

import numpy as np

from summaries.core.microclusters import Bools, Ints
from summaries.novelty.innovations import Innovations
from summaries.novelty.model import Floats32, Residuals, compute_moving_average
from summaries.novelty.parameters import PARAMETERS

# The level of a sparse channel is averaged over its values, but over at least this many.
_MIN_VALUE_COUNT = 5
# A reading is compared with the one this far back, so that a ramp between two states is a change too.
_SWITCH_LAG = 8


@dataclass(frozen=True, slots=True, eq=False)
class Scores:
    """Of n readings over d channels, of which the first `lead_in_count` belong to earlier steps."""

    lead_in_count: int
    is_present: Bools
    """(d, n)"""
    residuals: Residuals
    innovations: Innovations
    statistics: Floats32
    """(2d + 1, n) The levels, the innovations, and the overall level."""
    rare_run: Ints
    """(n,) How many readings in a row, up to each, have been in rare components."""
    has_switched: Bools
    """(n,) Whether a change of state is recent enough to disturb the innovations."""

    @property
    def level(self) -> Floats32:
        """(d, n) A geometric mean: a few outliers move it little, and a large fault does not saturate it."""
        return self.statistics[: len(self.is_present)]

    @property
    def innovation(self) -> Floats32:
        return self.statistics[len(self.is_present) : -1]


def compute_statistics(
    residual: Floats32, innovation: Floats32, is_present: Bools, is_masked: Bools
) -> Floats32:
    """Return `Scores.statistics` from the (d, n) absolute `residual` and `innovation`."""
    count, window = len(residual), PARAMETERS.window
    terms = np.empty((2 * count, residual.shape[1]), np.float32)
    # `log1p` and `expm1` are not vectorized on most processors, and their precision is not needed.
    np.log(residual + 1, out=terms[:count])
    np.minimum(innovation, PARAMETERS.max_innovation, out=terms[count:])
    # One jump of this size is enough, since an isolated outlier has been clipped before.
    np.copyto(terms[count:], PARAMETERS.jump_innovation, where=innovation > PARAMETERS.jump_innovation)
    weights = (~is_masked / max(1, count - int(is_masked.sum()))).astype(np.float32)
    overall = weights[None] @ np.minimum(residual, PARAMETERS.max_overall_residual)
    statistics = np.concatenate(
        [compute_moving_average(terms, window), compute_moving_average(overall, PARAMETERS.overall_window)]
    )
    if not is_present.all():
        missing_fraction = compute_moving_average((~is_present).astype(np.float32), window)
        statistics[:count] /= np.maximum(1 - missing_fraction, _MIN_VALUE_COUNT / window)
    level: Floats32 = np.exp(statistics[:count], out=statistics[:count])
    level -= 1
    return statistics


def reconcile_innovations(
    innovation: Floats32, residual: Floats32, deviation_ratio: Floats32, has_switched: Bools, is_warm: Bools
) -> None:
    """Correct the (d, n) absolute `innovation`, in place, with what the mixture knows of the same values.

    `residual` is standardized, and `deviation_ratio` is its deviation over the innovation's. Until a
    channel `is_warm`, a jump of its residual is only a state that the mixture has not met yet.
    """
    magnitude = np.abs(residual)
    # A value that is where the mixture expects it is no innovation, whatever came before it.
    ceiling = magnitude * deviation_ratio + 1
    if has_switched.any():
        ceiling[has_switched & (magnitude < PARAMETERS.outlier_deviations)] = 1
    np.minimum(innovation, ceiling, out=innovation)
    # Where the mixture predicts far better than a channel's past, its residual shows a change in noise.
    if (is_predicted := deviation_ratio[:, 1:] < PARAMETERS.predicted_deviation_ratio).any():
        change = np.minimum(
            np.abs(residual[:, 1:] - residual[:, :-1]) / math.sqrt(2), PARAMETERS.max_innovation
        )
        if magnitude.max() > PARAMETERS.jump_innovation and (count := residual.shape[1] - 5) > 0:
            # The smallest of three differences across a step, so that a brief excursion is no jump.
            pairs = (
                (residual[:, 3 + lag :][:, :count], residual[:, 2 - lag :][:, :count]) for lag in range(3)
            )
            jump = np.min([np.abs(after - before) for after, before in pairs], axis=0)
            is_jump = (np.minimum(jump, magnitude[:, 5:]) > PARAMETERS.jump_innovation) & is_warm[:, None]
            np.copyto(change[:, 4:], jump, where=is_jump)
        np.copyto(innovation[:, 1:], change, where=is_predicted)


def find_explaining_components(costs: Floats32) -> Bools:
    """Return which components explain each reading about as well as its best, given their (k, n) `costs`."""
    is_explaining: Bools = costs <= costs.min(axis=0) + PARAMETERS.context_cost
    return is_explaining


def find_switches(residuals: Residuals) -> Bools:
    """Return `Scores.has_switched`. A change between components that overlap is no change of state."""
    labels, columns = residuals.labels, np.arange(len(residuals.labels))
    if (labels == labels[0]).all():
        return np.zeros(len(labels), bool)
    is_continued = find_explaining_components(residuals.context_costs)[
        labels[np.maximum(columns - _SWITCH_LAG, 0)], columns
    ]
    return count_runs(is_continued, PARAMETERS.mean_window) < PARAMETERS.mean_window - _SWITCH_LAG


def count_runs(is_true: Bools, initial_count: int) -> Ints:
    """Return the length of the run of true values that ends at each index, after `initial_count` of them."""
    indexes = np.arange(len(is_true))
    return indexes - np.maximum.accumulate(np.where(is_true, -1 - initial_count, indexes))
