"""Persistence across restarts and power cuts, and recovery from disk errors and corruption."""

import contextlib
import os
import random
import shutil
import sqlite3
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from agent.storage.state_store import FILE_NAME
from firmware_sim import Pump
from tests.support.simulated_gateway import (
    START_UNIX_S,
    FakeCollector,
    SimulatedGateway,
    get_record_only_settings,
    simulate_full_disk,
)
from transport.errors import UserError

GOLDEN = Path(__file__).parent / "golden" / "state-v1.sqlite"
NOBODY_UID = 65534


def cut_power(site, directory):
    """Restart `site` from a copy, in `directory`, of its state files as they are now."""
    shutil.copytree(site.settings.state_dir, directory)
    site.gateway.close()
    site.settings = replace(site.settings, state_dir=directory)
    site.start()


def run_pump(site, duration_s):
    pump = Pump()
    site.run(duration_s, 30, lambda: site.add_readings(pump.read(30).values, pump.channels))


def get_mode_centres(site):
    return {mode.id: mode.centre for mode in site.gateway.streams[None].get_modes()}


def build_offline_backlog(directory):
    site = SimulatedGateway(directory, stream_settings=get_record_only_settings, report_every_s=10)
    site.set_online(False)
    site.run(600, 5, lambda: site.add_readings(np.arange(5)))
    return site


@pytest.mark.parametrize("duration_s", [54, 109, 110, 299, 301, 354])
def test_power_cut_loses_at_most_one_minute(tmp_path, duration_s):
    site = SimulatedGateway(tmp_path / "before", stream_settings=get_record_only_settings)
    site.run(duration_s, 1, lambda: site.add_readings([site.now_s]))
    cut_power(site, tmp_path / "after")
    site.run(5)
    statistics = site.collector.compute_statistics()["a"]
    assert duration_s - 60 <= statistics["count"] == statistics["max"] + 1


def test_staggered_checkpoints_save_each_stream_within_one_minute(ram_path):
    site = SimulatedGateway(
        ram_path / "before", stream_settings=get_record_only_settings, report_every_s=3600
    )
    site.run(115, 1, lambda: [site.add_readings([site.now_s], device=str(device)) for device in range(200)])
    cut_power(site, ram_path / "after")
    site.run(5)
    reading_counts = [stream_report.readings for stream_report in site.collector.stream_reports]
    assert len(reading_counts) == 200 and min(reading_counts) >= 115 - 60 and len(set(reading_counts)) > 4


def test_clean_shutdown_preserves_readings_and_mode_ids(tmp_path):
    site = SimulatedGateway(tmp_path)
    site.set_online(False)
    run_pump(site, 7200)
    site.stop()
    before = get_mode_centres(site)
    site.is_online = True
    site.start()
    site.run(5)
    assert len(before) > 1 and get_mode_centres(site) == before
    assert site.collector.reading_count == 7200


def test_new_modes_survive_power_cut_in_first_hour(tmp_path):
    site = SimulatedGateway(tmp_path / "before")
    site.run(600, 5, lambda: site.add_readings([0, 50] * 5))
    before = get_mode_centres(site)
    cut_power(site, tmp_path / "after")
    assert len(before) == 2 and get_mode_centres(site).keys() == before.keys()


def test_version_1_state_file_loads(tmp_path):
    shutil.copy(GOLDEN, tmp_path / FILE_NAME)
    site = SimulatedGateway(tmp_path, now_s=900)  # The golden run ended at this time.
    site.run(5)
    assert not site.gateway.active_faults
    assert site.collector.reading_count == 880
    assert min(stream_report.start_s for stream_report in site.collector.stream_reports) == pytest.approx(
        START_UNIX_S, abs=0.01
    )
    assert sorted(round(centre["a"]) for centre in get_mode_centres(site).values()) == [0, 50]


def test_state_directory_lock_rejects_second_agent(tmp_path):
    first = SimulatedGateway(tmp_path)
    with pytest.raises(UserError, match="Another agent is using the state directory"):
        SimulatedGateway(tmp_path)
    first.stop()
    assert not SimulatedGateway(tmp_path).gateway.active_faults


def test_renamed_gateway_quarantines_state_and_publishes_no_backlog(tmp_path):
    build_offline_backlog(tmp_path).stop()
    site = SimulatedGateway(tmp_path, name="other")
    site.run(5)
    assert site.collector.reading_count == 0
    assert "belongs to the gateway 'site'" in site.gateway.active_faults["renamed"]
    assert (tmp_path / f"{FILE_NAME}.renamed-1").exists()


def test_full_disk_logs_one_fault_and_commits_after_recovery(tmp_path, caplog):
    site = build_offline_backlog(tmp_path / "before")
    with simulate_full_disk():
        site.run(3000, 5, lambda: site.add_readings(np.arange(5)))
    assert "Cannot write the state" in site.gateway.active_faults["disk"]
    assert len(caplog.records) == 1
    site.run(60)
    assert not site.gateway.active_faults
    site.is_online = True
    cut_power(site, tmp_path / "after")
    site.run(5)
    assert site.collector.reading_count == 3600


def test_reports_are_delivered_when_disk_is_full_at_start(tmp_path):
    with simulate_full_disk():
        site = SimulatedGateway(tmp_path, stream_settings=get_record_only_settings)
        site.run(600, 5, lambda: site.add_readings(np.arange(5)))
        site.stop()
    assert site.collector.reading_count == 600
    assert list(site.gateway.active_faults) == ["disk"]


