"""Infers a table's schema (column names and roles), and realigns it when the column count changes."""

import re

import msgspec

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.conventions import GENERIC_CONVENTION, find_convention
from transport.decoding.fields.numbers import MISSING_VALUE_WORDS, is_number, parse_value
from transport.decoding.fields.roles import (
    RoleResolver,
    deduplicate_names,
    has_time_hint,
    is_sender_id,
    normalize_name,
)
from transport.decoding.fields.timestamps import (
    COMPACT_DATE_FORMAT,
    get_range_start_length,
    is_compact_date,
    is_date,
    is_likely_epoch,
    is_spreadsheet_day,
    is_time_of_day,
)
from transport.decoding.options import DecodeOptions
from transport.decoding.parameters import TABLE_PARAMETERS
from transport.decoding.rows import AttributeRole
from transport.decoding.tabular.header import split_cells, strip_trailing_blanks

_HOUR_NAME = "hour|hh|stunde"
_DATE_PART_NAMES = (
    "year|yr|yy|yyyy",
    "month|mo|mm",
    "day|dy|dd",
    f"{_HOUR_NAME}|hr",
    "minute|min|mn|mm|mm_2",
    "second|sec|ss",
)
_YEAR_NAME = re.compile(r"(year|yr|yyyy)(_rtm)?")
_DAY_OF_YEAR_NAME = re.compile(r"doy|day_?of_?year|(j|jul|julian|y|year)_?day|day_rtm")
_HOUR_MINUTE_NAME = re.compile(r"(hhmm|(hour|hr)_?min(ute)?)(_rtm)?|time")
_DATE_PART_FORMATS = frozendict(
    {3: "{}-{}-{}", 4: "{}-{}-{} {}:0", 5: "{}-{}-{} {}:{}", 6: "{}-{}-{} {}:{}:{}"}
)
_LEADING_TIME_NAMES = frozendict(
    {0: (), 1: ("time",), 2: ("date", "time"), 6: ("year", "month", "day", "hour", "minute", "second")}
)
_DATE_PART_CELLS = re.compile(r"20[1-3]\d,(0?[1-9]|1[0-2]),(0?[1-9]|[12]\d|3[01]),[0-2]?\d(,[0-5]?\d){2},")
_ZONE_IN_NAME = re.compile(r"(?i)(?<![a-z])(?:utc|gmt)(?![a-z]) ?(?P<offset>[-+]\d\d?(?::?\d\d)?)?")


class TableSchema(msgspec.Struct, frozen=True):
    """A table's separator, column names, and the column indices of each role."""

    separator: str
    names: tuple[str, ...]
    has_header: bool
    min_cell_count: int
    channel_indices: tuple[int, ...]
    time_indices: tuple[int, ...]
    time_format: str
    """A `str.format` template that joins the cells at `time_indices` into one timestamp."""
    is_spreadsheet_date: bool
    device_indices: tuple[int, ...]
    """The columns whose cells are joined with "/" to form the device name."""
    label_index: int | None
    attribute_indices: dict[int, AttributeRole]
    """The columns that describe a row's values."""

    def split_row(self, line: str) -> list[str] | None:
        """Return one cell per column of `line`, or None if it has too few or too many cells."""
        column_count = len(self.names)
        cells = (
            [line.strip().strip('"')]
            if column_count == 1 and self.has_header
            else split_cells(line, self.separator)
        )
        if len(cells) == column_count:
            return cells
        if len(cells) < self.min_cell_count or any(cells[column_count:]):
            return None
        return cells[:column_count] + [""] * (column_count - len(cells))


