"""Parquet and Arrow IPC, through the optional pyarrow."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, BinaryIO, ClassVar, Self

import numpy as np

from lshdb.formats.arrow_tables import conform_batch, filter_batch, group_batches, unify_schemas
from lshdb.formats.arrow_values import ArrowRowBatch
from lshdb.formats.base import (
    BATCH_BYTES,
    BATCH_RECORDS,
    InputError,
    InputSpec,
    ReadOptions,
    RowBatch,
)
from lshdb.formats.pandas_index import RangeIndex, find_range_index
from lshdb.formats.pyarrow_support import pa, pq
from lshdb.formats.streams import FileReader, InputStream, Selection, make_concatenation_error

_ARROW_TYPES = {int: pa.int64(), str: pa.string()}
# The names in file metadata that the writer spells differently.
_PARQUET_CODEC_NAMES = {"uncompressed": "none", "lz4_raw": "lz4", "unknown": "lz4"}
_IPC_CODEC_BY_MAGIC = {b"\x04\x22\x4d\x18": "lz4", b"\x28\xb5\x2f\xfd": "zstd"}


class ColumnarReader(FileReader):
    location_unit = "row"
    display_name: ClassVar[str]

    def __init__(self, stream: InputStream, spec: InputSpec, options: ReadOptions) -> None:
        super().__init__(stream, spec, options)
        self._path = str(stream.ensure_plain_file())
        with self._translate_errors():
            self._file_schema = self._read_schema()
            index = find_range_index(self._file_schema)
            # A tool that removed rows may have left the description of the index unchanged.
            self._range_index = index if index and len(index.labels) == self.row_count else None
        self._has_index_column = bool(self._range_index and self._range_index.name is not None)

    @cached_property
    @abstractmethod
    def row_count(self) -> int: ...

    @abstractmethod
    def _read_schema(self) -> Any: ...

    @abstractmethod
    def _read_file_batches(self, column_names: list[str] | None) -> Iterator[Any]: ...

    @abstractmethod
    def _open_writer(self, output: BinaryIO, schema: Any) -> Any:
        """Return a pyarrow writer with the container format and compression of this file."""

    @property
    def _index_column(self) -> RangeIndex | None:
        return self._range_index if self._has_index_column else None

    @property
    def schema(self) -> Any:
        index = self._index_column
        return index.add_to_schema(self._file_schema) if index else self._file_schema

    def get_schema_fields(self) -> list[str] | None:
        return self.schema.names if self.row_count else None

    def read_chunks(self, field_names: Collection[str] | None = None) -> Iterator[Any]:
        names = field_names and [name for name in self._file_schema.names if name in field_names]
        index, start_row = self._index_column, 0
        with self._translate_errors():
            for batch in filter(len, self._read_file_batches(list(names) if names else None)):
                if index:
                    column = index.make_column(start_row, len(batch))
                    batch = batch.append_column(index.column_name, column)
                start_row += len(batch)
                yield batch

    def parse_chunks(self, chunks: Iterable[Any]) -> Iterator[RowBatch]:
        end_row = 0
        for batch in chunks:
            locations = range(end_row, end_row := end_row + len(batch))
            self.stream.bytes_read = (self.stream.size or 0) * end_row // max(1, self.row_count)
            yield ArrowRowBatch(self, batch, locations)

    @classmethod
    def check_concatenable(cls, readers: Sequence[Self]) -> None:
        cls._unify_schemas(readers)

    @classmethod
    def prepare_output(cls, readers: Sequence[Self]) -> None:
        if any(reader._range_index and not reader._range_index.is_default for reader in readers):
            for reader in readers:
                reader._has_index_column = True

    @classmethod
    def write_records(
        cls,
        selections: Sequence[Selection[Self]],
        chunk_streams: Iterable[Iterable[Any]],
        added_types: Mapping[str, type],
        output: BinaryIO,
    ) -> None:
        schema = cls._unify_schemas([selection.reader for selection in selections])
        for name, python_type in added_types.items():
            schema = schema.append(pa.field(name, _ARROW_TYPES[python_type]))

        def select_batches() -> Iterator[Any]:
            for (reader, mask, added_fields), chunks in zip(selections, chunk_streams, strict=True):
                remaining = np.frombuffer(mask, bool)
                for batch in chunks:
                    batch_mask, remaining = np.split(remaining, [len(batch)])
                    batch = filter_batch(batch, batch_mask)
                    added = {name: [*islice(it, len(batch))] for name, it in added_fields.items()}
                    try:
                        yield conform_batch(batch, schema, added)
                    except (pa.ArrowException, OverflowError) as error:
                        first = selections[0].reader
                        raise make_concatenation_error(first, reader, f"type ({error})") from error

        with selections[0].reader._open_writer(output, schema) as writer:
            for table in group_batches(select_batches(), schema):
                writer.write_table(table)

    @classmethod
    def _unify_schemas(cls, readers: Sequence[Self]) -> Any:
        first, *others = [reader for reader in readers if reader.row_count] or readers[:1]
        schema = first.schema
        for reader in others:
            try:
                schema = unify_schemas(schema, reader.schema, cls.format == "parquet")
            except pa.ArrowException as error:
                raise make_concatenation_error(first, reader, f"type ({error})") from error
        return schema

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            # pyarrow reports damaged pages as an OSError without an errno.
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise InputError(
                f"{self.name} cannot be read as {self.display_name} ({error}); export or "
                "download it again"
            ) from error


class ParquetReader(ColumnarReader):
    format = "parquet"
    display_name = "Parquet"
    # pyarrow's default of nanoseconds wraps around outside the years 1677 to 2262.
    _int96_unit = "us"

    @cached_property
    def row_count(self) -> int:
        with self._open_file() as file:
            return int(file.metadata.num_rows)

    @classmethod
    def prepare_output(cls, readers: Sequence[Self]) -> None:
        """Also keep the nanoseconds of INT96 timestamps, if any value has them."""
        super().prepare_output(readers)
        inspections = [reader._inspect_int96_values() for reader in readers]
        if any(has_nanoseconds for has_nanoseconds, _ in inspections):
            for reader, (_, exceeds_range) in zip(readers, inspections, strict=True):
                if exceeds_range:
                    raise InputError(
                        f"{reader.name} has INT96 timestamps outside the years 1677 to 2262, and "
                        "others need nanoseconds; no Arrow type has both, so use --removed"
                    )
                reader._int96_unit = "ns"
                reader._file_schema = reader._read_schema()

    def _read_schema(self) -> Any:
        with self._open_file() as file:
            return file.schema_arrow

    def _read_file_batches(self, column_names: list[str] | None) -> Iterator[Any]:
        with self._open_file() as file:
            metadata = file.metadata
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            size = sum(group.total_byte_size for group in groups)
            yield from file.iter_batches(
                _get_batch_rows(self.row_count, size), columns=column_names
            )

    def _open_writer(self, output: BinaryIO, schema: Any) -> Any:
        codec = "snappy"
        with self._open_file() as file:
            if file.metadata.num_row_groups and file.metadata.num_columns:
                codec = file.metadata.row_group(0).column(0).compression.lower()
        return pq.ParquetWriter(
            output,
            schema,
            compression=_PARQUET_CODEC_NAMES.get(codec, codec),
            use_deprecated_int96_timestamps=self._int96_unit == "ns",
        )

    def _inspect_int96_values(self) -> tuple[bool, bool]:
        """Return whether any value has nanoseconds, and whether any overflows that unit."""
        has_nanoseconds = exceeds_range = False
        with self._open_file("us") as coarse_file, self._open_file("ns") as fine_file:
            columns = map(coarse_file.schema.column, range(coarse_file.metadata.num_columns))
            for path in [column.path for column in columns if column.physical_type == "INT96"]:
                streams = [file.iter_batches(columns=[path]) for file in (coarse_file, fine_file)]
                for batches in zip(*streams, strict=True):
                    microseconds, nanoseconds = map(_flatten_timestamps, batches)
                    # The product wraps around exactly as the nanoseconds do.
                    has_nanoseconds |= bool((microseconds * 1000 != nanoseconds).any())
                    exceeds_range |= bool((abs(microseconds) > 2**63 // 1000).any())
        return has_nanoseconds, exceeds_range

    def _open_file(self, int96_unit: str | None = None) -> Any:
        return pq.ParquetFile(
            self._path,
            buffer_size=BATCH_BYTES,  # Otherwise a whole column chunk is read at once.
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit or self._int96_unit,
        )


class ArrowIpcReader(ColumnarReader):
    """The IPC file format (Feather version 2), and the stream format of Hugging Face data sets."""

    format = "arrow"
    display_name = "Arrow IPC"

    @cached_property
    def _is_stream_format(self) -> bool:
        return not self.stream.peek_head().startswith(b"ARROW1")

    @cached_property
    def row_count(self) -> int:
        with self._translate_errors(), self._open_reader() as reader:
            return int(sum(map(len, reader)) if self._is_stream_format else reader.count_rows())

    def _read_schema(self) -> Any:
        with self._open_reader() as reader:
            return reader.schema

    def _read_file_batches(self, column_names: list[str] | None) -> Iterator[Any]:
        with self._open_reader() as reader:
            batches = reader
            if not self._is_stream_format:
                batches = map(reader.get_batch, range(reader.num_record_batches))
            for batch in batches:
                batch = batch.select(column_names) if column_names else batch
                batch.validate(full=True)  # The IPC reader does not check offsets.
                row_count = _get_batch_rows(len(batch), batch.nbytes)
                yield from (batch.slice(row, row_count) for row in range(0, len(batch), row_count))

    def _open_writer(self, output: BinaryIO, schema: Any) -> Any:
        options = pa.ipc.IpcWriteOptions(
            compression=self._detect_codec(), emit_dictionary_deltas=True
        )
        new_writer = pa.ipc.new_stream if self._is_stream_format else pa.ipc.new_file
        return new_writer(output, schema, options=options)

    def _detect_codec(self) -> str | None:
        """pyarrow does not report the codec. A compressed buffer has a length, then a frame."""
        with pa.memory_map(self._path) as file:
            file.seek(0 if self._is_stream_format else len(b"ARROW1\0\0"))
            for message in pa.ipc.MessageReader.open_stream(file):
                if message.type == "record batch" and message.body.size:
                    return _IPC_CODEC_BY_MAGIC.get(message.body[8:12].to_pybytes())
        return None

    @contextmanager
    def _open_reader(self) -> Iterator[Any]:
        with pa.memory_map(self._path) as file:
            yield (pa.ipc.open_stream if self._is_stream_format else pa.ipc.open_file)(file)


def _get_batch_rows(row_count: int, byte_count: int) -> int:
    return min(BATCH_RECORDS, 1 + BATCH_BYTES * row_count // max(byte_count, 1))


def _flatten_timestamps(batch: Any) -> Any:
    """Return the non-null values of the only leaf column of `batch`, as int64."""
    array = batch.column(0)
    while array.type.num_fields:
        array = array.flatten()[-1] if pa.types.is_struct(array.type) else array.values
    return np.from_dlpack(array.drop_null().view(pa.int64()))
