"""The integrity check, which lists every fault of a database.

Blocks are read without LMDB, and a kernel sees only those that passed their checksum, so no file
can crash the check.
"""

import logging
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from lshdb import kernels
from lshdb.common.maintenance_results import Fault
from lshdb.errors import CorruptionError, Error, FormatError
from lshdb.maintenance.segment_check import find_patch_faults, find_segment_faults
from lshdb.state.definition import IndexDefinition
from lshdb.state.index_state import load_state
from lshdb.state.write_buffer import join_buffered_items
from lshdb.storage.catalog import Manifest, Root
from lshdb.storage.directory import DatabaseDirectory
from lshdb.storage.environment_registry import EnvironmentReference
from lshdb.storage.lmdb_pages import find_file_faults, read_last_commit_id
from lshdb.storage.records import Block
from lshdb.storage.salvage import RawBlockReader
from lshdb.storage.segments import HeaderPatch, Segment, SegmentState
from lshdb.write.segment_merger import MergeProgress


def check_database(directory: DatabaseDirectory) -> list[Fault]:
    def check_data_file(path: Path) -> list[Fault]:
        with ExitStack() as stack:
            # A read transaction keeps writers from reusing pages. A file that does not open has no
            # new writers, and `find_faults` reports the cause.
            with suppress(CorruptionError, FormatError):
                reference = EnvironmentReference(path, directory.timeout)
                stack.enter_context(reference.store.open_read_transaction())
            return find_faults(path, _find_stable_file_faults(directory, path))

    return directory.call_with_data_file(check_data_file)


def _find_stable_file_faults(directory: DatabaseDirectory, path: Path) -> list[str]:
    """Check LMDB's pages. Block writers only to confirm faults that a commit may have caused."""
    commit_id = read_last_commit_id(path)
    if (faults := find_file_faults(path)) and read_last_commit_id(path) != commit_id:
        with suppress(Error), directory.hold_writer_lock():
            return find_file_faults(path)
    return faults


def find_faults(path: Path, file_faults: list[str]) -> list[Fault]:
    """Return `file_faults`, which concern LMDB's pages, followed by the faults of the blocks."""
    faults = [Fault(None, message) for message in file_faults]
    with closing(RawBlockReader(path)) as blocks:
        if blocks.head is None:
            return faults or [Fault(None, "its root record is unreadable")]
        root = Root.decode(blocks.head.root)
        use_counts: Counter[int] = Counter()
        for name, manifest_id in root.manifests.items():
            messages = _IndexChecker(blocks, use_counts).check_index(manifest_id)
            faults += [Fault(name, message) for message in messages]
        # After a fault, `use_counts` may be incomplete.
        return faults or _find_ownership_faults(blocks, root, use_counts)


def _find_ownership_faults(
    blocks: RawBlockReader, root: Root, use_counts: Counter[int]
) -> list[Fault]:
    """Check that the indexes reference each stored block exactly once."""
    stored_ids = {id for id in blocks.extents if id < root.next_block_id}
    ids_by_problem = {
        "belong to no index": stored_ids - use_counts.keys(),
        "are numbered past the end of the database": use_counts.keys() - stored_ids,
        "are used twice": {id for id, count in use_counts.items() if count > 1},
    }
    return [
        Fault(None, f"{len(ids)} blocks {problem}: {min(ids)}...")
        for problem, ids in ids_by_problem.items()
        if ids
    ]


def _collect_faults(location: str, faults: Iterator[str]) -> Iterator[str]:
    """Prefix `faults` with `location`. An exception from the iterator is one more fault."""
    try:
        yield from (f"{location}: {fault}" for fault in faults)
    except MemoryError:
        raise
    except Exception as error:  # Bytes that pass their checksum may still have been written wrong.
        yield f"{location} cannot be read: {str(error) or type(error).__name__}"


