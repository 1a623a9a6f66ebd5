"""Choosing how to search a hashed segment: by its tables, by its sketches, or by an exact scan.

A plan depends on sizes alone. Each method then abandons any query that proves more costly than the
next method would be. The tables and the sketch scan split the miss probability between them, so the
guarantee holds whichever of them answers.
"""

import math
from typing import NamedTuple

from lshdb.common.arrays import Floats, get_address
from lshdb.common.cost_model import Costs
from lshdb.families.random_projection.probabilities import compute_cosine_bounds, compute_jl_factor
from lshdb.kernels.random_projection.hashing import JL_SIZE, SIGN_PLANES
from lshdb.kernels.random_projection.plan import ProbePlan, SketchPlan
from lshdb.kernels.vectors.projection import get_padded_row_count
from lshdb.kinds.vectors import VectorKind

_PLANE_COUNTS = (96, 128, 176, 240)
# Fractions of the miss probability. Tables are used where one more level of probes is cheap.
_BUCKETS_FRACTION, _JL_FRACTION = 0.09, 0.01
# Fractions of the next method's cost that tables may spend: on trial, and when they should work.
_TRIAL_FRACTION, _TABLES_FRACTION = 0.04, 0.5
_MAX_LEVEL = 12
# In few dimensions, the k nearest of many rows are within this fraction of the data's extent,
# whatever the data. Signs hardly tell such close rows apart, but tables do.
_SHORT_RADIUS = 0.1


class Workload(NamedTuple):
    """A search of one segment."""

    live_count: int
    #: The live rows of this and all earlier segments, as a multiple of `live_count`.
    searched_ratio: int
    query_count: int
    k: int | None
    has_threshold: bool
    miss_probability: float
    #: Whether an earlier segment has projected the queries, which this one can then shift.
    tables_projected: bool
    signs_projected: bool


class SegmentDimensions(NamedTuple):
    row_count: int
    table_count: int
    hashes_per_key: int


class MethodPlans(NamedTuple):
    probing: ProbePlan
    sketching: SketchPlan
    #: The array at the address `sketching.cosine_bounds`.
    cosine_bounds: Floats | None = None


def _estimate_sketch_hits(k: int, miss_probability: float, plane_count: int) -> float:
    """Return the rows that pass a sketch scan: a fit to word, sentence and image vectors."""
    return float(k + k**0.8 * max(math.log(miss_probability) ** 2, 2) * 1600 / plane_count)


class Planner:
    """Plans one workload. All costs are nanoseconds for one query."""

    def __init__(
        self, kind: VectorKind, costs: Costs, dimensions: SegmentDimensions, workload: Workload
    ) -> None:
        self._dim = kind.dim
        self._costs = costs
        self._dimensions = dimensions
        self._workload = workload
        scan_cost = kind.estimate_scan_cost(workload.live_count, workload.query_count, costs)
        self._scan_cost = scan_cost / workload.query_count
        self._rerank_cost = costs.estimate_nanoseconds(
            {"reranked": 1, "reranked_bytes": kind.value_bytes, "fetched_bytes": kind.value_bytes}
        )
        # Excluded rows pass the sketch scan too, but are not fetched.
        self._live_fraction = min(workload.live_count / dimensions.row_count, 1)
        self._hit_cost = max(costs["sketch_hits"] + self._live_fraction * self._rerank_cost, 1)

    def _estimate_projection_cost(self, plane_count: int, is_projected: bool) -> float:
        query_count = self._workload.query_count
        products = (
            0 if is_projected else plane_count * self._dim * get_padded_row_count(query_count)
        )
        cost = self._costs.estimate_nanoseconds({"products": products, "passes": 2})
        return float(cost / query_count)

    def _estimate_sketch_cost(self, plane_count: int) -> float:
        workload, row_count = self._workload, self._dimensions.row_count
        hit_count = _estimate_sketch_hits(workload.k or 10, workload.miss_probability, plane_count)
        hit_count = min(hit_count / (self._live_fraction * workload.searched_ratio), row_count / 8)
        return float(
            self._estimate_projection_cost(SIGN_PLANES, workload.signs_projected)
            + self._costs["sketch_bits"] * (plane_count + 24) * row_count
            + hit_count * self._hit_cost
        )

    def _plan_probing(self, sketch_cost: float) -> ProbePlan:
        costs, workload = self._costs, self._workload
        _, table_count, hashes_per_key = self._dimensions
        if not table_count:
            return ProbePlan()
        trial_fraction = _TRIAL_FRACTION if workload.k else 0
        next_cost = min(sketch_cost, self._scan_cost)
        if workload.k and (workload.k / workload.live_count) ** (1 / self._dim) < _SHORT_RADIUS:
            trial_fraction, next_cost = _TABLES_FRACTION, self._scan_cost
        hash_count = table_count * hashes_per_key
        fixed_cost = self._estimate_projection_cost(JL_SIZE + hash_count, workload.tables_projected)
        fixed_cost += costs["hashes"] * hash_count

        def find_max_level(fraction: float) -> int:
            probe_cost = max(costs["buckets"] + costs["postings"], 1)
            probes_per_table = (fraction * next_cost - fixed_cost) / probe_cost / table_count
            level = int(math.log2(probes_per_table)) if probes_per_table >= 1 else -1
            return min(level, hashes_per_key, _MAX_LEVEL)

        max_level, trial_level = find_max_level(_TABLES_FRACTION), find_max_level(trial_fraction)
        if max_level < 0 or (trial_level < 0 and not workload.has_threshold):
            return ProbePlan()
        return ProbePlan(
            max_level=max_level,
            trial_level=trial_level,
            miss_probability=_BUCKETS_FRACTION * workload.miss_probability,
            jl_factor=compute_jl_factor(JL_SIZE, _JL_FRACTION * workload.miss_probability),
            posting_budget=int(next_cost / max(costs["postings"], 1)),
            rerank_budget=int(next_cost / max(self._rerank_cost, 1)),
        )

    def plan_methods(self) -> MethodPlans:
        plane_count = min(_PLANE_COUNTS, key=self._estimate_sketch_cost)
        sketch_cost = self._estimate_sketch_cost(plane_count)
        probing = self._plan_probing(sketch_cost)
        if sketch_cost > self._scan_cost:
            return MethodPlans(probing, SketchPlan())
        miss_probability = self._workload.miss_probability
        if probing.max_level >= 0:
            miss_probability *= 1 - _BUCKETS_FRACTION - _JL_FRACTION
        bounds = compute_cosine_bounds(SIGN_PLANES, plane_count, miss_probability)
        budget = int(self._scan_cost / self._hit_cost)
        return MethodPlans(probing, SketchPlan(plane_count, get_address(bounds), budget), bounds)
