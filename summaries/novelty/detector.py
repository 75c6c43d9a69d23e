"""The fault detector: scores every reading, learns the normal ones, and follows each anomaly until it ends.

A channel in an open anomaly is masked. It is predicted from the others but predicts none of them, and
nothing is learned from it. So its fault never becomes normal, and the other channels are still monitored.

>>> detector = FaultDetector(Baseline(["speed", "flow"], 10_000, warm_up_s=600, freeze_after_s=np.inf))
>>> random = np.random.default_rng(0)
>>> values = random.uniform(30, 50, (2000, 1)) * [1, 1.2] + random.normal(0, 0.2, (2000, 2))
>>> values[1900:, 1] *= 0.9
>>> scores, changes = detector.process_readings(values, np.arange(2000.0))
>>> changes[0].kind, changes[0].anomaly.started_s
('raised', 1900.0)
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from summaries.core.microclusters import Bools, Floats, MicroClusters
from summaries.novelty.anomaly import CAPTURE_DELAY_READINGS, Anomaly, AnomalyProgress, PastAnomaly
from summaries.novelty.baseline import Baseline
from summaries.novelty.mixture import Mixture
from summaries.novelty.model import MAX_SCORE, Floats32
from summaries.novelty.parameters import PARAMETERS
from summaries.novelty.scores import Scores, count_runs
from summaries.novelty.trend import Trend
from summaries.units import DAY_S

MAX_GAP_S = 30 * DAY_S
"""A longer gap is a clock step or a shutdown, and does not count toward the stream's age."""

# The latest readings are kept for the moving averages, and as an anomaly's evidence.
_LEAD_IN_COUNT = 64
_MAX_STEP_VALUE_COUNT = 2**14
_MAX_OPEN_COUNT = _MAX_PAST_COUNT = 8
_ATTRIBUTION_READING_COUNT, _RECENT_READING_COUNT = 6, 3
# The onset is where the cumulative sum of absolute residuals, less a slack, was lowest (Page's CUSUM).
_ONSET_SLACK, _MAX_ONSET_SLACK = 2.0, 6.0
_MIN_SCHEDULED_READINGS = 8
# A scheduled state keeps within its earlier ranges in this many channels, widened by this multiple each way.
_MAX_RANGE_COUNT, _RANGE_MARGIN = 8, 1.0

type ChangeKind = Literal["raised", "extended", "captured", "downgraded", "cleared"]


@dataclass(frozen=True, slots=True, eq=False)
class Evidence:
    """The latest n readings over d channels, as the model saw them."""

    times_s: Floats
    values: Floats
    """(n, d), as are `expected` and `tolerance`."""
    expected: Floats
    tolerance: Floats
    """How far from `expected` a value may stay."""
    predictors: dict[str, str]
    """For a channel of the anomaly, the channel that it mostly follows."""


@dataclass(frozen=True, slots=True, eq=False)
class AnomalyChange:
    kind: ChangeKind
    """An anomaly is extended by a further channel, a trend, or its escalation to an alarm."""
    time_s: float
    anomaly: Anomaly
    """A copy, as of `time_s`."""
    evidence: Evidence | None


