"""Group modes, peer outliers, event scopes, gateway timeouts and range comparison."""

import time

import pytest

from collector.analysis.comparison import compare_analyses
from collector.analysis.fleet_analysis import analyze_fleet
from collector.analysis.group_modes import save_group_sketch
from collector.store.gateways import store_statuses
from collector.store.ingest import ReceivedReport, store_reports
from collector.time_range import TimeRange
from summaries.units import DAY_S, HOUR_S
from tests.collector.reports import START_S, ReportFactory, on_both_databases, populate_store, read_fleet
from transport.errors import UserError
from transport.protocol.messages import Status
from transport.protocol.report import Event
from transport.protocol.report_codec import encode_packed_report

LATER_S = START_S + 8 * DAY_S


def analyze_range(store, since_s=None, until_s=None):
    with store.begin_read() as connection:
        return analyze_fleet(connection, TimeRange(since_s, until_s))


def test_healthy_group_has_the_true_modes_and_no_outliers(store):
    populate_store(store)
    fleet = read_fleet(store)
    (group,) = fleet.groups
    assert [(round(mode.centre["amps"]), round(mode.share, 2)) for mode in group.modes] == [
        (9, 0.75),
        (1, 0.25),
    ]
    running, idle = (mode.id for mode in group.modes)
    for stream in group.streams:
        assert stream.mode_shares == pytest.approx({running: 0.75, idle: 0.25}, abs=0.01)
        assert (stream.verdict, stream.own_modes) == ("normal", {7: running, 8: idle})
    assert fleet.attention == []


def test_streams_are_grouped_by_channels_unless_a_group_is_configured(store):
    reports = [
        ReportFactory("a").create_report(START_S),
        ReportFactory("b", channels=("pa", "amps")).create_report(START_S),
        ReportFactory("c", channels=("rh", "pa")).create_report(START_S),
        ReportFactory("d").create_report(START_S, group="boosters"),
    ]
    store_reports(store, reports)
    groups = {group.name: {stream.gateway for stream in group.streams} for group in read_fleet(store).groups}
    assert groups == {"amps, pa": {"a", "b"}, "rh, pa": {"c"}, "boosters": {"d"}}


@on_both_databases
def test_group_mode_ids_are_stable_when_a_larger_mode_appears(store):
    sites = populate_store(store, site_count=2, day_count=2)
    ((group_id, first),) = analyze_range(store).groups.items()
    save_group_sketch(store, group_id, first.sketch)
    store_reports(store, sites[0].create_reports(10, LATER_S, offset=(30, 0)))
    before, after = (
        {round(mode.centre["amps"]): mode.id for mode in group.modes}
        for group in (first.summary, read_fleet(store).groups[0])
    )
    assert len(after) == 4
    assert before.items() < after.items()


def test_recent_change_is_distinguished_from_constant_bias(store):
    sites = populate_store(store, site_count=7)
    store_reports(store, ReportFactory("biased", 20).create_reports(10, offset=(0, 12)))
    for site in sites:
        store_reports(store, site.create_reports(2, LATER_S, offset=(1.5 * (site is sites[3]), 0)))
    fleet = read_fleet(store)
    outliers = {
        s.gateway: (s.verdict, s.blame[0].channel, s.changed_s)
        for s in fleet.groups[0].streams
        if s.oddness > 1
    }
    assert outliers == {
        "site-3": ("has_changed", "amps", LATER_S),
        "biased": ("always_different", "pa", None),
    }
    assert [(site.gateway, site.urgency) for site in fleet.attention] == [
        ("site-3", "check"),
        ("biased", "note"),
    ]


def test_sparse_last_bucket_is_not_classified_as_a_change(store):
    sites = populate_store(store)
    store_reports(
        store, [s.create_report(LATER_S, reading_count=1, offset=(s is sites[0], 0)) for s in sites]
    )
    assert read_fleet(store).attention == []


@pytest.mark.parametrize(
    ("concurrent_count", "earlier_count", "verdict", "urgency"),
    [
        (0, 0, "only_here", "visit"),
        (1, 0, "several", "visit"),
        (4, 0, "everywhere", "check"),
        (0, 2, "known_elsewhere", "check"),
    ],
)
def test_event_scope_and_urgency_depend_on_peer_counts(
    store, concurrent_count, earlier_count, verdict, urgency
):
    first, *peers = populate_store(store)
    event = Event(
        "e1",
        "novelty",
        LATER_S + 60,
        channels={"amps": 11.0},
        samples=[{"amps": amps, "pa": 101_400.0} for amps in (12.0, 15.0, 20.0)],
    )
    reports = [first.create_report(LATER_S, HOUR_S, offset=(11, 0), events=(event,))]
    reports += [
        peer.create_report(LATER_S, HOUR_S, offset=(11 * (n < concurrent_count), 0))
        for n, peer in enumerate(peers)
    ]
    reports += [peer.create_report(START_S + 3 * DAY_S, offset=(11, 0)) for peer in peers[:earlier_count]]
    store_reports(store, reports)
    fleet = read_fleet(store)
    scope = fleet.events[0].reach
    assert (scope.verdict, scope.also_new, scope.known_by, scope.peers) == (
        verdict,
        concurrent_count,
        earlier_count,
        4,
    )
    assert next(site.urgency for site in fleet.attention if site.gateway == first.name) == urgency


