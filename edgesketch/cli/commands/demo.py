"""`edgesketch demo`: run a simulated fleet on this machine."""

import contextlib
import math
import signal

import click

from edgesketch.cli.options import DURATION
from edgesketch.demo.scenario import run_demo


@click.command("demo")
@click.option(
    "--duration", "duration_s", type=DURATION, help="Stop after this long, like 60s.  [default: at Ctrl-C]"
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8080,
    show_default=True,
    help="The page's port on 127.0.0.1; 0 takes any free one.",
)
def run_command(duration_s: float | None, port: int) -> None:
    """Run a simulated fleet, with real agents, a broker and a collector, on this machine.

    Six sites have pumps, cold rooms and compressors, with two weeks of history. A pump's bearing has been
    wearing for ten days, a compressor is short-cycling, and a cold room has always run warm. Then another
    pump's bearing fails, and its event shows the captured readings.
    """
    # A shell starts a background job with SIGINT ignored.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, signal.default_int_handler)
    messages = run_demo(port, math.inf if duration_s is None else duration_s)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(messages):
        for message in messages:
            click.echo(message)
