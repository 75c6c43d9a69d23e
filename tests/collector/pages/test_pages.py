"""Browser tests of each page, in Chromium."""

import re
import time
from urllib.parse import quote

from playwright.sync_api import expect

from collector.store.gateways import read_pending_commands
from collector.store.ingest import ReceivedReport, store_reports
from summaries.modes.mode import Mode
from summaries.units import DAY_S, HOUR_S
from summaries.usage.statistics import Usage
from tests.collector.pages.actions import get_chart_traces, submit_mode_name, submit_range
from tests.collector.reports import START_S, ReportFactory, populate_store
from transport.protocol.report import Event


def test_empty_page_shows_setup_steps_and_updates_on_first_report(page, store, mosquitto):
    page.goto("/")
    expect(page.locator("h1")).to_have_text("Connect the first gateway")
    expect(page.locator("pre", has_text="edgesketch agent")).to_contain_text(f"--broker {mosquitto.url}")
    store_reports(store, [ReportFactory("first").create_report(time.time() - 300)])
    expect(page.locator("#gateways")).to_contain_text("first")


def test_fleet_page_ranks_sites_and_shows_their_issues(faulty_fleet, page):
    page.goto("/")
    ((peers, site),) = get_chart_traces(page)
    expect(page.locator("h1")).to_have_text("2 sites need a visit")
    expect(page.locator("#attention")).to_contain_text("4 of 5 gateways online")
    expect(page.locator("#attention h3 a")).to_have_text(["site-3", "site-1"])
    faulty, offline = page.locator("#attention article").all()
    expect(faulty.locator("li")).to_have_text(
        [
            re.compile("New mode 7: amps high by 4\\s+alarm\\s+New only here"),
            re.compile("Has moved away from its peers"),
        ]
    )
    expect(offline).to_contain_text("lost its power or its network")
    assert (round(site["y"][-1]), round(max(filter(None, peers["y"])))) == (11, 7)
    running = page.request.get("/api/fleet").json()["groups"][0]["modes"][0]
    expect(page.locator("#gateways tr", has_text="site-0")).to_contain_text(running["description"])


def test_group_page_selects_axes_and_names_a_mode_on_all_gateways(page, store):
    populate_store(store, site_count=3, day_count=2)
    page.goto("/")
    page.get_by_role("link", name="amps, pa").click()
    assert len(get_chart_traces(page)[0]) == 2
    expect(page.locator("#streams .bar")).to_have_text(["75%25%"] * 3)
    for channel in ("amps", "pa"):
        with page.expect_navigation():
            page.get_by_label("Across").select_option(channel)
        assert (min(get_chart_traces(page)[0][0]["x"]) > 100_000) == (channel == "pa")

    submit_mode_name(page.locator("#modes li", has_text="75%"), "full load")
    named = {name: (c.mode, c.name) for name, (c,) in read_pending_commands(store, None).items()}
    assert named == dict.fromkeys(["site-0", "site-1", "site-2"], (7, "full load"))


def test_stream_page_shows_history_and_sends_commands(faulty_fleet, page, store):
    page.goto("/")
    page.locator("#attention").get_by_role("link", name="site-3").click()
    (timeline,) = get_chart_traces(page, "#timeline")
    assert [set(mode["y"]) for mode in timeline] == [{0.75}, {0.25}]
    (_, amps), _ = get_chart_traces(page, "#ranges")
    assert (round(amps["y"][0]), round(amps["y"][-1])) == (7, 11)
    expect(page.locator("#peers")).to_contain_text("Has changed: amps up by")
    new_mode = page.locator("#raised article", has_text="New mode 7")
    new_mode.get_by_text("Sample readings").click()
    expect(new_mode.get_by_role("cell", name="13.25")).to_be_visible()

    new_mode.get_by_role("button", name="Accept as normal").click()
    expect(new_mode).to_contain_text("Waiting for the gateway")
    new_mode.get_by_role("button", name="Mute").click()
    expect(new_mode).to_contain_text("muted")
    for action in ("dismiss", "accept"):
        page.once("dialog", lambda dialog, action=action: getattr(dialog, action)())
        page.get_by_role("button", name="Learn again").click()
    expect(page.locator("#relearn")).to_contain_text("Waiting for the gateway")
    sent = [
        (command.action, command.mode, command.event)
        for command in read_pending_commands(store, None)["site-3"]
    ]
    assert sent == [("accept_mode", 7, None), ("mute_event", None, "e2"), ("relearn", None, None)]


