"""An exception from a signal handler keeps its type, and leaves kernels and the pool usable."""

import os
import signal
import threading
import time
from typing import NamedTuple

import numpy as np
import pytest
from numba.core import event

from lshdb.common import thread_pool as threads
from lshdb.common.arrays import Ints
from lshdb.kernels.runtime.jit import kernel

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")


class Pair(NamedTuple):
    values: Ints
    length: int


def make_array(length: int) -> Ints:
    return np.zeros(length, np.int64)


def make_nested_tuple(length: int) -> tuple[Ints, Pair]:
    values = np.zeros(length, np.int64)
    return values, Pair(values, length)


@pytest.fixture(autouse=True)
def interrupt_on_alarm():
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    previous_timer = signal.setitimer(signal.ITIMER_REAL, 0)
    yield
    signal.signal(signal.SIGALRM, previous_handler)
    signal.setitimer(signal.ITIMER_REAL, *previous_timer)


def interrupt_repeatedly(function, interrupt_count):
    for delay in np.random.default_rng(0).uniform(1e-5, 3e-4, interrupt_count):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            deadline = time.monotonic() + 30
            while time.monotonic() < deadline:
                function()
        yield


@pytest.mark.parametrize("function", [make_array, make_nested_tuple])
def test_interrupted_kernel_raises_keyboard_interrupt(function):
    compiled = kernel(function)
    expected = repr(function(3))
    for _ in interrupt_repeatedly(lambda: compiled(1000), 300):
        assert repr(compiled(3)) == expected


def test_interrupted_compilation_finishes_in_the_background(tmp_path, monkeypatch):
    class Interrupter(event.Listener):
        def on_start(self, started):
            if started.data["dispatcher"] is compiled:
                os.kill(os.getpid(), signal.SIGALRM)

        def on_end(self, _):
            pass

    monkeypatch.setenv("LSHDB_CACHE_DIR", str(tmp_path))
    compiled = kernel(make_array)
    with event.install_listener("numba:compile", Interrupter()):
        with pytest.raises(KeyboardInterrupt):
            compiled(1)
        assert compiled(2).tolist() == [0, 0]
    assert sum(compiled.stats.cache_misses.values()) == 1


def test_interrupted_pool_leaves_no_task_running():
    running_threads = set()

    def run_task(task):
        running_threads.add(threading.get_ident())
        time.sleep(1e-5)
        running_threads.remove(threading.get_ident())
        return task

    def stop_early():
        results = threads.map_ordered(run_task, range(9))
        try:
            assert (next(results), next(results)) == (0, 1)
        finally:
            results.close()

    previous_count = threads.get_thread_count()
    threads.set_threads(3)
    try:
        stop_early()
        for _ in interrupt_repeatedly(stop_early, 1000):
            assert not running_threads
        assert list(threads.map_ordered(run_task, range(9))) == list(range(9))
    finally:
        threads.set_threads(previous_count)
