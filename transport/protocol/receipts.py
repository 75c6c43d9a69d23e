"""Deduplication and end-to-end acknowledgement of reports, so that each reading is counted exactly once.

A broker's acknowledgement does not mean that a collector has stored a report. So a gateway keeps each
report until a collector, in response to a query, acknowledges the report's sequence ranges. The query also
has the number of readings in each run, from which the collector computes how many its store lacks.

>>> receipts = Receipts()
>>> [receipts.record_range(SequenceRange("pump", first, 10)).name for first in (0, 0, 5)]
['NEW', 'DUPLICATE', 'PARTIAL_DUPLICATE']
>>> receipts.uncounted_reading_count
5
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Annotated, Self

import msgspec

from transport.limits import MAX_COUNT, MAX_QUERY_REPORT_IDS, MAX_QUERY_RUNS, MAX_QUERY_SPANS
from transport.protocol.report import StreamReport
from transport.protocol.schema import (
    PROTOCOL_VERSION,
    Count,
    Name,
    RunId,
    Timestamp,
    VersionedMessage,
    decode_versioned,
)


class SequenceRange(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The key of one stream report within its run."""

    device: Name | None
    first: Count
    """The sequence number of the first reading or, if `reading_count` is 0, of the event-only report."""
    reading_count: Count

    @classmethod
    def from_stream_report(cls, stream_report: StreamReport) -> Self:
        first = stream_report.first_reading if stream_report.readings else stream_report.notice
        return cls(stream_report.device, first, stream_report.readings)


class ReportId(msgspec.Struct, array_like=True, frozen=True):
    """The key of one report: its run, and the sequence range of each of its streams."""

    run: RunId
    ranges: tuple[SequenceRange, ...]

    @property
    def reading_count(self) -> int:
        return sum(sequence_range.reading_count for sequence_range in self.ranges)


class StreamSpan(msgspec.Struct, array_like=True, frozen=True):
    """A closed range of Unix times in one stream."""

    device: Name | None
    start_s: Timestamp
    end_s: Timestamp


class ReceiptQuery(VersionedMessage):
    """A gateway's request for acknowledgement of the reports that it has sent and still stores."""

    id: Count
    report_ids: Annotated[list[ReportId], msgspec.Meta(max_length=MAX_QUERY_REPORT_IDS)] = msgspec.field(
        name="claims"
    )
    run_totals: Annotated[dict[RunId, Count], msgspec.Meta(max_length=MAX_QUERY_RUNS)] = msgspec.field(
        default={}, name="totals"
    )
    """The number of readings that the gateway has put in reports, by run."""
    resumed_runs: Annotated[list[RunId], msgspec.Meta(max_length=MAX_QUERY_RUNS)] = msgspec.field(
        default=[], name="resume"
    )
    """The runs for which the response should give `run_ends`."""
    spans: Annotated[list[StreamSpan], msgspec.Meta(max_length=MAX_QUERY_SPANS)] = msgspec.field(default=[])
    """The times that a replay is about to send, for which the response should give `overlaps`."""


class ReceiptResponse(VersionedMessage):
    """A collector's response to the query with the same `id`."""

    id: Count
    acknowledged: list[bool] = msgspec.field(name="held")
    """For each report id in the query, whether the store has the report."""
    store_id: Name | None = msgspec.field(default=None, name="store")
    """None from a collector of version 0.1, which sends none of the following fields."""
    missing_count: Count = msgspec.field(default=0, name="missing")
    """The number of the gateway's readings, in all runs, that the store has never received."""
    unix_s: Timestamp | None = msgspec.field(default=None, name="time")
    run_ends: dict[RunId, Count] = msgspec.field(default={}, name="ends")
    """The sequence number after the last received reading, for each resumed run that the store has."""
    overlaps: list[StreamSpan] = msgspec.field(default=[])
    """The parts of the query's `spans` in which the store already has readings."""


class DeduplicationResult(Enum):
    NEW = auto()
    """None of the readings has been counted: store the stream report."""
    DUPLICATE = auto()
    """All of the readings have been counted: ignore it."""
    PARTIAL_DUPLICATE = auto()
    """Some have been counted: quarantine it, because a summary cannot be split."""


