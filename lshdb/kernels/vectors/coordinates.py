"""Loading the coordinates of a vector from its address, in any stored dtype.

A kernel identifies a dtype by its `itemsize`: 4 for float32 and 2 for float16. Queries are always
float32. No other module reads stored coordinates.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lshdb.kernels.runtime.jit import inlined
from lshdb.kernels.runtime.lanes import Lanes, convert_lanes, load_first_lanes, load_lanes
from lshdb.kernels.runtime.target import TARGET_FEATURES

QUERY_ITEMSIZE = 4
#: The float32 lanes in one SIMD register of this machine. No result may depend on it.
REGISTER_LANES = 16 if "+avx512f" in TARGET_FEATURES else 8
# Without these instructions LLVM would call a conversion routine that the JIT may not link.
_HAS_FLOAT16 = "+f16c" in TARGET_FEATURES or "+fp-armv8" in TARGET_FEATURES


def _type_widen_float16(_: Any, halves: Any) -> Any:
    count = halves.count
    floats, words = ir.VectorType(ir.FloatType(), count), ir.VectorType(ir.IntType(32), count)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if _HAS_FLOAT16:
            values = builder.bitcast(arguments[0], ir.VectorType(ir.HalfType(), count))
            return builder.fpext(values, floats)
        # Move the sign to bit 31 and the other fields to bits 13 to 27, then correct the bias.
        shifted = builder.shl(builder.sext(arguments[0], words), words([13] * count))
        bits = builder.and_(shifted, words([0x8FFFE000] * count))
        return builder.fmul(builder.bitcast(bits, floats), floats([2.0 ** (127 - 15)] * count))

    return Lanes(types.float32, count)(halves), generate


#: Convert uint16 lanes that hold finite float16 values to float32 lanes, exactly.
widen_float16: Callable[[Any], Any] = intrinsic(_type_widen_float16)


@inlined
def load_coordinates(vector: int, itemsize: int, first: int) -> Any:
    """Return the `REGISTER_LANES` coordinates from index `first` on, as float32 lanes."""
    if itemsize == 2:
        return widen_float16(load_lanes(vector + 2 * first, np.uint16, REGISTER_LANES))
    return load_lanes(vector + 4 * first, np.float32, REGISTER_LANES)


@inlined
def load_last_coordinates(vector: int, itemsize: int, first: int, dim: int) -> Any:
    """As `load_coordinates`, but read nothing from index `dim` on; those lanes are zero."""
    if itemsize == 2:
        halves = load_first_lanes(vector + 2 * first, np.uint16, REGISTER_LANES, dim - first)
        return widen_float16(halves)
    return load_first_lanes(vector + 4 * first, np.float32, REGISTER_LANES, dim - first)


@inlined
def load_wide_coordinates(vector: int, itemsize: int, first: int, dim: int) -> Any:
    """Return 16 coordinates on every machine, as float64 lanes, with zeros from index `dim` on."""
    address = vector + itemsize * first
    if first + 16 <= dim:  # Without AVX-512, a masked load takes several times as long.
        if itemsize == 2:
            return convert_lanes(widen_float16(load_lanes(address, np.uint16, 16)), np.float64)
        return convert_lanes(load_lanes(address, np.float32, 16), np.float64)
    if itemsize == 2:
        halves = load_first_lanes(address, np.uint16, 16, dim - first)
        return convert_lanes(widen_float16(halves), np.float64)
    return convert_lanes(load_first_lanes(address, np.float32, 16, dim - first), np.float64)
