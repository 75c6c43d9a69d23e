"""The accuracy of `replay --labels` on recordings of labelled states, and of `segment` on other streams."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from click.testing import CliRunner
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from benchmarks.quality._scoring import standardize_values
from benchmarks.results import BenchmarkResult
from edgesketch.cli.commands.replay import run_command
from summaries.core.microclusters import Floats, Ints
from summaries.sketch import Sketch
from tests.support.state_streams import STATE_STREAMS

_TARGET_ARI = 0.65
# No constant was chosen with these seeds.
_SEEDS = range(100, 110)


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    for name, generate in STATE_STREAMS.items():
        scores = [_score_stream(*generate(np.random.default_rng(seed))) for seed in _SEEDS]
        yield BenchmarkResult(
            f"Generated states, {name}: mean ARI; lowest", f"{mean(scores):.2f}; {min(scores):.2f}"
        )
    if not data_directory:
        return
    yield _measure_variants(data_directory / "states" / "mocap")
    set_scores = []
    for directory in sorted((data_directory / "states").iterdir()):
        scores = [_score_run(path) for path in sorted(directory.glob("*.csv.gz"))]
        ari, peer_ari = map(mean, zip(*scores, strict=True))
        set_scores.append((ari, peer_ari))
        yield BenchmarkResult(f"States of {directory.name}: ARI", f"{ari:.2f}", f"k-means {peer_ari:.2f}")
    ari, peer_ari = map(mean, zip(*set_scores, strict=True))
    yield BenchmarkResult(
        "Labelled states: mean ARI",
        f"{ari:.3f}",
        f"k-means {peer_ari:.3f}",
        f"{_TARGET_ARI}",
        ari >= _TARGET_ARI,
    )


def _measure_variants(directory: Path) -> BenchmarkResult:
    """Score each run reversed, at a half and a third of its rate, and without each channel in turn."""
    scores = []
    for path in sorted(directory.glob("*.csv.gz")):
        frame = pd.read_csv(path).drop(columns="time")
        labels, values = pd.factorize(frame.pop("label"))[0], frame.to_numpy(float)
        scores += [_score_stream(values[::step], labels[::step], 1) for step in (-1, 2, 3)]
        scores += [_score_stream(np.delete(values, column, 1), labels, 1) for column in range(frame.shape[1])]
    return BenchmarkResult(
        f"{len(scores)} variants of {directory.name}: mean ARI; lowest",
        f"{mean(scores):.2f}; {min(scores):.2f}",
    )


def _score_stream(values: Floats, labels: Ints, period_s: float) -> float:
    """Return the ARI of `segment`. For one state, that is undefined, so return the largest mode's share."""
    sketch = Sketch([f"c{column}" for column in range(values.shape[1])], half_life_s=math.inf)
    times_s = period_s * np.arange(len(values))
    sketch.update(values, times_s)
    modes = sketch.segment(values, times_s)
    return adjusted_rand_score(labels, modes) if labels.any() else np.bincount(modes + 1).max() / len(modes)


def _score_run(path: Path) -> tuple[float, float]:
    """Return the ARI of `replay`, and that of k-means with the true number of states."""
    with tempfile.TemporaryDirectory() as directory:
        labels_path = Path(directory, "labels.csv")
        arguments = [str(path), "--ignore", "label", "--labels", str(labels_path)]
        CliRunner().invoke(run_command, arguments, standalone_mode=False, catch_exceptions=False)
        modes = pd.read_csv(labels_path)["mode"]
    frame = pd.read_csv(path).drop(columns="time", errors="ignore")
    labels = pd.factorize(frame.pop("label"))[0]
    values = standardize_values(frame.ffill().bfill().to_numpy(float))
    peer_labels = KMeans(labels.max() + 1, n_init=2, random_state=0).fit_predict(values)
    return adjusted_rand_score(labels, modes), adjusted_rand_score(labels, peer_labels)
