"""Classifies a novelty or new-mode event as local to one stream or common to its peers."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec
import numpy as np

from collector.analysis.time_buckets import BucketedRows
from collector.parameters import EVENT_SCOPE
from collector.store.queries import RangeTotals, StoredEvent, StoredStream
from summaries.core.microclusters import Floats, Ints, MicroClusters
from transport.protocol.report import Event

_CLASSIFIED_KINDS = ("new_mode", "novelty")


class EventScope(msgspec.Struct, frozen=True):
    verdict: Literal["only_here", "known_elsewhere", "several", "everywhere"]
    also_new: int
    """The number of peers that first reached the event's operating point at about the same time."""
    known_by: int
    """The number of peers that had reached it earlier."""
    peers: int
    description: str


def classify_event_scopes(
    events: Sequence[StoredEvent],
    bucketed: BucketedRows,
    labels: Ints,
    streams: Sequence[StoredStream],
    totals: Mapping[int, RangeTotals],
) -> dict[tuple[int, str], EventScope]:
    """Return the scopes of the `events` of `streams`, by stream id and event id.

    `labels` has the mode id of each row of `bucketed`. Events with no peers are omitted.
    """
    streams_by_id = {stream.id: stream for stream in streams}
    candidates = [
        stored for stored in events if stored.event.kind in _CLASSIFIED_KINDS and stored.stream_id in totals
    ]
    rows, is_assigned = bucketed.rows, labels >= 0
    if not candidates or not is_assigned.any():
        return {}
    modes = rows.take(is_assigned).sum_by(labels[is_assigned])
    radius = EVENT_SCOPE.radius_deviations * modes.compute_pooled_deviation()
    scopes = {}
    for stored in candidates[: EVENT_SCOPE.max_event_count]:
        event = stored.event
        peers = {
            stream_id
            for stream_id, stream_totals in totals.items()
            if stream_id != stored.stream_id and stream_totals.start_s <= event.raised_s
        }
        point = _get_operating_point(event, streams_by_id[stored.stream_id])
        offsets = np.abs([event.channels.get(name, 0.0) for name in rows.channels])
        if event.kind == "novelty" and event.channels and (offsets <= radius).all():
            # The radius would hold the expected values too, as for early wear, so every peer would match.
            point = {}
        row_indices = _find_rows_in_radius(rows, point, radius)
        earlier, concurrent = _partition_streams_by_first_visit(bucketed, row_indices, event, totals)
        correlated = {other.stream_id for other in candidates if _is_correlated(event, other.event)}
        # A report at its size limit omits the samples. Without a point, only correlated events are evidence.
        if peers and (point or peers & correlated):
            scopes[stored.stream_id, event.id] = _build_scope(
                len(peers & (concurrent | correlated)), len(peers & (earlier - correlated)), len(peers)
            )
    return scopes


def _get_operating_point(event: Event, stream: StoredStream) -> dict[str, float]:
    for mode in stream.metadata.modes:
        if event.kind == "new_mode" and mode.id == event.mode:
            return mode.centre
    # Use the last sample, because earlier ones can belong to the transition.
    return event.samples[-1] if event.samples else {}


def _find_rows_in_radius(rows: MicroClusters, point: Mapping[str, float], radius: Floats) -> Ints:
    """Return the indices of the rows within `radius` of `point` in every channel that both have."""
    columns = [column for column, name in enumerate(rows.channels) if name in point]
    indices = np.arange(len(rows) if columns else 0)
    for column in columns:
        offsets = np.abs(rows.mean[indices, column] - point[rows.channels[column]])
        indices = indices[(offsets <= radius[column]) & (rows.count[indices, column] > 0)]
    return indices


def _partition_streams_by_first_visit(
    bucketed: BucketedRows, row_indices: Ints, event: Event, totals: Mapping[int, RangeTotals]
) -> tuple[set[int], set[int]]:
    """Return the streams whose first row in `row_indices` precedes `event`, and coincides with it."""
    stream_ids, stream_indices = np.unique(bucketed.stream_ids[row_indices], return_inverse=True)
    first_start_s, first_end_s = np.full((2, len(stream_ids)), np.inf)
    np.minimum.at(first_start_s, stream_indices, bucketed.bucket_starts_s[row_indices])
    np.minimum.at(first_end_s, stream_indices, bucketed.rows.newest[row_indices])
    reading_counts = np.bincount(stream_indices, bucketed.rows.weight[row_indices])
    has_support = reading_counts >= EVENT_SCOPE.min_peer_readings
    earlier, concurrent = set(), set()
    for stream_id, start_s, end_s in zip(
        stream_ids[has_support].tolist(), first_start_s[has_support], first_end_s[has_support], strict=True
    ):
        if end_s < event.raised_s - EVENT_SCOPE.concurrency_window_s or start_s <= totals[stream_id].start_s:
            earlier.add(stream_id)
        elif start_s < event.raised_s + EVENT_SCOPE.max_peer_delay_s:
            concurrent.add(stream_id)
    return earlier, concurrent


def _is_correlated(event: Event, other: Event) -> bool:
    """Return whether `other` is concurrent with `event`, and offsets its top channel with the same sign."""
    if abs(event.raised_s - other.raised_s) > EVENT_SCOPE.concurrency_window_s or not event.channels:
        return False
    channel, offset = next(iter(event.channels.items()))
    return offset * other.channels.get(channel, 0.0) > 0


def _build_scope(concurrent_count: int, earlier_count: int, peer_count: int) -> EventScope:
    counts = concurrent_count, earlier_count, peer_count
    if concurrent_count and 2 * concurrent_count >= peer_count:
        description = f"New everywhere: also at {concurrent_count} of {peer_count} peers"
        return EventScope("everywhere", *counts, description)
    if concurrent_count > earlier_count:
        return EventScope("several", *counts, f"Also new at {concurrent_count} of {peer_count} peers")
    if earlier_count:
        description = f"New here, but {earlier_count} of {peer_count} peers have run like this"
        return EventScope("known_elsewhere", *counts, description)
    return EventScope("only_here", *counts, "New only here: no peer has run like this")
