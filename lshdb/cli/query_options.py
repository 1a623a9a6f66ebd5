"""Options of `query`, `audit` and `tune`: the search parameters, and queries read from files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import lshdb
from lshdb.cli.index_hints import apply_index_hints
from lshdb.cli.input_files import INPUT_PATH, add_error_locations, read_with_progress
from lshdb.cli.options import Command, recall_option, threshold_option
from lshdb.formats.base import ReadOptions
from lshdb.formats.dataset import DatasetReader, InputBatch

queries_option = click.option(
    "--file",
    "files",
    multiple=True,
    type=INPUT_PATH,
    metavar="FILE",
    help="Query with each record of a file or directory. Repeatable.",
)
measure_option = click.option(
    "--measure",
    type=click.Choice(["jaccard", "containment"]),
    help="For texts and sets. containment scores by the fraction of the query that an item "
    "contains, so it finds the documents that a passage comes from.  [default: jaccard]",
)
_k_option = click.option(
    "-k", "--k", type=click.IntRange(min=1), metavar="N", help="Search for only the N best matches."
)


def add_search_options(command: Command) -> Command:
    return _k_option(threshold_option(recall_option(command)))


@contextmanager
def open_query_files(
    files: Sequence[str], read_options: ReadOptions, index: lshdb.Index, database: Path
) -> Iterator[Iterator[Any] | None]:
    """Yield the values in the files, or None if there are none. Errors name the file and line."""
    if not files:
        yield None
        return
    batch_starts: list[tuple[int, InputBatch]] = []

    def iter_values(reader: DatasetReader) -> Iterator[Any]:
        start_row = 0
        for batch in read_with_progress(reader, "querying"):
            locations_only = replace(batch, ids=[], values=None, metas=[], sort_values=[])
            batch_starts.append((start_row, locations_only))
            yield from batch.values
            start_row += len(batch.ids)

    def locate_record(error: lshdb.Error) -> list[str]:
        row = -1 if error.row is None else error.row
        preceding = [(start_row, batch) for start_row, batch in batch_starts if start_row <= row]
        return [batch.describe_row(row - start_row) for start_row, batch in preceding[-1:]]

    read_options = apply_index_hints(read_options, index)
    with (
        DatasetReader(files, read_options, index.spec.kind, ignored=[database]) as reader,
        add_error_locations(locate_record),
    ):
        yield iter_values(reader)
