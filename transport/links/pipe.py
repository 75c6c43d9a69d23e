"""A link that reads standard input or a named pipe, where a read can block indefinitely."""

import os
import select
from pathlib import Path
from typing import override

from transport.links.base import Chunk, Connected, EndOfInput, Link, LinkError

_STDIN_DESCRIPTOR = 0
_READ_BYTES = 64 * 1024
_POLL_TIMEOUT_S = 0.5
_MAX_RETRY_DELAY_S = 30.0


class PipeLink(Link[Chunk]):
    """Receives the bytes from the named pipe at `path`, or from standard input if `path` is None."""

    def __init__(self, path: Path | None) -> None:
        super().__init__(str(path or "standard input"), max_retry_delay_s=_MAX_RETRY_DELAY_S)
        self._path = path

    @override
    def _run_connection(self) -> None:
        try:
            # Without O_NONBLOCK, opening a named pipe blocks until it has a writer.
            descriptor = (
                os.open(self._path, os.O_RDONLY | os.O_NONBLOCK) if self._path else os.dup(_STDIN_DESCRIPTOR)
            )
            try:
                self._emit_link_event(Connected())
                self._read_until_closed(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise LinkError(
                f"Cannot read {self.name}: {error.strerror}. Check its path and its owner."
            ) from error

    def _read_until_closed(self, descriptor: int) -> None:
        while self._wait_for_capacity() and not self._close_requested.is_set():
            if select.select([descriptor], [], [], _POLL_TIMEOUT_S)[0]:
                if not (data := os.read(descriptor, _READ_BYTES)):
                    self._emit_link_event(EndOfInput())
                    return
                self._enqueue_events([Chunk(data)], len(data))
