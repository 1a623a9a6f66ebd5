"""Counting, for every row of a segment, the planes on which its sign differs from the query's.

So that a query can skip planes, sign bits are stored by plane. Rows are sorted by their distance
from the centre. 512 sorted rows are a *distance block*, whose bits are added at once; up to 32
blocks are a *block group*. Record `group * SIGN_PLANES + plane` of the `signs` column holds one
plane of one group.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lshdb.common.arrays import Ints, Vectors
from lshdb.kernels.random_projection.hashing import SIGN_PLANES
from lshdb.kernels.runtime.jit import helper, inlined
from lshdb.kernels.runtime.lanes import load_lanes, splat, store_lanes
from lshdb.kernels.runtime.memory import prefetch, u64
from lshdb.kernels.runtime.simd import add_carry_save
from lshdb.kernels.vectors.coordinates import REGISTER_LANES

BLOCK_ROWS = 512
# A block's counters are bit-sliced, in bitmaps of 64 bytes: one for each binary digit of the 512
# counts, one of the rows already taken as candidates, and one of the other rows that have the
# least count.
COUNT_BITS = 8
TAKEN = 64 * COUNT_BITS
MINIMAL = TAKEN + 64
COUNTER_BYTES = MINIMAL + 64
#: The least count of a block whose rows are all taken.
EXHAUSTED = 1 << COUNT_BITS
_ALL_BITS = u64(2**64 - 1)
_REGISTER_WORDS = REGISTER_LANES // 2


@inlined
def load_bitmap(address: int) -> Any:
    return load_lanes(address, np.uint64, 8)


@inlined
def invert_bitmap(bitmap: Any) -> Any:
    return bitmap ^ splat(_ALL_BITS, 8)


def _type_is_empty(_: Any, bitmap: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(BLOCK_ROWS))
        return builder.icmp_unsigned("==", bits, bits.type(0))

    return types.boolean(bitmap), generate_code


_is_empty: Callable[[Any], bool] = intrinsic(_type_is_empty)


@helper
def choose_planes(products: Vectors, planes: Ints, sign_masks: Ints) -> None:
    """List the `len(sign_masks)` planes with the largest projections; a mask is -1 if negative."""
    low, high = np.float32(0), np.float32(16)
    for _ in range(32):
        middle, count = (low + high) * np.float32(0.5), 0
        for plane in range(SIGN_PLANES):
            count += abs(products[plane]) >= middle
        low, high = (middle, high) if count >= len(sign_masks) else (low, middle)
        if count == len(sign_masks):
            break
    count = 0
    for plane in range(SIGN_PLANES):
        planes[count] = plane
        count += (abs(products[plane]) >= low) & (count < len(sign_masks))
    for index in range(len(sign_masks)):
        sign_masks[index] = -int(products[planes[index]] < 0)


@inlined
def _get_four(values: Ints, first: int) -> tuple[int, int, int, int]:
    return (
        values[u64(first)],
        values[u64(first + 1)],
        values[u64(first + 2)],
        values[u64(first + 3)],
    )


@inlined
def _load_register(address: int) -> Any:
    return load_lanes(address, np.uint64, _REGISTER_WORDS)


@inlined
def _add_four_planes(records: Any, sign_masks: Any, offset: int, ones: Any, twos: Any) -> Any:
    a = _load_register(records[0] + offset) ^ splat(u64(sign_masks[0]), _REGISTER_WORDS)
    b = _load_register(records[1] + offset) ^ splat(u64(sign_masks[1]), _REGISTER_WORDS)
    c = _load_register(records[2] + offset) ^ splat(u64(sign_masks[2]), _REGISTER_WORDS)
    d = _load_register(records[3] + offset) ^ splat(u64(sign_masks[3]), _REGISTER_WORDS)
    first_carry, ones = add_carry_save(a, b, ones)
    second_carry, ones = add_carry_save(c, d, ones)
    carry, twos = add_carry_save(first_carry, second_carry, twos)
    return carry, ones, twos


@helper
def count_group_mismatches(
    records: Ints, sign_masks: Ints, block_count: int, counters: int, should_prefetch: bool
) -> None:
    """Count the mismatches in a group's `records`. Eight more records follow, to be prefetched.

    Every other pass over eight planes only stores its carries, and the next adds them to its own.
    """
    for address in range(counters, counters + block_count * COUNTER_BYTES, 64):
        store_lanes(address, splat(u64(0), 8))
    for plane in range(0, len(sign_masks), 8):
        low, high = _get_four(records, plane), _get_four(records, plane + 4)
        low_masks, high_masks = _get_four(sign_masks, plane), _get_four(sign_masks, plane + 4)
        for block in range(block_count):
            if should_prefetch:
                for index in range(8):
                    prefetch(records[u64(plane + 8 + index)] + 64 * block)
            for part in range(0, 64, 8 * _REGISTER_WORDS):
                digits, offset = counters + block * COUNTER_BYTES + part, 64 * block + part
                ones, twos = _load_register(digits), _load_register(digits + 64)
                low_carry, ones, twos = _add_four_planes(low, low_masks, offset, ones, twos)
                high_carry, ones, twos = _add_four_planes(high, high_masks, offset, ones, twos)
                carry, fours = add_carry_save(low_carry, high_carry, _load_register(digits + 128))
                store_lanes(digits, ones)
                store_lanes(digits + 64, twos)
                store_lanes(digits + 128, fours)
                if plane & 8 == 0:
                    store_lanes(digits + MINIMAL, carry)
                    continue
                stored_carry = _load_register(digits + MINIMAL)
                carry, eights = add_carry_save(carry, stored_carry, _load_register(digits + 192))
                store_lanes(digits + 192, eights)
                for digit in range(4, COUNT_BITS):
                    bits = _load_register(digits + 64 * digit)
                    store_lanes(digits + 64 * digit, bits ^ carry)
                    carry = carry & bits


@helper
def find_min_count(counters: int) -> int:
    """Return the least count among a block's rows not yet taken; mark the rows that have it."""
    rows = invert_bitmap(load_bitmap(counters + TAKEN))
    if _is_empty(rows):
        return EXHAUSTED
    count = 0
    for digit in range(COUNT_BITS - 1, -1, -1):
        lower_rows = rows & invert_bitmap(load_bitmap(counters + 64 * digit))
        if _is_empty(lower_rows):
            count |= 1 << digit
        else:
            rows = lower_rows
    store_lanes(counters + MINIMAL, rows)
    return count
