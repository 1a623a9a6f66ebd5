"""Writing a transaction's blocks.

A large transaction flushes its blocks to LMDB as it runs, in commits that keep the old root.
Nothing references those blocks until the last commit replaces the root, so the whole is atomic.
"""

import threading
from _thread import start_new_thread
from collections.abc import Iterable, Mapping
from contextlib import closing

from lshdb.common.locks import call_with_lock
from lshdb.storage.block_store import BlockStore
from lshdb.storage.directory import DatabaseDirectory
from lshdb.storage.file_growth import SpillFile, copy_used_pages
from lshdb.storage.file_system import translate_os_errors
from lshdb.storage.lmdb_environment import MapFullError
from lshdb.storage.records import Block, Head

FLUSH_BYTES = 16 << 20


class BlockWriter:
    """Assigns ids to blocks, and flushes them on a background thread so that hashing continues.

    It uses a raw thread and lock, because Ctrl-C can leave the locks in futures and events held.
    """

    def __init__(
        self,
        store: BlockStore,
        head: Head,
        first_orphan_id: int,
        directory: DatabaseDirectory | None = None,
    ) -> None:
        """With `directory`, a full data file of fixed size is replaced by a larger one."""
        self.store = store
        self.first_block_id = self.next_block_id = head.next_block_id
        #: The total size of the blocks added so far.
        self.byte_count = 0
        self._head = head
        self._orphan_ids = range(first_orphan_id, head.next_block_id)
        self._directory = directory if store.options.has_fixed_size else None
        self._spill_file: SpillFile | None = None
        self._flushed_bytes = 0
        self._lock = threading.RLock()
        self._flush_error: Exception | None = None
        self._can_flush = self._is_open = store.has_writer = True

    def add_block(self, block: bytes) -> int:
        """Return the id of the new block, which `store.read_block` finds from now on."""
        block_id = self.next_block_id
        self.next_block_id += 1
        self.store.pending_blocks[block_id] = block
        self.byte_count += len(block)
        # An idle disk gets a small flush at once; the caller waits only when a full one is due.
        unflushed_bytes = self.byte_count - self._flushed_bytes
        if unflushed_bytes >= FLUSH_BYTES // (1 if self._lock.locked() else 8):
            call_with_lock(self._lock, self._raise_flush_error)
            self._flushed_bytes = self.byte_count
            try:
                start_new_thread(call_with_lock, (self._lock, self._flush))
            except RuntimeError:  # No thread can be created, or the interpreter is finalising.
                call_with_lock(self._lock, self._flush)
        return block_id

    def _raise_flush_error(self) -> None:
        try:
            if self._flush_error:
                raise self._flush_error
        finally:
            self._flush_error = None

    def _flush(self) -> None:
        if not (self._can_flush and (blocks := self.store.pending_blocks.copy())):
            return
        try:
            if not self._try_commit(blocks, (), self._head.root):
                self._spill_file = self._spill_file or SpillFile(self.store.path.parent)
                self.store.spilled_blocks.update(self._spill_file.append_blocks(blocks))
        except Exception as error:  # The blocks stay pending, so the transaction loses nothing.
            self._flush_error = error
        else:
            for block_id in blocks:
                del self.store.pending_blocks[block_id]

    def _try_commit(
        self, blocks: Mapping[int, Block], deleted_ids: Iterable[int], root: bytes
    ) -> bool:
        """Commit to the data file, or return False if it must be replaced by a larger one."""
        if self._spill_file:
            return False
        try:
            self._commit_to(self.store, blocks, deleted_ids, root)
        except MapFullError:
            if self._directory:
                return False
            raise
        return True

    def _commit_to(
        self,
        store: BlockStore,
        blocks: Mapping[int, Block],
        deleted_ids: Iterable[int],
        root: bytes,
    ) -> None:
        head = Head(self._head.commit_id + 1, self.next_block_id, root)
        store.commit_blocks(head, blocks, deleted_ids, self._orphan_ids)
        self._head, self._orphan_ids = head, range(0)

    def commit(self, root: bytes, garbage_ids: set[int]) -> Head:
        """Make `root` the database's root, delete the blocks `garbage_ids`, and return the head."""
        call_with_lock(self._lock, self._commit_root, root, garbage_ids)
        return self._head

    def _commit_root(self, root: bytes, garbage_ids: set[int]) -> None:
        # If Ctrl-C lands between the commit and `_close`, a waiting flush thread would write the
        # pending garbage under the new root, where no later writer deletes it.
        self._can_flush = False
        unwritten: dict[int, Block] = {**self.store.spilled_blocks, **self.store.pending_blocks}
        blocks = {id: block for id, block in unwritten.items() if id not in garbage_ids}
        deleted_ids = sorted(garbage_ids - unwritten.keys())
        if not self._try_commit(blocks, deleted_ids, root):
            self._commit_to_larger_file(blocks, deleted_ids, root)
        self._close()

    def _commit_to_larger_file(
        self, blocks: Mapping[int, Block], deleted_ids: list[int], root: bytes
    ) -> None:
        assert self._directory
        old_path = self._directory.find_data_file()
        with (
            translate_os_errors(old_path),
            self._directory.replace_data_file(old_path.stat()) as new_path,
        ):
            copy_used_pages(old_path, new_path)
            with closing(BlockStore(new_path)) as store:
                self._commit_in_batches(store, blocks, deleted_ids, root)

    def _commit_in_batches(
        self, store: BlockStore, blocks: Mapping[int, Block], deleted_ids: list[int], root: bytes
    ) -> None:
        batch: dict[int, Block] = {}
        batch_bytes = 0
        for block_id, block in blocks.items():
            batch[block_id] = block
            batch_bytes += len(block)
            if batch_bytes >= FLUSH_BYTES:  # LMDB keeps a commit's pages on the heap.
                self._commit_to(store, batch, (), self._head.root)
                batch, batch_bytes = {}, 0
        self._commit_to(store, batch, deleted_ids, root)

    def close(self) -> None:
        """Stop writing. The next writer deletes the blocks that were flushed but not committed."""
        if self._is_open:
            call_with_lock(self._lock, self._close)

    def _close(self) -> None:
        self._can_flush = False
        if self._is_open:
            self.store.pending_blocks.clear()
            self.store.spilled_blocks.clear()
            self._is_open = self.store.has_writer = False
            self._flush_error = None  # Its traceback references this object.
            if self._spill_file:
                self._spill_file.close()
