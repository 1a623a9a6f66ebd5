"""Search plans for bit sampling: the columns of each segment, and the recall budget."""

import functools

from lshdb.common.arrays import Floats, Ints, Keys
from lshdb.common.cost_model import Costs
from lshdb.common.kernel_abi import HAMMING_COUNTERS
from lshdb.families.bit_sampling.builder import BUCKET_OFFSET_COLUMN, count_prefix_bits
from lshdb.families.bit_sampling.probabilities import compute_probe_schedule, compute_sketch_limits
from lshdb.kernels.hamming.plan import BUCKET_OFFSETS, PREFIX_BITS, SearchPlan
from lshdb.kinds.bit_planes import PlaneLayout, get_column_pointer
from lshdb.storage.cache import Cache
from lshdb.storage.multi_segment_reader import MultiSegmentReader

# The fraction of the miss probability `1 - recall` that sketches use. Tables use the rest.
_SKETCH_MISS_FRACTION = 0.3
_CACHED_RECALLS = 16

# An entry keeps its `Costs` alive, so the id in its key is not reused.
_PLANS = Cache[tuple["SearchPlanner", float, int], tuple[SearchPlan, Costs]](_CACHED_RECALLS)


class SearchPlanner:
    def __init__(self, layout: PlaneLayout, sampled_bits: Keys) -> None:
        self._layout, self._sampled_bits = layout, sampled_bits
        self._get_recall_limits = functools.lru_cache(_CACHED_RECALLS)(self._split_miss_budget)

    def _split_miss_budget(self, recall: float) -> tuple[Ints, Floats]:
        """Return filter levels and a probe schedule whose miss probabilities sum to `1 - recall`.

        A search chooses among them by what it finds, so the union bound must cover them all.
        """
        bits, sketch_count = len(self._layout.bit_order), len(self._layout.sketch_lengths)
        table_count, key_bits = self._sampled_bits.shape
        sketch_miss = (1 - recall) * _SKETCH_MISS_FRACTION / max(sketch_count, 1)
        filter_levels = self._layout.build_filter_levels(
            lambda sketch_bits: compute_sketch_limits(bits, sketch_bits, sketch_miss)
        )
        reserved_miss = sketch_miss * sketch_count
        return filter_levels, compute_probe_schedule(
            bits, key_bits, table_count, recall, reserved_miss
        )

    def _build_plan(self, reader: MultiSegmentReader, recall: float, costs: Costs) -> SearchPlan:
        plan = self._layout.plan_exact_scan(reader)
        table_count, key_bits = self._sampled_bits.shape
        for info, segment in zip(plan.segment_info, reader.segments, strict=True):
            info[PREFIX_BITS] = prefix_bits = count_prefix_bits(segment.row_count, key_bits)
            info[BUCKET_OFFSETS] = get_column_pointer(
                segment, BUCKET_OFFSET_COLUMN, table_count << prefix_bits, 8
            )
        filter_levels, probe_schedule = self._get_recall_limits(recall)
        return plan._replace(
            filter_levels=filter_levels,
            sketch_recall=float(recall),
            sampled_bits=self._sampled_bits,
            probe_schedule=probe_schedule,
            costs=costs.to_array(HAMMING_COUNTERS),
        )

    def get_plan(self, reader: MultiSegmentReader, recall: float, costs: Costs) -> SearchPlan:
        key = self, recall, id(costs)
        entry = _PLANS.get(reader, key)
        return (entry or _PLANS.put(reader, key, (self._build_plan(reader, recall, costs), costs)))[
            0
        ]
