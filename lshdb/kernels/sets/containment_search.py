"""Containment search: the fraction of a query's features that an item has, by inverted index."""

import numpy as np

from lshdb.common.arrays import Floats, Ints, Keys, Words
from lshdb.common.kernel_abi import BUCKETS, CANDIDATES
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.lanes import compare_greater_equal, load_first_lanes, splat
from lshdb.kernels.runtime.memory import (
    count_trailing_zeros,
    grow_array,
    i64,
    load_u32,
    load_u64,
    prefetch,
    u64,
)
from lshdb.kernels.runtime.top_k import sort_top_k
from lshdb.kernels.sets.distinct import remove_batch_duplicates
from lshdb.kernels.storage.columns import (
    get_record_address,
    is_live,
    locate_record_run,
    split_global_row,
)

# The fields of a row of `stripes`. OFFSETS and POSTINGS are column pointers, and the last two
# fields are the stripe's first record in those columns.
STRIPE_FIELD_COUNT = 8
START_ROW, ROW_COUNT, DEPTH, POSTING_COUNT = range(4)
OFFSETS, POSTINGS, OFFSETS_START, POSTINGS_START = range(4, STRIPE_FIELD_COUNT)

# Features that are looked up together, so that their cache misses overlap.
_LOOKUP_BATCH = 64
_MAX_SHORT_GROUP = 32
# How many postings can be read in the time of one binary search.
_SEARCH_COST = 64

# The overlap of each row of a stripe with the query, and the rows whose overlap is not 0.
type _Candidates = tuple[Keys, Ints]


@inlined
def _find_posting_groups(stripe: Ints, features: Words, groups: Ints) -> None:
    """Write for each feature its group's start and end, and the feature's posting for row 0."""
    depth, offsets, postings = stripe[DEPTH], stripe[OFFSETS], stripe[POSTINGS]
    for index, feature in enumerate(features):
        entry = stripe[OFFSETS_START] + i64(feature >> u64(64 - depth))
        address, run_length = locate_record_run(offsets, entry)
        prefetch(address)
        groups[index, 0] = address
        groups[index, 1] = address + 4 if run_length > 1 else get_record_address(offsets, entry + 1)
        groups[index, 2] = i64(feature << u64(depth))
    for index in range(len(features)):
        end = min(load_u32(groups[index, 1]), stripe[POSTING_COUNT]) + stripe[POSTINGS_START]
        start = min(load_u32(groups[index, 0]) + stripe[POSTINGS_START], end)
        groups[index, 0], groups[index, 1] = start, end
        if start < end:
            address = get_record_address(postings, start)
            prefetch(address)
            prefetch(address + 8 * min(end - start - 1, 15))


@inlined
def _read_group(
    stripe: Ints, group: tuple[int, int, int], candidates: _Candidates, count: int, adds_rows: bool
) -> tuple[int, int]:
    """Increment the overlap of each candidate that has a feature; with `adds_rows`, of any row.

    Returns the new candidate count, and the largest overlap that changed.
    """
    start, end, posting = group
    overlaps, rows = candidates
    max_overlap = 0
    while start < end:
        address, run_length = locate_record_run(stripe[POSTINGS], start)
        lane_count = min(end - start, run_length, 16)
        differences = load_first_lanes(address, np.uint64, 16, lane_count) ^ splat(u64(posting), 16)
        lanes = compare_greater_equal(splat(u64(stripe[ROW_COUNT] - 1), 16), differences) & u64(
            (1 << lane_count) - 1
        )
        while lanes:
            row = load_u64(address + 8 * count_trailing_zeros(lanes)) ^ u64(posting)
            lanes &= lanes - u64(1)
            previous = i64(overlaps[row])
            rows[u64(count)] = row
            count += adds_rows & (previous == 0)
            overlaps[row] = previous + (adds_rows | (previous != 0))
            max_overlap = max(max_overlap, previous + 1)
        start += lane_count
    return count, max_overlap


@helper
def _has_posting(postings: int, start: int, end: int, depth: int, posting: int) -> bool:
    mask = u64((1 << depth) - 1)
    low, high = start, end
    while low < high:
        middle = (low + high) >> 1
        is_before = load_u64(get_record_address(postings, middle)) & mask < u64(posting) & mask
        low, high = (middle + 1, high) if is_before else (low, middle)
    for index in range(low, end):
        other = load_u64(get_record_address(postings, index)) ^ u64(posting)
        if other == u64(0) or other & mask:
            return other == u64(0)
    return False


@helper
def _prune_candidates(overlaps: Keys, rows: Ints, count: int, min_overlap: int) -> int:
    """Drop the candidates whose overlap is below `min_overlap`; return the new count."""
    kept_count = 0
    for row in rows[:count]:
        is_kept = overlaps[row] >= min_overlap
        overlaps[row] = overlaps[row] if is_kept else 0
        rows[kept_count] = row
        kept_count += is_kept
    return kept_count


