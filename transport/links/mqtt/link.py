"""The MQTT link that every command uses.

It reconnects with jitter, resubscribes, negotiates the MQTT version and broker limits, and has a bounded
queue in each direction. Unsent messages are discarded when a connection is lost: the caller retransmits.

    with MqttLink(parse_broker(url), subscriptions=["edgesketch/#"]) as link:
        link.wait_until_connected()
        while True:
            for event in link.receive_events(timeout_s=1):
                ...
"""

import contextlib
import os
import select
import socket
import time
from collections.abc import Iterable
from typing import override

from msgspec.structs import replace

from transport.limits import DEFAULT_MQTT_MESSAGE_BYTES
from transport.links.base import (
    DEFAULT_QUEUE_BYTES,
    STABLE_CONNECTION_S,
    Connected,
    Link,
    LinkError,
    Message,
    Rejected,
)
from transport.links.mqtt.paho_adapter import MqttProtocolError
from transport.links.mqtt.session import READ_BYTES, ConnectOptions, Session
from transport.links.mqtt.socket import (
    CONNECT_TIMEOUT_S,
    BrokerSocket,
    create_broker_socket,
    get_tls_context,
    translate_socket_error,
)
from transport.urls import Broker

# This many consecutive short connections, each closed by the broker, indicate a duplicate client id.
_MAX_SHORT_CONNECTIONS = 3
# The keepalives to try in turn. mosquitto's `max_keepalive` is at least 10.
_FALLBACK_KEEPALIVES_S = (600, 300, 120, 60, 30, 10)
_FULL_QUEUE_TIMEOUT_S = 0.1
_AUTHENTICATION_FAILURES = ("Bad user name or password", "Not authorized")


class _ConnectionClosedError(LinkError):
    """The broker closed an established connection, with no reason or because of a duplicate client id."""

    def __init__(self, message: str, *, has_published_retained: bool) -> None:
        super().__init__(message)
        self.has_published_retained = has_published_retained


class _VersionRejectedError(LinkError):
    """The broker rejected the MQTT version, or closed the connection without a CONNACK."""


