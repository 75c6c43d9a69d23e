"""What a collector has set on this gateway: stream settings and device names, on top of the settings file."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from agent.settings.stream import StreamSettings
from agent.storage.state_store import StateStore
from transport.protocol.stream_settings import RemoteSettings

KEY = "remote"
_MAX_RECORD_BYTES = 64_000


class _RemoteRecord(msgspec.Struct):
    settings: dict[str | None, RemoteSettings] = {}
    """By stream name."""
    stream_names: dict[str | None, str] = {}
    """By the name that the source gives a renamed device."""


class RemoteState:
    """Stages its changes in `store`. The settings file always knows a device by its source's name.

    Args:
        store: Holds the record.
        get_file_settings: Returns the file's settings for a device.
        is_allowed: Whether the file allows remote settings. If not, saved ones are deleted.
    """

    def __init__(
        self,
        store: StateStore,
        get_file_settings: Callable[[str | None], StreamSettings],
        *,
        is_allowed: bool,
    ) -> None:
        self._store = store
        self._get_file_settings = get_file_settings
        data = store.get_value(KEY)
        self._record = msgspec.msgpack.decode(data, type=_RemoteRecord) if data else _RemoteRecord()
        self._source_names = {name: source for source, name in self._record.stream_names.items()}
        if self._record.settings and not is_allowed:
            self._save_record({}, self._record.stream_names)

    def get_stream_name(self, device: str | None) -> str | None:
        return self._record.stream_names.get(device, device)

    def get_source_name(self, device: str | None) -> str | None:
        return self._source_names.get(device, device) if device is not None else None

    def get_stream_settings(self, device: str | None) -> StreamSettings:
        """Return the settings of `device`, which is a stream's name or its source's name for it."""
        settings = self._get_file_settings(self.get_source_name(device))
        remote = self._record.settings.get(self.get_stream_name(device))
        return settings.merge_remote(remote) if remote else settings

    def set_settings(self, device: str | None, table: Mapping[str, Any]) -> None:
        """Replace the remote settings of the stream `device`, which need not exist yet.

        Raises:
            ValueError: `table` is invalid or too large, or would loosen a limit of the file.
        """
        remote = RemoteSettings.from_table(table)
        self._get_file_settings(self.get_source_name(device)).validate_remote(remote)
        settings = _remove_keys(self._record.settings, device) | ({} if remote.is_empty else {device: remote})
        self._save_record(settings, self._record.stream_names)

    def rename_stream(self, device: str | None, name: str, *, is_source_renamed: bool) -> None:
        """Move the settings of `device` to `name`, and its readings too unless `is_source_renamed`.

        Raises:
            ValueError: `name` is the source's name of another renamed stream, or the record is too large.
        """
        source = self.get_source_name(device)
        if name != source and name in self._record.stream_names:
            raise ValueError(f"{name!r} is what the source calls the stream {self.get_stream_name(name)!r}")
        settings = _remove_keys(self._record.settings, device, name)
        if device in self._record.settings:
            settings[name] = self._record.settings[device]
        names = _remove_keys(self._record.stream_names, source)
        self._save_record(settings, names if is_source_renamed or name == source else names | {source: name})

    def remove_stream(self, device: str | None) -> None:
        names = _remove_keys(self._record.stream_names, self.get_source_name(device))
        self._save_record(_remove_keys(self._record.settings, device), names)

    def release_source_name(self, device: str | None) -> bool:
        """If a source now sends the new name `device` itself, free the old name, and return True."""
        if device not in self._source_names:
            return False
        self._save_record(
            self._record.settings, _remove_keys(self._record.stream_names, self.get_source_name(device))
        )
        return True

    def _save_record(self, settings: dict[str | None, RemoteSettings], names: dict[str | None, str]) -> None:
        record = _RemoteRecord(settings, names)
        if len(data := msgspec.msgpack.encode(record)) > _MAX_RECORD_BYTES:
            raise ValueError(f"this gateway's remote settings would exceed {_MAX_RECORD_BYTES:,} bytes")
        if record != self._record:
            self._store.put_value(KEY, data)
        self._record, self._source_names = record, {name: source for source, name in names.items()}


def _remove_keys[T](mapping: Mapping[str | None, T], *keys: str | None) -> dict[str | None, T]:
    return {key: value for key, value in mapping.items() if key not in keys}
