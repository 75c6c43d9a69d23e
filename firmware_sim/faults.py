"""Faults of a machine or its sensors, for `Board.inject`."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import override

import numpy as np
from numpy.typing import NDArray

type _Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Fault:
    """The base class of faults.

    Args:
        channel: The affected channel, or None for all channels.
        after_s: The delay from `Board.inject` to the start of the fault.
        for_s: The duration of the fault.
    """

    channel: str | None
    _: KW_ONLY
    after_s: float = 0.0
    for_s: float = math.inf

    @property
    def required_channels(self) -> tuple[str, ...]:
        return () if self.channel is None else (self.channel,)

    @property
    def required_modes(self) -> tuple[str, ...]:
        return ()

    def get_dwell_factor(self, mode: str) -> float:
        """Return the factor on the duration of a visit to `mode` that begins during the fault."""
        return 1.0

    def apply(self, channels: tuple[str, ...], age_s: _Floats, values: _Floats) -> None:
        """Modify `values` in place. `age_s` is the time of each row relative to the start of the fault."""
        is_active = (age_s >= 0) & (age_s < self.for_s)
        for column, name in enumerate(channels):
            if self.channel in (None, name):
                values[is_active, column] = self.distort(values[is_active, column], age_s[is_active])

    def distort(self, values: _Floats, age_s: _Floats) -> _Floats:
        """Return one channel's `values` with the fault applied, at `age_s` seconds after its start."""
        raise NotImplementedError


@dataclass(frozen=True)
class Bias(Fault):
    """A constant offset of `amount`, such as a damaged bearing causes in vibration."""

    amount: float

    @override
    def distort(self, values: _Floats, age_s: _Floats) -> _Floats:
        return values + self.amount


@dataclass(frozen=True)
class Wear(Fault):
    """A linear drift of `per_day` units per day."""

    per_day: float

    @override
    def distort(self, values: _Floats, age_s: _Floats) -> _Floats:
        return values + self.per_day * age_s / 86_400


@dataclass(frozen=True)
class Stuck(Fault):
    """A constant `value`. With an extreme `value` and a short `for_s`, it simulates a spike."""

    value: float

    @override
    def distort(self, values: _Floats, age_s: _Floats) -> _Floats:
        return np.full_like(values, self.value)


@dataclass(frozen=True)
class Dropout(Fault):
    """Missing values in `channel`. If `channel` is None, the board sends no readings."""

    channel: str | None = None

    @override
    def distort(self, values: _Floats, age_s: _Floats) -> _Floats:
        return np.full_like(values, np.nan)


@dataclass(frozen=True)
class _TimingFault(Fault):
    """Changes the durations of visits, and shifts the later schedule accordingly. Values stay normal."""

    channel: None = field(default=None, init=False)

    @override
    def distort(self, values: _Floats, age_s: _Floats) -> _Floats:
        return values


@dataclass(frozen=True)
class ShortCycling(_TimingFault):
    """Every visit lasts `factor` times as long, as when an air receiver has filled with condensate."""

    factor: float = 0.3

    def __post_init__(self) -> None:
        _validate_fraction("factor", self.factor)

    @override
    def get_dwell_factor(self, mode: str) -> float:
        return self.factor


@dataclass(frozen=True)
class AirLeak(_TimingFault):
    """A `Compressor` loses `fraction` of its spare capacity, so it loads for longer and rests for less."""

    fraction: float = 0.5

    def __post_init__(self) -> None:
        _validate_fraction("fraction", self.fraction)

    @property
    @override
    def required_modes(self) -> tuple[str, ...]:
        return "loaded", "stopped"

    @override
    def get_dwell_factor(self, mode: str) -> float:
        return {"loaded": 1 / (1 - self.fraction), "stopped": 1 / (1 + self.fraction)}.get(mode, 1.0)


@dataclass(frozen=True)
class Blockage(Fault):
    """A pump loses `fraction` of its flow. The flow can stay in its range, and be low only for the speed."""

    fraction: float = 0.15
    channel: str = field(default="flow_m3_h", kw_only=True)

    def __post_init__(self) -> None:
        _validate_fraction("fraction", self.fraction)

    @override
    def distort(self, values: _Floats, age_s: _Floats) -> _Floats:
        return values * (1 - self.fraction)


@dataclass(frozen=True)
class Cavitation(Fault):
    """A pump's pressure fluctuates irregularly, by up to `fraction` of its value, about the same mean."""

    fraction: float = 0.15
    channel: str = field(default="pressure_bar", kw_only=True)

    def __post_init__(self) -> None:
        _validate_fraction("fraction", self.fraction)

    @override
    def distort(self, values: _Floats, age_s: _Floats) -> _Floats:
        # An aliased chirp is noise that depends only on the time, and so not on the batch size.
        return values * (1 + self.fraction * np.sin(age_s**2))


def _validate_fraction(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise ValueError(f"{name} must be above 0 and below 1, not {value!r}")
