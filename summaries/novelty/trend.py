"""A test for wear: a residual that moves one way, day after day.

The model adapts, so a slow change never gives it a large residual. Here each day is compared with the day
before, in the same component and under the same model, and the changes are summed. The null hypothesis is
a random walk, which the weather is and wear is not: a t-test on the daily changes separates the two.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from summaries.core.microclusters import Bools, Floats, Ints
from summaries.novelty.model import Floats32, NoveltyModel
from summaries.novelty.parameters import PARAMETERS

_DAY_COUNT, _WEEK_COUNT, _DAYS_PER_WEEK = 28, 26, 7
_MIN_PERIOD_COUNT = 4
# Student's t has heavy tails with few periods, so the threshold rises by this over their count.
_SMALL_SAMPLE_T = 12.0
_MIN_READING_COUNT = 8
_MIN_VARIANCE_RATIO = 0.1
_MIN_WALK_FRACTION = 0.25
_NOISE_DECAY, _MAX_NOISE_TERM = 0.98, 4.0


@dataclass(frozen=True, slots=True)
class Trend:
    channel_index: int
    day_count: int
    """How long it has lasted."""
    change: float
    """Over those days, in deviations."""
    rate_per_day: float
    """In the channel's units, where the machine runs in the components that show it."""


@dataclass(frozen=True, slots=True, eq=False)
class ClosedDays:
    """The fields of a `TrendTest` after each of m consecutive days, along the first axis."""

    last_seen: Floats
    daily_changes: Floats32
    unit_per_deviation: Floats
    noise: Floats

    def count_without_trend(self) -> int:
        """Return how many of the days, from the first, end with no trend over days."""
        variance = self.noise[:, 1:] / np.maximum(self.noise[:, :1], 1)
        t_statistics = _test_changes(
            self.daily_changes, variance, self.last_seen[:, 0], PARAMETERS.min_trend_deviations
        )
        return [*t_statistics.any(axis=(1, 2)).tolist(), True].index(True)


