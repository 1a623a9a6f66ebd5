"""Time cells in a second process, which is killed when one overruns.

A kernel cannot be interrupted, and the cells that matter most are those that would run for hours.
The index is on disk and its writes are atomic, so the next process carries on with it.
"""

import contextlib
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import psutil

from tools.benchmarks.matrix.calls import LOAD, READS, WRITES, IndexFixture
from tools.benchmarks.matrix.commands import MATCHING_COMMANDS, READ_COMMANDS, WRITE_COMMANDS
from tools.benchmarks.matrix.matching import MATCHING
from tools.benchmarks.matrix.scenarios import SCENARIOS, generate_data

# In the order of running: what reads comes before what changes the index.
CALLS = {**READS, **MATCHING, **MATCHING_COMMANDS, **READ_COMMANDS, **WRITES, **WRITE_COMMANDS}
SETUP_TIMEOUT_SECONDS = 120


@functools.cache
def _get_fixture(name: str, size: int, directory: Path) -> IndexFixture:
    return IndexFixture(SCENARIOS[name], generate_data(SCENARIOS[name], size), directory)


@functools.cache
def _warm_up(name: str, call: str, directory: Path) -> None:
    """Make the call on another index, so that no cell pays for compiling or loading kernels."""
    if call != LOAD:  # A new process loads again, since the last one's writes changed the items.
        _warm_up(name, LOAD, directory)
    CALLS[call].measure_seconds(
        _get_fixture(name, SCENARIOS[name].warm_up_items, directory / "warm-up")
    )


def _prepare_cell(name: str, size: int, call: str, directory: Path) -> None:
    _warm_up(name, call, directory)
    CALLS[call].prepare(_get_fixture(name, size, directory / str(size)))


def _measure_cell(name: str, size: int, call: str, directory: Path) -> float:
    return CALLS[call].measure_seconds(_get_fixture(name, size, directory / str(size)))


class Worker:
    """Times the cells of one scenario, whose indexes it keeps in `directory`."""

    def __init__(self, scenario: str, directory: Path) -> None:
        self._scenario, self._directory = scenario, directory
        self._running: tuple[ProcessPoolExecutor, psutil.Process] | None = None

    def time_call(self, size: int, call: str, timeout_seconds: float) -> float:
        """Return the call's time. Raises TimeoutError after `timeout_seconds`."""
        if self._running is None:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._running = pool, psutil.Process(pool.submit(os.getpid).result())
        pool, _ = self._running
        cell = (self._scenario, size, call, self._directory)
        try:
            pool.submit(_prepare_cell, *cell).result(SETUP_TIMEOUT_SECONDS)
            return pool.submit(_measure_cell, *cell).result(timeout_seconds)
        except TimeoutError, BrokenProcessPool:
            self.close()
            raise

    def close(self) -> None:
        if self._running is not None:
            pool, process = self._running
            self._running = None
            with contextlib.suppress(psutil.NoSuchProcess):
                children = process.children(recursive=True)
                for member in (process, *children):
                    member.kill()
            pool.shutdown()
