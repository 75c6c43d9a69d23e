"""Assembles key-value lines into readings, and caches their formats.

This is separate from `key_value` so that a source without key-value lines never loads that parser.
"""

import re
from collections.abc import Callable
from itertools import compress, count

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import TIME_KEY, TITLE_KEY, Document
from transport.limits import MAX_READING_CHANNELS

_UNCONFIRMED_LINE_REASON = "labelled line that did not come again"

_MAX_PATTERNS = 16
_MAX_CACHED_LINE_LENGTH = 512
# Compiling a pattern costs as much as ten full parses, so a full cache is rarely reset.
_MISSES_BEFORE_RESET = 1000
_NUMBER = r"-?+[0-9]{1,30}+(?:\.[0-9]{1,30}+)?+"
_CHARACTER_RUN = re.compile(r"[0-9]+|[A-Za-z]+|.")


class RecordAssembler:
    """Joins consecutive key-value lines into one reading, which ends when a key repeats.

    A key is confirmed by its second occurrence, so boot messages and a truncated first line create no
    channels.
    """

    def __init__(self, diagnostics: DecodeDiagnostics) -> None:
        self._diagnostics = diagnostics
        self._lines: list[Document] = []
        self._pending_keys: set[str] = set()
        self._seen_keys: set[str] = set()
        self.pending_time: Document = {}
        """A timestamp that was on its own line. It is added to the next line."""
        self._expected_keys: set[str] = set()
        """The keys of the last complete reading."""
        self.pending_title = ""
        """The line of text above the next line, such as "Outdoor". It may name a series."""
        self._title = self._previous_title = ""
        self._block_fields: Document = {}
        """A missing value for each key of the current run of titled readings, which gives them one schema."""

    def has_known_keys(self, line: Document) -> bool:
        return bool(self._expected_keys) and line.keys() - {TIME_KEY} <= self._seen_keys

    def is_complete_reading(self, line: Document) -> bool:
        """Return whether `add_line` would return `line` alone, with no change of state."""
        return (
            not (self._lines or self.pending_time or self.pending_title)
            and line.keys() == self._expected_keys
        )

    def add_line(self, line: Document) -> list[Document]:
        """Add `line`, and return the readings that it completes."""
        if self.pending_time:
            line, self.pending_time = self.pending_time | line, {}
        if self.is_complete_reading(line):
            return [line]
        keys = line.keys() - {TIME_KEY}
        title, self.pending_title = self.pending_title, ""
        if self._expected_keys and self._seen_keys.isdisjoint(keys):
            self._record_keys(keys)
            self._diagnostics.record_skip(_UNCONFIRMED_LINE_REASON)
            return []
        readings = []
        if not self._pending_keys.isdisjoint(keys) or (title and self._is_in_titled_block):
            if not self._expected_keys:
                self._drop_preamble(keys)
            readings.append(self._complete_reading())
        elif len(self._pending_keys) > MAX_READING_CHANNELS:
            self.discard_unconfirmed_lines()
        if not self._lines:
            self._title = title
        self._lines.append(line)
        self._pending_keys |= keys
        if self._expected_keys and self._pending_keys >= self._expected_keys and not self._is_in_titled_block:
            readings.append(self._complete_reading())
        return readings

    @property
    def _is_in_titled_block(self) -> bool:
        """Whether the readings have different titles. Their keys may differ too, so a title ends each."""
        return bool(self._lines and self._title and self._previous_title not in ("", self._title))

    def discard_unconfirmed_lines(self) -> None:
        """Discard the lines with unconfirmed keys. Called when a reading in another format arrives."""
        self.pending_time, self.pending_title = {}, ""
        if self._lines and not self._expected_keys:
            self._diagnostics.record_skip(_UNCONFIRMED_LINE_REASON, len(self._lines))
            self._lines, self._pending_keys = [], set()

    def flush(self) -> list[Document]:
        """Return the incomplete reading, including lines with unconfirmed keys."""
        return [self._complete_reading()] if self._lines else []

    def _drop_preamble(self, repeated_keys: set[str]) -> None:
        start = next(index for index, line in enumerate(self._lines) if not repeated_keys.isdisjoint(line))
        self._diagnostics.record_skip(_UNCONFIRMED_LINE_REASON, start)
        self._record_keys(self._pending_keys)
        del self._lines[:start]
        first_key = next(iter(self._lines[0]))
        if (
            start == 0
            and first_key not in repeated_keys
            and any(first_key.endswith(key) or key.endswith(first_key) for key in repeated_keys)
        ):
            del self._lines[0][first_key]  # The line was truncated inside its first key.

    def _complete_reading(self) -> Document:
        reading = {**line for line in self._lines}
        self._expected_keys = reading.keys() - {TIME_KEY}
        self._record_keys(self._expected_keys)
        self._lines, self._pending_keys, self._previous_title = [], set(), self._title
        if not self._title or len(self._block_fields) > MAX_READING_CHANNELS // 2:
            self._block_fields = {}
        if not self._title:
            return reading
        self._block_fields |= dict.fromkeys(reading)
        return self._block_fields | reading | {TITLE_KEY: self._title}

    def _record_keys(self, keys: set[str]) -> None:
        if len(self._seen_keys) > 2 * MAX_READING_CHANNELS:
            self._seen_keys = set(self._expected_keys)
        self._seen_keys |= keys


