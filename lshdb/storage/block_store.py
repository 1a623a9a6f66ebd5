"""One LMDB environment as a store of immutable, checksummed blocks and one mutable head.

No LMDB write transaction outlives a call to this module.
"""

import mmap
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import lmdb

from lshdb.common.fsync import sync_descriptor
from lshdb.common.guard import guarded_contextmanager
from lshdb.common.locks import call_with_lock, poll_until
from lshdb.errors import CorruptionError, StorageError, TransactionError
from lshdb.storage.file_system import translate_os_errors
from lshdb.storage.lmdb_environment import (
    EnvironmentOptions,
    open_environment,
    translate_commit_error,
    translate_lmdb_error,
)
from lshdb.storage.lmdb_pages import META_BYTES
from lshdb.storage.records import (
    CHECKSUM_BYTES,
    HEAD_ID,
    IMMOVABLE_BYTES,
    KEY,
    Head,
    append_checksum,
    verify_checksum,
)
from lshdb.storage.records import Block as Block

# With its checksum and LMDB's page header, a block of this size fills 16 pages exactly.
BLOCK_BYTES = 65536 - 16 - CHECKSUM_BYTES

# A killed reader's slot prevents the reuse of freed pages until it is cleared.
_COMMITS_PER_READER_CHECK = 16
# How long a call waits for other calls to end, when the environment has to be reopened.
_REOPEN_TIMEOUT_SECONDS = 1.0
_DEFAULT_OPTIONS = EnvironmentOptions()


class ReadTransaction:
    """While this is a key of `BlockStore.read_transactions`, its commit's blocks stay in place."""

    __slots__ = ("commit_id",)
    commit_id: int


