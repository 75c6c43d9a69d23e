"""Test harnesses: an agent process that reads a simulated board, and a fake collector on its broker."""

import contextlib
import os
import socket
import sys
import threading
import time
from pathlib import Path

from firmware_sim import Pump, SerialPort, encode
from tests.support.processes import EDGESKETCH, Process, wait_until
from tests.support.simulated_gateway import COLLECTOR_ONLINE, FakeCollector
from transport.links.base import Connected, Message
from transport.links.mqtt import MqttLink
from transport.protocol import messages, topics
from transport.urls import parse_broker

_FAKE_CLOCK_COMMAND = [sys.executable, Path(__file__).with_name("fake_clock_agent.py")]


class AgentProcess(contextlib.AbstractContextManager):
    """A restartable agent process. Its board, port, clocks and state directory persist across restarts."""

    def __init__(self, directory, broker_url, name="pump-7"):
        self.directory = Path(directory)
        self.directory.mkdir(exist_ok=True)
        self.broker_url, self.name = broker_url, name
        self.state_dir = self.directory / "state"
        self.port = SerialPort(self.directory / "port", baud=4_000_000)
        self.board = Pump(seed=1)
        self.sent_count = 0
        self.process = None
        self._start_count = 0
        self._time_offset_s = self._wall_offset_s = 0.0
        self._write_clock_offsets()
        # Replaces systemd's notification socket. The agent sends a watchdog notification at each tick.
        self._notify_address = f"edgesketch-test-{os.urandom(8).hex()}"
        self._notify_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notify_socket.bind(f"\0{self._notify_address}")
        self._notify_socket.setblocking(False)

    def __exit__(self, *_):
        if self.process:
            self.process.kill()
        self.port.unplug()
        self._notify_socket.close()

    def start(self, *flags, query="", reopen_after=0, real_time=False, environment=()):
        """Start the agent with `flags`, with `query` appended to its source URL, and return the process."""
        self._start_count += 1
        if self.port.path.exists():
            self.port.leave_exclusive_mode()
        self.receive_notifications()
        program = EDGESKETCH if real_time else [*_FAKE_CLOCK_COMMAND, self.directory / "clocks"]
        command = [*program, "agent", "--source", f"{self.port.url}&reopen_after={reopen_after}{query}"]
        command += [
            "--broker",
            self.broker_url,
            "--gateway",
            self.name,
            "--state-dir",
            self.state_dir,
            *flags,
        ]
        variables = (
            os.environ
            | {"NOTIFY_SOCKET": f"@{self._notify_address}", "WATCHDOG_USEC": "1"}
            | dict(environment)
        )
        self.process = Process(command, self.directory / f"agent-{self._start_count}.log", env=variables)
        self.process.wait_for_log(f"Reading serial://{self.port.path}")
        return self.process

    def send_readings(self, count):
        """Send the board's next `count` readings, wait until the agent has read them, and return them."""
        samples = self.board.read(count)
        self.write_lines(encode(samples, "json"))
        self.sent_count += count
        return samples

    def write_lines(self, lines):
        self.port.write(lines)
        self.port.wait_until_read()

    def advance_time(self, duration_s):
        """Let the agent process its input, advance its clocks by `duration_s`, and wait for a tick."""
        self.wait_for_ticks(2)
        self._time_offset_s += duration_s
        self._write_clock_offsets()
        self.wait_for_ticks(2)

    @contextlib.contextmanager
    def block_event_loop(self):
        """Block the agent's event loop in its next clock read, by replacing the offset file with a FIFO."""
        os.mkfifo(self.directory / "clocks.new")
        (self.directory / "clocks.new").replace(self.directory / "clocks")
        with (self.directory / "clocks").open("w") as pipe:
            yield
            self._write_clock_offsets()
            pipe.write((self.directory / "clocks").read_text())

    def set_wall_clock(self, unix_s):
        self._wall_offset_s = unix_s - self.true_unix_s
        self._write_clock_offsets()

    @property
    def true_unix_s(self):
        return time.time() + self._time_offset_s

    def receive_notifications(self):
        """Return the `sd_notify` messages that the agent has sent since the last call."""
        notifications = []
        with contextlib.suppress(BlockingIOError):
            while True:
                notifications.append(self._notify_socket.recv(100).decode())
        return notifications

    def wait_for_ticks(self, count):
        self.receive_notifications()
        for _ in range(count):
            wait_until(
                lambda: self.receive_notifications() or self.process.popen.poll() is not None,
                interval_s=0.002,
            )
            assert self.process.popen.poll() is None, self.process.log

    def measure_state_bytes(self):
        return sum(path.stat().st_size for path in self.state_dir.iterdir())

    def _write_clock_offsets(self):
        (self.directory / "clocks.new").write_text(f"{self._time_offset_s} {self._wall_offset_s}")
        (self.directory / "clocks.new").replace(self.directory / "clocks")


class BrokerCollector(FakeCollector, contextlib.AbstractContextManager):
    """The fake collector, connected to a real broker.

    `simulate_network` maps each received message to a list of messages to deliver, so it can drop,
    duplicate or delay them.
    """

    def __init__(self, broker_url, simulate_network=lambda message: [message]):
        super().__init__()
        self.received_messages = []
        self.simulate_network = simulate_network
        self._link = MqttLink(
            parse_broker(broker_url), subscriptions=[topics.ALL_TOPICS], max_retry_delay_s=0.5
        )
        self._link.start()
        self._link.wait_until_connected(90)
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._process_messages)
        self._thread.start()

    def __exit__(self, *_):
        self._stop_requested.set()
        self._thread.join()
        self._link.close()

    def publish_announcement(self):
        self._link.publish_message(COLLECTOR_ONLINE.topic, COLLECTOR_ONLINE.payload)

    def count_readings(self, device):
        return sum(
            stream_report.readings for stream_report in self.stream_reports if stream_report.device == device
        )

    def wait_for_readings(self, count):
        wait_until(lambda: self.reading_count >= count, interval_s=0.02)
        assert self.reading_count == count

    def get_statuses(self):
        payloads = [
            message.payload for message in self.received_messages if message.topic.endswith("/status")
        ]
        return [messages.decode_message(payload, messages.Status) for payload in payloads]

    def wait_for_problem(self, key):
        return wait_until(
            lambda: next(
                (status.problems[key] for status in self.get_statuses() if key in status.problems), None
            )
        )

    def _process_messages(self):
        while not self._stop_requested.is_set():
            for event in self._link.receive_events(0.1):
                if isinstance(event, Connected):
                    self.publish_announcement()
                for message in self.simulate_network(event) if isinstance(event, Message) else ():
                    if reply := self.handle_message(message, time.time()):
                        self._link.publish_message(reply.topic, reply.payload)
                    self.received_messages.append(message)
