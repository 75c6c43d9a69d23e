"""A nearest-prototype classifier with a reject radius, which assigns readings to modes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from summaries.core.compression import compute_sampling_weights, partition_points
from summaries.core.microclusters import (
    Bools,
    Floats,
    Ints,
    MicroClusters,
    compute_batch_rows,
    factorize_labels,
)
from summaries.core.neighbors import find_nearest_offsets
from summaries.core.statistics import clamp_scale, compute_robust_scale, standardize_values
from summaries.parameters import MODE_PARAMETERS


@dataclass(frozen=True, eq=False)
class ModeIndex:
    """Labelled prototypes. A reading gets its nearest prototype's label if it is within the reject radius."""

    rows: MicroClusters
    labels: Ints
    """One non-negative label for each row."""

    @classmethod
    def from_indexes(cls, *indexes: ModeIndex) -> Self:
        """Concatenate the prototypes of `indexes`."""
        rows = MicroClusters.from_tables([index.rows for index in indexes])
        return cls(rows, np.concatenate([index.labels for index in indexes]))

    def compute_label_weights(self) -> dict[int, float]:
        """Return the total weight by label, in ascending label order."""
        weights = np.bincount(self.labels, self.rows.weight).tolist()
        return {label: weights[label] for label in sorted(set(self.labels.tolist()))}

    def select_labels(self, labels: Collection[int]) -> Self:
        """Return an index of the prototypes whose label is in `labels`."""
        mask = compute_label_mask(self.labels, labels)
        return self if mask.all() else type(self)(self.rows.take(mask), self.labels[mask])

    def predict(self, values: Floats, *, reject: bool = True) -> Ints:
        """Return the label of each of the (n, d) `values`; -1 if all are NaN, or if `reject` rejects it."""
        labels = np.full(len(values), -1)
        if not len(self.rows):
            return labels
        centre, scale = self._centre_and_scale
        prototypes, scale = self.rows.centres, clamp_scale(scale, centre)
        batch_size = compute_batch_rows(values.shape[1])
        for start in range(0, len(values), batch_size):
            batch = slice(start, start + batch_size)
            rows, offsets = find_nearest_offsets(values[batch], prototypes, centre, scale)
            excess = np.abs(offsets, out=offsets)
            excess -= self._reject_radii.take(rows, axis=1)
            labels[batch] = np.where(
                np.fmax.reduce(excess) <= (0 if reject else np.inf), self.labels[rows], -1
            )
        return labels

    def select_prototypes(self, max_rows: int) -> Self:
        """Return a small index, of at most `max_rows` prototypes, that classifies the rows as this one does.

        Fewer prototypes make `predict` faster.
        """
        parameters = MODE_PARAMETERS
        label_count = len(self.compute_label_weights())
        size = max(parameters.initial_prototype_count, parameters.initial_prototypes_per_label * label_count)
        if size < min(max_rows, len(self.rows)):
            parts, weight = self._partition_within_labels(size), self.rows.weight
            # Mislabelled rows lie near the decision boundaries. Each becomes a prototype of its own.
            for _ in range(parameters.max_refinement_iterations):
                candidate = self._sum_parts(parts)
                mislabelled = np.flatnonzero(candidate.predict(self.rows.centres) != self.labels)
                if weight[mislabelled].sum() <= parameters.max_mislabelled_fraction * weight.sum():
                    return candidate
                if len(candidate.rows) + len(mislabelled) > max_rows:
                    break
                parts[mislabelled] = parts.max() + 1 + np.arange(len(mislabelled))
        return self.compress_rows(max_rows)

    def compress_rows(self, max_rows: int) -> Self:
        """Return at most `max_rows` prototypes, by adding rows within labels. Every label keeps a row."""
        return (
            self if len(self.rows) <= max_rows else self._sum_parts(self._partition_within_labels(max_rows))
        )

    def _partition_within_labels(self, max_parts: int) -> Ints:
        """Return each row's part, below `max_parts`. No part contains two labels."""
        points = standardize_values(self.rows.centres, *self._centre_and_scale)
        sampling_weights, labels = compute_sampling_weights(self.rows), self.compute_label_weights()
        parts, first_part = np.empty(len(points), np.int64), 0
        for label in labels:
            rows = np.flatnonzero(self.labels == label)
            quota = 1 + (max_parts - len(labels)) * len(rows) // len(points)
            parts[rows] = first_part + partition_points(points[rows], sampling_weights[rows], quota)
            first_part += quota
        return parts

    def _sum_parts(self, parts: Ints) -> Self:
        return type(self)(self.rows.sum_by(parts), self.labels[factorize_labels(parts)[1]])

    @cached_property
    def _centre_and_scale(self) -> tuple[Floats, Floats]:
        """Each channel's robust mean, and its pooled standard deviation within labels."""
        centre, deviation = compute_robust_scale(self.rows)
        pooled_deviation = self.rows.sum_by(self.labels).compute_pooled_deviation()
        return centre, pooled_deviation.clip(MODE_PARAMETERS.min_scale_fraction * deviation, deviation)

    @cached_property
    def _reject_radii(self) -> Floats:
        """(d, n) The largest accepted offset from each prototype, in each channel."""
        centre, scale = self._centre_and_scale
        modes, row_factor = factorize_labels(self.labels)[0], MODE_PARAMETERS.row_radius_deviations
        # n prototypes over d channels lie about n^(-1/d) standard deviations of their mode apart.
        spacing = np.bincount(modes)[:, None] ** (-1 / max(1, int(np.count_nonzero(scale))))
        deviation = np.maximum(np.sqrt(self.rows.sum_by(modes).variance), clamp_scale(scale / 4, centre))
        mode_radii = (deviation * (MODE_PARAMETERS.mode_radius_deviations + row_factor * spacing))[modes]
        radii: Floats = (mode_radii + row_factor * np.sqrt(self.rows.variance)).T.copy()
        return radii


def compute_label_mask(labels: Ints, selected: Collection[int]) -> Bools:
    """Return whether each of `labels` is in `selected`."""
    return np.fromiter(map(set(selected).__contains__, labels.tolist()), np.bool_, len(labels))
