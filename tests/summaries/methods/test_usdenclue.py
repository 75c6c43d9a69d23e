import math

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from edgesketch import Sketch
from edgesketch.methods import Denclue, from_instances
from summaries.core.microclusters import MicroClusters
from summaries.core.neighbors import find_nearest
from summaries.methods.udenclue import DensityField, compute_certainty
from tests.summaries.methods.reference.usdenclue import ReferenceUdenclue, ReferenceUsdenclue
from tests.summaries.methods.streams import LARGE_MEMORY_BYTES, insert_readings, is_same_partition, make_blobs
from tests.summaries.readings import make_channel_names

KERNEL = {"sigma": 0.05, "threshold": 3.0, "reach": 2.0, "step": 0.015}
WINDOW = {"window": 200, "epsilon": 0.25}


def make_uncertain_blobs(seed, reading_count):
    points, labels = make_blobs(seed, reading_count)
    return points, np.random.default_rng(seed).uniform(0, 0.0006, points.shape), labels


def run_reference(points, variances):
    reference = ReferenceUsdenclue(**WINDOW, **KERNEL)
    for point, variance in zip(points, variances, strict=True):
        reference.add_tuple(point, variance.sum())
    return reference


def test_influence_matches_published_formula():
    # UI = 2σ² ln 2 gives UD = 1/2, so c = 1/4 for two such tuples.
    certainties = compute_certainty(np.array([2 * math.log(2)]), sigma=1.0)
    field = DensityField(np.zeros((1, 1)), np.ones(1), certainties, sigma=1.0, radius_sigmas=2.0, step=0.1)
    density = field.compute_density(np.array([[3.0], [4.1], [2.1]]), np.array([0.5, 0.5, 1.0]))
    assert density.tolist() == pytest.approx([0.5 * math.exp(-9 / 8), 0, 0])


@pytest.mark.parametrize("seed", range(3))
def test_udenclue_matches_reference(seed):
    points, variances, _ = make_uncertain_blobs(seed, 150)
    expected = ReferenceUdenclue(**KERNEL).cluster_tuples(
        list(zip(points, variances.sum(axis=1), [1] * 150, strict=True))
    )
    table = MicroClusters.from_readings(make_channel_names(2), points, uncertainty=variances)
    labels = Denclue(scales=1, **KERNEL).cluster_table(table)
    assert is_same_partition(labels, expected)
    assert (labels < 0).tolist() == [label < 0 for label in expected]
    assert labels.max() == 2


def test_concentric_rings_are_separate_clusters():
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 2 * np.pi, 900)
    radii = np.repeat([1.0, 0.3], [700, 200])
    points = radii[:, None] * np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, 0.02, (900, 2))
    labels = Denclue(sigma=0.06, threshold=2, scales=1).cluster_table(
        MicroClusters.from_readings("xy", points)
    )
    assert is_same_partition(labels, radii)


@pytest.mark.parametrize("seed", range(2))
def test_usdenclue_matches_reference_at_batch_size_1(seed):
    points, variances, _ = make_uncertain_blobs(seed, 450)
    reference = run_reference(points, variances)
    summary = Denclue(scales=1, **WINDOW, **KERNEL).create_summary(
        make_channel_names(2), LARGE_MEMORY_BYTES, None
    )
    insert_readings(summary, points, batch_size=1, uncertainty=variances)

    buckets = [histogram.rows.weight.tolist() for histogram in summary.clusters.histograms[1:]]
    assert buckets == [[bucket[0] for bucket in cluster] for cluster in reference.clusters]
    means, uncertainties, _ = zip(*reference.get_tuples(), strict=True)
    np.testing.assert_allclose(summary.table().mean, means)
    np.testing.assert_allclose(summary.kernel.compute_uncertainty(summary.table()), uncertainties)


@pytest.mark.parametrize("seed", range(3))
def test_batched_labels_approximate_reference(seed):
    points, variances, true_labels = make_uncertain_blobs(seed, 600)
    reference = run_reference(points, variances)
    method = Denclue(scales=1, **WINDOW, **KERNEL)
    summary = insert_readings(
        method.create_summary(make_channel_names(2), LARGE_MEMORY_BYTES, None), points, uncertainty=variances
    )

    recent = points[-200:][true_labels[-200:] >= 0]
    tuples = reference.get_tuples()
    expected = np.array(reference.cluster_tuples(tuples))[
        find_nearest(recent, np.array([mean for mean, _, _ in tuples]))[0]
    ]
    assert (
        adjusted_rand_score(
            expected, method.cluster_summary(summary)[find_nearest(recent, summary.table().mean)[0]]
        )
        > 0.95
    )


def test_old_cluster_expires_and_isolated_tuple_is_noise():
    rng = np.random.default_rng(0)
    method = Denclue(scales=1, **WINDOW, **KERNEL)
    points = np.r_[rng.normal(0.2, 0.01, (300, 2)), rng.normal(0.8, 0.01, (220, 2)), [[0.5, 0.1]]]
    summary = insert_readings(
        method.create_summary(make_channel_names(2), LARGE_MEMORY_BYTES, None), points, batch_size=20
    )
    labels, centres = method.cluster_summary(summary), summary.table().mean.round(1).tolist()
    assert set(zip(labels, map(tuple, centres), strict=True)) == {(0, (0.8, 0.8)), (-1, (0.5, 0.1))}


