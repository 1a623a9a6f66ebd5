"""An exact scan that rejects most rows by their quantized vectors, for calibration.

Projection lengthens no distance, and a quantized vector stores a bound on its error. So two of them
give a lower bound on the distance between the original points. That excludes the dot product.
"""

from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Bytes, Ints
from lshdb.common.kernel_abi import VALUES
from lshdb.kernels.ivf.quantized_vectors import ERROR, Centroids, compute_four_distances, load_panel
from lshdb.kernels.runtime.jit import inlined, kernel
from lshdb.kernels.runtime.lanes import compare_greater_equal, splat
from lshdb.kernels.runtime.memory import count_trailing_zeros, get_array_address, keep_alive, u64
from lshdb.kernels.storage.columns import get_record_address
from lshdb.kernels.vectors.metrics import Query
from lshdb.kernels.vectors.projection import PANEL, get_row_address, load_float
from lshdb.kernels.vectors.scoring import (
    QueryBatch,
    get_search_radius,
    open_query,
    push_candidate,
    reopen_query,
)

# Scoring one pair by itself takes as long as this many do in a matrix product.
_PAIRS_PER_RERANK = 10
_WARM_UP_ROWS = 64


class QuantizedQueries(NamedTuple):
    vectors: Bytes
    interleaved: Centroids
    unit: float


@inlined
def get_radius_in_units(query: Query, unit: float, quantized_query: int) -> float:
    """Return the greatest distance from `quantized_query` to the projected vector of a match."""
    return float(np.sqrt(get_search_radius(query)) / unit + load_float(quantized_query + ERROR))


@kernel
def scan_quantized(
    batch: QueryBatch, queries: QuantizedQueries, items: Bytes, first_row: int, segments: Ints
) -> int:
    """Push the rows of the first segment from `first_row` on, whose quantized vectors are `items`.

    Stops early if the bounds reject too little, and returns the number of rows that it finished.
    """
    query_count, lane_count = len(queries.vectors), len(queries.interleaved.steps)
    distances, radii = np.empty((4, lane_count), np.float32), np.empty(lane_count, np.float32)
    squared_norms = np.empty(lane_count, np.float64)
    for lane in range(lane_count):
        radii[lane] = np.nan
        if lane < query_count:
            query, quantized_query = open_query(batch, lane), get_row_address(queries.vectors, lane)
            squared_norms[lane] = query.squared_norm
            radii[lane] = get_radius_in_units(query, queries.unit, quantized_query)
    rerank_count = 0
    for row in range(len(items)):
        if rerank_count * _PAIRS_PER_RERANK > query_count * (row + _WARM_UP_ROWS):
            return row
        if row % 4 == 0:
            compute_four_distances(items, row, queries.interleaved, get_array_address(distances))
        error = splat(load_float(get_row_address(items, row) + ERROR), PANEL)
        vector = get_record_address(segments[0, VALUES], first_row + row)
        for first in range(0, lane_count, PANEL):
            limits = load_panel(get_array_address(radii), first) + error
            row_distances = load_panel(get_row_address(distances, row % 4), first)
            passed = compare_greater_equal(limits * limits, row_distances)
            while passed:
                lane = first + count_trailing_zeros(passed)
                passed &= passed - u64(1)
                query = reopen_query(batch, lane, squared_norms[lane])
                push_candidate(query, vector, first_row + row)
                quantized_query = get_row_address(queries.vectors, lane)
                radii[lane] = get_radius_in_units(query, queries.unit, quantized_query)
                rerank_count += 1
    keep_alive(distances)
    keep_alive(radii)
    return len(items)
