"""The gateway's logic, with no socket, thread or system clock (sans-I/O, apart from its state file).

The caller supplies batches, ticks and uplink events, and publishes the messages that it pops. The
gateway passes each component's results to the next one, and is the only caller of a commit.

>>> gateway = Gateway(GatewaySettings("pump-7"), now_s=0.0, unix_s=1.8e9)
>>> gateway.add_batch(Batch(None, ("current_a",), np.array([[8.1], [8.3]])), now_s=1.0)
>>> gateway.flush()
>>> gateway.handle_connect()
>>> [message.topic for message in iter(gateway.pop_message, None)][:3]
['edgesketch/pump-7/status', 'edgesketch/pump-7/report', 'edgesketch/pump-7/ask']
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from agent.clock import Clock
from agent.delivery.inventory import InventoryReporter
from agent.delivery.notifications import NotificationQueue
from agent.delivery.outbox import ENTRY_BYTES, Outbox, OutboxCapacity, OutboxCursor
from agent.delivery.publisher import Publisher
from agent.delivery.stored_report import StoredReport
from agent.delivery.uplink_budget import UplinkBudget
from agent.diagnostics import Diagnostics
from agent.memory_plan import COMMIT_THRESHOLD_BYTES, plan_gateway_memory
from agent.settings.stream import StreamSettings
from agent.storage.checkpoint import Checkpoint, GatewayRecord, select_due_streams
from agent.storage.file_progress import FileProgress
from agent.storage.remote_state import RemoteState
from agent.storage.state_store import StateStore
from agent.streams.limit_check import LimitCheck
from agent.streams.processor import StreamOutput, StreamProcessor
from agent.streams.registry import StreamRegistry
from summaries.core.microclusters import Floats
from summaries.units import MIB
from transport.fingerprints import FileBatch, FilePrefix
from transport.limits import MAX_COMMANDS
from transport.protocol import messages, topics
from transport.protocol.receipts import StreamSpan, decode_receipt_response
from transport.protocol.report import Event, StreamReport
from transport.protocol.schema import InvalidMessageError, sanitize_text
from transport.protocol.topics import Publication, TopicKind
from transport.readings import Batch

# A command stays retained until the collector receives its result, and at most MAX_COMMANDS are retained.
_MAX_COMMAND_RESULTS = 4 * MAX_COMMANDS
_MAX_COMMAND_ERROR_CHARS = 200

type DeviceEvent = tuple[str | None, Event]


def _get_default_stream_settings(device: str | None) -> StreamSettings:
    return StreamSettings()


@dataclass(frozen=True)
class GatewaySettings:
    name: str
    memory_bytes: int = 12 * MIB
    """The budget for the streams, the outbox and the state store together."""
    state_dir: Path | None = None
    """With None, no state is persisted."""
    report_every_s: float | None = None
    uplink_budget_bytes: int | None = None
    """The limit for one month."""
    intervals: bool = False
    """Whether to also publish each interval's statistics as JSON."""
    home_assistant: bool = False
    stream_settings: Callable[[str | None], StreamSettings] = _get_default_stream_settings
    """Returns the settings of a device's stream."""
    limit_patterns: tuple[str, ...] = ()
    """The device names or glob patterns that have their own limits. Each should match a stream."""
    outbox_bytes: int = 8_000_000
    """The limit on disk of the outbox and its archive together."""
    configured_devices: tuple[str, ...] = ()
    """Glob patterns of the devices whose streams are never evicted."""
    remote_settings: bool = False
    """Whether a collector may configure, rename and remove streams."""
    measure_host: Callable[[], messages.HostHealth] = messages.HostHealth


