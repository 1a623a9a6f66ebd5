"""The command `lshdb buckets`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import click

import lshdb
from lshdb.cli.options import database_argument, index_option, json_option, open_index
from lshdb.cli.terminal import (
    format_count,
    format_preview,
    print_json,
    print_line,
    print_notice,
    print_table,
)

_MAX_BAR_WIDTH = 30


@click.command()
@database_argument
@index_option
@click.option(
    "--top",
    type=click.IntRange(min=0),
    default=10,
    show_default=True,
    metavar="N",
    help="The number of largest buckets to show.",
)
@click.option(
    "--samples",
    type=click.IntRange(min=1),
    default=3,
    show_default=True,
    metavar="N",
    help="The number of items to show for each bucket.",
)
@click.option(
    "--show",
    type=(click.IntRange(min=0), click.IntRange(0, 2**32 - 1)),
    metavar="TABLE KEY",
    help="List every item of this one bucket instead.",
)
@json_option
def buckets(
    database: Path,
    index_name: str | None,
    top: int,
    samples: int,
    show: tuple[int, int] | None,
    as_json: bool,
) -> None:
    """Show bucket sizes and the largest buckets.

    Items that share a bucket are compared with each other. A very large one holds many copies of
    an item, or items with the same boilerplate.
    """
    with open_index(database, index_name) as (db, index), db.snapshot():
        if show:
            _print_posting_list(index, *show, as_json)
            return
        summary = index.buckets(top=top, samples=samples)
        if as_json:
            print_json(dataclasses.asdict(summary))
            return
        if not summary.count:
            print_notice(f"The index {index.name!r} has only empty buckets.")
            return
        bucket_count = format_count(summary.count, "bucket")
        print_line(f"{bucket_count} in {format_count(summary.tables, 'table')}")
        print_line()
        _print_histogram(summary.sizes)
        print_line()
        kind = index.spec.kind
        print_table(
            ["table", "key", "items", "id", "value"],
            (
                (
                    *((bucket.table, str(bucket.key), bucket.size) if row == 0 else ("",) * 3),
                    str(id),
                    format_preview(index[id].value, kind),
                )
                for bucket in summary.hottest
                for row, id in enumerate(bucket.ids)
            ),
        )


def _print_histogram(sizes: Mapping[str, int]) -> None:
    # Bars are logarithmic, because nearly every bucket has one item.
    scale = _MAX_BAR_WIDTH / max(sizes.values()).bit_length()
    print_table(
        ["size", "buckets", ""],
        ((size, count, "#" * round(scale * count.bit_length())) for size, count in sizes.items()),
    )


def _print_posting_list(index: lshdb.Index, table: int, key: int, as_json: bool) -> None:
    ids, kind = index.bucket(table, key), index.spec.kind
    if as_json:
        print_json({"table": table, "key": key, "ids": ids})
        return
    rows = ((str(id), format_preview(index[id].value, kind)) for id in ids)
    if not print_table(["id", "value"], rows):
        print_notice(f"Bucket {key} of table {table} is empty.")
