"""The micro-cluster table that every summary exports, every clusterer takes and every report carries.

A row is a cluster feature: a count, a mean and a sum of squared deviations for each channel. Rows are
additive, so the sum of two rows has the moments of the union of their readings.

>>> rows = MicroClusters.from_readings(["pa"], np.array([[101325.0], [101327.0], [np.nan]]))
>>> total = rows.total()
>>> total.weight.item(), total.count.item(), total.mean.item(), total.scatter.item()
(3.0, 2.0, 101326.0, 2.0)
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
lazy from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]
type Moments = tuple[Floats, Floats, Floats]
"""Count, mean and scatter."""

MAX_ABS_VALUE = 1e100
"""A value of larger magnitude is treated as missing, because its square could overflow."""

_TINY = np.finfo(float).tiny
# From this many columns, numpy broadcasts a column as fast as it reads a full array.
_MIN_BROADCAST_COLUMNS = 16
# From this many labels in a dense range, a lookup table is faster than a sort.
_MIN_LOOKUP_LABELS = 1024


@dataclass(frozen=True, slots=True, eq=False)
class MicroClusters:
    """A table of n rows over d channels. A missing value lowers its channel's count, and is never a zero."""

    channels: tuple[str, ...]
    weight: Floats
    """(n,) The number of readings in a row, after decay."""
    uncertainty: Floats
    """(n,) The weighted sum of the readings' uncertainty indexes; 0 for exact readings."""
    newest: Floats
    """(n,) The time of the row's newest reading, in seconds."""
    count: Floats
    """(n, d) The weight of the readings that had a value in each channel."""
    mean: Floats
    """(n, d) The weighted mean. It is 0 where `count` is 0; `centres` has NaN there."""
    scatter: Floats
    """(n, d) The weighted sum of squares about the mean. A raw sum of squares would cancel at 101,325 Pa."""

    @classmethod
    def from_readings(
        cls,
        channels: Sequence[str],
        values: Floats,
        times: Floats | None = None,
        uncertainty: Floats | None = None,
    ) -> Self:
        """Create a table with one row for each reading.

        Args:
            channels: The d channel names.
            values: (n, d) readings. NaN, or a magnitude above `MAX_ABS_VALUE`, is a missing value.
            times: (n,) times in seconds; 0 by default.
            uncertainty: An index for each reading (n,), or a variance for each value (n, d).
        """
        row_count = len(values)
        weight, uncertainty_index = np.ones(row_count), np.zeros(row_count)
        if values.size and values.min() >= -MAX_ABS_VALUE and values.max() <= MAX_ABS_VALUE:
            count, mean = _broadcast_column(weight, values.shape), np.array(values, np.float64, order="C")
        else:
            is_present = np.abs(values) <= MAX_ABS_VALUE
            count, mean = is_present.astype(np.float64), np.where(is_present, values, 0.0)
        scatter = _broadcast_column(uncertainty_index, values.shape)
        if uncertainty is not None and uncertainty.ndim == 1:
            uncertainty_index = uncertainty
        elif uncertainty is not None:
            scatter = uncertainty * count
        newest = np.zeros(row_count) if times is None else times
        return cls(tuple(channels), weight, uncertainty_index, newest, count, mean, scatter)

    @classmethod
    def allocate_rows(cls, channels: Sequence[str], row_count: int) -> Self:
        """Create `row_count` rows of zero weight, as accumulators for `add_at`."""
        shape = (row_count, len(channels))
        return cls(
            tuple(channels),
            np.zeros(row_count),
            np.zeros(row_count),
            np.full(row_count, -np.inf),
            np.zeros(shape),
            np.zeros(shape),
            np.zeros(shape),
        )

    @classmethod
    def create_empty(cls, channels: Sequence[str]) -> Self:
        return cls.allocate_rows(channels, 0)

    @classmethod
    def from_tables(cls, tables: Sequence[MicroClusters]) -> Self:
        """Concatenate the rows of `tables`, over the union of their channels in order of first appearance."""
        channels = tables[0].channels
        if any(table.channels != channels for table in tables):
            channels = tuple(dict.fromkeys(name for table in tables for name in table.channels))
            tables = [table.align_channels(channels) for table in tables]
        arrays_by_field = zip(*[table.get_arrays() for table in tables], strict=True)
        return cls(channels, *map(np.concatenate, arrays_by_field))

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.get_arrays())

    @property
    def is_complete(self) -> bool:
        """Whether every row has a value in every channel."""
        return not len(self) or bool(_collapse_broadcast(self.count).min(initial=1.0) > 0)

    @property
    def centres(self) -> Floats:
        """(n, d) Each row's mean, with NaN where `count` is 0."""
        return np.where(self.count > 0, self.mean, np.nan)

    @property
    def variance(self) -> Floats:
        """(n, d) Each row's variance about its own mean, with 0 where `count` is 0."""
        return self.scatter / np.where(self.count > 0, self.count, 1.0)

    def compute_pooled_deviation(self) -> Floats:
        """Return each channel's pooled within-row standard deviation."""
        deviation: Floats = np.sqrt(self.scatter.sum(axis=0) / np.maximum(self.count.sum(axis=0), _TINY))
        return deviation

    def take(self, rows: Ints | Bools | slice) -> Self:
        """Select `rows`. As in numpy, a slice returns a view, and indexes or a mask return a copy."""
        if isinstance(rows, slice):
            return type(self)(self.channels, *[array[rows] for array in self.get_arrays()])
        indexes = rows.nonzero()[0] if rows.dtype == np.bool_ else rows
        return type(self)(self.channels, *[array.take(indexes, axis=0) for array in self.get_arrays()])

    def iterate_batches(self, max_rows: int) -> Iterator[Self]:
        """Yield consecutive views of at most `max_rows` rows, to bound the caller's scratch memory."""
        return (self.take(slice(start, start + max_rows)) for start in range(0, len(self), max_rows))

    def copy(self) -> Self:
        return type(self)(self.channels, *[array.copy() for array in self.get_arrays()])

    def align_channels(self, channels: Sequence[str]) -> Self:
        """Return the rows over `channels`, matched by name. A new channel has a count of 0."""
        if tuple(channels) == self.channels:
            return self
        count, mean, scatter = (
            align_columns(array, self.channels, channels, 0.0)
            for array in (self.count, self.mean, self.scatter)
        )
        return replace(self, channels=tuple(channels), count=count, mean=mean, scatter=scatter)

    def scale_weights(self, factor: float | Floats) -> Self:
        """Return the rows with their weights multiplied by `factor`, a scalar or one value for each row."""
        column = np.asarray(factor).reshape(-1, 1)
        count, scatter = (
            _broadcast_column(_collapse_broadcast(array) * column, array.shape)
            for array in (self.count, self.scatter)
        )
        weight, uncertainty = self.weight * factor, self.uncertainty * factor
        return type(self)(self.channels, weight, uncertainty, self.newest, count, self.mean, scatter)

    def sum_by(self, labels: Ints) -> Self:
        """Return one summed row for each distinct value in `labels`, in ascending label order."""
        return self.sum_groups(*factorize_labels(labels))

    def sum_runs(self, starts: Ints) -> Self:
        """Return one summed row for each run of consecutive rows. `starts` has each run's first index."""
        lengths = np.concatenate([starts[1:], [len(self)]]) - starts
        return self.sum_groups(np.arange(len(starts)).repeat(lengths), starts)

    def sum_groups(self, groups: Ints, representatives: Ints) -> Self:
        """Return one summed row for each group.

        `groups` has each row's group number, from 0. `representatives` has the index of one row a group.
        """
        sums = self.allocate_rows(self.channels, len(representatives))
        if len(representatives):
            # Starting from a member's mean keeps the mean of equal values exact.
            sums.mean[:] = self.mean.take(representatives, axis=0)
            sums.add_at(groups, self)
        return sums

    def total(self) -> Self:
        """Return the sum of all rows as a one-row table, or an empty table if there are no rows."""
        return self.sum_by(np.zeros(len(self), np.int64))

    def add_at(self, indexes: Ints, rows: MicroClusters) -> None:
        """Add `rows[i]` to row `indexes[i]` of this table, in place, like `np.add.at`."""
        np.add.at(self.weight, indexes, rows.weight)
        if rows.uncertainty.any():
            np.add.at(self.uncertainty, indexes, rows.uncertainty)
        np.maximum.at(self.newest, indexes, rows.newest)
        add_moments((self.count, self.mean, self.scatter), indexes, (rows.count, rows.mean, rows.scatter))

    def get_arrays(self) -> tuple[Floats, ...]:
        """Return the six arrays in field order."""
        return self.weight, self.uncertainty, self.newest, self.count, self.mean, self.scatter


