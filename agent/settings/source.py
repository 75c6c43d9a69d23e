"""A source's URL and its options, from the URL's query or from a [[sources]] table."""

import os
import stat
import typing
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from agent.settings.conversion import Duration, convert_table
from summaries.units import parse_seconds
from transport.decoding import DecodeOptions
from transport.errors import UserError
from transport.links.registers import Register, parse_registers
from transport.urls import (
    LINK_OPTIONS,
    FileSource,
    ModbusSource,
    MqttSource,
    SerialSource,
    SourceUrl,
    parse_source,
)
lazy from transport.decoding.diagnostics import DecodeDiagnostics
lazy from transport.decoding.fields.roles import RoleResolver

_STDIN_DESCRIPTOR = 0


class SourceOptions(DecodeOptions, frozen=True, kw_only=True, forbid_unknown_fields=True):
    time: Literal["arrival", "payload"] | None = None
    """The default is "payload" for a regular file, and "arrival" for any other source."""
    reopen_after: Duration = "1m"
    """The timeout after which a serial port with no readings is reopened; 0 disables it."""
    registers: dict[str, Register] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_seconds(self.reopen_after)

    @property
    def polled_registers(self) -> dict[str, Register]:
        """The `registers` whose names `ignore` does not match."""
        if not self.ignore:
            return self.registers
        roles = RoleResolver(self, DecodeDiagnostics(), "live")
        return {name: register for name, register in self.registers.items() if not roles.is_ignored(name)}


_LIST_OPTIONS = frozenset(
    f.name for f in msgspec.structs.fields(SourceOptions) if typing.get_origin(f.type) is tuple
)


class SourceSettings(msgspec.Struct, frozen=True):
    url: SourceUrl
    options: SourceOptions

    def is_regular_file(self) -> bool:
        """Whether the source is a regular file, not a pipe or a terminal. Raises UserError if unreadable."""
        if not isinstance(self.url, FileSource):
            return False
        try:
            mode = (self.url.path.stat() if self.url.path else os.fstat(_STDIN_DESCRIPTOR)).st_mode
        except OSError as error:
            raise UserError(
                f"Cannot read the source {self.url}: {error.strerror}. Give a file's path, or a URL like "
                "serial:///dev/ttyUSB0 or mqtt://host:1883/sensors/#."
            ) from error
        if stat.S_ISDIR(mode):
            raise UserError(f"The source {self.url} is a directory. Give one of its files.")
        return stat.S_ISREG(mode)


def parse_source_settings(entry: str | Mapping[str, Any], directory: Path = Path()) -> SourceSettings:
    """Parse `entry`, a URL or a table, with paths relative to `directory`. Raises UserError if invalid."""
    table = {"url": entry} if isinstance(entry, str) else dict(entry)
    if not isinstance(text := table.pop("url", None), str):
        raise UserError('A source has no URL. Add a line like url = "serial:///dev/ttyUSB0" to its table.')
    url = parse_source(text, directory)
    location = f"the source {url}"
    try:
        query_options = {name: _parse_query_value(name, value) for name, value in url.options.items()}
    except ValueError as error:
        raise UserError(f"In {location}: {error}.") from error
    options = convert_table(query_options | table, SourceOptions, location, LINK_OPTIONS)
    if isinstance(url, ModbusSource) and not options.registers:
        raise UserError(f"The source {url} has no registers. List them, like ?registers=temp_c:0:int16:0.1")
    if options.registers and not options.polled_registers:
        raise UserError(f"The source {url} ignores all its registers. Narrow its `ignore` patterns.")
    if options.registers and not isinstance(url, ModbusSource):
        raise UserError(f"The source {url} has registers, which only a modbus:// source takes. Remove them.")
    return SourceSettings(url, options)


def assign_device_names(sources: Sequence[SourceSettings]) -> tuple[SourceSettings, ...]:
    """Give unnamed `sources` device names from their URLs, if several would share the unnamed stream.

    Raises:
        UserError: A URL is listed twice.
    """
    urls = Counter(str(source.url) for source in sources)
    if duplicate := next((url for url, count in urls.items() if count > 1 and "modbus://" not in url), None):
        raise UserError(f"The source {duplicate} is given twice. Remove one.")
    unnamed = [s for s in sources if s.options.device is None and not isinstance(s.url, MqttSource)]
    if len(unnamed) < 2:
        return tuple(sources)
    short_names = Counter(_get_short_name(source.url) for source in unnamed)

    def assign_name(source: SourceSettings) -> SourceSettings:
        name = _get_short_name(source.url)
        device = name if short_names[name] == 1 else str(source.url)
        return SourceSettings(source.url, msgspec.structs.replace(source.options, device=device))

    return tuple(assign_name(source) if source in unnamed else source for source in sources)


def _get_short_name(url: SourceUrl) -> str:
    match url:
        case SerialSource(port):
            return Path(port.path).name
        case ModbusSource(unit=unit):
            return f"unit-{unit}"
        case FileSource(Path() as path):
            return path.name.partition(".")[0] or path.name
    return "stdin"


def _parse_query_value(name: str, value: str) -> object:
    if name == "registers":
        return msgspec.to_builtins(parse_registers(value))
    return value.split(",") if name in _LIST_OPTIONS else value
