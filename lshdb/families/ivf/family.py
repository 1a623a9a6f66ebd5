"""The family "learned": which segments a search scans, and which it searches by inverted lists."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

from lshdb.common.cost_model import Costs
from lshdb.common.kernel_abi import IVF_COUNTERS
from lshdb.common.spec import Spec
from lshdb.errors import SpecError
from lshdb.families.ivf.builder import IvfBuilder
from lshdb.families.ivf.probe_parameters import MAX_RECALL, IvfWorkload, choose_probe_parameters
from lshdb.families.ivf.reader import CODES, IvfSegment
from lshdb.families.ivf.transform import get_max_projected_dim
from lshdb.families.vector_algorithm import (
    SearchRequest,
    SegmentPlan,
    VectorAlgorithm,
    round_count,
)
from lshdb.kernels.ivf.plan import PLAN_LAYOUT, TrialFields
from lshdb.kernels.ivf.search import LISTS_METHOD, search_index
from lshdb.kernels.vectors.exact_scan import SCAN_METHOD
from lshdb.kinds.vectors import SCAN_COSTS, VectorKind
from lshdb.storage.cache import Cache
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment

# Training holds a segment's codes on the heap. This also keeps rows well within a code's 21 bits.
_MAX_COORDINATES = 1 << 28

_IVF_SEGMENTS = Cache[None, IvfSegment]()
_SEGMENT_PLANS = Cache[tuple[IvfWorkload, int], SegmentPlan](max_entries=128)


class InvertedFile(VectorAlgorithm):
    """Each large segment trains its own lists when it is written or merged; others are scanned.

    The recall is an average over queries, not a bound for each.
    """

    name = "learned"
    kinds = ("cosine", "euclidean", "dot")
    guaranteed = False
    counters = IVF_COUNTERS
    costs = Costs(SCAN_COSTS, query=12_000, buckets=60, code_bytes=0.015)
    plan_layout = PLAN_LAYOUT
    search_kernel = search_index
    method_names: ClassVar = {LISTS_METHOD: "learned buckets", SCAN_METHOD: "scan"}

    def __init__(self, kind: VectorKind, parameters: dict[str, Any]) -> None:
        super().__init__(kind, parameters)
        self.max_segment_rows = _MAX_COORDINATES // max(256, get_max_projected_dim(kind.dim))

    @classmethod
    def complete_spec(cls, spec: Spec) -> Spec:
        if spec.rows or spec.tables:
            raise SpecError("family 'learned' has no hash tables; leave out rows= and tables=")
        return spec

    @cached_property
    def segment_builders(self) -> Sequence[IvfBuilder]:
        return [IvfBuilder(self.kind)]

    def _plan_segment(self, segment: Segment, workload: IvfWorkload) -> SegmentPlan:
        """Return a search of the segment's lists, unless an exact scan would be faster."""
        kind, row_count = self.kind, segment.row_count
        ivf = _IVF_SEGMENTS.get_or_create(segment, None, partial(IvfSegment, segment, kind.metric))
        parameters, code_count = choose_probe_parameters(
            kind, segment.metadata, row_count, workload
        )
        code_count = min(2 * row_count, code_count * max(row_count / workload.live_count, 1))
        rerank_count = 1 if workload.has_threshold else min(2 * workload.k, workload.live_count)
        query_cost = self.costs.estimate_nanoseconds(
            {
                # Keeping k estimates in order takes time in the square of k.
                "code_bytes": code_count * ivf.code_bytes + 4 * workload.k**2,
                "products": ivf.fields.routing_products,
                "reranked": rerank_count,
                "reranked_bytes": rerank_count * kind.value_bytes,
            }
        )
        scan_cost = kind.estimate_scan_cost(workload.live_count, workload.query_count, self.costs)
        if workload.query_count * query_cost >= scan_cost:
            return SegmentPlan(None, (self.costs,))
        fields = PLAN_LAYOUT.pack(ivf.fields, parameters, TrialFields())
        return SegmentPlan(fields, (ivf, self.costs))

    def iter_segment_plans(
        self, reader: MultiSegmentReader, request: SearchRequest
    ) -> Iterator[tuple[int, SegmentPlan]]:
        live_counts, k = reader.live_counts, request.capacity
        _, threshold, recall, _ = request.parameters
        total_count = sum(live_counts)
        # The largest segments go first, since their matches narrow the search of the others.
        for index in sorted(range(len(live_counts)), key=live_counts.__getitem__, reverse=True):
            segment, live_count = reader.segments[index], live_counts[index]
            if not live_count:
                break
            if recall > MAX_RECALL or CODES not in segment.columns:
                yield index, SegmentPlan()
                continue
            workload = IvfWorkload(
                k,
                max(1, k * live_count // total_count),
                recall,
                threshold is not None,
                round_count(live_count),
                request.query_count,
            )
            create_plan = partial(self._plan_segment, segment, workload)
            key = workload, id(self.costs)
            yield index, _SEGMENT_PLANS.get_or_create(segment, key, create_plan)
