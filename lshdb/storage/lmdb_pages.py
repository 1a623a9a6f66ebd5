"""Reading and validating LMDB's file without LMDB, which can crash on damaged pages.

The parser knows enough of the layout (LMDB 0.9, 64 bits) to find records. It trusts nothing that
it reads: a record is valid only once it passes its checksum.
"""

import mmap
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from lshdb.common.locks import call_with_lock
from lshdb.errors import CorruptionError, FormatError
from lshdb.storage.records import HEAD_ID, KEY, Head, verify_checksum

_PAGE = struct.Struct("=Q2xHH2x")  # The page number, flags, and the end of the node offsets.
_NODE = struct.Struct("=IHH")  # The value's size or the child's page number, flags, the key's size.
_META = struct.Struct("=16xII16xI48xH34xQQQ")
META_BYTES = _META.size
_BRANCH_PAGE, _LEAF_PAGE, _OVERFLOW_NODE = 1, 2, 1
_MAGIC, _VERSION = 0xBEEFC0DE, 1
_PAGE_SIZES = (4096, 8192, 16384, 32768)
# Longer than any value, so a run of this many bytes with no page header is unused space.
_MAX_HEADER_GAP_BYTES = 1 << 28
# A read that overlaps another process's commit can see a partly written meta page.
_READ_ATTEMPTS = 4


class MetaPage(NamedTuple):
    """One of the two header pages, which LMDB's commits overwrite alternately."""

    magic: int
    version: int
    page_size: int
    flags: int
    root_page: int
    last_page: int
    commit_id: int


class Extent(NamedTuple):
    offset: int
    size: int


class PageReader:
    """Reads a file with system calls, so that a bad sector or a truncation raises no SIGBUS."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path.open("rb", buffering=0)
        self._seek_lock = threading.RLock()
        # One read gets both meta pages, since commits between two reads would make them disagree.
        prefix_bytes = _PAGE_SIZES[-1] + _META.size
        prefix = self._read_bytes(0, prefix_bytes).ljust(prefix_bytes, b"\0")
        first = MetaPage(*_META.unpack_from(prefix))
        second_by_size = {size: MetaPage(*_META.unpack_from(prefix, size)) for size in _PAGE_SIZES}
        sizes = [size for size in _PAGE_SIZES if second_by_size[size].magic == _MAGIC]
        sizes += [size for size in _PAGE_SIZES if size == first.page_size]
        self.page_size = sizes[0] if sizes else min(mmap.PAGESIZE, _PAGE_SIZES[-1])
        #: The meta pages that have the right magic number, newest first.
        self.meta_pages = sorted(
            (page for page in (first, second_by_size[self.page_size]) if page.magic == _MAGIC),
            key=lambda page: -page.commit_id,
        )
        # Measured last, since a writer extends the file before it writes a meta page.
        self.file_size = os.fstat(self.file.fileno()).st_size

    def close(self) -> None:
        self.file.close()

    def _read_bytes(self, offset: int, size: int) -> bytes:
        try:
            return call_with_lock(self._seek_lock, self._seek_and_read, offset, size)
        except OSError:
            return b""

    def _seek_and_read(self, offset: int, size: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(size)

    def read_extent(self, extent: Extent) -> memoryview:
        """Return the bytes of `extent`, or none if it ends past the end of the file."""
        return memoryview(self._read_bytes(*extent) if sum(extent) <= self.file_size else b"")

    def _parse_nodes(self, page_number: int) -> tuple[list[int], list[tuple[int, Extent]]]:
        """Return the child page numbers of a branch page, and the records of a leaf page."""
        page_offset = page_number * self.page_size
        page = self.read_extent(Extent(page_offset, self.page_size))
        if len(page) < self.page_size:
            return [], []
        _, page_flags, offsets_end = _PAGE.unpack_from(page)
        children, records = [], []
        for node_offset in page[_PAGE.size : min(offsets_end, self.page_size) & ~1].cast("H"):
            key_offset = node_offset + _NODE.size
            if key_offset > self.page_size:
                continue
            size, node_flags, key_size = _NODE.unpack_from(page, node_offset)
            value_offset = key_offset + KEY.size
            if page_flags == _BRANCH_PAGE:
                children.append(size | node_flags << 32)
            elif key_size == KEY.size and value_offset + 8 <= self.page_size:
                file_offset = page_offset + value_offset
                if node_flags & _OVERFLOW_NODE:
                    [overflow_page] = struct.unpack_from("=Q", page, value_offset)
                    file_offset = overflow_page * self.page_size + _PAGE.size
                records.append((KEY.unpack_from(page, key_offset)[0], Extent(file_offset, size)))
        return children, records

    def walk_tree(self, meta_page: MetaPage) -> Iterator[tuple[int, Extent]]:
        """Yield the id and the extent of each record of a commit, highest id first."""
        stack, visited = [meta_page.root_page], set()
        while stack:
            if (page_number := stack.pop()) not in visited:
                visited.add(page_number)
                children, records = self._parse_nodes(page_number)
                stack += children
                yield from reversed(records)

    def scan_leaves(self) -> Iterator[tuple[int, Extent]]:
        """Yield the records of every leaf page, including pages that no commit references.

        The scan stops where the used pages end, which on Windows is before the end of the file.
        """
        last_pages = [meta_page.last_page for meta_page in self.meta_pages]
        gap_pages = _MAX_HEADER_GAP_BYTES // self.page_size
        if len(last_pages) == 2 and 0 <= last_pages[0] - last_pages[1] <= gap_pages:
            last_page, gap_pages = last_pages[0], 0
        else:  # The header is not plausible, so scan for as long as page headers appear.
            last_page = min(last_pages, default=0)
        for page_number in range(2, self.file_size // self.page_size):
            if page_number > last_page + gap_pages:
                return
            header = self._read_bytes(page_number * self.page_size, _PAGE.size)
            stored_number, flags, _ = _PAGE.unpack(header.ljust(_PAGE.size, b"\0"))
            if stored_number == page_number:
                last_page = max(last_page, page_number)
                if flags == _LEAF_PAGE:
                    yield from self._parse_nodes(page_number)[1]

    def read_head(self, meta_page: MetaPage) -> Head | None:
        record_id, extent = next(self.walk_tree(meta_page), (0, Extent(0, 0)))
        block = verify_checksum(HEAD_ID, self.read_extent(extent)) if record_id == HEAD_ID else None
        return None if block is None else Head.decode(block)

    def get_used_bytes(self) -> int:
        return (self.meta_pages[0].last_page + 1) * self.page_size if self.meta_pages else 0

    def get_missing_bytes(self) -> int:
        """Return how far the last page is past the file's end. In a valid file those are free."""
        return max(0, self.get_used_bytes() - self.file_size)

    def find_header_fault(self) -> str | None:
        """Describe any fault that makes it unsafe to open the file with LMDB."""
        if not self.file_size:
            return "it has been emptied"
        if self.file_size < 3 * self.page_size:
            return f"it has been truncated to {self.file_size:,} bytes"
        formats = [(page.version, page.page_size, page.flags) for page in self.meta_pages]
        if formats != [(_VERSION, self.page_size, 0)] * 2:
            return "its header is damaged"
        if self.get_missing_bytes() > 1 << 30:
            return "it has been truncated, or its header is damaged"
        return None

    def find_commit_fault(self) -> str | None:
        """Describe any fault that hides the last commit from LMDB. Needs a read transaction.

        LMDB picks the meta page with the higher commit id, so one flipped bit could undo a commit.
        """
        newer, older = self.meta_pages
        head, older_head = self.read_head(newer), self.read_head(older)
        if head is None:
            truncation = "it has been truncated, and " if self.get_missing_bytes() else ""
            return f"{truncation}its root record is unreadable"
        are_consecutive = head.commit_id == newer.commit_id == older.commit_id + 1
        if not are_consecutive or (older_head and older_head.commit_id > head.commit_id):
            return "its header does not lead to its last commit"
        return None


