"""Each reading is delivered to a collector exactly once, under uplink and clock faults."""

import json
from itertools import pairwise

import numpy as np
import pytest

from agent.delivery.outbox import MAX_SEALED_REPORTS
from agent.settings.stream import StreamSettings
from tests.support.simulated_gateway import (
    COLLECTOR_ONLINE,
    START_UNIX_S,
    FakeCollector,
    SimulatedGateway,
    get_record_only_settings,
)
from transport.limits import MAX_PAYLOAD_BYTES
from transport.protocol import messages, topics
from transport.protocol.topics import TopicKind

DAY_S = 86_400


def feed_readings(site, duration_s, step_s=10, devices=(None,)):
    """Add 10 readings for each of `devices` every `step_s`, and return the total number."""
    site.run(
        duration_s,
        step_s,
        lambda: [site.add_readings(np.arange(10) + site.now_s, device=each) for each in devices],
    )
    return round(duration_s / step_s) * 10 * len(devices)


def announce_collector(site):
    site.gateway.handle_message(*COLLECTOR_ONLINE)
    site.deliver_messages()


def get_status(site):
    return json.loads(site.get_payloads(TopicKind.STATUS)[-1])


def test_each_report_is_sent_once_with_collector():
    site = SimulatedGateway(stream_settings=get_record_only_settings)
    reading_count = feed_readings(site, DAY_S / 4)
    site.stop()
    assert (
        site.collector.reading_count
        == reading_count
        == sum(r.streams[0].readings for r in site.decode_reports())
    )
    assert len(site.get_payloads(TopicKind.RECEIPT_QUERY)) <= len(site.decode_reports()) / 12 + 3
    assert site.gateway.unacknowledged_count == 0
    status = get_status(site)
    assert status.pop("inventory")["outbox_reports"] == 0
    assert status == {"online": False, "run": site.gateway.run_id, "stopped": True}


def test_subscriber_receives_each_interval_once_without_collector(ram_path):
    site = SimulatedGateway(ram_path, stream_settings=get_record_only_settings, outbox_bytes=10_000)
    site.collector = None
    reading_count = feed_readings(site, DAY_S / 2, 60)
    site.set_online(False)
    reading_count += feed_readings(site, 3600, 60)
    site.set_online()
    reading_count += feed_readings(site, DAY_S / 2, 60)
    site.stop()
    stream_reports = [report.streams[0] for report in site.decode_reports()]
    assert all(a.first_reading + a.readings == b.first_reading for a, b in pairwise(stream_reports))
    assert sum(stream_report.readings for stream_report in stream_reports) == reading_count
    assert sum(not report.preview for report in site.decode_reports()) == MAX_SEALED_REPORTS
    assert site.gateway.unacknowledged_count < MAX_SEALED_REPORTS + 40 < len(stream_reports)
    assert len(site.get_payloads(TopicKind.RECEIPT_QUERY)) < 45


def test_shutdown_previews_readings_when_outbox_slots_are_full(tmp_path):
    site = SimulatedGateway(tmp_path, stream_settings=get_record_only_settings, report_every_s=10)
    site.collector = None
    feed_readings(site, 400)
    site.stop()
    site.start()
    site.add_readings([7.0])
    stopped_s = site.now_s
    site.stop()
    assert site.decode_reports()[-1].streams[0].totals.to_statistics()["a"]["mean"] == 7
    assert site.now_s - stopped_s <= 2


def test_late_collector_receives_backlog_and_fault_clears():
    site = SimulatedGateway(stream_settings=get_record_only_settings)
    site.collector = None
    reading_count = feed_readings(site, 60)
    assert "not getting through" in get_status(site)["problems"]["unconfirmed"]
    reading_count += feed_readings(site, DAY_S / 4, 60)
    site.gateway.flush()
    site.collector = FakeCollector()
    announce_collector(site)
    assert site.collector.reading_count == reading_count
    assert "problems" not in get_status(site)


def test_silently_denied_reports_set_fault_and_back_off():
    site = SimulatedGateway(stream_settings=get_record_only_settings)
    handle_message = site.collector.handle_message
    site.collector.handle_message = lambda message, unix_s: (
        None if message.topic.endswith("report") else handle_message(message, unix_s)
    )
    reading_count = feed_readings(site, 3600)
    assert "though a collector answers" in get_status(site)["problems"]["unconfirmed"]
    assert len(site.get_payloads(TopicKind.RECEIPT_QUERY)) < 12
    site.collector.handle_message = handle_message
    site.run(2 * 3600, 60)
    assert (site.collector.reading_count, site.gateway.unacknowledged_count) == (reading_count, 0)


