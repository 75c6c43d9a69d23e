"""Files that commit 60e8e6a wrote, and the Python examples of its manual. Never regenerate them.

One gateway ran a pump and a cold room for 34 hours. The store has the first 31, and the gateway's outbox
has the rest. The pump's vibration was biased for the last hour, and the cold room's baseline is frozen.
`expected.json` has the statistics of the raw readings.
"""

import json
import shutil
from pathlib import Path

import pytest

from agent.gateway import GatewaySettings
from collector.store import open_store
from collector.store.ingest import ReceivedReport, store_reports
from edgesketch import Sketch
from edgesketch.testing.in_memory import InMemoryGateway
from tests.support.processes import run_edgesketch

GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
EXPECTED = json.loads((GOLDEN_DIRECTORY / "expected.json").read_text())


def start_gateway(directory, **settings):
    state_directory = directory / "state"
    state_directory.mkdir()
    shutil.copy(GOLDEN_DIRECTORY / "state.sqlite", state_directory / "state.db")
    gateway_settings = GatewaySettings("site-1", state_dir=state_directory, **settings)
    return InMemoryGateway(gateway_settings, start_s=EXPECTED["end_s"] + 60)


def test_pending_outbox_and_store_add_up_to_exact_totals(tmp_path):
    gateway = start_gateway(tmp_path)
    for _ in range(30):
        gateway.run_step([], 1.0)
    gateway.close()
    url = f"sqlite:///{shutil.copy(GOLDEN_DIRECTORY / 'store.sqlite', tmp_path)}"
    with open_store(url, create=False) as store:
        store_reports(
            store, [ReceivedReport("site-1", payload, gateway.now_s) for payload in gateway.payloads]
        )

    fleet = json.loads(run_edgesketch("fleet", "--store", url, "--json").stdout)

    assert fleet["gateways"][0]["uncounted_readings"] == 0
    for expected in EXPECTED["streams"].values():
        [group] = (
            group for group in fleet["groups"] if group["channels"].keys() == expected["channels"].keys()
        )
        assert group["readings"] == expected["reading_count"] > expected["stored_reading_count"]
        for channel, statistics in expected["channels"].items():
            # The collector gives the sample standard deviation.
            sd = statistics["sd"] * (statistics["count"] / (statistics["count"] - 1)) ** 0.5
            assert group["channels"][channel] == pytest.approx(statistics | {"sd": sd}, rel=1e-12)


def test_checkpoint_keeps_modes_names_and_open_events(tmp_path):
    gateway = start_gateway(tmp_path)
    for device, expected in EXPECTED["streams"].items():
        stream = gateway.gateway.streams[device]
        assert {str(mode.id): mode.name for mode in stream.get_modes()} == expected["mode_names"]
        assert stream.open_event_ids == expected["open_event_ids"]
        assert stream.state.learning_left_s == 0
    gateway.close()


def test_exported_sketch_has_the_stored_readings_and_modes():
    sketch = Sketch.from_bytes((GOLDEN_DIRECTORY / "cold-room.sketch").read_bytes())
    assert sketch.table().weight.sum() == pytest.approx(
        EXPECTED["streams"]["cold-room"]["stored_reading_count"]
    )
    assert sorted(round(mode.centre["coil_c"]) for mode in sketch.modes()) == [-7, -5, 2, 12]


@pytest.mark.parametrize("path", sorted(GOLDEN_DIRECTORY.glob("examples/*.txt")), ids=lambda path: path.stem)
def test_released_manual_example_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    payload = (GOLDEN_DIRECTORY.parents[1] / "transport/golden/report-v1.msgpack").read_bytes()
    exec(path.read_text(), {"payload": payload})
