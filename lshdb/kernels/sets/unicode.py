"""NFKC, case folding and word classes, from a frozen table (see tools/make_unicode_table.py).

`unicodedata` would change with the Python version, and a kernel cannot call it.

The table is one uint32 array. It starts with the offset of each 256-character page. A page entry
is `detail << 3 | MAY_COMBINE | class`. A detail other than 0 is the offset of: the combining
class, then three lists that each start with their length: the character after NFKC and case
folding, its NFKD, and its compositions as (second character, composite).
"""

import numpy as np

from lshdb.common.arrays import Bytes, Ints
from lshdb.kernels.runtime.jit import helper, inlined
from lshdb.kernels.runtime.memory import (
    count_trailing_zeros,
    get_array_address,
    grow_array,
    load_u8,
    load_u32,
    load_u64,
    store_u8,
    store_u64,
    u64,
)

SEPARATOR, LETTER, MARK, STANDALONE = range(4)
MAY_COMBINE = 4
NEEDS_COMPOSITION, BUFFER_TOO_SMALL = -1, -2
#: In tokeniser 2's folded text, a byte that ends a word but is not a separator.
BOUNDARY = 1
NO_BOUNDARY = -1
HIGH_BITS = u64(0x8080808080808080)

# No language has longer runs of combining marks. The limit keeps reordering linear in time.
_MAX_REORDERED_MARKS = 64
# The maximum output for one character: U+FDFA becomes 18 characters.
_MAX_FOLDED_BYTES = 128


@inlined
def _get_entry(table: int, code: int) -> int:
    return load_u32(table + 4 * (load_u32(table + 4 * (code >> 8)) + (code & 255)))


@inlined
def _get_combining_class(table: int, code: int) -> int:
    detail = _get_entry(table, code) >> 3
    return load_u32(table + 4 * detail) if detail else 0


@inlined
def _get_detail_list(table: int, code: int, list_index: int) -> tuple[int, int]:
    """Return the address and length of one of a character's lists; (0, 0) if it has no detail."""
    detail = _get_entry(table, code) >> 3
    if detail == 0:
        return 0, 0
    address = table + 4 * (detail + 1)
    for _ in range(list_index):
        address += 4 * (load_u32(address) + 1)
    return address + 4, load_u32(address)


@inlined
def _decode_utf8(address: int) -> tuple[int, int]:
    """Return the code point at `address` and its size. 4 bytes must be readable there."""
    word = load_u32(address)
    first = word & 0xFF
    if first < 0x80:
        return first, 1
    if first < 0xE0:
        return (first & 0x1F) << 6 | word >> 8 & 0x3F, 2
    code = (first & 0x0F) << 12 | word >> 2 & 0xFC0 | word >> 16 & 0x3F
    return (code, 3) if first < 0xF0 else (min(code << 6 | word >> 24 & 0x3F, 0x10FFFF), 4)


@helper
def _decompose_text(address: int, end: int, table: int) -> Ints:
    code_points = np.empty(end - address + 32, np.int64)
    count = 0
    while address < end:
        code, size = _decode_utf8(address)
        address += size
        start, length = _get_detail_list(table, code, 1)
        if count + length >= len(code_points):
            code_points = grow_array(code_points, count + length + 1)
        for index in range(max(length, 1)):
            code_point = load_u32(start + 4 * index) if length else code
            combining_class = _get_combining_class(table, code_point)
            slot, min_slot = count, max(0, count - _MAX_REORDERED_MARKS)
            while slot > min_slot and 0 < combining_class < _get_combining_class(
                table, code_points[slot - 1]
            ):
                code_points[slot] = code_points[slot - 1]
                slot -= 1
            code_points[slot] = code_point
            count += 1
    return code_points[:count]


@helper
def _compose_code_points(codes: Ints, table: int) -> Ints:
    count, starter, previous_class = 0, -1, 0
    for code in codes:  # `count` never passes the read index, so in place is safe.
        combining_class = _get_combining_class(table, code)
        composite = 0
        is_unblocked = starter >= 0 and (starter == count - 1 or previous_class < combining_class)
        if is_unblocked and _get_entry(table, code) & MAY_COMBINE:
            start, length = _get_detail_list(table, codes[starter], 2)
            for pair in range(start, start + 4 * length, 8):
                if load_u32(pair) == code:
                    composite = load_u32(pair + 4)
        if composite:
            codes[starter] = composite
        else:
            starter = count if combining_class == 0 else starter
            codes[count], previous_class = code, combining_class
            count += 1
    return codes[:count]


@inlined
def _encode_utf8(code: int, target: int) -> int:
    """Write UTF-8 and return its size."""
    continuation_count = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    store_u8(target, (0xF0E0C000 >> 8 * continuation_count & 0xFF) | code >> 6 * continuation_count)
    for byte in range(1, continuation_count + 1):
        store_u8(target + byte, 0x80 | (code >> 6 * (continuation_count - byte) & 0x3F))
    return continuation_count + 1


@helper
def normalise_nfkc(address: int, end: int, table: int) -> Bytes:
    """Return the NFKC of the UTF-8 from `address` to `end`. Up to 4 more bytes are read."""
    codes = _compose_code_points(_decompose_text(address, end, table), table)
    text = np.empty(4 * len(codes), np.uint8)
    size = 0
    for code in codes:
        size += _encode_utf8(code, get_array_address(text) + size)
    return text[:size]


@helper
def fold_text(
    address: int, end: int, table: int, boundary: int, stop_flag: int, target: int, capacity: int
) -> int:
    """Write folded UTF-8 to `target`, with a zero for each separator, and return its size.

    The ASCII must be folded already, and 8 bytes after `end` readable. The byte `boundary`, unless
    it is NO_BOUNDARY, is written between a standalone character and its neighbours. Returns
    NEEDS_COMPOSITION at a character with `stop_flag`, and BUFFER_TOO_SMALL past `capacity` bytes.
    """
    size, previous_class, has_boundaries = 0, SEPARATOR, boundary != NO_BOUNDARY
    while address < end:
        if size + _MAX_FOLDED_BYTES > capacity:
            return BUFFER_TOO_SMALL
        word = load_u64(address)
        if word & u64(0x80) == u64(0):
            store_u8(target + size, boundary)
            size += has_boundaries and previous_class == STANDALONE
            store_u64(target + size, word)
            run_length = min(count_trailing_zeros(word & HIGH_BITS) >> 3, end - address)
            address, size = address + run_length, size + run_length
            previous_class = LETTER if load_u8(address - 1) else SEPARATOR
            continue
        code, width = _decode_utf8(address)
        address += width
        entry = _get_entry(table, code)
        if entry & stop_flag:
            return NEEDS_COMPOSITION
        start, length = _get_detail_list(table, code, 0) if entry >> 3 else (0, 1)
        for index in range(length):
            if start:
                code = load_u32(start + 4 * index)
                entry = _get_entry(table, code)
            word_class = entry & 3
            if word_class == MARK:  # A mark stays with the character before it.
                previous_class = LETTER if previous_class == SEPARATOR else previous_class
            else:
                needs_boundary = (
                    has_boundaries
                    & (previous_class != SEPARATOR)
                    & (max(word_class, previous_class) == STANDALONE)
                )
                store_u8(target + size, 0 if word_class == SEPARATOR else boundary)
                size += (word_class == SEPARATOR) | needs_boundary
                previous_class = word_class
            if word_class != SEPARATOR and start:
                size += _encode_utf8(code, target + size)
            elif word_class != SEPARATOR:
                store_u64(target + size, word)
                size += width
    return size
