"""The command `lshdb compact`."""

from pathlib import Path

import click

from lshdb.cli.options import database_argument, json_option, open_database, timeout_option
from lshdb.cli.terminal import format_bytes, print_json, print_line


@click.command()
@database_argument
@timeout_option
@json_option
def compact(database: Path, as_json: bool) -> None:
    """Return the space of deleted items to the file system."""
    with open_database(database, write=True) as db:
        before = db.stats()["file_bytes"]
        db.compact()
        after = db.stats()["file_bytes"]
    if as_json:
        print_json({"bytes_before": before, "bytes_after": after})
    else:
        print_line(f"compacted from {format_bytes(before)} to {format_bytes(after)}")