@helper
def _count_overlaps(
    stripe: Ints,
    features: Words,
    min_overlap: int,
    candidates: _Candidates,
    groups: Ints,
    counts: Ints,
) -> int:
    """Fill the empty `candidates` with the rows that reach `min_overlap`; return their count.

    Such a row is in one of any `len(features) - min_overlap + 1` posting lists (the prefix filter).
    So short groups are read first, and long ones are only searched for the remaining candidates.
    """
    overlaps, rows = candidates
    unread_count = len(features)
    count = max_overlap = deferred_count = 0
    for offset in range(0, len(features), _LOOKUP_BATCH):
        batch, batch_offset = features[offset : offset + _LOOKUP_BATCH], deferred_count
        _find_posting_groups(stripe, batch, groups[batch_offset:])
        counts[BUCKETS] += len(batch)
        for index in range(batch_offset, batch_offset + len(batch)):
            start, end, posting = groups[index, 0], groups[index, 1], groups[index, 2]
            if end - start > _MAX_SHORT_GROUP:
                groups[deferred_count, 0] = start
                groups[deferred_count, 1] = end
                groups[deferred_count, 2] = posting
                deferred_count += 1
                continue
            count, group_max = _read_group(
                stripe, (start, end, posting), candidates, count, unread_count >= min_overlap
            )
            max_overlap, unread_count = max(max_overlap, group_max), unread_count - 1
        if max_overlap + unread_count < min_overlap:
            deferred_count = 0
            break
    candidate_count, max_length = count, _MAX_SHORT_GROUP
    while deferred_count and (count or unread_count >= min_overlap):
        max_length, longer_count = 3 * max_length, 0
        for index in range(deferred_count):
            start, end, posting = groups[index, 0], groups[index, 1], groups[index, 2]
            if end - start > max_length:
                groups[longer_count, 0] = start
                groups[longer_count, 1] = end
                groups[longer_count, 2] = posting
                longer_count += 1
                continue
            if unread_count < min_overlap and count < end - start:
                count = _prune_candidates(overlaps, rows, count, min_overlap - unread_count)
            if unread_count < min_overlap and count * _SEARCH_COST < end - start:
                for row in rows[:count]:
                    overlaps[row] += _has_posting(
                        stripe[POSTINGS], start, end, stripe[DEPTH], posting | row
                    )
            else:
                count, _ = _read_group(
                    stripe, (start, end, posting), candidates, count, unread_count >= min_overlap
                )
                candidate_count = max(candidate_count, count)
            unread_count -= 1
        deferred_count = longer_count
    counts[CANDIDATES] += candidate_count
    return _prune_candidates(overlaps, rows, count, min_overlap)


@kernel
def search_containment(
    segments: Ints,
    stripes: Ints,
    features: Words,
    feature_starts: Ints,
    threshold: float,
    k: int,
    counts: Ints,
) -> tuple[Ints, Ints, Floats]:
    """Return each query's matches among the live rows of `stripes`, which are in row order."""
    starts = np.zeros(len(feature_starts), np.int64)
    global_rows, scores = np.empty(16, np.int64), np.empty(16, np.float64)
    max_row_count = match_count = 0
    for index in range(len(stripes)):
        max_row_count = max(max_row_count, stripes[index, ROW_COUNT])
    overlaps, rows = np.zeros(max_row_count, np.uint32), np.empty(max_row_count + 1, np.int64)
    features, feature_starts = remove_batch_duplicates(features.copy(), feature_starts)
    for query in range(len(starts) - 1):
        distinct = features[feature_starts[query] : feature_starts[query + 1]]
        size = len(distinct)
        groups = np.empty((size, 3), np.int64)
        min_overlap = max(int(threshold * size) - 1, 0)
        while min_overlap / size < threshold:
            min_overlap += 1
        for index in range(len(stripes)):
            stripe = stripes[index]
            count = _count_overlaps(
                stripe, distinct, max(min_overlap, 1), (overlaps, rows), groups, counts
            )
            for row in range(stripe[ROW_COUNT] if min_overlap == 0 else 0):
                rows[count] = row
                count += overlaps[row] == 0
            if match_count + count > len(global_rows):
                global_rows = grow_array(global_rows, match_count + count)
                scores = grow_array(scores, match_count + count)
            for row in rows[:count]:
                global_rows[match_count] = stripe[START_ROW] + row
                scores[match_count] = overlaps[row] / size
                segment, row_in_segment = split_global_row(segments, global_rows[match_count])
                match_count += is_live(segments, segment, row_in_segment)
                overlaps[row] = 0
            start = starts[query]
            if 0 < k <= match_count - start:
                match_count = start + sort_top_k(
                    global_rows[start:match_count], scores[start:match_count], k, 1
                )
                min_overlap = (
                    int(scores[match_count - 1] * size + 0.5) + 1
                )  # Ties go to earlier rows.
        start = starts[query]
        starts[query + 1] = match_count = start + sort_top_k(
            global_rows[start:match_count], scores[start:match_count], k, 1
        )
    return starts, global_rows[:match_count], scores[:match_count]
