"""The command `lshdb count`."""

from pathlib import Path
from typing import Any

import click

from lshdb.cli.options import database_argument, index_option, json_option, open_index, where_option
from lshdb.cli.terminal import print_json


@click.command()
@database_argument
@index_option
@where_option
@json_option
def count(database: Path, index_name: str | None, where: Any, as_json: bool) -> None:
    """Print the number of items that pass a filter."""
    with open_index(database, index_name) as (_, index):
        item_count = index.count(where)
    print_json({"count": item_count} if as_json else item_count)
