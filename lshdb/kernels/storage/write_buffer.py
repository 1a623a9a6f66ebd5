"""Building the write buffer's in-memory segment from an earlier one and the items added since.

A *segment image* is one int64 array. It starts with its own address and a column table for each
core column, in the order of `CORE_COLUMNS`. The only block of each column follows.
"""

import struct

import numpy as np
from numba import types

from lshdb.common.arrays import Ints
from lshdb.common.kernel_abi import (
    COLUMN_BLOCKS,
    COLUMN_ROW_OFFSETS,
    COLUMN_ROWS,
    COLUMN_WIDTH,
    POSTING_BYTES,
    POSTING_ROW_BITS,
)
from lshdb.kernels.runtime.byte_strings import wrap_bytes
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.memory import (
    copy_bytes,
    define_intrinsic,
    emit_store,
    get_array_address,
    load_u32,
    load_u64,
    store_u64,
    u64,
)
from lshdb.kernels.storage.item_headers import compute_id_key

# The rest of the table of a column with one block: its end row, its address and its size.
_END_ROW, BLOCK_ADDRESS, BLOCK_SIZE = range(COLUMN_ROW_OFFSETS + 1, COLUMN_ROW_OFFSETS + 4)
_TABLE_FIELDS = BLOCK_SIZE + 1
#: The index in an image of each column's table.
TABLE_STARTS = _HEADERS, _VALUES, _IDS, _POSTINGS = tuple(1 + i * _TABLE_FIELDS for i in range(4))
_TABLES_END = _POSTINGS + _TABLE_FIELDS
#: Unpacks the address and the column tables of an image.
IMAGE_TABLES = struct.Struct(f"{_TABLES_END}q")
EMPTY_IMAGE = np.zeros(_TABLES_END, np.int64)
_BLOCK_ALIGNMENT = 64

_store_u32 = define_intrinsic(types.void, types.int64, types.uint32)(emit_store)


@helper
def _add_column(image: Ints, table: int, address: int, size: int, rows: int, width: int) -> int:
    """Describe a block at the first aligned address from `address`; return the block's end."""
    address += -address % _BLOCK_ALIGNMENT
    image[table + COLUMN_ROWS] = image[table + _END_ROW] = rows
    image[table + COLUMN_WIDTH], image[table + COLUMN_BLOCKS] = width, 1
    image[table + BLOCK_ADDRESS], image[table + BLOCK_SIZE] = address, size
    return address + size


@helper
def _copy_records(image: Ints, previous: Ints, table: int) -> int:
    """Copy the records of `previous`, and return the offset in the block at which they end."""
    target, source = image[table + BLOCK_ADDRESS], previous[table + BLOCK_ADDRESS]
    old_count, old_end = previous[table + COLUMN_ROWS], previous[table + BLOCK_SIZE]
    if image[table + COLUMN_WIDTH]:
        copy_bytes(target, source, old_end)
        return int(old_end)
    start, old_start = 4 * (image[table + COLUMN_ROWS] + 1), 4 * (old_count + 1)
    _store_u32(target, start)
    if not old_count:
        return int(start)
    for row in range(1, old_count + 1):
        _store_u32(target + 4 * row, load_u32(source + 4 * row) + start - old_start)
    copy_bytes(target + start, source + old_start, old_end - old_start)
    return int(old_end + start - old_start)


@helper
def _write_record(image: Ints, table: int, row: int, offset: int, source: int, size: int) -> int:
    """Write a record at `offset` in the block, and return the offset at which it ends."""
    block = image[table + BLOCK_ADDRESS]
    copy_bytes(block + offset, source, size)
    if not image[table + COLUMN_WIDTH]:
        _store_u32(block + 4 * (row + 1), offset + size)
    return offset + size


@inlined
def _insert_posting(table_address: int, row: int, key: int) -> None:
    """Insert the posting of `row` among the `row` sorted postings at `table_address`."""
    posting = u64(key) << u64(POSTING_ROW_BITS) | u64(row)
    address = table_address + POSTING_BYTES * row
    while address > table_address and load_u64(address - POSTING_BYTES) > posting:
        store_u64(address, load_u64(address - POSTING_BYTES))
        address -= POSTING_BYTES
    store_u64(address, posting)


@kernel
def extend_image(previous: Ints, items: bytes, table_count: int, value_width: int) -> Ints:
    """Return a new image of the rows of `previous`, which may be EMPTY_IMAGE, and then `items`.

    Each item is the uint32 sizes of its header and its value, its `table_count` uint32 bucket keys,
    its header and its value. The time is quadratic in the row count, which the buffer bounds.
    """
    old_count = row_count = previous[_IDS + COLUMN_ROWS]
    header_bytes = previous[_HEADERS + BLOCK_SIZE] or 4
    value_bytes = previous[_VALUES + BLOCK_SIZE] or (0 if value_width else 4)
    prefix_bytes, first_item = 8 + 4 * table_count, get_array_address(wrap_bytes(items))
    item = first_item
    while item < first_item + len(items):
        row_count += 1
        header_bytes += load_u32(item) + 4
        value_bytes += value_width or load_u32(item + 4) + 4
        item += prefix_bytes + load_u32(item) + load_u32(item + 4)

    table_bytes, old_table_bytes = POSTING_BYTES * row_count, POSTING_BYTES * old_count
    block_bytes = header_bytes + value_bytes + (1 + table_count) * table_bytes
    image = np.empty(_TABLES_END + (block_bytes + 5 * _BLOCK_ALIGNMENT) // 8, np.int64)
    for index in range(_TABLES_END):
        image[index] = 0
    image[0] = get_array_address(image)
    end = _add_column(image, _HEADERS, image[0] + 8 * _TABLES_END, header_bytes, row_count, 0)
    end = _add_column(image, _VALUES, end, value_bytes, row_count, value_width)
    end = _add_column(image, _IDS, end, table_bytes, row_count, POSTING_BYTES)
    posting_count = table_count * row_count
    _add_column(image, _POSTINGS, end, table_count * table_bytes, posting_count, POSTING_BYTES)

    header_end = _copy_records(image, previous, _HEADERS)
    value_end = _copy_records(image, previous, _VALUES)
    _copy_records(image, previous, _IDS)
    postings, old_postings = image[_POSTINGS + BLOCK_ADDRESS], previous[_POSTINGS + BLOCK_ADDRESS]
    for table in range(table_count):
        source = old_postings + table * old_table_bytes
        copy_bytes(postings + table * table_bytes, source, old_table_bytes)

    item = first_item
    for row in range(old_count, row_count):
        header, header_size, value_size = item + prefix_bytes, load_u32(item), load_u32(item + 4)
        header_end = _write_record(image, _HEADERS, row, header_end, header, header_size)
        value = header + header_size
        value_end = _write_record(image, _VALUES, row, value_end, value, value_width or value_size)
        _insert_posting(image[_IDS + BLOCK_ADDRESS], row, compute_id_key(header, header_size))
        for table in range(table_count):
            _insert_posting(postings + table * table_bytes, row, load_u32(item + 8 + 4 * table))
        item = value + value_size
    return image
