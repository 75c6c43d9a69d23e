"""The agent's settings: a TOML file, overridden by flags, and fully validated before the agent starts."""

import os
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
lazy import tomllib

import msgspec

from agent.settings.conversion import Duration, Size, convert_table
from agent.settings.machine import MachineSettings, assign_devices
from agent.settings.source import SourceSettings, assign_device_names, parse_source_settings
from agent.settings.stream import StreamSettings
from summaries.units import parse_bytes, parse_seconds
from transport.errors import UserError
from transport.protocol.topics import validate_gateway_name
from transport.urls import Broker, expand_home, parse_broker

NO_SOURCE_MESSAGE = (
    "No source is set. Give one like --source serial:///dev/ttyUSB0, or [[sources]] in a file."
)
_DEFAULT_STREAM = "*"
_PATH_KEYS = ("baseline", "classifier")


class _RawSettings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The top-level keys of the file, before their values are parsed."""

    gateway: str | None = None
    broker: str | None = None
    memory: Size = "64MiB"
    state_dir: str | None = None
    report_every: Duration | None = None
    uplink_budget: Size | None = None
    intervals: bool = False
    home_assistant: bool = False
    remote_settings: bool = False
    sources: list[str | dict[str, Any]] = []
    machines: dict[str, dict[str, Any]] = {}
    streams: dict[str, dict[str, Any]] = {}


class Settings(msgspec.Struct, frozen=True):
    """The validated settings. docs/settings.md describes each key."""

    gateway: str
    broker: Broker
    sources: tuple[SourceSettings, ...]
    memory_bytes: int
    state_dir: Path
    report_every_s: float | None
    uplink_budget_bytes: int | None
    intervals: bool
    home_assistant: bool
    remote_settings: bool
    machines: Mapping[str, MachineSettings]
    get_stream_settings: Callable[[str | None], StreamSettings]
    limit_patterns: tuple[str, ...]
    """The patterns of the `[streams]` tables, other than "*", that set limits."""
    configured_devices: tuple[str, ...]
    """The names and glob patterns of the streams that a table or a source names."""


def load_settings(path: Path | None, flags: Mapping[str, Any] = frozendict()) -> Settings:
    """Load and validate the agent's settings.

    Args:
        path: The TOML file, if there is one. Paths in it are relative to its directory.
        flags: Values that override the file's, under the same keys.

    Raises:
        UserError: The file is unreadable, or a setting is missing or invalid.
    """
    location = str(path or "the settings")
    raw = convert_table(read_toml(path) | dict(flags), _RawSettings, location)

    def get_base_directory(key: str) -> Path:
        return Path() if path is None or key in flags else path.parent

    gateway = validate_gateway_name(_require_value(raw.gateway, "gateway", "pump-7"))
    broker = _require_value(raw.broker, "broker", "mqtt://host:1883")
    sources = assign_device_names(
        [parse_source_settings(entry, get_base_directory("sources")) for entry in raw.sources]
    )
    devices = (*raw.streams, *raw.machines, *(source.options.device for source in sources))
    state_dir = expand_home(raw.state_dir) if raw.state_dir else _get_default_state_dir(gateway)
    return Settings(
        gateway=gateway,
        broker=parse_broker(broker, get_base_directory("broker")),
        sources=sources,
        memory_bytes=_parse_quantity(parse_bytes, raw.memory, "memory") or 0,
        state_dir=get_base_directory("state_dir") / state_dir,
        report_every_s=_parse_quantity(parse_seconds, raw.report_every, "report_every"),
        uplink_budget_bytes=_parse_quantity(parse_bytes, raw.uplink_budget, "uplink_budget"),
        intervals=raw.intervals,
        home_assistant=raw.home_assistant,
        remote_settings=raw.remote_settings,
        machines=_parse_machine_tables(raw.machines, location),
        get_stream_settings=_parse_stream_tables(raw.streams, get_base_directory("streams"), location),
        limit_patterns=tuple(
            key for key, table in raw.streams.items() if key != _DEFAULT_STREAM and table.get("limits")
        ),
        configured_devices=tuple(name for name in devices if name and name != _DEFAULT_STREAM),
    )


def load_stream_settings(path: Path) -> Callable[[str | None], StreamSettings]:
    """Return a function from a device to its settings, from only the [streams] tables at `path`.

    Raises:
        UserError: The file is unreadable, or a table is invalid.
    """
    return _parse_stream_tables(
        convert_table(read_toml(path), _RawSettings, str(path)).streams, path.parent, str(path)
    )


def _get_default_state_dir(gateway: str) -> Path:
    """Return systemd's state directory if it is set, or else the XDG state directory for `gateway`."""
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return Path(from_systemd.partition(":")[0])
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return expand_home(f"{home}/edgesketch/{gateway}").absolute()


def read_toml(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read the settings {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. "
            "Give each key once, put text in double quotes, and save as UTF-8."
        ) from error


def _require_value(value: str | None, key: str, example: str) -> str:
    if value is None:
        raise UserError(
            f'No {key} is set. Give --{key} {example}, or {key} = "{example}" in a --config file.'
        )
    return value


def _parse_quantity[T: float](parse: Callable[[Any], T], value: object, key: str) -> T | None:
    if value is None:
        return None
    try:
        quantity = parse(value)
    except (ValueError, OverflowError) as error:
        raise UserError(f"The setting {key} is invalid: {error}.") from error
    if not quantity:
        raise UserError(f"The setting {key} is 0. Raise it, or leave it out for the default.")
    return quantity


def _parse_machine_tables(tables: Mapping[str, dict[str, Any]], location: str) -> dict[str, MachineSettings]:
    machines = {
        name: convert_table(table, MachineSettings, f"[machines.{name!r}] of {location}")
        for name, table in tables.items()
    }
    assign_devices(machines)  # Validates the assignment.
    return machines


def _parse_stream_tables(
    tables: Mapping[str, dict[str, Any]], directory: Path, location: str
) -> Callable[[str | None], StreamSettings]:
    """Return a lookup of `tables` by exact device name, or else the first matching glob. Each extends "*"."""
    common = tables.get(_DEFAULT_STREAM, {})

    def parse_table(pattern: str) -> StreamSettings:
        table = common | tables.get(pattern, {})
        table |= {key: str(directory / table[key]) for key in _PATH_KEYS if isinstance(table.get(key), str)}
        settings = convert_table(table, StreamSettings, f"[streams.{pattern!r}] of {location}")
        settings.check_files()
        return settings

    default = parse_table(_DEFAULT_STREAM)
    by_pattern = {pattern: parse_table(pattern) for pattern in tables if pattern != _DEFAULT_STREAM}

    def get_stream_settings(device: str | None) -> StreamSettings:
        if device is None:
            return default
        matching = (settings for pattern, settings in by_pattern.items() if fnmatchcase(device, pattern))
        return by_pattern.get(device) or next(matching, default)

    return get_stream_settings
