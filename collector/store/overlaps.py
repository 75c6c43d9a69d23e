"""Finds the stored readings that a replayed log would count again."""

from collections.abc import Sequence

from sqlalchemy import func, select

from collector.store.database import Store
from collector.store.schema import intervals, streams
from transport.protocol.receipts import StreamSpan


def find_overlaps(store: Store, gateway: str, spans: Sequence[StreamSpan]) -> list[StreamSpan]:
    """Return the part of each of `spans` in which its stream has readings, at the stored resolution."""
    if not spans:
        return []
    overlaps = []
    with store.begin_read() as connection:
        for span in spans:
            query = (
                select(func.min(intervals.c.start_s), func.max(intervals.c.end_s))
                .join_from(streams, intervals, intervals.c.stream_id == streams.c.id)
                .where(streams.c.gateway == gateway, streams.c.device == span.device)
                .where(~intervals.c.rolled, intervals.c.readings > 0)
                .where(intervals.c.start_s <= span.end_s, intervals.c.end_s >= span.start_s)
            )
            start_s, end_s = connection.execute(query).one()
            if start_s is not None:
                overlaps.append(StreamSpan(span.device, max(start_s, span.start_s), min(end_s, span.end_s)))
    return overlaps
