"""Server-rendered HTML pages. `static/live.js` polls each page and patches the DOM."""

from collections.abc import Callable, Container, Iterable
from itertools import islice
from typing import Any

from sqlalchemy import Connection
from starlette.responses import HTMLResponse, RedirectResponse, Response

from collector.analysis.fleet_analysis import (
    FleetAnalysis,
    GroupAnalysis,
    GroupMember,
    GroupSummary,
    StreamSummary,
)
from collector.analysis.group_modes import NO_MODE, label_rows
from collector.store.gateways import read_commands
from collector.store.schema import gateways, streams
from collector.store.settings import Scope
from collector.time_range import TimeRange
from collector.views.attention import Issue, find_accepted_outliers
from collector.views.commands import (
    CommandKey,
    summarize_commands,
    summarize_naming_commands,
    summarize_stream_commands,
)
from collector.views.fleet import GatewayDetail, build_fleet_overview, build_gateway_view
from collector.views.settings import build_settings_view, list_settings_tables
from collector.views.status import (
    EventSummary,
    GatewaySummary,
    add_stream_statuses,
    collect_group_modes,
    count_gateways,
    find_gateway_names,
    read_gateway_summaries,
    read_open_events,
)
from collector.views.stream import build_stream_view, compute_peer_quantiles
from collector.web import charts
from collector.web.alert_destinations import list_destinations
from collector.web.context import GatewayNotFoundError, RequestContext
from collector.web.formatting import MAX_TABLE_ROWS, format_mode_title, format_site, templates
from collector.web.page_range import format_query_suffix, load_page_range, parse_absolute_bounds
from summaries.core.compression import compress_rows
from summaries.modes.mode import Mode

_MAX_SCATTER_POINTS = 1200
_MAX_ISSUE_CHARTS = 5
_MAX_CLEARED_EVENTS = 8
_MIN_UNMATCHED_SHARE = 0.005
_GATEWAY_STATUS_MESSAGES = frozendict(
    offline="Its gateway is offline: it lost its power or its network",
    stopped="Its gateway is offline: the agent was stopped",
    overdue="Its gateway's reports have stopped coming",
    unknown="Its gateway has been out of reach since the broker went down",
    retired="Its gateway is retired",
)


def render_page(context: RequestContext, template: str, status_code: int = 200, **variables: Any) -> Response:
    """Render `template` with `variables` and the variables that `base.html` needs."""
    subscriber, query_suffix = context.subscriber, format_query_suffix(context.range_query)
    defaults = {
        "request_context": context,
        "now_s": context.now_s,
        "query_suffix": query_suffix,
        "api_suffix": query_suffix,
        "absolute_bounds_s": parse_absolute_bounds(context),
        "errors": [error for error in (subscriber.store_error, subscriber.broker_error) if error],
        "delivery_errors": context.read_delivery_errors(),
        "is_ready": True,
    }
    html = templates.get_template(template).render(defaults | variables)
    return HTMLResponse(html, status_code, {"Cache-Control": "no-store"})


def _render_fleet_page(context: RequestContext) -> Response:
    page_range = load_page_range(context, context.range_query)
    analysis = page_range.analysis
    search_text = (context.get_parameter("find") or "").casefold()
    with context.store.begin_read() as connection:
        counts = count_gateways(connection, context.now_s)
        if not counts.by_status:
            return render_page(context, "empty.html", broker=context.subscriber.broker_name)
        fleet = build_fleet_overview(
            connection, analysis, context.now_s, max_cleared_events=_MAX_CLEARED_EVENTS
        )
        with_issues = [site.gateway for site in fleet.attention]
        matches, match_count = _find_gateways(connection, analysis, search_text, context.now_s, with_issues)
        group_modes = add_stream_statuses(connection, analysis, matches)
    return render_page(
        context,
        "fleet.html",
        fleet=fleet,
        matches=matches,
        match_count=match_count,
        counts=counts,
        issue_charts={
            site.gateway: chart
            for site in fleet.attention[:_MAX_ISSUE_CHARTS]
            if (chart := _build_issue_chart(analysis, site.reasons[0]))
        },
        group_modes=group_modes,
        **page_range.build_variables(fleet.groups),
    )


