"""Processes one device's readings, live or from a file: readings in, events and reports out.

>>> stream = StreamProcessor("pump", StreamSettings(), memory_bytes=200_000)
>>> stream.add_untimed_readings(("current_a",), np.array([[8.1], [8.3]]), gateway_s=0.0)
>>> [report.readings for report in stream.run_tick(15.0).reports]
[2]
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from agent.memory_plan import ChannelCounts
from agent.settings.stream import StreamSettings
from agent.streams.analyzer import StreamAnalyzer
from agent.streams.backlog import BacklogSplitter
from agent.streams.buffers import LiveBuffer, ReadAheadBuffer
from agent.streams.interval import IntervalSummary
from agent.streams.parameters import SCHEDULE
from agent.streams.report_schedule import ReportPolicy, ReportSchedule
from agent.streams.reports import compute_max_rows, merge_reports
from summaries.core.microclusters import Floats, align_columns
from summaries.modes.mode import Mode
from transport.protocol.messages import Command
from transport.protocol.report import Event, StreamReport, StreamState, merge_events
from transport.readings import Batch

_TIME_EPSILON_S = 0.001


class StreamOutput(msgspec.Struct, frozen=True, eq=False):
    """The results of one step of `stream`. Their times are on that stream's clock."""

    stream: StreamProcessor
    events: Sequence[Event] = ()
    """The events that were raised, changed or cleared, oldest first."""
    reports: Sequence[StreamReport] = ()
    """The closed intervals: at most two, unless the stream reads ahead."""
    scores: Floats | None = None
    """The novelty score of each reading of the step, if the stream reads ahead."""


class _StreamSnapshot(msgspec.Struct, frozen=True):
    """The fields of a report that describe the stream at the end of the interval."""

    time_s: float
    first_reading: int
    modes: tuple[Mode, ...]
    state: StreamState
    events: tuple[Event, ...]
    is_required: bool = False
    """Whether to report it even without readings and events."""


