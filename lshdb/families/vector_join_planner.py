"""Choosing the tables of a vector self-join for its threshold and recall.

Two directions at an angle θ differ in each sketch bit with probability θ / π. A table samples its
bits without replacement, so given the pair's mismatch count it collides with a hypergeometric
probability, independently of the other tables.
"""

import math
from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Bytes, Floats, Words
from lshdb.kernels.vectors.sketch_join import SKETCH_BITS

_MAX_TABLES = 400
_KEY_BITS = range(4, 65, 2)
# The fraction of the miss probability that the filter on the mismatch count may take.
_FILTER_FRACTION = 0.15
_SAMPLE_ROWS = 1024
_ANGLE_STEPS = 32
# Nanoseconds for one row in one table, and for comparing two sketches.
_POSTING_COST, _COMPARISON_COST = 25, 2
_COUNTS = np.arange(SKETCH_BITS + 1)
_LOG_BINOMIALS = np.log([float(math.comb(SKETCH_BITS, count)) for count in range(SKETCH_BITS + 1)])
# [key bits - 1, mismatch count]
_COLLISION_PROBABILITIES = np.cumprod(
    (SKETCH_BITS - _COUNTS - _COUNTS[:64, None]).clip(0) / (SKETCH_BITS - _COUNTS[:64, None]),
    axis=0,
)


class JoinTablePlan(NamedTuple):
    nanoseconds: float
    key_bits: int = 0
    table_count: int = 0


def sample_mismatch_counts(sketches: Words) -> Floats:
    """Return an estimate of the fraction of all pairs that have each mismatch count."""
    sample = sketches[:: -(-len(sketches) // _SAMPLE_ROWS)]
    first, second = np.triu_indices(len(sample), 1)
    counts = sum(np.bitwise_count(word[first] ^ word[second]).astype(int) for word in sample.T)
    return np.bincount(counts, minlength=len(_COUNTS)) / len(first)


def _compute_mismatch_masses(angle: float) -> Floats:
    """Return the probability of each mismatch count for two directions at `angle`."""
    mismatch = angle / math.pi
    logs = _LOG_BINOMIALS + _COUNTS * math.log(mismatch) + _COUNTS[::-1] * math.log1p(-mismatch)
    return np.asarray(np.exp(logs))


def compute_mismatch_limits(angles: Floats, recall: float) -> Bytes:
    """Return for each angle a mismatch count that is exceeded within the filter's miss budget."""
    grid = np.linspace(angles.min(), angles.max(), _ANGLE_STEPS)
    quantile = 1 - _FILTER_FRACTION * (1 - recall)
    limits = [_compute_mismatch_masses(angle).cumsum().searchsorted(quantile) for angle in grid]
    return np.array(limits, np.uint8)[grid.searchsorted(angles)]


def plan_tables(
    angle: float, recall: float, row_count: int, pair_fractions: Floats
) -> JoinTablePlan:
    """Return the cheapest tables that, with the filter, reach `recall` for pairs within `angle`."""
    masses = _compute_mismatch_masses(angle)
    is_likely = masses > 1e-15  # Counting the others as missed saves most of the arithmetic.
    table_recall = 1 - (1 - _FILTER_FRACTION) * (1 - recall)
    table_counts, best = np.arange(1, _MAX_TABLES + 1), JoinTablePlan(math.inf)
    for key_bits in _KEY_BITS:
        collisions = _COLLISION_PROBABILITIES[key_bits - 1]
        hits = 1 - (1 - collisions[is_likely]) ** table_counts[:, None]
        table_count = 1 + int((hits @ masses[is_likely]).searchsorted(table_recall))
        if table_count > _MAX_TABLES:
            break
        comparison_count = row_count**2 / 2 * float(collisions @ pair_fractions)
        cost = table_count * (_POSTING_COST * row_count + _COMPARISON_COST * comparison_count)
        best = min(best, JoinTablePlan(cost, key_bits, table_count))
    return best
