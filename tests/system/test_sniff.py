"""`edgesketch sniff` as a process, on a pseudo-terminal, a broker and a file."""

import json
import os
import subprocess
import termios
import threading
import tomllib
from contextlib import contextmanager

import pytest

from agent.settings.loader import load_settings
from firmware_sim import MqttPublisher, SerialPort, garbage
from tests.support.processes import EDGESKETCH, run_edgesketch


@contextmanager
def call_repeatedly(send_input):
    stop_requested = threading.Event()

    def run_loop():
        while not stop_requested.wait(0.02):
            send_input()

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        yield
    finally:
        stop_requested.set()
        thread.join()


def run_sniff(source, *flags):
    result = run_edgesketch("sniff", source, "--json", "--duration", "2s", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_serial_probe_reports_channels_inferences_and_loadable_settings(tmp_path):
    with (
        SerialPort(tmp_path / "port") as port,
        call_repeatedly(lambda: port.write_nonblocking(b"temp: 21.5 C, rssi: -60\n")),
    ):
        output = run_sniff(port.url, "--ignore", "aux")
    [device] = output["devices"]
    assert {name: (c["min"], c["max"]) for name, c in device["channels"].items()} == {"temp": (21.5, 21.5)}
    assert [(d["name"], d["overrule"]) for d in output["decisions"]] == [("rssi", "keep")]
    (tmp_path / "settings.toml").write_text(output["settings"])
    settings = load_settings(tmp_path / "settings.toml", {"gateway": "g", "broker": "mqtt://127.0.0.1"})
    assert (settings.sources[0].options.ignore, settings.get_stream_settings(None).units) == (
        ("aux",),
        {"temp": "C"},
    )


def test_garbage_input_triggers_baud_rate_detection(tmp_path):
    with SerialPort(tmp_path / "port") as port:
        terminal_fd = os.open(port.path, os.O_RDONLY | os.O_NOCTTY)

        def send_input():
            is_correct_baud = termios.tcgetattr(terminal_fd)[4] == termios.B57600
            port.write_nonblocking(b"21.5,40.25,1009.5\n" * 2 if is_correct_baud else garbage(40))

        with call_repeatedly(send_input):
            output = run_sniff(port.url, "--duration", "3s")
        os.close(terminal_fd)
    assert output["suggested_baud"] == 57_600
    assert tomllib.loads(output["settings"])["sources"][0]["url"].endswith("?baud=57600")
    assert list(output["devices"][0]["channels"]) == ["c1", "c2", "c3"]


@pytest.mark.parametrize(
    ("payload", "hint"), [(garbage(40), "baud"), (b"", "silent")], ids=["garbage", "silence"]
)
def test_port_without_readings_produces_hint(tmp_path, payload, hint):
    with SerialPort(tmp_path / "port") as port, call_repeatedly(lambda: port.write_nonblocking(payload)):
        output = run_sniff(port.url, "--duration", "1s")
    assert output["devices"] == []
    assert hint in output["hints"][0]


def test_unknown_format_shows_raw_lines_and_a_pattern_that_reads_them(tmp_path):
    with (
        SerialPort(tmp_path / "port") as port,
        call_repeatedly(lambda: port.write_nonblocking(b"ST,NT-   2.45,kg\r\n")),
    ):
        output = run_sniff(port.url, "--duration", "1s")
        assert (output["devices"], output["raw_lines"][-1]) == ([], "ST,NT-   2.45,kg")
        pattern = output["suggested_pattern"]
        output = run_sniff(port.url, "--duration", "1s", "--pattern", pattern)
    assert output["devices"][0]["channels"]["value1"]["max"] == -2.45
    assert tomllib.loads(output["settings"])["sources"][0]["pattern"] == pattern


def test_mqtt_probe_lists_devices_and_skipped_topics_and_redacts_password(mosquitto):
    publisher = MqttPublisher(mosquitto.url)
    publisher.publish("old/temp", [b"1"], qos=1, retain=True)

    def send_input():
        publisher.publish("zigbee2mqtt/barn", [b'{"humidity":50}'])
        publisher.publish("zigbee2mqtt/bridge/health", [b'{"devices":1}'])
        publisher.publish("shed/temp", [b"4"])

    with call_repeatedly(send_input):
        output = run_sniff(mosquitto.url.replace("//", "//pi:hunter2@") + "/#")
    publisher.close()
    assert {device["device"] for device in output["devices"]} == {"barn", "shed"}
    assert output["skipped"]["retained message"] == 1
    assert "zigbee2mqtt/bridge/health" in [decision["name"] for decision in output["decisions"]]
    assert "hunter2" not in json.dumps(output)


def test_file_probe_computes_rate_from_timestamps_and_escapes_names(tmp_path):
    name = '[red]\x1b[2J"'
    lines = [
        {"ts": 1_780_000_000 + 60 * index, "device": name, "c1": index % 3, "x": 1} for index in range(20)
    ]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    output = run_sniff(path)
    assert output["devices"][0]["rate_hz"] == pytest.approx(1 / 60)
    assert list(tomllib.loads(output["settings"])["machines"]) == [name]
    text_output = subprocess.check_output([*EDGESKETCH, "sniff", path], text=True)
    assert "[red]" in text_output and "\x1b" not in text_output


def test_missing_port_prints_one_error_line(tmp_path):
    result = run_edgesketch("sniff", f"serial://{tmp_path}/absent")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "no such port" in result.stderr
