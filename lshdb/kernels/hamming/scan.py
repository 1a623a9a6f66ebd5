"""A scan of a segment's bit planes, shared by a group of queries.

A query compares only as many planes as it needs to reject nearly every code, and scores the rest
exactly. It starts at the filter level that suits random codes, and moves up while too many pass.
"""

from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Ints
from lshdb.common.kernel_abi import BASE_ROW, ROWS, SCANNED_BYTES, SKETCHED, STREAMED_BYTES
from lshdb.kernels.hamming.match_lists import QueryGroup, get_search_radius, score_rows
from lshdb.kernels.hamming.plan import (
    MIN_FILTER_LEVEL,
    PLANES,
    TILE_ROWS,
    SearchPlan,
    choose_filter_level,
    estimate_row_cost,
    estimate_scan_cost,
)
from lshdb.kernels.hamming.planes import (
    GROUP_SLICES,
    LEADING_PADDING_BYTES,
    LINE_ROWS,
    SUM_WORDS,
    filter_rows,
    prepare_filter,
)
from lshdb.kernels.runtime.jit import helper, leaf
from lshdb.kernels.runtime.memory import get_array_address, keep_alive
from lshdb.kernels.storage.columns import get_record_address, get_row_count

# The fields of a row of `PendingQueries.states`: the query's index in its group, its filter level,
# the recent surplus of rows that passed that level, and whether a sketch may have lost a match.
QUERY_FIELD_COUNT = 4
QUERY, _FILTER_LEVEL, _EXCESS_ROWS, IS_APPROXIMATE = range(QUERY_FIELD_COUNT)

# The prefetch distance of every query but the first, which has loaded the tile into some cache.
_SHORT_PREFETCH_BYTES = 128


class PendingQueries(NamedTuple):
    """The queries that need a scan. `patterns` has a row for every query of the group."""

    states: Ints
    patterns: Ints


class _Chunk(NamedTuple):
    """Rows `start_row:end_row` of the tile that starts at `first_record` of the planes `column`."""

    column: int
    first_record: int
    slice_bytes: int
    start_row: int
    end_row: int
    global_row: int
    #: How many rows can be scored in the time that comparing one plane of the chunk takes.
    rows_per_plane: float


class _Workspace(NamedTuple):
    filter_levels: Ints
    #: The address of each of the tile's records, or 0 until it is needed.
    records: Ints
    slices: Ints
    zero_slice: Ints
    sum_buffer: Ints
    rows: Ints


@leaf
def _filter_chunk(
    match_lists: Ints,
    pending: PendingQueries,
    index: int,
    chunk: _Chunk,
    workspace: _Workspace,
    counts: Ints,
) -> tuple[int, int]:
    """Filter a chunk for each pending query from `index`, until one has rows that pass.

    Returns that query's index and the number of `workspace.rows`, which is 0 after the last query.
    """
    states, patterns = pending
    filter_levels, records, slices, zero_slice, sum_buffer, rows = workspace
    column, first_record, slice_bytes, start_row, end_row, global_row, rows_per_plane = chunk
    while index < len(states):
        query, level, passed_count = states[index, QUERY], states[index, _FILTER_LEVEL], 0
        plane_count = filter_levels[level, 0]
        radius = get_search_radius(match_lists, query, global_row)
        if radius >= 0:
            for plane in range(0 if records[plane_count - 1] else plane_count):
                if not records[plane]:
                    record = get_record_address(column, first_record + plane)
                    records[plane] = record + LEADING_PADDING_BYTES
                    counts[STREAMED_BYTES] += 8 * (end_row - start_row)
            slice_filter = prepare_filter(
                patterns[query],
                records,
                slice_bytes,
                plane_count,
                filter_levels[level, 1 + radius],
                get_array_address(zero_slice),
                slices,
            )
            prefetch_bytes, next_tile = _SHORT_PREFETCH_BYTES, first_record + len(records)
            if index == 0 and next_tile < get_row_count(column):
                # Every record of the next tile probably has the same offset as its first one.
                record = get_record_address(column, next_tile)
                prefetch_bytes = record + LEADING_PADDING_BYTES - records[0]
            passed_count = filter_rows(
                slices, slice_filter, start_row, end_row, prefetch_bytes, sum_buffer, rows
            )
            counts[SCANNED_BYTES] += 8 * (end_row - start_row) * plane_count
        if radius >= 0 and level + 1 < len(filter_levels):
            break_even = int(rows_per_plane * (filter_levels[level + 1, 0] - plane_count))
            excess_rows = max(states[index, _EXCESS_ROWS] + passed_count - break_even, 0)
            if excess_rows > 2 * break_even + 8:
                states[index, _FILTER_LEVEL], states[index, _EXCESS_ROWS] = level + 1, 0
                continue
            states[index, _EXCESS_ROWS] = excess_rows
            states[index, IS_APPROXIMATE] |= filter_levels[level, 1 + radius] < radius
            counts[SKETCHED] += end_row - start_row
        if passed_count:
            return index, passed_count
        index += 1
    return index, 0


@helper
def scan_segment(
    match_lists: Ints,
    group: QueryGroup,
    pending: PendingQueries,
    segments: Ints,
    segment: int,
    plan: SearchPlan,
    counts: Ints,
) -> Ints:
    """Add a segment's matches for the `pending` queries. Return `match_lists` or a grown copy."""
    word_count, states, info = group.word_count, pending.states, plan.segment_info[segment]
    tile_rows, filter_levels = info[TILE_ROWS], plan.filter_levels[info[MIN_FILTER_LEVEL] :]
    plane_cost = estimate_scan_cost(1, 1, len(states), plan.costs)
    cost_ratio = plane_cost / estimate_row_cost(word_count, plan.costs)
    records, rows = np.empty(word_count, np.int64), np.empty(tile_rows, np.int64)
    workspace = _Workspace(
        filter_levels,
        records,
        np.empty(32 * word_count + GROUP_SLICES, np.int64),
        np.zeros(tile_rows >> 6, np.int64),
        np.empty(SUM_WORDS, np.int64),
        rows,
    )
    scanned_count = next_level_choice = 0
    padded_row_count = segments[segment, ROWS] + -segments[segment, ROWS] % LINE_ROWS
    while scanned_count < padded_row_count:
        global_row = segments[segment, BASE_ROW] + scanned_count
        if scanned_count >= next_level_choice:
            next_level_choice = 2 * scanned_count  # The search radius shrinks ever more slowly.
            for index in range(len(states)):
                radius = max(get_search_radius(match_lists, states[index, QUERY], global_row), 0)
                states[index, _FILTER_LEVEL] = choose_filter_level(filter_levels, 0, radius)
        # Chunks start short, because a top-k radius shrinks most over the first rows.
        start_row = scanned_count % tile_rows
        max_chunk_rows = min(max(scanned_count, LINE_ROWS), padded_row_count - scanned_count)
        end_row = min(start_row + max_chunk_rows, tile_rows)
        chunk = _Chunk(
            info[PLANES],
            scanned_count // tile_rows * word_count,
            tile_rows >> 3,
            start_row,
            end_row,
            global_row,
            cost_ratio * (end_row - start_row),
        )
        for plane in range(word_count):
            records[plane] = 0
        index = -1
        while True:
            index, count = _filter_chunk(match_lists, pending, index + 1, chunk, workspace, counts)
            if not count:
                break
            for row_index in range(count):
                rows[row_index] += scanned_count - start_row
            match_lists = score_rows(
                match_lists, group, states[index, QUERY], segments, segment, rows[:count], counts
            )
        scanned_count += end_row - start_row
    keep_alive(workspace.zero_slice)
    return match_lists
