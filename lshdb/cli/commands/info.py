"""The command `lshdb info`."""

from pathlib import Path
from typing import Any

import click

from lshdb.cli.options import database_argument, json_option, open_database
from lshdb.cli.terminal import format_bytes, print_fields, print_json, print_line, print_table


@click.command()
@database_argument
@click.option("--index", "index_name", metavar="NAME", help="Show only this index.")
@json_option
def info(database: Path, index_name: str | None, as_json: bool) -> None:
    """Show each index's spec, counts, bytes and segments."""
    with open_database(database) as db:
        stats = db.stats()
        if index_name is not None:
            stats["indexes"] = {index_name: db[index_name].stats()}
    if as_json:
        print_json(stats)
        return
    indexes = stats.pop("indexes")
    size = format_bytes(stats.pop("file_bytes"))
    print_fields(stats | {"file size": size, "indexes": len(indexes)})
    for name, index_stats in indexes.items():
        print_line()
        _print_index(name, index_stats)


def _print_index(name: str, stats: dict[str, Any]) -> None:
    spec, sizes, segments = (stats.pop(component) for component in ("spec", "bytes", "segments"))
    sizes["total"] = sum(sizes.values())
    print_fields(
        {"index": name}
        | stats
        | {
            "spec": {option: str(value) for option, value in spec.items()},
            "bytes": {component: format_bytes(size) for component, size in sizes.items()},
        }
    )
    print_table(
        ["segment", "items", "deleted", "size"],
        (
            (segment_index, segment["items"], segment["deleted"], format_bytes(segment["bytes"]))
            for segment_index, segment in enumerate(segments)
        ),
    )
