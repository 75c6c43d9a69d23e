"""A pyramidal time frame of clustering results, whose time resolution decreases with age."""

from collections.abc import Sequence

import numpy as np

from summaries.core.microclusters import MicroClusters
from summaries.online.dimension_tree import DimensionTree
from summaries.serialization import State

# The history gets the memory budget divided by this.
_HISTORY_MEMORY_DIVISOR = 16
_MAX_SNAPSHOT_COUNT = 32
# The size of a table's seven Python objects, without their array data.
_TABLE_OVERHEAD_BYTES = 900


class PyramidalTimeFrame:
    """Snapshots of the clusters. When full, it evicts the one that leaves the smallest gap for its age.

    Gaps are then proportional to age, so the snapshot count is logarithmic in the time range.
    """

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self.snapshots: list[tuple[float, MicroClusters]] = []
        """Pairs of a time in seconds and a table with one row for each cluster, oldest first."""

    @property
    def nbytes(self) -> int:
        return sum(clusters.nbytes + _TABLE_OVERHEAD_BYTES for _, clusters in self.snapshots)

    def at(self, time_s: float) -> MicroClusters | None:
        """Return the clusters of the latest snapshot at or before `time_s`, or None if there is none."""
        return next((table for taken_s, table in reversed(self.snapshots) if taken_s <= time_s), None)

    def store_snapshot(self, time_s: float, clusters: MicroClusters) -> None:
        self.snapshots = sorted((dict(self.snapshots) | {time_s: clusters}).items(), key=lambda item: item[0])
        self.resize(self._memory_bytes)

    def resize(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        while len(self.snapshots) > _MAX_SNAPSHOT_COUNT or self.nbytes > self._memory_bytes:
            times = np.array([time_s for time_s, _ in self.snapshots])
            relative_gaps = (times[2:] - times[:-2]) / (times[-1] - times[:-2])
            del self.snapshots[1 + relative_gaps.argmin() if len(relative_gaps) else 0]


class TreeWithHistory:
    """A dimension tree and the snapshots of its clusters. `merge` ignores the other summary's snapshots."""

    def __init__(self, channels: Sequence[str], memory_bytes: int, half_life_s: float | None) -> None:
        history_bytes = memory_bytes // _HISTORY_MEMORY_DIVISOR
        self.history = PyramidalTimeFrame(history_bytes)
        self.tree = DimensionTree(channels, memory_bytes - history_bytes, half_life_s)

    @property
    def nbytes(self) -> int:
        return self.tree.nbytes + self.history.nbytes

    def insert_readings(self, readings: MicroClusters) -> None:
        self.tree.insert_readings(readings)

    def insert_rows(self, rows: MicroClusters) -> None:
        self.tree.insert_rows(rows)

    def table(self) -> MicroClusters:
        return self.tree.table()

    def add_channels(self, names: Sequence[str]) -> None:
        self.tree.add_channels(names)

    def merge(self, other: TreeWithHistory) -> None:
        self.tree.merge(other.tree)

    def resize(self, memory_bytes: int) -> None:
        history_bytes = memory_bytes // _HISTORY_MEMORY_DIVISOR
        self.history.resize(history_bytes)
        self.tree.resize(memory_bytes - history_bytes)

    def to_state(self) -> State:
        return {"tree": self.tree.to_state(), "history": self.history.snapshots}

    def load_state(self, state: State) -> None:
        self.tree.load_state(state["tree"])
        self.history.snapshots = [(time_s, clusters) for time_s, clusters in state["history"]]
