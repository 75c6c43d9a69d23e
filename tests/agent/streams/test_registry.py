"""The report schedule, and the admission and eviction of streams."""

from dataclasses import replace

import numpy as np
import pytest

from agent.memory_plan import MIN_GATEWAY_BYTES
from agent.settings.stream import StreamSettings
from agent.streams.registry import StreamRegistry
from summaries.units import DAY_S
from tests.support.reports import encode_report
from tests.support.simulated_gateway import START_UNIX_S, SimulatedGateway, get_record_only_settings
from transport.limits import MAX_PAYLOAD_BYTES, MAX_STREAM_CHANNELS
from transport.protocol.report import Report
from transport.protocol.stream_settings import Limit
from transport.protocol.topics import TopicKind
from transport.readings import Batch

SIX_CHANNELS = tuple("abcdef")


def get_report_times(site):
    return [round(report.sent_s - START_UNIX_S) for report in site.decode_reports()]


def test_first_reports_are_early_then_every_five_minutes():
    site = SimulatedGateway(stream_settings=get_record_only_settings)
    site.run(1000, 1, lambda: site.add_readings(range(6), SIX_CHANNELS))
    assert get_report_times(site) == [15, 60, 300, 600, 900]


@pytest.mark.parametrize(
    ("gap_s", "max_duration_s", "min_ratio"), [(10, 1800, 3.5), (60, 3600, 1.7), (3600, 4 * DAY_S, 2)]
)
def test_slow_stream_waits_for_compression_ratio(gap_s, max_duration_s, min_ratio):
    registry = StreamRegistry(lambda device: StreamSettings(), memory_bytes=10**6, read_ahead=True)
    values = np.random.default_rng(0).normal(size=(1000, 6))
    outputs = registry.add_batch(Batch(None, SIX_CHANNELS, values, 1.7e9 + gap_s * np.arange(1000.0)))
    _, *reports = (report for output in outputs for report in output.reports if report.readings > 10)
    assert reports
    for report in reports:
        line = "2027-01-05 09:12:40" + ",-12.34" * 6
        assert report.readings * len(line) > min_ratio * len(
            encode_report(Report("pump-7", "0" * 16, (report,)))
        )
        assert report.end_s - report.start_s <= max_duration_s


def test_very_slow_stream_reports_every_four_days():
    site = SimulatedGateway(stream_settings=get_record_only_settings)
    for _ in range(4 * 12):
        site.add_readings([1.0])
        site.run(DAY_S / 4, 300)
    assert [report.readings for report in site.collector.stream_reports] == [1, 3, 8, 16, 16]


def test_requested_interval_applies_to_slow_streams():
    site = SimulatedGateway(stream_settings=get_record_only_settings, report_every_s=120)
    site.run(600, 60, lambda: site.add_readings([1.0]))
    assert get_report_times(site) == [120, 240, 360, 480, 600]


def test_event_expedites_next_report():
    site = SimulatedGateway(stream_settings=lambda device: StreamSettings(limits={"a": Limit(max=5)}))
    site.run(400, 1, lambda: site.add_readings([1.0]))
    site.run(60, 1, lambda: site.add_readings([9.0]))
    (report,) = (report for report in site.decode_reports() if report.streams[0].events)
    assert report.sent_s - report.streams[0].events[0].raised_s < 6
    site.run(60, 1, lambda: site.add_readings([1.0]))
    assert [report.streams[0].state.open_events for report in site.decode_reports()[-3:]] == [0, 1, 0]


