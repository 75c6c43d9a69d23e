"""`edgesketch collector`: store the fleet's reports, and serve its pages."""

import logging
import os
import signal
import threading
import time
from pathlib import Path

import click

from agent.process_tuning import preload_collector
from collector.alerts import DEFAULT_DEBOUNCE_S
from collector.parameters import STREAM_METRICS
from collector.service import Collector
from collector.store import open_store
from collector.web.formatting import compile_templates
from edgesketch.cli.options import DURATION
from transport.errors import UserError
from transport.systemd import SystemdNotifier
from transport.urls import parse_broker

_MAX_PORT = 65_535


@click.command("collector")
@click.option("--broker", "broker_url", required=True, metavar="URL", help="Such as mqtt://localhost:1883.")
@click.option(
    "--store",
    "store_url",
    required=True,
    metavar="URL",
    help="sqlite:///fleet.db or postgresql://user@host/fleet.",
)
@click.option(
    "--listen",
    default="127.0.0.1:8080",
    show_default=True,
    metavar="HOST:PORT",
    help="Any host but loopback needs a token.",
)
@click.option(
    "--token-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Contains the token that every request must send. Or set EDGESKETCH_TOKEN.",
)
@click.option(
    "--webhook", envvar="EDGESKETCH_WEBHOOK", show_envvar=True, metavar="URL", help="POST alerts here."
)
@click.option(
    "--notify",
    "notify_routes",
    multiple=True,
    envvar="EDGESKETCH_NOTIFY",
    show_envvar=True,
    metavar="[alarm=|warning=]URL",
    help="Send alerts to this Apprise URL: Slack, Teams, Discord, ntfy, mail and more. Repeatable.",
)
@click.option(
    "--public-url",
    envvar="EDGESKETCH_PUBLIC_URL",
    show_envvar=True,
    metavar="URL",
    help="The address of the pages, for the links in alerts.  [default: that of --listen]",
)
@click.option(
    "--metrics-streams",
    "max_metrics_streams",
    type=click.IntRange(0, 10**9),
    default=STREAM_METRICS.default_max_streams,
    show_default=True,
    metavar="COUNT",
    help="How many streams have channel and mode series in /metrics.",
)
@click.option(
    "--gather-alerts",
    "alert_debounce_s",
    type=DURATION,
    default=f"{DEFAULT_DEBOUNCE_S:g}s",
    show_default=True,
    help="How long an alert is delayed, to batch it with later ones.",
)
@click.option(
    "--share/--no-share",
    default=None,
    help="Share one MQTT subscription with the store's other collectors. The default on PostgreSQL.",
)
def run_command(
    broker_url: str,
    store_url: str,
    listen: str,
    token_file: Path | None,
    webhook: str | None,
    notify_routes: tuple[str, ...],
    public_url: str | None,
    max_metrics_streams: int,
    alert_debounce_s: float,
    share: bool | None,
) -> None:
    """Store the fleet's reports, and serve its pages, API and metrics."""
    logging.basicConfig(format="%(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("collector").setLevel(logging.INFO)
    parse_broker(broker_url)  # Validate first, so that an invalid URL does not create an empty store.
    address = _parse_address(listen)
    token = os.environ.get("EDGESKETCH_TOKEN") or None
    if token_file:
        token = token_file.read_text(errors="replace").strip()
    stop_requested = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_requested.set())
    compile_templates()
    preload_collector()
    notifier = SystemdNotifier()
    with (
        open_store(store_url) as store,
        Collector(
            store,
            broker_url,
            listen=address,
            token=token,
            webhook_url=webhook,
            notify_routes=notify_routes,
            public_url=public_url,
            max_metrics_streams=max_metrics_streams,
            alert_debounce_s=alert_debounce_s,
            shared=share,
        ) as collector,
    ):
        click.echo(f"The fleet's pages are at {collector.url}")
        notifier.notify_ready()
        while not stop_requested.wait(0.5):
            if collector.is_progressing():
                notifier.notify_watchdog(time.monotonic())
        notifier.notify_stopping()


def _parse_address(listen: str) -> tuple[str, int]:
    host, _, port = listen.rpartition(":")
    if not port.isdecimal() or int(port) > _MAX_PORT:
        raise UserError(f"--listen {listen!r} has no usable port. Use HOST:PORT, like 127.0.0.1:8080.")
    return host.strip("[]") or "127.0.0.1", int(port)
