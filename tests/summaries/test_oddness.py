import numpy as np
import pytest

from firmware_sim import Bias, ColdRoom, Dropout, Greenhouse, Pump, Stuck, Wear
from summaries.core.compression import compress_rows
from summaries.core.microclusters import MicroClusters
from summaries.oddness import OddnessParameters, compare_streams
from summaries.oddness.quantiles import compute_peer_quantile

PERIOD_S, PERIOD_COUNT = 3 * 3600, 8


def simulate_fleet(stream_count, board_class=Pump, faults=None):
    """Return one day of (periods, readings, channels) values for each of `stream_count` boards."""
    boards = [board_class(seed=seed, rate_hz=1 / 30) for seed in range(stream_count)]
    for stream, fault in (faults or {}).items():
        boards[stream].inject(fault)
    return [board.read_for(PERIOD_COUNT * PERIOD_S).values.reshape(PERIOD_COUNT, 360, -1) for board in boards]


def compare_fleet(fleet, channels=tuple(Pump.sensors)):
    tables = {
        (stream, period): compress_rows(MicroClusters.from_readings(channels, values), 24)
        for stream, day in enumerate(fleet)
        for period, values in enumerate(day)
        if len(values)
    }
    streams, periods = np.repeat(list(tables), [len(rows) for rows in tables.values()], axis=0).T
    return compare_streams(MicroClusters.from_tables(list(tables.values())), streams, periods * PERIOD_S)


def get_outlier_streams(results):
    return [stream for stream, result in results.items() if result.score > 1]


@pytest.mark.parametrize("stream_count", [3, 5, 20])
@pytest.mark.parametrize("board_class", [Pump, ColdRoom, Greenhouse])
def test_healthy_fleet_has_no_outliers(board_class, stream_count):
    results = compare_fleet(simulate_fleet(stream_count, board_class), tuple(board_class.sensors))
    assert {result.description for result in results.values()} == {"like its peers"}


@pytest.mark.parametrize("stream_count", [3, 4, 20])
@pytest.mark.parametrize("bias", [0.6, 8.0, 500.0])
def test_constant_bias_is_reported_with_channel_and_offset(stream_count, bias):
    results = compare_fleet(simulate_fleet(stream_count, faults={1: Bias("vibration_mm_s", bias)}))
    assert get_outlier_streams(results) == [1]
    assert results[1].verdict == "always_different"
    assert results[1].channels[0].channel == "vibration_mm_s"
    assert results[1].channels[0].offset == pytest.approx(bias, abs=0.1)


@pytest.mark.parametrize("period", [2, 5, 7])
def test_change_point_is_reported_with_period_and_offset(period):
    results = compare_fleet(simulate_fleet(8, faults={2: Bias("bearing_c", -4, after_s=period * PERIOD_S)}))
    assert get_outlier_streams(results) == [2]
    assert (results[2].verdict, results[2].changed_at) == ("has_changed", period * PERIOD_S)
    assert results[2].channels[0].offset == pytest.approx(-4, abs=0.2)
    assert results[2].description.startswith("has changed: bearing_c down by")


def test_gradual_wear_is_classified_as_change():
    results = compare_fleet(simulate_fleet(8, faults={0: Wear("current_a", 2)}))
    assert (get_outlier_streams(results), results[0].verdict) == ([0], "has_changed")


def test_stuck_and_noisy_channels_are_detected_by_spread():
    fleet = simulate_fleet(12, faults={3: Stuck("supply_v", 230)})
    fleet[5][..., 4] += np.random.default_rng(0).normal(0, 1.5, fleet[5].shape[:2])
    results = compare_fleet(fleet)
    assert get_outlier_streams(results) == [3, 5]
    stuck, noisy = results[3].channels[0], results[5].channels[0]
    assert (stuck.channel, noisy.channel) == ("supply_v", "bearing_c")
    assert stuck.spread_ratio < 0.3
    assert noisy.spread_ratio > 2


def test_single_mode_occupancy_is_an_outlier():
    fleet = simulate_fleet(10)
    fleet[4] = [values[(values[:, 3] == 0) & (values[:, 4] < 33)] for values in fleet[4]]
    results = compare_fleet(fleet)
    assert get_outlier_streams(results) == [4]
    assert "time spent in each mode" in results[4].description


def test_multiple_outliers_do_not_mask_each_other():
    results = compare_fleet(simulate_fleet(20, faults=dict.fromkeys([3, 9, 14], Bias("pressure_bar", 1))))
    assert get_outlier_streams(results) == [3, 9, 14]


def test_fleet_wide_change_produces_no_outliers():
    fleet = simulate_fleet(6, faults=dict.fromkeys(range(6), Bias("bearing_c", 10, after_s=4 * PERIOD_S)))
    fleet[0] = [values[: 360 * (period >= 4)] for period, values in enumerate(fleet[0])]
    assert get_outlier_streams(compare_fleet(fleet)) == []


def test_transient_outlier_and_missing_or_constant_channels_are_ignored():
    fleet = simulate_fleet(6, faults={2: Dropout("flow_m3_h")})
    fleet[1][3, 100, 0] = 1e9
    for day in fleet:
        day[..., 5] = 230.1
    assert get_outlier_streams(compare_fleet(fleet)) == []


def test_score_is_invariant_to_units():
    fleet = simulate_fleet(5, faults={1: Bias("current_a", 1)})
    converted = [day * [1000, 1, 1e5, 1, 1, 1] + [0, 0, 0, 0, 273.15, 0] for day in fleet]
    assert compare_fleet(converted)[1].score == pytest.approx(compare_fleet(fleet)[1].score, rel=0.05)


