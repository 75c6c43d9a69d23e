"""One anomaly's life cycle: its severity, when it has recovered, and whether it has been seen before."""

from dataclasses import dataclass, field

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints
from summaries.novelty.model import Floats32
from summaries.novelty.parameters import PARAMETERS
from summaries.novelty.scores import Scores, count_runs, find_explaining_components

CAPTURE_DELAY_READINGS = 32
"""This many readings after the raise, an anomaly is reported again with the readings since."""

# A component shows the anomaly once this many readings in a row deviate in it.
_CONFIRMING_READINGS = 4
# A component with fewer such readings than this fraction of the most is a ramp, which may lead to a stop.
_MIN_COMPONENT_FRACTION = 0.2
# An intermittent fault must not be raised anew at each pause, so a long anomaly takes longer to clear.
_MIN_RECOVERY_READINGS, _MAX_RECOVERY_READINGS, _RECOVERY_FRACTION = 16, 256, 1 / 16
# A step compares two windows of readings, whose size is a power of two, and which end this far apart.
_STEP_WINDOW, _STEP_LAG, _MIN_STEP_RATIO = 8, 12, 1.5
# An anomaly with more unsteady readings is noise that comes and goes, so its next jump is no second fault.
_MAX_ONSET_READINGS = 128
_MIN_STEADY_READINGS = _MIN_MILD_READINGS = 64


@dataclass(slots=True, eq=False)
class Anomaly:
    """Times are on the clock of the detector's caller. Field names are stored keys."""

    key: str
    """Unique among the open anomalies: the channel that deviated first."""
    started_s: float
    raised_s: float
    signs: dict[str, int] = field(default_factory=dict)
    """The deviating channels, the largest contributor first: 1 if above the expected value, or else -1."""
    is_alarm: bool = False
    """Otherwise it is a warning."""
    component_counts: list[int] = field(default_factory=list)
    """How many readings have shown it in each component."""
    reading_count: int = 0
    recovered_count: int = 0
    """Readings in a row that were evidence of recovery."""
    mild_count: int = 0
    """Readings in a row that were evidence that it is no alarm."""
    steady_count: int = 0
    """Readings in a row with no large innovation."""
    unsteady_count: int = 0
    """All readings with a large innovation."""
    level_score: float = 0.0
    """The latest level statistic, in thresholds."""
    extended_s: float = 0.0
    extended_count: int = 0
    """The time and the `reading_count` at which a channel last joined."""
    previous_count: int = 0
    previous_s: float | None = None
    """The start of its previous occurrence."""
    hold_count: int = 0
    """The readings of recovery that it needs as a warning, against flapping."""
    muted_until_s: float | None = None
    """Set while it repeats a state on schedule. It is reported only if it lasts past this time."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The lowest and highest value of its first channels; while it is muted, of its previous occurrence."""
    rate_per_day: float | None = None
    """Of a trend, in the units of the first channel."""
    trend_change: float = 0.0
    peak_trend_change: float = 0.0
    """Both in deviations, since the trend began."""

    @property
    def is_recovered(self) -> bool:
        if self.rate_per_day is not None:
            return self.trend_change < self.peak_trend_change / 3
        return bool(self.recovered_count >= self.compute_recovery_count(self.reading_count))

    def compute_recovery_count(self, reading_count: int | Ints) -> Floats:
        """Return how many readings of recovery clear it, once it has lasted `reading_count`."""
        count = np.clip(_RECOVERY_FRACTION * reading_count, _MIN_RECOVERY_READINGS, _MAX_RECOVERY_READINGS)
        return np.maximum(count, 0 if self.is_alarm else self.hold_count)

    def is_accepting_channels(self, time_s: float, *, is_state: bool) -> bool:
        """Whether a channel that deviates at `time_s` has the same cause."""
        is_recent = self.reading_count - self.extended_count <= CAPTURE_DELAY_READINGS
        max_delay_s = PARAMETERS.state_grouping_s if is_state else PARAMETERS.grouping_s
        return self.rate_per_day is None and (is_recent or time_s - self.extended_s <= max_delay_s)

    def is_alarm_at(self, time_s: float) -> bool:
        """Return the severity that the latest readings call for. The two transitions have hysteresis."""
        if self.is_alarm:
            is_lasting = not self.recovered_count and time_s >= self.raised_s + PARAMETERS.min_alarm_s
            return not is_lasting or self.mild_count < _MIN_MILD_READINGS
        return self.level_score >= PARAMETERS.alarm_score

    def shift_times(self, shift_s: float) -> None:
        for name in ("started_s", "raised_s", "extended_s", "previous_s", "muted_until_s"):
            if (time_s := getattr(self, name)) is not None:
                setattr(self, name, time_s + shift_s)


