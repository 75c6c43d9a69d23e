"""Connections, transactions and migrations. All differences between SQLite and PostgreSQL are here."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Select,
    Table,
    create_engine,
    event,
    func,
    inspect,
    make_url,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError

from collector.store import schema
from transport.errors import UserError

UNAVAILABLE_ERRORS = (OperationalError, InterfaceError)
"""Raised when the database is unreachable, full, locked or read-only. The operation can be retried."""

_MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")
_MIGRATION_LOCK_KEY = 0x65646765  # Arbitrary, but the same in all collectors.
_BUSY_TIMEOUT_S = 60
_CONNECT_TIMEOUT_S = 10
_CLAIM_TIMEOUT_S = 120
# The SQLSTATE codes read_only_sql_transaction and insufficient_privilege.
_ACCESS_ERROR_CODES = ("25006", "42501")
_SQLITE_PRAGMAS = (
    # A full report's row exceeds half of the default page size, which would waste the remainder.
    "page_size = 8192",
    "journal_mode = WAL",
    # A gateway deletes acknowledged reports, so a commit must be durable across a power failure.
    "synchronous = FULL",
    "cache_size = -16384",
    "wal_autocheckpoint = 8192",
    "journal_size_limit = 134217728",
)

type BeginWrite = Callable[[], AbstractContextManager[Connection]]


class Store:
    """A thread-safe connection pool, created by `open_store`. Use it as a context manager to close it."""

    def __init__(self, engine: Engine) -> None:
        self.is_sqlite = engine.dialect.name == "sqlite"
        self._engine = engine
        self._write_lock: AbstractContextManager[object] = nullcontext()
        self._read_engine = self._write_engine = engine
        if self.is_sqlite:
            self._write_engine = engine.execution_options(begin="BEGIN IMMEDIATE")
            # SQLite's busy handler polls, so a saturated ingest loop would starve other writers.
            self._write_lock = threading.Lock()
        else:
            self._read_engine = engine.execution_options(isolation_level="REPEATABLE READ")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.dispose()

    def begin_read(self) -> AbstractContextManager[Connection]:
        """Begin a transaction with snapshot isolation, so that a concurrent roll-up appears atomic."""
        return self._read_engine.begin()

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Begin a transaction that commits when the block ends, or rolls back on an exception."""
        with self._write_lock, self._write_engine.begin() as connection:
            yield connection

    @contextmanager
    def claim_row(self, query: Select[Any]) -> Iterator[BeginWrite | None]:
        """Lock the row of `query` for a long computation. Yield None if it is locked or does not exist.

        The yielded function begins the transaction that stores the result. SQLite has no row locks, and its
        write lock would stop ingestion, so it locks nothing until then.
        """
        with self.begin_read() if self.is_sqlite else self.begin_write() as connection:
            if connection.execute(query.with_for_update(skip_locked=True)).first() is None:
                yield None
            elif self.is_sqlite:
                yield self.begin_write
            else:
                # A host that loses power closes no connection, so only a timeout releases its locks.
                connection.exec_driver_sql(
                    f"SET LOCAL idle_in_transaction_session_timeout = '{_CLAIM_TIMEOUT_S}s'"
                )
                yield lambda: nullcontext(connection)

    def acquire_advisory_lock(self, connection: Connection, key: int) -> None:
        """Hold lock `key` until the write transaction ends. SQLite already serializes writers."""
        if not self.is_sqlite:
            connection.execute(select(func.pg_advisory_xact_lock(key)))

    def read_id(self) -> str:
        with self.begin_read() as connection:
            return str(connection.execute(select(schema.identity)).scalar_one())


