"""A column is a sequence of records, stored in blocks of whole records.

A block of fixed-width records is their concatenation. A block of variable-length records starts
with uint32 offsets: the start of the first record, then the end of each.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import lz4.block
import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Bytes, Flags, Ints, Ragged, get_address
from lshdb.common.kernel_abi import COLUMN_ROW_OFFSETS, COMPRESSED
from lshdb.errors import CorruptionError
from lshdb.storage.block_store import BLOCK_BYTES
from lshdb.storage.records import Block

# LZ4 saves too little on a shorter record to justify the call.
_MIN_COMPRESSED_BYTES = 1024
# The number of blocks that `append_array` copies out of an array at a time.
_BLOCKS_PER_COPY = 64


class PackedBlocks(NamedTuple):
    """Blocks that are ready to be stored, and the number of records in each."""

    blocks: list[bytes]
    row_counts: list[int]


def _compress_records(records: Ragged) -> tuple[Ragged, Flags]:
    """Return `records` with LZ4 applied where it saves 10%, and the mask of those records."""
    sizes = np.diff(records.starts)
    is_compressed = np.zeros(len(sizes), np.bool_)
    chunks: list[Block] = []
    data, starts = records.data.data, records.starts
    copied_end = starts[0]
    for row in np.flatnonzero(sizes >= _MIN_COMPRESSED_BYTES).tolist():
        record = data[starts[row] : starts[row + 1]]
        compressed = lz4.block.compress(record)
        if len(compressed) < 0.9 * len(record):
            chunks += data[copied_end : starts[row]], compressed
            copied_end, sizes[row], is_compressed[row] = starts[row + 1], len(compressed), True
    if not chunks:
        return records, is_compressed
    joined = np.frombuffer(b"".join((*chunks, data[copied_end : starts[-1]])), np.uint8)
    return Ragged(joined, np.concatenate(([0], np.cumsum(sizes)))), is_compressed


def pack_variable_records(
    records: Ragged, is_compressed: Flags | None = None, trailer: bytes = b""
) -> PackedBlocks:
    """Split variable-length records into blocks, each of which ends with `trailer`."""
    starts = records.starts
    cumulative_sizes = starts + np.arange(0, 4 * len(starts), 4)
    capacity = BLOCK_BYTES - 4 - min(len(trailer), BLOCK_BYTES // 2)
    packed = PackedBlocks([], [])
    start_row = 0
    while start_row < records.row_count:
        end_row = int(cumulative_sizes.searchsorted(cumulative_sizes[start_row] + capacity + 1)) - 1
        end_row = max(start_row + 1, end_row)
        row_count = end_row - start_row
        offsets = starts[start_row : end_row + 1] + (4 * (row_count + 1) - starts[start_row])
        if is_compressed is not None:
            offsets[1:] += is_compressed[start_row:end_row] * COMPRESSED
        body = records.data.data[starts[start_row] : starts[end_row]]
        packed.blocks.append(b"".join((offsets.astype("<u4").data, body, trailer)))
        packed.row_counts.append(row_count)
        start_row = end_row
    return packed


def pack_records(records: Ragged, width: int = 0, compress: bool = False) -> PackedBlocks:
    """Split records into blocks. `compress` applies only to variable-length ones (`width` 0)."""
    if width:
        return pack_array(records.get_flat_data().reshape(-1, width))
    if compress:
        return pack_variable_records(*_compress_records(records))
    return pack_variable_records(records)


def count_records_per_block(width: int) -> int:
    return max(1, BLOCK_BYTES // max(1, width))


def get_record_width(array: NDArray[Any]) -> int:
    """Return the size of `array[i]` in bytes, even if `array` is empty."""
    return array.itemsize * math.prod(array.shape[1:])


def pack_array(array: NDArray[Any]) -> PackedBlocks:
    """Split `array` into blocks, with one fixed-width record for each index of its first axis."""
    step = count_records_per_block(get_record_width(array))
    chunks = [array[start : start + step] for start in range(0, len(array), step)]
    return PackedBlocks([chunk.tobytes() for chunk in chunks], [len(chunk) for chunk in chunks])


class Column:
    """Block `i` has the id `block_ids[i]` and holds the rows `row_offsets[i]:row_offsets[i + 1]`.

    `width` is 0 for variable-length records. `byte_count` is the total size of the blocks; it is
    an estimate if a merge has reused only some blocks of a variable-length column.
    """

    def __init__(
        self,
        read_block: Callable[[int], Block],
        width: int,
        block_ids: Ints,
        row_offsets: Ints,
        byte_count: int,
    ) -> None:
        self.read_block = read_block
        self.width = width
        self.block_ids = block_ids
        self.row_offsets = row_offsets
        self.byte_count = byte_count
        self.row_count: int = row_offsets.item(-1)
        self._tables: list[tuple[Ints, Callable[[int], Block]]] = []

    def encode(self) -> list[Any]:
        arrays = self.block_ids.astype("<u8"), np.diff(self.row_offsets).astype("<u2")
        return [self.width, self.byte_count, *(array.tobytes() for array in arrays)]

    @classmethod
    def decode(cls, read_block: Callable[[int], Block], record: Sequence[Any]) -> Column:
        width, byte_count, block_ids, row_counts = record
        row_ends = np.cumsum(np.frombuffer(row_counts, "<u2"), dtype=np.int64)
        row_offsets = np.concatenate(([0], row_ends))
        return cls(read_block, width, np.frombuffer(block_ids, "<i8"), row_offsets, byte_count)

    def load_block(self, index: int) -> Bytes:
        """Return the bytes of a block, which are valid only during the snapshot or transaction."""
        fields = self.read_block, self.width, self.block_ids, self.row_offsets
        return np.frombuffer(_read_block_at(*fields, None, index), np.uint8)

    def slice_blocks(self, start: int, end: int) -> Column:
        """Return a column of the blocks `start:end`, without reading them."""
        row_offsets = self.row_offsets[start : end + 1] - self.row_offsets[start]
        start_byte, end_byte = (self.byte_count * i // len(self.block_ids) for i in (start, end))
        byte_count = self.width * int(row_offsets[-1]) or end_byte - start_byte
        block_ids = self.block_ids[start:end]
        return Column(self.read_block, self.width, block_ids, row_offsets, byte_count)

    def to_array(self, dtype: Any, start_row: int = 0, end_row: int | None = None) -> NDArray[Any]:
        """Return a flat copy of the fixed-width records `start_row:end_row`."""
        end_row = self.row_count if end_row is None else end_row
        width = self.width
        copy = np.empty((end_row - start_row) * width, np.uint8)
        first_end, last_end = self.row_offsets.searchsorted([start_row + 1, end_row])
        block_ranges = pairwise(self.row_offsets[first_end - 1 : last_end + 1])
        for index, (block_start, block_end) in enumerate(block_ranges, first_end - 1):
            start, end = max(start_row, block_start), min(end_row, block_end)
            block = self.load_block(index)
            source = block[(start - block_start) * width : (end - block_start) * width]
            copy[(start - start_row) * width : (end - start_row) * width] = source
        return np.frombuffer(copy, dtype)

    def _hash_records(self) -> tuple[bytes, bytes]:
        """Return digests of the records' sizes and bytes, whatever the block boundaries are."""
        size_hash, data_hash = hashlib.sha256(), hashlib.sha256()
        for index, row_count in enumerate(np.diff(self.row_offsets).tolist()):
            block, start, end = self.load_block(index), 0, row_count * self.width
            if not self.width:
                flagged_offsets = block[: 4 * (row_count + 1)].view("<u4")
                offsets = flagged_offsets % COMPRESSED
                size_hash.update((flagged_offsets[1:] - offsets[:-1]).tobytes())
                start, end = offsets[0], offsets[-1]
            data_hash.update(block[start:end].data)
        return size_hash.digest(), data_hash.digest()

    def equals(self, other: Column | None) -> bool:
        """Compare the stored records. The columns may differ in their block boundaries."""
        if other is None or (self.width, self.row_count) != (other.width, other.row_count):
            return False
        return other is self or self._hash_records() == other._hash_records()

    @cached_property
    def pointer(self) -> int:
        """The address through which kernels read this column, valid while this object exists."""
        block_count = len(self.block_ids)
        slots_start = COLUMN_ROW_OFFSETS + block_count + 1
        table = np.zeros(slots_start + 2 * block_count, np.int64)
        # The resolver must not refer to the column: a cycle would delay freeing copied blocks.
        fields = self.read_block, self.width, self.block_ids, self.row_offsets
        resolver = partial(_read_block_at, *fields, {})
        slope = (block_count << 40) // max(1, self.row_count)
        table[:COLUMN_ROW_OFFSETS] = self.row_count, self.width, block_count, slope, id(resolver)
        table[COLUMN_ROW_OFFSETS:slots_start] = self.row_offsets
        self._tables.append((table, resolver))  # If threads race here, each keeps a valid address.
        return get_address(table)


