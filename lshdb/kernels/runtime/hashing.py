"""64-bit hashing, and sets of hashes. The hash values are part of the file format."""

import numpy as np

from lshdb.common.arrays import Words
from lshdb.kernels.runtime.jit import helper, inlined, leaf
from lshdb.kernels.runtime.memory import i64, load_u8, load_u64, u64

GOLDEN_RATIO = u64(0x9E3779B97F4A7C15)
_MULTIPLIER = u64(0xD6E8FEB86659FD93)


@inlined
def mix_hash(state: int, word: int) -> int:
    """Mix 64 bits into a hash. For a fixed `state` this is a bijection of `word`."""
    mixed = (u64(state) ^ u64(word)) * _MULTIPLIER
    mixed = (mixed ^ (mixed >> u64(32))) * _MULTIPLIER
    return mixed ^ (mixed >> u64(32))


@helper
def hash_bytes(address: int, byte_count: int) -> int:
    state = GOLDEN_RATIO * u64(byte_count + 1)
    last_word = u64(0)
    if byte_count >= 8:
        for offset in range(0, byte_count - 8, 8):
            state = mix_hash(state, load_u64(address + offset))
        last_word = load_u64(address + byte_count - 8)
    else:
        for offset in range(byte_count):
            last_word |= u64(load_u8(address + offset)) << u64(8 * offset)
    return mix_hash(state, last_word)


@helper
def create_hash_set(capacity: int) -> Words:
    """Return an open-addressing table for `capacity` hashes, with a low load factor."""
    slot_count = 16
    while slot_count < max(3 * capacity, min(8 * capacity, 1024)):
        slot_count *= 2
    return np.zeros(slot_count, np.uint64)


@leaf
def find_slot(slots: Words, member: int) -> int:
    """Return the slot that holds `member`, or else its empty slot. Members are never 0."""
    mask = u64(len(slots) - 1)
    slot = (member >> u64(32)) & mask
    while slots[slot] != member and slots[slot] != u64(0):
        slot = (slot + u64(1)) & mask
    return i64(slot)


@leaf
def add_to_hash_set(slots: Words, member: int) -> bool:
    """Add `member` to the set; return whether it was absent."""
    slot = u64(find_slot(slots, member))
    is_new: bool = slots[slot] == u64(0)
    slots[slot] = member
    return is_new
