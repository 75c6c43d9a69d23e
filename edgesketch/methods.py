"""The parameter classes of the published methods, for `Sketch(method=...)`, and the classifier.

>>> parse_method_options("denclue", ["accuracy.temp_c=0.5"]) == Denclue(accuracy={"temp_c": 0.5})
True
"""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from summaries.methods import create_method
from summaries.methods.classifier import Classifier
from summaries.methods.density_peaks import DecisionGraph, Peaks
from summaries.methods.hpstream import Projected
from summaries.methods.pdstream import Connected
from summaries.methods.udenclue import from_instances
from summaries.methods.usdenclue import Denclue
from summaries.protocols import Method
from transport.errors import UserError

__all__ = ["Classifier", "Connected", "DecisionGraph", "Denclue", "Peaks", "Projected", "from_instances"]


def parse_method_options(name: str, pairs: Iterable[str]) -> Method[Any]:
    """Create the method for `--method NAME --param KEY=VALUE...`.

    Args:
        name: The method's name.
        pairs: The `KEY=VALUE` arguments, each a line of TOML.

    Raises:
        UserError: If a pair is invalid TOML, or the method rejects the name or a parameter.
    """
    lines = list(pairs)
    try:
        return create_method(name, **tomllib.loads("\n".join(lines)))
    except tomllib.TOMLDecodeError as error:
        line = lines[min(error.lineno, len(lines)) - 1]
        raise UserError(
            f"Cannot read the parameter {line!r}: {error.msg}. "
            "Give each once, as in sigma=0.3 or 'ranges.temp_c=[0, 40]'."
        ) from error
    except ValueError as error:
        raise UserError(f"Cannot use these parameters: {error}.") from error


def check_channels(method: str | Method[Any], channels: Sequence[str]) -> None:
    """Raise UserError if a per-channel parameter of `method` names a channel that is not in `channels`."""
    parameters = {} if isinstance(method, str) else asdict(method)  # type: ignore[call-overload]
    for parameter, value in parameters.items():
        if isinstance(value, Mapping) and (unknown := [name for name in value if name not in channels]):
            raise UserError(
                f"The parameter {parameter} names the channel {unknown[0]!r}, which is not in the log. "
                f"Use one of {', '.join(map(repr, channels))}."
            )
