"""The JSON API, CSV exports, metrics and authentication."""

import io
import re
import time
from pathlib import Path

import httpx
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

from collector.analysis.cache import AnalysisCache
from collector.analysis.fleet_analysis import analyze_fleet
from collector.service import Collector
from collector.store.gateways import read_pending_commands, store_statuses
from collector.store.ingest import store_reports
from collector.time_range import TimeRange
from collector.web.api import build_openapi_document
from summaries.units import DAY_S, HOUR_S
from tests.collector.reports import (
    START_S,
    ReportFactory,
    assert_exact_statistics,
    create_status,
    on_both_databases,
    populate_store,
    read_fleet,
)
from tests.support.processes import wait_until
from transport.protocol.messages import Status
from transport.protocol.report import Event

TOKEN = "0123456789abcdef"
FORMULA = '=1+1";\n\\}'
RELEARN = {"action": "relearn"}
OPERATION_IDS = """
command_stream events_csv get_comparison get_fleet get_gateway get_group get_health get_stream history_csv
metrics name_group_mode remove_gateway retire_gateway stream_usage_csv streams_csv usage_csv
list_alert_destinations send_test_alert
acknowledge_event remove_stream rename_device retire_stream list_settings
get_group_settings replace_group_settings edit_group_settings
get_stream_settings replace_stream_settings edit_stream_settings
"""
SCHEMA_NAMES = """
AlertTest Capture CapturedChannel DestinationStatus
Attention Blame Command Comparison Done EventSummary Fleet GatewayDetail GatewaySummary GroupChange
GroupSummary Health IssuedCommand Mode ModeChange ModeName PeerPeriod Period Problem Reach Reason Retirement
SetAside StreamChange StreamCommand StreamDetail StreamNow StreamState StreamSummary
DailyUsage DwellBin ModeUsage StreamMode Transition UsageSummary
Acknowledgement DeviceName EventNote HostHealth Inventory Limit RemoteSettings SettingsDelivery SettingsDetail
SettingsEdit SettingsTable
"""


@pytest.fixture
def site_with_special_characters(store):
    site = ReportFactory("@a", device=FORMULA, channels=("-amps", "°C"))
    store_reports(store, site.create_reports(1, events=(Event("e1", "stuck", START_S, None, "+stuck"),)))
    store_statuses(store, [("@a", Status(False, "a1"))], time.time())
    return site


@on_both_databases
def test_time_range_query_returns_exact_statistics(client, store):
    (site,) = populate_store(store, site_count=1)
    stream = client.get("/api/streams/1", params={"since": "2015-01-03", "until": "2015-01-05"}).json()
    assert_exact_statistics(
        stream["in_group"]["channels"], site.get_readings(START_S + 2 * DAY_S, START_S + 4 * DAY_S)
    )
    assert sum(sum(period["mode_readings"].values()) for period in stream["history"]) == 320


def test_stream_history_has_uniform_resolution(client, store):
    store_reports(store, ReportFactory("a").create_reports(14, reports_per_day=24, reading_count=4))
    history = client.get("/api/streams/1").json()["history"]
    assert {period["end_s"] - period["start_s"] for period in history} == {6 * HOUR_S}


@on_both_databases
def test_every_operation_matches_its_openapi_schema(client, store):
    site, *_ = populate_store(store, site_count=3, day_count=2)
    event = Event("e1", "stuck", START_S, None, "stuck")
    store_reports(store, [site.create_report(START_S + 2 * DAY_S, events=(event,))])
    store_statuses(store, [(site.name, create_status())], time.time())
    document = client.get("/openapi.json").json()
    group = client.get("/api/fleet").json()["groups"][0]
    bodies = {
        "command_stream": RELEARN,
        "name_group_mode": {"mode": group["modes"][0]["id"], "name": "on"},
        "retire_gateway": {"retired": True},
        "send_test_alert": {"destination": "the webhook"},
        "retire_stream": {"retired": False},
        "rename_device": {"name": "north"},
        "acknowledge_event": {"event": "e1"},
        "replace_group_settings": {"sensitivity": "low"},
        "replace_stream_settings": {"sensitivity": "low"},
        "edit_group_settings": {"action": "set_sensitivity"},
        "edit_stream_settings": {"action": "set_sensitivity"},
    }
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            stream_id = 2 if method == "delete" else 1
            url = path.format(group=group["id"], id=stream_id, name="site-2") + "?since=2015-01-02"
            response = client.request(method, url, json=bodies.get(operation["operationId"]))
            ((kind, content),) = operation["responses"]["200"]["content"].items()
            assert (response.status_code, response.headers["content-type"].partition(";")[0]) == (200, kind)
            if reference := content["schema"].get("$ref"):
                schema = document["components"]["schemas"][reference.rpartition("/")[2]]
                assert response.json().keys() == schema["properties"].keys()
    assert [gateway.name for gateway in read_fleet(store).gateways] == ["site-0", "site-1"]


