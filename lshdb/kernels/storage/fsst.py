"""The FSST encoder and decoder. `lshdb.storage.header_compression` trains the symbol tables.

Compressed metadata is its uncompressed size in SIZE_BYTES bytes, then one code for each symbol.
"""

import numpy as np

from lshdb.common.arrays import Bytes, Flags, Ints, Words
from lshdb.common.kernel_abi import ESCAPE_CODE, SYMBOL_COUNT
from lshdb.errors import CorruptionError
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.memory import (
    copy_bytes,
    get_array_address,
    i64,
    keep_alive,
    load_u8,
    load_u64,
    store_u8,
    store_u64,
    u64,
)
from lshdb.kernels.storage.msgpack_walker import read_object_header

SIZE_BYTES = 3
# Symbols are loaded and stored as whole words, so buffers need this many bytes after their end.
PADDING_BYTES = 8
_SLOT_BITS = 12
# The fields of a slot for a symbol of three or more bytes. An entry is `length << 8 | code`.
_SYMBOL, _MASK, _ENTRY = range(3)


@inlined
def _get_symbol_length(table: int, code: int) -> int:
    return (load_u8(table + 8 * SYMBOL_COUNT + code) & 7) + 1


@inlined
def _hash_prefix(word: int) -> int:
    return (word & u64(0xFFFFFF)) * u64(0x9E3779B97F4A7C15) >> u64(64 - _SLOT_BITS)


@helper
def _build_lookup(table: int) -> tuple[Bytes, Words, np.ndarray]:
    """Return the code of each byte, the slots of long symbols, and an entry for each byte pair."""
    byte_codes = np.empty(256, np.uint8)
    slots = np.empty((1 << _SLOT_BITS, 3), np.uint64)
    pair_entries = np.empty(1 << 16, np.uint16)
    for byte in range(256):
        byte_codes[byte] = ESCAPE_CODE
    for slot in range(len(slots)):
        slots[slot, _SYMBOL], slots[slot, _MASK] = 1, 0  # No word matches an empty slot.
    # Lower codes have higher gains, so they are written last.
    for code in range(ESCAPE_CODE - 1, -1, -1):
        symbol, length = load_u64(table + 8 * code), _get_symbol_length(table, code)
        if length == 1:
            byte_codes[symbol & u64(0xFF)] = code
        elif length > 2:
            slot = _hash_prefix(symbol)
            slots[slot, _SYMBOL], slots[slot, _ENTRY] = symbol, length << 8 | code
            slots[slot, _MASK] = ~u64(0) >> u64(64 - 8 * length)
    for second_byte in range(256):
        for byte in range(256):
            pair_entries[u64(second_byte << 8 | byte)] = 1 << 8 | byte_codes[byte]
    for code in range(ESCAPE_CODE):
        if _get_symbol_length(table, code) == 2:
            pair_entries[load_u64(table + 8 * code) & u64(0xFFFF)] = 2 << 8 | code
    return byte_codes, slots, pair_entries


@helper
def _encode_range(
    lookup: tuple[Bytes, Words, np.ndarray], source: int, end: int, target: int
) -> int:
    """Write the codes of the bytes at `source:end` to `target`, and return where they end."""
    byte_codes, slots, pair_entries = lookup
    while source < end:
        word = load_u64(source)
        slot = _hash_prefix(word)
        # Arithmetic instead of a branch, which would be mispredicted for every other symbol.
        is_long = i64(word & slots[slot, _MASK] == slots[slot, _SYMBOL])
        entry = i64(pair_entries[word & u64(0xFFFF)])
        entry ^= (entry ^ i64(slots[slot, _ENTRY])) & -is_long
        if entry >> 8 > end - source:
            entry = 1 << 8 | byte_codes[word & u64(0xFF)]
        store_u8(target, entry & 0xFF)
        store_u8(target + 1, word & u64(0xFF))
        target += 1 + (entry & 0xFF == ESCAPE_CODE)
        source += entry >> 8
    return target


@helper
def _copy_with_padding(source: int, size: int) -> Bytes:
    padded = np.empty(size + PADDING_BYTES, np.uint8)
    copy_bytes(get_array_address(padded), source, size)
    store_u64(get_array_address(padded) + size, u64(0))
    return padded


@kernel
def encode_bytes(table: Bytes, data: Bytes) -> Bytes:
    padded = _copy_with_padding(get_array_address(data), len(data))
    codes = np.empty(2 * len(data) + PADDING_BYTES, np.uint8)
    source, target = get_array_address(padded), get_array_address(codes)
    end = _encode_range(_build_lookup(get_array_address(table)), source, source + len(data), target)
    keep_alive(padded)
    return codes[: end - target]


@kernel
def compress_headers(
    table: Bytes, headers: Bytes, starts: Ints, min_size: int
) -> tuple[Bytes, Ints, Flags]:
    """Compress the metadata of each header that has `min_size` bytes and becomes shorter.

    Return the records, their offsets, and which of them are compressed. Ids stay uncompressed.
    """
    row_count, total_size = len(starts) - 1, starts[-1] - starts[0]
    lookup = _build_lookup(get_array_address(table))
    padded = _copy_with_padding(get_array_address(headers) + starts[0], total_size)
    output = np.empty(2 * total_size + 2 * PADDING_BYTES, np.uint8)
    output_starts, is_compressed = np.empty(row_count + 1, np.int64), np.empty(row_count, np.bool_)
    target = get_array_address(output)
    output_starts[0] = 0
    for row in range(row_count):
        source = get_array_address(padded) + starts[row] - starts[0]
        size = compressed_size = starts[row + 1] - starts[row]
        if min_size <= size < 1 << 8 * SIZE_BYTES:
            id_size = read_object_header(source, source + size)[1]
            copy_bytes(target, source, id_size)
            store_u64(target + id_size, u64(size - id_size))
            codes = target + id_size + SIZE_BYTES
            compressed_size = _encode_range(lookup, source + id_size, source + size, codes) - target
        is_compressed[row] = compressed_size < size
        if not is_compressed[row]:
            copy_bytes(target, source, size)
        target += min(size, compressed_size)
        output_starts[row + 1] = target - get_array_address(output)
    keep_alive(padded)
    return output[: output_starts[-1]], output_starts, is_compressed


@inlined
def read_uncompressed_size(source: int) -> int:
    """The symbol table follows the records of a block, so a whole word can be loaded."""
    return i64(load_u64(source) & u64((1 << 8 * SIZE_BYTES) - 1))


@helper
def decompress_fsst(table: int, source: int, size: int, target: int) -> None:
    """Decode `size` bytes at `source`. `target` needs the uncompressed size plus PADDING_BYTES."""
    end, target_end = source + size, target + read_uncompressed_size(source)
    source += SIZE_BYTES
    while source < end and target < target_end:
        code = load_u8(source)
        if code == ESCAPE_CODE:
            store_u8(target, load_u8(source + 1))
            source += 2
            target += 1
        else:
            store_u64(target, load_u64(table + 8 * code))
            source += 1
            target += _get_symbol_length(table, code)
    if source != end or target != target_end:
        raise CorruptionError("compressed metadata has the wrong length; run `lshdb check`")
