"""Applies a row's attributes: masks values with a bad quality flag, and splits series by unit and by key.

A key column with a known name is handled by `RoleResolver`. In a file, any other text or identifier column
is a key if it explains why the timestamps repeat or restart, or if its values interleave.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from summaries.core.microclusters import Floats
from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.fields.quality import is_bad_flag, is_bad_status, is_set_flag, record_zero_as_good
from transport.decoding.fields.roles import (
    RoleResolver,
    find_unit_subject,
    is_address_name,
    is_key_name,
    is_measurement_name,
    is_negated_flag_name,
    is_series_name,
    is_state_name,
    is_validity_name,
    is_value_name,
    normalize_name,
    select_flagged_channels,
)
from transport.decoding.fields.units import is_unit
from transport.decoding.options import InputKind
from transport.decoding.parameters import SERIES_PARAMETERS
from transport.decoding.rows import ParsedRows, qualify_device_name
from transport.limits import MAX_TRACKED_CHANNELS

# The codes for a good value in OPC DA, PROFIBUS, a boolean flag and OPC UA.
_GOOD_CODES = ("192", "128", "1", "0")


class SeriesFilter:
    def __init__(self, roles: RoleResolver, diagnostics: DecodeDiagnostics, input_kind: InputKind) -> None:
        self._roles = roles
        self._diagnostics = diagnostics
        self._has_lookahead = input_kind != "live"
        self._constant_values: dict[str, str] = {}
        self._keys: dict[str, None] = {}
        self._good_codes: dict[str, int] = {}
        self._last_row: tuple[tuple[str, ...], str | None, float] = (), None, np.nan
        """The channels, the device and the time."""
        self._numeric_keys: dict[tuple[str, ...], int | None] = {}
        """The index of the channel that is a key, for each set of channels that has been examined."""

    def apply_attributes(self, tables: list[ParsedRows]) -> list[ParsedRows]:
        variants = [_join_variants(rows) for rows in tables]
        first_variants: dict[str | None, str] = {}
        for rows, cells in zip(tables, variants, strict=True):
            for device, cell in dict.fromkeys(zip(rows.devices, cells, strict=True)) if cells else ():
                if cell and first_variants.setdefault(device, cell) != cell and self._has_lookahead:
                    first_variants[device] = ""
        # A device keeps its plain name with its first variant, or with none if it has several from the start.
        for device, cell in first_variants.items():
            self._diagnostics.bindings.bind_value("variant", device, "", cell)
        return list(map(self._apply_to_table, tables, variants, strict=True))

    def split_by_numeric_keys(self, tables: list[ParsedRows]) -> list[ParsedRows]:
        """Split a file's `tables` by a channel that numbers their series, such as a phase or a sensor."""
        for rows in sorted(tables, key=lambda rows: -len(rows.values)):
            has_capacity = len(self._numeric_keys) < SERIES_PARAMETERS.max_examined_table_count
            if has_capacity and rows.channels not in self._numeric_keys:
                self._numeric_keys[rows.channels] = _find_numeric_key(rows, self._roles)
        return list(map(self._split_by_numeric_key, tables))

    def _split_by_numeric_key(self, rows: ParsedRows) -> ParsedRows:
        if (column := self._numeric_keys.get(rows.channels)) is None:
            return rows
        cells = ["" if key != key else f"{key:.15g}" for key in rows.values[:, column].tolist()]
        return self._split_by_key(rows, rows.channels[column], cells)

    def _apply_to_table(self, rows: ParsedRows, variants: list[str]) -> ParsedRows:
        candidates = {}
        for (role, name), cells in rows.attributes.items():
            if role == "key":
                if self._roles.detects_keys:
                    candidates[name] = convert_to_strings(cells)
            elif role == "unit":
                rows = _attach_units(rows, name, convert_to_strings(cells))
            elif role != "variant":
                self._mask_flagged_values(rows, name, convert_to_strings(cells), accepts_codes=role == "code")
        if variants:
            name = ", ".join(name.lstrip("\0") for role, name in rows.attributes if role == "variant")
            get_plain_cell = partial(self._diagnostics.bindings.get_value, "variant")
            rows = self._split_series(rows, name, variants, get_plain_cell)
        for name in self._keys:
            if name in candidates:
                rows = self._split_by_key(rows, name, candidates.pop(name))
        return self._detect_keys(rows, candidates)

    def _mask_flagged_values(
        self, rows: ParsedRows, name: str, cells: list[str], accepts_codes: bool
    ) -> None:
        flags = Counter(cells)
        # A file may start in an outage, so beside a value column the rare code 192 is evidence too.
        common_flag = (
            _GOOD_CODES[0] if accepts_codes and _GOOD_CODES[0] in flags else flags.most_common(1)[0][0]
        )
        # Numbers are quality codes only if the most common one means good. Otherwise they measure something.
        if (
            common_flag in (_GOOD_CODES if accepts_codes else _GOOD_CODES[:1])
            and len(self._good_codes) < MAX_TRACKED_CHANNELS
        ):
            self._good_codes[name] = max(self._good_codes.get(name, 0), int(common_flag))
        if is_negated_flag_name(name):
            bad_flags = set(filter(is_set_flag, flags))
            rows.values[:, [channel == name for channel in rows.channels]] = np.nan
        elif name in self._good_codes or (accepts_codes and is_validity_name(name)):
            is_zero_bad = self._good_codes.get(name) != 0 or is_validity_name(name)
            bad_flags = {flag for flag in flags if is_bad_flag(flag, is_zero_bad=is_zero_bad)}
            if not is_zero_bad:
                record_zero_as_good(name, self._diagnostics)
            rows.values[:, [channel == name for channel in rows.channels]] = np.nan
        else:
            bad_flags = set(filter(is_bad_status, flags))
        if is_state_name(name):
            bad_flags = {flag for flag in bad_flags if flag.lower() != "false"}
        if not bad_flags or not (subjects := select_flagged_channels(name, rows.channels)):
            return
        columns = [index for index, channel in enumerate(rows.channels) if channel in subjects]
        is_bad = np.fromiter(map(bad_flags.__contains__, cells), bool, len(cells))
        flagged = np.ix_(is_bad, np.array(columns, int))
        self._diagnostics.record_skip("value flagged as bad", int((~np.isnan(rows.values[flagged])).sum()))
        rows.values[flagged] = np.nan
        self._diagnostics.record_inference(name, "a quality flag", f"it holds {min(bad_flags)!r}", "ignore")

    def _split_series(
        self,
        rows: ParsedRows,
        name: str,
        cells: list[str],
        get_plain_cell: Callable[[str | None], str | None],
    ) -> ParsedRows:
        """Append `cells` to the device names, except for the cell with which a device has its plain name."""
        pairs = list(zip(rows.devices, cells, strict=True))
        devices = {
            (device, cell): device if cell == get_plain_cell(device) else qualify_device_name(device, cell)
            for device, cell in set(pairs)
        }
        if all(device == pair[0] for pair, device in devices.items()):
            return rows
        self._roles.record_qualifier(name)
        return replace(rows, devices=list(map(devices.__getitem__, pairs)))

    def _split_by_key(self, rows: ParsedRows, name: str, cells: list[str]) -> ParsedRows:
        if name in rows.channels:
            rows.values[:, rows.channels.index(name)] = np.nan
        return self._split_series(rows, name, cells, lambda _: self._constant_values.get(name))

    def _detect_keys(self, rows: ParsedRows, candidates: dict[str, list[str]]) -> ParsedRows:
        # Of two columns that explain the same rows, the one that holds text gives the better stream name.
        ordered = sorted(candidates.items(), key=lambda candidate: candidate[1][0].isdigit())
        varying = {name: cells for name, cells in ordered if cells.count(cells[0]) < len(cells)}
        while key := next((name for name, cells in varying.items() if _is_key(rows, name, cells)), None):
            self._keys[key] = None
            del candidates[key]
            rows = self._split_by_key(rows, key, varying.pop(key))
        is_same_device = bool(rows.devices) and self._last_row[1] == rows.devices[0]
        has_restarted = self._detect_restart(rows)
        for name, cells in candidates.items():
            if len(self._constant_values) + len(self._roles.rejected_keys) >= MAX_TRACKED_CHANNELS:
                break
            if name in varying:
                self._roles.reject_key(name)
                if _may_name_series(rows, name) and _has_separate_series(rows, cells):
                    self._roles.record_possible_key(name)
            elif (first_cell := self._constant_values.setdefault(name, cells[0])) == cells[0]:
                continue
            elif has_restarted or _are_quantity_names(rows, {first_cell, cells[0]}):
                self._keys[name] = None
                rows = self._split_by_key(rows, name, cells)
            elif _may_name_series(rows, name) and is_same_device:
                self._roles.record_possible_key(name)
        return rows

    def _detect_restart(self, rows: ParsedRows) -> bool:
        """Return whether `rows` go back in time from the previous table, as a new series does."""
        if rows.times is None or not len(rows.times):
            return False
        first_s, last_s = rows.times.item(0), rows.times.item(-1)
        (channels, device, previous_s), self._last_row = (
            self._last_row,
            (rows.channels, rows.devices[-1], last_s),
        )
        return (channels, device) == (rows.channels, rows.devices[0]) and (first_s - previous_s) * (
            last_s - first_s
        ) < 0


