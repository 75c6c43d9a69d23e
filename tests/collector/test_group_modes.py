"""Group modes of logs that pass through replay, report encoding and the store."""

import numpy as np
import pandas as pd
import pytest

from collector.store.ingest import ReceivedReport, store_reports
from summaries.core.compression import compress_rows
from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.modes.mode import Mode
from tests.collector.reports import read_fleet
from tests.support.datasets import SINGLE_MODE_CASES
from tests.support.fleet import analyze_reports, replay_to_reports
from tests.support.reports import encode_report
from transport.protocol.report import Report, StreamReport


def find_group_modes(logs, report_interval_s=3600):
    frames = [pd.DataFrame(log).add_prefix("c").assign(time=1.7e9 + 60 * np.arange(len(log))) for log in logs]
    reports = {
        f"g{n}": replay_to_reports(f"g{n}", frame, report_interval_s) for n, frame in enumerate(frames)
    }
    return analyze_reports(reports).summary.modes


def test_drift_does_not_create_modes():
    random = np.random.default_rng(0)
    occupied = np.arange(4000) % 1440 < 480
    air = SINGLE_MODE_CASES["autocorrelated"](random)[0][:4000]
    air[:, 2] = air[:, 0] + 0.3 * air[:, 2]
    modes = find_group_modes([np.c_[air, 450 * occupied + random.normal(size=4000)]])
    assert [round(mode.centre["c3"] / 450) for mode in modes] == [0, 1]


def test_quantization_does_not_create_modes():
    random = np.random.default_rng(0)
    assert len(find_group_modes(20 + random.normal(0, 0.15, (3, 1000, 3)).round(1))) == 1


def test_one_bimodal_channel_separates_modes_among_noise_channels():
    random = np.random.default_rng(0)
    logs = random.normal(size=(2, 3000, 9))
    logs[..., 0] += 10 * (random.random((2, 3000)) < 0.4)
    modes = find_group_modes(logs, report_interval_s=6 * 3600)
    assert [(round(mode.centre["c0"]), round(mode.spread["c0"])) for mode in modes] == [(0, 1), (10, 1)]


@pytest.mark.parametrize(("has_gateway_mode", "expected_count"), [(False, 3), (True, 2)])
def test_parts_of_a_gateway_mode_are_merged_unless_widely_separated(store, has_gateway_mode, expected_count):
    """The gateway's one mode has two close levels of humidity, and the warm air of an open door."""
    random, channels = np.random.default_rng(0), ("humidity", "air")
    values = random.normal(size=(6000, 2))
    values[:, 0] += 5 * (random.random(6000) < 0.5)
    values[::4] = random.normal((2.5, 14), 1, (1500, 2))
    centre, spread = (
        dict(zip(channels, each.tolist(), strict=True)) for each in (values.mean(0), values.std(0))
    )
    rows = compress_rows(MicroClusters.from_readings(channels, values), 1000)
    totals, modes = ChannelTotals.from_readings(channels, values), (Mode(1, 1.0, centre, spread),)
    stream = StreamReport(None, 0, 6000, 1.7e9, 1.7e9 + 6000, totals, rows, modes * has_gateway_mode)
    store_reports(store, [ReceivedReport("a", encode_report(Report("a", "a1", (stream,))), 1.8e9)])
    (group,) = read_fleet(store).groups
    assert len(group.modes) == expected_count
    closed_ids = [mode.id for mode in group.modes if mode.centre["air"] < 1]
    assert len(closed_ids) == expected_count - 1
    assert group.streams[0].own_modes == ({1: closed_ids[0]} if has_gateway_mode else {})


def test_gateways_with_few_readings_do_not_merge_the_close_modes_of_their_group(store):
    random, channels = np.random.default_rng(0), ("humidity", "air")
    modes = (Mode(1, 1.0, {"humidity": 2.5, "air": 0.0}, {"humidity": 2.7, "air": 1.0}),)
    for name in "abcde":
        values = random.normal(size=(300, 2)) + [5, 0] * (random.random((300, 1)) < 0.5)
        totals, rows = (kind.from_readings(channels, values) for kind in (ChannelTotals, MicroClusters))
        stream = StreamReport(None, 0, 300, 1.7e9, 1.7e9 + 300, totals, rows, modes)
        store_reports(store, [ReceivedReport(name, encode_report(Report(name, "a1", (stream,))), 1.8e9)])
    (group,) = read_fleet(store).groups
    assert len(group.modes) == 2
