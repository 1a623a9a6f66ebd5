"""The recall of bit sampling, for each number of probe steps and for a sketch scan.

The tables of one *round* sample disjoint bits from one random permutation. So the numbers of a
pair's differing bits in each table are hypergeometric and negatively associated: the probability
that two groups of tables both miss the pair is at most the product of their miss probabilities.
"""

import functools
import math
from itertools import accumulate
from typing import Any

import numpy as np

from lshdb.common import limits
from lshdb.common.arrays import Floats, Ints

# Beyond this many flipped bits in a key, a scan is cheaper for a segment of any size.
_MAX_FLIPS = 5
# The number of tables whose joint probability is exact. Their combinations must fit a float64.
_MAX_JOINT_TABLES = 16
# For long codes, a sketch's limit is computed at this many distances and rounded up between them.
_LIMIT_POINTS = 256


@functools.cache
def _get_log_factorials() -> Floats:
    return np.cumsum(np.log(np.maximum(np.arange(limits.BITS + 1), 1)))


def _compute_log_binomial(n: Any, k: Any) -> Any:
    logs, clipped = _get_log_factorials(), np.clip(k, 0, n)
    return np.where(clipped == k, logs[n] - logs[clipped] - logs[n - clipped], -np.inf)


def _compute_hypergeometric_pmf(
    bits: int, sample_bits: int, distances: Ints, max_count: int
) -> Floats:
    """Return at `[i, n]` the probability that `n` sampled bits differ, given `distances[i]`."""
    differing, counts = distances[:, None], np.arange(max_count + 1)
    log_combinations = _compute_log_binomial(differing, counts)
    log_combinations += _compute_log_binomial(bits - differing, sample_bits - counts)
    probabilities: Floats = np.exp(log_combinations - _compute_log_binomial(bits, sample_bits))
    return probabilities


def compute_miss_probabilities(bits: int, key_bits: int, max_flips: int) -> Floats:
    """Return at `[f, d]` the probability that keys differ in `f` or more bits at distance `d`."""
    pmf = _compute_hypergeometric_pmf(bits, key_bits, np.arange(bits + 1), max_flips).T
    return np.clip(1 - np.cumsum(np.pad(pmf, ((1, 0), (0, 0))), axis=0), 0, 1)


def _compute_joint_miss_probabilities(key_bits: int, table_count: int, max_flips: int) -> Floats:
    """Return at `[steps, n]` the probability that disjoint tables all miss if `n` bits differ."""
    # Coefficient n of each polynomial counts the placements of n differing bits that are missed.
    binomials = np.array([math.comb(key_bits, n) for n in range(key_bits + 1)], np.float64)
    factors = (binomials * (np.arange(key_bits + 1) >= flips) for flips in range(max_flips + 3))
    powers = [
        list(accumulate([factor] * table_count, np.convolve, initial=np.ones(1)))
        for factor in factors
    ]
    steps = (divmod(step, table_count) for step in range((max_flips + 1) * table_count + 1))
    missed = [
        np.convolve(powers[flips + 1][table], powers[flips][table_count - table])
        for flips, table in steps
    ]
    probabilities: Floats = np.array(missed) / missed[0]
    return probabilities


def compute_probe_schedule(
    bits: int, key_bits: int, table_count: int, recall: float, reserved_miss: float = 0.0
) -> Floats:
    """Return `SearchPlan.probe_schedule`.

    Row `n` has the maximum distance that `n` steps find with `recall`, the maximum that they always
    find, and their recall at the former. `reserved_miss` is the miss probability of other filters.
    """
    max_flips, disjoint_count = min(key_bits, _MAX_FLIPS), min(table_count, bits // key_bits)
    steps = np.arange((max_flips + 1) * table_count + 1)
    flips, table = np.divmod(steps, table_count)
    joint_count = min(disjoint_count, _MAX_JOINT_TABLES)
    joint_bits = joint_count * key_bits
    table_miss = compute_miss_probabilities(bits, key_bits, max_flips)
    joint_miss = _compute_joint_miss_probabilities(key_bits, joint_count, max_flips)
    joint_miss = joint_miss[flips * joint_count + np.minimum(table, joint_count)]

    def compute_recalls(distances: Ints) -> Floats:
        pmf = _compute_hypergeometric_pmf(bits, joint_bits, distances, joint_bits)
        miss = (joint_miss * pmf).sum(axis=1)
        next_flips = np.minimum(flips + 1, max_flips + 1)
        miss *= table_miss[next_flips, distances] ** (table - joint_count).clip(0)
        miss *= table_miss[flips, distances] ** (table_count - table.clip(joint_count))
        recalls: Floats = 1 - reserved_miss - miss
        return recalls

    # The pigeonhole principle: to be missed, a pair needs a differing bit for each step of a round.
    exact = np.minimum(flips * disjoint_count + np.minimum(table, disjoint_count) - 1, bits)
    exact[steps > key_bits * table_count] = bits
    covered, recalls = exact.copy(), np.ones(len(steps))
    # Probes with 0 or 1 flips are so cheap that radii within their exact range stay exact.
    may_approximate = exact >= 2 * disjoint_count - 1
    for power in reversed(range(bits.bit_length() if recall < 1 else 0)):
        trial = np.minimum(covered + (1 << power), bits)
        trial_recalls = compute_recalls(trial)
        is_accepted = may_approximate & (trial_recalls >= recall) & (trial > covered)
        covered = np.where(is_accepted, trial, covered)
        recalls = np.where(is_accepted, trial_recalls, recalls)
    return np.stack([covered, exact, recalls], axis=1)


def compute_sketch_limits(bits: int, sketch_bits: int, miss_probability: float) -> Ints:
    """Return, for each distance, the `1 - miss_probability` quantile of the sketch's distance."""
    distances, step = np.arange(bits + 1), -(-bits // _LIMIT_POINTS)
    if not miss_probability:
        return distances
    points = np.minimum(np.arange(0, bits + step, step), bits)
    pmf = _compute_hypergeometric_pmf(bits, sketch_bits, points, sketch_bits)
    upper_tails = np.cumsum(pmf[:, ::-1], axis=1)
    # Limits must not decrease with distance: a top-k search has only an upper bound on it.
    quantiles: Ints = np.maximum.accumulate((upper_tails > miss_probability).sum(axis=1) - 1)
    return np.minimum(quantiles[-(-distances // step)], distances)
