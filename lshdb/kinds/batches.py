"""Reading callers' iterables in chunks of bounded size, and encoding the chunks as batches."""

import reprlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import islice
from operator import length_hint
from typing import Any, Literal, NamedTuple

import numpy as np

from lshdb.common import limits
from lshdb.common.arrays import Flags, Ragged
from lshdb.errors import Error, InvalidTypeError, InvalidValueError, LimitError, attach_row
from lshdb.kinds.base import Kind
from lshdb.kinds.frame_columns import SliceReader, make_column_reader, make_record_reader
from lshdb.storage.item_headers import encode_headers

# Large enough to amortise the cost of a call, small enough to stay in cache and use all threads.
_CHUNK_BYTES = 1 << 20
CHUNK_ROWS = 1 << 13
_MATERIALISED_TYPES = frozenset((str, bytes, int, list, tuple, set, frozenset, dict, np.ndarray))

#: What one row is: a value may be a row of a matrix, and metadata a row of a table.
type RowType = Literal["value", "id", "meta"]


class Batch(NamedTuple):
    """Encoded items."""

    headers: Ragged
    values: Ragged

    def select_rows(self, mask: Flags) -> Batch:
        return Batch(self.headers.select_rows(mask), self.values.select_rows(mask))


def _make_slice_reader(source: Any, name: str, row_type: RowType) -> tuple[SliceReader, int] | None:
    """Return a reader and the row count if `source` can be sliced, and None for other iterables."""
    if isinstance(source, list):
        return lambda start, end: source[start:end], len(source)
    reader = make_column_reader(source, allow_matrix=row_type == "value")
    if reader or (row_type == "meta" and (reader := make_record_reader(source))):
        return reader, len(source)
    shape = getattr(source, "shape", None)
    if shape is not None and len(shape) > 1:
        if row_type != "value":
            raise InvalidTypeError(
                f"{name} must be one-dimensional, but this {type(source).__name__} has the shape "
                f"{shape}; pass one column, or flatten it with ravel()"
            )
        # A data frame would iterate over its columns.
        matrix = source.tocsr() if hasattr(source, "tocsr") else np.asarray(source)
        return lambda start, end: matrix[start:end], matrix.shape[0]
    is_scalar = shape == () or isinstance(source, str | bytes | bytearray | Mapping)
    if is_scalar or not isinstance(source, Iterable):
        raise InvalidTypeError(
            f"{name} must be an iterable with an element for each item, "
            f"not one {type(source).__name__}"
        )
    if isinstance(source, np.ndarray):
        return lambda start, end: source[start:end].tolist(), len(source)
    return None


class ChunkReader:
    """Reads an iterable in chunks. A chunk is a list, or a slice of a matrix.

    `name` is the argument's name in error messages.
    """

    def __init__(self, source: Any, name: str, row_type: RowType = "value") -> None:
        self.rows_read = 0
        #: None if the source is an iterator.
        self.row_count: int | None = None
        if sliceable := _make_slice_reader(source, name, row_type):
            self._read_slice, self.row_count = sliceable
        else:
            iterator = iter(source)
            self._read_slice = lambda start, end: list(islice(iterator, end - start))

    def read_chunk(self, max_rows: int) -> tuple[Any, int]:
        """Return the next rows, at most `max_rows`, and their count."""
        start, end = self.rows_read, self.rows_read + max_rows
        if self.row_count is not None:
            end = min(end, self.row_count)
        chunk = self._read_slice(start, end) if start < end else []
        self.rows_read = start + len(chunk) if self.row_count is None else end
        return chunk, self.rows_read - start


