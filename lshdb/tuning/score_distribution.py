"""The distribution of item scores for typical queries, and the work that it predicts.

Most candidates are the few items nearest a query, which a uniform sample would miss. So each query
is scanned against nested random subsets, each 8 times the previous one, and keeps its top k of
each. A kept item is weighted by the inverse sampling rate of the largest subset that kept it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import repeat
from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Floats, Ints, Ragged
from lshdb.common.banding import compute_hit_probabilities
from lshdb.common.search_types import Matches, SearchParameters
from lshdb.common.thread_pool import map_ordered
from lshdb.families.banded_lsh import Family
from lshdb.storage.multi_segment_reader import MultiSegmentReader

_TOP_K = 32
_SUBSET_GROWTH = 8
# Outliers in a small subset would bias the estimate, so each group of queries draws its own small
# subsets from the first subset that is larger than this.
_SMALL_SUBSET, _GROUP_QUERIES = 1024, 16
# Scanning stops after the first subset whose predicted time reaches this value.
_MAX_SCAN_NANOSECONDS = 1e9

type _Scan = tuple[MultiSegmentReader, Ragged]


class Queries(NamedTuple):
    """Encoded queries. If they are sampled items, `stored_rows` has their sample rows."""

    batches: Sequence[Ragged]
    stored_rows: Ints | None

    @property
    def query_count(self) -> int:
        return sum(batch.row_count for batch in self.batches)


class ScoreDistribution(NamedTuple):
    """Per query, `item_counts[i]` items score `scores[i]` and total `value_bytes[i]` bytes."""

    scores: Floats
    collision_probabilities: Floats
    item_counts: Floats
    value_bytes: Floats

    def predict_work(
        self, family: Family, parameters: SearchParameters, segment_count: int
    ) -> dict[str, float]:
        """Return the expected work counters of one query in a banded LSH family."""
        probabilities, postings = np.ones(len(self.scores)), 0.0
        if hashes_per_key := family.count_probed_hashes(parameters):
            probabilities = compute_hit_probabilities(
                self.collision_probabilities, hashes_per_key, family.tables
            )
            postings = family.tables * float(
                self.collision_probabilities**hashes_per_key @ self.item_counts
            )
        hits = candidates = float(probabilities @ self.item_counts)
        if (threshold := parameters.threshold) is not None:
            within = (
                self.scores <= threshold if family.spec.is_distance else self.scores >= threshold
            )
            hits = float(probabilities @ (self.item_counts * within))
        return {
            "buckets": family.tables * segment_count if hashes_per_key else 0,
            "postings": postings,
            "candidates": candidates,
            "reranked": candidates,
            "reranked_bytes": float(probabilities @ self.value_bytes),
            "hits": min(hits, parameters.k or np.inf),
        }


class FilterPassRate:
    """The fraction of false candidates that pass a family's exact filters, measured in trials.

    It falls as the tables return more of the index, because the added candidates are less similar.
    """

    def __init__(self, trials: Sequence[Mapping[str, float]], item_count: int) -> None:
        points = sorted(
            (
                math.log(false_count / item_count),
                max(0, work["reranked"] - work["hits"]) / false_count,
            )
            for work in trials
            if (false_count := work["candidates"] - work["hits"]) > 0
        )
        self._log_candidate_fractions, self._pass_rates = zip(*points or [(0, 1)], strict=True)

    def adjust_work(self, work: dict[str, float], item_count: int) -> dict[str, float]:
        """Scale the reranking counters of `work`, which assumes that no candidate is filtered."""
        if (false_count := work["candidates"] - work["hits"]) <= 0:
            return work
        pass_rate = np.interp(
            math.log(false_count / item_count), self._log_candidate_fractions, self._pass_rates
        )
        reranked_fraction = float(work["hits"] + pass_rate * false_count) / work["candidates"]
        return work | {
            name: reranked_fraction * work[name] for name in ("reranked", "reranked_bytes")
        }


def sample_score_distribution(
    reader: MultiSegmentReader, family: Family, queries: Queries, value_bytes: Ints, item_count: int
) -> ScoreDistribution:
    """`reader` is a sample of `item_count` items; `value_bytes` has the size of its values."""
    subset_sizes = [reader.row_count]
    while subset_sizes[0] > _TOP_K:
        subset_sizes.insert(0, max(_TOP_K, subset_sizes[0] // _SUBSET_GROWTH))
    # Each level has pairs, as `query * row_count + global_row`, with their scores and weights.
    levels: list[tuple[Ints, Floats, Floats]] = []
    for subset_size, scans in zip(
        subset_sizes, _plan_nested_scans(reader, queries, subset_sizes), strict=True
    ):
        pairs, scores, nanoseconds = _scan_top_k(family, scans, reader.row_count)
        levels.insert(0, (pairs, scores, np.full(len(pairs), item_count / subset_size)))
        if nanoseconds >= _MAX_SCAN_NANOSECONDS:
            break
    # Each stored query is among the items exactly once, with the best score if the kind has one.
    if queries.stored_rows is not None and math.isfinite(family.spec.best_score):
        pairs = np.arange(queries.query_count) * reader.row_count + queries.stored_rows
        levels.insert(0, (pairs, np.full(len(pairs), family.spec.best_score), np.ones(len(pairs))))
    pairs, scores, weights = map(np.concatenate, zip(*levels, strict=True))
    pairs, start = np.unique(pairs, return_index=True)
    scores, weights = scores[start], weights[start] / queries.query_count
    distinct, groups = np.unique(scores, return_inverse=True)
    collisions = [family.collision_probability(family.spec, score) for score in distinct.tolist()]
    amounts = weights, weights * value_bytes[pairs % reader.row_count]
    totals = (np.bincount(groups, amount).astype(np.float64) for amount in amounts)
    return ScoreDistribution(distinct, np.array(collisions), *totals)


def _plan_nested_scans(
    reader: MultiSegmentReader, queries: Queries, subset_sizes: list[int]
) -> Iterator[list[_Scan]]:
    """Yield the scans of each subset size. A query's subset contains its smaller subsets."""
    rng = np.random.default_rng(1)
    order = rng.permutation(reader.row_count)
    shared_size = next((size for size in subset_sizes if size > _SMALL_SUBSET), reader.row_count)
    groups = [
        (batch.slice_rows(start, start + _GROUP_QUERIES), rng.permutation(order[:shared_size]))
        for batch in queries.batches
        for start in range(0, batch.row_count, _GROUP_QUERIES)
    ]

    def restrict_reader(global_rows: Ints) -> MultiSegmentReader:
        flags = np.zeros(reader.row_count, np.bool_)
        flags[global_rows] = True
        return reader.restrict_rows(flags)

    for subset_size in subset_sizes:
        if subset_size < shared_size:
            yield [
                (restrict_reader(group_rows[:subset_size]), group) for group, group_rows in groups
            ]
        else:
            yield list(zip(repeat(restrict_reader(order[:subset_size])), queries.batches))


def _scan_top_k(family: Family, scans: list[_Scan], row_count: int) -> tuple[Ints, Floats, float]:
    """Return the top pairs of each query, their scores, and the predicted scan time."""

    def run_scan(scan: _Scan) -> Matches:
        reader, queries = scan[0], family.kind.prepare_queries(scan[1])
        return family.kind.score_candidates(reader, queries, SearchParameters(_TOP_K, None, 1.0))

    pairs, scores = [], []
    start, nanoseconds = 0, 0.0
    with closing(map_ordered(run_scan, scans)) as batches:
        for matches in batches:
            pairs.append((start + matches.get_query_indices()) * row_count + matches.global_rows)
            scores.append(matches.scores)
            start += len(matches.starts) - 1
            counts = zip(family.counters, matches.counts.tolist(), strict=False)
            nanoseconds += family.costs.estimate_nanoseconds(dict(counts))
    return np.concatenate(pairs), np.concatenate(scores), nanoseconds
