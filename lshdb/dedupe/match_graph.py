"""Keep-first and connected components over the graph of matching pairs, on plain arrays."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lshdb import kernels
from lshdb.common.arrays import Flags, Floats, Ints


class Edges(NamedTuple):
    """Pairs of rows that are within the threshold."""

    later: Ints
    earlier: Ints
    scores: Floats

    @classmethod
    def concatenate(cls, chunks: Iterable[Edges] = ()) -> Edges:
        empty = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float64)
        return cls(*map(np.concatenate, zip(empty, *chunks, strict=True)))

    def select(self, selection: Any) -> Edges:
        return Edges(self.later[selection], self.earlier[selection], self.scores[selection])

    def sort_by_rank(self, is_distance: bool) -> Edges:
        """Sort by `later`, then best score first, then by `earlier`."""
        sort_keys = self.scores if is_distance else -self.scores
        return self.select(np.lexsort((self.earlier, sort_keys, self.later)))


def find_run_starts(values: Ints) -> Ints:
    """Return the index at which each run of equal, non-negative `values` starts."""
    return np.flatnonzero(np.diff(values, prepend=-1))


def count_matches(items: Ints, later: Ints) -> Ints:
    """Return how often each of `items` occurs in `later`, which is ascending."""
    return later.searchsorted(items, "right") - later.searchsorted(items)


class BestMatches:
    """The best edge so far of each of `item_count` items; ties go to the earliest match."""

    def __init__(self, item_count: int, is_distance: bool) -> None:
        self._sign = -1 if is_distance else 1
        # `np.zeros` allocates pages only when they are written.
        self._has_match = np.zeros(item_count, np.bool_)
        self._earlier, self._scores = np.zeros(item_count, np.int64), np.zeros(item_count)

    def add_edges(self, edges: Edges) -> None:
        kernels.join.match_graph.update_best_edges(
            *edges, self._sign, self._has_match, self._earlier, self._scores
        )

    def get_edges(self) -> Edges:
        later = np.flatnonzero(self._has_match)
        return Edges(later, self._earlier[later], self._scores[later])


def apply_keep_first(later: Ints, earlier: Ints, dropped: Flags) -> Ints:
    """Set `dropped` for each item with an edge to a kept item; return its first such edge.

    `later` is ascending. Edges may come in several calls, but all edges of one item in the same
    call.
    """
    kernels.join.match_graph.update_item_status(later, earlier, dropped.view(np.uint8))
    kept_edges = np.flatnonzero(~dropped[earlier])
    return kept_edges[find_run_starts(later[kept_edges])]


def union_trees(parents: Ints, a: Ints, b: Ints) -> None:
    """Add the edges `(a[i], b[i])` to a union-find forest that began as `np.arange(n)`."""
    kernels.join.match_graph.union_trees(parents, a, b)


def find_roots(parents: Ints) -> Ints:
    """Return the smallest member of each item's tree."""
    return kernels.join.match_graph.find_roots(parents)


def label_components(a: Ints, b: Ints, item_count: int) -> Ints:
    """Return the smallest member of each item's connected component."""
    parents = np.arange(item_count)
    union_trees(parents, a, b)
    return find_roots(parents)
