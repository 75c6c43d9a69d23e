"""The time range of a page: what was requested, what is analyzed, and what the readings really cover."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlencode

from sqlalchemy import ColumnElement

from collector.analysis.fleet_analysis import FleetAnalysis
from collector.store.queries import find_enclosing_range
from collector.time_range import TimeRange, TimeRangeQuery
from collector.web.context import RequestContext
from transport.errors import UserError
from transport.protocol.messages import to_datetime

# After this timeout a page renders without the analysis, and a later poll fills it in.
_ANALYSIS_TIMEOUT_S = 0.4
# A page points out readings beyond the requested range if they add this fraction to its duration.
_MIN_EXCESS_FRACTION = 0.25


class _Period(Protocol):
    @property
    def start_s(self) -> float: ...
    @property
    def end_s(self) -> float: ...


class Coverage(NamedTuple):
    requested: TimeRange
    is_past: bool
    start_s: float | None = None
    """With `end_s`, the bounds of the readings that the page shows, or None if there are none."""
    end_s: float | None = None
    is_wider: bool = False


class PageRange(NamedTuple):
    requested: TimeRange
    query: TimeRangeQuery
    """The range of `analysis`."""
    analysis: FleetAnalysis
    """Empty unless `is_ready`."""
    is_ready: bool
    now_s: float

    def compute_coverage(self, periods: Sequence[_Period]) -> Coverage:
        requested = self.requested
        is_past = requested.until_s is not None and requested.until_s < self.now_s
        if not periods:
            return Coverage(requested, is_past)
        start_s, end_s = min(period.start_s for period in periods), max(period.end_s for period in periods)
        since_s = start_s if requested.since_s is None else requested.since_s
        until_s = end_s if requested.until_s is None else requested.until_s
        excess_s = max(0.0, since_s - start_s) + max(0.0, end_s - until_s)
        is_wider = excess_s > _MIN_EXCESS_FRACTION * max(0.0, until_s - since_s)
        return Coverage(requested, is_past, start_s, end_s, is_wider)

    def build_variables(self, periods: Sequence[_Period]) -> dict[str, Any]:
        """Return the template variables for a page that shows the readings of `periods`."""
        coverage, api_suffix = self.compute_coverage(periods), format_query_suffix(self.query)
        return {"coverage": coverage, "api_suffix": api_suffix, "is_ready": self.is_ready}


def load_page_range(
    context: RequestContext, query: TimeRangeQuery, *conditions: ColumnElement[bool]
) -> PageRange:
    """Poll the analysis of `query`, widened if the streams that match `conditions` need it."""
    requested = query.parse()
    with context.store.begin_read() as connection:
        if enclosing := find_enclosing_range(connection, requested, *conditions):
            since_s, until_s = enclosing
            query = TimeRangeQuery(
                to_datetime(math.floor(since_s)).isoformat(), to_datetime(math.ceil(until_s)).isoformat()
            )
    analysis = context.cache.get_analysis(query, timeout_s=_ANALYSIS_TIMEOUT_S)
    return PageRange(
        requested, query, analysis or FleetAnalysis(query.parse()), analysis is not None, context.now_s
    )


def format_query_suffix(query: TimeRangeQuery) -> str:
    query_string = urlencode(
        {name: text for name, text in (("since", query.since), ("until", query.until)) if text}
    )
    return query_string and f"?{query_string}"


def parse_absolute_bounds(context: RequestContext) -> dict[str, float | None]:
    """Return, in Unix seconds by parameter name, the valid bounds that do not move with time."""
    bounds_s = {}
    for names in (("since", "until"), ("before_since", "before_until")):
        with contextlib.suppress(UserError):
            texts = [context.get_parameter(name) for name in names]
            now, later = (TimeRange.parse(*texts, now_s=context.now_s + delay_s) for delay_s in (0, 1))
            if now.since_s == later.since_s:
                bounds_s[names[0]] = now.since_s
            if now.until_s == later.until_s:
                bounds_s[names[1]] = now.until_s
    return bounds_s
