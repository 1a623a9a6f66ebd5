"""IVF search: scan the codes of the nearest inverted lists, then rerank the best exactly.

Distances here are pruning distances in the segment's units. The *radius* is the k-th least estimate
so far, or the distance of the k-th exact match if that is less. Lists are scanned in order of
distance while either of two rules holds:

- Once `min_scanned_codes` live codes are scanned, the distance of the next list becomes the
  *reference distance*, and lists within a `margin` of it are scanned. So a filter that empties the
  nearest lists moves the whole search outwards.
- Lists within `distance_ratio` times the radius are scanned. This covers a query that is unlike the
  data: its best matches are hardly nearer than the centroids, so any of many lists may hold them.

Items whose estimates are within a `window` of the k-th least are reranked. The margin and the
window are multiples of the radius. Both rules and the window widen for a query with a large
component outside the basis, which the estimates do not see.
"""

from typing import Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Ints, Vectors
from lshdb.common.kernel_abi import (
    BUCKETS,
    CANDIDATES,
    CODE_BYTES,
    EXCLUDED,
    PASSES,
    PRODUCTS,
    ROWS,
)
from lshdb.kernels.ivf.plan import (
    PLAN_LAYOUT,
    QueryState,
    get_centroid_distance,
    get_error_terms,
    get_list_distance,
    transform_queries,
    wrap_centroids,
)
from lshdb.kernels.ivf.quantized_scan import get_radius_in_units
from lshdb.kernels.ivf.quantized_vectors import ERROR, compute_four_distances
from lshdb.kernels.ivf.queues import (
    MAX_RUN_GROUPS,
    UNBOUNDED,
    Workspace,
    allocate_workspace,
    insert_estimate,
    pop_nearest_list,
    reset_workspace,
)
from lshdb.kernels.ivf.residual_codes import (
    GROUP_SIZE,
    HEADER_WORDS,
    estimate_group,
    get_dot_terms,
    load_scales,
    multiply_digits,
    read_row,
)
from lshdb.kernels.runtime.byte_strings import wrap_bytes
from lshdb.kernels.runtime.jit import helper, inlined, kernel, leaf
from lshdb.kernels.runtime.lanes import compare_greater_equal, load_lanes, splat, store_lanes
from lshdb.kernels.runtime.memory import (
    count_trailing_zeros,
    get_array_address,
    i64,
    keep_alive,
    load_i64,
    load_u8,
    store_u8,
    u64,
    wrap_array,
)
from lshdb.kernels.storage.columns import get_record_address, is_live, locate_record_run
from lshdb.kernels.vectors.exact_scan import SCAN_METHOD, scan_segment
from lshdb.kernels.vectors.metrics import DOT, Metric, Query
from lshdb.kernels.vectors.plans import Plan, SearchResponse, finish_search, open_search
from lshdb.kernels.vectors.projection import get_row_address, load_float, multiply_by_centre
from lshdb.kernels.vectors.scoring import (
    QueryBatch,
    get_search_radius,
    increment_counter,
    list_query_indices,
    open_query,
    rerank_rows,
)

#: The bit of the inverted lists in the `methods` of a `KernelResult`.
LISTS_METHOD = 2
_PLAN_DTYPE = PLAN_LAYOUT.dtype
_PREFETCH_BYTES = 2048
# The distance ratio already widens most searches that need the slack for an outside component.
_LIST_SLACK_FRACTION = 0.25


@leaf
def _get_margin_scale(radius: float, error: float, plan: Plan) -> float:
    """Return the radius, or if that is short, a distance that shrinks only as its root does."""
    radius = max(radius, error * error)
    return float(np.sqrt(radius * max(radius, plan.short_radius)))


@helper
def _get_exact_radius(query: Query, plan: Plan, state: QueryState) -> float:
    """Return the search radius of the query's heap, in the terms of the estimates."""
    if query.metric != DOT:
        return min(get_radius_in_units(query, plan.unit, state.quantized) ** 2, UNBOUNDED)
    radius = get_search_radius(query) + 2 * multiply_by_centre(query, plan.centre)
    # A zero query scores 0 with every item.
    return min(radius / (query.norm * plan.unit), UNBOUNDED) if query.norm else UNBOUNDED


@inlined
def _get_list_start(plan: Plan, list_id: int) -> int:
    return load_i64(plan.list_starts + 8 * list_id)


