"""The inputs of a rig: a simulated board, a subprocess, or one of the agent's sources."""

import os
import select
import subprocess
import time
import tty
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Protocol, override

import numpy as np

from agent.inputs.sources import build_sources
from agent.settings.source import parse_source_settings
from firmware_sim import Board
from transport.decoding import ByteDecoder, DecodeOptions
from transport.readings import Batch

_POLL_TIMEOUT_S = 0.1
_CHUNK_BYTES = 65_536


class RigInput(Protocol):
    reading_every_s: float

    @property
    def has_ended(self) -> bool: ...

    @property
    def skipped(self) -> Counter[str]: ...

    def read_batches(self, max_count: int, now_s: float) -> tuple[list[Batch], int]:
        """Return up to `max_count` readings timed from `now_s`, and the sampling periods elapsed."""

    def close(self) -> None: ...


class BoardInput:
    has_ended = False

    def __init__(self, board: Board) -> None:
        self.reading_every_s = 1 / board.rate_hz
        self.skipped: Counter[str] = Counter()
        self._board = board

    def read_batches(self, max_count: int, now_s: float) -> tuple[list[Batch], int]:
        offset_s = now_s - self._board.now_s
        return [self._board.read(max_count).to_batch(offset_s=offset_s)], max_count

    def close(self) -> None:
        pass


class _StreamingInput(ABC):
    """Buffers readings that arrive in real time, and timestamps them `reading_every_s` apart."""

    def __init__(self, reading_every_s: float) -> None:
        self.reading_every_s = reading_every_s
        self._buffer: deque[Batch] = deque()
        self._is_open = True

    @property
    def has_ended(self) -> bool:
        return not self._is_open and not self._buffer

    def read_batches(self, max_count: int, now_s: float) -> tuple[list[Batch], int]:
        if self._is_open and not self._buffer:
            self._buffer.extend(self._receive_batches())
        if not self._buffer:
            return [], 0
        batch = self._buffer.popleft()
        values, remainder = batch.values[:max_count], batch.values[max_count:]
        if len(remainder):
            self._buffer.appendleft(Batch(batch.device, batch.channels, remainder))
        times = now_s + self.reading_every_s * np.arange(len(values), dtype=np.float64)
        return [Batch(batch.device, batch.channels, values, times)], len(values)

    @abstractmethod
    def _receive_batches(self) -> Iterable[Batch]:
        """Return the batches that have arrived, waiting up to `_POLL_TIMEOUT_S` for input."""


class SourceInput(_StreamingInput):
    def __init__(self, url: str, reading_every_s: float) -> None:
        super().__init__(reading_every_s)
        (self._source,) = build_sources([parse_source_settings(url)])
        if link := self._source.link:
            link.start()
            try:
                link.wait_until_connected()
            except BaseException:
                link.close()
                raise

    @property
    def skipped(self) -> Counter[str]:
        return self._source.skipped

    def close(self) -> None:
        if self._source.link:
            self._source.link.close()

    @override
    def _receive_batches(self) -> Iterable[Batch]:
        if self._source.link:
            self._source.link.wait_for_data(_POLL_TIMEOUT_S)
        batches = list(self._source.read_batches(time.monotonic()))
        if self._source.failure:
            raise self._source.failure
        self._is_open = not self._source.has_ended
        return batches


class ProgramInput(_StreamingInput):
    def __init__(self, command: Sequence[str | os.PathLike[str]], reading_every_s: float) -> None:
        super().__init__(reading_every_s)
        self._decoder = ByteDecoder(DecodeOptions())
        # C's stdio is line-buffered on a terminal, but block-buffered on a pipe.
        self._output, terminal = os.openpty()
        tty.setraw(terminal)
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=terminal)
        except OSError:
            os.close(self._output)
            raise
        finally:
            os.close(terminal)

    @property
    def skipped(self) -> Counter[str]:
        return self._decoder.skipped

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._output)

    @override
    def _receive_batches(self) -> Iterable[Batch]:
        if not select.select([self._output], [], [], _POLL_TIMEOUT_S)[0]:
            return self._decoder.drain_batches(time.monotonic())
        try:
            chunk = os.read(self._output, _CHUNK_BYTES)
        except OSError:  # Linux raises EIO once the other end of the terminal is closed.
            chunk = b""
        if chunk:
            return self._decoder.decode_chunk(chunk)
        if self._process.wait():
            raise subprocess.CalledProcessError(self._process.returncode, self._process.args)
        self._is_open = False
        return self._decoder.finish_input()
