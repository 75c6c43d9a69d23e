"""What is typical of a group: its common modes, each channel's deviations, and its channels' relations.

Every deviation and slope is a median over streams, so no minority of faulty streams can change it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
lazy from numpy.typing import NDArray

from summaries.auto import cluster_table
from summaries.core.compression import partition_rows
from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters, compute_batch_rows
from summaries.core.statistics import compute_robust_scale
from summaries.oddness.parameters import OddnessParameters
from summaries.oddness.quantiles import compute_quantile, divide_or_nan


class Relations(NamedTuple):
    """Within-mode linear regressions of one channel on another. Each array has an entry for each relation."""

    targets: Ints
    predictors: Ints
    slopes: Floats
    ranks: Ints
    """0 for a target's best predictor, 1 for its second, and so on."""
    residual_fractions: Floats
    """The deviation of the residual, as a fraction of the target's within-mode deviation."""


@dataclass(frozen=True, slots=True, eq=False)
class PeerModel:
    """Unless noted, an array has an entry for each channel."""

    centre: Floats
    scale: Floats
    """The deviation over all modes."""
    mode_centres: Floats
    """(modes, channels)"""
    noise: Floats
    """The deviation within one stream and mode."""
    is_switch: Bools
    """Whether the channel is constant within each mode, as a door contact is."""
    has_ratio_scale: Bools
    """Whether the channel is non-negative and varies widely, as power does and a temperature does not."""
    relations: Relations