class _IndexChecker:
    """The `_check` methods are generators of fault messages."""

    def __init__(self, blocks: RawBlockReader, use_counts: Counter[int]) -> None:
        self._blocks, self._use_counts = blocks, use_counts
        self._definition: IndexDefinition | None = None

    def _read_block(self, block_id: int) -> Block:
        self._use_counts[block_id] += 1
        return self._blocks.read_block(block_id)

    def _load_segment(self, block_id: int) -> Segment:
        return Segment.decode(self._blocks.read_block, self._read_block(block_id), block_id)

    def _check_block(self, location: str, block_id: int) -> Generator[str, None, bool]:
        try:
            self._read_block(block_id)
        except CorruptionError as error:
            yield f"{location}: {error}"
            return False
        return True

    def check_index(self, manifest_id: int) -> list[str]:
        if faults := list(self._check_block("manifest", manifest_id)):
            return faults
        manifest = Manifest.decode(self._blocks.read_block(manifest_id))
        faults += _collect_faults("definition", self._check_definition(manifest.definition))
        for index, entry in enumerate(manifest.segments):
            faults += _collect_faults(f"segment {index}", self._check_segment(entry))
        for index, block_id in enumerate(manifest.write_buffer):
            faults += self._check_block(f"buffered item {index}", block_id)
        if manifest.merge:
            faults += _collect_faults("unfinished merge", self._check_merge(manifest))
        return faults or list(_collect_faults("ids", self._check_unique_ids(manifest)))

    def _check_definition(self, block_id: int) -> Iterator[str]:
        definition = IndexDefinition(self._read_block(block_id), block_id)
        if not definition.is_registered:
            logging.getLogger("lshdb").warning(
                "the family %r is not registered, so its postings are not compared with the items",
                definition.spec.family,
            )
        self._definition = definition
        yield from ()

    def _check_column_blocks(self, segment: Segment) -> Generator[str, None, bool]:
        is_readable = True
        for name, column in segment.columns.items():
            row_ranges = pairwise(column.row_offsets.tolist())
            for block_id, (start, end) in zip(column.block_ids.tolist(), row_ranges, strict=True):
                is_readable &= yield from self._check_block(
                    f"{name} {start} to {end - 1}", block_id
                )
        return is_readable

    def _check_segment(self, entry: tuple[int, ...]) -> Iterator[str]:
        segment_id, deleted_count, bitmap_id, *patch_ids = entry
        segment = self._load_segment(segment_id)
        is_readable = yield from self._check_column_blocks(segment)
        if not bitmap_id or (yield from self._check_block("deleted rows", bitmap_id)):
            state = SegmentState.load(self._blocks, entry[:3], SegmentState(segment))
            bitmap = state.deletion_bitmap
            if bitmap is not None and len(bitmap) != (segment.row_count + 7) // 8:
                yield "its bitmap of deleted rows has the wrong length"
            elif (marked_count := int(state.get_deleted_mask().sum())) != deleted_count:
                yield f"{marked_count} rows are marked as deleted, but the count is {deleted_count}"
        if is_readable:
            yield from find_segment_faults(segment, self._definition)
        for index, patch_id in enumerate(patch_ids):
            faults = self._check_patch(patch_id, segment if is_readable else None)
            yield from _collect_faults(f"patch {index}", faults)

    def _check_patch(self, block_id: int, segment: Segment | None) -> Iterator[str]:
        patch = HeaderPatch(self._load_segment(block_id))
        if (yield from self._check_column_blocks(patch.segment)) and segment:
            yield from find_patch_faults(patch, segment)

    def _check_merge(self, manifest: Manifest) -> Iterator[str]:
        self._read_block(manifest.merge)
        progress = MergeProgress.load(self._blocks, manifest.merge)
        for block_id in progress.iter_owned_block_ids():
            yield from self._check_block("output", block_id)
        ids, inputs = [entry[0] for entry in manifest.segments], progress.inputs
        if all(ids[start : start + len(inputs)] != inputs for start in range(len(ids))):
            yield "its inputs are not adjacent segments of the index"

    def _check_unique_ids(self, manifest: Manifest) -> Iterator[str]:
        state = load_state(self._blocks, manifest, None)
        reader = state.segments.reader
        repeated_count = len(manifest.write_buffer) - len(state.write_buffer)
        for end in range(1, len(reader.segments) + 1):
            rows = kernels.storage.item_headers.find_superseded_rows(reader.segment_table[:end])
            repeated_count += len(rows)
        if state.write_buffer:
            headers = join_buffered_items(state.write_buffer.values()).headers
            repeated_count += int(np.count_nonzero(reader.find_ids(headers) >= 0))
        if repeated_count:
            yield f"{repeated_count} items have the id of another"
