"""Sources of readings: each connects a link to a decoder, and never blocks its caller."""

import contextlib
import importlib
import logging
import math
import re
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, override

import numpy as np

from agent.inputs.decoder_memory import DecoderMemoryMonitor
from agent.settings.source import SourceOptions, SourceSettings
from summaries.units import DAY_S, KIB, parse_seconds
from transport.bindings import Bindings
from transport.decoding import Inference
from transport.errors import UserError, format_missing_extra
from transport.limits import MAX_SENSOR_MESSAGE_BYTES
from transport.links.base import (
    Chunk,
    Connected,
    Disconnected,
    EndOfInput,
    Link,
    LinkEvent,
    Message,
    PollResult,
    Rejected,
)
from transport.links.mqtt import MqttLink
from transport.links.pipe import PipeLink
from transport.readings import Batch
from transport.urls import FileSource, ModbusSource, MqttSource, SerialSource
lazy from transport.decoding import ByteDecoder, MessageDecoder
lazy from transport.decoding.file_reader import read_file
lazy from transport.links.modbus import ModbusLink, ModbusUnit
lazy from transport.links.serial import SerialLink

log = logging.getLogger(__name__)

# Large enough to amortize a decoder's cost per call, and small enough to bound its scratch memory.
_DECODE_CHUNK_BYTES = 64 * KIB
# Each line or object with new keys takes kilobytes while it is decoded, so a chunk has at most this many.
_MAX_CHUNK_RECORDS = 1500
# Messages are drained early if decoding them has allocated this many objects, checked at each step.
_MAX_UNDRAINED_BLOCKS, _DRAIN_CHECK_STEP_BYTES = 8000, 8 * KIB
_RECORD_END = re.compile(rb"[\n\0]")
# A chunk of a file becomes one batch, however short its lines are.
_FILE_CHUNK_BYTES = 24 * KIB
# A JSON document that is parsed whole takes about ten times its size in memory.
_MAX_DOCUMENT_BYTES = 256 * KIB
_MAX_FILE_BATCHES_PER_READ = 64
# The work per iteration grows with the time span read. This bounds the delay of a stop or the watchdog.
_MAX_FILE_DURATION_PER_READ_S = DAY_S
_MQTT_BATCHING_DELAY_S = 0.1
_MQTT_MAX_RETRY_DELAY_S = 8.0
_MAX_REOPEN_TIMEOUT_S = DAY_S
_TIMELY_READS_TO_RESET_TIMEOUT = 100


class Source(ABC):
    """A source of batches, shown in the log as `name`. Its `link` is None for a regular file."""

    def __init__(self, name: str, link: Link[Any] | None, *, uses_source_time: bool = False) -> None:
        self.name = name
        self.link = link
        self.uses_source_time = uses_source_time
        """Whether its batches' timestamps are used in place of the arrival time."""
        self.has_ended = False
        self.failure: UserError | None = None
        """The error that ended the source early."""
        self.rejected: Counter[str] = Counter()
        """The part of `skipped` that the link rejected. The source logs these itself."""
        self.last_errors: dict[str, str] = {}
        """The latest message for each kind of link error."""
        self.decoder_memory = DecoderMemoryMonitor(math.inf)

    @abstractmethod
    def read_batches(self, now_s: float) -> Iterator[Batch]:
        """Yield the batches that have arrived since the last call. `now_s` is a monotonic time."""

    def flush(self, now_s: float) -> Iterator[Batch]:
        """Yield the batches that the decoder still buffers, after the link is closed."""
        yield from ()

    def set_bindings(self, bindings: Bindings) -> None:  # noqa: B027
        """Make the decoder use and extend `bindings`. Call it before the first read."""

    @property
    def skipped(self) -> Counter[str]:
        """The cumulative count of skipped input, by reason."""
        return self.rejected

    @property
    def inferences(self) -> Sequence[Inference]:
        return ()

    @property
    def units(self) -> Mapping[str, str]:
        return {}

    @property
    def raw_lines(self) -> Sequence[str]:
        """A sample of the input as text."""
        return ()

    def _handle_link_event(self, event: LinkEvent) -> None:
        match event:
            case Connected():
                log.info("Reading %s.", self.name, extra={"fault": (self.name, "open")})
            case Disconnected(reason):
                self.last_errors["disconnected"] = reason
                log.warning("%s Trying again.", reason)
            case Rejected(kind, reason):
                self.rejected[kind] += 1
                self.last_errors[kind] = reason
                log.warning("%s", reason, extra={"fault": (self.name, kind)})
            case EndOfInput():
                self.has_ended = True


