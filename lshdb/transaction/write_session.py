"""The lifetime of a write transaction: acquiring the writer lock, and releasing it."""

from collections.abc import Callable
from os import getpid

from lshdb.storage.directory import DatabaseDirectory
from lshdb.storage.writer_lock import LockWaiter
from lshdb.transaction.data_file import OpenDataFile
from lshdb.transaction.write_transaction import WriteTransaction


class WriteSession:
    """The caller must call `end`, even if `begin` raises, and again if `end` is interrupted."""

    def __init__(self, directory: DatabaseDirectory, thread_id: int | None) -> None:
        """`thread_id` is the thread that holds the lock, or None if that may change."""
        self._directory = directory
        self._waiter = LockWaiter()
        self._waiter.thread_id = thread_id
        self._data_file: OpenDataFile | None = None
        self._transaction: WriteTransaction | None = None

    def begin(self, get_data_file: Callable[[], OpenDataFile]) -> WriteTransaction:
        """Wait for the writer lock, and begin a transaction on the last commit."""
        self._directory.acquire_writer_lock(self._waiter, self._directory.timeout)
        self._data_file = get_data_file()  # The file may have been replaced during the wait.
        self._transaction = WriteTransaction(self._data_file.get_write_base(), self._directory)
        return self._transaction

    def commit(self) -> None:
        assert self._transaction
        assert self._data_file
        self._data_file.cache_snapshot(self._transaction.commit())

    def end(self) -> None:
        """Discard what was not committed, and release the lock."""
        try:
            # This waits for a running flush, which must end before another writer begins.
            if self._transaction and self._directory.pid == getpid():
                self._transaction.block_writer.close()
            self._directory.release_writer_lock(self._waiter)
        except KeyboardInterrupt:
            self.end()
            raise
        self._transaction = self._data_file = None
