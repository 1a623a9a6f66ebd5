"""Real signals, whose handler raises KeyboardInterrupt at random points of reads and writes."""

import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import filelock

import lshdb
from lshdb.storage.writer_lock import LOCK_FILE, QUEUE_FILE
from tools.fault_injection.child_process import CONTEXT, ChildProcess, TrialReport, load_kernels
from tools.fault_injection.index_cases import INDEX_CASES
from tools.fault_injection.oracle import require
from tools.small_segments import small_segments

_ITEM_COUNT = 24
_SIGNALS_PER_THREAD_CHECK = 50
# The child has hung if its signal count does not change for this many polls.
_POLL_SECONDS, _MAX_IDLE_POLLS = 0.1, 1200


class _Workload:
    """Every write gives the items 0 and 1 the same new version, or item 2 alone."""

    def __init__(self, db: lshdb.Database, name: str) -> None:
        self.db, self.name = db, name
        self.index = db.create_index(name, **INDEX_CASES[name].options)
        self.values = [INDEX_CASES[name].make_value(seed) for seed in range(_ITEM_COUNT)]
        self.version = 0
        self.upsert_many()

    def _upsert(self, index: lshdb.Index, id: int) -> None:
        index.upsert(id, self.values[id], {"version": self.version})

    def upsert(self) -> None:
        self._upsert(self.index, 2)

    def upsert_many(self) -> None:
        metas = [{"version": self.version}] * _ITEM_COUNT
        self.index.upsert_many(range(_ITEM_COUNT), self.values, metas)

    def run_transaction(self) -> None:
        with self.db.transaction():
            self._upsert(self.index, 0)
            with self.db.transaction():
                self._upsert(self.index, 1)

    def run_explicit_transaction(self) -> None:
        with self.db.begin() as transaction:
            for id in (0, 1):
                self._upsert(transaction[self.name], id)

    def read(self) -> None:
        with self.db.snapshot():
            self.index.query_many(self.values)
        self.index.query(self.values[0])
        list(self.index.items())

    def reopen(self) -> None:
        with lshdb.open(self.db.path) as db:
            len(db[self.name])
        lshdb.open(self.db.path.with_name("idle.lsh")).close()  # This maps and unmaps a file.

    def compact(self) -> None:
        self.db.compact()

    def read_version(self) -> int:
        [version] = {(self.index[id].meta or {})["version"] for id in (0, 1)}
        return int(version)


_ACTION_WEIGHTS: dict[Callable[[_Workload], None], float] = {
    _Workload.upsert: 8,
    _Workload.upsert_many: 2,
    _Workload.run_transaction: 4,
    _Workload.run_explicit_transaction: 3,
    _Workload.read: 4,
    _Workload.reopen: 0.5,
    _Workload.compact: 0.2,
}


class _Interrupter:
    def __init__(self) -> None:
        self.is_armed = self.has_raised = False
        signal.signal(signal.SIGALRM, self._handle_signal)

    def _handle_signal(self, *_: object) -> None:
        if self.is_armed:
            self.is_armed, self.has_raised = False, True
            raise KeyboardInterrupt

    def run_action(self, action: Callable[[], None], delay: float) -> bool:
        """Run `action` with a signal due after `delay` seconds; return whether it completed."""
        self.has_raised = False
        try:
            self.is_armed = True
            signal.setitimer(signal.ITIMER_REAL, delay)
            action()
            self.is_armed = False
        except KeyboardInterrupt:
            return False
        finally:
            self.is_armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
        return True


def _require_no_file_lock(lock_files: Sequence[Any]) -> None:
    for file in lock_files:
        require(filelock.lock_descriptor(file.fileno(), blocking=False), f"{file.name} is held")
        filelock.unlock_descriptor(file.fileno())


def _require_no_thread_lock(workload: _Workload) -> None:
    """A leaked reentrant lock blocks only other threads. The parent detects the hang."""
    errors = []

    def use_database() -> None:
        try:
            workload.reopen()
            workload.upsert()
            workload.read()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=use_database)
    thread.start()
    thread.join()
    require(not errors, f"another thread got {errors!r}")
    require(workload.db.stats()["readers"] == 0, "a read transaction was left open")


def _run_child(path: Path, names: Sequence[str], count: int, seed: int, counters: Any) -> None:
    """`counters` receives the numbers of signals handled, and of those that were not raised."""
    rng, interrupter = random.Random(seed), _Interrupter()
    lshdb.set_threads(2)
    lshdb.open(path.with_name("idle.lsh"), create=True).close()
    # Python discards an exception that a signal handler raises inside a finaliser.
    sys.unraisablehook = lambda _: None
    with (
        small_segments(),
        lshdb.open(path, create=True, timeout=0) as db,
        (path / LOCK_FILE).open("rb") as lock_file,
        (path / QUEUE_FILE).open("rb") as queue_file,
    ):
        workloads = [_Workload(db, name) for name in names]
        # A moving estimate of each action's duration, which spreads the signals over all of it.
        durations = {
            (workload.name, action): timeit(partial(action, workload), number=1)
            for workload in workloads
            for action in _ACTION_WEIGHTS
        }
        while counters[0] < count:
            workload = rng.choice(workloads)
            [action] = rng.choices(list(_ACTION_WEIGHTS), list(_ACTION_WEIGHTS.values()))
            old_version = workload.read_version()
            workload.version += 1
            delay = rng.uniform(1e-6, durations[workload.name, action])
            is_complete = interrupter.run_action(partial(action, workload), delay)
            durations[workload.name, action] *= 0.9 if is_complete else 1.02
            _require_no_file_lock((lock_file, queue_file))
            require(workload.read_version() in (old_version, workload.version), "a wrong version")
            if interrupter.has_raised:
                counters[0] += 1
                counters[1] += is_complete
                if counters[0] % _SIGNALS_PER_THREAD_CHECK == 0:
                    _require_no_thread_lock(workload)
        require(all(len(workload.index) == _ITEM_COUNT for workload in workloads), "a lost item")
        require(not (faults := db.check()), f"check found {faults[:3]}")


def run_trial(directory: Path, names: Sequence[str], count: int, seed: int) -> TrialReport:
    load_kernels(names)
    report, counters = TrialReport(), CONTEXT.RawArray("q", 2)
    child = ChildProcess(
        partial(_run_child, directory / "signals.lsh", names, count, seed, counters)
    )
    signal_count = idle_polls = 0
    while child.is_running() and idle_polls < _MAX_IDLE_POLLS:
        time.sleep(_POLL_SECONDS)
        idle_polls = idle_polls + 1 if counters[0] == signal_count else 0
        signal_count = counters[0]
    if child.is_running():
        child.kill()
        report.failures.append(f"hung after {signal_count:,} signals")
    if failure := child.wait_for_result():
        report.failures.append(failure)
    report.counts.update({"signals": counters[0], "signals discarded in a finaliser": counters[1]})
    return report
