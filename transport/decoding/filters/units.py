"""Keeps each channel in one unit, when values such as "897 W" and "2.54 kW" carry their own."""

import re
from dataclasses import replace

import numpy as np

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.fields.units import bind_unit, compute_unit_factor, is_unit
from transport.decoding.rows import ParsedRows
from transport.limits import MAX_READING_CHANNELS

_UNIT_IN_NAME = re.compile(r"[(\[]([^()\[\]]+)[)\]]$")


class UnitFilter:
    """Converts values to their channel's first unit. Inconvertible ones move to the channel "NAME (UNIT)"."""

    def __init__(self, target_units: tuple[str, ...], diagnostics: DecodeDiagnostics) -> None:
        self._target_units = target_units
        self._diagnostics = diagnostics

    def convert_units(self, rows: ParsedRows) -> ParsedRows:
        moved: dict[str, np.ndarray] = {}
        first_units: dict[tuple[str | None, int], str | None] = {}
        for row, column, unit in rows.units:
            name = rows.channels[column]
            if (key := (rows.devices[row], column)) not in first_units:
                first_units[key] = self._bind_unit(rows, row, column, unit)
            if unit == (first_unit := first_units[key]):
                continue
            if (factor := compute_unit_factor(unit, first_unit) if first_unit else None) == 1:
                continue
            if factor is not None:
                rows.values[row, column] = float(f"{rows.values.item(row, column) * factor:.15g}")
                self._diagnostics.record_inference(name, f"converted to {first_unit}", f"it also has {unit}")
                continue
            if (new_name := f"{name} ({unit})") not in moved:
                moved[new_name] = np.full(len(rows.values), np.nan)
            moved[new_name][row], rows.values[row, column] = rows.values[row, column], np.nan
        names = [name for name in moved if name not in rows.channels][
            : MAX_READING_CHANNELS - len(rows.channels)
        ]
        if not names:
            return rows
        values = np.column_stack([rows.values, *(moved[name] for name in names)])
        return replace(rows, channels=(*rows.channels, *names), values=values)

    def _bind_unit(self, rows: ParsedRows, row: int, column: int, unit: str) -> str | None:
        """Return the unit of the channel in `column`, or None if it has none and the bindings are full."""
        device, name = rows.devices[row], rows.channels[column]
        if (match := _UNIT_IN_NAME.search(name)) and is_unit(match[1]):
            self._diagnostics.record_unit(name, match[1])
            return match[1]
        if unit == "K" and rows.has_single_device:
            # Beside plain numbers, K may mean thousand.
            unit_count = sum(index == column for _, index, _ in rows.units)
            unit = unit if unit_count == np.count_nonzero(~np.isnan(rows.values[:, column])) else "1"
        if first_unit := bind_unit(("unit", device, name), unit, self._target_units, self._diagnostics):
            self._diagnostics.record_unit(name, first_unit)
        return first_unit
