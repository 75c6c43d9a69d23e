"""The JSON API: its handlers, its route table, and the OpenAPI document generated from them.

A handler's type hints and docstring are its OpenAPI schemas and summary.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Annotated, Any, NamedTuple, get_type_hints

import msgspec
from sqlalchemy import select
from starlette.exceptions import HTTPException
from starlette.responses import Response

from collector.analysis.comparison import Comparison
from collector.analysis.fleet_analysis import GroupSummary
from collector.store.database import UNAVAILABLE_ERRORS
from collector.store.gateways import (
    IssuedCommand,
    create_command,
    delete_gateway,
    set_retired,
)
from collector.store.mode_names import save_named_mode
from collector.store.queries import read_events, read_streams
from collector.store.schema import events, identity, streams
from collector.time_range import TimeRange
from collector.views.fleet import Fleet, GatewayDetail, build_fleet_view, build_gateway_view
from collector.views.stream import StreamDetail, build_stream_view
from collector.web import alert_destinations, exports, life_cycle_api, settings_api
from collector.web.auth import HEALTH_PATH
from collector.web.context import GatewayNotFoundError, RequestContext
from collector.web.life_cycle_api import Retirement, SuccessResponse, send_commands
from transport.protocol.messages import Action

_RANGE_PARAMETERS = ("since", "until")
_TIME_DESCRIPTION = (
    "A date, a date and time (UTC unless it has an offset), Unix seconds, or a time ago such as 7d."
)
_SCHEMA_PREFIX = "#/components/schemas/"
# Generated clients depend on the published schema names. These differ from the class names.
_SCHEMA_NAMES = frozendict(
    ChannelContribution="Blame",
    ErrorResponse="Problem",
    EventScope="Reach",
    Issue="Reason",
    QuarantinedReport="SetAside",
    SiteIssues="Attention",
    StreamStatus="StreamNow",
    SuccessResponse="Done",
)


class StreamCommand(msgspec.Struct, forbid_unknown_fields=True):
    action: Action
    mode: int | None = None
    name: str | None = None
    event: str | None = None
    channel: str | None = None
    """For relearn: the only channel to relearn."""


class ModeName(msgspec.Struct, forbid_unknown_fields=True):
    mode: int
    name: Annotated[str, msgspec.Meta(max_length=80)] | None

    def __post_init__(self) -> None:
        if self.name is not None and not self.name.isprintable():
            raise ValueError("a mode's name must be printable text")


class ErrorResponse(msgspec.Struct):
    error: str


class Health(msgspec.Struct):
    ok: bool
    store: bool
    broker: bool
    webhook: bool
    """False while alerts cannot be delivered to it or a `--notify` URL. This does not affect `ok`."""


def get_fleet(context: RequestContext) -> Fleet:
    """Return the sites with issues, the gateways, each group's modes and streams, and the events."""
    analysis = context.wait_for_analysis()
    with context.store.begin_read() as connection:
        return build_fleet_view(connection, analysis, context.now_s)


def get_group(context: RequestContext) -> GroupSummary:
    """Return one group's totals and modes, and the peer outlier score of each of its streams."""
    return context.get_group(context.wait_for_analysis()).summary


def get_stream(context: RequestContext) -> StreamDetail:
    """Return one stream's state, modes, usage, history, events and peer quantiles."""
    stream, analysis = context.read_stream(), context.wait_for_analysis()
    with context.store.begin_read() as connection:
        return build_stream_view(connection, analysis, stream)


def get_gateway(context: RequestContext) -> GatewayDetail:
    """Return one gateway's status, streams, commands and quarantined reports."""
    analysis = context.wait_for_analysis()
    with context.store.begin_read() as connection:
        if detail := build_gateway_view(connection, analysis, context.gateway_name, context.now_s):
            return detail
    raise GatewayNotFoundError


def get_comparison(context: RequestContext) -> Comparison:
    """Compare a time range with another, by default the preceding range of equal duration."""
    current, before_query = context.wait_for_analysis(), context.get_before_query(context.range_query)
    return context.cache.get_comparison(current, context.wait_for_analysis(before_query))


def get_health(context: RequestContext) -> Health:
    """Return status 200 if the store and the broker are usable, and otherwise 503. Needs no token."""
    try:
        with context.store.begin_read() as connection:
            connection.execute(select(identity))
        is_store_ok = context.subscriber.store_error is None
    except UNAVAILABLE_ERRORS:
        is_store_ok = False
    is_broker_ok = context.subscriber.broker_error is None
    return Health(is_store_ok and is_broker_ok, is_store_ok, is_broker_ok, not context.read_delivery_errors())


