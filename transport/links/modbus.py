"""A link that polls Modbus units over RTU or TCP. It uses only the read function codes."""

import contextlib
import logging
import math
import socket
import termios
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, override

from pymodbus import ExcCodes, ModbusException
from pymodbus.client import ModbusTcpClient
from pymodbus.exceptions import ConnectionException
from pymodbus.pdu import PDUexception

from transport.errors import UserError
from transport.links.base import Connected, Link, LinkError, PollResult, Rejected
from transport.links.registers import ReadRequest, Register, plan_requests
from transport.links.rtu import ModbusExceptionError, ResponseTimeoutError, RtuBus
from transport.links.serial import describe_other_readers, find_persistent_path, open_port
from transport.urls import ModbusSource, SerialPort, TcpAddress

type _ReadFunction = Callable[[int, ReadRequest, float], Sequence[int]]
"""Returns the words or bits for a unit number, a request and a timeout, as `RtuBus.read_values` does."""

# RTU frames are separated by 3.5 characters of 11 bits, and by 1.75 ms above 19,200 baud.
_FRAME_GAP_BITS, _MIN_FRAME_GAP_S = 38.5, 0.00175
_CONNECT_TIMEOUT_S = 5.0
# An unacknowledged request ends the connection after this long. A silent unit alone does not.
_TCP_USER_TIMEOUT_MS = 30_000
_MAX_RETRY_DELAY_S = 30.0
_QUEUE_BYTES_PER_VALUE = 100

# pymodbus logs every failed poll. The link reports failures as events instead.
logging.getLogger("pymodbus").setLevel(logging.CRITICAL + 1)


class ModbusUnit(NamedTuple):
    source: ModbusSource
    registers: Mapping[str, Register]
    """The registers to poll, by channel name."""
    missing: Sequence[float] = ()
    """Sentinel values that mean a missing value."""


@dataclass(slots=True)
class _Unit:
    index: int
    source: ModbusSource
    channels: tuple[str, ...]
    requests: list[ReadRequest]
    missing: Sequence[float]
    next_poll_s: float = 0.0
    retry_delay_s: float = 0.0
    """The backoff after a timeout; 0 while the unit responds."""


