"""A JSON array of records, or a sequence of indented records, parsed in a sliding window."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, BinaryIO, Self

from lshdb.formats.base import InputError, InputSpec, ReadOptions, RowBatch, batch_rows
from lshdb.formats.lines import append_json_field, describe_json_error
from lshdb.formats.streams import InputStream, Selection
from lshdb.formats.text_files import BYTE_ORDER_MARK, MAX_RECORD_BYTES, TextReader, decode_blocks

_decode_value_at = json.JSONDecoder().raw_decode
_find_token = re.compile(r"[^ \t\r\n]").search

# A number, literal or escape that the window truncates fails, or ends, this near the window's end.
_TRUNCATION_MARGIN = 32
# Records may share a line, so a location is `line_number << _INDEX_BITS | index_in_line`.
_INDEX_BITS = 32


class JsonArrayReader(TextReader):
    format = "json"

    def __init__(
        self, stream: InputStream, spec: InputSpec, options: ReadOptions, head: str
    ) -> None:
        super().__init__(stream, spec, options, head)
        self._is_array = head.removeprefix(BYTE_ORDER_MARK).lstrip().startswith("[")

    def parse_chunks(self, chunks: Iterable[bytes]) -> Iterator[RowBatch]:
        def locate_records() -> Iterator[tuple[Any, int, int]]:
            location = 0
            for record, text, line_number in self._parse_records(chunks):
                location = max(location + 1, line_number << _INDEX_BITS)
                yield record, len(text), location

        return batch_rows(locate_records())

    def describe_location(self, location: int) -> str:
        line_number, index = divmod(location, 1 << _INDEX_BITS)
        return f"{self.name}, line {line_number}" + (f", record {index + 1}" if index else "")

    def make_default_id(self, location: int) -> str:
        line_number, index = divmod(location, 1 << _INDEX_BITS)
        return f"{self.label}:{line_number}" + (f".{index + 1}" if index else "")

    @classmethod
    def write_records(
        cls,
        selections: Sequence[Selection[Self]],
        chunk_streams: Iterable[Iterable[bytes]],
        added_types: Mapping[str, type],
        output: BinaryIO,
    ) -> None:
        write = selections[0].reader.make_text_writer(output)
        is_array, separator = selections[0].reader._is_array, b""
        write(b"[" * is_array)
        for selection, chunks in zip(selections, chunk_streams, strict=True):
            for _, text, _ in compress(selection.reader._parse_records(chunks), selection.mask):
                data = text.encode() if is_array else text.lstrip().encode()
                for name, values in selection.added_fields.items():
                    data = append_json_field(selection.reader, data, name, next(values))
                write(separator + data)
                separator = b"," if is_array else b"\n"
        write(b"\n]\n" if is_array else separator)

    def _parse_records(self, chunks: Iterable[bytes]) -> Iterator[tuple[Any, str, int]]:
        """Yield each record, its text including the preceding white space, and its line number."""
        window = _Window(self, decode_blocks(chunks, "utf-8", self.name))
        window.consume_token(BYTE_ORDER_MARK)
        if not window.consume_token("["):
            while window.peek_token():
                yield window.consume_value()
            return
        while not window.consume_token("]"):
            yield window.consume_value()
            if not window.consume_token(",") and window.peek_token() != "]":
                cause = "a comma is missing" if window.peek_token() else "the file is truncated"
                raise window.make_error(f"this is not valid JSON: {cause}")
        if window.peek_token():
            raise window.make_error(
                "data follows the end of the array; for one array per line, use --format jsonl"
            )


class _Window:
    """The range of a file's text that is being parsed."""

    def __init__(self, reader: TextReader, blocks: Iterator[str]) -> None:
        self._reader = reader
        self._blocks = blocks
        self._text = ""
        self._consumed_offset = 0  # The end of the last consumed token or value.
        self._token_offset = 0  # The start of the next token, after `peek_token`.
        self._counted_offset = 0  # The offset whose line number is `_line_number`.
        self._line_number = 1

    def peek_token(self) -> str:
        """Return the next character that is not white space, or "" at the end of the file."""
        while not (token := _find_token(self._text, self._token_offset)):
            if not self._extend_window():
                return ""
        self._token_offset = token.start()
        return token.group()

    def consume_token(self, character: str) -> bool:
        if self.peek_token() != character:
            return False
        self._consumed_offset = self._token_offset = self._token_offset + 1
        return True

    def consume_value(self) -> tuple[Any, str, int]:
        self.peek_token()
        while True:
            safe_end = len(self._text) - _TRUNCATION_MARGIN
            try:
                value, end = _decode_value_at(self._text, self._token_offset)
            except json.JSONDecodeError as error:
                is_truncated = error.pos > safe_end or error.msg.startswith("Unterminated")
                if is_truncated and self._extend_window():
                    continue
                self._token_offset = error.pos
                raise self.make_error(describe_json_error(error)) from error
            except (ValueError, RecursionError) as error:
                raise self.make_error(describe_json_error(error)) from error
            if end <= safe_end or not self._extend_window():
                result = value, self._text[self._consumed_offset : end], self._count_lines()
                self._consumed_offset = self._token_offset = end
                return result

    def make_error(self, message: str) -> InputError:
        return self._reader.make_error(self._count_lines() << _INDEX_BITS, message)

    def _count_lines(self) -> int:
        """Return the line number of the next token."""
        self._line_number += self._text.count("\n", self._counted_offset, self._token_offset)
        self._counted_offset = self._token_offset
        return self._line_number

    def _extend_window(self) -> bool:
        """Discard the consumed text and at least double the rest, so retries take linear time."""
        line_number, pending_size = self._count_lines(), len(self._text) - self._consumed_offset
        if pending_size > MAX_RECORD_BYTES:
            raise self._reader.make_size_error(line_number)
        new_text = ""
        while len(new_text) <= pending_size and (block := next(self._blocks, None)) is not None:
            new_text += block
        if new_text:
            self._text = self._text[self._consumed_offset :] + new_text
            self._counted_offset = self._token_offset = self._token_offset - self._consumed_offset
            self._consumed_offset = 0
        return bool(new_text)