def test_thirty_days_offline_use_bounded_disk_without_loss(ram_path):
    site = SimulatedGateway(ram_path, stream_settings=get_record_only_settings, outbox_bytes=40_000)
    site.set_online(False)
    reading_count, sizes = 0, []
    for _ in range(3):
        reading_count += feed_readings(site, 10 * DAY_S, 900, devices="ab")
        site.stop()
        sizes.append(sum(file.stat().st_size for file in ram_path.iterdir()))
        site.start()
    assert max(sizes) < 120_000
    site.set_online()
    site.run(5)
    assert site.collector.reading_count == reading_count
    assert site.collector.compute_statistics()["a"]["mean"] == pytest.approx(
        (30 * DAY_S - 900) / 2 + 4.5, rel=1e-12
    )
    assert (
        max(stream_report.end_s - stream_report.start_s for stream_report in site.collector.stream_reports)
        < 2 * DAY_S
    )
    assert not any(report.preview for report in site.decode_reports())


def test_restarts_during_outage_drop_nothing_and_keep_counters(ram_path):
    site = SimulatedGateway(ram_path, stream_settings=get_record_only_settings, outbox_bytes=3000)
    site.set_online(False)
    for run in range(12):
        for device in "abcde":
            site.add_readings([run] * 5, device=device)
        site.gateway.increment_counter("bad line")
        site.stop()
        site.now_s += DAY_S
        site.start()
    site.set_online()
    site.run(5)
    assert (site.collector.reading_count, site.collector.uncounted_reading_count) == (300, 0)
    assert site.collector.compute_statistics()["a"]["mean"] == pytest.approx(5.5)
    assert site.decode_reports()[-1].counters == {"bad line": 12}
    for report in site.collector.stream_reports:
        statistics = report.totals.to_statistics()["a"]
        expected_s = [START_UNIX_S + DAY_S * statistics[key] for key in ("min", "max")]
        assert [report.start_s, report.end_s] == pytest.approx(expected_s, abs=1, rel=0)


def test_eight_restarts_with_a_full_pool_fit_in_the_outbox_index(ram_path):
    site = SimulatedGateway(ram_path, stream_settings=get_record_only_settings, memory_bytes=2 * 2**20)
    site.set_online(False)
    for _ in range(8):
        for device in range(45):
            site.add_readings([1.0, 2.0], device=str(device))
        site.stop()
        site.start()
    site.set_online()
    site.run(5)
    assert any(report.merged_ranges for report in site.collector.stream_reports)
    assert (site.collector.reading_count, site.gateway.counters) == (8 * 45 * 2, {})


def test_shutdown_awaits_response_to_its_last_query():
    site = SimulatedGateway(stream_settings=get_record_only_settings)
    first_query = list(iter(site.gateway.pop_message, None))[-1]
    site.add_readings([1.0])
    site.gateway.stop()
    in_transit = list(iter(site.gateway.pop_message, None))
    site.gateway.handle_message(*site.collector.handle_message(first_query, site.unix_s))
    assert site.gateway.pop_message() is None and not site.gateway.is_drained
    for response in filter(None, map(site.collector.handle_message, in_transit)):
        site.gateway.handle_message(*response)
    site.deliver_messages()
    assert site.gateway.is_drained and not site.gateway.unacknowledged_count


def test_outbox_with_too_many_streams_drops_smallest_reports_and_shows_gap(tmp_path):
    site = SimulatedGateway(tmp_path, stream_settings=get_record_only_settings, outbox_bytes=1000)
    site.set_online(False)
    site.add_readings([1.0] * 50, device="established")
    for number in range(20):
        site.add_readings([2.0], device=f"passing {number}")
    site.stop()
    site.is_online = True
    site.start()
    site.run(5)
    dropped_count = site.gateway.counters["readings dropped from a full outbox"]
    assert (
        0 < dropped_count == 70 - site.collector.reading_count == site.collector.uncounted_reading_count < 20
    )


def test_event_only_report_is_retransmitted():
    site = SimulatedGateway(stream_settings=lambda device: StreamSettings(silent_after="10m"))
    feed_readings(site, 300)
    collector, site.collector = site.collector, None
    site.run(900, 10)
    site.collector = collector
    announce_collector(site)
    assert [
        (stream_report.readings, stream_report.events[0].kind)
        for stream_report in collector.stream_reports
        if stream_report.events
    ] == [(0, "silent")]
    assert site.gateway.unacknowledged_count == 0


def test_wide_streams_are_split_into_reports_within_size_limit():
    site, channels = SimulatedGateway(), [f"channel_{number}" for number in range(12)]
    for device in range(60):
        site.add_readings(np.random.default_rng(device).normal(size=(100, 12)), channels, f"device {device}")
    site.stop()
    sizes = [len(payload) for payload in site.get_payloads(TopicKind.REPORT)]
    assert len(sizes) > 1 and max(sizes) <= MAX_PAYLOAD_BYTES
    assert sum(sizes) / 60 < 2800
    assert site.collector.reading_count == 6000


