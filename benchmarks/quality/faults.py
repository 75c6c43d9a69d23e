"""The events of `edgesketch replay` on labelled faults and on runs to failure, beside three other detectors.

The score is the event-wise F1, pooled within a set. A fault is detected
if an event is raised in it or in the next 16 readings. Precision is scaled by the fraction of healthy
readings with no open alarm.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from river.anomaly import HalfSpaceTrees
from sklearn.decomposition import PCA
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from benchmarks.results import BenchmarkResult
from summaries.units import DAY_S, format_duration

_GRACE_READINGS = 16
# The other detectors flag single readings. Three in a row raise an event, and 16 without a flag clear it.
_RAISE_READINGS, _CLEAR_READINGS = 3, 16
_THRESHOLD_QUANTILE = 0.999


@dataclass(frozen=True)
class Run:
    path: Path
    values: np.ndarray
    times_s: np.ndarray
    is_faulty: np.ndarray
    training_count: int
    scored: slice


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    if data_directory:
        yield from _measure_faults(data_directory / "faults")
        yield from map(_measure_wear, sorted(data_directory.glob("wear/*/*.csv.gz")))


def _measure_faults(directory: Path) -> Iterator[BenchmarkResult]:
    detectors = {
        "edgesketch": _detect_with_replay,
        "PCA": _detect_with_pca,
        "static limits": _detect_with_limits,
        "HalfSpaceTrees": _detect_with_trees,
    }
    scores = {part: {name: [] for name in detectors} for part in ("all", "tuning", "held-out")}
    for set_directory in sorted(directory.iterdir()):
        runs = [_read_run(path) for path in sorted(set_directory.glob("*.csv.gz"))]
        outcomes = {}
        for name, detect in detectors.items():
            events = {run.path: detect(run) for run in runs}
            for part, part_runs in _split_runs(runs).items():
                if part_runs:
                    outcomes[part, name] = sum(_count_outcomes(run, events[run.path]) for run in part_runs)
                    scores[part][name].append(_compute_f1(outcomes[part, name]))
        detected, fault_count, false_count, alarm_count, healthy_count = outcomes["all", "edgesketch"]
        yield BenchmarkResult(
            f"Event F1 on {set_directory.name}",
            f"{scores['all']['edgesketch'][-1]:.2f}: {detected} of {fault_count} faults, {false_count} false "
            f"events, {alarm_count / healthy_count:.1%} of healthy readings in alarm",
            "; ".join(f"{name} {values[-1]:.2f}" for name, values in [*scores["all"].items()][1:]),
        )
    for part, by_detector in scores.items():
        ours, *peers = (f"{name} {np.mean(values):.3f}" for name, values in by_detector.items())
        yield BenchmarkResult(f"Mean event F1, {part} data", ours.split()[-1], "; ".join(peers))


def _split_runs(runs: list[Run]) -> dict[str, list[Run]]:
    """The detector's constants were chosen on the tuning part alone."""
    match runs[0].path.parent.name, runs:
        case "nab", _:
            return {"all": runs, "tuning": runs[1:], "held-out": runs[:1]}
        case "gecco_water", [run]:
            middle = (run.training_count + len(run.values)) // 2
            halves = slice(run.training_count, middle), slice(middle, None)
            tuning, held_out = ([replace(run, scored=half)] for half in halves)
            return {"all": runs, "tuning": tuning, "held-out": held_out}
    return {"all": runs, "tuning": runs[::2], "held-out": runs[1::2]}


def _measure_wear(path: Path) -> BenchmarkResult:
    times_s = _read_times(pd.read_csv(path))
    events = _replay_events(path, "rul", is_short=times_s[-1] - times_s[0] < 2 * DAY_S)
    leads = {
        title: format_duration(times_s[-1] - min(raised_s)) if raised_s else "none"
        for title, raised_s in (
            ("first event", [event["raised_s"] for event in events]),
            (
                "event that lasts to the end",
                [event["raised_s"] for event in events if not event["cleared_s"]],
            ),
        )
    }
    return BenchmarkResult(
        f"Run to failure: {path.name.partition('.')[0]}, {format_duration(times_s[-1] - times_s[0])}",
        f"{len(events)} events; lead time of the "
        + "; of the ".join(f"{title}: {lead}" for title, lead in leads.items()),
    )


def _read_run(path: Path) -> Run:
    frame = pd.read_csv(path)
    training_count = int(frame["anomaly"].isna().sum())
    values = frame.drop(columns=["time", "anomaly"]).ffill().bfill().to_numpy(float)
    return Run(
        path,
        values,
        _read_times(frame),
        frame["anomaly"].eq(1).to_numpy(),
        training_count,
        slice(training_count, None),
    )


