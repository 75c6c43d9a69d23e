"""The settings of a stream or a group, with the state of their delivery to each stream."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from sqlalchemy import Connection, Row, select

from collector.store.queries import read_streams
from collector.store.schema import settings, settings_deliveries, streams
from collector.store.settings import Scope, SettingsTables, compute_group_id, read_settings, resolve_inherited
from collector.store.settings_delivery import get_home_group_id, select_stream_deliveries
from transport.protocol.stream_settings import RemoteSettings

UNSUPPORTED_MESSAGE = "its gateway has sent no status that supports this; upgrade its agent"


class SettingsDelivery(msgspec.Struct):
    stream_id: int
    gateway: str
    device: str | None
    state: Literal["pending", "applied", "refused"]
    detail: str | None
    """Why it is pending or refused. After a refusal, the stream's earlier settings stay in force."""
    since_s: float


class SettingsDetail(msgspec.Struct):
    settings: RemoteSettings
    """The table of this stream or group."""
    inherited: RemoteSettings
    """What a stream gets from its group, unless `settings` overrides it."""
    deliveries: list[SettingsDelivery]
    """One for each of its streams that has ever had settings."""


class SettingsTable(msgspec.Struct):
    kind: Literal["groups", "streams"]
    name: str
    """Its key in a TOML file: a group's name or id, or GATEWAY/DEVICE."""
    settings: RemoteSettings
    deliveries: list[SettingsDelivery]
    """Empty if no stream matches it."""
    channels: tuple[str, ...] = ()
    """Those of one of its streams, which describe a group that has no name."""


def build_settings_view(connection: Connection, scope: Scope) -> SettingsDetail:
    tables, query = read_settings(connection, [scope.gateway]), select_stream_deliveries()
    # A group's view has only deliveries, which most of its streams lack.
    has_delivery = settings_deliveries.c.stream_id.is_not(None)
    query = query.where(streams.c.gateway == scope.gateway if scope.gateway else has_delivery)
    rows = [row for row in connection.execute(query).all() if scope in _list_scopes(row)]
    inherited = _try_resolve_inherited(tables, scope, rows[0]) if scope.gateway and rows else RemoteSettings()
    return SettingsDetail(tables.get(scope, RemoteSettings()), inherited, _summarize_deliveries(rows))


def list_settings_tables(connection: Connection) -> dict[Scope, SettingsTable]:
    """Return every table of settings, those of groups first."""
    tables = read_settings(connection)
    rows: dict[Scope, list[Row[Any]]] = {scope: [] for scope in tables}
    for row in connection.execute(select_stream_deliveries()).all() if tables else ():
        for scope in _list_scopes(row) & tables.keys():
            rows[scope].append(row)
    members = read_streams(connection, streams.c.id.in_([each[0].id for each in rows.values() if each]))
    names = [*(stream.metadata.group for stream in members), *(table.group for table in tables.values())]
    names += connection.execute(select(settings.c.group_name)).scalars()
    channels = {stream.id: stream.metadata.channels for stream in members}
    group_names = {compute_group_id(name): name for name in names if name}
    return {
        scope: SettingsTable(
            "streams" if scope.gateway else "groups",
            "/".join(filter(None, scope)) if scope.gateway else group_names.get(scope.key, scope.key),
            table,
            _summarize_deliveries(rows[scope]),
            channels[rows[scope][0].id] if rows[scope] else (),
        )
        for scope, table in tables.items()
    }


def _list_scopes(row: Row[Any]) -> set[Scope]:
    """Return the scopes that the stream in `row` is in, was in before a remote `group`, or is joining."""
    assigned_id = row.assigned_group_id if (row.settings or {}).get("group") else row.group_id
    group_ids = row.group_id, get_home_group_id(row), assigned_id
    return {Scope.for_stream(row.gateway, row.device), *(Scope("", group_id) for group_id in group_ids)}


def _try_resolve_inherited(tables: SettingsTables, scope: Scope, row: Row[Any]) -> RemoteSettings:
    try:
        return resolve_inherited(tables, scope, get_home_group_id(row))
    except ValueError:  # The stream's delivery has the reason.
        return RemoteSettings()


def _summarize_deliveries(rows: Iterable[Row[Any]]) -> list[SettingsDelivery]:
    deliveries = []
    for row in rows:
        stream = row.id, row.gateway, row.device
        if row.answered_s is not None:
            state: Literal["applied", "refused"] = "applied" if row.refusal is None else "refused"
            deliveries.append(SettingsDelivery(*stream, state, row.refusal, row.answered_s))
        elif row.stream_id is not None:
            detail = "waiting for its gateway" if row.online else "its gateway is offline"
            detail = UNSUPPORTED_MESSAGE if row.inventory is None else detail
            deliveries.append(SettingsDelivery(*stream, "pending", detail, row.issued_s))
    return deliveries
