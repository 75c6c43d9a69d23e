"""The gateway's monotonic clock, and the mapping from its times to Unix times.

The clock does not advance while the agent is off, so downtime causes no decay. Each run has its own
offset to Unix time. The offset is applied when a report is published, so a report that was created
before the system clock was set still gets the correct time. A system clock that disagrees with a
collector's is corrected in the same way.

>>> clock = Clock("run", now_s=500.0, unix_s=3.0)  # The system clock reads 1970.
>>> clock.advance(510.0, unix_s=1_800_000_010.0)   # NTP has set it.
>>> clock.get_time_mapping("run").to_unix(0.0)
1800000000.0
"""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

import msgspec

from summaries.core.microclusters import Bools, Floats
from transport.limits import MAX_TIMESTAMP_S

# A system clock outside the years 2020 to 2099 is treated as not set.
_MIN_SYSTEM_TIME_S, _MAX_SYSTEM_TIME_S = 1_577_836_800.0, 4_102_444_800.0
_MAX_RUN_OFFSETS = 16
_RUN_GAP_S = 0.001  # Makes the time ranges of consecutive runs disjoint.
# The year 1980. A log file can predate any gateway, but a device that reports 1970 has no clock.
_MIN_READING_TIME_S = 315_532_800.0
_MAX_READING_SKEW_S = 900.0
# A smaller difference from a collector's clock is not corrected, nor reported as a possible error.
_SKEW_TOLERANCE_S = 600.0
# Above the error of one measurement. A smaller change of the system clock or of its skew is ignored.
_MIN_STEP_S = 30.0


class RunClockOffset(msgspec.Struct, array_like=True):
    """The clock offset of one run of the agent. It is stored by field order."""

    run_id: str
    started_s: float
    offset_s: float | None
    """Unix time minus gateway time; None if the system clock was never set in this run."""
    skew_s: float | None = None
    """The system clock minus a collector's, which `offset_s` excludes; None if it has not been measured."""


class TimeMapping(NamedTuple):
    """A function from gateway time to Unix time, and whether its offset is only an estimate."""

    to_unix: Callable[[float], float]
    is_uncertain: bool
    offset_s: float
    """The offset for the times at which the run itself was executing."""
    skew_s: float | None = None


