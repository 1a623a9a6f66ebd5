"""A bulk load that commits in steps, and that resumes by skipping the items already stored."""

import reprlib
from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np

from lshdb.common.arrays import Ragged
from lshdb.common.spec import check_integer
from lshdb.common.thread_pool import map_ordered
from lshdb.errors import Error, ExistsError
from lshdb.kinds.base import Kind
from lshdb.kinds.batches import Batch, ItemReader
from lshdb.state.index_state import IndexState
from lshdb.state.items import read_batch
from lshdb.storage.block_writer import BlockWriter
from lshdb.storage.item_headers import decode_header
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.write.merge_policy import begin_final_merge, continue_merging
from lshdb.write.mutations import append_batches

type Mutation = Callable[[IndexState, BlockWriter], IndexState]

# Each commit of the merge that ends a load does this many times the merge work of another commit.
_FINAL_MERGE_STEPS = 16


def load_items(apply_mutation: Callable[[Mutation], int], items: ItemReader, step: int) -> int:
    """Insert `step` items with each call of `apply_mutation`; return the number added."""
    step = check_integer("step", step, 1)

    def insert_step(state: IndexState, block_writer: BlockWriter) -> IndexState:
        kind = state.definition.algorithm.kind
        skip_stored = partial(_skip_stored_items, kind, state.reader)
        with closing(map_ordered(skip_stored, items.read_batches(kind, step))) as batches:
            new_batches = (batch for batch in batches if batch.headers.row_count)
            return append_batches(state, block_writer, new_batches, replace=False)

    added_count = stored_count = 0
    try:
        is_exhausted = False
        while not is_exhausted:
            added_count += apply_mutation(insert_step)
            is_exhausted = items.rows_read < stored_count + step
            stored_count = items.rows_read
        if added_count > step:
            _run_final_merge(apply_mutation, added_count)
    except Error as error:
        if stored_count:
            error.context = f"the first {stored_count:,} items are stored, but a step failed"
        raise
    return added_count


def _run_final_merge(apply_mutation: Callable[[Mutation], int], added_count: int) -> None:
    """Merge the segments of the steps in short commits, between which other writers can run."""
    last_segment_id: int | None = None
    is_finished = False

    def merge_step(state: IndexState, block_writer: BlockWriter) -> IndexState:
        nonlocal last_segment_id, is_finished
        if last_segment_id is None:
            state = begin_final_merge(state, block_writer, added_count)
            last_segment_id = (
                state.segments.states[-1].segment.block_id if state.segments.states else 0
            )
        state = continue_merging(state, block_writer, _FINAL_MERGE_STEPS)
        segment_ids = [segment_state.segment.block_id for segment_state in state.segments.states]
        # Other writers may begin merges of their own, which this must not wait for.
        is_finished = not state.segments.merge_block_id or last_segment_id not in segment_ids
        return state

    while not is_finished:
        apply_mutation(merge_step)


def _skip_stored_items(kind: Kind, reader: MultiSegmentReader, batch: Batch) -> Batch:
    global_rows = reader.find_ids(batch.headers)
    is_stored = global_rows >= 0
    if not is_stored.any():
        return batch
    repeated = batch if is_stored.all() else batch.select_rows(is_stored)
    _require_equal_items(kind, read_batch(reader, global_rows[is_stored]), repeated)
    return batch.select_rows(~is_stored)


def _have_equal_bytes(left: Ragged, right: Ragged) -> bool:
    have_equal_sizes = np.array_equal(np.diff(left.starts), np.diff(right.starts))
    return have_equal_sizes and np.array_equal(left.get_flat_data(), right.get_flat_data())


def _require_equal_items(kind: Kind, stored: Batch, repeated: Batch) -> None:
    if all(map(_have_equal_bytes, stored, repeated, strict=True)):
        return
    # Another process may have encoded an equal set or mapping in a different order.
    columns = (records.split() for records in (*stored, *repeated))
    for old_header, old_value, header, value in zip(*columns, strict=True):
        is_equal = old_header == header or decode_header(old_header) == decode_header(header)
        if not (is_equal and np.all(kind.decode_value(old_value) == kind.decode_value(value))):
            id = decode_header(header)[0]
            raise ExistsError(
                f"the id {reprlib.repr(id)} is stored with another value or other metadata. Give "
                "each item a unique id, or replace items with upsert_many.",
                id=id,
            )
