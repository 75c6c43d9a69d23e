"""Modes that depend on the order of the readings: regimes, transients, angles and stable ids."""

import math

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from agent.settings.stream import StreamSettings
from agent.streams.processor import StreamProcessor
from summaries.core.microclusters import MicroClusters
from summaries.modes.angles import AngleChannels
from summaries.modes.registry import match_modes
from summaries.modes.split_hysteresis import defer_splits
from summaries.sketch import Sketch
from summaries.temporal.segmentation import LiveSegmenter
from tests.support.state_streams import STATE_STREAMS

READING_COUNT = 9000
STATES = np.arange(READING_COUNT) // 750 % 2


def generate_noise(seed=0):
    return np.random.default_rng(seed).normal(size=(READING_COUNT, 1))


def generate_variance_states(seed=0):
    return generate_noise(seed) * (1 + 2 * STATES[:, None])


def generate_frequency_states():
    return np.sin(np.cumsum(0.15 + 0.45 * STATES))[:, None] + 0.05 * generate_noise()


def generate_cycles(levels):
    values = np.resize(np.array(levels, float), READING_COUNT)[:, None]
    return values + 0.1 * generate_noise()


def fit_sketch(values, times=None, **options):
    sketch = Sketch([f"c{index}" for index in range(values.shape[1])], half_life_s=math.inf, **options)
    sketch.update(values, times)
    return sketch


def compute_accuracy(modes):
    return max(np.mean((modes == modes[300]) == (state == STATES)) for state in (0, 1))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (generate_variance_states(), {"c0 steady", "c0 varying widely"}),
        (generate_frequency_states(), {"c0 changing slowly", "c0 changing quickly"}),
        (generate_noise() + 1.8 * STATES[:, None], {"c0 low", "c0 high"}),
    ],
    ids=["variance", "frequency", "overlap"],
)
def test_segment_separates_states_that_overlap_in_density(values, words):
    sketch = fit_sketch(values)
    assert {mode.description for mode in sketch.modes()} == words
    assert [mode.share for mode in sketch.modes()] == pytest.approx([0.5, 0.5], abs=0.06)
    saved = sketch.to_bytes()
    assert compute_accuracy(sketch.segment(values)) > 0.95
    assert sketch.to_bytes() == saved and sketch.nbytes <= sketch.memory_bytes


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(1).permutation(generate_variance_states()),
        generate_noise() + np.linspace(0, 3, READING_COUNT)[:, None],
        generate_noise() * np.linspace(1, 3, READING_COUNT)[:, None],
    ],
    ids=["shuffled", "drifting level", "drifting variance"],
)
def test_shuffled_or_drifting_readings_are_one_mode(values):
    assert len(fit_sketch(values).modes()) == 1


@pytest.mark.parametrize("name", STATE_STREAMS)
def test_segment_finds_the_states_of_generated_machines(name):
    values, labels, period_s = STATE_STREAMS[name](np.random.default_rng(4))
    times_s = period_s * np.arange(len(values))
    sketch = fit_sketch(values, times_s)
    assert len(sketch.modes()) == labels.max() + 1
    assert adjusted_rand_score(labels, sketch.segment(values, times_s)) > 0.85


def test_brief_stops_of_a_widely_varying_load_are_a_mode():
    is_running = np.arange(READING_COUNT) % 20 >= 3
    values = is_running[:, None] * np.random.default_rng(0).uniform(8, 50, (READING_COUNT, 1))
    assert adjusted_rand_score(is_running, fit_sketch(values).segment(values)) > 0.99


def test_rare_readings_past_a_gap_in_the_tail_of_the_noise_are_no_mode():
    values = np.random.default_rng(0).normal(size=(1500, 2)).clip(-2.6, 2.6)
    values[10:100:15, 0] = values[210:300:15, 0] = np.linspace(-3.6, -3.55, 6)
    values[np.arange(1500) % 200 >= 100, 1] += 20
    assert len(fit_sketch(values).modes()) == 2


