"""Jaccard search, one query at a time: collect candidates, filter them, and rerank them exactly."""

import numpy as np

from lshdb.common.arrays import Floats, Ints, Ragged, Words
from lshdb.common.kernel_abi import (
    BASE_ROW,
    BUCKETS,
    CANDIDATES,
    COUNTERS,
    POSTINGS_READ,
    RERANKED,
    RERANKED_BYTES,
    VALUES,
)
from lshdb.kernels.runtime.jit import helper, kernel, leaf
from lshdb.kernels.runtime.memory import (
    get_array_address,
    grow_array,
    keep_alive,
    load_u64,
    prefetch,
    wrap_array,
)
from lshdb.kernels.runtime.top_k import sort_top_k
from lshdb.kernels.sets.candidate_rows import ProbeFields, collect_rows
from lshdb.kernels.sets.features import Tokeniser, extract_features
from lshdb.kernels.sets.jaccard import QuerySet, build_query_set, compute_similarity
from lshdb.kernels.sets.signatures import (
    compute_query_parities,
    filter_by_bitmap,
    filter_by_parity,
)
from lshdb.kernels.storage.columns import locate_stored_record
from lshdb.kernels.storage.lz4 import decompress_lz4

# The fields of a row of `auxiliary`, after the two in `candidate_rows`: pointers to the segment's
# signatures (or 0), and the nanoseconds that reranking one of its rows takes.
BITMAP_SIGNATURES, PARITY_SIGNATURES, RERANK_COST = range(2, 5)

# Nanoseconds for each unit of work, for `estimate_search_cost`.
BUCKET_COST, POSTING_COST, CANDIDATE_COST = 50.0, 2.0, 10.0
# Candidates are read in no particular order, unlike the rows of a scan.
_RANDOM_ACCESS_FACTOR = 1.25
# With fewer candidates, reranking them is as fast as computing the query's parity signatures.
_MIN_PARITY_ROWS = 4
_COUNTER_COUNT = len(COUNTERS)

#: The address and size of a stored record, and whether it is compressed.
type _Record = tuple[int, int, bool]


@helper
def _filter_rows(
    rows: Ints, auxiliary: Ints, features: Words, query: QuerySet, threshold: float
) -> Ints:
    """Return those of a segment's `rows` whose signatures allow `threshold`."""
    slots, _, size = query
    count = len(rows)
    if auxiliary[BITMAP_SIGNATURES] and threshold > 0:
        count = filter_by_bitmap(rows, auxiliary[BITMAP_SIGNATURES], features, size, threshold)
    if auxiliary[PARITY_SIGNATURES] and threshold > 0 and count >= _MIN_PARITY_ROWS:
        parities = compute_query_parities(slots, size, threshold)
        signatures = auxiliary[PARITY_SIGNATURES]
        count = filter_by_parity(rows[:count], signatures, parities, size, threshold)
    return rows[:count]


@leaf
def _are_records_equal(record: _Record, other: _Record) -> bool:
    """Compare stored bytes. Records under 8 bytes count as different."""
    size = record[1]
    if size != other[1] or record[2] != other[2] or size < 8:
        return False
    for offset in range(0, size - 8, 8):
        if load_u64(record[0] + offset) != load_u64(other[0] + offset):
            return False
    return load_u64(record[0] + size - 8) == load_u64(other[0] + size - 8)


@helper
def _rerank_rows(
    segment: Ints,
    tokeniser: Tokeniser,
    rows: Ints,
    query: QuerySet,
    query_value: _Record,
    threshold: float,
    matches: tuple[Ints, Floats],
    counts: Ints,
) -> int:
    """Write the `rows` that reach `threshold` to `matches`; return their count."""
    global_rows, scores = matches
    values = segment[VALUES]
    next_record = locate_stored_record(values, rows[0]) if len(rows) else (0, 0, False)
    scored_record, score, match_count = (0, 0, False), -1.0, 0
    for index, row in enumerate(rows):
        record = next_record
        if index + 1 < len(rows):
            next_record = locate_stored_record(values, rows[index + 1])
            prefetch(next_record[0])
        # Copies of a value share all buckets, so they are often adjacent.
        if not _are_records_equal(record, scored_record):
            address, size, is_compressed = scored_record = record
            if is_compressed:
                value = decompress_lz4(address, size)
            else:
                value = wrap_array(address, size, np.uint8)
            counts[RERANKED_BYTES] += len(value)
            score = 1.0
            if not _are_records_equal((get_array_address(value), len(value), False), query_value):
                features = extract_features(value, tokeniser)
                score = compute_similarity(query, segment[BASE_ROW] + row + 1, features, threshold)
            keep_alive(value)
        global_rows[match_count], scores[match_count] = segment[BASE_ROW] + row, score
        match_count += score >= threshold
    counts[RERANKED] += len(rows)
    return match_count


