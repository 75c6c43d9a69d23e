"""Commands from the pages, and the pages' updates while a form is in use."""

import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from collector.store.gateways import read_pending_commands
from collector.store.ingest import store_reports
from summaries.modes.mode import Mode
from summaries.units import DAY_S
from tests.collector.pages.actions import complete_commands, submit_mode_name, wait_until_ready
from tests.collector.reports import CHANNELS, IDLE, RUNNING, START_S, ReportFactory, populate_store
from transport.protocol.report import Event, StreamState


def create_mode(mode_id, centre, name=None):
    return Mode(
        mode_id, 0.5, dict(zip(CHANNELS, centre, strict=True)), dict.fromkeys(CHANNELS, 0.2), "a mode", name
    )


def test_command_progress_is_shown_at_its_button(page, store):
    populate_store(store, site_count=1, day_count=1)
    page.goto("/streams/1")
    page.on("dialog", lambda dialog: dialog.accept())
    row = page.locator("#relearn")
    for error, expected in [("no model", "Refused by site-0: no model"), (None, "Done")]:
        row.get_by_role("button").click()
        expect(row).to_contain_text("Waiting for the gateway")
        expect(row.get_by_role("button")).to_be_disabled()
        assert page.request.post("/api/streams/1/commands", data={"action": "relearn"}).ok
        assert len(complete_commands(store, error)) == 1
        expect(row).to_contain_text(expected)

    mode = page.locator("#mode-7")
    submit_mode_name(mode, "zero\u200bwidth")
    expect(mode.locator("output")).to_contain_text("Refused: a mode's name must be printable")
    for name in ("on", "on", "off", "on"):
        submit_mode_name(mode, name)
        expect(mode.locator("output:visible")).to_contain_text("Waiting for the gateway")
    assert [command.name for command in complete_commands(store)] == ["on", "off", "on"]


@pytest.mark.parametrize("action", ["accept_mode", "accept_event"])
def test_muted_event_can_be_accepted_and_its_site_leaves_the_list(faulty_fleet, page, store, action):
    site, fault_s = faulty_fleet[3], (time.time() // DAY_S - 2) * DAY_S

    def send_events(*events):
        state = StreamState(7, open_events=None if events[0].cleared_s is None else 0)
        store_reports(
            store, [site.create_report(time.time() - 1, 1, preview=True, events=events, state=state)]
        )

    event = Event("e2", "new_mode", fault_s + 60, None, "New mode 7: amps high by 4", {"amps": 4.0}, 7)
    if action == "accept_event":
        event = replace(event, id="e3", kind="novelty", started_s=fault_s)
        send_events(event)
    page.goto("/streams/4")
    card = page.locator(f"#raised #event-{event.id}")
    card.get_by_role("button", name="Mute").click()
    expect(card).to_contain_text("muted")
    complete_commands(store)
    send_events(replace(event, cleared_s=time.time()))
    expect(card).not_to_contain_text("still raised")
    expect(page.locator("#peers b")).to_have_class("odd")

    card.get_by_role("button", name="Accept as normal").click()
    expect(card).to_contain_text("Waiting for the gateway")
    assert [command.action for command in complete_commands(store)] == [action]
    expect(card.locator(".tag")).to_have_text(["alarm", "accepted as normal"])
    expect(page.locator("#peers")).to_contain_text("accepted as normal")
    page.goto("/")
    wait_until_ready(page)
    expect(page.locator("#attention h3 a")).to_have_text(["site-1"])
    expect(page.locator("#events")).to_contain_text("accepted as normal")


def test_accept_event_is_never_queued_for_a_released_gateway(faulty_fleet, client, store):
    for event_id, status in [("e1", 409), ("absent", 404)]:
        response = client.post("/api/streams/4/commands", json={"action": "accept_event", "event": event_id})
        assert response.status_code == status
    assert read_pending_commands(store, None) == {}


@pytest.mark.parametrize("aware_count", [2, 0])
def test_group_mode_name_is_shown_for_streams_with_no_such_mode(page, store, aware_count):
    for index in range(5):
        fields = (
            {} if index < aware_count else {"modes": (create_mode(7, RUNNING),), "mode_readings": {7: 40}}
        )
        store_reports(store, ReportFactory(f"room-{index}", index).create_reports(2, **fields))
    page.goto(f"/groups/{page.request.get('/api/fleet').json()['groups'][0]['id']}")
    row = page.locator("#modes li", has_text="25%")
    submit_mode_name(row, "door open")
    expect(row).to_contain_text("Waiting for 2 of 2 gateways" if aware_count else "Done")
    expect(page.locator("#streams .legend")).to_contain_text(["door open 25%"] * 5)
    page.goto("/streams/5")
    expect(page.locator("#shares")).to_contain_text("door open 25%")


def test_history_keeps_its_mode_names_after_relearning(page, store):
    site = ReportFactory("a")
    store_reports(
        store, site.create_reports(1, modes=(create_mode(7, RUNNING), create_mode(8, IDLE, "idle")))
    )
    relearned = {"modes": (create_mode(9, RUNNING),), "mode_readings": {9: 40}, "state": StreamState(9)}
    store_reports(store, site.create_reports(1, START_S + DAY_S, **relearned))
    page.goto("/streams/1")
    running_title = "amps high, pa high"
    expect(page.locator("#timeline .legend li")).to_have_text([running_title, "idle", running_title])
    expect(page.locator("#shares")).to_contain_text("idle")


def test_page_updates_around_an_open_form_which_stays_with_its_mode(page, store):
    site = ReportFactory("a")
    store_reports(store, site.create_reports(1))
    page.goto("/streams/1")
    page.locator("#mode-8 summary").click()
    page.locator("#mode-8").get_by_label("Name").click()
    page.keyboard.type("id")
    modes = create_mode(9, (5.0, 101_000.0)), create_mode(8, IDLE), create_mode(7, RUNNING)
    event = Event("e1", "stuck", time.time(), None, "amps stuck")
    store_reports(store, [site.create_report(time.time() - 300, modes=modes, events=(event,))])
    expect(page.locator("#raised")).to_contain_text("amps stuck")
    expect(page.locator("#modes li").first).to_have_id("mode-9")
    page.keyboard.type("le")
    with page.expect_response("**/commands"):
        page.keyboard.press("Enter")
    assert [(command.mode, command.name) for command in complete_commands(store)] == [(8, "idle")]


def test_page_updates_while_the_search_box_has_the_focus(page, store):
    populate_store(store, site_count=1, day_count=1)
    page.goto("/?find=site")
    page.get_by_role("searchbox").fill("typed")
    store_reports(store, ReportFactory("site-new").create_reports(1))
    expect(page.locator("#gateways")).to_contain_text("site-new")
    expect(page.get_by_role("searchbox")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("typed")
