"""Reading the blocks of a data file that may be damaged, without LMDB."""

import mmap
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from xxhash import xxh3_64_digest

from lshdb.errors import CorruptionError
from lshdb.storage.lmdb_pages import Extent, PageReader
from lshdb.storage.records import (
    CHECKSUM_BYTES,
    HEAD_ID,
    IMMOVABLE_BYTES,
    Block,
    Head,
    verify_checksum,
)

_MAX_CORRECTED_BLOCK_BYTES = 65536
# Trying each bit of an n-byte block hashes 8 n² bytes. This budget covers eight full blocks.
_CORRECTION_BUDGET_BYTES = 8 * 8 * _MAX_CORRECTED_BLOCK_BYTES**2


class RawBlockReader:
    """Reads the newest commit with a readable head. Needs a read transaction, or no writers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pages = pages = PageReader(path)
        commits = [(head, page) for page in pages.meta_pages if (head := pages.read_head(page))]
        self.head: Head | None = None
        self.extents: dict[int, Extent] = {}
        if commits:
            self.head, meta_page = max(commits)
            self.extents = dict(pages.walk_tree(meta_page))
            del self.extents[HEAD_ID]

    def close(self) -> None:
        self._pages.close()
        self.__dict__.pop("_map", None)  # Windows cannot delete a mapped file.

    @cached_property
    def _map(self) -> memoryview:
        return memoryview(mmap.mmap(self._pages.file.fileno(), 0, access=mmap.ACCESS_READ))

    def _read_verified(self, block_id: int, extent: Extent) -> Block | None:
        block = verify_checksum(block_id, self._pages.read_extent(extent))
        if block is None:
            return None
        if len(block) <= IMMOVABLE_BYTES:
            return bytes(block)
        # A column keeps every copied block that a kernel reads, so large ones stay off the heap.
        return self._map[extent.offset : extent.offset + len(block)]

    def read_block(self, block_id: int) -> Block:
        if block_id not in self.extents:
            raise CorruptionError(f"block {block_id} is missing")
        if (block := self._read_verified(block_id, self.extents[block_id])) is None:
            is_truncated = sum(self.extents[block_id]) > self._pages.file_size
            fault = "lies past the end of the file" if is_truncated else "fails its checksum"
            raise CorruptionError(f"block {block_id} {fault}")
        return block


class SalvageReader(RawBlockReader):
    """Also searches pages that no commit references, and corrects one flipped bit in a block.

    A block is immutable and its id is never reused, so any copy that passes its checksum is valid.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._recovered_blocks: dict[int, Block | None] = {}
        self._correction_budget = _CORRECTION_BUDGET_BYTES
        if self._pages.find_header_fault() or self._pages.find_commit_fault():
            blocks = [
                self._read_verified(HEAD_ID, extent) or self._correct_bit_flip(HEAD_ID, extent)
                for extent in self._all_extents[HEAD_ID]
            ]
            heads = [Head.decode(block) for block in blocks if block is not None]
            self.head = max([*heads, *([self.head] if self.head else [])], default=None)
        #: Whether a meta page names a later commit than any that could be found.
        self.has_lost_commit = self.head is not None and any(
            page.commit_id > self.head.commit_id and self._pages.read_head(page) is None
            for page in self._pages.meta_pages
        )

    @cached_property
    def _all_extents(self) -> defaultdict[int, set[Extent]]:
        extents: defaultdict[int, set[Extent]] = defaultdict(set)
        for meta_page in self._pages.meta_pages:
            for block_id, extent in self._pages.walk_tree(meta_page):
                extents[block_id].add(extent)
        for block_id, extent in self._pages.scan_leaves():
            extents[block_id].add(extent)
        return extents

    def _correct_bit_flip(self, block_id: int, extent: Extent) -> bytes | None:
        is_correctable = CHECKSUM_BYTES <= extent.size <= _MAX_CORRECTED_BLOCK_BYTES
        if not is_correctable or self._correction_budget < 8 * extent.size**2:
            return None
        value = bytearray(self._pages.read_extent(extent))
        self._correction_budget -= 8 * len(value) ** 2
        block, checksum = memoryview(value)[:-CHECKSUM_BYTES], memoryview(value)[-CHECKSUM_BYTES:]
        for offset in range(len(value)):
            for mask in (1, 2, 4, 8, 16, 32, 64, 128):
                value[offset] ^= mask
                if xxh3_64_digest(block, block_id) == checksum:
                    return bytes(block)
                value[offset] ^= mask
        return None

    def _recover_block(self, block_id: int) -> Block | None:
        current_extent = self.extents.get(block_id)
        extents = sorted(self._all_extents[block_id], key=lambda extent: extent != current_extent)
        for try_read in (self._read_verified, self._correct_bit_flip):
            for extent in extents:
                if (block := try_read(block_id, extent)) is not None:
                    return block
        return None

    def read_block(self, block_id: int) -> Block:
        with suppress(CorruptionError):
            return super().read_block(block_id)
        if block_id not in self._recovered_blocks:
            self._recovered_blocks[block_id] = self._recover_block(block_id)
        block = self._recovered_blocks[block_id]
        return super().read_block(block_id) if block is None else block
