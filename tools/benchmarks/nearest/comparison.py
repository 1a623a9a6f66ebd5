"""Load lshdb as one of the compared libraries, measure their curves, and print a table."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import lshdb
from tools.benchmarks.harness import (
    format_bytes,
    format_rate,
    format_seconds,
    measure_disk_bytes,
    print_table,
    reset_path,
    time_best_of,
)
from tools.benchmarks.nearest.curves import (
    MODES,
    RECALLS,
    BuiltIndex,
    Curve,
    Searcher,
    interpolate_rate,
    measure_curve,
)
from tools.benchmarks.nearest.task import Task, Vectors


@dataclass(frozen=True)
class Result:
    seconds: float
    disk_bytes: int | None
    curves: list[Curve]

    def get_rate(self, mode: str, recall: float) -> float | None:
        return interpolate_rate(self.curves, mode, recall)


def create_lshdb_searcher(index: lshdb.Index, k: int, recall: float) -> Searcher:
    def query_batch(queries: Vectors) -> Any:
        return index.query_many(queries, k, recall=recall, arrays=True).ids.reshape(-1, k)

    return Searcher(f"recall={recall}", partial(index.query, k=k, recall=recall), query_batch)


@contextmanager
def load_lshdb_index(
    task: Task, scratch: Path, repeat: int, **options: Any
) -> Iterator[tuple[lshdb.Index, float, int]]:
    """An index of the task's vectors, the least seconds of a committed load, and its disk bytes."""
    path = scratch / "vectors.lsh"

    def load() -> None:
        with lshdb.open(path, create=True) as db:
            index = db.create_index("vectors", task.kind, dim=task.dim, **options)
            index.insert_many(range(len(task.stored)), task.stored)

    seconds = time_best_of(repeat, load, prepare=lambda: reset_path(scratch, path.name))[0]
    with lshdb.open(path) as db:
        yield db["vectors"], seconds, measure_disk_bytes(path)


def wrap_lshdb_index(
    task: Task, loaded: tuple[lshdb.Index, float, int], recalls: Sequence[float]
) -> BuiltIndex:
    """Return the result of `load_lshdb_index` with a sweep over the requested `recalls`."""
    index, seconds, disk_bytes = loaded
    sweep = [create_lshdb_searcher(index, task.k, recall) for recall in recalls]
    return BuiltIndex(seconds, [sweep], disk_bytes)


def measure_index(task: Task, built: BuiltIndex, repeat: int) -> Result:
    return Result(
        built.seconds, built.disk_bytes, [measure_curve(task, s, repeat) for s in built.sweeps]
    )


def print_results(results: Mapping[str, Result]) -> None:
    """Print each library's throughput at equal measured recall."""
    columns = [(mode, recall) for mode in MODES for recall in RECALLS]
    rows = []
    for name, result in results.items():
        rates = [result.get_rate(*column) for column in columns]
        size = format_bytes(result.disk_bytes) if result.disk_bytes else "in memory"
        cells = [format_rate(rate) if rate else "–" for rate in rates]
        rows.append([name, format_seconds(result.seconds), size, *cells])
    print_table(["", "build", "on disk", *(f"{mode}, {r}" for mode, r in columns)], rows)
