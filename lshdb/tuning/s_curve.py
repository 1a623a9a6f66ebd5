"""S-curves of given banding parameters, and the banding parameters for a target recall."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lshdb.common.banding import (
    BandingParameters,
    choose_banding,
    choose_cheapest_banding,
    compute_hit_probability,
    get_table_recall,
    list_sufficient_bandings,
)
from lshdb.common.kernel_abi import POSTING_BYTES
from lshdb.common.spec import (
    Spec,
    check_integer,
    check_number,
    check_threshold,
    make_spec,
    replace_banding,
)
from lshdb.errors import InvalidValueError, SpecError
from lshdb.families.collision_probability import get_collision_function, has_fixed_curve
from lshdb.tuning.plot import MARGIN, draw_text_plot, save_plot_file

# A plot of distances ends where the probability falls to this value.
_MIN_PLOTTED_PROBABILITY = 0.005


def hit_probability(collision: float, rows: int, tables: int) -> float:
    """Return 1 − (1 − collision^rows)^tables, the probability of sharing at least one bucket."""
    banding = check_integer("rows", rows, 1), check_integer("tables", tables, 1)
    return compute_hit_probability(check_number("collision", collision, 0, 1), *banding)


@dataclass(frozen=True)
class Curve:
    """The probability, by score, that an item shares at least one bucket with a query."""

    spec: Spec
    rows: int
    tables: int
    collision: Callable[[float], float] = field(repr=False, compare=False)

    @classmethod
    def of(cls, spec: Spec) -> Curve | None:
        """Return the curve of `spec`, or None if its family plans the probes of each query."""
        collision = get_collision_function(spec) if has_fixed_curve(spec) else None
        return collision and cls(spec, spec.rows or 0, spec.tables or 0, collision)

    def probability(self, score: float) -> float:
        """Return the probability that an item with `score` becomes a candidate."""
        score = check_threshold(self.spec.kind, score, "a score")
        return compute_hit_probability(self.collision(score), self.rows, self.tables)

    def score_at(self, probability: float) -> float:
        """Return the worst score whose candidate probability is at least `probability`."""
        probability = check_number("probability", probability, 1e-12, 1)
        near, far = self.spec.best_score, self.spec.worst_score
        if self.spec.is_distance:
            far = 1.0
            while far < 1e300 and self.probability(far) >= probability:
                far *= 2
        for _ in range(64):
            middle = (near + far) / 2
            near, far = (middle, far) if self.probability(middle) >= probability else (near, middle)
        return near

    def candidates(self, population: Mapping[float, float]) -> float:
        """Return the expected candidate count; `population` maps each score to an item count."""
        return sum(
            check_number("a count of items", count, 0, 1e30) * self.probability(score)
            for score, count in population.items()
        )

    def bytes(self, items: int = 1) -> int:
        """Return the size of the postings of `items` items, excluding ids and values."""
        return POSTING_BYTES * self.tables * check_integer("items", items, 0)

    def points(self, count: int = 101) -> tuple[list[float], list[float]]:
        """Return `count` evenly spaced ascending scores, and the probability at each."""
        spec = self.spec
        far = self.score_at(_MIN_PLOTTED_PROBABILITY) if spec.is_distance else spec.worst_score
        low, high = sorted((spec.best_score, far))
        scores = np.linspace(low, high, check_integer("count", count, 2, 10**6)).tolist()
        return scores, list(map(self.probability, scores))

    def plot(self, width: int = 72) -> str:
        """Draw the curve as text, `width` columns wide."""
        columns = max(check_integer("width", width, 1, 1000) - MARGIN, 21)
        return draw_text_plot(*self.points(columns), self.spec.threshold)

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the curve in a .svg, .png or .pdf file. Needs matplotlib."""
        title = f"{self.spec.family}, rows={self.rows}, tables={self.tables}"
        axis = "distance" if self.spec.is_distance else "similarity"
        save_plot_file(path, *self.points(401), self.spec.threshold, title, axis)


def curve(
    kind: str = "text",
    *,
    skip: float | None = None,
    leak: float = 0.01,
    items: int | None = None,
    max_bytes: int | None = None,
    **options: Any,
) -> Curve:
    """Return the curve of `create_index` options, deriving `rows` and `tables` if omitted.

    The derived curve reaches `recall` at `threshold`. With `skip` it is the smallest that also
    passes at most the fraction `leak` of items with that score. With `max_bytes`, its tables for
    `items` items fit in that size. Raises SpecError, naming the closest curve, if none does all.
    """
    spec = make_spec(kind, options, optional=("dim",))
    collision = get_collision_function(spec)
    if collision is None:
        raise SpecError(f"family {spec.family!r} has no S-curve, as its buckets are not random")

    def make_curve(banding: BandingParameters) -> Curve:
        return Curve(replace_banding(spec, *banding), *banding, collision)

    if max_bytes is not None and items is None:
        raise InvalidValueError("a budget in bytes needs the number of items as well")
    if spec.rows and spec.tables and skip is None and max_bytes is None:
        return make_curve(BandingParameters(spec.rows, spec.tables))
    if spec.threshold is None:
        raise SpecError(f"a {kind!r} curve needs a threshold, or rows and tables and no other goal")
    threshold_collision, recall = collision(spec.threshold), get_table_recall(spec.recall)
    if spec.rows or spec.tables:
        bandings = [choose_banding(threshold_collision, recall, spec.rows, spec.tables)]
    else:
        bandings = list_sufficient_bandings(threshold_collision, recall)
    target = f"recall {recall:g} at {spec.threshold:g}"
    if not bandings:
        raise SpecError(f"no tables within the limits reach {target}; such a query scans")
    choices = list(map(make_curve, bandings))
    if max_bytes is not None and items is not None:
        check_integer("max_bytes", max_bytes, 0)
        if (min_bytes := choices[0].bytes(items)) > max_bytes:
            raise SpecError(
                f"{target} takes at least {min_bytes:,} bytes for {items:,} items, and the budget "
                f"is {max_bytes:,}; raise the budget, or ask for less recall"
            )
        choices = [choice for choice in choices if choice.bytes(items) <= max_bytes]
    if skip is None:
        return make_curve(
            choose_cheapest_banding(BandingParameters(c.rows, c.tables) for c in choices)
        )
    if collision(skip := check_threshold(kind, skip, "skip")) >= threshold_collision:
        raise InvalidValueError(f"skip is {skip:g}; it must be a worse score than the threshold")
    return _find_smallest_within_leak(choices, skip, check_number("leak", leak, 0, 1), target)


def _find_smallest_within_leak(
    choices: list[Curve], skip: float, leak: float, target: str
) -> Curve:
    if within_leak := [choice for choice in choices if choice.probability(skip) <= leak]:
        return within_leak[0]
    closest = min(choices, key=lambda choice: choice.probability(skip))
    raise SpecError(
        f"no allowed rows and tables give {target} and pass only {leak:g} of the items at "
        f"{skip:g}; the closest, rows={closest.rows} with tables={closest.tables}, pass "
        f"{closest.probability(skip):.3g}. Allow a greater leak or more space, or widen the gap"
    )
