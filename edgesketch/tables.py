"""Terminal tables for `replay`, `sniff` and `fleet`. Names from sensors and users are always escaped."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.table import Table
from rich.text import Text

from summaries.modes.mode import Mode
from summaries.units import format_duration, format_hours, format_value
from summaries.usage.statistics import NO_MODE
from transport.errors import escape_unprintable
from transport.protocol.event_labels import format_event_labels
from transport.protocol.report import Event
from transport.protocol.usage_summary import DailyUsage, UsageSummary

# Wide enough that no number is truncated when the output is a file or a pipe.
_PIPE_WIDTH = 120
_COLUMN_PADDING = 3
_MAX_DAILY_MODES = 3


def create_console() -> Console:
    """Return a console for standard output, with markup, emoji and highlighting disabled."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, _PIPE_WIDTH)
    return console


def escape_text(text: str, style: str = "") -> Text:
    """Return `text` in `style`, with control characters escaped and no markup interpreted."""
    return Text(escape_unprintable(text), style=style)


def create_table(*headers: str, numeric_headers: Iterable[str] = ()) -> Table:
    """Return an empty table. The columns in `numeric_headers` are right-aligned and never wrap."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    numeric_headers = set(numeric_headers)
    for header in headers:
        is_numeric = header in numeric_headers
        table.add_column(
            escape_text(header),
            justify="right" if is_numeric else "left",
            no_wrap=is_numeric,
            overflow="fold",
        )
    return table


def build_modes_table(modes: Sequence[Mode], units: Mapping[str, str] = frozendict()) -> Group:
    """Tabulate the share and description of each of `modes`, then its centre and spread by channel."""
    if not modes:
        return Group("No modes were found.")
    table = create_table("Mode", "Share", "What sets it apart", numeric_headers=["Share"])
    for mode in modes:
        description = mode.description
        if mode.defining_channels:
            description += f" (defined by {', '.join(mode.defining_channels)})"
        title = f"{mode.id} {mode.name}" if mode.name else str(mode.id)
        table.add_row(escape_text(title, "bold"), format_percent(mode.share), escape_text(description))
    return Group(table, _CentreTables(modes, units))


def build_usage_table(usage: UsageSummary, units: Mapping[str, str], max_mode_count: int) -> Table:
    """Tabulate the hours, starts, median dwell time and running totals of the longest modes."""
    headers = ["Hours", "Starts", "Usually lasts", *(_format_channel(name, units) for name in usage.counters)]
    table = create_table("Mode", *headers, numeric_headers=headers)
    for mode in usage.modes[:max_mode_count]:
        table.add_row(
            escape_text("none" if mode.id == NO_MODE else str(mode.id), "bold"),
            format_hours(mode.duration_s),
            "" if mode.id == NO_MODE else f"{mode.starts:,}",
            format_duration(mode.median_dwell_s) if mode.median_dwell_s else "",
            *map(format_value, mode.counters.values()),
        )
    return table


def build_days_table(days: Sequence[DailyUsage], usage: UsageSummary, units: Mapping[str, str]) -> Table:
    """Tabulate each day's running totals, and its hours and starts in the longest modes of `usage`."""
    ids = [mode.id for mode in usage.modes if mode.id != NO_MODE][:_MAX_DAILY_MODES]
    headers = [f"{quantity} {mode}" for mode in ids for quantity in ("Hours in", "Starts of")]
    headers += [_format_channel(name, units) for name in usage.counters]
    table = create_table("Day", *headers, numeric_headers=["Day", *headers])
    for day in days:
        cells = [*(format_hours(mode.duration_s), f"{mode.starts:,}") for mode in map(day.get_mode, ids)]
        totals = (format_value(day.counters.get(name, 0.0)) for name in usage.counters)
        table.add_row(f"{day.date:%a %Y-%m-%d}", *cells, *totals)
    return table


def build_channels_table(
    channel_statistics: Mapping[str, Mapping[str, float]], units: Mapping[str, str] = frozendict()
) -> Table:
    """Tabulate the count, mean, standard deviation, minimum and maximum of each channel."""
    headers = ["Values", "Mean", "Deviation", "Least", "Greatest"]
    table = create_table("Channel", *headers, numeric_headers=headers)
    for channel, statistics in channel_statistics.items():
        cells = (
            format_value(statistics[key], resolution=statistics["sd"]) for key in ("mean", "sd", "min", "max")
        )
        table.add_row(escape_text(_format_channel(channel, units)), f"{statistics['count']:,}", *cells)
    return table


def build_events_table(events: Sequence[Event], format_time: Callable[[float], str]) -> Table:
    """Tabulate `events`. `format_time` formats the time in seconds at which each began."""
    table = create_table("Began", "Lasted", "Event", numeric_headers=["Began", "Lasted"])
    for event in events:
        started_s = event.raised_s if event.started_s is None else event.started_s
        labels = ", ".join(format_event_labels(event.severity, event.previous_count))
        duration = format_event_duration(started_s, event.cleared_s)
        table.add_row(format_time(started_s), duration, escape_text(f"{event.message} ({labels})"))
    return table


def format_event_duration(raised_s: float, cleared_s: float | None) -> str:
    return "still open" if cleared_s is None else format_duration(cleared_s - raised_s)


def format_percent(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.001 else "<0.1%"


@dataclass(frozen=True)
class _CentreTables:
    """A rich renderable with one column per channel, split into tables that fit the console's width."""

    modes: Sequence[Mode]
    units: Mapping[str, str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        tables: list[dict[str, list[str]]] = []
        remaining_width = 0
        for channel in dict.fromkeys(name for mode in self.modes for name in mode.centre):
            header = _format_channel(channel, self.units)
            cells = [_format_centre(mode, channel) for mode in self.modes]
            width = _COLUMN_PADDING + max(map(len, [header, *cells]))
            if width > remaining_width:
                tables.append({})
                remaining_width = options.max_width - len("Mode")
            tables[-1][header] = cells
            remaining_width -= width
        for columns in tables:
            table = create_table("Mode", *columns)
            for mode, *cells in zip(self.modes, *columns.values(), strict=True):
                table.add_row(escape_text(str(mode.id), "bold"), *cells)
            yield from ("", table)


def _format_centre(mode: Mode, channel: str) -> str:
    if channel not in mode.centre:
        return ""
    spread = mode.spread[channel]
    return f"{format_value(mode.centre[channel], resolution=spread)} ±{format_value(spread, digits=2)}"


def _format_channel(channel: str, units: Mapping[str, str]) -> str:
    return f"{channel} ({units[channel]})" if channel in units else channel
