"""The matching rules of a join: top-k and one-to-one.

Both search once for each group of equal texts, and then expand pairs of groups to pairs of rows.
Of pairs with the same score, one of equal texts comes first, then the one of the earlier groups.
"""

import numpy as np

from lshdb.common.arrays import Flags, Ints
from lshdb.dedupe.match_graph import find_run_starts
from lshdb.kernels.join.cosine_search import Cutoffs, TfidfMatrix
from lshdb.kernels.join.greedy_assignment import assign_greedily
from lshdb.matching.tfidf import CosineSearcher, ScoredPairs, TextGroups

#: A round of the one-to-one rule requests at most this many pairs.
MAX_PAIRS_PER_ROUND = 1 << 21

_K_GROWTH_FACTOR = 4
_MAX_K = 1024


def find_top_k(
    matrix: TfidfMatrix, left: TextGroups, right: TextGroups, threshold: float, k: int
) -> ScoredPairs:
    """Return the best `k` right rows of each left row, by left row and then best first."""
    equal_pairs = _find_equal_texts(left, right)
    has_enough_equals = equal_pairs.left[right.sizes[equal_pairs.right] >= k]
    queries = np.delete(np.arange(len(left.text_ids)), has_enough_equals)
    searcher = CosineSearcher(matrix, left, right, threshold)
    _, pairs = searcher.search(queries, np.full(len(queries), k))
    pairs = pairs.select(left.text_ids[pairs.left] != right.text_ids[pairs.right])
    pairs = ScoredPairs.concatenate((equal_pairs, pairs))
    pairs = pairs.select(np.argsort(pairs.left, kind="stable"))

    # Take right rows from each pair in turn until the left group has k of them.
    row_counts = assign_greedily(
        pairs.left,
        np.arange(len(pairs.left)),
        np.full(len(left.text_ids), k),
        right.sizes[pairs.right],
    )
    pairs = _expand_right_groups(pairs, right, row_counts)
    pair_indices = np.repeat(np.arange(len(pairs.left)), left.sizes[pairs.left])
    pairs = pairs.select(pair_indices)
    left_rows = left.rows[left.starts[pairs.left] + _number_within_runs(pair_indices)]
    return pairs._replace(left=left_rows).select(np.argsort(left_rows, kind="stable"))


def find_one_to_one(
    matrix: TfidfMatrix, left: TextGroups, right: TextGroups, threshold: float
) -> ScoredPairs:
    """Repeatedly match the best pair of unmatched rows; return the pairs by left row."""
    left_capacities, right_capacities = left.sizes, right.sizes
    equal_pairs = _find_equal_texts(left, right)
    equal_counts = assign_greedily(*equal_pairs[:2], left_capacities, right_capacities)
    searcher = CosineSearcher(matrix, left, right, threshold, np.flatnonzero(right_capacities))
    pairs, match_counts = _match_groups(searcher, left_capacities, right_capacities)
    pairs = ScoredPairs.concatenate((equal_pairs, pairs))
    match_counts = np.concatenate((equal_counts, match_counts))
    pairs = pairs.select(np.repeat(np.arange(len(match_counts)), match_counts))
    left_rows, right_rows = _allocate_rows(left, pairs.left), _allocate_rows(right, pairs.right)
    return ScoredPairs(left_rows, right_rows, pairs.scores).select(np.argsort(left_rows))


def _match_groups(
    searcher: CosineSearcher, left_capacities: Ints, right_capacities: Ints
) -> tuple[ScoredPairs, Ints]:
    """Return pairs of groups, best first, and how many rows the greedy rule matches in each.

    This is deferred acceptance, which gives the greedy matching without listing all pairs. Each
    round applies the rule to the known pairs. A left group with unmatched rows then searches again,
    for more pairs, among the right groups that would prefer it to their current matches.
    """
    pairs, match_counts = ScoredPairs.concatenate(), np.empty(0, np.int64)
    is_exhausted = np.zeros(len(left_capacities), np.bool_)
    queries, k = np.flatnonzero(left_capacities), 1
    while len(queries):
        k_values = np.minimum(k * left_capacities[queries], len(right_capacities) + 1)
        query_count = max(1, int(k_values.cumsum().searchsorted(MAX_PAIRS_PER_ROUND)))
        queries, k_values = queries[:query_count], k_values[:query_count]
        counts, new_pairs = searcher.search(queries, k_values)
        is_exhausted[queries] = counts < k_values
        pairs = ScoredPairs.concatenate((pairs.select(~np.isin(pairs.left, queries)), new_pairs))
        # The pairs of one left group are already in order, and `lexsort` is stable.
        pairs = pairs.select(np.lexsort((pairs.left, -pairs.scores)))
        left_unmatched, right_unmatched = left_capacities.copy(), right_capacities.copy()
        match_counts = assign_greedily(*pairs[:2], left_unmatched, right_unmatched)
        is_acceptable = _raise_cutoffs(searcher.cutoffs, pairs, match_counts, right_unmatched)
        pairs, match_counts = pairs.select(is_acceptable), match_counts[is_acceptable]
        queries = np.flatnonzero((left_unmatched > 0) & ~is_exhausted)
        k = min(_K_GROWTH_FACTOR * k, _MAX_K)
    return pairs, match_counts


def _raise_cutoffs(
    cutoffs: Cutoffs, pairs: ScoredPairs, match_counts: Ints, right_unmatched: Ints
) -> Flags:
    """Set each full right group's cutoff to its worst match; return the pairs that still pass.

    More pairs can only improve a right group's matches, so a pair that fails is never needed.
    """
    last_matches = np.zeros(len(right_unmatched), np.int64)
    matched = np.flatnonzero(match_counts)
    np.maximum.at(last_matches, pairs.right[matched], matched)
    is_full = right_unmatched[pairs.right] == 0
    distances = np.arange(len(pairs.left)) - last_matches[pairs.right]
    worst_matches = pairs.select(is_full & (distances == 0))
    cutoffs.scores[worst_matches.right] = worst_matches.scores
    cutoffs.query_labels[worst_matches.right] = worst_matches.left
    is_acceptable: Flags = ~is_full | (distances <= 0)
    return is_acceptable


def _find_equal_texts(left: TextGroups, right: TextGroups) -> ScoredPairs:
    _, left_groups, right_groups = np.intersect1d(
        left.text_ids, right.text_ids, assume_unique=True, return_indices=True
    )
    return ScoredPairs(left_groups, right_groups, np.ones(len(left_groups)))


def _number_within_runs(values: Ints) -> Ints:
    """Return each element's offset in its run of equal `values`."""
    starts = find_run_starts(values)
    return np.arange(len(values)) - np.repeat(starts, np.diff(starts, append=len(values)))


def _expand_right_groups(pairs: ScoredPairs, right: TextGroups, row_counts: Ints) -> ScoredPairs:
    """Replace each pair by one for each of the first `row_counts` rows of its right group."""
    pair_indices = np.repeat(np.arange(len(row_counts)), row_counts)
    pairs = pairs.select(pair_indices)
    offsets = right.starts[pairs.right] + _number_within_runs(pair_indices)
    return pairs._replace(right=right.rows[offsets])


def _allocate_rows(groups: TextGroups, group_numbers: Ints) -> Ints:
    """Return a different row of its group for each of `group_numbers`, the earliest first."""
    order = np.argsort(group_numbers, kind="stable")
    rows = np.empty(len(order), np.int64)
    sorted_numbers = group_numbers[order]
    rows[order] = groups.rows[groups.starts[sorted_numbers] + _number_within_runs(sorted_numbers)]
    return rows
