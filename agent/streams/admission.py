"""The replacement policy of a full stream pool, and the log of the devices that it rejects.

A configured stream is never evicted, and an established one only after a week of silence. A transient one,
such as a passing car's tyre sensor, yields to a device that has sent twice since it last did. That is the
reuse-distance rule of LIRS, under which a flood of new names evicts nothing, and equal peers do not thrash.
"""

import logging
import math
from collections.abc import Callable, Mapping

import msgspec

from agent.streams.parameters import EVICTION
from summaries.units import HOUR_S

log = logging.getLogger(__name__)


class Activity(msgspec.Struct, array_like=True, gc=False):
    """How much a device has sent in all runs, on the gateway's clock. It is stored by field order."""

    first_seen_s: float
    last_seen_s: float
    reading_count: int = 0

    @property
    def is_established(self) -> bool:
        duration_s = self.last_seen_s - self.first_seen_s
        return self.reading_count >= EVICTION.established_readings or (
            self.reading_count >= EVICTION.recurring_readings and duration_s >= EVICTION.recurring_duration_s
        )

    def record_readings(self, reading_count: int, now_s: float) -> None:
        self.reading_count += reading_count
        self.last_seen_s = now_s

    def to_checkpoint(self) -> Activity:
        """Return a copy that changes at most daily once established, which limits flash wear."""
        if not self.is_established:
            return msgspec.structs.replace(self)
        step_s = EVICTION.checkpoint_resolution_s
        return Activity(
            self.first_seen_s, math.ceil(self.last_seen_s / step_s) * step_s, EVICTION.established_readings
        )


class AdmissionPolicy:
    """Selects the streams to evict. `is_configured` returns whether the settings name a device."""

    def __init__(self, is_configured: Callable[[str | None], bool]) -> None:
        self.is_configured = is_configured
        self._rejected: dict[int, Activity] = {}
        """The recently rejected devices by hash, least recent first, so that long names cost no memory."""
        self._logged: dict[bool, set[int]] = {False: set(), True: set()}
        """The hashes of the logged devices, by whether the device is recurring."""
        self._log_reset_s = -math.inf
        self._next_search_s = -math.inf

    def pop_activity(self, device: str | None, now_s: float) -> Activity:
        """Return the activity of a newly admitted `device`, which includes its rejected readings."""
        return self._rejected.pop(hash(device), None) or Activity(now_s, now_s)

    def list_victims(
        self, device: str | None, reading_count: int, activities: Mapping[str | None, Activity], now_s: float
    ) -> list[str | None]:
        """Return the keys of `activities` that may yield to `reading_count` readings of `device`."""
        previous = activities.get(device) or self._rejected.get(hash(device))
        total_count = reading_count + (previous.reading_count if previous else 0)
        if self.is_configured(device) or total_count >= EVICTION.established_readings:
            last_seen_before_s = math.inf
        elif previous and now_s - previous.first_seen_s >= EVICTION.min_reuse_delay_s:
            last_seen_before_s = previous.last_seen_s
        elif now_s < self._next_search_s:
            return []  # A flood of new names must not cost a scan each.
        else:
            last_seen_before_s = -math.inf
        last_seen_before_s = max(last_seen_before_s, now_s - EVICTION.transient_idle_timeout_s)
        victims = [
            name
            for name, activity in activities.items()
            if activity.last_seen_s
            < (now_s - EVICTION.idle_timeout_s if activity.is_established else last_seen_before_s)
            and name != device
            and not self.is_configured(name)
        ]
        if not victims:
            self._next_search_s = now_s + EVICTION.retry_interval_s
        return sorted(victims, key=lambda name: activities[name].last_seen_s)

    def record_rejection(self, device: str | None, reading_count: int, reason: str, now_s: float) -> None:
        """Remember that `reading_count` readings of `device` were rejected for `reason`, and log its name."""
        key = hash(device)
        self._rejected[key] = activity = self.pop_activity(device, now_s)
        activity.record_readings(reading_count, now_s)
        if len(self._rejected) > EVICTION.max_rejected_devices:
            del self._rejected[next(iter(self._rejected))]
        if now_s >= self._log_reset_s:
            self._logged, self._log_reset_s = {False: set(), True: set()}, now_s + 6 * HOUR_S
        # Recurring devices have their own quota, so that passing ones do not hide them.
        is_recurring = activity.reading_count >= EVICTION.recurring_readings
        logged = self._logged[is_recurring]
        if key not in logged and len(logged) < EVICTION.max_logged_devices:
            logged.add(key)
            # Not a warning, which the handler would deduplicate together with the names of a flood.
            log.info("Refused %d readings of %.80r so far: %s.", activity.reading_count, device, reason)
