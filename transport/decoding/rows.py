"""`ParsedRows`, the output of every parser, and its conversion to per-device batches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from summaries.core.microclusters import Floats, Ints
from transport.limits import MAX_READING_CHANNELS
from transport.readings import Batch

type UpdateKind = Literal["complete", "partial", "change"]
"""Whether a row has all of its device's channels, a subset, or only those that changed."""
type AttributeRole = Literal["key", "variant", "unit", "code", "word"]
"""A possible series key; a unit or a name that splits a device's series only if it varies; one channel's
unit; a quality flag; or a quality flag whose numbers are not quality codes."""

# Batches with different channels are merged, which preserves their order, up to this many values.
_MAX_MERGED_VALUES = 65_536


@dataclass(frozen=True, slots=True, eq=False)
class ParsedRows:
    """A table of readings that share their channels and may come from several devices."""

    channels: tuple[str, ...]
    values: Floats
    devices: Sequence[str | None]
    positions: Floats
    """Each row's position in the input, as a sort key."""
    times: Floats | None = None
    """Unix seconds, with NaN for a row that has no timestamp."""
    labels: Sequence[str] | None = None
    update_kind: UpdateKind = "complete"
    attributes: Mapping[tuple[AttributeRole, str], Sequence[Any]] = frozendict()
    """The cells of the columns that describe a row's values, by role and name, for `SeriesFilter`."""
    units: Sequence[tuple[int, int, str]] = ()
    """The (row, column, unit) of each value that has a unit, in row order per column, for `UnitFilter`."""

    @property
    def has_single_device(self) -> bool:
        devices = self.devices
        return bool(devices) and devices[0] == devices[-1] and devices.count(devices[0]) == len(devices)

    def find_unique_devices(self) -> set[str | None]:
        return {self.devices[0]} if self.has_single_device else set(self.devices)

    def select_rows(self, indices: Ints) -> ParsedRows:
        """Return the rows at `indices`, without `attributes` and `units`, which must have been applied."""
        index_list = indices.tolist()
        return replace(
            self,
            values=self.values[indices],
            devices=[self.devices[row] for row in index_list],
            positions=self.positions[indices],
            times=None if self.times is None else self.times[indices],
            labels=None if self.labels is None else [self.labels[row] for row in index_list],
            attributes=frozendict(),
            units=(),
        )


def qualify_device_name(device: str | None, qualifier: str | None) -> str | None:
    """Join `device` and `qualifier` with "/", omitting whichever is empty."""
    return f"{device}/{qualifier}" if device and qualifier else device or qualifier


def group_by_device(tables: list[ParsedRows]) -> list[Batch]:
    """Return each device's readings from `tables` in input order. `times` may contain NaN."""
    pieces: defaultdict[str | None, list[tuple[Batch, Floats]]] = defaultdict(list)
    for rows in _concatenate_by_shape(tables) if len(tables) > 1 else tables:
        for batch, positions in _split_by_device(rows):
            pieces[batch.device].append((batch, positions))
    return [
        *(_merge_batches(device_pieces) if len(device_pieces) > 1 else [device_pieces[0][0]])
        for device_pieces in pieces.values()
    ]


def slice_batch(batch: Batch, rows: slice) -> Batch:
    times = None if batch.times is None else batch.times[rows]
    labels = batch.labels and batch.labels[rows]
    counters = {name: values[rows] for name, values in batch.counters.items()}
    return Batch(batch.device, batch.channels, batch.values[rows], times, labels, counters)


def split_into_single_readings(tables: list[ParsedRows]) -> list[Batch]:
    """Return one batch per reading in `tables`, in input order."""
    singles = [
        (slice_batch(batch, slice(row, row + 1)), position)
        for rows in tables
        for batch, positions in _split_by_device(rows)
        for row, position in enumerate(positions)
    ]
    return [batch for batch, _ in sorted(singles, key=lambda single: single[1])]


def _concatenate_by_shape(tables: list[ParsedRows]) -> list[ParsedRows]:
    tables_by_shape = defaultdict(list)
    for rows in tables:
        tables_by_shape[rows.channels, rows.times is None, rows.labels is None].append(rows)
    return [_concatenate_rows(parts) if len(parts) > 1 else parts[0] for parts in tables_by_shape.values()]


def _concatenate_rows(parts: list[ParsedRows]) -> ParsedRows:
    times = [part.times for part in parts if part.times is not None]
    rows = ParsedRows(
        parts[0].channels,
        np.concatenate([part.values for part in parts]),
        [*part.devices for part in parts],
        np.concatenate([part.positions for part in parts]),
        np.concatenate(times) if times else None,
        [*(part.labels or ()) for part in parts] or None,
    )
    return (
        rows
        if (np.diff(rows.positions) >= 0).all()
        else rows.select_rows(np.argsort(rows.positions, kind="stable"))
    )


def _split_by_device(rows: ParsedRows) -> list[tuple[Batch, Floats]]:
    """Return one batch per device in `rows`, with the input positions of its readings."""
    devices = rows.devices[:1] if rows.has_single_device else dict.fromkeys(rows.devices)
    codes = {device: code for code, device in enumerate(devices)}
    values, times, labels, positions = rows.values, rows.times, rows.labels, rows.positions
    if len(codes) == 1:
        boundaries = [0, len(values)]
    else:
        row_codes = np.fromiter(map(codes.__getitem__, rows.devices), np.intp, len(values))
        sort_order = np.argsort(row_codes, kind="stable")
        boundaries = [0, *np.bincount(row_codes).cumsum().tolist()]
        values, positions = values[sort_order], positions[sort_order]
        times = None if times is None else times[sort_order]
        labels = None if labels is None else [labels[row] for row in sort_order.tolist()]
    return [
        (
            Batch(
                device,
                rows.channels,
                values[start:end],
                None if times is None else times[start:end],
                None if labels is None else list(labels[start:end]),
            ),
            positions[start:end],
        )
        for device, (start, end) in zip(codes, pairwise(boundaries), strict=True)
    ]


def _merge_batches(pieces: list[tuple[Batch, Floats]]) -> list[Batch]:
    """Merge one device's `pieces` over the union of their channels, unless the result is too large."""
    batches = [batch for batch, _ in pieces]
    channels = tuple(dict.fromkeys(name for batch in batches for name in batch.channels))
    row_count = sum(map(len, batches))
    max_value_count = max(_MAX_MERGED_VALUES, 2 * sum(batch.values.size for batch in batches))
    if len(channels) > MAX_READING_CHANNELS or row_count * len(channels) > max_value_count:
        return batches
    row_indices = np.empty(row_count, np.intp)
    row_indices[np.argsort(np.concatenate([positions for _, positions in pieces]), kind="stable")] = (
        np.arange(row_count)
    )
    column_indices = {name: column for column, name in enumerate(channels)}
    values, times = np.full((row_count, len(channels)), np.nan), np.full(row_count, np.nan)
    labels = np.full(row_count, "", object)
    start = 0
    for batch in batches:
        rows = row_indices[start : start + len(batch)]
        start += len(batch)
        values[rows[:, None], [column_indices[name] for name in batch.channels]] = batch.values
        if batch.times is not None:
            times[rows] = batch.times
        if batch.labels is not None:
            labels[rows] = batch.labels
    has_times = any(batch.times is not None for batch in batches)
    has_labels = any(batch.labels is not None for batch in batches)
    return [
        Batch(
            batches[0].device,
            channels,
            values,
            times if has_times else None,
            list(labels) if has_labels else None,
        )
    ]
