"""An agent process under clock errors and storage failures."""

import resource
from pathlib import Path

import pytest

from tests.support.agent_process import BrokerCollector
from tests.support.processes import wait_until

YEAR_S = 365 * 86_400


def test_report_times_are_corrected_after_unset_clock_and_clock_jumps(gateway, mosquitto):
    mosquitto.kill()
    gateway.set_wall_clock(5.0)
    gateway.start("--report-every", "5m")
    true_times_s, lag_s = [], 86_400  # Start a day early, so that no timestamp is in the future.
    for error_s in (None, -YEAR_S, 10 * YEAR_S):
        if error_s:
            gateway.set_wall_clock(gateway.true_unix_s + error_s)
        true_times_s.append(gateway.true_unix_s - lag_s)
        gateway.send_readings(3000)
        gateway.advance_time(301)
    gateway.set_wall_clock(gateway.true_unix_s - lag_s)
    gateway.advance_time(0)
    mosquitto.start()
    with BrokerCollector(mosquitto.url) as collector:
        assert gateway.process.stop() == 0
        collector.wait_for_readings(gateway.sent_count)
    stream_reports = [stream_report for stream_report in collector.stream_reports if stream_report.readings]
    assert [stream_report.start_s for stream_report in stream_reports] == pytest.approx(true_times_s, abs=60)
    # If the ten-year jump had decayed the summary, the shares would reflect only the last 3000 readings.
    shares = sorted(mode.share for mode in stream_reports[-1].modes)
    modes = type(gateway.board)(seed=1).read(gateway.sent_count).modes.tolist()
    assert shares[-1] == pytest.approx(max(map(modes.count, set(modes))) / len(modes), abs=0.05)


def test_agent_keeps_reporting_while_disk_is_full_and_resumes_saving(gateway, collector):
    agent = gateway.start("--report-every", "1m")
    limits = resource.prlimit(agent.popen.pid, resource.RLIMIT_FSIZE)
    # The limit also applies to the log file, which stays below it.
    resource.prlimit(agent.popen.pid, resource.RLIMIT_FSIZE, (4000, limits[1]))
    for _ in range(10):
        gateway.send_readings(100)
        gateway.advance_time(61)
    collector.wait_for_readings(1000)
    assert "full or read-only" in collector.wait_for_problem("disk")
    assert agent.log.count("Cannot write the state") == 1
    resource.prlimit(agent.popen.pid, resource.RLIMIT_FSIZE, limits)
    gateway.advance_time(61)
    assert "being saved again" in agent.log


def test_agent_reports_despite_unwritable_state_directory(gateway, collector):
    gateway.state_dir = gateway.port.path / "state"  # Permissions would not stop root.
    agent = gateway.start()
    gateway.send_readings(100)
    assert agent.stop() == 0
    collector.wait_for_readings(100)
    assert "Cannot write the state" in agent.log


def test_shutdown_without_disk_or_broker_warns_of_data_loss(gateway, mosquitto):
    mosquitto.kill()
    gateway.state_dir = gateway.port.path / "state"
    agent = gateway.start()
    gateway.send_readings(100)
    assert agent.stop() == 0
    assert "may be lost" in agent.log and "Reports kept" not in agent.log


def test_corrupt_state_file_is_quarantined_and_agent_continues(gateway, collector):
    gateway.state_dir.mkdir()
    (gateway.state_dir / "state.db").write_bytes(
        corrupt_bytes := b"SQLite format 3\0" + bytes(range(256)) * 40
    )
    agent = gateway.start()
    gateway.send_readings(100)
    assert agent.stop() == 0
    collector.wait_for_readings(100)
    assert "is damaged" in agent.log
    assert [path.read_bytes() for path in gateway.state_dir.glob("*damaged-1")] == [corrupt_bytes]


def test_one_stream_writes_under_50_mb_per_day(gateway, collector):
    def read_written_bytes():
        """Return the bytes that the agent has written, in whole blocks if the file system counts them."""
        io_counters = dict(
            line.split(": ") for line in Path(f"/proc/{agent.popen.pid}/io").read_text().splitlines()
        )
        return max(int(io_counters["write_bytes"]), int(io_counters["wchar"]))

    agent = gateway.start()
    gateway.send_readings(20_000)
    wait_until(lambda: gateway.advance_time(300) or collector.reading_count)
    before_bytes, hour_count = read_written_bytes(), 2
    for _ in range(hour_count * 60):
        gateway.send_readings(60)
        gateway.advance_time(60)
    assert 0 < (read_written_bytes() - before_bytes) * 24 / hour_count < 50_000_000
