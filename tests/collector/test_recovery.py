"""Gaps, refills and clock skew, with real collectors on a real broker."""

import sqlite3
import time
from contextlib import closing

import msgspec
import pytest

from collector.service import Collector
from collector.store import open_store
from collector.store.ingest import store_reports, store_run_totals
from summaries.units import DAY_S
from tests.collector.reports import START_S, ReportFactory, on_both_databases, read_fleet
from tests.support.agent_process import AgentProcess
from tests.support.brokers import RecordingClient
from tests.support.processes import wait_until
from transport.protocol import messages, topics
from transport.protocol.receipts import decode_receipt_query, encode_receipt_query
from transport.protocol.report import Event, RunRange
from transport.protocol.report_codec import SendTimeBound


def get_counts(store):
    return [(gateway.readings, gateway.uncounted_readings) for gateway in read_fleet(store).gateways]


def set_send_time(received, sent_s):
    return received._replace(
        payload=msgspec.msgpack.encode(msgspec.msgpack.decode(received.payload) | {"sent": sent_s})
    )


@on_both_databases
def test_gap_is_shown_at_start_middle_and_end_of_run_until_it_is_filled(store):
    reports = ReportFactory("a").create_reports(2)
    store_reports(store, [reports[1], reports[4]])
    assert get_counts(store) == [(80, 120)]
    store_run_totals(
        store, [("a", decode_receipt_query(encode_receipt_query(1, [], {"a1": 320, "lost": 7})))]
    )
    assert get_counts(store) == [(80, 247)]
    assert "247 readings are not counted" in read_fleet(store).attention[0].reasons[0].text
    store_reports(store, reports)
    assert get_counts(store) == [(320, 7)]


def test_numbers_skipped_after_eviction_are_no_gap(store):
    site = ReportFactory("a")
    store_reports(
        store, [site.create_report(START_S), site.create_report(START_S + 300, first_reading=900, notice=900)]
    )
    assert get_counts(store) == [(80, 0)]


@pytest.mark.parametrize(("is_merge_first", "expected"), [(True, (40, 0)), (False, (25, 15))])
def test_merge_of_runs_is_deduplicated_against_its_originals(store, is_merge_first, expected):
    original = ReportFactory("a").create_report(START_S, reading_count=25)
    ranges = RunRange("a1", 0, 25), RunRange("b2", 0, 15)
    merged = ReportFactory("a", run="c3-merged").create_report(
        START_S, first_reading=70, merged_ranges=ranges
    )
    store_reports(store, [merged, original, merged] if is_merge_first else [original, merged, merged])
    assert get_counts(store) == [expected]


@pytest.mark.parametrize(
    ("run", "drained_ago_s", "expected_skew_s"), [("a1", 1, -3 * DAY_S), ("a1", 4 * DAY_S, 0), ("b2", 1, 0)]
)
def test_old_send_time_is_skew_only_in_current_run_and_without_broker_backlog(
    store, run, drained_ago_s, expected_skew_s
):
    sent_s = time.time() - 3 * DAY_S
    received = set_send_time(ReportFactory("a").create_report(sent_s - 300), sent_s)
    store_reports(store, [received._replace(send_time_bound=SendTimeBound(run, time.time() - drained_ago_s))])
    [gateway] = read_fleet(store).gateways
    assert (gateway.clock_ahead_s, gateway.clock_uncertain) == (
        pytest.approx(expected_skew_s, rel=1e-3),
        bool(expected_skew_s),
    )


def test_event_from_uncorrected_slow_clock_is_redated_and_alerted(store, mosquitto):
    with (
        Collector(store, mosquitto.url, listen=("127.0.0.1", 0), alert_debounce_s=0.1) as collector,
        RecordingClient(mosquitto.url, topics.ALERTS) as client,
    ):
        wait_until(lambda: collector.subscriber._backlog.drained_s > 0)
        sent_s = time.time() - 3 * DAY_S
        report = ReportFactory("a").create_report(
            sent_s - 300, events=(Event("1", "limit", sent_s, message="hot"),)
        )
        client.publish_and_flush("edgesketch/a/status", messages.encode_message(messages.Status(True, "a1")))
        client.publish_and_flush("edgesketch/a/report", set_send_time(report, sent_s).payload)
        assert b"hot" in wait_until(client.get_payloads)[0]
    assert "behind" in str(read_fleet(store).attention)


def test_agent_with_slow_clock_refills_restored_and_second_stores(mosquitto, tmp_path):
    def run_collector(name, condition):
        with (
            open_store(f"sqlite:///{tmp_path}/{name}") as store,
            Collector(store, mosquitto.url, listen=("127.0.0.1", 0)),
        ):
            wait_until(lambda: condition(store))
            return read_fleet(store, since_s=started_s - 60).gateways

    started_s = time.time()
    with AgentProcess(tmp_path / "site", mosquitto.url) as agent:
        agent.set_wall_clock(started_s - 3 * DAY_S)
        agent.start("--report-every", "0.5s")
        agent.send_readings(100)
        run_collector("fleet.db", lambda store: get_counts(store) == [(100, 0)])
        with closing(sqlite3.connect(tmp_path / "fleet.db")) as source:
            source.execute("VACUUM INTO ?", [str(tmp_path / "restored.db")])
        agent.send_readings(200)
        run_collector("staging.db", lambda store: get_counts(store) == [(300, 0)])
        [gateway] = run_collector("restored.db", lambda store: get_counts(store) == [(300, 0)])
    assert gateway.clock_uncertain and gateway.readings == 300