def _read_block_at(
    read_block: Callable[[int], Block],
    width: int,
    block_ids: Ints,
    row_offsets: Ints,
    copies: dict[int, Block] | None,
    index: int,
) -> Block:
    """Return block `index` of a column. A kernel calls this at its first access to the block.

    The kernel stores the block's address, so `copies` retains a block that is not a view.
    """
    block_id = block_ids.item(index)
    row_count = row_offsets.item(index + 1) - row_offsets.item(index)
    block = read_block(block_id)
    if len(block) < (min_size := row_count * width or 4 * (row_count + 1)):
        raise CorruptionError(
            f"block {block_id} has {len(block)} bytes, but its {row_count} records need "
            f"{min_size}; run `lshdb check`"
        )
    if copies is None or type(block) is memoryview:
        return block
    return copies.setdefault(index, block)  # If two threads race, both use the retained copy.


def concatenate_columns(columns: Sequence[Column]) -> Column:
    """Return a column that references the blocks of `columns`, which must be in one store."""
    row_counts = np.concatenate([[0], *(np.diff(column.row_offsets) for column in columns)])
    return Column(
        columns[0].read_block,
        columns[0].width,
        np.concatenate([column.block_ids for column in columns]),
        row_counts.cumsum(),
        sum(column.byte_count for column in columns),
    )


