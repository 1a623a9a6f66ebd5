"""Building the term dictionary of a stripe from its item headers; see `common.term_layout`."""

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Bytes, Ints
from lshdb.common.term_layout import (
    BOOLEAN,
    BYTES,
    ELEMENT,
    EXTENSION,
    FIELD_END,
    LIST,
    LONG_LIST,
    LONG_STRING,
    MAP,
    MAX_LIST_ELEMENTS,
    MAX_PATH_BYTES,
    MAX_STRING_BYTES,
    NAN,
    NULL,
    NUMBER,
    PATH_SEPARATOR,
    POSTING_INDEX_BYTES,
    STRING,
)
from lshdb.kernels.runtime.hashing import hash_bytes
from lshdb.kernels.runtime.jit import helper, inlined, kernel, leaf
from lshdb.kernels.runtime.memory import (
    byteswap,
    copy_bytes,
    count_leading_zeros,
    get_array_address,
    get_float_bits,
    i64,
    keep_alive,
    load_u8,
    load_u64,
    store_u8,
    store_u64,
    u64,
)
from lshdb.kernels.storage.fsst import PADDING_BYTES
from lshdb.kernels.storage.item_headers import copy_metadata, locate_header
from lshdb.kernels.storage.msgpack_walker import ARRAY as PACKED_ARRAY
from lshdb.kernels.storage.msgpack_walker import MAP as PACKED_MAP
from lshdb.kernels.storage.msgpack_walker import read_object_header

# A stripe ends before the first row at which it has this many terms or postings.
_MAX_TERMS = 1 << 18
_MAX_POSTINGS = 1 << 21
# Upper bounds on a tag with its key, and on the bytes by which that exceeds the packed value.
_MAX_VALUE_BYTES = 1 + MAX_STRING_BYTES
_MAX_EXPANSION = 11
# Few distinct hashes keep the dictionary small, and still rule out nearly every row.
_HASH_MASK = 0xFFF
_SIGN_BIT = u64(1 << 63)
_INFINITY_BITS = u64(0x7FF << 52)


@inlined
def compare_terms(first: int, first_size: int, second: int, second_size: int) -> int:
    """Compare two byte strings, given by address and size, as `memcmp` does."""
    size = min(first_size, second_size)
    if size >= 8:
        for start in range(0, size, 8):
            offset = min(start, size - 8)  # The last word overlaps bytes that are equal.
            first_word, second_word = load_u64(first + offset), load_u64(second + offset)
            if first_word != second_word:
                return 2 * (byteswap(first_word) > byteswap(second_word)) - 1
    else:
        for offset in range(size):
            difference = load_u8(first + offset) - load_u8(second + offset)
            if difference:
                return difference
    return first_size - second_size


@helper
def _skip_object(address: int, end: int) -> int:
    pending_count = 1
    while pending_count and address < end:
        _, size, child_count = read_object_header(address, end)
        address += size
        pending_count += child_count - 1
    return address


@inlined
def _measure_prefix(marker: int) -> int:
    """Return the size of the marker and length of a packed str, bin or ext."""
    if marker <= 0xBF or 0xD4 <= marker <= 0xD8:
        return 1
    return 1 + (1 << ((marker - 0xC4) % 3))


@helper
def _write_number(target: int, address: int, size: int) -> int:
    """Write the greatest float64 that is not above the number, then the integer remainder."""
    marker = load_u8(address)
    bits = u64(0 if size > 1 else marker)
    for offset in range(1, size):
        bits = bits << u64(8) | u64(load_u8(address + offset))
    remainder = u64(0)
    if marker == 0xCB:
        if bits & ~_SIGN_BIT > _INFINITY_BITS:
            store_u8(target, NAN)
            return 1
        if bits == _SIGN_BIT:
            bits = u64(0)
    else:
        unused_bits = 64 - 8 * max(1, size - 1)
        signed = i64(bits) << unused_bits >> unused_bits
        is_negative = marker >= 0xD0 and signed < 0
        magnitude = u64(-signed) if is_negative else bits
        # A float64 has 53 significant bits.
        low_mask = u64((1 << max(0, 11 - count_leading_zeros(magnitude))) - 1)
        remainder = (u64(signed) if is_negative else bits) & low_mask
        if is_negative:
            bits = get_float_bits(-np.float64(magnitude + remainder))
        else:
            bits = get_float_bits(np.float64(magnitude - remainder))
    store_u8(target, NUMBER)
    store_u64(target + 1, byteswap(~bits if bits & _SIGN_BIT else bits | _SIGN_BIT))
    store_u64(target + 9, byteswap(remainder << u64(48)))
    size = 11
    while load_u8(target + size - 1) == 0:  # Trailing zeros do not affect the order.
        size -= 1
    return size


