"""Exact scores of pairs of stored vectors."""

import math

import numpy as np

from lshdb.common.arrays import Floats, Ints
from lshdb.common.kernel_abi import VALUES
from lshdb.kernels.runtime.jit import helper, kernel
from lshdb.kernels.runtime.lanes import convert_lanes, store_lanes
from lshdb.kernels.runtime.memory import get_array_address, i64, keep_alive, prefetch
from lshdb.kernels.storage.columns import get_record_address, split_global_row
from lshdb.kernels.vectors.coordinates import QUERY_ITEMSIZE, load_wide_coordinates
from lshdb.kernels.vectors.metrics import Query, compute_score, compute_squared_norm, get_score_sign
from lshdb.kernels.vectors.scoring import SearchOptions

_PREFETCH_PAIRS, _PREFETCH_BYTES = 4, 512


@helper
def _locate_vectors(segments: Ints, global_rows: Ints) -> Ints:
    vectors = np.empty(len(global_rows), np.int64)
    for index in range(len(global_rows)):
        segment, row = split_global_row(segments, global_rows[index])
        vectors[index] = get_record_address(segments[segment, VALUES], row)
    return vectors


@kernel
def score_pairs(segments: Ints, a: Ints, b: Ints, options: SearchOptions, dim: int) -> Floats:
    """Return the score of each pair of global rows, or NaN if it misses `options.threshold`."""
    metric, itemsize, sign = options.metric, options.itemsize, get_score_sign(options.metric)
    left, right = _locate_vectors(segments, a), _locate_vectors(segments, b)
    scores, coordinates = np.empty(len(a), np.float64), np.empty(dim + 16, np.float32)
    vector, squared_norm = get_array_address(coordinates), 0.0
    for index in range(len(a)):
        upcoming = min(index + _PREFETCH_PAIRS, len(a) - 1)
        for offset in range(0, min(itemsize * dim, _PREFETCH_BYTES), 64):
            prefetch(left[upcoming] + offset)
            prefetch(right[upcoming] + offset)
        if index == 0 or a[index] != a[index - 1]:
            for first in range(0, dim, 16):
                values = load_wide_coordinates(left[index], itemsize, first, dim)
                store_lanes(vector + 4 * first, convert_lanes(values, np.float32))
            squared_norm = compute_squared_norm(vector, QUERY_ITEMSIZE, dim)
        norm, no_heap = math.sqrt(squared_norm), i64(0)
        query = Query(
            vector, dim, squared_norm, norm, metric, itemsize, no_heap, no_heap, no_heap, no_heap
        )
        score = compute_score(query, right[index], right[index])
        scores[index] = score if sign * score >= sign * options.threshold else np.nan
    keep_alive(coordinates)
    return scores
