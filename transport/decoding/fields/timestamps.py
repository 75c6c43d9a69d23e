"""Converts columns of dates, times and epoch values to Unix seconds.

Cells that differ only in their digits have the same shape. Each shape is compiled once into a weight matrix,
and one matrix product converts the digits of all its cells to date and time fields.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
lazy import zoneinfo

import msgspec
import numpy as np

from summaries.core.microclusters import Floats
from transport.decoding.diagnostics import Ambiguity, DecodeDiagnostics
from transport.decoding.fields.numbers import MISSING_VALUE_WORDS, parse_value
from transport.decoding.fields.roles import is_measurement_name, normalize_name
from transport.decoding.options import DecodeOptions
from transport.decoding.parameters import TABLE_PARAMETERS

# A timestamp outside the years 2000 to 2099 is an uptime or comes from an unset clock.
_MIN_UNIX_S, _MAX_UNIX_S = 946_684_800, 4_102_444_800
_SPREADSHEET_DAY_RANGE = (36_526, 73_051)
_SPREADSHEET_DAY_OF_1970 = 25_569
_MAX_TIMESTAMP_LENGTH = 80
_MONTH_START_DAYS = np.arange("2000-01", "2100-02", dtype="M8[M]").astype("M8[D]").astype(float)

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_NAMED_MONTH = rf"(?P<name>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_TIME = (
    # 2A and 2B are the two occurrences of the repeated hour, which the order of the rows tells apart.
    r"(?P<hour>\d\d?)(?:[:.h-]|[ab]:)(?P<minute>\d\d?)"
    # In T06:00-05:00, the hyphen starts the zone.
    r"(?:(?:[:.]|(?<!T\d\d:\d\d)-)(?P<second>\d\d?)(?:[.,:](?P<fraction>\d{1,9}))?)?"
    r"(?: ?(?P<meridiem>[ap])(?:\.?m\.?)?)?"
)
_COMPACT_TIME = r"(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)(?:\.(?P<fraction>\d{1,9}))?"
_ZONE = r"(?: ?(?P<utc>z|utc|gmt))?(?: ?(?P<sign>[-+])(?P<offset_h>\d\d?)(?::?(?P<offset_m>\d\d))?)?"
_ZONE_NAME = r"(?: (?P<zone>(?-i:[A-Z]{1,4}T|UTC))| \([a-z ]+ time\))?"
# CST and IST each have several common meanings, and CDT alternates with CST.
_ZONE_OFFSETS_H = frozendict(
    WET=0, WEST=1, BST=1, CET=1, CEST=2, EET=2, EEST=3, JST=9, KST=9, AEST=10, AEDT=11, NZST=12, NZDT=13
) | frozendict(EDT=-4, EST=-5, MDT=-6, MST=-7, PDT=-7, PST=-8)
_OPTIONAL_TIME = rf"(?:(?:[T_ -]|,? {{1,2}}|,| at | --? ){_TIME}{_ZONE}{_ZONE_NAME})?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_ORDINAL_DATE = r"(?P<year>\d{4})(?P<ordinal> day )(?P<day>\d{1,3})"
_FORMAT_PATTERNS = (
    rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_OPTIONAL_TIME}",
    rf"(?P<day>\d\d?)(?P<separator>[-/.])(?P<month>\d\d?)[-/.](?P<year>\d{{4}}|\d\d){_OPTIONAL_TIME}",
    rf"{_WEEKDAY}{_DAY}[-/ ]?{_NAMED_MONTH}[-/, ]{{0,2}}(?P<year>\d{{4}}|\d\d){_OPTIONAL_TIME}",
    rf"{_WEEKDAY}{_NAMED_MONTH}[- ]{{1,2}}{_DAY}[-, ]{{1,2}}(?P<year>\d{{4}}){_OPTIONAL_TIME}",
    rf"(?P<year>\d{{4}})[-/ ]{_NAMED_MONTH}[-/ ]{_DAY}{_OPTIONAL_TIME}",
    rf"{_WEEKDAY}{_NAMED_MONTH} {{1,2}}{_DAY} {_TIME}{_ZONE}{_ZONE_NAME} (?P<year>\d{{4}})",
    rf"(?P<year>\d{{4}})(?P<month>\d\d)(?P<day>\d\d)[T_ -]?{_COMPACT_TIME}{_ZONE}",
    rf"(?P<year>\d{{4}})(?P<month>\d\d)(?P<day>\d\d)[T_ ](?=\d\d?:){_TIME}{_ZONE}",
    rf"(?P<year>\d{{4}})(?P<month>\d\d)(?P<day>\d\d)[T_:](?P<hour>\d\d)(?P<minute>\d\d){_ZONE}",
    rf"(?P<day>\d\d)(?P<separator>)(?P<month>\d\d)(?P<year>\d\d)[T_ ]{_COMPACT_TIME}{_ZONE}",
    rf"{_TIME},? (?P<day>\d\d?)(?P<separator>[-/.])(?P<month>\d\d?)[-/.](?P<year>\d{{4}})",
    # A year and a day of the year, as `infer_schema` joins their columns.
    rf"{_ORDINAL_DATE}{_OPTIONAL_TIME}",
    rf"{_ORDINAL_DATE}T(?P<hour>\d\d)(?P<minute>\d\d)(?::(?P<second>\d\d?)(?:\.(?P<fraction>\d{{1,9}}))?)?{_ZONE}",
    rf"{_ORDINAL_DATE}T(?P<hour>\d\d?)(?:\.(?P<hour_fraction>\d{{1,9}}))?h{_ZONE}",
)
_TIME_OF_DAY = re.compile(
    r"\d\d?([:.])\d\d?(?:\1\d\d?(?:[.,:]\d+)?|(?<!\.\d\d)(?<!\.\d))(?: ?[apAP][mM]?)?Z?"
)
# Stricter than _FORMAT_PATTERNS, since values may follow: "21.5" is not a time, and "-5" is not an offset.
_STRICT_TIME = (
    r"\d\d?:\d\d?(?::\d\d?(?:[.:]\d+|,\d{3}(?= ))?)?(?: ?[AP]M\b)?"
    r"(?:Z|[-+]\d\d:?\d\d| (?:\+[01]|-0)\d:?\d\d\b| (?:UTC|GMT|[A-Z]{1,2}[SD]T|[CEW]ET)(?=[\s,;\]]|: ))?"
)
_MONTH_WORD = rf"(?i:(?:{'|'.join(_MONTHS)})[a-z]{{0,6}})"
DATETIME_PATTERN = (
    rf"(?i:{_WEEKDAY})(?:(?:\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[- ]{_MONTH_WORD}[- ]\d{{2,4}}"
    rf"|{_MONTH_WORD} \d\d?,? \d{{4}})(?:[T_]|,? ?| --? | at )(?<!\d){_STRICT_TIME}"
    rf"|{_MONTH_WORD} {{1,2}}\d\d? {_STRICT_TIME}(?: 20\d\d\b)?)"
)
"""Matches a timestamp at the start of a line, including the syslog format, which has no year."""
_COMPACT_DATE = re.compile(r"20[0-4]\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-4])([0-5]\d){0,2})?")
COMPACT_DATE_FORMAT = "{:0<14}"
"""Pads a cell for which `is_compact_date` is true to a date and a time."""
# A non-ASCII dash has become a space.
_RANGE_SEPARATOR = re.compile(r" (?:to|bis|until|-|~| ) ?(?=\w)|/(?=0000-)", re.IGNORECASE)
# The ideographs for year and month, as question marks.
_CJK_DATE = re.compile(r"^(0000)\?(00?)\?(00?)(?=\?)")
_DOTNET_DATE = re.compile(r"\\?/Date\((\d+)(?:[-+]\d{4})?\)\\?/")
_TIME_RANGE = re.compile(r"(\d\d:\d\d(?::\d\d)?) ?(?:[-–]|to) ?\d\d:\d\d(?::\d\d)?")
# The values of the field _IS_AMBIGUOUS: 03/04/2026, 03/04/26 and 03.04.26.
_LONG_YEAR, _SHORT_YEAR, _DOTTED_SHORT_YEAR = 1, 2, 3
# The value of the field _HAS_ZONE for a zone such as CET, which the `timezone` option overrides.
_ZONE_ABBREVIATION = 2
# The value of the field _MONTH if _DAY_OF_MONTH holds the day of the year.
_WHOLE_YEAR = -1
_DATE_ORDERS = ("dmy", "mdy", "ymd")
_MAX_RECENT_TIMES = 256
_WEEK_HOURS = 7 * 24
# The allocator maps a larger array afresh for each call, and its page faults cost more than the product.
_ROWS_PER_PRODUCT = 512
# A smaller step against the direction of the log is jitter between devices, not a clock change.
_MIN_CLOCK_CHANGE_S = 600
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")

_YEAR, _MONTH, _DAY_OF_MONTH, _HOUR, _SECONDS, _UTC_OFFSET_S, _HAS_ZONE, _IS_AMBIGUOUS = range(8)


class _TimestampFormat(msgspec.Struct, frozen=True, eq=False):
    weights: Floats
    """Shape (characters, fields): the contribution of each digit to each field."""
    constants: Floats
    meridiem: str | None


def is_date(text: str) -> bool:
    """Return whether `text` is a date, with or without a time of day."""
    return len(text) <= _MAX_TIMESTAMP_LENGTH and _compile_format(_compute_shape(text)) is not None


def is_time_of_day(text: str) -> bool:
    return _TIME_OF_DAY.fullmatch(text) is not None


def get_range_start_length(text: str) -> int:
    """Return the length of the first time in a range such as "06:00-07:00", or 0 if `text` is no range."""
    match = _TIME_RANGE.fullmatch(text)
    return len(match[1]) if match else 0


def is_compact_date(name: str, text: str) -> bool:
    """Return whether `text` is a date such as 20260314 or 202603141200, in a column `name`, which may be "".

    Under a name such as "ts", a value of 8 or 10 digits may be an uptime or an epoch value.
    """
    word = normalize_name(name)
    has_date_name = not word or re.search("dat|day|tag$|ymd|yyyy", word) is not None
    return (
        bool(_COMPACT_DATE.fullmatch(text))
        and (len(text) > 10 or has_date_name)
        and not is_measurement_name(name)
    )


def is_likely_epoch(text: str) -> bool:
    value = parse_value(text) or 0
    low, high = TABLE_PARAMETERS.epoch_range_s
    return any(low <= value / scale < high for scale in (1, 1e3, 1e6, 1e9))


def scale_epochs(numbers: Floats) -> Floats:
    """Convert `numbers` to seconds, inferring the unit (s, ms, µs or ns) from the magnitude."""
    divisors: Floats = np.take([1, 1e3, 1e6, 1e9], np.searchsorted([1e11, 1e14, 1e17], numbers))
    return numbers / divisors


def is_spreadsheet_day(text: str) -> bool:
    return _SPREADSHEET_DAY_RANGE[0] <= (parse_value(text) or 0) < _SPREADSHEET_DAY_RANGE[1]


class TimestampParser:
    """Parses one source's timestamps, and infers the order of the fields in its dates."""

    def __init__(self, options: DecodeOptions, diagnostics: DecodeDiagnostics) -> None:
        self._date_order: str | None = options.date_order
        self._zone = zoneinfo.ZoneInfo(options.timezone) if options.timezone else None
        self._diagnostics = diagnostics
        self._last_ambiguous_date = np.full((1, _IS_AMBIGUOUS + 1), np.nan)
        self._is_order_possible = np.ones((1, len(_DATE_ORDERS)), bool)
        self._recent_local_s = np.empty(0)
        self._is_second_pass = False
        """Whether the log has reached the second occurrence, in its own order, of a repeated hour."""
        self._is_descending = False

    def parse_timestamps(self, cells: Sequence[str], *, is_spreadsheet_date: bool = False) -> Floats:
        """Return the Unix seconds of `cells`, with NaN for a cell that has no valid timestamp."""
        fields = np.full((len(cells), _IS_AMBIGUOUS + 1), np.nan, order="F")
        numbers = np.full(len(cells), np.nan)
        for shape, rows, shape_cells in _group_by_shape(cells):
            if len(shape) <= _MAX_TIMESTAMP_LENGTH and (timestamp_format := _compile_format(shape)):
                fields[rows] = _extract_fields(shape_cells, timestamp_format)
            else:
                numbers[rows] = self._parse_numbers(shape_cells)
        if is_spreadsheet_date:
            local_s = np.round((numbers - _SPREADSHEET_DAY_OF_1970) * 86_400, 2)
            return self._mask_implausible_times(local_s - self._compute_utc_offsets(local_s))
        is_dated = ~np.isnan(fields[:, _YEAR])
        if is_dated.all():
            return self._compute_unix_seconds(fields, cells[0])
        seconds = self.convert_epochs(numbers)
        if is_dated.any():
            seconds[is_dated] = self._compute_unix_seconds(fields[is_dated], cells[int(is_dated.argmax())])
        return seconds

    def convert_epochs(self, numbers: Floats) -> Floats:
        """Convert `numbers` to Unix seconds, with NaN for an uptime or an unset clock."""
        return self._mask_implausible_times(scale_epochs(numbers))

    def _mask_implausible_times(self, unix_s: Floats) -> Floats:
        implausible = (unix_s < _MIN_UNIX_S) | (unix_s >= _MAX_UNIX_S)
        if not implausible.any():
            return unix_s
        self._diagnostics.record_inference(
            "time", "not used", "it counts from a start, or its clock is not set", "time_column"
        )
        return np.where(implausible, np.nan, unix_s)

    def _parse_numbers(self, cells: Sequence[str]) -> Floats:
        try:
            return np.array(cells, float)
        except ValueError:
            values = [parse_value(_DOTNET_DATE.sub(r"\1", cell)) for cell in cells]
        if values[0] is None and not MISSING_VALUE_WORDS.issuperset(cells[0].lower().split()):
            if is_time_of_day(cells[0].strip()):
                self._diagnostics.record_inference(
                    "time", "not used", "it gives the time of day and no date", "time_column"
                )
            else:
                self._diagnostics.record_skip("unreadable time", len(cells))
                if any(map(str.isdigit, cells[0])):
                    reason = f"{cells[0].strip()[:_MAX_TIMESTAMP_LENGTH]!r} is in no known format"
                    self._diagnostics.record_inference("time", "not used in some rows", reason, "time_column")
        return np.array(values, float)

    def _compute_unix_seconds(self, fields: Floats, example: str) -> Floats:
        if fields[:, _IS_AMBIGUOUS].any():
            self._apply_date_order(fields, example)
        year, month, day, hour, seconds, offset_s, has_zone, _ = fields.T
        year = np.where(year < 100, year + np.where(year < 70, 2000, 1900), year)
        month_count, month = np.where(month == _WHOLE_YEAR, 12, 1), np.abs(month)
        months = np.clip((year - 2000) * 12 + month - 1, 0, len(_MONTH_START_DAYS) - 2).astype(np.intp)
        first_day, next_first_day = (
            _MONTH_START_DAYS[months],
            _MONTH_START_DAYS.take(months + month_count, mode="clip"),
        )
        valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= next_first_day - first_day) & (hour <= 24)
        self._diagnostics.record_skip(
            "unreadable time", int((~valid & (year >= 2000) & ~np.isnan(hour)).sum())
        )
        valid &= year < 2100
        local_s = np.where(valid, (first_day + day - 1) * 86_400 + hour * 3600 + seconds, np.nan)
        local_s[year < 2000] = 0
        if self._zone:
            has_zone = has_zone == 1
        if not has_zone.all():
            offset_s = np.where(has_zone, offset_s, self._compute_utc_offsets(local_s))
        return self._mask_implausible_times(local_s - offset_s)

    def _apply_date_order(self, fields: Floats, example: str) -> None:
        """Reorder in place the `fields` of ambiguous dates, such as 03/04/2026, parsed as day-first."""
        rows = np.flatnonzero(fields[:, _IS_AMBIGUOUS])
        if self._date_order is None and (unresolved_count := self._infer_date_order(fields[rows])):
            unresolved = rows[:unresolved_count]
            self._record_date_ambiguity(fields[unresolved[0], _IS_AMBIGUOUS], example.strip())
            # A date with points is day-first by convention.
            fields[unresolved[fields[unresolved, _IS_AMBIGUOUS] != _DOTTED_SHORT_YEAR], _HOUR] = np.nan
            rows = rows[unresolved_count:]
        if self._date_order in ("mdy", "ymd"):
            field, kind = (_MONTH, _DOTTED_SHORT_YEAR) if self._date_order == "mdy" else (_YEAR, _LONG_YEAR)
            rows = rows[fields[rows, _IS_AMBIGUOUS] != kind]
            fields[rows, field], fields[rows, _DAY_OF_MONTH] = (
                fields[rows, _DAY_OF_MONTH],
                fields[rows, field],
            )

    def _record_date_ambiguity(self, kind: float, example: str) -> None:
        if kind == _LONG_YEAR:
            ambiguity = Ambiguity(f"{example!r} could put the day or the month first", "dmy or mdy")
        else:
            orders = [
                order for order, flag in zip(_DATE_ORDERS, self._is_order_possible[0], strict=True) if flag
            ]
            ambiguity = Ambiguity(
                f"{example!r} has a two-digit year, and no other date shows the order of its fields",
                " or ".join(orders if len(orders) > 1 else _DATE_ORDERS),
                "dmy" if kind == _DOTTED_SHORT_YEAR else None,
            )
        self._diagnostics.ambiguities.setdefault("date_order", ambiguity)

    def _infer_date_order(self, dates: Floats) -> int:
        """Eliminate date orders, and return the number of `dates` before only one order remains."""
        first, second, third, hour, kind = dates[:, [_DAY_OF_MONTH, _MONTH, _YEAR, _HOUR, _IS_AMBIGUOUS]].T
        step = np.diff(dates, axis=0, prepend=self._last_ambiguous_date)
        self._last_ambiguous_date = dates[-1:]
        is_changed = np.abs(step[:, [_DAY_OF_MONTH, _MONTH, _YEAR]]) > 0
        first_alone, second_alone, third_alone = (is_changed & (is_changed.sum(axis=1) == 1)[:, None]).T
        # The field that increments at midnight is the day, and a field that changes alone is not the year.
        midnight = (step[:, _HOUR] <= -12) & (step[:, _DAY_OF_MONTH] + step[:, _MONTH] == 1) & (hour < 12)
        can_end_in_year = (kind == _LONG_YEAR) | ~third_alone
        is_possible = np.column_stack(
            [
                (first <= 31) & (second <= 12) & can_end_in_year & ~(midnight & second_alone),
                (first <= 12) & (kind != _DOTTED_SHORT_YEAR) & can_end_in_year & ~(midnight & first_alone),
                (kind != _LONG_YEAR)
                & (second <= 12)
                & (third <= 31)
                & ~first_alone
                & ~(midnight & second_alone),
            ]
        )
        is_possible[~is_possible.any(axis=1)] = True  # A corrupt date is no evidence.
        is_possible = np.logical_and.accumulate(np.concatenate([self._is_order_possible, is_possible]))[1:]
        conclusive_rows = np.flatnonzero(is_possible.sum(axis=1) == 1)
        self._is_order_possible = is_possible[-1:]
        if not len(conclusive_rows):
            return len(dates)
        order = _DATE_ORDERS[int(is_possible[conclusive_rows[0]].argmax())]
        self._date_order = self._diagnostics.inferred_options["date_order"] = order
        return int(conclusive_rows[0])

    def _compute_utc_offsets(self, local_s: Floats) -> Floats:
        """Return the UTC offset in seconds at each of `local_s`, assuming transitions on the hour."""
        hours = np.floor(np.minimum(np.fmax(local_s, _MIN_UNIX_S), _MAX_UNIX_S) / 3600)
        history_s = np.concatenate([self._recent_local_s, local_s])
        self._recent_local_s = history_s[-_MAX_RECENT_TIMES:].copy()
        first_hour, last_hour = int(hours.min()), int(hours.max())
        offset_s = self._compute_utc_offset(first_hour, 0)
        # Clocks do not change twice within a week, so equal offsets a week apart show that none changed.
        probe_hours = range(last_hour, first_hour - 1, -_WEEK_HOURS)
        if len(probe_hours) <= 1 + len(hours) // _WEEK_HOURS and all(
            self._compute_utc_offset(hour, 1) == offset_s for hour in probe_hours
        ):
            offsets_s = np.full(len(hours), offset_s)
        else:
            offsets_s = self._compute_varying_offsets(hours, history_s)
        if self._zone is None and offsets_s.any():
            self._diagnostics.record_inference(
                "time", "read in this computer's time zone", "it gives none", "timezone"
            )
        return offsets_s

    def _compute_varying_offsets(self, hours: Floats, history_s: Floats) -> Floats:
        """Return the UTC offset at each of the local `hours`, which are those of the end of `history_s`."""
        starts = np.flatnonzero(np.diff(hours, prepend=np.nan))
        unique_hours, inverse = np.unique(hours[starts], return_inverse=True)
        first_offsets_s = np.array([self._compute_utc_offset(hour, 0) for hour in unique_hours.tolist()])
        offsets_s: Floats = first_offsets_s[inverse].repeat(np.diff(starts, append=len(hours)))
        # An hour can be repeated only if the next hour is missing from `hours` or has another offset.
        is_continued = np.append((np.diff(unique_hours) == 1) & (np.diff(first_offsets_s) == 0), False)
        for index in np.flatnonzero(~is_continued).tolist():
            second_offset_s = self._compute_utc_offset(unique_hours.item(index), 1)
            if second_offset_s < first_offsets_s[index]:
                for row in np.flatnonzero(hours == unique_hours[index]).tolist():
                    end = len(history_s) - len(hours) + row + 1
                    if self._is_after_clock_change(history_s[max(end - _MAX_RECENT_TIMES, 0) : end]):
                        offsets_s[row] = second_offset_s
        return offsets_s

    def _compute_utc_offset(self, hour: float, fold: int) -> float:
        local_time = datetime(1970, 1, 1, tzinfo=self._zone) + timedelta(hours=hour)
        return hour * 3600 - (local_time.replace(fold=1) if fold else local_time).timestamp()

    def _is_after_clock_change(self, history_s: Floats) -> bool:
        """Return whether the last of `history_s`, which is in a repeated hour, is in its later occurrence."""
        time_s, history_s = history_s.item(-1), history_s[:-1][~np.isnan(history_s[:-1])]
        step_s = time_s - history_s.item(-1) if len(history_s) else 0.0
        if not len(history_s) or history_s.item(-1) // 3600 != time_s // 3600:
            # A jump back of many hours starts the next series of an ascending log.
            self._is_second_pass, self._is_descending = False, -2 * 3600 <= step_s < 0
        elif (-step_s if self._is_descending else step_s) <= -_MIN_CLOCK_CHANGE_S:
            self._is_second_pass = True
        elif step_s == 0 and len(earlier_s := history_s[history_s != time_s]):
            # An hourly log has no step back: the hour has more rows than the one before it.
            is_hourly = abs(time_s - earlier_s.item(-1)) == 3600
            if is_hourly and (history_s == time_s).sum() >= (earlier_s == earlier_s[-1]).sum():
                self._is_second_pass = True
        return self._is_second_pass != self._is_descending