def add_moments(sums: Moments, indexes: Ints, rows: Moments) -> None:
    """Add the moments of `rows[i]` to `sums[indexes[i]]` in place, with the two-pass variance algorithm."""
    count, mean, scatter = sums
    added_count, added_mean, added_scatter = rows
    flat_indexes = np.arange(count.size).reshape(count.shape).take(indexes, axis=0).ravel()

    def sum_by_index(terms: Floats) -> Floats:
        result = np.zeros((len(count), terms.shape[1]))
        np.add.at(result.ravel(), indexes if terms.shape[1] == 1 else flat_indexes, terms.ravel())
        return result

    added_count = _collapse_broadcast(added_count)
    total = count + sum_by_index(added_count)
    if added_count.shape[1] < count.shape[1] < _MIN_BROADCAST_COLUMNS:
        # Broadcasting along a short last axis is slow, and `added_count` is used twice.
        added_count = added_count.repeat(count.shape[1]).reshape(added_mean.shape)
    offset = mean.take(indexes, axis=0)
    np.subtract(added_mean, offset, out=offset)
    offset *= added_count
    if total.min(initial=1.0) > 0:
        shift = sum_by_index(offset) / total
    else:
        shift = np.divide(sum_by_index(offset), total, out=-mean, where=total > 0)
    mean += shift
    # The second pass is about the new mean: the one-pass form cancels when the mean moves far.
    np.subtract(added_mean, mean.take(indexes, axis=0, out=offset, mode="clip"), out=offset)
    offset *= offset
    offset *= added_count
    if _collapse_broadcast(added_scatter).any():
        offset += added_scatter
    shift *= shift
    shift *= count
    shift += sum_by_index(offset)
    scatter += shift
    count[:] = total


