"""The peer comparison under defaults: real fleets, as they are and with planted faults, and compressors."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.results import BenchmarkResult
from collector.analysis.fleet_analysis import StreamSummary
from summaries.units import DAY_S, HOUR_S
from tests.support.fleet import analyze_reports, replay_to_reports

_WEAK_INVERTERS = frozenset({"bvBOhCH3iADSZry", "1BY6WEcLGh8j5v7"})
_POWER_CHANNELS = ("dc_power", "ac_power")
_COMPRESSOR_PERIOD_S, _COMPRESSOR_DAYS = 30, 7
_START_S = 19_700 * DAY_S


class _Fault(NamedTuple):
    channels: tuple[str, ...]
    gain: float = 1.0
    bias: float = 0.0
    onset: float = 0.0
    """The fraction of the log before the fault."""

    def __str__(self) -> str:
        size = f"{self.bias:+g}" if self.bias else f"×{self.gain:g}"
        return f"{self.channels[0]} {size}{' late' if self.onset else ''}"


_INVERTER_FAULTS = (
    _Fault(_POWER_CHANNELS, 0.88),
    _Fault(_POWER_CHANNELS, 0.8, onset=0.7),
    _Fault(_POWER_CHANNELS, 0.0, onset=0.85),
    _Fault(("ac_power",), 0.93),
    _Fault(("irradiation",), 1.2, onset=0.5),
    _Fault(("module_temperature",), bias=5),
)
_STATION_FAULTS = (
    _Fault(("pm10",), 1.6),
    _Fault(("pm25",), 0.6, onset=0.5),
    _Fault(("co",), 2.0, onset=0.7),
    _Fault(("so2",), 0.3),
    _Fault(("temp",), bias=5, onset=0.5),
    _Fault(("dewp",), bias=-6),
)


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    yield _measure_compressors()
    if not data_directory:
        return
    plant = pd.read_csv(data_directory / "fleets/plant_1.csv.gz").drop(columns="anomaly")
    yield _measure_known_outliers(
        "22 solar inverters, two of them weak", plant, _WEAK_INVERTERS, _POWER_CHANNELS, 1
    )
    beijing = pd.read_csv(data_directory / "streams/beijing_fleet.csv.gz")
    yield _measure_known_outliers("Beijing's 12 stations", beijing, frozenset({"dingling"}), ("no2",), 3)
    # No constant was chosen with faults planted in these periods.
    yield _measure_planted_faults(
        "the inverters' last 17 days", plant[plant.time >= "2020-06-01"], _INVERTER_FAULTS
    )
    yield _measure_planted_faults(
        "Beijing's last year", beijing[beijing.time >= "2016-03-01"], _STATION_FAULTS
    )


def _describe_outliers(streams: Sequence[StreamSummary]) -> str:
    return "; ".join(
        f"{stream.device or stream.gateway} {stream.oddness:.2f} ({stream.blame[0].description})"
        for stream in streams
        if stream.oddness > 1
    )


def _measure_known_outliers(
    title: str, log: pd.DataFrame, devices: frozenset[str], channels: Sequence[str], max_other_count: int
) -> BenchmarkResult:
    streams = analyze_reports({"gateway": replay_to_reports("gateway", log)}).summary.streams
    outliers = [stream for stream in streams if stream.oddness > 1]
    named = {stream.device for stream in outliers[: len(devices)] if stream.blame[0].channel in channels}
    return BenchmarkResult(
        f"{title}, as the streams of one gateway: called odd",
        _describe_outliers(streams),
        target=f"{' and '.join(sorted(devices))} first, and at most {max_other_count} more",
        is_met=named == devices and len(outliers) <= len(devices) + max_other_count,
    )


def _measure_planted_faults(title: str, frame: pd.DataFrame, faults: Sequence[_Fault]) -> BenchmarkResult:
    """Plant each of `faults` in turn, each in another device that is not an outlier without it."""
    logs = {name: rows.drop(columns="device") for name, rows in frame.groupby("device")}
    reports = {name: replay_to_reports(name, log) for name, log in logs.items()}
    healthy = {stream.gateway for stream in analyze_reports(reports).summary.streams if stream.oddness <= 1}
    missed, false_count = [], 0
    for name, fault in zip(sorted(healthy), faults, strict=False):
        log = logs[name].astype(dict.fromkeys(fault.channels, float))
        faulty = log.index[int(fault.onset * len(log)) :], list(fault.channels)
        log.loc[faulty] = log.loc[faulty] * fault.gain + fault.bias
        streams = analyze_reports(reports | {name: replay_to_reports(name, log)}).summary.streams
        causes = {stream.gateway: stream.blame[0].channel for stream in streams if stream.oddness > 1}
        missed += [str(fault)] * (causes.get(name) not in fault.channels)
        false_count += len(causes.keys() & healthy - {name})
    missed_text = "".join(f", not {text}" for text in missed)
    return BenchmarkResult(
        f"Faults planted in {title}: called odd with the right channel; others newly called odd",
        f"{len(faults) - len(missed)} of {len(faults)}{missed_text}; {false_count}",
    )


def _simulate_compressor(seed: int, leak_fraction: float) -> pd.DataFrame:
    """Simulate a compressor that loads at 6 bar and stops at 7. A leak takes a fraction of its capacity."""
    random = np.random.default_rng(seed)
    elapsed_s = np.arange(0, _COMPRESSOR_DAYS * DAY_S, _COMPRESSOR_PERIOD_S)
    is_shift = np.abs(elapsed_s % DAY_S / HOUR_S - 12) < 5
    hourly_factors = random.lognormal(0, 0.25, 24 * _COMPRESSOR_DAYS)[(elapsed_s // HOUR_S).astype(int)]
    pressure, is_loaded, oil, readings = 6.5, False, 30.0, []
    for demand in ((0.1 + 0.35 * is_shift) * hourly_factors + leak_fraction).tolist():
        pressure += 0.15 * (is_loaded - demand)
        is_loaded = pressure < (7 if is_loaded else 6)
        oil += 0.05 * ((80 if is_loaded else 25) - oil)
        readings.append((28 * is_loaded, pressure, oil))
    noisy = random.normal(readings, (0.3, 0.02, 0.2)).round(2)
    return pd.DataFrame(noisy, columns=["current_a", "pressure_bar", "oil_c"]).assign(
        time=_START_S + elapsed_s
    )


def _measure_compressors() -> BenchmarkResult:
    logs = {f"healthy-{seed}": _simulate_compressor(seed, 0) for seed in range(4)}
    logs["leaking"] = _simulate_compressor(4, 0.12)
    streams = analyze_reports(
        {name: replay_to_reports(name, log) for name, log in logs.items()}
    ).summary.streams
    outliers = [(stream.gateway, stream.blame[0].channel) for stream in streams if stream.oddness > 1]
    return BenchmarkResult(
        "Five simulated compressors, one losing 12% of its capacity to a leak: called odd",
        _describe_outliers(streams),
        target="that one alone",
        is_met=outliers == [("leaking", "current_a")],
    )