class ColumnBuilder:
    """Stores blocks, and collects them into a column."""

    def __init__(self, factory: ColumnFactory, width: int) -> None:
        self._factory, self._width = factory, width
        self._block_ids: list[int] = []
        self._row_counts = [0]
        self.byte_count = 0

    def append_blocks(self, packed: PackedBlocks) -> None:
        self._block_ids += map(self._factory.add_block, packed.blocks)
        self._row_counts += packed.row_counts
        self.byte_count += sum(map(len, packed.blocks))

    def append_array(self, array: NDArray[Any]) -> None:
        """Append `pack_array(array)` without holding a second copy of a large array."""
        step = _BLOCKS_PER_COPY * count_records_per_block(get_record_width(array))
        for start in range(0, len(array), step):
            self.append_blocks(pack_array(array[start : start + step]))

    def finish(self) -> Column:
        block_ids = np.array(self._block_ids, np.int64)
        row_offsets = np.array(self._row_counts).cumsum()
        return Column(
            self._factory.read_block, self._width, block_ids, row_offsets, self.byte_count
        )


class ColumnFactory:
    """Creates columns. `add_block` stores a block, and returns the id that `read_block` takes."""

    def __init__(
        self, add_block: Callable[[bytes], int], read_block: Callable[[int], Block]
    ) -> None:
        self.add_block, self.read_block = add_block, read_block

    @classmethod
    def in_memory(cls) -> ColumnFactory:
        blocks: list[bytes] = []

        def add_block(block: bytes) -> int:
            blocks.append(block)
            return len(blocks) - 1

        return cls(add_block, blocks.__getitem__)

    def create_builder(self, width: int) -> ColumnBuilder:
        return ColumnBuilder(self, width)

    def write_blocks(self, packed: PackedBlocks, width: int = 0) -> Column:
        builder = self.create_builder(width)
        builder.append_blocks(packed)
        return builder.finish()

    def write_array(self, array: NDArray[Any]) -> Column:
        """Store `array` as a column with one record for each index of its first axis."""
        builder = self.create_builder(get_record_width(array))
        builder.append_array(array)
        return builder.finish()
