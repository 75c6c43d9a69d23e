"""JSON messages for subscribers (state, events, intervals, Home Assistant discovery), in bounded queues."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace

from agent.clock import Clock
from agent.delivery.home_assistant import HomeAssistantDevice
from agent.diagnostics import Diagnostics
from agent.streams.processor import StreamProcessor
from summaries.units import HOUR_S
from transport.limits import MAX_PAYLOAD_BYTES, MAX_TIMESTAMP_S
from transport.protocol import messages
from transport.protocol.report import Event, StreamReport, StreamState
from transport.protocol.topics import Publication, TopicKind, build_topic
from transport.protocol.usage_summary import UsageSummary

# Novelty and the remaining learning time change continuously, so they are published with this deadband.
_DEADBAND_FRACTION = 0.25
# Bounds the memory for streams that are evicted during an outage.
_MAX_PENDING_REMOVALS = 1000


class BoundedMessageQueue:
    """A FIFO queue. Above `capacity_bytes` it drops the oldest messages, counted as `drop_reason`."""

    def __init__(self, capacity_bytes: int, diagnostics: Diagnostics, drop_reason: str) -> None:
        self._messages: deque[Publication] = deque()
        self._free_bytes = capacity_bytes
        self._diagnostics = diagnostics
        self._drop_reason = drop_reason

    def push_message(self, message: Publication) -> None:
        self._messages.append(message)
        self._free_bytes -= len(message.payload)
        while self._free_bytes < 0 and len(self._messages) > 1:
            self.pop_message()
            self._diagnostics.increment_counter(self._drop_reason)

    def peek_message(self) -> Publication | None:
        return self._messages[0] if self._messages else None

    def pop_message(self) -> Publication:
        message = self._messages.popleft()
        self._free_bytes += len(message.payload)
        return message


class NotificationQueue:
    """Encodes notifications, and holds them in an urgent and a routine queue until they are published.

    Args:
        gateway: The gateway's name.
        streams: The registry's live mapping of streams, by device. It is only read.
        clock: Maps stream times to Unix times.
        diagnostics: Counts dropped messages.
        capacity_bytes: The limit for the payloads of both queues together.
        home_assistant: Whether to publish MQTT discovery messages for each stream.
    """

    def __init__(
        self,
        gateway: str,
        streams: Mapping[str | None, StreamProcessor],
        clock: Clock,
        diagnostics: Diagnostics,
        *,
        capacity_bytes: int,
        home_assistant: bool,
    ) -> None:
        self._gateway = gateway
        self._streams = streams
        self._clock = clock
        self._home_assistant = home_assistant
        self.urgent = BoundedMessageQueue(capacity_bytes * 2 // 5, diagnostics, "event messages dropped")
        self.routine = BoundedMessageQueue(capacity_bytes * 3 // 5, diagnostics, "interval messages dropped")
        self._state_keys: dict[str | None, tuple[object, ...]] = {}
        self._published_states: dict[str | None, StreamState] = {}
        self._stale_devices: dict[str | None, None] = {}  # An ordered set.
        self._home_assistant_devices: dict[str | None, HomeAssistantDevice] = {}
        self._removed_devices: dict[str | None, None] = {}  # An ordered set.

    def invalidate_retained_messages(self) -> None:
        """Publish every state and discovery message again: a restarted broker may have lost them."""
        self._stale_devices |= dict.fromkeys(self._streams)
        for home_assistant_device in self._home_assistant_devices.values():
            home_assistant_device.invalidate_discovery()

    def invalidate_state(self, device: str | None) -> None:
        """Publish the state of `device` again."""
        self._stale_devices[device] = None

    def detect_state_changes(self) -> None:
        """Invalidate each state whose mode, label or learning flag has changed. Clear evicted streams."""
        for device, stream in self._streams.items():
            state = stream.state
            state_key = state.mode, state.label, state.learning_left_s > 0
            if self._state_keys.get(device) != state_key:
                self._state_keys[device] = state_key
                self.invalidate_state(device)
        if len(self._state_keys) > len(self._streams):
            for device in self._state_keys.keys() - self._streams.keys():
                self._clear_device(device)

    def enqueue_event(self, stream: StreamProcessor, event: Event) -> None:
        """Queue `event` if it is a raise, an escalation or a clear. Other changes travel in reports only."""
        if not event.is_notification:
            return
        device, event = stream.device, event.convert_times(self._get_time_converter(stream))
        payload = messages.encode_message(messages.EventMessage.from_event(device, event))
        if len(payload) > MAX_PAYLOAD_BYTES // 4:
            payload = messages.encode_message(
                messages.EventMessage.from_event(device, replace(event, samples=()))
            )
        self.urgent.push_message(Publication(build_topic(self._gateway, TopicKind.EVENT, device), payload))
        self.invalidate_state(device)

    def record_interval(
        self, stream: StreamProcessor, report: StreamReport, *, with_statistics: bool
    ) -> None:
        """Invalidate the state if `report` is outside the deadband, and optionally queue its statistics."""
        published, state = self._published_states.get(report.device, StreamState()), report.state
        if _is_outside_deadband(state.novelty, published.novelty, 1.0) or _is_outside_deadband(
            state.learning_left_s, published.learning_left_s, HOUR_S
        ):
            self.invalidate_state(report.device)
        if self._home_assistant and report.readings:
            self._get_home_assistant_device(report.device).add_report(report)
            self.invalidate_state(report.device)
        if with_statistics and report.readings:
            to_unix = self._get_time_converter(stream)
            start, end = (messages.to_datetime(to_unix(time_s)) for time_s in (report.start_s, report.end_s))
            usage = UsageSummary.from_usage(report.resolve_usage())
            interval = messages.IntervalMessage(
                report.device,
                start,
                end,
                report.readings,
                report.totals.to_statistics(),
                usage.duration_s,
                usage.counters,
                usage.modes,
                usage.transitions,
            )
            self.routine.push_message(
                Publication(
                    build_topic(self._gateway, TopicKind.INTERVAL, report.device),
                    messages.encode_message(interval),
                )
            )

    def enqueue_stale_state(self) -> None:
        """Queue one invalidated state if `routine` is empty. Encoding it this late keeps it current."""
        while self.routine.peek_message() is None and self._removed_devices:
            device = next(iter(self._removed_devices))
            del self._removed_devices[device]
            if device not in self._streams:
                self._enqueue_removal(device)
        while self.routine.peek_message() is None and self._stale_devices:
            device = next(iter(self._stale_devices))
            del self._stale_devices[device]
            if stream := self._streams.get(device):
                self._enqueue_state(stream)

    def _clear_device(self, device: str | None) -> None:
        for by_device in (self._state_keys, self._published_states, self._stale_devices):
            by_device.pop(device, None)
        self._home_assistant_devices.pop(device, None)
        if len(self._removed_devices) < _MAX_PENDING_REMOVALS:
            self._removed_devices[device] = None

    def _enqueue_removal(self, device: str | None) -> None:
        """Queue empty retained messages, which delete the broker's copies and Home Assistant's entities."""
        topics = (
            HomeAssistantDevice(self._gateway, device).list_discovery_topics() if self._home_assistant else []
        )
        state_topic = build_topic(self._gateway, TopicKind.STATE, device)
        for topic in (*topics, state_topic):
            self.routine.push_message(Publication(topic, b"", retain=True))

    def _enqueue_state(self, stream: StreamProcessor) -> None:
        device, state = stream.device, stream.state
        home_assistant = self._get_home_assistant_device(device) if self._home_assistant else None
        if home_assistant and (
            discovery_messages := home_assistant.pop_discovery_messages(stream.get_modes())
        ):
            for discovery_message in discovery_messages:
                self.routine.push_message(discovery_message)
            # The state follows when the queue is empty, so that it cannot displace a large discovery message.
            self._stale_devices = {device: None} | self._stale_devices
            return
        mode = next((mode for mode in stream.get_modes() if mode.id == state.mode), None)
        message = messages.StateMessage(
            device,
            state.mode,
            (mode.name or mode.description or None) if mode else None,
            None
            if state.since_s is None
            else messages.to_datetime(self._get_time_converter(stream)(state.since_s)),
            round(state.novelty, 2),
            round(min(state.learning_left_s, MAX_TIMESTAMP_S)),
            stream.open_event_ids,
            state.label,
        )
        self._published_states[device] = state
        self.routine.push_message(
            Publication(
                build_topic(self._gateway, TopicKind.STATE, device),
                messages.encode_message(home_assistant.extend_state(message) if home_assistant else message),
                retain=True,
            )
        )

    def _get_home_assistant_device(self, device: str | None) -> HomeAssistantDevice:
        if device not in self._home_assistant_devices:
            self._home_assistant_devices[device] = HomeAssistantDevice(self._gateway, device)
        return self._home_assistant_devices[device]

    def _get_time_converter(self, stream: StreamProcessor) -> Callable[[float], float]:
        """Return the function that maps the times of `stream` to Unix times."""
        return float if stream.uses_source_time else self._clock.get_time_mapping(self._clock.run_id).to_unix


def _is_outside_deadband(value: float, published_value: float, min_scale: float) -> bool:
    return abs(value - published_value) > _DEADBAND_FRACTION * max(published_value, min_scale)
