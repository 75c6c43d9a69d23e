"""Raises a `limit` event when a channel stays outside its configured range for the configured duration."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from agent.events.batch import TimedBatch
from agent.events.mode_condition import ModeCondition
from agent.events.parameters import LIMIT
from agent.events.tracker import EventKey, EventTracker
from summaries.core.microclusters import Bools, Floats, Ints
from summaries.modes.mode import Mode
from summaries.units import format_duration, format_value
from transport.protocol.stream_settings import Limit


def build_limit_key(channel: str, index: int) -> EventKey:
    """Return the key of the limit at `index` among those of `channel`. No channel's name has a NUL."""
    return "limit", f"{channel}\0{index}" if index else channel


class LimitDetector:
    """Checks one channel from its first reading. Clearing is debounced with exponential backoff."""

    def __init__(self, tracker: EventTracker, key: EventKey, channel: str, limit: Limit) -> None:
        self._tracker = tracker
        self._channel = channel
        self._key = key
        self.limit = limit
        self.unit = ""
        self._condition = None if limit.mode is None else ModeCondition(limit.mode, channel)
        self._is_outside = False
        self._run_start_s = 0.0
        self._run_length = 0
        self._cleared_s = -math.inf
        self._hold_s = 0.0

    def process_batch(self, batch: TimedBatch, labels: Ints, get_modes: Callable[[], Sequence[Mode]]) -> None:
        """Check `batch`, whose mode ids are `labels`. Outside the limit's mode, any value is in range."""
        if self._channel not in batch.channels:
            return
        column = batch.values[:, batch.channels.index(self._channel)]
        rows = np.flatnonzero(~np.isnan(column))
        if not len(rows):
            return
        column, times_s = column[rows], batch.times_s[rows]
        low, high = self.limit.bounds
        is_outside = (column < low) | (column > high)
        if self._condition:
            is_outside &= self._condition.evaluate_batch(batch, labels, get_modes())[rows]
        durations_s, run_lengths = self._track_runs(is_outside, times_s)
        can_raise = is_outside & (durations_s >= self.limit.for_s)
        can_clear = ~is_outside & (run_lengths >= LIMIT.clear_readings)
        row = 0
        while True:
            is_open = self._tracker.get_open_event(self._key) is not None
            triggers = can_clear[row:] & (durations_s[row:] >= self._hold_s) if is_open else can_raise[row:]
            if not triggers.any():
                return
            row += int(triggers.argmax())
            if is_open:
                self._cleared_s = times_s.item(row)
                self._tracker.clear_event(self._key, self._cleared_s)
            else:
                violation = batch[rows[max(0, row + 1 - run_lengths[row]) : row + 1]]
                self._raise_event(column.item(row), violation, durations_s.item(row))

    def _track_runs(self, is_outside: Bools, times_s: Floats) -> tuple[Floats, Ints]:
        """Return, for each reading, the duration and length of its run of equal `is_outside` values."""
        rows = np.arange(len(is_outside))
        is_crossing = np.diff(is_outside, prepend=self._is_outside)
        start_rows = np.maximum.accumulate(np.where(is_crossing, rows, -1))
        start_s = np.where(start_rows < 0, self._run_start_s, times_s[start_rows])
        run_lengths = 1 + rows - np.where(start_rows < 0, -self._run_length, start_rows)
        self._is_outside, self._run_start_s = bool(is_outside[-1]), float(start_s[-1])
        self._run_length = int(run_lengths[-1])
        return times_s - start_s, run_lengths

    def _raise_event(self, value: float, violation: TimedBatch, duration_s: float) -> None:
        time_s = violation.times_s.item(-1)
        is_flapping = time_s - self._cleared_s < LIMIT.max_hold_s
        next_hold_s = min(max(LIMIT.min_hold_s, LIMIT.hold_backoff_factor * self._hold_s), LIMIT.max_hold_s)
        self._hold_s = next_hold_s if is_flapping else 0.0
        limit, unit = self.limit, self.unit
        low, high = limit.bounds
        side, bound = ("above", high) if value > high else ("below", low)
        duration = f" for {format_duration(limit.for_s)}" if limit.for_s else ""
        conditions = duration + limit.format_condition()
        self._tracker.raise_event(
            self._key,
            time_s,
            f"{self._channel} {side} {format_value(bound, unit)}{conditions}: {format_value(value, unit)}",
            channels={self._channel: value - bound},
            samples=violation.select_event_samples(),
            started_s=time_s - duration_s,
            severity=limit.severity,
        )
