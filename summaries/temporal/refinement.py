"""Refines a density clustering with the order of the readings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters
from summaries.core.statistics import OUTLIER_DEVIATIONS, compute_robust_scale, standardize_values
from summaries.modes.angles import AngleChannels
from summaries.modes.index import ModeIndex
from summaries.temporal.parameters import REGIMES
from summaries.temporal.regimes import Regime
from summaries.temporal.sequence_summary import MOMENT_COUNT, SequenceSummary
from summaries.temporal.transitions import TransitionGraph
from summaries.temporal.window_clustering import WindowClusters, cluster_windows


@dataclass(frozen=True, slots=True, eq=False)
class Refinement:
    labels: Ints
    """Each row's cluster, from 0; -1 for noise."""
    regimes: dict[int, list[Regime]] = field(default_factory=dict)
    """The regimes of the clusters that have more than one."""
    score: float = 0.0
    """The information that a window's regime gives about the next window's, which selects the time scale."""


def refine_clusters(
    table: MicroClusters,
    labels: Ints,
    sequence: SequenceSummary,
    angles: AngleChannels,
    stabilize_labels: Callable[[MicroClusters, Ints], Ints] | None = None,
) -> Refinement:
    """Merge the transients among density clusters, drop spikes, and find regimes at the best time scale.

    Args:
        table: The rows that were clustered, with `angles` unwrapped.
        labels: Each row's density cluster, from 0; -1 for noise.
        sequence: The order of the same readings.
        angles: The channels that wrap.
        stabilize_labels: Merges clusters to keep the previous modes. It is skipped for unordered readings.
    """
    sequence.flush()
    is_labelled = labels >= 0
    if not is_labelled.any() or not len(sequence.excerpts):
        return Refinement(labels)
    index = ModeIndex(table.take(is_labelled), labels[is_labelled]).compress_rows(
        max(REGIMES.max_prototype_count, 2 * (int(labels.max()) + 1))
    )
    graph = _build_graph(index, sequence, angles)
    merged = graph.merge_transients()
    if stabilize_labels and graph.is_ordered:
        merged[labels[is_labelled]] = stabilize_labels(table, np.append(merged, -1)[labels])[is_labelled]
    graph = graph.relabel_clusters(merged)
    labels = np.where(np.append(_find_spikes(index, merged, graph), False)[labels], -1, labels)
    best = Refinement(np.append(merged, -1)[labels])
    quantization_steps = _find_smallest_steps(sequence)
    for length, pairs in sequence.window_pairs.items():
        if len(pairs) < REGIMES.min_pair_count or np.median(pairs.intervals_s) > REGIMES.max_window_s:
            continue
        moments = pairs.values.astype(np.float64).reshape(len(pairs), 2, MOMENT_COUNT, -1)
        moments[..., [name in angles.ranges for name in table.channels]] = np.nan
        groups = graph.merge_oscillations(REGIMES.max_oscillation_windows * length)
        is_lasting = graph.relabel_clusters(groups).dwell_readings >= REGIMES.min_dwell_windows * length
        groups = np.append(groups[merged], -1)
        regimes, score = {}, 0.0
        for group, members in _group_window_pairs(moments, index, groups):
            clusters = cluster_windows(members, quantization_steps) if is_lasting[group] else None
            if clusters and clusters.is_persistent:
                regimes[group] = _fit_regimes(members, clusters, length)
                score += clusters.information * len(members) / len(moments)
        if score > best.score:
            # A group without regimes keeps its density clusters, under labels above all of the groups'.
            is_split = np.isin(groups, [*regimes, -1])
            clusters_by_label = np.where(is_split, groups, len(groups) + np.append(merged, -1))
            best = Refinement(clusters_by_label[labels], regimes, score)
    return best


