"""The writer lock. LMDB's own has no timeout and ignores Ctrl-C, so every writer takes this one."""

import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import BinaryIO

from lshdb.common.locks import MAX_POLL_SECONDS, MIN_POLL_SECONDS, poll_until
from lshdb.errors import LockTimeoutError, TransactionError

LOCK_FILE, QUEUE_FILE = "writer.lock", "queue.lock"

# Windows delivers Ctrl-C only between waits.
_MAX_WAIT_SECONDS = 0.1


class LockWaiter(SimpleQueue[None]):
    """One attempt to acquire the lock. An item in it signals that the wait queue has changed."""

    #: The thread that will hold the lock, or None for a transaction that moves between threads.
    thread_id: int | None = None


def _make_timeout_error(directory: Path, timeout: float, holder: str = "") -> LockTimeoutError:
    holder = holder or "another writer, or a reader that may not write to its lock files,"
    return LockTimeoutError(
        f"{holder} held {directory} for more than {timeout:g} s; nothing was written. Try again, "
        "or use a longer timeout."
    )


def _close_descriptors(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


class WriterLock:
    """Excludes other threads and other processes. The system releases it if its holder dies.

    Threads are served in FIFO order. A process first locks the queue file, and holds that while it
    waits, so a process that commits in a tight loop cannot reacquire the lock ahead of it.
    """

    def __init__(self, directory: Path) -> None:
        import filelock  # Readers never need it, and it is slow to import.

        self._try_lock = filelock.lock_descriptor
        self._unlock = filelock.unlock_descriptor
        self._directory = directory
        self._pid = os.getpid()
        self._wait_queue: list[LockWaiter] = []
        self._descriptors: list[int] = []
        #: The descriptors that the first waiter may have locked.
        self._locked_files: list[int] = []
        weakref.finalize(self, _close_descriptors, self._descriptors).atexit = False
        flags = os.O_RDWR | getattr(os, "O_BINARY", 0)
        for name in (LOCK_FILE, QUEUE_FILE):
            self._descriptors.append(os.open(directory / name, flags))

    @classmethod
    def get_shared(cls, directory: Path) -> WriterLock:
        """Return the lock that all of this process's handles on `directory` share."""
        status = (directory / LOCK_FILE).stat()
        key = os.getpid(), status.st_dev, status.st_ino
        return _locks.get(key) or _locks.setdefault(key, cls(directory))

    def acquire(self, waiter: LockWaiter, timeout: float) -> None:
        """Wait up to `timeout` seconds. The caller must call `release`, even if this raises."""
        deadline = time.monotonic() + timeout
        self._wait_queue.append(waiter)
        while (holder := self._wait_queue[0]) is not waiter:
            if holder.thread_id == threading.get_ident():
                raise TransactionError(
                    "this thread is already writing to the database through another handle; "
                    "use that handle, or end its transaction first"
                )
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                explicit = "a transaction from db.begin(), which only its own handles can use,"
                raise _make_timeout_error(
                    self._directory, timeout, "" if holder.thread_id else explicit
                )
            with suppress(Empty):
                waiter.get(timeout=min(remaining_seconds, _MAX_WAIT_SECONDS))
        lock_file, queue_file = self._descriptors
        # Every process polls the queue file at the same rate, so none has an advantage.
        self._locked_files = self._descriptors
        for descriptor, interval in (queue_file, MAX_POLL_SECONDS), (lock_file, MIN_POLL_SECONDS):
            if not (
                self._try_lock(descriptor, blocking=False)
                or poll_until(
                    partial(self._try_lock, descriptor, blocking=False), deadline, interval
                )
            ):
                raise _make_timeout_error(self._directory, timeout)
        self._unlock(queue_file)
        self._locked_files = [lock_file]

    def release(self, waiter: LockWaiter) -> None:
        """Release the lock, or leave the wait queue. If interrupted, it may be called again."""
        if self._pid != os.getpid():  # Unlocking in a forked child would release the parent's lock.
            return
        if self._wait_queue[:1] == [waiter]:
            for descriptor in self._locked_files:
                try:  # noqa: SIM105 (every commit runs this)
                    self._unlock(descriptor)
                except OSError:  # On Windows, if it is not locked.
                    pass
        if waiter in self._wait_queue:
            self._wait_queue.remove(waiter)
        for next_waiter in self._wait_queue[:1]:
            next_waiter.put(None)

    def write_epoch(self, content: bytes) -> None:
        """Overwrite the start of the lock file. The caller holds the lock."""
        os.lseek(self._descriptors[0], 0, os.SEEK_SET)
        os.write(self._descriptors[0], content)


_locks: weakref.WeakValueDictionary[tuple[int, int, int], WriterLock]
_locks = weakref.WeakValueDictionary()


def _close_inherited_descriptors() -> None:
    # If a child kept them open, the lock would stay held after its holder was killed.
    for lock in list(_locks.values()):
        _close_descriptors(lock._descriptors)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_descriptors)


def acquire_shared_lock(directory: Path, timeout: float) -> BinaryIO | None:
    """Exclude writers until the returned file is closed. This needs no write permission.

    It is for readers that cannot register in LMDB's reader table, whose pages a writer would reuse.
    """
    if sys.platform == "win32" or not (directory / LOCK_FILE).exists():
        return None
    import fcntl

    file = (directory / LOCK_FILE).open("rb", buffering=0)

    def try_lock() -> bool:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
        return False

    if not poll_until(try_lock, time.monotonic() + timeout):
        file.close()
        raise _make_timeout_error(directory, timeout)
    return file
