"""The command `lshdb get`."""

from pathlib import Path

import click

from lshdb.cli.item_ids import exit_if_missing, integer_option, resolve_id
from lshdb.cli.options import database_argument, index_option, json_option, open_index
from lshdb.cli.terminal import print_fields, print_json, print_line
from lshdb.formats.escaping import encode_json, escape_control_characters
from lshdb.formats.export import build_item_record
from lshdb.formats.values import format_value


@click.command()
@database_argument
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@index_option
@integer_option
@json_option
def get(
    database: Path,
    ids: tuple[str, ...],
    index_name: str | None,
    prefer_integer: bool,
    as_json: bool,
) -> None:
    """Show stored items.

    Exits with 1 if an id is not stored.
    """
    missing_ids = []
    with open_index(database, index_name) as (db, index), db.snapshot():
        kind = index.spec.kind
        for id_index, text in enumerate(ids):
            id = resolve_id(index, text, prefer_integer)
            if (item := index.get(id)) is None:
                missing_ids.append(id)
            elif as_json:
                print_json(build_item_record(item, kind))
            else:
                if id_index > len(missing_ids):
                    print_line()
                meta = {"meta": encode_json(item.meta).decode()} if item.meta else {}
                print_fields({"id": str(item.id)} | meta)
                value = escape_control_characters(format_value(item.value, kind), keep_lines=True)
                print(value.rstrip("\r\n"))
    exit_if_missing(missing_ids)
