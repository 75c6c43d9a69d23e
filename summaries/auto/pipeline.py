"""The stages of the default clusterer, in order.

>>> values = np.random.default_rng(0).normal(size=(300, 2)) + np.repeat([[0, 0], [9, 9]], [200, 100], axis=0)
>>> np.bincount(cluster_table(MicroClusters.from_readings(["a", "b"], values))).tolist()
[200, 100]
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from summaries.auto.basin_merging import BasinMerger, absorb_light_modes
from summaries.auto.density import estimate_density
from summaries.auto.drift import detect_drift, merge_trajectories
from summaries.auto.feature_selection import (
    find_multimodal_channels,
    select_candidate_channels,
    select_informative_channels,
)
from summaries.auto.mixture import split_overlapping_modes
from summaries.auto.outliers import find_outlier_rows, reassign_boundary_rows
from summaries.auto.parameters import DEFAULT_PARAMETERS, AutoParameters
from summaries.auto.preprocessing import StandardizedClusters, apply_log_scales, assign_incomplete_rows
from summaries.core.compression import partition_rows
from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters


def cluster_table(
    table: MicroClusters,
    drifting_channels: Collection[str] = (),
    parameters: AutoParameters = DEFAULT_PARAMETERS,
) -> Ints:
    """Cluster the rows of `table` into modes. The result is deterministic.

    Args:
        table: The micro-clusters, in the channels' own units. Values may be missing.
        drifting_channels: Channels that are known to drift, for a table whose row times are too coarse
            for `detect_drift`.
        parameters: The tuned constants.

    Returns:
        One label for each row, numbered from 0 by descending mode weight. Outlier rows, and rows with no
        weight or no values, get -1.
    """
    if len(table) > parameters.max_row_count:
        groups = np.unique(partition_rows(table, parameters.max_row_count // 2), return_inverse=True)[1]
        return cluster_table(table.sum_by(groups), drifting_channels, parameters)[groups]
    labels = np.full(len(table), -1)
    is_usable = (table.weight > 0) & table.count.any(axis=1)
    if is_usable.any():
        table = table if is_usable.all() else table.take(is_usable)
        min_weight = max(parameters.min_mode_weight, parameters.min_mode_fraction * table.weight.sum())
        modes = _cluster_with_missing_values(
            select_candidate_channels(table, parameters), min_weight, drifting_channels, parameters
        )
        is_inlier = ~find_outlier_rows(table, modes, parameters)
        weight_order = np.argsort(-np.bincount(modes, table.weight * is_inlier), kind="stable")
        labels[is_usable] = np.where(is_inlier, np.argsort(weight_order)[modes], -1)
    return labels


def _cluster_with_missing_values(
    table: MicroClusters, min_weight: float, drifting_channels: Collection[str], parameters: AutoParameters
) -> Ints:
    """Cluster the complete rows, and give each incomplete row the label of the nearest complete row.

    Imputation would create artificial clusters, so it is used only if few readings are complete.
    """

    def find_modes(rows: MicroClusters) -> Ints:
        return _find_modes_across_scales(rows, min_weight, drifting_channels, parameters)

    if (table.count == table.weight[:, None]).all():
        return find_modes(table)
    # A row can mix complete and incomplete readings. Only the complete ones count at the row's mean.
    complete_weight = table.count.min(axis=1)
    if complete_weight.sum() < parameters.min_complete_fraction * table.weight.sum():
        return find_modes(table)
    table, weight = replace(table, weight=complete_weight), table.weight
    if complete_weight.all():
        return find_modes(table)
    labels, distant_rows = assign_incomplete_rows(
        table, find_modes(table.take(complete_weight > 0)), parameters
    )
    # For example, a sensor that gives no values while its machine is off.
    if weight[distant_rows].sum() >= parameters.incomplete_mode_fraction * weight.sum():
        distant_table = replace(table.take(distant_rows), weight=weight[distant_rows])
        labels[distant_rows] = labels.max() + 1 + find_modes(distant_table)
    return labels


def _find_modes_across_scales(
    table: MicroClusters, min_weight: float, drifting_channels: Collection[str], parameters: AutoParameters
) -> Ints:
    """Cluster on linear scales, and again on log scales if a channel spans decades.

    A log scale magnifies any tail towards zero, so it is used only if it divides a large mode.
    """
    table = select_candidate_channels(table, parameters)
    if not table.channels:
        return np.zeros(len(table), np.int64)
    is_known_drifting = np.array([name in drifting_channels for name in table.channels])

    def find_modes(clusters: StandardizedClusters) -> Ints:
        return _find_modes(clusters, table.newest, is_known_drifting, min_weight, parameters)

    def compute_entropy(labels: Ints) -> float:
        fractions = np.bincount(labels, table.weight) / table.weight.sum()
        return -float(fractions @ np.log(fractions + 1e-12))

    labels = find_modes(StandardizedClusters.from_table(table, parameters).impute_missing())
    if log_table := apply_log_scales(table, parameters):
        log_clusters = StandardizedClusters.from_table(log_table, parameters).impute_missing()
        del log_table
        log_labels = find_modes(log_clusters)
        if compute_entropy(log_labels) > compute_entropy(labels) + parameters.log_min_entropy_gain:
            return log_labels
    return labels


def _find_modes(
    clusters: StandardizedClusters,
    row_times: Floats,
    is_known_drifting: Bools,
    min_weight: float,
    parameters: AutoParameters,
) -> Ints:
    """Return a label from 0 for every row of `clusters`, which must have no missing values."""
    if not _can_split(clusters, min_weight):
        return np.zeros(len(clusters), np.int64)
    # A false split of a trajectory is undone by `merge_trajectories`, but a false merge is final. So a
    # drifting stream keeps the uncorrected components.
    density_modes = _DensityModes(clusters, min_weight, parameters)
    labels = density_modes.find_components(correct_for_multiple_tests=False)
    is_drifting = detect_drift(clusters, row_times, labels, parameters) | is_known_drifting
    if not is_drifting.any():
        # The mixture's significance assumes independent readings. It would split a trajectory at every turn.
        labels = density_modes.split_overlapping_components()
    del density_modes  # Frees the k-NN graph before the next one is built.
    if labels.any():
        labels = _refine_modes(clusters, labels, ~is_drifting, min_weight, parameters)
    if is_drifting.any():
        labels = _correct_for_drift(clusters, labels, ~is_drifting, min_weight, parameters)
    if labels.any():
        return reassign_boundary_rows(clusters, labels, parameters)
    is_minimal_table = len(is_drifting) == 1 or len(clusters) == 2
    return _split_by_binary_channel(clusters, is_drifting | is_minimal_table, min_weight)


class _DensityModes:
    """The k-NN graph of some rows over their informative channels, and the modes that it gives."""

    def __init__(self, clusters: StandardizedClusters, min_weight: float, parameters: AutoParameters) -> None:
        is_informative = select_informative_channels(clusters, parameters)
        if not is_informative.all():
            clusters = clusters.select_channels(is_informative)
        self._clusters = clusters.limit_row_width(parameters.max_row_deviation)
        self._min_weight, self._parameters = min_weight, parameters
        self._graph = estimate_density(self._clusters, parameters)
        self._merger = BasinMerger(self._clusters, self._graph, min_weight, parameters)

    def find_components(self, *, correct_for_multiple_tests: bool) -> Ints:
        """Return the labels of the groups of rows that density valleys separate."""
        labels = self._merger.merge_components(correct_for_multiple_tests=correct_for_multiple_tests)
        return absorb_light_modes(self._clusters, labels, self._min_weight)

    def split_overlapping_components(self) -> Ints:
        """Return the labels of the corrected components, each split into its overlapping clusters."""
        components = self._merger.merge_components(correct_for_multiple_tests=True)
        labels = split_overlapping_modes(self._clusters, self._graph, components, self._parameters)
        return absorb_light_modes(self._clusters, labels, self._min_weight)


def _can_split(clusters: StandardizedClusters, min_weight: float) -> bool:
    return len(clusters) > 1 and bool(clusters.weight.sum() >= 2 * min_weight)


def _split_mode(
    labels: Ints, rows: Ints, subset: StandardizedClusters, min_weight: float, parameters: AutoParameters
) -> None:
    """Cluster `subset`, which holds one mode's `rows`, and give its further modes new `labels` in place."""
    if _can_split(subset, min_weight):
        modes = _DensityModes(subset, min_weight, parameters).find_components(correct_for_multiple_tests=True)
        labels[rows] = np.where(modes > 0, labels.max() + modes, labels[rows])


