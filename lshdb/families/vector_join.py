"""The self-join of a cosine or Euclidean index, by SimHash tables that suit its threshold.

The stored tables suit queries at any threshold, and so none well. This join sketches each point's
direction from a common centre. Two points within a distance t, and at least r from the centre, are
at an angle of at most 2 asin(t / 2r), which sets the tables, and for each point the sketch bits
in which a match may differ. The few points nearer to the centre are searched for instead.
"""

import math
from contextlib import closing
from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Bytes, Floats, Ints, Keys, Words
from lshdb.common.kernel_abi import VALUES
from lshdb.common.search_types import SearchParameters
from lshdb.common.thread_pool import map_ordered
from lshdb.families.algorithm import IndexAlgorithm
from lshdb.families.random_projection.coefficients import draw_planes
from lshdb.families.vector_join_planner import (
    JoinTablePlan,
    compute_mismatch_limits,
    plan_tables,
    sample_mismatch_counts,
)
from lshdb.kernels.vectors.metrics import COSINE, DOT
from lshdb.kernels.vectors.projection import pack_panels
from lshdb.kernels.vectors.sketch_join import (
    SKETCH_BITS,
    collect_pairs,
    compute_keys,
    sketch_rows,
)
from lshdb.kinds.vectors import VectorKind
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.postings import build_sorted_postings, get_keys, get_rows, make_postings

#: With fewer rows to check, searching for each is about as fast.
MIN_PROBE_ROWS = 4096
_CHUNK_ROWS = 8192
_SAMPLE_ROWS = 256
# The fractions of the points nearest to the centre that may be searched for.
_INNER_FRACTIONS = (0, 0.002, 0.02)
# Covers the rounding of the projections.
_ANGLE_MARGIN = 1e-4
_MAX_ANGLE = 1.5
# Beyond these limits the data has large groups of near copies, whose pairs would be quadratic. A
# join by searches skips most of those.
_MAX_BUCKET_ROWS = 1 << 14
_MAX_CANDIDATES_PER_ROW, _EXTRA_CANDIDATES = 16, 1 << 21
_MAX_INNER_MATCHES = 1024

#: Later rows, earlier rows and scores.
type ScoredPairs = tuple[Ints, Ints, Floats]


class _Sketches(NamedTuple):
    global_rows: Ints
    words: Words
    distances: Floats


def _split_chunks(count: int, size: int = _CHUNK_ROWS) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


