"""The MQTT consumer: stores reports and statuses, responds to receipt queries, and publishes commands."""

import contextlib
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import batched

from sqlalchemy import func, select

from collector.store import Store, schema
from collector.store.broker_status import store_broker_status
from collector.store.database import UNAVAILABLE_ERRORS, format_database_error
from collector.store.gateways import read_pending_commands, store_command_results, store_statuses
from collector.store.ingest import ReceivedReport, store_reports, store_run_totals
from collector.store.overlaps import find_overlaps
from collector.store.settings_delivery import read_settings_version, reconcile_settings
from transport.links.base import Connected, Disconnected, LinkEvent, Message, Rejected
from transport.links.mqtt import MqttLink
from transport.protocol import messages, topics
from transport.protocol.messages import CollectorOnline, CommandResults, Commands, Status
from transport.protocol.receipts import ReceiptQuery, decode_receipt_query, encode_receipt_response
from transport.protocol.report_codec import SendTimeBound
from transport.protocol.schema import InvalidMessageError
from transport.protocol.topics import TopicKind
from transport.urls import Broker

log = logging.getLogger(__name__)

_QUEUE_BYTES = 8 * 1024 * 1024
_MAX_MESSAGE_BYTES = 1024 * 1024
# As many as `store_reports` commits at once, so that a failed batch has stored none of its reports.
_MAX_BATCH_MESSAGES = 1000
# A commit costs as much as dozens of reports, so messages are batched for at least this long.
_BATCHING_DELAY_S = 0.1
_STORE_RETRY_DELAY_S = 2.0
_RECEIPT_QUERIES_PER_S = 500
_BROKER_STATUS_INTERVAL_S = 2.0
_SETTINGS_POLL_INTERVAL_S = 2.0


def create_link(broker: Broker, store_id: str, *, instance_id: str, shared: bool) -> MqttLink:
    """Return a link with the collector's subscriptions.

    The session is persistent unless `shared` is true: the broker would keep routing part of a shared
    subscription to the persistent session of a collector that has crashed.
    """
    prefix = f"$share/edgesketch-{store_id}/" if shared else ""
    filters = [
        prefix + topics.build_kind_filter(kind)
        for kind in (TopicKind.REPORT, TopicKind.RECEIPT_QUERY, TopicKind.COMMAND_RESULTS)
    ]
    return MqttLink(
        broker,
        # A shared subscription gets no retained messages, so the status subscription is never shared.
        subscriptions=[*filters, topics.build_kind_filter(TopicKind.STATUS)],
        client_id=None if shared else f"collector-{instance_id}",
        persistent=not shared,
        max_message_bytes=_MAX_MESSAGE_BYTES,
        queue_bytes=_QUEUE_BYTES,
    )


@dataclass(slots=True)
class _BacklogTracker:
    """Bounds how long a report can have waited in the broker, which tells a slow clock from a late report."""

    current_runs: dict[str, str] = field(default_factory=dict)
    """The run in each gateway's latest status."""
    idle_poll_count: int = 0
    """Since the connection was made. The first may precede the backlog of the persistent session."""
    drained_s: float = -math.inf
    """When the broker last had nothing queued for this collector."""

    def record_idle_poll(self, now_s: float) -> None:
        self.idle_poll_count += 1
        if self.idle_poll_count > 1:
            self.drained_s = now_s

    def get_send_time_bound(self, gateway: str) -> SendTimeBound | None:
        run = self.current_runs.get(gateway)
        return None if run is None else SendTimeBound(run, self.drained_s)


