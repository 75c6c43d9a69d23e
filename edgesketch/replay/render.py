"""Renders a replay's result as JSON, as terminal tables, or as a self-contained HTML page."""

from collections.abc import Iterator
from datetime import datetime, tzinfo
from typing import Any
lazy from importlib.resources import files

import msgspec
lazy from rich.console import RenderableType

from edgesketch.replay.result import ReplayResult, StreamResult
from edgesketch.replay.timeline import Timeline
from summaries.units import format_bytes, format_duration
lazy from collector.web import charts
lazy from collector.web.formatting import format_mode_title, get_mode_color, templates
lazy from edgesketch.tables import (
    build_channels_table,
    build_days_table,
    build_events_table,
    build_modes_table,
    build_usage_table,
    escape_text,
    format_percent,
)

_MAX_TEXT_EVENTS = 20
_MAX_TEXT_MODES = 30
_MAX_TEXT_DAYS = 14
_MAX_HTML_EVENTS = 50
_MAX_CAPTURES = 8
# A chart adds up to 70 kB to the page. The page says what it omits, and its tables cover every channel.
_MAX_CHANNEL_CHARTS = 500
_NO_MODE = -1


def render_json(result: ReplayResult) -> bytes:
    """Return `result` as one JSON object, with the keys that docs/results.md lists."""
    return msgspec.json.encode(
        {
            "streams": [_build_stream_object(stream) for stream in result.streams],
            "skipped": result.skipped,
            "decisions": result.inferences,
            "input_bytes": result.input_bytes,
            "report_bytes": result.report_bytes,
            "month_bytes": None if result.month_bytes is None else round(result.month_bytes),
        }
    )


def render_text(result: ReplayResult, zone: tzinfo | None) -> Iterator[RenderableType]:
    """Yield the sections to print, with times in `zone`, or in local time if it is None."""
    for stream in result.streams:
        yield from _render_stream_text(stream, result.file_name, zone)
    if result.inferences:
        yield escape_text("How the file was read", "bold")
        yield from (escape_text(f"  {inference}") for inference in result.inferences)
    if result.skipped:
        yield escape_text("Skipped", "bold")
        yield from (escape_text(f"  {count:,} × {reason}") for reason, count in result.skipped.items())
    yield escape_text(_format_uplink_usage(result))


def import_html_dependencies() -> None:
    """Import what `render_html` needs, so that a missing `collector` extra fails before the replay."""
    _ = charts, templates


def render_html(result: ReplayResult, time_zone: str | None) -> str:
    """Return a self-contained page with the collector's charts, in `time_zone` or else the browser's."""
    stream_charts: list[dict[str, Any]] = []
    remaining_count = _MAX_CHANNEL_CHARTS
    for stream in result.streams:
        stream_charts.append(_build_stream_charts(stream, remaining_count))
        remaining_count -= len(stream_charts[-1].get("channels", ()))
    static_directory = files("collector.web") / "static"
    return templates.from_string((files() / "page.html").read_text()).render(
        result=result,
        time_zone=time_zone,
        charts=stream_charts,
        max_charts=_MAX_CHANNEL_CHARTS,
        build_legend=_build_legend,
        max_events=_MAX_HTML_EVENTS,
        uplink=_format_uplink_usage(result),
        style=(static_directory / "style.css").read_text(),
        scripts=[
            (files("plotly") / "package_data/plotly.min.js").read_text(),
            *((static_directory / name).read_text() for name in ("times.js", "charts.js")),
        ],
    )


def _build_stream_object(stream: StreamResult) -> dict[str, Any]:
    return {
        "device": stream.device,
        "readings": stream.reading_count,
        "first_s": stream.first_s if stream.has_timestamps else None,
        "last_s": stream.last_s if stream.has_timestamps else None,
        "channels": stream.totals.to_statistics(),
        "modes": stream.usage.annotate_modes(stream.modes),
        "transitions": stream.usage.transitions,
        "usage": stream.usage,
        "days": stream.days,
        "events": stream.events,
        "learning_left_s": stream.learning_left_s,
        "label_shares": stream.label_fractions,
    }


