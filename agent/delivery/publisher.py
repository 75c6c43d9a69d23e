"""Builds the gateway's outgoing messages within the uplink budget, in three priority classes.

Urgent messages are the status, events and command results. Outbox messages are reports, receipt
queries and previews. Routine messages are stream states, interval statistics, archived reports that refill
a store, heartbeats, and the final status.
"""

import logging
import math
import random
import zlib
from collections.abc import Mapping, Sequence

from agent.clock import Clock
from agent.delivery.inventory import InventoryReporter
from agent.delivery.notifications import BoundedMessageQueue, NotificationQueue
from agent.delivery.outbox import Outbox, SealedReport, sum_entry_bytes
from agent.delivery.overlap_check import OverlapCheck
from agent.delivery.protocol import QUERY_PARAMETERS, DeliveryProtocol, QueryTimer
from agent.delivery.refill import StoreRefill
from agent.delivery.stored_report import StoredReport
from agent.delivery.uplink_budget import UplinkBudget
from agent.diagnostics import Diagnostics
from agent.streams.processor import StreamProcessor
from summaries.units import DAY_S, HOUR_S, format_duration
from transport.protocol import messages
from transport.protocol.messages import CollectorOnline, Status
from transport.protocol.receipts import ReceiptResponse
from transport.protocol.report_codec import convert_times, encode_packed_report
from transport.protocol.topics import Publication, TopicKind, build_topic

log = logging.getLogger(__name__)

_DUPLICATE_NAME_EXPIRY_S = DAY_S
# A collector shows a gateway as overdue after 26 hours with no report.
_HEARTBEAT_INTERVAL_S = DAY_S + HOUR_S / 2


