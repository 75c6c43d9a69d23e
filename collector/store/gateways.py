"""Per-gateway writes: row locks, statuses, retirement, deletion and the command queue."""

import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import msgspec
from sqlalchemy import Connection, literal, select

from collector.store import schema
from collector.store.database import Store, build_upsert, fetch_dicts
from collector.store.queries import IS_OPEN_EVENT, StoredStream, read_events, read_streams
from collector.store.schema import commands, events, gateways, streams, withdrawn_alerts
from collector.store.settings_delivery import read_pending_deliveries, store_delivery_results
from collector.store.stream_changes import delete_streams, rename_stream
from collector.time_range import TimeRange
from summaries.units import DAY_S
from transport.limits import MAX_COMMANDS, MAX_PAYLOAD_STREAMS_BYTES
from transport.protocol.messages import Command, CommandResults, Inventory, Status, encode_message

_COMMAND_RESULT_RETENTION_S = 7 * DAY_S


class IssuedCommand(msgspec.Struct):
    gateway: str
    command: Command
    issued_s: float
    answered_s: float | None = None
    refusal: str | None = None
    """The gateway's error message, if it rejected the command."""

    @property
    def target(self) -> tuple[object, ...]:
        """What the command acts on. A later command with an equal target supersedes it."""
        command = self.command
        return self.gateway, command.device, command.action, command.mode, command.event, command.channel


def lock_gateways(connection: Connection, names: Collection[str]) -> dict[str, dict[str, Any]]:
    """Insert any missing gateways, and return their rows by name, locked in name order to avoid deadlock."""
    query = select(gateways).where(gateways.c.name.in_(names)).order_by(gateways.c.name).with_for_update()
    existing = connection.scalars(select(gateways.c.name).where(gateways.c.name.in_(names))).all()
    if missing := sorted(set(names).difference(existing)):
        insert = build_upsert(connection, gateways).on_conflict_do_nothing()
        connection.execute(insert, [{"name": name} for name in missing])
    return {row["name"]: row for row in fetch_dicts(connection, query)}


def store_statuses(store: Store, statuses: Sequence[tuple[str, Status]], now_s: float) -> None:
    """Store the last of `statuses` for each gateway.

    An offline status creates no gateway, because a retained last will would recreate a deleted one.
    """
    latest = dict(statuses)
    with store.begin_write() as connection:
        existing = connection.execute(select(gateways.c.name).where(gateways.c.name.in_(latest))).scalars()
        names = set(existing).union(name for name, status in statuses if status.online)
        for name, row in lock_gateways(connection, names).items():
            status = latest[name]
            values: dict[str, object] = {
                "online": status.online,
                "stopped": status.stopped,
                "problems": status.problems,
            }
            if status.online or status.stopped:  # A last will has no inventory, and may be of an earlier run.
                values |= {"run": status.run, "inventory": msgspec.to_builtins(status.inventory)}
                if values["inventory"] != row["inventory"]:
                    values["inventory_s"] = now_s
            if row["online"] != status.online:
                values["status_s"] = now_s
            if any(row[column] != value for column, value in values.items()):
                connection.execute(gateways.update().where(gateways.c.name == name), values)


def read_inventory(connection: Connection, name: str) -> Inventory | None:
    stored = connection.execute(select(gateways.c.inventory).filter_by(name=name)).scalar()
    return None if stored is None else msgspec.convert(stored, Inventory)


def set_retired(store: Store, name: str, retired_s: float | None) -> bool:
    """Retire gateway `name`, or restore it if `retired_s` is None. Return False if it does not exist."""
    with store.begin_write() as connection:
        gateway = connection.execute(select(gateways).filter_by(name=name).with_for_update()).first()
        if gateway is None:
            return False
        if retired_s is not None:
            _withdraw_alerts(connection, name, "Retired")
        elif gateway.retired_s is not None:
            # Alert again for the events that are still open.
            is_open = events.c.stream_id.in_(select(streams.c.id).filter_by(gateway=name)) & IS_OPEN_EVENT
            connection.execute(events.update().where(is_open).values(news_s=gateway.retired_s))
        connection.execute(gateways.update().filter_by(name=name).values(retired_s=retired_s))
    return True


