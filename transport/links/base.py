"""The base class of links: an I/O thread that reconnects with backoff, and a bounded receive queue.

The thread only transfers bytes. The consumer polls with `receive_events`, so a failed link never blocks
it, and the device's own buffer does not overflow while the consumer is busy.
"""

import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

from msgspec import Struct

from transport.errors import UserError

DEFAULT_QUEUE_BYTES = 1024 * 1024
EVENT_OVERHEAD_BYTES = 200
"""The memory that a queued event uses in addition to its data."""
STABLE_CONNECTION_S = 30.0
"""Only a connection that lasts this long resets the backoff, so that a reconnect loop slows down."""

_INITIAL_RETRY_DELAY_S = 0.5
_CLOSE_TIMEOUT_S = 2.0


class Connected(Struct, frozen=True):
    """The link is connected, and its subscriptions, if any, are active."""


class Disconnected(Struct, frozen=True):
    """The connection was lost, or a connection attempt failed. The link will retry."""

    reason: str
    """One line with the cause and the fix."""


class EndOfInput(Struct, frozen=True):
    """A file or a pipe reached end of file."""


class Rejected(Struct, frozen=True):
    """This link or its peer rejected one message or request. The link stays connected."""

    kind: str
    """A constant string, used as the key of a diagnostic counter."""
    reason: str


class Chunk(Struct, frozen=True, gc=False):
    """The result of one read from a byte stream."""

    data: bytes


class Message(Struct, frozen=True, gc=False):
    """An MQTT message."""

    topic: str
    payload: bytes
    retained: bool = False
    received_s: float = 0.0
    """The arrival time, from `time.monotonic`."""


class PollResult(Struct, frozen=True):
    """The values from one poll of a Modbus unit, with NaN for each that could not be read."""

    unit_index: int
    """The index into the `units` argument of `ModbusLink`."""
    values: dict[str, float]


type LinkEvent = Connected | Disconnected | EndOfInput | Rejected


class LinkError(Exception):
    """A connection failure. The message is one line with the cause and the fix."""


