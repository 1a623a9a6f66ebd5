"""Finding items by id, and reading their headers: the msgpack id, then the msgpack metadata."""

import numpy as np

from lshdb.common.arrays import Bytes, Floats, Ints, Keys
from lshdb.common.kernel_abi import (
    BASE_ROW,
    COLUMN_WIDTH,
    COMPRESSED,
    HEADERS,
    IDS,
    PATCHES,
    ROWS,
    SYMBOL_TABLE_BYTES,
)
from lshdb.errors import CorruptionError
from lshdb.kernels.runtime.byte_strings import wrap_bytes
from lshdb.kernels.runtime.hashing import hash_bytes
from lshdb.kernels.runtime.jit import helper, inlined, kernel, leaf
from lshdb.kernels.runtime.memory import (
    byteswap,
    copy_bytes,
    get_array_address,
    get_float_bits,
    grow_array,
    i64,
    load_i64,
    load_u8,
    load_u32,
    prefetch,
    store_u8,
    store_u64,
    u64,
)
from lshdb.kernels.storage.columns import (
    find_block,
    get_block_address,
    get_block_size,
    get_block_start_row,
    get_record_address,
    get_row_count,
    is_live,
    locate_stored_record,
    split_global_row,
)
from lshdb.kernels.storage.fsst import PADDING_BYTES, decompress_fsst, read_uncompressed_size
from lshdb.kernels.storage.msgpack_walker import read_object_header
from lshdb.kernels.storage.postings import find_lower_bound, read_posting

_ARRAY_HEADER_BYTES = 5
# A hit is a fixarray byte, the id, a float64 with its type byte, and the metadata.
_HIT_OVERHEAD_BYTES = 10
_PREFETCH_ROWS = 32

#: A stored header: its address, the size of its id, the stored and the uncompressed size of its
#: metadata, and the address of its symbol table, or 0 if it is not compressed.
type HeaderLocation = tuple[int, int, int, int, int]


@helper
def _measure_id(header: int, size: int) -> int:
    return read_object_header(header, header + size)[1] if size else 0


@inlined
def _hash_id(id_address: int, id_size: int) -> int:
    return i64(hash_bytes(id_address, id_size) >> u64(32))


@helper
def _has_id(header_column: int, row: int, id_address: int, id_size: int) -> bool:
    # A msgpack id encodes its own length, so a header that starts with these bytes has this id.
    header, size, _ = locate_stored_record(header_column, row)
    offset = 0
    while offset < min(id_size, size) and load_u8(header + offset) == load_u8(id_address + offset):
        offset += 1
    return offset == id_size


@inlined
def compute_id_key(header: int, size: int) -> int:
    """Return the key, in the `ids` table, of the header at an address."""
    return _hash_id(header, _measure_id(header, size))


@kernel
def compute_id_keys(headers: Bytes, starts: Ints) -> Keys:
    """Return the key of each header in the `ids` table."""
    keys = np.empty(len(starts) - 1, np.uint32)
    for row in range(len(keys)):
        header = get_array_address(headers) + starts[row]
        keys[row] = compute_id_key(header, starts[row + 1] - starts[row])
    return keys


@helper
def find_id(segment_table: Ints, id_address: int, id_size: int) -> int:
    """Return the live global row with a msgpack id, or -1."""
    key = _hash_id(id_address, id_size)
    for segment in range(len(segment_table)):
        id_column, row_count = segment_table[segment, IDS], segment_table[segment, ROWS]
        header_column = segment_table[segment, HEADERS]
        for index in range(find_lower_bound(id_column, 0, row_count, key), row_count):
            stored_key, row = read_posting(id_column, index)
            if stored_key != key:
                break
            if is_live(segment_table, segment, row) and _has_id(
                header_column, row, id_address, id_size
            ):
                return i64(segment_table[segment, BASE_ROW] + row)
    return -1


