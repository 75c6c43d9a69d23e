"""Counts the transitions between density clusters, and merges the clusters that are not states.

Sampling turns an inrush or a ramp into clusters of its own, because every start gives the same few values.
Such a cluster is left again at once, on the way from one state to another. A sensor's repeated glitches also
form a cluster, of rare single readings. A rounded channel cuts a varying load into bands, which alternate.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints
from summaries.temporal.parameters import TRANSITIONS
from summaries.temporal.sampling import Singles


@dataclass(frozen=True, eq=False)
class TransitionGraph:
    """The steps between consecutive readings of e excerpts of r readings, among k clusters."""

    labels: Ints
    """(e, r) Each reading's cluster; -1 for none."""
    scores: Singles
    """(e, r, d) The values as z-scores; NaN is a missing value."""
    steps: Floats
    """(e, r - 1, d) The absolute steps in each channel's overall deviation; 0 where a value is missing."""
    intervals_s: Floats
    """(e, r - 1)"""
    cluster_count: int

    @cached_property
    def counts(self) -> Floats:
        """(k, k) The number of steps from each cluster to each cluster."""
        return self._sum_by_pair(np.ones(self.intervals_s.shape))

    @cached_property
    def dwell_readings(self) -> Floats:
        """(k,) The mean length of a visit; infinite if no excerpt enters or leaves the cluster."""
        counts = self.counts + self.counts.T
        crossings = counts.sum(axis=1) - counts.diagonal()
        return np.where(crossings > 0, counts.sum(axis=1) / np.maximum(crossings, 1), np.inf)

    @cached_property
    def dwell_s(self) -> Floats:
        """(k,) The mean duration of a visit. An on-change sensor gives one reading for a long state."""
        step_counts = np.maximum(self.counts.sum(axis=1), 1)
        dwell_s: Floats = self.dwell_readings * (
            self._sum_by_pair(self.intervals_s).sum(axis=1) / step_counts + 1e-9
        )
        return dwell_s

    @cached_property
    def is_touching(self) -> Bools:
        """(k, k) Whether no channel has a gap between the ranges of two clusters, other than its rounding.

        The narrower range sets the tolerance, so that a stop does not touch a widely varying load.
        """
        is_touching, labels = np.ones(self.counts.shape, bool), self.labels.ravel()
        for values, steps in zip(self.scores.reshape(len(labels), -1).T, self.steps.T, strict=True):
            low, high = _compute_ranges(values, labels, self.cluster_count)
            gap: Floats = np.maximum(low - high[:, None], low[:, None] - high)
            width: Floats = np.minimum(high - low, (high - low)[:, None])
            step = steps.min(where=steps > 0, initial=np.inf)
            # The smallest step of a binary channel is a change of state, and not rounding.
            rounding = step if step < TRANSITIONS.max_rounding_step else 0.0
            is_touching &= ~(gap > rounding + width / 2 + TRANSITIONS.max_touching_gap)
        return is_touching

    def compute_jump_ratios(self, *, use_adjacent_steps: bool) -> Floats:
        """Return the (k, k) mean step between two clusters over the usual step, in its largest channel.

        The usual step is the mean within clusters. With `use_adjacent_steps` it is that on both sides of the
        transition if that is larger, so that the fast part of an oscillation is not a jump.
        """
        is_internal = (self.labels[:, 1:] == self.labels[:, :-1]) & (self.labels[:, 1:] >= 0)
        internal = self.steps[is_internal].sum(axis=0) / max(1, int(is_internal.sum()))
        counts, ratios = np.maximum(self.counts + self.counts.T, 1), np.zeros_like(self.counts)
        for channel, mean_step in enumerate(internal):
            steps, adjacent = self.steps[..., channel], np.zeros(self.intervals_s.shape)
            if use_adjacent_steps:
                adjacent[:, 1:-1] = np.minimum(steps[:, :-2], steps[:, 2:])
            sums, adjacent_sums = self._sum_by_pair(steps), self._sum_by_pair(adjacent)
            baseline_sums = np.maximum(adjacent_sums + adjacent_sums.T, counts * (mean_step + 1e-3))
            np.maximum(ratios, (sums + sums.T) / baseline_sums, out=ratios)
        return ratios

    @property
    def is_ordered(self) -> bool:
        """Whether a reading's cluster depends on the previous one's, unlike in shuffled data."""
        return compute_kappa(self.counts) >= TRANSITIONS.min_persistence

    def merge_transients(self) -> Ints:
        """Return a label from 0 for each cluster, in which each transient has joined an adjacent cluster."""
        graph, groups = self, np.arange(self.cluster_count)
        if self.is_ordered:
            while (mask := graph._find_transients()).any():
                graph, groups = graph._merge_closest_pair(mask, groups)
        return np.unique(groups, return_inverse=True)[1]

    def merge_oscillations(self, max_dwell_readings: float) -> Ints:
        """Return a label from 0 for each cluster, shared by those that one continuous motion visits.

        A cluster is merged if its mean dwell is below `max_dwell_readings`.
        """
        graph, groups = self, np.arange(self.cluster_count)
        if self.is_ordered:
            while (mask := graph._find_continuous_pairs(max_dwell_readings, use_adjacent_steps=True)).any():
                graph, groups = graph._merge_closest_pair(mask, groups)
        return np.unique(groups, return_inverse=True)[1]

    def find_spikes(self, weights: Floats, distances: Floats) -> Bools:
        """Flag the rare, distant clusters that consist of brief single readings.

        Args:
            weights: (k,) Each cluster's weight.
            distances: (k,) Its largest offset from a channel's robust mean, in that channel's deviations.
        """
        limit = TRANSITIONS.spike_deviations if self.is_ordered else TRANSITIONS.unordered_spike_deviations
        crossings = self.counts.sum(axis=0) + self.counts.sum(axis=1) - 2 * self.counts.diagonal()
        is_spike: Bools = (weights < TRANSITIONS.max_spike_fraction * weights.sum()) & (distances > limit)
        is_spike &= crossings >= TRANSITIONS.min_spike_crossings
        is_spike &= self.dwell_readings < TRANSITIONS.max_transient_readings
        is_spike &= self.dwell_s <= TRANSITIONS.max_spike_s
        return is_spike

    def relabel_clusters(self, groups: Ints) -> Self:
        """Return the graph in which cluster `i` has the label `groups[i]`."""
        labels = np.append(groups, -1)[self.labels]
        return replace(self, labels=labels, cluster_count=int(groups.max(initial=-1)) + 1)

    def _merge_closest_pair(self, mask: Bools, groups: Ints) -> tuple[Self, Ints]:
        distances = self.compute_jump_ratios(use_adjacent_steps=False)
        source, target = divmod(int(np.where(mask, distances, np.inf).argmin()), self.cluster_count)
        mapping = np.arange(self.cluster_count)
        mapping[source] = target
        return self.relabel_clusters(mapping), mapping[groups]

    def _find_adjacent_pairs(self) -> Bools:
        crossings = self.counts + self.counts.T
        np.fill_diagonal(crossings, 0)
        is_adjacent: Bools = crossings > TRANSITIONS.min_exit_fraction * crossings.sum(axis=1, keepdims=True)
        return is_adjacent

    def _find_continuous_pairs(self, max_dwell_readings: float, *, use_adjacent_steps: bool) -> Bools:
        is_short = self.dwell_readings < max_dwell_readings
        is_continuous = (
            self.compute_jump_ratios(use_adjacent_steps=use_adjacent_steps) < TRANSITIONS.jump_ratio
        )
        mask: Bools = self._find_adjacent_pairs() & is_short[:, None] & is_continuous
        return mask

    def _find_bands(self) -> Bools:
        """Return the (k, k) mask of a brief cluster and one that it touches and alternates with.

        The steps of a fixed cycle can touch too, but they follow each other in one direction.
        """
        is_band: Bools = np.minimum(self.counts, self.counts.T) > np.maximum(self.counts, self.counts.T) / 3
        is_band &= (self.dwell_readings < TRANSITIONS.max_band_readings)[:, None]
        np.fill_diagonal(is_band, False)
        return is_band & self.is_touching if is_band.any() else is_band

    def _find_transients(self) -> Bools:
        """Return the (k, k) mask of the pairs of a transient and a cluster that it can join."""
        counts, dwell_s, is_adjacent = self.counts, self.dwell_s, self._find_adjacent_pairs()
        exits = counts - np.diag(counts.diagonal())
        exit_fractions = exits / np.maximum(exits.sum(axis=1, keepdims=True), 1)
        entry_fractions = exits.T / np.maximum(exits.T.sum(axis=1, keepdims=True), 1)
        is_passed = np.minimum(exit_fractions, entry_fractions).sum(axis=1) <= TRANSITIONS.max_return_fraction
        has_longer_neighbor = is_adjacent & (dwell_s[:, None] < TRANSITIONS.max_transient_ratio * dwell_s)
        is_transient = (self.dwell_readings < TRANSITIONS.max_transient_readings) & is_passed
        is_transient &= has_longer_neighbor.any(axis=1) & (is_adjacent.sum(axis=1) > 1)
        mask = self._find_continuous_pairs(TRANSITIONS.max_ramp_readings, use_adjacent_steps=False)
        if mask.any():
            # A ramp lies between two clusters. A stop of a noisy load is no jump either, but has a gap.
            # So can the tail of the noise, by chance, but its readings are rare and single.
            is_tail: Bools = counts.sum(axis=1) < TRANSITIONS.max_spike_fraction * counts.sum()
            is_tail &= self.dwell_readings < TRANSITIONS.max_transient_readings
            mask &= self.is_touching | (is_tail | (is_adjacent.sum(axis=1) > 1))[:, None]
        mask |= is_adjacent & is_transient[:, None]
        mask |= self._find_bands()
        return mask

    def _sum_by_pair(self, terms: Floats) -> Floats:
        size = self.cluster_count + 1
        keys = (self.labels[:, :-1] + 1) * size + self.labels[:, 1:] + 1
        return np.bincount(keys.ravel(), terms.ravel(), size * size).reshape(size, size)[1:, 1:].astype(float)


def _compute_ranges(values: Singles, labels: Ints, cluster_count: int) -> Floats:
    """Return the (2, k) 5th and 95th percentiles of each cluster's `values`; NaN if it has none."""
    is_present = (labels >= 0) & ~np.isnan(values)
    values, labels = values[is_present], labels[is_present]
    counts = np.bincount(labels, minlength=cluster_count)
    indexes: Ints = counts.cumsum() - counts + np.array([counts // 20, counts - 1 - counts // 20])
    ordered: Floats = np.concatenate([values[np.lexsort((values, labels))], [np.nan]], dtype=np.float64)
    ranges: Floats = ordered[np.where(counts > 0, indexes, -1)]
    return ranges


def compute_kappa(counts: Floats) -> float:
    """Return Cohen's kappa of a square contingency table: 1 for full agreement, 0 for independence.

    >>> compute_kappa(np.array([[9.0, 1.0], [1.0, 9.0]]))
    0.8
    """
    total = counts.sum()
    chance = counts.sum(axis=0) @ counts.sum(axis=1)
    return float((counts.trace() * total - chance) / (total**2 - chance)) if total**2 > chance else 0.0
