"""Searching all segments of an index, each by the methods that its plan allows.

A method hands the queries that it abandons to the next: tables, sketch scan, exact scan. All
segments fill the same heaps, so each starts with the radius that the earlier ones reached.
"""

import numpy as np

from lshdb.kernels.random_projection.hashing import JL_SIZE, SIGN_PLANES
from lshdb.kernels.random_projection.multi_probe import probe_tables
from lshdb.kernels.random_projection.plan import (
    PLAN_LAYOUT,
    create_empty_projection,
    project_queries,
)
from lshdb.kernels.random_projection.sketch_scan import scan_sketches
from lshdb.kernels.runtime.jit import kernel
from lshdb.kernels.runtime.memory import i64
from lshdb.kernels.vectors.exact_scan import SCAN_METHOD, scan_segment
from lshdb.kernels.vectors.plans import SearchResponse, finish_search, open_search
from lshdb.kernels.vectors.projection import PANEL
from lshdb.kernels.vectors.scoring import (
    list_query_indices,
)

#: Bits in the `methods` of a `KernelResult`.
SKETCH_METHOD, TABLES_METHOD = 2, 4
_SIGN_PANELS = SIGN_PLANES // PANEL
_PLAN_DTYPE = PLAN_LAYOUT.dtype


@kernel
def search_index(request: bytes, queries: bytes) -> SearchResponse:
    search = open_search(request, queries)
    batch, segments, methods = search.batch, search.segments, i64(0)
    plans = np.frombuffer(search.plan_bytes, _PLAN_DTYPE)
    # The first projections, from which those for later segments are shifted.
    first_hashes = first_signs = create_empty_projection()
    for index in range(len(plans)):
        plan, pending = plans[index], list_query_indices(batch)
        if plan.max_level >= 0:
            panel_count = -(-(JL_SIZE + plan.hash_count) // PANEL)
            hashes = project_queries(batch, plan, _SIGN_PANELS, panel_count, first_hashes)
            if first_hashes.origin_products == 0:
                first_hashes = hashes
            pending = probe_tables(batch, pending, hashes, plan, segments)
            methods |= TABLES_METHOD if len(pending) < len(batch.queries) else 0
        if plan.plane_count and len(pending):
            signs = project_queries(batch, plan, 0, _SIGN_PANELS, first_signs)
            if first_signs.origin_products == 0:
                first_signs = signs
            pending_count = len(pending)
            pending = scan_sketches(batch, pending, signs, plan, segments)
            methods |= SKETCH_METHOD if len(pending) < pending_count else 0
        if len(pending):
            scan_segment(batch, pending, plan.min_tiled_queries, segments, plan.segment)
            methods |= SCAN_METHOD
    return finish_search(search, methods)