@kernel
def find_header_id(segment_table: Ints, header: bytes) -> int:
    """Return the live global row with the id that `header` starts with, or -1."""
    address = get_array_address(wrap_bytes(header))
    return find_id(segment_table, address, _measure_id(address, len(header)))


@kernel
def find_ids(segment_table: Ints, headers: Bytes, starts: Ints) -> Ints:
    """Return the live global row with the id of each header, or -1."""
    global_rows = np.empty(len(starts) - 1, np.int64)
    for index in range(len(global_rows)):
        header = get_array_address(headers) + starts[index]
        id_size = _measure_id(header, starts[index + 1] - starts[index])
        global_rows[index] = find_id(segment_table, header, id_size)
    return global_rows


@kernel
def find_superseded_rows(segment_table: Ints) -> Ints:
    """Return the live global rows whose id occurs again, in a later live row of the last segment.

    This joins the `ids` tables, and reads headers only where their keys are equal.
    """
    last = len(segment_table) - 1
    new_ids, new_row_count = segment_table[last, IDS], segment_table[last, ROWS]
    global_rows = np.empty(16, np.int64)
    count = 0
    for segment in range(last + 1):
        ids, row_count = segment_table[segment, IDS], segment_table[segment, ROWS]
        header_column = segment_table[segment, HEADERS]
        previous_key = -1
        for new_index in range(new_row_count):
            key = read_posting(new_ids, new_index)[0]
            if key == previous_key:
                continue
            previous_key = key
            start = new_index if segment == last else find_lower_bound(ids, 0, row_count, key)
            for index in range(start, row_count):
                stored_key, row = read_posting(ids, index)
                if stored_key != key:
                    break
                if not is_live(segment_table, segment, row):
                    continue
                for later_index in range(
                    index + 1 if segment == last else new_index, new_row_count
                ):
                    stored_key, new_row = read_posting(new_ids, later_index)
                    if stored_key != key:
                        break
                    if not is_live(segment_table, last, new_row):
                        continue
                    header, size, _ = locate_stored_record(segment_table[last, HEADERS], new_row)
                    if _has_id(header_column, row, header, _measure_id(header, size)):
                        if count == len(global_rows):
                            global_rows = grow_array(global_rows, count)
                        global_rows[count] = segment_table[segment, BASE_ROW] + row
                        count += 1
                        break
    return global_rows[:count]


@helper
def _apply_patches(patch_list: int, header_column: int, row: int) -> tuple[int, int]:
    """Return the column and the row that hold the current header of a segment's `row`."""
    while load_i64(patch_list):
        row_column = load_i64(patch_list)
        index, count = 0, get_row_count(row_column)
        while count > 1:
            half = count >> 1
            index += half if load_u32(get_record_address(row_column, index + half)) <= row else 0
            count -= half
        if load_u32(get_record_address(row_column, index)) == row:
            return load_i64(patch_list + 8), index
        patch_list += 16
    return header_column, row


@helper
def _locate_header(patch_list: int, column: int, row: int) -> HeaderLocation:
    if patch_list:
        column, row = _apply_patches(patch_list, column, row)
    header, size, is_compressed = locate_stored_record(column, row)
    id_size = _measure_id(header, size)
    if not is_compressed:
        return header, id_size, size - id_size, size - id_size, 0
    block = find_block(column, row)
    table = get_block_address(column, block) + get_block_size(column, block) - SYMBOL_TABLE_BYTES
    if table < header + size:
        raise CorruptionError(
            "a block of compressed headers has no symbol table; run `lshdb check`"
        )
    return header, id_size, size - id_size, read_uncompressed_size(header + id_size), table


@leaf
def locate_header(segment_table: Ints, global_row: int) -> HeaderLocation:
    """Locate the current header of a row, which may be in a patch."""
    segment, row = split_global_row(segment_table, global_row)
    return _locate_header(segment_table[segment, PATCHES], segment_table[segment, HEADERS], row)


