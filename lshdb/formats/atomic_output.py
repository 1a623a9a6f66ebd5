"""Atomic, durable creation of an output file or directory."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path

from lshdb.common.fsync import sync_descriptor, sync_directory
from lshdb.common.thread_pool import map_ordered

_PATHS_PER_TASK = 16


def is_special_file(path: Path) -> bool:
    """Return whether `path` is a device or a named pipe."""
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def publish_atomically(target: Path) -> Iterator[Path]:
    """Yield an unused path; on success, rename the file or directory created there to `target`.

    The result is on disk when the block ends. A device or a named pipe is written to, never
    replaced.
    """
    is_device = is_special_file(target)
    real_target = target if is_device else target.resolve()
    parent = None if is_device else real_target.parent
    with tempfile.TemporaryDirectory(prefix=".lshdb-", suffix=".partial", dir=parent) as directory:
        temporary_path = Path(directory, target.name or real_target.name)
        yield temporary_path
        if is_device:
            with temporary_path.open("rb") as file, target.open("wb") as device:
                shutil.copyfileobj(file, device)
            return
        _sync_tree(temporary_path)
        if real_target.exists():
            shutil.copymode(real_target, temporary_path)
        if real_target.is_dir():
            real_target.rmdir()  # Windows cannot rename onto an empty directory.
        temporary_path.replace(real_target)
    sync_directory(real_target.parent)


def _sync_tree(root: Path) -> None:
    paths = (
        os.path.join(parent, name)
        for parent, directories, files in os.walk(root)
        for name in directories + files
    )
    # A journalling file system commits concurrent syncs together.
    tasks = batched(paths, _PATHS_PER_TASK, strict=False)
    with closing(map_ordered(lambda task: list(map(_sync_path, task)), tasks)) as results:
        list(results)
    _sync_path(root, sync_descriptor)  # On macOS, this flushes the drive's cache once for all.


def _sync_path(path: str | Path, sync: Callable[[int], None] = os.fsync) -> None:
    # Windows can sync only files, and only through a writable descriptor.
    if os.name == "nt" and os.path.isdir(path):
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
