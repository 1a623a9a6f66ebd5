"""Rewriting a database into a new data file, for backup, compaction and repair."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

from lshdb.errors import ExistsError
from lshdb.state.index_state import IndexState, SegmentList
from lshdb.state.snapshot import Snapshot
from lshdb.state.write_buffer import join_buffered_items
from lshdb.storage import block_writer
from lshdb.storage.block_store import BlockStore
from lshdb.storage.catalog import Manifest, Root
from lshdb.storage.directory import DatabaseDirectory
from lshdb.storage.file_system import translate_os_errors
from lshdb.storage.records import Block, BlockReader, Head
from lshdb.storage.segments import Segment, SegmentState
from lshdb.transaction.write_transaction import WriteTransaction
from lshdb.write.merge_policy import merge_all_segments, purge_obsolete_data
from lshdb.write.segment_merger import MergeProgress
from lshdb.write.segment_writer import write_segments


def _iter_index_block_ids(blocks: BlockReader, manifest_id: int) -> Iterator[int]:
    """Yield the ids of a manifest and of every block that it references."""
    manifest = Manifest.decode(blocks.read_block(manifest_id))
    yield from (manifest_id, *manifest.get_non_segment_block_ids())
    for header_id in manifest.get_segment_header_ids():
        yield from Segment.load(blocks, header_id).iter_block_ids()
    if manifest.merge:
        yield from MergeProgress.load(blocks, manifest.merge).iter_owned_block_ids()


class _RewriteStore(BlockStore):
    """A new store that reads the blocks below `first_new_id` from `source`."""

    def __init__(
        self, path: Path, source: BlockReader, first_new_id: int, source_size: int
    ) -> None:
        super().__init__(path, reserved_bytes=2 * source_size)
        self._source, self._first_new_id = source, first_new_id

    def read_block(self, block_id: int) -> Block:
        if block_id < self._first_new_id:
            return self._source.read_block(block_id)
        return super().read_block(block_id)

    def load_snapshot(self) -> Snapshot:
        with self.open_read_transaction() as read_transaction:
            return Snapshot.load(self, read_transaction)

    def copy_live_blocks(self, head: Head, root: Root) -> None:
        """Commit `root`, together with the blocks of the source that it references."""
        live_ids = chain(*(_iter_index_block_ids(self, id) for id in root.manifests.values()))
        batch: dict[int, bytes] = {}
        batch_bytes = 0
        for block_id in sorted(id for id in live_ids if id < self._first_new_id):
            batch[block_id] = bytes(self._source.read_block(block_id))
            batch_bytes += len(batch[block_id])
            if batch_bytes >= block_writer.FLUSH_BYTES:
                head = head._replace(commit_id=head.commit_id + 1)
                self.commit_blocks(head, batch)
                batch, batch_bytes = {}, 0
        self.commit_blocks(Head(head.commit_id + 1, head.next_block_id, root.encode()), batch)


def rewrite_database(
    directory: DatabaseDirectory,
    source_status: os.stat_result,
    source: BlockReader,
    head: Head,
    rebuilders: Mapping[str, Callable[[WriteTransaction], IndexState | None]],
    before_replace: Callable[[], None] | None = None,
) -> None:
    """Give `directory`, whose writer lock is held, a new data file with only `head`'s indexes.

    An index named in `rebuilders` is replaced by the result of its function; the others are copied.
    If `before_replace` raises, the old data file stays in use.
    """
    first_new_id, old_manifests = head.next_block_id, Root.decode(head.root).manifests
    copied = {name: id for name, id in old_manifests.items() if name not in rebuilders}
    with (
        directory.replace_data_file(source_status) as path,
        closing(_RewriteStore(path, source, first_new_id, source_status.st_size)) as store,
    ):
        store.commit_blocks(Head(1, first_new_id, Root(first_new_id, copied).encode()), {})
        transaction = WriteTransaction(store.load_snapshot())
        with closing(transaction.block_writer):
            for name, rebuild_index in rebuilders.items():
                transaction.set_state(name, rebuild_index(transaction))
            transaction.commit()
        snapshot = store.load_snapshot()
        manifests = snapshot.root.manifests
        ordered = {name: manifests[name] for name in old_manifests if name in manifests}
        store.copy_live_blocks(snapshot.head, Root(snapshot.root.next_block_id, ordered))
        if before_replace:
            before_replace()


def _purge_index(state: IndexState, transaction: WriteTransaction) -> IndexState:
    writer = transaction.block_writer
    return state.with_segments(purge_obsolete_data(state.segments, state.definition, writer))


def _compact_index(state: IndexState, transaction: WriteTransaction) -> IndexState:
    definition, states, writer = state.definition, state.segments.states, transaction.block_writer
    if not definition.is_registered:  # Buffered items cannot be hashed without their family.
        return _purge_index(state, transaction)
    if state.write_buffer:
        batch = join_buffered_items(state.write_buffer.values())
        states += tuple(map(SegmentState, write_segments([batch], definition, writer)))
    return IndexState(definition, merge_all_segments(SegmentList(states), definition, writer))


def compact_database(directory: DatabaseDirectory, snapshot: Snapshot) -> None:
    """Merge every index into a new data file. The caller holds the writer lock."""
    names, status = snapshot.get_index_names(), directory.find_data_file().stat()
    rebuilders = {name: partial(_compact_index, snapshot.get_state(name)) for name in names}
    rewrite_database(directory, status, snapshot.store, snapshot.head, rebuilders)


def back_up_database(source: DatabaseDirectory, path: Path, snapshot: Snapshot) -> None:
    """Copy the live items of `snapshot`, on which the caller holds a read transaction."""
    target, status = DatabaseDirectory(path, source.timeout), source.get_effective_status()
    with translate_os_errors(path):
        target.create_lock_files(status)
    names = snapshot.get_index_names()
    rebuilders = {name: partial(_purge_index, snapshot.get_state(name)) for name in names}
    if not target.has_data_file():
        with target.hold_writer_lock():
            if not target.has_data_file():
                return rewrite_database(target, status, snapshot.store, snapshot.head, rebuilders)
    raise ExistsError(f"there is a database at {path} already; back up to a new or empty directory")
