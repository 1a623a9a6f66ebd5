"""Reading whole posting lists from the hash tables."""

import numpy as np

from lshdb.common.arrays import Ints, Keys, Words
from lshdb.common.kernel_abi import BASE_ROW, POSTING_BYTES, POSTINGS, ROWS
from lshdb.kernels.runtime.hashing import GOLDEN_RATIO, mix_hash
from lshdb.kernels.runtime.jit import kernel, leaf
from lshdb.kernels.runtime.memory import grow_array, i64, u64
from lshdb.kernels.storage.columns import is_live, locate_record_run
from lshdb.kernels.storage.postings import (
    find_lower_bound,
    load_posting_key,
    load_posting_row,
    read_posting,
)

_END_KEY = 1 << 32
# A cursor that is estimated to be more than this many postings before a key searches for it.
_MAX_LINEAR_STEPS = 16
# The fields of a cursor in a table. The postings from _INDEX to _RUN_END are contiguous.
_KEY, _INDEX, _ADDRESS, _RUN_END = range(4)


@kernel
def read_posting_list(segment_table: Ints, segment: int, table: int, key: int) -> Ints:
    """Return the live rows of `segment` in one bucket."""
    column, row_count = segment_table[segment, POSTINGS], segment_table[segment, ROWS]
    start = find_lower_bound(column, table * row_count, row_count, key)
    rows = np.empty(
        find_lower_bound(column, table * row_count, row_count, key + 1) - start, np.int64
    )
    count = 0
    for index in range(start, start + len(rows)):
        rows[count] = read_posting(column, index)[1]
        count += is_live(segment_table, segment, rows[count])
    return rows[:count]


@leaf
def _seek_cursor(segment_table: Ints, segment: int, table: int, index: int, cursors: Ints) -> None:
    """Move the cursor of `segment` to the posting `index`, or past the end of `table`."""
    end = (table + 1) * segment_table[segment, ROWS]
    cursors[segment, _KEY] = _END_KEY
    if index < end:
        address, run_length = locate_record_run(segment_table[segment, POSTINGS], index)
        cursors[segment, _KEY], cursors[segment, _ADDRESS] = load_posting_key(address), address
        cursors[segment, _INDEX], cursors[segment, _RUN_END] = index, min(index + run_length, end)


@leaf
def _advance_cursor(segment_table: Ints, segment: int, table: int, cursors: Ints) -> None:
    cursors[segment, _INDEX] += 1
    if cursors[segment, _INDEX] < cursors[segment, _RUN_END]:
        cursors[segment, _ADDRESS] += POSTING_BYTES
        cursors[segment, _KEY] = load_posting_key(cursors[segment, _ADDRESS])
    else:
        _seek_cursor(segment_table, segment, table, cursors[segment, _INDEX], cursors)


@leaf
def _merge_table(
    segment_table: Ints,
    first_segment: int,
    table: int,
    key_count: int,
    cursors: Ints,
    global_rows: Keys,
    ends: Keys,
) -> int:
    """Write the global rows and the end offset of each shared bucket; return the bucket count."""
    count = bucket_count = 0
    min_key = _END_KEY
    for segment in range(len(segment_table)):
        _seek_cursor(segment_table, segment, table, table * segment_table[segment, ROWS], cursors)
        min_key = min(min_key, cursors[segment, _KEY]) if segment >= first_segment else min_key
    while min_key < _END_KEY:
        min_key, bucket_start, next_key = min_key & -key_count, count, _END_KEY
        for segment in range(len(segment_table)):
            row_count = segment_table[segment, ROWS]
            if (min_key - cursors[segment, _KEY]) * row_count >> 32 > _MAX_LINEAR_STEPS:
                index = find_lower_bound(
                    segment_table[segment, POSTINGS], table * row_count, row_count, min_key
                )
                _seek_cursor(
                    segment_table, segment, table, max(index, cursors[segment, _INDEX]), cursors
                )
            while cursors[segment, _KEY] < min_key + key_count:
                row = load_posting_row(cursors[segment, _ADDRESS])
                global_rows[u64(count)] = segment_table[segment, BASE_ROW] + row
                count += (cursors[segment, _KEY] >= min_key) & is_live(segment_table, segment, row)
                _advance_cursor(segment_table, segment, table, cursors)
            if segment >= first_segment:
                next_key = min(next_key, cursors[segment, _KEY])
        ends[u64(bucket_count)], is_shared = count, count - bucket_start > 1
        min_key = next_key
        count = count if is_shared else bucket_start
        bucket_count = bucket_count + is_shared
    return bucket_count


@kernel
def find_shared_buckets(
    segment_table: Ints, first_segment: int, start_table: int, end_table: int, ignored_bits: int
) -> tuple[Keys, Ints, Words]:
    """Return the global rows, sizes and content hashes of the buckets with several live items.

    Only keys of the segments from `first_segment` on are visited, and looked up in earlier ones.
    """
    row_count = segment_table[-1, BASE_ROW] + segment_table[-1, ROWS] if len(segment_table) else 0
    global_rows, ends = np.empty(row_count + 1, np.uint32), np.empty(row_count // 2 + 1, np.uint32)
    members, sizes, hashes = np.empty(0, np.uint32), np.empty(0, np.int64), np.empty(0, np.uint64)
    cursors = np.empty((len(segment_table), 4), np.int64)
    count = bucket_count = 0
    for table in range(start_table, end_table):
        shared_count = _merge_table(
            segment_table, first_segment, table, 1 << ignored_bits, cursors, global_rows, ends
        )
        if shared_count and count + ends[shared_count - 1] > len(members):
            members = grow_array(members, count + ends[shared_count - 1])
        if bucket_count + shared_count > len(sizes):
            sizes = grow_array(sizes, bucket_count + shared_count)
            hashes = grow_array(hashes, bucket_count + shared_count)
        bucket_start = 0
        for bucket in range(shared_count):
            sizes[bucket_count], hashes[bucket_count] = ends[bucket] - bucket_start, 0
            for member in range(bucket_start, ends[bucket]):
                members[count] = global_rows[member]
                hashes[bucket_count] += mix_hash(GOLDEN_RATIO, u64(global_rows[member]))
                count += 1
            bucket_start, bucket_count = i64(ends[bucket]), bucket_count + 1
    return members[:count], sizes[:bucket_count], hashes[:bucket_count]
