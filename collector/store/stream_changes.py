"""Changes to a stream's rows when it is renamed or deleted. The caller holds its gateway's lock."""

from collections.abc import Collection

from sqlalchemy import Connection, func, select

from collector.store import rollup, schema
from collector.store.schema import events, former_names, intervals, settings, settings_deliveries, streams
from collector.store.settings import Scope

# A report's times are rounded, and a device that is renamed at its source may report the same second twice.
_OVERLAP_TOLERANCE_S = 2.0


def is_successor(connection: Connection, stream_id: int, other_id: int) -> bool:
    """Return whether the readings of stream `other_id` began after those of `stream_id` had ended."""
    end_s, start_s = (
        connection.execute(
            select(bound).where(intervals.c.stream_id == key, intervals.c.readings > 0)
        ).scalar()
        for bound, key in (
            (func.max(intervals.c.end_s), stream_id),
            (func.min(intervals.c.start_s), other_id),
        )
    )
    return end_s is None or start_s is None or bool(start_s >= end_s - _OVERLAP_TOLERANCE_S)


def rename_stream(connection: Connection, gateway: str, device: str | None, name: str, now_s: float) -> None:
    """Give the stream of `device` the name `name`. It absorbs a stream that has reported under that name."""
    stream, successor = (
        connection.execute(select(streams).filter_by(gateway=gateway, device=each)).first()
        for each in (device, name)
    )
    if stream is None:
        return
    _delete_analyses(connection, [each.group_id for each in (stream, successor) if each])
    if successor:
        newest_s = max(stream.newest_s, successor.newest_s)
        pruned_s = max(stream.pruned_s, successor.pruned_s)
        rollup.merge_streams(connection, stream.id, successor.id, pruned_s)
        # An event that stayed open through the rename is in both, and the successor has its later version.
        successor_events = select(events.c.id).filter_by(stream_id=successor.id)
        is_repeated = (events.c.stream_id == stream.id) & events.c.id.in_(successor_events)
        for row in connection.execute(events.delete().where(is_repeated).returning(events)).all():
            update = events.update().filter_by(stream_id=successor.id, id=row.id)
            connection.execute(update.values(muted=row.muted, acknowledgements=row.acknowledgements))
        for table in (events, former_names):
            connection.execute(table.update().filter_by(stream_id=successor.id).values(stream_id=stream.id))
        connection.execute(settings_deliveries.delete().filter_by(stream_id=successor.id))
        connection.execute(streams.delete().filter_by(id=successor.id))
        connection.execute(
            streams.update().filter_by(id=stream.id).values(newest_s=newest_s, pruned_s=pruned_s)
        )
    connection.execute(streams.update().filter_by(id=stream.id).values(device=name))
    connection.execute(
        former_names.insert().values(gateway=gateway, device=device, stream_id=stream.id, renamed_s=now_s)
    )
    old, new = (Scope.for_stream(gateway, each)._asdict() for each in (device, name))
    if connection.execute(select(settings).filter_by(**old)).first():
        connection.execute(settings.delete().filter_by(**new))
        connection.execute(settings.update().filter_by(**old).values(**new, updated_s=now_s))
    # The settings are sent again, under the new name.
    connection.execute(settings_deliveries.update().filter_by(stream_id=stream.id).values(run=""))


def read_former_names(
    connection: Connection, gateways: Collection[str]
) -> dict[tuple[str, str | None], list[tuple[float, str | None]]]:
    """Return, by gateway and former device name, when it was renamed and its current name, oldest first."""
    query = (
        select(former_names.c.gateway, former_names.c.device, former_names.c.renamed_s, streams.c.device)
        .join_from(former_names, streams, streams.c.id == former_names.c.stream_id)
        .where(former_names.c.gateway.in_(gateways))
        .order_by(former_names.c.renamed_s)
    )
    renames: dict[tuple[str, str | None], list[tuple[float, str | None]]] = {}
    for gateway, former, renamed_s, current in connection.execute(query).all():
        renames.setdefault((gateway, former), []).append((renamed_s, current))
    return renames


def delete_streams(connection: Connection, gateway: str, stream_id: int | None = None) -> None:
    """Delete stream `stream_id` of `gateway`, or all of its streams, with their history and settings.

    Receipts stay, so that a gateway does not send the deleted reports again.
    """
    is_deleted = streams.c.gateway == gateway
    if stream_id is not None:
        is_deleted &= streams.c.id == stream_id
    rows = connection.execute(select(*streams.c["device", "group_id"]).where(is_deleted)).all()
    _delete_analyses(connection, {row.group_id for row in rows})
    for table in (intervals, events, former_names, settings_deliveries):
        connection.execute(
            table.delete().where(table.c.stream_id.in_(select(streams.c.id).where(is_deleted)))
        )
    is_own_table = settings.c.key.in_([row.device or "" for row in rows])
    connection.execute(settings.delete().where(settings.c.gateway == gateway, is_own_table))
    connection.execute(streams.delete().where(is_deleted))
    for table in (schema.group_modes, schema.group_mode_names):
        connection.execute(table.delete().where(table.c.group_id.not_in(select(streams.c.group_id))))


def _delete_analyses(connection: Connection, group_ids: Collection[str]) -> None:
    connection.execute(schema.analyses.delete().where(schema.analyses.c.group_id.in_(group_ids)))
