"""The exact Jaccard similarity of chosen pairs of sets."""

import numpy as np

from lshdb.common.arrays import Floats, Ints, Words
from lshdb.kernels.runtime.jit import kernel, leaf
from lshdb.kernels.runtime.memory import u64
from lshdb.kernels.sets.jaccard import build_query_set, compute_similarity


@leaf
def _copy_if_different(
    features: Words, starts: Ints, item: int, other_item: int, copy: Words
) -> int:
    """Copy the features of `other_item` and return their count; 0 if they equal those of `item`."""
    start, count = starts[other_item], starts[other_item + 1] - starts[other_item]
    has_other_length = count != starts[item + 1] - starts[item]
    reference_start, difference = start if has_other_length else starts[item], u64(has_other_length)
    for index in range(count):
        copy[index] = feature = features[u64(start + index)]
        difference |= feature ^ features[u64(reference_start + index)]
    return count if difference else 0


@kernel
def score_pairs(features: Words, starts: Ints, a: Ints, b: Ints, threshold: float) -> Floats:
    """Return each pair's score, or NaN below `threshold`. Equal `a` should be adjacent."""
    scores, max_length = np.empty(len(a), np.float64), 0
    for item in range(len(starts) - 1):
        max_length = max(max_length, starts[item + 1] - starts[item])
    copy = np.empty(max_length, np.uint64)
    hashed_item, query = -1, (np.empty(0, np.uint64), np.empty(0, np.uint32), 0)
    for pair in range(len(a)):
        count = _copy_if_different(features, starts, a[pair], b[pair], copy)
        if not count:
            scores[pair] = 1.0
            continue
        if hashed_item != a[pair]:
            hashed_item = a[pair]
            query = build_query_set(features[starts[hashed_item] : starts[hashed_item + 1]])
        score = compute_similarity(query, pair + 1, copy[:count], threshold)
        scores[pair] = score if score >= threshold else np.nan
    return scores
