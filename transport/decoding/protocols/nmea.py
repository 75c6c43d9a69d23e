"""Parses NMEA 0183 sentences. The sentence types and their fields are rows of `_SENTENCES`.

A channel's name starts with its talker and sentence type, so two instruments never share a channel.

>>> NmeaParser().parse_sentence("$YXMTW,17.0,C*14")["YXMTW.water_temperature_c"]
17.0
"""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from summaries.units import DAY_S
from transport.decoding.documents.loader import BAD_CHECKSUM, TIME_KEY, UPDATE_KEY, DecodeError, Document

type _Cells = defaultdict[int, str]

_SENTENCE = re.compile(r"[$!](?P<body>[A-Z][A-Z0-9]{3,7},[^*]*+)(?:\*(?P<checksum>[0-9A-Fa-f]{2})(?:,.*)?)?")
_NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)")
_TIME_OF_DAY = re.compile(r"([01]\d|2[0-3])([0-5]\d)([0-6]\d(?:\.\d+)?)")
_SPEED_UNITS = frozendict(N="kn", M="m_s", K="km_h", S="mph")
_WIND_REFERENCES = frozendict(R="apparent", T="true")
_TRANSDUCER_TYPES = frozendict(
    A="angle",
    C="temperature",
    D="distance",
    F="frequency",
    H="humidity",
    I="current",
    N="force",
    P="pressure",
    R="flow",
    S="switch",
    T="speed",
    U="voltage",
    V="volume",
)
# The status V, the positioning mode N and the fix quality 0 mean that the data is not valid.
_INVALID_FLAGS = frozenset({"V", "N", "0", "NN", "NNN", "NNNN"})


class _Field(NamedTuple):
    """A numeric field. Indices count from 1, as in the standard; 0 is the address."""

    cell_index: int
    name: str
    status_indices: tuple[int, ...] = ()
    negative_flag: str = ""
    """The value of the next field that makes this one negative."""
    alternatives: tuple[tuple[int, float], ...] = ()
    """The index and the conversion factor of each field that has the value in another unit."""


def _define_position(index: int, *status_indices: int) -> tuple[_Field, _Field]:
    return _Field(index, "latitude", status_indices, "S"), _Field(index + 2, "longitude", status_indices, "W")


_KNOTS_PER_KM_H, _KNOTS_PER_M_S = 1 / 1.852, 3.6 / 1.852
_DEPTH = _Field(3, "depth_m", alternatives=((1, 0.3048), (5, 1.8288)))
_PRESSURE = _Field(3, "pressure_bar", alternatives=((1, 0.03386389),))
_WIND_SPEEDS = ((5, _KNOTS_PER_M_S), (7, _KNOTS_PER_KM_H))
_SENTENCES = frozendict(
    DBK=(_DEPTH,),
    DBS=(_DEPTH,),
    DBT=(_DEPTH,),
    DPT=(_Field(1, "depth_m"),),
    GGA=(*_define_position(2, 6), _Field(9, "altitude_m", (6,))),
    GLL=_define_position(1, 6, 7),
    GNS=(*_define_position(2, 6), _Field(9, "altitude_m", (6,))),
    HDG=(_Field(1, "heading_deg"),),
    HDM=(_Field(1, "heading_deg"),),
    HDT=(_Field(1, "heading_deg"),),
    MDA=(
        _PRESSURE,
        _Field(5, "air_temperature_c"),
        _Field(7, "water_temperature_c"),
        _Field(9, "humidity"),
        _Field(11, "dew_point_c"),
        _Field(13, "wind_direction_deg"),
        _Field(15, "magnetic_wind_direction_deg"),
        _Field(17, "wind_speed_kn"),
        _Field(19, "wind_speed_m_s"),
    ),
    MHU=(_Field(1, "humidity"), _Field(3, "dew_point_c")),
    MMB=(_PRESSURE,),
    MTA=(_Field(1, "air_temperature_{unit}"),),
    MTW=(_Field(1, "water_temperature_{unit}"),),
    MWD=(
        _Field(1, "wind_direction_deg"),
        _Field(3, "magnetic_wind_direction_deg"),
        _Field(5, "wind_speed_kn"),
        _Field(7, "wind_speed_m_s"),
    ),
    MWV=(
        _Field(1, "{reference}_wind_angle_deg", (5,)),
        _Field(3, "{reference}_wind_speed_{speed_unit}", (5,)),
    ),
    RMC=(*_define_position(3, 2, 12), _Field(7, "speed_kn", (2, 12)), _Field(8, "course_deg", (2, 12))),
    ROT=(_Field(1, "turn_rate", (2,)),),
    RPM=(_Field(3, "{source}_rpm", (5,)), _Field(4, "{source}_pitch_percent", (5,))),
    RSA=(_Field(1, "rudder_deg", (2,)), _Field(3, "port_rudder_deg", (4,))),
    THS=(_Field(1, "heading_deg", (2,)),),
    VBW=(_Field(1, "water_speed_kn", (3,)), _Field(4, "ground_speed_kn", (6,))),
    VDR=(_Field(1, "current_direction_deg"), _Field(5, "current_speed_kn")),
    VHW=(
        _Field(1, "heading_deg"),
        _Field(3, "magnetic_heading_deg"),
        _Field(5, "water_speed_kn", alternatives=((7, _KNOTS_PER_KM_H),)),
    ),
    VLW=(_Field(1, "nautical_miles_total"),),
    VTG=(_Field(1, "course_deg", (9,)), _Field(5, "speed_kn", (9,), alternatives=((7, _KNOTS_PER_KM_H),))),
    VWR=(
        _Field(1, "apparent_wind_angle_deg", (), "L"),
        _Field(3, "apparent_wind_speed_kn", alternatives=_WIND_SPEEDS),
    ),
    VWT=(
        _Field(1, "true_wind_angle_deg", (), "L"),
        _Field(3, "true_wind_speed_kn", alternatives=_WIND_SPEEDS),
    ),
    XDR=(),
    ZDA=(),
)
_TIME_INDICES = frozendict(GGA=1, GLL=5, GNS=1, RMC=1, ZDA=1)