@dataclass(slots=True)
class _MessageBatch:
    """Received messages by kind, each with the name of its gateway."""

    backlog: _BacklogTracker
    reports: list[ReceivedReport] = field(default_factory=list)
    statuses: list[tuple[str, Status]] = field(default_factory=list)
    queries: list[tuple[str, ReceiptQuery]] = field(default_factory=list)
    command_results: list[tuple[str, CommandResults]] = field(default_factory=list)
    reporting_gateways: set[str] = field(default_factory=set)
    has_connected: bool = False
    has_disconnected: bool = False

    def add_message(self, address: topics.ParsedTopic, payload: bytes, received_s: float) -> None:
        match address.kind:
            case TopicKind.REPORT:
                bound = self.backlog.get_send_time_bound(address.gateway)
                self.reports.append(ReceivedReport(address.gateway, payload, received_s, bound))
            case TopicKind.STATUS:
                status = messages.decode_message(payload, Status)
                self.statuses.append((address.gateway, status))
                self.backlog.current_runs[address.gateway] = status.run
            case TopicKind.RECEIPT_QUERY:
                self.queries.append((address.gateway, decode_receipt_query(payload)))
            case TopicKind.COMMAND_RESULTS:
                self.command_results.append(
                    (address.gateway, messages.decode_message(payload, CommandResults))
                )