def test_regimes_tolerate_missing_values_outliers_and_a_drifting_channel():
    values = np.hstack([generate_variance_states(), np.linspace(0, 50, READING_COUNT)[:, None]])
    values[::7, 0], values[5::11, 1], values[4000, 0], values[5000, 0] = np.nan, np.nan, 1e60, np.inf
    sketch = fit_sketch(values)
    assert len(sketch.modes()) == 2 and compute_accuracy(sketch.segment(values)) > 0.93


def test_regime_ids_and_names_survive_updates_serialization_merging_and_new_channels():
    sketch = fit_sketch(generate_variance_states())
    widest = max(sketch.modes(), key=lambda mode: mode.spread["c0"])
    sketch.name_mode(widest.id, "shaking")
    sketch = Sketch.from_bytes(sketch.to_bytes()).merge(fit_sketch(generate_variance_states(1)))
    sketch.update(generate_variance_states(2))
    sketch.add_channels(["late"])
    sketch.recluster()
    [mode] = [mode for mode in sketch.modes() if mode.name]
    assert (mode.id, mode.spread["c0"]) == (widest.id, pytest.approx(3, rel=0.1))
    assert sketch.predict([[7.0, np.nan]]).tolist() == [widest.id]


def test_live_segmenter_gives_the_same_modes_for_any_batch_size():
    values = generate_variance_states()
    sketch = fit_sketch(values)
    sketch.recluster()
    clusters, regimes = sketch.catalogue.predict_clusters(values), sketch.catalogue.regimes
    expected, segmenter = LiveSegmenter().assign_modes(clusters, values, regimes), LiveSegmenter()
    batches = np.array_split(np.arange(READING_COUNT), 400)
    modes = np.concatenate(
        [segmenter.assign_modes(clusters[rows], values[rows], regimes) for rows in batches]
    )
    assert modes.tolist() == expected.tolist() and compute_accuracy(modes) > 0.9


def test_live_stream_reports_the_current_regime():
    stream, values = StreamProcessor(None, StreamSettings(), memory_bytes=2**20), generate_variance_states()
    current_modes = []
    for rows in np.arange(READING_COUNT).reshape(-1, 125):
        stream.buffer_readings(("c0",), values[rows], rows.astype(float))
        stream.advance_clock(rows[-1] + 1.0)
        current_modes.append(stream.state.mode)
    steady, varying = sorted(stream.get_modes(), key=lambda mode: mode.spread["c0"])
    assert current_modes[-22::6] == [steady.id, varying.id] * 2


def test_inrush_belongs_to_the_mode_that_follows():
    values = generate_cycles([0] * 20 + [30] + [20] * 19)
    sketch = fit_sketch(values)
    off, inrush, running = sketch.segment(values)[[5, 20, 25]]
    assert len(sketch.modes()) == 2 and off != inrush == running
    assert len(fit_sketch(np.random.default_rng(0).permutation(values)).modes()) == 3


def test_pulse_that_returns_to_its_predecessor_is_a_mode():
    assert len(fit_sketch(generate_cycles([0] * 20 + [30])).modes()) == 2


@pytest.mark.parametrize("levels", [[0], [0] * 60 + [20] * 60], ids=["one state", "two states"])
def test_rare_single_readings_are_in_no_mode_unless_each_lasts_long(levels):
    values, state_count = generate_cycles(levels), len(set(levels))
    values[100::190] -= 26_000 + values[100::190].round(-1)
    sketch = fit_sketch(values)
    assert len(sketch.modes()) == state_count and set(sketch.predict(values[100::190]).tolist()) == {-1}
    assert len(fit_sketch(values, 3600.0 * np.arange(READING_COUNT)).modes()) == state_count + 1


def test_rare_pulse_between_other_levels_is_a_mode():
    assert len(fit_sketch(generate_cycles([0] * 50 + [10] + [0] * 50 + [20] * 50)).modes()) == 3


def test_flicker_of_a_rounded_channel_is_not_a_regime():
    flickering = (0.45 * STATES[:, None] + 0.05 * generate_noise()).round()
    assert len(fit_sketch(np.hstack([511 + flickering, generate_noise(1)])).modes()) == 1


