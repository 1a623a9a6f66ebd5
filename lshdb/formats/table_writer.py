"""Writing new rows in the format that the file name implies: CSV, TSV, Parquet, Arrow or JSONL."""

import csv
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any, BinaryIO

from lshdb.formats.base import BATCH_RECORDS
from lshdb.formats.compression import open_output
from lshdb.formats.detection import get_format_from_name
from lshdb.formats.escaping import encode_json, encode_json_lines, escape_spreadsheet_cell


def write_table(path: Path, column_names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Create `path`, compressed as its suffix implies."""
    format = get_format_from_name(path.name)
    with open_output(path) as output:
        if format in ("csv", "tsv"):
            _write_delimited(output, column_names, rows, "," if format == "csv" else "\t")
        elif format in ("parquet", "arrow"):
            _write_columnar(output, column_names, rows, format)
        else:
            for batch in batched(rows, BATCH_RECORDS, strict=False):
                records = [dict(zip(column_names, row, strict=True)) for row in batch]
                output.write(encode_json_lines(records))


def _write_delimited(
    output: BinaryIO, column_names: Sequence[str], rows: Iterable[Sequence[Any]], delimiter: str
) -> None:
    def format_cell(value: Any) -> Any:
        if isinstance(value, dict | list | bytes):
            value = encode_json(value).decode()
        return escape_spreadsheet_cell(value)

    with io.TextIOWrapper(output, encoding="utf-8", newline="") as text:
        # Strings are quoted, so a spreadsheet that splits at semicolons finds no formula in them.
        is_plain = all(map(str.isidentifier, column_names))
        header_quoting: Any = csv.QUOTE_MINIMAL if is_plain else csv.QUOTE_ALL
        csv.writer(text, delimiter=delimiter, quoting=header_quoting).writerow(
            map(format_cell, column_names)
        )
        writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_STRINGS)
        writer.writerows(map(format_cell, row) for row in rows)


def _write_columnar(
    output: BinaryIO, column_names: Sequence[str], rows: Iterable[Sequence[Any]], format: str
) -> None:
    """The table is built in memory, because the type of a column depends on all its values."""
    from lshdb.formats.arrow_values import walk_types
    from lshdb.formats.pyarrow_support import pa, pq

    def make_array(values: Sequence[Any]) -> Any:
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            array = pa.array(values)
            if pa.struct([]) not in walk_types(array.type):  # Parquet has no such type.
                return array
        return pa.array(list(map(_format_as_string, values)), pa.large_string())

    columns = list(zip(*rows, strict=True)) or [()] * len(column_names)
    table = pa.table(list(map(make_array, columns)), names=list(column_names))
    if format == "parquet":
        pq.write_table(table, output)
    else:
        with pa.ipc.new_file(output, table.schema) as writer:
            writer.write_table(table)


def _format_as_string(value: Any) -> str | None:
    """Format an element of a column whose values have no common Arrow type."""
    if value is None:
        return None
    text = encode_json(value).decode() if isinstance(value, dict | list) else str(value)
    return text.encode(errors="backslashreplace").decode()