def _build_graph(index: ModeIndex, sequence: SequenceSummary, angles: AngleChannels) -> TransitionGraph:
    shape = sequence.excerpts.values.shape
    values = sequence.excerpts.values.astype(np.float64).reshape(-1, shape[2])
    values = angles.unwrap_values(values, sequence.channels)
    labels = index.predict(values).reshape(shape[:2])
    centre, scale = compute_robust_scale(index.rows)
    scores = standardize_values(values, centre, scale).clip(-OUTLIER_DEVIATIONS, OUTLIER_DEVIATIONS)
    steps = np.nan_to_num(np.abs(np.diff(scores.reshape(shape), axis=1)), copy=False)
    intervals_s = sequence.excerpts.intervals_s.astype(np.float64)
    return TransitionGraph(
        labels, scores.reshape(shape).astype(np.float32), steps, intervals_s, int(index.labels.max()) + 1
    )


def _find_spikes(index: ModeIndex, merged: Ints, graph: TransitionGraph) -> Bools:
    """Flag each density cluster of `index` whose `merged` cluster in `graph` consists of spikes."""
    labels, (weights, distances) = merged[index.labels], np.zeros((2, graph.cluster_count))
    sums, present_labels = index.rows.sum_by(labels), np.unique(labels)
    scores = standardize_values(sums.centres, *compute_robust_scale(index.rows))
    weights[present_labels], distances[present_labels] = (
        sums.weight,
        np.nan_to_num(np.abs(scores)).max(axis=1),
    )
    return graph.find_spikes(weights, distances)[merged]


def _find_smallest_steps(sequence: SequenceSummary) -> Floats:
    """Return each channel's smallest nonzero step, which is a rounded channel's quantization step, or 0."""
    steps = np.abs(np.diff(sequence.excerpts.values.astype(np.float64), axis=1))
    smallest: Floats = np.nan_to_num(steps.min(axis=(0, 1), where=steps > 0, initial=np.inf), posinf=0)
    return smallest


def _group_window_pairs(moments: Floats, index: ModeIndex, groups: Ints) -> Iterator[tuple[int, Floats]]:
    """Yield each group of clusters that has enough window pairs wholly inside it, with their `moments`."""
    means = moments[:, :, 0].reshape(2 * len(moments), -1)
    window_groups = groups[index.predict(means, reject=False)].reshape(-1, 2)
    overall_deviation = np.sqrt(index.rows.total().variance[0])
    for group in np.flatnonzero(np.bincount(window_groups[:, 0] + 1)[1:] >= REGIMES.min_pair_count).tolist():
        rows = index.rows.take(groups[index.labels] == group)
        deviation = np.sqrt(rows.total().variance[0]) + REGIMES.min_deviation_fraction * overall_deviation
        # A channel separates the groups if `limit` is below its overall deviation.
        limit = REGIMES.max_deviation_ratio * deviation
        is_mixed = (moments[:, :, 1] > np.where(limit < overall_deviation, limit, np.inf)).any(axis=2)
        is_member = window_groups == group
        is_pure = (is_member & ~is_mixed).all(axis=1)
        if is_pure.sum() >= max(REGIMES.min_pair_count, REGIMES.min_pure_fraction * is_member.sum() / 2):
            yield group, moments[is_pure]


def _fit_regimes(moments: Floats, clusters: WindowClusters, window_length: int) -> list[Regime]:
    """Fit each regime to the pairs that lie wholly in it, which exclude the changes between regimes."""
    floors = REGIMES.min_deviation_fraction * np.sqrt(np.square(np.nan_to_num(moments)).mean(axis=(0, 1)))
    regimes = []
    for label in range(clusters.labels.max() + 1):
        windows: Floats = moments[(clusters.labels == label).all(axis=1)].reshape(-1, *moments.shape[2:])
        is_present = ~np.isnan(windows)
        weights: Floats = is_present / np.maximum(is_present.sum(axis=0), 1)
        weighted_means: Floats = weights[:, 0] * windows[:, 0]
        mean: Floats = np.nansum(weighted_means, axis=0)
        windows[:, 0] -= mean
        between, within, step = np.nansum(weights * np.square(windows), axis=0)
        deviation = np.sqrt(between + within + floors[1] ** 2)
        step = np.where(clusters.is_fast, np.sqrt(step + floors[2] ** 2), np.nan)
        mean[~is_present[:, 0].any(axis=0)] = np.nan
        deviation[np.isnan(mean)] = np.nan
        regimes.append(Regime(float((clusters.labels == label).mean()), window_length, mean, deviation, step))
    return regimes
