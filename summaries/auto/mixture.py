"""Splits overlapping clusters, with a Gaussian mixture that is fitted to each density mode.

A valley between overlapping clusters is wide and shallow, so the local valley test misses it. The moments of
whole clusters show it. The mixture is fitted by classification EM (Celeux and Govaert, 1992), from the
basins. Its components cover a flat or curved shape too, so two of them stay apart only if their valley is
deeper, or their profiles more peaked, than for the halves of a uniform distribution.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from summaries.auto.density import DensityGraph
from summaries.auto.parameters import AutoParameters
from summaries.auto.preprocessing import StandardizedClusters
from summaries.core.microclusters import Bools, Floats, Ints
from summaries.core.neighbors import iterate_blocks
from summaries.core.statistics import OUTLIER_DEVIATIONS

# The null hypothesis is one uniform distribution, cut in half. These are its halves' distance in summed
# deviations, the depth in nats of the valley between two Gaussians fitted to them, and their kurtosis.
_UNIFORM_SEPARATION = math.sqrt(3)
_UNIFORM_DEPTH = 1.5 - math.log(2)
_UNIFORM_KURTOSIS = 1.8
_GAUSSIAN_KURTOSIS = 3.0
_AXIS_POSITIONS = np.linspace(0, 1, 17)


@dataclass(frozen=True, eq=False)
class _Mixture:
    """k Gaussian components in d dimensions."""

    sums: Floats
    """(k, features) The weighted sums of the `_compute_features` of each component's rows."""
    dimension: int

    @classmethod
    def from_labels(cls, features: Floats, weight: Floats, labels: Ints, dimension: int) -> Self:
        return cls(np.array([np.bincount(labels, feature * weight) for feature in features]).T, dimension)

    @property
    def weight(self) -> Floats:
        return self.sums[:, 0]

    @cached_property
    def mean(self) -> Floats:
        return self.sums[:, 1 : self.dimension + 1] / self.sums[:, :1]

    @cached_property
    def covariance(self) -> Floats:
        """(k, d, d) Regularized by one reading with the component's mean variance in every direction."""
        dimension = self.dimension
        products = self.sums[:, dimension + 1 :].reshape(-1, dimension, dimension)
        covariance = products / self.weight[:, None, None] - self.mean[:, :, None] * self.mean[:, None]
        ridge = np.abs(covariance.trace(axis1=1, axis2=2)) / dimension / self.weight + 1e-8
        regularized: Floats = covariance + ridge[:, None, None] * np.eye(dimension)
        return regularized

    def classify_rows(self, features: Floats) -> Ints:
        """Return the component with the highest expected log density over each row."""
        precision = np.linalg.inv(self.covariance)
        linear = np.matvec(precision, self.mean)
        log_determinant = np.linalg.slogdet(self.covariance)[1]
        constant = np.log(self.weight) - (log_determinant + np.vecdot(linear, self.mean)) / 2
        coefficients = np.vstack([constant, linear.T, precision.reshape(len(constant), -1).T / -2])
        blocks = iterate_blocks(features.shape[1], len(constant))
        return np.concatenate([(features[:, block].T @ coefficients).argmax(axis=1) for block in blocks])

    def project_pairs(self, pairs: Ints) -> tuple[Floats, Floats]:
        """Return the (m, d) Fisher discriminants of the (2, m) `pairs`, and the (2, m) variances along them.

        A discriminant is scaled so that the two means are 1 apart.
        """
        covariance, offset = self.covariance[pairs], self.mean[pairs[1]] - self.mean[pairs[0]] + 1e-12
        axis = np.linalg.solve(covariance[0] + covariance[1], offset[..., None])[..., 0]
        axis /= np.vecdot(axis, offset)[:, None] + 1e-30
        return axis, np.vecdot(axis, np.matvec(covariance, axis)) + 1e-30


def split_overlapping_modes(
    clusters: StandardizedClusters, graph: DensityGraph, modes: Ints, parameters: AutoParameters
) -> Ints:
    """Return a label from 0 for each row, which subdivides the labels `modes`."""
    mean, variance = _project_rows(clusters, parameters.max_mixture_dimension)
    edge_modes: Ints = modes.take(graph.edges)
    is_internal: Bools = edge_modes[0] == edge_modes[1]
    edges: Ints = graph.edges[:, is_internal].astype(np.int64)
    labels = _renumber_labels(graph.basin * (modes.max() + 1) + modes)
    labels, mixture = _fit_mixture(mean, variance, clusters.weight, labels, modes, edges, parameters)
    pairs = _find_adjacent_pairs(labels, edges)
    component_modes = np.empty(len(mixture.weight), np.int64)
    component_modes[labels] = modes
    merged = np.arange(len(component_modes))
    if pairs.size:
        axis, axis_variance = mixture.project_pairs(pairs)
        kurtosis = _compute_kurtosis(
            mixture, pairs, axis, mean, variance, clusters.weight, labels, parameters
        )
        evidence = np.sqrt(_compute_valley_depth(mixture.weight[pairs], axis_variance))
        evidence += parameters.kurtosis_weight * (kurtosis - _UNIFORM_KURTOSIS - parameters.kurtosis_margin)
        scores = _score_pairs(evidence, pairs, mixture.weight, component_modes, parameters)
        for first, second in pairs.T[scores < 0].tolist():
            merged[merged == merged[first]] = merged[second]
    return _renumber_labels(merged)[labels]


