"""The command `lshdb backup`."""

from pathlib import Path

import click

from lshdb.cli.options import database_argument, json_option, open_database
from lshdb.cli.terminal import format_bytes, print_json, print_line


@click.command()
@database_argument
@click.argument("target", type=click.Path(path_type=Path))
@json_option
def backup(database: Path, target: Path, as_json: bool) -> None:
    """Copy a database to the new directory TARGET, while writers run."""
    with open_database(database) as db:
        db.backup(target)
    with open_database(target) as copy:
        size = copy.stats()["file_bytes"]
    if as_json:
        print_json({"target": str(target), "file_bytes": size})
    else:
        print_line(f"copied {format_bytes(size)} to {target}")
