import random
import zlib

import msgpack
import pytest

from transport.limits import MAX_FRAME_BYTES
from transport.protocol.frames import InvalidFrameError, decode_frame, encode_frame


@pytest.mark.parametrize("size", [0, 1, *range(236, 262), 508, 4000])
@pytest.mark.parametrize("zero_fraction", [0, 0.02, 1])
def test_round_trip_preserves_content_and_frame_has_no_inner_zero(size, zero_fraction):
    rng = random.Random(size)
    content = {"raw": bytes(0 if rng.random() < zero_fraction else rng.randint(1, 255) for _ in range(size))}
    frame = encode_frame(content, 65_536 + 258)
    assert frame[0] == frame[-1] == 0 and 0 not in frame[1:-1]
    assert decode_frame(frame[1:-1]) == (258, msgpack.packb(content))


def test_unknown_format_byte_is_rejected():
    body = b"\xfa\x01\x01\x81\xa1a\x01"
    body += zlib.crc32(body).to_bytes(4, "little")
    with pytest.raises(InvalidFrameError, match="later format"):
        decode_frame(bytes([len(body) + 1]) + body)


def test_encoding_an_oversized_frame_raises():
    with pytest.raises(ValueError, match="limit"):
        encode_frame({"raw": bytes(MAX_FRAME_BYTES)}, 0)
