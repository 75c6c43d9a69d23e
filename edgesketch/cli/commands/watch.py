"""`edgesketch watch`: print what gateways publish, in real time."""

import contextlib
import math
import time

import click

from edgesketch.cli.message_format import format_json_lines, format_text_lines
from edgesketch.cli.options import DURATION
from transport.links.base import Connected, Disconnected, Message, Rejected
from transport.links.mqtt import MqttLink
from transport.protocol import topics
from transport.urls import parse_broker


@click.command("watch")
@click.option("--broker", required=True, metavar="URL", help="The broker, such as mqtt://localhost.")
@click.option("--gateway", metavar="NAME", help="Show only this gateway.")
@click.option("--json", "use_json", is_flag=True, help="Print each message as one line of JSON.")
@click.option(
    "--duration", "duration_s", type=DURATION, help="Stop after this long, such as 30s. Ctrl-C also stops it."
)
def run_command(broker: str, gateway: str | None, use_json: bool, duration_s: float | None) -> None:
    """Print what gateways publish, in real time: reports, states, events and statuses."""
    topic_filter = (
        topics.ALL_TOPICS
        if gateway is None
        else topics.build_gateway_filter(topics.validate_gateway_name(gateway))
    )
    deadline_s = math.inf if duration_s is None else time.monotonic() + duration_s
    with (
        MqttLink(parse_broker(broker), subscriptions=[topic_filter]) as link,
        contextlib.suppress(KeyboardInterrupt),
    ):
        link.wait_until_connected()
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            for event in link.receive_events(min(remaining_s, 1.0)):
                match event:
                    case Message():
                        for line in format_json_lines(event) if use_json else format_text_lines(event):
                            click.echo(line)
                    case Connected():
                        click.echo(f"Watching {topic_filter} on {link.name}.", err=True)
                    case Disconnected() | Rejected():
                        click.echo(event.reason, err=True)
