"""`edgesketch sniff`: sample a source, and print its devices, its channels and suggested settings."""

import json
import logging
from contextlib import nullcontext
from dataclasses import replace

import click
import msgspec

from agent.diagnostics import configure_logging
from agent.inputs.sources import build_sources
from agent.settings.source import SourceSettings, parse_source_settings
from edgesketch.cli.options import DURATION, add_decoder_options
from edgesketch.sniff.probe import ProbeResult, detect_baud_rate, probe_source
from edgesketch.sniff.render import build_json, build_suggestions, format_baud_hint, print_result
from transport.decoding import DecodeOptions
from transport.urls import SerialSource

_MAX_BAUD_TIMEOUT_S = 2.0


@click.command("sniff")
@click.argument("url", metavar="SOURCE")
@click.option("--json", "use_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--duration", "duration_s", type=DURATION, default="10s", show_default=True, help="Ctrl-C also ends it."
)
@add_decoder_options
def run_command(url: str, use_json: bool, duration_s: float, decode_options: DecodeOptions) -> None:
    """Sample a source. Show its devices, channels, rates and ranges, and suggested settings.

    SOURCE is serial:///dev/ttyUSB0?baud=115200, mqtt://host/sensors/#, modbus://…, a file, or -.
    """
    configure_logging(logging.WARNING)
    overrides = {
        name: value
        for name, value in msgspec.structs.asdict(decode_options).items()
        if value != getattr(DecodeOptions(), name)
    }
    settings = parse_source_settings({"url": url, **overrides})
    result = _connect_and_probe(settings, duration_s)
    detected_baud = baud_hint = None
    if isinstance(settings.url, SerialSource) and result.is_mostly_garbage():
        port = settings.url.port
        timeout_s = min(duration_s / 5, _MAX_BAUD_TIMEOUT_S)
        detected_baud = detect_baud_rate(
            port, timeout_s, lambda rate: click.echo(f"Garbage. Trying {rate} baud…", err=True)
        )
        baud_hint = format_baud_hint(port.baud, detected_baud)
        if detected_baud is None:
            result.devices = {}
        else:
            url = _replace_baud_rate(url, detected_baud)
            settings = parse_source_settings({"url": url, **overrides})
            result = _connect_and_probe(settings, duration_s)
    suggestions = build_suggestions(url, settings, result)
    if baud_hint:
        suggestions = replace(suggestions, hints=[baud_hint])
    if use_json:
        click.echo(json.dumps(build_json(str(settings.url), result, suggestions, detected_baud), indent=2))
    else:
        print_result(result, suggestions)
    if result.failure:
        raise result.failure


def _connect_and_probe(settings: SourceSettings, duration_s: float) -> ProbeResult:
    [source] = build_sources([settings])
    with source.link or nullcontext():
        if source.link:
            source.link.wait_until_connected()
            click.echo(f"Listening to {source.name} for {duration_s:g} s…", err=True)
        return probe_source(source, duration_s)


def _replace_baud_rate(url: str, baud: int) -> str:
    address, _, query = url.partition("?")
    if "://" not in address:
        address = f"serial://{address}"
    other_options = [option for option in query.split("&") if option and not option.startswith("baud=")]
    return f"{address}?{'&'.join([f'baud={baud}', *other_options])}"
