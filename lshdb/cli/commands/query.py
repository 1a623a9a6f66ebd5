"""The command `lshdb query`."""

import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import lshdb
from lshdb.cli.index_hints import apply_index_hints
from lshdb.cli.input_files import (
    add_error_locations,
    add_input_options,
    make_row_locator,
    read_with_progress,
)
from lshdb.cli.item_ids import resolve_id
from lshdb.cli.options import database_argument, index_option, json_option, open_index, where_option
from lshdb.cli.query_options import add_search_options, measure_option, queries_option
from lshdb.cli.terminal import (
    format_preview,
    print_fields,
    print_json,
    print_line,
    print_notice,
    print_table,
)
from lshdb.formats.base import Id, InputError, ReadOptions
from lshdb.formats.bit_codes import are_decimal_codes, parse_decimal_code
from lshdb.formats.dataset import DatasetReader
from lshdb.formats.text_files import BYTE_ORDER_MARK
from lshdb.formats.values import convert_value

_NO_MATCH = "Nothing matches. --threshold sets the score that a match needs."
_NO_FILTERED_MATCH = f"{_NO_MATCH} `lshdb count --where` shows how many items pass the filter."


@click.command()
@database_argument
@click.argument("value", required=False)
@queries_option
@click.option("--like", metavar="ID", help="Query with the value of a stored item.")
@index_option
@add_search_options
@where_option
@measure_option
@click.option("--with-values", is_flag=True, help="With --json, add each hit's stored value.")
@click.option("--explain", is_flag=True, help="Also show the plan, the work done and the time.")
@add_input_options
@json_option
def query(
    database: Path,
    value: str | None,
    files: tuple[str, ...],
    like: str | None,
    index_name: str | None,
    with_values: bool,
    explain: bool,
    read_options: ReadOptions,
    as_json: bool,
    **search_options: Any,
) -> None:
    """Find the stored items that are most similar to a value.

    VALUE is a text; tokens or numbers with spaces between, or as JSON; or a bit code in
    hexadecimal. With - it is the whole of standard input. Put -- before one that starts with -.
    """
    if (value is not None) + bool(files) + (like is not None) != 1:
        raise click.UsageError("give one of VALUE, --file and --like")
    if explain and files:
        raise click.UsageError("--explain takes one query: a VALUE or --like")
    with open_index(database, index_name) as (db, index), db.snapshot():
        kind = index.spec.kind
        if files:
            read_options = apply_index_hints(read_options, index)
            options = search_options | {"with_values": with_values}
            with DatasetReader(files, read_options, kind, ignored=[database]) as reader:
                _print_query_results(_query_records(index, reader, options), as_json)
            return
        if like is not None:
            query_value = index[resolve_id(index, like)].value
        else:
            text = _read_standard_input(read_options.encoding) if value == "-" else value
            is_decimal = index.spec.bits == 64 and are_decimal_codes([text])
            query_value = parse_decimal_code(text) if is_decimal else convert_value(text, kind)
        hits = index.query(query_value, **search_options, with_values=with_values or not as_json)
        # The first query of a process spends its time on loading kernels, so this is the second.
        work = _flatten_explanation(index.explain(query_value, **search_options)) if explain else {}
        if as_json:
            print_json(hits.to_dict() | ({"explain": work} if work else {}))
            return
        rows = ((hit.score, str(hit.id), format_preview(hit.value, kind)) for hit in hits)
        if not print_table(["score", "id", "value"], rows):
            print_notice(_NO_MATCH if search_options["where"] is None else _NO_FILTERED_MATCH)
            if value is not None and os.path.isfile(value):
                print_notice(
                    "VALUE is the query itself. To query with a file's content, give - < FILE."
                )
        if work:
            print_line()
            print_fields({"time": f"{1000 * work.pop('seconds'):.3f} ms"} | work)


def _read_standard_input(encoding: str) -> str:
    try:
        return sys.stdin.buffer.read().decode(encoding).removeprefix(BYTE_ORDER_MARK)
    except UnicodeError as error:
        raise InputError(
            f"standard input is not {encoding} text; name its encoding with --encoding"
        ) from error


def _query_records(
    index: lshdb.Index, reader: DatasetReader, search_options: dict[str, Any]
) -> Iterator[tuple[Id, lshdb.Hits]]:
    # A progress bar would be interleaved with the results on a shared terminal.
    for batch in read_with_progress(reader, "querying", show_progress=not sys.stdout.isatty()):
        with add_error_locations(make_row_locator(batch)):
            results = index.query_many(batch.values, **search_options)
        yield from zip(batch.ids, results, strict=True)


def _print_query_results(results: Iterator[tuple[Id, lshdb.Hits]], as_json: bool) -> None:
    if as_json:
        for id, hits in results:
            print_json({"query": id} | hits.to_dict())
        return
    rows = ((hit.score, str(id), str(hit.id)) for id, hits in results for hit in hits)
    if not print_table(["score", "query", "id"], rows):
        print_notice(_NO_MATCH)


def _flatten_explanation(explanation: lshdb.Explanation) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(explanation)]
    fields = {name: getattr(explanation, name) for name in names if name not in ("hits", "counts")}
    return fields | explanation.counts