class NmeaParser:
    """Parses the sentences of one source, and timestamps them with the latest GNSS time."""

    def __init__(self) -> None:
        self._time_s: float | None = None
        self._has_checksums = False

    def parse_sentence(self, text: str) -> Document | None:
        """Return the values of the sentence `text`, or None if it is not NMEA 0183.

        Raises:
            DecodeError: The checksum is wrong or missing, or the sentence has no measurement.
        """
        match = _SENTENCE.fullmatch(text)
        if not match:
            return None
        cells = defaultdict(str, enumerate(map(str.strip, match["body"].split(","))))
        sentence_type = "" if cells[0][0] == "P" else cells[0][2:]  # P marks a proprietary sentence.
        if match["checksum"]:
            if functools.reduce(operator.xor, match["body"].encode()) != int(match["checksum"], 16):
                raise DecodeError(BAD_CHECKSUM)
            self._has_checksums = True
        elif self._has_checksums:
            raise DecodeError("line cut short")
        elif sentence_type not in _SENTENCES:
            return None
        self._update_time(sentence_type, cells)
        values = _read_transducers(cells) if sentence_type == "XDR" else _read_fields(sentence_type, cells)
        document: Document = {f"{cells[0]}.{name}": value for name, value in values}
        if not document:
            raise DecodeError("NMEA sentence with no measurement")
        return document | {TIME_KEY: self._time_s, UPDATE_KEY: "partial"}

    def _update_time(self, sentence_type: str, cells: _Cells) -> None:
        if sentence_type not in _TIME_INDICES:
            return
        if not (match := _TIME_OF_DAY.fullmatch(cells[_TIME_INDICES[sentence_type]])):
            return
        seconds = int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3])
        if self._time_s is not None:
            # The nearest time with this time of day, which handles midnight between two dated sentences.
            self._time_s += (seconds - self._time_s + DAY_S / 2) % DAY_S - DAY_S / 2
        with suppress(ValueError, OverflowError):
            if sentence_type == "ZDA":
                year, month, day = int(cells[4]), int(cells[3]), int(cells[2])
            elif sentence_type == "RMC" and cells[2] == "A":
                year, month, day = int(cells[9][4:]), int(cells[9][2:4]), int(cells[9][:2])
                year += 2000 if year < 80 else 1900
            else:
                return
            self._time_s = datetime(year, month, day, tzinfo=UTC).timestamp() + seconds


def _read_fields(sentence_type: str, cells: _Cells) -> Iterator[tuple[str, float | None]]:
    if sentence_type == "VTG" and cells[2] not in ("T", ""):
        return  # Before version 2.0, VTG has other field indices.
    for field in _SENTENCES.get(sentence_type, ()):
        value = _parse_number(cells[field.cell_index])
        for index, factor in field.alternatives:
            if value is None and (number := _parse_number(cells[index])) is not None:
                value = round(number * factor, 6)
        if not _INVALID_FLAGS.isdisjoint(cells[index] for index in field.status_indices):
            value = None
        if value is not None and field.name in ("latitude", "longitude"):
            degrees, minutes = divmod(value, 100)
            value = round(degrees + minutes / 60, 10)
        if value is not None and field.negative_flag and cells[field.cell_index + 1] == field.negative_flag:
            value = -value
        name = field.name.format(
            unit=cells[2].lower(),
            reference=_WIND_REFERENCES.get(cells[2], "unknown"),
            speed_unit=_SPEED_UNITS.get(cells[4], "unknown"),
            source=f"{'shaft' if cells[1] == 'S' else 'engine'}{cells[2]}",
        )
        yield name, value


def _read_transducers(cells: _Cells) -> Iterator[tuple[str, float | None]]:
    """Yield the measurements of an XDR sentence, which are groups of (type, value, unit, transducer name)."""
    for index in range(1, len(cells) - 2, 4):
        parts = cells[index + 3], _TRANSDUCER_TYPES.get(cells[index], cells[index]), cells[index + 2].lower()
        suffix = "" if parts[0] else f"_{index // 4}"
        yield "_".join(filter(None, parts)) + suffix, _parse_number(cells[index + 1])


def _parse_number(cell: str) -> float | None:
    return float(cell) if _NUMBER.fullmatch(cell) else None
