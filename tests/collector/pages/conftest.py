import time

import pytest

from collector.service import Collector
from collector.store.gateways import store_statuses
from collector.store.ingest import store_reports
from summaries.units import DAY_S
from tests.collector.reports import populate_store
from tests.support.processes import wait_until
from transport.protocol.messages import Status
from transport.protocol.report import Event


@pytest.fixture
def collector(store, mosquitto, webhook):
    options = {"listen": ("127.0.0.1", 0), "webhook_url": webhook.url, "alert_debounce_s": 1.5}
    with Collector(store, mosquitto.url, **options) as collector:
        wait_until(lambda: collector.subscriber.broker_error is None)
        yield collector


@pytest.fixture
def page(browser, collector):
    """A page that fails the test on a script error, a CSP violation or a request to another origin."""
    errors = []
    with browser.new_context(base_url=collector.url, locale="en-GB") as context:
        context.set_default_timeout(90_000)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
        page.on(
            "request", lambda request: request.url.startswith(collector.url) or errors.append(request.url)
        )
        yield page
    assert errors == []


@pytest.fixture
def faulty_fleet(store):
    """Five sites over ten days. site-3 has high current in the last two days, and site-1 is offline.

    Its two events are those of a gateway of release 0.1.
    """
    start_s = (time.time() // DAY_S - 10) * DAY_S
    sites = populate_store(store, start_s=start_s)
    fault_s, offsets, samples = start_s + 8 * DAY_S, {"amps": 4.0}, ({"amps": 13.25, "pa": 101_400.0},)
    events = (
        Event("e1", "novelty", fault_s, None, "Novel readings: amps high by 4", offsets, None, samples),
        Event("e2", "new_mode", fault_s + 60, None, "New mode 7: amps high by 4", offsets, 7, samples),
    )
    for site in sites:
        fault = {"offset": (4, 0), "events": events} if site is sites[3] else {}
        store_reports(store, site.create_reports(2, fault_s, **fault))
    store_statuses(store, [(site.name, Status(site is not sites[1], "a1")) for site in sites], time.time())
    return sites
