"""Hashing vectors: sign sketches, Johnson-Lindenstrauss (JL) sketches and bucket keys.

All three come from one product of a vector's direction with Gaussian planes: first those of the
sign sketch, then those of the JL sketch, then those of the tables.
"""

from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Floats, Keys, Vectors
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.lanes import load_lanes, splat, store_lanes
from lshdb.kernels.runtime.memory import get_array_address, i64, keep_alive, prefetch
from lshdb.kernels.storage.columns import get_record_address
from lshdb.kernels.vectors.metrics import Metric
from lshdb.kernels.vectors.projection import (
    PANEL,
    allocate_matrix,
    get_row_address,
    multiply_panels,
    write_direction,
)

SIGN_PLANES = 512
JL_SIZE = 16
_TILE_ROWS = 96


class PointColumn(NamedTuple):
    """A `values` column, and the centre from which its points are measured."""

    pointer: int
    itemsize: int
    metric: Metric
    centre: Floats


class HashGrid(NamedTuple):
    """How projections become bucket keys. Hash `i * table_count + table` belongs to `table`.

    A hash's *coordinate* is a point's projection from the centre, in `unit`s, plus its shift. Its
    *cell* is the floor of that, within ±`limit`: a limit below 1 leaves the two cells of a SimHash
    bit. A key is the sum of a table's cells times their multipliers.
    """

    table_count: int
    unit: float
    limit: float
    shifts: Vectors
    multipliers: Keys


@inlined
def compute_coordinate(grid: HashGrid, products: Vectors, scale: float, hash_index: int) -> float:
    """Return a hash's coordinate for a point `scale` units from the centre.

    `products` start at the JL sketch.
    """
    column = np.uint64(JL_SIZE + hash_index)
    return float(products[column] * scale + grid.shifts[np.uint64(hash_index)])


@inlined
def scale_distance(grid: HashGrid, distance: float) -> float:
    # Points beyond the cap get meaningless keys, but no query that uses the tables is near them.
    return min(distance / grid.unit, 1e30)


@helper
def write_keys(grid: HashGrid, products: Vectors, scale: float, terms: Keys) -> None:
    """Write each table's key at the start of `terms`, which has an element for each hash."""
    for index in range(len(terms)):
        coordinate = compute_coordinate(grid, products, scale, index)
        cell = np.int32(np.floor(min(max(coordinate, -grid.limit), grid.limit)))
        terms[index] = cell * grid.multipliers[index]
    for table in range(grid.table_count):
        key = 0
        for index in range(table, len(terms), grid.table_count):
            key += terms[np.uint64(index)]
        terms[table] = key


@inlined
def _write_point_direction(points: PointColumn, row: int, out: int) -> float:
    vector = get_record_address(points.pointer, row)
    return write_direction(vector, points.itemsize, points.metric, points.centre, out)


@kernel
def measure_distances(points: PointColumn, start_row: int, end_row: int) -> Floats:
    """Return the distances from the centre to the points `start_row:end_row`."""
    distances = np.empty(end_row - start_row, np.float64)
    direction = allocate_matrix(1, len(points.centre))
    for row in range(start_row, end_row):
        out = get_array_address(direction)
        distances[row - start_row] = _write_point_direction(points, row, out)
    keep_alive(direction)
    return distances


@kernel
def hash_rows(
    points: PointColumn, rows: Keys, panels: Vectors, grid: HashGrid
) -> tuple[Keys, Vectors, Keys]:
    """Return the sign sketches, the JL sketches and the `keys[table, i]` of the points `rows`.

    Bit `i % 32` of `signs[plane, i // 32]` is set if the projection of `rows[i]` is negative.
    """
    signs = np.empty((SIGN_PLANES, (len(rows) + 31) // 32), np.uint32)
    jl_sketches = np.empty((len(rows), JL_SIZE), np.float32)
    keys = np.empty((grid.table_count, len(rows)), np.uint32)
    dim = len(points.centre)
    directions = allocate_matrix(_TILE_ROWS, dim)
    products = allocate_matrix(_TILE_ROWS, len(panels) * PANEL)
    scales, terms = np.empty(_TILE_ROWS, np.float64), np.empty(len(grid.shifts), np.uint32)
    words = np.empty(PANEL, np.uint32)
    for first in range(0, len(rows), _TILE_ROWS):
        count = min(_TILE_ROWS, len(rows) - first)
        for index in range(count):
            next_row = i64(rows[min(first + index + 4, len(rows) - 1)])
            next_vector = get_record_address(points.pointer, next_row)
            for offset in range(0, points.itemsize * dim + 63, 64):
                prefetch(next_vector + offset)
            out = get_row_address(directions, index)
            distance = _write_point_direction(points, i64(rows[first + index]), out)
            scales[index] = scale_distance(grid, distance)
        multiply_panels(directions, count, panels, products)
        for start in range(0, count, 32):
            for plane in range(0, SIGN_PLANES, PANEL):
                bits = splat(np.uint32(0), PANEL)
                for index in range(start, start + 32):
                    values = load_lanes(
                        get_row_address(products, index) + 4 * plane, np.uint32, PANEL
                    )
                    sign_bits = values & splat(np.uint32(1 << 31), PANEL)
                    bits = bits >> splat(np.uint32(1), PANEL) | sign_bits
                used_bits = np.uint32((1 << min(count - start, 32)) - 1)
                store_lanes(get_array_address(words), bits & splat(used_bits, PANEL))
                for lane in range(PANEL):
                    signs[plane + lane, (first + start) >> 5] = words[lane]
        for index in range(count):
            for plane in range(JL_SIZE):
                projection = products[index, SIGN_PLANES + plane] * scales[index]
                jl_sketches[first + index, plane] = projection
            write_keys(grid, products[index, SIGN_PLANES:], scales[index], terms)
            for table in range(grid.table_count):
                keys[table, first + index] = terms[table]
    keep_alive(products)
    return signs, jl_sketches, keys
