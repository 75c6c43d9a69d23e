"""Routes lines to the parsers of the line-based protocols, which are imported when a line first needs one."""

import re

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import TIME_KEY, DecodeError, Document
from transport.decoding.fields.timestamps import is_date, is_likely_epoch
from transport.decoding.options import DecodeOptions
lazy from transport.decoding.protocols.dsmr import TelegramParser
lazy from transport.decoding.protocols.nmea import NmeaParser
lazy from transport.decoding.protocols.vedirect import BlockParser

_PROTOCOL_LINE = re.compile(
    r"(?P<dsmr>/[A-Za-z]{3}\d|\d++-\d++:\d++\.[\d.*]++\()|(?P<vedirect>[A-Z][\w#]{0,8}+\t[^\t]*+$)"
    # A logger's timestamp or an NMEA 4 tag block may precede a sentence.
    r'|(?P<nmea>[^$!"{]{0,80}+)[$!][A-Z][A-Z0-9]{3,7},'
)
_TAG_BLOCK_TIME = re.compile(r"[\\,]c:(\d+)")


class ProtocolLineParser:
    """Parses the NMEA 0183, DSMR and VE.Direct lines of one source."""

    def __init__(self, options: DecodeOptions, diagnostics: DecodeDiagnostics) -> None:
        self._has_timezone = options.timezone is not None
        self._diagnostics = diagnostics
        self._nmea: NmeaParser | None = None
        self._dsmr: TelegramParser | None = None
        self._vedirect: BlockParser | None = None

    @property
    def holds_lines(self) -> bool:
        """Whether the next line may continue a VE.Direct block."""
        return self._vedirect is not None and self._vedirect.holds_lines

    @property
    def has_sentences(self) -> bool:
        """Whether the source has sent NMEA sentences, which firmware often prints between its own lines."""
        return self._nmea is not None

    def parse_line(self, line: str) -> list[Document] | None:
        """Return the documents that the non-empty `line` completes, or None if it is in another format."""
        match = _PROTOCOL_LINE.match(line)
        if match and match.lastgroup == "nmea":
            return self._parse_sentence(match["nmea"], line[match.end("nmea") :].rstrip())
        if match and match.lastgroup == "dsmr" and self._dsmr is None:
            self._dsmr = TelegramParser(self._diagnostics, has_timezone=self._has_timezone)
        elif match and match.lastgroup == "vedirect" and self._vedirect is None:
            self._vedirect = BlockParser(self._diagnostics)
        if self._dsmr and (documents := self._dsmr.parse_line(line)) is not None:
            return documents
        return self._vedirect.parse_line(line) if self._vedirect else None

    def release_unconfirmed_lines(self) -> list[str]:
        """Return the earlier lines that were held as possible VE.Direct lines, and are in another format."""
        return self._vedirect.release_unconfirmed_lines() if self._vedirect else []

    def _parse_sentence(self, prefix: str, sentence: str) -> list[Document] | None:
        self._nmea = self._nmea or NmeaParser()
        try:
            document = self._nmea.parse_sentence(sentence)
        except DecodeError as error:
            self._diagnostics.record_skip(str(error))
            return []
        if document is None:
            return None
        tag = _TAG_BLOCK_TIME.search(prefix)
        timestamp = tag[1] if tag else prefix.strip("[]()<>-:;,| \t").removesuffix(";N")
        # Other loggers append the time after the checksum.
        for text in (timestamp, sentence.partition("*")[2].rpartition(",")[2]):
            if is_date(text) or is_likely_epoch(text):
                document[TIME_KEY] = text
        return [document]