@dataclass(slots=True, eq=False)
class TrendTest:
    """For k components over d channels."""

    today: Floats
    """(4, k, d) The count, and the sums of the values, of their residuals and of the squared residuals."""
    last_seen: Floats
    """(2, k, d) The count and the mean on the last day on which each component had readings."""
    changes: Floats32
    """(days + weeks, d) The change of each period's mean residual, in deviations, the newest first."""
    unit_per_deviation: Floats
    """(d,) What a change of one deviation lately was, in the channel's units."""
    noise: Floats
    """(2, d) The decayed count and sum of half the squared differences between consecutive changes."""
    is_partial: Bools
    """(k,) Whether `today` lacks the start of the day, so that a daily cycle biases its means."""
    day_index: int = 0

    @classmethod
    def create_empty(cls, component_count: int, channel_count: int) -> Self:
        changes = np.zeros((_DAY_COUNT + _WEEK_COUNT, channel_count), np.float32)
        today = np.zeros((4, component_count, channel_count))
        noise, is_partial = np.zeros((2, channel_count)), np.zeros(component_count, bool)
        return cls(today, today[:2].copy(), changes, np.zeros(channel_count), noise, is_partial)

    @property
    def remaining_day_count(self) -> int:
        """The days of this week after today."""
        return _DAYS_PER_WEEK - 1 - self.day_index % _DAYS_PER_WEEK

    def map_components(self, is_same: Bools) -> None:
        """Keep the sums of each component that `is_same` (new, old) as an old one. The others start empty."""
        self.today, self.last_seen = is_same @ self.today, is_same @ self.last_seen
        self.is_partial = ~is_same[:, ~self.is_partial].any(axis=1)

    def sum_days(
        self, model: NoveltyModel, series: tuple[Bools, Floats32, Floats32], labels: Ints, day_ends: list[int]
    ) -> Floats:
        """Return what `today` would be on each day of n new readings, stacked.

        Args:
            model: What scored the readings.
            series: Three (d, n) arrays: which values are present, the values in units, and their residuals.
            labels: (n,) Each reading's component, or -1 to leave it out.
            day_ends: The index of the first reading of each day after today.
        """
        _, component_count, channel_count = self.today.shape
        is_member = labels == np.arange(component_count)[:, None]
        if day_ends:
            day_indexes = np.searchsorted(day_ends, np.arange(len(labels)), side="right")
            is_member = (day_indexes == np.arange(len(day_ends) + 1)[:, None, None]) & is_member
        terms = np.concatenate([*series, np.square(series[2])], dtype=np.float32)
        products = is_member.reshape(-1, len(labels)).astype(np.float32) @ terms.T
        sums: Floats = products.reshape(-1, component_count, 4, channel_count).swapaxes(1, 2).astype(float)
        sums[:, 1] = sums[:, 1] * model.unit + sums[:, 0] * model.centre
        sums[0] += self.today
        return sums

    def evaluate_days(self, sums: Floats, model: NoveltyModel, is_excluded: Bools) -> ClosedDays:
        """Return the result of closing the days of `sums`, which is from `sum_days`. Nothing is changed."""
        count, means = sums[:, 0], sums / np.maximum(sums[:, :1], 1)
        means[:, 0] = count
        is_seen = count >= _MIN_READING_COUNT
        is_seen[0, self.is_partial] = False
        last_seen = _fill_forward(self.last_seen, means[:, :2], is_seen[:, None])
        weight = np.minimum(count, last_seen[:-1, 0]) * is_seen
        # Each pattern of missing channels costs a projection, so only the components with weight are scored.
        days, labels = np.nonzero(weight.any(axis=2))
        shift, deviation = np.zeros((2, *count.shape), np.float32)
        if len(labels):
            pairs = np.where(weight > 0, [means[:, 1], last_seen[:-1, 1]], np.nan)[:, days, labels]
            scored = model.compute_residuals(np.concatenate(pairs), is_excluded, labels=np.tile(labels, 2))
            residuals = scored.standardized.T
            shift[days, labels] = residuals[: len(labels)] - residuals[len(labels) :]
            deviation[days, labels] = scored.deviation.T[: len(labels)]
        # The model's own deviation grows as it learns the wear, so it would hide a slow one.
        within_day: Floats = means[:, 3] - np.square(means[:, 2])
        changes: Floats = shift / np.sqrt(within_day.clip(_MIN_VARIANCE_RATIO, 1))
        change: Floats = (weight * changes).sum(axis=1) / weight.sum(axis=1).clip(1)
        # Components that show no change, such as a stop, dilute the mean but must not dilute the rate.
        contribution: Floats = weight * np.square(changes)
        in_units = (contribution * shift * deviation).sum(axis=1) * model.unit
        divisor = contribution.sum(axis=1) * change
        np.divide(in_units, divisor, out=in_units, where=divisor != 0)
        history = np.concatenate([change[::-1], self.changes[: _DAY_COUNT - 1]], dtype=np.float32)
        daily_changes = history[np.arange(len(change))[::-1, None] + np.arange(_DAY_COUNT)]
        return ClosedDays(
            last_seen[1:],
            daily_changes,
            _fill_forward(self.unit_per_deviation, in_units, divisor != 0)[1:],
            self._accumulate_noise(change - daily_changes[:, 1], (change != 0) & ~is_excluded),
        )

    def commit_days(self, days: ClosedDays, count: int) -> None:
        """Apply the first `count` of `days`, of which only the last may end a week."""
        self.today[:], self.is_partial[:] = 0, False
        self.last_seen[:], self.noise[:] = days.last_seen[count - 1], days.noise[count - 1]
        self.changes[:_DAY_COUNT] = days.daily_changes[count - 1]
        self.unit_per_deviation[:] = days.unit_per_deviation[count - 1]
        self.day_index += count
        if self.day_index % _DAYS_PER_WEEK == 0:
            self.changes[_DAY_COUNT + 1 :] = self.changes[_DAY_COUNT:-1]
            self.changes[_DAY_COUNT] = self.changes[:_DAYS_PER_WEEK].sum(axis=0)

    def find_trends(self) -> list[Trend]:
        """Return each channel's most significant trend, if it has one, the largest change first."""
        scales = (
            (self.changes[_DAY_COUNT:], _DAYS_PER_WEEK, PARAMETERS.min_weekly_trend_deviations),
            (self.changes[:_DAY_COUNT], 1, PARAMETERS.min_trend_deviations),
        )
        trends: dict[int, Trend] = {}
        noise_variance = self.noise[1] / np.maximum(self.noise[0], 1)
        for changes, period_days, min_change in scales:
            t_statistics = _test_changes(changes, period_days * noise_variance, self.last_seen[0], min_change)
            for index in np.flatnonzero(t_statistics.any(axis=0)).tolist():
                count = int(t_statistics[:, index].argmax()) + 1
                day_count, change = count * period_days, float(changes[:count, index].sum())
                rate = change * abs(float(self.unit_per_deviation[index])) / day_count
                trends[index] = Trend(index, day_count, change, rate)
        return sorted(trends.values(), key=lambda trend: -abs(trend.change))

    def forget_changes(self, indexes: list[int]) -> None:
        self.changes[:, indexes] = 0

    def reset_channel(self, index: int) -> None:
        for array in (self.today, self.last_seen, self.changes, self.unit_per_deviation, self.noise):
            array[..., index] = 0

    def add_channels(self, count: int) -> None:
        for name in ("today", "last_seen", "changes", "unit_per_deviation", "noise"):
            array = getattr(self, name)
            setattr(self, name, np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count)]))

    def _accumulate_noise(self, differences: Floats, is_included: Bools) -> Floats:
        """Return `noise` after each day of the (m, d) `differences` between consecutive changes."""
        # Differencing removes a steady trend from the noise estimate, and clipping removes a step.
        squares: Floats = (np.square(differences) / 2).clip(max=_MAX_NOISE_TERM)
        decay: Floats = _NOISE_DECAY ** is_included.cumsum(axis=0)[:, None]
        terms: Floats = np.stack([is_included, is_included * squares], axis=1) / decay
        return decay * (self.noise + terms.cumsum(axis=0))


