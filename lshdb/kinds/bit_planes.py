"""The column "planes", with which bit codes are scored in bulk; see `kernels.hamming.planes`."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import xxhash

from lshdb.common.arrays import Floats, Ints, Keys, Words
from lshdb.common.cost_model import Costs
from lshdb.common.kernel_abi import HAMMING_COUNTERS
from lshdb.common.search_types import Probe, SearchParameters
from lshdb.errors import CorruptionError
from lshdb.kernels.hamming.plan import (
    LIVE_COUNT,
    MIN_FILTER_LEVEL,
    PLANES,
    SEGMENT_FIELD_COUNT,
    TILE_ROWS,
    SearchPlan,
)
from lshdb.kernels.hamming.planes import LINE_ROWS
from lshdb.kernels.hamming.search import search_codes
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment

PLANE_COLUMN = "planes"
# `scanned_bytes` counts the plane bytes that scans compare, and `streamed_bytes` those that they
# load, which the queries of a batch share.
HAMMING_COSTS = Costs(
    query=9_000,
    buckets=45,
    postings=1.1,
    reranked=15,
    reranked_bytes=0.05,
    scanned_bytes=0.014,
    streamed_bytes=0.014,
)
# A segment with fewer bytes of codes stays in the CPU cache, where a sketch saves too little.
_MIN_SKETCHED_BYTES = 1 << 20
# Slices of this length are read at nearly sequential speed, and a record nearly fills a block.
_MAX_TILE_ROWS = 14 * LINE_ROWS
_SKETCH_PLANE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
_NO_KEYS = np.empty((0, 0), np.uint32)
_UNLIMITED_K = 2**62


def get_tile_rows(segment_rows: int) -> int:
    return min(segment_rows + -segment_rows % LINE_ROWS, _MAX_TILE_ROWS)


def get_column_pointer(segment: Segment, name: str, record_count: int, record_bytes: int) -> int:
    """Return the pointer to a column, or 0 if it is absent. Kernels rely on its dimensions."""
    if not (column := segment.columns.get(name)):
        return 0
    if (column.row_count, column.width) != (record_count, record_bytes):
        raise CorruptionError(
            f"column {name!r} has {column.row_count} records of {column.width} bytes, expected "
            f"{record_count} of {record_bytes}; run `lshdb check`"
        )
    return column.pointer


class PlaneLayout:
    def __init__(self, bits: int, seed: int) -> None:
        self._bits, self._seed = bits, seed
        self.word_count = -(-bits // 64)
        #: The number of slices in a record: 64 bits of the code, then a popcount.
        self.slice_count = 64 + (64 * self.word_count).bit_length()
        #: The lengths, in planes, of the sketches that a scan may use.
        self.sketch_lengths = [count for count in _SKETCH_PLANE_COUNTS if count < self.word_count]

    @cached_property
    def bit_order(self) -> Keys:
        """The permutation of bits in the planes, independent of the bits that tables sample."""
        indices = (index.to_bytes(4, "little") for index in range(self._bits))
        hashes = [xxhash.xxh3_64_intdigest(index, self._seed) for index in indices]
        return np.array(hashes, np.uint64).argsort(kind="stable").astype(np.uint32)

    def get_record_bytes(self, tile_rows: int) -> int:
        return (self.slice_count * tile_rows + LINE_ROWS) // 8

    def build_filter_levels(self, compute_limits: Callable[[int], Ints]) -> Ints:
        """Return `SearchPlan.filter_levels`, given the limits for a sketch of a number of bits."""
        levels = [np.append(count, compute_limits(64 * count)) for count in self.sketch_lengths]
        return np.array([*levels, np.append(self.word_count, np.arange(self._bits + 1))])

    @cached_property
    def _exact_plan_template(self) -> SearchPlan:
        return SearchPlan(
            segment_info=np.empty(0, np.int64),
            bit_order=self.bit_order,
            filter_levels=self.build_filter_levels(lambda _: np.arange(self._bits + 1)),
            sketch_recall=1.0,
            sampled_bits=_NO_KEYS,
            probe_schedule=np.array([[-1.0, -1.0, 1.0]]),  # No step covers any distance.
            costs=HAMMING_COSTS.to_array(HAMMING_COUNTERS),
        )

    def plan_exact_scan(self, reader: MultiSegmentReader) -> SearchPlan:
        segment_info = np.zeros((len(reader.segments), SEGMENT_FIELD_COUNT), np.int64)
        segment_info[:, LIVE_COUNT] = reader.live_counts
        for info, segment in zip(segment_info, reader.segments, strict=True):
            info[TILE_ROWS] = tile_rows = get_tile_rows(max(segment.row_count, 1))
            record_count = -(-segment.row_count // tile_rows) * self.word_count
            record_bytes = self.get_record_bytes(tile_rows)
            info[PLANES] = get_column_pointer(segment, PLANE_COLUMN, record_count, record_bytes)
            if 8 * self.word_count * segment.row_count < _MIN_SKETCHED_BYTES:
                info[MIN_FILTER_LEVEL] = len(self.sketch_lengths)
        return self._exact_plan_template._replace(segment_info=segment_info)


def run_search(
    plan: SearchPlan,
    reader: MultiSegmentReader,
    queries: Words,
    parameters: SearchParameters,
    probe: Probe | None = None,
) -> tuple[Ints, Ints, Floats, Ints, Floats]:
    """Return the starts, global rows, scores and counts of `Matches`, and each query's recall."""
    bits, threshold = len(plan.bit_order), parameters.threshold
    radius = bits if threshold is None else math.floor(min(threshold, bits))
    keys, ignored_bits = probe or (_NO_KEYS, 0)
    k = parameters.k or _UNLIMITED_K
    return search_codes(reader.segment_table, queries, radius, k, keys, ignored_bits, plan)
