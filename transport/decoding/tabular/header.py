"""Splits lines into cells, distinguishes data rows from text, and finds a table's header."""

import re
from collections.abc import Sequence
lazy import csv

import numpy as np

from transport.decoding.fields.numbers import (
    BOOLEAN_WORDS,
    MISSING_VALUE_WORDS,
    UNIT_PATTERN,
    is_number,
    parse_value,
)
from transport.decoding.fields.roles import (
    has_log_word,
    has_time_hint,
    is_comment_name,
    is_measurement_name,
    is_time_name,
    normalize_name,
)
from transport.decoding.fields.timestamps import DATETIME_PATTERN, is_date, is_time_of_day

_SEPARATORS = frozendict(tab="\t", semicolon=";", pipe="|", comma=",", space=" ")

_UNIT_CELL = re.compile(rf"[(\[].*[)\]]|{UNIT_PATTERN}|-?|(?i:units?|yr|mo|dy|hr|mn|[ymdhs:/ .-]{{5,}})")
_UNIT = re.compile(UNIT_PATTERN)
_TOKENS = re.compile(rf"^\s*+{DATETIME_PATTERN}(?= )|\S+")
# A logger puts its own timestamp before an instrument's row, with a different separator.
_TIMESTAMP_BEFORE_VALUE = re.compile(
    rf"\[?(?P<timestamp>{DATETIME_PATTERN}|1\d{{9}}(?:\d{{3}}|\.\d+)?|\d\d:\d\d:\d\d(?:\.\d+)?)\]?"
    r"(?: ->|:| \|)?\s++(?P<cell>[-+]?[\d.]\S*+(?: \S++)?)"
)
# Scales pad the digits of a weight, but not its sign.
_PADDED_SIGN = re.compile(r"\s*+[-+] ++\d[\d.]*+ *+[A-Za-z]*+\s*+")
_EMBEDDED_DECIMAL = re.compile(r"(?<![\w.])\d++\.\d++(?![\d.])")
_QUOTED_CELL = re.compile(r'(?<![^,;\t\n])"(?:[^"]|""){0,1000}+"(?![^,;\t\n])')
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_BRACKETED = re.compile(r"[(\[].*[)\]]")
_MAX_FIRST_NAME_WORDS = 3
_SUMMARY_WORDS = frozenset(
    {"total", "totals", "sum", "average", "avg", "mean", "median", "min", "max", "std", "count"}
)


def get_separators(option: str | None) -> list[str]:
    return [_SEPARATORS[option]] if option else list(_SEPARATORS.values())


def split_cells(line: str, separator: str) -> list[str]:
    if '"' in line:
        try:
            cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return [line]
        return [cell.strip() for cell in cells]
    if separator != " ":
        cells = [cell.strip() for cell in line.split(separator)]
        match = _TIMESTAMP_BEFORE_VALUE.fullmatch(cells[0]) if len(cells[0]) > 9 else None
        if match and len(cells) > 1 and is_number(match["cell"]) and not is_date(cells[0]):
            cells[:1] = match["timestamp"], match["cell"]
        return cells
    if _PADDED_SIGN.fullmatch(line):
        return [line.strip()]
    cells = []
    for word in map(str.lstrip, _TOKENS.findall(line)) if ":" in line else line.split():
        if cells and _is_cell_continuation(cells[-1], word):
            cells[-1] += f" {word}"
        else:
            cells.append(word)
    return cells


def join_multiline_cells(text: str) -> str:
    r"""Return `text` with spaces for the line breaks inside quoted cells.

    >>> join_multiline_cells('time,"Temp\n(C)"\n"06:00\n"06:01",21')
    'time,"Temp (C)"\n"06:00\n"06:01",21'
    """
    if '"' not in text or "{" in text:
        return text
    characters = np.frombuffer(text.encode(errors="replace"), np.uint8)
    quotes, line_ends = (np.flatnonzero(characters == ord(character)) for character in '"\n')
    if not (quotes.searchsorted(line_ends) % 2).any():
        return text
    return _QUOTED_CELL.sub(lambda cell: " ".join(filter(None, cell[0].split("\n"))), text)


