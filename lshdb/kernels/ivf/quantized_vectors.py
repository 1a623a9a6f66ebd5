"""Vectors quantized to int8, their distances to centroids, and the steps of k-means on them.

A quantized vector is a row of bytes: four float32 fields, then int8 coordinates padded to a
multiple of 16. It represents those coordinates times its STEP. Every sum is of integers or has a
fixed order, so training gives the same centroids on every CPU.
"""

from typing import Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Bytes, Floats, Keys, Vectors
from lshdb.kernels.runtime.jit import helper, inlined, kernel, leaf
from lshdb.kernels.runtime.lanes import (
    convert_lanes,
    load_lanes,
    maximum,
    minimum,
    reduce_add,
    reduce_min,
    reinterpret_lanes,
    splat,
    store_lanes,
)
from lshdb.kernels.runtime.memory import copy_bytes, get_array_address, i64, keep_alive
from lshdb.kernels.runtime.simd import STRIP_LANES, add_byte_dots
from lshdb.kernels.vectors.projection import PANEL, get_row_address, load_float

# The byte offsets in a quantized vector of its step, its squared norm, the sum of its int8
# coordinates, a bound on its quantization error, and its coordinates.
STEP, SQUARED_NORM, SUM, ERROR, COORDINATES = range(0, 20, 4)
VECTOR_LEVELS = 127
# The coordinates of centroids go this far from 0, so that with a bias they fit in 7 bits.
CENTROID_LEVELS = 63
# A list key is a float32 distance whose low bits are replaced by the ID of its inverted list.
MAX_LISTS = 1 << 13
LIST_MASK = MAX_LISTS - 1
NO_KEY = 2**31 - 1
# Vectors further than this many units from the centre are clipped, which lengthens no distance.
_MAX_NORM = 1e4
# How strongly SOAR spilling penalises a second residual that is parallel to the first.
SOAR_LAMBDA = 1.5
_LANE_INDICES = np.arange(PANEL, dtype=np.int32)


class Centroids(NamedTuple):
    """Interleaved centroids, padded to whole panels with centroids at an infinite distance."""

    #: [strip, four coordinates, centroid], with the four biased bytes in one word.
    strips: Keys
    steps: Vectors
    squared_norms: Vectors
    #: Distances are clamped to this: 0, or -inf if they are negated dot products.
    min_distance: float


@inlined
def load_four_bytes(address: int) -> Any:
    return reduce_add(load_lanes(address, np.int32, 1))


@inlined
def dequantize_coordinates(vector: int, first: int) -> Any:
    """Return 16 coordinates of a quantized vector, as float32 lanes."""
    levels = convert_lanes(load_lanes(vector + COORDINATES + first, np.int8, 16), np.float32)
    return levels * splat(load_float(vector + STEP), 16)


@inlined
def scale_to_units(distance: float, unit: float) -> Any:
    return np.float32(min(distance / unit, _MAX_NORM))


@kernel
def quantize_vectors(
    distances: Floats, products: Vectors, unit: float, projected_dim: int, max_level: int
) -> Bytes:
    """Quantize the result of `project_vectors` to coordinates in [-max_level, max_level]."""
    padded_dim = (projected_dim + 15) // 16 * 16
    vectors = np.empty((len(distances), COORDINATES + padded_dim), np.uint8)
    zeros = splat(np.float32(0), 16)
    for row in range(len(distances)):
        source, vector = get_row_address(products, row), get_row_address(vectors, row)
        negated_maxima = splat(np.float32(-1e-12), 16)
        for first in range(0, padded_dim, 16):
            values = load_lanes(source + 4 * first, np.float32, 16)
            negated_maxima = minimum(negated_maxima, minimum(values, zeros - values))
        scale = np.float32(-max_level) / reduce_min(negated_maxima)
        squares = sums = errors = zeros
        for first in range(0, padded_dim, 16):
            values = load_lanes(source + 4 * first, np.float32, 16) * splat(scale, 16)
            levels = convert_lanes(values + splat(np.float32(128.5), 16), np.int32)
            levels = levels - splat(np.int32(128), 16)
            store_lanes(vector + COORDINATES + first, convert_lanes(levels, np.int8))
            rounded = convert_lanes(levels, np.float32)
            squares, sums = squares + rounded * rounded, sums + rounded
            errors = errors + (values - rounded) * (values - rounded)
        step, squared_norm = scale_to_units(distances[row], unit) / scale, reduce_add(squares)
        # The second term covers the rounding of the float32 sums that this vector takes part in.
        error = np.sqrt(reduce_add(errors)) + np.float32(1e-3) * np.sqrt(squared_norm)
        fields = step, step * step * squared_norm, reduce_add(sums), step * error
        for index, value in enumerate(fields):
            store_lanes(vector + 4 * index, splat(value, 1))
    return vectors


@inlined
def _add_dots(centroid_bytes: Any, coordinates: int, sums: Any) -> Any:
    return add_byte_dots(centroid_bytes, splat(load_four_bytes(coordinates), STRIP_LANES), sums)


