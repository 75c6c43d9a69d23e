"""`edgesketch configure`: apply a TOML file of stream and group settings to a collector's store."""

import time
from pathlib import Path
from typing import Any

import click
import msgspec

from agent.settings.conversion import convert_table, format_toml_value
from agent.settings.loader import read_toml
from collector.store import Store, open_store
from collector.store.settings import Scope, SettingsTables, select_changes, update_settings
from collector.store.settings_delivery import reconcile_settings
from collector.views.settings import SettingsTable, list_settings_tables
from edgesketch.cli.options import DURATION
from transport.errors import UserError, escape_unprintable
from transport.protocol.stream_settings import RemoteSettings

_POLL_INTERVAL_S = 0.25


class _SettingsFile(msgspec.Struct, forbid_unknown_fields=True):
    groups: dict[str, dict[str, Any]] = {}
    streams: dict[str, dict[str, Any]] = {}


@click.command("configure")
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--store", "store_url", required=True, metavar="URL", help="The store that the collector uses.")
@click.option("--prune", is_flag=True, help="Also remove the tables that FILE does not have.")
@click.option("--dry-run", is_flag=True, help="Validate FILE and list its changes, but store nothing.")
@click.option(
    "--wait", "timeout_s", type=DURATION, default="0s", help="Wait this long for pending gateways to respond."
)
@click.option("--export", "is_export", is_flag=True, help="Print the stored settings as such a FILE.")
def run_command(
    file: Path | None, store_url: str, prune: bool, dry_run: bool, timeout_s: float, is_export: bool
) -> None:
    """Set the limits, units, groups and sensitivity in FILE, and show each stream's state.

    The collector sends them to the gateways. The exit status is 1 if a gateway has refused its settings.
    """
    if (file is None and (prune or dry_run)) or (file and is_export):
        raise UserError("--prune and --dry-run need a FILE, and --export takes none.")
    requested = _load_file(file) if file else {}
    with open_store(store_url, create=False) as store:
        if is_export:
            click.echo(_format_file(_read_tables(store)), nl=False)
            return
        if file:
            _apply_tables(store, requested, prune=prune, dry_run=dry_run)
        if not dry_run:
            _print_deliveries(store, time.monotonic() + timeout_s)


def _load_file(path: Path) -> dict[Scope, SettingsTable]:
    """Return the tables of the file at `path`, which have no deliveries."""
    content = convert_table(read_toml(path), _SettingsFile, str(path))
    tables: dict[Scope, SettingsTable] = {}
    for kind, parse_scope in (("groups", Scope.for_group), ("streams", Scope.parse_stream)):
        for name, table in getattr(content, kind).items():
            title, scope = _format_title(kind, name), parse_scope(name)
            if scope in tables:
                raise UserError(f"In {path}, {title} and {tables[scope].name!r} are the same. Keep one.")
            try:
                tables[scope] = SettingsTable(
                    "streams" if scope.gateway else "groups", name, RemoteSettings.from_table(table), []
                )
            except ValueError as error:
                raise UserError(f"In {title} of {path}: {error}.") from error
    return tables


def _apply_tables(store: Store, requested: dict[Scope, SettingsTable], *, prune: bool, dry_run: bool) -> None:
    def compute_changes(current: SettingsTables) -> SettingsTables:
        removals = dict.fromkeys(current if prune else (), RemoteSettings())
        return select_changes(
            current, removals | {scope: table.settings for scope, table in requested.items()}
        )

    stored = _read_tables(store)
    if dry_run:
        changes = compute_changes({scope: table.settings for scope, table in stored.items()})
    else:
        changes = update_settings(
            store, compute_changes, time.time(), [table.name for table in requested.values()]
        )
        reconcile_settings(store, None, time.time())
    titles = {scope: _format_title(table.kind, table.name) for scope, table in (stored | requested).items()}
    for scope, table in changes.items():
        verb = "remove" if table.is_empty else "change" if scope in stored else "add"
        click.echo(f"{verb:<8} {titles.get(scope, scope.key)}")
    click.echo(f"Tables {'that would change' if dry_run else 'changed'}: {len(changes):,}.")


def _print_deliveries(store: Store, deadline_s: float) -> None:
    while True:
        tables = _read_tables(store).values()
        deliveries = {each.stream_id: each for table in tables for each in table.deliveries}.values()
        if time.monotonic() >= deadline_s or all(each.state != "pending" for each in deliveries):
            break
        time.sleep(_POLL_INTERVAL_S)
    for each in deliveries:
        name = "/".join(filter(None, (each.gateway, each.device)))
        click.echo(escape_unprintable(f"{each.state:<8} {name}{f': {each.detail}' if each.detail else ''}"))
    for table in tables:
        if not table.deliveries:
            click.echo(f"{_format_title(table.kind, table.name)} matches no stream yet.")
    if any(each.state == "refused" for each in deliveries):
        raise SystemExit(1)


def _read_tables(store: Store) -> dict[Scope, SettingsTable]:
    with store.begin_read() as connection:
        return list_settings_tables(connection)


def _format_title(kind: str, name: str) -> str:
    return f"[{kind}.{format_toml_value(name)}]"


def _format_file(tables: dict[Scope, SettingsTable]) -> str:
    sections = []
    for table in tables.values():
        lines = [_format_title(table.kind, table.name)]
        for key, value in table.settings.to_table().items():
            if isinstance(value, dict):
                lines += [
                    f"{key}.{format_toml_value(name)} = {_format_value(each)}" for name, each in value.items()
                ]
            else:
                lines.append(f"{key} = {_format_value(value)}")
        sections.append("\n".join(lines) + "\n")
    return "\n".join(sections)


def _format_value(value: object) -> str:
    """Return `value` as inline TOML, so that each limit is one line of a diff."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, dict):
        pairs = (f"{key} = {_format_value(each)}" for key, each in value.items() if each is not None)
        return f"{{ {', '.join(pairs)} }}"
    return format_toml_value(value)
