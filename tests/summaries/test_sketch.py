import copy
import math
import pickle
import tracemalloc
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import adjusted_rand_score

from summaries.sketch import Sketch
from tests.summaries.readings import (
    assert_same_totals,
    build_sketch,
    build_table,
    generate_blobs,
    generate_gaussian,
    make_channel_names,
)

pytestmark = pytest.mark.filterwarnings("error")
SMALL_MEMORY = "48KiB"


def test_modes_have_the_shares_centres_and_spreads_of_the_clusters():
    values, truth = generate_blobs(6000, channel_count=3)
    sketch = build_sketch(values, memory=SMALL_MEMORY)
    modes = sketch.modes()
    assert [mode.share for mode in modes] == pytest.approx([0.5, 0.3, 0.2], abs=0.01)
    assert [mode.centre["c1"] for mode in modes] == pytest.approx([0, 20, 40], abs=0.1)
    assert [mode.spread["c2"] for mode in modes] == pytest.approx([1, 1, 1], abs=0.1)
    assert (sketch.predict(values) == truth + 1).mean() > 0.999
    assert sketch.predict([[10, 10, 10], [0, 0, 1e308], [np.nan] * 3, [np.nan, 20, 20]]).tolist() == [
        -1,
        -1,
        -1,
        2,
    ]


def make_channel_appender(generate_values):
    return lambda values, random: np.column_stack([values, generate_values(len(values), random)])


def make_outlier_injector(outlier):
    return lambda values, _: np.where(np.arange(values.size).reshape(values.shape) == 10, outlier, values)


DISTORTIONS = {
    "tiny units": lambda values, _: values * [1e-12, 1],
    "huge units": lambda values, _: values * [1e40, 1e5],
    "offsets": lambda values, _: values * [1e-3, 1] + [101_325, -1e9],
    "quantised": lambda values, _: np.round(values / 2) * 2,
    "missing": lambda values, random: np.where(random.random(values.shape) < 0.05, np.nan, values),
    "constant": make_channel_appender(lambda n, _: np.full(n, 3.3)),
    "all missing": make_channel_appender(lambda n, _: np.full(n, np.nan)),
    "noise": make_channel_appender(lambda n, random: random.normal(0, 1e3, n)),
    "on/off": lambda values, _: np.column_stack([values, values[:, 0] > 10]),
    **{f"outlier {outlier}": make_outlier_injector(outlier) for outlier in (1e9, 1e99, 1e308, -np.inf)},
}


@pytest.mark.parametrize("distort", DISTORTIONS.values(), ids=DISTORTIONS)
def test_modes_and_novelty_are_robust_to_channel_distortions(distort):
    values, truth = generate_blobs(4000)
    values = distort(values, np.random.default_rng(1))
    sketch = build_sketch(values[:3000], memory=SMALL_MEMORY)
    assert len(sketch.modes()) == 3
    assert adjusted_rand_score(truth[3000:], sketch.predict(values[3000:])) > 0.98
    assert (sketch.novelty(values[3000:]) > 1).mean() < 0.01


@settings(deadline=None, derandomize=True, max_examples=60)
@given(arrays(np.float64, st.tuples(st.integers(0, 120), st.integers(1, 4)), elements=st.floats()))
def test_arbitrary_floats_give_finite_results(values):
    channel_count = values.shape[1]
    sketch = build_sketch(values, memory=Sketch.least_memory(channel_count))
    sketch = Sketch.from_bytes(sketch.merge(sketch).to_bytes())
    assert sketch.table().weight.sum() == pytest.approx(2 * len(values), rel=0.01)
    assert all(math.isfinite(centre) for mode in sketch.modes() for centre in mode.centre.values())
    assert sketch.predict(values).shape == (len(values),)
    assert np.isfinite(sketch.novelty(values)).all()
    assert sketch.nbytes <= sketch.memory_bytes


def test_update_accepts_arrays_lists_dicts_and_frames():
    frame = pd.DataFrame({"note": ["x", "y"], "b": pd.array([2, None], "Int64"), "a": [1.0, 3.0]})
    expected = build_table(np.array([[1, 2], [3, np.nan]]), np.array([0.0, 1.0]))
    forms = [
        [[[1, 2], [3, None]]],
        [(1, 2), [3.0, math.nan]],
        [np.array([1, 2]), np.array([[3, np.nan]], np.float32)],
        [np.ma.masked_equal([[1, 2], [3, -999]], -999)],
        [{"b": 2, "a": 1}, {"a": 3}],
        [[{"b": 2, "a": 1}, {"a": 3, "other": 9}]],
        [{"a": [1, 3], "b": [2, None]}],
        [frame],
        [frame.iloc[0], [], frame[1:]],
    ]
    for calls in forms:
        sketch = Sketch(["a", "b"], half_life_s=math.inf)
        for readings in calls:
            sketch.update(readings)
        assert_same_totals(sketch.table(), expected)