def test_event_within_the_spread_of_its_mode_is_not_known_elsewhere(store):
    first, *_ = populate_store(store)
    samples = [{"amps": 9.05, "pa": 101_400.0}]
    event = Event("e1", "novelty", LATER_S + 60, channels={"amps": 0.05}, samples=samples)
    store_reports(store, [first.create_report(LATER_S, HOUR_S, events=(event,))])
    fleet = read_fleet(store)
    assert (fleet.events[0].reach, fleet.attention[0].urgency) == (None, "visit")


@pytest.mark.parametrize(
    ("durations_s", "status"),
    [([300] * 400, "overdue"), ([15, 45], "online"), ([HOUR_S] * 40 + [30] * 20, "online")],
    ids=["short interval", "just started", "long interval with an event burst"],
)
def test_overdue_timeout_scales_with_the_report_interval(store, durations_s, status):
    site, at_s, reports = ReportFactory("a"), time.time() - 2 * HOUR_S - sum(durations_s), []
    store_statuses(store, [("a", Status(True, "a1"))], at_s)
    for duration_s in durations_s:
        reports.append(
            ReceivedReport(
                "a", site.create_report(at_s, duration_s, reading_count=4).payload, at_s + duration_s
            )
        )
        at_s += duration_s
    store_reports(store, reports)
    assert read_fleet(store).gateways[0].status == status


def test_heartbeats_keep_the_overdue_timeout_of_a_slow_gateway(store):
    start_s = time.time() - 5 * DAY_S
    store_statuses(store, [("a", Status(True, "a1"))], start_s)
    report = ReportFactory("a").create_report(start_s, DAY_S + HOUR_S, reading_count=4)
    heartbeat = encode_packed_report("a", "a1", [], preview=True)
    store_reports(store, [ReceivedReport("a", report.payload, start_s + DAY_S)])
    store_reports(store, [ReceivedReport("a", heartbeat, start_s + day * DAY_S) for day in (2, 3, 4)])
    assert read_fleet(store).gateways[0].status == "online"


def test_comparison_uses_one_set_of_modes_for_both_ranges(store):
    sites = populate_store(store, site_count=2)
    store_reports(
        store, sites[0].create_reports(8, LATER_S) + sites[1].create_reports(8, LATER_S, offset=(30, 0))
    )
    (group,) = compare_analyses(analyze_range(store, LATER_S), analyze_range(store, None, LATER_S)).groups
    shares = {
        round(change.mode.centre["amps"]): (change.share_before, change.share) for change in group.modes
    }
    assert shares[9] == pytest.approx((0.75, 0.375), abs=0.01)
    assert shares[39] == pytest.approx((0, 0.375), abs=0.01)
    shift = group.streams[0]
    assert (shift.gateway, shift.channel, round(shift.mean - shift.mean_before)) == ("site-1", "amps", 30)


@pytest.mark.parametrize(
    "text", ["2015-01-01", "2015-01-01T00:00Z", "2015-01-01 02:00+02:00", "1420070400", "1d", "24h"]
)
def test_time_range_parses_supported_formats(text):
    assert TimeRange.parse(text, None, now_s=START_S + DAY_S).since_s == START_S


@pytest.mark.parametrize("bounds", [("yesterday", None), ("2015", None), ("9" * 30, None), ("1d", "2d")])
def test_invalid_time_range_is_rejected(bounds):
    with pytest.raises(UserError):
        TimeRange.parse(*bounds, now_s=START_S)


def test_change_is_dated_by_the_event_that_began_in_its_period(store):
    sites = populate_store(store, site_count=7)
    started_s = LATER_S + 3600
    event = Event("e1", "novelty", started_s + 60, channels={"amps": 3.0}, started_s=started_s)
    for site in sites:
        fault = {"offset": (3, 0), "events": (event,)} if site is sites[3] else {}
        store_reports(store, site.create_reports(2, LATER_S, **fault))
    first = read_fleet(store).groups[0].streams[0]
    assert (first.gateway, first.changed_s) == ("site-3", started_s)
