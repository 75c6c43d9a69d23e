"""Scores each reading against the baseline, then learns it (prequential evaluation)."""

import logging
import math
from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np

from agent.events.batch import TimedBatch
from agent.events.novelty_events import apply_change, clear_events, get_event_key
from agent.events.stuck_detector import RunLengthStatistics, StuckValueDetector, compute_min_run_length
from agent.events.tracker import EventKey, EventTracker
from agent.memory_plan import StreamMemoryPlan
from agent.settings.stream import StreamSettings
from agent.streams import migration
from agent.streams.model import SketchState, StreamModel
from summaries.core.microclusters import Floats, Ints, MicroClusters
from summaries.novelty.anomaly import CAPTURE_DELAY_READINGS, Anomaly, PastAnomaly
from summaries.novelty.baseline import Baseline
from summaries.novelty.detector import FaultDetector
from summaries.novelty.parameters import PARAMETERS
from summaries.serialization import deserialize_state, serialize_state

_MAGIC, _VERSION = b"BASE", 1
# An anomaly that has lasted this long may have formed a mode. Each later search comes at twice the age.
_FIRST_MODE_SEARCH_S = 300.0

_log = logging.getLogger(__name__)


class ScoredBatch(msgspec.Struct, frozen=True, eq=False):
    """Readings, with the mode (-1 for none) and the novelty score of each."""

    readings: TimedBatch
    modes: Ints
    scores: Floats

    @classmethod
    def from_unscored(cls, readings: TimedBatch) -> Self:
        """Give `readings` no mode and a score of 0, as for a stream with no feature channels."""
        return cls(readings, np.full(len(readings), -1), np.zeros(len(readings)))

    @classmethod
    def from_batches(cls, batches: Sequence[ScoredBatch], channels: tuple[str, ...]) -> ScoredBatch:
        batches = [batch for batch in batches if len(batch)]
        if not batches:
            return cls.from_unscored(TimedBatch(channels, np.empty((0, len(channels))), np.empty(0)))
        if len(batches) == 1 and batches[0].readings.channels == channels:
            return batches[0]
        return cls(
            TimedBatch.from_batches([batch.readings for batch in batches], channels),
            np.concatenate([batch.modes for batch in batches]),
            np.concatenate([batch.scores for batch in batches]),
        )

    def __len__(self) -> int:
        return len(self.modes)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.readings[rows], self.modes[rows], self.scores[rows])


class MonitorState(msgspec.Struct):
    model: SketchState = msgspec.field(name="learner")
    baseline: bytes = msgspec.field(name="normal")
    run_lengths: dict[str, RunLengthStatistics] = msgspec.field(name="habits")


