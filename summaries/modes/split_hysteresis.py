"""Delays the split of a mode into adjacent parts until several clusterings in a row have found it.

Successive readings are correlated, so a mode's density has gaps that later readings fill. Following each one
would move the mode's readings to a new id and back.
"""

from collections.abc import Mapping

import numpy as np

from summaries.core.microclusters import Ints, MicroClusters
from summaries.parameters import MODE_PARAMETERS


def defer_splits(
    table: MicroClusters, labels: Ints, previous_ids: Ints, split_counts: Mapping[int, int]
) -> tuple[Ints, dict[int, int]]:
    """Merge the clusters that are unconfirmed parts of one mode.

    Args:
        table: The rows that were clustered.
        labels: Each row's new cluster, from 0; -1 for noise.
        previous_ids: Each row's mode before this clustering; -1 for none.
        split_counts: By mode id, the number of clusterings in a row whose split was deferred.

    Returns:
        The labels, and the new `split_counts`.
    """
    parameters, size = MODE_PARAMETERS, labels.max(initial=-1) + 1
    rows = np.flatnonzero(labels >= 0)
    mode_ids, columns = np.unique(previous_ids[rows], return_inverse=True)
    overlaps = np.zeros((size, len(mode_ids)))
    np.add.at(overlaps, (labels[rows], columns), table.weight[rows])
    is_part = overlaps > parameters.min_part_fraction * overlaps.sum(axis=1, keepdims=True)
    labels, counts = labels.copy(), {}
    for column in np.flatnonzero((is_part.sum(axis=0) > 1) & (mode_ids >= 0)):
        mode_id, parts = int(mode_ids[column]), np.flatnonzero(is_part[:, column])
        count = split_counts.get(mode_id, 0) + 1
        if count >= parameters.split_confirmation_count:
            continue
        is_member = np.isin(labels, parts)
        sums = table.take(is_member).sum_by(labels[is_member])
        largest, deviation = sums.weight.argmax(), np.sqrt(sums.variance)
        limits = parameters.max_deferred_separation * (deviation + deviation[largest])
        is_adjacent = ~(np.abs(sums.centres - sums.centres[largest]) > limits).any(axis=1)
        if is_adjacent.sum() > 1:
            labels[np.isin(labels, parts[is_adjacent])], counts[mode_id] = parts[largest], count
    return labels, counts
