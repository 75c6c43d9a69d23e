"""The run ids of a replayed log. They depend only on its start, so a collector deduplicates a grown log."""

import math
from collections.abc import Collection, Iterator
lazy import hashlib

import numpy as np

from edgesketch.replay.spool import SpooledStream
from transport.fingerprints import hash_readings
from transport.limits import MAX_TIMESTAMP_S, MIN_TIMESTAMP_S
from transport.protocol.receipts import StreamSpan
from transport.readings import Batch

# Logs without timestamps can start with the same idle readings, so repeated readings do not count.
_IDENTIFYING_READINGS, _MIN_UNTIMED_READINGS = 32, 4


def list_stream_run_ids(stream: SpooledStream) -> dict[str, float]:
    """Return the run id of `stream`, and then those of its shorter prefixes.

    The value of each is the most readings that a stored run with that id can have, if it is the same log.
    """
    values, times_s = next(stream.read_blocks())
    hashes = hash_readings(
        Batch(stream.device, stream.channels, values, times_s if stream.has_timestamps else None)
    )
    changes = np.flatnonzero(np.concatenate(([True], hashes[1:] != hashes[:-1])))[:_IDENTIFYING_READINGS]
    run_ids = {}
    for count in range(len(changes), 0, -1):
        is_ambiguous = not stream.has_timestamps and count < min(_MIN_UNTIMED_READINGS, len(changes))
        prefix_hash = hashlib.sha256(hashes[changes[:count]].astype("<u8").tobytes())
        run_ids[prefix_hash.hexdigest()[:16]] = float(changes[count]) if is_ambiguous else math.inf
    return run_ids


def find_unsent_span(stream: SpooledStream, sent_count: int) -> StreamSpan | None:
    """Return the times of `stream` after its first `sent_count` readings, or None if there are none.

    A new log without timestamps can hold the readings of any time.
    """
    if not stream.has_timestamps:
        return None if sent_count else StreamSpan(stream.device, MIN_TIMESTAMP_S, MAX_TIMESTAMP_S)
    start_s, offset = stream.first_s, 0
    for _, times_s in stream.read_blocks() if 0 < sent_count < stream.reading_count else ():
        if offset < sent_count <= offset + len(times_s):
            start_s = math.nextafter(times_s.item(sent_count - offset - 1), math.inf)
        if offset + len(times_s) > sent_count:
            start_s = max(start_s, times_s.item(sent_count - offset))
            break
        offset += len(times_s)
    start_s, end_s = max(start_s, MIN_TIMESTAMP_S), min(stream.last_s, MAX_TIMESTAMP_S)
    has_span = sent_count < stream.reading_count and start_s <= end_s
    return StreamSpan(stream.device, start_s, end_s) if has_span else None


def split_batches(stream: SpooledStream, resume_counts: Collection[int]) -> Iterator[tuple[Batch, bool]]:
    """Yield the readings of `stream` in batches, each with whether it ends at one of `resume_counts`."""
    offset = 0
    for values, times_s, counters in stream.read_blocks_with_counters():
        block, start = Batch(stream.device, stream.channels, values, times_s, counters=counters), 0
        for end in sorted({len(block), *(count - offset for count in resume_counts)}):
            if start < end <= len(block):
                yield (
                    block.select_rows(slice(start, end)),
                    offset + end in resume_counts and offset + end < stream.reading_count,
                )
                start = end
        offset += len(block)
