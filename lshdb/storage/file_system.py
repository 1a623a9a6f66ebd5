"""File creation, and translation of the operating system's errors."""

import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lshdb.errors import DiskFullError, Error, StorageError

NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROBE_BYTES = 1 << 20


def make_disk_full_error(path: Path, cause: object) -> DiskFullError:
    return DiskFullError(
        f"cannot write to {path} ({cause}); nothing was written. Free some space and try again."
    )


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    """Raise an OSError from the block as DiskFullError or StorageError."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        if error.errno in NO_SPACE_ERRNOS:
            raise make_disk_full_error(path, error.strerror) from error
        raise StorageError(f"cannot use {error.filename or path}: {error.strerror}") from error


def is_out_of_space(path: Path) -> bool:
    """Test whether a full disk, a quota or a file size limit stops the file `path` from growing."""
    try:
        with tempfile.TemporaryFile(dir=path.parent) as probe:
            if os.name == "posix":  # RLIMIT_FSIZE applies to the offset. The hole uses no space.
                probe.seek(path.stat().st_size)
            probe.write(os.urandom(_PROBE_BYTES))  # Random, since file systems may compress.
    except OSError as error:
        return error.errno in NO_SPACE_ERRNOS
    return False


def ensure_file(path: Path, template: os.stat_result | None, size: int = 0) -> None:
    """Create `path` if it is missing, and allocate at least `size` bytes. Its content is kept.

    A new file takes the permissions and the owner of `template`, so that it is never less private
    than the data file, and one that root creates stays accessible to the owner.
    """
    with suppress(FileNotFoundError):
        if path.stat().st_size >= size:
            return
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600 if template else 0o666)
    try:
        if template and os.name == "posix":
            _copy_permissions(descriptor, template)
        # On a full disk, a store into a mapped hole raises SIGBUS.
        if size and hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(descriptor, 0, size)
            except OSError as error:
                if error.errno in NO_SPACE_ERRNOS:
                    raise
        if os.fstat(descriptor).st_size < size:
            os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)


def _copy_permissions(descriptor: int, template: os.stat_result) -> None:
    mode = stat.S_IMODE(template.st_mode) & 0o666 | 0o600
    with suppress(OSError):  # Only root may change the owner.
        os.fchown(descriptor, template.st_uid, -1)
    try:
        os.fchown(descriptor, -1, template.st_gid)
    except OSError:
        mode &= ~0o070  # The group permissions were granted to another group.
    with suppress(OSError):  # Some file systems have no modes.
        os.fchmod(descriptor, mode)
