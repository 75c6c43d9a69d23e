"""Detects the column that identifies the sender in live input, where no later rows are available.

The rows that are sampled are not delayed, so they stay in the device's own stream. The decision is saved in
the gateway's bindings, so that happens once.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from summaries.core.microclusters import Floats
from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.fields.roles import RoleResolver, is_address_name, is_value_name
from transport.decoding.filters.series import convert_to_strings, has_separate_ranges, is_alternating
from transport.decoding.parameters import SERIES_PARAMETERS
from transport.decoding.rows import ParsedRows, qualify_device_name
from transport.limits import MAX_HELD_DEVICES

type _SampleId = tuple[str | None, str, int]
"""The device, the name of the possible key, and the hash of the channels."""


class _Sample(msgspec.Struct):
    table: Floats
    """The code of each row's key, followed by the row's first values."""
    examined_row_count: int = 0


class LiveKeyFilter:
    def __init__(self, roles: RoleResolver, diagnostics: DecodeDiagnostics) -> None:
        self._roles = roles
        self._diagnostics = diagnostics
        self._constant_codes: dict[_SampleId, float] = {}
        self._samples: dict[_SampleId, _Sample] = {}

    def split_by_keys(self, rows: ParsedRows, numeric_names: list[str]) -> ParsedRows:
        """Split `rows` by their "key" attributes and the channels `numeric_names`, where those are keys."""
        candidates = {name: cells for (role, name), cells in rows.attributes.items() if role == "key"}
        candidates |= {
            name: values.tolist()
            for name in numeric_names
            if not np.isnan(values := _get_column(rows, name)).all()
        }
        for name, raw_cells in candidates.items():
            if not raw_cells or self._is_constant(rows, name, raw_cells):
                continue
            cells = [
                "" if cell == "nan" else cell.removesuffix(".0") for cell in convert_to_strings(raw_cells)
            ]
            indices_by_device: dict[str | None, list[int]] = {}
            for index, device in enumerate(rows.devices):
                if cells[index]:
                    indices_by_device.setdefault(device, []).append(index)
            for device, indices in indices_by_device.items():
                if self._detect_key(rows, device, name, indices, [cells[index] for index in indices]):
                    rows = self._split_rows(rows, name, indices, cells)
        return rows

    def _is_constant(self, rows: ParsedRows, name: str, cells: Sequence[object]) -> bool:
        """Return whether `cells` all equal the last value of `name`, which is no key and is not sampled."""
        sample_id = rows.devices[0], name, hash(rows.channels)
        return (
            cells.count(cells[0]) == len(cells)
            and self._constant_codes.get(sample_id) == _encode_cell(str(cells[0]).strip().removesuffix(".0"))
            and sample_id not in self._samples
            and rows.has_single_device
            and not self._diagnostics.bindings.get_value("key", rows.devices[0], name)
        )

    def _split_rows(self, rows: ParsedRows, name: str, indices: list[int], cells: list[str]) -> ParsedRows:
        self._roles.record_qualifier(name)
        if name in rows.channels:
            _get_column(rows, name)[indices] = np.nan
        devices = list(rows.devices)
        for index in indices:
            devices[index] = qualify_device_name(devices[index], cells[index])
        return replace(rows, devices=devices)

    def _detect_key(
        self, rows: ParsedRows, device: str | None, name: str, indices: list[int], cells: list[str]
    ) -> bool:
        """Add the `cells` at `indices` to the sample of `device`, and return whether `name` is its key."""
        bindings, sample_id = self._diagnostics.bindings, (device, name, hash(rows.channels))
        if bindings.get_value("key", device, name):
            return True
        codes = {cell: _encode_cell(cell) for cell in set(cells)}
        if sample_id not in self._samples and not self._should_start_sample(sample_id, set(codes.values())):
            return False
        columns = [index for index, channel in enumerate(rows.channels) if channel != name]
        values = rows.values[np.ix_(indices, columns[: SERIES_PARAMETERS.live_sample_channel_count])]
        table = np.column_stack([list(map(codes.__getitem__, cells)), values])
        sample = self._samples.setdefault(sample_id, _Sample(table[:0]))
        sample.table = np.concatenate([sample.table, table])[: SERIES_PARAMETERS.live_sample_row_count]
        row_count = len(sample.table)
        is_full = row_count == SERIES_PARAMETERS.live_sample_row_count
        if not is_full and row_count < SERIES_PARAMETERS.live_sample_growth * sample.examined_row_count:
            return False
        sample.examined_row_count = row_count
        is_key = self._examine_sample(sample.table, name, rows.channels, is_text=not cells[0].isdigit())
        if is_key or is_full:
            del self._samples[sample_id]
            self._constant_codes[sample_id] = sample.table.item(-1, 0)
        if not is_key and is_full:
            # A named column that rarely changed stays a candidate, since another sender may join later.
            change_count = np.count_nonzero(np.diff(sample.table[:, 0]))
            if change_count > row_count // 2 or (name in rows.channels and not is_address_name(name)):
                self._roles.reject_key(name)
        if is_key and bindings.bind_value("key", device, name, name) is None:
            self._roles.record_possible_key(name)
            return False
        return is_key

    def _should_start_sample(self, sample_id: _SampleId, codes: set[float]) -> bool:
        """Return whether `codes` show that the key of `sample_id` varies, and make room for its sample."""
        if len(self._constant_codes) >= MAX_HELD_DEVICES:
            self._constant_codes.clear()
        if codes == {self._constant_codes.setdefault(sample_id, min(codes))}:
            return False
        if len(self._samples) >= SERIES_PARAMETERS.max_live_sample_count:
            # The newest sample is evicted, so that the older ones can complete.
            self._samples.popitem()
        return True

    def _examine_sample(self, table: Floats, name: str, channels: tuple[str, ...], *, is_text: bool) -> bool:
        """Return whether column 0 of `table` is a key. If it may be one, record an inference."""
        keys, values = table[:, 0], table[:, 1:]
        key_count, steps = len(set(keys.tolist())), np.diff(keys)
        change_count = int(np.count_nonzero(steps))
        if len(keys) < SERIES_PARAMETERS.min_cycle_count * key_count or change_count < 2 * key_count:
            return False
        has_turns, is_separate = is_alternating(keys.tolist()), has_separate_ranges(keys, values)
        # A number under "sensor" may be its reading, and one that counts up and wraps may number messages.
        may_be_reading = not is_text and name in channels and not any(map(is_value_name, channels))
        may_be_counter = key_count > SERIES_PARAMETERS.max_unnamed_key_count and np.median(steps) == 1
        if is_address_name(name):
            is_key = is_separate or (not may_be_counter and (has_turns or not may_be_reading))
            is_possible = not may_be_reading
        else:
            is_key = has_turns and (is_text or (is_separate and not may_be_counter))
            is_possible = is_separate and change_count >= SERIES_PARAMETERS.min_interleaved_fraction * len(
                keys
            )
        if is_possible and not is_key:
            self._roles.record_possible_key(name)
        return bool(is_key)


def _get_column(rows: ParsedRows, name: str) -> Floats:
    return rows.values[:, rows.channels.index(name)]


def _encode_cell(cell: str) -> float:
    is_integer = cell.isdecimal() and len(cell) < 16
    return float(cell if is_integer else zlib.crc32(cell.encode(errors="replace")))
