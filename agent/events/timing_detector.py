"""Raises one `timing` event while a stream's modes last, recur or cycle unlike their own past."""

import math
from collections.abc import Callable, Container, Sequence

import msgspec

from agent.events.tracker import EventKey, EventTracker
from agent.packed import PackedValue
from agent.timing.anomaly import TimingAnomaly
from agent.timing.model import TimingModel
from agent.timing.parameters import SCHEDULE
from agent.timing.schedule import SLOT_S
from agent.usage.records import UsageRecords
from summaries.modes.mode import Mode
from summaries.units import HOUR_S, format_duration, format_value
from transport.protocol.report import Severity

TIMING_KEY: EventKey = ("timing", "")


class TimingAnomalies(msgspec.Struct):
    """The part of a `TimingModel` that is saved with the open events, which is more often than the model."""

    duration: TimingAnomaly | None = None
    schedule: TimingAnomaly | None = None


class TimingDetector:
    """One cause, such as a compressor that never stops, gives several anomalies. They share one event."""

    __slots__ = ("_tracker", "model", "unix_offset_s")

    def __init__(self, tracker: EventTracker) -> None:
        self._tracker = tracker
        self.model = PackedValue(TimingModel())
        self.unix_offset_s: float | None = 0.0
        """Unix time minus the stream's time; None while the gateway's clock is not set."""

    def process_records(
        self,
        records: UsageRecords,
        mode_ids: Container[int],
        max_mode_count: int,
        get_modes: Callable[[], Sequence[Mode]],
    ) -> None:
        """Learn and test `records`. Up to `max_mode_count` of the modes in `mode_ids` are modelled."""
        with self.model.edit_value() as model:
            model.retain_modes(mode_ids)
            for time_s in model.process_records(records, mode_ids, max_mode_count, self.unix_offset_s):
                if anomalies := model.anomalies:
                    self._report_anomalies(anomalies, time_s, get_modes())
                else:
                    self._tracker.clear_event(TIMING_KEY, time_s)

    def reset_model(self) -> None:
        """Learn the timing again from now. The caller clears the event."""
        self.model = PackedValue(TimingModel())

    def accept_event(self, now_s: float) -> None:
        """Clear the event, and learn the timing from `now_s` as the new normal."""
        self.reset_model()
        self._tracker.clear_event(TIMING_KEY, now_s, is_accepted=True)

    def get_anomalies(self) -> TimingAnomalies | None:
        model = self.model.load_value()
        return TimingAnomalies(model.duration_anomaly, model.schedule_anomaly) if model.anomalies else None

    def restore_anomalies(self, anomalies: TimingAnomalies | None) -> None:
        """Replace the model's anomalies, which may be older, with those of `anomalies` whose mode it has."""
        anomalies = anomalies or TimingAnomalies()
        with self.model.edit_value() as model:
            model.duration_anomaly, model.schedule_anomaly = (
                anomaly if anomaly and anomaly.mode in model.modes else None
                for anomaly in (anomalies.duration, anomalies.schedule)
            )

    def _report_anomalies(self, anomalies: list[TimingAnomaly], time_s: float, modes: Sequence[Mode]) -> None:
        """Raise the event for the first of `anomalies`, or update it if that one is new and as severe."""
        anomaly, event = anomalies[0], self._tracker.get_open_event(TIMING_KEY)
        severity: Severity = "alarm" if anomaly.is_urgent else "warning"
        message, started_s = self._format_message(anomaly, modes), time_s - anomaly.elapsed_s
        if event is None:
            was_explained = any(each.is_explained for each in anomalies)
            since_s = -math.inf if was_explained else started_s - SCHEDULE.same_cause_s
            anomaly.is_explained = self._has_open_alarm(since_s, time_s)
            if not anomaly.is_explained:
                self._tracker.raise_event(
                    TIMING_KEY, time_s, message, started_s=started_s, severity=severity, mode=anomaly.mode
                )
        elif not anomaly.is_reported and (anomaly.is_urgent or event.severity == "warning"):
            self._tracker.update_event(
                TIMING_KEY, time_s, message=message, severity=severity, mode=anomaly.mode
            )
        for each in anomalies:
            each.is_reported = True

    def _has_open_alarm(self, since_s: float, until_s: float) -> bool:
        """Return whether an alarm about the readings is open, and was raised from `since_s` to `until_s`."""
        events = (
            self._tracker.get_open_event(key)
            for key in self._tracker.open_keys
            if key[0] in ("novelty", "stuck")
        )
        return any(
            event and event.severity == "alarm" and since_s <= event.raised_s <= until_s for event in events
        )

    def _format_message(self, anomaly: TimingAnomaly, modes: Sequence[Mode]) -> str:
        titles = [mode.name or mode.description for mode in modes if mode.id == anomaly.mode]
        subject = f"mode {anomaly.mode} ({titles[0]})" if any(titles) else f"mode {anomaly.mode}"
        values = anomaly.observed, anomaly.typical
        match anomaly.kind:
            case "too_long":
                return "Too long: {} has lasted {}, usually {}".format(subject, *map(format_duration, values))
            case "overdue":
                return "Overdue: {} has not started for {}, usually {}".format(
                    subject, *map(format_duration, values)
                )
            case "short_cycling":
                rates = (format_value(round(count * HOUR_S / SLOT_S, 1), digits=2) for count in values)
                return "Short cycling: {} starts {} times an hour, usually {}".format(subject, *rates)
            case "duty_cycle":
                return "Duty cycle: {} takes {:.0%} of the time, usually {:.0%} at these hours".format(
                    subject, *values
                )
            case "missed_schedule":
                return (
                    f"Overdue: {subject} has not occurred for {format_duration(anomaly.elapsed_s)}, "
                    f"and usually takes {anomaly.typical:.0%} of these hours"
                )
