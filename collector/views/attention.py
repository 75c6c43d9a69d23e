"""Derives each site's issues from its events, outlier scores and status, and ranks the sites by urgency."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec
from sqlalchemy import ColumnElement, Connection, Text, cast, func, or_, select

from collector.analysis.fleet_analysis import FleetAnalysis, StreamSummary
from collector.parameters import EVENT_SCOPE, GATEWAY_HEALTH
from collector.store import schema
from collector.store.broker_status import read_broker_status
from collector.store.queries import IS_OPEN_EVENT, StoredEvent, read_events
from collector.time_range import TimeRange
from collector.views.status import (
    OUTAGE_MESSAGES,
    EventSummary,
    GatewaySummary,
    Urgency,
    build_status_column,
    read_gateway_summaries,
)
from summaries.units import HOUR_S, format_bytes, format_duration
from transport.protocol.messages import HostHealth

_URGENCY_RANK = frozendict(visit=0, check=1, note=2)


class Issue(msgspec.Struct, frozen=True):
    urgency: Urgency
    text: str
    detail: str = ""
    since_s: float | None = None
    stream_id: int | None = None
    device: str | None = None
    channel: str | None = None
    """The channel that contributes most to the issue."""
    labels: tuple[str, ...] = ()
    """For an event: its severity, and whether it was seen before."""

    @property
    def rank(self) -> tuple[int, bool]:
        """The sort key: by urgency, and then alarms first."""
        return _URGENCY_RANK[self.urgency], "alarm" not in self.labels


class SiteIssues(msgspec.Struct):
    gateway: str
    urgency: Urgency
    reasons: list[Issue]


def rank_sites(
    connection: Connection,
    analysis: FleetAnalysis,
    events: Sequence[EventSummary],
    now_s: float,
    *conditions: ColumnElement[bool],
) -> list[SiteIssues]:
    """Return the gateways that match `conditions` and have issues. `events` are their open events.

    They are sorted by issue rank, then outlier score, then issue count.
    """
    outliers = [*group.summary.outliers for group in analysis.groups.values()]
    is_candidate = _build_issue_filter(connection, {stream.gateway for stream in outliers}, now_s)
    gateways = read_gateway_summaries(connection, analysis, now_s, is_candidate, *conditions)
    issues: defaultdict[str, list[Issue]] = defaultdict(list)
    max_scores: defaultdict[str, float] = defaultdict(float)
    in_service = {gateway.name for gateway in gateways if gateway.status != "retired"}
    active_events = [event for event in events if event.gateway in in_service and event.is_active]
    for event in _drop_duplicate_events(active_events):
        issues[event.gateway].append(_build_event_issue(event))
    outliers = [stream for stream in outliers if stream.gateway in in_service and not stream.retired]
    accepted_ids = find_accepted_outliers(connection, outliers)
    for stream in outliers:
        if stream.id not in accepted_ids:
            issues[stream.gateway].append(_build_outlier_issue(stream))
            max_scores[stream.gateway] = max(max_scores[stream.gateway], stream.oddness)
    for gateway in gateways:
        issues[gateway.name] += _find_gateway_issues(gateway, now_s)
    sites = []
    for name, site_issues in issues.items():
        if site_issues:
            site_issues.sort(key=lambda issue: issue.rank)
            sites.append(SiteIssues(name, site_issues[0].urgency, site_issues))
    return sorted(
        sites,
        key=lambda site: (
            site.reasons[0].rank,
            -max_scores[site.gateway],
            -len(site.reasons),
            site.gateway,
        ),
    )


def find_accepted_outliers(connection: Connection, streams: Iterable[StreamSummary]) -> set[int]:
    """Return the ids of the outliers among `streams` whose difference an operator has accepted as normal."""
    outliers = {stream.id: stream for stream in streams if stream.oddness > 1}
    conditions = schema.events.c.accepted_s.is_not(None), schema.events.c.stream_id.in_(outliers)
    accepted = read_events(connection, TimeRange(), *conditions, limit=None) if outliers else []
    return {stored.stream_id for stored in accepted if _is_explained_by(outliers[stored.stream_id], stored)}


def _is_explained_by(stream: StreamSummary, accepted: StoredEvent) -> bool:
    """Return whether the change of `stream` preceded the acceptance, and matches it in channel or time."""
    event = accepted.event
    is_same_channel = any(contribution.channel in event.channels for contribution in stream.blame[:1])
    if stream.changed_s is None:
        return is_same_channel
    is_concurrent = stream.changed_s > (event.started_s or event.raised_s) - EVENT_SCOPE.concurrency_window_s
    return stream.changed_s <= (accepted.accepted_s or 0.0) and (is_same_channel or is_concurrent)


def _drop_duplicate_events(events: Sequence[EventSummary]) -> list[EventSummary]:
    """Drop each novelty event whose top channel is in a new-mode event of the same stream."""
    covered = {
        (event.stream_id, name) for event in events if event.kind == "new_mode" for name in event.channels
    }
    return [
        event
        for event in events
        if event.kind != "novelty" or (event.stream_id, event.top_channel) not in covered
    ]


def _build_event_issue(event: EventSummary) -> Issue:
    detail = event.reach.description if event.reach else ""
    source = event.stream_id, event.device, event.top_channel
    return Issue(
        event.urgency, event.message, detail, event.started_s or event.raised_s, *source, tuple(event.labels)
    )


def _build_outlier_issue(stream: StreamSummary) -> Issue:
    has_changed = stream.verdict == "has_changed"
    text = "Has moved away from its peers" if has_changed else "Always different from its peers"
    channels = ", ".join(contribution.description for contribution in stream.blame)
    source = stream.id, stream.device, stream.blame[0].channel
    return Issue("check" if has_changed else "note", f"{text}: {channels}", "", stream.changed_s, *source)


def _build_issue_filter(
    connection: Connection, outlier_names: Collection[str], now_s: float
) -> ColumnElement[bool]:
    """Return a condition that every gateway with an issue meets, so that the healthy ones are not read."""
    row, streams = schema.gateways.c, schema.streams.c
    with_events = select(streams.gateway).where(streams.id == schema.events.c.stream_id, IS_OPEN_EVENT)
    return or_(
        row.name.in_(outlier_names),
        row.name.in_(with_events),
        row.heard_s > row.retired_s,
        build_status_column(read_broker_status(connection), now_s).in_(list(OUTAGE_MESSAGES)),
        cast(row.problems, Text) != "{}",
        row.inventory["host", "disk_free_bytes"].as_float() < GATEWAY_HEALTH.min_disk_free_bytes,
        row.inventory["host", "cpu_temperature_c"].as_float() >= GATEWAY_HEALTH.max_cpu_temperature_c,
        row.name.in_(select(schema.runs.c.gateway).where(schema.runs.c.uncounted > 0)),
        row.name.in_(select(schema.quarantine.c.gateway)),
        func.abs(row.clock_ahead_s) > GATEWAY_HEALTH.clock_tolerance_s,
    )


def _find_host_issues(host: HostHealth) -> Iterator[Issue]:
    if host.disk_free_bytes is not None and host.disk_free_bytes < GATEWAY_HEALTH.min_disk_free_bytes:
        yield Issue("check", f"Its disk has only {format_bytes(host.disk_free_bytes)} free")
    if host.cpu_temperature_c is not None and host.cpu_temperature_c >= GATEWAY_HEALTH.max_cpu_temperature_c:
        yield Issue("note", f"Its CPU is at {host.cpu_temperature_c:.0f} °C", "Check its ventilation")


def _find_gateway_issues(gateway: GatewaySummary, now_s: float) -> Iterator[Issue]:
    if gateway.retired_s is not None:
        if (gateway.heard_s or 0.0) > gateway.retired_s + HOUR_S:
            yield Issue(
                "note", "Retired, but still sending reports", "Stop its agent, or put it back in service"
            )
        return
    if gateway.status in OUTAGE_MESSAGES:
        since_s = gateway.heard_s if gateway.status == "overdue" else gateway.status_s
        yield Issue(
            "visit" if gateway.status == "offline" else "check", OUTAGE_MESSAGES[gateway.status], "", since_s
        )
    for message in gateway.problems.values():
        yield Issue("check", message)
    if gateway.inventory and gateway.status == "online":
        yield from _find_host_issues(gateway.inventory.host)
    if gateway.uncounted_readings:
        yield Issue(
            "note",
            f"{gateway.uncounted_readings:,} readings are not counted: reports are missing or overlap",
            "Unless a backlog is arriving, the store or the gateway's SD card was restored or replaced",
        )
    if gateway.set_aside_s is not None and now_s - gateway.set_aside_s < GATEWAY_HEALTH.quarantine_issue_s:
        yield Issue(
            "check", "Some of its reports were set aside", "Its page gives the reasons", gateway.set_aside_s
        )
    if (skew_s := abs(gateway.clock_ahead_s)) > GATEWAY_HEALTH.clock_tolerance_s:
        direction = "ahead of" if gateway.clock_ahead_s > 0 else "behind"
        yield Issue(
            "note",
            f"Its clock is {format_duration(skew_s)} {direction} the collector's",
            "Check its NTP service",
        )
