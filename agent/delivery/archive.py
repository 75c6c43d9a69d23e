"""The acknowledged reports that a gateway retains on disk, to refill a store that lacks them.

The archive is a FIFO queue of consecutively numbered records, so it needs no index in RAM.
"""

import msgspec

from agent.delivery.stored_report import KeyValueStore, StoredReport

_KEY_PREFIX = "archive/"
_HEADER_KEY = "archive"


class _ArchiveHeader(msgspec.Struct, array_like=True):
    first_number: int = 0
    next_number: int = 0
    size_bytes: int = 0


class ReportArchive:
    """Stages its changes in `store`. The gateway commits them."""

    def __init__(self, store: KeyValueStore) -> None:
        self._store = store
        data = store.get_value(_HEADER_KEY)
        self._header = msgspec.msgpack.decode(data, type=_ArchiveHeader) if data else self._rebuild_header()

    @property
    def numbers(self) -> range:
        """The numbers of the retained reports, oldest first."""
        return range(self._header.first_number, self._header.next_number)

    def add_report(self, streams: list[StoredReport]) -> None:
        """Retain the report that consists of `streams`, unless it would have to stay in RAM."""
        if streams and self._store.is_writable:
            data = msgspec.msgpack.encode(streams)
            self._store.put_value(_build_key(self._header.next_number), data)
            self._header.next_number += 1
            self._header.size_bytes += len(data)
            self._save_header()

    def read_report(self, number: int) -> list[StoredReport]:
        """Return the stream reports of report `number`, or an empty list if it is no longer retained."""
        data = self._store.get_value(_build_key(number))
        return msgspec.msgpack.decode(data, type=list[StoredReport]) if data else []

    def enforce_capacity(self, capacity_bytes: int) -> None:
        """Delete the oldest reports until the others fit in `capacity_bytes`."""
        header = self._header
        while self.numbers and header.size_bytes > capacity_bytes:
            key = _build_key(header.first_number)
            header.first_number += 1
            header.size_bytes -= len(self._store.get_value(key) or b"")
            if not self.numbers:
                header.size_bytes = 0  # Records lost to file corruption were never subtracted.
            self._store.delete_key(key)
            self._save_header()

    def _save_header(self) -> None:
        self._store.put_value(_HEADER_KEY, msgspec.msgpack.encode(self._header))

    def _rebuild_header(self) -> _ArchiveHeader:
        """Return the header of a new archive, or of one whose header was lost to file corruption."""
        if not (keys := self._store.list_keys(_KEY_PREFIX)):
            return _ArchiveHeader()
        first, last = (int(key.removeprefix(_KEY_PREFIX)) for key in (keys[0], keys[-1]))
        return _ArchiveHeader(first, last + 1, sum(len(self._store.get_value(key) or b"") for key in keys))


def _build_key(number: int) -> str:
    return f"{_KEY_PREFIX}{number:012d}"