@pytest.mark.parametrize(
    "times",
    [
        [0, 60],
        np.array(["1970-01-01T00:00", "1970-01-01T00:01"], "datetime64[ns]"),
        pd.date_range("1970-01-01 01:00", periods=2, freq="min", tz="Etc/GMT-1"),
        pd.Series(pd.date_range("1970-01-01", periods=2, freq="min", tz="UTC")),
        pd.to_timedelta([0, 1], unit="min"),
        [datetime.fromtimestamp(seconds, UTC) for seconds in (0, 60)],
    ],
)
def test_update_accepts_seconds_and_datetimes(times):
    table = build_sketch(np.zeros((2, 1)), times, half_life_s=60).table()
    assert (table.weight.item(), table.newest.item()) == (1.5, 60)


def test_decreasing_time_is_clamped_to_the_latest():
    sketch = build_sketch(np.zeros((3, 1)), [-50, -40, -45], half_life_s=10)
    sketch.update([0.0], -1000)
    assert sketch.table().weight.item() == 3.5


def test_single_and_batch_updates_give_the_same_totals():
    values, _ = generate_blobs(3000, channel_count=3)
    incremental = Sketch(make_channel_names(3), memory=SMALL_MEMORY)
    for reading in values.tolist():
        incremental.update(reading)
    assert incremental.readings == 3000
    assert_same_totals(incremental.table(), build_sketch(values, memory=SMALL_MEMORY).table())


def test_update_copies_its_arguments():
    values, times = generate_gaussian([0, 0], 5000), np.arange(5000.0)
    sketch = build_sketch(values, times)
    saved = sketch.to_bytes()
    values[:], times[:] = 9, 9
    assert sketch.to_bytes() == saved


def test_uncertainty_is_an_index_per_reading_or_a_variance_per_value():
    sketch = Sketch(["a", "b"], half_life_s=math.inf)
    sketch.update(np.zeros((3, 2)), uncertainty=[0.1, 0.2, 0.3])
    sketch.update(np.zeros((3, 2)), uncertainty=[[1, 4]])
    assert sketch.table().uncertainty.item() == pytest.approx(0.6)
    assert sketch.table().scatter.tolist() == [[3, 12]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1, 2, 3],), r"shape \(n, 2\)"),
        ((np.zeros((4, 3)),), r"not \(4, 3\)"),
        (([[1, 2], [3]],), "equal length"),
        ((["warm", 2],), "must hold numbers"),
        ((None,), "shape"),
        (([10**400, 1],), "must hold numbers"),
        ((np.array([1j, 2]),), "real numbers"),
        ((pd.DataFrame({"a": [1]}),), "no column 'b'"),
        (({"x": 1},), "none of the channels"),
        ((np.zeros((2, 2)), [1]), "each of the 2 readings"),
        (([1, 2], math.nan), "finite"),
        (([1, 2], pd.to_datetime([None])), "finite"),
        (([1, 2], 1.7e12), "in seconds"),
        (([1, 2], "noon"), "times must hold numbers"),
    ],
)
def test_invalid_readings_raise_and_leave_the_sketch_unchanged(arguments, cause):
    sketch = Sketch(["a", "b"])
    before = sketch.to_bytes()
    with pytest.raises(ValueError, match=cause):
        sketch.update(*arguments)
    assert sketch.to_bytes() == before


@pytest.mark.parametrize(
    ("channels", "options", "cause"),
    [
        ("temp", {}, "list of names"),
        ([], {}, "1 to 4096 channels"),
        (["a", "a"], {}, "named twice"),
        ([1], {}, "must be text"),
        (["a"], {"memory": "1KiB"}, "give at least"),
        (["a"], {"memory": "lots"}, "not a size"),
        (["a"], {"half_life_s": 0}, "above 0"),
        (["a"], {"half_life_s": "1h"}, "number of seconds"),
        (["a"], {"method": "kmeans"}, "kmeans"),
        (["a"], {"method": 3}, "method must be"),
    ],
)
def test_invalid_settings_raise_with_the_cause(channels, options, cause):
    with pytest.raises(ValueError, match=cause):
        Sketch(channels, **options)


@pytest.mark.parametrize(("channel_count", "memory"), [(1, 8192), (6, 49_152), (34, 2**20), (300, 2**20)])
def test_nbytes_stays_within_memory(channel_count, memory):
    sketch, values = (
        Sketch(make_channel_names(channel_count), memory=memory),
        generate_blobs(6000, channel_count)[0],
    )
    for batch in np.array_split(values, 3):
        sketch.update(batch)
        sketch.predict(batch[:9]), sketch.novelty(batch[:9])
        assert memory / 2 < sketch.nbytes <= memory