@helper
def _write_value(target: int, address: int, end: int) -> int:
    """Write the tag and key of the msgpack object at `address`, and return their size."""
    marker = load_u8(address)
    object_type, size, child_count = read_object_header(address, end)
    if object_type == PACKED_MAP:
        tag, key_size = MAP, 0
    elif object_type == PACKED_ARRAY:
        tag, key_size = LIST if child_count <= MAX_LIST_ELEMENTS else LONG_LIST, 0
    elif marker <= 0x7F or marker >= 0xE0 or 0xCA <= marker <= 0xD3:
        return _write_number(target, address, size)
    elif 0xC0 <= marker <= 0xC3:
        tag, key_size = (NULL, 0) if marker == 0xC0 else (BOOLEAN, 1)
    else:
        prefix_size = min(size, _measure_prefix(marker))
        address, key_size = address + prefix_size, size - prefix_size
        if 0xC7 <= marker <= 0xC9 or 0xD4 <= marker <= 0xD8:
            tag = NAN
            if key_size >= 2:  # The extension's code, the size of its sort key, and that key.
                tag = EXTENSION + (load_u8(address) & 0x3F)
                key_size = min(key_size - 2, load_u8(address + 1), MAX_STRING_BYTES)
                address += 2
        else:
            tag = BYTES if 0xC4 <= marker <= 0xC6 else STRING
            if key_size > MAX_STRING_BYTES:
                # The first and the last bytes tell long strings apart at a bounded cost.
                hashed = hash_bytes(address, 64) ^ hash_bytes(address + key_size - 65, 65)
                store_u8(target, tag - STRING + LONG_STRING)
                store_u64(target + 1, (hashed + u64(key_size)) & u64(_HASH_MASK))
                return 3
    store_u8(target, tag)
    copy_bytes(target + 1, address, key_size)
    return 1 + key_size


@kernel
def encode_values(packed: Bytes) -> tuple[Bytes, Ints]:
    """Return the tag and key of each element of a msgpack array, as ragged records."""
    address = get_array_address(packed)
    end = address + len(packed)
    _, size, count = read_object_header(address, end)
    address += size
    data = np.empty(len(packed) + _MAX_EXPANSION * count + 16, np.uint8)
    starts = np.empty(count + 1, np.int64)
    starts[0] = 0
    for index in range(count):
        size = _write_value(get_array_address(data) + starts[index], address, end)
        starts[index + 1] = starts[index] + size
        address = _skip_object(address, end)
    return data, starts


@helper
def _sort_terms(arena: int, term_starts: Ints, term_count: int) -> Ints:
    """Return the indices of the terms in ascending order of their bytes, by merge sort."""
    orders = np.empty(2 * term_count, np.int64)
    for term in range(term_count):
        orders[term] = term
    source, width = 0, 1
    while width < term_count:
        target = term_count - source
        for start in range(0, term_count, 2 * width):
            middle, end = min(start + width, term_count), min(start + 2 * width, term_count)
            left, right = start, middle
            for index in range(start, end):
                take_left = right == end
                if left < middle and right < end:
                    first, second = orders[source + left], orders[source + right]
                    first_start, second_start = term_starts[first], term_starts[second]
                    order = compare_terms(
                        arena + first_start,
                        term_starts[first + 1] - first_start,
                        arena + second_start,
                        term_starts[second + 1] - second_start,
                    )
                    take_left = order < 0
                orders[target + index] = orders[source + (left if take_left else right)]
                left += take_left
                right += not take_left
        source, width = target, 2 * width
    return orders[source : source + term_count]


@leaf
def _intern_term(
    slots: NDArray[np.int32], arena: int, term_starts: Ints, term_count: int, term: int, size: int
) -> int:
    """Return the index of a term in the arena. A new term is appended, at `term_count`."""
    slot = i64(hash_bytes(term, size) >> u64(32)) & (len(slots) - 1)
    while slots[slot]:
        index = i64(slots[slot]) - 1
        start = term_starts[index]
        if compare_terms(arena + start, term_starts[index + 1] - start, term, size) == 0:
            return index
        slot = (slot + 1) & (len(slots) - 1)
    slots[slot] = term_count + 1
    copy_bytes(arena + term_starts[term_count], term, size)
    term_starts[term_count + 1] = term_starts[term_count] + size
    return term_count


