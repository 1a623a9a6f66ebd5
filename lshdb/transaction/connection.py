"""Which state of the database a call sees: its thread's transaction or snapshot, or the latest."""

import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from itertools import count
from os import getpid
from pathlib import Path
from typing import Any, cast

from lshdb import kernels
from lshdb.common.compile_guard import StreamingMutation, retry_after_compiling
from lshdb.common.guard import guarded_contextmanager
from lshdb.errors import ClosedError, Error, ReadOnlyError, TransactionError
from lshdb.state.index_state import IndexState
from lshdb.state.snapshot import Snapshot
from lshdb.storage.block_store import ReadTransaction
from lshdb.storage.block_writer import BlockWriter
from lshdb.storage.directory import DatabaseDirectory
from lshdb.transaction.data_file import OpenDataFile
from lshdb.transaction.write_session import WriteSession
from lshdb.transaction.write_transaction import WriteTransaction

type StateProvider = Snapshot | WriteTransaction

# A server's thread pool runs many requests on one thread, each in its own context. A context that
# has not seen the serial number of the thread's scope belongs to another request.
_scope_serials, _context_serial = count(1), ContextVar("lshdb", default=0)


class _ThreadScope(threading.local):
    """This thread's open transaction or snapshot, and the task and the context that began it."""

    provider: StateProvider | None = None
    task: object = None
    serial = 0


def get_running_loop() -> Any:
    """Return this thread's running asyncio event loop or None, without importing asyncio."""
    # While another thread imports asyncio, the module is in `sys.modules` without its attributes.
    asyncio: Any = sys.modules.get("asyncio")
    return asyncio._get_running_loop() if hasattr(asyncio, "current_task") else None


def _get_current_task() -> object:
    loop = get_running_loop()
    return loop and sys.modules["asyncio"].current_task(loop)


def _enter_scope(scope: dict[str, Any], provider: StateProvider) -> None:
    _context_serial.set(serial := next(_scope_serials))
    scope.update(provider=provider, task=_get_current_task(), serial=serial)


def make_forked_error() -> TransactionError:
    return TransactionError(
        "this process was forked inside a transaction, a snapshot or an iteration, which belongs "
        "to its parent; fork outside it, or call lshdb.open again in the child"
    )