def test_report_times_are_corrected_after_clock_is_set():
    site = SimulatedGateway(stream_settings=get_record_only_settings)
    site.clock_error_s, site.is_online = -START_UNIX_S, False
    site.start()
    feed_readings(site, 600)
    site.clock_error_s = 0.0
    site.run(1)
    site.set_online()
    site.run(1)
    assert site.decode_reports()[0].streams[0].start_s == pytest.approx(START_UNIX_S, abs=0.01)
    assert not any(report.clock_uncertain for report in site.decode_reports())


@pytest.mark.parametrize("error_s", [-START_UNIX_S, -3 * DAY_S, 400 * DAY_S])
def test_collector_corrects_times_from_incorrect_clock(error_s):
    site = SimulatedGateway(stream_settings=get_record_only_settings)
    site.clock_error_s = error_s
    site.start()
    feed_readings(site, 600)
    report, stream_report = site.collector.counted[0]
    assert report.clock_uncertain
    assert stream_report.start_s == pytest.approx(START_UNIX_S, abs=0.01)


def test_backlog_of_earlier_run_keeps_its_times_when_clock_restarts_behind(tmp_path):
    site = SimulatedGateway(tmp_path, stream_settings=get_record_only_settings)
    site.run(1)
    site.set_online(False)
    site.add_readings([1.0])
    site.stop()
    site.now_s, site.clock_error_s, site.is_online = 3 * DAY_S, -3 * DAY_S, True
    site.start()
    site.run(1)
    site.add_readings([2.0], device="stamped by the gateway", times=[site.unix_s + site.clock_error_s])
    site.add_readings([3.0], device="stamped by the sensor", times=[site.unix_s])
    site.run(20)
    site.clock_error_s = 0.0  # NTP steps the clock, which must not be corrected twice.
    site.run(1)
    site.add_readings([4.0])
    site.stop()
    times_s = [round(report.start_s - START_UNIX_S) for report in site.collector.stream_reports]
    assert times_s == [1, 3 * DAY_S + 1, 3 * DAY_S + 1, 3 * DAY_S + 22]


def test_backlog_and_open_event_keep_times_across_downtime(tmp_path):
    site = SimulatedGateway(tmp_path, stream_settings=lambda device: StreamSettings(silent_after="1m"))
    site.set_online(False)
    site.add_readings([1.0])
    site.run(100)
    site.stop()
    site.now_s += DAY_S
    site.is_online = True
    site.start()
    site.add_readings([2.0])
    site.run(30)
    assert [
        round(stream_report.start_s - START_UNIX_S)
        for stream_report in site.collector.stream_reports
        if stream_report.readings
    ] == [
        0,
        DAY_S + 100,
    ]
    raised, cleared = (
        event for stream_report in site.collector.stream_reports for event in stream_report.events
    )
    assert cleared.raised_s == pytest.approx(raised.raised_s, abs=0.01)
    assert cleared.cleared_s == pytest.approx(START_UNIX_S + DAY_S + 100, abs=2)


def test_source_times_are_kept_and_implausible_times_replaced():
    site, hour_ago_s = SimulatedGateway(stream_settings=get_record_only_settings), START_UNIX_S - 3600
    site.add_readings(np.arange(3600), times=hour_ago_s + np.arange(3600))
    site.add_readings([1.0, 2.0], times=[4e9, 12.0])
    site.stop()
    stream_reports = site.collector.stream_reports
    assert (stream_reports[0].start_s, stream_reports[-1].end_s) == (hour_ago_s, START_UNIX_S - 1)
    assert max(stream_report.end_s - stream_report.start_s for stream_report in stream_reports) <= 300
    assert site.collector.reading_count == 3602
    assert site.gateway.counters == {"payload times replaced by the time of arrival": 2}


def test_status_is_republished_after_stale_will_and_duplicate_name_sets_fault():
    site = SimulatedGateway()
    site.deliver_messages()
    site.gateway.handle_message(site.gateway.will.topic, site.gateway.will.payload)
    site.deliver_messages()
    assert [json.loads(payload)["online"] for payload in site.get_payloads(TopicKind.STATUS)] == [True, True]
    duplicate_status = (
        topics.build_topic("site", TopicKind.STATUS),
        messages.encode_message(messages.Status(True, "another")),
    )
    site.gateway.handle_message(*duplicate_status, retained=True)
    assert not site.gateway.active_faults
    site.gateway.handle_message(*duplicate_status)
    site.deliver_messages()
    assert "cloned card" in get_status(site)["problems"]["name clash"]


@pytest.mark.parametrize("kind", [TopicKind.RECEIPT_RESPONSE, TopicKind.COMMANDS, TopicKind.STATUS])
def test_malformed_broker_message_is_counted(kind):
    site = SimulatedGateway()
    site.gateway.handle_message(topics.build_topic("site", kind), b"[" * 50_000)
    assert site.gateway.counters == {"malformed message from the broker": 1}
