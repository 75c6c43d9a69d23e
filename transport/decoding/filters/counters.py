"""Detects monotonic counters. Row numbers and clocks are removed; running totals move to `Batch.counters`.

Unnamed columns and ambiguous names such as `n` or `energy` are candidates, and a device's first rows are
buffered while they are sampled. `TotalDetector` adds totals with other names. A named measurement that rises
steadily is never removed. A counter that stops increasing is reclassified as a channel.
"""

import math
from dataclasses import replace
from itertools import compress, islice, pairwise

import msgspec
import numpy as np

from summaries.core.microclusters import Bools, Floats
from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.fields.roles import RoleResolver, has_total_hint, is_total_name, is_value_name
from transport.decoding.filters.totals import TotalDetector
from transport.decoding.options import InputKind
from transport.decoding.parameters import COUNTER_PARAMETERS
from transport.decoding.rows import slice_batch
from transport.limits import MAX_TRACKED_CHANNELS
from transport.readings import Batch

_MAX_BUFFERED_VALUES = 32_768
_MAX_CANDIDATES = 1024
_MAX_CO_OCCURRING_CHANNELS = 8
_CACHE_ENTRY_OVERHEAD_NAMES = 4


class _CounterCandidate(msgspec.Struct):
    """The classification state of one column of one device."""

    is_total: bool
    """Whether it may be a running total. Otherwise it may be a row number or a clock."""
    requires_increases: bool = False
    """Whether its name only suggests a total, so that constant values are no evidence."""
    is_counter: bool | None = None
    """None until the column is classified."""
    samples: list[float] = msgspec.field(default_factory=list)
    sampled_row_count: int = 0
    co_occurring_channels: set[str] = msgspec.field(default_factory=set)
    """The channels that had values during the sampling period."""
    last_value: float = -np.inf
    decrease_score: float = 0.0
    """The number of decreases since classification, reduced by each increase."""
    is_clock: bool = False
    deferred_value: float = np.nan
    """The last value of a running total, if it arrived in a row with no channel and is not yet released."""

    def add_samples(self, name: str, batch: Batch, sample_row_count: int) -> None:
        """Sample the column `name` of `batch`, for `sample_row_count` rows from its first value."""
        is_present = name in batch.channels
        values = batch.values[:, batch.channels.index(name)] if is_present else np.full(len(batch), np.nan)
        start = 0 if self.samples else int(np.isnan(values).argmin())
        rows = slice(start, start + sample_row_count - self.sampled_row_count)
        self.samples += values[rows][~np.isnan(values[rows])].tolist()
        if self.samples:
            self.sampled_row_count += len(values[rows])
            nonempty_channels = compress(batch.channels, ~np.isnan(batch.values[rows]).all(axis=0))
            self.co_occurring_channels.update(islice(nonempty_channels, _MAX_CO_OCCURRING_CHANNELS))
        if self.sampled_row_count == sample_row_count or not self._is_counter_plausible():
            self.classify_column()

    def classify_column(self) -> None:
        self.is_counter = self._is_counter_plausible() and (self.is_total or self._has_regular_steps())
        if self.is_total:
            decrease_count = sum(current < previous for previous, current in pairwise(self.samples))
            max_count = max(1, len(self.samples) // COUNTER_PARAMETERS.min_increases_per_reset)
            self.is_counter &= decrease_count <= max_count
        if self.requires_increases:
            increase_count = sum(current > previous for previous, current in pairwise(self.samples))
            self.is_counter &= increase_count >= COUNTER_PARAMETERS.min_hinted_increase_count
        self.is_clock = not self.is_total and self._compute_median_step() >= COUNTER_PARAMETERS.min_clock_step
        self.samples = []

    def count_monotonic_values(self, values: Floats) -> int:
        """Return the number of leading `values` that are consistent with a counter.

        If that is not all of them, the column is reclassified as a channel.
        """
        last_value, decrease_score, allows_repeats = self.last_value, self.decrease_score, self.is_total
        for row, value in enumerate(values.tolist()):
            if value > last_value or (allows_repeats and value == last_value):
                last_value = value
                if decrease_score > 0:
                    decrease_score -= COUNTER_PARAMETERS.decrease_decay_per_row
            elif self.is_clock and 0 <= value < last_value / 2:
                last_value = value
            elif value == value:
                decrease_score += _score_decrease(last_value, value) if self.is_total else 1
                last_value = value
                if decrease_score > COUNTER_PARAMETERS.max_decrease_count:
                    self.is_counter = False
                    return row
        self.last_value, self.decrease_score = last_value, decrease_score
        return len(values)

    def select_total_values(self, values: Floats, is_kept: Bools) -> Floats:
        """Return `values[is_kept]`. The value of a dropped row moves to the next kept row that has none."""
        padded = np.append(self.deferred_value, values)
        latest = np.maximum.accumulate(np.arange(len(padded)) * ~np.isnan(padded))
        selected = latest[np.append(np.flatnonzero(is_kept) + 1, -1)]
        totals: Floats = np.where(np.diff(selected, prepend=-1) > 0, padded[selected], np.nan)
        self.deferred_value = float(totals[-1])
        return totals[:-1]

    def _is_counter_plausible(self) -> bool:
        decreases = [
            (previous, current) for previous, current in pairwise(self.samples) if current <= previous
        ]
        if self.is_total or not self.samples:
            score = sum(
                _score_decrease(previous, current) for previous, current in decreases if current < previous
            )
            return score < (1 if self.requires_increases else COUNTER_PARAMETERS.max_decrease_count)
        are_resets = all(0 <= current < previous / 2 for previous, current in decreases)
        # An uptime in seconds may be fractional, and then starts near zero.
        is_integer_or_uptime = all(value.is_integer() for value in self.samples) or self.samples[0] < 10
        are_resets_plausible = (
            len(decreases) <= COUNTER_PARAMETERS.max_decrease_count
            or self._compute_median_step() >= COUNTER_PARAMETERS.min_clock_step
        )
        return are_resets and is_integer_or_uptime and are_resets_plausible and min(self.samples) >= 0

    def _compute_median_step(self) -> float:
        steps = sorted(current - previous for previous, current in pairwise(self.samples))
        return steps[len(steps) // 2] if steps else 0

    def _has_regular_steps(self) -> bool:
        if len(self.samples) < COUNTER_PARAMETERS.min_sample_count:
            return False
        median_step = self._compute_median_step()
        is_clock = median_step >= COUNTER_PARAMETERS.min_clock_step
        jitter, min_fraction = (
            COUNTER_PARAMETERS.clock_step_tolerance if is_clock else COUNTER_PARAMETERS.step_tolerance
        )
        steps = np.diff(self.samples)
        is_steady = bool(np.mean(np.abs(steps - median_step) <= jitter * median_step) >= min_fraction)
        # Counters step by 1, step by milliseconds, or start at zero. Rising measurements rarely do.
        return is_steady and (median_step == 1 or median_step >= 10 or self.samples[0] <= 2 * median_step)


def _score_decrease(previous: float, current: float) -> float:
    is_reset = 0 <= current <= COUNTER_PARAMETERS.reset_fraction * previous
    return COUNTER_PARAMETERS.reset_weight if is_reset else 1.0


class _DeviceCandidates(msgspec.Struct):
    candidates: dict[str, _CounterCandidate] = msgspec.field(default_factory=dict)

    @property
    def has_deferred_values(self) -> bool:
        return any(not math.isnan(candidate.deferred_value) for candidate in self.candidates.values())

    def reclassify_if_only_counters(self) -> None:
        """Reclassify counters as channels if the device sends no other channel with them."""
        counters = {
            name
            for name, candidate in self.candidates.items()
            if candidate.is_counter and not candidate.is_total
        }
        for candidate in self.candidates.values():
            if candidate.co_occurring_channels and candidate.co_occurring_channels <= counters:
                candidate.is_counter = False
            candidate.co_occurring_channels.clear()

    def get_pending_candidates(self) -> dict[str, _CounterCandidate]:
        return {
            name: candidate
            for name, candidate in self.candidates.items()
            if candidate.is_counter is None and candidate.samples
        }


class CounterFilter:
    """Buffers each device's batches until its candidates are classified, and removes the counters."""

    def __init__(self, roles: RoleResolver, diagnostics: DecodeDiagnostics, input_kind: InputKind) -> None:
        self._roles = roles
        self._diagnostics = diagnostics
        self._sample_row_count = COUNTER_PARAMETERS.sample_row_counts[input_kind]
        self._total_detector = TotalDetector(roles, is_file=input_kind == "file")
        self._plain_channels: dict[str | None, tuple[str, ...]] = {}
        """A fast path: the channels of each examined device that has no candidate."""
        self._detected_totals: dict[str | None, dict[str, bool]] = {}
        self._candidate_cache: dict[tuple[str, ...], dict[str, bool]] = {}
        self._cached_name_count = 0
        self._devices: dict[str | None, _DeviceCandidates] = {}
        self._candidate_count = 0
        self._buffered: dict[str | None, list[Batch]] = {}
        self._buffered_value_count = 0
        self._buffered_since_s: float | None = None

    def filter_batch(self, batch: Batch) -> list[Batch]:
        """Add `batch`, and return the batches that can be released, without their counter columns."""
        if self._plain_channels.get(batch.device) == batch.channels:
            return [batch]
        first_row, names = self._total_detector.find_totals(batch)
        if len(batch.channels) == 1 and batch.device and batch.device not in self._detected_totals:
            # In long format, the name of the quantity is the end of the stream's name.
            self._register_total_series(batch.device, batch.channels[0])
        if not names:
            batches = self._buffer_batch(batch)
            is_plain = batch.device not in self._devices and not self._find_candidates(batch)
            if is_plain and self._total_detector.has_examined(batch.device):
                self._plain_channels[batch.device] = batch.channels
            return batches
        batches = self._buffer_batch(slice_batch(batch, slice(first_row))) if first_row else []
        self._register_detected_totals(batch, names)
        return batches + (
            self._buffer_batch(slice_batch(batch, slice(first_row, None))) if len(batch) > first_row else []
        )

    def _register_total_series(self, device: str, channel: str) -> None:
        if is_value_name(channel) and len(self._detected_totals) < _MAX_CANDIDATES:
            series = device.rpartition("/")[2]
            is_total = (is_total_name(series) or has_total_hint(series)) and not self._roles.is_kept(channel)
            self._detected_totals[device] = {channel: True} if is_total else {}
            if is_total and (
                candidate := self._register_candidates(device, {channel: True}).candidates.get(channel)
            ):
                candidate.requires_increases = has_total_hint(series)

    def _register_detected_totals(self, batch: Batch, names: list[str]) -> None:
        # A column that may be a row number or a clock is classified first.
        candidates = self._find_candidates(batch)
        device = self._register_candidates(batch.device, {name: candidates.get(name, True) for name in names})
        for name in names:
            if (candidate := device.candidates.get(name)) is None:
                continue
            if candidate.is_counter is None and name in candidates:
                candidate.add_samples(name, batch, self._sample_row_count)
                if candidate.is_counter is None:
                    candidate.classify_column()
            if not candidate.is_counter:
                device.candidates[name] = _CounterCandidate(is_total=True, is_counter=True)
                self._detected_totals.setdefault(batch.device, {})[name] = True

    def _buffer_batch(self, batch: Batch) -> list[Batch]:
        names = self._find_candidates(batch)
        if not names and batch.device not in self._buffered:
            device = self._devices.get(batch.device)
            return self._remove_counters(batch, device) if device and device.has_deferred_values else [batch]
        device = self._register_candidates(batch.device, names)
        for name, candidate in device.candidates.items():
            if candidate.is_counter is None:
                candidate.add_samples(name, batch, self._sample_row_count)
        self._buffered.setdefault(batch.device, []).append(batch)
        self._buffered_value_count += _estimate_batch_size(batch)
        if not device.get_pending_candidates():
            return self._release_batches(batch.device)
        return self.flush() if self._buffered_value_count > _MAX_BUFFERED_VALUES else []

    def release_overdue_batches(self, now_s: float) -> list[Batch]:
        """Release the buffered batches, without unclassified candidates, if timed out at `now_s`."""
        if not self._buffered or self._buffered_since_s is None:
            self._buffered_since_s = now_s if self._buffered else None
        elif now_s - self._buffered_since_s >= COUNTER_PARAMETERS.buffer_timeout_s:
            self._buffered_since_s = None
            return [*self._release_batches(name) for name in list(self._buffered)]
        return []

    def flush(self) -> list[Batch]:
        """Classify all pending candidates from the samples so far, and release all buffered batches."""
        for name in self._buffered:
            for candidate in self._devices[name].get_pending_candidates().values():
                candidate.classify_column()
        return [*self._release_batches(name) for name in list(self._buffered)]

    def _release_batches(self, name: str | None) -> list[Batch]:
        batches = self._buffered.pop(name)
        self._buffered_value_count -= sum(map(_estimate_batch_size, batches))
        device = self._devices.get(name) or _DeviceCandidates()
        if not device.get_pending_candidates():
            device.reclassify_if_only_counters()
        return [*self._remove_counters(batch, device) for batch in batches]

    def _remove_counters(self, batch: Batch, device: _DeviceCandidates) -> list[Batch]:
        # Beyond _MAX_CANDIDATES, a column is classified by its name alone.
        candidates = {
            name: device.candidates.get(name) or _CounterCandidate(is_total, is_counter=is_total_name(name))
            for name, is_total in self._find_candidates(batch).items()
        }
        totals = {
            name: batch.values[:, batch.channels.index(name)].copy()
            for name, candidate in candidates.items()
            if candidate.is_total and candidate.is_counter is not False
        }
        dropped = [
            name
            for name, candidate in candidates.items()
            if candidate.is_counter is not False
            and self._mask_counter_values(name, candidate, batch.values[:, batch.channels.index(name)])
        ]
        for name, values in totals.items():
            # The values from its reclassification onward belong to the channel.
            values[~np.isnan(batch.values[:, batch.channels.index(name)])] = np.nan
        kept_columns = [column for column, name in enumerate(batch.channels) if name not in dropped]
        if dropped:
            channels = tuple(batch.channels[column] for column in kept_columns)
            batch = Batch(batch.device, channels, batch.values[:, kept_columns], batch.times, batch.labels)
        has_value = ~np.isnan(batch.values).all(axis=1)
        counters = {
            name: candidates[name].select_total_values(values, has_value) for name, values in totals.items()
        }
        for name, candidate in device.candidates.items():
            if name not in counters and not math.isnan(candidate.deferred_value):
                counters[name] = candidate.select_total_values(np.full(len(batch), np.nan), has_value)
        return [replace(kept, counters=counters) for kept in _drop_empty_rows(batch, has_value)]

    def _mask_counter_values(self, name: str, candidate: _CounterCandidate, values: Floats) -> bool:
        """Set the leading counter values in `values` to NaN, and return whether all were masked."""
        masked_count = candidate.count_monotonic_values(values) if candidate.is_counter else len(values)
        values[:masked_count] = np.nan
        if masked_count < len(values):
            self._diagnostics.record_inference(
                name, "a channel after all", "it no longer only goes up", "ignore"
            )
        elif candidate.is_total:
            self._diagnostics.record_inference(name, "not a channel", "it is a running total", "keep")
        elif candidate.is_counter:
            self._diagnostics.record_inference(
                name, "not a channel", "it goes up in even steps, like a counter", "keep"
            )
        else:
            self._diagnostics.record_inference(name, "left out at first", "it may be a counter", "keep")
        return masked_count == len(values)

    def _find_candidates(self, batch: Batch) -> dict[str, bool]:
        """Map each counter candidate in `batch` to whether it may be a running total."""
        channels = batch.channels
        names = self._candidate_cache.get(channels)
        if names is None:
            if self._cached_name_count > MAX_TRACKED_CHANNELS:
                self._candidate_cache, self._cached_name_count = {}, 0
            self._cached_name_count += len(channels) + _CACHE_ENTRY_OVERHEAD_NAMES
            names = self._candidate_cache[channels] = {
                name: is_total
                for name in channels
                if (
                    (is_total := is_total_name(name) or has_total_hint(name))
                    or self._roles.is_counter_candidate(name)
                )
                and not self._roles.is_kept(name)
            }
        if detected := self._detected_totals.get(batch.device):
            return names | {name: True for name in detected if name in channels}
        return names

    def _register_candidates(self, name: str | None, candidates: dict[str, bool]) -> _DeviceCandidates:
        device = self._devices.get(name) or _DeviceCandidates()
        self._plain_channels.pop(name, None)
        for channel, is_total in candidates.items():
            if channel not in device.candidates and self._candidate_count < _MAX_CANDIDATES:
                self._candidate_count += 1
                self._devices[name] = device
                device.candidates[channel] = _CounterCandidate(is_total, has_total_hint(channel))
        return device


def _estimate_batch_size(batch: Batch) -> int:
    """Return the memory use of `batch` in float64 values, including 64 for object overhead."""
    return batch.values.size + 64


def _drop_empty_rows(batch: Batch, has_value: Bools) -> list[Batch]:
    if has_value.all():
        return [batch]
    times = None if batch.times is None else batch.times[has_value]
    labels = batch.labels and [
        label for label, is_kept in zip(batch.labels, has_value, strict=True) if is_kept
    ]
    return (
        [Batch(batch.device, batch.channels, batch.values[has_value], times, labels)]
        if has_value.any()
        else []
    )
