"""Rebuilding damaged indexes from the items that can still be read."""

import os
import reprlib
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from lshdb.common.arrays import Flags, Ints
from lshdb.common.fsync import sync_descriptor, sync_directory
from lshdb.common.kernel_abi import HEADER_COLUMN
from lshdb.common.maintenance_results import Loss, Repair
from lshdb.common.results import Id
from lshdb.errors import CorruptionError
from lshdb.kinds.batches import Batch
from lshdb.maintenance.check import find_faults
from lshdb.maintenance.rewrite import rewrite_database
from lshdb.state.definition import IndexDefinition
from lshdb.state.index_state import IndexState
from lshdb.state.items import iter_batches, read_ids
from lshdb.state.write_buffer import BufferedItem, join_buffered_items
from lshdb.storage.catalog import Manifest, Root
from lshdb.storage.columns import Column, ColumnFactory
from lshdb.storage.directory import DatabaseDirectory
from lshdb.storage.file_system import ensure_file, translate_os_errors
from lshdb.storage.item_headers import decode_headers
from lshdb.storage.lmdb_pages import find_file_faults
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.salvage import SalvageReader
from lshdb.storage.segments import HeaderPatch, Segment, SegmentState
from lshdb.transaction.write_transaction import WriteTransaction
from lshdb.write.mutations import flush_buffer


def repair_database(directory: DatabaseDirectory) -> Repair:
    directory.find_data_file()  # Raises if there is no database.
    with directory.hold_writer_lock(), translate_os_errors(directory.path):
        path = directory.find_data_file()
        if not (faults := find_faults(path, find_file_faults(path))):
            return Repair([], [])
        with closing(SalvageReader(path)) as blocks:
            if blocks.head is None:
                raise CorruptionError(
                    f"no commit can be found in {path}, so nothing was changed; restore the "
                    "database from a backup"
                )
            losses = []
            if blocks.has_lost_commit:
                message = "the latest commit is unreadable, so an earlier one was restored"
                losses.append(Loss(None, message, [], None))
            # After a fault of the whole file, the salvaged commit may not be the one checked.
            damaged_names = {fault.index for fault in faults}
            rebuilders = {
                name: partial(_IndexRebuilder(blocks, name, losses).rebuild_index, manifest_id)
                for name, manifest_id in Root.decode(blocks.head.root).manifests.items()
                if damaged_names & {name, None}
            }

            def keep_original() -> None:
                if losses:  # The owner may still be able to recover the lost items from it.
                    _keep_damaged_file(path)

            rewrite_database(directory, path.stat(), blocks, blocks.head, rebuilders, keep_original)
    return Repair(faults, losses)


def _keep_damaged_file(file: Path) -> None:
    """Link or copy `file` to an unused name that ends in ".damaged", durably."""
    names = (f"{file.name}{f'.{index}' if index else ''}.damaged" for index in count())
    target = next(path for path in map(file.with_name, names) if not os.path.lexists(path))
    try:
        os.link(file, target)
    except OSError:  # FAT, exFAT and some shared directories have no hard links.
        try:
            ensure_file(target, file.stat())
            with file.open("rb") as source, target.open("r+b") as copy:
                shutil.copyfileobj(source, copy)
                copy.flush()
                sync_descriptor(copy.fileno())
        except BaseException:
            target.unlink(missing_ok=True)
            raise
    sync_directory(file.parent)


def _find_readable_rows(column: Column) -> Flags:
    is_readable = np.ones(len(column.block_ids), np.bool_)
    for index in range(len(is_readable)):
        try:
            column.load_block(index)
        except CorruptionError:
            is_readable[index] = False
    return np.repeat(is_readable, np.diff(column.row_offsets))


