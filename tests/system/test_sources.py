"""An agent process with missing, failing and high-rate sources."""

import os
import time

import pytest

from firmware_sim import BOOT_NOISE, MqttPublisher, Pump, SerialPort, encode, garbage, header
from tests.support.modbus import REGISTERS, VALUES, serve_rtu_meters, serve_tcp_meters
from tests.support.processes import find_free_port, run_edgesketch, wait_until
from tests.support.protocols import encode_block, encode_payload

FAST_BAUD = 921_600


def test_missing_unplugged_or_renumbered_port_does_not_affect_other_sources(
    gateway, collector, mosquitto, tmp_path
):
    unreachable_broker_url, modbus_port = f"mqtt://127.0.0.1:{find_free_port()}/#", find_free_port()
    sources = [
        f"serial://{tmp_path}/late?device=late",
        f"{mosquitto.url}/sensors/#",
        unreachable_broker_url,
        f"modbus://127.0.0.1:{modbus_port}?device=meter&every=100ms&registers={REGISTERS}",
    ]
    with serve_tcp_meters(modbus_port), MqttPublisher(mosquitto.url) as publisher:
        agent = gateway.start(*(f"--source={source}" for source in sources), query="&device=steady")
        agent.wait_for_log("there is no such port")
        agent.wait_for_log(f"Reading {mosquitto.url}")
        with SerialPort(tmp_path / "late") as late_port:
            for _ in range(2):
                late_port.wait_for_reader()
                late_port.write([BOOT_NOISE, *encode(Pump().read(50), "json"), b'{"current_a": 99'])
                late_port.wait_until_read()
                with late_port.path.resolve().open("rb"):  # Prevents reuse of the pseudo-terminal's number.
                    late_port.unplug()
                    gateway.send_readings(10)
                    publisher.publish("sensors/room", [b'{"temp_c": 4.5, "rh": 80}'] * 20, qos=1)
                    late_port.plug_in()
            assert agent.read_peak_rss_mib() < 64
            assert agent.stop() == 0
    wait_until(lambda: collector.count_readings("meter"))
    counts = {
        stream_report.device.rpartition("/")[2]: collector.count_readings(stream_report.device)
        for stream_report in collector.stream_reports
    }
    assert counts == {"late": 100, "steady": 20, "room": 40, "meter": counts["meter"]}
    assert {
        name: collector.compute_statistics()[name]["mean"] for name in ("flow", "volts")
    }.items() <= VALUES.items()
    assert "Traceback" not in agent.log


def test_sparkplug_and_vedirect_reach_the_collector_within_the_memory_budget(gateway, collector, mosquitto):
    source = f"{mosquitto.url}/spBv1.0/#"
    agent = gateway.start(f"--source={source}")
    agent.wait_for_log(f"Reading {mosquitto.url}")
    birth = encode_payload({"name": b"Flow", "alias": 1, "datatype": 9, "float": 2.5})
    with MqttPublisher(mosquitto.url) as publisher:

        def publish_birth():
            publisher.publish("spBv1.0/site/DBIRTH/edge/pump", [birth], qos=1)
            gateway.advance_time(1)
            return "First reading from site/edge/pump" in agent.log

        wait_until(publish_birth)
    gateway.port.wait_for_reader()
    gateway.port.write([encode_block(PID="0xA057", V=12_500)] * 20)
    gateway.port.wait_until_read()
    assert agent.read_peak_rss_mib() < 64
    assert agent.stop() == 0
    wait_until(lambda: {"Flow", "voltage_v"} <= collector.compute_statistics().keys())
    statistics = collector.compute_statistics()
    assert (statistics["Flow"]["mean"], statistics["voltage_v"]["mean"]) == (2.5, 12.5)
    assert statistics["voltage_v"]["count"] == 20


@pytest.mark.parametrize(("noise", "expected_warning"), [(b"", "is silent"), (garbage(3000), "baud")])
def test_port_without_readings_is_reopened_with_backoff(gateway, collector, noise, expected_warning):
    agent = gateway.start(reopen_after="1m")
    gateway.port.wait_for_reader()
    gateway.write_lines([noise])
    gateway.advance_time(61)
    gateway.port.wait_for_reader()
    assert expected_warning in agent.log
    gateway.advance_time(61)
    gateway.send_readings(100)  # Without backoff the port would be reopened now, and these would be lost.
    assert agent.stop() == 0
    collector.wait_for_readings(100)


def test_no_byte_is_dropped_at_921600_baud_while_the_agent_clusters_and_saves(gateway, collector):
    """Like a UART, the board has no flow control: bytes that overflow the port's buffer are lost."""
    samples = Pump(rate_hz=10).read(20_000)
    data = b"".join([header(samples), *encode(samples, "csv")])
    gateway.port.url = gateway.port.url.replace("4000000", str(FAST_BAUD))
    agent = gateway.start("--report-every", "200ms", real_time=True)
    chunk_bytes = FAST_BAUD // 10 // 100
    for start in range(0, len(data), chunk_bytes):
        chunk = data[start : start + chunk_bytes]
        assert gateway.port.write_nonblocking(chunk) == len(chunk)
        time.sleep(0.01)
    gateway.port.wait_until_read()
    assert agent.stop() == 0
    collector.wait_for_readings(len(samples.values))
    assert len(collector.stream_reports) > 5 and len(collector.stream_reports[-1].modes) > 1


def test_modbus_rtu_continues_despite_illegal_address_and_unresponsive_unit(gateway, collector):
    with serve_rtu_meters() as path:
        units = [
            f"--source=modbus://{path}?unit={unit}&registers=temp_c:0:int16:0.5,x:500" for unit in (1, 9)
        ]
        agent = gateway.start(*units)
        for text in ("First reading from unit-1", "illegal address", "unit=9 does not answer"):
            agent.wait_for_log(text)
        assert agent.stop() == 0
    wait_until(lambda: collector.reading_count)
    assert collector.compute_statistics()["temp_c"]["mean"] == VALUES["temp_c"]


def test_check_fails_for_register_that_device_rejects(tmp_path, mosquitto):
    with serve_tcp_meters(port := find_free_port()):
        result = run_edgesketch(
            *("check", "--gateway", "bench", "--broker", mosquitto.url, "--state-dir", tmp_path),
            *("--source", f"modbus://127.0.0.1:{port}?registers=temp_c:0:int16:0.5,absent:500"),
        )
    (failure,) = (line for line in result.stdout.splitlines() if line.startswith("FAILED"))
    assert (result.returncode, result.stderr) == (1, "")
    assert "refused to give absent" in failure and "gives temp_c.\n" in result.stdout


def test_named_pipe_without_writer_does_not_block_other_sources(gateway, collector, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    agent = gateway.start("--source", tmp_path / "pipe", "--report-every", "100ms")
    gateway.send_readings(10)
    collector.wait_for_readings(10)
    (tmp_path / "pipe").write_text("temp_c\n4.5\n4.7\n4.6")
    collector.wait_for_readings(13)
    assert agent.stop() == 0
