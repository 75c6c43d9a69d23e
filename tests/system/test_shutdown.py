"""Graceful shutdown, SIGKILL and restart of an agent process."""

import gzip
import random
import re
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

from firmware_sim import Pump, encode, header
from tests.support.processes import run_edgesketch, wait_until


def test_graceful_shutdown_preserves_readings_and_mode_ids(gateway, collector):
    values, modes = [], []
    for signal_number, count in ((signal.SIGTERM, 20_000), (signal.SIGINT, 500)):
        agent = gateway.start(real_time=True)
        values.append(gateway.send_readings(count).values)
        gateway.write_lines([b'{"current_a": 1'])  # A line that the shutdown truncates.
        agent.popen.send_signal(signal_number)
        assert agent.popen.wait(90) == 0, agent.log
        collector.wait_for_readings(gateway.sent_count)
        modes.append({mode.id: mode.centre["current_a"] for mode in collector.stream_reports[-1].modes})
    assert collector.compute_statistics()["current_a"]["mean"] == pytest.approx(
        np.vstack(values)[:, 0].mean(), rel=1e-9
    )
    assert len(modes[0]) > 1
    assert {mode_id: modes[1][mode_id] for mode_id in modes[0]} == pytest.approx(modes[0], abs=0.5)
    assert (
        wait_until(lambda: not collector.get_statuses()[-1].online) and collector.get_statuses()[-1].stopped
    )


def test_shutdown_without_broker_saves_readings_for_next_start(gateway, collector, mosquitto):
    mosquitto.kill()
    gateway.start()
    gateway.send_readings(300)
    assert gateway.process.stop() == 0
    mosquitto.start()
    gateway.start()
    collector.wait_for_readings(300)


def test_sigkill_loses_at_most_one_minute_and_duplicates_no_readings(gateway, collector):
    """Each run sends 0, 1, 2… on its own channel, so the totals identify the delivered readings."""
    rng, run_channels, checkpointed_count = random.Random(6), ["a", "b", "c", "d"], 100

    def send_sequence(channel, numbers):
        gateway.port.write(b'{"%s": %d}\n' % (channel.encode(), number) for number in numbers)

    for channel, report_every in zip(run_channels, ("5m", "20ms", "5m", "20ms"), strict=True):
        gateway.start("--report-every", report_every, query="&keep=*")
        send_sequence(channel, range(checkpointed_count))
        gateway.port.wait_until_read()
        gateway.advance_time(60)
        kill_timer = threading.Timer(rng.uniform(0.05, 0.4), gateway.process.kill)
        kill_timer.start()
        for number in range(checkpointed_count, checkpointed_count + 300):
            if kill_timer.is_alive():
                send_sequence(channel, [number])
                time.sleep(0.002)
        kill_timer.join()
        assert wait_until(lambda: collector.get_statuses() and not collector.get_statuses()[-1].online)
    gateway.start()
    wait_until(lambda: collector.stream_reports and set(collector.compute_statistics()) == set(run_channels))
    assert gateway.process.stop() == 0
    for statistics in collector.compute_statistics().values():
        assert statistics["count"] == statistics["max"] + 1 >= checkpointed_count
        assert statistics["mean"] == pytest.approx(statistics["max"] / 2)
    assert not collector.quarantined


def test_file_and_stdin_are_read_to_eof_as_separate_streams(tmp_path, mosquitto, collector):
    samples = Pump().read(3000)
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(b"".join([header(samples), *encode(samples, "csv")])))
    result = run_edgesketch(
        *("agent", "--source", tmp_path / "log.csv.gz", "--source", "-", "--broker", mosquitto.url),
        *("--gateway", "bench", "--state-dir", tmp_path / "state"),
        input="temp_c,rh\n21.5,40\n21.7,43\n21.6,41",
    )
    assert result.returncode == 0, result.stderr
    collector.wait_for_readings(3003)
    assert (collector.count_readings("log"), collector.count_readings("stdin")) == (3000, 3)


def test_file_input_uses_its_own_timestamps(tmp_path, mosquitto, collector):
    rows = "".join(f"2024-03-01T{hour:02}:00:00Z,{20 + hour % 3}\n" for hour in range(24))
    (tmp_path / "day.csv").write_text(f"time,temp_c\n{rows}")
    flags = ("--broker", mosquitto.url, "--gateway", "bench", "--state-dir", tmp_path / "state")
    with (tmp_path / "day.csv").open() as file:
        assert run_edgesketch("agent", "--source", "-", *flags, stdin=file).returncode == 0
    collector.wait_for_readings(24)
    assert collector.stream_reports[0].start_s == pytest.approx(1_709_251_200, abs=3600)


def test_shutdown_interrupts_reading_of_long_file(tmp_path, mosquitto, collector, start_edgesketch):
    rows = "".join(f"{1_400_000_000 + 3600 * hour},{hour % 7 + 0.5}\n" for hour in range(50_000))
    (tmp_path / "years.csv").write_text(f"time,temp_c\n{rows}")
    flags = ("--broker", mosquitto.url, "--gateway", "bench", "--state-dir", tmp_path / "state")
    agent = start_edgesketch("agent", "--source", tmp_path / "years.csv", *flags)
    agent.wait_for_log("First reading")
    assert agent.stop() == 0
    read_count = int(re.search(r"Stopped after ([\d,]+)", agent.log)[1].replace(",", ""))
    assert 0 < read_count < 50_000
    collector.wait_for_readings(read_count)


def test_second_agent_cannot_lock_same_state_directory(gateway):
    gateway.start()
    flags = ("--broker", gateway.broker_url, "--gateway", gateway.name, "--state-dir", gateway.state_dir)
    result = run_edgesketch("agent", "--source", "-", *flags, stdin=subprocess.DEVNULL)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Another agent") and result.stderr.count("\n") == 1


def test_blocked_event_loop_stops_watchdog_notifications_but_not_port_reads(gateway, collector):
    agent = gateway.start()
    assert gateway.receive_notifications()[0] == "READY=1"
    with gateway.block_event_loop():
        gateway.receive_notifications()
        gateway.send_readings(1500)  # Far more than the port's buffer holds.
        time.sleep(0.3)  # Thirty tick intervals, during which no notification is expected.
        assert gateway.receive_notifications() == []
    gateway.wait_for_ticks(1)
    assert agent.stop() == 0
    collector.wait_for_readings(1500)


def test_shutdown_notifies_systemd(gateway):
    assert gateway.start(real_time=True).stop() == 0
    assert "STOPPING=1" in gateway.receive_notifications()


def test_unreadable_file_sets_exit_code_without_stopping_other_sources(gateway, collector, tmp_path):
    (tmp_path / "cut.csv.gz").write_bytes(b"\x1f\x8b\x08 not gzip at all")
    agent = gateway.start("--source", tmp_path / "cut.csv.gz")
    agent.wait_for_log("The other sources go on")
    gateway.send_readings(10)
    assert agent.stop() == 1
    collector.wait_for_readings(10)
    assert "Traceback" not in agent.log
