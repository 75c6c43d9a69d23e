"""Event detection: the false event rate on healthy streams, and the detection rate and delay for faults."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from agent.settings.stream import StreamSettings
from agent.streams.processor import StreamProcessor
from benchmarks.results import BenchmarkResult
from firmware_sim import Bias, ColdRoom, Dropout, Greenhouse, Pump, Stuck, Wear
from summaries.units import DAY_S, HOUR_S, WEEK_S, format_duration

_BOARDS = Pump, ColdRoom, Greenhouse
# The memory budget of a gateway's only stream, and of one of 200 streams.
_SINGLE_STREAM_BYTES, _SHARED_STREAM_BYTES = 2**20, 60_000
_BLOCK_SIZE = 50_000
_ONSET_INDEX = 10
_FAULT_DURATION_S = 2 * HOUR_S

# The expected event kind, and a fault factory that takes a channel, its noise and its last healthy value.
_FAULTS = {
    "A step of 12 times a channel's noise": ("novelty", lambda name, noise, _: Bias(name, 12 * noise)),
    "A creep of 15 times the noise an hour": ("novelty", lambda name, noise, _: Wear(name, 15 * 24 * noise)),
    "A channel stuck at its last value": ("stuck", lambda name, _, last_value: Stuck(name, last_value)),
    "A channel that stops": ("silent", lambda name, *_: Dropout(name)),
}


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    yield _measure_false_events()
    for reading_interval_s in 1, 60:
        yield from _measure_simulated_faults(reading_interval_s)
    if data_directory:
        yield from _measure_real_streams(data_directory)


def _measure_false_events() -> BenchmarkResult:
    counts = []
    configurations = [
        (2, _SINGLE_STREAM_BYTES),
        (10, _SHARED_STREAM_BYTES),
        (60, _SINGLE_STREAM_BYTES),
        (300, _SHARED_STREAM_BYTES),
    ]
    for seed, (reading_interval_s, memory_bytes) in enumerate(configurations):
        for board in _BOARDS:
            samples = board(seed=seed, rate_hz=1 / reading_interval_s).read_for(2 * WEEK_S)
            events = _collect_raised_events(
                _create_processor(memory_bytes), samples.channels, samples.values, samples.times
            )
            counts.append(sum(event.raised_s >= WEEK_S for event in events))
    return BenchmarkResult(
        f"False events in the second of two healthy weeks, {len(counts)} simulated streams",
        f"{sum(counts)} in all; at most {max(counts)} a stream",
        target="at most 1 a stream",
        is_met=max(counts) <= 1,
    )


def _measure_simulated_faults(reading_interval_s: int) -> Iterator[BenchmarkResult]:
    delays = {title: [] for title in _FAULTS}
    for seed, board_class in enumerate(_BOARDS):
        board = board_class(seed=seed, rate_hz=1 / reading_interval_s)
        training, test = board.read_for(2.4 * DAY_S), board.read_for(_FAULT_DURATION_S)
        checkpoint = _train_checkpoint(training.channels, training.values, training.times)
        for column, (channel, sensor) in enumerate(board_class.sensors.items()):
            for title, (expected_kind, create_fault) in _FAULTS.items():
                last_value = test.values[_ONSET_INDEX - 1, column]
                if sensor.noise and (last_value or expected_kind != "stuck"):
                    fault = create_fault(channel, sensor.noise, last_value)
                    delays[title].append(
                        _measure_detection_delay(
                            checkpoint, training.channels, test.values, test.times, fault, expected_kind
                        )
                    )
    for title, fault_delays in delays.items():
        yield _summarize_detections(
            f"{title}, a reading every {format_duration(reading_interval_s)}", fault_delays
        )


def _measure_real_streams(data_directory: Path) -> Iterator[BenchmarkResult]:
    office = _read_log(data_directory / "streams/occupancy.csv.gz").drop(columns="label")
    yield _measure_event_rate("the occupancy log", [office])
    stations = _read_log(data_directory / "streams/beijing_fleet.csv.gz").groupby("device")
    yield _measure_event_rate(
        "the Beijing stations", [station.drop(columns="device") for _, station in stations]
    )
    channels, values, times_s = _split_frame(office)
    delays = []
    for start in range(4000, len(values) - 120, 2500):
        checkpoint = _train_checkpoint(channels, values[:start], times_s[:start])
        test = np.s_[start : start + 120]
        for channel, deviation in zip(channels, values.std(axis=0), strict=True):
            fault = Bias(channel, 4 * deviation)
            delays.append(
                _measure_detection_delay(checkpoint, channels, values[test], times_s[test], fault, "novelty")
            )
    yield _summarize_detections("A step of 4 of a channel's deviations, planted in the occupancy log", delays)


def _measure_event_rate(name, frames) -> BenchmarkResult:
    rates, silence_count, event_count = [], 0, 0
    for frame in frames:
        channels, values, times_s = _split_frame(frame)
        events = _collect_raised_events(_create_processor(), channels, values, times_s)
        rates.append(len(events) * WEEK_S / np.ptp(times_s))
        event_count += len(events)
        silence_count += sum(event.kind == "silent" for event in events)
    return BenchmarkResult(
        f"Events a stream-week on {name}",
        f"at most {max(rates):.2f}; {silence_count} of the {event_count} events are true gaps in the data",
        target="about 1 or fewer",
        is_met=max(rates) <= 1,
    )


def _summarize_detections(description, delays) -> BenchmarkResult:
    detected_delays = [delay for delay in delays if delay is not None]
    median_text = (
        f", after {format_duration(statistics.median(detected_delays))} (median)" if detected_delays else ""
    )
    return BenchmarkResult(
        description,
        f"{len(detected_delays)} of {len(delays)} raised with the right channel first{median_text}",
    )


def _measure_detection_delay(checkpoint, channels, values, times_s, fault, expected_kind):
    """Return the seconds until an `expected_kind` event ranks the channel of `fault` first, or None."""
    processor = _create_processor(start_s=times_s[0])
    processor.restore_state(checkpoint, None)
    faulty_values = values.copy()
    onset_s = times_s[_ONSET_INDEX]
    fault.apply(channels, times_s - onset_s, faulty_values)
    event = next(
        (
            event
            for event in _collect_raised_events(processor, channels, faulty_values, times_s)
            if event.kind == expected_kind
        ),
        None,
    )
    return event.raised_s - onset_s if event and next(iter(event.channels)) == fault.channel else None


def _train_checkpoint(channels, values, times_s) -> bytes:
    processor = _create_processor()
    _collect_raised_events(processor, channels, values, times_s)
    return processor.serialize_model()


def _create_processor(memory_bytes=_SINGLE_STREAM_BYTES, start_s=None) -> StreamProcessor:
    return StreamProcessor(
        None, StreamSettings(), memory_bytes=memory_bytes, read_ahead=True, source_time_s=start_s
    )


def _collect_raised_events(processor, channels, values, times_s):
    events = []
    for start in range(0, len(values), _BLOCK_SIZE):
        block = np.s_[start : start + _BLOCK_SIZE]
        processor.buffer_readings(channels, values[block], times_s[block])
        events += processor.advance_clock(times_s[block][-1])
        processor.close_interval(max_rows=1)
        processor.pop_reports()
    return [event for event in events if event.cleared_s is None and event.updated_s is None]


def _read_log(path) -> pd.DataFrame:
    return pd.read_csv(path, index_col="time", parse_dates=True)


def _split_frame(frame):
    return tuple(frame), frame.to_numpy(float), (frame.index - pd.Timestamp(0)).total_seconds().to_numpy()
