"""The live agent: the event loop, signals, the system clock and the broker connection.

One thread decodes, learns and reports. Each link has a thread that only moves bytes to and from a queue.
"""

import contextlib
import functools
import logging
import queue
import signal
import time
from collections.abc import Iterable, Sequence

from agent.diagnostics import configure_logging
from agent.gateway import Gateway, GatewaySettings
from agent.host import measure_host
from agent.inputs.dispatcher import BatchDispatcher
from agent.inputs.sources import Source, build_sources
from agent.memory_plan import UPLINK_QUEUE_BYTES, ProcessMemoryPlan
from agent.process_tuning import MemoryReclaimer, measure_and_plan_memory
from agent.settings.loader import NO_SOURCE_MESSAGE, Settings
from agent.uplink import create_uplink
from summaries.units import MIB
from transport.errors import UserError
from transport.links.base import Connected, Disconnected, Message, Rejected
from transport.readings import Batch
from transport.systemd import SystemdNotifier
from transport.urls import Broker

log = logging.getLogger(__name__)

TICK_S = 1.0
_UPLINK_POLL_S = 0.02
_BATCHES_PER_MEMORY_CHECK = 16
# The gateway publishes its online status only after its sources have opened, or after this timeout.
_SOURCE_OPEN_TIMEOUT_S = 1.0
# At shutdown, reading continues until the sources are idle for `_IDLE_TIMEOUT_S`. A source that is never
# idle is read for `_MIN_FINAL_READ_S`, or for up to `_MAX_FINAL_READ_S` while it has a backlog.
_IDLE_TIMEOUT_S, _MIN_FINAL_READ_S, _MAX_FINAL_READ_S = 0.2, 1.0, 10.0
# Publishing then continues while it makes progress, but ends well before systemd's 90 s stop timeout.
_STALL_TIMEOUT_S, _MAX_FINAL_PUBLISH_S = 5.0, 30.0

# A short send queue bounds the time that an event waits behind backlog on a slow link.
_MAX_UNSENT_BYTES = UPLINK_QUEUE_BYTES // 4


def run_agent(settings: Settings) -> None:
    """Run the agent with `settings` until it gets a stop signal, or until every source has ended.

    Raises:
        UserError: There is no source, the memory budget is too small, the state directory is locked,
            or a source failed.
    """
    if not settings.sources:
        raise UserError(NO_SOURCE_MESSAGE)
    sources = build_sources(settings.sources)
    memory = measure_and_plan_memory(settings.memory_bytes, settings.broker, len(sources))
    with contextlib.ExitStack() as stack:
        _EventLoop(settings, sources, memory, stack).run()
    if failure := next((source.failure for source in sources if source.failure), None):
        raise failure


def _build_gateway_settings(settings: Settings, memory: ProcessMemoryPlan) -> GatewaySettings:
    return GatewaySettings(
        settings.gateway,
        memory_bytes=memory.gateway_bytes,
        state_dir=settings.state_dir,
        report_every_s=settings.report_every_s,
        uplink_budget_bytes=settings.uplink_budget_bytes,
        intervals=settings.intervals,
        home_assistant=settings.home_assistant,
        stream_settings=settings.get_stream_settings,
        limit_patterns=settings.limit_patterns,
        configured_devices=settings.configured_devices,
        remote_settings=settings.remote_settings,
        measure_host=functools.partial(measure_host, settings.state_dir, settings.memory_bytes),
    )


