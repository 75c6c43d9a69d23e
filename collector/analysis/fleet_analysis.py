"""Analysis of one time range: each group's totals and modes, and each stream's peer outlier score."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from collector.analysis.cohorts import Cohort, plan_cohorts
from collector.analysis.event_scope import EventScope, classify_event_scopes
from collector.analysis.group_modes import apply_modes, cluster_group, load_group_sketch
from collector.analysis.mode_time import compute_group_usages
from collector.analysis.peer_scores import estimate_change_time, find_erratic_rows, score_streams
from collector.analysis.time_buckets import BucketMeans, read_bucketed_rows
from collector.store import queries, schema
from collector.store.mode_names import read_named_modes
from collector.store.queries import RangeTotals, StoredStream
from collector.time_range import TimeRange
from summaries.core.microclusters import MicroClusters
from summaries.core.totals import ChannelTotals
from summaries.modes.mode import Mode
from summaries.oddness import ChannelContribution, Classification
from summaries.sketch import Sketch
from summaries.usage.statistics import Usage
from transport.protocol.report_codec import decode_summary, encode_summary

MAX_EVENTS = 2000
_MAX_CHANNELS_IN_NAME = 3
_RETIRED_DESCRIPTION = "not compared with its peers"

type ChannelStatistics = dict[str, dict[str, int | float]]
"""The count, mean, sd, min and max of each channel."""


class StreamSummary(msgspec.Struct, gc=False):
    id: int
    gateway: str
    device: str | None
    retired: bool
    readings: int
    start_s: float
    end_s: float
    channels: ChannelStatistics
    duration_s: float
    """The time that its readings cover, without gaps."""
    mode_shares: dict[int, float]
    """The fraction of `duration_s` in each group mode. The key -1 is for the time in none."""
    own_modes: dict[int, int]
    """Maps the gateway's mode ids to the group's."""
    oddness: float
    """The peer outlier score. A stream above 1 is an outlier."""
    verdict: Classification
    description: str
    changed_s: float | None
    blame: tuple[ChannelContribution, ...]


class GroupSummary(msgspec.Struct):
    id: str
    name: str
    readings: int
    start_s: float
    end_s: float
    channels: ChannelStatistics
    units: dict[str, str]
    modes: list[Mode]
    """Each `share` is a fraction of the time of all its streams."""
    streams: list[StreamSummary]
    """Sorted by descending `oddness`."""

    @property
    def outliers(self) -> list[StreamSummary]:
        return list(takewhile(lambda stream: stream.oddness > 1, self.streams))


@dataclass(frozen=True, slots=True, eq=False)
class GroupAnalysis:
    """Few requests need `rows` or `sketch`, so they stay encoded, in a fraction of the memory."""

    summary: GroupSummary
    totals: ChannelTotals
    encoded_rows: bytes
    encoded_sketch: bytes | None
    drifting_channels: tuple[str, ...]
    bucket_means: list[BucketMeans]
    """Those of each cohort."""
    event_scopes: dict[tuple[int, str], EventScope]
    """By stream id and event id."""

    @property
    def rows(self) -> MicroClusters:
        """The compressed rows that were clustered."""
        return decode_summary(self.encoded_rows)[1]

    @property
    def sketch(self) -> Sketch | None:
        """None if the group has no feature channel."""
        return Sketch.from_bytes(zlib.decompress(self.encoded_sketch)) if self.encoded_sketch else None


class GroupMember(NamedTuple):
    group: GroupAnalysis
    stream: StreamSummary
    bucket_means: BucketMeans
    """Those of its cohort."""


@dataclass(frozen=True, eq=False)
class FleetAnalysis:
    time_range: TimeRange
    gateway_totals: dict[str, list[RangeTotals]] = field(default_factory=dict)
    """The totals of each stream, by gateway name."""
    groups: dict[str, GroupAnalysis] = field(default_factory=dict)
    """By group id, in descending order of reading count."""
    event_scopes: dict[tuple[int, str], EventScope] = field(default_factory=dict)
    """Those of all groups, by stream id and event id."""

    @cached_property
    def members(self) -> dict[int, GroupMember]:
        """An index of the streams of all groups, by id."""
        members: dict[int, GroupMember] = {}
        for group in self.groups.values():
            means = {key: each for each in group.bucket_means for key in each.stream_ids.tolist()}
            members |= {each.id: GroupMember(group, each, means[each.id]) for each in group.summary.streams}
        return members


def analyze_fleet(connection: Connection, time_range: TimeRange) -> FleetAnalysis:
    """Cluster each group and score each stream against its peers. It stores nothing.

    Args:
        connection: A transaction from `Store.begin_read`.
        time_range: The intervals and events to include.

    Returns:
        The analysis of every group that has readings in `time_range`.
    """
    parts: list[FleetAnalysis] = []
    lead = None
    for cohort in plan_cohorts(connection):
        parts.append(analyze_cohort(connection, time_range, cohort, lead if cohort.key.number else None))
        if not cohort.key.number:
            lead = parts[-1].groups.get(cohort.key.group_id)
    return merge_analyses(time_range, parts)


def analyze_cohort(
    connection: Connection, time_range: TimeRange, cohort: Cohort, lead: GroupAnalysis | None
) -> FleetAnalysis:
    """Analyze the streams of `cohort`, with the modes of `lead`, or with their own if it is None."""
    streams = queries.read_streams(connection, schema.streams.c.id.in_(cohort.stream_ids))
    totals = queries.read_range_totals(connection, [stream.id for stream in streams], time_range)
    gateway_totals: dict[str, list[RangeTotals]] = {}
    for stream in streams:
        if stream.id in totals:
            gateway_totals.setdefault(stream.gateway, []).append(totals[stream.id])
    totals = {key: stream_totals for key, stream_totals in totals.items() if stream_totals.reading_count}
    if not totals:
        return FleetAnalysis(time_range, gateway_totals)
    streams, group_id = [stream for stream in streams if stream.id in totals], cohort.key.group_id
    group = _analyze_group(connection, time_range, group_id, streams, totals, lead.sketch if lead else None)
    return FleetAnalysis(time_range, gateway_totals, {group_id: group}, group.event_scopes)


def merge_analyses(time_range: TimeRange, parts: Iterable[FleetAnalysis]) -> FleetAnalysis:
    """Merge the analyses of cohorts, which must be in the order of their keys."""
    gateway_totals: dict[str, list[RangeTotals]] = {}
    cohorts: defaultdict[str, list[GroupAnalysis]] = defaultdict(list)
    for part in parts:
        for name, totals in part.gateway_totals.items():
            gateway_totals[name] = gateway_totals[name] + totals if name in gateway_totals else totals
        for group_id, group in part.groups.items():
            cohorts[group_id].append(group)
    groups = sorted(map(_merge_cohorts, cohorts.values()), key=lambda group: -group.summary.readings)
    event_scopes = {**group.event_scopes for group in groups}
    return FleetAnalysis(
        time_range, gateway_totals, {group.summary.id: group for group in groups}, event_scopes
    )


def _merge_cohorts(cohorts: Sequence[GroupAnalysis]) -> GroupAnalysis:
    if len(cohorts) == 1:
        return cohorts[0]
    summaries = [cohort.summary for cohort in cohorts]
    totals = ChannelTotals.from_parts([cohort.totals for cohort in cohorts])
    streams = [*summary.streams for summary in summaries]
    # The first cohort that has a mode describes it.
    modes = {mode.id: mode for summary in reversed(summaries) for mode in summary.modes}
    summary = msgspec.structs.replace(
        summaries[0],
        readings=sum(summary.readings for summary in summaries),
        start_s=min(summary.start_s for summary in summaries),
        end_s=max(summary.end_s for summary in summaries),
        channels=totals.to_statistics(),
        units={**summary.units for summary in summaries},
        modes=_apply_time_shares(modes.values(), streams),
        streams=sorted(streams, key=lambda stream: -stream.oddness),
    )
    return replace(
        cohorts[0],
        summary=summary,
        totals=totals,
        bucket_means=[*cohort.bucket_means for cohort in cohorts],
        event_scopes={**cohort.event_scopes for cohort in cohorts},
    )


def _apply_time_shares(modes: Iterable[Mode], streams: Sequence[StreamSummary]) -> list[Mode]:
    """Return `modes` with their shares of the time of all `streams`, the largest first."""
    shares = compute_group_shares(streams)
    return sorted(
        (replace(mode, share=shares.get(mode.id, 0.0)) for mode in modes), key=lambda mode: -mode.share
    )


def compute_group_shares(streams: Iterable[StreamSummary]) -> dict[int, float]:
    """Return each group mode's fraction of the time of all `streams`."""
    durations_s: defaultdict[int, float] = defaultdict(float)
    for stream in streams:
        for mode_id, share in stream.mode_shares.items():
            durations_s[mode_id] += share * stream.duration_s
    return Usage(durations_s).compute_shares()


