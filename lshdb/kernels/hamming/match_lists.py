"""Exact scoring of bit codes, and the lists in which a group of queries collects its matches.

A match is the integer `distance << ROW_BITS | global_row`, so a smaller match is a better one. Each
query has one row of the matrix `match_lists`: its match count, its limit, then its matches,
unordered and possibly repeated. Only a match below the limit can be in the result.
"""

from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Ints
from lshdb.common.kernel_abi import BASE_ROW, RERANKED, RERANKED_BYTES, VALUES
from lshdb.kernels.runtime.jit import helper, leaf
from lshdb.kernels.runtime.memory import (
    copy_bytes,
    get_array_address,
    keep_alive,
    load_u64,
    popcount,
    prefetch,
    u64,
)
from lshdb.kernels.storage.columns import get_record_address, is_live

ROW_BITS = 44
MATCH_COUNT, LIMIT, MATCHES = range(3)
# The number of rows that are prefetched together, so that their cache misses overlap.
_BATCH_ROWS = 128
_MAX_SORT_BINS = 256


class QueryGroup(NamedTuple):
    """Consecutive queries, each a code of `word_count` uint64, that share passes over the data."""

    codes_address: int
    word_count: int
    k: int


@leaf
def get_code_address(group: QueryGroup, query: int) -> int:
    return group.codes_address + 8 * group.word_count * query


@leaf
def get_search_radius(match_lists: Ints, query: int, global_row: int) -> int:
    """Return the maximum distance at which `global_row` or a later row can still match."""
    return int((match_lists[query, LIMIT] - 1 - global_row) >> ROW_BITS)


@leaf
def _bin_by_distance(matches: Ints, binned: Ints, bin_ends: Ints) -> None:
    """Do a stable counting sort by the high bits of the distance. `bin_ends` must be zeros."""
    low = high = matches[0]
    for match in matches:
        low, high = min(low, match), max(high, match)
    shift = ROW_BITS
    while (high >> shift) - (low >> shift) + 1 >= len(bin_ends):
        shift += 1
    for match in matches:
        bin_ends[u64((match >> shift) - (low >> shift) + 1)] += 1
    for index in range(1, len(bin_ends)):
        bin_ends[index] += bin_ends[index - 1]
    for match in matches:
        bin_index = u64((match >> shift) - (low >> shift))
        binned[u64(bin_ends[bin_index])] = match
        bin_ends[bin_index] += 1


@helper
def _sort_distinct(matches: Ints, k: int) -> int:
    """Move the best `k` distinct matches to the front, in order; return their count."""
    workspace = np.zeros(len(matches) + min(2 * len(matches), _MAX_SORT_BINS), np.int64)
    binned, bin_ends = workspace[: len(matches)], workspace[len(matches) :]
    _bin_by_distance(matches, binned, bin_ends)
    start = count = 0
    for end in bin_ends:
        for index in range(start + 1, end):  # A scan's matches are already ordered by row.
            if binned[index] < binned[index - 1]:
                binned[start:end].sort()
                break
        for index in range(start, end):
            if count == 0 or binned[index] != matches[count - 1]:
                matches[count] = binned[index]
                count += 1
            if count == k:
                return count
        start = end
    return count


@helper
def select_top_k(match_lists: Ints, query: int, k: int) -> None:
    """Sort a query's matches, keep the best `k` distinct ones, and tighten its limit."""
    count = match_lists[query, MATCH_COUNT]
    if count > 1:
        count = _sort_distinct(match_lists[query, MATCHES : MATCHES + count], k)
        match_lists[query, MATCH_COUNT] = count
    if count == k:
        match_lists[query, LIMIT] = match_lists[query, MATCHES + count - 1]


@helper
def _grow_lists(match_lists: Ints, min_capacity: int) -> Ints:
    grown = np.empty((len(match_lists), 2 * (MATCHES + min_capacity)), np.int64)
    for query in range(len(match_lists)):
        byte_count = 8 * (MATCHES + match_lists[query, MATCH_COUNT])
        copy_bytes(
            get_array_address(grown[query]), get_array_address(match_lists[query]), byte_count
        )
    keep_alive(match_lists)
    return grown


@leaf
def _score_batch(
    rows: Ints, addresses: Ints, code: int, words: int, limit: int, segments: Ints, segment: int
) -> tuple[int, int]:
    """Overwrite `rows` with the matches below `limit`; return the match and live row counts."""
    live_count = match_count = 0
    for row in rows:  # Neither count passes the read index.
        if is_live(segments, segment, row):
            address = get_record_address(segments[segment, VALUES], row)
            prefetch(address)
            prefetch(address + 8 * words - 1)
            rows[u64(live_count)], addresses[u64(live_count)] = row, address
            live_count += 1
    for index in range(live_count):
        address = addresses[index]
        distance = popcount(load_u64(code) ^ load_u64(address))
        for offset in range(8, 8 * words, 8):
            distance += popcount(load_u64(code + offset) ^ load_u64(address + offset))
        match = distance << ROW_BITS | segments[segment, BASE_ROW] + rows[index]
        rows[u64(match_count)] = match
        match_count += match < limit
    return match_count, live_count


@helper
def score_rows(
    match_lists: Ints,
    group: QueryGroup,
    query: int,
    segments: Ints,
    segment: int,
    rows: Ints,
    counts: Ints,
) -> Ints:
    """Add the matches among `rows`, which is overwritten. Return `match_lists` or a grown copy."""
    code, addresses = get_code_address(group, query), np.empty(_BATCH_ROWS, np.int64)
    for start in range(0, len(rows), _BATCH_ROWS):
        batch, old_count = rows[start : start + _BATCH_ROWS], match_lists[query, MATCH_COUNT]
        new_count, live_count = _score_batch(
            batch, addresses, code, group.word_count, match_lists[query, LIMIT], segments, segment
        )
        if MATCHES + old_count + new_count > match_lists.shape[1]:
            match_lists = _grow_lists(match_lists, old_count + new_count)
        target = get_array_address(match_lists[query]) + 8 * (MATCHES + old_count)
        copy_bytes(target, get_array_address(batch), 8 * new_count)
        match_lists[query, MATCH_COUNT] += new_count
        if match_lists[query, MATCH_COUNT] >> 1 >= group.k:
            select_top_k(match_lists, query, group.k)
        counts[RERANKED] += live_count
        counts[RERANKED_BYTES] += 8 * group.word_count * live_count
    keep_alive(rows)
    return match_lists