def test_outbox_merges_without_loss_with_no_disk_or_broker():
    site = SimulatedGateway(
        stream_settings=get_record_only_settings, memory_bytes=2_400_000, report_every_s=10
    )
    site.set_online(False)
    site.run(
        100, 10, lambda: [site.add_readings(range(24), "abcdefghijklmnopqrstuvwx", str(n)) for n in range(12)]
    )
    site.gateway.flush()
    assert site.gateway.unacknowledged_count < 50
    site.set_online()
    site.run(5)
    assert site.collector.reading_count == 120


def test_agent_runs_when_state_directory_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    site = SimulatedGateway(tmp_path / "file" / "state")
    site.add_readings([1.0])
    site.stop()
    assert (site.collector.reading_count, list(site.gateway.active_faults)) == (1, ["disk"])


@contextlib.contextmanager
def make_read_only(directory):
    for path in [*directory.iterdir(), directory]:
        path.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or NOBODY_UID)  # Root bypasses file permissions.
    try:
        yield
    finally:
        os.seteuid(user)
        directory.chmod(0o755)


@pytest.mark.parametrize("clean_stop", [True, False])
def test_backlog_on_read_only_storage_is_delivered(tmp_path, clean_stop):
    site = build_offline_backlog(tmp_path)
    if clean_stop:
        site.stop()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(shutil.copytree(tmp_path, name, dirs_exist_ok=True))
        with make_read_only(directory):
            site = SimulatedGateway(directory, now_s=site.now_s, stream_settings=get_record_only_settings)
            site.add_readings([1.0])
            site.stop()
    assert (site.collector.reading_count, list(site.gateway.active_faults)) == (601, ["disk"])


def test_invalid_state_file_is_quarantined_and_replaced(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"garbage" * 1000)
    site = SimulatedGateway(tmp_path)
    assert "is damaged" in site.gateway.active_faults["damaged"]
    site.stop()
    assert (tmp_path / f"{FILE_NAME}.damaged-1").read_bytes() == b"garbage" * 1000
    assert not SimulatedGateway(tmp_path).gateway.active_faults


def test_newer_format_version_is_quarantined(tmp_path):
    build_offline_backlog(tmp_path).stop()
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        database.execute("PRAGMA user_version = 2")
    site = SimulatedGateway(tmp_path)
    assert "version 2" in site.gateway.active_faults["damaged"]
    assert site.gateway.unacknowledged_count == 0


def test_single_bit_flip_loses_one_record(tmp_path):
    build_offline_backlog(tmp_path).stop()
    data = bytearray((tmp_path / FILE_NAME).read_bytes())
    data[data.index(b"totals", len(data) // 2) + 12] ^= 1
    (tmp_path / FILE_NAME).write_bytes(data)
    site = SimulatedGateway(tmp_path, now_s=600, stream_settings=get_record_only_settings)
    site.run(5)
    assert (site.collector.reading_count, list(site.gateway.active_faults)) == (590, ["damaged"])


def test_random_corruption_is_detected_and_not_fatal(ram_path, iteration_count=150):
    build_offline_backlog(ram_path / "valid").stop()
    valid = (ram_path / "valid" / FILE_NAME).read_bytes()
    for seed in range(iteration_count):
        rng, data, directory = random.Random(seed), bytearray(valid), ram_path / str(seed)
        offset, length = rng.randrange(1, rng.choice([100, 1024, len(data)])), rng.choice([1, 1, 16, 1024])
        data[offset : offset + length] = rng.choice([rng.randbytes(length), bytes(length), b""])
        directory.mkdir()
        (directory / FILE_NAME).write_bytes(data)
        site = SimulatedGateway(directory, stream_settings=get_record_only_settings)
        site.run(3)
        assert site.collector.reading_count == 600 or "damaged" in site.gateway.active_faults, seed
        assert all(
            stream_report.totals.to_statistics()["a"]["mean"] == 2
            for stream_report in site.collector.stream_reports
        ), seed
        site.stop()
        assert "disk" not in site.gateway.active_faults, seed


def test_stream_can_switch_to_source_time_between_runs(tmp_path):
    site = SimulatedGateway(tmp_path)
    run_pump(site, 3600)
    site.stop()
    before, site.collector = get_mode_centres(site), FakeCollector()
    site.start()
    site.add_readings(Pump().read(2).values, Pump().channels, times=[1.7e9, 1.7e9 + 1])
    site.stop()
    assert [
        (stream_report.start_s, stream_report.readings) for stream_report in site.collector.stream_reports
    ] == [(1.7e9, 2)]
    assert get_mode_centres(site).keys() == before.keys()


@pytest.mark.parametrize("zero_byte_count", [0, 100_000])
@pytest.mark.parametrize("is_clean_stop", [False, True])
def test_zero_filled_state_file_is_replaced_by_backup(ram_path, zero_byte_count, is_clean_stop):
    site = SimulatedGateway(ram_path)
    rng = np.random.default_rng(0)
    site.run(300, 10, lambda: site.add_readings(rng.normal(size=20) + 50 * rng.integers(2)))
    mode_ids = set(get_mode_centres(site))
    site.run(900, 100)
    site.stop() if is_clean_stop else site.gateway.close()
    (ram_path / FILE_NAME).write_bytes(bytes(zero_byte_count))
    site.start()
    assert "the last backup" in site.gateway.active_faults["damaged"]
    assert set(get_mode_centres(site)) == mode_ids == {1, 2}
    site.stop()
    (ram_path / FILE_NAME).unlink()
    site.start()
    assert not site.gateway.streams and not site.gateway.active_faults
