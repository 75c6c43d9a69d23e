"""A stream's sketch, with its warm-up state and its reclustering schedule."""

import math
from typing import Self

import msgspec
import numpy as np

from agent.events.batch import TimedBatch
from agent.settings.stream import StreamSettings
from agent.streams.parameters import MODEL, VOTE
from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.novelty.baseline import MIN_WARM_UP_READINGS
from summaries.novelty.detector import MAX_GAP_S
from summaries.sketch import Sketch
from summaries.temporal.segmentation import LiveSegmenter


class SketchState(msgspec.Struct):
    sketch: bytes
    age_s: float
    reading_count: int = msgspec.field(name="readings")
    clock_s: float


class StreamModel:
    """Warm-up ends after `warm_up_s` seconds and `MIN_WARM_UP_READINGS` readings.

    The sketch runs on a clock that excludes the agent's downtime, so no weight decays during it.
    """

    def __init__(self, sketch: Sketch, warm_up_s: float) -> None:
        self.sketch = sketch
        self.reading_count = 0
        self.first_time_s = math.inf
        self.last_time_s = -math.inf
        self.warm_up_end_s = math.inf
        """Infinite until the model has `MIN_WARM_UP_READINGS` readings."""
        self._warm_up_s = warm_up_s
        self._clock_offset_s = 0.0
        self._clock_s = 0.0
        self._clustered_s = -math.inf
        self._clustered_count = 0
        self._segmenter = LiveSegmenter()
        self._latest_modes, self._latest_times_s = np.empty(0, np.int64), np.empty(0)

    @classmethod
    def from_settings(cls, channels: tuple[str, ...], settings: StreamSettings, memory_bytes: int) -> Self:
        method = settings.build_method()
        sketch = Sketch(channels, memory=memory_bytes, half_life_s=settings.half_life_s, method=method)
        return cls(sketch, settings.learn_for_s)

    @classmethod
    def from_state(
        cls, state: SketchState, settings: StreamSettings, memory_bytes: int, now_s: float
    ) -> Self:
        sketch = Sketch.from_bytes(state.sketch).with_settings(
            memory=memory_bytes, half_life_s=settings.half_life_s, method=settings.build_method()
        )
        model = cls(sketch, settings.learn_for_s)
        model.reading_count = model._clustered_count = state.reading_count
        if state.reading_count:
            model.first_time_s, model.last_time_s = now_s - state.age_s, now_s
        model._clock_s, model._clock_offset_s = state.clock_s, state.clock_s - now_s
        if state.reading_count >= MIN_WARM_UP_READINGS:
            model.warm_up_end_s = model.first_time_s + settings.learn_for_s
        return model

    def to_state(self) -> SketchState:
        return SketchState(self.sketch.to_bytes(), self.age_s, self.reading_count, self._clock_s)

    def restart_warm_up(self) -> Self:
        """Empty the sketch, which keeps its mode ids and names, and return a new model that owns it."""
        self.sketch.forget()
        model = type(self)(self.sketch, self._warm_up_s)
        model._clock_s, model._clock_offset_s = self._clock_s, self._clock_offset_s
        return model

    @property
    def age_s(self) -> float:
        return max(0.0, self.last_time_s - self.first_time_s)

    @property
    def mean_gap_s(self) -> float:
        return self.age_s / max(1, self.reading_count - 1)

    def estimate_warm_up_left_s(self, now_s: float) -> float:
        """Return the seconds from `now_s` to the end of warm-up, assuming the mean reading rate."""
        if self.warm_up_end_s < math.inf:
            return max(0.0, self.warm_up_end_s - now_s)
        by_age_s = self._warm_up_s - max(0.0, now_s - self.first_time_s)
        return max(1.0, by_age_s, (MIN_WARM_UP_READINGS - self.reading_count) * self.mean_gap_s)

    def count_warm_up_readings(self, batch: TimedBatch) -> int:
        """Return how many readings, from the start of `batch`, precede the end of warm-up."""
        end_s = min(self.first_time_s, batch.times_s[0]) + self._warm_up_s
        return max(MIN_WARM_UP_READINGS - self.reading_count, batch.count_before(end_s))

    def update(self, batch: TimedBatch) -> None:
        times_s = batch.times_s
        self.sketch.update(batch.values, times_s + self._clock_offset_s)
        self.first_time_s = min(self.first_time_s, float(times_s[0]))
        previous_s = max(self.first_time_s, self.last_time_s)
        if times_s[-1] - previous_s > MAX_GAP_S:
            gaps_s = np.diff(times_s, prepend=previous_s)
            self.first_time_s += float(gaps_s[gaps_s > MAX_GAP_S].sum())
        if 0 < (missing_count := MIN_WARM_UP_READINGS - self.reading_count) <= len(batch):
            self.warm_up_end_s = max(float(times_s[missing_count - 1]), self.first_time_s + self._warm_up_s)
        self.reading_count += len(batch)
        self.last_time_s = float(times_s[-1])
        self._clock_s = self.last_time_s + self._clock_offset_s

    def recluster_if_due(self, cooldown_s: float, growth_factor: int = MODEL.recluster_growth_factor) -> None:
        """Recluster a stale sketch after `cooldown_s`, or any whose reading count grew by `growth_factor`."""
        is_small = self.reading_count < MODEL.deferred_cluster_readings
        if is_small and self.age_s + MODEL.age_offset_s < cooldown_s / 3 < math.inf:
            return  # With many streams on the CPU, modes from so few readings are not worth their cost.
        has_grown = self.reading_count >= max(
            MODEL.min_cluster_readings, growth_factor * self._clustered_count
        )
        is_cooldown_over = self._clustered_count and self.last_time_s - self._clustered_s >= cooldown_s
        if has_grown or (is_cooldown_over and self.sketch.is_stale):
            self.recluster()

    def recluster(self) -> None:
        self.sketch.recluster()
        self._clustered_s, self._clustered_count = self.last_time_s, self.reading_count

    def select_rows_since(self, time_s: float) -> MicroClusters:
        """Return the sketch's rows that have had a reading at or after `time_s`."""
        table = self.sketch.table()
        return table.take(table.newest >= time_s + self._clock_offset_s)

    def assign_modes(self, batch: TimedBatch) -> Ints:
        """Return the mode of each reading of `batch`, which must follow the previous call's."""
        catalogue = self.sketch.catalogue
        clusters = catalogue.predict_clusters(batch.values)
        modes = self._segmenter.assign_modes(clusters, batch.values, catalogue.regimes)
        latest = slice(-VOTE.min_votes, None)
        self._latest_modes, self._latest_times_s = modes[latest].copy(), batch.times_s[latest].copy()
        return modes

    def classify_window(self) -> tuple[Ints, Floats, Floats]:
        """Return the mode, weight and newest time of each row of the sliding window, oldest first."""
        if self.sketch.catalogue.regimes and len(self._latest_modes):
            # A row's centre does not show its regime, and the segmenter has already voted over a window.
            return self._latest_modes, np.ones(len(self._latest_modes)), self._latest_times_s
        rows = self.sketch.recent()
        return self.sketch.catalogue.predict_rows(rows), rows.weight, rows.newest - self._clock_offset_s
