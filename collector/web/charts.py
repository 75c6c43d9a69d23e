"""Builds the JSON chart specifications that `static/charts.js` renders. It needs no HTTP server."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from collector.analysis.group_modes import NO_MODE
from collector.views.status import EventSummary, apply_group_titles
from collector.views.stream import PeerPeriod, StreamDetail
from collector.web.formatting import MODE_COLOR_COUNT, format_axis_title, format_mode_title, get_mode_color
from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.modes.mode import Mode
from transport.protocol.report import Capture, Event

# The line is broken where the time between two periods exceeds this many period durations.
_MAX_GAP_PERIODS = 3
_MAX_CHANNEL_CHARTS = 24

type Chart = dict[str, Any]
type Legend = Mapping[int, tuple[str, str]]
"""The title and color of each mode id."""
type Span = tuple[float, float]
type BandPoint = tuple[float, float | None, float | None, float | None]
"""A time, the line's value, and the band's lower and upper bounds. None marks a gap."""


def select_chart_channels(modes: Sequence[Mode], channels: Sequence[str]) -> tuple[str, str]:
    """Greedily select the two `channels` that best separate the pairs of `modes`."""
    centres = np.array([[mode.centre.get(name, np.nan) for name in channels] for mode in modes], ndmin=2)
    spreads = np.array([[mode.spread.get(name, np.nan) for name in channels] for mode in modes], ndmin=2)
    if len(modes) < 2 or len(channels) < 2:
        return channels[0], channels[min(1, len(channels) - 1)]
    gaps = np.abs(centres[:, None] - centres)
    # The added term keeps a binary channel, which has zero spread, from dominating.
    widths = spreads[:, None] + spreads + np.nan_to_num(gaps).max(axis=(0, 1)) / 10 + np.finfo(float).tiny
    separation: Floats = np.nan_to_num(gaps / widths).reshape(-1, len(channels))
    first = int(np.log1p(separation).sum(axis=0).argmax())
    joint_separation: Floats = np.maximum(separation, separation[:, [first]])
    joint_scores: Floats = np.log1p(joint_separation).sum(axis=0)
    joint_scores[first] = -1
    return channels[first], channels[int(joint_scores.argmax())]


def build_modes_chart(
    rows: MicroClusters, labels: Ints, titles: Mapping[int, str], x: str, y: str, units: Mapping[str, str]
) -> Chart:
    """Return a scatter plot of `rows` on channels `x` and `y`, with a series for each label in `titles`."""
    points, sizes = rows.align_channels([x, y]).centres, 4 + 12 * np.sqrt(rows.weight / rows.weight.max())
    series = [
        {
            "name": title,
            "colour": get_mode_color(label),
            "x": points[labels == label, 0].tolist(),
            "y": points[labels == label, 1].tolist(),
            "size": sizes[labels == label].round(1).tolist(),
        }
        for label, title in titles.items()
        if (labels == label).any()
    ]
    x_title, y_title = format_axis_title(x, units), format_axis_title(y, units)
    return {"kind": "modes", "x": x_title, "y": y_title, "series": series}


def build_timeline_chart(
    periods_s: Sequence[tuple[float, float]], mode_weights: Sequence[Mapping[int, float]], legend: Legend
) -> Chart:
    """Return a stacked bar chart of each mode's fraction of `mode_weights` in each of `periods_s`."""
    series = []
    for mode_id, (title, color) in legend.items():
        fractions = [
            round(weights.get(mode_id, 0) / (sum(weights.values()) or 1), 3) for weights in mode_weights
        ]
        if any(fractions):
            series.append({"name": title, "colour": color, "shares": fractions})
    return {"kind": "timeline", "spans": periods_s, "series": series}


def build_band_chart(
    title: str,
    points: Sequence[BandPoint],
    *,
    line: str,
    band: str,
    marks_s: Sequence[Span] = (),
    gaps_s: Sequence[Span] = (),
) -> Chart:
    """Return a time series labelled `line` over a range labelled `band`, with two kinds of shaded span."""
    spans = {"marks": marks_s, "gaps": gaps_s}
    return {"kind": "band", "title": title, "points": points, "line": line, "band": band, **spans}