class RangeSet(msgspec.Struct, array_like=True):
    """A set of integers, stored as coalesced half-open ranges.

    >>> numbers = RangeSet()
    >>> numbers.add_range(0, 10); numbers.add_range(20, 30); numbers.add_range(10, 15)
    >>> numbers.bounds, numbers.count_overlap(12, 25), numbers.size
    ([0, 15, 20, 30], 8, 25)
    """

    bounds: list[int] = []
    """Ascending, alternating inclusive starts and exclusive ends."""

    @property
    def size(self) -> int:
        return _sum_range_lengths(self.bounds)

    def add_range(self, start: int, end: int) -> None:
        """Add the integers in [`start`, `end`)."""
        left, right = bisect_left(self.bounds, start), bisect_right(self.bounds, end)
        # An odd index is inside or adjacent to an existing range, whose bound is kept.
        self.bounds[left:right] = [start] * (1 - left % 2) + [end] * (1 - right % 2)

    def count_overlap(self, start: int, end: int) -> int:
        """Return how many integers in [`start`, `end`) are in the set."""
        left, right = bisect_right(self.bounds, start), bisect_left(self.bounds, end)
        return _sum_range_lengths([start] * (left % 2) + self.bounds[left:right] + [end] * (right % 2))


class _StreamReceipts(msgspec.Struct, array_like=True):
    counted: RangeSet = msgspec.field(default_factory=RangeSet)
    received: RangeSet = msgspec.field(default_factory=RangeSet)
    """The counted readings and the quarantined readings."""
    event_only_reports: RangeSet = msgspec.field(default_factory=RangeSet)
    expected: RangeSet = msgspec.field(default_factory=RangeSet)
    """The received readings, and those that precede them in the stream's sequence."""

    def __post_init__(self) -> None:
        if not self.expected.bounds:
            self.expected = RangeSet(list(self.received.bounds))


class _ReceiptTotals(msgspec.Struct, array_like=True):
    """The sizes of the range sets of several streams, and their highest received bound."""

    counted: int = 0
    received: int = 0
    expected: int = 0
    end_number: int = 0

    def add_stream(self, stream: _StreamReceipts, sign: int = 1) -> None:
        self.counted += sign * stream.counted.size
        self.received += sign * stream.received.size
        self.expected += sign * stream.expected.size
        self.end_number = max([self.end_number, *stream.received.bounds[-1:]])


class Receipts(msgspec.Struct, array_like=True):
    """The sequence ranges that a collector has received from one run of one gateway.

    Save it in the same transaction as the stream reports that it records.
    """

    version: int = PROTOCOL_VERSION
    streams: dict[str | None, _StreamReceipts] = {}
    declared_count: int = 0
    """The highest total that a query has given for this run."""
    detached: _ReceiptTotals | None = None
    """The totals of the streams that are stored separately. Attach a stream before any use of its ranges."""

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return msgspec.msgpack.decode(data, type=cls)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @property
    def uncounted_reading_count(self) -> int:
        """The number of readings that are missing, or were received only in quarantined stream reports."""
        return self._count_expected() - self._compute_totals().counted

    @property
    def missing_reading_count(self) -> int:
        """The number of readings that are known to exist, and have not been received."""
        return self._count_expected() - self._compute_totals().received

    @property
    def end_number(self) -> int:
        """The highest sequence number that has been received from any stream, plus 1."""
        return self._compute_totals().end_number

    def detach_streams(self) -> dict[str, bytes]:
        """Replace the named streams by their totals, and return each one's encoding by device."""
        totals = self.detached = self.detached or _ReceiptTotals()
        encoded = {}
        for device in [device for device in self.streams if device is not None]:
            totals.add_stream(stream := self.streams.pop(device))
            encoded[device] = msgspec.msgpack.encode(stream)
        return encoded

    def attach_stream(self, device: str, data: bytes) -> None:
        """Restore the stream of `device` from `data`, which `detach_streams` returned."""
        assert self.detached is not None
        self.streams[device] = msgspec.msgpack.decode(data, type=_StreamReceipts)
        self.detached.add_stream(self.streams[device], sign=-1)

    def record_total(self, reading_count: int) -> bool:
        """Record that the run has at least `reading_count` readings, and return whether that was unknown."""
        is_new = reading_count > self._count_expected()
        if is_new:
            self.declared_count = reading_count
        return is_new

    def record_range(self, sequence_range: SequenceRange, *, can_count: bool = True) -> DeduplicationResult:
        """Record `sequence_range` as received, and return whether it is new. Do not call it for a preview.

        Without `can_count`, a new range is recorded as quarantined.
        """
        stream = self.streams.setdefault(sequence_range.device, _StreamReceipts())
        first, reading_count = sequence_range.first, sequence_range.reading_count
        if not reading_count:
            is_duplicate = self.is_acknowledged(sequence_range)
            stream.event_only_reports.add_range(first, first + 1)
            return DeduplicationResult.DUPLICATE if is_duplicate else DeduplicationResult.NEW
        end = first + reading_count
        stream.received.add_range(first, end)
        stream.expected.add_range(first, end)
        overlap_count = self.count_overlap(sequence_range)
        if overlap_count == reading_count:
            return DeduplicationResult.DUPLICATE
        if overlap_count or not can_count:
            return DeduplicationResult.PARTIAL_DUPLICATE
        stream.counted.add_range(first, end)
        return DeduplicationResult.NEW

    def count_overlap(self, sequence_range: SequenceRange) -> int:
        """Return how many readings of `sequence_range` have been counted."""
        stream, first = self.streams.get(sequence_range.device), sequence_range.first
        return stream.counted.count_overlap(first, first + sequence_range.reading_count) if stream else 0

    def is_acknowledged(self, sequence_range: SequenceRange) -> bool:
        """Return whether a retransmission of `sequence_range` would have no effect."""
        stream = self.streams.get(sequence_range.device, _StreamReceipts())
        first, reading_count = sequence_range.first, sequence_range.reading_count
        if not reading_count:
            return bool(stream.event_only_reports.count_overlap(first, first + 1))
        end = first + reading_count
        return (
            stream.counted.count_overlap(first, end) > 0
            and stream.received.count_overlap(first, end) == reading_count
        )

    def _count_expected(self) -> int:
        return max(self.declared_count, self._compute_totals().expected)

    def _compute_totals(self) -> _ReceiptTotals:
        totals = msgspec.structs.replace(self.detached or _ReceiptTotals())
        for stream in self.streams.values():
            totals.add_stream(stream)
        return totals


