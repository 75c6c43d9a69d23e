"""The current status of gateways, streams and events. It is read for each request and never cached."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import Literal, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, case, func, select

from collector.analysis.event_scope import EventScope
from collector.analysis.fleet_analysis import FleetAnalysis
from collector.parameters import GATEWAY_HEALTH
from collector.store import queries
from collector.store.broker_status import BrokerStatus, read_broker_status
from collector.store.ingest import format_month
from collector.store.schema import gateways, quarantine, runs, streams
from collector.time_range import TimeRange
from collector.views.commands import CommandKey
from summaries.modes.mode import Mode
from transport.protocol.event_labels import format_event_labels
from transport.protocol.messages import Inventory
from transport.protocol.report import EventKind, Severity, StreamState

type GatewayStatus = Literal["online", "overdue", "offline", "stopped", "unknown", "no_status", "retired"]
type Urgency = Literal["visit", "check", "note"]

_GATEWAYS_PER_QUERY = 2000
BROKER_DOWN_MESSAGE = "The broker is down or unreachable, so no site can report"
OUTAGE_MESSAGES = frozendict(
    offline="Offline: it lost its power or its network",
    stopped="Offline: its agent was stopped",
    overdue="Its reports have stopped coming",
)


class StreamStatus(msgspec.Struct):
    """A stream's state in its newest report."""

    id: int
    device: str | None
    state: StreamState
    mode_name: str | None = None
    """The name of the current mode, or its description if it has no name."""
    mode_title: str | None = None
    """The same as the pages show it, with the description of its group mode."""


class GatewaySummary(msgspec.Struct, gc=False):
    """`readings`, `reports` and `report_bytes` cover the time range. The other fields are current."""

    name: str
    readings: int
    reports: int
    report_bytes: int
    status: GatewayStatus
    status_s: float | None
    """When it last came online or went offline."""
    heard_s: float | None
    """When its last report was received."""
    month_bytes: int
    """The size of all its reports in this calendar month, including duplicates and previews."""
    uncounted_readings: int
    """The readings that are missing from the store, or only in quarantined reports."""
    set_aside: int
    """The number of its quarantined reports."""
    set_aside_s: float | None
    clock_uncertain: bool
    clock_ahead_s: float
    """Negative if its clock is behind."""
    retired_s: float | None
    problems: dict[str, str]
    counters: dict[str, int]
    """The inputs that it has skipped, rejected or dropped, by reason."""
    streams: list[StreamStatus]
    inventory: Inventory | None = None
    """From its latest status. A gateway of release 0.1 sends none."""
    inventory_s: float | None = None
    """When `inventory` was received."""
    uptime_s: float | None = None
    """Of its agent now, or None unless it is online."""


class GatewayCounts(NamedTuple):
    by_status: Counter[GatewayStatus]
    month_bytes: int
    learning_stream_count: int
    """On the gateways that are online."""


class EventSummary(msgspec.Struct):
    stream_id: int
    gateway: str
    device: str | None
    id: str
    kind: EventKind
    raised_s: float
    cleared_s: float | None
    muted: bool
    message: str
    channels: dict[str, float]
    mode: int | None
    samples: tuple[dict[str, float], ...]
    reach: EventScope | None
    severity: Severity
    started_s: float | None
    """When its cause began. A gateway of release 0.1 does not report this."""
    previous_count: int
    """How many times the same anomaly has been seen before."""
    is_accepted: bool
    is_stream_retired: bool = False
    acknowledgements: tuple[queries.Acknowledgement, ...] = ()
    is_acknowledged: bool = False
    """Whether it has been acknowledged since it was raised, or since it last escalated."""

    @property
    def is_active(self) -> bool:
        """Whether the event is open, neither muted nor accepted, and of a stream in service."""
        return self.cleared_s is None and not (self.muted or self.is_accepted or self.is_stream_retired)

    @property
    def urgency(self) -> Urgency:
        if self.is_acknowledged:
            return "note"
        # A state that peers also reach is less likely to be a fault at this site.
        is_common = self.reach is not None and self.reach.verdict in ("everywhere", "known_elsewhere")
        return "check" if is_common or self.severity == "warning" else "visit"

    @property
    def labels(self) -> list[str]:
        return (
            format_event_labels(
                self.severity, self.previous_count, is_accepted=self.is_accepted, is_muted=self.muted
            )
            + ["acknowledged"] * self.is_acknowledged
        )

    @property
    def accept_key(self) -> CommandKey | None:
        """The command that accepts the event as normal, if any. Release 0.1 has only `accept_mode`."""
        if self.kind in ("novelty", "timing") and self.started_s is not None:
            return "accept_event", None, self.id
        return None if self.mode is None else ("accept_mode", self.mode, None)

    @property
    def top_channel(self) -> str | None:
        """The channel that contributes most to the event."""
        return next(iter(self.channels), None)


