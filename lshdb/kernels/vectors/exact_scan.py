"""Exact search: scoring every live vector of a segment, or of some buckets."""

import numpy as np

from lshdb.common.arrays import Floats, Ints, Keys
from lshdb.common.kernel_abi import (
    BASE_ROW,
    CANDIDATES,
    EXCLUDED,
    PASSES,
    PRODUCTS,
    RERANKED_BYTES,
    ROWS,
    VALUES,
)
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.lanes import (
    compare_greater_equal,
    convert_lanes,
    load_lanes,
    multiply_add,
    splat,
)
from lshdb.kernels.runtime.memory import (
    count_trailing_zeros,
    get_array_address,
    i64,
    keep_alive,
    load_u8,
    load_u64,
    prefetch,
    u64,
)
from lshdb.kernels.storage.candidates import collect_candidates
from lshdb.kernels.storage.columns import get_record_address, locate_record_run
from lshdb.kernels.vectors.coordinates import QUERY_ITEMSIZE
from lshdb.kernels.vectors.metrics import DOT, EUCLIDEAN, Query
from lshdb.kernels.vectors.plans import PlanLayout, SearchResponse, finish_search, open_search
from lshdb.kernels.vectors.projection import (
    PANEL,
    allocate_matrix,
    get_row_address,
    multiply_panels,
    wrap_panels,
    write_direction,
)
from lshdb.kernels.vectors.scoring import (
    QueryBatch,
    get_search_radius,
    list_query_indices,
    open_query,
    push_candidate,
    reopen_query,
    rerank_candidates,
    rerank_rows,
)

#: The bit of the exact scan in the `methods` of a `KernelResult`.
SCAN_METHOD = 1
SCAN_LAYOUT = PlanLayout()
_PLAN_DTYPE = SCAN_LAYOUT.dtype
_CHUNK_ROWS = 1024
_TILE_ROWS = 96
# Covers the float64 rounding of a squared norm.
_NORM_FACTOR = 1 - 1e-12


@inlined
def _load_live_bits(bitmap: int, first_row: int, row_count: int) -> int:
    """Return a bit for each live row of the 64 from `first_row`, which is a multiple of 64."""
    if first_row + 64 <= row_count:
        return ~load_u64(bitmap + (first_row >> 3))
    excluded = u64(0)
    for row in range(first_row, row_count, 8):
        excluded |= u64(load_u8(bitmap + (row >> 3))) << u64(row - first_row)
    return ~excluded & (u64(1) << u64(row_count - first_row)) - u64(1)


@helper
def _list_live_vectors(
    segments: Ints, segment: int, row: int, vector_bytes: int, vectors: Ints, global_rows: Ints
) -> tuple[int, int]:
    """List the live vectors from `row` on, as many as fit; return their count and the next row."""
    row_count, bitmap = segments[segment, ROWS], segments[segment, EXCLUDED]
    base_row, values = segments[segment, BASE_ROW], segments[segment, VALUES]
    count = 0
    while bitmap == 0 and row < row_count and count < len(vectors):
        address, run_length = locate_record_run(values, row)
        for _ in range(min(run_length, len(vectors) - count)):
            vectors[u64(count)], global_rows[u64(count)] = address, base_row + row
            address, row, count = address + vector_bytes, row + 1, count + 1
    if bitmap == 0:
        return count, row
    while row < row_count and count < len(vectors):
        first_row = row & -64
        live_bits = u64(_load_live_bits(bitmap, first_row, row_count)) & ~u64(0) << u64(row & 63)
        while live_bits and count < len(vectors):
            global_rows[u64(count)] = first_row + count_trailing_zeros(live_bits)
            live_bits &= live_bits - u64(1)
            count += 1
        row = first_row + (count_trailing_zeros(live_bits) if live_bits else 64)
    # In a loop of its own, the cache misses of these look-ups overlap.
    for index in range(count):
        vectors[index] = get_record_address(values, global_rows[index])
        global_rows[index] += base_row
    return count, row


@helper
def _scan_rows(batch: QueryBatch, query_indices: Ints, segments: Ints, segment: int) -> None:
    """Search a segment exactly, one query at a time."""
    vectors, global_rows = np.empty(_CHUNK_ROWS, np.int64), np.empty(_CHUNK_ROWS, np.int64)
    vector_bytes, row = batch.itemsize * batch.queries.shape[1], 0
    while row < segments[segment, ROWS]:
        count, row = _list_live_vectors(segments, segment, row, vector_bytes, vectors, global_rows)
        batch.counts[CANDIDATES] += count * len(query_indices)
        for query_index in query_indices:
            rerank_candidates(open_query(batch, query_index), vectors, global_rows, count)