class FileReader(Source):
    """Reads a regular file directly. Such a read does not block, so it needs no link."""

    def __init__(self, url: FileSource, options: SourceOptions) -> None:
        super().__init__(str(url), None, uses_source_time=options.time != "arrival")
        self._open_file = partial(
            read_file,
            url.path or "-",
            options,
            chunk_bytes=_FILE_CHUNK_BYTES,
            max_document_bytes=_MAX_DOCUMENT_BYTES,
        )
        self._file = self._open_file()
        self._batches = iter(self._file)
        self._bindings = Bindings()

    @override
    def set_bindings(self, bindings: Bindings) -> None:
        self._bindings = bindings
        self._file.set_bindings(bindings)

    def scan_batches(self) -> Iterator[Batch]:
        """Yield the file's batches in a separate pass. An error ends it, and `read_batches` reports that."""
        file = self._open_file()
        file.set_bindings(self._bindings)
        with contextlib.suppress(UserError):
            yield from file

    @override
    def read_batches(self, now_s: float) -> Iterator[Batch]:
        self.has_ended, first_s = True, math.inf
        try:
            for batch in islice(self._batches, _MAX_FILE_BATCHES_PER_READ):
                self.has_ended = False
                yield batch
                if batch.times is not None and len(batch):
                    first_s = min(first_s, batch.times[0])
                    if batch.times[-1] - first_s > _MAX_FILE_DURATION_PER_READ_S:
                        return
        except UserError as error:
            self.failure, self.has_ended = error, True

    @property
    @override
    def skipped(self) -> Counter[str]:
        return self._file.skipped

    @property
    @override
    def inferences(self) -> Sequence[Inference]:
        return self._file.inferences

    @property
    @override
    def units(self) -> Mapping[str, str]:
        return self._file.units

    @property
    @override
    def raw_lines(self) -> Sequence[str]:
        return self._file.raw_lines


class _DecodingSource[Decoder: (ByteDecoder, MessageDecoder)](Source):
    def __init__(self, name: str, link: Link[Any], decoder: Decoder, options: SourceOptions) -> None:
        super().__init__(name, link, uses_source_time=options.time == "payload")
        self._receive: Callable[[], list[Any]] = link.receive_events
        self._decoder: Decoder = decoder
        self._earlier_skipped: Counter[str] = Counter()

    @override
    def set_bindings(self, bindings: Bindings) -> None:
        self._decoder.diagnostics.bindings = bindings

    @property
    @override
    def skipped(self) -> Counter[str]:
        return self.rejected + self._earlier_skipped + self._decoder.skipped

    @property
    @override
    def inferences(self) -> Sequence[Inference]:
        return self._decoder.inferences

    @property
    @override
    def units(self) -> Mapping[str, str]:
        return self._decoder.units

    @property
    @override
    def raw_lines(self) -> Sequence[str]:
        return self._decoder.raw_lines

    def _reset_decoder(self) -> Iterator[Batch]:
        """Yield what the decoder buffers, and replace it by one without its retained names."""
        yield from self._decoder.finish_input()
        self._earlier_skipped += self._decoder.skipped
        self._earlier_skipped["decoder state of too many names; raise --memory"] += 1
        self._decoder = self._decoder.create_successor()


