"""Indexes streams by gateway and device, and detaches the receipts of runs with many streams."""

from collections.abc import Iterable

import msgspec
import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_MAX_INLINE_STREAMS = 32


def upgrade() -> None:
    op.create_index("ix_streams_gateway_device", "streams", ["gateway", "device"])
    op.drop_index("ix_streams_gateway", "streams")
    stream_receipts = op.create_table(
        "stream_receipts",
        sa.Column("gateway", sa.Text(), primary_key=True),
        sa.Column("run", sa.Text(), primary_key=True),
        sa.Column("device", sa.Text(), primary_key=True),
        sa.Column("receipts", sa.LargeBinary(), nullable=False),
    )
    runs = sa.table("runs", sa.column("gateway"), sa.column("run"), sa.column("receipts", sa.LargeBinary()))
    connection = op.get_bind()
    for gateway, run in connection.execute(sa.select(runs.c.gateway, runs.c.run)).all():
        is_run = (runs.c.gateway == gateway) & (runs.c.run == run)
        data = connection.execute(sa.select(runs.c.receipts).where(is_run)).scalar_one()
        version, streams, *declared_count = msgspec.msgpack.decode(data)
        if len(streams) <= _MAX_INLINE_STREAMS:
            continue
        inline = {None: streams.pop(None)} if None in streams else {}
        rows = [
            {"gateway": gateway, "run": run, "device": device, "receipts": msgspec.msgpack.encode(stream)}
            for device, stream in streams.items()
        ]
        op.bulk_insert(stream_receipts, rows)
        receipts = [version, inline, sum(declared_count), _compute_totals(streams.values())]
        connection.execute(runs.update().where(is_run).values(receipts=msgspec.msgpack.encode(receipts)))


def _compute_totals(streams: Iterable[list[list[list[int]]]]) -> list[int]:
    """Return the counted, received and expected sizes of the encoded `streams`, and their highest bound."""
    sizes, end_number = [0, 0, 0], 0
    for (counted,), (received,), _, *expected in streams:
        for index, bounds in enumerate((counted, received, expected[0][0] if expected else received)):
            sizes[index] += sum(bounds[1::2]) - sum(bounds[::2])
        end_number = max([end_number, *received])
    return [*sizes, end_number]
