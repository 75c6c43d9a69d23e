"""Tests of every published method through the public API, on unscaled readings."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from edgesketch import Sketch
from edgesketch.methods import Connected, Denclue, Peaks, Projected, parse_method_options
from firmware_sim import ColdRoom, Pump
from summaries.core.compression import compress_rows
from summaries.core.microclusters import MicroClusters
from summaries.methods import METHODS, create_method, parse_method_setting
from tests.summaries.methods.streams import make_blobs
from tests.summaries.readings import generate_blobs, make_channel_names
from transport.errors import UserError

for_each_method = pytest.mark.parametrize("method", sorted(METHODS.keys() - {"auto"}))


def make_three_modes(seed=0, reading_count=3000, channel_count=4):
    points, labels = make_blobs(seed, reading_count, channel_count, spread=0.02, noise=0)
    return 101_325 + points * 10.0 ** np.arange(-2, channel_count - 2), labels


def fit_sketch(method, values, **options):
    sketch = Sketch(make_channel_names(values.shape[1]), method=method, **options)
    for start in range(0, len(values), 700):
        sketch.update(values[start : start + 700])
    return sketch


@for_each_method
@pytest.mark.parametrize("board_class", [Pump, ColdRoom])
def test_defaults_recover_simulated_modes(method, board_class):
    samples = board_class(seed=3).read(10_000)
    assert (
        adjusted_rand_score(samples.modes, fit_sketch(method, samples.values).predict(samples.values)) > 0.9
    )


@for_each_method
@pytest.mark.parametrize("memory", ["40KiB", None])
def test_defaults_are_scale_invariant(method, memory):
    values, labels = make_three_modes()
    sketch = fit_sketch(method, values, memory=memory)
    assert len(sketch.modes()) == 3
    assert adjusted_rand_score(labels, sketch.predict(values)) > 0.98


@for_each_method
@pytest.mark.parametrize("channel_count", [1, 2, 6])
def test_mode_fractions_are_accurate_with_small_memory_budget(method, channel_count):
    values, _ = generate_blobs(3000, channel_count, fractions=(0.5, 0.3, 0.2))
    shares = [mode.share for mode in fit_sketch(method, values, memory="24KiB").modes()]
    assert shares == pytest.approx([0.5, 0.3, 0.2], abs=0.04)


@for_each_method
def test_modes_are_robust_to_missing_values_outliers_and_constant_channels(method):
    values, labels = make_three_modes()
    values[np.random.default_rng(0).random(values.shape) < 0.05] = np.nan
    values[1000, 1], values[:, 3], values[5] = 1e30, 7.0, np.nan
    sketch = fit_sketch(method, values)
    assert len(sketch.modes()) == 3
    assert adjusted_rand_score(labels, sketch.predict(values)) > 0.95


@for_each_method
def test_coarse_quantization_does_not_split_modes(method):
    rng = np.random.default_rng(0)
    values = rng.normal(rng.choice([20.0, 40.0], (4000, 1)), 1.0, (4000, 2)).round()
    assert len(fit_sketch(method, values).modes()) == 2


@pytest.mark.parametrize("method", ["connected", "denclue", "peaks"])
@pytest.mark.parametrize("deviation", [0.25, 0.5])
def test_quantization_noise_does_not_split_or_merge_modes(method, deviation):
    values, labels = make_three_modes(channel_count=3)
    values[:, 0] = np.random.default_rng(0).normal(20, deviation, len(values)).round()
    assert adjusted_rand_score(labels, fit_sketch(method, values).predict(values)) > 0.98


@for_each_method
@pytest.mark.parametrize(("reading_count", "channel_count"), [(100, 2), (100, 6), (5000, 1)])
def test_single_gaussian_is_one_mode_that_contains_most_readings(method, reading_count, channel_count):
    for seed in range(3):
        values = np.random.default_rng(seed).normal(size=(reading_count, channel_count))
        sketch = fit_sketch(method, values)
        assert len(sketch.modes()) == 1
        assert np.mean(sketch.predict(values) > 0) > 0.9


@for_each_method
@pytest.mark.parametrize("channel_count", [2, 4])
def test_detects_late_rare_mode_that_differs_in_one_channel(method, channel_count):
    values = np.random.default_rng(0).normal(size=(8000, channel_count))
    values[1000:3000, : channel_count // 2] += 20
    values[6000:6160, -1] += 10
    shares = [mode.share for mode in fit_sketch(method, values).modes()]
    assert shares == pytest.approx([0.73, 0.25, 0.02], rel=0.1)


@for_each_method
@pytest.mark.parametrize(
    ("values", "mode_count"),
    [
        ([], 0),
        ([[np.nan, np.nan]], None),
        ([[1.0, 2.0]], 1),
        ([[1.0, 2.0]] * 500, 1),
        ([[0, 0], [9, 9]] * 300, 2),
    ],
)
def test_mode_count_for_empty_or_identical_readings(method, values, mode_count):
    sketch = fit_sketch(method, np.reshape(values, (-1, 2)))
    actual_count = len(Sketch.from_bytes(sketch.to_bytes()).modes())
    assert actual_count == mode_count if mode_count is not None else actual_count <= 1


@for_each_method
def test_from_table_recovers_modes_from_compressed_reports(method):
    values, labels = make_three_modes(reading_count=6000)
    reports = [
        compress_rows(MicroClusters.from_readings(make_channel_names(4), chunk), 30)
        for chunk in np.split(values, 20)
    ]
    fleet = Sketch.from_table(MicroClusters.from_tables(reports), method=method)
    assert fleet.table().weight.sum() == pytest.approx(6000)
    assert adjusted_rand_score(labels, fleet.predict(values)) > 0.98


@for_each_method
def test_merged_sketch_has_modes_of_both_inputs(method):
    values, labels = make_three_modes()
    merged = fit_sketch(method, values[labels < 1]).merge(fit_sketch(method, values[labels > 0]))
    assert adjusted_rand_score(labels, merged.predict(values)) > 0.98


@pytest.mark.parametrize(
    "method",
    [
        Connected(ranges={"c0": [0, 1], "c1": (0, 1)}, intervals=10, beta=2, decay=0.999, period_s=50),
        Denclue(sigma=0.05, threshold=5, scales={"c0": 1, "c1": 1}, accuracy=0.01, burst=1, window=500),
        Peaks(cutoff=0.02, side=0.1, scales=1, lifetime_s=1e4),
        Projected(clusters=8, dimensions=1.5, scales=1),
    ],
    ids=lambda method: method.name,
)
def test_parameters_round_trip_through_serialization(method):
    sketch = fit_sketch(method, make_blobs(0, 2000, noise=0)[0])
    restored = Sketch.from_bytes(sketch.to_bytes())
    assert restored.method == method
    assert len(restored.merge(sketch).modes()) == 3


def test_settings_and_cli_options_parse_to_equal_methods():
    expected = Connected(ranges={"temp_c": (0, 40)}, spare_growing=False)
    assert (
        parse_method_setting({"name": "connected", "ranges": {"temp_c": [0, 40]}, "spare_growing": False})
        == expected
    )
    assert parse_method_options("connected", ["ranges.temp_c=[0, 40]", "spare_growing=false"]) == expected
    assert parse_method_setting("peaks") == Peaks()


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("kmeans", {}, "choose one of auto, connected"),
        ("auto", {"sigma": 1}, "it takes none"),
        ("denclue", {"sigmas": 1}, "it takes sigma, "),
        ("denclue", {"sigma": "wide"}, "sigma must be a number above 0"),
        ("denclue", {"sigma": float("nan")}, "sigma must be"),
        ("denclue", {"epsilon": 2}, "at most 1"),
        ("denclue", {"burst": 2.5}, "an integer"),
        ("denclue", {"accuracy": {"temp_c": -1}}, "accuracy.temp_c"),
        ("connected", {"ranges": {"temp_c": [40, 0]}}, "the minimum first"),
        ("connected", {"ranges": [0, 1]}, "each channel's minimum"),
        ("connected", {"period_s": 10}, "give ranges too"),
        ("connected", {"spare_growing": "no"}, "true or false"),
        ("peaks", {"cutoff": 1, "side": 2}, "at least 4 times"),
        ("projected", {"clusters": True}, "an integer"),
    ],
)
def test_invalid_parameters_raise_value_error(name, parameters, message):
    with pytest.raises(ValueError, match=message):
        create_method(name, **parameters)


@pytest.mark.parametrize(("pairs", "message"), [(["reach=2", "sigma"], "'sigma'"), (["sigma=0"], "above 0")])
def test_invalid_cli_options_raise_user_error(pairs, message):
    with pytest.raises(UserError, match=message):
        parse_method_options("denclue", pairs)
