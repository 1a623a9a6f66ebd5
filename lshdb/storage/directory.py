"""A database's directory, and which file in it holds the data.

A data file is written as `new.mdb`, and renamed once it is complete: to `data.mdb` at first, then
to `data.1.mdb` and so on each time it is replaced. The highest generation is the database.
"""

import mmap
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from lshdb.common.fsync import sync_directory
from lshdb.common.guard import guarded_contextmanager
from lshdb.errors import DatabaseNotFoundError, Error, FormatError, ReadOnlyError
from lshdb.storage.block_store import BlockStore
from lshdb.storage.catalog import Root
from lshdb.storage.file_growth import is_oversized, set_capacity
from lshdb.storage.file_system import ensure_file, translate_os_errors
from lshdb.storage.lmdb_environment import READER_TABLE_BYTES, get_reader_table_path
from lshdb.storage.lmdb_pages import find_file_faults
from lshdb.storage.records import Head
from lshdb.storage.writer_lock import LOCK_FILE, QUEUE_FILE, LockWaiter, WriterLock

_NEW_FILE = "new.mdb"
_DATA_FILE = re.compile(r"data(?:\.([1-9][0-9]*))?\.mdb")
# The lock file holds a counter that is odd while the data file is being replaced, and is
# incremented again afterwards. Every process maps it, so each call can check it cheaply.
_EPOCH = struct.Struct("Q")


def _parse_generation(name: str) -> int:
    """Return the generation in a data file's name, or -1 for any other name."""
    match = _DATA_FILE.fullmatch(name)
    return int(match[1] or 0) if match else -1


def remove_replaced_files(directory: Path) -> None:
    """Delete the data files that a later generation has replaced, and their reader tables."""
    names = sorted(os.listdir(directory))
    newest_generation = max(map(_parse_generation, names), default=-1)
    for name in names:
        if 0 <= _parse_generation(name.removesuffix("-lock")) < newest_generation:
            with suppress(OSError):  # On Windows, the last process to close the file deletes it.
                (directory / name).unlink()


