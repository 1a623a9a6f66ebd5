"""Formats with one record per line: plain lines and JSON Lines."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, BinaryIO, Self

import msgspec

from lshdb.formats.base import BATCH_RECORDS, RowBatch
from lshdb.formats.escaping import encode_json
from lshdb.formats.json_vectors import VectorField, parse_vector_lines
from lshdb.formats.streams import Selection, make_field_conflict_error
from lshdb.formats.text_files import BYTE_ORDER_MARK, TextReader

_decode_json = msgspec.json.Decoder().decode
# A small file is not worth loading or compiling a kernel.
_MIN_KERNEL_NUMBERS = 10_000


class LineReader(TextReader):
    """Each line that is not blank is a text."""

    format = "lines"
    supports_added_fields = False

    def parse_chunks(self, chunks: Iterable[bytes]) -> Iterator[RowBatch]:
        for lines, line_numbers in self._split_nonblank_lines(chunks):
            for start in range(0, len(lines), BATCH_RECORDS):
                rows = slice(start, start + BATCH_RECORDS)
                yield self._parse_batch(lines[rows], line_numbers[rows])

    @classmethod
    def write_records(
        cls,
        selections: Sequence[Selection[Self]],
        chunk_streams: Iterable[Iterable[bytes]],
        added_types: Mapping[str, type],
        output: BinaryIO,
    ) -> None:
        write = selections[0].reader.make_text_writer(output)
        missing_terminator = b""
        for selection, chunks in zip(selections, chunk_streams, strict=True):
            reader, mask = selection.reader, iter(selection.mask)
            for lines, _ in reader._split_nonblank_lines(chunks):
                if not (lines := list(compress(lines, mask))):
                    continue
                for name, values in selection.added_fields.items():
                    lines = [append_json_field(reader, line, name, next(values)) for line in lines]
                write(b"".join((missing_terminator, *lines)))
                missing_terminator = b"" if lines[-1].endswith((b"\n", b"\r")) else b"\n"

    def _parse_batch(self, lines: list[bytes], line_numbers: Sequence[int]) -> RowBatch:
        texts = [line.rstrip("\r\n") for line in self.decode_lines(lines, line_numbers)]
        return RowBatch(texts, line_numbers)

    def _split_nonblank_lines(
        self, chunks: Iterable[bytes]
    ) -> Iterator[tuple[list[bytes], Sequence[int]]]:
        for first_line_number, lines in self.split_lines(chunks):
            line_numbers: Sequence[int] = range(first_line_number, first_line_number + len(lines))
            if any(map(bytes.isspace, lines)):
                mask = [not line.isspace() for line in lines]
                lines = list(compress(lines, mask))
                line_numbers = list(compress(line_numbers, mask))
            yield lines, line_numbers


class JsonLinesReader(LineReader):
    """Each line that is not blank is a JSON value."""

    format = "jsonl"
    supports_added_fields = True
    #: Set by the extractor once it is known that a field is the vector, and not metadata.
    vector_field: VectorField | None = None

    def _parse_batch(self, lines: list[bytes], line_numbers: Sequence[int]) -> RowBatch:
        field = self.vector_field
        is_large = field and len(lines) * field.dim >= _MIN_KERNEL_NUMBERS
        if field and is_large and (batch := parse_vector_lines(lines, line_numbers, field)):
            return batch
        try:
            records = list(map(_decode_json, lines))
        except ValueError, RecursionError:
            # The standard parser has better messages, and accepts the NaN and the lone surrogates
            # that Python and JavaScript write.
            texts = self.decode_lines(lines, line_numbers)
            records = list(map(self._parse_line, texts, line_numbers, strict=False))
        return RowBatch(records, line_numbers)

    def _parse_line(self, line: str, line_number: int) -> Any:
        try:
            # Concatenated files keep their byte order marks.
            return json.loads(line.lstrip(BYTE_ORDER_MARK).rstrip("\r\n"))
        except (ValueError, RecursionError) as error:
            raise self.make_error(line_number, describe_json_error(error)) from error


def append_json_field(reader: TextReader, text: bytes, name: str, value: Any) -> bytes:
    """Add a last member to the JSON object `text`, leaving all its other bytes unchanged."""
    key = encode_json(name)
    # The check before writing sees only the first records of a file.
    if key in text and name in json.loads(text):
        raise make_field_conflict_error(reader, name)
    end = len(text[: text.rindex(b"}")].rstrip())
    separator = b"" if text[end - 1] == ord("{") else b", "
    return b"".join((text[:end], separator, key, b": ", encode_json(value), text[end:]))


def describe_json_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        excerpt = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        position = f"at {excerpt!r}" if excerpt.strip() else "at the end"
        cause = f"{error.msg.removesuffix(' at')} {position}"
    else:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    return f"this is not valid JSON ({cause}); correct or remove the record"
