"""What is normal for one stream: the moments that it learns, the model fitted to them, and the thresholds.

Each reading is scored before it is learned. The model is refitted at fixed reading counts and ages, so the
results do not depend on how the readings are cut into batches. New components form only in warm-up, or
when readings are accepted.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from summaries.core.compression import compress_rows, partition_points
from summaries.core.microclusters import Bools, Floats, MicroClusters
from summaries.novelty.calibration import Calibration
from summaries.novelty.innovations import InnovationModel
from summaries.novelty.mixture import Mixture
from summaries.novelty.model import (
    MAX_BLOCK_SIZE,
    Floats32,
    NoveltyModel,
    compute_min_deviation,
    plan_shape,
    summarize_table,
)
from summaries.novelty.parameters import PARAMETERS
from summaries.novelty.scores import (
    Scores,
    compute_statistics,
    count_runs,
    find_switches,
    reconcile_innovations,
)
from summaries.novelty.trend import TrendTest
from summaries.serialization import State
from summaries.units import DAY_S, HOUR_S

MIN_WARM_UP_READINGS = 400

_FIRST_CALIBRATED_READING = 128
# A refit is due after this fraction of the readings so far, but within the longer of the two limits.
_REFIT_FRACTION, _MIN_REFIT_READINGS, _MAX_REFIT_READINGS, _MAX_REFIT_S = 0.05, 32, 400, 6 * HOUR_S
# It is also due at the end of each day, or of each week if a day has fewer readings than this.
_MIN_DAILY_REFIT_READINGS = 48
_MAX_OUTLIER_COUNT, _OUTLIER_GROUP_COUNT = 32, 4
_MIN_DWELL_READINGS, _DWELL_MARGIN = 32, 3
_MAX_LEVEL_RESIDUAL = 1000.0
_MAX_ACCEPTED_ROWS = 16
_MIN_BLOCK_SIZE = 6
# The memory of a component for each channel and each covariance entry, and the component counts to plan for.
_COMPONENT_BYTES, _COMPONENT_COUNTS = (80, 16), (4, 12)


@dataclass(slots=True, eq=False)
class Progress:
    """A baseline's counters. Ages exclude the time for which the agent was down."""

    age_s: float = 0.0
    reading_count: int = 0
    fitted_age_s: float = 0.0
    fitted_count: int = 0
    day_end_s: float = DAY_S
    rare_run: int = 0
    longest_rare_run: int = 0
    is_seeded: bool = False
    """Whether the mixture came from a summary of earlier readings, so that it needs no warm-up."""
    is_frozen: bool = False


