"""The exception classes. Each also derives from the corresponding built-in exception."""

import shlex
import sys
from typing import Any


class Error(Exception):
    """The base class of all lshdb errors.

    `message` states the cause and never changes. Each layer that an error passes through sets the
    fields that it knows, and `str(error)` is "context: location: subject: message. outcome".
    """

    #: The state of a multi-step operation, such as "the first 1,000 items are stored, but ...".
    context: str | None = None
    #: The file and line of the record, or the path of the shard.
    location: str | None = None
    #: The record as the caller passed it, such as "item 'a'" or "query 3".
    subject: str | None = None
    #: A sentence on the state after the error, such as "Nothing was written."
    outcome: str | None = None

    def __init__(self, *args: object, id: Any = None, row: int | None = None) -> None:
        """When one record is the cause, `id` is its id and `row` its 0-based index in the batch."""
        super().__init__(*args)
        self.id = id
        self.row = row

    @property
    def message(self) -> str:
        return Exception.__str__(self)  # KeyError.__str__ would add quotes.

    def __str__(self) -> str:
        text = ": ".join(filter(None, (self.context, self.location, self.subject, self.message)))
        return f"{text}. {self.outcome}" if self.outcome else text


class InvalidValueError(Error, ValueError):
    """An argument or a record has an unusable value."""


class InvalidTypeError(Error, TypeError, ValueError):
    """An argument or a record has the wrong type."""


class LimitError(InvalidValueError):
    """An input exceeds one of the stated limits."""


class NotFoundError(Error, KeyError):
    """No item has this id, or no index has this name."""


class ExistsError(Error, KeyError, ValueError):
    """The id or the index name already exists."""


class SpecError(InvalidValueError):
    """An index's spec is invalid, or differs from the one asked for."""


class UnknownFamilyError(SpecError, LookupError):
    """The index uses a hash family that this process has not registered."""


class DatabaseNotFoundError(Error, FileNotFoundError):
    """There is no database at this path."""


class FormatError(Error, ValueError):
    """The path holds something else, or a format version that this release cannot read."""


class CorruptionError(Error, OSError):
    """Stored bytes are damaged."""


class StorageError(Error, OSError):
    """The operating system refused a read or a write."""


class DiskFullError(StorageError):
    """There is no free space for the write; the database keeps its last commit."""


class ReadOnlyError(Error, PermissionError):
    """A write was tried on a read-only database or inside a snapshot."""


class LockTimeoutError(Error, TimeoutError):
    """Another writer held the database for longer than `timeout`."""


class TransactionError(Error, RuntimeError):
    """A transaction or snapshot was used outside the thread, task or process that began it."""


class ClosedError(Error, ValueError):
    """The database has been closed."""


class ClusterError(Error, ConnectionError):
    """A Dask scheduler cannot be reached, or its workers cannot finish the work."""


class MissingExtraError(Error, ImportError):
    """A feature needs an optional dependency that is not installed."""


def make_missing_extra_error(purpose: str, package: str) -> MissingExtraError:
    """The install command names `sys.executable`, whose environment may not be the active one."""
    command = shlex.join([sys.executable, "-m", "pip", "install", package])
    return MissingExtraError(f"{purpose} needs {package}; install it with: {command}")


def attach_row(error: Error, row: int) -> Error:
    """Set `error.row`, the index of the offending record in its batch, and return `error`."""
    error.row = row
    return error
