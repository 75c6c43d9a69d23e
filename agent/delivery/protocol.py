"""Acknowledgement and retransmission of reports: selective-repeat ARQ, polled by the sender. No I/O.

The sender publishes reports, and then a receipt query that lists the unacknowledged ones. The
collector's response has one flag per report. Only a response causes a retransmission, so without a
collector the only overhead is the queries. `DeliveryProtocol` is the state machine, which the live
publisher and `replay` both drive. `QueryTimer` is the live gateway's policy for when to query.

>>> from transport.protocol import receipts
>>> protocol = DeliveryProtocol[str](first_query_id=1)
>>> protocol.enqueue_report("report", ReportId("run", (receipts.SequenceRange("pump", 0, 10),)))
>>> protocol.pop_report()
'report'
>>> query = receipts.decode_receipt_query(protocol.start_query())
>>> response = receipts.encode_receipt_response(query, {})  # The collector has nothing.
>>> protocol.handle_response(receipts.decode_receipt_response(response))
QueryResult(acknowledged=[], missing=['report'], is_complete=False)
>>> protocol.pop_report()
'report'
"""

import math
from collections import deque
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import msgspec

from summaries.units import DAY_S, HOUR_S
from transport.limits import MAX_PAYLOAD_STREAMS_BYTES
from transport.protocol.receipts import ReceiptResponse, ReportId, encode_receipt_query

_MAX_PENDING_QUERIES = 4


class QueryResult[Report](NamedTuple):
    """The effect of one receipt response."""

    acknowledged: list[Report]
    """Reports that the collector has stored. The sender can delete them."""
    missing: list[Report]
    """Reports that the collector lacks. They are queued for retransmission."""
    is_complete: bool
    """Whether the query listed every report that was unacknowledged, and all of them are now acknowledged."""


class _PendingQuery[Report](NamedTuple):
    id: int
    reports: list[Report]
    retransmittable: set[Report]
    """Reports not sent since the query. Any other may have been in flight when the collector responded."""
    is_truncated: bool
    responded_store_ids: set[str | None]


