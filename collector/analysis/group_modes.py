"""Clusters a group's rows with the gateways' default method, and keeps mode ids stable between runs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from sqlalchemy import Connection, select

from collector.analysis.time_buckets import BucketedRows
from collector.parameters import ANALYSIS
from collector.store.database import Store, build_upsert
from collector.store.queries import StoredStream
from collector.store.schema import group_modes
from summaries.auto.drift import detect_drift_between_periods
from summaries.core.compression import compress_rows
from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters
from summaries.default_method import AutoWithKnownDrift
from summaries.modes.mode import Mode
from summaries.sketch import Sketch

NO_MODE = -1

type _ModeTable = tuple[Floats, Floats]
"""The (modes, channels) centres and spreads, with NaN for a channel that a mode lacks."""


@dataclass(frozen=True, slots=True, eq=False)
class GroupClustering:
    rows: MicroClusters
    """The compressed rows that were clustered."""
    labels: Ints
    """The mode id of each input row, or `NO_MODE`."""
    sketch: Sketch | None = None
    """None if the group has no feature channel, or the modes are another cohort's."""
    drifting_channels: tuple[str, ...] = ()
    modes: list[Mode] = field(default_factory=list)
    mode_mappings: dict[int, dict[int, int]] = field(default_factory=dict)
    """For each stream id, a mapping from the gateway's mode ids to the group's."""


def cluster_group(
    bucketed: BucketedRows,
    is_erratic: Bools,
    streams: Sequence[StoredStream],
    previous: Sketch | None,
    named_modes: Sequence[Mode] = (),
) -> GroupClustering:
    """Cluster the rows of `streams`. A mode that is in `previous` keeps its id.

    Rows marked in `is_erratic` are noise, which would join the modes and move their centres. They get
    no mode.

    Drift is measured within modes, so it is known only after clustering. If any channel drifts, the
    sketch is refitted with those channels declared, which merges the modes that drift has split.
    """
    if not bucketed.rows.channels:
        return GroupClustering(bucketed.rows.total(), np.full(len(bucketed.rows), NO_MODE))
    rows = compress_rows(bucketed.rows.take(~is_erratic), ANALYSIS.max_clustered_rows)
    sketch = fit_sketch(rows, previous)
    labels = np.where(is_erratic, NO_MODE, label_rows(sketch, bucketed.rows))
    reading_counts = np.bincount(bucketed.stream_ids, bucketed.rows.weight)
    voter_ids = set(np.flatnonzero(reading_counts >= ANALYSIS.min_mode_vote_readings).tolist())
    voters = [stream for stream in streams if stream.id in voter_ids]
    drifting = {*_find_drifting_channels(bucketed, labels), *_find_splitting_channels(sketch, voters)}
    if drifting_channels := tuple(name for name in rows.channels if name in drifting):
        sketch = fit_sketch(rows, previous, drifting_channels)
        labels = np.where(is_erratic, NO_MODE, label_rows(sketch, bucketed.rows))
    mode_mappings = _map_stream_modes(sketch, streams)
    _assign_mode_names(sketch, streams, mode_mappings, named_modes)
    return GroupClustering(rows, labels, sketch, drifting_channels, sketch.catalogue.modes(), mode_mappings)


def apply_modes(
    bucketed: BucketedRows, is_erratic: Bools, streams: Sequence[StoredStream], sketch: Sketch
) -> GroupClustering:
    """Assign the rows of `streams` to the modes that `sketch` has from another cohort of their group."""
    return GroupClustering(
        bucketed.rows.total(),
        np.where(is_erratic, NO_MODE, label_rows(sketch, bucketed.rows)),
        modes=sketch.catalogue.modes(),
        mode_mappings=_map_stream_modes(sketch, streams),
    )


def fit_sketch(
    rows: MicroClusters, previous: Sketch | None, drifting_channels: tuple[str, ...] = ()
) -> Sketch:
    """Return a clustered sketch of `rows`. A mode that is in `previous` keeps its id."""
    sketch = Sketch.from_table(rows, method=AutoWithKnownDrift(drifting_channels), ids_from=previous)
    sketch.recluster()
    return sketch


def label_rows(sketch: Sketch, rows: MicroClusters) -> Ints:
    """Return the id of each row's mode among the current modes of `sketch`, or `NO_MODE`."""
    labels = sketch.catalogue.predict_rows(rows)
    return np.where(np.isin(labels, [mode.id for mode in sketch.catalogue.modes()]), labels, NO_MODE)


def load_group_sketch(connection: Connection, group_id: str) -> Sketch | None:
    encoded = connection.execute(select(group_modes.c.modes).filter_by(group_id=group_id)).scalar()
    return None if encoded is None else Sketch.from_bytes(encoded)


def save_group_sketch(store: Store, group_id: str, sketch: Sketch) -> None:
    with store.begin_write() as connection:
        values = {"modes": sketch.to_bytes()}
        insert = build_upsert(connection, group_modes).values(group_id=group_id, **values)
        connection.execute(insert.on_conflict_do_update(index_elements=["group_id"], set_=values))


