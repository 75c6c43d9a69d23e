"""Measures usage from the time, mode and running totals of each reading.

A mode is held until the next reading (zero-order hold), so that data sent only on change is weighted by time.

>>> records = UsageMeter().measure_batch(np.arange(5.0), np.array([1, 1, -1, 2, 2]), {})
>>> records.sum_usage().durations_s, records.sum_usage().transitions
({1: 2.0, 2: 2.0}, {(1, 2): 1})
"""

import math
from collections.abc import Mapping

import msgspec
import numpy as np

from agent.usage.counters import CounterTracker
from agent.usage.parameters import METER
from agent.usage.records import UsageRecords
from summaries.core.microclusters import Bools, Floats, Ints
from summaries.usage.statistics import NO_MODE


class _ModeAverages(msgspec.Struct, array_like=True, gc=False):
    """Exponentially weighted sums over the steps that begin in one mode."""

    step_count: float = 0.0
    log_sum: float = 0.0
    log_square_sum: float = 0.0
    rates: tuple[float, ...] = ()
    """Within the mode: the seconds, and then the increase of each of `UsageMeter.counters`."""

    def add_steps(self, count: float, log_sum: float, log_square_sum: float) -> float:
        """Add the logarithms of `count` steps, and return the length above which a step is a gap."""
        decay = math.exp(-count / METER.step_window)
        self.step_count = decay * self.step_count + count
        self.log_sum = decay * self.log_sum + log_sum
        self.log_square_sum = decay * self.log_square_sum + log_square_sum
        if not self.step_count:
            return METER.min_gap_s
        mean = self.log_sum / self.step_count
        deviation = math.sqrt(max(0.0, self.log_square_sum / self.step_count - mean**2))
        limit_s = METER.gap_factor * math.exp(mean + METER.gap_deviations * deviation)
        return min(max(limit_s, METER.min_gap_s), METER.max_hold_s)


