"""Decides in which readings a limit's `while` condition holds.

A violation moves a reading out of its mode: a running pump with no pressure is in no known mode, and later
forms its own. So the limited channel is left out, and the other channels select the likeliest mode.
"""

from collections.abc import Sequence

import numpy as np

from agent.events.batch import TimedBatch
from agent.events.parameters import LIMIT
from summaries.core.microclusters import Bools, Floats, Ints
from summaries.modes.mode import Mode


def match_modes(modes: Sequence[Mode], name_or_id: str | int) -> list[bool]:
    """Return whether each of `modes` has `name_or_id`. Names are compared without case."""
    key = str(name_or_id).casefold()
    return [key in (str(mode.id), (mode.name or "").casefold()) for mode in modes]


class ModeCondition:
    """The condition `name_or_id` of a limit on `channel`. It never holds while no mode matches it."""

    def __init__(self, name_or_id: str | int, channel: str) -> None:
        self._name_or_id = name_or_id
        self._channel = channel
        self._was_met = False

    def evaluate_batch(self, batch: TimedBatch, labels: Ints, modes: Sequence[Mode]) -> Bools:
        """Return whether the condition holds in each reading of `batch`, whose mode ids are `labels`."""
        is_target = np.array(match_modes(modes, self._name_or_id), bool)
        if not is_target.any():
            return np.zeros(len(batch), bool)
        ids = np.array([mode.id for mode in modes])
        channels = tuple(
            name
            for name in batch.channels
            if name != self._channel and all(name in mode.centre and name in mode.spread for mode in modes)
        )
        centres = np.array([[mode.centre[name] for name in channels] for mode in modes])
        spreads = np.array([[mode.spread[name] for name in channels] for mode in modes])
        spreads = np.maximum(spreads, LIMIT.min_spread_fraction * np.ptp(centres, axis=0) + 1e-100)
        gaps = np.abs(centres[:, None] - centres[is_target]) / np.hypot(spreads[:, None], spreads[is_target])
        is_equivalent = (gaps < LIMIT.distinct_mode_deviations).all(axis=2).any(axis=1)
        if is_equivalent.all():  # Only the limited channel, or the time order, separates the modes.
            is_met, is_known = np.isin(labels, ids[is_target]), labels >= 0
        else:
            values = batch.align_channels(channels).values
            is_other = is_equivalent & ~is_target & [mode.name is not None for mode in modes]
            is_met = is_equivalent[_find_likeliest(values, centres, spreads)] & ~np.isin(
                labels, ids[is_other]
            )
            is_known = ~np.isnan(values).all(axis=1)
        # A reading of unknown mode continues the last known one.
        last_known = np.maximum.accumulate(np.where(is_known, np.arange(len(batch)), -1))
        result: Bools = np.where(last_known < 0, self._was_met, is_met[last_known])
        self._was_met = bool(result[-1])
        return result


def _find_likeliest(values: Floats, centres: Floats, spreads: Floats) -> Ints:
    """Return each reading's mode index under Student's t, which bounds the weight of one channel."""
    degrees = LIMIT.mode_degrees_of_freedom
    costs = [
        np.nansum(
            (degrees + 1) * np.log(np.hypot(degrees**0.5, (values - centre) / spread)) + np.log(spread),
            axis=1,
        )
        for centre, spread in zip(centres, spreads, strict=True)
    ]
    indexes: Ints = np.argmin(costs, axis=0)
    return indexes
