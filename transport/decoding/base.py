"""The base class of `ByteDecoder` and `MessageDecoder`."""

from collections import Counter
from typing import Any, Self

import msgspec

from transport.decoding.diagnostics import DecodeDiagnostics, Inference
from transport.decoding.fields.roles import RoleResolver
from transport.decoding.filters.pipeline import FilterPipeline
from transport.decoding.options import DecodeOptions, InputKind


class Decoder:
    """Holds a decoder's options, filters and diagnostics.

    A decoder performs no I/O and reads no clock. Invalid input does not raise: it is counted in `skipped`.
    """

    def __init__(self, options: DecodeOptions | None, input_kind: InputKind) -> None:
        self.options = options or DecodeOptions()
        self.diagnostics = DecodeDiagnostics()
        self._roles = RoleResolver(self.options, self.diagnostics, input_kind)
        self._filters = FilterPipeline(self.options, self._roles, self.diagnostics, input_kind)

    def create_successor(self) -> Self:
        """Return a decoder of live input that reads values as this one does, but retains no other names."""
        inferred_options: dict[str, Any] = self.diagnostics.inferred_options
        successor = type(self)(msgspec.structs.replace(self.options, **inferred_options), input_kind="live")
        successor.diagnostics.bindings = self.diagnostics.bindings
        return successor

    @property
    def skipped(self) -> Counter[str]:
        """The count of skipped lines, messages or values, by reason."""
        return self.diagnostics.skipped

    @property
    def inferences(self) -> list[Inference]:
        """The inferences made so far, followed by the unresolved ambiguities."""
        return self.diagnostics.inferences

    @property
    def missing_columns(self) -> list[str]:
        """The columns that `options` names and that no line or message has contained."""
        return list(self._roles.missing_columns)

    @property
    def raw_lines(self) -> list[str]:
        """The first lines of a byte stream, or of the text messages that were not decoded."""
        return self.diagnostics.raw_lines

    @property
    def units(self) -> dict[str, str]:
        """The units found next to values, by channel."""
        return self.diagnostics.units
