"""The contract of the `Summary` protocol, tested for every entry of METHODS and SUMMARIES."""

import gc
import math
import tracemalloc

import numpy as np
import pytest

from summaries.core.microclusters import MicroClusters
from summaries.methods import METHODS, Connected, Denclue, Projected
from summaries.online.ehocf import WINDOW_S, SlidingWindow
from summaries.serialization import deserialize_state, serialize_state
from summaries.sketch import Sketch
from tests.summaries.methods.streams import insert_readings, make_blobs, make_channel_names

CHANNELS = make_channel_names(4)
BUDGET_BYTES = 256 * 1024
READING_COUNT = 3000
SUMMARIES = {name: kind() for name, kind in METHODS.items()} | {
    "declared grid": Connected(ranges=dict.fromkeys(CHANNELS, (0, 1)), intervals=5, beta=0.01),
    "stated kernel": Denclue(sigma=0.08, threshold=5, scales=1),
    "stated l": Projected(dimensions=3),
}
# HPStream evicts a cluster for an outlier. No other summary loses weight within these tests.
MAX_LOST_FRACTION = {"projected": 0.02, "stated l": 0.02}
# Merges in another order conserve the same totals, and put this much of the weight in another mode.
MAX_MOVED_FRACTION = 0.03

pytestmark = pytest.mark.filterwarnings("error")
every_summary = pytest.mark.parametrize("kind", SUMMARIES)


def generate_readings(seed, count=READING_COUNT):
    """Return the quarter `seed` of a stream with three modes, outliers and missing values."""
    points = make_blobs(0, 4 * count, len(CHANNELS), spread=0.02, noise=0.01)[0][seed::4]
    points[np.random.default_rng(seed).random(points.shape) < 0.01] = np.nan
    return points


def create_empty_summary(kind, budget=BUDGET_BYTES, half_life_s=math.inf):
    return SUMMARIES[kind].create_summary(CHANNELS, budget, half_life_s)


def create_filled_summary(kind, seed=0, **options):
    return insert_readings(create_empty_summary(kind, **options), generate_readings(seed))


def serialize_summary(summary):
    return serialize_state(b"TEST", 1, summary.to_state())


def copy_summary(kind, summary, **options):
    copy = create_empty_summary(kind, **options)
    copy.load_state(deserialize_state(b"TEST", 1, serialize_summary(summary)))
    return copy


def merge_summaries(kind, first, second):
    result = copy_summary(kind, first)
    result.merge(second)
    return result


def assert_same_totals(table, expected):
    for name in ("weight", "count", "mean", "scatter"):
        np.testing.assert_allclose(getattr(table.total(), name), getattr(expected.total(), name), rtol=1e-9)


def compute_mode_fractions(kind, summary):
    """Return the weight fraction of the modes whose means lie in each third of the first channel."""
    table, labels = summary.table(), SUMMARIES[kind].cluster_summary(summary)
    modes = table.take(labels >= 0).sum_by(labels[labels >= 0])
    return np.bincount((3 * modes.mean[:, 0]).astype(int), modes.weight, 3) / table.weight.sum()


@every_summary
def test_weight_is_conserved(kind):
    table = create_filled_summary(kind).table()
    if kind in MAX_LOST_FRACTION:
        assert (1 - MAX_LOST_FRACTION[kind]) * READING_COUNT <= table.weight.sum() <= READING_COUNT
    else:
        assert_same_totals(table, MicroClusters.from_readings(CHANNELS, generate_readings(0)))


@every_summary
def test_inserted_rows_are_conserved(kind):
    rows, summary = create_filled_summary("auto").table(), create_empty_summary(kind)
    summary.insert_rows(rows)
    assert_same_totals(summary.table(), rows)


@pytest.mark.parametrize("kind", [kind for kind, method in SUMMARIES.items() if method.name != "denclue"])
def test_weight_halves_each_half_life_on_insert_and_merge(kind):
    summary, later = create_filled_summary(kind, half_life_s=500), create_empty_summary(kind, half_life_s=500)
    weight = summary.table().weight.sum()
    assert weight == pytest.approx(
        np.exp2(-np.arange(READING_COUNT) / 500).sum(), rel=MAX_LOST_FRACTION.get(kind, 1e-3)
    )
    insert_readings(later, generate_readings(1)[:1], np.array([READING_COUNT - 1 + 500.0]))
    summary.merge(later)
    assert summary.table().weight.sum() == pytest.approx(weight / 2 + 1)


