"""Projecting queries on a segment's basis in 16-bit fixed point.

A single query waits for the basis to arrive from the cache, and this halves its size. The rounding
error is far below that of the int8 quantization that follows, and is the same on every CPU.
"""

from typing import Any

import numpy as np

from lshdb.common.arrays import Floats, Vectors
from lshdb.kernels.ivf.quantized_vectors import load_four_bytes
from lshdb.kernels.runtime.jit import helper, leaf
from lshdb.kernels.runtime.lanes import convert_lanes, floor, load_lanes, splat, store_lanes
from lshdb.kernels.runtime.memory import get_array_address, keep_alive
from lshdb.kernels.runtime.simd import compute_int16_dots, copy_aligned
from lshdb.kernels.vectors.coordinates import QUERY_ITEMSIZE
from lshdb.kernels.vectors.metrics import Metric
from lshdb.kernels.vectors.projection import PANEL, get_row_address, write_direction

# The integer that stands for 1. The product of two unit vectors then fits in an int32.
_ONE = 32_000
# The part of a panel for this many coordinates stays in the L1 cache for all queries of a batch.
_CHUNK_DIMS = 128


def pack_fixed_point_panels(panels: Vectors) -> Any:
    """Return the panels of unit vectors as int16: [panel, pair of coordinates, vector, 2]."""
    levels = np.rint(np.pad(panels, ((0, 0), (0, panels.shape[1] % 2), (0, 0))) * _ONE)
    return copy_aligned(levels.astype(np.int16).reshape(len(panels), -1, 2, PANEL).swapaxes(2, 3))


@leaf
def _add_chunk_products(levels: int, end: int, columns: int, out: int) -> None:
    sums = load_lanes(out, np.int32, PANEL)
    for pair in range(levels, end, 4):
        factors = splat(load_four_bytes(pair), PANEL)
        sums = sums + compute_int16_dots(load_lanes(columns, np.int32, PANEL), factors)
        columns += 4 * PANEL
    store_lanes(out, sums)


@helper
def project_queries(
    queries: Vectors, metric: Metric, origin: Floats, panels: int, panel_count: int
) -> tuple[Floats, Vectors]:
    """As `project_vectors`, for the address of a result of `pack_fixed_point_panels`."""
    query_count, dim = queries.shape
    padded_dim, even_dim = (dim + 15) // 16 * 16, dim + dim % 2
    distances, direction = np.empty(query_count, np.float64), np.empty(padded_dim, np.float32)
    levels = np.empty((query_count, padded_dim), np.int16)
    for row in range(query_count):
        vector, out = get_row_address(queries, row), get_array_address(direction)
        distances[row] = write_direction(vector, QUERY_ITEMSIZE, metric, origin, out)
        for first in range(0, padded_dim, 16):
            values = load_lanes(out + 4 * first, np.float32, 16) * splat(np.float32(_ONE), 16)
            rounded = convert_lanes(floor(values + splat(np.float32(0.5), 16)), np.int32)
            store_lanes(get_row_address(levels, row) + 2 * first, convert_lanes(rounded, np.int16))
    products = np.zeros((query_count, panel_count * PANEL), np.float32)
    for panel in range(panel_count):
        for first in range(0, even_dim, _CHUNK_DIMS):
            columns = panels + 2 * PANEL * (panel * even_dim + first)
            for row in range(query_count):
                start = get_row_address(levels, row)
                end = start + 2 * min(first + _CHUNK_DIMS, even_dim)
                out = get_row_address(products, row) + 4 * PANEL * panel
                _add_chunk_products(start + 2 * first, end, columns, out)
    start = get_array_address(products)
    for address in range(start, start + 4 * products.size, 64):
        sums = convert_lanes(load_lanes(address, np.int32, 16), np.float32)
        store_lanes(address, sums * splat(np.float32(1 / _ONE**2), 16))
    keep_alive(direction)
    keep_alive(levels)
    return distances, products
