"""Keeps the ids of regimes, which are the modes that share one density cluster."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from summaries.core.microclusters import align_columns
from summaries.serialization import State
from summaries.temporal.parameters import REGIMES
from summaries.temporal.regimes import Regime, compute_regime_distance


@dataclass(frozen=True, slots=True, eq=False)
class RegimeRegistry:
    """Regimes by mode id. When a cluster first splits, its largest regime takes the cluster's own id."""

    current: dict[int, dict[int, Regime]] = field(default_factory=dict)
    """The regimes of each split cluster, by the cluster's id."""
    retired: dict[int, Regime] = field(default_factory=dict)
    """Earlier regimes, newest first, which are kept so that they can get their ids again."""

    @classmethod
    def from_state(cls, state: State) -> Self:
        def load_regimes(items: list[tuple[int, State]]) -> dict[int, Regime]:
            return {mode_id: Regime(**fields) for mode_id, fields in items}

        current = {cluster_id: load_regimes(items) for cluster_id, items in state["current"]}
        return cls(current, load_regimes(state["retired"]))

    def to_state(self) -> State:
        current = [(cluster_id, list(regimes.items())) for cluster_id, regimes in self.current.items()]
        return {"current": current, "retired": list(self.retired.items())}

    @property
    def by_id(self) -> dict[int, Regime]:
        """The current regimes, followed by the retired ones."""
        return {**regimes for regimes in (*self.current.values(), self.retired)}

    @property
    def nbytes(self) -> int:
        return sum(3 * regime.mean.nbytes for regime in self.by_id.values())

    def replace_regimes(
        self,
        found: Mapping[int, Sequence[Regime]],
        cluster_ids: Collection[int],
        named_ids: Collection[int],
        create_id: Callable[[], int],
    ) -> Self:
        """Return a registry in which the regimes `found` are current.

        Args:
            found: The new regimes, by the id of their cluster.
            cluster_ids: The ids of all clusters. A regime cannot take another cluster's id.
            named_ids: The ids that are retained first.
            create_id: Returns an unused mode id.
        """
        unmatched, current = self.by_id, {}
        for cluster_id, regimes in found.items():
            candidates = sorted(
                (compute_regime_distance(regime, known), index, mode_id)
                for index, regime in enumerate(regimes)
                for mode_id, known in unmatched.items()
                if mode_id == cluster_id or mode_id not in cluster_ids
            )
            ids: dict[int, int] = {}
            for distance, index, mode_id in candidates:
                if distance <= REGIMES.max_match_distance and index not in ids and mode_id in unmatched:
                    ids[index] = mode_id
                    del unmatched[mode_id]
            for index in sorted(range(len(regimes)), key=lambda index: -regimes[index].fraction):
                if index not in ids:
                    is_free = cluster_id not in ids.values() and cluster_id not in unmatched
                    ids[index] = cluster_id if is_free else create_id()
            current[cluster_id] = {mode_id: regimes[index] for index, mode_id in ids.items()}
        retained_ids = sorted(unmatched, key=lambda mode_id: mode_id not in named_ids)
        retired = {mode_id: unmatched[mode_id] for mode_id in retained_ids[: REGIMES.max_retired_count]}
        return type(self)(current, retired)

    def align_channels(self, source: Sequence[str], target: Sequence[str]) -> Self:
        """Return the regimes over the channels `target`, matched by name to `source`."""

        def align_regimes(regimes: dict[int, Regime]) -> dict[int, Regime]:
            aligned = {}
            for mode_id, regime in regimes.items():
                moments = np.array([regime.mean, regime.deviation, regime.step])
                mean, deviation, step = align_columns(moments, source, target, np.nan)
                aligned[mode_id] = replace(regime, mean=mean, deviation=deviation, step=step)
            return aligned

        current = {cluster_id: align_regimes(regimes) for cluster_id, regimes in self.current.items()}
        return type(self)(current, align_regimes(self.retired))