class Baseline:
    def __init__(
        self, channels: Sequence[str], mixture_bytes: int, warm_up_s: float, freeze_after_s: float
    ) -> None:
        count = len(channels)
        self.channels = tuple(channels)
        self.progress = Progress()
        self.model: NoveltyModel | None = None
        self.innovations = InnovationModel.create_empty(count)
        self.calibration = Calibration.create_empty(2 * count + 1)
        self.trend = TrendTest.create_empty(0, count)
        self.thresholds: Floats32 = np.full(2 * count + 1, np.inf, np.float32)
        """For the rows of `Scores.statistics`; infinite while a channel warms up."""
        self._shape = plan_shape(count, mixture_bytes, _COMPONENT_BYTES, _COMPONENT_COUNTS)
        self._warm_up_s, self._freeze_after_s = warm_up_s, freeze_after_s
        self._mixture = Mixture.create_empty(0, count, self._shape[1])
        self._accepted_rows: MicroClusters | None = None
        self._threshold_factor = 1.0
        self._starts = np.zeros((2, count))
        """The age and the reading count at which each channel's warm-up began."""
        self._is_warm = np.zeros(count, bool)
        self._outliers = np.empty((0, count))
        self._refit_age_s, self._refit_count = math.inf, _MIN_REFIT_READINGS

    @property
    def is_protecting(self) -> bool:
        """Whether any channel has a threshold."""
        return bool(np.isfinite(self.thresholds).any())

    @property
    def block_size(self) -> int:
        return self._shape[1]

    @property
    def is_refit_due(self) -> bool:
        progress = self.progress
        is_due = progress.reading_count >= self._refit_count or progress.age_s >= self._refit_age_s
        return is_due or len(self._outliers) >= _MAX_OUTLIER_COUNT

    def count_until_refit(self, ages_s: Floats) -> int:
        """Return how many of the readings at `ages_s` the present model may score."""
        by_count = self._refit_count - self.progress.reading_count
        return max(1, min(by_count, int(ages_s.searchsorted(self._refit_age_s)) + 1))

    def compute_scores(self, values: Floats, is_masked: Bools, lead_in_count: int) -> Scores:
        """Score the (n, d) `values`, of which the first `lead_in_count` have been learned already.

        A channel that `is_masked` is in an anomaly, and takes no part in the prediction of the others.
        """
        model, progress = self.model, self.progress
        assert model is not None
        residuals = model.compute_residuals(values, is_masked)
        rare_run = count_runs(model.is_rare[residuals.labels], max(0, progress.rare_run - lead_in_count))
        is_dwelling = rare_run > max(_MIN_DWELL_READINGS, _DWELL_MARGIN * progress.longest_rare_run)
        if is_dwelling.any() and self._is_warm.all():
            dwelling = model.compute_residuals(values[is_dwelling], is_masked, is_dwelling=True)
            for field in fields(residuals):
                getattr(residuals, field.name)[..., is_dwelling] = getattr(dwelling, field.name)
        # In warm-up a state that is met for the first time is normal, and must not raise the thresholds.
        ceiling = np.where(self._is_warm, _MAX_LEVEL_RESIDUAL, PARAMETERS.outlier_deviations)
        magnitude = np.minimum(np.abs(residuals.standardized), ceiling.astype(np.float32)[:, None])
        is_present = ~np.isnan(values.T)
        innovations = self.innovations.compute_innovations(residuals.points, is_present, model.unit)
        has_switched = find_switches(residuals)
        deviation_ratio = residuals.deviation / innovations.deviation
        reconcile_innovations(
            innovations.magnitude, residuals.standardized, deviation_ratio, has_switched, self._is_warm
        )
        statistics = compute_statistics(magnitude, innovations.magnitude, is_present, is_masked)
        return Scores(lead_in_count, is_present, residuals, innovations, statistics, rare_run, has_switched)

    def find_outliers(self, scores: Scores, is_masked: Bools) -> Bools:
        """Return which new readings are too far from every component to join one.

        In warm-up the result ends with the reading that fills the buffer of outliers.
        """
        limit = np.where(self._is_warm, self.thresholds[: len(is_masked)], 0).clip(
            PARAMETERS.outlier_deviations
        )
        limit[is_masked] = np.inf
        is_outlier: Bools = (
            np.abs(scores.residuals.standardized[:, scores.lead_in_count :]) > limit[:, None]
        ).any(axis=0)
        if self._is_warm.all():
            return is_outlier
        return is_outlier[
            : int(is_outlier.cumsum().searchsorted(_MAX_OUTLIER_COUNT - len(self._outliers))) + 1
        ]

    def learn_first_readings(self, values: Floats, age_s: float) -> None:
        """Keep the (n, d) `values`, which end at `age_s`, for the first fit."""
        self._outliers = np.concatenate([self._outliers, values])
        self.innovations.learn_steps(self._outliers, ~self._is_warm)
        self.progress.reading_count += len(values)
        self.progress.age_s = age_s

    def learn_readings(
        self, values: Floats, scores: Scores, is_outlier: Bools, is_masked: Bools, ages_s: Floats
    ) -> int:
        """Learn the first `len(is_outlier)` new readings of the scored `values`, which are at `ages_s`.

        Nothing is learned from a channel that `is_masked`. Days that end before the last reading are closed.

        Returns:
            How many were learned: fewer if one of those days ends with a trend, which leaves it open.
        """
        assert self.model is not None
        progress, residuals, first = self.progress, scores.residuals, scores.lead_in_count
        columns = slice(first, first + len(is_outlier))
        labels = np.where(is_outlier, -1, residuals.labels[columns])
        standardized = residuals.standardized[:, columns].clip(-_MAX_LEVEL_RESIDUAL, _MAX_LEVEL_RESIDUAL)
        series = scores.is_present[:, columns], residuals.points[:, columns], standardized
        day_ends = self._find_day_ends(ages_s)
        sums = self.trend.sum_days(self.model, series, labels, day_ends)
        if day_ends:
            days = self.trend.evaluate_days(sums[:-1], self.model, is_masked)
            if (day_count := days.count_without_trend()) < len(day_ends):
                count = day_ends[day_count]
                return self.learn_readings(values, scores, is_outlier[:count], is_masked, ages_s[:count])
            self.trend.commit_days(days, day_count)
            progress.day_end_s = _compute_day_end_s(ages_s.item(day_ends[-1] - 1))
        self.trend.today[:] = sums[-1]
        readings, is_learned = values[columns], scores.is_present[:, columns] & ~is_masked[:, None]
        today_start = first + (day_ends[-1] if day_ends else 0)
        if day_ends:
            self.innovations.learn_steps(values[max(0, first - 1) : today_start], ~is_masked)
            self.innovations.commit_steps()
        self.innovations.learn_steps(values[max(0, today_start - 1) : columns.stop], ~is_masked)
        if progress.reading_count >= PARAMETERS.mean_window:
            self.innovations.learn_innovations(scores.innovations, columns, is_learned)
        if progress.reading_count >= _FIRST_CALIBRATED_READING:
            statistics = scores.statistics[:, columns]
            if progress.is_frozen or not is_learned.all():
                is_overall_learned = is_learned.any(axis=0)[None] & ~is_masked.any()
                parts = [
                    is_learned & (not progress.is_frozen),
                    is_learned,
                    is_overall_learned & (not progress.is_frozen),
                ]
                statistics = np.where(np.concatenate(parts), statistics, np.float32(np.nan))
            self.calibration.add_statistics(statistics, day_ends)
        if not progress.is_frozen:
            if is_masked.any():
                # The expected value, off by one deviation either way, keeps the channel's relations.
                signs = 1 - 2 * ((progress.reading_count - columns.start + np.arange(len(values))) % 2)
                shifted = replace(residuals, standardized=residuals.standardized + signs)
                readings = np.where(
                    is_masked, self.model.compute_expected(values, shifted)[columns], readings
                )
            batch = Mixture.from_readings(readings, labels, len(self._mixture), self._shape[1])
            is_passing = self.model.find_passing_readings(residuals.labels)[columns] & ~is_outlier
            batch.passing_weight[:] = np.bincount(labels[is_passing], minlength=len(batch))
            self._mixture = self._mixture.add_components(batch)
        progress.rare_run = scores.rare_run.item(columns.stop - 1)
        if not self._is_warm.all():
            # A reading that deviates in a protected channel may be the start of a fault.
            is_protected = (self._is_warm & ~is_masked)[:, None]
            is_deviating = (np.abs(standardized) > PARAMETERS.outlier_deviations) & is_protected
            self._outliers = np.concatenate(
                [self._outliers, readings[is_outlier & ~is_deviating.any(axis=0)]]
            )
            progress.longest_rare_run = max(progress.longest_rare_run, int(scores.rare_run[columns].max()))
        progress.reading_count += len(readings)
        progress.age_s = ages_s.item(-1)
        return len(readings)

    def close_day(self, is_masked: Bools) -> Floats:
        """End a day of age, and return each channel's change over it, in deviations."""
        assert self.model is not None
        self.progress.day_end_s = _compute_day_end_s(self.progress.age_s)
        self.calibration.close_day()
        self.innovations.commit_steps()
        self.trend.commit_days(self.trend.evaluate_days(self.trend.today[None], self.model, is_masked), 1)
        return np.array(self.trend.changes[0], float)

    def refit_model(self) -> None:
        """Decay the moments, form any new components, and fit the model and the thresholds."""
        progress = self.progress
        half_life_count = min(
            (progress.age_s - progress.fitted_age_s) / PARAMETERS.half_life_s,
            (progress.reading_count - progress.fitted_count) / PARAMETERS.min_half_life_readings,
        )
        progress.fitted_age_s, progress.fitted_count = progress.age_s, progress.reading_count
        self.innovations.commit_steps()
        if not progress.is_frozen:
            self._mixture = self._mixture.scale_weights(2.0**-half_life_count)
            if not self._is_warm.all():
                self._add_components(self._group_outliers())
        self._outliers = self._outliers[:0].copy()
        if (
            progress.age_s < DAY_S
            and self._find_calibrated().any()
            and not np.isfinite(self.thresholds[len(self.channels) :]).any()
        ):
            self.calibration.close_day()  # A warm-up of less than a day stands for one.
        self._fit_model(2.0**-half_life_count)

    def seed_rows(self, rows: MicroClusters, *, is_frozen: bool) -> None:
        """Replace the mixture with `rows`, a summary of normal readings, and the accepted rows."""
        self._mixture = summarize_table(rows.align_channels(self.channels), *self._shape)
        self.progress.is_seeded, self.progress.is_frozen = True, is_frozen
        self.trend.map_components(np.zeros((len(self._mixture), len(self.trend.is_partial)), bool))
        if self._accepted_rows is not None:
            self._add_rows(self._accepted_rows)
        self._outliers = self._outliers[:0]
        self._fit_model()

    def accept_rows(self, rows: MicroClusters) -> None:
        """Make the readings of `rows` normal, even if the baseline is frozen."""
        if self.model:
            self._add_rows(rows)
            self._fit_model()
        earlier = [] if self._accepted_rows is None else [self._accepted_rows]
        rows = compress_rows(rows, _MAX_ACCEPTED_ROWS // 2)
        self._accepted_rows = compress_rows(MicroClusters.from_tables([*earlier, rows]), _MAX_ACCEPTED_ROWS)

    def accept_component(self, component: Mixture) -> None:
        """Add a state that recurs on schedule."""
        component = component.select_channels(np.arange(len(self.channels)), self._shape[1])
        self._add_components(replace(component, is_accepted=np.ones(1, bool)))
        self._fit_model()

    def set_threshold_factor(self, factor: float) -> None:
        """Make every threshold `factor` times the calibrated one."""
        self.thresholds = self.thresholds * np.float32(factor / self._threshold_factor)
        self._threshold_factor = factor

    def reset_channel(self, index: int) -> None:
        """Forget the channel at `index`, which begins its own warm-up. A frozen baseline learns again."""
        count = len(self.channels)
        is_reset = np.arange(count) == index
        self._mixture = self._mixture.select_channels(
            np.where(is_reset, -1, np.arange(count)), self._shape[1]
        )
        if self._accepted_rows is not None:
            others = [name for name in self.channels if name != self.channels[index]]
            self._accepted_rows = self._accepted_rows.align_channels(others) if others else None
        self.innovations.reset_channels([index])
        self.innovations.steps[:, index] = np.inf
        self.calibration.reset_statistics([index, count + index])
        self.trend.reset_channel(index)
        self._starts = np.where(
            is_reset, [[self.progress.age_s], [self.progress.reading_count]], self._starts
        )
        self._outliers = np.where(is_reset, np.nan, self._outliers)
        self.progress.is_frozen = False
        if self.model:
            self._fit_model()

    def resize_mixture(self, new_channels: Sequence[str], mixture_bytes: int) -> None:
        """Append `new_channels`, which begin their own warm-up, and fit the mixture in `mixture_bytes`."""
        old_count, added_count = len(self.channels), len(new_channels)
        shape = plan_shape(old_count + added_count, mixture_bytes, _COMPONENT_BYTES, _COMPONENT_COUNTS)
        if not added_count and shape == self._shape and len(self._mixture) <= shape[0]:
            return
        self.channels, self._shape = (*self.channels, *new_channels), shape
        self._mixture = self._mixture.select_channels(
            np.r_[:old_count, [-1] * added_count].astype(int), shape[1]
        )
        self.innovations.add_channels(added_count)
        self.calibration.insert_statistics([old_count] * added_count + [2 * old_count] * added_count)
        self.trend.add_channels(added_count)
        start = np.array([[self.progress.age_s], [self.progress.reading_count]])
        self._starts = np.hstack([self._starts, np.repeat(start, added_count, axis=1)])
        self._outliers = np.pad(self._outliers, [(0, 0), (0, added_count)], constant_values=np.nan)
        self._is_warm = np.pad(self._is_warm, (0, added_count))
        self.thresholds = np.full(2 * len(self.channels) + 1, np.inf, np.float32)
        if self.model:
            if len(self._mixture) > shape[0]:
                self._add_components(self._mixture.take(np.arange(0)))
            self._fit_model()

    def to_state(self) -> State:
        parts = self.progress, self._mixture, self.innovations, self.calibration, self.trend
        state = dict(zip(("progress", "mixture", "innovations", "calibration", "trend"), parts, strict=True))
        return state | {"starts": self._starts, "outliers": self._outliers, "accepted": self._accepted_rows}

    @classmethod
    def from_state(
        cls,
        state: State,
        channels: Sequence[str],
        mixture_bytes: int,
        warm_up_s: float,
        freeze_after_s: float,
    ) -> Self:
        """Restore what `to_state` saved for `channels`, under settings that may have changed."""
        baseline = cls(channels, mixture_bytes, warm_up_s, freeze_after_s)
        baseline.progress, baseline.trend = Progress(**state["progress"]), TrendTest(**state["trend"])
        baseline.progress.is_frozen &= freeze_after_s < math.inf
        baseline.innovations = InnovationModel(**state["innovations"])
        baseline.calibration = Calibration(**state["calibration"])
        baseline._starts, baseline._outliers = state["starts"], state["outliers"]
        baseline._accepted_rows = state["accepted"]
        mixture = Mixture(**state["mixture"])
        baseline._mixture = mixture.select_channels(np.arange(len(channels)), baseline._shape[1])
        if len(mixture):
            baseline._fit_model()
            baseline.resize_mixture((), mixture_bytes)
        return baseline

    def _find_calibrated(self) -> Bools:
        elapsed = np.array([[self.progress.age_s], [self.progress.reading_count]]) - self._starts
        is_calibrated: Bools = (elapsed[0] >= self._warm_up_s) & (elapsed[1] >= MIN_WARM_UP_READINGS)
        return is_calibrated

    def _fit_model(self, decay: float = 1.0) -> None:
        progress, count = self.progress, len(self.channels)
        self.model = NoveltyModel(self.channels, self._mixture, self.innovations.quantization_variance)
        self.innovations.refit_coefficients(decay, self.model.unit * PARAMETERS.min_relative_deviation)
        is_calibrated = self._find_calibrated()
        is_seeded = progress.is_seeded & (self._starts[1] == 0) & self._mixture.count.any(axis=0)
        self._is_warm = is_calibrated | is_seeded | progress.is_frozen
        progress.is_frozen |= bool(progress.age_s >= self._freeze_after_s and self._is_warm.all())

        thresholds = self.calibration.compute_thresholds(np.repeat([0, 1, 2], [count, count, 1]), decay)
        has_history = np.concatenate([is_calibrated, is_calibrated, [is_calibrated.any()]])
        has_history &= self.calibration.has_history
        uncalibrated = np.full(len(thresholds), np.inf)
        uncalibrated[:count][is_seeded] = PARAMETERS.seeded_level_threshold
        self.thresholds = (self._threshold_factor * np.where(has_history, thresholds, uncalibrated)).astype(
            np.float32
        )

        by_time = _MAX_REFIT_S * progress.reading_count / max(progress.age_s, 1e-9)
        interval = min(_REFIT_FRACTION * progress.reading_count, max(_MAX_REFIT_READINGS, by_time))
        next_count = progress.reading_count + max(interval, _MIN_REFIT_READINGS)
        counts = np.concatenate([self._starts[1] + MIN_WARM_UP_READINGS, [next_count]])
        ages_s = np.concatenate([self._starts[0] + self._warm_up_s, [self._freeze_after_s]])
        self._refit_count = int(counts[counts > progress.reading_count].min())
        is_slow = progress.reading_count * DAY_S < _MIN_DAILY_REFIT_READINGS * progress.age_s
        period_end_s = progress.day_end_s + is_slow * self.trend.remaining_day_count * DAY_S
        self._refit_age_s = float(ages_s.min(where=ages_s > progress.age_s, initial=period_end_s))

    def _find_day_ends(self, ages_s: Floats) -> list[int]:
        """Return the index after each of `ages_s`, but the last, that is the first past the end of a day."""
        ends: list[int] = []
        end_s = self.progress.day_end_s
        while (end := int(ages_s.searchsorted(end_s)) + 1) < len(ages_s):
            ends.append(end)
            end_s = _compute_day_end_s(ages_s.item(end - 1))
        return ends

    def _add_rows(self, rows: MicroClusters) -> None:
        component_count, block_size = self._shape
        self._add_components(
            summarize_table(rows.align_channels(self.channels), max(1, component_count // 4), block_size)
        )

    def _add_components(self, components: Mixture) -> None:
        mixture = self._mixture.concatenate(components)
        min_deviation = compute_min_deviation(mixture, self.innovations.quantization_variance)[1]
        reduced = mixture.reduce_components(self._shape[0], min_deviation)
        is_same = (reduced.mean[:, None] == self._mixture.mean).all(axis=2)
        self.trend.map_components(is_same & (reduced.weight[:, None] == self._mixture.weight))
        self._mixture = reduced

    def _group_outliers(self) -> Mixture:
        values = self._outliers
        labels = np.zeros(len(values), np.int64)
        if len(values):
            whole = Mixture.from_readings(values, labels, 1, 1)
            points = np.nan_to_num((values - whole.mean) / np.sqrt(whole.variance).clip(1e-100))
            labels = np.unique(
                partition_points(points, np.ones(len(values)), _OUTLIER_GROUP_COUNT), return_inverse=True
            )[1]
        return Mixture.from_readings(values, labels, int(labels.max(initial=-1)) + 1, self._shape[1])


def _compute_day_end_s(age_s: float) -> float:
    return (age_s // DAY_S + 1) * DAY_S


def compute_mixture_bytes_range(channel_count: int) -> tuple[int, int]:
    """Return the least `mixture_bytes` of a baseline, and the most that it can use."""
    channel_bytes, entry_bytes = _COMPONENT_BYTES
    min_bytes, max_bytes = (
        component_count * channel_count * (channel_bytes + min(channel_count, block_size) * entry_bytes)
        for component_count, block_size in zip(
            _COMPONENT_COUNTS, (_MIN_BLOCK_SIZE, MAX_BLOCK_SIZE), strict=True
        )
    )
    return min_bytes, max_bytes
