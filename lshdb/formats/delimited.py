"""CSV and TSV as spreadsheets save them, with titles, empty rows and unnamed columns."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, islice
from typing import Any, BinaryIO, Self

from lshdb.formats.base import InputError, InputSpec, ReadOptions, RowBatch, batch_rows
from lshdb.formats.escaping import escape_spreadsheet_cell
from lshdb.formats.fields import format_names
from lshdb.formats.streams import InputStream, Selection, make_concatenation_error
from lshdb.formats.table_layout import DELIMITERS, Layout, detect_layout, parse_rows, sample_rows
from lshdb.formats.text_files import BYTE_ORDER_MARK, TextReader


class DelimitedReader(TextReader):
    format = "csv"

    def __init__(
        self, stream: InputStream, spec: InputSpec, options: ReadOptions, head: str, is_tsv: bool
    ) -> None:
        super().__init__(stream, spec, options, head)
        layout = detect_layout(head, options, "\t" * is_tsv + DELIMITERS)
        if layout is None and head.removeprefix(BYTE_ORDER_MARK).strip():
            raise self._make_header_error(head)
        self.layout = layout or Layout(",", False, [], 0)
        names = self.get_schema_fields() or []
        if len(set(names)) < len(names):
            raise InputError(
                f"{self.name}: two columns have the same name ({format_names(names)}); rename one"
            )

    def get_schema_fields(self) -> list[str] | None:
        return list(filter(None, self.layout.columns)) or None

    def parse_chunks(self, chunks: Iterable[bytes]) -> Iterator[RowBatch]:
        return batch_rows(
            (self._name_cells(cells, line_number), len(text), line_number)
            for cells, text, line_number in islice(self._parse_rows(chunks), 1, None)
        )

    def get_notices(self) -> Iterator[str]:
        if (title_row_count := self.layout.preamble_row_count - 1) > 0:
            yield f"{self.name}: skipped {title_row_count} row(s) above the header"

    @classmethod
    def check_concatenable(cls, readers: Sequence[Self]) -> None:
        readers = [reader for reader in readers if reader.layout.columns]
        for reader in readers:
            if reader.layout != readers[0].layout:
                raise make_concatenation_error(readers[0], reader, "their columns or delimiter")

    @classmethod
    def write_records(
        cls,
        selections: Sequence[Selection[Self]],
        chunk_streams: Iterable[Iterable[bytes]],
        added_types: Mapping[str, type],
        output: BinaryIO,
    ) -> None:
        write = selections[0].reader.make_text_writer(output)
        last_text = ""
        for selection, chunks in zip(selections, chunk_streams, strict=True):
            reader, added_fields = selection.reader, selection.added_fields
            rows = reader._parse_rows(chunks)
            _, preamble, _ = next(rows)
            if not last_text and reader.layout.preamble_row_count:
                last_text = reader._append_cells(preamble, list(added_fields))
                write(last_text.encode())
            for cells, text, _ in compress(rows, selection.mask):
                if added_fields:
                    added_cells = list(map(next, added_fields.values()))
                    text = reader._append_cells(reader._fit_to_header(cells, text), added_cells)
                is_terminated = last_text[-1:] in "\r\n"
                write((text if is_terminated else "\n" + text).encode())
                last_text = text

    def _fit_to_header(self, cells: list[str], text: str) -> str:
        """Add or remove empty trailing cells, so that an appended cell is in the right column."""
        if not (missing_count := len(self.layout.columns) - len(cells)):
            return text
        content, delimiter = text.rstrip("\r\n"), self.layout.delimiter
        fitted = content.rsplit(delimiter, max(0, -missing_count))[0] + delimiter * missing_count
        return fitted + text[len(content) :]

    def _append_cells(self, text: str, cells: list[Any]) -> str:
        if not cells:
            return text
        content, buffer = text.rstrip("\r\n"), io.StringIO()
        writer = csv.writer(buffer, delimiter=self.layout.delimiter, lineterminator="")
        writer.writerow(["", *map(escape_spreadsheet_cell, cells)])
        return content + buffer.getvalue() + text[len(content) :]

    def _name_cells(self, cells: list[str], line_number: int) -> dict[str, str]:
        columns = self.layout.columns
        if len(cells) > len(columns) and "".join(cells[len(columns) :]).strip():
            raise self.make_error(
                line_number,
                f"the row has {len(cells)} cells but the header has {len(columns)}; put "
                f"quotes around a text that contains {self.layout.delimiter!r}",
            )
        record = dict(zip(columns, cells, strict=False))
        record.pop("", None)
        return record

    def _parse_rows(self, chunks: Iterable[bytes]) -> Iterator[tuple[list[str], str, int]]:
        """Yield the cells, text and first line number of the preamble, then of each data row."""
        layout = self.layout
        row_lines: list[str] = []

        def read_lines() -> Iterator[str]:
            for first_number, lines in self.split_lines(chunks):
                for line in self.decode_lines(
                    lines, range(first_number, first_number + len(lines))
                ):
                    row_lines.append(line)
                    yield line

        rows = parse_rows(read_lines(), layout.delimiter, self.options, layout.is_padded, True)
        line_number = 1
        try:
            header: list[str] = [[], *islice(rows, layout.preamble_row_count)][-1]
            yield header, "".join(row_lines), line_number
            line_number += len(row_lines)
            row_lines.clear()
            for cells in rows:
                if len(row_lines) > 1 and self._are_merged_rows(row_lines):
                    raise self.make_error(
                        line_number,
                        f"a quote joins {len(row_lines)} lines that each look like a row; use "
                        "--unquoted if quotes in this file are ordinary characters, else --quoted",
                    )
                # The header is repeated where files were concatenated.
                if any(map(str.strip, cells)) and cells != header:
                    yield cells, "".join(row_lines), line_number
                line_number += len(row_lines)
                row_lines.clear()
        except csv.Error as error:
            raise self.make_error(
                line_number,
                f"a quote is unmatched or misplaced ({error}); correct it, or use --unquoted "
                "if quotes in this file are ordinary characters",
            ) from error

    def _are_merged_rows(self, lines: list[str]) -> bool:
        """Detect a stray quote in a format whose writers often do not quote, such as TSV."""
        delimiter, column_count = self.layout.delimiter, len(self.layout.columns)
        if delimiter in ",;" or self.options.unquoted is not None:
            return False
        return all(
            line.count(delimiter) == column_count - 1 and not line.startswith(delimiter)
            for line in lines
            if not line.isspace()
        )

    def _make_header_error(self, head: str) -> InputError:
        options = self.options
        samples = (sample_rows(head, mark, options) for mark in options.delimiter or DELIMITERS)
        first_row = max((rows[0] for rows in samples), key=len)
        cause = "no column has a usual name"
        if options.text_fields:
            cause = f"no column is named {format_names(options.text_fields)}"
        return InputError(
            f"{self.name}: {cause}; the first row has {format_names(first_row)}. Select the text "
            f"column with {options.text_field_flag}, the delimiter with --delimiter, or use "
            "--columns id,text if the file has no header"
        )
