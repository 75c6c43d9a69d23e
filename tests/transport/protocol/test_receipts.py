import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transport.protocol.receipts import (
    DeduplicationResult,
    RangeSet,
    Receipts,
    ReportId,
    SequenceRange,
    decode_receipt_query,
    decode_receipt_response,
    encode_receipt_query,
    encode_receipt_response,
)
from transport.protocol.schema import InvalidMessageError


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 6)), max_size=12))
def test_range_set_matches_builtin_set_and_stays_coalesced(additions):
    ranges, numbers = RangeSet(), set()
    for start, length in additions:
        assert ranges.count_overlap(start, start + length) == len(numbers & set(range(start, start + length)))
        ranges.add_range(start, start + length)
        numbers |= set(range(start, start + length))
        assert ranges.bounds == [n for n in range(40) if (n in numbers) != (n - 1 in numbers)]


def test_quarantined_readings_are_counted_when_resent_without_overlap():
    receipts = Receipts()
    assert receipts.record_range(SequenceRange("a", 0, 10)) is DeduplicationResult.NEW
    assert not receipts.is_acknowledged(SequenceRange("a", 0, 20)), (
        "a conflict is acknowledged only after it is recorded"
    )
    assert receipts.record_range(SequenceRange("a", 0, 20)) is DeduplicationResult.PARTIAL_DUPLICATE
    assert receipts.is_acknowledged(SequenceRange("a", 0, 20)) and receipts.uncounted_reading_count == 10
    assert not receipts.is_acknowledged(SequenceRange("a", 10, 10))
    assert receipts.record_range(SequenceRange("a", 10, 10)) is DeduplicationResult.NEW
    assert receipts.uncounted_reading_count == 0


def test_event_only_report_is_deduplicated_by_its_sequence_number():
    receipts = Receipts()
    receipts.record_range(SequenceRange("a", 0, 10))
    assert not receipts.is_acknowledged(SequenceRange("a", 3, 0))
    assert [receipts.record_range(SequenceRange("a", 3, 0)) for _ in range(2)] == [
        DeduplicationResult.NEW,
        DeduplicationResult.DUPLICATE,
    ]


def test_response_acknowledges_report_only_if_all_streams_are_stored():
    receipts = Receipts()
    receipts.record_range(SequenceRange(None, 0, 10))
    stored, missing = SequenceRange(None, 0, 10), SequenceRange("b", 0, 10)
    query = decode_receipt_query(
        encode_receipt_query(
            7, [ReportId("r", (stored,)), ReportId("r", (stored, missing)), ReportId("s", (stored,))]
        )
    )
    response = decode_receipt_response(
        encode_receipt_response(query, {"r": Receipts.from_bytes(receipts.to_bytes())})
    )
    assert (response.id, response.acknowledged) == (7, [True, False, False])
    assert {report_id.run for report_id in query.report_ids} == {"r", "s"}


def test_version_1_receipts_decode():
    receipts = Receipts.from_bytes(bytes.fromhex("920181a161939192000a9192001491920304"))
    assert (
        receipts.is_acknowledged(SequenceRange("a", 0, 10))
        and receipts.is_acknowledged(SequenceRange("a", 3, 0))
        and receipts.uncounted_reading_count == 10
    )


def test_query_encoding_matches_documentation():
    query = msgpack.unpackb(encode_receipt_query(7, [ReportId("r", (SequenceRange("a", 5, 10),))]))
    assert query == {"version": 1, "id": 7, "claims": [["r", [["a", 5, 10]]]]}


def test_response_encoding_matches_documentation():
    query = decode_receipt_query(encode_receipt_query(7, [ReportId("r", (SequenceRange("a", 5, 10),))]))
    assert msgpack.unpackb(encode_receipt_response(query, {})) == {"version": 1, "id": 7, "held": [False]}


@pytest.mark.parametrize("report_ids", [[["r", [["a", -1, 1]]]], [["r\0", []]], [["r", []]] * 257, "x"])
def test_invalid_query_is_rejected(report_ids):
    with pytest.raises(InvalidMessageError):
        decode_receipt_query(msgpack.packb({"version": 1, "id": 7, "claims": report_ids}))
