import contextlib
import errno
import itertools
import socket
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from transport.links.base import Message
from transport.links.mqtt.paho_adapter import MqttProtocolError, PacketSplitter, PahoClient

PING_RESPONSE = b"\xd0\x00"


def encode_varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + encode_varint(number >> 7)


def build_publish_header(topic, payload_bytes, *, packet_id=None, retained=False, properties=None):
    header = len(topic.encode()).to_bytes(2) + topic.encode()
    header += b"" if packet_id is None else packet_id.to_bytes(2)
    header += b"" if properties is None else encode_varint(len(properties)) + properties
    return (
        bytes([0x30 | 2 * (packet_id is not None) | retained])
        + encode_varint(len(header) + payload_bytes)
        + header
    )


@given(
    is_version_5=st.booleans(),
    sent=st.lists(
        st.tuples(
            st.text(max_size=20),
            st.sampled_from([0, 1, 200, 500, 501, 3000]),
            st.none() | st.integers(1, 65535),
            st.booleans(),
            st.sampled_from([0, 2, 300]),
        ),
        max_size=8,
    ),
    chunk_sizes=st.lists(st.integers(1, 9) | st.integers(1, 2000), min_size=1),
)
def test_splitter_output_is_independent_of_chunk_boundaries(is_version_5, sent, chunk_sizes):
    stream, expected = b"", []
    for topic, size, packet_id, retained, properties_bytes in sent:
        properties = b"\1" * properties_bytes if is_version_5 else None
        stream += build_publish_header(
            topic, size, packet_id=packet_id, retained=retained, properties=properties
        )
        stream += b"0" * size + PING_RESPONSE
        expected.append(Message(topic, b"0" * size, retained) if size <= 500 else "message too large")
    splitter = PacketSplitter(is_version_5=is_version_5, max_message_bytes=500)
    events, sizes = [], itertools.cycle(chunk_sizes)
    while stream:
        size = next(sizes)
        events += splitter.parse_chunk(stream[:size], received_s=0.0)
        stream = stream[size:]
    assert [getattr(event, "kind", event) for event in events] == expected
    assert splitter.unacknowledged_ids == [packet_id for _, _, packet_id, _, _ in sent if packet_id]
    assert splitter.control_packets == PING_RESPONSE * len(sent)


def test_oversized_message_is_discarded_without_buffering():
    splitter, chunk = PacketSplitter(is_version_5=False, max_message_bytes=1000), bytes(10_000)
    tracemalloc.start()
    (rejection,) = splitter.parse_chunk(build_publish_header("big", 100_000_000), received_s=0.0)
    for _ in range(10_000):
        assert not splitter.parse_chunk(chunk, received_s=0.0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "'big'" in rejection.reason
    assert peak_bytes < 100_000
    assert splitter.parse_chunk(build_publish_header("next", 1) + b"1", received_s=0.0) == [
        Message("next", b"1")
    ]


@pytest.mark.parametrize(
    "data", [b"\x30\xff\xff\xff\xff\x01", b"\x30\x03\x00\x09a", b"\x30\x00", b"\x20\xff\xff\x7f"]
)
def test_malformed_packet_raises_protocol_error(data):
    with pytest.raises(MqttProtocolError):
        PacketSplitter(is_version_5=False, max_message_bytes=100).parse_chunk(data, received_s=0.0)


@given(st.booleans(), st.lists(st.binary(max_size=12).map(lambda tail: b"\x32" + tail) | st.binary()))
def test_splitter_output_is_never_larger_than_arbitrary_input(is_version_5, chunks):
    splitter, output_bytes = PacketSplitter(is_version_5=is_version_5, max_message_bytes=8), 0
    with contextlib.suppress(MqttProtocolError):
        for chunk in chunks:
            output_bytes += sum(
                len(getattr(event, "payload", b"")) for event in splitter.parse_chunk(chunk, received_s=0.0)
            )
    assert output_bytes + len(splitter.control_packets) <= sum(map(len, chunks))


# Contract tests: each fails if paho stops using a private member that `PahoClient` overrides or sets.


class RecordingSocket:
    """A socket double that records writes. It has no `recv`, so a read by paho fails the test."""

    def __init__(self):
        self.written = b""
        self.send_error = None

    def send(self, data):
        if self.send_error:
            raise self.send_error
        self.written += data
        return len(data)

    def setblocking(self, flag):
        pass

    def close(self):
        pass


@pytest.fixture
def broker_socket():
    return RecordingSocket()


@pytest.fixture
def control_packets():
    return bytearray()


@pytest.fixture
def unused_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


@pytest.fixture
def client(broker_socket, control_packets, unused_server):
    """A `PahoClient` that has sent CONNECT, and has a successful CONNACK in `control_packets`."""
    client = PahoClient(broker_socket, control_packets, "contract", is_version_5=False, persistent=False)
    client.connect(*unused_server.getsockname())
    control_packets += b"\x20\x02\x00\x00"
    return client


def test_paho_writes_to_the_given_socket_and_opens_no_other(client, broker_socket, unused_server):
    assert broker_socket.written.startswith(b"\x10") and broker_socket.written.endswith(b"contract")
    with pytest.raises(BlockingIOError):
        unused_server.accept()


def test_paho_reads_from_the_control_packet_buffer(client, control_packets):
    assert not client.is_connected()
    client.loop_read()
    assert client.is_connected() and not control_packets
    client.loop_read()
    assert client.is_connected(), "an empty buffer must not be treated as end of file"


def test_write_error_is_recorded_unless_the_write_would_block(client, broker_socket):
    client.loop_read()
    broker_socket.send_error = BlockingIOError()
    client.publish("a", b"payload")
    assert client.write_error is None and client.want_write()
    broker_socket.send_error = OSError(errno.ENETUNREACH, "unreachable")
    client.loop_write()
    assert client.write_error is broker_socket.send_error


def test_inflight_limit_can_be_lowered_while_connected(client, broker_socket):
    client.loop_read()
    client.limit_inflight_messages(2)
    for _ in range(5):
        client.publish("a", b"payload", qos=1)
    assert broker_socket.written.count(b"payload") == 2