def _render_group_page(context: RequestContext) -> Response:
    group_id = context.request.path_params["group"]
    # PostgreSQL rejects a NUL character in a parameter.
    is_member = streams.c.group_id == (group_id if group_id.isprintable() else "")
    page_range = load_page_range(context, context.range_query, is_member)
    if not page_range.is_ready:
        return render_page(context, "waiting.html", is_ready=False)
    group = context.get_group(page_range.analysis)
    matches = group.summary.streams
    if search_text := (context.get_parameter("find") or "").casefold():
        matches = [
            each for each in matches if search_text in format_site(each.gateway, each.device).casefold()
        ]
    with context.store.begin_read() as connection:
        naming = summarize_naming_commands(read_commands(connection, None), group.summary, context.now_s)
        accepted_ids = find_accepted_outliers(connection, matches[:MAX_TABLE_ROWS])
        settings = build_settings_view(connection, Scope.for_group(group.summary.id))
    return render_page(
        context,
        "group.html",
        group=group.summary,
        matches=matches,
        naming=naming,
        sole_streams=_find_sole_streams(group.summary),
        settings=settings,
        accepted_ids=accepted_ids,
        **_build_scatter_plot(context, group),
        **page_range.build_variables([group.summary]),
    )


def _render_stream_page(context: RequestContext) -> Response:
    stored = context.read_stream()
    page_range = load_page_range(context, context.range_query, streams.c.id == stored.id)
    analysis = page_range.analysis
    member = analysis.members.get(stored.id)
    with context.store.begin_read() as connection:
        stream = build_stream_view(connection, analysis, stored)
        open_events = read_open_events(connection, analysis, streams.c.id == stored.id)
        gateway = _read_gateway_view(connection, analysis, stored.gateway, context.now_s)
        accepted_ids = find_accepted_outliers(connection, [stream.in_group] if stream.in_group else [])
        settings = build_settings_view(connection, Scope.for_stream(stored.gateway, stored.device))
    commands = summarize_stream_commands(gateway.commands, stored.device, context.now_s)
    group_modes = collect_group_modes(analysis, {stream.id}).get(stream.id, {})
    legend = charts.build_stream_legend(stream, group_modes)
    search_text = (context.get_parameter("find") or "").casefold()
    all_channels = dict.fromkeys([*period.channels for period in stream.history])
    channels = [name for name in all_channels if search_text in name.casefold()]
    periods_s = [(period.start_s, period.end_s) for period in stream.history]
    # Readings that all have one timestamp have no duration.
    mode_weights = [period.mode_durations_s or period.mode_readings for period in stream.history]
    return render_page(
        context,
        "stream.html",
        stream=stream,
        group=member and member.group.summary,
        gateway=gateway.gateway,
        status_messages=_GATEWAY_STATUS_MESSAGES,
        commands=commands,
        settings=settings,
        learned_channels=stored.metadata.channels,
        all_channels=all_channels or stored.metadata.channels,
        current_events=open_events + _select_handled_events(stream.events, commands),
        is_accepted=stream.id in accepted_ids,
        capture_charts={
            event.id: charts.build_capture_charts(stream.captures[event.id], event.started_s, stream.units)
            for event in stream.events
            if event.id in stream.captures
        },
        legend=legend,
        group_modes=group_modes,
        unmatched_modes=_find_unmatched_modes(member) if member else [],
        timeline=charts.build_timeline_chart(periods_s, mode_weights, legend),
        channel_charts=charts.build_channel_charts(stream, channels),
        channel_count=len(channels),
        peer_charts=[
            charts.build_peer_chart(contribution.channel, stream.peers[contribution.channel], stream.units)
            for contribution in (stream.in_group.blame if stream.in_group else ())
            if contribution.channel in stream.peers
        ],
        **page_range.build_variables(stream.history),
    )


def _render_gateway_page(context: RequestContext) -> Response:
    name = context.gateway_name
    page_range = load_page_range(context, context.range_query, streams.c.gateway == name)
    with context.store.begin_read() as connection:
        detail = _read_gateway_view(connection, page_range.analysis, name, context.now_s)
    return render_page(
        context,
        "gateway.html",
        detail=detail,
        commands=[
            (issued.command, summarize_commands([issued], context.now_s))
            for issued in detail.commands
            if issued.answered_s is None or issued.refusal
        ],
        group_modes=collect_group_modes(
            page_range.analysis, {stream.id for stream in detail.gateway.streams}
        ),
        **page_range.build_variables(page_range.analysis.gateway_totals.get(name, [])),
    )


def _render_inventory_page(context: RequestContext) -> Response:
    search_text = (context.get_parameter("find") or "").casefold()
    with context.store.begin_read() as connection:
        matches, match_count = _find_gateways(
            connection, FleetAnalysis(TimeRange()), search_text, context.now_s
        )
        tables = list_settings_tables(connection)
    return render_page(context, "inventory.html", matches=matches, match_count=match_count, tables=tables)


