"""The base class of text formats. All parsing is on UTF-8; other encodings are transcoded."""

import codecs
import io
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import BinaryIO

from lshdb.formats.base import BATCH_BYTES, InputError, InputSpec, ReadOptions
from lshdb.formats.streams import FileReader, InputStream

MAX_RECORD_BYTES = 1 << 29
BYTE_ORDER_MARK = "\ufeff"


class TextReader(FileReader):
    def __init__(
        self, stream: InputStream, spec: InputSpec, options: ReadOptions, head: str
    ) -> None:
        """`head` is the decoded start of the file."""
        super().__init__(stream, spec, options)
        self.is_utf8 = codecs.lookup(options.encoding).name == "utf-8"
        self._has_byte_order_mark = head.startswith(BYTE_ORDER_MARK)
        self._byte_range: range | None = None
        self._first_line_number = 1

    def restrict_range(self, byte_range: range, first_line_number: int) -> None:
        """From now on read only `byte_range`, which must consist of whole lines of UTF-8."""
        self._byte_range, self._first_line_number = byte_range, first_line_number

    def read_chunks(self, field_names: Collection[str] | None = None) -> Iterator[bytes]:
        blocks = self.stream.read_blocks(BATCH_BYTES, self._byte_range)
        if self.is_utf8:
            return blocks
        return map(str.encode, decode_blocks(blocks, self.options.encoding, self.name))

    def split_lines(self, chunks: Iterable[bytes]) -> Iterator[tuple[int, list[bytes]]]:
        """Yield batches of lines, with their terminators, and the first line number of each."""
        line_number = self._first_line_number
        partial_line = bytearray()
        for chunk in chunks:
            # A carriage return at the end of the chunk may be the first half of CRLF.
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
            if end:
                lines = self._split_block(b"".join((partial_line, memoryview(chunk)[:end])))
                partial_line.clear()
                yield line_number, self._remove_byte_order_mark(line_number, lines)
                line_number += len(lines)
            partial_line += memoryview(chunk)[end:]
            if len(partial_line) > MAX_RECORD_BYTES:
                raise self.make_size_error(line_number)
        if lines := self._split_block(bytes(partial_line)):
            yield line_number, self._remove_byte_order_mark(line_number, lines)

    def decode_lines(self, lines: list[bytes], line_numbers: Sequence[int]) -> list[str]:
        try:
            return list(map(bytes.decode, lines))
        except UnicodeDecodeError as error:
            line_number = line_numbers[lines.index(error.object)]
            raise make_encoding_error(self.name, "utf-8", line_number) from error

    def make_size_error(self, line_number: int) -> InputError:
        return InputError(
            f"{self.name}, line {line_number}: the record is longer than "
            f"{MAX_RECORD_BYTES >> 20} MiB; split it"
        )

    def make_text_writer(self, output: BinaryIO) -> Callable[[bytes], object]:
        """Return a function that writes UTF-8 to `output` in the encoding of this input."""
        encoder = codecs.getincrementalencoder(self.options.encoding)("backslashreplace")
        # Spreadsheets need the byte order mark to detect the encoding.
        output.write(encoder.encode(BYTE_ORDER_MARK * self._has_byte_order_mark))
        if self.is_utf8:
            return output.write
        return lambda data: output.write(encoder.encode(data.decode()))

    @staticmethod
    def _split_block(block: bytes) -> list[bytes]:
        # `readlines` uses memchr and is several times faster, but does not split at CR.
        return block.splitlines(True) if b"\r" in block else io.BytesIO(block).readlines()

    @staticmethod
    def _remove_byte_order_mark(line_number: int, lines: list[bytes]) -> list[bytes]:
        if line_number == 1:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8) or b"\n"
        return lines


def decode_blocks(
    blocks: Iterable[bytes], encoding: str, name: str, is_complete: bool = True
) -> Iterator[str]:
    """Decode the content of the file `name`. Unless `is_complete`, it may end in a character."""
    decoder, line_number = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in blocks:
            yield (text := decoder.decode(block))
            line_number += text.count("\n")
        yield decoder.decode(b"", is_complete)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line_number += error.object.count(b"\n", 0, error.start)
        raise make_encoding_error(name, encoding, line_number) from error


def make_encoding_error(name: str, encoding: str, line_number: int) -> InputError:
    return InputError(
        f"{name}, line {line_number}: this is not {encoding} text; specify the file's encoding "
        "with --encoding (such as cp1252 or utf-16)"
    )
