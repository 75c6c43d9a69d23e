import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import adjusted_rand_score

from firmware_sim import ColdRoom, Greenhouse, Pump
from summaries.auto import AutoParameters, cluster_table
from summaries.auto.drift import merge_trajectories
from summaries.auto.parameters import DEFAULT_PARAMETERS
from summaries.auto.preprocessing import StandardizedClusters
from summaries.core.compression import compress_rows
from summaries.core.microclusters import MicroClusters
from tests.summaries.readings import build_sketch, build_table
from tests.support.datasets import (
    EDGE_CASES,
    SHAPES,
    SINGLE_MODE_CASES,
    make_blobs,
    make_moons,
    make_rings,
    shuffle_modes,
)


@pytest.fixture(name="rng")
def create_rng():
    return np.random.default_rng(1)


def compute_ari(sketch, values, true_labels):
    is_scored = (true_labels >= 0) & ~np.isnan(values).any(axis=1)
    return adjusted_rand_score(true_labels[is_scored], sketch.predict(values[is_scored]))


@pytest.mark.parametrize("shape", SHAPES)
def test_recovers_modes_of_arbitrary_shape(shape, rng):
    values, true_labels = SHAPES[shape](rng)
    assert compute_ari(build_sketch(values), values, true_labels) > 0.9


@pytest.mark.parametrize("name", SINGLE_MODE_CASES)
def test_unimodal_data_gives_one_mode(name, rng):
    assert len(build_sketch(SINGLE_MODE_CASES[name](rng)[0]).modes()) == 1


@pytest.mark.parametrize("name", sorted(EDGE_CASES.keys() - {"20 noise channels"}))
def test_recovers_modes_in_edge_cases(name, rng):
    values, true_labels = EDGE_CASES[name](rng)
    sketch = build_sketch(values)
    assert len(sketch.modes()) == true_labels.max() + 1
    assert compute_ari(sketch, values, true_labels) > 0.95


@pytest.mark.parametrize("memory", ["1MiB", "50KB"])
@pytest.mark.parametrize("rate_hz", [1 / 600, 0.5])
@pytest.mark.parametrize("board_class", [Pump, ColdRoom, Greenhouse])
def test_recovers_modes_of_simulated_boards(board_class, rate_hz, memory):
    samples = board_class(seed=3, rate_hz=rate_hz).read(min(40_000, round(rate_hz * 20 * 86_400)))
    sketch, true_labels = (
        build_sketch(samples.values, samples.times, memory=memory),
        pd.factorize(samples.modes)[0],
    )
    assert len(sketch.modes()) == true_labels.max() + 1
    assert compute_ari(sketch, samples.values, true_labels) > 0.93


@pytest.mark.parametrize(("scale", "offset"), [(1e-5, 0), (1, 273.15), (-1e30, 0), (0.01, 101_325)])
def test_labels_are_invariant_to_scale_and_offset(scale, offset, rng):
    values, true_labels = make_moons(rng)
    converted = values * [scale, 1] + [offset, 0]
    assert (
        adjusted_rand_score(cluster_table(build_table(values)), cluster_table(build_table(converted))) > 0.99
    )
    assert compute_ari(build_sketch(converted), converted, true_labels) > 0.98


def test_labels_are_ordered_by_descending_weight(rng):
    values, true_labels = make_blobs(rng, (100, 400, 200))
    assert np.array_equal(cluster_table(build_table(values)), np.array([2, 0, 1])[true_labels])


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("outlier", [1e12, -1e12])
def test_outlier_row_is_unassigned(mode, outlier, rng):
    values, true_labels = make_blobs(rng, (300, 40))
    row = np.argmax(true_labels == mode)
    values[row, 1] = outlier
    labels = cluster_table(build_table(values))
    assert np.flatnonzero(labels < 0).tolist() == [row]
    assert labels.max() == 1


@pytest.mark.parametrize("outlier_count", [5, 100])
def test_scattered_outliers_are_in_no_mode(outlier_count, rng):
    values, true_labels = make_blobs(rng, (3000, 2000), separation=15)
    outliers = values.mean(axis=0) + rng.uniform(-60, 60, (outlier_count, 3))
    outliers = outliers[np.linalg.norm(outliers[:, None] - values, axis=2).min(axis=1) > 12]
    sketch = build_sketch(rng.permutation(np.r_[values, outliers]))
    assert sketch.predict(outliers).tolist() == [-1] * len(outliers)
    assert compute_ari(sketch, values, true_labels) > 0.99
    assert [max(mode.spread.values()) < 1.2 for mode in sketch.modes()] == [True, True]


