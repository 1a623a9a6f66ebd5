"""Filtered vector queries, and count, update and delete by filter, against three embedded stores.

Each item is a vector with a tenant, a day, a document number and 500 characters of text. Every
query has another filter, and one upsert follows every tenth query. lshdb has the family "learned"
and its default recall. A peer has the fastest of its settings that reaches that recall, or else its
most accurate one.
"""

import argparse
import os
import shutil
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from tools.benchmarks.filters.first_query import time_first_queries
from tools.benchmarks.filters.stores import PEERS, Lshdb, Store
from tools.benchmarks.filters.workload import DAY_COUNT, TENANT_COUNT, K, Predicate, Workload
from tools.benchmarks.harness import (
    Targets,
    add_choices,
    format_bytes,
    format_seconds,
    measure_disk_bytes,
    print_heading,
    print_table,
    time_call,
    time_per_call,
)

DATA_SETS = ("glove100",)
_SELECTIVITIES = 0.0001, 0.001, 0.01, 0.1, 0.5
_TARGET_RECALL = 0.9
_QUERIES_PER_WRITE = 10
_MIN_CALLS = 10


class QueryResult(NamedTuple):
    seconds: float
    recall: float


class Operation(NamedTuple):
    call: Callable[[Store, Predicate], object]
    predicates: list[Predicate]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, "--peers", PEERS)
    parser.add_argument("--items", type=int, default=1_000_000, help="the number of items")
    parser.add_argument("--stores", type=Path, help="a directory that keeps the built stores")
    parser.add_argument("--build-only", action="store_true", help="fill --stores, and stop")
    parser.add_argument("--seconds", type=float, default=1.0, help="the time limit of one cell")


class _Comparison:
    def __init__(self, workload: Workload, stores: dict[str, Store], max_seconds: float) -> None:
        self._workload, self._stores, self._max_seconds = workload, stores, max_seconds
        self._find_nearest = cache(
            lambda query, predicate: workload.find_nearest(workload.queries[query], predicate)
        )

    def _run_queries(self, store: Store, selectivity: float, effort: int) -> QueryResult:
        workload, times, results = self._workload, [], []
        predicates = workload.make_predicates(selectivity)
        store.query(workload.queries[-1], predicates[-1], effort)
        for query, predicate in enumerate(predicates):
            if (
                query % _QUERIES_PER_WRITE == 1
            ):  # The item is unchanged, and so is the exact result.
                id = 7919 * query % len(workload)
                store.upsert(id, workload.vectors[id], workload.make_metas(id, id + 1)[0])
            start_time = time.perf_counter()
            results.append(store.query(workload.queries[query], predicate, effort))
            times.append(time.perf_counter() - start_time)
            if len(times) >= _MIN_CALLS and sum(times) > self._max_seconds:
                break
        expected = map(self._find_nearest, range(len(results)), predicates, strict=False)
        recalls = [
            len(ids & set(hits)) / len(ids) for ids, hits in zip(expected, results, strict=True)
        ]
        return QueryResult(fmean(times), fmean(recalls))

    def _tune_queries(self, store: Store, selectivity: float) -> QueryResult:
        for effort in store.efforts:
            if (result := self._run_queries(store, selectivity, effort)).recall >= _TARGET_RECALL:
                break
        return result

    def _add_target(self, targets: Targets, name: str, seconds: list[float]) -> None:
        if len(seconds) > 1:
            targets.check_at_least(name, min(seconds[1:]) / seconds[0], 2)

    def compare_queries(self, targets: Targets) -> None:
        rows = []
        for selectivity in _SELECTIVITIES:
            results = [self._tune_queries(store, selectivity) for store in self._stores.values()]
            label = f"{100 * selectivity:g}%"
            cells = [f"{format_seconds(seconds)} ({recall:.2f})" for seconds, recall in results]
            rows.append([label, *cells])
            self._add_target(targets, f"query, {label}", [result.seconds for result in results])
        print_table(["items that pass", *self._stores], rows)

    def _compare_operations(self, operations: dict[str, Operation], targets: Targets) -> None:
        rows = []
        for name, (call, predicates) in operations.items():
            seconds = [
                median(time_call(partial(call, store, predicate))[0] for predicate in predicates)
                for store in self._stores.values()
            ]
            counts = {store.count(predicates[0]) for store in self._stores.values()}
            assert len(counts) == 1, f"the stores disagree after '{name}': {counts}"
            rows.append([name, *map(format_seconds, seconds)])
            self._add_target(targets, name, seconds)
        print_table(["operation", *self._stores], rows)

    def compare_counts(self, targets: Targets) -> None:
        """This must precede every write, after which zvec 0.8 fails to list a range."""
        make_predicates, count = self._workload.make_predicates, lambda store, p: store.count(p)
        operations = {
            "count a tenant": Operation(count, make_predicates(1 / TENANT_COUNT)[:_MIN_CALLS]),
            "count 10%": Operation(count, make_predicates(0.1)[:3]),
        }
        self._compare_operations(operations, targets)

    def compare_writes(self, targets: Targets) -> None:
        tenants = self._workload.make_predicates(1 / TENANT_COUNT)[:5]
        documents = [Predicate("doc", 31 * document) for document in range(_MIN_CALLS)]
        update, delete = (
            lambda store, p: store.update(p, DAY_COUNT),
            lambda store, p: store.delete(p),
        )
        operations = {
            "update a document": Operation(update, documents),
            "update a tenant": Operation(update, tenants),
            "delete a document": Operation(delete, documents),
            "delete a tenant": Operation(delete, tenants),
        }
        self._compare_operations(operations, targets)


