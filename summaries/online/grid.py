"""Maps values to grid cells, and cells to hash keys. A cell's *path* is its interval number in each channel.

`NestedGrid` needs no ranges. At level k, a value's interval is floor(x / 2^k + s), with s = 1/3 for even k
and -1/3 for odd k. Each interval then lies inside one interval of the next level, and no round number lies
on a boundary.

>>> NestedGrid(np.array([0, 1])).compute_paths(np.array([[0.0, 0.0], [0.7, 0.7]])).tolist()
[[0.0, -1.0], [1.0, 0.0]]
"""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from summaries.core.microclusters import Floats, Ints

FINEST_LEVEL = -400
"""Separates any two measurements, and x / 2^k still cannot overflow."""


@dataclass(frozen=True, slots=True, eq=False)
class NestedGrid:
    """An unbounded grid whose interval width in each channel is 2^level."""

    levels: Ints

    @classmethod
    def create_finest(cls, channel_count: int) -> Self:
        return cls(np.full(channel_count, FINEST_LEVEL))

    @property
    def widths(self) -> Floats:
        return np.ldexp(1.0, self.levels)

    def compute_paths(self, values: Floats) -> Floats:
        """Return the interval number of each of `values`, as a float because it can exceed 2^63."""
        scaled = values * np.ldexp(1.0, -self.levels)
        scaled += np.where(self.levels & 1, -1 / 3, 1 / 3)
        return np.floor(scaled, out=scaled)


@dataclass(frozen=True, slots=True, eq=False)
class DeclaredGrid:
    """Divides each channel's range, from `lows` to `highs`, into `intervals` equal right-open intervals."""

    lows: Floats | Sequence[float]
    highs: Floats | Sequence[float]
    intervals: int | Ints

    @property
    def widths(self) -> Floats:
        widths: Floats = np.subtract(self.highs, self.lows) / self.intervals
        return widths

    def compute_paths(self, values: Floats) -> Floats:
        """Return the interval number of each of `values`, from 1. Out-of-range values are clamped."""
        # The 1e-9 puts 0.6 in the fourth interval of width 0.2, although 0.6 / 0.2 < 3 in floating point.
        numbers: Floats = np.floor((values - self.lows) / self.widths + 1e-9) + 1
        return numbers.clip(1, self.intervals)


def hash_paths(paths: Floats) -> Ints:
    """Return a 64-bit multiplicative hash of each row of `paths`."""
    # A small integer has all its bits in the upper half of its float; the product needs them in the lower.
    bits = paths.view(np.int64)
    folded = bits >> 32
    folded ^= bits
    keys: Ints = folded @ _compute_hash_factors(paths.shape[1])
    return keys


def find_first_occurrences(keys: Ints) -> Ints:
    """For each of `keys`, return the index of the first equal key.

    The index replaces a key's low bits, because `sort` is three times as fast as `argsort`.
    """
    index_mask = 2 ** len(keys).bit_length() - 1
    packed: Ints = keys & ~index_mask
    packed |= np.arange(len(keys))
    packed.sort()
    indexes = packed & index_mask
    packed -= indexes
    bounds = np.concatenate([[True], packed[1:] != packed[:-1], [True]]).nonzero()[0][: len(keys) + 1]
    packed[indexes] = indexes.take(bounds[:-1]).repeat(bounds[1:] - bounds[:-1])
    return packed


@functools.lru_cache(maxsize=16)
def _compute_hash_factors(channel_count: int) -> Ints:
    """Return `channel_count` odd pseudo-random multipliers, which are the same in every process."""
    factors = [pow(0x9E3779B97F4A7C15, zlib.crc32(b"%d" % column), 2**64) for column in range(channel_count)]
    mixed = [(factor ^ factor >> 29) | 1 for factor in factors]
    return np.array(mixed, np.uint64).view(np.int64)