class Gateway:
    """Restores the saved state, processes batches, and produces the messages to publish.

    Args:
        settings: The gateway's configuration.
        now_s: The current value of any monotonic clock. Later calls must use the same clock.
        unix_s: The current value of the system clock, which may not be set.
        run_id: A fixed id for a reproducible simulation. The default is random.

    Raises:
        UserError: The name or the uplink budget is invalid, or another agent has locked `state_dir`.
    """

    def __init__(
        self, settings: GatewaySettings, *, now_s: float, unix_s: float, run_id: str | None = None
    ) -> None:
        self.name = topics.validate_gateway_name(settings.name)
        self.run_id = run_id or os.urandom(8).hex()
        self._settings = settings
        self._pending_events: list[DeviceEvent] = []
        """Events that are not yet saved or queued for publishing."""
        self._flushed_events: list[DeviceEvent] = []
        """Events from `flush`, which the next `run_tick` returns."""
        self._has_new_reports = False
        self._has_models_to_check = False
        self._diagnostics = Diagnostics()
        self._store = StateStore(settings.state_dir, self._diagnostics)
        try:
            self._build_components(now_s, unix_s)
            self._restore_state()
        except BaseException:
            self._store.close()
            raise

    @property
    def streams(self) -> Mapping[str | None, StreamProcessor]:
        return self._registry.streams

    @property
    def counters(self) -> Mapping[str, int]:
        return self._diagnostics.counters

    @property
    def active_faults(self) -> Mapping[str, str]:
        return self._diagnostics.active_faults

    @property
    def unacknowledged_count(self) -> int:
        """The number of sealed reports and queued stream reports that no collector has acknowledged."""
        return self._outbox.unacknowledged_count

    @property
    def will(self) -> Publication:
        """The MQTT last will: a retained offline status."""
        return self._publisher.will

    @property
    def subscriptions(self) -> list[str]:
        """The topics whose messages `handle_message` needs."""
        kinds = TopicKind.RECEIPT_RESPONSE, TopicKind.COMMANDS, TopicKind.STATUS
        optional = [topics.HOME_ASSISTANT_STATUS] if self._settings.home_assistant else []
        return [*(topics.build_topic(self.name, kind) for kind in kinds), topics.COLLECTOR_ONLINE, *optional]

    @property
    def keepalive_s(self) -> int:
        return self._budget.keepalive_s

    @property
    def can_connect(self) -> bool:
        """Whether the uplink budget allows a connection."""
        return self._budget.can_connect

    @property
    def is_drained(self) -> bool:
        """After `stop`: whether nothing more can be sent and no response is awaited."""
        publisher = self._publisher
        return publisher.has_sent_final_status or publisher.is_connected is False or not self.can_connect

    def check_overlaps(self, spans: list[StreamSpan]) -> None:
        """Set a fault if a store has readings in `spans`. Call it before adding a file's readings in them."""
        self._publisher.overlap_check.unsent_spans += spans

    def load_file_prefixes(self) -> list[FilePrefix]:
        """Return the parts of log files whose readings are in the reports of earlier runs."""
        return self._file_progress.load_prefixes()

    def add_batch(self, batch: Batch, now_s: float) -> None:
        """Process `batch`. Its readings get the arrival time `now_s`, unless it has timestamps."""
        self._clock.advance(now_s)
        if (name := self._remote.get_stream_name(batch.device)) != batch.device:
            batch = replace(batch, device=name)
        elif self._remote.release_source_name(name):
            self._apply_stream_settings(name)
        if batch.times is not None and len(batch):
            batch = self._replace_implausible_times(batch, self._clock.correct_skew(batch.times))
        if isinstance(batch, FileBatch):
            stream = self.streams.get(batch.device)
            self._file_progress.record_batch(batch, stream.reading_count if stream else 0)
        self._store_outputs(self._registry.add_batch(batch, self._clock.now_s))
        if batch.device not in self.streams:
            self._file_progress.discard_batches(batch.device)

    def run_tick(self, now_s: float, unix_s: float) -> list[DeviceEvent]:
        """Run the timers: close due intervals, detect events and checkpoint. Call it about once a second.

        Args:
            now_s: The monotonic clock.
            unix_s: The system clock.

        Returns:
            Each event that was raised or cleared since the last call, with its device.
        """
        self._clock.advance(now_s, unix_s)
        self._budget.refill_tokens(self._clock.now_s)
        self._publisher.run_tick()
        self._store_outputs(self._registry.run_tick(self._clock.now_s, self._clock.offset_s))
        self._limit_check.run_tick(self.streams, self._clock.now_s)
        self._save_due_checkpoints()
        events, self._flushed_events = self._flushed_events + self._commit_results(), []
        return events

    def flush(self) -> None:
        """Close every open interval now."""
        self._store_outputs(self._registry.flush())
        self._flushed_events += self._commit_results()

    def stop(self) -> None:
        """Flush and save everything. Continue to tick and publish until `is_drained`, and then `close`."""
        self.flush()
        self._limit_check.update_faults(self.streams)
        self._prepare_checkpoint()
        for stream in self.streams.values():
            if self._checkpoint.has_unsaved_model(stream, self._clock.now_s):
                self._save_model(stream)
            else:
                self._save_open_interval(stream)
        self._commit_state()
        self._checkpoint.write_backup(self._clock.now_s, force=True)
        self._publisher.begin_shutdown()

    def close(self) -> None:
        """Commit and release the state file. Without `stop`, open intervals revert to their checkpoints."""
        self._commit_state(is_final=True)
        self._store.close()

    def increment_counter(self, reason: str, count: int = 1) -> None:
        """Count `count` items that were skipped or rejected for `reason`. Reports carry the counters."""
        self._diagnostics.increment_counter(reason, count)

    def handle_connect(self) -> None:
        self._publisher.handle_connect()
        self._notifications.invalidate_retained_messages()

    def handle_disconnect(self) -> None:
        self._publisher.handle_disconnect()

    def handle_publish_rejection(self, reason: str) -> None:
        """Record that the broker rejected a message. `reason` is shown to the operator."""
        self._diagnostics.increment_counter("publishes refused by the broker")
        self._diagnostics.set_fault("unconfirmed", f"Reports are not getting through. {reason}")

    def handle_message(self, topic: str, payload: bytes, retained: bool = False) -> None:
        """Process a message on one of `subscriptions`. An invalid `payload` is counted and ignored."""
        address = topics.parse_topic(topic)
        try:
            if topic == topics.COLLECTOR_ONLINE:
                self._publisher.handle_collector_online(
                    messages.decode_message(payload, messages.CollectorOnline)
                )
            elif topic == topics.HOME_ASSISTANT_STATUS and payload == b"online" and not retained:
                # Its wildcard subscriptions get no retained messages from some brokers.
                self._publisher.schedule_status(self._clock.now_s)
                self._notifications.invalidate_retained_messages()
            elif not payload or address is None or address.gateway != self.name:
                return
            elif address.kind is TopicKind.RECEIPT_RESPONSE:
                self._publisher.handle_response(decode_receipt_response(payload))
            elif address.kind is TopicKind.COMMANDS:
                self._handle_commands(messages.decode_message(payload, messages.Commands))
            elif address.kind is TopicKind.STATUS and not retained:
                self._publisher.handle_status(messages.decode_message(payload, messages.Status))
        except InvalidMessageError as error:
            self._diagnostics.increment_counter(f"{error.reason} message from the broker")

    def record_wire_bytes(self, total_bytes: int) -> None:
        """Charge the budget for `total_bytes`: the link's traffic in this run, in both directions."""
        self._budget.record_wire_bytes(total_bytes)

    def pop_message(self) -> Publication | None:
        """Return the next message to publish at QoS 1, or None. Call it only when the link can send one."""
        publisher = self._publisher
        if not publisher.is_connected or publisher.has_sent_final_status:
            return None
        if (message := publisher.pop_urgent_message()) is None:
            if publisher.seal_reports():
                self._commit_state()
            message = publisher.pop_outbox_message() or publisher.pop_routine_message()
        if message:
            self._budget.charge_message(len(message.payload))
            if self._budget.needs_checkpoint:
                self._commit_state()
        return message

    def _build_components(self, now_s: float, unix_s: float) -> None:
        settings, diagnostics = self._settings, self._diagnostics
        memory = plan_gateway_memory(settings.memory_bytes)
        self._checkpoint = Checkpoint(self._store, diagnostics)
        self._file_progress = FileProgress(self._store)
        saved = self._checkpoint.load_gateway_record(self.name)
        self.bindings = self._checkpoint.load_bindings()
        """For the live sources' decoders. Each commit saves them with the readings that depend on them."""
        self._clock = Clock(
            self.run_id, now_s=now_s, unix_s=unix_s, resume_s=saved.clock_s, run_offsets=saved.run_offsets
        )
        diagnostics.counters.update(saved.counters)
        self._accepted_gaps = saved.accepted_gaps
        self._last_tick_s = self._clock.now_s
        self._budget = UplinkBudget(
            settings.uplink_budget_bytes, saved.budget_balance_bytes, now_s=saved.clock_s
        )
        capacity = OutboxCapacity(
            entry_count=memory.outbox_index_bytes // ENTRY_BYTES,
            disk_bytes=settings.outbox_bytes,
            uplink_bytes=self._budget.capacity_bytes / 2,
            ram_bytes=memory.unsaved_reports_bytes,
        )
        self._outbox = Outbox(
            self._store,
            self._clock,
            diagnostics,
            capacity,
            OutboxCursor(*saved.outbox_cursor, saved.run_totals),
        )
        self._remote = RemoteState(self._store, settings.stream_settings, is_allowed=settings.remote_settings)
        self._registry = StreamRegistry(
            self._remote.get_stream_settings,
            memory_bytes=memory.streams_bytes,
            report_every_s=settings.report_every_s,
            diagnostics=diagnostics,
            configured_devices=settings.configured_devices,
            get_source_name=self._remote.get_source_name,
        )
        self._limit_check = LimitCheck(
            self._remote.get_stream_settings,
            self._remote.get_source_name,
            settings.limit_patterns,
            diagnostics,
        )
        self._notifications = NotificationQueue(
            self.name,
            self._registry.streams,
            self._clock,
            diagnostics,
            capacity_bytes=memory.notifications_bytes,
            home_assistant=settings.home_assistant,
        )
        self._publisher = Publisher(
            self.name,
            self._clock,
            self._outbox,
            self._notifications,
            self._budget,
            diagnostics,
            self._accepted_gaps,
            InventoryReporter(
                settings.measure_host,
                self._clock.now_s,
                accepts_settings=settings.remote_settings,
                is_metered=self._budget.is_limited,
            ),
            self._registry.streams,
        )

    def _restore_state(self) -> None:
        """Move the previous run's open intervals to the outbox under its run id, and restore its streams."""
        for data in self._checkpoint.pop_open_intervals():
            self._outbox.add_report(StoredReport.from_bytes(data))
            self._commit_if_over_threshold()
        self._checkpoint.restore_streams(self._registry, self._clock.now_s)
        self._commit_state()

    def _replace_implausible_times(self, batch: Batch, times_s: Floats) -> Batch:
        """Replace implausible `times_s` with the arrival time. A future time would decay the model."""
        is_implausible = ~self._clock.is_plausible(times_s)
        if not is_implausible.any():
            return batch if times_s is batch.times else replace(batch, times=times_s)
        self.increment_counter("payload times replaced by the time of arrival", int(is_implausible.sum()))
        stream = self.streams.get(batch.device)
        if stream and stream.uses_source_time:
            arrival_s = self._clock.now_s + stream.clock_offset_s
        elif is_implausible.all():
            return replace(batch, times=None)
        else:
            arrival_s = times_s[~is_implausible][0]
        return replace(batch, times=np.where(is_implausible, arrival_s, times_s))

    def _store_outputs(self, outputs: Iterable[StreamOutput]) -> None:
        """Put the reports of `outputs` in the outbox, and hold their events for `_commit_results`."""
        for output in outputs:
            self._pending_events += [(output.stream.device, event) for event in output.events]
            for report in output.reports:
                self._store_report(output.stream, report)
            if output.reports:
                stream = output.stream
                self._file_progress.save_progress(
                    stream.device, stream.closed_reading_count, self._clock.now_s
                )
                if stream.counter_names:
                    # With older values of the running totals, a restart would count their increase again.
                    self._save_open_interval(stream)
                self._commit_if_over_threshold()

    def _store_report(self, stream: StreamProcessor, report: StreamReport) -> None:
        """Move a closed interval from the checkpoint to the outbox, in the same transaction."""
        self._has_new_reports = True
        self._notifications.record_interval(stream, report, with_statistics=self._settings.intervals)
        if report.events and self._budget.is_limited:
            # A separate copy, since publishing converts its times in place.
            self._publisher.enqueue_event_preview(self._pack_report(stream, report))
        self._outbox.add_report(self._pack_report(stream, report))
        self._checkpoint.delete_open_interval(report.device)

    def _pack_report(self, stream: StreamProcessor, report: StreamReport) -> StoredReport:
        return StoredReport.from_report(report, self._clock, uses_source_time=stream.uses_source_time)

    def _commit_results(self) -> list[DeviceEvent]:
        """Commit new reports and events before they can be published, and return the events.

        Otherwise a restart could raise an event again, or reuse a sequence number.
        """
        streams = self.streams
        events, self._pending_events = self._pending_events, []
        stream_events = [(streams[device], event) for device, event in events if device in streams]
        for stream, event in stream_events:
            self._notifications.enqueue_event(stream, event)
        for stream in dict(stream_events):
            self._save_open_interval(stream, force=True)
        if self._has_new_reports and self._budget.is_limited:
            channel_counts = [len(stream.channels) for stream in streams.values()]
            self._budget.fit_report_policy(self._registry.report_policy, channel_counts)
        if self._has_new_reports or events or self._budget.needs_checkpoint:
            self._has_new_reports = False
            if self._publisher.is_connected:
                self._publisher.seal_reports()  # Saves a second commit in `pop_message`.
            self._commit_state()
        self._notifications.detect_state_changes()
        return events

    def _handle_commands(self, commands: messages.Commands) -> None:
        """Execute each new command. Its result and its effect share a commit, so a restart repeats none."""
        results = self._checkpoint.load_command_results()
        for command in commands.commands:
            if command.id in results:
                continue
            try:
                stream, results[command.id] = self._execute_command(command), None
            except ValueError as error:
                stream, results[command.id] = None, sanitize_text(str(error))[:_MAX_COMMAND_ERROR_CHARS]
            self._checkpoint.save_command_results(dict(list(results.items())[-_MAX_COMMAND_RESULTS:]))
            if stream:
                self._save_model(stream)
            self._commit_state()
        reply = messages.CommandResults({command.id: results[command.id] for command in commands.commands})
        message = Publication(
            topics.build_topic(self.name, TopicKind.COMMAND_RESULTS), messages.encode_message(reply)
        )
        self._notifications.urgent.push_message(message)
        for command in commands.commands:
            self._notifications.invalidate_state(command.device)

    def _execute_command(self, command: messages.Command) -> StreamProcessor | None:
        """Execute `command`, and return the stream if its model has changed. Raises ValueError to refuse."""
        if command.is_admin and not self._settings.remote_settings:
            raise ValueError("this gateway's settings file does not have remote_settings = true")
        self._limit_check.request_check()
        if command.action == "configure":
            name = self._remote.get_stream_name(command.device)
            self._remote.set_settings(name, command.settings or {})
            self._apply_stream_settings(name)
            return None
        stream = self.streams.get(command.device)
        if command.action == "remove":
            self._remove_stream(command.device)
            return None
        if stream is None:
            raise ValueError("this gateway has no such stream")
        if command.action == "rename":
            return self._rename_stream(stream, command.name or "")
        self._store_outputs([stream.execute_command(command)])
        return stream

    def _apply_stream_settings(self, device: str | None) -> None:
        if stream := self.streams.get(device):
            self._store_outputs([stream.apply_settings(self._remote.get_stream_settings(device))])

    def _rename_stream(self, stream: StreamProcessor, name: str) -> StreamProcessor:
        """Continue `stream` as `name`. It replaces a stream that its source has begun under that name."""
        self._registry.validate_rename(stream, name)
        successor = self.streams.get(name)
        self._store_outputs([each.flush() for each in (stream, successor) if each])
        self._flushed_events += self._commit_results()
        self._remote.rename_stream(stream.device, name, is_source_renamed=successor is not None)
        renamed = self._registry.rename_stream(stream, name, self._clock.now_s)
        self._checkpoint.delete_streams(self._registry.pop_evicted_devices())
        self._notifications.invalidate_state(name)
        return renamed

    def _remove_stream(self, device: str | None) -> None:
        """Drop the stream of `device` with its open interval, whose report would recreate it in the store."""
        self._remote.remove_stream(device)
        if stream := self.streams.get(device):
            self._registry.remove_stream(stream)
        self._file_progress.discard_batches(device)
        self._checkpoint.delete_open_interval(device)
        self._checkpoint.delete_streams([device, *self._registry.pop_evicted_devices()])

    def _save_due_checkpoints(self) -> None:
        """Save the open intervals that are due, and at most one model, which bounds the latency of a tick."""
        previous_s, now_s = self._last_tick_s, self._clock.now_s
        self._last_tick_s = now_s
        if (due_streams := select_due_streams(self.streams.values(), previous_s, now_s)) is not None:
            self._prepare_checkpoint()
            for stream in due_streams:
                self._save_open_interval(stream)
            self._commit_state()
            self._has_models_to_check = True
        if not self._has_models_to_check:
            return
        due = next(
            (each for each in self.streams.values() if self._checkpoint.is_model_due(each, now_s)), None
        )
        if due is None or not self._store.is_writable:
            self._has_models_to_check = False
            self._checkpoint.write_backup(now_s)
        else:
            self._save_model(due)
            self._commit_state()

    def _prepare_checkpoint(self) -> None:
        """Delete the records of evicted streams, and test whether a failed disk is writable again."""
        self._checkpoint.delete_streams(self._registry.pop_evicted_devices())
        if not self._store.is_writable:
            self._commit_state()

    def _save_open_interval(self, stream: StreamProcessor, *, force: bool = False) -> None:
        """Stage the events of `stream`, and its open interval if that has new readings or `force` is set."""
        if not self._store.is_writable:
            return
        now_s = self._clock.now_s
        if (force or self._checkpoint.has_unsaved_readings(stream, now_s)) and (
            report := stream.peek_report()
        ):
            self._checkpoint.save_open_interval(stream.device, self._pack_report(stream, report).to_bytes())
        self._file_progress.save_progress(stream.device, stream.reading_count, now_s)
        self._checkpoint.save_stream_record(stream, self._registry.activities[stream.device], now_s)
        self._commit_if_over_threshold()

    def _save_model(self, stream: StreamProcessor) -> None:
        self._save_open_interval(stream, force=True)
        if self._store.is_writable:
            self._checkpoint.save_model(stream, self._clock.now_s)
            self._commit_if_over_threshold()

    def _commit_if_over_threshold(self) -> None:
        if self._store.staged_bytes > COMMIT_THRESHOLD_BYTES:
            self._commit_state()

    def _commit_state(self, *, is_final: bool = False) -> None:
        """Commit all staged changes with the gateway's record, and then apply the outbox's limits."""
        cursor = self._outbox.cursor
        record = GatewayRecord(
            self.name,
            self._clock.now_s,
            self._clock.run_offsets,
            (cursor.sealed, cursor.last_previewed),
            self._budget.checkpoint_balance(is_final=is_final),
            cursor.run_totals,
            self._accepted_gaps,
            self._diagnostics.counters,
        )
        self._checkpoint.save_gateway_record(record)
        self._checkpoint.save_bindings(self.bindings)
        if not self._store.commit_changes():
            self._checkpoint.discard_uncommitted()
        self._outbox.enforce_capacity()
