"""Several segments as one sequence of rows, in the form that kernels read."""

import struct
from collections.abc import Iterator, Sequence

import numpy as np

from lshdb import kernels
from lshdb.common.arrays import Bytes, Flags, Ints, Ragged, get_address, pack_flags, unpack_flags
from lshdb.common.kernel_abi import BASE_ROW, CORE_COLUMNS, EXCLUDED, HEADER_COLUMN, HEADERS
from lshdb.common.search_types import Matches, PackedHits
from lshdb.storage.cache import CacheEntries
from lshdb.storage.segments import HeaderPatch, Segment, SegmentState

# The approximate number of header and value blocks that one chunk of rows covers.
_CHUNK_BLOCKS = 64
# The approximate uncompressed size of a chunk of `split_rows`.
_CHUNK_BYTES = 16 << 20
_INT64 = np.dtype(np.int64)


def get_chunk_blocks() -> int:
    return _CHUNK_BLOCKS


def append_table_row(table: Ints, row: Sequence[int]) -> Ints:
    """Return a copy of `table` with one more row. This takes a fraction of `np.vstack`'s time."""
    data = bytearray(table.tobytes() + struct.pack("q" * len(row), *row))
    return np.ndarray((len(table) + 1, len(row)), _INT64, data)


def _get_pointers(segment: Segment, names: Sequence[str]) -> list[int]:
    columns = segment.columns
    return [columns[name].pointer if name in columns else 0 for name in names]


def _make_patch_list(patches: Sequence[HeaderPatch]) -> Ints:
    pairs = (_get_pointers(patch.segment, ("values", HEADER_COLUMN)) for patch in patches[::-1])
    return np.array([pointer for pair in pairs for pointer in pair] + [0], np.int64)