def _render_comparison_page(context: RequestContext) -> Response:
    if not context.range_query.since:
        return RedirectResponse("/compare?since=7d")
    current = load_page_range(context, context.range_query)
    before = load_page_range(context, context.get_before_query(current.query))
    if not (current.is_ready and before.is_ready):
        return render_page(context, "waiting.html", is_ready=False)
    current_coverage, before_coverage = (
        each.compute_coverage([group.summary for group in each.analysis.groups.values()])
        for each in (current, before)
    )
    return render_page(
        context,
        "compare.html",
        comparison=context.cache.get_comparison(current.analysis, before.analysis),
        current_coverage=current_coverage,
        before_coverage=before_coverage,
    )


def _render_alerts_page(context: RequestContext) -> Response:
    return render_page(context, "alerts.html", destinations=list_destinations(context))


def _find_gateways(
    connection: Connection,
    analysis: FleetAnalysis,
    search_text: str,
    now_s: float,
    first_names: Iterable[str] = (),
) -> tuple[list[GatewaySummary], int]:
    """Return a table's gateways that match `search_text`, from `first_names` on, and the count of all."""
    names, match_count = find_gateway_names(connection, search_text, MAX_TABLE_ROWS)
    names[:0] = (name for name in first_names if search_text in name.casefold())
    ranks = {name: rank for rank, name in enumerate(islice(dict.fromkeys(names), MAX_TABLE_ROWS))}
    summaries = read_gateway_summaries(connection, analysis, now_s, gateways.c.name.in_(ranks))
    return sorted(summaries, key=lambda gateway: ranks[gateway.name]), match_count


def _find_sole_streams(group: GroupSummary) -> dict[int, StreamSummary]:
    """Return, by mode id, the stream that alone has a substantial share of that mode."""
    sole_streams = {}
    for mode in group.modes if len(group.streams) > 1 else ():
        users = (stream for stream in group.streams if stream.mode_shares.get(mode.id, -1) >= mode.share / 10)
        if (first := next(users, None)) and not any(users):
            sole_streams[mode.id] = first
    return sole_streams


def _find_unmatched_modes(member: GroupMember) -> list[Mode]:
    """Return the group's modes in which `member` spends time, but to which none of its own modes maps."""
    shares, matched_ids = member.stream.mode_shares, set(member.stream.own_modes.values())
    return [
        mode
        for mode in member.group.summary.modes
        if mode.id not in matched_ids and shares.get(mode.id, 0.0) >= _MIN_UNMATCHED_SHARE
    ]


def _read_gateway_view(
    connection: Connection, analysis: FleetAnalysis, name: str, now_s: float
) -> GatewayDetail:
    if detail := build_gateway_view(connection, analysis, name, now_s):
        return detail
    raise GatewayNotFoundError


def _select_handled_events(
    events: Iterable[EventSummary], commands: Container[CommandKey]
) -> list[EventSummary]:
    """Return the events that one of `commands` has just cleared. They stay where their button was pressed."""
    return [
        event
        for event in events
        if event.cleared_s is not None
        and (
            ("mute_event", None, event.id) in commands or (event.is_accepted and event.accept_key in commands)
        )
    ]


def _build_scatter_plot(context: RequestContext, group: GroupAnalysis) -> dict[str, Any]:
    """Return the template variables for a plot of `group` on the channels in the `x` and `y` parameters."""
    rows, sketch, summary = group.rows, group.sketch, group.summary
    channels = rows.channels
    if sketch is None:
        return {"chart": None}
    requested = context.get_parameter("x"), context.get_parameter("y")
    defaults = charts.select_chart_channels(summary.modes, channels)
    x, y = (
        name if name is not None and name in channels else default
        for name, default in zip(requested, defaults, strict=True)
    )
    rows = compress_rows(rows, _MAX_SCATTER_POINTS)
    titles = {NO_MODE: "in no mode"} | {mode.id: format_mode_title(mode) for mode in summary.modes}
    chart = charts.build_modes_chart(rows, label_rows(sketch, rows), titles, x, y, summary.units)
    return {"chart": chart, "axes": {"x": x, "y": y}, "channels": channels}


def _build_issue_chart(analysis: FleetAnalysis, issue: Issue) -> charts.Chart | None:
    """Return a chart of the channel of `issue` against the stream's peers, or None if there is no data."""
    member = analysis.members.get(issue.stream_id or 0)
    if member is None or issue.channel is None:
        return None
    periods = compute_peer_quantiles(member.bucket_means, member.stream.id, [issue.channel]).get(
        issue.channel
    )
    return charts.build_peer_chart(issue.channel, periods, member.group.summary.units) if periods else None


PAGES: frozendict[str, Callable[[RequestContext], Response]] = frozendict(
    {
        "/": _render_fleet_page,
        "/groups/{group}": _render_group_page,
        "/streams/{id:int}": _render_stream_page,
        "/gateways/{name}": _render_gateway_page,
        "/alerts": _render_alerts_page,
        "/inventory": _render_inventory_page,
        "/compare": _render_comparison_page,
    }
)
