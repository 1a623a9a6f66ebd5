"""lshdb against its own baselines: small writes, an aged index, threads and tokenisers."""

import contextlib
import itertools
import os
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import lmdb
import msgspec
import numpy as np

import lshdb
from tools.benchmarks.harness import (
    format_rate,
    format_seconds,
    print_table,
    reset_path,
    time_best_of,
    time_call,
    time_per_call,
)
from tools.benchmarks.jaccard.engines import Lshdb
from tools.benchmarks.jaccard.trial import Trial, warm_up

# Enough writes that a mean includes its share of flushes and merges.
COMMITS_PER_ROUND = 1024


@contextlib.contextmanager
def open_empty_index(trial: Trial) -> Iterator[Lshdb]:
    warm_up(Lshdb, trial.corpus, trial.args)
    with contextlib.closing(Lshdb(trial.corpus, trial.args.scratch)) as engine:
        engine.reset()
        yield engine


def measure_single_inserts(trial: Trial) -> None:
    """Add records one by one to a full index, each committed or all in one transaction."""
    values = trial.truth.get_queries()[:COMMITS_PER_ROUND]
    encoded = list(map(msgspec.msgpack.encode, values))
    ids = itertools.count(len(trial.corpus.ids))
    bare_path = reset_path(trial.args.scratch, "bare")
    with open_empty_index(trial) as engine, lmdb.open(str(bare_path), map_size=2**32) as bare:

        def put_record(record: bytes) -> None:
            with bare.begin(write=True) as transaction:
                transaction.put(next(ids).to_bytes(8), record)

        def insert_value(value: Any) -> None:
            engine.index.insert(next(ids), value)

        def insert_in_transaction() -> None:
            with engine.database.transaction():
                for value in values:
                    insert_value(value)

        engine.build()
        query, accuracy = trial.time_queries(engine, batch=False)
        insert_in_transaction()  # Loads the kernels that flush and merge.
        in_transaction = time_best_of(trial.args.repeat, insert_in_transaction)[0] / len(values)
        # The disk's speed drifts, so the two alternate.
        rounds = [
            (time_per_call(1, put_record, encoded)[0], time_per_call(1, insert_value, values)[0])
            for _ in range(trial.args.repeat)
        ]
    baseline, committed = map(min, zip(*rounds, strict=True))
    print_table(
        ["single calls", "mean time", "recall", "wrong hits"],
        [
            ["bare LMDB commit of one record", format_seconds(baseline), None, None],
            ["insert, committed", format_seconds(committed), None, None],
            [
                f"insert, {len(values):,} to a transaction",
                format_seconds(in_transaction),
                None,
                None,
            ],
            ["query", format_seconds(query), *accuracy.format_cells()],
        ],
    )
    label = trial.format_label("one insert, committed, as a multiple of a bare LMDB commit")
    trial.targets.check_at_most(label, committed / baseline, 1.5)
    label = trial.format_label("one insert in a transaction as a multiple of one query")
    trial.targets.check_at_most(label, in_transaction / query, 3)


def measure_aged_index(trial: Trial) -> None:
    """Query the same items in two indexes: one bulk-built, one left by commits and deletes."""
    values, commits = trial.corpus.values, trial.args.commits
    count = len(values)
    # Not the seed of the queries, or this would delete the very items that they look for.
    deleted = random.Random(1).sample(range(count), count // 5)
    rows: list[list[str]] = []

    def time_queries(engine: Lshdb, name: str) -> list[float]:
        engine.deleted = set(deleted)
        single, _ = trial.time_queries(engine, batch=False)
        batched, accuracy = trial.time_queries(engine, batch=True)
        rows.append(
            [name, format_seconds(single), format_seconds(batched), *accuracy.format_cells()]
        )
        return [single, batched]

    with open_empty_index(trial) as engine:
        live_rows = sorted(set(range(count)).difference(deleted))
        engine.index.insert_many(live_rows, [values[row] for row in live_rows])
        bulk_times = time_queries(engine, "bulk-built")

    with open_empty_index(trial) as engine:
        bulk_count = max(0, count - commits)
        engine.index.insert_many(range(bulk_count), values[:bulk_count])
        # A corpus with fewer records than there are commits is written more than once.
        upserted_rows = list(itertools.islice(itertools.cycle(range(bulk_count, count)), commits))
        seconds, _ = time_call(
            lambda: [engine.index.upsert(row, values[row]) for row in upserted_rows]
        )
        engine.index.delete_many(deleted)
        history = f"after {commits:,} commits ({format_seconds(seconds)}) and 20% deletes"
        aged_times = time_queries(engine, history)

    print_table(["index", "one query", "each of a batch", "recall", "wrong hits"], rows)
    for call, aged, bulk_built in zip(
        ("one query", "query_many"), aged_times, bulk_times, strict=True
    ):
        label = trial.format_label(
            f"{call} after {commits:,} commits and 20% deletes, against bulk-built"
        )
        trial.targets.check_at_most(label, aged / bulk_built, 2)


def measure_calling_threads(trial: Trial) -> None:
    """Call query_many from one thread and from two, with lshdb's thread pool disabled."""
    queries = trial.truth.get_queries()
    batch_count = 4
    with open_empty_index(trial) as engine, ThreadPoolExecutor(2) as callers:

        def run_queries(_caller: int) -> None:
            for _ in range(batch_count):
                engine.query_many(queries)

        def measure_rate(threads: int) -> float:
            seconds, _ = time_best_of(
                trial.args.repeat, lambda: list(callers.map(run_queries, range(threads)))
            )
            return threads * batch_count * len(queries) / seconds

        engine.build()
        lshdb.set_threads(1)
        try:
            engine.query_many(queries)
            one_thread, two_threads = measure_rate(1), measure_rate(2)
        finally:
            lshdb.set_threads(os.cpu_count() or 1)
    print_table(
        ["calling threads", "query_many"],
        [[1, format_rate(one_thread)], [2, format_rate(two_threads)]],
    )
    trial.targets.check_at_least(
        trial.format_label("query_many, two calling threads against one"),
        two_threads / one_thread,
        1.7,
    )


def compare_tokenisers(trial: Trial) -> None:
    """Load and query one corpus with tokenisers 1 and 2. They alternate, as the machine drifts."""
    if trial.corpus.kind != "text":
        return
    values, queries = trial.corpus.values, trial.truth.get_queries()
    warm_up(Lshdb, trial.corpus, trial.args)

    def measure_tokeniser(version: int) -> list[float]:
        with lshdb.open(reset_path(trial.args.scratch, "tokenisers"), create=True) as db:
            index = db.create_index("texts", "text", tokeniser=version)
            return [
                time_call(lambda: index.insert_many(range(len(values)), values))[0],
                time_best_of(2, lambda: index.query_many(queries))[0] / len(queries),
                time_per_call(1, index.query, queries)[0],
            ]

    rounds = [list(map(measure_tokeniser, (1, 2))) for _ in range(trial.args.repeat)]
    rows = []
    measures = "bulk insert", "each of a batch", "one query"
    for measure, (old, new) in zip(measures, np.min(rounds, axis=0).T, strict=True):
        rows.append([measure, format_seconds(old), format_seconds(new)])
        label = trial.format_label(f"{measure}, tokeniser 2 over tokeniser 1")
        trial.targets.check_at_most(label, new / old, 1.1)
    print_table(["measure", "tokeniser 1", "tokeniser 2"], rows)
