"""Thresholds from a stream's own past statistics: block maxima in a decayed histogram, and daily maxima.

The block quantiles follow a statistic's tail. The daily maximum covers what is rare but happens on most
days, such as a start.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints
from summaries.novelty.model import Floats32
from summaries.novelty.parameters import PARAMETERS

_BLOCK_READING_COUNT = 32
_DAY_COUNT = 7
_MIN_BLOCK_WEIGHT = 8.0
# Logarithmic bins, five to an octave, from 0.7 to 19.
_BIN_COUNT, _BINS_PER_OCTAVE, _LOWEST_EDGE = 24, 5, 0.7


@dataclass(slots=True, eq=False)
class Calibration:
    """For m statistics. NaN marks a value that is left out."""

    histogram: Floats32
    """(m, bins)"""
    maxima: Floats32
    """(m, 2 + days) The open block's maximum, today's, and those of past days, the newest first."""
    block_reading_count: int = 0

    @classmethod
    def create_empty(cls, statistic_count: int) -> Self:
        maxima = np.full((statistic_count, 2 + _DAY_COUNT), np.nan, np.float32)
        return cls(np.zeros((statistic_count, _BIN_COUNT), np.float32), maxima)

    @property
    def has_history(self) -> Bools:
        has_history: Bools = self.histogram.sum(axis=1) >= _MIN_BLOCK_WEIGHT / 2
        return has_history

    def insert_statistics(self, rows: list[int]) -> None:
        """Insert a statistic with no history before each of `rows`."""
        self.histogram, self.maxima = (
            np.insert(self.histogram, rows, 0, 0),
            np.insert(self.maxima, rows, np.nan, 0),
        )

    def reset_statistics(self, rows: list[int]) -> None:
        self.histogram[rows], self.maxima[rows] = 0, np.nan

    def add_statistics(self, statistics: Floats32, day_ends: list[int]) -> None:
        """Add the (m, n) `statistics` of consecutive readings, and close a day before each of `day_ends`."""
        open_count = self.block_reading_count
        starts = np.arange(-open_count, statistics.shape[1], _BLOCK_READING_COUNT)
        starts[0] = 0
        maxima: Floats32 = np.fmax.reduceat(statistics, starts, axis=1)
        np.fmax(maxima[:, 0], self.maxima[:, 0], out=maxima[:, 0])
        block_count, self.block_reading_count = divmod(open_count + statistics.shape[1], _BLOCK_READING_COUNT)
        self.maxima[:, 0] = maxima[:, -1] if self.block_reading_count else np.nan
        ends = [(open_count + end) // _BLOCK_READING_COUNT for end in day_ends]
        for day_index, (start, end) in enumerate(pairwise([0, *ends, block_count])):
            if day_index:
                self.close_day()
            if end > start:
                day_maxima: Floats32 = np.fmax.reduce(maxima[:, start:end], axis=1)
                np.fmax(self.maxima[:, 1], day_maxima, out=self.maxima[:, 1])
        if block_count:
            closed = maxima[:, :block_count]
            bins = _BINS_PER_OCTAVE * np.log2(np.fmax(closed / _LOWEST_EDGE, 1))
            indexes = (
                np.minimum(bins, _BIN_COUNT - 1).astype(int) + _BIN_COUNT * np.arange(len(bins))[:, None]
            )
            counts = np.bincount(indexes[~np.isnan(closed)], minlength=self.histogram.size)
            self.histogram += counts.reshape(self.histogram.shape)

    def discard_today(self, rows: list[int]) -> None:
        """Replace today's maxima of `rows` with earlier days', so that a daily fault stays abnormal."""
        self.maxima[rows, 1] = np.inf

    def close_day(self) -> None:
        # To skip a discarded day would leave only the quiet ones, and lower the threshold at each event.
        today, past = self.maxima[:, 1], self.maxima[:, 2:]
        if (is_discarded := np.isinf(today)).any():
            today[is_discarded] = np.fmax.reduce(past[is_discarded], axis=1)
        np.copyto(past, self.maxima[:, 1:-1], where=~np.isnan(today)[:, None])
        today[:] = np.nan

    def compute_thresholds(self, kinds: Ints, decay: float) -> Floats:
        """Decay the histogram, and return each statistic's threshold. `kinds` has its row of `margins`."""
        # A statistic that is left out for long keeps its history.
        self.histogram[self.histogram.sum(axis=1) > _MIN_BLOCK_WEIGHT] *= decay
        days = np.sort(self.maxima[:, 2:], axis=1)
        ranks = (~np.isnan(days)).sum(axis=1) * np.take(PARAMETERS.daily_quantiles, kinds)
        daily_level = days[np.arange(len(days)), ranks.astype(int)]
        levels = [*self._compute_block_quantiles(), daily_level, np.ones(len(days))]
        thresholds: Floats = np.fmax.reduce(np.array(levels) * np.array(PARAMETERS.margins)[kinds].T, axis=0)
        return thresholds

    def _compute_block_quantiles(self) -> Floats:
        rows, cumulative = np.arange(len(self.histogram)), self.histogram.cumsum(axis=1)
        targets: Floats32 = np.array(PARAMETERS.block_quantiles, np.float32)[:, None] * cumulative[:, -1]
        bins: Ints = (cumulative >= targets[..., None]).argmax(axis=2)
        weights: Floats32 = np.maximum(self.histogram[rows, bins], 1e-30)
        excess: Floats32 = cumulative[rows, bins] - targets
        quantiles: Floats = _LOWEST_EDGE * np.exp2((bins + 1 - excess / weights) / _BINS_PER_OCTAVE)
        return quantiles