@leaf
def _store_distances(vector: int, dots: Any, centroids: Centroids, offset: int, out: int) -> None:
    """Turn a strip's biased dot products into distances. `offset` is in bytes of float32."""
    steps = load_lanes(get_array_address(centroids.steps) + offset, np.float32, STRIP_LANES)
    norms = load_lanes(get_array_address(centroids.squared_norms) + offset, np.float32, STRIP_LANES)
    bias = splat(np.int32(-(CENTROID_LEVELS + 1) * load_float(vector + SUM)), STRIP_LANES)
    doubled_step = splat(np.float32(2) * load_float(vector + STEP), STRIP_LANES)
    products = convert_lanes(dots + bias, np.float32) * steps * doubled_step
    distances = norms + splat(load_float(vector + SQUARED_NORM), STRIP_LANES) - products
    floor = splat(np.float32(centroids.min_distance), STRIP_LANES)
    store_lanes(out + offset, maximum(distances, floor))


@leaf
def _compute_distances(vector: int, centroids: Centroids, out: int) -> None:
    strip, end = get_array_address(centroids.strips), COORDINATES + 4 * centroids.strips.shape[1]
    if STRIP_LANES == PANEL:
        for offset in range(0, 4 * len(centroids.steps), 4 * PANEL):
            dots = splat(np.int32(0), STRIP_LANES)
            for coordinates in range(vector + COORDINATES, vector + end, 4):
                dots = _add_dots(load_lanes(strip, np.int32, STRIP_LANES), coordinates, dots)
                strip += 4 * STRIP_LANES
            _store_distances(vector, dots, centroids, offset, out)
        return
    # Four narrow strips at once share each load of the query, and are four streams to prefetch.
    stride = centroids.strips.strides[0]
    for offset in range(0, 4 * len(centroids.steps), 4 * PANEL):
        a = b = c = d = splat(np.int32(0), STRIP_LANES)
        for coordinates in range(vector + COORDINATES, vector + end, 4):
            a = _add_dots(load_lanes(strip, np.int32, STRIP_LANES), coordinates, a)
            b = _add_dots(load_lanes(strip + stride, np.int32, STRIP_LANES), coordinates, b)
            c = _add_dots(load_lanes(strip + 2 * stride, np.int32, STRIP_LANES), coordinates, c)
            d = _add_dots(load_lanes(strip + 3 * stride, np.int32, STRIP_LANES), coordinates, d)
            strip += 4 * STRIP_LANES
        strip += 3 * stride
        for index, dots in enumerate((a, b, c, d)):
            _store_distances(vector, dots, centroids, offset + 4 * STRIP_LANES * index, out)


@helper
def compute_four_distances(vectors: Bytes, row: int, centroids: Centroids, out: int) -> None:
    """Write the squared distances from `vectors[row:row + 4]` to all centroids, row by row."""
    stride, out_stride = vectors.shape[1], 4 * len(centroids.steps)
    vector = get_row_address(vectors, row)
    if row + 4 > len(vectors):
        for index in range(len(vectors) - row):
            _compute_distances(vector + stride * index, centroids, out + out_stride * index)
        return
    strip, end = get_array_address(centroids.strips), COORDINATES + 4 * centroids.strips.shape[1]
    for offset in range(0, out_stride, 4 * STRIP_LANES):
        a = b = c = d = splat(np.int32(0), STRIP_LANES)
        for coordinates in range(vector + COORDINATES, vector + end, 4):
            centroid_bytes = load_lanes(strip, np.int32, STRIP_LANES)
            strip += 4 * STRIP_LANES
            a = _add_dots(centroid_bytes, coordinates, a)
            b = _add_dots(centroid_bytes, coordinates + stride, b)
            c = _add_dots(centroid_bytes, coordinates + 2 * stride, c)
            d = _add_dots(centroid_bytes, coordinates + 3 * stride, d)
        _store_distances(vector, a, centroids, offset, out)
        _store_distances(vector + stride, b, centroids, offset, out + out_stride)
        _store_distances(vector + 2 * stride, c, centroids, offset, out + 2 * out_stride)
        _store_distances(vector + 3 * stride, d, centroids, offset, out + 3 * out_stride)


@inlined
def load_panel(floats: int, first: int) -> Any:
    return load_lanes(floats + 4 * first, np.float32, PANEL)


@inlined
def pack_list_keys(distances: Any, first_list: int) -> Any:
    """Return the int32 keys of 64 consecutive lists. Keys sort as the `distances` do."""
    bits = reinterpret_lanes(distances, np.int32)
    # The magnitude of a negative float is inverted, so that it sorts as an integer.
    bits = bits ^ ((bits >> splat(np.int32(31), PANEL)) & splat(np.int32(NO_KEY), PANEL))
    lane_indices = load_lanes(get_array_address(_LANE_INDICES), np.int32, PANEL)
    list_ids = lane_indices + splat(np.int32(first_list), PANEL)
    return (bits & splat(np.int32(-MAX_LISTS), PANEL)) | list_ids


