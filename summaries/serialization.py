"""Serializes state to bytes, with a format version and a checksum, and without pickle.

    | magic 4s | version u16 | manifest length u32 | manifest (JSON) | arrays | CRC-32 of all before, u32 |

Numbers are little-endian. In the manifest, an array is {"$array": [type, shape]}, and its values follow
the manifest in order of appearance. A table is {"$table": [channels, its six arrays]}.

>>> deserialize_state(b"DEMO", 1, serialize_state(b"DEMO", 1, {"levels": np.array([3, -2])}))
{'levels': array([ 3, -2])}
"""

import json
import math
import struct
import zlib
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from summaries.core.microclusters import MicroClusters

type State = dict[str, Any]
"""JSON values, arrays and `MicroClusters`. Tuples are deserialized as lists, and dataclasses as dicts."""

_PREAMBLE = struct.Struct("<4sHI")
_CHECKSUM = struct.Struct("<I")
_ARRAY_TYPES = frozenset({"<f8", "<f4", "<i8", "<i4", "<i2", "|i1", "<u8", "|u1", "|b1"})


def serialize_state(magic: bytes, version: int, state: State) -> bytes:
    """Serialize `state` under the four bytes `magic` and the format `version`.

    Raises:
        TypeError: `state` holds a value of an unsupported type.
    """
    arrays: list[memoryview] = []

    def encode_item(item: object) -> object:
        if isinstance(item, MicroClusters):
            return {"$table": [item.channels, *item.get_arrays()]}
        if isinstance(item, np.ndarray):
            arrays.append(np.ascontiguousarray(item, item.dtype.newbyteorder("<")).ravel().data)
            return {"$array": [item.dtype.newbyteorder("<").str, item.shape]}
        if isinstance(item, np.generic):
            return item.item()
        if is_dataclass(item):
            return {field.name: getattr(item, field.name) for field in fields(item)}
        raise TypeError(f"cannot serialize a {type(item).__name__}")

    manifest = json.dumps(state, default=encode_item, separators=(",", ":")).encode()
    parts: list[bytes | memoryview] = [_PREAMBLE.pack(magic, version, len(manifest)), manifest, *arrays]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([*parts, _CHECKSUM.pack(checksum)])


def deserialize_state(magic: bytes, version: int, data: bytes) -> State:
    """Return the state that `serialize_state` wrote to `data`.

    Raises:
        ValueError: `data` has another `magic` or `version`, or is truncated or corrupt.
    """
    if len(data) < _PREAMBLE.size + _CHECKSUM.size or data[:4] != magic:
        raise ValueError(f"the data has the wrong type: it does not start with {magic.decode()}")
    _, saved_version, manifest_length = _PREAMBLE.unpack_from(data)
    if saved_version != version:
        raise ValueError(f"the data has format version {saved_version}, and this release reads {version}")
    body = memoryview(data)[: -_CHECKSUM.size]
    if (zlib.crc32(body),) != _CHECKSUM.unpack_from(data, len(body)):
        raise ValueError("the data is corrupt or truncated: its checksum is wrong")
    position = _PREAMBLE.size + manifest_length

    def decode_item(entry: dict[str, Any]) -> object:
        nonlocal position
        match entry:
            case {"$array": [str(array_type), list(shape)]} if array_type in _ARRAY_TYPES:
                array = np.frombuffer(body, array_type, math.prod(shape), position)
                position += array.nbytes
                return array.reshape(shape).copy()
            case {"$table": [list(channels), *arrays]}:
                return _build_table(channels, arrays)
        return entry

    try:
        return dict(json.loads(bytes(body[_PREAMBLE.size : position]), object_hook=decode_item))
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"the data is malformed: {error}") from error


def _build_table(channels: list[str], arrays: list[Any]) -> MicroClusters:
    table = MicroClusters(tuple(channels), *arrays)
    if [array.shape for array in arrays] != [(len(table),)] * 3 + [(len(table), len(channels))] * 3:
        raise ValueError("a table's arrays have inconsistent shapes")
    return table
