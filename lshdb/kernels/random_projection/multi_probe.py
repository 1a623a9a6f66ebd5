"""Multi-probe search of a segment's tables, for SimHash and p-stable hashes alike.

Given the query's hash coordinates, those of an item are independent Gaussians around them, with a
standard deviation that grows with its distance. At level `n`, each table is probed in all 2ⁿ
buckets that come from crossing any subset of the `n` cell boundaries nearest to the query. The
probability that an item lies in one of them is a product over the table's hashes.
"""

import math

import numpy as np

from lshdb.common.arrays import Floats, Ints, Keys, Vectors
from lshdb.common.kernel_abi import (
    BUCKETS,
    CANDIDATES,
    FETCHED_BYTES,
    HASHES,
    PASSES,
    POSTINGS_READ,
    ROWS,
)
from lshdb.kernels.random_projection.hashing import (
    JL_SIZE,
    HashGrid,
    compute_coordinate,
    scale_distance,
    write_keys,
)
from lshdb.kernels.random_projection.plan import Projection, is_method_failing, wrap_grid
from lshdb.kernels.runtime.jit import helper, inlined
from lshdb.kernels.runtime.lanes import load_lanes, reduce_add, splat
from lshdb.kernels.runtime.memory import get_array_address, load_u32, prefetch
from lshdb.kernels.storage.columns import get_record_address, get_row_count
from lshdb.kernels.storage.postings import find_bucket_bounds, read_posting
from lshdb.kernels.vectors.metrics import Query
from lshdb.kernels.vectors.plans import Plan
from lshdb.kernels.vectors.scoring import (
    QueryBatch,
    get_search_radius,
    increment_counter,
    open_query,
    rerank_rows,
    restore_heap,
    save_heap,
)

_BATCH_ROWS = 32
# A level doubles the buckets, and multiplies the postings in them by at least about this.
_GROWTH = 1.4
# Rounding moves a coordinate by far less than this share of its size. It is added to the radius.
_ROUNDING = 1e-4
# Beyond these, rounding and the probability of crossing a boundary make the tables useless.
_MAX_SCALE = 1e4
_MAX_DEVIATION = 0.8


@inlined
def _compute_tail_probability(margin: float, deviation: float) -> float:
    """Return the probability that a centred Gaussian exceeds `margin`."""
    return 0.5 * math.erfc(margin / (deviation * math.sqrt(2))) if margin < 8 * deviation else 0.0


@helper
def _find_required_level(plan: Plan, margins: Floats, radius: float) -> int:
    """Return the least level that reaches the recall at `radius` units, or `max_level + 1`.

    Each table's margins to its nearest boundaries must ascend, as far as `max_level`.
    """
    is_simhash, deviation = plan.limit < 1, radius
    if is_simhash and radius < 1:
        deviation = math.tan(2 * math.asin(radius / 2))
    if deviation > _MAX_DEVIATION:
        return int(plan.max_level + 1)
    width = np.inf if is_simhash else 1.0
    miss_probabilities = np.empty(plan.max_level + 1, np.float64)
    for level in range(len(miss_probabilities)):
        miss_probabilities[level] = 1.0
    for table in range(plan.table_count):
        hit_probability = 1.0
        for index in range(table, len(margins), plan.table_count):
            near_tail = _compute_tail_probability(margins[index], deviation)
            far_tail = _compute_tail_probability(width - margins[index], deviation)
            hit_probability *= 1 - near_tail - far_tail
        miss_probabilities[0] *= 1 - hit_probability
        for level in range(1, len(miss_probabilities)):
            margin = margins[(level - 1) * plan.table_count + table]
            not_far = 1 - _compute_tail_probability(width - margin, deviation)
            in_two_cells = not_far - _compute_tail_probability(width + margin, deviation)
            in_one_cell = not_far - _compute_tail_probability(margin, deviation)
            hit_probability *= in_two_cells / in_one_cell
            miss_probabilities[level] *= 1 - hit_probability
    level = 0
    while level < len(miss_probabilities) and miss_probabilities[level] > plan.miss_probability:
        level += 1
    return level


@helper
def _rank_boundaries(
    grid: HashGrid, products: Vectors, scale: float, levels: int, margins: Floats, key_steps: Keys
) -> None:
    """Write each hash's margin to its nearest boundary, and what crossing it adds to the key.

    Each table's first `levels` hashes become those with the least margins, in order.
    """
    for index in range(len(margins)):
        coordinate = compute_coordinate(grid, products, scale, index)
        boundary = 0.0 if grid.limit < 1 else np.floor(coordinate + 0.5)
        margins[index] = abs(coordinate - boundary)
        key_steps[index] = (1 if coordinate < boundary else -1) * grid.multipliers[index]
    for index in range(levels * grid.table_count):
        nearest = index
        for other in range(index + grid.table_count, len(margins), grid.table_count):
            nearest = other if margins[other] < margins[nearest] else nearest
        margins[index], margins[nearest] = margins[nearest], margins[index]
        key_steps[index], key_steps[nearest] = key_steps[nearest], key_steps[index]


@inlined
def _get_radius_in_units(query: Query, plan: Plan, scale: float) -> float:
    radius = math.sqrt(max(get_search_radius(query), 0.0))
    return float(radius / plan.unit + _ROUNDING * (scale + 1))


@helper
def _extend_probes(probes: Keys, key_steps: Keys, table_count: int, level: int) -> Keys:
    """Return the keys that a level adds to `probes`: all earlier ones, across one more boundary."""
    if level == 0:
        return probes[:table_count]
    count = table_count << (level - 1)
    for probe in range(count):
        key_step = key_steps[(level - 1) * table_count + probe % table_count]
        probes[count + probe] = probes[probe] + key_step
    return probes[count : 2 * count]


