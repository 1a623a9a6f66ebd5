"""The command `lshdb items`."""

from pathlib import Path
from typing import Any

import click

from lshdb.cli.item_ids import integer_option, resolve_id
from lshdb.cli.options import database_argument, index_option, json_option, open_index, where_option
from lshdb.cli.terminal import format_preview, print_json, print_notice, print_table, shorten_json
from lshdb.formats.export import build_item_record


@click.command()
@database_argument
@index_option
@where_option
@click.option("--limit", type=click.IntRange(min=0), metavar="N", help="List at most N items.")
@click.option("--after", metavar="ID", help="Start after this item, the last of the previous page.")
@integer_option
@json_option
def items(
    database: Path,
    index_name: str | None,
    where: Any,
    limit: int | None,
    after: str | None,
    prefer_integer: bool,
    as_json: bool,
) -> None:
    """List the items that pass a filter, in insertion order."""
    with open_index(database, index_name) as (db, index), db.snapshot():
        kind = index.spec.kind
        after_id = None if after is None else resolve_id(index, after, prefer_integer)
        page = index.items(where, limit, after_id)
        if as_json:
            for item in page:
                print_json(build_item_record(item, kind))
            return
        rows = (
            (str(id), shorten_json(meta), format_preview(value, kind)) for id, value, meta in page
        )
        if not print_table(["id", "meta", "value"], rows):
            print_notice("No items.")
