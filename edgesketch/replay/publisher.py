"""Publishes a replayed file's reports through the agent's delivery protocol, with flow control.

A broker drops the messages that a slow subscriber has not taken, so only one window of reports is in
flight at a time. If a collector responds, each window is acknowledged before the next. Until one does,
reports are rate-limited for plain subscribers, and spooled to a file in case the collector is only slow.
"""

import contextlib
import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Self
lazy import hashlib
lazy import tempfile

import msgspec

from agent.delivery.uplink_budget import estimate_monthly_bytes
from agent.streams.reports import pack_reports_to_fit
from transport.errors import UserError
from transport.limits import (
    MAX_PAYLOAD_STREAMS_BYTES,
    MAX_QUERY_RUNS,
    MAX_QUERY_SPANS,
    MAX_TIMESTAMP_S,
    MIN_TIMESTAMP_S,
)
from transport.protocol import topics
from transport.protocol.messages import to_datetime
from transport.protocol.receipts import (
    ReceiptResponse,
    ReportId,
    SequenceRange,
    StreamSpan,
    decode_receipt_response,
    encode_receipt_query,
)
from transport.protocol.report import StreamReport
from transport.protocol.report_codec import PackedStreamReport, convert_times, encode_packed_report
from transport.protocol.schema import InvalidMessageError
from transport.protocol.topics import TopicKind
lazy from agent.delivery.protocol import DeliveryProtocol
lazy from transport.links.base import Disconnected, Message, Rejected
lazy from transport.links.mqtt import MqttLink
lazy from transport.urls import parse_broker


class WindowParameters(msgspec.Struct, frozen=True):
    """The flow control of a replay."""

    max_reports: int = 64
    """A dozen concurrent replays stay within the 1,000 messages that mosquitto queues for a collector."""
    max_bytes: int = 500_000
    first_response_timeout_s: float = 2.0
    """How long the first window waits to find out whether there is a collector."""
    other_store_delay_s: float = 0.3
    """How long after that first response a second store can make itself known."""
    query_retry_s: float = 5.0
    reconnect_wait_s: float = 1.0
    retransmit_delay_s: float = 0.2
    """Lets a full queue on the broker drain."""
    stall_timeout_s: float = 60.0
    """The replay fails after this long with no acknowledgement."""
    unacknowledged_reports_per_s: int = 500
    """The rate limit while no collector has responded."""


WINDOW_PARAMETERS = WindowParameters()
_RESUME_ID_OFFSET = 2**40  # Above the id of any other query.


def compute_run_id(path: Path | str) -> str:
    """Return the run id under which version 0.1 replayed the file at `path`. A pipe's id is random.

    Raises:
        UserError: The file cannot be read.
    """
    if str(path) == "-" or not Path(path).is_file():
        return os.urandom(8).hex()
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


