"""The options that override a decoder's format detection."""

import codecs
import re
from typing import Literal
lazy import zoneinfo

import msgspec

from summaries.units import parse_seconds
lazy from transport.decoding.fields.units import has_prefixed_forms

type DateOrder = Literal["dmy", "mdy", "ymd"]
type InputKind = Literal["live", "file", "payload"]
"""The available context: an unbounded stream, a file that allows lookahead, or a single payload."""


class DecodeOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Overrides for the format, column roles and values that a decoder otherwise infers.

    Column and field names match case-insensitively. In `ignore` and `keep`, `*` is a wildcard.

    Raises:
        ValueError: `tick` is not in the range (0, `hold`], or `timezone`, `pattern`, `terminator` or
            `encoding` is invalid.
    """

    device: str | None = None
    """The default device name. It also replaces a name that is derived from an MQTT topic alone."""
    device_column: str | None = None
    """The column or field that holds the device name."""
    time_column: str | None = None
    """The column or field that holds the timestamp."""
    label_column: str | None = None
    """The column of class labels. It is returned in `Batch.labels` and is not a channel."""
    columns: tuple[str, ...] = ()
    """Names for the columns of a table that has no header."""
    ignore: tuple[str, ...] = ()
    """Columns or fields to exclude."""
    keep: tuple[str, ...] = ()
    """Columns or fields to decode as channels, exempt from the name, counter and sentinel filters."""
    missing: tuple[float, ...] = ()
    """Sentinel values that always mean a missing value."""
    hexadecimal: tuple[str, ...] = ()
    """Columns or fields whose values are hexadecimal integers."""
    unit: tuple[str, ...] = ()
    """Units, such as "W", to which values are converted if their own unit differs only in its SI prefix."""
    pattern: str | None = None
    """A regular expression that replaces format detection. Each named group is a field."""
    terminator: str | None = None
    r"""The text that ends a record of `pattern`, with escapes such as \x03. Defaults to any line ending."""
    encoding: str | None = None
    """The text encoding of a file. Defaults to UTF-8, unless the file has a byte order mark."""
    sheet: str | None = None
    """The sheet of a workbook to read."""
    separator: Literal["comma", "semicolon", "tab", "space", "pipe"] | None = None
    decimal: Literal["point", "comma"] | None = None
    date_order: DateOrder | None = None
    timezone: str | None = None
    """The zone of timestamps without an offset, such as "Europe/Berlin". Defaults to the system's."""
    hold: str | float = "1h"
    """The time after which a value that was received on its own topic expires."""
    tick: str | float = "1s"
    """The interval at which held values are sampled into a reading."""
    on_change: bool = False
    """Apply sample and hold to complete messages too, for devices that publish only on change."""

    def __post_init__(self) -> None:
        if not 0 < self.tick_s <= self.hold_s:
            raise ValueError(
                f"tick must be above 0, and no longer than hold; got tick={self.tick!r}, hold={self.hold!r}"
            )
        if self.timezone is not None:
            try:
                zoneinfo.ZoneInfo(self.timezone)
            except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
                raise ValueError(
                    f"{self.timezone!r} is not a time zone; write it like Europe/Berlin or UTC"
                ) from error
        for unit in self.unit:
            if not has_prefixed_forms(unit):
                raise ValueError(f"unit {unit!r} is not an SI unit; write it like W, kWh or hPa")
        self._validate_text_options()

    def _validate_text_options(self) -> None:
        try:
            if self.pattern is not None and not re.compile(self.pattern).groupindex:
                raise ValueError(r"pattern has no named group; write a field like (?P<weight>[\d.]+)")
            if self.terminator is not None and not (self.pattern and self.terminator_bytes):
                raise ValueError("terminator must not be empty, and needs a pattern")
            if self.encoding is not None:
                "".encode(self.encoding)
        except (re.PatternError, OverflowError) as error:
            raise ValueError(f"pattern is not a regular expression: {error}") from error
        except LookupError as error:
            raise ValueError(f"{self.encoding!r} is not a text encoding; write it like cp1252") from error

    @property
    def terminator_bytes(self) -> bytes:
        return codecs.decode((self.terminator or "").encode(), "unicode_escape").encode("latin-1")

    @property
    def hold_s(self) -> float:
        return parse_seconds(self.hold)

    @property
    def tick_s(self) -> float:
        return parse_seconds(self.tick)
