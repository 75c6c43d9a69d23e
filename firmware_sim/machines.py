"""Machines with known modes. Days and weeks follow Unix time, in UTC.

>>> samples = Pump(seed=1, rate_hz=0.1).read_for(6 * 3600)
>>> samples.values.shape, sorted(set(samples.modes.tolist()))
((2160, 6), ['high load', 'idle', 'running'])
"""

import itertools
from collections.abc import Iterator
from typing import override

import numpy as np
from numpy.typing import NDArray

from firmware_sim.board import DAY_S, WEEK_S, Board, Sensor

_MINUTE_S = 60.0
_HOUR_S = 3600.0
# The Unix epoch fell on a Thursday.
_SATURDAY_S = 2 * DAY_S


class Pump(Board):
    """A pump with longer idle periods at weekends, and a one-hour flush at 02:00 each Sunday."""

    sensors = frozendict(
        current_a=Sensor(0.12, 2, cutoff=0),
        vibration_mm_s=Sensor(0.09, 2, cutoff=0),
        pressure_bar=Sensor(0.04, 2, lag_s=1.5, cutoff=0),
        flow_m3_h=Sensor(0.45, 1, lag_s=2, cutoff=3),
        bearing_c=Sensor(0.35, 1, lag_s=6, daily_swing=0.6),
        supply_v=Sensor(1.1, 1, daily_swing=-0.8),
    )
    centres = frozendict(
        {
            "idle": (0.6, 0.35, 1.0, 0.0, 31.0, 231.0),
            "running": (8.4, 2.1, 4.2, 32.0, 44.0, 230.0),
            "high load": (12.9, 3.4, 5.6, 47.0, 53.0, 229.0),
            "flush": (6.0, 4.6, 2.1, 58.0, 38.0, 230.0),
        }
    )

    @override
    def schedule(self, start_s: float, random: np.random.Generator) -> Iterator[tuple[str, float]]:
        now_s = start_s
        flush_s = start_s + (_SATURDAY_S + DAY_S + 2 * _HOUR_S - start_s) % WEEK_S
        for mode, minutes in itertools.cycle(
            [("running", 14), ("high load", 9), ("running", 8), ("idle", 13)]
        ):
            is_weekend = (now_s - _SATURDAY_S) % WEEK_S < 2 * DAY_S
            duration_factor = 2.5 if mode == "idle" and is_weekend else 1.0
            now_s += minutes * _MINUTE_S * duration_factor * random.uniform(0.6, 1.4)
            yield mode, min(now_s, flush_s)
            if now_s >= flush_s:
                now_s = flush_s + _HOUR_S
                flush_s += WEEK_S
                yield "flush", now_s


class ColdRoom(Board):
    """A cold room with a compressor cycle, periodic door openings, and a defrost every six hours."""

    sensors = frozendict(
        air_c=Sensor(0.18, 1, lag_s=6, daily_swing=0.15),
        coil_c=Sensor(0.4, 1, lag_s=5),
        compressor_a=Sensor(0.1, 2, cutoff=0),
        humidity=Sensor(0.9, 0, lag_s=4, daily_swing=-0.6),
        door=Sensor(0.0, 0, lag_s=0.001),
    )
    centres = frozendict(
        {
            "resting": (3.8, 2.0, 0.4, 86.0, 0.0),
            "cooling": (2.9, -7.5, 6.2, 81.0, 0.0),
            "door open": (6.4, -5.0, 6.8, 93.0, 1.0),
            "defrost": (5.2, 12.0, 0.4, 95.0, 0.0),
        }
    )

    @override
    def schedule(self, start_s: float, random: np.random.Generator) -> Iterator[tuple[str, float]]:
        now_s = start_s
        defrost_s = start_s + random.uniform(1, 2) * _HOUR_S
        for mode, minutes in itertools.cycle(
            [("resting", 18), ("cooling", 14), ("resting", 12), ("door open", 5), ("cooling", 16)]
        ):
            now_s += minutes * _MINUTE_S * random.uniform(0.7, 1.3)
            yield mode, now_s
            if now_s >= defrost_s:
                now_s += 25 * _MINUTE_S
                defrost_s += 6 * _HOUR_S
                yield "defrost", now_s