@leaf
def _count_live_codes(plan: Plan, list_id: int, segments: Ints) -> int:
    if segments[plan.segment, EXCLUDED] == 0:
        return load_i64(plan.list_sizes + 8 * list_id)
    live_count = 0
    for group_index in range(_get_list_start(plan, list_id), _get_list_start(plan, list_id + 1)):
        group = get_record_address(plan.codes, group_index)
        for lane in range(GROUP_SIZE):
            live_count += is_live(segments, plan.segment, read_row(group, lane))
    return live_count


@helper
def _rerank_listed(
    query: Query, workspace: Workspace, count: int, cutoff: Any, segments: Ints, segment: int
) -> None:
    """Rerank those of the `count` candidates whose lower bounds are within `cutoff`.

    The k best estimates go first, so that most of the others are rejected in float32.
    """
    estimates = wrap_array(workspace.candidate_estimates, count, np.float32)
    bounds = wrap_array(workspace.candidate_bounds, count, np.float32)
    rows = wrap_array(workspace.candidate_rows, count, np.int64)
    best_rows = wrap_array(workspace.best_rows, count, np.int64)
    vectors = wrap_array(workspace.candidate_vectors, count, np.int64)
    kth_estimate, best_count, other_count = load_float(workspace.kth_estimate), 0, 0
    for index in range(count):
        best_rows[u64(best_count)] = rows[u64(other_count)] = rows[index]
        is_kept, is_best = bounds[index] <= cutoff, estimates[index] <= kth_estimate
        best_count += is_kept & is_best
        other_count += is_kept & (not is_best)
    rerank_rows(query, segments, segment, best_rows[:best_count], vectors)
    rerank_rows(query, segments, segment, rows[:other_count], vectors)


@leaf
def _list_candidates(
    workspace: Workspace, count: int, group: int, passed: int, segments: Ints, segment: int
) -> int:
    """Append the new, live rows of the lanes that `passed`; return the new candidate count."""
    bounds = wrap_array(workspace.candidate_bounds, workspace.candidate_capacity, np.float32)
    estimates = wrap_array(workspace.candidate_estimates, workspace.candidate_capacity, np.float32)
    rows = wrap_array(workspace.candidate_rows, workspace.candidate_capacity, np.int64)
    while passed:
        lane = count_trailing_zeros(passed)
        passed &= passed - u64(1)
        row = read_row(group, lane)
        if not is_live(segments, segment, row):
            continue
        flags, bit = load_u8(workspace.seen_rows + (row >> 3)), 1 << (row & 7)
        if flags & bit:
            continue
        store_u8(workspace.seen_rows + (row >> 3), flags | bit)
        estimate = estimates[u64(count)] = load_float(workspace.group_estimates + 4 * lane)
        bounds[u64(count)] = load_float(workspace.group_estimates + 64 + 4 * lane)
        rows[u64(count)] = row
        count += 1
        if estimate < load_float(workspace.kth_estimate):
            insert_estimate(workspace, estimate)
    return count


class _CodeFilter(NamedTuple):
    """For one list: a code passes if its `estimate_group(factor, addend)` is at most `limit`."""

    factor: Any
    addend: Any
    limit: Any


@helper
def _filter_groups(
    groups: tuple[int, int, int], word_count: int, query: int, codes: _CodeFilter, out: int
) -> int:
    """Write the dot products of each group; return a bit for each in which a code passes.

    `groups` are the start and the end of a contiguous run, and the address of the next run. No
    branch depends on a code, so the products of several groups overlap.
    """
    start, end, next_run = groups
    group_bytes, passed, bit = 64 * (HEADER_WORDS + word_count), u64(0), u64(1)
    prefetch_bytes = max(_PREFETCH_BYTES, group_bytes)
    for group in range(start, end, group_bytes):
        ahead = group + prefetch_bytes
        dots = multiply_digits(group, word_count, query, ahead + (next_run - end) * (ahead >= end))
        store_lanes(out, dots)
        bounds = estimate_group(group, dots, codes.factor, codes.addend)
        passed |= bit * u64(compare_greater_equal(splat(codes.limit, GROUP_SIZE), bounds) != 0)
        out, bit = out + 64, bit << u64(1)
    return passed


