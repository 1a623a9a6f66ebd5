"""An open write transaction: the index states that it has created, and their commit."""

from collections.abc import Callable, Collection

from lshdb.errors import TransactionError
from lshdb.state.index_state import IndexState
from lshdb.state.snapshot import LoadedIndex, Snapshot, make_missing_index_error
from lshdb.storage.block_writer import BlockWriter
from lshdb.storage.catalog import Manifest, Root
from lshdb.storage.directory import DatabaseDirectory
from lshdb.storage.segments import Segment
from lshdb.write.merge_policy import continue_merging
from lshdb.write.segment_merger import MergeProgress


class WriteTransaction:
    """Changes on top of the snapshot `base`. The caller holds the writer lock."""

    def __init__(self, base: Snapshot, directory: DatabaseDirectory | None = None) -> None:
        """`directory` lets the commit replace a full data file; see `BlockWriter`."""
        self.base = base
        self.store = base.store
        self.block_writer = BlockWriter(base.store, base.head, base.root.next_block_id, directory)
        #: The new state of each changed index, or None if it is dropped. The dict is replaced,
        #: never mutated, so a nested transaction rolls back by restoring the previous one.
        self.changes: dict[str, IndexState | None] = {}

    def get_index_names(self) -> Collection[str]:
        states = dict.fromkeys(self.base.get_index_names(), True) | self.changes
        return [name for name, state in states.items() if state is not None]

    def get_state(self, name: str) -> IndexState:
        state = self.changes[name] if name in self.changes else self.base.get_state(name)
        if state is None:
            raise make_missing_index_error(name, self.get_index_names())
        return state

    def set_state(self, name: str, state: IndexState | None) -> None:
        self.changes = {**self.changes, name: state}

    def apply_mutation(
        self, name: str, mutate: Callable[[IndexState, BlockWriter], IndexState]
    ) -> int:
        """Replace the state of the index `name`; return the change in its item count."""
        old_state = self.get_state(name)
        new_state = mutate(old_state, self.block_writer)
        if self.get_state(name) is not old_state:
            raise TransactionError(
                f"the iterables given to a write on index {name!r} wrote to that index themselves; "
                "collect them in a list first"
            )
        count_change = len(new_state) - len(old_state)
        if new_state is not old_state:
            self.set_state(name, new_state)
        return count_change

    def commit(self) -> Snapshot:
        """Write the changes, and return the snapshot of the new commit."""
        if not self.changes:
            return self.base
        writer = self.block_writer
        manifest_ids = dict(self.base.root.manifests)
        released_ids: set[int] = set()
        live_ids: set[int] = set()
        loaded_indexes: dict[str, LoadedIndex] = {}
        for name, state in self.changes.items():
            base_index = self.base.find_loaded(name)
            if name in manifest_ids:
                released_ids.add(manifest_ids[name])
            if state is None:
                self._collect_block_ids(self._read_base_manifest(name), None, released_ids)
                manifest_ids.pop(name, None)
                continue
            if base_index and _has_only_buffer_changes(state, base_index.state):
                manifest = self._write_buffer(state, base_index.manifest, released_ids, live_ids)
                manifest_id = writer.add_block(manifest.encode())
                loaded_indexes[name] = LoadedIndex(manifest_id, manifest, state)
            else:
                old_manifest = self._read_base_manifest(name)
                manifest = self._write_state(continue_merging(state, writer))
                self._collect_block_ids(old_manifest, manifest, released_ids)
                self._collect_block_ids(manifest, old_manifest, live_ids)
                # This state is not reused, since its new segments may hold copies of their blocks.
                manifest_id = writer.add_block(manifest.encode())
            manifest_ids[name] = manifest_id
            live_ids.add(manifest_id)
        # Blocks that this transaction wrote, and then merged or rolled back, are garbage too.
        released_ids.update(range(writer.first_block_id, writer.next_block_id))
        root = Root(writer.next_block_id, manifest_ids)
        head = writer.commit(root.encode(), released_ids - live_ids)
        for index in loaded_indexes.values():
            index.state.set_buffer_block_ids(index.manifest.write_buffer)
        return self.base.create_successor(head, root, loaded_indexes)

    def _read_base_manifest(self, name: str) -> Manifest | None:
        return self.base.read_manifest(name) if name in self.base.get_index_names() else None

    def _write_items(self, state: IndexState) -> tuple[int, ...]:
        """Write the buffered items that have no block yet, and return the block ids of all."""
        add_block, items = self.block_writer.add_block, state.list_items_after_known_blocks()
        block_ids = [item.block_id or add_block(item.encode()) for item in items]
        return state.buffer_block_ids + tuple(block_ids)

    def _write_buffer(
        self, state: IndexState, old: Manifest, released_ids: set[int], live_ids: set[int]
    ) -> Manifest:
        """Write a state that differs from the manifest `old` only in its write buffer."""
        item_ids, unchanged_count = self._write_items(state), len(old.write_buffer)
        if item_ids[:unchanged_count] != old.write_buffer:  # Most commits only append.
            released_ids.update(old.write_buffer)
            unchanged_count = 0
        live_ids.update(item_ids[unchanged_count:])
        return Manifest(old.definition, old.segments, item_ids, old.merge)

    def _write_state(self, state: IndexState) -> Manifest:
        """Write the deletion bitmaps and buffered items that have no block yet."""
        add_block, segments = self.block_writer.add_block, state.segments
        entries = tuple(segment_state.save(add_block) for segment_state in segments.states)
        item_ids = self._write_items(state)
        return Manifest(state.definition.block_id, entries, item_ids, segments.merge_block_id)

    def _collect_block_ids(
        self, manifest: Manifest | None, other: Manifest | None, block_ids: set[int]
    ) -> None:
        """Add the blocks of `manifest`, except those of segments and a merge that `other` has."""
        if manifest is None:
            return
        block_ids |= manifest.get_non_segment_block_ids()
        shared_ids = other.get_segment_header_ids() if other else set()
        for header_id in manifest.get_segment_header_ids() - shared_ids:
            block_ids.update(Segment.load(self.store, header_id).iter_block_ids())
        if manifest.merge and not (other and other.merge == manifest.merge):
            block_ids.update(MergeProgress.load(self.store, manifest.merge).iter_owned_block_ids())


def _has_only_buffer_changes(state: IndexState, base_state: IndexState) -> bool:
    return (
        state.segments is base_state.segments
        and state.definition is base_state.definition
        and not state.segments.merge_block_id  # Every commit advances an unfinished merge.
    )