def read_last_commit_id(path: Path) -> int:
    with closing(PageReader(path)) as pages:
        return max((page.commit_id for page in pages.meta_pages), default=0)


def read_used_bytes(path: Path) -> int:
    """Return the size that the header gives. On Windows the file itself is as long as its map."""
    with closing(PageReader(path)) as pages:
        return pages.get_used_bytes()


def _find_tree_faults(path: Path) -> list[str]:
    from lmdb.verify import verify

    try:
        return list(verify(str(path), subdir=False))  # type: ignore[no-untyped-call]
    except FileNotFoundError:
        raise
    except Exception as error:  # Damage can make the parser raise any exception.
        return [str(error)]


def _find_header_faults(path: Path) -> list[str]:
    with closing(PageReader(path)) as pages:
        if pages.file_size >= pages.page_size and not pages.meta_pages:
            raise FormatError(
                f"{path} is not an lshdb data file, or its header is lost; try `lshdb repair`"
            )
        return [fault] if (fault := pages.find_header_fault()) else []


def _find_commit_faults(path: Path) -> list[str]:
    with closing(PageReader(path)) as pages:
        if fault := pages.find_header_fault() or pages.find_commit_fault():
            return [fault]
        # Rarely, a valid file is short too. Only a walk of the whole tree tells them apart.
        if (missing_bytes := pages.get_missing_bytes()) and _find_tree_faults(path):
            return [f"it has been truncated by {missing_bytes:,} bytes"]
    return []


def _find_persistent_faults(find_faults: Callable[[Path], list[str]], path: Path) -> list[str]:
    for _ in range(_READ_ATTEMPTS):
        if not (faults := find_faults(path)):
            break
    return faults


def _require_no_faults(find_faults: Callable[[Path], list[str]], path: Path) -> None:
    if faults := _find_persistent_faults(find_faults, path):
        raise CorruptionError(
            f"{path} is damaged: {faults[0]}. Restore it from a backup, or run `lshdb repair`."
        )


def require_valid_header(path: Path) -> None:
    """Raise unless it is safe to open the file with LMDB."""
    _require_no_faults(_find_header_faults, path)


def require_last_commit(path: Path) -> None:
    """Raise if the file is truncated, or hides its last commit. Needs a read transaction."""
    _require_no_faults(_find_commit_faults, path)


def find_file_faults(path: Path) -> list[str]:
    """Describe the faults of the header and of every page of LMDB's trees.

    Needs a read transaction, or no writers. A commit that extends the file just as the walk begins
    can be reported as a fault.
    """
    return _find_persistent_faults(_find_commit_faults, path) + _find_tree_faults(path)
