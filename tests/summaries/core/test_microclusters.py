import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from summaries.core.compression import compress_rows, partition_rows
from summaries.core.intervals import IntervalAccumulator
from summaries.core.microclusters import MicroClusters
from summaries.core.neighbors import find_nearest
from summaries.core.totals import ChannelTotals
from tests.summaries.readings import assert_same_totals, build_table, generate_blobs

readings_with_nan = arrays(
    np.float64, st.tuples(st.integers(1, 60), st.just(3)), elements=st.floats(-1e6, 1e6) | st.just(np.nan)
)


@settings(deadline=None, derandomize=True)
@given(readings_with_nan, st.integers(1, 9))
def test_nested_sums_have_the_moments_of_the_readings(values, group_count):
    total = build_table(values).sum_by(np.arange(len(values)) % group_count).total()
    for column, channel in enumerate(values.T):
        known = channel[~np.isnan(channel)]
        mean = known.mean() if known.size else 0.0
        assert total.count[0, column] == known.size
        assert total.mean[0, column] == pytest.approx(mean, abs=1e-6)
        assert total.scatter[0, column] == pytest.approx(np.square(known - mean).sum(), rel=1e-9, abs=1e-6)


def test_small_variance_on_a_large_offset_keeps_its_precision():
    noise = np.random.default_rng(0).normal(0, 1e-3, (5000, 1))
    total = build_table(1e9 + noise).sum_by(np.arange(5000) % 70).total()
    assert np.sqrt(total.variance.item()) == pytest.approx(noise.std(), rel=1e-3)


def test_equal_values_have_an_exact_mean_and_zero_scatter():
    values = np.full((1001, 1), 0.1)
    total = build_table(values).scale_weights(np.linspace(0.1, 1, 1001)).total()
    totals = ChannelTotals.from_parts(
        [ChannelTotals.from_readings(["a"], values), ChannelTotals.from_readings(["a"], values[:7])]
    )
    assert (
        (total.mean.item(), total.scatter.item()) == (totals.mean.item(), totals.scatter.item()) == (0.1, 0)
    )


def test_values_that_would_overflow_are_missing():
    values = np.array([[1.0], [1e308], [np.inf], [-np.inf], [3.0]])
    assert build_table(values).total().mean.item() == 2
    assert ChannelTotals.from_readings(["a"], values).to_statistics()["a"] | {"sd": 0} == {
        "count": 2, "mean": 2, "sd": 0, "min": 1, "max": 3,
    }  # fmt: skip


def test_tables_align_by_channel_name():
    first = MicroClusters.from_readings(["a", "b"], np.array([[1.0, 10.0]]))
    second = MicroClusters.from_readings(["c", "a"], np.array([[100.0, 3.0]]))
    total = MicroClusters.from_tables([first, second]).total()
    assert total.channels == ("a", "b", "c")
    assert (total.count.tolist(), total.mean.tolist()) == ([[2, 1, 1]], [[2, 10, 100]])


def test_operations_accept_an_empty_table():
    empty = build_table(np.empty((0, 3)))
    assert (
        len(compress_rows(empty.scale_weights(0.5).total(), 4))
        == len(MicroClusters.create_empty("ab").scale_weights(2.0))
        == 0
    )


@settings(deadline=None, derandomize=True)
@given(readings_with_nan, st.integers(1, 20))
def test_compression_conserves_the_totals(values, max_rows):
    rows = compress_rows(build_table(values), max_rows)
    assert len(rows) <= max_rows
    assert_same_totals(rows, build_table(values))


@pytest.mark.parametrize(("reading_count", "max_rows"), [(300, 12), (40_000, 1000)])
def test_partition_separates_clusters_and_an_outlier(reading_count, max_rows):
    values, truth = generate_blobs(reading_count, channel_count=4, fractions=[0.6, 0.38, 0.02])
    values[7, 0], truth[7] = 1e30, 3
    parts = partition_rows(build_table(values), max_rows)
    assert max_rows / 2 <= len(set(parts)) <= max_rows
    assert len(set(zip(parts, truth, strict=True))) == len(set(parts))


def test_partition_is_invariant_to_units():
    values, _ = generate_blobs(500, channel_count=3)
    converted = values * [1e5, 1, 1e-6] + [101_325, -273.15, 0]
    assert (partition_rows(build_table(values), 20) == partition_rows(build_table(converted), 20)).all()


def test_interval_accumulator_counts_every_reading_once_in_bounded_rows():
    values, _ = generate_blobs(30_000, channel_count=3)
    values[::11, 1] = np.nan
    interval = IntervalAccumulator(["c0", "c1", "c2"], max_rows=40)
    for batch in np.split(values, [5, 6, 900]):
        interval.add_readings(batch, np.zeros(len(batch)))
    rows = interval.get_rows(max_rows=25)
    assert len(rows) <= 25
    assert (rows.weight % 1 == 0).all()
    assert_same_totals(rows, build_table(values))


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("has_variance", [False, True])
def test_find_nearest_matches_exhaustive_search(missing_fraction, has_variance):
    random = np.random.default_rng(0)
    points, prototypes = random.normal(size=(900, 5)), random.normal(size=(70, 5))
    variance = random.uniform(0.5, 2, prototypes.shape) if has_variance else None
    for array in points, prototypes:
        array[random.random(array.shape) < missing_fraction] = np.nan
    squares = np.square(points[:, None] - prototypes) / (1 if variance is None else variance)
    squared = np.where(np.isnan(points)[:, None], 0, np.nan_to_num(squares, nan=1)).sum(axis=2)
    index, min_squared = find_nearest(points, prototypes, variance)
    assert min_squared == pytest.approx(squared.min(axis=1), abs=1e-9)
    assert squared[np.arange(900), index] == pytest.approx(min_squared, abs=1e-9)
