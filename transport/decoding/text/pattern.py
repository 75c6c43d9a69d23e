r"""Parses records with the user's regular expression, the `pattern` option.

>>> parser = PatternParser(DecodeOptions(pattern=r"NT(?P<kg>[- ] *[\d.]+)"), DecodeDiagnostics())
>>> parser.parse_payload(b"ST,NT-   2.45,kg")
[{'kg': '-   2.45'}]
"""

import re

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import UPDATE_KEY, Document, join_records
from transport.decoding.options import DecodeOptions
from transport.limits import MAX_LINE_BYTES


class PatternParser:
    """Splits bytes into records at the terminator, and converts each match's named groups to fields."""

    def __init__(self, options: DecodeOptions, diagnostics: DecodeDiagnostics) -> None:
        assert options.pattern is not None
        self._pattern = re.compile(options.pattern, re.MULTILINE)
        terminator = options.terminator_bytes
        self._terminator = re.compile(re.escape(terminator) if terminator else rb"[\r\n]")
        self._terminator_length = len(terminator)
        self._diagnostics = diagnostics
        self._remainder = b""
        self._is_record_too_long = False

    def parse_chunk(self, chunk: bytes) -> list[Document]:
        """Return the documents of the records that `chunk` completes."""
        *records, self._remainder = self._terminator.split(self._remainder + chunk)
        if records and self._is_record_too_long:
            records, self._is_record_too_long = records[1:], False
        if len(self._remainder) > MAX_LINE_BYTES + self._terminator_length:
            self._diagnostics.record_skip("line too long", not self._is_record_too_long)
            # The tail may be the start of the terminator.
            self._remainder = self._remainder[len(self._remainder) - self._terminator_length :]
            self._is_record_too_long = True
        return [*self._parse_record(record) for record in records]

    def parse_payload(self, payload: bytes) -> list[Document]:
        return self.parse_chunk(payload) + self.flush()

    def flush(self) -> list[Document]:
        """Return the documents of the last record, which has no terminator."""
        record = b"" if self._is_record_too_long else self._remainder
        self._remainder, self._is_record_too_long = b"", False
        return self._parse_record(record)

    def discard_partial_record(self) -> None:
        self._diagnostics.record_skip("line cut short", bool(self._remainder.strip()))
        self._remainder = b""

    def _parse_record(self, record: bytes) -> list[Document]:
        if len(record) > MAX_LINE_BYTES:
            self._diagnostics.record_skip("line too long")
            return []
        text = record.decode("utf-8-sig", "replace")
        if not text.strip():
            return []
        documents, shared = [], {}
        for match in self._pattern.finditer(text):
            fields: Document = {
                name: cell.strip() for name, cell in match.groupdict().items() if cell is not None
            }
            if len(fields) < len(self._pattern.groupindex):
                shared[UPDATE_KEY] = "partial"
            if "name" in fields and "value" in fields:
                name, value = fields.pop("name"), fields.pop("value")
                fields[name], shared[UPDATE_KEY] = value, "partial"
            documents.append(fields)
        if not any(documents):
            self._diagnostics.record_raw_text(text)
            self._diagnostics.record_skip("record that does not match the pattern")
        return [document | shared for document in join_records(filter(None, documents))]
