"""The recall of an audit, with its confidence interval and its score bands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Flags, Floats, Ints
from lshdb.common.search_types import SearchParameters
from lshdb.common.spec import Spec

CONFIDENCE = 0.95
#: A recall is stated only if at least this many queries have a true match.
MIN_MATCHED_QUERIES = 20

_BAND_COUNT = 5


@dataclass(frozen=True)
class RecallCounts:
    """Of `pairs` true matches, which belong to `matched` queries, the index returned `found`.

    `recall` and its 95% confidence `interval` are None if too few queries have a match.
    """

    pairs: int
    found: int
    matched: int
    recall: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Band(RecallCounts):
    """The true matches with scores from `low` to `high`. An edge belongs to the better band."""

    low: float
    high: float


@dataclass(frozen=True)
class Audit(RecallCounts):
    """The result of `Index.audit`. `bands` run from the worst scores to the best."""

    queries: int
    promised: float
    guaranteed: bool
    bands: list[Band]

    @property
    def passed(self) -> bool | None:
        """False if the whole interval is under the promised recall; None if there is none."""
        return None if self.interval is None else self.interval[1] >= self.promised

    def __str__(self) -> str:
        if self.interval is None:
            return (
                f"too few true pairs to tell: {self.matched:,} of {self.queries:,} queries match "
                f"another item, and {MIN_MATCHED_QUERIES} must. Give queries that have matches, "
                "sample more, or loosen the threshold"
            )
        low, high = self.interval
        return (
            f"recall {self.recall:.4f} ({CONFIDENCE:.0%} interval {low:.4f} to {high:.4f}; "
            f"promised {self.promised:g}): found {self.found:,} of the {self.pairs:,} true pairs "
            f"of {self.queries:,} queries"
        )


class TruePairs(NamedTuple):
    """The true match count of each query; and each match's score, and whether it was returned."""

    match_counts: Ints
    scores: Floats
    is_returned: Flags


def compute_wilson_interval(proportion: float, trials: float) -> tuple[float, float]:
    z_squared_per_trial = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2 / trials
    half_width = math.sqrt(
        z_squared_per_trial * proportion * (1 - proportion) + z_squared_per_trial**2 / 4
    )
    low, high = (
        (proportion + z_squared_per_trial / 2 + side * half_width) / (1 + z_squared_per_trial)
        for side in (-1, 1)
    )
    return (low if proportion > 0 else 0.0), (high if proportion < 1 else 1.0)


def _count_recall(queries: Ints, is_returned: Flags, repeats: float) -> RecallCounts:
    """`queries` has each pair's query index; `repeats` is a pair's expected multiplicity."""
    match_counts = np.bincount(queries).astype(np.float64)
    pair_count, found_count = len(is_returned), int(np.count_nonzero(is_returned))
    matched_count = int(np.count_nonzero(match_counts))
    if matched_count < MIN_MATCHED_QUERIES:
        return RecallCounts(pair_count, found_count, matched_count, None, None)
    # The matches of one query may all be found or all be missed, so they count as one trial, with
    # the weight of their number (Kish's effective sample size).
    trials = float(match_counts.sum() ** 2 / (match_counts @ match_counts)) / repeats
    interval = compute_wilson_interval(recall := found_count / pair_count, trials)
    return RecallCounts(pair_count, found_count, matched_count, recall, interval)


def _choose_band_edges(scores: Floats, threshold: float | None, best: float) -> Floats:
    if threshold is None or math.isinf(threshold) or math.isinf(best):
        edges = np.unique(np.quantile(scores, np.linspace(0, 1, _BAND_COUNT + 1), method="nearest"))
    else:
        edges = np.unique([threshold, *np.linspace(threshold, best, _BAND_COUNT + 1)[1:].round(12)])
    return edges if len(edges) > 1 else edges.repeat(2)


def summarize_audit(
    batches: Sequence[TruePairs],
    spec: Spec,
    parameters: SearchParameters,
    guaranteed: bool,
    sampled_from: int | None,
) -> Audit:
    """`sampled_from` is the index's item count if the queries are stored items, else None."""
    empty = TruePairs(np.empty(0, np.int64), np.empty(0), np.empty(0, np.bool_))
    match_counts, scores, is_returned = map(np.concatenate, zip(empty, *batches, strict=True))
    query_indices = np.repeat(np.arange(len(match_counts)), match_counts)
    # A pair of stored items is counted twice if both items are sampled.
    repeats = 1 + (len(match_counts) / sampled_from if sampled_from else 0)
    bands = []
    if len(scores):
        edges = _choose_band_edges(scores, parameters.threshold, spec.best_score)
        band_indices = edges[1:-1].searchsorted(scores, "left" if spec.is_distance else "right")
        for band_index, (low, high) in enumerate(pairwise(edges.tolist())):
            in_band = band_indices == band_index
            counts = _count_recall(query_indices[in_band], is_returned[in_band], repeats)
            bands.append(Band(**vars(counts), low=low, high=high))
    return Audit(
        **vars(_count_recall(query_indices, is_returned, repeats)),
        queries=len(match_counts),
        promised=parameters.recall,
        guaranteed=guaranteed,
        bands=bands[::-1] if spec.is_distance else bands,
    )
