"""Inserts and deletes. Each returns the next state, and a failure leaves the given one intact."""

import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np

from lshdb import kernels
from lshdb.common.arrays import Ints, Ragged
from lshdb.common.results import Id
from lshdb.errors import Error, ExistsError
from lshdb.kinds.base import Kind
from lshdb.kinds.batches import Batch, attach_item_id, encode_value
from lshdb.state.definition import IndexDefinition
from lshdb.state.index_state import IndexState, SegmentList
from lshdb.state.items import read_ids
from lshdb.state.write_buffer import BufferedItem, join_buffered_items
from lshdb.storage.block_writer import BlockWriter
from lshdb.storage.item_headers import check_id, decode_headers, encode_header
from lshdb.storage.segments import SegmentState
from lshdb.write.merge_policy import run_merge_policy
from lshdb.write.segment_writer import write_segments

# The write buffer is flushed when it reaches either size.
WRITE_BUFFER_ROWS = 256
WRITE_BUFFER_BYTES = 1 << 20


def _make_exists_error(id: Id) -> ExistsError:
    return ExistsError(
        f"the id {reprlib.repr(id)} is already in the index or earlier in this batch; nothing was "
        "written. Use upsert to replace an item.",
        id=id,
    )


def encode_item(kind: Kind, id: Any, value: Any, meta: Any) -> BufferedItem:
    try:
        checked_id = check_id(id)
        header = encode_header(checked_id, meta)
        encoded_value = encode_value(kind, value)
    except Error as error:
        raise attach_item_id(error, id) from None
    return BufferedItem(checked_id, header, encoded_value)


def _delete_stored_rows(segments: SegmentList, global_rows: Ints) -> SegmentList:
    """Delete ascending, distinct, live rows."""
    if not len(global_rows):
        return segments
    states, base_row = [], 0
    for state in segments.states:
        count = global_rows.searchsorted(base_row + state.segment.row_count)
        states.append(state.delete_rows(global_rows[:count] - base_row) if count else state)
        global_rows = global_rows[count:]
        base_row += state.segment.row_count
    return SegmentList(tuple(states), segments.merge_block_id)


def _finish_delete(
    state: IndexState,
    block_writer: BlockWriter,
    segments: SegmentList,
    buffered_ids: Collection[Id],
) -> IndexState:
    """Return `state` with `segments`, and without `buffered_ids` in its write buffer."""
    buffer, buffer_bytes = state.write_buffer, state.buffer_bytes
    if buffered_ids:
        buffer = buffer.copy()
        buffer_bytes -= sum(buffer.pop(id).byte_count for id in buffered_ids)
    if segments is not state.segments:
        segments = run_merge_policy(segments, state.definition, block_writer)
    elif not buffered_ids:
        return state
    return IndexState(state.definition, segments, buffer, buffer_bytes)


def delete_rows(state: IndexState, block_writer: BlockWriter, global_rows: Ints) -> IndexState:
    """Delete distinct live rows of `state.reader`, which may be in the write buffer."""
    stored_rows, buffered_ids = state.split_global_rows(np.sort(global_rows))
    segments = _delete_stored_rows(state.segments, stored_rows)
    return _finish_delete(state, block_writer, segments, buffered_ids)


def delete_ids(
    state: IndexState, block_writer: BlockWriter, header_batches: Iterable[Ragged]
) -> IndexState:
    """Delete the items with the ids of these headers. Absent ids are ignored."""
    segments = state.segments
    buffered_ids: set[Id] = set()
    for headers in header_batches:
        if state.write_buffer:
            buffered_ids |= state.write_buffer.keys() & decode_headers(headers)[0]
        global_rows = segments.reader.find_ids(headers)
        if len(global_rows := global_rows[global_rows >= 0]) > 1:
            global_rows.sort()
            global_rows = global_rows[np.diff(global_rows, prepend=-1) > 0]
        segments = _delete_stored_rows(segments, global_rows)
    return _finish_delete(state, block_writer, segments, buffered_ids)


def _fills_buffer(row_count: int, byte_count: int) -> bool:
    return row_count >= WRITE_BUFFER_ROWS or byte_count >= WRITE_BUFFER_BYTES


