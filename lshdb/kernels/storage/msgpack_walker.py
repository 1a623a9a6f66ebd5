"""Walking msgpack bytes, so that one library call can encode a whole batch."""

import numpy as np

from lshdb.common.arrays import Bytes, Ints
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.memory import get_array_address, load_u8

TOKEN, ARRAY, MAP, OTHER = range(4)  # A token is a string, a byte string or an integer.


@helper
def _read_wide_header(address: int, end: int) -> tuple[int, int, int]:
    tag = load_u8(address)
    if 0xCC <= tag <= 0xD3:
        return TOKEN, 1 + (1 << (tag & 3)), 0
    if 0xD4 <= tag <= 0xD8:
        return OTHER, 2 + (1 << (tag - 0xD4)), 0
    if 0xCA <= tag <= 0xCB:
        return OTHER, 1 + (4 << (tag & 1)), 0
    if tag <= 0xC3:
        return OTHER, 1, 0
    width = 2 << (tag & 1) if tag >= 0xDC else 1 << ((tag - 0xC4) % 3)
    count = 0
    for byte in range(address + 1, min(address + 1 + width, end)):
        count = count << 8 | load_u8(byte)
    if tag >= 0xDE:
        return MAP, 1 + width, 2 * count
    if tag >= 0xDC:
        return ARRAY, 1 + width, count
    if 0xC7 <= tag <= 0xC9:
        return OTHER, 2 + width + count, 0
    return TOKEN, 1 + width + count, 0


@inlined
def read_object_header(address: int, end: int) -> tuple[int, int, int]:
    """Return an object's type, its size without its children, and their count.

    The size is clamped to `end`, which must be above `address`.
    """
    tag = load_u8(address)
    if 0xA0 <= tag <= 0xBF:
        return TOKEN, min(1 + (tag & 31), end - address), 0
    if tag <= 0x7F or tag >= 0xE0:
        return TOKEN, 1, 0
    if tag <= 0x8F:
        return MAP, 1, 2 * (tag & 15)
    if tag <= 0x9F:
        return ARRAY, 1, tag & 15
    object_type, size, child_count = _read_wide_header(address, end)
    return object_type, min(size, end - address), child_count


@kernel
def split_array(data: Bytes, group_size: int, tokens_only: bool) -> tuple[Ints, int]:
    """Split a msgpack array into records of `group_size` elements, and return their offsets.

    With `tokens_only`, also return the first record that is not a flat array of tokens; else -1.
    """
    start = get_array_address(data)
    end = start + len(data)
    _, size, element_count = read_object_header(start, end)
    starts = np.empty(element_count // group_size + 1, np.int64)
    address = start + size
    for record in range(len(starts) - 1):
        starts[record] = address - start
        pending_count, expected_type = group_size, ARRAY
        while pending_count and address < end:
            object_type, size, child_count = read_object_header(address, end)
            if tokens_only and object_type != expected_type:
                return starts, record
            address += size
            pending_count += child_count - 1
            expected_type = TOKEN
    starts[-1] = address - start
    return starts, -1
