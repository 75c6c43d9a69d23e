"""Shared experiment code: data loading, the CluStream baseline, and table and figure output."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import river
from matplotlib.figure import Figure
from river.cluster import CluStream
from sklearn.cluster import KMeans

from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.core.neighbors import find_nearest
from summaries.protocols import Summary

# The papers set no memory limit, so this budget must never be reached.
MEMORY_BYTES = 16 * 2**20
# CluStream replaces micro-clusters that are 1,000 readings old, and it learns under 1,000 readings a second.
CLUSTREAM_READING_COUNT = 3_000
# Clusters are scored over this many of the latest readings, all of which CluStream has seen too.
HORIZON = 2_000
_BATCH_SIZE = 1_000


class Harness:
    def __init__(self, data_directory: Path | None, output_directory: Path) -> None:
        self._data_directory, self._output_directory = data_directory, output_directory
        (output_directory / "cache").mkdir(parents=True, exist_ok=True)

    def load_dataset(self, name: str) -> tuple[Floats, Ints] | None:
        """Return the data set `name`, scaled to [0, 1], and its labels. If it is missing, return None."""
        path = self._data_directory / f"{name}.csv.gz" if self._data_directory else None
        if not (path and path.exists()):
            print(f"\nSkipped: {name}.csv.gz is not in the directory given with --data.")
            return None
        table = pd.read_csv(path)
        labels = table.pop("label")
        values = table.to_numpy(float)
        scaled = (values - values.min(axis=0)) / np.where(
            np.ptp(values, axis=0) > 0, np.ptp(values, axis=0), 1
        )
        return scaled, labels.to_numpy() if labels.dtype.kind == "i" else pd.factorize(labels)[0]

    def run_clustream(self, history: Floats, queries: Floats, cluster_count: int) -> Ints:
        """Fit river's CluStream to the end of `history`, and return the labels of `queries`.

        The macro-clustering is weighted k-means, as in the CluStream paper. River's own macro-clustering is
        a single pass from random centres, which would weaken the baseline.
        """
        recent = np.ascontiguousarray(history[-CLUSTREAM_READING_COUNT:])
        key = hashlib.sha256(river.__version__.encode() + recent.tobytes()).hexdigest()
        path = self._output_directory / "cache" / f"{key}.npy"
        if not path.exists():
            model = CluStream(time_gap=len(recent) + 1, seed=0)
            for reading in recent.tolist():
                model.learn_one(dict(enumerate(reading)))
            np.save(
                path,
                [[cluster.weight, *cluster.center.values()] for cluster in model.micro_clusters.values()],
            )
        weights, centres = np.hsplit(np.load(path), [1])
        kmeans = KMeans(min(cluster_count, len(np.unique(centres, axis=0))), n_init=10, random_state=0)
        return kmeans.fit_predict(centres, sample_weight=weights.ravel())[find_nearest(queries, centres)[0]]

    @contextmanager
    def open_figure(self, name: str, column_count: int, row_count: int = 1) -> Iterator[list]:
        """Yield the subplots of a new figure, and save it as `name`.png on exit."""
        figure = Figure(figsize=(3.6 * column_count, 3.1 * row_count), layout="constrained")
        yield list(figure.subplots(row_count, column_count, squeeze=False).ravel())
        figure.savefig(self._output_directory / f"{name}.png", dpi=80)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(f'{x:.3f}' if isinstance(x, float) else str(x) for x in row)} |", flush=True)


def find_mixed_horizons(true_labels: Ints) -> list[int]:
    """Return the end indexes of the five least pure horizons. Most in KDD Cup 99 have only one class."""
    horizons = true_labels[: len(true_labels) // HORIZON * HORIZON].reshape(-1, HORIZON)[1:]
    majority_counts = np.array([np.bincount(horizon).max() for horizon in horizons])
    return sorted(((majority_counts.argsort(kind="stable")[:5] + 2) * HORIZON).tolist())


def make_channel_names(values: Floats) -> list[str]:
    return [f"c{column}" for column in range(values.shape[1])]


def insert_readings(summary: Summary, values: Floats, times: Floats, variances: Floats | None = None) -> None:
    readings = MicroClusters.from_readings(make_channel_names(values), values, times, variances)
    for start in range(0, len(values), _BATCH_SIZE):
        summary.insert_readings(readings.take(slice(start, start + _BATCH_SIZE)))


def draw_clusters(axes, points: Floats, labels: Ints, title: str) -> None:
    axes.scatter(*points[labels < 0, :2].T, s=2, color="lightgrey", linewidths=0)
    axes.scatter(
        *points[labels >= 0, :2].T,
        s=3,
        c=labels[labels >= 0] % 10,
        cmap="tab10",
        vmin=0,
        vmax=9,
        linewidths=0,
    )
    axes.set(title=title, xticks=[], yticks=[])


def draw_lines(axes, x: Sequence[object], lines: dict[str, Sequence[float]], **labels: str) -> None:
    for name, y in lines.items():
        # The baseline is thin and dashed, so that a coincident line stays visible.
        style, size = ("s--", 3) if "CluStream" in name else ("o-", 7)
        axes.plot(list(map(str, x)), y, style, label=name, markersize=size, linewidth=size / 3)
    axes.set(**labels)
    axes.legend(fontsize=8)
