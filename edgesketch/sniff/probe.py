"""Samples a source for a limited time, and detects a serial port's baud rate."""

import math
import termios
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from agent.inputs.sources import Source
from summaries.core.totals import ChannelTotals
from transport.decoding import ByteDecoder, Inference
from transport.decoding.diagnostics import UNKNOWN_FORMAT_REASONS
from transport.errors import UserError
from transport.limits import MAX_READING_CHANNELS
from transport.links.base import LinkError
from transport.links.serial import open_port
from transport.readings import Batch
from transport.urls import SerialPort

# In descending order of likelihood. An ESP8266 boots at 74,880.
COMMON_BAUD_RATES = (9600, 115_200, 57_600, 38_400, 19_200, 74_880, 230_400, 460_800, 921_600, 4800)

_MAX_DEVICES = 500
_POLL_TIMEOUT_S = 0.2
_READ_TIMEOUT_S = 0.1
_GARBAGE_REASONS = ("undecodable bytes", "damaged frame", "line too long", "line cut short")
_MIN_SAMPLE_BYTES = 24
_MAX_SAMPLE_BYTES = 4096
# At a wrong baud rate, well under half of the bytes are printable.
_MIN_PRINTABLE_FRACTION = 0.95
_PRINTABLE_BYTES = bytes([9, 10, 13, *range(32, 127)]) + "°µ²³".encode()


@dataclass(slots=True)
class DeviceStatistics:
    """The channel totals and the reading rate of one device."""

    totals: ChannelTotals = field(default_factory=ChannelTotals.create_empty)
    reading_count: int = 0
    first_s: float = math.inf
    last_s: float = -math.inf
    initial_reading_count: int = 0
    """The number of readings at `first_s`. `rate_hz` excludes them, since their duration is unknown."""

    @property
    def rate_hz(self) -> float | None:
        duration_s = self.last_s - self.first_s
        return (self.reading_count - self.initial_reading_count) / duration_s if duration_s > 0 else None


@dataclass(slots=True)
class ProbeResult:
    """The statistics of each device of a source, and the decoder's diagnostics."""

    devices: dict[str | None, DeviceStatistics] = field(default_factory=dict)
    skip_counts: Counter[str] = field(default_factory=Counter)
    inferences: list[Inference] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)
    duration_s: float = 0.0
    raw_lines: list[str] = field(default_factory=list)
    """A sample of the input, if most of it is text in an unknown format."""
    failure: UserError | None = None
    """The error for a file in an unknown format, to be raised after `raw_lines` are shown."""

    def add_batch(self, batch: Batch, received_s: float | None) -> None:
        """Add `batch` to its device. If `received_s` is None, the batch's timestamps determine the rate."""
        if batch.device not in self.devices and len(self.devices) >= _MAX_DEVICES:
            self.skip_counts["reading of a further device"] += len(batch)
            return
        device = self.devices.setdefault(batch.device, DeviceStatistics())
        if len(device.totals.channels) <= MAX_READING_CHANNELS:
            device.totals = ChannelTotals.from_parts(
                [device.totals, ChannelTotals.from_readings(batch.channels, batch.values)]
            )
        if received_s is not None:
            device.first_s, device.last_s = min(device.first_s, received_s), received_s
            device.initial_reading_count += len(batch) * (received_s == device.first_s)
        elif batch.times is not None:
            device.initial_reading_count = 1
            device.first_s = min(device.first_s, float(batch.times.min()))
            device.last_s = max(device.last_s, float(batch.times.max()))
        device.reading_count += len(batch)

    def is_mostly_garbage(self) -> bool:
        """Compare undecodable input with readings: line noise occasionally parses as a number."""
        garbage_count = sum(self.skip_counts[reason] for reason in _GARBAGE_REASONS)
        return garbage_count > 2 * sum(device.reading_count for device in self.devices.values())


def probe_source(source: Source, duration_s: float) -> ProbeResult:
    """Read `source` until it ends, `duration_s` elapses, or the user presses Ctrl-C.

    Args:
        source: The source to read. Its link, if it has one, must be open.
        duration_s: The maximum time to read for.

    Returns:
        The statistics of the readings, and the decoder's diagnostics.

    Raises:
        UserError: If the source fails, unless it is a file in an unknown format.
    """
    result = ProbeResult()

    def add_batches(batches: Iterable[Batch], now_s: float) -> None:
        for batch in batches:
            result.add_batch(batch, None if source.uses_source_time else now_s)

    start_s = now_s = time.monotonic()
    with suppress(KeyboardInterrupt):
        while not source.has_ended and now_s - start_s < duration_s:
            if source.link:
                source.link.wait_for_data(_POLL_TIMEOUT_S)
            now_s = time.monotonic()
            add_batches(source.read_batches(now_s), now_s)
    is_unknown_format = (
        source.raw_lines and source.skipped and source.skipped.keys() <= UNKNOWN_FORMAT_REASONS
    )
    if source.failure and (result.devices or not is_unknown_format):
        raise source.failure
    add_batches(source.flush(now_s), now_s)
    result.duration_s = now_s - start_s
    for device in result.devices.values():
        if not source.uses_source_time and device.initial_reading_count == device.reading_count > 1:
            # The decoder buffered every reading while it classified a column, so they span the whole probe.
            device.first_s, device.last_s, device.initial_reading_count = start_s, now_s, 0
    result.skip_counts += source.skipped
    result.inferences = list(source.inferences)
    result.units, result.failure = dict(source.units), source.failure
    unread_count = sum(result.skip_counts[reason] for reason in UNKNOWN_FORMAT_REASONS)
    if not result.devices or unread_count > sum(device.reading_count for device in result.devices.values()):
        result.raw_lines = list(source.raw_lines)
    return result


def detect_baud_rate(
    port: SerialPort, timeout_s: float, report_attempt: Callable[[int], object]
) -> int | None:
    """Try each common baud rate other than `port.baud`. The port stays open, since opening resets a board.

    Args:
        port: The serial port to read.
        timeout_s: The maximum time to read at each rate.
        report_attempt: Displays progress; called with each rate before it is tried.

    Returns:
        The first rate that gives printable text or valid binary frames, or None.

    Raises:
        UserError: If the port cannot be opened or configured.
    """
    try:
        with open_port(port, port.path, timeout_s=_READ_TIMEOUT_S) as connection:
            for rate in (rate for rate in COMMON_BAUD_RATES if rate != port.baud):
                report_attempt(rate)
                try:
                    connection.baudrate = rate
                except ValueError:
                    continue  # The adapter does not support this rate.
                connection.reset_input_buffer()
                if _has_decodable_input(connection.read, timeout_s):
                    return rate
    except (LinkError, OSError, termios.error) as error:
        raise UserError(f"Cannot try other baud rates on {port}: {error}") from error
    return None


def _has_decodable_input(read: Callable[[int], bytes], timeout_s: float) -> bool:
    received = b""
    deadline_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s and len(received) < _MAX_SAMPLE_BYTES:
        received += read(_MAX_SAMPLE_BYTES)
        # The first line may have started at the previous rate.
        lines = received.partition(b"\n")[2]
        printable_fraction = 1 - len(lines.translate(None, _PRINTABLE_BYTES)) / max(len(lines), 1)
        if len(lines) >= _MIN_SAMPLE_BYTES and printable_fraction >= _MIN_PRINTABLE_FRACTION:
            return True
        if sum(map(len, ByteDecoder().decode_chunk(received))) > 1 and b"\0" in received:
            return True  # Binary frames.
    return False