def _project_rows(clusters: StandardizedClusters, max_dimension: int) -> tuple[Floats, Floats]:
    """Return the rows' means and variances on at most `max_dimension` principal components."""
    mean = clusters.mean.clip(-OUTLIER_DEVIATIONS, OUTLIER_DEVIATIONS)
    if mean.shape[1] <= max_dimension:
        return mean, clusters.variance
    axes = np.linalg.eigh((mean.T * clusters.weight) @ mean)[1][:, -max_dimension:]
    return mean @ axes, clusters.variance @ axes**2


def _compute_features(mean: Floats, variance: Floats) -> Floats:
    """Return the (1 + d + d², n) sufficient statistics of a Gaussian: each row's 1, E[x] and E[x xᵀ]."""
    row_count, dimension = mean.shape
    features = np.ones((1 + dimension + dimension**2, row_count))
    features[1 : dimension + 1] = mean.T
    products = features[dimension + 1 :]
    np.multiply(mean.T[:, None], mean.T, out=products.reshape(dimension, dimension, row_count))
    products[:: dimension + 1] += variance.T
    return features


def _fit_mixture(
    mean: Floats,
    variance: Floats,
    weight: Floats,
    labels: Ints,
    modes: Ints,
    edges: Ints,
    parameters: AutoParameters,
) -> tuple[Ints, _Mixture]:
    """Alternate between merging adjacent components and reassigning rows within their `modes`."""
    features, dimension = _compute_features(mean, variance), mean.shape[1]
    mixture = _Mixture.from_labels(features, weight, labels, dimension)
    iteration = 0
    while (pairs := _find_adjacent_pairs(labels, edges)).size:
        iteration += 1
        # A small component first gets a few iterations to grow.
        absorb_small = iteration > parameters.mixture_iteration_count // 4
        targets = _match_components(mixture, pairs, absorb_small, parameters)
        if targets.max() + 1 == len(targets) and iteration > parameters.mixture_iteration_count // 2:
            break
        sums = np.zeros((targets.max() + 1, len(features)))
        np.add.at(sums, targets, mixture.sums)
        labels, mixture = targets[labels], _Mixture(sums, dimension)
        if iteration <= parameters.mixture_iteration_count:
            component_modes = np.empty(len(sums), np.int64)
            component_modes[labels] = modes
            best = mixture.classify_rows(features)
            labels = _renumber_labels(np.where(component_modes[best] == modes, best, labels))
            mixture = _Mixture.from_labels(features, weight, labels, dimension)
    return labels, mixture


def _match_components(mixture: _Mixture, pairs: Ints, absorb_small: bool, parameters: AutoParameters) -> Ints:
    """Return each component's new index, after merging the least separated pairs by greedy matching."""
    weight = mixture.weight
    pair_weight: Floats = weight[pairs]
    is_reversed: Bools = pair_weight[0] > pair_weight[1]
    pairs = np.where(is_reversed, pairs[::-1], pairs)
    lighter_weight, heavier_weight = weight[pairs]
    separation = 1 / np.sqrt(mixture.project_pairs(pairs)[1]).sum(axis=0) - 1 / np.sqrt(lighter_weight)
    log_peaks: Floats = np.log(weight) - np.linalg.slogdet(mixture.covariance)[1] / 2
    lighter_peak, heavier_peak = log_peaks[pairs]
    log_ratio: Floats = np.log(lighter_weight / heavier_weight) + lighter_peak - heavier_peak
    separation_bound: Floats = separation * (1 - parameters.mixture_noise_factor / np.sqrt(lighter_weight))
    is_tail = (log_ratio < math.log(parameters.max_tail_ratio)) & (
        separation_bound < parameters.max_tail_separation
    )
    is_merged = separation < _UNIFORM_SEPARATION - parameters.component_merge_margin
    if absorb_small:
        is_merged |= is_tail
    order = np.flatnonzero(is_merged)[separation[is_merged].argsort(kind="stable")]
    targets, matched = list(range(len(weight))), set[int]()
    for lighter, heavier, is_lighter_tail in zip(*pairs[:, order].tolist(), is_tail[order], strict=True):
        # A tail barely changes the moments, so a heavier component can absorb several at once.
        if (
            lighter not in matched
            and targets[heavier] == heavier
            and (is_lighter_tail or heavier not in matched)
        ):
            targets[lighter] = heavier
            matched |= {lighter, heavier}
    return _renumber_labels(np.array(targets))


