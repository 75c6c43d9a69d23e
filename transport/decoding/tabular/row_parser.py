"""Parses the rows of a table whose schema is known.

There are three parsers, fastest first. They return the same values for any line that they accept.

- `parse_numeric_text` parses a block of plain numbers as one JSON array, all lines or none.
- `parse_lines` uses `numpy.loadtxt`, and stops at the first line that it cannot parse.
- `parse_row` parses one line, including units, words and missing values.

>>> parse_numeric_block("1;2.5\\n\\n3;-4e1", ";", 2).tolist()
[[1.0, 2.5], [3.0, -40.0]]
>>> cut_first_column("08:00;1\\n08:05;2", ";")
(['08:00', '08:05'], '      1\\n      2')
>>> print(parse_numeric_block("1;2;3\\n4", ";", 2))
None
"""

import math
import operator
import re
import struct
from array import array
from collections import deque
from itertools import pairwise

import numpy as np

from summaries.core.microclusters import Floats
from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import decode_float_list
from transport.decoding.fields.numbers import (
    MISSING_VALUE_WORDS,
    DecimalMarkDetector,
    get_unit,
    has_false_exponent,
    is_hexadecimal,
    is_number,
    parse_hexadecimal,
    parse_quantities,
    parse_value,
)
from transport.decoding.fields.roles import RoleResolver, has_log_word, is_measurement_name, is_text_name
from transport.decoding.fields.timestamps import TimestampParser, is_date, is_likely_epoch
from transport.decoding.parameters import TABLE_PARAMETERS
from transport.decoding.rows import ParsedRows, qualify_device_name
from transport.decoding.tabular.header import is_summary_row, split_cells
from transport.decoding.tabular.schema import TableSchema

_SWAP_MARKS = str.maketrans(",.", ".,")
_PLAIN_NUMBER = re.compile(r"[-+]?([0-9.]*(e[-+]?[0-9]+)?|nan|inf)(?<![-+])", re.IGNORECASE)
_ZERO_PADDED_INTEGER = re.compile(r"0[0-9]+")
_NUMBER_LIST = re.compile(r"\d+(?:[, ]\d+){2,}|\d{3}[, ]\d{3}")
_TIME_CELL = re.compile(r"[0-9][-+:./ 0-9A-Za-z]{0,40}")
_RECENT_LINE_COUNT = 8


