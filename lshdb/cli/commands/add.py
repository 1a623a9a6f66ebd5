"""The command `lshdb add`."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

import lshdb
from lshdb.cli.index_hints import apply_index_hints, store_index_hints
from lshdb.cli.index_options import Destination, add_spec_options, infer_index_options
from lshdb.cli.input_files import (
    INPUT_PATH,
    add_error_locations,
    add_input_options,
    describe_value_fields,
    make_id_locator,
    read_with_progress,
    unzip_batches,
)
from lshdb.cli.options import database_argument, index_option, json_option, timeout_option
from lshdb.cli.terminal import format_count, print_json, print_line
from lshdb.errors import ExistsError
from lshdb.formats.base import InputError, ReadOptions
from lshdb.formats.dataset import DatasetReader


@click.command()
@database_argument
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=INPUT_PATH)
@index_option
@click.option("--replace", is_flag=True, help="Replace the items whose ids are already stored.")
@click.option(
    "--step",
    type=click.IntRange(min=1),
    metavar="N",
    help="Commit every N records and skip those that are already stored, so that the same command "
    "resumes a load that was stopped.",
)
@add_spec_options()
@add_input_options
@timeout_option
@json_option
def add(
    database: Path,
    files: tuple[str, ...],
    index_name: str | None,
    replace: bool,
    step: int | None,
    spec_options: dict[str, Any],
    read_options: ReadOptions,
    as_json: bool,
) -> None:
    """Store the records of files or directories.

    FILE is JSON Lines, JSON, CSV, TSV, plain lines, Parquet, Arrow or .npy, optionally compressed;
    a directory of such shards, or of text files; or - for standard input. The database and the
    index are created if they are missing. Without --step, the load is one transaction.
    """
    if replace and step:
        raise click.UsageError(
            "--step skips stored records and --replace replaces them; give only one"
        )
    with ExitStack() as stack:
        destination = Destination(stack, database, index_name)
        kind = destination.resolve_kind(spec_options)
        read_options = apply_index_hints(read_options, destination.existing_index)
        reader = stack.enter_context(DatasetReader(files, read_options, kind, ignored=[database]))
        reader.require_records()
        options = infer_index_options(reader, spec_options)
        if options is None and destination.existing_index is None:
            raise InputError("there are no records in the input, so nothing was created")
        if read_options.with_meta:
            reader.infer_column_types()
        if not step:
            destination.begin_transaction(options or {})
        index = destination.ensure_index(reader, options or {})
        store_index_hints(index, reader)
        initial_count, read_count = len(index), 0

        def read_columns() -> Iterator[tuple[Any, Any, Any]]:
            nonlocal read_count
            for batch in read_with_progress(reader, "adding"):
                read_count += len(batch.ids)
                yield batch.ids, batch.values, batch.metas

        with add_error_locations(make_id_locator(reader)):
            columns = unzip_batches(read_columns(), 3)
            if step:
                _load_items(index, step, *columns)
            elif replace:
                index.upsert_many(*columns)
            else:
                _insert_items(index, *columns)
        item_count, kind = len(index), index.spec.kind
    added_count = item_count - initial_count
    outcome, existing_count = "replaced" if replace else "skipped", read_count - added_count
    if as_json:
        counts = {"added": added_count, "replaced": 0, "skipped": 0, outcome: existing_count}
        print_json({"index": destination.name, "kind": kind, **counts, "items": item_count})
        return
    print_line(
        f"Added {format_count(added_count, 'item')}"
        + (f" from {describe_value_fields(reader)}" if reader.value_fields else "")
        + (f" and {outcome} {existing_count:,}" if existing_count else "")
        + f"; the {kind} index {destination.name!r} now has {item_count:,}."
    )


def _insert_items(index: lshdb.Index, *columns: Iterator[Any]) -> None:
    try:
        index.insert_many(*columns)
    except ExistsError as error:
        raise ExistsError(
            f"the id {error.id!r} is already stored or comes twice; nothing was written. "
            "--replace keeps the newer record, and --id-field '' names records by file and line",
            id=error.id,
        ) from None


def _load_items(index: lshdb.Index, step: int, *columns: Iterator[Any]) -> None:
    try:
        index.load(*columns, step=step)
    except (lshdb.Error, OSError, KeyboardInterrupt) as error:
        error.add_note("Finished steps are committed; the same command resumes after them.")
        raise
