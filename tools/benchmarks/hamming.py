"""Search bit codes by radius and for the top 10, against faiss's exact scan and its hash tables.

A data set is named by its shape and its bits. "uniform" codes are random, and "skewed" ones are
the signs of clustered vectors of few dimensions, whose bits are correlated as perceptual hashes'
are. In both, a quarter of the codes are near copies of others. Queries are near copies of stored
codes. lshdb has its defaults. IndexBinaryMultiHash has, for each task, the fastest of several
shapes, each flipping as few bits as reach a measured recall of 0.99. Single queries run on one
thread, and batches on all cores.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

import lshdb
from tools.benchmarks.harness import (
    Targets,
    format_bytes,
    format_seconds,
    measure_disk_bytes,
    print_heading,
    print_table,
    reset_path,
    time_best_of,
    time_call,
    time_per_call,
)

DATA_SETS = ("uniform-64", "uniform-256", "skewed-64", "skewed-256")

QUERIES = 1000
RECALL = 0.99
RADII = {64: (4, 10), 256: (16, 32)}
# (tables, bits in each)
MULTI_HASH_SHAPES = {64: ((3, 21), (4, 16)), 256: ((6, 24), (12, 21), (16, 16))}
# About how long one timing of a peer may take; a slow one answers fewer queries.
MAX_TIMING_SECONDS = 0.15

Codes = NDArray[np.uint8]
Distances = list[NDArray[Any]]


class QueryParameters(NamedTuple):
    k: int | None = None
    threshold: int | None = None

    def __str__(self) -> str:
        return f"top {self.k}" if self.k else f"radius {self.threshold}"


class Measurement(NamedTuple):
    """Seconds for each query."""

    single: float
    batch: float
    recall: float


def make_near_copies(rng: np.random.Generator, codes: Codes) -> Codes:
    """Flip up to an eighth of the bits of each code."""
    copies, bits = codes.copy(), 8 * codes.shape[1]
    flips = rng.integers(bits // 8 + 1, size=len(codes))
    for flip in range(bits // 8):
        rows = np.flatnonzero(flips > flip)
        bit_indices = rng.integers(bits, size=len(rows))
        copies[rows, bit_indices // 8] ^= (1 << bit_indices % 8).astype(np.uint8)
    return copies


def make_codes(name: str, count: int) -> tuple[Codes, Codes]:
    """The codes to store, and the queries."""
    shape, bits = name.split("-")[0], int(name.split("-")[1])
    rng, originals = np.random.default_rng(0), count - count // 4
    if shape == "uniform":
        codes = rng.integers(256, size=(originals, bits // 8), dtype=np.uint8)
    else:
        centres = rng.standard_normal((1000, bits // 2), np.float32)
        points = centres[rng.integers(1000, size=originals)]
        points += rng.standard_normal(points.shape, np.float32) + 0.3
        codes = np.packbits(points @ rng.standard_normal((bits // 2, bits), np.float32) > 0, axis=1)
    copies = make_near_copies(rng, codes[rng.integers(originals, size=count // 4)])
    codes = rng.permutation(np.concatenate([codes, copies]))
    return codes, make_near_copies(rng, codes[rng.integers(count, size=QUERIES)])


def query_faiss(index: Any, parameters: QueryParameters, queries: Codes) -> Any:
    if parameters.threshold is None:
        return index.search(queries, parameters.k)
    return index.range_search(queries, parameters.threshold + 1)  # Its radius is exclusive.


def get_faiss_distances(index: Any, parameters: QueryParameters, queries: Codes) -> Distances:
    result = query_faiss(index, parameters, queries)
    return (
        list(result[0]) if parameters.k else np.split(result[1], result[0][1:-1].astype(np.int64))
    )


def compute_recall(results: Distances, truth: Distances) -> float:
    """Count any item as near as the last expected match, because the order of ties is arbitrary."""
    pairs = list(zip(results, truth, strict=False))
    hits = sum(int((distances <= expected.max(initial=-1)).sum()) for distances, expected in pairs)
    return hits / max(1, sum(len(expected) for _, expected in pairs))


def time_faiss(
    index: Any, parameters: QueryParameters, queries: Codes, truth: Distances, repeat: int
) -> Measurement:
    run_query = partial(query_faiss, index, parameters)
    queries = queries[
        : max(64, int(MAX_TIMING_SECONDS / time_call(lambda: run_query(queries[:8]))[0] * 8))
    ]
    faiss.omp_set_num_threads(1)
    single, _ = time_per_call(repeat, run_query, list(queries[:, None]))
    faiss.omp_set_num_threads(os.cpu_count())
    batch, _ = time_best_of(repeat, lambda: run_query(queries))
    return Measurement(
        single,
        batch / len(queries),
        compute_recall(get_faiss_distances(index, parameters, queries), truth),
    )


def set_flips(
    index: Any, parameters: QueryParameters, queries: Codes, truth: Distances, scan: float
) -> bool:
    """Raise `nflip` until `RECALL` is reached; return False if that is far slower than a scan."""
    for index.nflip in range(8):
        if time_call(lambda: query_faiss(index, parameters, queries[:4]))[0] > 4 * 3 * scan:
            return False
        if compute_recall(get_faiss_distances(index, parameters, queries[:100]), truth) >= RECALL:
            return True
    return False


def time_lshdb(
    index: lshdb.Index, parameters: QueryParameters, queries: Codes, truth: Distances, repeat: int
) -> Measurement:
    run_query: Callable[[bytes], object] = partial(
        index.query, k=parameters.k, threshold=parameters.threshold
    )
    results = index.query_many(queries, *parameters, arrays=True)
    single, _ = time_per_call(repeat, run_query, [query.tobytes() for query in queries], 1)
    batch, _ = time_best_of(repeat, lambda: index.query_many(queries, *parameters, arrays=True))
    return Measurement(
        single,
        batch / len(queries),
        compute_recall(np.split(results.scores, results.starts[1:-1]), truth),
    )


def compare_with_faiss(name: str, args: argparse.Namespace, targets: Targets) -> None:
    codes, queries = make_codes(name, args.limit or 1_000_000)
    bits, path = 8 * codes.shape[1], reset_path(args.scratch, "codes.lsh")
    tasks = [
        *(QueryParameters(threshold=radius) for radius in RADII[bits]),
        QueryParameters(k=1),
        QueryParameters(k=10),
    ]
    flat = faiss.IndexBinaryFlat(bits)
    flat.add(codes)
    truths = {parameters: get_faiss_distances(flat, parameters, queries) for parameters in tasks}
    scans = {
        parameters: time_faiss(flat, parameters, queries, truths[parameters], args.repeat)
        for parameters in tasks
    }

    multi_hash_measurements: dict[QueryParameters, list[Measurement]] = {
        parameters: [] for parameters in tasks
    }
    builds = []
    for shape in MULTI_HASH_SHAPES[bits]:
        tables = faiss.IndexBinaryMultiHash(bits, *shape)
        builds.append(time_call(partial(tables.add, codes))[0])
        for parameters, truth in truths.items():
            if set_flips(tables, parameters, queries, truth, scans[parameters].single):
                multi_hash_measurements[parameters].append(
                    time_faiss(tables, parameters, queries, truth, args.repeat)
                )

    rows = []
    with lshdb.open(path, create=True) as db:
        db.create_index("warm", "hamming", bits=bits).insert_many(range(1000), codes[:1000])
        index = db.create_index("codes", "hamming", bits=bits)
        build, _ = time_call(lambda: index.insert_many(range(len(codes)), codes))
        for parameters, truth in truths.items():
            measurement = time_lshdb(index, parameters, queries, truth, args.repeat)
            for field, mode in enumerate(("single", "batch")):
                table = min(
                    (speed[field] for speed in multi_hash_measurements[parameters]), default=np.inf
                )
                ratio = min(scans[parameters][field], table) / measurement[field]
                targets.check_at_least(f"{name}, {parameters}, {mode}", ratio, 2)
                times = measurement[field], scans[parameters][field], table
                cells = [format_seconds(t) if t < np.inf else "slower than flat" for t in times]
                hits = f"{np.mean(list(map(len, truth))):.1f}"
                rows.append(
                    [parameters, hits, mode, f"{measurement.recall:.3f}", *cells, f"{ratio:.1f}x"]
                )
    print_heading(f"{name}: {len(codes):,} codes")
    size = format_bytes(measure_disk_bytes(path))
    print(
        f"\nlshdb loads them in {format_seconds(build)} and takes {size}; "
        f"the fastest MultiHash to build takes {format_seconds(min(builds))}."
    )
    print_table(["task", "hits", "calls", "recall", "lshdb", "Flat", "MultiHash", "ratio"], rows)


def run(args: argparse.Namespace) -> None:
    targets = Targets()
    for name in args.names:
        compare_with_faiss(name, args, targets)
    print_heading("Targets")
    targets.print_results()
