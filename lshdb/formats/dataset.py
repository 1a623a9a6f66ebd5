"""The entry point of the package: paths in, batches of ids, values and metadata out."""

import os
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Self

from lshdb.formats.base import FormatReader, IndexHints, InputError, InputSpec, ReadOptions
from lshdb.formats.column_types import infer_column_types, merge_column_types
from lshdb.formats.dataset_writer import DatasetWriter, Marks
from lshdb.formats.discovery import open_inputs, reopen_input
from lshdb.formats.extraction import BatchRequest, Extractor, InputBatch
from lshdb.formats.fields import format_names
from lshdb.formats.prefetch import prefetch_chunks
from lshdb.formats.text_files import TextReader
from lshdb.formats.texts import is_missing
from lshdb.formats.values import get_shape_options

__all__ = ["DatasetReader", "InputBatch", "Marks"]


class DatasetReader:
    """Reads files, directories and "-" (standard input) as the records of one kind of index.

    If `kind` is None, the first value determines it. A pipe can be read only once, unless
    `rereadable` saves it to a temporary file. Directories in `ignored` are never entered. For an
    unreadable record, every method raises an `InputError` that names the file and line.
    """

    def __init__(
        self,
        paths: Sequence[str] | InputSpec,
        options: ReadOptions,
        kind: str | None = None,
        *,
        rereadable: bool = False,
        ignored: Collection[Path] = (),
    ) -> None:
        with ExitStack() as cleanup:
            if isinstance(paths, InputSpec):
                self._inputs = reopen_input(paths, options, cleanup)
            else:
                self._inputs = open_inputs(paths, options, ignored, cleanup)
            self._cleanup = cleanup.pop_all()
        self.paths = [paths.path] if isinstance(paths, InputSpec) else paths
        self.options = options
        self.readers = self._inputs.readers
        self._extractor = Extractor(self.readers, options, kind)
        self._is_rereadable = rereadable
        self._file_stamps: list[tuple[int, int]] | None = None
        # Whoever listed an `InputSpec` has inferred the types over the whole data set.
        self._has_column_types = isinstance(paths, InputSpec) or options.all_strings
        if not options.all_strings:
            self._extractor.column_types = dict(options.hints.column_types)
        self._first_batch: InputBatch | None = None
        self._pipe_batches: Iterator[InputBatch] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def kind(self) -> str | None:
        return self._extractor.kind

    @property
    def value_fields(self) -> list[str]:
        """The compared fields of the first input; empty if its records are bare values."""
        return self._extractor.fields.value_names if self._extractor.fields else []

    @property
    def exported(self) -> dict[str, Any] | None:
        """The description of the index that `export` wrote the records from, if any."""
        return self._extractor.exported

    @property
    def has_documents(self) -> bool:
        return any(reader.spec.is_documents for reader in self.readers)

    @property
    def has_directories(self) -> bool:
        return any(path != "-" and os.path.isdir(path) for path in self.paths)

    @property
    def discovery_notices(self) -> list[str]:
        """The subset of `get_notices()` that is known before any record is read."""
        return self._inputs.notices

    def restrict_range(self, byte_range: range, first_line_number: int) -> None:
        """From now on read only these whole lines of the only input, an uncompressed text file."""
        [reader] = self.readers
        assert isinstance(reader, TextReader)
        self.peek_first_batch()  # The start of the file determines its fields.
        self._extractor.states[reader].first_missing_location = None
        reader.restrict_range(byte_range, first_line_number)

    def get_hints(self) -> IndexHints:
        """Return the hints under which later files are read as this data set was."""
        extractor, id_field = self._extractor, self.options.id_field or None
        return IndexHints(self.value_fields, id_field, extractor.column_types, extractor.code_bits)

    def read_batches(
        self, *, with_meta: bool = True, sort_field: str | None = None
    ) -> Iterator[InputBatch]:
        """Yield the records that have a value. `ReadOptions.with_meta` can disable `with_meta`."""
        if batches := self._pipe_batches:
            self._pipe_batches = None
            return batches
        request = BatchRequest(with_meta and self.options.with_meta, sort_field)
        if request.with_meta or sort_field:
            self.infer_column_types()
        return chain.from_iterable(
            self._extractor.extract_batches(reader, chunks, request)
            for reader, chunks in self._read_chunks(self.readers, request)
        )

    def read_records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the compared text of every record, which may be empty, and all its fields."""
        self.infer_column_types()
        return chain.from_iterable(
            self._extractor.extract_records(reader, chunks)
            for reader, chunks in self._read_chunks(self.readers, BatchRequest(with_meta=True))
        )

    def peek_first_batch(self) -> InputBatch | None:
        """Read up to the first record with a value, which determines `kind`."""
        if self._first_batch is None and self._pipe_batches is None:
            self._save_pipes()
            if any(reader.is_pipe for reader in self.readers):
                batches = self.read_batches()
                self._first_batch = next(batches, None)
                self._pipe_batches = chain(filter(None, [self._first_batch]), batches)
            else:
                self._first_batch = next(self._read_sequentially(), None)
        return self._first_batch

    def require_records(self) -> None:
        """Raise `InputError` if no record has a value, since that is likely a wrong input.

        An empty pipe is valid, as for any filter, and so is the export of an empty index.
        """
        if self.peek_first_batch() or self.exported:
            return
        states = self._extractor.states
        if all(reader.spec.path == "-" and not states[reader].compared_mask for reader in states):
            return
        error = InputError("there are no records to compare in the input")
        for notice in self.get_notices():
            error.add_note(notice)
        raise error

    def infer_index_options(self) -> dict[str, Any] | None:
        """Return the `create_index` options that the input implies, or None if it is empty."""
        batch = self.peek_first_batch()
        if self.exported and self.exported["spec"]["kind"] == self.kind:
            return dict(self.exported["spec"])
        if not batch or not self.kind:
            return None
        options = get_shape_options(batch.values[0], self.kind)
        if 0 in options.values():
            raise InputError(f"{batch.describe_row(0)}: the value is empty; correct or remove it")
        return options

    def infer_column_types(self) -> None:
        """Determine the types of the metadata columns of delimited files, in an extra pass."""
        if not self._has_column_types:
            self._has_column_types = True
            inferred, notices = infer_column_types(self._read_untyped_columns())
            self._inputs.notices += notices
            self._extractor.column_types = merge_column_types(
                self._extractor.column_types, inferred
            )

    def get_total_size(self) -> int | None:
        """Return the size of all inputs in bytes, or None if one is a pipe."""
        sizes = [size for reader in self.readers if (size := reader.get_progress()[1]) is not None]
        return sum(sizes) if len(sizes) == len(self.readers) else None

    def get_notices(self) -> list[str]:
        """Describe what was skipped in the inputs that have been read."""
        notices = [*self._inputs.notices]
        notices += chain.from_iterable(reader.get_notices() for reader in self.readers)
        hinted_fields = list(self.options.hints.text_fields)
        is_automatic = not (self.options.text_fields or self.exported)
        if is_automatic and hinted_fields and self.value_fields not in ([], hinted_fields):
            notices.append(
                f"The index was loaded from the field {format_names(hinted_fields)}; this input "
                f"has {format_names(self.value_fields)} instead."
            )
        missing_count, first_location = 0, None
        for reader, state in self._extractor.states.items():
            if state.first_missing_location is not None and not reader.spec.is_documents:
                missing_count += (state.compared_mask or b"").count(0)
                first_location = first_location or reader.describe_location(
                    state.first_missing_location
                )
        if missing_count and (self._first_batch or not self.exported):
            notices.append(
                f"Did not compare {missing_count:,} record(s) whose value is null, missing or "
                f"empty; the first is in {first_location}."
            )
        return notices

    def locate_id(self, id: object) -> list[str]:
        """Describe the first two records with `id`. Returns none if an input is a pipe."""
        locations: list[str] = []
        if not any(reader.is_pipe for reader in self.readers):
            # The caller is reporting an error that precedes any error here.
            with suppress(InputError):
                for batch in self._read_sequentially():
                    rows = [row for row, other_id in enumerate(batch.ids) if other_id == id]
                    locations += map(batch.describe_row, rows)
                    if len(locations) > 1:
                        break
        return locations[:2]

    def check_output(self, as_directory: bool, mark_field: str | None = None) -> None:
        """Raise `InputError` if `write_kept_records` would fail with these arguments."""
        self.peek_first_batch()
        DatasetWriter(self._inputs, self._extractor.states).check(as_directory, mark_field)

    def write_kept_records(
        self,
        keep_mask: bytes | bytearray,
        path: Path,
        *,
        as_directory: bool = False,
        marks: Marks | None = None,
    ) -> None:
        """Create `path` in the format of the inputs: one file, or a mirror of the input files.

        `keep_mask` has one byte for each record that `read_batches` yields. Records without a
        value are always written. With `marks`, every record is written, with one more field.
        """
        states = self._extractor.states
        unread = [reader for reader in self.readers if states[reader].compared_mask is None]
        for reader, chunks in self._read_chunks(unread, request := BatchRequest(with_meta=False)):
            for _ in self._extractor.extract_batches(reader, chunks, request):
                pass
        try:
            DatasetWriter(self._inputs, states).write(keep_mask, path, as_directory, marks)
        finally:
            if self._is_rereadable and self._stat_files() != self._file_stamps:
                raise InputError("an input changed while it was being read; run again")

    def _read_chunks(
        self, readers: Sequence[FormatReader], request: BatchRequest
    ) -> Iterator[tuple[FormatReader, Iterable[Any]]]:
        self._save_pipes()
        streams: Generator[Iterable[Any]] = (
            reader.read_chunks(self._extractor.get_projection(reader, request))
            for reader in readers
        )
        # A thread that blocks on a pipe could not be stopped.
        if not any(reader.is_pipe for reader in readers):
            streams = self._cleanup.enter_context(closing(prefetch_chunks(map(iter, streams))))
        return zip(readers, streams, strict=True)

    def _read_sequentially(self) -> Iterator[InputBatch]:
        """Read without metadata or prefetching, for a caller that may stop early."""
        request = BatchRequest(with_meta=False)
        for reader in self.readers:
            chunks = reader.read_chunks(self._extractor.get_projection(reader, request))
            yield from self._extractor.extract_batches(reader, chunks, request)

    def _read_untyped_columns(self) -> Iterator[dict[str, list[str | None]]]:
        """Yield the metadata cells of delimited files, except in rows such as units and totals."""
        for reader in self.readers:
            if reader.format != "csv" or not (
                fields := self._extractor.resolve_schema_fields(reader)
            ):
                continue
            names = set(reader.get_schema_fields() or ()).difference(fields.consumed_names)
            if not names:
                continue
            reader.list_files()  # Saves a pipe.
            for batch in reader.parse_chunks(reader.read_chunks()):
                records = batch.records
                if len(fields.value_paths) == 1:
                    value_name = fields.value_paths[0][0]
                    records = [one for one in records if not is_missing(one.get(value_name))]
                yield {name: [record.get(name) for record in records] for name in names}

    def _save_pipes(self) -> None:
        if self._is_rereadable and self._file_stamps is None:
            self._file_stamps = self._stat_files()

    def _stat_files(self) -> list[tuple[int, int]]:
        statuses = (os.stat(path) for reader in self.readers for path in reader.list_files())
        return [(status.st_size, status.st_mtime_ns) for status in statuses]
