"""Residual codes: an item's offset from its centroid, at two bits per coordinate.

With centred digits h, the residual r is approximated by `scale * h`, where the scale makes that
exact along r itself, as in RaBitQ. The squared distance to a query q that is D from the centroid c
is then about `D² + offset - 2 * scale * h·q`, where `offset = r·r + 2 * scale * h·c`. The error is
proportional to `D * scale`. Under the dot product the offset is 0, and `-2 * q·c` replaces D².

A code is uint32 words: the offset as float32; the row, below a scale of 11 bits; then the digits.
Byte b of digit word w holds coordinate `WORD_DIMS * w + 4 * p + b` at bit `BITS * p`. A *group*
interleaves 16 codes word by word, so that one load reads the same word of each.
"""

from typing import Any

import numpy as np

from lshdb.common.arrays import Bytes, Floats, Keys, Vectors
from lshdb.kernels.ivf.quantized_vectors import (
    COORDINATES,
    STEP,
    SUM,
    dequantize_coordinates,
    load_four_bytes,
    scale_to_units,
)
from lshdb.kernels.runtime.jit import inlined, kernel
from lshdb.kernels.runtime.lanes import (
    convert_lanes,
    load_lanes,
    maximum,
    minimum,
    multiply_add,
    reduce_add,
    reduce_min,
    reinterpret_lanes,
    splat,
    store_lanes,
)
from lshdb.kernels.runtime.memory import get_array_address, i64, keep_alive, load_u32, prefetch
from lshdb.kernels.runtime.simd import add_byte_products, complete_sums
from lshdb.kernels.vectors.projection import get_row_address, load_float

BITS = 2
_DIGITS_PER_BYTE = 8 // BITS
WORD_DIMS = 4 * _DIGITS_PER_BYTE
HEADER_WORDS = 2
GROUP_SIZE = 16
#: The standard deviation of an estimate, in units of `D * scale`.
DEVIATION = 0.64
_ROW_BITS = 21
#: The row of a code that only pads a group. Real rows are below it.
NO_ROW = (1 << _ROW_BITS) - 1
# A scale keeps 5 bits of a float32's exponent, from 2**-17 up, and 6 of its fraction.
_SCALE_SHIFT, _MIN_SCALE_BITS = 17, 110 << 6
_MIDDLE_DIGIT = (2**BITS - 1) / 2
# The spacing of the digits with the least error on a standard normal coordinate.
_SPACING = 1.0
_DIGIT_MASK = (2**BITS - 1) * 0x01010101
# This many digits of at most 12 can be in one partial sum of `add_byte_products`.
_MAX_WORDS = 10


@inlined
def _splat_float(value: Any) -> Any:
    return splat(np.float32(value), GROUP_SIZE)


@inlined
def _decode_scales(words: Any) -> Any:
    bits = words >> splat(np.uint32(_ROW_BITS), GROUP_SIZE)
    bits = bits + splat(np.uint32(_MIN_SCALE_BITS), GROUP_SIZE)
    return reinterpret_lanes(bits << splat(np.uint32(_SCALE_SHIFT), GROUP_SIZE), np.float32)


@inlined
def read_row(group: int, lane: int) -> int:
    return load_u32(group + 64 + 4 * lane) & NO_ROW