@helper
def find_min_key(distances: int, list_count: int) -> int:
    keys = splat(np.int32(NO_KEY), PANEL)
    for first_list in range(0, list_count, PANEL):
        keys = minimum(keys, pack_list_keys(load_panel(distances, first_list), first_list))
    return int(reduce_min(keys))


@helper
def _add_soar_penalties(
    distances: int, centroid_distances: int, primary_list: int, list_count: int
) -> None:
    """To each distance, add the squared projection of that residual on the primary residual.

    `centroid_distances` are those from the primary centroid. The primary list is ruled out.
    """
    squared_residual = load_float(distances + 4 * primary_list)
    weight = splat(np.float32(SOAR_LAMBDA / 4) / (squared_residual + np.float32(1e-12)), 16)
    limit = splat(np.float32(1e30), 16)
    for offset in range(0, 4 * list_count, 64):
        values = load_lanes(distances + offset, np.float32, 16)
        separations = minimum(load_lanes(centroid_distances + offset, np.float32, 16), limit)
        doubled_dots = splat(squared_residual, 16) + values - separations
        penalties = minimum(weight * doubled_dots * doubled_dots, limit)
        store_lanes(distances + offset, values + penalties)
    store_lanes(distances + 4 * primary_list, splat(np.float32(np.inf), 1))


@kernel
def assign_lists(vectors: Bytes, centroids: Centroids, centroid_vectors: Bytes) -> Keys:
    """Return for each vector the key of its nearest centroid, and the ID of its spill list.

    `centroid_vectors` are the centroids as quantized vectors; if it is empty, nothing is spilled.
    A query misses an item's primary list when the item's residual points towards the query, so the
    spill list is a near one whose residual is about orthogonal to the first (SOAR).
    """
    list_count, vector_bytes = len(centroids.steps), vectors.shape[1]
    keys = np.zeros((len(vectors), 2), np.uint32)
    # Four rows of distances from vectors, then four from their primary centroids.
    distances = np.empty((8, list_count), np.float32)
    primary_centroids = np.zeros((4, vector_bytes), np.uint8)
    for first in range(0, len(vectors), 4):
        row_count = min(4, len(vectors) - first)
        compute_four_distances(vectors, first, centroids, get_array_address(distances))
        for row in range(row_count):
            keys[first + row, 0] = find_min_key(get_row_address(distances, row), list_count)
        if len(centroid_vectors) == 0:
            continue
        for row in range(row_count):
            centroid = get_row_address(centroid_vectors, i64(keys[first + row, 0] & LIST_MASK))
            copy_bytes(get_row_address(primary_centroids, row), centroid, vector_bytes)
        compute_four_distances(primary_centroids, 0, centroids, get_row_address(distances, 4))
        for row in range(row_count):
            row_distances = get_row_address(distances, row)
            _add_soar_penalties(
                row_distances,
                get_row_address(distances, 4 + row),
                keys[first + row, 0] & LIST_MASK,
                len(centroid_vectors),
            )
            keys[first + row, 1] = find_min_key(row_distances, list_count) & LIST_MASK
    keep_alive(distances)
    return keys


@kernel
def accumulate_vectors(vectors: Bytes, list_ids: Keys, sums: Vectors) -> None:
    """Add each vector to the row of `sums` that its list ID names."""
    for row in range(len(vectors)):
        vector, out = get_row_address(vectors, row), get_row_address(sums, i64(list_ids[row]))
        for first in range(0, sums.shape[1], 16):
            values = load_lanes(out + 4 * first, np.float32, 16)
            store_lanes(out + 4 * first, values + dequantize_coordinates(vector, first))


@inlined
def _compute_dot(left: int, right: int, row_bytes: int) -> Any:
    sums = splat(np.float32(0), PANEL)
    for first in range(0, row_bytes // 4, PANEL):
        sums = sums + load_panel(left, first) * load_panel(right, first)
    return reduce_add(sums)


@kernel
def orthonormalise_rows(rows: Vectors) -> None:
    """Apply Gram-Schmidt in place, to independent rows whose length is a multiple of 64."""
    start, row_bytes = get_array_address(rows), 4 * rows.shape[1]
    for row in range(start, start + row_bytes * len(rows), row_bytes):
        for previous in range(start, row, row_bytes):
            factor = splat(-_compute_dot(row, previous, row_bytes), PANEL)
            for first in range(0, rows.shape[1], PANEL):
                values = load_panel(row, first) + load_panel(previous, first) * factor
                store_lanes(row + 4 * first, values)
        reciprocal = splat(np.float32(1) / np.sqrt(_compute_dot(row, row, row_bytes)), PANEL)
        for first in range(0, rows.shape[1], PANEL):
            store_lanes(row + 4 * first, load_panel(row, first) * reciprocal)
