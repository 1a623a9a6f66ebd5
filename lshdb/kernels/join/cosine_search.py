"""Exact top-k cosine search in an inverted index of TF-IDF vectors.

A query gives each feature a weight, so that its dot product with a text is the sum of the weights
of the text's features. A match needs a dot product of `min_score * query_norm * text_norm`.

The search is MaxScore with a count filter. The longest posting lists are skipped as long as their
weights cover only a part of that dot product. A match must get the rest from the scanned lists, and
only the texts that do are scored. Texts are numbered by ascending norm and scanned in blocks, so
each block skips more lists than the previous one and its accumulators fit in the L1 cache.
`min_score` rises to the k-th best score found so far.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Floats, Ints, Keys
from lshdb.kernels.join.binary_search import find_first_at_least
from lshdb.kernels.runtime.jit import kernel, leaf
from lshdb.kernels.runtime.lanes import compare_greater_equal, load_lanes, splat
from lshdb.kernels.runtime.memory import (
    count_trailing_zeros,
    get_array_address,
    grow_array,
    prefetch,
    u64,
    wrap_array,
)
from lshdb.kernels.runtime.top_k import sort_top_k

#: The term frequency of a term that occurs twice or more in a text.
REPEAT_FREQUENCY = 1.5

# The scanned lists must contribute this fraction of `min_score`, up to the given score. Higher
# values read more postings, and lower ones score more candidates.
_SCANNED_FRACTION, _MAX_SCANNED_SCORE = 0.4, 0.22
# With k = 1, the first guess of the best match reads at most this many postings.
_SEED_POSTINGS = 256
_END_OF_LIST = 0xFFFFFFFF
# A query's weights are scaled to this sum and rounded up, so an accumulator is an upper bound.
_MAX_ACCUMULATOR = 0xFFFF
_LANES = 64
# Rounding in a bound must never exclude a pair whose score equals `min_score`.
_ROUNDING_FACTOR = 1 - 1e-6
# Scores are rounded to 12 decimals, so that mathematically equal ones tie.
_SCORE_SCALE = 1e12


class TfidfMatrix(NamedTuple):
    """Text `i` has `features[starts[i]:starts[i + 1]]`, as `trigrams` defines them.

    `term_weights` are squared IDFs, rounded so that their sums are exact in any order.
    """

    features: Keys
    starts: Ints
    term_weights: Floats
    squared_norms: Floats


class InvertedIndex(NamedTuple):
    """Posting lists of slots, which number the indexed texts by ascending norm.

    The list of feature `f` starts at `list_starts[f]` and ends with `_END_OF_LIST`. For each slot,
    `text_ids` is its row of the matrix, and `labels` identifies it in results and breaks ties.
    """

    postings: Keys
    list_starts: Ints
    text_ids: Ints
    labels: Ints
    norms: Floats


class Cutoffs(NamedTuple):
    """For each label, its lowest accepted score and the last query label accepted at it."""

    scores: Floats
    query_labels: Ints


class _Workspace(NamedTuple):
    """Arrays that all queries of a batch reuse. Between blocks, the accumulators are zero."""

    feature_weights: Floats
    list_features: Ints
    list_priorities: Floats
    cursors: Ints
    accumulators: NDArray[np.uint16]
    candidates: Ints
    upper_bounds: Floats
    match_labels: Ints
    match_scores: Floats


@kernel
def compute_squared_norms(features: Keys, starts: Ints, term_weights: Floats) -> Floats:
    squared_norms = np.zeros(len(starts) - 1)
    for text_id in range(len(squared_norms)):
        total = 0.0
        for index in range(starts[text_id], starts[text_id + 1]):
            feature = features[u64(index)]
            total += term_weights[feature >> 1] * (REPEAT_FREQUENCY**2 - 1 if feature & 1 else 1.0)
        squared_norms[text_id] = total
    return squared_norms


@kernel
def build_posting_lists(
    matrix: TfidfMatrix, text_ids: Ints, postings: Keys, list_starts: Ints
) -> None:
    """Fill in the arrays of `InvertedIndex` for the texts in each slot. `list_starts` is zero."""
    features, starts = matrix.features, matrix.starts
    for text_id in text_ids:
        for index in range(starts[text_id], starts[text_id + 1]):
            list_starts[features[u64(index)]] += 1
    posting_count = 0
    for feature in range(len(list_starts)):
        posting_count += list_starts[feature] + 1
        list_starts[feature] = posting_count - 1
    for list_end in list_starts:
        postings[list_end] = _END_OF_LIST
    for slot in range(len(text_ids) - 1, -1, -1):
        for index in range(starts[text_ids[slot]], starts[text_ids[slot] + 1]):
            feature = features[u64(index)]
            list_starts[feature] -= 1
            postings[u64(list_starts[feature])] = slot


@leaf
def _prefetch_lines(address: int) -> None:
    for offset in range(0, 192, 64):
        prefetch(address + offset)


@leaf
def _load_query(
    matrix: TfidfMatrix, index: InvertedIndex, workspace: _Workspace, text_id: int
) -> tuple[int, float]:
    """Set the query's feature weights, and list its non-empty posting lists.

    Return their count, and the sum of the weights of the query's repeated terms.
    """
    weights, list_count, repeated_weight = workspace.feature_weights, 0, 0.0
    features = matrix.features[matrix.starts[text_id] : matrix.starts[text_id + 1]]
    for feature in features:  # A term's second feature follows its first, and overwrites it.
        weight = matrix.term_weights[feature >> 1]
        if feature & 1:
            repeated_weight += weight
            weight *= REPEAT_FREQUENCY
        weights[feature & ~1], weights[feature | 1] = weight, weight * (REPEAT_FREQUENCY - 1)
    for feature in features:
        for listed in range(feature, feature + 2 * (1 - (feature & 1))):
            length = index.list_starts[listed + 1] - index.list_starts[listed] - 1
            workspace.list_features[list_count] = listed
            workspace.list_priorities[list_count] = weights[listed] / max(length, 1)
            list_count += length > 0
    return list_count, repeated_weight


@leaf
def _score_slot(
    matrix: TfidfMatrix,
    index: InvertedIndex,
    cutoffs: Cutoffs,
    weights: Floats,
    query: tuple[int, float],
    slot: int,
) -> float:
    """Return the exact cosine, or -1 if the cutoff rejects it. `query` is (label, norm)."""
    text_id, label, dot_product = index.text_ids[slot], index.labels[slot], 0.0
    for position in range(matrix.starts[text_id], matrix.starts[text_id + 1]):
        dot_product += weights[matrix.features[u64(position)]]
    cosine = dot_product / (query[1] * index.norms[slot])
    score: float = np.rint(cosine * _SCORE_SCALE) / _SCORE_SCALE
    cutoff = cutoffs.scores[label]
    is_accepted = score > cutoff or (score == cutoff and query[0] <= cutoffs.query_labels[label])
    return score if is_accepted else -1.0


@leaf
def _guess_best_slot(
    index: InvertedIndex, workspace: _Workspace, list_count: int, scale: float
) -> int:
    """Return the slot with the most weight in the shortest lists. Slots share accumulators here."""
    accumulators = workspace.accumulators[: 8 * _SEED_POSTINGS]
    best_slot, best_sum, budget = 0, 0, _SEED_POSTINGS
    for feature in workspace.list_features[:list_count]:
        start, end = index.list_starts[feature], index.list_starts[feature + 1] - 1
        budget -= end - start
        if budget < 0:
            break
        weight = int(workspace.feature_weights[feature] * scale)
        for slot in index.postings[start:end]:
            offset = u64(slot & (len(accumulators) - 1))
            total = min(accumulators[offset] + weight, _MAX_ACCUMULATOR)
            accumulators[offset] = total
            best_slot = slot if total > best_sum else best_slot
            best_sum = max(best_sum, total)
    for offset in range(len(accumulators)):
        accumulators[offset] = 0
    return best_slot


@leaf
def _accumulate_lists(
    postings: Keys, workspace: _Workspace, list_count: int, first_slot: int, scale: float
) -> None:
    """Add the first `list_count` lists to the accumulators of the block at `first_slot`."""
    cursors, end_slot = workspace.cursors, first_slot + len(workspace.accumulators)
    # Indexing by slot leaves the inner loop few enough variables to keep all of them in registers.
    accumulators = wrap_array(
        get_array_address(workspace.accumulators) - 2 * first_slot, end_slot, np.uint16
    )
    for list_index in range(list_count):
        _prefetch_lines(
            get_array_address(postings) + 4 * cursors[min(list_index + 3, list_count - 1)]
        )
        weight = (
            int(workspace.feature_weights[u64(workspace.list_features[list_index])] * scale) + 1
        )
        cursor = u64(cursors[list_index])
        slot = postings[cursor]
        while slot < end_slot:
            accumulators[slot] = min(accumulators[slot] + weight, _MAX_ACCUMULATOR)
            cursor += u64(1)
            slot = postings[cursor]
        cursors[list_index] = cursor


@leaf
def _collect_candidates(
    norms: Floats, workspace: _Workspace, first_slot: int, sum_per_norm: float, skipped_sum: float
) -> int:
    """List the slots with `accumulator + skipped_sum >= sum_per_norm * norm`; return the count.

    The accumulators are cleared in the same pass.
    """
    accumulators, candidate_count = workspace.accumulators, 0
    min_sum = np.uint16(max(1, int(sum_per_norm * norms[first_slot] - skipped_sum)))
    for start in range(0, min(len(accumulators), len(norms) - first_slot), _LANES):
        sums = load_lanes(get_array_address(accumulators) + 2 * start, np.uint16, _LANES)
        lanes = compare_greater_equal(sums, splat(min_sum, _LANES))
        while lanes:
            offset = start + count_trailing_zeros(lanes)
            lanes &= lanes - u64(1)
            slot = workspace.candidates[u64(candidate_count)] = first_slot + offset
            upper_bound = accumulators[u64(offset)] + skipped_sum
            workspace.upper_bounds[u64(candidate_count)] = upper_bound
            candidate_count += upper_bound >= sum_per_norm * norms[u64(slot)]
        for offset in range(_LANES):
            accumulators[u64(start + offset)] = 0
    return candidate_count


@leaf
def _prefetch_texts(
    matrix: TfidfMatrix, index: InvertedIndex, cutoffs: Cutoffs, slots: Ints
) -> None:
    """Scoring is bound by cache misses, so those of all candidates are overlapped."""
    for slot in slots:
        prefetch(get_array_address(matrix.starts) + 8 * index.text_ids[u64(slot)])
        prefetch(get_array_address(cutoffs.scores) + 8 * index.labels[u64(slot)])
    for slot in slots:
        start = matrix.starts[u64(index.text_ids[u64(slot)])]
        _prefetch_lines(get_array_address(matrix.features) + 4 * start)


@leaf
def _compute_min_norm(scaled_query_norm: float, repeated_weight: float) -> float:
    """Return the lowest norm n at which a dot product can reach `scaled_query_norm * n`.

    A dot product is at most `REPEAT_FREQUENCY * n²`, and at most `n²` plus the excess from the
    query's repeated terms.
    """
    discriminant = scaled_query_norm**2 - 4 * (REPEAT_FREQUENCY - 1) * repeated_weight
    root = (scaled_query_norm + math.sqrt(max(discriminant, 0.0))) / 2
    return max(root, scaled_query_norm / REPEAT_FREQUENCY)


@leaf
def _search_text(
    matrix: TfidfMatrix,
    index: InvertedIndex,
    cutoffs: Cutoffs,
    workspace: _Workspace,
    text_id: int,
    query_label: int,
    k: int,
    min_score: float,
) -> int:
    """Put the best `k` matches at the front of the workspace's matches; return their count."""
    weights, features = workspace.feature_weights, workspace.list_features
    labels, scores = workspace.match_labels, workspace.match_scores
    list_count, repeated_weight = _load_query(matrix, index, workspace, text_id)
    if list_count == 0:
        return 0
    sort_top_k(features[:list_count], workspace.list_priorities[:list_count], 0, 1)
    total_weight = 0.0
    for feature in features[:list_count]:
        total_weight += weights[feature]
    scale = _MAX_ACCUMULATOR / total_weight
    query = query_label, math.sqrt(matrix.squared_norms[text_id])
    query_norm = query[1] * _ROUNDING_FACTOR
    if k == 1:
        slot = _guess_best_slot(index, workspace, list_count, scale)
        min_score = max(min_score, _score_slot(matrix, index, cutoffs, weights, query, slot))

    min_norm = _compute_min_norm(min_score * query_norm, repeated_weight)
    first_slot = start_slot = find_first_at_least(index.norms, 0, len(index.norms), min_norm)
    scanned_count, skipped_weight, match_count = list_count, 0.0, 0
    while first_slot < len(index.norms):
        min_dot_product = min_score * query_norm * index.norms[first_slot]
        if min_dot_product > total_weight:
            break
        max_skipped_score = min_score - min(_SCANNED_FRACTION * min_score, _MAX_SCANNED_SCORE)
        max_skipped_weight = max_skipped_score * query_norm * index.norms[first_slot]
        while scanned_count:
            weight = weights[features[scanned_count - 1]]
            if skipped_weight + weight > max_skipped_weight:
                break
            scanned_count, skipped_weight = scanned_count - 1, skipped_weight + weight
        if first_slot == start_slot:
            for list_index in range(scanned_count):
                start = index.list_starts[features[list_index]]
                end = index.list_starts[features[list_index] + 1]
                workspace.cursors[list_index] = find_first_at_least(
                    index.postings, start, end, first_slot
                )
        _accumulate_lists(index.postings, workspace, scanned_count, first_slot, scale)
        skipped_sum, sum_per_score = skipped_weight * scale, query_norm * scale
        candidate_count = _collect_candidates(
            index.norms, workspace, first_slot, min_score * sum_per_score, skipped_sum
        )
        _prefetch_texts(matrix, index, cutoffs, workspace.candidates[:candidate_count])
        for candidate in range(candidate_count):
            slot, upper_bound = workspace.candidates[candidate], workspace.upper_bounds[candidate]
            required_score = max(min_score, cutoffs.scores[index.labels[slot]])
            if upper_bound < required_score * sum_per_score * index.norms[slot]:
                continue
            score = _score_slot(matrix, index, cutoffs, weights, query, slot)
            if score >= min_score:
                labels[match_count], scores[match_count] = index.labels[slot], score
                match_count += 1
                if match_count % k == 0:
                    match_count = sort_top_k(labels[:match_count], scores[:match_count], k, 1)
                    min_score = scores[k - 1]
        first_slot += len(workspace.accumulators)
    return sort_top_k(labels[:match_count], scores[:match_count], k, 1)


