"""Weighted MinHash by consistent weighted sampling: the family "cws"."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from lshdb.common.arrays import Ints, Keys, Ragged, WeightedSets
from lshdb.common.cost_model import Costs
from lshdb.common.kernel_abi import VALUES
from lshdb.common.search_types import Matches, Probe, SearchParameters
from lshdb.common.thread_pool import map_ordered
from lshdb.families.minhash_base import (
    BucketOffsetsBuilder,
    MinHashBase,
    compute_max_postings,
    split_value_steps,
)
from lshdb.kernels.sets.candidate_rows import MAX_POSTINGS
from lshdb.kernels.weighted_sets.histograms import compute_histograms
from lshdb.kernels.weighted_sets.sampling import (
    LANES,
    DrawCache,
    compute_bucket_keys,
    create_draw_cache,
)
from lshdb.kinds.base import Kind
from lshdb.kinds.set_scoring import make_auxiliary_table
from lshdb.kinds.weighted import (
    HISTOGRAMS_COLUMN,
    TOTALS_COLUMN,
    WeightedKind,
    list_search_fields,
)
from lshdb.storage.builders import SegmentBuild, SegmentBuilder, Step
from lshdb.storage.cache import Cache
from lshdb.storage.columns import PackedBlocks, pack_array, pack_records
from lshdb.storage.multi_segment_reader import MultiSegmentReader

# Nanoseconds for a row that its total or its histogram rejects.
_FILTERED_ROW_COST = 10
_AUXILIARY_TABLES = Cache[None, Ints]()


class HistogramBuilder(SegmentBuilder):
    """Stores each set's total weight and weight histogram, which bound its score."""

    columns = (HISTOGRAMS_COLUMN, TOTALS_COLUMN)

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        def write_histograms(row_ranges: list[tuple[int, int]]) -> None:
            pack = partial(_pack_histograms, build.reader.segment_table[0, VALUES])
            for histograms, totals in list(map_ordered(pack, row_ranges)):
                build.append_blocks(HISTOGRAMS_COLUMN, histograms)
                build.append_blocks(TOTALS_COLUMN, totals, 8)

        return split_value_steps(build.segment, write_histograms)


def _pack_histograms(values: int, row_range: tuple[int, int]) -> tuple[PackedBlocks, PackedBlocks]:
    data, starts, totals = compute_histograms(values, *row_range)
    return pack_records(Ragged(data, starts)), pack_array(totals)


class WeightedMinHash(MinHashBase):
    name = "cws"
    kinds = ("weighted",)
    kind: WeightedKind
    costs = Costs(MinHashBase.costs, hashed_bytes=0.03, reranked_bytes=1)

    def __init__(self, kind: Kind, parameters: dict[str, Any]) -> None:
        super().__init__(kind, parameters)
        self._coefficients = self.group_coefficients(LANES)
        self._idle_caches: list[DrawCache] = []

    def keys(self, values: WeightedSets) -> Keys:
        try:
            cache = self._idle_caches.pop()
        except IndexError:
            cache = create_draw_cache(self._coefficients)
        keys = compute_bucket_keys(values, self._coefficients, self.rows, self.tables, cache)
        self._idle_caches.append(cache)
        return keys

    @cached_property
    def segment_builders(self) -> Sequence[SegmentBuilder]:
        return BucketOffsetsBuilder(self.tables), HistogramBuilder()

    def search_buckets(
        self,
        reader: MultiSegmentReader,
        queries: WeightedSets,
        parameters: SearchParameters,
        probe: Probe,
    ) -> Matches:
        if (auxiliary := _AUXILIARY_TABLES.get(reader, None)) is None:
            rows = list(map(list_search_fields, reader.segments))
            for fields, segment, live_count in zip(
                rows, reader.segments, reader.live_counts, strict=True
            ):
                fields[MAX_POSTINGS] = compute_max_postings(
                    segment.row_count, live_count, _FILTERED_ROW_COST
                )
            auxiliary = _AUXILIARY_TABLES.put(reader, None, make_auxiliary_table(rows))
        return self.kind.score_candidates(reader, queries, parameters, probe, auxiliary)