class Connection:
    """An open database, shared by a `Database` and its `Index` handles."""

    _data_file: OpenDataFile | None

    def __init__(self, path: Path, create: bool, readonly: bool, timeout: float) -> None:
        self.__setstate__((path, readonly, timeout))
        self._data_file = OpenDataFile(DatabaseDirectory(path, timeout, create))
        self.read(lambda provider: None)  # An unsupported format fails here, not at first use.

    def __getstate__(self) -> tuple[Path, bool, float]:
        self.require_open()
        return self.path, self.readonly, self.timeout

    def __setstate__(self, state: tuple[Path, bool, float]) -> None:
        """Defer opening to the first call: an error while unpickling hangs a process pool."""
        self.path, self.readonly, self.timeout = state
        self._scope = _ThreadScope()
        self._is_closed = False
        self._data_file = None

    def close(self) -> None:
        self._is_closed = True
        self._data_file = None

    def require_open(self) -> None:
        if self._is_closed:
            raise ClosedError(f"the database {self.path} is closed")

    def get_data_file(self) -> OpenDataFile:
        """Return the current data file, opening it after a fork, unpickling or a replacement."""
        data_file = self._data_file
        if data_file is None:
            self.require_open()
            data_file = OpenDataFile(DatabaseDirectory(self.path, self.timeout))
        elif data_file.epoch != data_file.directory.epoch[0] or data_file.pid != getpid():
            data_file = data_file.refresh()
        else:
            return data_file
        self._data_file = data_file
        if self._is_closed:  # Another thread closed it meanwhile.
            self.close()
        return data_file

    @property
    def directory(self) -> DatabaseDirectory:
        return self.get_data_file().directory

    def release_replaced_file(self) -> None:
        """Close a replaced data file now instead of at the next call, to free its space."""
        data_file = self._data_file
        if data_file and data_file.epoch != data_file.directory.epoch[0]:
            with suppress(Error):
                self.get_data_file()

    def _get_scope_provider(self) -> StateProvider | None:
        """Return this thread's transaction or snapshot. Raises if the caller may not use it."""
        scope = self._scope
        if (provider := scope.provider) is None:
            return None
        self.require_open()
        if provider.store.pid != getpid():
            raise make_forked_error()
        if scope.task is not _get_current_task() or scope.serial > _context_serial.get():
            raise TransactionError(
                "another asyncio task or context on this thread has a transaction or a snapshot "
                "open; do not await or yield inside one, or use db.begin() instead"
            )
        return provider

    # Reading

    def read[Result](self, function: Callable[[StateProvider], Result]) -> Result:
        """Call `function` on the state that this thread sees, which stays valid for the call."""
        if self._scope.provider is not None:
            return function(cast("StateProvider", self._get_scope_provider()))
        data_file = self.get_data_file()
        # This is `open_read_transaction` inlined, which would add a tenth to a query's time.
        store, reader = data_file.store, ReadTransaction()
        store.read_transactions[reader] = None
        try:
            store.begin_read(reader)
            return function(data_file.get_snapshot(reader))
        finally:
            del store.read_transactions[reader]

    def read_committed[Result](self, function: Callable[[Snapshot], Result]) -> Result:
        """Like `read`, for a caller that has called `require_no_transaction`."""
        return self.read(lambda provider: function(cast("Snapshot", provider)))

    def iterate_chunks[Result](
        self, function: Callable[[StateProvider], Iterator[Iterable[Result]]]
    ) -> Iterator[Result]:
        """Iterate over the chunks that `function` yields, on the state at the time of this call.

        `function` must get the states that it needs before it returns, and do no work between
        chunks: each chunk is computed only after a check that the state is still valid.
        """
        chunks = self._generate_chunks(function)
        next(chunks)
        return (result for chunk in chunks for result in chunk)

    def _generate_chunks[Result](
        self, function: Callable[[StateProvider], Iterator[Iterable[Result]]]
    ) -> Generator[Iterable[Result]]:
        provider, pid = self._get_scope_provider(), getpid()
        with self.hold_snapshot() if provider is None else nullcontext(provider) as held_provider:
            chunks = function(held_provider)
            yield []
            while True:
                if pid != getpid():
                    raise make_forked_error()
                self.require_open()
                if provider is not None and self._get_scope_provider() is not provider:
                    raise TransactionError(
                        "this iterator began in a transaction or a snapshot that has ended, or "
                        "that belongs to another thread; finish iterating inside it"
                    )
                if (chunk := next(chunks, None)) is None:
                    return
                yield chunk

    @guarded_contextmanager
    def hold_snapshot(self) -> Iterator[Snapshot]:
        """Yield the latest commit and keep it valid, independently of any thread's scope."""
        data_file = self.get_data_file()
        with data_file.store.open_read_transaction() as reader:
            yield data_file.get_snapshot(reader)

    @guarded_contextmanager
    def open_snapshot(self) -> Iterator[None]:
        """Make this thread's reads see one commit, unless it already has a scope."""
        if self._get_scope_provider() is not None:
            yield
            return
        scope = self._scope.__dict__  # This thread's, even if another thread ends the block.
        with self.hold_snapshot() as snapshot:
            try:
                _enter_scope(scope, snapshot)
                yield
            finally:
                scope["provider"] = None

    # Writing

    def require_no_transaction(self, action: str) -> None:
        if isinstance(self._get_scope_provider(), WriteTransaction):
            raise TransactionError(f"cannot {action} inside db.transaction(); end it first")

    def require_writable(self) -> None:
        """Raise unless a write could begin or continue. It does not wait for other writers."""
        if not isinstance(self._get_scope_provider(), WriteTransaction):
            self.get_writable_directory()

    def get_writable_directory(self) -> DatabaseDirectory:
        """Return the directory, or raise ReadOnlyError if this thread may not begin a write."""
        if self._get_scope_provider() is not None:
            raise ReadOnlyError("cannot write inside db.snapshot(); use db.transaction()")
        data_file = self.get_data_file()
        if self.readonly or not data_file.store.options.writable:
            cause = "was opened with readonly=True" if self.readonly else "is not writable"
            raise ReadOnlyError(f"cannot write: {self.path} {cause}")
        return data_file.directory

    def run_with_writer_lock(self, function: Callable[[DatabaseDirectory, Snapshot], None]) -> None:
        """Call `function` on the directory and its last commit, with the writer lock held."""
        with self.get_writable_directory().hold_writer_lock():
            data_file = self.get_data_file()
            function(data_file.directory, data_file.get_write_base())

    @guarded_contextmanager
    def open_transaction(self) -> Iterator[WriteTransaction]:
        """Begin this thread's transaction, or a nested one that can roll back independently."""
        transaction = self._get_scope_provider()
        if isinstance(transaction, WriteTransaction):
            saved_changes = transaction.changes
            try:
                yield transaction
            except BaseException:
                transaction.changes = saved_changes
                raise
            return
        scope, session = self._scope.__dict__, self._create_write_session()
        try:
            transaction = session.begin(self.get_data_file)
            _enter_scope(scope, transaction)
            yield transaction
            if self._get_scope_provider() is not transaction:
                raise TransactionError(
                    "a transaction must end on the thread that began it; it was rolled back. "
                    "Use db.begin() for one that moves between threads."
                )
            session.commit()
        finally:
            scope["provider"] = None
            try:
                session.end()
            except BaseException:
                session.end()
                raise
        self.release_replaced_file()  # The commit may have moved the data to a larger file.

    def _create_write_session(self) -> WriteSession:
        return WriteSession(self.get_writable_directory(), threading.get_ident())

    def run_in_transaction[Result](self, function: Callable[[WriteTransaction], Result]) -> Result:
        """Call `function` in this thread's transaction, or in a new one that is then committed.

        `function` must set at most one state, as its last step, since nothing undoes that.
        """
        transaction = self._get_scope_provider()
        if isinstance(transaction, WriteTransaction):
            return function(transaction)
        # This is `open_transaction` inlined, since every single insert runs it.
        scope, session = self._scope.__dict__, self._create_write_session()
        try:
            transaction = session.begin(self.get_data_file)
            _enter_scope(scope, transaction)
            result = function(transaction)
            self._get_scope_provider()  # Raises if `function` closed the database or forked.
            session.commit()
        finally:
            scope["provider"] = None
            try:
                session.end()
            except BaseException:
                session.end()
                raise
        self.release_replaced_file()
        return result

    def apply_mutation(
        self, name: str, mutate: Callable[[IndexState, BlockWriter], IndexState]
    ) -> int:
        """Apply `mutate` to the index `name` atomically; return the change in its item count."""

        def write() -> int:
            return self.run_in_transaction(
                lambda transaction: transaction.apply_mutation(name, mutate)
            )

        if self._get_scope_provider() is not None:
            return write()
        if not isinstance(mutate, StreamingMutation):
            return retry_after_compiling(write)
        self.require_writable()
        spec = self.read(lambda provider: provider.get_state(name).definition.spec)
        kernels.catalog.compile_missing(spec.kind, spec.family, writes_only=not mutate.searches)
        return write()
