"""Intervals, the current mode, restarts and commands."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.memory_plan import compute_min_stream_bytes
from agent.settings.stream import StreamSettings
from agent.streams.processor import StreamProcessor
from summaries.core.totals import ChannelTotals
from summaries.methods.classifier import Classifier
from tests.agent.streams.harness import (
    CHANNELS,
    DAY_S,
    HOUR_S,
    IDLE,
    RUNNING,
    SHAKING,
    WASHING,
    StreamHarness,
    close_report,
)
from tests.support.reports import encode_report
from transport.errors import UserError
from transport.protocol.report import Report
from transport.protocol.report_codec import decode_report
from transport.protocol.stream_settings import Limit

GOLDEN = Path(__file__).parent / "golden"
STEPS = st.tuples(
    st.lists(st.sampled_from(["a", "b", "c", "battery"]), min_size=1, unique=True),
    st.sampled_from([1, 3, 90, 450, 11_000]),
    st.sampled_from([0.0, 1.0, 600.0]),
    st.sampled_from(["noise", "constant", "gaps", "outliers", "nothing"]),
    st.booleans(),
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.booleans(), st.lists(STEPS, min_size=1, max_size=6))
def test_every_reading_is_in_exactly_one_report(read_ahead, steps):
    stream = StreamProcessor(None, StreamSettings(learn_for="1m"), memory_bytes=50_000, read_ahead=read_ahead)
    random, now_s, sent, reports = np.random.default_rng(0), 0.0, [], []
    for channels, count, period_s, pattern, should_close in steps:
        values = random.normal(101_325, 0 if pattern == "constant" else 5, (count, len(channels)))
        is_invalid = random.random(values.shape) < {"gaps": 0.5, "outliers": 0.01, "nothing": 1}.get(
            pattern, 0
        )
        values[is_invalid] = 1e99 if pattern == "outliers" else np.nan
        stream.buffer_readings(tuple(channels), values, now_s + period_s * np.arange(count))
        now_s += period_s * count
        stream.advance_clock(now_s)
        sent.append(ChannelTotals.from_readings(channels, values))
        if should_close:
            reports.append(close_report(stream, 20))
    reports = list(filter(None, [*reports, close_report(stream, 20)]))
    numbers = np.cumsum([0] + [report.readings for report in reports]).tolist()
    assert [report.first_reading for report in reports] == numbers[:-1]
    assert numbers[-1] == sum(step[1] for step in steps)
    for report in reports:
        assert len(report.rows) <= 20 and "battery" not in report.rows.channels
        assert report.rows.weight.sum() == sum(report.mode_readings.values()) == report.readings
        assert (
            decode_report(encode_report(Report("g", "run", (report,)))).streams[0].readings == report.readings
        )
    expected = ChannelTotals.from_parts(sent).to_statistics()
    actual = ChannelTotals.from_parts([report.totals for report in reports]).to_statistics()
    assert actual == {name: pytest.approx(each, rel=1e-9, abs=1e-9) for name, each in expected.items()}


@pytest.mark.parametrize("read_ahead", [False, True])
def test_peek_report_leaves_interval_open(read_ahead):
    harness = StreamHarness(read_ahead=read_ahead)
    assert close_report(harness.stream, 8) is None
    harness.feed_duty_cycle(HOUR_S)
    peeked = harness.stream.peek_report(8)
    assert (peeked.readings, peeked.start_s, peeked.end_s) == (120, 30, HOUR_S)
    buffer = harness.stream._buffer
    assert (buffer.open_reading_count, buffer.open_start_s) == (120, 30)
    assert close_report(harness.stream, 8).totals.to_statistics() == peeked.totals.to_statistics()
    assert (buffer.open_reading_count, buffer.open_start_s) == (0, None)


def test_read_ahead_releases_readings_and_events_in_clock_order():
    stream_settings = StreamSettings(limits={"a": Limit(max=249.5)})
    stream = StreamProcessor(None, stream_settings, memory_bytes=100_000, read_ahead=True)
    stream.buffer_readings(("a",), np.arange(400.0)[:, None], np.arange(400.0))
    for now_s in 99, 199, 299:
        assert len(stream.advance_clock(now_s)) == (now_s == 299)
        stream.close_interval(10)
    summary = [(each.totals.minimum.item(), each.readings, len(each.events)) for each in stream.pop_reports()]
    assert summary == [(0, 100, 0), (100, 100, 0), (200, 100, 1)]


def test_report_can_have_events_and_no_readings():
    harness = StreamHarness(silent_after="1m")
    harness.feed_duty_cycle(600)
    close_report(harness.stream, 8)
    harness.advance_clock(100)
    report = close_report(harness.stream, 8)
    assert (report.readings, report.first_reading, report.events) == (0, 20, tuple(harness.events))


def test_new_channel_is_added_without_event():
    harness = StreamHarness().complete_warm_up()
    running = harness.find_mode(RUNNING).id
    extra = np.random.default_rng(1).normal(900, 3, (3000, 1))
    harness.feed_values(np.hstack([extra, harness.generate_readings(RUNNING, 3000)]), ("pressure", *CHANNELS))
    assert harness.events == [] and harness.stream.state.mode == running
    assert harness.find_mode(RUNNING).centre["pressure"] == pytest.approx(900, abs=1)


def test_current_mode_changes_promptly_with_hysteresis():
    harness = StreamHarness(period_s=1, batch_size=4)
    for centre in IDLE, RUNNING, IDLE, RUNNING:
        harness.feed_mode(centre, 400)
    running, idle, since_s = (
        harness.find_mode(RUNNING).id,
        harness.find_mode(IDLE).id,
        harness.stream.state.since_s,
    )
    for _ in range(20):
        for centre in IDLE, RUNNING:
            harness.feed_mode(centre, 8)
            assert (harness.stream.state.mode, harness.stream.state.since_s) == (running, since_s)
    harness.feed_mode(RUNNING, 100)
    changed_s = harness.now_s
    harness.feed_mode(IDLE, 60)
    assert (harness.stream.state.mode, harness.stream.state.since_s) == (
        idle,
        pytest.approx(changed_s, abs=15),
    )


def test_classifier_sets_state_label(tmp_path):
    trainer, classifier = StreamHarness(), Classifier()
    for label, centre in ("off", IDLE), ("on", RUNNING):
        classifier.learn(CHANNELS, trainer.generate_readings(centre, 500), [label] * 500)
    (tmp_path / "states").write_bytes(classifier.to_bytes())
    harness = StreamHarness(classifier=str(tmp_path / "states"))
    for label, centre in ("on", RUNNING), ("off", IDLE):
        harness.feed_mode(centre, 600)
        assert harness.stream.state.label == label


def test_restart_preserves_modes_open_events_and_baseline():
    harness = StreamHarness().complete_warm_up()
    harness.feed_mode(SHAKING, 2 * HOUR_S)
    raised, modes, state = harness.get_raised(), harness.stream.get_modes(), harness.stream.state
    earlier_events, shift_s = list(harness.events), harness.restart_stream()
    assert harness.stream.get_modes() == modes
    assert harness.stream.state == replace(state, since_s=state.since_s + shift_s, novelty=0.0)
    harness.feed_mode(SHAKING, 2 * HOUR_S)
    assert harness.events == earlier_events
    harness.feed_duty_cycle(HOUR_S)
    assert {(e.id, e.raised_s) for e in harness.get_cleared()} == {
        (e.id, e.raised_s + shift_s) for e in raised
    }


def test_warm_up_resumes_after_restart_and_excludes_downtime():
    harness = StreamHarness()
    harness.feed_duty_cycle(10 * HOUR_S)
    harness.restart_stream()
    assert harness.stream.state.learning_left_s == pytest.approx(14 * HOUR_S, abs=60)


def test_restart_with_new_settings_keeps_mode_ids_and_clears_orphaned_events():
    harness = StreamHarness(limits={"temp": Limit(max=0)}).complete_warm_up()
    running = harness.find_mode(RUNNING).id
    harness.restart_stream(limits={}, method="peaks", half_life="2d")
    harness.feed_duty_cycle(6 * HOUR_S)
    assert harness.find_mode(RUNNING).id == running
    assert [event.kind for event in harness.get_cleared()] == ["limit"]
    harness.restart_stream(record_only=("temp",))
    harness.feed_duty_cycle(HOUR_S)
    assert harness.stream.get_modes()[0].centre.keys() == {"current", "vibration"}


def test_corrupt_state_is_rejected():
    harness = StreamHarness()
    harness.feed_duty_cycle(HOUR_S)
    data = harness.stream.serialize_model()
    for invalid_data, message in [
        (data[:-9], "corrupt"),
        (b"", "corrupt"),
        (b"\x63" + data[1:], "version 99"),
    ]:
        with pytest.raises(ValueError, match=message):
            StreamHarness().stream.restore_state(invalid_data, None)


def test_version_1_state_loads():
    harness = StreamHarness()
    model_data, event_data = ((GOLDEN / name).read_bytes() for name in ("learned-v1.bin", "told-v1.bin"))
    harness.stream.restore_state(model_data, event_data, clock_shift_s=-2 * DAY_S)
    assert (
        harness.find_mode(IDLE).name == "idle" and harness.stream.state.mode == harness.find_mode(SHAKING).id
    )
    harness.feed_duty_cycle(HOUR_S)
    assert not harness.get_raised() and {event.kind for event in harness.get_cleared()} == {
        "novelty",
        "new_mode",
    }
    harness.feed_mode(WASHING, 600)
    assert len(harness.get_raised("novelty")) == 1, "the migrated baseline must protect the stream at once"


def test_mode_name_from_command_overrides_settings_and_persists():
    harness = StreamHarness(mode_names={"1": "first", "2": "second"})
    harness.feed_duty_cycle(3 * HOUR_S)
    harness.execute_command("name_mode", mode=2, name="pumping")
    assert harness.stream.has_unsaved_command
    harness.restart_stream()
    assert {mode.id: mode.name for mode in harness.stream.get_modes()} == {1: "first", 2: "pumping"}
    with pytest.raises(ValueError, match="no mode 9"):
        harness.execute_command("name_mode", mode=9, name="ghost")


def test_accept_mode_clears_its_events_permanently():
    harness = StreamHarness().complete_warm_up()
    harness.feed_mode(SHAKING, 2 * HOUR_S)
    harness.execute_command("accept_mode", mode=harness.find_mode(IDLE).id)
    assert not harness.get_cleared()
    harness.execute_command("accept_mode", mode=harness.get_latest()[0].mode)
    harness.feed_mode(SHAKING, 2 * HOUR_S)
    assert (
        len(harness.get_raised()) == len(harness.get_cleared()) == 1 and harness.get_latest()[0].is_accepted
    )


def test_muted_event_is_cleared_and_suppressed_for_one_day():
    harness = StreamHarness(limits={"temp": Limit(max=60)})
    harness.feed_mode(WASHING, 600)
    harness.execute_command("mute_event", event=harness.events[0].id)
    harness.restart_stream()
    for centre in WASHING, RUNNING, WASHING, RUNNING:
        harness.feed_mode(centre, HOUR_S)
    assert len(harness.get_raised()) == len(harness.get_cleared()) == 1
    harness.feed_mode(RUNNING, DAY_S)
    harness.feed_mode(WASHING, 600)
    assert len(harness.get_raised("limit")) == 2
    with pytest.raises(ValueError, match="no longer open"):
        harness.execute_command("mute_event", event=harness.events[0].id)


def test_relearn_resets_baseline_and_keeps_mode_names():
    harness = StreamHarness().complete_warm_up()
    harness.execute_command("name_mode", mode=harness.find_mode(IDLE).id, name="idle")
    harness.feed_mode(SHAKING, 2 * HOUR_S)
    harness.execute_command("relearn")
    assert harness.stream.open_event_ids == [] and harness.stream.state.learning_left_s == DAY_S
    harness.restart_stream()
    harness.complete_warm_up()
    assert harness.find_mode(IDLE).name == "idle" and len(harness.stream.get_modes()) == 2
    harness.feed_mode(SHAKING, HOUR_S)
    assert len(harness.get_raised("novelty")) == 2


@pytest.mark.parametrize("memory_bytes", [compute_min_stream_bytes(3), 60_000])
def test_shrink_memory_keeps_modes_and_meets_budget(memory_bytes):
    StreamHarness(memory_bytes=memory_bytes).complete_warm_up()  # Fills the libraries' caches.
    for _ in range(30):  # CPython over-allocates the first 30 instances of a class.
        stream = StreamProcessor(None, StreamSettings(), memory_bytes=memory_bytes)
        stream.buffer_readings(("a",), np.zeros((1000, 1)), 0.0)
    tracemalloc.start()
    try:
        harness = StreamHarness(memory_bytes=400_000, batch_size=500).complete_warm_up()
        ids = {mode.id for mode in harness.stream.get_modes()}
        harness.stream.shrink_memory(memory_bytes)
        harness.feed_duty_cycle(HOUR_S)
        assert {mode.id for mode in harness.stream.get_modes()} == ids
        assert harness.stream.peek_report(64).rows.weight.sum() == 3168 + 120
        with_stream_bytes, _ = tracemalloc.get_traced_memory()
        harness.stream = None
        assert with_stream_bytes - tracemalloc.get_traced_memory()[0] <= memory_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('half_life = "soon"', "not a duration"),
        ("silent_after = 0", "longer than 0"),
        ('method = "kmeans"', "kmeans"),
        ("limits.a = { min = 2, max = 1 }", "must not be above"),
        ('limits.a = { for = "5m" }', "needs a min"),
        ('mode_names = { idle = "1" }', "not a mode id"),
        ('baseline = "a"\nfreeze_after = "7d"', "keep one"),
    ],
)
def test_invalid_setting_error_gives_cause(text, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.toml.decode(text, type=StreamSettings)


@pytest.mark.parametrize("key", ["baseline", "classifier"])
def test_missing_or_invalid_file_error_gives_fix(key, tmp_path):
    (tmp_path / "invalid").write_text("temp,rh\n")
    for name in "missing", "invalid":
        with pytest.raises(UserError, match=f"Cannot read the {key} .*Make one with"):
            StreamSettings(**{key: str(tmp_path / name)}).check_files()


def test_report_after_burst_includes_modes_of_second_half():
    harness = StreamHarness(period_s=0.001, batch_size=3000)
    harness.feed_mode(IDLE, 3)
    harness.feed_mode(RUNNING, 3)
    assert len(close_report(harness.stream, 64).modes) == 2
