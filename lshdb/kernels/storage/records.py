"""Copying headers and values out of segments, uncompressed."""

import numpy as np

from lshdb.common.arrays import Bytes, Ints
from lshdb.common.kernel_abi import HEADERS, VALUES
from lshdb.kernels.runtime.jit import helper, kernel
from lshdb.kernels.runtime.memory import copy_bytes, get_array_address, keep_alive
from lshdb.kernels.storage.columns import locate_stored_record, split_global_row
from lshdb.kernels.storage.fsst import PADDING_BYTES
from lshdb.kernels.storage.item_headers import copy_metadata, find_id, locate_header
from lshdb.kernels.storage.lz4 import decompress_lz4, read_lz4_size


@helper
def _measure_value(column: int, row: int) -> int:
    address, size, is_compressed = locate_stored_record(column, row)
    return read_lz4_size(address, size) if is_compressed else size


@helper
def _copy_value(target: int, column: int, row: int) -> None:
    address, size, is_compressed = locate_stored_record(column, row)
    if is_compressed:
        value = decompress_lz4(address, size)
        copy_bytes(target, get_array_address(value), len(value))
        keep_alive(value)
    else:
        copy_bytes(target, address, size)


@kernel
def measure_records(segment_table: Ints, field: int, global_rows: Ints) -> Ints:
    """Return the uncompressed size of the HEADERS or the VALUES of `global_rows`."""
    sizes = np.empty(len(global_rows), np.int64)
    for index in range(len(global_rows)):
        if field == HEADERS:
            location = locate_header(segment_table, global_rows[index])
            sizes[index] = location[1] + location[3]
        else:
            segment, row = split_global_row(segment_table, global_rows[index])
            sizes[index] = _measure_value(segment_table[segment, field], row)
    return sizes


@kernel
def gather_records(segment_table: Ints, field: int, global_rows: Ints) -> tuple[Bytes, Ints]:
    """Return the concatenated HEADERS or VALUES of `global_rows`, and their offsets."""
    sizes = measure_records(segment_table, field, global_rows)
    starts = np.empty(len(sizes) + 1, np.int64)
    starts[0] = 0
    for index in range(len(sizes)):
        starts[index + 1] = starts[index] + sizes[index]
    data = np.empty(starts[-1] + PADDING_BYTES, np.uint8)
    for index in range(len(sizes)):
        target = get_array_address(data) + starts[index]
        if field == HEADERS:
            location = locate_header(segment_table, global_rows[index])
            copy_bytes(target, location[0], location[1])
            copy_metadata(target + location[1], location)
        else:
            segment, row = split_global_row(segment_table, global_rows[index])
            _copy_value(target, segment_table[segment, field], row)
    return data[: starts[-1]], starts


@kernel
def read_item(segment_table: Ints, encoded_id: Bytes) -> tuple[Bytes, int]:
    """Return an item's metadata followed by its value, and the metadata's size, or 0 if absent."""
    global_row = find_id(segment_table, get_array_address(encoded_id), len(encoded_id))
    if global_row < 0:
        return np.empty(0, np.uint8), 0
    location = locate_header(segment_table, global_row)
    segment, row = split_global_row(segment_table, global_row)
    meta_size, value_column = location[3], segment_table[segment, VALUES]
    size = meta_size + _measure_value(value_column, row)
    data = np.empty(size + PADDING_BYTES, np.uint8)
    copy_metadata(get_array_address(data), location)
    _copy_value(get_array_address(data) + meta_size, value_column, row)
    return data[:size], meta_size