@kernel
def encode_residuals(
    distances: Floats,
    products: Vectors,
    unit: float,
    projected_dim: int,
    centroids: Bytes,
    list_ids: Keys,
    first_row: int,
) -> Keys:
    """Encode the result of `project_vectors`: one code for each entry of `list_ids[row]`."""
    copy_count, padded_dim = list_ids.shape[1], centroids.shape[1] - COORDINATES
    word_count = -(-projected_dim // WORD_DIMS)
    codes = np.empty((list_ids.size, HEADER_WORDS + word_count), np.uint32)
    residual_array = np.empty(padded_dim, np.float32)
    digit_array = np.zeros(padded_dim + WORD_DIMS, np.uint8)
    residual, digits = get_array_address(residual_array), get_array_address(digit_array)
    for index in range(len(codes)):
        row = index // copy_count
        source = get_row_address(products, row)
        centroid = get_row_address(centroids, i64(list_ids[row, index % copy_count]))
        norm = _splat_float(scale_to_units(distances[row], unit))
        squares = residual_dots = centroid_dots = _splat_float(0)
        for first in range(0, padded_dim, 16):
            values = load_lanes(source + 4 * first, np.float32, 16) * norm
            values = values - dequantize_coordinates(centroid, first)
            store_lanes(residual + 4 * first, values)
            squares = squares + values * values
        squared_norm = reduce_add(squares) + np.float32(1e-30)
        digits_per_unit = _splat_float(1 / (_SPACING * np.sqrt(squared_norm / projected_dim)))
        for first in range(0, padded_dim, 16):
            values = load_lanes(residual + 4 * first, np.float32, 16)
            shifted = values * digits_per_unit + _splat_float(_MIDDLE_DIGIT + 0.5)
            clamped = minimum(maximum(shifted, _splat_float(0)), _splat_float(2 * _MIDDLE_DIGIT))
            levels = convert_lanes(clamped, np.int32)
            store_lanes(digits + first, convert_lanes(levels, np.uint8))
            centred = convert_lanes(levels, np.float32) - _splat_float(_MIDDLE_DIGIT)
            residual_dots = residual_dots + centred * values
            centroid_dots = centroid_dots + centred * dequantize_coordinates(centroid, first)
        code = get_row_address(codes, index)
        store_lanes(code, splat(squared_norm / (reduce_add(residual_dots) + np.float32(1e-15)), 1))
        scale_bits = (load_u32(code) + (1 << _SCALE_SHIFT - 1) >> _SCALE_SHIFT) - _MIN_SCALE_BITS
        scale_bits = min(max(scale_bits, 0), 2 ** (32 - _ROW_BITS) - 1)
        codes[index, 1] = scale_bits << _ROW_BITS | first_row + row
        scale = reduce_min(_decode_scales(splat(codes[index, 1], GROUP_SIZE)))
        offset = squared_norm + np.float32(2) * scale * reduce_add(centroid_dots)
        store_lanes(code, splat(offset, 1))
        for word in range(word_count):
            packed = 0
            for position in range(_DIGITS_PER_BYTE):
                packed |= load_u32(digits + WORD_DIMS * word + 4 * position) << BITS * position
            codes[index, HEADER_WORDS + word] = packed
    keep_alive(residual_array)
    keep_alive(digit_array)
    return codes


@inlined
def _add_digit_products(packed: Any, mask: int, coordinates: int, partial_sums: Any) -> Any:
    digits = packed & splat(np.int32(mask), GROUP_SIZE)
    return add_byte_products(digits, splat(load_four_bytes(coordinates), GROUP_SIZE), partial_sums)


@inlined
def multiply_digits(group: int, word_count: int, query: int, next_group: int) -> Any:
    """Return each code's dot product of digits and query levels. Prefetches `next_group`."""
    # The second digit of each half byte is not shifted, so its products are four times too large.
    quadrupled_dots = zeros = splat(np.int32(0), GROUP_SIZE)
    prefetch(next_group)
    prefetch(next_group + 64)
    word = 0
    while word < word_count:
        a = b = c = d = zeros
        end_word = word_count if word_count - word <= _MAX_WORDS else word + _MAX_WORDS
        while word < end_word:
            prefetch(next_group + 64 * (HEADER_WORDS + word))
            low = load_lanes(group + 64 * (HEADER_WORDS + word), np.int32, GROUP_SIZE)
            high = low >> splat(np.int32(2 * BITS), GROUP_SIZE)
            coordinates = query + COORDINATES + WORD_DIMS * word
            a = _add_digit_products(low, _DIGIT_MASK, coordinates, a)
            b = _add_digit_products(low, _DIGIT_MASK << BITS, coordinates + 4, b)
            c = _add_digit_products(high, _DIGIT_MASK, coordinates + 8, c)
            d = _add_digit_products(high, _DIGIT_MASK << BITS, coordinates + 12, d)
            word += 1
        unshifted = (complete_sums(a) + complete_sums(c)) << splat(np.int32(BITS), GROUP_SIZE)
        quadrupled_dots = quadrupled_dots + unshifted + complete_sums(b) + complete_sums(d)
    return convert_lanes(quadrupled_dots, np.float32)


@inlined
def get_dot_terms(query: int) -> tuple[Any, Any]:
    """Return (a, b): with x from `multiply_digits`, `-2 * h·q` is `a * x + b`."""
    step = load_float(query + STEP)
    return np.float32(-0.5) * step, np.float32(2 * _MIDDLE_DIGIT) * step * load_float(query + SUM)


@inlined
def estimate_group(group: int, dots: Any, factor: Any, addend: Any) -> Any:
    """Return each code's `offset + scale * (factor * dots + addend)`."""
    terms = multiply_add(dots, splat(factor, GROUP_SIZE), splat(addend, GROUP_SIZE))
    return multiply_add(load_scales(group), terms, load_lanes(group, np.float32, GROUP_SIZE))


@inlined
def load_scales(group: int) -> Any:
    return _decode_scales(load_lanes(group + 64, np.uint32, GROUP_SIZE))
