"""Compares each mode's recent share of time and starts with the same hours of the previous 14 days.

A mode's history has two bytes for each slot of two hours: its share and its starts. The last day is the
recent part, and the rest is the reference. A value is anomalous if it lies beyond the reference days' range
by a margin, even when the schedule is moved one slot either way, as by daylight saving time. If the weekdays
form two classes, such as working days and weekends, only today's class is the reference.
"""

import math
from collections.abc import Mapping

import msgspec
import numpy as np

from agent.timing.anomaly import AnomalyKind, TimingAnomaly
from agent.timing.parameters import SCHEDULE
from summaries.core.microclusters import Bools, Floats
from summaries.units import DAY_S

SLOT_S = DAY_S / SCHEDULE.slots_per_day
SLOT_COUNT = (SCHEDULE.history_days + 1) * SCHEDULE.slots_per_day
MISSING_SLOT = b"\xff\xff"

_DAY, _WEEK_DAYS = SCHEDULE.slots_per_day, 7
_RECENT_OFFSET = 2 * (SLOT_COUNT - _DAY)
_SHARE, _STARTS = 0, 1
_SHARE_SCALE, _START_CODES_PER_OCTAVE, _MAX_CODE = 250, 16, 254
_CODES = np.append(np.arange(_MAX_CODE + 1.0), np.nan)
_SHARES, _START_COUNTS = _CODES / _SHARE_SCALE, 2 ** (_CODES / _START_CODES_PER_OCTAVE) - 1
_WINDOWS = np.array(SCHEDULE.window_slots)
_MIN_SHARE_MARGINS = np.maximum(SCHEDULE.min_share_margin, SCHEDULE.min_deviation_s / (SLOT_S * _WINDOWS))
# The reference is padded with missing slots, so that every shifted window has an index.
_PADDING = 1
_REFERENCE_ENDS = (
    _PADDING + SLOT_COUNT - _DAY * np.arange(1, SCHEDULE.history_days + 1) + np.array([[0], [-1], [1]])
)
"""Shape (shift, day): the index after the last slot of each reference window, with no shift first."""
_NEIGHBOUR_SLOTS = np.array(
    [np.roll(np.arange(SLOT_COUNT - _DAY), days * _DAY) for days in (1, -1, _WEEK_DAYS)]
)
"""For each slot of the reference, the same slot a day earlier, a day later and a week earlier."""


def create_history() -> bytes:
    return MISSING_SLOT * SLOT_COUNT


def encode_slot(share: float, start_count: float) -> bytes:
    start_code = min(_START_CODES_PER_OCTAVE * math.log2(1 + start_count), _MAX_CODE)
    return bytes([round(_SHARE_SCALE * min(share, 1.0)), round(start_code)])


def append_slot(history: bytes, slot: bytes, *, is_learning: bool) -> bytes:
    """Return `history` one slot later, ending with `slot`.

    The slot that leaves the recent part joins the reference if `is_learning` and it was observed. Otherwise
    the reference repeats its oldest slot, which has the same weekday and hour.
    """
    leaving = history[_RECENT_OFFSET : _RECENT_OFFSET + 2]
    if not is_learning or leaving == MISSING_SLOT:
        leaving = history[:2]
    return history[2:_RECENT_OFFSET] + leaving + history[_RECENT_OFFSET + 2 :] + slot


def erase_recent_slots(history: bytes) -> bytes:
    return history[:_RECENT_OFFSET] + MISSING_SLOT * _DAY


def erase_start_counts(history: bytes) -> bytes:
    erased = bytearray(history)
    erased[_STARTS::2] = MISSING_SLOT[_STARTS:] * SLOT_COUNT
    return bytes(erased)


