"""The thread pool on which batches run. Kernels release the GIL, so threads are enough.

It uses no lock, only `SimpleQueue` and atomic operations. An exception from a signal handler can
leave a lock held, in `concurrent.futures` or in any `with lock:`, and later batches would hang.
"""

import os
import sys
import threading
import weakref
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextvars import copy_context
from functools import partial
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any

from lshdb.common.spec import check_integer

_core_count = os.process_cpu_count() or 1
# More threads than this mostly wait for the GIL, while their queued chunks take memory.
_thread_count = min(_core_count, 16)
_pool: _Pool | None = None
_worker = threading.local()


def set_threads(count: int) -> None:
    """Set how many threads a batch call may use; by default one for each core, up to 16."""
    global _thread_count
    _thread_count = check_integer("the number of threads", count, 1)
    _discard_pool()


def get_thread_count() -> int:
    return _thread_count


def _discard_pool() -> None:
    global _pool
    _pool = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_discard_pool)


class _Job:
    """One call on the pool. Each method that the caller uses can be interrupted and repeated."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        # The worker and `cancel` race to set "is_started"; `dict.setdefault` is atomic.
        self._state: dict[str, bool] = {}
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._notifications: SimpleQueue[None] = SimpleQueue()

    def run(self) -> None:
        if self._state.setdefault("is_started", True):
            try:
                self._outcome = self._function(), None
            except BaseException as error:
                self._outcome = None, error
            self._notifications.put(None)

    def cancel(self) -> None:
        """Prevent the job from starting. This has no effect if it has started."""
        self._state.setdefault("is_started", False)

    def wait(self) -> None:
        """Block until the job has finished, unless it was cancelled."""
        while self._state.get("is_started", True) and self._outcome is None:
            self._notifications.get()

    def get_result(self) -> Any:
        self.wait()
        assert self._outcome is not None
        result, error = self._outcome
        if error is None:
            return result
        try:
            raise error
        finally:
            del error

    def discard_outcome(self) -> None:
        """An error's traceback refers to this job; the cycle would keep the database open."""
        self._outcome = None, None


def _run_worker(jobs: SimpleQueue[_Job | None]) -> None:
    _worker.active = True
    while job := jobs.get():
        job.run()
        del job
    jobs.put(None)  # Pass the stop signal to the next worker.


class _Pool:
    """The worker threads exit when this object is garbage collected."""

    def __init__(self, count: int) -> None:
        self.jobs: SimpleQueue[_Job | None] = SimpleQueue()
        weakref.finalize(self, self.jobs.put, None).atexit = False
        for _ in range(count):
            start_new_thread(_run_worker, (self.jobs,))


def map_ordered[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task]
) -> Generator[Result]:
    """Like `map`, with a bounded queue on the pool. A single task runs on the calling thread.

    Tasks read mapped memory that only their caller keeps valid, so none is left running when this
    generator ends. A caller that may stop early must close it.
    """
    global _pool
    tasks = iter(tasks)
    is_serial = _thread_count == 1 or hasattr(_worker, "active") or sys.is_finalizing()
    first_tasks = [] if is_serial else list(islice(tasks, 2))
    if len(first_tasks) < 2:
        yield from map(function, chain(first_tasks, tasks))
        return
    pool = _pool = _pool or _Pool(_thread_count)
    jobs: deque[_Job] = deque()
    try:
        for task in chain(first_tasks, tasks):
            # In CPython 3.14, a loop body that ends in `if` has its back jump outside the `try`
            # block, so a signal that arrives there would skip the `finally` clause.
            if len(jobs) > 2 * _thread_count:
                yield _pop_first_result(jobs)
            jobs.append(_Job(partial(copy_context().run, function, task)))
            pool.jobs.put(jobs[-1])
        while jobs:
            yield _pop_first_result(jobs)
    finally:
        try:
            _cancel_jobs(jobs)
        finally:
            _cancel_jobs(jobs)  # The first call can be interrupted on entry.


def _pop_first_result(jobs: deque[_Job]) -> Any:
    result = jobs[0].get_result()
    jobs.popleft()
    return result


def _cancel_jobs(jobs: deque[_Job]) -> None:
    """Cancel the queued jobs and wait for the running ones, even if a signal handler raises."""
    try:
        for job in jobs:
            job.cancel()
        while jobs and not sys.is_finalizing():  # During finalization the workers are frozen.
            jobs[0].wait()
            jobs[0].discard_outcome()
            jobs.popleft()
    except BaseException:
        _cancel_jobs(jobs)
        raise
