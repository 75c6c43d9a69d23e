"""The loss of clustering accuracy when one of `AutoParameters` changes by 25%."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np

from benchmarks.quality._scoring import ClusteringScore, fit_sketch, read_shape_datasets
from benchmarks.results import BenchmarkResult
from firmware_sim import ColdRoom, Greenhouse, Pump
from summaries.auto import AutoParameters, cluster_table
from summaries.core.microclusters import Floats, Ints
from summaries.core.neighbors import find_nearest_offsets
from summaries.core.statistics import clamp_scale, compute_robust_scale
from tests.support.datasets import SHAPES

_FACTORS = 0.75, 1.25
_MAX_LOSS = 0.03
_SEED = 100
_LISTED_COUNT = 5


class _AccessRecorder:
    """A proxy for the default parameters, which records the names of the fields that are read."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._parameters = AutoParameters()

    def __getattr__(self, name: str):
        self.names.add(name)
        return getattr(self._parameters, name)


class _SketchedDataset:
    """A data set's table, built once so that each variation costs only the clustering."""

    def __init__(self, values: Floats, true_labels: Ints, times: Floats | None = None) -> None:
        self._table, self._true_labels = fit_sketch(values, times).table(), true_labels
        centre, scale = compute_robust_scale(self._table)
        self._rows = find_nearest_offsets(values, self._table.centres, centre, clamp_scale(scale, centre))[0]
        recorder = _AccessRecorder()
        self._labels, self._used_names = cluster_table(self._table, parameters=recorder), recorder.names
        self.default_ari = self._score_labels(self._labels)

    def compute_ari(self, name: str, parameters: AutoParameters) -> float:
        """Return the ARI under `parameters`, which differ from the defaults only in the field `name`."""
        if name not in self._used_names:
            return self.default_ari
        labels = cluster_table(self._table, parameters=parameters)
        return self.default_ari if np.array_equal(labels, self._labels) else self._score_labels(labels)

    def _score_labels(self, labels: Ints) -> float:
        return ClusteringScore.from_labels(self._true_labels, labels[self._rows]).ari


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    if data_directory:
        public = read_shape_datasets(data_directory).values()
        yield _measure_losses("public shape sets", [_SketchedDataset(*dataset) for dataset in public])
    else:
        generated = [generate(np.random.default_rng(_SEED)) for generate in SHAPES.values()]
        yield _measure_losses("generated shapes", [_SketchedDataset(*dataset) for dataset in generated])
    # These exercise the parameters for drift and for many channels, which the shapes do not.
    boards = [board(seed=_SEED, rate_hz=1 / 60).read(20_000) for board in (Pump, ColdRoom, Greenhouse)]
    yield _measure_losses(
        "simulated boards",
        [
            _SketchedDataset(samples.values, np.unique(samples.modes, return_inverse=True)[1], samples.times)
            for samples in boards
        ],
    )


def _generate_variations() -> Iterator[tuple[str, float, AutoParameters]]:
    """Yield each field's name, a factor, and the parameters with that field multiplied by the factor."""
    defaults = AutoParameters()
    for name, value in dataclasses.asdict(defaults).items():
        for factor in _FACTORS:
            yield name, factor, dataclasses.replace(defaults, **{name: _scale_value(value, factor)})


def _scale_value(value, factor: float):
    if isinstance(value, tuple):
        return tuple(_scale_value(item, factor) for item in value)
    return round(value * factor) if isinstance(value, int) else value * factor


def _measure_losses(title: str, datasets: list[_SketchedDataset]) -> BenchmarkResult:
    default_ari = mean(dataset.default_ari for dataset in datasets)
    losses = {
        f"{name} × {factor}": default_ari
        - mean(dataset.compute_ari(name, parameters) for dataset in datasets)
        for name, factor, parameters in _generate_variations()
    }
    largest = sorted(losses, key=losses.__getitem__, reverse=True)[:_LISTED_COUNT]
    return BenchmarkResult(
        f"{len(datasets)} {title}, {len(losses)} variations of one parameter: largest losses of mean ARI",
        "; ".join(f"{variation}: {losses[variation]:.3f}" for variation in largest),
        f"defaults {default_ari:.3f}",
        f"at most {_MAX_LOSS}",
        losses[largest[0]] <= _MAX_LOSS,
    )
