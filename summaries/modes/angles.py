"""Detects channels that are angles, and moves their discontinuity to where there are few readings.

>>> degrees = np.random.default_rng(0).normal(0, 5, (500, 1)) % 360
>>> angles = AngleChannels.from_table(MicroClusters.from_readings(["heading"], degrees))
>>> angles.unwrap_values(np.array([[2.0], [358.0]]), ["heading"]).ravel().tolist()
[362.0, 358.0]
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from summaries.core.microclusters import Floats, MicroClusters
from summaries.parameters import ANGLE_PARAMETERS


class AngleRange(NamedTuple):
    """Values from `start` up to `cut` are unwrapped by adding `period`."""

    start: float
    period: float
    cut: float


@dataclass(frozen=True, slots=True)
class AngleChannels:
    """The channels whose readings wrap from one end of their range to the other."""

    ranges: dict[str, AngleRange] = field(default_factory=dict)

    @classmethod
    def from_table(cls, table: MicroClusters) -> Self:
        ranges: dict[str, AngleRange] = {}
        if not len(table):
            return cls(ranges)
        extents = np.ptp(table.mean, axis=0)
        for start, period in ANGLE_PARAMETERS.ranges:
            for column in np.flatnonzero(extents > period * (1 - 2 * ANGLE_PARAMETERS.edge_fraction)):
                rows = table.count[:, column] > 0
                turns = (table.mean[rows, column] - start) / period
                variance = table.scatter[rows, column] / table.count[rows, column] / period**2
                if (cut := _find_cut(turns, variance, table.count[rows, column])) is not None:
                    ranges[table.channels[column]] = AngleRange(start, period, start + cut * period)
        return cls(ranges)

    def unwrap_values(self, values: Floats, channels: Sequence[str]) -> Floats:
        """Return the (n, d) `values` with each angle in one period from its cut. This is idempotent."""
        return self._shift_values(values, channels, 1)

    def unwrap_rows(self, table: MicroClusters) -> MicroClusters:
        return self._shift_rows(table, 1)

    def wrap_rows(self, table: MicroClusters) -> MicroClusters:
        """Reverse `unwrap_rows`."""
        return self._shift_rows(table, -1)

    def _shift_rows(self, table: MicroClusters, direction: int) -> MicroClusters:
        if not self.ranges:
            return table
        return replace(
            table, mean=np.nan_to_num(self._shift_values(table.centres, table.channels, direction))
        )

    def _shift_values(self, values: Floats, channels: Sequence[str], direction: int) -> Floats:
        if self.ranges:
            values = values.copy()
            for column, name in zip(values.T, channels, strict=True):
                if name in self.ranges:
                    start, period, cut = self.ranges[name]
                    offset = period if direction < 0 else 0.0
                    is_shifted = (
                        column >= start + offset - ANGLE_PARAMETERS.tolerance * period * (direction > 0)
                    ) & (column < cut + offset)
                    column[is_shifted] += direction * period
        return values


def _find_cut(turns: Floats, variance: Floats, weight: Floats) -> float | None:
    """Return the emptiest position in a channel whose rows lie at `turns` of its range, if it wraps."""
    parameters = ANGLE_PARAMETERS
    is_inside = np.abs(turns - 0.5) <= 0.5 + parameters.tolerance
    if not weight @ ~is_inside < parameters.max_outside_fraction * weight.sum():
        return None
    turns, variance, weight = turns[is_inside].clip(0, 1), variance[is_inside], weight[is_inside]
    edges = []
    for distance in (turns, 1 - turns):
        if (distance - 2 * np.sqrt(variance)).min() > parameters.edge_fraction:
            return None
        edge_weight = weight * (distance < parameters.neighborhood_fraction)
        if not edge_weight.any():
            return None
        mean = np.average(distance, weights=edge_weight)
        deviation = np.sqrt(np.average(np.square(distance - mean) + variance, weights=edge_weight))
        edges.append((edge_weight.sum(), deviation, mean))
    # The lighter end must be a tail that the boundary has cut off, and not a cluster or a constant near it.
    _, deviation, mean = min(edges)
    if deviation <= parameters.min_tail_variation * mean or min(edge[1] for edge in edges) < 1e-9:
        return None
    positions = np.arange(parameters.cut_count) / parameters.cut_count
    offsets = (turns - positions[:, None] + 0.5) % 1 - 0.5
    density = 1 / (1 + np.square(offsets * parameters.cut_count)) ** 2 @ weight
    return float(positions[density.argmin()]) if density.min() < density[0] / 2 else None
