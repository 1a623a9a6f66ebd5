"""Open an index and run one query, in a process that has its kernels loaded."""

import argparse
import statistics
from pathlib import Path

import lshdb
from tools.benchmarks.harness import Targets, format_bytes, format_seconds, print_table, time_call
from tools.benchmarks.nearest.comparison import load_lshdb_index
from tools.benchmarks.nearest.task import Task, Vectors
from tools.benchmarks.nearest.workloads import draw_embeddings

_SIZES = (10_000, 100_000, 1_000_000)
_QUERIES = 20


def _time_open_and_queries(path: Path, query: Vectors) -> tuple[float, float, float]:
    """The seconds to open, to run a query, and to run it again."""
    open_seconds, db = time_call(lambda: lshdb.open(path))
    with db:
        first, repeated = (time_call(lambda: db["vectors"].query(query))[0] for _ in range(2))
    return open_seconds, first, repeated


def measure_open_time(args: argparse.Namespace, targets: Targets) -> None:
    rows, totals = [], []
    for count in (min(size, args.limit or size) for size in _SIZES):
        vectors = draw_embeddings(count + _QUERIES, 100)
        task = Task("embeddings", "cosine", vectors[_QUERIES:], vectors[:_QUERIES])
        with load_lshdb_index(task, args.scratch, 1, family="learned") as (_, load, size):
            [path] = args.scratch.glob("vectors.*")
        trials = [_time_open_and_queries(path, query) for query in task.queries]
        medians = [statistics.median(column) for column in zip(*trials, strict=True)]
        totals.append(medians[0] + medians[1])
        rows.append([f"{count:,}", format_bytes(size), *map(format_seconds, (load, *medians))])
    print_table(["items", "on disk", "load", "open", "first query", "the same again"], rows)
    targets.check_at_most(
        "open and first query, largest against smallest", totals[-1] / totals[0], 2
    )
