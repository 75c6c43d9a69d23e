"""Parses key-value lines: `key=value`, Arduino Serial Plotter, Teleplot and InfluxDB line protocol.

Its regular expressions are large, so other modules import it lazily.

>>> parse_key_value_line("Humidity: 45 %  Heat index: 20.7 *C").values
{'Humidity': '45', 'Heat index': '20.7'}
"""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import TIME_KEY, Document
from transport.decoding.fields.numbers import UNIT_PATTERN, is_number, parse_value
from transport.decoding.fields.roles import deduplicate_names, has_log_word, is_measurement_name
from transport.decoding.fields.units import bind_unit, compute_unit_factor, is_unit
from transport.decoding.options import DecodeOptions
from transport.limits import MAX_READING_CHANNELS

_NUMBER = r"[-+−]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d++)?"
_VALUE_END = r"(?=[\s,;|&]|$)"
_NOT_A_KEY = r"(?!\s*+[:=])"
_WORD = r"[^\s:=,;|&\"]++"
_ANY_UNIT = r"[^\s\d:=,;|&\"+.-][^\s:=,;|&\"]{0,11}+"
_KEY = re.compile(
    rf"[\s,;|&/>*-]*+\"?(?P<key>(?=[^\W\d]){_WORD}(?: {_WORD}){{0,9}}+)\"?\s*+(?::|=>?)\s*+"
    r"(?:[,;] *+(?=-?\d))?"
)
_QUANTITY = re.compile(
    # Without a unit after it, 1,234.5 is a list.
    rf"(?P<number>[-+]?\d{{1,3}}+(?:,\d{{3}})++\.\d++(?= ?{UNIT_PATTERN}{_VALUE_END}{_NOT_A_KEY})"
    rf"|[-+]?\d++,\d++(?![,.]\d)|{_NUMBER}|(?i:nan|-?inf|ovf))"
    rf"(?:(?: ?(?P<unit>{UNIT_PATTERN}|[(\[]{UNIT_PATTERN}[)\]])| (?P<other>{_ANY_UNIT})(?=\s*+$|[,;|\t]|  ))"
    rf"{_VALUE_END}{_NOT_A_KEY}|{_VALUE_END})"
)
_NEXT_QUANTITY = re.compile(
    rf"[ ,;\t/~|(]++(?P<number>{_NUMBER}) ?(?P<unit>{UNIT_PATTERN})\)?{_VALUE_END}{_NOT_A_KEY}"
)
_NEXT_IN_LIST = re.compile(rf"[ ,;\t]++(?P<number>{_NUMBER}){_VALUE_END}")
_DEGREES = re.compile(r"\W?º? ?[CFK]|[℃℉]|(?i:deg(rees?)? ?[CF]|celsius|fahrenheit)")
_FREE_TEXT = re.compile(r"[\s,;|]*+[^\d:=,;|\t]++(?=[,;|\t]|$)")
_TEXT = re.compile(r"\"(?P<quoted>[^\"]*+)\"|(?:[\d/.-]{8,10}+ (?=\d\d?:))?[^\s,;|&]*+")
_TRAILING_DELIMITERS = re.compile(r"[\s,;|.]*+")
_UNIT_IN_KEY = re.compile(rf" ?[(\[](?P<unit>{UNIT_PATTERN})[)\]]$")
_UNDELIMITED_KEY = re.compile(rf"(?<![^\s,;])(?P<key>[^\W\d]\w*+)(?: is)?[ ,\t]++(?={_NUMBER})")
_TELEPLOT = re.compile(r">(?P<key>[^:|§]++):(?P<points>[^|§]++)(?:§(?P<unit>[^|]*+))?(?:\|(?P<flags>.*))?")

