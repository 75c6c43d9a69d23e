"""Usage from reports to the API, the CSV export and the stream page, in a fleet of mixed releases."""

import io

import pandas as pd
import pytest

from collector.store.ingest import store_reports
from collector.store.queries import read_streams
from collector.time_range import TimeRange
from collector.views.usage import read_stream_usage
from summaries.units import DAY_S, HOUR_S
from summaries.usage.statistics import Usage
from tests.collector.reports import START_S, ReportFactory, on_both_databases
from transport.protocol.report import Event

MIDNIGHT_S = START_S // DAY_S * DAY_S
COUNTER = "=<b>kwh"
# Mode 7 has three quarters of the readings, but a sixth of the time.
SIX_HOURS = Usage(
    {7: 1.0 * HOUR_S, 8: 5.0 * HOUR_S},
    {(8, 7): 4, (7, 8): 4},
    {(7, 19): 4},
    {(7, COUNTER): 2.5, (8, COUNTER): 0.25},
)


def read_usage(store, time_range):
    with store.begin_read() as connection:
        [stream] = read_streams(connection)
        return read_stream_usage(connection, stream.id, time_range)


@on_both_databases
def test_usage_is_exact_through_roll_ups_and_duplicates(store):
    reports = ReportFactory("site").create_reports(40, MIDNIGHT_S - 40 * DAY_S, usage=SIX_HOURS)
    store_reports(store, reports[:100])
    store_reports(store, reports[90:])

    usage, days = read_usage(store, TimeRange())

    running = usage.get_mode(7)
    assert (running.duration_s, running.starts, running.counters) == (160 * HOUR_S, 640, {COUNTER: 400})
    assert [entry.count for entry in running.dwell_histogram] == [640]
    assert running.median_dwell_s == pytest.approx(900, rel=0.1)
    assert [(day.duration_s, day.get_mode(7).starts, day.counters) for day in days] == [
        (DAY_S, 16, {COUNTER: 11})
    ] * 40
    assert read_usage(store, TimeRange(MIDNIGHT_S - 2 * DAY_S))[0].duration_s == 2 * DAY_S


def test_report_that_spans_midnight_is_divided_between_its_days(store):
    store_reports(
        store, [ReportFactory("site").create_report(MIDNIGHT_S - 1.5 * HOUR_S, 6 * HOUR_S, usage=SIX_HOURS)]
    )
    _, days = read_usage(store, TimeRange())
    assert [(day.duration_s / HOUR_S, day.get_mode(7).starts) for day in days] == [(1.5, 1), (4.5, 3)]


def test_days_beyond_their_retention_are_shown_as_one_row(store):
    store_reports(
        store,
        ReportFactory("site").create_reports(
            440, MIDNIGHT_S - 440 * DAY_S, reports_per_day=1, usage=SIX_HOURS
        ),
    )
    usage, days = read_usage(store, TimeRange())
    assert (days[0].day_count, days[-1].day_count) == (4, 1)
    assert sum(day.get_mode(7).starts for day in days) == usage.get_mode(7).starts == 4 * 440


def test_hours_before_a_gateway_upgrade_are_estimated(store):
    site = ReportFactory("site")
    released = site.create_reports(5, MIDNIGHT_S - 9 * DAY_S - 12 * HOUR_S)
    store_reports(store, released + site.create_reports(4, MIDNIGHT_S - 4.5 * DAY_S, usage=SIX_HOURS))

    usage, _ = read_usage(store, TimeRange())

    assert usage.estimated_s == pytest.approx(5 * DAY_S, rel=0.03)
    assert usage.get_mode(7).duration_s == pytest.approx(0.75 * usage.estimated_s + 16 * HOUR_S)
    assert usage.get_mode(7).starts == 64


def test_api_csv_and_page_agree_in_a_mixed_fleet(store, client):
    start_s, upgraded = MIDNIGHT_S - 2 * DAY_S, ReportFactory("new")
    event = Event("e1", "timing", start_s, message="Short cycling", mode=7, started_s=start_s - HOUR_S)
    store_reports(store, upgraded.create_reports(2, start_s, usage=SIX_HOURS, events=(event,)))
    store_reports(store, ReportFactory("released").create_reports(2, start_s))

    stream = client.get("/api/streams/1").json()
    table = pd.read_csv(io.BytesIO(client.get("/api/usage.csv").content))
    page = client.get("/streams/1?since=2014-12-01").text

    running = stream["modes"][0]
    assert (running["duration_s"], running["starts"], running["counters"]) == (8 * HOUR_S, 32, {COUNTER: 20})
    assert {"from": 8, "to": 7, "count": 32} in stream["transitions"]
    assert [day["counters"] for day in stream["days"]] == [{COUNTER: 11}] * 2
    assert stream["history"][0]["mode_durations_s"] == {"7": HOUR_S, "8": 5 * HOUR_S}
    sums = table[table["mode"] == 7].groupby("gateway")[["hours", "starts", f"increase_{COUNTER}"]].sum()
    assert sums.loc["new"].tolist() == [8, 32, 20]
    assert sums.loc["released"].tolist() == [pytest.approx(36, rel=0.03), 0, 0]
    assert len(pd.read_csv(io.BytesIO(client.get("/api/streams/1/usage.csv").content))) == 4
    assert "Hours, starts and totals" in page
    assert "accept_event" in page
    assert "=&lt;b&gt;kwh" in page
    assert COUNTER not in page
    assert "estimated from its reading counts" in client.get("/streams/2?since=2014-12-01").text
