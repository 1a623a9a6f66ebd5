"""Find the k nearest vectors with family="learned", against the fastest other libraries.

Queries are up to 1,000 held-out vectors, or for minilm short questions. Each library's effort is
swept, and its throughput interpolated at measured recalls of 0.9 and 0.99. One query runs on one
thread, and a batch on all cores. lshdb commits to disk; the peers stay in memory.

measures:
  peers    build time, size and throughput of each library, and of lshdb's default family
  recall   measured against requested recall: for queries unlike the data, filters and drift
  opening  opening an index and running its first query, at several sizes
"""

import argparse
from functools import partial
from pathlib import Path

from tools.benchmarks.harness import Targets, add_choices, print_heading
from tools.benchmarks.nearest.comparison import (
    Result,
    load_lshdb_index,
    measure_index,
    print_results,
    wrap_lshdb_index,
)
from tools.benchmarks.nearest.curves import MODES, RECALLS
from tools.benchmarks.nearest.open_time import measure_open_time
from tools.benchmarks.nearest.peers import PEERS
from tools.benchmarks.nearest.plot_grid import plot_results
from tools.benchmarks.nearest.quantizing_peers import (
    build_ivf_rabitq,
    build_scann,
    build_symphonyqg,
)
from tools.benchmarks.nearest.recall import measure_recall
from tools.benchmarks.nearest.task import KINDS, K, Task, load_questions, load_task

DATA_SETS = tuple(KINDS)

_DEFAULT_FAMILY = "lshdb-default"
_FASTEST_PEERS = ("symphonyqg", "ivf-rabitq", "scann")
_OTHER_PEERS = ("hnswlib", "usearch", "faiss-hnsw", "faiss-ivf-flat", "faiss-ivf-pq")
_SWEPT_RECALLS = (0.6, 0.75, 0.82, 0.87, 0.9, 0.95, 0.975, 0.985, 0.99, 0.995, 0.999)
_DEFAULT_FAMILY_RECALLS = (0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.99)
# By mode and recall, the speed to reach as a multiple of the fastest peer's.
_TARGETS = {("one query", 0.9): 1, ("one query", 0.99): 2, ("batch", 0.9): 2, ("batch", 0.99): 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=(_DEFAULT_FAMILY, *_FASTEST_PEERS, *_OTHER_PEERS),
        default=(_DEFAULT_FAMILY, *_FASTEST_PEERS),
    )
    add_choices(parser, "--measures", ["peers", "recall", "opening"])
    parser.add_argument("-k", type=int, default=K, help="the number of neighbours")
    parser.add_argument(
        "--scann-python", type=Path, help="a Python that has scann; without it, ScaNN is left out"
    )
    parser.add_argument("--cache", type=Path, help="a directory that keeps the peers' builds")
    parser.add_argument("--plot", type=Path, help="a file for the plot of all the data sets")


def _measure_lshdb(
    task: Task, args: argparse.Namespace, family: str | None, recalls: tuple[float, ...]
) -> Result:
    with load_lshdb_index(task, args.scratch, 1, family=family) as loaded:
        return measure_index(task, wrap_lshdb_index(task, loaded, recalls), args.repeat)


def _measure_libraries(task: Task, args: argparse.Namespace) -> dict[str, Result]:
    builders = PEERS | {"symphonyqg": build_symphonyqg, "ivf-rabitq": build_ivf_rabitq}
    if args.scann_python:
        builders["scann"] = partial(build_scann, args.scann_python)
    results = {"lshdb": _measure_lshdb(task, args, "learned", _SWEPT_RECALLS)}
    for name in args.peers:
        if name == _DEFAULT_FAMILY:
            results[name] = _measure_lshdb(task, args, None, _DEFAULT_FAMILY_RECALLS)
        elif name in builders:
            results[name] = measure_index(task, builders[name](task, args.cache), args.repeat)
    return results


def _check_targets(name: str, results: dict[str, Result], targets: Targets) -> None:
    peers = [peer for peer in results if not peer.startswith("lshdb")]
    for mode in MODES:
        for recall in RECALLS:
            rates = [
                (rate, peer) for peer in peers if (rate := results[peer].get_rate(mode, recall))
            ]
            if rates:
                rate, peer = max(rates)
                ratio = (results["lshdb"].get_rate(mode, recall) or 0) / rate
                measure = f"{name}: {mode} at {recall}, against {peer}"
                targets.check_at_least(measure, ratio, _TARGETS[mode, recall])
    if "symphonyqg" in results:
        ratio = results["symphonyqg"].seconds / results["lshdb"].seconds
        targets.check_at_least(f"{name}: load, against symphonyqg's build", ratio, 5)


def run(args: argparse.Namespace) -> None:
    targets, results_by_title = Targets(), {}
    for name in args.names if {"peers", "recall"}.intersection(args.measures) else ():
        task = load_task(args.data, name, args.limit, args.k)
        questions = load_questions(args.data, task)
        title = f"{name}: {len(task.stored):,} × {task.dim}, {task.kind}, k={task.k}"
        print_heading(title)
        if "peers" in args.measures:
            results = results_by_title[title] = _measure_libraries(questions or task, args)
            print_results(results)
            _check_targets(name, results, targets)
        if "recall" in args.measures:
            measure_recall(task, questions, args.scratch, targets)
    if args.plot and results_by_title:
        plot_results(results_by_title, args.plot)
    if "opening" in args.measures:
        print_heading("Opening")
        measure_open_time(args, targets)
    print_heading("Targets")
    targets.print_results()
