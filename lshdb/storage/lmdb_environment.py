"""Opening an LMDB environment, the size of its memory map, and translation of its errors."""

import errno
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import lmdb

from lshdb.errors import CorruptionError, Error, StorageError
from lshdb.storage.file_system import NO_SPACE_ERRNOS, is_out_of_space, make_disk_full_error
from lshdb.storage.lmdb_pages import read_used_bytes

READER_SLOTS = 4096
READER_TABLE_BYTES = 64 * READER_SLOTS + 128

_MAX_MAP_BYTES, _MIN_MAP_BYTES = 1 << 40, 1 << 24
_CORRUPTION_ERRORS = (
    lmdb.CorruptedError,
    lmdb.PageNotFoundError,
    lmdb.BadTxnError,
    lmdb.InvalidError,
    lmdb.CursorFullError,
    lmdb.PageFullError,
    lmdb.BadValsizeError,
    lmdb.VersionMismatchError,
    lmdb.IncompatibleError,
)


class MapFullError(StorageError):
    """A commit does not fit in the memory map."""


class EnvironmentOptions(NamedTuple):
    writable: bool = True
    use_reader_table: bool = True
    #: The fraction of the largest map by which the file may grow.
    map_fraction: float = 1
    #: Map exactly the file's current size; see `file_growth`.
    has_fixed_size: bool = False


def get_reader_table_path(path: Path) -> Path:
    """Return the path of LMDB's lock file for the data file `path`."""
    return path.with_name(f"{path.name}-lock")


def _choose_map_size(path: Path, options: EnvironmentOptions, reserved_bytes: int) -> int:
    if options.has_fixed_size:
        return path.stat().st_size
    # One huge sparse map never has to grow, so it never moves while a kernel reads it.
    growth_bytes = int(_MAX_MAP_BYTES * options.map_fraction)
    if sys.platform != "win32":
        import resource

        if (address_limit := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
            # The rest is left to the application and the compiler.
            growth_bytes = min(growth_bytes, address_limit // 8)
    return (read_used_bytes(path) + reserved_bytes + growth_bytes) >> 16 << 16


def open_environment(path: Path, options: EnvironmentOptions, reserved_bytes: int) -> Any:
    """Open the existing file `path`, with address space for `reserved_bytes` more than usual."""
    map_size = _choose_map_size(path, options, reserved_bytes)
    while True:
        try:
            return lmdb.open(
                str(path),
                map_size=map_size,
                subdir=False,
                readonly=not options.writable,
                lock=options.use_reader_table,
                mode=0o600,
                max_readers=READER_SLOTS,
                lib_version=0,
            )
        except lmdb.Error as error:
            map_size = map_size >> 17 << 16
            if not isinstance(error, lmdb.MemoryError) or map_size < _MIN_MAP_BYTES:
                raise translate_lmdb_error(error, path) from error


def translate_lmdb_error(error: lmdb.Error, path: Path) -> Error:
    if isinstance(error, _CORRUPTION_ERRORS):
        return CorruptionError(f"{path} is damaged ({error}); run `lshdb check`")
    if isinstance(error, lmdb.ReadersFullError):
        return StorageError(
            f"{path} has {READER_SLOTS} open readers, which is the limit; finish or drop "
            "iterators and snapshots that are no longer needed. If their process was killed, open "
            "the database again once another process has used or closed it."
        )
    if isinstance(error, lmdb.LockError):
        return StorageError(
            f"cannot lock {path} ({error}). Containers that share a database must share their "
            "process ids too, as with `docker run --pid`; and it cannot be on a network drive."
        )
    if isinstance(error, lmdb.PanicError):
        return StorageError(
            f"a commit to {path} failed while it wrote the header; the last commit is intact. "
            "Calls succeed again once this process's open transactions, snapshots and iterators "
            "have ended."
        )
    if isinstance(error, lmdb.MapFullError | lmdb.MapResizedError | lmdb.MemoryError):
        return (MapFullError if isinstance(error, lmdb.MapFullError) else StorageError)(
            f"{path} does not fit in the memory or address space that this process can give it; "
            "nothing was written. Close it and open it again, and raise any `ulimit -v`."
        )
    return StorageError(f"cannot use {path}: {error}")


def translate_commit_error(error: lmdb.Error, path: Path) -> Error:
    """Like `translate_lmdb_error`, but tell a full disk from a failing one."""
    if any(os.strerror(code) in str(error) for code in NO_SPACE_ERRNOS):
        return make_disk_full_error(path, error)
    if type(error) is not lmdb.Error:
        return translate_lmdb_error(error, path)
    # LMDB reports a short write as EIO, and on Windows passes on the system's own error codes.
    if is_out_of_space(path):
        return make_disk_full_error(path, os.strerror(errno.ENOSPC))
    return StorageError(
        f"cannot write to {path} ({error}); the database keeps its last commit. The disk has free "
        "space, so check the device and the system log."
    )
