"""Terminal output. Stored text is printed only through this module, which escapes it."""

import shutil
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain, islice
from typing import Any

import click

from lshdb.formats.escaping import encode_json, escape_control_characters
from lshdb.formats.values import format_value

# Columns are sized on this many rows, so that a long table streams.
_MEASURED_ROWS = 200
_MAX_PADDED_WIDTH = 60
_MIN_PREVIEW_WIDTH = 20
_MAX_PREVIEW_CHARACTERS = 1000


class Preview(str):
    """A last cell that may be truncated to fit the terminal."""


def print_notice(message: str) -> None:
    """Print a message on standard error, above any progress bar."""
    with suppress(OSError):  # The last flush reports it.
        sys.stdout.flush()  # Keeps the order of the two streams if they go to one file.
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(escape_control_characters(message), file=sys.stderr)
    else:
        print(escape_control_characters(message), file=sys.stderr)


def open_progress_bar(action: str, iterable: Iterable[Any] | None = None, **style: Any) -> Any:
    """Open a tqdm bar on standard error. It is cleared when the command ends, if not before."""
    from tqdm import tqdm

    bar = tqdm(iterable, action, leave=False, unit_scale=True, **style)
    return click.get_current_context().with_resource(bar)


def track_progress[T](iterable: Iterable[T], action: str, total: int | None = None) -> Iterable[T]:
    """Count `iterable` on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        return iterable
    bar: Iterable[T] = open_progress_bar(action, iterable, total=total, unit="")
    return bar


def show_status(action: str) -> AbstractContextManager[object]:
    """Show `action` while a block runs, if standard error is a terminal."""
    return (
        open_progress_bar(action, bar_format="{desc}...") if sys.stderr.isatty() else nullcontext()
    )


def print_line(text: str = "") -> None:
    print(escape_control_characters(text))


def print_json(value: Any) -> None:
    """Print a value as one line of UTF-8 JSON."""
    sys.stdout.buffer.write(encode_json(value) + b"\n")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> int:
    """Print aligned columns, numbers to the right; return the number of rows."""
    remaining_rows = iter(rows)
    measured_rows = list(islice(remaining_rows, _MEASURED_ROWS))
    if not measured_rows:
        return 0
    columns = list(zip(*measured_rows, strict=True))
    numeric = [all(isinstance(cell, int | float | None) for cell in cells) for cells in columns]
    widths = [
        min(_MAX_PADDED_WIDTH, max(_measure_width(_format_cell(cell)) for cell in (header, *cells)))
        for header, cells in zip(headers, columns, strict=True)
    ]
    available_width = (
        shutil.get_terminal_size((120, 24)).columns - sum(widths[:-1]) - 2 * len(widths)
    )
    row_count = -1  # The header is not a row.
    for row in chain([headers], measured_rows, remaining_rows):
        row_count += 1
        cells = list(map(_format_cell, row))
        if isinstance(row[-1], Preview):
            cells[-1] = _truncate_text(cells[-1], max(available_width, _MIN_PREVIEW_WIDTH))
        print("  ".join(map(_pad_text, cells, widths, numeric, strict=False)).rstrip())
    return row_count


def print_fields(fields: Mapping[str, Any], indent: int = 0) -> None:
    """Print names and values in two columns, with nested mappings indented."""
    names = [_format_cell(str(name).replace("_", " ")) for name in fields]
    width = max(map(_measure_width, names), default=0)
    for name, value in zip(names, fields.values(), strict=True):
        if isinstance(value, Mapping) and value:
            print(" " * indent + name)
            print_fields(value, indent + 2)
        else:
            print(" " * indent + f"{_pad_text(name, width, False)}  {_format_cell(value)}")


def format_preview(value: Any, kind: str) -> Preview:
    """Return the start of a stored value on one line."""
    return Preview(" ".join(format_value(value, kind)[:_MAX_PREVIEW_CHARACTERS].split()))


def shorten_json(value: Any) -> str:
    """Return the start of a value's JSON, for a table column that is not the last."""
    text = "-" if value is None else encode_json(value).decode()
    return _truncate_text(text, _MAX_PADDED_WIDTH)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else noun + 's'}"


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def _format_cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or 0.001 <= abs(value) < 1e9 else f"{value:.3e}"
    return escape_control_characters(
        value if isinstance(value, str) else encode_json(value).decode()
    )


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        1 + (unicodedata.east_asian_width(character) in "WF")
        for character in text
        if not unicodedata.combining(character)
    )


def _pad_text(text: str, width: int, align_right: bool) -> str:
    padding = " " * (width - _measure_width(text))
    return padding + text if align_right else text + padding


def _truncate_text(text: str, width: int) -> str:
    if _measure_width(text) <= width:
        return text
    text = text[: width - 3]
    while _measure_width(text) > width - 3:
        text = text[:-1]
    return text + "..."