class DeliveryProtocol[Report: Hashable]:
    """Tracks which reports are to be sent, which are unacknowledged, and which queries are pending.

    Args:
        first_query_id: The id of the first query. It should differ from the ids of any other sender on
            the same topic.
    """

    def __init__(self, *, first_query_id: int) -> None:
        self.unacknowledged: dict[Report, ReportId] = {}
        """The id of each unacknowledged report, oldest first."""
        self.run_totals: Mapping[str, int] = {}
        """The number of readings by run, which each query declares."""
        self.has_collector_responded = False
        """Whether any query, even an expired one, has had a response."""
        self._first_query_id = self._next_query_id = first_query_id
        self._send_queue: deque[Report] = deque()
        self._pending_queries: deque[_PendingQuery[Report]] = deque(maxlen=_MAX_PENDING_QUERIES)

    @property
    def is_awaiting_response(self) -> bool:
        """Whether the latest query has had no response."""
        return self.has_pending_queries and not self._pending_queries[-1].responded_store_ids

    @property
    def has_pending_queries(self) -> bool:
        """Whether a query has been started since `clear_reports`. Each store can respond to it once."""
        return bool(self._pending_queries)

    @property
    def last_query_id(self) -> int:
        return self._next_query_id - 1

    def track_report(self, report: Report, report_id: ReportId) -> None:
        """Track a `report` that may have been sent. It is queued only if a response lists it as missing."""
        self.unacknowledged[report] = report_id

    def enqueue_report(self, report: Report, report_id: ReportId) -> None:
        """Track `report` and queue it for sending."""
        self.track_report(report, report_id)
        self._send_queue.append(report)

    def clear_reports(self) -> None:
        """Stop tracking all reports. A response to an earlier query then has no effect on them."""
        self.unacknowledged.clear()
        self._send_queue.clear()
        self._pending_queries.clear()

    def peek_report(self) -> Report | None:
        """Return the next report to send, if any, and leave it queued."""
        return self._send_queue[0] if self._send_queue else None

    def pop_report(self) -> Report | None:
        """Return the next report to send, if any, and record it as sent."""
        if not self._send_queue:
            return None
        report = self._send_queue.popleft()
        for query in self._pending_queries:
            query.retransmittable.discard(report)
        return report

    def peek_query(self) -> bytes:
        """Return the payload that `start_query` would return."""
        return self._encode_query(self._select_query_reports())

    def start_query(self) -> bytes:
        """Return the payload of a query for the oldest unacknowledged reports, and record it as pending."""
        reports = self._select_query_reports()
        payload = self._encode_query(reports)
        is_truncated = len(reports) < len(self.unacknowledged)
        self._pending_queries.append(
            _PendingQuery(self._next_query_id, reports, set(reports), is_truncated, set())
        )
        self._next_query_id += 1
        return payload

    def handle_response(self, response: ReceiptResponse) -> QueryResult[Report] | None:
        """Apply `response`: stop tracking the acknowledged reports, and queue the missing ones.

        Returns:
            None if `response` matches no pending query, such as one sent by a clone of this gateway,
            or if its store has already responded.
        """
        self.has_collector_responded |= self._first_query_id <= response.id < self._next_query_id
        query = next((query for query in self._pending_queries if query.id == response.id), None)
        if query is None or len(response.acknowledged) != len(query.reports):
            return None
        if response.store_id in query.responded_store_ids:
            return None
        query.responded_store_ids.add(response.store_id)
        acknowledged, missing = [], []
        for report, is_stored in zip(query.reports, response.acknowledged, strict=True):
            if report not in self.unacknowledged:
                continue
            if is_stored:
                del self.unacknowledged[report]
                acknowledged.append(report)
            elif report in query.retransmittable:
                query.retransmittable.remove(report)
                missing.append(report)
        queued = dict.fromkeys([*self._send_queue, *missing])
        self._send_queue = deque(report for report in queued if report in self.unacknowledged)
        is_complete = not query.is_truncated and self.unacknowledged.keys().isdisjoint(query.reports)
        return QueryResult(acknowledged, missing, is_complete)

    def _select_query_reports(self) -> list[Report]:
        """Return the oldest unacknowledged reports whose ids fit in one query."""
        reports, free_bytes = [], MAX_PAYLOAD_STREAMS_BYTES
        for report, report_id in self.unacknowledged.items():
            free_bytes -= len(msgspec.msgpack.encode(report_id))
            if free_bytes < 0:
                break
            reports.append(report)
        return reports

    def _encode_query(self, reports: list[Report]) -> bytes:
        report_ids = [self.unacknowledged[report] for report in reports]
        return encode_receipt_query(self._next_query_id, report_ids, self.run_totals)


class QueryParameters(msgspec.Struct, frozen=True):
    """The timing of a live gateway's receipt queries."""

    response_timeout_s: float = 20.0
    """A query with no response after this long has failed."""
    first_preview_delay_s: float = 5.0
    """How long previews wait for a response, until a collector has responded once."""
    shutdown_preview_delay_s: float = 2.0
    """How long previews, and the disconnect, wait for a response during shutdown."""
    reports_per_query: int = 12
    """A query is sent after this many reports."""
    query_delay_s: float = 1.0
    """The delay before that query. One of several collectors may get it before another stores the report."""
    initial_backoff_s: float = 5.0
    backoff_factor: int = 4
    max_backoff_exponent: int = 8
    max_query_interval_s: float = HOUR_S
    run_history_interval_s: float = DAY_S
    """Queries declare the totals of earlier runs this often, and after each connection or announcement."""


QUERY_PARAMETERS = QueryParameters()


def compute_backoff_s(failure_count: int) -> float:
    """Return the delay before a retry, after `failure_count` earlier failures."""
    exponent = min(failure_count, QUERY_PARAMETERS.max_backoff_exponent)
    delay_s = QUERY_PARAMETERS.initial_backoff_s * float(QUERY_PARAMETERS.backoff_factor**exponent)
    return min(delay_s, QUERY_PARAMETERS.max_query_interval_s)


