"""A self-join whose candidates come from the stored posting lists, so nothing is hashed again.

It runs in rounds. Each item generates a few candidate pairs, which are scored in parallel. Later
rounds skip items that are already dropped or in the same component, so a bucket of n near-
duplicates needs about n comparisons.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lshdb import kernels
from lshdb.common.arrays import Flags, Ints
from lshdb.common.kernel_abi import DROPPED, KEPT, UNDECIDED
from lshdb.dedupe.base import MAX_MATCHES_PER_ITEM, SelfJoin
from lshdb.dedupe.candidate_lists import CandidateListBuilder, SharedBuckets, read_shared_buckets
from lshdb.dedupe.match_graph import BestMatches, Edges, find_roots, union_trees
from lshdb.dedupe.pair_scoring import score_pairs

# A round ends after this many candidate pairs, or after reading this many list entries.
MAX_PAIRS_PER_ROUND = 1 << 16
MAX_STEPS_PER_ROUND = 1 << 24
_QUOTA_GROWTH_FACTOR = 4
_NO_QUOTA = -1


@dataclass(eq=False, repr=False)
class BucketJoin(SelfJoin):
    #: As in `Probe`. With None, all items are in one bucket.
    ignored_bits: int | None

    def _build_lists(self, quota: int) -> Ints:
        """Build the candidate lists; return the items whose matches are requested."""
        reader, probe_rows = self.reader, self.probe_rows
        if self.ignored_bits is None:
            live_rows = np.flatnonzero(self.reader.get_global_live_mask()).astype(np.uint32)
            shared_buckets = SharedBuckets(live_rows, np.array([len(live_rows)]))
        else:
            first_segment = len(reader.segments) - 1 if probe_rows else 0
            shared_buckets = read_shared_buckets(
                reader, self.algorithm.tables, self.ignored_bits, first_segment
            )
        builder = CandidateListBuilder(reader, shared_buckets)
        self._global_rows, self._value_sizes = builder.global_rows, builder.value_sizes
        self._lists = builder.build_lists()
        # Prefix filtering an item costs about as much as scoring a pair, and near-duplicates do not
        # need it. So the filter is built only after this many pairs have missed the threshold.
        self.hot_item_count = builder.count_hot_items()
        self._failed_comparison_budget = (
            self.hot_item_count // 2 if self.algorithm.kind.scores_sets else 0
        )
        self._builder = builder if self._failed_comparison_budget else None
        item_count = len(self._global_rows)
        # The extra last node is the parent of the dropped and hidden items, which scans skip.
        self._parents = np.arange(item_count + 1)
        self._scan_state = kernels.join.candidate_pairs.ScanState(
            np.zeros(item_count, np.int64),
            np.full(item_count, quota),
            self._parents,
            np.zeros(len(self._lists.members), np.uint32),
            np.zeros(item_count + 1, np.int64),
        )
        if not probe_rows:
            return np.arange(item_count)
        self._parents[:item_count][np.isin(self._global_rows, probe_rows.hidden_rows)] = item_count
        return np.arange(self._global_rows.searchsorted(probe_rows.start_row), item_count)

    def _run_round(self, query_items: Ints) -> tuple[Edges, Ints, Flags]:
        """Return the new edges, the prefix of `query_items` scanned, and which are exhausted."""
        if self._builder and self._failed_comparison_budget <= 0:
            self._builder.apply_prefix_filter(self.algorithm.kind, self.parameters.threshold or 0.0)
            self._lists, self._builder = self._builder.build_lists(), None
            self._scan_state = self._scan_state._replace(
                skips=np.zeros(len(self._lists.members), np.uint32)
            )
        max_pairs = MAX_PAIRS_PER_ROUND
        if self._builder:
            max_pairs = min(max_pairs, len(self._global_rows) // 2 + 1)
        candidate_counts, earlier = kernels.join.candidate_pairs.generate_candidates(
            self._lists, self._scan_state, query_items, max_pairs, MAX_STEPS_PER_ROUND
        )
        scanned_items = query_items[: len(candidate_counts)]
        later = np.repeat(scanned_items, candidate_counts)
        is_exhausted = self._scan_state.cursors[scanned_items] == scanned_items
        self._scan_state.quotas[scanned_items[~is_exhausted]] *= _QUOTA_GROWTH_FACTOR
        global_rows = self._global_rows[later], self._global_rows[earlier]
        pair_sizes = self._value_sizes[later] + self._value_sizes[earlier]
        scores = score_pairs(
            self.algorithm.kind, self.reader, self.parameters, *global_rows, pair_sizes
        )
        is_failed = np.isnan(scores)
        self._failed_comparison_budget -= int(np.count_nonzero(is_failed))
        return Edges(later, earlier, scores).select(~is_failed), scanned_items, is_exhausted

    def _map_to_global_rows(self, edges: Edges) -> Edges:
        return Edges(self._global_rows[edges.later], self._global_rows[edges.earlier], edges.scores)

    def iter_pairs(self) -> Iterator[Edges]:
        query_items = self._build_lists(_NO_QUOTA)
        while len(query_items):
            edges, scanned_items, _ = self._run_round(query_items)
            query_items = query_items[len(scanned_items) :]
            yield self._map_to_global_rows(edges.sort_by_rank(self.algorithm.spec.is_distance))

    def find_duplicates(self) -> Edges:
        query_items = self._build_lists(1)
        item_count = len(self._global_rows)
        statuses = np.full(item_count, KEPT, np.uint8)
        statuses[query_items] = UNDECIDED
        best_matches = BestMatches(item_count, self.algorithm.spec.is_distance)
        match_counts = np.zeros(item_count, np.int64)
        pending_edges = Edges.concatenate()  # Edges whose earlier item is undecided.
        while len(query_items):
            new_edges, scanned_items, is_exhausted = self._run_round(query_items)
            statuses[scanned_items[is_exhausted & (statuses[scanned_items] == UNDECIDED)]] = KEPT
            edges = Edges.concatenate((pending_edges, new_edges))
            edges = edges.select(np.argsort(edges.later, kind="stable"))
            kernels.join.match_graph.update_item_status(edges.later, edges.earlier, statuses)
            self._parents[edges.later[statuses[edges.later] == DROPPED]] = item_count
            kept_edges = edges.select(statuses[edges.earlier] == KEPT)
            best_matches.add_edges(kept_edges)
            np.add.at(match_counts, kept_edges.later, 1)
            pending_edges = edges.select(statuses[edges.earlier] == UNDECIDED)
            is_done = (statuses[scanned_items] != UNDECIDED) & (
                is_exhausted | (match_counts[scanned_items] >= MAX_MATCHES_PER_ITEM)
            )
            query_items = np.concatenate(
                (scanned_items[~is_done], query_items[len(scanned_items) :])
            )
        return self._map_to_global_rows(best_matches.get_edges())

    def find_components(self) -> tuple[Ints, Ints]:
        query_items = self._build_lists(1)
        while len(query_items):
            edges, scanned_items, is_exhausted = self._run_round(query_items)
            union_trees(self._parents, edges.later, edges.earlier)
            query_items = np.concatenate(
                (scanned_items[~is_exhausted], query_items[len(scanned_items) :])
            )
        return self._global_rows, find_roots(self._parents)[:-1]
