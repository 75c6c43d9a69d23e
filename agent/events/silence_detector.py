"""Raises a `silent` event when no reading arrives within a configured or learned timeout."""

import msgspec
import numpy as np

from agent.events.parameters import SILENCE
from agent.events.tracker import EventKey, EventTracker
from summaries.core.microclusters import Floats

SILENT_KEY: EventKey = ("silent", "")


class ArrivalStatistics(msgspec.Struct):
    mean_gap_s: float = msgspec.field(default=0.0, name="usual_gap_s")
    gap_count: int = msgspec.field(default=0, name="gaps")
    pauses: list[tuple[float, float]] = []
    """The duration of each pause and its expiry time on `clock_s`, longest first."""
    clock_s: float = 0.0
    """The sum of all gaps, which excludes the agent's downtime."""


class SilenceDetector:
    """Learns the timeout from inter-arrival times, unless `timeout_s` is given.

    A learned timeout never expires before `warm_up_end_s`, which each method takes.
    """

    def __init__(self, tracker: EventTracker, timeout_s: float | None) -> None:
        self._tracker = tracker
        self._timeout_s = timeout_s
        self.statistics = ArrivalStatistics()
        self._last_seen_s: float | None = None

    def restart_timeout(self, now_s: float) -> None:
        """Measure silence from `now_s`, since arrivals during the agent's downtime are unknown."""
        self._last_seen_s = now_s

    def skip_time(self, step_s: float) -> None:
        """Exclude from the silence a step of `step_s` in the stream's clock, which took no real time."""
        if self._last_seen_s is not None:
            self._last_seen_s += step_s

    def record_arrival(self, time_s: float, *, warm_up_end_s: float) -> None:
        if self._last_seen_s is not None:
            gap_s = time_s - self._last_seen_s
            if gap_s > SILENCE.min_timeout_s or self._timeout_s:
                self.check_timeout(time_s, warm_up_end_s=warm_up_end_s)
                if gap_s > _compute_min_pause_s(self.statistics.mean_gap_s) and self.statistics.gap_count:
                    gap_s = self._record_pause(gap_s, is_warming_up=self._last_seen_s < warm_up_end_s)
            self._record_gaps(gap_s, 1)
        self._last_seen_s = time_s
        self._tracker.clear_event(SILENT_KEY, time_s)

    def record_arrivals(self, times_s: Floats, *, warm_up_end_s: float) -> None:
        """Vectorized `record_arrival`: only the pauses in `times_s` are processed one by one."""
        self.record_arrival(float(times_s[0]), warm_up_end_s=warm_up_end_s)
        gaps_s = np.diff(times_s)
        if not len(gaps_s):
            return
        typical_gap_s = self.statistics.mean_gap_s or float(np.sort(gaps_s)[len(gaps_s) // 2])
        is_regular = gaps_s <= min(_compute_min_pause_s(typical_gap_s), self._timeout_s or np.inf)
        if is_regular.any():
            self._record_gaps(float(gaps_s[is_regular].mean()), int(is_regular.sum()))
        for row in np.flatnonzero(~is_regular):
            self._last_seen_s = float(times_s[row])
            self.record_arrival(float(times_s[row + 1]), warm_up_end_s=warm_up_end_s)
        self._last_seen_s = float(times_s[-1])

    def check_timeout(self, now_s: float, *, warm_up_end_s: float) -> None:
        last_seen_s = self._last_seen_s
        if last_seen_s is None or now_s - last_seen_s <= (self._timeout_s or SILENCE.min_timeout_s):
            return
        if self._timeout_s:
            deadline_s = last_seen_s + self._timeout_s
        else:
            deadline_s = max(last_seen_s + self._compute_learned_timeout_s(), warm_up_end_s)
        if now_s > deadline_s:
            self._tracker.raise_event(SILENT_KEY, deadline_s, "Readings stopped", started_s=last_seen_s)

    def _compute_learned_timeout_s(self) -> float:
        pauses, count = self.statistics.pauses, SILENCE.recurring_pause_count
        recurring_s = pauses[count - 1][0] if len(pauses) >= count else 0.0
        min_pause_s = _compute_min_pause_s(self.statistics.mean_gap_s)
        return max(min_pause_s, SILENCE.recurring_pause_margin * recurring_s)

    def _record_pause(self, pause_s: float, is_warming_up: bool) -> float:
        """Store the pause, and return the part of `pause_s` that counts toward the mean gap."""
        statistics = self.statistics
        gap_s = _compute_min_pause_s(statistics.mean_gap_s)
        statistics.clock_s += pause_s - gap_s
        if is_warming_up:
            expiry_s = statistics.clock_s + SILENCE.warm_up_pause_retention_s
            statistics.pauses += [(pause_s, expiry_s)] * SILENCE.recurring_pause_count
        else:
            statistics.pauses.append((pause_s, statistics.clock_s + SILENCE.pause_retention_s))
        statistics.pauses = sorted(statistics.pauses, reverse=True)[: SILENCE.max_pause_count]
        return gap_s

    def _record_gaps(self, mean_gap_s: float, count: int) -> None:
        statistics = self.statistics
        statistics.gap_count = min(statistics.gap_count, SILENCE.mean_window_gaps) + count
        statistics.mean_gap_s += (mean_gap_s - statistics.mean_gap_s) * count / statistics.gap_count
        statistics.clock_s += mean_gap_s * count
        if statistics.pauses:
            statistics.pauses = [pause for pause in statistics.pauses if pause[1] > statistics.clock_s]


def _compute_min_pause_s(mean_gap_s: float) -> float:
    return max(SILENCE.min_timeout_s, SILENCE.pause_gap_factor * mean_gap_s)
