"""What the pages, the alerts and the metrics say about outages and events."""

import time
from dataclasses import replace

from playwright.sync_api import expect

from collector.store.gateways import store_statuses
from collector.store.ingest import store_reports
from tests.collector.pages.actions import wait_until_ready
from tests.collector.reports import ReportFactory
from tests.support.brokers import RecordingClient
from tests.support.processes import wait_until
from transport.protocol.messages import Status, encode_message
from transport.protocol.report import Event, StreamState


def list_alert_items(webhook):
    return [
        (item["state"], item["kind"], item["gateway"]) for alert in webhook.alerts for item in alert["items"]
    ]


def add_site(store, name, *events, is_online=True):
    store_reports(store, [ReportFactory(name).create_report(time.time() - 300, events=events)])
    store_statuses(store, [(name, Status(is_online, "a1"))], time.time())


def test_stopped_broker_is_one_alert_and_no_visit(page, store, mosquitto, webhook):
    for name in ("a", "b"):
        add_site(store, name)
    # A broker that shuts down first publishes the last will of each client.
    with RecordingClient(mosquitto.url) as sender:
        for name in ("a", "b"):
            sender.publish_and_flush(f"edgesketch/{name}/status", encode_message(Status(False, "a1")))
    mosquitto.process.stop()
    page.goto("/")
    expect(page.locator("h1")).to_have_text("The broker is down")
    expect(page.locator("#gateways .status")).to_have_text(["unknown"] * 2)
    expect(page.locator("#attention article")).to_have_count(0)
    wait_until(lambda: webhook.alerts)
    mosquitto.start()
    expect(page.locator("#attention")).to_contain_text("2 not yet back")
    wait_until(lambda: len(webhook.alerts) > 1)
    assert list_alert_items(webhook) == [("raised", "broker", ""), ("cleared", "broker", "")]


def test_retiring_an_offline_gateway_clears_its_alert(page, store, webhook):
    add_site(store, "a", is_online=False)
    page.goto("/streams/1")
    expect(page.locator("#gateway-status")).to_contain_text("Its gateway is offline")
    wait_until(lambda: webhook.alerts)
    page.goto("/gateways/a")
    page.get_by_role("button", name="Retire").click()
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete its data").click()
    expect(page.locator("h1")).to_have_text("Connect the first gateway")
    wait_until(lambda: len(webhook.alerts) > 1)
    assert list_alert_items(webhook) == [("raised", "offline", "a"), ("cleared", "offline", "a")]
    add_site(store, "b")
    assert [page.request.get(f"/api/streams/{stream_id}").status for stream_id in (1, 2)] == [404, 200]


def test_every_faulty_site_is_listed_beyond_the_event_limit(page, store):
    names, now_s = [f"site-{index}" for index in range(105)], time.time()
    for index, name in enumerate(names):
        events = tuple(Event(f"e{n}", "stuck", now_s - 1000 + index, None, "stuck") for n in range(20))
        fields = {"events": events, "group": name[:6], "state": StreamState(7)}
        store_reports(store, [ReportFactory(name).create_report(now_s - 300, preview=True, **fields)])
    page.goto("/")
    expect(page.locator("h1")).to_have_text("105 sites need a visit")
    assert set(page.locator("#attention a").all_text_contents()) >= set(names)
    assert page.request.get("/metrics").text().count('kind="stuck"} 20.0') == 105


def test_alarms_rank_above_warnings_and_recurrences_are_labelled(page, store, webhook):
    alarm = Event(
        "e1", "novelty", time.time(), None, "amps high", started_s=time.time() - 7200, previous_count=1
    )
    add_site(store, "a", replace(alarm, severity="warning", previous_count=0))
    add_site(store, "b", alarm)
    page.goto("/")
    wait_until_ready(page)
    expect(page.locator("#attention h3")).to_have_text(["visit b", "check a"])
    expect(page.locator("#attention li")).to_have_text(
        ["amps high alarm seen before for 2 h", "amps high warning for 2 h"]
    )
    assert '"warning",0' in page.request.get("/api/events.csv").text()
    wait_until(lambda: len(list_alert_items(webhook)) == 2)
    lines = {*alert["text"].splitlines() for alert in webhook.alerts}
    assert lines >= {"b: amps high (seen before)", "a: amps high (warning)"}


def test_failing_webhook_is_shown_on_the_page_and_in_health(page, store, webhook):
    webhook.status = 500
    add_site(store, "a", is_online=False)
    page.goto("/")
    expect(page.locator("#webhook-error")).to_contain_text("HTTP Error 500")
    assert page.request.get("/health").json() == {"ok": True, "store": True, "broker": True, "webhook": False}