def fit_peer_model(
    rows: MicroClusters, streams: Ints, parameters: OddnessParameters, *, has_seen_all_modes: bool
) -> PeerModel:
    """Fit the model to an evenly spaced sample of `streams`, which has each row's stream id.

    `has_seen_all_modes` is false if `rows` are so short that one stream alone can have a healthy mode.
    """
    stream_ids, streams = np.unique(streams, return_inverse=True)
    step = -(-len(stream_ids) // parameters.max_model_stream_count)
    is_sampled = streams % step == 0
    rows, streams = rows.take(is_sampled), streams[is_sampled] // step
    centre, scale = _estimate_scale(rows, streams, parameters)
    rows = drop_transient_outliers(rows, streams, centre, scale, parameters)
    mode_centres, distance_unit = _find_common_modes(
        rows, streams, centre, scale, parameters, has_seen_all_modes=has_seen_all_modes
    )
    cell_keys = streams * len(mode_centres) + assign_modes(rows, mode_centres, distance_unit)
    row_cells = np.unique(cell_keys, return_inverse=True)[1]
    rows, cells = trim_transitions(rows, rows.sum_by(row_cells), row_cells, parameters)
    residuals = replace(rows, mean=(rows.mean - cells.mean[row_cells]) * (rows.count > 0))
    within_modes = residuals.sum_by(streams)
    noise = np.sqrt(np.nan_to_num(compute_quantile(divide_or_nan(within_modes.scatter, within_modes.count))))
    negative = replace(rows, mean=1.0 * (rows.mean < -parameters.zero_tolerance * scale)).sum_by(streams)
    is_non_negative = compute_quantile(negative.centres) < parameters.transient_outlier_fraction
    return PeerModel(
        centre,
        scale,
        mode_centres,
        noise.clip(parameters.min_noise_fraction * scale, scale),
        noise < parameters.switch_noise_fraction * scale,
        is_non_negative & (scale > parameters.min_ratio_variation * centre),
        _fit_relations(residuals, streams, parameters),
    )


def assign_modes(rows: MicroClusters, mode_centres: Floats, noise: Floats) -> Ints:
    """Return each row's nearest mode by a logarithmic distance, which limits one channel's influence."""
    if len(mode_centres) == 1 or not len(rows):
        return np.zeros(len(rows), np.int64)
    # Centring keeps the precision of float32, whose logarithm is several times as fast.
    origin, unit = np.nan_to_num(mode_centres[0])[:, None], 2 * noise[:, None]
    targets: Floats = (mode_centres[..., None] - origin) / unit
    labels = []
    for batch in rows.iterate_batches(compute_batch_rows(len(noise))):
        values: Floats = (np.ascontiguousarray(batch.mean.T) - origin) / unit
        offsets = _to_float32(values) - _to_float32(targets)
        np.abs(offsets, out=offsets)
        offsets += 1
        np.log(offsets, out=offsets)  # Several times as fast as `log1p`.
        # A channel that a mode lacks gives NaN, and adds nothing.
        np.fmax(offsets, 0, out=offsets)
        offsets *= np.ascontiguousarray(batch.count.T) > 0
        labels.append(offsets.sum(axis=1).argmin(axis=0))
    return np.concatenate(labels)


def drop_transient_outliers(
    rows: MicroClusters, streams: Ints, centre: Floats, scale: Floats, parameters: OddnessParameters
) -> MicroClusters:
    """Mark outlier values as missing if they are rare in their stream. Frequent outliers are a fault."""
    is_outlier = _find_outliers(rows, centre, scale, parameters)
    if not is_outlier.any():
        return rows
    outlier_count = np.zeros((streams.max() + 1, len(centre)))
    np.add.at(outlier_count, streams, rows.count * is_outlier)
    reading_count = np.maximum(np.bincount(streams, rows.weight), np.finfo(float).tiny)[:, None]
    max_fraction = np.maximum(
        parameters.transient_outlier_fraction,
        parameters.transient_outlier_ratio * np.median(outlier_count / reading_count, axis=0),
    )
    is_rare = outlier_count <= np.maximum(max_fraction * reading_count, parameters.transient_outlier_count)
    # A stream with few readings can be an outlier in all of them.
    is_rare &= outlier_count < reading_count / 2
    return _mask_values(rows, ~(is_outlier & is_rare[streams]))


def trim_transitions(
    rows: MicroClusters, cells: MicroClusters, row_cells: Ints, parameters: OddnessParameters
) -> tuple[MicroClusters, MicroClusters]:
    """Return `rows` and their sums `cells` without transitions between modes, which inflate the noise."""
    for _ in range(parameters.trimming_iteration_count):
        # The sum of squares about the cell's mean, less its limit. It is 0 for a missing value.
        excess = rows.mean - cells.mean.take(row_cells, axis=0)
        excess *= excess
        excess -= (parameters.transition_deviations**2 * cells.variance).take(row_cells, axis=0)
        excess *= rows.count
        excess += rows.scatter
        is_kept = np.ones(len(rows))
        is_kept[np.flatnonzero(excess > 0) // excess.shape[1]] = 0
        rows = rows.scale_weights(is_kept)
        cells = rows.sum_by(row_cells)
    return rows, cells


def _to_float32(values: Floats) -> NDArray[np.float32]:
    return values.clip(-1e30, 1e30).astype(np.float32)


def _mask_values(rows: MicroClusters, is_kept: Bools) -> MicroClusters:
    return replace(rows, count=rows.count * is_kept, mean=rows.mean * is_kept, scatter=rows.scatter * is_kept)


def _find_outliers(
    rows: MicroClusters, centre: Floats, scale: Floats, parameters: OddnessParameters
) -> Bools:
    squared_offsets = np.square(rows.mean - centre) + rows.variance
    return (squared_offsets > np.square(parameters.outlier_deviations * scale)) & (rows.count > 0)


def _estimate_scale(
    rows: MicroClusters, streams: Ints, parameters: OddnessParameters
) -> tuple[Floats, Floats]:
    """Return each channel's centre, and its deviation within and between streams, which is positive."""
    tables = [rows.take(streams == stream) for stream in range(streams.max() + 1)]
    means, deviations = np.swapaxes(
        [np.where(table.count.any(axis=0), compute_robust_scale(table), np.nan) for table in tables], 0, 1
    )
    centre = np.nan_to_num(compute_quantile(means))
    scale = np.hypot(compute_quantile(deviations), compute_quantile(np.abs(means - centre)))
    # A channel that is constant in most streams, such as an error flag, is scaled by its smallest excursion.
    tolerance = parameters.constant_tolerance * np.abs(centre)
    excursions = np.array([np.fmax.reduce(np.abs(table.centres - centre)) for table in tables])
    excursion = np.fmin.reduce(np.where(excursions > tolerance, excursions, np.nan))
    fallback = np.where(excursion > 0, excursion / 2, np.maximum(np.abs(centre), 1.0))
    return centre, np.where(scale > tolerance, scale, fallback)


def _find_common_modes(
    rows: MicroClusters,
    streams: Ints,
    centre: Floats,
    scale: Floats,
    parameters: OddnessParameters,
    *,
    has_seen_all_modes: bool,
) -> tuple[Floats, Floats]:
    """Return the centres of the modes that many streams occupy, and each channel's deviation within them.

    A faulty stream forms its own modes. Dropping those assigns its rows to the modes of its peers.
    """

    def estimate_noise(groups: MicroClusters) -> Floats:
        return groups.compute_pooled_deviation().clip(parameters.min_noise_fraction * scale, scale)

    is_inlier = ~_find_outliers(rows, centre, scale, parameters).any(axis=1)
    if is_inlier.any():
        rows, streams = rows.take(is_inlier), streams[is_inlier]
    parts = np.unique(partition_rows(rows, parameters.max_pooled_row_count), return_inverse=True)[1]
    labels = cluster_table(rows.sum_by(parts))[parts]
    if (labels >= 0).any():
        rows, streams, labels = rows.take(labels >= 0), streams[labels >= 0], labels[labels >= 0]
    labels = np.unique(labels, return_inverse=True)[1]
    labels = _merge_adjacent_modes(rows.sum_by(labels), scale, parameters)[labels]
    modes, stream_count = rows.sum_by(labels), streams.max() + 1
    weights = np.zeros((stream_count, len(modes)))
    np.add.at(weights, (streams, labels), rows.weight)
    heaviest = np.argsort(-modes.weight)[: parameters.max_mode_count]
    modes, weights = modes.take(heaviest), weights[:, heaviest]
    occupancy = divide_or_nan(weights, weights.sum(axis=1, keepdims=True))
    threshold = np.maximum(
        parameters.min_occupancy, parameters.min_relative_occupancy * np.fmax.reduce(occupancy)
    )
    min_stream_count = max(2, parameters.common_mode_stream_fraction * stream_count)
    is_common = (occupancy > threshold).sum(axis=0) >= min_stream_count
    is_common[0] |= not is_common.any()
    noise = estimate_noise(modes.take(is_common))
    if not has_seen_all_modes:
        # A fault moves few channels or adds noise. A compact mode that differs in many is another state.
        limit = parameters.transition_deviations * noise
        differences = (np.abs(modes.centres[:, None] - modes.centres[is_common]) > limit).sum(axis=2)
        is_compact = (np.sqrt(modes.variance) < limit).all(axis=1)
        is_common |= is_compact & (differences.min(axis=1) > max(1, len(scale) / 3))
    return modes.centres[is_common], noise


def _merge_adjacent_modes(modes: MicroClusters, scale: Floats, parameters: OddnessParameters) -> Ints:
    """Return a label from 0 for each of `modes`, shared by those that no channel separates widely.

    A state that is split by a slow channel, such as a temperature, divides its usage among its parts, and
    hides an offset by moving readings from one part to the next.
    """
    deviation = np.maximum(np.sqrt(modes.variance), parameters.min_noise_fraction * scale)
    distances = np.abs(modes.centres[:, None] - modes.centres) / (deviation[:, None] + deviation)
    separations, labels = np.nan_to_num(distances).max(axis=2), np.arange(len(modes))
    np.fill_diagonal(separations, np.inf)
    while separations.min() < parameters.min_mode_separation:
        first, second = np.unravel_index(separations.argmin(), separations.shape)
        labels[labels == second] = first
        # Complete linkage, so that the modes of transitions do not chain two states together.
        separations[first] = separations[:, first] = np.maximum(separations[first], separations[second])
        separations[second] = separations[:, second] = np.inf
    return np.unique(labels, return_inverse=True)[1]


def _fit_relations(residuals: MicroClusters, streams: Ints, parameters: OddnessParameters) -> Relations:
    """Regress each channel on its best predictors. `residuals` are centred within each stream and mode."""
    weighted = residuals.mean * np.sqrt(residuals.count)
    slopes, explained = [], []
    for stream in range(streams.max() + 1):
        is_in_stream = streams == stream
        values = weighted[is_in_stream]
        products = values.T @ values
        # Entry (i, j) sums channel j's squares over the rows that also have channel i.
        squares = (residuals.count[is_in_stream] > 0).T @ np.square(values)
        slopes.append(divide_or_nan(products, squares))
        # Rows hold no products of two channels, so the scatter within a row counts as unexplained.
        between = squares.diagonal()
        reliability = divide_or_nan(between, between + residuals.scatter[is_in_stream].sum(axis=0))
        explained.append(slopes[-1] * slopes[-1].T * reliability[:, None])
    explained_fraction = np.nan_to_num(compute_quantile(np.array(explained), min_count=3)).clip(max=1.0)
    np.fill_diagonal(explained_fraction, 0.0)
    ranks = np.argsort(np.argsort(-explained_fraction, axis=1), axis=1)
    is_related = (explained_fraction >= parameters.min_explained_fraction) & (
        ranks < parameters.max_predictor_count
    )
    targets, predictors = np.nonzero(is_related)
    residual_fractions = np.sqrt(1 - explained_fraction[is_related]).clip(parameters.min_residual_fraction)
    median_slopes = compute_quantile(np.array(slopes))[is_related]
    return Relations(targets, predictors, median_slopes, ranks[is_related], residual_fractions)
