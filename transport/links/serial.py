"""A link that reads a serial port continuously, and reopens it after a disconnection."""

import contextlib
import errno
import fcntl
import getpass
import os
import select
import termios
import time
from collections.abc import Iterator
from pathlib import Path
from typing import override

import serial
from serial.rs485 import RS485Settings

from transport.links.base import DEFAULT_QUEUE_BYTES, Chunk, Connected, Link, LinkError, Rejected
from transport.urls import SerialPort

UDEV_SERIAL_DIRECTORY = Path("/dev/serial")
"""Contains udev's persistent symlinks, which stay valid when an adapter gets another device number."""

SHARED_PORT_KIND = "port read by another program"

# The size of Linux's terminal input buffer, and so the maximum size of one read.
_READ_BYTES = 4096
_BITS_PER_BYTE = 10
_MAX_BATCHING_DELAY_S = 0.05
_POLL_TIMEOUT_MS = 500
_MAX_RETRY_DELAY_S = 8.0
_READER_SCAN_INTERVAL_S = 30.0
_PTY_MASTER_PATHS = frozenset({"/dev/ptmx", "/dev/pts/ptmx"})


class SerialLink(Link[Chunk]):
    """Receives the bytes from `port`, into a queue with a capacity of `queue_bytes`."""

    def __init__(self, port: SerialPort, *, queue_bytes: int = DEFAULT_QUEUE_BYTES) -> None:
        super().__init__(f"serial://{port}", queue_bytes=queue_bytes, max_retry_delay_s=_MAX_RETRY_DELAY_S)
        self._port = port
        self._path = port.path
        self._reopen_reason: str | None = None
        # The time in which a quarter of the input buffer fills. Sleeping for it gives fewer, larger reads.
        self._batching_delay_s = min(_READ_BYTES / 4 * _BITS_PER_BYTE / port.baud, _MAX_BATCHING_DELAY_S)

    def request_reopen(self, reason: str) -> None:
        """Close and reopen the port, which resets most boards. `reason` goes in the `Disconnected` event."""
        self._reopen_reason = reason

    @override
    def _run_connection(self) -> None:
        self._reopen_reason = None
        with open_port(self._port, self._path, timeout_s=0) as connection:
            self._path = find_persistent_path(self._path)
            self._emit_link_event(Connected())
            try:
                self._read_until_closed(connection.fileno())
            except OSError as error:
                raise LinkError(
                    f"The port {self._port} was disconnected. Check its cable and power."
                ) from error

    def _read_until_closed(self, descriptor: int) -> None:
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        next_scan_s = 0.0
        while self._wait_for_capacity() and not self._close_requested.is_set():
            if self._reopen_reason:
                raise LinkError(describe_other_readers(self._path) or self._reopen_reason)
            if time.monotonic() >= next_scan_s:
                next_scan_s = time.monotonic() + _READER_SCAN_INTERVAL_S
                if reason := describe_other_readers(self._path):
                    self._emit_link_event(Rejected(SHARED_PORT_KIND, reason))
            if poll.poll(_POLL_TIMEOUT_MS) and self._read_chunk(descriptor, poll) < _READ_BYTES // 8:
                time.sleep(self._batching_delay_s)
        if poll.poll(0):
            self._read_chunk(descriptor, poll)

    def _read_chunk(self, descriptor: int, poll: select.poll) -> int:
        """Enqueue the result of one read from the readable `descriptor`, and return its size in bytes."""
        data = b""
        with contextlib.suppress(BlockingIOError):
            data = os.read(descriptor, _READ_BYTES)
        if data:
            self._enqueue_events([Chunk(data)], len(data))
        elif any(flags & ~select.POLLIN for _, flags in poll.poll(0)):
            raise OSError(errno.EIO, "the port has hung up, so the device was unplugged")
        else:
            reason = f"Another program reads {self._port} and takes part of its data. Stop that program."
            self._emit_link_event(Rejected(SHARED_PORT_KIND, reason))
        return len(data)


