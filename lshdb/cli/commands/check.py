"""The command `lshdb check`."""

from pathlib import Path

import click

import lshdb
from lshdb.cli.exit_codes import ExitCode
from lshdb.cli.options import database_argument, json_option
from lshdb.cli.terminal import format_count, print_json, print_line


@click.command()
@database_argument
@json_option
def check(database: Path, as_json: bool) -> None:
    """List every fault of a database, and exit with 1 if there is any."""
    faults = lshdb.check(database)
    if as_json:
        print_json({"faults": [fault._asdict() for fault in faults]})
    else:
        for fault in faults:
            print_line(str(fault))
        advice = "; restore a backup, or run `lshdb repair`" if faults else ""
        print_line(f"{format_count(len(faults), 'fault')} found{advice}")
    if faults:
        raise click.exceptions.Exit(ExitCode.NEGATIVE_RESULT)
