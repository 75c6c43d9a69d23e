"""Decodes the byte stream of a serial port, a pipe or a file into batches of readings.

>>> decoder = ByteDecoder()
>>> decoder.decode_chunk(b"Booting...\\ntemp;rh\\n21,5;4")
[]
>>> [(batch.channels, batch.values.tolist()) for batch in decoder.decode_chunk(b"0\\n")]
[(('temp', 'rh'), [[21.5, 40.0]])]
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Self, override

import numpy as np

from transport.decoding.base import Decoder
from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import DecodeError, Document, parse_messagepack
from transport.decoding.filters.pipeline import split_at_missing_times
from transport.decoding.options import DecodeOptions, InputKind
from transport.decoding.rows import ParsedRows
from transport.decoding.text.dispatcher import LineDispatcher
from transport.limits import MAX_FRAME_BYTES, MAX_LINE_BYTES, MAX_TRACKED_CHANNELS
from transport.protocol.frames import FORMAT_BYTE, SEQUENCE_MODULUS, InvalidFrameError, decode_frame
from transport.readings import Batch
lazy from transport.decoding.filters.joiner import UpdateJoiner
lazy from transport.decoding.text.pattern import PatternParser

# Parsed lines use many times the memory of their bytes, so a chunk is decoded in slices.
_MAX_LINES_PER_SLICE = 2500

_FRAME_BODY = rb"[^\0][%c-\xff][^\0]{0,%d}+" % (FORMAT_BYTE, MAX_FRAME_BYTES - 2)
# Two adjacent frames can share a delimiter.
_FRAME_RUN = re.compile(rb"\0%s(?=\0)(?:\0\0?%s(?=\0))*+" % (_FRAME_BODY, _FRAME_BODY))
_PARTIAL_FRAME = re.compile(rb"\0(?:%s|[^\0])?" % _FRAME_BODY)
# The checksum of a VE.Direct block is one byte of any value, which must not be taken for a delimiter.
_CHECKSUM_LABEL = b"Checksum\t"
_CHECKSUM_FIELD = re.compile(rb"%s(.)(?![^\r\n:])" % _CHECKSUM_LABEL, re.DOTALL)
# The Arduino serial monitor can prefix each line with the time of day.
_SERIAL_MONITOR_TIMESTAMP = re.compile(r"^\d\d:\d\d:\d\d\.\d{3} -> ", re.MULTILINE)


class ByteDecoder(Decoder):
    """Decodes lines of text and binary frames, independently of how the stream is divided into chunks.

    Args:
        options: Overrides for the format detection. By default everything is inferred.
        input_kind: Whether the input is a live stream, a file or a single payload.
        now_unix_s: The origin of SenML's relative times. If None, they are ignored.
    """

    def __init__(
        self,
        options: DecodeOptions | None = None,
        *,
        input_kind: InputKind = "live",
        now_unix_s: float | None = None,
    ) -> None:
        super().__init__(options, input_kind)
        self._input_kind = input_kind
        self._splitter = StreamSplitter(self.diagnostics)
        self._dispatcher = LineDispatcher(self.options, self._roles, self.diagnostics, input_kind, now_unix_s)
        self._pattern_parser = PatternParser(self.options, self.diagnostics) if self.options.pattern else None
        self._joiner: UpdateJoiner | None = None
        self._last_sequence: int | None = None
        self._last_time_s: dict[str | None, float] = {}

    @override
    def create_successor(self) -> Self:
        successor = super().create_successor()
        successor._dispatcher.resume_table(self._dispatcher)
        return successor

    def decode_chunk(self, chunk: bytes) -> list[Batch]:
        """Decode the next bytes of the stream.

        Args:
            chunk: Any number of bytes. An incomplete line or frame is buffered until the next call.

        Returns:
            The readings that `chunk` completes, except those that are buffered for counter detection.
        """
        line_count = int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
        mean_line_bytes = len(chunk) // (line_count + 1) + 1
        slice_bytes = min(_MAX_LINES_PER_SLICE * mean_line_bytes, MAX_LINE_BYTES)
        batches = []
        for start in range(0, len(chunk), slice_bytes):
            data = chunk[start : start + slice_bytes]
            if self._pattern_parser:
                self._dispatcher.add_documents(self._pattern_parser.parse_chunk(data))
            else:
                self._parse_segments(self._splitter.split_chunk(data))
            if self._input_kind != "file":
                batches += self._build_batches()
        return self._build_batches() if self._input_kind == "file" else batches

    def decode_documents(self, documents: list[Document]) -> list[Batch]:
        """Decode `documents`, which are part of a JSON file that was parsed whole."""
        for document in documents:
            self._dispatcher.add_message(document)
        return self._build_batches()

    def drain_batches(self, now_s: float) -> list[Batch]:
        """Release the readings whose buffering timeout has expired. Call it every second on live input.

        Args:
            now_s: The current time on a monotonic clock.

        Returns:
            The released readings, without the columns that may be counters.
        """
        batches = (
            self._filters.build_batches(self._joiner.release_overdue_rows(now_s)) if self._joiner else []
        )
        return self._resolve_missing_times(batches + self._filters.release_overdue_batches(now_s))

    def discard_partial_line(self) -> None:
        """Discard the incomplete line after a disconnection, since it may end in a truncated number."""
        self._splitter.discard_partial_line()
        if self._pattern_parser:
            self._pattern_parser.discard_partial_record()

    def finish_input(self) -> list[Batch]:
        """Signal the end of the input, and return all buffered readings."""
        self._parse_segments(self._splitter.flush())
        if self._pattern_parser:
            self._dispatcher.add_documents(self._pattern_parser.flush())
        self._dispatcher.finish_input()
        return self._build_batches(is_final=True) + self._resolve_missing_times(self._filters.flush())

    def _parse_segments(self, segments: Iterable[str | bytes]) -> None:
        for segment in segments:
            if isinstance(segment, bytes):
                self._parse_frames(filter(None, segment.split(b"\0")))
            else:
                self.diagnostics.record_raw_text(segment)
                self._dispatcher.parse_text(segment)

    def _parse_frames(self, frames: Iterable[bytes]) -> None:
        messages = []
        for frame in frames:
            try:
                sequence, payload = decode_frame(frame)
                if sequence - 1 != self._last_sequence:
                    self._count_lost_frames(sequence)
                self._last_sequence = sequence
                messages.append(parse_messagepack(payload))
            except (InvalidFrameError, DecodeError) as error:
                self.diagnostics.record_skip(str(error))
        self._dispatcher.add_messages(messages)

    def _count_lost_frames(self, sequence: int) -> None:
        if self._last_sequence is not None:
            lost_count = (sequence - self._last_sequence - 1) % SEQUENCE_MODULUS
            # A device resets the sequence number to 0 when it restarts, which is not a loss.
            if sequence != 0 and lost_count < SEQUENCE_MODULUS // 2:
                self.diagnostics.record_skip("lost frame", lost_count)

    def _build_batches(self, *, is_final: bool = False) -> list[Batch]:
        tables = self._join_updates(self._filters.clean_rows(self._dispatcher.drain_rows()))
        if is_final and self._joiner:
            tables += self._joiner.flush()
        return self._resolve_missing_times(self._filters.build_batches(tables))

    def _join_updates(self, tables: list[ParsedRows]) -> list[ParsedRows]:
        if self.options.on_change or any(rows.update_kind != "complete" for rows in tables):
            self._joiner = self._joiner or UpdateJoiner(self.options)
        return self._joiner.join_updates(tables) if self._joiner else tables

    def _resolve_missing_times(self, batches: list[Batch]) -> list[Batch]:
        """Return `batches` with no NaN in `times`, by forward filling (in a file) and splitting."""
        if self._input_kind == "file":
            batches = list(map(self._forward_fill_times, batches))
        return [*split_at_missing_times(batch) for batch in batches]

    def _forward_fill_times(self, batch: Batch) -> Batch:
        """Replace each missing timestamp in `batch` with the device's previous one, or else its first."""
        previous_s = self._last_time_s.get(batch.device, np.nan)
        if batch.times is None:
            return batch if np.isnan(previous_s) else replace(batch, times=np.full(len(batch), previous_s))
        times = batch.times
        if np.isnan(times.sum()):
            if np.isnan(previous_s):
                previous_s = times[np.isnan(times).argmin()]
            times = np.concatenate([[previous_s], times])
            times = times[np.maximum.accumulate(np.arange(len(times)) * ~np.isnan(times))][1:]
        if batch.device in self._last_time_s or len(self._last_time_s) < MAX_TRACKED_CHANNELS:
            self._last_time_s[batch.device] = times[-1]
        return replace(batch, times=times)


