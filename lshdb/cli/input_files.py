"""The options and helpers of commands that read records from files."""

import dataclasses
import functools
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import click

from lshdb.cli.options import Command
from lshdb.cli.terminal import open_progress_bar, print_notice
from lshdb.errors import Error
from lshdb.formats.base import FORMATS, FormatReader, ReadOptions
from lshdb.formats.dataset import DatasetReader, InputBatch
from lshdb.formats.fields import format_names

type RecordLocator = Callable[[Error], list[str]]

INPUT_PATH = click.Path(exists=True, allow_dash=True)


def _validate_encoding(_context: click.Context, _option: click.Parameter, name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError) as error:
        raise click.BadParameter(f"{name!r} is unknown; try utf-8, cp1252 or utf-16") from error
    return name


def _parse_delimiter(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> str | None:
    delimiter = "\t" if text in ("\\t", "tab") else text
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise click.BadParameter("must be one character other than a quote, or 'tab'")
    return delimiter


def _parse_columns(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> tuple[str, ...] | None:
    return tuple(map(str.strip, text.split(","))) if text else None


_FIELD_OPTIONS = [
    click.option(
        "--text-field",
        multiple=True,
        metavar="NAME",
        help="The field to compare, or a path such as doc.body: a text, chat messages, tokens, "
        "weights, a vector or a code. Repeat it to compare several texts together.  "
        "[default: the one the index was loaded from, or one with a usual name]",
    ),
    click.option(
        "--meta/--no-meta",
        "with_meta",
        default=True,
        help="Store the other fields as metadata, or omit them.",
    ),
]
_FILE_OPTIONS = [
    click.option(
        "--id-field",
        metavar="NAME",
        help="The field or path with the id, or '' to name records FILE:LINE.  [default: id]",
    ),
    click.option(
        "--format",
        type=click.Choice(FORMATS),
        metavar="FORMAT",
        help=f"One of {', '.join(FORMATS)} (each file is one text).  "
        "[default: by name and content]",
    ),
    click.option(
        "--encoding",
        default="utf-8",
        show_default=True,
        metavar="NAME",
        callback=_validate_encoding,
        help="The encoding of text files.",
    ),
    click.option(
        "--delimiter",
        metavar="CHARACTER",
        callback=_parse_delimiter,
        help="The delimiter of a table.  [default: comma, semicolon, tab or |]",
    ),
    click.option(
        "--columns",
        metavar="A,B,...",
        callback=_parse_columns,
        help="The column names of a table that has no header.",
    ),
    click.option(
        "--unquoted/--quoted",
        default=None,
        help="Quotes in a table are ordinary characters, or always enclose a cell.",
    ),
    click.option(
        "--all-strings", is_flag=True, help="Keep the numeric columns of a table as strings."
    ),
    click.option(
        "--glob",
        "globs",
        multiple=True,
        metavar="PATTERN",
        help="In directories, read only matching files, such as '*.py'. Repeatable.",
    ),
    click.option(
        "--exclude",
        "excludes",
        multiple=True,
        metavar="PATTERN",
        help="In directories, skip matching files and directories. Repeatable.",
    ),
    click.option(
        "--all-files",
        is_flag=True,
        help="In directories, also read hidden names, __pycache__, site-packages and node_modules.",
    ),
]


def add_input_options(command: Command) -> Command:
    """Add the read options, which the command receives as one argument, `read_options`."""
    return _add_options(command, [*_FIELD_OPTIONS, *_FILE_OPTIONS])


def add_file_options(command: Command) -> Command:
    """Like `add_input_options`, without --text-field and --meta."""
    return _add_options(command, _FILE_OPTIONS)


def _add_options(command: Command, options: Sequence[Callable[[Command], Command]]) -> Command:
    @functools.wraps(command)
    def invoke_command(**arguments: Any) -> None:
        names = [field.name for field in dataclasses.fields(ReadOptions) if field.name in arguments]
        command(
            read_options=ReadOptions(**{name: arguments.pop(name) for name in names}), **arguments
        )

    decorated: Command = invoke_command
    for option in reversed(options):
        decorated = option(decorated)
    return decorated


def read_with_progress(
    reader: DatasetReader, action: str, show_progress: bool = True, **request: Any
) -> Iterator[InputBatch]:
    """Yield `reader.read_batches(**request)` under a progress bar, then print the notices."""
    reader.require_records()
    batches = reader.read_batches(**request)
    if not (show_progress and sys.stderr.isatty()):
        yield from batches
    else:
        record_count, reported_bytes = 0, Counter[FormatReader]()
        with open_progress_bar(action, total=reader.get_total_size(), unit="B") as bar:
            for batch in batches:
                yield batch
                record_count += len(batch.ids)
                bar.set_postfix_str(f"{record_count:,} records", refresh=False)
                bytes_read, _ = batch.reader.get_progress()
                bar.update(bytes_read - reported_bytes[batch.reader])
                reported_bytes[batch.reader] = bytes_read
    for notice in reader.get_notices():
        print_notice(notice)


def format_input_name(path: str) -> str:
    return "standard input" if path == "-" else Path(path).resolve().name


def describe_value_fields(reader: DatasetReader) -> str:
    return f"the field{'s' * (len(reader.value_fields) > 1)} {format_names(reader.value_fields)}"


def unzip_batches(
    batches: Iterable[Sequence[Iterable[Any]]], column_count: int
) -> list[Iterator[Any]]:
    """Turn batches of columns into lazy columns, which must be consumed in lockstep."""
    remaining = iter(batches)
    # itertools.tee would release consumed batches only 57 at a time.
    queues: list[deque[Iterable[Any]]] = [deque() for _ in range(column_count)]

    def iter_chunks(queue: deque[Iterable[Any]]) -> Iterator[Iterable[Any]]:
        while True:
            if not queue:
                if (batch := next(remaining, None)) is None:
                    return
                for column_queue, chunk in zip(queues, batch, strict=True):
                    column_queue.append(chunk)
            yield queue.popleft()

    return [chain.from_iterable(iter_chunks(queue)) for queue in queues]


@contextmanager
def add_error_locations(locate_record: RecordLocator) -> Iterator[None]:
    """Add the file and line to a library error that concerns one record."""
    try:
        yield
    except Error as error:
        if locations := locate_record(error):
            error.location = " and ".join(locations)
            if not isinstance(error.id, str):  # A row number adds nothing to a line number.
                error.subject = None
            if "metadata" in error.message:
                error.add_note("The record's other fields are its metadata; --no-meta omits them.")
        raise


def make_id_locator(reader: DatasetReader) -> RecordLocator:
    return lambda error: [] if error.id is None else reader.locate_id(error.id)


def make_row_locator(batch: InputBatch) -> RecordLocator:
    return lambda error: [] if error.row is None else [batch.describe_row(error.row)]