@helper
def _choose_centre(batch: QueryBatch, query_indices: Ints) -> Floats:
    """Any centre gives exact results, but one near the queries lets float32 reject most rows."""
    centre = np.empty(batch.queries.shape[1], np.float64)
    for index in range(len(centre)):
        first = batch.queries[query_indices[0], index]
        middle = batch.queries[query_indices[len(query_indices) // 2], index]
        last = batch.queries[query_indices[-1], index]
        median = max(min(first, middle), min(max(first, middle), last))
        centre[index] = median if batch.metric == EUCLIDEAN else 0.0
    return centre


@inlined
def _compute_slack(query: Query, distance: float) -> float:
    """Return the search radius less the query's own term of the pruning distance."""
    own_term = 0.0 if query.metric == DOT else distance * distance * _NORM_FACTOR
    return get_search_radius(query) - own_term


@helper
def _scan_tiles(batch: QueryBatch, query_indices: Ints, segments: Ints, segment: int) -> None:
    """Search a segment exactly for many queries, by a matrix product of directions.

    With a query at distance a from the centre and an item at distance b, the item is within the
    search radius r if 2ab cos + (r - a²) >= b². Under the dot product the two squares are absent.
    Only items that pass this test, with a margin for rounding, are scored.
    """
    centre = _choose_centre(batch, query_indices)
    dim, panel_count = len(centre), (len(query_indices) + PANEL - 1) // PANEL
    vector_bytes, lane_count = batch.itemsize * dim, panel_count * PANEL
    vectors, global_rows = np.empty(_TILE_ROWS, np.int64), np.empty(_TILE_ROWS, np.int64)
    directions, cosines = allocate_matrix(_TILE_ROWS, dim), allocate_matrix(_TILE_ROWS, PANEL)
    item_distances = np.empty(_TILE_ROWS, np.float64)
    doubled_distances, slacks = np.empty(lane_count, np.float64), np.empty(lane_count, np.float64)
    squared_norms = np.empty(lane_count, np.float64)
    storage = allocate_matrix(lane_count + 1, dim)
    panels = wrap_panels((get_array_address(storage) + 63) & -64, panel_count, dim)
    for lane in range(lane_count):
        doubled_distances[lane], slacks[lane] = 0.0, np.nan
        if lane < len(query_indices):
            query, out = open_query(batch, query_indices[lane]), get_array_address(directions)
            distance = write_direction(query.vector, QUERY_ITEMSIZE, batch.metric, centre, out)
            doubled_distances[lane], squared_norms[lane] = 2 * distance, query.squared_norm
            slacks[lane] = _compute_slack(query, distance)
            for index in range(dim):
                panels[lane // PANEL, index, lane % PANEL] = directions[0, index]
    error = splat(np.float32((dim + 16) * 2.0**-23), PANEL)
    norm_factor = 0.0 if batch.metric == DOT else _NORM_FACTOR
    row = 0
    while row < segments[segment, ROWS]:
        count, row = _list_live_vectors(segments, segment, row, vector_bytes, vectors, global_rows)
        batch.counts[CANDIDATES] += count * len(query_indices)
        batch.counts[RERANKED_BYTES] += count * vector_bytes
        batch.counts[PRODUCTS] += count * lane_count * dim
        for item in range(count):
            for offset in range(0, vector_bytes, 64):
                prefetch(vectors[min(item + 4, count - 1)] + offset)
            item_distances[item] = write_direction(
                vectors[item],
                batch.itemsize,
                batch.metric,
                centre,
                get_row_address(directions, item),
            )
        for panel in range(panel_count):
            multiply_panels(directions, count, panels[panel : panel + 1], cosines)
            first = panel * PANEL
            for item in range(count):
                cosine = load_lanes(get_row_address(cosines, item), np.float32, PANEL) + error
                left_sides = multiply_add(
                    convert_lanes(cosine, np.float64) * splat(item_distances[item], PANEL),
                    load_lanes(get_row_address(doubled_distances, first), np.float64, PANEL),
                    load_lanes(get_row_address(slacks, first), np.float64, PANEL),
                )
                right_side = item_distances[item] ** 2 * norm_factor
                passed = compare_greater_equal(left_sides, splat(right_side, PANEL))
                while passed:
                    lane = first + count_trailing_zeros(passed)
                    passed &= passed - u64(1)
                    query = reopen_query(batch, query_indices[lane], squared_norms[lane])
                    push_candidate(query, vectors[item], global_rows[item])
                    slacks[lane] = _compute_slack(query, doubled_distances[lane] / 2)
    keep_alive(storage)
    keep_alive(cosines)
    keep_alive(doubled_distances)
    keep_alive(slacks)


@kernel
def scan_segment(
    batch: QueryBatch, query_indices: Ints, min_tiled_queries: int, segments: Ints, segment: int
) -> None:
    """Search a segment exactly; by a matrix product if there are `min_tiled_queries` or more."""
    batch.counts[PASSES] += 1
    if len(query_indices) >= min_tiled_queries:
        _scan_tiles(batch, query_indices, segments, segment)
    else:
        _scan_rows(batch, query_indices, segments, segment)


@kernel
def scan_index(request: bytes, queries: bytes) -> SearchResponse:
    """Search exactly the segments of `request`, whose plans have the layout `SCAN_LAYOUT`."""
    search = open_search(request, queries)
    batch, plans = search.batch, np.frombuffer(search.plan_bytes, _PLAN_DTYPE)
    query_indices = list_query_indices(batch)
    for index in range(len(plans)):
        plan = plans[index]
        scan_segment(batch, query_indices, plan.min_tiled_queries, search.segments, plan.segment)
    return finish_search(search, i64(SCAN_METHOD))


@kernel
def scan_buckets(batch: QueryBatch, keys: Keys, ignored_bits: int, segments: Ints) -> None:
    """Score the rows that share a bucket of the `postings` column with each query."""
    for query_index in range(len(keys)):
        query = open_query(batch, query_index)
        for segment in range(len(segments)):
            query_keys = keys[query_index]
            rows = collect_candidates(segments, segment, query_keys, ignored_bits, batch.counts)
            rerank_rows(query, segments, segment, rows, np.empty(len(rows), np.int64))