class _ByteReader(_DecodingSource["ByteDecoder"]):
    def __init__(self, link: Link[Chunk], options: SourceOptions) -> None:
        super().__init__(link.name, link, ByteDecoder(options), options)
        self._bytes_read = 0
        self._is_reset_due = False

    @override
    def read_batches(self, now_s: float) -> Iterator[Batch]:
        for kind, events in groupby(self._receive(), type):
            if kind is Chunk:
                yield from self._decode_bytes(b"".join([chunk.data for chunk in events]))
                continue
            for event in events:
                self._handle_link_event(event)
            if kind in (Disconnected, Rejected):  # After a rejection, another reader has taken bytes.
                self._decoder.discard_partial_line()
        yield from self._decoder.finish_input() if self.has_ended else self._decoder.drain_batches(now_s)

    @override
    def flush(self, now_s: float) -> Iterator[Batch]:
        if not self.has_ended:
            self._decoder.discard_partial_line()  # A truncated line would decode to a wrong value.
            yield from self._decoder.finish_input()

    def _decode_bytes(self, data: bytes) -> Iterator[Batch]:
        self._bytes_read += len(data)
        start = 0
        while start < len(data):
            chunk = _cut_chunk(data[start : start + _DECODE_CHUNK_BYTES])
            if record_end := self._is_reset_due and _RECORD_END.search(chunk):
                chunk = chunk[: record_end.end()]
            start += len(chunk)
            yield from self._decoder.decode_chunk(chunk)
            if record_end:
                self._is_reset_due = False
                yield from self._reset_decoder()
            self._is_reset_due = self._is_reset_due or self.decoder_memory.is_over_limit(self._decoder)


