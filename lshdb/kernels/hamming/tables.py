"""Multi-probe search of hash tables whose keys are sampled bits.

Step `flips * table_count + table` finds the keys of one table that differ from the query's key in
at most `flips` bits. A segment's *bucket offsets* have, for each table and each key prefix, the
start and the end of its postings as two uint32.
"""

from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Floats, Ints, Keys, Words
from lshdb.common.kernel_abi import BUCKETS, POSTING_BYTES, POSTINGS, POSTINGS_READ, ROWS
from lshdb.kernels.hamming.plan import BUCKET_OFFSETS, PREFIX_BITS, count_hamming_ball
from lshdb.kernels.hamming.planes import load_code_bit
from lshdb.kernels.runtime.jit import helper, kernel, leaf
from lshdb.kernels.runtime.lanes import compare_greater_equal, count_bits, load_first_lanes, splat
from lshdb.kernels.runtime.memory import (
    count_trailing_zeros,
    get_array_address,
    i64,
    load_u32,
    prefetch,
    u64,
)
from lshdb.kernels.storage.columns import get_record_address, locate_record_run
from lshdb.kernels.storage.postings import load_posting_row

# The number of buckets that are read together, so that their cache misses overlap.
_BATCH_BUCKETS = 256
_PREFETCH_BUCKETS = 12

# The fields of a row of `buckets`. _START is first the address of the bucket's offsets, and then
# the index of its first posting. _RUN_LENGTH postings are contiguous from _ADDRESS.
_BUCKET_FIELD_COUNT = 6
_START, _TABLE, _FLIPS, _LENGTH, _ADDRESS, _RUN_LENGTH = range(_BUCKET_FIELD_COUNT)


class ProbeSteps(NamedTuple):
    """Steps `start:end`. `budget` is the cost allowed for all of `start:budget_end`."""

    start: int
    end: int
    budget_end: int
    budget: float


@leaf
def write_keys(code_address: int, sampled_bits: Keys, keys: Keys) -> None:
    for table in range(len(sampled_bits)):
        key = 0
        for index in range(sampled_bits.shape[1]):
            key |= load_code_bit(code_address, i64(sampled_bits[table, index])) << (31 - index)
        keys[table] = key


@kernel
def compute_sampled_keys(codes: Words, sampled_bits: Keys) -> Keys:
    """Return a key for each code and table, with `sampled_bits[table]` as its highest bits."""
    keys = np.empty((len(codes), len(sampled_bits)), np.uint32)
    for row in range(len(codes)):
        write_keys(get_array_address(codes[row]), sampled_bits, keys[row])
    return keys


@leaf
def _list_buckets(info: Ints, keys: Keys, steps: ProbeSteps, buckets: Ints) -> tuple[int, int]:
    """List the buckets of a batch of steps; return their count and the next step."""
    count, step, prefix_bits, offsets = 0, steps.start, info[PREFIX_BITS], info[BUCKET_OFFSETS]
    while step < steps.end and count < _BATCH_BUCKETS:
        max_flips, table = divmod(step, len(keys))
        query_bucket = table << prefix_bits | i64(keys[table]) >> (32 - prefix_bits)
        for flips in range(max_flips + 1):
            mask = (1 << flips) - 1
            while mask < 1 << prefix_bits:
                address = get_record_address(offsets, query_bucket ^ mask)
                prefetch(address)
                buckets[count, _START] = address
                buckets[count, _TABLE], buckets[count, _FLIPS] = table, max_flips
                count += 1
                if flips == 0:
                    break
                carried = mask + (mask & -mask)  # Gosper's hack: the next mask of equal popcount.
                mask = carried | (mask ^ carried) >> (2 + count_trailing_zeros(u64(mask)))
        step += 1
    return count, step


