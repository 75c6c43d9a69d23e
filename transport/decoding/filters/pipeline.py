"""The filters that apply to all input, from parsed rows to per-device batches."""

import functools
from dataclasses import replace
from itertools import compress, pairwise
lazy import unicodedata

import numpy as np

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.fields.roles import RoleResolver
from transport.decoding.filters.counters import CounterFilter
from transport.decoding.filters.sentinels import SentinelFilter
from transport.decoding.options import DecodeOptions, InputKind
from transport.decoding.parameters import SERIES_PARAMETERS, TABLE_PARAMETERS
from transport.decoding.rows import ParsedRows, group_by_device, slice_batch, split_into_single_readings
from transport.limits import MAX_INPUT_NAME_CHARS, MAX_TRACKED_CHANNELS
from transport.readings import Batch
lazy from transport.decoding.filters.epochs import EpochFilter
lazy from transport.decoding.filters.live_keys import LiveKeyFilter
lazy from transport.decoding.filters.series import SeriesFilter
lazy from transport.decoding.filters.units import UnitFilter


class FilterPipeline:
    """Applies the filters of one decoder."""

    def __init__(
        self,
        options: DecodeOptions,
        roles: RoleResolver,
        diagnostics: DecodeDiagnostics,
        input_kind: InputKind,
    ) -> None:
        self._diagnostics = diagnostics
        self._is_file = input_kind == "file"
        self._group_rows = split_into_single_readings if input_kind == "payload" else group_by_device
        self._roles = roles
        self._target_units = options.unit
        self._input_kind = input_kind
        self._units: UnitFilter | None = None
        self._epochs: EpochFilter | None = None
        self._sentinels = SentinelFilter(options.missing, roles, diagnostics, input_kind)
        self._device_names = DeviceNameNormalizer(diagnostics)
        self._counters = CounterFilter(roles, diagnostics, input_kind)
        self._get_key_channels = functools.lru_cache(maxsize=8)(self._select_key_channels)

    @functools.cached_property
    def _series(self) -> SeriesFilter:
        return SeriesFilter(self._roles, self._diagnostics, self._input_kind)

    @functools.cached_property
    def _live_keys(self) -> LiveKeyFilter:
        return LiveKeyFilter(self._roles, self._diagnostics)

    def clean_rows(self, tables: list[ParsedRows]) -> list[ParsedRows]:
        """Assign the rows of `tables` to their series and units, and mask the invalid values."""
        tables = list(map(self._mask_non_values, tables))
        if any(self._is_file or role != "key" for rows in tables for role, _ in rows.attributes):
            tables = self._series.apply_attributes(tables)
        if self._roles.detects_keys:
            tables = self._series.split_by_numeric_keys(tables)
        elif self._roles.detects_live_keys:
            tables = list(map(self._split_by_live_keys, tables))
        if self._is_file:
            tables = list(map(self._device_names.normalize_devices, tables))
        if any(rows.units for rows in tables):
            self._units = self._units or UnitFilter(self._target_units, self._diagnostics)
            tables = list(map(self._units.convert_units, tables))
        self._sentinels.mask_sentinels(tables)
        return list(map(self._drop_long_device_names, tables))

    def _select_key_channels(self, channels: tuple[str, ...]) -> list[str]:
        return list(filter(self._roles.is_live_key_candidate, channels)) if len(channels) > 1 else []

    def _split_by_live_keys(self, rows: ParsedRows) -> ParsedRows:
        numeric_names = []
        for name in self._get_key_channels(rows.channels):
            if name in self._roles.rejected_keys:
                continue
            values = rows.values[:, rows.channels.index(name)]
            is_invalid = (values > SERIES_PARAMETERS.max_address) | (values < 0) | (values > np.floor(values))
            # A corrupt value of a known key must not merge the senders again.
            if is_invalid.any() and not self._diagnostics.bindings.get_value("key", rows.devices[0], name):
                self._roles.reject_key(name)
            else:
                numeric_names.append(name)
        if numeric_names or any(role == "key" for role, _ in rows.attributes):
            return self._live_keys.split_by_keys(rows, numeric_names)
        return rows

    def _mask_non_values(self, rows: ParsedRows) -> ParsedRows:
        if (is_infinite := np.isinf(rows.values)).any():
            self._diagnostics.record_skip("values out of range", int(is_infinite.sum()))
            rows.values[is_infinite] = np.nan
        if self._roles.hexadecimal_columns:
            self._mask_hexadecimal_columns(rows)
        if not (rows.values >= TABLE_PARAMETERS.epoch_range_s[0]).any():
            return rows
        self._epochs = self._epochs or EpochFilter(self._roles, self._diagnostics, is_file=self._is_file)
        return self._epochs.remove_epochs(rows)

    def _mask_hexadecimal_columns(self, rows: ParsedRows) -> None:
        for name, values in zip(rows.channels, rows.values.T, strict=True):
            if name not in self._roles.hexadecimal_columns:
                continue
            if (values > np.floor(values)).any():  # The hexadecimal cell was line noise or an error code.
                self._roles.hexadecimal_columns.remove(name)
                self._diagnostics.record_inference(
                    name, "a channel after all", "it holds fractions", "ignore"
                )
            else:
                values[:] = np.nan

    def _drop_long_device_names(self, rows: ParsedRows) -> ParsedRows:
        if max(map(len, filter(None, rows.find_unique_devices())), default=0) <= MAX_INPUT_NAME_CHARS:
            return rows
        valid_indices = np.flatnonzero([len(device or "") <= MAX_INPUT_NAME_CHARS for device in rows.devices])
        self._diagnostics.record_skip("device name too long", len(rows.values) - len(valid_indices))
        return rows.select_rows(valid_indices)

    def build_batches(self, tables: list[ParsedRows]) -> list[Batch]:
        """Group `tables` into batches and remove the counter columns. `times` may contain NaN."""
        nonempty_tables = [
            rows for rows in map(self._drop_empty_rows_and_columns, tables) if len(rows.values)
        ]
        batches = self._group_rows(nonempty_tables)
        if self._is_file:
            batches = list(map(_reverse_if_descending, batches))
        return [*self._counters.filter_batch(batch) for batch in batches]

    def release_overdue_batches(self, now_s: float) -> list[Batch]:
        return self._counters.release_overdue_batches(now_s)

    def flush(self) -> list[Batch]:
        return self._counters.flush()

    def _drop_empty_rows_and_columns(self, rows: ParsedRows) -> ParsedRows:
        """Return `rows` without the rows and columns that are entirely NaN."""
        is_present = ~np.isnan(rows.values)
        if is_present.size and is_present.all():
            return rows
        column_mask, row_mask = is_present.any(axis=0), is_present.any(axis=1)
        if not column_mask.all():
            channels = tuple(compress(rows.channels, column_mask))
            rows = replace(rows, channels=channels, values=rows.values[:, column_mask])
        self._diagnostics.record_skip("no values", int((~row_mask).sum()))
        return rows if row_mask.all() else rows.select_rows(np.flatnonzero(row_mask))


