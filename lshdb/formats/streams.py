"""The decompressed content of one file or pipe, and the base class of formats that are one file."""

import io
import shutil
import sys
import tempfile
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple, Self

from lshdb.formats.base import FormatReader, InputError, InputSpec, ReadOptions
from lshdb.formats.compression import DECOMPRESSION_ERRORS, Codec, detect_codec

_HEAD_BYTES = 1 << 16


class InputStream:
    """A file, or a pipe, which can be read only once unless `save_pipe` is called first."""

    def __init__(self, name: str, cleanup: ExitStack) -> None:
        self.name = "standard input" if name == "-" else name
        self.path = Path(name)
        self.is_pipe = name == "-" or not self.path.is_file()
        self.size = None if self.is_pipe else self.path.stat().st_size
        self.bytes_read = 0
        self.codec: Codec | None = None
        self._cleanup = cleanup
        self._plain_path: Path | None = None
        self._pipe: io.BufferedReader | None = None
        if self.is_pipe:
            raw = sys.stdin.buffer if name == "-" else cleanup.enter_context(self.path.open("rb"))
            self._pipe = self._decompress(raw)

    def peek_head(self) -> bytes:
        """Return the first bytes of the content without consuming them."""
        with self._open() as (stream, _):
            return stream.peek()

    def read_blocks(self, block_size: int, byte_range: range | None = None) -> Iterator[bytes]:
        """Yield the content, or `byte_range` of an uncompressed file."""
        remaining = sys.maxsize if byte_range is None else len(byte_range)
        with self._open() as (stream, file):
            if byte_range is not None:
                stream.seek(byte_range.start)
            while block := stream.read(min(block_size, remaining)):
                remaining -= len(block)
                self.bytes_read = file.tell() if file else self.bytes_read + len(block)
                yield block

    def save_pipe(self) -> Path:
        """Return the path of a regular file with this content, which may be compressed."""
        if self.is_pipe:
            self.path = self._plain_path = self._copy_to_temporary_file()
            self._pipe, self.is_pipe, self.size = None, False, self.path.stat().st_size
        return self.path

    def ensure_plain_file(self) -> Path:
        """Return the path of an uncompressed, seekable file with this content."""
        self.save_pipe()
        if self._plain_path is None:
            self.peek_head()  # Detects the codec.
            self._plain_path = self._copy_to_temporary_file() if self.codec else self.path
        return self._plain_path

    def _copy_to_temporary_file(self) -> Path:
        directory = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lshdb-"))
        path = Path(directory, "input")
        with self._open() as (stream, _), path.open("wb") as output:
            shutil.copyfileobj(stream, output)
        return path

    @contextmanager
    def _open(self) -> Iterator[tuple[io.BufferedReader, BinaryIO | None]]:
        """Yield the decompressed stream, and the underlying file unless it is a pipe."""
        try:
            if self._pipe:
                yield self._pipe, None
            else:
                with self.path.open("rb", buffering=0) as file:
                    yield self._decompress(file), file
        except DECOMPRESSION_ERRORS as error:
            # gzip and bz2 report invalid data as an OSError without an errno.
            if self.codec is None or getattr(error, "errno", None):
                raise
            raise InputError(
                f"{self.name}: the {self.codec.name} data is truncated or damaged ({error}); "
                "download or compress the file again"
            ) from error

    def _decompress(self, raw: Any) -> io.BufferedReader:
        # An outer buffer over a buffered pipe fills completely, so `peek` does not depend on how
        # fast the producer writes.
        stream = io.BufferedReader(raw, _HEAD_BYTES)
        self.codec = detect_codec(stream.peek())
        if self.codec:
            return io.BufferedReader(self.codec.open_reader(stream), _HEAD_BYTES)
        return stream


class Selection[Reader: FormatReader](NamedTuple):
    """The rows of one input file that go to an output, and the fields to add to them."""

    reader: Reader
    #: One byte for each row of the file, which is 1 if the row is written.
    mask: bytes
    #: For each added field, one value for each written row.
    added_fields: Mapping[str, Iterator[Any]]


class FileReader(FormatReader):
    """A format whose records are in one file, and that can write a selection of them."""

    supports_added_fields: ClassVar[bool] = True

    def __init__(self, stream: InputStream, spec: InputSpec, options: ReadOptions) -> None:
        super().__init__(spec, options)
        self.stream = stream

    @property
    def is_pipe(self) -> bool:
        return self.stream.is_pipe

    def get_progress(self) -> tuple[int, int | None]:
        return self.stream.bytes_read, self.stream.size

    def list_files(self) -> list[str]:
        return [str(self.stream.save_pipe())]

    def get_path(self, location: int) -> str:
        return str(self.stream.path)

    @classmethod
    def check_concatenable(cls, readers: Sequence[Self]) -> None:
        """Raise `InputError` if `write_records` cannot combine `readers` in one file."""

    @classmethod
    def prepare_output(cls, readers: Sequence[Self]) -> None:
        """Make the decisions that must be the same for all output shards of a data set."""

    @classmethod
    @abstractmethod
    def write_records(
        cls,
        selections: Sequence[Selection[Self]],
        chunk_streams: Iterable[Iterable[Any]],
        added_types: Mapping[str, type],
        output: BinaryIO,
    ) -> None:
        """Write the selected rows in this format.

        `chunk_streams` has the `read_chunks()` of each selection. `added_types` maps the name of
        each added field to `int` or `str`.
        """


def make_field_conflict_error(reader: FormatReader, name: str) -> InputError:
    return InputError(f"{reader.name} already has a field {name!r}; choose another name")


def make_concatenation_error(first: FormatReader, other: FormatReader, cause: str) -> InputError:
    return InputError(
        f"{first.name} and {other.name} differ in {cause}, so their records cannot go in one "
        "file; write to a directory, with -o NAME/"
    )
