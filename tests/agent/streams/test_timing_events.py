"""The timing detector on sequences of modes, and usage and timing through a gateway's restarts."""

import re

import numpy as np
import pytest

from agent.events.timing_detector import TimingDetector
from agent.events.tracker import EventTracker
from agent.streams.reports import merge_reports
from agent.usage.meter import UsageMeter
from summaries.units import DAY_S, HOUR_S
from summaries.usage.statistics import Usage
from tests.agent.streams.harness import IDLE, RUNNING, StreamHarness
from tests.support.simulated_gateway import SimulatedGateway, get_record_only_settings
from transport.protocol.report import merge_events
from transport.readings import Batch

OFF, ON, DEFROST = 1, 2, 3
DAYS = np.arange(0, 22 * DAY_S, 60) / DAY_S
"""The time of each reading in days. Day 0 is a Monday."""
HOURS = DAYS % 1 * 24
IS_SHIFT = (DAYS % 7 < 5) & (HOURS >= 6) & (HOURS < 18)
IS_FAULTY = (DAYS >= 16.4) & (DAYS < 19.4)


def generate_cycles(starts_per_hour=2.0, duty=0.3):
    speed = np.random.default_rng(0).normal(1, 0.3, len(DAYS))
    return np.where((speed * starts_per_hour / 60).cumsum() % 1 < duty, ON, OFF)


def add_defrosts(modes, is_enabled=True):
    return np.where((HOURS % 6 < 0.33) & is_enabled, DEFROST, modes)


def detect_events(modes, is_observed=slice(None), get_ids=lambda day: {OFF, ON, DEFROST, 4}, alarm_day=None):
    tracker, meter = EventTracker(None), UsageMeter()
    detector = TimingDetector(tracker)
    if alarm_day:
        tracker.raise_event(("novelty", "a"), alarm_day * DAY_S, "a is high")
    for rows in np.array_split(np.arange(len(DAYS))[is_observed], 40):
        records = meter.measure_batch(np.rint(DAYS[rows] * DAY_S), modes[rows], {})
        detector.process_records(records, get_ids(DAYS[rows[0]]), 4, tuple)
    return merge_events(tracker.pop_pending_events(np.inf))


@pytest.mark.parametrize(
    ("modes", "message", "severity", "max_delay_h"),
    [
        (generate_cycles(np.where(IS_FAULTY, 8, 2)), r"starts [78]", "warning", 5),
        (generate_cycles(duty=np.where(IS_SHIFT, 0.5, 0.1) + 0.25 * IS_FAULTY), "Duty cycle", "warning", 20),
        (add_defrosts(np.where(IS_FAULTY, ON, generate_cycles())), "Too long: mode 2", "alarm", 4.5),
        (add_defrosts(generate_cycles(), ~IS_FAULTY), "Overdue: mode 3", "alarm", 12),
        (np.where(IS_SHIFT & ~IS_FAULTY, ON, OFF), "Overdue: mode 2", "alarm", 5),
    ],
    ids=["short cycling", "leak", "never stops", "no defrost", "idle on working days"],
)
def test_fault_gives_one_event_for_as_long_as_it_lasts(modes, message, severity, max_delay_h):
    [event] = detect_events(modes)
    assert (event.kind, event.severity) == ("timing", severity)
    assert re.search(message, event.message)
    assert 0 <= event.raised_s - 16.4 * DAY_S <= max_delay_h * HOUR_S
    assert event.raised_s - 25 * HOUR_S <= event.started_s < event.raised_s
    assert 19 * DAY_S <= event.cleared_s <= 21.6 * DAY_S


@pytest.mark.parametrize(
    "modes",
    [
        generate_cycles(np.where(IS_SHIFT, 9, 2), np.where(IS_SHIFT, 0.5, 0.1)),
        np.where(DAYS % 7 < 5, generate_cycles(), OFF),
        np.where(np.where(DAYS < 16, IS_SHIFT, np.roll(IS_SHIFT, 60)), ON, OFF),
        np.where(np.random.default_rng(1).normal(size=len(DAYS)).cumsum() % 200 < 100, ON, OFF),
        np.where((generate_cycles() == ON) & (DAYS > 16) & (HOURS < 12), 4, generate_cycles()),
    ],
    ids=["shift work", "off at weekends", "daylight saving time", "random drift", "a mode splits"],
)
def test_normal_variation_raises_nothing(modes):
    assert detect_events(modes) == []