class ReplayPublisher:
    """Groups stream reports into reports, counts their bytes, and publishes them.

    It is a context manager, whose exit blocks until all reports are delivered.

    Args:
        broker_url: The broker to publish to. With None, reports are only counted.
        gateway: The gateway name to publish under.
        run_id: The run id of the reports, unless `resume_streams` assigns others.

    Raises:
        UserError: The broker is unreachable or rejects a report, or delivery stalls.
    """

    def __init__(self, broker_url: str | None, gateway: str, *, run_id: str) -> None:
        self._gateway, self._run_id = topics.validate_gateway_name(gateway), run_id
        self._window = None if broker_url is None else _SendWindow(broker_url, gateway)
        self._group: dict[str | None, tuple[SequenceRange, PackedStreamReport]] = {}
        self._stream_run_ids: dict[str | None, str] = {}
        self._group_bytes = 0
        self.report_count = 0
        self.report_bytes = 0

    def __enter__(self) -> Self:
        if self._window:
            self._window.open_link()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None and self._window:
                self._window.flush()
        finally:
            if self._window:
                self._window.close()

    @property
    def is_acknowledged(self) -> bool:
        """After the exit: whether a collector has acknowledged every report."""
        return self._window is not None and self._window.has_collector_responded

    @property
    def has_broker(self) -> bool:
        return self._window is not None

    def resume_streams(self, run_ids: Mapping[str | None, Mapping[str, float]]) -> dict[str | None, set[int]]:
        """Give each stream the run id under which a store has its start, or else its first candidate.

        Args:
            run_ids: The result of `list_stream_run_ids` for each device.

        Returns:
            By device, the reading counts at which earlier replays ended. An interval must close at each.
            It is empty if version 0.1 has replayed the same file.
        """
        assert self._window is not None
        ends = self._window.query_run_ends([self._run_id, *(*ids for ids in run_ids.values())])
        if self._run_id in ends:  # An earlier version has replayed this very file.
            return {}
        for device, limits in run_ids.items():
            stored = (run for run, limit in limits.items() if run in ends and max(ends[run]) <= limit)
            self._stream_run_ids[device] = next(stored, next(iter(limits)))
        return {device: ends.get(run, set()) for device, run in self._stream_run_ids.items()}

    def reject_overlaps(self, spans: Sequence[StreamSpan]) -> None:
        """Raise UserError if a store has readings in any of `spans`. Call it after `resume_streams`."""
        assert self._window is not None
        for overlap in self._window.query_overlaps(spans):
            stream = self._gateway if overlap.device is None else f"{overlap.device!r} on {self._gateway}"
            is_untimed = StreamSpan(overlap.device, MIN_TIMESTAMP_S, MAX_TIMESTAMP_S) in spans
            hint = (
                "This log has no timestamps to tell them from its own. Add"
                if is_untimed
                else "Remove those times from the log, or add"
            )
            raise UserError(
                f"The collector already has readings of {stream} between "
                f"{to_datetime(overlap.start_s):%F %T} and {to_datetime(overlap.end_s):%F %T} UTC, from "
                "another log or from its agent, so nothing was sent. "
                f"{hint} --allow-overlap if its readings are different ones."
            )

    def estimate_monthly_bytes(self, duration_s: float) -> float:
        """Return the monthly uplink bytes of a gateway that sends these reports every `duration_s`."""
        return estimate_monthly_bytes(
            payload_bytes=self.report_bytes, message_count=self.report_count, duration_s=duration_s
        )

    def publish_reports(self, stream_reports: Iterable[StreamReport], offset_s: float = 0.0) -> None:
        """Publish `stream_reports`, grouped as on a gateway. `offset_s` shifts their times to Unix time."""
        reports = sorted(stream_reports, key=lambda report: report.end_s)
        for report, (packed, size_bytes) in zip(reports, pack_reports_to_fit(reports), strict=True):
            if offset_s:
                convert_times(packed, float(offset_s).__add__)
            is_full = self._group_bytes + size_bytes > MAX_PAYLOAD_STREAMS_BYTES
            if is_full or report.device in self._group or report.device in self._stream_run_ids:
                self._publish_group()
            self._group[report.device] = SequenceRange.from_stream_report(report), packed
            self._group_bytes += size_bytes
        self._publish_group()

    def _publish_group(self) -> None:
        if not self._group:
            return
        sequence_ranges, streams = zip(*self._group.values(), strict=True)
        run_id = self._stream_run_ids.get(streams[0].device, self._run_id)
        payload = encode_packed_report(self._gateway, run_id, streams)
        self._group, self._group_bytes = {}, 0
        self.report_count += 1
        self.report_bytes += len(payload)
        if self._window:
            self._window.add_report(payload, ReportId(run_id, sequence_ranges))


