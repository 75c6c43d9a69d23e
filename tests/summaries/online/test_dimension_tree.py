import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from summaries.online.dimension_tree import DimensionTree
from summaries.online.grid import DeclaredGrid, NestedGrid, hash_paths
from tests.summaries.readings import (
    assert_same_totals,
    build_table,
    generate_blobs,
    generate_gaussian,
    make_channel_names,
)


def build_tree(values, row_count=300, half_life_s=math.inf, batch_size=500, grid=None):
    channel_count = values.shape[1]
    tree = DimensionTree(
        make_channel_names(channel_count), row_count * (24 * channel_count + 32), half_life_s, grid
    )
    for start in range(0, len(values), batch_size):
        part = values[start : start + batch_size]
        tree.insert_readings(build_table(part, start + np.arange(len(part), dtype=float)))
    return tree


def get_weights_by_path(tree):
    return dict(zip(map(tuple, tree.compute_paths().tolist()), tree.table().weight.tolist(), strict=True))


def compute_cell_deviation(tree):
    """Return each channel's pooled standard deviation within the cells of `tree`."""
    return tree.table().compute_pooled_deviation()


@settings(deadline=None, derandomize=True)
@given(st.integers(-(10**9), 10**9), st.integers(-30, 30))
def test_each_interval_lies_within_one_interval_of_the_next_level(interval, level):
    low = (interval - (-1 if level % 2 else 1) / 3) * 2.0**level
    inside = low + np.array([[0.001], [0.5], [0.999]]) * 2.0**level
    assert (NestedGrid(np.array([level])).compute_paths(inside) == interval).all()
    assert np.ptp(NestedGrid(np.array([level + 1])).compute_paths(inside)) == 0


def test_declared_grid_has_right_open_intervals_numbered_from_one():
    grid = DeclaredGrid([0, 0], [1, 1], 5)
    values = np.array([[0.29, 0.37], [0.6, 0.0], [-3.0, 1.0]])
    assert grid.compute_paths(values).tolist() == [[2, 2], [4, 1], [1, 5]]


@pytest.mark.parametrize(("channel_count", "max_interval"), [(2, 300), (6, 4), (34, 1)])
def test_distinct_paths_have_distinct_hashes(channel_count, max_interval):
    paths = (
        np.random.default_rng(0)
        .integers(-max_interval, max_interval + 1, (50_000, channel_count))
        .astype(float)
    )
    assert len(np.unique(hash_paths(paths))) == len(np.unique(paths, axis=0))


@pytest.mark.parametrize("batch_size", [1, 37, 600])
def test_decay_is_independent_of_batch_size(batch_size):
    values = np.random.default_rng(0).random((600, 2))
    tree = build_tree(values, half_life_s=100, batch_size=batch_size, grid=DeclaredGrid([0, 0], [1, 1], 8))
    expected = Counter()
    for time_s, value in enumerate(values):
        expected[tuple((value * 8).astype(int) + 1)] += 2 ** ((time_s - 599) / 100)
    assert get_weights_by_path(tree) == pytest.approx(dict(expected))


@pytest.mark.parametrize(("step_s", "half_life_readings"), [(10, 8640), (3600, 2000)])
def test_default_half_life_is_a_day_or_2000_readings(step_s, half_life_readings):
    values = np.append([1.0], np.zeros(half_life_readings))[:, None]
    tree = DimensionTree(["c0"], 10_000)
    tree.insert_readings(build_table(values, step_s * np.arange(len(values), dtype=float)))
    assert tree.table().weight.min() == pytest.approx(0.5)


@pytest.mark.parametrize("channel_count", [1, 2, 6, 34])
def test_full_tree_conserves_the_totals_within_its_budget(channel_count):
    values = np.random.default_rng(0).standard_t(3, (12_000, channel_count))
    values[::13, 0] = np.nan
    tree = build_tree(values)
    assert tree.nbytes <= 300 * (24 * channel_count + 32)
    assert len(tree) > 20
    assert_same_totals(tree.table(), build_table(values, np.arange(12_000.0)))


def test_merge_gives_the_cells_of_all_readings_at_the_coarser_levels():
    random = np.random.default_rng(0)
    narrow, wide = random.random((400, 2)) * [1, 4], random.random((400, 2)) * [4, 1]
    tree, other = build_tree(narrow, batch_size=400), build_tree(wide, batch_size=400)
    levels = np.maximum(tree.grid.levels, other.grid.levels)
    tree.merge(other)
    assert tree.grid.levels.tolist() == levels.tolist()
    assert get_weights_by_path(tree) == Counter(
        map(tuple, tree.grid.compute_paths(np.vstack([narrow, wide])))
    )


def test_merge_decays_both_trees_to_the_later_time():
    early, late = (DimensionTree(["c0"], 10_000, half_life_s=10) for _ in range(2))
    early.insert_readings(build_table(np.zeros((1, 1)), np.array([0.0])))
    late.insert_readings(build_table(np.ones((1, 1)), np.array([20.0])))
    late.merge(early)
    assert late.table().weight.sum() == 1.25
    assert early.table().weight.sum() == 1


def test_outliers_do_not_coarsen_the_grid():
    values = generate_gaussian([0, 0], 20_000)
    clean = build_tree(values)
    values[::150, 0] = np.random.default_rng(1).uniform(1e6, 1e9, len(values[::150]))
    assert (build_tree(values).grid.widths <= 2 * clean.grid.widths).all()


def test_grid_is_refined_after_high_variance_readings_decay():
    narrow = generate_gaussian([5, 5], 30_000)
    changed = build_tree(np.vstack([1000 * generate_gaussian([0, 0], 3000), narrow]), half_life_s=700)
    assert (changed.grid.widths <= 2 * build_tree(narrow, half_life_s=700).grid.widths).all()


def test_new_mode_is_not_pruned_incrementally():
    tree = build_tree(
        np.vstack([generate_gaussian([0, 0], 20_000), generate_gaussian([12, 0], 1500) * [1, 3]]),
        batch_size=25,
    )
    table = tree.table()
    assert np.count_nonzero(table.mean[:, 0] > 7) > 25


@pytest.mark.parametrize("seed", range(4))
def test_informative_channel_keeps_its_resolution_among_noise_channels(seed):
    random = np.random.default_rng(seed)
    values = random.normal(random.normal(0, 50, 30), 1, (6000, 30))
    values[:, 0] += 10 * (random.random(6000) < 0.4)
    assert compute_cell_deviation(build_tree(values))[0] < 1.5


def test_missing_values_do_not_reduce_the_resolution():
    values, _ = generate_blobs(8000, channel_count=6)
    complete_deviation = compute_cell_deviation(build_tree(values, row_count=1000))
    values[np.random.default_rng(1).random(values.shape) < 0.05] = np.nan
    assert (compute_cell_deviation(build_tree(values, row_count=1000)) < 2 * complete_deviation.max()).all()


def test_full_declared_grid_drops_its_lightest_cells():
    values = np.append(np.full(50, 0.5), np.linspace(0, 1, 200))[:, None]
    tree = build_tree(values, row_count=20, batch_size=10, grid=DeclaredGrid([0], [1], 100))
    assert len(tree) <= 20
    assert get_weights_by_path(tree)[(51,)] == 52
    tree.filter_rows(tree.table().weight > 10)
    assert tree.compute_paths().tolist() == [[51]]
