"""A self-join that runs one search for each stored item. It works with any index algorithm."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from lshdb.common.arrays import Flags, Ints
from lshdb.common.kernel_abi import BASE_ROW, VALUES
from lshdb.common.thread_pool import get_thread_count, map_ordered
from lshdb.dedupe.base import MAX_MATCHES_PER_ITEM, SelfJoin
from lshdb.dedupe.match_graph import (
    BestMatches,
    Edges,
    apply_keep_first,
    count_matches,
    find_roots,
    union_trees,
)

# The limits on the queries of one step, and on the matches that it returns.
MAX_ITEMS_PER_STEP = 2048
MAX_MATCHES_PER_STEP = 1 << 20
# An item with this many matches is in a dense component, whose other edges are not needed.
DENSE_MATCH_COUNT = 64
_FIRST_STEP_ITEMS = 32


def _restrict_mask(mask: Flags, start_row: int, end_row: int) -> Flags:
    restricted = np.zeros_like(mask)
    restricted[start_row:end_row] = mask[start_row:end_row]
    return restricted


@dataclass(eq=False, repr=False)
class SearchJoin(SelfJoin):
    """In the edges that a step returns, `later` is the query row, even if it was inserted first."""

    def __post_init__(self) -> None:
        self._step_size = min(_FIRST_STEP_ITEMS, MAX_ITEMS_PER_STEP)

    def _search_rows(self, query_rows: Ints, target_mask: Flags, k: int | None) -> Edges:
        """Return the best `k` matches in `target_mask` for each of the ascending `query_rows`."""
        reader = self.reader.restrict_rows(target_mask)
        if not len(segment_indices := np.flatnonzero(reader.live_counts)):
            return Edges.concatenate()
        segment_range = slice(segment_indices[0], segment_indices[-1] + 1)
        base_row = reader.segment_table[segment_indices[0], BASE_ROW]
        reader = reader.select_segments(segment_range)

        def search_chunk(chunk: Ints) -> Edges:
            queries = self.algorithm.kind.convert_to_queries(
                self.reader.read_records(VALUES, chunk)
            )
            matches = self.algorithm.search(reader, queries, self.parameters._replace(k=k))
            return Edges(
                chunk[matches.get_query_indices()], base_row + matches.global_rows, matches.scores
            )

        batch_size = min(
            self.algorithm.max_batch_rows, max(8, -(-len(query_rows) // get_thread_count()))
        )
        chunks = (
            query_rows[start_row : start_row + batch_size]
            for start_row in range(0, len(query_rows), batch_size)
        )
        with closing(map_ordered(search_chunk, chunks)) as results:
            return Edges.concatenate(results)

    def _run_step(
        self, query_rows: Ints, get_target_mask: Callable[[Ints], Flags]
    ) -> tuple[Ints, Edges]:
        """Return the longest prefix of `query_rows` that fits in a step, and all its matches."""
        while True:
            step_rows = query_rows[: self._step_size]
            k = max(1, MAX_MATCHES_PER_STEP // len(step_rows)) if len(step_rows) > 1 else None
            edges = self._search_rows(step_rows, get_target_mask(step_rows), k)
            if count_matches(step_rows, edges.later).max() != k:
                break
            self._step_size = max(1, len(step_rows) // 8)
        if len(edges.later) < MAX_MATCHES_PER_STEP // 4:
            self._step_size = min(2 * self._step_size, MAX_ITEMS_PER_STEP)
        return step_rows, edges

    def iter_pairs(self) -> Iterator[Edges]:
        live_mask = self.reader.get_global_live_mask()
        query_rows = np.flatnonzero(live_mask)
        while len(query_rows):
            step_rows, edges = self._run_step(
                query_rows, lambda step_rows: _restrict_mask(live_mask, 0, step_rows[-1])
            )
            query_rows = query_rows[len(step_rows) :]
            yield edges.select(edges.earlier < edges.later)

    def _iter_stored_matches(self, query_rows: Ints, stored_mask: Flags) -> Iterator[Edges]:
        """Yield the best stored matches of each query row.

        A query is first run against a sample of the dense clusters found so far, which is enough if
        it gives `MAX_MATCHES_PER_ITEM` matches.
        """
        sample_mask, batch_size = np.zeros_like(stored_mask), self._step_size
        while len(step_rows := query_rows[:batch_size]):
            query_rows = query_rows[batch_size:]
            batch_size = min(2 * batch_size, MAX_ITEMS_PER_STEP)
            if sample_mask.any():
                edges = self._search_rows(step_rows, sample_mask, MAX_MATCHES_PER_ITEM)
                finished_rows = step_rows[
                    count_matches(step_rows, edges.later) == MAX_MATCHES_PER_ITEM
                ]
                yield edges.select(np.isin(edges.later, finished_rows))
                step_rows = np.setdiff1d(step_rows, finished_rows, assume_unique=True)
            edges = self._search_rows(step_rows, stored_mask, MAX_MATCHES_PER_ITEM)
            yield edges
            # One query's matches become its cluster's sample; later steps sample other clusters.
            dense = step_rows[count_matches(step_rows, edges.later) == MAX_MATCHES_PER_ITEM]
            sample_mask[edges.earlier[np.isin(edges.later, dense[:1])]] = True

    def find_duplicates(self) -> Edges:
        """Each kept row searches for the later rows that it drops; dropped rows never search."""
        live_mask = self.reader.get_global_live_mask()
        start_row, hidden_rows = self.probe_rows or (0, np.empty(0, np.int64))
        query_rows = start_row + np.flatnonzero(live_mask[start_row:])
        best_matches = BestMatches(len(live_mask), self.algorithm.spec.is_distance)
        dropped = np.zeros(len(live_mask), np.bool_)
        if start_row:
            stored_mask = _restrict_mask(live_mask, 0, start_row)
            for edges in self._iter_stored_matches(query_rows, stored_mask):
                dropped[edges.later] = True
                best_matches.add_edges(edges)
        query_rows = np.setdiff1d(query_rows, hidden_rows, assume_unique=True)
        while len(query_rows := query_rows[~dropped[query_rows]]):
            step_rows, results = self._run_step(
                query_rows,
                lambda step_rows: _restrict_mask(live_mask, step_rows[0] + 1, len(live_mask)),
            )
            query_rows = query_rows[len(step_rows) :]
            edges = Edges(results.earlier, results.later, results.scores)
            edges = edges.select(edges.earlier < edges.later).sort_by_rank(
                self.algorithm.spec.is_distance
            )
            best_matches.add_edges(
                edges.select(apply_keep_first(edges.later, edges.earlier, dropped))
            )
        return best_matches.get_edges()

    def find_components(self) -> tuple[Ints, Ints]:
        # Each edge is found from the end that leaves `is_pending` first.
        is_pending = self.reader.get_global_live_mask()
        parents = np.arange(len(is_pending))
        batch_size = _FIRST_STEP_ITEMS
        while len(step_rows := np.flatnonzero(is_pending)[-batch_size:]):
            edges = self._search_rows(step_rows, is_pending, DENSE_MATCH_COUNT)
            union_trees(parents, edges.later, edges.earlier)
            dense = count_matches(step_rows, edges.later) == DENSE_MATCH_COUNT
            is_pending[step_rows[~dense]] = False
            for seed in step_rows[dense].tolist():
                if is_pending[seed]:
                    self._expand_component(seed, is_pending, parents)
            batch_size = (
                max(1, batch_size // 2) if dense.any() else min(2 * batch_size, MAX_ITEMS_PER_STEP)
            )
        return np.arange(len(parents)), find_roots(parents)

    def _expand_component(self, seed: int, is_pending: Flags, parents: Ints) -> None:
        """Search breadth-first from `seed`. A row leaves `is_pending` when it is first found."""
        is_pending[seed] = False
        frontier = np.array([seed])
        batch_size = 1
        while len(step_rows := np.sort(frontier[:batch_size])):
            k = max(1, MAX_MATCHES_PER_STEP // len(step_rows))
            edges = self._search_rows(step_rows, is_pending, k)
            union_trees(parents, edges.later, edges.earlier)
            found_rows = np.unique(edges.earlier)
            is_pending[found_rows] = False
            unfinished_rows = step_rows[count_matches(step_rows, edges.later) == k]
            frontier = np.concatenate((frontier[batch_size:], unfinished_rows, found_rows))
            batch_size = min(4 * batch_size, MAX_ITEMS_PER_STEP)
