"""A TLS broker, a recording MQTT client and a TCP proxy, for tests of the links."""

import contextlib
import socket
import subprocess
import threading
from pathlib import Path

from tests.support.processes import Mosquitto, find_free_port, require_program, wait_until
from transport.links.base import Message
from transport.links.mqtt import MqttLink
from transport.urls import parse_broker

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy" / "mosquitto"


def get_password(user):
    return f"{user}-hunter2"


class SecureBroker:
    """mosquitto on loopback, with the configuration, ACL and certificate script from deploy/."""

    def __init__(self, directory, users=("_collector", "_viewer", "pump-7", "pump-8")):
        self.directory = Path(directory)
        require_program("openssl")
        self.make_certificate("broker", "localhost")
        (self.directory / "acl").write_bytes((DEPLOY_DIRECTORY / "acl").read_bytes())
        (self.directory / "passwords").touch(0o600)
        for user in users:
            (self.directory / f"{user}.password").write_text(f"{get_password(user)}\n")
            command = [require_program("mosquitto_passwd"), "-b", "passwords", user, get_password(user)]
            subprocess.run(command, cwd=self.directory, check=True)
        self.password_port, self.certificate_port = find_free_port(), find_free_port()
        settings = (
            (DEPLOY_DIRECTORY / "edgesketch.conf")
            .read_text()
            .replace("/etc/mosquitto/edgesketch", str(self.directory))
            .replace("listener 8883", f"listener {self.password_port} 127.0.0.1")
            .replace("listener 8884", f"listener {self.certificate_port} 127.0.0.1")
        )
        self.mosquitto = Mosquitto(directory, settings)
        self.mosquitto.process.wait_for_log(" running")

    def make_certificate(self, *arguments):
        subprocess.run(
            [DEPLOY_DIRECTORY / "make-certificate", *arguments],
            cwd=self.directory,
            check=True,
            capture_output=True,
        )

    def build_password_url(self, user, port=None):
        query = f"ca={self.directory}/ca.crt&password_file={self.directory}/{user}.password"
        return f"mqtts://{user}@localhost:{port or self.password_port}?{query}"

    def build_certificate_url(self, user):
        self.make_certificate("client", user)
        query = f"ca={self.directory}/ca.crt&cert={self.directory}/{user}.crt&key={self.directory}/{user}.key"
        return f"mqtts://localhost:{self.certificate_port}?{query}"


class RecordingClient(contextlib.AbstractContextManager):
    """A connected `MqttLink` that records every message and event that it receives."""

    def __init__(self, url, *subscriptions, **options):
        self.link = MqttLink(parse_broker(url), subscriptions=subscriptions, **options)
        self._events = []
        self.link.start()
        self.link.wait_until_connected(90)

    def __exit__(self, *_):
        self.link.close()

    def get_events(self, event_type):
        self._events += self.link.receive_events()
        return [event for event in self._events if isinstance(event, event_type)]

    def get_payloads(self, topic_suffix=""):
        return [
            message.payload for message in self.get_events(Message) if message.topic.endswith(topic_suffix)
        ]

    def wait_for_events(self, event_type, count=1):
        wait_until(lambda: len(self.get_events(event_type)) >= count, interval_s=0.01)
        return self.get_events(event_type)

    def publish_and_flush(self, topic, payload, **options):
        assert self.link.publish_message(topic, payload, **options)
        assert self.link.flush(90)


class TcpProxy(contextlib.AbstractContextManager):
    """A proxy to `target_port` on loopback that counts bytes, and can simulate a network outage."""

    def __init__(self, target_port):
        self.forwarded_bytes = 0
        self.connection_count = 0
        self.is_up = True
        self._target = ("127.0.0.1", target_port)
        self._server = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._counter_lock = threading.Lock()
        self.port = self._server.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def __exit__(self, *_):
        self._sockets.append(self._server)
        self.drop_connections()

    def drop_connections(self):
        """Close all connections, and close new ones until `is_up` is set to True."""
        self.is_up = False
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop() as connection:
                connection.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while client := self._server.accept()[0]:
                self.connection_count += 1
                if not self.is_up:
                    client.close()
                    continue
                server = socket.create_connection(self._target)
                self._sockets += [client, server]
                for socket_pair in ((client, server), (server, client)):
                    threading.Thread(target=self._forward_bytes, args=socket_pair, daemon=True).start()

    def _forward_bytes(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                with self._counter_lock:
                    self.forwarded_bytes += len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
