"""The cost of a committed insert beside a bare LMDB commit, and of alternating it with queries.

The operations alternate in short rounds, because the disk's speed drifts. Every write buffer flush
and merge that the inserts cause is included.
"""

import argparse
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import lmdb
import msgspec
import numpy as np

import lshdb
from tools.benchmarks.harness import Targets, format_seconds, print_table, time_call

_CALLS_PER_ROUND = 256
_DIM = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--items", type=int, default=50_000, help="the initial size of each index")
    parser.add_argument("--rounds", type=int, default=6, help=f"of {_CALLS_PER_ROUND} calls each")


def _make_texts(rng: np.random.Generator, count: int, word_count: int) -> list[str]:
    word_ids = rng.integers(50_000, size=(count, word_count))
    return [" ".join(map("w{:x}".format, row)) for row in word_ids.tolist()]


_WORKLOADS: dict[str, tuple[dict[str, Any], Callable[[np.random.Generator, int], Any]]] = {
    "texts of 20 words": ({"kind": "text"}, lambda rng, count: _make_texts(rng, count, 20)),
    "texts of 200 words": ({"kind": "text"}, lambda rng, count: _make_texts(rng, count, 200)),
    f"vectors of {_DIM} dimensions": (
        {"kind": "cosine", "dim": _DIM, "threshold": 0.9},
        lambda rng, count: rng.standard_normal((count, _DIM), np.float32),
    ),
}


def _measure_calls(index: lshdb.Index, environment: Any, values: Sequence[Any]) -> dict[str, float]:
    """Return the mean seconds of each operation. The first round only loads kernels."""
    ids = itertools.count(len(index))

    def commit_bare(record: bytes) -> None:
        with environment.begin(write=True) as transaction:
            transaction.put(next(ids).to_bytes(8), record)

    def insert(value: Any) -> None:
        index.insert(next(ids), value)

    def insert_and_query(value: Any) -> None:
        insert(value)
        index.query(value)

    def time_calls(function: Callable[[Any], object], inputs: Sequence[Any]) -> float:
        return time_call(lambda: list(map(function, inputs)))[0]

    totals: Counter[str] = Counter()
    starts = range(0, len(values), 2 * _CALLS_PER_ROUND)
    for start in starts:
        first = values[start : start + _CALLS_PER_ROUND]
        second = values[start + _CALLS_PER_ROUND : start + 2 * _CALLS_PER_ROUND]
        records = [msgspec.msgpack.encode(value, enc_hook=np.ndarray.tobytes) for value in first]
        seconds = {
            "bare": time_calls(commit_bare, records),
            "insert": time_calls(insert, first),
            "query": time_calls(index.query, first),
            "both": time_calls(insert_and_query, second),
        }
        if start:
            totals.update(seconds)
    return {name: total / (len(starts) - 1) / _CALLS_PER_ROUND for name, total in totals.items()}


def run(args: argparse.Namespace) -> None:
    rng, targets, rows = np.random.default_rng(0), Targets(), []
    for number, (name, (options, make_values)) in enumerate(_WORKLOADS.items()):
        with (
            lshdb.open(args.scratch / f"{number}.lsh", create=True) as db,
            lmdb.open(str(args.scratch / f"{number}.lmdb"), map_size=2**32) as environment,
        ):
            index = db.create_index("items", **options)
            index.insert_many(range(args.items), make_values(rng, args.items))
            values = make_values(rng, 2 * _CALLS_PER_ROUND * (args.rounds + 1))
            seconds = _measure_calls(index, environment, values)
        rows.append([name, *map(format_seconds, seconds.values())])
        ratio = seconds["insert"] / seconds["bare"]
        targets.check_at_most(f"{name}: insert over a bare commit", ratio, 1.5)
        ratio = seconds["both"] / (seconds["insert"] + seconds["query"])
        targets.check_at_most(f"{name}: insert then query over their sum", ratio, 1.2)
    print_table(["items", "bare LMDB commit", "insert", "query", "insert then query"], rows)
    targets.print_results()
