"""Tracks a stream's open events, so that each is raised once and cleared under the same id."""

import bisect
import hashlib
import math
from dataclasses import replace
from typing import Any

import msgspec

from summaries.units import DAY_S
from transport.protocol.report import Event, EventKind

type EventKey = tuple[EventKind, str]
"""The event's kind, and its channel or "" for the whole stream. At most one event per key is open."""

_MUTE_DURATION_S = DAY_S


class _OpenEvent(msgspec.Struct):
    channel: str = msgspec.field(name="subject")
    event: Event
    is_muted: bool = msgspec.field(default=False, name="muted")


class TrackerState(msgspec.Struct):
    raised_count: int = msgspec.field(name="raised")
    open_events: list[_OpenEvent] = msgspec.field(name="open")
    muted_until_s: list[tuple[EventKey, float]]


class EventTracker:
    """Detectors raise, update and clear events, and `pop_pending_events` returns those transitions."""

    def __init__(self, device: str | None) -> None:
        self._device = device
        self._raised_count = 0
        self._open_events: dict[EventKey, _OpenEvent] = {}
        self._muted_until_s: dict[EventKey, float] = {}
        self._pending_events: list[Event] = []

    @property
    def open_keys(self) -> list[EventKey]:
        return list(self._open_events)

    @property
    def open_ids(self) -> list[str]:
        """The ids of the open events that are not muted."""
        return [entry.event.id for entry in self._open_events.values() if not entry.is_muted]

    def get_open_event(self, key: EventKey) -> Event | None:
        entry = self._open_events.get(key)
        return entry.event if entry else None

    def find_key(self, event_id: str | None) -> EventKey:
        """Return the key of the open event `event_id`, muted or not. Raises ValueError if there is none."""
        for key, entry in self._open_events.items():
            if entry.event.id == event_id:
                return key
        raise ValueError("that event is no longer open")

    def raise_event(
        self, key: EventKey, time_s: float, message: str, *, started_s: float | None = None, **fields: Any
    ) -> None:
        """Open an event under `key`, unless one is open. `started_s` defaults to `time_s`.

        `fields` are further fields of `Event`.
        """
        if key in self._open_events:
            return
        self._raised_count += 1
        # Hashing time_s keeps ids unique even if the gateway loses its state.
        identity = repr((self._device, key, time_s, self._raised_count)).encode()
        event_id = hashlib.blake2s(identity, digest_size=6).hexdigest()
        started_s = float(time_s if started_s is None else min(started_s, time_s))
        event = Event(event_id, key[0], float(time_s), None, message, started_s=started_s, **fields)
        self._store_event(key, event, is_muted=float(time_s) < self._muted_until_s.get(key, -math.inf))

    def update_event(self, key: EventKey, time_s: float, **fields: Any) -> None:
        """Change `fields` of the open event under `key`, if there is one, and send it again."""
        if entry := self._open_events.get(key):
            time_s = max(float(time_s), _get_transition_time(entry.event))
            if (entry.event.severity, fields.get("severity")) == ("warning", "alarm"):
                fields["escalated_s"] = time_s
            self._store_event(key, replace(entry.event, updated_s=time_s, **fields), is_muted=entry.is_muted)

    def clear_event(self, key: EventKey, time_s: float, *, is_accepted: bool = False) -> None:
        entry = self._open_events.pop(key, None)
        # A muted event has been sent as cleared already, and is sent again only to show its acceptance.
        if entry and (is_accepted or not entry.is_muted):
            cleared_s = max(float(time_s), _get_transition_time(entry.event))
            self._enqueue_event(replace(entry.event, cleared_s=cleared_s, is_accepted=is_accepted))

    def reset_key(self, key: EventKey, time_s: float) -> None:
        """Clear the event under `key`, and end its muting, because its detector has been replaced."""
        self.clear_event(key, time_s)
        self._muted_until_s.pop(key, None)

    def mute_event(self, event_id: str | None, time_s: float) -> None:
        """Publish the event as cleared, and suppress its key while it stays open and for one day.

        Raises:
            ValueError: If no open event has `event_id`.
        """
        key = self.find_key(event_id)
        event = self._open_events[key].event
        self.clear_event(key, time_s)
        self._open_events[key] = _OpenEvent(key[1], event, is_muted=True)
        self._muted_until_s[key] = time_s + _MUTE_DURATION_S

    def pop_pending_events(self, until_s: float) -> list[Event]:
        """Remove and return the events raised, changed or cleared at or before `until_s`, oldest first."""
        if not self._pending_events:
            return []
        count = bisect.bisect_right(self._pending_events, until_s, key=_get_transition_time)
        events, self._pending_events = self._pending_events[:count], self._pending_events[count:]
        return events

    def to_state(self) -> TrackerState:
        open_events = list(self._open_events.values())
        return TrackerState(self._raised_count, open_events, list(self._muted_until_s.items()))

    def restore_state(self, state: TrackerState, clock_shift_s: float) -> None:
        """Load `state`, adding `clock_shift_s` to its times."""
        self._raised_count = state.raised_count
        self._muted_until_s = {key: until_s + clock_shift_s for key, until_s in state.muted_until_s}
        for entry in state.open_events:
            entry.event = entry.event.convert_times(lambda time_s: time_s + clock_shift_s)
            self._open_events[entry.event.kind, entry.channel] = entry

    def _store_event(self, key: EventKey, event: Event, *, is_muted: bool) -> None:
        # A capture is large, and the receiver keeps it.
        self._open_events[key] = _OpenEvent(key[1], replace(event, capture=None), is_muted)
        if not is_muted:
            self._enqueue_event(event)

    def _enqueue_event(self, event: Event) -> None:
        bisect.insort_right(self._pending_events, event, key=_get_transition_time)


def _get_transition_time(event: Event) -> float:
    return max(time_s for time_s in (event.raised_s, event.updated_s, event.cleared_s) if time_s is not None)
