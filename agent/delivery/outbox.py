"""The transactional outbox: stream reports that no collector has acknowledged, in bounded storage.

A stream report is queued, and can be merged with an adjacent one, until it is sealed into a report.
A sealed report is immutable, because a collector may have counted it. An outage therefore costs time
resolution, not readings. Acknowledged reports move to an archive, which uses the remaining capacity.
The outbox only stages changes in its store; the gateway commits them.
"""

import sys
from collections.abc import Callable, Iterable
from itertools import pairwise

import msgspec

from agent.clock import Clock
from agent.delivery.archive import ReportArchive
from agent.delivery.stored_report import (
    KeyValueStore,
    StoredReport,
    merge_across_runs,
    merge_adjacent_reports,
)
from agent.diagnostics import Diagnostics
from transport.limits import MAX_MERGED_RANGES, MAX_PAYLOAD_STREAMS_BYTES
from transport.protocol.receipts import ReportId, SequenceRange

MAX_SEALED_REPORTS = 32
ENTRY_BYTES = 300
"""The RAM that the index uses per stream report."""
_KEY_PREFIX = "part/"
_MAX_RUN_TOTALS = 64
# A search merges its best pair, and one more per `_PAIRS_PER_EXTRA_MERGE` candidates.
_PAIRS_PER_EXTRA_MERGE, _MAX_EXTRA_MERGES = 32, 8


class OutboxEntry(msgspec.Struct, gc=False):
    """The in-memory index entry of one stored stream report."""

    number: int
    """Increases in order of insertion."""
    run_id: str
    """The run id that it is published under."""
    uses_source_time: bool
    sequence_range: SequenceRange
    start_s: float
    end_s: float
    size_bytes: int
    merged_range_count: int | None
    """None unless it is a merge of several runs."""

    @property
    def key(self) -> str:
        return f"{_KEY_PREFIX}{self.number:012d}"


class SealedReport(msgspec.Struct, eq=False):
    """An immutable group of entries that is published as one report."""

    entries: list[OutboxEntry]

    @property
    def report_id(self) -> ReportId:
        return ReportId(self.entries[0].run_id, tuple(entry.sequence_range for entry in self.entries))


class OutboxCursor(msgspec.Struct, array_like=True):
    """The outbox's persistent state, apart from the stream reports. It is stored by field order."""

    sealed: list[list[int]] = []
    """The entry numbers of each sealed report."""
    last_previewed: int = 0
    """Entries up to this number have been published as previews."""
    run_totals: dict[str, int] = {}
    """The number of readings that each recent run has added, oldest run first."""


class OutboxCapacity(msgspec.Struct, frozen=True):
    """Queued entries are merged above any of these limits, and dropped only above the first two."""

    entry_count: int
    disk_bytes: int
    uplink_bytes: float
    """The backlog that the uplink budget can send soon."""
    ram_bytes: int
    """For entries that cannot be committed, in addition to the one that each stream's budget includes."""


