"""Synthetic streams with known states, in time order. Each seed also draws the machine's levels and rates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from summaries.core.microclusters import Floats, Ints
from summaries.units import DAY_S


class StateStream(NamedTuple):
    values: Floats
    labels: Ints
    period_s: float


def _draw_states(rng, state_count: int, mean_dwell: float, reading_count: int) -> Ints:
    """Visit the states in a new random order in each cycle, with dwells of 0.5 to 1.5 times `mean_dwell`."""
    cycle_count = int(2 * reading_count / (mean_dwell * state_count)) + 2
    visits = np.concatenate([rng.permutation(state_count) for _ in range(cycle_count)])
    dwells = (mean_dwell * rng.uniform(0.5, 1.5, len(visits))).round().astype(int)
    return visits.repeat(dwells)[:reading_count]


def _smooth_values(values: Floats, time_constant: float) -> Floats:
    """Apply a first-order lag of `time_constant` readings to the (n,) `values`."""
    kernel = np.exp(-np.arange(int(6 * time_constant) + 1) / time_constant)
    return np.convolve(np.pad(values, (len(kernel) - 1, 0), "edge"), kernel / kernel.sum(), "valid")


def _draw_drift(rng, reading_count: int, time_constant: float) -> Floats:
    """Return an Ornstein-Uhlenbeck process with unit variance."""
    warm_up_count = int(6 * time_constant)
    noise = rng.normal(0, np.sqrt(2 * time_constant), reading_count + warm_up_count)
    return _smooth_values(noise, time_constant)[warm_up_count:]


def make_variance_states(rng) -> StateStream:
    state_count, channel_count = rng.integers(2, 5), rng.integers(1, 4)
    labels = _draw_states(rng, state_count, rng.uniform(300, 1200), 15_000)
    deviations = np.cumprod(rng.uniform(2, 3.5, state_count))[:, None] * rng.uniform(0.8, 1.2, channel_count)
    return StateStream(rng.normal(50, deviations[labels]), labels, 0.1)


def make_oscillations(rng) -> StateStream:
    state_count, channel_count = rng.integers(2, 5), rng.integers(1, 4)
    labels = _draw_states(rng, state_count, rng.uniform(600, 1500), 15_000)
    periods = rng.uniform(3, 5) * np.cumprod(rng.uniform(1.7, 2.3, state_count))
    phase = np.cumsum(2 * np.pi / periods[labels])[:, None] + rng.uniform(0, 6, channel_count)
    values = rng.uniform(0.7, 1.4, (state_count, channel_count))[labels] * np.sin(phase)
    return StateStream(values + rng.normal(0, rng.uniform(0.02, 0.1), values.shape), labels, 0.02)


def make_levels_over_decades(rng) -> StateStream:
    state_count = rng.integers(3, 7)
    labels = _draw_states(rng, state_count, rng.uniform(50, 400), 20_000)
    levels_w = rng.uniform(2, 20) * np.cumprod(rng.uniform(2, 5, state_count))
    noise = 0.05 * _draw_drift(rng, len(labels), rng.uniform(5, 200)) + rng.normal(0, 0.02, len(labels))
    return StateStream((levels_w[labels] * np.exp(noise)).round(1)[:, None], labels, 3)


def make_plc_steps(rng) -> StateStream:
    """Generate a fixed cycle of short steps, with binary valves and analog values that lag."""
    state_count = rng.integers(4, 9)
    dwells = np.tile(rng.integers(6, 40, state_count), 400) + rng.integers(0, 3, 400 * state_count)
    labels = np.tile(np.arange(state_count), 400).repeat(dwells)[:15_000]
    valves = (rng.permutation(16)[:state_count, None] >> np.arange(4) & 1)[labels, : rng.integers(0, 5)]
    analog = [
        _smooth_values(10.0 * rng.permutation(state_count)[labels], rng.uniform(0.2, 0.8)) for _ in range(2)
    ]
    return StateStream(np.c_[valves, rng.normal(np.transpose(analog), 0.8)], labels, 1)


def make_ramps(rng) -> StateStream:
    """Generate a drive that ramps between set points, with a winding that warms slowly."""
    state_count, ramp_length = rng.integers(2, 5), rng.integers(5, 40)
    labels = _draw_states(rng, state_count, rng.uniform(300, 800), 20_000)
    set_points = np.linspace(0, 50, state_count)[labels]
    speed = np.convolve(np.pad(set_points, (ramp_length - 1, 0), "edge"), np.ones(ramp_length), "valid")
    speed /= ramp_length
    current = 0.2 * speed + 0.004 * speed**2
    values = np.c_[speed, current, 25 + 2 * _smooth_values(current, rng.uniform(100, 900))]
    return StateStream(rng.normal(values, [0.2, 0.3, 0.1]), labels, 1)


def make_variable_speed_drive(rng) -> StateStream:
    """Generate a drive that is off or follows a varying demand, with a coarsely rounded current."""
    labels = _draw_states(rng, 2, rng.uniform(30, 400), 20_000)
    demand = _draw_drift(rng, len(labels), np.exp(rng.uniform(-1, 4)))
    speed_hz = labels * (37 + 13 * np.tanh(0.6 * demand) + rng.normal(0, 0.1, len(labels)))
    current_a = rng.uniform(5, 15) * (speed_hz / 50) ** 2
    flow = speed_hz * rng.normal(2, 0.04, len(labels))
    return StateStream(np.c_[speed_hz, current_a.round(), flow][:, : rng.integers(2, 4)], labels, 60)


def make_varying_vibration(rng) -> StateStream:
    """Generate one state, whose amplitude and frequency follow a speed that varies over a range."""
    speed = 1 + rng.uniform(0.2, 0.5) * np.tanh(0.6 * _draw_drift(rng, 20_000, rng.uniform(200, 1200)))
    phase = np.cumsum(speed * rng.uniform(0.1, 1))[:, None] + rng.uniform(0, 6, rng.integers(1, 4))
    return StateStream(speed[:, None] ** 2 * rng.normal(np.sin(phase), 0.2), np.zeros(len(speed), int), 0.01)


def make_drifting_room(rng) -> StateStream:
    """Generate a room whose air drifts, and whose light is on while it is occupied."""
    days = np.arange(12 * 1440) / 1440
    arrivals, departures = rng.normal([[0.35], [0.72]], 0.02, (2, 12))[:, days.astype(int)]
    labels = ((days % 1 > arrivals) & (days % 1 < departures) & (days % 7 < 5)).astype(int)
    drifts = [_draw_drift(rng, len(days), time_constant) for time_constant in (1500, 2000, 200)]
    temp_c = 20 + drifts[0] + 1.5 * _smooth_values(labels, 120) + 0.5 * np.sin(2 * np.pi * days)
    daylight = rng.uniform(20, 120) * np.sin(2 * np.pi * (days - 0.25)).clip(0) * np.exp(0.3 * drifts[2])
    co2 = 430 + rng.uniform(300, 900) * _smooth_values(labels, 60)
    values = np.c_[temp_c, 35 + 5 * drifts[1], 420 * labels + daylight, co2]
    return StateStream(rng.normal(values, [0.02, 0.1, 3, 8]).round(2), labels, 60)


def make_empty_room(rng) -> StateStream:
    days = np.arange(10 * 1440) / 1440
    drifts = [_draw_drift(rng, len(days), rng.uniform(300, 2000)) for _ in range(rng.integers(2, 5))]
    values = np.transpose(drifts) + np.sin(2 * np.pi * days)[:, None] * rng.uniform(-1, 1, len(drifts))
    return StateStream(rng.normal(values, 0.03).round(2), np.zeros(len(days), int), 60)


def make_wearable(rng) -> StateStream:
    """Generate an accelerometer in two postures and several gaits, each visited only a few times."""
    state_count = rng.integers(4, 7)
    labels = _draw_states(rng, state_count, rng.uniform(900, 2000), 18_000)
    gravity = rng.normal([0, 0, 1], np.where(np.arange(state_count) == 0, 1.5, 0.2)[:, None])
    gravity *= 9.8 / np.linalg.norm(gravity, axis=1, keepdims=True)
    amplitudes = np.r_[0, 0, np.cumprod(rng.uniform(1.5, 2.2, state_count - 2))][:, None]
    amplitudes = amplitudes * rng.uniform(0.5, 1.5, (state_count, 3))
    cadence_hz = rng.uniform(1, 3, state_count)[labels] * (1 + 0.05 * _draw_drift(rng, len(labels), 100))
    phase = np.cumsum(2 * np.pi * cadence_hz / 50)[:, None] + rng.uniform(0, 6, (state_count, 3))[labels]
    stride = np.sin(phase) + 0.4 * np.sin(2 * phase + 1) + rng.normal(0, 0.2, phase.shape)
    stride *= 1 + 0.12 * _draw_drift(rng, len(labels), 80)[:, None]
    sway = 0.15 * np.transpose([_draw_drift(rng, len(labels), 300) for _ in range(3)])
    return StateStream(rng.normal(gravity[labels] + amplitudes[labels] * stride + sway, 0.05), labels, 0.02)


def make_solar_plant(rng) -> StateStream:
    period_s = rng.choice([60, 300, 900])
    days = np.arange(0, min(30 * DAY_S, 15_000 * period_s), period_s) / DAY_S
    elevation = (np.sin(2 * np.pi * (days - 0.25)) + rng.uniform(-0.3, 0.3)).clip(0)
    clouds = 1 / (1 + np.exp(-1 - rng.uniform(0.3, 2) * _draw_drift(rng, len(days), 7200 / period_s)))
    irradiance = 900 * elevation**1.2 * clouds
    ambient_c = 18 + 5 * np.sin(2 * np.pi * (days - 0.35)) + 2 * _draw_drift(rng, len(days), DAY_S / period_s)
    power_kw = irradiance * rng.normal(0.02, 0.0004, len(days))
    values = np.c_[power_kw, irradiance, rng.normal(np.c_[ambient_c + 0.03 * irradiance, ambient_c], 0.2)]
    return StateStream(values[:, : rng.integers(1, 5)].round(2), (elevation > 0).astype(int), period_s)


STATE_STREAMS: dict[str, Callable[[np.random.Generator], StateStream]] = {
    "variance": make_variance_states,
    "oscillation": make_oscillations,
    "levels over decades": make_levels_over_decades,
    "PLC steps": make_plc_steps,
    "ramps": make_ramps,
    "variable speed": make_variable_speed_drive,
    "varying vibration": make_varying_vibration,
    "drifting room": make_drifting_room,
    "empty room": make_empty_room,
    "wearable": make_wearable,
    "solar": make_solar_plant,
}
