"""Graph algorithms on edge lists: connected components, merging at saddles, and grid adjacency.

>>> groups = find_components(5, np.array([0, 4]), np.array([2, 2]))
>>> groups.tolist(), renumber_clusters(groups, np.array([1.0, 9.0, 1.0, 0.0, 2.0]), groups != 3).tolist()
([0, 1, 0, 3, 0], [1, 0, 1, -1, 1])
"""

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints


def find_components(node_count: int, first: Ints, second: Ints) -> Ints:
    """Return the lowest node of each node's connected component. The edges are `first[i]`, `second[i]`."""
    component = np.arange(node_count)
    while (is_crossing := component[first] != component[second]).any():
        first, second = first[is_crossing], second[is_crossing]
        a, b = component[first], component[second]
        np.minimum.at(component, np.maximum(a, b), np.minimum(a, b))
        component = find_roots(component)
    return component


def find_roots(parent: Ints) -> Ints:
    """Return the root of each node of a forest, by pointer jumping. A root is its own `parent`."""
    while not np.array_equal(grandparent := parent[parent], parent):
        parent = grandparent
    return parent


def merge_across_saddles(
    groups: Ints,
    density: Floats,
    edges: tuple[Ints, Ints],
    saddle_density: Floats,
    valley_ratio: float,
    critical_z: float,
) -> Ints:
    """Merge groups along `edges` by descending `saddle_density`, except across a valley.

    A saddle is a valley if it is under `valley_ratio` of the lower of the two merged groups' peaks, and at
    least `critical_z` Poisson standard errors below that peak.
    """
    initial_peaks = np.zeros(len(groups))
    np.maximum.at(initial_peaks, groups, density)
    peaks, parent = initial_peaks.tolist(), list(range(len(groups)))

    def find_root(group: int) -> int:
        while parent[group] != group:
            parent[group] = parent[parent[group]]
            group = parent[group]
        return group

    first, second = groups[edges[0]], groups[edges[1]]
    order = np.argsort(-saddle_density, kind="stable")
    # Only the densest edge between two groups can merge them.
    for edge in order[np.sort(np.unique((first * len(groups) + second)[order], return_index=True)[1])]:
        a, b = find_root(first.item(edge)), find_root(second.item(edge))
        saddle, peak = saddle_density.item(edge), min(peaks[a], peaks[b])
        if a != b and (saddle >= valley_ratio * peak or peak - saddle < critical_z * (peak + saddle) ** 0.5):
            parent[a], peaks[b] = b, max(peaks[a], peaks[b])
    return find_roots(np.array(parent, np.int64))[groups]


def renumber_clusters(groups: Ints, density: Floats, is_kept: Bools) -> Ints:
    """Return labels from 0 by each group's descending maximum `density`; -1 where `is_kept` is false."""
    rows = np.flatnonzero(is_kept)
    rows = rows[np.argsort(-density[rows], kind="stable")]
    _, first_rows, group_indexes = np.unique(groups[rows], return_index=True, return_inverse=True)
    labels = np.full(len(groups), -1)
    labels[rows] = np.argsort(np.argsort(first_rows))[group_indexes]
    return labels


def hash_cells(cells: Ints) -> Ints:
    """Return a linear 64-bit hash of each row of grid coordinates."""
    keys: Ints = cells @ _compute_hash_factors(cells.shape[1])
    return keys


def find_face_neighbors(cells: Ints) -> tuple[Ints, Ints]:
    """Return the index pairs of the distinct `cells` whose coordinates differ by 1 in exactly one channel."""
    keys = hash_cells(cells)
    order = np.argsort(keys)
    sorted_keys = keys[order]
    first, second = [order[:0]], [order[:0]]
    for factor in _compute_hash_factors(cells.shape[1]):
        neighbor_keys = sorted_keys + factor
        index = np.minimum(np.searchsorted(sorted_keys, neighbor_keys), len(keys) - 1)
        is_occupied = sorted_keys[index] == neighbor_keys
        first.append(order[is_occupied])
        second.append(order[index[is_occupied]])
    return np.concatenate(first), np.concatenate(second)


def _compute_hash_factors(channel_count: int) -> Ints:
    """Return the powers of 2^64 / φ modulo 2^64, one for each channel."""
    return np.cumprod(np.full(channel_count, -0x61C8864680B583EB, np.int64))
