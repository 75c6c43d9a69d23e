"""The novelty detector, its warm-up and its baseline."""

import copy
import re

import numpy as np
import pytest

from firmware_sim import Compressor, Pump
from summaries.novelty.baseline import Baseline
from summaries.novelty.detector import FaultDetector
from summaries.sketch import Sketch
from tests.agent.streams.harness import (
    CHANNELS,
    DAY_S,
    HOUR_S,
    IDLE,
    NOISE,
    RUNNING,
    SHAKING,
    WASHING,
    StreamHarness,
)
from transport.protocol.event_codec import pack_event, unpack_event


def test_fault_is_raised_once_with_its_channel_and_cleared_at_its_end():
    harness = StreamHarness(units={"vibration": "mm/s"}).complete_warm_up()
    onset_s = harness.now_s
    for _ in range(10):
        harness.feed_mode(SHAKING, harness.period_s)
    harness.feed_mode(SHAKING, 6 * HOUR_S)
    [novel] = harness.get_latest()
    assert novel.raised_s - onset_s <= 8 * harness.period_s
    assert novel.channels == {"vibration": pytest.approx(3.0, abs=0.3)}
    assert re.fullmatch(r"vibration is [45](\.\d)? mm/s, expected 2 mm/s", novel.message)
    assert (novel.kind, novel.severity, novel.started_s) == ("novelty", "alarm", onset_s + harness.period_s)
    assert [sample["vibration"] for sample in novel.samples] == pytest.approx([5.0] * 3, abs=0.3)
    assert novel.mode == harness.find_mode(SHAKING).id == harness.stream.state.mode
    assert harness.stream.state.novelty > 1
    assert not harness.get_cleared(), "the baseline must not absorb an open fault"
    harness.feed_duty_cycle(HOUR_S)
    assert [event.id for event in harness.get_cleared()] == [novel.id]
    assert sum(event.is_notification for event in harness.events) == 2 and harness.stream.state.novelty < 1


def test_capture_has_readings_before_and_after_the_start_with_their_expected_values():
    harness = StreamHarness().complete_warm_up()
    harness.feed_mode(RUNNING, HOUR_S)
    harness.feed_mode(SHAKING, HOUR_S)
    [event] = harness.get_latest()
    captured, is_after = (
        event.capture.channels["vibration"],
        np.array(event.capture.times_s) >= event.started_s,
    )
    assert 20 < is_after.sum() < len(is_after) - 20
    assert captured.values == pytest.approx(np.where(is_after, 5, 2), abs=0.3)
    assert (
        captured.expected == pytest.approx([2] * len(is_after), abs=0.05) and 0.15 < captured.tolerance < 0.5
    )


PUMP_CHANNELS = ("speed", "flow", "pressure", "vibration")


def generate_pump_days(days, flow_factor=1.0, vibration_offset=0.0, pressure_factor=1.0, seed=0):
    """Return a reading every 30 s of a variable-speed pump that runs for the first 16 hours of each day."""
    random, hours = np.random.default_rng(seed), np.arange(round(days * 2880)) / 120
    speed = (40 + 11 * np.sin(hours * 1.3) + random.normal(0, 0.3, len(hours))).clip(30, 50) * (
        hours % 24 < 16
    )
    values = np.column_stack(
        [
            speed,
            1.2 * speed * flow_factor,
            (1 + (speed / 25) ** 2) * pressure_factor,
            0.1 + speed / 20 + vibration_offset * (speed > 0),
        ]
    )
    return (values + random.normal(0, [0, 0.4, 0.03, 0.06], values.shape)).round(2)


def start_pump(**settings):
    harness = StreamHarness(batch_size=1000, **settings)
    harness.feed_values(generate_pump_days(3, seed=1), PUMP_CHANNELS)
    assert harness.events == [], "a drive that rests at its minimum speed is not stuck"
    return harness


def test_flow_that_is_low_for_the_speed_is_described_in_its_units():
    harness = start_pump()
    harness.feed_values(generate_pump_days(0.1, flow_factor=0.8), PUMP_CHANNELS)
    [event] = harness.get_latest()
    flow, expected, speed = map(
        float, re.fullmatch(r"flow is (.+), expected (.+) at speed (.+)", event.message).groups()
    )
    assert (flow, expected) == pytest.approx((0.96 * speed, 1.2 * speed), abs=1.5)


