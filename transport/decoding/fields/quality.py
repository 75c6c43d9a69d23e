"""Interprets the quality flags of historians and PLC gateways.

>>> [is_bad_flag(flag) for flag in ("Good", "Bad_NotConnected", True, False, 192, 24, 0, None)]
[False, True, False, True, False, True, False, False]
"""

import re

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.documents.loader import convert_to_float

_BAD_WORD = re.compile(r"(?i)\s*(bad|uncertain|invalid|stale|false|questionable|unreliable).*")
# OPC DA and PROFIBUS put the quality in the two high bits of a byte. OPC UA uses those of 32 bits.
_GOOD_BYTE_RANGE = range(128, 256)
_MIN_UA_UNCERTAIN = 2**30
OPC_DA_GOOD_CODE = 192


class OpcDaValue(float):
    """A value with the quality code 192, which shows that its source uses the codes of OPC DA."""


class ZeroQualityValue(float):
    """A value with the quality code 0. Only the other messages of its source show whether it is good."""


def apply_flags(value: object, flags: list[object]) -> object:
    """Return None if one of `flags` is bad, and else `value`, as one of the types above if one applies."""
    if any(map(is_bad_flag, flags)):
        return None
    value_type = OpcDaValue if OPC_DA_GOOD_CODE in flags else ZeroQualityValue if 0 in flags else None
    return (
        value_type(value) if value_type and isinstance(value, int | float) and abs(value) < 2**64 else value
    )


def record_zero_as_good(name: str, diagnostics: DecodeDiagnostics) -> None:
    reason = "it is in OPC UA, and no code 192 has shown the source to be OPC DA, where 0 is bad"
    diagnostics.record_inference(name, "quality 0 taken as good", reason)


def is_set_flag(flag: object) -> bool:
    return convert_to_float(flag) == 1


def is_bad_word(flag: object) -> bool:
    return flag is False or (isinstance(flag, str) and _BAD_WORD.match(flag) is not None)


def is_bad_status(flag: str) -> bool:
    """Return whether `flag` is a bad word or a bad OPC UA status code, which no state's number is."""
    return is_bad_word(flag) or _MIN_UA_UNCERTAIN <= (convert_to_float(flag) or 0) < 2**32


def is_bad_flag(flag: object, *, is_zero_bad: bool = False) -> bool:
    """Return whether `flag` marks a value as bad. The code 0 is bad in OPC DA, and good in OPC UA."""
    code = convert_to_float(flag)
    if is_bad_word(flag) or code is None or code != code:
        return is_bad_word(flag)
    if code == 0:
        return is_zero_bad
    # The high byte of an OPC DA code is vendor-specific.
    has_good_low_byte = 0 < code < 2**16 and code % 256 >= OPC_DA_GOOD_CODE
    is_good = code == 1 or has_good_low_byte or _GOOD_BYTE_RANGE.start <= code < _GOOD_BYTE_RANGE.stop
    return not is_good and (code < 2**16 or code >= _MIN_UA_UNCERTAIN)
