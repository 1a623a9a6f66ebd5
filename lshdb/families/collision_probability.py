"""The collision probabilities of the built-in families. Importing this does not load numba."""

from collections.abc import Callable
from functools import partial

from lshdb.common.spec import Spec
from lshdb.families import find_family
from lshdb.families.banded_lsh import Family
from lshdb.families.random_projection.probabilities import (
    compute_pstable_probability,
    compute_simhash_probability,
)


def compute_jaccard_probability(spec: Spec, score: float) -> float:
    """A MinHash or a consistent weighted sample collides with probability equal to the score."""
    return score


def compute_bit_sampling_probability(spec: Spec, score: float) -> float:
    """The probability that a random bit is equal in two codes at Hamming distance `score`."""
    return max(0.0, 1 - score / (spec.bits or 1))


# By kind and family.
_FORMULAS: dict[tuple[str, str], Callable[[Spec, float], float]] = {
    ("text", "minhash"): compute_jaccard_probability,
    ("set", "minhash"): compute_jaccard_probability,
    ("weighted", "cws"): compute_jaccard_probability,
    ("cosine", "simhash"): lambda _, score: compute_simhash_probability(score),
    ("euclidean", "pstable"): lambda _, score: compute_pstable_probability(score),
    ("hamming", "bitsampling"): compute_bit_sampling_probability,
}
# These size their tables for each segment, or probe as many buckets as each query needs.
_ADAPTIVE_FAMILIES = ("simhash", "pstable", "learned", "bitsampling")


def get_collision_function(spec: Spec) -> Callable[[float], float] | None:
    """Return the function from a score to the probability that one hash collides.

    Returns None if the family's buckets are not random.
    """
    if formula := _FORMULAS.get((spec.kind, spec.family)):
        return partial(formula, spec)
    algorithm = find_family(spec)
    if issubclass(algorithm, Family) and algorithm.guaranteed:
        return partial(algorithm.collision_probability, spec)
    return None


def has_fixed_curve(spec: Spec) -> bool:
    """Return whether `spec.rows` and `spec.tables` determine the S-curve of queries."""
    return spec.family not in _ADAPTIVE_FAMILIES and bool(spec.rows and spec.tables)