class FaultDetector:
    """Owns the anomalies of one stream, whose normal readings `baseline` models."""

    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline
        self.anomalies: list[Anomaly] = []
        self.past: list[PastAnomaly] = []
        self._values, self._times_s = np.empty((0, len(baseline.channels))), np.empty(0)
        self._last_normal_s = np.full(len(baseline.channels), np.nan)
        self._last_untriggered_s = -np.inf
        self._scheduled_readings: Mixture | None = None
        self._changes: list[AnomalyChange] = []

    def process_readings(self, values: Floats, times_s: Floats) -> tuple[Floats, list[AnomalyChange]]:
        """Score and then learn readings.

        Args:
            values: (n, d) over the baseline's channels, at most 1e100 in size. NaN is a missing value.
            times_s: (n,) non-decreasing times.

        Returns:
            Each reading's score, which is its largest statistic in thresholds and is 0 in warm-up, and the
            changes of anomalies, oldest first.
        """
        baseline = self.baseline
        gaps_s = np.diff(times_s, prepend=self._times_s[-1] if len(self._times_s) else times_s[0])
        ages_s = baseline.progress.age_s + np.where(gaps_s > MAX_GAP_S, 0, gaps_s.clip(0)).cumsum()
        scores, start = np.zeros(len(values)), 0
        max_count = max(2 * _LEAD_IN_COUNT, _MAX_STEP_VALUE_COUNT // values.shape[1])
        while start < len(values):
            step = slice(start, start + min(max_count, baseline.count_until_refit(ages_s[start:])))
            step_scores = self._process_step(values[step], times_s[step], ages_s[step])
            scores[start : start + len(step_scores)] = step_scores
            start += len(step_scores)
            if baseline.model and baseline.progress.age_s >= baseline.progress.day_end_s:
                self._close_day()
            if baseline.is_refit_due:
                baseline.refit_model()
        changes, self._changes = self._changes, []
        return scores, changes

    def resize_baseline(self, new_channels: Sequence[str], mixture_bytes: int) -> None:
        """Append `new_channels`, and fit the baseline's mixture in `mixture_bytes`."""
        self.baseline.resize_mixture(new_channels, mixture_bytes)
        if new_channels:
            self._values = np.pad(self._values, [(0, 0), (0, len(new_channels))], constant_values=np.nan)
            self._last_normal_s = np.pad(self._last_normal_s, (0, len(new_channels)), constant_values=np.nan)
            self._scheduled_readings = None

    def reset_channel(self, channel: str) -> list[Anomaly]:
        """Begin a new warm-up of `channel`. End its anomalies without a change, and return them."""
        index = self.baseline.channels.index(channel)
        ended = [each for each in self.anomalies if channel in each.signs]
        self.anomalies = [each for each in self.anomalies if channel not in each.signs]
        self.past = [each for each in self.past if channel not in each.signs]
        self.baseline.reset_channel(index)
        self._values = np.where(np.arange(self._values.shape[1]) == index, np.nan, self._values)
        self._last_normal_s[index], self._scheduled_readings = np.nan, None
        return ended

    def find_deviating_rows(self, anomaly: Anomaly, rows: MicroClusters) -> Bools:
        """Return which of `rows` are outside the baseline in a channel of `anomaly`."""
        assert self.baseline.model is not None
        indexes = self._get_indexes(anomaly)
        residuals = self.baseline.model.compute_residuals(rows.centres, self._get_mask()).standardized[
            indexes
        ]
        limits = PARAMETERS.recovery_fraction * self.baseline.thresholds[indexes, None]
        is_deviating: Bools = (np.abs(residuals) > limits).any(axis=0)
        return is_deviating

    def accept_readings(self, rows: MicroClusters, anomalies: Sequence[Anomaly]) -> None:
        """Make `rows` normal, and end `anomalies` without a change or a record of them."""
        if len(rows):
            self.baseline.accept_rows(rows)
        for anomaly in anomalies:
            self.anomalies.remove(anomaly)
            self.baseline.innovations.reset_channels(self._get_indexes(anomaly))
            self.baseline.trend.forget_changes(self._get_indexes(anomaly))
        # The accepted readings in the lead-in were scored as a fault.
        self._values, self._times_s = self._values[-1:], self._times_s[-1:]

    def _process_step(self, values: Floats, times_s: Floats, ages_s: Floats) -> Floats:
        """Process readings as far as the first that changes an anomaly, and return their scores."""
        baseline, first = self.baseline, len(self._values)
        # Each channel is made contiguous, so that numpy's inner loops are long.
        joined = np.empty((first + len(values), values.shape[1]), order="F")
        values = np.concatenate([self._values, values], out=joined)
        times_s = np.concatenate([self._times_s, times_s])
        if baseline.model is None:
            baseline.learn_first_readings(values[first:], float(ages_s[-1]))
            self._keep_lead_in(values, times_s)
            return np.zeros(len(ages_s))
        is_masked = self._get_mask()
        scores = baseline.compute_scores(values, is_masked, first)
        ratios = scores.statistics / baseline.thresholds[:, None]
        peaks = ratios.max(axis=0)
        reading_scores = peaks[first:]
        if self.anomalies:
            peaks = ratios[_find_unmasked_rows(is_masked)].max(axis=0, initial=0)
        is_trigger = is_abnormal = peaks[first:] > 1
        if is_abnormal.any():
            normal_s = np.maximum.accumulate(np.where(is_abnormal, self._last_untriggered_s, times_s[first:]))
            is_brief = times_s[first:] - normal_s < PARAMETERS.transition_s
            is_settling = count_runs(peaks > 1, 0) < PARAMETERS.settling_readings
            is_settling &= ratios[len(is_masked) : -1][~is_masked].max(axis=0, initial=0) <= 1
            is_brief |= (is_settling & (peaks < PARAMETERS.max_settling_score))[first:]
            is_trigger = is_abnormal & ~(is_brief & baseline.model.find_transitions(values[first:]))
        progresses = [
            AnomalyProgress(
                each, self._get_indexes(each), scores, baseline.thresholds, baseline.model.is_major
            )
            for each in self.anomalies
        ]
        is_outlier = baseline.find_outliers(scores, is_masked)
        changes = [is_trigger, *(progress.find_changes(times_s[first:]) for progress in progresses)]
        changes += (
            self._find_unscheduled(each, values[first:]) for each in self.anomalies if each.muted_until_s
        )
        if any(each.rate_per_day is not None for each in self.anomalies):
            changes.append(ages_s >= baseline.progress.day_end_s)
        is_change = np.any(changes, axis=0)[: len(is_outlier)]
        count = int(is_change.argmax()) + 1 if is_change.any() else len(is_outlier)

        count = baseline.learn_readings(values, scores, is_outlier[:count], is_masked, ages_s[:count])
        columns = slice(first, first + count)
        is_normal = scores.level[:, columns][:, ::-1] < _ONSET_SLACK / 2
        np.copyto(
            self._last_normal_s, times_s[columns][::-1][is_normal.argmax(axis=1)], where=is_normal.any(axis=1)
        )
        self._last_untriggered_s = float(
            times_s[columns].max(where=~is_abnormal[:count], initial=self._last_untriggered_s)
        )
        self._keep_lead_in(values[: columns.stop], times_s[: columns.stop])
        if any(anomaly.muted_until_s is not None for anomaly in self.anomalies):
            is_far = (
                np.abs(scores.residuals.standardized[:, columns])
                > baseline.thresholds[: len(is_masked), None]
            )
            self._add_scheduled_readings(values[columns], is_far.any(axis=0))
        has_new_jump = False
        for anomaly, progress in zip(list(self.anomalies), progresses, strict=True):
            self._extend_ranges(anomaly, values[columns])
            if progress.advance_anomaly(count):
                # A second fault in the same channel takes the place of the first, and is no recurrence of it.
                has_new_jump = True
                self.anomalies.remove(anomaly)
                self._report_change("cleared", anomaly)
            else:
                self._review_anomaly(anomaly)
        if has_new_jump or is_trigger[count - 1]:
            self._attribute_trigger(is_new_jump=has_new_jump)
        return reading_scores[:count].clip(max=MAX_SCORE).astype(float)

    def _review_anomaly(self, anomaly: Anomaly) -> None:
        now_s, was_alarm = self._times_s.item(-1), anomaly.is_alarm
        anomaly.is_alarm = anomaly.is_alarm_at(now_s)
        if anomaly.is_recovered and not self._is_normal_without(anomaly):
            anomaly.recovered_count = 0
        if anomaly.is_recovered:
            self._clear_anomaly(anomaly)
        elif anomaly.muted_until_s is not None and (
            now_s > anomaly.muted_until_s
            or self._find_unscheduled(anomaly, self._values[-1:]).item()
            or (anomaly.reading_count == CAPTURE_DELAY_READINGS and not self._is_state(anomaly.signs))
        ):
            anomaly.muted_until_s, anomaly.raised_s, self._scheduled_readings = None, now_s, None
            anomaly.ranges = {}
            self._report_change("raised", anomaly)
        else:
            if anomaly.is_alarm != was_alarm:
                self._report_change("extended" if anomaly.is_alarm else "downgraded", anomaly)
            if anomaly.reading_count == CAPTURE_DELAY_READINGS:
                self._report_change("captured", anomaly)

    def _is_normal_without(self, anomaly: Anomaly) -> bool:
        """Whether the latest readings are normal with the channels of `anomaly` back in the predictions."""
        is_masked, indexes = self._get_mask(), self._get_indexes(anomaly)
        is_masked[indexes] = False
        ratios = self._score_lead_in(is_masked).statistics[:, -1] / self.baseline.thresholds
        return bool(
            ratios[[*indexes, -1]].max() < PARAMETERS.recovery_fraction
            and ratios[: len(is_masked)][~is_masked].max() < 1
        )

    def _attribute_trigger(self, *, is_new_jump: bool) -> None:
        """Put the channels that cause a trigger in a recent anomaly, or in a new one."""
        baseline, now_s = self.baseline, self._times_s.item(-1)
        indexes, scores = self._isolate_channels()
        if not indexes:
            return
        # Either is 1 or more for a fault that came suddenly or is large already.
        urgency = np.maximum(
            self._measure_recent_level(scores) / PARAMETERS.alarm_score,
            scores.innovation[:, -1] / baseline.thresholds[len(baseline.channels) : -1],
        )
        indexes.sort(key=lambda index: -urgency[index])
        anomaly = next(
            (
                each
                for each in self.anomalies
                if each.is_accepting_channels(now_s, is_state=self._is_state(each.signs))
            ),
            None,
        )
        if anomaly is None and len(self.anomalies) >= _MAX_OPEN_COUNT:
            anomaly = self.anomalies[-1]
        kind: ChangeKind = "extended" if anomaly else "raised"
        if anomaly is None:
            started_s = self._estimate_onset(scores, indexes[0], is_new_jump)
            anomaly = Anomaly(baseline.channels[indexes[0]], started_s, now_s)
            self.anomalies.append(anomaly)
        signs = np.where(scores.residuals.standardized[:, -_RECENT_READING_COUNT:].sum(axis=1) > 0, 1, -1)
        self._extend_anomaly(anomaly, {index: int(signs[index]) for index in indexes})
        if urgency[indexes].max() >= 1:
            anomaly.is_alarm, anomaly.mild_count = True, 0
        if kind == "raised":
            self._match_past(anomaly)
        self._report_change(kind, anomaly)

    def _isolate_channels(self) -> tuple[list[int], Scores]:
        """Mask channels one at a time, the likeliest cause first, until the others are normal."""
        baseline, is_masked = self.baseline, self._get_mask()
        indexes: list[int] = []
        assert baseline.model is not None
        count = len(is_masked)
        while True:
            scores = self._score_lead_in(is_masked)
            ratios = scores.statistics[:, -1] / baseline.thresholds * _find_unmasked_rows(is_masked)
            # A new state deviates in several channels at once, though one of them triggers first.
            is_far = (self._measure_recent_level(scores) > PARAMETERS.alarm_score) & ~is_masked
            if max(ratios[:count].max(), ratios[-1]) > 1 or is_far.any():
                latest = self._values[-PARAMETERS.window :]
                magnitude = np.abs(scores.residuals.standardized[~is_masked, -len(latest) :]).max(axis=0)
                latest = latest[np.argsort(magnitude)[-_ATTRIBUTION_READING_COUNT:]]
                index = baseline.model.find_deviating_channel(
                    latest, is_masked, is_dwelling=scores.rare_run[-1] >= _RECENT_READING_COUNT
                )
            elif ratios.max() > 1:
                index = int(ratios[count:-1].argmax())
            else:
                return self._revise_channels(indexes, scores)
            is_masked[index] = True
            indexes.append(index)

    def _revise_channels(self, indexes: list[int], scores: Scores) -> tuple[list[int], Scores]:
        """Replace the greedily chosen `indexes` with a likelier set of channels, if that is a cause too."""
        is_masked, innovations = self._get_mask(), scores.innovations
        # While several channels deviate, a healthy one that is predicted from them can look the worst.
        ratios = (scores.statistics[:-1, -1] / self.baseline.thresholds[:-1]).reshape(2, -1).max(axis=0)
        ratios = np.maximum(ratios, self._measure_recent_level(scores))
        deviating = [index for index in indexes if ratios[index] > PARAMETERS.recovery_fraction]
        if 0 < len(deviating) < len(indexes) and (revised := self._score_if_explained(deviating)):
            indexes, scores = deviating, revised
        # A broken relation does not show which side broke: no power in full sun is also sun at no power.
        steps = np.abs(innovations.current - innovations.previous)[:, -PARAMETERS.window :]
        sizes = np.where(is_masked, -1, steps.max(axis=1) / innovations.deviation[:, 0])
        moved: list[int] = np.argsort(-sizes)[: len(indexes)].tolist()
        if (
            moved
            and sizes[moved].min() > sizes[indexes].max()
            and (revised := self._score_if_explained(moved))
        ):
            return moved, revised
        return indexes, scores

    def _score_if_explained(self, indexes: list[int]) -> Scores | None:
        """Return the latest scores with `indexes` masked too, or None if another channel still deviates."""
        is_masked = self._get_mask()
        is_masked[indexes] = True
        scores = self._score_lead_in(is_masked)
        ratios = scores.statistics[:, -1] / self.baseline.thresholds * _find_unmasked_rows(is_masked)
        is_normal = max(ratios.max(), self._measure_recent_level(scores)[~is_masked].max()) < 1
        # A transition is broad enough to explain most readings.
        return scores if is_normal and scores.rare_run[-1] < _RECENT_READING_COUNT else None

    def _measure_recent_level(self, scores: Scores) -> Floats32:
        """Return each channel's median residual over the last few readings, in thresholds."""
        recent = np.sort(np.abs(scores.residuals.standardized[:, -_RECENT_READING_COUNT:]), axis=1)
        level: Floats32 = recent[:, (recent.shape[1] - 1) // 2] / self.baseline.thresholds[: len(recent)]
        return level

    def _extend_anomaly(self, anomaly: Anomaly, signs: dict[int, int]) -> None:
        baseline = self.baseline
        anomaly.signs |= {baseline.channels[index]: sign for index, sign in signs.items()}
        anomaly.extended_s, anomaly.extended_count = self._times_s.item(-1), anomaly.reading_count
        self._extend_ranges(anomaly, self._values[self._times_s >= anomaly.started_s])
        baseline.innovations.discard_steps([*signs])
        baseline.calibration.discard_today([*signs])

    def _estimate_onset(self, scores: Scores, index: int, is_new_jump: bool) -> float:
        residual = scores.residuals.standardized[index]
        if is_new_jump:  # The residual was large before it too.
            steps = np.abs(np.diff(residual[-PARAMETERS.window :]))
            return self._times_s.item(int(steps.argmax()) - len(steps))
        innovation = scores.innovations.magnitude[index] * (
            np.arange(len(self._times_s)) > PARAMETERS.mean_window
        )
        magnitude = np.maximum(np.abs(residual), innovation)
        slack = max(_ONSET_SLACK, min(magnitude[-PARAMETERS.window :].max() / 4, _MAX_ONSET_SLACK))
        cusum = np.r_[0, (np.minimum(magnitude, 3 * slack) - slack).cumsum()[:-1]]
        onset_s = self._times_s[cusum.argmin()]
        is_before_lead_in = cusum.argmin() < PARAMETERS.window
        return float(np.fmin(onset_s, self._last_normal_s[index]) if is_before_lead_in else onset_s)

    def _match_past(self, anomaly: Anomaly) -> None:
        similar = [each for each in self.past if each.is_similar(anomaly.signs)]
        scheduled = [
            each
            for each in self.past
            if self._is_state(each.signs)
            and each.is_on_schedule(anomaly.started_s)
            and anomaly.key in each.signs
        ]
        progress = self.baseline.progress
        rate_hz = progress.reading_count / max(progress.age_s, 1.0)
        anomaly.hold_count = int(PARAMETERS.first_hold_s * rate_hz)
        if scheduled or similar:
            past = (scheduled or similar)[-1]
            anomaly.previous_count, anomaly.previous_s = past.count, past.started_s
            if anomaly.started_s - past.started_s - past.duration_s < PARAMETERS.hold_s:
                hold_s = min(max(PARAMETERS.hold_s, 2 * past.duration_s), PARAMETERS.max_hold_s)
                anomaly.hold_count = int(hold_s * rate_hz)
            if scheduled and not self.baseline.progress.is_frozen:
                own_ranges, anomaly.ranges = anomaly.ranges, past.ranges
                if self._find_unscheduled(anomaly, self._values[-1:]).item():
                    anomaly.ranges = own_ranges
                else:
                    anomaly.muted_until_s = anomaly.started_s + 2 * past.duration_s

    def _extend_ranges(self, anomaly: Anomaly, values: Floats) -> None:
        if anomaly.muted_until_s is not None:
            return
        for name in [*anomaly.signs][:_MAX_RANGE_COUNT]:
            column = np.r_[values[:, self.baseline.channels.index(name)], anomaly.ranges.get(name, ())]
            if not np.isnan(column).all():
                anomaly.ranges[name] = float(np.nanmin(column)), float(np.nanmax(column))

    def _find_unscheduled(self, anomaly: Anomaly, values: Floats) -> Bools:
        """Return which of the (n, d) `values` are unlike the scheduled state that `anomaly` repeats."""
        is_outside = np.zeros(len(values), bool)
        for name, (low, high) in anomaly.ranges.items():
            column, margin = values[:, self.baseline.channels.index(name)], _RANGE_MARGIN * (high - low)
            is_outside |= (column < low - margin) | (column > high + margin)
        return is_outside

    def _is_state(self, signs: dict[str, int]) -> bool:
        """A fault moves a channel or two. Another operating state, such as a wash, moves most of them."""
        return len(signs) >= max(3, len(self.baseline.channels) / 2)

    def _add_scheduled_readings(self, values: Floats, is_included: Bools) -> None:
        block_size = self.baseline.block_size
        batch = Mixture.from_readings(values, np.where(is_included, 0, -1), 1, block_size)
        earlier = self._scheduled_readings
        self._scheduled_readings = (
            earlier.add_components(batch) if earlier and earlier.block_size == block_size else batch
        )

    def _clear_anomaly(self, anomaly: Anomaly) -> None:
        self.anomalies.remove(anomaly)
        past = PastAnomaly(
            anomaly.signs,
            anomaly.started_s,
            self._times_s.item(-1) - anomaly.started_s,
            anomaly.previous_count + 1,
            anomaly.ranges if self._is_state(anomaly.signs) else {},
        )
        self.past = [*(each for each in self.past if each.started_s != anomaly.previous_s), past][
            -_MAX_PAST_COUNT:
        ]
        if anomaly.rate_per_day is not None:
            self.baseline.trend.forget_changes(self._get_indexes(anomaly))
        self._report_change("cleared", anomaly)
        if anomaly.muted_until_s is not None:
            readings, self._scheduled_readings = self._scheduled_readings, None
            if readings and readings.weight[0] >= _MIN_SCHEDULED_READINGS and self._is_state(anomaly.signs):
                self.baseline.accept_component(readings)

    def _close_day(self) -> None:
        """Follow the open trends, and test for a new one."""
        baseline = self.baseline
        changes = baseline.close_day(self._get_mask())
        for anomaly in [each for each in self.anomalies if each.rate_per_day is not None]:
            anomaly.trend_change += next(iter(anomaly.signs.values())) * changes.item(
                self._get_indexes(anomaly)[0]
            )
            anomaly.peak_trend_change = max(anomaly.peak_trend_change, anomaly.trend_change)
            if anomaly.is_recovered:
                self._clear_anomaly(anomaly)
        for trend in baseline.trend.find_trends():
            if np.isfinite(baseline.thresholds[trend.channel_index]) and self._record_trend(trend):
                break

    def _record_trend(self, trend: Trend) -> bool:
        """Give `trend` to its channel's anomaly, or to a new one. Return whether either has changed."""
        name, now_s = self.baseline.channels[trend.channel_index], self._times_s.item(-1)
        anomaly = next((each for each in self.anomalies if name in each.signs), None)
        kind: ChangeKind = "extended" if anomaly else "raised"
        started_s, sign = now_s - trend.day_count * DAY_S, 1 if trend.change > 0 else -1
        if anomaly is None and len(self.anomalies) < _MAX_OPEN_COUNT:
            self.anomalies.append(anomaly := Anomaly(name, started_s, now_s))
            self._extend_anomaly(anomaly, {trend.channel_index: sign})
            # One trend shows in the residuals of every related channel.
            self.baseline.trend.forget_changes(np.flatnonzero(~self._get_mask()).tolist())
        if (
            anomaly is None
            or anomaly.rate_per_day is not None
            or next(iter(anomaly.signs.items())) != (name, sign)
        ):
            return False
        anomaly.rate_per_day, anomaly.started_s = trend.rate_per_day, min(started_s, anomaly.started_s)
        anomaly.trend_change = anomaly.peak_trend_change = abs(trend.change)
        self._report_change(kind, anomaly)
        return True

    def _report_change(self, kind: ChangeKind, anomaly: Anomaly) -> None:
        if anomaly.muted_until_s is None:
            evidence = None if kind in ("cleared", "downgraded") else self._collect_evidence(anomaly)
            self._changes.append(
                AnomalyChange(kind, self._times_s.item(-1), copy.deepcopy(anomaly), evidence)
            )

    def _collect_evidence(self, anomaly: Anomaly) -> Evidence:
        model, is_masked = self.baseline.model, self._get_mask()
        assert model is not None
        residuals = self._score_lead_in(is_masked).residuals
        thresholds = np.minimum(self.baseline.thresholds[: len(is_masked)], MAX_SCORE)
        predictors = {
            model.channels[index]: model.channels[predictor]
            for index in self._get_indexes(anomaly)
            if (predictor := model.find_predictor(index, residuals.labels.item(-1), is_masked)) is not None
        }
        expected, tolerance = (
            model.compute_expected(self._values, residuals),
            residuals.deviation.T * model.unit * thresholds,
        )
        return Evidence(self._times_s, self._values, expected, tolerance, predictors)

    def _score_lead_in(self, is_masked: Bools) -> Scores:
        return self.baseline.compute_scores(self._values, is_masked, len(self._values))

    def _keep_lead_in(self, values: Floats, times_s: Floats) -> None:
        self._values, self._times_s = values[-_LEAD_IN_COUNT:].copy(), times_s[-_LEAD_IN_COUNT:].copy()

    def _get_indexes(self, anomaly: Anomaly) -> list[int]:
        return [self.baseline.channels.index(name) for name in anomaly.signs]

    def _get_mask(self) -> Bools:
        is_masked = np.zeros(len(self.baseline.channels), bool)
        for anomaly in self.anomalies:
            is_masked[self._get_indexes(anomaly)] = True
        return is_masked


def _find_unmasked_rows(is_masked: Bools) -> Bools:
    """Return which rows of `Scores.statistics` can raise a new anomaly."""
    return ~np.concatenate([is_masked, is_masked, [is_masked.all()]])