def test_lasting_fault_stays_open_across_stops_and_restarts_until_it_is_repaired():
    harness = start_pump()
    for seed in 2, 3:
        harness.feed_values(generate_pump_days(2, vibration_offset=3, seed=seed), PUMP_CHANNELS)
        harness.restart_stream()
    [event] = harness.get_latest()
    assert (event.cleared_s, event.severity, list(event.channels)) == (None, "alarm", ["vibration"])
    harness.feed_values(generate_pump_days(0.2), PUMP_CHANNELS)
    assert [each.id for each in harness.get_cleared()] == [event.id] and len(harness.get_raised()) == 1


def test_second_fault_in_another_channel_gets_its_own_event():
    harness = start_pump()
    values = generate_pump_days(0.5, vibration_offset=3)
    values[400:, 2] *= 0.6
    harness.feed_values(values, PUMP_CHANNELS)
    assert [(list(event.channels), event.cleared_s) for event in harness.get_latest()] == [
        (["vibration"], None),
        (["pressure"], None),
    ]


def test_recurring_fault_is_raised_each_time_as_seen_before():
    harness = start_pump()
    for seed in range(3):
        values = generate_pump_days(1, seed=seed)
        values[300:540, 3] += 3
        harness.feed_values(values, PUMP_CHANNELS)
        harness.restart_stream()
    assert [event.previous_count for event in harness.get_raised()] == [0, 1, 2]


def test_accepted_event_is_normal_at_every_speed_even_after_it_was_muted():
    harness = start_pump()
    harness.feed_values(generate_pump_days(1, vibration_offset=3), PUMP_CHANNELS)
    [event] = harness.get_raised()
    harness.execute_command("mute_event", event=event.id)
    harness.execute_command("accept_event", event=event.id)
    harness.restart_stream()
    harness.feed_values(generate_pump_days(2, vibration_offset=3, seed=2), PUMP_CHANNELS)
    assert [each.is_accepted for each in harness.get_latest()] == [True]


def test_wear_raises_one_warning_with_its_rate_and_escalates():
    harness = start_pump()
    harness.feed_values(
        generate_pump_days(30, vibration_offset=np.linspace(0, 1.5, 30 * 2880)), PUMP_CHANNELS
    )
    [first], [latest] = harness.get_raised(), harness.get_latest()
    assert (first.severity, latest.severity, latest.cleared_s) == ("warning", "alarm", None)
    assert first.raised_s < 13 * DAY_S and first.started_s < first.raised_s - 3 * DAY_S
    assert float(re.match(r"vibration is rising by (\S+) a day", first.message)[1]) == pytest.approx(
        0.05, rel=0.3
    )


def test_weather_and_seasons_raise_nothing():
    harness, days = StreamHarness(900, read_ahead=True, batch_size=5000), np.arange(365 * 96) / 96
    weather = np.convolve(np.random.default_rng(2).normal(0, 0.17, len(days)), 0.9965 ** np.arange(2000))
    values = harness.generate_readings(RUNNING, len(days))
    values[:, 2] += 5 * np.sin(days * 2 * np.pi) + 10 * np.sin(days / 365 * 2 * np.pi) + weather[: len(days)]
    harness.feed_values(values)
    assert harness.events == []


def test_every_short_spike_of_a_fast_stream_is_raised():
    harness = StreamHarness(period_s=0.02, learn_for="2m", batch_size=3000)
    harness.feed_mode(RUNNING, 180)
    for _ in range(6):
        harness.feed_mode((30.0, 2.0, 45.0), 0.3)
        harness.feed_mode(RUNNING, 30)
    assert [list(event.channels) for event in harness.get_raised()] == [["current"]] * 6


def test_channel_that_is_added_later_warms_up_while_the_others_stay_protected():
    harness, channels = StreamHarness().complete_warm_up(), (*CHANNELS, "flow")

    def feed_with_flow(centre, flow, count):
        values = harness.generate_readings(centre, count)
        harness.feed_values(
            np.column_stack([values, np.random.default_rng(count).normal(flow, 1, count)]), channels
        )

    feed_with_flow(RUNNING, 50, 300)
    feed_with_flow(SHAKING, 50, 30)
    feed_with_flow(RUNNING, 50, 3000)
    feed_with_flow(RUNNING, 20, 40)
    assert [list(event.channels) for event in harness.get_raised()] == [["vibration"], ["flow"]]


