"""The peak resident size of an agent process, under load and with malicious input."""

import json
import random
import re
import resource
import subprocess
import sys

import numpy as np
import pytest

from firmware_sim import MqttPublisher, Pump, encode, header
from tests.support.input_mixes import measure_mix
from tests.support.processes import run_edgesketch, wait_until


def send_csv(gateway, count):
    samples = Pump(rate_hz=10).read(count)
    gateway.write_lines([header(samples), *encode(samples, "csv")])


def flush_and_measure_peak_mib(gateway, collector, count):
    """Return the peak resident size after `count` readings have been reported and checkpointed."""
    gateway.advance_time(3600)
    collector.wait_for_readings(count)
    gateway.advance_time(3600)
    return gateway.process.read_peak_rss_mib()


def test_releasing_library_pages_lowers_resident_size_and_code_still_runs():
    script = """
import numpy, pathlib
from agent.process_tuning import release_library_pages
for step in int, release_library_pages:
    step()
    print(pathlib.Path("/proc/self/statm").read_text().split()[2])
print(numpy.arange(4) @ numpy.arange(4))
"""
    before, after, product = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert (before - after) * resource.getpagesize() > 2**20 and product == 14


def test_million_readings_fit_in_default_budget(gateway, collector):
    gateway.start()
    send_csv(gateway, 1_000_000)
    assert flush_and_measure_peak_mib(gateway, collector, 1_000_000) < 64


def test_insufficient_budget_error_suggests_minimum_that_holds_under_load(gateway, collector):
    flags = ("--broker", gateway.broker_url, "--gateway", gateway.name, "--memory", "20MiB")
    result = run_edgesketch("agent", "--source", gateway.port.url, *flags, stdin=subprocess.DEVNULL)
    assert result.returncode == 1
    min_budget_mib = int(re.fullmatch(r"Error: .* too small.* --memory (\d+)MiB\.\n", result.stderr)[1])
    assert min_budget_mib <= 54
    gateway.start("--memory", f"{min_budget_mib}MiB")
    send_csv(gateway, 200_000)
    assert flush_and_measure_peak_mib(gateway, collector, 200_000) < min_budget_mib


@pytest.mark.parametrize("channel_count", [1, 250])
def test_shortest_and_widest_lines_fit_in_small_budget(gateway, collector, tmp_path, channel_count):
    count = 300_000 // channel_count
    digits = np.random.default_rng(0).integers(10, size=(count, channel_count))
    names = ",".join(f"c{index}" for index in range(channel_count))
    np.savetxt(tmp_path / "log.csv", digits, "%d", ",", header=names, comments="")
    gateway.start("--memory", "55MiB", "--source", tmp_path / "log.csv", "--report-every", "1s")
    gateway.write_lines([(tmp_path / "log.csv").read_bytes()])
    collector.wait_for_readings(2 * count)
    assert gateway.process.read_peak_rss_mib() < 55


def test_two_hundred_streams_fit_in_the_default_budget(gateway, collector):
    gateway.start()
    lines = [line[1:] for line in encode(Pump().read(20_000), "json")]
    for iteration in range(5):
        gateway.write_lines(
            b'{"device": "d%d", %s'
            % (device, lines[(97 * device + 41 * (100 * iteration + row)) % len(lines)])
            for row in range(100)
            for device in range(200)
        )
        gateway.advance_time(100)
    assert flush_and_measure_peak_mib(gateway, collector, 100_000) < 64


def test_malicious_input_is_rejected_and_counted_without_affecting_valid_stream(
    gateway, collector, mosquitto
):
    rng = random.Random(1)
    agent = gateway.start("--source", f"{mosquitto.url}/in/#", query="&device=healthy")
    agent.wait_for_log(f"Reading {mosquitto.url}")
    gateway.send_readings(100)
    agent.wait_for_log("First reading from healthy")
    with MqttPublisher(mosquitto.url) as publisher:

        def publish_payloads(topic, *payloads):
            publisher.publish(f"in/{topic}", payloads, qos=1)
            gateway.send_readings(100)

        publish_payloads("huge", bytes(100_000_000))
        publish_payloads(
            "extreme",
            *(b'{"a": %s, "b": 1.5}' % value for value in (b"1e308", b"-1e308", b"1e-320", b"2") * 50),
        )
        for channel_count in (1000, 250):
            rows = ({f"c{n}": round(rng.gauss(), 3) for n in range(channel_count)} for _ in range(100))
            publish_payloads(f"wide{channel_count}", *(json.dumps(row).encode() for row in rows))
        publish_payloads("flood", *[b'{"a": 1.5, "b": 2.5}'] * 20_000)
        for first in range(0, 10_000, 500):
            for index in range(first, first + 500):
                publisher.publish(f"in/device{index}", [b'{"temp_c": 1.5, "rh": 40}'])
            publish_payloads("last", b"{}")
    gateway.write_lines([b"x" * 5_000_000, b"\n"])
    gateway.send_readings(100)
    gateway.advance_time(86_400)
    wait_until(lambda: collector.count_readings("healthy") >= gateway.sent_count)
    gateway.advance_time(3600)
    assert agent.read_peak_rss_mib() < 64
    assert agent.stop() == 0
    assert collector.count_readings("healthy") == gateway.sent_count
    counters = collector.counted[-1][0].counters
    assert counters["message too large"] == 1
    assert counters["no memory for another stream"] > 5000
    assert any("channels" in reason for reason in counters)
    assert len(agent.log.splitlines()) < 150


@pytest.mark.parametrize("seed", [2, 3])
def test_seeded_mix_of_floods_fits_in_default_budget(tmp_path, seed):
    peaks = measure_mix(seed, tmp_path, flood_count=3)
    assert peaks[-1][1] < 64, peaks
