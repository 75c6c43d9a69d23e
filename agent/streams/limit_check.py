"""Finds configured limits that cannot raise an event, because their channel, stream or mode does not exist.

>>> from transport.protocol.stream_settings import Limit
>>> settings = StreamSettings(limits={"air_temp": Limit(max=8)})
>>> [each.message for each in find_unmatched_limits({None: ["air_c", "rh"]}, lambda device: settings, ())]
["The limit on 'air_temp' is not checked: no such channel has been read. The nearest name is 'air_c'."]
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import chain, islice
from typing import NamedTuple
lazy import difflib

from agent.diagnostics import Diagnostics
from agent.settings.stream import StreamSettings
from agent.streams.processor import StreamProcessor

# A stream's first messages may lack some of its channels.
_MIN_STABLE_S = 3.0
_MAX_CHECK_INTERVAL_S = 60.0
_MAX_FAULT_COUNT = 4
_MIN_MISSPELLING_SIMILARITY = 0.7


class UnmatchedLimit(NamedTuple):
    name: str
    """The channel, or the pattern of the `[streams]` table, that matches nothing."""
    message: str
    has_similar_name: bool
    """Whether an existing name is so similar that `name` is probably misspelled."""


def find_unmatched_limits(
    channels_by_device: Mapping[str | None, Collection[str]],
    get_stream_settings: Callable[[str | None], StreamSettings],
    limit_patterns: Iterable[str],
) -> Iterator[UnmatchedLimit]:
    """Yield each limit whose channel is in none of its table's streams, and each table with no stream.

    Args:
        channels_by_device: The channels of each stream. With no stream, nothing is yielded.
        get_stream_settings: Returns the settings of a device. It returns one object for each table.
        limit_patterns: The patterns of the `[streams]` tables, other than "*", that set limits.
    """
    common = get_stream_settings(None)
    tables: dict[int, tuple[StreamSettings, list[str | None]]] = {}
    for device in channels_by_device:
        settings = get_stream_settings(device)
        table = common if settings.limits == common.limits else settings
        tables.setdefault(id(table), (table, []))[1].append(device)
    for table, devices in tables.values():
        channels = {name for device in devices for name in channels_by_device[device]} if table.limits else ()
        location = f" from {devices[0]!r:.60}" if len(devices) == 1 and devices[0] else ""
        for name in (name for name in table.limits if name not in channels):
            problem = f"The limit on {name!r:.60} is not checked: no such channel has been read{location}."
            yield _build_unmatched_limit(name, problem, channels)
    names = [device for device in channels_by_device if device is not None]
    for pattern in limit_patterns if channels_by_device else ():
        if pattern not in names and not any(fnmatchcase(name, pattern) for name in names):
            problem = (
                f"The limits of [streams.{pattern!r:.60}] are not checked: no such stream has been read."
            )
            fix = "" if names else ' The only stream has no name, and takes [streams."*"].'
            yield _build_unmatched_limit(pattern, problem + fix, names)


class LimitCheck:
    """Keeps a fault in `diagnostics` for each unmatched limit. See `find_unmatched_limits` for the rest."""

    def __init__(
        self,
        get_stream_settings: Callable[[str | None], StreamSettings],
        get_source_name: Callable[[str | None], str | None],
        limit_patterns: Collection[str],
        diagnostics: Diagnostics,
    ) -> None:
        self._get_stream_settings = get_stream_settings
        self._get_source_name = get_source_name
        self._limit_patterns = limit_patterns
        self._diagnostics = diagnostics
        self._fault_keys: set[str] = set()
        self._channels_hash = 0
        self._first_change_s: float | None = None
        self._last_change_s = self._checked_s = 0.0

    def request_check(self) -> None:
        """Update the faults soon, because the limits or the names of modes or streams may have changed."""
        self._channels_hash = 0

    def run_tick(self, streams: Mapping[str | None, StreamProcessor], now_s: float) -> None:
        """Update the faults, once the channels of `streams` have changed and then been stable."""
        if (
            channels_hash := hash(tuple((device, each.channels) for device, each in streams.items()))
        ) != self._channels_hash:
            self._channels_hash, self._last_change_s = channels_hash, now_s
            self._first_change_s = now_s if self._first_change_s is None else self._first_change_s
        if self._fault_keys and now_s >= self._checked_s + _MAX_CHECK_INTERVAL_S:
            self._checked_s = now_s
            self.update_faults(streams)  # A missing mode may have formed.
        if self._first_change_s is None or now_s < min(
            self._last_change_s + _MIN_STABLE_S, self._first_change_s + _MAX_CHECK_INTERVAL_S
        ):
            return
        self.update_faults(streams)

    def update_faults(self, streams: Mapping[str | None, StreamProcessor]) -> None:
        self._first_change_s = None
        channels_by_device = {
            self._get_source_name(device): each.channels for device, each in streams.items() if each.channels
        }
        limits = find_unmatched_limits(channels_by_device, self._get_stream_settings, self._limit_patterns)
        limits = chain(limits, _find_unmatched_conditions(streams.values()))
        messages = {
            f"limit {ascii(each.name)[1:-1]:.50}": each.message for each in islice(limits, _MAX_FAULT_COUNT)
        }
        for key in self._fault_keys - messages.keys():
            self._diagnostics.clear_fault(key, f"The {key} is now checked.")
        for key, message in messages.items():
            self._diagnostics.set_fault(key, message)
        self._fault_keys = set(messages)


def _find_unmatched_conditions(streams: Iterable[StreamProcessor]) -> Iterator[UnmatchedLimit]:
    for stream in streams:
        for channel, mode in stream.find_unmatched_conditions():
            subject = "the stream" if stream.device is None else f"{stream.device!r:.60}"
            problem = f"The limit on {channel!r:.60} is not checked: {subject} has no mode {mode!r}."
            yield UnmatchedLimit(channel, f"{problem} Give a mode that name on the stream's page.", False)


def _build_unmatched_limit(name: str, problem: str, candidates: Iterable[str]) -> UnmatchedLimit:
    def compute_similarity(candidate: str) -> float:
        return difflib.SequenceMatcher(None, name.casefold(), candidate.casefold()).ratio()

    if (nearest := max(sorted(candidates), key=compute_similarity, default=None)) is None:
        return UnmatchedLimit(name, problem, False)
    message = f"{problem} The nearest name is {nearest!r:.60}."
    return UnmatchedLimit(name, message, compute_similarity(nearest) >= _MIN_MISSPELLING_SIMILARITY)
