"""The command `lshdb repair`."""

from pathlib import Path

import click

import lshdb
from lshdb.cli.exit_codes import ExitCode
from lshdb.cli.options import database_argument, get_lock_timeout, json_option, timeout_option
from lshdb.cli.terminal import format_count, print_json, print_line
from lshdb.formats.escaping import encode_json


@click.command()
@database_argument
@timeout_option
@json_option
def repair(database: Path, as_json: bool) -> None:
    """Rebuild damaged indexes, and list the items that are lost."""
    faults, losses = lshdb.repair(database, timeout=get_lock_timeout())
    if as_json:
        print_json(
            {
                "faults": [fault._asdict() for fault in faults],
                "losses": [loss._asdict() for loss in losses],
            }
        )
    else:
        for fault in faults:
            print_line(f"found  {fault}")
        for loss in losses:
            print_line(f"lost   {loss}")
            for id in loss.ids:
                print_line(f"       {encode_json(id).decode()}")
        outcome = "with the losses above" if losses else "and nothing was lost"
        done = f"repaired {format_count(len(faults), 'fault')}, {outcome}"
        print_line(done if faults else "0 faults found; nothing was changed")
    if losses:
        raise click.exceptions.Exit(ExitCode.NEGATIVE_RESULT)