def send_stream_command(context: RequestContext, body: StreamCommand) -> list[IssuedCommand]:
    """Name a mode, accept a mode or an event, mute an event, or relearn. It waits for an offline gateway."""
    stream = context.read_stream()
    command = create_command(device=stream.device, **msgspec.structs.asdict(body))
    if command.action == "accept_event":
        # A gateway of release 0.1 would reject its whole command queue because of the unknown action.
        conditions = events.c.stream_id == stream.id, events.c.id == command.event
        with context.store.begin_read() as connection:
            matches = read_events(connection, TimeRange(), *conditions, limit=1)
        if not matches:
            raise HTTPException(404, "The stream has no such event.")
        if matches[0].event.started_s is None:
            raise HTTPException(409, "This event is from a gateway of release 0.1, which needs accept_mode.")
    return send_commands(context, [(stream.gateway, command)])


def name_group_mode(context: RequestContext, body: ModeName) -> list[IssuedCommand]:
    """Name a group's mode in the store, and on every gateway that has a matching mode."""
    group = get_group(context)
    mode = next((mode for mode in group.modes if mode.id == body.mode), None)
    if mode is None:
        raise HTTPException(409, "The group has no such mode in this range.")
    save_named_mode(context.store, group.id, replace(mode, name=body.name), context.now_s)
    mode_mappings = {stream.id: stream.own_modes for stream in group.streams if not stream.retired}
    with context.store.begin_read() as connection:
        members = read_streams(connection, streams.c.group_id == group.id)
    gateway_commands = [
        (
            stream.gateway,
            create_command(action="name_mode", device=stream.device, mode=own.id, name=body.name),
        )
        for stream in members
        for own in stream.metadata.modes
        if mode_mappings.get(stream.id, {}).get(own.id) == mode.id
    ]
    return send_commands(context, gateway_commands)


def retire_gateway(context: RequestContext, body: Retirement) -> SuccessResponse:
    """Retire a gateway, which keeps its history and disables its alerts, or restore it."""
    if not set_retired(context.store, context.gateway_name, context.now_s if body.retired else None):
        raise GatewayNotFoundError
    return SuccessResponse()


def remove_gateway(context: RequestContext) -> SuccessResponse:
    """Permanently delete a gateway and all its data."""
    if not delete_gateway(context.store, context.gateway_name):
        raise GatewayNotFoundError
    context.subscriber.publish_commands([], clear_names=[context.gateway_name])
    return SuccessResponse()


class Operation(NamedTuple):
    id: str
    """The published OpenAPI `operationId`."""
    method: str
    path: str
    handler: Callable[..., object]
    time_parameters: tuple[str, ...] = ()

    @property
    def body_type(self) -> Any:
        return get_type_hints(self.handler).get("body")

    @property
    def response_type(self) -> Any:
        return get_type_hints(self.handler)["return"]