class MultiSegmentReader:
    """A *global row* is a row plus the base row of its segment, so it follows insertion order.

    Global rows are meaningless in a reader of other segments. `exclusion_bitmaps[i]` marks the
    deleted or filtered rows of segment `i`, and `live_counts[i]` counts the others. A reader is
    valid only during the snapshot or transaction that it came from.
    """

    #: The reader of all segments but the last, if `with_segment` made this one. Most commits change
    #: only the write buffer, so what a planner caches on this reader outlives them.
    prefix_reader: MultiSegmentReader | None = None

    def __init__(
        self,
        segments: Sequence[Segment],
        exclusion_bitmaps: Sequence[Bytes | None],
        live_counts: Sequence[int],
        patches: Sequence[tuple[HeaderPatch, ...]],
    ) -> None:
        self.segments, self.patches = segments, patches
        self.exclusion_bitmaps, self.live_counts = exclusion_bitmaps, live_counts
        self.cache_entries: CacheEntries = {}
        self.row_count = 0
        # `segment_table` holds only the addresses of these arrays.
        self._patch_lists = [_make_patch_list(each) if each else None for each in patches]
        table: list[int] = []
        for segment, *arrays in zip(segments, exclusion_bitmaps, self._patch_lists, strict=True):
            addresses = [0 if array is None else get_address(array) for array in arrays]
            pointers = _get_pointers(segment, CORE_COLUMNS)
            table += segment.row_count, self.row_count, *addresses, *pointers
            self.row_count += segment.row_count
        self.segment_table = np.array(table, np.int64).reshape(-1, HEADERS + len(CORE_COLUMNS))

    @classmethod
    def from_states(cls, states: Sequence[SegmentState]) -> MultiSegmentReader:
        return cls(
            [state.segment for state in states],
            [state.deletion_bitmap for state in states],
            [state.live_count for state in states],
            [state.patches for state in states],
        )

    def select_segments(self, selection: slice) -> MultiSegmentReader:
        """Return a reader of a range of the segments, whose global rows start at 0 again."""
        return MultiSegmentReader(
            self.segments[selection],
            self.exclusion_bitmaps[selection],
            self.live_counts[selection],
            self.patches[selection],
        )

    def with_segment(self, segment: Segment) -> MultiSegmentReader:
        """Return a reader of these segments, followed by all rows of `segment`."""
        reader = object.__new__(MultiSegmentReader)
        reader.segments, reader.patches = [*self.segments, segment], [*self.patches, ()]
        reader.exclusion_bitmaps = [*self.exclusion_bitmaps, None]
        reader.live_counts = [*self.live_counts, segment.row_count]
        reader.cache_entries = {}
        reader.row_count = self.row_count + segment.row_count
        reader._patch_lists, reader.prefix_reader = self._patch_lists, self
        pointers = _get_pointers(segment, CORE_COLUMNS)
        new_row = segment.row_count, self.row_count, 0, 0, *pointers
        reader.segment_table = append_table_row(self.segment_table, new_row)
        return reader

    def with_exclusions(
        self, exclusion_bitmaps: Sequence[Bytes | None], live_counts: Sequence[int]
    ) -> MultiSegmentReader:
        """Return a reader of the same global rows. The bitmaps must include the deleted rows."""
        reader = object.__new__(MultiSegmentReader)
        vars(reader).update(vars(self))
        reader.exclusion_bitmaps, reader.live_counts = exclusion_bitmaps, live_counts
        reader.prefix_reader = None
        reader.cache_entries = {}
        reader.segment_table = self.segment_table.copy()
        reader.segment_table[:, EXCLUDED] = [
            0 if bitmap is None else get_address(bitmap) for bitmap in exclusion_bitmaps
        ]
        return reader

    def restrict_rows(self, allowed_mask: Flags) -> MultiSegmentReader:
        """Return a reader that also excludes the global rows that are false in `allowed_mask`."""
        live_mask = allowed_mask & self.get_global_live_mask()
        masks = np.split(live_mask, self.segment_table[1:, BASE_ROW])[: len(self.segments)]
        live_counts = [int(np.count_nonzero(mask)) for mask in masks]
        return self.with_exclusions([pack_flags(~mask) for mask in masks], live_counts)

    def get_global_live_mask(self) -> Flags:
        masks = map(self.get_live_mask, range(len(self.segments)))
        return np.concatenate([np.empty(0, np.bool_), *masks])

    def get_live_mask(self, segment_index: int) -> Flags:
        row_count = self.segments[segment_index].row_count
        return ~unpack_flags(self.exclusion_bitmaps[segment_index], row_count)

    def iter_row_chunks(self) -> Iterator[Ints]:
        """Yield all live global rows in order, in chunks whose items take a few megabytes."""
        pending: list[Ints] = []
        pending_blocks = 0
        for index, segment in enumerate(self.segments):
            live_mask = self.get_live_mask(index)
            boundaries = [segment.columns[name].row_offsets for name in (HEADER_COLUMN, "values")]
            # An update can make a header much larger than the one in the segment's own blocks.
            boundaries += [
                patch.rows[patch.segment.columns[HEADER_COLUMN].row_offsets[1:-1]]
                for patch in self.patches[index]
            ]
            offsets = np.sort(np.concatenate(boundaries))
            for start_block in range(0, len(offsets) - 1, _CHUNK_BLOCKS):
                end_block = min(start_block + _CHUNK_BLOCKS, len(offsets) - 1)
                start_row, end_row = offsets[start_block], offsets[end_block]
                if len(rows := np.flatnonzero(live_mask[start_row:end_row])):
                    pending.append(rows + (self.segment_table[index, BASE_ROW] + start_row))
                    pending_blocks += end_block - start_block
                if pending_blocks >= _CHUNK_BLOCKS:
                    yield np.concatenate(pending)
                    pending, pending_blocks = [], 0
        if pending:
            yield np.concatenate(pending)

    def split_rows(self, field: int, global_rows: Ints) -> list[Ints]:
        """Split `global_rows` into chunks whose HEADERS or VALUES take a few megabytes."""
        sizes = kernels.storage.records.measure_records(self.segment_table, field, global_rows)
        if sizes.sum() < _CHUNK_BYTES:
            return [global_rows] if len(global_rows) else []
        chunk_indices = sizes.cumsum() // _CHUNK_BYTES
        return np.split(global_rows, np.flatnonzero(np.diff(chunk_indices)) + 1)

    def find_id(self, header: bytes) -> int:
        """Return the live global row with the id that `header` starts with, or -1."""
        return kernels.storage.item_headers.find_header_id(self.segment_table, header)

    def find_ids(self, headers: Ragged) -> Ints:
        """Return the live global row with the id of each header, or -1."""
        return kernels.storage.item_headers.find_ids(self.segment_table, *headers)

    def pack_hits(self, matches: Matches) -> PackedHits:
        packed = kernels.storage.item_headers.pack_hits(
            self.segment_table, matches.starts, matches.global_rows, matches.scores
        )
        return packed, matches.recall, matches.guaranteed

    def read_records(self, field: int, global_rows: Ints) -> Ragged:
        """Return an uncompressed copy of the HEADERS or the VALUES of `global_rows`."""
        gather_records = kernels.storage.records.gather_records
        return Ragged(*gather_records(self.segment_table, field, global_rows))
