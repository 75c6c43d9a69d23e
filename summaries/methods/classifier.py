"""HPStream's classifier: projected clusters for each class, with prediction by the nearest cluster.

>>> classifier = Classifier(["amps"])
>>> classifier.learn(["amps"], np.array([[0.1], [0.2], [7.0], [7.4]]), ["idle", "idle", "pumping", "pumping"])
>>> classifier.classify(["amps"], np.array([[6.5], [0.0], [np.nan]]))
['pumping', 'idle', None]
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Self

import numpy as np

from summaries.core.microclusters import Floats, MicroClusters, compute_batch_rows, compute_row_bytes
from summaries.methods.hpstream import HpStreamSummary, Projected, Projection
from summaries.methods.parameter_checks import check_positive
from summaries.serialization import deserialize_state, serialize_state

MAX_CLASS_COUNT = 64
_MAGIC, _FORMAT_VERSION = b"ESKC", 1
# Each class's memory budget fits this many readings for the initial k-means.
_INITIAL_READING_COUNT = 256
# The default l selects all channels, because a class's lowest-variance channels are often those that are
# constant in every class.
_ALL_DIMENSIONS = 1e6


class Classifier:
    """Learns named states from labelled readings.

    Args:
        channels: The initial channel names. `learn` adds any others.
        method: The HPStream parameters. Each class has up to `method.clusters` clusters, which use all
            channels unless `method.dimensions` is given.
        half_life_readings: The number of readings, over all classes, after which a weight halves. By default
            there is no decay.

    Raises:
        ValueError: If `half_life_readings` is not positive.
    """

    def __init__(
        self,
        channels: Sequence[str] = (),
        method: Projected | None = None,
        half_life_readings: float | None = None,
    ) -> None:
        check_positive("half_life_readings", half_life_readings)
        self.channels = tuple(channels)
        method = method or Projected()
        self.method = replace(method, dimensions=method.dimensions or _ALL_DIMENSIONS)
        self.half_life_readings = half_life_readings
        self.readings = 0
        """The number of readings passed to `learn`."""
        self._summaries: dict[str, HpStreamSummary] = {}
        self._prediction_cache: tuple[Projection, list[str]] | None = None
        """The clusters of all classes, and the class of each. `learn` invalidates it."""

    @property
    def classes(self) -> list[str]:
        """The labels that have been learned."""
        return list(self._summaries)

    @property
    def nbytes(self) -> int:
        return sum(summary.nbytes for summary in self._summaries.values())

    def learn(self, channels: Sequence[str], values: Floats, labels: Sequence[str]) -> None:
        """Update the classes with labelled readings.

        Args:
            channels: The names of the d columns of `values`.
            values: (n, d) readings. NaN is a missing value.
            labels: One label for each reading. A reading with an empty label is skipped.

        Raises:
            ValueError: If the shapes do not match, or there would be over 64 classes.
        """
        values = _validate_values(channels, values)
        if len(labels) != len(values):
            raise ValueError(f"there are {len(values)} readings and {len(labels)} labels; give one for each")
        names = list(dict.fromkeys([*self._summaries, *(str(label) for label in labels if label != "")]))
        if len(names) > MAX_CLASS_COUNT:
            raise ValueError(
                f"there are over {MAX_CLASS_COUNT} different labels; a label should name a state"
            )
        self._add_channels([name for name in channels if name not in self.channels])
        index_by_name = {name: index for index, name in enumerate(names)}
        class_indexes = np.array([index_by_name.get(str(label), -1) for label in labels], np.int64)
        class_indexes[~np.isfinite(values).any(axis=1)] = -1
        sequence_numbers = self.readings + np.arange(len(values), dtype=np.float64)
        self.readings, self._prediction_cache = self.readings + len(values), None
        for index in sorted(set(class_indexes.tolist()) - {-1}):
            summary = self._summaries.setdefault(names[index], self._create_summary())
            rows, batch_size = np.flatnonzero(class_indexes == index), compute_batch_rows(len(channels))
            for batch in np.split(rows, range(batch_size, len(rows), batch_size)):
                readings = MicroClusters.from_readings(channels, values[batch], sequence_numbers[batch])
                summary.insert_readings(readings.align_channels(self.channels))

    def classify(self, channels: Sequence[str], values: Floats) -> list[str | None]:
        """Predict the class of each reading.

        Args:
            channels: The names of the d columns of `values`.
            values: (n, d) readings. NaN is a missing value.

        Returns:
            The label of each reading's nearest cluster. It is None if the reading has no value in any
            learned channel, or no class has been learned.

        Raises:
            ValueError: If `values` does not have the shape (n, d).
        """
        values = _validate_values(channels, values)
        if not self._summaries:
            return [None] * len(values)
        if self._prediction_cache is None:
            tables = [summary.table() for summary in self._summaries.values()]
            row_labels = np.repeat(self.classes, [len(table) for table in tables]).tolist()
            self._prediction_cache = (
                self.method.build_projection(MicroClusters.from_tables(tables)),
                row_labels,
            )
        projection, row_labels = self._prediction_cache
        predictions: list[str | None] = []
        batch_size = compute_batch_rows(len(self.channels))
        for start in range(0, len(values), batch_size):
            readings = MicroClusters.from_readings(channels, values[start : start + batch_size])
            readings = readings.align_channels(self.channels)
            rows = projection.find_nearest_clusters(readings)[0].tolist()
            pairs = zip(rows, readings.count.any(axis=1).tolist(), strict=True)
            predictions += [row_labels[row] if has_value else None for row, has_value in pairs]
        return predictions

    def to_bytes(self) -> bytes:
        """Serialize the classifier for `from_bytes`."""
        state = {
            "channels": self.channels,
            "parameters": asdict(self.method),
            "half_life_readings": self.half_life_readings,
            "readings": self.readings,
            "classes": [[name, summary.to_state()] for name, summary in self._summaries.items()],
        }
        return serialize_state(_MAGIC, _FORMAT_VERSION, state)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Deserialize a classifier.

        Args:
            data: The result of `to_bytes`.

        Raises:
            ValueError: If `data` is corrupt, or has another format or version.
        """
        try:
            state = deserialize_state(_MAGIC, _FORMAT_VERSION, data)
            classifier = cls(state["channels"], Projected(**state["parameters"]), state["half_life_readings"])
            classifier.readings = state["readings"]
            for name, summary_state in state["classes"]:
                classifier._summaries.setdefault(name, classifier._create_summary()).load_state(summary_state)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot read the saved classifier: {error}") from error
        return classifier

    @property
    def _bytes_per_class(self) -> int:
        return max(_INITIAL_READING_COUNT, self.method.clusters) * compute_row_bytes(len(self.channels))

    def _create_summary(self) -> HpStreamSummary:
        return self.method.create_summary(
            self.channels, self._bytes_per_class, self.half_life_readings or math.inf
        )

    def _add_channels(self, names: Sequence[str]) -> None:
        if names:
            self.channels = (*self.channels, *names)
            for summary in self._summaries.values():
                summary.resize(self._bytes_per_class)
                summary.add_channels(names)


def _validate_values(channels: Sequence[str], values: Floats) -> Floats:
    readings = np.asarray(values, np.float64)
    if readings.ndim != 2 or readings.shape[1] != len(channels):
        raise ValueError(f"values must have the shape (readings, {len(channels)}), not {readings.shape}")
    return readings
