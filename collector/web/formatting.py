"""Display formatting shared by the pages and the CLI, and the Jinja environment that exposes it.

>>> format_age(0.0, now_s=7200.0), format_site("north", "pump 2")
('2 h ago', 'north / pump 2')
"""

from collections.abc import Mapping
from urllib.parse import quote

import jinja2
import msgspec

from collector.analysis.fleet_analysis import GroupSummary
from summaries.modes.mode import Mode
from summaries.units import format_bytes, format_duration, format_hours, format_value
from transport.protocol.event_labels import format_event_labels
from transport.protocol.messages import to_datetime
from transport.protocol.stream_settings import list_limits

MODE_COLOR_COUNT = 10
"""The number of mode colors in `static/style.css`."""
MAX_TABLE_ROWS = 100


def format_age(time_s: float | None, now_s: float) -> str:
    return "never" if time_s is None else f"{format_duration(max(0.0, now_s - time_s))} ago"


def format_site(gateway: str, device: str | None) -> str:
    return gateway if device is None else f"{gateway} / {device}"


def format_mode_title(mode: Mode) -> str:
    return mode.name or mode.description or f"mode {mode.id}"


def format_share(fraction: float) -> str:
    """Return a percentage that reads as 0% only if `fraction` is 0."""
    if 0 < fraction < 0.0005:
        return "<0.1%"
    return f"{fraction:.1%}" if 0 < fraction < 0.095 else f"{fraction:.0%}"


def format_axis_title(channel: str, units: Mapping[str, str]) -> str:
    return f"{channel} ({units[channel]})" if channel in units else channel


def format_outlier_summary(group: GroupSummary) -> str:
    """Return one sentence that states how many streams of `group` are outliers."""
    if all(stream.verdict == "too_few_peers" for stream in group.streams):
        return "It takes three streams over the same hours to tell which is odd."
    outlier_count = len(group.outliers)
    if not outlier_count:
        return f"Nobody is odd: all {len(group.streams):,} streams behave alike."
    verb = "is" if outlier_count == 1 else "are"
    return f"{outlier_count:,} of {len(group.streams):,} streams {verb} unlike the others."


def get_mode_color(mode_id: int) -> str:
    """Return the name of the CSS custom property that holds the color of `mode_id`."""
    return f"m{(mode_id - 1) % MODE_COLOR_COUNT}" if mode_id > 0 else "none"


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("collector.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals.update(
    zip=zip,
    list_limits=list_limits,
    to_builtins=msgspec.to_builtins,
    format_value=format_value,
    format_duration=format_duration,
    format_hours=format_hours,
    format_bytes=format_bytes,
    to_datetime=to_datetime,
    format_age=format_age,
    format_site=format_site,
    format_event_labels=format_event_labels,
    format_mode_title=format_mode_title,
    format_axis_title=format_axis_title,
    format_outlier_summary=format_outlier_summary,
    get_mode_color=get_mode_color,
    max_rows=MAX_TABLE_ROWS,
)
templates.filters.update(
    number="{:,}".format,
    percent=format_share,
    json=lambda data: msgspec.json.encode(data).decode(),
    path_segment=lambda name: quote(name, safe=""),
)


def compile_templates() -> None:
    """Compile every template now, so that the first request does not compete with the first analysis."""
    for name in templates.list_templates():
        templates.get_template(name)
