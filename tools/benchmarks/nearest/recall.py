"""Measured against requested recall, in the scenarios that could invalidate a calibration."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lshdb
from tools.benchmarks.harness import Targets, print_table, reset_path
from tools.benchmarks.nearest.task import Task, Vectors

_RECALLS = (0.8, 0.9, 0.99)
_UPSERT_COUNT = 10
_SYNTHETIC_QUERY_COUNT = 300


class _Scenario(NamedTuple):
    name: str
    #: The queries, and the items that they may return.
    task: Task
    ids: NDArray[np.int64]
    where: dict[str, Any] | None = None


def create_unlike_queries(task: Task) -> dict[str, Vectors]:
    a, b, c = (
        np.roll(task.queries, -shift, axis=0)[:_SYNTHETIC_QUERY_COUNT] for shift in (0, 300, 600)
    )
    noise = task.with_random_queries().queries[: len(a)]
    mean, deviation = task.stored[:5000].mean(axis=0), task.stored[:5000].std(axis=0)
    return {
        "sums of three": a + b + c,
        "means of three": (a + b + c) / 3,
        "differences": a - b,
        "half of the coordinates masked": a * (np.arange(task.dim) < task.dim // 2),
        "shifted by a constant vector": a + np.linalg.norm(a, axis=1).mean() / task.dim**0.5,
        "coordinates shifted by three": np.roll(a, 3, axis=1),
        "noise": noise,
        "noise around the mean": mean + deviation * noise / noise.std(axis=1, keepdims=True),
    }


def _create_filters(task: Task) -> dict[str, NDArray[np.bool_]]:
    distances = np.linalg.norm(task.stored - task.stored[0], axis=1)
    draws = np.random.default_rng(0).random(len(task.stored))
    return {
        "a random half": draws < 0.5,
        "a random tenth": draws < 0.1,
        "the half nearest to one item": distances < np.quantile(distances, 0.5),
        "the tenth nearest to one item": distances < np.quantile(distances, 0.1),
    }


def _generate_scenarios(
    task: Task, questions: Task | None, db: lshdb.Database, index: lshdb.Index
) -> Iterator[_Scenario]:
    """Put the index in each scenario in turn."""
    ids, filters = np.arange(len(task.stored)), _create_filters(task)
    flag_rows = np.column_stack(list(filters.values())).tolist()
    index.insert_many(ids, task.stored, (dict(zip(filters, row, strict=True)) for row in flag_rows))
    yield _Scenario("held-out items", task, ids)
    if questions:
        yield _Scenario("short questions", questions, ids)
    for name, queries in create_unlike_queries(task).items():
        yield _Scenario(name, replace(task, queries=queries.astype(np.float32)), ids)
    task = replace(task, queries=task.queries[:_SYNTHETIC_QUERY_COUNT])
    for name, mask in filters.items():
        filtered = replace(task, stored=task.stored[mask])
        yield _Scenario(f"filter: {name}", filtered, ids[mask], {name: True})
    # Permuted coordinates are as hard to search, but have nothing in common with the old lists.
    order = np.random.default_rng(0).permutation(task.dim)
    drifted = replace(task, stored=task.stored.copy())
    drifted.stored[::2] = task.stored[::2][:, order]
    for chunk in np.array_split(ids[::2], _UPSERT_COUNT):
        index.upsert_many(chunk, drifted.stored[chunk])
    new_queries = replace(drifted, queries=np.ascontiguousarray(task.queries[:, order]))
    for stage in ("half replaced", "then compacted"):
        yield _Scenario(f"{stage}: old queries", drifted, ids)
        yield _Scenario(f"{stage}: new queries", new_queries, ids)
        db.compact()


def measure_recall(task: Task, questions: Task | None, scratch: Path, targets: Targets) -> None:
    rows, shortfalls = [], []
    with lshdb.open(reset_path(scratch, "recall.lsh"), create=True) as db:
        index = db.create_index("vectors", task.kind, dim=task.dim, family="learned")
        for name, truth, ids, where in _generate_scenarios(task, questions, db, index):
            measured = []
            for recall in _RECALLS:
                hits = index.query_many(
                    truth.queries, task.k, recall=recall, where=where, arrays=True
                )
                measured.append(
                    truth.compute_recall(ids.searchsorted(hits.ids).reshape(-1, task.k))
                )
                shortfalls.append(recall - measured[-1])
            rows.append([name, *(f"{value:.3f}" for value in measured)])
    print_table(["requested", *map(str, _RECALLS)], rows)
    measure, shortfall = f"{task.name}: least measured minus requested recall", max(shortfalls)
    targets.record_result(measure, f"{-shortfall:+.3f}", "≥ -0.02", shortfall <= 0.02)
