"""Holds a stream's readings from their arrival until their interval is summarized.

The two buffers have the same methods, and differ in when they analyze a reading:

- `LiveBuffer` analyzes it a few seconds after it arrives, and folds it into a fixed-size summary.
- `ReadAheadBuffer` analyzes a file's batch at once, before the clock reaches it, which is much faster.
"""

import math
import zlib
from array import array
from collections.abc import Mapping
from itertools import accumulate

import msgspec
import numpy as np

from agent.events.batch import TimedBatch
from agent.streams.analyzer import StreamAnalyzer
from agent.streams.backlog import find_out_of_order
from agent.streams.interval import IntervalSummary, OpenInterval, summarize_batch
from agent.streams.monitor import ScoredBatch
from agent.streams.parameters import MODEL
from agent.usage.meter import UsageMeter
from agent.usage.records import UsageRecords
from summaries.core.microclusters import MAX_ABS_VALUE, Floats, Ints
from transport.protocol.report import Event

_MIN_LATE_ROWS = 8


class PendingReadings:
    """Unprocessed readings as raw bytes, so that a single reading allocates no Python object."""

    __slots__ = ("_counters", "_last_time_s", "_times_s", "_values")

    def __init__(self) -> None:
        self._values = bytearray()
        self._times_s = array("d")
        self._counters: dict[str, array[float]] = {}
        self._last_time_s = -math.inf

    def __len__(self) -> int:
        return len(self._times_s)

    @property
    def size_bytes(self) -> int:
        return len(self._values) + len(self._times_s) * self._times_s.itemsize * (1 + len(self._counters))

    @property
    def first_time_s(self) -> float:
        return self._times_s[0]

    def copy_times(self) -> Floats:
        """Return the times as they were added, which `pop_batch` makes non-decreasing."""
        return np.array(self._times_s)

    def add_readings(self, values: Floats, times_s: Floats | float, counters: Mapping[str, Floats]) -> None:
        for name, column in counters.items():
            self._pad_counter(name).frombytes(column.astype(np.float64, copy=False).tobytes())
        self._values += values.astype(np.float64, copy=False).tobytes()
        if isinstance(times_s, np.ndarray):
            self._times_s.frombytes(times_s.astype(np.float64, copy=False).tobytes())
        else:
            self._times_s += array("d", [times_s]) * len(values)

    def pop_counters(self) -> dict[str, Floats]:
        """Remove and return the running totals of all readings. Call it before `pop_batch`."""
        counters = {name: np.frombuffer(self._pad_counter(name)) for name in self._counters}
        self._counters = {}
        return counters

    def pop_batch(self, channels: tuple[str, ...]) -> TimedBatch:
        """Remove and return all readings, with non-decreasing times and out-of-range values set to NaN."""
        times_s = np.maximum.accumulate(np.maximum(self._times_s, self._last_time_s))
        values = np.frombuffer(self._values).reshape(len(times_s), len(channels))
        values[np.abs(values) > MAX_ABS_VALUE] = np.nan
        self._values, self._times_s = bytearray(), array("d")
        self._last_time_s = float(times_s[-1])
        return TimedBatch(channels, values, times_s)

    def _pad_counter(self, name: str) -> array[float]:
        """Return the values of the running total `name`, extended with NaN to one for each reading."""
        column = self._counters.setdefault(name, array("d"))
        column += array("d", [math.nan]) * (len(self) - len(column))
        return column


