"""Decides which group a stream is in, when its channels or its configured group change."""

from sqlalchemy import Connection, func, select

from collector.store.queries import StreamMetadata
from collector.store.schema import streams


def assign_group(
    connection: Connection, stream_id: int, previous: StreamMetadata, metadata: StreamMetadata
) -> None:
    """Store the group of stream `stream_id`, whose signature changed from that of `previous`.

    A stream joins the streams with its signature, wherever they are. One that only gains channels stays
    with its peers, unless that other group is larger, as after a sensor that was missing has recovered.
    """
    is_stream = streams.c.id == stream_id
    twin = select(streams.c.group_id).filter_by(signature=metadata.signature).limit(1)
    twin_group_id = connection.execute(twin).scalar()
    group_id = twin_group_id or metadata.signature
    # A stream that has more than doubled its channels was of an unknown kind before.
    is_extended = 2 * len(previous.channels) >= len(metadata.channels)
    if is_extended and previous.group is None and metadata.group is None:
        current_id = connection.execute(select(streams.c.group_id).where(is_stream)).scalar_one()
        if twin_group_id in (None, current_id) or (
            _count_streams(connection, group_id) < _count_streams(connection, current_id)
        ):
            group_id = current_id or group_id
    connection.execute(
        streams.update().where(is_stream), {"group_id": group_id, "signature": metadata.signature}
    )


def _count_streams(connection: Connection, group_id: str) -> int:
    return connection.execute(select(func.count()).where(streams.c.group_id == group_id)).scalar_one()
