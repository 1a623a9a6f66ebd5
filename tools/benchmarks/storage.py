"""The size of a store of document chunks, the cost of its metadata, and reads by id.

The items are those of the `filters` benchmark: a vector with a tenant, a day, a document number and
500 characters of text. The index has the family "learned".

measures:
  size     the file after one insert_many, against LanceDB with its indexes
  load     insert_many with metadata, against the same call without
  read     items(), get and update_meta
  replace  the file while random documents are replaced, 50 to a commit
"""

import argparse
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import lshdb
from tools.benchmarks.filters.stores import LanceDb
from tools.benchmarks.filters.workload import CHUNKS_PER_DOCUMENT, Workload
from tools.benchmarks.harness import (
    Targets,
    add_choices,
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

DATA_SETS = ("glove100",)
_DOCUMENTS_PER_COMMIT = 50
_REPORTED_FRACTION = 0.1

type Metas = list[dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, "--measures", ["size", "load", "read", "replace"])
    parser.add_argument("--items", type=int, default=340_000, help="the number of items")
    parser.add_argument("--family", default="learned", help="the family of the index")
    parser.add_argument(
        "--replaced", type=float, default=1.0, help="how many times each document is replaced"
    )


def _load_index(path: Path, workload: Workload, metas: Metas | None, family: str) -> float:
    """Build a database, and return the seconds for each item."""
    row_count = len(metas or workload)
    with lshdb.open(path, create=True) as db:
        index = db.create_index("chunks", "cosine", dim=workload.vectors.shape[1], family=family)
        insert = partial(index.insert_many, range(row_count), workload.vectors[:row_count], metas)
        return time_call(insert)[0] / row_count


def _measure_reads(index: lshdb.Index, repeat: int) -> None:
    ids = np.random.default_rng(0).integers(len(index), size=5000).tolist()
    seconds = {
        "items(), for each item": time_best_of(repeat, lambda: deque(index.items(), 0))[0]
        / len(index),
        "get": time_per_call(repeat, index.get, ids)[0],
        "update_meta": time_per_call(1, lambda id: index.update_meta(id, {"day": 0}), ids[:300])[0],
    }
    print_table(["call", "time"], [[name, format_seconds(each)] for name, each in seconds.items()])


def _replace_documents(
    index: lshdb.Index, path: Path, workload: Workload, metas: Metas, fraction: float
) -> float:
    """Print the growth of the file, and return its final size relative to a fresh build."""
    rng, fresh_bytes = np.random.default_rng(0), measure_disk_bytes(path)
    document_count = len(workload) // CHUNKS_PER_DOCUMENT
    commit_count = max(1, round(_REPORTED_FRACTION * document_count / _DOCUMENTS_PER_COMMIT))
    rows = []
    for interval in range(1, round(fraction / _REPORTED_FRACTION) + 1):
        times = []
        for documents in rng.integers(document_count, size=(commit_count, _DOCUMENTS_PER_COMMIT)):
            ids = np.add.outer(documents * CHUNKS_PER_DOCUMENT, range(CHUNKS_PER_DOCUMENT)).ravel()
            upsert = partial(index.upsert_many, ids, workload.vectors[ids], [metas[i] for i in ids])
            times.append(time_call(upsert)[0])
        stats = index.stats()
        rows.append(
            [
                f"{interval * _REPORTED_FRACTION:.0%}",
                f"{measure_disk_bytes(path) / fresh_bytes:.2f}x",
                f"{stats['deleted']:,}",
                len(stats["segments"]),
                *map(format_seconds, (float(np.mean(times)), max(times))),
            ]
        )
    header = ["replaced", "file", "deleted rows", "segments", "mean commit", "longest commit"]
    print_table(header, rows)
    return measure_disk_bytes(path) / fresh_bytes


def run(args: argparse.Namespace) -> None:
    for name in args.names:
        workload, targets = Workload(args.data, name, args.items), Targets()
        metas = workload.make_metas(0, len(workload))
        print_heading(f"{name}: {len(workload):,} items")
        _load_index(reset_path(args.scratch, "warm-up"), workload, metas[:3000], args.family)
        path = reset_path(args.scratch, "lshdb")
        seconds = _load_index(path, workload, metas, args.family)
        print(f"\nThe file has {format_bytes(measure_disk_bytes(path))}.")
        if "size" in args.measures:
            LanceDb.build(peer_path := reset_path(args.scratch, "lancedb"), workload)
            ratio = measure_disk_bytes(path) / measure_disk_bytes(peer_path)
            targets.check_at_most("size against LanceDB", ratio, 1.2)
        if "load" in args.measures:
            bare_seconds = _load_index(
                reset_path(args.scratch, "bare"), workload, None, args.family
            )
            cells = map(format_seconds, (bare_seconds, seconds))
            print_table(["load, for each item", "with metadata"], [list(cells)])
        with lshdb.open(path) as db:
            if "replace" in args.measures:
                ratio = _replace_documents(db["chunks"], path, workload, metas, args.replaced)
                targets.check_at_most("size after replacements against a fresh build", ratio, 1.5)
            if "read" in args.measures:
                _measure_reads(db["chunks"], args.repeat)
        targets.print_results()
