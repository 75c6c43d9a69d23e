"""Reconciles each stream's settings with what its gateway was last sent, and records the results.

A stream has one delivery: a `configure` command with all of its settings. It is replaced when they change,
and when the agent restarts, since its state, its settings file or its release may then have changed.
"""

import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sqlalchemy import Connection, Row, Select, func, select

from collector.store.database import Store, build_upsert
from collector.store.schema import gateways, settings, settings_deliveries, streams
from collector.store.settings import Scope, SettingsTables, compute_group_id, read_settings, resolve_settings
from transport.protocol.messages import Command

_deliveries = settings_deliveries.c


def select_stream_deliveries() -> Select[*tuple[Any, ...]]:
    """Select every stream with its gateway's state, and its delivery, whose columns are null if none."""
    return (
        select(*streams.c["id", "gateway", "device", "group_id"], *gateways.c["online", "inventory"])
        .add_columns(gateways.c.run.label("current_run"), settings_deliveries)
        .join_from(streams, gateways, gateways.c.name == streams.c.gateway)
        .outerjoin(settings_deliveries, _deliveries.stream_id == streams.c.id)
        .order_by(streams.c.gateway, streams.c.device)
    )


def get_home_group_id(row: Row[Any]) -> str:
    """Return the group that a row of `select_stream_deliveries` is in without a remote `group`."""
    is_moved = (row.settings or {}).get("group") or row.group_id == row.assigned_group_id
    return str(row.home_group_id if is_moved else row.group_id)


def reconcile_settings(store: Store, names: Collection[str] | None, now_s: float) -> set[str]:
    """Replace the outdated deliveries of the gateways in `names`, or of all. Return those that had any."""
    with store.begin_read() as connection:
        outdated = {gateway for gateway, _ in _plan_deliveries(connection, names, now_s)}
    if not outdated:
        return outdated
    with store.begin_write() as connection:
        locks = select(gateways.c.name).where(gateways.c.name.in_(outdated)).order_by(gateways.c.name)
        connection.execute(locks.with_for_update()).all()
        if rows := [row for _, row in _plan_deliveries(connection, outdated, now_s)]:
            insert = build_upsert(connection, settings_deliveries)
            updates = {name: insert.excluded[name] for name in rows[0]}
            connection.execute(insert.on_conflict_do_update(index_elements=["stream_id"], set_=updates), rows)
    return outdated


def read_settings_version(store: Store) -> tuple[object, ...]:
    """Return a value that changes with any table of settings, which another process may have written."""
    with store.begin_read() as connection:
        return tuple(connection.execute(select(func.count(), func.max(settings.c.updated_s))).one())


def read_pending_deliveries(
    connection: Connection, names: Collection[str] | None
) -> Iterator[tuple[str, Command]]:
    """Yield the gateway and the command of each pending delivery to `names`, or to all if None."""
    query = (
        select(*streams.c["gateway", "device"], *_deliveries["command_id", "settings"])
        .join_from(settings_deliveries, streams, _deliveries.stream_id == streams.c.id)
        .where(_deliveries.answered_s.is_(None))
        .order_by(_deliveries.command_id)
    )
    for row in connection.execute(
        query if names is None else query.where(streams.c.gateway.in_(names))
    ).all():
        yield row.gateway, Command(row.command_id, "configure", row.device, settings=row.settings)


def store_delivery_results(
    connection: Connection, gateway: str, results: Mapping[str, str | None], now_s: float
) -> None:
    for _, command in list(read_pending_deliveries(connection, [gateway])):
        if command.id in results:
            update = settings_deliveries.update().filter_by(command_id=command.id)
            connection.execute(update.values(answered_s=now_s, refusal=results[command.id]))


def _plan_deliveries(
    connection: Connection, names: Collection[str] | None, now_s: float
) -> Iterator[tuple[str, dict[str, Any]]]:
    tables, query = read_settings(connection, names), select_stream_deliveries()
    if not tables:
        query = query.where(_deliveries.stream_id.is_not(None))
    for row in connection.execute(
        query if names is None else query.where(streams.c.gateway.in_(names))
    ).all():
        table, error = _resolve_row(tables, row)
        previous = {} if row.stream_id is None else row.settings
        if table == previous and (not table or row.run == row.current_run):
            continue
        group = (table or {}).get("group")
        yield (
            row.gateway,
            {
                "stream_id": row.id,
                "command_id": uuid.uuid7().hex,
                "run": row.current_run,
                "settings": table,
                "home_group_id": get_home_group_id(row),
                "assigned_group_id": compute_group_id(group) if group else row.assigned_group_id,
                "issued_s": now_s,
                "answered_s": now_s if error else None,
                "refusal": error,
            },
        )


def _resolve_row(tables: SettingsTables, row: Row[Any]) -> tuple[dict[str, Any] | None, str | None]:
    """Return the settings of the stream in `row`, or else why they cannot be sent."""
    try:
        resolved = resolve_settings(tables, Scope.for_stream(row.gateway, row.device), get_home_group_id(row))
    except ValueError as error:
        return None, f"together with its group's, {error}"
    return resolved.to_table(), None