class UsageMeter(msgspec.Struct, omit_defaults=True, gc=False):
    """The state between a stream's batches. It can be saved as MessagePack."""

    last_time_s: float | None = None
    last_mode: int = NO_MODE
    visit_mode: int = NO_MODE
    """The last mode other than -1."""
    visit_s: float = math.nan
    """The time in `visit_mode` since it was entered; NaN if that was partly unobserved."""
    averages: dict[int, _ModeAverages] = {}
    counters: dict[str, CounterTracker] = {}
    deferred: tuple[tuple[float, dict[str, float]], ...] = ()
    """The time and running totals of the last readings, if they may be a ramp to the next mode."""

    def mark_gap(self) -> None:
        """Make the step to the next reading a gap, as after a restart."""
        self.last_time_s, self.deferred = None, ()

    def measure_batch(
        self, times_s: Floats, modes: Ints, counters: Mapping[str, Floats], *, is_last: bool = False
    ) -> UsageRecords:
        """Return the records of the next readings. Up to three with no mode may wait for the next call.

        Args:
            times_s: Shape (n,), non-decreasing. n must be at least 1.
            modes: Shape (n,); -1 for no mode.
            counters: The values of each running total, with NaN for a missing one.
            is_last: Whether no readings follow, so that none may wait.
        """
        if self.deferred:
            times_s, modes, counters = self._prepend_deferred(times_s, modes, counters)
        previous_s = times_s[0] if self.last_time_s is None else min(self.last_time_s, times_s[0])
        steps_s = times_s - np.append(previous_s, times_s[:-1])
        if modes.min() == NO_MODE:
            modes, ready_count = self._assign_ramps(modes, steps_s)
            if ready_count < len(modes) and not is_last:
                self.deferred = tuple(
                    (times_s.item(row), {name: values.item(row) for name, values in counters.items()})
                    for row in range(ready_count, len(modes))
                )
                if not ready_count:
                    return UsageRecords.create_empty()
                times_s, modes, steps_s = times_s[:ready_count], modes[:ready_count], steps_s[:ready_count]
        held_modes = np.append(self.last_mode, modes[:-1])
        ids, codes = _encode_modes(held_modes)
        is_gap = self._find_gaps(steps_s, ids, codes)
        is_gap[0] |= self.last_time_s is None
        held_modes[is_gap], steps_s[is_gap] = NO_MODE, 0.0
        exited_modes, dwells_s = self._find_transitions(modes, held_modes, steps_s, is_gap)
        increases = self._attribute_increases(counters, modes, held_modes, steps_s, is_gap)
        self.last_time_s, self.last_mode = times_s.item(-1), modes.item(-1)
        while len(self.averages) > METER.max_mode_count:
            del self.averages[next(iter(self.averages))]
        return UsageRecords(times_s, modes, held_modes, steps_s, exited_modes, dwells_s, increases)

    def _prepend_deferred(
        self, times_s: Floats, modes: Ints, counters: Mapping[str, Floats]
    ) -> tuple[Floats, Ints, dict[str, Floats]]:
        deferred, self.deferred = self.deferred, ()
        missing = np.full(len(modes), np.nan)
        return (
            np.append([time_s for time_s, _ in deferred], times_s),
            np.append([NO_MODE] * len(deferred), modes),
            {
                name: np.append([row.get(name, np.nan) for _, row in deferred], counters.get(name, missing))
                for name in {**deferred[-1][1], **counters}
            },
        )

    def _assign_ramps(self, modes: Ints, steps_s: Floats) -> tuple[Ints, int]:
        """Return `modes` with each ramp in the next mode, and the row count before an unfinished ramp."""
        row_count = len(modes)
        rows, has_mode = np.arange(row_count), modes != NO_MODE
        before_first = -1 if self.last_mode != NO_MODE else -1 - METER.max_ramp_readings
        previous_rows = np.maximum.accumulate(np.where(has_mode, rows, before_first))
        next_rows = np.minimum.accumulate(np.where(has_mode, rows, row_count)[::-1])[::-1]
        is_ramp = next_rows - previous_rows <= METER.max_ramp_readings + 1
        is_held = np.append(steps_s[1:], 0.0) > np.maximum(
            METER.max_ramp_step_ratio * steps_s, METER.min_gap_s
        )
        assigned = np.where(is_ramp & ~is_held, np.append(modes, NO_MODE)[next_rows], modes)
        return assigned, previous_rows.item(-1) + 1 if is_ramp[-1] else row_count

    def _find_gaps(self, steps_s: Floats, ids: list[int], codes: Ints) -> Bools:
        """Mark the steps that are too long for their mode, whose steps are modelled as log-normal."""
        is_positive = steps_s > 0
        logs = np.log(steps_s, out=np.zeros(len(steps_s)), where=is_positive)
        sums = [np.bincount(codes, weights).tolist() for weights in (is_positive, logs, logs**2)]
        limits_s = []
        for mode, *mode_sums in zip(ids, *sums, strict=True):
            averages = self.averages[mode] = self.averages.pop(mode, _ModeAverages())
            limits_s.append(averages.add_steps(*mode_sums))
        return steps_s > np.take(limits_s, codes)

    def _find_transitions(
        self, modes: Ints, held_modes: Ints, steps_s: Floats, is_gap: Bools
    ) -> tuple[Ints, Floats]:
        """Return `UsageRecords.exited_modes` and `dwells_s`. Readings with no mode do not end a visit."""
        exited_modes, dwells_s = np.full(len(modes), NO_MODE), np.full(len(modes), np.nan)
        rows = np.flatnonzero(modes != NO_MODE)
        previous_modes = np.append(self.visit_mode, modes[rows])
        is_change = modes[rows] != previous_modes[:-1]
        changes = rows[is_change]
        visit_steps_s = np.where(is_gap, np.nan, steps_s * (held_modes != NO_MODE))
        visits_s = np.add.reduceat(np.append(visit_steps_s, 0.0), np.append(0, changes + 1))
        visits_s[0] += self.visit_s
        exited_modes[changes] = previous_modes[:-1][is_change]
        # The start of a visit is unknown if it is the first, or if it began in a gap.
        visits_s[1:][is_gap[changes] | (exited_modes[changes] == NO_MODE)] = np.nan
        dwells_s[changes] = visits_s[:-1]
        self.visit_mode, self.visit_s = previous_modes.item(-1), visits_s.item(-1)
        return exited_modes, dwells_s

    def _attribute_increases(
        self, counters: Mapping[str, Floats], modes: Ints, held_modes: Ints, steps_s: Floats, is_gap: Bools
    ) -> dict[str, Floats]:
        """Return `UsageRecords.increases`.

        A mode changes at an unknown time within a step. If the next mode consumes faster, the held mode gets
        only its usual consumption, so that a start's energy is not attributed to standby.
        """
        for name in counters:
            self.counters.setdefault(name, CounterTracker())
        if not self.counters:
            return {}
        missing = np.full(len(modes), np.nan)
        increases, gap_increases = np.stack(
            [
                tracker.compute_increases(counters.get(name, missing)[: len(modes)], is_gap)
                for name, tracker in self.counters.items()
            ]
        ).T
        weights = np.where(modes == held_modes, 1.0, METER.transition_weight) * ~is_gap
        ids, codes = _encode_modes(np.append(held_modes, modes))
        held_codes, next_codes = codes[: len(modes)], codes[len(modes) :]
        columns = np.column_stack([steps_s, increases]) * weights[:, None]
        sums = np.array([np.bincount(held_codes, column, len(ids)) for column in columns.T], float).T
        for mode, row in zip(ids, sums, strict=True):
            averages = self.averages.setdefault(mode, _ModeAverages())
            row[: len(averages.rates)] += np.array(averages.rates)
            averages.rates = tuple(row.tolist())
        durations_s: Floats = sums[:, :1].copy()
        durations_s[durations_s <= 0] = np.nan
        rates: Floats = sums[:, 1:] / durations_s
        is_faster: Bools = rates[next_codes] > rates[held_codes]
        usual_increases: Floats = rates[held_codes] * steps_s[:, None]
        held = increases.copy()
        np.minimum(increases, usual_increases, out=held, where=is_faster)
        return dict(
            zip(self.counters, np.stack([held.T, (increases - held).T, gap_increases.T], axis=2), strict=True)
        )


def _encode_modes(modes: Ints) -> tuple[list[int], Ints]:
    """Return the distinct `modes`, and the index of each of `modes` among them."""
    ids = np.flatnonzero(np.bincount(modes + 1)) - 1
    return ids.tolist(), ids.searchsorted(modes)
