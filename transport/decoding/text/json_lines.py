"""Parses JSON in a stream of lines: one value per line, or pretty-printed objects."""

import re

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import (
    MAX_UNCHECKED_JSON_BYTES,
    DecodeError,
    decode_strict_json,
    parse_json,
)
from transport.limits import MAX_SENSOR_MESSAGE_BYTES

_TEXT_BEFORE_OBJECT = re.compile(r"[^{}\[\]\",=]{1,200}+(?=\{\s*+[\"'])")
# The approximate memory overhead of a buffered line.
_LINE_OVERHEAD_BYTES = 16


class JsonLineParser:
    def __init__(self, diagnostics: DecodeDiagnostics) -> None:
        self._diagnostics = diagnostics
        self._object_lines: list[str] = []
        self._object_bytes = 0

    @property
    def is_inside_object(self) -> bool:
        """Whether a multi-line object is incomplete."""
        return bool(self._object_lines)

    def parse_line(self, line: str) -> list[object] | None:
        """Return the values that `line` completes, or None if it is not JSON or part of a JSON value."""
        stripped = line.strip()
        if self._object_lines and (values := self._continue_object(line, stripped)) is not None:
            return values
        if stripped in ("{", "[{"):
            self._object_lines, self._object_bytes = [line.replace("[", "")], 0
            return []
        if stripped in ("[", "]"):
            return []  # The elements of a multi-line array are parsed individually.
        if stripped.startswith(("{", "[{")):
            return self._parse_or_skip(stripped.rstrip(","))
        return (
            _try_parse_json(stripped.rstrip(","))
            if stripped[0] == "[" and stripped.rstrip(",")[-1] == "]"
            else None
        )

    def start_object(self) -> None:
        """Treat the next lines as the content of an unindented object, whose opening brace has been read."""
        self._object_lines, self._object_bytes = ["{"], 0

    def discard_partial_object(self) -> None:
        self._diagnostics.record_skip("broken JSON", bool(self._object_lines))
        self._object_lines = []

    def _continue_object(self, line: str, stripped: str) -> list[object] | None:
        indent = self._object_lines[0].index("{")
        self._object_bytes += len(line) + _LINE_OVERHEAD_BYTES
        is_inside = line[: indent + 1].isspace() or stripped[0] in '"}]'
        if is_inside and indent == 0 and self._object_bytes > MAX_SENSOR_MESSAGE_BYTES:
            # An object this large wraps an export. The objects in its array are parsed individually.
            buffered_lines, self._object_lines = [*self._object_lines[1:], line], []
            return [
                *(self.parse_line(buffered_line) or ())
                for buffered_line in buffered_lines
                if buffered_line[0].isspace()
            ]
        if not is_inside or self._object_bytes > MAX_SENSOR_MESSAGE_BYTES:
            self.discard_partial_object()
            return None
        if line[indent : indent + 1] != "}":
            self._object_lines.append(line)
            return []
        text = "".join(self._object_lines) + "}"
        self._object_lines, self._object_bytes = [line[:indent] + "{"] if stripped.endswith("{") else [], 0
        return self._parse_or_skip(text)

    def _parse_or_skip(self, text: str) -> list[object]:
        try:
            return [parse_json(text)]
        except DecodeError as error:
            self._diagnostics.record_skip(str(error))
            return []


def parse_leading_objects(lines: list[str]) -> list[dict[str, object]]:
    """Parse `lines` up to the first that is not a short, standard JSON object."""
    objects = []
    for line in lines:
        if line[0] != "{" or len(line) > MAX_UNCHECKED_JSON_BYTES:
            break
        try:
            objects.append(decode_strict_json(line))
        except ValueError, RecursionError:
            break
    return objects


def parse_prefixed_object(line: str) -> tuple[str, dict[str, object]] | None:
    """Return the prefix and the object of a `line` such as `Publishing: {"rpm": 9}`, or None."""
    match = _TEXT_BEFORE_OBJECT.match(line)
    text = match[0] if match else ""
    values = _try_parse_json(line[len(text) :])
    return (text.strip(), values[0]) if values and isinstance(values[0], dict) else None


def _try_parse_json(text: str) -> list[object] | None:
    try:
        return [parse_json(text)]
    except DecodeError:
        return None
