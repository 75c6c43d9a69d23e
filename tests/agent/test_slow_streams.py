"""An hourly stream reports every few days, and its gateway never looks overdue."""

from itertools import pairwise

import numpy as np

from collector.parameters import GATEWAY_HEALTH
from summaries.units import DAY_S, HOUR_S
from tests.support.simulated_gateway import SimulatedGateway, get_record_only_settings

CHANNELS = tuple(f"channel_{index}" for index in range(11))


def run_stream(period_s, day_count):
    site, rng = SimulatedGateway(stream_settings=get_record_only_settings), np.random.default_rng(0)
    for _ in range(round(day_count * DAY_S / period_s)):
        site.add_readings(rng.normal(size=len(CHANNELS)), CHANNELS)
        site.run(period_s, 300)
    return site


def test_hourly_stream_reports_within_four_days_with_daily_heartbeats():
    site = run_stream(HOUR_S, 16)
    reading_counts = [report.readings for report in site.collector.stream_reports]
    assert reading_counts[:3] == [1, 23, 48] and all(72 < count <= 96 for count in reading_counts[3:])
    sent_s = [report.sent_s for report in site.decode_reports()] + [site.unix_s]
    assert max(later - earlier for earlier, later in pairwise(sent_s)) < GATEWAY_HEALTH.max_report_timeout_s
    assert all(report.preview for report in site.decode_reports() if not report.streams)
    site.stop()
    assert site.collector.reading_count == 16 * 24


def test_stream_that_fills_a_report_within_a_day_needs_no_heartbeat():
    assert all(report.streams for report in run_stream(HOUR_S / 4, 5).decode_reports())


def test_gateway_without_readings_sends_no_heartbeat():
    site = SimulatedGateway()
    site.run(3 * DAY_S, HOUR_S)
    assert site.decode_reports() == []
