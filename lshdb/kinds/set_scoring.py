"""Exact Jaccard and containment scores: the base class of the kinds "text" and "set"."""

import sys

import numpy as np

from lshdb.common.arrays import Floats, Ints, Ragged, WeightedSets
from lshdb.common.kernel_abi import COUNTERS, VALUES
from lshdb.common.search_types import Matches, Probe, SearchParameters
from lshdb.kernels.sets import batch_scan, distinct, features, jaccard_pairs, search
from lshdb.kernels.storage.records import measure_records
from lshdb.kinds import large_values
from lshdb.kinds.base import Kind
from lshdb.kinds.large_sets import score_large_query, search_large_query
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment

# Columns that make scoring faster in the segments that have them.
BUCKET_OFFSETS_COLUMN = "directory"
BITMAP_SIGNATURES_COLUMN = "outlines"
PARITY_SIGNATURES_COLUMN = "parity_signatures"

#: Makes a kernel take all live rows as candidates.
NO_PROBE = Probe(np.empty((0, 0), np.uint32), 0)
_NO_VALUES = Ragged.join([])


def list_auxiliary_fields(segment: Segment, *column_names: str) -> list[int]:
    """Return the fields of `collect_rows`, with no limit on postings, then pointers to columns."""
    columns = map(segment.columns.get, (BUCKET_OFFSETS_COLUMN, *column_names))
    return [sys.maxsize, *(column.pointer if column else 0 for column in columns)]


def list_search_fields(segment: Segment) -> list[int]:
    """Return a segment's row of the table `auxiliary` of `search_jaccard`, without costs."""
    return [*list_auxiliary_fields(segment, BITMAP_SIGNATURES_COLUMN, PARITY_SIGNATURES_COLUMN), 0]


def make_auxiliary_table(rows: list[list[int]]) -> Ints:
    return np.array(rows, np.int64, ndmin=2)


class JaccardKind(Kind):
    """Prepared values are a `Ragged` of uint64 features, in which a feature may repeat."""

    measures = ("jaccard", "containment")
    scores_sets = True
    tokeniser: features.Tokeniser = (features.TOKENS, 1, 0, 0)

    def prepare_values(self, values: Ragged) -> Ragged:
        return Ragged(*features.extract_batch_features(*values, self.tokeniser))

    def to_weighted_sets(self, values: Ragged) -> WeightedSets:
        members, starts = distinct.remove_batch_duplicates(*self.prepare_values(values))
        return WeightedSets(members, np.ones(len(members)), starts)

    def score_pairs(self, reader: MultiSegmentReader, a: Ints, b: Ints, threshold: float) -> Floats:
        segments = reader.segment_table
        sizes = np.maximum(*(measure_records(segments, VALUES, rows) for rows in (a, b)))
        is_small = sizes <= large_values.MAX_BATCH_BYTES
        scores = np.empty(len(a))
        scores[is_small] = self._score_small_pairs(segments, a[is_small], b[is_small], threshold)
        for pair in np.flatnonzero(~is_small):
            with large_values.limit_concurrency(sizes[pair]):
                query, _ = distinct.read_features(segments, a[[pair]], self.tokeniser)
                [score] = score_large_query(segments, self.tokeniser, query, b[[pair]], False)
                del query  # Free it before another thread can allocate as much.
            scores[pair] = score if score >= threshold else np.nan
        return scores

    def _score_small_pairs(self, segments: Ints, a: Ints, b: Ints, threshold: float) -> Floats:
        global_rows, indexes = np.unique(np.concatenate((a, b)), return_inverse=True)
        sets = distinct.read_features(segments, global_rows, self.tokeniser)
        return jaccard_pairs.score_pairs(*sets, indexes[: len(a)], indexes[len(a) :], threshold)

    def score_candidates(
        self,
        reader: MultiSegmentReader,
        queries: Ragged,
        parameters: SearchParameters,
        probe: Probe | None = None,
        auxiliary: Ints | None = None,
    ) -> Matches:
        """`auxiliary` is the kernel's table of that name, if a planner has set limits in it."""
        segments, tokeniser = reader.segment_table, self.tokeniser
        if auxiliary is None:
            auxiliary = make_auxiliary_table(list(map(list_search_fields, reader.segments)))
        probe_fields = (*(probe or NO_PROBE),)
        if large_values.is_large_set(queries):
            return search_large_query(
                segments, auxiliary, tokeniser, queries.data, probe_fields, parameters
            )
        counts = np.zeros(len(COUNTERS), np.int64)
        limits = parameters.threshold or 0.0, parameters.k or 0
        is_containment = parameters.measure is not None
        if is_containment or (probe is None and queries.row_count > 1):
            matches = batch_scan.scan_batch(
                segments, tokeniser, queries, limits, is_containment, counts
            )
        else:
            matches = search.search_jaccard(
                segments, auxiliary, tokeniser, queries, _NO_VALUES, probe_fields, limits, counts
            )
        return Matches(*matches, counts)
