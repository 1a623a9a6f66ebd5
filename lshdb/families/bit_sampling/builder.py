"""The segment builders of bit codes: bit planes for scans, and bucket offsets for table probes."""

from collections.abc import Iterator

import numpy as np

from lshdb.common.arrays import Keys
from lshdb.kernels.hamming.planes import build_plane_records
from lshdb.kernels.storage.postings import compute_bucket_offsets
from lshdb.kinds.bit_planes import PLANE_COLUMN, get_tile_rows
from lshdb.kinds.hamming import HammingKind
from lshdb.storage.builders import SegmentBuild, SegmentBuilder, Step, split_steps
from lshdb.storage.columns import count_records_per_block
from lshdb.storage.segments import Segment

BUCKET_OFFSET_COLUMN = "directory"
# The planes of a smaller segment would be mostly padding.
_MIN_PLANE_ROWS = 128
# Reading a posting takes as long as writing two bytes.
_WORK_PER_POSTING = 2


def count_prefix_bits(segment_rows: int, key_bits: int) -> int:
    """Return the length of the key prefix that leaves 8 to 16 postings in each bucket."""
    return min(max(segment_rows.bit_length() - 4, 0), key_bits)


class BucketBoundsBuilder(SegmentBuilder):
    columns = (BUCKET_OFFSET_COLUMN,)

    def __init__(self, table_count: int, key_bits: int) -> None:
        self._table_count, self._key_bits = table_count, key_bits

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        row_count = build.segment.row_count
        prefix_bits = count_prefix_bits(row_count, self._key_bits)

        def compute_bounds(table: int) -> Keys:
            postings = build.segment.columns["postings"]
            starts = compute_bucket_offsets(postings.pointer, row_count, table)
            offsets = np.append(starts[:: len(starts) >> prefix_bits], row_count).astype("<u4")
            return np.stack([offsets[:-1], offsets[1:]], axis=1)

        def append_tables(start: int, end: int) -> None:
            bounds = [compute_bounds(table) for table in range(start, end)]
            build.append_array(BUCKET_OFFSET_COLUMN, np.concatenate(bounds))

        return split_steps(self._table_count, _WORK_PER_POSTING * row_count, append_tables)


class PlaneBuilder(SegmentBuilder):
    columns = (PLANE_COLUMN,)

    def __init__(self, kind: HammingKind) -> None:
        self._layout = kind.plane_layout

    def should_build(self, segment: Segment) -> bool:
        return segment.row_count >= _MIN_PLANE_ROWS

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        layout, row_count = self._layout, build.segment.row_count
        tile_rows = get_tile_rows(row_count)

        def append_tiles(start_row: int, end_row: int) -> None:
            words = build.segment.columns["values"].to_array(np.uint64, start_row, end_row)
            codes = words.reshape(-1, layout.word_count)
            records = build_plane_records(codes, layout.bit_order, tile_rows, layout.slice_count)
            build.append_array(PLANE_COLUMN, records)

        # A multiple of this many rows leaves no block partly filled.
        step_rows = tile_rows * count_records_per_block(layout.get_record_bytes(tile_rows))
        return split_steps(row_count, 8 * layout.word_count, append_tiles, step_rows)
