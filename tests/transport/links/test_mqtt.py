import os
import signal
import socket
import sys
import threading
import time

import pytest

from tests.support.brokers import RecordingClient, TcpProxy
from tests.support.processes import Mosquitto, find_free_port, wait_until
from transport.errors import UserError
from transport.links.base import Connected, Disconnected, Link, LinkError, Message, Rejected
from transport.links.mqtt import MqttLink
from transport.urls import parse_broker

parametrize_protocol = pytest.mark.parametrize("protocol", ["5", "3.1.1"])


@parametrize_protocol
def test_link_resubscribes_after_broker_restart_without_retransmitting(mosquitto, protocol):
    with RecordingClient(f"{mosquitto.url}?protocol={protocol}", "a/#") as subscriber:
        mosquitto.process.popen.send_signal(signal.SIGSTOP)
        assert subscriber.link.publish_message("a/1", b"never acknowledged")
        assert not subscriber.link.flush(0.1)
        mosquitto.kill()
        subscriber.wait_for_events(Disconnected)
        assert not subscriber.link.publish_message("a/2", b"while offline")
        mosquitto.start()
        subscriber.wait_for_events(Connected, 2)
        subscriber.publish_and_flush("a/3", b"after")
        assert [message.payload for message in subscriber.wait_for_events(Message)] == [b"after"]
        assert subscriber.link.protocol == protocol


@parametrize_protocol
def test_oversized_messages_do_not_stall_qos_1_subscriber(mosquitto, protocol):
    with RecordingClient(f"{mosquitto.url}?protocol={protocol}", "a", max_message_bytes=100) as subscriber:
        for _ in range(50):
            subscriber.publish_and_flush("a", bytes(50_000))
        subscriber.publish_and_flush("a", b"small")
        assert [message.payload for message in subscriber.wait_for_events(Message)] == [b"small"]
        assert len(subscriber.get_events(Rejected)) == 50


def test_will_is_published_after_connection_loss_but_not_after_close(mosquitto):
    with RecordingClient(mosquitto.url, "will") as subscriber, TcpProxy(mosquitto.port) as proxy:
        with RecordingClient(mosquitto.url, will=Message("will", b"closed")):
            pass
        with RecordingClient(proxy.url, will=Message("will", b"cut")):
            proxy.drop_connections()
            assert [message.payload for message in subscriber.wait_for_events(Message)] == [b"cut"]


@parametrize_protocol
def test_persistent_session_receives_messages_published_while_offline(mosquitto, protocol):
    url = f"{mosquitto.url}?protocol={protocol}"
    with RecordingClient(url, "a", client_id="one", persistent=True):
        pass
    with RecordingClient(url) as sender:
        sender.publish_and_flush("a", b"kept")
    with RecordingClient(url, "a", client_id="one", persistent=True) as subscriber:
        assert subscriber.wait_for_events(Message)[0].payload == b"kept"


def test_receive_queue_is_bounded(mosquitto):
    with (
        RecordingClient(mosquitto.url, "a", queue_bytes=20_000) as slow_subscriber,
        RecordingClient(mosquitto.url) as sender,
    ):
        for number in range(300):
            sender.publish_and_flush("a", b"%1000d" % number)
        assert len(slow_subscriber.get_events(Message)) < 50
        assert [int(message.payload) for message in slow_subscriber.wait_for_events(Message, 300)] == list(
            range(300)
        )


def test_send_queue_is_bounded_when_broker_stalls(mosquitto):
    with RecordingClient(mosquitto.url, queue_bytes=10_000) as sender:
        mosquitto.process.popen.send_signal(signal.SIGSTOP)
        assert sum(sender.link.publish_message("a", bytes(1000)) for _ in range(100)) == 10
        mosquitto.process.popen.send_signal(signal.SIGCONT)
        assert sender.link.flush(90)


def test_message_over_broker_size_limit_is_rejected_without_reconnect(tmp_path):
    broker = Mosquitto(tmp_path, "allow_anonymous true\nmax_packet_size 1000")
    try:
        with RecordingClient(broker.url, "a") as subscriber:
            subscriber.publish_and_flush("a", bytes(2000))
            subscriber.publish_and_flush("a", b"small")
            subscriber.wait_for_events(Message)
            assert "at most 1,000 bytes" in subscriber.get_events(Rejected)[0].reason
            assert not subscriber.get_events(Disconnected)
    finally:
        broker.kill()


