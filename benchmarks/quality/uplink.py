"""The uplink traffic and the storage writes of a pump at 10 Hz, and the uplink traffic of hourly streams."""

import gzip
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.results import BenchmarkResult
from firmware_sim import Greenhouse, Pump
from summaries.units import DAY_S, HOUR_S
from tests.support.simulated_gateway import START_UNIX_S, SimulatedGateway
from transport.protocol.messages import HostHealth

HOST_HEALTH = HostHealth(58_000_000, 2**26, 20_000_000_000, 48.5)
RATE_HZ = 10
STEP_S = 5
HOURLY_DAYS = 90
HOURLY_STEP_S = 300


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    yield from _measure_fast_stream()
    boards = [
        kind(rate_hz=1 / HOUR_S, start_s=START_UNIX_S).read(24 * HOURLY_DAYS) for kind in (Pump, Greenhouse)
    ]
    log = pd.concat([pd.DataFrame(board.values, columns=board.channels) for board in boards], axis=1)
    yield _measure_hourly_stream("a simulated pump and greenhouse", log)
    if data_directory:
        fleet = pd.read_csv(data_directory / "streams/beijing_fleet.csv.gz", index_col="device")
        log = fleet.loc["aotizhongxin"].drop(columns="time").head(24 * HOURLY_DAYS)
        yield _measure_hourly_stream("Beijing's first station", log)


def _measure_hourly_stream(name: str, log: pd.DataFrame) -> BenchmarkResult:
    gateway = SimulatedGateway(measure_host=lambda: HOST_HEALTH)
    for values in log.to_numpy():
        if not np.isnan(values).all():
            gateway.add_readings(values, log.columns)
        gateway.run(HOUR_S, HOURLY_STEP_S)
    gateway.stop()
    assert gateway.collector.reading_count == len(log.dropna(how="all"))
    times = pd.to_datetime(START_UNIX_S + HOUR_S * np.arange(len(log)), unit="s")
    csv_bytes = len(log.set_index(times).to_csv())
    sent_bytes = sum(len(message.payload) for message in gateway.published)
    return BenchmarkResult(
        f"{len(log.columns)} channels hourly for {HOURLY_DAYS} days, {name}, all uplink payloads",
        f"{sent_bytes / HOURLY_DAYS:,.0f} bytes a day, {csv_bytes / sent_bytes:.2f}× fewer",
        f"CSV {csv_bytes / HOURLY_DAYS:,.0f}",
        "2× fewer",
        csv_bytes >= 2 * sent_bytes,
    )


def _measure_fast_stream() -> Iterator[BenchmarkResult]:
    pump, json_bytes, gzip_bytes, lines = Pump(rate_hz=RATE_HZ), 0, 0, []

    def add_readings() -> None:
        nonlocal json_bytes, gzip_bytes
        values = pump.read(RATE_HZ * STEP_S).values
        gateway.add_readings(values, pump.channels)
        lines.extend(
            json.dumps(dict(zip(pump.channels, row, strict=True)), separators=",:") for row in values.tolist()
        )
        if len(lines) >= 300 * RATE_HZ:  # The peer also sends every five minutes.
            text = "\n".join(lines).encode()
            json_bytes, gzip_bytes = json_bytes + len(text), gzip_bytes + len(gzip.compress(text, 6))
            lines.clear()

    # /tmp is often a tmpfs, whose writes the kernel does not count.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        before_bytes = _read_written_bytes()
        gateway = SimulatedGateway(Path(directory))
        gateway.run(DAY_S, STEP_S, add_readings)
        gateway.stop()
        written_bytes = _read_written_bytes() - before_bytes
    assert gateway.collector.reading_count == DAY_S * RATE_HZ

    sent_bytes = sum(len(message.payload) for message in gateway.published)
    description = f"{len(pump.channels)} channels at {RATE_HZ} Hz for a day"
    for peer, peer_bytes, target in (
        ("JSON with no times", json_bytes, 100),
        ("gzipped JSON", gzip_bytes, 10),
    ):
        yield BenchmarkResult(
            f"{description}, all uplink payloads",
            f"{sent_bytes / 1e6:.2f} MB, {peer_bytes / sent_bytes:.0f}× fewer",
            f"{peer} {peer_bytes / 1e6:.1f} MB",
            f"{target}× fewer",
            peer_bytes >= target * sent_bytes,
        )
    yield BenchmarkResult(
        f"{description}, written to the card",
        f"{written_bytes / 1e6:.0f} MB",
        target="under 50 MB",
        is_met=0 < written_bytes < 50e6,
    )


def _read_written_bytes() -> int:
    """Return the size of the pages that this process has dirtied. It excludes the file system's journal."""
    return int(Path("/proc/self/io").read_text().partition("\nwrite_bytes:")[2].split()[0])