class BlockStore:
    """Blocks by id. Each is written once and deleted once."""

    def __init__(
        self, path: Path, options: EnvironmentOptions = _DEFAULT_OPTIONS, reserved_bytes: int = 0
    ) -> None:
        """Open the existing file `path`, which is expected to grow by `reserved_bytes`."""
        self.path = path
        self.options = options
        self.pid = os.getpid()
        #: The blocks of this process's write transaction that are not in LMDB: those on the heap,
        #: and those in a `SpillFile`.
        self.pending_blocks: dict[int, bytes] = {}
        self.spilled_blocks: dict[int, memoryview] = {}
        #: Whether a `BlockWriter` is open. Its transaction uses addresses in the map.
        self.has_writer = False
        #: The only references to LMDB's read transactions. `del` ends one and, unlike a call,
        #: cannot be interrupted. In a forked child it leaves the parent's transaction open.
        self.read_transactions: dict[ReadTransaction, Any] = {}
        #: Every call to LMDB holds one of these, so a fork that holds all of them interrupts none.
        self.locks = threading.RLock(), threading.RLock(), threading.RLock()
        self._write_lock, self._get_lock, self._begin_lock = self.locks
        #: Incremented when the environment is reopened, which invalidates every block address.
        self.map_version = 0
        self._is_reopening = self.is_closed = False
        #: The id of this store's latest commit if that succeeded, or else 0.
        self._written_commit_id = 0
        self._environment = open_environment(path, options, reserved_bytes)
        try:
            self._map_meta_pages()
            self._clear_stale_readers()
        except BaseException:
            self._environment.close()  # LMDB allows one environment per file in a process.
            raise

    def _map_meta_pages(self) -> None:
        self._page_size: int = self._environment.stat()["psize"]
        with translate_os_errors(self.path), self.path.open("rb", buffering=0) as file:
            self._file_status = self.path.stat()
            size = self._page_size + META_BYTES
            self._meta_pages = memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
        # Commit n writes meta page n % 2, which ends in n.
        self._meta_commit_ids = self._meta_pages.cast("Q")[
            META_BYTES // 8 - 1 :: self._page_size // 8
        ]

    def close(self) -> None:
        if self.pid != os.getpid():
            if not all(lock.acquire(blocking=False) for lock in self.locks):
                raise TransactionError(
                    f"this process was forked while another thread was using {self.path}; fork "
                    "when the database is idle, or use the 'spawn' start method"
                )
            # Closing the environment would abort them, and release the parent's reader slots.
            self.read_transactions.update(dict.fromkeys(self.read_transactions))
        self.is_closed = True
        self._environment.close()
        # Windows cannot resize or delete a mapped file.
        self._meta_commit_ids.release()
        self._meta_pages.release()

    def _clear_stale_readers(self) -> int:
        cleared_count: int = call_with_lock(self._get_lock, self._environment.reader_check)
        return cleared_count

    def _require_same_process(self) -> None:
        if self.pid != os.getpid():
            raise TransactionError(f"a call on {self.path} cannot continue in a forked child")

    # Reading

    def begin_read(self, reader: ReadTransaction) -> None:
        """Attach the latest commit to `reader`.

        The caller has added `reader` to `read_transactions`, and deletes it afterwards.
        """
        map_version = self.map_version
        try:
            # This is `call_with_lock` inlined, since every query runs it.
            try:
                self._begin_lock.acquire()
                self._begin_lmdb_read(reader)
            finally:
                try:  # noqa: SIM105
                    self._begin_lock.release()
                except RuntimeError:
                    pass
        except lmdb.Error as error:
            self.read_transactions[reader] = None
            if not self._recover_from(error, map_version):
                raise translate_lmdb_error(error, self.path) from error
            self.begin_read(reader)

    def _begin_lmdb_read(self, reader: ReadTransaction) -> None:
        # LMDB registers commit id n and then copies meta page n % 2 without a lock. A thread that
        # is descheduled in between gets the tree of commit n + 2. That commit cannot have begun if
        # n + 1 is not yet written, or not yet published, after the copy.
        while True:
            self.read_transactions[reader] = self._environment.begin(buffers=True)
            commit_id = reader.commit_id = self.read_transactions[reader].id()
            if (
                self._meta_commit_ids[~commit_id & 1] <= commit_id
                or self._environment.begin().id() == commit_id
            ):
                return

    def _recover_from(self, error: lmdb.Error, map_version: int) -> bool:
        """Return whether a read that failed to begin with `error` should be tried again."""
        if isinstance(error, lmdb.ReadersFullError):
            return self._clear_stale_readers() > 0
        if not (isinstance(error, lmdb.PanicError | lmdb.MapResizedError) or self._is_reopening):
            return self.map_version != map_version
        reopen = partial(self._reopen_if_idle, map_version)
        for lock in reversed(self.locks):
            reopen = partial(call_with_lock, lock, reopen)
        return poll_until(reopen, time.monotonic() + _REOPEN_TIMEOUT_SECONDS)

    def _reopen_if_idle(self, map_version: int) -> bool:
        """Replace an unusable environment, unless a transaction uses addresses in its map."""
        if self.map_version == map_version:
            if self.has_writer or any(list(self.read_transactions.values())):
                return False
            self.require_same_file(self.path)
            self._is_reopening, self._written_commit_id = True, 0
            self._environment.close()
            with translate_os_errors(self.path):
                self._environment = open_environment(self.path, self.options, 0)
            self.map_version += 1
            self._is_reopening = False
        return True

    @guarded_contextmanager
    def open_read_transaction(self) -> Iterator[ReadTransaction]:
        reader = ReadTransaction()
        self.read_transactions[reader] = None
        try:
            self.begin_read(reader)
            yield reader
        finally:
            del self.read_transactions[reader]

    def read_head(self, reader: ReadTransaction) -> Head:
        value = call_with_lock(self._get_lock, self._get_value, reader, HEAD_ID)
        head = Head.decode(self._verify_value(HEAD_ID, value))
        if head.commit_id != reader.commit_id:
            raise CorruptionError(
                f"the header of {self.path} is damaged: it names commit {reader.commit_id}, but "
                f"points to commit {head.commit_id}; run `lshdb check`"
            )
        return head

    def read_block(self, block_id: int) -> Block:
        """Return a verified block. The caller's read transaction or writer lock keeps it stored.

        A large block is a view of the map. Its address is valid for as long as it is stored.
        """
        block: Block | None = self.pending_blocks.get(block_id)
        if block is not None or (block := self.spilled_blocks.get(block_id)) is not None:
            return block
        self._require_same_process()
        # Any commit that has the block gives the same bytes, and the caller's is among these.
        for reader in reversed(list(self.read_transactions)):
            value = call_with_lock(self._get_lock, self._get_value, reader, block_id)
            if value is not None:
                return self._verify_value(block_id, value)
        reader = ReadTransaction()
        self.read_transactions[reader] = None
        try:
            self.begin_read(reader)
            value = call_with_lock(self._get_lock, self._get_value, reader, block_id)
            return self._verify_value(block_id, value)
        finally:
            del self.read_transactions[reader]

    def _get_value(self, reader: ReadTransaction, block_id: int) -> memoryview | None:
        # This reference keeps the transaction open if its owner deletes it meanwhile.
        transaction = self.read_transactions.get(reader)
        try:
            value: memoryview | None = transaction and transaction.get(KEY.pack(block_id))
            if value is not None and len(value) <= IMMOVABLE_BYTES + CHECKSUM_BYTES:
                return memoryview(bytes(value))
            return value
        except lmdb.Error as error:
            raise translate_lmdb_error(error, self.path) from error
        finally:
            del transaction

    def _verify_value(self, block_id: int, value: memoryview | None) -> Block:
        block = None if value is None else verify_checksum(block_id, value)
        if block is None:
            name = "the root" if block_id == HEAD_ID else f"block {block_id}"
            fault = "is missing" if value is None else "fails its checksum"
            raise CorruptionError(f"{name} of {self.path} {fault}; run `lshdb check`")
        return block if len(block) > IMMOVABLE_BYTES else bytes(block)

    def get_stats(self) -> dict[str, int]:
        """Return the file's used size, and the count of read transactions in all processes."""
        with self.open_read_transaction():  # Reopens the environment if that is needed.
            self._clear_stale_readers()
            return call_with_lock(self._get_lock, self._read_stats)

    def _read_stats(self) -> dict[str, int]:
        slots = [line.split() for line in self._environment.readers().splitlines()[1:]]
        active_count = sum(slot[-1] != "-" for slot in slots)
        return {
            "file_bytes": (self._environment.info()["last_pgno"] + 1) * self._page_size,
            "readers": active_count - self.options.use_reader_table,  # Without this call's own.
        }

    # Writing

    def require_same_file(self, path: Path) -> None:
        """Raise if `path` no longer names the open file, whose commits would then be lost."""
        try:
            is_same_file = os.path.samestat(os.stat(path), self._file_status)
        except OSError:
            is_same_file = False
        if not is_same_file:
            raise StorageError(
                f"{path} was deleted, moved or replaced while it was open; nothing was "
                "written. Close the database and open it again."
            )

    def has_commit_after(self, commit_id: int) -> bool:
        """Return whether the file holds a later commit, which readers may not see yet."""
        return self._meta_commit_ids[~commit_id & 1] > commit_id

    def has_written_last_commit(self, commit_id: int) -> bool:
        """Return whether this store made `commit_id`, and no commit has been attempted since."""
        return commit_id == self._written_commit_id and not self.has_commit_after(commit_id)

    def publish_last_commit(self) -> None:
        """Publish the commit of a writer that was killed after storing it. Needs the writer lock.

        LMDB does that only when it begins a write, which is after a transaction's reads.
        """
        try:
            call_with_lock(self._write_lock, lambda: self._environment.begin(write=True).abort())
        except lmdb.Error as error:
            raise translate_lmdb_error(error, self.path) from error

    def commit_blocks(
        self,
        head: Head,
        blocks: Mapping[int, Block],
        deleted_ids: Iterable[int] = (),
        orphan_ids: range = range(0),
    ) -> None:
        """Make the durable LMDB commit `head.commit_id`. The caller holds the writer lock.

        `orphan_ids` is a range in which a failed writer may have left blocks.
        """
        self._require_same_process()
        if head.commit_id % _COMMITS_PER_READER_CHECK == 0:
            self._clear_stale_readers()
        meta_offset = head.commit_id % 2 * self._page_size
        old_meta_page = self._meta_pages[meta_offset : meta_offset + META_BYTES].tobytes()
        self._written_commit_id = 0
        try:
            call_with_lock(self._write_lock, self._commit, head, blocks, deleted_ids, orphan_ids)
        except lmdb.Error as error:
            self._restore_meta_page(meta_offset, old_meta_page)
            raise translate_commit_error(error, self.path) from error
        self._written_commit_id = head.commit_id

    def _commit(
        self, head: Head, blocks: Mapping[int, Block], deleted_ids: Iterable[int], orphan_ids: range
    ) -> None:
        with self._environment.begin(write=True, buffers=True) as transaction:
            if transaction.id() != head.commit_id:
                raise StorageError(
                    f"another writer changed {self.path} during this transaction; nothing was "
                    "written. If its lock files were deleted, close it everywhere and reopen it."
                )
            if orphan_ids:
                cursor = transaction.cursor()
                start_key, end_key = KEY.pack(orphan_ids.start), KEY.pack(orphan_ids.stop)
                while cursor.set_range(start_key) and bytes(cursor.key()) < end_key:
                    cursor.delete()
            for block_id in deleted_ids:
                transaction.delete(KEY.pack(block_id))
            for block_id, block in blocks.items():
                transaction.put(KEY.pack(block_id), append_checksum(block_id, block))
            transaction.put(KEY.pack(HEAD_ID), append_checksum(HEAD_ID, head.encode()))

    def _restore_meta_page(self, offset: int, content: bytes) -> None:
        """Undo a failed write of a meta page.

        LMDB restores the old commit id but leaves the new root, which looks like a flipped bit.
        """
        if self._meta_pages[offset : offset + len(content)] != content:
            with suppress(OSError), self.path.open("r+b", buffering=0) as file:
                file.seek(offset)
                file.write(content)
                sync_descriptor(file.fileno())