def _cut_chunk(chunk: bytes) -> bytes:
    """Return a prefix of `chunk` with at most `_MAX_CHUNK_RECORDS` records that may have keys."""
    while (b"=" in chunk or b'":' in chunk or b": " in chunk) and max(
        chunk.count(b"\n"), chunk.count(b"{")
    ) > _MAX_CHUNK_RECORDS:
        chunk = chunk[: len(chunk) // 2]
    return chunk


class _SerialReader(_ByteReader):
    """Reopens the port after a timeout with no readings. The timeout doubles, in case the board is slow."""

    def __init__(self, url: SerialSource, options: SourceOptions) -> None:
        self._serial = SerialLink(url.port)
        super().__init__(self._serial, options)
        self._baud = url.port.baud
        self._initial_timeout_s = self._timeout_s = parse_seconds(options.reopen_after) or math.inf
        self._waiting_since_s = math.inf
        self._bytes_at_last_reading = 0
        self._timely_read_count = 0

    @override
    def read_batches(self, now_s: float) -> Iterator[Batch]:
        batch = None
        for batch in super().read_batches(now_s):
            yield batch
        waited_s = now_s - self._waiting_since_s
        if batch is not None:
            self._timely_read_count = self._timely_read_count + 1 if waited_s < self._initial_timeout_s else 0
            if self._timely_read_count >= _TIMELY_READS_TO_RESET_TIMEOUT:
                self._timeout_s = self._initial_timeout_s
        elif self._serial.is_connected and 0 <= waited_s < self._timeout_s:
            return
        elif self._serial.is_connected and waited_s > 0:
            self._reopen_port()
        self._waiting_since_s, self._bytes_at_last_reading = now_s, self._bytes_read

    def _reopen_port(self) -> None:
        self._timeout_s, self._timely_read_count = min(2 * self._timeout_s, _MAX_REOPEN_TIMEOUT_S), 0
        if self._bytes_read == self._bytes_at_last_reading:
            self._serial.request_reopen(
                f"{self.name} is silent. Check the board; if it is only slow, raise reopen_after."
            )
        else:
            self._serial.request_reopen(
                f"{self.name} sends bytes but no readings. Check that the board uses {self._baud} baud: "
                "`edgesketch sniff` can tell."
            )


class _MessageReader(_DecodingSource["MessageDecoder"]):
    def __init__(self, url: MqttSource, options: SourceOptions) -> None:
        if "spBv1.0/" in url.topic_filter:
            _import_sparkplug()
        # At QoS 1, a broker sends only a few messages ahead and drops a burst that outruns its queue.
        link = MqttLink(
            url.broker,
            subscriptions=[url.topic_filter],
            qos=0,
            max_message_bytes=MAX_SENSOR_MESSAGE_BYTES,
            max_retry_delay_s=_MQTT_MAX_RETRY_DELAY_S,
            batching_delay_s=_MQTT_BATCHING_DELAY_S,
        )
        super().__init__(str(url), link, MessageDecoder(options), options)

    @override
    def read_batches(self, now_s: float) -> Iterator[Batch]:
        events = self._receive()
        unchecked_bytes, max_block_count = 0, sys.getallocatedblocks() + _MAX_UNDRAINED_BLOCKS
        for event in events:
            if type(event) is not Message:
                self._handle_link_event(event)
                continue
            self._decoder.add_message(
                event.topic, event.payload, retained=event.retained, now_s=event.received_s
            )
            if (
                unchecked_bytes := unchecked_bytes + len(event.payload) + len(event.topic)
            ) > _DRAIN_CHECK_STEP_BYTES:
                unchecked_bytes = 0
                if len(event.payload) > _DRAIN_CHECK_STEP_BYTES or sys.getallocatedblocks() > max_block_count:
                    yield from self._drain_batches(event.received_s)
                    max_block_count = sys.getallocatedblocks() + _MAX_UNDRAINED_BLOCKS
        yield from self._drain_batches(now_s)

    def _drain_batches(self, now_s: float) -> Iterator[Batch]:
        yield from self._decoder.drain_batches(now_s)
        if self.decoder_memory.is_over_limit(self._decoder):
            yield from self._reset_decoder()

    @override
    def flush(self, now_s: float) -> Iterator[Batch]:
        yield from self._decoder.finish_input()


class _ModbusReader(Source):
    def __init__(self, units: Sequence[tuple[ModbusSource, SourceOptions]]) -> None:
        link = ModbusLink(
            [ModbusUnit(url, options.polled_registers, options.missing) for url, options in units]
        )
        super().__init__(link.name, link)
        self._receive: Callable[[], list[PollResult | LinkEvent]] = link.receive_events
        self._devices = [options.device for _, options in units]

    @override
    def read_batches(self, now_s: float) -> Iterator[Batch]:
        for event in self._receive():
            if isinstance(event, PollResult):
                values = np.array([list(event.values.values())])
                yield Batch(self._devices[event.unit_index], tuple(event.values), values)
            else:
                self._handle_link_event(event)


def _import_sparkplug() -> None:
    """Import the Sparkplug decoder at start, so that the memory plan includes its library."""
    try:
        importlib.import_module("transport.decoding.protocols.sparkplug")
    except ImportError as error:
        raise UserError(f"Cannot read Sparkplug B: {format_missing_extra('sparkplug')}.") from error


def build_sources(all_settings: Sequence[SourceSettings]) -> list[Source]:
    """Return the sources for `all_settings`, with their links not started.

    Modbus units at one address share a source.

    Raises:
        UserError: A file is missing, unreadable or a directory.
    """
    sources: list[Source] = []
    buses: dict[str, list[tuple[ModbusSource, SourceOptions]]] = {}
    for settings in all_settings:
        match url := settings.url:
            case SerialSource():
                sources.append(_SerialReader(url, settings.options))
            case MqttSource():
                sources.append(_MessageReader(url, settings.options))
            case ModbusSource():
                buses.setdefault(str(url.address), []).append((url, settings.options))
            case FileSource() if settings.is_regular_file():
                sources.append(FileReader(url, settings.options))
            case FileSource():
                sources.append(_ByteReader(PipeLink(url.path), settings.options))
    return [*sources, *map(_ModbusReader, buses.values())]
