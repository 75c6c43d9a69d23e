"""Synthetic reports with known ground truth, and assertions on the stored result."""

import time
from dataclasses import replace

import numpy as np
import pytest

from collector.analysis.fleet_analysis import analyze_fleet
from collector.store.ingest import ReceivedReport, store_reports
from collector.time_range import TimeRange
from collector.views.fleet import build_fleet_view
from summaries.core.compression import compress_rows
from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.modes.mode import Mode
from summaries.units import DAY_S
from tests.support.reports import encode_report
from transport.protocol.messages import COMMAND_SET, HostHealth, Inventory, Status
from transport.protocol.report import Report, StreamReport, StreamState

START_S = 1_420_070_400.0  # 2015-01-01T00:00Z
CHANNELS = ("amps", "pa")
IDLE, RUNNING = (1.0, 101_325.0), (9.0, 101_400.0)

on_both_databases = pytest.mark.parametrize("store", ["sqlite", "postgresql"], indirect=True)


class ReportFactory:
    """Generates one stream's reports. A quarter of the readings are at `IDLE`, and the rest at `RUNNING`."""

    def __init__(self, name, seed=0, *, device=None, channels=CHANNELS, run="a1"):
        self.name, self.device, self.channels, self.run = name, device, channels, run
        self._random = np.random.default_rng(seed)
        self.sent = []
        """The midpoint and readings of each interval, excluding previews."""
        self.first_reading = 0

    def create_report(
        self, start_s, duration_s=300.0, *, reading_count=40, offset=0.0, preview=False, **fields
    ):
        is_idle = np.arange(reading_count) % 4 == 0
        values = (
            np.where(is_idle[:, None], IDLE, RUNNING)
            + self._random.normal(0, (0.2, 2), (reading_count, 2))
            + offset
        )
        modes = tuple(
            Mode(
                mode_id,
                share,
                dict(zip(self.channels, np.add(centre, offset).tolist(), strict=True)),
                dict.fromkeys(self.channels, 0.2),
                description,
            )
            for mode_id, share, centre, description in [
                (7, 0.75, RUNNING, "amps high"),
                (8, 0.25, IDLE, "amps low"),
            ]
        )
        stream_report = StreamReport(
            self.device,
            self.first_reading,
            reading_count,
            start_s,
            start_s + duration_s,
            ChannelTotals.from_readings(self.channels, values),
            compress_rows(MicroClusters.from_readings(self.channels, values), 20),
            modes,
            {7: int((~is_idle).sum()), 8: int(is_idle.sum())},
            StreamState(7, start_s),
        )
        if not preview:
            self.first_reading += reading_count
            self.sent.append((start_s + duration_s / 2, values))
        report = Report(self.name, self.run, (replace(stream_report, **fields),), preview)
        return ReceivedReport(self.name, encode_report(report), time.time())

    def get_readings(self, since_s=-np.inf, until_s=np.inf):
        return np.concatenate([values for at_s, values in self.sent if since_s <= at_s < until_s])

    def create_reports(self, day_count, start_s=START_S, *, reports_per_day=4, **options):
        duration_s = DAY_S / reports_per_day
        return [
            self.create_report(start_s + n * duration_s, duration_s, **options)
            for n in range(day_count * reports_per_day)
        ]


def create_status(run="a1"):
    """Return the status of an online gateway that allows remote settings."""
    host = HostHealth(50 * 2**20, 64 * 2**20, 10**9, 61.0)
    return Status(True, run, inventory=Inventory("9.9.9", COMMAND_SET, True, 7200, 3, host))


def read_fleet(store, since_s=None, until_s=None):
    with store.begin_read() as connection:
        return build_fleet_view(
            connection, analyze_fleet(connection, TimeRange(since_s, until_s)), time.time()
        )


def populate_store(store, site_count=5, day_count=8, start_s=START_S):
    sites = [ReportFactory(f"site-{n}", n) for n in range(site_count)]
    store_reports(store, [report for site in sites for report in site.create_reports(day_count, start_s)])
    return sites


def assert_exact_statistics(statistics, values):
    for (name, actual), column in zip(statistics.items(), values.T, strict=True):
        assert (actual["count"], actual["min"], actual["max"]) == (len(column), column.min(), column.max()), (
            name
        )
        np.testing.assert_allclose(
            [actual["mean"], actual["sd"]], [column.mean(), column.std(ddof=1)], rtol=1e-10
        )