class Outbox:
    """An index over the stream reports in `store`.

    Args:
        store: Holds the stream reports. Those already in it are loaded.
        clock: Converts the times of reports from different runs when they are merged.
        diagnostics: Counts dropped readings.
        capacity: The limits that `enforce_capacity` applies.
        cursor: The value of `cursor` at the last commit.
    """

    def __init__(
        self,
        store: KeyValueStore,
        clock: Clock,
        diagnostics: Diagnostics,
        capacity: OutboxCapacity,
        cursor: OutboxCursor,
    ) -> None:
        self._capacity = capacity
        self._store = store
        self._clock = clock
        self._next_merged_number = 0
        self.archive = ReportArchive(store)
        self.run_totals = cursor.run_totals
        self._diagnostics = diagnostics
        self._queued: dict[int, OutboxEntry] = {}
        for key in store.list_keys(_KEY_PREFIX):
            if data := store.get_value(key):
                self._index_report(
                    int(key.removeprefix(_KEY_PREFIX)), StoredReport.from_bytes(data), len(data)
                )
        self._last_previewed = cursor.last_previewed
        self._last_number = max([self._last_previewed, *self._queued])
        groups = ([self._queued.pop(n) for n in numbers if n in self._queued] for numbers in cursor.sealed)
        self.sealed = [SealedReport(entries) for entries in groups if entries]

    @property
    def cursor(self) -> OutboxCursor:
        sealed = [[entry.number for entry in report.entries] for report in self.sealed]
        return OutboxCursor(sealed, self._last_previewed, self.run_totals)

    @property
    def queued_count(self) -> int:
        return len(self._queued)

    @property
    def unacknowledged_count(self) -> int:
        """The number of sealed reports plus the number of queued entries."""
        return len(self.sealed) + len(self._queued)

    @property
    def has_unpreviewed_entries(self) -> bool:
        return bool(self._queued) and next(reversed(self._queued)) > self._last_previewed

    def add_report(self, report: StoredReport) -> None:
        self._last_number += 1
        self._put_report(self._last_number, report)
        if reading_count := report.packed.readings:
            self.run_totals[report.run_id] = self.run_totals.get(report.run_id, 0) + reading_count
            if len(self.run_totals) > _MAX_RUN_TOTALS:
                del self.run_totals[next(iter(self.run_totals))]

    def seal_report(self) -> SealedReport | None:
        """Seal the oldest queued entries as one report, if a slot is free. Commit before publishing it."""
        if not self._queued or len(self.sealed) >= MAX_SEALED_REPORTS or self._is_sealed_ram_full():
            return None
        report = SealedReport(_select_report_entries(self._queued.values()))
        for entry in report.entries:
            del self._queued[entry.number]
        self.sealed.append(report)
        return report

    def select_preview_entries(self) -> list[OutboxEntry]:
        """Return the oldest queued entries that have not been previewed, as many as fit in one report."""
        return _select_report_entries(e for e in self._queued.values() if e.number > self._last_previewed)

    def mark_previewed(self, entries: list[OutboxEntry]) -> None:
        self._last_previewed = entries[-1].number

    def archive_report(self, report: SealedReport) -> None:
        """Move an acknowledged `report` to the archive, which frees its slot."""
        self.sealed.remove(report)
        streams = self.read_reports(report.entries)
        for stored in streams:
            # The clock may have been corrected since, and the archive can outlive the run's offset.
            if not (mapping := stored.get_time_mapping(self._clock)).is_uncertain:
                stored.offset_s = mapping.offset_s
        self.archive.add_report(streams)
        for entry in report.entries:
            self._store.delete_key(entry.key)

    def read_reports(self, entries: Iterable[OutboxEntry]) -> list[StoredReport]:
        """Return the stream reports of `entries`, omitting any that were lost to file corruption."""
        return [StoredReport.from_bytes(data) for e in entries if (data := self._store.get_value(e.key))]

    def enforce_capacity(self) -> None:
        """Merge, and then drop, queued entries. Call it after a commit, which decides what stays in RAM."""
        while pairs := self._select_merge_pairs():
            for earlier, later in pairs:
                self._merge_entries(earlier, later)
        while self._is_full():
            smallest = min(self._queued.values(), key=lambda entry: entry.sequence_range.reading_count)
            self._drop_entry(smallest, "readings dropped from a full outbox")
        if self._store.is_writable:
            self.archive.enforce_capacity(self._capacity.disk_bytes - sum_entry_bytes(self._queued.values()))

    def _is_full(self) -> bool:
        entries = self._queued.values()
        return (
            len(entries) > self._capacity.entry_count or sum_entry_bytes(entries) > self._capacity.disk_bytes
        )

    def _find_entries_over_capacity(self) -> list[OutboxEntry]:
        """Return the queued entries that together exceed a limit, or an empty list."""
        entries = list(self._queued.values())
        if self._is_full() or sum_entry_bytes(entries) > self._capacity.uplink_bytes:
            return entries
        in_ram = [] if self._store.is_writable else [e for e in entries if self._store.is_uncommitted(e.key)]
        return in_ram if sum_entry_bytes(in_ram) > self._capacity.ram_bytes else []

    def _is_sealed_ram_full(self) -> bool:
        if self._store.is_writable:
            return False
        in_ram = (e for report in self.sealed for e in report.entries if self._store.is_uncommitted(e.key))
        return sum_entry_bytes(in_ram) > self._capacity.ram_bytes

    def _select_merge_pairs(self) -> list[tuple[OutboxEntry, OutboxEntry]]:
        """Return the disjoint pairs of entries that span the least time, if a limit is exceeded."""
        entries = self._find_entries_over_capacity()
        pairs = _find_pairs(entries, _is_adjacent)
        if not pairs and entries and self._is_full():  # A last resort, since the result spans downtime.
            pairs = _find_pairs(entries, _can_merge_across_runs)
        # A pair with only one previewed entry sorts last: its preview would repeat readings to subscribers.
        pairs.sort(
            key=lambda p: (p[0].number <= self._last_previewed < p[1].number, p[1].end_s - p[0].start_s)
        )
        selected = []
        used_numbers: set[int] = set()
        for earlier, later in pairs[: 1 + min(len(pairs) // _PAIRS_PER_EXTRA_MERGE, _MAX_EXTRA_MERGES)]:
            if used_numbers.isdisjoint((earlier.number, later.number)):
                used_numbers |= {earlier.number, later.number}
                selected.append((earlier, later))
        return selected

    def _merge_entries(self, earlier: OutboxEntry, later: OutboxEntry) -> None:
        stored = self.read_reports((earlier, later))
        if len(stored) < 2:
            lost = later if self._store.get_value(earlier.key) else earlier
            self._drop_entry(lost, "readings lost with a damaged state file")
            return
        if _is_adjacent(earlier, later):
            merged = merge_adjacent_reports(stored[0], stored[1])
        else:
            merged = merge_across_runs(stored[0], stored[1], self._clock, self._next_merged_number)
            self._next_merged_number += max(merged.packed.readings, 1)
        self._remove_entry(earlier)
        self._put_report(later.number, merged)

    def _drop_entry(self, entry: OutboxEntry, reason: str) -> None:
        self._remove_entry(entry)
        self._diagnostics.increment_counter(reason, entry.sequence_range.reading_count)
        self._diagnostics.set_fault(
            "dropped", f"Some unsent readings are gone ({reason}). The counters say how many."
        )

    def _remove_entry(self, entry: OutboxEntry) -> None:
        del self._queued[entry.number]
        self._store.delete_key(entry.key)

    def _put_report(self, number: int, report: StoredReport) -> None:
        data = report.to_bytes()
        self._store.put_value(self._index_report(number, report, len(data)).key, data)

    def _index_report(self, number: int, report: StoredReport, size_bytes: int) -> OutboxEntry:
        packed = report.packed
        device = packed.device and sys.intern(packed.device)
        self._queued[number] = entry = OutboxEntry(
            number,
            sys.intern(report.published_run_id),
            report.uses_source_time,
            msgspec.structs.replace(report.sequence_range, device=device),
            packed.start,
            packed.end,
            size_bytes,
            None if packed.merged is None else len(packed.merged),
        )
        return entry


def sum_entry_bytes(entries: Iterable[OutboxEntry]) -> int:
    return sum([entry.size_bytes for entry in entries])


def _find_pairs(
    entries: list[OutboxEntry], can_merge: Callable[[OutboxEntry, OutboxEntry], bool]
) -> list[tuple[OutboxEntry, OutboxEntry]]:
    """Return the pairs of consecutive `entries` of one stream that satisfy `can_merge`."""
    by_stream: dict[tuple[str | None, bool], list[OutboxEntry]] = {}
    for entry in entries:
        by_stream.setdefault((entry.sequence_range.device, entry.uses_source_time), []).append(entry)
    return [pair for group in by_stream.values() for pair in pairwise(group) if can_merge(*pair)]


def _is_adjacent(earlier: OutboxEntry, later: OutboxEntry) -> bool:
    """Whether the ranges are contiguous in one run. An event-only report is adjacent to any other in it."""
    first, second = earlier.sequence_range, later.sequence_range
    return (earlier.run_id == later.run_id and earlier.merged_range_count is None) and (
        not first.reading_count
        or not second.reading_count
        or first.first + first.reading_count == second.first
    )


def _can_merge_across_runs(earlier: OutboxEntry, later: OutboxEntry) -> bool:
    return (earlier.merged_range_count or 1) + (later.merged_range_count or 1) <= MAX_MERGED_RANGES


def _select_report_entries(entries: Iterable[OutboxEntry]) -> list[OutboxEntry]:
    """Return the longest prefix of `entries` that fits a report: one run, one time base, distinct streams."""
    selected: dict[str | None, OutboxEntry] = {}
    free_bytes, report_time_base = MAX_PAYLOAD_STREAMS_BYTES, None
    for entry in entries:
        free_bytes -= entry.size_bytes
        device, time_base = entry.sequence_range.device, (entry.run_id, entry.uses_source_time)
        report_time_base = report_time_base or time_base
        if selected and (free_bytes < 0 or device in selected or time_base != report_time_base):
            break
        selected[device] = entry
    return list(selected.values())
