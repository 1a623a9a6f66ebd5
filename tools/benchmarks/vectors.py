"""Find the 10 nearest vectors, against faiss, sqlite-vec and hnswlib, at equal measured recall.

Queries are 1,000 held-out vectors. Each library's effort is swept, and its throughput interpolated
at measured recalls of 0.9 and 0.99. One query runs on one thread, and a batch on all cores. lshdb
commits to disk; the peers stay in memory.

measures:
  peers      build time, size and throughput of each library
  recall     measured against requested recall, also for queries of pure noise, and the slowest
             of those queries against faiss's exact scan
  sizes      synthetic embeddings from 100 to a million items, and single writes
  first-run  the time to compile the kernels
"""

import argparse
from pathlib import Path

import lshdb
from tools.benchmarks.harness import Targets, add_choices, format_rate, print_heading, print_table
from tools.benchmarks.nearest.comparison import (
    Result,
    create_lshdb_searcher,
    load_lshdb_index,
    measure_index,
    print_results,
    wrap_lshdb_index,
)
from tools.benchmarks.nearest.curves import MODES, RECALLS, measure_setting
from tools.benchmarks.nearest.peers import PEERS, create_exact_searcher
from tools.benchmarks.nearest.plot import plot_curves
from tools.benchmarks.nearest.task import Task, load_task
from tools.benchmarks.nearest.workloads import measure_first_run, measure_sizes

DATA_SETS = ("glove100", "fashion-mnist")

_PEERS = ("faiss-exact", "sqlite-vec", "faiss-lsh", "faiss-ivf-flat", "hnswlib")
_SWEPT_RECALLS = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
_REQUESTED_RECALLS = (0.5, 0.9, 0.99, 0.999999, 1)
_QUERY_TARGETS = {"faiss-lsh": 2, "sqlite-vec": 10}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, "--peers", _PEERS)
    add_choices(parser, "--measures", ["peers", "recall", "sizes", "first-run"])
    parser.add_argument("--cache", type=Path, help="a directory that keeps the peers' slow builds")
    parser.add_argument("--plots", type=Path, help="a directory for a plot of each data set")


def _compare_with_peers(
    task: Task, lshdb_result: Result, args: argparse.Namespace, targets: Targets
) -> None:
    results = {"lshdb": lshdb_result}
    for name in args.peers:
        results[name] = measure_index(task, PEERS[name](task, args.cache), args.repeat)
    print_results(results)
    if args.plots:
        curves = {name: result.curves for name, result in results.items()}
        plot_curves(task.name, curves, args.plots / f"vectors-{task.name}.png")
    for name in filter(results.__contains__, _QUERY_TARGETS):
        for mode in MODES:
            for recall in RECALLS:
                # A peer with no batch call answers a batch one query at a time.
                peer_rate = results[name].get_rate(mode, recall) or results[name].get_rate(
                    MODES[0], recall
                )
                if peer_rate:
                    measure = f"{task.name}: {mode} at {recall}, against {name}"
                    ratio = (lshdb_result.get_rate(mode, recall) or 0) / peer_rate
                    targets.check_at_least(measure, ratio, _QUERY_TARGETS[name])
    if "hnswlib" in results:
        ratio = results["hnswlib"].seconds / lshdb_result.seconds
        targets.check_at_least(f"{task.name}: load, against hnswlib's build", ratio, 10)
    if task.dim >= 100 and lshdb_result.disk_bytes:
        ratio = lshdb_result.disk_bytes / task.stored.nbytes
        targets.check_at_most(f"{task.name}: file, against the raw vectors", ratio, 2)


def _check_recall(task: Task, index: lshdb.Index, repeat: int, targets: Targets) -> None:
    peer = create_exact_searcher(task)
    exact = measure_setting(task, peer, repeat).rates
    tasks = task, task.with_random_queries()
    points = {
        recall: [
            measure_setting(query_task, create_lshdb_searcher(index, task.k, recall), repeat)
            for query_task in tasks
        ]
        for recall in _REQUESTED_RECALLS
    }
    rows = [
        [recall]
        + [
            cell
            for point in pair
            for cell in (f"{point.recall:.4f}", *(format_rate(point.rates[m]) for m in MODES))
        ]
        for recall, pair in points.items()
    ]
    header = ["measured", *MODES]
    print_table(["requested", *header, *(f"noise: {name}" for name in header)], rows)
    for mode in MODES:
        slowest = min(point.rates[mode] for pair in points.values() for point in pair)
        measure = f"{task.name}: {mode} at its slowest, time against faiss-exact"
        targets.check_at_most(measure, exact[mode] / slowest, 1.2)


def run(args: argparse.Namespace) -> None:
    targets = Targets()
    for name in args.names if {"peers", "recall"}.intersection(args.measures) else ():
        task = load_task(args.data, name, args.limit)
        print_heading(f"{name}: {len(task.stored):,} × {task.dim}, {task.kind}")
        with load_lshdb_index(task, args.scratch, args.repeat) as loaded:
            if "peers" in args.measures:
                built = wrap_lshdb_index(task, loaded, _SWEPT_RECALLS)
                _compare_with_peers(task, measure_index(task, built, args.repeat), args, targets)
            if "recall" in args.measures:
                _check_recall(task, loaded[0], args.repeat, targets)
    if "sizes" in args.measures:
        print_heading("Sizes and writes")
        measure_sizes(args)
    if "first-run" in args.measures:
        print_heading("First run")
        measure_first_run(args, targets)
    print_heading("Targets")
    targets.print_results()