def infer_schema(
    separator: str,
    header: list[str],
    row: list[str],
    options: DecodeOptions,
    roles: RoleResolver,
    diagnostics: DecodeDiagnostics,
) -> TableSchema:
    """Infer the schema from the first `row` and its `header`, which may be empty or have empty names."""
    min_cell_count = min(len(strip_trailing_blanks(header)) or len(row) - (row[-1] == ""), len(row))
    row = row + [""] * (len(header) - len(row))
    header_names = list(header) or [""] * len(row)
    time_cell_count = 0
    if not header_names[0]:
        time_cell_count = 6 if _DATE_PART_CELLS.match(",".join(row[:7])) else count_leading_time_cells(row)
    if options.columns and not header:
        offset = time_cell_count if len(options.columns) < len(row) else 0
        header_names[offset : offset + len(options.columns)] = options.columns[: len(row) - offset]
    leading_names = ("date",) if is_compact_date("", row[0]) else _LEADING_TIME_NAMES[time_cell_count]
    for index, part in enumerate(leading_names[:time_cell_count]):
        header_names[index] = header_names[index] or part
    names = deduplicate_names(
        name or f"c{index + 1 - time_cell_count}" for index, name in enumerate(header_names)
    )
    cells = dict(zip(names, row, strict=True))
    time_indices, time_format = _find_time_columns(names, row, options, roles)
    if not time_indices and (year := next(filter(_YEAR_NAME.fullmatch, map(normalize_name, names)), None)):
        reason = f"the columns beside {year!r} form no known date"
        diagnostics.record_inference("time", "not used", reason, "time_column")
    convention = find_convention(tuple(names))
    if options.device_column or not convention.device or not set(convention.device) <= set(names):
        convention = GENERIC_CONVENTION
    device_indices = tuple(map(names.index, convention.device or _find_device_columns(names, row, roles)))
    label_index = names.index(name) if (name := roles.find_label_column(names)) else None
    other_names = [
        name for index, name in enumerate(names) if index not in (*time_indices, *device_indices, label_index)
    ]
    attributes = {name: role for role, name in roles.find_attribute_columns(names) if name in other_names}
    attributes = {
        name: role
        for name, role in attributes.items()
        if role not in ("variant", "unit") or not is_number(cells[name])
    }
    channel_names = [name for name in other_names if attributes.get(name, "word") == "word"]
    channels = set(roles.select_channels(channel_names, convention.metadata_pattern))
    for name in other_names if convention is GENERIC_CONVENTION else ():
        is_text = parse_value(cells[name], "comma") is None and not is_date(cells[name])
        if name not in attributes and roles.is_key_candidate(name, is_text=is_text):
            attributes[name] = "key"
    roles.detect_row_number(names[0], row[0])
    is_serial_date = len(time_indices) == 1 and _is_spreadsheet_date_column(
        names[time_indices[0]], row[time_indices[0]]
    )
    if is_serial_date:
        diagnostics.record_inference(
            names[time_indices[0]], "read as a spreadsheet's days", "its first value fits that", "ignore"
        )
    return TableSchema(
        separator,
        tuple(names),
        has_header=bool(header),
        min_cell_count=min_cell_count,
        channel_indices=tuple(index for index, name in enumerate(names) if name in channels),
        time_indices=time_indices,
        time_format=_append_time_zone(
            time_format, [names[index] for index in time_indices], [row[index] for index in time_indices]
        ),
        is_spreadsheet_date=is_serial_date,
        device_indices=device_indices,
        label_index=label_index,
        attribute_indices={names.index(name): role for name, role in attributes.items()},
    )


def realign_header(schema: TableSchema, old_rows: list[list[str]], new_rows: list[list[str]]) -> list[str]:
    """Return the column names for `new_rows`, whose column count changed without a new header.

    Columns are assumed to be added or removed at the end, unless the value ranges of `old_rows` show that the
    remaining columns have shifted.
    """
    added_count = len(new_rows[0]) - len(schema.names)
    shared_count = min(len(new_rows[0]), len(schema.names))
    ranges = [_estimate_range([row[index] for row in old_rows]) for index in range(len(schema.names))]

    def map_columns(change_index: int) -> dict[int, int]:
        """Map new column indices to old ones, for an insertion or removal at `change_index`."""
        new_shift, old_shift = max(added_count, 0), max(-added_count, 0)
        unshifted = {index: index for index in range(change_index)}
        shifted = {index + new_shift: index + old_shift for index in range(change_index, shared_count)}
        return unshifted | shifted

    def count_mismatches(change_index: int) -> int:
        return sum(
            not _is_within_range(row[new], ranges[old])
            for new, old in map_columns(change_index).items()
            for row in new_rows
        )

    change_index = shared_count
    if (
        count_mismatches(change_index) >= len(new_rows)
        and shared_count <= TABLE_PARAMETERS.max_aligned_column_count
    ):
        change_index = next(
            (index for index in reversed(range(shared_count)) if count_mismatches(index) == 0), shared_count
        )
    if added_count < 0 and change_index == shared_count:
        return list(schema.names)  # Trailing empty cells may be omitted, so keep their names.
    old_indices = map_columns(change_index)
    numbered_count = sum(index not in schema.time_indices for index in range(len(schema.names)))
    new_names = (f"c{number}" for number in range(numbered_count + 1, numbered_count + 1 + len(new_rows[0])))
    return [
        schema.names[old_indices[index]] if index in old_indices else next(new_names)
        for index in range(len(new_rows[0]))
    ]


