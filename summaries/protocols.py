"""The interfaces that a clustering method implements for `Sketch`: an online summary and a clusterer."""

from collections.abc import Sequence
from typing import ClassVar, Protocol, Self, runtime_checkable

from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.serialization import State


class Summary(Protocol):
    """Accumulates readings in fixed memory, and exports them as micro-clusters."""

    @property
    def nbytes(self) -> int: ...

    def insert_readings(self, readings: MicroClusters) -> None:
        """Add `readings`: one row for each reading, over the summary's channels, in non-decreasing time."""

    def insert_rows(self, rows: MicroClusters) -> None:
        """Add `rows` that were summarized elsewhere, without decay."""

    def table(self) -> MicroClusters:
        """Return a copy of the rows, decayed to the time of the newest reading."""

    def add_channels(self, names: Sequence[str]) -> None:
        """Append the channels `names`, in which the existing rows have a count of 0."""

    def resize(self, memory_bytes: int) -> None:
        """Change the upper bound on `nbytes` to `memory_bytes`."""

    def merge(self, other: Self) -> None:
        """Add the rows of `other`, which has the same channels and is not modified."""

    def to_state(self) -> State:
        """Return the contents, for `serialize_state`."""

    def load_state(self, state: State) -> None:
        """Load the result of `to_state` into an empty summary with the same parameters."""


class Method[S: Summary](Protocol):
    """A clustering method: a frozen dataclass of JSON-serializable parameters."""

    name: ClassVar[str]

    def create_summary(self, channels: Sequence[str], memory_bytes: int, half_life_s: float | None) -> S:
        """Return an empty summary over `channels`, of at most `memory_bytes`."""

    def cluster_summary(self, summary: S) -> Ints:
        """Return a label from 0 for each row of `summary.table()`; -1 for noise."""


@runtime_checkable
class SubspaceMethod[S: Summary](Protocol):
    """A method that selects a subset of the channels for each cluster, and measures distance in it."""

    def assign_readings(self, summary: S, values: Floats) -> Ints:
        """Return the row of `summary.table()` for each of the (n, d) `values`; -1 for none."""

    def find_defining_channels(self, summary: S, labels: Ints) -> list[tuple[str, ...]]:
        """Return the subspace of each cluster in `labels`, as channel names."""
