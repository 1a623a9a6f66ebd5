"""The working memory of an IVF search: the queue of lists, and the best estimates so far."""

from typing import Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Bytes
from lshdb.kernels.ivf.plan import QueryState
from lshdb.kernels.ivf.quantized_vectors import (
    LIST_MASK,
    NO_KEY,
    find_min_key,
    load_panel,
    pack_list_keys,
)
from lshdb.kernels.runtime.jit import helper, leaf
from lshdb.kernels.runtime.lanes import load_lanes, maximum, minimum, reduce_min, splat, store_lanes
from lshdb.kernels.runtime.memory import get_array_address
from lshdb.kernels.vectors.plans import Plan
from lshdb.kernels.vectors.projection import PANEL, load_float

#: Below the infinite offset of a padding code, and above every real estimate.
UNBOUNDED = 1e30
_INFINITE_KEY = 0x7F800000
# List keys are in tiles of this many, and each tile keeps its least key in each of 16 lanes.
_TILE_KEYS = 256
_MIN_CANDIDATE_CAPACITY = 1024
#: The groups of a list are filtered in runs of at most this many.
MAX_RUN_GROUPS = 32


class Workspace(NamedTuple):
    """Addresses in one allocation, and sizes."""

    list_keys: int
    tile_keys: int
    #: The k least estimates so far, ascending, after one that is infinitely low.
    best_estimates: int
    kth_estimate: int
    #: The 16 estimates of the current group, then their 16 lower bounds.
    group_estimates: int
    #: A bit for each row that has become a candidate.
    seen_rows: int
    #: The 16 dot products of each group of the current run.
    run_dots: int
    candidate_estimates: int
    candidate_bounds: int
    best_rows: int
    candidate_rows: int
    candidate_vectors: int
    tile_count: int
    seen_bytes: int
    candidate_capacity: int


@helper
def allocate_workspace(list_count: int, k: int, row_count: int) -> tuple[Bytes, Workspace]:
    """Return the allocation, which the caller must keep alive, and its layout."""
    tile_count, seen_bytes = -(-list_count // _TILE_KEYS), row_count // 512 * 64 + 64
    capacity = _MIN_CANDIDATE_CAPACITY + 4 * k
    byte_count = 4 * (_TILE_KEYS + 16) * tile_count + 4 * k + seen_bytes + 32 * capacity
    memory = np.empty(byte_count + 64 * MAX_RUN_GROUPS + 512, np.uint8)
    list_keys = (get_array_address(memory) + 63) & -64
    tile_keys = list_keys + 4 * _TILE_KEYS * tile_count
    best_estimates = tile_keys + 64 * tile_count + 64
    group_estimates = best_estimates + (k + 15) // 16 * 64
    run_dots = group_estimates + 128 + seen_bytes
    candidate_rows = run_dots + 64 * MAX_RUN_GROUPS
    return memory, Workspace(
        list_keys=list_keys,
        tile_keys=tile_keys,
        best_estimates=best_estimates,
        kth_estimate=best_estimates + 4 * (k - 1),
        group_estimates=group_estimates,
        seen_rows=group_estimates + 128,
        run_dots=run_dots,
        candidate_estimates=candidate_rows + 28 * capacity,
        candidate_bounds=candidate_rows + 24 * capacity,
        best_rows=candidate_rows + 16 * capacity,
        candidate_rows=candidate_rows,
        candidate_vectors=candidate_rows + 8 * capacity,
        tile_count=tile_count,
        seen_bytes=seen_bytes,
        candidate_capacity=capacity,
    )


@leaf
def _update_tile(workspace: Workspace, tile: int) -> None:
    keys, start = splat(np.int32(NO_KEY), 16), workspace.list_keys + 4 * _TILE_KEYS * tile
    for offset in range(0, 4 * _TILE_KEYS, 64):
        keys = minimum(keys, load_lanes(start + offset, np.int32, 16))
    store_lanes(workspace.tile_keys + 64 * tile, keys)


@helper
def reset_workspace(workspace: Workspace, plan: Plan, state: QueryState) -> None:
    """Queue all lists by their distance, and clear the previous query's estimates and rows."""
    weight = splat(np.float32(plan.spread_weight), PANEL)
    for first in range(0, workspace.tile_count * _TILE_KEYS, PANEL):
        keys = splat(np.int32(NO_KEY), PANEL)
        if first < plan.list_count:
            penalties = weight * load_panel(plan.list_spreads, first)
            keys = pack_list_keys(load_panel(state.centroid_distances, first) + penalties, first)
        store_lanes(workspace.list_keys + 4 * first, keys)
    if plan.spread_weight > 0:
        # The list that the query would be assigned to goes first, so a stored vector finds itself.
        key = find_min_key(state.centroid_distances, plan.list_count)
        store_lanes(workspace.list_keys + 4 * (key & LIST_MASK), splat(np.int32(key), 1))
    for tile in range(workspace.tile_count):
        _update_tile(workspace, tile)
    store_lanes(workspace.best_estimates - 4, splat(np.float32(-np.inf), 1))
    for address in range(workspace.best_estimates, workspace.group_estimates, 64):
        store_lanes(address, splat(np.float32(UNBOUNDED), 16))
    for address in range(workspace.seen_rows, workspace.seen_rows + workspace.seen_bytes, 64):
        store_lanes(address, splat(np.int32(0), 16))


@leaf
def pop_nearest_list(workspace: Workspace) -> int:
    """Return the ID of the nearest queued list, or -1. Empty lists are infinitely far."""
    keys = splat(np.int32(NO_KEY), 16)
    for tile in range(workspace.tile_count):
        keys = minimum(keys, load_lanes(workspace.tile_keys + 64 * tile, np.int32, 16))
    key = reduce_min(keys)
    if key >= _INFINITE_KEY:
        return -1
    list_id: int = key & LIST_MASK
    store_lanes(workspace.list_keys + 4 * list_id, splat(np.int32(NO_KEY), 1))
    _update_tile(workspace, list_id // _TILE_KEYS)
    return list_id


@leaf
def insert_estimate(workspace: Workspace, estimate: Any) -> None:
    """Insert into the sorted best estimates; the greatest drops out."""
    for address in range(workspace.group_estimates - 64, workspace.best_estimates - 1, -64):
        # In the other order, LLVM makes a masked store of this, which is slow on AMD's CPUs.
        capped = minimum(load_lanes(address, np.float32, 16), splat(estimate, 16))
        store_lanes(address, maximum(load_lanes(address - 4, np.float32, 16), capped))
        if load_float(address - 4) <= estimate:
            break