class RowParser:
    """Accumulates the rows of one schema. Each `position` argument is the input position of the first row."""

    def __init__(
        self,
        schema: TableSchema,
        device: str | None,
        roles: RoleResolver,
        decimal_detector: DecimalMarkDetector,
        timestamp_parser: TimestampParser,
        diagnostics: DecodeDiagnostics,
    ) -> None:
        self.schema = schema
        self.recent_lines: deque[str] = deque(maxlen=_RECENT_LINE_COUNT)
        self._device = device
        self._roles = roles
        self._decimal_detector = decimal_detector
        self._timestamp_parser = timestamp_parser
        self._diagnostics = diagnostics
        self._numeric_columns: set[int] = set()
        """Channel columns that have contained a value."""
        self._text_columns: set[int] = set()
        """Channel columns that have contained only text so far."""
        self._formatted_columns: set[int] = set()
        """Channel columns with values that numpy cannot parse, such as ON or 21 °C."""
        self._hexadecimal_columns = {
            column for column in schema.channel_indices if roles.is_declared_hexadecimal(schema.names[column])
        }
        self._formatted_columns |= self._hexadecimal_columns
        self._last_hexadecimal_positions: dict[int, int] = {}
        self._units: list[tuple[int, int, str]] = []
        self._values = array("d")
        self._positions = array("d")
        self._attribute_indices = dict(schema.attribute_indices)
        text_indices = (
            *schema.time_indices,
            *schema.device_indices,
            schema.label_index,
            *self._attribute_indices,
        )
        self._text_cells: dict[int, list[str]] = {column: [] for column in text_indices if column is not None}

    @property
    def row_count(self) -> int:
        """The number of rows appended since the last `drain_rows`."""
        return len(self._positions)

    def parse_row(self, line: str, cells: list[str], position: int) -> bool:
        """Append the `cells` of `line`, or return False if they are not a data row."""
        channel_cells = [cells[column] for column in self.schema.channel_indices]
        self._decimal_detector.observe_row(channel_cells, self.schema.separator)
        values = list(map(self._parse_cell, self.schema.channel_indices, channel_cells, strict=True))
        if None in values:
            self._detect_hexadecimal_columns(cells, values, position)
        if None in values and not self._is_row_with_invalid_cells(cells, values):
            return False
        for index, (column, value) in enumerate(zip(self.schema.channel_indices, values, strict=True)):
            self._values.append(self._classify_cell(column, cells[column], value))
            if column in self._formatted_columns and (unit := self._get_unit(column, cells[column])):
                self._units.append((len(self._positions), index, unit))
        for column, texts in self._text_cells.items():
            texts.append(cells[column])
        self._positions.append(position)
        self.recent_lines.append(line)
        return True

    def parse_numeric_text(self, text: str, position: int) -> int:
        """Append all rows of `text` and return their count, or return 0 if any cell is not a plain number."""
        schema = self.schema
        has_time = self._text_cells.keys() == {0} and schema.time_indices and 0 not in schema.channel_indices
        is_plain = not (
            (self._text_cells and not has_time)
            or self._formatted_columns
            or self._decimal_detector.is_sampling
            or self._decimal_detector.mark == "comma"
        )
        if (
            not is_plain
            or not self._numeric_columns.issuperset(schema.channel_indices)
            or has_false_exponent(text)
        ):
            return 0
        time_cells, numbers = cut_first_column(text, schema.separator) if has_time else ([], text)
        first_column = int(bool(has_time))
        table = parse_numeric_block(numbers, schema.separator, len(schema.names) - first_column)
        if table is None or (has_time and len(table) != len(time_cells)):
            return 0
        values = table[:, np.subtract(schema.channel_indices, first_column)]
        if self._decimal_detector.has_first_mark(values, schema.separator):
            return 0
        self._append_rows(values, position)
        if has_time:
            self._text_cells[0] += time_cells
        tail_length = (_RECENT_LINE_COUNT + 1) * len(text) // len(table)
        self.recent_lines.extend(filter(None, text[-tail_length:].split("\n")[1:]))
        return len(table)

    def parse_lines(self, lines: list[str], position: int) -> int:
        """Append the leading `lines` that numpy can parse, and return their count."""
        text_columns = self._text_columns | self._formatted_columns | self._text_cells.keys()
        float_columns = [column for column in self.schema.channel_indices if column not in text_columns]
        if self._decimal_detector.is_sampling or self._numeric_columns.isdisjoint(
            self.schema.channel_indices
        ):
            return 0
        # If the comma is both separator and decimal mark, numbers are quoted and are parsed as text.
        swap_marks = self._decimal_detector.mark == "comma" and self.schema.separator != ","
        if self._decimal_detector.mark == "comma" and not swap_marks:
            float_columns = []
        table = self._load_table(self._normalize_lines(lines, swap_marks), float_columns)
        if table is None:
            return 0

        def get_cells(column: int) -> list[str]:
            cells: list[str] = table[str(column)].tolist()
            return "\n".join(cells).translate(_SWAP_MARKS).split("\n") if swap_marks else cells

        values = np.empty((len(table), len(self.schema.channel_indices)))
        units = []
        for index, column in enumerate(self.schema.channel_indices):
            column_values, column_units = (
                (table[str(column)], [])
                if column in float_columns
                else self._parse_text_column(column, get_cells(column))
            )
            if column_values is None or (
                column not in self._numeric_columns and not np.isnan(column_values).all()
            ):
                return 0  # `parse_row` must classify a column's first value.
            values[:, index] = column_values
            units += [
                (row, index, unit) for row, unit in enumerate(column_units, len(self._positions)) if unit
            ]
        if self._decimal_detector.has_first_mark(values, self.schema.separator):
            return 0
        # A cell such as 12E4 gives a multiple of 10, so only those rows are searched.
        round_rows = np.flatnonzero(((values >= 10) & (values == 10 * np.rint(values / 10))).any(axis=1))
        if not self._hexadecimal_columns and has_false_exponent(
            "\n".join([lines[row] for row in round_rows.tolist()])
        ):
            return 0
        self._units += units
        self._append_rows(values, position)
        for column, stored_cells in self._text_cells.items():
            stored_cells += get_cells(column)
        self.recent_lines.extend(lines[max(len(table) - _RECENT_LINE_COUNT, 0) : len(table)])
        return len(table)

    def drain_rows(self) -> list[ParsedRows]:
        """Return the rows appended since the previous call."""
        if not self._positions:
            return []
        schema, texts, row_count = self.schema, self._text_cells, len(self._positions)
        rows = ParsedRows(
            tuple(schema.names[column] for column in schema.channel_indices),
            np.frombuffer(self._values).reshape(row_count, len(schema.channel_indices)),
            self._build_device_names(row_count),
            np.frombuffer(self._positions),
            self._parse_times() if schema.time_indices else None,
            None if schema.label_index is None else _parse_names(texts[schema.label_index], ""),
            attributes={
                (role, schema.names[column]): texts[column]
                for column, role in self._attribute_indices.items()
            },
            units=self._units,
        )
        for column, role in list(self._attribute_indices.items()):
            if role == "key" and schema.names[column] in self._roles.rejected_keys:
                del self._attribute_indices[column], texts[column]
        self._values, self._positions, self._units = array("d"), array("d"), []
        self._text_cells = {column: [] for column in texts}
        if schema.time_indices:
            self._mask_summary_rows(rows, texts[schema.time_indices[0]])
        return [rows]

    def is_settings_preamble(self) -> bool:
        """Return whether the rows are settings such as "Interval,600", which loggers write above a table."""
        if (
            not 0 < len(self._positions) <= TABLE_PARAMETERS.max_preamble_row_count
            or self.schema.device_indices
            or self.schema.time_indices
        ):
            return False
        labels = [split_cells(line, self.schema.separator)[0] for line in self.recent_lines]
        return len(set(labels)) == len(labels) and all(
            parse_value(label, "comma") is None for label in labels
        )

    def _parse_cell(self, column: int, cell: str) -> float | None:
        if column in self._hexadecimal_columns:
            return parse_hexadecimal(cell)
        if len(cell) > 4 and _NUMBER_LIST.fullmatch(cell) and is_text_name(self.schema.names[column]):
            return None
        return parse_value(cell, self._decimal_detector.mark)

    def _get_unit(self, column: int, cell: str) -> str | None:
        return None if column in self._hexadecimal_columns else get_unit(cell)

    def _detect_hexadecimal_columns(
        self, cells: list[str], values: list[float | None], position: int
    ) -> None:
        """Record the columns with hexadecimal cells, in which 0124 is then not decimal."""
        for index, column in enumerate(self.schema.channel_indices):
            if values[index] is None and is_hexadecimal(cells[column]):
                last_position = self._last_hexadecimal_positions.get(column, -math.inf)
                self._last_hexadecimal_positions[column] = position
                is_repeated = position - last_position <= TABLE_PARAMETERS.max_hexadecimal_gap_rows
                if is_repeated or cells[column][0] == "0":
                    self._roles.record_hexadecimal_column(self.schema.names[column])
                    values[index] = math.nan

    def _append_rows(self, values: Floats, position: int) -> None:
        self._values.frombytes(values.tobytes())
        self._positions.frombytes(np.arange(position, position + len(values), dtype=float).tobytes())

    def _is_row_with_invalid_cells(self, cells: list[str], values: list[float | None]) -> bool:
        invalid_cells = [
            cells[column]
            for column, value in zip(self.schema.channel_indices, values, strict=True)
            if value is None and column in self._numeric_columns
        ]
        value_count = sum(value is not None and not math.isnan(value) for value in values)
        if not self._numeric_columns or not invalid_cells:
            return value_count > 0 or bool(self._numeric_columns)
        time_cell = cells[self.schema.time_indices[0]] if self.schema.time_indices else ""
        if value_count and (is_date(time_cell) or is_likely_epoch(time_cell)):
            return True
        is_sentence = (
            any(" " in cell and has_log_word(cell) for cell in invalid_cells) and not self.schema.time_indices
        )
        return value_count >= len(invalid_cells) and not is_sentence and not is_summary_row(cells)

    def _classify_cell(self, column: int, cell: str, value: float | None) -> float:
        """Update the type of `column` from `cell`, and return the value to store."""
        if value is None:
            name = self.schema.names[column]
            if column in self._numeric_columns or (is_measurement_name(name) and has_log_word(cell)):
                self._diagnostics.record_skip("unreadable value")
            elif column not in self._text_columns:
                self._text_columns.add(column)
                self._diagnostics.record_inference(name, "not a channel", "it holds text", "device_column")
            return math.nan
        if column in self._text_columns:
            if not is_number(cell):
                return math.nan  # In a text column, "off" is not a boolean.
            self._text_columns.remove(column)
            self._diagnostics.record_inference(
                self.schema.names[column], "a channel after all", "it holds numbers", "ignore"
            )
        if value == value:
            self._numeric_columns.add(column)
        # numpy would read a later 01E8 in a zero-padded column as 1e8.
        if not self._is_plain_number(cell) or (len(cell) > 3 and _ZERO_PADDED_INTEGER.fullmatch(cell)):
            self._formatted_columns.add(column)
        return value

    def _is_plain_number(self, cell: str) -> bool:
        return (
            _PLAIN_NUMBER.fullmatch(
                cell.translate(_SWAP_MARKS) if self._decimal_detector.mark == "comma" else cell
            )
            is not None
        )

    def _normalize_lines(self, lines: list[str], swap_marks: bool) -> list[str]:
        """Return `lines` with "nan" in empty cells and, if `swap_marks`, with commas and points exchanged."""
        separator = self.schema.separator
        original = text = "\n".join(lines)
        if swap_marks:
            text = text.translate(_SWAP_MARKS)
        if separator != " " and '"' in text:
            text = re.sub(f'(?<=[{separator}]) +"', '"', text)  # numpy does not strip quotes after a space.
        if separator != " ":
            text = _fill_empty_cells(text, separator)
        return lines if text is original else text.split("\n")

    def _load_table(self, lines: list[str], float_columns: list[int]) -> np.ndarray | None:
        """Return a structured array of the `lines` before the first invalid one, or None."""
        dtypes = [(str(c), float if c in float_columns else object) for c in range(len(self.schema.names))]
        separator = None if self.schema.separator == " " else self.schema.separator
        while lines:
            remaining_lines = iter(lines)
            try:
                table = np.loadtxt(remaining_lines, dtypes, None, separator, quotechar='"', ndmin=1)
            except ValueError:
                lines = lines[: len(lines) - operator.length_hint(remaining_lines) - 1]
            else:
                # An unclosed quote merges lines, which reduces the row count.
                return table if len(table) == len(lines) else None
        return None

    def _parse_text_column(self, column: int, cells: list[str]) -> tuple[Floats | None, list[str | None]]:
        """Return the values of `cells`, or None if any cell requires `parse_row`, and their units if any."""
        mark = self._decimal_detector.mark
        if column in self._text_columns:
            return None if any(map(is_number, set(cells))) else np.full(len(cells), np.nan), []
        if column not in self._hexadecimal_columns and (quantities := parse_quantities(cells, mark)):
            return quantities[0], [quantities[1]] * len(cells)
        parsed_cells = {cell: self._parse_cell(column, cell.strip()) for cell in set(cells)}
        if None in parsed_cells.values() or (mark is None and any("," in cell for cell in parsed_cells)):
            return None, []
        values = np.fromiter(map(parsed_cells.__getitem__, cells), float, len(cells))
        if column not in self._formatted_columns:
            return values, []
        units = {cell: self._get_unit(column, cell.strip()) for cell in parsed_cells}
        return values, list(map(units.__getitem__, cells)) if any(units.values()) else []

    def _build_device_names(self, row_count: int) -> list[str | None]:
        if not self.schema.device_indices:
            return [self._device] * row_count
        first, *others = (self._text_cells[column] for column in self.schema.device_indices)
        devices = _parse_names(first, self._device)
        for cells in others:
            devices = list(map(qualify_device_name, devices, _parse_names(cells, None), strict=True))
        return devices

    def _parse_times(self) -> Floats:
        columns = [self._text_cells[column] for column in self.schema.time_indices]
        if self.schema.time_format != "{}":
            parts = (map(str.strip, cells) for cells in columns)
            columns = [list(map(self.schema.time_format.format, *parts, strict=True))]
        return self._timestamp_parser.parse_timestamps(
            columns[0], is_spreadsheet_date=self.schema.is_spreadsheet_date
        )

    def _mask_summary_rows(self, rows: ParsedRows, time_cells: list[str]) -> None:
        """Mask the `rows` that have a word, such as "Total", in `time_cells`."""
        assert rows.times is not None
        untimed_rows = np.flatnonzero(np.isnan(rows.times)).tolist()
        rows.values[[row for row in untimed_rows if _is_word(time_cells[row].strip())]] = np.nan


