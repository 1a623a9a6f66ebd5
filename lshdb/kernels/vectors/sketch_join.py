"""The kernels of the vector self-join, which finds the pairs with similar sign sketches.

A table's key hashes the sketch bits that the table's mask selects.
"""

import numpy as np

from lshdb.common.arrays import Bytes, Floats, Ints, Keys, Vectors, Words
from lshdb.common.kernel_abi import POSTING_BYTES, VALUES
from lshdb.kernels.runtime.hashing import GOLDEN_RATIO
from lshdb.kernels.runtime.jit import inlined, kernel, leaf
from lshdb.kernels.runtime.lanes import compare_greater_equal, load_lanes, splat, store_lanes
from lshdb.kernels.runtime.memory import (
    get_array_address,
    i64,
    keep_alive,
    load_u64,
    popcount,
    prefetch,
    u64,
)
from lshdb.kernels.storage.columns import get_record_address, split_global_row
from lshdb.kernels.storage.postings import load_posting_key, load_posting_row
from lshdb.kernels.vectors.projection import (
    PANEL,
    allocate_matrix,
    get_row_address,
    multiply_panels,
    write_direction,
)
from lshdb.kernels.vectors.scoring import SearchOptions

SKETCH_WORDS = 4
SKETCH_BITS = PANEL * SKETCH_WORDS
_SKETCH_BYTES = 8 * SKETCH_WORDS
_POSTINGS_PER_SKETCH = _SKETCH_BYTES // POSTING_BYTES
_TILE_ROWS = 96
_PREFETCH_POSTINGS = 24


@kernel
def sketch_rows(
    segments: Ints, global_rows: Ints, options: SearchOptions, centre: Floats, panels: Vectors
) -> tuple[Words, Floats]:
    """Return the sign sketches of the rows' directions from `centre`, and their distances."""
    sketches = np.empty((len(global_rows), SKETCH_WORDS), np.uint64)
    distances = np.empty(len(global_rows), np.float64)
    directions = allocate_matrix(_TILE_ROWS, len(centre))
    products = allocate_matrix(_TILE_ROWS, SKETCH_BITS)
    for first in range(0, len(global_rows), _TILE_ROWS):
        count = min(_TILE_ROWS, len(global_rows) - first)
        for index in range(count):
            segment, row = split_global_row(segments, global_rows[first + index])
            vector = get_record_address(segments[segment, VALUES], row)
            out = get_row_address(directions, index)
            distance = write_direction(vector, options.itemsize, options.metric, centre, out)
            distances[first + index] = distance
        multiply_panels(directions, count, panels, products)
        for index in range(count):
            for word in range(SKETCH_WORDS):
                address = get_row_address(products, index) + 4 * PANEL * word
                values, zeros = load_lanes(address, np.float32, PANEL), splat(np.float32(0), PANEL)
                sketches[first + index, word] = compare_greater_equal(values, zeros)
    keep_alive(products)
    return sketches, distances


@kernel
def compute_keys(sketches: Words, mask: Words) -> Keys:
    keys = np.empty(len(sketches), np.uint32)
    for row in range(len(sketches)):
        state = u64(0)
        for word in range(SKETCH_WORDS):
            state = (state ^ sketches[row, word] & mask[word]) * u64(GOLDEN_RATIO)
            state ^= state >> u64(32)
        keys[row] = state * u64(GOLDEN_RATIO) >> u64(32)
    return keys


@inlined
def _count_mismatches(first: int, second: int) -> int:
    count = 0
    for offset in range(0, _SKETCH_BYTES, 8):
        count += popcount(load_u64(first + offset) ^ load_u64(second + offset))
    return count


@leaf
def _find_first_collision(first: int, second: int, masks: Words) -> int:
    """Return the first table in which two sketches have the same bits, or `len(masks)`."""
    for table in range(len(masks)):
        differences = u64(0)
        for word in range(SKETCH_WORDS):
            bits = load_u64(first + 8 * word) ^ load_u64(second + 8 * word)
            differences |= bits & masks[table, word]
        if differences == 0:
            return table
    return len(masks)


@kernel
def collect_pairs(
    postings: Words,
    sketches: Words,
    masks: Words,
    mismatch_limits: Bytes,
    max_bucket: int,
    pairs: Keys,
) -> int:
    """Write the (later, earlier) rows that share a bucket of the last table of `masks`.

    A pair is written if it is within the greater of its rows' `mismatch_limits`, and collides in no
    earlier table. Returns their count, or -1 if `pairs` is too small or a bucket has more than
    `max_bucket` rows.
    """
    bucket = np.empty((max_bucket, SKETCH_WORDS), np.uint64)
    first_posting, first_sketch = get_array_address(postings), get_array_address(bucket)
    last_posting = first_posting + POSTING_BYTES * (len(postings) - 1)
    count, size, previous_key, max_limit = 0, 0, -1, 0
    for limit in mismatch_limits:
        max_limit = max(max_limit, i64(limit))
    for posting in range(first_posting, last_posting + 1, POSTING_BYTES):
        upcoming = min(posting + POSTING_BYTES * _PREFETCH_POSTINGS, last_posting)
        prefetch(get_row_address(sketches, load_posting_row(upcoming)))
        key, row = load_posting_key(posting), load_posting_row(posting)
        size, previous_key = size + 1 if key == previous_key else 1, key
        if size > max_bucket:
            return -1
        sketch = first_sketch + _SKETCH_BYTES * (size - 1)
        store_lanes(sketch, load_lanes(get_row_address(sketches, row), np.uint64, SKETCH_WORDS))
        for other in range(first_sketch, sketch, _SKETCH_BYTES):
            mismatch_count = _count_mismatches(sketch, other)
            if mismatch_count > max_limit:
                continue
            other_row = load_posting_row(posting - (sketch - other) // _POSTINGS_PER_SKETCH)
            if mismatch_count > max(mismatch_limits[row], mismatch_limits[other_row]):
                continue
            if _find_first_collision(sketch, other, masks) != len(masks) - 1:
                continue
            if count == len(pairs):
                return -1
            pairs[count, 0], pairs[count, 1] = row, other_row
            count += 1
    keep_alive(bucket)
    return count
