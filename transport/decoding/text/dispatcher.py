"""Detects the format of each line, and dispatches it to the parser for that format.

Each format has a fast path for a run of regular lines. The line that ends a run is parsed individually.
"""

import functools
import re
from itertools import count, groupby, repeat

import msgspec

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.conventions import Route
from transport.decoding.documents.flattener import DocumentFlattener
from transport.decoding.documents.loader import TIME_KEY, Document
from transport.decoding.fields.numbers import parse_value
from transport.decoding.fields.roles import RoleResolver, is_measurement_name, is_time_name
from transport.decoding.fields.timestamps import DATETIME_PATTERN, is_date, is_likely_epoch, is_time_of_day
from transport.decoding.options import DecodeOptions, InputKind
from transport.decoding.protocols.lines import ProtocolLineParser
from transport.decoding.rows import ParsedRows
from transport.decoding.tabular.detector import TableDetector
from transport.decoding.tabular.header import join_multiline_cells
from transport.decoding.text.json_lines import JsonLineParser, parse_leading_objects, parse_prefixed_object
from transport.decoding.text.non_data import (
    extract_log_message,
    has_comment_or_control_characters,
    is_corrupt_line,
    is_log_line,
    strip_escape_codes,
)
from transport.decoding.text.records import PatternCache, RecordAssembler
lazy from transport.decoding.documents.lists import extract_documents
lazy from transport.decoding.documents.messages import ParsedMessage
lazy from transport.decoding.text.key_value import (
    KeyValueLine,
    parse_influx_line,
    parse_key_value_line,
    parse_teleplot_line,
    parse_undelimited_line,
    unify_units,
)
lazy from transport.decoding.text.logged_messages import LoggedMessageParser

_NO_TOPIC = Route()
_TIMESTAMP_PREFIX = re.compile(
    rf"\[?(?P<timestamp>(?P<datetime>{DATETIME_PATTERN})(?![\d:.]\d)|\d[\dTZ:/.+-]{{4,34}}+)\]?"
    r"(?: ->|[:,;]| -(?= )| \|)?\s*+"
)
_COUNTER_PREFIX = re.compile(
    r"(?:\[ *|\w* ?#|(?i:sample|reading|measurement|packet|record) )?"
    r"(?P<count>\d++(?:\.\d+)?)(?: ?m?s)?\]?(?::? ++|[,;\t] *+)(?=[^\W\d][^:=,;\t]*+[:=])"
)
_WRAPPED_ROW = re.compile(
    r"<([^<>,]*+,[^<>]*+)>|\(([^(),]*+, [^()]*+)\)|/\*([^*,]*+,[^*]*+)\*/|\$([-\d][^;]*+);"
    r"|b'([^'\\]*+)(?:\\r)?\\n'"  # The repr of bytes that Python read from a port.
)
_TOPIC = r"(?P<topic>\w[\w.-]*+(?:/[\w.:$-]++)++)(?<!:)"
_LOGGED_MESSAGE = re.compile(
    rf"(?P<sparkplug>spBv1\.0/\S++) (?P<data>.++)|(?=[^\W\d]|\w++/[^\W\d]){_TOPIC} (?P<payload>[^\s:=].*+)"
)
# A publisher's own log: "MQT: tele/plug/SENSOR = {…}", or "topic 'a/b', payload '{…}'".
_PUBLISHED_MESSAGE = re.compile(
    r"(?:MQTT?: (?=\S++ = )|.{0,80}?\btopic:? '(?=[^']++', payload))(?P<topic>[^'=/]++/[^'=]+?)"
    r"(?: = |', payload:? ')(?P<payload>.+?)'?(?: \(retained\))?"
)
# A header of single words, or a row of plain numbers. Such a line need not load the key-value parser.
_PLAIN_TABLE_LINE = re.compile(r"[^\W\d]\w*+(?:[,;\t][^\W\d]\w*+)++|-?[\d.]++(?:[,;\t]-?[\d.]++)++")
_TITLE = re.compile(r"\W{0,40}+(?P<title>[^\W\d][^:=,;\t]{0,40}?)\W{0,40}")
_RANGE_END = re.compile(r"(?:to|bis|until) \d")
# The fast paths amortize their setup cost from this many lines.
_MIN_RUN_LINES = 4
# The numeric block parser amortizes its setup cost from this many characters.
_MIN_BLOCK_LENGTH = 512
# A table of its own costs as much as this many lines do as documents.
_MIN_COLUMN_LINES = 64
# Exponential backoff: after a failed run, up to this many lines are parsed individually.
_MAX_BACKOFF_LINES = 64
# A failed run may be parsed twice, so the run length doubles only after a success.
_INITIAL_RUN_LINES, _MAX_RUN_LINES = 64, 8192