def _reverse_if_descending(batch: Batch) -> Batch:
    """Reverse `batch` if its timestamps descend, so that counter detection sees increasing values."""
    times = batch.times
    if times is not None and times[0] > times[-1] and (np.diff(times) <= 0).all():
        return slice_batch(batch, slice(None, None, -1))
    return batch


def split_at_missing_times(batch: Batch) -> list[Batch]:
    """Split `batch` into runs in which either every reading has a timestamp or none has."""
    if batch.times is None or not np.isnan(batch.times.sum()):
        return [batch]
    is_time_missing = np.isnan(batch.times)
    boundaries = [0, *(np.flatnonzero(np.diff(is_time_missing)) + 1).tolist(), len(batch)]
    runs = (
        (slice_batch(batch, slice(start, end)), is_time_missing[start]) for start, end in pairwise(boundaries)
    )
    return [replace(run, times=None) if has_no_times else run for run, has_no_times in runs]


class DeviceNameNormalizer:
    """Merges device names that are equal after Unicode NFKC and whitespace normalization.

    Such variants arise in edited files. Names that differ in case or a trailing period stay separate devices,
    and are reported as an inference.
    """

    def __init__(self, diagnostics: DecodeDiagnostics) -> None:
        self._diagnostics = diagnostics
        self._canonical_names: dict[str | None, str | None] = {None: None}
        self._names_by_nfkc: dict[str, str] = {}
        self._names_by_casefold: dict[str, str] = {}

    def normalize_devices(self, rows: ParsedRows) -> ParsedRows:
        names = dict.fromkeys(rows.devices)
        for name in names:
            if (
                name
                and name not in self._canonical_names
                and len(self._canonical_names) < MAX_TRACKED_CHANNELS
            ):
                self._canonical_names[name] = self._register_name(name)
        if all(self._canonical_names.get(name, name) == name for name in names):
            return rows
        return replace(rows, devices=[self._canonical_names.get(name, name) for name in rows.devices])

    def _register_name(self, name: str) -> str:
        """Return the canonical form of `name`: the first equivalent name that was registered."""
        normalized = " ".join(unicodedata.normalize("NFKC", name).split())
        name = self._names_by_nfkc.setdefault(normalized, name.strip())
        similar = self._names_by_casefold.setdefault(normalized.casefold().rstrip("."), name)
        if similar != name:
            reason = f"it is spelled a little differently from {similar!r}"
            self._diagnostics.record_inference(name, "taken as another device", reason)
        return name
