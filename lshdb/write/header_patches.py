"""Writing header patches, which update the metadata of stored rows without moving the rows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from lshdb.common.arrays import Ints, Ragged
from lshdb.common.kernel_abi import HEADER_COLUMN, HEADERS
from lshdb.state.definition import IndexDefinition
from lshdb.storage.builders import run_builders
from lshdb.storage.columns import ColumnFactory, PackedBlocks, pack_records
from lshdb.storage.header_compression import SymbolTableTrainer, pack_headers
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import HeaderPatch, Segment, SegmentState

# A new patch absorbs its predecessor unless that has MIN_PATCH_ROWS rows and is _TIER_RATIO times
# as large. Every hit and every filter visits all patches, so there must be few.
MIN_PATCH_ROWS = 64
_TIER_RATIO = 8
# A smaller patch is soon replaced, so its metadata columns are built only on demand, in memory.
MIN_INDEXED_PATCH_ROWS = 256


def find_patched_rows(patches: Sequence[HeaderPatch]) -> Ints:
    """Return the distinct rows of `patches` in ascending order."""
    rows = np.concatenate([np.empty(0, np.int64), *(patch.rows for patch in patches)])
    rows.sort(kind="stable")
    return rows[np.diff(rows, prepend=-1) > 0]


def _write_patch(rows: Ints, chunks: Iterable[PackedBlocks], factory: ColumnFactory) -> HeaderPatch:
    header_builder = factory.create_builder(0)
    for packed in chunks:
        header_builder.append_blocks(packed)
    row_column = factory.write_array(rows.astype("<u4"))
    columns = {HEADER_COLUMN: header_builder.finish(), "values": row_column}
    return HeaderPatch(Segment(len(rows), columns))


def patch_headers(
    state: SegmentState,
    rows: Ints,
    headers: Ragged,
    definition: IndexDefinition,
    factory: ColumnFactory,
) -> SegmentState:
    """Return `state` with new `headers` for the ascending, distinct `rows`."""
    retained, merged = list(state.patches), list[HeaderPatch]()
    row_count = len(rows)
    while retained and retained[-1].segment.row_count < max(
        MIN_PATCH_ROWS, _TIER_RATIO * row_count
    ):
        merged.insert(0, retained.pop())
        row_count += merged[0].segment.row_count
    chunks: Iterable[Ragged] = [headers]
    if merged:
        merged.append(_write_patch(rows, [pack_records(headers)], ColumnFactory.in_memory()))
        rows = find_patched_rows(merged)
        reader = MultiSegmentReader.from_states([replace(state, patches=tuple(merged))])
        chunks = (reader.read_records(HEADERS, chunk) for chunk in reader.split_rows(HEADERS, rows))
    trainer = SymbolTableTrainer()
    packed_chunks = (pack_headers(chunk, trainer.select_table(chunk)) for chunk in chunks)
    segment = _write_patch(rows, packed_chunks, factory).segment
    if segment.row_count >= MIN_INDEXED_PATCH_ROWS:
        run_builders(definition.header_builders, segment, factory)
    return replace(state, patches=(*retained, HeaderPatch(segment.save(factory))))