def test_small_memory_budget_bounds_window_error_and_preserves_modes():
    points, true_labels = make_blobs(0, 9000, channel_count=6, spread=0.02, noise=0)
    sketch = Sketch(make_channel_names(6), memory="24KiB", method=Denclue(window=1000))
    for chunk in np.split(points, 90):
        sketch.update(chunk)
    assert 1000 <= sketch.table().weight.sum() <= 1500
    assert adjusted_rand_score(true_labels, sketch.predict(points)) > 0.98


@pytest.mark.parametrize(("half_life_s", "mode_count"), [(None, 1), (math.inf, 2)])
def test_default_window_is_unbounded_with_infinite_half_life(half_life_s, mode_count):
    sketch = Sketch(["x"], method="denclue", half_life_s=half_life_s)
    sketch.update(np.random.default_rng(0).normal(np.repeat([0, 50], [2000, 12_000]))[:, None])
    assert len(sketch.modes()) == mode_count


def make_two_levels(reading_count=2000):
    rng = np.random.default_rng(0)
    return rng.choice([20.0, 20.6], (reading_count, 1)) + rng.normal(0, 0.02, (reading_count, 1))


@pytest.mark.parametrize(("accuracy", "mode_count"), [(None, 2), ({"temp_c": 0.01}, 2), ({"temp_c": 0.5}, 1)])
def test_levels_within_sensor_accuracy_are_one_mode(accuracy, mode_count):
    sketch = Sketch(["temp_c"], method=Denclue(accuracy=accuracy))
    sketch.update(make_two_levels())
    assert len(sketch.modes()) == mode_count


def test_uncertainty_index_is_equivalent_to_summed_variances():
    rows = [
        MicroClusters.from_readings("ab", np.eye(2), None, u)
        for u in (np.full(2, 0.02), np.full((2, 2), 0.01))
    ]
    kernel = Denclue(scales=0.5).create_summary("ab", LARGE_MEMORY_BYTES, None).kernel
    assert [kernel.compute_uncertainty(table).tolist() for table in rows] == [pytest.approx([0.08, 0.08])] * 2


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_burst_is_equivalent_to_from_instances(batch_size):
    centres, _ = make_blobs(0, 40)
    instances = centres[:, None] + np.random.default_rng(0).normal(0, 0.01, (40, 5, 2))
    instances[3, 1, 0] = np.nan
    samples = np.r_[instances.reshape(200, 2), [[0.5, 0.5]] * 4]
    from_bursts = (
        insert_readings(
            Denclue(burst=5).create_summary(make_channel_names(2), LARGE_MEMORY_BYTES, None),
            samples,
            batch_size=batch_size,
        )
        .table()
        .total()
    )
    values, variances = from_instances(instances)
    expected = MicroClusters.from_readings(make_channel_names(2), values, uncertainty=variances).total()
    assert from_bursts.weight.item() == pytest.approx(40)
    np.testing.assert_allclose(from_bursts.mean, expected.mean, rtol=0.01)
    np.testing.assert_allclose(from_bursts.variance, expected.variance, rtol=0.01)


def test_weighted_instances_determine_mode_centre_and_spread():
    rng = np.random.default_rng(0)
    instances = rng.choice([0.0, 50.0], (500, 1, 1)) + rng.normal([[[0.0], [8.0]]], 0.1, (500, 2, 1))
    values, variances = from_instances(instances, weights=[3, 1])
    sketch = Sketch(["x"], method="denclue")
    sketch.update(values, uncertainty=variances)
    assert sorted(round(mode.centre["x"]) for mode in sketch.modes()) == [2, 52]
    assert [mode.spread["x"] for mode in sketch.modes()] == pytest.approx([12**0.5] * 2, rel=0.01)


@pytest.mark.parametrize(
    ("instances", "weights", "message"),
    [
        ([[1.0, 2.0]], None, "shape"),
        ([[[1.0], [2.0]]], [1.0], "shape"),
        ([[[1.0], [2.0]]], [1.0, -1.0], "not negative"),
        ([[[1.0], [2.0]]], [0.0, 0.0], "above 0"),
    ],
)
def test_invalid_instances_raise_value_error(instances, weights, message):
    with pytest.raises(ValueError, match=message):
        from_instances(instances, weights)


def test_change_in_constant_channel_creates_mode_immediately():
    values = np.c_[np.random.default_rng(0).normal(size=9000), np.repeat([0.0, 5.0], [8600, 400])]
    sketch = Sketch(["noise", "valve"], method="denclue")
    for chunk in np.split(values, 45):
        sketch.update(chunk)
        sketch.table()
    assert [mode.centre["valve"] for mode in sketch.modes()][:2] == [0, 5]
