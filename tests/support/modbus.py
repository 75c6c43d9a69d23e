"""Simulated meters on loopback or on a pseudo-terminal: a pymodbus server, and one with late responses."""

import asyncio
import contextlib
import os
import select
import socket
import struct
import threading
import tty

from pymodbus import DataType, SimData, SimDevice
from pymodbus.framer import FramerRTU
from pymodbus.server import ModbusSerialServer, ModbusTcpServer

REGISTERS = (
    "temp_c:0:int16:0.5,flow:1:float32,energy_wh:3:uint32:::little,volts:10:uint16:0.25:input,"
    "running:1:::coil,door:0:::discrete"
)
VALUES = {"temp_c": -20.5, "flow": 2.5, "energy_wh": 70_000.0, "volts": 230.0, "running": 1.0, "door": 0.0}


def _build_meter(unit, function_codes):
    async def record_function_code(function_code, *_):
        function_codes.add(function_code)

    holding = [
        SimData(0, values=-41, datatype=DataType.INT16),
        SimData(1, values=2.5, datatype=DataType.FLOAT32),
        SimData(3, values=[70_000 % 65_536, 70_000 // 65_536], datatype=DataType.REGISTERS),
    ]
    bits = [SimData(0, values=[False, True] * 8, datatype=DataType.BITS)]
    inputs = [SimData(10, values=920, datatype=DataType.UINT16)]
    return SimDevice(unit, simdata=(bits, bits, holding, inputs), action=record_function_code)


@contextlib.contextmanager
def _run_server(create_server):
    """Serve units 1 and 2, and yield the set of function codes that they receive."""
    function_codes, loop = set(), asyncio.new_event_loop()

    async def start_server():
        server = create_server([_build_meter(unit, function_codes) for unit in (1, 2)])
        await server.serve_forever(background=True)
        return server

    server = loop.run_until_complete(start_server())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield function_codes
    finally:
        asyncio.run_coroutine_threadsafe(server.shutdown(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def serve_tcp_meters(port):
    """Return a context manager that serves the meters on TCP `port`. See `_run_server`."""
    return _run_server(lambda meters: ModbusTcpServer(meters, address=("127.0.0.1", port)))


@contextlib.contextmanager
def serve_rtu_meters():
    """Serve the meters over RTU, and yield the path of a port that is connected to the server's port."""
    (client_master_fd, client_slave_fd), (server_master_fd, server_slave_fd) = os.openpty(), os.openpty()
    tty.setraw(client_slave_fd)
    stop_requested = threading.Event()

    def forward_bytes():
        while not stop_requested.is_set():
            for descriptor in select.select([client_master_fd, server_master_fd], [], [], 0.1)[0]:
                os.write(
                    server_master_fd if descriptor == client_master_fd else client_master_fd,
                    os.read(descriptor, 1024),
                )

    forwarder = threading.Thread(target=forward_bytes)
    forwarder.start()
    try:
        path = os.ttyname(server_slave_fd)
        with _run_server(lambda meters: ModbusSerialServer(meters, port=path, ignore_missing_devices=True)):
            yield os.ttyname(client_slave_fd)
    finally:
        stop_requested.set()
        forwarder.join()
        for descriptor in (client_master_fd, client_slave_fd, server_master_fd, server_slave_fd):
            os.close(descriptor)


class SlowMeter(contextlib.AbstractContextManager):
    """Unit 1 with the holding registers `words`, by address. It responds to requests in order.

    `transport` is "serial", "rtu_over_tcp" or "tcp". `delays_s` has the delay of each late response by
    request index, or None for a request that is lost.
    """

    def __init__(self, transport, words, delays_s=frozendict()):
        self._transport, self._words, self._delays_s = transport, words, delays_s
        self._request_count = 0
        self._stop_requested = threading.Event()
        self._cleanup = contextlib.ExitStack()
        if transport == "serial":
            self._descriptor, slave_fd = os.openpty()
            tty.setraw(slave_fd)
            self._cleanup.callback(os.close, self._descriptor)
            self._cleanup.callback(os.close, slave_fd)
            self.url = f"modbus://{os.ttyname(slave_fd)}?unit=1"
        else:
            self._server = self._cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
            framing = "tcp" if transport == "tcp" else "rtu"
            self.url = f"modbus://127.0.0.1:{self._server.getsockname()[1]}?framing={framing}"
        self._thread = threading.Thread(target=self._serve_connections)
        self._thread.start()

    def __exit__(self, *_):
        self._stop_requested.set()
        self._thread.join()
        self._cleanup.close()

    def _wait_until_readable(self, descriptor):
        while not self._stop_requested.is_set():
            if select.select([descriptor], [], [], 0.05)[0]:
                return True
        return False

    def _serve_connections(self):
        if self._transport == "serial":
            self._serve_requests(self._descriptor)
            return
        while self._wait_until_readable(self._server):
            with self._server.accept()[0] as connection, contextlib.suppress(ConnectionError):
                self._serve_requests(connection.fileno())

    def _serve_requests(self, descriptor):
        is_tcp = self._transport == "tcp"
        while self._wait_until_readable(descriptor) and (request := os.read(descriptor, 12 if is_tcp else 8)):
            delay_s = self._delays_s.get(self._request_count, 0.005)
            self._request_count += 1
            if delay_s is None:
                continue
            self._stop_requested.wait(delay_s)
            address, count = struct.unpack_from(">HH", request, 8 if is_tcp else 2)
            words = [self._words.get(each) for each in range(address, address + count)]
            body = b"\x01\x83\x02" if None in words else struct.pack(f">3B{count}H", 1, 3, 2 * count, *words)
            if is_tcp:
                os.write(descriptor, request[:4] + len(body).to_bytes(2) + body)
            else:
                os.write(descriptor, body + FramerRTU.compute_CRC(body).to_bytes(2))
