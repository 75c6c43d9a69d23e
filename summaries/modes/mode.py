"""The public record of a mode."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Mode:
    """An operating state of a device: one cluster of its readings, in the sensors' own units."""

    id: int
    """From 1. It is stable across reclustering and restarts."""
    share: float
    """The mode's fraction of the weight of all current modes."""
    centre: dict[str, float]
    """The mean by channel. A channel with no values in this mode is omitted, here and in `spread`."""
    spread: dict[str, float]
    """The standard deviation by channel."""
    description: str = ""
    """The channels that distinguish it from the other modes, such as "current high, vibration high"."""
    name: str | None = None
    """The name that was set with `Sketch.name_mode`."""
    defining_channels: tuple[str, ...] = ()
    """The channels of the mode's subspace, if the method selects one."""
