"""The base of the families "simhash" and "pstable"."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

from lshdb.common.arrays import Words
from lshdb.common.cost_model import Costs
from lshdb.common.kernel_abi import RANDOM_PROJECTION_COUNTERS
from lshdb.common.spec import Spec, replace_banding
from lshdb.errors import SpecError
from lshdb.families.random_projection.builder import HashBuilder
from lshdb.families.random_projection.coefficients import Coefficients, draw_coefficients
from lshdb.families.random_projection.planner import (
    MethodPlans,
    Planner,
    SegmentDimensions,
    Workload,
)
from lshdb.families.random_projection.reader import (
    HASHES_PER_KEY,
    ROW_ORDER,
    HashedSegment,
    read_postings,
    validate_segment,
)
from lshdb.families.vector_algorithm import (
    SearchRequest,
    SegmentPlan,
    VectorAlgorithm,
    round_count,
)
from lshdb.kernels.random_projection.plan import PLAN_LAYOUT
from lshdb.kernels.random_projection.search import SKETCH_METHOD, TABLES_METHOD, search_index
from lshdb.kernels.vectors.exact_scan import SCAN_METHOD
from lshdb.kinds.vectors import SCAN_COSTS, VectorKind
from lshdb.storage.cache import Cache
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment

# One commit sorts all rows of a segment, and a load holds all its keys on the heap.
_MAX_COORDINATES = 1 << 29
_MAX_KEYS = 1 << 23

_HASHED_SEGMENTS = Cache[None, HashedSegment]()
_HASHED_COPIES = Cache[None, Segment]()
_SEGMENT_PLANS = Cache[tuple[Workload, int], tuple[MethodPlans, SegmentPlan]](max_entries=128)


class RandomProjection(VectorAlgorithm):
    """Each segment has its own tables, fitted to its size and scale, so `postings` is empty."""

    counters = RANDOM_PROJECTION_COUNTERS
    costs = Costs(
        SCAN_COSTS,
        query=12_000,
        passes=9000,
        hashes=50,
        buckets=120,
        postings=80,
        sketch_bits=0.006,
        sketch_hits=140,
        fetched_bytes=0.07,
    )
    plan_layout = PLAN_LAYOUT
    search_kernel = search_index
    method_names: ClassVar = {
        TABLES_METHOD: "tables",
        SKETCH_METHOD: "sketch scan",
        SCAN_METHOD: "scan",
    }

    def __init__(self, kind: VectorKind, parameters: dict[str, Any]) -> None:
        super().__init__(kind, parameters)
        max_keyed_rows = _MAX_KEYS // max(self.table_count, 8)
        self.max_segment_rows = min(_MAX_COORDINATES // kind.dim, max_keyed_rows)

    @classmethod
    def complete_spec(cls, spec: Spec) -> Spec:
        if spec.kind != "dot":
            return replace_banding(spec, spec.rows or 22, spec.tables or 8)
        if spec.rows or spec.tables:
            raise SpecError("a 'dot' index has no hash tables; leave out rows= and tables=")
        return spec

    @classmethod
    def get_trial_options(cls, spec: Spec) -> list[dict[str, Any]]:
        return [{}] if spec.kind == "dot" else [{}, {"tables": 2}, {"tables": 16}]

    @classmethod
    def draw(cls, spec: Spec) -> dict[str, Any]:
        return draw_coefficients(spec)

    @cached_property
    def coefficients(self) -> Coefficients:
        return Coefficients(self.spec, self.parameters)

    @cached_property
    def segment_builders(self) -> Sequence[HashBuilder]:
        return [HashBuilder(self.kind, lambda: self.coefficients)]

    @property
    def table_count(self) -> int:
        return self.spec.tables or 0

    def read_postings(self, segment: Segment, table: int) -> Words:
        if ROW_ORDER not in segment.columns:  # A search scans so small a segment.
            build = partial(self.segment_builders[0].build_in_memory, segment)
            segment = _HASHED_COPIES.get_or_create(segment, None, build)
        validate_segment(segment, self.coefficients)
        return read_postings(segment, table)

    def _plan_segment(
        self, segment: Segment, workload: Workload
    ) -> tuple[MethodPlans, SegmentPlan]:
        key = workload, id(self.costs)
        if cached := _SEGMENT_PLANS.get(segment, key):
            return cached
        load = partial(HashedSegment, segment, self.coefficients, self.kind.metric)
        hashed = _HASHED_SEGMENTS.get_or_create(segment, None, load)
        hashes_per_key = segment.metadata[HASHES_PER_KEY]
        dimensions = SegmentDimensions(segment.row_count, self.table_count, hashes_per_key)
        methods = Planner(self.kind, self.costs, dimensions, workload).plan_methods()
        fields = None
        if methods.probing.max_level >= 0 or methods.sketching.plane_count:
            fields = PLAN_LAYOUT.pack(hashed.fields, methods.probing, methods.sketching)
        plan = SegmentPlan(fields, (hashed, methods, self.costs))
        return _SEGMENT_PLANS.put(segment, key, (methods, plan))

    def iter_segment_plans(
        self, reader: MultiSegmentReader, request: SearchRequest
    ) -> Iterator[tuple[int, SegmentPlan]]:
        k, threshold, recall, _ = request.parameters
        searched_count, tables_projected, signs_projected = 0, False, False
        for index, live_count in enumerate(reader.live_counts):
            segment, plan = reader.segments[index], SegmentPlan()
            if not live_count:
                continue
            searched_count += live_count
            if recall < 1 and ROW_ORDER in segment.columns:
                workload = Workload(
                    round_count(live_count),
                    round_count(searched_count // live_count),
                    request.query_count,
                    k,
                    threshold is not None,
                    1 - recall,
                    tables_projected,
                    signs_projected,
                )
                methods, plan = self._plan_segment(segment, workload)
                tables_projected |= methods.probing.max_level >= 0
                signs_projected |= methods.sketching.plane_count > 0
            yield index, plan
