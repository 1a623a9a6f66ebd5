"""Compare `tune` with a grid search, and its predictions with the clock.

Each data set is stored with the default options and tuned on its own items. Then every setting of
the grid is built, and single queries that the tuner has not seen are timed on all of them in turn:
for texts and sets, stored values with one word in 35 replaced; for vectors, held-out ones. The grid
has, for texts and sets, 1 to 12 rows with the fewest tables that reach the recall, up to 160.
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import lshdb
from lshdb.common.banding import compute_min_tables
from lshdb.common.cost_model import Costs
from lshdb.tuning import Setting, Tuning
from tools.benchmarks.harness import (
    Targets,
    format_bytes,
    format_seconds,
    load_corpus,
    print_heading,
    print_table,
    reset_path,
    time_call,
)
from tools.benchmarks.jaccard.truth import make_queries
from tools.benchmarks.nearest.task import KINDS, load_task

DATA_SETS = ("gcide", "debian-depends", "glove100", "fashion-mnist")

_VECTOR_GRID = [(12, 1), (12, 8), (17, 4), (22, 2), (22, 16), (28, 8)]
_OTHER_SEARCH_OPTIONS: list[dict[str, Any]] = [
    {"k": 1},
    {"k": 50},
    {"recall": 0.8},
    {"recall": 0.99},
]
# A setting this many times slower than the fastest on a few queries is timed on those alone.
_MAX_SLOWDOWN, _PRELIMINARY_QUERY_COUNT = 20, 100

_Key = tuple[str, int | None, int | None]


class Workload(NamedTuple):
    title: str
    options: dict[str, Any]
    values: Any
    queries: Sequence[Any]
    grid: list[dict[str, Any]]


class Result(NamedTuple):
    """`setting` is None if `tune` did not consider it; `predicted` then comes from its counts."""

    seconds: float
    predicted: float
    recall: float
    size: int
    setting: Setting | None

    @property
    def is_fitted(self) -> bool:
        return self.setting is not None and self.setting.measured_seconds is not None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--thresholds", type=float, nargs="+", default=[0.8, 0.5], help="for texts and sets"
    )


def _load_workloads(name: str, args: argparse.Namespace) -> Iterator[Workload]:
    grid: list[dict[str, Any]]
    if name in KINDS:
        task = load_task(args.data, name, args.limit)
        grid = [*({"rows": r, "tables": t} for r, t in _VECTOR_GRID), {"family": "learned"}]
        options = {"kind": task.kind, "dim": task.dim}
        yield Workload(name, options, task.stored, list(task.queries[:300]), grid)
        return
    corpus = load_corpus(args.data, name, args.limit)
    queries = make_queries(corpus)[:2000]
    for threshold in args.thresholds:
        grid = [{"rows": r} for r in range(1, 13) if compute_min_tables(threshold, r, 0.99) <= 160]
        options = {"kind": corpus.kind, "threshold": threshold}
        yield Workload(f"{name} at {threshold:g}", options, corpus.values, queries, grid)


def _get_setting_key(setting: lshdb.Spec | Setting) -> _Key:
    return setting.family, setting.rows, setting.tables


def _time_pass(index: lshdb.Index, queries: Sequence[Any], **options: Any) -> float:
    """The mean time of a query, on the thread's own clock, which is the one that `tune` reads."""
    start = time.thread_time()
    for value in queries:
        index.query(value, **options)
    return (time.thread_time() - start) / len(queries)


def _time_best_pass(index: lshdb.Index, queries: Sequence[Any], **options: Any) -> float:
    """The second follows a pass on the same index, as a busy application's queries do."""
    return min(_time_pass(index, queries, **options) for _ in range(2))


def _predict_from_counts(
    index: lshdb.Index, costs: Costs, vectors: Sequence[Any], **options: Any
) -> float:
    """The seconds of a query, as the fitted costs price the work that `explain` counts."""
    nanoseconds = 0.0
    for vector in vectors:
        explanation = index.explain(vector, **options)
        fixed_counts = {"query": 1, "query_bytes": vector.nbytes, "hits": len(explanation.hits)}
        nanoseconds += costs.estimate_nanoseconds(explanation.counts | fixed_counts)
    return nanoseconds / 1e9 / len(vectors)


def _measure_recall(index: lshdb.Index, queries: Sequence[Any], truth: list[set[Any]]) -> float:
    """Query by query, since a batch may take another plan than the one that is timed."""
    truth = truth[: len(queries)]
    hit_counts = [
        len({hit.id for hit in index.query(query)} & ids)
        for query, ids in zip(queries, truth, strict=True)
    ]
    return sum(hit_counts) / sum(map(len, truth))


