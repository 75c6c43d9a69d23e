"""Keeps a value as MessagePack between uses, in under half the memory of its Python objects.

>>> names = PackedValue(["idle"])
>>> with names.edit_value() as value:
...     value.append("load")
>>> names.load_value()
['idle', 'load']
"""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec


class PackedValue[T]:
    """Holds `value`, whose type msgspec must be able to decode."""

    __slots__ = ("_data", "_type")

    def __init__(self, value: T) -> None:
        self._type = type(value)
        self._data = _encode_value(value)

    def load_value(self) -> T:
        """Return a copy of the value."""
        return msgspec.msgpack.decode(self._data, type=self._type)

    @contextmanager
    def edit_value(self) -> Iterator[T]:
        """Yield the value, and store its changes at the end of the block."""
        value = self.load_value()
        yield value
        self._data = _encode_value(value)


def _encode_value(value: object) -> bytes:
    # The encoder's result keeps the spare capacity of its buffer, and a copy does not.
    return bytes(memoryview(msgspec.msgpack.encode(value)))
