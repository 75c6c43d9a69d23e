"""The client side of WebSocket (RFC 6455) as a byte stream, for MQTT over WebSocket. It does no I/O.

MQTT packets need not align with frames, so payload bytes are returned as they arrive. paho's wrapper
buffers each whole frame, which would let one oversized message exceed the agent's memory budget.

>>> decoder = FrameDecoder()
>>> decoder.decode_chunk(b"\\x82\\x04ab"), decoder.decode_chunk(b"cd\\x89\\x01!"), decoder.ping_payload
(b'ab', b'cd', b'!')
"""

import binascii
import hashlib
import os
from enum import IntEnum

MAX_HANDSHAKE_BYTES = 16 * 1024
_ACCEPT_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_FINAL_FLAG = _MASKED_FLAG = 0x80
_MAX_SHORT_LENGTH = 125
_EXTENDED_LENGTH_BYTES = frozendict({126: 2, 127: 8})


class Opcode(IntEnum):
    CONTINUATION = 0
    BINARY = 2
    CLOSE = 8
    PING = 9
    PONG = 10


class WebSocketError(OSError):
    """The peer refused the upgrade, or sent an invalid frame."""


class Handshake:
    """The HTTP upgrade of a connection to `path` on `authority` (host and port)."""

    def __init__(self, authority: str, path: str) -> None:
        self._key = binascii.b2a_base64(os.urandom(16), newline=False)
        self.request = (
            f"GET {path} HTTP/1.1\r\nHost: {authority}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            f"Sec-WebSocket-Key: {self._key.decode()}\r\nSec-WebSocket-Version: 13\r\n"
            "Sec-WebSocket-Protocol: mqtt\r\n\r\n"
        ).encode()

    def verify_response(self, response: bytes) -> None:
        """Raise WebSocketError unless the HTTP header `response` accepts `request`."""
        status_line, *lines = response.split(b"\r\n")
        if status_line.split()[1:2] != [b"101"]:
            status = repr(status_line[:60].decode(errors="replace")) if response else "no response"
            raise WebSocketError(f"the WebSocket upgrade got {status}")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(b":") for line in lines)}
        key_hash = hashlib.sha1(self._key + _ACCEPT_GUID, usedforsecurity=False).digest()
        if headers.get(b"sec-websocket-accept") != binascii.b2a_base64(key_hash, newline=False):
            raise WebSocketError("the WebSocket upgrade has an invalid Sec-WebSocket-Accept")


def encode_frame(opcode: Opcode, payload: bytes | bytearray) -> bytes:
    """Return a masked frame for `payload`, which must be shorter than 64 KiB."""
    size = len(payload)
    if size <= _MAX_SHORT_LENGTH:
        header = bytes([_FINAL_FLAG | opcode, _MASKED_FLAG | size])
    else:
        header = bytes([_FINAL_FLAG | opcode, _MASKED_FLAG | 126]) + size.to_bytes(2)
    mask = os.urandom(4)
    masked = int.from_bytes(payload) ^ int.from_bytes((mask * (size // 4 + 1))[:size])
    return header + mask + masked.to_bytes(size)


class FrameDecoder:
    """An incremental parser of a server's frames."""

    def __init__(self) -> None:
        self.is_closed = False
        self.ping_payload: bytes | None = None
        """The payload of the latest ping. The caller sends the pong, and resets this to None."""
        self._partial_frame = b""
        self._remaining_payload_bytes = 0

    def decode_chunk(self, data: bytes) -> bytes:
        """Return the payload bytes of the data frames in `data`. Raise WebSocketError if one is invalid."""
        data, start, payloads = self._partial_frame + data, 0, []
        while start < len(data) and not self.is_closed:
            if self._remaining_payload_bytes:
                payloads.append(data[start : start + self._remaining_payload_bytes])
                self._remaining_payload_bytes -= len(payloads[-1])
                start += len(payloads[-1])
            elif (end := self._parse_header(data, start)) is None:
                break
            else:
                start = end
        self._partial_frame = b"" if self.is_closed else data[start:]
        return b"".join(payloads)

    def _parse_header(self, data: bytes, start: int) -> int | None:
        """Consume a data frame's header or a whole control frame. Return its end, or None if incomplete."""
        if start + 2 > len(data):
            return None
        opcode, length = data[start] & ~_FINAL_FLAG, data[start + 1]
        is_control = opcode >= Opcode.CLOSE
        if opcode not in Opcode or length & _MASKED_FLAG or (is_control and length > _MAX_SHORT_LENGTH):
            raise WebSocketError(f"a WebSocket frame has the invalid header {data[start : start + 2].hex()}")
        end = start + 2 + (length if is_control else _EXTENDED_LENGTH_BYTES.get(length, 0))
        if end > len(data):
            return None
        body = data[start + 2 : end]
        if not is_control:
            self._remaining_payload_bytes = int.from_bytes(body) if body else length
        elif opcode == Opcode.PING:
            self.ping_payload = body
        self.is_closed = opcode == Opcode.CLOSE
        return end