def _search_grid(
    indexes: dict[_Key, lshdb.Index], tuning: Tuning, queries: Sequence[Any], repeat: int
) -> dict[_Key, Result]:
    preliminary_queries = queries[:_PRELIMINARY_QUERY_COUNT]
    preliminary_seconds = {
        key: _time_best_pass(index, preliminary_queries) for key, index in indexes.items()
    }
    finalists = [
        key
        for key in indexes
        if preliminary_seconds[key] < _MAX_SLOWDOWN * min(preliminary_seconds.values())
    ]
    passes = [
        {key: _time_best_pass(indexes[key], queries) for key in finalists} for _ in range(repeat)
    ]
    seconds = preliminary_seconds | {key: min(entry[key] for entry in passes) for key in finalists}
    settings = {_get_setting_key(setting): setting for setting in tuning.settings}
    exact = indexes[_get_setting_key(tuning.current)].query_many(queries, recall=1)
    truth = [{hit.id for hit in hits} for hits in exact]

    def make_result(key: _Key) -> Result:
        index, setting, costs = indexes[key], settings.get(key), tuning.costs[key[0]]
        predicted = setting.seconds if setting else _predict_from_counts(index, costs, queries)
        recall = _measure_recall(index, queries if key in finalists else preliminary_queries, truth)
        size = sum(index.stats()["bytes"].values())
        return Result(seconds[key], predicted, recall, size, setting)

    return {key: make_result(key) for key in sorted(indexes)}


def _measure_other_search_errors(
    index: lshdb.Index, tuning: Tuning, vectors: Sequence[Any]
) -> Iterator[float]:
    for options in _OTHER_SEARCH_OPTIONS:
        predicted = _predict_from_counts(index, tuning.costs[index.spec.family], vectors, **options)
        yield abs(predicted / _time_best_pass(index, vectors, **options) - 1)


def _run_workload(workload: Workload, args: argparse.Namespace, targets: Targets) -> list[float]:
    """Print the grid; return the errors of the predictions for settings outside the fit."""
    with lshdb.open(reset_path(args.scratch, "tuning.lsh"), create=True) as db:
        indexes: dict[_Key, lshdb.Index] = {}

        def build_index(options: dict[str, Any]) -> lshdb.Index:
            index = db.create_index(f"index {len(list(db))}", **workload.options | options)
            if _get_setting_key(index.spec) not in indexes:
                index.insert_many(range(len(workload.values)), workload.values)
            return indexes.setdefault(_get_setting_key(index.spec), index)

        default = build_index({})
        default.tune(workload.queries[:8], sample=2000, timed=False)  # Loads the kernels.
        tuning_seconds, tuning = time_call(default.tune)
        for options in [*workload.grid, tuning.best.options(), tuning.chosen.options()]:
            build_index(options)
        results = _search_grid(indexes, tuning, workload.queries, args.repeat)
        errors = [abs(r.predicted / r.seconds - 1) for r in results.values() if not r.is_fitted]
        if "dim" in workload.options:
            for key in {_get_setting_key(tuning.best), _get_setting_key(tuning.chosen)}:
                errors += _measure_other_search_errors(
                    indexes[key], tuning, workload.queries[:_PRELIMINARY_QUERY_COUNT]
                )

    duration = format_seconds(tuning_seconds)
    print_heading(f"{workload.title}: {len(workload.values):,} items, tuned in {duration}")
    print_table(
        ["family", "rows", "tables", "role", "measured", "predicted", "recall", "size", "forecast"],
        ([*key, *_format_row(result, tuning)] for key, result in results.items()),
    )
    _check_targets(workload.title, results, tuning, targets)
    if workload.title.startswith("gcide"):
        targets.check_at_most(f"{workload.title}: time to tune", tuning_seconds, 20, " s")
    return errors


def _check_targets(
    title: str, results: dict[_Key, Result], tuning: Tuning, targets: Targets
) -> None:
    def compute_ratio(setting: Setting, competitors: list[_Key]) -> float:
        return results[_get_setting_key(setting)].seconds / min(
            results[key].seconds for key in competitors
        )

    guaranteed = [key for key in results if key[0] == tuning.current.family]
    targets.check_at_most(f"{title}: tuned / best", compute_ratio(tuning.best, list(results)), 1.25)
    if tuning.chosen != tuning.best:
        label = f"{title}: tuned / best, with the guarantee"
        targets.check_at_most(label, compute_ratio(tuning.chosen, guaranteed), 1.25)
    label = f"{title}: default / best, with the guarantee"
    targets.check_at_most(label, compute_ratio(tuning.current, guaranteed), 2)


def _format_row(result: Result, tuning: Tuning) -> list[Any]:
    setting = result.setting
    roles = {
        "default": setting == tuning.current,
        "tuned": setting == tuning.best,
        "tuned with the guarantee": setting == tuning.chosen != tuning.best,
        "in the fit": result.is_fitted,
    }
    return [
        ", ".join(role for role, holds in roles.items() if holds),
        *map(format_seconds, (result.seconds, result.predicted)),
        f"{result.recall:.3f}",
        format_bytes(result.size),
        setting and format_bytes(setting.bytes),
    ]


def run(args: argparse.Namespace) -> None:
    targets = Targets()
    for name in args.names:
        errors = [
            entry
            for workload in _load_workloads(name, args)
            for entry in _run_workload(workload, args, targets)
        ]
        label = f"{name}: median error on {len(errors)} settings outside the fit"
        targets.check_at_most(label, 100 * statistics.median(errors), 30, "%")
    print_heading("Targets")
    targets.print_results()
