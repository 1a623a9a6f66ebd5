"""The metrics: their exact scores, and their mapping to one distance for pruning.

A vector's *point* is the vector itself, or under cosine the vector scaled to length 1. Searches
prune by a *pruning distance*, which falls as the score improves. It is the squared distance
between two points, or under the dot product -2 times that product.
"""

import math
from typing import Any, Final, Literal, NamedTuple

import numpy as np

from lshdb.common.arrays import Vectors
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.lanes import (
    compare_greater_equal,
    maximum,
    multiply_add,
    reduce_add,
    splat,
)
from lshdb.kernels.runtime.memory import get_array_address, prefetch
from lshdb.kernels.vectors.coordinates import QUERY_ITEMSIZE, REGISTER_LANES, load_wide_coordinates

# Not an enum, for which numba's dispatcher takes a slow path on every call.
type Metric = Literal[0, 1, 2]
EUCLIDEAN: Final = 0
COSINE: Final = 1
DOT: Final = 2


class Query(NamedTuple):
    """One query and its heap. It holds addresses, so that passing it counts no references."""

    vector: int
    dim: int
    squared_norm: float
    norm: float
    metric: Metric
    #: That of the stored vectors.
    itemsize: int
    heap_rows: int
    heap_scores: int
    k: int
    counts: int


@inlined
def get_score_sign(metric: Metric) -> int:
    """Return 1 if higher scores are better, else -1."""
    return -1 if metric == EUCLIDEAN else 1


@inlined
def convert_to_distance(metric: Metric, score: float) -> float:
    """Return an upper bound on the pruning distance of any item whose score is no worse."""
    if metric == COSINE:
        return 2 - 2 * score + 1e-12
    if metric == DOT:
        return -2 * score * (1 - 1e-12 if score > 0 else 1 + 1e-12)
    return score * score * (1 + 1e-12)


@helper
def compute_squared_norm(vector: int, itemsize: int, dim: int) -> float:
    sums = splat(0.0, 16)
    for first in range(0, dim, 16):
        values = load_wide_coordinates(vector, itemsize, first, dim)
        sums = multiply_add(values, values, sums)
    return float(reduce_add(sums))


@inlined
def accumulate_terms(query_values: Any, item_values: Any, metric: Metric, sums: Any) -> Any:
    """Add to `sums`: the dot products, and the squares of the item or of the difference."""
    dots, squares = sums
    if metric == EUCLIDEAN:
        differences = query_values - item_values
        return dots, multiply_add(differences, differences, squares)
    return (
        multiply_add(query_values, item_values, dots),
        multiply_add(item_values, item_values, squares),
    )


@helper
def compute_score(query: Query, vector: int, next_vector: int) -> float:
    """Return the exact score of a stored vector. Swapping the two gives the same bits.

    In float64, no product of float32 values is rounded or overflows. Prefetches `next_vector`.
    """
    dots = squares = splat(0.0, 16)
    for first in range(0, query.dim, 16):
        prefetch(next_vector + query.itemsize * first)
        query_values = load_wide_coordinates(query.vector, QUERY_ITEMSIZE, first, query.dim)
        item_values = load_wide_coordinates(vector, query.itemsize, first, query.dim)
        dots, squares = accumulate_terms(query_values, item_values, query.metric, (dots, squares))
    if query.metric == EUCLIDEAN:
        return math.sqrt(reduce_add(squares))
    dot = float(reduce_add(dots))
    if query.metric == DOT:
        return dot
    return min(max(dot / math.sqrt(query.squared_norm * reduce_add(squares)), -1.0), 1.0)


@inlined
def _get_float32_error(query: Query) -> float:
    """Return a bound on the relative rounding error of `accumulate_terms` in float32."""
    return (query.dim // REGISTER_LANES + 16) * 2.0**-23


@inlined
def compute_rejection_bound(query: Query, worst_score: float) -> float:
    """Return the `bound` of `reject_candidates`; NaN, which rejects nothing, at extreme scales."""
    error = _get_float32_error(query)
    if query.metric == EUCLIDEAN:
        return max(worst_score * worst_score * (1 + error), 1e-30) if worst_score < 1e18 else np.nan
    if not 1e-15 < query.norm < 1e15:
        return np.nan
    if query.metric == COSINE:
        return (worst_score - error) * abs(worst_score - error)
    return (worst_score - 1e-6 * abs(worst_score)) / query.norm


@inlined
def _square_with_sign(values: Any) -> Any:
    return values * maximum(values, splat(np.float32(0), 4) - values)


@inlined
def reject_candidates(query: Query, dots: Any, squares: Any, bound: Any) -> int:
    """Return a bit for each of four items whose float32 sums prove that it is no match."""
    if query.metric == EUCLIDEAN:
        return int(compare_greater_equal(squares, bound))
    dots = dots * splat(np.float32(1 / query.norm), 4)
    if query.metric == COSINE:
        rejected = compare_greater_equal(bound * squares, _square_with_sign(dots))
    else:
        squared_errors = squares * splat(np.float32(_get_float32_error(query) ** 2), 4)
        rejected = compare_greater_equal(_square_with_sign(bound - dots), squared_errors)
    # The error bound holds only if the sums neither overflow nor underflow.
    return int(
        rejected
        & compare_greater_equal(squares, splat(np.float32(1e-24), 4))
        & compare_greater_equal(splat(np.float32(1e30), 4), squares)
    )


@kernel
def find_invalid_row(vectors: Vectors, metric: Metric) -> int:
    """Return the first row that is not finite, or is zero under cosine; -1 if there is none."""
    dim = vectors.shape[1]
    for row in range(len(vectors)):
        vector = get_array_address(vectors) + 4 * dim * row
        squared_norm = compute_squared_norm(vector, QUERY_ITEMSIZE, dim)
        if not squared_norm < np.inf or (metric == COSINE and squared_norm == 0):
            return row
    return -1