def detect_row(line: str, separators: Sequence[str]) -> tuple[str, list[str]] | None:
    """Return the separator that yields the largest fraction of data cells in `line`, and the cells."""
    best, best_fraction = None, 0.0
    for separator in [candidate for candidate in separators if candidate in line.strip(" ")] or separators[
        -1:
    ]:
        cells = split_cells(line, separator)
        nonempty_cells = [cell for cell in cells if cell]
        fraction = sum(map(_is_data_cell, nonempty_cells)) / max(len(nonempty_cells), 1)
        if separator == "," and len(cells) == 3 and line.count(",") == 1 and ", " not in line:
            continue  # A timestamp, then a number with a decimal comma.
        if fraction > best_fraction and has_values(cells):
            best, best_fraction = (separator, cells), fraction
            if (
                separator in "\t;|"
                and "," in line
                and all(_is_data_cell(cell) for cell in cells if "," in cell)
            ):
                break  # Each comma is inside a number or a date.
    return best


def has_values(cells: list[str]) -> bool:
    return any(map(is_number, cells)) or (
        len(cells) > 1 and any(cell.lower() in BOOLEAN_WORDS for cell in cells)
    )


def is_data_row(cells: list[str], separator: str) -> bool:
    """Return whether `cells` qualify as a data row without a header."""
    texts = [cell for cell in cells if not _is_data_cell(cell)]
    if separator == " " and any(is_measurement_name(text) or text[-1] in ":=.!" for text in texts):
        return False
    if any(map(_EMBEDDED_DECIMAL.search, texts)):
        return False  # A value with a prefix, such as "(230.8", would be lost or shift the columns.
    number_count = sum(map(is_number, cells))
    has_enough_numbers = (
        number_count > len(texts)
        or (number_count == len(texts) == 1 and separator != " ")
        or is_date(cells[0])
    )
    return (
        has_enough_numbers
        and not is_summary_row(cells)
        and not any(" " in text and has_log_word(text) for text in texts)
    )


def is_summary_row(cells: Sequence[str]) -> bool:
    return cells[0].lower().rstrip(":") in _SUMMARY_WORDS


def is_numeric_header(cells: list[str]) -> bool:
    """Return whether `cells` are a header with numeric names, such as a spectrometer's "time,410,435"."""
    return is_time_name(cells[0]) and len(cells) > 1


def find_header(texts: Sequence[str], separator: str, row: list[str]) -> tuple[list[int], list[str]]:
    """Return the indices of the `texts` that form the header of `row`, and the column names.

    Both lists are empty if no line matches.
    """
    names_by_index = {
        index: names
        for index, text in enumerate(texts)
        if (names := _parse_header_names(text, separator, row))
    }
    header_indices = [
        index for index, names in names_by_index.items() if _is_plausible_header(names, separator)
    ]
    if not header_indices:
        return [], []
    unit_indices = [
        index
        for index in header_indices
        if index - 1 in header_indices and _is_unit_row(names_by_index[index], names_by_index[index - 1])
    ]
    # Ties go to the last line, since titles precede the header.
    best_index = max(
        set(header_indices) - set(unit_indices),
        key=lambda index: (_score_header(names_by_index[index]), index),
    )
    return [best_index, *unit_indices], names_by_index[best_index]


def is_likely_header(text: str, separator: str) -> bool:
    names = split_cells(text, separator)
    if separator == " " or len(names) < 2:
        return False
    return (count_known_names(names) > 0 or all(map(_IDENTIFIER.fullmatch, names))) and _is_plausible_header(
        names, separator
    )


def count_known_names(names: list[str]) -> int:
    return sum(is_measurement_name(name) or is_time_name(name) for name in names)


def is_truncated_number(first: str, second: str) -> bool:
    """Return whether `first` lacks leading digits, compared with the next value `second`: 1.5 and 21.4."""
    missing_length = len(second) - len(first)
    value, restored, following = (
        parse_value(text) for text in (first, second[:missing_length] + first, second)
    )
    if missing_length <= 0 or "." not in second or not value or restored is None or following is None:
        return False
    return abs(restored - following) < abs(value - following) / 10


