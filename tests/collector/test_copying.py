"""`copy-store`, between SQLite and PostgreSQL."""

import shutil
from pathlib import Path

import pytest
from sqlalchemy import select

from collector.store import copying, open_store, schema
from collector.store.copying import copy_store
from collector.store.gateways import create_command, delete_gateway, enqueue_commands
from collector.store.ingest import ReceivedReport, store_reports
from tests.collector.reports import START_S, ReportFactory, populate_store
from tests.support.processes import run_edgesketch
from transport.errors import UserError

RELEASED_STORE = Path(__file__).parents[1] / "compatibility" / "golden" / "store.sqlite"


def read_tables(store):
    with store.begin_read() as connection:
        return {
            name: sorted(connection.execute(select(table)).all(), key=repr)
            for name, table in schema.metadata.tables.items()
        }


def test_released_store_survives_round_trip_and_accepts_new_rows(tmp_path, postgres, sqlite_url):
    source_url, postgres_url = (
        f"sqlite:///{shutil.copy(RELEASED_STORE, tmp_path)}",
        postgres.create_database(),
    )
    report = ReportFactory("pümp", device="a'b").create_report(START_S)
    with open_store(source_url) as source:
        store_reports(source, [report, ReceivedReport("broken", b"\xc1\0", START_S)])
        enqueue_commands(source, [("pümp", create_command(action="relearn", device="a'b"))], START_S)
        store_reports(source, [ReportFactory("deleted").create_report(START_S)])
        deleted_stream_id = max(row.id for row in read_tables(source)["streams"])
        delete_gateway(source, "deleted")
        expected = read_tables(source)

    result = run_edgesketch("copy-store", source_url, postgres_url)

    assert f"Copied and verified {sum(map(len, expected.values())):,} rows" in result.stdout, result.stderr
    with open_store(postgres_url) as copy, open_store(sqlite_url) as second_copy:
        copy_store(copy, second_copy)
        assert read_tables(copy) == read_tables(second_copy) == expected
        new_report = ReportFactory("new").create_report(START_S)
        assert store_reports(copy, [report, new_report]) == {"repeated": 1, "stored": 1}
        assert max(row.id for row in read_tables(copy)["streams"]) > deleted_stream_id


@pytest.mark.parametrize("fault", ["differs", "is writing", "has gateways"])
def test_failed_copy_leaves_destination_unchanged(store, postgres, monkeypatch, fault):
    populate_store(store, site_count=1, day_count=1)
    copy_table = copying._copy_table

    def copy_with_fault(table, reader, writer):
        checksum = copy_table(table, reader, writer)
        if table is schema.intervals and fault == "differs":
            writer.execute(table.update().filter_by(id=1).values(readings=table.c.readings + 1))
        elif table is schema.intervals:
            store_reports(store, [ReportFactory("late").create_report(START_S)])
        return checksum

    monkeypatch.setattr(copying, "_copy_table", copy_with_fault)
    with open_store(postgres.create_database()) as destination:
        if fault == "has gateways":
            populate_store(destination, site_count=1, day_count=1)
        before = read_tables(destination)
        with pytest.raises(UserError, match=fault):
            copy_store(store, destination)
        assert read_tables(destination) == before


def test_store_is_not_copied_onto_itself(store):
    with pytest.raises(UserError, match="is this store"):
        copy_store(store, store)
