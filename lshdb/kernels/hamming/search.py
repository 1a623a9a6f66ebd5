"""Hamming search: for each query and segment, table probes or a scan, whichever costs less."""

import numpy as np

from lshdb.common.arrays import Floats, Ints, Keys, Words
from lshdb.common.kernel_abi import BASE_ROW, CANDIDATES, ROWS
from lshdb.kernels.hamming.match_lists import (
    LIMIT,
    MATCH_COUNT,
    MATCHES,
    ROW_BITS,
    QueryGroup,
    get_code_address,
    get_search_radius,
    score_rows,
    select_top_k,
)
from lshdb.kernels.hamming.plan import (
    BUCKET_OFFSETS,
    COVERED_DISTANCE,
    EXACT_DISTANCE,
    LIVE_COUNT,
    MIN_FILTER_LEVEL,
    PLANES,
    PREFIX_BITS,
    STEP_RECALL,
    SearchPlan,
    choose_filter_level,
    count_affordable_steps,
    count_required_steps,
    estimate_listing_cost,
    estimate_row_cost,
    estimate_scan_cost,
)
from lshdb.kernels.hamming.planes import write_pattern
from lshdb.kernels.hamming.scan import (
    IS_APPROXIMATE,
    QUERY,
    QUERY_FIELD_COUNT,
    PendingQueries,
    scan_segment,
)
from lshdb.kernels.hamming.tables import ProbeSteps, probe_tables, write_keys
from lshdb.kernels.runtime.jit import helper, inlined, kernel, leaf
from lshdb.kernels.runtime.memory import get_array_address, grow_array
from lshdb.kernels.storage.candidates import collect_candidates, collect_live_rows

_MAX_GROUP_QUERIES = 32
_RECENT_ROW_SLOTS = 128
# The fraction of a scan's cost that a top-k query may spend on probes while its radius is too wide
# for the tables.
_EXPLORATION_FRACTION = 1 / 16

# The fields of a row of `probe_state`, which has one for each segment: the steps allowed for
# exploration, the steps that cost as much as a scan, and that cost. Then, for each query of the
# group, the steps that have run, or -1 if probing was abandoned.
_EXPLORATION_STEPS, _MAX_STEPS, _BUDGET, _FINISHED_STEPS = range(4)


@leaf
def _set_probe_budgets(
    probe_state: Ints, segments: Ints, plan: SearchPlan, radius: int, k: int
) -> None:
    word_count, query_count = plan.filter_levels[-1, 0], probe_state.shape[1] - _FINISHED_STEPS
    row_cost = estimate_row_cost(word_count, plan.costs)
    for segment in range(len(segments)):
        info, row_count = plan.segment_info[segment], segments[segment, ROWS]
        if not info[BUCKET_OFFSETS]:
            continue
        level = choose_filter_level(plan.filter_levels, info[MIN_FILTER_LEVEL], radius)
        budget = min(
            estimate_scan_cost(row_count, plan.filter_levels[level, 0], query_count, plan.costs),
            estimate_listing_cost(row_count, info[LIVE_COUNT], word_count, plan.costs),
            1e18,
        )
        exploration_budget = budget * _EXPLORATION_FRACTION if k < 1 << ROW_BITS else 0.0
        probe_state[segment, _EXPLORATION_STEPS] = count_affordable_steps(
            plan, exploration_budget, row_count, info[PREFIX_BITS], row_cost
        )
        probe_state[segment, _MAX_STEPS] = count_affordable_steps(
            plan, budget, row_count, info[PREFIX_BITS], row_cost
        )
        probe_state[segment, _BUDGET] = budget


@inlined
def _drop_recent_rows(rows: Ints, recent_rows: Ints, row_offset: int) -> Ints:
    """Drop most rows that an earlier table returned. `row_offset` is unique to the segment."""
    count = 0
    for row in rows:
        rows[count] = row
        count += recent_rows[row & (_RECENT_ROW_SLOTS - 1)] != row_offset + row
        recent_rows[row & (_RECENT_ROW_SLOTS - 1)] = row_offset + row
    return rows[:count]


@helper
def _probe_segments(
    match_lists: Ints,
    group: QueryGroup,
    query: int,
    segments: Ints,
    plan: SearchPlan,
    probe_state: Ints,
    counts: Ints,
) -> Ints:
    """Probe all segments, one more flipped bit at a time, until the search radius is covered."""
    schedule, costs, segment_info = plan.probe_schedule, plan.costs, plan.segment_info
    table_count = len(plan.sampled_bits)
    has_k = group.k < 1 << ROW_BITS
    field = _FINISHED_STEPS + query
    keys, recent_rows = np.empty(table_count, np.uint32), np.zeros(_RECENT_ROW_SLOTS, np.int64)
    write_keys(get_code_address(group, query), plan.sampled_bits, keys)
    row_cost = estimate_row_cost(group.word_count, costs)
    required_steps = count_required_steps(schedule, get_search_radius(match_lists, query, 0))
    for round_end in range(table_count if has_k else len(schedule) - 1, len(schedule), table_count):
        for segment in range(len(segments)):
            max_steps = probe_state[segment, _MAX_STEPS]
            if not has_k and required_steps <= max_steps:
                # A table's last step includes its earlier ones.
                probe_state[segment, field] = max(required_steps - table_count, 0)
            while True:
                end, budget = required_steps, float(probe_state[segment, _BUDGET])
                if required_steps > max_steps:
                    end = probe_state[segment, _EXPLORATION_STEPS]
                    budget *= 2 * _EXPLORATION_FRACTION
                steps = ProbeSteps(probe_state[segment, field], min(end, round_end), end, budget)
                if not 0 <= steps.start < steps.end:
                    break
                rows, next_step = probe_tables(
                    segments[segment], segment_info[segment], keys, steps, costs, row_cost, counts
                )
                probe_state[segment, field] = next_step or -1
                rows = _drop_recent_rows(rows, recent_rows, segments[segment, BASE_ROW] + 1)
                counts[CANDIDATES] += len(rows)
                match_lists = score_rows(match_lists, group, query, segments, segment, rows, counts)
                if match_lists[query, MATCH_COUNT] >= group.k:
                    select_top_k(match_lists, query, group.k)
                    radius = get_search_radius(match_lists, query, 0)
                    required_steps = count_required_steps(schedule, radius)
    return match_lists


