"""The inverted index that a text or set index with `containment=True` keeps in each segment."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Ints, Ragged
from lshdb.common.kernel_abi import BASE_ROW, COUNTERS, VALUES
from lshdb.common.search_types import Matches, SearchParameters
from lshdb.common.thread_pool import map_ordered
from lshdb.errors import CorruptionError
from lshdb.kernels.sets.containment_build import count_groups, fill_groups
from lshdb.kernels.sets.containment_search import STRIPE_FIELD_COUNT, search_containment
from lshdb.kernels.sets.distinct import read_features, remove_batch_duplicates
from lshdb.kernels.storage.records import measure_records
from lshdb.kinds.large_values import split_within_limit
from lshdb.kinds.set_scoring import JaccardKind
from lshdb.storage.builders import SegmentBuild, SegmentBuilder, Step
from lshdb.storage.cache import Cache
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment

# A stripe is built on the heap, at 17 bytes a posting, and a query zeroes a counter for each row.
STRIPE_POSTINGS = 1 << 23
STRIPE_ROWS = 1 << 16
# A merge inverts its whole output again. This size limit bounds the cost of one merge.
MAX_SEGMENT_BYTES = 256 << 20

_STRIPES_KEY = "containment"
_OFFSETS_COLUMN, _POSTINGS_COLUMN = "containment_directory", "containment_postings"
_TASK_BYTES = 1 << 19
_NO_STRIPES = np.empty((0, STRIPE_FIELD_COUNT), np.int64)

_IN_MEMORY_SEGMENTS = Cache[None, Segment]()
_STRIPE_TABLES = Cache[None, Ints]()


class _Stripe(NamedTuple):
    """The inverted index of consecutive rows. `depth` is the number of bits that select a group."""

    start_row: int
    row_count: int
    depth: int
    posting_count: int


def _make_stripe_table(segment: Segment, base_row: int) -> Ints:
    """Return the segment's stripes as the search kernel takes them, after a bounds check."""
    offsets, postings = segment.columns[_OFFSETS_COLUMN], segment.columns[_POSTINGS_COLUMN]
    table = []
    end_row = offset_count = posting_count = 0
    for stripe in map(_Stripe._make, segment.metadata[_STRIPES_KEY]):
        if not (
            end_row <= stripe.start_row
            and 0 < stripe.depth < 32
            and 0 < stripe.row_count <= min(1 << stripe.depth, segment.row_count - stripe.start_row)
            and stripe.posting_count > 0
        ):
            raise CorruptionError(
                f"containment {stripe} is invalid in a segment of {segment.row_count} rows; "
                "run `lshdb check`"
            )
        locations = offsets.pointer, postings.pointer, offset_count, posting_count
        table.append((base_row + stripe.start_row, *stripe[1:], *locations))
        end_row = stripe.start_row + stripe.row_count
        offset_count += (1 << stripe.depth) + 1
        posting_count += stripe.posting_count
    shapes = [(column.row_count, column.width) for column in (offsets, postings)]
    if shapes != (expected_shapes := [(offset_count, 4), (posting_count, 8)]):
        raise CorruptionError(
            f"the containment columns have (records, width) {shapes}, expected {expected_shapes}; "
            "run `lshdb check`"
        )
    return np.array(table, np.int64).reshape(-1, STRIPE_FIELD_COUNT)


class ContainmentIndex(SegmentBuilder):
    """Builds the inverted index, one stripe per step, and searches it."""

    columns = (_POSTINGS_COLUMN, _OFFSETS_COLUMN)
    metadata_keys = (_STRIPES_KEY,)

    def __init__(self, kind: JaccardKind) -> None:
        self._tokeniser = kind.tokeniser

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        start_row = 0
        for stripe_index in count():
            if start_row == build.segment.row_count:
                return
            yield Step(0, partial(self._write_stripe, build, start_row))
            start_row += _Stripe(*build.segment.metadata[_STRIPES_KEY][stripe_index]).row_count

    def _read_stripe_features(self, reader: MultiSegmentReader, start_row: int) -> list[Ragged]:
        """Return the distinct features of each row of the stripe, in chunks."""
        rows = np.arange(start_row, min(start_row + STRIPE_ROWS, reader.row_count))

        def read_chunk(bounds: tuple[int, int]) -> Ragged:
            chunk = read_features(reader.segment_table, rows[slice(*bounds)], self._tokeniser)
            features, starts = remove_batch_duplicates(*chunk)
            # The copy frees the unused part of the buffer. One large value is not worth copying.
            return Ragged(features.copy() if len(starts) > 2 else features, starts)

        tasks = split_within_limit(measure_records(reader.segment_table, VALUES, rows), _TASK_BYTES)
        chunks, missing_postings = [], STRIPE_POSTINGS
        with closing(map_ordered(read_chunk, tasks)) as results:
            # The loop must not end in `if`; see `common.guard`.
            while missing_postings > 0 and (chunk := next(results, None)):
                chunks.append(chunk.slice_rows(0, int(chunk.starts.searchsorted(missing_postings))))
                missing_postings -= int(chunks[-1].starts[-1])
        return chunks

    def _write_stripe(self, build: SegmentBuild, start_row: int) -> None:
        chunks = self._read_stripe_features(build.reader, start_row)
        row_count = sum(chunk.row_count for chunk in chunks)
        posting_count = sum(int(chunk.starts[-1]) for chunk in chunks)
        # A group is about a cache line, unless the row numbers need more bits than that frees.
        depth = max((posting_count - 1).bit_length() - 3, (row_count - 1).bit_length(), 1)
        offsets = np.zeros((1 << depth) + 1, np.uint32)
        for index in range(len(chunks)):
            count_groups(chunks[index].get_flat_data(), depth, offsets[1:])
        np.cumsum(offsets, out=offsets)
        build.append_array(_OFFSETS_COLUMN, offsets)
        postings, first_row = np.empty(posting_count, np.uint64), 0
        while chunks:  # Each chunk is freed as soon as its postings are written.
            fill_groups(*chunks[0], first_row, depth, offsets, postings)
            first_row += chunks.pop(0).row_count
        build.append_array(_POSTINGS_COLUMN, postings)
        metadata, stripe = build.segment.metadata, [start_row, row_count, depth, posting_count]
        metadata[_STRIPES_KEY] = [*metadata.get(_STRIPES_KEY, ()), stripe]

    def _ensure_built(self, segment: Segment) -> Segment:
        """Return `segment`, or for the write buffer a copy that has the inverted index."""
        if self.is_built(segment):
            return segment
        if (built := _IN_MEMORY_SEGMENTS.get(segment, None)) is None:
            built = _IN_MEMORY_SEGMENTS.put(segment, None, self.build_in_memory(segment))
        return built

    def search(
        self, reader: MultiSegmentReader, queries: Ragged, parameters: SearchParameters
    ) -> Matches:
        if (stripes := _STRIPE_TABLES.get(reader, None)) is None:
            base_rows = reader.segment_table[:, BASE_ROW].tolist()
            segments = map(self._ensure_built, reader.segments)
            tables = map(_make_stripe_table, segments, base_rows, strict=True)
            stripes = _STRIPE_TABLES.put(reader, None, np.concatenate([_NO_STRIPES, *tables]))
        counts = np.zeros(len(COUNTERS), np.int64)
        threshold, k = parameters.threshold or 0.0, parameters.k or 0
        matches = search_containment(reader.segment_table, stripes, *queries, threshold, k, counts)
        return Matches(*matches, counts, "inverted lists")
