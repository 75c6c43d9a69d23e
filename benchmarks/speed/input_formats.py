"""The CPU time of reading a file in each input format, at two sizes, which shows any superlinear growth."""

import json
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.results import BenchmarkResult, measure_cpu_s
from benchmarks.speed.inputs import CHANNELS
from tests.support.protocols import START_S, encode_block, encode_payload, encode_sentence, encode_telegram
from transport.decoding import DecodeOptions
from transport.decoding.file_reader import read_file

READING_COUNTS = (3_000, 30_000)
MAX_GROWTH = 1.5
"""The limit for the time of a reading in the larger file, divided by that in the smaller."""

type Values = dict[str, float]


def format_json(time: datetime, values: Values) -> bytes:
    return json.dumps({"time": time.isoformat(), "device": "pump", **values}).encode() + b"\n"


def format_long_rows(time: datetime, values: Values) -> bytes:
    return "".join(f"{time.isoformat()},{name},{value}\n" for name, value in values.items()).encode()


def format_rows_with_units(time: datetime, values: Values) -> bytes:
    return f"{time.isoformat()},{' kW,'.join(map(str, values.values()))} kW\n".encode()


def format_pairs(time: datetime, values: Values) -> bytes:
    return f"{time.isoformat()} {' '.join(f'{name}={value}' for name, value in values.items())}\n".encode()


def format_pair_lines(time: datetime, values: Values) -> bytes:
    return "".join(f"{name}: {value} %\n" for name, value in values.items()).encode()


def format_influx_line(time: datetime, values: Values) -> bytes:
    fields = ",".join(f"{name}={value}" for name, value in values.items())
    return f"plant,device=pump {fields} {time.timestamp():.0f}000000000\n".encode()


def format_logged_message(time: datetime, values: Values) -> bytes:
    return f"{time.timestamp()} plant/pump {json.dumps(values)}\n".encode()


def format_sentences(time: datetime, values: Values) -> bytes:
    speed, course, angle, wind, *_ = values.values()
    position = encode_sentence(
        f"GPRMC,{time:%H%M%S},A,4807.038,N,01131.000,E,{speed},{course},{time:%d%m%y},,"
    )
    return position + encode_sentence(f"WIMWV,{angle},R,{wind},N,A")


def format_telegram(time: datetime, values: Values) -> bytes:
    return encode_telegram(values["current"], time=f"{time:%y%m%d%H%M%S}W")


def format_block(time: datetime, values: Values) -> bytes:
    labels = ("V", "I", "VPV", "PPV", "IL", "T")
    return encode_block(PID="0xA053", **dict(zip(labels, map(round, values.values()), strict=True)))


def format_sparkplug(time: datetime, values: Values) -> bytes:
    metrics = [{"name": name.encode(), "datatype": 9, "float": value} for name, value in values.items()]
    payload = encode_payload(*metrics, time_s=int(time.timestamp()))
    return f"spBv1.0/plant/DDATA/edge/pump {payload.hex()}\n".encode()


def format_record(time: datetime, values: Values) -> bytes:
    return f"<{'|'.join(map(str, values.values()))}>\n".encode()


PATTERN = r"\|".join(rf"(?P<{name}>[-\d.]+)" for name in CHANNELS)
TEXT_FORMATS: dict[str, tuple[Callable[[datetime, Values], bytes], str]] = {
    "JSON lines": (format_json, ""),
    "long CSV": (format_long_rows, "time,tag,value\n"),
    "CSV with units in its cells": (format_rows_with_units, f"time,{','.join(CHANNELS)}\n"),
    "key=value lines": (format_pairs, ""),
    "a key and a value on each line": (format_pair_lines, ""),
    "InfluxDB lines": (format_influx_line, ""),
    "logged MQTT messages": (format_logged_message, ""),
    "NMEA 0183": (format_sentences, ""),
    "DSMR P1": (format_telegram, ""),
    "VE.Direct": (format_block, ""),
    "Sparkplug B": (format_sparkplug, ""),
    "pattern": (format_record, ""),
}
FORMATS = ("CSV", *TEXT_FORMATS, "JSON document", "workbook", "Parquet")


def write_file(path: Path, format_name: str, reading_count: int) -> DecodeOptions:
    """Write `reading_count` readings, a second apart, and return the options that read them."""
    values = np.random.default_rng(0).normal(50, 10, (reading_count, len(CHANNELS))).round(2)
    frame = pd.DataFrame(values, columns=CHANNELS)
    if format_name in TEXT_FORMATS:
        format_reading, header = TEXT_FORMATS[format_name]
        times = (datetime.fromtimestamp(START_S + index, UTC) for index in range(reading_count))
        path.write_bytes(
            header.encode() + b"".join(map(format_reading, times, frame.to_dict("records"), strict=True))
        )
    else:
        frame.insert(0, "time", pd.to_datetime(START_S + frame.index, unit="s"))
        write_frame = {
            "CSV": partial(frame.to_csv, index=False),
            "JSON document": partial(frame.to_json, orient="records", date_format="iso"),
            "workbook": partial(frame.to_excel, index=False, engine="openpyxl"),
            "Parquet": frame.to_parquet,
        }[format_name]
        with path.open("wb") as file:
            write_frame(file)
    return DecodeOptions(timezone="UTC", pattern=PATTERN if format_name == "pattern" else None)


def measure_format(path: Path, format_name: str) -> BenchmarkResult:
    durations_us = []
    for reading_count in READING_COUNTS:
        options = write_file(path, format_name, reading_count)

        def count_readings(options: DecodeOptions = options) -> int:
            return sum(map(len, read_file(path, options)))

        if count_readings() < reading_count:
            raise RuntimeError(f"{format_name}: readings were lost, so the timing is invalid")
        durations_us.append(measure_cpu_s(count_readings, 2) / reading_count * 1e6)
    small_us, large_us = durations_us
    return BenchmarkResult(
        f"Reading a file: {format_name}",
        f"{small_us:.1f} µs a reading of {READING_COUNTS[0]:,}; {large_us:.1f} of {READING_COUNTS[1]:,}",
        target="linear",
        is_met=large_us < MAX_GROWTH * small_us,
    )


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    with tempfile.TemporaryDirectory() as directory:
        for format_name in FORMATS:
            yield measure_format(Path(directory, "log"), format_name)
