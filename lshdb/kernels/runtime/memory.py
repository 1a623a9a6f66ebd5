"""Machine operations that numba lacks: raw memory and bit counts.

Addresses are int64. Loads need no alignment. Nothing here checks bounds.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from lshdb.kernels.runtime.jit import helper

# numba turns mixed signed and unsigned arithmetic into floats or signed overflow, so hash code
# casts every operand.
u64 = cast(Callable[[Any], int], np.uint64)
i64 = cast(Callable[[Any], int], np.int64)

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def define_intrinsic(
    result: Any, *arguments: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *values)`, which emits LLVM IR, into a function that kernels can call."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return emit(builder, *values) or context.get_dummy_value()

        definition = result(*arguments), generate_code
        # numba counts an intrinsic's parameters, so it rejects `*args`.
        type_functions: tuple[Callable[..., Any], ...] = (
            lambda _, a: definition,
            lambda _, a, b: definition,
            lambda _, a, b, c: definition,
            lambda _, a, b, c, d: definition,
            lambda _, a, b, c, d, e: definition,
        )
        return cast(Callable[..., Any], intrinsic(type_functions[len(arguments) - 1]))

    return decorate


def emit_load(builder: Any, address: Any, value_type: Any) -> Any:
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _define_load(result: Any, value_type: Any) -> Callable[[int], int]:
    return define_intrinsic(result, types.int64)(
        lambda builder, address: builder.zext(emit_load(builder, address, value_type), I64)
    )


load_u8 = _define_load(types.int64, I8)
load_u32 = _define_load(types.int64, I32)
load_i64 = _define_load(types.int64, I64)
load_u64 = _define_load(types.uint64, I64)
store_u8: Callable[[int, int], None] = define_intrinsic(types.void, types.int64, types.uint8)(
    emit_store
)
store_u64: Callable[[int, int], None] = define_intrinsic(types.void, types.int64, types.uint64)(
    emit_store
)

popcount: Callable[[int], int] = define_intrinsic(types.int64, types.uint64)(
    lambda builder, x: builder.ctpop(x)
)
byteswap: Callable[[int], int] = define_intrinsic(types.uint64, types.uint64)(
    lambda builder, x: builder.bswap(x)
)
count_trailing_zeros: Callable[[int], int] = define_intrinsic(types.int64, types.uint64)(
    lambda builder, x: builder.cttz(x, cgutils.false_bit)
)
count_leading_zeros: Callable[[int], int] = define_intrinsic(types.int64, types.uint64)(
    lambda builder, x: builder.ctlz(x, cgutils.false_bit)
)
get_float_bits: Callable[[float], int] = define_intrinsic(types.uint64, types.float64)(
    lambda builder, x: builder.bitcast(x, I64)
)


@define_intrinsic(types.int64, types.int64)
def load_acquire(builder: Any, source: Any) -> Any:
    """Load an aligned int64, and observe every write that preceded its `store_release`."""
    return builder.load_atomic(builder.inttoptr(source, I64.as_pointer()), "acquire", 8)


@define_intrinsic(types.void, types.int64, types.int64)
def store_release(builder: Any, target: Any, value: Any) -> None:
    """Store an aligned int64 that publishes this thread's earlier writes to other threads."""
    builder.store_atomic(value, builder.inttoptr(target, I64.as_pointer()), "release", 8)


@define_intrinsic(types.void, types.int64)
def prefetch(builder: Any, address: Any) -> None:
    """Start loading a cache line. An invalid `address` does not fault."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), I32(0), I32(3), I32(1)])


@define_intrinsic(types.void, types.int64, types.int64, types.int64)
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    """Copy `size` bytes. The ranges must not overlap."""
    pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source)]
    cgutils.raw_memcpy(builder, *pointers, size, 1)


def _type_get_array_address(_: Any, array: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, I64)

    return types.int64(array), generate_code


# numba frees an array after its last use, which does not include uses of its address. So call
# `keep_alive(array)` after the last use of the address of an array that the kernel allocated.
get_array_address: Callable[[NDArray[Any]], int] = intrinsic(_type_get_array_address)
keep_alive: Callable[[NDArray[Any]], None] = intrinsic(
    lambda _, array: (types.void(array), lambda context, *_: context.get_dummy_value())
)


def _type_wrap_array(_: Any, start: Any, count: Any, dtype: Any) -> Any:
    array_type = types.Array(dtype.instance_type, 1, "C")

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        item_bytes = I64(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
        data = builder.inttoptr(values[0], array.data.type)
        context.populate_array(
            array,
            data=data,
            shape=[values[1]],
            strides=[item_bytes],
            itemsize=item_bytes,
            meminfo=None,
        )
        return array._getvalue()

    return array_type(types.int64, types.int64, dtype), generate_code


# `wrap_array(address, count, np.float32)` is an array that does not own its memory.
wrap_array: Callable[[int, int, type], NDArray[Any]] = intrinsic(_type_wrap_array)


@helper
def grow_array[Array: NDArray[Any]](array: Array, min_length: int) -> Array:
    """Return a copy of a one-dimensional array, extended to at least `min_length` elements."""
    larger: Any = np.empty(max(min_length, 2 * len(array)), array.dtype)
    copy_bytes(get_array_address(larger), get_array_address(array), len(array) * array.itemsize)
    keep_alive(array)
    return larger  # type: ignore[no-any-return]
