"""Detects columns of Unix timestamps by their values, whatever their names."""

from dataclasses import replace

import numpy as np

from summaries.core.microclusters import Floats
from summaries.units import DAY_S
from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.fields.roles import RoleResolver, is_quantity_name
from transport.decoding.fields.timestamps import scale_epochs
from transport.decoding.parameters import TABLE_PARAMETERS
from transport.decoding.rows import ParsedRows
from transport.limits import MAX_TRACKED_CHANNELS


class EpochFilter:
    """Masks epoch columns. In a file whose rows have no time, an advancing one becomes their time."""

    def __init__(self, roles: RoleResolver, diagnostics: DecodeDiagnostics, *, is_file: bool) -> None:
        self._roles = roles
        self._diagnostics = diagnostics
        self._is_file = is_file
        self._quantities: set[str] = set()
        """The channels with large values that their names or their other values show not to be times."""
        self._time_channel: str | None = None

    def remove_epochs(self, rows: ParsedRows) -> ParsedRows:
        low_s, high_s = TABLE_PARAMETERS.epoch_range_s
        for column in np.flatnonzero((rows.values >= low_s).any(axis=0)).tolist():
            name, values = rows.channels[column], rows.values[:, column]
            if name in self._quantities or self._roles.is_kept(name):
                continue
            unix_s = scale_epochs(values)
            present_s = unix_s[unix_s > 0]  # An unset timestamp is often 0.
            is_near_time = rows.times is not None and bool((np.abs(unix_s - rows.times) < DAY_S).all())
            is_in_range = low_s <= present_s.min() and present_s.max() < high_s
            if not is_near_time and (
                is_quantity_name(name) or not (is_in_range and _is_monotonic(present_s))
            ):
                if len(self._quantities) < MAX_TRACKED_CHANNELS:
                    self._quantities.add(name)
                continue
            if rows.times is None and self._is_file and not self._time_channel and _is_advancing(present_s):
                self._time_channel = name
            if rows.times is None and name == self._time_channel:
                rows = replace(rows, times=np.where(unix_s > 0, unix_s, np.nan))
                self._diagnostics.record_inference(name, "the time", "it holds Unix times", "time_column")
            else:
                self._diagnostics.record_inference(name, "not a channel", "it holds Unix times", "keep")
            values[:] = np.nan
        return rows


def _is_monotonic(unix_s: Floats) -> bool:
    """Return whether `unix_s` is in order, up to the clock differences between devices."""
    steps_s = np.diff(unix_s)
    return min(int((steps_s < -DAY_S).sum()), int((steps_s > DAY_S).sum())) <= len(steps_s) // 10


def _is_advancing(unix_s: Floats) -> bool:
    """Return whether `unix_s` changes too often to be the time of a past event, such as a boot."""
    return 10 * int(np.count_nonzero(np.diff(unix_s))) >= len(unix_s)