def flush_if_full(state: IndexState, block_writer: BlockWriter) -> IndexState:
    is_full = _fills_buffer(len(state.write_buffer), state.buffer_bytes)
    return flush_buffer(state, block_writer) if is_full else state


def append_items(
    state: IndexState, block_writer: BlockWriter, items: Sequence[BufferedItem], replace: bool
) -> IndexState:
    """Add a few items to the write buffer, and flush it if that fills it."""
    if replace:
        state = delete_ids(state, block_writer, [Ragged.join([item.header for item in items])])
    elif state.segments.states:
        for item in items:
            if state.segments.reader.find_id(item.header) >= 0:
                raise _make_exists_error(item.id)
    buffer, buffer_bytes = state.write_buffer.copy(), state.buffer_bytes
    for item in items:
        if item.id in buffer:
            if not replace:
                raise _make_exists_error(item.id)
            # `delete_ids` has removed the earlier items, so `buffer_block_ids` stays valid.
            buffer_bytes -= buffer.pop(item.id).byte_count
        buffer[item.id] = item
        buffer_bytes += item.byte_count
    state = IndexState(
        state.definition, state.segments, buffer, buffer_bytes, state.buffer_block_ids
    )
    return flush_if_full(state, block_writer)


def append_batches(
    state: IndexState, block_writer: BlockWriter, batches: Iterable[Batch], replace: bool
) -> IndexState:
    """Add any number of items: to the write buffer if they fit, otherwise as new segments."""
    items, batches = take_bufferable_items(state, batches)
    if items is None:
        return flush_buffer(state, block_writer, batches, replace)
    return append_items(state, block_writer, items, replace) if items else state


def take_bufferable_items(
    state: IndexState, batches: Iterable[Batch]
) -> tuple[list[BufferedItem] | None, Iterable[Batch]]:
    """Return the items if all fit in the write buffer; otherwise None and all of the batches."""
    batches = iter(batches)
    consumed: list[Batch] = []
    row_count, byte_count = len(state.write_buffer), state.buffer_bytes
    for batch in batches:
        consumed.append(batch)
        row_count += batch.headers.row_count
        byte_count += batch.headers.byte_count + batch.values.byte_count
        if _fills_buffer(row_count, byte_count):
            return None, chain(consumed, batches)
    return [item for batch in consumed for item in _split_batch(batch)], ()


def _split_batch(batch: Batch) -> Iterator[BufferedItem]:
    ids, _ = decode_headers(batch.headers)
    return map(BufferedItem, ids, batch.headers.split(), batch.values.split(), strict=True)


def flush_buffer(
    state: IndexState,
    block_writer: BlockWriter,
    batches: Iterable[Batch] = (),
    replace: bool = False,
) -> IndexState:
    """Write the buffered items, followed by `batches`, as segments."""
    if state.write_buffer:
        batches = chain([join_buffered_items(state.write_buffer.values())], batches)
    state = IndexState(state.definition, state.segments)
    with closing(write_segments(batches, state.definition, block_writer)) as segments:
        for segment in segments:
            state = append_segment(state, block_writer, SegmentState(segment), replace)
    return state


def append_segment(
    state: IndexState, block_writer: BlockWriter, new_state: SegmentState, replace: bool
) -> IndexState:
    """Add a stored segment to an index whose write buffer is empty.

    With `replace`, the last item with each id is retained. Otherwise a repeated id is an error.
    """
    segments = SegmentList((*state.segments.states, new_state), state.segments.merge_block_id)
    superseded_rows = kernels.storage.item_headers.find_superseded_rows(
        segments.reader.segment_table
    )
    superseded_rows.sort()
    if len(superseded_rows) and not replace:
        raise _make_exists_error(read_ids(segments.reader, superseded_rows[:1])[0])
    segments = _delete_stored_rows(segments, superseded_rows)
    written_bytes = new_state.segment.byte_count
    segments = run_merge_policy(segments, state.definition, block_writer, written_bytes)
    return IndexState(state.definition, segments)


def set_properties(
    state: IndexState, block_writer: BlockWriter, properties: Mapping[str, Any]
) -> IndexState:
    """Replace the properties of the index."""
    block = state.definition.encode_with_properties(properties)
    definition = IndexDefinition(block, block_writer.add_block(block))
    return IndexState(definition, state.segments, state.write_buffer, state.buffer_bytes)
