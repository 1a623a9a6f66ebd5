"""Exact reranking, and the heap in which each query of a batch keeps its best matches."""

import math
from typing import Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Floats, Ints, Vectors
from lshdb.common.kernel_abi import BASE_ROW, RERANKED, RERANKED_BYTES, VALUES
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.lanes import reduce_add_four, splat
from lshdb.kernels.runtime.memory import get_array_address, load_i64, prefetch, u64, wrap_array
from lshdb.kernels.runtime.top_k import is_worse, sift_down, sort_top_k
from lshdb.kernels.storage.columns import get_record_address, is_live
from lshdb.kernels.vectors.coordinates import (
    QUERY_ITEMSIZE,
    REGISTER_LANES,
    load_coordinates,
    load_last_coordinates,
)
from lshdb.kernels.vectors.metrics import (
    Metric,
    Query,
    accumulate_terms,
    compute_rejection_bound,
    compute_score,
    compute_squared_norm,
    convert_to_distance,
    get_score_sign,
    reject_candidates,
)

# The global row of an unused heap entry. It loses every tie, so an entry that holds the threshold
# admits a score equal to it.
EMPTY_SLOT = 2**63 - 1
_PREFETCH_BYTES = 1024

#: What a search kernel returns: the `starts`, `global_rows`, `scores` and `counts` of `Matches`,
#: and a bit for each of the family's search methods that answered a query.
type KernelResult = tuple[Ints, Ints, Floats, Ints, int]


class SearchOptions(NamedTuple):
    metric: Metric
    #: That of the stored vectors.
    itemsize: int
    #: The size of each query's heap.
    capacity: int
    #: The worst score that is a match; infinite for a top-k search.
    threshold: float
    counter_count: int


class QueryBatch(NamedTuple):
    """Row `i` of `heap_rows` and `heap_scores` is the heap of query `i`, with its worst first."""

    queries: Vectors
    metric: Metric
    itemsize: int
    heap_rows: Ints
    heap_scores: Floats
    counts: Ints


@kernel
def create_batch(queries: Vectors, options: SearchOptions) -> QueryBatch:
    """Return a batch with empty heaps, and with counters at zero."""
    heap_rows = np.empty((len(queries), options.capacity), np.int64)
    heap_scores = np.empty((len(queries), options.capacity), np.float64)
    for query_index in range(len(queries)):
        for slot in range(options.capacity):
            heap_rows[query_index, slot] = EMPTY_SLOT
            heap_scores[query_index, slot] = options.threshold
    counts = np.empty(options.counter_count, np.int64)
    for counter in range(len(counts)):
        counts[counter] = 0
    return QueryBatch(queries, options.metric, options.itemsize, heap_rows, heap_scores, counts)


@helper
def list_query_indices(batch: QueryBatch) -> Ints:
    query_indices = np.empty(len(batch.queries), np.int64)
    for query_index in range(len(query_indices)):
        query_indices[query_index] = query_index
    return query_indices


@helper
def open_query(batch: QueryBatch, query_index: int) -> Query:
    dim = batch.queries.shape[1]
    vector = get_array_address(batch.queries) + 4 * dim * query_index
    return reopen_query(batch, query_index, compute_squared_norm(vector, QUERY_ITEMSIZE, dim))


@inlined
def reopen_query(batch: QueryBatch, query_index: int, squared_norm: float) -> Query:
    """As `open_query`, for a query whose `squared_norm` is known."""
    dim, k = batch.queries.shape[1], batch.heap_scores.shape[1]
    return Query(
        get_array_address(batch.queries) + 4 * dim * query_index,
        dim,
        squared_norm,
        math.sqrt(squared_norm),
        batch.metric,
        batch.itemsize,
        get_array_address(batch.heap_rows) + 8 * k * query_index,
        get_array_address(batch.heap_scores) + 8 * k * query_index,
        k,
        get_array_address(batch.counts),
    )


@inlined
def _get_worst_score(query: Query) -> float:
    """Return the k-th score so far, or the threshold until there are k matches."""
    return float(wrap_array(query.heap_scores, 1, np.float64)[0])


