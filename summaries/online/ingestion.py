"""The write path of a sketch: buffers readings, gives them monotonic times, and inserts them in batches."""

import math
import struct
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from summaries.core.microclusters import Floats, MicroClusters
from summaries.memory_plan import SketchMemoryPlan
from summaries.novelty.channel_dynamics import ChannelDynamics
from summaries.online.ehocf import MIN_WINDOW_READINGS, WINDOW_S, SlidingWindow
from summaries.protocols import Summary
from summaries.temporal.sequence_summary import SequenceSummary

# Sampling the sequence takes less scratch memory than an insert, so it can amortize over more readings.
_BATCHES_PER_SAMPLING = 4


class ReadingBuffer:
    """A preallocated buffer of `capacity` readings, which amortizes the cost of a batch insert."""

    __slots__ = ("_bytes", "_pack_into", "_row_bytes", "_times", "_values", "capacity", "size")

    def __init__(self, channel_count: int, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._bytes, self._row_bytes = bytearray(8 * channel_count * capacity), 8 * channel_count
        self._values: Floats = np.ndarray((capacity, channel_count), np.float64, self._bytes)
        self._times = array("d", [0.0]) * capacity
        # `struct` validates and stores a list several times as fast as numpy does.
        self._pack_into = struct.Struct(f"{channel_count}d").pack_into

    @property
    def nbytes(self) -> int:
        return len(self._bytes) + 8 * self.capacity

    def try_append(self, time_s: float, values: Any) -> bool:
        """Append one reading. Return False, with no change, unless `values` is one number a channel."""
        size, kind = self.size, type(values)
        if kind is np.ndarray and values.shape == self._values.shape[1:] and values.dtype.kind in "fiu":
            self._values[size] = values
        elif kind is list or kind is tuple:
            try:
                self._pack_into(self._bytes, size * self._row_bytes, *values)
            except struct.error:
                return False
        else:
            return False
        self._times[size] = time_s
        self.size = size + 1
        return True

    def append_batch(self, times: Floats, values: Floats) -> None:
        rows = slice(self.size, self.size + len(values))
        np.frombuffer(self._times)[rows], self._values[rows] = times, values
        self.size += len(values)

    def pop_all(self) -> tuple[Floats, Floats]:
        """Empty the buffer, and return copies of its values and times."""
        size, self.size = self.size, 0
        return self._values[:size].copy(), np.array(self._times[:size])


class Ingestor:
    """Owns the structures that every reading updates: the summary, window, dynamics and sequence samples.

    `add_readings` and `flush` return how many readings they inserted, so that the caller can invalidate
    what it has derived from the summary.
    """

    def __init__(
        self,
        channels: tuple[str, ...],
        summary: Summary,
        plan: SketchMemoryPlan,
        last_time_s: float,
        half_life_s: float | None,
    ) -> None:
        self.summary = summary
        self.window = SlidingWindow(channels, plan.window_rows)
        self.dynamics = ChannelDynamics(len(channels))
        self.sequence = SequenceSummary(channels, plan.sequence, half_life_s)
        self.buffer = ReadingBuffer(len(channels), plan.buffer_rows)
        self.last_time_s = last_time_s
        """The time of the newest reading, buffered or inserted."""
        self.inserted_count = 0
        """The number of readings that have left the buffer."""
        self._channels = channels
        self._batch_rows = plan.batch_rows

    @property
    def reading_count(self) -> int:
        return self.inserted_count + self.buffer.size

    @property
    def nbytes(self) -> int:
        parts = self.summary, self.window, self.dynamics, self.sequence, self.buffer
        return sum(part.nbytes for part in parts)

    def add_readings(self, values: Floats, times: Floats | None, uncertainty: Floats | None) -> int:
        """Buffer the validated `values` if they fit, or else insert them. Return the inserted count."""
        count, buffer, flushed_count = len(values), self.buffer, 0
        if uncertainty is not None or buffer.size + count >= buffer.capacity:
            flushed_count = self.flush()
        if uncertainty is None and 0 < count < buffer.capacity:
            buffer.append_batch(self._advance_clock(count, times), values)
            return flushed_count
        end_s = self.last_time_s + count if times is None else times.max(initial=-math.inf)
        # Batch boundaries are counted back from the end, so that the last batch is full.
        unsampled_times: list[Floats] = []
        for stop in reversed(range(count, 0, -self._batch_rows)):
            batch = slice(max(0, stop - self._batch_rows), stop)
            batch_times = self._advance_clock(stop - batch.start, None if times is None else times[batch])
            is_recent = batch_times[-1] > end_s - WINDOW_S or count - stop < MIN_WINDOW_READINGS
            batch_uncertainty = None if uncertainty is None else uncertainty[batch]
            self._insert_batch(values[batch], batch_times, batch_uncertainty, is_recent=is_recent)
            unsampled_times.append(batch_times)
            if len(unsampled_times) == _BATCHES_PER_SAMPLING or stop == count:
                sampled_times, unsampled_times = np.concatenate(unsampled_times), []
                self.sequence.add_readings(values[stop - len(sampled_times) : stop], sampled_times)
        self.dynamics.add_readings(values)
        return flushed_count + count

    def flush(self) -> int:
        """Insert the buffered readings, and return their count."""
        count = self.buffer.size
        if count:
            values, times = self.buffer.pop_all()
            self._insert_batch(values, times, None, is_recent=True)
            self.sequence.add_readings(values, times)
            self.dynamics.add_readings(values)
        return count

    def add_channels(self, names: Sequence[str]) -> None:
        """Append the channels `names`. Call `flush` before this, and `apply_memory_plan` after it."""
        self.summary.add_channels(names)
        self.window.add_channels(names)
        self.dynamics.add_channels(len(names))
        self.sequence.add_channels(names)
        self._channels = (*self._channels, *names)

    def apply_memory_plan(self, plan: SketchMemoryPlan) -> None:
        """Resize every structure to `plan`. The buffer is replaced, so call `flush` first."""
        self.summary.resize(plan.summary_bytes)
        self.window.resize(plan.window_rows)
        self.sequence.resize(plan.sequence)
        self.buffer = ReadingBuffer(len(self._channels), plan.buffer_rows)
        self._batch_rows = plan.batch_rows

    def _advance_clock(self, count: int, times: Floats | None) -> Floats:
        """Return non-decreasing times for the next `count` readings; one a second if `times` is None."""
        if times is None:
            times = self.last_time_s + np.arange(1.0, count + 1)
        else:
            times = np.maximum.accumulate(
                np.maximum(times, self.last_time_s) if self.reading_count else times
            )
        self.last_time_s = float(times[-1])
        return times

    def _insert_batch(
        self, values: Floats, times: Floats, uncertainty: Floats | None, *, is_recent: bool
    ) -> None:
        readings = MicroClusters.from_readings(self._channels, values, times, uncertainty)
        self.summary.insert_readings(readings)
        if is_recent:
            self.window.insert_readings(readings)
        self.inserted_count += len(values)
