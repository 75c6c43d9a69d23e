"""The `fleet` and `collector` commands."""

import json
import socket
from pathlib import Path

import numpy as np
import pytest

from collector.store.ingest import store_reports
from edgesketch import Sketch
from summaries.units import DAY_S
from tests.collector.reports import (
    IDLE,
    RUNNING,
    START_S,
    ReportFactory,
    assert_exact_statistics,
    populate_store,
)
from tests.support.processes import run_edgesketch


@pytest.fixture
def run_fleet(store, sqlite_url):
    def run_command(*arguments):
        result = run_edgesketch("fleet", "--store", sqlite_url, *arguments)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run_command


def assert_one_line_error(result, cause):
    assert result.returncode != 0
    assert (cause in result.stderr, result.stderr.count("\n")) == (True, 1), result.stderr
    assert "hunter2" not in result.stderr


def test_json_output_covers_the_requested_range(store, run_fleet):
    sites = populate_store(store, site_count=3)
    assert run_fleet("--json")["groups"][0]["readings"] == 3 * 8 * 160
    response = run_fleet("--json", "--since", "2015-01-02", "--until", "2015-01-04T12:00")
    (group,), gateway = response["groups"], response["gateways"][0]
    assert (gateway["name"], gateway["readings"], gateway["reports"]) == ("site-0", 400, 10)
    assert 5000 < gateway["report_bytes"] < 20_000
    expected = [site.get_readings(START_S + DAY_S, START_S + 3.5 * DAY_S) for site in sites]
    assert_exact_statistics(group["channels"], np.concatenate(expected))
    running = group["modes"][0]
    assert (running["id"], running["share"]) == (1, pytest.approx(0.75, abs=0.01))
    assert (running["centre"]["amps"], running["spread"]["amps"]) == pytest.approx((9, 0.2), abs=0.03)
    streams = {(s["gateway"], s["device"], s["readings"], s["oddness"] < 1) for s in group["streams"]}
    assert streams == {(site.name, None, 400, True) for site in sites}


def test_tables_show_the_outlier_and_the_comparison(store, run_fleet):
    populate_store(store)
    store_reports(store, ReportFactory("[red]odd", 9, device="\x1b[2J").create_reports(8, offset=(0, 12)))
    output = run_fleet()
    attention = " ".join(output.partition("Gateways")[0].split())
    assert "[red]odd" in attention
    assert "Always different from its peers: pa high" in attention
    assert "\x1b" not in output
    assert "3,840 readings, against 3,840 before" in run_fleet(
        "--since=2015-01-05", "--until=2015-01-09", "--compare"
    )


def test_export_writes_the_largest_or_the_named_group(store, run_fleet, tmp_path):
    populate_store(store, site_count=2, day_count=2)
    store_reports(store, ReportFactory("room", channels=("rh", "pa")).create_reports(1, group="rooms"))
    path = tmp_path / "good.sketch"
    run_fleet("--export", path)
    sketch = Sketch.from_bytes(path.read_bytes())
    assert sketch.predict([RUNNING, IDLE, (30, 101_400)]).tolist() == [1, 2, -1]
    worn, log = ReportFactory("worn"), tmp_path / "worn.csv"
    worn.create_reports(2, offset=(2, 0))
    np.savetxt(log, worn.get_readings(), "%.3f", ",", header="amps,pa", comments="")
    first, *_ = json.loads(run_edgesketch("replay", log, "--baseline", path, "--json").stdout)["streams"][0][
        "events"
    ]
    assert first["channels"] == {"amps": pytest.approx(2, abs=0.5)}
    run_fleet("--export", path, "--group", "rooms")
    assert Sketch.from_bytes(path.read_bytes()).channels == ("rh", "pa")


def test_retire_and_delete_options_update_gateways(store, run_fleet):
    populate_store(store, site_count=2, day_count=1)
    run_fleet("--retire", "site-0", "--delete", "site-1")
    assert [(item["name"], item["status"]) for item in run_fleet("--json")["gateways"]] == [
        ("site-0", "retired")
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--store", "sqlite:///other.db"], "There is no store"),
        (["--store", f"sqlite:///{__file__}"], "not a database"),
        (["--since", "tuesday"], "not a time"),
        (["--delete", "nobody"], "no gateway 'nobody'"),
        (["--export", "none/good.sketch"], "Cannot write"),
        (["--group", "pumps"], "--export"),
    ],
)
def test_fleet_command_reports_errors_in_one_line(store, sqlite_url, tmp_path, arguments, cause):
    populate_store(store, site_count=1, day_count=1)
    assert_one_line_error(run_edgesketch("fleet", "--store", sqlite_url, *arguments, cwd=tmp_path), cause)
    assert not (tmp_path / "other.db").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--store", "fleet.db"], "sqlite:///fleet.db"),
        (["--store", "sqlite:///none/fleet.db"], "Cannot open the store"),
        (["--store", "postgresql://me:hunter2@127.0.0.1:{closed}/fleet"], "refused"),
        (["--broker", "http://127.0.0.1:{closed}"], "mqtt://"),
        (["--listen", "127.0.0.1"], "no usable port"),
        (["--listen", "127.0.0.1:{occupied}"], "in use"),
        (["--listen", "0.0.0.0:{occupied}"], "no token"),
        (["--token-file", "short"], "could be guessed"),
        (["--token-file", "binary"], "letters, digits"),
        (["--notify", "urgent=ntfy://127.0.0.1/hunter2"], "unknown severity"),
        (["--notify", "nothing://hunter2"], "not a valid Apprise URL"),
        (["--public-url", "hunter2.example.org"], "--public-url must be"),
        (["--webhook", "file:///hunter2"], "not a valid HTTP URL"),
    ],
)
def test_collector_command_reports_errors_in_one_line(tmp_path, arguments, cause):
    Path(tmp_path, "short").write_text("hunter2\n")
    Path(tmp_path, "binary").write_bytes(b"\xff\x00" * 16)
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as occupied:
        closed.bind(("127.0.0.1", 0))
        ports = {"closed": closed.getsockname()[1], "occupied": occupied.getsockname()[1]}
        valid_arguments = [
            "--store=sqlite:///fleet.db",
            "--broker=mqtt://127.0.0.1:{closed}",
            "--listen=127.0.0.1:0",
        ]
        all_arguments = [item.format(**ports) for item in valid_arguments + arguments]
        assert_one_line_error(run_edgesketch("collector", *all_arguments, cwd=tmp_path, timeout=90), cause)
