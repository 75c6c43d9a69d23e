"""`edgesketch copy-store`: copy a collector's store to another database."""

import click

from collector.store.copying import copy_store
from collector.store.database import open_store


@click.command("copy-store")
@click.argument("source")
@click.argument("destination")
def run_command(source: str, destination: str) -> None:
    """Copy the store SOURCE into the empty database DESTINATION, and verify every row.

    Each is a URL like sqlite:///fleet.db or postgresql://user@host/fleet. Stop the collector first. If
    the copy fails, DESTINATION stays empty.
    """
    with open_store(source, create=False) as source_store, open_store(destination) as destination_store:
        row_counts = copy_store(source_store, destination_store)
    for name, row_count in row_counts.items():
        click.echo(f"{row_count:>12,}  {name}")
    click.echo(f"Copied and verified {sum(row_counts.values()):,} rows. Start the collector on the copy.")
