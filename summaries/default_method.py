"""The default method: a dimension tree, clustered by `summaries.auto`. It has no parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, override

from summaries import auto
from summaries.core.microclusters import Ints, MicroClusters
from summaries.online.dimension_tree import DimensionTree


@dataclass(frozen=True, slots=True)
class Auto:
    """The `Method` named "auto"."""

    name: ClassVar[str] = "auto"

    def create_summary(
        self, channels: Sequence[str], memory_bytes: int, half_life_s: float | None
    ) -> DimensionTree:
        return DimensionTree(channels, memory_bytes, half_life_s)

    def cluster_summary(self, summary: DimensionTree) -> Ints:
        return self.cluster_rows(summary.table())

    def cluster_rows(self, table: MicroClusters) -> Ints:
        return auto.cluster_table(table)


@dataclass(frozen=True, slots=True)
class AutoWithKnownDrift(Auto):
    """`Auto` for the rows of reports, whose times are too coarse to detect the `drifting_channels`."""

    drifting_channels: tuple[str, ...] = field(metadata={"stored_key": "wandering"})

    @override
    def cluster_rows(self, table: MicroClusters) -> Ints:
        return auto.cluster_table(table, self.drifting_channels)