def read_gateway_summaries(
    connection: Connection, analysis: FleetAnalysis, now_s: float, *conditions: ColumnElement[bool]
) -> list[GatewaySummary]:
    """Return the gateways that match `conditions`, by name, with totals from `analysis` and no `streams`."""
    is_quarantined = quarantine.c.gateway == gateways.c.name
    query = select(
        gateways,
        build_status_column(read_broker_status(connection), now_s),
        select(func.sum(runs.c.uncounted)).where(runs.c.gateway == gateways.c.name).label("uncounted"),
        select(func.count()).where(is_quarantined).label("quarantined_count"),
        select(func.max(quarantine.c.received_s)).where(is_quarantined).label("quarantined_s"),
    )
    month, summaries = format_month(now_s), []
    for row in connection.execute(query.where(*conditions)).all():
        totals = analysis.gateway_totals.get(row.name, ())
        inventory = None if row.inventory is None else msgspec.convert(row.inventory, Inventory)
        summaries.append(
            GatewaySummary(
                name=row.name,
                readings=sum(stream.reading_count for stream in totals),
                reports=sum(stream.report_count for stream in totals),
                report_bytes=sum(stream.report_bytes for stream in totals),
                status=row.status,
                status_s=row.status_s,
                heard_s=row.heard_s,
                month_bytes=row.month_bytes if row.month == month else 0,
                uncounted_readings=int(row.uncounted or 0),
                set_aside=row.quarantined_count,
                set_aside_s=row.quarantined_s,
                clock_uncertain=row.clock_uncertain,
                clock_ahead_s=row.clock_ahead_s,
                retired_s=row.retired_s,
                problems=row.problems,
                counters=row.counters,
                streams=[],
                inventory=inventory,
                inventory_s=row.inventory_s,
                uptime_s=inventory.uptime_s + max(0.0, now_s - row.inventory_s)
                if inventory and row.status == "online"
                else None,
            )
        )
    return sorted(summaries, key=lambda gateway: gateway.name)


def add_stream_statuses(
    connection: Connection, analysis: FleetAnalysis, summaries: Iterable[GatewaySummary]
) -> dict[int, dict[int, Mode]]:
    """Fill in the `streams` of each of `summaries`, and return their `collect_group_modes`."""
    by_name = {gateway.name: gateway for gateway in summaries}
    all_modes: dict[int, dict[int, Mode]] = {}
    for names in batched(by_name, _GATEWAYS_PER_QUERY, strict=False):
        stored = queries.read_streams(connection, gateways.c.name.in_(names))
        all_modes |= collect_group_modes(analysis, {stream.id for stream in stored})
        for stream in stored:
            state = stream.metadata.state
            status, modes = StreamStatus(stream.id, stream.device, state), stream.metadata.modes
            for own, titled in zip(
                modes, apply_group_titles(modes, all_modes.get(stream.id, {})), strict=True
            ):
                if own.id == state.mode:
                    status.mode_name = titled.name or own.description
                    status.mode_title = titled.name or titled.description
            by_name[stream.gateway].streams.append(status)
    return all_modes


def count_gateways(connection: Connection, now_s: float) -> GatewayCounts:
    """Return the fleet's current totals, which the database computes without returning its gateways."""
    status = build_status_column(read_broker_status(connection), now_s)
    month_bytes = case((gateways.c.month == format_month(now_s), gateways.c.month_bytes), else_=0)
    rows = connection.execute(select(status, func.count(), func.sum(month_bytes)).group_by("status")).all()
    learning = select(func.count()).join_from(streams, gateways, gateways.c.name == streams.c.gateway)
    return GatewayCounts(
        Counter({name: count for name, count, _ in rows}),
        sum(int(total) for *_, total in rows),
        connection.execute(learning.where(streams.c.is_learning, status == "online")).scalar_one(),
    )


def find_gateway_names(connection: Connection, search_text: str, limit: int) -> tuple[list[str], int]:
    """Return the first `limit` names that contain `search_text`, the retired last, and the count of all."""
    query = select(gateways.c.name).order_by(gateways.c.retired_s.is_not(None), gateways.c.name)
    if search_text:
        # SQLite folds the case of ASCII letters only.
        names = [name for name in connection.scalars(query).all() if search_text in name.casefold()]
        return names[:limit], len(names)
    count = connection.execute(select(func.count(gateways.c.name))).scalar_one()
    return list(connection.scalars(query.limit(limit))), count


