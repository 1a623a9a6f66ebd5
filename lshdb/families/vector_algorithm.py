"""What the vector families share: a plan for each segment, and one kernel call for all of them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lshdb.common.arrays import Ints, Ragged, Vectors
from lshdb.common.search_types import Matches, PackedHits, PreparedQuery, SearchParameters
from lshdb.families.algorithm import IndexAlgorithm
from lshdb.families.vector_join import ScoredPairs, VectorJoin
from lshdb.kernels.vectors.exact_scan import SCAN_LAYOUT, SCAN_METHOD, scan_index
from lshdb.kernels.vectors.plans import PlanLayout, SearchResponse, pack_request
from lshdb.kernels.vectors.scoring import KernelResult, SearchOptions
from lshdb.kinds.vector_matches import complete_matches
from lshdb.kinds.vectors import VectorKind
from lshdb.storage.cache import Cache
from lshdb.storage.multi_segment_reader import MultiSegmentReader

type SearchKernel = Callable[[bytes, bytes], SearchResponse]


class SearchRequest(NamedTuple):
    """What a plan depends on, apart from the segments."""

    parameters: SearchParameters
    #: The size of each query's heap.
    capacity: int
    #: Rounded by `round_count`.
    query_count: int


class SegmentPlan(NamedTuple):
    #: The result of the family's `PlanLayout.pack`; None for an exact scan.
    fields: bytes | None = None
    #: The objects that hold the memory at the addresses in `fields`.
    owners: tuple[Any, ...] = ()


class _IndexPlan(NamedTuple):
    kernel: SearchKernel
    options: SearchOptions
    plans: bytes
    max_matches: int
    owners: tuple[Any, ...]


# A filter that passes at most this many rows, and one row in this many, is scanned at once.
# Planning would take as long.
_MAX_UNPLANNED_ROWS, _MIN_SELECTIVITY = 2048, 64
_FLOAT32 = np.dtype(np.float32)
_INDEX_PLANS = Cache[tuple[Any, ...], _IndexPlan](max_entries=64)


def round_count(count: int) -> int:
    """Round up to three significant bits, so that similar sizes share a cached plan."""
    shift = max(count.bit_length() - 3, 0)
    return -(-count >> shift) << shift


@lru_cache(maxsize=256)
def _plan_scans(segment_count: int, min_tiled_queries: int) -> bytes:
    return SCAN_LAYOUT.join([(index, min_tiled_queries, None) for index in range(segment_count)])


class VectorAlgorithm(IndexAlgorithm):
    kind: VectorKind
    plan_layout: ClassVar[PlanLayout]
    search_kernel: ClassVar[SearchKernel]
    #: The name of each bit in the `methods` of a `KernelResult`, in the order that they are tried.
    method_names: ClassVar[dict[int, str]]

    @cached_property
    def _plan_names(self) -> list[str]:
        """The name of each combination of methods."""
        return [
            " + ".join(name for bit, name in self.method_names.items() if bit & methods)
            for methods in range(sum(self.method_names) + 1)
        ]

    @abstractmethod
    def iter_segment_plans(
        self, reader: MultiSegmentReader, request: SearchRequest
    ) -> Iterator[tuple[int, SegmentPlan]]:
        """Yield the index and the plan of each segment that has live rows, in search order.

        Every filter makes a new reader, so anything costly should be cached on the segment.
        """

    def _get_plan(
        self,
        reader: MultiSegmentReader,
        parameters: SearchParameters,
        query_count: int,
        capacity: int = 0,
    ) -> _IndexPlan:
        """Return the plan for heaps of `capacity`, or by default of their initial size."""
        key = parameters, query_count, capacity, id(self.costs)
        if plan := _INDEX_PLANS.get(reader, key):
            return plan
        initial_capacity, max_matches = self.kind.get_heap_sizes(reader, parameters)
        capacity = capacity or initial_capacity
        live_count = sum(reader.live_counts)
        if live_count <= min(_MAX_UNPLANNED_ROWS, reader.row_count // _MIN_SELECTIVITY):
            plans = _plan_scans(len(reader.segments), self.kind.get_min_tiled_queries(live_count))
            options = self.kind.create_options(capacity, parameters.threshold, self.counters)
            return _IndexPlan(scan_index, options, plans, max_matches, ())
        if reader.prefix_reader and not reader.segments[-1].block_id:
            # The write buffer is always scanned, and the plan of the rest outlives most commits.
            plan = self._get_plan(reader.prefix_reader, parameters, query_count, capacity)
            layout = SCAN_LAYOUT if plan.kernel is scan_index else self.plan_layout
            min_tiled_queries = self.kind.get_min_tiled_queries(reader.live_counts[-1])
            plans = plan.plans + layout.join([(len(reader.segments) - 1, min_tiled_queries, None)])
            plan = _IndexPlan(plan.kernel, plan.options, plans, max_matches, plan.owners)
            return _INDEX_PLANS.put(reader, key, plan)
        request = SearchRequest(parameters, capacity, round_count(query_count))
        segment_plans = list(self.iter_segment_plans(reader, request))
        # A small index need not wait for the family's kernel to compile.
        kernel: SearchKernel = scan_index
        layout = SCAN_LAYOUT
        if any(plan.fields for _, plan in segment_plans):
            kernel, layout = type(self).search_kernel, self.plan_layout
        plans = layout.join(
            [
                (index, self.kind.get_min_tiled_queries(reader.live_counts[index]), plan.fields)
                for index, plan in segment_plans
            ]
        )
        options = self.kind.create_options(capacity, parameters.threshold, self.counters)
        plan = _IndexPlan(kernel, options, plans, max_matches, (self.costs, segment_plans))
        return _INDEX_PLANS.put(reader, key, plan)

    def find_all_pairs(
        self, reader: MultiSegmentReader, parameters: SearchParameters, probe_count: int
    ) -> ScoredPairs | None:
        return VectorJoin(self, self.kind, reader, parameters).find_pairs(probe_count)

    def search(
        self, reader: MultiSegmentReader, queries: Ragged, parameters: SearchParameters
    ) -> Matches:
        matrix = self.kind.prepare_queries(queries)
        plan = self._get_plan(reader, parameters, len(matrix))
        result = self._run_plan(plan, reader, matrix)
        return self._complete_search(plan, reader, matrix, parameters, result)

    def prepare_query(
        self, reader: MultiSegmentReader, parameters: SearchParameters
    ) -> PreparedQuery:
        plan, dim = self._get_plan(reader, parameters, 1), self.kind.dim
        kernel, capacity, shape = plan.kernel, plan.options.capacity, (dim,)
        # A full heap that is too small for all matches leads to another search.
        packing_limit = capacity + (capacity == plan.max_matches)
        request = pack_request(plan.options, dim, reader.segment_table, plan.plans, packing_limit)
        recall, guaranteed = parameters.recall, self.guaranteed

        def search_value(value: Any) -> PackedHits | None:
            if type(value) is not np.ndarray or value.dtype != _FLOAT32 or value.shape != shape:
                return None
            packed, methods, result = kernel(request, value.tobytes())
            if packed:
                is_exact = methods <= SCAN_METHOD
                return packed, 1.0 if is_exact else recall, is_exact or guaranteed
            return result and reader.pack_hits(
                self._complete_search(plan, reader, value[None], parameters, result)
            )

        return search_value

    def _run_plan(
        self, plan: _IndexPlan, reader: MultiSegmentReader, queries: Vectors
    ) -> KernelResult:
        request = pack_request(plan.options, self.kind.dim, reader.segment_table, plan.plans)
        _, _, result = plan.kernel(request, queries.tobytes())
        assert result is not None
        return result

    def _complete_search(
        self,
        plan: _IndexPlan,
        reader: MultiSegmentReader,
        queries: Vectors,
        parameters: SearchParameters,
        result: KernelResult,
    ) -> Matches:
        if plan.options.capacity < plan.max_matches:
            search_again = partial(self._search_subset, reader, queries, parameters)
            result = complete_matches(search_again, result, plan.options.capacity, plan.max_matches)
        starts, global_rows, scores, counts, methods = result
        if methods <= SCAN_METHOD:
            return Matches(starts, global_rows, scores, counts)
        plan_name = self._plan_names[methods]
        return Matches(
            starts, global_rows, scores, counts, plan_name, parameters.recall, self.guaranteed
        )

    def _search_subset(
        self,
        reader: MultiSegmentReader,
        queries: Vectors,
        parameters: SearchParameters,
        query_indices: Ints,
        capacity: int,
    ) -> KernelResult:
        plan = self._get_plan(reader, parameters, len(query_indices), capacity)
        return self._run_plan(plan, reader, queries[query_indices])
