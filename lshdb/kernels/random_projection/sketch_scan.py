"""The sketch scan: a filter over every row of a segment that reads a few bits of each.

A row's sketch is the sign of several hundred projections of its direction from the segment's
centre. A query reads only the planes on which it projects furthest, where a neighbour is least
likely to have the other sign, and counts each row's mismatches. A count bounds the angle between
the two directions. With the range of distances from the centre in the row's block, that bounds the
pruning distance. Under the dot product the blocks are thus a partition by norm.
"""

from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Floats, Ints
from lshdb.common.kernel_abi import (
    CANDIDATES,
    FETCHED_BYTES,
    PASSES,
    SKETCH_BITS,
    SKETCH_HITS,
)
from lshdb.kernels.random_projection.hashing import SIGN_PLANES
from lshdb.kernels.random_projection.mismatch_counts import (
    BLOCK_ROWS,
    COUNT_BITS,
    COUNTER_BYTES,
    EXHAUSTED,
    MINIMAL,
    TAKEN,
    choose_planes,
    count_group_mismatches,
    find_min_count,
    invert_bitmap,
    load_bitmap,
)
from lshdb.kernels.random_projection.plan import Projection, is_method_failing
from lshdb.kernels.runtime.jit import helper, inlined
from lshdb.kernels.runtime.lanes import count_bits, reduce_add, splat, store_lanes
from lshdb.kernels.runtime.memory import (
    count_trailing_zeros,
    get_array_address,
    i64,
    keep_alive,
    load_u32,
    load_u64,
    prefetch,
    u64,
    wrap_array,
)
from lshdb.kernels.runtime.top_k import sift_down
from lshdb.kernels.storage.columns import get_record_address, get_row_count
from lshdb.kernels.vectors.metrics import DOT, Metric
from lshdb.kernels.vectors.plans import Plan
from lshdb.kernels.vectors.projection import multiply_by_centre
from lshdb.kernels.vectors.scoring import (
    QueryBatch,
    get_search_radius,
    increment_counter,
    open_query,
    rerank_rows,
    restore_heap,
    save_heap,
)

# The signs of up to this many blocks (8 MiB) stay in the cache, where prefetching only costs time.
_CACHED_BLOCKS = 256
# Rows are reranked in batches, whose fetches overlap. The first are small, as the radius falls.
_FIRST_BATCH_ROWS, _MAX_BATCH_ROWS = 16, 96
# An exact scan for one query costs about this many times a query's share of one for a large batch.
_SINGLE_SCAN_FACTOR = 8


class _Scan(NamedTuple):
    """One query's scan of one segment."""

    metric: Metric
    #: The query's distance from the plan's `query_origin`.
    distance: float
    #: The part of every pruning distance that does not depend on the item.
    constant_term: float
    counters: int


@inlined
def _bound_distance(plan: Plan, scan: _Scan, block: int, count: int) -> float:
    """Return a lower bound on the pruning distance of a block's rows with `count` mismatches."""
    cosine = wrap_array(plan.cosine_bounds, EXHAUSTED, np.float64)[count]
    limits = wrap_array(get_record_address(plan.distance_ranges, block), 2, np.float64)
    if scan.metric == DOT:
        item_distance, item_term = limits[1] if cosine > 0 else limits[0], 0.0
    else:
        item_distance = min(max(scan.distance * cosine, limits[0]), limits[1])
        item_term = item_distance * item_distance * (1 - 1e-12)
    return float(scan.constant_term + item_term - 2 * scan.distance * item_distance * cosine)


@helper
def _bound_block(plan: Plan, scan: _Scan, block: int) -> float:
    """Mark a block's best rows that are not yet taken, and return their bound."""
    count = find_min_count(scan.counters + block * COUNTER_BYTES)
    return np.inf if count == EXHAUSTED else _bound_distance(plan, scan, block, count)