_TOKEN = r"(?:[^\s,=\\\"]++|\\.)++"
_FIELD = rf"({_TOKEN})=(\"(?:[^\"\\]|\\.)*+\"|[^\s,\"]++)"
_INFLUX = re.compile(
    rf"(?=[^\W\d]|[%°])(?P<name>{_TOKEN})(?P<tags>(?:,{_TOKEN}={_TOKEN})*+)"
    rf" (?P<fields>{_FIELD}(?:,{_FIELD})*+)(?: (?P<time>-?\d{{1,19}}))?"
)
_INFLUX_BOOLEANS = frozendict(t="true", T="true", f="false", F="false")


@dataclass(frozen=True, slots=True)
class KeyValueLine:
    values: Document
    """The unparsed text of each value, by key."""
    units: dict[str, str]
    offsets: list[int]
    """The offset of each value in the line, or empty if the offsets are unknown."""


class _Field(NamedTuple):
    name: str
    text: str
    start: int
    unit: str | None


def parse_key_value_line(line: str) -> KeyValueLine | None:
    """Parse `line`, or return None unless it consists entirely of key-value pairs."""
    return _parse_pairs(line, allow_lists=True) if ":" in line or "=" in line else None


def parse_undelimited_line(line: str) -> KeyValueLine | None:
    """Parse a `line` such as "Temp 21.5 Hum 40". Only known measurement names are accepted as keys."""
    if ":" in line or "=" in line:
        return None
    delimited = _UNDELIMITED_KEY.sub(
        lambda word: f"{word['key']}: " if is_measurement_name(word["key"]) else word[0], line
    )
    parsed = _parse_pairs(delimited, allow_lists=False)
    return parsed and replace(parsed, offsets=[])


def parse_teleplot_line(line: str) -> list[Document] | None:
    """Return one document per point in `line`, [] for a text or x-y plot, or None for another format."""
    match = _TELEPLOT.fullmatch(line)
    if not match or not re.search("[|§;]|:.*:|^[^:]*,", line):
        return None  # Without Teleplot syntax, it is a key-value line.
    if {"t", "xy"} & set((match["flags"] or "").split(",")):
        return []
    points = [point.rpartition(":") for point in match["points"].split(";")]
    if not all(is_number(time or "0") and is_number(value) for time, _, value in points):
        return None
    name = match["key"].partition(",")[0].strip()
    return [{name: value, TIME_KEY: time} if time else {name: value} for time, _, value in points]


def parse_influx_line(line: str, *, is_expected: bool) -> Document | None:
    """Parse `line` as InfluxDB line protocol, or return None.

    Unless `is_expected`, "Heat index=20" is rejected: it is more likely one key than a measurement and a
    field.
    """
    match = _INFLUX.fullmatch(line)
    if not match:
        return None
    fields = re.findall(_FIELD, match["fields"])
    if not (is_expected or match["tags"] or match["time"] or len(fields) > 1):
        return None
    return {
        "name": _unescape_token(match["name"]),
        "fields": {
            _unescape_token(name): _normalize_influx_value(value) for name, value in fields if value[0] != '"'
        },
        "tags": {
            _unescape_token(name): _unescape_token(value)
            for name, value in re.findall(f"({_TOKEN})=({_TOKEN})", match["tags"])
        },
        "time": int(match["time"]) if match["time"] else None,
    }


def _parse_pairs(line: str, *, allow_lists: bool) -> KeyValueLine | None:
    fields: list[_Field] = []
    prefix, offset, has_free_text = "", 0, False
    while not _TRAILING_DELIMITERS.fullmatch(line, offset):
        key = _KEY.match(line, offset)
        if not key and fields and (free_text := _FREE_TEXT.match(line, offset)):
            # Skip free text, as in "Temp: 80 State: too hot", but reject a log message.
            if is_number(fields[-1].text) and has_log_word(free_text[0]):
                return None
            offset, has_free_text = free_text.end(), True
            continue
        if not key or len(fields) > MAX_READING_CHANNELS:
            return None
        name, offset = key["key"], key.end()
        if _is_group_prefix(line, key):
            prefix = f"{name}."
            continue
        unit = None
        if unit_match := _UNIT_IN_KEY.search(name):
            name, unit = name[: unit_match.start()], unit_match["unit"]
        # "Accel X: 1, Y: 2" and "Gyro X: 3, Y: 4" must not share a Y.
        if name in ("Y", "Z") and fields and fields[-1].name.endswith((" X", " Y")):
            name = fields[-1].name[:-1] + name
        values, offset = _parse_values(line, offset, prefix + name, unit)
        if len(values) > 1 and not allow_lists:
            return None
        fields += values
    if not fields or all(has_log_word(value.name) for value in fields):
        return None
    if has_free_text and not any(is_measurement_name(value.name) for value in fields):
        return None
    fields_by_name = dict(zip(deduplicate_names(value.name for value in fields), fields, strict=True))
    return KeyValueLine(
        {name: value.text for name, value in fields_by_name.items()},
        {name: value.unit for name, value in fields_by_name.items() if value.unit},
        [value.start for value in fields],
    )