def test_inflight_messages_respect_receive_maximum():
    connack_with_receive_maximum_2 = b"\x20\x06\x00\x00\x03\x21\x00\x02"
    with socket.create_server(("127.0.0.1", 0)) as server:
        link = MqttLink(parse_broker(f"mqtt://127.0.0.1:{server.getsockname()[1]}"))
        with link, server.accept()[0] as client:
            client.sendall(connack_with_receive_maximum_2)
            link.wait_until_connected()
            assert all(link.publish_message("a", b"payload") for _ in range(5))
            link.close()
            assert b"".join(iter(lambda: client.recv(1000), b"")).count(b"payload") == 2


def test_duplicate_client_id_is_replaced(mosquitto):
    with (
        RecordingClient(mosquitto.url, client_id="duplicate") as one,
        RecordingClient(mosquitto.url, client_id="duplicate") as other,
    ):
        (rejection, *_) = wait_until(lambda: one.get_events(Rejected) + other.get_events(Rejected))
        assert "its own name" in rejection.reason
        wait_until(lambda: one.link.is_connected and other.link.is_connected and one.link.flush(0))
        one.publish_and_flush("a", b"")
        other.publish_and_flush("a", b"")


def test_link_falls_back_to_mqtt_3_1_1():
    def serve_connections(server):
        for _ in range(2):
            with server.accept()[0] as client:
                is_3_1_1 = b"MQTT\x04" in client.recv(1000)
                client.sendall(b"\x20\x02\x00" + (b"\x00" if is_3_1_1 else b"\x01"))
                client.recv(1000)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_connections, args=[server], daemon=True).start()
        with RecordingClient(f"mqtt://127.0.0.1:{server.getsockname()[1]}") as subscriber:
            assert subscriber.link.protocol == "3.1.1"


@pytest.mark.parametrize(
    "response", [b"HTTP/1.1 400 Bad Request\r\n\r\n" * 9, b"\x20\x03\x00\x33\x00", b"\x20\x01\x00"]
)
def test_non_mqtt_response_raises_user_error(response):
    def serve_connections(server):
        for _ in range(2):
            with server.accept()[0] as client:
                client.recv(1000)
                client.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_connections, args=[server], daemon=True).start()
        with pytest.raises(UserError, match="Check the port"):
            RecordingClient(f"mqtt://127.0.0.1:{server.getsockname()[1]}")


def test_closed_port_raises_user_error():
    url = f"mqtt://127.0.0.1:{find_free_port()}"
    with MqttLink(parse_broker(url)) as link, pytest.raises(UserError, match="nothing listens there"):
        link.wait_until_connected()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of a socket's bytes")
def test_wire_bytes_include_all_traffic_across_reconnects(mosquitto):
    with TcpProxy(mosquitto.port) as proxy, RecordingClient(proxy.url, "a") as subscriber:
        for connection in (1, 2):
            subscriber.publish_and_flush("a", os.urandom(100_000))
            subscriber.wait_for_events(Message, connection)
            proxy.drop_connections()
            proxy.is_up = True
            subscriber.wait_for_events(Connected, connection + 1)
        assert 400_000 < proxy.forwarded_bytes < subscriber.link.wire_bytes < 1.1 * proxy.forwarded_bytes


def test_suspended_link_makes_no_connection_attempts(mosquitto):
    with TcpProxy(mosquitto.port) as proxy, RecordingClient(proxy.url) as subscriber:
        subscriber.link.set_suspended(True)
        subscriber.wait_for_events(Disconnected)
        assert not subscriber.link.receive_events(timeout_s=1)
        assert proxy.connection_count == 1
        subscriber.link.set_suspended(False)
        subscriber.wait_for_events(Connected, 2)


class FailingLink(Link):
    def __init__(self, error):
        super().__init__("failing", queue_bytes=10_000, max_retry_delay_s=30)
        self.error = error
        self.attempt_times_s = []

    def _run_connection(self):
        self.attempt_times_s.append(time.monotonic())
        raise self.error


def test_retries_use_exponential_backoff_with_jitter():
    links = [FailingLink(LinkError("down")) for _ in range(30)]
    for link in links:
        link.start()
    wait_until(lambda: all(len(link.attempt_times_s) >= 3 for link in links))
    for link in links:
        link.close()
    second_delays_s = [link.attempt_times_s[2] - link.attempt_times_s[1] for link in links]
    assert min(second_delays_s) >= 0.5
    assert max(second_delays_s) - min(second_delays_s) > 0.2


def test_thread_exception_is_raised_in_consumer():
    with FailingLink(KeyError("bug")) as link, pytest.raises(KeyError):
        link.receive_events(timeout_s=90)
