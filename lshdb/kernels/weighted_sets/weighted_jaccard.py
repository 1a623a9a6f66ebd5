"""Exact weighted Jaccard similarity, and the search that reranks candidates with it."""

import numpy as np

from lshdb.common.arrays import Bytes, Floats, Ints, Words
from lshdb.common.kernel_abi import BASE_ROW, RERANKED, RERANKED_BYTES, VALUES
from lshdb.kernels.runtime.hashing import create_hash_set, find_slot
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.memory import grow_array, i64, prefetch
from lshdb.kernels.runtime.top_k import sort_top_k
from lshdb.kernels.sets.candidate_rows import ProbeFields, collect_rows
from lshdb.kernels.storage.columns import locate_stored_record, read_record
from lshdb.kernels.weighted_sets.histograms import create_query_histograms, filter_by_histogram
from lshdb.kernels.weighted_sets.weight_maps import extract_weighted_features

# The fields of a row of `auxiliary`, after the two in `candidate_rows`: column pointers, or 0.
_TOTALS, _HISTOGRAMS = range(2, 4)

#: A hash set of features, the weight in each of its slots, and the compensated sum of the weights.
type _WeightTable = tuple[Words, Floats, tuple[float, float]]


@inlined
def _add_compensated(total: tuple[float, float], term: float) -> tuple[float, float]:
    """Add `term` to a (sum, rounding error) pair, so that the order of terms has no effect."""
    rounded = total[0] + term
    rounded_term = rounded - total[0]
    return rounded, total[1] + ((total[0] - (rounded - rounded_term)) + (term - rounded_term))


@helper
def _build_weight_table(features: Words, weights: Floats) -> _WeightTable:
    # A large table is up to two thirds full instead of one third, to halve its memory.
    slots = create_hash_set(len(features) if len(features) < 1 << 20 else len(features) // 2 + 1)
    slot_weights, total = np.zeros(len(slots), np.float64), (0.0, 0.0)
    for index in range(len(features)):
        slot = find_slot(slots, features[index])
        slots[slot], slot_weights[slot] = features[index], weights[index]
        total = _add_compensated(total, weights[index])
    return slots, slot_weights, total


@helper
def _compute_similarity(
    slots: Words, slot_weights: Floats, total: tuple[float, float], packed: Bytes
) -> float:
    features, weights = extract_weighted_features(packed)
    min_sum, max_sum = (0.0, 0.0), total
    for index in range(len(features)):
        weight, query_weight = weights[index], slot_weights[find_slot(slots, features[index])]
        min_sum = _add_compensated(min_sum, min(weight, query_weight))
        is_larger = i64(weight > query_weight)  # As a factor, since a branch would go either way.
        max_sum = _add_compensated(
            _add_compensated(max_sum, weight * is_larger), -query_weight * is_larger
        )
    return min((min_sum[0] + min_sum[1]) / (max_sum[0] + max_sum[1]), 1.0)


@helper
def _rerank_rows(
    segment: Ints,
    rows: Ints,
    query: _WeightTable,
    threshold: float,
    matches: tuple[Ints, Floats],
    counts: Ints,
) -> int:
    """Write the `rows` that reach `threshold` to `matches`; return their count."""
    global_rows, scores = matches
    match_count = 0
    for index, row in enumerate(rows):
        if index + 1 < len(rows):
            prefetch(locate_stored_record(segment[VALUES], rows[index + 1])[0])
        value = read_record(segment[VALUES], row)
        counts[RERANKED_BYTES] += len(value)
        global_rows[match_count] = segment[BASE_ROW] + row
        scores[match_count] = _compute_similarity(*query, value)
        match_count += scores[match_count] >= threshold
    counts[RERANKED] += len(rows)
    return match_count


@kernel
def search_weighted(
    segments: Ints,
    auxiliary: Ints,
    queries: tuple[Words, Floats, Ints],
    probe: ProbeFields,
    limits: tuple[float, int],
    counts: Ints,
) -> tuple[Ints, Ints, Floats]:
    """Return each query's matches among its candidates. `limits` are the threshold, and k or 0."""
    features, weights, feature_starts = queries
    threshold, k = limits
    starts = np.zeros(len(feature_starts), np.int64)
    global_rows, scores = np.empty(16, np.int64), np.empty(16, np.float64)
    for index in range(len(starts) - 1):
        entries = slice(feature_starts[index], feature_starts[index + 1])
        query = features[entries], weights[entries]
        table, query_histograms = _build_weight_table(*query), create_query_histograms()
        start = end = starts[index]
        for segment in range(len(segments)):
            rows = collect_rows(segments, auxiliary, segment, probe, index, counts)
            totals, histograms = auxiliary[segment, _TOTALS], auxiliary[segment, _HISTOGRAMS]
            count = len(rows)
            if totals and histograms and threshold > 0:
                count = filter_by_histogram(
                    rows, totals, histograms, query, table[2][0], threshold, query_histograms
                )
            if end + count > len(scores):
                global_rows = grow_array(global_rows, end + count)
                scores = grow_array(scores, end + count)
            matches = global_rows[end:], scores[end:]
            end += _rerank_rows(segments[segment], rows[:count], table, threshold, matches, counts)
        starts[index + 1] = start + sort_top_k(global_rows[start:end], scores[start:end], k, 1)
    return starts, global_rows[: starts[-1]], scores[: starts[-1]]