@every_summary
def test_merge_is_conservative_commutative_and_associative(kind):
    a, b, c = parts = [create_filled_summary(kind, seed) for seed in range(3)]
    before = [serialize_summary(part) for part in parts]
    orders = [
        merge_summaries(kind, merge_summaries(kind, a, b), c),
        merge_summaries(kind, merge_summaries(kind, b, a), c),
        merge_summaries(kind, a, merge_summaries(kind, b, c)),
    ]
    assert [serialize_summary(part) for part in parts] == before
    for result in orders:
        assert result.nbytes <= BUDGET_BYTES
        assert_same_totals(result.table(), MicroClusters.from_tables([part.table() for part in parts]))
        np.testing.assert_allclose(
            compute_mode_fractions(kind, result),
            compute_mode_fractions(kind, orders[0]),
            atol=MAX_MOVED_FRACTION,
        )
    np.testing.assert_allclose(compute_mode_fractions(kind, orders[0]), 1 / 3, atol=MAX_MOVED_FRACTION)


@every_summary
def test_merge_with_an_empty_summary_keeps_the_totals(kind):
    summary = create_filled_summary(kind)
    assert_same_totals(merge_summaries(kind, summary, create_empty_summary(kind)).table(), summary.table())
    assert_same_totals(merge_summaries(kind, create_empty_summary(kind), summary).table(), summary.table())
    assert not len(merge_summaries(kind, create_empty_summary(kind), create_empty_summary(kind)).table())


@every_summary
@pytest.mark.parametrize("count", [0, 7, READING_COUNT])
def test_restored_summary_continues_identically(kind, count):
    summary = insert_readings(create_empty_summary(kind, half_life_s=1000), generate_readings(0)[:count])
    restored = copy_summary(kind, summary, half_life_s=1000)
    assert serialize_summary(restored) == serialize_summary(summary)
    for target in summary, restored:
        insert_readings(target, generate_readings(1), READING_COUNT + np.arange(float(READING_COUNT)))
    assert serialize_summary(restored) == serialize_summary(summary)


@every_summary
def test_add_channels_and_resize_conserve_the_totals(kind):
    summary = create_filled_summary(kind)
    before = summary.table()
    summary.add_channels(["new"])
    summary.resize(BUDGET_BYTES // 2)
    assert summary.nbytes <= BUDGET_BYTES // 2
    assert_same_totals(summary.table(), before.align_channels([*CHANNELS, "new"]))


@every_summary
@pytest.mark.parametrize("memory", [Sketch.least_memory(len(CHANNELS)), 64 * 1024])
def test_budget_holds_on_a_non_stationary_stream(kind, memory):
    rng = np.random.default_rng(0)
    sketch = Sketch(CHANNELS, memory=memory, method=SUMMARIES[kind])
    for step in range(12):
        sketch.update(rng.standard_cauchy((500, len(CHANNELS))) * 3.0**step + step)
        sketch.modes()
        assert sketch.nbytes <= memory
    assert sketch.merge(sketch).nbytes <= memory


@every_summary
def test_nbytes_matches_allocations_and_scratch_memory_is_bounded(kind):
    values = np.random.default_rng(0).random((8000, len(CHANNELS)))
    create_filled_summary(kind)
    tracemalloc.start()
    summary = insert_readings(create_empty_summary(kind), values, batch_size=2000)
    SUMMARIES[kind].cluster_summary(summary)
    gc.collect()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.1 * summary.nbytes + 32 * 1024
    assert peak < BUDGET_BYTES + 3 * 2**20


@pytest.mark.parametrize("batch_size", [1, 50, 700])
@pytest.mark.parametrize("epsilon", [0.5, 0.1])
def test_usdenclue_window_count_is_within_epsilon(epsilon, batch_size):
    summary = Denclue(window=300, epsilon=epsilon).create_summary(CHANNELS, 4 * BUDGET_BYTES, None)
    values = generate_readings(0)[: 700 if batch_size == 1 else None]
    for start in range(0, len(values), batch_size):
        insert_readings(summary, values[start : start + batch_size])
        exact_count = min(start + batch_size, len(values), 300)
        assert exact_count <= summary.table().weight.sum() <= (1 + epsilon) * exact_count


@pytest.mark.parametrize("batch_size", [7, 700])
@pytest.mark.parametrize("max_rows", [40, 176])
def test_sliding_window_count_is_within_epsilon(max_rows, batch_size):
    window, values = SlidingWindow(CHANNELS, max_rows), generate_readings(0)
    times = np.random.default_rng(0).exponential(1.0, READING_COUNT).cumsum()
    for end in range(batch_size, READING_COUNT, batch_size):
        insert_readings(window, values[end - batch_size : end], times[end - batch_size : end])
        exact_count = np.count_nonzero(times[:end] > times[end - 1] - WINDOW_S)
        assert window.rows.weight.sum() == pytest.approx(exact_count, rel=window.epsilon)
