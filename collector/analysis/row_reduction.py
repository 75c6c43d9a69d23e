"""Sums the nearby rows of each stream and time bucket, so that a cohort's rows fit in bounded memory."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from collector.parameters import ANALYSIS
from summaries.core.compression import partition_rows
from summaries.core.microclusters import Bools, Floats, Ints, MicroClusters, factorize_labels
from summaries.core.neighbors import find_nearest_offsets
from summaries.core.statistics import clamp_scale


class _Codebook(NamedTuple):
    parts: MicroClusters
    deviation: Floats
    """Each channel's pooled deviation within `parts`."""


class RowReducer:
    """Peers have similar rows, so after the first few streams, one stream's parts serve as a codebook."""

    def __init__(self, stream_count: int) -> None:
        self._is_shared = stream_count >= ANALYSIS.min_codebook_streams
        self._max_values = ANALYSIS.max_group_values // stream_count
        self._candidates: list[_Codebook] = []

    def reduce_rows(
        self, rows: MicroClusters, stream_ids: Ints, starts_s: Ints, row_counts: Ints
    ) -> tuple[MicroClusters, Ints]:
        """Sum `rows`, whose intervals are ordered by stream and time.

        Args:
            rows: The rows of all intervals.
            stream_ids: The stream of each interval.
            starts_s: The start of each interval's bucket.
            row_counts: The number of rows of each interval.

        Returns:
            The summed rows, and for each the index of an interval in its stream and bucket.
        """
        is_new_stream = np.concatenate([[True], stream_ids[1:] != stream_ids[:-1]])
        is_new_bucket = is_new_stream | np.concatenate([[True], starts_s[1:] != starts_s[:-1]])
        cells: Ints = (is_new_bucket.cumsum() - 1).repeat(row_counts)
        first_rows: Ints = (row_counts.cumsum() - row_counts)[is_new_stream]
        streams = [slice(*bounds) for bounds in pairwise([*first_rows.tolist(), len(rows)])]
        if codebook := self._get_codebook(rows.channels):
            parts = _apply_codebook(codebook, rows, cells, streams)
        else:
            parts = np.concatenate([self._partition_stream(rows.take(each), cells[each]) for each in streams])
        groups, representatives = factorize_labels(cells * (parts.max() + 1) + parts)
        return rows.sum_groups(groups, representatives), np.flatnonzero(is_new_bucket)[cells[representatives]]

    def _get_codebook(self, channels: tuple[str, ...]) -> _Codebook | None:
        if len(self._candidates) < ANALYSIS.codebook_candidate_count:
            return None
        # The median candidate is neither a noisy stream, whose parts span several modes, nor a stuck one.
        codebook = self._candidates[len(self._candidates) // 2]
        return codebook if codebook.parts.channels == channels else None

    def _partition_stream(self, rows: MicroClusters, cells: Ints) -> Ints:
        if rows.mean.size <= self._max_values:
            return np.arange(len(rows))
        part_count = self._max_values // (int(cells[-1] - cells[0] + 1) * len(rows.channels))
        min_count, max_count = ANALYSIS.stream_partition_bounds
        labels = partition_rows(rows, min(max(part_count, min_count), max_count))
        if self._is_shared and len(self._candidates) < ANALYSIS.codebook_candidate_count:
            self._add_candidate(rows.sum_by(labels))
        return labels

    def _add_candidate(self, parts: MicroClusters) -> None:
        # The codebook could not detect a fault in a channel that its stream lacks.
        if parts.count.any(axis=0).all():
            deviation = clamp_scale(parts.compute_pooled_deviation(), parts.mean[0])
            self._candidates.append(_Codebook(parts, deviation))
            self._candidates.sort(key=lambda codebook: np.log(codebook.deviation).sum())


def _apply_codebook(codebook: _Codebook, rows: MicroClusters, cells: Ints, streams: list[slice]) -> Ints:
    """Return each row's part. `cells` has each row's stream and bucket as one index, from 0.

    Rows that are far from the codebook are kept apart from the near ones. The light ones are transitions
    between modes, and are summed by their nearest part. The heavy ones, as in a fault, get new parts.
    """
    parts, deviation = codebook
    centres = rows.mean if rows.is_complete else rows.centres
    labels, offsets = find_nearest_offsets(centres, parts.centres, parts.mean[0], deviation)
    radius: Floats = ANALYSIS.codebook_radius_deviations * deviation[:, None]
    is_far: Bools = np.logical_or.reduce(np.abs(offsets, out=offsets) > radius)
    labels += len(parts) * is_far
    min_weights: Floats = ANALYSIS.max_transition_fraction * np.bincount(cells, rows.weight)
    is_distinct = is_far & (rows.weight > min_weights[cells])
    for stream in streams:
        indices = stream.start + is_distinct[stream].nonzero()[0]
        if len(indices) > ANALYSIS.max_unsummed_fraction * (stream.stop - stream.start):
            labels[indices] = 2 * len(parts) + partition_rows(rows.take(indices), len(parts))
        else:
            labels[indices] = 2 * len(parts) + np.arange(len(indices))
    return labels