def test_openapi_operation_ids_and_schema_names_are_stable():
    document = build_openapi_document()
    operation_ids = {
        operation["operationId"] for path in document["paths"].values() for operation in path.values()
    }
    assert operation_ids == set(OPERATION_IDS.split())
    assert document["components"]["schemas"].keys() == set(SCHEMA_NAMES.split())
    assert set(re.findall(r"#/components/schemas/(\w+)", str(document))) == set(SCHEMA_NAMES.split())


def test_comparison_of_unchanged_analyses_is_not_recomputed(store):
    populate_store(store, site_count=1, day_count=2)
    with store.begin_read() as connection:
        current, before, refreshed = (analyze_fleet(connection, TimeRange()) for _ in range(3))
    cache = AnalysisCache(store)
    comparison = cache.get_comparison(current, before)
    assert cache.get_comparison(current, before) is comparison
    assert cache.get_comparison(refreshed, before) is not comparison


@on_both_databases
def test_invalid_request_returns_status_and_reason(client, store):
    populate_store(store, site_count=1, day_count=1)
    commands = "/api/streams/1/commands"
    for method, path, body, status, reason in [
        ("GET", "/api/fleet?since=soon", None, 400, "not a time"),
        ("GET", "/api/compare", None, 400, "give this one a start"),
        ("GET", f"/api/streams/{10**30}", None, 404, "no such stream"),
        ("GET", "/api/gateways/%00", None, 404, "no such gateway"),
        ("GET", "/api/groups/none", None, 404, "No such group"),
        ("DELETE", "/api/gateways/' OR 1=1 --", None, 404, "no such gateway"),
        ("POST", commands, {"action": "reboot"}, 400, "reboot"),
        ("POST", commands, {"action": "name_mode"}, 400, "needs a mode"),
        ("POST", commands, {"action": "name_mode", "mode": 7, "name": "\x1b[2J"}, 400, "printable"),
        ("POST", commands, RELEARN | {"name": "x" * 20_000}, 413, "at most"),
    ]:
        response = client.request(method, path, json=body)
        assert (response.status_code, reason in response.json()["error"]) == (status, True), response.text
    assert read_pending_commands(store, None) == {}


def test_csv_exports_exact_statistics_and_escapes_formulas(client, site_with_special_characters):
    streams, history, events = (
        pd.read_csv(io.BytesIO(client.get(f"/api/{path}.csv").content))
        for path in ("streams", "streams/1/history", "events")
    )
    statistics = streams.set_index("channel").to_dict("index")
    assert list(statistics) == ["'-amps", "°C"]
    assert_exact_statistics(statistics, site_with_special_characters.get_readings())
    assert (history["start"].nunique(), history["count"].sum()) == (4, 2 * 160)
    assert events[["gateway", "device", "message"]].values.tolist() == [["'@a", f"'{FORMULA}", "'+stuck"]]


def test_metrics_preserve_label_values_and_cover_the_alert_rules(client, site_with_special_characters):
    client.get("/api/fleet")
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}
    assert samples["edgesketch_open_events", FORMULA, "@a", "stuck"] == 1
    assert samples["edgesketch_gateway_online", "@a"] == 0
    assert samples["edgesketch_gateway_readings", "@a"] == 160
    assert samples["edgesketch_sites_needing_attention", "visit"] == 1
    rules = (Path(__file__).parents[2] / "deploy/prometheus-alerts.yml").read_text()
    assert set() < set(re.findall(r"edgesketch_\w+", rules)) <= {name for name, *_ in samples}


def test_health_returns_503_when_the_broker_is_down(client, mosquitto):
    assert client.get("/health").status_code == 200
    mosquitto.kill()
    wait_until(lambda: client.get("/health").status_code == 503)
    assert client.get("/health").json() == {"ok": False, "store": True, "broker": False, "webhook": True}


def test_cross_origin_writes_and_foreign_hosts_are_rejected(client, store):
    populate_store(store, site_count=1, day_count=1)
    for headers, status in [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ]:
        assert client.post("/api/streams/1/commands", json=RELEARN, headers=headers).status_code == status
    assert client.delete("/api/gateways/site-0", headers={"Origin": "null"}).status_code == 403
    assert read_pending_commands(store, None) == {}
    # DNS rebinding: a foreign host name that resolves to 127.0.0.1.
    assert client.get("/api/fleet", headers={"Host": "other.example"}).status_code == 403


def test_token_is_required_except_for_health(store, mosquitto):
    with (
        Collector(store, mosquitto.url, listen=("127.0.0.1", 0), token=TOKEN) as collector,
        httpx.Client(base_url=collector.url, timeout=90, trust_env=False) as client,
    ):
        for path in ("/", "/api/fleet", "/metrics", "/openapi.json", "/static/style.css"):
            for invalid_header in ("", "Bearer", f"Bearer {TOKEN[:-1]}", "Basic ?"):
                assert client.get(path, headers={"Authorization": invalid_header}).status_code == 401
            assert client.get(path, headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
            assert client.get(path, auth=("anyone", TOKEN)).status_code == 200
        assert "ok" in client.get("/health").json()
