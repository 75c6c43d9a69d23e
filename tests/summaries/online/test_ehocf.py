import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from summaries.online.ehocf import Ehocf
from tests.summaries.readings import assert_same_totals, build_sketch, build_table, generate_gaussian


def build_histogram(times, epsilon, batch_count):
    histogram = Ehocf(["c0"], epsilon)
    for batch in np.array_split(times, batch_count):
        histogram.add_readings(build_table(batch[:, None], batch))
    return histogram


def compute_reference_sizes(reading_count, epsilon):
    sizes = []
    for _ in range(reading_count):
        sizes.append(size := 1)
        while sizes.count(size) == math.ceil(1 / epsilon) + 2:
            oldest = sizes.index(size)
            sizes[oldest : oldest + 2] = [size := 2 * size]
    return sizes


@settings(deadline=None, derandomize=True, max_examples=50)
@given(st.integers(1, 700), st.sampled_from([1, 0.5, 0.1]), st.integers(1, 30))
def test_rows_are_independent_of_batch_size(reading_count, epsilon, batch_count):
    times = np.arange(float(reading_count))
    rows = build_histogram(times, epsilon, batch_count).rows
    assert rows.weight.tolist() == compute_reference_sizes(reading_count, epsilon)
    assert rows.newest.tolist() == (rows.weight.cumsum() - 1).tolist()
    assert_same_totals(rows, build_table(times[:, None], times))


@pytest.mark.parametrize("epsilon", [0.5, 0.1])
def test_count_error_is_within_epsilon_as_the_window_slides(epsilon):
    random = np.random.default_rng(0)
    times = random.exponential(1, 20_000).cumsum()
    histogram = Ehocf(["c0"], epsilon)
    for batch in np.split(times, np.unique(random.integers(1, 20_000, 200))):
        histogram.add_readings(build_table(batch[:, None], batch))
        histogram.expire_rows(batch[-1] - 1000)
        exact_count = np.count_nonzero((times >= batch[-1] - 1000) & (times <= batch[-1]))
        assert exact_count <= histogram.rows.weight.sum() <= exact_count * (1 + epsilon)
        assert len(histogram.rows) <= (1 / epsilon + 1) * 10


def test_merged_histogram_conserves_the_totals_and_still_expires_rows():
    first, second = np.arange(0.0, 3000, 2), np.arange(1.0, 3000, 6)
    histogram = build_histogram(first, 0.1, 3)
    histogram.merge(build_histogram(second, 0.1, 3))
    times = np.append(first, second)
    assert_same_totals(histogram.rows, build_table(times[:, None], times))
    later = np.arange(3000.0, 3300)
    histogram.add_readings(build_table(later[:, None], later))
    histogram.expire_rows(2100)
    assert histogram.rows.weight.sum() == pytest.approx(900, rel=0.2)
    assert len(histogram.rows) < 100


@pytest.mark.parametrize(("step_s", "expected"), [(0.01, 90_000), (1, 900), (3600, 30)])
def test_recent_covers_15_minutes_or_30_readings(step_s, expected):
    reading_count = 3 * expected + 17
    sketch = build_sketch(generate_gaussian([0], reading_count), step_s * np.arange(reading_count))
    assert expected <= sketch.recent().weight.sum() <= 1.1 * expected
    assert sketch.recent().newest[-1] == step_s * (reading_count - 1)