def _measure_filter_overhead(path: Path, workload: Workload, repeat: int, targets: Targets) -> None:
    time_first_queries(path, workload, 1)  # Loads the kernels.
    for thread_count, max_milliseconds in (1, 20), (40, 200):
        seconds = median(time_first_queries(path, workload, thread_count) for _ in range(repeat))
        name = f"first filtered query, {thread_count} threads"
        targets.check_at_most(name, 1000 * seconds, max_milliseconds, " ms")
    index = Lshdb(path).index
    filters = [predicate.to_where() for predicate in workload.make_predicates(1 / TENANT_COUNT)]
    unfiltered, filtered = (
        time_per_call(
            repeat,
            lambda pair: index.query(pair[0], K, where=pair[1]),
            list(zip(workload.queries, wheres, strict=True)),
        )[0]
        for wheres in ([None] * len(filters), filters)
    )
    print_table(
        ["no filter", "another 0.1% filter"], [[*map(format_seconds, (unfiltered, filtered))]]
    )
    targets.check_at_most("0.1% filter against none", filtered / unfiltered, 1)


def run(args: argparse.Namespace) -> None:
    for name in args.names:
        workload = Workload(args.data, name, args.items)
        print_heading(f"{name}: {len(workload):,} items, {TENANT_COUNT:,} tenants")
        store_types = {"lshdb": Lshdb} | {peer: PEERS[peer] for peer in args.peers}
        paths = {
            store: (args.stores or args.scratch) / f"{name}-{args.items}-{store}"
            for store in store_types
        }
        for store, path in paths.items():
            if not path.exists():
                seconds, _ = time_call(partial(store_types[store].build, path, workload))
                print(f"\n{store} was built in {format_seconds(seconds)}.", flush=True)
        print_table(
            list(paths), [[format_bytes(measure_disk_bytes(path)) for path in paths.values()]]
        )
        if args.build_only:
            continue
        # The measurements write, so they run on copies.
        copies = {
            store: shutil.copytree(paths[store], args.scratch / name / store) for store in paths
        }
        os.sync()
        targets = Targets()
        _measure_filter_overhead(copies["lshdb"], workload, args.repeat, targets)
        stores = {store: store_types[store](path) for store, path in copies.items()}
        for store_instance in stores.values():
            store_instance.warm_up(workload)
        comparison = _Comparison(workload, stores, args.seconds)
        comparison.compare_counts(targets)
        comparison.compare_queries(targets)
        comparison.compare_writes(targets)
        targets.print_results()
        for store_instance in stores.values():
            store_instance.close()
