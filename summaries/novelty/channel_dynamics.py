"""Estimates each channel's noise variance and drift variance from its latest readings.

Readings are grouped in blocks, and each estimate uses a median over blocks. A mode transition or an outlier
therefore affects only its own block.

>>> dynamics = ChannelDynamics(2)
>>> dynamics.add_readings(np.column_stack([[0.0, 2.0] * 100, np.arange(200) / 24]))
>>> dynamics.estimate_noise_variance().round(2).tolist(), (dynamics.estimate_drift_variance() > 0).tolist()
([2.0, 0.0], [False, True])
"""

import numpy as np

from summaries.core.microclusters import MAX_ABS_VALUE, Floats, compute_batch_rows
from summaries.core.statistics import compute_nan_median
from summaries.serialization import State

_BLOCK_COUNT = 16
_BLOCK_READINGS = 24
DYNAMICS_BYTES_PER_CHANNEL = 8 * (2 * _BLOCK_COUNT + _BLOCK_READINGS)
# The median of the chi-squared distribution with one degree of freedom.
_CHI_SQUARED_MEDIAN = 0.455
# The lag-1 autocorrelation of the block means: stationary up to the first value, drifting from the second.
_AUTOCORRELATION_RANGE = 0.3, 0.8
# Over n blocks, the sample autocorrelation is too low by about this constant divided by n.
_AUTOCORRELATION_BIAS = 3.0
# Caps the drift variance in units of the median step variance, so that one mode transition is not drift.
_MAX_DRIFT_STEPS = 10.0


class ChannelDynamics:
    """Block statistics over the latest 384 readings of `channel_count` channels."""

    def __init__(self, channel_count: int) -> None:
        self._partial_block = np.empty((0, channel_count))
        self._blocks = np.empty((0, 2, channel_count))
        """Each block's mean and noise variance; NaN where it has too few values."""

    @property
    def nbytes(self) -> int:
        return self._partial_block.nbytes + self._blocks.nbytes

    def add_readings(self, values: Floats) -> None:
        values = values[-(_BLOCK_COUNT + 1) * _BLOCK_READINGS :]
        batch_size = max(_BLOCK_READINGS, compute_batch_rows(values.shape[1]))
        for start in range(0, len(values), batch_size):
            self._append_blocks(np.concatenate([self._partial_block, values[start : start + batch_size]]))

    def estimate_noise_variance(self) -> Floats:
        """Return each channel's white-noise variance, from first differences; 0 where it is unknown."""
        return compute_nan_median(self._blocks[:, 1])

    def estimate_drift_variance(self) -> Floats:
        """Return the variance of each channel's level that is a random walk and not mean-reverting."""
        means = self._blocks[:, 0]
        variance = np.nan_to_num(
            _compute_nan_mean(np.square(means - _compute_nan_mean(means[None]))[None])[0]
        )
        squared_steps = np.square(np.diff(means, axis=0))
        mean_squared_step = np.nan_to_num(_compute_nan_mean(squared_steps[None])[0])
        autocorrelation = 1 - mean_squared_step / np.maximum(2 * variance, np.finfo(float).tiny)
        autocorrelation += _AUTOCORRELATION_BIAS / max(len(means), 1)
        block_mean_noise = self.estimate_noise_variance() / _BLOCK_READINGS
        step_variance = compute_nan_median(squared_steps) / _CHI_SQUARED_MEDIAN - 2 * block_mean_noise
        drift: Floats = np.minimum(variance - block_mean_noise, _MAX_DRIFT_STEPS * step_variance).clip(0)
        drift *= np.interp(autocorrelation, _AUTOCORRELATION_RANGE, [0, 1]) ** 2
        return drift

    def add_channels(self, count: int) -> None:
        self._partial_block = np.pad(self._partial_block, [(0, 0), (0, count)], constant_values=np.nan)
        self._blocks = np.pad(self._blocks, [(0, 0), (0, 0), (0, count)], constant_values=np.nan)

    def to_state(self) -> State:
        return {"unfinished": self._partial_block, "blocks": self._blocks}

    def load_state(self, state: State) -> None:
        channel_count = self._blocks.shape[-1]
        if {state[key].shape[-1] for key in ("unfinished", "blocks")} != {channel_count}:
            raise ValueError(f"its channel dynamics do not have {channel_count} channels")
        self._partial_block, self._blocks = state["unfinished"], state["blocks"]

    def _append_blocks(self, values: Floats) -> None:
        complete_count = len(values) // _BLOCK_READINGS * _BLOCK_READINGS
        self._partial_block = values[complete_count:].copy()
        if complete_count:
            blocks = values[:complete_count].reshape(-1, _BLOCK_READINGS, values.shape[1])
            blocks[np.abs(blocks) > MAX_ABS_VALUE] = np.nan
            noise_variance = _compute_nan_mean(np.square(blocks[:, 1:] - blocks[:, :-1])) / 2
            statistics = np.stack([_compute_nan_mean(blocks), noise_variance], axis=1)
            self._blocks = np.concatenate([self._blocks, statistics])[-_BLOCK_COUNT:].copy()


def _compute_nan_mean(blocks: Floats) -> Floats:
    """Return the mean along axis 1 of the (blocks, readings, channels) `blocks`, ignoring NaN."""
    is_missing = np.isnan(blocks)
    ones = np.ones(blocks.shape[1])
    if is_missing.any():
        blocks, count = np.where(is_missing, 0.0, blocks), ones @ ~is_missing
    else:
        count = np.array(len(ones))
    mean: Floats = ones @ blocks / np.where(count > 0, count, np.nan)
    return mean