@inlined
def get_search_radius(query: Query) -> float:
    """Return the greatest pruning distance at which an item can still be a match, or infinity."""
    return convert_to_distance(query.metric, _get_worst_score(query))


@inlined
def increment_counter(query: Query, counter: int, amount: int) -> None:
    wrap_array(query.counts, counter + 1, np.int64)[counter] += amount


@inlined
def push_candidate(query: Query, vector: int, global_row: int) -> None:
    """Score an item, and keep it if it is among the best. No item may be pushed twice."""
    _push_and_prefetch(query, vector, global_row, vector)


@helper
def _push_and_prefetch(query: Query, vector: int, global_row: int, next_vector: int) -> None:
    score, sign = compute_score(query, vector, next_vector), get_score_sign(query.metric)
    heap_rows = wrap_array(query.heap_rows, query.k, np.int64)
    heap_scores = wrap_array(query.heap_scores, query.k, np.float64)
    if is_worse(heap_scores[0], heap_rows[0], score, global_row, sign):
        sift_down(heap_rows, heap_scores, query.k, global_row, score, sign, 0)


@inlined
def _get_four_vectors(vectors: Ints, index: int, count: int) -> tuple[int, int, int, int]:
    """Return entry `index` of each quarter of `vectors[:count]`, clamped to the last entry."""
    entry = get_array_address(vectors) + 8 * index
    last = get_array_address(vectors) + 8 * (count - 1)
    stride = 8 * ((count + 3) >> 2)
    return (
        load_i64(min(entry, last)),
        load_i64(min(entry + stride, last)),
        load_i64(min(entry + 2 * stride, last)),
        load_i64(min(entry + 3 * stride, last)),
    )


@inlined
def _sum_in_float32(query: Query, itemsize: int, items: Any, next_items: Any) -> Any:
    """Return the sums of `accumulate_terms` for four items, and prefetch `next_items`."""
    metric, dim, end = query.metric, query.dim, query.dim & -REGISTER_LANES
    zeros = splat(np.float32(0), REGISTER_LANES)
    a = b = c = d = zeros, zeros
    for first in range(0, end, REGISTER_LANES):
        if (itemsize * first) & 63 == 0:
            for vector in next_items:
                prefetch(vector + itemsize * first)
        values = load_coordinates(query.vector, QUERY_ITEMSIZE, first)
        a = accumulate_terms(values, load_coordinates(items[0], itemsize, first), metric, a)
        b = accumulate_terms(values, load_coordinates(items[1], itemsize, first), metric, b)
        c = accumulate_terms(values, load_coordinates(items[2], itemsize, first), metric, c)
        d = accumulate_terms(values, load_coordinates(items[3], itemsize, first), metric, d)
    for vector in next_items:
        prefetch(vector + itemsize * dim - 1)
    if end < dim:
        values = load_last_coordinates(query.vector, QUERY_ITEMSIZE, end, dim)
        a = accumulate_terms(values, load_last_coordinates(items[0], itemsize, end, dim), metric, a)
        b = accumulate_terms(values, load_last_coordinates(items[1], itemsize, end, dim), metric, b)
        c = accumulate_terms(values, load_last_coordinates(items[2], itemsize, end, dim), metric, c)
        d = accumulate_terms(values, load_last_coordinates(items[3], itemsize, end, dim), metric, d)
    return reduce_add_four(a[0], b[0], c[0], d[0]), reduce_add_four(a[1], b[1], c[1], d[1])


@inlined
def _get_rejection_bound(query: Query) -> Any:
    return splat(np.float32(compute_rejection_bound(query, _get_worst_score(query))), 4)


@helper
def _push_all(query: Query, vectors: Ints, global_rows: Ints, count: int) -> None:
    vector_bytes = query.itemsize * query.dim
    prefetch_distance = 4 * _PREFETCH_BYTES // vector_bytes + 1
    for index in range(count):  # The TLB misses overlap.
        prefetch(vectors[index] + vector_bytes - 1)
        for offset in range(0, vector_bytes if index < prefetch_distance else 1, 64):
            prefetch(vectors[index] + offset)
    for index in range(count):
        next_vector = vectors[min(index + prefetch_distance, count - 1)]
        _push_and_prefetch(query, vectors[index], global_rows[index], next_vector)


