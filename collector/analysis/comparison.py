"""Compares the analyses of two time ranges: mode occupancy, channel statistics and mean shifts."""

import math

import msgspec
import numpy as np

from collector.analysis.fleet_analysis import (
    ChannelStatistics,
    FleetAnalysis,
    GroupAnalysis,
    StreamSummary,
    compute_group_shares,
)
from collector.analysis.group_modes import NO_MODE, fit_sketch, label_rows
from summaries.core.microclusters import MicroClusters
from summaries.modes.mode import Mode
from summaries.sketch import Sketch


class ModeChange(msgspec.Struct):
    mode: Mode
    share: float
    share_before: float


class StreamChange(msgspec.Struct):
    """The channel of one stream with the largest standardized mean shift."""

    id: int
    gateway: str
    device: str | None
    channel: str
    mean: float
    mean_before: float
    deviations: float
    """The shift, in the stream's pooled standard deviations."""


class GroupChange(msgspec.Struct):
    id: str
    name: str
    readings: int
    readings_before: int
    channels: ChannelStatistics
    channels_before: ChannelStatistics
    units: dict[str, str]
    modes: list[ModeChange]
    streams: list[StreamChange]
    """Sorted by descending magnitude of `deviations`."""


class Comparison(msgspec.Struct):
    since_s: float | None
    until_s: float | None
    before_since_s: float | None
    before_until_s: float | None
    groups: list[GroupChange]


def compare_analyses(current: FleetAnalysis, before: FleetAnalysis) -> Comparison:
    """Compare two time ranges.

    Args:
        current: The analysis of the range of interest.
        before: The analysis of the reference range.

    Returns:
        The changes in every group that has readings in either range.
    """
    groups = [
        _compare_group(current.groups.get(group_id), before.groups.get(group_id))
        for group_id in current.groups | before.groups
    ]
    return Comparison(
        current.time_range.since_s,
        current.time_range.until_s,
        before.time_range.since_s,
        before.time_range.until_s,
        groups,
    )


def _compare_group(current: GroupAnalysis | None, before: GroupAnalysis | None) -> GroupChange:
    analyses = [analysis for analysis in (current, before) if analysis]
    primary = analyses[0]
    streams_before = {stream.id: stream for stream in before.summary.streams} if before else {}
    shifts = [
        shift
        for stream in (current.summary.streams if current else [])
        if stream.id in streams_before and (shift := _find_largest_shift(stream, streams_before[stream.id]))
    ]
    modes = []
    if primary.sketch is not None:
        # Cluster the union of both ranges, so that they share one set of modes.
        rows = MicroClusters.from_tables([analysis.rows for analysis in analyses])
        sketch = fit_sketch(rows, primary.sketch, primary.drifting_channels)
        occupancy, occupancy_before = _compute_occupancy(sketch, current), _compute_occupancy(sketch, before)
        modes = [
            ModeChange(mode, occupancy.get(mode.id, 0.0), occupancy_before.get(mode.id, 0.0))
            for mode in sketch.catalogue.modes()
        ]
    return GroupChange(
        primary.summary.id,
        primary.summary.name,
        current.summary.readings if current else 0,
        before.summary.readings if before else 0,
        current.summary.channels if current else {},
        before.summary.channels if before else {},
        primary.summary.units,
        sorted(modes, key=lambda change: -change.share),
        sorted(shifts, key=lambda shift: -abs(shift.deviations)),
    )


def _compute_occupancy(sketch: Sketch, group: GroupAnalysis | None) -> dict[int, float]:
    """Return the fraction of the time of `group` in each mode of `sketch`, by mode id."""
    if group is None:
        return {}
    rows, own_sketch = group.rows, group.sketch
    # The rows of each of the group's own modes divide its time in proportion to their readings.
    own_labels = np.full(len(rows), NO_MODE) if own_sketch is None else label_rows(own_sketch, rows)
    own_ids, own_indices = np.unique(own_labels, return_inverse=True)
    shares = compute_group_shares(group.summary.streams)
    own_shares = np.array([shares.pop(mode_id, 0.0) for mode_id in own_ids.tolist()])
    row_shares = rows.weight * (own_shares / np.bincount(own_indices, rows.weight))[own_indices]
    weights = np.bincount(label_rows(sketch, rows) + 1, row_shares)
    weights[0] += sum(shares.values())
    return dict(enumerate((weights / weights.sum()).tolist(), start=-1))


def _find_largest_shift(stream: StreamSummary, before: StreamSummary) -> StreamChange | None:
    changes = []
    for name, statistics in stream.channels.items():
        if statistics_before := before.channels.get(name):
            mean, mean_before = statistics["mean"], statistics_before["mean"]
            pooled_deviation = math.hypot(statistics["sd"], statistics_before["sd"]) / math.sqrt(2)
            # The lower bounds keep the result finite for a channel that is constant in both ranges.
            scale = max(pooled_deviation, abs(mean - mean_before) / 100, 1e-9 * abs(mean_before))
            deviations = (mean - mean_before) / scale if scale else 0.0
            changes.append(
                StreamChange(stream.id, stream.gateway, stream.device, name, mean, mean_before, deviations)
            )
    return max(changes, key=lambda change: abs(change.deviations), default=None)
