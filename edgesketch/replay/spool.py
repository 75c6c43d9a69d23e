"""Spools a file's decoded readings to disk, and reads them back by device in time order.

Logs are often saved newest first or concatenated from several files, and may be larger than memory.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from summaries.core.microclusters import Floats, align_columns
from transport.readings import Batch

_BLOCK_VALUES = 2**19
# A running total that is reclassified has the name of a channel, so its column needs another.
_COUNTER_PREFIX = "\0"


@dataclass(frozen=True, slots=True)
class _SpoolSegment:
    first_s: float
    offset: int
    row_count: int
    channels: tuple[str, ...]


@dataclass
class SpooledStream:
    """One device's readings in the spool file. Readings without a timestamp are one second apart."""

    device: str | None
    file: IO[bytes]
    channels: tuple[str, ...] = ()
    counter_names: tuple[str, ...] = ()
    reading_count: int = 0
    has_timestamps: bool = False
    first_s: float = math.inf
    last_s: float = -1.0
    _segments: list[_SpoolSegment] = field(default_factory=list)

    def write_batch(self, batch: Batch) -> None:
        times_s = self.last_s + np.arange(1.0, len(batch) + 1) if batch.times is None else batch.times
        columns = _join_column_names(batch.channels, batch.counters)
        values = np.column_stack([batch.values, *batch.counters.values()]) if batch.counters else batch.values
        segment = _SpoolSegment(float(times_s.min()), self.file.tell(), len(batch), columns)
        self.file.write(np.ascontiguousarray(times_s, np.float64).data)
        self.file.write(np.ascontiguousarray(values, np.float64).data)
        self._segments.append(segment)
        self.channels = tuple(dict.fromkeys(self.channels + batch.channels))
        self.counter_names = tuple(dict.fromkeys([*self.counter_names, *batch.counters]))
        self.has_timestamps |= batch.times is not None
        self.first_s = min(self.first_s, segment.first_s)
        self.last_s = max(self.last_s if self.reading_count else -math.inf, float(times_s.max()))
        self.reading_count += len(batch)

    def read_blocks(self) -> Iterator[tuple[Floats, Floats]]:
        """Yield blocks of values over all `channels`, with their times in non-decreasing order."""
        return ((values, times_s) for values, times_s, _ in self.read_blocks_with_counters())

    def read_blocks_with_counters(self) -> Iterator[tuple[Floats, Floats, dict[str, Floats]]]:
        """Yield each block of `read_blocks`, with the values of its running totals."""
        channel_count = len(self.channels)
        for values, times_s in self._read_sorted_blocks():
            counters = dict(zip(self.counter_names, values.T[channel_count:], strict=True))
            yield np.ascontiguousarray(values[:, :channel_count]), times_s, counters

    def _read_sorted_blocks(self) -> Iterator[tuple[Floats, Floats]]:
        segments = sorted(self._segments, key=lambda segment: segment.first_s)
        next_starts_s = [*(segment.first_s for segment in segments[1:]), math.inf]
        block_rows = _BLOCK_VALUES // (1 + len(self.channels))
        buffered: list[tuple[Floats, Floats]] = []
        row_count, sort_threshold = 0, block_rows
        for segment, next_start_s in zip(segments, next_starts_s, strict=True):
            buffered.append(self._read_segment(segment))
            row_count += segment.row_count
            if row_count < sort_threshold and next_start_s < math.inf:
                continue
            values, times_s = _merge_by_time(buffered)
            # Rows after the start of the next segment stay buffered, to be merged with it.
            ready_count = int(times_s.searchsorted(next_start_s, side="right"))
            for start in range(0, ready_count, 2 * block_rows):
                block = np.s_[start : min(start + 2 * block_rows, ready_count)]
                yield values[block], times_s[block]
            buffered, row_count = [(values[ready_count:], times_s[ready_count:])], row_count - ready_count
            sort_threshold = max(block_rows, 2 * row_count)

    def _read_segment(self, segment: _SpoolSegment) -> tuple[Floats, Floats]:
        row_count = segment.row_count
        self.file.seek(segment.offset)
        numbers = np.frombuffer(self.file.read(8 * row_count * (1 + len(segment.channels))))
        times_s, values = numbers[:row_count], numbers[row_count:].reshape(row_count, -1)
        if segment.channels != (columns := _join_column_names(self.channels, self.counter_names)):
            values = align_columns(values, segment.channels, columns, np.nan)
        return values, times_s


def spool_batches(batches: Iterable[Batch], file: IO[bytes]) -> list[SpooledStream]:
    """Write `batches` to `file`, which must stay open while the returned streams are in use."""
    streams: dict[str | None, SpooledStream] = {}
    for batch in batches:
        if len(batch):
            if batch.device not in streams:
                streams[batch.device] = SpooledStream(batch.device, file)
            streams[batch.device].write_batch(batch)
    return list(streams.values())


def _join_column_names(channels: tuple[str, ...], counter_names: Iterable[str]) -> tuple[str, ...]:
    return (*channels, *(_COUNTER_PREFIX + name for name in counter_names))


def _merge_by_time(blocks: list[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    values, times_s = map(np.concatenate, zip(*blocks, strict=True))
    if (times_s[1:] < times_s[:-1]).any():
        order = times_s.argsort(kind="stable")
        return values[order], times_s[order]
    return values, times_s
