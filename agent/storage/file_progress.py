"""Saves how much of each log file is in saved reports, in the same transaction as those reports."""

import msgspec

from agent.storage.state_store import StateStore
from transport.fingerprints import FileBatch, FilePrefix

KEY_PREFIX = "file/"
_MAX_RECORDS = 4096


class _ProgressRecord(msgspec.Struct, array_like=True, gc=False):
    saved_s: float
    prefix: FilePrefix


class _PendingBatch(msgspec.Struct, gc=False):
    start: FilePrefix
    end: FilePrefix
    first_index: int
    """The number of readings that the stream had before the batch."""
    reading_count: int


class FileProgress:
    """Stages prefixes in `store`.

    A stream saves all of its buffered readings at once, so only a file's latest batch can be partly saved.
    """

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._pending: dict[str | None, dict[str, _PendingBatch]] = {}

    def load_prefixes(self) -> list[FilePrefix]:
        """Return the saved prefixes, after deleting the least recently saved above `_MAX_RECORDS`."""
        values = filter(None, map(self._store.get_value, self._store.list_keys(KEY_PREFIX)))
        records = [msgspec.msgpack.decode(data, type=_ProgressRecord) for data in values]
        records.sort(key=lambda record: record.saved_s)
        for record in records[:-_MAX_RECORDS]:
            self._store.delete_key(KEY_PREFIX + record.prefix.id)
        return [record.prefix for record in records[-_MAX_RECORDS:]]

    def record_batch(self, batch: FileBatch, first_index: int) -> None:
        """Record that `batch` is about to be added to a stream that has `first_index` readings."""
        pending = _PendingBatch(batch.start, batch.end, first_index, len(batch))
        self._pending.setdefault(batch.device, {})[batch.start.id] = pending

    def discard_batches(self, device: str | None) -> None:
        """Forget the batches of `device`, whose stream was rejected."""
        self._pending.pop(device, None)

    def save_progress(self, device: str | None, saved_count: int, now_s: float) -> None:
        """Stage the prefixes that the first `saved_count` readings of the stream of `device` amount to."""
        pending = self._pending.get(device, {})
        for batch in list(pending.values()):
            included_count = max(saved_count - batch.first_index, 0)
            prefix = msgspec.structs.replace(
                batch.start, reading_count=batch.start.reading_count + included_count
            )
            if included_count >= batch.reading_count:
                prefix = pending.pop(batch.start.id).end
            self._store.put_value(
                KEY_PREFIX + prefix.id, msgspec.msgpack.encode(_ProgressRecord(now_s, prefix))
            )