class QueryTimer:
    """Decides when a live gateway queries, with exponential backoff after failed queries."""

    def __init__(self) -> None:
        self.is_stopping = False
        self.next_query_s = math.inf
        self._awaiting_since_s: float | None = None
        self._has_timed_out = False
        self._reports_since_query = 0
        self._idle_query_s = math.inf
        """The earliest time of a query that lists no report. On a metered link, these are rare."""
        self._has_untested_connection = False
        """Whether no query has listed a report since the last connection or announcement."""
        self._failure_count = 0
        self._preview_delay_s = QUERY_PARAMETERS.first_preview_delay_s

    def is_response_expected(self, now_s: float) -> bool:
        """Whether a query is recent enough, at `now_s`, for previews and the disconnect to wait for it."""
        if self._awaiting_since_s is None or self._has_timed_out:
            return False
        delay_s = QUERY_PARAMETERS.shutdown_preview_delay_s if self.is_stopping else self._preview_delay_s
        return now_s < self._awaiting_since_s + delay_s

    def reset_backoff(self, query_at_s: float) -> None:
        """Query by `query_at_s`, because there is a new connection or a new collector."""
        self.request_query(query_at_s)
        self._failure_count, self._has_timed_out, self._awaiting_since_s = 0, False, None
        self._has_untested_connection = True

    def request_query(self, query_at_s: float) -> None:
        self.next_query_s = min(self.next_query_s, query_at_s)
        self._idle_query_s = min(self._idle_query_s, query_at_s)

    def is_query_due(self, now_s: float, *, has_reports: bool) -> bool:
        return now_s >= self.next_query_s and (has_reports or now_s >= self._idle_query_s)

    def begin_shutdown(self, now_s: float) -> None:
        """Query at `now_s`, and wait only briefly for responses from then on."""
        self.is_stopping = True
        self.request_query(now_s)

    def check_timeout(self, now_s: float) -> bool:
        """Back off and return True if the awaited response has timed out at `now_s`."""
        since_s = self._awaiting_since_s
        if since_s is None or now_s <= since_s + QUERY_PARAMETERS.response_timeout_s:
            return False
        self._awaiting_since_s, self._has_timed_out, self._idle_query_s = None, True, now_s
        self._back_off(now_s)
        return True

    def count_new_report(self) -> None:
        """Count a newly sealed report, or a preview, towards `reports_per_query`."""
        self._reports_since_query += 1

    def record_report_sent(self, now_s: float, *, has_backlog: bool) -> None:
        """Schedule a query if one is due. With `has_backlog`, its response would free slots in the outbox."""
        if (has_backlog and not self._failure_count) or self._has_untested_connection:
            self.next_query_s = now_s
        elif self._reports_since_query >= QUERY_PARAMETERS.reports_per_query:
            self.next_query_s = min(self.next_query_s, now_s + QUERY_PARAMETERS.query_delay_s)

    def start_response_timeout(self, now_s: float) -> None:
        """Start the timeout, unless it is running: frequent queries must not postpone it."""
        if self._awaiting_since_s is None:
            self._awaiting_since_s = now_s

    def record_query_sent(self, now_s: float, *, has_reports: bool) -> None:
        self.start_response_timeout(now_s)
        self._has_untested_connection &= not has_reports
        self._idle_query_s = now_s + QUERY_PARAMETERS.run_history_interval_s
        self._reports_since_query = 0
        self.next_query_s = now_s + QUERY_PARAMETERS.max_query_interval_s

    def record_response[Report](
        self, result: QueryResult[Report], now_s: float, *, has_backlog: bool
    ) -> bool:
        """Schedule the next query from `result`.

        Returns:
            Whether retransmitted reports are missing again, which indicates rejection and not loss.
        """
        self._awaiting_since_s, self._has_timed_out = None, False
        self._preview_delay_s = QUERY_PARAMETERS.response_timeout_s
        if result.acknowledged or result.is_complete:
            self._failure_count = 0
        elif result.missing and self._failure_count:
            self._back_off(now_s)
            return True
        elif result.missing:
            self._failure_count = 1
        if result.missing or has_backlog:
            self.request_query(now_s)
        return False

    def _back_off(self, now_s: float) -> None:
        self.next_query_s = now_s + compute_backoff_s(self._failure_count)
        self._failure_count += 1