@pytest.mark.parametrize("stream_count", [1, 2])
def test_fewer_than_three_streams_gives_too_few_peers(stream_count):
    results = compare_fleet(simulate_fleet(stream_count, faults={0: Bias("current_a", 5)}))
    assert {(result.verdict, result.score) for result in results.values()} == {("too_few_peers", 0)}


def test_stream_without_shared_periods_has_too_few_peers():
    fleet = [[values[: 360 * (period < 7)] for period, values in enumerate(day)] for day in simulate_fleet(4)]
    fleet.append([values[: 360 * (period == 7)] for period, values in enumerate(simulate_fleet(1)[0])])
    assert [result.verdict for result in compare_fleet(fleet).values()] == ["normal"] * 4 + ["too_few_peers"]


def test_mismatched_lengths_raise_value_error():
    with pytest.raises(ValueError, match="one entry for each of the 3 rows"):
        compare_streams(MicroClusters.from_readings(["a"], np.ones((3, 1))), np.arange(2), np.arange(3))


@pytest.mark.parametrize("fraction", [0.5, 0.8])
def test_peer_quantile_matches_leave_one_out_nanquantile(fraction):
    values = np.random.default_rng(0).integers(0, 6, (9, 40)).astype(float)
    values[values == 5] = np.nan
    expected = [np.nanquantile(np.delete(values, stream, axis=0), fraction, axis=0) for stream in range(9)]
    np.testing.assert_allclose(
        compute_peer_quantile(values, fraction), np.where(np.isnan(values), np.nan, expected)
    )


def test_fleet_wide_rare_spikes_produce_no_outliers():
    fleet = simulate_fleet(8)
    for stream, day in enumerate(fleet):
        day[..., 5] = 0.0
        day[6, :: 30 if stream < 2 else 20, 5] = 0.7
    assert get_outlier_streams(compare_fleet(fleet)) == []


def test_description_includes_channel_unit():
    rows = MicroClusters.from_readings(["air"], np.repeat([[4.0], [4.1], [3.9], [9.0]], 20, axis=0))
    fleet = compare_streams(rows, np.repeat(np.arange(4), 20), np.zeros(80, int), {"air": "°C"})
    assert fleet[3].description == "always different: air high by 5 °C"


@pytest.mark.parametrize(("fraction", "expected_outliers"), [(0.005, []), (0.2, [2])])
def test_switch_is_an_outlier_only_above_minimum_fraction(fraction, expected_outliers):
    rng = np.random.default_rng(0)
    running = np.tile(np.arange(4000) < 1200, (6, PERIOD_COUNT, 1))
    switch = running * 1.0
    switch[2, :, 4000 - round(fraction * 4000) :] = 1
    fleet = np.stack([switch, rng.normal(20 * running), rng.normal(-20 * running)], axis=-1)
    assert get_outlier_streams(compare_fleet(fleet, ("door", "a", "b"))) == expected_outliers


def test_score_is_inversely_proportional_to_offset_deviations():
    rows = MicroClusters.from_readings(["air"], np.repeat([[4.0], [4.1], [3.9], [9.0]], 20, axis=0))
    arguments = rows, np.repeat(np.arange(4), 20), np.zeros(80, int)
    results = compare_streams(*arguments, parameters=OddnessParameters(offset_deviations=8))
    assert results[3].score == pytest.approx(compare_streams(*arguments)[3].score / 2)


def test_two_faulty_streams_of_five_do_not_mask_each_other():
    faults = {0: Bias("pressure_bar", 40), 3: Bias("pressure_bar", -1)}
    assert get_outlier_streams(compare_fleet(simulate_fleet(5, faults=faults))) == [0, 3]


def test_broken_relation_is_found_among_streams_with_different_loads():
    rng = np.random.default_rng(0)
    speed = rng.normal(np.linspace(36, 44, 8)[:, None, None], 4, (8, PERIOD_COUNT, 200))
    flow = rng.normal(1.2 * speed, 0.3)
    flow[4] -= 6
    results = compare_fleet(np.stack([speed, flow], axis=-1), ("speed", "flow"))
    assert get_outlier_streams(results) == [4]
    assert results[4].description == "always different: flow low by 6 for its speed"


def test_usage_is_described_by_the_mode_with_more_time():
    rng = np.random.default_rng(0)
    is_loaded = rng.random((5, PERIOD_COUNT, 2000)) < np.array([0.2, 0.2, 0.35, 0.2, 0.2])[:, None, None]
    fleet = np.stack([rng.normal(7.5, 0.3, is_loaded.shape), rng.normal(40 * is_loaded, 0.3)], axis=-1)
    results = compare_fleet(fleet, ("pressure", "current"))
    assert get_outlier_streams(results) == [2]
    assert results[2].channels[0].channel == "current"
    assert "near 40 for 35% of the time, against 20% for its peers" in results[2].description


def test_incomplete_periods_are_not_compared():
    rng = np.random.default_rng(0)
    fleet = list(rng.normal(np.linspace(0, 50, 200), 1, (12, PERIOD_COUNT, 200))[..., None])
    fleet[3] = [values[120 * (period >= 5) :] for period, values in enumerate(fleet[3])]
    assert get_outlier_streams(compare_fleet(fleet, ("light",))) == []


@pytest.mark.parametrize(("remaining_bias", "verdict"), [(0, "normal"), (3, "always_different")])
def test_change_toward_the_peers_leaves_only_the_remaining_offset(remaining_bias, verdict):
    fleet = simulate_fleet(8, faults={2: Bias("vibration_mm_s", 5)})
    fleet[2][5:, :, 1] -= 5 - remaining_bias
    results = compare_fleet(fleet)
    assert [result.verdict for result in results.values()] == ["normal"] * 2 + [verdict] + ["normal"] * 5
