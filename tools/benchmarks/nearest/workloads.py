"""Vector indexes at other sizes and under writes, on synthetic embeddings."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

import lshdb
from tools.benchmarks.harness import (
    Targets,
    format_seconds,
    print_table,
    run_python,
    time_per_call,
)
from tools.benchmarks.nearest.comparison import load_lshdb_index
from tools.benchmarks.nearest.peers import create_exact_searcher
from tools.benchmarks.nearest.task import K, Task, Vectors

SIZES = ((100, 100), (2000, 100), (10_000, 100), (1_000_000, 100), (100, 1536), (50_000, 1536))
_QUERIES = 200
_LATENT = 48

_FIRST_RUN = """\
import sys, time
start = time.perf_counter()
import numpy as np
import lshdb

vectors = np.random.default_rng(0).standard_normal((50_000, 32))
with lshdb.open(sys.argv[1], create=True) as db:
    index = db.create_index("vectors", "cosine", dim=32)
    index.insert_many(range(40_000), vectors[:40_000])
    index.query(vectors[0])
    print(time.perf_counter() - start)
    index.insert_many(range(40_000, 50_000), vectors[40_000:])
    index.query(vectors[0])
    index.query(vectors[0], threshold=0.99)
    index.query_many(vectors[:1000], recall=1)
    print(time.perf_counter() - start)
"""


def draw_embeddings(count: int, dim: int) -> Vectors:
    """Unit vectors around a common direction, with a decaying spectrum and a little noise."""
    rng = np.random.default_rng(0)
    axes = rng.standard_normal((_LATENT, dim)) / np.sqrt(np.arange(1, _LATENT + 1))[:, None]
    vectors = rng.standard_normal((count, _LATENT), np.float32) @ axes.astype(np.float32)
    vectors += rng.standard_normal(dim, np.float32)
    vectors += rng.random((count, dim), np.float32) - np.float32(0.5)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def _time_writes(index: lshdb.Index, vectors: Vectors) -> list[float]:
    """The mean seconds of each committed write. Together they fill and flush the write buffer."""
    ids = itertools.count(len(index))
    old_ids = itertools.cycle(range(len(index)))

    def write_then_query(vector: Vectors) -> None:
        index.insert(next(ids), vector)
        index.query(vector)

    calls: list[Callable[[Vectors], None]] = [
        lambda vector: index.insert(next(ids), vector),
        lambda vector: index.upsert(next(old_ids), vector),
        write_then_query,
    ]
    return [time_per_call(1, call, list(vectors))[0] for call in calls]


def _measure_size(count: int, dim: int, args: argparse.Namespace) -> list[str]:
    vectors = draw_embeddings(count + _QUERIES, dim)
    task = Task("embeddings", "cosine", vectors[_QUERIES:], vectors[:_QUERIES])
    exact = create_exact_searcher(task)
    sample_count = 5 if count > 10_000 else _QUERIES
    peer = time_per_call(args.repeat, exact.query_one, list(task.queries[:sample_count]))[0]
    with load_lshdb_index(task, args.scratch, 1) as (index, load, _):
        query, hits = time_per_call(args.repeat, index.query, list(task.queries))
        recall = task.compute_recall(
            np.array([[hit.id for hit in query_hits] for query_hits in hits]).reshape(-1, K)
        )
        near_copies = partial(index.query, threshold=0.99)
        radius = time_per_call(args.repeat, near_copies, list(task.stored[:_QUERIES]))[0]
        times = [load, query, peer, radius, *_time_writes(index, task.queries)]
    return [f"{count:,} × {dim}", f"{recall:.3f}", *map(format_seconds, times)]


def measure_sizes(args: argparse.Namespace) -> None:
    sizes = [(min(count, args.limit or count), dim) for count, dim in SIZES]
    _measure_size(min(20_000, args.limit or 20_000), 32, args)  # Loads the kernels.
    header = ["items", "recall", "load", "top 10", "faiss exact", "cosine ≥ 0.99"]
    rows = [_measure_size(count, dim, args) for count, dim in sizes]
    print_table([*header, "insert", "upsert", "insert, then top 10"], rows)


def measure_first_run(args: argparse.Namespace, targets: Targets) -> None:
    own_cache = {"LSHDB_CACHE_DIR": str(args.scratch / "kernels")}
    runs = [
        run_python("-c", _FIRST_RUN, args.scratch / name, env=own_cache).stdout.split()
        for name in ("first.lsh", "later.lsh")
    ]
    first, later = np.array(runs, float)
    steps = "load 40,000 vectors and find the top 10", "also add more, and query by every plan"
    rows = zip(steps, map(format_seconds, first), map(format_seconds, later), strict=True)
    print_table(["process", "first ever", "later"], rows)
    targets.check_at_most("compiling every vector kernel", first[-1] - later[-1], 15, " s")
