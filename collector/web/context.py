"""The per-request context, with the parameter parsing and lookups that the pages and the API share."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from starlette.exceptions import HTTPException
from starlette.requests import Request

from collector.alerts import AlertDestination, read_delivery_error
from collector.analysis.cache import AnalysisCache
from collector.analysis.fleet_analysis import FleetAnalysis, GroupAnalysis
from collector.store import Store
from collector.store.database import UNAVAILABLE_ERRORS
from collector.store.queries import StoredStream, read_streams
from collector.store.schema import streams
from collector.subscriber import Subscriber
from collector.time_range import TimeRangeQuery
from collector.web.stream_metrics import StreamMetrics

_MAX_STREAM_ID = 2**63 - 1


class GatewayNotFoundError(HTTPException):
    def __init__(self) -> None:
        super().__init__(404, "There is no such gateway. It may have been deleted.")


@dataclass(frozen=True, slots=True)
class Services:
    """The long-lived dependencies of the request handlers."""

    store: Store
    cache: AnalysisCache
    subscriber: Subscriber
    destinations: Sequence[AlertDestination]
    """Where alerts go, apart from MQTT."""
    stream_metrics: StreamMetrics


@dataclass(frozen=True, slots=True)
class RequestContext:
    request: Request
    store: Store
    cache: AnalysisCache
    subscriber: Subscriber
    destinations: Sequence[AlertDestination]
    stream_metrics: StreamMetrics
    now_s: float

    @classmethod
    def from_request(cls, request: Request) -> Self:
        services: Services = request.app.state.services
        return cls(
            request,
            services.store,
            services.cache,
            services.subscriber,
            services.destinations,
            services.stream_metrics,
            time.time(),
        )

    def get_parameter(self, name: str) -> str | None:
        """Return query parameter `name`, or None if it is missing or empty."""
        return self.request.query_params.get(name) or None

    @property
    def range_query(self) -> TimeRangeQuery:
        return TimeRangeQuery(self.get_parameter("since"), self.get_parameter("until"))

    def get_before_query(self, query: TimeRangeQuery) -> TimeRangeQuery:
        """Return the range from `before_since` and `before_until`, or by default the one before `query`."""
        explicit = TimeRangeQuery(self.get_parameter("before_since"), self.get_parameter("before_until"))
        return explicit if any(explicit) else query._replace(is_previous=True)

    @property
    def gateway_name(self) -> str:
        """The `name` path parameter. Raises `GatewayNotFoundError` if it has unprintable characters."""
        name: str = self.request.path_params["name"]
        if not name.isprintable():
            raise GatewayNotFoundError
        return name

    def wait_for_analysis(self, query: TimeRangeQuery | None = None) -> FleetAnalysis:
        """Return the analysis of `query`, by default `range_query`, blocking until any refresh completes."""
        analysis = self.cache.get_analysis(query or self.range_query, timeout_s=None)
        assert analysis is not None
        return analysis

    def get_group(self, analysis: FleetAnalysis) -> GroupAnalysis:
        """Return the group of `analysis` that the `group` path parameter names, or raise HTTP 404."""
        if group := analysis.groups.get(self.request.path_params["group"]):
            return group
        raise HTTPException(404, "No such group has readings in this range.")

    def read_delivery_errors(self) -> dict[str, str]:
        """Return why alerts do not reach each failing destination, by name; nothing if the store is down."""
        if self.destinations:
            with contextlib.suppress(*UNAVAILABLE_ERRORS), self.store.begin_read() as connection:
                names = (destination.name for destination in self.destinations)
                return {name: error for name in names if (error := read_delivery_error(connection, name))}
        return {}

    def read_stream(self) -> StoredStream:
        """Return the stream that the `id` path parameter names, or raise HTTP 404."""
        stream_id = min(self.request.path_params["id"], _MAX_STREAM_ID)
        with self.store.begin_read() as connection:
            for stream in read_streams(connection, streams.c.id == stream_id):
                return stream
        raise HTTPException(404, "There is no such stream. Its gateway may have been deleted.")
