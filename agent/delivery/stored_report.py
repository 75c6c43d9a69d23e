"""The form in which a gateway stores a stream report, and the merging of two such reports."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, Self

import msgspec

from agent.clock import Clock, TimeMapping
from agent.streams.reports import merge_reports, pack_reports_to_fit
from transport.protocol.receipts import ReportId, SequenceRange
from transport.protocol.report import RunRange, StreamReport
from transport.protocol.report_codec import PackedStreamReport, convert_times, unpack_stream_report

_MERGED_RUN_SUFFIX = "-merged"


class KeyValueStore(Protocol):
    """A write-back store. `agent.storage.state_store.StateStore` implements and documents it."""

    is_writable: bool

    def is_uncommitted(self, key: str) -> bool: ...

    def list_keys(self, prefix: str) -> list[str]: ...

    def get_value(self, key: str) -> bytes | None: ...

    def put_value(self, key: str, value: bytes) -> None: ...

    def delete_key(self, key: str) -> None: ...


class StoredReport(msgspec.Struct, array_like=True):
    """A packed stream report, with the data needed to map its times. It is stored by field order."""

    run_id: str
    """The run whose clock its times are on."""
    uses_source_time: bool
    """Whether its times are the readings' Unix times, and not the gateway clock's."""
    offset_s: float | None
    """The run's clock offset when the report was stored."""
    packed: PackedStreamReport

    @classmethod
    def from_report(cls, report: StreamReport, clock: Clock, *, uses_source_time: bool) -> Self:
        """Pack a `report` of the current run of `clock`."""
        [(packed, _)] = pack_reports_to_fit([report])
        return cls(clock.run_id, uses_source_time, clock.offset_s, packed)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return msgspec.msgpack.decode(data, type=cls)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @property
    def published_run_id(self) -> str:
        """The run id that it is published under. Merges of several runs are numbered in a separate run."""
        return self.run_id if self.packed.merged is None else self.run_id + _MERGED_RUN_SUFFIX

    @property
    def sequence_range(self) -> SequenceRange:
        packed = self.packed
        return SequenceRange(
            packed.device, packed.first if packed.readings else packed.notice, packed.readings
        )

    @property
    def run_ranges(self) -> list[RunRange]:
        """The original run and sequence numbers of its readings."""
        packed = self.packed
        if packed.merged is not None:
            return list(map(RunRange._make, packed.merged))
        return [RunRange(self.run_id, packed.first, packed.readings)] if packed.readings else []

    def get_time_mapping(self, clock: Clock) -> TimeMapping:
        """Return the mapping from its times to Unix times, if it does not use source time."""
        mapping = clock.get_time_mapping(self.run_id, self.offset_s)
        if self.packed.merged is None:
            return mapping
        # The merge has already converted the times of earlier runs to this run's offset.
        return mapping._replace(to_unix=mapping.offset_s.__add__)


def build_report_id(streams: Sequence[StoredReport]) -> ReportId:
    """Return the id of the report that consists of `streams`."""
    return ReportId(streams[0].published_run_id, tuple(each.sequence_range for each in streams))


def merge_adjacent_reports(earlier: StoredReport, later: StoredReport) -> StoredReport:
    """Merge two reports of one stream and run, whose sequence ranges are contiguous."""
    [(packed, _)] = pack_reports_to_fit([_merge_packed(earlier.packed, later.packed)])
    return msgspec.structs.replace(later, packed=packed)


def merge_across_runs(
    earlier: StoredReport, later: StoredReport, clock: Clock, sequence_number: int
) -> StoredReport:
    """Merge any two reports of one stream that use the same kind of time. It modifies their times.

    The result lists the original ranges, by which a collector deduplicates it. Its own range starts at
    `sequence_number`, and the caller must not reuse a number of that range in the current run of `clock`.
    """
    ranges: list[RunRange] = []
    for each in earlier.run_ranges + later.run_ranges:
        if ranges and (ranges[-1].run, ranges[-1].first + ranges[-1].readings) == (each.run, each.first):
            ranges[-1] = ranges[-1]._replace(readings=ranges[-1].readings + each.readings)
        else:
            ranges.append(each)
    if not later.uses_source_time:
        _convert_to_current_run(earlier, clock)
        _convert_to_current_run(later, clock)
    merged = replace(
        _merge_packed(earlier.packed, later.packed),
        first_reading=sequence_number,
        notice=sequence_number,
        merged_ranges=tuple(ranges),
    )
    return StoredReport.from_report(merged, clock, uses_source_time=later.uses_source_time)


def _convert_to_current_run(report: StoredReport, clock: Clock) -> None:
    to_unix, offset_s = report.get_time_mapping(clock).to_unix, clock.unix_s - clock.now_s
    convert_times(report.packed, lambda time_s: to_unix(time_s) - offset_s)


def _merge_packed(earlier: PackedStreamReport, later: PackedStreamReport) -> StreamReport:
    return merge_reports(unpack_stream_report(earlier), unpack_stream_report(later))
