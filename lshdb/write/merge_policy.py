"""The merge policy: which segments to merge, which rows to drop, and how much one write merges."""

import math
from collections.abc import Sequence

import numpy as np

from lshdb.common.arrays import Flags
from lshdb.state.definition import IndexDefinition
from lshdb.state.index_state import IndexState, SegmentList
from lshdb.storage.block_writer import BlockWriter
from lshdb.storage.segments import SegmentState
from lshdb.write.segment_merger import (
    MergeProgress,
    SegmentMerger,
    can_reuse_item_blocks,
    count_item_bytes,
    rewrite_segments,
)

# A commit may write this many bytes for merges, plus a multiple of what it wrote for itself.
STEP_BYTES = 16 << 20
_MERGE_BYTES_PER_WRITTEN_BYTE = 8
# Small segments merge in pairs, which keeps queries fast; large ones in fours, to write less.
SMALL_SEGMENT_ROWS = 1 << 15
_MAX_FINAL_MERGE_WORK_PER_BYTE = 2

# A segment is rewritten when it has this fraction of deleted rows, or when both it and an index
# of more than MIN_COPY_BYTES have the second fraction.
_MAX_DELETED_FRACTION = 0.3
_MAX_INDEX_DELETED_FRACTION = 0.15
# A segment is also rewritten when its patches have this fraction of its rows, and this many rows.
_MAX_PATCHED_FRACTION = 1 / 8
MIN_REWRITE_PATCHED_ROWS = 1024

# The data file never shrinks, and a merge's inputs are freed only when it ends. So one merge copies
# the items of at most this fraction of the index, in the row ranges with the most deleted rows.
_MAX_COPIED_FRACTION = 0.12
MIN_COPY_BYTES = 16 << 20
ROW_RANGE_BYTES = 4 << 20
# A row range with fewer deleted rows than this is not worth copying.
_MIN_COPIED_DELETED_FRACTION = 0.1


def _get_deleted_fraction(state: SegmentState) -> float:
    return state.deleted_count / state.segment.row_count


def _estimate_merge_work(state: SegmentState, work_per_row: int) -> int:
    segment = state.segment
    is_clean = _get_deleted_fraction(state) <= _MIN_COPIED_DELETED_FRACTION
    reused_bytes = count_item_bytes(segment) if is_clean and can_reuse_item_blocks(segment) else 0
    return segment.byte_count - reused_bytes + work_per_row * state.live_count


def _is_too_large(definition: IndexDefinition, row_count: int, byte_count: int) -> bool:
    algorithm = definition.algorithm
    return row_count > algorithm.max_segment_rows or byte_count > algorithm.max_segment_bytes


def _needs_rewrite(state: SegmentState, states: Sequence[SegmentState]) -> bool:
    max_patched_count = max(
        MIN_REWRITE_PATCHED_ROWS, _MAX_PATCHED_FRACTION * state.segment.row_count
    )
    deleted_fraction = _get_deleted_fraction(state)
    if deleted_fraction > _MAX_DELETED_FRACTION or state.patched_count > max_patched_count:
        return True
    if deleted_fraction <= _MAX_INDEX_DELETED_FRACTION:
        return False
    total_bytes = sum(each.segment.byte_count for each in states)
    deleted_bytes = sum(each.segment.byte_count * _get_deleted_fraction(each) for each in states)
    return (
        total_bytes > MIN_COPY_BYTES and deleted_bytes > _MAX_INDEX_DELETED_FRACTION * total_bytes
    )