def record_stream_report(
    receipts_by_run: Mapping[str, Receipts], run: str, report: StreamReport
) -> DeduplicationResult:
    """Record `report`, a stream report of `run` that is not a preview, and return whether it is new.

    `receipts_by_run` must have `run`, and every run in `report.merged_ranges`.
    """
    receipts = receipts_by_run[run]
    result = receipts.record_range(SequenceRange.from_stream_report(report))
    if not report.readings:
        return result
    if report.merged_ranges is None:
        if report.notice < report.first_reading:
            receipts.streams[report.device].expected.add_range(report.notice, report.first_reading)
        return result
    if result is not DeduplicationResult.NEW:
        return result
    originals = [
        (receipts_by_run[each.run], SequenceRange(report.device, each.first, each.readings))
        for each in report.merged_ranges
    ]
    is_new = not any(original.count_overlap(sequence_range) for original, sequence_range in originals)
    results = {original.record_range(each, can_count=is_new) for original, each in originals}
    return results.pop() if len(results) == 1 else DeduplicationResult.PARTIAL_DUPLICATE


def encode_receipt_query(
    query_id: int,
    report_ids: Sequence[ReportId],
    run_totals: Mapping[str, int] = frozendict(),
    resumed_runs: Sequence[str] = (),
    spans: Sequence[StreamSpan] = (),
) -> bytes:
    """Return the payload of a `ReceiptQuery` with these fields. The response repeats `query_id`."""
    query = ReceiptQuery(
        PROTOCOL_VERSION, query_id, list(report_ids), dict(run_totals), list(resumed_runs), list(spans)
    )
    return msgspec.msgpack.encode(query)


def decode_receipt_query(payload: bytes) -> ReceiptQuery:
    """Return the query in `payload`, or raise InvalidMessageError."""
    return decode_versioned(payload, ReceiptQuery)


def encode_receipt_response(
    query: ReceiptQuery,
    receipts_by_run: Mapping[str, Receipts],
    store_id: str | None = None,
    unix_s: float | None = None,
    *,
    overlaps: Sequence[StreamSpan] = (),
) -> bytes:
    """Return the payload of the response to `query`.

    Args:
        query: The gateway's query. Its `run_totals` must already be recorded.
        receipts_by_run: All committed receipts of the gateway, which may delete an acknowledged report.
        store_id: Distinguishes the responses of several stores on one broker.
        unix_s: The collector's current time, against which the gateway checks its clock.
        overlaps: The parts of `query.spans` in which the store has readings.
    """
    no_receipts = Receipts()
    acknowledged = [
        all(map(receipts_by_run.get(report_id.run, no_receipts).is_acknowledged, report_id.ranges))
        for report_id in query.report_ids
    ]
    missing_count = min(sum(each.missing_reading_count for each in receipts_by_run.values()), MAX_COUNT)
    run_ends = {run: receipts_by_run[run].end_number for run in query.resumed_runs if run in receipts_by_run}
    return msgspec.msgpack.encode(
        ReceiptResponse(
            PROTOCOL_VERSION,
            query.id,
            acknowledged,
            store_id,
            missing_count,
            unix_s,
            run_ends,
            list(overlaps),
        )
    )


def decode_receipt_response(payload: bytes) -> ReceiptResponse:
    """Return the response in `payload`, or raise InvalidMessageError."""
    return decode_versioned(payload, ReceiptResponse)


def _sum_range_lengths(bounds: list[int]) -> int:
    return sum(bounds[1::2]) - sum(bounds[::2])
