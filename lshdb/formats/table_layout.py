"""Detecting the delimiter and the header row of a delimited file."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from lshdb.formats.base import ReadOptions
from lshdb.formats.fields import get_header_names, normalize_name
from lshdb.formats.text_files import BYTE_ORDER_MARK, MAX_RECORD_BYTES

DELIMITERS = ",;\t|"

_SAMPLE_ROWS = 30
_is_number = re.compile(r"[-+]?[0-9][0-9.,]*").fullmatch


@dataclass(frozen=True)
class Layout:
    delimiter: str
    #: Whether a space follows each delimiter.
    is_padded: bool
    columns: list[str]
    #: The number of rows up to and including the header.
    preamble_row_count: int = field(compare=False)


def detect_layout(head: str, options: ReadOptions, delimiters: str = DELIMITERS) -> Layout | None:
    """Return the layout under which the most rows of `head` are as wide as the header.

    Ties go to the wider header, then to the earlier element of `delimiters`.
    """
    candidates = []
    for delimiter in options.delimiter or delimiters:
        rows = sample_rows(head, delimiter, options)
        if options.columns:
            layout = Layout(delimiter, False, list(options.columns), 0)
        elif (index := _find_header_row(rows, options)) is not None:
            is_padded = rows[index] != sample_rows(head, delimiter, options, False)[index]
            layout = Layout(delimiter, is_padded, list(map(str.strip, rows[index])), index + 1)
        else:
            continue
        widths = [len(row) for row in rows[layout.preamble_row_count :] if row]
        is_consistent = 2 * widths.count(len(layout.columns)) >= len(widths)
        candidates.append(((is_consistent, len(layout.columns)), layout))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _find_header_row(rows: list[list[str]], options: ReadOptions) -> int | None:
    """Return the index of the row that names the compared column.

    A data row can contain a cell such as "text". Mistaking it for the header would drop the rows
    above it, so any row but the first must also differ structurally from those rows.
    """
    value_names, id_names = get_header_names(options)
    header_index, max_width, follows_blank_row = None, 0, False
    for index, row in enumerate(rows):
        cells = list(filter(None, map(str.strip, row)))
        names = set(map(normalize_name, cells))
        if names & value_names:
            has_id, is_wider = bool(names & id_names), len(cells) > max_width
            if header_index is None:
                is_self_evident = has_id and (follows_blank_row or names <= value_names | id_names)
                is_header = is_wider or is_self_evident
            else:  # The earlier candidate may be a title, such as "Description".
                is_header = is_wider and not any(map(_is_number, cells))
                is_header &= follows_blank_row or has_id or max_width == 1
            header_index = index if is_header else header_index
        # pandas leaves the name of its index column empty.
        has_index_column = index == header_index and len(cells) > 1 and not row[0]
        max_width, follows_blank_row = max(max_width, len(cells) + has_index_column), not cells
    return header_index


def sample_rows(
    head: str, delimiter: str, options: ReadOptions, is_padded: bool = True
) -> list[list[str]]:
    lines = io.StringIO(head.removeprefix(BYTE_ORDER_MARK), newline="")
    return list(islice(parse_rows(lines, delimiter, options, is_padded, False), _SAMPLE_ROWS))


def parse_rows(
    lines: Iterable[str], delimiter: str, options: ReadOptions, is_padded: bool, is_strict: bool
) -> Iterator[list[str]]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if options.unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=is_padded,
        strict=is_strict,
    )