@pytest.mark.parametrize("gap_s", [1.0, 10.0, 70.0, 400.0, 3600.0])
def test_intervals_are_independent_of_batch_size_and_read_ahead(gap_s):
    times_s = 1.7e9 + 0.5 + gap_s * np.arange(2000)

    def collect_intervals(batch_rows, read_ahead):
        registry = StreamRegistry(get_record_only_settings, memory_bytes=10**6, read_ahead=read_ahead)
        outputs = []
        for chunk in np.split(times_s, len(times_s) // batch_rows):
            outputs += registry.add_batch(Batch(None, SIX_CHANNELS, np.ones((len(chunk), 6)), chunk))
        outputs += registry.flush()
        return [(report.first_reading, report.readings) for output in outputs for report in output.reports]

    one_by_one = collect_intervals(1, False)
    assert len(one_by_one) > 5 and sum(readings for _, readings in one_by_one) == 2000
    assert (
        one_by_one
        == collect_intervals(2000, True)
        == collect_intervals(125, True)
        == collect_intervals(400, False)
    )


def test_excess_devices_are_rejected_and_existing_stream_continues():
    site = SimulatedGateway(memory_bytes=MIN_GATEWAY_BYTES)
    site.add_readings([1.0], device="healthy")
    for number in range(10_000):
        site.add_readings([1.0], device=f"transient {number}")
    site.add_readings([2.0], device="healthy")
    site.stop()
    rejected_count = site.gateway.counters["no memory for another stream"]
    assert site.collector.reading_count + rejected_count == 10_002 and rejected_count > 9900
    assert [report.readings for report in site.collector.stream_reports if report.device == "healthy"] == [2]
    assert site.decode_reports()[0].counters == {"no memory for another stream": rejected_count}


def test_transient_streams_are_evicted_and_returning_device_is_counted(tmp_path):
    site = SimulatedGateway(tmp_path, memory_bytes=MIN_GATEWAY_BYTES)
    for number in range(500):
        site.add_readings([1.0], device=f"transient {number}")
    admitted_count = len(site.gateway.streams)
    site.run(4 * 3600, 600)
    site.add_readings([5.0], device="real")
    site.add_readings([1.0], device="transient 0")
    site.stop()
    assert site.collector.reading_count == admitted_count + 2
    site.start()
    assert "real" in site.gateway.streams and len(site.gateway.streams) == admitted_count


def test_excess_channels_are_rejected_and_existing_channels_continue():
    site = SimulatedGateway()
    site.add_readings([1.0])
    site.add_readings(np.full(1001, 3.0), ["a", *map(str, range(1000))])
    site.stop()
    assert (
        site.collector.compute_statistics().keys() == {"a"}
        and site.collector.compute_statistics()["a"]["mean"] == 2
    )
    assert sum(site.gateway.counters.values()) == 1


@pytest.mark.parametrize("name", ["a\0", "\udc80", "x" * 257])
def test_invalid_name_is_rejected(name):
    site = SimulatedGateway()
    site.add_readings([1.0], device=name)
    site.add_readings([1.0], [name])
    site.stop()
    assert (site.collector.reading_count, sum(site.gateway.counters.values())) == (0, 2)


def test_stream_with_max_channels_fits_in_one_report():
    site, channels = SimulatedGateway(), [f"{number:0120d}" for number in range(MAX_STREAM_CHANNELS)]
    site.add_readings(np.random.default_rng(0).normal(size=(50, MAX_STREAM_CHANNELS)) * 1e90, channels)
    site.stop()
    assert len(site.collector.compute_statistics()) == MAX_STREAM_CHANNELS
    assert max(map(len, site.get_payloads(TopicKind.REPORT))) <= MAX_PAYLOAD_BYTES


def test_two_hundred_streams_fit_in_default_memory():
    site = SimulatedGateway()
    for device in range(200):
        site.add_readings(range(6), SIX_CHANNELS, str(device))
    assert len(site.gateway.streams) == 200 and not site.gateway.counters


def send_passing_devices(site, numbers):
    for number in numbers:
        site.add_readings([1.0] * 3, device=f"passing {number}")


def test_established_and_configured_streams_keep_slots_and_transient_ones_yield(ram_path, caplog):
    caplog.set_level("INFO")
    site = SimulatedGateway(ram_path, memory_bytes=MIN_GATEWAY_BYTES, configured_devices=("tank*",))
    site.add_readings([1.0] * 50, device="z established")
    site.add_readings([1.0], device="tank 1")
    send_passing_devices(site, range(700))
    site.add_readings([1.0], device="tank 2")
    for iteration in range(3):
        site.run(60, 30)
        site.add_readings([1.0], device="added later")
        send_passing_devices(site, range(1000 + 10 * iteration, 1010 + 10 * iteration))
    site.add_readings([1.0] * 4, tuple("abcd"), device="z established")
    site.run(DAY_S, DAY_S / 2)
    site.add_readings([1.0], device="added later")
    send_passing_devices(site, range(2000, 2100))
    site.stop()
    counts = {"z established": 51, "tank 1": 1, "tank 2": 1, "added later": 3}
    for device, count in counts.items():
        assert sum(each.readings for each in site.collector.stream_reports if each.device == device) == count
    assert "'added later'" in caplog.text and len(caplog.records) < 100
    assert "no memory for another channel" not in site.gateway.counters
    site.settings = replace(site.settings, memory_bytes=MIN_GATEWAY_BYTES * 3 // 4)
    site.start()
    assert site.gateway.streams.keys() > counts.keys()


def test_more_regular_devices_than_slots_do_not_evict_each_other():
    site = SimulatedGateway(memory_bytes=MIN_GATEWAY_BYTES, stream_settings=get_record_only_settings)
    site.run(1200, 60, lambda: [site.add_readings([1.0], device=str(number)) for number in range(60)])
    assert site.gateway.counters.keys() == {"no memory for another stream"}