def convert_to_strings(cells: Sequence[Any]) -> list[str]:
    strings = {cell: "" if cell in (None, "nan") else str(cell).strip() for cell in set(cells)}
    return list(map(strings.__getitem__, cells))


def _attach_units(rows: ParsedRows, name: str, cells: list[str]) -> ParsedRows:
    """Give each value of the channel that the column `name` describes the unit in its row of `cells`."""
    if (subject := find_unit_subject(name, rows.channels)) is None:
        return rows
    column, valid_cells = rows.channels.index(subject), set(filter(is_unit, set(cells)))
    units = [(row, column, cell) for row, cell in enumerate(cells) if cell in valid_cells]
    return replace(rows, units=[*(each for each in rows.units if each[1] != column), *units])


def _join_variants(rows: ParsedRows) -> list[str]:
    columns = [convert_to_strings(cells) for (role, _), cells in rows.attributes.items() if role == "variant"]
    return (
        columns[0]
        if len(columns) == 1
        else ["/".join(filter(None, row)) for row in zip(*columns, strict=True)]
    )


def _encode_cells(cells: Sequence[Hashable]) -> np.ndarray:
    codes = {cell: code for code, cell in enumerate(dict.fromkeys(cells))}
    return np.fromiter(map(codes.__getitem__, cells), np.intp, len(cells))