def _select_merge_inputs(
    states: Sequence[SegmentState],
    definition: IndexDefinition,
    busy_ids: Sequence[int],
    max_work: float,
) -> slice | None:
    """Return the earliest and longest run that fills a size tier, or a segment to rewrite."""
    work_per_row = sum(builder.work_per_row for builder in definition.segment_builders)
    works = [_estimate_merge_work(state, work_per_row) for state in states]
    for start in range(len(states)):
        selected = None
        row_count = live_count = byte_count = work = max_live_count = 0
        for index, state in enumerate(states[start:], start):
            row_count += state.segment.row_count
            live_count += state.live_count
            byte_count += state.segment.byte_count
            work += works[index]
            max_live_count = max(max_live_count, state.live_count)
            is_too_large = index > start and _is_too_large(definition, row_count, byte_count)
            if is_too_large or work > max_work or state.segment.block_id in busy_ids:
                break
            if live_count >= (2 if max_live_count < SMALL_SEGMENT_ROWS else 4) * max_live_count:
                selected = slice(start, index + 1)
            elif index == start and _needs_rewrite(state, states):
                selected = slice(start, start + 1)
        if selected:
            return selected
    return None


def _select_dropped_rows(inputs: Sequence[SegmentState], index_bytes: int) -> list[Flags]:
    """Return, for each input, the mask of the deleted rows that a merge should omit."""
    masks = [state.get_deleted_mask() for state in inputs]
    row_ranges: list[tuple[float, float, Flags]] = []  # Deleted fraction, live bytes, mask.
    rebuilt_bytes = 0
    for state, mask in zip(inputs, masks, strict=True):
        item_bytes = count_item_bytes(state.segment)
        rebuilt_bytes += state.segment.byte_count - item_bytes
        if state.deleted_count and can_reuse_item_blocks(state.segment):
            for view in np.array_split(mask, min(len(mask), item_bytes // ROW_RANGE_BYTES + 1)):
                deleted_count = int(np.count_nonzero(view))
                live_bytes = item_bytes * (len(view) - deleted_count) / len(mask)
                row_ranges.append((deleted_count / len(view), live_bytes, view))
    # Every merge rebuilds all other columns, so copying less than their size would save little.
    budget = max(MIN_COPY_BYTES, _MAX_COPIED_FRACTION * index_bytes, rebuilt_bytes)
    for deleted_fraction, live_bytes, view in sorted(row_ranges, key=lambda each: -each[0]):
        if budget > 0 and deleted_fraction > _MIN_COPIED_DELETED_FRACTION:
            budget -= live_bytes
        else:
            view[:] = False
    return masks


def _begin_merge(
    states: Sequence[SegmentState], inputs: slice, block_writer: BlockWriter
) -> MergeProgress:
    index_bytes = sum(state.segment.byte_count for state in states)
    dropped_masks = _select_dropped_rows(states[inputs], index_bytes)
    copies_headers = [
        state.patched_count > _MAX_PATCHED_FRACTION / 2 * state.segment.row_count
        for state in states[inputs]
    ]
    return MergeProgress.begin(states[inputs], dropped_masks, copies_headers, block_writer)


def _advance_merge(
    states: list[SegmentState],
    progress: MergeProgress,
    definition: IndexDefinition,
    block_writer: BlockWriter,
    budget: float,
) -> MergeProgress | None:
    """Continue a merge. If it finishes, replace its inputs in `states` and return None.

    A merge that other builders began is discarded, which also returns None.
    """
    start = [state.segment.block_id for state in states].index(progress.inputs[0])
    inputs = slice(start, start + len(progress.inputs))
    merger = SegmentMerger(progress, states[inputs], definition, block_writer)
    if not merger.can_resume():
        states[inputs] = [state for state in states[inputs] if state.live_count]
        return None
    result = merger.run(budget)
    if isinstance(result, MergeProgress):
        return result
    states[inputs] = [result] if result.live_count else []
    return None


def run_merge_policy(
    segments: SegmentList,
    definition: IndexDefinition,
    block_writer: BlockWriter,
    written_bytes: int = 0,
) -> SegmentList:
    """Drop empty segments and merge others, after a write of `written_bytes`.

    At most one merge is left unfinished. Until it finishes, only merges that fit the budget run.
    """
    block_id = segments.merge_block_id
    progress = MergeProgress.load(block_writer.store, block_id) if block_id else None
    busy_ids = progress.inputs if progress else []
    states = [
        state for state in segments.states if state.live_count or state.segment.block_id in busy_ids
    ]
    earned_bytes = _MERGE_BYTES_PER_WRITTEN_BYTE * written_bytes
    byte_limit = block_writer.byte_count + STEP_BYTES + earned_bytes
    if progress and earned_bytes:
        if progress := _advance_merge(states, progress, definition, block_writer, earned_bytes):
            block_id = block_writer.add_block(progress.encode())
        else:
            block_id, busy_ids = 0, []
    while True:
        budget: float = byte_limit - block_writer.byte_count
        max_work, budget = (budget, math.inf) if block_id else (math.inf, budget)
        inputs = _select_merge_inputs(states, definition, busy_ids, max_work)
        if inputs is None:
            return SegmentList(tuple(states), block_id)
        progress = _begin_merge(states, inputs, block_writer)
        if progress := _advance_merge(states, progress, definition, block_writer, budget):
            block_id, busy_ids = block_writer.add_block(progress.encode()), progress.inputs


def continue_merging(
    state: IndexState, block_writer: BlockWriter, step_count: int = 1
) -> IndexState:
    """Advance the unfinished merge, if any. Every commit to an index takes one such step."""
    if not state.segments.merge_block_id:
        return state
    written_bytes = max(1, step_count * STEP_BYTES // _MERGE_BYTES_PER_WRITTEN_BYTE)
    segments = run_merge_policy(state.segments, state.definition, block_writer, written_bytes)
    return state.with_segments(segments)


def begin_final_merge(state: IndexState, block_writer: BlockWriter, added_count: int) -> IndexState:
    """Begin to merge the last segments, which a load has just filled with `added_count` rows.

    A query visits every segment. The merge is skipped if it would cost more than the load did.
    """
    states, definition = list(state.segments.states), state.definition
    work_per_row = sum(builder.work_per_row for builder in definition.segment_builders)
    start = len(states)
    row_count = byte_count = 0
    for each in reversed(states):
        row_count += each.segment.row_count
        byte_count += each.segment.byte_count
        if row_count > 2 * added_count or _is_too_large(definition, row_count, byte_count):
            break
        start -= 1
    inputs = states[start:]
    work = sum(_estimate_merge_work(each, work_per_row) for each in inputs)
    max_work = _MAX_FINAL_MERGE_WORK_PER_BYTE * sum(each.segment.byte_count for each in inputs)
    if len(inputs) < 2 or work > max_work or not all(each.live_count for each in states):
        return state
    # This replaces an unfinished merge, whose inputs are usually among these.
    progress = _begin_merge(states, slice(start, None), block_writer)
    return state.with_segments(
        SegmentList(tuple(states), block_writer.add_block(progress.encode()))
    )


def purge_obsolete_data(
    segments: SegmentList, definition: IndexDefinition, block_writer: BlockWriter
) -> SegmentList:
    """Rewrite each segment that has deleted rows or patches, and discard an unfinished merge."""
    states = [
        rewrite_segments([state], definition, block_writer) if state.has_obsolete_data else state
        for state in segments.states
        if state.live_count
    ]
    return SegmentList(tuple(states))


def _is_compact(state: SegmentState, definition: IndexDefinition) -> bool:
    return not state.has_obsolete_data and all(
        builder.is_built(state.segment) or not builder.should_build(state.segment)
        for builder in definition.segment_builders
    )


def merge_all_segments(
    segments: SegmentList, definition: IndexDefinition, block_writer: BlockWriter
) -> SegmentList:
    """Return as few segments as the limits allow, with all their columns and no obsolete data.

    An unfinished merge is discarded.
    """
    groups: list[list[SegmentState]] = []
    row_count = byte_count = 0
    for state in (state for state in segments.states if state.live_count):
        row_count, byte_count = row_count + state.live_count, byte_count + state.segment.byte_count
        if not groups or _is_too_large(definition, row_count, byte_count):
            groups.append([])
            row_count, byte_count = state.live_count, state.segment.byte_count
        groups[-1].append(state)
    states = [
        group[0]
        if len(group) == 1 and _is_compact(group[0], definition)
        else rewrite_segments(group, definition, block_writer)
        for group in groups
    ]
    return SegmentList(tuple(states))