def delete_gateway(store: Store, name: str) -> bool:
    """Delete gateway `name` and all its data. Return False if it does not exist."""
    with store.begin_write() as connection:
        _withdraw_alerts(connection, name, "Deleted")
        if not connection.execute(gateways.delete().where(gateways.c.name == name)).rowcount:
            return False
        delete_streams(connection, name)
        for table in (schema.runs, schema.stream_receipts, schema.quarantine, schema.settings, commands):
            connection.execute(table.delete().where(table.c.gateway == name))
    return True


def set_stream_retired(store: Store, stream: StoredStream, retired_s: float | None) -> None:
    """Retire `stream`, or restore it if `retired_s` is None."""
    with store.begin_write() as connection:
        lock_gateways(connection, [stream.gateway])
        if retired_s is not None:
            _withdraw_alerts(connection, stream.gateway, "Retired", stream.id)
        elif stream.retired_s is not None:
            is_open = (events.c.stream_id == stream.id) & IS_OPEN_EVENT
            connection.execute(events.update().where(is_open).values(news_s=stream.retired_s))
        connection.execute(streams.update().filter_by(id=stream.id).values(retired_s=retired_s))


def delete_stream(store: Store, stream: StoredStream) -> None:
    with store.begin_write() as connection:
        lock_gateways(connection, [stream.gateway])
        _withdraw_alerts(connection, stream.gateway, "Deleted", stream.id)
        delete_streams(connection, stream.gateway, stream.id)


def _withdraw_alerts(connection: Connection, name: str, reason: str, stream_id: int | None = None) -> None:
    """Queue a "cleared" item for each open alert of gateway `name`, or of its stream, unless retired."""
    in_service = select(gateways).filter_by(name=name, retired_s=None).with_for_update()
    gateway = connection.execute(in_service).first()
    if gateway is None:
        return
    if gateway.told_offline and stream_id is None:
        connection.execute(withdrawn_alerts.insert().values(gateway=name, reason=reason))
        connection.execute(gateways.update().filter_by(name=name).values(told_offline=False))
    # A gateway with no status is a replayed log, whose old events raised no alerts.
    if gateway.online is not None:
        # The last alert of an event said "raised" if it is open with no pending change, or cleared with one.
        is_alerted = (events.c.news_s.is_(None) == IS_OPEN_EVENT) & ~events.c.muted
        alerted = (
            select(streams.c.gateway, streams.c.device, events.c.event, literal(reason))
            .join(events, events.c.stream_id == streams.c.id)
            .where(streams.c.gateway == name, streams.c.retired_s.is_(None), is_alerted)
        )
        if stream_id is not None:
            alerted = alerted.where(streams.c.id == stream_id)
        columns = ["gateway", "device", "event", "reason"]
        connection.execute(withdrawn_alerts.insert().from_select(columns, alerted))


def create_command(**fields: Any) -> Command:
    """Return a command with a new UUIDv7 id. Raises `msgspec.ValidationError` if `fields` are invalid."""
    return msgspec.convert({"id": uuid.uuid7().hex, **fields}, Command)


def enqueue_commands(
    store: Store, gateway_commands: Iterable[tuple[str, Command]], now_s: float
) -> list[IssuedCommand]:
    """Store each (gateway, command) pair. It is pending until `store_command_results` gets its result.

    A command that repeats a pending one is not stored, and the pending one is returned in its stead.
    """
    requested = [IssuedCommand(gateway, command, now_s) for gateway, command in gateway_commands]
    with store.begin_write() as connection:
        lock_gateways(connection, {issued.gateway for issued in requested})
        is_expired = commands.c.answered_s < now_s - _COMMAND_RESULT_RETENTION_S
        connection.execute(commands.delete().where(is_expired))
        return [
            _find_pending_duplicate(connection, issued) or _insert_command(connection, issued)
            for issued in requested
        ]


def _find_pending_duplicate(connection: Connection, issued: IssuedCommand) -> IssuedCommand | None:
    for latest in read_commands(connection, issued.gateway):
        if latest.target == issued.target:
            return (
                latest if latest.answered_s is None and latest.command.name == issued.command.name else None
            )
    return None


def _insert_command(connection: Connection, issued: IssuedCommand) -> IssuedCommand:
    command = issued.command
    row = {"id": command.id, "gateway": issued.gateway, "command": msgspec.msgpack.encode(command)}
    connection.execute(commands.insert(), row | {"issued_s": issued.issued_s})
    if command.action == "mute_event":
        # Mute it in the store at once, because the gateway may never reconnect.
        stream_ids = select(streams.c.id).filter_by(gateway=issued.gateway, device=command.device)
        is_target = events.c.stream_id.in_(stream_ids) & (events.c.id == command.event)
        connection.execute(events.update().where(is_target).values(muted=True))
    return issued


