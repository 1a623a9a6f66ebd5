"""`open`, and the `Database` class."""

import math
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Self

from lshdb.api.index import Index
from lshdb.api.index_catalog import IndexCatalog
from lshdb.api.transaction import Transaction
from lshdb.common.compile_guard import retry_after_compiling
from lshdb.common.guard import guarded_contextmanager
from lshdb.common.maintenance_results import Fault, Repair
from lshdb.common.spec import check_number
from lshdb.errors import InvalidTypeError, InvalidValueError
from lshdb.maintenance.database_merge import ConflictPolicy, merge_databases
from lshdb.state.snapshot import Snapshot
from lshdb.storage.directory import DatabaseDirectory
from lshdb.transaction.connection import Connection
from lshdb.transaction.explicit_connection import ExplicitConnection
from lshdb.transaction.write_transaction import WriteTransaction

_DEFAULT_TIMEOUT_SECONDS = 30.0


def open(
    path: str | os.PathLike[str],
    *,
    create: bool = False,
    readonly: bool = False,
    timeout: float | None = _DEFAULT_TIMEOUT_SECONDS,
) -> Database:
    """Open the database in the directory `path`. With `create`, create it if it is missing.

    A write waits up to `timeout` seconds for other writers; None means no limit. Raises
    DatabaseNotFoundError, FormatError or CorruptionError.
    """
    if create and readonly:
        raise InvalidValueError("create=True needs to write, so it cannot go with readonly=True")
    return Database(Connection(_validate_path(path), create, readonly, _validate_timeout(timeout)))


def check(path: str | os.PathLike[str]) -> list[Fault]:
    """`Database.check`, also for a database that is too damaged to open."""
    from lshdb.maintenance.check import check_database

    return check_database(DatabaseDirectory(_validate_path(path), _DEFAULT_TIMEOUT_SECONDS))


def repair(
    path: str | os.PathLike[str], *, timeout: float | None = _DEFAULT_TIMEOUT_SECONDS
) -> Repair:
    """`Database.repair`, also for a database that is too damaged to open."""
    from lshdb.maintenance.repair import repair_database

    directory = DatabaseDirectory(_validate_path(path), _validate_timeout(timeout))
    return retry_after_compiling(lambda: repair_database(directory))


def _validate_path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidTypeError(f"a path must be a str or a Path, not {type(path).__name__}")
    if not (name := os.fsdecode(path)) or "\0" in name:
        raise InvalidValueError(f"{name!r} is not a path")
    return Path(name).absolute()


def _validate_timeout(timeout: Any) -> float:
    return math.inf if timeout is None else check_number("timeout", timeout, 0, math.inf)


def _get_format_version(provider: Snapshot | WriteTransaction) -> int:
    snapshot = provider if isinstance(provider, Snapshot) else provider.base
    return snapshot.root.format_version


class Database(IndexCatalog):
    """Named indexes that share transactions. Thread-safe; pickles as its path and options."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._explicit_connections: weakref.WeakSet[ExplicitConnection] = weakref.WeakSet()

    def __reduce__(self) -> tuple[type[Self], tuple[Connection]]:
        return type(self), (self._connection,)

    @property
    def path(self) -> Path:
        return self._connection.path

    def __repr__(self) -> str:
        return f"<lshdb.Database {self.path}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Make later calls raise ClosedError. Reads that other threads have begun complete.

        Open transactions roll back. Closing twice does nothing.
        """
        self._connection.close()
        for connection in self._explicit_connections.copy():
            connection.close()

    def begin(self, *, readonly: bool = False) -> Transaction:
        """Begin a transaction that is not bound to this thread; see `Transaction`.

        With `readonly` it sees the latest commit until it ends, and never waits. Otherwise it waits
        for other writers, and raises LockTimeoutError after `timeout`. On a thread that runs an
        event loop, that wait is deferred to `async with` or to the transaction's first call.
        """
        connection = ExplicitConnection(self._connection, readonly)
        self._explicit_connections.add(connection)
        try:
            return Transaction(connection)
        except BaseException:  # The traceback would keep the lock held.
            connection.close()
            raise

    def merge(
        self,
        other: Database | str | os.PathLike[str],
        *,
        indexes: Iterable[str] | None = None,
        on_clash: ConflictPolicy = "error",
    ) -> dict[str, int]:
        """Append the indexes of another database, atomically, without hashing them again.

        Each is appended to the index with its name, which is created if missing; unequal specs
        raise SpecError. An id that is in both raises ExistsError, unless `on_clash` is "replace"
        (take the item of `other`) or "skip". Returns the change in each index's item count.
        """
        names = list(indexes) if isinstance(indexes, Iterator) else indexes

        def merge_from(source: Database) -> dict[str, int]:
            with self._connection.open_transaction() as transaction:
                return source._connection.read(
                    lambda provider: merge_databases(transaction, provider, names, on_clash)
                )

        manager = nullcontext(other) if isinstance(other, Database) else open(other, readonly=True)
        with manager as source:
            return retry_after_compiling(lambda: merge_from(source))

    @guarded_contextmanager
    def transaction(self) -> Iterator[None]:
        """Make this thread's calls on any index commit together, or roll back on an exception.

        Entering waits for other writers, and raises LockTimeoutError after `timeout`. A nested
        block rolls back independently, and commits with the outermost. Another asyncio task on this
        thread gets TransactionError while the block is open.
        """
        with self._connection.open_transaction():
            yield

    @guarded_contextmanager
    def snapshot(self) -> Iterator[None]:
        """Make this thread's reads see one commit. Never waits; a write raises ReadOnlyError.

        Space that writers free is not reused while it is open, so keep it short.
        """
        with self._connection.open_snapshot():
            yield

    def check(self) -> list[Fault]:
        """Return the faults of the latest commit, if any. Writers may run meanwhile.

        It reads every block, and hashes every item again to compare it with the postings.
        """
        self._connection.require_open()
        return check(self.path)

    def repair(self) -> Repair:
        """Rebuild each damaged index from its readable items; return the faults and the losses.

        Writers wait meanwhile. If anything is lost, the old file is kept as `*.damaged`.
        """
        from lshdb.maintenance.repair import repair_database

        self._connection.require_no_transaction("repair")
        directory = self._connection.get_writable_directory()
        result = retry_after_compiling(lambda: repair_database(directory))
        self._connection.release_replaced_file()
        return result

    def compact(self) -> None:
        """Rewrite the database without its deleted items, in as few segments as possible.

        It needs free space for the new file. Writers wait meanwhile; readers are not blocked.
        """
        from lshdb.maintenance.rewrite import compact_database

        self._connection.require_no_transaction("compact")
        retry_after_compiling(lambda: self._connection.run_with_writer_lock(compact_database))
        self._connection.release_replaced_file()

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the latest commit, or this thread's snapshot, to a new or an empty directory.

        Writers may run meanwhile. The copy is verified, and on disk when this returns. Raises
        ExistsError if the directory holds a database.
        """
        from lshdb.maintenance.rewrite import back_up_database

        self._connection.require_no_transaction("back up")
        self._connection.read_committed(
            partial(back_up_database, self._connection.directory, _validate_path(path))
        )

    def stats(self) -> dict[str, Any]:
        """Return the format version, the used size, the reader count, and each index's `stats`."""
        stats = self._connection.get_data_file().store.get_stats()
        with self.snapshot():
            indexes = {name: Index(self._connection, name).stats() for name in self}
            version = self._connection.read(_get_format_version)
        return {"path": str(self.path), "format": version, **stats, "indexes": indexes}