class Publisher:
    """Selects and encodes messages. It does no I/O, and never commits.

    Args:
        gateway: The gateway's name.
        clock: Gives the current time, and maps report times to Unix times.
        outbox: The source of reports.
        notifications: The source of JSON messages.
        budget: Decides whether a message can be sent. The caller charges it for each message.
        diagnostics: Gives the counters and faults to publish, and receives delivery faults.
        accepted_gaps: The persistent state of `StoreRefill`.
        inventory: Gives the inventory of the status.
        streams: The registry's live mapping of streams, by device. It is only read.
    """

    def __init__(
        self,
        gateway: str,
        clock: Clock,
        outbox: Outbox,
        notifications: NotificationQueue,
        budget: UplinkBudget,
        diagnostics: Diagnostics,
        accepted_gaps: dict[str, int],
        inventory: InventoryReporter,
        streams: Mapping[str | None, StreamProcessor],
    ) -> None:
        self._gateway = gateway
        self._clock = clock
        self._outbox = outbox
        self._notifications = notifications
        self._budget = budget
        self._diagnostics = diagnostics
        self._inventory = inventory
        self._streams = streams
        self._heartbeat_due_s = clock.now_s + _HEARTBEAT_INTERVAL_S
        self._protocol = DeliveryProtocol[SealedReport](first_query_id=zlib.crc32(clock.run_id.encode()))
        for report in outbox.sealed:
            self._protocol.track_report(report, report.report_id)
        self._timer = QueryTimer()
        self.overlap_check = OverlapCheck(diagnostics)
        self._refill = StoreRefill(outbox.archive, accepted_gaps, clock.run_id)
        self._refill.protocol.run_totals = outbox.run_totals
        self._query_sent_s = -math.inf
        self._had_backlog_at_query = False
        self._run_history_due_s = -math.inf
        self._was_clock_measured = False
        self._runs_checked_s = math.inf
        """When the clocks of earlier runs were checked, which takes a collector's time."""
        self.is_connected: bool | None = None
        """None until the first connection attempt has ended."""
        self.has_sent_final_status = False
        self._published_faults: dict[str, str] | None = None
        self._status_due_s = math.inf
        self._duplicate_name_seen_s: float | None = None
        self.will = self._build_status_message(Status(online=False, run=clock.run_id))

    def handle_connect(self) -> None:
        self.is_connected, self._published_faults = True, None
        self._timer.reset_backoff(self._clock.now_s)
        self._run_history_due_s = -math.inf

    def handle_disconnect(self) -> None:
        self.is_connected = False

    def handle_collector_online(self, message: CollectorOnline) -> None:
        """Schedule a query and the status, with jitter so that a fleet does not send all at once.

        The collector's wildcard subscription gets no retained status from some brokers, such as AWS IoT.
        """
        due_s = self._clock.now_s + random.uniform(0, message.max_jitter_s)
        self._timer.reset_backoff(due_s)
        self.schedule_status(due_s)
        self._refill.request_scans()
        self._run_history_due_s = self._query_sent_s = -math.inf

    def schedule_status(self, due_s: float) -> None:
        """Publish the status again at `due_s`, even if it has not changed."""
        self._status_due_s = min(self._status_due_s, due_s)

    def handle_status(self, status: Status) -> None:
        """Handle a live, not retained, `status` on this gateway's own topic."""
        if not status.online:
            self._published_faults = None  # The will of an earlier connection: publish the status again.
        elif all(status.run != run.run_id for run in self._clock.run_offsets):
            self._duplicate_name_seen_s = self._clock.now_s
            self._diagnostics.increment_counter("another agent seen with this name")
            self._diagnostics.set_fault(
                "name clash",
                f"Another agent is running as {self._gateway!r}, perhaps from a cloned card. The readings of "
                "both are counted, as one gateway's. Give each its own --gateway name.",
            )

    def handle_response(self, response: ReceiptResponse) -> None:
        """Archive the reports that `response` acknowledges, and queue the missing ones for retransmission."""
        self.overlap_check.handle_response(response, self._clock.now_s)
        self._refill.handle_response(response)
        if (result := self._protocol.handle_response(response)) is None:
            return
        for report in result.acknowledged:
            self._outbox.archive_report(report)
        if response.id == self._protocol.last_query_id:
            self._handle_latest_response(response, is_complete=result.is_complete)
        if (result.acknowledged and not result.missing) or not self._outbox.unacknowledged_count:
            self._diagnostics.clear_fault("unconfirmed", "Reports are getting through again.")
        if self._timer.record_response(result, self._clock.now_s, has_backlog=self._outbox.queued_count > 0):
            self._diagnostics.set_fault(
                "unconfirmed",
                "Reports are not getting through, though a collector answers. Check the broker's ACL and "
                "size limit, and what the collector has set aside.",
            )
        if self._protocol.is_awaiting_response:
            self._timer.start_response_timeout(self._clock.now_s)

    def run_tick(self) -> None:
        """Refresh the inventory, detect a response timeout, and query again after a clock step."""
        if self._inventory.check_update_due(self._clock.now_s, self._outbox.unacknowledged_count):
            self.schedule_status(self._clock.now_s)
        if self._clock.now_s > self._runs_checked_s + DAY_S:
            self._diagnostics.clear_fault("unverified times", "The unverified times were reported a day ago.")
        if self._was_clock_measured and self._clock.skew_s is None:
            self._was_clock_measured = False
            self._timer.request_query(self._clock.now_s)
        if self._timer.check_timeout(self._clock.now_s) and self._outbox.unacknowledged_count:
            self._diagnostics.set_fault(
                "unconfirmed",
                "Reports are not getting through: no collector answers. They are kept until one does. "
                "If you run one, check that it is up, and that the broker's ACL admits this gateway.",
            )

    def begin_shutdown(self) -> None:
        """Send a last query, and then the final status once nothing else is left to send."""
        self._timer.begin_shutdown(self._clock.now_s)

    def enqueue_event_preview(self, report: StoredReport) -> None:
        """Queue an urgent preview of `report`, which has events, if the budget would delay the report."""
        preview = self._build_report_message([report], is_preview=True)
        if not self._budget.can_send(len(preview.payload), is_urgent=False):
            self._notifications.urgent.push_message(preview)

    def seal_reports(self) -> bool:
        """Fill the outbox's free slots. If this returns True, commit before `pop_outbox_message`."""
        has_sealed = False
        while report := self._outbox.seal_report():
            self._protocol.enqueue_report(report, report.report_id)
            self._timer.count_new_report()
            has_sealed = True
        return has_sealed

    def pop_urgent_message(self) -> Publication | None:
        """Return the status if it has changed, or else the oldest urgent notification."""
        return self._pop_status() or self._pop_notification(self._notifications.urgent, is_urgent=True)

    def pop_outbox_message(self) -> Publication | None:
        """Return the next sealed report, or else a query if one is due, or else a preview."""
        now_s = self._clock.now_s
        if self.overlap_check.is_pending(now_s):
            return self._pop_overlap_query()
        while True:
            if report := self._protocol.peek_report():
                entries = report.entries
            elif self._is_query_due():
                return self._pop_query()
            elif self._is_preview_due():
                entries = self._outbox.select_preview_entries()
            else:
                return None
            if not self._check_budget(sum_entry_bytes(entries)):
                return None
            if report:
                self._protocol.pop_report()
            else:
                self._outbox.mark_previewed(entries)
                self._timer.count_new_report()
            self._timer.record_report_sent(now_s, has_backlog=bool(report and self._outbox.queued_count))
            self._heartbeat_due_s = now_s + _HEARTBEAT_INTERVAL_S
            if stored := self._outbox.read_reports(entries):  # Empty only after file corruption.
                return self._build_report_message(stored, is_preview=report is None)

    def pop_routine_message(self) -> Publication | None:
        """Return the oldest routine notification, a refill message, a heartbeat or the final status."""
        self._notifications.enqueue_stale_state()
        return (
            self._pop_notification(self._notifications.routine, is_urgent=False)
            or self._pop_refill_message()
            or self._pop_heartbeat()
            or self._pop_final_status()
        )

    def _handle_latest_response(self, response: ReceiptResponse, *, is_complete: bool) -> None:
        """Use the collector's time and its count of missing readings, which an older response outdates."""
        now_s = self._clock.now_s
        if self._run_history_due_s <= self._query_sent_s > -math.inf:
            self._run_history_due_s = now_s + QUERY_PARAMETERS.run_history_interval_s
        if response.unix_s is not None and now_s <= self._query_sent_s + QUERY_PARAMETERS.response_timeout_s:
            previous_skew_s = self._clock.skew_s
            self._clock.synchronize_time(response.unix_s)
            self._was_clock_measured = self._clock.skew_s is not None
            if self._was_clock_measured and self._runs_checked_s == math.inf:
                self._check_earlier_runs()
            if (skew_s := self._clock.skew_s) and skew_s != previous_skew_s:
                log.warning(
                    "The system clock is %.1f hours %s the collector's. Times are corrected. Check NTP.",
                    abs(skew_s) / HOUR_S,
                    "ahead of" if skew_s > 0 else "behind",
                    extra={"fault": "clock skew"},
                )
        if response.store_id is None or not is_complete:
            return
        if self._had_backlog_at_query:  # The backlog is part of `missing_count`.
            self._timer.request_query(now_s)
        else:
            self._timer.request_query(
                self._refill.check_gap(response.store_id, response.missing_count, now_s)
            )

    def _pop_refill_message(self) -> Publication | None:
        """Return the next archived report that a store lacks, or else the query for the next window."""
        refill, protocol, now_s = self._refill, self._refill.protocol, self._clock.now_s
        if self._timer.is_stopping:
            return None
        while (number := protocol.peek_report()) is not None:
            streams = self._outbox.archive.read_report(number)
            message = self._build_report_message(streams, is_preview=False) if streams else None
            if message and not self._budget.can_send(len(message.payload), is_urgent=False):
                return None
            protocol.pop_report()
            if message:
                return message
        self._timer.request_query(refill.advance_scan(now_s))
        if not refill.is_query_due or not self._budget.can_send(len(protocol.peek_query()), is_urgent=False):
            return None
        refill.record_query_sent(now_s)
        return Publication(build_topic(self._gateway, TopicKind.RECEIPT_QUERY), protocol.start_query())

    def _pop_heartbeat(self) -> Publication | None:
        """Return a preview with no streams, if slow streams have had readings but no report for a day."""
        if self._clock.now_s < self._heartbeat_due_s:
            return None
        if all(stream.reading_count == stream.closed_reading_count for stream in self._streams.values()):
            return None
        payload = encode_packed_report(
            self._gateway,
            self._clock.run_id,
            [],
            sent_s=self._clock.unix_s,
            preview=True,
            clock_uncertain=self._clock.offset_s is None,
            clock_skew_s=self._clock.skew_s,
        )
        if not self._budget.can_send(len(payload), is_urgent=False):
            return None
        self._heartbeat_due_s = self._clock.now_s + _HEARTBEAT_INTERVAL_S
        return Publication(build_topic(self._gateway, TopicKind.REPORT), payload)

    def _pop_status(self) -> Publication | None:
        diagnostics, seen_s = self._diagnostics, self._duplicate_name_seen_s
        if seen_s is not None and self._clock.now_s > seen_s + _DUPLICATE_NAME_EXPIRY_S:
            self._duplicate_name_seen_s = None
            diagnostics.clear_fault("name clash", "No other agent has been seen with this name for a day.")
        if self._budget.has_recovered:
            diagnostics.clear_fault("budget", "The uplink budget has room again.")
        if self._clock.now_s >= self._status_due_s:
            self._published_faults, self._status_due_s = None, math.inf
        if diagnostics.active_faults == self._published_faults:
            return None
        message = self._build_status_message(status := self._build_status(is_online=True))
        if not self._budget.can_send(len(message.payload), is_urgent=True):
            return None
        self._published_faults = dict(diagnostics.active_faults)
        self._inventory.record_published(status.inventory)
        return message

    def _pop_notification(self, queue: BoundedMessageQueue, *, is_urgent: bool) -> Publication | None:
        message = queue.peek_message()
        if message is None or not self._budget.can_send(len(message.payload), is_urgent=is_urgent):
            return None
        return queue.pop_message()

    def _pop_query(self) -> Publication | None:
        now_s, totals = self._clock.now_s, self._outbox.run_totals
        self._protocol.run_totals = (
            totals if now_s >= self._run_history_due_s else dict(list(totals.items())[-1:])
        )
        if not self._check_budget(len(self._protocol.peek_query())):
            return None
        self._timer.record_query_sent(now_s, has_reports=bool(self._outbox.sealed))
        self._query_sent_s, self._had_backlog_at_query = now_s, self._outbox.queued_count > 0
        return Publication(build_topic(self._gateway, TopicKind.RECEIPT_QUERY), self._protocol.start_query())

    def _pop_overlap_query(self) -> Publication | None:
        check = self.overlap_check
        if not check.unsent_spans or not self._check_budget(len(payload := check.peek_query())):
            return None
        check.record_query_sent(self._clock.now_s)
        return Publication(build_topic(self._gateway, TopicKind.RECEIPT_QUERY), payload)

    def _pop_final_status(self) -> Publication | None:
        is_over_budget = "budget" in self._diagnostics.active_faults
        if not self._timer.is_stopping or not (is_over_budget or self._is_delivery_idle()):
            return None
        self.has_sent_final_status = True
        return self._build_status_message(self._build_status(is_online=False))

    def _is_query_due(self) -> bool:
        return self._timer.is_query_due(self._clock.now_s, has_reports=bool(self._outbox.sealed))

    def _is_preview_due(self) -> bool:
        # An expected response may free slots, which would make the preview redundant.
        return self._outbox.has_unpreviewed_entries and not self._timer.is_response_expected(
            self._clock.now_s
        )

    def _is_delivery_idle(self) -> bool:
        """Whether the outbox has nothing to send, and no response is expected."""
        return not (
            self._protocol.peek_report()
            or self._is_query_due()
            or self._outbox.has_unpreviewed_entries
            or self._timer.is_response_expected(self._clock.now_s)
        )

    def _check_earlier_runs(self) -> None:
        """Set a fault if readings were dated by an unchecked clock that may have been wrong."""
        self._runs_checked_s = self._clock.now_s
        runs = [
            each for each in self._clock.find_unverified_runs() if self._outbox.run_totals.get(each[0].run_id)
        ]
        if not runs:
            return
        start_s = min(run.started_s + (run.offset_s or 0.0) for run, _ in runs)
        lag_s = max((lag_s for _, lag_s in runs), key=abs)
        error = (
            f"up to {format_duration(lag_s)} early"
            if lag_s > 0
            else f"{format_duration(-lag_s)} late, or more"
        )
        self._diagnostics.set_fault(
            "unverified times",
            f"The readings dated from {messages.to_datetime(start_s):%Y-%m-%d %H:%M} UTC until the last "
            f"restart may be {error}: no collector checked the clock then.",
        )

    def _check_budget(self, payload_bytes: int) -> bool:
        """Return whether a non-urgent message of `payload_bytes` can be sent, and set a fault if not."""
        if self._budget.can_send(payload_bytes, is_urgent=False):
            return True
        self._diagnostics.set_fault(
            "budget", "The uplink budget is used up for now, so reports wait. Events still go."
        )
        return False

    def _build_report_message(self, stored: Sequence[StoredReport], *, is_preview: bool) -> Publication:
        first = stored[0]
        streams = [each.packed for each in stored]
        sent_s, is_uncertain, skew_s = 0.0, False, None
        if not first.uses_source_time:
            to_unix, is_uncertain, _, skew_s = first.get_time_mapping(self._clock)
            # Without a send time, a collector does not shift the verified times of an earlier run.
            sent_s = 0.0 if skew_s is not None and self._clock.skew_s is None else self._clock.unix_s
            for packed in streams:
                convert_times(packed, to_unix)
        payload = encode_packed_report(
            self._gateway,
            first.published_run_id,
            streams,
            sent_s=sent_s,
            preview=is_preview,
            clock_uncertain=is_uncertain,
            clock_skew_s=skew_s,
            counters=self._diagnostics.counters,
        )
        return Publication(build_topic(self._gateway, TopicKind.REPORT), payload)

    def _build_status(self, *, is_online: bool) -> Status:
        faults = dict(self._diagnostics.active_faults)
        backlog_count = self._outbox.unacknowledged_count if "unconfirmed" in faults else 0
        return Status(
            is_online,
            self._clock.run_id,
            stopped=not is_online,
            waiting_reports=backlog_count,
            problems=faults,
            inventory=self._inventory.build_inventory(self._clock.now_s, self._outbox.unacknowledged_count),
        )

    def _build_status_message(self, status: Status) -> Publication:
        return Publication(
            build_topic(self._gateway, TopicKind.STATUS), messages.encode_message(status), retain=True
        )