class Clock:
    """A monotonic clock that continues across restarts.

    Args:
        run_id: The id of the current run.
        now_s: The current value of any monotonic clock.
        unix_s: The current value of the system clock, which may not be set.
        resume_s: The gateway time at which the previous run ended.
        run_offsets: The saved offsets of earlier runs, oldest first.
    """

    def __init__(
        self,
        run_id: str,
        *,
        now_s: float,
        unix_s: float,
        resume_s: float = 0.0,
        run_offsets: Sequence[RunClockOffset] = (),
    ) -> None:
        self.run_id = run_id
        resume_s += _RUN_GAP_S if run_offsets else 0.0
        self.now_s = resume_s
        self.run_offsets = [*run_offsets[1 - _MAX_RUN_OFFSETS :], RunClockOffset(run_id, resume_s, None)]
        self._monotonic_offset_s = resume_s - now_s
        self._estimated_offset_s = 0.0
        self._system_offset_s = 0.0
        self.advance(now_s, unix_s)

    @property
    def offset_s(self) -> float | None:
        """Unix time minus gateway time in this run; None until the system clock is set."""
        return self.run_offsets[-1].offset_s

    @property
    def skew_s(self) -> float | None:
        """The corrected error of the system clock; None if it has not been measured since its last step."""
        return self.run_offsets[-1].skew_s

    @property
    def unix_s(self) -> float:
        """The best estimate of the current Unix time."""
        return self.now_s + (self._estimated_offset_s if self.offset_s is None else self.offset_s)

    def advance(self, now_s: float, unix_s: float | None = None) -> None:
        """Advance to the monotonic time `now_s`, and update this run's offset if `unix_s` is given."""
        self.now_s = max(self.now_s, now_s + self._monotonic_offset_s)
        if unix_s is None:
            return
        run, previous_offset_s = self.run_offsets[-1], self._system_offset_s
        self._system_offset_s = unix_s - self.now_s
        if abs(self._system_offset_s - previous_offset_s) > _MIN_STEP_S:
            run.skew_s = None
        if run.skew_s or _MIN_SYSTEM_TIME_S <= unix_s < _MAX_SYSTEM_TIME_S:
            run.offset_s = self._system_offset_s - (run.skew_s or 0.0)
        elif self.offset_s is None:
            self._estimated_offset_s = min(max(unix_s, 0.0), MAX_TIMESTAMP_S / 2) - self.now_s

    def synchronize_time(self, collector_unix_s: float) -> None:
        """Measure the system clock against `collector_unix_s`, a collector's current time, and correct it."""
        if not _MIN_SYSTEM_TIME_S <= collector_unix_s < _MAX_SYSTEM_TIME_S:
            return
        run, skew_s = self.run_offsets[-1], self.now_s + self._system_offset_s - collector_unix_s
        if abs(skew_s) <= _SKEW_TOLERANCE_S:
            skew_s = 0.0
        if run.skew_s is None or abs(skew_s - run.skew_s) > _MIN_STEP_S:
            run.skew_s, run.offset_s = skew_s, self._system_offset_s - skew_s

    def find_unverified_runs(self) -> list[tuple[RunClockOffset, float]]:
        """Return the latest earlier runs that never reached a collector, each with its largest possible lag.

        A run's true offset is at most the current one, so the lag is their difference. It is negative for
        a clock that was ahead. Call it after `synchronize_time`.
        """
        runs = takewhile(lambda run: run.skew_s is None, reversed(self.run_offsets[:-1]))
        lags_s = [(run, self.unix_s - self.now_s - run.offset_s) for run in runs if run.offset_s is not None]
        return [(run, lag_s) for run, lag_s in lags_s if abs(lag_s) > _SKEW_TOLERANCE_S]

    def correct_skew(self, unix_s: Floats) -> Floats:
        """Return `unix_s`, corrected if a program on this computer took them from its skewed system clock."""
        if self.skew_s and abs(unix_s[-1] - self.skew_s - self.unix_s) < _SKEW_TOLERANCE_S / 2:
            return unix_s - self.skew_s
        return unix_s

    def is_plausible(self, unix_s: Floats) -> Bools:
        """Return a mask of the timestamps in `unix_s` that are neither before 1980 nor in the future."""
        max_s = _MAX_SYSTEM_TIME_S if self.offset_s is None else self.unix_s + _MAX_READING_SKEW_S
        return (unix_s >= _MIN_READING_TIME_S) & (unix_s <= max_s)

    def get_time_mapping(self, run_id: str, fallback_offset_s: float | None = None) -> TimeMapping:
        """Return the mapping for the times in the reports of `run_id`.

        `fallback_offset_s` is used if the run is too old to be in `run_offsets`.
        """
        runs = self.run_offsets
        run_index = next((index for index, run in enumerate(runs) if run.run_id == run_id), None)
        if run_index is None and fallback_offset_s is not None:
            return TimeMapping(fallback_offset_s.__add__, False, fallback_offset_s)
        offset_s = self._find_known_offset(run_index or 0)
        if run_index is None or runs[run_index].offset_s is None:
            return TimeMapping(offset_s.__add__, True, offset_s)

        def to_unix(time_s: float) -> float:
            # An event may have been raised in an earlier run, which has a different offset.
            index = max((i for i in range(run_index + 1) if runs[i].started_s <= time_s), default=0)
            return time_s + self._find_known_offset(index)

        return TimeMapping(to_unix, False, offset_s, runs[run_index].skew_s)

    def _find_known_offset(self, start_index: int) -> float:
        """Return the first known offset from `start_index` on, which assumes no downtime in between."""
        offsets = (run.offset_s for run in self.run_offsets[start_index:] if run.offset_s is not None)
        return next(offsets, self._estimated_offset_s)
