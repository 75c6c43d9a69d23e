"""The wire form of a stream report's `usage`, as in docs/formats.md."""

import heapq
from collections.abc import Mapping
from operator import itemgetter
from typing import Annotated

import msgspec

from summaries.core.microclusters import MAX_ABS_VALUE
from summaries.usage.statistics import MAX_DWELL_BIN, Usage, sum_by_key
from transport.limits import MAX_REPORT_USAGE_ENTRIES, MAX_TIMESTAMP_S, MIN_TIMESTAMP_S
from transport.protocol.schema import Count, ModeId, Name

_MAX_DURATION_MS = int(1000 * (MAX_TIMESTAMP_S - MIN_TIMESTAMP_S))

type _Milliseconds = Annotated[int, msgspec.Meta(ge=0, le=_MAX_DURATION_MS)]
type _DwellBin = Annotated[int, msgspec.Meta(ge=0, le=MAX_DWELL_BIN)]
type _Increase = Annotated[float, msgspec.Meta(ge=0, le=MAX_ABS_VALUE)]
type _Entries[T] = Annotated[list[T], msgspec.Meta(max_length=MAX_REPORT_USAGE_ENTRIES)]


class PackedUsage(msgspec.Struct, array_like=True, gc=False):
    durations: _Entries[tuple[ModeId, _Milliseconds]]
    transitions: _Entries[tuple[ModeId, ModeId, Count]]
    dwells: _Entries[tuple[ModeId, _DwellBin, Count]]
    counters: dict[Name, _Entries[tuple[ModeId, _Increase]]]
    estimated: _Milliseconds = 0


def pack_usage(usage: Usage) -> PackedUsage:
    """Return the wire form of `usage`. A list beyond MAX_REPORT_USAGE_ENTRIES keeps its largest entries."""
    counters: dict[str, list[tuple[int, float]]] = {}
    for (mode, name), increase in _select_largest(usage.counters):
        counters.setdefault(name, []).append((mode, min(increase, MAX_ABS_VALUE)))
    return PackedUsage(
        [(mode, _to_milliseconds(duration_s)) for mode, duration_s in _select_largest(usage.durations_s)],
        [(*modes, count) for modes, count in _select_largest(usage.transitions)],
        [(*key, count) for key, count in _select_largest(usage.dwell_counts)],
        counters,
        _to_milliseconds(usage.estimated_s),
    )


def unpack_usage(packed: PackedUsage) -> Usage:
    return Usage(
        unpack_durations(packed),
        sum_by_key(((source, target), count) for source, target, count in packed.transitions),
        sum_by_key(((mode, index), count) for mode, index, count in packed.dwells),
        sum_by_key(
            ((mode, name), increase)
            for name, entries in packed.counters.items()
            for mode, increase in entries
        ),
        packed.estimated / 1000,
    )


def unpack_durations(packed: PackedUsage) -> dict[int, float]:
    return sum_by_key((mode, duration_ms / 1000) for mode, duration_ms in packed.durations)


def _select_largest[K, V: (int, float)](values: Mapping[K, V]) -> list[tuple[K, V]]:
    if len(values) <= MAX_REPORT_USAGE_ENTRIES:
        return list(values.items())
    return heapq.nlargest(MAX_REPORT_USAGE_ENTRIES, values.items(), key=itemgetter(1))


def _to_milliseconds(duration_s: float) -> int:
    return min(round(1000 * duration_s), _MAX_DURATION_MS)
