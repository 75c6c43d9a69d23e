"""One MQTT connection, from CONNECT to disconnection. It uses only paho's public API.

Each session has a new paho client, so paho neither queues messages while offline nor retransmits them.
"""

import threading
from collections.abc import Callable
from typing import Any

import msgspec
from paho.mqtt.client import Client, DisconnectFlags
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from transport.links.base import Message, Rejected
from transport.links.mqtt.paho_adapter import PacketSplitter, PahoClient
from transport.links.mqtt.socket import BrokerSocket
from transport.urls import Broker

# The maximum size of a TLS record. A smaller read could leave data in OpenSSL, which `poll` does not detect.
READ_BYTES = 16 * 1024
_SESSION_EXPIRY_S = 7 * 86_400
# The maximum total size of the fixed header, topic length, packet id and properties length.
_PUBLISH_OVERHEAD_BYTES = 10
_MAX_REASON_STRING_CHARS = 200


class ConnectOptions(msgspec.Struct, frozen=True):
    """The parameters of a session. `MqttLink` documents them."""

    client_id: str
    is_version_5: bool
    keepalive_s: int
    persistent: bool
    will: Message | None
    subscriptions: tuple[str, ...]
    qos: int
    max_message_bytes: int
    max_qos: int = 1
    """The highest QoS that the broker is known to accept."""
    can_retain: bool = True
    """False if the broker is known to refuse retained messages."""


