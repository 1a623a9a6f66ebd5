"""Operations on `Lanes` that LLVM would not find in plain arithmetic.

The target's features choose the instructions, and every choice gives the same bits.
"""

from collections.abc import Callable
from itertools import batched
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from lshdb.kernels.runtime.jit import inlined
from lshdb.kernels.runtime.lanes import TARGET_FEATURES, emit_llvm_call, emit_shuffle

_HAS_VNNI, _HAS_AVX2 = (name in TARGET_FEATURES for name in ("+avx512vnni", "+avx2"))
#: Four accumulators of this many lanes fill the SIMD registers without spilling.
STRIP_LANES = 64 if _HAS_VNNI else 16


def copy_aligned(array: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous copy aligned to a cache line, so that no SIMD load spans two lines."""
    buffer = np.empty(array.nbytes + 64, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, buffer, -buffer.ctypes.data % 64)
    copy[...] = array
    return copy


@inlined
def add_carry_save(first: Any, second: Any, third: Any) -> tuple[Any, Any]:
    """Add three bits in every bit position of the lanes; return the carry bits and the sum bits."""
    parity = first ^ second
    return first & second | parity & third, parity ^ third


def _get_vector_type(bits: int, count: int) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


def _emit_concatenation(builder: Any, low: Any, high: Any) -> Any:
    count = 2 * low.type.count
    return builder.shuffle_vector(low, high, _get_vector_type(32, count)(list(range(count))))


def _emit_in_chunks(builder: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Apply `emit` to each register of some int32 vectors, and concatenate the results."""
    width = 16 if _HAS_VNNI else 8
    chunks = [
        emit(builder, *(emit_shuffle(builder, each, list(lanes)) for each in vectors))
        for lanes in batched(range(vectors[0].type.count), width, strict=True)
    ]
    while len(chunks) > 1:
        chunks = [_emit_concatenation(builder, *pair) for pair in batched(chunks, 2, strict=True)]
    return chunks[0]


def _emit_pair_sums_avx2(builder: Any, unsigned: Any, signed: Any) -> Any:
    operands = [builder.bitcast(operand, _get_vector_type(8, 32)) for operand in (unsigned, signed)]
    return emit_llvm_call(builder, "llvm.x86.avx2.pmadd.ub.sw", _get_vector_type(16, 16), *operands)


def _emit_signed_halves(builder: Any, vector: Any) -> tuple[Any, Any]:
    shift = vector.type([vector.type.element.width // 2] * vector.type.count)
    return builder.ashr(builder.shl(vector, shift), shift), builder.ashr(vector, shift)


def _emit_half_dots(builder: Any, left: Any, right: Any) -> Any:
    """Multiply the signed halves of each lane of `left` by those of `right`, and add the two."""
    halves = (_emit_signed_halves(builder, operand) for operand in (left, right))
    return builder.add(*map(builder.mul, *halves, strict=True))


def _emit_int16_dots(builder: Any, left: Any, right: Any) -> Any:
    if not _HAS_AVX2:
        return _emit_half_dots(builder, left, right)
    name = "llvm.x86.avx512.pmaddw.d.512" if _HAS_VNNI else "llvm.x86.avx2.pmadd.wd"
    halves = _get_vector_type(16, 2 * left.type.count)
    operands = (builder.bitcast(operand, halves) for operand in (left, right))
    return emit_llvm_call(builder, name, left.type, *operands)


def _emit_byte_products(builder: Any, unsigned: Any, signed: Any, partial_sums: Any) -> Any:
    if _HAS_VNNI:
        operands = (builder.bitcast(each, _get_vector_type(8, 64)) for each in (unsigned, signed))
        name = "llvm.x86.avx512.vpdpbusd.512"
        return emit_llvm_call(builder, name, partial_sums.type, partial_sums, *operands)
    unsigned, signed, halves = (
        builder.bitcast(each, _get_vector_type(16, 16)) for each in (unsigned, signed, partial_sums)
    )
    emit_pair_sums = _emit_pair_sums_avx2 if _HAS_AVX2 else _emit_half_dots
    pair_sums = emit_pair_sums(builder, unsigned, signed)
    return builder.bitcast(builder.add(halves, pair_sums), partial_sums.type)


def _emit_total(builder: Any, partial_sums: Any) -> Any:
    if _HAS_VNNI:
        return partial_sums
    return _emit_int16_dots(builder, partial_sums, partial_sums.type([0x10001] * 8))


@intrinsic
def add_byte_products(_: Any, unsigned: Any, signed: Any, partial_sums: Any) -> Any:
    """To each int32 lane of `partial_sums`, add the products of the four bytes of the other two.

    Partial sums start at zero, and mean nothing until `complete_sums` converts them. There are 16,
    32 or 64 lanes. At each byte index, all the `unsigned` terms of a sum must total less than 128,
    so that the products of two adjacent bytes can be accumulated in 16 bits.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_in_chunks(builder, _emit_byte_products, *arguments)

    return partial_sums(unsigned, signed, partial_sums), generate_code


@intrinsic
def complete_sums(_: Any, partial_sums: Any) -> Any:
    """Return the int32 sums that a result of `add_byte_products` represents."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_in_chunks(builder, _emit_total, *arguments)

    return partial_sums(partial_sums), generate_code


@intrinsic
def add_byte_dots(_: Any, unsigned: Any, signed: Any, sums: Any) -> Any:
    """As `add_byte_products`, for ordinary int32 `sums` and any `unsigned` bytes below 128."""

    def emit_dots(builder: Any, unsigned: Any, signed: Any, sums: Any) -> Any:
        if _HAS_VNNI:
            return _emit_byte_products(builder, unsigned, signed, sums)
        partial_sums = _emit_byte_products(builder, unsigned, signed, sums.type(None))
        return builder.add(sums, _emit_total(builder, partial_sums))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_in_chunks(builder, emit_dots, *arguments)

    return sums(unsigned, signed, sums), generate_code


@intrinsic
def compute_int16_dots(_: Any, left: Any, right: Any) -> Any:
    """Return for each int32 lane the dot product of its two int16 in `left` and in `right`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_in_chunks(builder, _emit_int16_dots, *arguments)

    return left(left, left), generate_code
