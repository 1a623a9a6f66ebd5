"""Adding the indexes of one database to those of another, without hashing items again."""

import reprlib
from collections.abc import Iterable
from typing import Literal, get_args

import numpy as np

from lshdb.common.kernel_abi import HEADERS
from lshdb.common.spec import format_options
from lshdb.errors import ExistsError, InvalidValueError, SpecError
from lshdb.state.definition import IndexDefinition
from lshdb.state.index_state import IndexState
from lshdb.state.items import contains_id
from lshdb.state.snapshot import Snapshot
from lshdb.state.write_buffer import BufferedItem
from lshdb.storage.block_writer import BlockWriter
from lshdb.storage.columns import Column, ColumnFactory
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment, SegmentState
from lshdb.transaction.write_transaction import WriteTransaction
from lshdb.write import mutations
from lshdb.write.segment_merger import rewrite_segments
from lshdb.write.segment_writer import make_column_factory

type ConflictPolicy = Literal["error", "replace", "skip"]


def require_same_hashing(
    name: str, left: tuple[object, IndexDefinition], right: tuple[object, IndexDefinition]
) -> None:
    """Raise SpecError unless the segments of two indexes are compatible.

    `left` and `right` each pair a database's path with its definition of the index `name`.
    """
    (left_path, left_definition), (right_path, right_definition) = left, right
    if left_definition.spec != right_definition.spec:
        specs = vars(left_definition.spec), vars(right_definition.spec)
        differing = [option for option in specs[0] if specs[0][option] != specs[1][option]]
        texts = [format_options({key: spec[key] for key in differing}) for spec in specs]
        raise SpecError(
            f"the index {name!r} has ({texts[0]}) in {left_path}, but ({texts[1]}) in "
            f"{right_path}; the specs must be equal. Reindex one of them to match."
        )
    if left_definition.parameters != right_definition.parameters:
        raise SpecError(
            f"the index {name!r} has the same spec in {left_path} and {right_path}, but its family "
            "drew different hash functions for them; reindex both with the same release"
        )


def merge_databases(
    target: WriteTransaction,
    source: Snapshot | WriteTransaction,
    names: Iterable[str] | None,
    on_clash: ConflictPolicy,
) -> dict[str, int]:
    """Add the indexes `names` of `source`, or all; return the change in each item count."""
    if on_clash not in get_args(ConflictPolicy.__value__):
        raise InvalidValueError(f"on_clash must be 'error', 'replace' or 'skip', not {on_clash!r}")
    target_path, source_path = target.store.path.parent, source.store.path.parent
    if source.store is target.store:
        raise InvalidValueError(f"cannot merge {target_path} into itself")
    if names is None:
        names = source.get_index_names()
    elif isinstance(names, str):
        names = [names]
    source_states = {name: source.get_state(name) for name in names}
    # All specs are compared before anything is copied, so that a mismatch fails quickly.
    for name in source_states.keys() & target.get_index_names():
        require_same_hashing(
            name,
            (target_path, target.get_state(name).definition),
            (source_path, source_states[name].definition),
        )
    added_counts = {}
    for name, source_state in source_states.items():
        if name in target.get_index_names():
            old_state = target.get_state(name)
        else:
            block = bytes(source.store.read_block(source_state.definition.block_id))
            old_state = IndexState(IndexDefinition(block, target.block_writer.add_block(block)))
        try:
            new_state = _append_index(old_state, source_state, target.block_writer, on_clash)
        except ExistsError as error:
            raise ExistsError(
                f"the index {name!r} has the id {reprlib.repr(error.id)} in both {target_path} and "
                f"{source_path}; nothing was written. Choose with on_clash='replace' or 'skip'.",
                id=error.id,
            ) from None
        target.set_state(name, new_state)
        added_counts[name] = len(new_state) - len(old_state)
    return added_counts


def _append_index(
    state: IndexState, source: IndexState, block_writer: BlockWriter, on_clash: ConflictPolicy
) -> IndexState:
    replace, skip = on_clash == "replace", on_clash == "skip"
    for incoming in source.segments.states:
        state = mutations.flush_buffer(state, block_writer)
        incoming = _delete_conflicts(incoming, state.reader) if skip else incoming
        if not incoming.live_count:
            continue
        if incoming.has_obsolete_data:  # Auxiliary columns, too, have data from deleted rows.
            copy = rewrite_segments([incoming], state.definition, block_writer, is_foreign=True)
        else:
            copy = SegmentState(_copy_segment(incoming.segment, make_column_factory(block_writer)))
        state = mutations.append_segment(state, block_writer, copy, replace)
    items = [
        BufferedItem(item.id, item.header, item.value)
        for item in source.write_buffer.values()
        if not (skip and contains_id(state, item.id))
    ]
    return mutations.append_items(state, block_writer, items, replace) if items else state


def _delete_conflicts(state: SegmentState, target: MultiSegmentReader) -> SegmentState:
    """Return `state` without the rows whose ids are in `target`."""
    reader = MultiSegmentReader.from_states([state])
    conflicts = [
        rows[target.find_ids(reader.read_records(HEADERS, rows)) >= 0]
        for rows in reader.iter_row_chunks()
    ]
    return state.delete_rows(np.concatenate([np.empty(0, np.int64), *conflicts]))


def _copy_column(column: Column, factory: ColumnFactory) -> Column:
    blocks = map(column.read_block, column.block_ids.tolist())
    block_ids = np.array([factory.add_block(bytes(block)) for block in blocks], np.int64)
    return Column(
        factory.read_block, column.width, block_ids, column.row_offsets, column.byte_count
    )


def _copy_segment(segment: Segment, factory: ColumnFactory) -> Segment:
    columns = {name: _copy_column(column, factory) for name, column in segment.columns.items()}
    return Segment(segment.row_count, columns, segment.metadata).save(factory)
