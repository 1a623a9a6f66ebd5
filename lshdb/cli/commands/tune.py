"""The command `lshdb tune`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from lshdb.cli.input_files import add_input_options
from lshdb.cli.options import (
    database_argument,
    index_option,
    json_option,
    make_max_bytes_option,
    open_index,
    timeout_option,
)
from lshdb.cli.query_options import add_search_options, open_query_files, queries_option
from lshdb.cli.terminal import format_bytes, print_json, print_line, print_table
from lshdb.formats.base import ReadOptions
from lshdb.tuning import Setting, Tuning

_MAX_LISTED_SETTINGS = 6


@click.command()
@database_argument
@index_option
@click.option("--apply", is_flag=True, help="Reindex with the best setting, and store the costs.")
@queries_option
@add_search_options
@click.option("--family", metavar="NAME", help="Consider only this hash family.")
@make_max_bytes_option("The maximum size of the index, such as 2GB.")
@click.option(
    "--sample",
    type=int,
    metavar="N",
    help="The maximum item count of a trial index.  [default: 400,000, or 256 MiB of values]",
)
@click.option(
    "--timed/--untimed",
    default=True,
    help="Fit the cost model to timings on this machine, or use the stored costs.",
)
@add_input_options
@timeout_option
@json_option
def tune(
    database: Path,
    index_name: str | None,
    apply: bool,
    files: tuple[str, ...],
    read_options: ReadOptions,
    as_json: bool,
    **options: Any,
) -> None:
    """Find the settings that answer queries fastest on this index's data.

    Trial indexes are built in the temporary directory. Only --apply writes to the database.
    """
    with (
        open_index(database, index_name, write=apply) as (_, index),
        open_query_files(files, read_options, index, database) as queries,
    ):
        tuning = index.tune(queries, apply=apply, **options)
    if as_json:
        extra = {"spec": tuning.spec.options(), "changes": tuning.changes(), "applied": apply}
        print_json(dataclasses.asdict(tuning) | extra)
        return
    required_settings = (tuning.current, tuning.best, tuning.chosen)
    print_table(
        ["", "family", "rows", "tables", "query", "candidates", "size", "recall"],
        (
            _format_setting_row(setting, tuning)
            for rank, setting in enumerate(tuning.settings)
            if rank < _MAX_LISTED_SETTINGS or setting in required_settings
        ),
    )
    print_line()
    _print_recommendation(tuning, apply)


def _format_setting_row(setting: Setting, tuning: Tuning) -> list[Any]:
    roles = {"current": tuning.current, "best": tuning.best}
    seconds = setting.seconds
    return [
        ", ".join(role for role, other in roles.items() if other == setting),
        setting.family,
        setting.rows,
        setting.tables,
        f"{seconds * 1e6:.3g} us" if seconds < 999.5e-6 else f"{seconds * 1e3:,.1f} ms",
        round(setting.candidates),
        format_bytes(setting.bytes),
        f"{setting.recall:.4f}" + ("" if setting.guaranteed else " on average"),
    ]


def _print_recommendation(tuning: Tuning, applied: bool) -> None:
    current, best, chosen = tuning.current, tuning.best, tuning.chosen
    if changes := tuning.changes():
        flags = " ".join(
            f"--{name} {value}" for name, value in changes.items() if value is not None
        )
        print_line(
            f"{'Reindexed' if applied else 'With --apply, this would reindex'} with {flags}: "
            f"{current.seconds / chosen.seconds:.2f}x the speed, at "
            f"{chosen.bytes / current.bytes:.2f}x the size."
        )
    else:
        print_line(f"The current setting is the best{'' if best == chosen else ' guaranteed'} one.")
    if best != chosen:
        print_line(
            f"Recommended: the family {best.family}, at {current.seconds / best.seconds:.2f}x the "
            "speed. Its recall is an average, not a bound for each query, so it is taken only "
            f"with --apply --family {best.family}."
        )
    if applied and tuning.timed:
        print_line("The costs fitted to this machine are stored with the index.")