class Greenhouse(Board):
    """A greenhouse with a daily schedule: night, day, misting in the morning, and venting after noon."""

    sensors = frozendict(
        temp_c=Sensor(0.3, 1, lag_s=30, daily_swing=0.5),
        rh=Sensor(1.1, 1, lag_s=20, daily_swing=-1.0),
        light_klx=Sensor(0.9, 1, lag_s=20, cutoff=5),
        co2_ppm=Sensor(14, 0, lag_s=30),
        pressure_pa=Sensor(9, 0, daily_swing=25),
    )
    centres = frozendict(
        {
            "night": (16.0, 82.0, 0.0, 780.0, 101_325.0),
            "day": (24.0, 66.0, 32.0, 560.0, 101_325.0),
            "misting": (20.5, 94.0, 27.0, 600.0, 101_325.0),
            "venting": (28.0, 48.0, 46.0, 420.0, 101_325.0),
        }
    )

    @override
    def schedule(self, start_s: float, random: np.random.Generator) -> Iterator[tuple[str, float]]:
        daily_schedule = [
            ("night", 6),
            ("day", 8),
            ("misting", 9.5),
            ("day", 12),
            ("venting", 15.5),
            ("day", 19),
        ]
        for day in itertools.count(int(start_s // DAY_S)):
            for mode, until_hour in daily_schedule:
                until_s = day * DAY_S + (until_hour + random.uniform(-0.25, 0.25)) * _HOUR_S
                if until_s > start_s:
                    yield mode, until_s


class Compressor(Board):
    """A screw air compressor under load/unload control, which stops after running unloaded for a while."""

    sensors = frozendict(
        power_kw=Sensor(0.25, 2, cutoff=0),
        sump_bar=Sensor(0.07, 2, lag_s=3, cutoff=0.4),
        line_bar=Sensor(0.12, 2, lag_s=5),
        oil_c=Sensor(0.7, 1, lag_s=8, daily_swing=0.8),
    )
    centres = frozendict(
        loaded=(22.0, 7.9, 7.1, 84.0),
        unloaded=(6.5, 2.2, 7.6, 74.0),
        stopped=(0.8, 0.0, 7.0, 61.0),
    )
    counters = frozendict(energy_kwh="power_kw")

    @override
    def schedule(self, start_s: float, random: np.random.Generator) -> Iterator[tuple[str, float]]:
        now_s = start_s
        for mode, minutes in itertools.cycle([("loaded", 22), ("unloaded", 14), ("stopped", 24)]):
            now_s += minutes * _MINUTE_S * random.uniform(0.85, 1.15)
            yield mode, now_s


class VariableSpeedPump(Board):
    """A pump whose speed follows the demand, from 60% to 100%, and which stops for a few hours each night.

    By the affinity laws, flow is proportional to the speed, pressure to its square and power to its cube.
    The centre of "running" is at full speed.
    """

    sensors = frozendict(
        speed_hz=Sensor(0.05, 2, lag_s=2, cutoff=1),
        flow_m3_h=Sensor(0.5, 1, lag_s=2, cutoff=3),
        pressure_bar=Sensor(0.03, 2, lag_s=2, cutoff=0.2),
        power_kw=Sensor(0.06, 2, lag_s=2, cutoff=0.4),
        vibration_mm_s=Sensor(0.07, 2, lag_s=2, cutoff=0.4),
    )
    centres = frozendict(running=(50.0, 60.0, 5.0, 11.0, 2.6), stopped=(0.0, 0.0, 0.0, 0.0, 0.0))
    counters = frozendict(energy_kwh="power_kw")

    _SPEED_EXPONENTS = (1, 1, 2, 3, 1)
    # The periods have no common multiple within a year, so the demand does not repeat.
    _DEMAND_PERIODS_S = (DAY_S, 11_243.0, 2_903.0)
    _DEMAND_AMPLITUDES = (0.07, 0.08, 0.05)

    def __init__(self, seed: int = 0, rate_hz: float = 1.0, start_s: float = 0.0) -> None:
        super().__init__(seed, rate_hz, start_s)
        self._demand_phases = np.random.default_rng(seed).random(len(self._DEMAND_PERIODS_S))

    @override
    def schedule(self, start_s: float, random: np.random.Generator) -> Iterator[tuple[str, float]]:
        for day in itertools.count(int(start_s // DAY_S)):
            for mode, until_hour in (("running", 1), ("stopped", 4.5)):
                until_s = day * DAY_S + (until_hour + random.uniform(-0.25, 0.25)) * _HOUR_S
                if until_s > start_s:
                    yield mode, until_s

    @override
    def modulate_values(self, times: NDArray[np.float64], values: NDArray[np.float64]) -> None:
        waves = np.sin(2 * np.pi * (times[:, None] / self._DEMAND_PERIODS_S + self._demand_phases))
        speed_fraction = 1 + ((waves - 1) * self._DEMAND_AMPLITUDES).sum(axis=1, keepdims=True)
        values *= speed_fraction**self._SPEED_EXPONENTS
