"""`edgesketch fleet`: print the fleet analysis, read directly from the collector's store."""

import time
from pathlib import Path

import click
import msgspec

from collector.analysis.comparison import compare_analyses
from collector.analysis.fleet_analysis import FleetAnalysis, analyze_fleet
from collector.store import Store, open_store
from collector.store.gateways import delete_gateway, set_retired
from collector.store.queries import find_enclosing_range
from collector.time_range import TimeRange
from collector.views.fleet import Fleet, build_fleet_view
from edgesketch.outputs import write_file
from transport.errors import UserError
lazy from edgesketch.cli.fleet_tables import print_comparison, print_fleet


@click.command("fleet")
@click.option("--store", "store_url", required=True, metavar="URL", help="The collector's store.")
@click.option("--json", "use_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--since", metavar="TIME", help="Such as 2027-01-05, 2027-01-05T14:30 (UTC), or 7d for a week ago."
)
@click.option("--until", metavar="TIME", help="The range ends just before this.")
@click.option("--compare", is_flag=True, help="Compare the range with the preceding one of the same length.")
@click.option(
    "--export",
    "export_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the largest group's merged sketch, for use as a baseline.",
)
@click.option("--group", metavar="NAME", help="With --export: this group's name or id, and not the largest.")
@click.option("--retire", metavar="GATEWAY", help="Raise no more alerts for it. Its history stays.")
@click.option("--restore", metavar="GATEWAY", help="Put a retired gateway back in service.")
@click.option("--delete", metavar="GATEWAY", help="Permanently delete all of its data.")
def run_command(
    store_url: str,
    use_json: bool,
    since: str | None,
    until: str | None,
    compare: bool,
    export_path: Path | None,
    group: str | None,
    retire: str | None,
    restore: str | None,
    delete: str | None,
) -> None:
    """Show which sites need attention, each group's modes, and which streams are outliers.

    It covers all stored data, unless --since or --until limits the range.
    """
    if group and not export_path:
        raise UserError("--group selects the sketch that --export writes. Add --export FILE.")
    now_s = time.time()
    time_range = TimeRange.parse(since, until, now_s=now_s)
    with open_store(store_url, create=False) as store:
        if retire or restore or delete:
            _update_gateways(store, retire, restore, delete, now_s)
            return
        with store.begin_read() as connection:
            if (
                not use_json
                and not export_path
                and (bounds_s := find_enclosing_range(connection, time_range))
            ):
                time_range = TimeRange(*bounds_s)
            previous_analysis = (
                analyze_fleet(connection, time_range.compute_previous(now_s)) if compare else None
            )
            analysis = analyze_fleet(connection, time_range)
            result = (
                compare_analyses(analysis, previous_analysis)
                if previous_analysis
                else build_fleet_view(connection, analysis, now_s)
            )
    if export_path:
        _export_sketch(analysis, group, export_path)
    if use_json:
        click.echo(msgspec.json.encode(result))
    elif isinstance(result, Fleet):
        print_fleet(result, now_s)
    else:
        print_comparison(result)


def _update_gateways(
    store: Store, retire: str | None, restore: str | None, delete: str | None, now_s: float
) -> None:
    if retire:
        _print_outcome(retire, "retired", was_found=set_retired(store, retire, now_s))
    if restore:
        _print_outcome(restore, "back in service", was_found=set_retired(store, restore, None))
    if delete:
        _print_outcome(delete, "deleted, with all its data", was_found=delete_gateway(store, delete))


def _print_outcome(gateway: str, outcome: str, *, was_found: bool) -> None:
    if not was_found:
        raise UserError(f"The store has no gateway {gateway!r}. `edgesketch fleet` lists its gateways.")
    click.echo(f"{gateway} is {outcome}.")


def _export_sketch(analysis: FleetAnalysis, requested_group: str | None, path: Path) -> None:
    for group in analysis.groups.values():
        if group.sketch is not None and requested_group in (None, group.summary.id, group.summary.name):
            write_file(path, group.sketch.to_bytes())
            return
    raise UserError(
        "No such group has readings in this range, so there is nothing to export. Widen the range."
    )
