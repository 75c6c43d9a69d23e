"""The `replay` command, end to end, and its spool and timeline."""

import json
import os
import pty

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from edgesketch.cli.commands.replay import run_command
from edgesketch.replay import progress, spool
from edgesketch.replay.timeline import build_timeline
from firmware_sim import Bias, Pump
from tests.support.browser import BROWSER_TIME_ZONE, read_axis_range
from tests.support.processes import run_edgesketch
from transport.errors import UserError
from transport.links.base import Message
from transport.links.mqtt import MqttLink
from transport.protocol import topics
from transport.protocol.report_codec import decode_report
from transport.readings import Batch
from transport.urls import parse_broker

MONDAY_S, HOUR_S, DAY_S = 1_767_571_200, 3600, 86_400


def build_pump_frame(seconds, *faults, seed=0):
    pump = Pump(seed=seed, rate_hz=1 / 30, start_s=MONDAY_S)
    for fault in faults:
        pump.inject(fault)
    samples = pump.read_for(seconds)
    frame = pd.DataFrame(samples.values, columns=samples.channels).assign(label=samples.modes)
    return frame.set_index(pd.to_datetime(samples.times, unit="s", utc=True).rename("time"))


@pytest.fixture
def save_csv(tmp_path):
    def save_csv(frame, name="log.csv", *, label=False, **options):
        (frame if label else frame.drop(columns="label", errors="ignore")).to_csv(tmp_path / name, **options)
        return tmp_path / name

    return save_csv


def replay_to_text(*arguments):
    return CliRunner().invoke(run_command, list(map(str, arguments)), catch_exceptions=False).stdout


def replay_to_json(*arguments):
    return json.loads(replay_to_text(*arguments, "--json"))


def test_statistics_modes_and_events_match_simulated_pump(save_csv):
    fault = Bias("vibration_mm_s", 4, after_s=30 * HOUR_S, for_s=2 * HOUR_S)
    frame = build_pump_frame(36 * HOUR_S, fault)
    log = save_csv(frame)
    result = json.loads(run_edgesketch("replay", log, "--json").stdout)
    [stream] = result["streams"]
    assert (stream["device"], stream["readings"], result["skipped"]) == (None, len(frame), {})
    assert result["report_bytes"] > 0 and result["input_bytes"] == log.stat().st_size
    for name, column in frame.drop(columns="label").items():
        expected = column.agg(["count", "mean", "std", "min", "max"]).rename({"std": "sd"}).to_dict()
        assert stream["channels"][name] == pytest.approx(expected, rel=1e-9)
    largest = stream["modes"][0]
    assert largest["centre"]["current_a"] == pytest.approx(8.4, abs=0.1)
    assert largest["share"] == pytest.approx((frame.label == "running").mean(), abs=0.05)
    [novel] = (event for event in stream["events"] if event["kind"] == "novelty")
    assert next(iter(novel["channels"])) == "vibration_mm_s"
    assert 0 < novel["raised_s"] - MONDAY_S - 30 * HOUR_S < 300
    assert 0 < novel["cleared_s"] - MONDAY_S - 32 * HOUR_S < 900
    modes = {mode["id"]: mode for mode in stream["modes"]}
    assert modes[novel["mode"]]["centre"]["vibration_mm_s"] > 4
    assert (novel["severity"], novel["started_s"]) == ("alarm", MONDAY_S + 30 * HOUR_S)


def test_text_output_lists_results_and_skipped_input(save_csv):
    frame = build_pump_frame(30 * HOUR_S, Bias("supply_v", 40, after_s=29 * HOUR_S))
    log = save_csv(frame.assign(seq=range(len(frame))))
    with log.open("a") as file:
        file.write("sensor error\n")
    text = replay_to_text(log, "--timezone", "Asia/Tokyo")
    assert "3,600 readings, from 2026-01-05 09:00:00" in text
    for expected in "What sets it apart", "expected 23", "still open", "'seq'", "Skipped", "MB a month":
        assert expected in text


