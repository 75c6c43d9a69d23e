"""The pruned dimension tree: the occupied cells of a grid, with exponential decay, in fixed memory.

There are no tree nodes. The cells are rows of preallocated arrays, keyed by a hash of their path, and one
sort finds the cells of a batch. A full tree usually coarsens its grid; it prunes its lightest cells instead
if they hold under 1% of the weight. On a nested grid, pruned cells are added into a few extra rows, so the
total weight, means and scatter are conserved.

>>> tree = DimensionTree(["a"], memory_bytes=2000, half_life_s=math.inf)
>>> tree.insert_readings(MicroClusters.from_readings(["a"], np.arange(1000.0)[:, None]))
>>> len(tree) <= tree.capacity, tree.table().total().mean.item()
(True, 499.5)

After Zhang and Zeng, 2009, "Real-time data stream clustering based on damped window and pruning
dimension tree".
"""

import math
from collections.abc import Sequence

import numpy as np

from summaries.core.compression import compress_rows
from summaries.core.microclusters import (
    Bools,
    Floats,
    Ints,
    MicroClusters,
    compute_batch_rows,
    compute_row_bytes,
)
from summaries.core.statistics import compute_robust_scale
from summaries.online.grid import FINEST_LEVEL, DeclaredGrid, NestedGrid, find_first_occurrences, hash_paths
from summaries.online.grid_resolution import coarsen_grid, refine_grid
from summaries.parameters import TREE_PARAMETERS
from summaries.serialization import State

# A rebuild accepts at least this many new values at once, however small the tree is.
_MIN_REBUILD_VALUES = 4096


def count_half_lives(times: Floats, since_s: float, half_life_s: float | None) -> Floats:
    """Return the number of half-lives until `times[-1]`, from `since_s` and then from each of `times`.

    If `half_life_s` is None, it is a day or 2,000 readings, whichever is longer. A slow stream then keeps
    enough readings to show its modes, and a gap causes no more decay than one reading does.

    >>> count_half_lives(np.array([60.0, 120.0]), since_s=0.0, half_life_s=60.0).tolist()
    [2.0, 1.0, 0.0]
    """
    clock = np.concatenate([[since_s], times])
    if half_life_s is None:
        half_life_s = TREE_PARAMETERS.default_half_life_s
        steps = np.minimum(np.diff(clock), half_life_s / TREE_PARAMETERS.default_half_life_readings)
        clock[0], clock[1:] = 0.0, steps.cumsum()
    half_life_counts: Floats = (clock[-1] - clock) / half_life_s
    return half_life_counts


