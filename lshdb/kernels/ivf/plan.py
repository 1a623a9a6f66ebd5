"""A segment's search plan for IVF, and the transformation of queries that it describes."""

from typing import Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Bytes, Floats, Vectors
from lshdb.kernels.ivf.quantized_vectors import (
    ERROR,
    SQUARED_NORM,
    VECTOR_LEVELS,
    Centroids,
    quantize_vectors,
)
from lshdb.kernels.ivf.query_projection import project_queries
from lshdb.kernels.ivf.residual_codes import DEVIATION
from lshdb.kernels.runtime.jit import helper, inlined
from lshdb.kernels.runtime.lanes import splat, store_lanes
from lshdb.kernels.runtime.memory import i64, wrap_array
from lshdb.kernels.runtime.simd import STRIP_LANES
from lshdb.kernels.vectors.metrics import DOT, Metric
from lshdb.kernels.vectors.plans import Plan, PlanLayout
from lshdb.kernels.vectors.projection import (
    PANEL,
    get_row_address,
    load_float,
)


class ModelFields(NamedTuple):
    """What a segment has learned. `IvfSegment` keeps the arrays that these addresses point to."""

    centre: int = 0
    #: The point from which queries are projected: the centre, or under the dot product the origin.
    query_origin: int = 0
    #: A result of `pack_fixed_point_panels`.
    basis: int = 0
    centroid_strips: int = 0
    centroid_steps: int = 0
    centroid_norms: int = 0
    #: int64: list `i` is the groups `list_starts[i]:list_starts[i + 1]` of the column `codes`.
    list_starts: int = 0
    list_sizes: int = 0
    #: float32: each list's mean squared residual; under the dot product, its greatest residual.
    list_spreads: int = 0
    codes: int = 0
    #: The number of lists, padded to whole panels; 0 if the segment is to be scanned.
    list_count: int = 0
    projected_dim: int = 0
    digit_words: int = 0
    routing_products: int = 0
    unit: float = 1.0


class ProbeParameters(NamedTuple):
    """How far a search goes; `kernels.ivf.search` explains the terms."""

    min_scanned_codes: int = 0
    #: A list's distance is its centroid's plus this multiple of its spread.
    spread_weight: float = 0.0
    margin: float = 0.0
    distance_ratio: float = 0.0
    window: float = 0.0
    #: An estimate is lowered by this many standard deviations before it is compared.
    deviations: float = 0.0
    #: Below this, the scale of the margin and the window shrinks only as the radius's root does.
    short_radius: float = 0.0
    #: A query's norm outside the basis widens the search where it exceeds `outside_allowance`,
    #: by `outside_weight` times the excess.
    outside_allowance: float = 0.0
    outside_weight: float = 0.0


class TrialFields(NamedTuple):
    #: For calibration, the address of three float32 for each query; see `search_index`.
    trials: int = 0


PLAN_LAYOUT = PlanLayout(ModelFields, ProbeParameters, TrialFields)


class TransformedQueries(NamedTuple):
    quantized: Bytes
    #: The norm of each query's component outside the basis, in units.
    outside_norms: Floats


@helper
def transform_queries(plan: Plan, queries: Vectors, metric: Metric) -> TransformedQueries:
    """Project and quantize queries. Under the dot product each is scaled to one unit."""
    dim, panel_count = queries.shape[1], -(-plan.projected_dim // PANEL)
    origin = wrap_array(plan.query_origin, dim, np.float64)
    distances, products = project_queries(queries, metric, origin, plan.basis, panel_count)
    outside_norms = np.empty(len(queries), np.float64)
    for row in range(len(queries)):
        if metric == DOT:
            distances[row] = plan.unit
        outside_fraction = 0.0
        if plan.projected_dim < dim:
            outside_fraction = 1.0
            for index in range(plan.projected_dim):
                outside_fraction -= products[row, index] * products[row, index]
        outside_norms[row] = np.sqrt(max(outside_fraction, 0.0)) * distances[row] / plan.unit
    max_level = i64(VECTOR_LEVELS)
    quantized = quantize_vectors(distances, products, plan.unit, plan.projected_dim, max_level)
    if metric == DOT:
        for row in range(len(queries)):
            store_lanes(get_row_address(quantized, row) + SQUARED_NORM, splat(np.float32(0), 1))
    return TransformedQueries(quantized, outside_norms)


@helper
def wrap_centroids(plan: Plan, metric: Metric) -> Centroids:
    list_count, word_count = plan.list_count, -(-plan.projected_dim // 4)
    strips = wrap_array(plan.centroid_strips, list_count * word_count, np.uint32)
    return Centroids(
        strips.reshape(list_count // STRIP_LANES, word_count, STRIP_LANES),
        wrap_array(plan.centroid_steps, list_count, np.float32),
        wrap_array(plan.centroid_norms, list_count, np.float32),
        -np.inf if metric == DOT else 0.0,
    )


class QueryState(NamedTuple):
    """The addresses of one quantized query and of its distances to all centroids."""

    metric: Metric
    quantized: int
    centroid_distances: int
    outside_norm: float


@inlined
def get_centroid_distance(state: QueryState, list_id: int) -> Any:
    return load_float(state.centroid_distances + 4 * list_id)


@inlined
def get_list_distance(plan: Plan, state: QueryState, list_id: int) -> Any:
    penalty = np.float32(plan.spread_weight) * load_float(plan.list_spreads + 4 * list_id)
    return get_centroid_distance(state, list_id) + penalty


@inlined
def get_error_terms(plan: Plan, state: QueryState, list_id: int) -> tuple[Any, Any]:
    """Return (a, b): an estimate in this list has a standard deviation of `a * scale + b`."""
    distance = get_centroid_distance(state, list_id)
    if state.metric != DOT:
        return DEVIATION * np.sqrt(distance), 0.0
    # Neither the query's quantization error nor its component outside the basis shrinks with the
    # residual. In a distance they mostly cancel, but in a dot product they do not.
    spread = load_float(plan.list_spreads + 4 * list_id)
    outside_error = state.outside_norm * spread / np.sqrt(plan.projected_dim)
    quantization_error = load_float(state.quantized + ERROR) * abs(distance)
    return DEVIATION, outside_error + quantization_error
