"""Runs paho on an already open socket, in bounded memory. No other module uses paho's private members.

paho buffers a whole packet before its size can be checked, and makes three system calls per packet. So
`PacketSplitter` parses PUBLISH packets itself, and discards an oversized one as it arrives. `PahoClient`
receives only the other control packets. tests/transport/links/test_paho_adapter.py has the contract
tests to run before the paho version pin in pyproject.toml is raised.

>>> splitter = PacketSplitter(is_version_5=False, max_message_bytes=100)
>>> splitter.parse_chunk(b"0\\x07\\x00\\x03a/b21\\xd0\\x00", received_s=0.0)
[Message(topic='a/b', payload=b'21', retained=False, received_s=0.0)]
>>> splitter.control_packets
bytearray(b'\\xd0\\x00')
"""

from typing import override

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from transport.links.base import Message, Rejected
from transport.links.mqtt.socket import BrokerSocket

_PUBLISH_TYPE = 0x30
_QOS_MASK = 0x06
_RETAIN_MASK = 0x01
# The limit on a PUBLISH packet's variable header: its topic, packet id and properties.
_MAX_VARIABLE_HEADER_BYTES = 1024
# Far larger than any real CONNACK, SUBACK or DISCONNECT.
_MAX_CONTROL_PACKET_BYTES = 16 * 1024
_MAX_DISPLAYED_TOPIC_CHARS = 100


class MqttProtocolError(Exception):
    """The received bytes are not valid MQTT."""


class PahoClient(Client):
    """A paho client that does not open, read or reconnect its socket, and does not acknowledge messages.

    Args:
        broker_socket: The open socket to write to.
        control_packets: The buffer that `loop_read` consumes in place of the socket.
        client_id: The MQTT client id.
        is_version_5: Whether to use MQTT 5 instead of 3.1.1.
        persistent: Whether to request a persistent session. For MQTT 5, `connect` sets this instead.
    """

    def __init__(
        self,
        broker_socket: BrokerSocket,
        control_packets: bytearray,
        client_id: str,
        *,
        is_version_5: bool,
        persistent: bool,
    ) -> None:
        super().__init__(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if is_version_5 else not persistent,
            protocol=MQTTProtocolVersion.MQTTv5 if is_version_5 else MQTTProtocolVersion.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        self._broker_socket = broker_socket
        self._control_packets = control_packets
        self.write_error: OSError | None = None
        """The last failure of `loop_write`, for which paho returns only a generic error code."""

    def limit_inflight_messages(self, max_count: int) -> None:
        """Lower the limit on unacknowledged messages to `max_count`.

        paho ignores the broker's Receive Maximum, and its public setter raises once it is connected.
        """
        self._max_inflight_messages = min(self._max_inflight_messages, max_count)

    @override
    def _create_socket(self) -> BrokerSocket:
        return self._broker_socket

    @override
    def _sock_recv(self, bufsize: int) -> bytes:
        if not self._control_packets:
            raise BlockingIOError
        return self._control_packets.take_bytes(min(bufsize, len(self._control_packets)))

    @override
    def _sock_send(self, buf: bytes | bytearray) -> int:
        try:
            return self._broker_socket.send(buf)
        except BlockingIOError:
            raise
        except OSError as error:
            self.write_error = error
            raise


class PacketSplitter:
    """An incremental parser that separates PUBLISH packets from the other control packets."""

    def __init__(self, *, is_version_5: bool, max_message_bytes: int) -> None:
        self.control_packets = bytearray()
        """Complete packets other than PUBLISH, for `PahoClient` to consume."""
        self.unacknowledged_ids: list[int] = []
        """Packet ids that need a PUBACK. Discarded messages need one too, or the broker stops sending."""
        self._is_version_5 = is_version_5
        self._max_message_bytes = max_message_bytes
        self._partial_packet = b""
        self._bytes_to_discard = 0

    def parse_chunk(self, data: bytes, *, received_s: float) -> list[Message | Rejected]:
        """Return the messages that `data` completes, and a `Rejected` for each oversized one that it starts.

        Raises:
            MqttProtocolError: A packet header is invalid.
        """
        data = self._partial_packet + data
        start, size = self._bytes_to_discard, len(data)
        events: list[Message | Rejected] = []
        max_length = self._max_message_bytes + _MAX_VARIABLE_HEADER_BYTES
        try:
            while start < size:
                first_byte, length, body_start = data[start], data[start + 1], start + 2
                if length > 127:
                    length, body_start = _read_varint(data, start + 1)
                end = body_start + length
                if first_byte & 0xF0 != _PUBLISH_TYPE:
                    if length > _MAX_CONTROL_PACKET_BYTES:
                        raise MqttProtocolError(f"control packet {first_byte:#x} has {length} bytes")
                    if end > size:
                        break
                    self.control_packets += data[start:end]
                elif end <= size or length > max_length:
                    events.append(self._parse_publish(data, first_byte, body_start, end, received_s))
                else:
                    break
                start = end
        except IndexError:
            pass  # The header is incomplete, so it is parsed again with the next chunk.
        self._partial_packet, self._bytes_to_discard = data[start:], max(start - size, 0)
        return events

    def _parse_publish(
        self, data: bytes, first_byte: int, body_start: int, end: int, received_s: float
    ) -> Message | Rejected:
        """Parse the packet at `data[body_start:end]`. For an oversized one, `data` needs only its header."""
        if end <= body_start + 1:
            raise MqttProtocolError("PUBLISH has no topic length")
        payload_start = topic_end = body_start + 2 + (data[body_start] << 8 | data[body_start + 1])
        if first_byte & _QOS_MASK:
            payload_start += 2
        if payload_start + self._is_version_5 > end:
            raise MqttProtocolError("the PUBLISH header is longer than its packet")
        if payload_start > len(data):
            raise IndexError
        if self._is_version_5:
            properties_bytes, payload_start = _read_varint(data, payload_start)
            if (payload_start := payload_start + properties_bytes) > end:
                raise MqttProtocolError("the PUBLISH properties are longer than their packet")
        if first_byte & _QOS_MASK:
            self.unacknowledged_ids.append(data[topic_end] << 8 | data[topic_end + 1])
        topic = data[body_start + 2 : topic_end].decode(errors="replace")
        if (
            end - payload_start > self._max_message_bytes
            or payload_start - body_start > _MAX_VARIABLE_HEADER_BYTES
        ):
            return Rejected(
                "message too large",
                f"Dropped a message of {end - body_start:,} bytes on {topic[:_MAX_DISPLAYED_TOPIC_CHARS]!r}: "
                f"the limits are {self._max_message_bytes:,} bytes for a payload and "
                f"{_MAX_VARIABLE_HEADER_BYTES:,} for a topic.",
            )
        return Message(topic, data[payload_start:end], first_byte & _RETAIN_MASK == 1, received_s)


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    """Return the MQTT variable byte integer at `data[start]`, and the offset after it."""
    value = 0
    for index in range(4):
        byte = data[start + index]
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise MqttProtocolError("a variable byte integer is longer than 4 bytes")