class _ConnectionRefusedError(LinkError):
    """The broker's CONNACK has the failure `reason`."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class MqttLink(Link[Message]):
    """A reconnecting MQTT client.

    Args:
        broker: The address and credentials. Its `client_id` and `keepalive_s` override the arguments.
        subscriptions: The topic filters to subscribe to on each connection.
        qos: The QoS of the subscriptions.
        client_id: The client id. Defaults to a random one. Unlike `broker.client_id`, it gets a suffix if
            another client appears to use it.
        persistent: Whether the broker queues messages while this client id is disconnected.
        will: The last will, which the broker publishes after an unclean disconnection.
        keepalive_s: The MQTT keepalive interval.
        max_message_bytes: An incoming message with a larger payload is discarded, with a `Rejected` event.
        queue_bytes: The capacity of the receive queue, and of the send queue.
        max_retry_delay_s: The upper bound of the reconnect backoff.
        batching_delay_s: The sleep after a small read, which reduces wakeups at low message rates.

    Raises:
        UserError: A TLS certificate or key file is unreadable or invalid.
    """

    def __init__(
        self,
        broker: Broker,
        *,
        subscriptions: Iterable[str] = (),
        qos: int = 1,
        client_id: str | None = None,
        persistent: bool = False,
        will: Message | None = None,
        keepalive_s: int = 60,
        max_message_bytes: int = DEFAULT_MQTT_MESSAGE_BYTES,
        queue_bytes: int = DEFAULT_QUEUE_BYTES,
        max_retry_delay_s: float = 30.0,
        batching_delay_s: float = 0.0,
    ) -> None:
        super().__init__(str(broker), queue_bytes=queue_bytes, max_retry_delay_s=max_retry_delay_s)
        self._broker = broker
        if broker.tls:
            get_tls_context(broker)  # Validates the files once, before any connection attempt.
        self._configured_client_id = broker.client_id or client_id or f"edgesketch-{os.urandom(6).hex()}"
        self._options = ConnectOptions(
            client_id=self._configured_client_id,
            is_version_5=broker.protocol != "3.1.1",
            keepalive_s=broker.keepalive_s or keepalive_s,
            persistent=persistent,
            will=will,
            subscriptions=tuple(subscriptions),
            qos=qos,
            max_message_bytes=max_message_bytes,
        )
        self._requested_keepalive_s = self._options.keepalive_s
        self._batching_delay_s = batching_delay_s
        self._session: Session | None = None
        self._socket: BrokerSocket | None = None
        self._closed_sockets_wire_bytes = 0
        self._short_connection_count = 0
        self._is_suspended = False
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)

    @property
    def protocol(self) -> str:
        """The MQTT version in use: "5" or "3.1.1"."""
        return "5" if self._options.is_version_5 else "3.1.1"

    @property
    def broker_limits(self) -> list[str]:
        """A description of each limit of the broker that the current connection has adapted to."""
        if (session := self._session) is None:
            return []
        keepalive_s = self._options.keepalive_s
        limits = {
            "no retained messages": not session.can_retain,
            "QoS 0 only": not session.max_qos,
            f"a keepalive of {keepalive_s} s": keepalive_s < self._requested_keepalive_s,
        }
        return [description for description, applies in limits.items() if applies]

    @property
    def wire_bytes(self) -> int:
        """The total traffic in both directions, including TCP, TLS, keepalives and failed attempts."""
        with self._state_changed:
            open_socket_bytes = self._socket.measure_wire_bytes() if self._socket else 0
            return self._closed_sockets_wire_bytes + open_socket_bytes

    @property
    def unsent_bytes(self) -> int:
        """The size of this connection's messages that are unwritten (QoS 0) or unacknowledged (QoS 1)."""
        session = self._session
        return session.unsent_bytes if session else 0

    def publish_message(self, topic: str, payload: bytes, *, qos: int = 1, retain: bool = False) -> bool:
        """Enqueue `payload` for `topic` without blocking.

        Returns:
            False if the link is disconnected or the send queue is full. A message that the broker does
            not allow still gives True, and a `Rejected` event.
        """
        session = self._session
        if session is None or session.unsent_bytes >= self.queue_bytes:
            return False
        if rejection := session.publish_message(topic, payload, qos=qos, retain=retain):
            self._emit_link_event(rejection)
        return True

    def flush(self, timeout_s: float) -> bool:
        """Block until `unsent_bytes` is 0. Return False on disconnection, or after `timeout_s`."""
        if (session := self._session) is None:
            return False
        with self._state_changed:
            self._state_changed.wait_for(
                lambda: not session.unsent_bytes or self._session is not session, timeout_s
            )
        return not session.unsent_bytes

    def set_suspended(self, is_suspended: bool) -> None:
        """Disconnect and make no connection attempts while `is_suspended` is true."""
        if is_suspended != self._is_suspended:
            with self._state_changed:
                self._is_suspended = is_suspended
                self._state_changed.notify_all()
            self._wake_thread()

    @override
    def request_close(self) -> None:
        super().request_close()
        self._wake_thread()

    @override
    def close(self) -> None:
        super().close()
        self._wakeup_writer.close()
        self._wakeup_reader.close()

    @override
    def _run_connection(self) -> None:
        with self._state_changed:
            self._state_changed.wait_for(lambda: not self._is_suspended or self._close_requested.is_set())
        if self._close_requested.is_set():
            return
        started_s = time.monotonic()
        try:
            self._run_session_with_version_fallback()
        except LinkError as error:
            is_short = self.is_connected and time.monotonic() - started_s < STABLE_CONNECTION_S
            if is_short and isinstance(error, _ConnectionClosedError):
                self._handle_short_connection(error)
            else:
                self._short_connection_count = 0
            raise

    def _run_session_with_version_fallback(self) -> None:
        versions = [self._options.is_version_5]
        if self._broker.protocol == "auto":
            versions.append(not self._options.is_version_5)
        for is_version_5 in versions:
            try:
                return self._run_session_with_limit_fallback(
                    replace(self._options, is_version_5=is_version_5)
                )
            except _VersionRejectedError:
                if is_version_5 == versions[-1]:
                    raise
        return None

    def _run_session_with_limit_fallback(self, options: ConnectOptions) -> None:
        """Run a session. If the broker refuses `options`, retry at once with the limit that it implies."""
        try:
            self._run_session(options)
        except _ConnectionRefusedError as error:
            if (limited_options := _apply_refusal(options, error.reason)) is None:
                raise
            self._run_session_with_limit_fallback(limited_options)
        except _VersionRejectedError:
            # MQTT 3.1.1 has no return code for an unsupported will, so the broker only closes the connection.
            if options.is_version_5 or options.will is None or not (options.can_retain or options.max_qos):
                raise
            self._run_session_with_limit_fallback(self._probe_will_limits(options))

    def _probe_will_limits(self, options: ConnectOptions) -> ConnectOptions:
        """Return `options` with the will's QoS and retain flag that the broker accepts.

        The minimal will comes first, so that an outage is not mistaken for a limit.

        Raises:
            _VersionRejectedError: The broker accepts no will, or the will was not why it refused `options`.
        """
        minimal = replace(options, max_qos=0, can_retain=False, subscriptions=())
        if not self._is_will_accepted(minimal):
            raise self._diagnose_disconnection(None)
        limited_options = replace(
            options,
            max_qos=int(bool(options.max_qos) and self._is_will_accepted(replace(minimal, max_qos=1))),
            can_retain=options.can_retain and self._is_will_accepted(replace(minimal, can_retain=True)),
        )
        if limited_options == options:
            raise self._diagnose_disconnection(None)
        return limited_options

    def _is_will_accepted(self, options: ConnectOptions) -> bool:
        try:
            self._run_session(options, is_probe=True)
        except _VersionRejectedError:
            return False
        except _ConnectionRefusedError:
            pass  # A broker validates the will first. The caller's next attempt gets the same refusal.
        return True

    def _handle_short_connection(self, error: _ConnectionClosedError) -> None:
        """After repeated unexplained disconnections, remove their most likely cause."""
        self._short_connection_count += 1
        if self._short_connection_count != _MAX_SHORT_CONNECTIONS:
            return
        options, prefix = self._options, f"The broker {self._broker} keeps closing the connection"
        if error.has_published_retained and not (options.is_version_5 or options.will):
            # Without a will, an MQTT 3.1.1 client has no other evidence of this limit.
            self._options, self._short_connection_count = replace(options, can_retain=False), 0
            reason = f"{prefix} after a retained message, so messages are no longer retained."
            self._emit_link_event(Rejected("retain not supported", reason))
            return
        if self._broker.client_id:
            fix = ". Give each client its own client_id"
        else:
            # Two clients with one id disconnect each other endlessly.
            self._options = replace(options, client_id=f"{self._configured_client_id}-{os.urandom(3).hex()}")
            fix = ", so this one takes a new id. Give each gateway its own name"
        reason = (
            f"{prefix}. Another client may be using the id {self._configured_client_id!r}{fix}, "
            "and check that the broker accepts messages of 64 KB."
        )
        self._emit_link_event(Rejected("client id in use", reason))

    def _run_session(self, options: ConnectOptions, *, is_probe: bool = False) -> None:
        """Connect with `options` and transfer data. With `is_probe`, disconnect after the CONNACK."""
        broker_socket = self._socket = create_broker_socket(self._broker)
        session = None
        try:
            broker_socket.open_connection()
            session = Session(broker_socket, self._broker, options, self._wake_thread)
            self._run_io_loop(session, broker_socket, options, is_probe=is_probe)
        except (EOFError, MqttProtocolError, ConnectionResetError, BrokenPipeError) as error:
            raise self._diagnose_disconnection(session) from error
        except OSError as error:
            raise translate_socket_error(error, self._broker) from error
        finally:
            with self._state_changed:
                broker_socket.close()
                self._closed_sockets_wire_bytes += broker_socket.measure_wire_bytes()
                self._session = self._socket = None
                self._state_changed.notify_all()

    def _run_io_loop(
        self, session: Session, broker_socket: BrokerSocket, options: ConnectOptions, *, is_probe: bool
    ) -> None:
        connect_deadline_s = time.monotonic() + CONNECT_TIMEOUT_S
        bytes_since_sleep = 0
        while not self._close_requested.is_set():
            if self._is_suspended:
                session.send_disconnect()
                raise LinkError(f"The link to {self._broker} is suspended.")
            session.write_packets()
            if session.disconnect_reason is not None:
                raise EOFError
            if not session.is_ready and time.monotonic() > connect_deadline_s:
                raise TimeoutError
            if not self._wait_until_readable(session, broker_socket, options):
                continue
            events, size_bytes = session.read_messages(received_s=time.monotonic())
            if session.is_ready and is_probe:
                break
            if session.is_ready and not self.is_connected:
                self._options, self._session = options, session
                self._emit_link_event(Connected())
            self._enqueue_messages(events)
            bytes_since_sleep += size_bytes
            if self._batching_delay_s and session.is_ready and size_bytes < READ_BYTES // 4:
                # The delay shrinks as throughput rises, so that it does not limit throughput.
                time.sleep(self._batching_delay_s * READ_BYTES / max(bytes_since_sleep, READ_BYTES))
                bytes_since_sleep = 0
        with contextlib.suppress(OSError):
            session.send_disconnect()

    def _enqueue_messages(self, events: list[Message | Rejected]) -> None:
        if events:
            sizes = [len(event.payload) + len(event.topic) for event in events if type(event) is Message]
            self._enqueue_events(events, sum(sizes))

    def _wait_until_readable(
        self, session: Session, broker_socket: BrokerSocket, options: ConnectOptions
    ) -> bool:
        if not session.unsent_bytes:
            with self._state_changed:
                self._state_changed.notify_all()  # Unblocks `flush`.
        if not self._wait_for_capacity(_FULL_QUEUE_TIMEOUT_S):
            return False
        poll = select.poll()
        poll.register(self._wakeup_reader, select.POLLIN)
        poll.register(broker_socket, select.POLLIN | (select.POLLOUT if session.has_pending_writes() else 0))
        # The 2.5 s cap sends PINGREQ on time even if the broker sets a shorter keepalive.
        flags_by_descriptor = dict(poll.poll(1000 * min(options.keepalive_s / 4, 2.5)))
        if self._wakeup_reader.fileno() in flags_by_descriptor:
            self._wakeup_reader.recv(4096)
        return bool(flags_by_descriptor.get(broker_socket.fileno(), 0) & ~select.POLLOUT)

    def _wake_thread(self) -> None:
        with contextlib.suppress(OSError):  # A wakeup is already pending, or the link is closed.
            self._wakeup_writer.send(b"\0")

    def _diagnose_disconnection(self, session: Session | None) -> LinkError:
        broker, connack_reason = self._broker, session.connack_reason if session else None
        if connack_reason is None or str(connack_reason) == "Unsupported protocol version":
            requirement = (
                "plain mqtt://, wss:// or a client certificate" if broker.tls else "mqtts:// or ws://"
            )
            return _VersionRejectedError(
                f"The broker {broker} closed the connection without accepting MQTT. "
                f"Check the port, and whether it needs {requirement}."
            )
        if connack_reason.is_failure:
            self._options = replace(self._options, client_id=self._configured_client_id)
            is_authentication_failure = str(connack_reason) in _AUTHENTICATION_FAILURES
            fix = "Check the user name and password" if is_authentication_failure else "See its log"
            message = f"The broker {broker} refused the connection ({connack_reason}). {fix}."
            return _ConnectionRefusedError(message, str(connack_reason))
        assert session is not None
        if (description := session.disconnect_description) is None:
            if str(session.disconnect_reason) == "Keep alive timeout":
                return translate_socket_error(TimeoutError(), broker)
            return _ConnectionClosedError(
                f"The broker {broker} closed the connection. If this continues, see its log.",
                has_published_retained=session.has_published_retained,
            )
        message = f"The broker {broker} closed the connection ({description})."
        if str(session.disconnect_reason) == "Session taken over":
            message += f" Another client connected with the id {self._options.client_id!r}."
            return _ConnectionClosedError(message, has_published_retained=False)
        return LinkError(f"{message} If this continues, see its log and its limits.")


def _apply_refusal(options: ConnectOptions, reason: str) -> ConnectOptions | None:
    """Return `options` within the limit that the CONNACK `reason` implies, or None if it implies none."""
    if reason == "Retain not supported" and options.can_retain:
        return replace(options, can_retain=False)
    if reason == "QoS not supported" and options.max_qos:
        return replace(options, max_qos=0)
    # MQTT 3.1.1 has no Server Keep Alive, so mosquitto refuses a keepalive above its limit with this code.
    if reason == "Client identifier not valid" and not options.is_version_5:
        keepalive_s = next((each for each in _FALLBACK_KEEPALIVES_S if each < options.keepalive_s), None)
        return None if keepalive_s is None else replace(options, keepalive_s=keepalive_s)
    return None
