"""The fleet and gateway views, shared by the pages, the API and `edgesketch fleet`."""

import msgspec
from sqlalchemy import Connection, select

from collector.analysis.fleet_analysis import MAX_EVENTS, FleetAnalysis, GroupSummary
from collector.store.broker_status import read_broker_status
from collector.store.gateways import IssuedCommand, read_commands
from collector.store.schema import gateways, quarantine, streams
from collector.views.attention import Issue, SiteIssues, rank_sites
from collector.views.status import (
    EventSummary,
    GatewaySummary,
    add_stream_statuses,
    read_gateway_summaries,
    read_open_events,
    read_range_events,
)


class Fleet(msgspec.Struct):
    """The fleet in one time range. Times are Unix seconds."""

    start_s: float | None
    end_s: float | None
    """With `start_s`, the bounds of the stored intervals in the range, or None if there are none."""
    attention: list[SiteIssues]
    """Its events and outages are current, whatever the time range."""
    gateways: list[GatewaySummary]
    groups: list[GroupSummary]
    """Sorted by descending reading count."""
    events: list[EventSummary]
    """All open events of the range, alarms first, and then the newest cleared ones."""
    broker_lost_s: float | None
    """When the broker went down, or None if it is up."""


class QuarantinedReport(msgspec.Struct):
    received_s: float
    reason: str


class GatewayDetail(msgspec.Struct):
    gateway: GatewaySummary
    reasons: list[Issue]
    """Sorted by urgency."""
    commands: list[IssuedCommand]
    set_aside: list[QuarantinedReport]
    """Newest first."""


def build_fleet_view(connection: Connection, analysis: FleetAnalysis, now_s: float) -> Fleet:
    """Combine an analysis with the current statuses and events.

    Args:
        connection: A transaction from `Store.begin_read`.
        analysis: The source of the time range, groups and event scopes. It can be stale.
        now_s: The Unix time at which gateway timeouts are evaluated.

    Returns:
        The response body of `GET /api/fleet`.
    """
    fleet = build_fleet_overview(connection, analysis, now_s, max_cleared_events=MAX_EVENTS)
    fleet.gateways = read_gateway_summaries(connection, analysis, now_s)
    add_stream_statuses(connection, analysis, fleet.gateways)
    return fleet


def build_fleet_overview(
    connection: Connection, analysis: FleetAnalysis, now_s: float, *, max_cleared_events: int
) -> Fleet:
    """Return the fleet with no `gateways`, whose cost is in proportion to the fleet's size."""
    groups = [group.summary for group in analysis.groups.values()]
    open_events, broker = read_open_events(connection, analysis), read_broker_status(connection)
    return Fleet(
        min((group.start_s for group in groups), default=None),
        max((group.end_s for group in groups), default=None),
        rank_sites(connection, analysis, open_events, now_s),
        [],
        groups,
        read_range_events(connection, analysis, open_events, limit=max_cleared_events),
        broker.lost_s if broker.is_down else None,
    )


def build_gateway_view(
    connection: Connection, analysis: FleetAnalysis, name: str, now_s: float
) -> GatewayDetail | None:
    """Return the issues, commands and quarantined reports of gateway `name`, or None if it is unknown."""
    matches = read_gateway_summaries(connection, analysis, now_s, gateways.c.name == name)
    if not matches:
        return None
    add_stream_statuses(connection, analysis, matches)
    events = read_open_events(connection, analysis, streams.c.gateway == name)
    sites = rank_sites(connection, analysis, events, now_s, gateways.c.name == name)
    quarantined = select(quarantine.c.received_s, quarantine.c.reason).filter_by(gateway=name)
    return GatewayDetail(
        matches[0],
        [*site.reasons for site in sites],
        read_commands(connection, name),
        [QuarantinedReport(*row) for row in connection.execute(quarantined.order_by(quarantine.c.id.desc()))],
    )
