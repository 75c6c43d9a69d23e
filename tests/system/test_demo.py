"""`edgesketch demo` as a process, observed through its output and its HTTP API."""

import contextlib
import json
import os
import re
import signal
import socket
from functools import partial
from pathlib import Path

import httpx
import pytest

from tests.support.processes import Process, find_free_port, require_program, run_edgesketch, wait_until

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana/edgesketch.json").read_text())
EXPECTED_EVENTS = {
    ("old-mill", "pump"): ("warning", "bearing_c is rising"),
    ("quarry", "compressor"): ("warning", "Short cycling"),
    ("riverside", "pump"): ("alarm", "vibration_mm_s"),
}


@contextlib.contextmanager
def run_prometheus(directory, collector_url):
    """Yield a client for the API of a Prometheus on loopback that scrapes `collector_url`."""
    address, config_path = f"127.0.0.1:{find_free_port()}", directory / "prometheus.yml"
    job = {"job_name": "edgesketch", "static_configs": [{"targets": [collector_url.removeprefix("http://")]}]}
    config_path.write_text(json.dumps({"global": {"scrape_interval": "5s"}, "scrape_configs": [job]}))
    options = (
        f"--config.file={config_path}",
        f"--storage.tsdb.path={directory}/tsdb",
        f"--web.listen-address={address}",
    )
    process = Process([require_program("prometheus"), *options], directory / "prometheus.log")
    try:
        process.wait_for_log("Server is ready")
        with httpx.Client(base_url=f"http://{address}/api/v1", timeout=60, trust_env=False) as client:
            yield client
    finally:
        process.kill()


def assert_dashboard_has_data(prometheus):
    def fetch_series(expression):
        expression = re.sub(r"\$(gateway|device|channel)", ".*", expression).replace("$__range", "24h")
        return (
            prometheus.get("/query", params={"query": expression}).raise_for_status().json()["data"]["result"]
        )

    for panel in DASHBOARD["panels"]:
        (target,) = panel["targets"]
        series = wait_until(partial(fetch_series, target["expr"]), interval_s=1)
        legend_labels = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert any(legend_labels <= each["metric"].keys() for each in series), panel["title"]
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert len({each["metric"][label] for each in fetch_series(selector)}) > 1


@pytest.mark.timeout(600)  # The six histories take about 40 CPU seconds, on a host that other tests load.
def test_demo_shows_its_faults_feeds_the_dashboard_and_cleans_up(start_edgesketch, tmp_path):
    (temporary_directory := tmp_path / "scratch").mkdir()
    demo = start_edgesketch(
        "demo", "--port", 0, env=os.environ | {"TMPDIR": str(temporary_directory)}, start_new_session=True
    )

    def fetch_fleet_if_complete():
        fleet = httpx.get(f"{url}/api/fleet", timeout=60).json()
        is_urgent = any(site["urgency"] == "visit" for site in fleet["attention"])
        return fleet if is_urgent and sum(len(group["streams"]) for group in fleet["groups"]) == 13 else None

    try:
        demo.wait_for_log("to see the fleet")
        url = re.search(r"http://127\.0\.0\.1:\d+", demo.log)[0]
        assert "riverside" in httpx.get(url, timeout=60).text
        with run_prometheus(tmp_path, url) as prometheus:
            for site in ("quarry", "old-mill", "hilltop", "harbour", "orchard"):
                demo.wait_for_log(f"{site} is online")
            fleet = wait_until(fetch_fleet_if_complete, interval_s=1)
            events = {
                (each["gateway"], each["device"]): each for each in fleet["events"] if not each["cleared_s"]
            }
            stream_url = f"{url}/streams/{events['riverside', 'pump']['stream_id']}"
            wait_until(lambda: "grid capture" in httpx.get(stream_url, timeout=60).text, interval_s=1)
            assert_dashboard_has_data(prometheus)
    finally:
        os.killpg(demo.popen.pid, signal.SIGINT)  # Ctrl-C signals the whole process group.
    assert events.keys() == EXPECTED_EVENTS.keys()
    for key, (severity, text) in EXPECTED_EVENTS.items():
        assert (events[key]["severity"], text in events[key]["message"]) == (severity, True)
    first, *others = fleet["attention"]
    assert first["gateway"] == "riverside"
    assert {site["gateway"] for site in others} == {"hilltop", "old-mill", "quarry"}
    assert all(len(group["modes"]) >= 3 for group in fleet["groups"])
    assert demo.popen.wait(90) == 0
    assert "Traceback" not in demo.log
    assert list(temporary_directory.iterdir()) == []
    with pytest.raises(ProcessLookupError):
        wait_until(lambda: os.killpg(demo.popen.pid, 0))


def test_port_in_use_prints_one_error_line():
    with socket.create_server(("127.0.0.1", 0)) as listening_socket:
        result = run_edgesketch("demo", "--port", listening_socket.getsockname()[1])
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "in use" in line, "--port" in line) == (1, True, True)
