"""Segments, which are immutable, and their state: deleted rows and updated item headers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import lz4.block
import msgpack
import numpy as np

from lshdb.common.arrays import Bytes, Flags, Ints, unpack_flags
from lshdb.storage.cache import CacheEntries
from lshdb.storage.columns import Column, ColumnFactory
from lshdb.storage.records import Block, BlockReader

# This metadata key is set if a symbol table of the headers may have been trained on dropped rows.
STALE_SYMBOLS_KEY = "stale_symbols"


@dataclass(eq=False)
class Segment:
    """Columns over the same rows. The keys of `metadata` belong to the segment builders.

    `block_id` is that of the stored segment header, or 0 for a segment in memory.
    """

    row_count: int
    columns: dict[str, Column]
    metadata: dict[str, Any] = field(default_factory=dict)
    block_id: int = 0
    cache_entries: CacheEntries = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def byte_count(self) -> int:
        """The size of all columns. It is cached, so do not read it while a segment is built."""
        return sum(column.byte_count for column in self.columns.values())

    def encode(self) -> bytes:
        columns = {name: column.encode() for name, column in self.columns.items()}
        header: bytes = msgpack.packb([self.row_count, columns, self.metadata])
        return header

    @classmethod
    def decode(
        cls, read_block: Callable[[int], Block], header: Block, block_id: int = 0
    ) -> Segment:
        row_count, records, metadata = msgpack.unpackb(header)
        columns = {name: Column.decode(read_block, record) for name, record in records.items()}
        return cls(row_count, columns, metadata, block_id)

    @classmethod
    def load(cls, store: BlockReader, block_id: int) -> Segment:
        return cls.decode(store.read_block, store.read_block(block_id), block_id)

    def save(self, factory: ColumnFactory) -> Segment:
        """Store the segment header, and return the stored segment."""
        header = self.encode()
        # Unlike `self`, a decoded segment holds no copies of the uncommitted blocks read so far.
        return Segment.decode(factory.read_block, header, factory.add_block(header))

    def iter_block_ids(self) -> Iterator[int]:
        yield self.block_id
        for column in self.columns.values():
            yield from column.block_ids.tolist()


@dataclass(eq=False)
class HeaderPatch:
    """Replacements for the item headers of some rows of a segment.

    The patch is itself a segment. Its `values` column holds the ascending uint32 rows that it
    replaces, and its header column holds their new headers.
    """

    segment: Segment

    @cached_property
    def rows(self) -> Ints:
        return self.segment.columns["values"].to_array(np.uint32).astype(np.int64)

    def has_valid_rows(self, segment_row_count: int) -> bool:
        return bool((np.diff(self.rows, append=segment_row_count) > 0).all())


def encode_bitmap(bitmap: Bytes) -> bytes:
    encoded: bytes = lz4.block.compress(bitmap)
    return encoded


def decode_bitmap(encoded: Block) -> Bytes:
    return np.frombuffer(lz4.block.decompress(encoded, return_bytearray=True), np.uint8)


@dataclass(frozen=True, eq=False)
class SegmentState:
    """A segment at one commit. `patches` are ordered from oldest to newest.

    `bitmap_block_id` is 0 if there is no `deletion_bitmap`, or if it is not stored yet.
    """

    segment: Segment
    deletion_bitmap: Bytes | None = None
    deleted_count: int = 0
    bitmap_block_id: int = 0
    patches: tuple[HeaderPatch, ...] = ()

    @classmethod
    def load(
        cls, store: BlockReader, entry: tuple[int, ...], previous: SegmentState | None = None
    ) -> SegmentState:
        """Read an entry of `Manifest.segments`, reusing what a `previous` state has loaded."""
        segment_id, deleted_count, bitmap_id, *patch_ids = entry
        previous = previous or cls(Segment.load(store, segment_id))
        loaded = {patch.segment.block_id: patch for patch in previous.patches}
        if (deleted_count, bitmap_id, patch_ids) == (
            previous.deleted_count,
            previous.bitmap_block_id,
            list(loaded),
        ):
            return previous
        bitmap = previous.deletion_bitmap
        if bitmap_id != previous.bitmap_block_id:
            bitmap = decode_bitmap(store.read_block(bitmap_id)) if bitmap_id else None
        patches = tuple(loaded.get(id) or HeaderPatch(Segment.load(store, id)) for id in patch_ids)
        return cls(previous.segment, bitmap, deleted_count, bitmap_id, patches)

    def save(self, add_block: Callable[[bytes], int]) -> tuple[int, ...]:
        """Store a new deletion bitmap, and return the entry for `Manifest.segments`."""
        bitmap_id = self.bitmap_block_id
        if self.deletion_bitmap is not None and not bitmap_id:
            bitmap_id = add_block(encode_bitmap(self.deletion_bitmap))
        patch_ids = (patch.segment.block_id for patch in self.patches)
        return self.segment.block_id, self.deleted_count, bitmap_id, *patch_ids

    @property
    def live_count(self) -> int:
        return self.segment.row_count - self.deleted_count

    @property
    def patched_count(self) -> int:
        """The number of headers in all patches. A row counts once for each patch that has it."""
        return sum(patch.segment.row_count for patch in self.patches)

    @property
    def has_obsolete_data(self) -> bool:
        """Whether the blocks may contain bytes of deleted items or of superseded metadata."""
        return bool(
            self.deleted_count or self.patches or STALE_SYMBOLS_KEY in self.segment.metadata
        )

    def get_deleted_mask(self) -> Flags:
        return unpack_flags(self.deletion_bitmap, self.segment.row_count)

    def delete_rows(self, rows: Ints) -> SegmentState:
        """Return this state with `rows` deleted. They must be distinct and live."""
        if not len(rows):
            return self
        if self.deletion_bitmap is None:
            bitmap = np.zeros((self.segment.row_count + 7) // 8, np.uint8)
        else:
            bitmap = self.deletion_bitmap.copy()
        # The bits are distinct and clear, so adding sets them, and `add.at` has a fast path.
        np.add.at(bitmap, rows >> 3, (1 << (rows & 7)).astype(np.uint8))
        deleted_count = self.deleted_count + len(rows)
        return replace(self, deletion_bitmap=bitmap, deleted_count=deleted_count, bitmap_block_id=0)
