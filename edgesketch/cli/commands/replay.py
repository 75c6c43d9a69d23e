"""`edgesketch replay`: find the modes and events in a log file."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import click
import msgspec

from agent.settings.stream import StreamSettings
from edgesketch.cli.options import DURATION, add_decoder_options
from edgesketch.outputs import validate_output_paths, write_file
from edgesketch.replay.progress import ProgressCallback, show_progress
from edgesketch.replay.publisher import ReplayPublisher, compute_run_id
from edgesketch.replay.render import import_html_dependencies, render_html, render_json, render_text
from edgesketch.replay.result import ReplayResult
from edgesketch.replay.runner import ReplayOptions, replay_file, train_classifier
from transport.decoding import DecodeOptions
from transport.errors import UserError
lazy from agent.settings.loader import load_stream_settings
lazy from edgesketch.methods import Projected, check_channels, parse_method_options
lazy from edgesketch.replay.decision_graph import check_output_path, write_decision_graph
lazy from edgesketch.tables import create_console

_FILE_PATH = click.Path(dir_okay=False, path_type=Path)
_METHODS = click.Choice(["auto", "connected", "denclue", "peaks", "projected"])


@click.command("replay")
@click.argument("log_path", metavar="FILE", type=click.Path(allow_dash=True, path_type=Path))
@click.option("--json", "use_json", is_flag=True, help="Print one JSON object.")
@click.option("--html", "html_path", type=_FILE_PATH, help="Write a page with plots, which needs no network.")
@click.option(
    "--export", "export_path", type=_FILE_PATH, help="Save the learned sketch, to use as a baseline."
)
@click.option(
    "--decision-graph", "graph_path", type=_FILE_PATH, help="Write the density peaks, as .svg or .json."
)
@click.option(
    "--labels", "labels_path", type=_FILE_PATH, help="Write each reading's mode and novelty score, as CSV."
)
@click.option("--broker", metavar="URL", help="Send the reports that a gateway would have sent.")
@click.option("--gateway", metavar="NAME", help="The gateway to send them as.")
@click.option("--allow-overlap", is_flag=True, help="Send even times for which the collector has readings.")
@click.option(
    "--report-every", "report_every_s", type=DURATION, help="The time between reports.  [default: 5m]"
)
@click.option("--config", type=_FILE_PATH, help="Use the [streams] tables of an agent's settings.")
@click.option("--learn-for", type=DURATION, help="How long to learn before raising events.  [default: 1d]")
@click.option(
    "--baseline", type=_FILE_PATH, help="Score against this sketch, from --export or `fleet --export`."
)
@click.option("--method", type=_METHODS, help="How to find the modes.  [default: auto]")
@click.option("--param", "parameters", multiple=True, metavar="KEY=VALUE", help="A parameter of the method.")
@click.option("--train", "label_column", metavar="COLUMN", help="Learn the states that this column names.")
@click.option("--classifier", type=_FILE_PATH, help="The classifier that --train writes, or one to apply.")
@add_decoder_options
def run_command(
    log_path: Path,
    decode_options: DecodeOptions,
    use_json: bool,
    html_path: Path | None,
    export_path: Path | None,
    graph_path: Path | None,
    labels_path: Path | None,
    broker: str | None,
    gateway: str | None,
    allow_overlap: bool,
    report_every_s: float | None,
    **stream_flags: Any,
) -> None:
    """Find the modes and events in a log FILE, or with - in standard input."""
    classifier, label_column = stream_flags["classifier"], decode_options.label_column
    if (broker is None) != (gateway is None):
        raise UserError("--broker and --gateway go together. Give both, or neither.")
    if label_column and not classifier:
        raise UserError("--train needs an output file. Add --classifier FILE.")
    if report_every_s == 0:
        raise UserError("--report-every is 0. Raise it, or leave it out for the default.")
    validate_output_paths(
        filter(None, [html_path, export_path, graph_path, labels_path, classifier if label_column else None]),
        input_path=log_path,
    )
    if graph_path:
        check_output_path(graph_path)
    if html_path:
        import_html_dependencies()  # A missing extra should fail before the replay starts.
    get_settings = _build_settings_lookup(**stream_flags)
    publisher = ReplayPublisher(
        broker, gateway or "replay", run_id=compute_run_id(log_path) if broker else "0" * 16
    )
    with show_progress() as progress, publisher:
        if label_column:
            _write_classifier(log_path, label_column, decode_options, get_settings(None), progress)
        get_settings(None).check_files()
        options = ReplayOptions(
            decode=decode_options,
            stream_settings=get_settings,
            report_every_s=report_every_s,
            with_timelines=bool(html_path),
            labels_path=labels_path,
            allows_overlap=allow_overlap,
        )
        result = replay_file(log_path, options, publisher, progress)
    channels = list(dict.fromkeys(name for stream in result.streams for name in stream.totals.channels))
    if stream_flags["parameters"]:
        check_channels(result.largest_sketch.method, channels)
    if classifier:
        _check_classifier(get_settings(None), channels)
    # Write the files first: printing to a closed pipe terminates the command.
    if html_path:
        write_file(html_path, render_html(result, decode_options.timezone).encode())
    if export_path:
        write_file(export_path, result.largest_sketch.to_bytes())
    if graph_path:
        write_decision_graph(result.largest_sketch, graph_path)
    _print_result(result, use_json, decode_options.timezone)
    if broker:
        delivery_status = (
            "a collector holds them all" if publisher.is_acknowledged else "no collector has answered"
        )
        click.echo(f"Sent {publisher.report_count:,} reports as {gateway}; {delivery_status}.", err=True)


def _build_settings_lookup(
    config: Path | None, method: str | None, parameters: tuple[str, ...], **flags: float | Path | None
) -> Callable[[str | None], StreamSettings]:
    """Return a function from a device name to its settings in `config`, overridden by the options."""
    overrides: dict[str, Any] = {
        name: str(value) if isinstance(value, Path) else value
        for name, value in flags.items()
        if value is not None
    }
    if method or parameters:
        configured_method: Any = parse_method_options(method or "auto", parameters)
        overrides["method"] = dataclasses.asdict(configured_method) | {"name": configured_method.name}
    if "baseline" in overrides:
        overrides["freeze_after"] = None
    get_file_settings = load_stream_settings(config) if config else lambda _: StreamSettings()
    return lambda device: msgspec.structs.replace(get_file_settings(device), **overrides)


def _write_classifier(
    log_path: Path, column: str, options: DecodeOptions, settings: StreamSettings, progress: ProgressCallback
) -> None:
    if not log_path.is_file():
        raise UserError(
            f"--train reads the log twice, and {log_path} is not a file. Save the log, and pass its path."
        )
    method = settings.build_method()
    projected = method if isinstance(method, Projected) else None
    classifier = train_classifier(
        log_path, column, options, projected, lambda *counts: progress("Training", *counts)
    )
    write_file(Path(str(settings.classifier)), classifier.to_bytes())


def _check_classifier(settings: StreamSettings, channels: list[str]) -> None:
    classifier = settings.load_classifier()
    if classifier and set(classifier.channels).isdisjoint(channels):
        raise UserError(
            f"The classifier was trained on {', '.join(map(repr, classifier.channels))}, and the log has "
            "none of these. Train one on a log of this kind of machine."
        )


def _print_result(result: ReplayResult, use_json: bool, timezone: str | None) -> None:
    if use_json:
        click.echo(render_json(result))
        return
    console = create_console()
    for section in render_text(result, ZoneInfo(timezone) if timezone else None):
        console.print(section)
