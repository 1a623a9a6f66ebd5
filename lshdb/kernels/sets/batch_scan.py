"""An exact Jaccard scan for a batch of queries, which shingles each stored item only once.

The queries are turned into an inverted index, from each feature to the queries that have it.
"""

import numpy as np

from lshdb.common.arrays import Floats, Ints, Keys, Ragged, Words
from lshdb.common.kernel_abi import BASE_ROW, CANDIDATES, RERANKED, RERANKED_BYTES, ROWS, VALUES
from lshdb.kernels.runtime.hashing import create_hash_set, find_slot
from lshdb.kernels.runtime.jit import helper, kernel
from lshdb.kernels.runtime.memory import get_array_address, grow_array, i64, prefetch, u64
from lshdb.kernels.runtime.top_k import sort_top_k
from lshdb.kernels.sets.distinct import remove_duplicates
from lshdb.kernels.sets.features import Tokeniser, extract_features
from lshdb.kernels.storage.columns import is_live, read_record


@helper
def _invert_queries(features: Words, starts: Ints) -> tuple[Words, Keys, Keys, Ints]:
    """Return a hash set of the features, its posting lists and each query's distinct size.

    The queries with the feature in slot `s` are `posting_lists[offsets[s]:offsets[s + 1]]`.
    """
    slots = create_hash_set(starts[-1] - starts[0])
    offsets = np.zeros(len(slots) + 1, np.uint32)
    last_stamps = np.zeros(len(slots), np.uint32)
    posting_lists = np.empty(starts[-1] - starts[0], np.uint32)
    query_sizes = np.zeros(len(starts) - 1, np.int64)
    for is_fill_pass in range(2):
        for query in range(len(query_sizes)):
            stamp = is_fill_pass * len(query_sizes) + query + 1
            for feature in features[starts[query] : starts[query + 1]]:
                slot = find_slot(slots, feature)
                if last_stamps[slot] != stamp:
                    slots[slot], last_stamps[slot] = feature, stamp
                    if is_fill_pass:
                        offsets[slot] -= 1
                        posting_lists[offsets[slot]] = query
                    else:
                        offsets[slot] += 1
                        query_sizes[query] += 1
        for slot in range(0 if is_fill_pass else len(slots)):
            offsets[slot + 1] += offsets[slot]
    return slots, offsets, posting_lists, query_sizes


@helper
def _select_top_k_per_query(
    queries: Ints, global_rows: Ints, scores: Floats, k: int, min_scores: Floats, starts: Ints
) -> int:
    """Group matches by query in place, keep the best `k` of each, and return the new count.

    The entry in `min_scores` of a query that has `k` matches is raised to the lowest of them.
    """
    offsets = np.zeros(len(starts), np.int64)
    for query in queries:
        offsets[query] += 1
    for query in range(len(min_scores)):
        offsets[query + 1] += offsets[query]
    grouped_rows = np.empty(len(queries), np.int64)
    grouped_scores = np.empty(len(queries), np.float64)
    for match, query in enumerate(queries):
        offsets[query] -= 1
        grouped_rows[offsets[query]] = global_rows[match]
        grouped_scores[offsets[query]] = scores[match]
    kept_count = 0
    for query in range(len(min_scores)):
        start, end = offsets[query], offsets[query + 1]
        count = sort_top_k(grouped_rows[start:end], grouped_scores[start:end], k, 1)
        for match in range(start, start + count):
            queries[kept_count], global_rows[kept_count] = query, grouped_rows[match]
            scores[kept_count] = grouped_scores[match]
            kept_count += 1
        if k and count == k:
            min_scores[query] = scores[kept_count - 1]
        starts[query + 1] = kept_count
    return kept_count


@kernel
def scan_batch(
    segments: Ints,
    tokeniser: Tokeniser,
    query_features: Ragged,
    limits: tuple[float, int],
    is_containment: bool,
    counts: Ints,
) -> tuple[Ints, Ints, Floats]:
    """Return each query's matches among all live rows. `counts` includes each row once.

    `limits` are the threshold, and k or 0. With `is_containment`, an item's features outside the
    query do not lower its score.
    """
    threshold, k = limits
    slots, offsets, posting_lists, query_sizes = _invert_queries(
        query_features.data, query_features.starts
    )
    visit_marks = np.zeros(len(slots), np.int64)
    overlaps = np.zeros(len(query_sizes), np.int64)
    touched = np.empty(len(query_sizes) + 1, np.int64)
    min_scores = np.full(len(query_sizes), threshold)
    starts = np.zeros(len(query_sizes) + 1, np.int64)
    capacity = 4 * len(query_sizes)
    queries = np.empty(capacity, np.int64)
    global_rows = np.empty(capacity, np.int64)
    scores = np.empty(capacity)
    match_count = scanned_count = 0
    for segment in range(len(segments)):
        for row in range(segments[segment, ROWS]):
            if not is_live(segments, segment, row):
                continue
            if match_count + len(query_sizes) > len(queries):
                if k:
                    match_count = _select_top_k_per_query(
                        queries[:match_count], global_rows, scores, k, min_scores, starts
                    )
                if 2 * match_count > len(queries):  # Doubling fits one more match per query.
                    queries = grow_array(queries, 0)
                    global_rows = grow_array(global_rows, 0)
                    scores = grow_array(scores, 0)
            value = read_record(segments[segment, VALUES], row)
            counts[RERANKED_BYTES] += len(value)
            scanned_count += 1
            item_features = extract_features(value, tokeniser)
            for feature in item_features:
                prefetch(
                    get_array_address(slots) + 8 * i64(feature >> u64(32) & u64(len(slots) - 1))
                )
            count = item_size = 0
            for feature in item_features:
                slot = u64(find_slot(slots, feature))
                if slots[slot] == feature and visit_marks[slot] != scanned_count:
                    visit_marks[slot] = scanned_count
                    for posting in range(offsets[slot], offsets[slot + u64(1)]):
                        query = posting_lists[u64(posting)]
                        touched[u64(count)] = query
                        count += overlaps[query] == 0
                        overlaps[query] += 1
            # Ties go to the earlier row, so only the first k rows can match with a score of 0.
            if threshold <= 0 and (k == 0 or scanned_count <= k):
                count = len(query_sizes)
                for query in range(count):
                    touched[query] = query
            for query in touched[:count]:
                overlap, overlaps[query] = overlaps[query], 0
                if overlap / query_sizes[query] >= min_scores[query]:
                    item_size = (
                        overlap
                        if is_containment
                        else item_size or remove_duplicates(item_features, item_features)
                    )
                    score = overlap / (query_sizes[query] + item_size - overlap)
                    if score >= min_scores[query]:
                        queries[match_count], scores[match_count] = query, score
                        global_rows[match_count] = segments[segment, BASE_ROW] + row
                        match_count += 1
    counts[CANDIDATES] += scanned_count
    counts[RERANKED] += scanned_count
    match_count = _select_top_k_per_query(
        queries[:match_count], global_rows, scores, k, min_scores, starts
    )
    return starts, global_rows[:match_count], scores[:match_count]
