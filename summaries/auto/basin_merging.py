"""Merges basins into modes by descending saddle density, unless a density valley separates them.

This is persistence-based clustering as in ToMATo (Chazal, Guibas, Oudot and Skraba, 2011,
"Persistence-based clustering in Riemannian manifolds"), with a statistical test instead of a fixed
prominence threshold.
"""

import math

import numpy as np

from summaries.auto.density import DensityGraph
from summaries.auto.parameters import AutoParameters
from summaries.auto.preprocessing import StandardizedClusters
from summaries.auto.valley_test import ValleyTest
from summaries.core.microclusters import Floats, Ints
from summaries.core.neighbors import find_nearest

type _PairKey = tuple[int, int, int, int]
"""The row counts and labels of two components. A merge changes a row count."""


def absorb_light_modes(clusters: StandardizedClusters, labels: Ints, min_weight: float) -> Ints:
    """Give each row of a mode under `min_weight` the label of the nearest row of a heavier mode."""
    is_in_mode = np.bincount(labels, clusters.weight)[labels] >= min_weight
    if not is_in_mode.any():
        return np.zeros(len(clusters), np.int64)
    if not is_in_mode.all():
        labels, neighbors = (
            labels.copy(),
            find_nearest(clusters.mean[~is_in_mode], clusters.mean[is_in_mode])[0],
        )
        labels[~is_in_mode] = labels[is_in_mode][neighbors]
    return np.unique(labels, return_inverse=True)[1]


class BasinMerger:
    """Union-find over the basins. A peak under `min_weight` merges with any adjacent component."""

    def __init__(
        self,
        clusters: StandardizedClusters,
        graph: DensityGraph,
        min_weight: float,
        parameters: AutoParameters,
    ) -> None:
        self._parameters, self._graph = parameters, graph
        self._valley_test = ValleyTest(clusters, graph.dispersion, parameters)
        self._weight, self._min_weight = clusters.weight, min_weight
        self._labels = graph.basin.copy()
        self._component_rows = np.split(
            np.argsort(self._labels, kind="stable"), np.bincount(self._labels).cumsum()[:-1]
        )
        self._is_one_dimensional = clusters.mean.shape[1] == 1
        # Noise peaks are merged first, so that the valley test gets large groups.
        self._run_merge_pass(None, set())

    def merge_components(self, *, correct_for_multiple_tests: bool) -> Ints:
        """Merge the components that no valley separates, and return a label from 0 for each row.

        A call with the correction can follow one without it, and merges further. One channel always has it.
        """
        correction = self._parameters.valley_correction if correct_for_multiple_tests else 0.0
        separated_pairs: set[_PairKey] = set()
        # A merge can make an earlier valley insignificant, so the passes repeat.
        while self._run_merge_pass(correction, separated_pairs):
            pass
        return np.unique(self._labels, return_inverse=True)[1]

    def _run_merge_pass(self, correction: float | None, separated_pairs: set[_PairKey]) -> bool:
        """Visit each pair of components at its highest saddle, and return whether any pair was merged.

        Args:
            correction: The `valley_correction`, or None to merge by prominence alone.
            separated_pairs: The pairs that need no new test. Those that stay apart are added.
        """
        component_rows, visited_pairs, has_merged = self._component_rows, set(), False
        for saddle_density, first_row, second_row in self._graph.saddles:
            smaller, larger = self._labels.item(first_row), self._labels.item(second_row)
            if smaller == larger:
                continue
            if (len(component_rows[smaller]), smaller) > (len(component_rows[larger]), larger):
                smaller, larger = larger, smaller
            groups = component_rows[smaller], component_rows[larger]
            key = len(groups[0]), len(groups[1]), smaller, larger
            if (smaller, larger) in visited_pairs:
                continue
            visited_pairs.add((smaller, larger))
            if key in separated_pairs:
                continue
            if not self._is_separated(groups, saddle_density, (first_row, second_row), correction):
                self._labels[groups[0]], component_rows[larger] = larger, np.concatenate(groups)
                has_merged = True
            else:
                separated_pairs.add(key)
        return has_merged

    def _is_separated(
        self,
        groups: tuple[Ints, Ints],
        saddle_density: float,
        saddle_rows: tuple[int, int],
        correction: float | None,
    ) -> bool:
        parameters, prominences = self._parameters, []
        for rows in groups:
            prominences.append(self._compute_prominence(rows, saddle_density))
            if prominences[-1] <= parameters.merge_prominence:
                return False
        if correction is None:
            return True
        critical_z = self._compute_critical_z(len(groups[0]), prominences, correction)
        return self._valley_test.has_valley(*groups, saddle_rows, critical_z)

    def _compute_critical_z(self, row_count: int, prominences: list[float], correction: float) -> float:
        """Return `valley_z`, raised for a small group of `row_count` rows and lowered by `prominences`.

        A table has many small groups and few large ones, so chance gives a small group a deeper valley.
        """
        parameters, table_size = self._parameters, len(self._weight)
        if self._is_one_dimensional:
            # A random gap anywhere cuts the table into groups of any size, and a low saddle is no evidence.
            return math.sqrt(parameters.valley_z**2 + parameters.valley_correction * math.log(table_size) / 2)
        # The cap is for a clump in the tail of a mode, which is prominent at any saddle of the clump.
        prominence = min(sum(prominences) / 2, 2 * min(prominences)) / math.sqrt(self._graph.dispersion)
        prior_z = parameters.prominence_weight * max(0.0, prominence - parameters.noise_prominence)
        return math.sqrt(parameters.valley_z**2 + correction * math.log(table_size / row_count)) - prior_z

    def _compute_prominence(self, rows: Ints, threshold: float) -> float:
        """Return the mean excess log density of the `rows` above `threshold`; 0 if they are too light."""
        excess: Floats = self._graph.log_density[rows] - threshold
        weight = self._weight[rows] * (excess > 0)
        total_weight = weight.sum()
        return 0.0 if total_weight < self._min_weight else float(weight @ excess / total_weight)
