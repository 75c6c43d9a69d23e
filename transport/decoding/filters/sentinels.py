"""Detects sentinel values, which sensors and loggers send to indicate a missing value.

A sentinel is masked until its channel has given another value near it, or beyond it if it is positive. Each
sentinel is one bit of a mask, so one table lookup gives the sentinels that a value shows to be in range.
"""

import functools
import operator
from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple

import numpy as np

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.fields.roles import RoleResolver, is_celsius_reading_name, is_temperature_name
from transport.decoding.options import InputKind
from transport.decoding.parameters import SENTINEL_PARAMETERS
from transport.decoding.rows import ParsedRows
from transport.limits import MAX_TRACKED_CHANNELS

_SENTINELS = np.array([SENTINEL_PARAMETERS.power_on_temperature, *SENTINEL_PARAMETERS.values])
_BITS = frozendict({value: 1 << index for index, value in enumerate(_SENTINELS.tolist())})
_ALL_BITS = sum(_BITS.values())
_POWER_ON_BIT = _BITS[SENTINEL_PARAMETERS.power_on_temperature]
_INVALID_TEMPERATURE_BITS = sum(map(_BITS.__getitem__, SENTINEL_PARAMETERS.invalid_temperatures))
_MARGINS = np.abs(_SENTINELS) * SENTINEL_PARAMETERS.relative_tolerance
_LOWS, _HIGHS = _SENTINELS - _MARGINS, np.where(_SENTINELS > 0, np.inf, _SENTINELS + _MARGINS)
_EDGES = np.array(sorted({*_LOWS.tolist(), *_HIGHS.tolist()}))
# The mask of each interval between two edges. NaN sorts into the last interval, whose mask is 0.
_INTERVAL_MASKS = np.array(
    [0, *(sum(np.array(list(_BITS.values()))[(edge >= _LOWS) & (edge < _HIGHS)]) for edge in _EDGES)]
)


class _Match(NamedTuple):
    """A value that equals a sentinel, or that puts a new one in its channel's range."""

    position: float
    is_exact: bool
    rows: ParsedRows
    row: int
    column: int
    mask: int


class SentinelFilter:
    """Masks sentinels, and the `declared_values` unconditionally.

    In a file, later rows count as evidence for earlier ones. A single payload has no evidence, so only
    impossible temperatures are masked in it.
    """

    def __init__(
        self,
        declared_values: tuple[float, ...],
        roles: RoleResolver,
        diagnostics: DecodeDiagnostics,
        input_kind: InputKind,
    ) -> None:
        self._declared_values = declared_values
        self._roles = roles
        self._diagnostics = diagnostics
        self._input_kind = input_kind
        self._in_range: dict[str, dict[str | None, int]] = {}
        """The mask of the sentinels that are valid values, by channel and device."""
        self._entry_count = 0
        self._get_applicable_mask = functools.lru_cache(maxsize=256)(self._compute_applicable_mask)

    def mask_sentinels(self, tables: list[ParsedRows]) -> None:
        """Replace the sentinels in `tables` by NaN, in place."""
        for rows in tables:
            for sentinel_value in self._declared_values:
                rows.values[rows.values == sentinel_value] = np.nan
        matches = [*self._find_matches(rows) for rows in tables if rows.values.size]
        matches.sort(key=operator.attrgetter("is_exact" if self._input_kind == "file" else "position"))
        for _, is_exact, rows, row, column, mask in matches:
            name, device = rows.channels[column], rows.devices[row]
            known_mask = self._in_range.get(name, {}).get(device)
            if not is_exact:
                if known_mask is not None or self._entry_count < MAX_TRACKED_CHANNELS:
                    self._entry_count += known_mask is None
                    self._in_range.setdefault(name, {})[device] = (known_mask or 0) | mask
            elif not (known_mask or 0) & mask:
                verdict = f"{rows.values[row, column]:.10g} means no reading"
                self._diagnostics.record_inference(name, verdict, "no other value comes near it", "keep")
                self._diagnostics.record_skip("sentinel value")
                rows.values[row, column] = np.nan

    def _compute_applicable_mask(self, name: str) -> int:
        if self._roles.is_kept(name):
            return 0
        if self._input_kind == "payload":
            return _INVALID_TEMPERATURE_BITS if is_temperature_name(name) else 0
        return _ALL_BITS if is_celsius_reading_name(name) else _ALL_BITS & ~_POWER_ON_BIT

    def _find_matches(self, rows: ParsedRows) -> Iterator[_Match]:
        devices = rows.find_unique_devices()
        # Beyond the limit nothing is known of a new channel, so its values are kept.
        default_mask = 0 if self._entry_count < MAX_TRACKED_CHANNELS else _ALL_BITS

        def compute_open_mask(name: str, mask: int) -> int:
            """Return the sentinels in `mask` that are out of range for any device in the channel `name`."""
            if mask := mask and mask & self._get_applicable_mask(name):
                known_masks = map(self._in_range.get(name, {}).get, devices, repeat(default_mask))
                mask &= ~functools.reduce(operator.and_, set(known_masks))
            return mask

        # The range of the whole table is far cheaper to compute than that of each column.
        extremes = np.fmin.reduce(rows.values, axis=None), np.fmax.reduce(rows.values, axis=None)
        table_mask = _combine_masks(*_EDGES.searchsorted(extremes, side="right").tolist())
        if not any(compute_open_mask(name, table_mask) for name in rows.channels):
            return
        columns = np.ascontiguousarray(rows.values.T)
        first_intervals = _EDGES.searchsorted(np.fmin.reduce(columns, axis=1), side="right").tolist()
        last_intervals = _EDGES.searchsorted(np.fmax.reduce(columns, axis=1), side="right").tolist()
        for column, (name, first, last) in enumerate(
            zip(rows.channels, first_intervals, last_intervals, strict=True)
        ):
            if not (open_mask := compute_open_mask(name, _combine_masks(first, last))):
                continue
            known_masks = self._in_range.get(name, {})
            values = columns[column]
            masks = _INTERVAL_MASKS[_EDGES.searchsorted(values, side="right")] & open_mask
            if (
                self._input_kind == "file"
                and first == last
                and np.nanmin(values) == np.nanmax(values) == _SENTINELS[0]
            ):
                continue  # With no other value, 85 is not far from anything.
            candidates = np.flatnonzero(masks)
            row_devices = map(rows.devices.__getitem__, candidates.tolist()) if len(devices) > 1 else devices
            masks[candidates] &= ~np.fromiter(map(known_masks.get, row_devices, repeat(default_mask)), int)
            candidates = np.flatnonzero(masks)
            first_rows: dict[tuple[str | None, int], int] = {}
            applicable_mask = self._get_applicable_mask(name)
            for row, value, mask in zip(
                candidates.tolist(), values[candidates].tolist(), masks[candidates].tolist(), strict=True
            ):
                if value in _BITS and _BITS[value] & applicable_mask:
                    yield _Match(rows.positions.item(row), True, rows, row, column, _BITS[value])
                elif first_rows.setdefault((rows.devices[row], mask), row) == row:
                    yield _Match(rows.positions.item(row), False, rows, row, column, mask)


@functools.cache
def _combine_masks(first_interval: int, last_interval: int) -> int:
    return int(np.bitwise_or.reduce(_INTERVAL_MASKS[first_interval : last_interval + 1]))
