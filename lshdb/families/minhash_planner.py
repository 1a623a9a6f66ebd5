"""Choosing between the hash tables and a scan, for texts and sets.

Both reach the recall, so only cost decides. At a low threshold the buckets of one query can hold
most of the index. The kernel then scans that segment instead of reading its postings. A batch has
a second choice: `scan_batch` reads each item once for all queries, where the tables read it once
for each query that has it as a candidate. Costs are in nanoseconds, and only their ratios matter.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Ints, Ragged
from lshdb.common.search_types import Probe
from lshdb.families.minhash_base import compute_max_postings
from lshdb.families.minhash_builders import HOT_ROW_COUNT_KEY
from lshdb.kernels.sets.candidate_rows import MAX_POSTINGS
from lshdb.kernels.sets.distinct import read_features, remove_batch_duplicates
from lshdb.kernels.sets.features import CHARACTERS, TOKENS, WORDS
from lshdb.kernels.sets.search import (
    BITMAP_SIGNATURES,
    CANDIDATE_COST,
    RERANK_COST,
    estimate_search_cost,
)
from lshdb.kinds.large_values import MAX_BATCH_BYTES
from lshdb.kinds.set_scoring import JaccardKind, list_search_fields, make_auxiliary_table
from lshdb.storage.cache import Cache
from lshdb.storage.multi_segment_reader import MultiSegmentReader, append_table_row
from lshdb.storage.segments import Segment

# Reading one item and extracting its features: a fixed cost, and one for each stored byte.
_ROW_COST = 80
_BYTE_COSTS = {TOKENS: 1.0, WORDS: 3.0, CHARACTERS: 8.0}
# `scan_batch` increments a counter for each feature that an item shares with a query.
_OVERLAP_COST = 1.0
# A query that costs less than this is dominated by its fixed costs, so no plan is much faster.
_NEGLIGIBLE_QUERY_COST = 5000.0
# Overlaps are estimated from this fraction of the rows, up to a maximum count.
_SAMPLE_FRACTION, _MAX_SAMPLE_ROWS = 0.01, 128


class SegmentCosts(NamedTuple):
    """The search kernel's auxiliary table for a reader, and the cost of reading its live rows."""

    auxiliary: Ints
    read_cost: float

    def get_max_table_cost(self, query_count: int) -> float:
        """Return the cost up to which the tables are chosen without a look at the overlaps."""
        return max(self.read_cost, _NEGLIGIBLE_QUERY_COST * query_count)


_SEGMENT_COSTS = Cache[None, SegmentCosts]()


def _plan_segment(segment: Segment, live_count: int, kind: JaccardKind) -> tuple[list[int], float]:
    """Return a segment's row of the auxiliary table, and the cost of reading its live rows."""
    fields = list_search_fields(segment)
    row_bytes = segment.columns["values"].byte_count / segment.row_count
    rerank_cost = _ROW_COST + _BYTE_COSTS[kind.tokeniser[0]] * row_bytes
    # The scan of a single query reranks only the rows that no signature rejects.
    unsigned_fraction = 1 - segment.metadata.get(HOT_ROW_COUNT_KEY, 0) / segment.row_count
    row_cost = CANDIDATE_COST + (not fields[BITMAP_SIGNATURES]) * unsigned_fraction * rerank_cost
    fields[RERANK_COST] = int(rerank_cost)
    fields[MAX_POSTINGS] = compute_max_postings(segment.row_count, live_count, row_cost)
    return fields, live_count * rerank_cost


def get_segment_costs(reader: MultiSegmentReader, kind: JaccardKind) -> SegmentCosts:
    if costs := _SEGMENT_COSTS.get(reader, None):
        return costs
    if reader.prefix_reader and reader.prefix_reader.segments:
        auxiliary, read_cost = get_segment_costs(reader.prefix_reader, kind)
        fields, last_cost = _plan_segment(reader.segments[-1], reader.live_counts[-1], kind)
        auxiliary = append_table_row(auxiliary, fields)
        return _SEGMENT_COSTS.put(reader, None, SegmentCosts(auxiliary, read_cost + last_cost))
    pairs = zip(reader.segments, reader.live_counts, strict=True)
    plans = [_plan_segment(segment, live_count, kind) for segment, live_count in pairs]
    auxiliary = make_auxiliary_table([fields for fields, _ in plans])
    read_cost = sum(cost for _, cost in plans)
    return _SEGMENT_COSTS.put(reader, None, SegmentCosts(auxiliary, read_cost))


def _estimate_overlap_count(
    reader: MultiSegmentReader, kind: JaccardKind, queries: Ragged
) -> float:
    """Estimate the sum of the overlaps of all pairs of a query and a live row."""
    stored_bytes = sum(segment.columns["values"].byte_count for segment in reader.segments)
    max_rows = min(_MAX_SAMPLE_ROWS, MAX_BATCH_BYTES * reader.row_count // stored_bytes)
    sample_size = min(int(_SAMPLE_FRACTION * sum(reader.live_counts)), max_rows)
    if not sample_size:
        return 0.0
    rows = np.arange(sample_size) * reader.row_count // sample_size
    stored, _ = remove_batch_duplicates(*read_features(reader.segment_table, rows, kind.tokeniser))
    stored.sort()
    stride = int(queries.row_count**0.5)
    sample = queries.select_rows(np.arange(queries.row_count) % stride == 0)
    features, _ = remove_batch_duplicates(*sample)
    overlap_count = int(
        (stored.searchsorted(features, "right") - stored.searchsorted(features)).sum()
    )
    return (
        overlap_count * queries.row_count / sample.row_count * sum(reader.live_counts) / sample_size
    )


def is_batch_scan_faster(
    reader: MultiSegmentReader, kind: JaccardKind, queries: Ragged, probe: Probe, threshold: float
) -> bool:
    """Return whether `scan_batch` is expected to beat the tables for these prepared queries."""
    if queries.row_count < 2:
        return False
    costs = get_segment_costs(reader, kind)
    estimate_table_cost = partial(
        estimate_search_cost, reader.segment_table, costs.auxiliary, queries, (*probe,), threshold
    )
    max_cost = costs.get_max_table_cost(queries.row_count)
    if (table_cost := estimate_table_cost(max_cost)) <= max_cost:
        return False
    scan_cost = costs.read_cost + _OVERLAP_COST * _estimate_overlap_count(reader, kind, queries)
    # The first sample may have ended as soon as its estimate passed `max_cost`.
    return table_cost > scan_cost or estimate_table_cost(scan_cost) > scan_cost
