"""The usage between consecutive readings, and its sums over intervals."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec
import numpy as np

from summaries.core.microclusters import Floats, Ints
from summaries.usage.statistics import NO_MODE, Usage, compute_dwell_bins


class UsageRecords(msgspec.Struct, frozen=True, eq=False):
    """One row for each of n readings, which describes the step from the previous reading."""

    times_s: Floats
    modes: Ints
    held_modes: Ints
    """The mode during the step: that of the previous reading, or -1 in a gap."""
    durations_s: Floats
    """The length of the step; 0 for a gap."""
    exited_modes: Ints
    """The mode that a transition at this reading leaves; -1 if there is no transition."""
    dwells_s: Floats
    """The length of the visit that a transition ends; NaN if there is none, or it was partly unobserved."""
    increases: dict[str, Floats]
    """By running total, shape (n, 3): its increase in `held_modes`, in `modes` and over a gap."""

    @classmethod
    def create_empty(cls) -> Self:
        floats, ints = np.empty(0), np.empty(0, np.int64)
        return cls(floats, ints, ints, floats, ints, floats, {})

    def __len__(self) -> int:
        return len(self.times_s)

    def __getitem__(self, rows: slice) -> Self:
        *columns, increases = msgspec.structs.astuple(self)
        columns = [*(column[rows] for column in columns), {name: increases[name][rows] for name in increases}]
        return type(self)(*columns)

    def append_records(self, later: UsageRecords) -> UsageRecords:
        if not len(self):
            return later
        pairs = zip(msgspec.structs.astuple(self)[:-1], msgspec.structs.astuple(later)[:-1], strict=True)
        columns: list[Any] = [np.concatenate(pair) for pair in pairs]
        increases = {
            name: np.concatenate(
                [part.increases.get(name, np.zeros((len(part), 3))) for part in (self, later)]
            )
            for name in self.increases | later.increases
        }
        columns.append(increases)
        return UsageRecords(*columns)

    def summarize_intervals(self, ends: Sequence[int]) -> list[Usage]:
        """Return the usage of the rows before each of `ends`, which ascend, from the previous end."""
        usages = [Usage() for _ in ends]
        if not (row_count := ends[-1] if ends else 0):
            return usages
        modes, held_modes = self.modes[:row_count], self.held_modes[:row_count]
        is_run_start = np.ones(row_count + 1, bool)
        is_run_start[1:-1] = (modes[1:] != modes[:-1]) | (held_modes[1:] != held_modes[:-1])
        is_run_start[ends] = True
        starts = np.flatnonzero(is_run_start[:-1])
        targets = [usages[index] for index in np.searchsorted(ends, starts, side="right").tolist()]
        run_modes, run_held_modes = modes[starts].tolist(), held_modes[starts].tolist()
        durations_s = np.add.reduceat(self.durations_s[:row_count], starts).tolist()
        for usage, mode, duration_s in zip(targets, run_held_modes, durations_s, strict=True):
            if duration_s:
                usage.durations_s[mode] = usage.durations_s.get(mode, 0.0) + duration_s
        for name, increases in self.increases.items():
            sums = np.add.reduceat(increases[:row_count], starts)
            for column, column_modes in enumerate((run_held_modes, run_modes, [NO_MODE] * len(starts))):
                for run in np.flatnonzero(sums[:, column]).tolist():
                    counters, key = targets[run].counters, (column_modes[run], name)
                    counters[key] = counters.get(key, 0.0) + sums.item(run, column)
        if len(runs := np.flatnonzero(self.exited_modes[starts] != NO_MODE)):
            dwells_s = self.dwells_s[starts[runs]]
            bins = np.where(np.isnan(dwells_s), -1, compute_dwell_bins(np.nan_to_num(dwells_s))).tolist()
            exited_modes = self.exited_modes[starts[runs]].tolist()
            for run, exited, index in zip(runs.tolist(), exited_modes, bins, strict=True):
                usage, pair = targets[run], (exited, run_modes[run])
                usage.transitions[pair] = usage.transitions.get(pair, 0) + 1
                if index >= 0:
                    usage.dwell_counts[exited, index] = usage.dwell_counts.get((exited, index), 0) + 1
        return usages

    def sum_usage(self) -> Usage:
        return self.summarize_intervals([len(self)])[0]
