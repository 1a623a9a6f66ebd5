"""Conditional inserts: an item is inserted only if it matches no stored item."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

from lshdb.common.arrays import Ragged
from lshdb.common.results import Hit
from lshdb.dedupe.batch_match import BatchMatcher
from lshdb.dedupe.planner import make_join_parameters
from lshdb.kinds.batches import Batch
from lshdb.search.filters import Filter
from lshdb.search.searcher import Searcher
from lshdb.state.index_state import IndexState
from lshdb.state.write_buffer import build_buffer_segment
from lshdb.storage.block_writer import BlockWriter
from lshdb.storage.segments import SegmentState
from lshdb.write import mutations
from lshdb.write.segment_writer import write_segments


class ConditionalInsert:
    """The conditional insert of one item.

    The item is first searched for without the write lock, so a duplicate never waits for the lock.
    Under the lock the search is repeated only if the index has changed.
    """

    def __init__(
        self, id: Any, value: Any, meta: Any, threshold: Any, recall: Any, where: Any
    ) -> None:
        self._id, self._value, self._meta = id, value, meta
        self._threshold, self._recall = threshold, recall
        self._filter = None if where is None else Filter(where)
        self._searched_state: IndexState | None = None
        self.hit: Hit | None = None

    def find_match(self, state: IndexState) -> Hit | None:
        previous_state, kind = self._searched_state, state.definition.algorithm.kind
        if state is previous_state:
            return self.hit
        if previous_state is None:
            self._item = mutations.encode_item(kind, self._id, self._value, self._meta)
        elif previous_state.definition is not state.definition:
            # The index was replaced, perhaps by another kind, and `_value` may be a spent iterator.
            value = previous_state.definition.algorithm.kind.decode_value(self._item.value)
            self._item = mutations.encode_item(kind, self._id, value, self._meta)
        parameters = make_join_parameters(kind.spec, self._threshold, self._recall)
        searcher = Searcher(state, 1, parameters.threshold, parameters.recall, self._filter)
        [hits] = searcher.find_hits(kind.convert_to_queries(Ragged.join([self._item.value])))
        self.hit = hits[0] if hits else None
        self._searched_state = state
        return self.hit

    def insert_if_unmatched(self, state: IndexState, block_writer: BlockWriter) -> IndexState:
        if self.find_match(state):
            return state
        return mutations.append_items(state, block_writer, [self._item], replace=False)


def insert_many_if_unmatched(
    state: IndexState,
    block_writer: BlockWriter,
    batches: Iterable[Batch],
    threshold: Any,
    recall: Any,
    where: Any,
) -> tuple[IndexState, list[Hit | None]]:
    """Hash the items once, into segments in which the rows with a match are marked deleted."""
    algorithm, matcher = state.definition.algorithm, BatchMatcher(state, threshold, recall, where)
    items, batches = mutations.take_bufferable_items(state, batches)
    if items is None:
        state = mutations.flush_buffer(state, block_writer)
        with closing(write_segments(batches, state.definition, block_writer)) as segments:
            for segment in segments:
                matched_rows = matcher.match_segment(state, segment, mutual=True)
                state = mutations.append_segment(
                    state, block_writer, SegmentState(segment).delete_rows(matched_rows), False
                )
    elif items:
        matcher.match_segment(state, build_buffer_segment(items, algorithm), mutual=True)
        if new_items := [item for item, hit in zip(items, matcher.hits, strict=True) if not hit]:
            state = mutations.append_items(state, block_writer, new_items, replace=False)
    return state, matcher.hits
