"""The command `lshdb delete`."""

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
@index_option
@where_option
@integer_option
@timeout_option
@json_option
def delete(
    database: Path,
    ids: tuple[str, ...],
    index_name: str | None,
    where: Any,
    prefer_integer: bool,
    as_json: bool,
) -> None:
    """Delete items by id or by filter, in one transaction.

    An id that is not stored is reported, the others are still deleted, and the exit code is 1.
    """
    require_ids_or_filter(ids, where)
    with open_index_transaction(database, index_name, writes_only=bool(ids)) as index:
        stored_ids, missing_ids = partition_ids(index, ids, prefer_integer)
        deleted_count = index.delete_many(stored_ids) if ids else index.delete_where(where)
        item_count = len(index)
    if as_json:
        print_json({"deleted": deleted_count, "missing": missing_ids, "items": item_count})
    else:
        deleted = format_count(deleted_count, "item")
        print_line(f"Deleted {deleted}; the index now has {item_count:,}.")
    exit_if_missing(missing_ids)