@pytest.mark.parametrize("channel_count", [2, 34, 500])
def test_scratch_memory_is_independent_of_batch_size(channel_count):
    sketch, values = (
        Sketch(make_channel_names(channel_count), memory="1MiB"),
        generate_blobs(1_000_000 // channel_count, channel_count)[0],
    )
    tracemalloc.start()
    sketch.update(values)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * 2**20


def test_merge_contains_both_streams_and_modifies_neither():
    first, second = (
        build_sketch(generate_gaussian([0, 0], 3000)),
        build_sketch(generate_gaussian([30, 0], 1000), memory=SMALL_MEMORY),
    )
    first.modes(), first.name_mode(1, "run")
    before = first.to_bytes(), second.to_bytes()
    merged = first.merge(second)
    assert [(mode.name, round(mode.share, 2)) for mode in merged.modes()] == [("run", 0.75), (None, 0.25)]
    assert merged.readings == 4000
    assert (first.to_bytes(), second.to_bytes()) == before


def test_merge_aligns_channels_by_name():
    first, second = Sketch(["a", "b"]), Sketch(["c", "a"])
    first.update([1, 2]), second.update([5, 3])
    merged = first.merge(second)
    assert merged.channels == ("a", "b", "c")
    assert merged.table().total().mean.tolist() == merged.recent().total().mean.tolist() == [[2, 2, 5]]


def test_merge_with_reordered_channels_decays_both_to_the_later_time():
    first, second = Sketch(["a", "b"], half_life_s=10), Sketch(["b", "a"], half_life_s=10)
    first.update([1, 2], 0), second.update([2, 1], 20)
    assert first.merge(second).table().weight.sum() == second.merge(first).table().weight.sum() == 1.25


def test_add_channels_keeps_the_modes_and_the_budget():
    values, truth = generate_blobs(6000, channel_count=3)
    sketch = build_sketch(values[:3000, :2], memory=SMALL_MEMORY)
    sketch.modes()
    sketch.update(values[0, :2])
    sketch.add_channels(["c1", "c2"])
    sketch.update(values[3000:])
    assert (sketch.predict(values) == truth + 1).mean() > 0.99
    assert [mode.centre["c2"] for mode in sketch.modes()] == pytest.approx([0, 20, 40], abs=0.2)
    assert sketch.nbytes <= sketch.memory_bytes


def test_resize_keeps_the_totals_the_window_and_the_ids():
    values, truth = generate_blobs(4000, channel_count=6)
    sketch = build_sketch(values)
    sketch.modes()
    table = sketch.table()
    sketch.resize(SMALL_MEMORY)
    assert sketch.nbytes <= 48 * 1024
    assert_same_totals(sketch.table(), table)
    assert 900 <= sketch.recent().weight.sum() <= 1800
    assert (sketch.predict(values) == truth + 1).mean() > 0.99


def test_with_settings_keeps_ids_and_names():
    sketch = build_sketch(generate_blobs(3000)[0])
    sketch.modes(), sketch.name_mode(2, "idle")
    changed = sketch.with_settings(memory=SMALL_MEMORY, half_life_s=600, method="auto")
    assert (changed.half_life_s, changed.memory_bytes) == (600, 48 * 1024)
    assert [(mode.id, mode.name) for mode in changed.modes()] == [(1, None), (2, "idle"), (3, None)]


def test_from_table_supports_predict_and_novelty():
    values, truth = generate_blobs(20_000)
    sketch = Sketch.from_table(build_table(values), memory=SMALL_MEMORY)
    assert (sketch.predict(values) == truth + 1).mean() > 0.999
    assert (sketch.novelty([[20, 20], [20, 40]]) > 1).tolist() == [False, True]


def test_from_table_inherits_ids_from_a_sketch_with_other_channels():
    earlier = build_sketch(generate_blobs(3000, channel_count=3)[0])
    earlier.modes(), earlier.name_mode(3, "wash")
    table = build_table(generate_blobs(3000, fractions=(0.2, 0.3, 0.5))[0]).align_channels(["c1", "c0"])
    modes = Sketch.from_table(table, ids_from=earlier, memory=SMALL_MEMORY).modes()
    assert [(mode.id, mode.name) for mode in modes] == [(3, "wash"), (2, None), (1, None)]


def test_copies_are_independent():
    sketch = build_sketch(np.zeros((3, 1)))
    for duplicate in copy.deepcopy(sketch), pickle.loads(pickle.dumps(sketch)):
        duplicate.update([1.0])
        assert (duplicate.readings, sketch.readings) == (4, 3)
