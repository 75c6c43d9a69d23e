"""The stream settings that a collector can set, and the limits that they share with the settings file.

>>> group = RemoteSettings(limits={"bar": Limit(min=3, mode="running")}, sensitivity="low")
>>> merged = group.merge_overrides(RemoteSettings(sensitivity="high"))
>>> merged.sensitivity, merged.limits["bar"].format_rule("bar")
('high', 'at least 3 bar while running')
"""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import msgspec

from summaries.units import format_duration, format_value, parse_seconds
from transport.limits import MAX_REMOTE_LIMITS, MAX_REMOTE_SETTINGS_BYTES
from transport.protocol.report import Severity

type Sensitivity = Literal["low", "normal", "high"]
type Label = Annotated[str, msgspec.Meta(min_length=1, max_length=80)]
type _Channel = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class Limit(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The allowed range of a channel, and how long it must be outside that range to raise an event."""

    min: float | None = None
    max: float | None = None
    lasting: str | float = msgspec.field(default=0, name="for")
    severity: Severity = "alarm"
    mode: Label | int | None = msgspec.field(default=None, name="while")
    """The name or id of the mode in which the limit applies. By default it applies in all."""

    def __post_init__(self) -> None:
        parse_seconds(self.lasting)
        low, high = self.bounds
        if math.isinf(low) and math.isinf(high):
            raise ValueError("a limit needs a min, a max or both")
        if not low <= high:
            raise ValueError(f"a limit's min ({low:g}) must not be above its max ({high:g})")

    @property
    def bounds(self) -> tuple[float, float]:
        return -math.inf if self.min is None else self.min, math.inf if self.max is None else self.max

    @property
    def for_s(self) -> float:
        return parse_seconds(self.lasting)

    def format_condition(self) -> str:
        """Return a suffix such as " while running", which is empty if the limit applies in all modes."""
        mode = f"in mode {self.mode}" if isinstance(self.mode, int) else self.mode
        return f" while {mode}" if mode else ""

    def format_rule(self, unit: str = "") -> str:
        sides = zip(("at least", "at most"), self.bounds, strict=True)
        bounds = (
            f"{side} {format_value(bound, unit, digits=9)}" for side, bound in sides if math.isfinite(bound)
        )
        delay = f", raised after {format_duration(self.for_s)}" if self.for_s else ""
        return " and ".join(bounds) + self.format_condition() + delay


type ChannelLimits = Limit | tuple[Limit, ...]


def list_limits(limits: ChannelLimits) -> tuple[Limit, ...]:
    return (limits,) if isinstance(limits, Limit) else limits


def iterate_limits(limits: Mapping[str, ChannelLimits]) -> Iterator[tuple[str, int, Limit]]:
    """Yield each limit with its channel, and its index among that channel's limits."""
    for channel, channel_limits in limits.items():
        for index, limit in enumerate(list_limits(channel_limits)):
            yield channel, index, limit


class RemoteSettings(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """The settings of a stream or a group. No other key can be set remotely."""

    limits: dict[_Channel, ChannelLimits] = {}
    """By channel. An empty list removes the limits that a stream inherits from its group."""
    units: dict[_Channel, Label] = {}
    group: Label | None = None
    sensitivity: Sensitivity | None = None

    def __post_init__(self) -> None:
        limits = [limit for _, _, limit in iterate_limits(self.limits)]
        if len(limits) > MAX_REMOTE_LIMITS:
            raise ValueError(f"there are {len(limits)} limits, and at most {MAX_REMOTE_LIMITS} can be set")
        if (size_bytes := len(msgspec.json.encode(self))) > MAX_REMOTE_SETTINGS_BYTES:
            raise ValueError(
                f"the settings take {size_bytes:,} bytes; the most is {MAX_REMOTE_SETTINGS_BYTES:,}"
            )
        modes = (str(limit.mode) for limit in limits)
        for text in (*self.limits, *self.units, *self.units.values(), *modes, self.group or ""):
            if not text.isprintable():
                raise ValueError(f"{text!r:.60} is not printable text")

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> Self:
        """Validate `table`. Raises ValueError, with the cause, for a forbidden key or an invalid value."""
        if forbidden := [key for key in table if key not in cls.__struct_fields__]:
            allowed = ", ".join(cls.__struct_fields__)
            raise ValueError(f"{forbidden[0]!r:.60} cannot be set remotely; the keys are {allowed}")
        return msgspec.convert(table, cls)

    @property
    def is_empty(self) -> bool:
        return not (self.limits or self.units or self.group or self.sensitivity)

    def to_table(self) -> dict[str, Any]:
        table: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return table

    def merge_overrides(self, overrides: RemoteSettings) -> RemoteSettings:
        """Return these settings with `overrides`, by channel. Raises ValueError if they get too large."""
        return RemoteSettings(
            limits=self.limits | overrides.limits,
            units=self.units | overrides.units,
            group=overrides.group or self.group,
            sensitivity=overrides.sensitivity or self.sensitivity,
        )
