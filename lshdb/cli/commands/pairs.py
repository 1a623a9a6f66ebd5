"""The command `lshdb pairs`."""

import heapq
from pathlib import Path
from typing import Any

import click

from lshdb.cli.options import (
    database_argument,
    index_option,
    json_option,
    open_index,
    recall_option,
    require_threshold,
    threshold_option,
    where_option,
)
from lshdb.cli.terminal import format_count, print_json, print_notice, print_table


@click.command()
@database_argument
@index_option
@threshold_option
@recall_option
@where_option
@click.option(
    "--top", type=click.IntRange(min=1), metavar="N", help="Show the N most similar, best first."
)
@json_option
def pairs(
    database: Path,
    index_name: str | None,
    threshold: float | None,
    recall: float | None,
    where: Any,
    top: int | None,
    as_json: bool,
) -> None:
    """List every pair of items within the threshold.

    Pairs are printed as they are found. A thousand copies of one item make half a million
    pairs; `lshdb report` shows them as one group.
    """
    with open_index(database, index_name) as (db, index), db.snapshot():
        threshold = require_threshold(index, threshold)
        results = index.pairs(threshold=threshold, recall=recall, where=where)
        if top:
            best = heapq.nsmallest if index.spec.is_distance else heapq.nlargest
            results = iter(best(top, results, key=lambda pair: pair[2]))
        if as_json:
            for a, b, score in results:
                print_json({"a": a, "b": b, "score": score})
            return
        count = print_table(
            ["score", "a", "b"], ((score, str(a), str(b)) for a, b, score in results)
        )
    if not top or count < top:
        print_notice(f"{format_count(count, 'pair')} within the threshold {threshold:g}.")