def _is_cyclic(cells: Sequence[Hashable]) -> bool:
    """Return whether `cells` take each of their values in turn."""
    codes = _encode_cells(cells)
    period = int(codes.max()) + 1
    return bool((codes[period:] == codes[:-period]).mean() >= SERIES_PARAMETERS.min_explained_fraction)


def is_alternating(cells: Sequence[Hashable]) -> bool:
    """Return whether `cells` are cyclic and change on every row. Long runs pass `_is_cyclic` too."""
    change_fraction = int(np.count_nonzero(np.diff(_encode_cells(cells)))) / (len(cells) - 1)
    return change_fraction >= SERIES_PARAMETERS.min_explained_fraction and _is_cyclic(cells)


def _select_filled_channels(rows: ParsedRows) -> list[str]:
    return list(compress(rows.channels, ~np.isnan(rows.values).all(axis=0)))


def _may_name_series(rows: ParsedRows, name: str) -> bool:
    """Return whether a column `name` that rarely changes may name consecutive series, and not a state."""
    channels = _select_filled_channels(rows)
    return name not in channels and (is_address_name(name) or is_series_name(name) or len(channels) == 1)


def _has_separate_series(rows: ParsedRows, cells: list[str]) -> bool:
    """Return whether the values of the first device in `rows` have separate ranges for two of `cells`."""
    is_selected = _encode_cells(rows.devices) == 0
    keys = _encode_cells(cells)[is_selected]
    has_few_keys = 1 < len(set(keys.tolist())) <= SERIES_PARAMETERS.max_unnamed_key_count
    return has_few_keys and has_separate_ranges(keys, rows.values[is_selected])


def _has_restart_per_key(rows: ParsedRows, keys: Floats) -> bool:
    """Return whether the time of the first `rows` fails to advance at each change of their `keys`."""
    return rows.times is not None and bool((np.diff(rows.times[: len(keys)])[np.diff(keys) != 0] <= 0).all())


def _are_quantity_names(rows: ParsedRows, cells: set[str]) -> bool:
    """Return whether `cells` name measurements, beside a lone value column."""
    channels = _select_filled_channels(rows)
    return len(channels) == 1 and is_value_name(channels[0]) and all(map(is_measurement_name, cells))