class DimensionTree:
    """The default `Summary`.

    Args:
        channels: The channel names.
        memory_bytes: The upper bound on `nbytes`.
        half_life_s: The half-life of a reading's weight; None for the default of `count_half_lives`.
        grid: A fixed grid. Without one, the tree adapts a `NestedGrid`.
    """

    def __init__(
        self,
        channels: Sequence[str],
        memory_bytes: int,
        half_life_s: float | None = None,
        grid: DeclaredGrid | None = None,
    ) -> None:
        self.channels = tuple(channels)
        self.half_life_s = half_life_s
        self.grid: NestedGrid | DeclaredGrid = grid or NestedGrid.create_finest(len(self.channels))
        self.now_s = -math.inf
        self._memory_bytes = memory_bytes
        self._half_lives_since_maintenance = 0.0
        # Each channel's standard deviation when its level was last rebalanced.
        self._balanced_deviation = np.zeros(len(self.channels))
        # The grid position of a missing value, so that it creates no new cell. NaN until the first value.
        self._fill_values = np.full(len(self.channels), np.nan)
        self._pruned_rows = MicroClusters.create_empty(self.channels)
        self._allocate_storage()

    def __len__(self) -> int:
        return self._cell_count + len(self._pruned_rows)

    @property
    def nbytes(self) -> int:
        channel_bytes = 3 * self._fill_values.nbytes
        return self._storage.nbytes + self._keys.nbytes + self._pruned_rows.nbytes + channel_bytes

    def table(self) -> MicroClusters:
        """Return a copy of the cells, followed by the rows that hold the pruned cells."""
        return MicroClusters.from_tables([self._cells, self._pruned_rows])

    def compute_paths(self) -> Ints:
        """Return the interval numbers of each row of `table()`."""
        paths = self.grid.compute_paths(self._get_points(self.table()))
        return paths.clip(-(2**62), 2**62).astype(np.int64)

    def insert_readings(self, readings: MicroClusters) -> None:
        """Decay the cells to the time of the last of `readings`, and add `readings` with their own decay."""
        if not len(readings):
            return
        since_s = self.now_s if self.now_s > -math.inf else readings.newest[0]
        half_life_counts = count_half_lives(readings.newest, since_s, self.half_life_s)
        self.now_s = float(readings.newest[-1])
        if half_life_counts[0] > 0:
            self._apply_decay(half_life_counts[0])
            readings = readings.scale_weights(np.exp2(-half_life_counts[1:]))
        self._add_rows(readings)
        if self._half_lives_since_maintenance >= TREE_PARAMETERS.maintenance_half_lives:
            self._run_maintenance()

    def insert_rows(self, rows: MicroClusters) -> None:
        """Add `rows` that were summarized elsewhere, without decay."""
        self.now_s = float(rows.newest.max(initial=self.now_s))
        for batch in rows.iterate_batches(compute_batch_rows(len(self.channels))):
            self._add_rows(batch.align_channels(self.channels))

    def decay_to(self, time_s: float) -> None:
        """Advance `now_s` to `time_s` without readings. With the default half-life, no weight decays."""
        self._apply_decay(self._count_half_lives_until(time_s))
        self.now_s = max(self.now_s, time_s)

    def filter_rows(self, mask: Bools) -> None:
        """Drop the rows of `table()` for which `mask` is False."""
        self._pruned_rows = self._pruned_rows.take(mask[self._cell_count :])
        self._load_cells(self._cells.take(mask[: self._cell_count]))

    def merge(self, other: DimensionTree) -> None:
        """Add the cells of `other`, with both trees decayed to the later time and at the coarser levels."""
        self.decay_to(other.now_s)
        if isinstance(self.grid, NestedGrid) and isinstance(other.grid, NestedGrid):
            self.grid = NestedGrid(np.maximum(self.grid.levels, other.grid.levels))
        self._fill_values = np.fmin(self._fill_values, other._fill_values)
        decay_factor = math.exp2(-other._count_half_lives_until(self.now_s))
        self._add_pruned_rows(other._pruned_rows.scale_weights(decay_factor))
        self._rebuild_cells(
            MicroClusters.from_tables([self._cells, other._cells.scale_weights(decay_factor)])
        )

    def add_channels(self, names: Sequence[str]) -> None:
        """Append the channels `names`. Raises ValueError on a `DeclaredGrid`, which has no range for them."""
        if not isinstance(self.grid, NestedGrid):
            raise ValueError(f"the declared grid has no range for {', '.join(names)}")
        self.channels = (*self.channels, *names)
        self.grid = NestedGrid(np.append(self.grid.levels, [FINEST_LEVEL] * len(names)).astype(np.int64))
        self._fill_values = np.append(self._fill_values, [np.nan] * len(names))
        self._balanced_deviation = np.append(self._balanced_deviation, [0.0] * len(names))
        self.resize(self._memory_bytes)

    def resize(self, memory_bytes: int) -> None:
        """Reallocate the storage within `memory_bytes`, coarsening or pruning as needed."""
        cells = self._cells.align_channels(self.channels)
        pruned_rows = self._pruned_rows.align_channels(self.channels)
        self._memory_bytes, self._pruned_rows = memory_bytes, MicroClusters.create_empty(self.channels)
        self._allocate_storage()
        self._add_pruned_rows(pruned_rows)
        self._rebuild_cells(cells)

    def to_state(self) -> State:
        return {
            "cells": self._cells,
            "residue": self._pruned_rows,
            "levels": self.grid.levels if isinstance(self.grid, NestedGrid) else None,
            "stand_in": self._fill_values,
            "reviewed_spread": self._balanced_deviation,
            "now_s": self.now_s,
            "halvings_since_review": self._half_lives_since_maintenance,
        }

    def load_state(self, state: State) -> None:
        if state["levels"] is not None:
            self.grid = NestedGrid(state["levels"])
        self._pruned_rows, self._fill_values = state["residue"].copy(), state["stand_in"].copy()
        self.now_s, self._half_lives_since_maintenance = state["now_s"], state["halvings_since_review"]
        self._balanced_deviation = state["reviewed_spread"].copy()
        self._load_cells(state["cells"])

    @property
    def _cells(self) -> MicroClusters:
        """A view of the occupied rows of the storage."""
        return self._storage.take(slice(self._cell_count))

    def _allocate_storage(self) -> None:
        channel_count = len(self.channels)
        cell_bytes = compute_row_bytes(channel_count) + 8
        self.capacity = max(2, (self._memory_bytes - 24 * channel_count) // cell_bytes)
        self._max_pruned_rows = 0
        if isinstance(self.grid, NestedGrid):
            self.capacity = min(self.capacity, TREE_PARAMETERS.max_nested_rows)
            self._max_pruned_rows = math.ceil(self.capacity * TREE_PARAMETERS.pruned_row_fraction)
        self._storage = MicroClusters.allocate_rows(self.channels, self.capacity - self._max_pruned_rows)
        self._keys = np.zeros(len(self._storage), np.int64)
        self._cell_count = 0

    def _count_half_lives_until(self, time_s: float) -> float:
        if self.half_life_s is None or not -math.inf < self.now_s < time_s:
            return 0.0
        return (time_s - self.now_s) / self.half_life_s

    def _apply_decay(self, half_life_count: float) -> None:
        factor = math.exp2(-half_life_count)
        for rows in self._cells, self._pruned_rows:
            for array in rows.weight, rows.uncertainty, rows.count, rows.scatter:
                array *= factor
        self._half_lives_since_maintenance += half_life_count

    def _get_points(self, rows: MicroClusters) -> Floats:
        """Return the grid positions of `rows`. A cell contains its own mean, so paths are not stored."""
        if rows.is_complete:
            return rows.mean
        return np.where(rows.count > 0, rows.mean, np.nan_to_num(self._fill_values))

    def _compute_keys(self, rows: MicroClusters) -> Ints:
        return hash_paths(self.grid.compute_paths(self._get_points(rows)))

    def _add_rows(self, rows: MicroClusters) -> None:
        if np.isnan(self._fill_values).any():
            self._initialize_fill_values(rows)
        if self._try_add_rows(rows):
            return
        # A rebuild copies the cells and `rows`, so a large batch is split to bound the scratch memory.
        if len(rows) > max(len(self._storage) // 2, _MIN_REBUILD_VALUES // len(self.channels)):
            for half in rows.iterate_batches(len(rows) // 2 + 1):
                self._add_rows(half)
        else:
            self._rebuild_cells(MicroClusters.from_tables([self._cells, rows]))

    def _try_add_rows(self, rows: MicroClusters) -> bool:
        """Add `rows` on the current grid. Return False, with no change, if their new cells do not fit."""
        old_count, keys = self._cell_count, self._compute_keys(rows)
        # A key first occurs at its existing cell, or else at the seed row that creates the cell.
        first_indexes = find_first_occurrences(np.concatenate([self._keys[:old_count], keys]))[old_count:]
        cell_indexes = np.arange(old_count + len(keys))
        seeds = (first_indexes == cell_indexes[old_count:]).nonzero()[0]
        new_count = old_count + len(seeds)
        if new_count > len(self._storage):
            return False
        cell_indexes[old_count + seeds] = np.arange(old_count, new_count)
        self._keys[old_count:new_count] = keys[seeds]
        self._storage.mean[old_count:new_count] = rows.mean[seeds]
        self._cell_count = new_count
        self._cells.add_at(cell_indexes.take(first_indexes), rows)
        return True

    def _initialize_fill_values(self, rows: MicroClusters) -> None:
        """Set each unset fill value to the channel's first value in `rows`, and rehash the cells."""
        first_present = (rows.count > 0).argmax(axis=0), np.arange(len(self.channels))
        is_new = np.isnan(self._fill_values) & (rows.count[first_present] > 0)
        if is_new.any():
            self._fill_values[is_new] = rows.mean[first_present][is_new]
            self._keys[: self._cell_count] = self._compute_keys(self._cells)

    def _load_cells(self, cells: MicroClusters) -> None:
        keys, count = self._compute_keys(cells), len(cells)
        for target, source in zip(self._storage.get_arrays(), cells.get_arrays(), strict=True):
            target[:count] = source
            target[count : self._cell_count] = -np.inf if target is self._storage.newest else 0.0
        self._keys[:count], self._cell_count = keys, count

    def _rebuild_cells(self, rows: MicroClusters) -> None:
        """Replace the cells with the sums of `rows`, coarsening and pruning until they fit."""
        cell_indexes, seeds = self._group_by_cell(rows)
        weights = np.bincount(cell_indexes, rows.weight)
        max_cells = len(self._storage)
        if len(weights) > max_cells:
            max_cells = math.ceil(max_cells * (1 - TREE_PARAMETERS.headroom_fraction))
            if isinstance(self.grid, NestedGrid) and not self._is_prunable(weights, max_cells):
                self.grid = coarsen_grid(self.grid, rows, self._get_points(rows), max_cells)
                cell_indexes, seeds = self._group_by_cell(rows)
                weights = np.bincount(cell_indexes, rows.weight)
        is_pruned = np.zeros(len(weights), np.bool_)
        if len(weights) > max_cells:
            is_pruned[weights.argsort(kind="stable")[:-max_cells]] = True
            self._add_pruned_rows(rows.take(is_pruned[cell_indexes]))
        self._load_cells(rows.sum_groups(cell_indexes, seeds).take(~is_pruned))

    def _group_by_cell(self, rows: MicroClusters) -> tuple[Ints, Ints]:
        """Return the cell index of each of `rows`, in order of first occurrence, and each cell's seed row."""
        first_indexes = find_first_occurrences(self._compute_keys(rows))
        is_seed = first_indexes == np.arange(len(rows))
        return is_seed.cumsum().take(first_indexes) - 1, is_seed.nonzero()[0]

    def _is_prunable(self, weights: Floats, max_cells: int) -> bool:
        """Return whether pruning `weights` to `max_cells` cells stays within `max_pruned_fraction`."""
        # Weight that was pruned earlier counts too, or a new mode could be pruned incrementally for ever.
        pruned_weight = np.partition(weights, -max_cells)[:-max_cells].sum() + self._pruned_rows.weight.sum()
        return bool(pruned_weight < TREE_PARAMETERS.max_pruned_fraction * weights.sum())

    def _add_pruned_rows(self, rows: MicroClusters) -> None:
        if self._max_pruned_rows:
            combined = MicroClusters.from_tables([self._pruned_rows, rows])
            self._pruned_rows = compress_rows(combined, self._max_pruned_rows)

    def _run_maintenance(self) -> None:
        """Drop the rows below `min_weight`, and refine the grid if the remaining cells would still fit."""
        parameters = TREE_PARAMETERS
        self._half_lives_since_maintenance = 0.0
        self.filter_rows(
            np.concatenate([self._cells.weight, self._pruned_rows.weight]) > parameters.min_weight
        )
        if isinstance(self.grid, NestedGrid):
            cells = self._cells
            cumulative = np.sort(cells.weight).cumsum()
            required_cells = np.count_nonzero(
                cumulative > parameters.max_pruned_fraction / 2 * cumulative[-1]
            )
            available_cells = len(self._storage) * (1 - 2 * parameters.headroom_fraction)
            step_count = max(0, int(math.log2(available_cells / required_cells)))
            deviation = compute_robust_scale(cells)[1]
            smaller, larger = np.sort([deviation, self._balanced_deviation], axis=0)
            has_changed = larger > parameters.deviation_change_ratio * smaller
            self._balanced_deviation[has_changed] = deviation[has_changed]
            self.grid = refine_grid(self.grid, deviation, has_changed, step_count)
            self._keys[: self._cell_count] = self._compute_keys(cells)