class ModbusLink(Link[PollResult]):
    """Polls the units on one serial port or TCP address sequentially, as a shared RS-485 bus requires.

    Args:
        units: The units, which all have the same address.

    Raises:
        UserError: The units differ in their line settings or their framing.
    """

    def __init__(self, units: Sequence[ModbusUnit]) -> None:
        self._address, self._framing = address, _ = units[0].source.address, units[0].source.framing
        super().__init__(f"modbus://{address}", max_retry_delay_s=_MAX_RETRY_DELAY_S)
        if len({(unit.source.address, unit.source.framing) for unit in units}) > 1:
            raise UserError(
                f"The sources on {self.name} differ in line settings or framing. Make them equal."
            )
        self._units = [
            _Unit(index, source, tuple(registers), plan_requests(registers), missing)
            for index, (source, registers, missing) in enumerate(units)
        ]
        self._path = str(address)
        frame_gap_s = _FRAME_GAP_BITS / address.baud if isinstance(address, SerialPort) else 0.0
        self._rtu_bus = RtuBus(
            [(unit.source.unit, request) for unit in self._units for request in unit.requests],
            max(frame_gap_s, _MIN_FRAME_GAP_S),
        )

    @override
    def _run_connection(self) -> None:
        try:
            with self._open_connection() as read_values:
                self._emit_link_event(Connected())
                for unit in self._units:
                    unit.next_poll_s = time.monotonic()
                while self._wait_for_capacity():
                    unit = min(self._units, key=lambda unit: unit.next_poll_s)
                    if self._close_requested.wait(unit.next_poll_s - time.monotonic()):
                        return
                    self._poll_unit(unit, read_values)
        except (ConnectionException, OSError, termios.error) as error:
            if not self.is_connected:
                raise LinkError(
                    f"Cannot reach {self.name}. Check the host and the port, and the network."
                ) from error
            raise LinkError(
                f"Lost {self.name}. {self._describe_fix("Check the device's cable and power.")}"
            ) from error

    @contextlib.contextmanager
    def _open_connection(self) -> Iterator[_ReadFunction]:
        address = self._address
        if isinstance(address, SerialPort):
            with open_port(address, self._path, timeout_s=0) as port:
                self._path = find_persistent_path(self._path)
                yield partial(self._rtu_bus.read_values, port.fileno())
        elif self._framing == "rtu":
            with _connect_socket(address) as connection:
                yield partial(self._rtu_bus.read_values, connection.fileno())
        else:
            with contextlib.closing(self._tcp_client) as client:
                if not client.connect():
                    raise ConnectionRefusedError
                yield partial(_read_tcp_values, client)

    @cached_property
    def _tcp_client(self) -> ModbusTcpClient:
        """pymodbus has one timeout for a connection, so the units share the longest."""
        assert isinstance(self._address, TcpAddress)
        timeout_s = max(unit.source.timeout_s for unit in self._units)
        return ModbusTcpClient(self._address.host, port=self._address.port, timeout=timeout_s, retries=0)

    def _poll_unit(self, unit: _Unit, read_values: _ReadFunction) -> None:
        values, source = dict.fromkeys(unit.channels, math.nan), unit.source
        interval_s = source.poll_interval_s
        try:
            for request in unit.requests:
                values |= self._execute_request(unit, request, read_values)
        except ResponseTimeoutError:
            # Exponential backoff keeps an unresponsive unit's timeouts from occupying the bus.
            unit.retry_delay_s = min(2 * unit.retry_delay_s or source.timeout_s, _MAX_RETRY_DELAY_S)
            unit.next_poll_s = time.monotonic() + max(unit.retry_delay_s, interval_s)
            settings = (
                "baud rate, parity and wiring" if isinstance(self._address, SerialPort) else "and framing"
            )
            fix = self._describe_fix(f"Check its unit number, {settings}; if it is only slow, raise timeout.")
            reason = f"{source} does not answer in {source.timeout_s:g} s. {fix}"
            self._emit_link_event(Rejected("modbus: no answer", reason))
        else:
            unit.retry_delay_s = 0.0
            unit.next_poll_s = max(unit.next_poll_s + interval_s, time.monotonic() + interval_s / 2)
        if not all(map(math.isnan, values.values())):
            self._enqueue_events([PollResult(unit.index, values)], _QUEUE_BYTES_PER_VALUE * len(values))

    def _execute_request(
        self, unit: _Unit, request: ReadRequest, read_values: _ReadFunction
    ) -> dict[str, float]:
        """Return the values that `request` reads, by channel; none after an exception or short response."""
        try:
            words = read_values(unit.source.unit, request, unit.source.timeout_s)
        except ModbusExceptionError as error:
            code = error.code
            cause = ExcCodes(code).name.lower().replace("_", " ") if code in ExcCodes else f"error {code}"
        else:
            if len(words) >= request.count:
                return request.decode_response(words, unit.missing)
            cause = f"the response has {len(words)} of {request.count} values"
        reason = (
            f"{unit.source} refused to give {', '.join(request.registers)} ({cause}). Check the unit, the "
            f"table ({request.table}) and the address ({request.address}): addresses count from 0."
        )
        self._emit_link_event(Rejected("modbus: read refused", reason))
        return {}

    def _describe_fix(self, default_fix: str) -> str:
        return (isinstance(self._address, SerialPort) and describe_other_readers(self._path)) or default_fix


def _connect_socket(address: TcpAddress) -> socket.socket:
    connection = socket.create_connection((address.host, address.port), _CONNECT_TIMEOUT_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _TCP_USER_TIMEOUT_MS)
    return connection


def _read_tcp_values(
    client: ModbusTcpClient, unit: int, request: ReadRequest, _timeout_s: float
) -> Sequence[int]:
    """Read with Modbus TCP framing, in which the transaction id identifies a late response."""
    read_table = {
        "holding": client.read_holding_registers,
        "input": client.read_input_registers,
        "coil": client.read_coils,
        "discrete": client.read_discrete_inputs,
    }[request.table]
    try:
        response = read_table(request.address, count=request.count, device_id=unit)
    except ConnectionException:
        raise
    except ModbusException as error:
        raise ResponseTimeoutError from error
    if isinstance(response, PDUexception):
        raise ModbusExceptionError(response.exception_code)
    return response.registers if request.table in ("holding", "input") else response.bits
