"""Summarizes the order of a stream's readings in fixed memory.

It samples short excerpts, which show the transitions between clusters, and at each of several time scales
the moments of two adjacent windows. Only sampled records are computed, so an update costs little.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from summaries.core.microclusters import Floats, Ints, align_columns, compute_batch_rows
from summaries.parameters import TREE_PARAMETERS
from summaries.serialization import State
from summaries.temporal.parameters import SAMPLING
from summaries.temporal.sampling import RecordSample, Singles, compute_priorities

MOMENT_COUNT = 3
"""A window's moments are each channel's mean, standard deviation and RMS step between readings."""

# A larger magnitude is treated as missing, because a step could overflow float32.
_MAX_ABS_VALUE = 1e37


@dataclass(frozen=True, slots=True)
class SequencePlan:
    """The size limits of a `SequenceSummary`."""

    excerpt_count: int = 0
    window_lengths: tuple[int, ...] = ()
    window_count: int = 0
    """The number of window pairs for each length."""
    nbytes: int = 0

    @classmethod
    def from_budget(cls, memory_bytes: int, channel_count: int) -> Self:
        """Return the largest plan within `memory_bytes`, which is empty if that is too small."""
        row_bytes = 4 * channel_count
        excerpt_bytes = 8 + SAMPLING.excerpt_length * (row_bytes + 4)
        pair_bytes = 12 + 2 * MOMENT_COUNT * row_bytes
        for scale_count in reversed(range(len(SAMPLING.window_lengths) + 1)):
            lengths = SAMPLING.window_lengths[:scale_count]
            sizes = cls(window_lengths=lengths)
            tail_bytes = (sizes.tail_length + sizes.max_pending_count) * (row_bytes + 8)
            fixed_bytes = tail_bytes + SAMPLING.regime_count * MOMENT_COUNT * 8 * channel_count * bool(
                lengths
            )
            free_bytes = memory_bytes - fixed_bytes
            fraction = SAMPLING.excerpt_memory_fraction if lengths else 1.0
            excerpt_count = min(int(fraction * free_bytes) // excerpt_bytes, SAMPLING.max_excerpt_count)
            free_bytes -= excerpt_count * excerpt_bytes
            window_count = min(free_bytes // (pair_bytes * max(1, scale_count)), SAMPLING.max_window_count)
            if excerpt_count > 0 and (window_count >= SAMPLING.min_window_count or not lengths):
                sample_bytes = excerpt_count * excerpt_bytes + scale_count * window_count * pair_bytes
                return cls(excerpt_count, lengths, window_count, fixed_bytes + sample_bytes)
        return cls()

    @property
    def tail_length(self) -> int:
        """The number of latest readings that are kept, so that a record can span two updates."""
        return max(SAMPLING.excerpt_length, 2 * max(self.window_lengths, default=0))

    @property
    def max_pending_count(self) -> int:
        """The number of readings that are buffered, to amortize the fixed cost of sampling."""
        return self.tail_length // 2


class SequenceSummary:
    """The samples of one stream over `channels`, which decay with `half_life_s` as the sketch's rows do."""

    def __init__(self, channels: tuple[str, ...], plan: SequencePlan, half_life_s: float | None) -> None:
        self.channels, self.half_life_s = channels, half_life_s
        self.excerpts = RecordSample.create_empty(
            SAMPLING.excerpt_length - 1, SAMPLING.excerpt_length, len(channels)
        )
        """Consecutive readings, and the intervals between them."""
        self.window_pairs: dict[int, RecordSample] = {}
        """By window length: the moments of two adjacent windows, and the duration of one."""
        self._tail_values: Singles = np.empty((0, len(channels)), np.float32)
        self._tail_times_s: Floats = np.empty(0)
        self._sampled_count = self._pending_count = 0
        self._log_weight = 0.0
        """The log weight of the newest reading. New readings gain weight, in place of old ones losing it."""
        self.resize(plan)

    @property
    def nbytes(self) -> int:
        samples = self.excerpts, *self.window_pairs.values()
        return self._tail_values.nbytes + self._tail_times_s.nbytes + sum(sample.nbytes for sample in samples)

    def add_readings(self, values: Floats, times_s: Floats) -> None:
        """Add the (n, d) `values` at the non-decreasing `times_s`. Call `flush` before using the samples."""
        if self._plan.nbytes:
            with np.errstate(over="ignore"):
                self._tail_values = np.concatenate([self._tail_values, values], dtype=np.float32)
            self._tail_times_s = np.concatenate([self._tail_times_s, times_s])
            self._pending_count += len(values)
            if self._pending_count > self._plan.max_pending_count:
                self.flush()

    def flush(self) -> None:
        """Sample the records that end in the pending readings."""
        plan, count, times_s = self._plan, self._pending_count, self._tail_times_s
        if not count:
            return
        columns = self._tail_values.T.copy()
        if not -_MAX_ABS_VALUE <= columns.min() <= columns.max() <= _MAX_ABS_VALUE:
            columns[np.abs(columns) > _MAX_ABS_VALUE] = np.nan
        end_number = self._sampled_count + count
        first_number = end_number - len(times_s)
        log_growth = self._compute_log_growth(times_s[-1] - times_s[max(0, len(times_s) - count - 1)], count)

        def select_records(sample: RecordSample, span: int, hop: int, capacity: int) -> tuple[Floats, Ints]:
            """Return the priorities and the start indexes of the new records that enter `sample`."""
            first_end = max(self._sampled_count + 1, first_number + span)
            numbers = np.arange(-(-first_end // hop), end_number // hop + 1)
            ends = numbers * hop
            log_weights = self._log_weight + (ends - self._sampled_count) * (log_growth / count)
            priorities = compute_priorities(numbers, log_weights)
            selected = sample.select_candidates(priorities, capacity)
            return priorities[selected], ends[selected] - span - first_number

        length = SAMPLING.excerpt_length
        priorities, starts = select_records(self.excerpts, length, length, plan.excerpt_count)
        if len(starts):
            rows = starts[:, None] + np.arange(length)
            added = RecordSample(priorities, np.diff(times_s[rows]).astype(np.float32), columns.T[rows])
            self.excerpts = self.excerpts.merge(added, plan.excerpt_count)
        for length, sample in self.window_pairs.items():
            priorities, starts = select_records(sample, 2 * length, length // 2, plan.window_count)
            if len(starts):
                durations_s = (times_s[starts + length] - times_s[starts]).astype(np.float32)[:, None]
                added = RecordSample(priorities, durations_s, _compute_pair_moments(columns, starts, length))
                self.window_pairs[length] = sample.merge(added, plan.window_count)
        self._sampled_count, self._pending_count = end_number, 0
        self._log_weight += log_growth
        self._trim_tail()

    def resize(self, plan: SequencePlan) -> None:
        if self._pending_count:
            self.flush()
        self._plan = plan
        empty = RecordSample.create_empty(1, 2 * MOMENT_COUNT, len(self.channels))
        self.excerpts = self.excerpts.limit_records(plan.excerpt_count)
        self.window_pairs = {
            length: self.window_pairs.get(length, empty).limit_records(plan.window_count)
            for length in plan.window_lengths
        }
        self._trim_tail()

    def add_channels(self, names: Sequence[str]) -> None:
        """Append the channels `names`, which are missing in the existing records."""
        source, self.channels = self.channels, (*self.channels, *names)
        self.excerpts = self._align_sample(self.excerpts, source)
        self.window_pairs = {
            length: self._align_sample(sample, source) for length, sample in self.window_pairs.items()
        }
        self._tail_values = self._align_values(self._tail_values, source)

    def merge(self, other: SequenceSummary) -> None:
        """Add the samples of `other`, with its channels matched by name. Both newest readings weigh 1."""
        other.flush()
        plan, offset = self._plan, self._log_weight - other._log_weight
        excerpts = self._align_sample(other.excerpts, other.channels)
        self.excerpts = self.excerpts.merge(excerpts, plan.excerpt_count, offset)
        for length in self.window_pairs.keys() & other.window_pairs.keys():
            pairs = self._align_sample(other.window_pairs[length], other.channels)
            self.window_pairs[length] = self.window_pairs[length].merge(pairs, plan.window_count, offset)

    def to_state(self) -> State:
        self.flush()
        return {
            "excerpts": self.excerpts,
            "window_pairs": list(self.window_pairs.items()),
            "tail": [self._tail_values, self._tail_times_s],
            "clock": [self._sampled_count, self._log_weight],
        }

    def load_state(self, state: State) -> None:
        self.excerpts = RecordSample(**state["excerpts"])
        self.window_pairs = {length: RecordSample(**sample) for length, sample in state["window_pairs"]}
        self._tail_values, self._tail_times_s = state["tail"]
        self._sampled_count, self._log_weight = state["clock"]
        self.resize(self._plan)

    def _compute_log_growth(self, elapsed_s: float, reading_count: int) -> float:
        """Return the increase of the log weight over `reading_count` readings that took `elapsed_s`."""
        half_lives = elapsed_s / (self.half_life_s or TREE_PARAMETERS.default_half_life_s)
        if self.half_life_s is None:
            half_lives = min(half_lives, reading_count / TREE_PARAMETERS.default_half_life_readings)
        return math.log(2) * float(half_lives)

    def _trim_tail(self) -> None:
        values, times_s = self._tail_values, self._tail_times_s
        start = max(0, len(values) - self._plan.tail_length) if self._plan.nbytes else len(values)
        self._tail_values, self._tail_times_s = values[start:].copy(), times_s[start:].copy()

    def _align_sample(self, sample: RecordSample, source: Sequence[str]) -> RecordSample:
        return replace(sample, values=self._align_values(sample.values, source))

    def _align_values(self, values: Singles, source: Sequence[str]) -> Singles:
        return align_columns(values.astype(np.float64), source, self.channels, np.nan).astype(np.float32)


def _compute_pair_moments(columns: Singles, starts: Ints, length: int) -> Singles:
    """Return the (n, 2 * MOMENT_COUNT, d) moments of the two windows of `length` at each of `starts`.

    `columns` has a row for each channel, because numpy reduces fastest along a contiguous axis.
    """
    channel_count, size = columns.shape
    shape, strides = (channel_count, size - length + 1, length), (*columns.strides, columns.itemsize)
    view: Singles = np.ndarray(shape, np.float32, columns, strides=strides)
    # Successive pairs overlap, so many windows belong to two of them.
    starts, indexes = np.unique(starts[:, None] + [0, length], return_inverse=True)
    moments = np.empty((MOMENT_COUNT, channel_count, len(starts)), np.float32)
    batch_size = max(1, compute_batch_rows(channel_count) // length)
    for first in range(0, len(starts), batch_size):
        batch = slice(first, first + batch_size)
        windows = view[:, starts[batch]].astype(np.float64)
        moments[0, :, batch] = mean = _compute_mean(windows)
        windows -= mean[..., None]
        moments[1, :, batch] = np.sqrt(_compute_mean(windows, windows))
        steps = windows[..., 1:] - windows[..., :-1]
        moments[2, :, batch] = np.sqrt(_compute_mean(steps, steps))
    return moments.transpose(2, 0, 1)[indexes].reshape(len(indexes), -1, channel_count)


def _compute_mean(values: Floats, factors: Floats | None = None) -> Floats:
    """Return the mean of `values` times `factors` along the last axis, ignoring NaN; NaN if all are."""
    factors = np.ones(values.shape[-1]) if factors is None else factors
    mean: Floats = np.vecdot(values, factors) / values.shape[-1]
    if np.isnan(mean).any():
        count = np.count_nonzero(~np.isnan(values), axis=-1)
        mean = np.nansum(values * factors, axis=-1) / np.where(count, count, np.nan)
    return mean