@kernel
def search_texts(
    matrix: TfidfMatrix,
    index: InvertedIndex,
    cutoffs: Cutoffs,
    text_ids: Ints,
    query_labels: Ints,
    k_values: Ints,
    threshold: float,
    block_size: int,
    max_matches: int,
    feature_weights: Floats,
) -> tuple[Ints, Ints, Floats]:
    """Return each query's match count, and the labels and scores of all matches, best first.

    No query starts after `max_matches` matches, so there may be fewer counts than queries.
    `block_size` is a power of two, and at least `_LANES`. `feature_weights` is a buffer with an
    element for each feature, all zero before and after the call.
    """
    max_lists = max_k = 1
    for query_index, text_id in enumerate(text_ids):
        max_lists = max(max_lists, 2 * (matrix.starts[text_id + 1] - matrix.starts[text_id]) + 1)
        max_k = max(max_k, k_values[query_index])
    match_capacity = min(2 * max_k, len(index.norms))
    workspace = _Workspace(
        feature_weights,
        np.empty(max_lists, np.int64),
        np.empty(max_lists, np.float64),
        np.empty(max_lists, np.int64),
        np.zeros(block_size, np.uint16),
        np.empty(block_size, np.int64),
        np.empty(block_size, np.float64),
        np.empty(match_capacity, np.int64),
        np.empty(match_capacity, np.float64),
    )
    counts = np.empty(len(text_ids), np.int64)
    labels, scores = np.empty(len(text_ids), np.int64), np.empty(len(text_ids), np.float64)
    query_count = match_count = 0
    while query_count < len(text_ids) and match_count <= max_matches:
        text_id, label, k = text_ids[query_count], query_labels[query_count], k_values[query_count]
        count = _search_text(matrix, index, cutoffs, workspace, text_id, label, k, threshold)
        for feature in matrix.features[matrix.starts[text_id] : matrix.starts[text_id + 1]]:
            workspace.feature_weights[feature] = workspace.feature_weights[feature | 1] = 0.0
        if match_count + count > len(labels):
            labels = grow_array(labels, match_count + count)
            scores = grow_array(scores, match_count + count)
        for rank in range(count):
            labels[match_count + rank] = workspace.match_labels[rank]
            scores[match_count + rank] = workspace.match_scores[rank]
        counts[query_count] = count
        query_count, match_count = query_count + 1, match_count + count
    return counts[:query_count], labels[:match_count], scores[:match_count]