def open_store(url: str, *, create: bool = True) -> Store:
    """Open a store and migrate its schema to the current version.

    Args:
        url: `sqlite:///FILE` or `postgresql://USER@HOST/DATABASE`.
        create: Whether to create the store if it does not exist.

    Returns:
        The open store.

    Raises:
        UserError: `url` is invalid, or the database is unreachable, missing, foreign or too new.
    """
    parsed = _parse_store_url(url)
    if parsed.drivername == "sqlite":
        if not create and not Path(str(parsed.database)).exists():
            raise UserError(
                f"There is no store at {parsed.database}. Give the --store that the collector uses."
            )
        engine = create_engine(parsed, connect_args={"timeout": _BUSY_TIMEOUT_S}, max_overflow=-1)
        event.listen(engine, "connect", _configure_sqlite)
        event.listen(engine, "begin", _begin_sqlite_transaction)
    else:
        engine = create_engine(
            parsed, connect_args={"connect_timeout": _CONNECT_TIMEOUT_S}, pool_pre_ping=True
        )
        event.listen(engine, "handle_error", _translate_access_error)
    store = Store(engine)
    try:
        _migrate_schema(store, create=create)
    except DBAPIError as error:
        raise UserError(
            f"Cannot open the store {parsed.set(query={})}: {format_database_error(error)}. "
            "Check that its directory or server exists, and that this user has write access."
        ) from error
    return store


def build_upsert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """Return an INSERT into `table` that supports ON CONFLICT in the dialect of `connection`."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def fetch_dicts(connection: Connection, query: Select[*tuple[Any, ...]]) -> list[dict[str, Any]]:
    """Return the rows of `query` by column name, several times as fast as `Row._asdict`."""
    result = connection.execute(query)
    names = list(result.keys())
    return [dict(zip(names, row, strict=True)) for row in result.all()]


def format_database_error(error: DBAPIError) -> str:
    """Return the first line of the driver's message, without the statement or its parameters."""
    return " ".join(str(error.orig).partition("\n")[0].split())


def _parse_store_url(url: str) -> URL:
    hint = "Write it like sqlite:///fleet.db or postgresql://user@host/fleet."
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError) as error:
        raise UserError(f"The store is not a URL. {hint}") from error
    if parsed.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return parsed.set(drivername="postgresql+psycopg")
    if parsed.drivername != "sqlite" or parsed.host or parsed.database in (None, "", ":memory:"):
        raise UserError(f"The store must be an SQLite file or a PostgreSQL database. {hint}")
    return parsed


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # By default, the driver begins no transaction for a SELECT or a schema change.
    connection.isolation_level = None
    for pragma in _SQLITE_PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite_transaction(connection: Connection) -> None:
    connection.exec_driver_sql(connection.get_execution_options().get("begin", "BEGIN"))


def _translate_access_error(context: ExceptionContext) -> OperationalError | None:
    """Make a write that PostgreSQL denies retryable, on a new connection, as a failover requires."""
    if getattr(context.original_exception, "sqlstate", None) not in _ACCESS_ERROR_CODES:
        return None
    context.is_disconnect = True
    return OperationalError(None, None, context.original_exception)


def _migrate_schema(store: Store, *, create: bool) -> None:
    scripts = ScriptDirectory(_MIGRATIONS_DIRECTORY)
    with store.begin_read() as connection:
        version = MigrationContext.configure(connection).get_current_revision()
        if version is None and not create:
            raise UserError("The database has no collector schema. Give the --store that the collector uses.")
        if version is None and not schema.metadata.tables.keys().isdisjoint(
            inspect(connection).get_table_names()
        ):
            raise UserError(
                "The database has another program's tables. Give the collector an empty database."
            )
    if version == scripts.get_current_head():
        return
    if version not in {None, *(script.revision for script in scripts.walk_revisions())}:
        raise UserError(f"The store's schema is version {version}, which is too new. Upgrade edgesketch.")
    with store.begin_write() as connection:
        store.acquire_advisory_lock(connection, _MIGRATION_LOCK_KEY)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(_MIGRATIONS_DIRECTORY).replace("%", "%%"))
        command.upgrade(config, "head")
