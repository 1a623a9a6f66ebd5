"""The probabilities that hashes collide, and that the sketch filters reject a match."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from lshdb.common.arrays import Floats

_ANGLES = np.linspace(0, np.pi, 361)


def compute_simhash_probability(cosine: float) -> float:
    """Return the probability that a Gaussian projection has the same sign for two vectors."""
    return 1 - math.acos(cosine) / math.pi


def compute_pstable_probability(distance: float) -> float:
    """Return the probability that a shifted Gaussian projection puts two points in one cell.

    `distance` is in cell widths.
    """
    deviation = min(max(distance, 1e-100), 1e100)
    within_width = math.erf(1 / (deviation * math.sqrt(2)))
    return within_width + deviation * math.sqrt(2 / math.pi) * math.expm1(-0.5 / deviation**2)


@lru_cache(maxsize=256)
def compute_jl_factor(sketch_size: int, miss_probability: float) -> float:
    """Return the factor on a squared distance that its JL sketch exceeds with `miss_probability`.

    The factor is chi-squared with `sketch_size` degrees of freedom, which must be even.
    """
    low, high = 0.0, 1000.0
    for _ in range(40):
        half = (low + high) / 4
        tail = math.exp(-half) * sum(half**n / math.factorial(n) for n in range(sketch_size // 2))
        low, high = (2 * half, high) if tail > miss_probability else (low, 2 * half)
    return high


def _compute_mismatch_probabilities(min_projection: float) -> Floats:
    """By angle, the probability of opposite signs if the query projects beyond `min_projection`.

    This is Craig's integral over a wedge of the Gaussian plane; with no minimum it is angle / π.
    """
    midpoints = (_ANGLES[1:] + _ANGLES[:-1]) / 2
    integrals = np.cumsum(np.exp(-0.5 * (min_projection / np.sin(midpoints)) ** 2))
    return np.concatenate(([0], integrals / integrals[-1]))


@lru_cache(maxsize=32)
def compute_mismatch_tails(plane_count: int, read_count: int) -> Floats:
    """`[angle, n]`: the probability of at least n mismatches on a query's `read_count` best planes.

    Given the greatest projection that is not read, the greater ones are independent, so the count
    is binomial. The Gaussian tail beyond that projection is Beta(read + 1, planes - read).
    """
    mean = (read_count + 1) / (plane_count + 1)
    tails = mean + math.sqrt(mean * (1 - mean) / (plane_count + 2)) * np.arange(-6, 8)
    tails = tails[(tails > 0) & (tails < 1)]
    weights = np.exp(
        read_count * np.log(tails / mean)
        + (plane_count - read_count - 1) * np.log((1 - tails) / (1 - mean))
    )
    counts = np.arange(read_count + 1)
    log_binomials = np.log([float(math.comb(read_count, n)) for n in range(read_count + 1)])
    masses = np.zeros((len(_ANGLES), read_count + 1))
    for tail, weight in zip(tails, weights / weights.sum(), strict=True):
        mismatch = _compute_mismatch_probabilities(-NormalDist().inv_cdf(tail / 2))
        mismatch = np.clip(mismatch, 1e-18, 1 - 1e-15)[:, None]
        logs = log_binomials + counts * np.log(mismatch) + counts[::-1] * np.log1p(-mismatch)
        masses += weight * np.exp(np.maximum(logs, -100))
    return np.cumsum(masses[:, ::-1], axis=1)[:, ::-1]


@lru_cache(maxsize=256)
def compute_cosine_bounds(plane_count: int, read_count: int, miss_probability: float) -> Floats:
    """By count below 256, a bound on the cosine that fails with at most `miss_probability`."""
    angle_counts = (compute_mismatch_tails(plane_count, read_count) <= miss_probability).sum(axis=0)
    return np.pad(np.cos(_ANGLES[np.maximum(angle_counts - 1, 0)]), (0, 255 - read_count), "edge")
