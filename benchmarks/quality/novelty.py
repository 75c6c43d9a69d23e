"""The detection rate and false alarm rate of `Sketch.novelty`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest

from benchmarks.results import BenchmarkResult
from firmware_sim import Bias, ColdRoom, Greenhouse, Pump
from summaries.sketch import Sketch
from summaries.units import DAY_S

TRAINING_ROW_COUNT = 400


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    yield measure_simulated_faults()
    if data_directory:
        runs = [pd.read_csv(path) for path in sorted((data_directory / "skab").glob("*.csv*"))]
        yield measure_skab_f1([run for run in runs if run["anomaly"].any()])
        yield from (measure_skab_false_alarms(run) for run in runs if not run["anomaly"].any())


def flag_anomalies(run: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Train on the first rows of `run`, as SKAB specifies. Return both models' flags for the rest."""
    readings = run.drop(columns=["time", "anomaly"])
    training, test = readings[:TRAINING_ROW_COUNT], readings[TRAINING_ROW_COUNT:]
    sketch = Sketch(list(readings.columns))
    sketch.update(training)
    return sketch.novelty(test) > 1, IsolationForest(random_state=0).fit(training).predict(test) < 0


def measure_skab_false_alarms(run: pd.DataFrame) -> BenchmarkResult:
    """The fault-free `run` is at a different operating point, where vibration and flow drift."""
    length = 2 * TRAINING_ROW_COUNT
    windows = [run[start : start + length] for start in range(0, len(run) - length, length // 2)]
    sketch_rate, forest_rate = np.mean([flag_anomalies(window) for window in windows], axis=(0, 2))
    return BenchmarkResult(
        f"SKAB's run with no fault, in {len(windows)} overlapping pieces: false alarms",
        f"{sketch_rate:.1%}",
        f"isolation forest {forest_rate:.1%}",
    )


def measure_skab_f1(runs: list[pd.DataFrame]) -> BenchmarkResult:
    true_flags = [run["anomaly"].to_numpy()[TRAINING_ROW_COUNT:] > 0 for run in runs]
    sketch_flags, forest_flags = map(list, zip(*map(flag_anomalies, runs), strict=True))
    f1, false_alarm_rate = compute_f1_and_false_alarm_rate(true_flags, sketch_flags)
    return BenchmarkResult(
        f"SKAB, {len(true_flags)} runs pooled: F1, and false alarms",
        f"{f1:.3f} at {false_alarm_rate:.1%}",
        "isolation forest {:.3f} at {:.1%}".format(
            *compute_f1_and_false_alarm_rate(true_flags, forest_flags)
        ),
        "0.80 at no more than 13.5%",
        f1 >= 0.8 and false_alarm_rate <= 0.135,
    )


def measure_simulated_faults() -> BenchmarkResult:
    """Train on two days of each board, then score a healthy day, and three hours with each channel biased."""
    healthy, faulty, attributions = [], [], []
    for board_class in Pump, ColdRoom, Greenhouse:
        board = board_class(seed=1, rate_hz=0.1, start_s=4 * DAY_S)
        training = board.read_for(2 * DAY_S)
        sketch = Sketch(board.channels)
        sketch.update(training.values, training.times)
        healthy.append(sketch.novelty(board.read_for(DAY_S).values) > 1)
        for channel, value_range in zip(board.channels, np.ptp(training.values, axis=0), strict=True):
            board.inject(Bias(channel, 1.5 * value_range))
            values = board.read_for(DAY_S / 8).values
            board.repair()
            faulty.append(sketch.novelty(values) > 1)
            attributions.append(next(iter(sketch.reference().blame(values))) == channel)
    return BenchmarkResult(
        "Simulated boards: readings flagged when healthy; with one channel out of its range; channel named",
        f"{np.concatenate(healthy).mean():.2%}; {np.concatenate(faulty).mean():.1%}; "
        f"{sum(attributions)} of {len(attributions)}",
    )


def compute_f1_and_false_alarm_rate(
    true_flags: list[np.ndarray], flagged_runs: list[np.ndarray]
) -> tuple[float, float]:
    faulty, flagged = np.concatenate(true_flags), np.concatenate(flagged_runs)
    return 2 * (faulty & flagged).sum() / (faulty.sum() + flagged.sum()), flagged[~faulty].mean()
