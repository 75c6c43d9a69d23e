"""Summarizes the readings of a report interval, either incrementally or many intervals at once."""

import math
from collections import Counter

import msgspec
import numpy as np

from agent.packed import PackedValue
from agent.streams.monitor import ScoredBatch
from summaries.core.intervals import IntervalAccumulator, summarize_intervals
from summaries.core.microclusters import Ints, MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.usage.statistics import Usage

# Above this reading count, a batch is a small fraction of its interval, and is compressed first for speed.
_PRECOMPRESS_AFTER_READINGS = 10_000
_PRECOMPRESSED_ROWS = 32


class IntervalSummary(msgspec.Struct, frozen=True, eq=False):
    reading_count: int = 0
    time_range_s: tuple[float, float] | None = None
    totals: ChannelTotals = msgspec.field(default_factory=ChannelTotals.create_empty)
    """Over all channels."""
    rows: MicroClusters = msgspec.field(default_factory=lambda: MicroClusters.create_empty(()))
    """Over the feature channels."""
    mode_counts: dict[int, int] = msgspec.field(default_factory=dict)
    usage: Usage | None = None


def summarize_batch(
    batch: ScoredBatch, feature_channels: tuple[str, ...], lengths: list[int], max_rows: int
) -> list[IntervalSummary]:
    """Split `batch` into consecutive intervals of `lengths` readings, and summarize each in `max_rows`."""
    counts = np.array([length for length in lengths if length], np.int64)
    if not len(counts):
        return [IntervalSummary() for _ in lengths]
    readings, ends = batch.readings, counts.cumsum()
    table = MicroClusters.from_readings(readings.channels, readings.values, readings.times_s)
    times_s, modes = readings.times_s, batch.modes
    non_empty = (
        IntervalSummary(
            end - start,
            (times_s.item(start), times_s.item(end - 1)),
            *totals_and_rows,
            _count_modes(modes[start:end]),
        )
        for start, end, totals_and_rows in zip(
            (ends - counts).tolist(),
            ends.tolist(),
            summarize_intervals(table, counts, feature_channels, max_rows),
            strict=True,
        )
    )
    return [next(non_empty) if length else IntervalSummary() for length in lengths]


class OpenInterval:
    """Accumulates batches in at most `max_rows` micro-clusters, with exact totals."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._rows: IntervalAccumulator | None = None
        self._feature_channels: tuple[str, ...] = ()
        self._totals: ChannelTotals | None = None
        self._mode_counts: Counter[int] = Counter()
        self._usage = PackedValue(Usage())
        self.reading_count = 0
        self.time_range_s: tuple[float, float] | None = None

    def add_batch(self, batch: ScoredBatch, feature_channels: tuple[str, ...], usage: Usage) -> None:
        readings = batch.readings
        if self._rows is None:
            self._rows = IntervalAccumulator(feature_channels, self._max_rows)
        elif feature_channels != self._feature_channels:
            self._rows.add_channels(feature_channels[len(self._feature_channels) :])
        self._feature_channels = feature_channels
        if self.reading_count < _PRECOMPRESS_AFTER_READINGS:
            totals = ChannelTotals.from_readings(readings.channels, readings.values)
            self._rows.add_readings(readings.align_channels(feature_channels).values, readings.times_s)
        else:
            [summary] = summarize_batch(batch, feature_channels, [len(batch)], _PRECOMPRESSED_ROWS)
            totals = summary.totals
            self._rows.add_rows(summary.rows)
        self._totals = ChannelTotals.from_parts([self._totals, totals]) if self._totals else totals
        self._mode_counts.update(_count_modes(batch.modes))
        self._usage = PackedValue(Usage.from_parts([self._usage.load_value(), usage]))
        self.reading_count += len(readings)
        start_s, end_s = self.time_range_s or (math.inf, -math.inf)
        self.time_range_s = min(start_s, readings.times_s.item(0)), max(end_s, readings.times_s.item(-1))

    def limit_rows(self, max_rows: int) -> None:
        self._max_rows = max_rows
        if self._rows is not None:
            previous, self._rows = (
                self._rows.get_rows(),
                IntervalAccumulator(self._feature_channels, max_rows),
            )
            self._rows.add_rows(previous)

    def to_summary(self, max_rows: int) -> IntervalSummary:
        if self._rows is None or self._totals is None:
            return IntervalSummary()
        rows, mode_counts = self._rows.get_rows(max_rows), dict(self._mode_counts)
        return IntervalSummary(
            self.reading_count, self.time_range_s, self._totals, rows, mode_counts, self._usage.load_value()
        )


def _count_modes(modes: Ints) -> dict[int, int]:
    return {index - 1: count for index, count in enumerate(np.bincount(modes + 1).tolist()) if count}
