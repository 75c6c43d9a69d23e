"""Compares a group's streams in service with each other, over the periods of one time range."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from sqlalchemy import Connection

from collector.analysis.time_buckets import BucketedRows
from collector.parameters import ANALYSIS
from collector.store.queries import RangeTotals, StoredStream
from collector.store.rollup import MAX_LEVEL
from collector.store.stream_tables import read_stream_tables
from collector.time_range import TimeRange
from summaries.core.microclusters import Bools, Ints, MicroClusters
from summaries.oddness import History, PeerOutlierScore, compare_streams
from summaries.oddness.parameters import DEFAULT_PARAMETERS
from transport.protocol.report import Event


def score_streams(
    connection: Connection,
    time_range: TimeRange,
    streams: Sequence[StoredStream],
    totals: Mapping[int, RangeTotals],
    bucketed: BucketedRows,
) -> dict[int, PeerOutlierScore]:
    """Return the score of each of `streams` by id. The stream of a retired gateway is nobody's peer."""
    scores = {stream.id: PeerOutlierScore(0.0, "too_few_peers") for stream in streams}
    peer_ids = [stream.id for stream in streams if not stream.is_retired]
    if not peer_ids:
        return scores
    duration_s = statistics.median(totals[key].end_s - totals[key].start_s for key in peer_ids)
    history = None
    if time_range.since_s is not None and duration_s < ANALYSIS.peer_history_s:
        history = _read_history(connection, peer_ids, time_range.since_s)
    is_peer = np.isin(bucketed.stream_ids, peer_ids)
    return scores | compare_streams(
        bucketed.rows.take(is_peer),
        bucketed.stream_ids[is_peer],
        bucketed.period_starts_s[is_peer],
        {**stream.metadata.units for stream in streams},
        duration_s=duration_s,
        history=history,
    )


def estimate_change_time(
    score: PeerOutlierScore, events: Iterable[Event], period_starts_s: Ints
) -> float | None:
    """Return the start of the first of a stream's `events` that explains its change, or else of the period.

    A period can be days long. An event explains the change if it began in that period, in the same channel.
    """
    if score.changed_at is None:
        return None
    end_s = period_starts_s[period_starts_s > score.changed_at].min(initial=np.iinfo(np.int64).max)
    starts_s = [
        event.started_s or event.raised_s for event in events if score.channels[0].channel in event.channels
    ]
    return min(
        (time_s for time_s in starts_s if score.changed_at <= time_s < end_s), default=score.changed_at
    )


def find_erratic_rows(bucketed: BucketedRows, scores: Mapping[int, PeerOutlierScore]) -> Bools:
    """Return whether each row of `bucketed` is from a period in which its stream sent noise."""
    is_erratic = np.zeros(len(bucketed.rows), np.bool_)
    for stream_id, score in scores.items():
        if score.erratic_periods:
            is_erratic |= (bucketed.stream_ids == stream_id) & np.isin(
                bucketed.period_starts_s, score.erratic_periods
            )
    return is_erratic


def _read_history(connection: Connection, stream_ids: Sequence[int], until_s: float) -> History | None:
    """Read the rows before `until_s` of as many of `stream_ids` as the peer model samples."""
    sample = stream_ids[:: -(-len(stream_ids) // DEFAULT_PARAMETERS.max_model_stream_count)]
    time_range = TimeRange(until_s - ANALYSIS.peer_history_s, until_s)
    tables = list(read_stream_tables(connection, sample, time_range, MAX_LEVEL))
    if not tables:
        return None
    durations_s = [
        float(np.ptp(table.times_s[table.stream_ids == stream_id, 1:]))
        for table in tables
        for stream_id in table.totals
    ]
    row_streams = np.concatenate([table.stream_ids.repeat(table.row_counts) for table in tables])
    rows = MicroClusters.from_tables([table.rows for table in tables])
    return History(rows, row_streams, statistics.median(durations_s))