class ScheduleComparison(msgspec.Struct, frozen=True, eq=False):
    """Each array has the shape (mode, statistic, window). A bound with too few reference days is NaN."""

    modes: list[int]
    observed: Floats
    unknown: Floats
    """The share of time in modes with no history, which may belong to any mode."""
    typical: Floats
    minimum: Floats
    maximum: Floats
    margin: Floats

    def find_anomaly(self, min_window_slots: int) -> TimingAnomaly | None:
        """Return short cycling if there is any, or else the largest deviation in the shortest window."""
        scores = (
            np.fmax(self.observed - self.maximum, self.minimum - self.observed - self.unknown) / self.margin
        )
        deviations = np.abs(self.observed - self.typical)
        candidates = [
            (
                statistic == _STARTS,
                -window,
                self._is_missed((mode, statistic, window)),
                deviations[mode, statistic, window],
                mode,
            )
            for mode, statistic, window in np.argwhere((scores > 1) & (min_window_slots <= _WINDOWS)).tolist()
        ]
        if not candidates:
            return None
        is_starts, negative_window, is_missed, _, mode = max(candidates)
        index, slot_count = (mode, int(is_starts), -negative_window), SCHEDULE.window_slots[-negative_window]
        kind: AnomalyKind = "short_cycling" if is_starts else "missed_schedule" if is_missed else "duty_cycle"
        observed, typical = self.observed.item(index), self.typical.item(index)
        return TimingAnomaly(kind, self.modes[mode], observed, typical, slot_count * SLOT_S, slot_count)

    def check_recovery(self, anomaly: TimingAnomaly) -> bool | None:
        """Return whether the statistic of `anomaly` is normal; None if the fault cannot show now."""
        statistic = _STARTS if anomaly.kind == "short_cycling" else _SHARE
        index = self.modes.index(anomaly.mode), statistic, SCHEDULE.window_slots.index(anomaly.window_slots)
        sign = 1 if anomaly.observed > anomaly.typical else -1
        bound = (self.maximum if sign > 0 else self.minimum).item(index)
        tolerance = SCHEDULE.recovery_margin_fraction * self.margin.item(index)
        if sign * (self.observed.item(index) - bound) > tolerance:
            return False
        is_observable = sign * (anomaly.observed - bound) > tolerance and not np.isnan(self.observed[index])
        return True if is_observable else None

    def _is_missed(self, index: tuple[int, int, int]) -> bool:
        return self.observed.item(index) == 0 and self.typical.item(index) >= SCHEDULE.overdue_share


def can_deviate(histories: Mapping[int, bytes], margin_factor: float, min_window_slots: int) -> bool:
    """Return False if `find_anomaly` cannot find one, at a small fraction of the cost of the comparison.

    A share lies between 0 and 1, and a start count is at least 0. That bounds the deviation of each.
    """
    shares, starts = _decode_histories(histories)
    is_daily = _find_daily_modes(starts[:, :-_DAY])
    if not is_daily.any():
        return False
    shares, starts, is_tested = shares[is_daily], starts[is_daily], min_window_slots <= _WINDOWS
    if (
        _average_recent_windows(starts)[:, is_tested] > margin_factor * SCHEDULE.min_extra_starts_per_slot
    ).any():
        return True
    recent = _average_recent_windows(shares)
    # The upper bound of the reference is at least 0, and the lower bound at most 1.
    is_possible = np.maximum(recent, 1 - recent) > margin_factor * _compute_min_share_margins(shares)
    return bool(is_possible[:, is_tested].any())


def compare_schedule(histories: Mapping[int, bytes], margin_factor: float) -> ScheduleComparison:
    """Compare the latest windows of `histories`, which are by mode id and not empty, with their reference."""
    shares, starts = _decode_histories(histories)
    unknown = np.broadcast_to(np.maximum(0, 1 - np.nansum(shares, axis=0)), shares.shape)
    series = np.stack([shares, starts, unknown], axis=1)
    recent = _average_recent_windows(series)
    windows = _average_reference_windows(series[..., :-_DAY])
    reference, reference_unknown = windows[:, :2], np.zeros_like(windows[:, :2])
    reference_unknown[:, _SHARE] = windows[:, 2]
    is_selected, spread = _select_day_class(reference[..., 0, :])
    day_counts = np.count_nonzero(~np.isnan(reference[..., 0, :]), axis=-1)
    margin = SCHEDULE.range_margin * spread * SCHEDULE.history_days / np.maximum(day_counts, 1)
    reference = np.where(is_selected[..., None, :], reference, np.nan)
    minimum = np.fmin.reduce(reference, axis=(-2, -1))
    maximum = np.fmax.reduce(reference + reference_unknown, axis=(-2, -1))
    typical = np.nansum(reference[..., 0, :], axis=-1) / np.maximum(is_selected.sum(axis=-1), 1)
    share_margin, start_margin = margin[:, _SHARE], margin[:, _STARTS]
    np.maximum(share_margin, _compute_min_share_margins(shares), out=share_margin)
    # If the mode does not always cycle at this hour, a burst at any hour may be flicker at a mode boundary.
    peak = np.fmax.reduce(starts[:, :-_DAY], axis=-1)[:, None]
    maximum[:, _STARTS] = np.where(minimum[:, _STARTS] > 0, maximum[:, _STARTS], peak)
    extra_starts = np.maximum(
        (SCHEDULE.min_start_ratio - 1) * maximum[:, _STARTS], SCHEDULE.min_extra_starts_per_slot
    )
    np.maximum(start_margin, extra_starts, out=start_margin)
    minimum[:, _STARTS] = -np.inf
    margin[
        (day_counts < SCHEDULE.min_reference_days) | ~_find_daily_modes(starts[:, :-_DAY])[:, None, None]
    ] = np.nan
    recent_unknown = recent[:, 2:] * np.array([[1.0], [0.0]])
    return ScheduleComparison(
        list(histories), recent[:, :2], recent_unknown, typical, minimum, maximum, margin_factor * margin
    )


