"""The measurements on a large index. Each runs in a new process."""

import contextlib
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import psutil

import lshdb
from tools.benchmarks.harness import measure_disk_bytes, measure_peak_heap, time_call
from tools.benchmarks.scale.commands import run_command
from tools.benchmarks.scale.texts import iter_texts, make_queries, write_jsonl

type Figures = dict[str, float]

_SMALL_COMMIT_ITEMS = 1000


def load_kernels() -> None:
    with tempfile.TemporaryDirectory() as directory, lshdb.open(directory, create=True) as db:
        index = db.create_index("main", "text")
        for start in 0, 300:
            index.insert_many(range(start, start + 300), iter_texts(start, start + 300))
        index.delete(0)
        index.query_many(iter_texts(0, 20))


@contextlib.contextmanager
def _open_index(path: Path) -> Iterator[lshdb.Index]:
    with lshdb.open(path, create=True) as db:
        yield db.create_index("main", "text", exist_ok=True)


def _evict_from_page_cache(path: Path) -> None:
    """Drop a closed database from the page cache."""
    with (path / "data.mdb").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _measure_write(path: Path, size: int, action: Callable[[], object]) -> Figures:
    memory = psutil.Process().memory_info()
    seconds, growth = time_call(partial(measure_peak_heap, action))
    with _open_index(path) as index:
        if len(index) != size:
            raise RuntimeError(f"{len(index)} of {size} texts were stored")
    return {
        "time per insert": seconds / size,
        "peak heap": memory.rss - memory.shared + growth,
        "file": measure_disk_bytes(path),
    }


def measure_insert(path: Path, size: int) -> Figures:
    with _open_index(path) as index:
        return _measure_write(
            path, size, lambda: index.insert_many(range(size), iter_texts(0, size))
        )


def measure_load(path: Path, size: int) -> Figures:
    with _open_index(path) as index:
        figures = _measure_write(path, size, lambda: index.load(range(size), iter_texts(0, size)))
        return figures | _measure_warm_queries(index, size)


def measure_add(path: Path, size: int) -> Figures:
    write_jsonl(source := path.with_suffix(".jsonl"), size)
    os.sync()
    figures = _measure_write(path, size, partial(run_command, "add", path, source))
    source.unlink()
    return figures


def measure_grow(path: Path, size: int) -> Figures:
    times: list[float] = []

    def commit_all() -> None:
        stream = iter_texts(0, size)
        for start in range(0, size, _SMALL_COMMIT_ITEMS):
            batch = list(islice(stream, _SMALL_COMMIT_ITEMS))
            ids = range(start, start + len(batch))
            times.append(time_call(partial(index.insert_many, ids, batch))[0])

    with _open_index(path) as index:
        return (
            _measure_write(path, size, commit_all)
            | _summarize_commits(times)
            | _measure_warm_queries(index, size)
        )


def _summarize_commits(times: list[float]) -> Figures:
    return {"median commit": statistics.median(times), "longest commit": max(times)}


def _time_queries(index: lshdb.Index, size: int, count: int, seed: int) -> float:
    expected_ids, values = make_queries(size, count, seed)
    seconds, hit_ids = time_call(
        lambda: [[hit.id for hit in index.query(value)] for value in values]
    )
    if sum(ids == [id] for ids, id in zip(hit_ids, expected_ids, strict=True)) < 0.98 * count:
        raise RuntimeError("the queries did not find their texts")
    return seconds / count


def _measure_start(path: Path, size: int) -> Figures:
    open_seconds, db = time_call(partial(lshdb.open, path, readonly=True))
    with db:
        [value] = make_queries(size, 1, 0)[1]
        first_seconds = time_call(lambda: db["main"].query(value))[0]
        early_seconds = _time_queries(db["main"], size, 1000, 1)
    return {
        "opening": open_seconds,
        "first query": first_seconds,
        "each of the next 1,000": early_seconds,
    }


def _measure_warm_queries(index: lshdb.Index, size: int) -> Figures:
    index.query_many(make_queries(size, size // 50, 2)[1])  # Touches nearly every block.
    single = min(_time_queries(index, size, 10_000, seed) for seed in (3, 4, 5))
    batches = [make_queries(size, 20_000, seed)[1] for seed in (6, 7, 8)]
    batch = min(time_call(partial(index.query_many, values))[0] / len(values) for values in batches)
    segments = len(index.stats()["segments"])
    return {"segments": segments, "time per query": single, "in a batch": batch}


def measure_query(path: Path, size: int) -> Figures:
    with _open_index(path) as index:
        steady = _measure_warm_queries(index, size)
    starts = [_measure_start(path, size) for _ in range(3)]
    return {name: min(figures[name] for figures in starts) for name in starts[0]} | steady


def measure_cold(path: Path, size: int) -> Figures:
    _evict_from_page_cache(path)
    initial_bytes = psutil.Process().io_counters().read_bytes
    figures = _measure_start(path, size)
    return figures | {"read for them": psutil.Process().io_counters().read_bytes - initial_bytes}


def measure_rewrite(path: Path, size: int) -> Figures:
    """Delete a third of the items; time single commits from a cold cache until merging ends."""
    with _open_index(path) as index:
        index.delete_many(range(0, size, 3))
    _evict_from_page_cache(path)
    times: list[float] = []
    with _open_index(path) as index:
        for id, text in enumerate(iter_texts(size, 2 * size), size):
            times.append(time_call(partial(index.insert, id, text))[0])
            if not index.stats()["merging"]:
                break
    return _summarize_commits(times) | {"file": measure_disk_bytes(path)}
