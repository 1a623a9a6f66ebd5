"""Flushing files and directories to stable storage."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def sync_descriptor(descriptor: int) -> None:
    """Return when the content of the open file `descriptor` would survive a power loss."""
    if sys.platform == "darwin":
        import fcntl

        # On macOS, fsync does not flush the drive's cache. Some file systems lack F_FULLFSYNC.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_directory(path: Path) -> None:
    """Return when the entries of the directory `path` would survive a power loss."""
    # Windows cannot open a directory, and journals its entries.
    if os.name == "posix" and os.access(path, os.R_OK):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)
