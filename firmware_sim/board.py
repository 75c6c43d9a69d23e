"""The base class of simulated boards: a mode schedule, sensor lag, a daily cycle, noise and rounding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from firmware_sim.faults import Fault
from transport.readings import Batch

DAY_S = 86_400.0
WEEK_S = 7 * DAY_S
# The standard deviation of a board's calibration error, relative to each sensor's noise.
_CALIBRATION_ERROR = 0.3
_COUNTER_DECIMALS = 3


@dataclass(frozen=True)
class Sensor:
    """The measurement model of one channel."""

    noise: float
    """The standard deviation of a reading."""
    decimals: int
    lag_s: float = 1.0
    """The time constant of the first-order response to a mode change."""
    daily_swing: float = 0.0
    """The amplitude of the daily cycle, which peaks at 15:00 UTC."""
    cutoff: float = -np.inf
    """A value below this threshold reads as 0, as with the low-flow cutoff of a flow meter."""


@dataclass(frozen=True, eq=False)
class Samples:
    """n readings of d channels, with their ground-truth modes."""

    channels: tuple[str, ...]
    times: NDArray[np.float64]
    values: NDArray[np.float64]
    """Shape (n, d). NaN is a missing value."""
    modes: NDArray[np.str_]
    """The name of the true mode of each reading."""
    counter_count: int = 0
    """How many of the last `channels` are running totals."""

    def __len__(self) -> int:
        return len(self.times)

    def to_batch(self, device: str | None = None, offset_s: float = 0.0) -> Batch:
        """Return the readings as a decoder would, with `offset_s` added to their times."""
        count = len(self.channels) - self.counter_count
        counters = dict(zip(self.channels[count:], self.values[:, count:].T, strict=True))
        values = np.ascontiguousarray(self.values[:, :count])
        return Batch(device, self.channels[:count], values, self.times + offset_s, counters=counters)


class _Segment(NamedTuple):
    """A time range in which the mode is constant."""

    mode_index: int
    previous_mode_index: int
    start_s: float
    end_s: float


class Board:
    """A simulated machine and its sensors.

    To simulate another machine, define `sensors`, `centres` and `schedule` in a subclass.

    Args:
        seed: The random seed. It determines the readings, independently of the batch sizes of `read`.
        rate_hz: The sampling rate.
        start_s: The Unix time of the first reading.
    """

    sensors: ClassVar[Mapping[str, Sensor]]
    centres: ClassVar[Mapping[str, tuple[float, ...]]]
    """Each mode's values, in the order of `sensors`."""
    counters: ClassVar[Mapping[str, str]] = frozendict()
    """For each running total, the channel that is its increase per hour."""

    def __init__(self, seed: int = 0, rate_hz: float = 1.0, start_s: float = 0.0) -> None:
        self.channels = tuple(self.sensors)
        self.rate_hz = rate_hz
        self._start_s = start_s
        self._reading_count = 0
        self._faults: list[tuple[Fault, float]] = []
        self._schedule_offset_s = 0.0
        self._counter_totals = np.zeros((1, len(self.counters)))
        schedule_random, self._noise_random = np.random.default_rng(seed).spawn(2)
        self._noise = np.array([sensor.noise for sensor in self.sensors.values()])
        offset = _CALIBRATION_ERROR * self._noise * self._noise_random.standard_normal(len(self._noise))
        self._centres = np.array(list(self.centres.values())) + offset
        self._schedule = self.schedule(start_s, schedule_random)
        first_mode, until_s = next(self._schedule)
        first_index = self._get_mode_index(first_mode)
        self._segments = [_Segment(first_index, first_index, start_s, until_s)]

    def schedule(self, start_s: float, random: np.random.Generator) -> Iterator[tuple[str, float]]:
        """Yield an infinite sequence of (mode name, end time) from `start_s`, drawing from `random`."""
        raise NotImplementedError

    def modulate_values(self, times: NDArray[np.float64], values: NDArray[np.float64]) -> None:
        """Change the noise-free `values` at `times` in place. Override it for variation within a mode."""

    @property
    def modes(self) -> dict[str, dict[str, float]]:
        """The nominal centre of each mode, by mode and channel, without this board's calibration error."""
        return {name: dict(zip(self.channels, centre, strict=True)) for name, centre in self.centres.items()}

    @property
    def now_s(self) -> float:
        """The time of the next reading."""
        return self._start_s + self._reading_count / self.rate_hz

    def inject(self, fault: Fault) -> None:
        """Apply `fault` from `fault.after_s` seconds after the next reading.

        Raises:
            ValueError: The board lacks a channel or a mode that `fault` affects.
        """
        for kind, required, available in (
            ("channel", fault.required_channels, self.channels),
            ("mode", fault.required_modes, tuple(self.centres)),
        ):
            for name in required:
                if name not in available:
                    raise ValueError(f"There is no {kind} {name!r}; choose from {', '.join(available)}")
        self._faults.append((fault, self.now_s + fault.after_s))

    def repair(self) -> None:
        """Remove all injected faults."""
        self._faults.clear()

    def read_for(self, duration_s: float) -> Samples:
        """Return the readings of the next `duration_s` seconds."""
        return self.read(round(duration_s * self.rate_hz))

    def read(self, count: int) -> Samples:
        """Return the next `count` readings, omitting those in which a fault removed every value."""
        times = self._start_s + (self._reading_count + np.arange(count)) / self.rate_hz
        self._reading_count += count
        modes, values = self._advance_schedule(times)
        self.modulate_values(times, values)
        totals = self._advance_counters(values)
        daily_amplitudes = np.array([sensor.daily_swing for sensor in self.sensors.values()])
        values -= np.cos(2 * np.pi * (times[:, None] - 3 * 3600) / DAY_S) * daily_amplitudes
        values += self._noise * self._noise_random.standard_normal(values.shape)
        for fault, since_s in self._faults:
            fault.apply(self.channels, times - since_s, values)
        for column, sensor in enumerate(self.sensors.values()):
            channel_values = values[:, column]
            values[:, column] = np.where(channel_values < sensor.cutoff, 0.0, channel_values).round(
                sensor.decimals
            )
        has_values = ~np.isnan(values).all(axis=1)
        return Samples(
            (*self.channels, *self.counters),
            times[has_values],
            np.hstack([values, totals])[has_values],
            np.array(list(self.centres))[modes[has_values]],
            len(self.counters),
        )

    def _advance_counters(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Integrate the noise-free `values`, and return each running total at each of their rows."""
        hourly_rates = values[:, [self.channels.index(channel) for channel in self.counters.values()]]
        increases = np.maximum(hourly_rates, 0) / (3600 * self.rate_hz)
        totals = np.cumsum(np.vstack([self._counter_totals, increases]), axis=0)
        self._counter_totals = totals[-1:]
        return totals[1:].round(_COUNTER_DECIMALS)

    def _advance_schedule(self, times: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the mode index and the noise-free values at each of `times`."""
        while (last := self._segments[-1]).end_s <= self.now_s:
            mode, until_s = next(self._schedule)
            if (duration_s := until_s + self._schedule_offset_s - last.end_s) > 0:
                factor = math.prod(
                    fault.get_dwell_factor(mode)
                    for fault, since_s in self._faults
                    if 0 <= last.end_s - since_s < fault.for_s
                )
                self._schedule_offset_s += duration_s * (factor - 1)
                end_s = until_s + self._schedule_offset_s
                self._segments.append(
                    _Segment(self._get_mode_index(mode), last.mode_index, last.end_s, end_s)
                )
        modes, previous_modes, starts, _ = map(np.array, zip(*self._segments, strict=True))
        del self._segments[:-1]
        segment_indexes = np.searchsorted(starts, times, side="right") - 1
        lags_s = np.array([sensor.lag_s for sensor in self.sensors.values()])
        transient = np.exp((starts[segment_indexes] - times)[:, None] / lags_s)
        target = self._centres[modes[segment_indexes]]
        return modes[segment_indexes], target + (
            self._centres[previous_modes[segment_indexes]] - target
        ) * transient

    def _get_mode_index(self, mode: str) -> int:
        return list(self.centres).index(mode)
