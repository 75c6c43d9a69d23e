"""Checks the decoding of real payloads, logs and tables against their expected values and against pandas."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.results import BenchmarkResult
from transport.decoding import DecodeOptions
from transport.decoding.file_reader import read_file
from transport.payloads import parse

UTC_OPTIONS = DecodeOptions(timezone="UTC")
CASES_NOW_S = 1_773_476_130


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    if data_directory is None:
        return
    cases = [
        json.loads(line)
        for line in (data_directory.parent / "inputs/payloads.jsonl").read_text().splitlines()
    ]
    yield _summarize_mismatches(
        "Payload cases read as expected", {case["name"]: _check_payload(case) for case in cases}
    )
    expected_by_log = json.loads((data_directory / "logs/expected.json").read_text())
    mismatches = {
        name: _check_log(data_directory / "logs" / name, expected)
        for name, expected in expected_by_log.items()
    }
    yield _summarize_mismatches("Real logs read as described", mismatches)
    tables = sorted(data_directory.glob("*/*.csv.gz"))
    yield _summarize_mismatches(
        "Tables read as pandas reads them", {path.name: _check_table(path) for path in tables}
    )


def _summarize_mismatches(description: str, mismatches: dict[str, str | None]) -> BenchmarkResult:
    failures = [f"{name}: {mismatch}" for name, mismatch in mismatches.items() if mismatch]
    measured = "; ".join([f"{len(mismatches) - len(failures)} of {len(mismatches)}", *failures])
    return BenchmarkResult(description, measured, target="all", is_met=not failures)


def _check_payload(case: dict) -> str | None:
    payload = case["payload"] if "payload" in case else bytes.fromhex(case["payload_hex"])
    readings = parse(payload, case["topic"], CASES_NOW_S, options=UTC_OPTIONS)
    actual = [
        (reading.device, reading.time and round(reading.time, 3), reading.channels) for reading in readings
    ]
    expected = [(reading["device"], reading["time"], reading["channels"]) for reading in case["expect"]]
    return None if actual == expected else str(actual)


def _read_log(path: Path) -> tuple[pd.DataFrame, Counter]:
    log = read_file(path, UTC_OPTIONS)
    frames = [
        pd.DataFrame(batch.values, columns=batch.channels).assign(device=batch.device, time=batch.times)
        for batch in log
    ]
    return pd.concat(frames, ignore_index=True), log.skipped


def _check_log(path: Path, expected: dict) -> str | None:
    frame, skipped = _read_log(path)
    # expected.json does not count battery flags as channels.
    channels = [name for name in frame if name not in ("device", "time", "battery_ok")]
    times = frame["time"].dropna()
    actual = {
        "rows": len(frame) + skipped["no values"],
        "channels": len(channels) if isinstance(expected["channels"], int) else channels,
        "devices": sorted(frame["device"].dropna().unique()),
        "first_time": _format_iso_time(times.min()) if len(times) else None,
        "last_time": _format_iso_time(times.max()) if len(times) else None,
    }
    for key, value in actual.items():
        if value != expected[key]:
            return f"{key} {value}"
    for name, stats in expected["stats"].items():
        if name in expected.get("other_numeric_fields", ()):
            continue
        column = frame[name.replace("column_", "c")]
        count, mean = (stats.get(f"{key}_with_zeros", stats[key]) for key in ("count", "mean"))
        if column.count() != count or not math.isclose(column.mean(), mean, abs_tol=1e-4):
            return f"{name} has {column.count()} values with mean {column.mean()}"
    return None


def _check_table(path: Path) -> str | None:
    frame, _ = _read_log(path)
    expected = pd.read_csv(path, float_precision="round_trip")
    channels = list(expected.select_dtypes("number"))
    if set(frame) != {*channels, "device", "time"}:
        return f"channels differ by {set(frame) ^ {*channels, 'device', 'time'}}"
    expected = expected.dropna(subset=channels, how="all")
    if "time" in expected:
        expected["time"] = (pd.to_datetime(expected["time"]) - pd.Timestamp(0)).dt.total_seconds()
        channels.append("time")
    if "device" in expected:
        frame, expected = (table.sort_values("device", kind="stable") for table in (frame, expected))
    if len(frame) != len(expected):
        return f"{len(frame)} readings of {len(expected)}"
    differing_channels = [
        name for name in channels if not np.array_equal(frame[name], expected[name], equal_nan=True)
    ]
    return f"values differ in {differing_channels}" if differing_channels else None


def _format_iso_time(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, UTC).replace(tzinfo=None).isoformat()
