"""Usage as it is shown. Field names are the JSON keys of `replay`, the API and the interval message."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Self

import msgspec

from summaries.modes.mode import Mode
from summaries.usage.statistics import NO_MODE, Usage


class DwellBin(msgspec.Struct, frozen=True):
    """The number of completed visits that lasted from `from_s` to under `to_s`."""

    from_s: float
    to_s: float
    count: int


class Transition(msgspec.Struct, frozen=True):
    """The number of changes from one mode to another."""

    source: int = msgspec.field(name="from")
    target: int = msgspec.field(name="to")
    count: int


class ModeUsage(msgspec.Struct, frozen=True, omit_defaults=True):
    """The usage of one mode. The id -1 has the time in no mode, and the running totals' increase in gaps."""

    id: int
    duration_s: float
    starts: int
    counters: dict[str, float]
    median_dwell_s: float | None = None
    dwell_histogram: list[DwellBin] = []


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamMode(Mode):
    """A stream's mode, with its time, starts and running totals in a period."""

    duration_s: float
    starts: int
    counters: dict[str, float]


class UsageSummary(msgspec.Struct, frozen=True):
    """The time, starts and running totals of each mode in a period, the longest first."""

    duration_s: float
    counters: dict[str, float]
    modes: list[ModeUsage]
    transitions: list[Transition]
    estimated_s: float
    """The part of `duration_s` from gateways of release 0.1, which count no starts and no running totals."""

    @classmethod
    def from_usage(cls, usage: Usage) -> Self:
        modes = [
            msgspec.structs.replace(
                mode,
                median_dwell_s=usage.estimate_median_dwell_s(mode.id),
                dwell_histogram=[DwellBin(*entry) for entry in usage.get_dwell_histogram(mode.id)],
            )
            for mode in _summarize_modes(usage)
        ]
        transitions = [Transition(*pair, count) for pair, count in sorted(usage.transitions.items())]
        counters = _round_values(usage.sum_counters())
        return cls(round(usage.duration_s, 3), counters, modes, transitions, round(usage.estimated_s, 3))

    def get_mode(self, mode: int) -> ModeUsage:
        return _find_mode(self.modes, mode, self.counters)

    def annotate_modes(self, modes: Iterable[Mode]) -> tuple[StreamMode, ...]:
        return tuple(
            StreamMode(
                *(getattr(mode, field.name) for field in fields(Mode)),
                duration_s=(usage := self.get_mode(mode.id)).duration_s,
                starts=usage.starts,
                counters=usage.counters,
            )
            for mode in modes
        )


class DailyUsage(msgspec.Struct, frozen=True):
    """The time, starts and running totals of each mode on one calendar day."""

    date: datetime.date
    duration_s: float
    counters: dict[str, float]
    modes: list[ModeUsage]
    day_count: int = 1
    """Above 1 where old days have been rolled up. `date` is then the first of them."""

    @classmethod
    def from_usage(cls, date: datetime.date, usage: Usage, day_count: int = 1) -> Self:
        counters = _round_values(usage.sum_counters())
        return cls(date, round(usage.duration_s, 3), counters, _summarize_modes(usage), day_count)

    def get_mode(self, mode: int) -> ModeUsage:
        return _find_mode(self.modes, mode, self.counters)


def _summarize_modes(usage: Usage) -> list[ModeUsage]:
    starts = usage.count_starts()
    ids = {*usage.durations_s, *starts, *(mode for mode, _ in usage.counters)}
    modes = [
        ModeUsage(
            mode,
            round(usage.durations_s.get(mode, 0.0), 3),
            starts.get(mode, 0),
            _round_values(usage.get_mode_counters(mode)),
        )
        for mode in ids
    ]
    return sorted(modes, key=lambda mode: (mode.id == NO_MODE, -mode.duration_s, mode.id))


def _find_mode(modes: list[ModeUsage], mode_id: int, counters: dict[str, float]) -> ModeUsage:
    unused = ModeUsage(mode_id, 0.0, 0, dict.fromkeys(counters, 0.0))
    return next((mode for mode in modes if mode.id == mode_id), unused)


def _round_values(increases: dict[str, float]) -> dict[str, float]:
    """Remove the floating-point error that the differences of a large running total accumulate."""
    return {name: float(f"{increase:.10g}") for name, increase in sorted(increases.items())}