class FeatureMonitor:
    """The sketch of a stream's feature channels, with the detectors that depend on its warm-up.

    Args:
        model: The stream's sketch.
        settings: The stream's settings.
        tracker: Receives the events.
        mixture_bytes: The memory for the baseline's mixture.
        state: What `to_state` saved with `model`, if anything.

    Raises:
        ValueError: If `state` is corrupt.
    """

    def __init__(
        self,
        model: StreamModel,
        settings: StreamSettings,
        tracker: EventTracker,
        mixture_bytes: int,
        state: MonitorState | None = None,
    ) -> None:
        self.model = model
        self._settings = settings
        self._tracker = tracker
        baseline = _load_baseline(
            model.sketch.channels, settings, mixture_bytes, state.baseline if state else None
        )
        self.detector = FaultDetector(baseline)
        baseline.set_threshold_factor(PARAMETERS.threshold_factors[settings.sensitivity])
        self._mode_search_s = -math.inf
        self._stuck_detectors: dict[str, StuckValueDetector] = {}
        self._add_stuck_detectors(model.sketch.channels)
        for channel, statistics in state.run_lengths.items() if state else ():
            self._stuck_detectors[channel].statistics = statistics

    def process_batch(self, batch: TimedBatch, cooldown_s: float) -> ScoredBatch:
        """Score and learn `batch`. `cooldown_s` is the minimum time between reclusterings."""
        features = batch.align_channels(self.model.sketch.channels)
        scores, changes = self.detector.process_readings(features.values, features.times_s)
        for change in changes:
            apply_change(self._tracker, change, features.channels, self._settings.units)
        warm_up_count = self.model.count_warm_up_readings(features)
        steps = (
            [features[:warm_up_count], features[warm_up_count:]]
            if 0 < warm_up_count < len(batch)
            else [features]
        )
        modes = np.concatenate([self._learn_step(step, cooldown_s) for step in steps])
        self._link_mode(features)
        return ScoredBatch(batch, modes, scores)

    def estimate_warm_up_left_s(self, now_s: float) -> float:
        baseline = self.detector.baseline
        if baseline.is_protecting:
            return 0.0
        # The baseline is the younger of the two after the migration of a stream that was in warm-up.
        lag_s = self.model.age_s - baseline.progress.age_s
        return self.model.estimate_warm_up_left_s(now_s - lag_s)

    def has_detector(self, key: EventKey) -> bool:
        if key[0] in ("novelty", "new_mode"):
            return any(anomaly.key == key[1] for anomaly in self.detector.anomalies)
        return key[1] in self._stuck_detectors

    def apply_memory_plan(self, plan: StreamMemoryPlan, new_channels: tuple[str, ...] = ()) -> None:
        """Fit the sketch and the baseline in `plan`, with `new_channels` appended."""
        self.model.sketch.resize(plan.sketch_bytes)
        self.model.sketch.add_channels(new_channels)
        self.detector.resize_baseline(new_channels, plan.mixture_bytes)
        self._add_stuck_detectors(new_channels)

    def apply_settings(self, settings: StreamSettings) -> None:
        """Use the units and the sensitivity of `settings`."""
        self._settings = settings
        self.detector.baseline.set_threshold_factor(PARAMETERS.threshold_factors[settings.sensitivity])
        for channel, detector in self._stuck_detectors.items():
            detector.unit = settings.units.get(channel, "")

    def relearn_channel(self, channel: str, now_s: float) -> None:
        """Begin a new warm-up of `channel` alone, and clear its events.

        Raises:
            ValueError: If the baseline comes from a file, which would replace it at the next start.
        """
        if self._settings.baseline is not None:
            raise ValueError("this stream's baseline comes from a file; export a new one instead")
        for anomaly in self.detector.reset_channel(channel):
            clear_events(self._tracker, anomaly, now_s)
        self._tracker.reset_key(("stuck", channel), now_s)
        self._tracker.reset_key(("silent", channel), now_s)
        self._add_stuck_detectors((channel,))

    def accept_mode(self, mode: int, current_mode: int | None, now_s: float) -> None:
        """Add `mode` to the baseline, and clear the novelty events that concern it."""
        sketch = self.model.sketch
        table = sketch.table()
        rows = table.take(sketch.catalogue.predict_rows(table) == mode)
        anomalies = [
            anomaly
            for anomaly in self.detector.anomalies
            if mode == current_mode
            or any(
                (event := self._tracker.get_open_event(key)) and event.mode == mode
                for key in self._tracker.open_keys
                if key[1] == anomaly.key
            )
        ]
        self._accept_rows(rows, anomalies, now_s)

    def accept_event(self, key: EventKey, now_s: float) -> None:
        """Add the readings of the open event under `key` to the baseline, and clear it.

        Raises:
            ValueError: If it is not a `novelty` event.
        """
        anomaly = next((each for each in self.detector.anomalies if get_event_key(each) == key), None)
        if anomaly is None:
            raise ValueError(f"a {key[0]} event cannot be accepted; mute it, or remove its cause")
        rows = self.model.select_rows_since(anomaly.started_s)
        self._accept_rows(rows.take(self.detector.find_deviating_rows(anomaly, rows)), [anomaly], now_s)

    def to_state(self) -> MonitorState:
        run_lengths = {channel: detector.statistics for channel, detector in self._stuck_detectors.items()}
        baseline = serialize_state(_MAGIC, _VERSION, self.detector.baseline.to_state())
        return MonitorState(self.model.to_state(), baseline, run_lengths)

    def restore_anomalies(
        self, anomalies: list[Anomaly], past: list[PastAnomaly], clock_shift_s: float
    ) -> None:
        """Resume the saved `anomalies`, and one for each open novelty event that has none."""
        for anomaly in anomalies:
            anomaly.shift_times(clock_shift_s)
        for each in past:
            each.started_s += clock_shift_s
        for key in self._tracker.open_keys:
            event = self._tracker.get_open_event(key)
            if event and key[0] == "novelty" and key not in map(get_event_key, anomalies):
                signs = {name: 1 if offset > 0 else -1 for name, offset in event.channels.items()}
                anomalies.append(Anomaly(key[1], event.raised_s, event.raised_s, signs, is_alarm=True))
        channels, is_protecting = set(self.model.sketch.channels), self.detector.baseline.is_protecting
        self.detector.anomalies = [
            each for each in anomalies if is_protecting and set() < each.signs.keys() <= channels
        ]
        self.detector.past = past

    def _learn_step(self, step: TimedBatch, cooldown_s: float) -> Ints:
        """Learn `step`, which lies on one side of the end of warm-up, and return its modes."""
        model = self.model
        was_warm, is_warm = model.last_time_s >= model.warm_up_end_s, not model.count_warm_up_readings(step)
        self._detect_stuck_values(step, compute_min_run_length(model.mean_gap_s) if is_warm else math.inf)
        model.update(step)
        if is_warm and not was_warm and model.sketch.is_stale:
            model.recluster()
        else:
            model.recluster_if_due(cooldown_s)
        return model.assign_modes(step)

    def _link_mode(self, batch: TimedBatch) -> None:
        """Give a lasting anomaly's event the mode that its readings form, so that a user can name it."""
        anomaly, now_s = (
            self.detector.anomalies[-1] if self.detector.anomalies else None,
            batch.times_s.item(-1),
        )
        if anomaly is None or anomaly.reading_count < CAPTURE_DELAY_READINGS or anomaly.level_score < 1:
            return
        event = self._tracker.get_open_event(get_event_key(anomaly))
        delay_s = max(_FIRST_MODE_SEARCH_S, 2 * (self._mode_search_s - anomaly.raised_s))
        if event is None or event.mode is not None or now_s < anomaly.raised_s + delay_s:
            return
        self._mode_search_s = now_s
        self.model.recluster()
        catalogue = self.model.sketch.catalogue
        mode_id = catalogue.predict(batch.values[-1:]).item()
        if mode := next((mode for mode in catalogue.modes() if mode.id == mode_id), None):
            centre = np.array([[mode.centre.get(channel, np.nan) for channel in batch.channels]])
            if self.detector.find_deviating_rows(
                anomaly, MicroClusters.from_readings(batch.channels, centre)
            ).item():
                self._tracker.update_event(get_event_key(anomaly), now_s, mode=mode.id)

    def _accept_rows(self, rows: MicroClusters, anomalies: list[Anomaly], now_s: float) -> None:
        self.detector.accept_readings(rows, anomalies)
        for anomaly in anomalies:
            clear_events(self._tracker, anomaly, now_s, is_accepted=True)

    def _detect_stuck_values(self, step: TimedBatch, min_run_length: float) -> None:
        columns = np.ascontiguousarray(step.values.T)
        for detector, column in zip(self._stuck_detectors.values(), columns, strict=True):
            detector.process_column(step, column, min_run_length)

    def _add_stuck_detectors(self, channels: tuple[str, ...]) -> None:
        for channel in channels:
            unit = self._settings.units.get(channel, "")
            self._stuck_detectors[channel] = StuckValueDetector(self._tracker, channel, unit)


def _load_baseline(
    channels: tuple[str, ...], settings: StreamSettings, mixture_bytes: int, saved: bytes | None
) -> Baseline:
    """Return the `saved` baseline or a new one. A baseline file in `settings` replaces its mixture."""
    arguments = channels, mixture_bytes, settings.learn_for_s, settings.freeze_after_s
    baseline = Baseline(*arguments)
    if saved and saved.startswith(migration.MAGIC):
        migrated = migration.migrate_baseline(saved)
        if len(migrated.accepted_rows):
            baseline.accept_rows(migrated.accepted_rows)
        if migrated.rows is not None:
            baseline.seed_rows(
                migrated.rows, is_frozen=migrated.is_frozen and settings.freeze_after_s < math.inf
            )
    elif saved:
        baseline = Baseline.from_state(deserialize_state(_MAGIC, _VERSION, saved), *arguments)
    if (rows := settings.load_baseline()) is not None:
        if set(rows.channels) & set(channels):
            baseline.seed_rows(rows, is_frozen=True)
        else:
            _log.warning("The baseline has none of the channels %r, so this stream learns its own.", channels)
    return baseline
