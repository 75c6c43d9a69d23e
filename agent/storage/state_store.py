"""A write-back key-value store over one SQLite file, with atomic commits.

Changes are staged in RAM until `commit_changes`. If the disk is full or read-only they stay staged and
are read from there, so callers behave the same with a working disk, a failed one, or none.

>>> store = StateStore(None, Diagnostics())
>>> store.put_value("key", b"value")
>>> store.commit_changes(), store.get_value("key")
(False, b'value')
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from agent.diagnostics import Diagnostics
from agent.storage.sqlite_records import CorruptStateError, SqliteRecords, get_wal_path
from transport.errors import UserError

FILE_NAME = "state.db"
_BACKUP_SUFFIX = ".backup"
_MAX_QUARANTINED_FILES = 8


class StateStore:
    """The gateway's persistent records. Disk errors and corruption set a fault, and never raise.

    Args:
        directory: The state directory, which is created and locked. With None, records stay in RAM.
        diagnostics: Receives the faults.

    Raises:
        UserError: Another agent has locked `directory`.
    """

    def __init__(self, directory: Path | None, diagnostics: Diagnostics) -> None:
        self._path = None if directory is None else directory / FILE_NAME
        self._diagnostics = diagnostics
        self._records: SqliteRecords | None = None
        self._lock_descriptor: int | None = None
        self._changes: dict[str, bytes | None] = {}
        """The staged value of each key. None marks a deletion."""
        self._started_without_file = False
        self._is_recovering = False
        self.is_writable = directory is not None
        """False if there is no directory, or the last commit failed. Changes then stay in RAM."""
        self.staged_bytes = 0
        """The size of the values put since the last commit attempt."""
        self._open_file()
        self._run_query(SqliteRecords.verify_integrity)
        self._started_without_file = self._records is None

    def is_uncommitted(self, key: str) -> bool:
        return key in self._changes

    def list_keys(self, prefix: str) -> list[str]:
        """Return the committed and staged keys that start with `prefix`, sorted."""
        committed = self._run_query(lambda records: records.list_keys(prefix)) or []
        keys = {*committed, *(key for key in self._changes if key.startswith(prefix))}
        return sorted(key for key in keys if self._changes.get(key, b"") is not None)

    def get_value(self, key: str) -> bytes | None:
        if key in self._changes:
            return self._changes[key]
        return self._run_query(lambda records: records.get_value(key))

    def put_value(self, key: str, value: bytes) -> None:
        self._changes[key] = value
        self.staged_bytes += len(value)

    def delete_key(self, key: str) -> None:
        # Only a committed key needs a tombstone. Others would accumulate in RAM while the disk is failing.
        if self._run_query(lambda records: records.has_key(key)):
            self._changes[key] = None
        else:
            self._changes.pop(key, None)

    def discard_uncommitted(self, *prefixes: str) -> None:
        """Discard the staged values, but not the staged deletions, of keys that start with `prefixes`."""
        for key in [key for key, value in self._changes.items() if value and key.startswith(prefixes)]:
            del self._changes[key]

    def commit_changes(self) -> bool:
        """Write all staged changes in one durable transaction, and return whether it succeeded."""
        self.staged_bytes = 0
        if not (self.is_writable or self._open_file()) or self._records is None:
            return False
        try:
            self._records.write_changes(self._changes.items())
        except (CorruptStateError, OSError) as error:
            self._handle_error(error)
            return False
        self._changes.clear()
        self.is_writable = True
        self._diagnostics.clear_fault("disk", f"The state in {self._path} is being saved again.")
        return True

    def write_backup(self, prefixes: Iterable[str]) -> None:
        """Atomically replace the backup file with the committed records whose keys start with `prefixes`."""
        if not self.is_writable or self._path is None or self._records is None:
            return
        try:
            self._records.copy_records(prefixes, _get_backup_path(self._path))
        except CorruptStateError, OSError:
            # The previous backup is intact. A fault of the state file itself shows at its next use.
            self._diagnostics.increment_counter("state backups that failed")

    def delete_backup(self) -> None:
        """Delete the backup file, whose records no longer belong to this gateway."""
        if self._path is not None:
            with contextlib.suppress(OSError):
                _get_backup_path(self._path).unlink()

    def quarantine_file(self, label: str) -> Path | None:
        """Rename the file with the suffix `label`, and create an empty one. Return the new path, or None."""
        assert self._path is not None
        self._close_records()
        paths = [Path(f"{self._path}.{label}-{index + 1}") for index in range(_MAX_QUARANTINED_FILES)]
        quarantine_path = next((path for path in paths if not path.exists()), paths[-1])
        try:
            self._path.replace(quarantine_path)
            with contextlib.suppress(FileNotFoundError):
                get_wal_path(self._path).replace(get_wal_path(quarantine_path))
        except OSError as error:
            self._handle_error(error)
            self._path = None  # Prevents a later commit from overwriting the file.
            return None
        self._open_file()
        return quarantine_path

    def close(self) -> None:
        self._close_records()
        self._path, self.is_writable = None, False
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def _open_file(self) -> bool:
        """Open the file for writing and return True, or fall back to read-only and return False."""
        if (path := self._path) is None:
            return False
        self._close_records()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if self._lock_descriptor is None:
                self._lock_descriptor = _lock_directory(path.parent)
            if not path.exists() and not self._is_recovering:
                self.delete_backup()  # The user has deleted the state, to start again.
            elif path.exists() and not path.stat().st_size and _get_backup_path(path).exists():
                raise CorruptStateError("it is empty")
            self._records = SqliteRecords.open_writable(path)
        except (CorruptStateError, OSError) as error:
            self._handle_error(error)
            if isinstance(error, OSError):
                with contextlib.suppress(CorruptStateError, OSError):
                    self._records = SqliteRecords.open_read_only(path)
            return False
        if self._started_without_file:
            self._started_without_file = False
            self._quarantine_unread_file()
        return True

    def _quarantine_unread_file(self) -> None:
        """Preserve the records of a file that was unreadable at start, which this run would overwrite."""
        if self._run_query(lambda records: records.list_keys("")):
            path = self.quarantine_file("unread")
            self._diagnostics.set_fault(
                "unread", f"The state could not be read at start. It is kept as {path}."
            )

    def _run_query[T](self, query: Callable[[SqliteRecords], T]) -> T | None:
        """Return the result of `query`, or None if the file is not open or the query fails."""
        try:
            return query(self._records) if self._records else None
        except (CorruptStateError, OSError) as error:
            self._handle_error(error)
            return None

    def _handle_error(self, error: CorruptStateError | OSError) -> None:
        if isinstance(error, CorruptStateError):
            self._recover_corrupt_file(error)
            return
        self.is_writable = False
        self._diagnostics.set_fault(
            "disk",
            f"Cannot write the state to {self._path} ({error}). The agent goes on in RAM, and a restart "
            "would lose what is unsent. Check that the disk is not full or read-only.",
        )

    def _recover_corrupt_file(self, error: CorruptStateError) -> None:
        """Quarantine the file, and fill a new one from the backup and then from the file's valid records."""
        self._is_recovering = True
        path, quarantine_path = self._path, self.quarantine_file("damaged")
        has_backup = False
        if path and quarantine_path:
            has_backup = self._import_records(_get_backup_path(path))
            self._import_records(quarantine_path)
        self._diagnostics.increment_counter("state file damaged")
        self._diagnostics.set_fault(
            "damaged",
            f"The state file {path} is damaged ({error}). It is kept as {quarantine_path or path}, and the "
            f"agent goes on with what could be read{' and the last backup' if has_backup else ''}. "
            "If this recurs, replace the card.",
        )

    def _import_records(self, path: Path) -> bool:
        """Write the valid records of the file at `path` to the state file, and return whether it opened."""
        with (
            contextlib.suppress(CorruptStateError, OSError),
            contextlib.closing(SqliteRecords.open_read_only(path)) as source,
        ):
            if self._records:
                self._records.write_changes(source.read_valid_records())
                return True
        return False

    def _close_records(self) -> None:
        if self._records is not None:
            self._records.close()
            self._records = None


def _get_backup_path(path: Path) -> Path:
    return Path(f"{path}{_BACKUP_SUFFIX}")


def _lock_directory(directory: Path) -> int:
    """Lock `directory` and return its descriptor. Unlike a lock file, this works on a read-only disk."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise UserError(
            f"Another agent is using the state directory {directory}. Stop it, or choose another --state-dir."
        ) from None
    return descriptor
