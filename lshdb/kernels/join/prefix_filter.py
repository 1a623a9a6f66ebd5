"""Exact prefix and bitmap filters for the sets in a hot bucket.

Let t be the threshold and |x| a set's total weight. Sets x and y match only if their overlap is at
least min_overlap(x) + min_overlap(y), where min_overlap(x) = |x| t / (1 + t).

Prefix filter: sort features by ascending frequency in the bucket. If x has the weight p before the
first feature that it shares with y, their overlap is at most |x| - p. So the overlap slack of x at
that feature, |x| - p - min_overlap(x), is at least min_overlap(y), and vice versa. A feature is
weak in x if the slack is below min_overlap(x); the first shared feature cannot be weak in both
sets. Because |y| ≥ t|x|, its slack is also at least t min_overlap(x).

Bitmap filter: each feature flips one bit of a sketch, so the Hamming distance of two sketches is at
most the size of the symmetric difference. For a match, that difference weighs at most |x| - 2
min_overlap(x) + |y| - 2 min_overlap(y).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Floats, Ints, Words
from lshdb.kernels.runtime.hashing import GOLDEN_RATIO
from lshdb.kernels.runtime.jit import inlined, kernel
from lshdb.kernels.runtime.memory import i64, u64
from lshdb.kernels.runtime.top_k import sort_top_k

SET_BOUNDS = np.dtype(
    [
        ("sketch_start", "i8"),
        ("sketch_words", "i8"),
        ("max_difference", "f8"),  # |x| - 2 min_overlap(x)
        ("min_weight", "f8"),
        ("min_overlap", "f8"),
        # The slack at the first frequent feature, or -1 if that cannot be the first shared one.
        ("overlap_slack", "f8"),
    ]
)
MAX_FEATURE_COUNT = 0xFFFF
_SKETCH_BITS_PER_FEATURE = 3


@inlined
def _hash_to_index(feature: int, size: int) -> int:
    """Return an index below `size`, which is a power of two."""
    return (feature * GOLDEN_RATIO >> u64(32)) & u64(size - 1)


@kernel
def count_features(features: Words, counts: NDArray[np.uint16]) -> None:
    """Count features by hash. Collisions only overcount, so a count of 1 is exact."""
    for feature in features:
        counter_index = _hash_to_index(feature, len(counts))
        counts[counter_index] += counts[counter_index] < MAX_FEATURE_COUNT


@kernel
def build_sketches(features: Words, starts: Ints) -> tuple[Words, Ints]:
    """Return the concatenated sketches, each a power of two of words, and their starts."""
    sketch_starts = np.zeros(len(starts), np.int64)
    for item in range(len(starts) - 1):
        word_count = 4
        while 64 * word_count < _SKETCH_BITS_PER_FEATURE * (starts[item + 1] - starts[item]):
            word_count *= 2
        sketch_starts[item + 1] = sketch_starts[item] + word_count
    sketches = np.zeros(sketch_starts[-1], np.uint64)
    for item in range(len(starts) - 1):
        first_word = sketch_starts[item]
        bit_count = 64 * (sketch_starts[item + 1] - sketch_starts[item])
        for index in range(starts[item], starts[item + 1]):
            bit = _hash_to_index(features[u64(index)], bit_count)
            sketches[u64(first_word) + (bit >> u64(6))] ^= u64(1) << (bit & u64(63))
    return sketches, sketch_starts


@kernel
def extract_prefixes(
    features: Words,
    weights: Floats,
    starts: Ints,
    counts: NDArray[np.uint16],
    max_rare_count: int,
    threshold: float,
) -> tuple[NDArray[Any], Words]:
    """Return each set's `SET_BOUNDS` without the sketch fields, and the rare prefix features.

    Those are the features that can be the first shared one and that occur in 2 to `max_rare_count`
    sets. Each is encoded as `key << 33 | set << 1 | is_weak`.
    """
    set_bounds = np.empty(len(starts) - 1, SET_BOUNDS)
    entries, entry_count = np.empty(len(features) + 1, np.uint64), 0
    rare_indices = np.empty(len(features) + 1, np.int64)
    sort_keys = np.empty(len(features) + 1, np.float64)
    for item in range(len(set_bounds)):
        total_weight = unique_weight = frequent_weight = 0.0
        rare_count, min_weight = 0, np.inf
        for index in range(starts[item], starts[item + 1]):
            feature, weight = features[u64(index)], weights[u64(index)]
            frequency = counts[_hash_to_index(feature, len(counts))]
            total_weight, min_weight = total_weight + weight, min(min_weight, weight)
            unique_weight += weight * (frequency == 1)
            frequent_weight += weight * (frequency > max_rare_count)
            rare_indices[u64(rare_count)] = index
            sort_keys[u64(rare_count)] = i64(frequency) << 31 | i64(feature >> u64(33))
            rare_count += (frequency > 1) & (frequency <= max_rare_count)
        min_overlap = total_weight * threshold / (1 + threshold)
        bounds = set_bounds[item]
        bounds.min_overlap = min_overlap
        bounds.max_difference = total_weight - 2 * min_overlap
        bounds.min_weight = min_weight
        bounds.overlap_slack = (
            frequent_weight - min_overlap
            if frequent_weight - min_overlap >= threshold * min_overlap
            else -1.0
        )
        overlap_slack = total_weight - unique_weight - min_overlap
        if rare_count and overlap_slack >= threshold * min_overlap:
            # Features that tie in this order have one key, so their own order does not matter.
            prefix_length = int(
                min((overlap_slack - threshold * min_overlap) / min_weight + 1, rare_count)
            )
            for rank in range(
                sort_top_k(rare_indices[:rare_count], sort_keys[:rare_count], prefix_length, -1)
            ):
                key = features[rare_indices[rank]] >> u64(33) << u64(33)
                entries[entry_count] = key | u64(2 * item + (overlap_slack < min_overlap))
                entry_count += overlap_slack >= threshold * min_overlap
                overlap_slack -= weights[rare_indices[rank]]
    return set_bounds, entries[:entry_count].copy()
