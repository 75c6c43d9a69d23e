"""The connections of a simulated board: a pseudo-terminal and an MQTT client."""

import fcntl
import os
import select
import struct
import termios
import time
import tty
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

_TIMEOUT_S = 90.0
_POLL_INTERVAL_S = 0.005


class SerialPort:
    """A pseudo-terminal with a symlink at `path`, like udev's symlinks in /dev/serial/by-id.

    `url` is its source URL, with `baud` as the baud rate. Blocking methods raise TimeoutError after 90 s.
    """

    def __init__(self, path: str | Path, baud: int = 115_200) -> None:
        self.path = Path(path).absolute()
        self.url = f"serial://{self.path}?baud={baud}"
        self.plug_in()

    def plug_in(self) -> None:
        """Create a new pseudo-terminal and its symlink."""
        self._master_fd, self._slave_fd = os.openpty()
        tty.setraw(self._slave_fd)
        os.set_blocking(self._master_fd, False)
        # In packet mode, the master is notified when the reader flushes its input, as pyserial does on open.
        fcntl.ioctl(self._master_fd, termios.TIOCPKT, struct.pack("i", 1))
        self.path.symlink_to(os.ttyname(self._slave_fd))

    def unplug(self) -> None:
        """Remove the symlink and close the pseudo-terminal, so that the reader gets an I/O error."""
        if self.path.is_symlink():
            self.path.unlink()
            os.close(self._master_fd)
            os.close(self._slave_fd)

    def leave_exclusive_mode(self) -> None:
        """Clear the exclusive mode that a killed reader has left. A real port clears it at its last close."""
        fcntl.ioctl(self._slave_fd, termios.TIOCNXCL)

    def wait_for_reader(self) -> None:
        """Block until a program opens the port with pyserial, which discards all earlier input."""
        while select.select([self._master_fd], [], [], _TIMEOUT_S)[0]:
            if os.read(self._master_fd, 4096)[0] & termios.TIOCPKT_FLUSHREAD:
                return
        raise TimeoutError(f"No process opened {self.path} within {_TIMEOUT_S:g} s")

    def write(self, data: bytes | Iterable[bytes]) -> None:
        """Write all of `data`, blocking while the reader's input buffer is full."""
        remaining = memoryview(data if isinstance(data, bytes) else b"".join(data))
        while remaining:
            if not select.select([], [self._master_fd], [], _TIMEOUT_S)[1]:
                raise TimeoutError(f"No process read {self.path} within {_TIMEOUT_S:g} s")
            remaining = remaining[self.write_nonblocking(remaining) :]

    def write_nonblocking(self, data: bytes | memoryview) -> int:
        """Write as much of `data` as fits in the input buffer, like a UART, and return the byte count."""
        try:
            return os.write(self._master_fd, data)
        except BlockingIOError:
            return 0

    def wait_until_read(self) -> None:
        """Block until the reader has consumed all written data."""
        # Unlike FIONREAD, select first flushes the kernel's buffer between the master and the slave.
        _wait_until(lambda: not select.select([self._slave_fd], [], [], 0)[0], f"No process read {self.path}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unplug()


class MqttPublisher:
    """An MQTT client connected to `broker_url`, an `mqtt://` URL with no credentials."""

    def __init__(self, broker_url: str) -> None:
        address = urlsplit(broker_url)
        self._client = Client(CallbackAPIVersion.VERSION2)
        self._client.connect(address.hostname or "localhost", address.port or 1883)
        self._client.loop_start()
        _wait_until(self._client.is_connected, f"{broker_url} did not accept the connection")

    def publish(self, topic: str, payloads: Iterable[bytes], *, qos: int = 0, retain: bool = False) -> None:
        """Publish each of `payloads` on `topic`, and block until the last has been sent."""
        last_message = None
        for payload in payloads:
            last_message = self._client.publish(topic, payload, qos, retain)
        if last_message is not None:
            last_message.wait_for_publish(_TIMEOUT_S)

    def close(self) -> None:
        self._client.disconnect()
        self._client.loop_stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _wait_until(condition: Callable[[], bool], timeout_message: str) -> None:
    deadline_s = time.monotonic() + _TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"{timeout_message} within {_TIMEOUT_S:g} s")
        time.sleep(_POLL_INTERVAL_S)
