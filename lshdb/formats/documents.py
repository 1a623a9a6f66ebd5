"""A directory, or a single file, in which each file is one text."""

import functools
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from itertools import compress
from pathlib import Path

from lshdb.formats.base import (
    FormatReader,
    InputError,
    InputSpec,
    ReadOptions,
    RowBatch,
    batch_rows,
    escape_file_name,
)
from lshdb.formats.directory_listing import DirectoryListing
from lshdb.formats.text_files import BYTE_ORDER_MARK, MAX_RECORD_BYTES

_BINARY_TEST_CHARACTERS = 8192
_MAX_LISTED_FILES = 3


class DocumentReader(FormatReader):
    """A location is an index in the listing. A file that is not text yields the record None."""

    format = "files"

    def __init__(self, listing: DirectoryListing, spec: InputSpec, options: ReadOptions) -> None:
        super().__init__(spec, options)
        self._listing = listing
        self._paths = listing.paths
        self._sizes = list(map(os.path.getsize, self._paths))
        self._total_size = sum(self._sizes)
        self._bytes_read = 0
        self._skip_reasons: dict[int, str] = {}

    def read_chunks(self, field_names: Collection[str] | None = None) -> Iterator[RowBatch]:
        self._bytes_read = 0
        return batch_rows(map(self._read_record, range(len(self._paths))))

    def parse_chunks(self, chunks: Iterable[RowBatch]) -> Iterator[RowBatch]:
        return iter(chunks)

    def copy_files(self, mask: bytes, output_directory: Path) -> None:
        """Copy the files whose byte in `mask` is 1."""
        make_directory = functools.cache(functools.partial(os.makedirs, exist_ok=True))
        root = output_directory / self.spec.relative_path
        for path in compress(self._paths, mask):
            target = os.path.normpath(os.path.join(root, self._listing.get_relative_path(path)))
            make_directory(os.path.dirname(target))
            shutil.copy2(path, target)

    def get_progress(self) -> tuple[int, int | None]:
        return self._bytes_read, self._total_size

    def list_files(self) -> list[str]:
        return self._paths

    def get_path(self, location: int) -> str:
        return self._paths[location]

    def describe_location(self, location: int) -> str:
        return self._paths[location]

    def make_default_id(self, location: int) -> str:
        relative_path = escape_file_name(self._listing.get_relative_path(self._paths[location]))
        return f"{self.label}/{relative_path}" if relative_path else self.label

    def get_notices(self) -> Iterator[str]:
        reasons = list(self._skip_reasons.values())
        counts = [f"{reasons.count(one):,} {one}" for one in ("binary", "empty") if one in reasons]
        if counts:
            yield f"{self.name}: did not compare {' and '.join(counts)} file(s)"
        locations = [key for key, reason in self._skip_reasons.items() if reason == "undecodable"]
        if locations:
            names = ", ".join(map(self.make_default_id, locations[:_MAX_LISTED_FILES]))
            yield (
                f"{self.name}: did not compare {len(locations):,} file(s) that are not "
                f"{self.options.encoding} ({names}{', ...' * (len(locations) > _MAX_LISTED_FILES)}"
                "); --encoding selects another encoding"
            )

    def _read_record(self, location: int) -> tuple[str | None, int, int]:
        self._bytes_read += self._sizes[location]
        try:
            text = self._read_text(location)
            if text and not text.isspace():
                return text, self._sizes[location], location
            self._skip_reasons[location] = "binary" if text is None else "empty"
        except UnicodeError as error:
            is_binary = isinstance(error, UnicodeDecodeError) and b"\0" in error.object
            self._skip_reasons[location] = "binary" if is_binary else "undecodable"
        return None, 0, location

    def _read_text(self, location: int) -> str | None:
        """Return None for a binary file."""
        with open(self._paths[location], encoding=self.options.encoding, newline="") as file:
            head = file.read(_BINARY_TEST_CHARACTERS)
            if "\0" in head:
                return None
            if self._sizes[location] > MAX_RECORD_BYTES:
                raise InputError(
                    f"{self._paths[location]} is too large to be one text; omit it with --exclude"
                )
            return head.removeprefix(BYTE_ORDER_MARK) + file.read()