class VectorJoin:
    def __init__(
        self,
        algorithm: IndexAlgorithm,
        kind: VectorKind,
        reader: MultiSegmentReader,
        parameters: SearchParameters,
    ) -> None:
        self._algorithm, self._kind, self._reader = algorithm, kind, reader
        self._parameters, self._threshold = parameters, parameters.threshold or 0.0
        #: The greatest distance between the points of a pair.
        self._radius = self._threshold
        if kind.metric == COSINE:
            self._radius = math.sqrt(2 - 2 * self._threshold + 1e-12)
        # Independent of the stored planes, which the searches use.
        self._generator = np.random.PCG64(kind.spec.seed).jumped()

    def find_pairs(self, probe_count: int) -> ScoredPairs | None:
        """Return all pairs; None if searching for `probe_count` of the rows is expected to win."""
        row_count, recall = sum(self._reader.live_counts), self._parameters.recall
        probe_count = min(probe_count, row_count)
        if self._kind.metric == DOT or recall > 1 - 1e-9 or probe_count < MIN_PROBE_ROWS:
            return None
        # Nanoseconds: a sketch scan is linear in the rows, and an IVF search grows slowly.
        search_cost = 10_000 + (
            row_count / 2 if self._algorithm.guaranteed else 20 * row_count**0.5
        )
        if probe_count * search_cost < row_count * self._kind.dim * SKETCH_BITS * 0.05:
            return None
        sketches = self._compute_sketches()
        plan, min_distance = self._choose_plan(sketches, search_cost)
        if plan.nanoseconds > probe_count * search_cost:
            return None
        is_outer = sketches.distances >= min_distance
        limits = compute_mismatch_limits(self._bound_angles(sketches.distances[is_outer]), recall)
        candidates = self._collect_candidates(sketches.words[is_outer], limits, plan)
        if candidates is None:
            return None
        inner_pairs = self._search_rows(sketches.global_rows[~is_outer])
        if inner_pairs is None:
            return None
        outer_pairs = self._score_candidates(sketches.global_rows[is_outer], candidates)
        later, earlier, scores = map(np.concatenate, zip(*inner_pairs, *outer_pairs, strict=True))
        return later, earlier, scores

    def _compute_sketches(self) -> _Sketches:
        kind, reader = self._kind, self._reader
        global_rows = np.flatnonzero(reader.get_global_live_mask())
        sample_rows = global_rows[:: -(-len(global_rows) // _SAMPLE_ROWS)].copy()
        points = kind.prepare_values(reader.read_records(VALUES, sample_rows)).astype(np.float64)
        if kind.metric == COSINE:
            points /= np.linalg.norm(points, axis=1, keepdims=True)
        # The mean spreads the directions more evenly than the median, unless it includes outliers.
        distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
        centre = points[distances <= 4 * np.median(distances)].mean(axis=0)
        planes = draw_planes(self._generator, SKETCH_BITS, kind.dim)
        panels, options = pack_panels(planes.astype(np.float32)), kind.create_options(0)

        def sketch_chunk(chunk: slice) -> tuple[Words, Floats]:
            return sketch_rows(reader.segment_table, global_rows[chunk], options, centre, panels)

        with closing(map_ordered(sketch_chunk, _split_chunks(len(global_rows)))) as results:
            return _Sketches(global_rows, *map(np.concatenate, zip(*results, strict=True)))

    def _choose_plan(self, sketches: _Sketches, search_cost: float) -> tuple[JoinTablePlan, float]:
        """Return the tables, and the least distance from the centre of the points in them."""
        row_count, pair_fractions = len(sketches.distances), sample_mismatch_counts(sketches.words)
        choices = [(JoinTablePlan(math.inf), 0.0)]
        for fraction in _INNER_FRACTIONS:
            min_distance = float(np.quantile(sketches.distances, fraction))
            if self._radius < 2 * min_distance * math.sin(_MAX_ANGLE / 2):
                angle = self._bound_angles(np.array([min_distance])).item()
                plan = plan_tables(angle, self._parameters.recall, row_count, pair_fractions)
                # These searches cover all rows, not only the earlier ones.
                cost = plan.nanoseconds + 2 * fraction * row_count * search_cost
                choices.append((plan._replace(nanoseconds=cost), min_distance))
        return min(choices)

    def _bound_angles(self, distances: Floats) -> Floats:
        """Return the greatest angle from a point to a match that is no nearer to the centre."""
        return np.asarray(2 * np.arcsin(self._radius / (2 * distances)) + _ANGLE_MARGIN)

    def _collect_candidates(self, words: Words, limits: Bytes, plan: JoinTablePlan) -> Keys | None:
        """Return the distinct (later, earlier) indices of the pairs that pass, or None."""
        ranks = self._generator.random_raw((plan.table_count, SKETCH_BITS)).argsort(kind="stable")
        masks = np.packbits(ranks < plan.key_bits, axis=1).view(np.uint64)
        capacity = _MAX_CANDIDATES_PER_ROW * len(words) + _EXTRA_CANDIDATES

        def collect_table(table: int) -> Keys | None:
            postings = build_sorted_postings(compute_keys(words, masks[table]))
            pairs = np.empty((capacity, 2), np.uint32)  # Only the pages that are written are used.
            count = collect_pairs(
                postings, words, masks[: table + 1], limits, _MAX_BUCKET_ROWS, pairs
            )
            return None if count < 0 else pairs[:count].copy()

        tables: list[Keys] = []
        with closing(map_ordered(collect_table, range(plan.table_count))) as results:
            for pairs in results:
                if pairs is None or len(pairs) + sum(map(len, tables)) > capacity:
                    return None
                tables.append(pairs)
        return np.concatenate(tables)

    def _score_candidates(self, global_rows: Ints, candidates: Keys) -> list[ScoredPairs]:
        # Sorting reads each later vector once, and in the order of the file.
        postings = np.sort(make_postings(candidates[:, 0], candidates[:, 1]))

        def score_chunk(chunk: slice) -> ScoredPairs:
            later = global_rows[get_keys(postings[chunk])]
            earlier = global_rows[get_rows(postings[chunk])]
            scores = self._kind.score_pairs(self._reader, later, earlier, self._threshold)
            is_match = ~np.isnan(scores)
            return later[is_match], earlier[is_match], scores[is_match]

        with closing(map_ordered(score_chunk, _split_chunks(len(postings) or 1))) as results:
            return list(results)

    def _search_rows(self, global_rows: Ints) -> list[ScoredPairs] | None:
        """Return each pair with one of the ascending `global_rows` once, or None if too many."""
        parameters = self._parameters._replace(k=_MAX_INNER_MATCHES)

        def search_chunk(chunk: slice) -> ScoredPairs | None:
            values = self._reader.read_records(VALUES, global_rows[chunk])
            queries = self._kind.convert_to_queries(values)
            matches = self._algorithm.search(self._reader, queries, parameters)
            if np.diff(matches.starts).max() == _MAX_INNER_MATCHES:
                return None
            searched, other = global_rows[chunk][matches.get_query_indices()], matches.global_rows
            # Of two rows that are both searched for, the later one reports their pair.
            is_new = (other < searched) | ~np.isin(other, global_rows)
            later, earlier = np.maximum(searched, other), np.minimum(searched, other)
            return later[is_new], earlier[is_new], matches.scores[is_new]

        chunks = []
        with closing(map_ordered(search_chunk, _split_chunks(len(global_rows), 256))) as results:
            for pairs in results:
                if pairs is None:
                    return None
                chunks.append(pairs)
        return chunks
