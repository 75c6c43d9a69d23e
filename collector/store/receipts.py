"""Loads and saves receipts, at a cost that does not grow with the number of streams in a run.

A run with few streams has all its receipts in its `runs` row. A run with many, as from passing radio
sensors, has only their totals there, and a row of `stream_receipts` for each.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any

from sqlalchemy import Column, Connection, Row, Table, select

from collector.store.database import build_upsert
from collector.store.schema import runs, stream_receipts
from transport.limits import MAX_REPORT_READINGS
from transport.protocol.receipts import Receipts

type ReceiptsByGateway = dict[str, dict[str, Receipts]]
"""Receipts by gateway, and then by run."""
type StreamKey = tuple[str, str, str | None]
"""A gateway, a run and a device."""

_MAX_INLINE_STREAMS = 32
# A query searches the index for every combination of its keys' parts, so its cost is quadratic in this.
_KEYS_PER_QUERY = 64


def load_receipts(connection: Connection, keys: Collection[StreamKey]) -> ReceiptsByGateway:
    """Return the receipts of each run in `keys`, which are complete only for the devices in `keys`."""
    receipts: ReceiptsByGateway = {}
    run_keys = {(gateway, run) for gateway, run, _ in keys}
    for gateway, run in run_keys:
        receipts.setdefault(gateway, {})[run] = Receipts()
    for row in select_by_keys(connection, runs, (runs.c.gateway, runs.c.run), run_keys):
        receipts[row.gateway][row.run] = Receipts.from_bytes(row.receipts)
    _attach_streams(connection, receipts, keys)
    return receipts


def load_gateway_receipts(
    connection: Connection, names: Collection[str], keys: Iterable[StreamKey]
) -> ReceiptsByGateway:
    """Return the receipts of all runs of the gateways in `names`, complete only for the devices in `keys`."""
    receipts: ReceiptsByGateway = {name: {} for name in names}
    for row in connection.execute(select(runs).where(runs.c.gateway.in_(names))).all():
        receipts[row.gateway][row.run] = Receipts.from_bytes(row.receipts)
    _attach_streams(connection, receipts, keys)
    return receipts


def save_receipts(connection: Connection, receipts: ReceiptsByGateway) -> None:
    """Write `receipts`. They are unusable afterwards, because their streams may have been detached."""
    run_rows, stream_rows = [], []
    for gateway, by_run in receipts.items():
        for run, each in by_run.items():
            key = {"gateway": gateway, "run": run}
            if each.detached is not None or len(each.streams) > _MAX_INLINE_STREAMS:
                stream_rows += [
                    key | {"device": device, "receipts": data}
                    for device, data in each.detach_streams().items()
                ]
            uncounted_count = min(each.uncounted_reading_count, MAX_REPORT_READINGS)  # Keeps sums in 64 bits.
            run_rows.append(key | {"receipts": each.to_bytes(), "uncounted": uncounted_count})
    _upsert_rows(connection, runs, run_rows)
    _upsert_rows(connection, stream_receipts, stream_rows)


def select_by_keys(
    connection: Connection, table: Table, columns: tuple[Column[Any], ...], keys: Iterable[tuple[str, ...]]
) -> Iterator[Row[Any]]:
    """Yield the rows of `table` whose values in the indexed `columns` are one of `keys`.

    SQLite scans the table for a row-value IN list, so each column has its own.
    """
    for chunk in batched(sorted(set(keys)), _KEYS_PER_QUERY, strict=False):
        conditions = (
            column.in_(set(values)) for column, values in zip(columns, zip(*chunk, strict=True), strict=True)
        )
        for row in connection.execute(select(table).where(*conditions)).all():
            if tuple(getattr(row, column.name) for column in columns) in chunk:
                yield row


def _attach_streams(connection: Connection, receipts: ReceiptsByGateway, keys: Iterable[StreamKey]) -> None:
    detached_keys = (
        (gateway, run, device)
        for gateway, run, device in keys
        if device is not None and run in receipts[gateway] and receipts[gateway][run].detached is not None
    )
    for row in select_by_keys(connection, stream_receipts, tuple(stream_receipts.primary_key), detached_keys):
        receipts[row.gateway][row.run].attach_stream(row.device, row.receipts)


def _upsert_rows(connection: Connection, table: Table, rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        insert = build_upsert(connection, table)
        updates = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
        connection.execute(insert.on_conflict_do_update(index_elements=table.primary_key, set_=updates), rows)
