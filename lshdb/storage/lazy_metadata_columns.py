"""Metadata columns for segments that store none.

Those are the write buffer, small header patches, and segments written in format 1.
"""

import mmap
import tempfile
from pathlib import Path
from threading import RLock

import numpy as np

from lshdb import kernels
from lshdb.common import term_layout
from lshdb.common.kernel_abi import HEADERS
from lshdb.common.locks import call_with_lock
from lshdb.storage.builders import run_builders
from lshdb.storage.cache import Cache
from lshdb.storage.columns import Column, ColumnFactory
from lshdb.storage.file_system import translate_os_errors
from lshdb.storage.memory_column import ArrayColumn
from lshdb.storage.metadata_columns import MetadataColumnBuilder
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment, SegmentState

_MAX_SMALL_ROWS = 256
_BUILD_LOCKS = Cache[None, RLock]()
_BUILT_COLUMNS = Cache[None, dict[str, Column]]()


def get_metadata_columns(segment: Segment) -> dict[str, Column]:
    """Return a dict that includes the metadata columns of `segment`.

    Missing columns are built once, by the first thread that needs them, and live as long as
    `segment` does.
    """
    if term_layout.COLUMNS[0] in segment.columns:
        return segment.columns
    return _BUILT_COLUMNS.get(segment, None) or call_with_lock(
        _BUILD_LOCKS.put(segment, None, RLock()), _build_once, segment
    )


def _build_once(segment: Segment) -> dict[str, Column]:
    if columns := _BUILT_COLUMNS.get(segment, None):
        return columns
    if not (columns := _build_single_stripe(segment)):
        copy = Segment(segment.row_count, dict(segment.columns))
        if segment.row_count <= term_layout.MAX_STRIPE_ROWS:
            run_builders([MetadataColumnBuilder()], copy, ColumnFactory.in_memory())
        else:
            _build_in_temporary_file(copy)
        columns = copy.columns
    return _BUILT_COLUMNS.put(segment, None, columns)


def _build_single_stripe(segment: Segment) -> dict[str, Column] | None:
    """Index a small segment without the cost of blocks, which every commit would pay again.

    Returns None if the segment is not small.
    """
    if segment.row_count > _MAX_SMALL_ROWS:
        return None
    table = (reader := MultiSegmentReader.from_states([SegmentState(segment)])).segment_table
    sizes = kernels.storage.records.measure_records(table, HEADERS, np.arange(reader.row_count))
    data, starts, postings, row_count = kernels.storage.metadata_terms.build_stripe(table, 0, sizes)
    if row_count < segment.row_count:
        return None
    term_count = len(starts) - 1
    stripe = np.array((0, 0, term_count, 0, len(postings)), np.int64)
    offsets = (starts + 4 * len(starts)).astype(np.uint32)
    columns = (
        ArrayColumn(stripe, stripe.nbytes, 1),
        ArrayColumn(np.concatenate((offsets.view(np.uint8), data)), 0, term_count),
        ArrayColumn(postings, postings.itemsize, len(postings)),
    )
    return dict(zip(term_layout.COLUMNS, columns, strict=True))


def _build_in_temporary_file(segment: Segment) -> None:
    """Map the columns from an unnamed file, so that the heap does not grow with the index."""
    offsets = [0]

    def add_block(block: bytes) -> int:
        offsets.append(offsets[-1] + file.write(block))
        return len(offsets) - 2

    def read_block(block_id: int) -> memoryview:
        return mapping[offsets[block_id] : offsets[block_id + 1]]

    with translate_os_errors(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        run_builders([MetadataColumnBuilder()], segment, ColumnFactory(add_block, read_block))
        file.write(b"\0")  # An empty file cannot be mapped.
        file.flush()
        mapping = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
