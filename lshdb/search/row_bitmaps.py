"""Sets of the rows of a reader, as bitmaps, and their lookup in the metadata columns."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from lshdb import kernels
from lshdb.common import term_layout
from lshdb.common.arrays import Bytes, Ints, Words
from lshdb.common.kernel_abi import BASE_ROW
from lshdb.search.term_ranges import KeyRange, KeyRanges
from lshdb.storage.lazy_metadata_columns import get_metadata_columns
from lshdb.storage.multi_segment_reader import MultiSegmentReader

_ROWS_PER_CHUNK = 1 << 13


class RowSet(NamedTuple):
    """The `certain` rows are in the set. A row of `possible` alone must be decoded to tell.

    `possible` includes `certain`, and is the same array if the set is exact.
    """

    certain: Words
    possible: Words

    @property
    def is_exact(self) -> bool:
        return self.certain is self.possible

    def combine(self, operation: np.ufunc, other: RowSet) -> RowSet:
        """Return the intersection or the union, for `np.bitwise_and` or `np.bitwise_or`."""
        certain = operation(self.certain, other.certain)
        is_exact = self.is_exact and other.is_exact
        return RowSet(certain, certain if is_exact else operation(self.possible, other.possible))

    def invert(self) -> RowSet:
        certain = ~self.possible
        return RowSet(certain, certain if self.is_exact else ~self.certain)


def _set_bits(bitmap: Words, bits: Ints) -> None:
    np.bitwise_or.at(bitmap.view(np.uint8), bits >> 3, (1 << (bits & 7)).astype(np.uint8))


class BitmapLayout:
    """Maps the rows of a reader to bits.

    Each segment starts at a 64-bit word. The header patches of updated items follow the segments,
    so that one kernel call searches both.
    """

    def __init__(self, reader: MultiSegmentReader) -> None:
        # The reader owns this object through a cache, so a reference to it would be a cycle.
        self._segments, self._segment_table = reader.segments, reader.segment_table
        self._patches = [
            (segment_index, patch)
            for segment_index, patches in enumerate(reader.patches)
            for patch in patches
        ]
        self._sources = [*reader.segments, *(patch.segment for _, patch in self._patches)]
        self._offsets = [0, *accumulate((source.row_count + 63) >> 6 for source in self._sources)]
        self._word_offsets = np.array(self._offsets, np.int64)

    @cached_property
    def _source_table(self) -> Ints:
        fields = []
        for source in self._sources:
            columns = map(get_metadata_columns(source).get, term_layout.COLUMNS)
            fields += [column.pointer if column else 0 for column in columns]
            fields.append(source.row_count)
        return np.array(fields, np.int64).reshape(-1, len(term_layout.COLUMNS) + 1)

    @cached_property
    def _patch_mapping(self) -> tuple[Words, Ints]:
        """The arguments `unpatched` and `target_bits` of the kernel `apply_patch_bits`."""
        patch_offsets = self._offsets[len(self._segments) :]
        patched = np.zeros(patch_offsets[0], np.uint64)
        target_bits = np.full(64 * (patch_offsets[-1] - patch_offsets[0]), -1, np.int64)
        for offset, (segment_index, patch) in zip(
            patch_offsets[-2::-1], reversed(self._patches), strict=True
        ):
            bits = patch.rows + 64 * self._offsets[segment_index]
            is_superseded = patched.view(np.uint8)[bits >> 3] >> (bits & 7) & 1
            start = 64 * (offset - patch_offsets[0])
            target_bits[start : start + len(bits)] = np.where(is_superseded, -1, bits)
            _set_bits(patched, bits)
        return ~patched, target_bits

    def make_empty(self) -> Words:
        return np.zeros(self._offsets[-1], np.uint64)

    def mark_rows(self, bitmap: Words, global_rows: Ints) -> None:
        base_rows = self._segment_table[:, BASE_ROW]
        shifts = 64 * self._word_offsets[: len(base_rows)] - base_rows
        _set_bits(bitmap, global_rows + shifts[base_rows.searchsorted(global_rows, "right") - 1])

    def find_terms(self, path: bytes, ranges: KeyRanges) -> RowSet:
        """Return the rows that have a term of the encoded `path` in one of `ranges`."""
        certain = self.make_empty()
        if len(path) > term_layout.MAX_PATH_BYTES:
            return RowSet(certain, ~certain)
        self._mark_ranges(certain, path, ranges.certain)
        if ranges.possible:
            possible = certain.copy()
            if self._mark_ranges(possible, path, ranges.possible):
                return RowSet(certain, possible)
        return RowSet(certain, certain)

    def _mark_ranges(self, bitmap: Words, path: bytes, ranges: Sequence[KeyRange]) -> int:
        prefix = path + bytes((term_layout.FIELD_END,))
        bounds = [prefix + key for key_range in ranges for key in key_range]
        data = np.frombuffer(bytearray().join(bounds), np.uint8)
        starts = np.array([0, *accumulate(map(len, bounds))], np.int64)
        search = kernels.storage.metadata_search
        count = search.mark_term_ranges(
            self._source_table, self._word_offsets, data, starts, bitmap
        )
        if self._patches:
            search.apply_patch_bits(bitmap, *self._patch_mapping)
        return count

    def select(self, bitmap: Words) -> RowSelection:
        """Return the rows of `bitmap` that the reader does not exclude."""
        excluded, live_counts = kernels.storage.metadata_search.exclude_unselected(
            self._segment_table, self._word_offsets, bitmap
        )
        return RowSelection(self, excluded, live_counts.tolist())

    def list_rows(self, excluded: Words, start_row: int, max_count: int) -> Ints:
        return kernels.storage.metadata_search.list_included_rows(
            self._segment_table, self._word_offsets, excluded, start_row, max_count
        )

    def split_bitmap(self, bitmap: Words) -> list[Bytes]:
        """Return each segment's part of `bitmap`, without a copy."""
        data = bitmap.view(np.uint8)
        return [
            data[8 * offset : 8 * offset + (segment.row_count + 7) // 8]
            for offset, segment in zip(self._offsets, self._segments, strict=False)
        ]


class RowSelection(NamedTuple):
    """The live rows that pass a filter: those whose bit in `excluded` is clear."""

    layout: BitmapLayout
    excluded: Words
    live_counts: list[int]

    @property
    def row_count(self) -> int:
        return sum(self.live_counts)

    def list_rows(self) -> Ints:
        return self.layout.list_rows(self.excluded, 0, self.row_count)

    def iter_rows(self, start_row: int = 0, limit: int | None = None) -> Iterator[Ints]:
        """Yield the first `limit` global rows from `start_row` on, in ascending chunks."""
        remaining = self.row_count if limit is None else limit
        while len(
            rows := self.layout.list_rows(self.excluded, start_row, min(remaining, _ROWS_PER_CHUNK))
        ):
            yield rows
            start_row, remaining = int(rows[-1]) + 1, remaining - len(rows)