class DatabaseDirectory:
    """Belongs to one process. `epoch[0]` changes whenever the data file is replaced."""

    def __init__(self, path: Path, timeout: float, create: bool = False) -> None:
        self.path, self.timeout = path, timeout
        self.pid = os.getpid()
        self.epoch = memoryview(bytes(_EPOCH.size)).cast("Q")
        self._lock: WriterLock | None = None
        self._is_clean = False
        with translate_os_errors(path):
            if path.is_file():
                raise FormatError(f"{path} is a file, but an lshdb database is a directory")
            if create and not self.has_data_file():
                self._create_database()
            if self.has_data_file() and os.access(path, os.W_OK):
                self.call_with_data_file(self._ensure_lock_files)
        self._map_epoch()

    def _find_newest_name(self) -> str | None:
        with suppress(FileNotFoundError):
            name = max(os.listdir(self.path), key=_parse_generation, default="")
            return name if _parse_generation(name) >= 0 else None
        return None

    def has_data_file(self) -> bool:
        return self._find_newest_name() is not None

    def find_data_file(self) -> Path:
        with translate_os_errors(self.path):
            # A listing can miss a file that is being renamed.
            name = self._find_newest_name() or self._find_newest_name()
        if name is None:
            raise DatabaseNotFoundError(
                f"there is no database at {self.path}; check the path, or pass create=True"
            )
        return self.path / name

    def call_with_data_file[Result](self, function: Callable[[Path], Result]) -> Result:
        """Call `function` on the data file's path, and retry if the file was replaced meanwhile."""
        while True:
            file_path = self.find_data_file()
            try:
                with translate_os_errors(file_path):
                    return function(file_path)
            except Error:
                if self.find_data_file() == file_path:
                    raise

    def get_effective_status(self) -> os.stat_result:
        """Return the data file's status, without permissions that the directory's mode denies."""
        status, directory_mode = self.call_with_data_file(Path.stat), self.path.stat().st_mode
        mask = 0o700 | (directory_mode & 0o011) * 0o7
        return os.stat_result((status.st_mode & mask, *status[1:]))

    def _ensure_lock_files(self, file_path: Path) -> None:
        if os.access(file_path, os.W_OK):
            ensure_file(self.path / LOCK_FILE, file_path.stat(), _EPOCH.size)
            ensure_file(self.path / QUEUE_FILE, file_path.stat())

    def _map_epoch(self) -> None:
        # Only a copy that has never been opened for writing lacks the lock file.
        with (
            translate_os_errors(self.path),
            suppress(FileNotFoundError, ValueError),
            (self.path / LOCK_FILE).open("rb", buffering=0) as file,
        ):
            mapped = mmap.mmap(file.fileno(), _EPOCH.size, access=mmap.ACCESS_READ)
            self.epoch = memoryview(mapped).cast("Q")

    def _create_database(self) -> None:
        self.create_lock_files(None)
        with self.hold_writer_lock():
            if not self.has_data_file():
                with self.replace_data_file(None) as path, closing(BlockStore(path)) as store:
                    store.commit_blocks(Head(1, 1, Root(1, {}).encode()), {})

    def create_lock_files(self, template: os.stat_result | None) -> None:
        """Create the directory and its lock files, with the permissions of `template`."""
        missing_paths = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        names = set(os.listdir(self.path)) - {QUEUE_FILE, "lost+found", ".DS_Store"}
        if names and LOCK_FILE not in names:
            raise FormatError(f"{self.path} holds other files; give a new or an empty directory")
        ensure_file(self.path / LOCK_FILE, template, _EPOCH.size)
        ensure_file(self.path / QUEUE_FILE, template)
        self._map_epoch()
        for path in {self.path, *missing_paths}:
            sync_directory(path.parent)

    def acquire_writer_lock(self, waiter: LockWaiter, timeout: float) -> None:
        """The caller must call `release_writer_lock`, even if this raises."""
        if self._lock is None:
            if not os.access(self.path / LOCK_FILE, os.W_OK):
                raise ReadOnlyError(f"cannot write: {self.path} was deleted, or is not writable")
            with translate_os_errors(self.path):
                self._lock = WriterLock.get_shared(self.path)
            self._map_epoch()
        self._lock.acquire(waiter, timeout)
        if self.epoch[0] & 1 or not self._is_clean:
            self._remove_stale_files()

    def release_writer_lock(self, waiter: LockWaiter) -> None:
        if self._lock:
            self._lock.release(waiter)

    @guarded_contextmanager
    def hold_writer_lock(self, wait: bool = True) -> Iterator[None]:
        waiter = LockWaiter()
        waiter.thread_id = threading.get_ident()
        try:
            self.acquire_writer_lock(waiter, self.timeout if wait else 0)
            yield
        finally:
            try:
                self.release_writer_lock(waiter)
            except BaseException:
                self.release_writer_lock(waiter)
                raise

    def _set_replacing(self, is_replacing: bool) -> None:
        assert self._lock
        if self.epoch[0] & 1 != is_replacing:
            self._lock.write_epoch(_EPOCH.pack((self.epoch[0] + 1) % 2**64))

    def _remove_new_file(self) -> None:
        (self.path / _NEW_FILE).unlink(missing_ok=True)
        get_reader_table_path(self.path / _NEW_FILE).unlink(missing_ok=True)

    def _remove_stale_files(self) -> None:
        """Finish a replacement, possibly that of a killed process, and delete what it left."""
        with translate_os_errors(self.path):
            # Until the new name is on disk, a power loss could restore the previous file.
            sync_directory(self.path)
            self._set_replacing(False)
            remove_replaced_files(self.path)
            with suppress(OSError):
                self._remove_new_file()
        self._is_clean = True

    @guarded_contextmanager
    def replace_data_file(self, template: os.stat_result | None) -> Iterator[Path]:
        """Yield an empty file to fill and close, which then becomes the data file.

        It gets the permissions of `template`. The caller holds the writer lock.
        """
        new_path = self.path / _NEW_FILE
        self._is_clean = False
        try:
            with translate_os_errors(self.path):
                self._remove_new_file()
                ensure_file(new_path, template)
                ensure_file(get_reader_table_path(new_path), template, READER_TABLE_BYTES)
            yield new_path
            generation = _parse_generation(self._find_newest_name() or "") + 1
            final_path = self.path / (f"data.{generation}.mdb" if generation else "data.mdb")
            with translate_os_errors(self.path):
                set_capacity(new_path)
                self._set_replacing(True)
                get_reader_table_path(new_path).replace(get_reader_table_path(final_path))
                new_path.replace(final_path)
        finally:
            self._remove_stale_files()

    def shrink_oversized_file(self, file_path: Path) -> None:
        """Truncate a data file that has the size of a huge map, unless it is in use or damaged."""
        if is_oversized(file_path):
            with suppress(Error, OSError), self.hold_writer_lock(wait=False):
                if not find_file_faults(file_path):
                    set_capacity(file_path)
