"""Compiles kernels ahead of their first call. Run as a module, it is one worker process."""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from lshdb.common.thread_pool import get_thread_count
from lshdb.errors import Error
from lshdb.kernels.runtime import cache
from lshdb.kernels.runtime.signatures import Specialization
from lshdb.kernels.runtime.target import Target, get_marker_name

_TASK_FILE = "tasks.json"


def _run_worker(task_directory: Path, start_index: int) -> None:
    """Compile the tasks that no other worker has claimed, and print a line after each."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    gc.disable()  # The compiler keeps most of what it allocates, so collections find little.
    tasks = list(enumerate(json.loads((task_directory / _TASK_FILE).read_bytes())))
    # Adjacent tasks share helpers, so each worker starts in a different part of the list.
    for index, task in tasks[start_index:] + tasks[:start_index][::-1]:
        try:
            (task_directory / str(index)).mkdir()
        except FileExistsError:
            continue
        Specialization(*task).load()
        print(flush=True)


def _run_workers(
    tasks: Sequence[Specialization], target: Target, directory: Path
) -> Iterator[None]:
    """Compile `tasks` into `directory` in worker processes; yield once for each."""
    environment = os.environ | {
        "LSHDB_CACHE_DIR": str(directory),
        cache.FORBID_VARIABLE: "",
        "NUMBA_CPU_NAME": target.cpu_name,
        "NUMBA_CPU_FEATURES": target.features,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    worker_count = min(get_thread_count(), len(tasks))
    with ExitStack() as stack:
        task_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="lshdb-compile-"))
        Path(task_directory, _TASK_FILE).write_text(json.dumps(tasks))
        error_log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        read_descriptor, write_descriptor = os.pipe()
        progress = stack.enter_context(open(read_descriptor, "rb"))
        workers = []
        with open(write_descriptor, "wb") as progress_writer:
            for index in range(worker_count):
                arguments = task_directory, str(index * len(tasks) // worker_count)
                worker = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=progress_writer,
                    stderr=error_log,
                    env=environment,
                )
                workers.append(stack.enter_context(worker))
                stack.callback(worker.kill)
        for _ in progress:
            yield
        if exit_codes := [code for worker in workers if (code := worker.wait())]:
            error_log.seek(0)
            raise Error(f"a compiler process exited with code {exit_codes[0]}\n{error_log.read()}")


def list_output_names(tasks: Sequence[Specialization], target: Target) -> list[str]:
    """Return the names of the files that `precompile` writes."""
    return [get_marker_name(target), *(cache.get_cache_file_name(task, target) for task in tasks)]


def precompile(tasks: Sequence[Specialization], target: Target, directory: Path) -> Iterator[None]:
    """Put a cache file for each of `tasks` in `directory`; yield once for each."""
    missing_tasks = []
    for task in tasks:
        if cache.copy_cache_file(task, target, directory):
            yield
        else:
            missing_tasks.append(task)
    if missing_tasks:
        yield from _run_workers(missing_tasks, target, directory)
    for task in missing_tasks:
        if not cache.copy_cache_file(task, target, directory):
            raise Error(f"kernel {task.name} was compiled, but could not be saved in {directory}")
    (directory / get_marker_name(target)).touch()


if __name__ == "__main__":
    _run_worker(Path(sys.argv[1]), int(sys.argv[2]))
