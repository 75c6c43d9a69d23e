"""Cohorts, stored results, and the sharing of the analysis between collectors."""

import time
from dataclasses import replace

import msgspec
import pytest
from sqlalchemy import func, select

from collector.analysis import cohorts, shared_analysis
from collector.analysis.shared_analysis import ALL_TIME, SharedAnalysis, read_unfinished_queries
from collector.parameters import ANALYSIS, REFRESH
from collector.store.gateways import delete_gateway, set_retired
from collector.store.ingest import store_reports
from collector.store.schema import analyses
from collector.time_range import TimeRangeQuery
from summaries.units import DAY_S
from tests.collector.reports import START_S, ReportFactory, on_both_databases, populate_store, read_fleet

LATER_S = START_S + 2 * DAY_S


@pytest.fixture
def sites(store, monkeypatch):
    """One group in four cohorts."""
    monkeypatch.setattr(cohorts, "ANALYSIS", replace(ANALYSIS, max_cohort_streams=6))
    monkeypatch.setattr(shared_analysis, "REFRESH", replace(REFRESH, cooldown_factor=0))
    return populate_store(store, site_count=20, day_count=2)


def count_analyzed_cohorts(shared):
    return sum(shared.refresh_results())


def encode_groups(analysis):
    return msgspec.json.encode([group.summary for group in analysis.groups.values()])


def test_cohorts_share_one_set_of_modes_and_add_up_to_the_group(store, sites):
    store_reports(store, ReportFactory("biased", 50).create_reports(2, offset=(0, 40)))
    fleet = read_fleet(store)
    (group,) = fleet.groups
    assert (len(group.streams), group.readings, group.channels["amps"]["count"]) == (21, 21 * 320, 21 * 320)
    assert [stream.gateway for stream in group.streams if stream.oddness > 1] == ["biased"]
    assert len({tuple(stream.own_modes.items()) for stream in group.streams[1:]}) == 1
    assert {gateway.readings for gateway in fleet.gateways} == {320}


@on_both_databases
def test_only_changed_cohorts_are_analyzed_and_any_collector_serves_them(store, sites):
    first, second = SharedAnalysis(store, ALL_TIME), SharedAnalysis(store, ALL_TIME)
    assert [count_analyzed_cohorts(shared) for shared in (first, second, first)] == [4, 0, 0]
    store_reports(store, sites[3].create_reports(1, LATER_S))
    assert [count_analyzed_cohorts(shared) for shared in (second, first)] == [1, 0]
    set_retired(store, "site-7", time.time())
    assert [count_analyzed_cohorts(shared) for shared in (first, second)] == [1, 0]
    assert encode_groups(first.analysis) == encode_groups(second.analysis)
    (group,) = second.analysis.groups.values()
    assert group.summary.readings == group.totals.count[0] == 20 * 320 + 160
    assert {mode.id for mode in group.sketch.modes()} == {mode.id for mode in group.summary.modes}


def test_cooldown_defers_new_readings_but_not_a_retirement(store, sites, monkeypatch):
    monkeypatch.setattr(
        shared_analysis, "REFRESH", replace(REFRESH, cooldown_factor=1e9, min_cooldown_cost_s=0)
    )
    shared = SharedAnalysis(store, ALL_TIME)
    count_analyzed_cohorts(shared)
    store_reports(store, sites[3].create_reports(1, LATER_S))
    assert (count_analyzed_cohorts(shared), shared.is_stale) == (0, True)
    set_retired(store, "site-3", time.time())
    assert count_analyzed_cohorts(shared) == 1


@pytest.mark.parametrize("store", ["postgresql"], indirect=True)
def test_locked_cohort_is_skipped_and_taken_over_when_its_collector_disconnects(store, sites):
    steps = SharedAnalysis(store, ALL_TIME).refresh_results()
    assert [next(steps), next(steps)] == [True, True]
    with store.begin_read() as connection:
        assert read_unfinished_queries(connection) == [ALL_TIME]
    with store.claim_row(select(analyses).filter_by(cohort=2)) as begin_write:
        assert begin_write is not None
        assert [next(steps), next(steps), next(steps)] == [True, False, False]
    assert list(steps) == [True]
    with store.begin_read() as connection:
        assert read_unfinished_queries(connection) == []


def test_store_keeps_few_ranges_and_nothing_of_a_deleted_gateway(store, monkeypatch):
    monkeypatch.setattr(shared_analysis, "REFRESH", replace(REFRESH, max_stored_ranges=2))
    populate_store(store, site_count=2, day_count=1)

    def count_rows():
        with store.begin_read() as connection:
            return connection.execute(select(func.count()).select_from(analyses)).scalar_one()

    for query in (ALL_TIME, *(TimeRangeQuery(f"{days}d") for days in range(1, 5))):
        count_analyzed_cohorts(SharedAnalysis(store, query))
    assert count_rows() == 3
    delete_gateway(store, "site-0")
    assert count_rows() == 0


def test_refresh_replaces_old_results_before_it_ends(store, sites, monkeypatch):
    monkeypatch.setattr(shared_analysis, "_COHORTS_PER_MERGE", 1)
    shared = SharedAnalysis(store, ALL_TIME)
    assert [shared.analysis for _ in shared.refresh_results()] == [None] * 4
    store_reports(store, [site.create_report(LATER_S) for site in sites])

    def count_readings():
        (group,) = shared.analysis.groups.values()
        return group.summary.readings

    counts = [count_readings() for _ in shared.refresh_results()]
    assert 20 * 320 == counts[0] < counts[2] < counts[3] < count_readings() == 20 * 360