def collect_group_modes(analysis: FleetAnalysis, stream_ids: Iterable[int]) -> dict[int, dict[int, Mode]]:
    """Return the group mode that each gateway mode maps to, by stream id and then by gateway mode id."""
    group_modes = {}
    for stream_id in stream_ids:
        if member := analysis.members.get(stream_id):
            modes = {mode.id: mode for mode in member.group.summary.modes}
            group_modes[stream_id] = {own: modes[mode_id] for own, mode_id in member.stream.own_modes.items()}
    return group_modes


def apply_group_titles(modes: Sequence[Mode], group_modes: Mapping[int, Mode]) -> Iterator[Mode]:
    """Yield a stream's `modes` as its group's page calls them, given its `collect_group_modes`.

    A mode keeps its own name. It keeps its description if another of `modes` has the same group mode.
    """
    counts = Counter(group_modes[mode.id].id for mode in modes if mode.id in group_modes)
    for mode in modes:
        if (group_mode := group_modes.get(mode.id)) is None:
            yield mode
        else:
            description = (group_mode if counts[group_mode.id] == 1 else mode).description
            yield replace(mode, name=mode.name or group_mode.name, description=description)


def build_status_column(broker: BrokerStatus, now_s: float) -> ColumnElement[GatewayStatus]:
    """Return the status of a `gateways` row at `now_s`, under the label "status".

    A crashed broker publishes no last will, so "online" times out to "overdue" if no report arrives.
    A broker that shuts down publishes every last will, so an outage that it explains is "unknown".
    """
    row, max_timeout_s = gateways.c, GATEWAY_HEALTH.max_report_timeout_s
    timeout_s = row.pace_s * GATEWAY_HEALTH.missed_report_count + GATEWAY_HEALTH.overdue_margin_s
    deadline_s = case((row.heard_s > row.status_s, row.heard_s), else_=row.status_s) + case(
        (row.heard_s.is_not(None) & (timeout_s < max_timeout_s), timeout_s), else_=max_timeout_s
    )
    explained_since_s = broker.get_explained_since_s(now_s)
    return case(
        (row.retired_s.is_not(None), "retired"),
        (row.online.is_(None), "no_status"),
        (~row.online & row.stopped, "stopped"),
        (~row.online, case((row.status_s >= explained_since_s, "unknown"), else_="offline")),
        (deadline_s < now_s, case((deadline_s >= explained_since_s, "unknown"), else_="overdue")),
        else_="unknown" if broker.is_down else "online",
    ).label("status")


def read_open_events(
    connection: Connection, analysis: FleetAnalysis, *conditions: ColumnElement[bool]
) -> list[EventSummary]:
    """Return every open event that matches `conditions`, whatever the time range: alarms first."""
    stored = queries.read_events(connection, TimeRange(), queries.IS_OPEN_EVENT, *conditions, limit=None)
    return sorted(_summarize_events(stored, analysis), key=lambda event: event.severity != "alarm")


def read_range_events(
    connection: Connection,
    analysis: FleetAnalysis,
    open_events: Iterable[EventSummary],
    *conditions: ColumnElement[bool],
    limit: int | None,
) -> list[EventSummary]:
    """Return the `open_events` in the time range of `analysis`, then its newest `limit` cleared events."""
    time_range = analysis.time_range
    cleared = queries.read_events(connection, time_range, ~queries.IS_OPEN_EVENT, *conditions, limit=limit)
    raised = [
        event for event in open_events if time_range.until_s is None or event.raised_s < time_range.until_s
    ]
    return raised + _summarize_events(cleared, analysis)


def _summarize_events(events: Iterable[queries.StoredEvent], analysis: FleetAnalysis) -> list[EventSummary]:
    return [
        EventSummary(
            stored.stream_id,
            stored.gateway,
            stored.device,
            stored.event.id,
            stored.event.kind,
            stored.event.raised_s,
            stored.event.cleared_s,
            stored.is_muted,
            stored.event.message,
            stored.event.channels,
            stored.event.mode,
            stored.event.samples,
            analysis.event_scopes.get((stored.stream_id, stored.event.id)),
            stored.event.severity,
            stored.event.started_s,
            stored.event.previous_count,
            stored.event.is_accepted or stored.accepted_s is not None,
            stored.is_stream_retired,
            stored.acknowledgements,
            any(each.time_s >= (stored.event.escalated_s or 0.0) for each in stored.acknowledgements),
        )
        for stored in events
    ]
