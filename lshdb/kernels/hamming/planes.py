"""The bit-sliced layout of codes, and the comparison of a query with 512 codes at once.

A segment's rows are cut into *tiles*. A *slice* is a bitmap with one bit for each row of a tile.
The bits of a code are permuted by `bit_order` and cut into *planes* of 64, so its first planes are
a sketch of it. A record holds one plane of a tile: 64 slices, then the slices of each row's
inverted popcount over this and all earlier planes, lowest bit first. A tile's records are adjacent.

If a code has `n` ones, `s` of them among the query's `q` ones, the distance is `n + q - 2s`. If `z`
of them are among the query's zeros, it is `q - n + 2z`. So a comparison adds up only the slices of
the query's ones or of its zeros, whichever are fewer.

A query's *pattern* has its cumulative popcount for each plane, then the ascending bit indices of
its ones and, from the end backwards, those of its zeros.
"""

from typing import Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Ints, Keys, Words
from lshdb.kernels.runtime.jit import helper, inlined, kernel, leaf
from lshdb.kernels.runtime.lanes import compare_greater_equal, load_lanes, splat, store_lanes
from lshdb.kernels.runtime.memory import (
    copy_bytes,
    count_leading_zeros,
    count_trailing_zeros,
    get_array_address,
    i64,
    keep_alive,
    load_u8,
    load_u64,
    prefetch,
    u64,
)
from lshdb.kernels.runtime.simd import add_carry_save

# A record has 64 bytes of padding. A large value starts 16 bytes into an LMDB page, so putting 48
# of them first aligns the slices with cache lines.
LEADING_PADDING_BYTES = 48
# The rows that are compared together: one cache line of each slice.
LINE_ROWS = 512
# Enough for an aligned cache line for each bit of the largest sum.
SUM_WORDS = 8 * 19
# The number of slices that one Harley-Seal step adds.
GROUP_SLICES = 16


class SliceFilter(NamedTuple):
    """A row passes if `sum >= min_sum`, or if not when `is_inverted`.

    The sum is over `slice_count` listed slices and the number in the `popcount_bits` slices that
    start at `popcount_address`.
    """

    slice_count: int
    slice_bytes: int
    popcount_address: int
    popcount_bits: int
    min_sum: int
    is_inverted: bool


# Within a slice: the offset of the line to load, and the offset of the line to prefetch.
type _Offsets = tuple[int, int]


@helper
def _transpose_bits(words: Words) -> None:
    """In each column of 64 words, swap bit `i` of word `j` with bit `j` of word `i`."""
    half, mask = 32, u64(0xFFFFFFFF)
    while half:
        for low in range(64):
            for column in range(0 if low & half else words.shape[1]):
                swapped = (words[low, column] >> u64(half) ^ words[low + half, column]) & mask
                words[low, column] ^= swapped << u64(half)
                words[low + half, column] ^= swapped
        half >>= 1
        mask ^= mask << u64(half)


@helper
def _write_tile(codes: Words, bit_order: Keys, records: Words) -> None:
    column_count = records.shape[2]
    slices = np.zeros((codes.shape[1], 64, column_count), np.uint64)
    for word in range(codes.shape[1]):
        for row in range(len(codes)):
            slices[word, row & 63, row >> 6] = codes[row, word]
        _transpose_bits(slices[word])
    popcounts = np.zeros((records.shape[1] - 64, column_count), np.uint64)
    for index in range(len(bit_order)):
        # `^ 7` because the first bit of a code is the highest bit of its first byte.
        carry = slices[bit_order[index] >> 6, bit_order[index] & 63 ^ 7]
        for column in range(column_count):
            records[index >> 6, index & 63, column] = carry[column]
        for power in range(len(popcounts)):
            for column in range(column_count):
                popcounts[power, column] ^= carry[column]
                carry[column] &= ~popcounts[power, column]
                records[index >> 6, 64 + power, column] = ~popcounts[power, column]