@helper
def _search_lists(
    query: Query, state: QueryState, plan: Plan, workspace: Workspace, segments: Ints, trial: int
) -> None:
    """Search one segment for one query. `trial` is 0, or the address of its calibration record."""
    error, segment = load_float(state.quantized + ERROR), plan.segment
    group_bytes = 64 * (HEADER_WORDS + plan.digit_words)
    factor, addend = get_dot_terms(state.quantized)
    min_estimate = -np.inf if query.metric == DOT else 0.0
    min_limit = load_float(trial) if trial else -np.inf
    outside_slack = plan.outside_weight * max(state.outside_norm - plan.outside_allowance, 0.0)
    exact_radius = _get_exact_radius(query, plan, state)
    kth_estimate, reference_distance, cutoff = UNBOUNDED, UNBOUNDED, np.float32(exact_radius)
    candidate_count = live_count = list_count = code_count = next_list_address = 0
    reset_workspace(workspace, plan, state)
    next_list = pop_nearest_list(workspace)
    while next_list >= 0:
        list_id, distance = next_list, get_list_distance(plan, state, next_list)
        radius = min(kth_estimate, exact_radius)
        limit = reference_distance + plan.margin * _get_margin_scale(radius, error, plan)
        if plan.distance_ratio:
            limit = max(limit, plan.distance_ratio * radius)
        if distance > max(limit + _LIST_SLACK_FRACTION * outside_slack, min_limit):
            break
        if live_count >= plan.min_scanned_codes:
            reference_distance = min(reference_distance, distance)
        else:
            live_count += _count_live_codes(plan, list_id, segments)
        list_count += 1
        code_count += load_i64(plan.list_sizes + 8 * list_id)
        next_list = pop_nearest_list(workspace)
        if next_list >= 0:
            next_list_address = get_record_address(plan.codes, _get_list_start(plan, next_list))
        centroid_distance = get_centroid_distance(state, list_id)
        scale_error, list_error = get_error_terms(plan, state, list_id)
        bound_addend = addend - np.float32(plan.deviations * scale_error)
        bound_offset = centroid_distance - np.float32(plan.deviations * list_error)
        group_index, end_group = _get_list_start(plan, list_id), _get_list_start(plan, list_id + 1)
        while group_index < end_group:
            start, run_length = locate_record_run(plan.codes, group_index)
            run_length = min(run_length, end_group - group_index, MAX_RUN_GROUPS)
            group_index, end = group_index + run_length, start + run_length * group_bytes
            groups = start, end, end if group_index < end_group else next_list_address
            code_filter = _CodeFilter(factor, bound_addend, cutoff - bound_offset)
            passed_groups = _filter_groups(
                groups, plan.digit_words, state.quantized, code_filter, workspace.run_dots
            )
            while passed_groups:
                index = count_trailing_zeros(passed_groups)
                passed_groups &= passed_groups - u64(1)
                dots = load_lanes(workspace.run_dots + 64 * index, np.float32, GROUP_SIZE)
                group = start + group_bytes * index
                bounds = estimate_group(group, dots, factor, bound_addend)
                bounds = bounds + splat(bound_offset, GROUP_SIZE)
                estimates = estimate_group(group, dots, factor, addend)
                estimates = estimates + splat(centroid_distance, GROUP_SIZE)
                store_lanes(workspace.group_estimates, estimates)
                store_lanes(workspace.group_estimates + 64, bounds)
                passed = compare_greater_equal(splat(cutoff, GROUP_SIZE), bounds)
                candidate_count = _list_candidates(
                    workspace, candidate_count, group, passed, segments, segment
                )
                if load_float(workspace.kth_estimate) < kth_estimate:
                    kth_estimate = max(load_float(workspace.kth_estimate), min_estimate)
                    window = plan.window * _get_margin_scale(kth_estimate, error, plan)
                    cutoff = np.float32(min(kth_estimate + window + outside_slack, exact_radius))
                if candidate_count + GROUP_SIZE > workspace.candidate_capacity:
                    if not trial:
                        _rerank_listed(query, workspace, candidate_count, cutoff, segments, segment)
                    candidate_count, exact_radius = 0, _get_exact_radius(query, plan, state)
                    cutoff = min(cutoff, np.float32(exact_radius))
    if trial:
        record = wrap_array(trial, 3, np.float32)
        record[0], record[1] = reference_distance, kth_estimate
        record[2] = _get_margin_scale(kth_estimate, error, plan)
    else:
        _rerank_listed(query, workspace, candidate_count, cutoff, segments, segment)
    increment_counter(query, BUCKETS, list_count)
    increment_counter(query, CANDIDATES, code_count)
    increment_counter(query, CODE_BYTES, code_count * group_bytes // GROUP_SIZE)


@helper
def _search_segment(batch: QueryBatch, plan: Plan, segments: Ints) -> None:
    quantized, outside_norms = transform_queries(plan, batch.queries, batch.metric)
    centroids = wrap_centroids(plan, batch.metric)
    distances = np.empty((4, plan.list_count), np.float32)
    k, row_count = batch.heap_scores.shape[1], segments[plan.segment, ROWS]
    memory, workspace = allocate_workspace(plan.list_count, k, row_count)
    for index in range(len(quantized)):
        if index % 4 == 0:
            compute_four_distances(quantized, index, centroids, get_array_address(distances))
        vector, row = get_row_address(quantized, index), get_row_address(distances, index % 4)
        state = QueryState(batch.metric, vector, row, outside_norms[index])
        trial = plan.trials + 12 * index if plan.trials else 0
        _search_lists(open_query(batch, index), state, plan, workspace, segments, trial)
    batch.counts[PASSES] += 1
    batch.counts[PRODUCTS] += len(quantized) * plan.routing_products
    keep_alive(quantized)
    keep_alive(distances)
    keep_alive(memory)


@kernel
def search_index(request: bytes, queries: bytes) -> SearchResponse:
    """Search the segments that the plans of `request` name, in that order.

    A plan with `trials` reranks nothing. Each query then scans at least to the distance in its
    first float32, and its record is overwritten with its reference distance, its k-th estimate and
    the scale of its margin.
    """
    search = open_search(request, queries)
    batch, segments, methods = search.batch, search.segments, i64(0)
    plans = np.frombuffer(search.plan_bytes, _PLAN_DTYPE)
    for index in range(len(plans)):
        plan = plans[index]
        if plan.list_count:
            _search_segment(batch, plan, segments)
            methods |= LISTS_METHOD
        else:
            query_indices = list_query_indices(batch)
            scan_segment(batch, query_indices, plan.min_tiled_queries, segments, plan.segment)
            methods |= SCAN_METHOD
    return finish_search(search, methods)


@kernel
def estimate_code_distances(
    queries: Vectors, metric: Metric, plan_bytes: bytes, list_ids: Ints, slots: Ints
) -> Vectors:
    """Return what a search by one plan computes for the codes in each query's `slots`.

    Those codes are in the lists `list_ids`. The result is [quantity, query, slot], for the
    quantities: the list's distance, the estimate, and its standard deviation.
    """
    plan = np.frombuffer(wrap_bytes(plan_bytes), _PLAN_DTYPE)[0]
    quantized, outside_norms = transform_queries(plan, queries, metric)
    centroids = wrap_centroids(plan, metric)
    distances = np.empty((4, plan.list_count), np.float32)
    lanes = np.empty((2, GROUP_SIZE), np.float32)
    result = np.empty((3, slots.shape[0], slots.shape[1]), np.float32)
    for index in range(len(quantized)):
        if index % 4 == 0:
            compute_four_distances(quantized, index, centroids, get_array_address(distances))
        vector, row = get_row_address(quantized, index), get_row_address(distances, index % 4)
        state = QueryState(metric, vector, row, outside_norms[index])
        factor, addend = get_dot_terms(vector)
        for entry in range(slots.shape[1]):
            list_id, lane = list_ids[index, entry], slots[index, entry] % GROUP_SIZE
            group = get_record_address(plan.codes, slots[index, entry] // GROUP_SIZE)
            dots = multiply_digits(group, plan.digit_words, vector, group)
            store_lanes(get_row_address(lanes, 0), estimate_group(group, dots, factor, addend))
            store_lanes(get_row_address(lanes, 1), load_scales(group))
            centroid_distance = get_centroid_distance(state, list_id)
            scale_error, list_error = get_error_terms(plan, state, list_id)
            result[0, index, entry] = get_list_distance(plan, state, list_id)
            result[1, index, entry] = centroid_distance + lanes[0, lane]
            result[2, index, entry] = scale_error * lanes[1, lane] + list_error
    keep_alive(quantized)
    keep_alive(distances)
    return result