@pytest.mark.parametrize("channel_count", [1, 2, 3])
def test_overlapping_clusters_are_separate_modes(channel_count, rng):
    values, true_labels = make_blobs(rng, (2500, 2000), channel_count, separation=3.5)
    sketch = build_sketch(values)
    assert len(sketch.modes()) == 2
    # The Bayes classifier gives 0.85.
    assert compute_ari(sketch, values, true_labels) > 0.78


@pytest.mark.parametrize("channel_count", [2, 4])
def test_150_separated_clusters_are_150_modes(channel_count, rng):
    side_count = math.ceil(200 ** (1 / channel_count))
    centres = 12 * rng.permutation(np.argwhere(np.ones([side_count] * channel_count)))[:150]
    centres = centres + rng.uniform(-1, 1, centres.shape)
    values, true_labels = shuffle_modes(
        rng, [rng.normal(centre, 1, (60, channel_count)) for centre in centres]
    )
    sketch = build_sketch(values)
    assert len(sketch.modes()) == 150
    assert compute_ari(sketch, values, true_labels) > 0.98


@pytest.mark.parametrize("is_autocorrelated", [False, True])
def test_levels_that_span_decades_are_separate_modes(is_autocorrelated, rng):
    true_labels = rng.choice(5, 100, p=[0.35, 0.25, 0.2, 0.1, 0.1]).repeat(100)
    noise = rng.normal(0, 0.05, len(true_labels))
    if is_autocorrelated:
        noise = np.convolve(noise, np.ones(100) / 10, "same")
    power_w = np.array([20, 60, 200, 900, 4000])[true_labels] * np.exp(noise)
    assert compute_ari(build_sketch(power_w[:, None]), power_w[:, None], true_labels) > 0.98


@pytest.mark.parametrize("sign", [1, -1])
def test_solar_plant_has_a_day_and_a_night_mode(sign, rng):
    days = np.arange(20 * 96) / 96
    clouds = np.convolve(rng.uniform(0.2, 1, len(days)), np.ones(5) / 5, "same")
    irradiation = np.sin(2 * np.pi * days).clip(0) ** 1.5 * clouds
    ambient_c = 25 + 4 * np.sin(2 * np.pi * days - 0.7) + np.sin(days) + rng.normal(0, 0.1, len(days))
    values = np.c_[sign * 1400 * irradiation, irradiation, ambient_c + 30 * irradiation, ambient_c]
    sketch = build_sketch(values, days * 86_400)
    assert len(sketch.modes()) == 2
    assert compute_ari(sketch, values, (irradiation > 0.02).astype(int)) > 0.85


def test_speed_range_of_a_drive_is_one_mode(rng):
    hours = np.arange(5 * 1440) / 60
    is_running = hours % 24 > 8
    demand = np.convolve(rng.normal(0, 0.6, len(hours)), np.ones(25), "same")
    speed = (40 + 6 * np.sin(hours * np.pi / 4) + demand).clip(30, 50) / 50 * is_running
    values = np.c_[50 * speed, 60 * speed, 0.8 + 4.5 * speed**2, 18 * speed**3]
    values += rng.normal(0, [0.05, 0.4, 0.03, 0.1], values.shape)
    sketch = build_sketch(values, hours * 3600)
    assert len(sketch.modes()) == 2
    assert compute_ari(sketch, values, is_running.astype(int)) > 0.99


def test_mode_count_does_not_grow_with_weight(rng):
    values, _ = make_blobs(rng, (60_000, 38_000, 2000), channel_count=4)
    assert cluster_table(build_sketch(values).table().scale_weights(1e3)).max() == 2


def test_recovers_modes_from_overlapping_report_rows(rng):
    values, _ = make_blobs(rng, (9000, 6000, 300), channel_count=4)
    reports = MicroClusters.from_tables(
        [compress_rows(build_table(chunk), 30) for chunk in np.array_split(values, 170)]
    )
    labels = cluster_table(reports)
    assert len(reports) > 4096
    assert np.bincount(labels[labels >= 0], reports.weight[labels >= 0]) == pytest.approx(
        [9000, 6000, 300], abs=10
    )


def test_detects_mode_in_which_a_channel_is_always_missing(rng):
    values, true_labels = make_blobs(rng)
    values[true_labels == 2, 1] = np.nan
    assert adjusted_rand_score(true_labels, cluster_table(build_table(values))) > 0.99


