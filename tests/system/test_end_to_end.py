"""Boards → pseudo-terminal and mosquitto → two agents → mosquitto → a collector, all real processes."""

import json

import numpy as np
import pytest

from edgesketch import Sketch
from firmware_sim import BOOT_NOISE, ColdRoom, Greenhouse, MqttPublisher, Pump, SerialPort, encode, header
from tests.support.processes import find_free_port, run_edgesketch, wait_until

READING_COUNT = 4320


def read_fleet(store_url):
    result = run_edgesketch("fleet", "--store", store_url, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def read_stored_counts(store_url):
    return {gateway["name"]: gateway["readings"] for gateway in read_fleet(store_url)["gateways"]}


def assert_group_matches_samples(group, exported_sketch, board, sample_sets):
    values = np.concatenate([samples.values for samples in sample_sets])
    true_modes = np.concatenate([samples.modes for samples in sample_sets])
    assert group["readings"] == len(values)
    for name, column in zip(board.channels, values.T, strict=True):
        expected = {"count": len(column), "mean": column.mean(), "sd": column.std(ddof=1)}
        assert group["channels"][name] == pytest.approx(
            expected | {"min": column.min(), "max": column.max()}, rel=1e-9
        )

    assert len(group["modes"]) == len(set(true_modes))
    for name in set(true_modes):
        centre = values[true_modes == name].mean(axis=0)
        nearest_mode = min(group["modes"], key=lambda mode: compute_distance(mode, board, centre, values))
        assert compute_distance(nearest_mode, board, centre, values) < 0.2, name
        # The readings came in bursts, so their share of the time says nothing. The sketch's is of readings.
        [share] = (mode.share for mode in exported_sketch.modes() if mode.id == nearest_mode["id"])
        assert share == pytest.approx(np.mean(true_modes == name), abs=0.02), name


def compute_distance(mode, board, centre, values):
    """Return the Chebyshev distance from `mode` to `centre`, in standard deviations of `values`."""
    return np.max(np.abs([mode["centre"][name] for name in board.channels] - centre) / values.std(axis=0))


def test_stored_totals_and_modes_match_sent_readings(tmp_path, mosquitto, start_edgesketch):
    store_url = f"sqlite:///{tmp_path}/fleet.db"
    collector = start_edgesketch(
        "collector",
        "--broker",
        mosquitto.url,
        "--store",
        store_url,
        "--listen",
        f"127.0.0.1:{find_free_port()}",
    )
    collector.wait_for_log("http://127.0.0.1")
    # One day of readings from each machine, sent at the links' maximum rate.
    pumps = [Pump(seed, rate_hz=0.05).read(READING_COUNT) for seed in (1, 2)]
    cold_room = ColdRoom(3, rate_hz=0.05).read(READING_COUNT)
    greenhouse = Greenhouse(4, rate_hz=0.05).read(READING_COUNT)

    with (
        SerialPort(tmp_path / "north") as north_port,
        SerialPort(tmp_path / "south") as south_port,
        MqttPublisher(mosquitto.url) as publisher,
    ):
        agents = [
            start_edgesketch(
                *(
                    "agent",
                    "--gateway",
                    name,
                    "--broker",
                    mosquitto.url,
                    "--state-dir",
                    tmp_path / f"{name}-state",
                ),
                *("--source", port.url, "--source", f"{mosquitto.url}/{name}/#", "--report-every", "1s"),
            )
            for name, port in [("north", north_port), ("south", south_port)]
        ]
        for agent in agents:
            agent.wait_for_log("Reading mqtt://")
        north_port.wait_for_reader()
        south_port.wait_for_reader()
        north_port.write([BOOT_NOISE, header(pumps[0]), *encode(pumps[0], "csv")])
        south_port.write(encode(pumps[1], "frame"))
        # Publish in bursts that fit the broker's per-subscriber queue, even on a loaded host.
        for sent_count in range(READING_COUNT // 6, READING_COUNT + 1, READING_COUNT // 6):
            burst = slice(sent_count - READING_COUNT // 6, sent_count)
            publisher.publish("north/cold-room", encode(cold_room, "json")[burst])
            publisher.publish("south/greenhouse", encode(greenhouse, "msgpack")[burst])
            expected = dict.fromkeys(["north", "south"], READING_COUNT + sent_count)
            wait_until(lambda expected=expected: read_stored_counts(store_url) == expected)
        assert [agent.stop() for agent in agents] == [0, 0]

    groups = {frozenset(group["channels"]): group for group in read_fleet(store_url)["groups"]}
    assert len(groups) == 3
    for board, sample_sets in [(Pump(), pumps), (ColdRoom(), [cold_room]), (Greenhouse(), [greenhouse])]:
        group, path = groups[frozenset(board.channels)], tmp_path / "group.sketch"
        run_edgesketch("fleet", "--store", store_url, "--group", group["id"], "--export", path, check=True)
        assert_group_matches_samples(group, Sketch.from_bytes(path.read_bytes()), board, sample_sets)
    assert collector.stop() == 0
