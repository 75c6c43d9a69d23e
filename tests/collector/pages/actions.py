"""Steps that the browser tests share."""

import time

from playwright.sync_api import expect

from collector.store.gateways import read_pending_commands, store_command_results
from transport.protocol.messages import CommandResults

expect.set_options(timeout=90_000)


def wait_until_ready(page):
    expect(page.locator("main")).to_have_attribute("data-ready", "true")


def get_chart_traces(page, selector="main"):
    """Wait until the page is ready, and return the Plotly traces of each chart under `selector`."""
    wait_until_ready(page)
    expect(page.locator(f"{selector} [data-chart] .main-svg").first).to_be_attached()
    return page.locator(f"{selector} [data-chart]").evaluate_all("charts => charts.map(chart => chart.data)")


def submit_range(page, since, until):
    page.get_by_text("Range…").click()
    page.get_by_label("From", exact=True).fill(since)
    page.get_by_label("Until", exact=True).fill(until)
    with page.expect_navigation():
        page.get_by_role("button", name="Show").click()


def submit_mode_name(row, name):
    row.locator("summary").click()
    row.get_by_label("Name").fill(name)
    with row.page.expect_response(lambda response: response.request.method == "POST"):
        row.get_by_role("button", name="Save").click()


def complete_commands(store, error=None):
    """Store `error` as the result of every pending command, and return those commands."""
    pending = read_pending_commands(store, None)
    for gateway, commands in pending.items():
        results = CommandResults({command.id: error for command in commands})
        store_command_results(store, gateway, results, time.time())
    return [*commands for commands in pending.values()]
