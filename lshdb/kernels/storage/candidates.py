"""The rows that a search must score: those in its buckets, or all that are live."""

import numpy as np

from lshdb.common.arrays import Ints, Keys, Words
from lshdb.common.kernel_abi import BUCKETS, CANDIDATES, EXCLUDED, POSTINGS, POSTINGS_READ, ROWS
from lshdb.kernels.runtime.hashing import GOLDEN_RATIO, add_to_hash_set, create_hash_set
from lshdb.kernels.runtime.jit import helper, inlined, leaf
from lshdb.kernels.runtime.memory import count_trailing_zeros, load_u64, u64
from lshdb.kernels.storage.columns import is_live, locate_record_run
from lshdb.kernels.storage.postings import (
    find_bounds_by_offsets,
    find_bucket_bounds,
    load_posting_row,
)

# With at least one posting for this many rows, a bitmap of rows is faster than a hash set.
_MAX_ROWS_PER_POSTING = 256


@inlined
def _append_set_bits(bits: int, first_row: int, rows: Ints, count: int) -> int:
    while bits:
        rows[u64(count)] = first_row + count_trailing_zeros(bits)
        count += 1
        bits &= bits - u64(1)
    return count


@leaf
def _read_postings(segment: Ints, bounds: Ints, is_dense: bool, seen: Words, rows: Ints) -> int:
    """Write each row in the postings `bounds` once to `rows`; return the count.

    `seen` is an empty bitmap if `is_dense`, and then the rows ascend. Otherwise it is a hash set.
    """
    count, last_row = 0, segment[ROWS] - 1
    for table in range(len(bounds)):
        index = bounds[table, 0]
        while index < bounds[table, 1]:
            start, run_length = locate_record_run(segment[POSTINGS], index)
            run_length = min(run_length, bounds[table, 1] - index)
            index += run_length
            for address in range(start, start + 8 * run_length, 8):
                row = min(load_posting_row(address), last_row)
                if is_dense:
                    seen[u64(row >> 6)] |= u64(1) << u64(row & 63)
                else:
                    rows[u64(count)] = row
                    count += add_to_hash_set(seen, GOLDEN_RATIO * u64(row + 1))
    for word in range(len(seen) if is_dense else 0):
        count = _append_set_bits(seen[word], 64 * word, rows, count)
    return count


@helper
def collect_candidates(
    segments: Ints,
    segment: int,
    keys: Keys,
    ignored_bits: int,
    counts: Ints,
    bucket_offsets: int = 0,
    max_postings: int = 1 << 62,
) -> Ints:
    """Return the live rows of a segment that share a bucket with `keys`, each row once.

    If the buckets hold more than `max_postings`, this returns all live rows instead.
    """
    column, row_count = segments[segment, POSTINGS], segments[segment, ROWS]
    if bucket_offsets:
        bounds = find_bounds_by_offsets(column, bucket_offsets, row_count, keys, ignored_bits)
    else:
        bounds = find_bucket_bounds(column, row_count, len(keys), keys, ignored_bits)
    posting_count = 0
    for table in range(len(keys)):
        posting_count += bounds[table, 1] - bounds[table, 0]
    counts[BUCKETS] += len(keys)
    if posting_count > max_postings:
        return collect_live_rows(segments, segment, counts)
    counts[POSTINGS_READ] += posting_count
    rows = np.empty(min(posting_count, row_count) + 1, np.int64)
    if posting_count == 0:
        return rows[:0]
    is_dense = row_count <= _MAX_ROWS_PER_POSTING * posting_count
    seen = np.zeros((row_count >> 6) + 1, np.uint64) if is_dense else create_hash_set(posting_count)
    live_count = count = _read_postings(segments[segment], bounds, is_dense, seen, rows)
    if segments[segment, EXCLUDED]:
        live_count = 0
        for index in range(count):
            rows[u64(live_count)] = rows[index]
            live_count += is_live(segments, segment, rows[index])
    counts[CANDIDATES] += live_count
    return rows[:live_count]


@helper
def collect_live_rows(segments: Ints, segment: int, counts: Ints) -> Ints:
    """Return the candidates of a scan."""
    rows = np.empty(segments[segment, ROWS], np.int64)
    bitmap, count = segments[segment, EXCLUDED], 0
    for start in range(0, len(rows), 64):
        if bitmap and start + 64 <= len(rows):  # A selective filter costs one step per 64 rows.
            count = _append_set_bits(~load_u64(bitmap + (start >> 3)), start, rows, count)
        else:
            for row in range(start, min(start + 64, len(rows))):
                rows[count] = row
                count += is_live(segments, segment, row)
    counts[CANDIDATES] += count
    return rows[:count]
