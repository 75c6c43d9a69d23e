"""The store, on SQLite and on PostgreSQL."""

import random
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select

from collector.store import open_store, rollup, schema
from collector.store.gateways import delete_gateway, set_retired, store_statuses
from collector.store.ingest import MAX_QUARANTINED_PER_GATEWAY, ReceivedReport, read_receipts, store_reports
from collector.store.queries import read_intervals, read_range_totals
from collector.time_range import TimeRange
from summaries.units import DAY_S, HOUR_S
from tests.collector.reports import (
    START_S,
    ReportFactory,
    assert_exact_statistics,
    on_both_databases,
    populate_store,
    read_fleet,
)
from transport.errors import UserError
from transport.protocol.messages import Status
from transport.protocol.receipts import SequenceRange
from transport.protocol.report import Event, StreamState


def count_rows(store, table):
    with store.begin_read() as connection:
        return connection.execute(select(func.count()).select_from(table)).scalar_one()


def count_readings(store, since_s, until_s, max_level=rollup.MAX_LEVEL):
    with store.begin_read() as connection:
        streams = read_intervals(connection, [1], TimeRange(since_s, until_s), max_level)
        return sum(interval.rows.weight.sum() for _, intervals in streams for interval in intervals)


@on_both_databases
def test_migrations_match_the_schema(store):
    with store.begin_read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


@on_both_databases
def test_duplicates_and_previews_are_not_counted(store):
    site = ReportFactory("a")
    preview = site.create_report(START_S, preview=True)
    first, second = site.create_report(START_S), site.create_report(START_S + 300)
    assert store_reports(store, [preview, second, first, first]) == {
        "preview": 1,
        "stored": 2,
        "repeated": 1,
    }
    assert store_reports(store, [second]) == {"repeated": 1}
    fleet = read_fleet(store)
    (gateway,) = fleet.gateways
    assert (gateway.readings, gateway.reports) == (80, 2)
    assert gateway.report_bytes == len(first.payload) + len(second.payload)
    assert gateway.month_bytes == 2 * gateway.report_bytes + len(preview.payload)
    assert_exact_statistics(fleet.groups[0].channels, site.get_readings())


@on_both_databases
def test_preview_is_not_recorded_in_receipts(store):
    site = ReportFactory("a")
    store_reports(store, [site.create_report(START_S), site.create_report(START_S + 300, preview=True)])
    receipts = read_receipts(store, ["a"])["a"]["a1"]
    assert [receipts.is_acknowledged(SequenceRange(None, first, 40)) for first in (0, 40)] == [True, False]


@on_both_databases
def test_overlapping_report_is_quarantined_and_listed_as_an_issue(store):
    site = ReportFactory("a")
    store_reports(store, [site.create_report(START_S)])
    site.first_reading = 30
    overlapping = site.create_report(START_S + 300)
    store_reports(store, [overlapping, overlapping])
    fleet = read_fleet(store)
    (gateway,) = fleet.gateways
    assert (gateway.readings, gateway.uncounted_readings, gateway.set_aside) == (40, 30, 1)
    assert "30 readings are not counted" in fleet.attention[0].reasons[1].text


@on_both_databases
def test_invalid_reports_are_quarantined_with_a_reason(store):
    valid_report = ReportFactory("a").create_report(START_S)
    invalid_payloads = [
        b"\x00\xc1",
        b"\x81\xa7version\x09",
        bytes(70_000),
        ReportFactory("other").create_report(START_S).payload,
    ]
    store_reports(
        store, [*(ReceivedReport("a", payload, time.time()) for payload in invalid_payloads), valid_report]
    )
    with store.begin_read() as connection:
        reasons = connection.execute(select(schema.quarantine.c.reason).order_by("id")).scalars().all()
    for reason, expected in zip(
        reasons, ["malformed", "future version", "oversized", "on the topic of a"], strict=True
    ):
        assert expected in reason
    assert [(gateway.name, gateway.readings) for gateway in read_fleet(store).gateways] == [("a", 40)]


@on_both_databases
def test_quarantine_size_is_bounded_per_gateway(store):
    store_reports(store, [ReceivedReport("a", b"invalid", time.time())] * 300)
    assert count_rows(store, schema.quarantine) == MAX_QUARANTINED_PER_GATEWAY


