"""Runs logs through the full pipeline: replay, report encoding, the store and the collector's analysis."""

import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import override

import pandas as pd

from agent.settings.stream import StreamSettings
from collector.analysis.fleet_analysis import GroupAnalysis, analyze_fleet
from collector.store import open_store
from collector.store.ingest import ReceivedReport, store_reports
from collector.time_range import TimeRange
from edgesketch.replay.publisher import ReplayPublisher
from edgesketch.replay.runner import ReplayOptions, replay_file
from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from tests.support.reports import encode_report
from transport.decoding import DecodeOptions
from transport.protocol.report import Report, StreamReport

_RUN_ID = "0" * 16


class _RecordingPublisher(ReplayPublisher):
    """Records the encoded reports instead of publishing them."""

    def __init__(self, gateway: str) -> None:
        super().__init__(None, gateway, run_id=_RUN_ID)
        self.name = gateway
        self.reports: list[ReceivedReport] = []

    @override
    def publish_reports(self, stream_reports: Iterable[StreamReport], offset_s: float = 0.0) -> None:
        for stream_report in stream_reports:
            payload = encode_report(Report(self.name, _RUN_ID, (stream_report,)))
            self.reports.append(ReceivedReport(self.name, payload, time.time()))


def replay_to_reports(
    gateway: str, log: pd.DataFrame, report_interval_s: float | None = None
) -> list[ReceivedReport]:
    """Replay `log`, which must have a time column, and return the reports of `gateway`."""
    publisher = _RecordingPublisher(gateway)
    options = ReplayOptions(
        decode=DecodeOptions(), stream_settings=lambda _: StreamSettings(), report_every_s=report_interval_s
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.csv")
        log.to_csv(path, index=False)
        replay_file(path, options, publisher, lambda *_: None)
    return publisher.reports


def analyze_reports(reports: Mapping[str, list[ReceivedReport]]) -> GroupAnalysis:
    """Store `reports`, keyed by gateway, and return the analysis of their single group."""
    with tempfile.TemporaryDirectory() as directory, open_store(f"sqlite:///{directory}/fleet.db") as store:
        store_reports(store, [*batch for batch in reports.values()])
        with store.begin_read() as connection:
            (group,) = analyze_fleet(connection, TimeRange()).groups.values()
    return group


def summarize_to_reports(gateway: str, log: pd.DataFrame, reading_count: int) -> list[ReceivedReport]:
    """Return a report for each `reading_count` rows of `log`, indexed by Unix time, with no agent's model."""
    channels, reports = tuple(log.columns), []
    all_values, all_times_s = log.to_numpy(float), log.index.to_numpy(float)
    for first in range(0, len(log), reading_count):
        values, times_s = (array[first : first + reading_count] for array in (all_values, all_times_s))
        totals, rows = (kind.from_readings(channels, values) for kind in (ChannelTotals, MicroClusters))
        report = StreamReport(None, first, len(values), times_s[0].item(), times_s[-1].item(), totals, rows)
        payload = encode_report(Report(gateway, _RUN_ID, (report,)))
        reports.append(ReceivedReport(gateway, payload, time.time()))
    return reports
