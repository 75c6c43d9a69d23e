"""Settings from the collector: how tables combine, their delivery, and the `configure` command."""

import time
import tomllib

import pytest
from click.testing import CliRunner

from collector.store.gateways import read_pending_commands, store_statuses
from collector.store.ingest import store_reports
from collector.store.settings import Scope, update_settings
from collector.store.settings_delivery import reconcile_settings
from edgesketch.cli.commands.configure import run_command
from tests.collector.pages.actions import complete_commands
from tests.collector.reports import START_S, ReportFactory, create_status, on_both_databases
from tests.support.brokers import RecordingClient
from tests.support.processes import wait_until
from transport.errors import UserError
from transport.limits import MAX_PAYLOAD_BYTES
from transport.protocol.messages import Commands, Status, encode_message
from transport.protocol.stream_settings import RemoteSettings

LIMITS = {"limits": {"amps": {"max": 12.0}}}


def add_stream(store, name, device=None, group="pumps"):
    site = ReportFactory(name, device=device)
    store_reports(store, [site.create_report(START_S, group=group)])
    store_statuses(store, [(name, create_status())], time.time())
    return site


def set_table(store, scope, table):
    update_settings(store, lambda _: {scope: RemoteSettings.from_table(table)}, time.time())


def deliver_settings(store):
    """Return the settings of each command that is due, and complete those commands."""
    reconcile_settings(store, None, time.time())
    return [command.settings for command in complete_commands(store)]


@on_both_databases
def test_settings_are_sent_on_a_change_a_new_member_and_a_new_run(store):
    add_stream(store, "a")
    add_stream(store, "fan", group="fans")
    set_table(store, Scope.for_group("pumps"), LIMITS | {"sensitivity": "low"})
    set_table(store, Scope.for_stream("a", None), {"sensitivity": "high"})
    assert deliver_settings(store) == [LIMITS | {"sensitivity": "high"}]
    assert deliver_settings(store) == []
    add_stream(store, "b")
    assert deliver_settings(store) == [LIMITS | {"sensitivity": "low"}]
    store_statuses(store, [("b", Status(False, "a1"))], time.time())
    assert deliver_settings(store) == []
    store_statuses(store, [("b", create_status("a2"))], time.time())
    assert deliver_settings(store) == [LIMITS | {"sensitivity": "low"}]
    set_table(store, Scope.for_group("pumps"), {})
    assert sorted(deliver_settings(store), key=len) == [{}, {"sensitivity": "high"}]


def test_group_that_is_renamed_keeps_its_settings(store):
    site = add_stream(store, "a")
    set_table(store, Scope.for_group("pumps"), LIMITS | {"group": "north"})
    set_table(store, Scope.for_group("north"), {"sensitivity": "low"})
    assert deliver_settings(store) == [LIMITS | {"group": "north", "sensitivity": "low"}]
    store_reports(store, [site.create_report(START_S + 300, group="north")])
    assert deliver_settings(store) == []
    set_table(store, Scope.for_group("pumps"), LIMITS)
    assert deliver_settings(store) == [LIMITS]
    store_reports(store, [site.create_report(START_S + 600, group="pumps")])
    assert deliver_settings(store) == []


def test_pending_settings_fit_in_one_message(store):
    for index in range(12):
        add_stream(store, "a", f"pump-{index}")
    set_table(store, Scope.for_group("pumps"), {"units": {f"{n:0200}": "bar" for n in range(50)}})
    reconcile_settings(store, None, time.time())
    assert len(encode_message(Commands(read_pending_commands(store, None)["a"]))) < MAX_PAYLOAD_BYTES
    assert sum(len(deliver_settings(store)) for _ in range(4)) == 12


def test_released_gateway_gets_only_commands_that_it_knows(store, client, mosquitto):
    add_stream(store, "a")
    store_statuses(store, [("a", Status(True, "a1"))], time.time())
    [delivery] = client.put("/api/groups/pumps/settings", json=LIMITS).json()["deliveries"]
    assert (delivery["state"], "upgrade" in delivery["detail"]) == ("pending", True)
    assert client.post("/api/streams/1/name", json={"name": "x"}).status_code == 409
    relearn = {"action": "relearn"}
    assert client.post("/api/streams/1/commands", json=relearn | {"channel": "pa"}).status_code == 409
    [issued] = client.post("/api/streams/1/commands", json=relearn).json()
    with RecordingClient(mosquitto.url, "edgesketch/a/commands") as gateway:
        expected = b'{"commands":[{"id":"%s","action":"relearn"}]}' % issued["command"]["id"].encode()
        assert wait_until(gateway.get_payloads)[-1] == expected
        gateway.publish_and_flush("edgesketch/a/status", encode_message(create_status("a2")))
        wait_until(lambda: b"configure" in gateway.get_payloads()[-1])


def test_file_is_applied_exported_and_pruned(store, sqlite_url, tmp_path):
    def run_configure(*arguments):
        return CliRunner().invoke(run_command, [*map(str, arguments), "--store", sqlite_url])

    add_stream(store, "a", "zigbee/pump 1")
    text = """
        [groups.pumps]
        limits."motor.amps" = [{ max = 12, for = "10m" }, { min = 3, while = "on", severity = "warning" }]
        [streams."a/zigbee/pump 1"]
        units.pa = 'in "Hg"'
    """
    (path := tmp_path / "fleet.toml").write_text(text)
    assert "would change: 2" in run_configure(path, "--dry-run").output
    assert run_configure("--export").output == ""
    assert "pending  a/zigbee/pump 1" in run_configure(path).output
    assert tomllib.loads(run_configure("--export").output) == tomllib.loads(text)
    complete_commands(store, "not allowed")
    result = run_configure(path)
    assert (result.exit_code, "changed: 0" in result.output, ": not allowed" in result.output) == (
        1,
        True,
        True,
    )

    path.write_text('[groups.fans]\nsensitivity = "low"\n[groups.pumps]\nbaseline = "x.sketch"')
    error = run_configure(path).exception
    assert isinstance(error, UserError)
    assert "'baseline' cannot be set remotely" in str(error)
    path.write_text('[groups.fans]\nsensitivity = "low"')
    assert run_configure(path, "--prune").output.count("remove ") == 2
    assert tomllib.loads(run_configure("--export").output) == tomllib.loads(path.read_text())


@pytest.mark.parametrize("body", [{"classifier": "x"}, {"limits": {"amps": {}}}, {"sensitivity": "max"}])
def test_invalid_settings_are_not_stored(client, body):
    assert client.put("/api/groups/pumps/settings", json=body).status_code == 400
    assert client.get("/api/settings").json() == []
