"""`bytes` as a kernel's argument and result. It converts several times faster than an array."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from lshdb.common.arrays import Bytes
from lshdb.kernels.runtime.jit import inlined
from lshdb.kernels.runtime.memory import get_array_address, wrap_array
from lshdb.kernels.runtime.signatures import BYTES_TYPE


def _type_convert_to_bytes(_: Any, array: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        # numba represents both types by the same structure.
        context.nrt.incref(builder, array, values[0])
        return values[0]

    is_byte_array = array == types.Array(types.uint8, 1, "C")
    return (BYTES_TYPE(array), generate_code) if is_byte_array else None


convert_to_bytes: Callable[[Bytes], bytes] = intrinsic(_type_convert_to_bytes)


@inlined
def wrap_bytes(data: Any) -> Bytes:
    """Return a view of a `bytes` argument, which must not be written to."""
    return wrap_array(get_array_address(data), len(data), np.uint8)
