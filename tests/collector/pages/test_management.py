"""Settings, the inventory and a stream's life cycle, from the pages."""

import time

import pytest
from playwright.sync_api import expect

from collector.store.gateways import store_statuses
from collector.store.ingest import store_reports
from tests.collector.pages.actions import complete_commands
from tests.collector.reports import create_status, populate_store, read_fleet
from transport.protocol.report import Event


@pytest.fixture
def sites(store, page):
    page.on("dialog", lambda dialog: dialog.accept())
    sites = populate_store(store, site_count=2, day_count=1)
    store_statuses(store, [(site.name, create_status()) for site in sites], time.time())
    return sites


def click_and_wait(button):
    with button.page.expect_response(lambda response: response.request.method != "GET"):
        button.click()


def submit_menu(row, **values):
    row.locator(".menu summary").click()
    for name, value in values.items():
        field = row.locator(f"[name='{name}']")
        is_select = field.evaluate("field => field.tagName") == "SELECT"
        field.select_option(value) if is_select else field.fill(value)
    click_and_wait(row.get_by_role("button", name="Save"))


def test_settings_are_set_for_a_group_and_overridden_for_a_stream(sites, page, store):
    page.goto(f"/groups/{read_fleet(store).groups[0].id}")
    submit_menu(page.locator("#set-limit"), channel="amps", min="9", max="3")
    expect(page.locator("#set-limit")).to_contain_text("min (9) must not be above its max (3)")
    submit_menu(page.locator("#set-limit"), min="2.5", max="", severity="warning", **{"while": "<b>on</b>"})
    submit_menu(page.locator("#set-unit"), channel="amps", unit="A")
    submit_menu(page.locator("#set-sensitivity"), sensitivity="low")
    expect(page.locator(".limit")).to_contain_text("amps at least 2.5 A while <b>on</b>")
    expect(page.locator("#deliveries .waiting")).to_have_count(2)
    limit = {"min": 2.5, "severity": "warning", "while": "<b>on</b>"}
    expected = {"limits": {"amps": limit}, "units": {"amps": "A"}, "sensitivity": "low"}
    assert [command.settings for command in complete_commands(store)] == [expected] * 2
    page.reload()
    expect(page.locator("#deliveries")).to_contain_text("Applied on 2 of 2 streams")

    page.goto("/streams/1")
    expect(page.locator(".limit")).to_contain_text("from its group")
    click_and_wait(page.locator(".limit button"))
    assert [command.settings["limits"] for command in complete_commands(store)] == [{"amps": []}]
    click_and_wait(page.get_by_role("button", name="Use the group's"))
    expect(page.locator(".limit")).to_have_count(1)
    submit_menu(page.locator("#set-group"), group="fans")
    assert [command.settings for command in complete_commands(store, "no")] == [{"group": "fans"}]

    page.get_by_role("link", name="Inventory and settings").click()
    row = page.locator("#tables li").last
    expect(row).to_contain_text("Refused on site-0: no")
    click_and_wait(row.get_by_role("button", name="Remove"))
    expect(page.locator("#tables li")).to_have_count(1)


def test_inventory_is_on_the_pages_and_in_the_metrics(sites, page):
    for path in ("/inventory", "/gateways/site-0"):
        page.goto(path)
        for text in ("9.9.9", "2 h", "50 of 64 MiB", "61 °C", "3 reports"):
            expect(page.locator("#inventory")).to_contain_text(text)
    metrics = page.request.get("/metrics").text()
    assert 'edgesketch_gateway_info{gateway="site-0",version="9.9.9"} 1.0' in metrics
    assert 'edgesketch_gateway_cpu_temperature_celsius{gateway="site-1"} 61.0' in metrics


def test_stream_is_renamed_relearned_acknowledged_retired_and_deleted(sites, page, store):
    event = Event("e1", "limit", time.time(), None, "amps above 12")
    store_reports(store, [sites[0].create_report(time.time(), 0, events=(event,))])
    page.goto("/streams/1")
    submit_menu(page.locator("#relearn-channel"), channel="pa")
    submit_menu(page.locator("#rename"), name="<i>north</i>")
    expect(page.locator("#rename")).to_contain_text("Waiting for the gateway")
    commands = [(command.action, command.channel, command.name) for command in complete_commands(store)]
    assert commands == [("relearn", "pa", None), ("rename", None, "<i>north</i>")]

    card = page.locator("#event-e1")
    submit_menu(card, note="=<b>Bearing</b> ordered", author="Ana")
    expect(page.locator("h1")).to_have_text("site-0 / <i>north</i>")
    expect(card).to_contain_text("acknowledged")
    expect(card.locator(".notes")).to_contain_text("=<b>Bearing</b> ordered Ana")
    assert [site.urgency for site in read_fleet(store).attention] == ["note"]
    assert "Ana: =<b>Bearing</b> ordered" in page.request.get("/api/events.csv").text()

    for label, site_count in [("Retire", 0), ("Put back in service", 1), ("Retire", 0)]:
        click_and_wait(page.get_by_role("button", name=label))
        assert len(read_fleet(store).attention) == site_count
    with page.expect_navigation(url="**/gateways/site-0"):
        page.get_by_role("button", name="Delete its data").click()
    expect(page.locator("#streams")).to_contain_text("None has reported yet")
