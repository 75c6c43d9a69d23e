"""The CPU time and memory of `replay` with ten times the readings, channels, streams or events."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.results import BenchmarkResult, measure_python_process

_BASE_COUNTS = frozendict(readings=60_000, channels=6, streams=1, events=0)
# The smaller of the two counts of each dimension, and the other counts where they differ from the base.
_CASES = frozendict(
    readings={"readings": 200_000},
    channels={"channels": 25, "readings": 30_000},
    streams={"streams": 20, "readings": 3000},
    events={"events": 100, "readings": 400_000},
)
_READING_INTERVAL_S, _DWELL_READINGS, _FAULT_READINGS = 60, 40, 20


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.csv")
        for dimension, overrides in _CASES.items():
            counts, runs = dict(_BASE_COUNTS | overrides), []
            for count in counts[dimension], 10 * counts[dimension]:
                write_log(path, *(counts | {dimension: count}).values())
                cpu_s, peak_mib, output = measure_python_process("-m", "edgesketch", "replay", path, "--json")
                event_count = sum(len(stream["events"]) for stream in json.loads(output)["streams"])
                runs.append((cpu_s, f"{count:,}: {cpu_s:.1f} s, {peak_mib:.0f} MiB, {event_count:,} events"))
            (small_s, small_text), (large_s, large_text) = runs
            yield BenchmarkResult(
                f"`replay` with ten times the {dimension}",
                f"{large_s / small_s:.1f}× the time. {small_text}; {large_text}",
                target="at most 10×",
                is_met=large_s <= 10 * small_s,
            )


def write_log(
    path: Path, reading_count: int, channel_count: int, stream_count: int, fault_count: int
) -> None:
    """Write streams of `reading_count` readings, which visit three modes, with faults at random times."""
    rng = np.random.default_rng(0)
    modes = np.arange(reading_count) // _DWELL_READINGS % 3
    values = rng.uniform(-10, 10, (3, channel_count))[modes, None] + rng.normal(
        size=(reading_count, stream_count, channel_count)
    )
    for start in rng.integers(reading_count // 10, reading_count, fault_count):
        values[start : start + _FAULT_READINGS, :, rng.integers(channel_count)] += 60
    times = pd.date_range("2024-01-01", periods=reading_count, freq=f"{_READING_INTERVAL_S}s")
    devices = [f"pump-{index}" for index in range(stream_count)]
    index = pd.MultiIndex.from_product([times, devices], names=["time", "device"])
    frame = pd.DataFrame(values.reshape(-1, channel_count).round(2), index)
    frame.add_prefix("sensor_").to_csv(path)
