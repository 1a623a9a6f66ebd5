"""The `Transaction` class, which `Database.begin` returns."""

from collections.abc import Callable
from typing import Any, Self

from lshdb.api.index_catalog import IndexCatalog
from lshdb.common.guard import GuardedContext
from lshdb.transaction.connection import get_running_loop
from lshdb.transaction.explicit_connection import ExplicitConnection


class Transaction(IndexCatalog, GuardedContext):
    """A transaction that may pass between threads and asyncio tasks. Its calls run one at a time.

    Only the handles from `transaction[name]` and `transaction.create_index` are part of it. As a
    context manager it commits, or rolls back on an exception; `async with` does its waiting on
    another thread. A transaction that is garbage-collected rolls back.
    """

    _connection: ExplicitConnection

    def __init__(self, connection: ExplicitConnection) -> None:
        super().__init__(connection)
        self._has_caller_ended = False
        # Waiting here would block an event loop, and with it the task that holds the lock.
        if connection.readonly or not get_running_loop():
            self._start()

    def _start(self) -> None:
        self._connection.read(lambda provider: None)

    @property
    def readonly(self) -> bool:
        return self._connection.readonly

    @property
    def is_active(self) -> bool:
        """False after `commit` or `rollback`, when other calls raise TransactionError."""
        return self._connection.is_active

    def __repr__(self) -> str:
        status = ("read-only" if self.readonly else "writing") if self.is_active else "ended"
        return f"<lshdb.Transaction of {self._connection.path}, {status}>"

    def commit(self) -> None:
        """Make the changes durable and visible, and end the transaction, even if this raises."""
        self._connection.commit()
        self._has_caller_ended = True

    def rollback(self) -> None:
        """Discard the changes and end the transaction. Does nothing if it has ended."""
        self._has_caller_ended = True
        self._connection.close()

    def __enter__(self) -> Self:
        self._is_entered = True
        self._connection.require_open()
        return self

    def _exit_context(self, *exception_info: Any) -> None:
        if exception_info[0] is None and not self._has_caller_ended:
            self.commit()  # Raises ClosedError if closing the database rolled it back.
        else:
            self.rollback()

    def _abort_context(self) -> None:
        self.rollback()

    async def __aenter__(self) -> Self:
        await self._run_off_loop(self._start)
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        await self._run_off_loop(lambda: self._exit_context(error_type))

    async def _run_off_loop(self, function: Callable[[], None]) -> None:
        if self.readonly:
            return function()
        from concurrent.futures import ThreadPoolExecutor

        # A shared pool could fill with tasks that wait for the lock, and starve its holder.
        executor = ThreadPoolExecutor(1, "lshdb-transaction")
        try:
            await get_running_loop().run_in_executor(executor, function)
        except BaseException:
            # After a cancellation `function` may still be running, so this is queued behind it.
            executor.submit(self.rollback)
            raise
        finally:
            executor.shutdown(wait=False)
