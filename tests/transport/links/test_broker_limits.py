"""Brokers that restrict their clients, give a reason for a disconnection, or need WebSocket or ALPN."""

import contextlib
import os
import re
import socket
import ssl
import threading

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.support.brokers import RecordingClient, SecureBroker, TcpProxy
from tests.support.processes import Mosquitto, find_free_port, wait_until
from transport.errors import UserError
from transport.links.base import Connected, Disconnected, Message, Rejected
from transport.links.mqtt import MqttLink
from transport.links.mqtt.websocket import FrameDecoder, WebSocketError
from transport.urls import parse_broker, parse_source

WILL = Message("will", b"lost", retained=True)


@contextlib.contextmanager
def run_mosquitto(directory, settings):
    broker = Mosquitto(directory, f"allow_anonymous true\n{settings}")
    try:
        yield broker
    finally:
        broker.kill()


@pytest.mark.parametrize("protocol", ["auto", "3.1.1"])
@pytest.mark.parametrize(
    ("settings", "expected_limits"),
    [
        ("", []),
        ("retain_available false", ["no retained messages"]),
        ("max_qos 0", ["QoS 0 only"]),
        ("max_keepalive 120", ["a keepalive of 120 s"]),
        (
            "retain_available false\nmax_qos 0\nmax_keepalive 45",
            ["no retained messages", "QoS 0 only", "a keepalive of 30 s"],
        ),
    ],
)
def test_link_adapts_to_broker_limits(tmp_path, protocol, settings, expected_limits):
    with (
        run_mosquitto(tmp_path, settings) as broker,
        TcpProxy(broker.port) as proxy,
        RecordingClient(broker.url, "#") as subscriber,
        RecordingClient(f"{proxy.url}?protocol={protocol}", will=WILL, keepalive_s=240) as client,
    ):
        client.publish_and_flush("a", b"state", retain=True)
        wait_until(lambda: subscriber.get_payloads("a"))
        # MQTT 5 has Server Keep Alive, and mosquitto enforces the limit on MQTT 3.1.1 from version 2.0.12.
        version = re.search(r"version ([\d.]+)", broker.process.log)[1]
        if protocol == "auto" or tuple(map(int, version.split("."))) < (2, 0, 12):
            expected_limits = [limit for limit in expected_limits if "keepalive" not in limit]
        assert client.link.broker_limits == expected_limits
        assert client.link.protocol == protocol.replace("auto", "5")
        assert not client.get_events(Disconnected)
        will_count = len(
            subscriber.get_payloads("will")
        )  # mosquitto publishes it when it refuses a keepalive.
        proxy.drop_connections()
        wait_until(lambda: len(subscriber.get_payloads("will")) > will_count)


def test_keepalive_is_lowered_until_mqtt_3_broker_accepts_it():
    with socket.create_server(("127.0.0.1", 0)) as server:
        broker = parse_broker(f"mqtt://127.0.0.1:{server.getsockname()[1]}?protocol=3.1.1")
        with MqttLink(broker, keepalive_s=240) as link, contextlib.ExitStack() as connections:
            for expected_keepalive_s, return_code in ((240, b"\x02"), (120, b"\x02"), (60, b"\x00")):
                client = connections.enter_context(server.accept()[0])
                assert int.from_bytes(client.recv(1000)[10:12]) == expected_keepalive_s
                client.sendall(b"\x20\x02\x00" + return_code)
            link.wait_until_connected()
            assert link.broker_limits == ["a keepalive of 60 s"]


def test_outage_is_not_mistaken_for_a_limit(mosquitto):
    with (
        TcpProxy(mosquitto.port) as proxy,
        RecordingClient(f"{proxy.url}?protocol=3.1.1", will=WILL) as client,
    ):
        proxy.drop_connections()
        client.wait_for_events(Disconnected, 2)
        proxy.is_up = True
        client.wait_for_events(Connected, 2)
        assert client.link.broker_limits == []


def test_mqtt_3_client_without_will_adapts_to_broker_limits(tmp_path):
    with (
        run_mosquitto(tmp_path, "retain_available false\nmax_qos 0") as broker,
        RecordingClient(f"{broker.url}?protocol=3.1.1", "a", max_retry_delay_s=0.1) as client,
    ):
        wait_until(lambda: client.link.publish_message("a", b"", retain=True) and client.get_events(Message))
        assert [event.kind for event in client.get_events(Rejected)] == ["retain not supported"]


@pytest.mark.parametrize(
    ("disconnect_packet", "expected_text"),
    [
        (b"\xe0\x01\x97", "(Quota exceeded)"),
        (b"\xe0\x0a\x98\x08\x1f\x00\x05ban\nx", "(Administrative action: 'ban\\nx')"),
    ],
)
def test_disconnect_reason_is_reported_and_client_id_is_kept(disconnect_packet, expected_text):
    with socket.create_server(("127.0.0.1", 0)) as server:
        broker = parse_broker(f"mqtt://127.0.0.1:{server.getsockname()[1]}")
        with MqttLink(broker, client_id="pump", max_retry_delay_s=0.01) as link:
            for _ in range(5):
                with server.accept()[0] as client:
                    assert client.recv(1000).endswith(b"\x00\x04pump")
                    client.sendall(b"\x20\x03\x00\x00\x00" + disconnect_packet)
                    client.recv(1000)
            events = link.receive_events()
    reasons = [event.reason for event in events if isinstance(event, Disconnected | Rejected)]
    assert len(reasons) >= 4
    assert all(expected_text in reason for reason in reasons)


