"""`edgesketch replay` as a process, compared with a script that feeds the same file to river's DBSTREAM."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.results import BenchmarkResult, measure_python_process
from firmware_sim import Pump

_START_S = 1_780_000_000
# DBSTREAM is quickest when its radius gives each mode one micro-cluster.
_TUNED_RADIUS = 8.0
# Each peer's name, its arguments, and the target ratio on a million rows.
_PEERS = (
    ("DBSTREAM with its default radius", ["1.0"], 3),
    ("tuned DBSTREAM", [str(_TUNED_RADIUS)], 3),
    ("tuned DBSTREAM + HalfSpaceTrees", [str(_TUNED_RADIUS), "score"], 10),
)
_PEER_SCRIPT = """
import csv, sys
from river.cluster import DBSTREAM

model = DBSTREAM(clustering_threshold=float(sys.argv[2]))
detector = None
if sys.argv[3:]:
    from river.anomaly import HalfSpaceTrees

    detector = HalfSpaceTrees(seed=0)
with open(sys.argv[1], newline="") as file:
    rows = csv.reader(file)
    _, *channels = next(rows)
    for _, *cells in rows:
        reading = dict(zip(channels, map(float, cells)))
        model.learn_one(reading)
        if detector is not None:
            detector.score_one(reading)
            detector.learn_one(reading)
"""
# The radius gives each device one micro-cluster. An empty cell repeats the device's previous value.
_FLEET_PEER_SCRIPT = """
import collections, csv, gzip, sys
from river.cluster import DBSTREAM

models = collections.defaultdict(lambda: DBSTREAM(clustering_threshold=1e6))
with gzip.open(sys.argv[1], "rt", newline="") as file:
    rows = csv.reader(file)
    _, _, *channels = next(rows)
    latest = collections.defaultdict(lambda: dict.fromkeys(channels, 0.0))
    for _, device, *cells in rows:
        latest[device] = latest[device] | {name: float(cell) for name, cell in zip(channels, cells) if cell}
        models[device].learn_one(latest[device])
"""


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    with tempfile.TemporaryDirectory() as directory:
        for row_count in 1_000_000, 10_000:
            yield from _compare_with_peers(write_log(Path(directory, "pump.csv"), row_count), row_count)
    if data_directory:
        log_path = data_directory / "streams/beijing_fleet.csv.gz"
        cpu_s, result = _time_replay(log_path)
        peer_s, *_ = measure_python_process("-c", _FLEET_PEER_SCRIPT, log_path)
        row_count = sum(stream["readings"] for stream in result["streams"])
        stream_count = len(result["streams"])
        description = f"`replay` of the Beijing stations: {stream_count} streams, {row_count:,} hourly rows"
        yield BenchmarkResult(
            description,
            f"{cpu_s:.1f} s: {peer_s / cpu_s:.2f}×",
            f"`csv` + a DBSTREAM each, with one micro-cluster: {peer_s:.1f} s",
            "1×",
            cpu_s <= peer_s,
        )


def write_log(path: Path, row_count: int) -> Path:
    samples = Pump(seed=3, start_s=_START_S).read(row_count)
    times = pd.Index(pd.to_datetime(samples.times, unit="s"), name="time")
    pd.DataFrame(samples.values, times, samples.channels).to_csv(path)
    return path


def _compare_with_peers(log_path: Path, row_count: int) -> Iterator[BenchmarkResult]:
    replay_s, result = min((_time_replay(log_path) for _ in range(2)), key=lambda run: run[0])
    assert result["streams"][0]["readings"] == row_count
    has_target = row_count >= 1_000_000
    for name, arguments, target in _PEERS:
        peer_s, *_ = measure_python_process("-c", _PEER_SCRIPT, log_path, *arguments)
        yield BenchmarkResult(
            f"`replay` of a CSV of {row_count:,} rows, six channels at 1 Hz, the whole process",
            f"{replay_s:.2f} s: {peer_s / replay_s:.1f}×",
            f"`csv` + {name}: {peer_s:.2f} s",
            f"{target}×" if has_target else "",
            peer_s / replay_s >= target if has_target else None,
        )


def _time_replay(log_path: Path) -> tuple[float, dict]:
    cpu_s, _, output = measure_python_process("-m", "edgesketch", "replay", log_path, "--json")
    return cpu_s, json.loads(output)