@leaf
def _locate_buckets(postings: int, row_count: int, buckets: Ints, bucket_count: int) -> int:
    """Fill in the location of each bucket's postings; return their total number."""
    posting_count = 0
    for bucket in range(bucket_count):
        end = min(load_u32(buckets[bucket, _START] + 4), row_count)
        start = min(load_u32(buckets[bucket, _START]), end, row_count - 1)
        index = buckets[bucket, _TABLE] * row_count + start
        buckets[bucket, _START], buckets[bucket, _LENGTH] = index, end - start
        buckets[bucket, _ADDRESS], buckets[bucket, _RUN_LENGTH] = locate_record_run(postings, index)
        posting_count += end - start
    return posting_count


@leaf
def _read_buckets(postings: int, buckets: Ints, bucket_count: int, keys: Keys, rows: Ints) -> int:
    """Write the `rows` whose keys are within their bucket's flips of `keys`; return the count."""
    row_count = 0
    for bucket in range(-_PREFETCH_BUCKETS, bucket_count):
        upcoming = min(bucket + _PREFETCH_BUCKETS, bucket_count - 1)
        for offset in range(0, 320, 64):
            max_offset = POSTING_BYTES * buckets[upcoming, _LENGTH] | 120
            prefetch(buckets[upcoming, _ADDRESS] + min(offset, max_offset))
        if bucket < 0:
            continue
        key, max_flips = u64(keys[buckets[bucket, _TABLE]]), u64(buckets[bucket, _FLIPS])
        index, remaining = buckets[bucket, _START], buckets[bucket, _LENGTH]
        address, run_length = buckets[bucket, _ADDRESS], buckets[bucket, _RUN_LENGTH]
        while remaining:
            if run_length == 0:
                address, run_length = locate_record_run(postings, index)
            count = min(remaining, run_length, 16)
            # Each odd lane is a key, and the lane before it a row.
            halves = load_first_lanes(address, np.uint32, 32, 2 * count)
            distances = count_bits(halves ^ splat(np.uint32(key), 32))
            mask = compare_greater_equal(splat(np.uint32(max_flips), 32), distances)
            mask &= u64(0xAAAAAAAA >> (32 - 2 * count))
            # The first match needs no branch, and there is seldom a second.
            rows[u64(row_count)] = load_posting_row(address + 4 * (count_trailing_zeros(mask) & 30))
            row_count += mask != u64(0)
            mask &= mask - u64(1)
            while mask:
                rows[u64(row_count)] = load_posting_row(
                    address + 4 * count_trailing_zeros(mask) - 4
                )
                row_count += 1
                mask &= mask - u64(1)
            index, address = index + count, address + POSTING_BYTES * count
            remaining, run_length = remaining - count, run_length - count
    return row_count


@helper
def probe_tables(
    segment: Ints,
    info: Ints,
    keys: Keys,
    steps: ProbeSteps,
    costs: Floats,
    row_cost: float,
    counts: Ints,
) -> tuple[Ints, int]:
    """Run a batch of `steps` on a segment; return the candidate rows and the next step.

    The next step is 0 if the batch exceeds its share of the budget: skewed codes can fill buckets
    far beyond the planner's estimate.
    """
    max_flips = (steps.end - 1) // len(keys)
    capacity = _BATCH_BUCKETS + count_hamming_ball(info[PREFIX_BITS], max_flips)
    buckets = np.empty((capacity, _BUCKET_FIELD_COUNT), np.int64)
    bucket_count, next_step = _list_buckets(info, keys, steps, buckets)
    posting_count = _locate_buckets(segment[POSTINGS], segment[ROWS], buckets, bucket_count)
    counts[BUCKETS] += bucket_count
    budget = steps.budget * (next_step - steps.start) / (steps.budget_end - steps.start)
    budget -= bucket_count * costs[BUCKETS] + posting_count * costs[POSTINGS_READ]
    if budget < 0:
        return np.empty(0, np.int64), 0
    rows = np.empty(posting_count + 1, np.int64)
    row_count = _read_buckets(segment[POSTINGS], buckets, bucket_count, keys, rows)
    counts[POSTINGS_READ] += posting_count
    return (rows[:row_count], next_step) if row_count * row_cost <= budget else (rows[:0], 0)
