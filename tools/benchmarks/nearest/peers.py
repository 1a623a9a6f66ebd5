"""Other libraries, each built in memory on all cores. A single query runs on one thread.

Given a `cache` directory, a slow build is kept there with its time, and loaded by later runs.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmarks.harness import time_call
from tools.benchmarks.nearest.curves import BuiltIndex, Searcher
from tools.benchmarks.nearest.task import Task, Vectors

# The settings of all three graph indexes.
LINKS = 16
BUILD_BEAM = 100
BEAMS = (10, 16, 24, 40, 64, 100, 160, 250, 400, 640, 1000, 1600)
PROBES = (1, 2, 4, 6, 10, 16, 28, 48, 80, 128, 200, 320, 512)
REFINE_FACTORS = (2, 4, 8, 16, 32, 64, 128, 256, 512)


def build_or_load(
    task: Task,
    cache: Path | None,
    recipe: str,
    build: Callable[[], object],
    save: Callable[[str], object],
    load: Callable[[str], object],
) -> float:
    """Build an index, or load it; return the seconds of its build."""
    if cache is None:
        return time_call(build)[0]
    path = cache / f"{task.name}-{len(task.stored)}-{recipe}"
    record = Path(f"{path}.seconds")
    if record.exists():
        load(str(path))
    else:
        seconds = time_call(build)[0]
        cache.mkdir(parents=True, exist_ok=True)
        save(str(path))
        record.write_text(str(seconds))
    return float(record.read_text())


def _create_faiss_searcher(index: Any, k: int, setting: str) -> Searcher:
    import faiss

    def query_batch(queries: Vectors) -> Any:
        faiss.omp_set_num_threads(os.cpu_count())
        rows = index.search(queries, k)[1]
        faiss.omp_set_num_threads(1)
        return rows

    faiss.omp_set_num_threads(1)
    return Searcher(setting, lambda query: index.search(query[None], k), query_batch)


def _sweep_faiss(index: Any, k: int, label: str, settings: Sequence[str]) -> Iterator[Searcher]:
    import faiss

    for setting in settings:
        faiss.ParameterSpace().set_index_parameters(index, setting)
        yield _create_faiss_searcher(index, k, f"{label} {setting}")


def _create_faiss_index(task: Task, recipe: str) -> Any:
    import faiss

    # By default it keeps a batch of 1,000 short vectors from BLAS, which is several times faster.
    faiss.cvar.distance_compute_blas_threshold = 20 * task.dim
    metric = faiss.METRIC_INNER_PRODUCT if task.kind != "euclidean" else faiss.METRIC_L2
    return faiss.index_factory(task.dim, recipe, metric)


def _fill_faiss_index(task: Task, index: Any) -> None:
    """Train on a sample of the size that faiss asks for, and add everything."""
    import faiss

    faiss.omp_set_num_threads(os.cpu_count())
    order = np.random.default_rng(0).permutation(len(task.stored))
    index.train(task.stored[order[: 40 * _choose_list_count(task)]])
    index.add(task.stored)


def _build_or_load_faiss(task: Task, cache: Path | None, recipe: str) -> tuple[float, Any]:
    import faiss

    indexes = [_create_faiss_index(task, recipe)]
    if hasattr(indexes[0], "hnsw"):
        indexes[0].hnsw.efConstruction = BUILD_BEAM
    build, save = (
        partial(_fill_faiss_index, task, indexes[0]),
        partial(faiss.write_index, indexes[0]),
    )
    seconds = build_or_load(
        task, cache, recipe, build, save, lambda path: indexes.append(faiss.read_index(path))
    )
    return seconds, indexes[-1]


def _choose_list_count(task: Task) -> int:
    return round(2 * math.sqrt(len(task.stored)))


def build_faiss_exact(task: Task, cache: Path | None = None) -> BuiltIndex:
    seconds, index = _build_or_load_faiss(task, None, "Flat")
    return BuiltIndex(seconds, [[_create_faiss_searcher(index, task.k, "")]])


def create_exact_searcher(task: Task) -> Searcher:
    return _create_faiss_searcher(_build_or_load_faiss(task, None, "Flat")[1], task.k, "")


def build_faiss_lsh(task: Task, cache: Path | None = None) -> BuiltIndex:
    import faiss

    times, sweeps = [], []
    for bits in (256, 512, 1024):
        index = faiss.IndexRefineFlat(faiss.IndexLSH(task.dim, bits, True, True))
        times.append(time_call(partial(_fill_faiss_index, task, index))[0])
        settings = [f"k_factor_rf={factor}" for factor in REFINE_FACTORS]
        sweeps.append(_sweep_faiss(index, task.k, f"{bits} bits", settings))
    return BuiltIndex(min(times), sweeps)


def build_faiss_hnsw(task: Task, cache: Path | None = None) -> BuiltIndex:
    seconds, index = _build_or_load_faiss(task, cache, f"HNSW{LINKS}")
    return BuiltIndex(
        seconds, [_sweep_faiss(index, task.k, "", [f"efSearch={beam}" for beam in BEAMS])]
    )


def build_faiss_ivf_flat(task: Task, cache: Path | None = None) -> BuiltIndex:
    seconds, index = _build_or_load_faiss(task, cache, f"IVF{_choose_list_count(task)},Flat")
    return BuiltIndex(
        seconds, [_sweep_faiss(index, task.k, "", [f"nprobe={probes}" for probes in PROBES])]
    )


def build_faiss_ivf_pq(task: Task, cache: Path | None = None) -> BuiltIndex:
    lists = f"IVF{_choose_list_count(task)}"
    # Short vectors need more bits a coordinate to reach a high recall.
    plain, residual = (
        (task.dim, task.dim // 2) if task.dim <= 128 else (task.dim // 2, task.dim // 4)
    )
    recipes = [f"{lists},PQ{plain}x4fs", f"{lists},PQ{residual}x4fsr"]
    if task.kind == "euclidean" and task.dim > 128:
        recipes.append(f"PCAR128,{lists},PQ64x4fs")
    times, sweeps = [], []
    for recipe in recipes:
        seconds, index = _build_or_load_faiss(task, cache, f"{recipe},RFlat")
        times.append(seconds)
        for factor in (3, 8, 24):
            settings = [f"nprobe={probes},k_factor_rf={factor}" for probes in PROBES]
            sweeps.append(_sweep_faiss(index, task.k, recipe, settings))
    return BuiltIndex(min(times), sweeps)


def build_hnswlib(task: Task, cache: Path | None = None) -> BuiltIndex:
    from hnswlib import Index

    index = Index("ip" if task.kind != "euclidean" else "l2", task.dim)

    def build_graph() -> None:
        index.init_index(len(task.stored), M=LINKS, ef_construction=BUILD_BEAM)
        index.add_items(task.stored)

    def sweep_beams() -> Iterator[Searcher]:
        query_one = partial(index.knn_query, k=task.k, num_threads=1)
        for beam in BEAMS:
            index.set_ef(beam)
            yield Searcher(
                f"ef={beam}", query_one, lambda queries: index.knn_query(queries, task.k)[0]
            )

    return BuiltIndex(
        build_or_load(task, cache, "hnswlib", build_graph, index.save_index, index.load_index),
        [sweep_beams()],
    )


def build_usearch(task: Task, cache: Path | None = None) -> BuiltIndex:
    from usearch.index import Index

    metric = "ip" if task.kind != "euclidean" else "l2sq"
    index = Index(ndim=task.dim, metric=metric, connectivity=LINKS, expansion_add=BUILD_BEAM)

    def sweep_beams() -> Iterator[Searcher]:
        query_one = partial(index.search, count=task.k, threads=1)
        for beam in BEAMS:
            index.expansion_search = beam
            yield Searcher(
                f"expansion={beam}", query_one, lambda queries: index.search(queries, task.k).keys
            )

    build = partial(index.add, np.arange(len(task.stored)), task.stored)
    return BuiltIndex(
        build_or_load(task, cache, "usearch", build, index.save, index.load), [sweep_beams()]
    )


def build_sqlite_vec(task: Task, cache: Path | None = None) -> BuiltIndex:
    # The sqlite3 module of query_batch Python builds cannot load extensions.
    import apsw
    from sqlite_vec import loadable_path

    connection = apsw.Connection(":memory:")
    connection.enable_load_extension(True)
    connection.load_extension(loadable_path())
    # Distance is its faster metric, and ranks unit vectors as cosine does.
    connection.execute(f"create virtual table items using vec0(vector float[{task.dim}])")

    def insert_rows() -> None:
        with connection:
            rows = ((row, vector.tobytes()) for row, vector in enumerate(task.stored))
            connection.executemany("insert into items(rowid, vector) values (?, ?)", rows)

    def query_one(query: Vectors) -> object:
        statement = f"select rowid from items where vector match ? and k = {task.k}"
        return connection.execute(statement, (query.tobytes(),)).fetchall()

    return BuiltIndex(time_call(insert_rows)[0], [[Searcher("", query_one, None)]])


PEERS: dict[str, Callable[[Task, Path | None], BuiltIndex]] = {
    "faiss-exact": build_faiss_exact,
    "sqlite-vec": build_sqlite_vec,
    "faiss-lsh": build_faiss_lsh,
    "hnswlib": build_hnswlib,
    "usearch": build_usearch,
    "faiss-hnsw": build_faiss_hnsw,
    "faiss-ivf-flat": build_faiss_ivf_flat,
    "faiss-ivf-pq": build_faiss_ivf_pq,
}
