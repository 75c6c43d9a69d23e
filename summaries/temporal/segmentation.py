"""Labels a sequence of readings, given the density cluster of each one and the clusters' regimes.

A recorded sequence is labelled from the readings on both sides of each one, and a live stream from the
earlier readings alone. The evidence and the windows are the same.
"""

from collections.abc import Mapping

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints, compute_batch_rows
from summaries.temporal.parameters import SEGMENTATION, TRANSITIONS
from summaries.temporal.regimes import Regime, compute_evidence

type RegimesByCluster = Mapping[int, Mapping[int, Regime]]
"""The regimes by mode id, of each cluster that has several."""


def classify_readings(clusters: Ints, values: Floats, regimes: RegimesByCluster) -> Ints:
    """Return the mode of each of `values`, in any order: its cluster, or that cluster's likeliest regime."""
    modes = clusters.copy() if regimes else clusters
    for cluster_id, members in regimes.items():
        rows, candidates = np.flatnonzero(clusters == cluster_id), list(members.values())
        evidence = compute_evidence(candidates, values[rows], use_steps=False)
        evidence += np.log([[regime.fraction] for regime in candidates])
        modes[rows] = np.array(list(members))[evidence.argmax(axis=0)]
    return modes


def segment_sequence(clusters: Ints, values: Floats, times_s: Floats, regimes: RegimesByCluster) -> Ints:
    """Return the mode of each of the (n, d) `values`, which lie in `clusters` at non-decreasing `times_s`."""
    if len(values) < 2:
        return classify_readings(clusters, values, regimes)
    intervals_s = np.diff(times_s)
    positive_s = intervals_s[intervals_s > 0]
    is_gap = intervals_s > SEGMENTATION.gap_ratio * (np.median(positive_s) if len(positive_s) else 0.0)
    sections = np.concatenate([[0], is_gap.cumsum()])
    is_passing = _find_passing_visits(clusters, values, intervals_s * ~is_gap)
    filled = _fill_transitions(np.where(is_passing, -1, clusters), times_s, sections, regimes)
    clusters = np.where(filled < 0, clusters, filled)
    return _select_regimes(clusters, values, sections, regimes, is_centred=True)


class LiveSegmenter:
    """Labels a stream's readings as they arrive. The result does not depend on the sizes of the batches."""

    def __init__(self) -> None:
        self._latest_clusters: Ints = np.empty(0, np.int64)
        self._latest_values: Floats = np.empty((0, 0))

    def assign_modes(self, clusters: Ints, values: Floats, regimes: RegimesByCluster) -> Ints:
        """Return the mode of each of the (n, d) `values`, which lie in `clusters`, in time order."""
        count = len(values)
        if self._latest_values.shape[1] == values.shape[1]:
            clusters = np.concatenate([self._latest_clusters, clusters])
            values = np.concatenate([self._latest_values, values])
        lengths = [regime.window_length for members in regimes.values() for regime in members.values()]
        history = slice(-max(lengths, default=0) - SEGMENTATION.max_held_readings, None)
        self._latest_clusters, self._latest_values = clusters[history].copy(), values[history].copy()
        if clusters.min(initial=0) < 0:
            # It is not known yet whether a reading in no cluster starts a transition, so the mode is held.
            indexes = np.arange(len(clusters))
            previous = np.maximum.accumulate(np.where(clusters >= 0, indexes, 0))
            clusters = np.where(indexes - previous <= SEGMENTATION.max_held_readings, clusters[previous], -1)
        sections = np.zeros(len(clusters), np.int64)
        return _select_regimes(clusters, values, sections, regimes, is_centred=False)[len(clusters) - count :]


def _find_passing_visits(clusters: Ints, values: Floats, intervals_s: Floats) -> Bools:
    """Flag the readings of visits that are far shorter than their cluster's duration-weighted mean visit.

    A ramp between two modes passes through those that lie between them. A visit that returns to the previous
    cluster is not flagged, nor one outside the range from the previous reading to the next, as a stop is.
    """
    starts = np.flatnonzero(np.diff(clusters, prepend=-2))
    labels, durations_s = clusters[starts] + 1, np.add.reduceat(np.append(intervals_s, 0.0), starts)
    typical_s = np.bincount(labels, durations_s**2) / np.maximum(np.bincount(labels, durations_s), 1e-300)
    is_passing: Bools = durations_s < SEGMENTATION.max_passing_fraction * typical_s[labels]
    is_passing[1:-1] &= labels[:-2] != labels[2:]
    is_passing[[0, -1]] = False
    if (visits := np.flatnonzero(is_passing)).size:
        is_internal: Bools = clusters[1:] == clusters[:-1]
        for column in values.T:
            steps = np.nan_to_num(np.abs(np.diff(column)))[is_internal]
            before, first, after = column[[starts[visits] - 1, starts[visits], starts[visits + 1]]]
            overshoot: Floats = np.maximum(
                np.minimum(before, after) - first, first - np.maximum(before, after)
            )
            is_passing[visits] &= ~(overshoot > TRANSITIONS.jump_ratio * steps.sum() / max(1, len(steps)))
    return is_passing.repeat(np.diff(starts, append=len(clusters)))


def _fill_transitions(clusters: Ints, times_s: Floats, sections: Ints, regimes: RegimesByCluster) -> Ints:
    """Give each short run of -1 between two different clusters the cluster that it leads to.

    A run within one cluster is an outlier and stays -1, unless it is the tail of one of its regimes.
    """
    assigned = np.flatnonzero(clusters >= 0)
    rows = np.flatnonzero(clusters < 0)
    positions = assigned.searchsorted(rows)
    is_enclosed = (positions > 0) & (positions < len(assigned))
    rows, positions = rows[is_enclosed], positions[is_enclosed]
    before, after = assigned[positions - 1], assigned[positions]
    is_short = after - before - 1 <= SEGMENTATION.max_transition_readings
    is_short &= times_s[after - 1] - times_s[before + 1] <= SEGMENTATION.max_transition_s
    is_filled = (clusters[before] != clusters[after]) | np.isin(clusters[after], list(regimes))
    is_filled &= is_short & (sections[before] == sections[after])
    filled = clusters.copy()
    filled[rows[is_filled]] = clusters[after[is_filled]]
    return filled


def _select_regimes(
    clusters: Ints, values: Floats, sections: Ints, regimes: RegimesByCluster, *, is_centred: bool
) -> Ints:
    """Replace each split cluster by the regime with the most evidence in a window within one section."""
    modes = clusters.copy()
    for cluster_id, members in regimes.items():
        rows, candidates = np.flatnonzero(clusters == cluster_id), list(members.values())
        length = candidates[0].window_length
        lookahead = length // 2 if is_centred else 0
        batch_size = max(compute_batch_rows(values.shape[1]), 8 * length)
        for first in range(0, len(rows), batch_size):
            # One more reading than the window is needed for its first step.
            context = rows[max(0, first - length) : first + batch_size + lookahead]
            batch = rows[first : first + batch_size]
            evidence = compute_evidence(candidates, values[context], use_steps=True)
            sums = np.concatenate([np.zeros((len(candidates), 1)), evidence.cumsum(axis=1)], axis=1)
            starts = np.maximum(batch + lookahead + 1 - length, sections.searchsorted(sections[batch]))
            ends = np.minimum(batch + lookahead + 1, sections.searchsorted(sections[batch], side="right"))
            totals = sums[:, context.searchsorted(ends)] - sums[:, context.searchsorted(starts)]
            modes[batch] = np.array(list(members))[totals.argmax(axis=0)]
    return modes