@pytest.mark.parametrize("early_rows", [600, 6000])
def test_early_mode_has_undecayed_share(save_csv, early_rows):
    centres = np.repeat([[20, 5.0], [0, 0], [5, 9]], [early_rows, 30_000, 30_000 - early_rows], axis=0)
    values = centres + np.random.default_rng(0).normal(0, 0.2, centres.shape)
    times = pd.date_range("2026-01-01", periods=len(values), freq="5min", name="time")
    [stream] = replay_to_json(save_csv(pd.DataFrame(values.round(3), times, ["a", "b"])))["streams"]
    fractions = {round(mode["centre"]["a"]): mode["share"] for mode in stream["modes"]}
    assert fractions == pytest.approx(
        {0: 0.5, 5: 0.5 - early_rows / 60_000, 20: early_rows / 60_000}, abs=0.002
    )


def test_result_is_independent_of_row_and_device_order(save_csv):
    first = build_pump_frame(27 * HOUR_S, Bias("supply_v", 40, after_s=26 * HOUR_S)).assign(device="first")
    second = build_pump_frame(25 * HOUR_S, seed=1).assign(device="second")
    both = pd.concat([first, second])
    expected = replay_to_json(save_csv(both.sort_index(kind="stable")))["streams"]
    assert [stream["events"][0]["kind"] for stream in expected] == ["novelty", "silent"]
    for frame in both, both[::-1], both.sample(frac=1, random_state=0):
        assert replay_to_json(save_csv(frame))["streams"] == expected


