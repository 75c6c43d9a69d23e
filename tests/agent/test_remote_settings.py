"""A gateway's side of remote settings, renaming and removal, and its inventory."""

import tomllib
import uuid
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from agent.host import measure_host, read_cpu_temperature_c
from agent.settings.stream import StreamSettings
from tests.support.simulated_gateway import SimulatedGateway
from transport.protocol import messages
from transport.protocol.messages import Command, CommandResults, Commands, HostHealth, Status
from transport.protocol.stream_settings import Limit
from transport.protocol.topics import TopicKind, build_topic
from transport.version import VERSION

FILE_SETTINGS = StreamSettings(limits={"a": Limit(max=10)})


def get_file_settings(device):
    return FILE_SETTINGS if device == "pump" else StreamSettings()


@pytest.fixture
def site(tmp_path):
    site = SimulatedGateway(tmp_path, remote_settings=True, stream_settings=get_file_settings)
    feed_value(site, 1)
    yield site
    site.gateway.close()


def send_command(site, action, device="pump", **fields):
    """Return the gateway's refusal, or None."""
    command = Command(uuid.uuid4().hex, action, device, **fields)
    site.gateway.handle_message(
        build_topic("site", TopicKind.COMMANDS), messages.encode_message(Commands([command]))
    )
    site.deliver_messages()
    reply = messages.decode_message(site.get_payloads(TopicKind.COMMAND_RESULTS)[-1], CommandResults)
    return reply.results[command.id]


def feed_value(site, value, device="pump"):
    """Return the (device, severity, message) of each event that ten readings of `value` raise."""
    site.add_readings([value] * 10, device=device)
    return [(name, event.severity, event.message) for name, event in site.run(10) if event.cleared_s is None]


def restart_after_crash(site, **changes):
    site.gateway.close()
    site.settings = replace(site.settings, **changes)
    site.start()


def test_settings_apply_at_once_and_survive_a_crash(site):
    table = {"limits": {"a": {"max": 5, "severity": "warning"}}, "units": {"a": "bar"}, "group": "pumps"}
    assert send_command(site, "configure", settings=table) is None
    restart_after_crash(site)
    assert feed_value(site, 6) == [("pump", "warning", "a above 5 bar: 6 bar")]
    assert send_command(site, "configure", settings=table) is None
    assert feed_value(site, 11) == [("pump", "alarm", "a above 10 bar: 11 bar")]
    site.gateway.flush()
    site.deliver_messages()
    assert site.collector.stream_reports[-1].group == "pumps"

    assert send_command(site, "configure", settings={"limits": {"a": []}}) is None
    assert [event.severity for _, event in site.run(1) if event.cleared_s] == ["warning"]
    assert len(site.gateway.streams["pump"].open_event_ids) == 1


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ({"baseline": "other.sketch"}, "'baseline' cannot be set remotely"),
        ({"broker": "mqtt://localhost"}, "'broker' cannot be set remotely"),
        ({"limits": {"a": {"max": 11}}}, "keeps a at most 10"),
        ({"limits": {"a": {"max": 10, "for": "1h"}}}, "cannot loosen"),
        ({"limits": {"a": {"max": 10, "severity": "warning"}}}, "cannot loosen"),
        ({"limits": {"a": {"max": 10, "while": "running"}}}, "cannot loosen"),
        ({"limits": {"a": {"min": 2, "max": 1}}}, "must not be above"),
        ({"units": {"a": "x\0"}}, "printable"),
    ],
)
def test_refused_settings_leave_the_earlier_ones(site, table, reason):
    assert send_command(site, "configure", settings={"limits": {"a": {"min": 0}}}) is None
    assert reason in send_command(site, "configure", settings=table)
    assert feed_value(site, -1) == [("pump", "alarm", "a below 0: -1")]
    assert feed_value(site, 10.5) == [("pump", "alarm", "a above 10: 10.5")]


def test_file_must_allow_remote_changes(site):
    send_command(site, "configure", settings={"limits": {"a": {"max": 5}}})
    restart_after_crash(site, remote_settings=False)
    assert feed_value(site, 6) == []
    for action, fields in [("configure", {"settings": {}}), ("rename", {"name": "x"}), ("remove", {})]:
        assert "remote_settings = true" in send_command(site, action, **fields)
    assert list(site.gateway.streams) == ["pump"]


def test_renamed_stream_keeps_its_learning_and_all_limits(site):
    send_command(site, "configure", settings={"limits": {"a": {"min": 0}}})
    assert send_command(site, "rename", name="north") is None
    feed_value(site, 1)
    site.stop()
    site.start()
    assert feed_value(site, 11) == [("north", "alarm", "a above 10: 11")]
    assert feed_value(site, -1) == [("north", "alarm", "a below 0: -1")]
    assert {name: each.learned_reading_count for name, each in site.gateway.streams.items()} == {"north": 40}
    assert send_command(site, "rename", "north", name="pump") is None
    feed_value(site, 1)
    site.gateway.flush()
    site.run(30)
    assert list(site.gateway.streams) == ["pump"]
    assert (site.collector.reading_count, site.collector.uncounted_reading_count) == (50, 0)
    assert site.gateway.active_faults == {}


def test_rename_follows_a_source_but_does_not_merge_two_devices(site):
    feed_value(site, 1, "other")
    feed_value(site, 1)
    feed_value(site, 1, "north")
    assert "another device" in send_command(site, "rename", name="other")
    assert send_command(site, "rename", name="north") is None
    feed_value(site, 1)  # A new device takes the old name.
    counts = {name: stream.learned_reading_count for name, stream in site.gateway.streams.items()}
    assert counts == {"other": 10, "north": 20, "pump": 10}


def test_removed_stream_stays_removed(site):
    site.run(60)
    assert send_command(site, "remove") is None
    restart_after_crash(site)
    assert not site.gateway.streams


def test_limit_on_a_missing_mode_is_a_fault(site):
    send_command(site, "configure", settings={"limits": {"a": {"min": 3, "while": "running"}}})
    assert feed_value(site, 1) == []
    assert "has no mode 'running'" in site.gateway.active_faults["limit a"]


def test_inventory_is_sent_by_exception():
    values = {"disk_free_bytes": 10**9, "memory_bytes": 50_000_000, "cpu_temperature_c": 50.0}
    site = SimulatedGateway(measure_host=lambda: HostHealth(**values))
    site.run(8 * 86_400, step_s=600)
    payloads = site.get_payloads(TopicKind.STATUS)
    assert len(payloads) == 2
    assert sum(map(len, payloads)) < 600
    values["disk_free_bytes"] //= 2
    site.run(2 * 3600, step_s=120)
    inventory = msgspec.json.decode(site.get_payloads(TopicKind.STATUS)[-1], type=Status).inventory
    assert (inventory.host.disk_free_bytes, inventory.version) == (5 * 10**8, VERSION)
    assert inventory.uptime_s > 8 * 86_400


def test_host_is_measured(tmp_path):
    for index, (kind, value) in enumerate([("battery", 70_000), ("cpu-thermal", 48_312), ("soc", "")]):
        (zone := tmp_path / f"thermal_zone{index}").mkdir()
        (zone / "type").write_text(f"{kind}\n")
        (zone / "temp").write_text(f"{value}\n")
    assert read_cpu_temperature_c(tmp_path) == 48.3
    assert measure_host(tmp_path, 1).memory_bytes > 10**7
    assert measure_host(tmp_path / "absent", 1).disk_free_bytes is None


def test_version_is_that_of_the_package():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["version"] == VERSION
