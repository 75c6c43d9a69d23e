"""Seeded mixes of the inputs that cost an agent the most memory, and a driver that measures its peak."""

import contextlib
import json
import random
from itertools import count

import msgpack

from firmware_sim import MqttPublisher
from tests.support.agent_process import AgentProcess
from tests.support.brokers import SecureBroker
from tests.support.processes import Mosquitto, wait_until
from transport.limits import MAX_SENSOR_MESSAGE_BYTES


class InputMix:
    """Each `generate_` method yields (topic, payload) pairs. Names are new unless it says otherwise."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._numbers = count()
        self._padding = ""

    def generate_streams(self, device_count=280, channel_count=6, reading_count=40):
        """Established streams, with the same names at each call."""
        for device in range(device_count):
            levels = [10 * self.random.randrange(3) for _ in range(reading_count)]
            rows = [
                {f"c{n}": round(self.random.gauss(level), 2) for n in range(channel_count)}
                for level in levels
            ]
            yield f"stream{device}", json.dumps(rows).encode()

    def generate_wide_streams(self):
        for _ in range(4):
            names = [self._create_name()[:100] for _ in range(self.random.choice([60, 250, 1000]))]
            topic = self._create_name()[:100]
            for _ in range(35):
                yield topic, self._encode({name: round(self.random.gauss(), 2) for name in names})

    def generate_objects_with_new_keys(self):
        for _ in range(12):
            yield "objects", self._encode(self._fill_message(lambda: {self._create_name(): 1.5}))

    def generate_objects_with_new_devices(self):
        for _ in range(6):
            yield "devices", self._encode(self._fill_message(lambda: {"id": self._create_name(), "t": 1.5}))

    def generate_messages_with_new_keys(self):
        for _ in range(3000):
            yield "keys", self._encode({self._create_name(): 1.5, "unit": self._create_name()})

    def generate_running_totals(self):
        for _ in range(300):
            topic, names = self._create_name(), [f"{self._create_name()}_total_kwh" for _ in range(12)]
            yield topic, self._encode([dict.fromkeys(names, 100 + step) | {"t": -127} for step in range(4)])

    def generate_scalar_topics(self):
        for _ in range(1000):
            device = self._create_name()
            for _ in range(5):
                yield f"{device}/{self._create_name()}", b"1.5"

    def generate_text_lines(self):
        for _ in range(8):
            lines = self._fill_message(lambda: f"{self._create_name()}=1.5")
            yield "text", "\n".join(lines).encode()

    def generate_nested_lists(self):
        for _ in range(12):
            yield "nested", self._encode(dict(self._fill_message(lambda: (self._create_name(), [1] * 20))))

    def generate_small_messages(self):
        yield from [("flood", b'{"a":1,"b":2}')] * 15_000
        yield "huge", bytes(5_000_000)

    def draw_floods(self, flood_count):
        """Yield the name and the messages of each of `flood_count` random floods."""
        names = sorted(name for name in dir(self) if name.startswith("generate_"))
        for name in self.random.sample(names, flood_count):
            self._padding = self.random.choice(["", "", "x" * 150, "\N{BANANA}" + "x" * 150])
            yield f"{name.removeprefix('generate_')} ({len(self._padding)})", getattr(self, name)()

    def _create_name(self):
        return f"k{next(self._numbers)}{self._padding}"

    def _fill_message(self, create_element):
        element_bytes = len(json.dumps(create_element())) + 4
        return [create_element() for _ in range(min(2000, MAX_SENSOR_MESSAGE_BYTES // element_bytes))]

    def _encode(self, document):
        return json.dumps(document).encode() if self.random.random() < 0.8 else msgpack.packb(document)


def measure_mix(seed, directory, *, flood_count=4, memory_mib=64):
    """Fill an agent with streams, send it random floods, and return (description, peak MiB) after each.

    The seed also decides whether the uplink uses TLS, and whether a flood goes to MQTT or to the serial port.
    """
    mix, peaks = InputMix(seed), []
    (directory / "tls").mkdir()
    with contextlib.ExitStack() as stack:
        broker = Mosquitto(directory, "allow_anonymous true\nmax_queued_messages 0")
        stack.callback(broker.kill)
        uplink_url = broker.url
        if uses_tls := seed % 2:
            secure = SecureBroker(directory / "tls")
            stack.callback(secure.mosquitto.kill)
            uplink_url = secure.build_password_url("pump-7")
        gateway = stack.enter_context(AgentProcess(directory / "site", uplink_url))
        (directory / "agent.toml").write_text('[streams."marker*"]\nlimits.level = { max = 1 }\n')
        flags = "--config", directory / "agent.toml", "--memory", f"{memory_mib}MiB"
        agent = gateway.start(*flags, "--source", f"{broker.url}/in/#")
        agent.wait_for_log(f"Reading {broker.url}")
        publisher = stack.enter_context(MqttPublisher(broker.url))

        def send_messages(messages, is_serial):
            if is_serial:
                gateway.write_lines(b"\n" + payload + b"\n" for _, payload in messages)
            else:
                for topic, payload in messages:
                    publisher.publish(f"in/{topic}", [payload])

        def send_flood(description, messages, is_serial):
            send_messages(messages, is_serial)
            marker = f"marker{len(peaks)}"

            def is_processed():  # The marker's event shows that the agent has reached the end of the flood.
                send_messages([_build_marker(marker, 5)], is_serial)
                gateway.advance_time(200)
                return f"Raised on {marker}" in agent.log

            wait_until(is_processed, timeout_s=300, interval_s=0.5)
            peaks.append(
                (
                    f"{description}{' on serial' * is_serial}{' with TLS' * uses_tls}",
                    agent.read_peak_rss_mib(),
                )
            )

        send_messages([_build_marker(f"marker{index}", 0) for index in range(flood_count + 1)], False)
        send_flood("streams", mix.generate_streams(channel_count=mix.random.choice([2, 6, 6, 20])), False)
        for description, messages in mix.draw_floods(flood_count):
            send_flood(description, messages, mix.random.random() < 0.3)
    return peaks


def _build_marker(device, level):
    return device, json.dumps({"device": device, "level": level}).encode()