def _find_numeric_key(rows: ParsedRows, roles: RoleResolver) -> int | None:
    """Return the index of a channel of a few integers that identify series, or None."""
    if not rows.has_single_device or len(rows.channels) < 2:
        return None
    values = rows.values[: SERIES_PARAMETERS.numeric_key_row_count]
    has_shared_times = rows.times is not None and 2 * len(set(rows.times[: len(values)])) <= len(values) + 1
    for column in np.flatnonzero((values == np.floor(values)).all(axis=0)).tolist():
        name, keys = rows.channels[column], values[:, column]
        key_count = len(set(keys.tolist()))
        has_cycles = 1 < key_count <= len(keys) // SERIES_PARAMETERS.min_cycle_count
        if roles.is_kept(name) or not has_cycles:
            continue
        # A switch that toggles has a 0, and the index of a sample within its second has a counter's name.
        is_address, is_cyclic = (
            keys.min() >= 1 and keys.max() <= SERIES_PARAMETERS.max_address,
            _is_cyclic(keys.tolist()),
        )
        if is_key_name(name) and (
            is_cyclic or (is_address and "value" in map(normalize_name, rows.channels))
        ):
            return int(column)
        if (
            is_address
            and is_cyclic
            and not is_measurement_name(name)
            and (
                (has_shared_times and not roles.is_counter_candidate(name))
                or (
                    key_count <= SERIES_PARAMETERS.max_unnamed_key_count
                    and (is_alternating(keys.tolist()) or _has_restart_per_key(rows, keys))
                    and has_separate_ranges(keys, values)
                )
            )
        ):
            return int(column)
    return None


def has_separate_ranges(keys: Floats, values: Floats) -> bool:
    """Return whether a noisy column of `values` has, for two of `keys`, ranges with a wide gap between."""
    groups = [values[keys == key] for key in set(keys.tolist())]
    lows, highs = (np.array([ufunc.reduce(group) for group in groups]) for ufunc in (np.fmin, np.fmax))
    widths = (highs - lows).max(axis=0)
    gaps = (np.sort(lows, axis=0)[1:] - np.sort(highs, axis=0)[:-1]).max(axis=0)
    return bool(((widths > 0) & (gaps > widths)).any())


def _is_key(rows: ParsedRows, name: str, cells: list[str]) -> bool:
    """Return whether `cells` interleave, or change wherever a device's time fails to advance."""
    if SERIES_PARAMETERS.min_rows_per_key * len(set(cells)) > len(cells):
        return False
    channels = _select_filled_channels(rows)
    if name in channels:
        # Noise changes at repeated timestamps too, but a key has each of its values once per timestamp.
        times = [] if rows.times is None else rows.times.tolist()
        if not len(set(zip(rows.devices, times, cells, strict=False))) == len(cells) >= 2 * len(set(times)):
            return False
        return len(channels) > 1 and len(set(cells)) * len(set(times)) <= 2 * len(cells)
    # A lone column called "value" names no quantity, so the text beside it does.
    has_lone_value = len(channels) == 1 and is_value_name(channels[0])
    has_turns = _is_cyclic(cells) if is_key_name(name) else is_alternating(cells)
    if (rows.times is None and (has_lone_value or has_turns)) or _are_quantity_names(rows, set(cells)):
        return True
    devices = _encode_cells(rows.devices)
    order = np.argsort(devices, kind="stable")
    is_same_device = np.diff(devices[order]) == 0
    is_changed = (np.diff(_encode_cells(cells)[order]) != 0)[is_same_device]
    # Series that are logged at their own rates interleave, in no fixed order.
    change_count = max(SERIES_PARAMETERS.min_interleaved_fraction * len(cells), 2 * len(set(cells)))
    has_value = has_lone_value or "value" in map(normalize_name, channels)
    if (has_value or is_key_name(name)) and all(cells) and is_changed.sum() >= change_count:
        return True
    if rows.times is None:
        return False
    steps_s = np.diff(rows.times[order])[is_same_device]
    is_stalled = (steps_s >= 0) if (steps_s < 0).sum() > (steps_s > 0).sum() else (steps_s <= 0)
    if not is_stalled.any() or is_changed[is_stalled].mean() < SERIES_PARAMETERS.min_explained_fraction:
        # Tags that are polled in turn have distinct timestamps, and the key changes on every row.
        # Beside several channels it might be a state, unless it also repeats in a fixed cycle.
        return (len(channels) == 1 or _is_cyclic(cells)) and bool(
            len(is_changed) and is_changed.mean() >= SERIES_PARAMETERS.min_explained_fraction
        )
    # A state that changes often also changes at a few repeated timestamps, by chance.
    return bool(is_stalled[is_changed].mean() >= SERIES_PARAMETERS.min_stalled_fraction)