@helper
def _extract_postings(
    segment_table: Ints, start_row: int, sizes: Ints
) -> tuple[Bytes, Ints, Ints, int]:
    """Return the distinct terms (data, starts), each `term << 16 | row`, and the rows read."""
    max_size = total_size = 0
    for size in sizes:
        max_size, total_size = max(max_size, size), total_size + size
    # Every posting takes at least one byte of a header, which bounds what the last row can add.
    term_capacity = min(total_size, _MAX_TERMS + max_size)
    postings = np.empty(min(total_size, _MAX_POSTINGS + max_size), np.int64)
    term_data = np.empty(term_capacity * (MAX_PATH_BYTES + 1 + _MAX_VALUE_BYTES), np.uint8)
    metadata = np.empty(max_size + PADDING_BYTES, np.uint8)
    term_starts = np.empty(term_capacity + 1, np.int64)
    slots = np.zeros(1 << (64 - count_leading_zeros(u64(3 * term_capacity // 2 + 1))), np.int32)
    term_buffer = np.empty(MAX_PATH_BYTES + _MAX_VALUE_BYTES + 16, np.uint8)
    # For each open map: its unread entries, and the size of the path that leads to it.
    stack = np.empty(2 * (MAX_PATH_BYTES + 2), np.int64)
    arena, term = get_array_address(term_data), get_array_address(term_buffer)
    term_starts[0] = term_count = posting_count = row = 0
    while row < len(sizes) and term_count < _MAX_TERMS and posting_count < _MAX_POSTINGS:
        location = locate_header(segment_table, start_row + row)
        address = get_array_address(metadata)
        end = address + location[3]
        copy_metadata(address, location)
        top = -2
        if address < end:
            _, size, child_count = read_object_header(address, end)
            address += size
            top, stack[0], stack[1] = 0, child_count // 2, 0
        while top >= 0 and address < end:
            if stack[top] == 0:
                top -= 2
                continue
            stack[top] -= 1
            size = read_object_header(address, end)[1]
            key_size = max(0, size - _measure_prefix(load_u8(address)))
            address += size
            path_size = stack[top + 1] + key_size
            if path_size > MAX_PATH_BYTES or address >= end:
                address = _skip_object(address, end)
                continue
            copy_bytes(term + stack[top + 1], address - key_size, key_size)
            store_u8(term + path_size, FIELD_END)
            tag_address = term + path_size + 1
            object_type, size, child_count = read_object_header(address, end)
            is_expanded = object_type == PACKED_ARRAY and child_count <= MAX_LIST_ELEMENTS
            for index in range(1 + child_count * is_expanded):
                if address >= end:
                    break
                term_size = path_size + 1 + _write_value(tag_address, address, end)
                if index:
                    store_u8(tag_address, load_u8(tag_address) | ELEMENT)
                term_index = _intern_term(slots, arena, term_starts, term_count, term, term_size)
                term_count += term_index == term_count
                postings[posting_count] = term_index << 16 | row
                posting_count += 1
                if index == 0 and (is_expanded or object_type != PACKED_ARRAY):
                    address += size
                else:
                    address = _skip_object(address, end)
            if object_type == PACKED_MAP:
                store_u8(term + path_size, PATH_SEPARATOR)
                top += 2
                stack[top], stack[top + 1] = child_count // 2, path_size + 1
        row += 1
    keep_alive(term_buffer)
    keep_alive(metadata)
    return term_data, term_starts[: term_count + 1], postings[:posting_count], row


@kernel
def build_stripe(
    segment_table: Ints, start_row: int, sizes: Ints
) -> tuple[Bytes, Ints, NDArray[np.uint16], int]:
    """Index some of the rows from `start_row` on, whose headers have these `sizes`.

    `sizes` has at most MAX_STRIPE_ROWS elements. Returns the records of `meta_terms` (data,
    starts), those of `meta_rows`, and the number of rows that the stripe covers, at least 1.
    """
    term_data, term_starts, postings, row_count = _extract_postings(segment_table, start_row, sizes)
    term_count, arena = len(term_starts) - 1, get_array_address(term_data)
    cursors = np.zeros(term_count, np.int64)
    for posting in postings:
        cursors[posting >> 16] += 1
    data = np.empty(term_starts[-1] + POSTING_INDEX_BYTES * term_count + 8, np.uint8)
    record_starts = np.empty(term_count + 1, np.int64)
    record_starts[0] = posting_index = 0
    for index, term in enumerate(_sort_terms(arena, term_starts, term_count)):
        record = get_array_address(data) + record_starts[index]
        size = term_starts[term + 1] - term_starts[term]
        store_u64(record, u64(posting_index))  # The term overwrites the upper 4 bytes.
        copy_bytes(record + POSTING_INDEX_BYTES, arena + term_starts[term], size)
        record_starts[index + 1] = record_starts[index] + POSTING_INDEX_BYTES + size
        cursors[term], posting_index = posting_index, posting_index + cursors[term]
    keep_alive(term_data)
    rows = np.empty(len(postings), np.uint16)
    for posting in postings:
        rows[cursors[posting >> 16]] = posting & 0xFFFF
        cursors[posting >> 16] += 1
    return data, record_starts, rows, row_count
