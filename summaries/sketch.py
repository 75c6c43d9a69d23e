"""`Sketch`, the public facade: one stream's modes and novelty scores, in fixed memory.

It delegates to an `Ingestor` for updates, a `ModeRegistry` for mode ids, a `ReclusterPolicy` for when to
cluster, and a `CachedReference` for novelty.

>>> sketch = Sketch(["temp_c", "rh"])
>>> noise = np.random.default_rng(0).normal(0, 0.2, (1000, 2))
>>> sketch.update(noise + np.repeat([[4.0, 80.0], [12.0, 60.0]], [700, 300], axis=0))
>>> [(mode.id, round(mode.share, 2), round(mode.centre["temp_c"])) for mode in sketch.modes()]
[(1, 0.7, 4), (2, 0.3, 12)]
>>> sketch.predict([[12.1, 60.2], [30.0, 10.0]]).tolist()
[2, -1]
>>> (sketch.novelty([[12.1, 60.2], [30.0, 10.0]]) > 1).tolist()
[False, True]
"""

from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Any, Self

import numpy as np

from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.default_method import Auto
from summaries.memory_plan import SketchMemoryPlan, compute_min_memory
from summaries.modes.angles import AngleChannels
from summaries.modes.mode import Mode
from summaries.modes.recluster_policy import ReclusterPolicy
from summaries.modes.registry import ModeRegistry
from summaries.novelty.model import NoveltyModel
from summaries.novelty.reference import CachedReference, fit_reference
from summaries.online.ingestion import Ingestor
from summaries.protocols import Method, SubspaceMethod, Summary
from summaries.serialization import State, deserialize_state, serialize_state
from summaries.temporal.refinement import refine_clusters
from summaries.temporal.segmentation import classify_readings, segment_sequence
from summaries.units import MIB, parse_bytes
from summaries.validation import (
    MAX_TIME_S,
    validate_channels,
    validate_half_life,
    validate_readings,
    validate_times,
    validate_uncertainty,
)
lazy from summaries import methods

DEFAULT_MEMORY_BYTES = MIB
_SCALAR_TIME_TYPES = (float, int)
_MAGIC, _FORMAT_VERSION = b"ESKS", 1