@pytest.mark.parametrize("order", ["chronological", "shuffled"])
@on_both_databases
def test_rollups_keep_exact_totals_in_any_range(store, order):
    site, rng = ReportFactory("a"), random.Random(1)
    now_s = START_S + 900 * DAY_S
    ages_s = [*np.geomspace(900 * DAY_S, 2 * HOUR_S, 400).tolist(), *range(HOUR_S, 0, -300)]
    reports = [site.create_report(now_s - age_s, 60.0, reading_count=rng.randint(4, 30)) for age_s in ages_s]
    if order == "shuffled":
        rng.shuffle(reports)
    for start in range(0, len(reports), 25):
        store_reports(store, reports[start : start + 25])
    all_readings = site.get_readings()
    assert_exact_statistics(read_fleet(store).groups[0].channels, all_readings)
    with store.begin_read() as connection:
        assert read_range_totals(connection, [1], TimeRange())[1].report_count == len(reports)

    # Adjacent ranges partition the readings, for any boundaries.
    boundaries_s = [None, *sorted(now_s - age_s * 1.01 for age_s in rng.sample(ages_s, 6)), None]
    for max_level in (0, 3, rollup.MAX_LEVEL):
        assert sum(count_readings(store, *bounds, max_level) for bounds in pairwise(boundaries_s)) == len(
            all_readings
        )

    # Each age has the resolution of its roll-up level.
    for since_s, until_s in [(1000, 400), (77 * HOUR_S, 30 * HOUR_S), (301 * DAY_S, 50 * DAY_S)]:
        expected = sum(len(values) for at_s, values in site.sent if since_s >= now_s - at_s > until_s)
        assert count_readings(store, now_s - since_s, now_s - until_s) == expected > 0


@on_both_databases
def test_expired_intervals_are_deleted(store):
    store_reports(store, ReportFactory("a").create_reports(5, reports_per_day=144, reading_count=4))
    assert count_rows(store, schema.intervals) < 144 + 12 + 5 * (24 + 4 + 1) + 2


@on_both_databases
def test_future_timestamp_does_not_expire_recent_intervals(store):
    site, now_s = ReportFactory("a"), time.time()
    past = [site.create_report(now_s - 300 * n) for n in range(30, 0, -1)]
    store_reports(store, [site.create_report(now_s + 3000 * DAY_S), *past])
    assert count_readings(store, now_s - 6000, now_s - 5700) == 40


@on_both_databases
def test_event_stays_cleared_in_any_report_order(store):
    site = ReportFactory("a")
    raised = site.create_report(START_S, events=(Event("e1", "stuck", START_S),))
    cleared = site.create_report(START_S + 300, events=(Event("e1", "stuck", START_S, START_S + 400),))
    for batch in ([cleared, raised], [raised]):
        store_reports(store, batch)
        assert [event.cleared_s for event in read_fleet(store).events] == [START_S + 400]


@on_both_databases
def test_orphaned_event_is_cleared_only_by_a_newer_report(store):
    site, no_open_events = ReportFactory("a"), StreamState(open_events=0)
    late = site.create_report(START_S, state=no_open_events)
    raised = site.create_report(
        START_S + 300, events=(Event("e1", "stuck", START_S),), state=StreamState(open_events=1)
    )
    reflashed = ReportFactory("a", run="b2").create_report(START_S + 900, state=no_open_events)
    for report, cleared_s in [(raised, None), (late, None), (reflashed, START_S + 1200)]:
        store_reports(store, [report])
        assert [event.cleared_s for event in read_fleet(store).events] == [cleared_s]


@on_both_databases
def test_concurrent_writers_count_each_report_once(store):
    reports = [
        report
        for n in range(4)
        for report in ReportFactory(f"site-{n}", n).create_reports(2, reports_per_day=24)
    ]

    def store_shuffled_reports(seed):
        shuffled = random.Random(seed).sample(reports, len(reports))
        return sum(store_reports(store, shuffled[n : n + 16])["stored"] for n in range(0, len(shuffled), 16))

    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(store_shuffled_reports, range(3))) == len(reports)
    assert [gateway.readings for gateway in read_fleet(store).gateways] == [48 * 40] * 4


@on_both_databases
def test_retire_keeps_history_and_delete_removes_all_rows(store):
    populate_store(store, site_count=2, day_count=4)
    offline_statuses = [("site-0", Status(False, "a1"))]
    store_statuses(store, offline_statuses, time.time())
    assert [site.gateway for site in read_fleet(store).attention] == ["site-0"]
    assert set_retired(store, "site-0", time.time())
    fleet = read_fleet(store)
    assert (fleet.attention, fleet.groups[0].readings) == ([], 2 * 640)
    assert delete_gateway(store, "site-0")
    store_statuses(store, offline_statuses, time.time())
    assert [(gateway.name, gateway.readings) for gateway in read_fleet(store).gateways] == [("site-1", 640)]
    assert delete_gateway(store, "site-1")
    assert not delete_gateway(store, "site-1")
    assert [name for name, table in schema.metadata.tables.items() if count_rows(store, table)] == [
        "identity",
        "broker_status",
    ]


def test_newer_schema_version_is_rejected(store, sqlite_url, tmp_path):
    with closing(sqlite3.connect(tmp_path / "fleet.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(UserError, match="Upgrade edgesketch"):
        open_store(sqlite_url)
