"""The keys and values that lshdb stores in LMDB. Every value ends in a checksum."""

import struct
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_digest

type Block = bytes | memoryview

# Big-endian, so blocks sort by id. The head sorts last, next to the newest blocks, so a small
# commit dirties few pages.
KEY = struct.Struct(">Q")
HEAD_ID = 2**64 - 1
CHECKSUM_BYTES = 8
# LMDB stores a value larger than half a page on overflow pages, where it is aligned and never
# moves. This bound holds for pages of up to 32 KiB, LMDB's largest.
IMMOVABLE_BYTES = 16384

_HEAD_PREFIX = struct.Struct("<QQ")


class BlockReader(Protocol):
    def read_block(self, block_id: int) -> Block:
        """Return a block that has passed its checksum. Raises CorruptionError."""


class Head(NamedTuple):
    """The only mutable record. Every LMDB commit rewrites it.

    `commit_id` is that LMDB transaction's id, which ties LMDB's meta page to a checksum. No block
    has had the id `next_block_id` or a higher one. Ids are never reused, so a stale page cannot
    supply an old block in place of a new one.
    """

    commit_id: int
    next_block_id: int
    root: bytes

    def encode(self) -> bytes:
        return _HEAD_PREFIX.pack(self.commit_id, self.next_block_id) + self.root

    @classmethod
    def decode(cls, block: Block) -> Head:
        commit_id, next_block_id = _HEAD_PREFIX.unpack_from(block)
        return cls(commit_id, next_block_id, bytes(block[_HEAD_PREFIX.size :]))


def append_checksum(block_id: int, block: Block) -> bytes:
    return b"".join((block, xxh3_64_digest(block, block_id)))


def verify_checksum(block_id: int, value: memoryview) -> memoryview | None:
    """Return the block in a stored `value`, or None if it is damaged or has another id."""
    block = value[:-CHECKSUM_BYTES]
    return block if xxh3_64_digest(block, block_id) == value[-CHECKSUM_BYTES:] else None