class Sketch:
    """A fixed-memory summary of one stream of readings. It is not thread-safe.

    Args:
        channels: 1 to 4,096 distinct channel names.
        memory: The upper bound on `nbytes`, in bytes or as a string such as "256KiB". The default is 1 MiB,
            or twice `least_memory` if that is larger.
        half_life_s: The half-life of a reading's weight. The default is a day or 2,000 readings, whichever
            is longer. `math.inf` disables decay.
        method: A method name from `summaries.methods`, or an instance of one of its parameter dataclasses.

    Raises:
        ValueError: An argument is invalid, or `memory` is below `least_memory(len(channels))`.
    """

    least_memory = staticmethod(compute_min_memory)

    def __init__(
        self,
        channels: Iterable[str],
        *,
        memory: str | int | None = None,
        half_life_s: float | None = None,
        method: str | Method[Any] = "auto",
    ) -> None:
        self.channels = validate_channels(channels)
        self.half_life_s = validate_half_life(half_life_s)
        self.method = _resolve_method(method)
        if memory is None:
            memory = max(DEFAULT_MEMORY_BYTES, 2 * compute_min_memory(len(self.channels)))
        self.memory_bytes = parse_bytes(memory)
        self._plan = self._plan_memory(self.memory_bytes, len(self.channels))
        self._registry = ModeRegistry(self.channels, self._plan.registry_rows)
        self._cached_reference: CachedReference | None = None
        self._cached_row_ids: Ints | None = None
        """For a `SubspaceMethod`, the mode id of each row of the summary."""
        self._reset_summary(last_time_s=-1.0)

    @classmethod
    def from_table(
        cls,
        table: MicroClusters,
        *,
        memory: str | int | None = None,
        half_life_s: float | None = None,
        method: str | Method[Any] = "auto",
        ids_from: Sketch | None = None,
    ) -> Self:
        """Create a sketch from rows that were summarized elsewhere, such as in a fleet's reports.

        Args:
            table: The rows. The sketch takes their channels.
            memory: As for `Sketch`.
            half_life_s: As for `Sketch`.
            method: As for `Sketch`.
            ids_from: An earlier sketch, whose modes keep their ids and names in the new one.

        Raises:
            ValueError: As for `Sketch`.
        """
        sketch = cls(table.channels, memory=memory, half_life_s=half_life_s, method=method)
        ingestor = sketch._ingestor
        ingestor.summary.insert_rows(table)
        if ids_from is not None:
            sketch._registry.load_state(ids_from._registry.to_state())
            sketch._registry.align_channels(sketch.channels)
            sketch._registry.resize(sketch._plan.registry_rows)
            sketch._policy.invalidate_modes()
        if len(table):
            ingestor.inserted_count = round(table.weight.sum())
            ingestor.last_time_s = float(table.newest.max())
            sketch._policy.record_readings(ingestor.inserted_count)
        return sketch

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Restore a sketch from `data`, the result of `to_bytes`.

        Raises:
            ValueError: `data` is not a sketch, is corrupt, or has an unsupported format version.
        """
        try:
            state = deserialize_state(_MAGIC, _FORMAT_VERSION, data)
            sketch = cls(
                state["channels"],
                memory=state["memory_bytes"],
                half_life_s=state["half_life_s"],
                method=_resolve_method(state["method"], **state["parameters"]),
            )
            sketch._load_state(state)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot read the saved sketch: {error}") from error
        return sketch

    def __repr__(self) -> str:
        return f"<Sketch of {self.readings:,} readings over {', '.join(self.channels)}>"

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return type(self).from_bytes, (self.to_bytes(),)

    @property
    def readings(self) -> int:
        """The number of readings that were passed to `update`, without decay."""
        return self._ingestor.reading_count

    @property
    def nbytes(self) -> int:
        """The size in bytes of the sketch's arrays. It never exceeds `memory_bytes`."""
        reference_bytes = self._cached_reference.reference.nbytes if self._cached_reference else 0
        return self._ingestor.nbytes + self._registry.nbytes + reference_bytes

    @property
    def summary(self) -> Summary:
        """The method's online summary. Accessing it flushes the buffered readings."""
        self._flush_buffer()
        return self._ingestor.summary

    @property
    def catalogue(self) -> ModeRegistry:
        """The modes of the last clustering. Accessing it never reclusters."""
        return self._registry

    @property
    def is_stale(self) -> bool:
        """Whether a tenth of the weight is new or has decayed since the last clustering."""
        ingestor = self._ingestor
        return self._policy.is_stale(ingestor.buffer.size, ingestor.last_time_s, self.half_life_s)

    def update(self, X: Any, times: Any = None, *, uncertainty: Any = None) -> None:
        """Add readings to the sketch. This never clusters.

        Args:
            X: One reading (d,) or many (n, d). Arrays and lists are read by position, and frames and dicts
                by channel name. NaN and None are missing values.
            times: Seconds or datetimes, one for each reading or one for all. The default is one reading a
                second. A time that is earlier than a previous one is raised to it.
            uncertainty: An index for each reading (n,), or variances of shape (n, d) or (1, d).

        Raises:
            ValueError: An argument has the wrong shape or type. The sketch is unchanged.
        """
        # The fast path for one reading avoids numpy, where a single call would cost more than the whole path.
        ingestor = self._ingestor
        buffer, last_time_s = ingestor.buffer, ingestor.last_time_s
        time_s = last_time_s + 1.0 if times is None else times
        if (
            uncertainty is None
            and isinstance(time_s, _SCALAR_TIME_TYPES)
            and last_time_s <= time_s < MAX_TIME_S
            and buffer.try_append(time_s, [*map(X.get, self.channels)] if type(X) is dict else X)
        ):
            ingestor.last_time_s = time_s
            if buffer.size == buffer.capacity:
                self._flush_buffer()
            return
        values = validate_readings(X, self.channels)
        if times is not None:
            times = validate_times(times, len(values))
        if uncertainty is not None:
            uncertainty = validate_uncertainty(uncertainty, values.shape)
        self._record_inserted(ingestor.add_readings(values, times, uncertainty))

    def modes(self) -> list[Mode]:
        """Return the current modes, in descending `share`. Reclusters first if they are out of date."""
        self._recluster_if_needed()
        return self._registry.modes()

    def predict(self, X: Any) -> Ints:
        """Assign readings to modes. Reclusters first if the modes are out of date.

        Args:
            X: Readings, as for `update`.

        Returns:
            The (n,) mode ids, with -1 for a reading that is near no mode.

        Raises:
            ValueError: `X` has the wrong shape or type.
        """
        values = validate_readings(X, self.channels)
        return classify_readings(self._predict_clusters(values), values, self._registry.regimes)

    def segment(self, X: Any, times: Any = None) -> Ints:
        """Assign a sequence of readings to modes, without learning them. Reclusters first if needed.

        Unlike `predict`, it uses each reading's neighbors. So it separates modes that differ by variance or
        oscillation, and gives a ramp or an inrush to the mode that follows.

        Args:
            X: Readings in time order, as for `update`.
            times: Their times, as for `update`.

        Returns:
            The (n,) mode ids, with -1 for a reading in no mode.

        Raises:
            ValueError: An argument has the wrong shape or type.
        """
        values = validate_readings(X, self.channels)
        times_s = np.arange(float(len(values))) if times is None else validate_times(times, len(values))
        clusters = self._predict_clusters(values)
        return segment_sequence(clusters, values, np.maximum.accumulate(times_s), self._registry.regimes)

    def novelty(self, X: Any) -> Floats:
        """Score readings against everything that was passed to `update`, without learning them.

        Args:
            X: Readings in time order, as for `update`.

        Returns:
            The (n,) scores. A score above 1 is novel.

        Raises:
            ValueError: `X` has the wrong shape or type.
        """
        cached, ingestor, max_score = self._cached_reference, self._ingestor, -1.0
        if cached:
            max_score = cached.get_max_valid_score(
                ingestor.reading_count, ingestor.last_time_s, self.half_life_s
            )
            if (kind := type(X)) is np.ndarray and X.shape == (len(self.channels),) and X.dtype.kind == "f":
                kind, X = list, X.tolist()
            if kind is dict or kind is list or kind is tuple:
                score = cached.reference.try_score_reading(map(X.get, self.channels) if kind is dict else X)
                if score is not None and score <= max_score:
                    return np.array([score])
        values = validate_readings(X, self.channels)
        if (
            cached
            and max_score > 0
            and (scores := cached.reference.score(values)).max(initial=0) <= max_score
        ):
            return scores
        return self.reference().score(values)

    def reference(self) -> NoveltyModel:
        """Return the novelty model of the current readings, as an immutable snapshot."""
        cached = self._cached_reference
        if cached is None or cached.reading_count != self.readings:
            rows = MicroClusters.from_tables([self.table(), self._registry.get_decayed_rows()])
            reference = fit_reference(rows, self._ingestor.dynamics, self._plan.reference_bytes)
            weight, time_s = float(rows.weight.sum()), self._ingestor.last_time_s
            cached = self._cached_reference = CachedReference(reference, self.readings, weight, time_s)
        return cached.reference

    def table(self) -> MicroClusters:
        """Return a copy of the summary's rows, decayed to the time of the newest reading."""
        return self.summary.table()

    def recent(self) -> MicroClusters:
        """Return the sliding window's rows, oldest first. Newer rows hold fewer readings."""
        self._flush_buffer()
        return self._ingestor.window.rows

    def recluster(self) -> None:
        """Cluster the summary and update the modes, whether or not they are out of date."""
        table, summary = self.table(), self._ingestor.summary
        angles = AngleChannels.from_table(table) if isinstance(self.method, Auto) else AngleChannels()
        self._registry.set_angles(angles)
        if isinstance(self.method, Auto) and len(table):
            table = angles.unwrap_rows(table)
            stabilize_labels = self._registry.stabilize_labels if self._policy.is_incremental else None
            labels = self.method.cluster_rows(table)
            refined = refine_clusters(table, labels, self._ingestor.sequence, angles, stabilize_labels)
            self._registry.update_modes(table, refined.labels, regimes=refined.regimes)
        else:
            labels = self.method.cluster_summary(summary) if len(table) else np.empty(0, np.int64)
            if isinstance(self.method, SubspaceMethod):
                defining_channels = self.method.find_defining_channels(summary, labels)
                self._cached_row_ids = self._registry.update_modes(table, labels, defining_channels)
            else:
                self._registry.update_modes(table, labels)
        self._policy.record_clustering(float(table.weight.sum()), self._ingestor.last_time_s, self.readings)

    def name_mode(self, mode_id: int, name: str | None) -> None:
        """Set the name of the mode `mode_id`, or remove it if `name` is None.

        Raises:
            ValueError: No mode has the id `mode_id`.
        """
        self._registry.set_name(mode_id, name)

    def add_channels(self, names: Iterable[str]) -> None:
        """Append those of `names` that are not channels yet. Earlier readings have no value in them.

        Raises:
            ValueError: A name is not a string, `memory` is too small, or the method's grid is fixed.
        """
        new_names = [name for name in dict.fromkeys(names) if name not in self.channels]
        if new_names:
            channels = validate_channels([*self.channels, *new_names])
            plan = self._plan_memory(self.memory_bytes, len(channels))
            self._flush_buffer()
            self._ingestor.add_channels(new_names)
            self._registry.align_channels(channels)
            self.channels = channels
            self._apply_memory_plan(plan)

    def resize(self, memory: str | int) -> None:
        """Change the budget to `memory`. Weight, modes and ids are kept; a smaller budget lowers resolution.

        Raises:
            ValueError: `memory` is not a size, or is below `least_memory`.
        """
        memory_bytes = parse_bytes(memory)
        plan = self._plan_memory(memory_bytes, len(self.channels))
        self._flush_buffer()
        self.memory_bytes = memory_bytes
        self._apply_memory_plan(plan)

    def with_settings(
        self, *, memory: str | int | None, half_life_s: float | None, method: str | Method[Any]
    ) -> Self:
        """Return a copy with another `memory`, `half_life_s` and `method`, and the same mode ids and names.

        Raises:
            ValueError: As for `Sketch`.
        """
        sketch = self.from_bytes(self.to_bytes())
        target = type(self)(self.channels, memory=memory, half_life_s=half_life_s, method=method)
        if (target.method, target.half_life_s) != (self.method, self.half_life_s):
            sketch.method, sketch.half_life_s = target.method, target.half_life_s
            sketch._ingestor.summary = target.summary
            sketch._ingestor.summary.insert_rows(self.table())
            sketch._ingestor.sequence.half_life_s = target.half_life_s
            sketch._policy.invalidate_modes()
        sketch.resize(target.memory_bytes)
        return sketch

    def forget(self) -> None:
        """Discard all readings. A mode that is found again gets its previous id and name."""
        self._registry.retire_modes()
        self._reset_summary(self._ingestor.last_time_s)

    def merge(self, other: Sketch) -> Self:
        """Combine this sketch with `other`. Neither is modified.

        Returns:
            A new sketch over the union of the channels, with the larger `memory` and with this sketch's
            half-life, mode ids and names.

        Raises:
            ValueError: `other` is not a `Sketch`, or has a different method.
        """
        if not isinstance(other, Sketch):
            raise ValueError(f"a Sketch merges with another Sketch, not with {type(other).__name__}")
        if other.method != self.method:
            raise ValueError(f"cannot merge sketches of different methods: {self.method} and {other.method}")
        merged = self.from_bytes(self.to_bytes())
        merged.resize(max(self.memory_bytes, other.memory_bytes))
        merged.add_channels(other.channels)
        target, source = merged._ingestor, other._ingestor
        if other.channels == merged.channels:
            target.summary.merge(other.summary)
            if other.readings > self.readings:
                target.dynamics.load_state(source.dynamics.to_state())
        else:
            aligned = self.method.create_summary(
                merged.channels, merged._plan.summary_bytes, other.half_life_s
            )
            aligned.insert_rows(other.table().align_channels(merged.channels))
            target.summary.merge(aligned)
        target.sequence.merge(source.sequence)
        target.window.merge(source.window)
        target.window.trim_rows()
        target.inserted_count += other.readings
        target.last_time_s = max(target.last_time_s, source.last_time_s)
        merged._policy.invalidate_modes()
        return merged

    def to_bytes(self) -> bytes:
        """Serialize the sketch for `from_bytes`, with a format version and a checksum."""
        self._flush_buffer()
        ingestor, policy = self._ingestor, self._policy
        state = {
            "channels": self.channels,
            "memory_bytes": self.memory_bytes,
            "half_life_s": self.half_life_s,
            "method": self.method.name,
            "parameters": _get_stored_parameters(self.method),
            "summary": ingestor.summary.to_state(),
            "window": ingestor.window.to_state(),
            "catalogue": self._registry.to_state(),
            "texture": ingestor.dynamics.to_state(),
            "sequence": ingestor.sequence.to_state(),
            "learned": [ingestor.inserted_count, policy.checked_count, ingestor.last_time_s],
            "clustered": [policy.unclustered_count, policy.clustered_weight, policy.clustered_time_s],
        }
        return serialize_state(_MAGIC, _FORMAT_VERSION, state)

    def _load_state(self, state: State) -> None:
        ingestor, policy = self._ingestor, self._policy
        if "sequence" in state:
            ingestor.summary.load_state(state["summary"])
            ingestor.sequence.load_state(state["sequence"])
        elif self._plan.sequence.nbytes:
            # In a sketch without sequence samples, the summary had their memory too.
            ingestor.summary.resize(self._plan.summary_bytes + self._plan.sequence.nbytes)
            ingestor.summary.load_state(state["summary"])
            ingestor.summary.resize(self._plan.summary_bytes)
        else:
            ingestor.summary.load_state(state["summary"])
        ingestor.window.load_state(state["window"])
        self._registry.load_state(state["catalogue"])
        ingestor.dynamics.load_state(state["texture"])
        if {self.table().channels, ingestor.window.rows.channels, self._registry.channels} != {self.channels}:
            raise ValueError(f"its summary, window and modes do not all have the channels {self.channels}")
        ingestor.inserted_count, policy.checked_count, ingestor.last_time_s = state["learned"]
        policy.unclustered_count, policy.clustered_weight, policy.clustered_time_s = state["clustered"]

    def _reset_summary(self, last_time_s: float) -> None:
        summary = self.method.create_summary(self.channels, self._plan.summary_bytes, self.half_life_s)
        self._ingestor = Ingestor(self.channels, summary, self._plan, last_time_s, self.half_life_s)
        self._policy = ReclusterPolicy(clustered_time_s=last_time_s)
        self._clear_caches()

    def _plan_memory(self, memory_bytes: int, channel_count: int) -> SketchMemoryPlan:
        # Subclasses of `Auto` cluster the rows of reports, which have no order.
        return SketchMemoryPlan.from_budget(
            memory_bytes, channel_count, with_sequence=type(self.method) is Auto
        )

    def _apply_memory_plan(self, plan: SketchMemoryPlan) -> None:
        self._ingestor.apply_memory_plan(plan)
        self._registry.resize(plan.registry_rows)
        self._plan = plan
        self._clear_caches()

    def _predict_clusters(self, values: Floats) -> Ints:
        if isinstance(self.method, SubspaceMethod):
            # Any reading can add or remove a row of the summary, so every update invalidates the row ids.
            if self._cached_row_ids is None or self._ingestor.buffer.size:
                self.recluster()
            assert self._cached_row_ids is not None
            rows = self.method.assign_readings(self._ingestor.summary, values)
            ids: Ints = np.append(self._cached_row_ids, -1)[rows]
            return ids
        self._recluster_if_needed()
        return self._registry.predict_clusters(values)

    def _recluster_if_needed(self) -> None:
        policy = self._policy
        if self.is_stale or (
            policy.is_coverage_check_due(self.readings)
            and not policy.check_coverage(self._registry, self.table(), self.readings)
        ):
            self.recluster()

    def _flush_buffer(self) -> None:
        self._record_inserted(self._ingestor.flush())

    def _record_inserted(self, reading_count: int) -> None:
        if reading_count:
            self._policy.record_readings(reading_count)
            self._cached_row_ids = None

    def _clear_caches(self) -> None:
        self._cached_reference = self._cached_row_ids = None


def _resolve_method(method: str | Method[Any], **parameters: Any) -> Method[Any]:
    if not isinstance(method, str):
        if not hasattr(method, "cluster_summary"):
            raise ValueError(f"method must be a name like 'auto', or a method's parameters, not {method!r}")
        return method
    return Auto() if method == Auto.name else methods.create_method(method, **parameters)


def _get_stored_parameters(method: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `method`, each under its "stored_key" metadata or else its name."""
    values = asdict(method)
    return {field.metadata.get("stored_key", field.name): values[field.name] for field in fields(method)}