def build_capture_charts(capture: Capture, started_s: float | None, units: Mapping[str, str]) -> list[Chart]:
    """Return a chart of each captured channel against its expected band, shaded from `started_s` on."""
    marks_s = [] if started_s is None else [(started_s, capture.times_s[-1])]
    charts = []
    for name, channel in capture.channels.items():
        points = [
            (time_s, value, expected - channel.tolerance, expected + channel.tolerance)
            for time_s, value, expected in zip(capture.times_s, channel.values, channel.expected, strict=True)
            if value is not None and expected is not None
        ]
        if points:
            title = format_axis_title(name, units)
            charts.append(build_band_chart(title, points, line="reading", band="expected", marks_s=marks_s))
    return charts


def build_history_chart(
    channel: str,
    units: Mapping[str, str],
    points: Sequence[BandPoint],
    events: Iterable[Event | EventSummary],
) -> Chart:
    """Return a chart of the mean, minimum and maximum of `channel`, with its events and gaps marked."""
    marks_s, gaps_s, end_s = [], [], points[-1][0]
    for event in events:
        started_s = event.raised_s if event.started_s is None else event.started_s
        span_s = started_s, end_s if event.cleared_s is None else event.cleared_s
        if channel in event.channels:
            marks_s.append(span_s)
        elif event.kind == "silent" and not event.channels:
            gaps_s.append(span_s)
    is_missing = np.isnan(np.array([point[1] for point in points], dtype=float))
    runs = np.flatnonzero(np.diff(is_missing, prepend=False, append=False)).reshape(-1, 2)
    gaps_s += [(points[first][0], points[min(stop, len(points) - 1)][0]) for first, stop in runs.tolist()]
    title = format_axis_title(channel, units)
    return build_band_chart(
        title, points, line="mean", band="least to greatest", marks_s=marks_s, gaps_s=gaps_s
    )


def build_peer_chart(channel: str, periods: Sequence[PeerPeriod], units: Mapping[str, str]) -> Chart:
    points = [(period.start_s, period.mean, period.peers_low, period.peers_high) for period in periods]
    return build_band_chart(format_axis_title(channel, units), points, line="here", band="most peers")


def build_channel_charts(stream: StreamDetail, channels: Sequence[str]) -> list[Chart]:
    """Return a chart for each of `channels`. Above the limit, those in events or outlier scores lead."""
    if len(channels) > _MAX_CHANNEL_CHARTS:
        flagged = {*event.channels for event in stream.events}
        if stream.in_group:
            flagged.update(contribution.channel for contribution in stream.in_group.blame)
        channels = sorted(channels, key=lambda name: name not in flagged)
    return [_build_channel_chart(stream, name) for name in channels[:_MAX_CHANNEL_CHARTS]]


def build_stream_legend(stream: StreamDetail, group_modes: Mapping[int, Mode]) -> Legend:
    """Give each mode of `stream` the color of its group mode, or an unused color if that one is taken."""
    history_ids = {*(period.mode_readings | period.mode_durations_s) for period in stream.history}
    earlier_modes = [mode for mode in stream.earlier_modes if mode.id in history_ids]
    modes = [*apply_group_titles(each, group_modes) for each in (stream.modes, earlier_modes)]
    titles = {mode.id: format_mode_title(mode) for mode in modes}
    for mode_id in sorted(history_ids - {*titles, NO_MODE}):
        titles[mode_id] = f"earlier mode {mode_id}"
    modes_by_color = {
        get_mode_color(group_modes[mode_id].id): mode_id
        for mode_id in reversed(titles)
        if mode_id in group_modes
    }
    colors = {mode_id: color for color, mode_id in modes_by_color.items()}
    palette = map(get_mode_color, range(MODE_COLOR_COUNT, 0, -1))
    unused_colors = [color for color in palette if color not in modes_by_color]
    uncolored_ids = [mode_id for mode_id in titles if mode_id not in colors]
    colors |= dict(zip(uncolored_ids, unused_colors, strict=False))
    legend = {
        mode_id: (title, colors.get(mode_id, get_mode_color(mode_id))) for mode_id, title in titles.items()
    }
    return legend | {NO_MODE: ("in no known mode", get_mode_color(NO_MODE))}


def _build_channel_chart(stream: StreamDetail, channel: str) -> Chart:
    points: list[BandPoint] = []
    last_end_s = stream.history[0].start_s
    for period in stream.history:
        statistics = period.channels.get(channel, {})
        if period.start_s - last_end_s > _MAX_GAP_PERIODS * max(period.end_s - period.start_s, 60):
            points.append((last_end_s, None, None, None))
        midpoint_s = (period.start_s + period.end_s) / 2
        points.append((midpoint_s, statistics.get("mean"), statistics.get("min"), statistics.get("max")))
        last_end_s = period.end_s
    return build_history_chart(channel, stream.units, points, stream.events)
