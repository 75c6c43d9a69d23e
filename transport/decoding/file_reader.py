"""Reads a log file (text, optionally gzip-compressed, a workbook or Parquet) as batches of readings.

Unlike a live source, a file allows lookahead: an ambiguous date such as 03/04/2026 is resolved by a later
one, and decoding restarts. An ambiguity that the whole file leaves unresolved raises an error that names the
option.
"""

import codecs
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path
from typing import IO
lazy import gzip
lazy import json
lazy import shlex
lazy import shutil
lazy import tempfile

import msgspec

from summaries.units import format_bytes
from transport.bindings import Bindings
from transport.decoding.byte_decoder import ByteDecoder
from transport.decoding.diagnostics import UNKNOWN_FORMAT_REASONS, Inference
from transport.decoding.documents.loader import DecodeError, Document, parse_lenient_json
from transport.decoding.options import DecodeOptions
from transport.decoding.parameters import FILE_PARAMETERS
from transport.errors import UserError
from transport.readings import Batch
lazy from transport.decoding import containers
lazy from transport.decoding.documents.exports import extract_export_documents
lazy from transport.decoding.text.pattern_suggestion import suggest_pattern

type ProgressCallback = Callable[[int, int], object]

_CHUNK_BYTES = 256 * 1024
_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
# The zip container of .xlsx, .xlsb and .ods, and the OLE container of .xls.
_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DOCUMENTS_PER_STEP = 8192
_DOCUMENT_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?:\{|\[\s*+[\[{])")
_SECOND_DOCUMENT = re.compile(rb"[}\]]\s*?[\r\n][{\[]")


class LogFile:
    """An iterable of a file's batches. The attributes are complete when the iteration has ended."""

    def __init__(
        self,
        path: str | Path,
        options: DecodeOptions,
        progress: ProgressCallback | None,
        chunk_bytes: int,
        max_document_bytes: int,
    ) -> None:
        self.input_bytes = 0
        """The number of bytes read, after decompression."""
        self._path = path
        self._name = "Standard input" if str(path) == "-" else str(path)
        self._progress = progress
        self._chunk_bytes = chunk_bytes
        self._max_document_bytes = max_document_bytes
        self._assumptions: list[Inference] = []
        self._has_shared_bindings = False
        self._decoder = ByteDecoder(options, input_kind="file")

    def set_bindings(self, bindings: Bindings) -> None:
        """Use and extend `bindings`, so that a channel has the same unit as in earlier input."""
        self._decoder.diagnostics.bindings, self._has_shared_bindings = bindings, True

    @property
    def skipped(self) -> Counter[str]:
        return self._decoder.skipped

    @property
    def inferences(self) -> list[Inference]:
        return self._decoder.inferences + self._assumptions

    @property
    def units(self) -> dict[str, str]:
        return self._decoder.units

    @property
    def raw_lines(self) -> list[str]:
        return self._decoder.raw_lines

    def __iter__(self) -> Iterator[Batch]:
        reading_count = 0
        try:
            with self._open_seekable() as file:
                for batch in self._read_batches(file):
                    reading_count += len(batch)
                    yield batch
        except (OSError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(f"Cannot read {self._name}: {cause}. Check the path and the file.") from error
        if not reading_count:
            raise UserError(self._format_empty_error())
        if missing_columns := self._decoder.missing_columns:
            raise UserError(
                f"{self._name} has no column {missing_columns[0]!r}. Give its name as the file spells it."
            )

    @contextmanager
    def _open_seekable(self) -> Iterator[IO[bytes]]:
        """Open the input as a seekable file. A pipe is copied to a temporary file first."""
        with (
            open(sys.stdin.fileno(), "rb", closefd=False)
            if str(self._path) == "-"
            else Path(self._path).open("rb") as file
        ):
            if file.seekable():
                yield file
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(file, copy)
                yield copy

    def _read_batches(self, file: IO[bytes]) -> Iterator[Batch]:
        """Yield each batch of `file` once, restarting the decoder whenever an ambiguity has been resolved."""
        yielded_step_count = 0
        while True:
            steps = self._decode_chunks(file)
            for step, batches in enumerate(steps):
                if self._decoder.diagnostics.ambiguities:
                    break
                if step == yielded_step_count:
                    yielded_step_count += 1
                    yield from batches
            else:
                return
            bindings = self._decoder.diagnostics.bindings
            self._decoder = ByteDecoder(self._resolve_ambiguity(steps), input_kind="file")
            if self._has_shared_bindings:
                self.set_bindings(bindings)

    def _decode_chunks(self, file: IO[bytes]) -> Iterator[list[Batch]]:
        file_bytes = file.seek(0, 2)
        self.input_bytes = 0
        for content in self._read_content(file):
            if isinstance(content, bytes):
                self.input_bytes += len(content)
                yield self._decoder.decode_chunk(content)
            else:
                yield self._decoder.decode_documents(content)
            if self._progress:
                self._progress(file.tell(), file_bytes)
        yield self._decoder.finish_input()

    def _read_content(self, file: IO[bytes]) -> Iterator[bytes | list[Document]]:
        """Yield `file` as chunks of UTF-8 text or of binary frames, or as lists of JSON objects."""
        file.seek(0)
        magic = file.read(len(_PARQUET_MAGIC))
        file.seek(0)
        if magic == _PARQUET_MAGIC or magic in _WORKBOOK_MAGICS:
            yield from self._convert_container(file, is_parquet=magic == _PARQUET_MAGIC)
            return
        chunks = self._read_text_chunks(
            gzip.GzipFile(fileobj=file, mode="rb") if magic[:2] == _GZIP_MAGIC else file
        )
        buffered = [next(chunks, b"")]
        may_be_document = not self._decoder.options.pattern and _DOCUMENT_START.match(buffered[0])
        if may_be_document and (documents := self._parse_document(buffered, chunks)) is not None:
            yield from map(list, batched(documents, _DOCUMENTS_PER_STEP, strict=False))
            return
        while buffered:
            yield buffered.pop(0)
        yield from chunks

    def _convert_container(self, file: IO[bytes], *, is_parquet: bool) -> Iterator[bytes]:
        diagnostics = self._decoder.diagnostics
        try:
            if is_parquet:
                yield from containers.convert_parquet(file, diagnostics)
            else:
                yield from containers.convert_workbook(file, self._decoder.options.sheet, diagnostics)
        except containers.ContainerError as error:
            raise UserError(f"{self._name} {error}.") from error

    def _read_text_chunks(self, content: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
        try:
            # Only a byte order mark counts: binary frames have zero bytes, as UTF-16 without a mark does.
            encoding = self._decoder.options.encoding or json.detect_encoding(content.read(4))
            content.seek(0)
            chunks = iter(lambda: content.read(self._chunk_bytes), b"")
            if self._decoder.options.encoding or encoding in ("utf-16", "utf-32"):
                chunks = codecs.iterencode(codecs.iterdecode(chunks, encoding, "replace"), "utf-8", "replace")
            yield from chunks
        except EOFError as error:
            raise UserError(
                f"{self._name} is cut short. To read what is left, pipe it through zcat."
            ) from error
        except UnicodeError as error:
            raise UserError(f"{self._name} is not in the given encoding: {error}.") from error

    def _parse_document(self, buffered: list[bytes], chunks: Iterator[bytes]) -> list[Document] | None:
        """Return the readings of a file that is one JSON value, or None. It appends to `buffered`."""
        size = 0
        while buffered[-1]:
            size += len(buffered[-1])
            if size > self._max_document_bytes or _SECOND_DOCUMENT.search(buffered[-1]):
                return None
            buffered.append(next(chunks, b""))
        with suppress(DecodeError):
            message = parse_lenient_json(b"".join(buffered).decode("utf-8-sig", "replace"))
            self.input_bytes = size
            return extract_export_documents(message)
        return None

    def _resolve_ambiguity(self, remaining_steps: Iterator[list[Batch]]) -> DecodeOptions:
        """Consume `remaining_steps` until the first ambiguity is resolved, and return the updated options."""
        diagnostics = self._decoder.diagnostics
        option, ambiguity = next(iter(diagnostics.ambiguities.items()))
        # An ambiguity with a conventional default does not justify scanning the whole file.
        while (
            option not in diagnostics.inferred_options
            and not ambiguity.default
            and next(remaining_steps, None) is not None
        ):
            pass
        value = diagnostics.inferred_options.get(option, ambiguity.default)
        if value is None:
            flag = option.replace("_", "-")
            raise UserError(
                f"In {self._name}, {ambiguity.description}. Give --{flag} with {ambiguity.choices}."
            )
        if option not in diagnostics.inferred_options:
            self._assumptions.append(ambiguity.to_inference(option))
        return msgspec.structs.replace(self._decoder.options, **{option: value})

    def _format_empty_error(self) -> str:
        reasons = [f"{reason} ({count})" for reason, count in self.skipped.most_common(3)]
        skipped = f" Skipped: {', '.join(reasons)}." if reasons else ""
        dropped = "".join(f" {inference}." for inference in self.inferences[:3])
        return f"{self._name} holds no readings.{skipped}{dropped}{self._format_hint()}"

    def _format_hint(self) -> str:
        if "line too long" in self.skipped:
            limit = format_bytes(self._max_document_bytes)
            return f" If it is JSON, it is invalid or over {limit}: pipe it through jq -c '.[]'."
        if 2 * self.skipped["undecodable bytes"] > self.skipped.total():
            return " It is not UTF-8 text. If it is text, give --encoding."
        if not self.raw_lines:
            return ""
        hint = f" It starts with {self.raw_lines[0][:80]!r}."
        is_unknown_format = self.skipped["text"] and self.skipped.keys() <= UNKNOWN_FORMAT_REASONS
        if is_unknown_format and (pattern := suggest_pattern(self.raw_lines)):
            hint += f" No known format matches; try --pattern {shlex.quote(pattern)}"
        return hint


def read_file(
    path: str | Path,
    options: DecodeOptions | None = None,
    progress: ProgressCallback | None = None,
    *,
    chunk_bytes: int = _CHUNK_BYTES,
    max_document_bytes: int = FILE_PARAMETERS.max_document_bytes,
) -> LogFile:
    """Return a lazy reader of the readings in a log file.

    Args:
        path: The file, or "-" for standard input.
        options: Overrides for the format detection. By default everything is inferred.
        progress: Called after each chunk with the file offset and the file size, in bytes.
        chunk_bytes: The number of bytes to decode at a time.
        max_document_bytes: The size up to which a file that is one JSON value is parsed whole.

    Returns:
        An iterable of batches, which also holds the decoder's diagnostics.

    Raises:
        UserError: During iteration, if the file is unreadable, is in an unsupported format, is ambiguous, has
            no readings, or lacks a column that `options` names.
    """
    return LogFile(path, options or DecodeOptions(), progress, chunk_bytes, max_document_bytes)