@dataclass(slots=True)
class PastAnomaly:
    signs: dict[str, int]
    started_s: float
    duration_s: float
    count: int
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    def is_similar(self, signs: dict[str, int]) -> bool:
        """Whether most of `signs`, the first channels of a new anomaly, deviated alike in this one."""
        return 2 * len(self.signs.items() & signs.items()) > len(signs)

    def is_on_schedule(self, started_s: float) -> bool:
        """Whether `started_s` is a day or a week after this one's start."""
        elapsed_s = started_s - self.started_s
        return any(abs(elapsed_s / period_s - 1) <= tolerance for period_s, tolerance in PARAMETERS.schedules)


class AnomalyProgress:
    """What each reading of a scored step would do to one open anomaly."""

    def __init__(
        self, anomaly: Anomaly, indexes: list[int], scores: Scores, thresholds: Floats32, is_major: Bools
    ) -> None:
        """`indexes` are the anomaly's channels, and `is_major` is the model's."""
        self._anomaly, first = anomaly, scores.lead_in_count
        level = scores.level[indexes] / thresholds[indexes, None]
        innovation_thresholds = thresholds[len(thresholds) // 2 :][indexes, None]
        is_jumping = (scores.innovation[indexes, first:] > innovation_thresholds).any(axis=0)
        # The anomaly's own onset may have raised the threshold beyond what one jump can reach.
        is_jumping |= (scores.innovations.magnitude[indexes, first:] > PARAMETERS.jump_innovation).any(axis=0)
        ratios = np.abs(scores.residuals.standardized[indexes]) / thresholds[indexes, None]
        is_jumping |= _find_steps(ratios)[first:]
        self._level_scores = level[:, first:].max(axis=0)

        is_showing = ((ratios > 1) & (level > PARAMETERS.recovery_fraction)).any(axis=0)
        is_evidence, has_switched = (
            self._track_components(scores, is_showing, is_major),
            scores.has_switched[first:],
        )
        # After a restart the moving averages start from zero, and a missing value shows nothing.
        is_evidence &= np.arange(first, len(is_showing)) >= PARAMETERS.window
        is_evidence &= scores.is_present[indexes, first:].any(axis=0)

        is_deviating = self._level_scores > PARAMETERS.recovery_fraction
        noise_limits = PARAMETERS.noise_recovery_fraction * innovation_thresholds
        is_deviating |= (scores.innovation[indexes, first:] > noise_limits).any(axis=0)
        self._recovered_counts = _count_evidence(
            is_evidence, is_deviating | is_jumping, anomaly.recovered_count
        )
        is_severe = self._level_scores >= PARAMETERS.recovery_fraction * PARAMETERS.alarm_score
        self._mild_counts = _count_evidence(is_evidence, is_severe | is_jumping, anomaly.mild_count)

        # A start brings a known fault back with a jump, which is no second fault.
        self._steady_counts = count_runs(~is_jumping & ~has_switched, anomaly.steady_count)
        was_steady = (
            np.concatenate([[anomaly.steady_count], self._steady_counts[:-1]]) >= _MIN_STEADY_READINGS
        )
        self._unsteady_counts = anomaly.unsteady_count + is_jumping.cumsum()
        is_noisy = self._unsteady_counts > _MAX_ONSET_READINGS
        self._is_new_jump = is_jumping & ~has_switched & was_steady & ~is_noisy

    def find_changes(self, times_s: Floats) -> Bools:
        """Return after which of the readings at `times_s` the anomaly must be reviewed."""
        anomaly = self._anomaly
        reading_counts = anomaly.reading_count + 1 + np.arange(len(times_s))
        is_change: Bools = self._is_new_jump | (reading_counts == CAPTURE_DELAY_READINGS)
        if anomaly.rate_per_day is None:
            is_change |= self._recovered_counts >= anomaly.compute_recovery_count(reading_counts)
        if anomaly.is_alarm:
            is_change |= (
                (self._mild_counts >= _MIN_MILD_READINGS)
                & (self._recovered_counts == 0)
                & (times_s >= anomaly.raised_s + PARAMETERS.min_alarm_s)
            )
        else:
            is_change |= self._level_scores >= PARAMETERS.alarm_score
        if anomaly.muted_until_s is not None:
            is_change |= times_s > anomaly.muted_until_s
        return is_change

    def advance_anomaly(self, count: int) -> bool:
        """Apply the first `count` readings. Return whether the last is a new jump after a steady period."""
        anomaly, last = self._anomaly, count - 1
        anomaly.component_counts = self._component_counts[:, last].tolist()
        anomaly.reading_count += count
        anomaly.unsteady_count = self._unsteady_counts.item(last)
        anomaly.recovered_count, anomaly.mild_count = (
            self._recovered_counts.item(last),
            self._mild_counts.item(last),
        )
        anomaly.steady_count, anomaly.level_score = (
            self._steady_counts.item(last),
            self._level_scores.item(last),
        )
        return bool(self._is_new_jump[last])

    def _track_components(self, scores: Scores, is_showing: Bools, is_major: Bools) -> Bools:
        """Return which new readings are explained by a component in which the anomaly mostly shows.

        A fault that shows only while the machine runs has not recovered when it stops.
        """
        first, costs = scores.lead_in_count, scores.residuals.context_costs
        labels = costs.argmin(axis=0)
        is_showing[1:] &= labels[1:] == labels[:-1]
        is_confirmed = count_runs(is_showing & is_major[labels], 0) >= _CONFIRMING_READINGS
        counts = ((labels == np.arange(len(costs))[:, None]) & is_confirmed)[:, first:].cumsum(axis=1)
        # Accepted readings can change the components, and the counts then start again.
        if len(self._anomaly.component_counts) == len(costs):
            counts += np.array(self._anomaly.component_counts)[:, None]
        self._component_counts = counts
        is_shown = counts >= _MIN_COMPONENT_FRACTION * counts.max(axis=0)
        is_evidence: Bools = (find_explaining_components(costs[:, first:]) & is_shown).any(axis=0)
        return is_evidence


def _find_steps(ratios: Floats32) -> Bools:
    """Return where one of the (m, n) absolute residuals, in thresholds, has stepped further from normal."""
    lowest = highest = np.pad(ratios, [(0, 0), (_STEP_LAG + _STEP_WINDOW - 1, 0)])
    for span in 2 ** np.arange(_STEP_WINDOW.bit_length() - 1):
        lowest = np.minimum(lowest[:, span:], lowest[:, :-span])
        highest = np.maximum(highest[:, span:], highest[:, :-span])
    after, before = lowest[:, _STEP_LAG:], highest[:, :-_STEP_LAG]
    # The return of an intermittent fault is no step.
    was_deviating = lowest[:, :-_STEP_LAG] > PARAMETERS.recovery_fraction / 2
    is_step: Bools = was_deviating & (after > before + 1) & (after > _MIN_STEP_RATIO * before)
    return is_step.any(axis=0)


def _count_evidence(is_evidence: Bools, is_reset: Bools, initial_count: int) -> Ints:
    """Return how many readings have been evidence since the last one that `is_reset`."""
    counts = initial_count + (is_evidence & ~is_reset).cumsum()
    return counts - np.maximum.accumulate(counts * is_reset)
