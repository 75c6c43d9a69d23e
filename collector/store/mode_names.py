"""The names of group modes. They are kept here, because a gateway may have no matching mode of its own."""

import msgspec
from sqlalchemy import Connection, select

from collector.store.database import Store, build_upsert
from collector.store.schema import group_mode_names
from summaries.modes.mode import Mode


def save_named_mode(store: Store, group_id: str, mode: Mode, now_s: float) -> None:
    """Store `mode` with its name. Its centre identifies it in the analysis of any time range."""
    values = {"named_s": now_s, "mode": msgspec.msgpack.encode(mode)}
    with store.begin_write() as connection:
        insert = build_upsert(connection, group_mode_names).values(
            group_id=group_id, mode_id=mode.id, **values
        )
        connection.execute(insert.on_conflict_do_update(index_elements=["group_id", "mode_id"], set_=values))


def read_named_modes(connection: Connection, group_id: str) -> list[Mode]:
    """Return the modes that were named in group `group_id`, the most recently named last."""
    query = select(group_mode_names.c.mode).filter_by(group_id=group_id).order_by(group_mode_names.c.named_s)
    return [msgspec.msgpack.decode(encoded, type=Mode) for encoded in connection.execute(query).scalars()]