def _compute_shape(text: str) -> bytes:
    """Return `text` as ASCII, with every digit replaced by 0."""
    return text.encode("ascii", "replace").translate(_DIGITS_TO_ZERO)


def _group_by_shape(cells: Sequence[str]) -> list[tuple[bytes, slice | list[int], Sequence[str]]]:
    first = _compute_shape(cells[0])
    if _compute_shape("\0".join(cells)) + b"\0" == (first + b"\0") * len(cells) and b"\0" not in first:
        return [(first, slice(None), cells)]
    rows_by_shape = defaultdict(list)
    for row, cell in enumerate(cells):
        rows_by_shape[_compute_shape(cell)].append(row)
    return [(shape, rows, [cells[row] for row in rows]) for shape, rows in rows_by_shape.items()]


def _extract_fields(cells: Sequence[str], timestamp_format: _TimestampFormat) -> Floats:
    characters = np.frombuffer("".join(cells).encode("ascii", "replace"), np.uint8).reshape(len(cells), -1)
    fields = np.empty((_IS_AMBIGUOUS + 1, len(cells))).T
    for start in range(0, len(cells), _ROWS_PER_PRODUCT):
        rows = slice(start, start + _ROWS_PER_PRODUCT)
        fields[rows] = (timestamp_format.weights.T @ (characters[rows] - 48.0).T).T
    fields += timestamp_format.constants
    if timestamp_format.meridiem:
        fields[:, _HOUR] = fields[:, _HOUR] % 12 + 12 * (timestamp_format.meridiem == "p")
    return fields


