"""An index of one million texts against one of ten million, and deduplication on a cluster.

The texts are 256 characters of random words, and the index has its defaults. Each figure comes
from a new process that has loaded the kernels. --limit is the larger size. It runs on Linux only,
and needs 10 GB of disk.

measures:
  insert   one insert_many from a generator
  load     Index.load from a generator, which commits each million; then queries
  add      `lshdb add` of a JSON Lines file
  grow     commits of 1,000 texts each; then queries
  query    opening, and queries for stored texts with a word added
  cold     the same, with the file dropped from the page cache
  rewrite  single commits from a cold cache, while the index is rewritten without a deleted third
  cluster  the bytes per record that `lshdb dedupe --scheduler` moves, on each data set NAME
"""

import argparse
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tools.benchmarks.harness import (
    Targets,
    add_choices,
    find_data_file,
    format_bytes,
    format_seconds,
    print_heading,
    print_table,
    reset_path,
)
from tools.benchmarks.scale import cluster, workloads
from tools.benchmarks.scale.workloads import Figures

DATA_SETS = ("gcide", "linux", "debian-depends")

# These use the index that "insert" makes.
READ_MEASURES = ("query", "cold", "rewrite")
LOCAL_MEASURES = ("insert", *READ_MEASURES, "load", "add", "grow")
_FORMATS: dict[str, Callable[[float], str]] = {
    "segments": str,
    **dict.fromkeys(("peak heap", "file", "read for them"), format_bytes),
}
_BOUNDED_FIGURES = (
    "time per insert",
    "time per query",
    "in a batch",
    "opening",
    "each of the next 1,000",
)
_MAX_GROWTH = 1.5
_WORKER_COUNT = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, "--measures", [*LOCAL_MEASURES, "cluster"])
    parser.set_defaults(limit=10_000_000)


def _run_in_new_process(workload: Callable[[Path, int], Figures], path: Path, size: int) -> Figures:
    os.sync()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, workloads.load_kernels) as process:
        return process.submit(workload, path, size).result()


def _run_measures(measures: list[str], scratch: Path, size: int) -> dict[tuple[str, str], float]:
    figures = {}
    for measure in measures:
        path = (
            scratch / "large.lsh" if measure in READ_MEASURES else reset_path(scratch, "large.lsh")
        )
        for name, value in _run_in_new_process(
            getattr(workloads, f"measure_{measure}"), path, size
        ).items():
            figures[measure, name] = value
    return figures


def _run_local(args: argparse.Namespace) -> None:
    requested = {*args.measures, *["insert"] * bool(set(args.measures) & set(READ_MEASURES))}
    if not (measures := [measure for measure in LOCAL_MEASURES if measure in requested]):
        return
    sizes = args.limit // 10, args.limit
    small, large = (_run_measures(measures, args.scratch, size) for size in sizes)
    rows, targets = [], Targets()
    for (measure, name), value in large.items():
        format_value = _FORMATS.get(name, format_seconds)
        growth = value / small[measure, name]
        rows.append(
            [
                measure,
                name,
                format_value(small[measure, name]),
                format_value(value),
                f"{growth:.2f}x",
            ]
        )
        if name in _BOUNDED_FIGURES:
            targets.check_at_most(f"{measure}: growth of {name}", growth, _MAX_GROWTH)
        elif name == "peak heap":
            targets.check_at_most(f"{measure}: {name}", value / 1e9, 1, " GB")
        elif name == "longest commit":
            targets.check_at_most(f"{measure}: {name}", value, 1, " s")
    print_heading("One machine")
    print_table(["measure", "figure", *(f"{size:,} texts" for size in sizes), "growth"], rows)
    targets.print_results()


def _run_cluster(args: argparse.Namespace) -> None:
    sources = [find_data_file(args.data, name, ".jsonl") for name in args.names]
    with cluster.start_loopback_cluster(args.scratch, _WORKER_COUNT) as client:
        columns = [
            cluster.compare_with_local_run(client, path, args.scratch, args.repeat)
            for path in sources
        ]
    print_heading(f"A cluster of {_WORKER_COUNT} workers; bytes are for each record")
    print_table(["", *args.names], ([row, *(c[row] for c in columns)] for row in columns[0]))


def run(args: argparse.Namespace) -> None:
    _run_local(args)
    if "cluster" in args.measures:
        _run_cluster(args)