class LiveBuffer:
    """Batches live readings for `analyzer`, within the stream's memory plan.

    An out-of-order reading is analyzed as it arrives, but summarized at its own time, in a second interval.
    """

    def __init__(self, analyzer: StreamAnalyzer, device: str | None) -> None:
        self._analyzer = analyzer
        self._pending = PendingReadings()
        self._interval = OpenInterval(analyzer.memory_plan.interval_rows)
        self._late: tuple[OpenInterval, UsageMeter] | None = None
        self._summaries: list[IntervalSummary] = []
        self._cooldown_s = MODEL.min_cooldown_s
        self._has_new_readings = False
        self.is_within_batch = False
        """Whether the clock is following a batch's timestamps. That takes no real time, and is no silence."""
        # Without jitter, streams that started together would all process their batches in the same tick.
        self._jitter_factor = 0.75 + zlib.crc32(repr(device).encode()) / 2**33

    @property
    def open_reading_count(self) -> int:
        late_count = self._late[0].reading_count if self._late else 0
        return self._interval.reading_count + late_count + len(self._pending)

    @property
    def open_start_s(self) -> float | None:
        if time_range_s := self._interval.time_range_s or (self._late and self._late[0].time_range_s):
            return time_range_s[0]
        return self._pending.first_time_s if len(self._pending) else None

    def add_readings(self, values: Floats, times_s: Floats | float, counters: Mapping[str, Floats]) -> None:
        self._pending.add_readings(values, times_s, counters)
        self._has_new_readings = True
        if self._pending.size_bytes >= self._analyzer.memory_plan.pending_bytes:
            self.process_pending()

    def process_pending(self) -> None:
        if not len(self._pending):
            return
        analyzer, counters = self._analyzer, self._pending.pop_counters()
        own_times_s = self._pending.copy_times()
        batch = ordered = analyzer.process_batch(self._pending.pop_batch(analyzer.channels), self._cooldown_s)
        if (is_late := find_out_of_order(own_times_s, batch.readings.times_s)).any():
            late_rows, rows = np.flatnonzero(is_late), np.flatnonzero(~is_late)
            self._add_late_readings(
                _select_rows(batch, late_rows[own_times_s[late_rows].argsort()], own_times_s)
            )
            ordered = _select_rows(batch, rows, batch.readings.times_s)
            counters = {name: column[rows] for name, column in counters.items()}
        if len(ordered):
            usage = analyzer.measure_usage(ordered, counters).sum_usage()
            self._interval.add_batch(ordered, analyzer.feature_channels, usage)
        if analyzer.monitor and not analyzer.current_mode.is_current(batch.modes.item(-1)):
            analyzer.current_mode.count_votes(*analyzer.monitor.model.classify_window())
        analyzer.update_state(batch)

    def advance_clock(self, now_s: float, stream_count: int, batch_duration_s: float) -> list[Event]:
        """Process the pending readings if their delay has expired, and return the event transitions.

        The delay and the reclustering cooldown grow with `stream_count`, the number of streams on the CPU.
        The cooldown is at least `batch_duration_s`, the time range of the last timestamped batch.
        """
        analyzer = self._analyzer
        self._cooldown_s = max(
            MODEL.min_cooldown_s, MODEL.cooldown_per_stream_s * stream_count, batch_duration_s
        )
        delay_s = max(MODEL.min_batching_delay_s, MODEL.batching_delay_per_stream_s * stream_count)
        if len(self._pending) and now_s - self._pending.first_time_s >= self._jitter_factor * delay_s:
            self.process_pending()
        if self.is_within_batch:
            return analyzer.tracker.pop_pending_events(math.inf)
        if self._has_new_readings:
            self._has_new_readings = False
            analyzer.silence_detector.record_arrival(now_s, warm_up_end_s=analyzer.warm_up_end_s)
        return analyzer.poll_events(now_s, until_s=math.inf)

    def sync_state(self) -> None:
        """Do nothing: `process_pending` has already updated the analyzer's state."""

    def apply_memory_plan(self) -> None:
        self._interval.limit_rows(self._analyzer.memory_plan.interval_rows)

    def peek_intervals(self, max_rows: int) -> list[IntervalSummary]:
        """Return the summary of the out-of-order readings if there are any, and then that of the others."""
        self.process_pending()
        intervals = [self._late[0], self._interval] if self._late else [self._interval]
        return [interval.to_summary(max_rows) for interval in intervals]

    def close_intervals(self, max_rows: int) -> list[int]:
        """Queue the results of `peek_intervals` for `pop_summaries`, and return their reading counts."""
        self.process_pending()
        if monitor := self._analyzer.monitor:
            monitor.model.recluster_if_due(self._cooldown_s, MODEL.report_growth_factor)
        summaries = self.peek_intervals(max_rows)
        self._summaries += summaries
        self._interval, self._late = OpenInterval(self._analyzer.memory_plan.interval_rows), None
        return [summary.reading_count for summary in summaries]

    def pop_summaries(self) -> list[IntervalSummary]:
        summaries, self._summaries = self._summaries, []
        return summaries

    def _add_late_readings(self, batch: ScoredBatch) -> None:
        row_count = max(self._analyzer.memory_plan.interval_rows // 4, _MIN_LATE_ROWS)
        interval, meter = self._late = self._late or (OpenInterval(row_count), UsageMeter())
        # Running totals are left out, since the newer readings already have their increase.
        records = meter.measure_batch(batch.readings.times_s, batch.modes, {}, is_last=True)
        interval.add_batch(batch, self._analyzer.feature_channels, records.sum_usage())


def _select_rows(batch: ScoredBatch, rows: Ints, times_s: Floats) -> ScoredBatch:
    """Return `rows` of `batch`, with the same rows of `times_s` as their times."""
    readings = TimedBatch(batch.readings.channels, batch.readings.values[rows], times_s[rows])
    return ScoredBatch(readings, batch.modes[rows], batch.scores[rows])


class ReadAheadBuffer:
    """Keeps a file's scored readings, and releases them and their events as the clock passes them."""

    def __init__(self, analyzer: StreamAnalyzer) -> None:
        self._analyzer = analyzer
        self._pending = PendingReadings()
        self._scored = ScoredBatch.from_batches([], ())
        self._usage_records = UsageRecords.create_empty()
        self._now_s = -math.inf
        self._open_index = 0
        """The index in `_scored` at which the open interval starts."""
        self._closed_lengths: list[int] = []
        self._max_rows = 0

    @property
    def open_reading_count(self) -> int:
        return self._find_clock_index() - self._open_index

    @property
    def open_start_s(self) -> float | None:
        index = self._open_index
        return self._scored.readings.times_s.item(index) if index < len(self._scored) else None

    def add_readings(self, values: Floats, times_s: Floats | float, counters: Mapping[str, Floats]) -> None:
        self._pending.add_readings(values, times_s, counters)
        self.process_pending()

    def process_pending(self) -> None:
        if not len(self._pending):
            return
        analyzer, counters = self._analyzer, self._pending.pop_counters()
        # With an infinite cooldown only growth triggers reclustering, which becomes rarer along the file.
        batch = analyzer.process_batch(self._pending.pop_batch(analyzer.channels), cooldown_s=math.inf)
        self._scored = ScoredBatch.from_batches([self._scored, batch], analyzer.channels)
        self._usage_records = self._usage_records.append_records(analyzer.measure_usage(batch, counters))
        analyzer.silence_detector.record_arrivals(
            batch.readings.times_s, warm_up_end_s=analyzer.warm_up_end_s
        )

    def advance_clock(self, now_s: float, stream_count: int, batch_duration_s: float) -> list[Event]:
        """Return the event transitions up to `now_s`. The other arguments apply only to live input."""
        self._now_s = now_s
        return self._analyzer.poll_events(now_s, until_s=now_s)

    def get_latest_scores(self, count: int) -> Floats:
        """Return the novelty scores of the last `count` readings. Call it before `pop_summaries`."""
        return self._scored.scores[len(self._scored) - count :]

    def sync_state(self) -> None:
        """Set the analyzer's state to its value at the clock's time."""
        batch = self._get_open_batch()
        if len(batch):
            # The sliding window is ahead of the clock, so the vote uses the readings directly.
            current_mode = self._analyzer.current_mode
            if not current_mode.is_current(batch.modes.item(-1)):
                current_mode.count_votes(batch.modes, np.ones(len(batch)), batch.readings.times_s)
            self._analyzer.update_state(batch)

    def apply_memory_plan(self) -> None:
        """Do nothing: the caller's batch size bounds this buffer."""

    def peek_intervals(self, max_rows: int) -> list[IntervalSummary]:
        self.sync_state()
        batch = self._get_open_batch()
        [summary] = summarize_batch(batch, self._analyzer.feature_channels, [len(batch)], max_rows)
        ends = self._find_record_ends([self._open_index, self._find_clock_index()])
        return [msgspec.structs.replace(summary, usage=self._usage_records.summarize_intervals(ends)[-1])]

    def close_intervals(self, max_rows: int) -> list[int]:
        """Mark the end of the open interval for `pop_summaries`, and return its reading count."""
        self.sync_state()
        reading_count = self.open_reading_count
        self._max_rows = min(self._max_rows, max_rows) if self._closed_lengths else max_rows
        self._closed_lengths.append(reading_count)
        self._open_index += reading_count
        return [reading_count]

    def pop_summaries(self) -> list[IntervalSummary]:
        """Summarize all closed intervals in one vectorized call, and drop their readings."""
        closed, lengths = self._scored[: self._open_index], self._closed_lengths
        if not lengths:
            return []
        ends = self._find_record_ends(list(accumulate(lengths)))
        usages = self._usage_records.summarize_intervals(ends)
        self._usage_records = self._usage_records[ends[-1] :]
        self._scored, self._open_index, self._closed_lengths = self._scored[self._open_index :], 0, []
        summaries = summarize_batch(closed, self._analyzer.feature_channels, lengths, self._max_rows)
        return [
            msgspec.structs.replace(summary, usage=usage)
            for summary, usage in zip(summaries, usages, strict=True)
        ]

    def _find_record_ends(self, reading_ends: list[int]) -> list[int]:
        """Convert indexes in `_scored` to indexes in `_usage_records`, in which a ramp may arrive late."""
        times_s = self._scored.readings.times_s
        ends_s = [times_s.item(end - 1) if end else -math.inf for end in reading_ends]
        return list(map(int, self._usage_records.times_s.searchsorted(ends_s, side="right")))

    def _find_clock_index(self) -> int:
        """Return the index in `_scored` of the first reading after the clock's time."""
        index = int(self._scored.readings.times_s.searchsorted(self._now_s, side="right"))
        return max(self._open_index, index)

    def _get_open_batch(self) -> ScoredBatch:
        return self._scored[self._open_index : self._find_clock_index()]
