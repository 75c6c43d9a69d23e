"""Modbus RTU transactions on a serial port or a TCP socket, in which a late response is never misattributed.

An RTU response has no transaction id and no address: only a unit, a function code and a byte count, its
*signature*. pymodbus takes the next frame as the response to the current request. Here every request stays
*outstanding* until its response, or the response to a later request, arrives: a unit responds in order.
A request whose signature is that of a different outstanding request is preceded by a *barrier*, a read with
an unused signature whose values are discarded.
"""

import errno
import os
import select
import struct
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pymodbus.framer.base import FramerRTU

from transport.links.registers import MAX_WORDS_PER_REQUEST, ReadRequest

_FUNCTION_CODES = frozendict(coil=1, discrete=2, holding=3, input=4)
_BIT_FUNCTION_CODES = (1, 2)
_MAX_BITS_PER_REQUEST = 2000
_EXCEPTION_FLAG = 0x80
_MAX_FRAME_BYTES = 256
# The unit, the function code, the byte count or exception code, and the CRC.
_FRAME_OVERHEAD_BYTES = 5
# A request is considered lost this long after its timeout, since a faulty unit may ignore every barrier.
_OUTSTANDING_EXPIRY_S = 120.0


class ModbusExceptionError(Exception):
    """The unit responded with the exception `code`."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


class ResponseTimeoutError(Exception):
    """The unit did not respond within the timeout."""


class _Request(NamedTuple):
    unit: int
    function_code: int
    address: int
    quantity: int

    @property
    def signature(self) -> bytes:
        """The first three bytes of a normal response."""
        is_bits = self.function_code in _BIT_FUNCTION_CODES
        byte_count = (self.quantity + 7) // 8 if is_bits else 2 * self.quantity
        return bytes([self.unit, self.function_code, byte_count])

    def matches_frame(self, frame: bytes) -> bool:
        """Whether `frame` starts like a normal or an exception response to this request."""
        return frame.startswith((self.signature, bytes([self.unit, self.function_code | _EXCEPTION_FLAG])))


class _Outstanding(NamedTuple):
    request: _Request
    expiry_s: float


class RtuBus:
    """The master of one bus. It outlives a connection, since a response can arrive after a reconnection.

    Args:
        planned_requests: Every (unit, request) that `read_values` will get.
        frame_gap_s: The silence that must precede a request.
    """

    def __init__(self, planned_requests: Iterable[tuple[int, ReadRequest]], frame_gap_s: float) -> None:
        self._planned_signatures = {_convert_request(*each).signature for each in planned_requests}
        self._frame_gap_s = frame_gap_s
        self._outstanding: list[_Outstanding] = []
        self._received = b""

    def read_values(self, descriptor: int, unit: int, read: ReadRequest, timeout_s: float) -> list[int]:
        """Send `read` to `unit` on the non-blocking `descriptor`, and return its words or bits.

        Raises:
            ModbusExceptionError: The unit refused the request.
            ResponseTimeoutError: The request or its barrier got no response in `timeout_s`.
            OSError: The connection failed.
        """
        request, now_s = _convert_request(unit, read), time.monotonic()
        self._outstanding = [each for each in self._outstanding if each.expiry_s > now_s]
        while any(
            each.request.signature == request.signature and each.request != request
            for each in self._outstanding
        ):
            self._execute_request(descriptor, self._build_barrier(request), timeout_s)
        frame = self._execute_request(descriptor, request, timeout_s)
        if frame[1] & _EXCEPTION_FLAG:
            raise ModbusExceptionError(frame[2])
        if request.function_code in _BIT_FUNCTION_CODES:
            return [frame[3 + index // 8] >> index % 8 & 1 for index in range(request.quantity)]
        return list(struct.unpack(f">{request.quantity}H", frame[3:-2]))

    def _build_barrier(self, request: _Request) -> _Request:
        """Return `request` with another quantity, a smaller one if possible: those addresses are mapped."""
        is_bits = request.function_code in _BIT_FUNCTION_CODES
        max_quantity = _MAX_BITS_PER_REQUEST if is_bits else MAX_WORDS_PER_REQUEST
        quantities = (*range(request.quantity - 1, 0, -1), *range(request.quantity + 1, max_quantity + 1))
        candidates = (request._replace(quantity=quantity) for quantity in quantities)
        return next(each for each in candidates if each.signature not in self._planned_signatures)

    def _execute_request(self, descriptor: int, request: _Request, timeout_s: float) -> bytes:
        """Wait for the bus to be idle, send `request`, and return the first frame that matches it."""
        for _ in self._receive_frames(descriptor, time.monotonic() + timeout_s, self._frame_gap_s):
            pass
        deadline_s = time.monotonic() + timeout_s
        self._outstanding.append(_Outstanding(request, deadline_s + _OUTSTANDING_EXPIRY_S))
        os.write(descriptor, append_crc(struct.pack(">BBHH", *request)))
        for frame in self._receive_frames(descriptor, deadline_s, timeout_s):
            if request.matches_frame(frame):
                return frame
        raise ResponseTimeoutError

    def _receive_frames(self, descriptor: int, deadline_s: float, idle_timeout_s: float) -> Iterator[bytes]:
        """Yield responses to outstanding requests, until `deadline_s` or `idle_timeout_s` of silence."""
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        while True:
            yield from iter(self._pop_frame, None)
            remaining_s = min(deadline_s - time.monotonic(), idle_timeout_s)
            if remaining_s <= 0 or not poll.poll(1000 * remaining_s):
                return
            if not (data := os.read(descriptor, _MAX_FRAME_BYTES)):
                raise OSError(errno.EIO, "a readable descriptor returned 0 bytes")
            self._received = self._received[-_MAX_FRAME_BYTES:] + data

    def _pop_frame(self) -> bytes | None:
        """Remove and return the first valid response in the buffer. Noise and local echo are skipped."""
        data = self._received
        for start in range(len(data) - _FRAME_OVERHEAD_BYTES + 1):
            is_exception = data[start + 1] & _EXCEPTION_FLAG
            end = start + _FRAME_OVERHEAD_BYTES + (0 if is_exception else data[start + 2])
            frame = data[start:end]
            if end <= len(data) and frame[1] & ~_EXCEPTION_FLAG in _FUNCTION_CODES.values():
                if append_crc(frame[:-2]) != frame:
                    continue
                self._received = data[end:]
                self._resolve_outstanding(frame)
                return frame
        return None

    def _resolve_outstanding(self, frame: bytes) -> None:
        """Remove the oldest request that `frame` matches, and its unit's older requests, which were lost."""
        for index, (request, _) in enumerate(self._outstanding):
            if request.matches_frame(frame):
                self._outstanding[: index + 1] = [
                    each for each in self._outstanding[:index] if each.request.unit != request.unit
                ]
                return


def append_crc(data: bytes) -> bytes:
    """Return `data` followed by its CRC-16/MODBUS.

    >>> append_crc(bytes.fromhex("01030000000a")).hex()
    '01030000000ac5cd'
    """
    return data + FramerRTU.compute_CRC(data).to_bytes(2)


def _convert_request(unit: int, read: ReadRequest) -> _Request:
    return _Request(unit, _FUNCTION_CODES[read.table], read.address, read.count)
