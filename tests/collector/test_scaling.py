"""Costs that must not grow with the contents of the store."""

import contextlib
import csv
import io
import shutil
import sqlite3
import tracemalloc
from pathlib import Path

import msgspec
from sqlalchemy import event, func, select

from collector.store import open_store, schema
from collector.store.gateways import delete_gateway
from collector.store.ingest import read_receipts, store_reports, store_run_totals
from tests.collector.reports import START_S, ReportFactory, on_both_databases, read_fleet
from transport.protocol.receipts import ReceiptQuery, ReportId, SequenceRange
from transport.protocol.report import Event, StreamState


def add_dead_streams(store, numbers):
    """Store one report with an open event for each of `numbers`, in the run of the live stream."""
    events = (Event("e1", "silent", START_S, message="silent"),)
    reports = [
        ReportFactory("a", device=f"car-{number}").create_report(START_S, reading_count=4, events=events)
        for number in numbers
    ]
    assert store_reports(store, reports) == {"stored": len(numbers)}


def query_receipt(store, device, first_reading, reading_count):
    sequence_range = SequenceRange(device, first_reading, reading_count)
    query = ReceiptQuery(1, 1, [ReportId("a1", (sequence_range,))])
    return store_run_totals(store, [("a", query)])["a"]["a1"].is_acknowledged(sequence_range)


def test_cost_of_report_and_query_does_not_grow_with_dead_streams(store):
    site, steps = ReportFactory("a", device="pump"), []

    def count_steps(connection, *_):
        connection.connection.set_progress_handler(lambda: steps.append(None), 1)

    def measure_cost():
        """Return SQLite's instruction count, and the size of the run's row."""
        report = site.create_report(START_S + site.first_reading, state=StreamState(open_events=0))
        steps.clear()
        store_reports(store, [report])
        assert query_receipt(store, "pump", site.first_reading - 40, 40)
        with store.begin_read() as connection:
            return len(steps), len(connection.execute(select(schema.runs.c.receipts)).scalar_one())

    event.listen(store._engine, "before_cursor_execute", count_steps)
    add_dead_streams(store, range(40))
    measure_cost()
    few_steps, few_bytes = measure_cost()
    add_dead_streams(store, range(40, 600))
    many_steps, many_bytes = measure_cost()
    assert 0 < many_steps < 1.1 * few_steps
    assert many_bytes < few_bytes + 10


@on_both_databases
def test_run_with_many_streams_is_deduplicated_and_shows_gaps(store):
    sites = [ReportFactory("a", device=device) for device in (None, "", "pump")]
    first, lost, last = ([site.create_report(START_S + 300 * index) for site in sites] for index in range(3))
    store_reports(store, first)
    add_dead_streams(store, range(70))
    assert store_reports(store, first + last) == {"repeated": 3, "stored": 3}
    assert read_fleet(store).gateways[0].uncounted_readings == 3 * 40
    for site in sites:
        assert [query_receipt(store, site.device, start, 40) for start in (0, 40, 80)] == [True, False, True]
    assert store_reports(store, lost + last) == {"repeated": 3, "stored": 3}
    (gateway,) = read_fleet(store).gateways
    assert (gateway.readings, gateway.uncounted_readings) == (9 * 40 + 70 * 4, 0)
    delete_gateway(store, "a")
    with store.begin_read() as connection:
        assert connection.execute(select(func.count()).select_from(schema.stream_receipts)).scalar() == 0


@on_both_databases
def test_event_export_holds_a_bounded_number_of_rows(store, client):
    store_reports(store, [ReportFactory("a").create_report(START_S)])
    event_count, message = 10_000, "é" * 500
    encoded = msgspec.msgpack.encode(Event("e", "silent", START_S, message=message))
    rows = [
        {"stream_id": 1, "id": str(index), "raised_s": START_S, "cleared_s": START_S + 1, "event": encoded}
        for index in range(event_count)
    ]
    with store.begin_write() as connection:
        connection.execute(schema.events.insert(), rows)
    tracemalloc.start()
    try:
        with client.stream("GET", "/api/events.csv") as response:
            size_bytes = sum(map(len, response.iter_bytes()))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < size_bytes / 2
    exported = csv.DictReader(io.StringIO(client.get("/api/events.csv").content.decode("utf-8-sig")))
    assert [row["message"] for row in exported] == [message] * event_count


def test_migration_detaches_streams_of_released_run(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "compatibility" / "golden" / "store.sqlite", tmp_path)
    counted, received, event_only = [[0, 4]], [[0, 6]], [[]]
    streams = {device: [counted, received, event_only] for device in (None, *map(str, range(50)))}
    with contextlib.closing(sqlite3.connect(path, autocommit=True)) as connection:
        connection.execute(
            "INSERT INTO runs VALUES ('a', 'a1', ?, 102)", [msgspec.msgpack.encode([1, streams])]
        )
    with open_store(f"sqlite:///{path}") as store:
        receipts = read_receipts(store, ["a"])["a"]["a1"]
        assert (list(receipts.streams), receipts.uncounted_reading_count, receipts.end_number) == (
            [None],
            102,
            6,
        )
        assert [query_receipt(store, "7", first, 4) for first in (0, 4)] == [True, False]
