"""An LRU cache of fleet analyses with stale-while-revalidate semantics and a bounded CPU duty cycle."""

import contextlib
import logging
import math
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from collector.analysis.comparison import Comparison, compare_analyses
from collector.analysis.fleet_analysis import FleetAnalysis, analyze_fleet
from collector.analysis.shared_analysis import ALL_TIME as ALL_TIME
from collector.analysis.shared_analysis import SharedAnalysis, read_unfinished_queries
from collector.parameters import ANALYSIS, REFRESH
from collector.store import Store
from collector.store.database import UNAVAILABLE_ERRORS
from collector.store.schema import commands, gateways, group_mode_names, streams
from collector.time_range import TimeRangeQuery

log = logging.getLogger(__name__)

_MAX_ENTRIES = 9
# A stream's result in one range takes about 5 KiB.
_MAX_CACHED_STREAMS = 30_000
_PREFETCH_INTERVAL_S = 10
_POLL_INTERVAL_S = 2
_LOCK_WAIT_S = 0.1


class _StoreVersion(NamedTuple):
    """Aggregates that change whenever any collector writes data that an analysis reads."""

    gateway_count: int
    retired_count: int
    month_bytes: int | None
    last_command_result_s: float | None
    last_named_s: float | None
    stream_count: int


@dataclass(slots=True)
class _CacheEntry:
    shared: SharedAnalysis
    analysis: FleetAnalysis | None = None
    error: Exception | None = None
    version: _StoreVersion | None = None
    refreshed_s: float = 0.0
    cost_s: float = 0.0
    """The CPU time of the last refresh."""
    overhead_s: float = 0.0
    """The part of `cost_s` for planning, loading and merging. Cohorts have a cooldown of their own."""
    is_requested: bool = False
    steps: Iterator[bool] | None = None
    """The refresh in progress."""
    running_cost_s: float = 0.0

    @property
    def stream_count(self) -> int:
        groups = self.analysis.groups.values() if self.analysis else ()
        return sum(len(group.summary.streams) for group in groups)

    def finish_refresh(self) -> None:
        self.refreshed_s, self.cost_s = time.monotonic(), self.running_cost_s
        self.overhead_s = self.cost_s - self.shared.analysis_cost_s
        self.is_requested, self.steps, self.running_cost_s = False, None, 0.0

    def is_refresh_due(self, version: _StoreVersion) -> bool:
        if self.version is None or self.error is not None:
            return True
        if self.version.gateway_count != version.gateway_count:
            return True
        if self.version.retired_count != version.retired_count:
            return True
        if self.version.last_named_s != version.last_named_s:
            return True
        age_s = time.monotonic() - self.refreshed_s
        is_cheap = self.overhead_s < REFRESH.min_cooldown_cost_s and not self.shared.is_stale
        is_changed = self.version != version or self.shared.is_stale or age_s > REFRESH.max_age_s
        return is_changed and (is_cheap or age_s > REFRESH.cooldown_factor * self.overhead_s)