def test_channel_added_late_does_not_split_modes(rng):
    values, true_labels = make_blobs(rng)
    late_channel = np.where(
        (np.arange(len(values)) > 1000) & (true_labels == 0), rng.normal(900, 3, len(values)), np.nan
    )
    assert adjusted_rand_score(true_labels, cluster_table(build_table(np.c_[values, late_channel]))) > 0.99


@pytest.mark.parametrize("levels", [[[0], [1]], [[0], [8.4], [12.9]], [[0, 0], [5, 5]]])
def test_noise_free_set_points_are_modes(levels):
    values = np.repeat(np.array(levels, float), 200, axis=0)
    assert len(build_sketch(values).modes()) == len(levels)


def test_autocorrelated_binary_channel_gives_two_modes(rng):
    relay = np.arange(4000) // 250 % 2
    values = np.c_[relay, rng.normal(size=(4000, 2))]
    assert compute_ari(build_sketch(values), values, relay) > 0.99


def test_drifting_channels_do_not_split_occupancy_modes(rng):
    minutes = np.arange(10 * 1440)
    is_occupied = (minutes % 1440 > 480) & (minutes % 1440 < 1020)
    air = SINGLE_MODE_CASES["autocorrelated"](rng)[0].repeat(3, axis=0)[: len(minutes)]
    light = is_occupied * (450 + 2 * air[:, 0] + rng.normal(0, 5, len(minutes)))
    values = np.c_[air[:, 1:], light]
    sketch = build_sketch(values, minutes * 60.0, half_life_s=np.inf)
    assert len(sketch.modes()) == 2
    assert compute_ari(sketch, values, is_occupied.astype(int)) > 0.95


@pytest.mark.parametrize("row_count", [0, 1, 2, 7])
def test_fewer_than_eight_readings_are_one_mode(row_count, rng):
    assert cluster_table(build_table(rng.normal(size=(row_count, 3)))).tolist() == [0] * row_count


def test_rows_without_weight_or_values_are_unassigned(rng):
    values = rng.normal(size=(20, 2))
    values[0] = np.nan
    labels = cluster_table(build_table(values).scale_weights(1.0 * (np.arange(20) != 1)))
    assert labels.tolist() == [-1, -1] + [0] * 18


def test_row_times_do_not_affect_labels_of_independent_readings(rng):
    table = build_table(make_moons(rng)[0])
    assert np.array_equal(
        cluster_table(table), cluster_table(replace(table, newest=np.arange(1.0 * len(table))))
    )


@pytest.mark.filterwarnings("error")
@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    values=arrays(
        float,
        st.tuples(st.integers(1, 40), st.integers(1, 4)),
        elements=st.floats(-1e100, 1e100) | st.sampled_from([0.0, 1.0, np.nan]),
    ),
    weight=st.sampled_from([1e-9, 1.0, 30.0, 1e9]),
)
def test_labels_are_consecutive_for_any_table(values, weight):
    labels = cluster_table(build_table(values, np.arange(1.0 * len(values))).scale_weights(weight))
    assert set(labels.tolist()) - {-1} == set(range(labels.max() + 1))


@pytest.mark.parametrize("channel_count", [6, 34, 1000])
def test_peak_temporary_memory_is_bounded(channel_count, rng):
    table = build_sketch(make_blobs(rng, (2000, 1000), channel_count, 5 * channel_count**0.5)[0]).table()
    tracemalloc.start()
    cluster_table(table)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2.5 * 2**20


def test_curvature_does_not_split_rings():
    datasets = [make_rings(np.random.default_rng(seed), 1500)[0] for seed in range(12)]
    assert sum(cluster_table(build_table(values)).max() == 2 for values in datasets) >= 10


def test_parameters_argument_overrides_defaults(rng):
    table = build_table(make_blobs(rng, (600, 370, 30))[0])
    assert cluster_table(table, parameters=AutoParameters()).max() == 2
    assert cluster_table(table, parameters=AutoParameters(min_mode_fraction=0.1)).max() == 1


@pytest.mark.parametrize(("channel_count", "expected_count"), [(1, 2), (10, 1)])
def test_drifting_clusters_need_a_wider_separation_among_more_channels(channel_count, expected_count, rng):
    values, labels = rng.normal(size=(4000, channel_count)), np.repeat([0, 1], 2000)
    values[:, 0] += 5.2 * labels
    table = MicroClusters.from_readings([f"c{index}" for index in range(channel_count)], values)
    clusters = StandardizedClusters.from_table(table, DEFAULT_PARAMETERS)
    assert merge_trajectories(clusters, labels, DEFAULT_PARAMETERS).max() + 1 == expected_count