@contextlib.contextmanager
def open_port(port: SerialPort, path: str, *, timeout_s: float) -> Iterator[serial.Serial]:
    """Open `path` with the line settings of `port`, and with `timeout_s` for reads and writes.

    Two readers would each receive only part of the data. pyserial's lock is advisory, so the port is also
    put in exclusive mode, in which the kernel refuses every further open except by root.

    Raises:
        LinkError: The port is absent, inaccessible or in use, or does not support the settings.
    """
    with contextlib.ExitStack() as cleanup:
        try:
            connection = cleanup.enter_context(_open_with_line_settings(port, path, timeout_s))
            fcntl.ioctl(connection.fileno(), termios.TIOCEXCL)
            cleanup.callback(_leave_exclusive_mode, connection.fileno())
            if port.dtr is not None:
                # With HUPCL, closing drops DTR, and the edge at the next open resets the board.
                attributes = termios.tcgetattr(connection.fileno())
                attributes[2] &= ~termios.HUPCL
                termios.tcsetattr(connection.fileno(), termios.TCSANOW, attributes)
        except (OSError, ValueError, termios.error) as error:
            raise _translate_open_error(error, path) from error
        yield connection


def describe_other_readers(path: str) -> str | None:
    """Return a message that names the other processes that have `path` open, or None if none is visible.

    A process with a pseudo-terminal master is not listed: it provides a virtual port, and holds it open.
    """
    device, names = os.path.realpath(path), []
    for process in Path("/proc").glob("[0-9]*"):
        # Another user's process is not readable, and any process can exit during the scan.
        with contextlib.suppress(OSError):
            targets = set(_read_descriptor_targets(process))
            if (
                device in targets
                and targets.isdisjoint(_PTY_MASTER_PATHS)
                and process.name != str(os.getpid())
            ):
                names.append(f"{(process / 'comm').read_text(errors='replace').strip()} (pid {process.name})")
    if not names:
        return None
    return f"Another program has {path} open, and takes any data that it reads. Stop {', '.join(names)}."


def _read_descriptor_targets(process: Path) -> Iterator[str]:
    with os.scandir(process / "fd") as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                yield os.readlink(entry.path)  # noqa: PTH115


def _open_with_line_settings(port: SerialPort, path: str, timeout_s: float) -> serial.Serial:
    connection = serial.Serial(
        None,
        port.baud,
        port.data_bits,
        port.parity,
        port.stop_bits,
        timeout=timeout_s,
        write_timeout=timeout_s,
        exclusive=True,
    )
    # pyserial applies these as it opens the port. Afterwards, the lines would be asserted for longer.
    connection.dtr = port.dtr is not False
    connection.rts = not port.rts if port.rs485 else port.rts
    if port.rs485:
        connection.rs485_mode = RS485Settings(
            rts_level_for_tx=port.rts,
            rts_level_for_rx=not port.rts,
            delay_before_tx=port.rs485_delay_s,
            delay_before_rx=port.rs485_delay_s,
        )
    connection.port = path
    connection.open()
    return connection


def _leave_exclusive_mode(descriptor: int) -> None:
    """Clear TIOCEXCL, which would otherwise last as long as any process has the terminal open."""
    with contextlib.suppress(OSError):  # The device was unplugged.
        fcntl.ioctl(descriptor, termios.TIOCNXCL)


def find_persistent_path(path: str) -> str:
    """Return a udev symlink to the device node `path`, or `path` if it is a symlink or has none."""
    device = Path(path)
    if device.is_symlink():
        return path
    by_path_links = sorted(UDEV_SERIAL_DIRECTORY.glob("by-path/*"))
    # Adapters with no serial number have equal ids, so by-id is unambiguous only with a single adapter.
    has_single_adapter = len({link.resolve() for link in by_path_links}) <= 1
    links = [*UDEV_SERIAL_DIRECTORY.glob("by-id/*"), *by_path_links] if has_single_adapter else by_path_links
    return str(next((link for link in links if link.resolve() == device), path))


def _translate_open_error(error: Exception, path: str) -> LinkError:
    match getattr(error, "errno", None):
        case errno.ENOENT | errno.ENODEV | errno.ENXIO:
            available_ports = sorted(map(str, UDEV_SERIAL_DIRECTORY.glob("by-id/*")))
            fix = f"use one of {', '.join(available_ports)}" if available_ports else "check the path"
            cause = f"there is no such port. Plug the device in, or {fix}"
        case errno.EACCES:
            user = getpass.getuser()
            cause = (
                f"user {user} lacks permission. Run `sudo usermod -aG dialout {user}`, "
                "then log in again or restart the service"
            )
        case errno.EAGAIN | errno.EBUSY:
            cause = "another program has it open. Stop that one: an agent, a serial monitor or ModemManager"
        case _ if "RS485" in str(error):
            cause = "its driver has no RS-485 mode. Remove rs485: a USB adapter switches direction by itself"
        case _:
            cause = f"{error}. Check that it is a serial port, and that it supports this baud rate"
    return LinkError(f"Cannot open {path}: {cause}.")