class Link[Data](ABC):
    """A connection that reconnects with exponential backoff and jitter, and queues the `Data` it receives.

    Use it as a context manager, or call `start` and `close`.

    Args:
        name: The name of the link in messages, and of its thread.
        max_retry_delay_s: The upper bound of the backoff.
        queue_bytes: The capacity of the receive queue. While the queue is full, the link does not read.
    """

    def __init__(
        self, name: str, *, max_retry_delay_s: float, queue_bytes: int = DEFAULT_QUEUE_BYTES
    ) -> None:
        self.name = name
        self.is_connected = False
        self.max_retry_delay_s = max_retry_delay_s
        self.queue_bytes = queue_bytes
        self.was_queue_full = False
        """Whether the queue was full at the last `receive_events`, so that the link had stopped reading."""
        self._receive_queue: list[Data | LinkEvent] = []
        self._queued_bytes = 0
        self._first_attempt_result: Connected | Disconnected | None = None
        self._thread_error: Exception | None = None
        self._state_changed = threading.Condition()
        self._close_requested = threading.Event()
        self._retry_requested = threading.Event()
        self._wakeup_callback: Callable[[], object] = lambda: None
        self._wakeup_min_bytes = 0
        self._thread = threading.Thread(target=self._run_reconnect_loop, name=name, daemon=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Start the I/O thread, which then connects."""
        self._thread.start()

    def close(self) -> None:
        """Stop the I/O thread and join it. Queued events can still be received."""
        self.request_close()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_TIMEOUT_S)

    def request_close(self) -> None:
        """Signal the I/O thread to stop, without joining it, so that many links can close in parallel."""
        self._close_requested.set()
        self.request_retry()
        with self._state_changed:
            self._state_changed.notify_all()

    def request_retry(self) -> None:
        """Skip the rest of the backoff delay before the next connection attempt."""
        self._retry_requested.set()

    def set_wakeup_callback(self, callback: Callable[[], object], *, min_bytes: int = 0) -> None:
        """Make the I/O thread call `callback` for each `LinkEvent`, and for data once `min_bytes` are queued.

        One consumer thread can then wait on many links.
        """
        self._wakeup_callback, self._wakeup_min_bytes = callback, min_bytes

    def wait_for_data(self, timeout_s: float, *, min_bytes: int = 1) -> bool:
        """Block until at least `min_bytes` are queued. Return False if `timeout_s` elapses first."""
        with self._state_changed:
            return self._state_changed.wait_for(lambda: self._queued_bytes >= min_bytes, timeout_s)

    def receive_events(self, timeout_s: float = 0.0) -> list[Data | LinkEvent]:
        """Dequeue and return all data and events, in order. Block for up to `timeout_s` if there are none.

        Raises:
            Exception: Any unexpected exception that terminated the I/O thread.
        """
        with self._state_changed:
            self._state_changed.wait_for(lambda: self._receive_queue or self._thread_error, timeout_s)
            if self._thread_error:
                raise self._thread_error
            self.was_queue_full = self._queued_bytes >= self.queue_bytes
            events, self._receive_queue, self._queued_bytes = self._receive_queue, [], 0
            self._state_changed.notify_all()
        return events

    def wait_until_connected(self, timeout_s: float = 30.0) -> None:
        """Block until the first connection attempt ends.

        Raises:
            UserError: That attempt failed, or did not end within `timeout_s`.
        """
        with self._state_changed:
            self._state_changed.wait_for(lambda: self._first_attempt_result or self._thread_error, timeout_s)
        if self._thread_error:
            raise self._thread_error
        if self._first_attempt_result is None:
            raise UserError(
                f"{self.name} did not answer in {timeout_s:g} s. Check the address and the network."
            )
        if isinstance(self._first_attempt_result, Disconnected):
            raise UserError(self._first_attempt_result.reason)

    @abstractmethod
    def _run_connection(self) -> None:
        """Connect and transfer data. Return on close or at end of input, and raise LinkError on failure."""

    def _enqueue_events(self, events: Sequence[Data | LinkEvent], size_bytes: int) -> None:
        with self._state_changed:
            self._receive_queue += events
            self._queued_bytes += size_bytes + EVENT_OVERHEAD_BYTES * len(events)
            self._state_changed.notify_all()
        if self._queued_bytes >= self._wakeup_min_bytes:
            self._wakeup_callback()

    def _emit_link_event(self, event: LinkEvent) -> None:
        if isinstance(event, Connected | Disconnected):
            self.is_connected = isinstance(event, Connected)
            self._first_attempt_result = self._first_attempt_result or event
        self._enqueue_events([event], 0)
        self._wakeup_callback()

    def _wait_for_capacity(self, timeout_s: float | None = None) -> bool:
        """Apply backpressure: block while the queue is full. Return False if `timeout_s` elapses first."""
        if self._queued_bytes < self.queue_bytes:
            return True
        with self._state_changed:
            return self._state_changed.wait_for(
                lambda: self._queued_bytes < self.queue_bytes or self._close_requested.is_set(), timeout_s
            )

    def _run_reconnect_loop(self) -> None:
        retry_delay_s = _INITIAL_RETRY_DELAY_S
        while self._wait_for_capacity() and not self._close_requested.is_set():
            started_s = time.monotonic()
            try:
                self._run_connection()
                break
            except LinkError as error:
                if self.is_connected and time.monotonic() - started_s > STABLE_CONNECTION_S:
                    retry_delay_s = _INITIAL_RETRY_DELAY_S
                self._emit_link_event(Disconnected(str(error)))
            except Exception as error:
                # Re-raised in the consumer's thread. Otherwise the link would fail silently.
                self._thread_error = error
                self._emit_link_event(EndOfInput())
                break
            # Jitter keeps a fleet from reconnecting simultaneously after an outage.
            self._retry_requested.wait(retry_delay_s * random.uniform(0.5, 1.0))
            self._retry_requested.clear()
            retry_delay_s = min(2 * retry_delay_s, self.max_retry_delay_s)
        self.is_connected = False
