"""Opening each data file once per process, as LMDB requires, and again in a forked child."""

import os
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lshdb.common.locks import call_with_lock
from lshdb.errors import TransactionError
from lshdb.storage import file_growth
from lshdb.storage.block_store import BlockStore
from lshdb.storage.directory import remove_replaced_files
from lshdb.storage.file_system import ensure_file
from lshdb.storage.lmdb_environment import (
    READER_TABLE_BYTES,
    EnvironmentOptions,
    get_reader_table_path,
)
from lshdb.storage.lmdb_pages import read_used_bytes, require_last_commit, require_valid_header
from lshdb.storage.writer_lock import acquire_shared_lock

#: A file's device and inode numbers.
type _FileId = tuple[int, int]

# A process has address space for only 128 of the largest maps, so later ones are smaller.
_FULL_SIZE_MAP_COUNT = 16
_FORK_TIMEOUT_SECONDS = 10


class _Entry(NamedTuple):
    store: BlockStore
    shared_lock: BinaryIO | None


_entries: dict[_FileId, _Entry] = {}
_reference_counts: Counter[_FileId] = Counter()
_registry_lock = threading.RLock()


def _open_entry(path: Path, status: os.stat_result, timeout: float) -> _Entry:
    if file_growth.HAS_FIXED_SIZE_FILES and read_used_bytes(path) > path.stat().st_size:
        require_last_commit(path)  # On Windows, LMDB would extend it and hide the truncation.
    table_path = get_reader_table_path(path)
    writable = os.access(path, os.W_OK)
    if writable and os.access(table_path if table_path.exists() else path.parent, os.W_OK):
        ensure_file(table_path, status, READER_TABLE_BYTES)
    use_reader_table = os.access(table_path, os.W_OK)
    options = EnvironmentOptions(
        writable=writable and use_reader_table,
        use_reader_table=use_reader_table,
        map_fraction=_FULL_SIZE_MAP_COUNT / max(_FULL_SIZE_MAP_COUNT, len(_entries)),
        has_fixed_size=file_growth.HAS_FIXED_SIZE_FILES,
    )
    shared_lock = None if use_reader_table else acquire_shared_lock(path.parent, timeout)
    try:
        return _Entry(BlockStore(path, options), shared_lock)
    except BaseException:
        if shared_lock:  # The traceback references it, and would keep writers waiting.
            shared_lock.close()
        raise


def _close_entry(file_id: _FileId) -> None:
    store, shared_lock = _entries[file_id]
    store.close()
    if shared_lock:
        shared_lock.close()
    del _entries[file_id]
    if store.options.has_fixed_size:  # Windows could not delete the file while it was open.
        with suppress(OSError):
            remove_replaced_files(store.path.parent)


def _remove_reference(file_id: _FileId) -> None:
    _reference_counts[file_id] -= 1
    if not _reference_counts[file_id]:
        del _reference_counts[file_id]
        if file_id in _entries:
            # An environment that was inherited in the middle of a call must not be touched.
            with suppress(TransactionError):
                _close_entry(file_id)


class EnvironmentReference:
    """Keeps a store open. Each running call holds one, so `close` never unmaps a block in use."""

    def __init__(self, path: Path, timeout: float) -> None:
        status = path.stat()
        require_valid_header(path)
        self._file_id = status.st_dev, status.st_ino
        call_with_lock(_registry_lock, self._add_reference)
        try:
            self.store = call_with_lock(_registry_lock, self._get_store, path, status, timeout)
            with self.store.open_read_transaction() as reader:
                require_last_commit(path)
                #: Whether a killed writer may have stored a commit that readers do not see.
                self.has_unpublished_commit = self.store.has_commit_after(reader.commit_id)
        except BaseException:
            self._release()  # Now, since the file may be repaired while the traceback lives.
            raise

    def _add_reference(self) -> None:
        file_id = self._file_id
        _reference_counts[file_id] += 1
        self._release = weakref.finalize(
            self, lambda: call_with_lock(_registry_lock, _remove_reference, file_id)
        )
        self._release.atexit = False

    def _get_store(self, path: Path, status: os.stat_result, timeout: float) -> BlockStore:
        file_id = self._file_id
        entry = _entries.get(file_id)
        # A closed store is still registered if Ctrl-C interrupted `_close_entry`.
        if entry and (entry.store.pid != os.getpid() or entry.store.is_closed):
            _close_entry(file_id)
        if file_id not in _entries:
            _entries[file_id] = _open_entry(path, status, timeout)
        return _entries[file_id].store


_fork_state = threading.local()


def _acquire_locks_before_fork() -> None:
    """Wait for calls to LMDB to end, so that the child can safely close what it inherits."""
    held_locks = _fork_state.held_locks = ExitStack()

    def acquire_lock(lock: threading.RLock) -> None:
        if lock.acquire(timeout=_FORK_TIMEOUT_SECONDS):
            held_locks.callback(lock.release)

    acquire_lock(_registry_lock)
    for store, _ in list(_entries.values()):
        for lock in store.locks if store.pid == os.getpid() else ():
            acquire_lock(lock)


def _release_locks_after_fork() -> None:
    _fork_state.held_locks.close()


def _reset_locks_in_child() -> None:
    global _registry_lock
    _release_locks_after_fork()
    _registry_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_locks_before_fork,
        after_in_parent=_release_locks_after_fork,
        after_in_child=_reset_locks_in_child,
    )
