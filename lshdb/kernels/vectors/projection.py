"""Unit directions from a centre, and their products with many vectors at once.

BLAS rounds differently from one CPU and thread count to the next, which would move items between
buckets. These sums have the same order everywhere.

The right-hand side of a product is packed in *panels*: an array [panel, coordinate, 64] that
interleaves 64 vectors in each panel.
"""

import math
from typing import Any

import numpy as np

from lshdb.common.arrays import Floats, Vectors
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.lanes import (
    convert_lanes,
    load_first_lanes,
    load_lanes,
    multiply_add,
    reduce_add,
    splat,
    store_lanes,
)
from lshdb.kernels.runtime.memory import get_array_address, keep_alive, wrap_array
from lshdb.kernels.runtime.simd import copy_aligned
from lshdb.kernels.vectors.coordinates import (
    QUERY_ITEMSIZE,
    REGISTER_LANES,
    load_wide_coordinates,
    widen_float16,
)
from lshdb.kernels.vectors.metrics import COSINE, Metric, Query, compute_squared_norm

PANEL = 64
# A block of accumulators of this shape fills the machine's registers without spilling.
_BLOCK_ROWS = 6
_BLOCK_COLUMNS = 64 if REGISTER_LANES == 16 else 16


def pack_panels(vectors: Any) -> Any:
    """Return the rows of `vectors` as panels of the same dtype, padded with zero vectors."""
    padded = np.pad(vectors, ((0, -len(vectors) % PANEL), (0, 0)))
    # Loads that straddle cache lines would slow a product by a seventh.
    return copy_aligned(padded.reshape(-1, PANEL, vectors.shape[1]).swapaxes(1, 2))