@helper
def _estimate_candidate_count(plan: Plan, scan: _Scan, radius: float) -> int:
    """Return about how many rows that are not yet taken pass the filter at `radius`."""
    block_count, passing_count = get_row_count(plan.distance_ranges), 0
    step = block_count // 32 + 1
    for block in range(step // 2, block_count, step):
        counters = scan.counters + block * COUNTER_BYTES
        equal, below = invert_bitmap(load_bitmap(counters + TAKEN)), splat(u64(0), 8)
        max_count = 0
        # Finds the digits of the greatest passing count, and compares the rows' counts with it.
        for digit in range(COUNT_BITS - 1, -1, -1):
            bits = invert_bitmap(load_bitmap(counters + 64 * digit))
            if _bound_distance(plan, scan, block, max_count | 1 << digit) <= radius:
                max_count |= 1 << digit
                below = below | (equal & bits)
                bits = invert_bitmap(bits)
            equal = equal & bits
        if _bound_distance(plan, scan, block, max_count) <= radius:
            passing_count += i64(reduce_add(count_bits(below | equal)))
    return passing_count * step


@helper
def _count_mismatches(
    plan: Plan, scan: _Scan, planes: Ints, sign_masks: Ints, bounds: Floats
) -> None:
    """Fill the counters of all blocks, and write each block's bound."""
    plane_count, block_count = len(sign_masks), len(bounds)
    records = np.empty(plane_count + 8, np.int64)
    for start in range(0, block_count, plan.group_blocks):
        end = min(start + plan.group_blocks, block_count)
        first_record = start // plan.group_blocks * SIGN_PLANES
        for index in range(plane_count):
            records[index] = get_record_address(plan.signs, first_record + planes[index])
        first_record += SIGN_PLANES if end < block_count else 0
        for index in range(8):
            record = first_record + planes[index]
            records[plane_count + index] = get_record_address(plan.signs, record)
        counters = scan.counters + start * COUNTER_BYTES
        should_prefetch = block_count > _CACHED_BLOCKS
        count_group_mismatches(records, sign_masks, end - start, counters, should_prefetch)
        for block in range(start, end):
            bounds[block] = _bound_block(plan, scan, block)


@inlined
def _take_marked_rows(plan: Plan, scan: _Scan, block: int, entries: Ints, count: int) -> int:
    """Append the `row_order` addresses of a block's marked rows; return the new count."""
    counters, row_count = scan.counters + block * COUNTER_BYTES, get_row_count(plan.row_order)
    store_lanes(counters + TAKEN, load_bitmap(counters + TAKEN) | load_bitmap(counters + MINIMAL))
    for word in range(8):
        bits = load_u64(counters + MINIMAL + 8 * word)
        while bits:
            sorted_row = block * BLOCK_ROWS + 64 * word + count_trailing_zeros(bits)
            bits &= bits - u64(1)
            if sorted_row < row_count:
                entries[count] = get_record_address(plan.row_order, sorted_row)
                prefetch(entries[count])
                count += 1
    return count


@helper
def scan_sketches(
    batch: QueryBatch, query_indices: Ints, projection: Projection, plan: Plan, segments: Ints
) -> Ints:
    """Search a segment for some queries; return those abandoned as too costly.

    Rows are reranked in the order of their bounds, until those exceed the query's radius. An exact
    scan for a few queries is costly, so a query may overspend by what earlier ones have saved.
    """
    block_count = get_row_count(plan.distance_ranges)
    unspent_budget = plan.candidate_budget * len(query_indices) // 64
    memory = np.empty(block_count * COUNTER_BYTES + 64, np.uint8)
    planes = np.empty(plan.plane_count + 1, np.int64)
    sign_masks = np.empty(plan.plane_count, np.int64)
    # A heap of the blocks, with the least bound first.
    blocks, bounds = np.empty(block_count, np.int64), np.empty(block_count, np.float64)
    addresses = np.empty(BLOCK_ROWS + _MAX_BATCH_ROWS, np.int64)
    rows = np.empty(BLOCK_ROWS + _MAX_BATCH_ROWS, np.int64)
    heap_backup = np.empty(2 * batch.heap_scores.shape[1], np.int64)
    abandoned, abandoned_count = np.empty(len(query_indices), np.int64), 0
    batch.counts[PASSES] += 2

    for tried_count, query_index in enumerate(query_indices):
        abandoned[abandoned_count] = query_index
        if is_method_failing(abandoned_count, tried_count, 0.75):
            abandoned_count += 1
            continue
        query, distance = open_query(batch, query_index), projection.distances[query_index]
        constant_term = distance * distance * (1 - 1e-12)
        if query.metric == DOT:
            constant_term = -2 * multiply_by_centre(query, plan.centre)
        scan = _Scan(query.metric, distance, constant_term, (get_array_address(memory) + 63) & -64)
        choose_planes(projection.products[query_index], planes, sign_masks)
        increment_counter(query, SKETCH_BITS, plan.plane_count * block_count * BLOCK_ROWS)
        _count_mismatches(plan, scan, planes, sign_masks, bounds)
        for block in range(block_count):
            blocks[block] = block
        for slot in range(block_count // 2 - 1, -1, -1):
            sift_down(blocks, bounds, block_count, blocks[slot], bounds[slot], 1, slot)

        save_heap(query, heap_backup)
        budget = plan.candidate_budget + unspent_budget
        budget = min(budget, _SINGLE_SCAN_FACTOR * plan.candidate_budget)
        taken_count, next_estimate_at = 0, 128
        while bounds[0] <= get_search_radius(query) and bounds[0] < np.inf:
            radius = get_search_radius(query)
            if taken_count >= next_estimate_at and radius < np.inf:
                next_estimate_at = 4 * taken_count
                if _estimate_candidate_count(plan, scan, radius) > budget:
                    taken_count = 2 * budget + 1
            if taken_count > 2 * budget:
                restore_heap(query, heap_backup)
                abandoned_count += 1
                break
            count, batch_rows = 0, min(_FIRST_BATCH_ROWS + taken_count // 4, _MAX_BATCH_ROWS)
            while count < batch_rows and bounds[0] <= radius and bounds[0] < np.inf:
                block = blocks[0]
                count = _take_marked_rows(plan, scan, block, addresses, count)
                sift_down(blocks, bounds, block_count, block, _bound_block(plan, scan, block), 1, 0)
            for index in range(count):
                rows[index] = load_u32(addresses[index])
            live_count = rerank_rows(query, segments, plan.segment, rows[:count], addresses)
            increment_counter(query, CANDIDATES, count)
            increment_counter(query, SKETCH_HITS, count)
            increment_counter(query, FETCHED_BYTES, query.itemsize * query.dim * live_count)
            taken_count += count
        unspent_budget = max(unspent_budget + plan.candidate_budget // 2 - taken_count, 0)
    keep_alive(memory)
    return abandoned[:abandoned_count]
