"""Parses numbers with locale-dependent separators and units, boolean words, and missing-value words.

>>> [parse_value(text) for text in ("21.5", "21,5 °C", "1.013,25", "OPEN", "n/a", "idle")]
[21.5, 21.5, 1013.25, 1.0, nan, None]
"""

import math
import re
from collections.abc import Sequence
lazy import unicodedata

import numpy as np

from summaries.core.microclusters import Floats
from transport.decoding.diagnostics import Ambiguity, DecodeDiagnostics
from transport.decoding.parameters import TABLE_PARAMETERS

BOOLEAN_WORDS = frozendict(on=1.0, off=0.0, true=1.0, false=0.0, open=1.0, closed=0.0, close=0.0)
MISSING_VALUE_WORDS = frozenset(
    {"", "-", "--", "---", "—", "–", "?", "na", "n/a", "n.a.", "null", "nil", "none", "undefined", "nat"}
    | {"unavailable", "unknown", "ovf", "-ovf", "#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?"}
    | {"nan", "-nan", "inf", "-inf", "+inf", "infinity", "-infinity", "∞", "-∞", "\\n"}
)
UNIT_PATTERN = (
    r"(?:[°º*'\ufffd] ?[CFK]|[°º*%‰℃℉]|% ?RH"
    r"|(?i:deg(?:rees?)? ?[CF]?|celsius|fahrenheit|percent|rh|rpm|psi|lux|lx)"
    r"|(?i:[hkm]?pa|m?bar|pp[mbt]|db[am]?|[km]?hz|volts?|amps?|watts?|ntu|inhg|mmhg|mph|kph|dps|lpm|bpm)"
    r"|mins?|hours?|days?|(?:[kKMGT]i?B|(?<![\dA-F])B)(?:/s)?"
    r"|(?:[kGMmµμunc]?(?:Wh|Ah|VAr?|var|[VAWΩNJSTLlgms]|[oO]hms?)|ft|in|lbs?|gal|rad|deg|Nm|mol|[µμu]mol)[²³23]?"
    r"(?:/[cm]?(?:min|hr|[smhlL])(?:\^?[23]|[²³])?)*|[CFKv])"
)

