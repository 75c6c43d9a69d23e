"""What is known about one stream: its channels, model, detectors, open events and current state."""

import math
from collections.abc import Mapping

from agent.events.batch import TimedBatch
from agent.events.limit_detector import LimitDetector, build_limit_key
from agent.events.mode_condition import match_modes
from agent.events.silence_detector import SILENT_KEY, SilenceDetector
from agent.events.timing_detector import TIMING_KEY, TimingDetector
from agent.events.tracker import EventKey, EventTracker
from agent.memory_plan import plan_stream_memory
from agent.packed import PackedValue
from agent.settings.stream import StreamSettings
from agent.streams.current_mode import CurrentLabel, CurrentMode
from agent.streams.model import StreamModel
from agent.streams.monitor import FeatureMonitor, MonitorState, ScoredBatch
from agent.streams.saved_state import EventState, ModelState, decode_state, encode_state
from agent.usage.meter import UsageMeter
from agent.usage.records import UsageRecords
from summaries.core.microclusters import Floats
from summaries.modes.mode import Mode
from transport.protocol.messages import Command
from transport.protocol.report import Event, StreamState
from transport.protocol.stream_settings import iterate_limits


class StreamAnalyzer:
    """Scores batches and tracks events. It holds no readings, and knows nothing of intervals or reports."""

    def __init__(self, device: str | None, settings: StreamSettings, memory_bytes: int) -> None:
        self.settings = settings
        self.channels: tuple[str, ...] = ()
        self.feature_channels: tuple[str, ...] = ()
        """The channels that are clustered: all but those that match `record_only`."""
        self.memory_plan = plan_stream_memory(memory_bytes, 1)
        self.monitor: FeatureMonitor | None = None
        """None until there is a feature channel."""
        self.tracker = EventTracker(device)
        self.silence_detector = SilenceDetector(self.tracker, settings.silent_after_s)
        self.current_mode = CurrentMode()
        self.counter_names: tuple[str, ...] = ()
        """The running totals."""
        self._usage_meter = PackedValue(UsageMeter())
        self.timing_detector = TimingDetector(self.tracker)
        self.state = StreamState(learning_left_s=settings.learn_for_s)
        self._memory_bytes = memory_bytes
        self._limit_detectors: dict[EventKey, LimitDetector] = {}
        self._update_limit_detectors(0.0)
        classifier = settings.load_classifier()
        self._current_label = CurrentLabel(classifier) if classifier else None

    @property
    def warm_up_end_s(self) -> float:
        return self.monitor.model.warm_up_end_s if self.monitor else math.inf

    def get_modes(self) -> tuple[Mode, ...]:
        modes = self.monitor.model.sketch.catalogue.modes() if self.monitor else ()
        return self.settings.apply_mode_names(modes)

    def find_unmatched_conditions(self) -> tuple[tuple[str, str | int], ...]:
        return tuple(
            (channel, limit.mode)
            for channel, _, limit in iterate_limits(self.settings.limits)
            if limit.mode is not None and not any(match_modes(self.get_modes(), limit.mode))
        )

    def apply_settings(self, settings: StreamSettings, now_s: float) -> None:
        self.settings = settings
        self._update_limit_detectors(now_s)
        if self.monitor:
            self.monitor.apply_settings(settings)

    def add_channels(self, channels: tuple[str, ...]) -> None:
        self.channels += channels
        if features := tuple(filter(self.settings.is_feature_channel, channels)):
            self.feature_channels += features
            self.memory_plan = plan_stream_memory(self._memory_bytes, len(self.feature_channels))
            if self.monitor:
                self.monitor.apply_memory_plan(self.memory_plan, features)
            else:
                model = StreamModel.from_settings(features, self.settings, self.memory_plan.sketch_bytes)
                self.monitor = FeatureMonitor(
                    model, self.settings, self.tracker, self.memory_plan.mixture_bytes
                )

    def shrink_memory(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self.memory_plan = plan_stream_memory(memory_bytes, max(1, len(self.feature_channels)))
        if self.monitor:
            self.monitor.apply_memory_plan(self.memory_plan)

    def process_batch(self, batch: TimedBatch, cooldown_s: float) -> ScoredBatch:
        """Check, score and learn `batch`. `cooldown_s` is the minimum time between reclusterings."""
        scored = (
            self.monitor.process_batch(batch, cooldown_s)
            if self.monitor
            else ScoredBatch.from_unscored(batch)
        )
        for detector in self._limit_detectors.values():
            detector.process_batch(batch, scored.modes, self.get_modes)
        return scored

    def measure_usage(self, batch: ScoredBatch, counters: Mapping[str, Floats]) -> UsageRecords:
        """Return the usage of `batch`, the last result of `process_batch`, and check its timing."""
        with self._usage_meter.edit_value() as meter:
            records = meter.measure_batch(batch.readings.times_s, batch.modes, counters)
        if self.monitor and len(records):
            mode_ids, max_count = (
                self.monitor.model.sketch.catalogue.active_ids,
                self.memory_plan.timing_mode_count,
            )
            self.timing_detector.process_records(records, mode_ids, max_count, self.get_modes)
        return records

    def update_state(self, batch: ScoredBatch) -> None:
        """Set `state` to its value at the last reading of `batch`."""
        label = self._current_label.update(batch.readings) if self._current_label else None
        self._set_state(float(batch.readings.times_s[-1]), float(batch.scores[-1]), label)

    def poll_events(self, now_s: float, until_s: float) -> list[Event]:
        """Check for silence at `now_s`, and return the event transitions up to `until_s`."""
        self.silence_detector.check_timeout(now_s, warm_up_end_s=self.warm_up_end_s)
        return self.tracker.pop_pending_events(until_s)

    def execute_command(self, command: Command, now_s: float) -> None:
        """Apply `command`. Raises ValueError if its mode or event does not exist."""
        match command.action:
            case "name_mode":
                monitor, mode = self._require_mode(command.mode)
                monitor.model.sketch.name_mode(mode, command.name)
            case "accept_mode":
                monitor, mode = self._require_mode(command.mode)
                monitor.accept_mode(mode, self.current_mode.mode, now_s)
            case "accept_event":
                key = self.tracker.find_key(command.event)
                if self.monitor is None:
                    raise ValueError("this stream has no baseline")
                if key == TIMING_KEY:
                    self.timing_detector.accept_event(now_s)
                else:
                    self.monitor.accept_event(key, now_s)
            case "mute_event":
                self.tracker.mute_event(command.event, now_s)
            case "relearn" if command.channel is not None:
                if self.monitor is None or command.channel not in self.feature_channels:
                    raise ValueError(f"this stream learns no channel {command.channel!r:.60}")
                self.monitor.relearn_channel(command.channel, now_s)
            case "relearn":
                self._reset_model(now_s)

    def serialize_model(self) -> bytes:
        monitor_state = self.monitor.to_state() if self.monitor else None
        return encode_state(
            ModelState(
                monitor_state, self.silence_detector.statistics, self.timing_detector.model.load_value()
            )
        )

    def serialize_events(self) -> bytes:
        state = EventState(self.tracker.to_state(), self.current_mode, self._usage_meter.load_value())
        state.timing_anomalies = self.timing_detector.get_anomalies()
        if self.monitor:
            state.anomalies, state.past_anomalies = (
                self.monitor.detector.anomalies,
                self.monitor.detector.past,
            )
        return encode_state(state)

    def restore_state(
        self, model_data: bytes | None, event_data: bytes | None, now_s: float, clock_shift_s: float
    ) -> None:
        """Load serialized state, and clear each event that the current settings have no detector for."""
        if model_data is not None:
            model_state = decode_state(model_data, ModelState)
            self.silence_detector.statistics = model_state.arrivals
            if model_state.monitor:
                self._restore_monitor(model_state.monitor, now_s)
            if self.monitor:
                self.timing_detector.model = PackedValue(model_state.timing)
        if event_data is not None:
            event_state = decode_state(event_data, EventState)
            self.tracker.restore_state(event_state.tracker, clock_shift_s)
            if self.monitor:
                self.monitor.restore_anomalies(
                    event_state.anomalies, event_state.past_anomalies, clock_shift_s
                )
            self.timing_detector.restore_anomalies(event_state.timing_anomalies)
            event_state.usage_meter.mark_gap()
            self._usage_meter = PackedValue(event_state.usage_meter)
            self.counter_names = tuple(event_state.usage_meter.counters)
            saved_mode = event_state.current_mode
            if saved_mode.since_s is not None and self.monitor:
                self.current_mode = CurrentMode(saved_mode.mode, saved_mode.since_s + clock_shift_s)
        self.silence_detector.restart_timeout(now_s)
        for key in self.tracker.open_keys:
            if not self._has_detector(key):
                self.tracker.clear_event(key, now_s)
        self._set_state(now_s, novelty=0.0)

    def _update_limit_detectors(self, now_s: float) -> None:
        """Keep the detector of each unchanged limit, and clear the event of each changed or removed one."""
        previous, self._limit_detectors = self._limit_detectors, {}
        for channel, index, limit in iterate_limits(self.settings.limits):
            key = build_limit_key(channel, index)
            is_unchanged = key in previous and previous[key].limit == limit
            detector = previous.pop(key) if is_unchanged else LimitDetector(self.tracker, key, channel, limit)
            detector.unit = self.settings.units.get(channel, "")
            self._limit_detectors[key] = detector
        for key in previous:
            self.tracker.reset_key(key, now_s)

    def _set_state(self, now_s: float, novelty: float, label: str | None = None) -> None:
        left_s = self.monitor.estimate_warm_up_left_s(now_s) if self.monitor else 0.0
        self.state = StreamState(self.current_mode.mode, self.current_mode.since_s, novelty, left_s, label)

    def _require_mode(self, mode: int | None) -> tuple[FeatureMonitor, int]:
        if mode is None or not self.monitor or mode not in self.monitor.model.sketch.catalogue.ids:
            raise ValueError(f"this stream has no mode {mode}")
        return self.monitor, mode

    def _reset_model(self, now_s: float) -> None:
        if self.monitor:
            model, mixture_bytes = self.monitor.model.restart_warm_up(), self.memory_plan.mixture_bytes
            self.monitor = FeatureMonitor(model, self.settings, self.tracker, mixture_bytes)
        self.current_mode = CurrentMode()
        self.timing_detector.reset_model()
        for key in self.tracker.open_keys:
            if key[0] != "limit" and key != SILENT_KEY:
                self.tracker.clear_event(key, now_s)
        self._set_state(now_s, novelty=0.0)

    def _restore_monitor(self, state: MonitorState, now_s: float) -> None:
        plan = plan_stream_memory(self._memory_bytes, len(state.run_lengths))
        model = StreamModel.from_state(state.model, self.settings, plan.sketch_bytes, now_s)
        channels = model.sketch.channels
        # The model is discarded if one of its channels now matches `record_only`.
        if all(map(self.settings.is_feature_channel, channels)):
            self.channels = self.feature_channels = channels
            self.memory_plan = plan
            self.monitor = FeatureMonitor(model, self.settings, self.tracker, plan.mixture_bytes, state)

    def _has_detector(self, key: EventKey) -> bool:
        if key[0] == "limit":
            return key in self._limit_detectors
        if key == TIMING_KEY:
            return self.timing_detector.get_anomalies() is not None
        return key == SILENT_KEY or (self.monitor is not None and self.monitor.has_detector(key))