class StreamProcessor:
    """Owns a stream's clock, report schedule and sequence numbers. It does no I/O.

    `add_untimed_readings`, `add_timed_readings`, `run_tick` and `flush` follow the report schedule. They are
    built from `buffer_readings`, `advance_clock`, `close_interval` and `pop_reports`, which do not.

    Args:
        device: The stream's name, or None for a source with one unnamed device.
        settings: The stream's settings.
        memory_bytes: The stream's memory budget.
        read_ahead: Whether to analyze each batch before the clock reaches it, which suits a file.
        report_policy: When intervals close. Defaults to `ReportPolicy()`.
        gateway_s: The current time on the gateway's clock.
        source_time_s: The current time on the readings' clock, or None to use the gateway's clock.
        phase_s: The offset of this stream's reports and checkpoints, which spreads the load over ticks.
        first_sequence_number: The number of the stream's first reading in this run.

    Raises:
        UserError: If the classifier file in `settings` cannot be loaded.
    """

    def __init__(
        self,
        device: str | None,
        settings: StreamSettings,
        *,
        memory_bytes: int,
        read_ahead: bool = False,
        report_policy: ReportPolicy | None = None,
        gateway_s: float = 0.0,
        source_time_s: float | None = None,
        phase_s: float = 0.0,
        first_sequence_number: int = 0,
    ) -> None:
        self.device = device
        self.uses_source_time = source_time_s is not None
        """Whether the stream's clock is its readings' Unix time, and not the gateway's clock."""
        self.now_s = gateway_s if source_time_s is None else source_time_s
        self.clock_offset_s = self.now_s - gateway_s
        """The stream's clock minus the gateway's, which advances the former between readings."""
        self.last_seen_s = gateway_s
        """The gateway's time at the last reading."""
        self.phase_s = phase_s
        self.reading_count = 0
        """The number of readings in this run."""
        self.stream_count = 1
        """The number of streams that share the CPU, including this one."""
        self.has_unsaved_command = False
        """Whether a command has changed the stream since the last `serialize_model`."""
        self._analyzer = StreamAnalyzer(device, settings, memory_bytes)
        self._is_read_ahead = read_ahead
        self.set_unix_offset(None)
        self._buffer = ReadAheadBuffer(self._analyzer) if read_ahead else LiveBuffer(self._analyzer, device)
        self._schedule = ReportSchedule(report_policy or ReportPolicy(), start_s=self.now_s, phase_s=phase_s)
        self._unreported_events: list[Event] = []
        self._snapshots: list[_StreamSnapshot] = []
        self._first_sequence_number = first_sequence_number
        self.closed_reading_count = 0
        """The number of readings in this run's closed intervals."""
        self._backlog = BacklogSplitter()
        self._newest_time_s = -math.inf
        self._has_unreported_state = False
        self._event_only_report_count = 0
        self._mode_count = 0
        self._batch_duration_s = 0.0

    @property
    def channels(self) -> tuple[str, ...]:
        return self._analyzer.channels

    @property
    def channel_counts(self) -> ChannelCounts:
        return ChannelCounts(len(self.channels), len(self._analyzer.feature_channels))

    @property
    def counter_names(self) -> tuple[str, ...]:
        return self._analyzer.counter_names

    @property
    def state(self) -> StreamState:
        self._buffer.sync_state()
        return self._analyzer.state

    @property
    def open_event_ids(self) -> list[str]:
        return self._analyzer.tracker.open_ids

    @property
    def learned_reading_count(self) -> int:
        """The number of readings in the model, including those of earlier runs."""
        monitor = self._analyzer.monitor
        return monitor.model.reading_count if monitor else 0

    @property
    def next_sequence_number(self) -> int:
        """A number above that of every reading and every event-only report so far."""
        return self._first_sequence_number + max(self.reading_count, self._event_only_report_count)

    def get_modes(self) -> tuple[Mode, ...]:
        return self._analyzer.get_modes()

    def find_unmatched_conditions(self) -> tuple[tuple[str, str | int], ...]:
        """Return the channel and the `while` of each limit whose mode does not exist."""
        return self._analyzer.find_unmatched_conditions()

    def set_unix_offset(self, gateway_offset_s: float | None) -> None:
        """Set Unix time minus the gateway's time, which a daily schedule needs. None is unknown."""
        self._analyzer.timing_detector.unix_offset_s = 0.0 if self.uses_source_time else gateway_offset_s

    def add_counter(self, name: str) -> None:
        self._analyzer.counter_names += (name,)

    # Scheduled processing.

    def add_untimed_readings(
        self,
        channels: tuple[str, ...],
        values: Floats,
        gateway_s: float,
        counters: Mapping[str, Floats] = frozendict(),
    ) -> None:
        """Add `values`, of shape (n, len(channels)), timestamped with their arrival at `gateway_s`."""
        self.buffer_readings(channels, values, gateway_s + self.clock_offset_s, counters)
        self.reading_count += len(values)
        self.last_seen_s = gateway_s

    def add_timed_readings(
        self,
        channels: tuple[str, ...],
        values: Floats,
        times_s: Floats,
        gateway_s: float,
        counters: Mapping[str, Floats] = frozendict(),
    ) -> Iterator[StreamOutput]:
        """Add `values` at `times_s`, and close the same intervals as if they had arrived one by one.

        This is a generator, so that closed intervals do not accumulate. The caller must exhaust it.
        """
        newest_times_s = np.maximum.accumulate(np.maximum(times_s, self._newest_time_s))
        last_s = self._newest_time_s = float(newest_times_s[-1])
        self._batch_duration_s = last_s - float(newest_times_s[0])
        ticks = self._iterate_ticks(newest_times_s, len(channels))
        if isinstance(self._buffer, ReadAheadBuffer):
            self.buffer_readings(channels, values, newest_times_s, counters)
            scores = self._buffer.get_latest_scores(len(values))
            events = [*self._run_schedule(tick_s) for tick_s, _ in ticks]
            events += self._run_schedule(last_s)
            yield StreamOutput(self, events, self.pop_reports(), scores)
        else:
            batch, start = Batch(self.device, channels, values, times_s, counters=counters), 0
            self._buffer.is_within_batch = True
            for tick_s, end in ticks:
                yield from self._buffer_live_rows(batch, newest_times_s, start, end)
                start = end
                if output := self.run_tick(tick_s):
                    yield output
            yield from self._buffer_live_rows(batch, newest_times_s, start, len(batch))
            self._buffer.is_within_batch = False
        self._adjust_clock(last_s, gateway_s)
        self.reading_count += len(values)
        self.last_seen_s = gateway_s

    def run_tick(self, now_s: float) -> StreamOutput | None:
        """Advance the stream's clock to `now_s`, and return any events and report."""
        events = self._run_schedule(now_s)
        return StreamOutput(self, events, self.pop_reports()) if events or self._snapshots else None

    def flush(self) -> StreamOutput:
        """Close the open interval now."""
        events = self.advance_clock(self.now_s)
        self.close_interval()
        if self._has_unreported_state:  # A collector takes the modes from the report with the latest time.
            self._snapshots[-1] = msgspec.structs.replace(self._snapshots[-1], is_required=True)
            self._has_unreported_state = False
        return StreamOutput(self, events, self.pop_reports())

    def execute_command(self, command: Command) -> StreamOutput:
        """Apply `command`, expedite the next report, and return the resulting events.

        Raises:
            ValueError: If the command's mode or event does not exist.
        """
        self._buffer.process_pending()
        self._analyzer.execute_command(command, self.now_s)
        self.has_unsaved_command = True
        return self._report_change()

    def apply_settings(self, settings: StreamSettings) -> StreamOutput:
        """Change the limits, units, group and sensitivity to those of `settings`, and return the events."""
        if settings == self._analyzer.settings:
            return StreamOutput(self)
        self._buffer.process_pending()
        self._analyzer.apply_settings(settings, self.now_s)
        return self._report_change()

    def _report_change(self) -> StreamOutput:
        self._schedule.expedite_report(self.now_s)
        return StreamOutput(self, self.advance_clock(self.now_s))

    # Unscheduled steps.

    def buffer_readings(
        self,
        channels: tuple[str, ...],
        values: Floats,
        times_s: Floats | float,
        counters: Mapping[str, Floats] = frozendict(),
    ) -> None:
        """Buffer `values` and `counters`, with one time for each row or one for all. NaN is missing."""
        analyzer = self._analyzer
        if channels != analyzer.channels:
            if new_channels := tuple(name for name in channels if name not in analyzer.channels):
                self._buffer.process_pending()
                analyzer.add_channels(new_channels)
                self._buffer.apply_memory_plan()
            values = align_columns(values, channels, analyzer.channels, np.nan)
        self._buffer.add_readings(values, times_s, counters)

    def advance_clock(self, now_s: float) -> list[Event]:
        """Advance the clock to `now_s`, and return the events raised or cleared since the last call."""
        self.now_s = max(self.now_s, now_s)
        events = self._buffer.advance_clock(self.now_s, self.stream_count, self._batch_duration_s)
        if events:
            self._unreported_events = merge_events(self._unreported_events + events)
            self._schedule.expedite_report(self.now_s)
        return events

    def close_interval(self, max_rows: int | None = None) -> None:
        """Close the open interval for `pop_reports`. `max_rows` overrides the report policy's row limit."""
        *late_counts, reading_count = self._buffer.close_intervals(max_rows or self._compute_max_rows())
        for late_count in late_counts:
            self._snapshots.append(msgspec.structs.replace(self._capture_snapshot(), events=()))
            self.closed_reading_count += late_count
        snapshot = self._capture_snapshot()
        self._snapshots.append(snapshot)
        self.closed_reading_count += reading_count
        self._has_unreported_state = not reading_count and (self._has_unreported_state or bool(late_counts))
        self._backlog.reset_ranges()
        self._unreported_events = []
        self._mode_count = len(snapshot.modes)

    def pop_reports(self) -> list[StreamReport]:
        """Remove the closed intervals, and return a report for each that has readings or events."""
        snapshots, self._snapshots = self._snapshots, []
        reports = []
        for snapshot, summary in zip(snapshots, self._buffer.pop_summaries(), strict=True):
            if report := self._build_report(snapshot, summary):
                self._event_only_report_count += not report.readings
                reports.append(report)
        return reports

    def peek_report(self, max_rows: int | None = None) -> StreamReport | None:
        """Return the open interval's report without closing it, or None if it is empty."""
        summaries = self._buffer.peek_intervals(max_rows or self._compute_max_rows())
        snapshot = self._capture_snapshot()
        reports = [report for summary in summaries if (report := self._build_report(snapshot, summary))]
        return functools.reduce(merge_reports, reports) if reports else None

    # Memory and saved state.

    def shrink_memory(self, memory_bytes: int) -> None:
        """Reduce the budget to `memory_bytes`, which lowers the resolution of the sketch."""
        self._analyzer.shrink_memory(memory_bytes)
        self._buffer.apply_memory_plan()

    def serialize_model(self) -> bytes:
        """Return the sketch, the baseline and the detectors' statistics, for `restore_state`."""
        self._buffer.process_pending()
        self.has_unsaved_command = False
        return self._analyzer.serialize_model()

    def serialize_events(self) -> bytes:
        """Return the open events and the current mode, for `restore_state`."""
        return self._analyzer.serialize_events()

    def restore_state(
        self, model_data: bytes | None, event_data: bytes | None, *, clock_shift_s: float = 0.0
    ) -> None:
        """Load saved state into a new processor.

        Args:
            model_data: The result of `serialize_model`, if it was saved.
            event_data: The result of `serialize_events`, if it was saved.
            clock_shift_s: The offset that converts the saved times to this stream's clock.

        Raises:
            ValueError: If the data is corrupt or has an unknown version.
        """
        self._analyzer.restore_state(model_data, event_data, self.now_s, clock_shift_s)

    def copy_state_from(self, previous: StreamProcessor) -> None:
        """Continue from `previous`, a flushed stream with no readings, which may use another clock."""
        self._event_only_report_count = previous.next_sequence_number - self._first_sequence_number
        shift_s = 0.0 if previous.uses_source_time == self.uses_source_time else self.now_s - previous.now_s
        self.restore_state(previous.serialize_model(), previous.serialize_events(), clock_shift_s=shift_s)

    def _buffer_live_rows(
        self, batch: Batch, newest_times_s: Floats, start: int, end: int
    ) -> Iterator[StreamOutput]:
        """Buffer the rows of `batch` from `start` to `end`, and close the intervals that late ones fill."""
        assert batch.times is not None
        policy = self._schedule.policy
        while start < end:
            conditions = policy.get_close_conditions(len(batch.channels), self._mode_count)
            times_s = batch.times[start:end]
            count = self._backlog.count_fitting_readings(
                times_s, newest_times_s[start:end], self.now_s, policy.interval_s, conditions
            )
            if count:
                rows = batch if count == len(batch) else batch.select_rows(slice(start, start + count))
                self.buffer_readings(rows.channels, rows.values, times_s[:count], rows.counters)
            if (start := start + count) < end:
                self.close_interval()
                yield StreamOutput(self, (), self.pop_reports())

    def _adjust_clock(self, newest_s: float, gateway_s: float) -> None:
        """Step the clock forward to `newest_s`, or slew it back, so that timers never stall on a backlog."""
        min_offset_s = self.clock_offset_s - SCHEDULE.clock_slew_rate * (gateway_s - self.last_seen_s)
        offset_s = max(newest_s - gateway_s, min_offset_s)
        if not self._is_read_ahead:
            self._analyzer.silence_detector.skip_time(offset_s - self.clock_offset_s)
        self.now_s, self.clock_offset_s = max(self.now_s, newest_s), offset_s

    def _run_schedule(self, now_s: float) -> list[Event]:
        """Call `advance_clock`, and close the interval if the schedule requires it."""
        events = self.advance_clock(now_s)
        schedule, buffer = self._schedule, self._buffer
        if now_s >= schedule.due_s:
            conditions = schedule.policy.get_close_conditions(len(self.channels), self._mode_count)
            if schedule.evaluate_tick(now_s, conditions, buffer.open_reading_count, buffer.open_start_s):
                self.close_interval()
        return events

    def _iterate_ticks(self, times_s: Floats, channel_count: int) -> Iterator[tuple[float, int]]:
        """Yield each due time before the end of `times_s`, with the number of readings up to it."""
        last_s, index = times_s.item(-1), 0
        while self._schedule.due_s < last_s:
            self._skip_idle_ticks(times_s[index:], channel_count)
            if (tick_s := self._schedule.due_s) >= last_s:
                return
            index = int(times_s.searchsorted(tick_s, side="right"))
            yield tick_s, index

    def _skip_idle_ticks(self, future_times_s: Floats, channel_count: int) -> None:
        """Skip the ticks at which no close condition can be met: eleven in twelve for hourly readings."""
        policy, open_count = self._schedule.policy, self._buffer.open_reading_count
        start_s = self._buffer.open_start_s
        if start_s is None:
            start_s = future_times_s.item(0)
        earliest_s = math.inf
        for min_readings, min_age_s, max_age_s in policy.get_close_conditions(
            channel_count, self._mode_count
        ):
            missing_count = min(min_readings - open_count, len(future_times_s))
            full_s = (
                future_times_s.item(missing_count - 1) - _TIME_EPSILON_S if missing_count > 0 else -math.inf
            )
            if max(full_s, self.now_s) <= start_s + max_age_s:
                earliest_s = min(earliest_s, max(full_s, start_s + min_age_s - policy.interval_s))
        if earliest_s > self.now_s:
            self._schedule.skip_ticks(earliest_s)

    def _compute_max_rows(self) -> int:
        return compute_max_rows(len(self.channels), self._schedule.policy.rows_bytes)

    def _capture_snapshot(self) -> _StreamSnapshot:
        state = self._analyzer.state
        if not self._is_read_ahead:  # Otherwise the tracker is ahead of the clock, and the count is unknown.
            state = replace(state, open_events=len(self.open_event_ids))
        first_reading = self._first_sequence_number + self.closed_reading_count
        events = tuple(self._unreported_events)
        return _StreamSnapshot(self.now_s, first_reading, self.get_modes(), state, events)

    def _build_report(self, snapshot: _StreamSnapshot, summary: IntervalSummary) -> StreamReport | None:
        if not (summary.reading_count or snapshot.events or snapshot.is_required):
            return None
        start_s, end_s = summary.time_range_s or (snapshot.time_s, snapshot.time_s)
        first_number, settings = self._first_sequence_number, self._analyzer.settings
        has_notice_number = first_number or not summary.reading_count
        return StreamReport(
            self.device,
            first_reading=snapshot.first_reading,
            readings=summary.reading_count,
            start_s=start_s,
            end_s=end_s,
            totals=summary.totals,
            rows=summary.rows,
            modes=snapshot.modes,
            mode_readings=summary.mode_counts,
            usage=summary.usage if summary.reading_count else None,
            state=snapshot.state,
            events=snapshot.events,
            units=settings.units,
            group=settings.group,
            notice=first_number + self._event_only_report_count if has_notice_number else 0,
        )
