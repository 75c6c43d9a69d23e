"""Options and parameter types that several commands share."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, override

import click

from summaries.units import parse_seconds
from transport.errors import UserError
lazy from agent.process_tuning import import_lazily, preload_agent
lazy from agent.settings.loader import Settings, load_settings
lazy from transport.decoding import DecodeOptions
lazy from transport.urls import ModbusSource


class _DurationType(click.ParamType[float]):
    """Parses a duration such as `90s` or `5m` into seconds."""

    name = "duration"

    @override
    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_seconds(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION = _DurationType()

_AGENT_OPTIONS = (
    click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help="Settings in TOML."),
    click.option(
        "--source",
        "sources",
        multiple=True,
        metavar="URL",
        help="serial:///dev/ttyUSB0?baud=115200, mqtt://host/sensors/#, modbus://…, a file, or -.",
    ),
    click.option("--broker", metavar="URL", help="Where reports go: mqtt://host:1883 or mqtts://host:8883."),
    click.option("--gateway", metavar="NAME", help="This gateway's name, unique in the fleet."),
    click.option("--memory", metavar="SIZE", help="The whole process's peak memory.  [default: 64MiB]"),
    click.option(
        "--state-dir",
        metavar="DIR",
        help="For checkpoints and unsent reports.  [default: ~/.local/state/edgesketch/NAME]",
    ),
    click.option(
        "--report-every",
        metavar="DURATION",
        help="The time between reports.  [default: 5m, and longer for slow streams]",
    ),
    click.option(
        "--uplink-budget", metavar="SIZE", help="The monthly limit on bytes sent and received, like 50MB."
    ),
)
_DECODER_OPTIONS = (
    click.option("--ignore", multiple=True, metavar="COLUMN", help="Exclude a column. * matches any text."),
    click.option("--keep", multiple=True, metavar="COLUMN", help="Read a column as a channel, unfiltered."),
    click.option(
        "--missing", multiple=True, type=float, metavar="VALUE", help="A value that means no reading."
    ),
    click.option("--columns", metavar="A,B,…", help="Names for a table that has no header."),
    click.option("--time-column", metavar="COLUMN", help="The column that holds the timestamp."),
    click.option("--device-column", metavar="COLUMN", help="The column that identifies the device."),
    click.option(
        "--separator",
        type=click.Choice(["comma", "semicolon", "tab", "space", "pipe"]),
        help="The delimiter between a table's cells.",
    ),
    click.option("--decimal", type=click.Choice(["point", "comma"]), help="The decimal mark."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="For dates like 03/04/26."),
    click.option(
        "--timezone", metavar="ZONE", help="For times with no zone. The default is this computer's."
    ),
    click.option("--hexadecimal", multiple=True, metavar="COLUMN", help="A column of hexadecimal integers."),
    click.option("--unit", multiple=True, metavar="UNIT", help="Convert to this unit, like W for kW and MW."),
    click.option("--pattern", metavar="REGEX", help="Read each record with this expression's named groups."),
    click.option("--terminator", metavar="TEXT", help=r"What ends a record of --pattern, like \x03."),
    click.option("--encoding", metavar="NAME", help="A file's text encoding, if it is not UTF-8 or UTF-16."),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
    click.option("--on-change", is_flag=True, help="Hold each value until its next update."),
)


def add_agent_options(command: Callable[[Settings], None]) -> Callable[..., None]:
    """Decorate `command` with the agent's options, and pass them to it as one `Settings`.

    Each option overrides the key of the same name in the settings file. The module of `command` must import
    the agent lazily, so that the libraries are first imported here, in their low-memory configuration.
    """

    @functools.wraps(command)
    def call_with_settings(config: Path | None, **flags: Any) -> None:
        preload_agent()
        overrides = {key: value for key, value in flags.items() if value not in (None, ())}
        settings = load_settings(config, overrides)
        if any(isinstance(source.url, ModbusSource) for source in settings.sources):
            import_lazily(
                "asyncio", "pymodbus.client.serial", "pymodbus.client.tcp", "pymodbus.transport.transport"
            )
        command(settings)

    return _add_options(call_with_settings, _AGENT_OPTIONS)


def add_decoder_options[Result](command: Callable[..., Result]) -> Callable[..., Result]:
    """Decorate `command` with the decoder's options, and pass them to it as `decode_options`."""

    @functools.wraps(command)
    def call_with_options(**arguments: Any) -> Result:
        fields = {name: arguments.pop(name) for name in DecodeOptions.__struct_fields__ if name in arguments}
        fields["columns"] = tuple(map(str.strip, fields["columns"].split(","))) if fields["columns"] else ()
        try:
            options = DecodeOptions(**fields)
        except ValueError as error:
            raise UserError(f"{error}.") from error
        return command(decode_options=options, **arguments)

    return _add_options(call_with_options, _DECODER_OPTIONS)


def _add_options[Command: Callable[..., Any]](
    command: Command, options: Sequence[Callable[[Command], Command]]
) -> Command:
    """Apply the decorators in `options` to `command`, so that `--help` lists them in that order."""
    for option in reversed(options):
        command = option(command)
    return command
