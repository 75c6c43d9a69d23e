"""The settings that users have set for streams and groups, and how they combine for one stream."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, Self

import msgspec
from sqlalchemy import Connection, select

from collector.store.database import Store, build_upsert
from collector.store.queries import StreamMetadata
from collector.store.schema import settings
from transport.errors import UserError
from transport.limits import MAX_WIRE_NAME_CHARS
from transport.protocol.stream_settings import RemoteSettings
from transport.protocol.topics import validate_gateway_name

_ADVISORY_LOCK_KEY = 0x73657474
_GROUP_ID_PATTERN = re.compile(r"[0-9a-f]{12}")


class Scope(NamedTuple):
    """The stream or group that a table of settings is for. Neither need exist yet."""

    gateway: str
    """Empty for a group."""
    key: str
    """The group's id, or the device, which is empty for an unnamed one."""

    @classmethod
    def for_stream(cls, gateway: str, device: str | None) -> Self:
        return cls(gateway, device or "")

    @classmethod
    def for_group(cls, name_or_id: str) -> Self:
        """Return the scope of a group's id, or of the name that the `group` setting gives it."""
        return cls(
            "", name_or_id if _GROUP_ID_PATTERN.fullmatch(name_or_id) else compute_group_id(name_or_id)
        )

    @classmethod
    def parse_stream(cls, text: str) -> Self:
        """Parse "GATEWAY/DEVICE", or "GATEWAY" for an unnamed device. Raises UserError if it is invalid."""
        gateway, _, device = text.partition("/")
        if "\0" in device or len(device) > MAX_WIRE_NAME_CHARS:
            raise UserError(f"{text!r:.80} is not a stream. Write it like pump-7/motor.")
        return cls(validate_gateway_name(gateway), device)


type SettingsTables = Mapping[Scope, RemoteSettings]


def compute_group_id(name: str) -> str:
    return StreamMetadata(group=name).signature


def read_settings(
    connection: Connection, gateways: Collection[str] | None = None
) -> dict[Scope, RemoteSettings]:
    """Return the tables of all groups, and of the streams of `gateways`, or of all streams if None."""
    query = select(settings).order_by(settings.c.gateway, settings.c.key)
    if gateways is not None:
        query = query.where(settings.c.gateway.in_(["", *gateways]))
    return {
        Scope(row.gateway, row.key): msgspec.convert(row.settings, RemoteSettings)
        for row in connection.execute(query).all()
    }


def update_settings(
    store: Store,
    compute_changes: Callable[[SettingsTables], SettingsTables],
    now_s: float,
    group_names: Iterable[str] = (),
) -> SettingsTables:
    """Store the tables that `compute_changes` returns for the current ones, in one transaction.

    An empty table is deleted. A group keeps the one of `group_names` that its id comes from.

    Returns:
        The tables that have changed.
    """
    names = {Scope("", compute_group_id(name)): name for name in group_names if name.isprintable()}
    with store.begin_write() as connection:
        store.acquire_advisory_lock(connection, _ADVISORY_LOCK_KEY)
        current = read_settings(connection)
        changes = select_changes(current, compute_changes(current))
        for scope, table in changes.items():
            if table.is_empty:
                connection.execute(settings.delete().filter_by(**scope._asdict()))
                continue
            values = {"settings": table.to_table(), "updated_s": now_s}
            values |= {"group_name": names[scope]} if scope in names else {}
            insert = build_upsert(connection, settings).values(**scope._asdict(), **values)
            connection.execute(insert.on_conflict_do_update(index_elements=Scope._fields, set_=values))
    return changes


def select_changes(current: SettingsTables, requested: SettingsTables) -> SettingsTables:
    return {
        scope: table for scope, table in requested.items() if table != current.get(scope, RemoteSettings())
    }


def resolve_inherited(tables: SettingsTables, stream: Scope, home_group_id: str) -> RemoteSettings:
    """Return what `stream` inherits from the group that its own table names, or else `home_group_id`.

    A group's table can itself set `group`. Its streams then keep that table, beneath the other group's.

    Raises:
        ValueError: The tables together exceed the size limit.
    """
    own_group = tables.get(stream, RemoteSettings()).group
    group_id = home_group_id if own_group is None else compute_group_id(own_group)
    merged, visited_ids = RemoteSettings(), set()
    while group_id not in visited_ids and (table := tables.get(Scope("", group_id))):
        visited_ids.add(group_id)
        merged = merged.merge_overrides(table)
        group_id = group_id if table.group is None else compute_group_id(table.group)
    return merged


def resolve_settings(tables: SettingsTables, stream: Scope, home_group_id: str) -> RemoteSettings:
    """Return the result of `resolve_inherited`, overridden by the table of `stream`."""
    inherited = resolve_inherited(tables, stream, home_group_id)
    merged = inherited.merge_overrides(tables.get(stream, RemoteSettings()))
    return msgspec.structs.replace(merged, group=inherited.group or merged.group)