def get_padded_row_count(row_count: int) -> int:
    """Return the number of rows that `multiply_panels` computes for `row_count`."""
    return 1 if row_count == 1 else -(-row_count // _BLOCK_ROWS) * _BLOCK_ROWS


@helper
def allocate_matrix(row_count: int, column_count: int) -> Vectors:
    """Return a zeroed matrix with the padding that this module's kernels write to."""
    padded_row_count = (row_count + _BLOCK_ROWS - 1) // _BLOCK_ROWS * _BLOCK_ROWS
    return np.zeros((padded_row_count, (column_count + 15) // 16 * 16), np.float32)


@inlined
def wrap_panels(address: int, panel_count: int, dim: int) -> Vectors:
    values = wrap_array(address, panel_count * dim * PANEL, np.float32)
    return values.reshape(panel_count, dim, PANEL)


@inlined
def load_float(address: int) -> Any:
    return reduce_add(load_lanes(address, np.float32, 1))


@inlined
def _load_offset(vector: int, itemsize: int, scale: float, centre: Floats, first: int) -> Any:
    """Return 16 coordinates of `scale * vector - centre`."""
    dim, address = len(centre), get_array_address(centre) + 8 * first
    if first + 16 <= dim:
        centre_values = load_lanes(address, np.float64, 16)
    else:
        centre_values = load_first_lanes(address, np.float64, 16, dim - first)
    return load_wide_coordinates(vector, itemsize, first, dim) * splat(scale, 16) - centre_values


@helper
def write_direction(vector: int, itemsize: int, metric: Metric, centre: Floats, out: int) -> float:
    """Write the unit vector from `centre` to a vector's point at `out`; return their distance.

    The subtraction is in float64, so a direction is accurate at any scale and far from the origin.
    """
    dim = len(centre)
    scale = 1 / math.sqrt(compute_squared_norm(vector, itemsize, dim)) if metric == COSINE else 1.0
    sums = splat(0.0, 16)
    for first in range(0, dim, 16):
        offset = _load_offset(vector, itemsize, scale, centre, first)
        sums = multiply_add(offset, offset, sums)
    distance = math.sqrt(reduce_add(sums))
    reciprocal = splat(1 / distance if distance > 0 else 0.0, 16)
    for first in range(0, dim, 16):
        direction = _load_offset(vector, itemsize, scale, centre, first) * reciprocal
        store_lanes(out + 4 * first, convert_lanes(direction, np.float32))
    return distance


@inlined
def get_row_address(matrix: Any, row: int) -> int:
    return int(get_array_address(matrix) + matrix.strides[0] * row)


@inlined
def _add_products(coordinate: int, columns: Any, sums: Any) -> Any:
    return multiply_add(splat(load_float(coordinate), _BLOCK_COLUMNS), columns, sums)


@inlined
def multiply_row(row: int, panels: int, itemsize: int, shape: tuple[int, int], out: int) -> None:
    """Multiply one row by float32 or float16 panels, whose `shape` is (panel count, dim).

    The time goes to reading the panels, so float16 halves it.
    """
    for panel in range(shape[0]):
        sums = splat(np.float32(0), PANEL)
        for coordinate in range(row, row + 4 * shape[1], 4):
            if itemsize == 2:
                columns = widen_float16(load_lanes(panels, np.uint16, PANEL))
            else:
                columns = load_lanes(panels, np.float32, PANEL)
            sums = multiply_add(splat(load_float(coordinate), PANEL), columns, sums)
            panels += itemsize * PANEL
        store_lanes(out + 4 * PANEL * panel, sums)


@helper
def multiply_panels(rows: Vectors, row_count: int, panels: Vectors, products: Vectors) -> None:
    """Set `products[i, j]` to row `i` times vector `j` of the panels, for `row_count` rows."""
    dim, stride = panels.shape[1], rows.strides[0]
    if row_count == 1:
        row, out = get_array_address(rows), get_array_address(products)
        multiply_row(row, get_array_address(panels), 4, (len(panels), dim), out)
        return
    for column in range(0, len(panels) * PANEL, _BLOCK_COLUMNS):
        strip = get_row_address(panels, column // PANEL) + 4 * (column % PANEL)
        for row in range(0, row_count, _BLOCK_ROWS):
            a = b = c = d = e = f = splat(np.float32(0), _BLOCK_COLUMNS)
            for index in range(dim):
                columns = load_lanes(strip + 4 * PANEL * index, np.float32, _BLOCK_COLUMNS)
                coordinate = get_array_address(rows) + stride * row + 4 * index
                a = _add_products(coordinate, columns, a)
                b = _add_products(coordinate + stride, columns, b)
                c = _add_products(coordinate + 2 * stride, columns, c)
                d = _add_products(coordinate + 3 * stride, columns, d)
                e = _add_products(coordinate + 4 * stride, columns, e)
                f = _add_products(coordinate + 5 * stride, columns, f)
            for offset, sums in enumerate((a, b, c, d, e, f)):
                store_lanes(get_row_address(products, row + offset) + 4 * column, sums)


@kernel
def compute_directions(vectors: Vectors, metric: Metric, centre: Floats) -> tuple[Floats, Vectors]:
    """Return each point's distance and direction from `centre`, padded by `allocate_matrix`."""
    row_count, dim = vectors.shape
    distances, directions = np.empty(row_count, np.float64), allocate_matrix(row_count, dim)
    for row in range(row_count):
        vector, out = get_array_address(vectors) + 4 * dim * row, get_row_address(directions, row)
        distances[row] = write_direction(vector, QUERY_ITEMSIZE, metric, centre, out)
    keep_alive(vectors)
    return distances, directions


@kernel
def project_vectors(
    vectors: Vectors, metric: Metric, centre: Floats, panels: Vectors
) -> tuple[Floats, Vectors]:
    """Return each point's distance from `centre`, and its direction's products with `panels`."""
    distances, directions = compute_directions(vectors, metric, centre)
    products = allocate_matrix(len(vectors), len(panels) * PANEL)
    multiply_panels(directions, len(vectors), panels, products)
    keep_alive(directions)
    return distances, products


@helper
def multiply_by_centre(query: Query, centre: int) -> float:
    """Return the dot product of a query and the float64 vector at the address `centre`."""
    sums = splat(0.0, 16)
    for first in range(0, query.dim, 16):
        values = load_wide_coordinates(query.vector, QUERY_ITEMSIZE, first, query.dim)
        centre_values = load_first_lanes(centre + 8 * first, np.float64, 16, query.dim - first)
        sums = multiply_add(values, centre_values, sums)
    return float(reduce_add(sums))
