"""The binary frame that a microcontroller sends on a serial line.

    0x00 | COBS( format | sequence | MessagePack map | CRC-32 ) | 0x00
                 1 byte   2 bytes    channel → value   4 bytes

Both integers are little-endian. The CRC is zlib's CRC-32 of all preceding bytes. COBS (Cheshire and Baker,
"Consistent Overhead Byte Stuffing", 1999) removes all zero bytes from the content, so a reader can
resynchronize at the next delimiter after line noise.

>>> frame = encode_frame({"rpm": 1480}, sequence=7)
>>> frame.hex(" ")
'00 03 f9 07 0d 81 a3 72 70 6d cd 05 c8 c4 67 cc 95 00'
>>> decode_frame(frame[1:-1])
(7, bytearray(b'\\x81\\xa3rpm\\xcd\\x05\\xc8'))
"""

import struct
import zlib
from collections.abc import Mapping

import msgpack

from transport.limits import MAX_FRAME_BYTES

# Version 1. This byte never occurs in UTF-8, so frames and text lines can share a port.
FORMAT_BYTE = 0xF9
SEQUENCE_MODULUS = 2**16

_HEADER = struct.Struct("<BH")
_CRC = struct.Struct("<I")
_OVERHEAD_BYTES = _HEADER.size + _CRC.size
_PAYLOAD = slice(_HEADER.size, -_CRC.size)
# The CRC-32 of any data that is followed by its own CRC-32.
_CRC_RESIDUE = 0x2144DF1C
_MAX_COBS_BLOCK_BYTES = 254


class InvalidFrameError(ValueError):
    """A frame was rejected. The message is the key of the diagnostic counter to increment."""


def encode_frame(channels: Mapping[str, object], sequence: int) -> bytes:
    """Encode one reading as a frame, including both delimiters.

    Args:
        channels: The values, by channel name.
        sequence: A counter that starts at 0 at boot. It is reduced modulo SEQUENCE_MODULUS.

    Raises:
        ValueError: The frame is longer than MAX_FRAME_BYTES.
    """
    body = _HEADER.pack(FORMAT_BYTE, sequence % SEQUENCE_MODULUS) + msgpack.packb(dict(channels))
    encoded = _encode_cobs(body + _CRC.pack(zlib.crc32(body)))
    if len(encoded) > MAX_FRAME_BYTES:
        raise ValueError(f"the frame has {len(encoded)} bytes, and the limit is {MAX_FRAME_BYTES}")
    return b"\0" + encoded + b"\0"


def decode_frame(encoded: bytes) -> tuple[int, bytearray]:
    """Return the sequence number and MessagePack payload of `encoded`, the bytes between two delimiters.

    Raises:
        InvalidFrameError: The COBS encoding or the CRC is invalid, or the format byte is unknown.
    """
    frame = _decode_cobs(encoded)
    if len(frame) <= _OVERHEAD_BYTES or zlib.crc32(frame) != _CRC_RESIDUE:
        raise InvalidFrameError("damaged frame")
    if frame[0] != FORMAT_BYTE:
        raise InvalidFrameError("frame of a later format")
    return frame[1] | frame[2] << 8, frame[_PAYLOAD]


def _encode_cobs(data: bytes) -> bytes:
    encoded = bytearray()
    for block in data.split(b"\0"):
        while len(block) >= _MAX_COBS_BLOCK_BYTES:
            encoded += b"\xff" + block[:_MAX_COBS_BLOCK_BYTES]
            block = block[_MAX_COBS_BLOCK_BYTES:]
        encoded.append(len(block) + 1)
        encoded += block
    return bytes(encoded)


def _decode_cobs(encoded: bytes) -> bytearray:
    # Each code byte gives the distance to the next one, and stands for a zero unless it follows a full block.
    data, offset, size = bytearray(encoded), 0, len(encoded)
    removed_offsets = [0] if size else []
    while offset < size and (code := encoded[offset]):
        data[offset] = 0
        offset += code
        if code > _MAX_COBS_BLOCK_BYTES and offset < size:
            removed_offsets.append(offset)
    if offset != size:
        raise InvalidFrameError("damaged frame")
    while removed_offsets:
        del data[removed_offsets.pop()]
    return data
