"""Backward compatibility with a version 1 store. Never regenerate the golden file."""

import shutil
from pathlib import Path

from collector.store import open_store
from collector.store.gateways import read_pending_commands
from collector.store.ingest import store_reports
from summaries.units import DAY_S
from tests.collector.reports import START_S, ReportFactory, read_fleet

GOLDEN_PATH = Path(__file__).with_name("golden") / "store-v1.sqlite"


def test_version_1_store_is_readable_and_accepts_new_reports(tmp_path):
    with open_store(f"sqlite:///{shutil.copy(GOLDEN_PATH, tmp_path)}", create=False) as store:
        fleet = read_fleet(store)
        (gateway,), (group,), (event,) = fleet.gateways, fleet.groups, fleet.events
        assert (gateway.readings, gateway.reports, gateway.status, gateway.set_aside) == (
            480,
            12,
            "offline",
            1,
        )
        assert [(mode.id, round(mode.centre["amps"])) for mode in group.modes] == [(1, 9), (2, 1)]
        assert (event.device, event.message, gateway.streams[0].mode_name) == (
            "pump",
            "amps stuck",
            "amps high",
        )
        assert read_pending_commands(store, None)["a"][0].action == "relearn"
        assert store_reports(store, ReportFactory("a", device="pump").create_reports(6)) == {
            "repeated": 12,
            "stored": 12,
        }
        assert read_fleet(store, START_S + DAY_S).groups[0].readings == 800
