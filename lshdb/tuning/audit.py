"""Measuring an index's recall against an exact scan."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Flags, Ints, Ragged
from lshdb.common.kernel_abi import VALUES
from lshdb.common.search_types import Matches
from lshdb.common.spec import check_integer
from lshdb.common.thread_pool import map_ordered
from lshdb.errors import InvalidValueError
from lshdb.search.filters import Filter
from lshdb.search.searcher import Searcher
from lshdb.state.index_state import IndexState
from lshdb.tuning.recall_statistics import Audit, TruePairs, summarize_audit
from lshdb.tuning.sampling import increment_k_for_self_match, sample_live_rows, split_into_batches

# Without `sample`, rounds of queries continue until enough have a match or a limit is reached. The
# scan budget is in cost-model nanoseconds, not wall-clock time, so that an audit is deterministic.
_INITIAL_ROUND_SIZES, _ROUND_SIZE = (32, 256), 2000
_TARGET_MATCHED_QUERIES, _MAX_QUERIES, _MAX_SCAN_NANOSECONDS = 1000, 50_000, 5e9
_BATCH_PAIRS, _MAX_PAIRS = 1 << 20, 1 << 23


class _BatchResult(NamedTuple):
    pairs: TruePairs
    scan_nanoseconds: float


class _Auditor:
    def __init__(self, state: IndexState, where: Any, **search_options: Any) -> None:
        self.searcher = Searcher(state, where=where, **search_options)
        self.algorithm, self.parameters = self.searcher.algorithm, self.searcher.parameters
        self_match_parameters = increment_k_for_self_match(self.parameters)
        self._self_match_searcher = Searcher(
            state, where=where, **search_options | {"k": self_match_parameters.k}
        )
        self._exact_parameters = self_match_parameters._replace(recall=1.0)
        self._filtered_reader = (
            state.reader if where is None else Filter(where).restrict_reader(state.reader)
        )

    def audit_sample(self, count: int | None, seed: int) -> Iterator[_BatchResult]:
        global_rows = sample_live_rows(self.searcher.reader, count or _MAX_QUERIES, seed)
        query_count = matched_count = pair_count = 0
        round_nanoseconds: list[float] = []
        for round_size in chain(_INITIAL_ROUND_SIZES, repeat(_ROUND_SIZE)):
            row_count = min(
                self.algorithm.max_batch_rows,
                _BATCH_PAIRS * (query_count + 1) // (pair_count + 1) + 1,
            )
            round_rows = global_rows[query_count : query_count + round_size]
            batches = split_into_batches(self.searcher.reader, round_rows, row_count)
            round_nanoseconds.append(0.0)
            with closing(map_ordered(self._compare_stored_items, batches)) as results:
                for result in results:
                    matched_count += int(np.count_nonzero(result.pairs.match_counts))
                    pair_count += len(result.pairs.is_returned)
                    round_nanoseconds[-1] += result.scan_nanoseconds
                    yield result
            query_count += len(round_rows)
            is_complete = (
                matched_count >= _TARGET_MATCHED_QUERIES
                or pair_count >= _MAX_PAIRS
                or _is_scan_budget_spent(round_nanoseconds)
            )
            if query_count == len(global_rows) or (
                count is None and len(round_nanoseconds) > 1 and is_complete
            ):
                return

    def audit_queries(self, values: Any) -> Iterator[_BatchResult]:
        return map_ordered(self._compare_with_scan, self.searcher.encode_queries(values))

    def _compare_stored_items(self, global_rows: Ints) -> _BatchResult:
        values = self.searcher.reader.read_records(VALUES, global_rows)
        return self._compare_with_scan(self.algorithm.kind.convert_to_queries(values), global_rows)

    def _compare_with_scan(self, queries: Ragged, self_rows: Ints | None = None) -> _BatchResult:
        kind = self.algorithm.kind
        truth = kind.score_candidates(
            self._filtered_reader, kind.prepare_queries(queries), self._exact_parameters
        )
        if self_rows is None:
            self_rows = self._find_self_matches(truth)
        self._remove_self_matches(truth, self_rows)
        is_returned = np.zeros(len(truth.global_rows), np.bool_)
        # Only a stored item is searched with k + 1; for other queries that would inflate recall.
        for searcher, mask in (
            (self._self_match_searcher, self_rows >= 0),
            (self.searcher, self_rows < 0),
        ):
            if mask.any():
                returned = searcher.find_matches(queries.select_rows(mask))
                self._remove_self_matches(returned, self_rows[mask])
                is_returned |= _flag_returned_pairs(
                    truth, returned, np.flatnonzero(mask), self.searcher.reader.row_count
                )
        work = dict(zip(self.algorithm.counters, truth.counts.tolist(), strict=False))
        pairs = TruePairs(np.diff(truth.starts), truth.scores, is_returned)
        return _BatchResult(pairs, self.algorithm.costs.estimate_nanoseconds(work))

    def _find_self_matches(self, truth: Matches) -> Ints:
        """Return each query's first row with a perfect score, assumed to be itself, or -1."""
        self_rows = np.full(len(truth.starts) - 1, -1)
        matched = np.flatnonzero(np.diff(truth.starts))
        best = truth.starts[matched]
        perfect = np.abs(truth.scores[best] - self.algorithm.spec.best_score) <= 1e-12
        self_rows[matched[perfect]] = truth.global_rows[best[perfect]]
        return self_rows

    def _remove_self_matches(self, matches: Matches, self_rows: Ints) -> None:
        matches.apply_mask(matches.global_rows != self_rows[matches.get_query_indices()])
        if self.parameters.k:
            matches.keep_top_k(self.parameters.k)


