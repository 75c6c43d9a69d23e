"""Clustering accuracy on arbitrary shapes: in a single pass, and merged from the reports of ten gateways."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from sklearn.cluster import HDBSCAN

from benchmarks.quality._scoring import (
    PEERS,
    ClusteringScore,
    fit_sketch,
    read_shape_datasets,
    standardize_values,
)
from benchmarks.results import BenchmarkResult
from tests.support.datasets import EDGE_CASES, SHAPES, SINGLE_MODE_CASES
from tests.support.fleet import analyze_reports, replay_to_reports

# Disjoint from the seeds that the tests use.
_SEEDS = range(100, 103)
# Every third set in name order.
_HELD_OUT = slice(2, None, 3)
_GATEWAY_COUNT = 10
_MIN_ROWS_TO_SPLIT = 5000
_START_S = 1_700_000_000


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    yield from _measure_generated_datasets()
    if data_directory:
        datasets = read_shape_datasets(data_directory)
        yield from _measure_public_datasets(datasets)
        for name, (values, true_labels) in datasets.items():
            if len(values) >= _MIN_ROWS_TO_SPLIT:
                yield _measure_merged_reports(name, values, true_labels)


def _score_single_pass(values, true_labels) -> ClusteringScore:
    return ClusteringScore.from_labels(true_labels, fit_sketch(values).predict(values))


def _measure_generated_datasets() -> Iterator[BenchmarkResult]:
    for title, generators in ("shapes", SHAPES), ("awkward channels and rare states", EDGE_CASES):
        datasets = [
            generate(np.random.default_rng(seed)) for generate in generators.values() for seed in _SEEDS
        ]
        scores = [_score_single_pass(*dataset) for dataset in datasets]
        match_count = sum(
            score.mode_count == true_labels.max() + 1
            for score, (_, true_labels) in zip(scores, datasets, strict=True)
        )
        yield BenchmarkResult(
            f"Generated {title}: mean ARI; right number of modes",
            f"{mean(score.ari for score in scores):.3f}; {match_count} of {len(datasets)}",
        )
    datasets = [
        generate(np.random.default_rng(seed)) for generate in SINGLE_MODE_CASES.values() for seed in _SEEDS
    ]
    single_mode_count = sum(len(fit_sketch(values).modes()) == 1 for values, _ in datasets)
    yield BenchmarkResult(
        "Generated single states, drifting and rounded too: one mode",
        f"{single_mode_count} of {len(datasets)}",
    )


def _measure_public_datasets(datasets) -> Iterator[BenchmarkResult]:
    aris, dbstream, hdbscan = {}, [], []
    for name, (values, true_labels) in datasets.items():
        aris[name], scaled = _score_single_pass(values, true_labels).ari, standardize_values(values)
        dbstream.append(ClusteringScore.from_labels(true_labels, PEERS["DBSTREAM"](scaled, scaled, 0)).ari)
        hdbscan.append(
            ClusteringScore.from_labels(
                true_labels, HDBSCAN(min_cluster_size=15, copy=True).fit_predict(scaled)
            ).ari
        )
    yield BenchmarkResult(
        f"{len(datasets)} public shape sets, one pass: mean ARI on rows that are not noise",
        f"{mean(aris.values()):.3f}",
        f"river DBSTREAM {mean(dbstream):.3f}; HDBSCAN on all points {mean(hdbscan):.3f}",
        "0.88",
        mean(aris.values()) >= 0.88,
    )
    held_out_aris = list(aris.values())[_HELD_OUT]
    yield BenchmarkResult(
        f"The {len(held_out_aris)} of them that are held out from tuning",
        f"{mean(held_out_aris):.3f}",
        target="0.86",
        is_met=mean(held_out_aris) >= 0.86,
    )
    yield BenchmarkResult(
        "The same, set by set", "; ".join(f"{name} {ari:.2f}" for name, ari in aris.items())
    )


def _measure_merged_reports(name: str, values, true_labels) -> BenchmarkResult:
    single_sketch_ari = _score_single_pass(values, true_labels).ari
    random_assignment = np.random.default_rng(0).permutation(len(values)) % _GATEWAY_COUNT
    regional_assignment = np.argsort(np.argsort(values[:, 0])) * _GATEWAY_COUNT // len(values)
    merged_aris = []
    for assignment in random_assignment, regional_assignment:
        reports = {}
        for gateway in range(_GATEWAY_COUNT):
            log = pd.DataFrame(values[assignment == gateway]).add_prefix("c")
            log.insert(0, "time", _START_S + np.arange(len(log)))
            reports[f"g{gateway}"] = replay_to_reports(f"g{gateway}", log)
        merged_aris.append(
            ClusteringScore.from_labels(true_labels, analyze_reports(reports).sketch.predict(values)).ari
        )
    return BenchmarkResult(
        f"{name} over {_GATEWAY_COUNT} gateways, merged from their reports: ARI split at random; by region",
        "{:.3f}; {:.3f}".format(*merged_aris),
        f"one sketch that saw it all {single_sketch_ari:.3f}",
        "no more than 0.05 lower",
        min(merged_aris) >= single_sketch_ari - 0.05,
    )
