"""Exact scores for a query with so many features that a hash set of them would take gigabytes.

The query is sorted in place instead, and stored features are looked up by binary search.
"""

import numpy as np

from lshdb.common.arrays import Floats, Ints, Ragged, Words
from lshdb.common.kernel_abi import BASE_ROW, COUNTERS, RERANKED, RERANKED_BYTES, VALUES
from lshdb.common.search_types import Matches, SearchParameters
from lshdb.kernels.sets import distinct
from lshdb.kernels.sets.candidate_rows import ProbeFields, collect_rows
from lshdb.kernels.sets.features import Tokeniser
from lshdb.kernels.storage.records import measure_records
from lshdb.kinds.large_values import split_within_limit

_LOOKUP_CHUNK = 1 << 18


def _sort_distinct(features: Words) -> Words:
    """Sort `features` in place, and return the slice that holds each feature once."""
    features.sort()
    return features[: distinct.remove_adjacent_duplicates(features)]


def _count_overlaps(query: Words, stored: Ragged) -> tuple[Ints, Ints]:
    """Return each stored item's overlap with the sorted `query`, and its distinct feature count."""
    if stored.row_count == 1:  # It may be large too, and sorted lookups stay in the cache.
        features = _sort_distinct(stored.data)
        starts = np.array([0, len(features)])
    else:
        features, starts = distinct.remove_batch_duplicates(*stored)
    overlaps = np.zeros(stored.row_count, np.int64)
    for start in range(0, len(features), _LOOKUP_CHUNK):
        chunk = features[start : start + _LOOKUP_CHUNK]
        shared = np.flatnonzero(query.take(query.searchsorted(chunk), mode="clip") == chunk)
        overlaps += np.diff(shared.searchsorted(starts - start))
    return overlaps, np.diff(starts)


def score_large_query(
    segments: Ints, tokeniser: Tokeniser, query: Words, global_rows: Ints, is_containment: bool
) -> Floats:
    """Return the score of each of `global_rows`. This overwrites the features in `query`."""
    query = _sort_distinct(query)
    scores = np.empty(len(global_rows))
    for start, end in split_within_limit(measure_records(segments, VALUES, global_rows)):
        overlaps, sizes = _count_overlaps(
            query, Ragged(*distinct.read_features(segments, global_rows[start:end], tokeniser))
        )
        scores[start:end] = overlaps / (len(query) + (0 if is_containment else sizes - overlaps))
    return scores


def search_large_query(
    segments: Ints,
    auxiliary: Ints,
    tokeniser: Tokeniser,
    query: Words,
    probe: ProbeFields,
    parameters: SearchParameters,
) -> Matches:
    """Return the matches of one query among the rows in its buckets."""
    counts = np.zeros(len(COUNTERS), np.int64)
    candidates = [
        base_row + collect_rows(segments, auxiliary, segment, probe, 0, counts)
        for segment, base_row in enumerate(segments[:, BASE_ROW])
    ]
    global_rows = np.sort(np.concatenate([np.empty(0, np.int64), *candidates]))
    scores = score_large_query(segments, tokeniser, query, global_rows, bool(parameters.measure))
    counts[RERANKED] = len(global_rows)
    counts[RERANKED_BYTES] = measure_records(segments, VALUES, global_rows).sum()
    order = np.argsort(-scores, kind="stable")
    order = order[scores[order] >= (parameters.threshold or 0.0)][: parameters.k]
    return Matches(np.array([0, len(order)]), global_rows[order], scores[order], counts)
