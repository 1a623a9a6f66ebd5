"""The call from a kernel into Python that returns a verified block."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lshdb.kernels.runtime.memory import I32, I64

# The indices of `buf` and `len` in a `Py_buffer`.
_BUFFER_FIELDS = 0, 2


def _type_fetch_buffer(_: Any, function: Any, argument: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        python = context.get_python_api(builder)

        def return_error_if(has_failed: Any) -> None:
            with cgutils.if_unlikely(builder, has_failed):
                python.gil_release(gil)
                context.call_conv.return_exc(builder)

        gil = python.gil_ensure()
        boxed_argument = python.long_from_longlong(values[1])
        result = python.call_function_objargs(
            builder.inttoptr(values[0], python.pyobj), [boxed_argument]
        )
        python.decref(boxed_argument)
        return_error_if(cgutils.is_null(builder, result))
        buffer = python.alloca_buffer()
        status = python.get_buffer(result, buffer)
        python.decref(result)
        return_error_if(builder.icmp_signed("!=", status, I32(0)))
        words = builder.bitcast(buffer, I64.as_pointer())
        fields = [builder.load(builder.gep(words, [I32(i)])) for i in _BUFFER_FIELDS]
        python.release_buffer(buffer)
        python.gil_release(gil)
        return context.make_tuple(builder, signature.return_type, fields)

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), generate_code


# `fetch_buffer(id(function), argument)` calls `function(argument)` with the GIL, and returns the
# address and the size of the resulting buffer, whose memory `function` must keep alive. An
# exception ends the kernel.
fetch_buffer: Callable[[int, int], tuple[int, int]] = intrinsic(_type_fetch_buffer)
