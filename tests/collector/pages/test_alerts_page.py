"""The page of alert destinations, and its test button."""

import time

import pytest
from playwright.sync_api import expect

from collector.service import Collector
from collector.store.ingest import store_reports
from tests.collector.reports import ReportFactory
from tests.support.notification_services import run_http_service
from tests.support.processes import wait_until
from transport.protocol.report import Event


@pytest.fixture
def ntfy():
    with run_http_service() as server:
        yield server


@pytest.fixture
def collector(store, mosquitto, ntfy):
    routes = [f"alarm=ntfy://{ntfy.address}/hunter2?mode=private"]
    options = {"listen": ("127.0.0.1", 0), "notify_routes": routes, "alert_debounce_s": 0.1}
    with Collector(store, mosquitto.url, **options) as collector:
        yield collector


def test_button_reports_a_failed_and_a_delivered_test(page, ntfy):
    page.goto("/")
    page.get_by_role("link", name="Alerts").click()
    row = page.locator("#destinations tr", has_text="ntfy")
    for status, expected in [(500, "responded with error 500"), (200, "Done")]:
        ntfy.status = status
        row.get_by_role("button", name="Send a test").click()
        expect(row).to_contain_text(expected, timeout=90_000)
    assert [message["title"] for message in ntfy.messages] == ["edgesketch: test"]
    assert "hunter2" not in page.content()


def test_alert_link_opens_its_event(page, store, ntfy):
    event = Event("e1", "stuck", time.time(), message="amps stuck")
    store_reports(store, [ReportFactory("a").create_report(time.time() - 300, events=(event,))])
    (message,) = wait_until(lambda: ntfy.messages)
    page.goto(message["message"].splitlines()[-1])
    expect(page.locator(":target")).to_contain_text("amps stuck", timeout=90_000)
