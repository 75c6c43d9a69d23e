"""Units of time and size, and the parsing and formatting of quantities.

>>> parse_bytes("64MiB"), parse_bytes("50 MB"), parse_seconds("5m")
(67108864, 50000000, 300.0)
>>> format_value(101325.04, "Pa"), format_value(0.0047641), format_value(1013.254, resolution=0.03)
('101325 Pa', '0.004764', '1013.25')
>>> format_bytes(2_400_000), format_bytes(633_000)
('2.4 MB', '633 kB')
>>> format_duration(90), format_duration(5400), format_duration(4 * DAY_S)
('90 s', '90 min', '4 days')
"""

import math
import re
from collections.abc import Mapping

# Integers, so that arithmetic on integer timestamps stays in integers.
MINUTE_S = 60
HOUR_S = 60 * MINUTE_S
DAY_S = 24 * HOUR_S
WEEK_S = 7 * DAY_S
KIB = 2**10
MIB = 2**20

_BYTES_BY_SUFFIX = frozendict(b=1, kb=10**3, mb=10**6, gb=10**9, kib=KIB, mib=MIB, gib=2**30)
_SECONDS_BY_SUFFIX = frozendict(ms=0.001, s=1, m=MINUTE_S, min=MINUTE_S, h=HOUR_S, d=DAY_S, w=WEEK_S)
_QUANTITY_PATTERN = re.compile(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*([a-z]*)\s*", re.IGNORECASE)
_DURATION_UNITS = (("days", DAY_S), ("h", HOUR_S), ("min", MINUTE_S))
_SIZE_UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
_MAX_DIGITS = 9


def parse_bytes(size: str | int) -> int:
    """Convert `size`, a byte count or a string such as "64MiB", to bytes.

    Raises:
        ValueError: `size` is negative or not finite, or has an unknown format or suffix.
    """
    return int(_parse_quantity(size, _BYTES_BY_SUFFIX, "a size; write it like 64MiB or 50MB"))


def parse_seconds(duration: str | float) -> float:
    """Convert `duration`, a number of seconds or a string such as "5m", to seconds.

    Raises:
        ValueError: `duration` is negative or not finite, or has an unknown format or suffix.
    """
    return _parse_quantity(duration, _SECONDS_BY_SUFFIX, "a duration; write it like 30s, 5m, 12h or 7d")


def format_value(value: float, unit: str = "", *, digits: int = 4, resolution: float = 0.0) -> str:
    """Format `value` and `unit` with at least `digits` significant digits.

    Up to nine digits are used where the integer part, or a change of size `resolution`, needs them.
    """
    if value:
        magnitude = math.floor(math.log10(abs(value)))
        last_digit_exponent = min(0, math.floor(math.log10(resolution))) if resolution else 0
        if (required_digits := magnitude - last_digit_exponent + 1) <= _MAX_DIGITS:
            digits = max(digits, required_digits)
    return f"{value:.{digits}g} {unit}".rstrip()


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` in the largest decimal unit (B, kB, MB or GB) that does not exceed it."""
    unit, unit_bytes = next((entry for entry in _SIZE_UNITS if byte_count >= entry[1]), ("B", 1))
    decimal_count = int(unit_bytes > 1 and byte_count < 100 * unit_bytes)
    return f"{byte_count / unit_bytes:,.{decimal_count}f} {unit}"


def format_duration(seconds: float) -> str:
    """Format `seconds` as an integer count of the largest unit that fits at least twice."""
    unit, unit_s = next((entry for entry in _DURATION_UNITS if seconds >= 2 * entry[1]), ("s", 1))
    return f"{seconds / unit_s:.0f} {unit}"


def format_hours(seconds: float) -> str:
    """Format `seconds` as a number of hours, with two decimals below one hour and otherwise one."""
    return f"{seconds / HOUR_S:,.{2 if 0 < seconds < HOUR_S else 1}f}"


def _parse_quantity(quantity: str | float, units: Mapping[str, float], expected: str) -> float:
    if not isinstance(quantity, str):
        if 0 <= quantity < math.inf:
            return float(quantity)
    elif (match := _QUANTITY_PATTERN.fullmatch(quantity)) and (not match[2] or match[2].lower() in units):
        return float(match[1]) * units.get(match[2].lower(), 1)
    raise ValueError(f"{quantity!r} is not {expected}")
