"""Sweep a library's effort to get its throughput as a function of measured recall."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from numpy.typing import NDArray

from tools.benchmarks.harness import time_best_of, time_call, time_per_call
from tools.benchmarks.nearest.task import Task, Vectors

MODES = ("one query", "batch")
RECALLS = (0.9, 0.99)
_PASS_SECONDS = 0.1


@dataclass(frozen=True)
class Searcher:
    """One setting of a built index. `query_batch` returns the rows found for each query."""

    setting: str
    query_one: Callable[[Vectors], object]
    query_batch: Callable[[Vectors], NDArray[Any]] | None


@dataclass(frozen=True)
class BuiltIndex:
    """An index and its sweeps. Each sweep yields settings of rising effort, applying them.

    A library that runs in another process yields its measurements instead.
    """

    seconds: float
    sweeps: Sequence[Iterable[Searcher | Point]]
    disk_bytes: int | None = None


@dataclass(frozen=True)
class Point:
    setting: str
    recall: float
    rates: dict[str, float]


Curve = list[Point]


def measure_setting(task: Task, searcher: Searcher, repeat: int) -> Point:
    """Time one setting. A searcher with no batch call must be exact."""
    rates, recall = {}, 1.0
    if query_batch := searcher.query_batch:
        query_batch(task.queries[:64])  # Loads whatever is loaded at first use.
        seconds, rows = time_best_of(repeat, lambda: query_batch(task.queries), budget=0.3)
        rates["batch"], recall = len(task.queries) / seconds, task.compute_recall(rows.astype(int))
    searcher.query_one(task.queries[0])
    trial_seconds = time_call(lambda: searcher.query_one(task.queries[1]))[0]
    queries = list(task.queries[: max(3, int(_PASS_SECONDS / trial_seconds))])
    rates["one query"] = 1 / time_per_call(repeat, searcher.query_one, queries, budget=0.25)[0]
    return Point(searcher.setting, recall, rates)


def measure_curve(task: Task, sweep: Iterable[Searcher | Point], repeat: int) -> Curve:
    """Measure settings until one reaches the highest recall of interest, or recall stalls."""
    curve: Curve = []
    for step in sweep:
        curve.append(step if isinstance(step, Point) else measure_setting(task, step, repeat))
        stalled = len(curve) > 2 and curve[-1].recall < curve[-3].recall + 0.001
        if curve[-1].recall >= max(RECALLS) or stalled:
            break
    return curve


def interpolate_rate(curves: Iterable[Curve], mode: str, recall: float) -> float | None:
    """The best throughput at `recall` or above, interpolated between neighbouring settings."""
    rates = []
    for curve in curves:
        points = [point for point in curve if mode in point.rates]
        rates += [point.rates[mode] for point in points if point.recall >= recall]
        for low, high in pairwise(points):
            if low.recall < recall < high.recall:
                fraction = (recall - low.recall) / (high.recall - low.recall)
                rates.append(
                    low.rates[mode] * math.pow(high.rates[mode] / low.rates[mode], fraction)
                )
    return max(rates, default=None)