def _find_drifting_channels(bucketed: BucketedRows, labels: Ints) -> tuple[str, ...]:
    """Return the channels whose mean, for one stream in one mode, varies between time buckets."""
    is_assigned = labels != NO_MODE
    if not is_assigned.any():
        return ()
    trajectory_indices, bucket_indices = (
        np.unique(keys[is_assigned], return_inverse=True)[1]
        for keys in (bucketed.stream_ids * (labels.max() + 1) + labels, bucketed.bucket_starts_s)
    )
    return detect_drift_between_periods(bucketed.rows.take(is_assigned), trajectory_indices, bucket_indices)


def _find_splitting_channels(sketch: Sketch, streams: Sequence[StoredStream]) -> set[str]:
    """Return the channels that weakly separate two modes of `sketch` which most gateways see as one.

    A gateway has the readings in time order, so it can tell a slow excursion within a mode from a mode.
    """
    channels, modes = sketch.channels, sketch.catalogue.modes()
    streams = [stream for stream in streams if stream.metadata.modes]
    if len(modes) < 2 or not streams:
        return set()
    centres, spreads = _tabulate_modes(modes, channels)
    votes = np.zeros((len(modes), len(modes)))
    for stream in streams:
        distances = _measure_distances(_tabulate_modes(stream.metadata.modes, channels), (centres, spreads))
        is_inside = distances.min(axis=0) < ANALYSIS.max_mode_part_deviations
        nearest = distances.argmin(axis=0)
        votes += (nearest[:, None] == nearest) & is_inside[:, None] & is_inside
    separations = _standardize_gaps(centres[:, None] - centres, spreads[:, None] + spreads)
    is_split = (2 * votes > len(streams)) & (separations.max(axis=2) < ANALYSIS.min_mode_part_separation)
    np.fill_diagonal(is_split, False)
    return {channels[column] for column in separations.argmax(axis=2)[is_split].tolist()}


def _tabulate_modes(modes: Sequence[Mode], channels: Sequence[str]) -> _ModeTable:
    shape = len(modes), len(channels)
    centres = np.array([[mode.centre.get(name, np.nan) for name in channels] for mode in modes])
    spreads = np.array([[mode.spread.get(name, np.nan) for name in channels] for mode in modes])
    return centres.reshape(shape), spreads.reshape(shape)


def _measure_distances(first: _ModeTable, second: _ModeTable) -> Floats:
    """Return the (first, second) Chebyshev distances between centres, in both modes' combined spread."""
    widths: Floats = np.hypot(first[1][:, None], second[1])
    gaps: Floats = first[0][:, None] - second[0]
    distances: Floats = _standardize_gaps(gaps, widths).max(axis=2)
    distances[np.isnan(gaps).all(axis=2)] = np.inf
    return distances


def _standardize_gaps(gaps: Floats, widths: Floats) -> Floats:
    """Return the magnitudes of `gaps` in `widths`, and 0 for a channel that either mode lacks."""
    with np.errstate(all="ignore"):
        ratios: Floats = np.fmax(np.abs(gaps) / widths, 0.0)
    return ratios


def _label_centres(sketch: Sketch, modes: Sequence[Mode]) -> list[int]:
    """Return the id of the mode of `sketch` at or near the centre of each of `modes`, or `NO_MODE`."""
    table, candidates = _tabulate_modes(modes, sketch.channels), sketch.catalogue.modes()
    labels = label_rows(sketch, MicroClusters.from_readings(sketch.channels, table[0]))
    if candidates:
        # The centre of a mode that spans several of the group's can lie between them.
        distances = _measure_distances(table, _tabulate_modes(candidates, sketch.channels))
        is_near = (labels == NO_MODE) & (distances.min(axis=1) < ANALYSIS.max_mode_match_deviations)
        labels[is_near] = np.array([mode.id for mode in candidates])[distances.argmin(axis=1)[is_near]]
    mode_ids: list[int] = labels.tolist()
    return mode_ids


def _map_stream_modes(sketch: Sketch, streams: Sequence[StoredStream]) -> dict[int, dict[int, int]]:
    """Map each mode of each stream to the mode of `sketch` that contains its centre."""
    stream_modes = [(stream.id, mode) for stream in streams for mode in stream.metadata.all_modes]
    labels = _label_centres(sketch, [mode for _, mode in stream_modes])
    mappings: dict[int, dict[int, int]] = {stream.id: {} for stream in streams}
    for (stream_id, mode), label in zip(stream_modes, labels, strict=True):
        if label != NO_MODE:
            mappings[stream_id][mode.id] = label
    return mappings


def _assign_mode_names(
    sketch: Sketch,
    streams: Sequence[StoredStream],
    mode_mappings: Mapping[int, Mapping[int, int]],
    named_modes: Sequence[Mode],
) -> None:
    """Name each mode of `sketch` from `named_modes`, or else by plurality vote of its gateway modes."""
    votes: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for stream in streams:
        for mode in stream.metadata.all_modes:
            if mode.name and mode.id in mode_mappings[stream.id]:
                votes[mode_mappings[stream.id][mode.id]][mode.name] += 1
    names = dict(zip(_label_centres(sketch, named_modes), (mode.name for mode in named_modes), strict=True))
    for mode_id in sketch.catalogue.ids:
        voted_name = votes[mode_id].most_common(1)[0][0] if mode_id in votes else None
        sketch.name_mode(mode_id, names.get(mode_id) or voted_name)
