"""Reads the intervals of several streams as one table, many times as fast as decoding each on its own."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection

from collector.store.queries import EncodedInterval, read_encoded_intervals
from collector.store.rollup import decode_mode_readings
from collector.time_range import TimeRange
from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.units import KIB
from summaries.usage.statistics import Usage
from transport.protocol.summary_batch import decode_summaries
from transport.protocol.usage_codec import unpack_durations

# The encoded size of a table. Much larger ones would not fit in a core's cache.
_TABLE_BYTES = 192 * KIB


class StreamTable(NamedTuple):
    """The non-empty intervals of whole streams, by stream and then by time."""

    stream_ids: Ints
    """(intervals,)"""
    times_s: Floats
    """(intervals, 3) The midpoint, start and end."""
    totals: dict[int, ChannelTotals]
    """By stream id."""
    rows: MicroClusters
    row_counts: Ints
    """(intervals,)"""
    mode_readings: list[dict[int, int]]
    """For each interval, by the gateway's mode id."""
    mode_durations_s: list[dict[int, float]]


def read_stream_tables(
    connection: Connection, stream_ids: Collection[int], time_range: TimeRange, max_level: int
) -> Iterator[StreamTable]:
    """Yield tables that together have each of `stream_ids` with readings in `time_range`."""
    streams: dict[int, list[EncodedInterval]] = {}
    size_bytes = 0
    for stream_id, intervals in read_encoded_intervals(connection, stream_ids, time_range, max_level):
        streams[stream_id] = intervals
        size_bytes += sum(len(interval[-1]) for interval in intervals)
        if size_bytes >= _TABLE_BYTES:
            yield _decode_table(streams)
            streams, size_bytes = {}, 0
    if streams:
        yield _decode_table(streams)


def _decode_table(streams: dict[int, list[EncodedInterval]]) -> StreamTable:
    intervals, interval_counts = [*each for each in streams.values()], list(map(len, streams.values()))
    midpoints_s, _, starts_s, ends_s, encoded_readings, encoded_summaries = zip(*intervals, strict=True)
    batch = decode_summaries(encoded_summaries)
    batch.rows.newest[:] = np.repeat(ends_s, batch.row_counts)
    mode_readings = list(map(decode_mode_readings, encoded_readings))
    durations_s = [
        unpack_durations(usage) if usage else Usage.from_reading_counts(readings, end_s - start_s).durations_s
        for usage, readings, start_s, end_s in zip(batch.usages, mode_readings, starts_s, ends_s, strict=True)
    ]
    return StreamTable(
        np.repeat(list(streams), interval_counts),
        np.array([midpoints_s, starts_s, ends_s]).T,
        dict(zip(streams, batch.sum_totals(interval_counts), strict=True)),
        batch.rows,
        batch.row_counts,
        mode_readings,
        durations_s,
    )
