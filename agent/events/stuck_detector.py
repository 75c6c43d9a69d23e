"""Raises `stuck` when a variable channel repeats one value, and `silent` when its values are missing."""

import math

import msgspec
import numpy as np

from agent.events.batch import TimedBatch
from agent.events.parameters import STUCK
from agent.events.tracker import EventKey, EventTracker
from summaries.core.microclusters import Bools, Floats, Ints
from summaries.units import format_value


class RunLengthStatistics(msgspec.Struct, array_like=True):
    """One channel's history. It is stored as an array, so the field order is fixed."""

    value: float = math.nan
    repeat_count: int = 0
    """The number of consecutive values equal to `value`."""
    longest_repeat: int = 1
    missing_count: int = 0
    """The number of consecutive readings with no value."""
    longest_missing: int = 0
    value_count: int = 0
    change_count: int = 0
    min_value: float = math.inf
    """Excludes the current run, as does `max_value`."""
    max_value: float = -math.inf
    floor: float = math.nan
    """The last value at which the channel saturated low. Unlike `min_value`, an outlier cannot move it."""
    rest_value: float = math.nan
    """The value of most long healthy runs, such as a drive's minimum speed, by Boyer-Moore majority vote."""
    rest_votes: int = 0
    fault_value: float = math.nan
    """The value of the last `stuck` event, which is raised again at the same `fault_length`."""
    fault_length: float = math.inf
    min_held_value: float = math.inf
    """The lowest repeated value but zero. A drive's ramps to and from a stop repeat none."""
    held_count: int = 0
    """The number of runs that `min_held_value` is the lowest of."""


