"""`edgesketch agent`: read sensors on a gateway, and publish summaries."""

import click

from edgesketch.cli.options import add_agent_options
lazy from agent.service import run_agent
lazy from agent.settings.loader import Settings


@click.command("agent")
@add_agent_options
def run_command(settings: Settings) -> None:
    """Read sensors on a gateway, learn their modes, and publish summaries.

    It runs until SIGTERM, Ctrl-C or the end of every source, and then publishes its remaining readings.
    """
    run_agent(settings)