def test_long_state_with_one_on_change_reading_is_a_mode():
    intervals_s = np.resize([1.0] * 20 + [600.0] + [1.0] * 19, READING_COUNT)
    values = generate_cycles([0] * 20 + [30] + [20] * 19)
    assert len(fit_sketch(values, intervals_s.cumsum() - intervals_s).modes()) == 3


def test_ramp_through_another_mode_is_not_a_visit_to_it():
    levels = [0] * 40 + [10] + [20] * 40 + [10] * 40 + [0] * 40 + [10] + [0] * 38
    values = generate_cycles(levels)
    sketch = fit_sketch(values)
    expected = sketch.predict(values)
    expected[40::200] = expected[41]
    assert np.array_equal(sketch.segment(values), expected)


def test_brief_stop_between_two_loads_is_a_visit():
    values = generate_cycles([0] * 80 + [20] * 30 + [10] * 29 + [0] + [20] * 30 + [10] * 30)
    sketch = fit_sketch(values)
    assert np.array_equal(sketch.segment(values), sketch.predict(values))


def test_segment_fills_a_ramp_but_not_an_outlier_or_across_a_gap():
    sketch = fit_sketch(generate_cycles([0] * 50 + [20] * 50))
    off, on = sketch.predict([[0], [20]])
    values = np.array([0, 99, 0, 7, 14, 20, 10, 0], float)[:, None]
    assert sketch.segment(values, [0, 1, 2, 3, 4, 5, 6, 900]).tolist() == [off, -1, off, on, on, on, -1, off]
    assert sketch.segment(np.empty((0, 1))).tolist() == []
    with pytest.raises(ValueError, match="times"):
        sketch.segment(values, [1, 2])


@pytest.mark.parametrize(("start", "period"), [(0, 360), (-180, 360), (0, math.tau), (-math.pi, math.tau)])
def test_angle_that_wraps_is_one_mode_with_the_circular_mean(start, period):
    sketch = fit_sketch(start + period * ((0.01 + 0.03 * generate_noise()) % 1))
    [mode] = sketch.modes()
    assert mode.centre["c0"] == pytest.approx(start + 0.01 * period, abs=0.002 * period)
    assert mode.spread["c0"] == pytest.approx(0.03 * period, rel=0.05)
    ends = [[start + 0.001 * period], [start + 0.999 * period]]
    assert Sketch.from_bytes(sketch.to_bytes()).predict(ends).tolist() == [mode.id] * 2


@pytest.mark.parametrize("low", [np.zeros((READING_COUNT, 1)), 3 + 0.5 * generate_noise(1)])
def test_levels_near_0_and_360_are_not_an_angle(low):
    values = np.where(STATES[:, None], 355 + generate_noise(), low)
    assert not AngleChannels.from_table(fit_sketch(values).table()).ranges


def test_many_modes_in_one_channel_have_distinct_descriptions():
    modes = fit_sketch(np.random.default_rng(0).permutation(generate_cycles(range(0, 90, 10)))).modes()
    assert len({mode.description for mode in modes}) == len(modes) == 9
    assert not any(" of " in mode.description for mode in modes)


def test_merged_modes_keep_a_named_or_the_older_id():
    arguments = {(1, 0): 0.3, (4, 0): 0.7}, {1: 0.3, 4: 0.7}, {0: 1.0}
    assert match_modes(*arguments, preferred_ids=())[0] == {0: 1}
    assert match_modes(*arguments, preferred_ids=[4])[0] == {0: 4}


@pytest.mark.parametrize(("offset", "expected"), [(4.0, [1, 1, 2]), (20.0, [2, 2, 2])])
def test_split_into_adjacent_parts_needs_three_clusterings(offset, expected):
    table = MicroClusters.from_readings(["c0"], generate_noise() + offset * STATES[:, None])
    split_counts, cluster_counts = {}, []
    for _ in range(3):
        labels, split_counts = defer_splits(table, STATES, np.ones_like(STATES), split_counts)
        cluster_counts.append(len(set(labels)))
    assert cluster_counts == expected
