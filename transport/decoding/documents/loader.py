"""Deserializes JSON and MessagePack in bounded memory, and defines documents: one mapping per reading."""

import itertools
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgpack
import msgspec
import numpy as np

from transport.decoding.fields.numbers import parse_value
from transport.limits import MAX_MESSAGE_ELEMENTS, MAX_NESTING_DEPTH

type Document = dict[Any, Any]

# Reserved keys for what was found outside the document: its timestamp, its device, the series that
# qualifies the device's name (always, or if the device has several), and its `UpdateKind`.
TIME_KEY = "\0time"
DEVICE_KEY = "\0device"
SERIES_KEY = "\0series"
VARIANT_KEY = "\0measurement"
UPDATE_KEY = "\0update"
TITLE_KEY = "\0title"
"""The line of text above a reading of key-value lines."""
RESERVED_KEYS = frozenset({TIME_KEY, DEVICE_KEY, SERIES_KEY, VARIANT_KEY, UPDATE_KEY, TITLE_KEY})
UTC_OFFSET_FIELD = "utc_offset_seconds"

decode_strict_json = msgspec.json.Decoder().decode
decode_float_list = msgspec.json.Decoder(list[float]).decode
MAX_UNCHECKED_JSON_BYTES = 2048
"""JSON up to this size is parsed without a depth check, since its memory use is negligible."""

TOO_MANY_PARTS = "too many parts in one message"
BAD_CHECKSUM = "bad checksum"

# Non-standard tokens that firmware prints. Strings are matched so that their contents are preserved.
_NONSTANDARD_JSON_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*+"?)|'(?P<quoted>[^'"\\]*+)'|(?P<boolean>True|False)|(?P<comma>,(?=\s*+[}\]]))"""
    r"|-?(?i:nan|infinity|inf|ovf|none|undefined)"
)
_MESSAGEPACK_CONTAINERS = frozenset([*range(0x80, 0xA0), *range(0xDC, 0xE0)])
_MESSAGEPACK_FLOAT_BYTES = frozendict({0xCA: 5, 0xCB: 9})
_SMALL_MESSAGEPACK_BYTES = 256
# Twice as fast as msgpack. A map of scalars needs no limit on containers, and has no extension types.
_decode_flat_messagepack = msgspec.msgpack.Decoder(dict[str, float | int | bool | str | None]).decode


def join_records(records: Iterable[Document]) -> list[Document]:
    """Merge consecutive `records` until a field repeats. A document has the time of its first record."""
    documents: list[Document] = []
    for record in records:
        if documents and documents[-1].keys().isdisjoint(record.keys() - {TIME_KEY}):
            first_time = {TIME_KEY: documents[-1][TIME_KEY]} if TIME_KEY in documents[-1] else {}
            documents[-1] |= record | first_time
        else:
            documents.append(dict(record))
    return documents


def get_nested_value(document: object, path: str) -> Any:
    for key in path.split("."):
        if not isinstance(document, dict):
            return None
        document = document.get(key)
    return document


def convert_to_document(envelope: object) -> Document | None:
    if isinstance(envelope, str) and envelope.startswith("{"):
        with suppress(DecodeError):
            envelope = parse_json(envelope)
    return envelope if isinstance(envelope, dict) else None


def convert_to_float(value: object, decimal_mark: str | None = None) -> float | None:
    """Return `value` as a float, NaN if it denotes a missing value, or None if it is not numeric."""
    if isinstance(value, str):
        return parse_value(value, decimal_mark)
    if isinstance(value, int | float):
        return float(value) if abs(value) < 1.7e308 else math.nan
    return math.nan if value is None else None


class DecodeError(ValueError):
    """Input that cannot be decoded. The message is the reason under which it is counted as skipped."""


def parse_json(text: str) -> object:
    """Deserialize `text`, accepting NaN, Python literals and trailing commas, or raise `DecodeError`."""
    if len(text) > MAX_UNCHECKED_JSON_BYTES:
        # The factor 4 allows for brackets inside strings, which are counted too.
        if _measure_nesting_depth(text) > 4 * MAX_NESTING_DEPTH:
            raise DecodeError("nested too deeply")
        if text.count("{") + text.count("[") > MAX_MESSAGE_ELEMENTS:
            raise DecodeError(TOO_MANY_PARTS)
    return parse_lenient_json(text)


def parse_lenient_json(text: str) -> object:
    """Like `parse_json`, with no limit on the size."""
    try:
        try:
            return decode_strict_json(text)
        except msgspec.DecodeError:
            return decode_strict_json(_NONSTANDARD_JSON_TOKEN.sub(_standardize_token, text))
    except (ValueError, RecursionError) as error:
        raise DecodeError("broken JSON") from error


def is_messagepack(payload: bytes) -> bool:
    if not payload:
        return False
    return payload[0] in _MESSAGEPACK_CONTAINERS or _MESSAGEPACK_FLOAT_BYTES.get(payload[0]) == len(payload)


def parse_messagepack(payload: bytes | bytearray) -> object:
    """Deserialize `payload`, or raise `DecodeError` if it is invalid or has too many containers."""
    try:
        return _decode_flat_messagepack(payload)
    except ValueError:
        pass
    try:
        if len(payload) <= _SMALL_MESSAGEPACK_BYTES:
            return msgpack.unpackb(payload, strict_map_key=False, timestamp=1)
        return _parse_large_messagepack(payload)
    except DecodeError:
        raise
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise DecodeError("undecodable bytes") from error


def _parse_large_messagepack(payload: bytes | bytearray) -> object:
    # Validate first: unpackb allocates each list at its declared length before it detects truncation.
    validator = msgpack.Unpacker(max_buffer_size=len(payload))
    validator.feed(payload)
    validator.skip()
    container_counter = itertools.count(1)

    def count_container(container: object) -> object:
        if next(container_counter) > MAX_MESSAGE_ELEMENTS:
            raise DecodeError(TOO_MANY_PARTS)
        return container

    return msgpack.unpackb(
        payload, strict_map_key=False, timestamp=1, object_hook=count_container, list_hook=count_container
    )


def _standardize_token(match: re.Match[str]) -> str:
    if match["quoted"] is not None:
        return f'"{match["quoted"]}"'
    return match["string"] or (match["boolean"] or "").lower() or ("" if match["comma"] else "null")


def _measure_nesting_depth(text: str) -> int:
    # Brackets and braces differ in one bit.
    characters = np.frombuffer(text.encode(errors="replace"), np.uint8) | 0x20
    opens, closes = characters == ord("{"), characters == ord("}")
    return int(np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32).max())
