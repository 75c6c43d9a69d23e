"""`edgesketch check`: run the preflight checks for an agent."""

lazy import logging

import click

from edgesketch.cli.options import add_agent_options
from transport.errors import escape_unprintable
lazy from agent.preflight import run_checks
lazy from agent.settings.loader import Settings

_COLOURS = frozendict(ok="green", note="yellow", FAILED="red")


@click.command("check")
@add_agent_options
def run_command(settings: Settings) -> None:
    """Test the settings, ports, broker, credentials and state directory, and name each fix.

    It takes the same options as `agent`, and exits with 1 if any check fails.
    """
    logging.disable()  # Source errors are printed as check results instead.
    has_failed = False
    for status, message in run_checks(settings):
        click.echo(f"{click.style(f'{status:<6}', fg=_COLOURS[status])}  {escape_unprintable(message)}")
        has_failed |= status == "FAILED"
    click.get_current_context().exit(int(has_failed))
