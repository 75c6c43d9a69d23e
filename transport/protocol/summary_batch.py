"""Decodes many stored summaries in one vectorized call. They were validated before they were stored."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import msgspec
import numpy as np

from summaries.core.microclusters import Floats, Ints, MicroClusters, align_columns
from summaries.core.totals import ChannelTotals
from transport.protocol.report_codec import PackedStreamReport
from transport.protocol.row_codec import unpack_array, unpack_row_batch
from transport.protocol.usage_codec import PackedUsage

_DECODER = msgspec.msgpack.Decoder(PackedStreamReport)


class SummaryBatch(NamedTuple):
    """Consecutive summaries, over the union of their channels."""

    moments: MicroClusters
    """The count, mean and scatter of each summary's totals, as one row."""
    extremes: Floats
    """(summaries, 2, channels) The minimum and the maximum; NaN for a channel that a summary lacks."""
    rows: MicroClusters
    """The rows of all summaries, at time 0."""
    row_counts: Ints
    usages: list[PackedUsage | None]

    def sum_totals(self, lengths: Sequence[int]) -> list[ChannelTotals]:
        """Return the totals of each run of summaries, given the positive `lengths` of the runs."""
        starts: Ints = np.cumsum(lengths) - lengths
        sums = self.moments.sum_runs(starts)
        minimum: Floats = np.fmin.reduceat(self.extremes[:, 0], starts)
        maximum: Floats = np.fmax.reduceat(self.extremes[:, 1], starts)
        minimum[np.isnan(minimum)], maximum[np.isnan(maximum)] = np.inf, -np.inf
        statistics = zip(sums.count, sums.mean, sums.scatter, minimum, maximum, strict=True)
        return [ChannelTotals(sums.channels, *arrays) for arrays in statistics]


def decode_summaries(encoded: Iterable[bytes]) -> SummaryBatch:
    """Decode one or more inputs of `decode_summary`, without its validation."""
    summaries = list(map(_DECODER.decode, encoded))
    moments, extremes, tables = [], [], []
    for (channels, feature_count), run in groupby(summaries, _get_layout):
        parts = list(run)
        shape = len(parts), 4, len(channels)
        statistics: Floats = unpack_array(b"".join([part.totals for part in parts]), "<f8", shape)
        counts, zeros = np.array([part.counts for part in parts], np.float64), np.zeros(len(parts))
        moments.append(
            MicroClusters(channels, zeros, zeros, zeros, counts, statistics[:, 0], statistics[:, 1])
        )
        extremes.append((statistics[:, 2:], channels))
        if packed_rows := [part.rows for part in parts if part.rows]:
            tables.append(unpack_row_batch(packed_rows, channels[:feature_count]))
    all_moments = MicroClusters.from_tables(moments)
    tables = tables or [MicroClusters.create_empty(all_moments.channels)]
    return SummaryBatch(
        all_moments,
        np.concatenate([align_columns(*each, all_moments.channels, np.nan) for each in extremes]),
        tables[0] if len(tables) == 1 else MicroClusters.from_tables(tables),
        np.array([len(summary.rows.weights) if summary.rows else 0 for summary in summaries]),
        [summary.usage for summary in summaries],
    )


def _get_layout(summary: PackedStreamReport) -> tuple[tuple[str, ...], int]:
    return summary.channels, len(summary.rows.exponents) if summary.rows else 0
