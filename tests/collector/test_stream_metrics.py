"""The channel and usage series of /metrics."""

import time

import pytest

from collector.store.gateways import set_retired
from collector.store.ingest import store_reports
from collector.web.stream_metrics import StreamMetrics
from summaries.units import DAY_S
from summaries.usage.statistics import Usage
from tests.collector.reports import ReportFactory, on_both_databases

USAGE = Usage({7: 225.0, 8: 75.0}, {(8, 7): 2, (7, 8): 1}, counters={(7, "kwh"): 0.5, (8, "kwh"): 0.25})


def collect_samples(store, metrics, now_s):
    with store.begin_read() as connection:
        return {
            (sample.name.removeprefix("edgesketch_"), *filter(None, sample.labels.values())): sample.value
            for family in metrics.collect_metrics(connection, now_s)
            for sample in family.samples
        }


@on_both_databases
def test_counters_stay_exact_across_rollups_and_stale_values_are_omitted(store):
    site, metrics, start_s = ReportFactory("a"), StreamMetrics(), time.time() - DAY_S
    for count in (30, 60):
        starts_s = [start_s + 300 * index for index in range(count - 30, count)]
        store_reports(
            store, [site.create_report(at_s, usage=USAGE, units={"amps": "A"}) for at_s in starts_s]
        )
        samples = collect_samples(store, metrics, start_s + 300 * count)
        assert samples["mode_seconds_total", "a", "7"] == 225 * count
        assert samples["mode_starts_total", "a", "7"] == 2 * count
        assert samples["counter_increase_total", "a", "kwh"] == 0.75 * count
        assert samples["channel_mean", "a", "amps", "A"] == pytest.approx(site.sent[-1][1][:, 0].mean())
        assert samples["mode_info", "a", "7", "amps high"] == samples["mode_active", "a", "7"] == 1
    stale_names = {name for name, *_ in collect_samples(store, metrics, time.time())}
    assert "mode_seconds_total" in stale_names and not stale_names & {"channel_mean", "mode_active"}


def test_stream_count_is_bounded_and_excludes_retired_gateways(store):
    for name in "dcba":
        store_reports(store, [ReportFactory(name).create_report(time.time() - 300)])
    set_retired(store, "c", time.time())
    samples = collect_samples(store, StreamMetrics(max_streams=2), time.time())
    assert samples.pop(("streams_omitted",)) == 1
    assert {gateway for _, gateway, *_ in samples} == {"d", "b"}