@inlined
def copy_metadata(target: int, location: HeaderLocation) -> None:
    """Write the uncompressed metadata, and overwrite up to PADDING_BYTES after it."""
    header, id_size, stored_size, _, table = location
    if table:
        decompress_fsst(table, header + id_size, stored_size, target)
    else:
        copy_bytes(target, header + id_size, stored_size)


@inlined
def _write_array_header(target: int, length: int) -> None:
    """Write a msgpack array 32 header, and overwrite the 3 bytes after it."""
    store_u64(target, byteswap(u64(0xDD) << u64(56) | u64(length) << u64(24)))


@helper
def _prefetch_headers(segment_table: Ints, global_rows: Ints, start: int) -> None:
    """Overlap the cache misses of the next `_PREFETCH_ROWS` rows: first offsets, then headers."""
    for is_offset_cached in range(2):
        for index in range(start, min(start + _PREFETCH_ROWS, len(global_rows))):
            segment, row = split_global_row(segment_table, global_rows[index])
            column = segment_table[segment, HEADERS]
            block = find_block(column, row)
            address, width = get_block_address(column, block), load_i64(column + 8 * COLUMN_WIDTH)
            offset = (width if width else 4) * (row - get_block_start_row(column, block))
            if is_offset_cached and width == 0:
                offset = load_u32(address + offset) & ~COMPRESSED
            prefetch(address + offset)


@kernel
def pack_hits(segment_table: Ints, starts: Ints, global_rows: Ints, scores: Floats) -> Bytes:
    """Return a msgpack array with an array of `[id, score, meta]` for each query."""
    locations = np.empty((starts[-1], 5), np.int64)
    total_size = _ARRAY_HEADER_BYTES * len(starts)
    for match in range(len(locations)):
        if match % _PREFETCH_ROWS == 0:
            _prefetch_headers(segment_table, global_rows, match)
        location = locate_header(segment_table, global_rows[match])
        for field in range(len(location)):
            locations[match, field] = location[field]
        total_size += _HIT_OVERHEAD_BYTES + location[1] + location[3]
    packed = np.empty(total_size + PADDING_BYTES, np.uint8)
    _write_array_header(get_array_address(packed), len(starts) - 1)
    target = get_array_address(packed) + _ARRAY_HEADER_BYTES
    for query in range(len(starts) - 1):
        _write_array_header(target, starts[query + 1] - starts[query])
        target += _ARRAY_HEADER_BYTES
        for match in range(starts[query], starts[query + 1]):
            header, id_size = locations[match, 0], locations[match, 1]
            stored_size, meta_size = locations[match, 2], locations[match, 3]
            store_u8(target, 0x93)
            copy_bytes(target + 1, header, id_size)
            store_u8(target + 1 + id_size, 0xCB)
            store_u64(target + 2 + id_size, byteswap(get_float_bits(scores[match])))
            target += _HIT_OVERHEAD_BYTES + id_size
            copy_metadata(target, (header, id_size, stored_size, meta_size, locations[match, 4]))
            target += meta_size
    return packed[:total_size]


@kernel
def pack_ids(segment_table: Ints, global_rows: Ints) -> Bytes:
    """Return a msgpack array of the ids of `global_rows`."""
    packed = np.empty(16 + 9 * len(global_rows), np.uint8)
    _write_array_header(get_array_address(packed), len(global_rows))
    total_size = _ARRAY_HEADER_BYTES
    for index, global_row in enumerate(global_rows):
        if index % _PREFETCH_ROWS == 0:
            _prefetch_headers(segment_table, global_rows, index)
        segment, row = split_global_row(segment_table, global_row)
        header, size, _ = locate_stored_record(segment_table[segment, HEADERS], row)
        id_size = _measure_id(header, size)
        if total_size + id_size > len(packed):
            packed = grow_array(packed, total_size + id_size)
        copy_bytes(get_array_address(packed) + total_size, header, id_size)
        total_size += id_size
    return packed[:total_size]