def _is_group_prefix(line: str, key: re.Match[str]) -> bool:
    """Return whether `key` is followed by another key instead of a value, as in "Accel: x=1 y=2"."""
    following = _KEY.match(line, key.end())
    return bool(
        following
        and ":" in key[0]
        and following.start("key") == key.end()
        and " " not in following["key"]
        and not (key[0].endswith(":") and following[0].endswith(":"))  # A MAC address.
    )


def _parse_values(line: str, offset: int, name: str, unit: str | None) -> tuple[list[_Field], int]:
    """Return the values of the key `name` from `offset` on, and their end offset. `unit` is the key's."""
    quantity = _QUANTITY.match(line, offset)
    if not quantity:
        text = _TEXT.match(line, offset)
        assert text is not None
        group = "quoted" if text["quoted"] else 0
        return [_Field(name, text[group], text.start(group), unit)], text.end()
    value_unit, offset = (quantity["unit"] or quantity["other"] or "").strip("()[]"), quantity.end()
    same_unit_fields = [
        _Field(name, quantity["number"], quantity.start("number"), unit or value_unit or None)
    ]
    other_unit_fields: list[_Field] = []
    while next_match := (_NEXT_QUANTITY if value_unit else _NEXT_IN_LIST).match(line, offset):
        value, offset = (
            same_unit_fields[0]._replace(text=next_match["number"], start=next_match.start("number")),
            next_match.end(),
        )
        if not value_unit or (next_match["unit"] == value_unit and not other_unit_fields):
            same_unit_fields.append(value)
        elif not (_DEGREES.fullmatch(value_unit) and _DEGREES.fullmatch(next_match["unit"])):
            other_unit_fields.append(
                value._replace(name=f"{name} ({next_match['unit']})", unit=next_match["unit"])
            )
    if len(same_unit_fields) > 1:
        same_unit_fields = [
            value._replace(name=f"{name}.{index}") for index, value in enumerate(same_unit_fields)
        ]
    return same_unit_fields + other_unit_fields, offset


def _normalize_influx_value(value: str) -> str:
    return _INFLUX_BOOLEANS.get(value) or (value[:-1] if value[-1] in "iu" else value)


def _unescape_token(token: str) -> str:
    return re.sub(r"\\([ ,=])", r"\1", token) if "\\" in token else token


def unify_units(parsed: KeyValueLine, options: DecodeOptions, diagnostics: DecodeDiagnostics) -> Document:
    """Return the values of `parsed`, each in the first unit of its key, or else under "Temp (°F)"."""
    values = {}
    for name, value in parsed.values.items():
        if unit := parsed.units.get(name):
            first_unit = bind_unit(("key unit", options.device, name), unit, options.unit, diagnostics)
            factor: float | None = 1
            if unit != first_unit and is_unit(unit) and (first_unit is None or is_unit(first_unit)):
                factor = compute_unit_factor(unit, first_unit) if first_unit else None
            if factor is None:
                name = f"{name} ({unit})"
            elif factor != 1 and (number := parse_value(value, options.decimal)) is not None:
                value = float(f"{number * factor:.15g}")
            diagnostics.record_unit(name, first_unit if first_unit and factor else unit)
        values[name] = value
    return values