_COMPARISON_PARAMETERS = (*_RANGE_PARAMETERS, "before_since", "before_until")
_STREAM_PATH = "/api/streams/{id:int}"
_GROUP_SETTINGS_PATH, _STREAM_SETTINGS_PATH = "/api/groups/{group}/settings", f"{_STREAM_PATH}/settings"
OPERATIONS = (
    Operation("get_fleet", "GET", "/api/fleet", get_fleet, _RANGE_PARAMETERS),
    Operation("get_comparison", "GET", "/api/compare", get_comparison, _COMPARISON_PARAMETERS),
    Operation("get_group", "GET", "/api/groups/{group}", get_group, _RANGE_PARAMETERS),
    Operation("name_group_mode", "POST", "/api/groups/{group}/names", name_group_mode, _RANGE_PARAMETERS),
    Operation("get_stream", "GET", _STREAM_PATH, get_stream, _RANGE_PARAMETERS),
    Operation("command_stream", "POST", f"{_STREAM_PATH}/commands", send_stream_command),
    Operation("retire_stream", "PATCH", _STREAM_PATH, life_cycle_api.retire_stream),
    Operation("remove_stream", "DELETE", _STREAM_PATH, life_cycle_api.remove_stream),
    Operation("rename_device", "POST", f"{_STREAM_PATH}/name", life_cycle_api.rename_device),
    Operation(
        "acknowledge_event", "POST", f"{_STREAM_PATH}/acknowledgements", life_cycle_api.add_acknowledgement
    ),
    Operation("list_settings", "GET", "/api/settings", settings_api.list_settings),
    Operation("get_group_settings", "GET", _GROUP_SETTINGS_PATH, settings_api.get_settings),
    Operation("replace_group_settings", "PUT", _GROUP_SETTINGS_PATH, settings_api.replace_settings),
    Operation("edit_group_settings", "POST", f"{_GROUP_SETTINGS_PATH}/edits", settings_api.edit_settings),
    Operation("get_stream_settings", "GET", _STREAM_SETTINGS_PATH, settings_api.get_settings),
    Operation("replace_stream_settings", "PUT", _STREAM_SETTINGS_PATH, settings_api.replace_settings),
    Operation("edit_stream_settings", "POST", f"{_STREAM_SETTINGS_PATH}/edits", settings_api.edit_settings),
    Operation("history_csv", "GET", f"{_STREAM_PATH}/history.csv", exports.export_history, _RANGE_PARAMETERS),
    Operation(
        "stream_usage_csv", "GET", f"{_STREAM_PATH}/usage.csv", exports.export_stream_usage, _RANGE_PARAMETERS
    ),
    Operation("get_gateway", "GET", "/api/gateways/{name}", get_gateway, _RANGE_PARAMETERS),
    Operation("retire_gateway", "PATCH", "/api/gateways/{name}", retire_gateway),
    Operation("remove_gateway", "DELETE", "/api/gateways/{name}", remove_gateway),
    Operation("streams_csv", "GET", "/api/streams.csv", exports.export_streams, _RANGE_PARAMETERS),
    Operation("usage_csv", "GET", "/api/usage.csv", exports.export_fleet_usage, _RANGE_PARAMETERS),
    Operation("events_csv", "GET", "/api/events.csv", exports.export_events, _RANGE_PARAMETERS),
    Operation("list_alert_destinations", "GET", "/api/alerts", alert_destinations.list_destinations),
    Operation("send_test_alert", "POST", "/api/alerts/test", alert_destinations.send_test_alert),
    Operation("metrics", "GET", "/metrics", exports.export_metrics),
    Operation("get_health", "GET", HEALTH_PATH, get_health),
)


def build_openapi_document() -> dict[str, Any]:
    hints = (hint for operation in OPERATIONS for hint in (operation.body_type, operation.response_type))
    types = [ErrorResponse, *(hint for hint in hints if hint not in (None, Response))]
    schemas, components = msgspec.json.schema_components(types, ref_template=_SCHEMA_PREFIX + "{name}")
    content = {
        hint: {"application/json": {"schema": _rename_schemas(schema)}}
        for hint, schema in zip(types, schemas, strict=True)
    }
    paths: dict[str, dict[str, Any]] = {}
    for operation in OPERATIONS:
        path_item = paths.setdefault(operation.path.replace(":int", ""), {})
        path_item[operation.method.lower()] = _describe_operation(operation, content)
    return {
        "openapi": "3.1.0",
        "info": {"title": "edgesketch collector", "version": version("edgesketch")},
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {
            "schemas": {_SCHEMA_NAMES.get(name, name): _rename_schemas(s) for name, s in components.items()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _rename_schemas(node: Any, key: str | None = None) -> Any:
    """Apply `_SCHEMA_NAMES` to every title and reference in the JSON Schema `node`, found under `key`."""
    match node:
        case dict():
            return {child_key: _rename_schemas(child, child_key) for child_key, child in node.items()}
        case list():
            return [_rename_schemas(child) for child in node]
        case str() if key in ("title", "$ref"):
            prefix, separator, name = node.rpartition("/")
            return prefix + separator + _SCHEMA_NAMES.get(name, name)
    return node


def _describe_operation(operation: Operation, content: dict[Any, Any]) -> dict[str, Any]:
    """Return the OpenAPI object for `operation`. `content` maps each body type to its media types."""
    path_parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "integer" if is_int else "string"}}
        for name, is_int in re.findall(r"\{(\w+)(:int)?\}", operation.path)
    ]
    query_parameters = [
        {"name": name, "in": "query", "description": _TIME_DESCRIPTION, "schema": {"type": "string"}}
        for name in operation.time_parameters
    ]
    text = {"text/csv" if operation.path.endswith(".csv") else "text/plain": {"schema": {"type": "string"}}}
    description: dict[str, Any] = {
        "operationId": operation.id,
        "summary": operation.handler.__doc__,
        "parameters": path_parameters + query_parameters,
        "responses": {
            "200": {"description": "Success.", "content": content.get(operation.response_type, text)},
            "default": {"description": "Error.", "content": content[ErrorResponse]},
        },
    }
    if operation.body_type:
        description["requestBody"] = {"required": True, "content": content[operation.body_type]}
    return description
