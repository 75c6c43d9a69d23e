"""The delivery state machine that the live publisher and `replay` share."""

from agent.delivery.protocol import DeliveryProtocol
from transport.protocol.receipts import ReceiptResponse, ReportId, SequenceRange, decode_receipt_query
from transport.protocol.schema import PROTOCOL_VERSION


def send_reports(*reports):
    protocol = DeliveryProtocol(first_query_id=100)
    for index, report in enumerate(reports):
        protocol.enqueue_report(report, ReportId("run", (SequenceRange(None, index, 1),)))
    assert tuple(iter(protocol.pop_report, None)) == reports
    return protocol


def start_query(protocol):
    return decode_receipt_query(protocol.start_query()).id


def test_response_releases_stored_reports_and_queues_missing_ones():
    protocol = send_reports("a", "b")
    assert protocol.handle_response(
        ReceiptResponse(PROTOCOL_VERSION, start_query(protocol), [True, False])
    ) == (["a"], ["b"], False)
    assert list(protocol.unacknowledged) == list(iter(protocol.pop_report, None)) == ["b"]


def test_report_sent_after_query_is_not_retransmitted_by_its_response():
    protocol = send_reports("a")
    first_id, second_id = start_query(protocol), start_query(protocol)
    protocol.handle_response(ReceiptResponse(PROTOCOL_VERSION, first_id, [False]))
    assert protocol.pop_report() == "a" and protocol.is_awaiting_response
    assert protocol.handle_response(ReceiptResponse(PROTOCOL_VERSION, second_id, [False])) == ([], [], False)
    assert protocol.pop_report() is None and not protocol.is_awaiting_response


def test_response_to_another_senders_query_is_ignored():
    protocol = send_reports("a")
    assert (
        protocol.handle_response(ReceiptResponse(PROTOCOL_VERSION, start_query(protocol) + 1, [True])) is None
    )
    assert list(protocol.unacknowledged) == ["a"] and not protocol.has_collector_responded


def test_response_to_cleared_query_only_shows_that_a_collector_exists():
    protocol = send_reports("a")
    query_id = start_query(protocol)
    protocol.clear_reports()
    assert protocol.handle_response(ReceiptResponse(PROTOCOL_VERSION, query_id, [True])) is None
    assert protocol.has_collector_responded
