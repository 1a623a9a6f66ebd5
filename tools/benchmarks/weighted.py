"""Index and query weighted sets, against datasketch's WeightedMinHash with its MinHashLSH.

"gcide" is the TF-IDF weights of each text's words, among the 10,000 commonest, since datasketch
keeps random numbers for every possible token. "fashion-mnist" takes each image's pixels as weights.
Both libraries get the same sparse matrix, threshold 0.8 and the same rows and tables; datasketch
hashes with `minhash_many`, its faster method. Queries are stored rows with every weight changed by
up to 40%. datasketch returns candidates without scores, so its wrong hits are counted too.
"""

import argparse
import re
from collections import Counter
from typing import Any

import numpy as np
from datasketch import MinHashLSH, WeightedMinHashGenerator
from scipy import sparse

import lshdb
from tools.benchmarks.harness import (
    Targets,
    load_corpus,
    load_vectors,
    print_heading,
    reset_path,
    time_best_of,
    time_call,
    time_per_call,
)
from tools.benchmarks.harness.peer_comparison import LibraryResult, print_peer_comparison

DATA_SETS = ("gcide", "fashion-mnist")

ROW_COUNTS = {"gcide": 30_000, "fashion-mnist": 10_000}
VOCABULARY_SIZE = 10_000
QUERY_COUNT = 1000
THRESHOLD = 0.8
# datasketch builds arrays of (hashes × weights) for a call, and is fastest when they are small.
PEER_CHUNK_WEIGHTS = 20_000


def compute_tf_idf(texts: list[str]) -> Any:
    counts = [Counter(re.findall(r"\w+", text.casefold())) for text in texts]
    common = Counter(word for count in counts for word in count).most_common(VOCABULARY_SIZE)
    columns = {
        word: (n, np.log(1 + len(texts) / document_count))
        for n, (word, document_count) in enumerate(common)
    }
    entries = [
        (row, columns[word][0], occurrences * columns[word][1])
        for row, count in enumerate(counts)
        for word, occurrences in count.items()
        if word in columns
    ]
    rows, tokens, weights = zip(*entries, strict=True)
    matrix = sparse.csr_matrix((weights, (rows, tokens)))
    return matrix[np.diff(matrix.indptr) > 0]


def load_matrix(name: str, args: argparse.Namespace) -> Any:
    limit = args.limit or ROW_COUNTS[name]
    if name == "gcide":
        return compute_tf_idf(load_corpus(args.data, name, limit).values)
    return sparse.csr_matrix(load_vectors(args.data, name, limit), dtype=np.float64)


def compute_true_matches(matrix: Any, queries: Any) -> list[set[int]]:
    totals, columns = np.asarray(matrix.sum(axis=1)).ravel(), matrix.tocsc()
    truth = []
    for query in queries:
        shared = columns[:, query.indices]
        minima = np.minimum(shared.data, np.repeat(query.data, np.diff(shared.indptr)))
        common = np.bincount(shared.indices, minima, len(totals))
        scores = common / (totals + query.sum() - common)
        truth.append(set(np.flatnonzero(scores >= THRESHOLD).tolist()))
    return truth


def run_datasketch(matrix: Any, queries: Any, spec: lshdb.Spec) -> LibraryResult:
    hashes = (spec.rows or 0) * (spec.tables or 0)
    generator = WeightedMinHashGenerator(matrix.shape[1], hashes)
    index = MinHashLSH(num_perm=hashes, params=(spec.tables, spec.rows))
    step = max(1, PEER_CHUNK_WEIGHTS * matrix.shape[0] // matrix.nnz)

    def make_signatures(rows: Any) -> Any:
        for start in range(0, rows.shape[0], step):
            yield from generator.minhash_many(rows[start : start + step])

    def build_index() -> None:
        with index.insertion_session() as session:
            for id, signature in enumerate(make_signatures(matrix)):
                session.insert(id, signature, check_duplication=False)

    seconds, _ = time_call(build_index)
    single, hit_ids = time_per_call(
        1, lambda row: index.query(generator.minhash_many(row)[0]), list(queries)
    )
    batch, _ = time_call(lambda: list(map(index.query, make_signatures(queries))))
    return LibraryResult("datasketch", seconds, single, batch / QUERY_COUNT, hit_ids)


def convert_to_mappings(matrix: Any) -> list[dict[int, float]]:
    return [dict(zip(row.indices.tolist(), row.data.tolist(), strict=True)) for row in matrix]


def run_lshdb(
    label: str, values: Any, queries: Any, args: argparse.Namespace
) -> tuple[LibraryResult, lshdb.Spec]:
    ids = range(len(values) if isinstance(values, list) else values.shape[0])
    with lshdb.open(reset_path(args.scratch, "weighted.lsh"), create=True) as db:

        def build_index() -> lshdb.Index:
            index = db.create_index(str(len(list(db))), "weighted", threshold=THRESHOLD)
            index.insert_many(ids, values)
            return index

        build_index().query_many(queries)  # Loads the kernels.
        seconds, index = time_best_of(args.repeat, build_index)
        single, results = time_per_call(args.repeat, index.query, list(queries))
        batch, _ = time_best_of(args.repeat, lambda: index.query_many(queries))
        hit_ids = [[hit.id for hit in hits] for hits in results]
        return LibraryResult(label, seconds, single, batch / QUERY_COUNT, hit_ids), index.spec


def run(args: argparse.Namespace) -> None:
    targets, rng = Targets(), np.random.default_rng(0)
    for name in args.names:
        matrix = load_matrix(name, args)
        queries = matrix[rng.integers(matrix.shape[0], size=QUERY_COUNT)]
        queries.data *= rng.uniform(0.6, 1.4, queries.nnz)
        rows, spec = run_lshdb("lshdb, sparse rows", matrix, queries, args)
        mappings, _ = run_lshdb(
            "lshdb, mappings", convert_to_mappings(matrix), convert_to_mappings(queries), args
        )
        peer = run_datasketch(matrix, queries, spec)
        print_heading(f"{name}: {matrix.shape[0]:,} sets, {matrix.nnz:,} weights")
        print_peer_comparison(
            name, [rows, mappings, peer], compute_true_matches(matrix, queries), targets, 10
        )
    print_heading("Targets")
    targets.print_results()