class StreamSplitter:
    """Splits a byte stream into lines of text and zero-delimited binary frames."""

    def __init__(self, diagnostics: DecodeDiagnostics) -> None:
        self._diagnostics = diagnostics
        self._partial_frame = b""
        """The bytes from the last zero byte on, while they may be the start of a frame."""
        self._partial_label = b""
        """The last bytes, while they may be the start of a VE.Direct checksum field."""
        self._line = bytearray()
        self._is_line_too_long = False

    def split_chunk(self, chunk: bytes) -> Iterator[str | bytes]:
        """Yield complete lines as `str` and runs of frames as `bytes`. `chunk` is up to `MAX_LINE_BYTES`."""
        data, offset = self._partial_frame + self._escape_checksums(chunk), 0
        last_zero = data.rfind(b"\0")
        if last_zero >= 0:
            for frames in _FRAME_RUN.finditer(data):
                if frames.start() > offset or self._line:
                    yield from self._split_lines(data[offset : frames.start()])
                    self._drop_line()
                yield frames[0]
                offset = frames.end()
        end = last_zero if last_zero >= 0 and _PARTIAL_FRAME.fullmatch(data, last_zero) else len(data)
        self._partial_frame = data[end:]
        yield from self._split_lines(data[offset:end])

    def discard_partial_line(self) -> None:
        """Discard the buffered incomplete line or frame."""
        self._line += self._partial_frame + self._partial_label
        self._partial_frame = self._partial_label = b""
        self._drop_line()

    def flush(self) -> Iterator[str]:
        remainder = self._partial_frame + self._partial_label
        self._partial_frame = self._partial_label = b""
        return self._split_lines(remainder + b"\n")

    def _escape_checksums(self, chunk: bytes) -> bytes:
        """Return `chunk` with each VE.Direct checksum byte in hexadecimal, and followed by a line ending."""
        data, self._partial_label = self._partial_label + chunk, b""
        if b"\t" in data:
            data = _CHECKSUM_FIELD.sub(lambda field: b"%s0x%02x\n" % (_CHECKSUM_LABEL, field[1][0]), data)
        start = data.rfind(_CHECKSUM_LABEL[:1], -len(_CHECKSUM_LABEL))
        if start >= 0 and _CHECKSUM_LABEL.startswith(data[start:]):
            data, self._partial_label = data[:start], data[start:]
        return data

    def _split_lines(self, data: bytes) -> Iterator[str]:
        data = data.replace(b"\r", b"\n")  # Empty lines are ignored, so \r\n needs no special case.
        first_end, last_end = data.find(b"\n"), data.rfind(b"\n")
        if first_end >= 0:
            self._extend_line(data[:first_end])
            text = (self._line + data[first_end:last_end]).decode(errors="replace")
            self._line, self._is_line_too_long = bytearray(), False
            yield _SERIAL_MONITOR_TIMESTAMP.sub("", text) if ">" in text else text
        self._extend_line(data[last_end + 1 :])

    def _extend_line(self, data: bytes) -> None:
        if self._is_line_too_long:
            return
        # After a power failure, a log can contain a run of zero bytes before the next line.
        self._line += data if self._line else data.lstrip(b"\0")
        if len(self._line) > MAX_LINE_BYTES:
            self._diagnostics.record_skip("line too long")
            self._line, self._is_line_too_long = bytearray(), True

    def _drop_line(self) -> None:
        self._diagnostics.record_skip("line cut short", bool(self._line.strip(b"\0")))
        self._line, self._is_line_too_long = bytearray(), False