@kernel
def build_plane_records(codes: Words, bit_order: Keys, tile_rows: int, slice_count: int) -> Words:
    """Return the records of all tiles of `codes`. The last tile is padded with all-zero codes."""
    plane_count, tile_count = codes.shape[1], -(-len(codes) // tile_rows)
    record_words = slice_count * (tile_rows >> 6)
    records = np.zeros((tile_count * plane_count, record_words + 8), np.uint64)
    for tile in range(tile_count):
        slices = np.zeros((plane_count, slice_count, tile_rows >> 6), np.uint64)
        _write_tile(codes[tile * tile_rows : (tile + 1) * tile_rows], bit_order, slices)
        for plane in range(plane_count):
            target = get_array_address(records[tile * plane_count + plane]) + LEADING_PADDING_BYTES
            copy_bytes(target, get_array_address(slices[plane]), 8 * record_words)
        keep_alive(slices)
    return records


@inlined
def load_code_bit(code_address: int, bit: int) -> int:
    return load_u8(code_address + (bit >> 3)) >> (~bit & 7) & 1


@leaf
def write_pattern(code_address: int, bit_order: Keys, pattern: Ints) -> None:
    plane_count, ones = len(pattern) - len(bit_order), 0
    for index in range(len(bit_order)):
        is_set = load_code_bit(code_address, i64(bit_order[index]))
        pattern[u64(plane_count + ones if is_set else len(pattern) - 1 - index + ones)] = index
        pattern[index >> 6] = ones = ones + is_set


@leaf
def prepare_filter(
    pattern: Ints,
    records: Ints,
    slice_bytes: int,
    plane_count: int,
    max_distance: int,
    zero_slice: int,
    slices: Ints,
) -> SliceFilter:
    """Return the filter for `max_distance` over the first `plane_count` of a tile's `records`.

    The addresses of the slices to add are written to `slices`, padded with `zero_slice`.
    """
    bits, ones = min(64 * plane_count, len(pattern) - len(records)), pattern[plane_count - 1]
    uses_zeros = 2 * ones > bits
    count, start, step = (
        (bits - ones, len(pattern) - 1, -1) if uses_zeros else (ones, len(records), 1)
    )
    for index in range(count):
        bit = pattern[u64(start + step * index)]
        slices[u64(index)] = records[u64(bit >> 6)] + slice_bytes * (bit & 63)
    while count % GROUP_SLICES:
        slices[count] = zero_slice
        count += 1
    # The sum starts from the inverted popcount, so it ends as `2s - n` or `2z - n`, plus `bias`.
    popcount_bits = 64 - count_leading_zeros(u64(64 * plane_count))
    bias, max_distance = (1 << popcount_bits) - 1, min(max_distance, bits)
    min_sum = bias + max_distance - ones + 1 if uses_zeros else bias + ones - max_distance
    popcount_address = records[plane_count - 1] + 64 * slice_bytes
    return SliceFilter(count, slice_bytes, popcount_address, popcount_bits, min_sum, uses_zeros)


@inlined
def _load_line(address: int) -> Any:
    return load_lanes(address, np.uint64, 8)


@inlined
def _read_slice(address: int, offsets: _Offsets) -> Any:
    prefetch(address + offsets[1])
    return _load_line(address + offsets[0])


@leaf
def _add_two_slices(ones: Any, slices: Ints, index: int, offsets: _Offsets) -> tuple[Any, Any]:
    first = _read_slice(slices[u64(index)], offsets)
    return add_carry_save(ones, first, _read_slice(slices[u64(index + 1)], offsets))


@leaf
def _add_four_slices(
    ones: Any, twos: Any, slices: Ints, index: int, offsets: _Offsets
) -> tuple[Any, Any, Any]:
    twos_a, ones = _add_two_slices(ones, slices, index, offsets)
    twos_b, ones = _add_two_slices(ones, slices, index + 2, offsets)
    fours, twos = add_carry_save(twos, twos_a, twos_b)
    return ones, twos, fours


@leaf
def _add_slice_group(slices: Ints, index: int, offsets: _Offsets, sums: int, sums_end: int) -> None:
    """Add one line of each slice of a group to the bit-sliced counters at `sums:sums_end`."""
    ones, twos = _load_line(sums), _load_line(sums + 64)
    ones, twos, fours_a = _add_four_slices(ones, twos, slices, index, offsets)
    ones, twos, fours_b = _add_four_slices(ones, twos, slices, index + 4, offsets)
    eights_a, fours = add_carry_save(_load_line(sums + 128), fours_a, fours_b)
    ones, twos, fours_a = _add_four_slices(ones, twos, slices, index + 8, offsets)
    ones, twos, fours_b = _add_four_slices(ones, twos, slices, index + 12, offsets)
    eights_b, fours = add_carry_save(fours, fours_a, fours_b)
    carry, eights = add_carry_save(_load_line(sums + 192), eights_a, eights_b)
    store_lanes(sums, ones)
    store_lanes(sums + 64, twos)
    store_lanes(sums + 128, fours)
    store_lanes(sums + 192, eights)
    for address in range(sums + 256, sums_end, 64):
        digit = _load_line(address)
        store_lanes(address, digit ^ carry)
        carry = digit & carry


@leaf
def filter_rows(
    slices: Ints,
    slice_filter: SliceFilter,
    start_row: int,
    end_row: int,
    prefetch_bytes: int,
    sum_buffer: Ints,
    rows: Ints,
) -> int:
    """Write a tile's rows in `start_row:end_row` that pass a filter to `rows`; return the count."""
    slice_count, slice_bytes, popcount_address, popcount_bits, min_sum, is_inverted = slice_filter
    sums, row_count, zeros = get_array_address(sum_buffer) + 63 & -64, 0, splat(u64(0), 8)
    for offset in range(start_row >> 3, end_row >> 3, LINE_ROWS >> 3):
        offsets = offset, offset + prefetch_bytes
        for power in range(popcount_bits):
            digit = _read_slice(popcount_address + slice_bytes * power, offsets)
            store_lanes(sums + 64 * power, digit)
        store_lanes(sums + 64 * popcount_bits, zeros)
        for index in range(0, slice_count, GROUP_SLICES):
            _add_slice_group(slices, index, offsets, sums + 64, sums + 64 * (popcount_bits + 1))
        has_min_sum = splat(u64(-1), 8)
        for power in range(popcount_bits + 1):
            digit = _load_line(sums + 64 * power)
            has_min_sum = has_min_sum & digit if min_sum >> power & 1 else has_min_sum | digit
        passed = has_min_sum ^ splat(u64(-i64(is_inverted)), 8)
        store_lanes(sums, passed)
        nonzero_words = compare_greater_equal(zeros, passed) ^ u64(0xFF)
        while nonzero_words:
            word = count_trailing_zeros(nonzero_words)
            flags = load_u64(sums + 8 * word)
            while flags:
                rows[u64(row_count)] = 8 * offset + 64 * word + count_trailing_zeros(flags)
                row_count += 1
                flags &= flags - u64(1)
            nonzero_words &= nonzero_words - u64(1)
    return row_count
