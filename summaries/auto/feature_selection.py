"""Selects the channels that can separate modes, by marginal bimodality and mutual information.

A unimodal channel that is independent of all others only multiplies the density by its own marginal.
Dropping it keeps the same modes and removes one noise dimension.
"""

import numpy as np

from summaries.auto.parameters import AutoParameters
from summaries.auto.preprocessing import StandardizedClusters
from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters
from summaries.core.statistics import compute_robust_scale, standardize_values

_BIN_COUNT, _BINS_PER_DEVIATION = 256, 16
# The maximum number of elements in a temporary array.
_BLOCK_SIZE = 12_000
# For mutual information. The outer bins hold little probability, so that a 2% mode with a small offset in
# many channels dominates them.
_JOINT_BIN_EDGES = np.array([-2.0, -1.2, -0.55, 0.0, 0.55, 1.2, 2.0], np.float32)


def find_multimodal_channels(clusters: StandardizedClusters, parameters: AutoParameters) -> Bools:
    """Flag the channels whose marginal histogram has a significant dip."""
    variance = np.maximum(clusters.variance, clusters.mean_variance)
    return _detect_dips(clusters.mean, variance, clusters.weight[:, None], parameters)


def select_candidate_channels(table: MicroClusters, parameters: AutoParameters) -> MicroClusters:
    """Return `table` over at most `max_channel_count` channels that vary and are rarely missing."""
    centre, scale = compute_robust_scale(table)
    value_counts = np.ones(len(table)) @ table.count * (scale > 0)
    channels = np.flatnonzero(value_counts > parameters.min_presence_fraction * value_counts.max(initial=0))
    if len(channels) > parameters.max_channel_count:
        channels = _select_top_channels(table, channels, centre, scale, parameters)
    return table.align_channels([table.channels[channel] for channel in channels])


def select_informative_channels(clusters: StandardizedClusters, parameters: AutoParameters) -> Bools:
    """Flag the channels that are multimodal or depend on another; all channels if none is or d <= 2."""
    is_informative = find_multimodal_channels(clusters, parameters)
    if not is_informative.all():
        is_informative |= _find_dependent_channels(clusters, parameters.min_mutual_information)
    # A thin spiral fails both tests. In two dimensions, a noise channel costs little, so keep both.
    if is_informative.any() and len(is_informative) > 2:
        return is_informative
    return np.ones_like(is_informative)


