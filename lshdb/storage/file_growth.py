"""Data files of a fixed size, for Windows, where LMDB extends a file to the size of its map.

The map cannot grow, because resizing it would end every snapshot and move every block. So each
process maps exactly the file, and a transaction that does not fit commits to a larger copy, which
replaces the data file as a compacted one does. Open snapshots keep the old file. The capacity
doubles each time, so a byte is copied about once on average.
"""

import mmap
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from lshdb.storage.file_system import translate_os_errors
from lshdb.storage.lmdb_pages import read_used_bytes

HAS_FIXED_SIZE_FILES = sys.platform == "win32"

_MIN_FREE_BYTES = 1 << 18
_COPY_BYTES = 1 << 22
_BLOCK_ALIGNMENT = 16


def _compute_capacity(path: Path) -> int:
    return (2 * read_used_bytes(path) + _MIN_FREE_BYTES) >> 16 << 16


def set_capacity(path: Path) -> None:
    """Give a data file free space in proportion to its content. No process may have it mapped."""
    if HAS_FIXED_SIZE_FILES:
        os.truncate(path, _compute_capacity(path))


def is_oversized(path: Path) -> bool:
    """Return whether the data file has the size of a huge map, as lshdb 0.1 leaves it."""
    return HAS_FIXED_SIZE_FILES and path.stat().st_size > 2 * _compute_capacity(path)


def copy_used_pages(source_path: Path, target_path: Path) -> None:
    """Copy a data file without its unused end. The caller holds the writer lock."""
    used_bytes = read_used_bytes(source_path)
    with source_path.open("rb") as source, target_path.open("r+b") as target:
        for offset in range(0, used_bytes, _COPY_BYTES):
            target.write(source.read(min(_COPY_BYTES, used_bytes - offset)))


class SpillFile:
    """A temporary file for the blocks of a transaction that has filled the data file."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with translate_os_errors(directory):
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115

    def append_blocks(self, blocks: Mapping[int, bytes]) -> dict[int, memoryview]:
        """Write `blocks`, and return memory-mapped views of them, which outlive `close`."""
        with translate_os_errors(self._directory):
            start = self._file.seek(0, os.SEEK_END)
            start = self._file.seek(start + -start % mmap.ALLOCATIONGRANULARITY)
            offsets, size = {}, 0
            for block_id, block in blocks.items():
                offsets[block_id] = size
                size += self._file.write(block)
                size += self._file.write(bytes(_BLOCK_ALIGNMENT - size % _BLOCK_ALIGNMENT))
            self._file.flush()
            mapped = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=start)
        view = memoryview(mapped)
        return {
            block_id: view[offset : offset + len(blocks[block_id])]
            for block_id, offset in offsets.items()
        }

    def close(self) -> None:
        self._file.close()
