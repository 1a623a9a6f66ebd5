"""Finds a stored match for each value of a batch, by joining the batch with the index."""

from contextlib import closing
from typing import Any

import numpy as np

from lshdb.common.arrays import Ints, Keys, Ragged
from lshdb.common.kernel_abi import HEADERS
from lshdb.common.results import Hit
from lshdb.common.thread_pool import map_ordered
from lshdb.dedupe.base import ProbeRows
from lshdb.dedupe.pair_scoring import build_temporary_segment
from lshdb.dedupe.planner import make_join_parameters, plan_join
from lshdb.search.filters import Filter
from lshdb.search.searcher import Searcher
from lshdb.state.index_state import IndexState
from lshdb.storage.columns import PackedBlocks, pack_records
from lshdb.storage.item_headers import decode_headers
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment, SegmentState

# `match_many` joins groups of this many bytes of values and keys. Each join lists the hot buckets
# that it touches, so to stay linear a group also has at least as many values as they have items.
GROUP_BYTES = 32 << 20


class BatchMatcher:
    """Matches segments against one index. `hits` collects each row's match, or None."""

    def __init__(self, state: IndexState, threshold: Any, recall: Any, where: Any) -> None:
        self._algorithm = state.definition.algorithm
        self._parameters = make_join_parameters(self._algorithm.spec, threshold, recall)
        self._filter = None if where is None else Filter(where)
        self.hits: list[Hit | None] = []
        #: A lower bound on the stored items in the hot buckets of the last segment.
        self.hot_item_count = 0

    def match_segment(self, state: IndexState, segment: Segment, mutual: bool) -> Ints:
        """Return the rows of `segment` that have a match; with `mutual`, earlier rows count too."""
        stored_reader = self._filter.restrict_reader(state.reader) if self._filter else state.reader
        is_visible = np.full(segment.row_count, mutual)
        if self._filter and mutual:
            is_visible = self._filter.restrict_reader(
                MultiSegmentReader.from_states([SegmentState(segment)])
            ).get_live_mask(0)
        reader = stored_reader.with_segment(segment)
        probe_rows = ProbeRows(
            stored_reader.row_count, stored_reader.row_count + np.flatnonzero(~is_visible)
        )
        join = plan_join(self._algorithm, reader, self._parameters, probe_rows)
        edges = join.find_duplicates()
        self.hot_item_count = join.hot_item_count - segment.row_count
        ids, metas = decode_headers(reader.read_records(HEADERS, edges.earlier))
        rows, hit_offset = edges.later - stored_reader.row_count, len(self.hits)
        self.hits += [None] * segment.row_count
        hits = map(Hit, ids, edges.scores.tolist(), metas, strict=True)
        for hit_index, hit in zip((hit_offset + rows).tolist(), hits, strict=True):
            self.hits[hit_index] = hit
        return rows


def match_many(
    state: IndexState, values: Any, threshold: Any, recall: Any, where: Any
) -> list[Hit | None]:
    algorithm, matcher = state.definition.algorithm, BatchMatcher(state, threshold, recall, where)

    def hash_values(batch: Ragged) -> tuple[PackedBlocks, Keys, int]:
        keys = algorithm.compute_stored_keys(batch).T
        return (
            pack_records(batch, algorithm.kind.value_bytes),
            keys,
            batch.byte_count + 3 * keys.nbytes,
        )

    # The values become a segment, so they need the stored encoding, such as float16.
    batches = Searcher(state).encode_queries(values, as_stored=True)
    with closing(map_ordered(hash_values, batches)) as hashed_chunks:
        while True:
            blocks, keys, byte_count, row_count = [], [], 0, 0
            while (byte_count < GROUP_BYTES or row_count < matcher.hot_item_count) and (
                chunk := next(hashed_chunks, None)
            ):
                blocks.append(chunk[0])
                keys.append(chunk[1])
                byte_count, row_count = byte_count + chunk[2], row_count + chunk[1].shape[1]
            if not blocks:
                return matcher.hits
            segment = build_temporary_segment(algorithm.kind, blocks, np.concatenate(keys, axis=1))
            matcher.match_segment(state, segment, mutual=False)