def test_fault_in_a_sparse_channel_is_raised():
    harness = StreamHarness()
    values = harness.generate_readings(RUNNING, 4000)
    values[np.arange(4000) % 3 > 0, 1] = np.nan
    values[-100:, 1] += 0.6
    harness.feed_values(values)
    assert [list(event.channels) for event in harness.get_raised()] == [["vibration"]]


def test_fault_is_named_among_256_channels():
    harness, channels = (
        StreamHarness(learn_for="1h", memory_bytes=2**20),
        tuple(f"c{index}" for index in range(256)),
    )
    values = np.random.default_rng(0).normal(size=(800, 256))
    values[-40:, 200] += 12
    harness.feed_values(values, channels)
    assert [list(event.channels) for event in harness.get_raised()] == [["c200"]]


def test_warm_up_raises_no_events_and_reports_time_left():
    harness = StreamHarness()
    harness.feed_duty_cycle(6 * HOUR_S)
    assert harness.stream.state.learning_left_s == pytest.approx(18 * HOUR_S, abs=60)
    harness.feed_mode(SHAKING, HOUR_S)
    harness.feed_values(np.tile(RUNNING, (200, 1)))
    harness.advance_clock(3 * HOUR_S)
    harness.feed_duty_cycle(HOUR_S)
    assert harness.events == []


def test_warm_up_requires_400_readings():
    harness = StreamHarness(period_s=HOUR_S)
    harness.feed_duty_cycle(100 * HOUR_S)
    assert harness.stream.state.learning_left_s == pytest.approx(300 * HOUR_S, rel=0.01)


def test_clock_step_from_1970_does_not_end_warm_up():
    harness = StreamHarness()
    harness.feed_duty_cycle(600)
    harness.now_s += 1.7e9
    harness.feed_duty_cycle(6 * HOUR_S)
    assert harness.stream.state.learning_left_s > 17 * HOUR_S


@pytest.mark.parametrize(
    ("period_s", "learn_for", "within_s"), [(HOUR_S, "1d", 8 * HOUR_S), (1, "1h", 30), (0.01, "1m", 3)]
)
def test_fault_is_detected_at_any_sample_rate(period_s, learn_for, within_s):
    harness = StreamHarness(period_s, learn_for=learn_for)
    harness.feed_duty_cycle(8000 * period_s)
    onset_s = harness.now_s
    harness.feed_mode(SHAKING, 2 * within_s + 200 * period_s)
    assert harness.get_raised()[0].channels.keys() == {"vibration"}
    assert 0 < harness.get_raised()[0].raised_s - onset_s <= within_s


def test_single_outlier_raises_no_event_and_does_not_mask_faults():
    harness = StreamHarness().complete_warm_up()
    harness.feed_values(np.array([[8.0, 1e30, 45.0], [1e308, 2.0, 45.0]]))
    harness.feed_duty_cycle(DAY_S)
    assert harness.events == []
    harness.feed_mode(SHAKING, HOUR_S)
    assert harness.get_raised("novelty")


def test_new_combination_of_known_values_is_novel():
    harness = StreamHarness().complete_warm_up()
    harness.feed_mode((*IDLE[:2], RUNNING[2]), HOUR_S)
    assert harness.get_raised("novelty")[0].channels == {"temp": pytest.approx(15, abs=1)}


def test_dwell_between_modes_is_novel_but_transition_is_not():
    harness = StreamHarness(period_s=4, learn_for="6h")
    # The transitions are too small a fraction of the readings to form a mode.
    ramp = np.r_[np.zeros(3000), np.linspace(0, 1, 6), np.ones(3000), np.linspace(1, 0, 6)][:, None]
    for _ in range(4):
        harness.feed_values(harness.generate_readings(IDLE, len(ramp)) + ramp * np.subtract(RUNNING, IDLE))
    assert harness.events == []
    harness.feed_mode(np.add(IDLE, 0.3 * np.subtract(RUNNING, IDLE)), HOUR_S)
    assert harness.get_raised("novelty")