def test_gateway_page_shows_issues_and_retires_and_deletes(page, store):
    populate_store(store, site_count=2, day_count=1)
    store_reports(store, [ReceivedReport("site-0", b"\x81\xa7version\x09", time.time())])
    page.goto("/")
    page.locator("#attention").get_by_role("link", name="site-0").click()
    expect(page.locator("article")).to_contain_text("Some of its reports were set aside")
    expect(page.locator("#set-aside")).to_contain_text("upgrade edgesketch")
    page.get_by_role("button", name="Retire").click()
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete its data").click()
    expect(page.locator("#gateways td:first-child")).to_have_text(["site-1"])


def test_compare_page_shows_shifts_and_explains_an_invalid_range(faulty_fleet, page):
    page.goto("/")
    page.get_by_role("link", name="Compare").click()
    expect(page.locator("table", has_text="moved most").get_by_role("link")).to_have_text(["site-3"])
    submit_range(page, "last week", "")
    expect(page.locator("main")).to_contain_text("'last week' is not a time")


def test_names_are_escaped_and_fit_a_mobile_viewport_in_dark_mode(page, store):
    name = "<img src=x onerror=alert(1)>\"'?&%{y}"
    link = f'<a href="/x">{name}</a>' + "w" * 60
    now_s = time.time()
    event = Event(name, "limit", now_s - HOUR_S, None, link, {link: 1.0}, None, ({link: 2.0},))
    for n, gateway in enumerate([name, "b", "c"]):
        site = ReportFactory(gateway, n, device=link, channels=(link, "items"))
        fields = {"group": name, "units": {link: name}, "events": () if n else (event,)}
        store_reports(store, site.create_reports(10, now_s - 10 * DAY_S, **fields))
    group = page.request.get("/api/fleet").json()["groups"][0]["id"]
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    for path in ("/", f"/groups/{group}", "/streams/1", f"/gateways/{quote(name, safe='')}", "/compare"):
        page.goto(path)
        expect(page.locator("main")).to_contain_text(link)
        if path.startswith("/groups"):
            expect(page.locator(".infolayer")).to_contain_text(f"{link} ({name})")
        assert page.locator('main img, main a[href="/x"], main svg a').count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 25)")


def test_page_shows_a_banner_when_its_data_is_stale(page, store, mosquitto):
    populate_store(store, site_count=1, day_count=1)
    page.goto("/")
    mosquitto.kill()
    expect(page.locator("main .banner")).to_contain_text("This page may be out of date")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("The collector does not answer")


def test_shares_are_by_time_for_the_range_and_equal_on_every_page(page, store):
    """On the last day the load is on for 4% of the time, and a two-minute fault has 44% of the readings."""
    site = ReportFactory("a")
    store_reports(store, site.create_reports(2, reading_count=200))
    fault_s, usage = START_S + 3 * DAY_S - 120, Usage({7: 0.04 * DAY_S, 8: 0.96 * DAY_S - 120})
    fault = {"offset": (30, 500), "modes": (), "mode_readings": {-1: 400}, "usage": Usage({-1: 120.0})}
    last_day = site.create_report(START_S + 2 * DAY_S, DAY_S - 120, reading_count=500, usage=usage)
    store_reports(store, [last_day, site.create_report(fault_s, 120, reading_count=400, **fault)])
    group_id = page.request.get("/api/fleet").json()["groups"][0]["id"]
    for path, selector in [
        ("/streams/1", "#shares .legend .quiet"),
        (f"/groups/{group_id}", "#streams .legend .quiet"),
        ("/", "#groups .legend .quiet"),
        ("/compare", "td:has(.chip) + td + td"),
    ]:
        page.goto(f"{path}?since=2015-01-03&until=2015-01-04")
        expect(page.locator(selector)).to_have_text(["96%", "4.0%", "0.1%", "<0.1%"])


def test_stream_page_uses_its_groups_titles_and_names_a_mode_that_its_gateway_lacks(page, store):
    site = ReportFactory("a")
    store_reports(store, site.create_reports(2, reading_count=200))
    running = Mode(7, 1.0, {"amps": 9.0, "pa": 101_400.0}, {"amps": 0.2, "pa": 2.0}, "the only mode")
    other = ReportFactory("b").create_reports(2, reading_count=200, modes=(running,), mode_readings={7: 200})
    store_reports(store, other)
    running_title, idle_title = (
        mode["description"] for mode in page.request.get("/api/fleet").json()["groups"][0]["modes"]
    )
    page.goto("/streams/2")
    expect(page.locator("#timeline .legend li")).to_have_text([running_title])
    expect(page.locator("#mode-7 b")).to_have_text(running_title)
    expect(page.locator("#unmatched-modes")).to_contain_text(idle_title)