def _read_times(frame: pd.DataFrame) -> np.ndarray:
    return (pd.to_datetime(frame["time"]) - pd.Timestamp(0)).dt.total_seconds().to_numpy()


def _replay_events(path: Path, label_column: str, *, is_short: bool) -> list[dict]:
    """Use the defaults, but shorten the warm-up of a log that `is_short`. The logs have real gaps."""
    command = [sys.executable, "-m", "edgesketch", "replay", path, "--ignore", label_column, "--json"]
    command += ["--learn-for", "1m"] if is_short else []
    output = subprocess.run(command, capture_output=True, check=True, env=os.environ | {"TZ": "UTC"}).stdout
    return [event for event in json.loads(output)["streams"][0]["events"] if event["kind"] != "silent"]


def _detect_with_replay(run: Run) -> list[tuple[int, int]]:
    """Return the reading at which each event is raised, and the one at which its alarm ends."""
    intervals = []
    for event in _replay_events(
        run.path, "anomaly", is_short=run.times_s[run.training_count] - run.times_s[0] < DAY_S
    ):
        start, end = run.times_s.searchsorted([event["raised_s"] - 1e-3, event["cleared_s"] or np.inf])
        intervals.append((min(start, len(run.values) - 1), end if event["severity"] == "alarm" else start))
    return intervals


def _detect_with_pca(run: Run) -> list[tuple[int, int]]:
    """Hotelling's T² and the squared prediction error, with 90% of the variance kept."""
    scaled = StandardScaler().fit(run.values[: run.training_count]).transform(run.values)
    pca = PCA(0.9, svd_solver="full", whiten=True).fit(scaled[: run.training_count])
    projected = pca.transform(scaled)
    statistics = (
        np.square(projected).sum(axis=1),
        np.square(scaled - pca.inverse_transform(projected)).sum(axis=1),
    )
    return _debounce_flags(
        np.any([_flag_scores(each, run.training_count) for each in statistics], axis=0), run
    )


def _detect_with_limits(run: Run) -> list[tuple[int, int]]:
    training = run.values[: run.training_count]
    return _debounce_flags(
        (run.values != run.values.clip(training.min(axis=0), training.max(axis=0))).any(axis=1), run
    )


def _detect_with_trees(run: Run) -> list[tuple[int, int]]:
    """river's default forest scores and then learns every reading, scaled by the training range."""
    forest, scores = HalfSpaceTrees(seed=0), []
    for row in MinMaxScaler().fit(run.values[: run.training_count]).transform(run.values).tolist():
        reading = dict(enumerate(row))
        scores.append(forest.score_one(reading))
        forest.learn_one(reading)
    return _debounce_flags(_flag_scores(np.array(scores), run.training_count), run)


def _flag_scores(scores: np.ndarray, training_count: int) -> np.ndarray:
    return scores > np.quantile(scores[:training_count], _THRESHOLD_QUANTILE) + 1e-9


def _debounce_flags(flags: np.ndarray, run: Run) -> list[tuple[int, int]]:
    flags = pd.Series(flags & (np.arange(len(flags)) >= run.training_count))
    is_raising, is_clearing = (
        flags.rolling(_RAISE_READINGS).min() == 1,
        flags.rolling(_CLEAR_READINGS).max() == 0,
    )
    return _find_runs(is_raising.astype(float).where(is_raising | is_clearing).ffill().eq(1).to_numpy())


def _find_runs(is_true: np.ndarray) -> list[tuple[int, int]]:
    return np.flatnonzero(np.diff(is_true, prepend=False, append=False)).reshape(-1, 2).tolist()


def _count_outcomes(run: Run, events: list[tuple[int, int]]) -> np.ndarray:
    """Count detected faults, all faults, false events, healthy readings in alarm, and healthy readings."""
    is_scored, is_raised, is_alarm = np.zeros((3, len(run.values)), bool)
    is_scored[run.scored] = True
    for start, end in events:
        is_raised[start] = is_alarm[start:end] = True
    is_faulty = np.convolve(run.is_faulty, np.ones(_GRACE_READINGS + 1))[: len(is_scored)] > 0
    faults, is_healthy = _find_runs(is_faulty & is_scored), is_scored & ~is_faulty
    detected_count = sum(is_raised[start:end].any() for start, end in faults)
    counts = (is_raised & is_healthy).sum(), (is_alarm & is_healthy).sum(), is_healthy.sum()
    return np.array([detected_count, len(faults), *counts])


def _compute_f1(outcomes: np.ndarray) -> float:
    detected_count, fault_count, false_count, alarm_count, healthy_count = outcomes
    if not detected_count:
        return 0.0
    precision = detected_count / (detected_count + false_count) * (1 - alarm_count / healthy_count)
    return 2 / (1 / precision + fault_count / detected_count)
