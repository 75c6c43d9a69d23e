import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from edgesketch import Sketch
from edgesketch.methods import Projected
from summaries.core.neighbors import find_nearest
from tests.summaries.methods.reference.hpstream import Cluster, ReferenceHpStream
from tests.summaries.methods.streams import (
    LARGE_MEMORY_BYTES,
    insert_readings,
    make_blobs,
    make_subspace_clusters,
)
from tests.summaries.readings import make_channel_names

PUBLISHED = Projected(clusters=6, dimensions=4, spread_factor=2, scales=1, join_overlapping=False)
INITIAL_READING_COUNT, HALF_LIFE_S = 60, 200


def run_summary_and_reference(points, batch_size):
    """Return the summary and the reference after `points`, from the same initial k-means clusters."""
    summary = insert_readings(
        PUBLISHED.create_summary(make_channel_names(points.shape[1]), LARGE_MEMORY_BYTES, HALF_LIFE_S),
        points[:INITIAL_READING_COUNT],
    )
    start = summary.table()
    sums, squares = start.count * start.mean, start.scatter + start.count * start.mean**2
    clusters = list(map(Cluster, sums, squares, start.weight, start.newest, strict=True))
    reference = ReferenceHpStream(clusters, INITIAL_READING_COUNT - 1, 6, 4, 2, HALF_LIFE_S)
    times = np.arange(INITIAL_READING_COUNT, len(points), dtype=float)
    for point, time in zip(points[INITIAL_READING_COUNT:], times, strict=True):
        reference.add_point(point, time)
    return insert_readings(summary, points[INITIAL_READING_COUNT:], times, batch_size), reference


@pytest.mark.parametrize("seed", range(3))
def test_matches_reference_at_batch_size_1(seed):
    summary, reference = run_summary_and_reference(
        make_blobs(seed, 500, channel_count=6, noise=0.05)[0], batch_size=1
    )
    table = summary.table()
    np.testing.assert_allclose(table.weight, [cluster.weight for cluster in reference.clusters])
    np.testing.assert_allclose(table.mean, [cluster.centre for cluster in reference.clusters])
    np.testing.assert_allclose(
        table.variance, [cluster.variance for cluster in reference.clusters], atol=1e-12
    )


@pytest.mark.parametrize("seed", range(3))
def test_batched_clusters_are_as_pure_as_reference(seed):
    points, true_labels = make_blobs(seed, 1500, channel_count=6, noise=0.01)
    summary, reference = run_summary_and_reference(points, batch_size=500)
    recent, true_labels = points[-300:][true_labels[-300:] >= 0], true_labels[-300:][true_labels[-300:] >= 0]
    for centres in summary.table().mean, np.array([cluster.centre for cluster in reference.clusters]):
        labels = find_nearest(recent, centres)[0]
        assert sum(np.bincount(true_labels[labels == label]).max() for label in set(labels)) > 0.98 * len(
            true_labels
        )
    assert summary.table().weight.sum() > 0.9 * sum(cluster.weight for cluster in reference.clusters)


@pytest.mark.parametrize("seed", range(3))
def test_defaults_recover_true_subspaces(seed):
    points, true_labels, subspaces = make_subspace_clusters(seed, 6000)
    sketch = Sketch(make_channel_names(12), method="projected")
    sketch.update(points * 10.0 ** np.arange(-4, 8))
    assert {mode.defining_channels for mode in sketch.modes()} == {
        tuple(f"c{a}" for a in axes) for axes in subspaces
    }
    assert adjusted_rand_score(true_labels, sketch.predict(points * 10.0 ** np.arange(-4, 8))) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_high_variance_cluster_does_not_connect_modes(seed):
    points, true_labels, _ = make_subspace_clusters(seed, 6000, channel_count=20, cluster_count=5)
    sketch = Sketch(make_channel_names(20), method="projected")
    sketch.update(points)
    assert adjusted_rand_score(true_labels, sketch.predict(points)) > 0.9


def test_constant_channel_is_in_no_subspace():
    points, _ = make_blobs(0, 1000, noise=0)
    sketch = Sketch(make_channel_names(3), method="projected")
    sketch.update(np.c_[points, np.full(1000, 3.3)])
    assert [mode.defining_channels for mode in sketch.modes()] == [("c0", "c1")] * 3


@pytest.mark.parametrize(("join_overlapping", "expected_centres"), [(False, [50, 100]), (True, [0, 100])])
def test_eviction_is_by_update_time_or_by_weight(join_overlapping, expected_centres):
    rng = np.random.default_rng(0)
    levels = np.r_[np.tile([0.0, 50.0], 10), [0.0] * 200, [50.0] * 20, [100.0] * 20]
    method = Projected(clusters=2, spread_factor=3, scales=1, join_overlapping=join_overlapping)
    summary = insert_readings(
        method.create_summary(["c0"], LARGE_MEMORY_BYTES, None),
        rng.uniform(levels - 0.1, levels + 0.1)[:, None],
        batch_size=1,
    )
    assert sorted(summary.table().mean.round().ravel()) == expected_centres
