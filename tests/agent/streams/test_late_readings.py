"""Late readings land at their own time, and silence is judged by arrival."""

import numpy as np
import pytest

from agent.settings.stream import StreamSettings
from tests.support.simulated_gateway import START_UNIX_S, SimulatedGateway
from transport.protocol.stream_settings import Limit

SETTINGS = StreamSettings(record_only=("*",), silent_after="2m", limits={"b": Limit(max=5)})


@pytest.fixture
def site():
    return SimulatedGateway(stream_settings=lambda device: SETTINGS, report_every_s=300)


def add_at(site, times_s):
    """Add readings whose value is their timestamp."""
    site.add_readings(times_s, times=times_s)


def assert_dated(site, reading_count, max_report_count):
    site.stop()
    reports = [report for report in site.collector.stream_reports if report.readings]
    assert site.collector.reading_count == reading_count and len(reports) <= max_report_count
    for report in reports:
        statistics = report.totals.to_statistics()["a"]
        assert (report.start_s, report.end_s) == pytest.approx(
            (statistics["min"], statistics["max"]), abs=11, rel=0
        )
        assert report.end_s - report.start_s <= 600


@pytest.mark.parametrize("step", [1, -1])
def test_history_in_either_order_is_dated_and_raises_no_silence(site, step):
    for chunk in np.split((START_UNIX_S - 10 * np.arange(3000.0, 0, -1))[::step], 6):
        add_at(site, chunk)
        assert not site.run(1)
    assert_dated(site, 3000, 110)
    assert not any(report.events for report in site.collector.stream_reports)


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_backlog_after_outage_is_dated(site, is_interleaved):
    add_at(site, [site.unix_s])
    [(_, silence)] = site.run(7200, 60)
    for chunk in np.split(START_UNIX_S + 10 * np.arange(1.0, 721), 120):
        add_at(site, chunk)
        if is_interleaved:
            add_at(site, [site.unix_s])
        site.run(1)
    assert_dated(site, 721 + 120 * is_interleaved, 55)
    assert {event.id for report in site.collector.stream_reports for event in report.events} == {silence.id}


def test_stream_that_dies_after_late_reading_is_silent_on_time(site):
    add_at(site, [site.unix_s])
    site.run(10)
    add_at(site, [site.unix_s - 1800])
    assert [event.kind for _, event in site.run(130)] == ["silent"]
    assert site.decode_reports()[-1].streams[0].events


def test_late_reading_is_still_checked_against_limits(site):
    add_at(site, [site.unix_s])
    site.add_readings([9.0] * 5, ["b"], times=site.unix_s - 1800 + np.arange(5))
    assert [event.kind for _, event in site.run(10)] == ["limit"]
