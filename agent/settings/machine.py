"""The [machines] tables: which devices form one stream, and how their channels are renamed and scaled."""

import math
from collections.abc import Mapping

import msgspec

from agent.settings.conversion import Duration
from summaries.quantities import parse_seconds
from transport.errors import UserError

DEFAULT_MACHINE = "*"
"""The name of the table for devices that no other table lists."""


class MachineSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    devices: tuple[str, ...] = ()
    """By default, the device with the machine's name. With several, channels are named "device.channel"."""
    rename: dict[str, str] = {}
    scale: dict[str, float] = {}
    """Keyed by the new channel name. The result is value × scale + offset."""
    offset: dict[str, float] = {}
    hold: Duration = "1h"
    """How long one device's latest values are held to complete the readings of the others."""

    def __post_init__(self) -> None:
        parse_seconds(self.hold)
        if (
            not all(map(math.isfinite, [*self.scale.values(), *self.offset.values()]))
            or 0 in self.scale.values()
        ):
            raise ValueError("each scale and offset must be a finite number, and no scale may be 0")
        if not all(self.rename.values()):
            raise ValueError("a channel cannot be renamed to nothing; to drop it, use the source's ignore")


def assign_devices(machines: Mapping[str, MachineSettings]) -> dict[str, str]:
    """Return the name of the machine in `machines` that each device belongs to.

    Raises:
        UserError: A device is in two machines, or the default table lists devices.
    """
    machine_names: dict[str, str] = {}
    for name, settings in machines.items():
        if name == DEFAULT_MACHINE and settings.devices:
            raise UserError('[machines."*"] is for every other device. Remove its devices, or name it.')
        for device in settings.devices or (name,):
            if machine_names.setdefault(device, name) != name:
                raise UserError(f"The device {device!r} is in two machines. Remove it from one.")
    return machine_names
