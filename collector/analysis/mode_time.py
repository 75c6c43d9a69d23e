"""Each stream's time in each of its group's modes.

A gateway measures time in its own modes, and the rows count readings in the group's. In each time bucket,
the readings of a gateway mode are matched with those of the group mode that it maps to, and take their
time with them. The remaining time is divided in proportion to the remaining readings. A short burst of
readings therefore counts for its duration, and so does a group mode that the gateway has not found.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from collector.analysis.group_modes import NO_MODE, GroupClustering
from collector.analysis.time_buckets import BucketedRows
from summaries.core.microclusters import Floats, Ints
from summaries.usage.statistics import Usage


def compute_group_usages(bucketed: BucketedRows, clustering: GroupClustering) -> dict[int, Usage]:
    """Return, by stream id, the durations of the group's modes, with `NO_MODE` for the rest."""
    starts_s, row_buckets = np.unique(bucketed.bucket_starts_s, return_inverse=True)
    mapped_ids = [*mapping.values() for mapping in clustering.mode_mappings.values()]
    mode_ids = np.union1d(clustering.labels, [NO_MODE, *mapped_ids])
    stream_ids, row_streams = np.unique(bucketed.stream_ids, return_inverse=True)
    shape, times = (len(stream_ids), len(starts_s), len(mode_ids)), bucketed.mode_times
    interval_buckets: Ints = (starts_s.searchsorted(times.bucket_starts_s, "right") - 1).clip(0)
    interval_cells: Ints = stream_ids.searchsorted(times.stream_ids) * len(starts_s) + interval_buckets
    mappings = [clustering.mode_mappings.get(stream_id, {}) for stream_id in times.stream_ids.tolist()]

    def sum_by_mode(cells: Ints, labels: Ints, amounts: Floats) -> Floats:
        keys: Ints = cells * len(mode_ids) + mode_ids.searchsorted(labels)
        return np.bincount(keys, amounts, math.prod(shape)).astype(np.float64).reshape(shape)

    def sum_own_modes(intervals: Sequence[Mapping[int, float]]) -> Floats:
        """Sum the amounts of the gateway's modes in `intervals` under the group modes that they map to."""
        labels = [
            mapping.get(mode_id, NO_MODE)
            for mapping, amounts in zip(mappings, intervals, strict=True)
            for mode_id in amounts
        ]
        cells = interval_cells.repeat(list(map(len, intervals)))
        return sum_by_mode(cells, np.array(labels), np.array([*each.values() for each in intervals]))

    weights = sum_by_mode(row_streams * len(starts_s) + row_buckets, clustering.labels, bucketed.rows.weight)
    totals_s = _allocate_time(weights, sum_own_modes(times.readings), sum_own_modes(times.durations_s))
    return {
        stream_id: Usage(
            {key: time_s for key, time_s in zip(mode_ids.tolist(), each_s, strict=True) if time_s > 0}
        )
        for stream_id, each_s in zip(stream_ids.tolist(), totals_s.tolist(), strict=True)
    }


def _allocate_time(weights: Floats, own_counts: Floats, own_s: Floats) -> Floats:
    """Return (streams, group modes) seconds, from (streams, buckets, group modes) with `NO_MODE` first."""
    matched = np.minimum(weights, own_counts)
    matched_s = own_s * np.divide(matched, own_counts, out=np.ones_like(matched), where=own_counts > 0)
    # Readings that the gateway could not assign are no evidence against a group mode.
    matched[..., 0] = matched_s[..., 0] = 0
    remaining: Floats = weights - matched
    remaining[..., 0] += ~remaining.any(axis=2)
    remaining /= remaining.sum(axis=2, keepdims=True)
    remaining_s: Floats = (own_s - matched_s).sum(axis=2, keepdims=True)
    totals_s: Floats = (matched_s + remaining_s * remaining).sum(axis=1)
    # A single reading has no duration, so one second stands in for it.
    return np.where(totals_s.any(axis=1, keepdims=True), totals_s, weights.sum(axis=1))
