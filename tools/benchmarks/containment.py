"""Find the sets that hold 80% of a query, against datasketch's MinHashLSHEnsemble.

"columns" is synthetic: sets of 10 to 100,000 tokens, with sizes and tokens drawn from power laws,
like the columns of many tables. "linux" is the distinct words of evenly spaced source files. A
query is a random part of a stored set, of any size from 10 up, with a tenth of its tokens replaced.
datasketch has its defaults (128 hashes, 16 partitions) and gets its tokens as bytes, encoded
beforehand; its constructor, which searches for parameters, is not timed.
"""

import argparse
import re
from typing import Any

import numpy as np
from datasketch import MinHash, MinHashLSHEnsemble

import lshdb
from tools.benchmarks.harness import (
    Targets,
    format_bytes,
    load_corpus,
    measure_disk_bytes,
    print_heading,
    reset_path,
    time_best_of,
    time_call,
    time_per_call,
)
from tools.benchmarks.harness.peer_comparison import LibraryResult, print_peer_comparison

DATA_SETS = ("columns", "linux")

SET_COUNT = 10_000
MIN_SET_SIZE, MAX_SET_SIZE = 10, 100_000
QUERY_COUNT = 500
THRESHOLD = 0.8

type Sets = list[list[str]]


def make_columns(rng: np.random.Generator, count: int) -> Sets:
    """Each set draws from one of 100 domains, whose first tokens are the commonest."""
    sizes = rng.uniform(MAX_SET_SIZE**-0.5, MIN_SET_SIZE**-0.5, count) ** -2
    columns = []
    for size in sizes.astype(int).tolist():
        tokens = np.unique((1e7 ** rng.random(3 * size)).astype(np.int64))
        domain = rng.integers(100)
        columns.append([f"{domain}:{token}" for token in rng.permutation(tokens)[:size].tolist()])
    return columns


def load_sets(name: str, args: argparse.Namespace, rng: np.random.Generator) -> Sets:
    count = args.limit or SET_COUNT
    if name == "columns":
        return make_columns(rng, count)
    texts = load_corpus(args.data, name).values
    words = (dict.fromkeys(re.findall(r"\w+", text)) for text in texts[:: -(-len(texts) // count)])
    return [list(distinct) for distinct in words if len(distinct) >= MIN_SET_SIZE]


def make_queries(rng: np.random.Generator, sets: Sets) -> Sets:
    queries = []
    for source in rng.integers(len(sets), size=QUERY_COUNT):
        tokens = sets[source]
        size = int(MIN_SET_SIZE * (len(tokens) / MIN_SET_SIZE) ** rng.random())
        query = [tokens[number] for number in rng.choice(len(tokens), size, replace=False)]
        query[: size // 10] = [f"absent {number}" for number in range(size // 10)]
        queries.append(query)
    return queries


def compute_true_matches(sets: Sets, queries: Sets) -> list[set[int]]:
    posting_lists: dict[str, list[int]] = {token: [] for query in queries for token in query}
    for id, tokens in enumerate(sets):
        for token in posting_lists.keys() & tokens:
            posting_lists[token].append(id)
    scores = (
        np.bincount([id for t in query for id in posting_lists[t]]) / len(query)
        for query in queries
    )
    return [set(np.flatnonzero(score >= THRESHOLD).tolist()) for score in scores]


def run_datasketch(sets: Sets, queries: Sets) -> LibraryResult:
    stored, encoded_queries = (
        [list(map(str.encode, s)) for s in group] for group in (sets, queries)
    )
    index, empty_signature = MinHashLSHEnsemble(THRESHOLD), MinHash()

    def make_signature(tokens: list[bytes]) -> Any:
        signature = empty_signature.copy()
        signature.update_batch(tokens)
        return signature

    build, _ = time_call(
        lambda: index.index([(id, make_signature(s), len(s)) for id, s in enumerate(stored)])
    )
    single, results = time_per_call(
        2, lambda s: list(index.query(make_signature(s), len(s))), encoded_queries
    )
    return LibraryResult("MinHashLSHEnsemble", build, single, single, results)


def run_lshdb(sets: Sets, queries: Sets, args: argparse.Namespace) -> tuple[LibraryResult, int]:
    def build_index() -> None:
        with lshdb.open(path, create=True) as db:
            index = db.create_index("sets", "set", threshold=THRESHOLD, containment=True)
            index.insert_many(range(len(sets)), sets)

    path = args.scratch / "sets.lsh"
    seconds, _ = time_best_of(
        args.repeat + 1, build_index, prepare=lambda: reset_path(args.scratch, path.name)
    )
    with lshdb.open(path) as db:
        index = db["sets"]
        index.query_many(queries, measure="containment")  # Loads the kernels.
        single, results = time_per_call(
            args.repeat, lambda query: index.query(query, measure="containment"), queries
        )
        batch, _ = time_best_of(
            args.repeat, lambda: index.query_many(queries, measure="containment")
        )
    hit_ids = [[hit.id for hit in hits] for hits in results]
    result = LibraryResult("lshdb", seconds, single, batch / len(queries), hit_ids)
    return result, measure_disk_bytes(path)


def run(args: argparse.Namespace) -> None:
    targets = Targets()
    for name in args.names:
        rng = np.random.default_rng(0)
        sets = load_sets(name, args, rng)
        queries, sizes = make_queries(rng, sets), list(map(len, sets))
        lshdb_result, size = run_lshdb(sets, queries, args)
        results = [lshdb_result, run_datasketch(sets, queries)]
        print_heading(f"{name}: {len(sets):,} sets of {min(sizes)} to {max(sizes):,} tokens")
        print(f"\nlshdb's file takes {format_bytes(size)} for {sum(sizes):,} tokens.")
        print_peer_comparison(name, results, compute_true_matches(sets, queries), targets, 10)
    print_heading("Targets")
    targets.print_results()