class Session:
    """The protocol state of one connection. It calls `wake_thread` when it has packets to write.

    `publish_message` and `unsent_bytes` are thread-safe. Only the I/O thread may use the other members.
    """

    def __init__(
        self,
        broker_socket: BrokerSocket,
        broker: Broker,
        options: ConnectOptions,
        wake_thread: Callable[[], object],
    ) -> None:
        self.connack_reason: ReasonCode | None = None
        self.disconnect_reason: ReasonCode | None = None
        self.disconnect_description: str | None = None
        """The reason in the broker's DISCONNECT packet, with its reason string if it has one."""
        self.max_qos, self.can_retain = options.max_qos, options.can_retain
        self.has_published_retained = False
        self.is_ready = False
        """Whether a successful CONNACK, and a SUBACK if there are subscriptions, have been received."""
        self.unsent_bytes = 0
        self._socket = broker_socket
        self._broker = broker
        self._options = options
        self._splitter = PacketSplitter(
            is_version_5=options.is_version_5, max_message_bytes=options.max_message_bytes
        )
        self._rejections: list[Rejected] = []
        self._connack_properties = Properties(PacketTypes.CONNACK)  # type: ignore[no-untyped-call]
        self._unsent_by_packet_id: dict[int, tuple[str, int]] = {}
        self._client_lock = threading.RLock()
        self._client = self._connect_client(wake_thread)

    def publish_message(self, topic: str, payload: bytes, *, qos: int, retain: bool) -> Rejected | None:
        """Enqueue `payload` for `topic`, or return `Rejected` if it exceeds the broker's packet size limit.

        `qos` and `retain` are downgraded to what the broker supports. A broker disconnects a client that
        exceeds a limit in its CONNACK.
        """
        size_bytes = len(topic.encode()) + len(payload) + _PUBLISH_OVERHEAD_BYTES
        if size_bytes > (limit := getattr(self._connack_properties, "MaximumPacketSize", size_bytes)):
            return Rejected(
                "too large for the broker",
                f"The broker {self._broker} takes at most {limit:,} bytes, and a message on {topic!r} has "
                f"{size_bytes:,}. Raise its limit (max_packet_size in mosquitto).",
            )
        qos, retain = min(qos, self.max_qos), retain and self.can_retain
        self.has_published_retained |= retain
        with self._client_lock:
            packet_id = self._client.publish(topic, payload, qos, retain).mid
            self._unsent_by_packet_id[packet_id] = (topic, size_bytes)
            self.unsent_bytes += size_bytes
        return None

    def has_pending_writes(self) -> bool:
        return self._client.want_write()

    def read_messages(self, *, received_s: float) -> tuple[list[Message | Rejected], int]:
        """Read the socket once. Return the completed messages and rejections, and the byte count read.

        Raises:
            EOFError: The broker closed the connection.
        """
        try:
            data = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return [], 0
        if not data:
            raise EOFError
        events = self._splitter.parse_chunk(data, received_s=received_s)
        if self._splitter.control_packets or self._splitter.unacknowledged_ids:
            with self._client_lock:
                while self._splitter.control_packets and self.disconnect_reason is None:
                    self._client.loop_read()
            for packet_id in self._splitter.unacknowledged_ids:
                self._client.ack(packet_id, 1)
            self._splitter.unacknowledged_ids.clear()
            events += self._rejections
            self._rejections.clear()
        return events, len(data)

    def write_packets(self) -> None:
        """Write the queued packets, and a PINGREQ if one is due. Raise OSError if the write fails."""
        with self._client_lock:
            self._client.loop_misc()
            if self._client.want_write():
                self._client.loop_write()
        if self._client.write_error:
            raise self._client.write_error

    def send_disconnect(self) -> None:
        """Send DISCONNECT, so that the broker discards the last will."""
        self._client.disconnect()
        self.write_packets()

    def _connect_client(self, wake_thread: Callable[[], object]) -> PahoClient:
        options = self._options
        client = PahoClient(
            self._socket,
            self._splitter.control_packets,
            options.client_id,
            is_version_5=options.is_version_5,
            persistent=options.persistent,
        )
        client.on_connect = self._handle_connack
        client.on_subscribe = self._handle_suback
        client.on_publish = self._handle_publish_result
        client.on_disconnect = self._handle_disconnect
        # With this callback set, paho writes only in `loop_write`, and so only on the I/O thread.
        client.on_socket_register_write = lambda *_: wake_thread()  # type: ignore[assignment]
        if self._broker.username:
            client.username_pw_set(self._broker.username, self._broker.password)
        if options.will:
            retain = options.will.retained and options.can_retain
            client.will_set(options.will.topic, options.will.payload, qos=options.max_qos, retain=retain)
        connect_arguments: dict[str, Any] = {}
        if options.is_version_5 and options.persistent:
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.SessionExpiryInterval = _SESSION_EXPIRY_S
            connect_arguments = {"clean_start": False, "properties": properties}
        client.connect(self._broker.host, self._broker.port, options.keepalive_s, **connect_arguments)
        return client

    def _handle_connack(
        self, client: Client, _data: object, _flags: object, reason: ReasonCode, properties: Properties | None
    ) -> None:
        self.connack_reason = reason
        if reason.is_failure:
            return
        self._connack_properties = properties or self._connack_properties
        self.max_qos = min(self.max_qos, getattr(properties, "MaximumQoS", self.max_qos))
        self.can_retain &= bool(getattr(properties, "RetainAvailable", True))
        self._client.limit_inflight_messages(
            getattr(properties, "ReceiveMaximum", client.max_inflight_messages)
        )
        if self._options.subscriptions:
            client.subscribe(
                [(topic_filter, self._options.qos) for topic_filter in self._options.subscriptions]
            )
        else:
            self.is_ready = True

    def _handle_suback(
        self, _client: Client, _data: object, _id: int, reasons: list[ReasonCode], _properties: object
    ) -> None:
        self.is_ready = True
        for topic_filter, reason in zip(self._options.subscriptions, reasons, strict=False):
            if reason.is_failure:
                self._record_rejection("subscription denied", f"a subscription to {topic_filter!r}", reason)
            elif not self._options.is_version_5 and reason.value < self._options.qos:
                self.max_qos = reason.value  # MQTT 3.1.1 has no other way to announce the limit.

    def _handle_publish_result(
        self, _client: Client, _data: object, packet_id: int, reason: ReasonCode, _properties: object
    ) -> None:
        topic, size_bytes = self._unsent_by_packet_id.pop(packet_id)
        self.unsent_bytes -= size_bytes
        if reason.is_failure:
            self._record_rejection("publish denied", f"a message on {topic!r}", reason)

    def _handle_disconnect(
        self,
        _client: Client,
        _data: object,
        flags: DisconnectFlags,
        reason: ReasonCode,
        properties: Properties | None,
    ) -> None:
        self.disconnect_reason = reason
        if flags.is_disconnect_packet_from_server:
            detail = getattr(properties, "ReasonString", "")[:_MAX_REASON_STRING_CHARS]
            self.disconnect_description = f"{reason}: {detail!r}" if detail else str(reason)

    def _record_rejection(self, kind: str, request: str, reason: ReasonCode) -> None:
        is_acl_denial = str(reason) in ("Not authorized", "Unspecified error")
        fix = "Check its ACL for this user" if is_acl_denial else "See its log and its limits"
        self._rejections.append(
            Rejected(kind, f"The broker {self._broker} denied {request} ({reason}). {fix}.")
        )