def _is_scan_budget_spent(round_nanoseconds: list[float]) -> bool:
    """Test the scan budget. A scan whose cost ignores the batch size gets one full round."""
    is_flat = (
        len(round_nanoseconds) == len(_INITIAL_ROUND_SIZES)
        and round_nanoseconds[-1] <= 2 * round_nanoseconds[0]
    )
    return sum(round_nanoseconds) >= _MAX_SCAN_NANOSECONDS and not is_flat


def _flag_returned_pairs(
    truth: Matches, returned: Matches, query_indices: Ints, row_count: int
) -> Flags:
    """Flag the pairs of `truth` in `returned`, whose query `i` is `query_indices[i]` of `truth`.

    If k cuts through a tie, any item with the tied score counts as found.
    """
    returned_queries = query_indices[returned.get_query_indices()]
    true_pairs = truth.get_query_indices() * row_count + truth.global_rows
    returned_pairs = returned_queries * row_count + returned.global_rows
    is_returned = np.isin(true_pairs, returned_pairs)
    for extra in np.flatnonzero(~np.isin(returned_pairs, true_pairs)):
        start, end = truth.starts[returned_queries[extra] : returned_queries[extra] + 2]
        tied = (truth.scores[start:end] == returned.scores[extra]) & ~is_returned[start:end]
        is_returned[start + np.flatnonzero(tied)[:1]] = True
    return is_returned


def audit_index(
    state: IndexState,
    queries: Any,
    sample: int | None,
    seed: int,
    where: Any,
    **search_options: Any,
) -> Audit:
    auditor = _Auditor(state, where, **search_options)
    seed = check_integer("seed", seed, 0)
    if queries is None:
        count = None if sample is None else check_integer("sample", sample, 1)
        results = list(auditor.audit_sample(count, seed))
    elif sample is None:
        results = list(auditor.audit_queries(queries))
    else:
        raise InvalidValueError("queries and sample are mutually exclusive; give one of them")
    algorithm, sampled_from = auditor.algorithm, len(state) if queries is None else None
    batches = [result.pairs for result in results]
    return summarize_audit(
        batches, algorithm.spec, auditor.parameters, algorithm.guaranteed, sampled_from
    )
