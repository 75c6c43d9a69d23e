"""Detects a table among other lines, and tracks changes of its columns.

A single line never sets the schema: a header requires a matching row, and a headerless row requires further
rows with the same separator and column count.
"""

from typing import NamedTuple

from transport.decoding.diagnostics import Ambiguity, DecodeDiagnostics
from transport.decoding.fields.numbers import DecimalMarkDetector, is_number
from transport.decoding.fields.roles import RoleResolver, has_log_word, is_measurement_name
from transport.decoding.fields.timestamps import TimestampParser
from transport.decoding.options import DecodeOptions
from transport.decoding.parameters import TABLE_PARAMETERS
from transport.decoding.rows import ParsedRows
from transport.decoding.tabular.header import (
    count_known_names,
    detect_row,
    find_header,
    get_separators,
    has_values,
    is_data_row,
    is_likely_header,
    is_numeric_header,
    is_truncated_number,
    split_cells,
)
from transport.limits import MAX_READING_CHANNELS
lazy from transport.decoding.tabular.row_parser import RowParser
lazy from transport.decoding.tabular.schema import infer_schema, realign_header

_SECOND_LINE_POSITION = 2


class _UnmatchedRow(NamedTuple):
    line: str
    separator: str
    cells: list[str]


class TableDetector:
    """Buffers possible headers and rows until they establish a schema, then delegates to a `RowParser`."""

    def __init__(
        self, options: DecodeOptions, roles: RoleResolver, diagnostics: DecodeDiagnostics, *, is_file: bool
    ) -> None:
        self._may_be_in_preamble = is_file
        """True until rows are first drained, while the rows so far can still be discarded as a preamble."""
        self._options = options
        self._roles = roles
        self._diagnostics = diagnostics
        self._separators = get_separators(options.separator)
        self._decimal_detector = DecimalMarkDetector(options.decimal, diagnostics)
        self._timestamp_parser = TimestampParser(options, diagnostics)
        self._parser: RowParser | None = None
        self._first_row: list[str] = []
        """The row from which the schema was inferred."""
        self._completed_rows: list[ParsedRows] = []
        self._header_candidates: list[str] = []
        """Lines since the last row that may be a header."""
        self._unmatched_rows: list[_UnmatchedRow] = []
        """Consecutive rows of equal width that match no schema yet."""

    @property
    def has_schema(self) -> bool:
        return self._parser is not None

    @property
    def has_likely_header(self) -> bool:
        return any(map(self._is_likely_header, self._header_candidates))

    def resume_table(self, previous: TableDetector) -> None:
        """Continue the table of `previous`, since a device sends its header only once."""
        if previous._parser:
            schema = previous._parser.schema
            self._start_parser(schema.separator, list(schema.names) * schema.has_header, previous._first_row)

    def try_parse_block(self, lines: list[str] | str, position: int) -> int:
        """Parse the leading rows of `lines`, a list or one string, on a fast path. Return their count."""
        if self._parser is None or self._header_candidates or self._unmatched_rows:
            return 0
        return (
            self._parser.parse_numeric_text(lines, position)
            if isinstance(lines, str)
            else self._parser.parse_lines(lines, position)
        )

    def try_parse_row(self, line: str, position: int) -> bool:
        """Parse `line` with the current schema, and return whether it was a row."""
        cells = self._parser.schema.split_row(line) if self._parser else None
        if self._parser is None or cells is None or list(self._parser.schema.names) == cells:
            return False
        if not any(cells):
            return True  # An empty spreadsheet row.
        if (
            self._header_candidates
            and has_values(cells)
            and self._try_apply_header(self._parser.schema.separator, cells)
        ):
            return self.try_parse_row(line, position)
        if not self._parser.parse_row(line, cells, position):
            return False
        self.discard_pending_lines()
        return True

    def add_unmatched_line(self, line: str, position: int) -> bool:
        """Process a `line` that matches no other format, and return whether it established a new schema."""
        if line.count(max(self._separators, key=line.count)) > 4 * MAX_READING_CHANNELS:
            self._diagnostics.record_skip("too many channels")
            return False
        separator, cells = detect_row(line, self._separators) or ("", [])
        if len(cells) > MAX_READING_CHANNELS:
            self._diagnostics.record_skip("too many channels")
        elif not cells or is_numeric_header(cells):
            self.add_header_candidate(line)
        elif self._try_apply_header(separator, cells) or self._try_apply_single_column_header(line):
            return self.try_parse_row(line, position)
        elif is_data_row(cells, separator):
            return self._add_unmatched_row(line, separator, cells, position)
        else:
            self.add_header_candidate(line)
        return False

    def add_header_candidate(self, line: str) -> None:
        self._header_candidates.append(line)
        if len(self._header_candidates) > TABLE_PARAMETERS.max_header_candidate_count:
            # A likely header is not evicted by the log messages that follow it.
            oldest_line = self._header_candidates[0]
            keep_oldest = self._is_likely_header(oldest_line) and not self._is_likely_header(line)
            del self._header_candidates[1 if keep_oldest else 0]
            self._diagnostics.record_skip("text")

    def discard_pending_lines(self) -> None:
        """Count the buffered header candidates and unmatched rows as skipped, and clear them."""
        if self._header_candidates or self._unmatched_rows:
            self._diagnostics.record_skip("text", len(self._header_candidates))
            self._diagnostics.record_skip("row that fits no layout", len(self._unmatched_rows))
            self._header_candidates, self._unmatched_rows = [], []

    def finish_input(self, position: int) -> None:
        """Parse the unmatched rows if no schema was ever established, and discard the other pending lines."""
        if self._parser is None and self._unmatched_rows:
            self._parse_unmatched_rows(position)
        self.discard_pending_lines()

    def drain_rows(self) -> list[ParsedRows]:
        self._may_be_in_preamble = False
        completed_rows, self._completed_rows = self._completed_rows, []
        return completed_rows + (self._parser.drain_rows() if self._parser else [])

    @property
    def _is_in_preamble(self) -> bool:
        return self._may_be_in_preamble and self._parser is not None and self._parser.is_settings_preamble()

    def _is_likely_header(self, text: str) -> bool:
        return any(is_likely_header(text, separator) for separator in self._separators if separator in text)

    def _try_apply_header(self, separator: str, row: list[str]) -> bool:
        header_indices, names = find_header(self._header_candidates, separator, row)
        if not names or not self._is_header_credible(names):
            return False
        self._header_candidates = [
            text for index, text in enumerate(self._header_candidates) if index not in header_indices
        ]
        if not (
            self._parser
            and (separator, tuple(names)) == (self._parser.schema.separator, self._parser.schema.names)
        ):
            self._start_parser(separator, names, row)
        self.discard_pending_lines()
        return True

    def _is_header_credible(self, names: list[str]) -> bool:
        """Return whether `names` have enough evidence to be a header.

        Between rows, or above a single number, arbitrary text can match the column count, so known names are
        required.
        """
        known_count = count_known_names(names)
        if self._parser is None or (self._is_in_preamble and known_count > 0):
            return len(names) > 1 or len(self._header_candidates) == 1 or known_count > 0
        if self._parser.schema.has_header:
            return not set(names).isdisjoint(self._parser.schema.names) or known_count > 1
        return 2 * known_count >= len(names) and not any(map(has_log_word, names))

    def _try_apply_single_column_header(self, line: str) -> bool:
        """Apply a single-name header if `line` is one number with a decimal comma, such as "21,5"."""
        if (
            not self._header_candidates
            or self._parser
            or not is_number(line)
            or "," not in line
            or self._options.separator
        ):
            return False
        return (
            is_measurement_name(self._header_candidates[-1])
            and "," not in self._header_candidates[-1]
            and self._try_apply_header(" ", [line])
        )

    def _add_unmatched_row(self, line: str, separator: str, cells: list[str], position: int) -> bool:
        first_row = self._unmatched_rows[0] if self._unmatched_rows else None
        if first_row and (first_row.separator != separator or len(first_row.cells) != len(cells)):
            self._diagnostics.record_skip("row that fits no layout", len(self._unmatched_rows))
            self._unmatched_rows = []
        elif (
            first_row
            and position == _SECOND_LINE_POSITION
            and is_truncated_number(first_row.cells[0], cells[0])
        ):
            self._diagnostics.record_skip("line cut short")
            self._unmatched_rows = []
        self._unmatched_rows.append(_UnmatchedRow(line, separator, cells))
        if len(cells) == 1:
            required_count = TABLE_PARAMETERS.single_column_row_count
        else:
            required_count = (
                TABLE_PARAMETERS.change_row_count if self._parser else TABLE_PARAMETERS.initial_row_count
            )
        if len(self._unmatched_rows) < required_count:
            return False
        self._parse_unmatched_rows(position)
        return True

    def _parse_unmatched_rows(self, position: int) -> None:
        """Create a schema for the unmatched rows, and parse them with it."""
        unmatched_rows, self._unmatched_rows = self._unmatched_rows, []
        _, separator, row = unmatched_rows[0]
        # Several rows of a new width confirm a header that has no known names.
        candidates = list(filter(self._is_likely_header, self._header_candidates)) if self._parser else []
        _, header = find_header(candidates, separator, row)
        if self._parser and header:
            self._discard_metadata_table(self._parser)
        elif self._parser and self._parser.schema.separator == separator and not self._is_in_preamble:
            schema = self._parser.schema
            old_rows = list(filter(None, map(schema.split_row, self._parser.recent_lines)))
            header = realign_header(schema, old_rows, [cells for _, _, cells in unmatched_rows])
            reason = f"the rows went from {len(schema.names)} columns to {len(row)} with no new header"
            self._diagnostics.record_inference(",".join(header), "taken as the columns", reason, "columns")
            if len(self._options.columns) == len(row):
                header = []
        elif not self._options.columns:
            self._record_header_mismatch(separator, len(row))
        parser = self._start_parser(separator, header, row)
        self.discard_pending_lines()
        for line, _, cells in unmatched_rows:
            if not parser.parse_row(line, parser.schema.split_row(line) or cells, position):
                self._diagnostics.record_skip("text")

    def _discard_metadata_table(self, parser: RowParser) -> None:
        """Discard a table of one row at the start of a file. It describes the table that follows."""
        if self._may_be_in_preamble and parser.row_count == 1:
            parser.drain_rows()
            self._diagnostics.record_skip("text")

    def _record_header_mismatch(self, separator: str, column_count: int) -> None:
        for text in self._header_candidates:
            if is_likely_header(text, separator):
                name_count = len(split_cells(text, separator))
                description = f"the header has {name_count} columns and the rows have {column_count}"
                self._diagnostics.ambiguities.setdefault(
                    "columns", Ambiguity(description, "the rows' own names")
                )

    def _start_parser(self, separator: str, header: list[str], row: list[str]) -> RowParser:
        if self._parser and self._is_in_preamble:
            self._diagnostics.record_skip("text", sum(len(rows.values) for rows in self._parser.drain_rows()))
        elif self._parser:
            self._completed_rows = self.drain_rows()
        self._first_row = row
        schema = infer_schema(separator, header, row, self._options, self._roles, self._diagnostics)
        self._parser = RowParser(
            schema,
            self._options.device,
            self._roles,
            self._decimal_detector,
            self._timestamp_parser,
            self._diagnostics,
        )
        return self._parser
