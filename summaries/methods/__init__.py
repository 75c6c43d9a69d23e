"""The published clustering methods, and their construction by name.

>>> create_method("denclue", sigma=0.3).sigma
0.3
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from summaries.default_method import Auto
from summaries.methods.density_peaks import Peaks
from summaries.methods.hpstream import Projected
from summaries.methods.pdstream import Connected
from summaries.methods.usdenclue import Denclue
from summaries.protocols import Method

METHODS: Mapping[str, type[Auto | Connected | Denclue | Peaks | Projected]] = frozendict(
    {method_class.name: method_class for method_class in (Auto, Connected, Denclue, Peaks, Projected)}
)


def create_method(name: str, /, **parameters: Any) -> Method[Any]:
    """Create a method from its name and parameters.

    Args:
        name: A key of `METHODS`.
        **parameters: Fields of that method's dataclass.

    Raises:
        ValueError: If `name` or a parameter is unknown, or a value is out of range.
    """
    if name not in METHODS:
        raise ValueError(f"there is no method {name!r}; choose one of {', '.join(METHODS)}")
    field_names = [field.name for field in fields(METHODS[name])]
    for parameter in parameters.keys() - field_names:
        accepted = ", ".join(field_names) or "none"
        raise ValueError(f"the method {name} has no parameter {parameter!r}; it takes {accepted}")
    return METHODS[name](**parameters)


def parse_method_setting(setting: str | Mapping[str, Any]) -> Method[Any]:
    """Create a method from the `method` setting.

    Args:
        setting: A method name, or a mapping of `name` and the method's parameters.

    Raises:
        ValueError: If the mapping has no `name`, or `create_method` rejects it.
    """
    parameters = {"name": setting} if isinstance(setting, str) else dict(setting)
    name = parameters.pop("name", None)
    if not isinstance(name, str):
        raise ValueError(f"a method's table needs a name, which is one of {', '.join(METHODS)}")
    return create_method(name, **parameters)
