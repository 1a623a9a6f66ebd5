"""Finding posting lists. A table is a sorted range of a column of postings, `key << 32 | row`."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from lshdb.common.arrays import Ints, Keys
from lshdb.common.kernel_abi import POSTING_BYTES, POSTING_ROW_BITS
from lshdb.errors import CorruptionError
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.memory import (
    I32,
    I64,
    count_leading_zeros,
    define_intrinsic,
    emit_load,
    i64,
    load_u32,
    prefetch,
    u64,
)
from lshdb.kernels.storage.columns import get_record_address, get_row_count, locate_record_run

# Two interpolations nearly always land within half this many postings of the bucket.
_WINDOW = 16
# Up to this many postings, a SIMD scan is faster than a search, whose loads depend on each other.
_MAX_LINEAR_POSTINGS = 1024


@inlined
def load_posting_key(posting_address: int) -> int:
    return load_u32(posting_address + POSTING_ROW_BITS // 8)


@inlined
def load_posting_row(posting_address: int) -> int:
    return load_u32(posting_address)


@inlined
def read_posting(column: int, index: int) -> tuple[int, int]:
    """Return the key and the row of a posting."""
    posting_address = get_record_address(column, index)
    return load_posting_key(posting_address), load_posting_row(posting_address)


@inlined
def _interpolate_index(guess: int, stored_key: int, key: int, start: int, row_count: int) -> int:
    """Move `guess`, where `stored_key` is, to where uniformly distributed keys would put `key`."""
    return min(max(guess + (((key - stored_key) * row_count) >> 32), start), start + row_count - 1)


@helper
def _search_exponentially(column: int, start: int, end: int, key: int, guess: int) -> int:
    """Return the first posting in `start:end` with a key of at least `key`, starting at `guess`.

    The steps double, so even keys that are far from uniform cost no more than a binary search.
    """
    step = 1
    while start < end:
        if not start <= guess < end:
            guess, step = (start + end) >> 1, 1 << 40
        if read_posting(column, guess)[0] < key:
            start = guess + 1
            guess += step
        else:
            end = guess
            guess -= step
        step = min(2 * step, 1 << 40)
    return start


@helper
def find_lower_bound(column: int, start: int, row_count: int, key: int) -> int:
    """Return the first posting of the table at `start` with a key of at least `key`."""
    guess = start + ((key * row_count) >> 32)
    for _ in range(2 if row_count else 0):
        guess = min(guess, start + row_count - 1)
        guess = _interpolate_index(guess, read_posting(column, guess)[0], key, start, row_count)
    return _search_exponentially(column, start, start + row_count, key, guess)


@define_intrinsic(types.int64, types.int64, types.int64)
def _count_below(builder: Any, address: Any, key: Any) -> Any:
    """Count the postings with a key below `key` in the window at `address`."""
    window = ir.VectorType(I64, _WINDOW)
    keys = builder.lshr(emit_load(builder, address, window), window([POSTING_ROW_BITS] * _WINDOW))
    bound = builder.insert_element(window(None), key, I32(0))
    bound = builder.shuffle_vector(bound, bound, ir.VectorType(I32, _WINDOW)(None))
    lower = builder.bitcast(builder.icmp_signed("<", keys, bound), ir.IntType(_WINDOW))
    return builder.ctpop(builder.zext(lower, I64))


@inlined
def _prefetch_window(column: int, start: int, end: int) -> int:
    """Prefetch the window at `start`; return its address, or 0 if it is not contiguous."""
    address, run_length = locate_record_run(column, min(start, end - 1))
    prefetch(address)
    prefetch(address + 64)
    return address if min(run_length, end - start) >= _WINDOW else 0


@helper
def _search_forward(column: int, start: int, end: int, key: int) -> int:
    """Return the first posting in `start:end` with a key of at least `key`, likely near `start`."""
    address, run_length = locate_record_run(column, min(start, end - 1))
    for window in range(min(run_length, end - start, _MAX_LINEAR_POSTINGS) // _WINDOW):
        below_count = _count_below(address + POSTING_BYTES * _WINDOW * window, key)
        if below_count < _WINDOW:
            return i64(start + below_count)
        start += _WINDOW
    return _search_exponentially(column, start, end, key, start)


@inlined
def _find_bounds_near(
    column: int, start: int, end: int, key: int, key_count: int, window_start: int, address: int
) -> tuple[int, int]:
    """Return the bounds of the keys `key:key + key_count`, which are usually inside the window."""
    below_count = _count_below(address, key) if address else 0
    through_count = _count_below(address, key + key_count) if address else 0
    low, high = window_start + below_count, window_start + through_count
    if below_count == 0 and window_start > start:
        low = _search_exponentially(column, start, end, key, window_start)
        return low, _search_forward(column, low, end, key + key_count)
    if below_count == _WINDOW or not address:
        low = _search_forward(column, low, end, key)
    if through_count == _WINDOW or not address:
        high = _search_forward(column, max(low, high), end, key + key_count)
    return low, high


@helper
def find_bucket_bounds(
    column: int, row_count: int, tables: int, keys: Keys, ignored_bits: int
) -> Ints:
    """Return the start and the end of each key's posting list, in the shape (len(keys), 2).

    The column holds `tables` tables of `row_count` postings, and key `i` is looked up in table
    `i % tables`. The low `ignored_bits` of the keys are not compared.
    """
    bounds = np.empty((len(keys), 2), np.int64)
    # All lookups advance in lockstep, so that their cache misses overlap. Until the last step a row
    # of `bounds` is a guess and its address.
    for step in range(4):
        table_start = 0
        for probe in range(len(keys)):
            key = i64(keys[probe]) >> ignored_bits << ignored_bits
            guess, address = bounds[probe, 0], bounds[probe, 1]
            if step == 3:
                guess, address = _find_bounds_near(
                    column,
                    table_start,
                    table_start + row_count,
                    key,
                    1 << ignored_bits,
                    guess,
                    address,
                )
            else:
                if step == 0:
                    guess = table_start + ((key * row_count) >> 32)
                else:
                    guess = _interpolate_index(
                        guess, load_posting_key(address), key, table_start, row_count
                    )
                if step == 2:
                    guess = max(table_start, guess - _WINDOW // 2)
                    address = _prefetch_window(column, guess, table_start + row_count)
                else:
                    address = get_record_address(column, guess)
                    prefetch(address)
            bounds[probe, 0], bounds[probe, 1] = guess, address
            table_start = (
                table_start + row_count if table_start + row_count < tables * row_count else 0
            )
    return bounds


@inlined
def _count_prefix_bits(row_count: int) -> int:
    """Return the length of a key prefix that 4 to 8 postings share on average."""
    return max(0, 61 - count_leading_zeros(u64(row_count)))


@kernel
def compute_bucket_offsets(column: int, row_count: int, table: int) -> Keys:
    """Return the number of postings of `table` before each key prefix."""
    shift = u64(32 - _count_prefix_bits(row_count))
    offsets = np.zeros((1 << _count_prefix_bits(row_count)) + 1, np.uint32)
    posting_count = 0
    while posting_count < row_count:
        address, run_length = locate_record_run(column, table * row_count + posting_count)
        for posting_address in range(
            address,
            address + POSTING_BYTES * min(run_length, row_count - posting_count),
            POSTING_BYTES,
        ):
            posting_count += 1
            offsets[(u64(load_posting_key(posting_address)) >> shift) + u64(1)] = posting_count
    offset = 0
    for prefix in range(len(offsets)):
        offset = offsets[prefix] = max(offset, offsets[prefix])
    return offsets[:-1]


@helper
def find_bounds_by_offsets(
    column: int, offset_column: int, row_count: int, keys: Keys, ignored_bits: int
) -> Ints:
    """Like `find_bucket_bounds`, for one key in each table, but using stored bucket offsets.

    The keys of real data are clustered, which makes interpolation inaccurate.
    """
    bits = _count_prefix_bits(row_count)
    if get_row_count(offset_column) != len(keys) << bits:
        raise CorruptionError("a segment has the wrong number of bucket offsets; run `lshdb check`")
    bounds = np.empty((len(keys), 2), np.int64)
    for table in range(len(keys)):
        prefix = i64(keys[table]) >> ignored_bits << ignored_bits >> (32 - bits)
        bounds[table, 1] = get_record_address(offset_column, (table << bits) + prefix)
        prefetch(bounds[table, 1])
    for table in range(len(keys)):
        bounds[table, 0] = table * row_count + min(load_u32(bounds[table, 1]), row_count)
        bounds[table, 1] = _prefetch_window(column, bounds[table, 0], (table + 1) * row_count)
    for table in range(len(keys)):
        key, start = i64(keys[table]) >> ignored_bits << ignored_bits, bounds[table, 0]
        bounds[table, 0], bounds[table, 1] = _find_bounds_near(
            column, start, (table + 1) * row_count, key, 1 << ignored_bits, start, bounds[table, 1]
        )
    return bounds