def choose_chunk_rows(row_count: int, byte_count: int, max_rows: int = CHUNK_ROWS) -> int:
    """Return the size of the next chunk, given that the last `row_count` rows took `byte_count`."""
    return max(1, min(max_rows, 16 * row_count, row_count * _CHUNK_BYTES // max(byte_count, 1)))


def _get_length(value: Any) -> int:
    """Return the length that `value` reports without being iterated, or 0."""
    try:
        return length_hint(value)
    except OverflowError:
        return sys.maxsize


def _check_lengths(kind: Kind, values: list[Any]) -> None:
    """Reject a lazy value, such as a `range`, that is too long to be materialised."""
    max_length = max(limits.DIM, limits.BITS) if kind.value_bytes else limits.VALUE_BYTES
    for row, value in enumerate(values):
        if type(value) not in _MATERIALISED_TYPES and (length := _get_length(value)) > max_length:
            raise LimitError(
                f"a value has {length:,} elements, and the limit is {max_length:,}", row=row
            )


def _check_sizes(encoded: Ragged) -> None:
    sizes = np.diff(encoded.starts)
    if sizes.max() > limits.VALUE_BYTES:
        raise LimitError(
            f"a value takes {sizes.max():,} bytes, and the limit is {limits.VALUE_BYTES:,}; "
            "split it into parts",
            row=int(sizes.argmax()),
        )


def encode_values(kind: Kind, values: Any, *, as_queries: bool = False) -> Ragged:
    """Encode a chunk of values for storage, or as queries, and enforce the size limit."""
    if type(values) is list and not _MATERIALISED_TYPES.issuperset(map(type, values)):
        _check_lengths(kind, values)
    encoded = kind.encode_queries(values) if as_queries else kind.encode_values(values)
    if len(encoded.data) > limits.VALUE_BYTES:
        _check_sizes(encoded)
    return encoded


def encode_value(kind: Kind, value: Any) -> bytes:
    """`encode_values` for one value, with the least overhead."""
    record = kind.encode_plain_value(value)
    if record is None or len(record) > limits.VALUE_BYTES:
        return encode_values(kind, [value]).get_flat_data().tobytes()
    return record


def encode_query(kind: Kind, value: Any) -> Ragged:
    """`encode_values` for one query, with the least overhead."""
    if type(value) not in _MATERIALISED_TYPES:
        _check_lengths(kind, [value])
    encoded = kind.encode_queries([value])
    if len(encoded.data) > limits.VALUE_BYTES:
        _check_sizes(encoded)
    return encoded


def attach_item_id(error: Error, id: Any) -> Error:
    """Mark `error` as caused by the item `id` of a write, and return it."""
    error.id = id
    error.subject, error.outcome = f"item {reprlib.repr(id)}", "Nothing was written."
    return error


class ItemReader:
    """Reads a caller's ids, values and metadata in lockstep."""

    def __init__(self, ids: Any, values: Any, metas: Any) -> None:
        if isinstance(ids, Set) or isinstance(values, Set):
            raise InvalidTypeError(
                "ids and values are paired by order, and a set has none; use a list"
            )
        self._readers = {
            "ids": ChunkReader(ids, "ids", "id"),
            "values": ChunkReader(values, "values"),
        }
        if metas is not None:
            self._readers["metas"] = ChunkReader(metas, "metas", "meta")

    @property
    def rows_read(self) -> int:
        return self._readers["ids"].rows_read

    def read_batches(self, kind: Kind, max_rows: int = sys.maxsize) -> Iterator[Batch]:
        """Encode the next `max_rows` items, or as many as remain."""
        end_row = self.rows_read + max_rows
        total_rows = self._readers["values"].row_count
        chunk_rows, max_chunk_rows = 16, CHUNK_ROWS
        if total_rows is not None:  # Even a small load gets enough chunks to use all threads.
            chunk_rows, max_chunk_rows = 256, min(CHUNK_ROWS, max(1024, total_rows // 8))
        while (start_row := self.rows_read) < end_row:
            chunks = self._read_chunks(min(chunk_rows, end_row - start_row))
            if self.rows_read == start_row:
                return
            try:
                headers = encode_headers(chunks["ids"], chunks.get("metas"))
                batch = Batch(headers, encode_values(kind, chunks["values"]))
            except Error as error:
                id = chunks["ids"][error.row or 0]
                raise attach_item_id(attach_row(error, start_row + (error.row or 0)), id) from None
            yield batch
            byte_count = headers.byte_count + batch.values.byte_count
            chunk_rows = choose_chunk_rows(headers.row_count, byte_count, max_chunk_rows)

    def _read_chunks(self, max_rows: int) -> dict[str, Any]:
        chunks = {name: reader.read_chunk(max_rows)[0] for name, reader in self._readers.items()}
        counts = {name: reader.rows_read for name, reader in self._readers.items()}
        shortest = min(counts, key=counts.__getitem__)
        if counts[shortest] != max(counts.values()):
            raise InvalidValueError(
                f"{shortest} ended after {counts[shortest]} elements, before the others; "
                "nothing was written. Give one of each for every item."
            )
        return chunks


def encode_batches(kind: Kind, ids: Any, values: Any, metas: Any) -> Iterator[Batch]:
    return ItemReader(ids, values, metas).read_batches(kind)


def encode_id_batches(ids: Any) -> Iterator[Ragged]:
    """Yield the ids as headers with no metadata, which `find_ids` looks up."""
    reader = ChunkReader(ids, "ids", "id")
    while chunk := reader.read_chunk(8 * CHUNK_ROWS)[0]:
        try:
            yield encode_headers(chunk)
        except Error as error:
            id = chunk[error.row or 0]
            row = reader.rows_read - len(chunk) + (error.row or 0)
            raise attach_item_id(attach_row(error, row), id) from None
