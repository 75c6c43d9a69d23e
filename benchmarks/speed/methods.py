"""Each published method at ten channels, compared with river's CluStream, which is the papers' baseline."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from river.cluster import CluStream

from benchmarks.results import BenchmarkResult, measure_cpu_s
from edgesketch import Sketch
from summaries.core.microclusters import Floats

METHODS = ("connected", "denclue", "peaks", "projected")
TARGET_SPEEDUP = 50
CHANNEL_COUNT = 10
READING_COUNT = 200_000
# CluStream's cost per reading is constant once its 100 micro-clusters are allocated.
PEER_READING_COUNT = 3_000
BATCH_SIZE = 1_024
QUERY_COUNT = 4


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    streams = {"five modes": generate_five_modes()}
    if data_directory:
        table = pd.read_csv(data_directory / "streams" / "covertype.csv.gz", nrows=READING_COUNT)
        streams["CoverType"] = table.drop(columns="label").to_numpy(float)
    for name, values in streams.items():
        peer_rate = PEER_READING_COUNT / measure_cpu_s(partial(run_clustream, values), repeat_count=1)
        for method in METHODS:
            rate = len(values) / measure_cpu_s(partial(run_sketch, method, values), repeat_count=2)
            yield BenchmarkResult(
                f"`{method}`, {CHANNEL_COUNT} channels, {name}; modes asked for {QUERY_COUNT} times",
                f"{rate:,.0f} readings/s, {rate / peer_rate:,.0f}×",
                f"CluStream {peer_rate:,.0f}",
                f"{TARGET_SPEEDUP}×",
                rate >= TARGET_SPEEDUP * peer_rate,
            )


def generate_five_modes() -> Floats:
    """Return readings that switch among five modes every 200 rows, with a different scale per channel."""
    rng = np.random.default_rng(0)
    modes = rng.integers(5, size=READING_COUNT // 200).repeat(200)
    values = rng.normal(0, 6, (5, CHANNEL_COUNT))[modes] + rng.normal(size=(READING_COUNT, CHANNEL_COUNT))
    return values * 10 ** rng.uniform(-2, 3, CHANNEL_COUNT)


def run_sketch(method: str, values: Floats) -> None:
    sketch = Sketch([f"c{column}" for column in range(CHANNEL_COUNT)], method=method)
    for segment in np.array_split(values, QUERY_COUNT):
        for start in range(0, len(segment), BATCH_SIZE):
            sketch.update(segment[start : start + BATCH_SIZE])
        sketch.modes()


def run_clustream(values: Floats) -> None:
    model = CluStream(seed=0)
    for reading in ((values[:PEER_READING_COUNT] - values.min(axis=0)) / np.ptp(values, axis=0)).tolist():
        model.learn_one(dict(enumerate(reading)))
