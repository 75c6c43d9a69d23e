"""Generates a one-line description of each mode, from the channels that distinguish it from the others.

>>> readings = np.array([[0.0, 0.1, 20], [0.2, 0.2, 21], [9.0, 3.0, 20], [9.2, 3.1, 21]])
>>> rows = MicroClusters.from_readings(["current", "vibration", "temp"], readings)
>>> describe_modes(rows.sum_by(np.array([0, 0, 1, 1])))
['current low, vibration low', 'current high, vibration high']
"""

from collections import defaultdict

import numpy as np

from summaries.core.microclusters import Floats, MicroClusters
from summaries.units import format_value

type _Phrases = dict[tuple[int, int], str]
"""The parts of a description, by statistic (mean, deviation, frequency) and column."""

_MAX_DESCRIBED_CHANNELS = 3
# The separation of two modes in a channel is the distance of their means in combined standard deviations.
_STRONG_SEPARATION = 1.5
_WEAK_SEPARATION = 0.5
# In standard deviations for a mean, and as a log ratio otherwise.
_MIN_DIFFERENCE = 0.2
# The words for a low, a middle and a high rank in a channel's deviation, and in its frequency.
_RANK_WORDS = (
    ("steady", "varying a little", "varying widely"),
    ("changing slowly", "changing moderately", "changing quickly"),
)


def describe_modes(modes: MicroClusters, steps: Floats | None = None) -> list[str]:
    """Return a distinct description for each row of `modes`, a table with one row for each mode.

    `steps` has each mode's RMS difference between consecutive readings, with NaN where it is unknown.
    """
    if len(modes) < 2:
        return ["the only mode"] * len(modes)
    centres, variance = modes.centres, modes.variance
    phrases = [_describe_mode(modes.channels, centres, variance, row) for row in range(len(modes))]
    steps = np.full(centres.shape, np.nan) if steps is None else steps
    for _ in range(_MAX_DESCRIBED_CHANNELS):
        for rows in _find_duplicates(phrases):
            details = _describe_difference(modes.channels, centres[rows], variance[rows], steps[rows])
            for row, detail in zip(rows, details, strict=True):
                phrases[row] |= detail
    descriptions = [
        ", ".join(phrase.values()) or "overlaps the other modes in every channel" for phrase in phrases
    ]
    for rows in _find_duplicates(phrases):
        for number, row in enumerate(rows, 1):
            descriptions[row] += f" ({number} of {len(rows)})"
    return descriptions


def _find_duplicates(phrases: list[_Phrases]) -> list[list[int]]:
    """Return the groups of indexes that have the same text."""
    groups = defaultdict(list)
    for row, phrase in enumerate(phrases):
        groups[tuple(phrase.values())].append(row)
    return [rows for rows in groups.values() if len(rows) > 1]


def _describe_difference(
    channels: tuple[str, ...], centres: Floats, variance: Floats, steps: Floats
) -> list[_Phrases]:
    """Return a phrase for each of some similar modes, from the statistic in which they differ most."""
    deviation = np.sqrt(variance + np.square(0.02 * np.ptp(np.nan_to_num(centres), axis=0))) + 1e-150
    statistics = np.array(
        [centres / deviation.sum(axis=0) * len(centres), np.log(deviation), np.log(steps / deviation)]
    )
    ranges = np.nan_to_num(np.ptp(statistics, axis=1))
    kind, column = divmod(int(ranges.argmax()), len(channels))
    if ranges[kind, column] < _MIN_DIFFERENCE:
        return [{}] * len(centres)
    values, name = statistics[kind, :, column], channels[column]
    if kind == 0:
        # The value replaces the channel's word, with the digits that resolve its range among these modes.
        means = centres[:, column]
        digits = 2 + int(np.log10(1 + np.abs(means).max() / np.ptp(means)))
        return [
            {(0, column): f"{name} near {format_value(mean, '', digits=digits)}"} for mean in means.tolist()
        ]
    ranks = np.rint(2 * (values - values.min()) / ranges[kind, column]).astype(int)
    return [{(kind, column): f"{name} {_RANK_WORDS[kind - 1][rank]}"} for rank in ranks.tolist()]


def _describe_mode(channels: tuple[str, ...], centres: Floats, variance: Floats, row: int) -> _Phrases:
    offsets = np.nan_to_num(centres[row] - centres)
    # The floor keeps the separation of a noiseless channel, such as a relay's, finite.
    variance_floor = np.square(0.02 * np.abs(offsets).max(axis=0)) + np.finfo(float).tiny
    separation = offsets / np.sqrt(variance[row] + variance + variance_floor)
    if _WEAK_SEPARATION < (max_separation := np.abs(separation).max(initial=0)) < _STRONG_SEPARATION:
        # No channel passes the threshold, so rescale until the best one does.
        separation *= 1.01 * _STRONG_SEPARATION / max_separation
    columns = _select_distinguishing_channels(np.abs(separation))
    return {
        (0, column): f"{channels[column]} {_describe_level(offsets[:, column], separation[:, column])}"
        for column in sorted(columns)
    }


def _select_distinguishing_channels(separation: Floats) -> list[int]:
    """Select the channels that separate a mode from the most other modes, by greedy set cover.

    `separation` has a row for each mode and a column for each channel.
    """
    is_separated = separation >= _STRONG_SEPARATION
    strength = np.log1p(separation).mean(axis=0)
    if not is_separated.any():
        return []
    # Start with the nearest mode: a worn pump is best described by how it differs from a healthy one.
    nearest_mode = np.where(is_separated.any(axis=1), np.square(separation).sum(axis=1), np.inf).argmin()
    selected = [int(separation[nearest_mode].argmax())]
    is_uncovered = ~is_separated[:, selected[0]]
    for _ in range(_MAX_DESCRIBED_CHANNELS - 1):
        gain = is_separated[is_uncovered].sum(axis=0)
        # A second channel is added even without gain, because it makes the description easier to recognize.
        is_candidate = (gain > 0) if gain.any() or len(selected) > 1 else is_separated.any(axis=0)
        is_candidate[selected] = False
        if not is_candidate.any():
            break
        best = int(np.lexsort((strength, gain, is_candidate))[-1])
        selected.append(best)
        is_uncovered &= ~is_separated[:, best]
    return selected


def _describe_level(offsets: Floats, separation: Floats) -> str:
    """Return the word for a mode's position in one channel, given its `offsets` from every mode's mean."""
    if not (separation >= _STRONG_SEPARATION).any():
        return "low"
    if not (separation <= -_STRONG_SEPARATION).any():
        return "high"
    position = offsets.max() / np.ptp(offsets)
    return "fairly low" if position < 1 / 3 else "medium" if position < 2 / 3 else "fairly high"