def factorize_labels(labels: Ints) -> tuple[Ints, Ints]:
    """Return each row's group number, from 0 in ascending order of `labels`, and one row index a group."""
    if len(labels) >= _MIN_LOOKUP_LABELS and labels.min() >= 0 and labels.max() < 2 * len(labels):
        rows_by_label = np.full(labels.max() + 1, -1)
        rows_by_label[labels] = np.arange(len(labels))
        is_used = rows_by_label >= 0
        return (is_used.cumsum() - 1).take(labels), rows_by_label[is_used]
    order = labels.argsort()
    sorted_labels = labels[order]
    is_first = np.ones(len(labels), np.bool_)
    np.not_equal(sorted_labels[1:], sorted_labels[:-1], out=is_first[1:])
    groups = np.empty(len(labels), np.int64)
    groups[order] = is_first.cumsum() - 1
    return groups, order[is_first]


def align_columns(
    array: Floats, source_names: Sequence[str], target_names: Sequence[str], fill_value: float
) -> Floats:
    """Reorder the last axis of `array` from `source_names` to `target_names`; new names get `fill_value`."""
    column_by_name = {name: column for column, name in enumerate(source_names)}
    padded = np.concatenate([array, np.full((*array.shape[:-1], 1), fill_value)], axis=-1)
    return padded[..., [column_by_name.get(name, -1) for name in target_names]]


def compute_row_bytes(channel_count: int) -> int:
    """Return the size in bytes of one table row over `channel_count` channels."""
    return 8 * (3 + 3 * channel_count)


def compute_batch_rows(channel_count: int) -> int:
    """Return the batch size that keeps a scratch array over `channel_count` channels near 200 KiB."""
    return max(8, 28_672 // (channel_count + 2))


def _broadcast_column(column: Floats, shape: tuple[int, ...]) -> Floats:
    """Return a read-only, zero-stride view of `column` with `shape`. Faster than `np.broadcast_to`."""
    if column.shape == shape:
        return column
    view: Floats = np.ndarray(shape, np.float64, column, strides=(8, 0))
    view.flags.writeable = False
    return view


def _collapse_broadcast(array: Floats) -> Floats:
    """Return the single column of a view from `_broadcast_column`, or any other `array` unchanged."""
    return array[:, :1] if array.strides[1] == 0 else array