class _SendWindow:
    """Drives a `DeliveryProtocol` over a blocking MQTT link, one window of report payloads at a time."""

    def __init__(self, broker_url: str, gateway: str) -> None:
        self._gateway = gateway
        self._link = MqttLink(
            parse_broker(broker_url), subscriptions=[topics.build_topic(gateway, TopicKind.RECEIPT_RESPONSE)]
        )
        self._protocol = DeliveryProtocol[bytes](first_query_id=int.from_bytes(os.urandom(4)))
        self._query = b""
        self._report_ids_bytes = 0
        self._last_error = "the collector has stopped answering"
        self._spooled_window_sizes: deque[int] = deque()
        self._run_totals: Counter[str] = Counter()
        self._store_ids: set[str | None] = set()
        """The stores that are responding. Each must acknowledge a report."""
        self._responses: dict[str | None, ReceiptResponse] = {}
        """The responses to the current query, until every store has sent one."""
        self._resume_query_id = -1
        self._resume_responses: list[ReceiptResponse] = []

    @property
    def has_collector_responded(self) -> bool:
        return self._protocol.has_collector_responded

    def open_link(self) -> None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._link.start()
        try:
            self._link.wait_until_connected()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._link.close()
        self._spool.close()

    def query_run_ends(self, run_ids: Sequence[str]) -> dict[str, set[int]]:
        """Return where each of `run_ids` ends in the stores that have it, as far as they respond in time."""
        run_ends: dict[str, set[int]] = {}
        for chunk in batched(run_ids, MAX_QUERY_RUNS, strict=False):
            if not (responses := self._query_stores(resumed_runs=chunk)):
                break
            for run, end in (*response.run_ends.items() for response in responses):
                run_ends.setdefault(run, set()).add(end)
        return run_ends

    def query_overlaps(self, spans: Sequence[StreamSpan]) -> list[StreamSpan]:
        """Return the parts of `spans` that the stores have, if any responded to `query_run_ends`."""
        chunks = batched(spans if self._store_ids else (), MAX_QUERY_SPANS, strict=False)
        return [*response.overlaps for chunk in chunks for response in self._query_stores(spans=chunk)]

    def _query_stores(
        self, resumed_runs: Sequence[str] = (), spans: Sequence[StreamSpan] = ()
    ) -> list[ReceiptResponse]:
        """Publish a query that lists no reports, and return the responses that arrive in time."""
        self._resume_query_id, self._resume_responses = _RESUME_ID_OFFSET + int.from_bytes(os.urandom(4)), []
        query = encode_receipt_query(self._resume_query_id, [], resumed_runs=resumed_runs, spans=spans)
        self._link.publish_message(topics.build_topic(self._gateway, TopicKind.RECEIPT_QUERY), query)
        parameters = WINDOW_PARAMETERS
        timeout_s = parameters.stall_timeout_s if self._store_ids else parameters.first_response_timeout_s
        deadline_s = time.monotonic() + timeout_s
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            self._receive_responses(remaining_s)
            if self._resume_responses:
                deadline_s = min(deadline_s, time.monotonic() + parameters.other_store_delay_s)
        return self._resume_responses

    def add_report(self, payload: bytes, report_id: ReportId) -> None:
        """Add `payload` to the window, after delivering the window if it is full."""
        payloads, id_bytes = self._protocol.unacknowledged, len(msgspec.msgpack.encode(report_id))
        if (
            len(payloads) >= WINDOW_PARAMETERS.max_reports
            or sum(map(len, payloads)) + len(payload) > WINDOW_PARAMETERS.max_bytes
            or self._report_ids_bytes + id_bytes > MAX_PAYLOAD_STREAMS_BYTES
        ):
            self._deliver_window()
        self._protocol.enqueue_report(payload, report_id)
        self._report_ids_bytes += id_bytes
        self._run_totals[report_id.run] += report_id.reading_count

    def flush(self) -> None:
        """Block until all reports are published and, if a collector has responded, acknowledged."""
        self._deliver_window()
        # A collector's lag, and its loss, grow with the number of windows published without a response.
        timeout_s, later_windows = (
            WINDOW_PARAMETERS.first_response_timeout_s,
            len(self._spooled_window_sizes) - 1,
        )
        self._wait_for_collector(min(later_windows * timeout_s / 4, 5 * timeout_s))
        self._spool.seek(0)
        while self.has_collector_responded and self._spooled_window_sizes:
            data = self._spool.read(self._spooled_window_sizes.popleft())
            for payload, report_id in msgspec.msgpack.decode(data, type=list[tuple[bytes, ReportId]]):
                self._protocol.track_report(payload, report_id)
            self._deliver_window()

    def _deliver_window(self) -> None:
        """Block until the window is acknowledged or spooled. Raises UserError after `stall_timeout_s`."""
        deadline_s = time.monotonic() + WINDOW_PARAMETERS.stall_timeout_s
        while report_count := len(self._protocol.unacknowledged):
            if time.monotonic() > deadline_s:
                raise UserError(
                    f"Reports are not getting through: {self._last_error.rstrip('.')}. Fix that and "
                    "replay the file again; what has arrived will not be counted twice."
                )
            self._run_exchange()
            if len(self._protocol.unacknowledged) < report_count:
                deadline_s = time.monotonic() + WINDOW_PARAMETERS.stall_timeout_s
        self._protocol.clear_reports()
        self._report_ids_bytes = 0

    def _run_exchange(self) -> None:
        """Publish the queued reports and a query, and wait once for the response."""
        protocol, parameters = self._protocol, WINDOW_PARAMETERS
        payloads = list(iter(protocol.pop_report, None))
        # A repeated query keeps its id, so that the response of a lagging collector still matches.
        if payloads or not protocol.is_awaiting_response:
            protocol.run_totals = {
                each.run: self._run_totals[each.run] for each in protocol.unacknowledged.values()
            }
            self._query, self._responses = protocol.start_query(), {}
        if not self._publish_payloads(payloads):
            for payload in payloads:
                protocol.enqueue_report(payload, protocol.unacknowledged[payload])
            self._receive_responses(parameters.reconnect_wait_s)  # The link reconnects by itself.
        elif not self.has_collector_responded:
            rate_limit_s = len(payloads) / parameters.unacknowledged_reports_per_s
            self._wait_for_collector(
                rate_limit_s if self._spooled_window_sizes else parameters.first_response_timeout_s
            )
            if not self.has_collector_responded:
                self._spool_window()
        else:
            deadline_s = time.monotonic() + parameters.query_retry_s
            while protocol.is_awaiting_response and (remaining_s := deadline_s - time.monotonic()) > 0:
                self._receive_responses(remaining_s)
            if protocol.is_awaiting_response and self._responses:  # One of several stores has gone.
                self._store_ids = set(self._responses)
                self._combine_responses()
            if protocol.peek_report():
                self._last_error = "the collector does not store them. See what it has set aside"
                time.sleep(parameters.retransmit_delay_s)

    def _publish_payloads(self, payloads: list[bytes]) -> bool:
        """Publish `payloads` and the current query. Return whether the broker acknowledged all of them."""
        outgoing = [
            *((TopicKind.REPORT, payload) for payload in payloads),
            (TopicKind.RECEIPT_QUERY, self._query),
        ]
        is_queued = all(
            self._link.publish_message(topics.build_topic(self._gateway, kind), data)
            for kind, data in outgoing
        )
        return is_queued and self._link.flush(WINDOW_PARAMETERS.stall_timeout_s)

    def _spool_window(self) -> None:
        data = msgspec.msgpack.encode(list(self._protocol.unacknowledged.items()))
        try:
            self._spooled_window_sizes.append(self._spool.write(data))
            self._spool.flush()
        except OSError as error:
            raise UserError(f"Cannot spool the sent reports ({error}). Free space, or set TMPDIR.") from error
        self._protocol.clear_reports()

    def _wait_for_collector(self, timeout_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s
        while not self.has_collector_responded and (remaining_s := deadline_s - time.monotonic()) > 0:
            self._receive_responses(remaining_s)

    def _handle_response(self, response: ReceiptResponse) -> None:
        if response.id == self._resume_query_id:
            self._store_ids.add(response.store_id)
            self._resume_responses.append(response)
        elif response.id == self._protocol.last_query_id and self._protocol.is_awaiting_response:
            self._store_ids.add(response.store_id)
            self._responses[response.store_id] = response
            self._protocol.has_collector_responded = True
            if self._responses.keys() == self._store_ids:
                self._combine_responses()
        elif len(self._store_ids) < 2:
            self._protocol.handle_response(response)

    def _combine_responses(self) -> None:
        """Acknowledge the reports that every store has."""
        responses = list(self._responses.values())
        flags = zip(*(response.acknowledged for response in responses), strict=False)
        self._protocol.handle_response(
            msgspec.structs.replace(responses[0], acknowledged=list(map(all, flags)))
        )

    def _receive_responses(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for link events, and pass each valid response to the protocol."""
        for event in self._link.receive_events(timeout_s):
            match event:
                case Message():
                    with contextlib.suppress(InvalidMessageError):
                        self._handle_response(decode_receipt_response(event.payload))
                case Rejected(kind="publish denied" | "too large for the broker"):
                    raise UserError(event.reason)
                case Disconnected():
                    self._last_error = event.reason
