"""Clustering accuracy on the simulated boards and on labelled real streams."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd

from benchmarks.quality._scoring import PEERS, ClusteringScore, fit_sketch, standardize_values
from benchmarks.results import BenchmarkResult
from firmware_sim import ColdRoom, Greenhouse, Pump

# river's methods are slow, so they train on every nth reading. All methods are scored on the same rows.
_MAX_RIVER_READINGS, _TEST_READING_COUNT = 4000, 1500
_RIVER_PEERS = {"DBSTREAM", "DenStream", "CluStream", "STREAMKMeans"}
_MAX_SCIKIT_READINGS = 21_000


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    yield _measure_simulated_boards()
    if data_directory:
        yield from _measure_labelled_streams(sorted((data_directory / "streams").iterdir()))


def _measure_simulated_boards() -> BenchmarkResult:
    rates_and_hours = [(10, 1), (1, 24), (0.1, 120), (1 / 60, 336), (1 / 3600, 1440)]
    mode_count_matches, aris = [], []
    for seed, (board_class, (rate_hz, hours), memory) in enumerate(
        itertools.product((Pump, ColdRoom, Greenhouse), rates_and_hours, (None, "50KB")), 100
    ):
        samples = board_class(seed=seed, rate_hz=rate_hz).read_for(hours * 3600)
        sketch, true_labels = (
            fit_sketch(samples.values, samples.times, memory),
            pd.factorize(samples.modes)[0],
        )
        mode_count_matches.append(len(sketch.modes()) == true_labels.max() + 1)
        aris.append(ClusteringScore.from_labels(true_labels, sketch.predict(samples.values)).ari)
    return BenchmarkResult(
        "Simulated boards, from 10 Hz to hourly, in 1 MiB and 50 KB: right number of modes; mean ARI",
        f"{sum(mode_count_matches)} of {len(mode_count_matches)}; {mean(aris):.3f}",
    )


def _measure_labelled_streams(paths: list[Path]) -> Iterator[BenchmarkResult]:
    aris = defaultdict(list)
    for path in paths:
        if "label" in pd.read_csv(path, nrows=0):
            scores = _score_methods(pd.read_csv(path))
            for name, score in scores.items():
                aris[name].append(score.ari)
            measured, *peers = (
                f"{score.ari:.2f}, {score.purity:.2f}, {score.mode_count}" for score in scores.values()
            )
            peers_text = "; ".join(f"{name} {text}" for name, text in zip(PEERS, peers, strict=True))
            yield BenchmarkResult(f"{path.name.partition('.')[0]}: ARI, purity, modes", measured, peers_text)
    measured = mean(aris.pop("edgesketch"))
    yield BenchmarkResult(
        "Labelled real streams: mean ARI",
        f"{measured:.3f}",
        "; ".join(f"{name} {mean(peer_aris):.3f}" for name, peer_aris in aris.items()),
        "above every peer",
        measured > max(map(mean, aris.values())),
    )


def _score_methods(frame: pd.DataFrame) -> dict[str, ClusteringScore]:
    true_labels, times = pd.factorize(frame.pop("label"))[0], None
    if "time" in frame:
        times = (pd.to_datetime(frame.pop("time")) - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    values = frame.to_numpy(float)
    test_indices = np.random.default_rng(0).permutation(len(values))[:_TEST_READING_COUNT]
    scores = {
        "edgesketch": ClusteringScore.from_labels(
            true_labels[test_indices], fit_sketch(values, times).predict(values[test_indices])
        )
    }
    scaled = standardize_values(values)
    for name, peer in PEERS.items():
        stride = -(-len(values) // (_MAX_RIVER_READINGS if name in _RIVER_PEERS else _MAX_SCIKIT_READINGS))
        scores[name] = ClusteringScore.from_labels(
            true_labels[test_indices], peer(scaled[::stride], scaled[test_indices], true_labels.max() + 1)
        )
    return scores
