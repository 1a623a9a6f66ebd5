"""One index at one commit. A write creates a new state, so a rollback retains the previous one."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from lshdb.common.arrays import Ints
from lshdb.common.results import Id
from lshdb.state.definition import IndexDefinition
from lshdb.state.write_buffer import BufferedItem, build_buffer_segment
from lshdb.storage.cache import CacheEntries
from lshdb.storage.catalog import Manifest
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.records import BlockReader
from lshdb.storage.segments import SegmentState


class SegmentList:
    """An index's stored segments, oldest first. `merge_block_id` is its unfinished merge, or 0."""

    def __init__(self, states: tuple[SegmentState, ...] = (), merge_block_id: int = 0) -> None:
        self.states = states
        self.merge_block_id = merge_block_id
        self.live_count = sum(state.live_count for state in states)

    @cached_property
    def reader(self) -> MultiSegmentReader:
        return MultiSegmentReader.from_states(self.states)


@dataclass(eq=False)
class IndexState:
    """Immutable by convention. `write_buffer` is in insertion order."""

    definition: IndexDefinition
    segments: SegmentList = field(default_factory=SegmentList)
    write_buffer: dict[Id, BufferedItem] = field(default_factory=dict)
    buffer_bytes: int = 0
    #: The blocks of the first buffered items; of all of them once this state is committed.
    buffer_block_ids: tuple[int, ...] = ()
    cache_entries: CacheEntries = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return self.segments.live_count + len(self.write_buffer)

    @cached_property
    def reader(self) -> MultiSegmentReader:
        """A reader of all items. Its global rows extend those of `segments.reader`."""
        if not self.write_buffer:
            return self.segments.reader
        definition, items = self.definition, list(self.write_buffer.values())
        segment = build_buffer_segment(items, definition.algorithm, definition.last_buffer_segment)
        definition.last_buffer_segment = segment
        return self.segments.reader.with_segment(segment)

    def list_items_after_known_blocks(self) -> list[BufferedItem]:
        """Return the buffered items that `buffer_block_ids` does not cover; usually just one."""
        count = len(self.write_buffer) - len(self.buffer_block_ids)
        return [*islice(reversed(self.write_buffer.values()), count)][::-1]

    def set_buffer_block_ids(self, block_ids: tuple[int, ...]) -> None:
        """Record the blocks of all buffered items, after their commit."""
        items = self.list_items_after_known_blocks()
        for index, item in enumerate(items, len(self.buffer_block_ids)):
            item.block_id = block_ids[index]
        self.buffer_block_ids = block_ids

    def with_segments(self, segments: SegmentList) -> IndexState:
        return IndexState(self.definition, segments, self.write_buffer, self.buffer_bytes)

    def split_global_rows(self, global_rows: Ints) -> tuple[Ints, list[Id]]:
        """Split ascending rows of `reader` into stored rows and the ids of buffered items."""
        base_row, ids = self.segments.reader.row_count, list(self.write_buffer)
        stored_count = global_rows.searchsorted(base_row)
        buffered_ids = [ids[row - base_row] for row in global_rows[stored_count:].tolist()]
        return global_rows[:stored_count], buffered_ids


def load_state(
    store: BlockReader, manifest: Manifest, previous_state: IndexState | None
) -> IndexState:
    """Read the blocks of `manifest`, reusing what the committed `previous_state` has loaded."""
    if previous_state is None or previous_state.definition.block_id != manifest.definition:
        block = store.read_block(manifest.definition)
        previous_state = IndexState(IndexDefinition(block, manifest.definition))
    segments = previous_state.segments
    loaded = {state.segment.block_id: state for state in segments.states}
    states = tuple(
        SegmentState.load(store, entry, loaded.get(entry[0])) for entry in manifest.segments
    )
    if (states, manifest.merge) != (segments.states, segments.merge_block_id):
        segments = SegmentList(states, manifest.merge)
    block_ids = manifest.write_buffer
    buffer, buffer_bytes = _load_write_buffer(store, block_ids, previous_state)
    return IndexState(previous_state.definition, segments, buffer, buffer_bytes, block_ids)


def _load_write_buffer(
    store: BlockReader, block_ids: tuple[int, ...], previous_state: IndexState
) -> tuple[dict[Id, BufferedItem], int]:
    prefix_length = len(previous_state.buffer_block_ids)
    if block_ids[:prefix_length] == previous_state.buffer_block_ids:  # Most commits only append.
        buffer, buffer_bytes = previous_state.write_buffer.copy(), previous_state.buffer_bytes
        loaded = {}
    else:
        buffer, buffer_bytes, prefix_length = {}, 0, 0
        loaded = {item.block_id: item for item in previous_state.write_buffer.values()}
    for block_id in block_ids[prefix_length:]:
        item = loaded.get(block_id) or BufferedItem.decode(store.read_block(block_id), block_id)
        buffer[item.id] = item
        buffer_bytes += item.byte_count
    return buffer, buffer_bytes