class _EventLoop:
    """Moves batches from `sources` to the gateway, and its messages to the broker. `stack` cleans up."""

    def __init__(
        self,
        settings: Settings,
        sources: Sequence[Source],
        memory: ProcessMemoryPlan,
        stack: contextlib.ExitStack,
    ) -> None:
        self._settings = settings
        self._sources = sources
        self._links = [source.link for source in sources if source.link]
        self._log_handler = configure_logging()
        self._systemd = SystemdNotifier()
        self._reclaimer = MemoryReclaimer(settings.memory_bytes)
        # Unlike an Event, a SimpleQueue is safe to use from a signal handler.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stop_signal_count = 0
        self._next_tick_s = 0.0
        self._backlog_bytes = memory.queue_bytes // 3
        is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in (signal.SIGTERM, signal.SIGINT, *(() if is_under_nohup else (signal.SIGHUP,))):
            stack.callback(signal.signal, number, signal.signal(number, self._handle_stop_signal))
        stack.callback(self._log_handler.write_repeat_counts, force=True)

        self._gateway = Gateway(
            _build_gateway_settings(settings, memory), now_s=time.monotonic(), unix_s=time.time()
        )
        stack.callback(self._gateway.close)
        self._dispatcher = BatchDispatcher(
            sources, settings.machines, self._gateway.load_file_prefixes, self._gateway.check_overlaps
        )
        self._broker = _BrokerConnection(self._gateway, settings.broker)
        stack.callback(self._broker.link.close)
        stack.callback(self._close_sources)
        for link in self._links:
            link.queue_bytes = memory.queue_bytes
        for source in sources:
            source.decoder_memory.limit_bytes = memory.decoder_bytes
            source.set_bindings(self._gateway.bindings)

    def run(self) -> None:
        self._start_links()
        while not self._stop_signal_count and not all(source.has_ended for source in self._sources):
            self._run_iteration()
            self._wait_for_work()
        self._systemd.notify_stopping()
        self._drain_sources()
        self._gateway.stop()
        self._drain_outbox()
        backlog_count = self._gateway.unacknowledged_count
        outcome = "kept until a collector confirms them"
        if "disk" in self._gateway.active_faults:
            outcome = "that no collector has confirmed, and that may be lost since the state is not saved"
        backlog = f" Reports {outcome}: {backlog_count:,}." if backlog_count else ""
        log.info("Stopped after %s readings.%s", f"{self._dispatcher.reading_count:,}", backlog)

    def _start_links(self) -> None:
        for link in self._links:
            link.set_wakeup_callback(self._wake_loop)
            link.start()
        deadline_s = time.monotonic() + _SOURCE_OPEN_TIMEOUT_S
        for link in self._links:
            with contextlib.suppress(UserError):  # The source logs the error, and retries.
                link.wait_until_connected(deadline_s - time.monotonic())
        self._broker.link.set_wakeup_callback(self._wake_loop)
        self._broker.link.start()
        self._systemd.notify_ready()
        settings = self._settings
        log.info(
            "Ready: gateway %s reads %s and reports to %s, in %.0f MiB, with its state in %s.",
            settings.gateway,
            ", ".join(source.name for source in self._sources),
            settings.broker,
            settings.memory_bytes / MIB,
            settings.state_dir,
        )

    def _run_iteration(self) -> None:
        now_s, had_readings = time.monotonic(), self._dispatcher.reading_count > 0
        self._add_batches(self._dispatcher.read_batches(now_s), now_s)
        if self._dispatcher.reading_count and not had_readings:
            # The first reading is logged promptly. Later ones can wait for a tick, and form larger batches.
            for link in self._links:
                link.set_wakeup_callback(self._wake_loop, min_bytes=self._backlog_bytes)
        if now_s >= self._next_tick_s:
            self._count_skipped_input()
            self._run_tick()
        self._broker.exchange_messages()

    def _add_batches(self, batches: Iterable[Batch], now_s: float) -> None:
        for index, batch in enumerate(batches):
            self._gateway.add_batch(batch, now_s)
            if not index % _BATCHES_PER_MEMORY_CHECK:
                self._reclaimer.reclaim_if_needed()

    def _count_skipped_input(self) -> None:
        for reason, count in self._dispatcher.collect_diagnostics():
            self._gateway.increment_counter(reason, count)

    def _run_tick(self) -> None:
        now_s = time.monotonic()
        self._next_tick_s = now_s + min(TICK_S, self._settings.report_every_s or TICK_S)
        for device, event in self._gateway.run_tick(now_s, time.time()):
            change = "Raised" if event.cleared_s is None else "Cleared"
            location = "" if device is None else f" on {device}"
            log.info(
                "%s%s: %s", change, location, event.message, extra={"fault": (device, event.kind, change)}
            )
        self._reclaimer.reclaim_if_needed()
        self._log_handler.write_repeat_counts()
        self._systemd.notify_watchdog(now_s)

    def _wait_for_work(self) -> None:
        if any(source.link is None and not source.has_ended for source in self._sources):
            return  # A regular file is always readable.
        timeout_s = self._next_tick_s - time.monotonic()
        self._wait_for_wakeup(min(timeout_s, _UPLINK_POLL_S) if self._broker.has_backlog else timeout_s)

    def _wait_for_wakeup(self, timeout_s: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=max(timeout_s, 0))

    def _wake_loop(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _handle_stop_signal(self, _number: int, _frame: object) -> None:
        self._stop_signal_count += 1
        self._wake_loop()

    def _drain_sources(self) -> None:
        """Read the input that was in transit at shutdown, and close the sources."""
        started_s = time.monotonic()
        links = [source.link for source in self._sources if source.link and not source.has_ended]
        while links and (elapsed_s := time.monotonic() - started_s) < _MAX_FINAL_READ_S:
            self._run_iteration()
            min_bytes = 1 if elapsed_s < _MIN_FINAL_READ_S else self._backlog_bytes
            if not any(
                link.wait_for_data(_IDLE_TIMEOUT_S / len(links), min_bytes=min_bytes) for link in links
            ):
                break
        self._close_sources()
        now_s = time.monotonic()
        self._add_batches(self._dispatcher.read_final_batches(now_s), now_s)
        self._count_skipped_input()

    def _close_sources(self) -> None:
        for link in self._links:
            link.request_close()
        for link in self._links:
            link.close()

    def _drain_outbox(self) -> None:
        """Publish until drained, stalled or signalled a second time. Unsent reports stay in the outbox."""
        broker, started_s = self._broker, time.monotonic()
        broker.exchange_messages()
        failure_count, progress, progress_s = broker.failure_count, None, started_s
        broker.link.request_retry()
        while (
            self._stop_signal_count < 2
            and broker.failure_count == failure_count
            and self._gateway.can_connect
        ):
            now_s = time.monotonic()
            if now_s >= self._next_tick_s:
                self._run_tick()
            broker.exchange_messages()
            if broker.link.is_connected and self._gateway.is_drained and not broker.link.unsent_bytes:
                return
            if progress != (progress := (broker.published_count, broker.link.unsent_bytes)):
                progress_s = now_s
            if now_s > min(progress_s + _STALL_TIMEOUT_S, started_s + _MAX_FINAL_PUBLISH_S):
                return
            self._wait_for_wakeup(_UPLINK_POLL_S)


class _BrokerConnection:
    """Connects `gateway`, which owns no socket, to an MQTT link to `broker`."""

    def __init__(self, gateway: Gateway, broker: Broker) -> None:
        self.link = create_uplink(gateway, broker)
        self.link.set_suspended(not gateway.can_connect)
        self._gateway = gateway
        self._is_connected = False
        self.failure_count = 0
        """The number of failed connection attempts."""
        self.published_count = 0
        self.has_backlog = False
        """Whether the last exchange stopped because the send queue was full."""

    def exchange_messages(self) -> None:
        """Pass the link's events to the gateway, and the gateway's messages to the link."""
        for event in self.link.receive_events():
            match event:
                case Message(topic, payload, retained):
                    self._gateway.handle_message(topic, payload, retained)
                case Connected():
                    self._handle_connect()
                case Disconnected(reason):
                    self._handle_disconnect(reason)
                case Rejected(kind, reason):
                    self._handle_rejection(kind, reason)
        self._gateway.record_wire_bytes(self.link.wire_bytes)
        self.link.set_suspended(not self._gateway.can_connect)
        self.has_backlog = self._is_connected and self.link.is_connected
        while self.has_backlog and self.link.unsent_bytes < _MAX_UNSENT_BYTES:
            message = self._gateway.pop_message()
            # If the link drops here, the receipt query after the reconnection detects the lost report.
            self.has_backlog = message is not None and self.link.publish_message(
                message.topic, message.payload, retain=message.retain
            )
            self.published_count += self.has_backlog

    def _handle_connect(self) -> None:
        self._is_connected = True
        self._gateway.handle_connect()
        log.info(
            "Connected to %s with MQTT %s.", self.link.name, self.link.protocol, extra={"fault": "connected"}
        )

    def _handle_disconnect(self, reason: str) -> None:
        self.failure_count += not self._is_connected
        self._is_connected = False
        self._gateway.handle_disconnect()
        log.warning("%s Reports wait in the outbox meanwhile.", reason)

    def _handle_rejection(self, kind: str, reason: str) -> None:
        if kind in ("publish denied", "too large for the broker"):
            self._gateway.handle_publish_rejection(reason)
            kind = "unconfirmed"  # The gateway has logged this fault key, so the record below is a duplicate.
        else:
            self._gateway.increment_counter(kind)
        log.warning("%s", reason, extra={"fault": kind})