@leaf
def _list_pending_queries(
    match_lists: Ints, finished_steps: Ints, schedule: Floats, recalls: Floats, states: Ints
) -> int:
    """List the queries whose radius the probes did not cover; update the others' `recalls`."""
    count = 0
    for query in range(len(recalls)):
        steps, radius = max(finished_steps[query], 0), get_search_radius(match_lists, query, 0)
        if schedule[steps, COVERED_DISTANCE] < radius:
            for field in range(QUERY_FIELD_COUNT):
                states[count, field] = query if field == QUERY else 0
            count += 1
        elif schedule[steps, EXACT_DISTANCE] < radius:
            recalls[query] = min(recalls[query], schedule[steps, STEP_RECALL])
    return count


@leaf
def _should_scan_planes(plan: SearchPlan, segment: int, row_count: int, query_count: int) -> bool:
    word_count, info = plan.filter_levels[-1, 0], plan.segment_info[segment]
    scan_cost = estimate_scan_cost(row_count, word_count, query_count, plan.costs)
    listing_cost = estimate_listing_cost(row_count, info[LIVE_COUNT], word_count, plan.costs)
    return bool(info[PLANES] != 0 and scan_cost <= listing_cost)


@kernel
def search_codes(
    segments: Ints,
    codes: Words,
    radius: int,
    k: int,
    probe_keys: Keys,
    ignored_bits: int,
    plan: SearchPlan,
) -> tuple[Ints, Ints, Floats, Ints, Floats]:
    """Find the best `k` matches of each code within `radius`.

    If `probe_keys` is not empty, only their buckets are searched. Returns the starts, global rows,
    scores and counts of `Matches`, and each query's recall.
    """
    word_count, group_size = codes.shape[1], max(min(len(codes), _MAX_GROUP_QUERIES), 1)
    probe_state = np.zeros((len(segments), _FINISHED_STEPS + group_size), np.int64)
    _set_probe_budgets(probe_state, segments, plan, radius, k)
    starts, recalls = np.zeros(len(codes) + 1, np.int64), np.empty(len(codes), np.float64)
    global_rows, scores = np.empty(16, np.int64), np.empty(16, np.float64)
    counts = np.zeros(len(plan.costs), np.int64)
    match_lists = np.empty((group_size, 64), np.int64)
    states = np.empty((group_size, QUERY_FIELD_COUNT), np.int64)
    patterns = np.empty((group_size, word_count + len(plan.bit_order)), np.int64)
    for first_query in range(0, len(codes), group_size):
        group = QueryGroup(get_array_address(codes[first_query]), word_count, k)
        group_recalls, has_patterns = recalls[first_query : first_query + group_size], False
        for query in range(group_size):
            match_lists[query, MATCH_COUNT], match_lists[query, LIMIT] = 0, radius + 1 << ROW_BITS
            for segment in range(len(segments)):
                probe_state[segment, _FINISHED_STEPS + query] = 0
        for query in range(len(group_recalls)):
            group_recalls[query] = 1.0
            if len(plan.sampled_bits):
                match_lists = _probe_segments(
                    match_lists, group, query, segments, plan, probe_state, counts
                )
        for segment in range(len(segments)):
            live_count = plan.segment_info[segment, LIVE_COUNT]
            finished_steps = probe_state[segment, _FINISHED_STEPS:]
            count = live_count and _list_pending_queries(
                match_lists, finished_steps, plan.probe_schedule, group_recalls, states
            )
            if not count:
                continue
            if len(probe_keys) or not _should_scan_planes(
                plan, segment, segments[segment, ROWS], count
            ):
                for index in range(count):
                    query = states[index, QUERY]
                    if len(probe_keys):
                        keys = probe_keys[first_query + query]
                        rows = collect_candidates(segments, segment, keys, ignored_bits, counts)
                    else:
                        rows = collect_live_rows(segments, segment, counts)
                    match_lists = score_rows(
                        match_lists, group, query, segments, segment, rows, counts
                    )
                continue
            for query in range(0 if has_patterns else len(group_recalls)):
                write_pattern(get_code_address(group, query), plan.bit_order, patterns[query])
            has_patterns, pending = True, PendingQueries(states[:count], patterns)
            match_lists = scan_segment(match_lists, group, pending, segments, segment, plan, counts)
            counts[CANDIDATES] += live_count * count
            for index in range(count):
                if states[index, IS_APPROXIMATE]:
                    group_recalls[states[index, QUERY]] = plan.sketch_recall
        for query in range(len(group_recalls)):
            select_top_k(match_lists, query, k)
            start = starts[first_query + query]
            starts[first_query + query + 1] = end = start + match_lists[query, MATCH_COUNT]
            if end > len(global_rows):
                global_rows, scores = grow_array(global_rows, end), grow_array(scores, end)
            for index in range(end - start):
                match = match_lists[query, MATCHES + index]
                global_rows[start + index] = match & (1 << ROW_BITS) - 1
                scores[start + index] = match >> ROW_BITS
    return starts, global_rows[: starts[-1]], scores[: starts[-1]], counts, recalls
