"""Alert debouncing, deduplication and retries."""

import json
import time

from collector.alerts import AlertDispatcher, create_webhook_destination
from collector.service import Collector
from collector.store.broker_status import store_broker_status
from collector.store.gateways import (
    create_command,
    delete_gateway,
    enqueue_commands,
    set_retired,
    store_statuses,
)
from collector.store.ingest import store_reports
from tests.collector.reports import START_S, ReportFactory, on_both_databases
from tests.support.brokers import RecordingClient
from tests.support.processes import wait_until
from transport.protocol import topics
from transport.protocol.messages import Status
from transport.protocol.report import Event

DEBOUNCE_S = 15


class AlertHarness:
    """Runs two alert dispatchers on one store with a fake clock."""

    def __init__(self, store, webhook):
        self.now_s = time.time()
        self._dispatchers = [
            AlertDispatcher(store, [create_webhook_destination(webhook.url)], DEBOUNCE_S) for _ in range(2)
        ]

    def advance_time(self, duration_s):
        for _ in range(duration_s // 5):
            self.now_s += 5
            for dispatcher in self._dispatchers:
                dispatcher.dispatch_alerts(self.now_s)


def create_stuck_report(site, at_s, cleared_s=None, message="amps stuck"):
    return site.create_report(at_s - 300, events=(Event("e1", "stuck", at_s, cleared_s, message),))


@on_both_databases
def test_concurrent_events_are_batched_into_one_alert(store, webhook):
    harness, sites = AlertHarness(store, webhook), [ReportFactory(f"site-{n}") for n in range(8)]
    for batch in (sites[:4], sites[4:]):
        store_reports(store, [create_stuck_report(site, time.time()) for site in batch])
        harness.advance_time(10)
    harness.advance_time(120)
    (alert,) = webhook.alerts
    assert (alert["raised"], alert["sites"], len(alert["items"])) == (8, 8, 8)
    assert alert["text"].startswith("8 sites: 8 raised, 0 cleared\nsite-0: amps stuck\n")


@on_both_databases
def test_failed_webhook_deliveries_are_retried_in_order(store, webhook):
    harness, site, webhook.status = AlertHarness(store, webhook), ReportFactory("a"), 500
    for cleared_s in (None, time.time()):
        store_reports(store, [create_stuck_report(site, time.time(), cleared_s, "<!channel> @all\nstuck")])
        harness.advance_time(60)
    webhook.status = 200
    harness.advance_time(60)
    texts = [alert["text"] for alert in webhook.alerts]
    assert texts == ["a: ‹!channel› ＠all stuck", "a: over: ‹!channel› ＠all stuck"]


@on_both_databases
def test_status_change_alerts_only_after_the_debounce_period(store, webhook):
    harness = AlertHarness(store, webhook)
    for online, duration_s in [(True, 30), (False, 10), (True, 30), (False, 30), (True, 30)]:
        store_statuses(store, [("a", Status(online, "a1"))], harness.now_s)
        harness.advance_time(duration_s)
    transitions = [(item["kind"], item["state"]) for alert in webhook.alerts for item in alert["items"]]
    assert transitions == [("offline", "raised"), ("offline", "cleared")]


def test_expired_muted_and_retired_events_raise_no_alert(store, webhook):
    harness = AlertHarness(store, webhook)
    reports = [
        create_stuck_report(ReportFactory(name), harness.now_s) for name in ("muted", "retired", "live")
    ]
    store_reports(store, [create_stuck_report(ReportFactory("old"), START_S), *reports])
    enqueue_commands(store, [("muted", create_command(action="mute_event", event="e1"))], harness.now_s)
    set_retired(store, "retired", harness.now_s)
    harness.advance_time(60)
    assert [alert["text"] for alert in webhook.alerts] == ["live: amps stuck"]


def test_collector_sends_alerts_to_mqtt_and_the_webhook(store, mosquitto, webhook):
    options = {"listen": ("127.0.0.1", 0), "webhook_url": webhook.url, "alert_debounce_s": 0.1}
    with (
        RecordingClient(mosquitto.url, topics.ALERTS) as listener,
        Collector(store, mosquitto.url, **options) as collector,
    ):
        wait_until(lambda: collector.subscriber.broker_error is None)
        listener.publish_and_flush(
            "edgesketch/a/report", create_stuck_report(ReportFactory("a"), time.time()).payload
        )
        wait_until(lambda: listener.get_payloads() and webhook.alerts)
        assert [json.loads(payload) for payload in listener.get_payloads()] == webhook.alerts
    assert webhook.alerts[0]["text"] == "a: amps stuck"


def list_transitions(webhook):
    return [
        (item["gateway"], item["kind"], item["state"]) for alert in webhook.alerts for item in alert["items"]
    ]


@on_both_databases
def test_gateway_that_stays_away_after_a_broker_outage_is_alerted(store, webhook):
    harness = AlertHarness(store, webhook)
    store_statuses(store, [(name, Status(True, "a1")) for name in ("earlier", "back", "away")], harness.now_s)
    store_statuses(store, [("earlier", Status(False, "a1"))], harness.now_s)
    harness.advance_time(30)
    store_statuses(store, [(name, Status(False, "a1")) for name in ("back", "away")], harness.now_s)
    store_broker_status(store, harness.now_s, is_connected=False)
    harness.advance_time(60)
    store_broker_status(store, harness.now_s, is_connected=True)
    harness.advance_time(60)
    store_statuses(store, [("back", Status(True, "a1"))], harness.now_s)
    harness.advance_time(150)
    assert list_transitions(webhook) == [
        ("earlier", "offline", "raised"),
        ("", "broker", "raised"),
        ("", "broker", "cleared"),
        ("away", "offline", "raised"),
    ]


@on_both_databases
def test_retirement_and_deletion_clear_open_alerts_and_restoration_raises_them(store, webhook):
    harness = AlertHarness(store, webhook)
    store_reports(store, [create_stuck_report(ReportFactory("a"), time.time())])
    store_statuses(store, [("a", Status(False, "a1"))], harness.now_s)
    for update_gateway, state in [
        (lambda: None, "raised"),
        (lambda: set_retired(store, "a", harness.now_s), "cleared"),
        (lambda: set_retired(store, "a", None), "raised"),
        (lambda: delete_gateway(store, "a"), "cleared"),
    ]:
        webhook.alerts.clear()
        update_gateway()
        harness.advance_time(30)
        assert sorted(list_transitions(webhook)) == [("a", "offline", state), ("a", "stuck", state)]
