"""Collecting any number of matches with search kernels whose heaps have a fixed capacity."""

from collections.abc import Callable

import numpy as np

from lshdb.common.arrays import Ints, split_chunks
from lshdb.kernels.vectors.scoring import KernelResult

#: A search with a threshold starts with heaps of at most this size, and repeats if they fill up.
INITIAL_CAPACITY = 256
_GROWTH = 32
_MAX_HEAP_SLOTS = 1 << 22

#: Searches for the queries with these indices, using heaps of this capacity.
type SearchFunction = Callable[[Ints, int], KernelResult]


def complete_matches(
    search: SearchFunction, result: KernelResult, capacity: int, max_matches: int
) -> KernelResult:
    """Search again, with larger heaps, for the queries that filled theirs in `result`."""
    starts, global_rows, scores, counts, methods = result
    if capacity == max_matches or len(scores) < capacity:
        return result
    pending = np.flatnonzero(np.diff(starts) == capacity)
    if not len(pending):
        return result
    row_lists, score_lists = np.split(global_rows, starts[1:-1]), np.split(scores, starts[1:-1])
    while len(pending) and capacity < max_matches:
        capacity = min(_GROWTH * capacity, max_matches)
        step = max(1, _MAX_HEAP_SLOTS // capacity)
        for query_indices in split_chunks(pending, step):
            starts, global_rows, scores, new_counts, new_methods = search(query_indices, capacity)
            counts, methods = counts + new_counts, methods | new_methods
            for index, start, end in zip(query_indices, starts[:-1], starts[1:], strict=True):
                row_lists[index] = global_rows[start:end].copy()
                score_lists[index] = scores[start:end].copy()
        pending = pending[[len(row_lists[index]) == capacity for index in pending]]
    starts = np.cumsum([0, *map(len, row_lists)])
    return starts, np.concatenate(row_lists), np.concatenate(score_lists), counts, methods
