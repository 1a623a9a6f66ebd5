"""Merging changes into the metadata of stored items. Their values and their order stay as is."""

import itertools
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lshdb.common.arrays import Ints, Ragged
from lshdb.common.kernel_abi import BASE_ROW, HEADERS
from lshdb.common.results import Id
from lshdb.errors import Error, InvalidTypeError, InvalidValueError, NotFoundError
from lshdb.kinds.batches import CHUNK_ROWS, ChunkReader, attach_item_id
from lshdb.state.index_state import IndexState, SegmentList
from lshdb.storage.block_writer import BlockWriter
from lshdb.storage.item_headers import (
    check_id,
    decode_headers,
    encode_headers,
)
from lshdb.write.header_patches import patch_headers
from lshdb.write.merge_policy import run_merge_policy
from lshdb.write.mutations import flush_if_full
from lshdb.write.segment_writer import make_column_factory

type Changes = Mapping[str, Any]


def _check_changes(changes: Any) -> Changes:
    if not isinstance(changes, dict | Mapping):
        raise InvalidTypeError(f"metadata changes must be a dict, not {type(changes).__name__}")
    return changes


def _merge_changes(headers: Ragged, changes: Sequence[Changes]) -> Ragged:
    ids, metas = decode_headers(headers)
    merged = [
        {**meta, **each} if meta else dict(each) or meta
        for meta, each in zip(metas, changes, strict=True)
    ]
    try:
        return encode_headers(ids, merged)
    except Error as error:
        id, error.row = ids[error.row or 0], None  # That row is not the caller's.
        raise attach_item_id(error, id) from None


def _update_stored_rows(
    state: IndexState, block_writer: BlockWriter, global_rows: Ints, changes: Sequence[Changes]
) -> IndexState:
    """Update ascending, distinct rows of `state.segments`."""
    reader, factory = state.segments.reader, make_column_factory(block_writer)
    base_rows = [*reader.segment_table[:, BASE_ROW].tolist(), reader.row_count]
    bounds = global_rows.searchsorted(base_rows).tolist()
    states = list(state.segments.states)
    for index, (start, end) in enumerate(itertools.pairwise(bounds)):
        for rows in reader.split_rows(HEADERS, global_rows[start:end]) if start < end else ():
            headers = reader.read_records(HEADERS, rows)
            headers = _merge_changes(headers, changes[start : start + len(rows)])
            rows = rows - base_rows[index]
            states[index] = patch_headers(states[index], rows, headers, state.definition, factory)
            start += len(rows)
    return state.with_segments(SegmentList(tuple(states), state.segments.merge_block_id))


def _update_buffered_items(state: IndexState, changes: Mapping[Id, Changes]) -> IndexState:
    if not changes:
        return state
    buffer = state.write_buffer.copy()
    headers = Ragged.join([buffer[id].header for id in changes])
    for id, header in zip(
        changes, _merge_changes(headers, [*changes.values()]).split(), strict=True
    ):
        buffer[id] = replace(buffer[id], header=header, block_id=0)
    buffer_bytes = sum(item.byte_count for item in buffer.values())
    return IndexState(state.definition, state.segments, buffer, buffer_bytes)


def _finish_update(state: IndexState, block_writer: BlockWriter) -> IndexState:
    segments = run_merge_policy(state.segments, state.definition, block_writer)
    return flush_if_full(state.with_segments(segments), block_writer)


def _combine_changes(ids: Sequence[Any], changes: Sequence[Any]) -> dict[Id, Changes]:
    combined: dict[Id, Changes] = {}
    for id, each in zip(ids, changes, strict=True):
        try:
            checked_id, each = check_id(id), _check_changes(each)
        except Error as error:
            raise attach_item_id(error, id) from None
        combined[checked_id] = {**combined[checked_id], **each} if checked_id in combined else each
    return combined


def update_metadata(
    state: IndexState, block_writer: BlockWriter, ids: Any, changes: Any
) -> IndexState:
    """Merge each mapping of `changes` into the metadata of the corresponding id."""
    id_reader, change_reader = (
        ChunkReader(ids, "ids", "id"),
        ChunkReader(changes, "changes", "meta"),
    )
    while True:
        id_chunk, id_count = id_reader.read_chunk(CHUNK_ROWS)
        change_chunk, change_count = change_reader.read_chunk(CHUNK_ROWS)
        if id_count != change_count:
            raise InvalidValueError(
                f"{'ids' if id_count < change_count else 'changes'} ended after "
                f"{min(id_reader.rows_read, change_reader.rows_read)} elements, before the other; "
                "nothing was written. Give one mapping of changes for every id."
            )
        if not id_count:
            return _finish_update(state, block_writer) if id_reader.rows_read else state
        stored = _combine_changes(id_chunk, change_chunk)
        buffered = {id: stored.pop(id) for id in state.write_buffer.keys() & stored.keys()}
        state = _update_buffered_items(state, buffered)
        if stored:
            stored_ids, stored_changes = list(stored), list(stored.values())
            global_rows = state.segments.reader.find_ids(encode_headers(stored_ids))
            order = global_rows.argsort(kind="stable")
            if global_rows[order[0]] < 0:
                id = stored_ids[order[0]]
                message = f"the index has no item {reprlib.repr(id)}; nothing was written"
                raise NotFoundError(message, id=id)
            ordered_changes = [stored_changes[index] for index in order.tolist()]
            state = _update_stored_rows(state, block_writer, global_rows[order], ordered_changes)


def update_metadata_rows(
    state: IndexState, block_writer: BlockWriter, global_rows: Ints, changes: Any
) -> IndexState:
    """Merge one mapping into the metadata of distinct live rows of `state.reader`."""
    changes = _check_changes(changes)
    if not len(global_rows):
        return state
    stored_rows, buffered_ids = state.split_global_rows(np.sort(global_rows))
    state = _update_buffered_items(state, dict.fromkeys(buffered_ids, changes))
    state = _update_stored_rows(state, block_writer, stored_rows, [changes] * len(stored_rows))
    return _finish_update(state, block_writer)