class _IndexRebuilder:
    """Inserts the readable items of an index again, in order, and records the rest as losses."""

    def __init__(self, blocks: SalvageReader, name: str, losses: list[Loss]) -> None:
        self._blocks, self._name, self._losses = blocks, name, losses

    def _record_loss(self, message: str, ids: list[Id], unnamed_count: int | None) -> None:
        self._losses.append(Loss(self._name, message, ids, unnamed_count))

    def rebuild_index(self, manifest_id: int, transaction: WriteTransaction) -> IndexState | None:
        try:
            manifest = Manifest.decode(self._blocks.read_block(manifest_id))
        except CorruptionError:
            self._record_loss("its manifest is unreadable, so the whole index is lost", [], None)
            return None
        batches = self._read_batches(manifest)
        try:
            block = self._blocks.read_block(manifest.definition)
        except CorruptionError:
            ids = [id for batch in batches for id in decode_headers(batch.headers)[0]]
            self._record_loss("its spec is unreadable, so the whole index is lost", ids, 0)
            return None
        empty_state = IndexState(IndexDefinition(block, manifest.definition))
        return flush_buffer(empty_state, transaction.block_writer, batches, replace=True)

    def _read_batches(self, manifest: Manifest) -> Iterator[Batch]:
        for index, entry in enumerate(manifest.segments):
            if reader := self._open_readable_rows(f"segment {index}", entry):
                yield from iter_batches(reader)
        items = []
        for block_id in manifest.write_buffer:
            with suppress(CorruptionError):
                items.append(BufferedItem.decode(self._blocks.read_block(block_id), block_id))
        if lost_count := len(manifest.write_buffer) - len(items):
            message = (
                f"of the {len(manifest.write_buffer)} newest items, {lost_count} cannot be read"
            )
            self._record_loss(message, [], lost_count)
        if items:
            yield join_buffered_items(items)

    def _open_readable_rows(
        self, location: str, entry: tuple[int, ...]
    ) -> MultiSegmentReader | None:
        segment_id, deleted_count, _, *patch_ids = entry
        try:
            state = SegmentState(Segment.load(self._blocks, segment_id))
        except CorruptionError:
            message = f"the header of {location} is unreadable, so all its items are lost"
            self._record_loss(message, [], None)
            return None
        try:
            state = SegmentState.load(self._blocks, entry[:3], state)
        except CorruptionError:
            message = (
                f"the deletion bitmap of {location} is unreadable, so {deleted_count} deleted "
                "items are restored; delete them again"
            )
            self._record_loss(message, [], 0)
        is_live, columns = ~state.get_deleted_mask(), state.segment.columns
        has_header = is_live & _find_readable_rows(columns[HEADER_COLUMN])
        has_value = _find_readable_rows(columns["values"])
        reader = MultiSegmentReader.from_states([state])
        if len(rows := np.flatnonzero(has_header & ~has_value)):
            message = f"{len(rows)} values in {location} are unreadable"
            self._record_loss(message, read_ids(reader, rows), 0)
        known_rows = np.flatnonzero(has_header)
        gap_indices = known_rows.searchsorted(np.flatnonzero(is_live & ~has_header))
        gaps, lost_counts = np.unique(gap_indices, return_counts=True)
        for gap, lost_count in zip(gaps.tolist(), lost_counts.tolist(), strict=True):
            context = _describe_adjacent_ids(reader, known_rows, gap)
            message = f"{lost_count} items in {location}{context} have unreadable ids"
            self._record_loss(message, [], lost_count)
        is_saved = has_header & has_value
        patches = self._open_patches(location, patch_ids, reader, is_saved)
        patched_reader = MultiSegmentReader.from_states([replace(state, patches=patches)])
        return patched_reader.restrict_rows(is_saved)

    def _open_patches(
        self, location: str, patch_ids: list[int], reader: MultiSegmentReader, is_saved: Flags
    ) -> tuple[HeaderPatch, ...]:
        """Return the usable parts of the patches, and report the updates that are lost."""
        patches = []
        is_outdated = np.zeros(len(is_saved), np.bool_)
        for patch_id in patch_ids:
            try:
                patch = HeaderPatch(Segment.load(self._blocks, patch_id))
                is_readable = _find_readable_rows(patch.segment.columns[HEADER_COLUMN])
                _require_matching_ids(patch, is_readable, reader, is_saved)
            except CorruptionError:
                message = f"a patch of {location} is unusable, so items may have earlier metadata"
                self._record_loss(message, [], 0)
            else:
                is_outdated[patch.rows] = ~is_readable
                patches += _split_readable_blocks(patch, is_readable)
        if len(rows := np.flatnonzero(is_outdated & is_saved)):
            message = (
                f"the last metadata update of {len(rows)} items in {location} is unreadable, so "
                "they are restored with their earlier metadata"
            )
            self._record_loss(message, read_ids(reader, rows), 0)
        return tuple(patches)


def _require_matching_ids(
    patch: HeaderPatch, is_readable: Flags, reader: MultiSegmentReader, is_saved: Flags
) -> None:
    """Raise CorruptionError if applying `patch` would give a saved row the id of another."""
    if len(patch.rows) == len(is_readable) and patch.has_valid_rows(len(is_saved)):
        indices = np.flatnonzero(is_readable & is_saved[patch.rows])
        patch_reader = MultiSegmentReader.from_states([SegmentState(patch.segment)])
        if read_ids(patch_reader, indices) == read_ids(reader, patch.rows[indices]):
            return
    raise CorruptionError("a patch does not match the rows of its segment")


def _split_readable_blocks(patch: HeaderPatch, is_readable: Flags) -> list[HeaderPatch]:
    """Return a patch for each run of readable header blocks."""
    headers = patch.segment.columns[HEADER_COLUMN]
    is_block_readable = is_readable[headers.row_offsets[:-1]]
    run_bounds = np.flatnonzero(np.diff(is_block_readable, prepend=False, append=False))
    patches = []
    for start, end in run_bounds.reshape(-1, 2).tolist():
        rows = patch.rows[headers.row_offsets[start] : headers.row_offsets[end]]
        row_column = ColumnFactory.in_memory().write_array(rows.astype("<u4"))
        columns = {HEADER_COLUMN: headers.slice_blocks(start, end), "values": row_column}
        patches.append(HeaderPatch(Segment(len(rows), columns)))
    return patches


def _describe_adjacent_ids(reader: MultiSegmentReader, known_rows: Ints, gap: int) -> str:
    """Name the ids before and after a run of lost rows, which precedes `known_rows[gap]`."""
    sides = {"after": known_rows[max(0, gap - 1) : gap], "before": known_rows[gap : gap + 1]}
    phrases = [
        f"{side} {reprlib.repr(id)}" for side in sides for id in read_ids(reader, sides[side])
    ]
    return f", inserted {' and '.join(phrases)}," if phrases else ""
