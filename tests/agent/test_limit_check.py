"""Limits that match no channel or stream, and values that are out of range."""

import json
import math

import pytest

from agent.settings.loader import load_settings
from tests.support.processes import run_edgesketch
from tests.support.simulated_gateway import SimulatedGateway
from transport.protocol.topics import TopicKind


def write_settings(directory, tables):
    path = directory / "agent.toml"
    path.write_text(f'gateway = "site"\nbroker = "mqtt://127.0.0.1"\nstate_dir = "state"\n{tables}')
    return path


def read_problems(site):
    return list(json.loads(site.get_payloads(TopicKind.STATUS)[-1]).get("problems", {}).values())


@pytest.mark.parametrize(
    ("tables", "expected_text"),
    [
        ('[streams."*"]\nlimits.air_c.max = 8\n[streams.door]\nlearn_for = "1h"', None),
        ('[streams."*"]\nlimits.Air_C.max = 8', "The nearest name is 'air_c'"),
        ("[streams.room]\nlimits.air_c.max = 8\n[streams.door]\nlimits.air_c.max = 8", "read from 'door'"),
        (
            '[streams."rooms*"]\nlimits.air_c.max = 8',
            "no such stream has been read. The nearest name is 'room'",
        ),
    ],
)
def test_status_names_unmatched_limit_until_it_matches(tmp_path, caplog, tables, expected_text):
    settings = load_settings(write_settings(tmp_path, tables))
    site = SimulatedGateway(
        stream_settings=settings.get_stream_settings, limit_patterns=settings.limit_patterns
    )
    site.add_readings([4, 80], ("air_c", "rh"), "room")
    site.add_readings([0], ("open",), "door")
    site.run(10)
    assert [expected_text in text for text in read_problems(site)] == ([True] if expected_text else [])
    assert expected_text is None or expected_text in caplog.text
    for device in ("door", "rooms-2"):
        site.add_readings([4, 4], ("air_c", "Air_C"), device)
    site.run(10)
    assert read_problems(site) == []


def test_check_and_agent_name_misspelled_limit_after_renaming(tmp_path, mosquitto):
    (tmp_path / "log.csv").write_text("c1,rh\n4.5,80\n4.7,82\n")
    tables = (
        'sources = ["log.csv"]\n[machines."*"]\nrename.c1 = "air_c"\n[streams."*"]\nlimits.air_temp.max = 8'
    )
    arguments = (
        "--config",
        write_settings(tmp_path, f"{tables}\nlimits.air_c.max = 8"),
        "--broker",
        mosquitto.url,
    )
    check, agent = run_edgesketch("check", *arguments), run_edgesketch("agent", *arguments)
    (failure,) = (line for line in check.stdout.splitlines() if line.startswith("FAILED"))
    assert check.returncode == 1
    for output in (failure, agent.stderr):
        assert "'air_temp' is not checked" in output and "nearest name is 'air_c'" in output


def test_out_of_range_values_are_counted_and_other_values_are_kept():
    site = SimulatedGateway()
    site.add_readings([[1, 1e308], [2, -1e101], [3, math.inf], [4, math.nan], [5, 7]], ("a", "b"))
    site.stop()
    statistics = site.collector.compute_statistics()
    assert (statistics["a"]["count"], statistics["b"]["count"], statistics["b"]["max"]) == (5, 1, 7)
    assert site.decode_reports()[-1].counters == {"values out of range": 3}


def test_replay_counts_out_of_range_values(tmp_path):
    (tmp_path / "log.csv").write_text("a,b\n1.5,2\n2.5,1e308\n1.5,3\n")
    result = run_edgesketch("replay", tmp_path / "log.csv", "--json")
    assert json.loads(result.stdout)["skipped"] == {"values out of range": 1}
