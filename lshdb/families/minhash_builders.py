"""The segment builders of the signatures in `kernels.sets.signatures`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lshdb.common.arrays import Ragged
from lshdb.common.kernel_abi import POSTINGS, VALUES
from lshdb.common.thread_pool import map_ordered
from lshdb.families.minhash_base import split_value_steps
from lshdb.kernels.sets.features import Tokeniser
from lshdb.kernels.sets.signatures import (
    compute_bitmap_signatures,
    compute_parity_signatures,
    mark_hot_rows,
)
from lshdb.kinds.set_scoring import BITMAP_SIGNATURES_COLUMN, PARITY_SIGNATURES_COLUMN
from lshdb.storage.builders import SegmentBuild, SegmentBuilder, Step, split_steps
from lshdb.storage.columns import PackedBlocks, count_records_per_block, pack_records

HOT_ROW_COUNT_KEY = "hot_row_count"
# A row is hot if it is in a bucket of at least this size. This is part of the format.
_MIN_HOT_BUCKET_SIZE = 64
_HOT_ROWS_COLUMN = "hot_rows"


class BitmapSignatureBuilder(SegmentBuilder):
    """Stores a bitmap signature of each small set."""

    columns = (BITMAP_SIGNATURES_COLUMN,)

    def __init__(self, tokeniser: Tokeniser) -> None:
        self._tokeniser = tokeniser

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        def write_signatures(start_row: int, end_row: int) -> None:
            values = build.reader.segment_table[0, VALUES]
            signatures = compute_bitmap_signatures(values, start_row, end_row, self._tokeniser)
            build.append_array(BITMAP_SIGNATURES_COLUMN, signatures)

        rows_per_block = count_records_per_block(8)
        return split_steps(build.segment.row_count, 128, write_signatures, rows_per_block)


class ParitySignatureBuilder(SegmentBuilder):
    """Stores a parity signature of each row in a large bucket, such as a filled-in template.

    Other rows are seldom false candidates, so they are not worth tokenising a second time.
    """

    columns = (PARITY_SIGNATURES_COLUMN,)
    scratch_columns = (_HOT_ROWS_COLUMN,)
    metadata_keys = (HOT_ROW_COUNT_KEY,)

    def __init__(self, tokeniser: Tokeniser, table_count: int) -> None:
        self._tokeniser = tokeniser
        self._table_count = table_count

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        yield Step(build.segment.row_count * self._table_count, partial(self._find_hot_rows, build))
        if HOT_ROW_COUNT_KEY in build.segment.metadata:
            yield from split_value_steps(build.segment, partial(self._write_signatures, build))

    def _find_hot_rows(self, build: SegmentBuild) -> None:
        is_hot = np.zeros(build.segment.row_count, np.bool_)
        postings = build.reader.segment_table[0, POSTINGS]
        for table in range(self._table_count):
            mark_hot_rows(postings, table * len(is_hot), _MIN_HOT_BUCKET_SIZE, is_hot)
        if hot_row_count := int(np.count_nonzero(is_hot)):
            build.segment.metadata[HOT_ROW_COUNT_KEY] = hot_row_count
            build.replace_array(_HOT_ROWS_COLUMN, is_hot)

    def _write_signatures(self, build: SegmentBuild, row_ranges: list[tuple[int, int]]) -> None:
        values = build.reader.segment_table[0, VALUES]
        hot_rows = build.segment.columns[_HOT_ROWS_COLUMN]

        def pack_signatures(row_range: tuple[int, int]) -> PackedBlocks:
            is_hot = hot_rows.to_array(np.bool_, *row_range)
            records = compute_parity_signatures(values, row_range[0], is_hot, self._tokeniser)
            return pack_records(Ragged(*records))

        for blocks in list(map_ordered(pack_signatures, row_ranges)):
            build.append_blocks(PARITY_SIGNATURES_COLUMN, blocks)
