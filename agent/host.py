"""Measures the agent's process and its host, for the inventory in the gateway's status."""

import contextlib
import os
import resource
from pathlib import Path

from transport.protocol.messages import HostHealth

_THERMAL_DIRECTORY = Path("/sys/class/thermal")
# Other zones measure a battery, a radio or the case.
_CPU_ZONE_WORDS = ("cpu", "soc", "pkg")
_PLAUSIBLE_TEMPERATURES_C = (-60.0, 200.0)


def measure_host(state_dir: Path, memory_budget_bytes: int) -> HostHealth:
    """Return the current values. One that this host cannot measure is None."""
    memory_bytes = disk_free_bytes = None
    with contextlib.suppress(OSError):
        memory_bytes = int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    with contextlib.suppress(OSError):
        disk = os.statvfs(state_dir)
        disk_free_bytes = disk.f_bavail * disk.f_frsize
    return HostHealth(memory_bytes, memory_budget_bytes, disk_free_bytes, read_cpu_temperature_c())


def read_cpu_temperature_c(directory: Path = _THERMAL_DIRECTORY) -> float | None:
    """Return the temperature of the hottest CPU thermal zone in `directory`, or None if there is none."""
    temperatures_c = []
    for zone in directory.glob("thermal_zone*"):
        with contextlib.suppress(OSError, ValueError):
            if any(word in (zone / "type").read_text().lower() for word in _CPU_ZONE_WORDS):
                temperatures_c.append(round(int((zone / "temp").read_text()) / 1000, 1))
    low_c, high_c = _PLAUSIBLE_TEMPERATURES_C
    return max((each for each in temperatures_c if low_c < each < high_c), default=None)
