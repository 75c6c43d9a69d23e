"""Prints the fleet analysis as terminal tables."""

import time
from collections.abc import Sequence

from rich.console import Console

from collector.analysis.comparison import Comparison, GroupChange
from collector.analysis.fleet_analysis import GroupSummary
from collector.views.attention import SiteIssues
from collector.views.fleet import Fleet
from collector.views.status import BROKER_DOWN_MESSAGE, EventSummary, GatewaySummary
from collector.web.formatting import format_age, format_mode_title, format_outlier_summary, format_site
from edgesketch.tables import (
    build_channels_table,
    build_modes_table,
    create_console,
    create_table,
    escape_text,
    format_event_duration,
    format_percent,
)
from summaries.units import format_bytes, format_value

_MAX_ROWS = 30
_MAX_EVENTS = 15
_URGENCY_STYLES = frozendict(visit="bold red", check="yellow", note="dim")


def print_comparison(comparison: Comparison) -> None:
    """Print one table per group, with its mode occupancy and channel means in both time ranges."""
    console = create_console()
    since, previous_since = _format_utc(comparison.since_s), _format_utc(comparison.before_since_s)
    console.print(f"From {since}, against the range from {previous_since} (UTC).")
    for group in comparison.groups:
        _print_group_change(console, group)


def print_fleet(fleet: Fleet, now_s: float) -> None:
    """Print the issues, gateways, groups and events of `fleet`. Ages are relative to `now_s`."""
    console = create_console()
    if not fleet.gateways:
        console.print(
            "No gateway has reported yet. Start one with `edgesketch agent`, on the collector's broker."
        )
        return
    if fleet.groups:
        console.print(f"Readings from {_format_utc(fleet.start_s)} to {_format_utc(fleet.end_s)} (UTC).")
    else:
        console.print("There are no readings in this range.")
    if fleet.broker_lost_s is not None:
        _print_heading(
            console, f"{BROKER_DOWN_MESSAGE}. It was lost {format_age(fleet.broker_lost_s, now_s)}."
        )
    _print_site_issues(console, fleet.attention, now_s)
    _print_gateways(console, fleet.gateways, now_s)
    for group in fleet.groups:
        _print_group(console, group)
    if fleet.events:
        _print_events(console, fleet.events)


def _print_site_issues(console: Console, sites: list[SiteIssues], now_s: float) -> None:
    if not sites:
        _print_heading(console, "Nothing needs attention.")
        return
    _print_heading(console, "Needs attention")
    table = create_table("", "Site", "Why", "Since")
    for site_issues in sites[:_MAX_ROWS]:
        for issue in site_issues.reasons:
            table.add_row(
                escape_text(issue.urgency.title(), _URGENCY_STYLES[issue.urgency]),
                escape_text(format_site(site_issues.gateway, issue.device), "bold"),
                escape_text(_format_message(issue.text, issue.labels, issue.detail)),
                "" if issue.since_s is None else format_age(issue.since_s, now_s),
            )
    console.print(table)
    _print_omitted_count(console, len(sites))


def _print_gateways(console: Console, gateways: list[GatewaySummary], now_s: float) -> None:
    _print_heading(console, "Gateways")
    headers = ["Readings", "Reports", "Bytes"]
    table = create_table("Gateway", "Status", "Last report", *headers, numeric_headers=headers)
    for gateway in gateways[:_MAX_ROWS]:
        counts = f"{gateway.readings:,}", f"{gateway.reports:,}", format_bytes(gateway.report_bytes)
        table.add_row(
            escape_text(gateway.name),
            gateway.status.replace("_", " "),
            format_age(gateway.heard_s, now_s),
            *counts,
        )
    console.print(table)
    _print_omitted_count(console, len(gateways))


def _print_group(console: Console, group: GroupSummary) -> None:
    _print_heading(console, f"Group {group.id}: {group.name} ({group.readings:,} readings)")
    console.print(
        build_modes_table(group.modes, group.units), "", build_channels_table(group.channels, group.units), ""
    )
    console.print(escape_text(format_outlier_summary(group)))
    table = create_table(
        "Stream", "Readings", "Time in each mode", "Oddness", "", numeric_headers=["Readings", "Oddness"]
    )
    for stream in group.streams[:_MAX_ROWS]:
        occupancy = (
            f"{mode.id}: {stream.mode_shares[mode.id]:.0%}"
            for mode in group.modes
            if mode.id in stream.mode_shares
        )
        table.add_row(
            escape_text(format_site(stream.gateway, stream.device)),
            f"{stream.readings:,}",
            "  ".join(occupancy),
            f"{stream.oddness:.2f}",
            escape_text(stream.description, "bold" if stream.oddness > 1 else "dim"),
        )
    console.print(table)
    _print_omitted_count(console, len(group.streams))


def _print_events(console: Console, events: list[EventSummary]) -> None:
    _print_heading(console, "Events")
    table = create_table("Began", "Lasted", "Stream", "Event", numeric_headers=["Began", "Lasted"])
    for event in events[:_MAX_EVENTS]:
        started_s = event.started_s or event.raised_s
        table.add_row(
            _format_utc(started_s),
            format_event_duration(started_s, event.cleared_s),
            escape_text(format_site(event.gateway, event.device)),
            escape_text(
                _format_message(event.message, event.labels, event.reach.description if event.reach else None)
            ),
        )
    console.print(table)
    _print_omitted_count(console, len(events), _MAX_EVENTS)


def _print_group_change(console: Console, group: GroupChange) -> None:
    _print_heading(
        console, f"{group.name}: {group.readings:,} readings, against {group.readings_before:,} before"
    )
    headers = ["Before", "Now"]
    table = create_table("What", *headers, numeric_headers=headers)
    for change in group.modes:
        table.add_row(
            escape_text(f"Time in {format_mode_title(change.mode)}"),
            format_percent(change.share_before),
            format_percent(change.share),
        )
    for name in group.channels | group.channels_before:
        before_and_after = (channels.get(name) for channels in (group.channels_before, group.channels))
        means = (
            format_value(statistics["mean"], group.units.get(name, ""), resolution=statistics["sd"])
            if statistics
            else ""
            for statistics in before_and_after
        )
        table.add_row(escape_text(f"Mean {name}"), *map(escape_text, means))
    for stream in group.streams[:_MAX_EVENTS]:
        difference, unit = abs(stream.mean - stream.mean_before), group.units.get(stream.channel, "")
        means = (
            format_value(mean, unit, resolution=difference) for mean in (stream.mean_before, stream.mean)
        )
        table.add_row(
            escape_text(f"Mean {stream.channel} at {format_site(stream.gateway, stream.device)}"),
            *map(escape_text, means),
        )
    console.print(table)


def _print_heading(console: Console, text: str) -> None:
    console.print()
    console.print(escape_text(text, "bold"))


def _print_omitted_count(console: Console, row_count: int, max_rows: int = _MAX_ROWS) -> None:
    if row_count > max_rows:
        console.print(f"… and {row_count - max_rows:,} more, which --json lists.")


def _format_message(text: str, labels: Sequence[str], detail: str | None) -> str:
    labelled = f"{text} ({', '.join(labels)})" if labels else text
    return f"{labelled}. {detail}" if detail else labelled


def _format_utc(time_s: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.gmtime(time_s))
