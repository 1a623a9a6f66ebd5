"""The connection behind `db.begin()`: one transaction that is not bound to a thread."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from os import getpid
from typing import NoReturn

from lshdb.common.locks import call_with_lock
from lshdb.errors import ReadOnlyError, TransactionError
from lshdb.transaction.connection import Connection, StateProvider, make_forked_error
from lshdb.transaction.write_session import WriteSession
from lshdb.transaction.write_transaction import WriteTransaction


def _hold_snapshot(parent: Connection) -> Generator[StateProvider]:
    with parent.hold_snapshot() as snapshot:
        yield snapshot


def _hold_write_transaction(parent: Connection, session: WriteSession) -> Generator[StateProvider]:
    try:
        yield session.begin(parent.get_data_file)
    finally:
        try:
            session.end()
        except BaseException:
            session.end()
            raise


class ExplicitConnection(Connection):
    """Overrides the methods that `Index` calls, so that they all use one transaction.

    A generator holds the snapshot or the writer lock, so deallocation releases it too.
    """

    def __init__(self, parent: Connection, readonly: bool) -> None:
        parent.require_no_transaction("call db.begin()")
        if not readonly:
            parent.require_writable()
        self.__setstate__((parent.path, readonly, parent.timeout))
        self._parent, self._pid = parent, getpid()
        self._holder: Generator[StateProvider] | None = None
        self._session: WriteSession | None = None
        self._provider: StateProvider | None = None
        # Calls are serialised, so a transaction never ends while a kernel reads its blocks.
        self._lock = threading.RLock()
        self._call_depth = 0

    def __getstate__(self) -> NoReturn:
        raise TransactionError(
            "a transaction from db.begin() and its indexes cannot be pickled; pass the Database"
        )

    @property
    def is_active(self) -> bool:
        return not self._is_closed

    def require_open(self) -> None:
        self._parent.require_open()
        if self._is_closed:
            raise TransactionError("this transaction has ended; call db.begin() for a new one")

    def _call_serialized[*Arguments, Result](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        if self._pid != getpid():  # Checked first, since the lock may have been held at the fork.
            raise make_forked_error()
        return call_with_lock(self._lock, function, *arguments)

    def _get_provider(self) -> StateProvider:
        """Return the snapshot or the write transaction, and begin it on the first call."""
        self.require_open()
        if self._provider is None:
            if self.readonly:
                self._holder = _hold_snapshot(self._parent)
            else:
                self._session = WriteSession(self._parent.directory, thread_id=None)
                self._holder = _hold_write_transaction(self._parent, self._session)
            self._provider = next(self._holder)
        return self._provider

    def read[Result](self, function: Callable[[StateProvider], Result]) -> Result:
        return self._call_serialized(self._run_call, function)

    def _run_call[Result](self, function: Callable[[StateProvider], Result]) -> Result:
        try:
            self._call_depth += 1
            return function(self._get_provider())
        finally:
            self._call_depth -= 1
            if self._is_closed:
                self._end()

    def iterate_chunks[Result](
        self, function: Callable[[StateProvider], Iterator[Iterable[Result]]]
    ) -> Iterator[Result]:
        chunks = self.read(function)
        checked_chunks = iter(lambda: self.read(lambda _: next(chunks, None)), None)
        return (result for chunk in checked_chunks for result in chunk)

    def require_writable(self) -> None:
        self.require_open()
        if self.readonly:
            raise ReadOnlyError("cannot write in a transaction from db.begin(readonly=True)")

    def run_in_transaction[Result](self, function: Callable[[WriteTransaction], Result]) -> Result:
        def run(transaction: StateProvider) -> Result:
            assert isinstance(transaction, WriteTransaction)
            return function(transaction)

        self.require_writable()
        return self.read(run)

    def commit(self) -> None:
        self._call_serialized(self._commit)

    def _commit(self) -> None:
        if self._call_depth:
            raise TransactionError(
                "cannot commit from an iterable that this transaction is reading"
            )
        try:
            self.require_open()
            if self._session and self._provider is not None:
                self._session.commit()
        finally:
            self._is_closed = True
            self._end()
        self._parent.release_replaced_file()

    def close(self) -> None:
        """Roll back. If a call is running, the rollback completes when that call returns."""
        self._is_closed = True
        if self._pid == getpid() and not self._call_depth:
            call_with_lock(self._lock, self._end)

    def _end(self) -> None:
        if self._holder and not self._call_depth:
            self._provider = None
            self._holder.close()
