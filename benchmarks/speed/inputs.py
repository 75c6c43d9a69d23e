"""The decoders' speed, from bytes to batches.

The peers only parse. They do not convert timestamps, separate devices or build arrays.
"""

import csv
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import msgpack
import numpy as np

from benchmarks.results import BenchmarkResult, measure_cpu_s
from transport.decoding import ByteDecoder, MessageDecoder
from transport.protocol.frames import encode_frame

READING_COUNT = 50_000
CHANNELS = ("temp", "humidity", "pressure", "current", "flow", "vibration")
CHUNK_BYTES = 64 * 1024
MESSAGES_PER_DRAIN = 1000


def run_benchmark(data_directory: Path | None) -> Iterator[BenchmarkResult]:
    rng = np.random.default_rng(0)
    rows = rng.normal(50, 10, (READING_COUNT, len(CHANNELS))).round(2).tolist()
    for name, lines in _generate_tables(rows, rng).items():
        yield _compare_with_peer(
            f"CSV, {name}",
            _create_byte_workload("\n".join(lines).encode()),
            lambda lines=lines: _parse_csv(lines),
            "csv",
        )
    readings = [dict(zip(CHANNELS, row, strict=True)) for row in rows]
    flat = [json.dumps(reading).encode() for reading in readings]
    yield _compare_with_peer(
        "JSON lines", _create_byte_workload(b"\n".join(flat)), lambda: list(map(json.loads, flat)), "json"
    )
    pairs = [" ".join(f"{name}={value}" for name, value in reading.items()) for reading in readings]
    yield _compare_with_peer(
        "key=value lines",
        _create_byte_workload("\n".join(pairs).encode()),
        lambda: _parse_key_value_lines(pairs),
        "str.split",
        target=1,
    )
    frames = b"".join(encode_frame(reading, index) for index, reading in enumerate(readings))
    packed = list(map(msgpack.packb, readings))
    yield _compare_with_peer(
        "Binary frames",
        _create_byte_workload(frames),
        lambda: list(map(msgpack.unpackb, packed)),
        "msgpack",
        0.4,
    )
    nested = [
        json.dumps({"Time": "2026-03-14T08:15:21", "BME280": r, "TempUnit": "C"}).encode() for r in readings
    ]
    for name, topic, device_count, payloads, peer in (
        ("JSON, one topic", "plant/{}", 1, flat, json.loads),
        ("JSON, 200 topics", "plant/{}", 200, flat, json.loads),
        ("Tasmota, 20 devices", "tele/{}/SENSOR", 20, nested, json.loads),
        ("MessagePack", "plant/{}", 1, packed, msgpack.unpackb),
    ):
        topics = [topic.format(index % device_count) for index in range(READING_COUNT)]
        peer_workload = lambda peer=peer, payloads=payloads: list(map(peer, payloads))  # noqa: E731
        yield _compare_with_peer(
            f"MQTT, {name}",
            _create_message_workload(topics, payloads),
            peer_workload,
            peer.__module__.partition(".")[0],
        )


def _generate_tables(rows: list[list[float]], rng: np.random.Generator) -> dict[str, list[str]]:
    header = ",".join(CHANNELS)
    clean = [",".join(map(str, row)) for row in rows]
    times = (np.datetime64("2026-01-01T00:00:00") + np.arange(READING_COUNT).astype("m8[s]")).astype(str)
    random_values = rng.random(READING_COUNT)
    gaps = [
        line[line.index(",") :] if is_selected else line
        for line, is_selected in zip(clean, random_values < 0.1, strict=True)
    ]
    faults = [
        "Sensor timeout" if is_selected else line
        for line, is_selected in zip(clean, random_values < 0.001, strict=True)
    ]
    fleet = [f"{times[index]},site-{index % 12},{line}" for index, line in enumerate(gaps)]
    return {
        "clean": [header, *clean],
        "one bad line in 1,000": [header, *faults],
        "time, 12 devices and empty cells": [f"time,device,{header}", *fleet],
        "decimal commas": [line.replace(",", ";").replace(".", ",") for line in (header, *clean)],
    }


def _create_byte_workload(data: bytes) -> Callable[[], int]:
    def decode_all() -> int:
        decoder = ByteDecoder()
        chunks = (data[index : index + CHUNK_BYTES] for index in range(0, len(data), CHUNK_BYTES))
        return sum(len(batch) for chunk in chunks for batch in decoder.decode_chunk(chunk)) + sum(
            map(len, decoder.finish_input())
        )

    return decode_all


def _create_message_workload(topics: list[str], payloads: list[bytes]) -> Callable[[], int]:
    def decode_all() -> int:
        decoder, reading_count = MessageDecoder(), 0
        for start in range(0, READING_COUNT, MESSAGES_PER_DRAIN):
            end = start + MESSAGES_PER_DRAIN
            for topic, payload in zip(topics[start:end], payloads[start:end], strict=True):
                decoder.add_message(topic, payload, retained=False, now_s=0.0)
            reading_count += sum(map(len, decoder.drain_batches(0.0)))
        return reading_count

    return decode_all


def _parse_csv(lines: list[str]) -> None:
    has_decimal_comma = ";" in lines[0]
    text = [line.replace(",", ".") for line in lines[1:]] if has_decimal_comma else lines[1:]
    for cells in csv.reader(text, delimiter=";" if has_decimal_comma else ","):
        if len(cells) >= len(CHANNELS):
            [float(cell) for cell in cells[-len(CHANNELS) :] if cell]


def _parse_key_value_lines(lines: list[str]) -> None:
    for line in lines:
        {name: float(value) for name, _, value in (pair.partition("=") for pair in line.split())}


def _compare_with_peer(
    name: str,
    decode_all: Callable[[], int],
    peer: Callable[[], object],
    peer_name: str,
    target: float | None = None,
) -> BenchmarkResult:
    if decode_all() < 0.99 * READING_COUNT:
        raise RuntimeError(f"{name}: readings were lost, so the timing is invalid")
    decoder_s, peer_s = measure_cpu_s(decode_all), measure_cpu_s(peer)
    return BenchmarkResult(
        f"Decoding six channels: {name}",
        f"{decoder_s / READING_COUNT * 1e6:.2f} µs a reading, {peer_s / decoder_s:.2f}×",
        f"{peer_name}, parsing only: {peer_s / READING_COUNT * 1e6:.2f} µs",
        f"{target}×" if target else "",
        peer_s / decoder_s >= target if target else None,
    )
