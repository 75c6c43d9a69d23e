"""The decoders' first-come decisions, such as a channel's unit, which must outlast a restart or a reset.

>>> bindings = Bindings()
>>> bindings.bind_value("unit", "pump", "power", "W")
'W'
>>> Bindings.from_bytes(bindings.to_bytes()).bind_value("unit", "pump", "power", "kW")
'W'
"""

import json
import sys
from typing import Literal, Self

from transport.limits import MAX_FILE_BINDINGS_BYTES, MAX_LIVE_BINDINGS_BYTES

type BindingKind = Literal["unit", "key unit", "variant", "key"]
"""A channel's unit; that of a key in key-value lines; the sender or unit that has a device's plain name;
a column that has been found to identify a live device's senders."""

_DICT_ENTRY_BYTES = 40


class Bindings:
    """A write-once mapping of at most `max_bytes`. Nothing is evicted, so a flood changes no binding."""

    def __init__(self, max_bytes: int = MAX_FILE_BINDINGS_BYTES) -> None:
        self.has_unsaved_changes = False
        self._free_bytes = max_bytes
        self._values: dict[str, str] = {}

    @classmethod
    def from_bytes(cls, data: bytes | None) -> Self:
        """Return a gateway's bindings from the result of `to_bytes`, or empty ones if `data` is None."""
        bindings = cls(MAX_LIVE_BINDINGS_BYTES)
        bindings._values = {key: sys.intern(value) for key, value in json.loads(data or b"{}").items()}
        bindings._free_bytes -= sum(_measure_entry_bytes(*entry) for entry in bindings._values.items())
        return bindings

    def to_bytes(self) -> bytes:
        return json.dumps(self._values).encode()

    def get_value(self, kind: BindingKind, device: str | None, name: str = "") -> str | None:
        return self._values.get(_build_key(kind, device, name))

    def bind_value(self, kind: BindingKind, device: str | None, name: str, value: str) -> str | None:
        """Return the bound value, which is `value` if there was none. Return None if `value` does not fit."""
        key = _build_key(kind, device, name)
        if key not in self._values and (size_bytes := _measure_entry_bytes(key, value)) <= self._free_bytes:
            self._values[key] = sys.intern(value)
            self._free_bytes -= size_bytes
            self.has_unsaved_changes = True
        return self._values.get(key)


def _build_key(kind: BindingKind, device: str | None, name: str) -> str:
    return f"{kind}\n{device or ''}\n{name}"


def _measure_entry_bytes(key: str, value: str) -> int:
    return sys.getsizeof(key) + len(value) + _DICT_ENTRY_BYTES
