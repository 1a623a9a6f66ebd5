"""The command `lshdb reindex`."""

from pathlib import Path
from typing import Any

import click

from lshdb.cli.options import (
    database_argument,
    index_option,
    json_option,
    open_index_transaction,
    threshold_option,
    timeout_option,
)
from lshdb.cli.terminal import format_count, print_json, print_line, print_table

_RESETTABLE_OPTIONS = (
    "threshold",
    "recall",
    "shingle",
    "tokeniser",
    "rows",
    "tables",
    "seed",
    "family",
    "k",
)


@click.command()
@database_argument
@index_option
@threshold_option
@click.option(
    "--recall",
    type=float,
    metavar="PROBABILITY",
    help="The minimum probability of finding a match.",
)
@click.option("--shingle", metavar="UNIT:N", help="The shingles of a text, such as char:5.")
@click.option(
    "--tokeniser",
    type=int,
    metavar="VERSION",
    help="The rules that split a text into words; 1 ignores symbols.",
)
@click.option(
    "--containment/--no-containment",
    default=None,
    help="Store or drop the posting lists that make `query --measure containment` fast.",
)
@click.option("--rows", type=int, help="Hashes in a bucket key.")
@click.option("--tables", type=int, help="Hash tables.")
@click.option("--seed", type=int, help="The seed of the hash functions.")
@click.option("--family", metavar="NAME", help="The hash family.")
@click.option(
    "-k", "--k", type=int, metavar="N", help="The hit count of a query without a threshold."
)
@click.option(
    "--reset",
    multiple=True,
    type=click.Choice(_RESETTABLE_OPTIONS),
    metavar="OPTION",
    help="Set an option, such as threshold, back to its default. Repeatable.",
)
@timeout_option
@json_option
def reindex(
    database: Path,
    index_name: str | None,
    reset: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Hash the stored items again under other options.

    Options that are left out stay as they are, except that rows and tables are derived again when
    the threshold, the recall, the family or one of them changes. It is one transaction, and readers
    see the old index until it commits.
    """
    changes = {name: value for name, value in options.items() if value is not None}
    if conflicts := [name for name in reset if name in changes]:
        raise click.UsageError(f"give --{conflicts[0]} or --reset {conflicts[0]}, not both")
    with open_index_transaction(database, index_name, writes_only=False) as index:
        before = index.spec.options()
        index.reindex(**changes, **dict.fromkeys(reset))
        after, item_count = index.spec.options(), len(index)
    if as_json:
        print_json({"items": item_count, "before": before, "after": after})
        return
    print_line(f"Reindexed {format_count(item_count, 'item')}.")
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    print_table(
        ["option", "before", "after"],
        ([name, *(str(spec.get(name, "unset")) for spec in (before, after))] for name in changed),
    )
