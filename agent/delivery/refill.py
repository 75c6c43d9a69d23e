"""Retransmits archived reports to a store that lacks them: anti-entropy, driven by the gateway. No I/O.

Each receipt response says how many of the gateway's readings its store lacks. If that count rises although
no unacknowledged report explains it, the store was restored or replaced, or another store acknowledged
first. The gateway then scans its archive from the newest report, one window of receipt queries at a time.
"""

import math
import zlib

import msgspec

from agent.delivery.archive import ReportArchive
from agent.delivery.protocol import QUERY_PARAMETERS, DeliveryProtocol, compute_backoff_s
from agent.delivery.stored_report import build_report_id
from transport.protocol.receipts import ReceiptResponse

_MAX_STORES = 8
_WINDOW_REPORTS, _WINDOW_RANGES = 32, 512
_QUERY_ID_OFFSET = 2**40  # Keeps these ids disjoint from those of the outbox's queries.


class _Scan(msgspec.Struct):
    """One pass over the archive for one store."""

    store_id: str
    initial_missing_count: int
    missing_count: int
    next_number: int
    """The newest archived report that has not been queried."""
    response_deadline_s: float = math.inf
    has_retransmitted: bool = False
    has_window_retransmissions: bool = False
    is_complete: bool = False


class StoreRefill:
    """Decides which archived reports to query and to retransmit.

    Args:
        archive: The acknowledged reports.
        accepted_gaps: By store id, the number of missing readings that the archive cannot supply. It is
            updated in place, and the caller persists it.
        run_id: The current run, which makes the query ids distinct from a clone's.
    """

    def __init__(self, archive: ReportArchive, accepted_gaps: dict[str, int], run_id: str) -> None:
        self._archive = archive
        self._accepted_gaps = accepted_gaps
        self.protocol = DeliveryProtocol[int](first_query_id=_QUERY_ID_OFFSET + zlib.crc32(run_id.encode()))
        """Tracks the current window, by archive number."""
        self._scan: _Scan | None = None
        self._unverified_store_ids: set[str] = set()
        self._failure_count = 0
        self._next_scan_s = -math.inf

    def request_scans(self) -> None:
        """Query at least one window at each store. A count of readings reveals no lost event-only report."""
        self._unverified_store_ids = set(self._accepted_gaps)
        self._failure_count, self._next_scan_s = 0, -math.inf

    def check_gap(self, store_id: str, missing_count: int, now_s: float) -> float:
        """Start a scan if `missing_count`, which no unacknowledged report explains, has risen at `store_id`.

        Returns:
            The time by which to ask the stores again, which is infinite if nothing was deferred.
        """
        gaps = self._accepted_gaps
        gaps[store_id] = accepted_count = min(gaps.pop(store_id, 0), missing_count)
        if len(gaps) > _MAX_STORES:
            del gaps[next(iter(gaps))]
        if missing_count == accepted_count and store_id not in self._unverified_store_ids:
            return math.inf
        if self._scan:
            return math.inf  # Its end triggers another query.
        if now_s < self._next_scan_s:
            return self._next_scan_s
        self._unverified_store_ids.discard(store_id)
        self._scan = _Scan(store_id, missing_count, missing_count, self._archive.numbers.stop - 1)
        return math.inf

    def advance_scan(self, now_s: float) -> float:
        """Load the next window if the current one is finished, or else end the scan if it is over.

        Returns:
            The time at which to verify the result of a scan that has just ended, and otherwise infinity.
        """
        if (scan := self._scan) is None or self.protocol.peek_report() is not None:
            return math.inf
        if now_s > scan.response_deadline_s:
            return self._end_scan(now_s, has_failed=True)
        if self.protocol.unacknowledged and (self.is_query_due or scan.response_deadline_s < math.inf):
            return math.inf
        self.protocol.clear_reports()
        if not scan.is_complete and self._load_window(scan):
            return math.inf
        if not scan.is_complete and not scan.has_retransmitted and scan.store_id in self._accepted_gaps:
            self._accepted_gaps[scan.store_id] = scan.initial_missing_count
        return self._end_scan(now_s, has_failed=scan.has_retransmitted)

    @property
    def is_query_due(self) -> bool:
        """Whether a window is loaded, and its query has not been sent."""
        return bool(self.protocol.unacknowledged) and not self.protocol.has_pending_queries

    def record_query_sent(self, now_s: float) -> None:
        assert self._scan is not None
        self._scan.response_deadline_s = now_s + QUERY_PARAMETERS.response_timeout_s

    def handle_response(self, response: ReceiptResponse) -> None:
        """Queue the reports that the scanned store lacks. Any other `response` is ignored."""
        scan = self._scan
        if scan is None or response.store_id != scan.store_id:
            return
        if (result := self.protocol.handle_response(response)) is None:
            return
        scan.response_deadline_s = math.inf
        scan.next_number = min(result.acknowledged + result.missing) - 1
        has_progressed = response.missing_count < scan.missing_count
        self._failure_count *= not has_progressed
        # Without progress, the broker may be denying reports, and the rest of the archive would be wasted.
        is_stalled = scan.has_window_retransmissions and not has_progressed
        queued_count = sum(self.protocol.unacknowledged[number].reading_count for number in result.missing)
        remaining_count = response.missing_count - queued_count
        scan.is_complete = is_stalled or remaining_count <= self._accepted_gaps.get(scan.store_id, 0)
        scan.missing_count, scan.has_window_retransmissions = response.missing_count, queued_count > 0
        scan.has_retransmitted |= bool(result.missing)

    def _load_window(self, scan: _Scan) -> bool:
        """Track the next reports of `scan`, and return False if the archive has no more."""
        range_count = 0
        for number in range(scan.next_number, self._archive.numbers.start - 1, -1):
            if streams := self._archive.read_report(number):
                self.protocol.track_report(number, build_report_id(streams))
                range_count += len(streams)
            if len(self.protocol.unacknowledged) >= _WINDOW_REPORTS or range_count >= _WINDOW_RANGES:
                break
        return range_count > 0

    def _end_scan(self, now_s: float, *, has_failed: bool) -> float:
        """Back off if `has_failed`, which includes a retransmission whose arrival is not yet verified."""
        self.protocol.clear_reports()
        self._scan = None
        self._next_scan_s = now_s + (compute_backoff_s(self._failure_count) if has_failed else 0.0)
        self._failure_count += has_failed
        return self._next_scan_s