_VALUE_WORDS = MISSING_VALUE_WORDS | frozenset(BOOLEAN_WORDS)
_FORMATTED_NUMBER = re.compile(
    rf"(?P<sign>[-+−–(]?) *+(?P<body>[0-9][0-9.,' ’]*?|[.,][0-9]+)(?P<exponent>[eE][-+]?[0-9]+)?"
    rf"(?P<tail>[-)]?) *+(?P<unit>{UNIT_PATTERN})?;?"
)
_MAX_NUMBER_LENGTH = 48
_MARKS = "point or comma"
_DEGREE_SIGNS = "°º*'\ufffd "
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([.,' ’])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?")
# A longer run of groups with no fraction, such as 204,205,204,206,204, is a list.
_MAX_INTEGER_GROUP_SEPARATORS = 3
_HEXADECIMAL = re.compile(r"(?=.*\d)(?:(?=.*[A-F])[0-9A-F]++|(?=.*[a-f])[0-9a-f]++)|0[xX][0-9A-Fa-f]++")
# Scientific notation has one digit before an exponent, or a point or a sign.
_FALSE_EXPONENT_DIGITS = r"(?:(?:0|\d\d++)[eE]\d++|\dE\d\d++)"
_FALSE_EXPONENT = re.compile(rf"\s*+{_FALSE_EXPONENT_DIGITS}\s*+")
_UNSIGNED_EXPONENT = re.compile(r"[eE](?<=\d.)\d")
_FALSE_EXPONENT_CELL = re.compile(rf'(?<![^\s,;|"]){_FALSE_EXPONENT_DIGITS}(?![^\s,;|"])')
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_LINES = re.compile(r"(?:-?+[0-9]{1,20}+(?:\.[0-9]{1,20}+)?+\n)++")
_UNGROUPED_NUMBER = re.compile(r"\d*[.,]?\d*")


def parse_value(text: str, decimal_mark: str | None = None) -> float | None:
    """Return the value of `text`, NaN if it denotes a missing value, or None if it is not a value.

    `decimal_mark` is "point" or "comma". It affects only ambiguous numbers such as 1.234 and 1,234.
    """
    if (decimal_mark != "comma" or "." not in text) and "_" not in text:
        try:
            value = float(text)
        except ValueError:
            pass
        else:
            if ("E" in text or "e" in text) and _FALSE_EXPONENT.fullmatch(text):
                return None
            return value if math.isfinite(value) else math.nan
    word = text.strip().lower()
    if word in MISSING_VALUE_WORDS:
        return math.nan
    if word in BOOLEAN_WORDS:
        return BOOLEAN_WORDS[word]
    match = _match_number(text)
    if not match or (match["sign"] == "(") != (match["tail"] == ")"):
        return None
    digits = _normalize_digits(match["body"], decimal_mark)
    if digits is None:
        return None
    value = float(digits + (match["exponent"] or ""))
    is_negative = match["sign"] not in ("", "+") or match["tail"]
    return (-value if is_negative else value) if math.isfinite(value) else math.nan


def is_number(text: str) -> bool:
    return text.strip().lower() not in _VALUE_WORDS and parse_value(text, "comma") is not None


def get_unit(text: str) -> str | None:
    """Return the unit that follows the number in `text`, or None."""
    match = None if text[-1:].isdigit() and "/" not in text else _match_number(text)
    return match["unit"] if match else None


def parse_quantities(cells: Sequence[str], decimal_mark: str | None) -> tuple[Floats, str] | None:
    """Return the values and the unit of `cells` if each is a plain number and the same unit, or else None.

    >>> parse_quantities(["1.5 kW", "-2 kW"], None)
    (array([ 1.5, -2. ]), 'kW')
    """
    if decimal_mark == "comma" or not (unit := get_unit(cells[0])):
        return None
    ending = cells[0].lstrip("-.0123456789") + "\n"
    text = "\n".join(cells) + "\n"
    if ending.strip() != unit or not text.count(ending) == text.count("\n") == len(cells):
        return None
    if not _NUMBER_LINES.fullmatch(text := text.replace(ending, "\n")):
        return None
    return np.fromiter(map(float, text.split()), float, len(cells)), unit


def is_hexadecimal(text: str) -> bool:
    """Return whether `text` is a number in hexadecimal, and not in decimal with a unit or an exponent."""
    return _HEXADECIMAL.fullmatch(text) is not None and parse_value(text) is None


def has_false_exponent(text: str) -> bool:
    """Return whether the rows in `text` have a cell such as 01E8, which a fast path would read as 1e8."""
    has_letter = "E" in text or "e" in text
    return bool(has_letter and _UNSIGNED_EXPONENT.search(text) and _FALSE_EXPONENT_CELL.search(text))


def parse_hexadecimal(text: str) -> float | None:
    try:
        return float(int(text, 16))
    except ValueError, OverflowError:
        return math.nan if text.strip().lower() in MISSING_VALUE_WORDS else None


def _match_number(text: str) -> re.Match[str] | None:
    if len(text) > _MAX_NUMBER_LENGTH:
        return None
    return _FORMATTED_NUMBER.fullmatch(unicodedata.normalize("NFKC", text.replace("º", "°")).strip())


def _normalize_digits(body: str, decimal_mark: str | None) -> str | None:
    """Convert `body` to the syntax of `float`, or return None if it is invalid or ambiguous."""
    if _AMBIGUOUS_NUMBER.fullmatch(body):
        if "." in body:
            return body.replace(".", "") if decimal_mark == "comma" else body
        return None if decimal_mark is None else body.replace(",", "." if decimal_mark == "comma" else "")
    if _UNGROUPED_NUMBER.fullmatch(body):
        return body.replace(",", ".")
    grouped = _GROUPED_NUMBER.fullmatch(body)
    # A number whose only separators are points, such as 192.168.100.200, is probably an IP address.
    if not grouped or (grouped[1] == "." and not grouped[2] and decimal_mark != "comma"):
        return None
    if not grouped[2] and body.count(grouped[1]) > _MAX_INTEGER_GROUP_SEPARATORS:
        return None
    return body.replace(grouped[1], "").replace(",", ".")


class DecimalMarkDetector:
    """Infers from a table's first rows whether the decimal mark is a point or a comma."""

    def __init__(self, configured_mark: str | None, diagnostics: DecodeDiagnostics) -> None:
        self.mark = configured_mark
        self._is_resolved = configured_mark is not None
        self._row_count = 0
        self._columns_below_thousand: set[int] = set()
        """The columns that have had an integer such as 987, beside which 1.012 may well be 1012."""
        self._is_default_doubtful = False
        self._diagnostics = diagnostics

    @property
    def is_sampling(self) -> bool:
        """Whether `observe_row` must still be called for rows that contain no comma."""
        is_sample_incomplete = self._row_count < TABLE_PARAMETERS.decimal_sample_row_count
        return not self._is_resolved and (is_sample_incomplete or self._is_default_doubtful)

    def has_first_mark(self, values: Floats, separator: str) -> bool:
        """Return whether `values` have a fraction after rows of integers only. `observe_row` must see it."""
        return self.mark is None and separator != "," and bool((values > np.floor(values)).any())

    def observe_row(self, cells: list[str], separator: str) -> None:
        if self._is_resolved:
            return
        marks = ",." if self.is_sampling or self.mark is None else ","
        self._row_count += 1
        for column, cell in enumerate(cells):
            if len(cell) == 3 and cell.isdigit() and "100" <= cell < "999":
                self._columns_below_thousand.add(column)
            elif any(mark in cell for mark in marks) and (match := _match_number(cell)):
                self._observe_number(match["body"], separator, column)
                if self._is_resolved:
                    return
        self._is_resolved = self.mark is not None and not self.is_sampling

    def _observe_number(self, body: str, separator: str, column: int) -> None:
        if _AMBIGUOUS_NUMBER.fullmatch(body):
            # Spreadsheets use the semicolon as separator in locales with a decimal comma.
            default_mark = "point" if "." in body else "comma" if separator == ";" else None
            if self.mark is None:
                self.mark, self._row_count = default_mark, 1
            if separator != "," or "," in body:
                description = f"{body} could hold a decimal mark or a thousands mark"
                ambiguities = self._diagnostics.ambiguities
                if column in self._columns_below_thousand and body[1] in ".,":
                    ambiguities["decimal"], self._is_default_doubtful = Ambiguity(description, _MARKS), True
                ambiguities.setdefault("decimal", Ambiguity(description, _MARKS, default_mark))
            return
        if _UNGROUPED_NUMBER.fullmatch(body):
            is_comma = "," in body
        elif (grouped := _GROUPED_NUMBER.fullmatch(body)) and (grouped[2] or grouped[1] == ","):
            is_comma = grouped[2] == ","
        else:
            return
        self.mark = self._diagnostics.inferred_options["decimal"] = "comma" if is_comma else "point"
        self._is_resolved = True
