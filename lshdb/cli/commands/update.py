"""The command `lshdb update`."""

from pathlib import Path
from typing import Any

import click

from lshdb.cli.item_ids import (
    exit_if_missing,
    integer_option,
    optional_ids_argument,
    partition_ids,
    require_ids_or_filter,
)
from lshdb.cli.json_options import parse_json_option
from lshdb.cli.options import (
    database_argument,
    index_option,
    json_option,
    open_index_transaction,
    timeout_option,
    where_option,
)
from lshdb.cli.terminal import format_count, print_json, print_line


@click.command()
@database_argument
@optional_ids_argument
@click.option(
    "--set",
    "changes",
    required=True,
    metavar="JSON",
    callback=parse_json_option,
    help="""The metadata keys to set, such as '{"status": "archived"}'.""",
)
@index_option
@where_option
@integer_option
@timeout_option
@json_option
def update(
    database: Path,
    ids: tuple[str, ...],
    changes: Any,
    index_name: str | None,
    where: Any,
    prefer_integer: bool,
    as_json: bool,
) -> None:
    """Change the metadata of items, by id or by filter.

    It is one transaction. An id that is not stored is reported, the other items are still updated,
    and the exit code is 1.
    """
    require_ids_or_filter(ids, where)
    if not isinstance(changes, dict):
        raise click.BadParameter("it must be a JSON object", param_hint="--set")
    with open_index_transaction(database, index_name, writes_only=bool(ids)) as index:
        stored_ids, missing_ids = partition_ids(index, ids, prefer_integer)
        if where is None:
            index.update_meta_many(stored_ids, [changes] * len(stored_ids))
            updated_count = len(stored_ids)
        else:
            updated_count = index.update_meta_where(where, changes)
    if as_json:
        print_json({"updated": updated_count, "missing": missing_ids})
    else:
        print_line(f"Updated {format_count(updated_count, 'item')}.")
    exit_if_missing(missing_ids)
