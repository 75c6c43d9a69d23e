"""Renaming, retiring and deleting a stream in the store."""

import time

import numpy as np

from collector.store.gateways import create_command, enqueue_commands, store_statuses
from collector.store.ingest import store_reports
from summaries.units import DAY_S
from tests.collector.pages.actions import complete_commands
from tests.collector.reports import (
    START_S,
    ReportFactory,
    assert_exact_statistics,
    create_status,
    on_both_databases,
    read_fleet,
)


@on_both_databases
def test_rename_joins_both_histories_and_late_reports(store):
    old, new = (ReportFactory("a", seed, device=device) for seed, device in enumerate(("old", "new")))
    step_s = DAY_S / 48
    earlier = [old.create_report(START_S + index * step_s, step_s) for index in range(125)]
    later = [new.create_report(START_S + index * step_s, step_s) for index in range(125, 500)]
    for report in [*earlier[:-2], *later[:200]]:
        store_reports(store, [report])
    store_statuses(store, [("a", create_status())], time.time())
    enqueue_commands(store, [("a", create_command(action="rename", device="old", name="new"))], time.time())
    complete_commands(store)
    store_reports(store, earlier[-4:])
    store_reports(store, later[200:])
    [stream] = read_fleet(store).groups[0].streams
    assert (stream.id, stream.device) == (1, "new")
    assert_exact_statistics(stream.channels, np.concatenate([old.get_readings(), new.get_readings()]))

    store_reports(store, [old.create_report(time.time() + 5, 1)])  # Another device takes the old name.
    assert {stream.device for stream in read_fleet(store).groups[0].streams} == {"old", "new"}


@on_both_databases
def test_concurrent_devices_are_not_merged_and_one_can_be_deleted(store, client):
    reports = [ReportFactory("a", device=device).create_report(START_S) for device in ("left", "right")]
    store_reports(store, reports)
    store_statuses(store, [("a", create_status())], time.time())
    assert client.post("/api/streams/1/name", json={"name": "right"}).status_code == 409
    client.put("/api/streams/1/settings", json={"sensitivity": "low"}).raise_for_status()
    client.delete("/api/streams/1").raise_for_status()
    store_reports(store, reports)
    assert [stream.device for stream in read_fleet(store).groups[0].streams] == ["right"]
    assert client.get("/api/settings").json() == []
    assert [(command.action, command.device) for command in complete_commands(store)] == [("remove", "left")]
