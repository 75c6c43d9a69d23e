"""Validation of method parameters, which can come from a settings file or the command line."""

import math
from collections.abc import Mapping

# Exceeds any physical value, and its square does not overflow.
_MAX_MAGNITUDE = 1e100


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _MAX_MAGNITUDE


def check_positive(name: str, value: object, *, maximum: float = math.inf) -> None:
    """Raise ValueError unless `value` is None or a number above 0 and at most `maximum`."""
    if value is None:
        return
    if not (isinstance(value, int | float) and is_number(value) and 1 / _MAX_MAGNITUDE < value <= maximum):
        limit = "" if maximum == math.inf else f" and at most {maximum:g}"
        raise ValueError(f"{name} must be a number above 0{limit}, not {value!r}")


def check_count(name: str, value: object, *, maximum: int) -> None:
    """Raise ValueError unless `value` is an integer from 1 to `maximum`."""
    if not (isinstance(value, int) and is_number(value) and 1 <= value <= maximum):
        raise ValueError(f"{name} must be an integer from 1 to {maximum:,}, not {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")


def check_per_channel(name: str, value: object) -> None:
    """Raise ValueError unless `value` is None, a positive number, or a mapping to positive numbers."""
    if isinstance(value, Mapping):
        for channel, number in value.items():
            check_positive(f"{name}.{channel}", "nothing" if number is None else number)
    else:
        check_positive(name, value)