@pytest.mark.parametrize("order", [np.s_[:], np.s_[::-1], np.random.default_rng(0).permutation(5000)])
def test_spool_sorts_file_larger_than_one_block(order, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_BLOCK_VALUES", 900)
    segments = np.split(np.arange(5000.0)[order], 50)
    with (tmp_path / "spool").open("w+b") as file:
        [stream] = spool.spool_batches(
            [Batch(None, ("a",), 2 * times[:, None], times) for times in segments], file
        )
        values, times_s = map(np.concatenate, zip(*stream.read_blocks(), strict=True))
        timeline = build_timeline(stream, lambda values, _: np.where(values[:, 0] < 5000, 1, 2))
    assert times_s.tolist() == (values[:, 0] / 2).tolist() == list(range(5000))
    assert timeline.modes.tolist() == np.where(timeline.start_s < 2500, 1, 2).tolist()
    assert timeline.end_s.tolist() == [*timeline.start_s[1:], 4999]
    minimum, maximum = 2 * timeline.start_s, np.append(2 * timeline.start_s[1:] - 2, 9998)
    statistics = np.hstack([timeline.minimum, timeline.mean, timeline.maximum]).T
    assert statistics.tolist() == [minimum.tolist(), ((minimum + maximum) / 2).tolist(), maximum.tolist()]


def test_timeline_preserves_gap_in_log(tmp_path):
    times_s = np.concatenate([np.arange(0, 30_030, 10.0), np.arange(50_000, 80_000, 10.0)])
    with (tmp_path / "spool").open("w+b") as file:
        [stream] = spool.spool_batches([Batch(None, ("a",), np.ones((len(times_s), 1)), times_s)], file)
        timeline = build_timeline(stream, lambda values, _: np.ones(len(values), int))
    pauses = zip(timeline.end_s[:-1], timeline.start_s[1:], strict=True)
    assert [(end_s, start_s) for end_s, start_s in pauses if end_s != start_s] == [(30_020, 50_000)]


@pytest.mark.parametrize("row_count", [1, 2, 26])
def test_short_log_without_timestamps_has_one_mode_and_reports_warm_up(save_csv, row_count):
    log = save_csv(
        pd.DataFrame(np.random.default_rng(0).normal(20, 1, (row_count, 2)), columns=["a", "b"]), index=False
    )
    [stream] = replay_to_json(log)["streams"]
    assert (stream["readings"], [mode["share"] for mode in stream["modes"]]) == (row_count, [1])
    assert "still being learned" in replay_to_text(log)


def test_names_are_escaped_in_terminal_output(tmp_path):
    line = json.dumps({"device": "[bold red]x", "[link=y]t\x1b[2J": 1.5})
    (tmp_path / "log.jsonl").write_text(f"{line}\n" * 30)
    text = replay_to_text(tmp_path / "log.jsonl")
    assert "[bold red]x" in text and "[link=y]t" in text and "\x1b" not in text


def test_standard_input_can_be_read(save_csv):
    process = run_edgesketch("replay", "-", "--json", input=save_csv(build_pump_frame(HOUR_S)).read_text())
    assert json.loads(process.stdout)["streams"][0]["readings"] == 120


def test_exported_sketch_is_usable_as_baseline(save_csv, tmp_path):
    replay_to_text(save_csv(build_pump_frame(12 * HOUR_S)), "--export", tmp_path / "good.sketch")

    def replay_events(*faults):
        log = save_csv(build_pump_frame(2 * HOUR_S, *faults, seed=1))
        return replay_to_json(log, "--baseline", tmp_path / "good.sketch")["streams"][0]["events"]

    assert replay_events() == []
    assert list(replay_events(Bias("vibration_mm_s", 1.5))[0]["channels"]) == ["vibration_mm_s"]


def test_agent_settings_file_applies_to_replay(save_csv, tmp_path):
    (tmp_path / "agent.toml").write_text(
        '[streams."*"]\nlimits.bearing_c = { max = 50, for = "1m" }\n'
        'units.bearing_c = "°C"\nmode_names.1 = "main"'
    )
    text = replay_to_text(save_csv(build_pump_frame(3 * HOUR_S)), "--config", tmp_path / "agent.toml")
    assert "bearing_c above 50 °C" in text and "1 main" in text


@pytest.mark.parametrize("method", ["connected", "denclue", "peaks", "projected"])
def test_each_method_can_be_selected(save_csv, method):
    modes = replay_to_json(save_csv(build_pump_frame(8 * HOUR_S)), "--method", method)["streams"][0]["modes"]
    assert {1, 8, 13} <= {round(mode["centre"]["current_a"]) for mode in modes}
    assert bool(modes[0]["defining_channels"]) == (method == "projected")


def test_trained_classifier_labels_another_log(save_csv, tmp_path):
    replay_to_text(
        save_csv(build_pump_frame(8 * HOUR_S), label=True),
        "--train",
        "label",
        "--classifier",
        tmp_path / "states",
    )
    other = build_pump_frame(4 * HOUR_S, seed=1)
    [stream] = replay_to_json(save_csv(other), "--classifier", tmp_path / "states")["streams"]
    assert stream["label_shares"] == pytest.approx(
        other.label.value_counts(normalize=True).to_dict(), abs=0.02
    )
    with pytest.raises(UserError, match="trained on 'current_a'"):
        replay_to_text(save_csv(other.add_prefix("x_")), "--classifier", tmp_path / "states")


def test_text_output_reports_when_no_mode_is_found(save_csv):
    text = replay_to_text(
        save_csv(build_pump_frame(HOUR_S)), "--method", "denclue", "--param", "threshold=1e9"
    )
    assert "No modes were found." in text


def test_decision_graph_is_written(save_csv, tmp_path):
    graph = tmp_path / "graph.json"
    replay_to_text(save_csv(build_pump_frame(4 * HOUR_S)), "--decision-graph", graph)
    assert {1, 2, 3} <= {point["mode"] for point in json.loads(graph.read_text())["points"]}


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_html_page_renders_offline_and_escapes_names(save_csv, tmp_path, browser, has_timestamps):
    name, path = "</script><img src=x>", tmp_path / "page.html"
    replay_to_text(
        save_csv(build_pump_frame(4 * HOUR_S).rename(columns={"current_a": name}), index=has_timestamps),
        "--html",
        path,
    )
    errors = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("request", lambda each: each.url == path.as_uri() or errors.append(each.url))
        page.goto(path.as_uri(), timeout=90_000)
        assert page.locator(".js-plotly-plot").count() == 2 + len(Pump().channels)
        assert name in page.locator("figcaption").all_inner_texts()
        assert page.locator("img").count() == 0
    assert errors == []


@pytest.mark.parametrize(("zone", "offset_h"), [(BROWSER_TIME_ZONE, 9), ("America/Lima", -5)])
def test_html_page_has_one_zone_every_channel_and_dated_gaps(save_csv, tmp_path, browser, zone, offset_h):
    def format_time(hours, pattern="%Y-%m-%d %H:%M"):
        return pd.Timestamp(MONDAY_S + (hours + offset_h) * HOUR_S, unit="s").strftime(pattern)

    times = pd.to_datetime(MONDAY_S + HOUR_S * np.r_[0:600, 630:700], unit="s", utc=True).rename("time")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(len(times), 13)), times).add_prefix("c")
    frame.iloc[500:, 12] = np.nan
    options = [] if zone == BROWSER_TIME_ZONE else ["--timezone", zone]
    replay_to_text(save_csv(frame), "--html", tmp_path / "page.html", *options)
    with browser.new_context(offline=True, locale="en-GB") as context:
        page = context.new_page()
        page.goto((tmp_path / "page.html").as_uri(), timeout=90_000)
        assert page.locator(".zone").first.inner_text() == zone
        outage = page.locator("li", has_text="Readings stopped").inner_text()
        assert format_time(599, "%d %b %Y, %H:%M, for 31 h") in outage
        charts = page.locator("figure [data-chart]").all()
        assert [read_axis_range(chart) for chart in charts] == [[format_time(0), format_time(699)]] * 13
        get_spans = "chart => chart.layout.shapes.map(shape => [shape.x0, shape.x1].map(x => x.slice(0, 16)))"
        assert {tuple(span) for span in charts[0].evaluate(get_spans)} == {
            (format_time(599), format_time(630))
        }
        assert [format_time(500), format_time(699)] in charts[12].evaluate(get_spans)


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_published_bytes_equal_reported_bytes(save_csv, mosquitto, has_timestamps):
    log = save_csv(build_pump_frame(6 * HOUR_S), index=has_timestamps)
    listener = MqttLink(
        parse_broker(mosquitto.url), subscriptions=[topics.build_kind_filter(topics.TopicKind.REPORT)]
    )
    with listener:
        listener.wait_until_connected()
        result = replay_to_json(log, "--broker", mosquitto.url, "--gateway", "site-1")
        payloads = []
        while sum(map(len, payloads)) < result["report_bytes"]:
            payloads += [event.payload for event in listener.receive_events(1) if isinstance(event, Message)]
    assert sum(map(len, payloads)) == result["report_bytes"] == replay_to_json(log)["report_bytes"]
    reports = [report for payload in payloads for report in decode_report(payload).streams]
    assert sum(report.readings for report in reports) == 720
    assert reports[-1].end_s == pytest.approx(
        MONDAY_S + 6 * HOUR_S if has_timestamps else log.stat().st_mtime, abs=31
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gateway", "a"], "go together"),
        (["--train", "label"], "--classifier FILE"),
        (["--param", "sigma=1"], "sigma"),
        (["--report-every", "0"], "Raise it"),
        (["--baseline", "absent"], "Cannot read the baseline"),
        (["--html", "absent/page.html"], "no directory"),
        (["--export", "log.csv"], "the log itself"),
    ],
)
def test_invalid_option_error_gives_fix(save_csv, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        replay_to_text(save_csv(build_pump_frame(600)), *arguments)


def test_progress_is_shown_as_lines_or_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_BAR_DELAY_S", 0)
    monkeypatch.setattr(progress, "_LINE_INTERVAL_S", 0)
    with progress.show_progress() as update_progress:
        update_progress("Reading", 1, 4)
    assert capsys.readouterr() == ("", "Reading: 25%\n")
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with (
        os.fdopen(screen, "rb", buffering=0) as shown,
        os.fdopen(terminal, "w") as stderr,
        monkeypatch.context() as patch,
    ):
        patch.setattr("sys.stderr", stderr)
        with progress.show_progress() as update_progress:
            update_progress("Learning", 3, 4)
        assert b"75%" in shown.read(65536)
