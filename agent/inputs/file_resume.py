"""Skips the readings of a log file that an earlier run has processed.

Files are recognized by their decoded readings. A first pass searches the file for the saved prefixes: at its
start, and by their time range, since a newest-first log grows at the top.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import msgspec
import numpy as np

from summaries.core.microclusters import Bools
from transport.fingerprints import FilePrefix, Hashes, hash_readings
from transport.limits import MAX_TIMESTAMP_S, MIN_TIMESTAMP_S
from transport.protocol.receipts import StreamSpan
from transport.readings import Batch

_MODULUS = 2**64
_BATCHES_PER_STEP = 64
_MAX_DEVICES = 2048


class _DeviceScan:
    """The first pass over one device's readings, against its saved `prefixes`."""

    def __init__(self, prefixes: list[FilePrefix]) -> None:
        self._prefixes = prefixes
        self._bounds_s = (
            np.array([each.time_range_s or (math.inf, -math.inf) for each in prefixes]).reshape(-1, 2).T
        )
        self._start_checksums: dict[FilePrefix, int] = {}
        """For each prefix that starts like the file, the checksum of the file's first readings."""
        self._range_checksums: Counter[FilePrefix] = Counter()
        """The checksum of the file's readings in each prefix's time range."""
        self._reading_count = 0
        self._is_timed = False
        self._start_s, self._end_s = math.inf, -math.inf

    def add_batch(self, batch: Batch) -> None:
        hashes = hash_readings(batch)
        if not self._reading_count:
            self._start_checksums = {each: 0 for each in self._prefixes if each.first_hash == int(hashes[0])}
            self._is_timed = batch.times is not None
        for prefix in self._start_checksums:
            self._start_checksums[prefix] += int(
                hashes[: max(prefix.checked_count - self._reading_count, 0)].sum()
            )
        self._reading_count += len(batch)
        if (times_s := batch.times) is not None:
            self._start_s = min(self._start_s, float(times_s.min()))
            self._end_s = max(self._end_s, float(times_s.max()))
            starts_s, ends_s = self._bounds_s
            for index in np.flatnonzero((starts_s <= times_s.max()) & (ends_s >= times_s.min())):
                is_inside = (starts_s[index] <= times_s) & (times_s <= ends_s[index])
                self._range_checksums[self._prefixes[index]] += int(hashes[is_inside].sum())

    def build_state(self) -> _DeviceState:
        state = _DeviceState()
        for prefix, checksum in self._start_checksums.items():
            # In an older, shorter copy of a log, only a timestamp makes the first reading proof enough.
            is_shorter = self._reading_count < prefix.checked_count
            is_match = self._is_timed if is_shorter else checksum % _MODULUS == prefix.checksum
            if is_match and prefix.reading_count > state.known_count:
                state.known_count, state.resumed_id = prefix.reading_count, prefix.id
        for prefix, checksum in self._range_checksums.items():
            if prefix.time_range_s and not (checksum - prefix.checksum - prefix.last_hash) % _MODULUS:
                state.known_time_ranges_s.append(prefix.time_range_s)
        is_known = state.known_count or state.known_time_ranges_s
        may_overlap = any(self._range_checksums.values()) if self._is_timed else bool(self._prefixes)
        state.has_overlap = not is_known and may_overlap
        return state

    def find_new_span(self, device: str | None) -> StreamSpan | None:
        """Return the times after those that this gateway has read, or all times if the log has none."""
        if not self._is_timed:
            return None if self._prefixes else StreamSpan(device, MIN_TIMESTAMP_S, MAX_TIMESTAMP_S)
        starts_s, ends_s = self._bounds_s
        read_until_s = float(ends_s[starts_s <= self._end_s].max(initial=MIN_TIMESTAMP_S))
        start_s = max(self._start_s, math.nextafter(read_until_s, math.inf))
        end_s = min(self._end_s, MAX_TIMESTAMP_S)
        return StreamSpan(device, start_s, end_s) if start_s <= end_s else None


