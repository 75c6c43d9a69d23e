"""Acknowledgements of events. They stay in the store, and change nothing on a gateway."""

import msgspec
from sqlalchemy import select

from collector.store.database import Store
from collector.store.queries import Acknowledgement
from collector.store.schema import events
from transport.errors import UserError

_MAX_PER_EVENT = 50


def acknowledge_event(store: Store, stream_id: int, event_id: str, acknowledgement: Acknowledgement) -> bool:
    """Append `acknowledgement` to an event's history. Return False if there is no such event.

    Raises:
        UserError: The event has too many acknowledgements.
    """
    key = {"stream_id": stream_id, "id": event_id}
    with store.begin_write() as connection:
        row = connection.execute(select(events).filter_by(**key).with_for_update()).first()
        if row is None:
            return False
        history = [*(row.acknowledgements or ()), msgspec.to_builtins(acknowledgement)]
        if len(history) > _MAX_PER_EVENT:
            raise UserError(f"An event can have at most {_MAX_PER_EVENT} notes.")
        connection.execute(events.update().filter_by(**key).values(acknowledgements=history))
    return True
