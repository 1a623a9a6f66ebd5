"""Compare the default query plan with lshdb's own exact search, for every kind.

Each case is an index with default options. It is queried at several thresholds and batch sizes,
once at the default recall and once with recall=1. A ratio above 1 means that the planner chose a
slower plan than the exact search. Queries are stored values; a batch size of 1 calls `query`.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import lshdb
from tools.benchmarks.harness import (
    Targets,
    format_seconds,
    load_corpus,
    load_vectors,
    print_heading,
    print_table,
    time_call,
)

MAX_RATIO = 1.3
BATCH_SIZES = (1, 4, 32, 256)
DEFAULT_ITEM_COUNT = 10_000
# Small batches are repeated with other queries until this many have run.
MIN_QUERY_COUNT = 4
JACCARD_THRESHOLDS = (0.15, 0.3, 0.5, 0.8)

type Loader = Callable[[argparse.Namespace], Any]


class Case(NamedTuple):
    """A threshold of None is a top-k search. With `sizes_tables`, each has an index of its own."""

    kind: str
    load_values: Loader
    options: dict[str, Any]
    thresholds: Sequence[float | None]
    sizes_tables: bool = False


def load_values(name: str, args: argparse.Namespace) -> list[Any]:
    return load_corpus(args.data, name, args.limit or DEFAULT_ITEM_COUNT).values


def load_word_counts(args: argparse.Namespace) -> list[Counter[str]]:
    return [Counter(text.lower().split()) for text in load_values("gcide", args)]


def load_glove(args: argparse.Namespace) -> Any:
    return load_vectors(args.data, "glove100", args.limit or DEFAULT_ITEM_COUNT)


def load_sign_codes(args: argparse.Namespace) -> Any:
    return np.packbits(load_glove(args)[:, :64] > 0, axis=1)


load_gcide, load_depends = partial(load_values, "gcide"), partial(load_values, "debian-depends")
CASES = {
    "words": Case("text", load_gcide, {}, JACCARD_THRESHOLDS),
    "chars": Case("text", load_gcide, {"shingle": "char:4"}, JACCARD_THRESHOLDS),
    "chars-sized": Case("text", load_gcide, {"shingle": "char:4"}, (0.15, 0.3, 0.5), True),
    "sets": Case("set", load_depends, {}, JACCARD_THRESHOLDS),
    "sets-sized": Case("set", load_depends, {}, (0.15, 0.3, 0.5), True),
    "weighted": Case("weighted", load_word_counts, {}, JACCARD_THRESHOLDS),
    "weighted-sized": Case("weighted", load_word_counts, {}, (0.15, 0.3, 0.5), True),
    "simhash": Case("cosine", load_glove, {"dim": 100}, (None, 0.4, 0.6, 0.9)),
    "pstable": Case("euclidean", load_glove, {"dim": 100}, (None, 1.0, 2.0, 3.0)),
    "learned": Case("cosine", load_glove, {"dim": 100, "family": "learned"}, (None, 0.4, 0.6, 0.9)),
    "dot": Case("dot", load_glove, {"dim": 100}, (None,)),
    "hamming": Case("hamming", load_sign_codes, {"bits": 64}, (None, 3, 10, 16)),
}
DATA_SETS = tuple(CASES)


def run_batches(index: lshdb.Index, queries: Any, batch_size: int, **parameters: Any) -> None:
    """Batches return arrays, so that creating hit objects does not hide the search's cost."""
    for start in range(0, len(queries), batch_size):
        if batch_size == 1:
            index.query(queries[start], **parameters)
        else:
            index.query_many(queries[start : start + batch_size], arrays=True, **parameters)


def compare_plans(
    index: lshdb.Index, values: Any, threshold: float | None, batch_size: int, repeat: int
) -> tuple[float, float]:
    """Return the seconds per query of the default plan and of the exact search."""
    query_count = max(batch_size, MIN_QUERY_COUNT)
    queries = values[:: len(values) // query_count][:query_count]
    run_queries = partial(run_batches, index, queries, batch_size, threshold=threshold)
    # The two alternate, because the machine's speed drifts. The minimum omits compilation.
    rounds = [
        [time_call(partial(run_queries, recall=recall))[0] for recall in (None, 1)]
        for _ in range(max(repeat, 2))
    ]
    default_seconds, exact_seconds = np.min(rounds, axis=0) / query_count
    return default_seconds, exact_seconds


def run(args: argparse.Namespace) -> None:
    targets = Targets()
    for name in args.names:
        case, rows, ratios = CASES[name], [], []
        values = case.load_values(args)
        with lshdb.open(args.scratch / name, create=True) as db:
            for threshold in case.thresholds:
                options = case.options | ({"threshold": threshold} if case.sizes_tables else {})
                index = db.create_index(str(options), case.kind, exist_ok=True, **options)
                if not len(index):
                    index.insert_many(range(len(values)), values)
                timings = [
                    compare_plans(index, values, threshold, batch_size, args.repeat)
                    for batch_size in BATCH_SIZES
                ]
                ratios += [default / exact for default, exact in timings]
                cells = [f"{format_seconds(d)}; {d / exact:.2f}" for d, exact in timings]
                rows.append([threshold or "top 10", *cells])
        print_heading(f"{name}: {len(values):,} items; time per query, and over the exact search's")
        print_table(["threshold", *(f"batch of {size}" for size in BATCH_SIZES)], rows)
        targets.check_at_most(f"{name}: the worst ratio", max(ratios), MAX_RATIO)
    print_heading("Targets")
    targets.print_results()