class Subscriber:
    """Writes the messages from `link` to `store` in batches, and retries while the store is unavailable."""

    def __init__(self, store: Store, link: MqttLink) -> None:
        self._store, self._link = store, link
        self._store_id = store.read_id()
        self._backlog = _BacklogTracker()
        self.broker_name = link.name
        self.outcomes = Counter(stored=0, repeated=0, preview=0, set_aside=0, refused=0)
        """Message counts since this process started. The keys are Prometheus label values."""
        self.connection_error: str | None = "Not connected to the broker yet."
        self._subscription_error: str | None = None
        self.store_error: str | None = None
        self.heartbeat_s = time.monotonic()
        self._logged_rejections: set[str] = set()
        self._broker_status_due_s = self._settings_due_s = 0.0
        self._settings_version: object = None

    @property
    def broker_error(self) -> str | None:
        """Why messages cannot be received: a lost connection or a denied subscription."""
        return self.connection_error or self._subscription_error

    def run(self, stop_event: threading.Event) -> None:
        """Process messages until `stop_event` is set, then close the link and drain its queue."""
        while not stop_event.is_set():
            self.heartbeat_s = time.monotonic()
            events = self._link.receive_events(timeout_s=0.5)
            if not events and self.connection_error is None:
                self._backlog.record_idle_poll(time.time())
            self._process_events(events, stop_event)
            self._end_broker_outage()
            self._poll_settings()
            stop_event.wait(self.heartbeat_s + _BATCHING_DELAY_S - time.monotonic())
        self._link.close()
        self._process_events(self._link.receive_events(), stop_event)

    def publish_commands(self, names: Collection[str] | None, *, clear_names: Iterable[str] = ()) -> None:
        """Publish the pending commands of the gateways in `names`, or of all if None, as retained messages.

        The retained message of a gateway in `clear_names` is deleted if nothing is published for it.
        """
        pending = read_pending_commands(self._store, names)
        for gateway in {*pending, *clear_names}:
            payload = messages.encode_message(Commands(pending[gateway])) if gateway in pending else b""
            self._link.publish_message(topics.build_topic(gateway, TopicKind.COMMANDS), payload, retain=True)

    def deliver_settings(self) -> None:
        """Publish the settings that any stream's gateway has not been sent."""
        reconcile_settings(self._store, None, time.time())
        self.publish_commands(None)

    def _poll_settings(self) -> None:
        """Deliver the settings that another process, such as `edgesketch configure`, has stored."""
        if self._link.is_connected and self.heartbeat_s >= self._settings_due_s:
            self._settings_due_s = self.heartbeat_s + _SETTINGS_POLL_INTERVAL_S
            with contextlib.suppress(*UNAVAILABLE_ERRORS):
                if (version := read_settings_version(self._store)) != self._settings_version:
                    self.deliver_settings()
                    self._settings_version = version

    def _end_broker_outage(self) -> None:
        """While connected, periodically end any stored outage. Another collector may be cut off alone."""
        if self._link.is_connected and self.heartbeat_s >= self._broker_status_due_s:
            self._broker_status_due_s = self.heartbeat_s + _BROKER_STATUS_INTERVAL_S
            with contextlib.suppress(*UNAVAILABLE_ERRORS):
                store_broker_status(self._store, time.time(), is_connected=True)

    def _process_events(self, events: Sequence[Message | LinkEvent], stop_event: threading.Event) -> None:
        for chunk in batched(events, _MAX_BATCH_MESSAGES, strict=False):
            batch = self._build_batch(chunk)
            while not self._try_process_batch(batch) and not stop_event.wait(_STORE_RETRY_DELAY_S):
                self.heartbeat_s = time.monotonic()

    def _try_process_batch(self, batch: _MessageBatch) -> bool:
        try:
            self._process_batch(batch)
        except UNAVAILABLE_ERRORS as error:
            cause = format_database_error(error)
            if self.store_error is None:
                log.warning("Cannot write to the store, and will retry: %s", cause)
            self.store_error = f"Cannot write to the store: {cause}"
            return False
        if self.store_error is not None:
            log.info("The store is available again.")
        self.store_error = None
        return True

    def _process_batch(self, batch: _MessageBatch) -> None:
        """Store `batch` and publish the responses. After a failure it can be called again."""
        now_s = time.time()
        self.outcomes.update(store_reports(self._store, batch.reports))
        batch.reporting_gateways |= {report.gateway for report in batch.reports}
        batch.reports.clear()  # A retry of a later step must not count them again.
        if batch.has_disconnected:
            store_broker_status(self._store, now_s, is_connected=False)
            self._broker_status_due_s = 0.0
        if batch.statuses:
            store_statuses(self._store, batch.statuses, now_s)
        for gateway, results in batch.command_results:
            store_command_results(self._store, gateway, results, now_s)
        if batch.queries:
            receipts = store_run_totals(self._store, batch.queries)
            for gateway, query in batch.queries:
                overlaps = find_overlaps(self._store, gateway, query.spans)
                response = encode_receipt_response(
                    query, receipts[gateway], self._store_id, time.time(), overlaps=overlaps
                )
                self._link.publish_message(topics.build_topic(gateway, TopicKind.RECEIPT_RESPONSE), response)
        # A broker crash loses retained messages, so commands are republished to every active gateway.
        active = {gateway for gateway, _ in (*batch.queries, *batch.statuses, *batch.command_results)}
        # A report can add a stream to a group, and a status can be that of a new run.
        if active := active | reconcile_settings(self._store, active | batch.reporting_gateways, now_s):
            self.publish_commands(active, clear_names=[gateway for gateway, _ in batch.command_results])
        if batch.has_connected:
            self._publish_online_message()

    def _publish_online_message(self) -> None:
        with self._store.begin_read() as connection:
            gateway_count = connection.execute(select(func.count()).select_from(schema.gateways)).scalar_one()
        message = CollectorOnline(gateway_count / _RECEIPT_QUERIES_PER_S)
        self._link.publish_message(topics.COLLECTOR_ONLINE, messages.encode_message(message))
        self.publish_commands(None)

    def _build_batch(self, events: Sequence[Message | LinkEvent]) -> _MessageBatch:
        batch, unix_offset_s = _MessageBatch(self._backlog), time.time() - time.monotonic()
        for event in events:
            match event:
                case Message() if event.payload and (address := topics.parse_topic(event.topic)):
                    try:
                        batch.add_message(address, event.payload, event.received_s + unix_offset_s)
                    except InvalidMessageError as error:
                        self._count_rejection(f"invalid {address.kind}", f"{address.gateway}: {error}")
                case Connected():
                    log.info("Connected to %s.", self._link.name)
                    batch.has_connected, self.connection_error = True, None
                    self._backlog.idle_poll_count = 0
                case Disconnected(reason=reason) if reason != self.connection_error:
                    log.warning("%s", reason)
                    batch.has_disconnected, self.connection_error = True, reason
                    self._subscription_error = None
                case Rejected(kind=kind, reason=reason):
                    if kind == "subscription denied":
                        self._subscription_error = f"{reason} Then restart the collector."
                    self._count_rejection(kind, reason)
        return batch

    def _count_rejection(self, kind: str, reason: str) -> None:
        self.outcomes["refused"] += 1
        if kind not in self._logged_rejections:
            self._logged_rejections.add(kind)
            log.warning("Rejected a message: %s (%r). Repeats are counted, not logged.", kind, reason[:300])
