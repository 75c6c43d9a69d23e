"""The silence, stuck-value and limit detectors."""

import numpy as np
import pytest

from tests.agent.streams.harness import CHANNELS, DAY_S, HOUR_S, RUNNING, StreamHarness
from transport.protocol.stream_settings import Limit


def feed_temperatures(harness, temp):
    values = harness.generate_readings(RUNNING, len(temp))
    values[:, 2] = temp
    harness.feed_values(values)


@pytest.mark.parametrize("read_ahead", [False, True])
def test_silence_is_raised_once_and_cleared_by_next_reading(read_ahead):
    harness = StreamHarness(
        period_s=60, read_ahead=read_ahead, batch_size=500 if read_ahead else 1
    ).complete_warm_up()
    last_s = harness.now_s
    harness.advance_clock(300)
    assert harness.events == []
    harness.advance_clock(HOUR_S)
    harness.advance_clock(HOUR_S)
    harness.feed_mode(RUNNING, 60)
    raised, cleared = harness.events
    assert (raised.kind, raised.raised_s - last_s) == ("silent", pytest.approx(360))
    assert (cleared.id, cleared.cleared_s) == (raised.id, harness.now_s)


def test_recurring_nightly_pause_extends_silence_timeout():
    harness = StreamHarness(period_s=60, read_ahead=True, batch_size=1000)
    for _ in range(30):
        harness.feed_duty_cycle(10 * HOUR_S)
        harness.advance_clock(14 * HOUR_S)
    assert harness.events == []
    harness.advance_clock(DAY_S)
    assert harness.get_raised("silent")


def test_single_outage_does_not_extend_silence_timeout():
    harness = StreamHarness(read_ahead=True, batch_size=1000).complete_warm_up()
    harness.advance_clock(3 * DAY_S)
    harness.feed_duty_cycle(HOUR_S)
    harness.advance_clock(600)
    assert len(harness.get_raised("silent")) == 2


def test_configured_silence_timeout_applies_during_warm_up():
    harness = StreamHarness(period_s=1, batch_size=1, silent_after="10s")
    harness.feed_mode(RUNNING, 3)
    harness.advance_clock(11)
    assert [event.kind for event in harness.events] == ["silent"]


def test_stuck_channel_is_raised_once_and_cleared_on_change():
    harness = StreamHarness().complete_warm_up()
    feed_temperatures(harness, [45.1] * 500)
    [stuck] = harness.events
    assert (stuck.kind, list(stuck.channels), stuck.samples[0]["temp"]) == ("stuck", ["temp"], 45.1)
    harness.restart_stream()
    feed_temperatures(harness, [45.1] * 50)
    assert harness.events == [stuck]
    harness.feed_mode(RUNNING, 600)
    assert [event.id for event in harness.get_cleared()] == [stuck.id]


@pytest.mark.parametrize(("low", "high", "saturation"), [(-5, 5, 0.0), (2, 50, 2.0), (40, 100, 100.0)])
def test_saturation_at_zero_floor_or_known_maximum_is_not_stuck(low, high, saturation):
    harness = StreamHarness()
    feed_temperatures(harness, np.random.default_rng(0).uniform(low - 0.1, high + 0.1, 3200).clip(low, high))
    feed_temperatures(harness, [saturation] * 1000)
    assert harness.get_raised("stuck") == []


@pytest.mark.parametrize(("value", "expected_count"), [(30.0, 0), (36.0, 1)])
def test_first_rest_at_the_lowest_running_value_is_not_stuck(value, expected_count):
    harness, ramp = StreamHarness(), np.arange(1.0, 33.0, 4)
    running = np.random.default_rng(0).uniform(33, 40, 3200).round(1)
    feed_temperatures(harness, [*[0.0] * 50, *ramp, *running, *[value] * 1000])
    assert len(harness.get_raised("stuck")) == expected_count


def test_set_point_and_quantized_sensor_are_not_stuck():
    set_point, coarse = StreamHarness(), StreamHarness()
    feed_temperatures(set_point, np.repeat([40.0, 45.0, 50.0] * 11 + [45.0] * 20, 100))
    feed_temperatures(coarse, np.random.default_rng(0).normal(45, 0.3, 10_000).round())
    assert set_point.get_raised("stuck") == coarse.get_raised("stuck") == []


def test_missing_channel_raises_silent_event_with_its_name():
    harness = StreamHarness().complete_warm_up()
    harness.feed_values(harness.generate_readings(RUNNING, 200)[:, :2], CHANNELS[:2])
    assert [(event.kind, list(event.channels)) for event in harness.events] == [("silent", ["temp"])]
    harness.feed_mode(RUNNING, 600)
    assert len(harness.get_cleared("silent")) == 1


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_limit_is_raised_after_its_duration_during_warm_up(batch_size):
    harness = StreamHarness(
        batch_size=batch_size, limits={"temp": Limit(max=50, lasting="5m")}, units={"temp": "°C"}
    )
    feed_temperatures(harness, [55] * 9 + [45] + [56] * 5 + [np.nan] + [56] * 14 + [45] * 10)
    raised, cleared = harness.events
    assert (raised.raised_s, cleared.cleared_s, cleared.id) == (21 * 30, 35 * 30, raised.id)
    assert (raised.message, raised.channels) == ("temp above 50 °C for 5 min: 56 °C", {"temp": 6})


def test_flapping_limit_is_debounced():
    harness = StreamHarness(period_s=0.1, batch_size=500, limits={"temp": Limit(min=44.5)})
    harness.feed_mode(RUNNING, HOUR_S)
    assert 1 <= len(harness.get_raised()) <= 3


def test_limit_applies_to_record_only_channel():
    harness = StreamHarness(limits={"battery": Limit(min=20)})
    harness.feed_values(np.array([[25.0], [19.0]]), ("battery",))
    assert harness.get_raised("limit")[0].channels == {"battery": -1}


def test_events_are_dated_from_their_cause():
    harness = StreamHarness(batch_size=7, limits={"temp": Limit(max=60, lasting="10m")}).complete_warm_up()
    onset_s = harness.now_s + harness.period_s
    values = harness.generate_readings(RUNNING, 100)
    values[:, 0], values[:, 1], values[:, 2] = 8.01, np.nan, values[:, 2] + 20
    harness.feed_values(values)
    last_reading_s = harness.now_s
    harness.advance_clock(HOUR_S)
    starts_s = {(event.kind, *event.channels): event.started_s for event in harness.get_raised()}
    assert starts_s.pop(("silent",)) == last_reading_s
    assert starts_s == dict.fromkeys(
        [("stuck", "current"), ("silent", "vibration"), ("limit", "temp"), ("novelty", "temp")], onset_s
    )


def test_sensor_that_sticks_at_one_value_is_raised_each_time():
    harness = StreamHarness(300, read_ahead=True, batch_size=500).complete_warm_up()
    values = harness.generate_readings(RUNNING, 1800)
    values[np.arange(1800) % 300 >= 260, 2] = 45.0
    harness.feed_values(values)
    assert len(harness.get_raised("stuck")) == 6
