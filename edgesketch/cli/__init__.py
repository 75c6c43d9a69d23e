"""The `edgesketch` command: imports a subcommand on demand, and prints each user error as one line."""

import importlib
import io
import os
import re
import sys
from typing import Any, override

import click
lazy from click.shell_completion import CompletionItem

from transport.errors import UserError
lazy from agent.process_tuning import preload_replay
lazy from transport.urls import redact_password

# Kept here so that `--help` imports no command, and works without the extras.
_COMMAND_SUMMARIES = frozendict(
    demo="Run a simulated fleet, with its agents and collector, on this machine.",
    sniff="Sample a source, and show its devices and channels.",
    replay="Find the modes and events in a log file.",
    check="Test the settings, ports, broker and state directory.",
    agent="Read sensors on a gateway, and publish summaries.",
    collector="Store the fleet's reports, and serve its pages.",
    fleet="Show the fleet's modes, events and odd sites.",
    configure="Set limits and other stream settings from a TOML file.",
    watch="Print what gateways publish, in real time.",
    **{"copy-store": "Copy a store to another database, such as PostgreSQL."},
)
_EXTRAS_BY_MODULE = frozendict(
    alembic="collector",
    amqtt="demo",
    jinja2="collector",
    plotly="collector",
    prometheus_client="collector",
    psycopg="postgresql",
    pymodbus="modbus",
    sqlalchemy="collector",
    starlette="collector",
    uvicorn="collector",
)


class _LazyGroup(click.Group):
    """Imports `edgesketch.cli.commands.NAME` only when the subcommand NAME is used."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_SUMMARIES)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_SUMMARIES:
            return None
        if cmd_name == "replay":
            preload_replay()
        try:
            module = importlib.import_module(f"edgesketch.cli.commands.{cmd_name.replace('-', '_')}")
        except ModuleNotFoundError as error:
            if ctx.resilient_parsing:  # Shell completion cannot display an error.
                return None
            raise _explain_missing_module(error, cmd_name) from None
        command: click.Command = module.run_command
        return command

    @override
    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        completions = [
            CompletionItem(name, help=text)
            for name, text in _COMMAND_SUMMARIES.items()
            if name.startswith(incomplete)
        ]
        return completions + click.Command.shell_complete(self, ctx, incomplete)

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMAND_SUMMARIES.items()))

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from error
        except click.UsageError as error:
            # For an error with no context, click prints only the message and omits the usage text.
            tokens = re.split(r"([\s'(])", error.format_message())
            raise click.UsageError("".join(map(redact_password, tokens))) from error
        except ModuleNotFoundError as error:
            raise _explain_missing_module(error, ctx.invoked_subcommand) from None


def _explain_missing_module(error: ModuleNotFoundError, command: str | None) -> Exception:
    """Return an error that names the extra to install, or `error` if no extra provides the module."""
    extra = _EXTRAS_BY_MODULE.get((error.name or "").partition(".")[0])
    if extra is None:
        return error
    extra = "demo" if command == "demo" else extra
    return click.ClickException(
        f"This needs the '{extra}' extra. In edgesketch's source directory, run: "
        f"{sys.executable} -m pip install '.[{extra}]'"
    )


@click.group(cls=_LazyGroup)
@click.version_option(package_name="edgesketch")
def _run_cli() -> None:
    """Learn the states that machines run in, see what is new, and find the odd site."""


def main() -> None:
    """Run the command line in `sys.argv`, and exit with its status. This is the script entry point."""
    # Each extra BLAS thread costs memory and idle CPU, and the arrays are too small to benefit.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A channel name may contain characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    _run_cli(prog_name="edgesketch")