@pytest.mark.parametrize("minutes", [4, 60])
@pytest.mark.parametrize("memory_bytes", [60_000, 1_000_000])
def test_weekly_mode_is_novel_only_once(minutes, memory_bytes):
    harness = StreamHarness(read_ahead=True, memory_bytes=memory_bytes, batch_size=10_000)
    for _ in range(6):
        harness.feed_duty_cycle(7 * DAY_S)
        harness.feed_mode(WASHING, 60 * minutes)
    assert [event.raised_s // (7 * DAY_S) for event in harness.get_raised("novelty")] == [1]


def test_small_lasting_shift_becomes_a_warning_and_stays_open():
    harness = StreamHarness().complete_warm_up()
    harness.feed_mode(np.add(RUNNING, (0, 5.5 * NOISE[1], 0)), 3 * DAY_S)
    [event] = harness.get_latest()
    assert (event.severity, event.cleared_s) == ("warning", None)


def generate_drifting_readings(harness, days):
    """Return readings whose temperature is a random walk."""
    count = round(days * DAY_S / harness.period_s)
    values = harness.generate_readings(RUNNING, count)
    values[:, 2] = 20 + np.random.default_rng(1).normal(0, 0.02, count).cumsum()
    return values


def test_drifting_channel_does_not_widen_other_margins():
    harness = StreamHarness()
    values = generate_drifting_readings(harness, 8)
    values[-60:, 1] += 0.6
    harness.feed_values(values)
    assert [event.channels.keys() for event in harness.get_raised("novelty")] == [{"vibration"}]


def test_jump_in_drifting_channel_is_detected():
    harness = StreamHarness()
    values = generate_drifting_readings(harness, 2)
    values[-60:, 2] += 2.5
    harness.feed_values(values)
    assert [event.channels.keys() for event in harness.get_raised("novelty")] == [{"temp"}]


def feed_wear(harness, days):
    for day in np.arange(0, days, 0.125):
        harness.feed_mode(np.add(RUNNING, (0, 0.1 * day, 0)), 3 * HOUR_S)


def test_frozen_baseline_raises_wear_and_survives_a_restart():
    frozen = StreamHarness(freeze_after="1d").complete_warm_up()
    frozen.restart_stream()
    feed_wear(frozen, 8)
    assert frozen.get_raised("novelty")[-1].channels.keys() == {"vibration"}
    assert frozen.get_raised("novelty")[-1].id in frozen.stream.open_event_ids


@pytest.fixture
def baseline(tmp_path):
    peer, sketch = StreamHarness(), Sketch(CHANNELS[::-1])
    sketch.update(
        np.concatenate([peer.generate_readings(IDLE, 2000), peer.generate_readings(RUNNING, 2000)])[:, ::-1]
    )
    (tmp_path / "fleet.sketch").write_bytes(sketch.to_bytes())
    return str(tmp_path / "fleet.sketch")


def test_imported_baseline_skips_warm_up_and_is_never_refreshed(baseline):
    harness = StreamHarness(baseline=baseline)
    harness.feed_duty_cycle(HOUR_S)
    assert harness.events == [] and harness.stream.state.learning_left_s == 0
    harness.feed_mode(SHAKING, 2 * DAY_S)
    assert harness.get_raised("novelty")[0].channels.keys() == {"vibration"}
    assert not harness.get_cleared()


def test_accepted_mode_is_added_to_frozen_baseline_permanently(baseline):
    harness = StreamHarness(baseline=baseline)
    harness.feed_duty_cycle(3 * HOUR_S)
    harness.feed_mode(SHAKING, 3 * HOUR_S)
    harness.execute_command("accept_mode", mode=harness.find_mode(SHAKING).id)
    assert harness.stream.open_event_ids == [] and len(harness.get_cleared()) == len(harness.get_raised()) > 0
    harness.events.clear()
    harness.feed_mode(SHAKING, HOUR_S)
    harness.restart_stream()
    harness.feed_mode(SHAKING, HOUR_S)
    assert harness.events == []
    harness.feed_mode(WASHING, HOUR_S)
    assert harness.get_raised("novelty")


def test_baseline_with_no_matching_channel_is_ignored(baseline, caplog):
    harness = StreamHarness(baseline=baseline)
    harness.feed_values(harness.generate_readings(IDLE, 50), ("a", "b", "c"))
    assert "none of the channels" in caplog.text and harness.stream.state.learning_left_s > 0


def test_read_ahead_and_live_input_raise_same_events():
    def collect_events(**options):
        harness = StreamHarness(**options)
        for _ in range(2):
            harness.feed_duty_cycle(1.5 * DAY_S)
            harness.feed_mode(SHAKING, 2 * HOUR_S)
        harness.feed_mode(WASHING, HOUR_S)
        return [(event.kind, event.raised_s, event.cleared_s) for event in harness.get_latest()]

    live = collect_events(batch_size=23)
    assert len(live) == 3 and collect_events(read_ahead=True, batch_size=10_000) == live


def test_intermittent_outliers_raise_one_event():
    harness = StreamHarness().complete_warm_up()
    values = harness.generate_readings(RUNNING, 600)
    values[::3, 1] += 15 * NOISE[1] * (-1) ** np.arange(200)
    harness.feed_values(values)
    [novel] = harness.get_raised("novelty")
    assert next(iter(novel.channels)) == "vibration"
    assert not harness.get_cleared()


def test_wear_crossing_frozen_boundary_raises_one_event():
    harness = StreamHarness(freeze_after="1d").complete_warm_up()
    harness.feed_values(
        harness.generate_readings(RUNNING, 20_000) + np.linspace(0.1, 0.35, 20_000)[:, None] * [0, 1, 0]
    )
    assert len(harness.get_raised("novelty")) == 1


def test_weekly_flush_clears_although_it_resembles_a_transition():
    harness, samples = (
        StreamHarness(240, read_ahead=True),
        Pump(4, 1 / 240, 1_798_198_260).read_for(5 * DAY_S),
    )
    harness.feed_values(samples.values, samples.channels)
    [event] = harness.get_latest()
    assert event.cleared_s - event.raised_s < 6 * HOUR_S


def test_marginal_fault_that_comes_and_goes_is_held_open():
    harness = StreamHarness().complete_warm_up()
    harness.feed_mode(RUNNING, HOUR_S)
    for _ in range(8):
        offsets = 5 * NOISE[1] * np.sin(np.linspace(0, np.pi, 120))[:, None] * [0, 1, 0]
        harness.feed_values(harness.generate_readings(RUNNING, 120) + offsets)
        harness.feed_mode(RUNNING, HOUR_S)
    assert [(event.severity, event.cleared_s) for event in harness.get_latest()] == [("warning", None)]


def test_fault_is_not_learned_while_another_channel_warms_up():
    harness = StreamHarness(300, read_ahead=True, batch_size=500).complete_warm_up()
    values = np.concatenate([harness.generate_readings(RUNNING, 50), harness.generate_readings(SHAKING, 800)])
    flow = np.random.default_rng(1).normal(50, 1, len(values))
    harness.feed_values(np.column_stack([values, flow]), (*CHANNELS, "flow"))
    assert [(list(event.channels), event.cleared_s) for event in harness.get_latest()] == [
        (["vibration"], None)
    ]


def test_fault_at_the_time_of_a_scheduled_state_is_raised():
    harness = StreamHarness(300, read_ahead=True, batch_size=500).complete_warm_up()
    harness.feed_mode(WASHING, 6000)
    harness.feed_duty_cycle(DAY_S - 6000)
    harness.feed_mode((0, 30, 200), 7500)
    assert len(harness.get_raised("novelty")) == 2


def test_second_jump_in_the_same_channel_replaces_its_event():
    harness = StreamHarness(300, read_ahead=True, batch_size=500).complete_warm_up()
    harness.feed_mode(SHAKING, 60_000)
    jump_s = harness.now_s + harness.period_s
    harness.feed_mode((8, 50, 45), 6000)
    first, second = harness.get_latest()
    assert first.cleared_s == second.raised_s and second.channels == {"vibration": pytest.approx(48, abs=0.3)}
    assert (second.started_s, second.previous_count) == (pytest.approx(jump_s, abs=300), 0)


def test_capture_of_a_large_level_keeps_its_digits_on_the_wire():
    harness = StreamHarness(learn_for="1h")
    values = harness.generate_readings(np.add(RUNNING, (0, 0, 1e9)), 600)
    values[-50:, 2] += 10
    harness.feed_values(values)
    [event] = harness.get_latest()
    assert unpack_event(pack_event(event)).capture.channels == event.capture.channels


def detect_raised_anomalies(values):
    """Return the day and the channels of each anomaly in `values`, a reading a minute."""
    baseline = Baseline([f"c{index}" for index in range(values.shape[1])], 100_000, DAY_S, np.inf)
    changes = FaultDetector(baseline).process_readings(values, 60.0 * np.arange(len(values)))[1]
    return [
        (change.time_s // DAY_S, [*change.anomaly.signs]) for change in changes if change.kind == "raised"
    ]


def test_fault_days_after_a_change_in_most_channels_gets_its_own_event():
    values = np.random.default_rng(0).normal(size=(6 * 1440, 6))
    values[3 * 1440 :, :4] += 30
    values[5 * 1440 :, 5] += 30
    assert detect_raised_anomalies(values)[1:] == [(5, ["c5"])]


def test_lasting_fault_that_steps_further_is_raised_again():
    values = np.random.default_rng(0).normal(size=(6 * 1440, 3))
    values[:, :2] += 20 * np.sin(np.arange(len(values)) / 50)[:, None]
    values[:, 2] += values[:, 0]
    values[3 * 1440 :, 2] += 12
    values[5 * 1440 :, 2] += 18
    assert detect_raised_anomalies(values) == [(3, ["c2"]), (5, ["c2"])]


def test_noise_that_returns_each_day_stays_one_event():
    random = np.random.default_rng(0)
    values = random.normal(size=(7, 1440, 3))
    values[3:, :, 0] += 15
    values[3:, :600, 0] += random.normal(0, 20, (4, 600))
    assert detect_raised_anomalies(values.reshape(-1, 3)) == [(3, ["c0"])]


@pytest.mark.parametrize("faulty_column", [0, 1])
def test_side_of_a_broken_relation_that_moved_is_named(faulty_column):
    values = np.random.default_rng(0).normal(size=(4 * 1440, 2))
    values += 100 * np.sin(np.arange(len(values)) / 200)[:, None]
    values[round(1400 * np.pi) :, faulty_column] += 25
    assert detect_raised_anomalies(values) == [(3, [f"c{faulty_column}"])]


def test_fault_between_two_states_is_raised_although_transitions_are_frequent():
    random = np.random.default_rng(0)
    load = np.tile(np.repeat([0.0, 1.0], 30), 7 * 24)[:, None].repeat(3, axis=1)
    # One reading in 30 catches a change of state, which each channel has followed to its own extent.
    load[::30] = random.uniform(size=load[::30].shape)
    values = 100 * load + random.normal(size=load.shape)
    values[6 * 1440 :, 1] += 20 - 40 * load[6 * 1440 :, 1]
    assert detect_raised_anomalies(values) == [(6, ["c1"])]


def test_noise_near_its_threshold_is_raised_once():
    random = np.random.default_rng(0)
    values = random.normal(size=(7 * 1440, 3))
    values[6 * 1440 :, 2] *= 3
    assert detect_raised_anomalies(values) == [(6, ["c2"])]


def test_fault_that_resembles_a_transition_is_named_in_its_own_channel():
    samples = Compressor(seed=23, rate_hz=0.1).read_for(7 * DAY_S)
    values = samples.values[:, : len(Compressor.sensors)]
    baseline = Baseline([*Compressor.sensors], 100_000, DAY_S, np.inf)
    detector, count = FaultDetector(baseline), 6 * 8640
    detector.process_readings(values[:count], samples.times[:count])
    for onset in range(count, count + 360, 30):
        faulty = values[count : onset + 200].copy()
        faulty[onset - count :, 1] -= 1.75
        changes = copy.deepcopy(detector).process_readings(faulty, samples.times[count : onset + 200])[1]
        assert {*change.anomaly.signs for change in changes} == {"sump_bar"}


@pytest.mark.parametrize(("reading_count", "expected"), [(8, []), (60, [(6, ["c1"])])])
def test_marginal_offset_between_two_states_must_last(reading_count, expected):
    load = np.tile(np.repeat([0.0, 1.0], 120), 7 * 6)[:, None]
    values = 100 * load + np.random.default_rng(0).normal(size=(len(load), 3))
    values[6 * 1440 + 40 :][:reading_count, 1] += 5.5
    assert detect_raised_anomalies(values) == expected


@pytest.mark.parametrize("start_day", [3.6, 4.1, 4.6])
def test_wear_is_raised_although_a_scheduled_state_is_learned_meanwhile(start_day):
    monday_s = 4 * DAY_S
    samples = Pump(3, 1 / 240, monday_s + start_day * DAY_S).read_for(14 * DAY_S)
    ages_s = samples.times - samples.times[0]
    samples.values[:, 4] += 0.25 * (ages_s / DAY_S - 4).clip(0)
    detector = FaultDetector(Baseline(samples.channels, 100_000, DAY_S, np.inf))
    detector.process_readings(samples.values, samples.times)
    assert [each.key for each in detector.anomalies if each.rate_per_day] == ["bearing_c"]
