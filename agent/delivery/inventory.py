"""Builds the inventory of the gateway's status, and decides when it is worth sending again."""

from collections.abc import Callable

import msgspec

from summaries.units import HOUR_S, WEEK_S
from transport.protocol.messages import COMMAND_SET, HostHealth, Inventory
from transport.version import VERSION


class InventoryParameters(msgspec.Struct, frozen=True):
    first_check_s: float = 120.0
    """After the start, when the streams have taken their memory."""
    check_interval_s: float = HOUR_S
    max_interval_s: float = WEEK_S
    """A collector extrapolates the uptime, and the other values have deadbands, so a refresh adds little."""
    metered_factor: float = 4.0
    """Multiplies both intervals under an uplink budget."""
    deadband_fraction: float = 0.1
    """Of the memory and the free disk space."""
    deadband_c: float = 5.0
    deadband_reports: int = 25
    """Above what waits between two receipt queries."""


_PARAMETERS = InventoryParameters()


class InventoryReporter:
    """Reports by exception: a check sends only values that have left their deadband, or have grown old.

    Args:
        measure_host: Returns the host's current values.
        started_s: The gateway's clock at the start of this run.
        accepts_settings: Whether the settings file allows remote settings.
        is_metered: Whether there is an uplink budget.
    """

    def __init__(
        self,
        measure_host: Callable[[], HostHealth],
        started_s: float,
        *,
        accepts_settings: bool,
        is_metered: bool,
    ) -> None:
        self._measure_host = measure_host
        self._started_s = started_s
        self._accepts_settings = accepts_settings
        self._interval_factor = _PARAMETERS.metered_factor if is_metered else 1.0
        self._next_check_s = started_s + _PARAMETERS.first_check_s
        self._published: Inventory | None = None

    def build_inventory(self, now_s: float, outbox_count: int) -> Inventory:
        uptime_s = round(now_s - self._started_s)
        return Inventory(
            VERSION, COMMAND_SET, self._accepts_settings, uptime_s, outbox_count, self._measure_host()
        )

    def record_published(self, inventory: Inventory | None) -> None:
        self._published = inventory

    def check_update_due(self, now_s: float, outbox_count: int) -> bool:
        """Return whether to publish the status for its inventory. It measures at most once an interval."""
        if now_s < self._next_check_s or (published := self._published) is None:
            return False
        self._next_check_s = now_s + self._interval_factor * _PARAMETERS.check_interval_s
        current = self.build_inventory(now_s, outbox_count)
        old, new, fraction = published.host, current.host, _PARAMETERS.deadband_fraction
        comparisons = (
            (published.uptime_s, current.uptime_s, self._interval_factor * _PARAMETERS.max_interval_s),
            (published.outbox_reports, outbox_count, _PARAMETERS.deadband_reports),
            (old.memory_bytes, new.memory_bytes, fraction * (old.memory_bytes or 0)),
            (old.disk_free_bytes, new.disk_free_bytes, fraction * (old.disk_free_bytes or 0)),
            (old.cpu_temperature_c, new.cpu_temperature_c, _PARAMETERS.deadband_c),
        )
        return any(abs((after or 0) - (before or 0)) > deadband for before, after, deadband in comparisons)
