"""Outlier detection among peers: biases injected into simulated fleets and a real one."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.results import BenchmarkResult
from firmware_sim import Bias, ColdRoom, Greenhouse, Pump
from summaries.units import DAY_S, HOUR_S, WEEK_S
from tests.support.fleet import analyze_reports, replay_to_reports

_FLEET_SIZE, _SEED_COUNT = 20, 20
_START_S = 19_700 * DAY_S
_BIAS_IN_NOISE = 4
_BIASES_IN_DEVIATIONS = 0.5, 1.0, 2.0
_BEIJING_HOURS = 24 * 365


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    yield from _measure_simulated_fleets()
    if data_directory:
        yield from _measure_beijing_fleet(pd.read_csv(data_directory / "streams/beijing_fleet.csv.gz"))


def _generate_daily_reports(name: str, board):
    samples = board.read_for(DAY_S)
    log = pd.DataFrame(samples.values, columns=samples.channels).assign(time=samples.times)
    return replay_to_reports(name, log, report_interval_s=3 * HOUR_S)


def _measure_simulated_fleets() -> Iterator[BenchmarkResult]:
    identified_count, classified_count, false_positive_count = 0, 0, 0
    for seed in range(_SEED_COUNT):
        rng, board_class = np.random.default_rng(seed), (Pump, ColdRoom, Greenhouse)[seed % 3]
        boards = {
            f"g{index}": board_class(_FLEET_SIZE * seed + index, 1 / 120, _START_S)
            for index in range(_FLEET_SIZE)
        }
        faulty_gateway = f"g{rng.integers(_FLEET_SIZE)}"
        channel = rng.choice([name for name, sensor in board_class.sensors.items() if sensor.noise])
        bias = rng.choice([-1, 1]) * _BIAS_IN_NOISE * board_class.sensors[channel].noise
        has_late_onset = seed % 2
        boards[faulty_gateway].inject(Bias(channel, bias, after_s=has_late_onset * 15 * HOUR_S))
        first, *others = analyze_reports(
            {name: _generate_daily_reports(name, board) for name, board in boards.items()}
        ).summary.streams
        identified_count += (
            first.gateway == faulty_gateway and first.oddness > 1 and first.blame[0].channel == channel
        )
        classified_count += first.verdict == ("has_changed" if has_late_onset else "always_different")
        false_positive_count += sum(stream.oddness > 1 for stream in others)
    yield BenchmarkResult(
        f"Fleets of {_FLEET_SIZE}, one channel of one member off by {_BIAS_IN_NOISE} times its noise: "
        "it ranks first and the channel is named",
        f"{identified_count} of {_SEED_COUNT}",
        target="19",
        is_met=identified_count >= 19,
    )
    yield BenchmarkResult(
        'The same: "always different" told from "has changed"; healthy members called odd',
        f"{classified_count} of {_SEED_COUNT}; {false_positive_count} of {_SEED_COUNT * (_FLEET_SIZE - 1)}",
    )


def _measure_beijing_fleet(frame: pd.DataFrame) -> Iterator[BenchmarkResult]:
    """Bias each channel of `frame` in turn, at a different station, over the last year in weekly reports."""
    logs = {name: rows.drop(columns="device").tail(_BEIJING_HOURS) for name, rows in frame.groupby("device")}
    reports = {name: replay_to_reports(name, log, WEEK_S) for name, log in logs.items()}
    outlier_count = sum(stream.oddness > 1 for stream in analyze_reports(reports).summary.streams)
    yield BenchmarkResult("Beijing's stations as they are: called odd", f"{outlier_count} of {len(logs)}")
    channels = frame.columns.drop(["time", "device"])
    for deviations in _BIASES_IN_DEVIATIONS:
        missed_channels, flagged_count = [], 0
        for station, channel in zip(logs, channels, strict=False):
            log = logs[station].copy()
            log[channel] += deviations * frame[channel].std()
            streams = analyze_reports(
                reports | {station: replay_to_reports(station, log, WEEK_S)}
            ).summary.streams
            biased = next(stream for stream in streams if stream.gateway == station)
            is_channel_named = biased.blame[0].channel == channel
            flagged_count += is_channel_named and biased.oddness > 1
            if biased is not streams[0] or not is_channel_named:
                missed_channels.append(channel)
        identified_text = f"{len(channels) - len(missed_channels)} of {len(channels)}" + "".join(
            f", not {name}" for name in missed_channels
        )
        yield BenchmarkResult(
            f"A bias of {deviations} sd in each channel in turn, at one Beijing station: both come first; "
            "it is called odd for that channel, at any rank",
            f"{identified_text}; {flagged_count}",
            # A smaller bias is within the stations' real differences in most channels.
            target="named" if deviations >= 1 else "",
            is_met=not missed_channels if deviations >= 1 else None,
        )