class LineDispatcher:
    """Converts lines in any mix of formats to `ParsedRows`, preserving their input positions."""

    def __init__(
        self,
        options: DecodeOptions,
        roles: RoleResolver,
        diagnostics: DecodeDiagnostics,
        input_kind: InputKind,
        now_unix_s: float | None,
    ) -> None:
        self._diagnostics = diagnostics
        self._now_unix_s = now_unix_s
        self._options, self._input_kind = options, input_kind
        self._is_log = input_kind != "payload"
        self._table_detector = TableDetector(options, roles, diagnostics, is_file=input_kind == "file")
        self._json_parser = JsonLineParser(diagnostics)
        self._pattern_cache = PatternCache()
        self._assembler = RecordAssembler(diagnostics)
        self._protocol_parser = ProtocolLineParser(options, diagnostics)
        self._flattener = DocumentFlattener(options, roles, diagnostics, is_log=self._is_log)
        self._open_message: tuple[str, object] | None = None
        """The topic and the time of a logged message whose payload is a multi-line object."""
        self._position = 0
        self._has_documents = False
        self._run_length = _INITIAL_RUN_LINES

    @functools.cached_property
    def _message_parser(self) -> LoggedMessageParser:
        return LoggedMessageParser(self._options, self._diagnostics, self._input_kind, self._now_unix_s)

    def resume_table(self, previous: LineDispatcher) -> None:
        self._table_detector.resume_table(previous._table_detector)

    def parse_text(self, text: str) -> None:
        """Parse `text`, which consists of complete lines, and buffer the rows for `drain_rows`."""
        if len(text) >= _MIN_BLOCK_LENGTH and self._can_use_fast_paths and self._try_parse_rows(text):
            return
        if self._input_kind == "file":
            text = join_multiline_cells(text)
        lines = list(filter(None, text.split("\n")))
        if not has_comment_or_control_characters(text):
            self._parse_lines(lines)
            return
        for needs_cleaning, run in groupby(lines, has_comment_or_control_characters):
            if needs_cleaning:
                for line in run:
                    self._clean_and_parse_line(line)
            else:
                self._parse_lines(list(run))

    def add_message(self, message: object) -> None:
        """Buffer the documents of a deserialized JSON or MessagePack `message`."""
        if isinstance(message, dict) and _is_logged_record(message):
            self._add_logged_message(self._message_parser.parse_record(message))
            return
        documents = [message] if isinstance(message, dict) else extract_documents(message, self._now_unix_s)
        self._diagnostics.record_skip("no values", not documents)
        self._assembler.discard_unconfirmed_lines()
        self.add_documents(documents)

    def add_messages(self, messages: list[object]) -> None:
        """Call `add_message` for each of `messages`, in one step if all are plain documents."""
        documents = [message for message in messages if isinstance(message, dict) and "topic" not in message]
        if len(documents) < len(messages):
            for message in messages:
                self.add_message(message)
        elif documents:
            self._assembler.discard_unconfirmed_lines()
            self.add_documents(documents)

    def drain_rows(self) -> list[ParsedRows]:
        return self._table_detector.drain_rows() + self._flattener.drain_rows()

    def finish_input(self) -> None:
        self._parse_released_lines()
        self._json_parser.discard_partial_object()
        if self._has_documents:
            self._table_detector.discard_pending_lines()
        if self._has_documents or self._table_detector.has_schema:
            self._assembler.discard_unconfirmed_lines()
        self.add_documents(self._assembler.flush())
        self._table_detector.finish_input(self._position)

    @property
    def _can_use_fast_paths(self) -> bool:
        return not (self._json_parser.is_inside_object or self._protocol_parser.holds_lines)

    def _parse_lines(self, lines: list[str]) -> None:
        index, backoff_lines = 0, 1
        while index < len(lines):
            parsed_count = 0
            if len(lines) - index >= _MIN_RUN_LINES and self._can_use_fast_paths:
                run = lines[index : index + self._run_length]
                parsed_count = (
                    self._try_parse_objects(run)
                    or self._try_parse_rows(run)
                    or self._try_parse_cached_patterns(run)
                )
                index += parsed_count
                if parsed_count == len(run):
                    self._run_length = min(2 * self._run_length, _MAX_RUN_LINES)
                    continue
                self._run_length = max(self._run_length // 2, _INITIAL_RUN_LINES)
            backoff_lines = (
                1 if parsed_count >= _MIN_RUN_LINES else min(2 * backoff_lines, _MAX_BACKOFF_LINES)
            )
            for line in lines[index : index + backoff_lines]:
                self._parse_line(line)
            index += backoff_lines

    def _try_parse_objects(self, lines: list[str]) -> int:
        if objects := parse_leading_objects(lines):
            if "topic" in objects[0] or "topic" in objects[-1]:
                for message in objects:
                    self.add_message(message)
            else:
                self._assembler.discard_unconfirmed_lines()
                self.add_documents(objects)
        return len(objects)

    def _try_parse_rows(self, lines: list[str] | str) -> int:
        if parsed_count := self._table_detector.try_parse_block(lines, self._position + 1):
            self._position += parsed_count
            self._assembler.discard_unconfirmed_lines()
        return parsed_count

    def _try_parse_cached_patterns(self, lines: list[str]) -> int:
        if not self._pattern_cache or self._table_detector.has_schema:
            return 0
        columns = self._pattern_cache.match_block(lines, self._assembler.is_complete_reading)
        parsed_count = len(next(iter(columns.values()), ()))
        if parsed_count >= _MIN_COLUMN_LINES and self._flattener.try_add_columns(columns, self._position + 1):
            self._position += parsed_count
        else:
            parsed_count = 0
        readings = []
        for values in map(self._pattern_cache.match_line, lines[parsed_count:]):
            if values is None:
                break
            readings += self._assembler.add_line(values)
            parsed_count += 1
        self.add_documents(readings)
        return parsed_count

    def _clean_and_parse_line(self, line: str) -> None:
        line = strip_escape_codes(line)
        if is_corrupt_line(line):
            self._diagnostics.record_skip("undecodable bytes")
        elif line.startswith("#") and not line.startswith(("#,", "#;", "#\t")):
            self._table_detector.add_header_candidate(line.lstrip("# "))
        else:
            self._parse_line(line)

    def _parse_line(self, line: str) -> None:
        if line and (documents := self._protocol_parser.parse_line(line)) is not None:
            if self._protocol_parser.has_sentences:
                self._buffer_documents(documents, _NO_TOPIC)
            else:
                self._assembler.discard_unconfirmed_lines()
                self.add_documents(documents)
            return
        self._parse_released_lines()
        self._parse_generic_line(line)

    def _parse_released_lines(self) -> None:
        for line in self._protocol_parser.release_unconfirmed_lines():
            self._parse_generic_line(line)

    def _parse_generic_line(self, line: str) -> None:
        self._position += 1
        if line[:1] in "<(/$b" and (wrapped := _WRAPPED_ROW.fullmatch(line)):
            line = "".join(filter(None, wrapped.groups()))
        if not line.strip():
            return
        messages = self._json_parser.parse_line(line)
        if self._open_message and not self._json_parser.is_inside_object:
            (topic, time), self._open_message = self._open_message, None
            if messages:
                payload = msgspec.json.encode(messages.pop()).decode()
                self._add_logged_message(self._message_parser.parse_line(topic, payload, time))
        if messages is not None:
            for message in messages:
                self.add_message(message)
        elif self._table_detector.try_parse_row(line, self._position):
            self._assembler.discard_unconfirmed_lines()
        elif (
            line.rstrip().endswith(":") and not self._table_detector.has_schema and self._try_set_title(line)
        ):
            self._diagnostics.record_skip("text")
        elif not self._try_parse_non_tabular_line(line):
            self._try_set_title(line)
            self._add_unmatched_line(line)

    def _try_set_title(self, line: str) -> bool:
        if match := _TITLE.fullmatch(line):
            self._assembler.pending_title = match["title"]
        return match is not None

    def _add_unmatched_line(self, line: str) -> None:
        if line.strip(",;\t |") and self._table_detector.add_unmatched_line(line, self._position):
            self._assembler.discard_unconfirmed_lines()

    def _try_parse_non_tabular_line(self, line: str) -> bool:
        """Return whether `line` parsed as a log message or as named values, after any timestamp."""
        if _PLAIN_TABLE_LINE.fullmatch(line) and not is_log_line(line):
            return False
        timestamp = _TIMESTAMP_PREFIX.match(line)
        time_field: Document = (
            {TIME_KEY: timestamp["timestamp"]} if timestamp and is_date(timestamp["timestamp"]) else {}
        )
        remainder = (
            line[timestamp.end() :]
            if timestamp and (time_field or timestamp["datetime"] or is_time_of_day(timestamp["timestamp"]))
            else line
        )
        stripped = remainder.strip()
        if time_field and _RANGE_END.match(stripped):
            return False
        # `mosquitto_sub -F "%U %t %p"` prints an epoch before each topic.
        message = line[timestamp.end() :].strip() if timestamp and not time_field else ""
        if timestamp and _LOGGED_MESSAGE.fullmatch(message) and is_likely_epoch(timestamp["timestamp"]):
            time_field, stripped = {TIME_KEY: timestamp["timestamp"]}, message
        if time_field and not stripped and not self._table_detector.has_schema:
            self._assembler.pending_time = time_field
        elif "/" in stripped and (match := _PUBLISHED_MESSAGE.fullmatch(stripped)):
            self._add_logged_message(
                self._message_parser.parse_line(match["topic"], match["payload"], time_field.get(TIME_KEY))
            )
        elif logged := self._parse_logged_values(stripped):
            values = unify_units(logged, self._options, self._diagnostics)
            self.add_documents(self._assembler.add_line(time_field | values))
        elif is_log_line(line.strip()) or is_log_line(stripped):
            self._diagnostics.record_skip("boot or log line")
        elif (match := _LOGGED_MESSAGE.fullmatch(stripped)) and match["payload"] == "{":
            self._open_message = match["topic"], time_field.get(TIME_KEY)
            self._json_parser.start_object()
        elif match and _is_logged_message(match):
            topic, payload = match["topic"] or match["sparkplug"], match["payload"] or match["data"]
            self._add_logged_message(
                self._message_parser.parse_line(topic, payload, time_field.get(TIME_KEY))
            )
        elif stripped.endswith("}") and (prefixed_object := parse_prefixed_object(stripped)):
            text, content = prefixed_object
            if "/" in text and not text.endswith(":"):  # A topic with spaces in it.
                payload = stripped[stripped.index("{") :]
                self._add_logged_message(
                    self._message_parser.parse_line(text, payload, time_field.get(TIME_KEY))
                )
            else:
                self.add_message(content if any(map(is_time_name, content)) else content | time_field)
        elif "=" in stripped and (point := parse_influx_line(stripped, is_expected=False)):
            self.add_message(point)
        elif (points := parse_teleplot_line(stripped)) is not None:
            self._diagnostics.record_skip("no values", not points)
            self.add_documents([*self._assembler.add_line(time_field | point) for point in points])
        else:
            return self._try_parse_key_values(line, remainder, time_field)
        return True

    def _try_parse_key_values(self, line: str, remainder: str, time_field: Document) -> bool:
        if not time_field and (counter_match := _COUNTER_PREFIX.match(remainder)):
            remainder, time_field = remainder[counter_match.end() :], {TIME_KEY: counter_match["count"]}
        # Under a header, "sensor1,20.5" is a row.
        parsed = parse_key_value_line(remainder) or (
            None if self._table_detector.has_likely_header else parse_undelimited_line(remainder)
        )
        if parsed is None:
            return False
        values = time_field | unify_units(parsed, self._options, self._diagnostics)
        is_verbatim = all(isinstance(value, str) for value in values.values())
        if parsed.offsets and is_verbatim and self._assembler.has_known_keys(values):
            offsets = [line.index(timestamp) for timestamp in time_field.values()]
            self._pattern_cache.add_pattern(
                line, offsets + [len(line) - len(remainder) + offset for offset in parsed.offsets], values
            )
        self.add_documents(self._assembler.add_line(values))
        return True

    def _add_logged_message(self, message: ParsedMessage | None) -> None:
        if message is not None:
            self._assembler.discard_unconfirmed_lines()
            self.add_documents(message.documents, message.route)

    def _parse_logged_values(self, line: str) -> KeyValueLine | None:
        """Return the key-value pairs of an INFO-level log `line`, if a key names a measurement."""
        message = extract_log_message(line) if self._is_log and not self._table_detector.has_schema else None
        parsed = parse_key_value_line(message) if message else None
        return parsed if parsed and any(map(is_measurement_name, parsed.values)) else None

    def add_documents(self, documents: list[Document], route: Route = _NO_TOPIC) -> None:
        """Buffer `documents`, each of which is one reading or one update."""
        if documents:
            self._has_documents = True
            self._table_detector.discard_pending_lines()
            self._buffer_documents(documents, route)

    def _buffer_documents(self, documents: list[Document], route: Route) -> None:
        self._flattener.pending += zip(documents, repeat(route), count(self._position + 1))
        self._position += len(documents)


def _is_logged_record(message: Document) -> bool:
    """Return whether `message` is the JSON record of an MQTT message."""
    if "topic" not in message or "payload" not in message:
        return False
    return "tst" in message or str(message["topic"]).startswith("spBv1.0/")


def _is_logged_message(match: re.Match[str]) -> bool:
    """Return whether a line is a topic and a payload, and not a header: "km/h rpm", "dd/mm/yy hh:mm"."""
    payload = match["payload"]
    return (
        payload is None
        or payload[0] in "{["
        or (match["topic"].count("/") > 1 and bool(match["topic"].lower().strip("dmy/")))
        or parse_value(payload) is not None
    )