def _compute_valley_depth(weight: Floats, variance: Floats) -> Floats:
    """Return the depth in nats of the valley between Gaussians at 0 and 1. The arguments are (2, m)."""
    squared_offsets = np.square([_AXIS_POSITIONS, 1 - _AXIS_POSITIONS])[:, None]
    log_peaks = np.log(weight) - np.log(variance) / 2
    log_density = np.logaddexp(*(log_peaks[..., None] - squared_offsets / (2 * variance[..., None])))
    left_peak = np.maximum.accumulate(log_density, axis=1)
    right_peak = np.maximum.accumulate(log_density[:, ::-1], axis=1)[:, ::-1]
    depth: Floats = (np.minimum(left_peak, right_peak) - log_density).max(axis=1)
    return depth


def _compute_kurtosis(
    mixture: _Mixture,
    pairs: Ints,
    axis: Floats,
    mean: Floats,
    variance: Floats,
    weight: Floats,
    labels: Ints,
    parameters: AutoParameters,
) -> Floats:
    """Return the mean kurtosis of each pair's components along its `axis`, at most that of a Gaussian.

    Distant rows are excluded, because background noise would make a flat component appear peaked.
    """
    kurtosis, precision = np.zeros(pairs.shape), np.linalg.inv(mixture.covariance)
    max_squared_distance = (math.sqrt(mixture.dimension) + parameters.kurtosis_trim_deviations) ** 2
    for component in set(pairs.ravel().tolist()):
        rows, is_member = np.flatnonzero(labels == component), pairs == component
        offsets, axes = mean[rows] - mixture.mean[component], axis[is_member.nonzero()[1]].T
        is_near = np.vecdot(offsets @ precision[component], offsets) < max_squared_distance
        row_weight, squares, spread = weight[rows] * is_near, (offsets @ axes) ** 2, variance[rows] @ axes**2
        fourth_moment = row_weight @ (squares * (squares + 6 * spread) + 3 * spread**2)
        kurtosis[is_member] = (
            row_weight.sum() * fourth_moment / ((row_weight @ (squares + spread)) ** 2 + 1e-60)
        )
    mean_kurtosis: Floats = np.minimum(kurtosis, _GAUSSIAN_KURTOSIS).mean(axis=0)
    return mean_kurtosis


def _score_pairs(
    evidence: Floats, pairs: Ints, weight: Floats, component_modes: Ints, parameters: AutoParameters
) -> Floats:
    """Return each pair's `evidence` less its critical value. A pair with a negative score is merged.

    The components of one mode tend to be all clusters, or all pieces of a shape. So a pair's evidence is
    shrunk towards the mode's mean, which is taken over each component's least separated pair.
    """
    min_evidence = np.full(len(weight), evidence.max())
    np.minimum.at(min_evidence, pairs.ravel(), np.tile(evidence, 2))
    pair_modes, pooling = component_modes[pairs[0]], parameters.evidence_pooling
    mode_evidence = np.bincount(component_modes, weight * min_evidence) / np.bincount(component_modes, weight)
    link_counts = np.bincount(component_modes)[pair_modes] - 1
    noise = (1 - pooling + pooling / np.sqrt(link_counts)) / np.sqrt(weight[pairs].min(axis=0))
    shrunk_evidence = (1 - pooling) * evidence + pooling * mode_evidence[pair_modes]
    scores: Floats = shrunk_evidence - math.sqrt(_UNIFORM_DEPTH) - parameters.mixture_noise_factor * noise
    return scores


def _find_adjacent_pairs(labels: Ints, edges: Ints) -> Ints:
    """Return the (2, m) distinct pairs of different labels that `edges` connect."""
    first, second = labels.take(edges)
    label_count = labels.max() + 1
    keys = (np.minimum(first, second) * label_count + np.maximum(first, second))[first != second]
    keys.sort()
    return np.array(np.divmod(keys[np.diff(keys, prepend=-1) > 0], label_count))


def _renumber_labels(labels: Ints) -> Ints:
    """Return consecutive labels from 0, in the same order."""
    renumbered: Ints = (np.cumsum(np.bincount(labels) > 0) - 1).take(labels)
    return renumbered
