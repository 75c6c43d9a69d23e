"""Learns the timing of a stream's modes from its usage records, and tracks the anomalies in it.

Durations run on `clock_s`, which counts only observed time, so the model is unaffected by restarts and clock
steps. The schedule runs on Unix time. Neither is learned during an anomaly, so a lasting fault stays one.
"""

from collections.abc import Container, Iterator
from operator import attrgetter

import msgspec
import numpy as np

from agent.timing import schedule
from agent.timing.anomaly import TimingAnomaly
from agent.timing.durations import DurationModel
from agent.timing.parameters import DURATION, SCHEDULE
from agent.timing.schedule import SLOT_COUNT, SLOT_S
from agent.usage.records import UsageRecords
from summaries.usage.statistics import NO_MODE


class _ModeTiming(msgspec.Struct, array_like=True, gc=False):
    tested_from_s: float
    """The end of the mode's warm-up, on `TimingModel.clock_s` like `changed_s`."""
    changed_s: float
    """When the mode was last entered or left, or may have been without being observed."""
    visits: DurationModel = msgspec.field(default_factory=DurationModel)
    absences: DurationModel = msgspec.field(default_factory=DurationModel)
    history: bytes = msgspec.field(default_factory=schedule.create_history)
    slot_duration_s: float = 0.0
    slot_start_count: int = 0
    carried_s: float = 0.0
    """The part of this visit or absence before `changed_s`. It is learned, but not tested."""


