"""The throughput of `Sketch`, compared with the stream clusterers of river and scikit-learn."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from river.anomaly import HalfSpaceTrees
from river.cluster import DBSTREAM
from sklearn.cluster import Birch, MiniBatchKMeans

from benchmarks.results import BenchmarkResult, measure_cpu_s
from summaries.sketch import Sketch

BATCH_SIZE = 8192
READING_COUNT = 128 * BATCH_SIZE
SINGLE_READING_COUNT = 100_000
PEER_READING_COUNT = 2 * BATCH_SIZE
SCORED_READING_COUNT = 2000
MODE_COUNT = 5
BATCH_TARGETS = {2: 15, 6: 15, 34: 8}


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    for channel_count, target in BATCH_TARGETS.items():
        comparison = ThroughputComparison(
            f"{channel_count} channels", generate_modes(channel_count), radius=2 * channel_count**0.5
        )
        yield comparison.measure_batch_updates(BATCH_SIZE, target, comparison.measure_scikit_learn())
        if channel_count == 6:
            yield comparison.measure_batch_updates(1024, 5)
        yield comparison.measure_single_updates()
        yield from comparison.measure_queries()
        if channel_count == 6:
            yield comparison.measure_score_and_update()
    if data_directory:
        frame = pd.read_csv(data_directory / "streams" / "covertype.csv.gz").drop(columns="label")
        # The peer needs its channels on one scale.
        values = ((frame - frame.mean()) / frame.std()).to_numpy(float).copy(order="C")
        yield ThroughputComparison("CoverType's 10 channels", values, radius=2.5).measure_batch_updates(
            BATCH_SIZE, None
        )


def generate_modes(channel_count: int) -> np.ndarray:
    rng = np.random.default_rng(channel_count)
    centres = rng.uniform(-10, 10, (MODE_COUNT, channel_count))
    return centres[rng.integers(MODE_COUNT, size=READING_COUNT)] + rng.normal(
        size=(READING_COUNT, channel_count)
    )


def measure_rate(workload: Callable[[], object], reading_count: int) -> float:
    return reading_count / measure_cpu_s(workload)


def measure_interleaved_rates(*runs: tuple[Callable[[], object], int]) -> list[float]:
    """Return the median rate of each of `runs`, interleaved so that other load affects all equally."""
    rates = [
        [reading_count / measure_cpu_s(workload, repeat_count=1) for workload, reading_count in runs]
        for _ in range(5)
    ]
    return np.median(rates, axis=0).tolist()


def build_ratio_result(
    description: str, rate_hz: float, peer_rate_hz: float, target: float | None, other_peers_text: str = ""
) -> BenchmarkResult:
    return BenchmarkResult(
        description,
        f"{rate_hz:,.0f} readings/s, {rate_hz / peer_rate_hz:.1f}×",
        f"DBSTREAM {peer_rate_hz:,.0f}{other_peers_text}",
        f"{target}×" if target else "",
        rate_hz / peer_rate_hz >= target if target else None,
    )


class ThroughputComparison:
    """Compares a sketch with DBSTREAM's best case: a `radius` tuned to `values`, and prebuilt dicts."""

    def __init__(self, name: str, values: np.ndarray, radius: float) -> None:
        self.name, self.values, self.radius = name, values, radius
        self.channels = [f"c{column}" for column in range(values.shape[1])]
        self.dicts = [dict(enumerate(reading)) for reading in values[:PEER_READING_COUNT].tolist()]

    def fit_dbstream(self) -> DBSTREAM:
        peer = DBSTREAM(clustering_threshold=self.radius)
        for reading in self.dicts:
            peer.learn_one(reading)
        return peer

    def measure_scikit_learn(self) -> str:
        def fit_model(model: Birch | MiniBatchKMeans) -> None:
            for start in range(0, PEER_READING_COUNT, BATCH_SIZE):
                model.partial_fit(self.values[start : start + BATCH_SIZE])

        birch = measure_rate(
            lambda: fit_model(Birch(threshold=self.radius, n_clusters=None)), PEER_READING_COUNT
        )
        k_means = measure_rate(
            lambda: fit_model(MiniBatchKMeans(MODE_COUNT, random_state=0)), PEER_READING_COUNT
        )
        return f"; Birch {birch:,.0f}; MiniBatchKMeans, told the count, {k_means:,.0f}"

    def measure_batch_updates(
        self, batch_size: int, target: float | None, other_peers_text: str = ""
    ) -> BenchmarkResult:
        def update_sketch() -> None:
            sketch = Sketch(self.channels)
            for start in range(0, len(self.values), batch_size):
                sketch.update(self.values[start : start + batch_size])
            sketch.modes(), sketch.reference()

        description = (
            f"`update` in batches of {batch_size:,}, then modes and a novelty reference; {self.name}"
        )
        rate_hz, peer_rate_hz = measure_interleaved_rates(
            (update_sketch, len(self.values)), (self.fit_dbstream, PEER_READING_COUNT)
        )
        return build_ratio_result(description, rate_hz, peer_rate_hz, target, other_peers_text)

    def measure_single_updates(self) -> BenchmarkResult:
        readings = self.values[:SINGLE_READING_COUNT].tolist()

        def update_sketch() -> None:
            sketch = Sketch(self.channels)
            for reading in readings:
                sketch.update(reading)
            sketch.table()

        description = f"`update`, one reading a call; {self.name}"
        return build_ratio_result(
            description,
            *measure_interleaved_rates(
                (update_sketch, len(readings)), (self.fit_dbstream, PEER_READING_COUNT)
            ),
            2,
        )

    def measure_score_and_update(self) -> BenchmarkResult:
        sketch = Sketch(self.channels)
        sketch.update(self.values[:SINGLE_READING_COUNT])
        readings = self.values[-SCORED_READING_COUNT:].tolist()
        dicts = [dict(enumerate(reading)) for reading in readings]
        limits = zip(self.values.min(axis=0).tolist(), self.values.max(axis=0).tolist(), strict=True)
        peer = HalfSpaceTrees(limits=dict(enumerate(limits)), seed=0)

        def score_and_update() -> None:
            for reading in readings:
                sketch.novelty(reading)
                sketch.update(reading)

        def run_peer() -> None:
            for reading in dicts:
                peer.score_one(reading)
                peer.learn_one(reading)

        rate_hz, peer_rate_hz = measure_interleaved_rates(
            (score_and_update, len(readings)), (run_peer, len(dicts))
        )
        return BenchmarkResult(
            f"`novelty` and then `update`, one reading a call; {self.name}",
            f"{rate_hz:,.0f} readings/s, {rate_hz / peer_rate_hz:.2f}×",
            f"HalfSpaceTrees {peer_rate_hz:,.0f}",
            "2×",
            rate_hz >= 2 * peer_rate_hz,
        )

    def measure_queries(self) -> Iterator[BenchmarkResult]:
        sketch, peer = Sketch(self.channels), self.fit_dbstream()
        sketch.update(self.values[:SINGLE_READING_COUNT])
        batches = np.split(self.values[-8 * BATCH_SIZE :], 8)
        for query in sketch.predict, sketch.novelty:
            rate_hz, peer_rate_hz = measure_interleaved_rates(
                (lambda query=query: [query(batch) for batch in batches], 8 * BATCH_SIZE),
                (lambda: [peer.predict_one(reading) for reading in self.dicts], PEER_READING_COUNT),
            )
            yield build_ratio_result(
                f"`{query.__name__}` in batches of {BATCH_SIZE:,}; {self.name}", rate_hz, peer_rate_hz, 5
            )
