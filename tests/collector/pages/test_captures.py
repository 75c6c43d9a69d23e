"""An event's capture, from the detector through the report and the store to the chart."""

import time

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from collector.store.ingest import store_reports
from tests.agent.streams.harness import RUNNING, SHAKING, StreamHarness
from tests.collector.reports import ReportFactory
from tests.support.processes import run_edgesketch


def assert_capture_shows_the_step(page):
    expect(page.locator(".capture figcaption")).to_have_text(["vibration"])
    chart = page.locator(".capture .js-plotly-plot")
    band, line = chart.evaluate("chart => chart.data.map(trace => trace.y.filter(value => value !== null))")
    assert (len(line), line[0], line[-1]) == (64, pytest.approx(2, abs=0.3), pytest.approx(5, abs=0.3))
    assert 1.6 < min(band) < 2 < max(band) < 2.4


def test_stream_page_plots_the_latest_capture_whatever_order_the_versions_arrive_in(page, store):
    harness = StreamHarness(learn_for="1h")
    harness.now_s = time.time() - 700 * harness.period_s
    harness.feed_mode(RUNNING, 500 * harness.period_s)
    harness.feed_mode(SHAKING, 50 * harness.period_s)
    harness.feed_mode(RUNNING, 100 * harness.period_s)
    site = ReportFactory("a")
    reports = [site.create_report(time.time() - 300, events=(version,)) for version in harness.events]
    for report in reversed(reports):
        store_reports(store, [report])
    page.goto("/streams/1")
    expect(page.locator("#events")).to_contain_text("expected 2")
    assert_capture_shows_the_step(page)


def test_replay_page_plots_the_capture(browser, tmp_path):
    values = np.random.default_rng(0).normal(2, 0.05, 600) + 3 * (np.arange(600) >= 500)
    pd.DataFrame({"vibration": values}).to_csv(tmp_path / "log.csv", index=False)
    run_edgesketch(
        "replay", tmp_path / "log.csv", "--learn-for", "1m", "--html", tmp_path / "page.html", check=True
    )
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto((tmp_path / "page.html").as_uri(), timeout=90_000)
        assert_capture_shows_the_step(page)
