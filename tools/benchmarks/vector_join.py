"""Find the duplicates among many vectors, against a self-search of a faiss IVF index.

measures:
  metrics  `pairs` of the same unit GloVe vectors, under cosine and under the Euclidean distance
  faiss    `duplicates` of clustered synthetic embeddings, a tenth of which are near copies. Recall
           is the share of those copies that is found. faiss's time includes training and adding
"""

import argparse
import math

import numpy as np

import lshdb
from tools.benchmarks.harness import (
    Targets,
    add_choices,
    format_seconds,
    print_heading,
    print_table,
    reset_path,
    time_best_of,
    time_call,
)
from tools.benchmarks.nearest.task import Vectors, load_task

_COSINE = 0.95
_GLOVE_ROWS = 80_000
_DIM, _CLUSTER_COUNT, _CHUNK_ROWS = 128, 1000, 50_000
_RECALLS, _PROBE_COUNTS = (0.5, 0.9), (1, 2, 4, 8)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, "--measures", ["metrics", "faiss"])
    parser.add_argument("--rows", type=int, default=1_000_000, help="the number of embeddings")


def _normalise_rows(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def _draw_embeddings(row_count: int) -> Vectors:
    """The last tenth are copies of the first, at cosines spread evenly above `_COSINE`."""
    rng, copy_count = np.random.default_rng(0), row_count // 10
    centres = rng.standard_normal((_CLUSTER_COUNT, _DIM), np.float32)
    vectors = rng.standard_normal((row_count, _DIM), np.float32)
    for chunk in np.split(vectors, range(_CHUNK_ROWS, row_count, _CHUNK_ROWS)):
        chunk[:] = _normalise_rows(chunk + centres[rng.integers(_CLUSTER_COUNT, size=len(chunk))])
    originals, offsets = vectors[:copy_count], rng.standard_normal((copy_count, _DIM), np.float32)
    offsets = _normalise_rows(offsets - originals * (originals * offsets).sum(1, keepdims=True))
    cosines = rng.uniform(_COSINE + 1e-5, 1, (copy_count, 1))
    vectors[-copy_count:] = cosines * originals + np.sqrt(1 - cosines**2) * offsets
    return vectors


def _create_index(db: lshdb.Database, kind: str, vectors: Vectors) -> lshdb.Index:
    index = db.create_index(f"{kind}-{len(vectors)}", kind, dim=vectors.shape[1])
    index.insert_many(range(len(vectors)), vectors)
    return index


def _compare_metrics(db: lshdb.Database, args: argparse.Namespace, targets: Targets) -> None:
    vectors, rows, times = load_task(args.data, "glove100", _GLOVE_ROWS + 1000).stored, [], []
    for kind, threshold in ("cosine", _COSINE), ("euclidean", math.sqrt(2 - 2 * _COSINE)):
        index = _create_index(db, kind, vectors)
        seconds, pairs = time_best_of(args.repeat, lambda: list(index.pairs(threshold)))  # noqa: B023
        rows.append([kind, f"{len(pairs):,}", format_seconds(seconds)])
        times.append(seconds)
    print_table([f"{len(vectors):,} rows", "pairs", "time"], rows)
    targets.check_at_most("Euclidean pairs, time against cosine", times[1] / times[0], 1.5)


def _compare_with_faiss(db: lshdb.Database, args: argparse.Namespace, targets: Targets) -> None:
    import faiss

    vectors, copy_count = _draw_embeddings(args.rows), args.rows // 10
    list(_create_index(db, "cosine", vectors[:10_000]).duplicates(_COSINE))  # Loads the kernels.
    load_seconds, index = time_call(lambda: _create_index(db, "cosine", vectors))
    rows, results = [], []
    for recall in _RECALLS:
        seconds, duplicates = time_call(lambda: list(index.duplicates(_COSINE, recall=recall)))  # noqa: B023
        results.append((len(duplicates) / copy_count, load_seconds + seconds))
        rows.append([f"lshdb, recall={recall}", results[-1][0], load_seconds, seconds])

    list_count = round(2 * math.sqrt(args.rows))
    ivf = faiss.index_factory(_DIM, f"IVF{list_count},Flat", faiss.METRIC_INNER_PRODUCT)
    sample = vectors[:: max(1, args.rows // (40 * list_count))]
    build_seconds = time_call(lambda: (ivf.train(sample), ivf.add(vectors)))[0]
    lshdb_recall, lshdb_seconds = results[-1]
    for ivf.nprobe in _PROBE_COUNTS:
        seconds, (starts, _, _) = time_call(lambda: ivf.range_search(vectors, _COSINE))
        found_fraction = float(np.mean(np.diff(starts)[-copy_count:] > 1))
        rows.append([f"faiss, nprobe={ivf.nprobe}", found_fraction, build_seconds, seconds])
        if found_fraction >= lshdb_recall:
            break
    print_table(
        [f"{args.rows:,} × {_DIM}", "recall", "build", "join"],
        ([name, f"{recall:.3f}", *map(format_seconds, times)] for name, recall, *times in rows),  # type: ignore[arg-type]
    )
    ratio = (build_seconds + seconds) / lshdb_seconds
    targets.check_at_least("load and duplicates, against faiss at that recall or more", ratio, 2)


def run(args: argparse.Namespace) -> None:
    targets = Targets()
    with lshdb.open(reset_path(args.scratch, "join.lsh"), create=True) as db:
        if "metrics" in args.measures:
            _compare_metrics(db, args, targets)
        if "faiss" in args.measures:
            _compare_with_faiss(db, args, targets)
    print_heading("Targets")
    targets.print_results()
