import numpy as np
import pytest

from summaries.core.neighbors import PairwiseDistances, find_k_nearest, find_nearest_pairs
from summaries.core.statistics import compute_weighted_quantile, estimate_quantization_step


def generate_points_and_squared_distances(point_count):
    points = np.random.default_rng(0).normal(size=(point_count, 3))
    return points, np.square(points[:, None] - points).sum(axis=2)


def test_pairwise_distances_match_direct_subtraction():
    points, expected = generate_points_and_squared_distances(50)
    assert PairwiseDistances(points).compute_squared_distances(points) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("point_count", [3, 400])
def test_find_k_nearest_matches_exhaustive_search(point_count):
    points, expected = generate_points_and_squared_distances(point_count)
    neighbors, squared = find_k_nearest(points.T, 5)
    assert neighbors[:, 0].tolist() == list(range(point_count))
    assert squared == pytest.approx(np.sort(expected)[:, :5], rel=2e-3, abs=1e-6)
    assert squared == pytest.approx(np.take_along_axis(expected, neighbors, axis=1), rel=2e-3, abs=1e-6)


def test_find_nearest_pairs_returns_the_allowed_pairs_within_the_radius():
    points, squared = generate_points_and_squared_distances(300)
    mask = np.tri(300, k=-1, dtype=bool)
    first, second = find_nearest_pairs(points, lambda block: mask[block], radius=0.5, max_neighbors=300)
    assert sorted(np.column_stack([first, second]).tolist()) == np.argwhere(mask & (squared < 0.25)).tolist()


@pytest.mark.parametrize("approximate_order", [False, True])
@pytest.mark.parametrize("weight_shape", [(200,), (200, 4)])
def test_weighted_quantile_matches_numpy(weight_shape, approximate_order):
    random = np.random.default_rng(0)
    values, weights = random.normal(size=(200, 4)), random.random(weight_shape)
    expected = np.quantile(values, 0.9, axis=0, weights=weights, method="inverted_cdf")
    actual = compute_weighted_quantile(values, weights, 0.9, approximate_order=approximate_order)
    assert actual.tolist() == expected.tolist()


def test_weighted_quantile_of_a_column_with_zero_weight_is_zero():
    assert compute_weighted_quantile(np.array([4.0, 5.0]), np.zeros(2), 0.5) == 0


def test_quantization_step_is_an_order_statistic_of_the_gaps():
    values = np.array([0.0, 0.0, 1.0, 3.0, 7.0])
    assert estimate_quantization_step(values, 1e-6, "lower_quartile")[0] == 1
    assert estimate_quantization_step(values, 1e-6, "median")[0] == 2
    assert estimate_quantization_step(np.ones(5), 1e-6, "median")[0] == 0