class _DeviceState(msgspec.Struct):
    """The second pass over one device's readings."""

    known_count: int = 0
    """The number of leading readings to skip."""
    known_time_ranges_s: list[tuple[float, float]] = []
    resumed_id: str | None = None
    has_overlap: bool = False
    prefix: FilePrefix | None = None
    """What has been consumed."""

    def find_known_readings(self, batch: Batch, first_index: int) -> Bools:
        is_known = np.arange(first_index, first_index + len(batch)) < self.known_count
        if batch.times is not None:
            for start_s, end_s in self.known_time_ranges_s:
                is_known |= (start_s <= batch.times) & (batch.times <= end_s)
        return is_known


class FileResumer:
    """Filters one file's batches.

    Args:
        prefixes: The saved prefixes of all files.
        scan_batches: The file's batches for the first pass.
        check_overlaps: Receives the times of the new readings, when the first pass ends.
    """

    def __init__(
        self,
        prefixes: Iterable[FilePrefix],
        scan_batches: Iterator[Batch],
        check_overlaps: Callable[[list[StreamSpan]], object],
    ) -> None:
        self.skipped_count = 0
        self.has_overlap = False
        """Whether a device matches none of its saved prefixes, and may have readings in their times."""
        self._prefixes: dict[str | None, list[FilePrefix]] = {}
        for prefix in prefixes:
            self._prefixes.setdefault(prefix.device, []).append(prefix)
        self._scan_batches: Iterator[Batch] | None = scan_batches
        self._check_overlaps = check_overlaps
        self._scans: dict[str | None, _DeviceScan] = {}
        self._devices: dict[str | None, _DeviceState] = {}

    def continue_scan(self) -> bool:
        """Do a bounded part of the first pass, and return whether it has finished."""
        if self._scan_batches is None:
            return True
        batch = None
        for batch in islice(self._scan_batches, _BATCHES_PER_STEP):
            if batch.device not in self._scans and (
                batch.device in self._prefixes or len(self._scans) < _MAX_DEVICES
            ):
                self._scans[batch.device] = _DeviceScan(self._prefixes.get(batch.device, []))
            if len(batch) and batch.device in self._scans:
                self._scans[batch.device].add_batch(batch)
        if batch is None:
            self._devices = {device: scan.build_state() for device, scan in self._scans.items()}
            self.has_overlap = any(state.has_overlap for state in self._devices.values())
            spans = (scan.find_new_span(device) for device, scan in self._scans.items())
            self._check_overlaps(list(filter(None, spans)))
            self._prefixes, self._scans, self._scan_batches = {}, {}, None
        return batch is None

    def select_new_readings(
        self, batch: Batch
    ) -> Iterator[tuple[Batch, tuple[FilePrefix, FilePrefix] | None]]:
        """Yield each run of new readings in `batch`, with the file's prefixes before and after it."""
        if not len(batch) or (batch.device not in self._devices and len(self._devices) >= _MAX_DEVICES):
            yield batch, None
            return
        state, hashes = self._devices.setdefault(batch.device, _DeviceState()), hash_readings(batch)
        if state.prefix is None:
            state.prefix = FilePrefix(state.resumed_id or os.urandom(8).hex(), batch.device, int(hashes[0]))
        is_known, start = state.find_known_readings(batch, state.prefix.reading_count), 0
        for end in [*(np.flatnonzero(is_known[1:] != is_known[:-1]) + 1).tolist(), len(batch)]:
            before, rows = state.prefix, batch.select_rows(slice(start, end))
            state.prefix = _extend_prefix(before, rows, hashes[start:end])
            if is_known[start]:
                self.skipped_count += len(rows)
            else:
                yield rows, (before, state.prefix)
            start = end


def _extend_prefix(prefix: FilePrefix, batch: Batch, hashes: Hashes) -> FilePrefix:
    """Return `prefix` extended by `batch`, whose readings have `hashes`."""
    time_range_s = prefix.time_range_s
    if batch.times is not None:
        start_s, end_s = time_range_s or (math.inf, -math.inf)
        time_range_s = min(start_s, float(batch.times.min())), max(end_s, float(batch.times.max()))
    return msgspec.structs.replace(
        prefix,
        reading_count=prefix.reading_count + len(batch),
        checked_count=prefix.reading_count + len(batch) - 1,
        checksum=(prefix.checksum + prefix.last_hash + int(hashes[:-1].sum())) % _MODULUS,
        last_hash=int(hashes[-1]),
        time_range_s=time_range_s,
    )
