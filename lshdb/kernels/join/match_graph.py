"""Keep-first and union-find over edges between numbered items."""

import numpy as np

from lshdb.common.arrays import Bytes, Flags, Floats, Ints
from lshdb.common.kernel_abi import DROPPED, KEPT, UNDECIDED
from lshdb.kernels.runtime.jit import kernel, leaf
from lshdb.kernels.runtime.top_k import is_worse


@kernel
def update_item_status(later: Ints, earlier: Ints, statuses: Bytes) -> None:
    """Mark each item with an edge to a kept item as DROPPED. `later` is ascending.

    On entry an item is KEPT if these are all its edges, and UNDECIDED if more may follow.
    """
    for edge in range(len(later)):
        other = statuses[earlier[edge]]
        if other == KEPT:
            statuses[later[edge]] = DROPPED
        elif other == UNDECIDED and statuses[later[edge]] == KEPT:
            statuses[later[edge]] = UNDECIDED


@kernel
def update_best_edges(
    later: Ints,
    earlier: Ints,
    scores: Floats,
    sign: int,
    has_match: Flags,
    best_matches: Ints,
    best_scores: Floats,
) -> None:
    """Update each later item's best edge. `sign` is 1 for a similarity and -1 for a distance."""
    for edge, item in enumerate(later):
        other, score = earlier[edge], scores[edge]
        if not has_match[item] or is_worse(
            best_scores[item], best_matches[item], score, other, sign
        ):
            has_match[item], best_matches[item], best_scores[item] = True, other, score


@leaf
def find_root(parents: Ints, item: int) -> int:
    while parents[item] != item:
        parents[item] = parents[parents[item]]
        item = parents[item]
    return item


@kernel
def union_trees(parents: Ints, a: Ints, b: Ints) -> None:
    """Merge the trees of each `a[i]` and `b[i]`. A tree's root is its smallest member."""
    for edge in range(len(a)):
        first, second = find_root(parents, a[edge]), find_root(parents, b[edge])
        parents[max(first, second)] = min(first, second)


@kernel
def find_roots(parents: Ints) -> Ints:
    roots = np.empty(len(parents), np.int64)
    for item in range(len(parents)):
        roots[item] = find_root(parents, item)
    return roots
