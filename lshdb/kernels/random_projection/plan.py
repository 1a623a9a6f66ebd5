"""A segment's search plan for random projections, and the projection of queries."""

from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Floats, Vectors
from lshdb.common.kernel_abi import PRODUCTS
from lshdb.kernels.random_projection.hashing import HashGrid
from lshdb.kernels.runtime.jit import helper, inlined
from lshdb.kernels.runtime.memory import get_array_address, i64, keep_alive, wrap_array
from lshdb.kernels.vectors.plans import Plan, PlanLayout
from lshdb.kernels.vectors.projection import (
    PANEL,
    allocate_matrix,
    compute_directions,
    multiply_panels,
    multiply_row,
    wrap_panels,
)
from lshdb.kernels.vectors.scoring import QueryBatch

# Shifting a projection to another centre magnifies its rounding error by up to this factor. Beyond
# it, the projection is computed again.
_MAX_MAGNIFICATION = 16


class SegmentFields(NamedTuple):
    """The addresses of what `HashedSegment` holds, and the pointers of its columns."""

    centre: int = 0
    #: The point from which queries are projected: the centre, or under the dot product the origin.
    query_origin: int = 0
    #: float64: the product of `query_origin` with each plane.
    origin_products: int = 0
    panels: int = 0
    float16_panels: int = 0
    signs: int = 0
    #: The row of each sorted row, as uint32. The other columns are in sorted order.
    row_order: int = 0
    #: Each distance block's least and greatest distance from the centre, as float64.
    distance_ranges: int = 0
    group_blocks: int = 0
    postings: int = 0
    jl_sketches: int = 0
    # The fields of a `HashGrid`.
    table_count: int = 0
    hash_count: int = 0
    unit: float = 1.0
    limit: float = 0.0
    shifts: int = 0
    multipliers: int = 0


class ProbePlan(NamedTuple):
    """What the multi-probe search may miss and spend."""

    #: The highest level that is probed; -1 leaves the tables out.
    max_level: int = -1
    #: Up to this level a top-k query is probed on trial, since its radius may turn out short.
    trial_level: int = -1
    #: The probability that the probed buckets miss a match.
    miss_probability: float = 0.0
    #: The JL filter passes up to this many times the squared radius.
    jl_factor: float = 0.0
    #: The postings, and the reranked vectors, that cost as much as the next method.
    posting_budget: int = 0
    rerank_budget: int = 0


class SketchPlan(NamedTuple):
    """What the sketch scan may miss and spend."""

    #: The planes that it reads: a multiple of 16 below 256; 0 leaves the sketch scan out.
    plane_count: int = 0
    #: The address of a float64 for each mismatch count: a bound on the cosine of two directions.
    cosine_bounds: int = 0
    #: The candidates that cost as much as a query's share of an exact scan.
    candidate_budget: int = 0


PLAN_LAYOUT = PlanLayout(SegmentFields, ProbePlan, SketchPlan)


@helper
def wrap_grid(plan: Plan) -> HashGrid:
    shifts = wrap_array(plan.shifts, plan.hash_count, np.float32)
    multipliers = wrap_array(plan.multipliers, plan.hash_count, np.uint32)
    return HashGrid(plan.table_count, plan.unit, plan.limit, shifts, multipliers)


@inlined
def is_method_failing(abandoned_count: int, tried_count: int, max_fraction: float) -> bool:
    """Return whether a method has abandoned so many queries that the rest need not try it."""
    return abandoned_count >= 8 and abandoned_count > max_fraction * tried_count


class Projection(NamedTuple):
    """The queries' distances from an origin, and their directions' products with some panels."""

    distances: Floats
    products: Vectors
    #: The `origin_products` of that origin; 0 if nothing is projected yet.
    origin_products: int


@helper
def create_empty_projection() -> Projection:
    return Projection(np.empty(0, np.float64), np.empty((0, 0), np.float32), i64(0))


@helper
def _can_shift(known: Projection, distances: Floats, column_count: int) -> bool:
    if known.origin_products == 0 or known.products.shape[1] < column_count:
        return False
    for row in range(len(distances)):
        is_in_range = 1e-30 < distances[row] < 1e30
        if not is_in_range or known.distances[row] > _MAX_MAGNIFICATION * distances[row]:
            return False
    return True


@helper
def project_queries(
    batch: QueryBatch, plan: Plan, first_panel: int, panel_count: int, known: Projection
) -> Projection:
    """Project the queries from a segment's origin, on `panel_count` panels.

    Where it is accurate enough, this shifts `known`, their projection from another origin.
    """
    query_count, dim = batch.queries.shape
    origin = wrap_array(plan.query_origin, dim, np.float64)
    distances, directions = compute_directions(batch.queries, batch.metric, origin)
    first_plane, plane_count = first_panel * PANEL, panel_count * PANEL
    products = allocate_matrix(query_count, plane_count)
    if _can_shift(known, distances, plane_count):
        old = wrap_array(known.origin_products + 8 * first_plane, plane_count, np.float64)
        new = wrap_array(plan.origin_products + 8 * first_plane, plane_count, np.float64)
        for row in range(query_count):
            known_distance, reciprocal = known.distances[row], 1 / distances[row]
            for plane in range(plane_count):
                product = known.products[row, plane] * known_distance + (old[plane] - new[plane])
                products[row, plane] = product * reciprocal
        return Projection(distances, products, plan.origin_products)
    batch.counts[PRODUCTS] += query_count * plane_count * dim
    if query_count == 1:
        row, out = get_array_address(directions), get_array_address(products)
        multiply_row(row, plan.float16_panels + 2 * first_plane * dim, 2, (panel_count, dim), out)
    else:
        panels = wrap_panels(plan.panels + 4 * first_plane * dim, panel_count, dim)
        multiply_panels(directions, query_count, panels, products)
    keep_alive(directions)
    return Projection(distances, products, plan.origin_products)