def _select_top_channels(
    table: MicroClusters, candidates: Ints, centre: Floats, scale: Floats, parameters: AutoParameters
) -> Ints:
    """Rank `candidates` by bimodality, then by mean squared correlation, and return the top indexes."""
    root_fraction = np.sqrt(table.weight / table.weight.sum())
    weighted_z = np.empty((len(table), len(candidates)), np.float32)
    scores = np.empty(len(candidates))
    block_width = max(1, _BLOCK_SIZE // max(len(table), _BIN_COUNT))
    blocks = [slice(start, start + block_width) for start in range(0, len(candidates), block_width)]
    for block in blocks:
        channels = candidates[block]
        z_scores = standardize_values(table.mean[:, channels], centre[channels], scale[channels])
        count = table.count[:, channels]
        variance = table.scatter[:, channels] / np.maximum(count, np.finfo(float).tiny)
        squared_scale = scale[channels] ** 2
        variance = np.minimum(variance, squared_scale) / squared_scale
        scores[block] = _detect_dips(z_scores, variance, count, parameters)
        weighted_z[:, block] = z_scores.clip(-5, 5) * (count > 0) * root_fraction[:, None]
    for block in blocks:
        scores[block] += np.square(weighted_z[:, block].T @ weighted_z).mean(axis=1)
    return np.sort(candidates[np.argsort(-scores, kind="stable")[: parameters.max_channel_count]])


def _find_dependent_channels(clusters: StandardizedClusters, min_information: float) -> Bools:
    """Flag each channel that has significant mutual information with another channel (a G-test)."""
    channel_count, bin_count = clusters.mean.shape[1], len(_JOINT_BIN_EDGES) + 1
    total_weight = clusters.weight.sum()
    joint = np.zeros((channel_count * bin_count, channel_count * bin_count), np.float32)
    block_rows = max(1, _BLOCK_SIZE // len(joint))
    for start in range(0, len(clusters), block_rows):
        rows = slice(start, start + block_rows)
        fractions = _compute_bin_fractions(clusters.mean[rows], clusters.variance[rows])
        fractions *= np.sqrt(clusters.weight[rows] / total_weight).astype(np.float32)
        joint += fractions @ fractions.T
    joint += 1e-12
    marginal = joint[:, ::channel_count].sum(axis=1)
    joint *= np.log(joint / marginal / marginal[:, None])
    information = joint.reshape(bin_count, channel_count, bin_count, channel_count).sum(axis=(0, 2))
    np.fill_diagonal(information, 0)
    occupied_bins = (marginal.reshape(bin_count, channel_count) * total_weight > 1).sum(axis=0)
    channel_degrees = np.maximum(occupied_bins - 1, 1)
    degrees_of_freedom = np.outer(channel_degrees, channel_degrees)
    # For independent channels, 2 × count × information is chi-squared. Allow four of its deviations.
    critical_value = (degrees_of_freedom + 4 * np.sqrt(2 * degrees_of_freedom)) / (2 * total_weight)
    is_dependent: Bools = (information > critical_value + min_information).any(axis=1)
    return is_dependent


def _compute_bin_fractions(mean: Floats, variance: Floats) -> Floats:
    """Return the (bins × d, n) fraction of each row in each bin. tanh approximates the normal CDF."""
    slope = (0.85 / np.sqrt(variance.T + 1e-6)).astype(np.float32)
    cumulative = np.tanh((_JOINT_BIN_EDGES[:, None, None] - mean.T.astype(np.float32)) * slope) / 2
    half = np.float32(0.5)
    fractions: Floats = np.diff(cumulative, axis=0, prepend=-half, append=half).reshape(-1, len(mean))
    return fractions


def _detect_dips(mean: Floats, variance: Floats, count: Floats, parameters: AutoParameters) -> Bools:
    """Return whether each channel's histogram has a dip, with counts summed over `dip_window_bins`."""
    cumulative, has_dip = (
        _compute_histograms(mean, variance, count).cumsum(axis=1),
        np.zeros(mean.shape[1], bool),
    )
    for width in parameters.dip_window_bins:
        counts = np.maximum(cumulative[:, width:] - cumulative[:, :-width], 0)
        left_peak, right_peak = (np.maximum.accumulate(side, axis=1) for side in (counts, counts[:, ::-1]))
        lower_peak = np.minimum(left_peak, right_peak[:, ::-1])
        has_dip |= (
            (np.sqrt(lower_peak) - np.sqrt(counts) > parameters.dip_min_significance)
            & (counts < parameters.dip_max_ratio * lower_peak)
            & (lower_peak > parameters.min_mode_fraction * cumulative[:, -1:])
        ).any(axis=1)
    return has_dip


def _compute_histograms(mean: Floats, variance: Floats, count: Floats) -> Floats:
    """Return (d, bins) histograms. Each row is uniform over ±2.2 deviations, so adjacent rows overlap."""
    channel_count = mean.shape[1]
    radius = np.maximum(2.2 * _BINS_PER_DEVIATION * np.sqrt(variance), 1.5)
    centre_bin = _BIN_COUNT / 2 + _BINS_PER_DEVIATION * mean
    first = (centre_bin - radius).round().clip(0, _BIN_COUNT - 4).astype(np.int32)
    last = (centre_bin + radius).round().clip(first + 3, _BIN_COUNT - 1).astype(np.int32)
    count_per_bin, offsets = (count / (last - first)).ravel(), np.arange(channel_count) * _BIN_COUNT
    increments, decrements = (
        np.bincount((end + offsets).ravel(), count_per_bin, channel_count * _BIN_COUNT)
        for end in (first, last)
    )
    return (increments - decrements).reshape(channel_count, _BIN_COUNT).cumsum(axis=1, dtype=float)