class TimingModel(msgspec.Struct, array_like=True, gc=False):
    """The timing of one stream. It can be saved as MessagePack, by field order."""

    modes: dict[int, _ModeTiming] = {}
    current_mode: int = NO_MODE
    """The last observed mode among `modes`."""
    clock_s: float = 0.0
    last_unix_s: float = 0.0
    hidden_s: float = 0.0
    """The length of the current period in a gap, or in modes whose timing is unknown."""
    next_check_s: float = 0.0
    slot_index: int = 0
    slot_coverage_s: float = 0.0
    uncompared_reading_count: float = 0.0
    uncompared_slot_count: int = 0
    extra_margin: float = 0.0
    """The schedule's margins are multiplied by 1 plus this."""
    duration_anomaly: TimingAnomaly | None = None
    schedule_anomaly: TimingAnomaly | None = None
    reading_count: int = 0

    @property
    def anomalies(self) -> list[TimingAnomaly]:
        """The current anomalies, the most specific first."""
        anomalies = filter(None, (self.duration_anomaly, self.schedule_anomaly))
        return sorted(anomalies, key=attrgetter("priority"), reverse=True)

    def retain_modes(self, ids: Container[int]) -> None:
        """Drop the modes that are not in `ids`, because they were merged or renumbered.

        The mode that absorbed one has other durations and starts than before, so those are learned again.
        During an anomaly nothing is dropped, since the fault may have displaced the mode.
        """
        if self.anomalies:
            return
        for mode in [mode for mode in self.modes if mode not in ids]:
            dropped = self.modes.pop(mode)
            is_significant = dropped.visits.weight > DURATION.min_merged_ratio * dropped.absences.weight
            if is_significant and self._is_tested(dropped):
                for timing in self.modes.values():
                    timing.visits, timing.absences = DurationModel(), DurationModel()
                    timing.history = schedule.erase_start_counts(timing.history)

    def process_records(
        self, records: UsageRecords, ids: Container[int], max_mode_count: int, unix_offset_s: float | None
    ) -> Iterator[float]:
        """Learn and test `records`, and yield each time at which `anomalies` may have changed.

        Args:
            records: The next records of the stream.
            ids: The modes that may get a model.
            max_mode_count: The number of modes that may have one.
            unix_offset_s: Unix time minus the records' time; None if it is unknown, which skips the schedule.
        """
        held_modes = records.held_modes
        ends = np.append(np.flatnonzero(held_modes[1:] != held_modes[:-1]), len(records) - 1)
        starts = np.append(0, ends[:-1] + 1)
        columns = (
            held_modes[ends],
            records.times_s[ends],
            np.add.reduceat(records.durations_s, starts),
            ends + 1 - starts,
        )
        for mode, end_s, duration_s, reading_count in zip(*map(np.ndarray.tolist, columns), strict=True):
            if mode not in self.modes and mode in ids:
                self._add_mode(mode, max_mode_count)
            unix_end_s = end_s + (unix_offset_s or 0.0)
            if (gap_s := abs(unix_end_s - duration_s - self.last_unix_s)) > DURATION.min_gap_s:
                self._hide_period(gap_s)
            self.last_unix_s = unix_end_s
            self.reading_count += reading_count
            if self._is_familiar(mode):
                if mode != self.current_mode and self._enter_mode(mode):
                    yield end_s - duration_s
            elif mode in self.modes and not self.hidden_s:
                # The starts of its warm-up are its first reference, so they must not be recorded as none.
                self.modes[mode].slot_start_count += 1
            yield from self._process_run(mode, end_s - duration_s, end_s, reading_count, unix_offset_s)

    def _process_run(
        self, mode: int, start_s: float, end_s: float, reading_count: int, unix_offset_s: float | None
    ) -> Iterator[float]:
        """Add the time from `start_s` to `end_s` in `mode`, in parts that end at each slot or deadline."""
        time_s, timing, is_familiar = start_s, self.modes.get(mode), self._is_familiar(mode)
        while time_s < end_s:
            step_s = min(end_s - time_s, max(self.next_check_s - self.clock_s, 1.0))
            if unix_offset_s is not None:
                slot_index, slot_age_s = divmod(time_s + unix_offset_s, SLOT_S)
                if slot_index != self.slot_index and self._advance_slot(int(slot_index)):
                    yield time_s
                step_s = min(step_s, max(SLOT_S - slot_age_s, 1.0))
                self.slot_coverage_s += step_s
                self.uncompared_reading_count += reading_count * step_s / (end_s - start_s)
                if timing:
                    timing.slot_duration_s += step_s
            time_s, self.clock_s = (
                end_s if step_s == end_s - time_s else time_s + step_s,
                self.clock_s + step_s,
            )
            if is_familiar:
                self.hidden_s = 0.0
            else:
                self._hide_period(step_s)
            if self.clock_s >= self.next_check_s and self._check_durations():
                yield time_s

    def _is_tested(self, timing: _ModeTiming) -> bool:
        return self.clock_s >= timing.tested_from_s

    def _is_familiar(self, mode: int) -> bool:
        """Return whether time in `mode` proves the absence of the others. A new mode may be part of one."""
        timing = self.modes.get(mode)
        return timing is not None and (
            self._is_tested(timing) or not any(map(self._is_tested, self.modes.values()))
        )

    def _add_mode(self, mode: int, max_mode_count: int) -> None:
        if len(self.modes) >= max_mode_count:
            stale_mode = min(self.modes, key=lambda other: self.modes[other].changed_s)
            is_stale = self.clock_s - self.modes[stale_mode].changed_s > DURATION.eviction_s
            if self.anomalies or not is_stale:
                return
            del self.modes[stale_mode]
        self.modes[mode] = _ModeTiming(self.clock_s + DURATION.warm_up_s, self.clock_s)

    def _hide_period(self, duration_s: float) -> None:
        """Restart each visit or absence that the current hidden period is long enough to have interrupted."""
        self.hidden_s += duration_s
        for mode, timing in self.modes.items():
            models = timing.visits, timing.absences
            periods, interruptions = models if mode == self.current_mode else models[::-1]
            if self.hidden_s > DURATION.hidden_fraction * interruptions.typical_s:
                # To learn only what follows a brief hidden period would make the durations too short.
                carried_s = timing.carried_s + self.clock_s - timing.changed_s
                timing.carried_s = carried_s if self.hidden_s < periods.typical_s else 0.0
                timing.changed_s = self.clock_s

    def _enter_mode(self, mode: int) -> bool:
        """End the current visit and the absence of `mode`. Return whether that ends the duration anomaly."""
        entered, anomaly = self.modes[mode], self.duration_anomaly
        entered.slot_start_count += 1
        periods = [(mode, "overdue", entered, entered.absences)]
        if exited := self.modes.get(self.current_mode):
            periods.append((self.current_mode, "too_long", exited, exited.visits))
        self.current_mode, has_recovered = mode, False
        for period_mode, kind, timing, model in periods:
            duration_s, timing.changed_s = self.clock_s - timing.changed_s, self.clock_s
            carried_s, timing.carried_s = timing.carried_s, 0.0
            if not self.anomalies:
                cycle_s = timing.visits.typical_s + timing.absences.typical_s
                model.add_duration(carried_s + duration_s, decay=0.5 ** (cycle_s / DURATION.half_life_s))
            elif anomaly and (anomaly.mode, anomaly.kind) == (period_mode, kind):
                # A visit that is too long may be interrupted, as by a defrost, so a normal one must follow.
                is_normal = model.typical_s / DURATION.limit_factor < duration_s < model.compute_limit_s()
                has_recovered = kind == "overdue" or (is_normal and anomaly.recovery_count > 0)
                anomaly.recovery_count += 1
        if has_recovered:
            self.duration_anomaly = None
            self._discard_recent_slots()
        return has_recovered

    def _check_durations(self) -> bool:
        """Schedule the next check, and return whether a visit or absence has just exceeded its limit."""
        self.next_check_s = self.clock_s + DURATION.min_limit_s
        if self.duration_anomaly:
            return False
        # A visit of one or two readings says little about its true length.
        min_limit_s = DURATION.min_limit_readings * self.clock_s / max(self.reading_count, 1)
        # The current mode is tested first, since a visit that is too long makes the other modes overdue.
        for mode in sorted(self.modes, key=lambda mode: mode != self.current_mode):
            timing, is_current = self.modes[mode], mode == self.current_mode
            model, elapsed_s = (
                timing.visits if is_current else timing.absences,
                self.clock_s - timing.changed_s,
            )
            if timing.changed_s < timing.tested_from_s:
                continue
            if elapsed_s >= (limit_s := max(model.compute_limit_s(), min_limit_s)):
                self.duration_anomaly = TimingAnomaly(
                    "too_long" if is_current else "overdue", mode, elapsed_s, model.typical_s, elapsed_s
                )
                return True
            self.next_check_s = min(self.next_check_s, timing.changed_s + limit_s)
        return False

    def _advance_slot(self, slot_index: int) -> bool:
        """Close the open slot and start `slot_index`. Return whether the schedule was compared."""
        step_count, coverage_s = slot_index - self.slot_index, self.slot_coverage_s
        if -SCHEDULE.slots_per_day < step_count < 0:
            return False  # The clock was set back, and the open slot continues until it catches up.
        is_observed, is_learning = coverage_s >= SCHEDULE.min_coverage * SLOT_S, not self.anomalies
        # The reference has a period of `history_days`, so a longer step only needs the same phase.
        period = SLOT_COUNT - SCHEDULE.slots_per_day
        skipped_count = step_count - 1 if 0 < step_count <= period else (step_count - 1) % period + period
        for timing in self.modes.values():
            slots = [schedule.MISSING_SLOT] * (1 + skipped_count)
            if is_observed:
                start_count = timing.slot_start_count * SLOT_S / coverage_s
                slots[0] = schedule.encode_slot(timing.slot_duration_s / coverage_s, start_count)
            for slot in slots:
                timing.history = schedule.append_slot(timing.history, slot, is_learning=is_learning)
            timing.slot_duration_s, timing.slot_start_count = 0.0, 0
        self.slot_index, self.slot_coverage_s = slot_index, 0.0
        if is_learning:
            self.extra_margin *= 0.5 ** (SLOT_S / SCHEDULE.backoff_half_life_s)
        self.uncompared_slot_count = min(self.uncompared_slot_count + 1, SCHEDULE.slots_per_day)
        if skipped_count or not is_observed or self.uncompared_reading_count < SCHEDULE.min_readings:
            return False
        min_window_slots = self.uncompared_slot_count
        self.uncompared_reading_count, self.uncompared_slot_count = 0.0, 0
        histories = {mode: timing.history for mode, timing in self.modes.items() if self._is_tested(timing)}
        margin_factor = 1 + self.extra_margin
        if histories and (
            self.schedule_anomaly or schedule.can_deviate(histories, margin_factor, min_window_slots)
        ):
            self._update_schedule_anomaly(
                schedule.compare_schedule(histories, margin_factor), min_window_slots
            )
        return bool(histories)

    def _update_schedule_anomaly(
        self, comparison: schedule.ScheduleComparison, min_window_slots: int
    ) -> None:
        anomaly, found = self.schedule_anomaly, comparison.find_anomaly(min_window_slots)
        if anomaly is None:
            self.schedule_anomaly = found
        elif found and found.window_slots <= anomaly.window_slots:
            anomaly.recovery_count = 0
            # The first window may have held only the start of the fault.
            is_faster = (found.kind, found.mode) == ("short_cycling", anomaly.mode) and (
                found.observed > SCHEDULE.revision_ratio * anomaly.observed
            )
            if found.priority > anomaly.priority or (found.kind == anomaly.kind and is_faster):
                self.schedule_anomaly, found.is_explained = found, anomaly.is_explained
        elif (is_normal := comparison.check_recovery(anomaly)) is not None:
            anomaly.recovery_count = anomaly.recovery_count + 1 if is_normal else 0
            if anomaly.recovery_count >= SCHEDULE.recovery_count:
                self.schedule_anomaly = None
                self.extra_margin = SCHEDULE.backoff_factor * (1 + self.extra_margin) - 1
                self._discard_recent_slots()

    def _discard_recent_slots(self) -> None:
        """Keep the hours of a past anomaly out of later windows and out of the reference."""
        for timing in self.modes.values():
            timing.history = schedule.erase_recent_slots(timing.history)