class StuckValueDetector:
    """Compares one channel's runs of equal or missing values with its longest healthy run."""

    def __init__(self, tracker: EventTracker, channel: str, unit: str) -> None:
        self._tracker = tracker
        self._channel = channel
        self.unit = unit
        self.statistics = RunLengthStatistics()
        self._missing_since_s: float | None = None
        self._repeating_since_s: float | None = None

    def process_column(self, batch: TimedBatch, column: Floats, min_run_length: float) -> None:
        """Check `column`, this channel's values in `batch`. Runs below `min_run_length` raise no event."""
        if self.statistics.value_count < STUCK.warm_up_values:
            min_run_length = math.inf
        rows = np.flatnonzero(~np.isnan(column))
        if len(rows) < len(column) or self.statistics.missing_count:
            self._track_missing_runs(batch, rows, min_run_length)
            column = column[rows]
        else:
            self._tracker.clear_event(("silent", self._channel), batch.times_s[0])
        if len(rows):
            self._track_repeat_runs(batch, rows, column, min_run_length)

    def _track_missing_runs(self, batch: TimedBatch, rows: Ints, min_run_length: float) -> None:
        statistics = self.statistics
        key: EventKey = ("silent", self._channel)
        edges = np.concatenate([[-1 - statistics.missing_count], rows, [len(batch)]])
        lengths = np.diff(edges) - 1
        if not statistics.value_count:
            lengths[0] = 0
        threshold = max(min_run_length, STUCK.longest_run_margin * statistics.longest_missing)
        if len(rows) and lengths[0] < threshold:
            self._tracker.clear_event(key, batch.times_s[rows[0]])
        for run in np.flatnonzero(lengths >= threshold):
            row = max(0, edges[run] + int(threshold))
            started_s = self._get_run_start_s(batch.times_s, edges[run] + 1, self._missing_since_s)
            self._raise_event(key, batch[row : row + 1], f"{self._channel} stopped giving values", started_s)
            if run < len(rows):
                self._tracker.clear_event(key, batch.times_s[rows[run]])
        statistics.missing_count = int(lengths[-1])
        if statistics.missing_count:
            self._missing_since_s = self._get_run_start_s(batch.times_s, edges[-2] + 1, self._missing_since_s)
        statistics.longest_missing = _update_longest_run(statistics.longest_missing, lengths[:-1], threshold)

    def _track_repeat_runs(
        self, batch: TimedBatch, rows: Ints, column: Floats, min_run_length: float
    ) -> None:
        statistics = self.statistics
        key: EventKey = ("stuck", self._channel)
        times_s = batch.times_s if len(rows) == len(batch) else batch.times_s[rows]
        # Run 0 continues the previous batch's last run, even if it ends at the first row.
        column = np.concatenate([[statistics.value], column])
        changes = np.flatnonzero(column[1:] != column[:-1])
        edges = np.concatenate([[-statistics.repeat_count], changes, [len(rows)]])
        lengths, values = edges[1:] - edges[:-1], column[edges[1:]]
        threshold = max(min_run_length, STUCK.longest_run_margin * statistics.longest_repeat)
        statistics.value_count += len(rows)
        statistics.change_count += len(changes)
        long_runs = np.flatnonzero(lengths >= STUCK.min_run_readings // STUCK.longest_run_margin)
        if len(changes) and lengths[0] < self._get_run_threshold(values.item(0), threshold):
            self._tracker.clear_event(key, batch.times_s[rows[changes[0]]])
        held_runs = np.flatnonzero((lengths > 1) & (values != 0))
        if len(long_runs):
            candidates = long_runs[~self._detect_saturation(values, long_runs, held_runs)]
            for run in candidates.tolist():
                value, is_complete = values.item(run), run < len(changes)
                if value == statistics.rest_value and statistics.rest_votes >= STUCK.min_rest_votes:
                    statistics.rest_votes += is_complete and statistics.rest_votes < STUCK.max_rest_votes
                    continue
                run_threshold = self._get_run_threshold(value, threshold)
                if lengths[run] >= run_threshold:
                    started_s = self._get_run_start_s(times_s, edges[run], self._repeating_since_s)
                    row = rows[max(0, edges[run] + int(run_threshold) - 1)]
                    self._raise_if_variable(batch[row : row + 1], value, started_s)
                    if is_complete:
                        self._tracker.clear_event(key, times_s[changes[run]])
                        # A coarse channel has long healthy runs, and its threshold must go on adapting.
                        if run_threshold == min_run_length:
                            statistics.fault_value, statistics.fault_length = value, run_threshold
                elif is_complete:
                    self._vote_for_rest_value(value)
                if is_complete:
                    longest = _update_longest_run(
                        statistics.longest_repeat, lengths[run : run + 1], run_threshold
                    )
                    statistics.longest_repeat = longest
                    threshold = max(min_run_length, STUCK.longest_run_margin * longest)
        self._repeating_since_s = self._get_run_start_s(times_s, edges[-2], self._repeating_since_s)
        statistics.min_value = float(np.fmin.reduce(values[:-1], initial=statistics.min_value))
        statistics.max_value = float(np.fmax.reduce(values[:-1], initial=statistics.max_value))
        if len(held_values := values[held_runs[held_runs < len(changes)]]):
            statistics.min_held_value = min(statistics.min_held_value, float(held_values.min()))
            statistics.held_count += len(held_values)
        statistics.value, statistics.repeat_count = float(values[-1]), int(lengths[-1])

    def _detect_saturation(self, values: Floats, runs: Ints, held_runs: Ints) -> Bools:
        """Return which `runs` are at zero, at the floor or at an earlier maximum, and update the floor."""
        statistics = self.statistics
        minima = np.fmin(statistics.min_value, np.fmin.accumulate(values)[runs])
        maxima = np.fmax.accumulate(np.concatenate([[statistics.max_value], values]))[runs]
        run_values = values[runs]
        is_at_floor = (run_values <= minima) | (run_values == statistics.floor)
        held_minima = np.minimum.accumulate(np.concatenate([[statistics.min_held_value], values[held_runs]]))
        earlier_counts = held_runs.searchsorted(runs)
        has_sample = statistics.held_count + earlier_counts >= STUCK.min_held_count
        is_at_floor |= has_sample & (run_values != 0) & (run_values <= held_minima[earlier_counts])
        if is_at_floor.any():
            statistics.floor = float(run_values[is_at_floor][-1])
        is_saturated: Bools = is_at_floor | (run_values == 0) | (run_values == maxima)
        return is_saturated

    def _get_run_threshold(self, value: float, threshold: float) -> float:
        statistics = self.statistics
        return min(threshold, statistics.fault_length) if value == statistics.fault_value else threshold

    def _vote_for_rest_value(self, value: float) -> None:
        statistics = self.statistics
        if not statistics.rest_votes:
            statistics.rest_value = value
        statistics.rest_votes += 1 if value == statistics.rest_value else -1

    @staticmethod
    def _get_run_start_s(times_s: Floats, index: int, earlier_start_s: float | None) -> float | None:
        """Return the time of a run's first reading. `index` is negative if an earlier batch had it."""
        return times_s.item(index) if index >= 0 else earlier_start_s

    def _raise_if_variable(self, reading: TimedBatch, value: float, started_s: float | None) -> None:
        if self.statistics.change_count >= STUCK.min_change_fraction * self.statistics.value_count:
            message = f"{self._channel} stuck at {format_value(value, self.unit)}"
            self._raise_event(("stuck", self._channel), reading, message, started_s)

    def _raise_event(self, key: EventKey, reading: TimedBatch, message: str, started_s: float | None) -> None:
        channels, samples = {self._channel: 0.0}, reading.select_event_samples()
        time_s = reading.times_s[0]
        self._tracker.raise_event(
            key, time_s, message, started_s=started_s, channels=channels, samples=samples
        )


def compute_min_run_length(mean_gap_s: float) -> float:
    """Return the shortest run, in readings, that can raise an event at one reading per `mean_gap_s`."""
    if not mean_gap_s:
        return math.inf
    return float(max(STUCK.min_run_readings, np.ceil(STUCK.min_run_s / mean_gap_s)))


def _update_longest_run(longest: int, lengths: Ints, threshold: float) -> int:
    """Return the longest healthy run. A faulty run counts as `threshold / 2`, so it cannot mask the next."""
    if not len(lengths):
        return longest
    return max(longest, int(np.where(lengths < threshold, lengths, threshold / 2).max()))