def test_configured_client_id_is_never_altered(mosquitto):
    url = f"{mosquitto.url}?client_id=thing"
    with RecordingClient(url, max_retry_delay_s=0.01) as one, RecordingClient(url, max_retry_delay_s=0.01):
        one.wait_for_events(Connected, 6)
        assert "its own client_id" in one.get_events(Rejected)[0].reason
    assert "thing-" not in mosquitto.process.log


@contextlib.contextmanager
def serve_websocket_proxy(target_port, tls_context=None):
    """Forward MQTT over WebSocket at /mqtt to `target_port`, in fragments and with pings. Yield the port."""

    def forward_requests(connection, upstream):
        with contextlib.suppress(OSError, ConnectionClosed):
            for message in connection:
                upstream.sendall(message)
                connection.ping()
        with contextlib.suppress(OSError):
            upstream.shutdown(socket.SHUT_RDWR)

    def forward_connection(connection):
        with socket.create_connection(("127.0.0.1", target_port)) as upstream:
            threading.Thread(target=forward_requests, args=[connection, upstream], daemon=True).start()
            with contextlib.suppress(OSError, ConnectionClosed):
                assert connection.ping().wait(90)
                while data := upstream.recv(200_000):
                    connection.send([data[:1], data[1:]])

    def check_request(connection, request):
        is_alpn_valid = tls_context is None or connection.socket.selected_alpn_protocol() == "http/1.1"
        return None if request.path == "/mqtt" and is_alpn_valid else connection.respond(404, "")

    options = {"subprotocols": ["mqtt"], "process_request": check_request, "ssl": tls_context}
    with serve(forward_connection, "127.0.0.1", 0, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1]


def test_websocket_carries_messages_and_discards_oversized_ones(mosquitto):
    payloads = [b"", b"x" * 126, os.urandom(60_000)]
    with serve_websocket_proxy(mosquitto.port) as port:
        with RecordingClient(f"ws://127.0.0.1:{port}", "a", max_message_bytes=64_000) as client:
            for payload in [bytes(3_000_000), *payloads]:
                client.publish_and_flush("a", payload)
            assert [message.payload for message in client.wait_for_events(Message, 3)] == payloads
            assert len(client.get_events(Rejected)) == 1
            mosquitto.kill()
            client.wait_for_events(Disconnected)
        with pytest.raises(UserError, match=r"404 Not Found.*Check the path"):
            RecordingClient(f"ws://127.0.0.1:{port}/other")


def test_link_connects_to_mosquitto_websocket_listener(tmp_path):
    port, payload = find_free_port(), os.urandom(50_000)
    with run_mosquitto(
        tmp_path, f"listener {port} 127.0.0.1\nprotocol websockets\nsocket_domain ipv4"
    ) as broker:
        broker.process.wait_for_log(" running")
        with RecordingClient(f"ws://127.0.0.1:{port}", "a") as client:
            client.publish_and_flush("a", payload)
            assert client.wait_for_events(Message)[0].payload == payload


def test_websocket_over_tls_offers_alpn_and_verifies_certificate(tmp_path, mosquitto):
    SecureBroker(tmp_path, users=()).mosquitto.kill()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "broker.crt", tmp_path / "broker.key")
    context.set_alpn_protocols(["http/1.1"])
    with serve_websocket_proxy(mosquitto.port, context) as port:
        url = f"wss://localhost:{port}/mqtt"
        with RecordingClient(f"{url}?ca={tmp_path}/ca.crt&alpn=http/1.1", "a") as client:
            client.publish_and_flush("a", b"1")
            assert client.wait_for_events(Message)[0].payload == b"1"
        with pytest.raises(UserError, match="404"):
            RecordingClient(f"{url}?ca={tmp_path}/ca.crt")
        with pytest.raises(UserError, match="not trusted"):
            RecordingClient(url)


def test_frames_decode_equally_at_any_chunk_size():
    data = b"\x02\x7e\x00\x80" + b"a" * 128 + b"\x89\x02hi\x80\x7f" + (3).to_bytes(8) + b"bcd\x88\x00junk"
    for size in range(1, 20):
        decoder = FrameDecoder()
        chunks = [decoder.decode_chunk(data[start : start + size]) for start in range(0, len(data), size)]
        assert (b"".join(chunks), decoder.ping_payload, decoder.is_closed) == (
            b"a" * 128 + b"bcd",
            b"hi",
            True,
        )
    with pytest.raises(WebSocketError):
        FrameDecoder().decode_chunk(b"\x81\x01x")


def test_websocket_urls_have_defaults_and_hide_secrets():
    broker = parse_broker("wss://pi:secret@hub")
    assert (str(broker), broker.authority, broker.websocket_path) == ("wss://pi@hub:443", "hub", "/mqtt")
    assert parse_broker("ws://hub/a%0D%0Ab").websocket_path == "/a%0D%0Ab"
    source = parse_source("ws://hub:9001/sensors/#?ws_path=/ws")
    assert (source.topic_filter, source.broker.websocket_path) == ("sensors/#", "/ws")
    for url in (
        "ws://hub?ws_path=/secret%0D%0A",
        "mqtt://hub?alpn=mqtt",
        "mqtt://hub?ws_path=/a",
        "wss://pi:secret",
    ):
        with pytest.raises(UserError) as error:
            parse_broker(url)
        assert "secret" not in str(error.value)
