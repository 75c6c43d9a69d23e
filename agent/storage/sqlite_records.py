"""A key-value table in an SQLite file, with a CRC-32 per record.

Every method raises OSError for a disk error, and CorruptStateError for an invalid file.
"""

import contextlib
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self
from urllib.parse import quote

from agent.memory_plan import SQLITE_CACHE_BYTES
from summaries.units import KIB

FORMAT_VERSION = 1

_WRITE_PRAGMAS = """
    PRAGMA page_size = 1024;  -- A minute's changes then fit in one or two flash blocks.
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA journal_size_limit = 2000000;
    PRAGMA secure_delete = FAST;  -- Some builds would write zeros over every page that is freed.
"""
_COPY_PRAGMAS = "PRAGMA page_size = 1024; PRAGMA journal_mode = OFF; PRAGMA synchronous = FULL;"
_CREATE_SCHEMA = f"""
    BEGIN;
    CREATE TABLE records (key TEXT PRIMARY KEY, checksum INTEGER NOT NULL, value BLOB NOT NULL);
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_SELECT_RECORDS = "SELECT key, checksum, value FROM records"
_UPSERT = """
    INSERT INTO records VALUES (?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET checksum = excluded.checksum, value = excluded.value
"""
_DISK_ERROR_CODES = frozenset(
    {
        sqlite3.SQLITE_FULL,
        sqlite3.SQLITE_IOERR,
        sqlite3.SQLITE_READONLY,
        sqlite3.SQLITE_CANTOPEN,
        sqlite3.SQLITE_PERM,
        sqlite3.SQLITE_BUSY,
    }
)


class CorruptStateError(Exception):
    """The state file is corrupt, or has an unsupported format version."""


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert SQLite's exceptions to OSError or CorruptStateError."""
    try:
        yield
    except sqlite3.Error as error:
        is_disk_error = getattr(error, "sqlite_errorcode", 0) & 0xFF in _DISK_ERROR_CODES
        raise (OSError if is_disk_error else CorruptStateError)(str(error)) from error
    except (UnicodeDecodeError, MemoryError) as error:
        raise CorruptStateError("it holds invalid text or sizes") from error


class SqliteRecords:
    def __init__(self, path: Path, options: str, write_pragmas: str = "") -> None:
        """Open `path` with the URI `options`. Use `open_writable` or `open_read_only`."""
        # Not Path.as_uri, which imports an HTTP client of several MiB.
        uri = f"file:{quote(os.fsencode(path.absolute()))}?{options}"
        with _translate_errors(), contextlib.ExitStack() as on_failure:
            self._database = sqlite3.connect(
                uri, timeout=0, uri=True, isolation_level=None, check_same_thread=False
            )
            on_failure.callback(self.close)
            # An exclusive lock avoids the shared-memory file, which causes a SIGBUS on a full disk.
            self._database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; "
                f"PRAGMA cache_size = -{SQLITE_CACHE_BYTES // KIB}; {write_pragmas}"
            )
            if write_pragmas and not self._database.execute("SELECT 1 FROM sqlite_schema").fetchone():
                self._database.executescript(_CREATE_SCHEMA)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version != FORMAT_VERSION:
                raise CorruptStateError(
                    f"its format is version {version}, and this edgesketch reads {FORMAT_VERSION}"
                )
            on_failure.pop_all()

    @classmethod
    def open_writable(cls, path: Path) -> Self:
        """Open or create the file at `path`."""
        return cls(path, "mode=rwc", _WRITE_PRAGMAS)

    @classmethod
    def open_read_only(cls, path: Path) -> Self:
        """Open the file at `path` and its write-ahead log, without locking or creating any file."""
        return cls(path, "mode=ro&vfs=unix-none" if get_wal_path(path).exists() else "mode=ro&immutable=1")

    def verify_integrity(self) -> None:
        """Check SQLite's structure and every record's checksum."""
        with _translate_errors():
            (result,) = self._database.execute("PRAGMA integrity_check(1)").fetchone()
            if result != "ok" or not all(
                _is_valid_record(*row) for row in self._database.execute(_SELECT_RECORDS)
            ):
                raise CorruptStateError("some records cannot be read")

    def list_keys(self, prefix: str) -> list[str]:
        with _translate_errors():
            rows = self._database.execute("SELECT key FROM records WHERE key GLOB ?", (f"{prefix}*",))
            return [key for (key,) in rows]

    def has_key(self, key: str) -> bool:
        with _translate_errors():
            return bool(self._database.execute("SELECT 1 FROM records WHERE key = ?", (key,)).fetchall())

    def get_value(self, key: str) -> bytes | None:
        with _translate_errors():
            rows = self._database.execute(f"{_SELECT_RECORDS} WHERE key = ?", (key,)).fetchall()
        if rows and not _is_valid_record(*rows[0]):
            raise CorruptStateError("a record fails its checksum")
        return rows[0][2] if rows else None

    def write_changes(self, changes: Iterable[tuple[str, bytes | None]]) -> None:
        """Apply `changes` in one durable transaction. A value of None deletes its key."""
        with _translate_errors(), self._database as database:
            database.execute("BEGIN IMMEDIATE")
            for key, value in changes:
                if value is None:
                    database.execute("DELETE FROM records WHERE key = ?", (key,))
                else:
                    database.execute(_UPSERT, (key, _compute_checksum(key, value), value))

    def copy_records(self, prefixes: Iterable[str], path: Path) -> None:
        """Atomically replace the file at `path` with the records whose keys start with `prefixes`."""
        temporary_path = Path(f"{path}.tmp")
        temporary_path.unlink(missing_ok=True)
        keys = [key for prefix in prefixes for key in self.list_keys(prefix)]
        try:
            # Without a journal, each page is written once. The commit syncs the file before its renaming.
            with contextlib.closing(type(self)(temporary_path, "mode=rwc", _COPY_PRAGMAS)) as copy:
                copy.write_changes((key, self.get_value(key)) for key in keys)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def read_valid_records(self) -> Iterator[tuple[str, bytes]]:
        """Yield the records with valid checksums. After a corrupt page, it scans from the other end."""
        for order in ("ASC", "DESC"):
            with contextlib.suppress(CorruptStateError, OSError), _translate_errors():
                rows = self._database.execute(f"{_SELECT_RECORDS} ORDER BY rowid {order}")
                yield from (
                    (key, value) for key, checksum, value in rows if _is_valid_record(key, checksum, value)
                )
                return

    def close(self) -> None:
        self._database.close()


def get_wal_path(path: Path) -> Path:
    return Path(f"{path}-wal")


def _compute_checksum(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))


def _is_valid_record(key: object, checksum: object, value: object) -> bool:
    """Whether a row has the expected types and `checksum`. SQLite does not detect a bit flip in a value."""
    return isinstance(key, str) and isinstance(value, bytes) and checksum == _compute_checksum(key, value)
