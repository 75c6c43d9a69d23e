"""Reads a group's rows for a time range, and assigns them to time buckets common to all its streams."""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from sqlalchemy import Connection

from collector.analysis.row_reduction import RowReducer
from collector.parameters import ANALYSIS
from collector.store.queries import RangeTotals
from collector.store.rollup import LEVELS, select_level
from collector.store.stream_tables import read_stream_tables
from collector.time_range import TimeRange
from summaries.core.microclusters import Floats, Ints, MicroClusters, factorize_labels
from summaries.core.totals import ChannelTotals
from summaries.oddness.quantiles import compute_quantile


@dataclass(frozen=True, slots=True)
class TimeBuckets:
    """Buckets aligned with those of roll-up `level`, each identified by its start time."""

    level: int
    width_s: float
    end_s: float

    @classmethod
    def from_totals(cls, totals: Collection[RangeTotals]) -> Self:
        # Use medians, so that one long replayed log does not coarsen the buckets of a live group.
        duration_s = statistics.median(stream.end_s - stream.start_s for stream in totals)
        interval_s = statistics.median(
            (stream.end_s - stream.start_s) / max(stream.report_count, 1) for stream in totals
        )
        level = select_level(duration_s, ANALYSIS.min_bucket_count)
        short_width_s = math.ceil(max(duration_s / ANALYSIS.short_range_bucket_count, interval_s, 1))
        return cls(level, LEVELS[level].width_s or short_width_s, max(stream.end_s for stream in totals))

    def compute_starts(self, times_s: Floats) -> Ints:
        """Return the bucket start for each of `times_s`. The last bucket is subdivided recursively."""
        starts_s, width_s = times_s // self.width_s * self.width_s, self.width_s
        for finer_s, _ in reversed(LEVELS[1 : self.level]):
            if finer_s * ANALYSIS.max_last_bucket_splits >= self.width_s:
                is_last = starts_s == self.end_s // width_s * width_s
                starts_s, width_s = np.where(is_last, times_s // finer_s * finer_s, starts_s), finer_s
        return starts_s.astype(np.int64)


@dataclass(frozen=True, slots=True, eq=False)
class BucketMeans:
    stream_ids: Ints
    starts_s: Ints
    channels: tuple[str, ...]
    means: Floats
    """Shape (streams, buckets, channels), with NaN where a stream has no values."""


class ModeTimes(NamedTuple):
    """The usage that the gateways measured. Each field has an entry for each interval."""

    stream_ids: Ints
    bucket_starts_s: Ints
    readings: list[dict[int, int]]
    """By the gateway's mode id."""
    durations_s: list[dict[int, float]]


@dataclass(frozen=True, slots=True, eq=False)
class BucketedRows:
    """A group's rows, with the stream id and bucket start of each."""

    rows: MicroClusters
    stream_ids: Ints
    bucket_starts_s: Ints
    period_starts_s: Ints
    """A period is one or more buckets that cover nearly the same time in most streams."""
    totals: dict[int, ChannelTotals]
    """Exact totals by stream id."""
    mode_times: ModeTimes

    def compute_means(self) -> BucketMeans:
        stream_ids, stream_indices = np.unique(self.stream_ids, return_inverse=True)
        starts_s, bucket_indices = np.unique(self.bucket_starts_s, return_inverse=True)
        keys, channels = stream_indices * len(starts_s) + bucket_indices, self.rows.channels
        means = np.full((len(stream_ids) * len(starts_s), len(channels)), np.nan)
        means[np.unique(keys)] = self.rows.sum_by(keys).centres
        return BucketMeans(
            stream_ids, starts_s, channels, means.reshape(len(stream_ids), len(starts_s), len(channels))
        )


def read_bucketed_rows(
    connection: Connection, range_totals: Mapping[int, RangeTotals], time_range: TimeRange
) -> BucketedRows:
    """Read the rows of the streams in `range_totals`, each of which must have readings in `time_range`."""
    buckets = TimeBuckets.from_totals(range_totals.values())
    reducer = RowReducer(len(range_totals))
    tables, interval_starts_s, row_streams, row_starts_s = [], [], [], []
    for table in read_stream_tables(connection, range_totals, time_range, buckets.level):
        starts_s = buckets.compute_starts(table.times_s[:, 0])
        rows, intervals = reducer.reduce_rows(table.rows, table.stream_ids, starts_s, table.row_counts)
        tables.append(table._replace(rows=rows))
        interval_starts_s.append(starts_s)
        row_streams.append(table.stream_ids[intervals])
        row_starts_s.append(starts_s[intervals])
    mode_times = ModeTimes(
        np.concatenate([table.stream_ids for table in tables]),
        np.concatenate(interval_starts_s),
        [*table.mode_readings for table in tables],
        [*table.mode_durations_s for table in tables],
    )
    rows, totals = (
        MicroClusters.from_tables([table.rows for table in tables]),
        {**each.totals for each in tables},
    )
    merged_starts_s = _merge_sparse_buckets(np.concatenate(row_starts_s), rows.weight / len(totals))
    bounds_s = np.concatenate([table.times_s[:, 1:] for table in tables])
    period_starts_s = _assign_periods(merged_starts_s, mode_times, bounds_s)
    return BucketedRows(
        rows, np.concatenate(row_streams), merged_starts_s, period_starts_s, totals, mode_times
    )


def _assign_periods(row_starts_s: Ints, intervals: ModeTimes, bounds_s: Floats) -> Ints:
    """Return the start of each row's period. `bounds_s` has the start and end of each of `intervals`.

    An interval belongs whole to one bucket. If streams close long intervals at different times, a short
    bucket can therefore hold one stream's day and another's night.
    """
    starts_s, row_buckets = np.unique(row_starts_s, return_inverse=True)
    bucket_indices = (starts_s.searchsorted(intervals.bucket_starts_s, "right") - 1).clip(0)
    cells = factorize_labels(intervals.stream_ids)[0], bucket_indices
    first_s, last_s = np.full((2, cells[0].max() + 1, len(starts_s)), np.nan)
    np.fmin.at(first_s, cells, bounds_s[:, 0])
    np.fmax.at(last_s, cells, bounds_s[:, 1])
    first_buckets, first = [], 0
    for stop in range(1, len(starts_s) + 1):
        period_s = np.c_[np.fmin.reduce(first_s[:, first:stop], 1), np.fmax.reduce(last_s[:, first:stop], 1)]
        median_s = compute_quantile(period_s)
        misalignment_s = compute_quantile(np.abs(period_s - median_s).sum(axis=1), 0.75)
        if misalignment_s <= ANALYSIS.max_period_misalignment * (median_s[1] - median_s[0]):
            first_buckets.append(first)
            first = stop
    # Any remaining buckets join the last period.
    period_buckets = np.array(first_buckets or [0])
    return starts_s[period_buckets[period_buckets.searchsorted(row_buckets, "right") - 1]]


def _merge_sparse_buckets(starts_s: Ints, weights_per_stream: Floats) -> Ints:
    """Merge each sparse bucket into its predecessor, because its sampling noise would resemble a change."""
    unique_starts_s, bucket_indices = np.unique(starts_s, return_inverse=True)
    reading_counts = np.bincount(bucket_indices, weights_per_stream)
    is_dense = reading_counts >= min(ANALYSIS.min_bucket_readings, reading_counts.max() / 2)
    merged: Ints = unique_starts_s[np.maximum.accumulate(np.arange(len(is_dense)) * is_dense)][bucket_indices]
    return merged