def _estimate_range(cells: list[str]) -> tuple[float, float] | None:
    """Return wide bounds for the next values of a column with these `cells`, or None if it is text."""
    values = [parse_value(cell, "comma" if "," in cell else None) or 0.0 for cell in cells if is_number(cell)]
    if not values:
        return None
    margin = 2 * (max(values) - min(values)) + 0.1 * max(map(abs, values))
    return min(values) - margin, max(values) + margin


def _is_within_range(cell: str, bounds: tuple[float, float] | None) -> bool:
    cell_range = _estimate_range([cell])
    if cell_range is None or bounds is None:
        return cell_range == bounds or cell.lower() in MISSING_VALUE_WORDS
    return bounds[0] <= sum(cell_range) / 2 <= bounds[1]


def count_leading_time_cells(row: list[str]) -> int:
    """Return the number of cells at the start of a headerless `row` that form its timestamp."""
    if len(row) < 2:
        return 0
    if is_date(row[0]):
        return 2 if is_time_of_day(row[1]) else 1
    return int(is_time_of_day(row[0]) or is_compact_date("", row[0]) or is_likely_epoch(row[0]))


def _find_device_columns(names: list[str], row: list[str], roles: RoleResolver) -> list[str]:
    qualifiers = [
        name
        for name in roles.find_qualifier_columns(names, is_log=not roles.is_single_payload)
        if is_sender_id(name) or parse_value(row[names.index(name)], "comma") is None
    ]
    for name in qualifiers:
        roles.record_qualifier(name)
    return [*filter(None, [roles.find_device_column(names)]), *qualifiers]


def _append_time_zone(time_format: str, names: list[str], cells: list[str]) -> str:
    """Append to `time_format` the zone in a name such as "Date Time, GMT-05:00", unless `cells` have one."""
    match = _ZONE_IN_NAME.search(" ".join(names))
    if not match:
        return time_format
    zoned_format = f"{time_format} {match['offset'] or 'UTC'}"
    return zoned_format if is_date(zoned_format.format(*cells)) else time_format


