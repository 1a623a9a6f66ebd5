"""The command `lshdb audit`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from lshdb.cli.exit_codes import ExitCode
from lshdb.cli.input_files import add_input_options
from lshdb.cli.options import database_argument, index_option, json_option, open_index, where_option
from lshdb.cli.query_options import (
    add_search_options,
    measure_option,
    open_query_files,
    queries_option,
)
from lshdb.cli.terminal import print_json, print_line, print_table
from lshdb.formats.base import ReadOptions
from lshdb.tuning import Audit, Band


@click.command()
@database_argument
@index_option
@queries_option
@click.option(
    "--sample",
    type=click.IntRange(min=1),
    metavar="N",
    help="Query with N stored items.  [default: until enough have matches]",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, help="The seed of the sample.")
@add_search_options
@where_option
@measure_option
@add_input_options
@json_option
def audit(
    database: Path,
    index_name: str | None,
    files: tuple[str, ...],
    read_options: ReadOptions,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure an index's real recall against an exact scan.

    The exit code is 1 if the whole confidence interval lies under the promised recall.
    """
    with (
        open_index(database, index_name) as (_, index),
        open_query_files(files, read_options, index, database) as queries,
    ):
        result = index.audit(queries, **options)
    if as_json:
        print_json(dataclasses.asdict(result) | {"passed": result.passed})
    else:
        _print_audit(result)
    if result.passed is False:
        raise click.exceptions.Exit(ExitCode.NEGATIVE_RESULT)


def _print_audit(result: Audit) -> None:
    summary = str(result)
    print_line(f"{summary[0].upper()}{summary[1:]}.")
    if result.passed is False:
        print_line("That is less than promised.")
    if not result.guaranteed:
        print_line("This family's recall is an average over queries like the stored items.")
    if result.bands:
        print_line()
        print_table(
            ["scores", "pairs", "found", "recall", "95% interval"],
            map(_format_band_row, result.bands),
        )


def _format_band_row(band: Band) -> list[Any]:
    interval = "{:.4f} to {:.4f}".format(*band.interval) if band.interval else "too few"
    return [f"{band.low:.4g} to {band.high:.4g}", band.pairs, band.found, band.recall, interval]
