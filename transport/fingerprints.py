"""Hashes of decoded readings, which identify a log whatever its name, compression or later growth.

>>> first = hash_readings(Batch("pump", ("a", "b"), np.array([[1.0, np.nan]])))
>>> second = hash_readings(Batch("pump", ("a",), np.array([[1.0]])))
>>> bool(first == second)
True
"""

import zlib
from dataclasses import dataclass, fields
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from transport.readings import Batch

type Hashes = NDArray[np.uint64]


class FilePrefix(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The first `reading_count` readings of one device in a file. It is stored by field order."""

    id: str
    """A longer prefix of the same file has the same id, and replaces this one."""
    device: str | None
    first_hash: int
    reading_count: int = 0
    checked_count: int = 0
    """The readings that `checksum` covers. It omits the last, whose line may have been incomplete."""
    checksum: int = 0
    """The sum of their hashes, modulo 2**64."""
    last_hash: int = 0
    """The hash of the reading that follows those."""
    time_range_s: tuple[float, float] | None = None
    """Of the checked readings and the next, if they have timestamps."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class FileBatch(Batch):
    """A batch that extends the prefix `start` of its file to `end`."""

    start: FilePrefix
    end: FilePrefix

    @classmethod
    def from_batch(cls, batch: Batch, start: FilePrefix, end: FilePrefix) -> Self:
        return cls(
            **{field.name: getattr(batch, field.name) for field in fields(batch)}, start=start, end=end
        )


def hash_readings(batch: Batch) -> Hashes:
    """Return a 64-bit hash of the device, time and values of each reading. The hashes are stored."""
    seeds = np.array([_hash_name(name) for name in (batch.device or "", *batch.channels)], np.uint64)
    seeds = _mix_bits(seeds)
    cells = _mix_bits(np.ascontiguousarray(batch.values, np.float64).view(np.uint64) ^ seeds[1:])
    # A sum over the present values does not depend on which other channels the batch has.
    hashes: Hashes = cells.sum(axis=1, dtype=np.uint64, where=~np.isnan(batch.values)) ^ seeds[0]
    if batch.times is not None:
        hashes += _mix_bits(np.ascontiguousarray(batch.times, np.float64).view(np.uint64))
    return _mix_bits(hashes)


def _mix_bits(words: Hashes) -> Hashes:
    """Return the SplitMix64 finalizer of each of `words`: a bijection in which every bit affects all."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _hash_name(name: str) -> int:
    return zlib.crc32(name.encode(errors="surrogatepass"))