def _refine_modes(
    clusters: StandardizedClusters,
    labels: Ints,
    is_stationary: Bools,
    min_weight: float,
    parameters: AutoParameters,
) -> Ints:
    """Cluster each mode again in its own scale.

    Distant modes inflate a channel's deviation, which can hide the gap between two close modes.
    """
    labels = labels.copy()
    for mode in range(labels.max() + 1):
        rows = np.flatnonzero(labels == mode)
        subset, scale = clusters.standardize_subset(rows)
        is_magnified = is_stationary & (scale * parameters.refinement_scale_ratio < scale.max())
        if not is_magnified.any():
            continue
        if find_multimodal_channels(subset.select_channels(is_magnified), parameters).any():
            _split_mode(labels, rows, subset, min_weight, parameters)
    return labels


def _correct_for_drift(
    clusters: StandardizedClusters,
    trajectories: Ints,
    is_stationary: Bools,
    min_weight: float,
    parameters: AutoParameters,
) -> Ints:
    """Merge clusters that differ only by drift, then split them again in the stationary channels alone."""
    labels = merge_trajectories(clusters, trajectories, parameters)
    if is_stationary.any() and (labels.max() < trajectories.max() or not labels.any()):
        for mode in range(labels.max() + 1):
            rows = np.flatnonzero(labels == mode)
            subset = clusters.select_channels(is_stationary).standardize_subset(rows)[0]
            _split_mode(labels, rows, subset, min_weight, parameters)
    return labels


def _split_by_binary_channel(clusters: StandardizedClusters, is_eligible: Bools, min_weight: float) -> Ints:
    """Split a single mode by the first eligible channel that has two values, each of at least `min_weight`.

    A binary channel has the same histogram as quantization noise, so it is eligible only if it is
    autocorrelated or the table has no other information.
    """
    for channel in np.flatnonzero(is_eligible & (clusters.quantization_step > 0)):
        values = clusters.mean[:, channel]
        is_high = values > 0
        is_binary = np.ptp(values) < 1.5 * clusters.quantization_step[channel]
        if is_binary and min(clusters.weight @ is_high, clusters.weight @ ~is_high) >= min_weight:
            return is_high.astype(np.int64)
    return np.zeros(len(clusters), np.int64)
