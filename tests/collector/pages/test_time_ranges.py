"""Time zones and time ranges, in a browser nine hours ahead of UTC."""

import re
import time
from datetime import UTC, datetime

from playwright.sync_api import expect

from collector.analysis.cache import AnalysisCache
from collector.store.ingest import store_reports
from summaries.units import DAY_S, HOUR_S
from tests.collector.pages.actions import submit_range, wait_until_ready
from tests.collector.reports import START_S, ReportFactory, populate_store
from tests.support.browser import read_axis_range
from transport.protocol.report import Event


def format_date(days_ago):
    return f"{datetime.fromtimestamp(time.time() - days_ago * DAY_S, UTC):%Y-%m-%d}"


def test_chart_axes_agree_with_the_text(page, store):
    event = Event("e1", "limit", START_S + 7 * HOUR_S, START_S + 9 * HOUR_S, "amps high", {"amps": 1.0})
    store_reports(store, ReportFactory("a").create_reports(1, events=(event,)))
    page.goto("/streams/1")
    expect(page.locator("#range")).to_contain_text("1 Jan 2015, 09:00 to 2 Jan 2015, 09:00")
    expect(page.locator("#range")).to_contain_text("Asia/Tokyo")
    expect(page.locator("#events")).to_contain_text("1 Jan 2015, 16:00")
    assert read_axis_range(page.locator("#timeline [data-chart]")) == ["2015-01-01 09:00", "2015-01-02 09:00"]
    amps = page.locator("#ranges [data-chart]").first
    assert read_axis_range(amps) == ["2015-01-01 12:00", "2015-01-02 06:00"]
    assert amps.evaluate("chart => chart.layout.shapes.map(shape => shape.x0)") == ["2015-01-01 16:00:00"]


def test_typed_dates_are_in_the_browser_zone_and_include_the_last_day(page, store):
    store_reports(store, ReportFactory("a").create_reports(4, reports_per_day=24, reading_count=4))
    page.goto("/gateways/a")
    for since, until, expected in [
        ("2015-01-02", "2015-01-02", "2 Jan 2015, 00:00 to 3 Jan 2015, 00:00."),
        ("2015-01-02 14:00", "2015-01-02 18:00", "2 Jan 2015, 14:00 to 2 Jan 2015, 18:00."),
    ]:
        submit_range(page, since, until)
        expect(page.locator("#range")).to_contain_text(expected)
        assert [field.input_value() for field in page.locator("#range-form input").all()] == [since, until]
    submit_range(page, "2015-02-31", "")
    expect(page.locator("main")).to_contain_text("'2015-02-31' is not a time")
    one_day = page.request.get("/api/fleet?since=2015-01-02&until=2015-01-02").json()
    assert (one_day["start_s"], one_day["end_s"]) == (START_S + DAY_S, START_S + 2 * DAY_S)


def test_range_shorter_than_the_stored_intervals_shows_what_it_covers(page, store):
    store_reports(store, ReportFactory("a").create_reports(14, reports_per_day=24, reading_count=4))
    query = "?since=2015-01-01T06:30Z&until=2015-01-01T08:30Z"
    for path, expected in [("/gateways/a", "24 readings"), ("/compare", "24 readings, against 24")]:
        page.goto(path + query)
        expect(page.locator("main")).to_contain_text(expected)
        expect(page.locator("#range")).to_contain_text(
            "1 Jan 2015, 15:00 to 1 Jan 2015, 21:00, which is more"
        )
    page.goto("/gateways/a?since=2016-01-01&until=2016-01-02")
    expect(page.locator("#range")).to_contain_text("No readings from 1 Jan 2016, 09:00 until 2 Jan 2016")


def test_past_range_shows_the_current_fault_and_the_range_on_a_phone(faulty_fleet, page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"/?since={format_date(9)}&until={format_date(6)}")
    wait_until_ready(page)
    expect(page.locator("h1")).to_have_text("2 sites need a visit")
    expect(page.locator("#attention")).to_contain_text("This range is in the past")
    expect(page.locator("#range time").last).to_be_in_viewport()
    page.locator("#attention").get_by_role("link", name="site-3").click()
    expect(page.locator("#raised")).to_contain_text("New mode 7")


def test_comparison_with_no_end_keeps_its_tables_and_its_cache_keys(page, store, monkeypatch):
    populate_store(store, site_count=2, day_count=6, start_s=time.time() - 6 * DAY_S)
    queries, get_analysis = set(), AnalysisCache.get_analysis

    def record_query(cache, query, **options):
        queries.add(query)
        return get_analysis(cache, query, **options)

    monkeypatch.setattr(AnalysisCache, "get_analysis", record_query)
    path = f"/compare?since={format_date(2)}"
    page.goto(path)
    expect(page.locator("table")).to_have_count(2)
    for _ in range(2):
        with page.expect_response(re.compile("/compare")) as response:
            assert page.request.get(f"/api{path}").ok
        assert "One moment" not in response.value.text()
    assert len(queries) == 2
    for path in ("/compare?since=5d", "/compare?since=invalid"):
        page.goto(path)
        expect(page.get_by_label("Against")).to_have_count(2)