def _find_time_columns(
    names: list[str], row: list[str], options: DecodeOptions, roles: RoleResolver
) -> tuple[tuple[int, ...], str]:
    """Return the indices of the timestamp columns, and the template that joins their cells."""
    time_indices = [names.index(name) for name in roles.find_time_columns(names)]
    other_indices = (
        []
        if options.time_column
        else [index for index, name in enumerate(names) if not roles.is_ignored(name)]
    )
    date_index = next(
        (
            index
            for index in time_indices + other_indices
            if not is_number(row[index]) and is_date(row[index])
        ),
        None,
    )
    if date_index is not None:
        for index in (date_index + 1, date_index - 1, *time_indices):
            if (
                0 <= index < len(row)
                and index != date_index
                and is_time_of_day(row[index])
                and is_date(f"{row[date_index]} {row[index]}")
            ):
                return (date_index, index), "{} {}"
        if date_index + 1 < len(row) and (length := get_range_start_length(row[date_index + 1])):
            return (date_index, date_index + 1), f"{{}} {{:.{length}}}"
        next_name = normalize_name(names[date_index + 1]) if date_index + 1 < len(row) else ""
        if re.fullmatch(_HOUR_NAME, next_name) and is_date(f"{row[date_index]} {row[date_index + 1]}:00"):
            if date_index + 2 < len(row) and normalize_name(names[date_index + 2]) == "minute":
                return (date_index, date_index + 1, date_index + 2), "{} {}:{}"
            return (date_index, date_index + 1), "{} {}:00"
        return (date_index,), "{}"
    if len(time_indices) > 1 and is_date(f"{row[time_indices[0]]} {row[time_indices[1]]}"):
        return (time_indices[0], time_indices[1]), "{} {}"
    parts = _find_date_part_columns({index: normalize_name(names[index]) for index in other_indices})
    clock_index = next((index for index in time_indices if is_time_of_day(row[index])), None)
    if len(parts) == 3 and clock_index is not None:
        return (*parts, clock_index), "{}-{}-{} {}"
    if len(parts) in _DATE_PART_FORMATS:
        return parts, _DATE_PART_FORMATS[len(parts)]
    if ordinal := _find_ordinal_date_columns(
        {index: normalize_name(names[index]) for index in other_indices}, row
    ):
        return ordinal
    hinted_indices = [
        index for index in other_indices if has_time_hint(names[index]) and not roles.is_kept(names[index])
    ]
    for index in time_indices + hinted_indices + other_indices[:1]:
        if is_compact_date(names[index], row[index]) and not roles.is_kept(names[index]):
            clock = row[index + 1] if index + 1 < len(row) and len(row[index]) == 8 else ""
            if ":" in clock and is_time_of_day(clock):
                return (index, index + 1), "{} {}"
            if clock.isdigit() and len(clock) in (4, 6) and index + 1 in time_indices:
                return (index, index + 1), "{}{:0<6}"
            if clock.isdigit() and re.fullmatch(_HOUR_NAME, normalize_name(names[index + 1])):
                return (index, index + 1), "{}{:0>2}0000"
            return (index,), COMPACT_DATE_FORMAT
    candidates = [
        index
        for index in time_indices
        if row[index].lower() in MISSING_VALUE_WORDS or any(map(str.isdigit, row[index]))
    ]
    candidates += [index for index in hinted_indices if is_likely_epoch(row[index])]
    # Prefer the longest value: an epoch value has more digits than an uptime.
    return tuple(sorted(candidates, key=lambda index: -len(row[index]))[:1]), "{}"


def _find_ordinal_date_columns(names: dict[int, str], row: list[str]) -> tuple[tuple[int, ...], str] | None:
    """Return the columns of a year, a day of the year and the time that follows it, and their template."""
    year = next((index for index, name in names.items() if _YEAR_NAME.fullmatch(name)), None)
    if year is None:
        return None
    for day, day_name in names.items():
        clock_name, next_name = names.get(day + 1, ""), names.get(day + 2, "")
        is_hour = re.fullmatch(_DATE_PART_NAMES[3], clock_name)
        is_hour_minute = _HOUR_MINUTE_NAME.fullmatch(clock_name)
        if not (_DAY_OF_YEAR_NAME.fullmatch(day_name) or (day_name == "day" and is_hour_minute)):
            continue
        if not (is_hour or is_hour_minute):
            clock_format = ""
        elif ":" in row[day + 1]:
            clock_format = " {}"
        elif is_hour_minute or (row[day + 1].isdigit() and len(row[day + 1]) > 2):
            clock_format = "T{:0>4}:{}" if re.fullmatch("sec(onds?)?(_rtm)?", next_name) else "T{:0>4}"
        else:
            clock_format = " {}:{}" if re.fullmatch(_DATE_PART_NAMES[4], next_name) else "T{}h"
        indices = (year, *range(day, day + 1 + clock_format.count("{")))
        time_format = f"{{}} day {{}}{clock_format}"
        if is_date(time_format.format(*(row[index] for index in indices))):
            return indices, time_format
    return None


def _find_date_part_columns(names: dict[int, str]) -> tuple[int, ...]:
    """Return the column indices of the year, month, day and so on, up to the first missing part."""
    indices: list[int] = []
    for part in _DATE_PART_NAMES:
        matches = [
            index for index, name in names.items() if index not in indices and re.fullmatch(part, name)
        ]
        # Unless it follows the hour column, "min" means minimum.
        if not matches or (len(indices) > 3 and matches[0] != indices[-1] + 1):
            break
        indices.append(matches[0])
    return tuple(indices)


def _is_spreadsheet_date_column(name: str, cell: str) -> bool:
    """Return whether `cell` is a spreadsheet serial date.

    An uptime in milliseconds has the same magnitude, but no long fraction and no "date" in its `name`.
    """
    fraction = cell.replace(",", ".").partition(".")[2]
    return is_spreadsheet_day(cell) and ("date" in normalize_name(name) or len(fraction) > 3)
