"""Reading columns in place, through the column pointers that `lshdb.common.kernel_abi` describes.

Every `row` must be below the column's row count; a caller checks rows that come from stored bytes.
Resolving a block verifies its checksum, and that it is large enough for its rows.
"""

import numpy as np

from lshdb.common.arrays import Bytes, Ints
from lshdb.common.kernel_abi import (
    BASE_ROW,
    COLUMN_BLOCKS,
    COLUMN_RESOLVER,
    COLUMN_ROW_OFFSETS,
    COLUMN_ROWS,
    COLUMN_SLOPE,
    COLUMN_WIDTH,
    COMPRESSED,
    EXCLUDED,
    ROWS,
)
from lshdb.errors import CorruptionError
from lshdb.kernels.runtime.jit import helper, inlined, leaf
from lshdb.kernels.runtime.memory import (
    load_acquire,
    load_i64,
    load_u8,
    load_u32,
    store_release,
    store_u64,
    wrap_array,
)
from lshdb.kernels.storage.callback import fetch_buffer
from lshdb.kernels.storage.lz4 import decompress_lz4


@inlined
def get_row_count(column: int) -> int:
    return load_i64(column + 8 * COLUMN_ROWS)


@inlined
def get_block_start_row(column: int, block: int) -> int:
    """Return the first row of `block`, or the row count for the block after the last."""
    return load_i64(column + 8 * (COLUMN_ROW_OFFSETS + block))


@helper
def _search_blocks(column: int, row: int) -> int:
    block, count = 0, load_i64(column + 8 * COLUMN_BLOCKS)
    while count > 1:
        half = count >> 1
        block += half if get_block_start_row(column, block + half) <= row else 0
        count -= half
    return block


@inlined
def find_block(column: int, row: int) -> int:
    # Blocks have similar row counts, so the interpolated index is rarely off by more than one.
    block = (row * load_i64(column + 8 * COLUMN_SLOPE)) >> 40
    is_before = row < get_block_start_row(column, block)
    block += (row >= get_block_start_row(column, block + 1)) - is_before
    if get_block_start_row(column, block) <= row < get_block_start_row(column, block + 1):
        return block
    return _search_blocks(column, row)


@helper
def _resolve_block(column: int, block: int, slot: int) -> int:
    address, size = fetch_buffer(load_i64(column + 8 * COLUMN_RESOLVER), block)
    store_u64(slot + 8 * load_i64(column + 8 * COLUMN_BLOCKS), size)
    # Other threads read the slot without the GIL, and must then see the block's size and content.
    store_release(slot, address)
    return address


@inlined
def get_block_address(column: int, block: int) -> int:
    slot = column + 8 * (COLUMN_ROW_OFFSETS + load_i64(column + 8 * COLUMN_BLOCKS) + 1 + block)
    return load_acquire(slot) or _resolve_block(column, block, slot)


@inlined
def get_block_size(column: int, block: int) -> int:
    """Return the size of a block that `get_block_address` has resolved."""
    block_count = load_i64(column + 8 * COLUMN_BLOCKS)
    return load_i64(column + 8 * (COLUMN_ROW_OFFSETS + 2 * block_count + 1 + block))


@inlined
def locate_record_run(column: int, row: int) -> tuple[int, int]:
    """Return the address of a fixed-width record, and the count of contiguous records from it."""
    block = find_block(column, row)
    offset = (row - get_block_start_row(column, block)) * load_i64(column + 8 * COLUMN_WIDTH)
    return get_block_address(column, block) + offset, get_block_start_row(column, block + 1) - row


@inlined
def get_record_address(column: int, row: int) -> int:
    """Return the address of a fixed-width record."""
    return locate_record_run(column, row)[0]


@helper
def locate_stored_record(column: int, row: int) -> tuple[int, int, bool]:
    """Return the address and the stored size of a record, and whether it is compressed."""
    block = find_block(column, row)
    block_address = get_block_address(column, block)
    index = row - get_block_start_row(column, block)
    width = load_i64(column + 8 * COLUMN_WIDTH)
    if width:
        return block_address + index * width, width, False
    start = load_u32(block_address + 4 * index) & ~COMPRESSED
    flagged_end = load_u32(block_address + 4 * index + 4)
    end = flagged_end & ~COMPRESSED
    if not start <= end <= get_block_size(column, block):
        raise CorruptionError("a stored record lies outside its block; run `lshdb check`")
    return block_address + start, end - start, flagged_end != end


@helper
def read_record(column: int, row: int) -> Bytes:
    """Return a record of any column but the headers, which `locate_header` reads."""
    address, size, is_compressed = locate_stored_record(column, row)
    return decompress_lz4(address, size) if is_compressed else wrap_array(address, size, np.uint8)


@leaf
def is_live(segment_table: Ints, segment: int, row: int) -> bool:
    """Return whether `row` exists in `segment`, is not deleted and passes the filter."""
    bitmap = segment_table[segment, EXCLUDED]
    if row < 0 or row >= segment_table[segment, ROWS]:
        return False
    return bool(bitmap == 0 or (load_u8(bitmap + (row >> 3)) >> (row & 7)) & 1 == 0)


@leaf
def split_global_row(segment_table: Ints, global_row: int) -> tuple[int, int]:
    """Return the segment index and the row in that segment."""
    segment = 0
    while segment + 1 < len(segment_table) and global_row >= segment_table[segment + 1, BASE_ROW]:
        segment += 1
    return segment, global_row - segment_table[segment, BASE_ROW]