def _test_changes(
    changes: Floats32, min_variance: Floats, reading_counts: Floats, min_total: float
) -> Floats:
    """Return the t-statistic of the newest 1, 2, … of the (…, periods, d) `changes`, or 0 for no trend.

    `reading_counts` (…, k, d) are those of a day. The sampling error of a day's mean enters two changes with
    opposite signs, so it does not accumulate as the random walk does.
    """
    count = np.arange(1.0, changes.shape[-2] + 1)[:, None]
    total: Floats = np.abs(changes.cumsum(axis=-2, dtype=float))
    if total.max() <= min_total:
        return np.zeros(total.shape)
    scatter: Floats = np.square(changes).cumsum(axis=-2) - total**2 / count
    variance: Floats = (scatter / (count - 1).clip(1)).clip(1e-12)
    sampling_variance: Floats = 1 / reading_counts.sum(axis=-2, keepdims=True).clip(1)
    # That error adds twice its variance to a change, and three times to the estimate from their differences.
    walk_variance: Floats = np.maximum(variance - 2 * sampling_variance, min_variance - 3 * sampling_variance)
    np.maximum(walk_variance, _MIN_WALK_FRACTION * np.maximum(variance, min_variance), out=walk_variance)
    t_statistics: Floats = total / np.sqrt(2 * sampling_variance + count * walk_variance)
    is_trend = (t_statistics > PARAMETERS.min_trend_t + _SMALL_SAMPLE_T / count) & (total > min_total)
    t_statistics *= is_trend & (count >= _MIN_PERIOD_COUNT)
    return t_statistics


def _fill_forward(initial: Floats, rows: Floats, is_valid: Bools) -> Floats:
    """Return `initial` and then `rows`, in which each entry that is not valid repeats the row before."""
    filled = np.concatenate([initial[None], rows])
    for index, is_missing in enumerate(~is_valid):
        np.copyto(filled[index + 1], filled[index], where=is_missing)
    return filled