class PatternCache:
    """A fast path for key-value lines, which firmware prints from a few format strings.

    Each fully parsed line yields a regular expression that matches lines that differ only in their values.
    """

    def __init__(self) -> None:
        self._patterns: list[tuple[re.Pattern[str], tuple[str, ...]]] = []
        self._miss_count = 0

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def match_line(self, line: str) -> Document | None:
        for pattern, names in self._patterns:
            if match := pattern.fullmatch(line):
                return dict(zip(names, match.groups(), strict=True))
        return None

    def match_block(self, lines: list[str], is_accepted: Callable[[Document], bool]) -> dict[str, list[str]]:
        """Return the columns of the leading `lines` in the first one's format, if it `is_accepted`."""
        for pattern, names in self._patterns:
            if (first := pattern.match(lines[0])) and is_accepted(
                dict(zip(names, first.groups(), strict=True))
            ):
                # Each match gives the text before it and then its groups, with no object for the line.
                cells, stride = pattern.split("\n".join(lines)), len(names) + 1
                gaps = cells[stride:-1:stride]
                line_count = 1 + next(compress(count(), map("\n".__ne__, gaps)), len(gaps))
                return {
                    name: cells[index : line_count * stride : stride] for index, name in enumerate(names, 1)
                }
        return {}

    def add_pattern(self, line: str, offsets: list[int], values: Document) -> None:
        """Cache the format of `line`, whose `values` start at the ascending `offsets`."""
        if len(line) > _MAX_CACHED_LINE_LENGTH or self.match_line(line):
            return
        if len(self._patterns) == _MAX_PATTERNS:
            self._miss_count += 1
            if self._miss_count < _MISSES_BEFORE_RESET:
                return
            self._patterns, self._miss_count = [], 0
        pattern, end = "", 0
        for start, value in zip(offsets, values.values(), strict=True):
            pattern += f"{re.escape(line[end:start])}({_build_value_pattern(value)})"
            end = start + len(value)
        self._patterns.append((re.compile(f"(?m)^{pattern}{re.escape(line[end:])}$"), tuple(values)))


def _build_value_pattern(value: str) -> str:
    if re.fullmatch(_NUMBER, value):
        return _NUMBER
    runs = _CHARACTER_RUN.findall(value)
    return "".join(
        "[0-9]++" if run.isdigit() else "[A-Za-z]++" if run.isascii() and run.isalpha() else re.escape(run)
        for run in runs
    )