class AnalysisCache:
    """Request threads call `get_analysis`. One background thread calls `run`, which computes the entries."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries: OrderedDict[TimeRangeQuery, _CacheEntry] = OrderedDict()
        self._condition = threading.Condition()
        self._comparison: tuple[list[weakref.ref[FleetAnalysis]], Comparison] | None = None

    def get_comparison(self, current: FleetAnalysis, before: FleetAnalysis) -> Comparison:
        """Memoize `compare_analyses` for a page that polls, without keeping evicted analyses in memory."""
        key, cached = [weakref.ref(current), weakref.ref(before)], self._comparison
        if cached is None or cached[0] != key:
            cached = self._comparison = key, compare_analyses(current, before)
        return cached[1]

    def get_analysis(self, query: TimeRangeQuery, *, timeout_s: float | None) -> FleetAnalysis | None:
        """Return the analysis of `query`, and request a refresh if one is due.

        Args:
            query: The time range.
            timeout_s: The maximum wait for the refresh, or None to wait until it completes.

        Returns:
            The newest analysis, which can be stale after a timeout, or None if there is none yet.

        Raises:
            UserError: `query` is invalid.
            Exception: The error of the last refresh, if it failed.
        """
        query.parse()
        with self._store.begin_read() as connection:
            version = _read_store_version(connection)
        with self._condition:
            entry = self._get_or_create_entry(query)
            if entry.is_refresh_due(version):
                entry.is_requested = True
                self._condition.notify_all()
            # The first analysis of several cohorts has no measured cost yet, but takes seconds.
            is_slow = entry.analysis is None and version.stream_count > ANALYSIS.max_cohort_streams
            if timeout_s is None or (entry.cost_s < timeout_s and not is_slow):
                self._condition.wait_for(lambda: not entry.is_requested, timeout_s)
            if entry.error is not None:
                raise entry.error
            return entry.analysis

    def run(self, stop_event: threading.Event) -> None:
        """Refresh requested entries until `stop_event` is set, one cohort of each in turn."""
        polled_s = prefetched_s = -math.inf
        while not stop_event.is_set():
            if time.monotonic() - polled_s > _POLL_INTERVAL_S:
                polled_s = time.monotonic()
                is_prefetch_due = polled_s - prefetched_s > _PREFETCH_INTERVAL_S
                prefetched_s = polled_s if is_prefetch_due else prefetched_s
                self._request_background_work([ALL_TIME] * is_prefetch_due)
            with self._condition:
                requests = self._condition.wait_for(self._find_requests, timeout=0.5)
            progress = [self._advance_entry(*request) for request in requests]
            if requests and not any(progress):
                stop_event.wait(_LOCK_WAIT_S)

    def _request_background_work(self, queries: list[TimeRangeQuery]) -> None:
        """Request `queries` if they are due, and the ranges that other collectors have not finished."""
        with contextlib.suppress(*UNAVAILABLE_ERRORS):
            with self._store.begin_read() as connection:
                version, unfinished = _read_store_version(connection), read_unfinished_queries(connection)
            with self._condition:
                for query in queries + unfinished:
                    entry = self._get_or_create_entry(query)
                    if query in queries:
                        entry.is_requested |= entry.is_refresh_due(version)
                    else:
                        entry.is_requested |= entry.error is None

    def _find_requests(self) -> list[tuple[TimeRangeQuery, _CacheEntry]]:
        return [(query, entry) for query, entry in self._entries.items() if entry.is_requested]

    def _get_or_create_entry(self, query: TimeRangeQuery) -> _CacheEntry:
        if query not in self._entries:
            # Estimate its cost from the others, so that a caller with a shorter timeout does not wait.
            cost_s = max((entry.cost_s for entry in self._entries.values()), default=0.0)
            self._entries[query] = _CacheEntry(SharedAnalysis(self._store, query), cost_s=cost_s)
        self._entries.move_to_end(query)
        stream_count = max(entry.stream_count for entry in self._entries.values())
        # The comparison page needs two ranges at once.
        kept_count = min(max(_MAX_CACHED_STREAMS // max(stream_count, 1), 2), _MAX_ENTRIES)
        for key in [key for key in self._entries if key != ALL_TIME][:-kept_count]:
            if not self._entries[key].is_requested:
                del self._entries[key]
        return self._entries[query]

    def _advance_entry(self, query: TimeRangeQuery, entry: _CacheEntry) -> bool:
        """Run one step of the refresh of `entry`. Return False if it is waiting for another collector."""
        entry.steps = entry.steps or self._refresh_entry(query, entry)
        started_s = time.thread_time()
        try:
            has_progressed = next(entry.steps, None)
        except Exception as error:
            # `get_analysis` re-raises it. Ending this thread would stop the collector, and ingestion with it.
            if entry.error is None:
                log.exception("Fleet analysis failed for %s.", query)
            entry.error, has_progressed = error, None
        entry.running_cost_s += time.thread_time() - started_s
        if has_progressed is not None:
            return has_progressed
        with self._condition:
            entry.finish_refresh()
            self._condition.notify_all()
        return True

    def _refresh_entry(self, query: TimeRangeQuery, entry: _CacheEntry) -> Iterator[bool]:
        with self._store.begin_read() as connection:
            version = _read_store_version(connection)
        try:
            for has_progressed in entry.shared.refresh_results():
                entry.analysis = entry.shared.analysis or entry.analysis
                yield has_progressed
            analysis = entry.shared.analysis
        except UNAVAILABLE_ERRORS:
            # A read-only store cannot keep results, but can still be analyzed.
            with self._store.begin_read() as connection:
                analysis = analyze_fleet(connection, query.parse())
        entry.analysis, entry.version, entry.error = analysis, version, None


def _read_store_version(connection: Connection) -> _StoreVersion:
    query = select(
        func.count(),
        func.count(gateways.c.retired_s) + select(func.count(streams.c.retired_s)).scalar_subquery(),
        func.sum(gateways.c.month_bytes),
        select(func.max(commands.c.answered_s)).scalar_subquery(),
        select(func.max(group_mode_names.c.named_s)).scalar_subquery(),
        select(func.count(streams.c.id)).scalar_subquery(),
    )
    return _StoreVersion(*connection.execute(query).one())