def read_pending_commands(store: Store, names: Collection[str] | None) -> dict[str, list[Command]]:
    """Return the oldest pending commands that fit in a message, for each gateway in `names`, or all if None.

    A command that a gateway does not support stays pending, since it would reject the whole message.
    """
    query = select(commands.c.gateway, commands.c.command).where(commands.c.answered_s.is_(None))
    if names is not None:
        query = query.where(commands.c.gateway.in_(names))
    pending = defaultdict(list)
    with store.begin_read() as connection:
        for gateway, encoded in connection.execute(query.order_by(commands.c.id)).all():
            pending[gateway].append(msgspec.msgpack.decode(encoded, type=Command))
        for gateway, command in read_pending_deliveries(connection, names):
            pending[gateway].append(command)
        selected = {
            gateway: _select_commands(queue, read_inventory(connection, gateway))
            for gateway, queue in pending.items()
        }
    return {gateway: queue for gateway, queue in selected.items() if queue}


def _select_commands(queue: Sequence[Command], inventory: Inventory | None) -> list[Command]:
    supported = [command for command in queue if command.is_supported_by(inventory)][:MAX_COMMANDS]
    totals_bytes = accumulate(len(encode_message(command)) for command in supported)
    return supported[: sum(total <= MAX_PAYLOAD_STREAMS_BYTES for total in totals_bytes)]


def read_commands(connection: Connection, gateway: str | None) -> list[IssuedCommand]:
    """Return the pending and completed commands of `gateway`, or of all if None, newest first."""
    query = select(commands) if gateway is None else select(commands).filter_by(gateway=gateway)
    rows = connection.execute(query.order_by(commands.c.id.desc()))
    return [
        IssuedCommand(
            row.gateway,
            msgspec.msgpack.decode(row.command, type=Command),
            row.issued_s,
            row.answered_s,
            row.refusal,
        )
        for row in rows
    ]


def store_command_results(store: Store, gateway: str, message: CommandResults, now_s: float) -> None:
    """Complete each pending command of `gateway` that has a result in `message`."""
    with store.begin_write() as connection:
        # The lock comes first, because two collectors can receive results for the same command.
        connection.execute(select(gateways.c.name).filter_by(name=gateway).with_for_update()).all()
        completed = [
            issued.command
            for issued in reversed(read_commands(connection, gateway))
            if issued.answered_s is None and issued.command.id in message.results
        ]
        store_delivery_results(connection, gateway, message.results, now_s)
        for command in completed:
            error = message.results[command.id]
            connection.execute(
                commands.update().filter_by(id=command.id).values(answered_s=now_s, refusal=error)
            )
            if command.action == "name_mode" and error is None:
                _rename_mode(connection, gateway, command)
            elif command.action == "rename" and error is None:
                rename_stream(connection, gateway, command.device, command.name or "", now_s)
            elif command.action in ("accept_mode", "accept_event") and error is None:
                _mark_event_accepted(connection, gateway, command, now_s)


def _mark_event_accepted(connection: Connection, gateway: str, command: Command, now_s: float) -> None:
    """Mark the event of `command`, or the latest one of its mode. A released gateway reports only a clear."""
    conditions = streams.c.gateway == gateway, streams.c.device == command.device
    for stored in read_events(connection, TimeRange(), *conditions, limit=None):
        event = stored.event
        if event.mode == command.mode if command.event is None else event.id == command.event:
            update = events.update().filter_by(stream_id=stored.stream_id, id=event.id)
            connection.execute(update.values(accepted_s=now_s))
            return


def _rename_mode(connection: Connection, gateway: str, command: Command) -> None:
    """Apply a `name_mode` command to the stored metadata, because the next report can take a day."""
    for stream in read_streams(connection, streams.c.gateway == gateway, streams.c.device == command.device):
        metadata = stream.metadata
        metadata.modes, metadata.earlier_modes = (
            tuple(replace(mode, name=command.name) if mode.id == command.mode else mode for mode in modes)
            for modes in (metadata.modes, metadata.earlier_modes)
        )
        connection.execute(streams.update().filter_by(id=stream.id).values(profile=metadata.to_bytes()))