@helper
def rerank_candidates(query: Query, vectors: Ints, global_rows: Ints, count: int) -> None:
    """Push the first `count` candidates, given the addresses of their vectors.

    Most are rejected in float32, four at a time. The four come from different quarters of the
    list, so that on a scan the hardware prefetcher follows four sequential streams.
    """
    vector_bytes, quarter = query.itemsize * query.dim, (count + 3) >> 2
    increment_counter(query, RERANKED, count)
    increment_counter(query, RERANKED_BYTES, count * vector_bytes)
    if count <= query.k and math.isinf(_get_worst_score(query)):  # None would be rejected.
        _push_all(query, vectors, global_rows, count)
        return
    prefetch_distance = _PREFETCH_BYTES // max(vector_bytes, 128) + 1
    for index in range(min(prefetch_distance, quarter)):
        for vector in _get_four_vectors(vectors, index, count):
            for offset in range(0, min(vector_bytes, _PREFETCH_BYTES) + 63, 64):
                prefetch(vector + offset)
    bound = _get_rejection_bound(query)
    for index in range(quarter):
        items = _get_four_vectors(vectors, index, count)
        next_items = _get_four_vectors(vectors, index + prefetch_distance, count)
        # A constant `itemsize` takes the test of the dtype out of the inner loop.
        if query.itemsize == 2:
            dots, squares = _sum_in_float32(query, 2, items, next_items)
        else:
            dots, squares = _sum_in_float32(query, 4, items, next_items)
        rejected = u64(reject_candidates(query, dots, squares, bound))
        if rejected != 15:
            for lane in range(4):
                candidate = index + lane * quarter
                if candidate < count and rejected >> u64(lane) & u64(1) == 0:
                    push_candidate(query, vectors[candidate], global_rows[candidate])
            bound = _get_rejection_bound(query)


@helper
def rerank_rows(query: Query, segments: Ints, segment: int, rows: Ints, workspace: Ints) -> int:
    """Push the live ones of a segment's `rows`, and return their count. Overwrites both arrays."""
    live_count = 0
    for row in rows:
        if is_live(segments, segment, row):
            workspace[live_count] = get_record_address(segments[segment, VALUES], row)
            rows[live_count] = segments[segment, BASE_ROW] + row
            live_count += 1
    rerank_candidates(query, workspace, rows, live_count)
    return live_count


@helper
def save_heap(query: Query, backup: Ints) -> None:
    """Copy the query's heap to `backup`, which has `2 * k` elements."""
    for slot in range(query.k):
        backup[slot] = load_i64(query.heap_rows + 8 * slot)
        backup[query.k + slot] = load_i64(query.heap_scores + 8 * slot)


@helper
def restore_heap(query: Query, backup: Ints) -> None:
    """Undo the pushes of a method that abandons a query, so that the next pushes no item twice."""
    heap_rows = wrap_array(query.heap_rows, query.k, np.int64)
    score_bits = wrap_array(query.heap_scores, query.k, np.int64)
    for slot in range(query.k):
        heap_rows[slot], score_bits[slot] = backup[slot], backup[query.k + slot]


@kernel
def sort_heaps(batch: QueryBatch, methods: int) -> KernelResult:
    """Return the matches of all queries, each query's best first."""
    query_count, k = batch.heap_scores.shape
    starts = np.empty(query_count + 1, np.int64)
    global_rows, scores = np.empty(query_count * k, np.int64), np.empty(query_count * k, np.float64)
    end = starts[0] = 0
    for query_index in range(query_count):
        for slot in range(k):
            global_rows[end] = batch.heap_rows[query_index, slot]
            scores[end] = batch.heap_scores[query_index, slot]
            end += global_rows[end] != EMPTY_SLOT
        start = starts[query_index]
        sort_top_k(global_rows[start:end], scores[start:end], 0, get_score_sign(batch.metric))
        starts[query_index + 1] = end
    return starts, global_rows[:end], scores[:end], batch.counts, methods
