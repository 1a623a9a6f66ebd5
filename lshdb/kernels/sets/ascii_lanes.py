"""SIMD operations that classify and fold `LANES` bytes of UTF-8 at an address."""

from functools import reduce
from string import ascii_lowercase, digits
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lshdb.kernels.runtime.memory import I8, I64, define_intrinsic, emit_load, emit_store
from lshdb.kernels.sets.unicode import BOUNDARY

LANES = 64
#: The ASCII characters that tokeniser 2 always keeps, and those that depend on their neighbours.
SYMBOLS = "#$%&*+/<=>@\\^|~"
PUNCTUATION = "!-."

_VECTOR = ir.VectorType(I8, LANES)


def _splat_byte(byte: int) -> Any:
    return ir.Constant(_VECTOR, [byte] * LANES)


def _emit_in_range(builder: Any, lanes: Any, first: int, count: int) -> Any:
    return builder.icmp_unsigned("<", builder.sub(lanes, _splat_byte(first)), _splat_byte(count))


def _emit_is_one_of(builder: Any, lanes: Any, characters: str) -> Any:
    """Test for `characters`, with one comparison for each run of consecutive codes."""
    codes = sorted(map(ord, characters))
    starts = [code for code in codes if code - 1 not in codes]
    ends = [code + 1 for code in codes if code + 1 not in codes]
    tests = [
        _emit_in_range(builder, lanes, start, end - start)
        for start, end in zip(starts, ends, strict=True)
    ]
    return reduce(builder.or_, tests)


def _define_fold(kept_characters: str) -> Any:
    """Define a function that lowers ASCII letters in place, and zeroes ASCII that is not kept.

    That function returns the mask of the non-ASCII bytes.
    """

    def emit(builder: Any, address: Any) -> Any:
        lanes = emit_load(builder, address, _VECTOR)
        lowered = builder.or_(lanes, _splat_byte(0x20))
        is_letter = _emit_in_range(builder, lowered, ord("a"), 26)
        is_non_ascii = builder.icmp_signed("<", lanes, _splat_byte(0))
        is_kept = builder.or_(_emit_is_one_of(builder, lanes, kept_characters), is_non_ascii)
        others = builder.select(is_kept, lanes, _splat_byte(0))
        emit_store(builder, address, builder.select(is_letter, lowered, others))
        return builder.bitcast(is_non_ascii, I64)

    return define_intrinsic(types.uint64, types.int64)(emit)


fold_lanes = _define_fold(digits)
fold_lanes_keeping_symbols = _define_fold(digits + SYMBOLS + PUNCTUATION)


@define_intrinsic(types.uint64, types.int64)
def find_nonzero_lanes(builder: Any, address: Any) -> Any:
    lanes = emit_load(builder, address, _VECTOR)
    return builder.bitcast(builder.icmp_unsigned("!=", lanes, _splat_byte(0)), I64)


#: The indexes of the masks that `classify_lanes` returns.
GAP, STANDALONE, LETTER, DIGIT, HYPHEN, DOT, EXCLAMATION_MARK, EQUALS_SIGN = range(8)


@define_intrinsic(types.UniTuple(types.uint64, 8), types.int64)
def classify_lanes(builder: Any, address: Any) -> Any:
    """Return a mask for each class of bytes in folded text. All other bytes are SYMBOLS."""
    lanes = emit_load(builder, address, _VECTOR)
    classes = "\0", chr(BOUNDARY), ascii_lowercase, digits, "-", ".", "!", "="
    masks = [_emit_is_one_of(builder, lanes, characters) for characters in classes]
    masks[LETTER] = builder.or_(masks[LETTER], builder.icmp_signed("<", lanes, _splat_byte(0)))
    return cgutils.pack_array(builder, [builder.bitcast(mask, I64) for mask in masks])


@define_intrinsic(types.void, types.int64, types.uint64)
def zero_lanes(builder: Any, address: Any, mask: Any) -> None:
    is_zeroed = builder.bitcast(mask, ir.VectorType(ir.IntType(1), LANES))
    lanes = emit_load(builder, address, _VECTOR)
    emit_store(builder, address, builder.select(is_zeroed, _splat_byte(0), lanes))


@define_intrinsic(types.void, types.int64, types.int64)
def move_symbol_lanes(builder: Any, source: Any, target: Any) -> None:
    """Move the symbols of folded text to `target`, and zero all else but words in `source`."""
    lanes, zeros = emit_load(builder, source, _VECTOR), _splat_byte(0)
    is_word = builder.or_(
        _emit_is_one_of(builder, lanes, f".{digits}{ascii_lowercase}"),
        builder.icmp_signed("<", lanes, zeros),
    )
    is_boundary = builder.icmp_unsigned("==", lanes, _splat_byte(BOUNDARY))
    emit_store(builder, source, builder.select(is_word, lanes, zeros))
    emit_store(builder, target, builder.select(builder.or_(is_word, is_boundary), zeros, lanes))