@kernel
def search_jaccard(
    segments: Ints,
    auxiliary: Ints,
    tokeniser: Tokeniser,
    queries: Ragged,
    values: Ragged,
    probe: ProbeFields,
    limits: tuple[float, int],
    counts: Ints,
) -> tuple[Ints, Ints, Floats]:
    """Return each query's matches among its candidates. `limits` are the threshold, and k or 0.

    `values` is empty, or has the encoded queries. An exact copy of one is then not shingled.
    """
    threshold, k = limits
    starts = np.zeros(len(queries.starts), np.int64)
    global_rows, scores = np.empty(16, np.int64), np.empty(16, np.float64)
    query = np.empty(0, np.uint64), np.empty(0, np.uint32), 0
    for index in range(len(starts) - 1):
        features = queries.data[queries.starts[index] : queries.starts[index + 1]]
        start = end = starts[index]
        has_query_set, query_value = False, (0, 0, False)
        if len(values.data):
            value_start, value_end = values.starts[index], values.starts[index + 1]
            address = get_array_address(values.data) + value_start
            query_value = address, value_end - value_start, False
        for segment in range(len(segments)):
            rows = collect_rows(segments, auxiliary, segment, probe, index, counts)
            if not len(rows):
                continue
            if not has_query_set:
                query, has_query_set = build_query_set(features), True
            rows = _filter_rows(rows, auxiliary[segment], features, query, threshold)
            if end + len(rows) > len(scores):
                global_rows = grow_array(global_rows, end + len(rows))
                scores = grow_array(scores, end + len(rows))
            matches = global_rows[end:], scores[end:]
            end += _rerank_rows(
                segments[segment], tokeniser, rows, query, query_value, threshold, matches, counts
            )
        starts[index + 1] = start + sort_top_k(global_rows[start:end], scores[start:end], k, 1)
    return starts, global_rows[: starts[-1]], scores[: starts[-1]]


@kernel
def estimate_search_cost(
    segments: Ints,
    auxiliary: Ints,
    queries: Ragged,
    probe: ProbeFields,
    threshold: float,
    max_sample_cost: float,
) -> float:
    """Return the nanoseconds that `search_jaccard` would take, from a sample of the queries.

    Their candidates are filtered but not read. Sampling ends at an estimate of `max_sample_cost`.
    A few queries can cause most of the cost, so the sample grows while the total is just below it.
    """
    counts = np.zeros(_COUNTER_COUNT, np.int64)
    query_count, sample_size = len(queries.starts) - 1, 0
    rerank_cost = cost = 0.0
    stride = int(query_count**0.5)
    # The first sample of a small batch is already much of it.
    for first_index in range(stride if stride >= 4 else 1):
        for index in range(first_index, query_count, stride):
            features = queries.data[queries.starts[index] : queries.starts[index + 1]]
            query = build_query_set(features)
            for segment in range(len(segments)):
                rows = collect_rows(segments, auxiliary, segment, probe, index, counts)
                rows = _filter_rows(rows, auxiliary[segment], features, query, threshold)
                rerank_cost += _RANDOM_ACCESS_FACTOR * len(rows) * auxiliary[segment, RERANK_COST]
            sample_size += 1
            cost = rerank_cost + BUCKET_COST * counts[BUCKETS] + CANDIDATE_COST * counts[CANDIDATES]
            cost += POSTING_COST * counts[POSTINGS_READ]
            if cost > max_sample_cost:
                break
        if not max_sample_cost / 3 < cost * query_count / sample_size <= max_sample_cost:
            break
    return cost * query_count / sample_size
