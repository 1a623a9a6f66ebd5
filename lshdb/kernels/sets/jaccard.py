"""The exact Jaccard similarity of a query, held in a hash set, and the features of an item."""

import numpy as np

from lshdb.common.arrays import Keys, Words
from lshdb.kernels.runtime.hashing import add_to_hash_set, create_hash_set, find_slot
from lshdb.kernels.runtime.jit import helper, inlined, leaf
from lshdb.kernels.runtime.memory import u64
from lshdb.kernels.sets.distinct import remove_duplicates

# Up to this many features, comparing all pairs is faster than building a hash set.
_MAX_PAIRWISE_FEATURES = 12

#: The slots of a hash set; for each slot, the last comparison that found it; and the set's size.
type QuerySet = tuple[Words, Keys, int]


@helper
def build_query_set(features: Words) -> QuerySet:
    slots = create_hash_set(len(features))
    size = 0
    for feature in features:
        size += add_to_hash_set(slots, feature)
    return slots, np.zeros(len(slots), np.uint32), size


@leaf
def _count_overlap(query: QuerySet, comparison_id: int, features: Words) -> tuple[int, int]:
    """Count the distinct `features` in `query`; move the others to the front and count them."""
    slots, last_comparisons, _ = query
    overlap = other_count = 0
    for feature in features:  # `other_count` never passes the read index.
        slot = u64(find_slot(slots, feature))
        is_shared = slots[slot] == feature
        overlap += is_shared & (last_comparisons[slot] != comparison_id)
        last_comparisons[slot] = comparison_id
        features[u64(other_count)] = feature
        other_count += not is_shared
    return overlap, other_count


@leaf
def _count_distinct_pairwise(features: Words, count: int) -> int:
    distinct_count = count
    for later in range(1, count):
        is_duplicate = False
        for earlier in range(later):
            is_duplicate |= features[earlier] == features[later]
        distinct_count -= is_duplicate
    return distinct_count


@inlined
def compute_similarity(
    query: QuerySet, comparison_id: int, features: Words, threshold: float
) -> float:
    """Return the Jaccard similarity, or possibly -1 if it is below `threshold`.

    `comparison_id` must be above 0 and new for this `query`. `features` is overwritten.
    """
    size = query[2]
    if len(features) / size < threshold:
        return -1.0
    overlap, other_count = _count_overlap(query, comparison_id, features)
    if overlap / size < threshold:
        return -1.0
    if other_count > _MAX_PAIRWISE_FEATURES:
        return overlap / (size + remove_duplicates(features[:other_count], features))
    return overlap / (size + _count_distinct_pairwise(features, other_count))
