"""The read options, and the interface that every format implements."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar

from lshdb.common.results import Id as Id
from lshdb.errors import InvalidValueError

FORMATS = ("jsonl", "json", "csv", "tsv", "lines", "parquet", "arrow", "npy", "files")

# A batch ends at whichever limit it reaches first.
BATCH_RECORDS = 8192
BATCH_BYTES = 1 << 20


class InputError(InvalidValueError):
    """An input file, or one of its records, cannot be read."""


@dataclass(frozen=True)
class IndexHints:
    """What an existing index implies about its input files. Explicit options take precedence."""

    text_fields: Sequence[str] = ()
    id_field: str | None = None
    #: The type of each metadata column of a delimited file; see `column_types`.
    column_types: Mapping[str, str] = field(default_factory=dict)
    code_bits: int | None = None


@dataclass(frozen=True)
class ReadOptions:
    """How to read the inputs. An option that is None is detected from each file."""

    format: str | None = None
    encoding: str = "utf-8"
    text_field: str | Sequence[str] | None = None
    id_field: str | None = None
    columns: tuple[str, ...] | None = None
    delimiter: str | None = None
    unquoted: bool | None = None
    with_meta: bool = True
    all_strings: bool = False
    globs: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    all_files: bool = False
    hints: IndexHints = IndexHints()
    #: The command-line option that sets `text_field`, for error messages.
    text_field_flag: str = "--text-field"
    #: Field names that are tried, in order, if no field has a usual name.
    fallback_text_fields: tuple[str, ...] = ()

    @property
    def text_fields(self) -> tuple[str, ...]:
        names = [self.text_field] if isinstance(self.text_field, str) else self.text_field
        return tuple(filter(None, names or ()))

    @property
    def implies_records(self) -> bool:
        """Whether an option is set that only applies to files of records."""
        return bool(self.text_fields or self.columns or self.delimiter)


@dataclass(frozen=True)
class InputSpec:
    """One file of records, or one path whose files are documents."""

    path: str
    #: The prefix of default ids.
    label: str
    #: The path inside a mirrored output directory.
    relative_path: str
    #: The values of the Hive-style `key=value` directories above the file.
    partition_values: Mapping[str, str | int | None] = field(default_factory=dict)
    is_documents: bool = False


class RowBatch:
    """Consecutive records, each a dict of fields or a bare value, and the location of each."""

    def __init__(self, records: Any, locations: Sequence[int]) -> None:
        self.records = records
        self.locations = locations

    def __len__(self) -> int:
        return len(self.locations)

    @property
    def has_fields(self) -> bool:
        return isinstance(self.records[0], dict)

    def find_bare_value(self) -> int | None:
        """Return the index of the first record that is not a dict."""
        if set(map(type, self.records)) == {dict}:
            return None
        return next(row for row, record in enumerate(self.records) if type(record) is not dict)

    def get_field_names(self, row_count: int | None = None) -> list[str]:
        """Return the names of the fields that occur in the first `row_count` records."""
        return list(dict.fromkeys(chain.from_iterable(self.records[:row_count])))

    def get_column(self, name: str) -> Any:
        """Return one field of every record, with None where it is missing."""
        return [record.get(name) for record in self.records]

    def take_records(self, excluded_fields: Collection[str] = ()) -> list[dict[str, Any]]:
        """Return the records without `excluded_fields`, which may be removed from this batch."""
        for name in excluded_fields:
            for record in self.records:
                record.pop(name, None)
        return self.records  # type: ignore[no-any-return]


def batch_rows(sized_records: Iterable[tuple[Any, int, int]]) -> Iterator[RowBatch]:
    """Group (record, size in bytes, location) tuples into batches."""
    records: list[Any] = []
    locations: list[int] = []
    total_size = 0
    for record, size, location in sized_records:
        records.append(record)
        locations.append(location)
        total_size += size
        if total_size >= BATCH_BYTES or len(records) == BATCH_RECORDS:
            yield RowBatch(records, locations)
            records, locations, total_size = [], [], 0
    if records:
        yield RowBatch(records, locations)


def escape_file_name(path: str) -> str:
    """Replace the bytes of a file name that are not UTF-8 with backslash escapes."""
    return os.fsencode(path).decode(errors="backslashreplace")


class FormatReader(ABC):
    """Reads one input in one format.

    Reading has two stages. `read_chunks` does I/O and decompression, mostly without the GIL, and
    may run on another thread. `parse_chunks` creates the Python objects.
    """

    format: ClassVar[str]
    location_unit: ClassVar[str] = "line"

    def __init__(self, spec: InputSpec, options: ReadOptions) -> None:
        self.spec = spec
        self.options = options
        self.name = "standard input" if spec.path == "-" else spec.path
        self.label = escape_file_name(spec.label)

    @property
    def is_pipe(self) -> bool:
        """Whether the input can be read only once."""
        return False

    @abstractmethod
    def read_chunks(self, field_names: Collection[str] | None = None) -> Iterator[Any]:
        """Yield the content in chunks. A columnar format reads only `field_names`, if not None."""

    @abstractmethod
    def parse_chunks(self, chunks: Iterable[Any]) -> Iterator[RowBatch]:
        """Yield every record, in non-empty batches."""

    @abstractmethod
    def get_progress(self) -> tuple[int, int | None]:
        """Return the number of bytes read, and the size of the input if it is known."""

    @abstractmethod
    def list_files(self) -> list[str]:
        """Return the files that contain the records. A pipe is saved to a temporary file."""

    @abstractmethod
    def get_path(self, location: int) -> str:
        """Return the element of `list_files()` that contains the record at `location`."""

    def get_schema_fields(self) -> list[str] | None:
        """Return the field names if the format declares them before the first record."""
        return None

    def get_notices(self) -> Iterator[str]:
        """Describe the content that was skipped."""
        return iter(())

    def describe_location(self, location: int) -> str:
        return f"{self.name}, {self.location_unit} {location}"

    def make_default_id(self, location: int) -> str:
        return f"{self.label}:{location}"

    def make_error(self, location: int, message: str) -> InputError:
        return InputError(f"{self.describe_location(location)}: {message}")
