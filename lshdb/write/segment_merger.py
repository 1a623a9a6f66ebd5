"""Merging adjacent segments into one, in steps that can be spread over many commits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import msgpack
import numpy as np

from lshdb.common.arrays import Flags, pack_flags, unpack_flags
from lshdb.common.kernel_abi import CORE_COLUMNS, HEADER_COLUMN, HEADERS, VALUES
from lshdb.state.definition import IndexDefinition
from lshdb.storage.block_writer import BlockWriter
from lshdb.storage.builders import Checkpoint, encode_builder_versions, run_builders
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.records import BlockReader
from lshdb.storage.segments import (
    STALE_SYMBOLS_KEY,
    Segment,
    SegmentState,
    decode_bitmap,
    encode_bitmap,
)
from lshdb.write.header_patches import find_patched_rows, patch_headers
from lshdb.write.merge_builders import ItemMerger, TableMerger
from lshdb.write.segment_writer import make_column_factory

# The item blocks of a smaller input are always copied, which leaves fewer partly filled blocks.
MIN_REUSE_BYTES = 1 << 20
# A smaller header column is copied too, because most of it may still be uncompressed.
MIN_REUSE_HEADER_BYTES = 8 << 20


def count_item_bytes(segment: Segment) -> int:
    return segment.columns[HEADER_COLUMN].byte_count + segment.columns["values"].byte_count


def can_reuse_item_blocks(segment: Segment) -> bool:
    return count_item_bytes(segment) >= MIN_REUSE_BYTES


@dataclass(frozen=True)
class MergeProgress:
    """The plan and the progress of a merge, as they are stored between commits."""

    #: The header blocks of the input segments.
    inputs: list[int]
    #: For each input, the encoded bitmap of the rows that the output omits, or None for no rows.
    #: Other deleted rows stay in the output, so that their blocks need not be copied.
    dropped: list[bytes | None]
    #: The merge owns the blocks of `output` from this id on. The others belong to its inputs.
    first_block_id: int
    #: For each input, whether all its headers are copied, which applies its patches.
    copies_headers: list[bool]
    #: The versions of the builders to which `checkpoint` refers.
    version: bytes | None = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    output: Segment | None = None

    @classmethod
    def begin(
        cls,
        states: Sequence[SegmentState],
        dropped_masks: Sequence[Flags],
        copies_headers: list[bool],
        block_writer: BlockWriter,
    ) -> MergeProgress:
        inputs = [state.segment.block_id for state in states]
        dropped = [
            encode_bitmap(pack_flags(mask)) if mask.any() else None for mask in dropped_masks
        ]
        return cls(inputs, dropped, block_writer.next_block_id, copies_headers)

    def encode(self) -> bytes:
        progress = {
            "copies_headers": self.copies_headers,
            "version": self.version,
            "checkpoint": self.checkpoint,
        }
        output = self.output and self.output.encode()
        fields = [self.inputs, self.dropped, self.first_block_id, progress, output]
        encoded: bytes = msgpack.packb(fields)
        return encoded

    @classmethod
    def load(cls, store: BlockReader, block_id: int) -> MergeProgress:
        fields = msgpack.unpackb(store.read_block(block_id))
        inputs, dropped, first_block_id, progress, output = fields
        output = output and Segment.decode(store.read_block, output)
        if isinstance(progress, list):  # Format 1 stores no version, so its merges restart.
            return cls(inputs, dropped, first_block_id, [False] * len(inputs), output=output)
        copies_headers, version = progress["copies_headers"], progress["version"]
        checkpoint = Checkpoint(*progress["checkpoint"])
        return cls(inputs, dropped, first_block_id, copies_headers, version, checkpoint, output)

    def iter_owned_block_ids(self) -> Iterator[int]:
        block_ids = self.output.iter_block_ids() if self.output else ()
        return (block_id for block_id in block_ids if block_id >= self.first_block_id)


class SegmentMerger:
    """Runs the steps of one merge. `states` are the current states of its inputs.

    With `is_foreign`, the inputs belong to another database, so all their blocks are copied.
    """

    def __init__(
        self,
        progress: MergeProgress,
        states: Sequence[SegmentState],
        definition: IndexDefinition,
        block_writer: BlockWriter,
        is_foreign: bool = False,
    ) -> None:
        self._progress, self._states, self._definition = progress, states, definition
        self._block_writer, self._factory = block_writer, make_column_factory(block_writer)
        segments = [state.segment for state in states]
        self._retained: list[Flags] = [
            ~unpack_flags(None if dropped is None else decode_bitmap(dropped), segment.row_count)
            for segment, dropped in zip(segments, progress.dropped, strict=True)
        ]
        reuses_values = [not is_foreign and can_reuse_item_blocks(each) for each in segments]
        reuses_headers = [
            not (is_foreign or copies_headers)
            and segment.columns[HEADER_COLUMN].byte_count >= MIN_REUSE_HEADER_BYTES
            for segment, copies_headers in zip(segments, progress.copies_headers, strict=True)
        ]
        self._has_stale_symbols = any(
            may_reuse and (dropped is not None or STALE_SYMBOLS_KEY in segment.metadata)
            for segment, dropped, may_reuse in zip(
                segments, progress.dropped, reuses_headers, strict=True
            )
        )
        self._builders = [
            ItemMerger(HEADERS, states, self._retained, reuses_headers),
            ItemMerger(VALUES, states, self._retained, reuses_values),
            TableMerger(segments, self._retained),
            *definition.segment_builders,
        ]
        self._version = encode_builder_versions(self._builders)

    def can_resume(self) -> bool:
        """Return whether the stored checkpoint, if any, refers to the steps of these builders."""
        return self._progress.output is None or self._progress.version == self._version

    def _open_output(self) -> Segment:
        if output := self._progress.output:
            return Segment(output.row_count, dict(output.columns), dict(output.metadata))
        widths = {name: self._states[0].segment.columns[name].width for name in CORE_COLUMNS}
        return Segment(
            sum(int(np.count_nonzero(mask)) for mask in self._retained),
            {name: self._factory.create_builder(width).finish() for name, width in widths.items()},
        )

    def run(self, budget: float = math.inf) -> MergeProgress | SegmentState:
        """Do about `budget` bytes of work; return the progress, or the output if it is finished."""
        byte_limit = self._block_writer.byte_count + budget

        def should_pause(work: int) -> bool:
            nonlocal byte_limit
            is_exhausted = self._block_writer.byte_count >= byte_limit
            byte_limit -= work
            return is_exhausted

        output, start = self._open_output(), self._progress.checkpoint
        checkpoint = run_builders(self._builders, output, self._factory, start, should_pause)
        if checkpoint is not None:
            return replace(
                self._progress, version=self._version, checkpoint=checkpoint, output=output
            )
        if self._has_stale_symbols:
            output.metadata[STALE_SYMBOLS_KEY] = True
        retained = np.concatenate(self._retained)
        deleted = np.concatenate([state.get_deleted_mask() for state in self._states])
        state = SegmentState(output.save(self._factory))
        state = state.delete_rows(np.flatnonzero(deleted[retained]))
        if any(each.patches for each in self._states):
            return self._transfer_patches(state, retained, deleted)
        return state

    def _transfer_patches(
        self, state: SegmentState, retained: Flags, deleted: Flags
    ) -> SegmentState:
        """Patch the output's headers that were reused, or that were updated after their copy."""
        inputs = MultiSegmentReader.from_states(self._states)
        output = MultiSegmentReader.from_states([state])
        is_patched = np.zeros(len(retained), np.bool_)
        base_row = 0
        for each in self._states:
            is_patched[base_row + find_patched_rows(each.patches)] = True
            base_row += each.segment.row_count
        dropped_rows = np.flatnonzero(~retained)
        for input_rows in inputs.split_rows(HEADERS, np.flatnonzero(is_patched & ~deleted)):
            rows = input_rows - dropped_rows.searchsorted(input_rows)
            current = inputs.read_records(HEADERS, input_rows)
            stored = output.read_records(HEADERS, rows)
            differs = np.array(
                list(map(bytes.__ne__, current.split(), stored.split(), strict=True))
            )
            if differs.any():
                rows, headers = rows[differs], current.select_rows(differs)
                state = patch_headers(state, rows, headers, self._definition, self._factory)
        return state


def rewrite_segments(
    states: Sequence[SegmentState],
    definition: IndexDefinition,
    block_writer: BlockWriter,
    is_foreign: bool = False,
) -> SegmentState:
    """Merge `states` at once, into a segment with no byte from a deleted row or an old header."""
    dropped_masks = [state.get_deleted_mask() for state in states]
    copies_headers = [state.has_obsolete_data for state in states]
    progress = MergeProgress.begin(states, dropped_masks, copies_headers, block_writer)
    output = SegmentMerger(progress, states, definition, block_writer, is_foreign).run()
    assert isinstance(output, SegmentState)
    return output
