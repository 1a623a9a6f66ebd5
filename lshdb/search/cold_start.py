"""Serialising the first filtered queries on a large segment.

The first access to a block calls back into Python, and the rows of a selective filter lie in many
blocks. Threads that do this at once pass the GIL back and forth several times for each block, and
together take about three times as long as they do one after the other.
"""

from collections.abc import Callable
from threading import RLock

from lshdb import kernels
from lshdb.common.kernel_abi import VALUES
from lshdb.common.locks import call_with_lock
from lshdb.search.row_bitmaps import RowSelection
from lshdb.storage.cache import Cache
from lshdb.storage.multi_segment_reader import MultiSegmentReader

# The filters after which most blocks of a segment have been accessed.
_COLD_FILTER_COUNT = 128
MIN_READER_ROWS = 1 << 16
# A search scores every row of a selection up to this size, so no block is loaded in vain.
_MAX_LOADED_ROWS = 2048


class _ColdState:
    def __init__(self) -> None:
        self.lock = RLock()
        self.filter_count = 0


_COLD_STATES = Cache[None, _ColdState]()

type RowSelector = Callable[[MultiSegmentReader], RowSelection]


def select_for_search(reader: MultiSegmentReader, select_rows: RowSelector) -> RowSelection:
    """Return `select_rows(reader)`; while `reader` is cold, also load the values of those rows."""
    if reader.row_count >= MIN_READER_ROWS:
        segment = reader.segments[0]  # The oldest is the largest, and outlives most commits.
        state = _COLD_STATES.get_or_create(segment, None, _ColdState)
        if state.filter_count < _COLD_FILTER_COUNT:
            state.filter_count += 1
            return call_with_lock(state.lock, _select_and_load, reader, select_rows)
    return select_rows(reader)


def _select_and_load(reader: MultiSegmentReader, select_rows: RowSelector) -> RowSelection:
    selection = select_rows(reader)
    if selection.row_count <= _MAX_LOADED_ROWS:
        kernels.storage.records.measure_records(reader.segment_table, VALUES, selection.list_rows())
    return selection
