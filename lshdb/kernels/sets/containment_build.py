"""Building the inverted index that containment queries search.

A *stripe* inverts consecutive rows. Its postings are grouped by the first `depth` bits of their
feature, and its offsets give the start of each group, then the end of the last. A posting is
`feature << depth`, with the item's row in the stripe in the low bits. All 64 bits of a feature are
thus compared without reading an item. Within a group, rows ascend.
"""

from lshdb.common.arrays import Ints, Keys, Words
from lshdb.kernels.runtime.jit import kernel
from lshdb.kernels.runtime.memory import get_array_address, i64, prefetch, u64

_PREFETCH_DISTANCE = 32


@kernel
def count_groups(features: Words, depth: int, sizes: Keys) -> None:
    shift = u64(64 - depth)
    for feature in features:
        sizes[feature >> shift] += 1


@kernel
def fill_groups(
    features: Words, starts: Ints, first_row: int, depth: int, cursors: Keys, postings: Words
) -> None:
    """Write each item's postings at their groups' `cursors`, and advance those."""
    shift, last_index = u64(64 - depth), starts[-1] - 1
    for item in range(len(starts) - 1):
        for index in range(starts[item], starts[item + 1]):
            far_group = features[u64(min(index + 2 * _PREFETCH_DISTANCE, last_index))] >> shift
            prefetch(get_array_address(cursors) + 4 * i64(far_group))
            near_group = features[u64(min(index + _PREFETCH_DISTANCE, last_index))] >> shift
            prefetch(get_array_address(postings) + 8 * i64(cursors[near_group]))
            feature = features[u64(index)]
            postings[cursors[feature >> shift]] = feature << u64(depth) | u64(first_row + item)
            cursors[feature >> shift] += 1
