"""Writers move items between two indexes while readers verify that each is in exactly one."""

import math
import mmap
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

import lshdb
from tools.fault_injection.child_process import ChildProcess, TrialReport, load_kernels
from tools.fault_injection.index_cases import INDEX_CASES
from tools.fault_injection.oracle import require

_ITEMS, _COUNTER_ID = 1000, -1
_WRITERS, _READERS = 3, 4
# One more process shares a handle among these.
_WRITER_THREADS, _READER_THREADS = 2, 6
_WORKERS = _WRITERS + _READERS + _WRITER_THREADS + _READER_THREADS
_SAMPLES, _SLEEP_STEP_SECONDS = 60, 0.1


class _Sample(NamedTuple):
    private_bytes: int
    readers: int
    file_bytes: int


class _Soak:
    """Each index has a counter item, whose metadata counts the commits."""

    def __init__(self, path: Path, names: Sequence[str], mean_pause: float) -> None:
        self.path, self._names, self._pause = path, names, mean_pause
        # Shared with the workers: how many rounds each has made, and whether to stop.
        self.shared = memoryview(mmap.mmap(-1, 8 * (_WORKERS + 1))).cast("q")
        with lshdb.open(path, create=True) as db, db.transaction():
            for name, ids in zip(names, (range(_ITEMS), range(0)), strict=True):
                index = db.create_index(name, **INDEX_CASES[name].options)
                index.insert_many(ids, list(map(INDEX_CASES[name].make_value, ids)))
                index.insert(_COUNTER_ID, INDEX_CASES[name].make_value(_ITEMS), {"commits": 0})

    def read_commit_count(self, db: lshdb.Database) -> int:
        counts = {(db[name][_COUNTER_ID].meta or {})["commits"] for name in self._names}
        require(len(counts) == 1, "the two indexes are at different commits")
        return int(counts.pop())

    def move_items(self, db: lshdb.Database, rng: random.Random) -> int:
        source, target = rng.sample(self._names, 2)
        with db.transaction():
            drawn_ids = rng.sample(range(_ITEMS), rng.choice((2, 2, 10, 100)))
            ids = [id for id in drawn_ids if id in db[source]]
            db[source].delete_many(ids)
            db[target].insert_many(ids, list(map(INDEX_CASES[target].make_value, ids)))
            commits = self.read_commit_count(db) + 1
            for name in self._names:
                db[name].upsert(
                    _COUNTER_ID, INDEX_CASES[name].make_value(_ITEMS), {"commits": commits}
                )
        return commits

    def verify_snapshot(self, db: lshdb.Database, rng: random.Random) -> int:
        with db.snapshot():
            ids = sorted(int(id) for name in self._names for id in db[name])
            require(
                ids == [_COUNTER_ID, _COUNTER_ID, *range(_ITEMS)],
                "an item is in neither index or both",
            )
            id = rng.randrange(_ITEMS)
            for name in self._names:
                hits = db[name].query(INDEX_CASES[name].make_value(id))
                require((id in [hit.id for hit in hits]) == (id in db[name]), "a query is wrong")
            return self.read_commit_count(db)

    def run_workers(
        self, workers: dict[int, Callable[[lshdb.Database, random.Random], int]]
    ) -> None:
        def run_worker(worker: int) -> None:
            rng, commit_count = random.Random(worker), 0
            while not self.shared[-1]:
                previous_count, commit_count = commit_count, workers[worker](db, rng)
                require(commit_count >= previous_count, "the commit count decreased")
                self.shared[worker] += 1
                time.sleep(rng.expovariate(1 / self._pause))

        try:
            with (
                lshdb.open(self.path, timeout=None) as db,
                ThreadPoolExecutor(len(workers)) as pool,
            ):
                for future in [pool.submit(run_worker, worker) for worker in workers]:
                    future.add_done_callback(lambda _: self.stop())
                    future.result()
        finally:
            self.stop()

    def stop(self) -> None:
        self.shared[-1] = 1


def _measure_private_bytes(child: ChildProcess) -> int:
    memory = psutil.Process(child.pid).memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _sleep_in_steps(seconds: float) -> None:
    """Sleep in steps, so that a suspension of the whole trial does not count as running time."""
    step_count = math.ceil(seconds / _SLEEP_STEP_SECONDS)
    for _ in range(step_count):
        time.sleep(seconds / step_count)


def run_trial(
    directory: Path, names: Sequence[str], count: int, seed: int, mean_pause: float = 0.1
) -> TrialReport:
    """Run for `count` seconds. Each worker sleeps about `mean_pause` seconds between its rounds."""
    names = random.Random(seed).sample(names, 2)
    load_kernels(names)
    soak, report = _Soak(directory / "soak.lsh", names, mean_pause), TrialReport()
    roles = [soak.move_items] * _WRITERS + [soak.verify_snapshot] * _READERS
    process_count = len(roles)
    roles += [soak.move_items] * _WRITER_THREADS + [soak.verify_snapshot] * _READER_THREADS
    groups = [[worker] for worker in range(process_count)] + [list(range(process_count, _WORKERS))]
    children = [
        ChildProcess(partial(soak.run_workers, {w: roles[w] for w in group})) for group in groups
    ]
    samples: list[_Sample] = []
    with lshdb.open(soak.path, timeout=None) as db:
        try:
            while len(samples) < _SAMPLES and not soak.shared[-1]:
                _sleep_in_steps(count / _SAMPLES)
                if len(samples) in (5, 10, 15):  # Only early, or it would hide a growing file.
                    db.compact()
                stats, memory = db.stats(), max(map(_measure_private_bytes, children))
                samples.append(_Sample(memory, stats["readers"], stats["file_bytes"]))
        finally:
            soak.stop()
            report.failures += filter(None, [child.wait_for_result() for child in children])
        for role, rounds in zip(roles, soak.shared, strict=False):
            report.counts["commits" if role == soak.move_items else "snapshots"] += rounds
        if soak.read_commit_count(db) != report.counts["commits"]:
            report.failures.append("a commit was lost")
        report.failures += map(str, db.check())
    if not report.failures:
        _check_growth(samples, report)
    return report


def _check_growth(samples: Sequence[_Sample], report: TrialReport) -> None:
    quarter = len(samples) // 4
    tolerances = _Sample(4 << 20, _WORKERS, 4 << 20)
    for name, values, tolerance in zip(
        _Sample._fields, zip(*samples, strict=True), tolerances, strict=True
    ):
        peaks = [max(values[start : start + quarter]) for start in range(0, len(values), quarter)]
        report.counts.update({f"{name}, peak in quarter {n}": p for n, p in enumerate(peaks, 1)})
        if peaks[3] > 1.1 * peaks[2] + tolerance:
            report.failures.append(f"{name} keeps growing: {peaks}")
