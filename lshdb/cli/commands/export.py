"""The command `lshdb export`."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import click

import lshdb
from lshdb.cli.options import database_argument, index_option, open_index
from lshdb.cli.output_files import OUTPUT_PATH, STANDARD_OUTPUT, check_outputs
from lshdb.cli.terminal import track_progress
from lshdb.formats.atomic_output import publish_atomically
from lshdb.formats.compression import open_output
from lshdb.formats.detection import get_format_from_name
from lshdb.formats.export_json import write_json_export


@click.command()
@database_argument
@click.option(
    "-o",
    "--output",
    type=OUTPUT_PATH,
    default="-",
    help="The file to write: Parquet if it ends in .parquet, else JSON Lines, compressed if it "
    "ends in .gz, .zst, .bz2 or .xz.  [default: standard output]",
)
@index_option
def export(database: Path, output: Path, index_name: str | None) -> None:
    """Write every item as JSON Lines or Parquet.

    `lshdb add` reads the result back to an equal index, with the same spec and order.
    """
    format = get_format_from_name(output.name)
    if format not in (None, "jsonl", "json", "parquet"):
        raise click.BadParameter(
            "an export is JSON Lines or Parquet; end it in .jsonl or .parquet",
            param_hint="--output",
        )
    check_outputs({"--output": output}, [database])
    with open_index(database, index_name) as (db, index), db.snapshot(), ExitStack() as stack:
        items: Iterable[lshdb.Item] = index.items()
        if output != STANDARD_OUTPUT or not sys.stdout.isatty():
            items = track_progress(items, "exporting", len(index))
        description = {"index": index.name, "spec": index.spec.options()}
        if properties := index.properties:
            description["properties"] = properties
        file = sys.stdout.buffer
        if output != STANDARD_OUTPUT:
            file = stack.enter_context(open_output(stack.enter_context(publish_atomically(output))))
        if format == "parquet":
            from lshdb.formats.export_parquet import write_parquet_export

            write_parquet_export(items, index, description, file)
        else:
            write_json_export(items, description, file)
