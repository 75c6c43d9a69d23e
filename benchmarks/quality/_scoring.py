"""Scores a clustering against true labels, and runs the peer streaming clusterers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from river import cluster
from sklearn.cluster import Birch, MiniBatchKMeans
from sklearn.metrics import adjusted_rand_score, pairwise_distances_argmin
from sklearn.metrics.cluster import contingency_matrix

from summaries.core.microclusters import Floats, Ints
from summaries.sketch import Sketch

_BATCH_SIZE = 1024
_MAX_SHAPE_ROWS = 10_000


@dataclass(frozen=True)
class ClusteringScore:
    ari: float
    purity: float
    mode_count: int

    @classmethod
    def from_labels(cls, true_labels: Ints, predicted_labels: Ints) -> ClusteringScore:
        """Rows whose true label is -1 (noise) are excluded. Unassigned rows count as one extra cluster."""
        true_labels, predicted_labels = (
            true_labels[true_labels >= 0],
            np.asarray(predicted_labels)[true_labels >= 0],
        )
        purity = contingency_matrix(true_labels, predicted_labels).max(axis=0).sum() / len(true_labels)
        return cls(
            adjusted_rand_score(true_labels, predicted_labels),
            purity,
            len(set(predicted_labels.tolist()) - {-1}),
        )


def read_shape_datasets(data_directory: Path) -> dict[str, tuple[Floats, Ints]]:
    """Return the values and labels of each shape set, in name order. The noise label, 0, becomes -1."""
    datasets = {}
    for path in sorted((data_directory / "shapes").iterdir()):
        frame = pd.read_csv(path, nrows=_MAX_SHAPE_ROWS)
        labels = frame.pop("label").to_numpy() - 1
        datasets[path.name.partition(".")[0]] = frame.to_numpy(float), labels
    return datasets


def fit_sketch(values: Floats, times: Floats | None = None, memory: str | None = None) -> Sketch:
    """Return a sketch with default settings, updated with `values` in one batched pass."""
    sketch = Sketch([f"c{column}" for column in range(values.shape[1])], memory=memory)
    for start in range(0, len(values), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        sketch.update(values[batch], None if times is None else times[batch])
    return sketch


def standardize_values(values: Floats) -> Floats:
    """Return z-scores for the peers. This is an extra pass over `values`, which the sketch does not get."""
    deviation = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(deviation > 0, deviation, 1)


def _cluster_with_river(model, values: Floats, test_values: Floats) -> Ints:
    for row in values.tolist():
        model.learn_one(dict(enumerate(row)))
    return np.array([model.predict_one(dict(enumerate(row))) for row in test_values.tolist()])


def _cluster_with_denstream(values: Floats, test_values: Floats, _: int) -> Ints:
    """Recluster once and assign the nearest centres: DenStream's `predict_one` reclusters at every call."""
    model = cluster.DenStream(decaying_factor=0.01, epsilon=_compute_radius(values) / 2, n_samples_init=200)
    _cluster_with_river(model, values, test_values[:1])
    centres = [list(centre.values()) for centre in model.centers.values()]
    return pairwise_distances_argmin(test_values, centres) if centres else np.zeros(len(test_values), int)


def _cluster_with_scikit_learn(model, values: Floats, test_values: Floats) -> Ints:
    for batch in np.array_split(values, max(1, len(values) // _BATCH_SIZE)):
        model.partial_fit(batch)
    return model.predict(test_values)


def _cluster_with_birch(values: Floats, test_values: Floats, class_count: int) -> Ints:
    model = Birch(n_clusters=None, threshold=0.25 * np.sqrt(values.shape[1]))
    model.fit(values)
    return (
        model.set_params(n_clusters=min(class_count, len(model.subcluster_centers_)))
        .partial_fit()
        .predict(test_values)
    )


def _compute_radius(values: Floats) -> float:
    return 0.4 * np.sqrt(values.shape[1])


# Each function takes standardized training values, test values and the true class count, which four of the
# six require. Radii scale with the square root of the channel count, as distances do. Decay is slowed to
# the length of the stream, since all of it is scored.
PEERS: dict[str, Callable[[Floats, Floats, int], Ints]] = {
    "DBSTREAM": lambda values, test_values, _: _cluster_with_river(
        cluster.DBSTREAM(_compute_radius(values), fading_factor=1 / len(values), cleanup_interval=1000),
        values,
        test_values,
    ),
    "DenStream": _cluster_with_denstream,
    "CluStream": lambda values, test_values, class_count: _cluster_with_river(
        cluster.CluStream(class_count, 50, time_window=len(values), time_gap=len(values) // 4, seed=0),
        values,
        test_values,
    ),
    "STREAMKMeans": lambda values, test_values, class_count: _cluster_with_river(
        cluster.STREAMKMeans(chunk_size=100, n_clusters=class_count, seed=0), values, test_values
    ),
    "Birch": _cluster_with_birch,
    "MiniBatchKMeans": lambda values, test_values, class_count: _cluster_with_scikit_learn(
        MiniBatchKMeans(class_count, random_state=0), values, test_values
    ),
}
