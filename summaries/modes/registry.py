"""Keeps a stream's modes under ids that are stable across clusterings.

Each mode is stored as a few prototype rows. A new cluster inherits the id of the mode that it overlaps. A
mode that no cluster continues is retained for 30 days, so a weekly cycle gets its previous id again.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence

import numpy as np

from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.modes.angles import AngleChannels, AngleRange
from summaries.modes.description import describe_modes
from summaries.modes.index import ModeIndex, compute_label_mask
from summaries.modes.mode import Mode
from summaries.modes.regime_registry import RegimeRegistry
from summaries.modes.split_hysteresis import defer_splits
from summaries.parameters import MODE_PARAMETERS
from summaries.serialization import State
from summaries.temporal.regimes import Regime, apply_regimes
from summaries.temporal.segmentation import RegimesByCluster, classify_readings


class ModeRegistry:
    """The modes of one stream over `channels`, in at most `max_rows` prototype rows.

    A mode is *current* if the last clustering found it, *decayed* if it lost its weight, and *retired* if it
    merged into another or was cleared by `retire_modes`. `predict` returns current and decayed modes.

    The prototypes are labelled by density cluster, with their angles unwrapped. A cluster is one mode under
    its own id, unless it has regimes, which are then its modes.
    """

    def __init__(self, channels: Sequence[str], max_rows: int) -> None:
        self.max_rows = max_rows
        self.next_id = 1
        self.names: dict[int, str] = {}
        self.noise_fraction = 0.0
        """The result of `compute_unassigned_fraction` for the table of the last clustering."""
        self._current_ids: set[int] = set()
        self._defining_channels: dict[int, tuple[str, ...]] = {}
        self._angles = AngleChannels()
        self._split_counts: dict[int, int] = {}
        self._regimes = RegimeRegistry()
        self._cached_modes: list[Mode] | None = None
        # Labels are mode ids. A row's weight is its fraction of the stream when its mode was last current.
        self._active = ModeIndex(MicroClusters.create_empty(channels), np.empty(0, np.int64))
        """The current and decayed modes."""
        self._retired = self._active
        """The retired modes, which are kept only so that they can get their ids again."""

    @property
    def channels(self) -> tuple[str, ...]:
        return self._active.rows.channels

    @property
    def nbytes(self) -> int:
        indexes = self._active, self._retired
        reject_radius_bytes = self._active.rows.mean.nbytes
        index_bytes = sum(index.rows.nbytes + index.labels.nbytes for index in indexes)
        return reject_radius_bytes + index_bytes + self._regimes.nbytes

    @property
    def ids(self) -> frozenset[int]:
        """The ids of all current, decayed and retired modes."""
        return frozenset(
            [*self._active.labels.tolist(), *self._retired.labels.tolist(), *self._regimes.by_id]
        )

    @property
    def active_ids(self) -> frozenset[int]:
        """The ids that `predict` can return: those of the current and decayed modes."""
        return frozenset([*self.regimes.get(label, [label]) for label in set(self._active.labels.tolist())])

    @property
    def regimes(self) -> RegimesByCluster:
        return self._regimes.current

    def modes(self) -> list[Mode]:
        """Return the current modes, in descending `share`."""
        if self._cached_modes is None:
            modes = self._build_modes() if self._current_ids else []
            self._cached_modes = sorted(modes, key=lambda mode: -mode.share)
        return list(self._cached_modes)

    def get_decayed_rows(self) -> MicroClusters:
        """Return the prototype rows of the decayed modes."""
        return self._angles.wrap_rows(self._active.select_labels(self.ids - self._current_ids).rows)

    def predict(self, values: Floats) -> Ints:
        """Return the id of the current or decayed mode of each of the (n, d) `values`; -1 for none."""
        return classify_readings(self.predict_clusters(values), values, self.regimes)

    def predict_clusters(self, values: Floats) -> Ints:
        """Return the id of the density cluster of each of the (n, d) `values`; -1 for none."""
        return self._active.predict(self._angles.unwrap_values(values, self.channels))

    def predict_rows(self, table: MicroClusters) -> Ints:
        """Apply `predict` to the centres of `table`, with its channels matched by name."""
        return self.predict(table.align_channels(self.channels).centres)

    def compute_unassigned_fraction(self, table: MicroClusters) -> float:
        """Return the fraction of the weight of `table` that lies in no current mode."""
        is_unassigned = ~compute_label_mask(self.predict_clusters(table.centres), self._current_ids)
        return float(table.weight[is_unassigned].sum() / table.weight.sum()) if is_unassigned.any() else 0.0

    def set_name(self, mode_id: int, name: str | None) -> None:
        """Name the mode `mode_id`, or remove its name if `name` is empty. Raises ValueError if unknown."""
        if mode_id not in self.ids:
            raise ValueError(f"there is no mode {mode_id!r}; the modes are {sorted(self.ids)}")
        if name:
            self.names[int(mode_id)] = str(name)
        else:
            self.names.pop(mode_id, None)
        self._cached_modes = None

    def set_angles(self, angles: AngleChannels) -> None:
        """Change the channels that wrap, before `update_modes` gets rows that `angles` has unwrapped."""
        if angles != self._angles:
            self._active, self._retired = (
                ModeIndex(angles.unwrap_rows(self._angles.wrap_rows(index.rows)), index.labels)
                for index in (self._active, self._retired)
            )
            self._angles = angles

    def stabilize_labels(self, table: MicroClusters, labels: Ints) -> Ints:
        """Return the clusters `labels` of `table`, with the unconfirmed splits of a mode reversed."""
        previous_ids = self.predict_clusters(table.centres)
        labels, self._split_counts = defer_splits(table, labels, previous_ids, self._split_counts)
        return labels

    def update_modes(
        self,
        table: MicroClusters,
        labels: Ints,
        defining_channels: Sequence[tuple[str, ...]] = (),
        regimes: Mapping[int, Sequence[Regime]] | None = None,
    ) -> Ints:
        """Replace the current modes with a new clustering.

        Args:
            table: The rows that were clustered.
            labels: Each row's cluster, from 0; -1 for noise.
            defining_channels: Each cluster's subspace, if the method selects one.
            regimes: The regimes of the clusters that have several.

        Returns:
            Each row's cluster id; -1 for none.
        """
        labels = self._filter_labels(table, labels)
        rows = table.take(labels >= 0)
        normalized = rows.scale_weights(1 / rows.weight.sum()) if len(rows) else rows
        clusters = ModeIndex(normalized, labels[labels >= 0]).select_prototypes(self._max_current_rows)
        id_by_label, covered_ids = self._assign_ids(clusters)
        ids: Ints = np.full(labels.max(initial=0) + 2, -1)
        ids[list(id_by_label)] = list(id_by_label.values())
        self._defining_channels = (
            {mode_id: defining_channels[label] for label, mode_id in id_by_label.items()}
            if defining_channels
            else {}
        )
        current = ModeIndex(clusters.rows, ids[clusters.labels])
        self._replace_regimes(
            {id_by_label[label]: found for label, found in (regimes or {}).items() if label in id_by_label},
            {*id_by_label.values(), *(set(self._active.labels.tolist()) - covered_ids)},
        )
        self._store_modes(current, covered_ids, table.newest.max(initial=-np.inf))
        self.noise_fraction = self.compute_unassigned_fraction(table)
        return ids.take(labels)

    def retire_modes(self) -> None:
        """Retire every mode. One that is found again gets its previous id and name."""
        self._replace_regimes({}, ())
        self._store_modes(self._active.select_labels(()), set(self.ids), -np.inf)

    def align_channels(self, channels: Sequence[str]) -> None:
        """Change the registry's channels to `channels`, matched by name."""
        self._regimes = self._regimes.align_channels(self.channels, channels)
        self._active, self._retired = (
            ModeIndex(index.rows.align_channels(channels), index.labels)
            for index in (self._active, self._retired)
        )

    def resize(self, max_rows: int) -> None:
        self.max_rows = max_rows
        if len(self._active.rows) + len(self._retired.rows) > max_rows:
            weights = self._active.select_labels(self._current_ids).compute_label_weights()
            largest_ids = sorted(weights, key=lambda mode_id: -weights[mode_id])[: self._max_current_rows]
            current = self._active.select_labels(largest_ids).compress_rows(self._max_current_rows)
            self._store_modes(current, set(), -np.inf)

    def to_state(self) -> State:
        return {
            "shown": {"rows": self._active.rows, "labels": self._active.labels},
            "hidden": {"rows": self._retired.rows, "labels": self._retired.labels},
            "current": sorted(self._current_ids),
            "next_id": self.next_id,
            "noise_share": self.noise_fraction,
            "names": list(self.names.items()),
            "defining": list(self._defining_channels.items()),
            "split_counts": list(self._split_counts.items()),
            "angles": self._angles.ranges,
            "regimes": self._regimes.to_state(),
        }

    def load_state(self, state: State) -> None:
        self._active, self._retired = ModeIndex(**state["shown"]), ModeIndex(**state["hidden"])
        self._current_ids, self.next_id = set(state["current"]), state["next_id"]
        self.names, self.noise_fraction = dict(state["names"]), state["noise_share"]
        self._defining_channels = {mode_id: tuple(channels) for mode_id, channels in state["defining"]}
        self._split_counts = dict(state.get("split_counts", ()))
        self._angles = AngleChannels(
            {name: AngleRange(*item) for name, item in state.get("angles", {}).items()}
        )
        self._regimes = (
            RegimeRegistry.from_state(state["regimes"]) if "regimes" in state else RegimeRegistry()
        )
        self._cached_modes = None

    @property
    def _max_current_rows(self) -> int:
        """The row limit for current modes. A quarter of `max_rows` is reserved for past modes."""
        return self.max_rows - self.max_rows // 4

    def _filter_labels(self, table: MicroClusters, labels: Ints) -> Ints:
        """Return `labels` with -1 for clusters beyond the row limit, and for the rows of decayed modes.

        A clusterer attaches a decayed mode's last rows to the nearest cluster, which would retire the mode.
        """
        cluster_weights = np.bincount(labels + 1, table.weight, 1)[1:]
        largest = np.argsort(-cluster_weights, kind="stable")[: self._max_current_rows]
        is_kept = compute_label_mask(labels, largest[cluster_weights[largest] > 0].tolist())
        labels = np.where(is_kept, labels, -1)
        row_ids = self.predict_clusters(table.centres)
        mode_weights = np.bincount(row_ids + 1, table.weight, 1)[1:]
        max_decayed_weight = MODE_PARAMETERS.decayed_fraction * cluster_weights.sum()
        for mode_id in np.flatnonzero((mode_weights > 0) & (mode_weights < max_decayed_weight)):
            rows = np.flatnonzero((row_ids == mode_id) & (labels >= 0))
            overlaps = np.bincount(labels[rows], table.weight[rows], len(cluster_weights))
            is_minor_part = overlaps < MODE_PARAMETERS.min_overlap_fraction * cluster_weights
            labels[rows[is_minor_part[labels[rows]]]] = -1
        return labels

    def _assign_ids(self, clusters: ModeIndex) -> tuple[dict[int, int], set[int]]:
        """Return a mode id for each label of `clusters`, and the ids of the modes that a cluster covers."""
        known = ModeIndex.from_indexes(self._active, self._retired)
        cluster_weights = clusters.compute_label_weights()
        overlaps: dict[tuple[int, int], float] = defaultdict(float)
        labels = clusters.predict(known.rows.centres).tolist()
        for mode_id, label, weight in zip(known.labels.tolist(), labels, known.rows.weight, strict=True):
            if label >= 0:
                overlaps[mode_id, label] += weight
        mode_weights = known.compute_label_weights()
        id_by_label, covered_ids = match_modes(overlaps, mode_weights, cluster_weights, self.names)
        for label in sorted(cluster_weights, key=lambda label: -cluster_weights[label]):
            if label not in id_by_label:
                id_by_label[label] = self._create_id()
        return id_by_label, covered_ids

    def _create_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def _replace_regimes(self, found: Mapping[int, Sequence[Regime]], cluster_ids: Collection[int]) -> None:
        self._regimes = self._regimes.replace_regimes(found, cluster_ids, self.names, self._create_id)

    def _store_modes(self, current: ModeIndex, ids_to_retire: set[int], now_s: float) -> None:
        """Store `current`, and the past modes that fit: named first, then decayed, then most recent."""
        self._current_ids = set(current.compute_label_weights())
        retired_ids = ids_to_retire | set(self._retired.compute_label_weights())
        past = ModeIndex.from_indexes(self._active, self._retired).select_labels(self.ids - self._current_ids)
        last_seen_s = {
            mode_id: past.rows.newest[past.labels == mode_id].max()
            for mode_id in past.compute_label_weights()
        }
        retained_ids = [
            mode_id
            for mode_id, time_s in last_seen_s.items()
            if time_s >= now_s - MODE_PARAMETERS.retention_s or mode_id in self.names
        ]
        retained_ids.sort(
            key=lambda mode_id: (mode_id not in self.names, mode_id in retired_ids, -last_seen_s[mode_id])
        )
        free_rows = self.max_rows - len(current.rows)
        quota = min(MODE_PARAMETERS.max_rows_per_past_mode, max(1, free_rows // max(1, len(retained_ids))))
        active, retired = [current], [past.select_labels(())]
        for mode_id in retained_ids[:free_rows]:
            prototypes = past.select_labels([mode_id]).compress_rows(quota)
            (retired if mode_id in retired_ids else active).append(prototypes)
        self._active, self._retired = ModeIndex.from_indexes(*active), ModeIndex.from_indexes(*retired)
        self.names = {mode_id: name for mode_id, name in self.names.items() if mode_id in self.ids}
        self._cached_modes = None

    def _build_modes(self) -> list[Mode]:
        current = self._active.select_labels(self._current_ids)
        clusters = self._angles.wrap_rows(current.rows.sum_by(current.labels))
        members: list[tuple[int, int, Regime | None]] = [
            (row, mode_id, regime)
            for row, cluster_id in enumerate(sorted(self._current_ids))
            for mode_id, regime in self.regimes.get(cluster_id, dict.fromkeys([cluster_id])).items()
        ]
        rows, ids, regimes = zip(*members, strict=True)
        sums, steps = apply_regimes(clusters.take(np.array(rows)), regimes)
        deviations, descriptions, modes = np.sqrt(sums.variance), describe_modes(sums, steps), []
        for row, (mode_id, description) in enumerate(zip(ids, descriptions, strict=True)):
            columns = {sums.channels[column]: column for column in np.flatnonzero(sums.count[row])}
            modes.append(
                Mode(
                    mode_id,
                    float(sums.weight[row] / sums.weight.sum()),
                    {name: float(sums.mean[row, column]) for name, column in columns.items()},
                    {name: float(deviations[row, column]) for name, column in columns.items()},
                    description,
                    self.names.get(mode_id),
                    self._defining_channels.get(mode_id, ()),
                )
            )
        return modes


def match_modes(
    overlaps: Mapping[tuple[int, int], float],
    mode_weights: Mapping[int, float],
    cluster_weights: Mapping[int, float],
    preferred_ids: Container[int],
) -> tuple[dict[int, int], set[int]]:
    """Match new clusters to existing modes, by greedy bipartite matching on overlap and weight ratio.

    When a mode splits, its largest part keeps the id. When modes merge, a named mode's id is kept, or
    else the oldest one's, unless that mode is a small part of the result.

    Args:
        overlaps: The weight of a mode that lies in a cluster, by (mode id, cluster label).
        mode_weights: The weight of each mode, by id.
        cluster_weights: The weight of each cluster, by label.
        preferred_ids: The named modes.

    Returns:
        The mode id of each matched cluster, and the ids of all modes that some cluster covers.

    >>> match_modes({(1, 0): 0.7, (2, 0): 0.3}, {1: 0.7, 2: 0.3}, {0: 1.0}, preferred_ids=())
    ({0: 1}, {1, 2})
    """
    oldest_ids = {
        label: mode_id
        for (mode_id, label), overlap in sorted(overlaps.items(), reverse=True)
        if overlap >= MODE_PARAMETERS.min_part_fraction * mode_weights[mode_id]
    }

    def score_pair(pair: tuple[int, int]) -> float:
        weights = mode_weights[pair[0]], cluster_weights[pair[1]]
        bonus = MODE_PARAMETERS.named_id_bonus if pair[0] in preferred_ids else 1.0
        if oldest_ids.get(pair[1]) == pair[0]:
            bonus *= MODE_PARAMETERS.oldest_id_bonus
        return overlaps[pair] / weights[0] * min(weights) / max(weights) * bonus

    candidates = [
        pair
        for pair, overlap in overlaps.items()
        if overlap >= MODE_PARAMETERS.min_overlap_fraction * mode_weights[pair[0]] > 0
    ]
    id_by_label: dict[int, int] = {}
    for mode_id, label in sorted(candidates, key=score_pair, reverse=True):
        if label not in id_by_label and mode_id not in id_by_label.values():
            id_by_label[label] = mode_id
    return id_by_label, {mode_id for mode_id, _ in candidates}
