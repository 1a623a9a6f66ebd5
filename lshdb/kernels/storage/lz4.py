"""LZ4 block decoding. The lz4 package writes these records, but a kernel cannot call it."""

import numpy as np

from lshdb.common.arrays import Bytes
from lshdb.common.limits import VALUE_BYTES
from lshdb.errors import CorruptionError
from lshdb.kernels.runtime.jit import helper, inlined
from lshdb.kernels.runtime.memory import copy_bytes, get_array_address, load_u8, load_u32, store_u8

# Short runs are copied this many bytes at a time, and may overrun into padding after the output.
_STRIDE = 16


@inlined
def _read_run_length(length: int, source: int, end: int) -> tuple[int, int]:
    """Add any extension bytes at `source` to a 4-bit `length`; return it and the next address."""
    is_extended = length == 15
    while is_extended and source < end:
        length += load_u8(source)
        is_extended = load_u8(source) == 255
        source += 1
    return length, source


@inlined
def read_lz4_size(source: int, size: int) -> int:
    return min(load_u32(source), VALUE_BYTES) if size >= 4 else 0


@helper
def decompress_lz4(source: int, size: int) -> Bytes:
    """Decode a 4-byte length and an LZ4 block. Any input is read and written within bounds."""
    end, length = source + size, read_lz4_size(source, size)
    output = np.empty(length + 2 * _STRIDE, np.uint8)
    target_start = target = get_array_address(output)
    target_end = target_start + length
    source += 4
    is_complete = False  # A block ends with literals that no match follows.
    while source < end:
        token = load_u8(source)
        run_length, source = _read_run_length(token >> 4, source + 1, end)
        if run_length > end - source or run_length > target_end - target:
            break
        if run_length <= _STRIDE <= end - source:
            copy_bytes(target, source, _STRIDE)
        else:
            copy_bytes(target, source, run_length)
        source += run_length
        target += run_length
        if end - source < 2:
            is_complete = source == end
            break
        distance = load_u8(source) | load_u8(source + 1) << 8
        run_length, source = _read_run_length(token & 15, source + 2, end)
        run_length += 4
        if distance == 0 or distance > target - target_start or run_length > target_end - target:
            break
        if distance >= _STRIDE:
            for address in range(target, target + run_length, _STRIDE):
                copy_bytes(address, address - distance, _STRIDE)
        else:
            for address in range(target, target + run_length):
                store_u8(address, load_u8(address - distance))
        target += run_length
    if not is_complete or target != target_end:
        raise CorruptionError("a compressed value is not a valid LZ4 block; run `lshdb check`")
    return output[:length]
