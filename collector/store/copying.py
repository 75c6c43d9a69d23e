"""Copies a whole store into an empty one, on either database, and verifies the copy before it commits."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Row, Table, func, select, text
from sqlalchemy.exc import DBAPIError

from collector.store import schema
from collector.store.database import Store, format_database_error
from transport.errors import UserError

_BATCH_ROWS = 500


class TableChecksum(NamedTuple):
    row_count: int = 0
    hash_sum: int = 0
    """The sum of the rows' hashes. It is independent of row order, which depends on the collation."""

    def add_rows(self, rows: Sequence[Row[Any]]) -> TableChecksum:
        hashes = (hashlib.sha256(msgspec.msgpack.encode(tuple(row))).digest() for row in rows)
        return TableChecksum(self.row_count + len(rows), self.hash_sum + sum(map(int.from_bytes, hashes)))


def copy_store(source: Store, destination: Store) -> dict[str, int]:
    """Copy one snapshot of every table of `source`, including the store's id, in one transaction.

    Returns:
        The number of rows copied, by table name.

    Raises:
        UserError: `destination` has data, a database failed, a collector stored reports in `source` during
            the copy, or the rows read back differ. `destination` is then unchanged.
    """
    try:
        if source.read_id() == destination.read_id():
            raise UserError("The destination is this store, or already a copy of it. Give an empty database.")
        with source.begin_read() as reader, destination.begin_write() as writer:
            _prepare_destination(writer)
            checksums = {table: _copy_table(table, reader, writer) for table in schema.metadata.sorted_tables}
            for table, checksum in checksums.items():
                if _compute_checksum(table, writer) != checksum:
                    raise UserError(f"The copy of the table {table.name} differs, so nothing was copied.")
            with source.begin_read() as current:
                if _compute_checksum(schema.runs, current) != checksums[schema.runs]:
                    raise UserError("A collector is writing to the source. Stop it, and copy again.")
    except DBAPIError as error:
        raise UserError(f"Nothing was copied: {format_database_error(error)}.") from error
    return {table.name: checksum.row_count for table, checksum in checksums.items()}


def _prepare_destination(writer: Connection) -> None:
    """Delete the rows that a new store starts with, such as its id."""
    if writer.execute(select(schema.gateways.c.name).limit(1)).first():
        raise UserError("The destination already has gateways. Give an empty database.")
    for table in reversed(schema.metadata.sorted_tables):
        writer.execute(table.delete())


def _copy_table(table: Table, reader: Connection, writer: Connection) -> TableChecksum:
    checksum = TableChecksum()
    for rows in _read_batches(table, reader):
        writer.execute(table.insert(), [row._asdict() for row in rows])
        checksum = checksum.add_rows(rows)
    if writer.dialect.name == "postgresql":
        _advance_sequence(table, reader, writer)
    return checksum


def _advance_sequence(table: Table, reader: Connection, writer: Connection) -> None:
    """Move the key sequence of `table` past every key that the source has used. An explicit key does not."""
    if (key := table.autoincrement_column) is None:
        return
    last_key = reader.execute(select(func.max(key))).scalar() or 0
    if reader.dialect.name == "sqlite":  # It also records the keys of deleted rows.
        query = text("SELECT seq FROM sqlite_sequence WHERE name = :name")
        last_key = max(last_key, reader.execute(query, {"name": table.name}).scalar() or 0)
    if last_key > 0:
        writer.execute(select(func.setval(func.pg_get_serial_sequence(table.name, key.name), last_key)))


def _compute_checksum(table: Table, connection: Connection) -> TableChecksum:
    checksum = TableChecksum()
    for rows in _read_batches(table, connection):
        checksum = checksum.add_rows(rows)
    return checksum


def _read_batches(table: Table, connection: Connection) -> Iterator[Sequence[Row[Any]]]:
    with connection.execute(select(table).execution_options(yield_per=_BATCH_ROWS)) as result:
        yield from result.partitions()