def _decode_histories(histories: Mapping[int, bytes]) -> tuple[Floats, Floats]:
    """Return the shares and the start counts, each of shape (mode, slot). NaN is a missing slot."""
    codes = np.frombuffer(b"".join(histories.values()), np.uint8).reshape(len(histories), SLOT_COUNT, 2)
    return _SHARES.take(codes[..., _SHARE]), _START_COUNTS.take(codes[..., _STARTS])


def _average_recent_windows(series: Floats) -> Floats:
    means: Floats = series[..., : -_DAY - 1 : -1].cumsum(axis=-1)[..., _WINDOWS - 1] / _WINDOWS
    return means


def _compute_min_share_margins(shares: Floats) -> Floats:
    """Return the (mode, window) lower bounds on the margin of a share."""
    irregularity = SCHEDULE.irregularity_margin * _measure_irregularity(shares[:, :-_DAY])
    margins: Floats = np.maximum(irregularity[:, None] / np.sqrt(_WINDOWS), _MIN_SHARE_MARGINS)
    return margins


def _average_reference_windows(series: Floats) -> Floats:
    """Return the means of `series` with the new axes (window, shift, day); NaN where a slot is missing."""
    padded = np.full((*series.shape[:-1], series.shape[-1] + 2 * _PADDING + 1), np.nan)
    padded[..., _PADDING + 1 : -_PADDING] = series
    is_missing = np.isnan(padded)
    sums, missing_counts = np.where(is_missing, 0.0, padded).cumsum(axis=-1), is_missing.cumsum(axis=-1)
    lengths = _WINDOWS[:, None, None]
    ends, starts = _REFERENCE_ENDS[None], _REFERENCE_ENDS - lengths
    is_complete = missing_counts[..., ends] == missing_counts[..., starts]
    means: Floats = np.where(is_complete, (sums[..., ends] - sums[..., starts]) / lengths, np.nan)
    return means


def _select_day_class(values: Floats) -> tuple[Bools, Floats]:
    """Return the days of today's class and the range within a class. The last axis is days 1 to 14 ago.

    The days are split at the midrange. The split holds if it is wide, and both weeks agree on every weekday.
    """
    minimum, maximum = (bound.reduce(values, axis=-1, keepdims=True) for bound in (np.fmin, np.fmax))
    middle = (minimum + maximum) / 2
    is_high, is_low = values > middle, values <= middle
    low_end = np.where(is_low, values, minimum).max(axis=-1, keepdims=True)
    high_start = np.where(is_high, values, maximum).min(axis=-1, keepdims=True)
    class_range = np.maximum(low_end - minimum, maximum - high_start)
    votes = (is_high.astype(np.int8) - is_low).reshape(*values.shape[:-1], -1, _WEEK_DAYS)
    agreements = votes[..., 0, :] * votes[..., 1, :]
    is_split = (high_start - low_end > SCHEDULE.day_class_separation * class_range) & (
        (agreements.min(axis=-1, keepdims=True) >= 0) & (agreements[..., -1:] + agreements[..., -2:-1] > 0)
    )
    today = votes[..., -1].sum(axis=-1, keepdims=True)
    is_selected = (is_high & ~(is_split & (today < 0))) | (is_low & ~(is_split & (today > 0)))
    return is_selected, np.where(is_split & (today != 0), class_range, maximum - minimum)[..., 0]


def _measure_irregularity(shares: Floats) -> Floats:
    """Return a high quantile of each mode's least difference from the same slot a day or a week away."""
    differences = np.fmin.reduce(np.abs(shares[:, None] - shares.take(_NEIGHBOUR_SLOTS, axis=1)), axis=1)
    ranks = SCHEDULE.irregularity_quantile * np.count_nonzero(~np.isnan(differences), axis=-1)
    # NaN sorts last.
    quantiles: Floats = np.fmax(
        np.sort(differences, axis=-1)[np.arange(len(shares)), ranks.astype(np.int64)], 0
    )
    return quantiles


def _find_daily_modes(starts: Floats) -> Bools:
    """Mark the modes that start on most days. Weather and other slow drift change the mode irregularly."""
    daily_peaks = np.fmax.reduce(starts.reshape(len(starts), -1, _DAY), axis=-1)
    observed_days = np.count_nonzero(~np.isnan(daily_peaks), axis=-1)
    is_daily: Bools = (daily_peaks > 0).sum(axis=-1) > SCHEDULE.min_active_day_fraction * observed_days
    return is_daily