def _analyze_group(
    connection: Connection,
    time_range: TimeRange,
    group_id: str,
    streams: Sequence[StoredStream],
    totals: Mapping[int, RangeTotals],
    lead_sketch: Sketch | None,
) -> GroupAnalysis:
    bucketed = read_bucketed_rows(connection, totals, time_range)
    scores = score_streams(connection, time_range, streams, totals, bucketed)
    is_erratic = find_erratic_rows(bucketed, scores)
    if lead_sketch is None:
        previous, named_modes = (
            load_group_sketch(connection, group_id),
            read_named_modes(connection, group_id),
        )
        clustering = cluster_group(bucketed, is_erratic, streams, previous, named_modes)
    else:
        clustering = apply_modes(bucketed, is_erratic, streams, lead_sketch)
    is_own_event = schema.events.c.stream_id.in_(totals)
    events = queries.read_events(connection, time_range, is_own_event, limit=MAX_EVENTS)
    open_events = defaultdict(list)
    for stored in events:
        if stored.event.cleared_s is None:
            open_events[stored.stream_id].append(stored.event)
    peer_totals = {stream.id: totals[stream.id] for stream in streams if not stream.is_retired}
    group_totals = ChannelTotals.from_parts(list(bucketed.totals.values()))
    usages = compute_group_usages(bucketed, clustering)
    units = {**stream.metadata.units for stream in streams}
    stream_summaries = [
        StreamSummary(
            id=stream.id,
            gateway=stream.gateway,
            device=stream.device,
            retired=stream.is_retired,
            readings=totals[stream.id].reading_count,
            start_s=totals[stream.id].start_s,
            end_s=totals[stream.id].end_s,
            channels=bucketed.totals[stream.id].to_statistics(),
            duration_s=usages[stream.id].duration_s,
            mode_shares=usages[stream.id].compute_shares(),
            own_modes=clustering.mode_mappings.get(stream.id, {}),
            oddness=scores[stream.id].score,
            verdict=scores[stream.id].verdict,
            description=_RETIRED_DESCRIPTION if stream.is_retired else scores[stream.id].description,
            changed_s=estimate_change_time(
                scores[stream.id], open_events[stream.id], bucketed.period_starts_s
            ),
            blame=scores[stream.id].channels,
        )
        for stream in streams
    ]
    summary = GroupSummary(
        id=group_id,
        name=_format_group_name(min(streams, key=lambda stream: len(stream.metadata.channels))),
        readings=sum(stream.readings for stream in stream_summaries),
        start_s=min(stream.start_s for stream in stream_summaries),
        end_s=max(stream.end_s for stream in stream_summaries),
        channels=group_totals.to_statistics(),
        units=units,
        modes=_apply_time_shares(clustering.modes, stream_summaries),
        streams=sorted(stream_summaries, key=lambda stream: -stream.oddness),
    )
    return GroupAnalysis(
        summary,
        group_totals,
        encode_summary(ChannelTotals.create_empty(clustering.rows.channels), clustering.rows),
        None if clustering.sketch is None else zlib.compress(clustering.sketch.to_bytes(), level=1),
        clustering.drifting_channels,
        [bucketed.compute_means()],
        classify_event_scopes(events, bucketed, clustering.labels, streams, peer_totals),
    )


def _format_group_name(stream: StoredStream) -> str:
    channels = stream.metadata.channels
    omitted_count = len(channels) - _MAX_CHANNELS_IN_NAME
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return stream.metadata.group or ", ".join(channels[:_MAX_CHANNELS_IN_NAME]) + suffix or "no channels"