def _match_format(text: str) -> re.Match[str] | None:
    matches = (re.fullmatch(rf"\s*{pattern}\s*", text, re.IGNORECASE) for pattern in _FORMAT_PATTERNS)
    return next(filter(None, matches), None)


def _match_range_start(text: str) -> re.Match[str] | None:
    """Match the start of a range such as "2026-03-14 06:00 to 07:00", which is the reading's time."""
    for separator in _RANGE_SEPARATOR.finditer(text):
        end = text[separator.end() :].strip()
        match = _match_format(text[: separator.start()])
        if match and (_match_format(end) or (match["hour"] and ":" in end and is_time_of_day(end))):
            return match
    return None


@functools.lru_cache(maxsize=128)
def _compile_format(shape: bytes) -> _TimestampFormat | None:
    """Return the format of timestamps with this `shape`, or None if it is not a date."""
    # Non-ASCII spaces were encoded as question marks.
    text = _CJK_DATE.sub(r"\1-\2-\3", shape.decode()).replace("?", " ")
    if text.count("0") < 3:
        return None
    match = _match_format(text) or _match_range_start(text)
    if match is None:
        return None
    parts = match.groupdict()
    if parts.get("separator") == "." and len(parts["year"]) == 2 and not parts["hour"] and len(text) < 8:
        return None  # 1.2.30 is a version number.
    offset_sign = -1 if parts.get("sign") == "-" else 1
    weights = np.zeros((len(text), _IS_AMBIGUOUS + 1))
    for part, field, scale in (
        ("year", _YEAR, 1),
        ("month", _MONTH, 1),
        ("day", _DAY_OF_MONTH, 1),
        ("hour", _HOUR, 1),
        ("minute", _SECONDS, 60),
        ("second", _SECONDS, 1),
        ("fraction", _SECONDS, 10.0 ** -len(parts.get("fraction") or "")),
        ("hour_fraction", _SECONDS, 3600 * 10.0 ** -len(parts.get("hour_fraction") or "")),
        ("offset_h", _UTC_OFFSET_S, 3600 * offset_sign),
        ("offset_m", _UTC_OFFSET_S, 60 * offset_sign),
    ):
        if parts.get(part):
            start, end = match.span(part)
            weights[start:end, field] = scale * 10.0 ** np.arange(end - start)[::-1]
    constants = np.zeros(_IS_AMBIGUOUS + 1)
    if parts.get("name"):
        constants[_MONTH] = _MONTHS.index(parts["name"].lower()) + 1
    elif parts.get("ordinal"):
        constants[_MONTH] = _WHOLE_YEAR
    constants[_HAS_ZONE] = bool(parts.get("utc") or parts.get("sign"))
    if not constants[_HAS_ZONE] and parts.get("zone") in _ZONE_OFFSETS_H:
        constants[_HAS_ZONE], constants[_UTC_OFFSET_S] = (
            _ZONE_ABBREVIATION,
            3600 * _ZONE_OFFSETS_H[parts["zone"]],
        )
    if parts.get("separator") in ("/", "-", ""):
        constants[_IS_AMBIGUOUS] = _LONG_YEAR if len(parts["year"]) == 4 else _SHORT_YEAR
    elif parts.get("separator") and len(parts["year"]) == 2:
        constants[_IS_AMBIGUOUS] = _DOTTED_SHORT_YEAR
    return _TimestampFormat(weights, constants, (parts.get("meridiem") or "").lower() or None)