@pytest.mark.parametrize(("alarm_day", "expected"), [(16.4, ["novelty"]), (12, ["novelty", "timing"])])
def test_alarm_with_the_same_cause_suppresses_the_event(alarm_day, expected):
    events = detect_events(generate_cycles(np.where(IS_FAULTY, 8, 2)), alarm_day=alarm_day)
    assert [event.kind for event in events] == expected


def test_gap_that_hides_a_defrost_raises_nothing():
    assert detect_events(add_defrosts(generate_cycles()), is_observed=~IS_FAULTY | (HOURS % 6 > 1)) == []


def test_merged_mode_is_not_overdue():
    modes = add_defrosts(generate_cycles(), DAYS < 16.6)
    assert detect_events(modes, get_ids=lambda day: {OFF, ON, DEFROST} if day < 16.4 else {OFF, ON}) == []


def test_open_event_survives_a_restart_and_can_be_accepted():
    harness = StreamHarness(period_s=120.0, batch_size=2000)
    harness.feed_duty_cycle(9 * DAY_S)
    harness.feed_mode(RUNNING, 4 * HOUR_S)
    [event] = harness.get_raised("timing")
    assert event.mode == harness.find_mode(RUNNING).id

    harness.restart_stream()
    harness.feed_mode(RUNNING, 4 * HOUR_S)
    assert event.id in harness.stream.open_event_ids

    harness.execute_command("accept_event", event=event.id)
    harness.feed_mode(RUNNING, 4 * HOUR_S)
    assert [(each.id, each.is_accepted) for each in harness.get_latest() if each.kind == "timing"] == [
        (event.id, True)
    ]


@pytest.mark.parametrize("read_ahead", [False, True])
def test_reports_carry_usage_and_merge_exactly(read_ahead):
    harness = StreamHarness(read_ahead=read_ahead).complete_warm_up()
    harness.stream.close_interval()
    for centre in (IDLE, RUNNING, IDLE):
        harness.feed_mode(centre, HOUR_S)
        harness.stream.close_interval()
    _, first, second, third = harness.stream.pop_reports()

    usage = merge_reports(merge_reports(first, second), third).usage

    idle, running = harness.find_mode(IDLE).id, harness.find_mode(RUNNING).id
    assert usage.durations_s == {idle: 2 * HOUR_S - 30, running: HOUR_S + 30}
    assert usage.transitions == {(running, idle): 2, (idle, running): 1}


def test_running_total_is_counted_once_through_power_cuts(tmp_path):
    site = SimulatedGateway(tmp_path, stream_settings=get_record_only_settings, report_every_s=60.0)

    def add_reading():
        batch = Batch(None, ("a",), np.ones((1, 1)), counters={"litres": np.array([1000 + site.now_s])})
        site.gateway.add_batch(batch, site.now_s - booted_s)

    for duration_s in (100, 65, 130, 80):
        booted_s = site.now_s
        site.run(duration_s, before_step=add_reading)
        if duration_s != 80:
            site.gateway.close()
            site.start()
    last_s = site.now_s - 1
    site.stop()

    usage = Usage.from_parts(report.usage for report in site.collector.stream_reports if report.readings)
    assert usage.sum_counters() == {"litres": last_s}


def test_mode_that_is_found_a_day_late_has_its_starts_in_the_schedule():
    modes = generate_cycles(np.where(IS_SHIFT, 9, 2), np.where(IS_SHIFT, 0.5, 0.1))
    is_first_reading = (modes == ON) & (np.roll(modes, 1) == OFF)
    assert detect_events(np.where(is_first_reading & (DAYS >= 1.1), 4, modes)) == []


def test_irregular_mode_is_not_overdue_when_unmodelled_modes_stop_hiding_it():
    modes = generate_cycles()
    modes[np.isin(np.floor(DAYS), [0, 1, 3, 4, 7, 8, 9, 12, 13, 15, 20]) & (HOURS > 13) & (HOURS < 13.3)] = (
        DEFROST
    )
    modes[(HOURS % 8 < 0.3) & (DAYS < 17)] = 5
    assert detect_events(modes) == []
