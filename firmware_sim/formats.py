"""Encoding of samples in the formats that firmware sends."""

import json
import math
import random
from typing import Literal

import msgpack

from firmware_sim.board import Samples
lazy from transport.protocol.frames import encode_frame

type Format = Literal["csv", "json", "key_value", "msgpack", "frame"]

BOOT_NOISE = (
    b"\x8c\x93\xd8\xffl\x9c\x9e|\r\n"
    b"rst:0x1 (POWERON_RESET),boot:0x13 (SPI_FAST_FLASH_BOOT)\r\n"
    b"load:0x3fff0030,len:1184\r\n"
    b"Starting sensors...\r\n"
)
"""Bootloader output, which a board prints when opening its port resets it."""


def header(samples: Samples) -> bytes:
    """Return the CSV header line for the channels of `samples`."""
    return ",".join(samples.channels).encode() + b"\r\n"


def encode(samples: Samples, format: Format = "csv", *, first_sequence: int = 0) -> list[bytes]:
    """Encode each reading as one line, message or frame.

    Args:
        samples: The readings. A missing value is "nan" in CSV, and is omitted in the other formats.
        format: "csv", "json", "key_value", "msgpack" or "frame".
        first_sequence: The sequence number of the first frame, for the format "frame".

    Raises:
        ValueError: `format` is unknown.
    """
    rows = samples.values.tolist()
    if format == "csv":
        return [",".join(map(repr, row)).encode() + b"\r\n" for row in rows]
    readings = [
        {name: value for name, value in zip(samples.channels, row, strict=True) if not math.isnan(value)}
        for row in rows
    ]
    match format:
        case "json":
            return [json.dumps(reading, separators=(",", ":")).encode() + b"\n" for reading in readings]
        case "key_value":
            lines = (" ".join(f"{name}={value}" for name, value in reading.items()) for reading in readings)
            return [line.encode() + b"\r\n" for line in lines]
        case "msgpack":
            return [msgpack.packb(reading) for reading in readings]
        case "frame":
            return [encode_frame(reading, number) for number, reading in enumerate(readings, first_sequence)]
    raise ValueError(f"There is no format {format!r}; choose csv, json, key_value, msgpack or frame")


def garbage(size_bytes: int, seed: int = 0) -> bytes:
    """Return `size_bytes` pseudorandom bytes from `seed`, which simulate a baud rate mismatch."""
    return random.Random(seed).randbytes(size_bytes)