def strip_trailing_blanks(cells: list[str]) -> list[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _parse_header_names(text: str, separator: str, row: list[str]) -> list[str] | None:
    """Parse `text` as the column names of `row`, or return None if the column counts are incompatible.

    The names may outnumber the cells if the extra ones are comment columns.
    """
    names = [text.strip()] if len(row) == 1 else split_cells(text, separator)
    if len(names) == len(row) - 1 and text.startswith('"') and row[0] == "1":
        names = ["row", *names]  # R's write.table omits the name of the row name column.
    if separator == " " and len(names) != len(row):
        names = re.split(r"\s{2,}|\t|, ?", re.sub(r"(?i)^(date)\s+(time)\b", r"\1 \2", text.strip()))
    elif len(names) == 1 < len(row) and count_known_names(other := re.split(r"[,;\t]", text)) > 1:
        names = other  # The header may use a different separator from the rows.
    if is_date(row[0]) and _lacks_time_name(strip_trailing_blanks(names), row):
        names = strip_trailing_blanks(names)
        if not any(map(is_time_name, names)):
            names = ["time", *names]  # A logger prefixed each row with a timestamp.
        elif is_time_name(names[0]) and is_time_of_day(row[1]):
            names = ["date", "time", *names[1:]]
    extra_names = strip_trailing_blanks(names[len(row) :])
    if not all(map(is_comment_name, extra_names)) or len(strip_trailing_blanks(row)) > len(names):
        return None
    return [" ".join(name.split()) for name in names[: len(row)] + extra_names] + [""] * (
        len(row) - len(names)
    )


def _lacks_time_name(names: list[str], row: list[str]) -> bool:
    """Return whether `row` has one more cell than `names`, and not because of a trailing separator."""
    if len(names) == len(strip_trailing_blanks(row)) - 1:
        return True
    return (
        bool(names)
        and len(names) == len(row) - 1
        and is_measurement_name(names[0])
        and not has_time_hint(names[0])
    )


def _is_plausible_header(names: list[str], separator: str) -> bool:
    nonempty_names = [name for name in names if name]
    if not any(character.isalpha() for character in "".join(nonempty_names)) or len(
        set(nonempty_names)
    ) == 1 < len(nonempty_names):
        return False
    if any(map(is_time_name, nonempty_names)) and len(nonempty_names) > 1:
        return not any(map(is_date, nonempty_names))
    if any(is_number(name) or is_date(name) or name.endswith(("!", "...")) for name in nonempty_names):
        return False
    log_names = list(filter(has_log_word, nonempty_names))
    if separator == " ":
        is_sentence = nonempty_names[0].istitle() and " ".join(nonempty_names[1:]).islower()
        return not log_names and not is_sentence and len(nonempty_names[0].split()) <= _MAX_FIRST_NAME_WORDS
    # "error" may name a column. "Sensor error" beside one other cell is a message.
    is_message = len(log_names) == len(nonempty_names) or (
        any(" " in name for name in log_names) and 2 * len(log_names) >= len(nonempty_names)
    )
    return not is_message and 2 * len(nonempty_names) >= len(strip_trailing_blanks(names))


def _is_unit_row(cells: list[str], names: list[str]) -> bool:
    is_unit = [
        bool(is_time_name(name) or _UNIT_CELL.fullmatch(cell))
        for cell, name in zip(cells, names, strict=False)
    ]
    return sum(is_unit) > len(is_unit) * (0.5 if count_known_names(names) else 0.75)


def _score_header(names: list[str]) -> float:
    return sum(bool(name) - has_log_word(name) for name in names) + count_known_names(names) / 2


def _is_data_cell(cell: str) -> bool:
    word = cell.lower()
    if word in MISSING_VALUE_WORDS or word in BOOLEAN_WORDS:
        return True
    return parse_value(cell, "comma") is not None or is_date(cell) or is_time_of_day(cell)


def _is_cell_continuation(cell: str, word: str) -> bool:
    """Return whether `word` continues the preceding `cell` in a space-separated line."""
    if word[0].isdigit():
        return ":" in word and is_date(f"{cell} {word}")
    if word.upper() in ("AM", "PM") and ":" in cell:
        return True
    if _UNIT.fullmatch(word) and is_number(cell) and cell[-1].isdigit():
        return True
    return bool(_BRACKETED.fullmatch(word)) or (normalize_name(cell), normalize_name(word)) == (
        "date",
        "time",
    )