def _fill_empty_cells(text: str, separator: str) -> str:
    """Return `text` with "nan" in its empty cells, or `text` itself if it has none."""
    data = f"\n{text}\n".encode()
    characters = np.frombuffer(data, np.uint8)
    is_delimiter = (characters == ord(separator)) | (characters == ord("\n"))
    offsets = (np.flatnonzero(is_delimiter[1:] & is_delimiter[:-1]) + 1).tolist()
    if not offsets:
        return text
    return b"nan".join([data[start:end] for start, end in pairwise([1, *offsets, -1])]).decode()


def _is_word(cell: str) -> bool:
    return cell[:1].isalpha() and not any(map(str.isdigit, cell)) and cell.lower() not in MISSING_VALUE_WORDS


def _parse_names[Default](cells: list[str], default: Default) -> list[str | Default]:
    parsed_cells = {
        cell: default if cell.strip().lower() in ("", "nan") else cell.strip() for cell in set(cells)
    }
    return list(map(parsed_cells.__getitem__, cells))


def cut_first_column(text: str, separator: str) -> tuple[list[str], str]:
    """Return the first cell of each line, and `text` with spaces in their place.

    Returns ([], "") unless the cells differ only in their digits, as timestamps do.
    """
    characters = np.frombuffer(bytearray(f"\n{text}", "utf-8"), np.uint8)
    is_newline = characters == ord("\n")
    starts = np.flatnonzero(is_newline[:-1] & ~is_newline[1:]) + 1
    first = _TIME_CELL.match(text.lstrip("\n").partition(separator)[0])
    width = first.end() + 1 if first else len(characters)
    if not len(starts) or starts[-1] + width > len(characters):
        return [], ""
    windows = np.lib.stride_tricks.sliding_window_view(characters, width, writeable=True)
    prefixes = windows[starts]
    shapes = np.where(prefixes - ord("0") < 10, ord("0"), prefixes)
    if shapes[0, -1] != ord(separator) or (shapes != shapes[0]).any():
        return [], ""
    windows[starts] = ord(" ")
    return prefixes.tobytes().decode().split(separator)[:-1], characters[1:].tobytes().decode()


def parse_numeric_block(text: str, separator: str, column_count: int) -> Floats | None:
    """Parse `text` as one JSON array, which takes half the time of `numpy.loadtxt`.

    Returns None unless each line is empty or has `column_count` numbers in JSON syntax.
    """
    json_array = bytearray(f"[{text.strip('\n')}]", "utf-8")
    characters = np.frombuffer(json_array, np.uint8)
    is_newline = characters == ord("\n")
    is_newline[1:] &= ~is_newline[:-1]  # The newlines of empty lines remain as JSON whitespace.
    delimiters = np.flatnonzero(is_newline | (characters == ord(separator)))
    line_ends = delimiters[column_count - 1 :: column_count]
    if not is_newline[line_ends].all() or np.count_nonzero(is_newline) != len(line_ends):
        return None
    characters[delimiters] = ord(",")
    try:
        numbers = decode_float_list(json_array)
    except ValueError:
        return None
    if not len(numbers) == len(delimiters) + 1 == column_count * (len(line_ends) + 1):
        return None
    return np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers)).reshape(-1, column_count)