def _render_stream_text(
    stream: StreamResult, file_name: str, zone: tzinfo | None
) -> Iterator[RenderableType]:
    def format_time(time_s: float) -> str:
        if not stream.has_timestamps:
            return f"reading {time_s + 1:,.0f}"
        return f"{datetime.fromtimestamp(time_s, zone):%Y-%m-%d %H:%M:%S}"

    time_range = "with no times, taken as one a second"
    if stream.has_timestamps:
        time_range = f"from {format_time(stream.first_s)} to {format_time(stream.last_s)}"
    title = escape_text(stream.device or file_name, "bold")
    yield title.append(f": {stream.reading_count:,} readings, {time_range}", "not bold")
    yield ""
    yield build_modes_table(stream.modes[:_MAX_TEXT_MODES], stream.units)
    yield from _render_omitted_count(len(stream.modes) - _MAX_TEXT_MODES, "smaller modes")
    yield from _render_usage_text(stream)
    if stream.label_fractions:
        labels = (f"{label} {format_percent(fraction)}" for label, fraction in stream.label_fractions.items())
        yield ""
        yield escape_text(f"The classifier's states: {', '.join(labels)}")
    yield ""
    yield build_channels_table(stream.totals.to_statistics(), stream.units)
    yield ""
    if stream.events:
        yield build_events_table(stream.events[-_MAX_TEXT_EVENTS:], format_time)
        yield from _render_omitted_count(len(stream.events) - _MAX_TEXT_EVENTS, "earlier events")
    elif stream.learning_left_s:
        time_left = format_duration(stream.learning_left_s)
        yield (
            f"No events: the stream is still being learned, for about {time_left} more. "
            "That takes 400 readings and a day; --learn-for shortens the day."
        )
    else:
        yield "No events."
    yield ""


def _render_usage_text(stream: StreamResult) -> Iterator[RenderableType]:
    if not (stream.has_timestamps and stream.usage.modes):
        return
    yield ""
    yield build_usage_table(stream.usage, stream.units, _MAX_TEXT_MODES)
    if len(stream.days) > 1:
        yield ""
        yield build_days_table(stream.days[-_MAX_TEXT_DAYS:], stream.usage, stream.units)
        yield from _render_omitted_count(len(stream.days) - _MAX_TEXT_DAYS, "earlier days")


def _build_legend(stream: StreamResult) -> dict[int, tuple[str, str]]:
    titles = {_NO_MODE: "in no mode"} | {mode.id: format_mode_title(mode) for mode in stream.modes}
    return {mode: (title, get_mode_color(mode)) for mode, title in titles.items()}


def _render_omitted_count(count: int, item_name: str) -> Iterator[str]:
    if count > 0:
        yield f"… and {count:,} {item_name}; --json gives them all."


def _format_uplink_usage(result: ReplayResult) -> str:
    input_size, report_size = format_bytes(result.input_bytes), format_bytes(result.report_bytes)
    text = f"For these {input_size}, a gateway sends {report_size} of reports"
    if result.month_bytes is None:
        return f"{text}."
    return f"{text}: about {result.month_bytes / 1e6:,.1f} MB a month, with all that the link adds."


def _build_stream_charts(stream: StreamResult, max_channel_count: int) -> dict[str, Any]:
    timeline = stream.timeline
    if timeline is None or not len(stream.rows) or not max_channel_count:
        return {}
    legend = _build_legend(stream)
    titles = {mode: title for mode, (title, _) in legend.items()}
    axes = charts.select_chart_channels(stream.modes, stream.rows.channels)
    timeline_chart = charts.build_timeline_chart(
        list(zip(timeline.start_s.tolist(), timeline.end_s.tolist(), strict=True)),
        [{mode: 1} for mode in timeline.modes.tolist()],
        legend,
    )
    x_axis = {"numbered": not stream.has_timestamps}
    return {
        "modes": charts.build_modes_chart(stream.rows, stream.row_modes, titles, *axes, stream.units),
        "timeline": timeline_chart | x_axis,
        "captures": {
            event.id: [
                chart | x_axis
                for chart in charts.build_capture_charts(capture, event.started_s, stream.units)
            ]
            for event, capture in [(each, each.capture) for each in stream.events if each.capture][
                -_MAX_CAPTURES:
            ]
        },
        "channels": [
            _build_channel_chart(stream, timeline, name) | x_axis
            for name in timeline.channels[:max_channel_count]
        ],
    }


def _build_channel_chart(stream: StreamResult, timeline: Timeline, channel: str) -> charts.Chart:
    column = timeline.channels.index(channel)
    series = (array[:, column].tolist() for array in (timeline.mean, timeline.minimum, timeline.maximum))
    points = list(zip(timeline.start_s.tolist(), *series, strict=True))
    gaps_s = timeline.end_s[:-1][timeline.end_s[:-1] < timeline.start_s[1:]].tolist()
    points += [(time_s, None, None, None) for time_s in gaps_s]
    points.sort(key=lambda point: point[0])
    return charts.build_history_chart(channel, stream.units, points, stream.events)
