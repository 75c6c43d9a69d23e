"""Summarizes the readings of report intervals, without decay, in a bounded number of rows.

`IntervalAccumulator` takes one interval in batches:

>>> accumulator = IntervalAccumulator(["a"], max_rows=8)
>>> accumulator.add_readings(np.arange(100.0)[:, None], np.arange(100.0))
>>> len(accumulator.get_rows()) <= 8, accumulator.get_rows().weight.sum().item()
(True, 100.0)

`summarize_intervals` takes many complete intervals in one vectorized call, which is much faster for a file:

>>> readings = MicroClusters.from_readings(["a"], np.arange(300.0)[:, None])
>>> intervals = summarize_intervals(readings, np.array([290, 10]), ("a",), max_rows=16)
>>> [(totals.maximum.item(), len(rows), rows.weight.sum().item()) for totals, rows in intervals]
[(289.0, 16, 290.0), (299.0, 10, 10.0)]
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
lazy from numpy.typing import NDArray

from summaries.core.compression import compress_rows, partition_rows
from summaries.core.microclusters import MAX_ABS_VALUE, Floats, Ints, MicroClusters, compute_batch_rows
from summaries.core.neighbors import find_nearest_seed_keys
from summaries.core.statistics import compute_multimodality_weight
from summaries.core.totals import ChannelTotals
from summaries.parameters import COMPRESSION_PARAMETERS

# A full accumulator compresses to this many rows, so that the next few batches need no compression.
_MAX_COMPRESSED_ROWS = 512
# A longer interval gains nothing from batching, and goes through `partition_rows`.
_MAX_BATCHED_LENGTH = 8192
# This many distances fit in a core's cache.
_BLOCK_DISTANCES = 2**18


class IntervalAccumulator:
    """Holds the readings of one interval over `channels` in at most `max_rows` rows."""

    def __init__(self, channels: Sequence[str], max_rows: int) -> None:
        self._rows = MicroClusters.create_empty(channels)
        self._max_rows = max_rows

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes

    def add_readings(self, values: Floats, times: Floats) -> None:
        channels = self._rows.channels
        batch_size = compute_batch_rows(len(channels))
        for start in range(0, len(values), batch_size):
            batch = np.s_[start : start + batch_size]
            self.add_rows(MicroClusters.from_readings(channels, values[batch], times[batch]))

    def add_rows(self, rows: MicroClusters) -> None:
        self._rows = MicroClusters.from_tables([self._rows, rows])
        if len(self._rows) > self._max_rows:
            self._rows = compress_rows(self._rows, min(self._max_rows, _MAX_COMPRESSED_ROWS))

    def add_channels(self, names: Sequence[str]) -> None:
        self._rows = self._rows.align_channels([*self._rows.channels, *names])

    def get_rows(self, max_rows: int | None = None) -> MicroClusters:
        """Return at most `max_rows` rows. Their weights are integers that sum to the reading count."""
        return compress_rows(self._rows, max_rows or self._max_rows)


def summarize_intervals(
    readings: MicroClusters, lengths: Ints, feature_channels: tuple[str, ...], max_rows: int
) -> list[tuple[ChannelTotals, MicroClusters]]:
    """Summarize consecutive intervals of `readings`.

    Args:
        readings: One row for each reading, in time order.
        lengths: The number of readings in each interval, all positive.
        feature_channels: The channels that the returned rows cover.
        max_rows: The maximum number of rows for one interval.

    Returns:
        For each interval, its totals over all channels and its compressed rows.
    """
    starts = lengths.cumsum() - lengths
    rows, first_rows = readings, starts
    if lengths.max() > max_rows:
        labels = _partition_intervals(readings.align_channels(feature_channels), lengths, max_rows)
        # Each label is below len(labels), so a lookup table factorizes them without a sort.
        representatives = np.full(len(labels), -1)
        representatives[labels] = np.arange(len(labels))
        used_labels = np.flatnonzero(representatives >= 0)
        group_by_label = np.empty(len(labels), np.int64)
        group_by_label[used_labels] = np.arange(len(used_labels))
        rows = readings.sum_groups(group_by_label.take(labels), representatives[used_labels])
        first_rows = used_labels.searchsorted(starts)
    sums = rows.sum_runs(first_rows)
    columns = np.ascontiguousarray((readings.mean if readings.is_complete else readings.centres).T)
    minimum, maximum = (
        ufunc(ufunc.reduceat(columns, starts, axis=1).T, fill_value)
        for ufunc, fill_value in [(np.fmin, np.inf), (np.fmax, -np.inf)]
    )
    statistics = zip(sums.count, sums.mean, sums.scatter, minimum, maximum, strict=True)
    feature_rows = rows.align_channels(feature_channels)
    return [
        (ChannelTotals(readings.channels, *arrays), feature_rows.take(slice(*bounds)))
        for arrays, bounds in zip(statistics, pairwise([*first_rows.tolist(), len(rows)]), strict=True)
    ]


def _partition_intervals(readings: MicroClusters, lengths: Ints, max_rows: int) -> Ints:
    """Label each of `readings` with its part. A label lies in the index range of the reading's interval."""
    ends = lengths.cumsum()
    starts = ends - lengths
    labels = np.arange(len(readings))
    for interval in np.flatnonzero(lengths > max(max_rows, _MAX_BATCHED_LENGTH)):
        rows = np.s_[starts[interval] : ends[interval]]
        labels[rows] = starts[interval] + partition_rows(readings.take(rows), max_rows)
    values, length_exponents = _fill_missing(readings, lengths), np.frexp(lengths)[1]
    is_batched = (lengths > max_rows) & (lengths <= _MAX_BATCHED_LENGTH)
    for exponent in set(length_exponents[is_batched].tolist()):
        bucket = np.flatnonzero(is_batched & (length_exponents == exponent))
        max_length = int(lengths[bucket].max())
        block_size = max(1, _BLOCK_DISTANCES // (max_length * max(max_rows, 4 * values.shape[1])))
        for start in range(0, len(bucket), block_size):
            intervals = bucket[start : start + block_size, None]
            # Shorter intervals are resampled to `max_length` by repeating some readings.
            offsets = (np.arange(0.5, max_length) * (lengths[intervals] / max_length)).astype(np.int64)
            indexes = starts[intervals] + offsets
            labels[indexes] = starts[intervals] + _assign_to_seeds(
                _compute_features(values.take(indexes, axis=0)), max_rows
            )
    return labels


def _fill_missing(readings: MicroClusters, lengths: Ints) -> Floats:
    """Return the values of `readings`, with each missing value replaced by its interval's mean."""
    if readings.is_complete:
        return readings.mean
    means = readings.sum_runs(lengths.cumsum() - lengths).mean
    return np.where(readings.count > 0, readings.mean, means.repeat(lengths, axis=0))


def _compute_features(values: Floats) -> NDArray[np.float32]:
    """Convert (intervals, readings, channels) `values` to the features of `find_nearest_seed_keys`.

    Each interval is scaled by its own mean absolute deviation.
    """
    columns = np.ascontiguousarray(values.swapaxes(1, 2))
    interval_count, channel_count, reading_count = columns.shape
    mean_weights = np.full((reading_count, 1), 1 / reading_count)
    # Subtracting the first reading makes a constant channel exactly 0.
    columns -= values[:, 0, :, None].copy()
    columns -= columns @ mean_weights
    features = np.ones((interval_count, channel_count + 2, reading_count), np.float32)
    points = features[:, :channel_count]
    np.multiply(columns, 1 / np.maximum(np.abs(columns) @ mean_weights, 1 / MAX_ABS_VALUE), out=columns)
    # The mean absolute deviation of a normal variable is 0.8 standard deviations.
    channel_weights = compute_multimodality_weight(0.8 * columns[..., :: max(1, reading_count // 130)])
    np.multiply(columns, channel_weights[..., None], out=points)
    np.einsum("sdn,sdn->sn", points, points, out=features[:, channel_count])
    return features


def _assign_to_seeds(features: NDArray[np.float32], seed_count: int) -> NDArray[np.int32]:
    """Choose `seed_count` seeds in each interval of `features`, and return each reading's nearest."""
    interval_count, _, reading_count = features.shape
    # With few readings for each seed, a reading that is far from the uniform seeds can have a row of its own.
    farthest_fraction = np.clip(seed_count / reading_count, *COMPRESSION_PARAMETERS.farthest_seed_fractions)
    farthest_count = min(math.ceil(farthest_fraction * seed_count / 2), (seed_count - 1) // 2)
    uniform_count = seed_count - 2 * farthest_count
    index_bits = seed_count.bit_length()
    seeds = features.take(np.arange(uniform_count) * reading_count // uniform_count, axis=2).swapaxes(1, 2)
    keys = find_nearest_seed_keys(features, seeds, index_bits, 0)
    # The farthest readings are often near each other, so they are chosen in two iterations.
    for first_index in range(uniform_count, seed_count, max(1, farthest_count)):
        farthest = keys.argpartition(-farthest_count, axis=1)[:, -farthest_count:]
        seeds = features[np.arange(interval_count)[:, None], :, farthest]
        keys = np.minimum(keys, find_nearest_seed_keys(features, seeds, index_bits, first_index))
    return keys & (1 << index_bits) - 1
