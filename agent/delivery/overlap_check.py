"""Asks the stores whether they have readings at the times of a log file that the agent is about to send."""

import math

from agent.diagnostics import Diagnostics
from transport.limits import MAX_QUERY_SPANS
from transport.protocol.messages import to_datetime
from transport.protocol.receipts import ReceiptResponse, StreamSpan, encode_receipt_query

_RESPONSE_TIMEOUT_S = 3.0
_QUERY_ID_OFFSET = 2**41  # Above the id of any other query.


class OverlapCheck:
    """Sets the fault `overlap`. Reports must wait while `is_pending`, or they would overlap themselves."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self.unsent_spans: list[StreamSpan] = []
        self._diagnostics = diagnostics
        self._query_id = _QUERY_ID_OFFSET
        self._deadline_s = -math.inf
        self._has_response = False

    def is_pending(self, now_s: float) -> bool:
        return bool(self.unsent_spans) or (not self._has_response and now_s < self._deadline_s)

    def peek_query(self) -> bytes:
        return encode_receipt_query(self._query_id + 1, [], spans=self.unsent_spans[:MAX_QUERY_SPANS])

    def record_query_sent(self, now_s: float) -> None:
        del self.unsent_spans[:MAX_QUERY_SPANS]
        self._query_id += 1
        self._deadline_s, self._has_response = now_s + _RESPONSE_TIMEOUT_S, False

    def handle_response(self, response: ReceiptResponse, now_s: float) -> None:
        if not _QUERY_ID_OFFSET < response.id <= self._query_id or now_s > self._deadline_s:
            return
        self._has_response |= response.id == self._query_id
        for span in response.overlaps[:1]:
            stream = "this gateway" if span.device is None else repr(span.device)
            self._diagnostics.set_fault(
                "overlap",
                f"The collector already has readings of {stream} between {to_datetime(span.start_s):%F %T} "
                f"and {to_datetime(span.end_s):%F %T} UTC, from a replay or another log. Any of them that "
                "the log being read also holds are counted twice.",
            )
