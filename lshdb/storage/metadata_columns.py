"""The metadata columns of a segment: a term dictionary with posting lists, for each stripe of rows.

Every key of every item is indexed, and a row adds postings only for the keys that it has, so the
columns grow with the metadata and not with the number of distinct keys.
"""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lshdb import kernels
from lshdb.common import term_layout
from lshdb.common.arrays import Ints, Ragged
from lshdb.common.kernel_abi import HEADERS
from lshdb.common.thread_pool import map_ordered
from lshdb.storage.builders import SegmentBuild, SegmentBuilder, Step
from lshdb.storage.columns import PackedBlocks, pack_records
from lshdb.storage.multi_segment_reader import MultiSegmentReader

_STRIPES, _TERMS, _ROWS = term_layout.COLUMNS
# These are built in parallel.
_STRIPES_PER_STEP = 4


class MetadataColumnBuilder(SegmentBuilder):
    """`meta_stripes` is always written, and is empty if no item has metadata."""

    columns = term_layout.COLUMNS
    work_per_row = 256

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        row_count, stripe_rows = build.segment.row_count, term_layout.MAX_STRIPE_ROWS
        for start_row in range(0, row_count, _STRIPES_PER_STEP * stripe_rows):
            end_row = min(start_row + _STRIPES_PER_STEP * stripe_rows, row_count)
            ranges = [
                range(start, min(start + stripe_rows, end_row))
                for start in range(start_row, end_row, stripe_rows)
            ]
            work = (end_row - start_row) * self.work_per_row
            yield Step(work, partial(_append_stripes, build, ranges))


class _Stripe(NamedTuple):
    start_row: int
    terms: PackedBlocks
    postings: NDArray[np.uint16]


def _append_stripes(build: SegmentBuild, ranges: list[range]) -> None:
    columns = build.segment.columns
    if _STRIPES not in columns:
        build.append_array(_STRIPES, np.empty((0, term_layout.STRIPE_FIELDS), np.int64))
    with closing(map_ordered(partial(_build_stripes, build.reader), ranges)) as results:
        for start_row, terms, postings in chain.from_iterable(results):
            start_term, start_posting = (
                columns[name].row_count if name in columns else 0 for name in (_TERMS, _ROWS)
            )
            record = start_row, start_term, sum(terms.row_counts), start_posting, len(postings)
            build.append_array(_STRIPES, np.array([record], np.int64))
            build.append_blocks(_TERMS, terms)
            build.append_array(_ROWS, postings)


def _build_stripes(reader: MultiSegmentReader, row_range: range) -> list[_Stripe]:
    """Index the rows as one stripe or, if they have much metadata, as several."""
    all_rows = np.arange(row_range.start, row_range.stop)
    sizes = kernels.storage.records.measure_records(reader.segment_table, HEADERS, all_rows)
    if not _has_metadata(reader, all_rows, sizes):
        return []
    stripes = []
    start_row = row_range.start
    while start_row < row_range.stop:
        term_data, term_starts, postings, row_count = kernels.storage.metadata_terms.build_stripe(
            reader.segment_table, start_row, sizes[start_row - row_range.start :]
        )
        if len(postings):
            stripes.append(
                _Stripe(start_row, pack_records(Ragged(term_data, term_starts)), postings)
            )
        start_row += row_count
    return stripes


def _has_metadata(reader: MultiSegmentReader, rows: Ints, header_sizes: Ints) -> bool:
    """An index without metadata never has to compile the kernel of this builder."""
    packed_ids = kernels.storage.item_headers.pack_ids(reader.segment_table, rows)
    # Absent metadata takes 1 byte, and the array around the packed ids takes 5.
    return bool(header_sizes.sum() > len(packed_ids) - 5 + len(rows))