@helper
def _read_unseen_rows(
    plan: Plan, bounds: Ints, probe: int, seen: Ints, sorted_rows: Ints
) -> tuple[int, int]:
    """Fill `sorted_rows` from the buckets from `probe` on; return the count and the next probe."""
    count, row_count = 0, get_row_count(plan.row_order)
    while probe < len(bounds) and count < len(sorted_rows):
        if bounds[probe, 0] >= bounds[probe, 1]:
            probe += 1
            continue
        sorted_row = read_posting(plan.postings, bounds[probe, 0])[1]
        bounds[probe, 0] += 1
        if sorted_row < row_count and seen[sorted_row >> 6] >> (sorted_row & 63) & 1 == 0:
            seen[sorted_row >> 6] |= 1 << (sorted_row & 63)
            prefetch(get_record_address(plan.jl_sketches, sorted_row))
            sorted_rows[count] = sorted_row
            count += 1
    return count, probe


@helper
def _filter_by_jl_sketch(
    plan: Plan, products: Vectors, scale: float, squared_limit: float, sorted_rows: Ints
) -> Ints:
    """Return the rows whose JL sketch is within the limit. Overwrites `sorted_rows`."""
    sketch = load_lanes(get_array_address(products), np.float32, JL_SIZE)
    sketch = sketch * splat(np.float32(scale), JL_SIZE)
    count = 0
    for sorted_row in sorted_rows:
        address = get_record_address(plan.jl_sketches, sorted_row)
        difference = load_lanes(address, np.float32, JL_SIZE) - sketch
        if reduce_add(difference * difference) <= squared_limit:
            sorted_rows[count] = load_u32(get_record_address(plan.row_order, sorted_row))
            count += 1
    return sorted_rows[:count]


@helper
def probe_tables(
    batch: QueryBatch, query_indices: Ints, projection: Projection, plan: Plan, segments: Ints
) -> Ints:
    """Search a segment's tables for some queries; return those abandoned as too costly."""
    grid, row_count, hash_count = wrap_grid(plan), segments[plan.segment, ROWS], plan.hash_count
    margins, key_steps = np.empty(hash_count, np.float64), np.empty(hash_count, np.uint32)
    probes = np.empty(max(hash_count, plan.table_count << plan.max_level), np.uint32)
    seen = np.empty(row_count // 64 + 1, np.int64)
    sorted_rows, vectors = np.empty(_BATCH_ROWS, np.int64), np.empty(_BATCH_ROWS, np.int64)
    heap_backup = np.empty(2 * batch.heap_scores.shape[1], np.int64)
    abandoned, abandoned_count = np.empty(len(query_indices), np.int64), 0
    batch.counts[PASSES] += 2

    for tried_count, query_index in enumerate(query_indices):
        query, products = open_query(batch, query_index), projection.products[query_index]
        scale = scale_distance(grid, projection.distances[query_index])
        radius = _get_radius_in_units(query, plan, scale)
        abandoned[abandoned_count] = query_index
        abandoned_count += 1
        is_out_of_range = scale > _MAX_SCALE or (plan.trial_level < 0 and radius > _MAX_DEVIATION)
        # Tables may cost half as much as the next method, so they must answer half of the queries.
        if is_out_of_range or is_method_failing(abandoned_count - 1, tried_count, 0.5):
            continue
        increment_counter(query, HASHES, hash_count)
        write_keys(grid, products, scale, probes[:hash_count])
        _rank_boundaries(grid, products, scale, plan.max_level, margins, key_steps)
        required_level = _find_required_level(plan, margins, radius)
        save_heap(query, heap_backup)
        for word in range(len(seen)):
            seen[word] = 0
        level = posting_count = rerank_count = 0
        while level <= (required_level if required_level <= plan.max_level else plan.trial_level):
            keys = _extend_probes(probes, key_steps, plan.table_count, level)
            bounds = find_bucket_bounds(plan.postings, row_count, plan.table_count, keys, 0)
            increment_counter(query, BUCKETS, len(keys))
            for probe in range(len(keys)):
                posting_count += bounds[probe, 1] - bounds[probe, 0]
            posting_factor, rerank_factor = _GROWTH ** (required_level - level), 2
            if required_level > plan.max_level:
                # A query on trial may spend only its level's share of the budgets.
                rerank_factor = 2 << plan.max_level - plan.trial_level
                posting_factor = float(rerank_factor)
            if posting_count * posting_factor > plan.posting_budget:
                break
            probe = 0
            while probe < len(keys) and rerank_count * rerank_factor <= plan.rerank_budget:
                count, probe = _read_unseen_rows(plan, bounds, probe, seen, sorted_rows)
                limit = plan.jl_factor * _get_radius_in_units(query, plan, scale) ** 2
                rows = _filter_by_jl_sketch(plan, products, scale, limit, sorted_rows[:count])
                live_count = rerank_rows(query, segments, plan.segment, rows, vectors)
                rerank_count += live_count
                increment_counter(query, CANDIDATES, count)
                increment_counter(query, POSTINGS_READ, count)
                increment_counter(query, FETCHED_BYTES, query.itemsize * query.dim * live_count)
            if probe < len(keys):
                break
            level += 1
            if _get_radius_in_units(query, plan, scale) < radius:
                radius = _get_radius_in_units(query, plan, scale)
                required_level = _find_required_level(plan, margins, radius)
        if level > required_level:
            abandoned_count -= 1
        else:
            restore_heap(query, heap_backup)
    return abandoned[:abandoned_count]
