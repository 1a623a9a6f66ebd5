"""The S-curve of banded LSH, and the choice of `rows` and `tables` for a target recall."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lshdb.common import limits

# Stored items that a query typically has near it without matching, as (single-hash collision
# probability, count), and what checking one costs in units of hashing and probing one table.
_TYPICAL_NON_MATCHES = ((0.01, 2000), (0.1, 100), (0.3, 5), (0.5, 1))
_CANDIDATE_COST = 10
_HASH_COST = 1 / 32
# No banding reaches recall=1. Such an index scans, and has tables for queries with a lower recall.
_RECALL_OF_EXACT_INDEX = 0.99
_MAX_HASHES_PER_KEY = 256


class BandingParameters(NamedTuple):
    rows: int
    tables: int


def compute_hit_probability(collision_probability: float, rows: int, tables: int) -> float:
    """Return the probability that two values share a bucket in at least one table."""
    key_probability = collision_probability**rows
    return 1.0 if key_probability >= 1 else -math.expm1(tables * math.log1p(-key_probability))


def compute_hit_probabilities(collision_probabilities: Any, rows: int, tables: int) -> Any:
    """Return `compute_hit_probability` for each element of an array."""
    with np.errstate(divide="ignore"):
        return -np.expm1(tables * np.log1p(-(collision_probabilities**rows)))


def compute_min_tables(collision_probability: float, rows: int, recall: float) -> int:
    """Return the fewest tables that reach `recall` < 1; a count above the limit if none does."""
    key_probability = collision_probability**rows
    if key_probability >= 1:
        return 1
    if key_probability < 1e-12:
        return limits.TABLES + 1
    tables = max(1, math.ceil(math.log1p(-recall) / math.log1p(-key_probability)))
    # Searches test `compute_hit_probability`, and would scan if rounding left it just below.
    return tables + (compute_hit_probability(collision_probability, rows, tables) < recall)


def get_table_recall(recall: float) -> float:
    """Return the recall for which an index with this default `recall` sizes its tables."""
    return recall if recall < 1 else _RECALL_OF_EXACT_INDEX


def list_sufficient_bandings(
    collision_probability: float, recall: float
) -> list[BandingParameters]:
    """Return, by ascending `rows`, the fewest tables that reach `recall` within the limits."""
    bandings = [
        BandingParameters(key_length, compute_min_tables(collision_probability, key_length, recall))
        for key_length in range(1, _MAX_HASHES_PER_KEY + 1)
    ]
    return [
        banding
        for banding in bandings
        if banding.tables <= limits.TABLES and banding.rows * banding.tables <= limits.HASHES
    ]


def _estimate_typical_cost(banding: BandingParameters) -> float:
    candidate_count = sum(
        count * compute_hit_probability(probability, *banding)
        for probability, count in _TYPICAL_NON_MATCHES
    )
    return banding.tables * (1 + banding.rows * _HASH_COST) + _CANDIDATE_COST * candidate_count


def choose_cheapest_banding(bandings: Iterable[BandingParameters]) -> BandingParameters:
    """Return the banding with the lowest query cost on typical data; (1, 1) if there is none."""
    return min(bandings, key=_estimate_typical_cost, default=BandingParameters(1, 1))


def choose_banding(
    collision_probability: float, recall: float, rows: int | None = None, tables: int | None = None
) -> BandingParameters:
    """Choose whichever of `rows` and `tables` is None, to reach `recall` if possible."""
    recall = get_table_recall(recall)
    if rows:
        return BandingParameters(
            rows, tables or compute_min_tables(collision_probability, rows, recall)
        )
    if tables:
        choices = range(1, min(32, limits.HASHES // tables) + 1)
        sufficient_rows = [
            key_length
            for key_length in choices
            if compute_hit_probability(collision_probability, key_length, tables) >= recall
        ]
        return BandingParameters(max(sufficient_rows, default=1), tables)
    return choose_cheapest_banding(list_sufficient_bandings(collision_probability, recall))
