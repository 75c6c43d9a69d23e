"""Downsamples a spooled stream into a bounded number of time buckets, for charts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgesketch.replay.spool import SpooledStream
from summaries.core.microclusters import Floats, Ints

_BOUNDARY_COUNT = 500
_GAP_FACTOR = 5
_VOTES_PER_BUCKET = 15


@dataclass(frozen=True, slots=True, eq=False)
class Timeline:
    """The statistics of b time buckets over d channels."""

    channels: tuple[str, ...]
    start_s: Floats
    """(b,) The time of each bucket's first reading."""
    end_s: Floats
    """(b,) The next bucket's start, or before a gap in the file, the time of the bucket's last reading."""
    modes: Ints
    """(b,) The majority mode; -1 for none."""
    minimum: Floats
    """(b, d) NaN where the bucket has no value, as in `mean` and `maximum`."""
    mean: Floats
    maximum: Floats


def build_timeline(stream: SpooledStream, segment_block: Callable[[Floats, Floats], Ints]) -> Timeline:
    """Split `stream` both by reading count, to resolve bursts, and by time, to show long gaps."""
    bucket_count = 2 * _BOUNDARY_COUNT
    shape = bucket_count, len(stream.channels)
    minimum, maximum = np.full(shape, np.nan), np.full(shape, np.nan)
    total, count = np.zeros(shape), np.zeros(shape)
    start_s, end_s = np.full(bucket_count, np.inf), np.empty(bucket_count)
    votes: list[list[int]] = [[] for _ in range(bucket_count)]
    stride = max(1, stream.reading_count // (bucket_count * _VOTES_PER_BUCKET))
    boundaries_s = np.linspace(stream.first_s, stream.last_s, _BOUNDARY_COUNT + 1)[1:]
    offset = 0
    for values, times_s in stream.read_blocks():
        by_count = np.arange(offset, offset + len(values)) * _BOUNDARY_COUNT // stream.reading_count
        row_buckets = by_count + boundaries_s.searchsorted(times_s)
        offset += len(values)
        buckets, starts = np.unique(row_buckets, return_index=True)
        minimum[buckets] = np.fmin(minimum[buckets], np.fmin.reduceat(values, starts))
        maximum[buckets] = np.fmax(maximum[buckets], np.fmax.reduceat(values, starts))
        total[buckets] += np.add.reduceat(np.nan_to_num(values), starts)
        count[buckets] += np.add.reduceat(~np.isnan(values), starts, dtype=np.float64)
        start_s[buckets] = np.minimum(start_s[buckets], times_s[starts])
        end_s[buckets] = np.maximum.reduceat(times_s, starts)
        rows = np.union1d(starts, np.arange(0, len(values), stride))
        for bucket, mode in zip(
            row_buckets[rows].tolist(), segment_block(values, times_s)[rows].tolist(), strict=True
        ):
            votes[bucket].append(mode)
    modes = np.array([max(bucket_votes, key=bucket_votes.count) for bucket_votes in votes if bucket_votes])
    mean = total / np.where(count > 0, count, np.nan)
    is_used = np.isfinite(start_s)
    start_s = start_s[is_used]
    end_s = _extend_bucket_ends(start_s, end_s[is_used], min_gap_s=boundaries_s[1] - boundaries_s[0])
    return Timeline(stream.channels, start_s, end_s, modes, minimum[is_used], mean[is_used], maximum[is_used])


def _extend_bucket_ends(start_s: Floats, end_s: Floats, min_gap_s: float) -> Floats:
    """Move each of `end_s` to the next bucket's start, unless a gap in the readings separates them."""
    spacings_s = start_s[1:] - end_s[:-1]
    median_s = np.median(spacings_s) if len(spacings_s) else 0.0
    is_gap = spacings_s > max(min_gap_s, _GAP_FACTOR * median_s)
    return np.append(np.where(is_gap, end_s[:-1], start_s[1:]), end_s[-1])
