"""Compares units, and converts between those that differ only in their scale.

>>> compute_unit_factor("kW", "W"), compute_unit_factor("*C", "°C"), compute_unit_factor("°F", "°C")
(1000.0, 1.0, None)
"""

import functools
import re
import unicodedata

from transport.bindings import BindingKind
from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.fields.numbers import UNIT_PATTERN

_PREFIX_EXPONENTS = frozendict(
    {"G": 9, "M": 6, "k": 3, "K": 3, "h": 2, "c": -2, "m": -3, "μ": -6, "u": -6, "n": -9}
)
_PREFIXED_UNIT = re.compile(
    rf"(?P<prefix>[{''.join(_PREFIX_EXPONENTS)}]??)"
    r"(?P<base>(?:Wh|Ah|VAr?|var|[VAWΩNJSLlgms]|[oO]hms?|(?i:hz|pa|bar))(?:/.+)?)"
)
_SYNONYMS = frozendict(c="°C", f="°F", celsius="°C", fahrenheit="°F", percent="%", rh="%", lx="lux")
# The multiples that are no SI prefix of their base unit.
_SCALED_UNITS = frozendict(
    {"min": (60, "s"), "hour": (3600, "s"), "day": (86_400, "s"), "bar": (1e5, "pa")}
    | {f"{prefix}b": (1000**power, "b") for power, prefix in enumerate("kmgt", 1)}
    | {f"{prefix}ib": (1024**power, "b") for power, prefix in enumerate("kmgt", 1)}
)
_DECORATION = re.compile(r"^(?:[°º*'\ufffd]|deg(?:rees?)?|%) ?(?=[a-z])")


@functools.lru_cache(maxsize=128)
def _split_scale(unit: str) -> tuple[float, str]:
    """Return the size of `unit` in its canonical base unit, and that base unit."""
    unit = unicodedata.normalize("NFKC", unit.replace("º", "°"))
    if match := _PREFIXED_UNIT.fullmatch(unit):
        exponent, word = _PREFIX_EXPONENTS.get(match["prefix"], 0), match["base"].lower().removesuffix("hms")
    else:
        exponent, word = 0, _DECORATION.sub("", unit.lower())
    numerator, slash, denominator = _SYNONYMS.get(word, word).partition("/")
    scale, base = _SCALED_UNITS.get(numerator.removesuffix("s"), (1, numerator))
    return scale * 10.0**exponent, base + slash + denominator


def is_unit(text: str) -> bool:
    return re.fullmatch(UNIT_PATTERN, text) is not None


def has_prefixed_forms(unit: str) -> bool:
    return _PREFIXED_UNIT.fullmatch(unicodedata.normalize("NFKC", unit)) is not None


def bind_unit(
    key: tuple[BindingKind, str | None, str],
    unit: str,
    target_units: tuple[str, ...],
    diagnostics: DecodeDiagnostics,
) -> str | None:
    """Return the unit of the channel `key`, given a value in `unit`, or None if the bindings are full.

    It is the channel's first unit, or the one of `target_units` to which that converts.
    """
    if (first_unit := diagnostics.bindings.bind_value(*key, unit)) is None:
        return None
    for target_unit in target_units:
        if compute_unit_factor(first_unit, target_unit):
            return target_unit
    if has_prefixed_forms(first_unit):
        reason = "its first value has that unit"
        diagnostics.record_inference(key[2], f"read in {first_unit}", reason, "unit")
    return first_unit


def compute_unit_factor(unit: str, target_unit: str) -> float | None:
    """Return the factor that converts `unit` to `target_unit`, or None if they differ beyond a scale."""
    (scale, base), (target_scale, target_base) = _split_scale(unit), _split_scale(target_unit)
    return float(f"{scale / target_scale:.15g}") if base == target_base else None
