"""Clustering accuracy at the memory that each of 200 streams gets in a 64 MiB agent."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np

from agent.memory_plan import plan_gateway_memory, plan_process_memory, plan_stream_memory
from benchmarks.quality._scoring import ClusteringScore, fit_sketch, read_shape_datasets
from benchmarks.results import BenchmarkResult
from firmware_sim import ColdRoom, Greenhouse, Pump
from summaries.core.microclusters import Floats, Ints
from summaries.units import KIB, MIB
from tests.support.datasets import SHAPES

_STREAM_COUNT, _PROCESS_BYTES = 200, 64 * MIB
# The agent's resident size after its imports, and a stream's memory outside its own budget.
_RESIDENT_BYTES, _STREAM_OVERHEAD_BYTES = 40 * MIB, 4 * KIB
_SEED = 100

type _Dataset = tuple[Floats, Ints, Floats | None]


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    boards = [
        board(seed=_SEED, rate_hz=rate_hz).read(20_000)
        for board, rate_hz in itertools.product((Pump, ColdRoom, Greenhouse), (0.1, 1 / 60, 1 / 600))
    ]
    yield _measure_datasets(
        "simulated boards",
        [(board.values, np.unique(board.modes, return_inverse=True)[1], board.times) for board in boards],
    )
    generated = [generate(np.random.default_rng(_SEED)) for generate in SHAPES.values()]
    yield _measure_datasets("generated shapes", [(*dataset, None) for dataset in generated])
    if data_directory:
        public = read_shape_datasets(data_directory).values()
        yield _measure_datasets("public shape sets", [(*dataset, None) for dataset in public])


def _compute_sketch_bytes(channel_count: int) -> int:
    process_plan = plan_process_memory(_PROCESS_BYTES, resident_bytes=_RESIDENT_BYTES, source_count=1)
    stream_bytes = plan_gateway_memory(process_plan.gateway_bytes).streams_bytes // _STREAM_COUNT
    return plan_stream_memory(stream_bytes - _STREAM_OVERHEAD_BYTES, channel_count).sketch_bytes


def _measure_datasets(title: str, datasets: list[_Dataset]) -> BenchmarkResult:
    small_aris, default_aris, sizes = [], [], []
    for values, true_labels, times in datasets:
        sizes.append(_compute_sketch_bytes(values.shape[1]))
        for memory, aris in (f"{sizes[-1]}B", small_aris), (None, default_aris):
            labels = fit_sketch(values, times, memory).predict(values)
            aris.append(ClusteringScore.from_labels(true_labels, labels).ari)
    return BenchmarkResult(
        f"{len(datasets)} {title} in sketches of {mean(sizes) / KIB:.0f} KiB, as for each of "
        f"{_STREAM_COUNT} streams: mean ARI",
        f"{mean(small_aris):.3f}",
        f"in 1 MiB {mean(default_aris):.3f}",
    )
