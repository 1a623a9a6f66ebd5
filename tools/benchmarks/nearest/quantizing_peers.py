"""The fastest peers: SymphonyQG and IVF-RaBitQ from rabitqlib, and ScaNN."""

import math
import os
import pickle
import subprocess
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tools.benchmarks.nearest.curves import BuiltIndex, Point, Searcher
from tools.benchmarks.nearest.peers import PROBES, build_or_load
from tools.benchmarks.nearest.task import Task

_BEAMS = (10, 12, 14, 17, 20, 30, 45, 70, 100, 130, 170, 250, 400, 640, 1000, 1600)
_RERANK_FACTORS = (2, 4, 10)


def _get_rabitq_metric(task: Task) -> str:
    return "l2" if task.kind == "euclidean" else "ip"


def _build_and_sweep(
    task: Task, cache: Path | None, recipe: str, index: Any, efforts: Sequence[int]
) -> tuple[float, Iterator[Searcher]]:
    indexes = [index]
    build = partial(index.add, task.stored)
    seconds = build_or_load(
        task, cache, recipe, build, index.save, lambda path: indexes.append(index.load(path))
    )

    def create_searcher(effort: int) -> Searcher:
        search, k = indexes[-1].search, task.k
        return Searcher(
            f"{recipe} {effort}",
            lambda query: search(query[None], k, effort, num_threads=1),
            lambda queries: search(queries, k, effort, num_threads=os.cpu_count())[0],
        )

    return seconds, map(create_searcher, efforts)


def build_symphonyqg(task: Task, cache: Path | None = None) -> BuiltIndex:
    from rabitqlib import SymqgIndex

    index = SymqgIndex(task.dim, max_degree=32, metric=_get_rabitq_metric(task))
    beams = [beam for beam in _BEAMS if beam >= task.k]
    seconds, sweep = _build_and_sweep(task, cache, "symphonyqg", index, beams)
    return BuiltIndex(seconds, [sweep])


def build_ivf_rabitq(task: Task, cache: Path | None = None) -> BuiltIndex:
    from rabitqlib import IvfIndex

    results = []
    # Few bits are faster at a recall of 0.9, but only the raw vectors reach 0.99 on all data.
    for list_factor, bits in (2, 5), (4, 32):
        list_count = round(list_factor * math.sqrt(len(task.stored)))
        index = IvfIndex(task.dim, list_count, nbits=bits, metric=_get_rabitq_metric(task))
        index.cp.max_points_per_centroid = 64
        results.append(_build_and_sweep(task, cache, f"rabitq-{list_count}-{bits}", index, PROBES))
    times, sweeps = zip(*results, strict=True)
    return BuiltIndex(min(times), sweeps)


class _ScannWorker:
    """A process that runs `scann_worker.py`, until this object is freed."""

    def __init__(self, python: Path) -> None:
        command: list[str | Path] = [python, "-P", Path(__file__).with_name("scann_worker.py")]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, self._process.communicate)

    def send_request(self, request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


def build_scann(python: Path, task: Task, cache: Path | None = None) -> BuiltIndex:
    worker = _ScannWorker(python)
    directory = cache and str(cache.resolve() / f"{task.name}-{len(task.stored)}-scann")
    seconds = worker.send_request((task.stored, task.queries, task.kind, task.k, directory))

    def sweep_probes(rerank_factor: int) -> Iterator[Point]:
        for probe_count in PROBES[2:]:
            setting = {
                "final_num_neighbors": task.k,
                "leaves_to_search": probe_count,
                "pre_reorder_num_neighbors": rerank_factor * task.k,
            }
            batch_seconds, single_seconds, rows = worker.send_request(setting)
            rates = {"batch": len(rows) / batch_seconds, "one query": 1 / single_seconds}
            yield Point(str(setting), task.compute_recall(rows.astype(int)), rates)

    return BuiltIndex(seconds, list(map(sweep_probes, _RERANK_FACTORS)))
